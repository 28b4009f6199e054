"""The statistical scorer, on a simulated machine under a background whose spectrum changes every second."""

import numpy as np
import pytest
from sklearn.covariance import ledoit_wolf
from sklearn.metrics import roc_auc_score

import machinear
from machinear import Detector
from machinear.tasks.detection.statistical import _estimate_covariance

RATE_HZ = 8000


def simulate_machine(piece_count, seed, *, change_db=0.0, speed=1.0):
    """Return pieces of 40 steady tones. `change_db` raises and lowers alternate tones."""
    generator = np.random.default_rng(seed)
    time_s = np.arange(RATE_HZ) / RATE_HZ
    tones_hz = speed * np.geomspace(200, 3300, 40)[:, None]
    amplitudes = 0.01 * 10 ** (change_db * (-1) ** np.arange(40) / 20)
    machine = amplitudes @ np.sin(2 * np.pi * tones_hz * time_s + tones_hz)
    bins = np.linspace(0, 1, RATE_HZ // 2 + 1)
    shapes_db = generator.normal(0, 3, (piece_count, 4)) @ np.cos(np.pi * np.arange(1, 5)[:, None] * bins)
    noise = np.fft.irfft(np.fft.rfft(generator.normal(0, 0.02, (piece_count, RATE_HZ))) * 10 ** (shapes_db / 20))
    return (machine + noise).astype(np.float32)


def get_scores(model, pieces):
    return [row["score"] for row in model.predict(pieces.ravel(), rate_hz=RATE_HZ)]


@pytest.fixture(scope="module")
def model():
    return Detector(rate_hz=RATE_HZ).fit(simulate_machine(2400, 0).ravel()).model_


def test_small_change_under_varying_noise_is_ranked_above_normal_sound(model):
    scores = get_scores(model, simulate_machine(50, 1)) + get_scores(model, simulate_machine(50, 2, change_db=2))

    assert roc_auc_score([0] * 50 + [1] * 50, scores) > 0.98


def test_statistical_finding_names_the_change(model):
    rows = model.predict(simulate_machine(20, 2, change_db=2).ravel(), rate_hz=RATE_HZ)

    assert sum(row["label"] == "anomalous" and "most by" in row["change"] for row in rows) >= 15


@pytest.mark.parametrize("gain", [1.0, 1.6, 0.6], ids=["unchanged", "louder", "quieter"])
def test_false_alarm_rate_holds_at_any_gain(model, gain):
    assert np.mean(np.array(get_scores(model, gain * simulate_machine(200, 3))) > 1) <= 0.05


def test_small_speed_change_is_normal(model):
    assert np.mean(np.array(get_scores(model, simulate_machine(40, 4, speed=1.015))) > 1) <= 0.1


def test_saved_model_gives_the_same_scores(model, tmp_path):
    pieces = simulate_machine(5, 5, change_db=1)
    model.save(tmp_path / "m.ear")

    assert get_scores(machinear.load(tmp_path / "m.ear"), pieces) == get_scores(model, pieces)


def test_adaptation_extends_the_statistical_scorer(model):
    adapted = machinear.adapt(model, simulate_machine(60, 6, change_db=3).ravel(), rate_hz=RATE_HZ).model

    assert np.mean(np.array(get_scores(adapted, simulate_machine(40, 7, change_db=3))) > 1) <= 0.1
    assert np.mean(np.array(get_scores(adapted, simulate_machine(40, 8, change_db=-3))) > 1) >= 0.9


def test_covariance_matches_scikit_learn():
    samples = np.random.default_rng(0).normal(size=(40, 12)) * np.arange(1, 13)

    np.testing.assert_allclose(_estimate_covariance(samples), ledoit_wolf(samples, assume_centered=True)[0])
