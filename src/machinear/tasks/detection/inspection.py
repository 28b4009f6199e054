"""Passing or failing units at the end of a line, each by its own recording."""

from dataclasses import replace
from typing import Any

from machinear.core import UNKNOWN, InputError, Remedy, Row, feedback
from machinear.io.channels import Channel
from machinear.io.clips import Clip, resolve_clips
from machinear.runtime import batch
from machinear.runtime.model import add_clip_columns
from machinear.tasks.detection.base import DetectorModel
from machinear.tasks.detection.units import compute_unit_verdict

_UNIT_COLUMN = "\0unit"  # No table can have this heading.


def inspect(
    model: Any,
    inputs: Any,
    *,
    threshold: float | None = None,
    rate_hz: int | None = None,
    channel: Channel = None,
    jobs: int | None = None,
) -> list[Row]:
    """Return one row for each recording, or each row of a table, with its `verdict`: pass, fail or unknown.

    Args:
        model: A detector, frozen or as a fitted estimator.
        inputs: Recordings, directories, tables or arrays.
        threshold: Replaces the model's threshold.
        rate_hz: The sample rate of arrays.
        channel: The channel to read.
        jobs: The number of cores.
    """
    model, rate_hz, channel = batch.resolve_model(model, rate_hz, channel)
    if not isinstance(model, DetectorModel):
        raise InputError(
            f"Units are inspected by a detector, and this is a {model.kind}.", Remedy("Make one with: train detector")
        )
    model = model.with_threshold(threshold)
    clips = resolve_clips(inputs, rate_hz)
    if not clips:
        raise InputError("There is nothing to inspect.")
    rows_by_unit: list[list[Row]] = [[] for _ in clips]
    tagged = [replace(clip, row=(clip.row or {}) | {_UNIT_COLUMN: index}) for index, clip in enumerate(clips)]
    with feedback.use_listener(feedback.ProgressOnlyListener()) as listener:
        try:
            for row in batch.predict(model, tagged, channel=channel, every_s=model.piece_s, jobs=jobs):
                rows_by_unit[row[_UNIT_COLUMN]].append(row)
        except InputError:
            if not listener.failures:
                raise
    for message in listener.notes:
        feedback.note(message)
    return [_make_unit_row(clip, rows, model.threshold, listener.failures) for clip, rows in zip(clips, rows_by_unit)]


def _make_unit_row(clip: Clip, rows: list[Row], threshold: float, failures: list[InputError]) -> Row:
    """A unit that cannot be read still gets its row, so that none goes unreported."""
    if not rows or "problem" in rows[0]:
        reason = next((error.message for error in failures if clip.path and clip.path in error.message), "not read")
        rows = [{"label": UNKNOWN, "score": 2 * threshold, "problem": reason, "start": clip.start_s, "end": clip.end_s}]
    span = {"start": 0.0, "end": (rows[-1]["end"] or clip.start_s) - clip.start_s}
    return add_clip_columns(span | compute_unit_verdict(rows, threshold), clip)
