"""Chatter: real cuts, simulated cuts of known stability, changing speeds, interfering tones, and the advice."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import NamedTuple

import numpy as np

from benchmarks.common import print_table
from machinear.analysis.chatter import ChatterStream
from machinear.analysis.chatter.diagnosis import ChatterResult, chatter
from machinear.core import Array, Audio
from machinear.io.recordings import read
from machinear.simulate.cutting import Cut, cutting_sound, growth


class Grid(NamedTuple):
    """A machine, the speeds and depths at which it is simulated, and the highest speed that may be advised."""

    cut: Cut
    rpm: Array
    depths_mm: Array
    max_rpm: float


ENTRY_S = 0.5
MILL_RPM = np.linspace(3000, 12_000, 8)
GRIDS = {
    "turning": Grid(Cut(1, 1), np.linspace(900, 3500, 8), np.linspace(0.4, 2.8, 7), 6000),
    "milling, 4 teeth, half immersion": Grid(Cut(1, 1, teeth=4), MILL_RPM, np.linspace(0.5, 4.1, 7), 15_000),
    "milling, 3 teeth, slot": Grid(
        Cut(1, 1, teeth=3, immersion=1, natural_hz=950), MILL_RPM, np.linspace(0.4, 2.8, 7), 15_000
    ),
}
SPEED_CHANGES = {
    "run-up of 30%": np.linspace(1, 1.3, 61),
    "facing, 30% faster": 1 / np.linspace(1, 1 / 1.3, 61),
    "override to 80%": np.interp(np.arange(61), [28, 31], [1, 0.8]),
}
REAL_CUTS = [
    ("chatter", 1656),
    *(("stable", rpm) for rpm in (4489, 4500, 5955, 3000, 2200, 1800, 1500)),
    ("idle", 1656),
]


@dataclass
class Trial:
    cut: Cut
    is_unstable: bool
    result: ChatterResult
    delay_s: float | None


def run_trial(cut: Cut, max_rpm: float, seed: int) -> Trial:
    """Simulate at least 2 s and 100 tooth periods of cutting, with a stated speed that is wrong by up to 1%."""
    audio = cutting_sound(cut, ENTRY_S + max(2, 6000 / (cut.rpm * cut.teeth)), entry_s=ENTRY_S, seed=seed)
    settings = {"rpm": cut.rpm * np.random.default_rng(seed).uniform(0.99, 1.01), "teeth": cut.teeth}
    rows = ChatterStream(audio.rate_hz, **settings).push(audio.samples)
    delay_s = next((row["end"] - ENTRY_S for row in rows if row["label"] == "chatter"), None)
    return Trial(cut, growth(cut) > 1, chatter(audio, max_rpm=max_rpm, **settings), delay_s)


def summarize_verdicts(name: str, trials: list[Trial]) -> list[object]:
    pairs = [("chatter" if trial.is_unstable else "stable", trial.result.verdict) for trial in trials]
    delays_s = [trial.delay_s for trial in trials if trial.is_unstable and trial.delay_s]
    return [
        name,
        len(trials),
        sum(trial.is_unstable for trial in trials),
        float(np.mean([expected == verdict for expected, verdict in pairs])),
        pairs.count(("stable", "chatter")),
        pairs.count(("chatter", "stable")),
        sum(verdict == "unsure" for _, verdict in pairs),
        *np.percentile(delays_s, [50, 90]).tolist(),
    ]


def summarize_advice(name: str, trials: list[Trial], max_rpm: float) -> list[object]:
    advised = [trial for trial in trials if trial.is_unstable and trial.result.try_rpm]
    rounds = [count_rounds_to_stability(trial, max_rpm) for trial in advised]
    scanned_rpm = np.linspace(max_rpm, 0.7 * max_rpm, 30)
    curable_count = sum(
        bool(round_count) or any(is_stable(trial.cut, rpm) for rpm in scanned_rpm)
        for trial, round_count in zip(advised, rounds)
    )
    random = np.random.default_rng(0)
    chance_count = sum(is_stable(trial.cut, random.uniform(trial.cut.rpm / 2, max_rpm)) for trial in advised)
    return [name, len(advised), curable_count, rounds.count(1), len(rounds) - rounds.count(None), chance_count]


def is_stable(cut: Cut, rpm: float) -> bool:
    return growth(replace(cut, rpm=float(rpm))) < 1


def count_rounds_to_stability(trial: Trial, max_rpm: float) -> int | None:
    """Return how many times the first advice must be followed to make the cut stable, or None if more than three."""
    for round_count in (1, 2, 3):
        if not trial.result.try_rpm:
            break
        if is_stable(trial.cut, trial.result.try_rpm[0]):
            return round_count
        trial = run_trial(replace(trial.cut, rpm=trial.result.try_rpm[0]), max_rpm, round_count)
    return None


def iter_speed_change_rows() -> Iterator[list[object]]:
    """Count verdicts on cuts that are stable throughout, or mostly unstable. Only the first speed is stated."""
    random = np.random.default_rng(3)
    for name, speeds in SPEED_CHANGES.items():
        stable: Counter[str] = Counter()
        unstable: Counter[str] = Counter()
        for seed, grid in enumerate(8 * [*GRIDS.values()]):
            cut = replace(grid.cut, rpm=random.choice(grid.rpm), depth_mm=grid.depths_mm[0 if seed % 2 else -1])
            sampled_rpm = cut.rpm * np.quantile(speeds, np.linspace(0, 1, 5))
            unstable_fraction = np.mean([not is_stable(cut, rpm) for rpm in sampled_rpm])
            if not 0 < unstable_fraction < 0.5:
                audio = cutting_sound(cut, 6, speeds=speeds, seed=seed)
                counts = unstable if unstable_fraction else stable
                counts[chatter(audio, rpm=cut.rpm, teeth=cut.teeth).verdict] += 1
        yield [name, unstable.total(), unstable["chatter"], stable.total(), stable["stable"], stable["chatter"]]


def count_verdicts_with_tones(audio: Audio, count: int) -> list[int]:
    """Count the verdicts when a tone, from 3 dB below the cut to 30 dB above it, starts halfway through."""
    random = np.random.default_rng(4)
    times_s = np.arange(len(audio.samples)) / audio.rate_hz
    counts: Counter[str] = Counter()
    for hz, level_db in zip(np.geomspace(300, 6000, count), random.uniform(-3, 30, count)):
        phase = 2 * np.pi * hz * times_s
        tone = (np.sin(phase) + random.choice([0, 0.3]) * np.sin(2 * phase)) * (times_s > times_s[-1] / 2)
        mixed = audio.samples + tone * audio.samples.std() * 2**0.5 * 10 ** (level_db / 20)
        counts[chatter(mixed, rate_hz=audio.rate_hz, rpm=4489, teeth=6).verdict] += 1
    return [count, counts["stable"], counts["unsure"], counts["chatter"]]


def run(data: Path, scratch: Path) -> None:
    rows = []
    for name, rpm in REAL_CUTS:
        result = chatter(data / "milling" / f"{name}.flac", rpm=rpm, teeth=6, max_rpm=6000)
        estimates = [f"{value:g}" if value else "" for value in (result.heard_rpm, result.chatter_hz)]
        rows.append([name, rpm, result.verdict, *estimates, ", ".join(map(str, result.try_rpm))])
    print_table(
        "Chatter on a real mill", ["recording", "stated rpm", "verdict", "estimated rpm", "Hz", "rpm to try"], rows
    )
    print_table(
        "Another machine's tone during the real stable cut",
        ["tones", "stable", "unsure", "chatter"],
        [count_verdicts_with_tones(read(data / "milling/stable.flac"), 100)],
    )
    trials = {
        name: [
            run_trial(replace(grid.cut, rpm=float(rpm), depth_mm=float(depth_mm)), grid.max_rpm, seed)
            for seed, (rpm, depth_mm) in enumerate(product(grid.rpm, grid.depths_mm), 5000 * number)
        ]
        for number, (name, grid) in enumerate(GRIDS.items(), 1)
    }
    all_trials = [trial for grid_trials in trials.values() for trial in grid_trials]
    print_table(
        "Verdict against simulated stability; the delay runs from the tool's entry to the first chatter row",
        ["grid", "cuts", "unstable", "agreement", "false", "missed", "unsure", "median delay (s)", "90% delay (s)"],
        (summarize_verdicts(name, grid_trials) for name, grid_trials in (trials | {"all": all_trials}).items()),
    )
    print_table(
        "Unstable simulated cuts made stable at the same depth; curable means that a scan or the advice found a speed",
        ["grid", "given a speed", "curable", "by the first advice", "within three rounds", "by a random speed"],
        (summarize_advice(name, grid_trials, GRIDS[name].max_rpm) for name, grid_trials in trials.items()),
    )
    print_table(
        "Simulated cuts at a changing speed, with no tachometer",
        ["change", "unstable", "called chatter", "stable", "called stable", "called chatter"],
        iter_speed_change_rows(),
    )
