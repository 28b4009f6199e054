"""The report section for a result of `chatter`."""

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from machinear.analysis.chatter.diagnosis import ChatterResult
from machinear.dsp.spectra import power_to_db
from machinear.io.channels import Channel
from machinear.io.recordings import Source, read
from machinear.reports.page import Exhibit, Report
from machinear.reports.plots import BAD, GOOD, MUTED, create_figure, draw_spectrogram, get_colour

_LABEL_COLOURS = {"chatter": BAD, "stable": GOOD, "unsure": "#c9ced6"}
_CALLOUT_TONES = {"chatter": "bad", "stable": "good", "unsure": "warn"}
_MAX_SPECTROGRAM_S = 30.0  # Keeps the onset visible at the width of a page.
_MAX_EXCERPT_S = 4.0  # Keeps the page small.


def add_chatter_section(report: Report, result: ChatterResult, source: Source, channel: Channel = None) -> None:
    """Add the verdict, the timeline, the spectrum and excerpts. `source` is the recording that `result` describes."""
    report.add_callout(f"{result.verdict.capitalize()}. {result.reason}", _CALLOUT_TONES[result.verdict])
    figures = {"Stated rpm": f"{result.rpm:g}", "Teeth": str(result.teeth)}
    if result.rpm_range:
        figures["Estimated rpm"] = f"{result.rpm_range[0]}-{result.rpm_range[1]}"
    elif result.heard_rpm:
        figures["Estimated rpm"] = f"{result.heard_rpm:g}"
    if result.chatter_hz:
        figures |= {"Chatter": f"{result.chatter_hz:.0f} Hz", "Onset": f"{result.onset_s:.1f} s"}
        figures |= {"Rpm to try": str(result.try_rpm[0])} if result.try_rpm else {"Remedy": "less depth"}
    report.add_figures(figures)
    if result.advice:
        report.add_text(result.advice)
    caption = "The label over time. In milling, it is unsure while the tool is not cutting."
    report.add_plot(_plot_timeline(result, source, channel), caption)
    if result.spectrum.any():
        report.add_plot(
            _plot_spectrum(result),
            f"The spectrum at {result.spectrum_rpm:.0f} rpm. A stable cut's peaks are on the spindle's orders (grey) "
            "and the tooth-passing harmonics (orange). Chatter lies between them.",
        )
    report.add_exhibits(_make_exhibits(result, source, channel))


def _plot_timeline(result: ChatterResult, source: Source, channel: Channel) -> Figure:
    first_s = result.timeline[0]["start"]
    last_s = result.timeline[-1]["end"]
    start_s = max(first_s, min((result.onset_s or first_s) - _MAX_SPECTROGRAM_S / 3, last_s - _MAX_SPECTROGRAM_S))
    is_complete = last_s - first_s <= _MAX_SPECTROGRAM_S
    with create_figure(3.8, rows=2, height_ratios=[1, 7], sharex=is_complete) as (figure, (label_axes, image_axes)):
        for label, colour in _LABEL_COLOURS.items():
            spans = [(row["start"], row["end"] - row["start"]) for row in result.timeline if row["label"] == label]
            # An outline keeps brief chatter visible in a long recording.
            style = {"linewidth": 0.6, "zorder": 3} if label == "chatter" else {"linewidth": 0, "zorder": 2}
            label_axes.broken_barh(spans, (0, 1), color=colour, **style)
        label_axes.set(yticks=[], xlim=(first_s, last_s), ylim=(0, 1))
        handles = [Patch(color=colour, label=label) for label, colour in _LABEL_COLOURS.items()]
        label_axes.legend(
            handles=handles, ncols=3, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0, borderpad=0.2
        )
        audio = read(source, start_s, min(last_s, start_s + _MAX_SPECTROGRAM_S), channel=channel)
        draw_spectrogram(image_axes, audio, start_s)
        image_axes.set_ylim(0, min(image_axes.get_ylim()[1], 2 * _choose_max_hz(result) / 1000))
    return figure


def _choose_max_hz(result: ChatterResult) -> float:
    """Return a frequency above the second harmonic of the chatter, or the sixth of the tooth-passing rate."""
    max_hz = 2.3 * result.chatter_hz if result.chatter_hz else max(2000, 6.5 * result.teeth * result.rpm / 60)
    return min(max_hz, (len(result.spectrum) - 1) * result.bin_hz)


def _plot_spectrum(result: ChatterResult) -> Figure:
    max_hz = _choose_max_hz(result)
    spindle_hz = result.spectrum_rpm / 60
    levels_db = power_to_db(result.spectrum[: int(max_hz / result.bin_hz) + 1])
    hz = np.arange(len(levels_db)) * result.bin_hz
    orders_hz = np.arange(1, max_hz / spindle_hz) * spindle_hz
    with create_figure(3.0) as (figure, axes):
        full_height = {"ymin": 0, "ymax": 1, "transform": axes.get_xaxis_transform()}
        axes.vlines(orders_hz, color=MUTED, linewidth=0.5, alpha=0.3, **full_height)
        if result.teeth > 1:
            tooth_lines_hz = orders_hz[result.teeth - 1 :: result.teeth]
            axes.vlines(tooth_lines_hz, color=get_colour(1), linewidth=0.9, alpha=0.7, **full_height)
        axes.plot(hz, levels_db, linewidth=1)
        if result.chatter_hz:
            # The chatter frequency varies a little with the speed.
            index = np.where(np.abs(hz / result.chatter_hz - 1) < 0.15, levels_db, -np.inf).argmax()
            peak = (hz[index], levels_db[index])
            axes.plot(*peak, "o", color=BAD, markersize=5)
            text = f"{hz[index]:.0f} Hz, order {hz[index] / spindle_hz:.2f}"
            axes.annotate(text, peak, (7, 0), textcoords="offset points", color=BAD, va="center")
        ylim = (np.percentile(levels_db, 2) - 5, levels_db.max() + 6)
        axes.set(xlabel="Frequency (Hz)", ylabel="Level (dB)", xlim=(0, max_hz), ylim=ylim)
        axes.grid(False, axis="x")
    return figure


def _make_exhibits(result: ChatterResult, source: Source, channel: Channel) -> list[Exhibit]:
    """Return an excerpt of the longest span with the verdict's label, and one of the longest stable span."""
    exhibits = []
    for label in dict.fromkeys([result.verdict, "stable"]):
        rows = [row for row in result.timeline if row["label"] == label and row["end"] - row["start"] >= 1]
        if rows:
            longest = max(rows, key=lambda row: row["end"] - row["start"])
            start_s = longest["start"]
            end_s = min(longest["end"], start_s + _MAX_EXCERPT_S)
            audio = read(source, start_s, end_s, channel=channel)
            exhibits.append(Exhibit(label.capitalize(), f"{start_s:.1f} to {end_s:.1f} s", audio))
    return exhibits
