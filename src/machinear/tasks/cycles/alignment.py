"""Aligning frames of band power to cycle templates with a hidden Markov model (HMM).

A template has one state for each frame, and holds the power that the machine adds to the background. The expected
power of a frame is that of its state plus the current background, so one template fits any background. This is the
log-add form of parallel model combination (Gales and Young, 1996).
"""

from collections.abc import Sequence
from itertools import accumulate

import numpy as np

from machinear.core import Array

WAIT = 0
"""The state between cycles. Its template is zero, so it expects the background alone."""

BLOCK_FRAMES = 8
"""Frames that share one background estimate. Their mean is steady enough to take a minimum of."""

DISTANCE_FLOOR = 0.1
"""Mean squared distance, in units of each band's variance, below which a closer match is no better."""

# Transition costs are in the unit of the frame costs: the natural logarithm of a ratio of distances.
_WARP_COST = 0.35  # Repeating or skipping a state must reduce a frame's distance by 30%.
_GAP_WARP_COST = 0.1  # A silence stretches more easily, so that a delay is not explained by a repeated step.
ENTRY_COST = 3.0  # Starting a cycle takes the evidence of a few frames.
_PADDING_STATES = 2  # Unreachable states before each program, so that no step of 1 or 2 enters it.


def estimate_background(block_power: Array, window_blocks: int) -> Array:
    """Return the morphological opening of each band over time.

    The opening removes any sound shorter than the window, and follows a longer change with no delay.

    Args:
        block_power: Mean power, shape ``(block_count, band_count)``.
        window_blocks: The window's length. It is reduced to ``block_count`` if that is less.
    """
    window_blocks = min(window_blocks, len(block_power))
    minima = _reduce_windows(block_power, window_blocks, np.minimum)
    return _reduce_windows(np.pad(minima, ((window_blocks - 1, window_blocks - 1), (0, 0))), window_blocks, np.maximum)


def _reduce_windows(values: Array, size: int, reduce: np.ufunc) -> Array:
    """Return the minimum or maximum of each run of `size` rows, in ``log2(size)`` passes."""
    covered = 1
    while covered < size:
        shift = min(covered, size - covered)
        values = reduce(values[:-shift], values[shift:])
        covered += shift
    return values


def split_blocks(power: Array, block_frames: int) -> Array:
    """Return ``(frame_count, band_count)`` power as whole blocks, repeating the last frame to fill the last block."""
    if remainder := -len(power) % block_frames:
        power = np.pad(power, ((0, remainder), (0, 0)), "edge")
    return power.reshape(-1, block_frames, power.shape[1])


def compute_excess(power: Array, background: Array, weights: Array) -> Array:
    """Return the weighted logarithm of `power` over `background`, clipped at zero. Distances are between these."""
    return np.log(np.maximum(power / background, 1)) * weights


def compute_activity(template: Array, background: Array, weights: Array) -> Array:
    """Return the squared distance from `background` of each state of `template`: how well it can be heard."""
    return np.square(np.log1p(template / background) * weights).sum(axis=-1)


class Hmm:
    """The states of all programs in one array: `WAIT`, then each template after its padding.

    Args:
        templates: For each program, the power above the background, shape ``(state_count, band_count)``.
        weights: The inverse of each band's standard deviation of log power, divided by ``sqrt(band_count)``.
    """

    def __init__(self, templates: Sequence[Array], weights: Array) -> None:
        self.weights = weights.astype(np.float32)
        self.last_states = list(accumulate(len(template) + _PADDING_STATES for template in templates))
        self.first_states = [last - len(template) + 1 for last, template in zip(self.last_states, templates)]
        self.power = np.zeros((self.last_states[-1] + 1, len(weights)), np.float32)
        self._floors = np.full(len(self.power), np.inf, np.float32)
        self._floors[WAIT] = DISTANCE_FLOOR
        for first, template in zip(self.first_states, templates):
            self.power[first : first + len(template)] = template
            self._floors[first : first + len(template)] = DISTANCE_FLOOR
        # The expected excess of each band and state under the last background, which changes in few bands at a time.
        self._band_power = np.ascontiguousarray(self.power.T)
        self._expected = np.zeros_like(self._band_power)
        self._background = np.full(len(weights), np.nan, np.float32)

    def compute_costs(self, power: Array, background: Array, block_frames: int = BLOCK_FRAMES) -> Array:
        """Return the logarithm of each frame's squared distance to each state, shape ``(frame_count, state_count)``.

        The logarithm gives the heavy tails of a Student's t distribution, so a stray sound cannot outweigh a step.

        Args:
            power: Shape ``(frame_count, band_count)``.
            background: One row for each block of `block_frames` frames.
            block_frames: The length of a block.
        """
        observed = compute_excess(split_blocks(power, block_frames), background[:, None], self.weights)
        costs = np.empty((len(observed), block_frames, len(self.power)), np.float32)
        norms = np.empty((len(observed), len(self.power)), np.float32)
        has_changed = background != np.vstack([self._background, background[:-1]])
        self._background = background[-1]
        scales = (1 / background)[..., None]
        weights = self.weights[:, None]
        for index, scaled in enumerate(-2 * observed):
            bands = has_changed[index].nonzero()[0]
            if len(bands):
                changed = self._band_power[bands]
                changed *= scales[index, bands]
                changed += 1
                np.log(changed, out=changed)
                changed *= weights[bands]
                self._expected[bands] = changed
            np.einsum("bs,bs->s", self._expected, self._expected, out=norms[index])
            np.matmul(scaled, self._expected, out=costs[index])
        costs += (norms + self._floors)[:, None]
        costs += np.einsum("ktb,ktb->kt", observed, observed)[..., None]
        return np.log(costs, out=costs).reshape(-1, len(self.power))[: len(power)]


