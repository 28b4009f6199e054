"""Bearings: real accelerometer records, and simulated machines for false alarms and for orders near the shaft's."""

from collections import Counter, defaultdict
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import print_table, time_function
from machinear.analysis.bearing.diagnosis import bearing
from machinear.core import Audio
from machinear.dsp.order_tracking import resample_by_angle
from machinear.dsp.spectra import find_fast_length
from machinear.io.recordings import read
from machinear.io.tables import read_table
from machinear.simulate.bearing import ORDERS, bearing_sound

BEARINGS = {"6205": ORDERS, "6203": {"inner": 4.9469, "outer": 3.0530, "ball": 3.9874, "cage": 0.3817}}
HEADER = ["records", "right", "none named", "wrong fault"]
HEALTHY_MACHINES = {
    "noise alone": {"gears": 0},
    "gears, fan and hum": {},
    "the same, speed fluctuating by 0.5%": {"wander": 0.005},
}


def count_simulated_faults(fault: str, orders: dict[str, float], count: int, **settings: float) -> Counter[str]:
    """Count the answers for machines at 900 to 3000 rpm whose stated speed is wrong by up to 1%."""
    random = np.random.default_rng(7)
    counts: Counter[str] = Counter()
    for seed in range(count):
        rpm = random.uniform(900, 3000)
        audio = bearing_sound(fault, rpm=rpm, orders=orders, seed=seed, **settings)
        counts[bearing(audio, rpm=rpm * random.uniform(0.99, 1.01), orders=orders).fault] += 1
    return counts


def count_run_up_faults(fault: str, count: int) -> Counter[str]:
    """Count the answers for run-ups of 30% in 5 s, without a tachometer and with any speed in their range stated."""
    random = np.random.default_rng(8)
    counts: Counter[str] = Counter()
    for seed in range(count):
        rpm = random.uniform(900, 3000)
        audio = bearing_sound(fault, rpm=rpm, run_up=0.3, seed=100 + seed)
        counts[bearing(audio, rpm=rpm * random.uniform(1, 1.3) / 1.15, orders=ORDERS).fault] += 1
    return counts


def print_real_records(table_path: Path, title: str, *, warp: bool = False, rpm: float | None = None) -> None:
    """Print the outcomes by true fault. `rpm` replaces each record's speed; `warp` adds a speed change of 30%."""
    orders = {fault: ORDERS[fault] for fault in ("inner", "outer", "ball")}
    counts_by_fault: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in read_table(table_path):
        audio = read(row["path"])
        if warp:
            samples = audio.samples[: find_fast_length(len(audio.samples))]
            audio = Audio(resample_by_angle(samples, 1 / np.linspace(1, 1.3, 64)), audio.rate_hz)
        counts_by_fault[row["label"]][bearing(audio, rpm=rpm or row["rpm"], orders=orders).fault] += 1
    rows = [[fault, *count_outcomes(fault, counts)] for fault, counts in sorted(counts_by_fault.items())]
    total = ["all", *np.sum([row[1:] for row in rows], axis=0).tolist()]
    print_table(title, ["truth", *HEADER], [*rows, total])


def count_outcomes(fault: str, counts: Counter[str]) -> list[int]:
    """Return the counts under `HEADER`."""
    missed_count = 0 if fault == "none" else counts["none"]
    return [counts.total(), counts[fault], missed_count, counts.total() - counts[fault] - missed_count]


def measure_tracking_speed(run_up: float) -> list[object]:
    audio = bearing_sound("outer", run_up=run_up, duration_s=8, rate_hz=48_000)
    return [f"{run_up:.0%}", round(8 / time_function(partial(bearing, audio, rpm=1800, orders=ORDERS, jobs=1), 3))]


def run(data: Path, scratch: Path) -> None:
    datasets = {"Case Western Reserve": "clips/bearing/records.csv", "Harbin": "rigs/harbin-self/records.csv"}
    for name, path in datasets.items():
        print_real_records(data / path, f"Real records ({name})")
        print_real_records(data / path, f"Real records ({name}), warped to a speed change of 30%", warp=True)
    print_real_records(
        data / datasets["Case Western Reserve"], "Case Western Reserve, with the synchronous speed stated", rpm=1800
    )
    print_table(
        "Simulated run-ups of 30% with no tachometer",
        ["truth", *HEADER],
        ([fault, *count_outcomes(fault, count_run_up_faults(fault, 20))] for fault in (*ORDERS, "none")),
    )
    print_table(
        "The cost of order tracking, at 48 kHz",
        ["run-up", "speed (x real time)"],
        map(measure_tracking_speed, (0, 0.3)),
    )
    print_table(
        "False alarms on simulated healthy machines, 5 s each",
        ["bearing", "machine", "records", "faults named"],
        (
            [name, machine, 30, 30 - count_simulated_faults("none", orders, 30, **settings)["none"]]
            for name, orders in BEARINGS.items()
            for machine, settings in HEALTHY_MACHINES.items()
        ),
    )
    print_table(
        "Simulated faults among gears, 5 s each; the 6203's orders lie within 2% of the shaft's harmonics",
        ["bearing", "truth", *HEADER],
        (
            [name, fault, *count_outcomes(fault, count_simulated_faults(fault, orders, 20))]
            for name, orders in BEARINGS.items()
            for fault in orders
        ),
    )
