"""The weekly report as an HTML page."""

import math
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from datetime import datetime

import numpy as np
from matplotlib import dates
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from machinear.core import Array, Row, format_count
from machinear.monitor.store import Store
from machinear.monitor.store.audit import describe_author
from machinear.monitor.store.schema import DAY_S, HOUR_S
from machinear.monitor.weekly.findings import (
    Finding,
    Urgency,
    describe_override,
    format_duration,
    format_time,
    list_findings,
)
from machinear.monitor.weekly.summary import (
    MONITORING_KINDS,
    EventTotals,
    HourlySeries,
    MachineSummary,
    Period,
    ValueTotals,
    WearSeries,
    summarize_period,
)
from machinear.reports.page import Report
from machinear.reports.plots import BAD, GOOD, MUTED, WARN, create_figure

# These limits keep the page readable, and small enough to mail, for a large plant.
_MAX_TOP_FINDINGS = 12
_MAX_PLOTS = 12
_MAX_TABLE_ROWS = 15
_MAX_PLOT_LINES = 6
_MAX_PLOT_BINS = 200
_MAX_LEGEND_LENGTH = 24
_MAX_THRESHOLD_RATIO = 4  # A threshold above this multiple of the highest score is left off the axis.
_STOPPED_COLOUR = "#c9ced6"
_PLOT_CAPTION = (
    "Red markers are the machine's alarms, and grey ones the sensor's. The score is a model's mean while the machine "
    "ran, and the dashed line is its threshold."
)


def build_report(
    store: Store, since: float | None = None, until: float | None = None, sensors: Sequence[str] = ()
) -> Report:
    """Return the report on the whole hours between two Unix times, by default on the last week.

    Args:
        store: The monitor's store.
        since: The start; by default a week before `until`.
        until: The end; by default now.
        sensors: The sensors to include; by default all.
    """
    period = Period.from_times(since, until)
    summary = summarize_period(store, period, sensors)
    findings = list_findings(summary)
    title = "Weekly report" if round(len(period.hours) / 24) == 7 else "Machine report"
    start = time.strftime("%a %d %b %Y %H:%M", time.localtime(period.start))
    end = time.strftime("%a %d %b %Y %H:%M %Z", time.localtime(period.end))
    page = Report(title, f"{store.directory.resolve().name}, from {start} to {end}")

    page.add_heading("Look at first")
    for finding in findings[:_MAX_TOP_FINDINGS]:
        page.add_callout(f"{finding.sensor}: {finding.text}", _get_tone(finding))
    if len(findings) > _MAX_TOP_FINDINGS:
        page.add_text(f"{len(findings) - _MAX_TOP_FINDINGS} more are listed under their machines.")
    if not any(machine.monitored_s or machine.alarms for machine in summary.machines):
        page.add_callout("No sensor was installed in this period.")
        return page
    if not findings:
        page.add_callout("Nothing that was heard needs a look.", "good")

    ranks = {finding.sensor: rank for rank, finding in reversed(list(enumerate(findings)))}
    machines = sorted(summary.machines, key=lambda machine: ranks.get(machine.name, math.inf))
    page.add_heading("All machines")
    page.add_table(
        ["Machine", "Running", "Stopped", "Unheard", "Alarms"],
        [[_format_name(machine), *_format_hours(machine).values(), len(machine.alarms)] for machine in machines],
    )
    page.add_text(
        "Stopped is time in which the controller reported the machine as off, or a model detected a stop. Unheard is "
        "time without usable audio, after the sensor was installed."
    )
    if summary.service_alarms:
        page.add_heading("The store and the outputs", 3)
        _add_alarms(page, summary.service_alarms, period)
    for index, machine in enumerate(machines):
        page.add_heading(_format_name(machine))
        for finding in findings[_MAX_TOP_FINDINGS:]:
            if finding.sensor == machine.name:
                page.add_callout(finding.text, _get_tone(finding))
        _add_machine(page, machine, period, with_plot=index < _MAX_PLOTS)
    return page


def _get_tone(finding: Finding) -> str:
    return "bad" if finding.urgency <= Urgency.NOT_MONITORED else "warn"


def _format_name(machine: MachineSummary) -> str:
    qualifier = "replay" if machine.replay else machine.status and machine.status["area"]
    return f"{machine.name} ({qualifier})" if qualifier else machine.name


def _format_hours(machine: MachineSummary) -> dict[str, str]:
    totals_s = {
        "Running": machine.running_s.sum(),
        "Stopped": machine.stopped_s.sum(),
        "Unheard": machine.missing_s.sum(),
    }
    return {name: format_duration(round(total_s)) if total_s >= 1 else "none" for name, total_s in totals_s.items()}


