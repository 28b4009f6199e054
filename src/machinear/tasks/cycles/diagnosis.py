"""Comparing one aligned cycle with the healthy cycles of its program."""

import itertools
from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar, NamedTuple

import numpy as np

from machinear.core import Array, Cause, format_frequency
from machinear.runtime.archive import require
from machinear.tasks.cycles.alignment import compute_activity, find_runs

CONTEXT_FRAMES = 100
"""Frames on each side of a step that show the background during it: 2 s at the shortest frame length."""

NOT_ALIGNED = -1
"""The position of a frame that is aligned to no state of the cycle's program."""

LOG_TO_DB = 10 / np.log(10)
"""Converts the natural logarithm of a power ratio to decibels."""

_TIMING_LIMIT = 5.0  # Standard deviations. With 30 training cycles, chance exceeds it once in 30,000 measurements.
_MIN_EVENT_FRAMES = 15  # A skip or a repeat counts if it is this long, or half of a shorter step.
_ENVELOPE_BANDS = 7  # A tone lifts up to three bands, which leaves the median of this many unmoved.
_EDGE_FRAMES = 12  # How far from the edge of a step a noise can move that edge: about the length of a bang.
_FALL_WEIGHT = 0.8  # A fault usually adds sound, and a quiet background uncovers dips that training never showed.
_MISSING_PRESENCE = 0.4  # A step with less than this fraction of its usual level above the background is missing.


@dataclass(frozen=True, eq=False)
class Distribution:
    """The centre and the standard deviation of measurements in healthy cycles, as arrays of one shape."""

    tag: ClassVar[str] = "CycleDistribution"
    centres: Array
    scales: Array

    def __post_init__(self) -> None:
        require(self.centres.shape == self.scales.shape, "centres and scales must have the same shape")
        require((self.scales > 0).all(), "scales must be positive")

    def standardize(self, values: Array) -> Array:
        """Return `values` in standard deviations from the centres."""
        return (values - self.centres) / self.scales


@dataclass(frozen=True, eq=False)
class Layout:
    """A program's template and its steps.

    Attributes:
        template: The power above the background, shape ``(state_count, band_count)``.
        steps: The range of states ``[start, stop)`` of each step, shape ``(step_count, 2)``, in order.
        names: The name of each step.
    """

    tag: ClassVar[str] = "CycleLayout"
    template: Array
    steps: Array
    names: tuple[str, ...]

    def __post_init__(self) -> None:
        require(self.template.ndim == 2 and len(self.template) > 1, "template must have two axes and 2 or more states")
        require((self.template >= 0).all(), "template must not be negative")
        require(self.steps.shape == (len(self.names), 2) and self.names, "steps must have one range for each name")
        edges = np.r_[0, self.steps.ravel(), len(self.template)]
        is_ordered = (np.diff(edges) >= 0).all() and (np.diff(self.steps) > 0).all()
        require(self.steps.dtype.kind == "i" and is_ordered, "steps must be increasing ranges within the template")

    @cached_property
    def step_of_state(self) -> Array:
        """The index of each state's step, or -1 in a gap."""
        indices = np.full(len(self.template), -1)
        for index, (start, stop) in enumerate(self.steps):
            indices[start:stop] = index
        return indices

    @cached_property
    def min_event_states(self) -> Array:
        """For each step, how many of its states must be skipped, repeated or heard for that to count."""
        return np.minimum(_MIN_EVENT_FRAMES, np.diff(self.steps).ravel() / 2)


@dataclass(frozen=True, eq=False)
class AlignedCycle:
    """One cycle's frames, with up to `CONTEXT_FRAMES` more on each side.

    Attributes:
        power: Band power, shape ``(frame_count, band_count)``.
        background: Its background, in the same shape.
        machine: The template power of each frame's state, in the same shape. It includes neighbouring cycles.
        positions: Each frame's state within the program, or `NOT_ALIGNED`.
        is_outlier: Whether each frame fits its state far worse than frames of healthy cycles do.
        weights: The weight of each band.
    """

    power: Array
    background: Array
    machine: Array
    positions: Array
    is_outlier: Array
    weights: Array

    @cached_property
    def runs(self) -> list[tuple[int, int]]:
        """The frame range of each stretch with no jump."""
        return find_runs(np.where(self.positions == NOT_ALIGNED, 0, self.positions + 3))


