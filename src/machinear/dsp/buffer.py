"""Buffers for samples that arrive in blocks of any size."""

from collections import deque

import numpy as np

from machinear.core import Array
from machinear.dsp.spectra import split_frames


class SampleBuffer:
    """Holds samples ``[start, end)`` of a stream, indexed from the stream's first sample. Blocks are not copied."""

    def __init__(self, start: int = 0) -> None:
        self.start = start
        self.end = start
        self._blocks: deque[Array] = deque()

    def __len__(self) -> int:
        return self.end - self.start

    def append(self, samples: Array) -> None:
        if len(samples):
            self._blocks.append(samples)
            self.end += len(samples)

    def read_range(self, start: int, stop: int) -> Array:
        """Return the buffered part of ``[start, stop)``. The result may be a view and must not be modified."""
        parts = []
        position = self.end
        for block in reversed(self._blocks):
            if position <= start:
                break
            position -= len(block)
            if position < stop:
                parts.append(block[max(0, start - position) : stop - position])
        return parts[0] if len(parts) == 1 else np.concatenate(parts[::-1] or [np.empty(0, np.float32)])

    def read_range_reflected(self, start: int, stop: int) -> Array:
        """Return ``[start, stop)``, with reflection padding outside the buffer so that there is no discontinuity."""
        samples = self.read_range(start, stop)
        padding = (max(0, self.start - start), max(0, stop - self.end))
        return np.pad(samples, padding, "reflect") if any(padding) else samples

    def drop_before(self, position: int) -> None:
        """Release the samples whose index is below `position`."""
        while self._blocks and self.start < position:
            block = self._blocks.popleft()
            remainder = block[position - self.start :]
            if len(remainder):
                self._blocks.appendleft(remainder)
            self.start += len(block) - len(remainder)


class WindowBuffer:
    """Splits a stream into windows of `size` samples that start every `hop` samples.

    A window is returned once `lookahead` samples beyond its end have arrived.
    """

    def __init__(self, size: int, hop: int, lookahead: int = 0) -> None:
        self.size = size
        self.hop = hop
        self.next_start = 0
        self._lookahead = lookahead
        self._buffer = SampleBuffer()

    @property
    def sample_count(self) -> int:
        """The number of samples received."""
        return self._buffer.end

    def push_samples(self, samples: Array) -> Array:
        """Return the windows that `samples` complete, read-only with shape ``(window_count, size)``."""
        self._buffer.append(samples)
        count = (self._buffer.end - self.next_start - self._lookahead - self.size) // self.hop + 1
        if count < 1:
            return np.empty((0, self.size), np.float32)
        buffered = self._buffer.read_range(self.next_start, self.next_start + (count - 1) * self.hop + self.size)
        self.next_start += count * self.hop
        self._buffer.drop_before(self.next_start)
        return split_frames(buffered, self.size, self.hop)

    def get_remainder(self) -> Array:
        """Return the samples from the start of the next window onwards."""
        return self._buffer.read_range(self.next_start, self._buffer.end)
