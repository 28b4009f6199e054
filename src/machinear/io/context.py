"""The machine's speed and state: from a table's row, or from a controller log that is joined by time."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Any

import numpy as np

from machinear.core import Array, Context, InputError, Row, feedback, normalize_label
from machinear.io.files import FileVersion, PathLike, get_file_version
from machinear.io.tables import read_raw_table
from machinear.io.tables.cells import (
    Record,
    is_missing,
    is_total,
    parse_rpm,
    parse_seconds,
    parse_time_unit,
    split_unit,
)
from machinear.io.tables.columns import get_time_scale
from machinear.io.timestamps import find_recording_time, format_iso_time, parse_time_column

_MIN_COVERAGE = 0.8  # The fraction of a span for which a value must be known.
_MAX_MISSED_SAMPLES = 3  # A periodic log is stale after this many.
_MAX_INTERVAL_RATIO = 10  # A log of changes is stale after this multiple of its 90th percentile interval.
_MAX_RELATIVE_START_S = 3600  # Numeric times that start below this count from the start of the recording.
_MAX_SPEED_RATIO = 1.1  # Two speeds with one timestamp conflict if they differ by more.
_MAX_CONFLICT_FRACTION = 0.2  # Coarse timestamps cause a few conflicts; a second machine causes many.
_SPEED_HEADING = r"(?i)((spindle|shaft|motor|actual|rotary)[ _.]?)*(speed|velocity)"
_STATE_HEADING = r"(?i)status|mode|execution|zustand"
_MACHINE_HEADING = (
    r"(?i)(machine|maschine|anlage|asset|device|equipment|station|plc|controller|tag|host)[ _.]?(id|name|no\.?|number)?"
    r"|(unit|line|sensor|motor|pump|fan|spindle)[ _.]?(id|name)"
)
_RPM_UNIT = r"(?i)-?|[ru]pm|(1|r|u|rev|tr)? ?/ ?min|min\^?[-\u2212\u207b][1¹]"


def parse_row_context(row: Mapping[str, Any]) -> Context:
    """Return a row's `rpm` and `state`. An empty cell gives None."""
    return Context(parse_rpm(row.get("rpm"), str(row.get("path") or "The row")), _parse_state(row.get("state")))


@dataclass(frozen=True, slots=True, eq=False)
class _StepSeries:
    """One column of a log: ``values[i]`` holds from ``starts_s[i]`` to ``ends_s[i]``, and is unknown elsewhere."""

    starts_s: Array
    ends_s: Array
    values: Array

    def find_steps(self, start_s: float, end_s: float) -> slice:
        return slice(int(np.searchsorted(self.ends_s, start_s, "right")), int(np.searchsorted(self.starts_s, end_s)))

    def get_values(self, start_s: float, end_s: float) -> tuple[Array, Array]:
        """Return the values within a span, and the fraction of it for which each holds."""
        end_s = max(end_s, start_s + 1e-3)
        steps = self.find_steps(start_s, end_s)
        durations_s = np.minimum(self.ends_s[steps], end_s) - np.maximum(self.starts_s[steps], start_s)
        return self.values[steps], durations_s / (end_s - start_s)


@dataclass(frozen=True, slots=True, eq=False)
class ControllerLog:
    """Speed and state over time. Times are Unix seconds if `is_absolute`, and otherwise seconds into the recording."""

    path: str
    is_absolute: bool
    rpm: _StepSeries
    state: _StepSeries

    def find_recording_start(
        self, path: str | None, tags: Mapping[str, str], duration_s: float = 0.0, row: Row | None = None
    ) -> float:
        """Return when a recording starts on this log's time axis, from its row's `time`, its name or its tags."""
        if not self.is_absolute:
            return 0.0
        row = row or {}
        [row_time] = parse_time_column([row.get("time")])
        if row_time:
            return row_time.timestamp() - (row.get("start") or 0)
        time = find_recording_time(path, tags, duration_s) if path else None
        if time is None:
            raise InputError(
                f"{path or 'The sound'} has no time, so it cannot be joined with {self.path}. Put one in its name "
                "(pump_20250331_140500.wav), or give a table with a 'time' column."
            )
        return time.timestamp()

    def get_context(self, start_s: float, end_s: float) -> Context:
        """Return the mean speed and the state within a span, each only if it is known for most of that time."""
        speeds, speed_fractions = self.rpm.get_values(start_s, end_s)
        states, state_fractions = self.state.get_values(start_s, end_s)
        coverage = speed_fractions.sum()
        rpm = round(float(speeds @ speed_fractions / coverage), 3) if coverage >= _MIN_COVERAGE else None
        state = next((name for name in set(states) if state_fractions[states == name].sum() >= _MIN_COVERAGE), None)
        if max(coverage, state_fractions.sum()) < _MIN_COVERAGE:
            feedback.note(f"{self.path} has no value for some of the sound. {self._describe_range()}")
        return Context(rpm, state)

    def get_speeds(self, start_s: float, end_s: float) -> tuple[Array, Array] | None:
        """Return the times from `start_s` and the rpm of the samples in and around a span; None if it has gaps."""
        if self.rpm.get_values(start_s, end_s)[1].sum() < _MIN_COVERAGE:
            return None
        steps = self.rpm.find_steps(start_s, end_s)
        if steps.stop < len(self.rpm.values) and self.rpm.ends_s[steps.stop - 1] == self.rpm.starts_s[steps.stop]:
            steps = slice(steps.start, steps.stop + 1)
        return self.rpm.starts_s[steps] - start_s, self.rpm.values[steps]

    def _describe_range(self) -> str:
        times_s = np.r_[self.rpm.starts_s, self.state.starts_s]
        if not self.is_absolute:
            return f"It runs from {times_s.min():g} s to {times_s.max():g} s."
        first, last = map(format_iso_time, (times_s.min(), times_s.max()))
        return f"It runs from {first} to {last}; check its gaps and its time zone."


