"""Cross-validation of a classifier, and its metrics."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import numpy as np

from machinear.core import UNKNOWN, Array, InputError, Row
from machinear.tasks.base import Evaluation, Scores, Table, format_percent
from machinear.tasks.classification import metrics
from machinear.tasks.classification.fitting import ClassifierData
from machinear.tasks.classification.model import ClassifierModel
from machinear.tasks.evaluation import (
    LearningCurve,
    describe_split,
    find_recording_artifacts,
    measure_training_sizes,
    predict_held_out,
    transfer_split,
)
from machinear.tasks.networks.recipe import raise_if_interrupted
from machinear.tasks.splits import Split, factorize, make_random_split

type ClassPredictor = Callable[[Array, Array], list[Row]]
"""Trains on a mask of pieces, and returns `label`, `nearest` and `score` for the pieces at some indices."""

_MAX_CONFUSION_TABLE_SIZE = 12  # Classes. A larger matrix does not fit a terminal.
_CONFIDENT_SCORE = 0.9  # The threshold of the `sure_and_wrong` metric.
_CALIBRATION_BIN_COUNT = 10  # The usual number for expected calibration error.
_ACCURACY_TOLERANCE = 0.02  # A smaller shortfall on a learning curve is within its sampling noise.


@dataclass(frozen=True, eq=False, repr=False)
class ClassScores(Scores):
    """Predictions for labelled pieces. Each row has `truth` and `nearest`.

    Attributes:
        members: The group, recording or block of each row.
        healthy: The classes that mean healthy.
        random_split_accuracy: The balanced accuracy with pieces assigned to folds at random.
        fit_all: Trains on all the data, so that a report can show which features matter.
    """

    kind = "classifier"
    members: Array
    healthy: Sequence[str] = ()
    random_split_accuracy: float | None = None
    fit_all: Callable[[], ClassifierModel] | None = None
    learning_curve: LearningCurve | None = None

    @cached_property
    def classes(self) -> list[str]:
        return sorted({row[key] for row in self.rows for key in ("truth", "nearest")})

    @cached_property
    def _true_indices(self) -> Array:
        return np.searchsorted(self.classes, [row["truth"] for row in self.rows])

    @cached_property
    def _predicted_indices(self) -> Array:
        return np.searchsorted(self.classes, [row["nearest"] for row in self.rows])

    @property
    def confusion(self) -> Array:
        """Counts, with a row for each true class and a column for each predicted class."""
        counts = np.zeros((len(self.classes), len(self.classes)), int)
        np.add.at(counts, (self._true_indices, self._predicted_indices), 1)
        return counts

    @property
    def accuracy(self) -> float:
        return metrics.compute_balanced_accuracy(self._true_indices, self._predicted_indices)

    @cached_property
    def figures(self) -> dict[str, Any]:
        confident_error_count = sum((row["score"] or 0) >= _CONFIDENT_SCORE for row in self.list_errors())
        figures = {
            "clips": len(self.rows),
            "balanced_accuracy": self.accuracy,
            "interval": metrics.compute_accuracy_interval(self._true_indices, self._predicted_indices, self.members),
            "random_split_accuracy": self.random_split_accuracy,
            "unknown": sum(row["label"] == UNKNOWN for row in self.rows) / len(self.rows),
            "sure_and_wrong": confident_error_count / len(self.rows),
            "faults_called_healthy": self._compute_healthy_fraction(is_truly_healthy=False),
            "healthy_called_healthy": self._compute_healthy_fraction(is_truly_healthy=True),
            "calibration_error": self._compute_calibration_error(),
            "per_class": self._compute_class_metrics(),
            "classes": self.classes,
            "confusion": self.confusion.tolist(),
        }
        if self.learning_curve:
            figures["learning_curve"] = self.learning_curve.to_dict()
        return figures

    @property
    def headline(self) -> dict[str, str]:
        first_class, *other_classes = self.figures["per_class"]
        accuracy = format_percent(self.accuracy)
        if not other_classes:
            return {"Balanced accuracy": "-", f"Right on {first_class!r}, the only class tested": accuracy}
        low, high = self.figures["interval"]
        headline = {
            "Balanced accuracy": accuracy,
            "95% interval": f"{100 * low:.0f}-{high:.0%}",
            "By chance": format_percent(1 / len(self.classes)),
        }
        if self.random_split_accuracy is not None:
            headline["Random split (optimistic)"] = format_percent(self.random_split_accuracy)
        headline["Unknown"] = format_percent(self.figures["unknown"])
        if self.healthy:
            headline["Faults called healthy"] = format_percent(self.figures["faults_called_healthy"])
        return headline

    @property
    def tables(self) -> list[Table]:
        per_class = self.figures["per_class"]
        lines = [
            [name, figures["clips"], *(format_percent(figures[key]) for key in ("recall", "precision", "f1"))]
            for name, figures in per_class.items()
        ]
        tables = [Table(["class", "pieces", "recall", "precision", "F1"], lines, "By class")]
        if len(self.classes) <= _MAX_CONFUSION_TABLE_SIZE:
            header = ["truth", *(f"as {name}" for name in self.classes)]
            counts = [[name, *row] for name, row in zip(self.classes, self.confusion.tolist()) if name in per_class]
            tables.append(Table(header, counts, "Pieces by truth and nearest class"))
        if self.learning_curve:
            tables.append(self.learning_curve.to_table())
        return tables

    def find_scarce_classes(self) -> list[str]:
        recordings = [row["path"] or index for index, row in enumerate(self.rows)]
        durations_s = [row["end"] - row["start"] for row in self.rows]
        return metrics.find_scarce_classes([row["truth"] for row in self.rows], recordings, durations_s)

    def list_errors(self) -> list[Row]:
        """Return the rows with a wrong label other than `unknown`, the most confident first."""
        errors = (row for row in self.rows if row["label"] not in (row["truth"], UNKNOWN))
        return sorted(errors, key=lambda row: -(row["score"] or 0))

    def _compute_calibration_error(self) -> float | None:
        """Return the expected calibration error (Naeini, Cooper and Hauskrecht, 2015)."""
        if self.rows[0]["score"] is None:
            return None
        scores = np.array([row["score"] for row in self.rows])
        bins = (scores * _CALIBRATION_BIN_COUNT).astype(int).clip(0, _CALIBRATION_BIN_COUNT - 1)
        gaps = np.bincount(bins, scores - (self._true_indices == self._predicted_indices))
        return float(np.abs(gaps).sum() / len(scores))

    def _compute_healthy_fraction(self, is_truly_healthy: bool) -> float | None:
        """Return the fraction of the healthy pieces, or of the others, whose `label` is a healthy class."""
        rows = [row for row in self.rows if (row["truth"] in self.healthy) == is_truly_healthy]
        return sum(row["label"] in self.healthy for row in rows) / len(rows) if rows and self.healthy else None

    def _compute_class_metrics(self) -> dict[str, dict[str, Any]]:
        counts = self.confusion
        totals = zip(counts.diagonal().tolist(), counts.sum(axis=1).tolist(), counts.sum(axis=0).tolist())
        return {
            name: {
                "clips": true_count,
                "recall": hit_count / true_count,
                "precision": hit_count / predicted_count if predicted_count else None,
                "f1": 2 * hit_count / (true_count + predicted_count),
            }
            for name, (hit_count, true_count, predicted_count) in zip(self.classes, totals)
            if true_count
        }


def cross_validate(datasets: list[ClassifierData], cv: Any, seed: int, with_learning_curve: bool) -> Evaluation:
    """Repeat each recipe's whole training, including band selection and calibration, on the same folds."""
    reference = datasets[0]
    reference_split = reference.make_evaluation_split(cv)
    all_scores = []
    for data in datasets:
        split = transfer_split(reference_split, reference.examples, data.examples)
        scores = score_folds(data, split, partial(_fit_and_predict, data, seed, with_detectors=True))
        # Detectors do not change `nearest`, so the accuracies below do not need them.
        predict = partial(_fit_and_predict, data, seed, with_detectors=False)
        if not data.recipe.uses_validation_set:
            scores = add_random_split_accuracy(scores, data, predict, seed)
            scores = replace(scores, fit_all=partial(data.fit, seed, with_detectors=False))
        if with_learning_curve:
            scores = add_learning_curve(scores, data, split, predict, seed)
        all_scores.append(scores)
    return make_evaluation(reference, reference_split, all_scores)


