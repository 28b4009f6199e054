"""Wear over time: each label, cluster, state and operating condition against its own baseline."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta, tzinfo
from typing import Any

import numpy as np

from machinear.analysis.bearing.defects import Geometry, resolve_defect_orders
from machinear.analysis.wear.background import MachineTracker
from machinear.analysis.wear.baseline import ALARM, OK, WATCH, WearResult
from machinear.analysis.wear.extraction import (
    ClipExtractor,
    Observation,
    assign_times,
    crop_to_common_bands,
    observe_clips,
)
from machinear.analysis.wear.series import (
    ALL,
    DEAD_INPUT,
    STOPPED,
    SeriesRows,
    check_row_counts,
    group_series,
    name_series,
    parse_baseline,
)
from machinear.analysis.wear.tracking import WearTracker
from machinear.core import UNKNOWN, Array, InputError, Remedy, Row, feedback
from machinear.io import timestamps
from machinear.io.channels import Channel
from machinear.io.clips import resolve_clips

_TOO_FEW_ROWS = WearResult(0.0, UNKNOWN, "too few rows")
_UNCONFIRMED_RISE = "louder in the last rows, too few to tell wear from passing noise"
_SINGLE_RECORDING_ROW_S = 10.0  # Gives a few minutes of sound enough rows for a baseline.
_DEFAULT_ROW_S = 60.0  # For several recordings, which are usually snapshots of up to a minute.
_MIN_ROW_S = 0.1  # One frame of the spectrum.
_MAX_SERIES_SHOWN = 5  # In the `repr` of a trend.


@dataclass(frozen=True, eq=False, repr=False)
class Series:
    """One label, cluster, state or condition in order of time. The arrays have one entry for each of `rows`.

    Attributes:
        baseline_rows: How many of `rows` the baseline spans.
        shifts_db: Each band's level over what is healthy at the row's speed, or NaN if the row was not assessed.
        latest: The state of the series at its end.
        is_assessed: Whether any row after the baseline was assessed.
    """

    name: str
    rows: list[Row]
    baseline_rows: int
    times: Array
    bands_db: Array
    shifts_db: Array
    durations_s: Array
    latest: WearResult
    is_assessed: bool

    def __repr__(self) -> str:
        return f"<Series {self.name!r}: {len(self.rows)} rows, {self.latest.status}>"


@dataclass(frozen=True, eq=False, repr=False)
class Trend:
    """The result of `trend`.

    Attributes:
        rows: One for each input row or piece, in order, with `score`, `status`, `change`, `level_db` and `series`.
        edges_hz: The edges of the bands.
        dated: Whether times are Unix times. Otherwise they count seconds of sound from the first recording.
        room_since: When the microphone or the room probably changed, if that change lasts.
        zone: The time zone in which times are shown.
    """

    rows: list[Row]
    series: list[Series]
    edges_hz: Array
    dated: bool
    room_since: float | None
    zone: tzinfo | None = None

    def __repr__(self) -> str:
        states = [f"{line['series'][:40]}: {line['status']}" for line in self.summary()[:_MAX_SERIES_SHOWN]]
        more = ", ..." if len(self.series) > _MAX_SERIES_SHOWN else ""
        return f"<Trend of {len(self.rows)} rows in {len(self.series)} series; {', '.join(states)}{more}>"

    def format_time(self, time: float) -> str:
        """Return a time of this trend as a date, or as the time into the sound."""
        if self.dated:
            return f"{datetime.fromtimestamp(time, self.zone):%Y-%m-%d %H:%M:%S}"
        return f"{timedelta(seconds=round(time))} into the sound"

    def summary(self) -> list[dict[str, Any]]:
        """Return each series' state at its last row."""
        return [
            {
                "series": series.name,
                "rows": len(series.rows),
                "status": _TOO_FEW_ROWS.change if series.latest == _TOO_FEW_ROWS else series.latest.status,
                "score": series.latest.score,
                "since": "" if series.latest.since is None else self.format_time(series.latest.since),
                "change": series.latest.change,
                "alarm_rows": sum(row["status"] == ALARM for row in series.rows),
            }
            for series in self.series
        ]


def format_summary(result: Trend) -> list[list[Any]]:
    """Return a table's line for each series: its name, row count, status, damage index, onset and change."""
    return [
        [
            line["series"],
            line["rows"],
            line["status"],
            "-" if line["score"] is None else f"{line['score']:.1f}",
            line["since"],
            line["change"],
        ]
        for line in result.summary()
    ]


