"""Cycle supervision: real actuations arranged into programs, a simulated robot, a real mill, and the DCASE valve."""

import os
import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from scipy.signal import resample, resample_poly

import machinear
from benchmarks.common import print_table
from machinear.core import Array, Audio, Row, Segment
from machinear.simulate.bay import CYCLE_FAULTS, robot_cell
from machinear.tasks.cycles.task import Cycles

RATE_HZ = 16_000
NOISE_RMS = 0.01
SNR_DB = 6
CYCLES_PER_PROGRAM = 30
TEST_CYCLE_COUNT = 66
FAULT_SPACING = 4
EXPECTED_CAUSES = {fault: fault for fault in (*CYCLE_FAULTS, "sound")} | {"abort": "missing"}


@dataclass(frozen=True)
class Arrangement:
    """A machine whose `programs` list the indices of its steps. Its gaps last up to `max_gap_s`."""

    sounds: str
    programs: Sequence[Sequence[int]]
    max_gap_s: float = 0.7
    wait_s: tuple[float, float] = (0.8, 2.0)


ARRANGEMENTS = {
    "Six switches": Arrangement("switches", [range(6)]),
    "Six switches, fixed wait": Arrangement("switches", [range(6)], wait_s=(0.6, 0.6)),
    "Switches, two programs": Arrangement("switches", [range(6), (3, 1, 5, 0, 2)]),
    "Arm, no gaps": Arrangement("arm-gapless", [range(7)], max_gap_s=0),
    "Arm, with gaps": Arrangement("arm-gapless", [range(7)]),
    "Arm, no gaps and no wait": Arrangement("arm-gapless", [range(7)], max_gap_s=0, wait_s=(0, 0)),
    "Arm, three programs": Arrangement("arm-gapless", [range(5), (0, 5, 3, 1, 2, 6), (6, 4, 2, 1)], max_gap_s=0),
}


def run(data_directory: Path, scratch_directory: Path) -> None:
    warnings.simplefilter("ignore", machinear.InputWarning)
    header = ["Machine", "Steps found", "Rows less cycles", "Faults caught", "Right cause", "False alarms"]
    lines = [[name, *score_arrangement(arrangement, data_directory)] for name, arrangement in ARRANGEMENTS.items()]
    print_table("Cycles", header, [*lines, ["Simulated robot", *score_robot()]])

    # The video alone, since the label file beside it would name the steps.
    mill = machinear.read(data_directory / "milling/cuts.mp4")
    model = train_model(mill)
    rows = model.predict(mill)
    steps = model.select_table("steps").predict(mill)
    flagged = "; ".join(f"{row['start']:.0f} s: {row['change']}" for row in rows if row["label"] != "normal")
    line = [sum(bool(row["program"]) for row in rows), len(steps), model.cycle_time_s, flagged or "none"]
    print_table("A mill's 20 cuts", ["Cycles", "Steps", "Cycle time (s)", "Flagged"], [line])

    valve = Path(os.environ.get("MACHINEAR_DCASE", Path.home() / ".cache/machinear-dcase")) / "valve2025"
    if valve.is_dir():
        task = Cycles()
        figures = task.test(train_model(valve / "train"), task.load(valve / "test")).figures
        print_table("DCASE 2025 valve", ["AUC"], [[f"{figures['auc']:.2f}"]])


def train_model(inputs):
    task = Cycles()
    return task.train(task.load(inputs))


def plan_faults(kinds: Sequence[str]) -> dict[int, str]:
    indices = range(FAULT_SPACING - 1, TEST_CYCLE_COUNT - 1, FAULT_SPACING)
    return {index: kinds[count % len(kinds)] for count, index in enumerate(indices)}


def score_robot() -> list[object]:
    model = train_model(robot_cell(CYCLES_PER_PROGRAM, seed=1).audio)
    scene = robot_cell(TEST_CYCLE_COUNT, seed=2, faults=plan_faults(CYCLE_FAULTS))
    return score_rows(model, model.predict(scene.audio), scene.cycles)


