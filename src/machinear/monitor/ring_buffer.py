"""The most recent audio of a capture session, for alarm clips and wear measurements."""

from machinear.core import Array
from machinear.dsp.buffer import SampleBuffer
from machinear.monitor.sources.session import CaptureSession


class RingBuffer:
    """Holds `length_s` of audio before the newest block. Times are seconds from the start of `session`.

    Attributes:
        retain_from_s: If set, no audio after this time is discarded.
    """

    def __init__(self, session: CaptureSession, length_s: float) -> None:
        self.session = session
        self.length_s = length_s
        self.retain_from_s: float | None = None
        self._buffer = SampleBuffer()

    @property
    def start_s(self) -> float:
        return self._buffer.start / self.session.rate_hz

    @property
    def end_s(self) -> float:
        return self._buffer.end / self.session.rate_hz

    def append(self, block: Array) -> None:
        first_index = self._buffer.end - round(self.length_s * self.session.rate_hz)
        if self.retain_from_s is not None:
            first_index = min(first_index, round(self.retain_from_s * self.session.rate_hz))
        self._buffer.drop_before(first_index)
        self._buffer.append(block)

    def read_range(self, start_s: float, end_s: float) -> Array:
        """Return the part of an interval that is still buffered. The caller must not modify it."""
        rate_hz = self.session.rate_hz
        return self._buffer.read_range(round(start_s * rate_hz), round(end_s * rate_hz))
