"""Finding the templates of a machine's programs in unlabelled sound.

A randomised search proposes excerpts as templates. Each is aligned to the whole recording, replaced by the median of
its occurrences, and scored by the cost that it saves less its own size (minimum description length). Programs are
added greedily, then pruned. The search runs on coarse frames, and Viterbi training refines its result on fine ones.
"""

import math
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import pairwise, product

import numpy as np
from scipy.cluster.hierarchy import fcluster, linkage
from scipy.ndimage import uniform_filter1d

from machinear.core import Array
from machinear.tasks.cycles.alignment import (
    BLOCK_FRAMES,
    DISTANCE_FLOOR,
    ENTRY_COST,
    WAIT,
    Decoder,
    Hmm,
    compute_activity,
    compute_excess,
    estimate_background,
    find_runs,
    split_blocks,
)

MIN_CYCLE_COUNT = 8
"""Cycles that a recording must hold, for the spread of their timing to be estimated at all."""

MIN_PROGRAM_CYCLE_COUNT = 4
"""Occurrences that each of several programs needs. A rarer pattern is more likely a fault."""

_MAX_PROGRAM_COUNT = 8  # Bounds the search time.
_SEARCH_FRAMES = 3000  # Gives each of 30 cycles 100 coarse frames.
_MIN_SEARCH_STATES = 24  # A shorter coarse template is searched for again on finer frames.
_ZOOM = 4  # The ratio between the frame lengths of successive searches.
_SEARCH_BLOCK_FRAMES = 4  # Coarse frames are already averaged.
_WINDOW_CHOICES = (8, 14, 24, 34, 48)  # Background windows in coarse blocks: a third of a cycle to two cycles.
_WINDOW_TOLERANCE = 1.1  # The shortest window with a residual this near the best is used, as it reports soonest.
_PROPOSAL_COUNTS = (20, 12)  # Excerpts tried for the first program, and for each further one.
_SURVIVOR_COUNTS = (5, 2)  # Candidates kept for each round of averaging.
_MAX_CLIMB_STEPS = 6  # Enough to halve a template of many cycles down to one.
_SIMILAR_WAIT = 0.6  # A silence of this fraction of the wait between cycles may be such a wait.
_REPEAT_GAIN = 0.8  # A part that recurs more often and keeps this fraction of the gain is the true cycle.
_MIN_IRREGULAR_FRAMES = 1.0  # A silence whose length varies by more is a wait, and half that gain suffices.
_STATE_COST = 2.0  # Averaging lowers the cost of its own occurrences by about this much for each state.
_MIN_PROGRAM_GAIN = 0.1  # The fraction of its cycles' saving that no other program must be able to give.
_PROGRAM_COST = 0.02  # The fraction of the total saving that each program must justify.
_MIN_WAIT_FRACTION = 0.03  # Fewer frames between cycles are only their joins, and do not show the background.
_MIN_ALTERNATION = 0.85  # Programs that follow one order this often always do, but for a missed cycle.
_FRAGMENTATION_COST = 0.1  # The fraction of the total saving that e times as many occurrences must justify.
_UNPOOLED_CYCLE_S = 5.0  # Frames grow with the square root of the cycle time above this.
_MIN_PERIODICITY = 0.5  # The autocorrelation at which a template repeats itself. Three exact repeats give 0.67.
_GROWTH = 0.15  # The fraction of its length by which a template may grow at each end in one averaging.
_MACHINE_SPREAD = 0.35  # Natural log of power: 1.5 dB, the usual variation of one step between cycles.


