"""Dividing a stream of frames into cycles, in constant memory."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from machinear.core import Array
from machinear.runtime.archive import require
from machinear.tasks.cycles.alignment import (
    BLOCK_FRAMES,
    DISTANCE_FLOOR,
    WAIT,
    Decoder,
    Hmm,
    estimate_background,
    find_runs,
    split_blocks,
)
from machinear.tasks.cycles.diagnosis import CONTEXT_FRAMES, NOT_ALIGNED, AlignedCycle, Layout, find_affected_steps

_CHUNK_BLOCKS = 16  # Fewer would report a cycle sooner, and spend more time deciding whether one has ended.

CHUNK_FRAMES = _CHUNK_BLOCKS * BLOCK_FRAMES
"""Frames decoded between decisions. Their grid is fixed, so results do not depend on the size of input blocks."""

MIN_WAIT_FRAMES = 3
"""The `min_wait_frames` of a machine whose cycles follow each other with no wait."""

_OUTLIER_SLOPE = 0.25  # Above zero, so that a cycle whose sound has changed is still followed.
_NAMING_JUMP_FRACTION = 0.35  # Two swapped clicks take three jumps, on the evidence of one or two.
_MIN_FRAGMENT_FIT = 0.5  # A short run that explains less of its sound than this is a stray noise, not a step.
_MIN_TIMEOUT_FRAMES = 1500  # A cycle that stalls for this long, or for its own length if more, has stopped.
_MAX_CYCLE_LENGTHS = 4  # A cycle is closed after this many times its length, which bounds memory.


@dataclass(frozen=True, eq=False)
class TrackerSettings:
    """What training estimated of the background and of the wait between cycles.

    Attributes:
        weights: The weight of each band in a distance.
        margins: The factor by which each band's opening is raised to give its background.
        window_blocks: The length of that opening.
        min_wait_frames: A shorter pause lies within a cycle.
        outlier_cost: A frame cost that healthy cycles seldom exceed.
        jump_cost: The cost of leaving the order of the template, at which healthy cycles do not.
    """

    tag: ClassVar[str] = "CycleTrackerSettings"
    weights: Array
    margins: Array
    window_blocks: int
    min_wait_frames: int
    outlier_cost: float
    jump_cost: float

    def __post_init__(self) -> None:
        require(self.weights.ndim == 1 and self.weights.shape == self.margins.shape, "weights must match margins")
        require((self.weights > 0).all() and (self.margins > 0).all(), "weights and margins must be positive")
        require(1 <= self.window_blocks <= 1 << 16, f"window_blocks must be in [1, 65536], got {self.window_blocks}")


class TrackedCycle(NamedTuple):
    """A cycle of the program with index `program`.

    Attributes:
        offset: The stream's frame at which the arrays of `frames` begin.
        realign: Returns `frames` aligned with cheaper jumps, which names a fault better once it is known to be one.
    """

    program: int
    offset: int
    frames: AlignedCycle
    realign: Callable[[], AlignedCycle]


class IdleStretch(NamedTuple):
    """Frames from the stream's frame `offset` in which no cycle was found."""

    offset: int
    power: Array
    background: Array


class _Run(NamedTuple):
    """A run's frames ``[start, stop)``, and its first and last step, in the program with index `program`."""

    start: int
    stop: int
    program: int
    is_from_start: bool
    is_to_end: bool
    start_fraction: float
    stop_fraction: float


