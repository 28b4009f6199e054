"""Real faults under real factory noise: AUC and run time of detectors on the development sets of DCASE task 2.

MACHINEAR_DCASE names a directory of SET/train/*.wav and SET/test/*.wav, with the challenge's file names. The sets are
by Purohit et al. 2019 (MIMII), Koizumi et al. 2020, Dohi et al. 2022 (MIMII DG) and the organisers of DCASE 2023 and
2025. To run single methods or sets: python -m benchmarks.dcase [METHOD...] [--only PREFIX] [--epochs N]
"""

import argparse
import csv
import os
import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean

from sklearn.metrics import roc_auc_score

from benchmarks.common import MACHINEAR, measure_command, print_table

METHODS = ("default", "autoencoder", "librosa")
LIBROSA = [sys.executable, Path(__file__).with_name("peers") / "librosa_detector.py"]
PARTIAL_AUC_RATE = 0.1  # The challenge's limit on the false-positive rate.
HEADER = ["Section", "AUC", "Partial AUC", "Train (s)", "Predict (s)", "Peak memory (MB)"]
_SECTION_PATTERN = re.compile(r"(?:id|section)_(\d+)_")


@dataclass(frozen=True)
class Section:
    """The clips of one machine: normal ones for training, and normal and anomalous ones for testing."""

    name: str
    train_paths: list[Path]
    test_paths: list[Path]


def run(
    data_directory: Path,
    scratch_directory: Path,
    methods: Sequence[str] = METHODS,
    name_prefix: str = "",
    epochs: int | None = None,
) -> None:
    """Print a table for each of `methods`. The sets are too large for `data_directory`, which is not used.

    Args:
        name_prefix: Only sections whose name starts with this, such as ``fan2020``.
        epochs: The autoencoder's epoch limit; by default the recipe's.
    """
    root = os.environ.get("MACHINEAR_DCASE")
    sections = (
        [section for section in iter_sections(Path(root)) if section.name.startswith(name_prefix)] if root else []
    )
    if not sections:
        print("Skipped: MACHINEAR_DCASE names no directory with these sets. See docs/benchmarks.md.")
        return
    for method in methods:
        print_table(method, HEADER, iter_result_rows(method, sections, scratch_directory, epochs))


def iter_sections(root: Path) -> Iterator[Section]:
    for test_directory in sorted(root.resolve().glob("*/test")):
        test_paths = group_by_section(test_directory)
        train_paths = group_by_section(test_directory.with_name("train"))
        for number in sorted(test_paths):
            yield Section(f"{test_directory.parent.name}-{number}", train_paths[number], test_paths[number])


def group_by_section(directory: Path) -> dict[str, list[Path]]:
    """Return the clips in `directory` by the section number in their names."""
    paths_by_number: dict[str, list[Path]] = {}
    for path in sorted(directory.glob("*.wav")):
        paths_by_number.setdefault(_SECTION_PATTERN.search(path.name)[1], []).append(path)
    return paths_by_number


def iter_result_rows(
    method: str, sections: Sequence[Section], scratch_directory: Path, epochs: int | None
) -> Iterator[list[object]]:
    """Yield each section's row of `HEADER` as soon as it is measured, and then the mean."""
    results = []
    for section in sections:
        results.append(measure_section(method, section, scratch_directory, epochs))
        yield [section.name, *results[-1]]
    yield ["Mean", *map(fmean, zip(*results))]


def measure_section(method: str, section: Section, scratch_directory: Path, epochs: int | None) -> list[float]:
    """Train and predict in whole processes. The AUC pools the source and target domains."""
    train_table = write_clip_table(scratch_directory / "train.csv", section.train_paths)
    test_table = write_clip_table(scratch_directory / "test.csv", section.test_paths)
    model_path = scratch_directory / f"{method}.ear"
    output_path = scratch_directory / f"{method}.csv"
    if method == "librosa":
        train_command = [*LIBROSA, "train", train_table, model_path]
        predict_command = [*LIBROSA, "predict", model_path, test_table, output_path]
    else:
        train_command = [*MACHINEAR, "train", "detector", train_table, "-o", model_path, "--recipe", method]
        predict_command = [*MACHINEAR, "predict", model_path, test_table, "-o", output_path]
    if method == "autoencoder" and epochs:
        train_command += ["--epochs", epochs]
    training = measure_command(train_command)
    prediction = measure_command(predict_command)
    with output_path.open(newline="") as output_file:
        scores = [float(row["score"]) for row in csv.DictReader(output_file)]
    is_anomalous = ["anomaly" in path.name for path in section.test_paths]
    return [
        float(roc_auc_score(is_anomalous, scores)),
        float(roc_auc_score(is_anomalous, scores, max_fpr=PARTIAL_AUC_RATE)),
        training.seconds,
        prediction.seconds,
        max(training.megabytes, prediction.megabytes),
    ]


def write_clip_table(table_path: Path, clip_paths: Sequence[Path]) -> Path:
    """Write a table that labels every clip as normal, so that no method reads a label from a file name."""
    with table_path.open("w", newline="") as table_file:
        csv.writer(table_file).writerows([("path", "label"), *((path, "normal") for path in clip_paths)])
    return table_path


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("methods", nargs="*", choices=METHODS, help="default: all")
    parser.add_argument("--only", default="", metavar="PREFIX", help="sections whose name starts with this")
    parser.add_argument("--epochs", type=int, help="the autoencoder's epoch limit")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        run(Path(), Path(directory), arguments.methods or METHODS, arguments.only, arguments.epochs)