def pool_frames(power: Array, factor: int) -> Array:
    """Return the mean of each `factor` successive frames, leaving out a remainder."""
    return power[: len(power) // factor * factor].reshape(-1, factor, power.shape[1]).mean(axis=1)


@dataclass(frozen=True, eq=False)
class Alignment:
    """The best path through a `Corpus`, with no jumps.

    Attributes:
        path: The state of each frame.
        frame_costs: The cost of each frame in that state.
        total_cost: Their sum, with the transition costs.
        occurrences: For each program, the frame at which each complete cycle reached each state, shape
            ``(cycle_count, state_count)``.
    """

    path: Array
    frame_costs: Array
    total_cost: float
    occurrences: list[Array]


class Corpus:
    """Recordings' frames at one time scale, joined end to end, with their background.

    Args:
        recordings: The band power of each recording, shape ``(frame_count, band_count)``.
        pooling: How many of those frames make one frame here.
        window_blocks: The background window.
        block_frames: The length of a block.

    Attributes:
        margins: The factor by which each band's opening is raised, since a minimum lies below the mean.
        activity: Each frame's squared distance from the background.
    """

    def __init__(
        self,
        recordings: Sequence[Array],
        pooling: int,
        window_blocks: int,
        block_frames: int,
        margins: Array | None = None,
    ) -> None:
        self.pooling = pooling
        self.window_blocks = window_blocks
        self._block_frames = block_frames
        self.pieces = [pool_frames(power, pooling) for power in recordings]
        self.edges = np.cumsum([0, *map(len, self.pieces)])
        self.power = np.concatenate(self.pieces)
        # Frames two apart share no samples. For Gaussian noise, the median difference is 0.95 standard deviations.
        levels = np.log(self.power)
        noise_spread = np.median(np.abs(levels[2:] - levels[:-2]), axis=0) / 0.95
        self.margins = np.exp(noise_spread) if margins is None else margins
        self.weights = 1 / np.hypot(noise_spread, _MACHINE_SPREAD) / math.sqrt(len(noise_spread))
        self._backgrounds = [
            estimate_background(split_blocks(piece, block_frames).mean(axis=1), window_blocks) * self.margins
            for piece in self.pieces
        ]
        self.background = np.concatenate(
            [blocks.repeat(block_frames, axis=0)[: len(piece)] for piece, blocks in zip(self.pieces, self._backgrounds)]
        )
        self.typical_background = np.median(self.background, axis=0)
        self.excess = compute_excess(self.power, self.background, self.weights)
        self.activity = np.square(self.excess).sum(axis=1)
        self.idle_costs = np.log(self.activity + DISTANCE_FLOOR)

    def compute_activity(self, template: Array) -> Array:
        """Return each state's squared distance from a typical background."""
        return compute_activity(template, self.typical_background, self.weights)

    def align(self, templates: Sequence[Array], wait_costs: Array | None = None) -> Alignment:
        """Decode every recording. `wait_costs` replaces the cost of `WAIT` in each frame."""
        hmm = Hmm(templates, self.weights)
        paths, frame_costs = [], []
        occurrences: list[list[Array]] = [[] for _ in templates]
        total_cost = 0.0
        for offset, piece, background in zip(self.edges, self.pieces, self._backgrounds):
            costs = hmm.compute_costs(piece, background, self._block_frames)
            if wait_costs is not None:
                costs[:, WAIT] = wait_costs[offset : offset + len(piece)]
            decoder = Decoder(hmm)
            decoder.feed(costs)
            path = decoder.trace()
            total_cost += decoder.total_cost
            paths.append(path)
            frame_costs.append(costs[np.arange(len(path)), path])
            for start, stop in find_runs(path):
                if path[start] in hmm.first_states and path[stop - 1] in hmm.last_states:
                    frames = np.searchsorted(path[start:stop], np.arange(path[start], path[stop - 1] + 1))
                    occurrences[hmm.first_states.index(path[start])].append(offset + start + frames)
        arrays = [np.array(frames, int).reshape(-1, len(template)) for frames, template in zip(occurrences, templates)]
        return Alignment(np.concatenate(paths), np.concatenate(frame_costs), total_cost, arrays)

    def average(self, occurrences: Array, is_blurred: bool = False) -> Array:
        """Return the template of `occurrences`, on their mean time axis and without silent ends.

        It grows into the frames around them if most cycles have sound there, which is how faint steps are found.
        If `is_blurred`, their frames are inexact, so an upper quantile keeps short clicks and no end is removed.
        """
        cycle_count, state_count = occurrences.shape
        mean_times = (occurrences - occurrences[:, :1]).mean(axis=0) + 1e-6 * np.arange(state_count)
        times = np.arange(round(mean_times[-1]) + 1)
        frames = np.array([np.interp(times, mean_times, row) for row in occurrences]).round().astype(int)
        margin = 0 if is_blurred else min(max(2, int(_GROWTH * state_count)), _measure_room(frames) // 2)
        frames = _extend(frames, margin, margin).clip(0, len(self.power) - 1)
        ordered = np.maximum(np.sort(self.power[frames] - self.background[frames], axis=0), 0)
        if is_blurred:
            return ordered[2 * cycle_count // 3]
        template = (ordered[(cycle_count - 1) // 2] + ordered[cycle_count // 2]) / 2
        active = np.flatnonzero(find_active(self.compute_activity(ordered[cycle_count // 3])))
        return template[active[0] : active[-1] + 1] if len(active) > 1 else template

    def refine(self, templates: Sequence[Array], iteration_count: int) -> list[Array]:
        """Return `templates` after Viterbi training, without those that occur too seldom."""
        for _ in range(iteration_count):
            occurrences = self.align(templates).occurrences if templates else []
            templates = [self.average(frames) for frames in occurrences if len(frames) >= MIN_PROGRAM_CYCLE_COUNT]
        return list(templates)

    def measure_wait(self, occurrences: Array) -> float:
        """Return the median number of frames from the end of an occurrence to the next sound about as loud."""
        min_activity = np.median(self.activity[occurrences].max(axis=1)) / 4
        loud = np.r_[np.flatnonzero(self.activity > min_activity), len(self.activity)]
        ends = np.minimum(occurrences[:, -1] + 2, len(self.activity))
        return float(np.median(loud[np.searchsorted(loud, ends)] - occurrences[:, -1]))

    def compute_saving(self, alignment: Alignment, occurrences: Array) -> float:
        """Return by how much `alignment` costs less than the background alone, within `occurrences`."""
        savings = np.cumsum(self.idle_costs - alignment.frame_costs)
        return float((savings[occurrences[:, -1]] - savings[occurrences[:, 0]]).sum())


def find_active(activity: Array) -> Array:
    """Return a mask of the states whose `activity` differs from the background."""
    return activity > min(DISTANCE_FLOOR, activity.max() / 4)


def _measure_room(occurrences: Array) -> int:
    """Return the frames that lie between most pairs of successive occurrences, less one for `WAIT`."""
    return max(0, int(np.quantile(occurrences[1:, 0] - occurrences[:-1, -1], 0.2)) - 2)


def _extend(occurrences: Array, frames_before: int, frames_after: int) -> Array:
    before = occurrences[:, :1] + np.arange(-frames_before, 0)
    after = occurrences[:, -1:] + np.arange(1, frames_after + 1)
    return np.hstack([before, occurrences, after])


@dataclass(frozen=True, eq=False)
class _Candidate:
    template: Array
    occurrences: Array
    gain: float

    @property
    def fit_gain(self) -> float:
        """The gain without the cost of starting each cycle, which favours a template of several cycles."""
        return self.gain + ENTRY_COST * len(self.occurrences)


class _Search:
    """Finds the one template that most reduces `wait_costs`, the cost of each frame under the programs so far."""

    def __init__(self, corpus: Corpus, wait_costs: Array, rng: np.random.Generator) -> None:
        self._corpus = corpus
        self._wait_costs = wait_costs
        self._rng = rng
        self._max_states = min(len(corpus.power) // MIN_CYCLE_COUNT, int(np.diff(corpus.edges).max()))

    def find_best(self, proposal_count: int) -> _Candidate | None:
        corpus = self._corpus
        excerpts = dict.fromkeys(filter(None, (self._propose(index % 2 == 0) for index in range(3 * proposal_count))))
        # One excerpt is noisy, so only cells that stand clear of the background are kept.
        is_clear = corpus.excess * math.sqrt(corpus.excess.shape[1]) > 0.7
        clear_power = np.where(is_clear, corpus.power - corpus.background, 0)
        candidates = self._evaluate(clear_power[start:stop] for start, stop in list(excerpts)[:proposal_count])
        # An excerpt has not been averaged, so it does not yet owe the cost of its states.
        candidates.sort(key=lambda candidate: -candidate.gain - _STATE_COST * len(candidate.template))
        for count in _SURVIVOR_COUNTS:
            candidates = self._evaluate(corpus.average(candidate.occurrences) for candidate in candidates[:count])
        if not candidates:
            return None
        best = candidates[0]
        for _ in range(_MAX_CLIMB_STEPS):
            improved = self._improve(best)
            if improved is None:
                break
            best = improved
        return best

    def _improve(self, candidate: _Candidate) -> _Candidate | None:
        """Return a better candidate from cutting `candidate` at a silence, extending it or averaging it again."""
        corpus, occurrences = self._corpus, candidate.occurrences
        room = _measure_room(occurrences)
        parts = []
        active, silences = _measure_silences(corpus, candidate.template, occurrences)
        if len(active) > 3:
            # Of several silences that are alike, the one nearest the middle halves a template of many cycles.
            lengths = silences.mean(axis=0) + 2 * silences.std(axis=0)
            longest = np.flatnonzero(lengths > 0.8 * lengths.max())
            cut = int(longest[np.abs(active[longest] + active[longest + 1] - len(candidate.template)).argmin()])
            halves = occurrences[:, : active[cut] + 1], occurrences[:, active[cut + 1] :]
            parts = self._evaluate(map(corpus.average, halves))
            # Several cycles in one template fit the background a little better, so the gain alone would keep them.
            if silences[:, cut].mean() >= _SIMILAR_WAIT * min(room, corpus.measure_wait(occurrences)):
                is_irregular = _find_free_silences(silences)[cut]
                min_gain = candidate.fit_gain * (_REPEAT_GAIN / 2 if is_irregular else _REPEAT_GAIN)
                for part in parts:
                    if len(part.occurrences) > 1.4 * len(occurrences) and part.fit_gain > min_gain:
                        return part
        room = min(room, self._max_states - len(candidate.template))
        variants = [occurrences, *([_extend(occurrences, room, 0), _extend(occurrences, 0, room)] if room > 1 else [])]
        best = max(parts + self._evaluate(map(corpus.average, variants)), key=lambda item: item.gain, default=candidate)
        is_better = best.gain > candidate.gain + 0.01 * abs(candidate.gain) and best.fit_gain > candidate.fit_gain
        return best if is_better else None

    def _evaluate(self, templates: Iterator[Array]) -> list[_Candidate]:
        """Return a candidate for each template that recurs, the best first."""
        candidates = []
        for template in templates:
            if not 2 <= len(template) <= self._max_states:
                continue
            alignment = self._corpus.align([template], self._wait_costs)
            [occurrences] = alignment.occurrences
            if len(occurrences) >= MIN_PROGRAM_CYCLE_COUNT:
                # Describing the template costs as much as its best occurrence saves.
                savings = np.cumsum(self._wait_costs - alignment.frame_costs)
                size = (savings[occurrences[:, -1]] - savings[occurrences[:, 0]]).max() + _STATE_COST * len(template)
                gain = self._wait_costs.sum() - alignment.total_cost - size
                candidates.append(_Candidate(template, occurrences, float(gain)))
        return sorted(candidates, key=lambda candidate: -candidate.gain)

    def _propose(self, by_recurrence: bool) -> tuple[int, int] | None:
        """Return a random excerpt that starts after a long silence, near a frame that is poorly explained.

        It ends where its beginning recurs if `by_recurrence`, and otherwise at the next silence of similar length.
        """
        corpus, rng = self._corpus, self._rng
        quiet, loud = np.quantile(corpus.idle_costs, [0.05, 0.9])
        active = np.flatnonzero(corpus.idle_costs > quiet + (loud - quiet) * rng.uniform(0.15, 0.6))
        if len(active) < 3 or self._max_states < 8:
            return None
        surprise = np.maximum(self._wait_costs - np.median(self._wait_costs), 0).astype(float) + 1e-9
        anchor = min(
            int(np.searchsorted(active, rng.choice(len(surprise), p=surprise / surprise.sum()))), len(active) - 1
        )
        silences = np.diff(active, prepend=-len(surprise), append=3 * len(surprise))
        radius = int(np.exp(rng.uniform(np.log(max(4, self._max_states / 25)), np.log(self._max_states))))
        earliest = int(np.searchsorted(active, active[anchor] - radius))
        first = earliest + int(np.argmax(silences[earliest : anchor + 1]))
        start = int(active[first])
        if by_recurrence:
            size = max(3, radius // 3)
            excess = corpus.excess[start : start + 2 * radius + size]
            if len(excess) < 2 * size + 2:
                return None
            products = excess @ excess[:size].T
            correlations = sum(products[lag : lag + len(excess) - size + 1, lag] for lag in range(size))
            distances = np.convolve(corpus.activity[start : start + len(excess)], np.ones(size), "valid")
            recurrence = start + size + int(np.argmin((distances - 2 * correlations)[size:]))
            last = int(np.searchsorted(active, recurrence - 1)) - 1
        else:
            last = first + int(np.argmax(silences[first + 1 :] >= silences[first] * rng.uniform(0.4, 0.9)))
        stop = int(active[last]) + 1
        spans_recordings = np.any((corpus.edges > start) & (corpus.edges < stop))
        return None if spans_recordings or not 2 <= stop - start <= self._max_states else (start, stop)


def discover_programs(recordings: Sequence[Array], hop_s: float, seed: int) -> tuple[Corpus, list[Array]] | None:
    """Return the frames that the programs were fitted on and each program's template, or None if nothing recurs.

    Args:
        recordings: The band power of each recording, shape ``(frame_count, band_count)``.
        hop_s: The length of those frames.
        seed: Seeds the search.
    """
    rng = np.random.default_rng(seed)
    # No cycle is longer than a recording, and a short recording may hold several.
    max_pooling = max(map(len, recordings)) // (6 * _MIN_SEARCH_STATES)
    pooling = max(2, min(max_pooling, math.ceil(sum(map(len, recordings)) / _SEARCH_FRAMES)))
    result = None
    # Search all of the sound on coarse frames, then less of it on finer frames while the cycle is too short to see.
    while True:
        excerpts = _select_excerpts(recordings, pooling * _SEARCH_FRAMES, pooling * _SEARCH_BLOCK_FRAMES)
        coarse, templates = _search_programs(excerpts, pooling, rng) if excerpts else (None, [])
        fitted = _fit_fine_templates(excerpts, coarse, templates, hop_s) if coarse and templates else None
        result = fitted or result
        if pooling <= _ZOOM or (fitted and not _needs_finer_search(*fitted, pooling)):
            return result
        pooling = max(2, pooling // _ZOOM)


def _fit_fine_templates(
    recordings: Sequence[Array], coarse: Corpus, templates: list[Array], hop_s: float
) -> tuple[Corpus, list[Array]] | None:
    """Return the corpus at the model's own frame length, and `templates` trained on it."""
    # Decoding time grows with the cycle time over the square of the frame length, so this holds it constant.
    pooling = max(1, round(math.sqrt(max(map(len, templates)) * coarse.pooling * hop_s / _UNPOOLED_CYCLE_S)))
    window_frames = coarse.window_blocks * _SEARCH_BLOCK_FRAMES * coarse.pooling / pooling
    fine = Corpus(recordings, pooling, max(_WINDOW_CHOICES[0], round(window_frames / BLOCK_FRAMES)), BLOCK_FRAMES)
    blurred = [
        fine.average(_convert_occurrences(occurrences, coarse, fine), is_blurred=True)
        for occurrences in coarse.align(templates).occurrences
        if len(occurrences) >= MIN_PROGRAM_CYCLE_COUNT
    ]
    # Coarse frames may have divided one program by where its cycles fall within a frame.
    templates = _prune(fine, fine.refine(blurred, 1))
    if templates:
        fine, templates = _calibrate_margins(recordings, fine, templates)
    return (fine, templates) if templates else None


def _needs_finer_search(corpus: Corpus, templates: list[Array], search_pooling: int) -> bool:
    """Return whether the cycle has too few frames at `search_pooling`, or a template is a run of shorter cycles."""
    occurrences = corpus.align(templates).occurrences
    starts = np.sort(np.concatenate([rows[:, 0] for rows in occurrences]))
    if len(starts) < 2 or np.median(np.diff(starts)) * corpus.pooling < _MIN_SEARCH_STATES * search_pooling:
        return True
    for template, rows in zip(templates, occurrences):
        values = np.log1p(template / corpus.typical_background) * corpus.weights
        power = np.square(np.abs(np.fft.rfft(values - values.mean(axis=0), 2 * len(values), axis=0))).sum(axis=1)
        correlations = np.fft.irfft(power)[: len(values) // 3 + 1]
        first_dip = int(np.argmax(correlations < 0))
        lag = first_dip + int(correlations[first_dip:].argmax())
        # Repeated steps within a true cycle end in a wait that is longer than their own period.
        is_periodic = first_dip and correlations[lag] > _MIN_PERIODICITY * correlations[0]
        if is_periodic and len(rows) and corpus.measure_wait(rows) < lag:
            return True
    return False


def _search_programs(recordings: Sequence[Array], pooling: int, rng: np.random.Generator) -> tuple[Corpus, list[Array]]:
    """Return the corpus at one time scale, and the templates of the programs in it, if any."""
    corpus = Corpus(recordings, pooling, _WINDOW_CHOICES[-1], _SEARCH_BLOCK_FRAMES)
    first = _Search(corpus, corpus.idle_costs, rng).find_best(_PROPOSAL_COUNTS[0])
    if first is None or first.gain <= 0:
        return corpus, []
    corpus, templates = _choose_window(recordings, corpus, _regroup(corpus, [first.template]))
    templates = _prune(corpus, _add_programs(corpus, _extend_programs(corpus, templates), rng))
    if templates:
        templates = _prune(corpus, _extend_programs(corpus, _regroup(corpus, templates)))
    return corpus, _join_alternating(corpus, templates) if len(templates) > 1 else templates


def _select_excerpts(recordings: Sequence[Array], max_frames: int, min_frames: int) -> list[Array]:
    """Return up to about `max_frames` frames, spread evenly over `recordings` so that every program is heard."""
    excerpts = [power for power in recordings if len(power) >= min_frames]
    frame_count = sum(map(len, excerpts))
    if frame_count <= max_frames:
        return excerpts
    excerpts = [part for power in excerpts for part in np.array_split(power, math.ceil(6 * len(power) / max_frames))]
    excerpt_count = max(1, len(excerpts) * max_frames // frame_count)
    return [excerpts[index] for index in np.linspace(0, len(excerpts) - 1, excerpt_count).round().astype(int)]


def _choose_window(recordings: Sequence[Array], searched: Corpus, templates: list[Array]) -> tuple[Corpus, list[Array]]:
    """Return the corpus whose background window leaves the least variance unexplained, and `templates` for it.

    A short window follows a changing background. Only a long one tells a long, steady step from the background.
    """
    occurrences = [rows for rows in searched.align(templates).occurrences if len(rows) >= MIN_PROGRAM_CYCLE_COUNT]
    options = []
    for window_blocks in _WINDOW_CHOICES:
        corpus = Corpus(recordings, searched.pooling, window_blocks, _SEARCH_BLOCK_FRAMES)
        averaged = [corpus.average(rows) for rows in occurrences] or templates
        residual = np.exp(corpus.align(averaged).frame_costs).mean() - DISTANCE_FLOOR
        options.append((max(0, residual) / (corpus.excess.var(axis=0).sum() + 1e-9), corpus, averaged))
    limit = _WINDOW_TOLERANCE * min(fraction for fraction, _, _ in options)
    return next((corpus, averaged) for fraction, corpus, averaged in options if fraction <= limit)


def _add_programs(corpus: Corpus, templates: list[Array], rng: np.random.Generator) -> list[Array]:
    """Return `templates` and those of any further programs in the sound that they leave unexplained."""
    for _ in range(_MAX_PROGRAM_COUNT - len(templates)):
        alignment = corpus.align(templates)
        best = _Search(corpus, alignment.frame_costs, rng).find_best(_PROPOSAL_COUNTS[1])
        if not best or best.gain <= 0:
            break
        if best.gain < _MIN_PROGRAM_GAIN * (best.gain + corpus.compute_saving(alignment, best.occurrences)):
            break
        templates = corpus.refine([*templates, best.template], 1) or templates
    return templates


def _extend_programs(corpus: Corpus, templates: list[Array]) -> list[Array]:
    """Return `templates` with any step that lies beyond a long gap at either end."""
    for index, is_forward in product(range(len(templates)), (False, True)):
        alignment = corpus.align(templates)
        rows = alignment.occurrences[index]
        if len(rows) < MIN_PROGRAM_CYCLE_COUNT:
            continue
        ends = np.concatenate([item[:, [0, -1]] for item in alignment.occurrences])
        room = _measure_room(ends[np.argsort(ends[:, 0])])
        extended = corpus.average(_extend(rows, 0, room) if is_forward else _extend(rows, room, 0))
        if len(extended) > len(templates[index]) + 2:
            proposed = [*templates[:index], extended, *templates[index + 1 :]]
            cost = _compute_description_cost(corpus, proposed, corpus.align(proposed))
            if cost < _compute_description_cost(corpus, templates, alignment):
                templates = proposed
    return templates


def _regroup(corpus: Corpus, templates: list[Array]) -> list[Array]:
    """Return the best programs from joining occurrences into whole cycles, and clustering those.

    The greedy search may return parts of a cycle, or one template that blends similar programs.
    """
    alignment = corpus.align(templates)
    best = templates
    best_cost = _compute_description_cost(corpus, templates, alignment)
    for spans in _propose_spans(corpus, templates, alignment):
        if len(spans) < MIN_CYCLE_COUNT or np.diff(spans).max() > len(corpus.power) // MIN_PROGRAM_CYCLE_COUNT:
            continue
        tree = linkage(_describe_spans(corpus, spans), "ward")
        lowest = np.inf
        for cluster_count in range(1, _MAX_PROGRAM_COUNT + 1):
            clusters = fcluster(tree, cluster_count, "maxclust")
            members = [spans[clusters == cluster] for cluster in np.unique(clusters)]
            occurrences = [
                np.linspace(rows[:, 0], rows[:, 1], 1 + int(np.median(np.diff(rows))), axis=1).round().astype(int)
                for rows in members
                if len(rows) >= MIN_PROGRAM_CYCLE_COUNT
            ]
            proposed = corpus.refine([corpus.average(rows, is_blurred=True) for rows in occurrences], 2)
            cost = _compute_description_cost(corpus, proposed, corpus.align(proposed)) if proposed else np.inf
            if cost < best_cost:
                best_cost = cost
                best = proposed
            if cost >= lowest and cluster_count >= len(alignment.occurrences):
                break
            lowest = min(lowest, cost)
    return best


def _propose_spans(corpus: Corpus, templates: list[Array], alignment: Alignment) -> Iterator[Array]:
    """Yield ways to divide the occurrences into cycles, each as first and last frames, shape ``(cycle_count, 2)``."""
    # A silence whose length varies freely may be a wait, so the templates are first cut into parts there.
    parts = []
    longest_gap = 2.0
    for template, rows in zip(templates, alignment.occurrences):
        if len(rows) > 1:
            active, silences = _measure_silences(corpus, template, rows)
            is_free = _find_free_silences(silences)
            longest_gap = max(longest_gap, silences.mean(axis=0)[~is_free].max(initial=0))
            firsts, lasts = active[np.r_[True, is_free]], active[np.r_[is_free, True]]
            parts += [rows[:, [first, last]] for first, last in zip(firsts, lasts)]
    if sum(map(len, parts)) < MIN_CYCLE_COUNT:
        return
    ends = np.concatenate(parts)
    ends = ends[np.argsort(ends[:, 0])]
    waits = ends[1:, 0] - ends[:-1, 1]
    # Otsu's threshold divides the waits into those within a cycle and those between cycles.
    ordered = np.sort(waits)
    sizes = np.arange(1, len(ordered))
    separations = np.square(np.cumsum(ordered - ordered.mean())[:-1]) / (sizes * sizes[::-1])
    boundaries = [waits > threshold for threshold in (-np.inf, 1.3 * longest_gap, ordered[separations.argmax()])]
    for is_boundary in np.unique(boundaries, axis=0):
        # Waits that are all alike would be divided at random, and join whole cycles.
        if not is_boundary.any() or (
            not is_boundary.all() and np.median(waits[~is_boundary]) > _SIMILAR_WAIT * np.median(waits[is_boundary])
        ):
            continue
        yield np.column_stack([ends[np.r_[True, is_boundary], 0], ends[np.r_[is_boundary, True], 1]])


def _measure_silences(corpus: Corpus, template: Array, occurrences: Array) -> tuple[Array, Array]:
    """Return the active states of `template`, and the frames from each to the next in every occurrence."""
    activity = corpus.compute_activity(template)
    is_active = find_active(activity - 2 * np.quantile(activity, 0.03))
    is_active[[0, -1]] = True
    active = np.flatnonzero(is_active)
    return active, np.diff(occurrences[:, active], axis=1)


def _find_free_silences(silences: Array) -> Array:
    """Return a mask of the silences whose length varies too much for a gap between steps."""
    means = silences.mean(axis=0)
    return (means > 3) & (silences.std(axis=0) > np.maximum(_MIN_IRREGULAR_FRAMES, 0.1 * means))


def _describe_spans(corpus: Corpus, spans: Array) -> Array:
    """Return each span's frames as one vector, padded with silence and smoothed to allow for jitter."""
    frames = spans[:, :1] + np.arange(int(np.quantile(np.diff(spans), 0.9)) + 1)
    values = corpus.excess[np.minimum(frames, spans[:, 1:])] * (frames <= spans[:, 1:])[..., None]
    return uniform_filter1d(values, 3, axis=1).reshape(len(spans), -1)


def _compute_description_cost(corpus: Corpus, templates: list[Array], alignment: Alignment) -> float:
    """Return the cost of the sound under `templates`, plus the cost of describing them."""
    cost = alignment.total_cost
    saving = corpus.idle_costs.sum() - alignment.total_cost
    program_cost = _PROGRAM_COST * saving
    # Steps on their own fit a little better than the cycle that they form, but say nothing of their order.
    cost += _FRAGMENTATION_COST * saving * math.log(max(1, sum(map(len, alignment.occurrences))))
    for template, rows in zip(templates, alignment.occurrences):
        cost += program_cost + _STATE_COST * len(template) + corpus.compute_saving(alignment, rows) / max(1, len(rows))
        if len(rows):
            # A template that spans a wait holds parts of two cycles.
            cost += 2 * program_cost * _find_free_silences(_measure_silences(corpus, template, rows)[1]).sum()
    return float(cost)


def _prune(corpus: Corpus, templates: list[Array]) -> list[Array]:
    """Remove, one at a time, the programs whose cycles the others explain almost as well."""
    while len(templates) > 1:
        alignment = corpus.align(templates)
        cost = _compute_description_cost(corpus, templates, alignment)
        options = []
        for index, rows in enumerate(alignment.occurrences):
            others = templates[:index] + templates[index + 1 :]
            other_alignment = corpus.align(others)
            other_cost = _compute_description_cost(corpus, others, other_alignment)
            loss = other_alignment.total_cost - alignment.total_cost
            if other_cost < cost or loss < _MIN_PROGRAM_GAIN * corpus.compute_saving(alignment, rows):
                options.append((other_cost, others))
        if not options:
            break
        templates = corpus.refine(min(options, key=lambda option: option[0])[1], 1)
    return templates


def _join_alternating(corpus: Corpus, templates: list[Array]) -> list[Array]:
    """Join programs that always run in one order. They are one cycle, which starts after the longest wait."""
    occurrences = corpus.align(templates).occurrences
    if min(map(len, occurrences)) < MIN_PROGRAM_CYCLE_COUNT:
        return templates
    cycles = sorted(
        ((row, index) for index, rows in enumerate(occurrences) for row in rows), key=lambda item: item[0][0]
    )
    programs = np.array([index for _, index in cycles])
    count = len(templates)
    if np.mean(programs[count:] == programs[:-count]) < _MIN_ALTERNATION:
        return templates
    waits = np.array([second[0][0] - first[0][-1] for first, second in pairwise(cycles)])
    first_program = max(range(count), key=lambda index: np.median(waits[programs[1:] == index]))
    starts = np.flatnonzero(programs[: len(programs) - count + 1] == first_program)
    orders = [tuple(programs[start : start + count]) for start in starts]
    [(order, order_count)] = Counter(orders).most_common(1)
    if len(set(order)) < count or order_count < MIN_PROGRAM_CYCLE_COUNT:
        return templates
    joined = [
        np.concatenate([row for row, _ in cycles[start : start + count]])
        for start, item in zip(starts, orders)
        if item == order
    ]
    # Interpolation in `average` fills the waits between the parts.
    return [corpus.average(np.array(joined))]


def _calibrate_margins(
    recordings: Sequence[Array], corpus: Corpus, templates: list[Array]
) -> tuple[Corpus, list[Array]]:
    """Raise the background to the median of the waits, so that the gaps of the templates are silent."""
    alignment = corpus.align(templates)
    ratios = (corpus.power / corpus.background)[alignment.path == WAIT]
    if len(ratios) > _MIN_WAIT_FRACTION * len(corpus.power):
        margins = corpus.margins * np.maximum(np.median(ratios, axis=0), 1)
        corpus = Corpus(recordings, corpus.pooling, corpus.window_blocks, BLOCK_FRAMES, margins)
    averaged = [corpus.average(rows) for rows in alignment.occurrences if len(rows) >= MIN_PROGRAM_CYCLE_COUNT]
    return corpus, corpus.refine(averaged, 1)


def _convert_occurrences(occurrences: Array, source: Corpus, target: Corpus) -> Array:
    """Return `occurrences` in the frames of `target`, with one more frame of `source` at each end."""
    ratio = source.pooling / target.pooling
    converted = []
    for frames in _extend(occurrences, 1, 1):
        recording = int(np.searchsorted(source.edges, frames[1], "right")) - 1
        positions = (np.arange(round(len(frames) * ratio)) + 0.5) / ratio - 0.5
        times = np.interp(positions, np.arange(len(frames)), frames) - source.edges[recording] + 0.5
        converted.append(target.edges[recording] + times * ratio - 0.5)
    return np.array(converted).round().astype(int)
