"""Evaluation of segmenters on held-out audio."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Integral
from typing import Any, NamedTuple

import numpy as np

from machinear.core import UNKNOWN, InputError, Message, Remedy, Row
from machinear.io.annotations.dataset import LabelledSpan
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.parallel import map_clips
from machinear.tasks.base import Scores, Table, format_percent
from machinear.tasks.networks.recipe import raise_if_interrupted
from machinear.tasks.segmentation.data import FoldSpan, UnlabelledSpan, select_labelled
from machinear.tasks.segmentation.metrics import compute_event_scores, iter_overlaps, rows_to_events
from machinear.tasks.segmentation.model import SegmenterModel
from machinear.tasks.splits import FOLD_COUNT, Split, factorize, make_requested_split, make_time_block_split

_MIN_RELIABLE_EVENTS = 30  # With fewer, one error moves F1 by over 0.02.
_TABLE_HEADINGS = {
    "By event": {
        "true_events": "true",
        "found_events": "found",
        "event_precision": "precision",
        "event_recall": "recall",
        "event_f1": "F1",
        "boundary_error_s": "boundary error",
    },
    "By time, and by the robot paper's areas": {
        "time_precision": "precision",
        "time_recall": "recall",
        "time_f1": "F1",
        "overlap_area": "overlap",
        "false_positive_area": "false pos.",
        "false_negative_area": "false neg.",
        "paper_f1": "paper's F1",
    },
}


class SpanPrediction(NamedTuple):
    """The rows that a model gave in `span`, and the fold that held it out, if any."""

    span: LabelledSpan
    rows: list[Row]
    fold: str | int | None = None


@dataclass(frozen=True, eq=False, repr=False)
class EventScores(Scores):
    """`rows` has each predicted event with its `truth` (empty if false), and each missed event with an empty `label`.

    A prediction in an `UnlabelledSpan` cannot be scored, and has the truth `UNKNOWN`.
    """

    kind = "segmenter"
    held_out: str
    max_hz: float
    predictions: list[SpanPrediction]

    @cached_property
    def figures(self) -> dict[str, Any]:
        figures: dict[str, Any] = {"held_out": self.held_out, "unscored_s": 0, "unscored_events": 0}
        comparisons = []
        for span, rows, _ in self.predictions:
            if isinstance(span, UnlabelledSpan):
                figures["unscored_s"] += span.duration_s
                figures["unscored_events"] += len(rows)
            else:
                comparisons.append((span.events, rows_to_events(rows), span.duration_s))
        return figures | compute_event_scores(comparisons)

    @property
    def headline(self) -> dict[str, str]:
        figures = self.figures
        headline = {
            "Event F1": f"{figures['event_f1']:.3f}",
            "True events found": f"{format_percent(figures['event_recall'])} of {figures['true_events']:,}",
            "Found events right": format_percent(figures["event_precision"]),
            "Edges off by": _format_metric(figures, "boundary_error_s"),
            "Sequence error": f"{figures['sequence_error']:.2%}",
        }
        if figures["unscored_s"]:
            headline["Found but not scored"] = f"{figures['unscored_events']:,}"
        return headline

    @property
    def tables(self) -> list[Table]:
        by_label = list(self.figures["classes"].items())
        if len(by_label) != 1:
            by_label.append(("(all)", self.figures))
        tables = []
        for title, headings in _TABLE_HEADINGS.items():
            lines = [[label, *(_format_metric(metrics, key) for key in headings)] for label, metrics in by_label]
            tables.append(Table(["label", *headings.values()], lines, title))
        return tables

    def list_warnings(self) -> list[str]:
        figures = self.figures
        warnings = []
        if figures["true_events"] < _MIN_RELIABLE_EVENTS:
            warnings.append(f"Only {figures['true_events']} events could be tested, so these figures are rough.")
        if figures["unscored_events"]:
            text = (
                f"{figures['unscored_events']:,} more events were found in {figures['unscored_s']:,.0f} s of sound "
                "that seems unlabelled, and any of them may be false."
            )
            remedy = Remedy("Label that sound, or count them all as false with {option}.", "--fully-labelled")
            warnings.append(Message(text, remedy))
        return warnings


def _format_metric(metrics: dict[str, Any], key: str) -> str:
    value = metrics[key]
    if value is None:
        return "-"
    if key.endswith("_s"):
        return f"{1000 * value:,.1f} ms"
    if key.endswith("_events"):
        return f"{value:,}"
    return f"{value:.1%}" if key.endswith("_area") else f"{value:.3f}"


def score_predictions(model: SegmenterModel, held_out: str, predictions: list[SpanPrediction]) -> EventScores:
    """Match the predicted events of each span to its true events."""
    table: list[Row] = []
    for span, rows, fold in predictions:
        events = rows_to_events(rows)
        matches = {pair.predicted: pair.true for pair in iter_overlaps(span.events, events) if pair.is_match}
        unmatched_truth = UNKNOWN if isinstance(span, UnlabelledSpan) else ""
        span_rows = [
            row | {"truth": matches[event].label if event in matches else unmatched_truth}
            for row, event in zip(rows, events)
        ]
        span_rows += [
            {"path": span.clip.path, "start": event.start_s, "end": event.end_s, "label": "", "truth": event.label}
            for event in set(span.events) - set(matches.values())
        ]
        fold_column = {} if fold is None else {"fold": fold}
        table += [row | fold_column for row in sorted(span_rows, key=lambda row: row["start"])]
    return EventScores(model.recipe, table, held_out, model.max_hz, predictions)


def predict_spans(
    model: SegmenterModel, spans: Sequence[LabelledSpan], channel: Channel, jobs: int | None
) -> list[SpanPrediction]:
    """Return the rows of `model` in each span that can be read."""
    clips = [span.clip for span in spans]
    results = map_clips(lambda reader, clip: list(model.iter_rows(reader, clip)), clips, channel=channel, jobs=jobs)
    return [SpanPrediction(spans[index], rows) for index, rows in results]


def predict_folds(
    train: Callable[[list[LabelledSpan]], SegmenterModel],
    spans: Sequence[LabelledSpan],
    split: Split,
    channel: Channel,
    jobs: int | None,
) -> tuple[SegmenterModel, list[SpanPrediction]]:
    """Return the last fold's model, and the held-out predictions of every fold."""
    model = None
    predictions = []
    for fold, train_mask, test_mask in split.iter_folds():
        model = train([spans[index] for index in np.flatnonzero(train_mask).tolist()])
        raise_if_interrupted(model)
        test_spans = [spans[index] for index in np.flatnonzero(test_mask).tolist()]
        predictions += [item._replace(fold=fold) for item in predict_spans(model, test_spans, channel, jobs)]
    if model is None:
        raise InputError("No fold has labelled sound for both training and testing.")
    return model, predictions