class CycleTracker:
    """Decodes frames as they arrive, and returns each cycle once later sound can no longer change it.

    Args:
        layouts: The programs.
        settings: The background and wait settings.
        first_frame: The index of the first frame that will be fed, a multiple of `CHUNK_FRAMES`.
    """

    def __init__(self, layouts: Sequence[Layout], settings: TrackerSettings, first_frame: int = 0) -> None:
        self._layouts = layouts
        self._settings = settings
        self._hmm = Hmm([layout.template for layout in layouts], settings.weights)
        self._is_gap = np.zeros(len(self._hmm.power), bool)
        for first, layout in zip(self._hmm.first_states, layouts):
            self._is_gap[first : first + len(layout.template)] = layout.step_of_state < 0
        self._decoder = Decoder(self._hmm, settings.jump_cost, self._is_gap)
        self._longest = max(len(layout.template) for layout in layouts)
        self._timeout = _compute_timeout_frames(layouts)
        self._max_cycle_frames = compute_max_cycle_frames(layouts)
        empty = np.empty((0, len(settings.weights)), np.float32)
        # Frames that wait for their background, and the block means from one window before them.
        self._pending = empty
        self._past_blocks = empty
        # Decoded frames that are retained, by chunk. They begin at `_offset`, and those before `_cursor` are reported.
        self._chunks: list[tuple[Array, Array, Array]] = []
        self._first_frame = self._offset = self._cursor = first_frame
        self._resumes_from: int | None = None

    @property
    def reported_frames(self) -> int:
        """The frame before which everything has been returned."""
        return self._cursor

    def feed(self, power: Array, is_last: bool = False) -> list[TrackedCycle | IdleStretch]:
        """Take ``(frame_count, band_count)`` band power. With `is_last`, also return what the stream's end leaves."""
        self._pending = np.concatenate([self._pending, power])
        window_blocks = self._settings.window_blocks
        lookahead = (window_blocks - 1) * BLOCK_FRAMES
        ready = len(self._pending) if is_last else (len(self._pending) - lookahead) // CHUNK_FRAMES * CHUNK_FRAMES
        results: list[TrackedCycle | IdleStretch] = []
        if ready > 0:
            blocks = split_blocks(self._pending[: ready + lookahead], BLOCK_FRAMES).mean(axis=1)
            history = np.concatenate([self._past_blocks, blocks])
            background = estimate_background(history, window_blocks)[len(self._past_blocks) :] * self._settings.margins
            self._past_blocks = history[: len(self._past_blocks) + ready // BLOCK_FRAMES][-window_blocks:]
            for start in range(0, ready, CHUNK_FRAMES):
                chunk = self._pending[start : start + CHUNK_FRAMES]
                chunk_background = background[start // BLOCK_FRAMES :][:_CHUNK_BLOCKS].astype(np.float32)
                costs = self._hmm.compute_costs(chunk, chunk_background)
                self._decoder.feed(self._soften(costs))
                self._chunks.append((chunk, chunk_background.repeat(BLOCK_FRAMES, axis=0)[: len(chunk)], costs))
                if len(chunk) == CHUNK_FRAMES:
                    results += self._collect(is_last=False)
            self._pending = self._pending[ready:]
        return results + self._collect(is_last=True) if is_last and self._chunks else results

    def _soften(self, costs: Array) -> Array:
        """Flatten the costs above `outlier_cost`, so that a noise which fits no state does not attract a jump."""
        softened = costs * np.float32(_OUTLIER_SLOPE)
        softened += np.float32((1 - _OUTLIER_SLOPE) * self._settings.outlier_cost)
        return np.minimum(costs, softened, out=softened)

    def _collect(self, is_last: bool) -> list[TrackedCycle | IdleStretch]:
        """Return what is settled, and release its frames."""
        path = self._decoder.trace()
        settled = len(path) if is_last else len(path) - CONTEXT_FRAMES
        results: list[TrackedCycle | IdleStretch] = []
        groups = self._group_runs(path)
        for index, group in enumerate(groups):
            start, stop = group[0].start, group[-1].stop
            results += self._take_idle(min(start, settled))
            next_start = groups[index + 1][0].start if index + 1 < len(groups) else len(path) + 1
            is_complete = group[-1].is_to_end or any(run.is_to_end for run in group[:-1])
            is_overlong = len(path) - start > self._max_cycle_frames
            has_ended = stop <= settled and (is_complete or next_start <= settled or settled - stop > self._timeout)
            if not (is_last or has_ended or is_overlong):
                break
            if not self._is_cut_off(group, path, is_last and index + 1 == len(groups)):
                results += filter(None, [self._extract_cycle(group, path, next_start)])
            self._resumes_from = None if is_complete else int(path[stop - 1])
            self._cursor = self._offset + stop
        else:
            results += self._take_idle(settled)
        dropped = max(0, self._cursor - self._offset - CONTEXT_FRAMES) // CHUNK_FRAMES
        del self._chunks[:dropped]
        self._decoder.drop(dropped * CHUNK_FRAMES)
        self._offset += dropped * CHUNK_FRAMES
        return results

    def _take_idle(self, stop: int) -> list[IdleStretch]:
        """Return the whole stretches between the last report and the retained frame `stop`.

        Their grid is fixed in the stream, so it does not depend on where decoding began.
        """
        size = max(self._timeout // 3, self._longest)
        stretches = []
        for start in range(-(-self._cursor // size) * size, self._offset + stop - size + 1, size):
            frames = (start - self._offset, start - self._offset + size)
            stretches.append(IdleStretch(start, self._get_frames(0, *frames), self._get_frames(1, *frames)))
            self._cursor = start + size
        return stretches

    def _get_frames(self, field: int, start: int, stop: int) -> Array:
        """Return the retained frames ``[start, stop)`` of power (`field` 0), background (1) or costs (2)."""
        first = start // CHUNK_FRAMES
        joined = np.concatenate([chunk[field] for chunk in self._chunks[first : -(-stop // CHUNK_FRAMES)]])
        return joined[start - first * CHUNK_FRAMES : stop - first * CHUNK_FRAMES]

    def _group_runs(self, path: Array) -> list[list[_Run]]:
        """Return the unreported runs of `path`, as one list for each cycle."""
        groups: list[list[_Run]] = []
        unreported = self._cursor - self._offset
        for start, stop in find_runs(path[unreported:]):
            run = self._describe_run(path, unreported + start, unreported + stop)
            if run is None:
                continue
            if not groups or self._starts_cycle(groups[-1], run):
                groups.append([])
            groups[-1].append(run)
        return groups

    def _describe_run(self, path: Array, start: int, stop: int) -> _Run | None:
        """Return the run in frames ``[start, stop)``, or None if it holds no step or is a stray noise."""
        program = int(np.searchsorted(self._hmm.last_states, path[start]))
        layout = self._layouts[program]
        first = path[start] - self._hmm.first_states[program]
        last = path[stop - 1] - self._hmm.first_states[program]
        length = len(layout.template)
        if stop < len(path) and last - first < length / 2:
            is_covered = np.zeros(length, bool)
            is_covered[first : last + 1] = True
            has_step = bool(find_affected_steps(is_covered, layout)[0])
            if not has_step or _compute_fit(self._get_frames(2, start, stop), path[start:stop]) < _MIN_FRAGMENT_FIT:
                return None
        is_from_start = first < layout.steps[0, 0] + layout.min_event_states[0]
        is_to_end = last >= layout.steps[-1, 1] - layout.min_event_states[-1]
        return _Run(start, stop, program, is_from_start, is_to_end, first / length, (last + 1) / length)

    def _starts_cycle(self, group: list[_Run], run: _Run) -> bool:
        """Return whether `run` begins a new cycle, and does not continue the cycle of `group`."""
        pause = run.start - group[-1].stop
        has_waited = pause >= self._settings.min_wait_frames
        length = len(self._layouts[run.program].template)
        is_advanced = sum(item.stop - item.start for item in group) > length / 2
        if pause > self._timeout:
            return True
        # A faulty cycle may jump to the end of a program that shares its steps, so only a wait ends it.
        if len(group) > 1 and not has_waited and self._settings.min_wait_frames > MIN_WAIT_FRAMES:
            return False
        if any(item.is_to_end for item in group) and is_advanced:
            is_repeat = any(item.start_fraction <= run.start_fraction < item.stop_fraction - 0.1 for item in group)
            return has_waited or run.is_from_start or (is_repeat and run.start_fraction < 0.5)
        # A restart soon after the first step is a repeat of that step.
        return run.is_from_start and (has_waited or is_advanced)

    def _is_cut_off(self, group: list[_Run], path: Array, is_at_end: bool) -> bool:
        """Return whether part of the cycle may lie outside the stream, or before a stop that has been reported."""
        first, last = group[0], group[-1]
        absent_before = path[first.start] - self._hmm.first_states[first.program]
        absent_after = self._hmm.last_states[last.program] - path[last.stop - 1]
        if self._offset + first.start - self._first_frame <= 1.2 * absent_before + 1:
            return True
        if not first.is_from_start and self._resumes_from is not None:
            return abs(path[first.start] - self._resumes_from) < CONTEXT_FRAMES
        return is_at_end and len(path) - last.stop <= 1.2 * absent_after + 1

    def _extract_cycle(self, group: list[_Run], path: Array, next_start: int) -> TrackedCycle | None:
        """Return the cycle of `group`, or None if no single program explains any of it."""
        start = max(0, group[0].start - CONTEXT_FRAMES)
        stop = min(len(path), group[-1].stop + CONTEXT_FRAMES)
        costs = self._get_frames(2, start, stop)
        # Realignment may claim frames in the waits beside the cycle, but none of another cycle.
        first = max(start, self._cursor - self._offset, group[0].start - self._settings.min_wait_frames) - start
        last = min(stop, next_start) - start
        states = path[start:stop].copy()
        states[first:last] = WAIT
        for run in group:
            states[run.start - start : run.stop - start] = path[run.start : run.stop]
        program = group[0].program
        if len(self._layouts) > 1 and len(group) > 1:
            options = [self._decode(costs[first:last], index, 1.0) for index in range(len(self._layouts))]
            program = min(range(len(options)), key=lambda index: options[index][0])
            states[first:last] = options[program][1]
            if not states[first:last].any():
                return None
        power, background = self._get_frames(0, start, stop), self._get_frames(1, start, stop)

        def build_cycle(cycle_states: Array) -> AlignedCycle:
            positions = np.full(stop - start, NOT_ALIGNED)
            positions[first:last] = np.where(cycle_states, cycle_states - self._hmm.first_states[program], NOT_ALIGNED)
            all_states = np.concatenate([states[:first], cycle_states, states[last:]])
            is_outlier = costs[np.arange(len(costs)), all_states] > self._settings.outlier_cost
            return AlignedCycle(
                power, background, self._hmm.power[all_states], positions, is_outlier, self._hmm.weights
            )

        def realign() -> AlignedCycle:
            return build_cycle(self._decode(costs[first:last], program, _NAMING_JUMP_FRACTION)[1])

        return TrackedCycle(program, self._offset + start, build_cycle(states[first:last]), realign)

    def _decode(self, costs: Array, program: int, jump_fraction: float) -> tuple[float, Array]:
        """Return the cost and the states of the best path within one program, from `WAIT` and back to it."""
        states = np.r_[WAIT, self._hmm.first_states[program] : self._hmm.last_states[program] + 1]
        restricted = np.full((len(costs) + 2, costs.shape[1]), np.inf, np.float32)
        restricted[1:-1, states] = self._soften(costs[:, states])
        restricted[[0, -1], WAIT] = 0
        decoder = Decoder(self._hmm, jump_fraction * self._settings.jump_cost, self._is_gap)
        decoder.feed(restricted)
        return decoder.total_cost, decoder.trace()[1:-1]


def _compute_fit(costs: Array, states: Array) -> float:
    """Return the fraction of the distance from the background that `states` explain, in frames outside `WAIT`."""
    frames = np.flatnonzero(states)
    residual = np.exp(costs[frames, states[frames]]).sum() - DISTANCE_FLOOR * len(frames)
    return float(1 - residual / (np.exp(costs[frames, WAIT]).sum() - DISTANCE_FLOOR * len(frames) + 1e-6))


def _compute_timeout_frames(layouts: Sequence[Layout]) -> int:
    """Return for how many frames a cycle may stall before it is reported as stopped."""
    return max(_MIN_TIMEOUT_FRAMES, *(len(layout.template) for layout in layouts))


def compute_max_cycle_frames(layouts: Sequence[Layout]) -> int:
    """Return after how many frames a cycle is closed even if it has not ended."""
    return _MAX_CYCLE_LENGTHS * max(len(layout.template) for layout in layouts) + _compute_timeout_frames(layouts)
