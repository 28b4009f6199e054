"""Non-stationary faults, interference, contaminated training data and lost samples. All sound is simulated."""

import json

import numpy as np
import pytest
from scipy import signal
from sounds import RATE_HZ, get_label_fraction, make_motor_sound, save_recording

import machinear
from machinear import Audio, Detector, InputError, InputWarning
from machinear.core import Context
from machinear.simulate.motor import motor
from machinear.tasks.detection.explanation import format_band
from machinear.tasks.detection.incremental import IncrementalTrainer

pytestmark = pytest.mark.filterwarnings("ignore:.*(too few to promise|not labelled normal)")

HEALTHY = make_motor_sound(seconds=10, seed=31)
TIME_S = np.arange(len(HEALTHY)) / RATE_HZ


def test_wandering_squeal_is_anomalous_at_its_center_frequency(model):
    squeal = np.sin(2 * np.pi * 2800 * TIME_S + 150 / 1.3 * np.sin(2 * np.pi * 1.3 * TIME_S))

    rows = model.predict(HEALTHY + HEALTHY.std() * squeal, rate_hz=RATE_HZ)

    assert get_label_fraction("anomalous", rows) >= 0.9
    assert np.median([row["change_hz"] or 0 for row in rows]) == pytest.approx(2800, rel=0.1)


def test_recurring_hiss_bursts_are_anomalous(model):
    band_pass = signal.butter(8, [3000, 5000], "band", fs=RATE_HZ, output="sos")
    hiss = signal.sosfilt(band_pass, np.random.default_rng(0).normal(size=len(HEALTHY)))
    gate = np.clip(np.minimum(TIME_S % 1 - 0.3, 0.6 - TIME_S % 1) / 0.03, 0, 1)

    rows = model.predict(HEALTHY + HEALTHY.std() * gate * hiss / hiss.std(), rate_hz=RATE_HZ)

    assert get_label_fraction("anomalous", rows) >= 0.8


def test_melody_is_not_anomalous(model):
    generator = np.random.default_rng(0)
    music = np.zeros_like(HEALTHY)
    for note_s, low_hz in ((0.25, 660), (0.8, 220)):
        pitches_hz = low_hz * 2 ** (generator.integers(12, size=41) / 12)
        music += (
            np.sin(2 * np.pi * pitches_hz[(TIME_S / note_s).astype(int)] * TIME_S)
            * (1 - TIME_S % note_s / note_s)
            * np.minimum(TIME_S % note_s / 0.01, 1)
        )

    rows = model.predict(HEALTHY + 0.5 * HEALTHY.std() * music, rate_hz=RATE_HZ)

    assert get_label_fraction("anomalous", rows) <= 0.1


def test_lost_packets_are_attributed_to_the_sensor(model):
    samples = HEALTHY.copy()
    for start in range(2000, len(samples), 5100):
        samples[start : start + 320] = 0

    rows = model.predict(samples, rate_hz=RATE_HZ)

    assert get_label_fraction("anomalous", rows) == 0
    assert {row["cause"] for row in rows if row["label"] == "unknown"} == {"dropouts"}


@pytest.mark.parametrize("fault_starts_s", [(50, 51), (10, 55, 99)], ids=["consecutive", "scattered"])
def test_training_leaves_out_and_lists_a_brief_fault(fault_starts_s):
    samples = make_motor_sound(seconds=120).copy()
    for start_s in fault_starts_s:
        samples[start_s * RATE_HZ : (start_s + 1) * RATE_HZ] = make_motor_sound("bearing", 1, start_s)

    with pytest.warns(InputWarning, match="Rare sound"):
        model = Detector().fit(Audio(samples, RATE_HZ)).model_

    assert [row["start"] for row in model.card()["outliers"]] == list(fault_starts_s)
    assert get_label_fraction("anomalous", model.predict(make_motor_sound("bearing", 10, 9), rate_hz=RATE_HZ)) == 1


def test_clean_training_sound_has_no_outliers(model):
    assert "outliers" not in model.card()