class StepSpan(NamedTuple):
    """One execution of the step with index `step`, in frames ``[start, stop)``."""

    step: int
    start: int
    stop: int


@dataclass(frozen=True, eq=False)
class Measurements:
    """What is measured of a cycle whose steps all ran once, in order.

    Attributes:
        intervals: In frames, the first step's duration, the gap after it, the second step's duration, and so on.
        presence: Each step's level above the background, as a fraction of the template's.
        gain: The natural logarithm of the power ratio that all steps share.
        residuals: The logarithm of observed over expected power, without `gain`, shape
            ``(4, step_count + 1, band_count)``. The first view is of mean power, which shows knocks. The second is of
            the median frame, which stray noises do not move. The other two are these without their spectral
            envelope, which shows tones. The last row of each is the whole cycle.
    """

    intervals: Array
    presence: Array
    gain: float
    residuals: Array


@dataclass(frozen=True, eq=False)
class Program:
    """One program: its layout, and the distribution of each field of `Measurements` in its healthy cycles.

    Attributes:
        sound_limits: The limit for each value of `summarize_residuals`, shape ``(2, 4)``.
        activity: The template's mean squared distance from the typical background.
    """

    tag: ClassVar[str] = "CycleProgram"
    layout: Layout
    intervals: Distribution
    presence: Distribution
    gain: Distribution
    residuals: Distribution
    sound_limits: Array
    activity: float

    def __post_init__(self) -> None:
        step_count = len(self.layout.names)
        shapes = [part.centres.shape for part in (self.intervals, self.presence, self.gain, self.residuals)]
        expected = [(2 * step_count - 1,), (step_count,), (1,), (4, step_count + 1, self.layout.template.shape[1])]
        require(shapes == expected, f"a program's distributions must have the shapes {expected}, got {shapes}")
        require(self.sound_limits.shape == (2, 4) and (self.sound_limits > 0).all(), "sound_limits must be positive")


class Deviation(NamedTuple):
    """One difference from the healthy cycles. A `score` above 1 is a fault. `step` is None for the whole cycle."""

    score: float
    cause: Cause
    change: str
    step: int | None


def find_step_spans(cycle: AlignedCycle, layout: Layout) -> list[StepSpan]:
    """Return each execution of at least half of a step, in order of time."""
    frames = np.flatnonzero(cycle.positions != NOT_ALIGNED)
    frames = frames[layout.step_of_state[cycle.positions[frames]] >= 0]
    positions = cycle.positions[frames]
    indices = layout.step_of_state[positions]
    lengths = np.diff(layout.steps).ravel()
    restarts = np.diff(positions) <= -layout.min_event_states[indices[1:]]
    edges = [0, *(np.flatnonzero((np.diff(indices) != 0) | restarts) + 1).tolist(), len(frames)]
    return [
        StepSpan(int(indices[start]), int(frames[start]), int(frames[stop - 1]) + 1)
        for start, stop in itertools.pairwise(edges)
        if stop > start and 2 * (np.ptp(positions[start:stop]) + 1) >= lengths[indices[start]]
    ]


