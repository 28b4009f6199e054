"""The regressor beside ridge regression on log-mel means: real speeds, and simulated speed, feed and depth of cut."""

import os
import re
import warnings
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import librosa
import numpy as np
from sklearn.linear_model import RidgeCV
from sklearn.model_selection import GroupKFold
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import machinear
from benchmarks.common import print_table
from machinear.core import Row
from machinear.simulate.cutting import write_turning_set

DCASE_DIRECTORY = Path(os.environ.get("MACHINEAR_DCASE", Path.home() / ".cache" / "machinear-dcase"))
DCASE_CLIPS_PER_SPEED = 20


def run(data: Path, scratch: Path) -> None:
    warnings.simplefilter("ignore", machinear.InputWarning)
    header = ["Set", "Ridge error", "Error", "90% interval covers", "Width", "Unknown"]
    lines = [
        [name, *np.mean([compare_methods(target, *fold) for fold in folds], axis=0)]
        for name, target, folds in iter_sets(data, scratch)
    ]
    print_table("Mean absolute error and interval width, as fractions of the learned range", header, lines)


def iter_sets(data: Path, scratch: Path) -> Iterator[tuple[str, str, list[tuple[list[Row], list[Row]]]]]:
    """Yield each set's name, target and folds. A fold is training rows and test rows."""
    for directory in sorted(data.glob("speeds/*")):
        train, test = (machinear.read_table(directory / name) for name in ("train.csv", "test.csv"))
        yield f"{directory.name}, unseen speeds", "rpm", [(train, test)]
    if (DCASE_DIRECTORY / "bearing2022").is_dir():
        train = list_dcase_rows("train/section_00_source*")
        speeds = [row["speed"] for row in train]
        test = [
            row for row in list_dcase_rows("test/section_00_target*normal*") if min(speeds) < row["speed"] < max(speeds)
        ]
        yield "DCASE 2022 bearing, unseen speeds", "speed", [(train, test)]
    rows = machinear.read_table(write_turning_set(scratch / "turning", clips_per_cut=4))
    cuts = [row["group"] for row in rows]
    folds = [
        ([rows[index] for index in train], [rows[index] for index in test])
        for train, test in GroupKFold(4, shuffle=True, random_state=0).split(rows, groups=cuts)
    ]
    for target in ("speed", "feed", "depth"):
        yield f"Simulated turning, {target}, unseen cuts", target, folds


def list_dcase_rows(pattern: str) -> list[Row]:
    paths_by_speed = defaultdict(list)
    for path in sorted((DCASE_DIRECTORY / "bearing2022").glob(pattern)):
        paths_by_speed[int(re.findall(r"vel_(\d+)", path.name)[0])].append(path)
    return [
        {"path": path, "start": 0, "end": 10, "speed": speed, "group": speed}
        for speed, paths in paths_by_speed.items()
        for path in paths[:DCASE_CLIPS_PER_SPEED]
    ]


def compare_methods(target: str, train: list[Row], test: list[Row]) -> list[float]:
    train_targets, truths = (np.array([row[target] for row in rows], float) for rows in (train, test))
    ridge = make_pipeline(StandardScaler(), RidgeCV(np.logspace(-2, 4, 13)))
    ridge_values = ridge.fit(compute_log_mel_means(train), train_targets).predict(compute_log_mel_means(test))
    spans = [{key: row[key] for key in ("path", "start", "end")} for row in test]
    rows = machinear.Regressor(target=target).fit(train).model_.predict(spans)
    values, lows, highs = np.array([[row[key] for key in ("value", "low", "high")] for row in rows]).T
    span = np.ptp(train_targets)
    return [
        float(np.abs(ridge_values - truths).mean() / span),
        float(np.abs(values - truths).mean() / span),
        float(np.mean((lows <= truths) & (truths <= highs))),
        float(np.mean(highs - lows) / span),
        float(np.mean([row["label"] == "unknown" for row in rows])),
    ]


def compute_log_mel_means(rows: list[Row]) -> np.ndarray:
    clips = (machinear.read(row["path"], row["start"], row["end"]) for row in rows)
    spectrograms = (librosa.feature.melspectrogram(y=clip.samples, sr=clip.rate_hz, n_mels=64) for clip in clips)
    return np.array([np.log(power + 1e-10).mean(axis=1) for power in spectrograms])
