"""Harmless changes pass, faults are named, and the rest is `unknown`. The motor is simulated."""

import re

import numpy as np
import pytest
from scipy import signal
from sounds import RATE_HZ, apply_filter, get_label_fraction, make_motor_sound, make_noise, make_tone

import machinear
from machinear import Audio, Detector
from machinear.simulate.motor import OUTER_RACE_ORDER, motor

pytestmark = pytest.mark.filterwarnings("ignore:.*(too few to promise|hardly hears)")

FRESH = make_motor_sound(seconds=20, seed=9)


def predict(model, samples):
    return model.predict(samples, rate_hz=RATE_HZ)


def raise_octave(samples, hz, db):
    return apply_filter(samples, lambda grid: np.where((grid > hz / 2**0.5) & (grid < hz * 2**0.5), 10 ** (db / 20), 1))


@pytest.mark.parametrize("gain_db", [-12, -4, 4, 10])
def test_a_flat_gain_passes_and_is_named(model, gain_db):
    rows = predict(model, FRESH * 10 ** (gain_db / 20))

    assert {(row["label"], row["cause"]) for row in rows} == {("normal", "gain")}
    assert [row["gain_db"] for row in rows] == pytest.approx([gain_db] * 20, abs=0.5)


def test_level_alone_never_reaches_the_threshold(model):
    assert 0.9 < np.median([row["score"] for row in predict(model, FRESH * 20)]) < 1


@pytest.mark.parametrize("ratio", [0.98, 0.99, 1.01, 1.02])
def test_a_small_change_of_speed_passes(model, ratio):
    assert (
        get_label_fraction(
            "normal", predict(model, motor("healthy", 20, rate_hz=RATE_HZ, rpm=1480 * ratio, seed=3).samples)
        )
        == 1
    )


def test_strongly_tonal_machine_passes_a_speed_change():
    def gearbox(mesh_hz, seconds, seed):
        return make_noise(seconds, level=0.002, seed=seed) + sum(
            make_tone(n * mesh_hz, seconds, level=0.05) for n in range(1, 10)
        )

    model = Detector().fit(Audio(gearbox(765, 40, 0), RATE_HZ)).model_

    assert (
        get_label_fraction(
            "normal", predict(model, [gearbox(765 * ratio, 1, 1) for ratio in np.linspace(0.98, 1.02, 21)])
        )
        > 0.9
    )


def test_speech_passes_and_does_not_mask_a_squeal(model, data):
    talk = machinear.read(data / "voices.flac").samples[: len(FRESH)]
    beside = FRESH + np.resize(talk, len(FRESH)) * 0.5 * FRESH.std() / talk.std()

    assert get_label_fraction("anomalous", predict(model, beside)) <= 0.05
    assert get_label_fraction("anomalous", predict(model, beside + make_tone(5200, 20, level=0.01))) >= 0.9


@pytest.mark.parametrize("hz", [230, 820, 2900, 6800])
def test_new_tone_is_detected_and_located(model, hz):
    rows = predict(model, FRESH[: 3 * RATE_HZ] + make_tone(hz, 3, level=0.015))

    assert {(row["label"], row["cause"]) for row in rows} == {("anomalous", "tone")}
    assert [row["change_hz"] for row in rows] == pytest.approx([hz] * 3, rel=0.03)