def find_sequence_deviation(cycle: AlignedCycle, layout: Layout) -> Deviation | None:
    """Return the deviation if the alignment skips, repeats or reorders part of the template.

    It counts states, not steps, so it also holds where the learned steps are not the machine's own.
    """
    visit_counts = np.zeros(len(layout.template), int)
    furthest = 0
    early_step = late_step = None
    for start, stop in cycle.runs:
        states = slice(cycle.positions[start], cycle.positions[stop - 1] + 1)
        is_late = np.zeros(len(visit_counts), bool)
        is_late[states] = visit_counts[states] == 0
        is_late[furthest:] = False
        late_steps, _ = find_affected_steps(is_late, layout)
        if late_steps and late_step is None:
            late_step = late_steps[0]
            visited_later = (visit_counts > 0) & (np.arange(len(visit_counts)) > np.flatnonzero(is_late)[-1])
            early_step = next(iter(find_affected_steps(visited_later, layout)[0]), None)
        visit_counts[states] += 1
        if (layout.step_of_state[states] >= 0).any():
            furthest = max(furthest, states.stop)
    missing, missing_size = find_affected_steps(visit_counts == 0, layout)
    repeated, repeated_size = find_affected_steps(visit_counts > 1, layout)
    names = layout.names
    score = 1 + max(1.0, missing_size, repeated_size)
    if late_step is not None and early_step is not None:
        early_name = "a later part of it" if early_step == late_step else names[early_step]
        return Deviation(score, Cause.ORDER, f"{names[late_step]} came after {early_name}", late_step)
    if missing and repeated and min(missing_size, repeated_size) > max(missing_size, repeated_size) / 2:
        return Deviation(score, Cause.ORDER, f"{names[repeated[0]]} came in place of {names[missing[0]]}", repeated[0])
    if missing and missing_size >= repeated_size:
        return Deviation(score, Cause.MISSING, f"{_list_steps(missing, names)} missing", missing[0])
    if repeated:
        return Deviation(score, Cause.EXTRA, f"{_list_steps(repeated, names)} repeated", repeated[0])
    return None


def find_affected_steps(mask: Array, layout: Layout) -> tuple[list[int], float]:
    """Return the steps that `mask` covers enough of, and the sum of the covered fractions of those steps."""
    counts = np.array([mask[start:stop].sum() for start, stop in layout.steps])
    lengths = np.diff(layout.steps).ravel()
    fractions = counts / lengths
    is_affected = counts >= layout.min_event_states
    # An imprecise jump also takes in the edge of a neighbouring step.
    is_affected &= fractions >= min(0.5, fractions[is_affected].max(initial=0))
    return np.flatnonzero(is_affected).tolist(), float(fractions[is_affected].sum())


def _list_steps(indices: list[int], names: tuple[str, ...]) -> str:
    if len(indices) > 2 and indices[-1] - indices[0] == len(indices) - 1:
        return f"{names[indices[0]]} to {names[indices[-1]]}"
    return " and ".join(names[index] for index in indices)


def measure_cycle(cycle: AlignedCycle, layout: Layout) -> tuple[Measurements, list[StepSpan]]:
    """Measure a cycle that has no sequence deviation, and return its one span for each step too."""
    frames = np.flatnonzero(cycle.positions != NOT_ALIGNED)
    progress = np.maximum.accumulate(cycle.positions[frames])
    firsts = np.searchsorted(progress, layout.steps[:, 0]).clip(max=len(frames) - 1)
    lasts = np.maximum(np.searchsorted(progress, layout.steps[:, 1]) - 1, firsts)
    edges = np.column_stack([frames[firsts], frames[lasts] + 1])
    spans = [StepSpan(index, start, stop) for index, (start, stop) in enumerate(edges.tolist())]

    observed = np.log(np.maximum(cycle.power / cycle.background, 1))
    expected = np.log1p(cycle.machine / cycle.background)
    weighted = expected * np.square(cycle.weights)
    presence = [
        np.vdot(weighted[start:stop], observed[start:stop])
        / (np.vdot(weighted[start:stop], expected[start:stop]) + 1e-9)
        for _, start, stop in spans
    ]
    gain = float(np.median([_estimate_gain(cycle, start, stop) for _, start, stop in spans]))
    machine = cycle.machine * np.float32(np.exp(gain))
    ranges = [*edges.tolist(), (edges[0, 0], edges[-1, 1])]
    residuals = np.stack([_compute_residuals(cycle, machine, start, stop) for start, stop in ranges], axis=1)
    residuals = np.concatenate([residuals, _remove_envelope(residuals)])
    return Measurements(np.diff(edges.ravel()).astype(float), np.array(presence), gain, residuals), spans


