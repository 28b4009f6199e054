"""Recordings as capture sessions, their order, and the correction of their recorder's clock."""

import logging
import os
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from machinear.core import InputError, feedback
from machinear.io.acquisition import acquisition
from machinear.io.channels import Channel
from machinear.io.clips import resolve_clips
from machinear.io.recordings import Reader
from machinear.io.timestamps import find_recording_time, format_iso_time, sort_by_filename_date
from machinear.monitor.config import SensorConfig
from machinear.monitor.sources.session import CaptureSession, coalesce_blocks

_logger = logging.getLogger(__name__)

_BLOCK_S = 8.0  # Long enough to batch a model's pieces.
_CLOCK_TOLERANCE_S = 300.0  # An unsynchronised clock drifts this far in months; less is not corrected.
_JITTER_S = 2.0  # The timestamp resolution of FAT, which most recorders write.
_UPLOAD_JITTER_S = 60.0  # How much the delay from recording to arrival may vary between two files.


@contextmanager
def open_file_session(sensor: SensorConfig, path: str, channel: Channel) -> Iterator[CaptureSession]:
    """Open a recording. One that states no start time is assumed to have ended at its modification time."""
    with acquisition(rate_hz=sensor.rate_hz, context=sensor.log):
        clip = resolve_clips(path)[0]
    with Reader(clip.source, channel) as reader:
        duration_s = (reader.header_frame_count or 0) / reader.rate_hz
        stated_time = find_recording_time(path, reader.tags, duration_s)
        yield CaptureSession(
            reader.rate_hz,
            coalesce_blocks(reader.iter_blocks(), _BLOCK_S * reader.rate_hz),
            stated_time.timestamp() if stated_time else os.path.getmtime(path) - duration_s,
            path,
            has_timestamp=bool(stated_time),
            get_channel=lambda: reader.channel,
            get_context=clip.get_context if sensor.log else None,
            duration_s=duration_s,
        )


def sort_recordings(sensor: SensorConfig, paths: Sequence[str], arrival_times: Sequence[float] = ()) -> list[str]:
    """Return recordings in the order in which they were made. Those that state no time follow the others.

    Args:
        sensor: The settings with which the files are read.
        paths: The recordings, in order of arrival if `arrival_times` is given.
        arrival_times: Unix times. Files that arrived at the pace of recording keep their order, whatever the
            recorder's clock said. Only a batch that was copied faster is sorted by its timestamps.
    """
    if len(paths) < 2:
        return list(paths)
    start_times: dict[str, float] = {}
    batches: list[list[str]] = [[]]
    for index, path in enumerate(paths):
        with (
            suppress(InputError, OSError),
            feedback.use_listener(feedback.Collector()),
            open_file_session(sensor, path, None) as session,
        ):
            if session.has_timestamp:
                start_times[path] = session.start_time
            interval_s = arrival_times[index] - arrival_times[index - 1] if arrival_times and index else 0.0
            if interval_s > max(_JITTER_S, session.duration_s / 2):
                batches.append([])
        batches[-1].append(path)
    return [path for batch in batches for path in _sort_batch(batch, start_times)]


def _sort_batch(paths: list[str], start_times: dict[str, float]) -> list[str]:
    undated = [path for path in paths if path not in start_times]
    with suppress(InputError):
        undated = sort_by_filename_date(undated) or undated
    return sorted((path for path in paths if path in start_times), key=start_times.__getitem__) + undated


class RecorderClock:
    """Checks a recorder's timestamps against the order and the times of its files' arrival.

    - A file that is dated in the future is timed by its arrival, and does not affect later files.
    - A file that is dated before an earlier arrival is historical: a late upload, or the first after a clock step.
    - If the next files continue from it at the pace of real time, the clock was set back. From then on an offset
      maps the recorder's times to this computer's, until the clock is set forward again.

    Stated times and modification times may come from different clocks, so each kind has a separate state.
    """

    def __init__(self, sensor_name: str, state: dict[str, Any], save: Callable[[str, Any], None]) -> None:
        self._sensor_name = sensor_name
        self._save = save
        self._newest: dict[str, float] = state.get("newest", {})
        self._offsets_s: dict[str, float] = state.get("clock_offsets", {})
        self._step_candidates: dict[str, list[float]] = state.get("clock_steps", {})

    def assign_time(self, session: CaptureSession, arrival_time: float, previous_start: float | None) -> None:
        """Correct `session.start_time`, and set `session.is_historical`.

        Args:
            session: A file that was just opened.
            arrival_time: The Unix time at which the file was last written to in the watched directory.
            previous_start: The start time that the file was given before it grew or moved, or None if it is new.
        """
        kind = "dated" if session.has_timestamp else "undated"
        timestamp = session.start_time if session.has_timestamp else session.start_time + session.duration_s
        lag_s = arrival_time - session.duration_s - session.start_time
        if timestamp > time.time() + _CLOCK_TOLERANCE_S:
            _logger.warning("%s: %s is dated in the future; its arrival time is used", self._sensor_name, session.path)
            offset_s = lag_s
        else:
            newest = self._newest.get(kind, 0.0) if session.has_timestamp else max(self._newest.values(), default=0.0)
            session.is_historical = timestamp < min(newest, time.time()) - _JITTER_S
            if session.is_historical and previous_start is None and self._confirm_step(kind, timestamp, arrival_time):
                _logger.warning(
                    "%s: the recorder's clock was set back to %s", self._sensor_name, format_iso_time(round(timestamp))
                )
                session.is_historical = False
                self._offsets_s[kind] = lag_s
                self._newest = {key: min(value, timestamp) for key, value in self._newest.items()}
            offset_s = self._offsets_s.get(kind, 0.0)
            if offset_s > lag_s + _CLOCK_TOLERANCE_S:  # The offset would date the file after its arrival.
                was_set_forward = timestamp - newest > offset_s / 2
                offset_s = self._offsets_s[kind] = 0.0 if was_set_forward else max(0.0, lag_s)
            if not session.is_historical:
                self._newest[kind] = timestamp
                self._step_candidates.pop(kind, None)
            self._save("newest", self._newest)
            self._save("clock_offsets", self._offsets_s)
            self._save("clock_steps", self._step_candidates)
        session.start_time = session.start_time + offset_s if previous_start is None else previous_start

    def _confirm_step(self, kind: str, timestamp: float, arrival_time: float) -> bool:
        """Return whether this historical file follows the first of its run in real time, as a bulk copy does not."""
        first = self._step_candidates.get(kind)
        if not first or timestamp <= first[0]:
            self._step_candidates[kind] = [timestamp, arrival_time]
            return False
        elapsed_s = arrival_time - first[1]
        return elapsed_s > _JITTER_S and timestamp - first[0] <= 2 * elapsed_s + _UPLOAD_JITTER_S
