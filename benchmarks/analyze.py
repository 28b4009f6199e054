"""How often `analyze` finds the speed of real machines, with no speed given."""

from pathlib import Path

from benchmarks.common import print_table
from machinear.analysis.spectrum.survey import analyze
from machinear.io.tables import read_table

TOLERANCE = 0.02
# The pillow block's labels are the drive's set points. Its shaft line is from 3% below to 8% above them.
SET_POINT_TOLERANCE = 0.09
HEADER = ["records", "tolerance", "count", "first", "among the first three", "speed named", "named wrongly"]


def read_speeds(*table_paths: Path) -> dict[str, float]:
    """Return the rpm of each distinct recording in the tables."""
    return {row["path"]: row["rpm"] for path in table_paths for row in read_table(path)}


def count_outcomes(speeds: dict, tolerance: float) -> list[int]:
    """Return the counts under `HEADER`."""
    outcomes = []
    for path, rpm in speeds.items():
        result = analyze(path)
        is_correct = [abs(candidate["rpm"] / rpm - 1) <= tolerance for candidate in result.speeds]
        is_named = result.rpm is not None
        outcomes.append([1, any(is_correct[:1]), any(is_correct[:3]), is_named, is_named and not is_correct[0]])
    return [sum(column) for column in zip(*outcomes)]


def run(data: Path, scratch: Path) -> None:
    # The brushless motor's labels are throttle settings, and the run-to-failure records are 0.1 s snapshots.
    datasets = {
        "Case Western Reserve": (read_speeds(data / "clips/bearing/records.csv"), TOLERANCE),
        "Harbin": (read_speeds(data / "rigs/harbin-self/records.csv"), TOLERANCE),
        "UESTC pillow block": (read_speeds(*(data / "speeds/pillow-block").glob("*.csv")), SET_POINT_TOLERANCE),
        "MFPT": ({data / "logger-files/mfpt/OuterRaceFault_vload_6.mat": 1500}, TOLERANCE),
        "mill (microphone)": ({data / "milling/stable.flac": 4489, data / "milling/chatter.flac": 1656}, TOLERANCE),
    }
    rows = [
        [name, f"{tolerance:.0%}", *count_outcomes(speeds, tolerance)] for name, (speeds, tolerance) in datasets.items()
    ]
    total = ["all", "", *(sum(column) for column in list(zip(*rows))[2:])]
    print_table("The true speed among the candidates of `analyze`", HEADER, [*rows, total])
