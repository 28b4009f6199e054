"""The time to build the weekly report, on simulated stores of a day and of a year."""

import sqlite3
import time
from contextlib import closing
from functools import partial
from pathlib import Path

import numpy as np

from benchmarks.common import MACHINEAR, measure_command, print_table, time_function
from machinear.monitor.store import DATABASE_FILE_NAME, Store
from machinear.monitor.store.schema import DAY_S, HOUR_S
from machinear.monitor.store.writer import StoreWriter
from machinear.monitor.weekly import build_report

MOVE_DURATIONS_S = {"clamp": 0.8, "index": 2.4, "press": 4.1}
WORKING_HOURS = range(6, 22)  # Two shifts.
WEEK_HOURS = 7 * 24
MODELS = [
    {"name": "normal", "kind": "detector", "threshold": 1.0},
    {"name": "moves", "kind": "segmenter", "threshold": None},
    {"name": "wear", "kind": "wear", "threshold": None},
]
INSERT_HOUR_SQL = """
    INSERT INTO hours
    (hour, sensor, model, label, note, count, seconds, shortest_s, longest_s, scores, raw_scores, replay)
    VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?10, 0)
"""


def simulate_hour(sensor: str, hour: int, wear: float, rng: np.random.Generator) -> list[tuple]:
    """Return the parameters of `INSERT_HOUR_SQL` for one hour of a press. `wear` is from 0 (new) to 1."""
    if hour % 24 not in WORKING_HOURS:
        return [(hour, sensor, "", "off", "", 0, HOUR_S, 0, 0, 0)]
    score_sum = HOUR_S * rng.normal(0.4 + 0.5 * wear, 0.03)
    records = [
        (hour, sensor, "", "heard", "", 0, HOUR_S, 0, 0, 0),
        (hour, sensor, "normal", "normal", "", HOUR_S, HOUR_S, 1, 1, score_sum),
    ]
    for move, duration_s in MOVE_DURATIONS_S.items():
        move_wear = wear if move == "press" else 0
        count = int(rng.integers(280, 300))
        totals = (count, count * duration_s * (1 + 0.15 * move_wear), 0.9 * duration_s, 1.2 * duration_s)
        status = "watch" if move_wear > 0.7 else "ok"
        records.append((hour, sensor, "moves", move, "", *totals, count))
        records.append((hour, sensor, "wear", move, status, *totals, count * rng.normal(0.2 + 2 * move_wear, 0.05)))
    return records


def write_simulated_store(directory: Path, day_count: int, sensor_count: int) -> None:
    """Write hourly totals, and an alarm and a gap a day, for each sensor. The last one wears in the last week."""
    rng = np.random.default_rng(0)
    now = time.time()
    names = [f"press-{number}" for number in range(1, sensor_count + 1)]
    with closing(StoreWriter(directory)) as writer:
        for name in names:
            status = {"name": name, "source": "device:USB", "state": "watching", "detail": "", "models": MODELS}
            writer.set_sensor_status(status | {"heartbeat": now + HOUR_S})
            for began in now - DAY_S * (np.arange(day_count) + rng.random(day_count)):
                writer.set_gap(name, began - 700, began - 600, "the stream has ended")
                alarm = {"id": rng.bytes(5).hex(), "sensor": name, "rule": "normal", "kind": "detector"}
                alarm |= {"began": began, "raised": began + 8, "cleared": began + 90, "cause": "tone"}
                writer.set_alarm(alarm | {"message": "a new tone at 3.1 kHz", "replay": False, "announced": True})
    last_hour = int(now // HOUR_S)
    with closing(sqlite3.connect(directory / DATABASE_FILE_NAME)) as connection, connection:
        connection.execute("UPDATE installations SET time = ?", (now - day_count * DAY_S,))
        for hour in range(last_hour - 24 * day_count, last_hour + 1):
            for name in names:
                wear = max(0, 1 - (last_hour - hour) / WEEK_HOURS) if name == names[-1] else 0
                connection.executemany(INSERT_HOUR_SQL, simulate_hour(name, hour, wear, rng))


def render_report(directory: Path) -> str:
    return build_report(Store(directory)).render_html()


def run(data: Path, scratch: Path) -> None:
    rows = []
    for sensor_count in (4, 64):
        for day_count in (1, 365):
            directory = scratch / f"{sensor_count}-{day_count}"
            write_simulated_store(directory, day_count, sensor_count)
            command = measure_command(
                [*MACHINEAR, "history", directory, "--since", "7d", "--report", directory / "week.html"], 2
            )
            rows.append([sensor_count, day_count, time_function(partial(render_report, directory), 2), command.seconds])
    header = ["Sensors", "Days stored", "In Python (s)", "Command (s)"]
    print_table("The report on 7 days of a simulated store", header, rows)