def test_a_loud_tone_that_starts_abruptly_is_named_and_not_its_click(model):
    [row] = predict(model, FRESH[:RATE_HZ] + np.r_[np.zeros(RATE_HZ // 4), make_tone(1200, 0.75, level=0.3)])

    assert re.match(r"\+[45]\d dB at 1\.2\d? kHz", row["change"])


@pytest.mark.parametrize("gain_db", [-4, 0, 4])
def test_a_raised_band_is_stated_as_it_is_at_any_gain(model, gain_db):
    raised = apply_filter(FRESH[:RATE_HZ], lambda hz: np.where((hz > 3100) & (hz < 3900), 10 ** (7 / 20), 1))

    [row] = predict(model, raised * 10 ** (gain_db / 20))

    assert list(map(float, re.fullmatch(r"(\S+) dB at (\S+)-(\S+) kHz", row["change"]).groups())) == [
        pytest.approx(7, abs=1),
        pytest.approx(3.1, abs=0.2),
        pytest.approx(3.9, abs=0.2),
    ]
    hz, normal_db, observed_db = model.compute_spectra(Audio(raised, RATE_HZ))
    assert np.mean((observed_db - normal_db)[(hz > 3300) & (hz < 3700)]) == pytest.approx(7, abs=1)


def test_a_bearing_fault_is_caught_and_explained_by_its_band_and_rate(model):
    rows = predict(model, make_motor_sound("bearing", 5, 9))

    assert get_label_fraction("anomalous", rows) == 1
    for row in rows:
        low, high, rate = re.fullmatch(r"\+\d+ dB at (\S+)-(\S+) kHz, pulsing at (\d+) Hz", row["change"]).groups()
        assert float(low) < 3.3 < float(high)
        assert float(rate) == pytest.approx(OUTER_RACE_ORDER * 1480 / 60, abs=1.5)


@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (make_noise(3, level=0.0008), "stopped"),
        (FRESH[: RATE_HZ // 5], "short"),
        (np.clip(FRESH[: 3 * RATE_HZ] * 60, -1, 1), "clipped"),
        (apply_filter(FRESH[: 3 * RATE_HZ], lambda hz: 1 / (1 + (hz / 1500) ** 2)), "microphone"),
        (signal.lfilter(*signal.butter(2, 300, "high", fs=RATE_HZ), FRESH[: 3 * RATE_HZ]), "microphone"),
    ],
    ids=["stopped", "short", "clipped", "muffled", "thin"],
)
def test_unusable_sound_is_unknown_with_its_cause(model, samples, cause):
    rows = predict(model, samples)

    assert {(row["label"], row["cause"], row["score"] > model.threshold) for row in rows} == {("unknown", cause, True)}


def test_the_echo_at_a_moved_microphone_is_no_fault(model):
    assert get_label_fraction("anomalous", predict(model, FRESH + 0.4 * np.roll(FRESH, 37))) <= 0.1


def test_constant_recorder_noise_at_lower_gain_is_normal():
    def recorded(gain, seconds, seed):
        machine = apply_filter(make_motor_sound(seconds=seconds, seed=seed), lambda hz: 1 / (1 + (hz / 1500) ** 8))
        return gain * machine + make_noise(seconds, level=5e-5, seed=seed)

    model = Detector(max_hz=7200).fit(Audio(recorded(1, 60, 0), RATE_HZ)).model_

    assert get_label_fraction("anomalous", predict(model, recorded(0.5, 10, 1))) == 0
    assert get_label_fraction("anomalous", predict(model, raise_octave(recorded(1, 10, 1), 5000, 7))) == 1


def test_stops_in_the_training_sound_are_normal_and_do_not_hide_faults():
    model = Detector().fit(Audio(np.r_[make_motor_sound(seconds=100), make_noise(4, level=0.0008)], RATE_HZ)).model_

    assert {(r["label"], r["cause"]) for r in predict(model, make_noise(3, level=0.0008, seed=1))} == {
        ("normal", "stopped")
    }
    assert get_label_fraction("anomalous", predict(model, make_motor_sound("bearing", 5, 9))) == 1


def test_high_variance_state_preserves_sensitivity_in_low_variance_state():
    random = np.random.default_rng(0)

    def high_variance(seed):
        gains_db = random.normal(0, 5, 12)
        return apply_filter(
            make_noise(seed=seed), lambda hz: 10 ** (np.interp(hz, np.geomspace(50, 8000, 12), gains_db) / 20)
        )

    model = (
        Detector()
        .fit(Audio(np.concatenate([make_motor_sound(seconds=100), *map(high_variance, range(80))]), RATE_HZ))
        .model_
    )

    assert get_label_fraction("anomalous", predict(model, raise_octave(FRESH, 3000, 6))) == 1
    assert (
        get_label_fraction("normal", predict(model, np.concatenate([FRESH, *map(high_variance, range(100, 140))])))
        >= 0.95
    )


def test_reported_minimum_fault_levels_are_detected(model):
    leak_db = 10 * np.log10(1 + 10 ** (model.facts["hears_db"]["leak"] / 10))

    assert get_label_fraction("anomalous", predict(model, raise_octave(FRESH, 2500, leak_db + 1))) >= 0.75
    assert get_label_fraction("anomalous", predict(model, raise_octave(FRESH, 2500, leak_db / 3))) <= 0.1
