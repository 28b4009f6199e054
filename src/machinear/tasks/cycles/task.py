"""The `cycle` task: learning a machine's repeating cycle from healthy sound, and evaluating it."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from itertools import compress, pairwise
from pathlib import Path
from typing import Any

import numpy as np

from machinear.core import UNKNOWN, Array, Audio, InputError, Row, Segment, classify_label, feedback, format_count
from machinear.io.annotations.dataset import load_labelled_spans
from machinear.io.annotations.files import find_label_file
from machinear.io.clips import Clip, resolve_clips
from machinear.io.recordings import Reader
from machinear.tasks.base import (
    ALL_COMMANDS,
    SAVED_MODEL_NOTICE,
    Evaluation,
    Recipe,
    Scores,
    Table,
    Task,
    declare_option,
    format_percent,
)
from machinear.tasks.cycles.fitting import RECOMMENDED_CYCLE_COUNT, fit_model
from machinear.tasks.cycles.model import ANOMALOUS, NORMAL, CycleModel
from machinear.tasks.detection.data import load_labelled_clips
from machinear.tasks.splits import make_requested_split

_FOLD_COUNT = 4  # Each fold's model still learns from three quarters of the cycles.
_TOUCHING_S = 0.01  # Rows of a table that are this close are one stretch of sound.


@dataclass(frozen=True)
class CycleData:
    """Sound for a cycle model.

    Attributes:
        clips: Recordings, or spans of them.
        is_faulty: For each clip, whether its label names a fault.
        events: The labelled steps of each recording that has any.
        groups: For each clip, its group for cross-validation; or empty.
    """

    clips: list[Clip]
    is_faulty: list[bool]
    events: dict[str | Audio, tuple[Segment, ...]] = field(default_factory=dict)
    groups: Sequence[str] = ()

    @property
    def healthy_clips(self) -> list[Clip]:
        return [clip for clip, is_faulty in zip(self.clips, self.is_faulty) if not is_faulty]

    def select_clips(self, mask: Array) -> CycleData:
        """Return the clips for which `mask` is true."""
        return CycleData(list(compress(self.clips, mask)), list(compress(self.is_faulty, mask)), self.events)


@dataclass(frozen=True, eq=False, repr=False)
class CycleScores(Scores):
    """Rows whose `truth` is ``normal`` or ``anomalous``: labelled clips, or cycles if all the sound is healthy."""

    kind = "cycle"

    @property
    def figures(self) -> dict[str, Any]:
        from sklearn.metrics import roc_auc_score

        is_faulty = np.array([row["truth"] == ANOMALOUS for row in self.rows])
        labels = np.array([row["label"] for row in self.rows])
        has_both = is_faulty.any() and not is_faulty.all()
        return {
            "normal_rows": int(np.sum(~is_faulty)),
            "anomalous_rows": int(is_faulty.sum()),
            "caught": float(np.mean(labels[is_faulty] == ANOMALOUS)) if is_faulty.any() else None,
            "false_alarms": None if is_faulty.all() else float(np.mean(labels[~is_faulty] != NORMAL)),
            "auc": float(roc_auc_score(is_faulty, [row["score"] for row in self.rows])) if has_both else None,
        }

    @property
    def headline(self) -> dict[str, str]:
        figures = self.figures
        names = {"caught": "Faults caught", "false_alarms": "False alarms"}
        headline = {name: format_percent(figures[key]) for key, name in names.items() if figures[key] is not None}
        if figures["auc"] is not None:
            headline["AUC"] = f"{figures['auc']:.3f}"
        return headline | {"Rows": f"{len(self.rows):,}"}


@dataclass(eq=False, repr=False, kw_only=True)
class Cycles(Task):
    """Learn a machine's repeating cycle and its steps. It needs no labels, no period and no recording of a fault."""

    kind = "cycle"
    recipes = {"default": Recipe()}  # noqa: RUF012

    threshold: float | None = declare_option(
        None, "Scores above this are anomalous. Default: the model's own, which is 1.", commands=ALL_COMMANDS
    )
    normal: list[str] | None = declare_option(  # noqa: RUF009
        None, "A label that means healthy; may repeat. Default: what the names say.", commands=ALL_COMMANDS
    )

    def load(self, X: Any, y: Any = None, groups: Any = None) -> CycleData:
        """Return the sound of `X` with its labels, which are optional.

        Timed labels name steps: label files, a table of events, or a `y` with one list of segments for each
        recording. Labels such as ``normal`` and ``fault`` say which clips are healthy.
        """
        clips = resolve_clips(X, self.rate_hz)
        has_segments = y is not None and any(isinstance(item, Segment | list | tuple) for item in y)
        if has_segments or (y is None and not self.normal and _is_table_of_steps(clips)):
            spans = load_labelled_spans(X, y, None, self.rate_hz)
            events = {span.source: span.events for span in spans}
            return CycleData([span.clip for span in spans], [False] * len(spans), events)
        health = load_labelled_clips(X, y, groups, self.normal, self.rate_hz)
        paths = [path for path in dict.fromkeys(clip.path for clip in health.clips) if path and find_label_file(path)]
        events = {span.source: span.events for span in load_labelled_spans(paths)} if paths else {}
        return CycleData(health.clips, health.faulty.tolist(), events, health.groups)

    def list_input_files(self, inputs: Sequence[Path], data: CycleData) -> Iterable[Path | str | Clip]:
        label_files = (find_label_file(source) for source in data.events if isinstance(source, str))
        return [*inputs, *data.clips, *filter(None, label_files)]

    def train(self, data: CycleData) -> CycleModel:
        if any(data.is_faulty):
            feedback.note(
                f"{sum(data.is_faulty)} of {len(data.clips)} clips are not labelled normal, and are left out."
            )
        model = self._fit(data)
        if (min_count := min(model.metadata["cycles"])) < RECOMMENDED_CYCLE_COUNT:
            subject = "One program has" if len(model.programs) > 1 else "The sound has"
            feedback.note(f"{subject} only {min_count} whole cycles, so its limits are rough. Give 30 or more.")
        if irregular_count := model.metadata["irregular_cycles"]:
            feedback.note(
                f"Left out {format_count(irregular_count, 'cycle')} with steps missing, repeated or out of order. "
                "Predict on the training sound to see where."
            )
        return model

    def _fit(self, data: CycleData) -> CycleModel:
        self.resolve_recipes()
        clips = _join_touching(data.healthy_clips)
        if not clips:
            raise InputError("There is no healthy sound to learn from.")
        events = [data.events.get(clip.source, ()) for clip in clips]
        model = fit_model(clips, events, max_hz=self.max_hz, channel=self.channel, seed=self.seed, jobs=self.jobs)
        return model.with_threshold(self.threshold)

    def describe(self, model: CycleModel) -> list[str | Table]:
        counts = model.metadata["cycles"]
        hop_s = model.framing.hop_s
        parts: list[str | Table] = [
            f"Learned {format_count(len(counts), 'program')} from {sum(counts):,} cycles, one every "
            f"{model.cycle_time_s:.3g} s, using frequencies up to {model.max_hz:,.0f} Hz."
        ]
        for number, (program, count) in enumerate(zip(model.programs, counts), 1):
            durations_s = program.intervals.centres[::2] * hop_s
            spreads_s = program.intervals.scales[::2] * hop_s
            lines = [
                [name, f"{start * hop_s:.2f} s", f"{duration_s:.2f} s", f"{spread_s:.2f} s"]
                for name, start, duration_s, spread_s in zip(
                    program.layout.names, program.layout.steps[:, 0], durations_s, spreads_s
                )
            ]
            title = f"Program {number} ({count:,} cycles)" if len(counts) > 1 else "Steps"
            parts.append(Table(["step", "starts at", "lasts", "varies by"], lines, title))
        return [*parts, f"Live, a cycle is reported at most {model.delay_s:.0f} s after it ends."]

    def cross_validate(self, data: CycleData, recipes: Sequence[Any] | None = None) -> Evaluation:
        """Hold out each fold of the `fold` column or of `cv`, or else each quarter of the sound in order."""
        [recipe] = self.resolve_recipes(recipes)
        split = make_requested_split(data.clips, data.is_faulty, data.groups or [""] * len(data.clips), self.cv)
        if split is None:
            data, folds = _split_into_blocks(data)
            held_out = f"Held out each of {_FOLD_COUNT} blocks of the healthy sound in turn."
        else:
            folds = list(split.iter_folds())
            held_out = f"Held out {split.describe()}."
        rows = []
        for name, train_mask, test_mask in feedback.track_progress(folds, "Testing", len(folds)):
            model = self._fit(data.select_clips(train_mask))
            fold_rows = self._predict_with_truth(model, data.select_clips(test_mask), by_clip=any(data.is_faulty))
            rows += [row | {"fold": name} for row in fold_rows]
        return _make_evaluation(held_out, recipe, rows, split.warnings if split else [])

    def test(self, model: CycleModel, data: CycleData) -> Evaluation:
        rows = self._predict_with_truth(model.with_threshold(self.threshold), data, by_clip=any(data.is_faulty))
        return _make_evaluation(SAVED_MODEL_NOTICE, model.recipe, rows, [])

    def find_clip_rows(self, model: CycleModel, clips: list[Clip]) -> list[list[Row]]:
        """Return the rows whose middle lies in each clip. Whole recordings are decoded, so that no cycle is cut."""
        rows_by_source = {}
        for source in feedback.track_progress(list(dict.fromkeys(clip.source for clip in clips)), "Listening"):
            rows_by_source[source] = model.predict_clips([Clip(source)], self.channel, None)
        return [
            [
                row
                for row in rows_by_source[clip.source]
                if clip.start_s <= (row["start"] + row["end"]) / 2 < (clip.end_s or np.inf)
            ]
            for clip in clips
        ]

    def _predict_with_truth(self, model: CycleModel, data: CycleData, by_clip: bool) -> list[Row]:
        rows = []
        for clip, is_faulty, cycles in zip(data.clips, data.is_faulty, self.find_clip_rows(model, data.clips)):
            selected = [select_worst_row(cycles, clip, model.threshold)] if by_clip else cycles
            rows += [row | {"truth": ANOMALOUS if is_faulty else NORMAL} for row in selected]
        return rows