def trend(
    inputs: Any,
    *,
    baseline: str | int = "20%",
    by: str | Sequence[str] | None = None,
    every_s: float | None = None,
    rpm: float | None = None,
    orders: Mapping[str, float] | str | None = None,
    geometry: Geometry | Mapping[str, float] | str | None = None,
    rate_hz: int | None = None,
    channel: Channel = None,
    jobs: int | None = None,
) -> Trend:
    """Follow wear through recordings, directories or tables.

    Args:
        inputs: Anything that a model's `predict` takes.
        baseline: The healthy start of each series: a share (``"20%"``), a time (``"7d"``) or a count of rows.
        by: Columns that name an operating condition, such as load. Each value gets its own baseline.
        every_s: Cut recordings into rows of this length. By default 10 s for a lone recording, else 60 s.
        rpm: The shaft's speed, for rows that have none.
        orders: A bearing's defect frequencies as multiples of the shaft's rate. Each defect's lines are followed.
        geometry: The bearing's dimensions, in place of `orders`.
        rate_hz: The rate of bare arrays.
        channel: The channel to use, by name or by number from 1.
        jobs: How many cores to use.
    """
    rule = parse_baseline(baseline)
    by = [by] if isinstance(by, str) else list(() if by is None else by)
    if every_s is not None and not _MIN_ROW_S <= every_s < math.inf:
        raise InputError(f"every_s must be at least {_MIN_ROW_S} s, got {every_s}.")
    if rpm is not None and not 0 < rpm < math.inf:
        raise InputError(f"rpm must be above 0, got {rpm}.")
    defect_orders = None if orders is None and geometry is None else resolve_defect_orders(orders, geometry)
    clips = resolve_clips(inputs, rate_hz)

    # Speed and state may come from a log, so they are known only after the sound is read.
    table_columns = [key for key in by if key.lower() not in ("rpm", "state")]
    is_move = [name != ALL for name in name_series([clip.row or {} for clip in clips], table_columns)]
    style = timestamps.infer_filename_style({clip.path for clip in clips if clip.path})
    every_s = every_s or (_DEFAULT_ROW_S if len(clips) > 1 else _SINGLE_RECORDING_ROW_S)
    extractor = ClipExtractor(every_s, None if style == timestamps.FilenameStyle() else style, defect_orders, rpm)
    observations = observe_clips(clips, extractor, is_move, channel, jobs)
    if defect_orders:
        _require_defect_lines(observations)
    dated = assign_times(observations)
    if rule.unit == "s" and not dated and len({item.clip.source for item in observations}) > 1:
        raise InputError(f"A baseline of {baseline} needs times, and none were found. Give a share, such as 20%.")
    edges_hz = crop_to_common_bands(observations)

    ordered = sorted(observations, key=lambda item: item.time)
    for item in ordered:
        item.row = _make_row(item)
    for item, name in zip(ordered, name_series([item.row for item in ordered], by)):
        item.series = name
    moves = {item for item in ordered if item.series != ALL and item.clip.end_s is not None}
    groups = group_series(ordered, rule, by_state="state" not in map(str.lower, by))
    check_row_counts(groups, baseline)
    machine = MachineTracker(WearTracker(rule.count_rows([item for item in ordered if item.background])))
    _track_rows(machine, ordered, groups, moves)
    for item in observations:
        result = item.result or _TOO_FEW_ROWS
        item.row |= {"score": result.score, "status": result.status, "change": result.change, "series": item.series}
        item.row["level_db"] = round(item.measurement.level_db, 2)
        item.row |= {f"{part}_db": round(height, 1) for part, height in item.measurement.lines_db.items()}
    _warn_of_untracked_rows(groups, [item.row for item in ordered])
    series = [_build_series(name, group, machine.series.get(name)) for name, group in groups.items()]
    zone = ordered[-1].wall_time.tzinfo if ordered[-1].wall_time else None
    return Trend([item.row for item in observations], series, edges_hz, dated, machine.room_since, zone)


def _require_defect_lines(observations: list[Observation]) -> None:
    if any(item.measurement.lines_db for item in observations):
        return
    if any(item.context.rpm for item in observations):
        raise InputError("The rows are too short, or their rate too low, to show a defect's lines at this speed.")
    raise InputError(
        "A defect's lines need the shaft's speed, as an 'rpm' column gives it.",
        Remedy("Or give {option}, --context or --tacho.", "--rpm"),
    )


