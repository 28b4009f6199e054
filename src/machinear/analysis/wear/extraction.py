"""Measuring each row of a trend, and putting the rows on one clock."""

import os
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from itertools import pairwise

import numpy as np

from machinear.analysis.bearing.levels import measure_defect_lines
from machinear.analysis.wear.baseline import (
    KNOCK_EDGES_HZ,
    Measurement,
    WearResult,
    compute_band_edges_hz,
    measure_sound,
)
from machinear.core import Array, Context, InputError, Row, feedback
from machinear.io import timestamps
from machinear.io.channels import Channel
from machinear.io.clips import Clip, GapFinder
from machinear.io.parallel import map_clips, select_common_channel
from machinear.io.recordings import Reader

_LINE_REVOLUTIONS = 64  # Enough to resolve a defect's lines, and few enough that the speed is steady.
_MAX_LINE_SAMPLES = 1 << 20  # Bounds the memory of a long row.
_DEAD_MARGIN_DB = 60.0  # A row this far below the usual level is a dead input, whatever the unit of its samples.


@dataclass(slots=True, eq=False)
class Observation:
    """One row of a trend.

    Attributes:
        start_s: Its start within its recording.
        wall_time: Its start on the wall clock, if that is known.
        time: Its start on the trend's clock, in seconds.
        background: The sound in the gap before it, if it is a move.
        row: Its output row.
        series: The name of its series.
        result: Its result, once it has one.
    """

    clip: Clip
    start_s: float
    measurement: Measurement
    context: Context
    wall_time: datetime | None = None
    time: float = 0.0
    background: Measurement | None = None
    row: Row = field(default_factory=dict)
    series: str = ""
    result: WearResult | None = None

    @property
    def input_row(self) -> Row:
        """The table's row that asked for it, or an empty one."""
        return self.clip.row or {}


