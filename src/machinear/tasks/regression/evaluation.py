"""Cross-validation of a regressor, and its metrics."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np

from machinear.core import UNKNOWN, Array, InputError, Row
from machinear.tasks.base import Evaluation, Scores, Table, format_percent
from machinear.tasks.evaluation import (
    LearningCurve,
    describe_split,
    find_duplicates,
    measure_training_sizes,
    predict_held_out,
)
from machinear.tasks.regression.fitting import MAX_LEVEL_COUNT, RegressorData
from machinear.tasks.splits import FOLD_COUNT, Split

type ValuePredictor = Callable[[Array, Array], list[Row]]
"""Trains on a mask of pieces, and returns `label`, `value`, `low` and `high` for the pieces at some indices."""

_ERROR_TOLERANCE = 0.01  # Of the range. A smaller shortfall on a learning curve is within its sampling noise.


@dataclass(frozen=True, eq=False, repr=False)
class RegressionScores(Scores):
    """Estimates for labelled pieces. Each row has `truth` and `value`. Metrics include the rows that are `unknown`.

    Attributes:
        target: The target's name.
        span: The width of the target's range, to which relative metrics refer.
    """

    kind = "regressor"
    target: str
    span: float
    learning_curve: LearningCurve | None = None

    @cached_property
    def figures(self) -> dict[str, Any]:
        truths = np.array([row["truth"] for row in self.rows])
        errors = np.array([row["value"] for row in self.rows]) - truths
        figures = _compute_metrics(self.rows)
        figures["relative_error"] = figures["error"] / self.span
        figures["rms_error"] = float(np.sqrt(np.mean(errors**2)))
        figures["constant_error"] = float(np.abs(truths - np.median(truths)).mean())
        figures["r2"] = float(1 - np.mean(errors**2) / truths.var()) if np.ptp(truths) else None
        if self.learning_curve:
            figures["learning_curve"] = self.learning_curve.to_dict()
        return figures

    @property
    def headline(self) -> dict[str, str]:
        return {
            "Mean absolute error": _format_number(self.figures["error"]),
            "Of the range": format_percent(self.figures["relative_error"]),
            "Error of a constant": _format_number(self.figures["constant_error"]),
            "90% interval covers": format_percent(self.figures["coverage"]),
            "Interval width": _format_number(self.figures["width"]),
            "Unknown": format_percent(self.figures["unknown"]),
        }

    @property
    def tables(self) -> list[Table]:
        strata = assign_strata(np.array([row["truth"] for row in self.rows]))
        lines = []
        for stratum in sorted(set(strata.tolist())):
            rows = [self.rows[index] for index in np.flatnonzero(strata == stratum)]
            truths = [row["truth"] for row in rows]
            figures = _compute_metrics(rows)
            lines.append(
                [
                    " to ".join(dict.fromkeys([f"{min(truths):g}", f"{max(truths):g}"])),
                    len(rows),
                    *(_format_number(figures[key]) for key in ("error", "bias", "width")),
                    *(format_percent(figures[key]) for key in ("coverage", "unknown")),
                ]
            )
        header = [self.target, "pieces", "error", "bias", "width", "covered", "unknown"]
        tables = [Table(header, lines, "By true value")]
        return [*tables, self.learning_curve.to_table()] if self.learning_curve else tables


def _format_number(value: float | None) -> str:
    return "-" if value is None else np.format_float_positional(value, 3, fractional=False, trim="-")


def _compute_metrics(rows: list[Row]) -> dict[str, Any]:
    truths, values, lows, highs = np.array(
        [[row[key] for key in ("truth", "value", "low", "high")] for row in rows], float
    ).T
    has_intervals = not np.isnan(lows).any()
    return {
        "clips": len(rows),
        "error": float(np.abs(values - truths).mean()),
        "bias": float(np.mean(values - truths)),
        "coverage": float(np.mean((lows <= truths) & (truths <= highs))) if has_intervals else None,
        "width": float(np.mean(highs - lows)) if has_intervals else None,
        "unknown": sum(row["label"] == UNKNOWN for row in rows) / len(rows),
    }


def assign_strata(targets: Array) -> Array:
    """Return an increasing code for each target: its value if there are few, else its quantile range."""
    values, codes = np.unique(targets, return_inverse=True)
    return codes if len(values) <= MAX_LEVEL_COUNT else codes * FOLD_COUNT // len(values)


def cross_validate(
    data: RegressorData, split: Split, predictors: dict[str, ValuePredictor], learning_curve_seed: int | None
) -> Evaluation:
    """Score each of `predictors` on the folds of `split`. With `learning_curve_seed`, add a learning curve."""
    all_scores = []
    for name, predict in predictors.items():
        scores = _score_folds(data, name, split, predict)
        if learning_curve_seed is not None:
            points = measure_training_sizes(
                data.examples,
                split,
                assign_strata(data.targets),
                lambda subset: _score_folds(data, name, subset, predict).figures["error"],  # noqa: B023
                learning_curve_seed,
            )
            tolerance = _ERROR_TOLERANCE * scores.span
            curve = LearningCurve("mean absolute error", *points, tolerance=tolerance, higher_is_better=False)
            scores = replace(scores, learning_curve=curve)
        all_scores.append(scores)
    warnings = [*split.warnings, *find_duplicates(data.examples, data.targets)]
    warnings += _describe_extrapolation(data, split, all_scores[0].rows)
    return Evaluation(describe_split(split), all_scores, warnings)


def _score_folds(data: RegressorData, name: str, split: Split, predict: ValuePredictor) -> RegressionScores:
    has_target = ~np.isnan(data.targets)

    def predict_fold(train_mask: Array, test_indices: Array) -> dict[int, Row]:
        train_mask = train_mask & has_target
        indices = test_indices[has_target[test_indices]]
        if len(set(data.targets[train_mask].tolist())) < 2 or not len(indices):
            return {}
        rows = predict(train_mask, indices)
        return {index: row | {"truth": float(data.targets[index])} for index, row in zip(indices.tolist(), rows)}

    rows, _ = predict_held_out(data.examples, split, predict_fold, f"Testing {name}")
    if not rows:
        raise InputError(f"With {split.describe()} held out, no fold trains on two values of {data.target}.")
    return RegressionScores(name, rows, data.target, float(np.ptp(data.targets[has_target])))


def _describe_extrapolation(data: RegressorData, split: Split, rows: list[Row]) -> list[str]:
    """Return a warning if some rows lie outside the range of their fold's training targets."""
    training_targets = {name: data.targets[train_mask] for name, train_mask, _ in split.iter_folds()}
    ranges = {name: (np.fmin.reduce(values), np.fmax.reduce(values)) for name, values in training_targets.items()}
    inner_rows = [row for row in rows if ranges[row["fold"]][0] <= row["truth"] <= ranges[row["fold"]][1]]
    if len(inner_rows) == len(rows):
        return []
    warning = (
        f"{len(rows) - len(inner_rows)} of {len(rows)} held-out pieces lie outside the range that their fold was "
        "trained on, so these figures are pessimistic for values within the learned range."
    )
    if inner_rows:
        figures = _compute_metrics(inner_rows)
        warning += f" On the others, the error is {_format_number(figures['error'])}"
        warning += "." if figures["coverage"] is None else f" and the interval covers {figures['coverage']:.0%}."
    return [warning]
