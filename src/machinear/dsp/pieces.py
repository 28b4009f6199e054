"""Splitting a stream into pieces of equal length, and processing pieces in batches."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from machinear.core import Array, Context
from machinear.dsp.buffer import WindowBuffer

NO_CONTEXT = Context()
_BATCH_SAMPLES = 1 << 19  # 2 MB of float32 bounds the memory of a batch.
_BATCH_PIECES = 64  # Larger batches are no faster.
_FFT_VECTOR_WIDTH = 4  # NumPy's FFT transforms this many rows at once.


class PieceSplitter:
    """Splits a stream into pieces of `size` samples. A remainder under half a piece is joined to the last piece.

    That rule delays each piece until half of the next has arrived. With `live`, pieces are returned without delay
    and such a remainder is dropped.
    """

    def __init__(self, size: int, live: bool = False) -> None:
        self.size = size
        self._windows = WindowBuffer(size, size, 0 if live else (size + 1) // 2)

    def feed(self, samples: Array) -> list[Array]:
        """Return the pieces that `samples` complete."""
        return list(self._windows.push_samples(samples))

    def finish(self) -> list[Array]:
        """Return the last piece, if there is one, and reset the splitter."""
        remainder = self._windows.get_remainder()
        is_only_piece = not self._windows.next_start
        self._windows = WindowBuffer(self.size, self.size)
        return [remainder] if len(remainder) and (is_only_piece or 2 * len(remainder) >= self.size) else []

    def split_blocks(self, blocks: Iterable[Array]) -> Iterator[Array]:
        """Yield the pieces of a complete stream."""
        for block in blocks:
            yield from self.feed(block)
        yield from self.finish()


@dataclass(slots=True)
class PendingResult:
    """The result for one piece of `length` samples. `result` is None until the piece's batch has been processed."""

    length: int
    context: Context = NO_CONTEXT
    result: Any = None


class Batcher:
    """Calls ``process(pieces, rate_hz)`` on stacks of equal pieces, which is several times faster than singly.

    If any piece of a stack has a context, `process` receives the contexts of all as a third argument.
    """

    def __init__(self, process: Callable[..., Sequence[Any] | Array]) -> None:
        self._process = process
        self._queues: dict[tuple[int, int], list[tuple[PendingResult, Array]]] = {}
        self._sample_count = 0
        self._piece_count = 0

    def add(self, piece: Array, rate_hz: int, context: Context = NO_CONTEXT) -> PendingResult:
        """Queue a piece, and process the queue if it is full."""
        pending = PendingResult(len(piece), context)
        self._queues.setdefault((len(piece), rate_hz), []).append((pending, piece))
        self._sample_count += len(piece)
        self._piece_count += 1
        # A batch may grow beyond its sample limit to fill the FFT's vector width.
        max_samples = _BATCH_SAMPLES * (_FFT_VECTOR_WIDTH if self._piece_count % _FFT_VECTOR_WIDTH else 1)
        if self._piece_count >= _BATCH_PIECES or self._sample_count >= max_samples:
            self.flush()
        return pending

    def flush(self) -> None:
        """Process every queued piece."""
        queues = self._queues
        self._queues = {}
        self._sample_count = 0
        self._piece_count = 0
        for (_, rate_hz), entries in queues.items():
            pending_results, pieces = zip(*entries)
            contexts = [pending.context for pending in pending_results]
            context_args = [contexts] if contexts.count(NO_CONTEXT) < len(contexts) else []
            for pending, result in zip(pending_results, self._process(np.stack(pieces), rate_hz, *context_args)):
                pending.result = result


def merge_contexts(parts: Sequence[tuple[float, Context]]) -> Context:
    """Return the mean speed and the longest state of ``(length, context)`` parts.

    The speed is None unless it is known for at least half of the total length.
    """
    if all(context == parts[0][1] for _, context in parts):
        return parts[0][1]
    state_lengths: defaultdict[str | None, float] = defaultdict(int)
    for length, context in parts:
        state_lengths[context.state] += length
    speeds = [(length, context.rpm) for length, context in parts if context.rpm is not None]
    known_length = sum(length for length, _ in speeds)
    is_known = 2 * known_length >= sum(state_lengths.values())
    mean_rpm = sum(length * rpm for length, rpm in speeds) / known_length if is_known else None
    return Context(mean_rpm, max(state_lengths, key=state_lengths.__getitem__))
