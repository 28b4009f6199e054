"""The report's first section: what to look at, in order of urgency."""

import time
from collections.abc import Iterator
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from machinear.core import Row, format_count
from machinear.monitor.store import MONITOR_DOWN_REASON
from machinear.monitor.store.marks import describe_clear_condition
from machinear.monitor.weekly.summary import (
    MONITORING_KINDS,
    SCORED_KINDS,
    MachineSummary,
    PlantSummary,
)

_MONITOR = "The monitor"
_MAX_GAP_FRACTION = 0.05  # Of the monitored time: more than restarts and reconnections explain.
_MAX_UNKNOWN_FRACTION = 0.2  # Of the running time: more than start-ups and passing noise explain.
_MIN_DRIFT_RATIO = 1.3  # Of the last mean score to the first: more than differences between shifts.
_MIN_DRIFT_LEVEL = 0.7  # Of the threshold: a drift below this is far from an alarm.
_MIN_DURATION_CHANGE = 0.05  # Of the mean duration: more than the error of event boundaries.
_MIN_REPEATED_FALSE_ALARMS = 3  # This many suggest a normal state that the model lacks.
_KINDS_WITH_SEVERITY = (*SCORED_KINDS, "unit", "wear")  # Their score grows with the fault; others are probabilities.


class Urgency(IntEnum):
    ACTIVE_FAULT = 0
    NOT_MONITORED = 1
    UNRESOLVED = 2
    TREND = 3
    MAINTENANCE = 4


@dataclass(frozen=True, slots=True)
class Finding:
    """One item to look at. Among those of equal `urgency`, a lower `rank` comes first."""

    urgency: Urgency
    sensor: str
    text: str
    rank: tuple[float, ...] = ()


def list_findings(summary: PlantSummary) -> list[Finding]:
    """Return what needs attention, the most urgent first."""
    findings = list(_check_monitor(summary))
    for machine in summary.machines:
        for check in (_check_alarms, _check_trends, _check_coverage):
            findings += check(machine)
    return sorted(findings, key=lambda finding: (finding.urgency, finding.rank))


def _check_monitor(summary: PlantSummary) -> Iterator[Finding]:
    for alarm in summary.service_alarms:
        if alarm["active"]:
            yield Finding(Urgency.NOT_MONITORED, _MONITOR, _describe_active_alarm(alarm))
    machines = [machine for machine in summary.machines if machine.status and not machine.replay]
    statuses = [machine.status for machine in machines if machine.status]
    if summary.period.is_current and statuses and all(status["state"] in ("dead", "stopped") for status in statuses):
        last_heartbeat = format_time(max(status["heartbeat"] for status in statuses))
        yield Finding(Urgency.NOT_MONITORED, _MONITOR, f"It has not run since {last_heartbeat}, so nothing is watched.")
        return
    downtimes_s = [
        machine.gaps_s[MONITOR_DOWN_REASON]
        for machine in machines
        if machine.gaps_s[MONITOR_DOWN_REASON] > _MAX_GAP_FRACTION * machine.monitored_s
    ]
    if downtimes_s:
        text = f"It was stopped or suspended for {format_duration(max(downtimes_s))}. The sensors are not the cause."
        yield Finding(Urgency.NOT_MONITORED, _MONITOR, text)


def _check_alarms(machine: MachineSummary) -> Iterator[Finding]:
    for alarm in machine.alarms:
        if alarm["active"] and alarm["verdict"] != 0:
            urgency = Urgency.NOT_MONITORED if alarm["kind"] in MONITORING_KINDS else Urgency.ACTIVE_FAULT
            rank = (alarm["verdict"] != 1, -(_get_severity(alarm) or 1), alarm["began"])
            yield Finding(urgency, machine.name, _describe_active_alarm(alarm), rank)
        elif alarm["cleared"] is None and not alarm["adapted"]:
            text = f"{_describe_active_alarm(alarm)} {describe_clear_condition(alarm)}"
            yield Finding(Urgency.ACTIVE_FAULT if alarm["adaptable"] else Urgency.UNRESOLVED, machine.name, text)
    faults = [alarm for alarm in machine.alarms if alarm["kind"] not in MONITORING_KINDS]
    for verdict, noun, outcome in (
        (1, "true fault", "ended; check the repair"),
        (None, "alarm", "ended with no verdict"),
    ):
        ended = [alarm for alarm in faults if alarm["verdict"] == verdict and not alarm["active"]]
        if ended:
            subject = "The last was" if len(ended) > 1 else "It was"
            latest = f"{subject} on {format_time(ended[-1]['began'])}: {ended[-1]['message']}."
            yield Finding(Urgency.UNRESOLVED, machine.name, f"{format_count(len(ended), noun)} {outcome}. {latest}")
    false_count = sum(alarm["verdict"] == 0 for alarm in faults)
    if false_count >= _MIN_REPEATED_FALSE_ALARMS:
        text = f"{false_count} alarms were marked false. Train it on the missing state, or check its threshold."
        yield Finding(Urgency.MAINTENANCE, machine.name, text)