def score_folds(data: ClassifierData, split: Split, predict: ClassPredictor) -> ClassScores:
    """Score `predict` on each held-out piece whose class is in the fold's training set."""

    def predict_fold(train_mask: Array, test_indices: Array) -> dict[int, Row]:
        classes = list(set(data.labels[train_mask]))
        indices = test_indices[np.isin(data.labels[test_indices], classes)]
        if len(classes) < 2 or not len(indices):
            return {}
        rows = predict(train_mask, indices)
        return {index: row | {"truth": str(data.labels[index])} for index, row in zip(indices.tolist(), rows)}

    rows, indices = predict_held_out(data.examples, split, predict_fold, f"Testing {data.name}")
    if not rows:
        raise InputError(
            f"With {split.describe()} held out, no fold trains on two classes and tests on one of them. "
            "Give at least two clips of each of two classes, in different folds."
        )
    return ClassScores(data.name, rows, split.member[indices], data.healthy_classes)


def add_random_split_accuracy(
    scores: ClassScores, data: ClassifierData, predict: ClassPredictor, seed: int
) -> ClassScores:
    split = make_random_split(factorize(data.labels), seed)
    return replace(scores, random_split_accuracy=score_folds(data, split, predict).accuracy)


def add_learning_curve(
    scores: ClassScores, data: ClassifierData, split: Split, predict: ClassPredictor, seed: int
) -> ClassScores:
    points = measure_training_sizes(
        data.examples, split, factorize(data.labels), lambda subset: score_folds(data, subset, predict).accuracy, seed
    )
    curve = LearningCurve("balanced accuracy", *points, tolerance=_ACCURACY_TOLERANCE, higher_is_better=True)
    return replace(scores, learning_curve=curve)


def make_evaluation(data: ClassifierData, split: Split, all_scores: list[ClassScores]) -> Evaluation:
    warnings = [*split.warnings, *find_recording_artifacts(data.examples, data.labels)]
    warnings += all_scores[0].find_scarce_classes()
    untested = sorted(set(data.labels.tolist()) - {row["truth"] for row in all_scores[0].rows})
    if untested:
        warnings.append(f"Not scored, because no fold has them in both training and test: {', '.join(untested)}.")
    return Evaluation(describe_split(split), all_scores, warnings)


def _fit_and_predict(
    data: ClassifierData, seed: int, train_mask: Array, test_indices: Array, *, with_detectors: bool
) -> list[Row]:
    model = data.fit(seed, train_mask, with_detectors)
    raise_if_interrupted(model)
    return [model.combine_results([result]) for result in data.predict_pieces(model, test_indices)]
