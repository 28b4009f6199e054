"""Accumulating a signal's moments, spectra and spectrogram in one pass, in constant memory."""

import math
from dataclasses import dataclass

import numpy as np

from machinear.core import Array
from machinear.dsp.buffer import SampleBuffer, WindowBuffer
from machinear.dsp.lines import FLOOR_BINS, SpectralLines, find_significant_lines
from machinear.dsp.spectra import compute_power_spectrum, find_fast_length, rfft

HANN_BANDWIDTH_BINS = 1.5  # The equivalent noise bandwidth of the Hann window.

_MIN_BAND_TOP_HZ = 900.0  # Impacts excite resonances above this; lower bands hold shaft harmonics.
_MAX_COLUMNS = 1024  # Of the spectrogram: about one per pixel.
_COLUMN_S = 1 / 16  # The spectrogram's frame length before columns are merged.


@dataclass(frozen=True, slots=True, eq=False)
class Spectrum:
    """A mean power spectrum whose bins sum to the mean square.

    Attributes:
        power: Shape ``(bin_count,)``, in the signal's unit squared.
        bin_hz: The bin spacing.
        average_count: The equivalent number of independent frames in the mean.
    """

    power: Array
    bin_hz: float
    average_count: float

    @property
    def hz(self) -> Array:
        return np.arange(len(self.power)) * self.bin_hz

    @property
    def max_hz(self) -> float:
        return (len(self.power) - 1) * self.bin_hz

    @property
    def rms(self) -> Array:
        """For each bin, the RMS of the sine at its centre that would give its power."""
        return np.sqrt(HANN_BANDWIDTH_BINS * self.power)

    def find_lines(self) -> SpectralLines:
        return find_significant_lines(self.power, self.bin_hz, self.average_count)


class MomentAccumulator:
    """Accumulates the range and the first four moments of a signal."""

    def __init__(self) -> None:
        self.sample_count = 0
        self._origin = 0.0
        self._sums = np.zeros(4)
        self._min = math.inf
        self._max = -math.inf

    def add_samples(self, samples: Array) -> None:
        if not self.sample_count:
            self._origin = float(samples.mean())  # Moments about zero would lose precision to a DC offset.
        values = samples.astype(np.float64) - self._origin
        squares = values * values
        self._sums += (values.sum(), squares.sum(), squares @ values, squares @ squares)
        self._min = min(self._min, float(values.min()))
        self._max = max(self._max, float(values.max()))
        self.sample_count += len(samples)

    def compute_statistics(self) -> tuple[float, float, float]:
        """Return the RMS, the peak and the kurtosis (3 for Gaussian noise), all about the mean."""
        mean, second, third, fourth = (self._sums / self.sample_count).tolist()
        variance = second - mean**2
        central_fourth = fourth - 4 * mean * third + 6 * mean**2 * second - 3 * mean**4
        return math.sqrt(variance), max(self._max - mean, mean - self._min), central_fourth / variance**2


class SpectrumAccumulator:
    """Averages the spectra of half-overlapping frames (Welch 1967), and the envelope spectra of octave bands.

    A signal shorter than `frame_size` is one frame. Each envelope spectrum ends at `max_envelope_hz`, or sooner in a
    narrow band.
    """

    def __init__(self, rate_hz: int, frame_size: int, max_envelope_hz: float) -> None:
        self._rate_hz = rate_hz
        self._frame_size = frame_size
        self._max_envelope_hz = max_envelope_hz
        self._buffer = SampleBuffer()
        self._last_frame_end = 0
        self._frame_count = 0
        self._power_sum: Array = np.zeros(1)
        self._envelope_sums: dict[tuple[int, int], Array] = {}

    def add_samples(self, samples: Array) -> None:
        self._buffer.append(samples)
        while self._buffer.end >= max(self._frame_size, self._last_frame_end + self._frame_size // 2):
            self._add_frame(max(self._frame_size, self._last_frame_end + self._frame_size // 2))

    def finish(self) -> tuple[Spectrum, dict[tuple[float, float], Spectrum]]:
        """Return the spectrum, and the envelope spectra by band ``(low_hz, high_hz)``."""
        if not self._frame_count:
            self._frame_size = find_fast_length(self._buffer.end)
        if self._buffer.end - self._last_frame_end > self._frame_size // 8:
            self._add_frame(self._buffer.end)
        bin_hz = self._rate_hz / self._frame_size
        # Half-overlapping Hann frames are nearly independent.
        average_count = 1 + 1.8 * (self._last_frame_end / self._frame_size - 1)
        envelopes = {
            (start * bin_hz, stop * bin_hz): Spectrum(total / self._frame_count, bin_hz, average_count)
            for (start, stop), total in self._envelope_sums.items()
        }
        return Spectrum(self._power_sum / self._frame_count, bin_hz, average_count), envelopes

    def _add_frame(self, end: int) -> None:
        frame = self._buffer.read_range(end - self._frame_size, end)
        frame = frame - frame.mean()
        self._buffer.drop_before(end - self._frame_size)
        self._last_frame_end = end
        self._frame_count += 1
        self._power_sum = self._power_sum + compute_power_spectrum(frame)
        bin_hz = self._rate_hz / self._frame_size
        spectrum = rfft(frame)
        stop = len(spectrum) - 1
        while stop == len(spectrum) - 1 or stop * bin_hz >= max(_MIN_BAND_TOP_HZ, FLOOR_BINS * bin_hz):
            start = stop // 2
            size = find_fast_length(2 * (stop - start))
            envelope = np.abs(np.fft.ifft(2 * spectrum[start:stop], size, norm="forward"))
            bin_count = int(min(self._max_envelope_hz / bin_hz, 0.8 * (stop - start)))
            power = compute_power_spectrum(envelope - envelope.mean())[:bin_count]
            self._envelope_sums[start, stop] = self._envelope_sums.get((start, stop), np.zeros(1)) + power
            stop = int(stop / math.sqrt(2))


class SpectrogramAccumulator:
    """Accumulates a spectrogram of at most `_MAX_COLUMNS` columns, by averaging pairs of columns when it is full."""

    def __init__(self, rate_hz: int) -> None:
        size = int(np.clip(2 ** round(math.log2(rate_hz * _COLUMN_S)), 64, 2048))
        self._windows = WindowBuffer(size, size // 2)
        self._sums = np.zeros((_MAX_COLUMNS, size // 2 + 1))
        self._frames_per_column = 1
        self._frame_count = 0

    def add_samples(self, samples: Array) -> None:
        frames = self._windows.push_samples(samples)
        for power in compute_power_spectrum(frames - frames.mean(axis=1, keepdims=True)):
            if self._frame_count == _MAX_COLUMNS * self._frames_per_column:
                self._sums = np.vstack([self._sums[::2] + self._sums[1::2], np.zeros_like(self._sums[::2])])
                self._frames_per_column *= 2
            self._sums[self._frame_count // self._frames_per_column] += power
            self._frame_count += 1

    def finish(self) -> Array:
        """Return the power from 0 Hz to the Nyquist frequency, shape ``(column_count, bin_count)``."""
        column_count = self._frame_count // self._frames_per_column
        return (self._sums[:column_count] / self._frames_per_column).astype(np.float32)