def select_worst_row(rows: list[Row], clip: Clip, threshold: float) -> Row:
    """Return the row that stands for a clip. A clip with no cycle is ``unknown``, and scores the `threshold`."""
    if rows:
        return max(rows, key=lambda row: (row["label"] == ANOMALOUS, row["label"] == UNKNOWN, row["score"]))
    times = {"path": clip.path, "start": clip.start_s, "end": clip.end_s}
    return times | {"label": UNKNOWN, "score": threshold, "cause": "", "change": "no whole cycle", "program": None}


def _make_evaluation(held_out: str, recipe: str, rows: list[Row], warnings: Sequence[str]) -> Evaluation:
    if not rows:
        raise InputError("No whole cycle was found in the test sound.")
    if not any(row["truth"] == ANOMALOUS for row in rows):
        warnings = [*warnings, "No sound is labelled as a fault, so this shows only the false alarms."]
    return Evaluation(held_out, [CycleScores(recipe, rows)], list(warnings))


def _is_table_of_steps(clips: list[Clip]) -> bool:
    """Return whether `clips` are timed rows whose labels name steps, and do not say which sound is healthy."""
    labels = {(clip.row or {}).get("label") for clip in clips if clip.end_s is not None} - {None, ""}
    return bool(labels) and not any(classify_label(label) == "healthy" for label in labels)


