"""Report sections for a segmenter: events over the spectrogram, their timing, and errors."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from machinear.core import UNKNOWN, Audio, InputError, Row, Segment
from machinear.dsp.spectra import resample
from machinear.io.channels import Channel
from machinear.io.recordings import read
from machinear.reports.page import Exhibit, Report
from machinear.reports.plots import create_figure, draw_spectrogram, get_colour
from machinear.tasks.segmentation.evaluation import EventScores
from machinear.tasks.segmentation.metrics import rows_to_events
from machinear.tasks.segmentation.model import SegmenterModel

_EVENTS_PER_TIMELINE = 16  # Each event stays wide enough to see.
_MAX_TIMELINE_S = 180.0  # Bounds the audio in memory.
_TIMELINE_COUNT = 3  # With `_MAX_CLIPS`, bounds the size of the page.
_MAX_CLIPS = 6
_MAX_PLOTTED_LABELS = 10  # The size of the palette.

type _ReadAudio = Callable[[str, float, float], Audio]
type _TimesByLabel = dict[str, list[float]]


def add_predictions(report: Report, model: SegmenterModel, rows: Sequence[Row], *, channel: Channel = None) -> None:
    """Add counts, durations and cycle times, timelines, and clips of the lowest-scoring events."""
    rows = [row for row in rows if row.get("label") in model.classes]
    if not rows:
        report.add_callout(f"No events were found. The model listens for: {', '.join(model.classes)}.")
        return
    rows_by_path = defaultdict(list)
    for row in rows:
        rows_by_path[row.get("path")].append(row)
    read_audio = partial(_read_band_limited, model.resolve_channel(channel), model.max_hz)
    durations_s, cycle_times_s = _measure_timing(rows, model.classes)
    figures = {
        "Events": f"{len(rows):,}",
        "Recordings with events": f"{len(rows_by_path):,}",
        "Time in events": _format_duration(sum(map(sum, durations_s.values()))),
        "Scored below 0.5": f"{sum(row['score'] < 0.5 for row in rows):,}",
    }
    report.add_figures(figures)
    report.add_table(
        ["Label", "Count", "Median duration", "5% to 95%", "Median cycle time", "5% to 95%"],
        (
            [label, f"{len(values):,}", *_format_percentiles(values), *_format_percentiles(cycle_times_s[label])]
            for label, values in durations_s.items()
        ),
    )
    report.add_text("A cycle time runs from the start of one event to the start of the next with the same label.")
    indices = np.arange(_TIMELINE_COUNT) * len(rows) // _TIMELINE_COUNT
    for index in np.unique(indices - indices % _EVENTS_PER_TIMELINE):
        row = rows[index]
        if row.get("path"):
            _add_timeline(report, row, {"found": rows_to_events(rows_by_path[row["path"]])}, model.classes, read_audio)
    _add_timing_plot(report, rows, durations_s, cycle_times_s, has_time_axis=len(rows_by_path) == 1)
    _add_clips(report, "Least certain events", sorted(rows, key=lambda row: row["score"]), read_audio)


def add_scores(report: Report, scores: EventScores, channel: Channel = None) -> None:
    """Add timelines and clips of some errors."""
    read_audio = partial(_read_band_limited, channel, scores.max_hz)
    report.add_text("An event is right if it has the true label and shares over half of their joint time.")
    errors = [row for row in scores.rows if row["truth"] not in (row["label"], UNKNOWN)]
    for row in errors[:: -(-len(errors) // _TIMELINE_COUNT)] if errors else scores.rows[:1]:
        if row["path"]:
            predictions = [item for item in scores.predictions if item.span.source == row["path"]]
            tracks = {
                "found": [event for item in predictions for event in rows_to_events(item.rows)],
                "true": [event for item in predictions for event in item.span.events],
            }
            _add_timeline(report, row, tracks, list(scores.figures["classes"]), read_audio)
    _add_clips(report, "Mistakes", errors, read_audio)


def _read_band_limited(channel: Channel, max_hz: float, path: str, start_s: float, end_s: float) -> Audio:
    """Return a span of a recording, downsampled if its bandwidth is far above `max_hz`."""
    audio = read(path, start_s, end_s, channel=channel)
    rate_hz = int(max(1000, round(2.4 * max_hz, -2)))
    if rate_hz > 0.7 * audio.rate_hz or not len(audio.samples):
        return audio
    return Audio(resample(audio.samples, audio.rate_hz, rate_hz), rate_hz)


def _measure_timing(rows: Sequence[Row], classes: Sequence[str]) -> tuple[_TimesByLabel, _TimesByLabel]:
    """Return each label's durations and cycle times, in seconds."""
    durations_s: _TimesByLabel = {label: [] for label in classes}
    cycle_times_s: _TimesByLabel = {label: [] for label in classes}
    starts_s = defaultdict(list)
    for row in rows:
        durations_s[row["label"]].append(row["end"] - row["start"])
        starts_s[row.get("path"), row["label"]].append(row["start"])
    for (_, label), values in starts_s.items():
        cycle_times_s[label] += (later - earlier for earlier, later in pairwise(sorted(values)))
    return durations_s, cycle_times_s