def test_train_prints_and_reports_outlier_times(cli, tmp_path):
    save_recording(
        tmp_path / "a.wav",
        np.r_[make_motor_sound(seconds=40), make_motor_sound("bearing", 1, 9), make_motor_sound(seconds=20, seed=2)],
    )

    result = cli("train", "detector", "a.wav", "-o", "m.ear", "--report", "m.html")

    assert "a.wav 40-41 s" in result.out
    assert "Rare sound in the training data" in (tmp_path / "m.html").read_text()


def test_adapt_leaves_out_a_brief_fault(model):
    def simulate(fault, seconds, seed):
        return motor(fault, seconds, rate_hz=RATE_HZ, rpm=900, seed=seed).samples

    with pytest.warns(InputWarning, match="Rare sound"):
        result = machinear.adapt(model, np.r_[simulate("healthy", 50, 1), simulate("bearing", 2, 2)], rate_hz=RATE_HZ)

    assert get_label_fraction("anomalous", result.model.predict(simulate("bearing", 5, 3), rate_hz=RATE_HZ)) == 1


def test_adapt_refuses_sound_that_already_passes(model):
    with pytest.raises(InputError, match="would change nothing"):
        machinear.adapt(model, make_motor_sound(seconds=25), rate_hz=RATE_HZ)


def test_adapt_checks_each_fault_label_separately(model):
    clips = [
        make_motor_sound("bearing", 25, 1),
        make_motor_sound("bearing", 3, 2),
        make_motor_sound("broken-tooth", 20, 3),
    ]

    with pytest.raises(InputError, match="labelled 'bearing' would pass"):
        machinear.adapt(model, clips, ["healthy", "bearing", "broken-tooth"], rate_hz=RATE_HZ)


@pytest.mark.parametrize(
    ("gain", "cause"),
    [(np.where(TIME_S < 8, 1, 0.01), "stopped"), (0.42, "gain")],
    ids=["stall", "quiet"],
)
def test_inspect_does_not_pass_a_grossly_different_unit(model, gain, cause):
    [unit] = machinear.inspect(model, HEALTHY * gain, rate_hz=RATE_HZ)

    assert (unit["verdict"], unit["cause"]) == ("unknown", cause)


def test_evaluate_uses_the_fold_column(cli, tmp_path):
    lines = ["path,label,fold"]
    for seed, (fault, fold) in enumerate([("healthy", "a"), ("healthy", "b"), ("bearing", "a"), ("bearing", "b")]):
        lines.append(f"{save_recording(tmp_path / f'{seed}.wav', make_motor_sound(fault, 20, seed))},{fault},{fold}")
    (tmp_path / "t.csv").write_text("\n".join(lines))

    summary = json.loads(cli("evaluate", "detector", "t.csv", "--json").out)

    assert "2 folds of the table's fold column" in summary["held_out"]


@pytest.mark.parametrize(("frequency_hz", "expected"), [(999.6, "1 kHz"), (250, "250 Hz"), (12_340, "12.3 kHz")])
def test_format_band_never_uses_an_exponent(frequency_hz, expected):
    assert format_band(frequency_hz, frequency_hz) == expected


def test_incremental_trainer_resumes_from_a_checkpoint(tmp_path):
    pieces = make_motor_sound(seconds=40).reshape(40, -1).astype(np.float32)
    continuous = IncrementalTrainer(RATE_HZ)
    for piece in pieces[:25]:
        continuous.add(piece, Context())
    continuous.save(tmp_path / "progress")
    resumed = IncrementalTrainer.load(tmp_path / "progress")

    for piece in pieces[25:]:
        continuous.add(piece, Context())
        resumed.add(piece, Context())

    model = resumed.fit()
    assert resumed.duration_s == 40
    np.testing.assert_array_equal(model.memory.entries, continuous.fit().memory.entries)
    assert get_label_fraction("anomalous", model.predict(make_motor_sound("bearing", 3, 9), rate_hz=RATE_HZ)) == 1


def test_incremental_trainer_keeps_a_bounded_even_sample(monkeypatch):
    monkeypatch.setattr("machinear.tasks.detection.incremental._MAX_PIECE_COUNT", 20)
    trainer = IncrementalTrainer(RATE_HZ)

    for index, piece in enumerate(make_motor_sound(seconds=50).reshape(50, -1).astype(np.float32)):
        trainer.add(piece, Context(rpm=1400 + index))

    assert trainer.fit().memory.rpm.tolist() == list(range(1400, 1450, 4))