def _estimate_gain(cycle: AlignedCycle, start: int, stop: int) -> float:
    """Return the logarithm of observed over expected power, in the bands where the step is above the background."""
    power, background, machine = (
        part[start:stop].sum(axis=0) for part in (cycle.power, cycle.background, cycle.machine)
    )
    shares = machine / (machine + background)
    weights = shares * np.square(shares * cycle.weights)
    return float(np.log(power / (machine + background)) @ weights / (shares @ weights + 1e-9))


def _compute_residuals(cycle: AlignedCycle, machine: Array, start: int, stop: int) -> Array:
    """Return the two views of how far frames ``[start, stop)`` lie outside the expected range, ``(2, band_count)``.

    The background during a step may be as loud as it is on either side, so only a rise that neither shares counts.
    """
    power, background = cycle.power[start:stop], cycle.background[start:stop]
    loudest = background
    for side in slice(max(0, start - CONTEXT_FRAMES), start), slice(stop, stop + CONTEXT_FRAMES):
        if len(cycle.power[side]):
            loudest = np.maximum(loudest, _compute_median(cycle.power[side] - machine[side]))
    low = machine[start:stop] + background
    high = machine[start:stop] + loudest
    total = power.sum(axis=0)
    mean_view = total / np.clip(total, low.sum(axis=0), high.sum(axis=0))
    median_view = _compute_median(power / np.clip(power, low, high))
    return np.log([mean_view, median_view])