def _join_touching(clips: list[Clip]) -> list[Clip]:
    """Return `clips` with the spans of one recording that touch or overlap joined, so that no cycle is cut."""
    joined: dict[str | Audio, list[Clip]] = defaultdict(list)
    for clip in sorted(clips, key=lambda clip: clip.start_s):
        spans = joined[clip.source]
        if spans and clip.start_s <= (spans[-1].end_s or np.inf) + _TOUCHING_S:
            end_s = clip.end_s and spans[-1].end_s and max(clip.end_s, spans[-1].end_s)
            spans[-1] = replace(spans[-1], end_s=end_s)
        else:
            spans.append(Clip(clip.source, clip.start_s, clip.end_s))
    return [span for spans in joined.values() for span in spans]


def _split_into_blocks(data: CycleData) -> tuple[CycleData, list[tuple[str | int, Array, Array]]]:
    """Return `data` with long clips divided if there are few, and each fold's name, training mask and test mask."""
    healthy = data.healthy_clips
    if len(healthy) < _FOLD_COUNT:
        healthy = [part for clip in healthy for part in _split_clip(clip)]
    faulty = list(compress(data.clips, data.is_faulty))
    folds = np.r_[np.arange(len(healthy)) * _FOLD_COUNT // max(1, len(healthy)), np.arange(len(faulty)) % _FOLD_COUNT]
    divided = CycleData(healthy + faulty, [False] * len(healthy) + [True] * len(faulty), data.events)
    return divided, [(fold + 1, folds != fold, folds == fold) for fold in range(_FOLD_COUNT)]


def _split_clip(clip: Clip) -> list[Clip]:
    with Reader(clip.source) as reader:
        end_s = clip.end_s or reader.count_frames() / reader.rate_hz
    edges_s = np.linspace(clip.start_s, end_s, _FOLD_COUNT + 1).tolist()
    return [Clip(clip.source, start_s, stop_s) for start_s, stop_s in pairwise(edges_s)]
