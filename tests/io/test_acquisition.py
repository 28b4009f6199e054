"""Speed, state and sample rate reach the rows of a prediction."""

import json

import numpy as np
import pytest
from scipy.io import savemat
from sounds import RATE_HZ, make_motor_sound, save_recording

import machinear
from machinear import Audio, Classifier
from machinear.core import Context
from machinear.io.clips import resolve_clips
from machinear.tasks.examples import Examples


@pytest.fixture(scope="module")
def model():
    return (
        Classifier(rate_hz=RATE_HZ)
        .fit([make_motor_sound("healthy", 8), make_motor_sound("bearing", 8)], ["a", "b"])
        .model_
    )


@pytest.fixture
def run_predict(cli, model, tmp_path):
    model.save(tmp_path / "m.ear")

    def run_command(*arguments):
        result = cli("predict", "m.ear", *arguments, "--json")
        assert result.code == 0, result.err
        return json.loads(result.out)

    return run_command


@pytest.fixture
def context_table(tmp_path):
    save_recording(tmp_path / "a.wav", make_motor_sound(seconds=4))
    (tmp_path / "t.csv").write_text("path,start,end,rpm,state\na.wav,0,2,1200,idle\na.wav,2,4,,cut\n")
    return tmp_path / "t.csv"


def test_row_context_applies_to_each_training_piece(context_table):
    examples = Examples(resolve_clips(context_table), piece_s=1)

    examples.extract_features(lambda pieces, _: pieces[:, :1])

    assert examples.contexts == [Context(1200, "idle")] * 2 + [Context(None, "cut")] * 2


def test_row_context_applies_to_each_predicted_piece(context_table, run_predict):
    rows = run_predict(context_table, "--every", 1)

    assert [(row["rpm"], row["state"]) for row in rows] == [(1200, "idle")] * 2 + [(None, "cut")] * 2
    assert "rpm" not in run_predict("a.wav")[0]


@pytest.mark.parametrize(("name", "tacho"), [("a.wav", "1"), ("a.mat", "key")])
def test_tachometer_gives_speed_and_is_not_selected_as_sound(tmp_path, run_predict, name, tacho):
    pulses = np.where(np.cumsum(np.repeat([20, 50], 2 * RATE_HZ)) / RATE_HZ % 1 < 0.2, 0.8, 0)
    save_recording(tmp_path / "a.wav", np.column_stack([pulses, make_motor_sound("bearing", 4)]))
    savemat(tmp_path / "a.mat", {"key": pulses, "mic": make_motor_sound("bearing", 4), "fs": RATE_HZ})

    rows = run_predict(name, "--tacho", tacho, "--pulses-per-turn", 2)

    assert [row["rpm"] for row in rows] == pytest.approx([600, 600, 1500, 1500], rel=0.03)
    assert {row["label"] for row in rows} == {"b"}


def test_controller_log_is_joined_by_time_in_every_worker(tmp_path, run_predict):
    save_recording(tmp_path / "a_20250331_140500Z.wav", np.resize(make_motor_sound(), 250 * RATE_HZ))
    lines = (f"2025-03-31T14:{4 + n // 60:02}:{n % 60:02}Z,{1000 + n},{'ab'[n // 200]}\n" for n in range(400))
    (tmp_path / "log.csv").write_text("time,rpm,state\n" + "".join(lines))

    rows = run_predict("a_20250331_140500Z.wav", "--context", "log.csv", "--jobs", 2)

    assert [row["rpm"] for row in rows] == list(range(1060, 1310))
    assert [row["state"] for row in rows] == ["a"] * 140 + ["b"] * 110


def test_stream_rows_carry_context_of_their_blocks(model):
    stream = model.stream(RATE_HZ)
    contexts = [Context(1000, "idle")] * 5 + [Context(2000, "cut")] * 4 + [Context()] * 3
    rows = []

    for context, block in zip(contexts, make_motor_sound(seconds=3).reshape(12, -1)):
        stream.context = context
        rows += stream.push(block)
    rows += stream.finish()

    assert [(row.get("rpm"), row.get("state")) for row in rows] == [(1000, "idle"), (1750, "cut"), (None, None)]


def test_rate_hz_reaches_logger_file_in_another_worker(tmp_path, model):
    samples = np.resize(make_motor_sound("bearing"), 250 * RATE_HZ)
    np.save(tmp_path / "a.npy", samples)

    rows = machinear.predict(model, tmp_path, rate_hz=RATE_HZ, jobs=2)

    assert [row | {"path": None} for row in rows] == model.predict(Audio(samples, RATE_HZ))
