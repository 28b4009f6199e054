"""The `segmenter` task: loading, training and evaluation."""

from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from machinear.core import InputError, feedback
from machinear.io.annotations.dataset import LabelledSpan, list_input_files
from machinear.io.channels import Channel, unwrap_channel
from machinear.io.parallel import select_common_channel
from machinear.tasks.base import ALL_COMMANDS, SAVED_MODEL_NOTICE, Evaluation, Table, Task, declare_option
from machinear.tasks.papers.robot import RobotCnn, RobotMlp
from machinear.tasks.segmentation.data import (
    UnlabelledSpan,
    group_durations,
    load_spans,
    select_labelled,
    split_unlabelled,
)
from machinear.tasks.segmentation.evaluation import choose_split, predict_folds, predict_spans, score_predictions
from machinear.tasks.segmentation.fitting import FrameSegmenterRecipe
from machinear.tasks.segmentation.framing import TrainingData
from machinear.tasks.segmentation.model import SegmenterModel

RECIPES = {
    "default": FrameSegmenterRecipe(),
    "robot-cnn1": RobotCnn(table=1),
    "robot-cnn2": RobotCnn(table=2),
    "robot-cnn3": RobotCnn(table=3),
    "robot-mlp": RobotMlp(),
}
"""Each has ``fit(training)``, which returns the `method`, `rate_hz` and `max_hz` of a `SegmenterModel`."""

_PROBE_RECIPE = FrameSegmenterRecipe(width=32, steps=120)  # Fast; it only searches gaps for unlabelled events.
_MAX_CLASSES = 200  # More labels suggest free text or an identifier column.
_MIN_CLASS_EVENTS = 3  # A class with fewer events gets a note.
_MAX_LISTED_LABELS = 8  # Keeps a message short.


@dataclass(eq=False, repr=False, kw_only=True)
class Segmentation(Task):
    """Learn to find and name events, from recordings with a label file beside each, or from a table."""

    kind = "segmenter"
    recipes = RECIPES

    target: str | None = declare_option(
        None, "The table's column that holds the classes. Default: label, or else cluster.", commands=ALL_COMMANDS
    )
    fully_labelled: bool = declare_option(
        False, "Take all sound with no label as background, even where it holds many events.", commands=ALL_COMMANDS
    )

    def load(self, X: Any, y: Any = None, groups: Any = None) -> list[LabelledSpan]:
        """Return the labelled and unlabelled spans of `X`. `y` has one list of segments for each recording."""
        return load_spans(X, y, groups, self.target, self.rate_hz, self.parts)

    def parts(self, recordings: list[LabelledSpan]) -> list[LabelledSpan]:
        """Return `recordings` as spans, of which those with unlabelled events are `UnlabelledSpan`."""
        if self.fully_labelled:
            return recordings
        channel = self._select_channel(recordings)
        return split_unlabelled(recordings, partial(self._train_recipe, "default", _PROBE_RECIPE, channel))

    def _select_channel(self, data: Sequence[LabelledSpan]) -> Channel:
        return select_common_channel([span.clip for span in data], self.channel)

    def list_input_files(self, inputs: Sequence[Path], data: Any) -> Iterable[Path | str]:
        return list_input_files(inputs)

    def train(self, data: Sequence[LabelledSpan]) -> SegmenterModel:
        [(name, recipe)] = self.resolve_recipes().items()
        return self._train_recipe(name, recipe, self._select_channel(data), select_labelled(data))

    def _train_recipe(self, name: str, recipe: Any, channel: Channel, data: Sequence[LabelledSpan]) -> SegmenterModel:
        durations_s = group_durations(data)
        _validate_classes(durations_s)
        training = TrainingData(data, tuple(durations_s), self.max_hz, channel, self.seed, self.jobs)
        method, rate_hz, max_hz = recipe.fit(training)
        metadata = {
            "events": {label: len(values) for label, values in durations_s.items()},
            "median_duration_s": {label: round(float(np.median(values)), 4) for label, values in durations_s.items()},
            "labelled_s": round(sum(span.duration_s for span in data), 3),
            "settings": asdict(recipe),
            "seed": int(self.seed),
        }
        return SegmenterModel(
            recipe=name,
            rate_hz=rate_hz,
            max_hz=max_hz,
            metadata=metadata | training.metadata,
            classes=training.classes,
            method=method,
            channel=unwrap_channel(channel),
        )

    def describe(self, model: SegmenterModel) -> list[str | Table]:
        counts = model.metadata["events"]
        medians_s = model.metadata["median_duration_s"]
        lines = [[label, count, f"{medians_s[label]:.3g} s"] for label, count in counts.items()]
        return [
            f"Learned from {sum(counts.values()):,} events in {model.metadata['labelled_s']:,.0f} s of sound, "
            f"listening up to {model.max_hz:,.0f} Hz.",
            Table(["label", "events", "typical"], lines),
            f"Live, an event is reported at most {model.method.delay_s:.1f} s after it ends.",
        ]

    def cross_validate(self, data: Sequence[LabelledSpan], recipes: Sequence[Any] | None = None) -> Evaluation:
        channel = self._select_channel(data)
        selected = self.resolve_recipes(recipes)
        spans, split, held_out = choose_split(data, self.cv)
        unlabelled = [span for span in data if isinstance(span, UnlabelledSpan)]
        scores = []
        for name, recipe in selected.items():
            train = partial(self._train_recipe, name, recipe, channel)
            model, predictions = predict_folds(train, spans, split, channel, self.jobs)
            predictions += predict_spans(model, unlabelled, channel, self.jobs)
            scores.append(score_predictions(model, held_out, predictions))
        return Evaluation(held_out, scores, [*split.warnings, *scores[0].list_warnings()])

    def test(self, model: SegmenterModel, data: Sequence[LabelledSpan]) -> Evaluation:
        labels = list(group_durations(data))
        if labels and not set(labels) & set(model.classes):
            raise InputError(
                f"The model knows {', '.join(model.classes)}, but these labels are {_format_labels(labels)}."
            )
        predictions = predict_spans(model, data, model.resolve_channel(self.channel), self.jobs)
        if not predictions:
            raise InputError("None of the labelled sound could be read.")
        scores = score_predictions(model, "", predictions)
        return Evaluation(SAVED_MODEL_NOTICE, [scores], scores.list_warnings())


def _validate_classes(durations_s: dict[str, list[float]]) -> None:
    if not durations_s:
        raise InputError("There are no labelled events to learn from. Label ten or more, each with start and end.")
    if len(durations_s) > _MAX_CLASSES:
        raise InputError(
            f"There are {len(durations_s)} different labels; the limit is {_MAX_CLASSES}. "
            "Give events of one kind the same label."
        )
    rare_labels = [label for label, values in durations_s.items() if len(values) < _MIN_CLASS_EVENTS]
    if rare_labels:
        names = _format_labels(rare_labels)
        feedback.note(f"Only one or two events are labelled {names}. Expect to miss such events, or label more.")


def _format_labels(labels: list[str]) -> str:
    text = ", ".join(map(repr, labels[:_MAX_LISTED_LABELS]))
    return f"{text} and {len(labels) - _MAX_LISTED_LABELS} more" if len(labels) > _MAX_LISTED_LABELS else text
