"""The regression task."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from machinear.core import Array, InputError, Row
from machinear.core.errors import Remedy
from machinear.io.acquisition import get_acquisition
from machinear.io.tables.cells import parse_number
from machinear.tasks.base import ALL_COMMANDS, SAVED_MODEL_NOTICE, Evaluation, Table, Task, declare_option
from machinear.tasks.datasets import LabelledClips, load_labelled_clips, resolve_groups, to_clips
from machinear.tasks.evaluation import LEARNING_CURVE_HELP, predict_labelled_clips
from machinear.tasks.examples import Examples
from machinear.tasks.regression.evaluation import RegressionScores, ValuePredictor, cross_validate
from machinear.tasks.regression.fitting import RegressorData, RegressorRecipe
from machinear.tasks.regression.model import RegressorModel

RECIPES = {"default": RegressorRecipe()}

_MAX_PIECE_COUNT = 10_000  # A piece's features take 11 kB, and the heads gain nothing from more pieces.


@dataclass(eq=False, repr=False, kw_only=True)
class Regression(Task):
    """Learn to estimate a number, such as a speed or a feed, from a table's column."""

    kind = "regressor"
    recipes = RECIPES

    target: str = declare_option("label", "The table's column that holds the numbers.", commands=ALL_COMMANDS)
    piece_s: float | None = declare_option(
        None, "Cut into pieces of this many seconds. Default: from the data.", flag="--every"
    )
    learning_curve: bool = declare_option(False, LEARNING_CURVE_HELP, commands=("evaluate",))

    def load(self, X: Any, y: Any = None, groups: Any = None) -> LabelledClips:
        """Return clips whose labels are numbers. A label is empty if a tachometer or a log gives the target, `rpm`."""
        if y is None and self.target.casefold() == "rpm":
            clips = to_clips(X, self.rate_hz)
            acquisitions = [get_acquisition(clip.source) for clip in clips]
            if any(acquisition.tacho is not None or acquisition.log_path for acquisition in acquisitions):
                return LabelledClips(clips, [""] * len(clips), resolve_groups(clips, groups))
        data = load_labelled_clips(X, y, groups, target=self.target, rate_hz=self.rate_hz)
        for label in dict.fromkeys(data.labels):
            if parse_number(label) is None:
                raise InputError(
                    f"A regressor needs a finite number for each clip, and {self.target!r} has the value {label!r}.",
                    Remedy("Choose a table's numeric column with {option}.", "--target"),
                )
        return data

    def prepare_data(self, data: LabelledClips) -> RegressorData:
        """Return `data` as pieces, features and targets."""
        options: Any = {"piece_s": self.piece_s, "max_hz": self.max_hz, "channel": self.channel, "jobs": self.jobs}
        key = tuple(options.values())
        if key not in data.cache:
            examples = Examples(data.clips, max_piece_count=_MAX_PIECE_COUNT, **options)
            data.cache[key] = RegressorData(examples, _parse_targets(data), data.groups, self.target)
        return data.cache[key]

    def train(self, data: LabelledClips) -> RegressorModel:
        [(name, recipe)] = self.resolve_recipes().items()
        return self.prepare_data(data).fit(name, recipe)

    def describe(self, model: RegressorModel) -> list[str | Table]:
        card = model.card()
        evidence = "the positions of spectral lines and " if model.alignment_head else ""
        return [
            f"Learned {model.target} from {model.min_value:g} to {model.max_value:g}, from {card['clips']:,} pieces "
            f"of {model.piece_s:g} s, listening up to {model.max_hz:g} Hz. It uses {evidence}the broad spectrum.",
            f"Mean absolute error {card['held_out_error']:g} ({card['held_out_error'] / model.posterior.span:.1%} of "
            f"the range), and 90% intervals {card['held_out_width']:g} wide, holding out {card['held_out']}.",
            *card["warnings"],
        ]

    def cross_validate(self, data: LabelledClips, recipes: Sequence[Any] | None = None) -> Evaluation:
        pieces = self.prepare_data(data)
        methods = self.resolve_recipes(recipes).items()
        return self.score_predictors(
            data, {name: partial(_fit_and_predict, pieces, name, recipe) for name, recipe in methods}
        )

    def score_predictors(self, data: LabelledClips, predictors: dict[str, ValuePredictor]) -> Evaluation:
        """Cross-validate functions that predict the pieces of ``prepare_data(data)``."""
        pieces = self.prepare_data(data)
        split = pieces.examples.make_requested_split(_parse_targets(data), data.groups, self.cv) or pieces.make_split()
        return cross_validate(pieces, split, predictors, self.seed if self.learning_curve else None)

    def test(self, model: RegressorModel, data: LabelledClips) -> Evaluation:
        rows = []
        for row in predict_labelled_clips(model, data, list(map(parse_number, data.labels)), self.channel, self.jobs):
            del row["group"]
            truth = row.get("rpm") if row["truth"] is None else row["truth"]
            if truth is not None and row["value"] is not None:
                rows.append(row | {"truth": truth})
        if not rows:
            raise InputError(f"No piece has both a signal and a value of {self.target}.")
        scores = RegressionScores(model.recipe, rows, model.target, model.posterior.span)
        outside_count = sum(not model.min_value <= row["truth"] <= model.max_value for row in rows)
        warning = (
            f"{outside_count} of {len(rows)} pieces lie outside the learned range, "
            f"{model.min_value:g} to {model.max_value:g}."
        )
        return Evaluation(SAVED_MODEL_NOTICE, [scores], [warning] if outside_count else [])


def _parse_targets(data: LabelledClips) -> Array:
    return np.array(list(map(parse_number, data.labels)), float)


def _fit_and_predict(
    data: RegressorData, name: str, recipe: RegressorRecipe, train_mask: Array, test_indices: Array
) -> list[Row]:
    model = data.fit(name, recipe, train_mask)
    results = model.predict_from_features(data.examples.extract_features(model.features)[test_indices])
    return [model.combine_results([result]) for result in results]