def read_log(path: PathLike) -> ControllerLog:
    """Read one machine's log: a table with `time`, and `rpm`, `state` or both.

    A value holds until the next row, unless that comes so late that the logger must have stopped.
    """
    return _read_log(os.fspath(path), get_file_version(path))


@lru_cache(2)
def _read_log(path: str, _version: FileVersion) -> ControllerLog:
    table = read_raw_table(path, "time")
    records = [record for record in table.records if _is_sample(record.row)]
    if len(records) < 2:
        raise InputError(f"{path} needs at least two rows with a time, to show how long a value holds.")
    headings = list(dict.fromkeys(heading for record in records for heading in record.row))
    rpm_column = _find_column("rpm", _SPEED_HEADING, headings, path)
    state_column = _find_column("state", _STATE_HEADING, headings, path)
    if not rpm_column and not state_column:
        raise InputError(f"{path} needs a column named 'rpm' or 'state'. It has: {', '.join(headings[:20])}.")
    speed_unit = table.units.get(rpm_column, "").strip("()[] ")
    if "rpm" not in rpm_column.lower() and not re.fullmatch(_RPM_UNIT, speed_unit):
        raise InputError(f"{path}: {rpm_column!r} has the unit {speed_unit!r}. Give the shaft's speed in rpm.")
    times_s, is_absolute = _parse_times([record.row["time"] for record in records], table.units.get("time", ""), path)
    order = np.argsort(times_s, kind="stable")
    times_s = times_s[order]
    records = [records[index] for index in order]
    if times_s[0] == times_s[-1]:
        raise InputError(f"All rows of {path} have the same time. Save the times with their seconds.")
    speeds = [parse_rpm(row.get(rpm_column), f"{path}, line {line_number}") for line_number, row in records]
    states = [_parse_state(record.row.get(state_column)) for record in records]
    contexts = list(map(Context, speeds, states))
    _check_one_machine(path, records, headings, times_s, contexts)
    expiries_s = _compute_expiries(times_s, contexts)
    rpm = _make_series(times_s, expiries_s, speeds, _find_filled_rows(records, rpm_column), float)
    state = _make_series(times_s, expiries_s, states, _find_filled_rows(records, state_column), object)
    if not len(rpm.values) and not len(state.values):
        raise InputError(f"{path} holds no speed and no state: those cells are all empty.")
    return ControllerLog(path, is_absolute, rpm, state)


def _is_sample(row: Row) -> bool:
    """Return False for a row of units or totals, and for a remark below the log."""
    time = "" if row.get("time") is None else str(row["time"])
    if not any(map(str.isdigit, time)) or is_total(time):
        return False
    return not time[0].isalpha() or sum(value not in (None, "") for value in row.values()) > 1


def _parse_state(cell: object) -> str | None:
    return None if is_missing(cell) else re.sub(r"^(\d+)\.0$", r"\1", normalize_label(cell))


def _find_column(name: str, synonym_pattern: str, headings: list[str], path: str) -> str:
    """Return the heading of the column `name`, or an empty string if the log has none."""
    if name in headings:
        return name
    matches = [heading for heading in headings if re.fullmatch(synonym_pattern, split_unit(heading)[0])]
    matches = matches or [heading for heading in headings if name in heading.lower()]
    if len(matches) > 1:
        candidates = " and ".join(map(repr, matches))
        raise InputError(f"{path}: {candidates} could each be the {name}. Name one of them {name!r}.")
    if not matches:
        return ""
    feedback.note(f"The column {matches[0]!r} of {path} is taken for the {name}.")
    return matches[0]