def choose_split(data: Sequence[LabelledSpan], cv: Any) -> tuple[list[LabelledSpan], Split, str]:
    """Return the labelled spans, their split, and a sentence that describes it.

    Args:
        cv: A fold count, or a splitter or index pairs over the recordings. None uses the `fold` column if any.
    """
    spans = select_labelled(data)
    if isinstance(cv, Integral):
        if int(cv) < 2:
            raise InputError(f"cv must be at least 2, got {cv}.")
        return _make_default_split(spans, int(cv))
    # The fold column can divide a recording, but `cv` indexes whole recordings, or their groups' parts.
    items = spans if cv is None else data
    keys = [(item.source, item.group, item.fold if cv is None and isinstance(item, FoldSpan) else "") for item in items]
    units = list(dict.fromkeys(keys))
    clips = [Clip(source, row={"fold": fold}) for source, _, fold in units]
    split = make_requested_split(clips, np.zeros(len(units), int), [group or "" for _, group, _ in units], cv)
    if split is None:
        return _make_default_split(spans, FOLD_COUNT)
    is_labelled = [not isinstance(item, UnlabelledSpan) for item in items]
    return spans, split.select(factorize(keys)[is_labelled]), f"Held out {split.describe()}."


def _make_default_split(spans: list[LabelledSpan], fold_count: int) -> tuple[list[LabelledSpan], Split, str]:
    """Hold out whole groups, else whole recordings, else blocks in time that are cut between events."""
    has_events = np.array([bool(span.events) for span in spans], bool)
    candidates = {"recordings": factorize([span.source for span in spans])}
    if any(span.group for span in spans):
        candidates = {"groups": factorize([span.group or span.source for span in spans])} | candidates
    for unit, members in candidates.items():
        if len(set(members[has_events])) > 1:
            is_background = ~np.isin(np.arange(members.max() + 1), members[has_events])
            split = make_time_block_split(is_background, fold_count).select(members)
            units = f"{members.max() + 1} whole {unit}"
            break
    else:
        spans = [part for span in spans for part in span.split(span.duration_s / fold_count)]
        if sum(bool(span.events) for span in spans) < 2:
            raise InputError("There are too few labelled events to hold any out. Label ten or more.")
        split = make_time_block_split(np.array([not span.events for span in spans]), fold_count)
        units = f"{len(spans)} blocks in time"
    return spans, split, f"{units} were held out, in {len(set(split.fold))} folds."
