"""Wear: real bearings run to failure (accelerometers), and a simulated robot bay."""

import warnings
from pathlib import Path

import numpy as np

import machinear
from benchmarks.common import print_table
from machinear.core import Row
from machinear.io.recordings import encode
from machinear.simulate.bay import robot_bay

SEED_COUNT = 3
HEALTHY_S = 120
LATER_S = 180
# What happens after the baseline: wear, and the microphone's gain in dB.
CASES = {
    "nothing": ({}, 0),
    "base (y) worn to 0.6": ({"y": 0.6}, 0),
    "arm (x) worn to 0.6, which is 2 dB in one band": ({"x": 0.6}, 0),
    "microphone +6 dB": ({}, 6),
}


def run(data_directory: Path, scratch_directory: Path) -> None:
    warnings.simplefilter("ignore", machinear.InputWarning)
    header = ["Life", "Rows", "Index in mid-life (dB)", "At the failure (dB)", "First alarm (share of life)"]
    header += ["Rows of warning", "Early life shuffled", "With a step of 6 dB in gain"]
    print_table("Bearings run to failure", header, map(score_life, sorted(data_directory.glob("lives/*.csv"))))
    header = ["After the baseline", "Alarm on y", "Alarm on x", "Microphone named", "Most moves until the alarm"]
    healthy = [record_day(scratch_directory, seed, 1, HEALTHY_S, {}, 0) for seed in range(SEED_COUNT)]
    lines = ([case, *score_bay(case, healthy, scratch_directory)] for case in CASES)
    print_table(f"Simulated robot bay, {SEED_COUNT} runs each", header, lines)


def score_life(path: Path) -> list[object]:
    rows = machinear.trend(path).rows
    scores = np.array([row["score"] for row in rows])
    row_count = len(rows)
    first_alarm = next((index for index, row in enumerate(rows) if row["status"] == "alarm"), row_count)
    midlife_db = np.median(scores[row_count * 9 // 20 : row_count * 11 // 20])
    return [
        path.stem,
        row_count,
        f"{midlife_db:.1f}",
        f"{np.median(scores[-3:]):.1f}",
        first_alarm / row_count,
        row_count - first_alarm,
        find_shuffled_status(rows[: row_count * 2 // 5]),
        describe_gain_step(rows),
    ]


def find_shuffled_status(rows: list[Row]) -> str:
    """Return the worst status of `rows` in random order, in which they hold no trend."""
    order = np.random.default_rng(0).permutation(len(rows))
    result = machinear.trend([rows[index] | {"time": row["time"]} for index, row in zip(order, rows)], baseline="50%")
    return min((row["status"] for row in result.rows), key=("alarm", "watch", "ok").index)


def describe_gain_step(rows: list[Row]) -> str:
    """Return the last status of the first fifth of a life, whose last quarter is 6 dB louder."""
    audio = machinear.read(rows[0]["path"])
    every_s = rows[0]["end"] - rows[0]["start"]
    gains = np.repeat(1 + (np.arange(len(rows) // 5) > len(rows) * 3 // 20), round(every_s * audio.rate_hz))
    stepped = machinear.Audio(audio.samples[: len(gains)] * gains, audio.rate_hz)
    last_row = machinear.trend(stepped, baseline="60%", every_s=every_s).rows[-1]
    return last_row["status"] + (", microphone named" if "microphone" in last_row["change"] else "")


def record_day(
    directory: Path, seed: int, day: int, duration_s: float, wear: dict[str, float], gain_db: float
) -> list[Row]:
    scene = robot_bay(duration_s, seed=10 * seed + day, wear=wear)
    path = directory / f"bay{seed}_2025-03-{day:02}_080000.wav"
    encode(path, machinear.Audio(scene.audio.samples * 10 ** (gain_db / 20), scene.audio.rate_hz))
    return [{"path": path, "start": move.start_s, "end": move.end_s, "label": move.label} for move in scene.moves]


def score_bay(case: str, healthy: list[list[Row]], directory: Path) -> list[object]:
    counts = np.zeros(3, int)
    moves_to_alarm = []
    for seed, healthy_rows in enumerate(healthy):
        result = machinear.trend(healthy_rows + record_day(directory, seed, 2, LATER_S, *CASES[case]), baseline="12h")
        later_rows = result.rows[len(healthy_rows) :]
        statuses = {axis: [row["status"] for row in later_rows if row["label"] == axis] for axis in "yx"}
        counts += ["alarm" in statuses["y"], "alarm" in statuses["x"], "microphone" in result.rows[-1]["change"]]
        moves_to_alarm += [values.index("alarm") + 1 for values in statuses.values() if "alarm" in values]
    return [*counts.tolist(), max(moves_to_alarm, default="-")]
