"""A classifier's confidence, its auxiliary heads, and its use of speed and state."""

import json

import numpy as np
import pytest
from scipy import signal
from sounds import RATE_HZ, make_motor_sound, make_noise, make_tone, save_recording

import machinear
from machinear import Audio, Classifier
from machinear.simulate.motor import motor
from machinear.tasks.classification.discriminant import Discriminant, fit_regime_mixture
from machinear.tasks.classification.metrics import compute_accuracy_interval
from machinear.tasks.classification.recipe import Fitting


def simulate_room(room, has_whine, seed, count=20):
    """Return clips with or without a whine, over background tones that depend on `room`."""
    background = sum(make_tone(hz, 0.25, level=0.02) for hz in np.random.default_rng(room).uniform(200, 7000, 30))
    whine = has_whine * make_tone(2500, 0.25, level=0.05)
    return [make_noise(0.25, seed=seed + index) + background + whine for index in range(count)]


def fit_rooms(room_count, mislabelled_room=None):
    conditions = [(room, label) for room in range(room_count) for label in (0, 1)]
    X = []
    for index, (room, label) in enumerate(conditions):
        X += simulate_room(room, label ^ (room == mislabelled_room), 100 * index)
    groups, y = np.repeat(conditions, 20, axis=0).T
    return Classifier(rate_hz=RATE_HZ).fit(X, y, groups)


