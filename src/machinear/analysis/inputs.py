"""Inputs shared by the analyses of one rotating machine: clips, settings from a table's row, and the speed."""

import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from machinear.core import Array, InputError, Remedy, feedback
from machinear.dsp.tacho import SpeedProfile
from machinear.io.acquisition import get_acquisition
from machinear.io.channels import Channel
from machinear.io.clips import Clip, resolve_clips
from machinear.io.recordings import Reader
from machinear.io.tables.cells import is_missing, parse_number

MAX_RPM = 300_000  # Above the fastest machine-tool spindles.
_MAX_RAMP_S = 2.0  # Log rows further apart than this record changes of a held value, not samples of a ramp.
_PROFILE_POINTS = 4096  # Times at which a speed profile is sampled over a clip.


def get_single_clip(source: Any, rate_hz: int | None) -> Clip:
    """Return the clip that `source` describes. Raise `InputError` if it describes none or several."""
    clips = resolve_clips(source, rate_hz)
    if len(clips) != 1:
        raise InputError(f"source must be one recording, got {len(clips)}. Call this function once for each.")
    return clips[0]


def get_row_value(clip: Clip, column: str, default: Any = None) -> Any:
    """Return the clip's cell in `column`, or `default` if it is absent or empty. ``Max RPM`` matches ``max_rpm``."""
    for heading, value in (clip.row or {}).items():
        if re.sub(r"[ -]", "_", str(heading).strip().lower()) == column and not is_missing(value):
            return value
    return default


def get_row_settings(clip: Clip, **defaults: Any) -> tuple[Any, ...]:
    """Return the cells of related columns if any is filled, or else their `defaults`. The two are never mixed."""
    cells = tuple(get_row_value(clip, column) for column in defaults)
    return cells if any(cell is not None for cell in cells) else tuple(defaults.values())


def get_row_number(clip: Clip, column: str, default: float | None) -> float | None:
    """Return `get_row_value` as a number. Raise `InputError` if the cell holds anything else."""
    value = get_row_value(clip, column)
    if value is None:
        return default
    number = parse_number(str(value))
    if number is None:
        raise InputError(f"The {column} column must hold a number, got {value!r} for {clip.path}.")
    return number


def get_row_channel(clip: Clip, default: Channel) -> Channel:
    """Return the channel name or number in the clip's `channel` column, or `default`."""
    value = get_row_value(clip, "channel")
    if value is None:
        return default
    number = parse_number(str(value))
    return int(number) if number is not None and number.is_integer() else str(value)


def validate_rpm(rpm: float, min_rpm: float, name: str = "rpm") -> float:
    """Return `rpm` as a float. Raise `InputError`, naming it `name`, unless it is from `min_rpm` to `MAX_RPM`."""
    if not min_rpm <= rpm <= MAX_RPM:
        raise InputError(f"{name} must be from {min_rpm:g} to {MAX_RPM}, got {rpm:g}.")
    return float(rpm)


def get_end_s(clip: Clip, reader: Reader) -> float:
    """Return the end of `clip`, in seconds from the start of its recording."""
    return reader.count_frames() / reader.rate_hz if clip.end_s is None else clip.end_s


def sample_rpm(speed: SpeedProfile, clip: Clip, reader: Reader) -> Array:
    """Return the speed at evenly spaced times over `clip`, or its one value if it is constant."""
    if len(speed.rpm) == 1:
        return speed.rpm
    return speed.interpolate_rpm(np.linspace(clip.start_s, get_end_s(clip, reader), _PROFILE_POINTS))


def find_speed(clip: Clip, reader: Reader, rpm: float | None, min_rpm: float) -> tuple[SpeedProfile | None, bool]:
    """Return the speed over `clip`, or None if it is unknown, and whether a tachometer measured it.

    The sources, in order of precedence, are a tachometer, the table's row, the controller's log, and `rpm`.
    """
    speed = clip.get_speed_profile()
    acquisition = get_acquisition(clip.source)
    if speed and acquisition.tacho is None:
        return _insert_holds(speed), False
    if speed and np.isfinite(sample_rpm(speed, clip, reader)).any():
        return speed, True
    if speed:
        feedback.note(
            f"{reader.name} has no regular pulses on the tachometer's channel. Check the cable.",
            Remedy("Check that {option} names the right channel.", "--tacho"),
        )
    # Finding the end of a compressed recording takes a pass through it, which only a log requires.
    clip_rpm = clip.get_context(clip.start_s, get_end_s(clip, reader) if acquisition.log_path else clip.start_s).rpm
    stated_rpm = rpm if clip_rpm is None else clip_rpm
    if stated_rpm is None:
        return None, False
    return SpeedProfile(np.zeros(1), np.array([validate_rpm(stated_rpm, min_rpm, f"{reader.name}: rpm")])), False


def resolve_speed(clip: Clip, reader: Reader, rpm: float | None, min_rpm: float) -> tuple[SpeedProfile, bool]:
    """Return the result of `find_speed`. Raise `InputError` if the speed is unknown."""
    speed, is_measured = find_speed(clip, reader, rpm, min_rpm)
    if speed is None:
        raise InputError(
            f"The speed of {reader.name} is not known.",
            Remedy("Give it with {option}, or in an rpm column of a table.", "--rpm"),
            Remedy("A tachometer's channel is given with {option}.", "--tacho"),
            Remedy("A controller's log is given with {option}.", "--context"),
        )
    return speed, is_measured


def _insert_holds(logged: SpeedProfile) -> SpeedProfile:
    """Hold each logged speed until just before the next row, where rows are too far apart to be a ramp."""
    times_s = logged.times_s
    rpm = np.abs(logged.rpm)
    held = np.flatnonzero(np.diff(times_s) > _MAX_RAMP_S)
    return SpeedProfile(np.insert(times_s, held + 1, times_s[held + 1] - 0.01), np.insert(rpm, held + 1, rpm[held]))


def read_blocks_with_progress(reader: Reader, clip: Clip, title: str) -> Iterator[Array]:
    """Yield the clip's samples in blocks, and report progress under `title`."""
    end_s = clip.end_s or (reader.header_frame_count or 0) / reader.rate_hz
    sample_count = 0
    for block in clip.iter_blocks(reader):
        yield block
        sample_count += len(block)
        feedback.report_progress(title, sample_count, (end_s - clip.start_s) * reader.rate_hz if end_s else None)
    feedback.report_progress(title, sample_count, sample_count)
