"""The wear report: damage index, level, speed, defect lines and spectrum of each series over time."""

from datetime import datetime
from typing import Any

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.ndimage import median_filter

from machinear.analysis.bearing.defects import PART_NAMES
from machinear.analysis.wear.background import ROOM_CHANGED
from machinear.analysis.wear.baseline import ALARM, OK, WATCH, estimate_deviation
from machinear.analysis.wear.series import ALL
from machinear.analysis.wear.trend import Series, Trend, format_summary
from machinear.core import UNKNOWN, Array
from machinear.reports.page import Report
from machinear.reports.plots import BAD, GOOD, MUTED, WARN, create_figure, get_colour

_MAX_PLOTS = 16  # More would make the page slow to open.
_SPECTRUM_COLUMNS = 400  # About the plot's width in pixels.
_STATUS_COLOURS = {OK: GOOD, WATCH: WARN, ALARM: BAD, UNKNOWN: MUTED}
_LINE_GREY = "#c9ced6"


def add_trend(report: Report, result: Trend) -> None:
    """Add each series' status, and plots of the series, the worst first."""
    report.add_heading("Wear")
    summary = result.summary()
    if result.room_since is not None:
        report.add_callout(
            "Every kind of move and the background changed together, "
            f"at about {result.format_time(result.room_since)}. "
            "The microphone or the room has probably changed. Check it, then start a new baseline."
        )
    for line in sorted(summary, key=lambda line: line["status"] != ALARM)[:_MAX_PLOTS]:
        name = "The machine" if line["series"] == ALL else line["series"]
        if line["status"] == ALARM:
            report.add_callout(f"{name} has changed since {line['since']}: {line['change']}.", "bad")
        elif line["status"] == WATCH and line["change"] != ROOM_CHANGED:
            report.add_callout(f"{name} needs watching: {line['change']}.")
        elif line["status"] not in (OK, WATCH):
            report.add_callout(f"{name} cannot be judged: {line['change']}.")
    if all(line["status"] == OK for line in summary):
        report.add_callout("At the last recording, nothing has risen above its baseline.", "good")
    report.add_table(["Series", "Rows", "Now", "Damage index (dB)", "Since", "What changed"], format_summary(result))
    report.add_text(
        "The damage index is the RMS rise of the spectrum over its healthy baseline, in dB. It stays near zero while "
        "a machine is healthy or gets quieter. Only a lasting rise raises an alarm. "
        "Nothing here predicts remaining life."
    )
    assessed = sorted((series for series in result.series if series.is_assessed), key=_rank_urgency)
    for series in assessed[:_MAX_PLOTS]:
        if series.name != ALL:
            report.add_heading(series.name, 3)
        report.add_plot(
            _plot_series(result, series),
            "The grey span is the baseline, and a dashed line dates the change. "
            "In the spectrum, red is louder than the baseline, blue is quieter, and grey was not judged.",
        )
    if len(assessed) > _MAX_PLOTS:
        report.add_text(f"Only the {_MAX_PLOTS} most changed of {len(assessed)} series are plotted.")


def _rank_urgency(series: Series) -> tuple[int, float]:
    return (ALARM, WATCH, UNKNOWN, OK).index(series.latest.status), -(series.latest.score or 0)


def _select_panels(series: Series) -> dict[str, dict[str, Array]]:
    """Return the curves of each panel between the index and the spectrum. One that would be flat is left out."""

    def get_column(key: str) -> Array:
        return np.array([row.get(key) if isinstance(row.get(key), int | float) else None for row in series.rows], float)

    panels = {"Level (dB FS)": {"": get_column("level_db")}}
    rpms = get_column("rpm")
    if len(np.unique(rpms[np.isfinite(rpms)])) > 1:
        panels["rpm"] = {"": rpms}
    if estimate_deviation(series.durations_s) > 0.002 * series.durations_s.mean():
        panels["Duration (s)"] = {"": series.durations_s}
    heights_db = {name: get_column(f"{part}_db") for part, name in PART_NAMES.items()}
    curves = {name: _apply_median_filter(values) for name, values in heights_db.items() if np.isfinite(values).any()}
    if curves:
        panels["Defect lines (dB)"] = curves
    return panels


