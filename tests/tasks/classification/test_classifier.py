"""Training, predicting and evaluating with the default classifier."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import balanced_accuracy_score, confusion_matrix
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sounds import (
    FAULTS,
    RATE_HZ,
    convert_with_ffmpeg,
    make_motor_sound,
    make_noise,
    make_tone,
    save_recording,
    write_class_directories,
)

import machinear
from machinear import Audio, Classifier, Features, InputError


@pytest.fixture(scope="module")
def class_directory(tmp_path_factory):
    return write_class_directories(tmp_path_factory.mktemp("motors"))


@pytest.fixture(scope="module")
def model(class_directory):
    return Classifier().fit(class_directory).model_


def make_clips(seed, count=6):
    clips = [make_motor_sound(fault, count, seed + index).reshape(count, -1) for index, fault in enumerate(FAULTS)]
    return np.vstack(clips), np.repeat(FAULTS, count)


def get_labels(rows):
    return [row["label"] for row in rows]


def test_predict_locates_a_short_fault(cli, class_directory, tmp_path):
    samples = np.r_[
        make_motor_sound(seconds=3, seed=9), make_motor_sound("bearing", 1, 9), make_motor_sound(seconds=2.3, seed=8)
    ]
    save_recording(tmp_path / "shift.flac", samples)

    assert cli("train", "classifier", class_directory, "-o", "m.ear").code == 0
    assert cli("predict", "m.ear", "shift.flac", "-o", "out.csv", "--report", "out.html").code == 0

    rows = machinear.read_table(tmp_path / "out.csv")
    assert get_labels(rows) == ["healthy"] * 3 + ["bearing"] + ["healthy"] * 2
    assert [(row["start"], row["end"]) for row in rows[-2:]] == [(4, 5), (5, 6.3)]
    assert (tmp_path / "out.html").read_text().count("<audio") > 1


def test_predict_keeps_the_rows_order_and_columns_of_a_table(cli, model, tmp_path):
    model.save(tmp_path / "m.ear")
    save_recording(tmp_path / "a.wav", np.r_[make_motor_sound(seconds=4, seed=9), make_motor_sound("bearing", 4, 9)])
    lines = ["path,start,end,label,shift", "a.wav,4,8,x,late", "gone.wav,0,1,y,", "a.wav,0,1,z,early"]
    (tmp_path / "t.csv").write_text("\n".join(lines))

    outcome = cli("predict", "m.ear", "t.csv", "--json")

    assert outcome.code == 1
    assert "gone.wav" in outcome.err
    assert [(row["label"], row["truth"], row["shift"], row["end"]) for row in json.loads(outcome.out)] == [
        ("bearing", "x", "late", 8),
        ("unknown", "y", "", 1),
        ("healthy", "z", "early", 1),
    ]


@given(st.lists(st.integers(0, 70_000), max_size=8), st.integers(1, 70_000), st.sampled_from([None, 0.4, 2.0]))
def test_stream_rows_do_not_depend_on_block_sizes(model, boundaries, length, every_s):
    samples = np.r_[make_motor_sound(seconds=2, seed=9), make_motor_sound("bearing", 3, 9)][:length]
    stream = model.stream(RATE_HZ, every_s=every_s)

    rows = [row for block in np.split(samples, sorted(boundaries)) for row in stream.push(block)] + stream.finish()

    assert [{"path": None} | row for row in rows] == model.predict(samples, rate_hz=RATE_HZ, every_s=every_s)
    assert rows[-1]["end"] == pytest.approx(length / RATE_HZ, abs=1e-6)


def test_live_stream_returns_a_complete_piece_from_a_reused_buffer(model):
    stream = model.stream(RATE_HZ, live=True)
    buffer = np.empty(RATE_HZ // 4, np.float32)
    rows = []

    for block in make_motor_sound("bearing", 1, 9).reshape(4, -1):
        buffer[:] = block
        rows += stream.push(buffer)

    assert [{"path": None} | row for row in rows] == model.predict(Audio(make_motor_sound("bearing", 1, 9), RATE_HZ))


@pytest.mark.parametrize(
    "samples",
    [
        np.zeros(RATE_HZ),
        np.full(RATE_HZ, 0.3),
        make_noise(),
        make_tone(5000) + make_tone(5600) + make_noise(level=0.01),
    ],
    ids=["silence", "constant", "noise", "other machine"],
)
def test_unfamiliar_input_is_unknown(model, samples):
    [row] = model.predict(samples, rate_hz=RATE_HZ)

    assert row["label"] == "unknown"
    assert row["nearest"] in FAULTS
    assert np.isfinite(row["score"])


@pytest.mark.parametrize("gain_db", [-12, 12], ids="{} dB".format)
def test_label_is_invariant_to_gain(model, gain_db):
    X, y = make_clips(20, 2)

    assert get_labels(model.predict(list(X * 10 ** (gain_db / 20)), rate_hz=RATE_HZ)) == y.tolist()


def test_label_is_invariant_to_aac_compression(tmp_path, program):
    model = Classifier().fit(write_class_directories(tmp_path / "wide", rate_hz=48_000)).model_

    assert model.max_hz == 7500
    for fault in FAULTS:
        original = save_recording(tmp_path / "a.wav", make_motor_sound(fault, 2, 9, 48_000), 48_000)
        compressed = convert_with_ffmpeg(program("ffmpeg"), original, tmp_path / "a.m4a", "-ar 44100 -b:a 96k")
        assert get_labels(model.predict(compressed)) == [fault] * 2


@pytest.fixture(scope="module")
def ultrasonic_model():
    labels = np.arange(40) % 2
    clips = [
        make_noise(0.5, 48_000, seed=seed) + label * make_tone(21_000, 0.5, 48_000, 0.02)
        for seed, label in enumerate(labels)
    ]
    return Classifier(rate_hz=48_000).fit(clips, labels).model_


def test_band_widens_when_classes_differ_only_at_high_frequencies(ultrasonic_model):
    assert ultrasonic_model.max_hz == 24_000
    assert ultrasonic_model.metadata["held_out_accuracy"] == 1


def test_recording_with_too_low_a_rate_is_refused(ultrasonic_model):
    with pytest.raises(InputError, match=r"44100 Hz.*22050 Hz.*--max-hz"):
        ultrasonic_model.predict(Audio(make_noise(), 44_100))


def test_one_recording_per_class_is_held_out_in_time_blocks(tmp_path):
    for fault in FAULTS:
        save_recording(tmp_path / f"{fault}/take.wav", make_motor_sound(fault, 12))

    model = Classifier().fit(tmp_path).model_

    assert model.metadata["clips"] == dict.fromkeys(sorted(FAULTS), 12)
    assert model.metadata["held_out"].startswith("blocks in time")
    assert get_labels(model.predict(Audio(make_motor_sound("bearing", 2, 9), RATE_HZ))) == ["bearing"] * 2


@pytest.fixture
def depth_table(class_directory, tmp_path):
    depths = {"healthy": "1,5", "bearing": "2", "broken-tooth": "3"}
    lines = [f"{path};{depths[path.parent.name]};x" for path in class_directory.glob("*/*.wav")]
    (tmp_path / "t.csv").write_text("\n".join(["path;Depth;group", *lines]))
    return "t.csv"


def test_target_selects_any_column_of_a_table_with_one_group(cli, depth_table):
    outcome = cli("train", "classifier", depth_table, "--target", "depth", "-o", "m.ear", "--json")

    assert json.loads(outcome.out)["clips"] == {"1.5": 8, "2": 8, "3": 8}


def test_missing_target_column_lists_the_columns(cli, depth_table):
    error = cli("train", "classifier", depth_table, "-o", "m.ear").err

    assert "path, Depth, group" in error
    assert "--target" in error


def test_numeric_classes_suggest_the_regressor(cli, depth_table):
    outcome = cli("train", "classifier", depth_table, "--target", "depth", "-o", "m.ear")

    assert "train regressor --target depth" in " ".join(outcome.out.split())


def test_probabilities_are_calibrated_for_overlapping_classes():
    def simulate_clips(seed, count):
        labels = np.arange(count) % 2
        whine = make_tone(900, 0.1, level=0.009)
        return [make_noise(0.1, seed=seed + index) + label * whine for index, label in enumerate(labels)], labels

    clips, labels = simulate_clips(10_000, 1000)

    probabilities = Classifier(rate_hz=RATE_HZ).fit(*simulate_clips(0, 400)).predict_proba(clips)

    accuracy = np.mean(probabilities.argmax(axis=1) == labels)
    assert 0.55 < accuracy < 0.95
    assert probabilities.max(axis=1).mean() == pytest.approx(accuracy, abs=0.06)


def test_classifier_works_in_a_grid_search_with_integer_labels():
    X, y = make_clips(0)
    test_X, _ = make_clips(20)
    codes = np.unique(y, return_inverse=True)[1] * 5  # As text, 10 sorts before 5.

    search = GridSearchCV(Classifier(rate_hz=RATE_HZ), {"max_hz": [500, None]}, cv=2).fit(X, codes)

    assert search.best_params_ == {"max_hz": None}
    assert search.predict(test_X).tolist() == codes.tolist()
    assert search.classes_[search.predict_proba(test_X).argmax(axis=1)].tolist() == codes.tolist()
    assert len(pd.DataFrame(search.best_estimator_.model_.predict(list(X), rate_hz=RATE_HZ))) == len(X)


def test_features_work_in_a_cloned_pipeline():
    pipeline = make_pipeline(Features(rate_hz=RATE_HZ), StandardScaler(), LogisticRegression()).fit(*make_clips(0))

    assert clone(pipeline).fit(*make_clips(0)).score(*make_clips(20)) > 0.9


def test_predict_imports_no_training_library(model, class_directory, tmp_path):
    model.save(tmp_path / "m.ear")
    script = (
        "import sys; from machinear.cli.main import main; main(sys.argv[1:]);"
        "print(sorted({'sklearn', 'torch', 'scipy', 'matplotlib'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, "predict", tmp_path / "m.ear", class_directory / "bearing/0.wav"]

    assert subprocess.run(command, capture_output=True, text=True).stdout.endswith("[]\n")


def test_grouped_evaluation_exposes_a_model_that_memorizes_the_day(cli, tmp_path):
    lines = ["path,start,end,label,group"]
    for day in range(12):
        save_recording(tmp_path / f"{day}.wav", make_noise(2, seed=day) + make_tone(500 + 370 * day, 2))
        lines += [f"{day}.wav,{index / 4},{index / 4 + 0.25},{'ab'[day % 2]},day{day}" for index in range(8)]
    (tmp_path / "t.csv").write_text("\n".join(lines))

    result = json.loads(cli("evaluate", "classifier", "t.csv", "--json", "-o", "rows.csv").out)

    [figures] = result["recipes"]
    rows = pd.read_csv(tmp_path / "rows.csv")
    assert "whole groups" in result["held_out"]
    assert figures["balanced_accuracy"] < 0.75 < 0.9 < figures["random_split_accuracy"]
    assert figures["balanced_accuracy"] == pytest.approx(balanced_accuracy_score(rows.truth, rows.nearest))
    assert figures["confusion"] == confusion_matrix(rows.truth, rows.nearest).tolist()
    assert figures["interval"][0] < figures["balanced_accuracy"] < figures["interval"][1]


@pytest.fixture
def flawed_directory(class_directory, tmp_path):
    """Classes with a duplicate clip, a codec that identifies one class, and markup in that class's name."""
    for name in ("healthy", "bearing"):
        shutil.copytree(class_directory / name, tmp_path / "in" / name)
    shutil.copy(class_directory / "healthy/0.wav", tmp_path / "in/healthy/copy.wav")
    for index, clip in enumerate(make_motor_sound("broken-tooth", 6).reshape(6, -1)):
        save_recording(tmp_path / "in" / "<b>$x^$" / f"{index}.flac", clip)
    return "in"


