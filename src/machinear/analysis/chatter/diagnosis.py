"""Chatter in one recording of a cut: whether it occurs, its onset and frequency, and speeds that may avoid it."""

import math
from dataclasses import dataclass, field, fields
from typing import Any

import numpy as np

from machinear.analysis.chatter import tones
from machinear.analysis.chatter.spindle import RPM_TOLERANCE
from machinear.analysis.chatter.stream import MIN_RPM, ChatterStream
from machinear.analysis.chatter.summary import CutSummary, compute_quantile
from machinear.analysis.chatter.tones import CHATTER, STABLE, UNSURE
from machinear.analysis.inputs import (
    get_row_channel,
    get_row_number,
    get_single_clip,
    read_blocks_with_progress,
    resolve_speed,
    sample_rpm,
    validate_rpm,
)
from machinear.core import Array, InputError, Remedy, Row
from machinear.dsp.tacho import SpeedProfile
from machinear.io.channels import Channel
from machinear.io.recordings import Reader

_MAX_LOBE = 8  # With more vibration cycles between two teeth, the stability lobes are too shallow to use.
_MAX_DEEP_LOBE = 4  # Higher lobes allow only a little more depth.
_MAX_SUGGESTIONS = 4
_DEFAULT_MIN_RATIO = 0.5  # Of the current speed: the lowest that is suggested without `min_rpm`.
_DEFAULT_MAX_RATIO = 1.25  # The highest without `max_rpm`, since the machine's limit is not known.
_LATHE_FREQUENCY_RATIO = 0.97  # A lathe chatters above its resonance by about the damping ratio; a mill on either side.
_SPECTRUM_FIELDS = ("spectrum", "bin_hz", "spectrum_rpm")


