"""Naming the damaged part of a rolling bearing by envelope analysis."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from operator import attrgetter
from typing import Any

import numpy as np

from machinear.analysis.bearing.defects import PART_NAMES, GeometryLike, OrdersLike, resolve_defect_orders
from machinear.analysis.bearing.pieces import ClipSpan, ReaderCache, make_span, split_pieces
from machinear.analysis.bearing.result import NO_FAULT, BearingResult
from machinear.analysis.bearing.searches import analyze_piece
from machinear.analysis.inputs import get_row_settings
from machinear.core import Array, InputError, feedback
from machinear.dsp.quality import is_dead
from machinear.io.channels import Channel
from machinear.io.clips import Clip, resolve_clips
from machinear.io.parallel import map_in_order, select_common_channel

_MIN_VOTE_FRACTION = 1 / 3  # A fault is named if this fraction of the pieces shows it...
_MIN_FINAL_PIECES = 2  # ...or this many pieces at the end.
_PROBE_COUNT = 10  # Enough evenly spread pieces that a fault in a third of the recording is in several.
_GOLDEN_RATIO = 0.618  # Offsets the probes irregularly, so that they cannot be in step with a machine's cycle.
_SPEED_STEP = 1.03  # Results without a fault are retained once per this ratio of speed, which bounds memory.

# Maps piece indices, and whether to search thoroughly, to the index and result of each piece that has a signal.
type PieceAnalyzer = Callable[[list[int], bool], Iterator[tuple[int, BearingResult]]]


def bearing(
    source: Any,
    *,
    rpm: float | None = None,
    orders: OrdersLike | None = None,
    geometry: GeometryLike | None = None,
    rate_hz: int | None = None,
    channel: Channel = None,
    jobs: int | None = None,
) -> BearingResult:
    """Name the damaged part of a bearing, or none if the evidence is not clear.

    A table's columns `rpm`, `orders`, `geometry` and `channel` take precedence over the arguments of those names.

    Args:
        source: A recording, a table's row, `Audio`, or an array at `rate_hz`. Several, in order of time, are pooled
            as snapshots of one machine.
        rpm: The shaft speed, or an induction motor's synchronous speed, where no tachometer, row or log gives it.
            If the speed changes, any value that it passes through.
        orders: Defect frequencies as multiples of the shaft rate, under any of ``inner``, ``outer``, ``ball``
            (twice the spin frequency) and ``cage``.
        geometry: In place of `orders`: the bearing's dimensions, or its number, such as ``6205``.
        rate_hz: The sample rate of an array.
        channel: The channel, by name or by number from 1. Default: the first that has a signal.
        jobs: The number of cores to use. Default: all.
    """
    clips = resolve_clips(source, rate_hz)
    if not clips:
        raise InputError("source contains no recording.")
    defect_orders = _resolve_shared_orders(clips, orders, geometry)
    with ReaderCache(select_common_channel(clips, channel) if len(clips) > 1 else channel) as readers:
        spans = _make_spans(clips, readers, rpm, max(defect_orders.values()))
        name = readers.get_reader(spans[0].clip).name
        pieces = split_pieces(spans, name)
        votes = _collect_votes(partial(_analyze_pieces, pieces, readers, defect_orders, jobs), len(pieces))
    if not votes.faults:
        raise InputError(f"{name} is silent. Check the sensor and the channel.")
    return replace(votes.select_result(), duration_s=sum(span.duration_s for span in spans), clips=len(spans))


def _resolve_shared_orders(
    clips: list[Clip], orders: OrdersLike | None, geometry: GeometryLike | None
) -> dict[str, float]:
    """Return the defect orders of all `clips`: from their rows, or from the arguments for rows that have none."""
    shared_orders: dict[str, float] = {}
    for clip in clips:
        try:
            clip_orders = resolve_defect_orders(*get_row_settings(clip, orders=orders, geometry=geometry))
        except InputError as error:
            raise error.with_prefix(f"{clip.path}: " if clip.row else "") from None
        if shared_orders and clip_orders != shared_orders:
            raise InputError(f"Pooled clips must have the same bearing, got {shared_orders} and {clip_orders}.")
        shared_orders = clip_orders
    return shared_orders


def _make_spans(clips: list[Clip], readers: ReaderCache, rpm: float | None, max_order: float) -> list[ClipSpan]:
    """Return the spans of the usable clips, and report the others. Raise the first error if none is usable."""
    spans = []
    errors = []
    for clip in clips:
        try:
            spans.append(make_span(clip, readers.get_reader(clip), rpm, max_order))
        except InputError as error:
            errors.append(error)
    if not spans:
        raise errors[0]
    for failure in errors:
        feedback.report_failure(failure)
    return spans


def _analyze_pieces(
    pieces: list[list[ClipSpan]],
    readers: ReaderCache,
    orders: dict[str, float],
    jobs: int | None,
    indices: list[int],
    thorough: bool,
) -> Iterator[tuple[int, BearingResult]]:
    def analyze_live_parts(parts: list[tuple[ClipSpan, Array]]) -> BearingResult | None:
        live_parts = [(span, samples) for span, samples in parts if not is_dead(samples)]
        return analyze_piece(live_parts, orders, thorough=thorough) if 2 * len(live_parts) > len(parts) else None

    loaded_pieces = ([(span, readers.read_samples(span)) for span in pieces[index]] for index in indices)
    results = map_in_order(analyze_live_parts, loaded_pieces, jobs)
    for result, index in zip(feedback.track_progress(results, "Analysing the bearing", len(indices)), indices):
        if result:
            yield index, result


class _Votes:
    """The fault of each analysed piece, and the highest-scoring result for each fault."""

    def __init__(self) -> None:
        self.faults: dict[int, str] = {}
        self.best_results: dict[str, BearingResult] = {}
        self._no_fault_results: dict[int, BearingResult] = {}

    def add_results(self, results: Iterator[tuple[int, BearingResult]]) -> None:
        for index, result in results:
            self.faults[index] = result.fault
            previous = self.best_results.get(result.fault, result)
            self.best_results[result.fault] = max(result, previous, key=attrgetter("score"))
            if result.fault == NO_FAULT:
                self._no_fault_results[round(math.log(result.rpm, _SPEED_STEP))] = result

    def select_result(self) -> BearingResult:
        """Return the result that represents the whole recording."""
        faults = [self.faults[index] for index in sorted(self.faults)]
        counts = Counter(faults)
        fault, count = next((vote for vote in counts.most_common() if vote[0] != NO_FAULT), (NO_FAULT, 0))
        if count >= _MIN_VOTE_FRACTION * len(faults) or NO_FAULT not in counts:
            result = self.best_results[fault]
        elif faults[-1] != NO_FAULT and len(set(faults[-_MIN_FINAL_PIECES:])) == 1:
            result = self.best_results[faults[-1]]
            result = replace(result, reason=f"{result.reason} It is present only towards the end.")
        elif count:
            reason = (
                f"Lines of the {PART_NAMES[fault]} are in only {count} of {len(faults)} pieces, too few to name it."
            )
            result = replace(self.best_results[NO_FAULT], reason=reason)
        else:
            result = self.best_results[NO_FAULT]
        return replace(result.reject_fixed_rate(self._no_fault_results.values()), stretches=dict(counts.most_common()))


def _select_probes(piece_count: int) -> list[int]:
    """Return the indices of the first piece, the last, and one piece from each equal part between them."""
    if piece_count < 2 * _PROBE_COUNT:
        return list(range(piece_count))
    parts = np.arange(_PROBE_COUNT - 2)
    positions = 1 + (parts + (0.5 + parts * _GOLDEN_RATIO) % 1) * (piece_count - 2) / len(parts)
    return [0, *positions.astype(int).tolist(), piece_count - 1]


def _collect_votes(analyze_pieces: PieceAnalyzer, piece_count: int) -> _Votes:
    """Analyse as few pieces as decide the answer.

    A fault must fill a third of the recording or its end, so unanimous probes decide. Two of every three probes get
    only a quick search, unless that disagrees with the thorough ones.
    """
    probes = _select_probes(piece_count)
    thorough_probes = probes if len(probes) == piece_count else probes[::3]
    quick_probes = [index for index in probes if index not in thorough_probes]
    votes = _Votes()
    quick_votes = _Votes()
    votes.add_results(analyze_pieces(thorough_probes, True))
    if len(votes.best_results) == 1:
        quick_votes.add_results(analyze_pieces(quick_probes, False))
    if quick_votes.best_results.keys() == votes.best_results.keys():
        votes.faults |= quick_votes.faults
    else:
        votes.add_results(analyze_pieces(quick_probes, True))
    if len(votes.best_results) != 1 or 2 * len(votes.faults) < len(probes):
        votes.add_results(analyze_pieces(sorted(set(range(piece_count)) - set(probes)), True))
    return votes
