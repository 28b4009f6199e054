"""Report sections that are built from prediction rows: audio excerpts and timelines."""

import os
from collections import defaultdict
from collections.abc import Callable, Sequence

from matplotlib.axes import Axes

from machinear.core import Audio, InputError, Row, feedback
from machinear.io.channels import Channel
from machinear.io.recordings import read
from machinear.reports.page import MAX_AUDIO_S, Exhibit, Report
from machinear.reports.plots import create_figure, draw_spectrogram

_MAX_TIMELINES = 6  # Keeps the page short.
_MIN_TIMELINE_ROWS = 5  # Fewer rows show no trend.
_MAX_SPECTROGRAM_S = 300.0  # A spectrogram holds all its sound in memory.


def format_row_location(row: Row) -> str:
    """Return the file name and start time of `row`, such as ``pump.wav at 12 s``."""
    return f"{os.path.basename(row['path'] or 'array')} at {row['start']:g} s"


def read_excerpt(row: Row, channel: Channel = None, max_duration_s: float = MAX_AUDIO_S) -> Audio | None:
    """Return the start of a row's sound, or None if it cannot be read."""
    if not row["path"] or row["end"] is None:
        return None
    try:
        with feedback.use_listener(feedback.Collector()):
            audio = read(row["path"], row["start"], min(row["end"], row["start"] + max_duration_s), channel=channel)
    except InputError:
        return None
    return audio if len(audio.samples) else None


def make_exhibit(row: Row, title: str, channel: Channel = None) -> Exhibit:
    """Return a card with the location of `row`, and its audio and spectrogram if it can be read."""
    audio = read_excerpt(row, channel)
    if audio is None:
        return Exhibit(title, format_row_location(row))
    with create_figure(1.7, width=3.4) as (figure, axes):
        draw_spectrogram(axes, audio, row["start"], columns=300)
    return Exhibit(title, format_row_location(row), audio, figure)


def add_timelines(
    report: Report, rows: Sequence[Row], draw: Callable[[Axes, list[Row]], None], caption: str, channel: Channel
) -> None:
    """Plot the longest recordings over time. If they hold less than half of `rows`, plot all rows by index instead.

    Args:
        draw: Plots rows on the axes, with their `start` and `end` as x coordinates.
    """
    rows_by_path = defaultdict(list)
    for row in rows:
        if row["end"] is not None:
            rows_by_path[row["path"]].append(row)
    timelines = [timeline for timeline in rows_by_path.values() if len(timeline) >= _MIN_TIMELINE_ROWS]
    timelines = sorted(timelines, key=len, reverse=True)[:_MAX_TIMELINES]
    if 2 * sum(map(len, timelines)) < len(rows) and len(rows) >= _MIN_TIMELINE_ROWS:
        with create_figure(2.4) as (figure, axes):
            draw(axes, [row | {"start": index, "end": index + 1} for index, row in enumerate(rows)])
            axes.set(xlabel="Row, in the order given", xlim=(0, len(rows)))
        report.add_plot(figure, caption)
        return
    for timeline in timelines:
        timeline.sort(key=lambda row: row["start"])
        span = timeline[0] | {"end": max(row["end"] for row in timeline)}
        is_short = span["end"] - span["start"] <= _MAX_SPECTROGRAM_S
        audio = read_excerpt(span, channel, _MAX_SPECTROGRAM_S) if is_short else None
        with create_figure(3.8 if audio else 2.4, 2 if audio else 1, sharex=True, squeeze=False) as (figure, grid):
            if audio:
                draw_spectrogram(grid[0, 0], audio, span["start"])
            grid[0, 0].set(title=os.path.basename(span["path"] or "array"), xlabel="")
            draw(grid[-1, 0], timeline)
            grid[-1, 0].set(xlabel="Time (s)", xlim=(span["start"], span["end"]))
        report.add_plot(figure, caption)
