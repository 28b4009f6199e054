import json
import statistics

import numpy as np
import pandas as pd
import pytest
from scipy import signal
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import cross_val_score
from sounds import RATE_HZ, make_motor_sound, make_noise, make_tone, save_recording

from machinear import Audio, Detector, InputError, InputWarning
from machinear.simulate.motor import motor
from machinear.tasks.detection.calibration import estimate_threshold

pytestmark = pytest.mark.filterwarnings("ignore:.*(too few to promise|not labelled normal)")


def predict(model, samples):
    return model.predict(samples, rate_hz=RATE_HZ)


def get_flagged_fraction(rows):
    return np.mean([row["label"] != "normal" for row in rows])


def test_false_alarm_rate_matches_the_requested_rate():
    sound, fresh = Audio(make_motor_sound(seconds=120), RATE_HZ), make_motor_sound(seconds=120, seed=5)

    for rate, low, high in [(0.01, 0, 0.025), (0.2, 0.12, 0.28)]:
        assert (
            low
            <= get_flagged_fraction(predict(Detector(false_alarms=rate, piece_s=0.25).fit(sound).model_, fresh))
            <= high
        )


def test_threshold_from_few_clips_is_conservative():
    draws = np.random.default_rng(0).exponential(size=(300, 60))

    assert np.mean([np.exp(-estimate_threshold(draw, 0.01)) for draw in draws]) < 0.01


def test_two_normal_states_are_both_normal_and_what_lies_between_is_not():
    def state(rpm, gain, seconds, seed):
        return gain * motor("healthy", seconds, rate_hz=RATE_HZ, rpm=rpm, seed=seed).samples

    model = Detector(rate_hz=RATE_HZ).fit([state(600, 0.2, 40, 0), state(1480, 1, 40, 1)]).model_

    assert get_flagged_fraction(predict(model, [state(600, 0.2, 10, 2), state(1480, 1, 10, 3)])) <= 0.05
    assert get_flagged_fraction(predict(model, [state(1000, 0.45, 5, 4), make_motor_sound("bearing", 5, 9)])) == 1


def test_one_short_knock_in_a_long_clip_is_caught():
    model = Detector(rate_hz=RATE_HZ).fit(make_motor_sound(seconds=400).reshape(40, -1)).model_
    clean = make_motor_sound(seconds=10, seed=9)
    knocked = clean.copy()
    knocked[90_000:90_320] += 0.12 * make_tone(2500, 0.02, level=1) * signal.windows.exponential(320, 0, 100, False)

    before, after = predict(model, [clean, knocked])

    assert (model.piece_s, before["label"], after["label"]) == (10, "normal", "anomalous")
    assert "knocks" in after["change"]


def test_a_dead_input_is_never_normal_even_if_training_had_silence():
    with pytest.warns(InputWarning, match="20 of 50 clips are silent"):
        model = Detector(rate_hz=RATE_HZ).fit(np.r_[make_motor_sound(seconds=30), np.zeros(20 * RATE_HZ)]).model_

    rows = predict(model, [np.zeros(RATE_HZ), np.full(RATE_HZ, 0.1), make_noise(level=1e-5)])

    assert [(row["label"], row["score"] > model.threshold) for row in rows] == [("unknown", True)] * 3


def test_insufficient_sound_is_noted_or_refused(cli, tmp_path):
    save_recording(tmp_path / "a.wav", make_motor_sound(seconds=30))

    assert "30 pieces are too few to promise 1%" in cli("train", "detector", "a.wav", "-o", "m.ear").err
    assert "too few" not in cli("train", "detector", "a.wav", "-o", "m.ear", "--false-alarms", "10%").err
    assert cli("train", "detector", "a.wav", "-o", "m.ear", "--false-alarms", "5").code == 2
    with pytest.raises(InputError, match="needs at least 10"):
        Detector().fit(Audio(make_motor_sound(seconds=1), RATE_HZ))


def test_labelled_faults_are_left_out_of_training_and_used_in_evaluation(cli, tmp_path):
    save_recording(tmp_path / "in/OK/a.wav", make_motor_sound(seconds=40))
    save_recording(tmp_path / "in/worn/a.wav", make_motor_sound("bearing", 10, 9))

    card = json.loads(cli("train", "detector", "in", "-o", "m.ear", "--json", "--report", "m.html").out)
    [crossed] = json.loads(cli("evaluate", "detector", "in", "--json", "--report", "e.html").out)["recipes"]
    [saved] = json.loads(cli("evaluate", "m.ear", "in", "--json").out)["recipes"]
    done = cli("predict", "m.ear", "in", "--report", "p.html")

    assert card["clips"] == 40
    for figures in (crossed, saved):
        assert (figures["auc"], figures["caught"], figures["anomalous_clips"]) == (1, 1, 10)
        assert figures["false_alarms"] <= 0.05
    assert "pulsing at" in done.out
    assert "pulsing at" in (tmp_path / "p.html").read_text()


def test_a_dcase_folder_gets_the_official_score(cli, tmp_path):
    seeds = iter(range(1000))

    def put(machine, part, domain, truth, count, severity=0.0):
        for n in range(count):
            seed = next(seeds)
            sound = motor(
                "bearing", 0.5, rate_hz=RATE_HZ, rpm=1480 + 60 * (domain == "target"), severity=severity, seed=seed
            )
            save_recording(
                tmp_path / f"dev/{machine}/{part}/section_00_{domain}_{part}_{truth}_{n:04}_vel_6.wav", sound.samples
            )

    for machine in ("fan", "valve"):
        for domain, count in (("source", 36), ("target", 10)):
            put(machine, "train", domain, "normal", count)
            put(machine, "test", domain, "normal", 8)
            put(machine, "test", domain, "anomaly", 8, 0.4)

    [figures] = json.loads(cli("evaluate", "detector", "dev", "--json", "-o", "rows.csv").out)["recipes"]

    areas = []
    for _, rows in pd.read_csv(tmp_path / "rows.csv").groupby("machine"):
        faulty = rows.path.str.contains("anomaly")
        areas.append(roc_auc_score(faulty, rows.score, max_fpr=0.1))
        for domain in ("source", "target"):
            mask = faulty | rows.path.str.contains(domain)
            areas.append(roc_auc_score(faulty[mask], rows.score[mask]))
    assert len(areas) == 6
    assert 0.5 < figures["dcase_score"] < 1
    assert figures["dcase_score"] == pytest.approx(statistics.harmonic_mean(areas))


def test_the_detector_keeps_scikit_learns_signs_for_outliers():
    X = np.vstack([make_motor_sound(seconds=36).reshape(36, -1), make_motor_sound("bearing", 6, 9).reshape(6, -1)])
    y = np.repeat([1, -1], [36, 6])
    order = np.random.default_rng(1).permutation(len(y))

    assert Detector(rate_hz=RATE_HZ).fit(X, y).predict(X).tolist() == y.tolist()
    assert cross_val_score(Detector(rate_hz=RATE_HZ), X[order], y[order], cv=2).tolist() == [1, 1]