def _remove_envelope(residuals: Array) -> Array:
    """Return how far each band lies from the median of the bands around it, along the last axis."""
    band_count = residuals.shape[-1]
    starts = (np.arange(band_count) - _ENVELOPE_BANDS // 2).clip(0, band_count - _ENVELOPE_BANDS)
    neighbours = residuals[..., starts[:, None] + np.arange(_ENVELOPE_BANDS)]
    return residuals - np.sort(neighbours, axis=-1)[..., _ENVELOPE_BANDS // 2]


def _compute_median(values: Array) -> Array:
    """Return the upper median over the first axis, in a fraction of the time of `np.median`."""
    return np.sort(values, axis=0)[len(values) // 2]


def summarize_residuals(standardized: Array) -> Array:
    """Return the largest and the RMS value over the last axis, stacked on a new first axis."""
    sizes = np.maximum(standardized, -_FALL_WEIGHT * standardized)
    return np.array([sizes.max(axis=-1), np.sqrt(np.square(sizes).mean(axis=-1))])


def find_deviations(
    cycle: AlignedCycle, program: Program, hop_s: float, edges_hz: Array, threshold: float
) -> tuple[list[Deviation], list[StepSpan]]:
    """Return the cycle's deviations with the one to report first, and its steps.

    Args:
        cycle: The aligned frames.
        program: The program that they are aligned to.
        hop_s: The length of a frame.
        edges_hz: The edges of the bands.
        threshold: The score above which a deviation is a fault.
    """
    if deviation := find_sequence_deviation(cycle, program.layout):
        return [deviation], find_step_spans(cycle, program.layout)
    measurements, spans = measure_cycle(cycle, program.layout)
    names = program.layout.names
    presence_scores = -program.presence.standardize(measurements.presence) / _TIMING_LIMIT
    is_missing = (measurements.presence < _MISSING_PRESENCE * program.presence.centres) & (presence_scores > 1)
    deviations = [
        Deviation(float(presence_scores[index]), Cause.MISSING, f"{names[index]} missing", index)
        for index in np.flatnonzero(is_missing).tolist()
    ]
    sound = _find_sound_deviations(program, measurements, edges_hz, threshold)
    # A step that runs slower also fits its template badly, and those frames are then no stray noise.
    if any(deviation.score > threshold for deviation in sound):
        cycle = replace(cycle, is_outlier=np.zeros_like(cycle.is_outlier))
    timing = _find_timing_deviations(cycle, program, measurements, spans, hop_s, threshold)
    # A step that is absent or mistimed also sounds wrong, so those causes come first.
    for group in timing, sound:
        deviations += sorted(group, key=lambda item: -item.score)
    deviations.sort(key=lambda item: item.score <= threshold)
    return deviations, [span for span in spans if not is_missing[span.step]]


def _find_timing_deviations(
    cycle: AlignedCycle,
    program: Program,
    measurements: Measurements,
    spans: list[StepSpan],
    hop_s: float,
    threshold: float,
) -> list[Deviation]:
    # A stray noise over the edge of a step hides where that edge is, by up to its own length.
    edges = [edge for span in spans for edge in (span.start, span.stop)]
    hidden = np.array([cycle.is_outlier[max(0, edge - _EDGE_FRAMES) : edge + _EDGE_FRAMES].sum() for edge in edges])
    errors = np.abs(measurements.intervals - program.intervals.centres) - np.maximum(hidden[:-1], hidden[1:])
    scores = np.maximum(errors, 0) / program.intervals.scales / _TIMING_LIMIT
    deviations = []
    for index, score in enumerate(scores.tolist()):
        step = (index + 1) // 2
        is_gap = index % 2 == 1
        name = program.layout.names[step]
        typical_frames = program.intervals.centres[index]
        excess_frames = measurements.intervals[index] - typical_frames
        excess_s = abs(excess_frames) * hop_s
        cause = Cause.DURATION
        if score <= threshold:
            change = ""
        elif is_gap and excess_frames > 0:
            cause = Cause.DELAY
            change = f"waited {excess_s:.2g} s before {name}"
        elif is_gap:
            change = f"{name} started {excess_s:.2g} s early"
        elif excess_frames > 0 and _count_paused_frames(cycle, spans[step], excess_frames) > excess_frames / 2:
            cause = Cause.DELAY
            change = f"waited {excess_s:.2g} s during {name}"
        else:
            direction = "longer" if excess_frames > 0 else "shorter"
            change = f"{name} was {abs(excess_frames) / typical_frames:.0%} {direction}"
        deviations.append(Deviation(score, cause, change, step))
    return deviations


def _count_paused_frames(cycle: AlignedCycle, span: StepSpan, excess_frames: float) -> float:
    """Return the most frames, within any `excess_frames` of the span, that are quiet and make no progress."""
    frames = slice(span.start, span.stop)
    is_stalled = np.diff(np.maximum.accumulate(cycle.positions[frames]), prepend=NOT_ALIGNED) == 0
    activity = compute_activity(cycle.machine[frames], cycle.background[frames], cycle.weights)
    is_paused = is_stalled & (activity < np.median(activity[~is_stalled]) / 2)
    return float(np.convolve(is_paused, np.ones(round(excess_frames) + 1)).max())


def _find_sound_deviations(
    program: Program, measurements: Measurements, edges_hz: Array, threshold: float
) -> list[Deviation]:
    standardized = program.residuals.standardize(measurements.residuals)
    scores = summarize_residuals(standardized) / program.sound_limits[..., None]
    names = program.layout.names
    deviations = []
    for step, score in enumerate(scores.max(axis=(0, 1)).tolist()):
        change = ""
        if score > threshold:
            view = int(scores[:, :, step].max(axis=0).argmax())
            band = int(np.abs(standardized[view, step]).argmax())
            size_db = LOG_TO_DB * (measurements.residuals - program.residuals.centres)[view, step, band]
            name = names[step] if step < len(names) else "the whole cycle"
            change = f"{name}: {size_db:+.0f} dB at {format_frequency(edges_hz[band : band + 2].mean(), 2)}"
        deviations.append(Deviation(score, Cause.SOUND, change, step if step < len(names) else None))
    gain_score = abs(program.gain.standardize(np.array([measurements.gain])).item()) / _TIMING_LIMIT
    gain_db = LOG_TO_DB * (measurements.gain - program.gain.centres.item())
    return [*deviations, Deviation(gain_score, Cause.SOUND, f"the whole cycle: {gain_db:+.0f} dB", None)]