def _add_machine(page: Report, machine: MachineSummary, period: Period, *, with_plot: bool) -> None:
    cycle_count = {"Cycles": f"{machine.events[0].count:,}"} if machine.events else {}
    page.add_figures(_format_hours(machine) | cycle_count | {"Alarms": len(machine.alarms)})
    if machine.installed > period.start:
        page.add_text(f"Monitored since {format_time(machine.installed)}.")
    if with_plot and machine.has_audio:
        page.add_plot(_plot_machine(machine, period), _PLOT_CAPTION)
    if machine.gaps_s:
        reasons = (f"{reason} ({format_duration(seconds)})" for reason, seconds in machine.gaps_s.most_common(3))
        page.add_text(f"Unheard because: {'; '.join(reasons)}.")
    if machine.alarms:
        page.add_heading("Alarms", 3)
        _add_alarms(page, machine.alarms, period)
    if machine.overrides or machine.threshold_changes:
        page.add_heading("Thresholds", 3)
        _add_thresholds(page, machine)
    if machine.events:
        page.add_heading("Cycles", 3)
        _add_events(page, machine)
    if machine.values:
        page.add_heading("Values", 3)
        page.add_table(["Model", "Mean", "Range", "Limits"], map(_format_values, machine.values))
    if machine.wear:
        page.add_heading("Wear", 3)
        rows = ([move, wear.status, _format_wear_trend(wear), wear.change] for move, wear in machine.wear.items())
        page.add_table(["Move", "Status", "Damage index", "What changed"], rows)


def _add_thresholds(page: Report, machine: MachineSummary) -> None:
    for entry in machine.overrides:
        page.add_text(describe_override(entry))
    if machine.threshold_changes:
        rows = (
            [format_time(change["time"]), describe_author(change), change["description"], change["note"]]
            for change in machine.threshold_changes[:_MAX_TABLE_ROWS]
        )
        page.add_table(["When", "Who", "Action", "Note"], rows)


def _add_events(page: Report, machine: MachineSummary) -> None:
    rows = [_format_events(event, machine.running_s.sum()) for event in machine.events]
    page.add_table(["Cycle or move", "Count", "One every", "Takes", "Range", "Change"], rows)
    page.add_text("Takes is the mean duration, without waits. Change compares it with the period before.")
    for event in machine.events:
        if event.causes:
            causes = ", ".join(f"{cause or 'other'}: {count:,}" for cause, count in event.causes.most_common())
            page.add_text(
                f"{event.causes.total():,} of {event.count:,} cycles of {event.name} were anomalous ({causes})."
            )


def _format_events(event: EventTotals, running_s: float) -> list[str]:
    return [
        event.name,
        f"{event.count:,}",
        format_duration(running_s / event.count),
        format_duration(event.mean_s),
        f"{format_duration(event.min_s)} to {format_duration(event.max_s)}",
        "" if event.duration_change is None else f"{event.duration_change:+z.1%}",
    ]


def _format_values(totals: ValueTotals) -> list[str]:
    limits = {"at least": totals.entry.get("min_value"), "at most": totals.entry.get("max_value")}
    return [
        totals.entry["name"],
        f"{totals.mean:.5g}",
        f"{totals.minimum:.5g} to {totals.maximum:.5g}",
        ", ".join(f"{bound} {limit:g}" for bound, limit in limits.items() if limit is not None) or "none",
    ]


def _format_wear_trend(wear: WearSeries) -> str:
    return "{:.1f} to {:.1f}\N{NO-BREAK SPACE}dB".format(*wear.compute_trend()) if wear.counts.any() else ""


def _add_alarms(page: Report, alarms: list[Row], period: Period) -> None:
    if len(alarms) > _MAX_TABLE_ROWS:
        outcomes = ", ".join(f"{name}: {count:,}" for name, count in Counter(map(_format_outcome, alarms)).items())
        total = format_count(len(alarms), "alarm")
        page.add_text(f"{total} ({outcomes}). These {_MAX_TABLE_ROWS} are active, true or the newest.")
    by_priority = sorted(alarms, key=lambda alarm: (alarm["active"], alarm["verdict"] == 1, alarm["raised"]))
    rows = []
    for alarm in sorted(by_priority[-_MAX_TABLE_ROWS:], key=lambda alarm: -alarm["raised"]):
        end = period.end if alarm["active"] else alarm["cleared"]
        state = "active for" if alarm["active"] else "ended after"
        outcome = f"{_format_outcome(alarm)}, {state} {format_duration(round(end - alarm['began']))}"
        rows.append([format_time(alarm["began"]), f"{alarm['message']} (id {alarm['id']})", outcome])
    page.add_table(["Began", "What changed", "Outcome"], rows)


