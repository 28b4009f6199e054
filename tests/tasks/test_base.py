"""The Python interface that all tasks share: estimators, recipes, extractors and evaluation."""

import json
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.ensemble import IsolationForest
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import mean_absolute_error, roc_auc_score
from sklearn.model_selection import GroupKFold, KFold, ShuffleSplit, cross_val_predict
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import FunctionTransformer, StandardScaler
from sounds import RATE_HZ, make_motor_sound, make_noise, make_tone, save_recording

import machinear
from machinear import Audio, Classifier, Detector, Extractor, Features, InputError
from machinear.features.stored import STORED_EXTRACTORS, import_extractor_class
from machinear.tasks.base import TASK_PACKAGES, import_task_class
from machinear.tasks.classification.discriminant import Discriminant
from machinear.tasks.classification.features import SplineSpectrum
from machinear.tasks.evaluation import LearningCurve
from machinear.tasks.splits import make_grouped_split


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Ten clips of each of two classes on each of four days."""
    directory = tmp_path_factory.mktemp("days")
    rows = []
    for day in range(4):
        for label, level in (("plain", 0), ("whine", 0.012)):
            path = save_recording(
                directory / f"{label}{day}.wav", make_noise(1, seed=len(rows)) + make_tone(3000, 1, level=level)
            )
            columns = {"path": path, "label": label, "group": day}
            rows += [columns | {"start": index / 10, "end": (index + 1) / 10} for index in range(10)]
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def samples(table):
    return np.array([machinear.read(row.path, row.start, row.end).samples for row in table.itertuples()])


def make_spectrum_pipeline(final_step, bins=slice(250, 350)):
    spectrum = FunctionTransformer(lambda pieces: np.abs(np.fft.rfft(pieces))[:, bins])
    return make_pipeline(spectrum, StandardScaler(), final_step)


@dataclass(frozen=True)
class Skewness(Extractor):
    def __call__(self, pieces, rate_hz):
        return np.mean((pieces / pieces.std(axis=1, keepdims=True)) ** 3, axis=1, keepdims=True)

    def column_names(self):
        return ["skewness"]


@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 6), st.integers(0, 9)), min_size=4, max_size=60))
def test_held_out_unit_is_never_in_training(entries):
    labels, groups, recordings = np.array(entries).T

    split = make_grouped_split(labels, groups, recordings)

    members = {"groups": groups, "recordings": recordings}.get(split.unit, split.member)
    for train, test in split:
        assert not set(members[train]) & set(members[test])


def test_classifier_pipeline_scores_match_scikit_learn(table, samples):
    pipeline = make_spectrum_pipeline(LogisticRegression())
    expected = cross_val_predict(
        pipeline, samples, table.label, groups=table.group, cv=GroupKFold(4), method="predict_proba"
    )

    result = machinear.evaluate(pipeline, table)

    assert [row["score"] for row in result.rows] == pytest.approx(expected.max(axis=1), abs=1e-3)
    assert not hasattr(pipeline[-1], "coef_")


def test_pipeline_gets_the_same_pieces_and_folds_as_the_classifier(table):
    results = [machinear.evaluate(model, table) for model in (make_spectrum_pipeline(RidgeClassifier()), Classifier())]

    pipeline_rows, classifier_rows = (pd.DataFrame(result.rows)[["path", "start", "fold"]] for result in results)
    assert {result.held_out for result in results} == {"Held out whole groups (4, in 4 folds)."}
    assert pipeline_rows.equals(classifier_rows)


def test_regressor_pipeline_error_matches_scikit_learn(table, samples):
    targets = table.group + 10 * (table.label == "whine")
    pipeline = make_spectrum_pipeline(Ridge(100))
    expected = cross_val_predict(pipeline, samples, targets, groups=table.group, cv=GroupKFold(4))

    figures = machinear.evaluate(pipeline, table, targets).figures

    assert figures["error"] == pytest.approx(mean_absolute_error(targets, expected), rel=1e-3)
    assert figures["coverage"] is None


def test_outlier_detector_auc_matches_scikit_learn(table, samples):
    pipeline = make_spectrum_pipeline(IsolationForest(n_estimators=20, random_state=0), slice(300, 301))
    is_faulty = (table.label == "whine").to_numpy()
    scores = np.zeros(len(table))
    for train, test in GroupKFold(4).split(samples, groups=table.group):
        scores[test] = -clone(pipeline).fit(samples[train][~is_faulty[train]]).decision_function(samples[test])

    figures = machinear.evaluate(pipeline, table, normal=["plain"]).figures

    assert figures["auc"] == pytest.approx(roc_auc_score(is_faulty, scores))
    assert figures["auc"] > 0.9


def test_features_in_a_pipeline_need_no_rate_and_no_probabilities(table):
    result = machinear.evaluate(make_pipeline(Features(), StandardScaler(), RidgeClassifier()), table)

    assert result.figures["balanced_accuracy"] > 0.6
    assert json.loads(json.dumps(result.to_dict()))["recipes"][0]["calibration_error"] is None
    assert len(repr(result)) < 200


def test_fold_column_defines_the_folds(table):
    folds = np.where(table.group < 3, "early", "late")

    result = machinear.evaluate(Classifier(), table.assign(Fold=folds))

    assert [row["fold"] for row in result.rows] == folds.tolist()
    assert result.held_out == "Held out the 2 folds of the table's fold column."


def test_fold_column_that_divides_a_group_gives_a_warning(table):
    result = machinear.evaluate(make_spectrum_pipeline(RidgeClassifier()), table.assign(fold=table.index % 2))

    assert any("one group in both training and test" in warning for warning in result.warnings)


def test_incomplete_fold_column_is_refused(table):
    with pytest.raises(InputError, match="20 of 80 clips have no value in the fold column"):
        machinear.evaluate(Classifier(), table.assign(fold=table.group.where(table.group > 0)))


@pytest.mark.parametrize(
    "cv",
    [KFold(3, shuffle=True, random_state=0), ShuffleSplit(3, train_size=0.4, random_state=0)],
    ids=["k-fold", "shuffle"],
)
def test_cv_splitter_overrides_the_fold_column(table, samples, cv):
    pipeline = make_spectrum_pipeline(LogisticRegression())
    expected = []
    for train, test in cv.split(samples):
        expected += (
            clone(pipeline).fit(samples[train], table.label[train]).predict_proba(samples[test]).max(axis=1).tolist()
        )

    result = machinear.evaluate(pipeline, table.assign(fold=table.group), cv=cv)

    assert sorted(row["score"] for row in result.rows) == pytest.approx(sorted(expected), abs=1e-3)


def test_integer_cv_sets_the_number_of_grouped_folds(table):
    assert machinear.evaluate(Classifier(), table, cv=2).held_out == "Held out whole groups (4, in 2 folds)."


@pytest.mark.parametrize(
    ("cv", "message"),
    [
        pytest.param(1, "at least 2", id="one fold"),
        pytest.param([([0, 1], [1, 2])], "training and test sets", id="overlap"),
        pytest.param([([0], [800])], "cannot split these 80 clips", id="index out of range"),
        pytest.param(GroupKFold(9), "cannot split these 80 clips", id="too few groups"),
    ],
)
def test_invalid_cv_is_refused(table, cv, message):
    with pytest.raises(InputError, match=message):
        machinear.evaluate(Classifier(), table, cv=cv)


@pytest.mark.parametrize(
    ("first_padding", "second_padding", "expected_classes"),
    [
        pytest.param(slice(0, 0), slice(2500, None), ["b"], id="trailing"),
        pytest.param(slice(0, 400), slice(0, 0), ["a"], id="leading"),
        pytest.param(slice(1500, None), slice(3000, None), ["a"], id="unequal"),
        pytest.param(slice(3000, None), slice(3000, None), [], id="equal"),
    ],
)
def test_padding_that_identifies_a_class_gives_a_warning(first_padding, second_padding, expected_classes):
    clips = make_noise(4).reshape(16, -1)
    clips[:8, first_padding] = 0
    clips[8:, second_padding] = 0

    warnings = machinear.evaluate(Classifier(rate_hz=RATE_HZ), clips, ["a"] * 8 + ["b"] * 8).warnings

    assert [warning.split("'")[1] for warning in warnings if "zero padding" in warning] == expected_classes


def test_learning_curve_rises_to_the_cross_validated_accuracy(cli, table, tmp_path):
    table.to_csv(tmp_path / "t.csv", index=False)

    outcome = cli("evaluate", "classifier", "t.csv", "--learning-curve", "--json", "--report", "r.html")

    [figures] = json.loads(outcome.out)["recipes"]
    curve = figures["learning_curve"]
    assert curve["pieces"] == [4, 8, 16, 30, 60]
    assert curve["seconds"] == pytest.approx(np.array(curve["pieces"]) / 10)
    assert curve["values"][0] < curve["values"][-1] == figures["balanced_accuracy"]
    assert "Learning curve" in (tmp_path / "r.html").read_text()


@pytest.mark.parametrize(
    ("values", "higher_is_better", "expected"),
    [
        pytest.param([0.6, 0.89, 0.91, 0.9], True, 20, id="plateau"),
        pytest.param([0.9, 0.7, 0.9, 0.9], True, 40, id="early peak"),
        pytest.param([0.6, 0.7, 0.8, 0.9], True, None, id="still rising"),
        pytest.param([0.5, 0.3, 0.21, 0.2], False, 40, id="falling error"),
    ],
)
def test_sufficient_piece_count_is_the_start_of_the_plateau(values, higher_is_better, expected):
    curve = LearningCurve("metric", [10, 20, 40, 80], [1, 2, 4, 8], values, 0.02, higher_is_better)

    assert curve.sufficient_piece_count == expected


@pytest.mark.parametrize("recipe", ["default", "motor-splines", "chatter-mlp", "chatter-cnn"])
def test_feature_names_are_unique(recipe):
    features = Features(recipe, encoder=Skewness(), rate_hz=RATE_HZ).set_output(transform="pandas")

    frame = features.fit_transform([make_noise(0.2), make_noise(0.2, seed=1)])

    assert frame.columns.is_unique
    assert frame.columns[-1] == "skewness"


def test_tone_raises_the_column_that_names_its_band():
    frame = (
        Features(rate_hz=RATE_HZ)
        .set_output(transform="pandas")
        .fit_transform([make_noise(), make_noise() + make_tone(1234)])
    )

    name = (frame.iloc[1] - frame.iloc[0]).filter(like="level").idxmax()

    low_hz, high_hz = map(float, name.split()[1].split("-"))
    assert low_hz < 1234 < high_hz


def test_classifier_uses_a_custom_extractor():
    def simulate_clips(seed):
        skewed = np.random.default_rng(seed).exponential(0.05, (40, 1600)) - 0.05
        return skewed * np.tile([1, -1], 20)[:, None], ["up", "down"] * 20

    classifier = Classifier(encoder=Skewness(), rate_hz=RATE_HZ).fit(*simulate_clips(0))

    assert classifier.score(*simulate_clips(1)) == 1


def test_custom_extractor_cannot_be_saved(table, tmp_path):
    with pytest.raises(InputError, match=r"not written.*Skewness"):
        Classifier(encoder=Skewness()).fit(table).save(tmp_path / "m.ear")

    assert not list(tmp_path.iterdir())


@pytest.mark.filterwarnings("ignore::machinear.InputWarning")
def test_detector_uses_a_custom_extractor():
    skewed = np.random.default_rng(0).exponential(0.05, (60, 4000)) - 0.05

    default, custom = (Detector(encoder=encoder, rate_hz=RATE_HZ).fit(skewed[:50]) for encoder in (None, Skewness()))

    assert set(default.predict(-skewed[50:])) == set(custom.predict(skewed[50:])) == {1}
    assert set(custom.predict(-skewed[50:])) == {-1}


@pytest.mark.parametrize("tag", STORED_EXTRACTORS)
def test_stored_extractor_is_listed_under_its_tag(tag):
    assert import_extractor_class(tag).tag == tag


def test_subclass_of_a_stored_extractor_is_not_saved_as_its_parent(table, tmp_path):
    class Doubled(SplineSpectrum):
        def __call__(self, pieces, rate_hz):
            return 2 * super().__call__(pieces, rate_hz)

    with pytest.raises(InputError, match=r"Doubled.*SplineSpectrum"):
        Classifier(encoder=Doubled(4000)).fit(table).save(tmp_path / "m.ear")


def test_recipe_object_equals_name_with_settings(table):
    expected = Classifier(settings={"shrinkage": 0.1}).fit(table).predict_proba(table)

    assert clone(Classifier(Discriminant(shrinkage=0.1))).fit(table).predict_proba(table) == pytest.approx(expected)


@pytest.mark.parametrize("kind", TASK_PACKAGES)
def test_recipe_of_another_task_is_refused(kind):
    recipe = import_task_class("detector" if kind != "detector" else "classifier").recipes["default"]

    with pytest.raises(InputError, match="no recipe"):
        import_task_class(kind)(recipe).resolve_recipes()


@pytest.mark.parametrize("form", ["sample frame", "sample series", "table"])
def test_pandas_inputs_equal_lists(table, samples, form):
    clips = list(samples)
    expected = Classifier(rate_hz=RATE_HZ).fit(clips, list(table.label), list(table.group)).predict_proba(clips)
    reindexed = table.set_axis(table.index[::-1])
    inputs = {
        "sample frame": pd.DataFrame(samples),
        "sample series": pd.Series(clips),
        "table": reindexed[["path", "start", "end"]],
    }

    classifier = Classifier(rate_hz=RATE_HZ).fit(inputs[form], reindexed[["label"]], reindexed.group.astype("category"))

    assert classifier.predict_proba(inputs[form]) == pytest.approx(expected, abs=1e-3)


def test_series_of_paths_is_labelled_by_file_name(table):
    assert list(Classifier().fit(pd.Series(table.path.unique()[:2])).classes_) == ["plain0", "whine0"]


def test_missing_label_in_a_series_is_refused(table):
    with pytest.raises(InputError, match="1 of the labels are missing"):
        Classifier().fit(table, table.label.astype("string").shift())


def test_stereo_array_is_one_recording():
    recordings = [Audio(make_motor_sound(name, 6), RATE_HZ) for name in ("healthy", "bearing")]
    classifier = Classifier(rate_hz=RATE_HZ).fit(recordings, [0, 1])
    stereo = np.c_[make_motor_sound("bearing", 1, 9), make_motor_sound("bearing", 1, 9)]

    assert classifier.predict(stereo).tolist() == [1]
    assert [row["label"] for row in machinear.predict(classifier, stereo, rate_hz=RATE_HZ)] == ["1"]
    assert len(repr(classifier.model_)) < 200


def test_option_of_another_kind_of_model_is_refused(cli, table, tmp_path):
    Classifier().fit(table).save(tmp_path / "m.ear")

    outcome = cli("evaluate", "m.ear", table.path[0], "--fully-labelled")

    assert outcome.code == 2
    assert "--fully-labelled does not apply to a classifier" in outcome.err