def _check_trends(machine: MachineSummary) -> Iterator[Finding]:
    """Report changes that no active alarm reports already."""
    alarmed_rules = {
        alarm["rule"]
        for alarm in machine.alarms
        if alarm["active"] and alarm["verdict"] != 0 and alarm["kind"] in _KINDS_WITH_SEVERITY
    }
    for move, wear in machine.wear.items():
        if wear.status in ("watch", "alarm") and f"wear:{move}" not in alarmed_rules:
            first_db, last_db = wear.compute_trend()
            detail = f": {wear.change}" if wear.change else ""
            text = (
                f"The move {move!r} has changed ({wear.status}){detail}. "
                f"Its damage index went from {first_db:.1f} to {last_db:.1f} dB."
            )
            yield Finding(Urgency.TREND, machine.name, text, (-last_db,))
    for model, scores in machine.scores.items():
        first, last = scores.compute_trend()
        threshold = np.fmin.reduce(scores.thresholds.compute_means(), initial=np.inf)
        if model not in alarmed_rules and last > max(_MIN_DRIFT_LEVEL * threshold, _MIN_DRIFT_RATIO * first):
            text = (
                f"Its sound is drifting: the mean score of {model} went from {first:.2f} to {last:.2f}, against a "
                f"threshold of {threshold:.3g}."
            )
            yield Finding(Urgency.TREND, machine.name, text, (-last / threshold,))
    for event in machine.events:
        change = event.duration_change or 0
        if abs(change) >= _MIN_DURATION_CHANGE:
            noun = "move" if event.causes is None else "cycle"
            direction = "longer" if change > 0 else "less time"
            text = f"The {noun} {event.name!r} takes {abs(change):.0%} {direction} than in the period before."
            yield Finding(Urgency.TREND, machine.name, text, (-abs(change),))


def _check_coverage(machine: MachineSummary) -> Iterator[Finding]:
    """Report what kept the sensor from detecting a fault, apart from the monitor's own downtime."""
    for entry in machine.overrides:
        if entry["threshold"] > entry["configured_threshold"]:
            yield Finding(Urgency.UNRESOLVED, machine.name, f"{describe_override(entry)} Weaker faults now pass.")
    gaps_s = machine.gaps_s.copy()
    downtime_s = gaps_s.pop(MONITOR_DOWN_REASON, 0)
    if not machine.has_audio and downtime_s < (1 - _MAX_GAP_FRACTION) * machine.monitored_s:
        text = "No audio was received in this period, so nothing is known of this machine."
        yield Finding(Urgency.NOT_MONITORED, machine.name, text)
    elif gaps_s.total() > _MAX_GAP_FRACTION * machine.monitored_s:
        [(reason, _)] = gaps_s.most_common(1)
        text = f"Its audio was lost for {format_duration(gaps_s.total())}. Main reason: {reason}."
        yield Finding(Urgency.MAINTENANCE, machine.name, text)
    if machine.unknown_s.sum() > _MAX_UNKNOWN_FRACTION * machine.running_s.sum():
        fraction = machine.unknown_s.sum() / machine.running_s.sum()
        text = f"{fraction:.0%} of its running time has no verdict: the sound was unknown, or was being learned."
        yield Finding(Urgency.MAINTENANCE, machine.name, text)


def describe_override(entry: Row) -> str:
    """Return a sentence on an element of `MachineSummary.overrides`."""
    return (
        f"The threshold of {entry['name']} is set to {entry['threshold']:g} through the web app or its API, in place "
        f"of the configured {entry['configured_threshold']:g}."
    )


def _get_severity(alarm: Row) -> float | None:
    return alarm["score"] if alarm["kind"] in _KINDS_WITH_SEVERITY else None


def _describe_active_alarm(alarm: Row) -> str:
    if alarm["verdict"] is None:
        response = "Acknowledged" if alarm["acknowledged"] else "Not acknowledged"
    else:
        response = "Marked true" if alarm["verdict"] else "Marked false"
    severity = _get_severity(alarm)
    score = f" (score {severity:.1f})" if severity else ""
    return f"In alarm since {format_time(alarm['began'])}: {alarm['message'].rstrip('.')}{score}. {response}."


def format_time(unix_time: float) -> str:
    """Return a local time such as ``Mon 31 Mar 14:00``, with no line break inside the date."""
    return time.strftime("%a_%d_%b %H:%M", time.localtime(unix_time)).replace("_", "\N{NO-BREAK SPACE}")


def format_duration(seconds: float) -> str:
    """Return a duration in seconds, minutes or hours, with no line break before the unit."""
    if seconds < 100:
        return f"{seconds:.3g}\N{NO-BREAK SPACE}s"
    if seconds < 3600:
        return f"{seconds / 60:.0f}\N{NO-BREAK SPACE}min"
    return f"{seconds / 3600:,.1f}\N{NO-BREAK SPACE}h"