def _parse_times(cells: list[Any], unit: str, path: str) -> tuple[Array, bool]:
    """Return the times in seconds, and whether they are absolute. Relative times are those that start near zero."""
    if parse_seconds(str(cells[0])) is not None:
        unit_s = parse_time_unit(unit) or 1
        times_s = np.array([parse_seconds(str(cell), unit_s) for cell in cells], float)
        if times_s.min() < _MAX_RELATIVE_START_S:
            get_time_scale(unit, f"{path}: time")  # Rejects an unknown unit.
            return times_s, False
    try:
        return np.array([time.timestamp() for time in parse_time_column(cells) if time]), True
    except InputError as error:
        raise error.with_prefix(f"{path}: ") from None


def _check_one_machine(
    path: str, records: list[Record], headings: list[str], times_s: Array, contexts: list[Context]
) -> None:
    """Raise `InputError` if a column names several machines, or if many rows give other values for the same time."""
    advice = "A log must describe one machine: keep only the rows of the one that was recorded."
    for heading in headings:
        if re.fullmatch(_MACHINE_HEADING, heading):
            names = {normalize_label(record.row.get(heading)).casefold() for record in records} - {""}
            if len(names) > 1:
                listed = ", ".join(sorted(names)[:5])
                raise InputError(f"{path} has {len(names)} values under {heading!r} ({listed}). {advice}")
    conflicts = [
        index for index in np.flatnonzero(np.diff(times_s) == 0) if _is_conflict(contexts[index], contexts[index + 1])
    ]
    if len(conflicts) > max(1, _MAX_CONFLICT_FRACTION * len(np.unique(times_s))):
        first, second = (record.line_number for record in records[conflicts[0] : conflicts[0] + 2])
        raise InputError(f"{path}: lines {first} and {second}, like many others, differ for the same time. {advice}")


def _is_conflict(first: Context, second: Context) -> bool:
    if first.state and second.state and first.state != second.state:
        return True
    if first.rpm is None or second.rpm is None:
        return False
    return max(first.rpm, second.rpm) > _MAX_SPEED_RATIO * min(first.rpm, second.rpm)


def _compute_expiries(times_s: Array, values: list[Any]) -> Array:
    """Return the time until which each row is valid.

    A periodic log is stale after a few missed samples. In a log with a row for each change, a value holds until the
    next row, unless that interval is far longer than the others.
    """
    intervals_s = np.diff(times_s)
    steps_s = intervals_s[intervals_s > 0]
    if not len(steps_s):
        return times_s
    median_step_s = float(np.median(steps_s))
    repeats_values = np.mean([value == next_value for value, next_value in pairwise(values)]) > 0.2
    has_even_steps = len(steps_s) > 4 and np.mean(np.abs(steps_s / median_step_s - 1) < 0.25) > 0.6
    if repeats_values or has_even_steps:
        timeout_s = (_MAX_MISSED_SAMPLES + 0.5) * median_step_s
    else:
        timeout_s = _MAX_INTERVAL_RATIO * float(np.percentile(steps_s, 90))
    expiries_s = np.where(intervals_s <= timeout_s, times_s[1:], times_s[:-1] + median_step_s)
    return np.r_[expiries_s, times_s[-1] + median_step_s]


def _find_filled_rows(records: list[Record], column: str) -> Array:
    return np.flatnonzero([record.row.get(column) not in (None, "") for record in records])


def _make_series(times_s: Array, expiries_s: Array, values: list[Any], filled_rows: Array, dtype: type) -> _StepSeries:
    """Forward-fill a column over its empty cells, for as long as neither it nor the log as a whole is stale."""
    if not len(filled_rows):
        return _StepSeries(np.empty(0), np.empty(0), np.empty(0, dtype))
    filled_values = [values[index] for index in filled_rows]
    value_expiries_s = (
        _compute_expiries(times_s[filled_rows], filled_values) if len(filled_rows) > 1 else expiries_s[-1:]
    )
    latest = np.searchsorted(filled_rows, np.arange(len(times_s)), "right") - 1
    ends_s = np.minimum(expiries_s, value_expiries_s[latest])
    is_known = (latest >= 0) & (ends_s > times_s) & np.array([filled_values[index] is not None for index in latest])
    known_values: Array = np.array([filled_values[index] for index in latest[is_known]], dtype)
    return _StepSeries(times_s[is_known], ends_s[is_known], known_values)