def score_arrangement(arrangement: Arrangement, data_directory: Path) -> list[object]:
    paths = sorted((data_directory / "cycles" / arrangement.sounds).glob("*.flac"))
    steps = sorted({path.stem.split("-")[0] for path in paths})
    variants = [[machinear.read(path).samples for path in paths if path.stem.startswith(f"{step}-")] for step in steps]
    factory = machinear.read(data_directory / "interference/factory.flac")
    noises = np.array_split(resample_poly(factory.samples, RATE_HZ, factory.rate_hz), 2)
    rng = np.random.default_rng(1)
    gaps_s = rng.uniform(0.3, 1, len(steps)) * arrangement.max_gap_s
    scale = NOISE_RMS * 10 ** (SNR_DB / 20) / np.median([sounds[0].std() for sounds in variants])

    def make_cycle(fault: str | None) -> Array:
        order = list(arrangement.programs[rng.integers(len(arrangement.programs))])
        target = int(rng.integers(1, len(order) - 1))
        match fault:
            case "missing":
                del order[target]
            case "extra":
                order.insert(target, order[target])
            case "order":
                order.insert(target, order.pop(target + 1))
            case "abort":
                del order[target + 1 :]
        parts = []
        for index, step in enumerate(order):
            step_fault = fault if index == target else None
            samples = variants[step][rng.integers(len(variants[step]))] * scale * 10 ** (rng.uniform(-1, 1) / 20)
            stretch = 1.15 if step_fault == "duration" else rng.uniform(0.99, 1.01)
            samples = resample(samples, round(len(samples) * stretch))
            if step_fault == "sound":
                tone = np.sin(2 * np.pi * rng.uniform(1500, 5000) * np.arange(len(samples)) / RATE_HZ)
                samples = samples + tone * np.hanning(len(samples)) * samples.std()
            gap_s = gaps_s[step] * rng.uniform(0.95, 1.05) + (1 if step_fault == "delay" else 0)
            parts += [samples, np.zeros(round(gap_s * RATE_HZ))]
        return np.concatenate(parts)

    def record_cycles(cycle_count: int, faults: dict[int, str], noise: Array) -> tuple[Audio, list[Segment]]:
        parts = [np.zeros(RATE_HZ)]
        cycles = []
        for index in range(cycle_count):
            start_s = sum(map(len, parts)) / RATE_HZ
            parts.append(make_cycle(faults.get(index)))
            cycles.append(Segment(start_s, start_s + len(parts[-1]) / RATE_HZ, faults.get(index, "normal")))
            # The machine stops for a minute after an aborted cycle.
            wait_s = 60 if faults.get(index) == "abort" else rng.uniform(*arrangement.wait_s)
            parts.append(np.zeros(round(wait_s * RATE_HZ)))
        samples = np.concatenate([*parts, np.zeros(RATE_HZ)])
        return Audio(samples + np.resize(noise, len(samples)) * NOISE_RMS / noise.std(), RATE_HZ), cycles

    model = train_model(record_cycles(CYCLES_PER_PROGRAM * len(arrangement.programs), {}, noises[0])[0])
    # A click has no duration that could change.
    kinds = [kind for kind in EXPECTED_CAUSES if kind != "duration" or arrangement.sounds != "switches"]
    audio, cycles = record_cycles(TEST_CYCLE_COUNT, plan_faults(kinds), noises[1])
    return score_rows(model, model.predict(audio), cycles)


def score_rows(model, rows: list[Row], cycles: Sequence[Segment]) -> list[object]:
    """A fault is caught by an anomalous row that overlaps its cycle. Any other row that is not normal is false."""
    causes: dict[Segment, set[str]] = {cycle: set() for cycle in cycles if cycle.label != "normal"}
    false_count = 0
    for row in rows:
        overlapping = [cycle for cycle in causes if row["start"] < cycle.end_s and row["end"] > cycle.start_s]
        false_count += row["label"] != "normal" and not overlapping
        for cycle in overlapping:
            causes[cycle] |= {row["cause"]} if row["label"] == "anomalous" else set()
    named_count = sum(EXPECTED_CAUSES[cycle.label] in reported for cycle, reported in causes.items())
    return [
        " + ".join(str(len(program.layout.names)) for program in model.programs),
        sum(bool(row["program"]) for row in rows) - len(cycles),
        f"{sum(map(bool, causes.values()))} of {len(causes)}",
        named_count,
        f"{false_count} of {len(cycles) - len(causes)}",
    ]