def _format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{1000 * seconds:.3g} ms"
    return f"{seconds:.3g} s" if seconds < 600 else f"{seconds / 60:,.0f} min"


def _format_percentiles(values_s: list[float]) -> tuple[str, str]:
    if not values_s:
        return "", ""
    low, median, high = map(_format_duration, np.percentile(values_s, [5, 50, 95]))
    return median, f"{low} to {high}"


def _add_legend(figure: Figure, colours: dict[str, str]) -> None:
    # Matplotlib hides a label that starts with an underscore, hence the space.
    handles = [Patch(color=colour, label=f" {label[:30]}") for label, colour in sorted(colours.items())]
    figure.legend(handles=handles, loc="outside upper right", ncols=_MAX_PLOTTED_LABELS)


def _add_timeline(
    report: Report, row: Row, tracks: dict[str, list[Segment]], classes: Sequence[str], read_audio: _ReadAudio
) -> None:
    """Draw the spectrogram from just before `row`, below one line of events for each of `tracks`."""
    median_s = float(np.median([event.end_s - event.start_s for event in max(tracks.values(), key=len)]))
    length_s = min(_MAX_TIMELINE_S, 1.5 * _EVENTS_PER_TIMELINE * max(row["end"] - row["start"], median_s))
    start_s = max(0.0, row["start"] - length_s / 8)
    try:
        audio = read_audio(row["path"], start_s, start_s + length_s)
    except InputError as error:
        report.add_callout(str(error))
        return
    end_s = start_s + audio.duration_s
    with create_figure(3.4, 2, sharex=True, height_ratios=[len(tracks), 9]) as (figure, (track_axes, axes)):
        draw_spectrogram(axes, audio, start_s)
        colours = {}
        for index, events in enumerate(tracks.values()):
            for event in (event for event in events if event.end_s > start_s and event.start_s < end_s):
                known_index = classes.index(event.label) if event.label in classes else len(classes)
                colour = colours[event.label] = get_colour(known_index)
                track_axes.barh(index, event.end_s - event.start_s, 0.85, event.start_s, color=colour, ec="white")
                if index == 0:
                    axes.axvspan(event.start_s, event.end_s, fill=False, edgecolor="white", linewidth=0.6, alpha=0.6)
        track_axes.set(xlim=(start_s, end_s), yticks=range(len(tracks)), yticklabels=list(tracks), frame_on=False)
        track_axes.tick_params(length=0)
        track_axes.grid(False)
        _add_legend(figure, colours)
    report.add_plot(figure, f"Events in {Path(row['path']).name}, from {start_s:,.1f} s to {end_s:,.1f} s.")


def _add_timing_plot(
    report: Report, rows: Sequence[Row], durations_s: _TimesByLabel, cycle_times_s: _TimesByLabel, has_time_axis: bool
) -> None:
    common = sorted(durations_s, key=lambda label: -len(durations_s[label]))[:_MAX_PLOTTED_LABELS]
    colours = {
        label: get_colour(index) for index, label in enumerate(durations_s) if label in common and durations_s[label]
    }
    with create_figure(2.7, 1, 3, width_ratios=[2, 1, 1]) as (figure, (series_axes, *histogram_axes)):
        for label, colour in colours.items():
            x = [
                row["start"] if has_time_axis else number for number, row in enumerate(rows, 1) if row["label"] == label
            ]
            series_axes.plot(x, durations_s[label], ".", color=colour, markersize=4 if len(rows) < 2000 else 1.5)
        series_axes.set(title="Duration of each event (s)", xlabel="Time (s)" if has_time_axis else "Event")
        series_axes.set_ylim(0, 1.1 * series_axes.get_ylim()[1])
        for axes, title, times_s in zip(
            histogram_axes, ("Duration (s)", "Cycle time (s)"), (durations_s, cycle_times_s)
        ):
            pooled_s = [value for label in colours for value in times_s[label]] or [1.0]
            edges_s = np.linspace(0, 1.2 * np.percentile(pooled_s, 98), 31)
            axes.hist([times_s[label] for label in colours], edges_s, stacked=True, color=list(colours.values()))
            axes.set(title="Count", xlabel=title)
        _add_legend(figure, colours)
    report.add_plot(figure, "Durations and cycle times. A move that slowly takes longer is an early sign of wear.")


def _add_clips(report: Report, title: str, rows: Sequence[Row], read_audio: _ReadAudio) -> None:
    exhibits = []
    for row in [row for row in rows if row.get("path")][:_MAX_CLIPS]:
        margin_s = min(1.0, (row["end"] - row["start"]) / 4)
        start_s = max(0.0, row["start"] - margin_s)
        try:
            audio = read_audio(row["path"], start_s, min(row["end"] + margin_s, start_s + 10))
        except InputError:
            continue
        with create_figure(1.7, width=3.6) as (figure, axes):
            draw_spectrogram(axes, audio, start_s, 300)
        caption = f"{row['label']}, score {row['score']:.2f}" if row["label"] else "Missed"
        if "truth" in row:
            caption += f" (truth: {row['truth'] or 'nothing'})"
        exhibits.append(Exhibit(caption, f"{Path(row['path']).name} at {row['start']:,.2f} s", audio, figure))
    if exhibits:
        report.add_heading(title, 3)
        report.add_exhibits(exhibits)