def test_evaluation_warns_of_duplicates_and_identifying_formats(cli, flawed_directory):
    outcome = cli("evaluate", "classifier", flawed_directory)

    assert "0.wav at 0 s and copy.wav at 0 s" in outcome.err
    assert "alone have the codec flac" in outcome.err
    assert "cannot prove" in outcome.out


def test_report_compares_recipes_and_escapes_labels(cli, flawed_directory, tmp_path):
    recipes = ["--recipe", "default", "--recipe", "motor-splines", "--recipe", "chatter-mlp"]

    cli("evaluate", "classifier", flawed_directory, *recipes, "--set", "epochs=20", "--report", "r.html")

    page = (tmp_path / "r.html").read_text()
    assert "coefficient function" in page
    assert "<b>" not in page
    assert 'src="http' not in page


def test_evaluate_scores_a_saved_model(cli, model, tmp_path):
    model.save(tmp_path / "m.ear")
    save_recording(tmp_path / "new/Healthy/a.wav", make_motor_sound(seconds=3, seed=9))
    save_recording(
        tmp_path / "new/bearing/a.wav", np.r_[make_motor_sound("bearing", 3, 9), make_motor_sound(seconds=1, seed=9)]
    )

    [figures] = json.loads(cli("evaluate", "m.ear", "new", "--json").out)["recipes"]

    assert figures["balanced_accuracy"] == (1 + 3 / 4) / 2


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        pytest.param(["--recipe", "best"], "Choose from: default, motor-splines", id="unknown recipe"),
        pytest.param(["--set", "layout=13-5-1"], "no setting 'layout'", id="unknown setting"),
        pytest.param(["--recipe", "chatter-mlp", "--set", "layout=9"], "layout cannot be 9", id="invalid setting"),
        pytest.param(["--every", "60"], "Pieces must last", id="piece too long"),
    ],
)
def test_invalid_option_is_refused_with_the_valid_values(cli, class_directory, arguments, message):
    outcome = cli("train", "classifier", class_directory, "-o", "m.ear", *arguments)

    assert outcome.code == 2
    assert message in outcome.err


def test_single_class_suggests_the_detector(cli, class_directory):
    assert "train detector" in cli("train", "classifier", class_directory / "healthy", "-o", "m.ear").err
