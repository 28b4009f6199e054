"""Which rows are compared with which, and how many of them are the baseline."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from machinear.analysis.wear.baseline import MIN_BASELINE_ROWS, WATCH, WearResult
from machinear.analysis.wear.extraction import Observation
from machinear.core import OUTLIER, UNKNOWN, InputError, Remedy, Row, classify_label, feedback, normalize_label
from machinear.io import timestamps
from machinear.io.tables.cells import parse_number

ALL = "all"
"""The name of the series of rows that have no label or condition."""

DEAD_INPUT = "dead input"
STOPPED = "stopped"

_MAX_LISTED = 8  # Names in one message.


class BaselineRule(NamedTuple):
    """The length of a baseline: a percentage of the rows, seconds from the first row, or a count of rows."""

    amount: float
    unit: Literal["%", "s", "rows"]

    def count_rows(self, observations: list[Observation]) -> int:
        """Return how many of `observations`, which are in order of time, are the baseline."""
        count = self.amount
        if self.unit == "s":
            count = sum(item.time < observations[0].time + self.amount for item in observations)
        elif self.unit == "%":
            count = self.amount * len(observations) / 100
        return max(MIN_BASELINE_ROWS, int(count))


@dataclass(eq=False)
class SeriesRows:
    """The rows of one series in order of time. `tracked` are those that go to its tracker, the baseline first."""

    observations: list[Observation] = field(default_factory=list)
    tracked: list[Observation] = field(default_factory=list)
    baseline_rows: int = 0


def parse_baseline(baseline: str | int) -> BaselineRule:
    """Return the rule for a `baseline` such as ``"20%"``, ``"7d"`` or ``50``."""
    text = str(baseline).strip()
    percentage = parse_number(text[:-1].strip()) if text.endswith("%") else None
    if percentage and 0 < percentage < 100:
        return BaselineRule(percentage, "%")
    duration_s = timestamps.parse_duration(text)
    if duration_s:
        return BaselineRule(duration_s, "s")
    if text.isdecimal() and int(text):
        return BaselineRule(int(text), "rows")
    raise InputError(f"The baseline cannot be {text!r}. Give a share (20%), a time (7d, 12h) or a count of rows (50).")


def name_series(rows: Sequence[Row], by: Sequence[str]) -> list[str]:
    """Return the series of each of `rows`, which are in order of time: its label, cluster and values under `by`."""
    columns = {str(key).casefold(): key for row in rows for key in row}
    missing = [name for name in by if name.casefold() not in columns]
    if missing:
        hint = f"It has: {', '.join(map(str, columns.values()))}." if columns else "Give a table that has one."
        raise InputError(f"The input has no column {missing[0]!r} to follow. {hint}")
    keys = dict.fromkeys(["cluster", *(columns[name.casefold()] for name in by)])
    # A worn move is the one that a classifier calls unknown, and it must stay in its series.
    labels = [
        _format_cell(row.get("nearest", UNKNOWN) if row.get("label") == UNKNOWN else row.get("label")) for row in rows
    ]
    spellings = {label.casefold(): label for label in reversed(labels)}
    labels = [spellings[label.casefold()] for label in labels]
    verdicts = _find_verdict_labels(labels)
    names = []
    for row, label in zip(rows, labels):
        conditions = [f"{key} {_format_cell(row[key])}" for key in keys if _format_cell(row.get(key))]
        names.append(", ".join(filter(None, ["" if label in verdicts else label, *conditions])) or ALL)
    return names


def _find_verdict_labels(ordered_labels: list[str]) -> set[str]:
    """Return the labels that state one machine's health. In a series of its own, a fault would be its own baseline."""
    labels = set(ordered_labels)
    early_labels = set(ordered_labels[: max(MIN_BASELINE_ROWS, len(ordered_labels) // 5)])
    healthy = {label for label in labels if classify_label(label) == "healthy"}
    verdicts = {label for label in labels if classify_label(label) in ("healthy", "faulty") or label in (UNKNOWN, "")}
    if len(healthy) == 1:  # Beside "healthy", a name such as "bearing" that turns up later is a fault too.
        return verdicts | {label for label in labels - early_labels if classify_label(label) is None}
    return verdicts if not healthy and verdicts == labels else set()


def _format_cell(cell: object) -> str:
    return re.sub(r"^(-?\d+)[.,]00?$", r"\1", normalize_label(cell))


def group_series(observations: list[Observation], rule: BaselineRule, by_state: bool) -> dict[str, SeriesRows]:
    """Return the series by name, and set the `result` of each row that cannot be tracked.

    Args:
        observations: The rows in order of time, each with its `series`.
        rule: The length of a baseline.
        by_state: Whether each state that the baseline holds is a series of its own.
    """
    parents: dict[str, list[Observation]] = defaultdict(list)
    for item in observations:
        item.result = _find_fixed_result(item)
        if item.input_row.get("cluster") not in (OUTLIER, UNKNOWN):
            parents[item.series].append(item)
    groups: dict[str, SeriesRows] = defaultdict(SeriesRows)
    for parent, items in parents.items():
        usable = [item for item in items if item.result is None]
        baseline = usable[: rule.count_rows(usable)]
        baseline_set = set(baseline)
        states = {_get_state_key(item): item.context.state for item in baseline if by_state and _get_state_key(item)}
        has_one_state = len(states) == 1 and {_get_state_key(item) for item in usable} - {""} == states.keys()
        for item in items:
            state = (next(iter(states)) if has_one_state else _get_state_key(item)) if states else ""
            spelling = states.get(state) or item.context.state
            parts = ["" if parent == ALL else parent, f"state {spelling}" if state else ""]
            item.series = ", ".join(filter(None, parts)) or ALL
            group = groups[item.series]
            group.observations.append(item)
            if item.result is None and states and state not in states:
                reason = f"new state: {spelling}" if state else "its state is not known"
                covered = ", ".join(sorted(map(str, states.values()))[:_MAX_LISTED])
                item.result = WearResult(None, UNKNOWN, f"{reason}; the baseline has {covered}")
            if item.result is None:
                group.tracked.append(item)
                group.baseline_rows += item in baseline_set
    for group in groups.values():
        group.baseline_rows = max(group.baseline_rows, MIN_BASELINE_ROWS)
    return dict(sorted(groups.items()))


def _get_state_key(observation: Observation) -> str:
    return (observation.context.state or "").casefold()


def _find_fixed_result(observation: Observation) -> WearResult | None:
    """Return the result of a row that no baseline can assess, or None for any other."""
    if observation.context.rpm == 0:
        return WearResult(None, UNKNOWN, STOPPED)
    if observation.measurement.dead:
        return WearResult(None, WATCH, DEAD_INPUT)
    if observation.input_row.get("cluster") in (OUTLIER, UNKNOWN):
        return WearResult(0.0, WATCH, "fits no group")
    return None


def check_row_counts(groups: dict[str, SeriesRows], baseline: str | int) -> None:
    """Warn of each series that has no row after its baseline, and raise an error if none has."""
    if not any(group.tracked for group in groups.values()):
        raise InputError("Every row is silent or stopped. Check the input.")
    short = [name for name, group in groups.items() if 0 < len(group.tracked) <= group.baseline_rows]
    advice = (
        f"The baseline ({baseline}, and at least {MIN_BASELINE_ROWS} rows) takes all there is. "
        "Add recordings, or shorten it."
    )
    remedies = Remedy("Cut shorter rows with {option}.", "--every"), Remedy("Round the values of {option}.", "--by")
    if len(short) == len(groups):
        raise InputError(f"Nothing is left to judge. {advice}", *remedies)
    if short:
        more = " and more" if len(short) > _MAX_LISTED else ""
        feedback.note(f"Not judged: {', '.join(short[:_MAX_LISTED])}{more}. {advice}", *remedies)