def _format_outcome(alarm: Row) -> str:
    if alarm["verdict"] is not None:
        return "true fault" if alarm["verdict"] else "false alarm"
    return "acknowledged" if alarm["acknowledged"] else "not acknowledged"


def _plot_machine(machine: MachineSummary, period: Period) -> Figure:
    """Draw the machine's states and alarms over time, and below them its scores and damage indices."""
    hour_count = len(period.hours)
    hours_per_bin = next((hours for hours in (1, 3, 6, 24) if hour_count <= hours * _MAX_PLOT_BINS), 168)
    starts = np.arange(0, hour_count, hours_per_bin)
    edges = _convert_to_dates(np.append(period.start + starts * HOUR_S, period.end))
    wear = {move: series for move, series in machine.wear.items() if series.counts.any()}
    height_ratios = [1, *(1.5 for panel in (machine.scores, wear) if panel)]
    options: Row = {"sharex": True, "squeeze": False, "height_ratios": height_ratios}
    with create_figure(0.55 + 0.62 * sum(height_ratios), len(height_ratios), width=7, **options) as (figure, grid):
        state_axes = grid[0, 0]
        _draw_states(state_axes, machine, period, starts, edges)
        if machine.scores:
            score_axes = grid[1, 0]
            top = max(1.0, _draw_series(score_axes, machine.scores, hours_per_bin, edges))
            for scores in machine.scores.values():
                thresholds = scores.thresholds.compute_means(hours_per_bin)
                score_axes.stairs(thresholds, edges, baseline=None, color=BAD, linestyle="--", linewidth=0.8)
                top = np.max(thresholds, where=thresholds <= _MAX_THRESHOLD_RATIO * top, initial=top)
            score_axes.set(ylabel="Score", ylim=(0, 1.45 * top))
        if wear:
            top = max(1.0, _draw_series(grid[-1, 0], wear, hours_per_bin, edges))
            grid[-1, 0].set(ylabel="Damage (dB)", ylim=(0, 1.45 * top))
        zone = datetime.fromtimestamp(period.end).astimezone().tzinfo
        tick_format = "%d %b"
        if hour_count < 15 * 24:
            tick_format = "%a %H:%M" if hour_count < 4 * 24 else "%a %d"
        state_axes.xaxis.set_major_locator(dates.AutoDateLocator(tz=zone, minticks=4, maxticks=9))
        state_axes.xaxis.set_major_formatter(dates.DateFormatter(tick_format, zone))
    return figure


def _draw_states(axes: Axes, machine: MachineSummary, period: Period, starts: Array, edges: Array) -> None:
    bin_durations_s = np.add.reduceat(period.compute_durations_s(), starts)
    bottom = np.zeros(len(starts))
    for label, seconds, colour in (
        ("running", machine.running_s, GOOD),
        ("stopped", machine.stopped_s, _STOPPED_COLOUR),
        ("unheard", machine.missing_s, WARN),
    ):
        top = bottom + np.add.reduceat(seconds, starts) / bin_durations_s
        axes.stairs(top, edges, baseline=bottom, fill=True, color=colour, alpha=0.8, label=label, linewidth=0)
        bottom = top
    for is_monitoring, colour in ((True, MUTED), (False, BAD)):
        times = [alarm["began"] for alarm in machine.alarms if (alarm["kind"] in MONITORING_KINDS) == is_monitoring]
        axes.plot(_convert_to_dates(np.maximum(period.start, times)), [1.17] * len(times), "v", color=colour, ms=6)
    axes.set(ylim=(0, 1.35), yticks=[], xlim=edges[[0, -1]])
    axes.grid(False)
    axes.legend(loc="lower left", bbox_to_anchor=(0, 1), ncols=3, borderaxespad=0, handlelength=1)


def _draw_series(axes: Axes, series: Mapping[str, HourlySeries], hours_per_bin: int, edges: Array) -> float:
    """Draw the series that end highest, and return the largest value drawn."""
    names = sorted(series, key=lambda name: -series[name].compute_trend()[1])[:_MAX_PLOT_LINES]
    means = np.array([series[name].compute_means(hours_per_bin) for name in names])
    lines = axes.plot((edges[1:] + edges[:-1]) / 2, means.T, ".-", markersize=2)
    labels = [name[:_MAX_LEGEND_LENGTH] for name in names]
    axes.legend(lines, labels, loc="upper left", ncols=_MAX_PLOT_LINES, borderaxespad=0)
    return float(np.nanmax(means))


def _convert_to_dates(unix_times: Array) -> Array:
    return unix_times / DAY_S + dates.date2num(datetime(1970, 1, 1))