@dataclass(frozen=True, slots=True, eq=False)
class ChatterResult:
    """The result of `chatter`.

    Attributes:
        verdict: ``chatter``, ``stable`` or ``unsure``.
        reason: The evidence, in a sentence.
        advice: What to do about the chatter, or None.
        try_rpm: Speeds to try, the most promising first; empty if only a smaller depth will help.
        onset_s: When the chatter began, from the start of the recording.
        rpm: The stated or measured speed; if it changes, its median.
        heard_rpm: The speed estimated from the sound, or None; if it changes, its median.
        rpm_range: The lowest and highest speed, if a change was tracked.
        timeline: One row for each span with a constant label.
        spectrum: The mean power, in bins of `bin_hz`, of the longest run of windows at one speed with that verdict.
        spectrum_rpm: The speed of that run.
    """

    path: str | None
    verdict: str
    reason: str
    advice: str | None
    chatter_hz: float | None
    onset_s: float | None
    try_rpm: list[int]
    rpm: float
    heard_rpm: float | None
    teeth: int
    timeline: list[Row] = field(repr=False)
    spectrum: Array = field(repr=False)
    bin_hz: float = field(repr=False)
    spectrum_rpm: float = field(repr=False)
    rpm_range: list[int] | None = None

    def as_dict(self) -> dict[str, Any]:
        """Return every field but the spectrum, as JSON-serialisable values."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.name not in _SPECTRUM_FIELDS}


def chatter(
    source: Any,
    *,
    rpm: float | None = None,
    teeth: int | None = None,
    max_rpm: float | None = None,
    min_rpm: float | None = None,
    rate_hz: int | None = None,
    channel: Channel = None,
) -> ChatterResult:
    """Detect chatter in a cut, and suggest other speeds.

    A table's columns `rpm`, `teeth`, `max_rpm`, `min_rpm` and `channel` take precedence over these arguments.

    Args:
        source: A recording, a table's row, `Audio`, or an array at `rate_hz`.
        rpm: The spindle speed to within 3%, where no tachometer, row or log gives it. If the speed changes, any
            value that it passes through.
        teeth: The number of teeth; 1 for turning and boring.
        max_rpm: The highest speed to suggest. Default: 1.25 times the speed.
        min_rpm: The lowest speed to suggest. Default: half the speed.
        rate_hz: The sample rate of an array.
        channel: The channel, by name or by number from 1. Default: the first that has a signal.
    """
    clip = get_single_clip(source, rate_hz)
    tooth_count: Any = get_row_number(clip, "teeth", teeth)
    if tooth_count is None:
        remedy = Remedy("Give it with {option} (1 for turning), or in a teeth column of a table.", "--teeth")
        raise InputError(f"The number of teeth for {clip.path or 'the cut'} is not known.", remedy)
    with Reader(clip.source, get_row_channel(clip, channel)) as reader:
        speed, is_measured = resolve_speed(clip, reader, rpm, MIN_RPM)
        window_rpm, rpm = _summarize_speed(sample_rpm(speed, clip, reader), reader.name)
        limits = _resolve_limits(
            rpm, get_row_number(clip, "min_rpm", min_rpm), get_row_number(clip, "max_rpm", max_rpm)
        )
        stream = ChatterStream(reader.rate_hz, rpm=window_rpm, teeth=tooth_count)
        if len(speed.rpm) > 1:
            stream.set_speed_profile(SpeedProfile(speed.times_s - clip.start_s, speed.rpm), is_measured=is_measured)
        summary = CutSummary(stream)
        for block in read_blocks_with_progress(reader, clip, "Detecting chatter"):
            summary.add_rows(stream.iter_rows(block))
        summary.add_rows(stream.finish())
    state = summary.select_state()
    rpm_range = summary.compute_rpm_range()
    estimated_rpm = summary.compute_median_rpm(state)
    spectrum, spectrum_rpm = summary.get_spectrum(state)
    if state == STABLE and estimated_rpm and not rpm_range and abs(estimated_rpm / rpm - 1) > 1.2 * RPM_TOLERANCE:
        state = tones.OTHER_SPEED
    chatter_hz = compute_quantile(summary.chatter_hz_counts) if state == CHATTER else None
    speeds = suggest_speeds(chatter_hz, stream.teeth, estimated_rpm or rpm, *limits) if chatter_hz else []
    timeline: list[Row] = [
        {"path": clip.path} | row | {key: round(clip.start_s + row[key], 3) for key in ("start", "end")}
        for row in summary.timeline
    ]
    reason = _format_reason(state, stream.window_s, rpm, estimated_rpm, chatter_hz)
    if rpm_range:
        reason += f" The speed was tracked between {rpm_range[0]} and {rpm_range[1]} rpm."
    return ChatterResult(
        path=clip.path,
        verdict=state if state in (CHATTER, STABLE) else UNSURE,
        reason=reason,
        advice=_format_advice(chatter_hz, stream.teeth, speeds, *limits) if chatter_hz else None,
        chatter_hz=chatter_hz,
        onset_s=next((row["start"] for row in timeline if row["label"] == state == CHATTER), None),
        try_rpm=speeds,
        rpm=float(rpm),
        heard_rpm=estimated_rpm,
        teeth=stream.teeth,
        timeline=timeline,
        spectrum=spectrum,
        bin_hz=stream.bin_hz,
        spectrum_rpm=spectrum_rpm,
        rpm_range=rpm_range,
    )


def suggest_speeds(chatter_hz: float, teeth: int, rpm: float, min_rpm: float, max_rpm: float) -> list[int]:
    """Return speeds from `max_rpm` down to `min_rpm`, other than `rpm`, at the peaks of the stability lobes.

    There a whole number of vibration cycles fits between two teeth, so each tooth follows the surface that the
    previous one left and the chip thickness is constant (Smith and Tlusty 1992).
    """
    speeds = (round(_compute_first_lobe_rpm(chatter_hz, teeth) / lobe) for lobe in range(1, _MAX_LOBE + 1))
    speeds_in_range = [speed for speed in speeds if min_rpm <= speed <= max_rpm and abs(speed / rpm - 1) > 0.005]
    return speeds_in_range[:_MAX_SUGGESTIONS]


def _compute_first_lobe_rpm(chatter_hz: float, teeth: int) -> float:
    return 60 * chatter_hz * (_LATHE_FREQUENCY_RATIO if teeth == 1 else 1) / teeth


def _summarize_speed(rpm: Array, name: str) -> tuple[float, float]:
    """Return the speed that sets the window length, which ignores starts and stops, and the median speed."""
    rpm = rpm[rpm >= MIN_RPM]
    if not len(rpm):
        raise InputError(f"The spindle is stopped throughout {name}. Check the tachometer or the log.")
    median_rpm = float(np.median(rpm))
    return max(float(np.percentile(rpm, 10)), median_rpm / 3), round(median_rpm, 1)


def _resolve_limits(rpm: float, min_rpm: float | None, max_rpm: float | None) -> tuple[float, float]:
    """Return the lowest and highest speed to suggest."""
    if min_rpm is not None:
        min_rpm = validate_rpm(min_rpm, 0, "min_rpm")
    max_rpm = max(rpm, min_rpm or 0) * _DEFAULT_MAX_RATIO if max_rpm is None else validate_rpm(max_rpm, 1, "max_rpm")
    if min_rpm is None:
        min_rpm = min(rpm, max_rpm) * _DEFAULT_MIN_RATIO
    if min_rpm > max_rpm:
        raise InputError(f"min_rpm must not exceed max_rpm, got {min_rpm:g} and {max_rpm:g}. Swap them.")
    return min_rpm, max_rpm


def _format_reason(
    state: str, window_s: float, rpm: float, estimated_rpm: float | None, chatter_hz: float | None
) -> str:
    speed = f"{estimated_rpm or rpm:g} rpm"
    if state == STABLE and not estimated_rpm:
        return "There is no persistent tone. The sound does not show the spindle speed, or whether the tool is cutting."
    return {
        CHATTER: f"A persistent tone at {chatter_hz or 0:.0f} Hz is not a multiple of the spindle rate at {speed}.",
        STABLE: f"The spindle at {speed} explains the cut's strong tones.",
        tones.OTHER_SPEED: f"The sound does not fit {rpm:g} rpm: its tones are those of a spindle at {speed}. "
        "Check the speed and the override.",
        tones.NO_CUT: f"No cut within {RPM_TOLERANCE:.0%} of {rpm:g} rpm is detected. "
        "Check the speed and that the tool is cutting, or move the microphone closer.",
        tones.UNMODULATED_TONE: "A loud tone is not a multiple of the spindle rate, but it lacks the sidebands of "
        "chatter, so it may be from another machine. Check the speed and the teeth, and start recording before the "
        "cut. Chatter stops when the tool leaves the workpiece.",
        tones.TRANSIENT_TONE: "A tone resembles chatter, but does not persist. Record a longer cut.",
        tones.ON_ORDER: "One tone dominates the cut. It is a multiple of the spindle rate but not of the "
        "tooth-passing rate, so it is chatter or runout at a resonance. Check the number of teeth, change the speed "
        "by 2%, and record again.",
        tones.NO_SPEED: "The tachometer or the log gives no speed for much of the cut. Check it, or state the speed.",
        tones.DEAD_INPUT: "The input is silent. Check the microphone and the channel.",
        tones.TOO_SHORT: f"The recording is too short. At {rpm:g} rpm, at least {2 * window_s:.1f} s is needed.",
    }[state]


def _format_advice(chatter_hz: float, teeth: int, speeds: list[int], min_rpm: float, max_rpm: float) -> str:
    first_lobe_rpm = _compute_first_lobe_rpm(chatter_hz, teeth)
    speed_range = f"from {min_rpm:.0f} to {max_rpm:.0f} rpm"
    if not speeds:
        lobe = min(_MAX_LOBE, math.ceil(first_lobe_rpm / max_rpm) - 1)
        next_speed = f" The next suitable speed is {first_lobe_rpm / lobe:.0f} rpm." if lobe else ""
        return f"Reduce the depth of cut: no speed {speed_range} will help much.{next_speed}"
    alternatives = f" (or {', '.join(map(str, speeds[1:]))})" if len(speeds) > 1 else ""
    is_shallow = round(first_lobe_rpm / speeds[0]) > _MAX_DEEP_LOBE
    caveat = "At so low a speed, expect only a small gain. " if is_shallow else ""
    return (
        f"Try {speeds[0]} rpm{alternatives}, with the same feed per tooth, if the tool and the workpiece allow that "
        f"speed. {caveat}If it still chatters, record again at the new speed, or reduce the depth of cut. "
        f"Speeds {speed_range} were considered."
    )
