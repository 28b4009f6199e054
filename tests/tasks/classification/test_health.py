"""A classifier predicts a healthy class only for audio that its detector finds normal."""

import json

import numpy as np
import pytest
from scipy import signal
from sounds import RATE_HZ, make_motor_sound, make_noise, make_tone, save_recording

import machinear
from machinear import Audio, Classifier
from machinear.simulate.motor import motor
from machinear.tasks.classification.fitting import select_healthy_classes

HIGH_RATE = 48_000


def predict_labels(model, samples, rate_hz=HIGH_RATE, **options):
    return [row["label"] for row in model.predict(Audio(samples, rate_hz), **options)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    path = tmp_path_factory.mktemp("health") / "m.ear"
    recordings = [Audio(make_motor_sound(fault, 30, rate_hz=HIGH_RATE), HIGH_RATE) for fault in ("healthy", "bearing")]
    Classifier().fit(recordings, ["healthy", "bearing"]).save(path)
    return machinear.load(path)


def test_healthy_audio_is_healthy(model):
    assert predict_labels(model, make_motor_sound("healthy", 5, 7, HIGH_RATE)) == ["healthy"] * 5


def test_unseen_fault_is_not_healthy(model):
    assert "healthy" not in predict_labels(model, make_motor_sound("broken-tooth", 5, 7, HIGH_RATE))


def test_tone_above_the_classifier_band_is_not_healthy(model):
    [row] = model.predict(
        Audio(make_motor_sound("healthy", 1, 7, HIGH_RATE) + make_tone(12_000, 1, HIGH_RATE, 0.01), HIGH_RATE)
    )

    assert model.max_hz < 12_000
    assert (row["label"], row["nearest"], row["cause"]) == ("unknown", "healthy", "not healthy")
    assert "12" in row["change"]


@pytest.mark.parametrize("rate_hz", [RATE_HZ, HIGH_RATE], ids=["downsampled", "upsampled again"])
def test_band_limited_copy_is_checked_in_its_band(model, rate_hz):
    def limit_band(samples):
        return signal.resample(signal.resample(samples, 3 * RATE_HZ), 3 * rate_hz)

    healthy = make_motor_sound("healthy", 3, 7, HIGH_RATE)

    assert predict_labels(model, limit_band(healthy), rate_hz) == ["healthy"] * 3
    assert "healthy" not in predict_labels(model, limit_band(healthy + make_tone(6100, 3, HIGH_RATE, 0.01)), rate_hz)


@pytest.mark.parametrize(
    ("fault", "description"), [("bearing", "like bearing"), ("broken-tooth", "")], ids=["known", "unseen"]
)
def test_long_row_with_an_intermittent_fault_is_not_healthy(model, fault, description):
    samples = np.r_[make_motor_sound("healthy", 8, 7, HIGH_RATE), make_motor_sound(fault, 2, 7, HIGH_RATE)]

    [row] = model.predict(Audio(samples, HIGH_RATE), every_s=10)

    assert (row["label"], row["cause"]) == ("unknown", "not healthy")
    assert row["change"].endswith(f"{description}, 20% of the time")


def test_one_outlier_in_twenty_pieces_leaves_a_row_healthy(model):
    samples = np.r_[make_motor_sound("healthy", 19, 7, HIGH_RATE), make_noise(1, HIGH_RATE)]

    assert predict_labels(model, samples, every_s=20) == ["healthy"]


def test_new_condition_within_the_learned_variation_is_healthy():
    def simulate_day(day, fault):
        background = sum(make_tone(hz, 12, level=0.003) for hz in np.random.default_rng(day).uniform(300, 2000, 8))
        return motor(fault, 12, rate_hz=RATE_HZ, seed=day, severity=2).samples + background

    days = np.repeat(range(4), 2)
    faults = ["healthy", "bearing"] * 4

    model = Classifier(rate_hz=RATE_HZ).fit(list(map(simulate_day, days, faults)), faults, days).model_

    assert predict_labels(model, simulate_day(9, "healthy"), RATE_HZ).count("healthy") >= 10
    assert "healthy" not in predict_labels(model, simulate_day(9, "broken-tooth"), RATE_HZ)


@pytest.mark.parametrize(
    ("classes", "expected"),
    [
        pytest.param("ok bearing gear", "ok", id="healthy name"),
        pytest.param("pump leak", "", id="unlisted names"),
        pytest.param("idle cutting bearing", "cutting idle", id="states beside a fault"),
        pytest.param("idle cutting", "", id="only states"),
        pytest.param("800 1200", "", id="numbers"),
        pytest.param("inner outer ball", "", id="parts"),
        pytest.param("worn broken", "", id="only faults"),
    ],
)
def test_class_names_determine_the_healthy_classes(classes, expected):
    assert select_healthy_classes(set(classes.split()), None) == expected.split()


@pytest.mark.parametrize("normal", [0, "0", [0], np.array([0]), np.int64(0)], ids=repr)
def test_normal_accepts_a_number(normal):
    assert select_healthy_classes({"0", "1"}, normal) == ["0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "name it with --normal"), (["--normal", "a"], "may call an unseen fault healthy")],
    ids=["no healthy class", "too few healthy pieces"],
)
def test_train_explains_a_missing_detector(cli, tmp_path, arguments, message):
    for name, fault in (("A", "healthy"), ("B", "bearing")):
        for index, clip in enumerate(make_motor_sound(fault, 8).reshape(8, -1)):
            save_recording(tmp_path / f"in/{name}/{index}.wav", clip)

    assert message in cli("train", "classifier", "in", "-o", "m.ear", *arguments).out


def test_evaluation_counts_faults_called_healthy(cli, model, tmp_path):
    model.save(tmp_path / "m.ear")
    mostly_faulty = np.r_[make_motor_sound("bearing", 3, 7, HIGH_RATE), make_motor_sound("healthy", 1, 8, HIGH_RATE)]
    save_recording(tmp_path / "new/healthy/a.wav", make_motor_sound("healthy", 4, 7, HIGH_RATE), HIGH_RATE)
    save_recording(tmp_path / "new/bearing/a.wav", mostly_faulty, HIGH_RATE)

    [figures] = json.loads(cli("evaluate", "m.ear", "new", "--json", "--report", "r.html").out)["recipes"]

    assert (figures["faults_called_healthy"], figures["healthy_called_healthy"]) == (0.25, 1)
    assert "Faults called healthy" in (tmp_path / "r.html").read_text()