class Decoder:
    """Incremental Viterbi decoding. A path may start and end in any state.

    Within a program each frame repeats a state, or advances by one or two. A program starts from `WAIT` or from the
    end of a program. For `jump_cost`, any state may follow any other, which is how a path skips, repeats or
    interrupts steps, and how it resynchronises. A jump to `WAIT` costs half, since a pause takes two jumps.
    """

    def __init__(self, hmm: Hmm, jump_cost: float = np.inf, is_gap: Array | None = None) -> None:
        self._warp_costs = np.full(len(hmm.power), _WARP_COST, np.float32)
        if is_gap is not None:
            self._warp_costs[is_gap] = _GAP_WARP_COST
        self._first_states = hmm.first_states
        self._idle_states = [WAIT, *hmm.last_states]
        self._jump_cost = jump_cost
        # Row t holds the least cost of reaching each state before frame t, less `_offset` when it was computed.
        self._totals: list[Array] = []
        self._best_states: list[int] = []
        self._current = np.zeros(len(hmm.power), np.float32)
        self._offset = 0.0
        self._path: list[int] = []

    @property
    def total_cost(self) -> float:
        """The cost of the best path through all frames so far."""
        return self._offset + float(self._current.min())

    def feed(self, costs: Array) -> None:
        """Advance by the frames of `costs`, shape ``(frame_count, state_count)``."""
        # Subtracting the minimum keeps float32 precise in an endless stream.
        lowest = float(self._current.min())
        self._offset += lowest
        totals = np.empty((len(costs) + 1, costs.shape[1]), np.float32)
        totals[0] = self._current - lowest
        totals[1:, 1] = np.inf
        warp_costs = self._warp_costs[2:]
        jump_cost = self._jump_cost
        jump_total = np.empty((), np.float32)
        ends = list(zip(self._first_states, self._idle_states[1:]))
        best_states = []
        rows = list(totals)
        views = zip(rows, rows[1:], costs, totals[:, 2:], totals[:, 1:-1], totals[:, :-2], totals[1:, 2:])
        # This loop takes most of the time of a prediction, so it makes as few NumPy calls as it can.
        for previous, current, cost, repeated, advanced, skipped, body in views:
            np.minimum(repeated, skipped, out=body)
            body += warp_costs
            np.minimum(body, advanced, out=body)
            idle = previous.item(WAIT)
            for _, last in ends:
                idle = min(idle, previous.item(last))
            for first, _ in ends:
                if idle + ENTRY_COST < current.item(first):
                    current[first] = idle + ENTRY_COST
            if jump_cost < np.inf:
                best_states.append(previous.argmin())
                lowest = previous.item(best_states[-1])
                idle = min(idle, lowest + jump_cost / 2)
                jump_total[()] = lowest + jump_cost
                np.minimum(body, jump_total, out=body)
            current[WAIT] = idle
            current += cost
        self._totals += rows[:-1]
        self._best_states += best_states or [WAIT] * len(costs)
        self._current = totals[-1]

    def trace(self) -> Array:
        """Return the best path's state for each retained frame. Later frames may still change its end."""
        traced_count = len(self._path)
        self._path += [WAIT] * (len(self._totals) - traced_count)
        state = int(self._current.argmin())
        for index in reversed(range(len(self._totals))):
            if index < traced_count and self._path[index] == state:
                break
            self._path[index] = state
            state = self._find_predecessor(index, state)
        return np.array(self._path, np.intp)

    def drop(self, frame_count: int) -> None:
        """Release the oldest `frame_count` frames, which must have been traced."""
        del self._totals[:frame_count]
        del self._best_states[:frame_count]
        del self._path[:frame_count]

    def _find_predecessor(self, frame: int, state: int) -> int:
        """Repeat the choice that `feed` made for `state` in the retained `frame`."""
        get_total = self._totals[frame].item
        if state == WAIT:
            predecessor = min(self._idle_states, key=get_total)
            cost = get_total(predecessor)
        else:
            predecessor = state if get_total(state) < get_total(state - 2) else state - 2
            cost = get_total(predecessor) + self._warp_costs.item(state)
            if get_total(state - 1) <= cost:
                predecessor = state - 1
                cost = get_total(predecessor)
            if state in self._first_states:
                idle = min(self._idle_states, key=get_total)
                cost, predecessor = min((cost, predecessor), (get_total(idle) + ENTRY_COST, idle))
        best = self._best_states[frame]
        jump_cost = self._jump_cost / 2 if state == WAIT else self._jump_cost
        return int(best) if get_total(best) + jump_cost < cost else predecessor


def find_runs(path: Array) -> list[tuple[int, int]]:
    """Return the frame range ``[start, stop)`` of each run: a stretch of `path` in one program with no jump."""
    advances = np.diff(path)
    breaks = (np.flatnonzero((advances < 0) | (advances > 2)) + 1).tolist()
    return [(start, stop) for start, stop in zip([0, *breaks], [*breaks, len(path)]) if start < stop and path[start]]