def _track_rows(
    machine: MachineTracker, ordered: list[Observation], groups: dict[str, SeriesRows], moves: set[Observation]
) -> None:
    """Set the `result` of each row that a tracker can assess."""
    awaiting = {name: iter(group.tracked) for name, group in groups.items()}
    for item in ordered:
        if item.background and item.context.rpm != 0:
            machine.process_background(item.background, item.time)
        if item.result is None:
            baseline_rows = groups[item.series].baseline_rows
            for result in machine.process_row(
                item.series, item.measurement, item.time, baseline_rows, item in moves, item.context.rpm
            ):
                next(awaiting[item.series]).result = result
        elif item.result.change == DEAD_INPUT:
            score = machine.series[item.series].score if item.series in machine.series else 0.0
            item.result = replace(item.result, score=score)
    # No later row can confirm a leap at the end of a series, and a machine that has failed records no more.
    for name, group in groups.items():
        assessed = [
            item for item in group.tracked[group.baseline_rows :] if item.result and item.result.score is not None
        ]
        last = assessed[-1] if assessed else None
        if (
            last
            and last.result
            and last.result.status == OK
            and machine.series[name].has_unconfirmed_rise(last in moves)
        ):
            last.result = replace(last.result, status=WATCH, change=_UNCONFIRMED_RISE)


def _warn_of_untracked_rows(groups: dict[str, SeriesRows], rows: list[Row]) -> None:
    dead_count = sum(row["change"] == DEAD_INPUT for row in rows)
    if dead_count:
        feedback.note(
            f"{dead_count} of {len(rows)} rows are silent. They are marked 'watch' and left out of the trend."
        )
    uncovered = [row["change"] for row in rows if row["change"].startswith(("new speed", "new state"))]
    if uncovered:
        column = "state" if uncovered[0].startswith("new state") else "rpm"
        feedback.note(
            f"{len(uncovered)} of {len(rows)} rows cannot be judged ({uncovered[0]}). Lengthen the baseline.",
            Remedy(f"Or let each value start its own with {{option}} {column}.", "--by"),
        )
    for name, group in groups.items():
        if any(item.row["status"] == WATCH for item in group.tracked[: group.baseline_rows]):
            feedback.note(f"The baseline of '{name}' grows louder at its end, and may hold wear. Try a shorter one.")


def _make_row(observation: Observation) -> Row:
    clip = observation.clip
    end_s = round(observation.start_s + observation.measurement.duration_s, 6)
    if clip.row is not None and clip.end_s is not None:
        end_s = clip.end_s
    row: Row = {"path": clip.path, "start": observation.start_s, "end": end_s}
    row |= {key: value for key, value in observation.input_row.items() if key not in row}
    if observation.wall_time:
        row["time"] = timestamps.format_iso_time(observation.wall_time)
    context = {"rpm": observation.context.rpm, "state": observation.context.state}
    return row | {key: value for key, value in context.items() if value not in (None, row.get(key))}


def _build_series(name: str, group: SeriesRows, tracker: WearTracker | None) -> Series:
    observations = group.observations
    shifts_db = np.full((len(observations), len(observations[0].measurement.bands_db)), np.nan, np.float32)
    for index, item in enumerate(observations):
        if tracker and tracker.is_ready and item.row["status"] != UNKNOWN and not item.measurement.dead:
            shifts_db[index] = tracker.compute_shift(item.measurement.vector, item.context.rpm)[0][:-1]
    later = group.tracked[group.baseline_rows :]
    results = [item.result for item in later if item.result and item.result.status != UNKNOWN]
    latest = observations[-1].result or _TOO_FEW_ROWS
    if group.tracked and not later:
        latest = _TOO_FEW_ROWS
    elif results and (results[-1].status == ALARM or latest.change == STOPPED):
        latest = results[-1]  # Stopping, or running at another speed, does not repair a machine.
    baseline = group.tracked[: group.baseline_rows]
    return Series(
        name=name,
        rows=[item.row for item in observations],
        baseline_rows=observations.index(baseline[-1]) + 1 if baseline else 0,
        times=np.array([item.time for item in observations]),
        bands_db=np.array([item.measurement.bands_db for item in observations]),
        shifts_db=shifts_db,
        durations_s=np.array([item.measurement.duration_s for item in observations]),
        latest=latest,
        is_assessed=bool(results),
    )