def _apply_median_filter(values: Array) -> Array:
    """Return the running median of the finite `values`, over more of them in a long series."""
    is_finite = np.isfinite(values)
    filtered = values.copy()
    filtered[is_finite] = median_filter(values[is_finite], 2 * max(2, is_finite.sum() // 150) + 1, mode="mirror")
    return filtered


def _convert_times(result: Trend, times: Array | float) -> Any:
    """Return `times` as Matplotlib's dates, or as minutes of sound."""
    return times / 86_400 + dates.date2num(datetime(1970, 1, 1)) if result.dated else times / 60


def _plot_series(result: Trend, series: Series) -> Figure:
    x = _convert_times(result, series.times)
    dot_size = 14 if len(x) < 200 else 5
    panels = _select_panels(series)
    heights = [3, *(2.4 if len(curves) > 1 else 1.6 for curves in panels.values()), 3.4]
    with create_figure(0.68 * sum(heights), len(heights), sharex=True, height_ratios=heights) as (figure, all_axes):
        index_axes, *panel_axes, spectrum_axes = all_axes
        _draw_index(index_axes, x, series, dot_size)
        for axes, (title, curves) in zip(panel_axes, panels.items()):
            if "" in curves:
                axes.scatter(x, curves[""], dot_size, get_colour(0 if axes is panel_axes[0] else 4), linewidths=0)
            else:
                for index, (name, values) in enumerate(curves.items()):
                    axes.plot(x, values, color=get_colour(index), linewidth=1.2, label=name)
                axes.legend(loc="upper left", ncols=4, columnspacing=1, handlelength=1)
                axes.margins(y=0.25)
            axes.set(ylabel=title)
        for axes in index_axes, *panel_axes:
            axes.axvspan(x[0], x[series.baseline_rows - 1], color=MUTED, alpha=0.1, linewidth=0)
        if series.latest.since is not None:
            for axes in all_axes:
                axes.axvline(_convert_times(result, series.latest.since), color="#161b22", linestyle="--", linewidth=1)
        _draw_spectrum(figure, spectrum_axes, x, result, series)
        figure.align_ylabels()
    return figure


def _draw_index(axes: Axes, x: Array, series: Series, dot_size: float) -> None:
    statuses = np.array([row["status"] for row in series.rows])
    scores = np.array([row["score"] for row in series.rows], float)
    axes.plot(x, scores, color=_LINE_GREY, zorder=1)
    for status, colour in _STATUS_COLOURS.items():
        mask = statuses == status
        if mask.any():
            style: Any = {"marker": "|", "linewidths": 1} if status == UNKNOWN else {"linewidths": 0}
            axes.scatter(x[mask], np.nan_to_num(scores[mask]), dot_size, colour, label=status, clip_on=False, **style)
    axes.legend(loc="upper left", ncols=4, handletextpad=0, columnspacing=1, markerscale=(20 / dot_size) ** 0.5)
    axes.set(ylabel="Damage index (dB)", ylim=(0, max(4.0, 1.25 * np.nanmax(scores))))


def _draw_spectrum(figure: Figure, axes: Axes, x: Array, result: Trend, series: Series) -> None:
    x_edges, columns = _average_columns(x, series.shifts_db)
    axes.set_facecolor(_LINE_GREY)
    mesh = axes.pcolormesh(x_edges, result.edges_hz / 1000, columns.T, cmap="RdBu_r", vmin=-12, vmax=12)
    figure.colorbar(mesh, ax=axes, label="dB from baseline", pad=0.01, aspect=14)
    axes.set_yscale("function", functions=(lambda khz: np.sqrt(np.abs(khz)), np.square))
    top_khz = result.edges_hz[-1] / 1000
    ticks = [khz for khz in (0.01, 0.05, 0.2, 1, 2, 5, 10, 20, 50, 100) if top_khz / 150 < khz <= top_khz]
    axes.set_yticks(ticks, [f"{khz:g}" for khz in ticks])
    axes.set(ylabel="kHz", xlabel="" if result.dated else "Minutes of sound")
    axes.grid(False)
    if result.dated:
        locator = dates.AutoDateLocator(tz=result.zone)
        axes.xaxis.set_major_locator(locator)
        axes.xaxis.set_major_formatter(dates.ConciseDateFormatter(locator, tz=result.zone))


def _average_columns(x: Array, values: Array) -> tuple[Array, Array]:
    """Average rows that are close in time. Return edges that reach halfway to the next average, and the averages."""
    step = max(float(np.ptp(x)), 1e-6) / _SPECTRUM_COLUMNS
    starts = np.unique((x - x[0]) // step, return_index=True)[1]
    centres = np.add.reduceat(x, starts) / np.diff(starts, append=len(x))
    half_width = max(step, float(np.median(np.diff(centres))) / 2 if len(centres) > 1 else 0)
    edges = np.r_[centres[0] - half_width, (centres[1:] + centres[:-1]) / 2, centres[-1] + half_width]
    counts = np.add.reduceat(np.isfinite(values[:, :1]), starts, dtype=float)
    return edges, np.add.reduceat(np.nan_to_num(values), starts) / np.where(counts, counts, np.nan)