def write_rows(directory, name, samples, **columns):
    """Save `samples`, and return a row with `columns` for each half second."""
    path = save_recording(directory / f"{name}.wav", samples)
    starts_s = np.arange(2 * len(samples) // RATE_HZ) / 2
    return [{"path": path, "start": start_s, "end": start_s + 0.5} | columns for start_s in starts_s.tolist()]


@pytest.mark.parametrize("room_count", [1, 2, 3], ids="{} rooms".format)
def test_confidence_in_a_new_condition_follows_the_rule_of_succession(room_count):
    classifier = fit_rooms(room_count)

    known, new = (np.median(classifier.predict_proba(simulate_room(room, 1, 9000))[:, 1]) for room in (0, 50))

    assert known > 0.95
    assert new == pytest.approx(1 - 1 / (2 * room_count + 2), abs=0.03)


def test_one_mislabelled_condition_lowers_confidence_in_new_conditions():
    probabilities = fit_rooms(4, mislabelled_room=3).predict_proba(simulate_room(50, 1, 9000))

    assert np.median(probabilities.max(axis=1)) < 0.8


def test_accuracy_interval_has_coverage_when_errors_are_grouped():
    generator = np.random.default_rng(0)
    truth = np.repeat([0, 1], 150)
    members = np.repeat(np.arange(6), 50)

    intervals = [
        compute_accuracy_interval(truth, truth ^ np.repeat(generator.random(6) > 0.7, 50), members) for _ in range(200)
    ]

    assert np.mean([low <= 0.7 <= high for low, high in intervals]) > 0.85


@pytest.fixture
def scarce_directory(tmp_path):
    for fault, count in (("healthy", 30), ("bearing", 4)):
        for index, clip in enumerate(make_motor_sound(fault, count).reshape(count, -1)):
            save_recording(tmp_path / f"in/{fault}/{index}.wav", clip)
    return "in"


def test_train_reports_a_wide_interval_for_a_scarce_class(cli, scarce_directory):
    output = cli("train", "classifier", scarce_directory, "-o", "m.ear").out

    assert "100.0% (95% interval 7" in output
    assert "little sound of 'bearing' (4 s in 4 recordings)" in output


def test_evaluate_reports_a_wide_interval_for_a_scarce_class(cli, scarce_directory):
    result = json.loads(cli("evaluate", "classifier", scarce_directory, "--json").out)

    assert result["recipes"][0]["interval"][0] < 0.8
    assert any("little sound of 'bearing'" in warning for warning in result["warnings"])


def test_report_model_is_fitted_to_all_the_data():
    X = simulate_room(0, 0, 0) + simulate_room(0, 1, 100)

    [scores] = machinear.evaluate(Classifier(rate_hz=RATE_HZ), X, [0] * 20 + [1] * 20).scores

    assert scores.fit_all().metadata["clips"] == {"0": 20, "1": 20}


def test_gain_change_is_not_mistaken_for_the_louder_class():
    def simulate_clips(seed, gain):
        quiet = np.array([make_noise(0.5, seed=seed + index) for index in range(20)])
        loud = 2 * (quiet + make_tone(900, 0.5, level=0.01))
        return gain * np.vstack([quiet, loud]), [0] * 20 + [1] * 20

    classifier = Classifier(rate_hz=RATE_HZ).fit(*simulate_clips(0, 1))

    assert [classifier.score(*simulate_clips(50, gain)) for gain in (0.25, 4)] == [1, 1]


def test_class_whose_signature_reverses_between_regimes_is_learned():
    def simulate_clips(seed, count):
        generator = np.random.default_rng(seed)
        labels = np.arange(count) % 2
        clips = []
        for index, label in enumerate(labels):
            regime = index // 2 % 2
            rumble = signal.lfilter(*signal.butter(4, 700, fs=RATE_HZ), generator.normal(0, 0.3, 3200))
            hiss = signal.lfilter(*signal.butter(4, 4000, "high", fs=RATE_HZ), generator.normal(0, 0.05, 3200))
            clips.append(
                make_noise(0.2, level=0.01, seed=seed + index) + regime * rumble + (1 + (label ^ regime)) * hiss
            )
        return clips, labels

    classifier = Classifier(rate_hz=RATE_HZ).fit(*simulate_clips(0, 120), groups=np.arange(120) // 4)

    assert classifier.score(*simulate_clips(1000, 80)) > 0.95


def test_ordinal_head_is_more_accurate_for_ordinal_classes():
    labels = np.arange(600) % 4
    views = Discriminant().features(RATE_HZ, 7500)
    values = np.random.default_rng(0).normal(0, 3, (600, len(views.column_names())))
    values[:, :20] += 1.5 * labels[:, None]

    def measure_accuracy(is_ordinal):
        head = fit_regime_mixture(Fitting(views, values[:100], labels[:100], None, 0), is_ordinal)
        return np.mean(head(views, values[100:], []).argmax(axis=1) == labels[100:])

    assert measure_accuracy(is_ordinal=True) > measure_accuracy(is_ordinal=False) + 0.02


@pytest.fixture(scope="module")
def state_model_and_rows(tmp_path_factory):
    """A saved model for which one tone is a fault at idle and normal in a cut, and test rows for it."""
    directory = tmp_path_factory.mktemp("states")
    conditions = [("Idle", "smooth", 0), ("Idle", "rubs", 1), ("cutting", "smooth", 1), ("cutting", "rubs", 0)]

    def simulate_take(take):
        rows = []
        for index, (state, label, has_tone) in enumerate(conditions):
            samples = make_noise(6, seed=10 * take + index) + has_tone * make_tone(2500, 6, level=0.03)
            rows += write_rows(directory, f"{take}-{index}", samples, state=state, label=label)
        return rows

    Classifier().fit(simulate_take(0)).save(directory / "m.ear")
    return machinear.load(directory / "m.ear"), simulate_take(1)


def test_state_changes_the_class_of_the_same_sound(state_model_and_rows):
    model, rows = state_model_and_rows

    predictions = model.predict([row | {"state": row["state"].upper()} for row in rows])

    assert all(row["label"] == row["truth"] for row in predictions)


def test_new_state_is_unknown(state_model_and_rows):
    model, rows = state_model_and_rows

    [row] = model.predict(rows[0] | {"state": "tapping"})

    assert (row["label"], row["cause"]) == ("unknown", "new state")
    assert "'tapping'" in row["change"]


@pytest.fixture(scope="module")
def simulate_speeds(tmp_path_factory):
    """A function that returns rows of two faults that differ only in their shaft order."""
    directory = tmp_path_factory.mktemp("speeds")
    times_s = np.arange(6 * RATE_HZ) / RATE_HZ

    def simulate_rows(*speeds):
        rows = []
        for rpm in speeds:
            for label, order in (("outer", 3.6), ("inner", 5.4)):
                samples = make_noise(6, seed=rpm) * (1 + 0.5 * np.sin(2 * np.pi * order * rpm / 60 * times_s))
                rows += write_rows(directory, f"{label}{rpm}", samples, label=label, rpm=rpm, group=rpm)
        return rows

    return simulate_rows


@pytest.fixture(scope="module")
def speed_model(simulate_speeds):
    return Classifier().fit(simulate_speeds(800, 1200, 1800, 2700)).model_


def test_order_features_generalize_between_learned_speeds(speed_model, simulate_speeds):
    assert all(row["label"] == row["truth"] for row in speed_model.predict(simulate_speeds(1000, 1500, 2200)))


@pytest.mark.parametrize("rpm", [0, 500, 3500], ids="{} rpm".format)
def test_speed_outside_the_learned_range_is_unknown(speed_model, simulate_speeds, rpm):
    [row] = speed_model.predict(simulate_speeds(1200)[0] | {"rpm": rpm})

    assert (row["label"], row["cause"]) == ("unknown", "new speed")
    assert row["change"] == f"{rpm} rpm is far from the 800 to 2700 rpm that was learned"
    assert speed_model.card()["rpm"] == [800, 2700]


def test_model_trained_with_speeds_predicts_without_one(speed_model):
    [row] = speed_model.predict(Audio(make_noise(0.5) * (1 + make_tone(48, 0.5, level=0.5)), RATE_HZ))

    assert row["nearest"] == "outer"


def test_speed_is_not_a_feature_when_it_is_the_target(tmp_path):
    rows = []
    for rpm in (1000, 1100):
        for take, samples in enumerate(np.split(motor("healthy", 20, rate_hz=RATE_HZ, seed=rpm).samples, 4)):
            rows += write_rows(tmp_path, f"{rpm}-{take}", samples, rpm=rpm)

    assert Classifier(target="rpm").fit(rows).model_.auxiliary_heads == ()