@dataclass(frozen=True)
class ClipExtractor:
    """Measures clips.

    Attributes:
        every_s: The length of the rows that a recording is cut into. A table's row is not cut.
        filename_style: How the dates in file names are read.
        orders: A bearing's defect frequencies, whose lines are then measured.
        rpm: The speed of rows that have none.
    """

    every_s: float
    filename_style: timestamps.FilenameStyle | None
    orders: Mapping[str, float] | None = None
    rpm: float | None = None
    _recording_times: dict[str | None, datetime | None] = field(default_factory=dict)

    def __call__(self, reader: Reader, clip: Clip) -> list[Observation]:
        rate_hz = reader.rate_hz
        if clip.path and clip.path not in self._recording_times:
            duration_s = (reader.header_frame_count or 0) / rate_hz
            time = timestamps.find_recording_time(clip.path, reader.tags, duration_s, self.filename_style)
            self._recording_times[clip.path] = time
        if clip.row is not None:
            return [self._observe_row(clip, clip.start_s, clip.iter_blocks(reader), rate_hz)]
        size = round(self.every_s * rate_hz)
        start = round(clip.start_s * rate_hz)
        stop = reader.count_frames() if clip.end_s is None else round(clip.end_s * rate_hz)
        if stop <= start:
            raise InputError(f"{reader.name} holds no sound.")
        edges = [*range(start, max(start + 1, stop - size // 2 + 1), size), stop]
        return [self._observe_row(clip, a / rate_hz, reader.iter_blocks(a, b), rate_hz) for a, b in pairwise(edges)]

    def _observe_row(self, clip: Clip, start_s: float, blocks: Iterable[Array], rate_hz: int) -> Observation:
        first_blocks: list[Array] = []
        measurement = measure_sound(_copy_first_blocks(blocks, first_blocks) if self.orders else blocks, rate_hz)
        context = clip.get_context(start_s, start_s + measurement.duration_s)
        if context.rpm is None:
            context = replace(context, rpm=self.rpm)
        if self.orders and context.rpm and not measurement.dead:
            samples = np.concatenate(first_blocks)[: round(_LINE_REVOLUTIONS * 60 / context.rpm * rate_hz)]
            rpm = clip.get_context(start_s, start_s + len(samples) / rate_hz).rpm or context.rpm
            lines = measure_defect_lines(samples, rate_hz, rpm, self.orders)
            measurement = replace(measurement, lines_db={part: line.height_db for part, line in lines.items()})
        recording_time = self._recording_times.get(clip.path)
        wall_time = recording_time and recording_time + timedelta(seconds=start_s)
        return Observation(clip, start_s, measurement, context, wall_time)


def _copy_first_blocks(blocks: Iterable[Array], copies: list[Array]) -> Iterator[Array]:
    """Yield `blocks`, and append those of the first `_MAX_LINE_SAMPLES` samples to `copies`."""
    sample_count = 0
    for block in blocks:
        if sample_count < _MAX_LINE_SAMPLES:
            copies.append(block.copy())
        sample_count += len(block)
        yield block


def observe_clips(
    clips: list[Clip], extractor: ClipExtractor, is_move: list[bool], channel: Channel, jobs: int | None
) -> list[Observation]:
    """Return the rows of `clips` in the order given. A clip for which `is_move` gets the background before it."""
    stated_times = timestamps.parse_time_column([(clip.row or {}).get("time") for clip in clips])
    gaps = {
        index: Clip(clips[index].source, *gap, row={})
        for index, gap in GapFinder().find_preceding_gaps(clips).items()
        if is_move[index]
    }
    channel = select_common_channel(clips, channel)
    rows_by_clip = dict(map_clips(extractor, [*clips, *gaps.values()], channel=channel, jobs=jobs))
    for gap_index, index in enumerate(gaps, len(clips)):
        if gap_index in rows_by_clip and index in rows_by_clip:
            rows_by_clip[index][0].background = rows_by_clip[gap_index][0].measurement
    starts = defaultdict(set)
    for clip, time in zip(clips, stated_times):
        starts[clip.source, time].add(clip.start_s)
    observations = []
    for index, (clip, time) in enumerate(zip(clips, stated_times)):
        for observation in rows_by_clip.get(index, ()):
            if time:
                # A time that several moves of one recording share is the recording's, not the move's.
                offset_s = observation.start_s if len(starts[clip.source, time]) > 1 else 0
                observation.wall_time = time + timedelta(seconds=offset_s)
            observations.append(observation)
    if not observations:
        raise InputError("There is no sound to follow.")
    typical_db = np.percentile([observation.measurement.level_db for observation in observations], 75)
    for observation in observations:
        if observation.measurement.level_db < typical_db - _DEAD_MARGIN_DB:
            observation.measurement = replace(observation.measurement, dead=True)
    return observations


def assign_times(observations: list[Observation]) -> bool:
    """Set each observation's `time`, and return whether those are Unix times and not seconds of sound."""
    durations_s: dict[object, float] = defaultdict(float)
    for item in observations:
        durations_s[item.clip.source] = max(durations_s[item.clip.source], item.start_s + item.measurement.duration_s)
    undated = [item for item in observations if item.wall_time is None]
    if not undated:
        # Recordings that share one time, as the takes of a day do, follow each other in the order given.
        delays_s: dict[float, dict[object, float]] = defaultdict(dict)
        for item in observations:
            item.time = item.wall_time.timestamp() if item.wall_time else 0.0
            delay_by_source = delays_s[round(item.time - item.start_s, 3)]
            if item.clip.source not in delay_by_source:
                previous = next(reversed(delay_by_source), None)
                delay_by_source[item.clip.source] = delay_by_source.get(previous, 0.0) + durations_s.get(previous, 0.0)
            item.time += delay_by_source[item.clip.source]
        return True
    paths = [source for source in durations_s if isinstance(source, str)]
    has_time_column = any(item.input_row.get("time") for item in observations)
    can_sort = not has_time_column and len(paths) == len(durations_s) > 1
    sorted_paths = timestamps.sort_by_filename_date(paths) if can_sort else None
    if sorted_paths:
        feedback.note(
            f"A date such as the one in {os.path.basename(sorted_paths[0])} can be read in several ways. "
            "All give the same order, so that is used, with no times."
        )
        durations_s = {path: durations_s[path] for path in sorted_paths}
    elif len(undated) < len(observations):
        raise InputError(
            f"{undated[0].clip.path} has no time, though other recordings have. Put one in its name "
            "(pump_20250331_140500.wav), or give a table with a full 'time' column."
        )
    elif len(durations_s) > 1:
        feedback.note("No times were found in a 'time' column, the names or the tags, so the order given is used.")
    offsets_s = dict(zip(durations_s, np.cumsum([0, *durations_s.values()]).tolist()))
    for item in observations:
        item.wall_time = None
        item.time = offsets_s[item.clip.source] + item.start_s
    return False


def crop_to_common_bands(observations: list[Observation]) -> Array:
    """Cut every spectrum to the bands that all of the sample rates hold, and return those bands' edges in Hz."""
    rates_hz = {item.measurement.rate_hz for item in observations}
    edges_hz = compute_band_edges_hz(min(rates_hz))
    if len(rates_hz) == 1:
        return edges_hz
    edges_hz = edges_hz[edges_hz < 0.45 * min(rates_hz)]
    feedback.note(f"The recordings have different rates, so only sound below {edges_hz[-1]:.0f} Hz is compared.")
    knock_band_count = np.searchsorted(KNOCK_EDGES_HZ[1:], edges_hz[-1])

    def crop_bands(measurement: Measurement) -> Measurement:
        bands_db = measurement.bands_db[: len(edges_hz) - 1]
        return replace(measurement, bands_db=bands_db, knocks_db=measurement.knocks_db[:knock_band_count])

    for item in observations:
        item.measurement = crop_bands(item.measurement)
        item.background = item.background and crop_bands(item.background)
    return edges_hz
