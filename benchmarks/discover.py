"""Clustering accuracy of each recipe against known classes, and the cost of a very long table."""

from collections.abc import Iterator
from pathlib import Path

from sklearn.metrics import adjusted_rand_score

from benchmarks.common import MACHINEAR, measure_command, print_table
from machinear.analysis.clustering.discover import discover
from machinear.analysis.clustering.recipes import RECIPES
from machinear.core import Row
from machinear.io.recordings import encode
from machinear.io.tables import read_table, write_table
from machinear.simulate.bay import robot_bay

LONG_TABLE_ROWS = 50_000


def iter_datasets(data: Path, scratch: Path) -> Iterator[tuple[str, list[Row]]]:
    finch = [
        {"path": str(labels.with_suffix(".flac")), "start": float(start), "end": float(end), "truth": truth}
        for labels in sorted(data.glob("events/finch/train/*.txt"))
        for start, end, truth in map(str.split, labels.read_text().splitlines())
    ]
    yield "finch", finch
    yield "switches", read_table(data / "events/switches/subclasses.csv")
    yield "simulated whistles", read_table(data / "events/whistles/subclasses.csv")
    scene = robot_bay(300, seed=1)
    path = str(scratch / "bay.wav")
    encode(path, scene.audio)
    for axis in "xy":
        moves = [move for move in scene.moves if move.label == axis]
        rows = [{"path": path, "start": move.start_s, "end": move.end_s, "truth": move.kind} for move in moves]
        yield f"simulated bay, {axis}", rows


def remove_labels(rows: list[Row]) -> list[Row]:
    return [{key: row[key] for key in ("path", "start", "end")} for row in rows]


def score_recipes(name: str, rows: list[Row]) -> list[object]:
    truth = [row["truth"] for row in rows]
    results = [discover(remove_labels(rows), recipe=recipe) for recipe in RECIPES]
    results.insert(1, discover(remove_labels(rows), clusters=len(set(truth))))
    scores = [adjusted_rand_score(truth, [row["cluster"] for row in result.rows]) for result in results]
    return [name, len(rows), len(set(truth)), len(results[0].groups), *scores]


def benchmark_long_table(rows: list[Row], count: int, scratch: Path) -> list[object]:
    """Repeat `rows` up to `count`, with a growing time shift so that no two are identical."""
    long_table = []
    for index in range(count):
        row = rows[index % len(rows)]
        shift_s = index / count * 0.004
        long_table.append({"path": row["path"], "start": row["start"] + shift_s, "end": row["end"] + shift_s})
    write_table(long_table, scratch / "many.csv")
    usage = measure_command([*MACHINEAR, "discover", scratch / "many.csv", "-o", scratch / "kinds.csv"])
    return [f"{count:,}", f"{usage.seconds:.0f}", f"{usage.megabytes:.0f}"]


def run(data: Path, scratch: Path) -> None:
    datasets = dict(iter_datasets(data, scratch))
    print_table(
        "Grouping: adjusted Rand index",
        ["Set", "Events", "Kinds", "Groups found", "Default", "With the count given", *list(RECIPES)[1:]],
        (score_recipes(name, rows) for name, rows in datasets.items()),
    )
    print_table(
        "Grouping a long table (finch syllables, repeated with shifted edges)",
        ["Events", "Seconds", "Peak MB"],
        [benchmark_long_table(datasets["finch"], LONG_TABLE_ROWS, scratch)],
    )
