"""Mel spectrograms of a fixed shape, as input to networks."""

from dataclasses import dataclass
from functools import lru_cache
from typing import ClassVar, Literal

import numpy as np

from machinear.core import Array, InputError, validate_sample_rate
from machinear.dsp.spectra import (
    compute_mel_edges,
    compute_power,
    get_window,
    power_to_db,
    resample,
    rfft,
    split_frames,
)
from machinear.features.base import Extractor

MelScale = Literal["htk", "slaney"]

# The mel scale of Slaney's Auditory Toolbox (1998): linear up to 15 mel at 1 kHz, then 27 steps to 6.4 kHz.
_SLANEY_KNEE_HZ = 1000
_SLANEY_KNEE_MEL = 15
_SLANEY_LOG_STEP = np.log(6.4) / 27
# These limits bound the memory that a model file can request.
_MAX_FFT_SIZE = 1 << 17
_MAX_SPECTROGRAM_SIZE = 1 << 25
_MAX_BAND_COUNT = 512


def apply_pre_emphasis(samples: Array, coefficient: float) -> Array:
    """Return ``y[n] = x[n] - coefficient * x[n - 1]`` over the last axis, which is one sample shorter."""
    return samples[..., 1:] - np.float32(coefficient) * samples[..., :-1]


@dataclass(frozen=True)
class MelImage(Extractor):
    """Mel band levels in dB, in Hann frames that are spaced evenly over a piece.

    Attributes:
        rate_hz: Pieces are resampled to this rate. The bands reach half of it.
        bands: The number of mel bands.
        columns: The number of frames.
        frame: The frame length in samples.
        points: The DFT length.
        scale: The definition of the mel scale.
        emphasis: The pre-emphasis coefficient, or 0 for none.
    """

    tag: ClassVar[str] = "MelImage"
    rate_hz: int
    bands: int
    columns: int
    frame: int
    points: int
    scale: MelScale
    emphasis: float = 0.0

    def __post_init__(self) -> None:
        validate_sample_rate(self.rate_hz)
        if not (
            2 <= self.frame <= self.points <= _MAX_FFT_SIZE
            and 1 <= self.columns <= _MAX_SPECTROGRAM_SIZE // self.points
            and 1 <= self.bands <= _MAX_BAND_COUNT
        ):
            raise InputError(
                f"a mel spectrogram needs 2 <= frame <= points <= {_MAX_FFT_SIZE}, 1 to {_MAX_BAND_COUNT} bands "
                f"and 1 <= columns <= {_MAX_SPECTROGRAM_SIZE} / points, got {self}"
            )

    def column_names(self) -> list[str]:
        """Return a name for each value of a flattened image."""
        return [f"mel_{band}_frame_{column}" for band in range(self.bands) for column in range(self.columns)]

    def __call__(self, pieces: Array, rate_hz: int) -> Array:
        """Return ``(pieces, 1, bands, columns)`` as float16, which halves the memory of training."""
        samples = resample(pieces, rate_hz, self.rate_hz)
        samples = np.pad(samples, [(0, 0), (0, max(0, self.frame + 1 - samples.shape[1]))], "symmetric")
        if self.emphasis:
            samples = apply_pre_emphasis(samples, self.emphasis)
        starts = np.linspace(0, samples.shape[1] - self.frame, self.columns).round().astype(int)
        filters = _make_filter_bank(self.rate_hz, self.points, self.bands, self.scale)
        window = get_window(self.frame)
        powers = [
            compute_power(rfft(frames[starts] * window, self.points)) @ filters
            for frames in split_frames(samples, self.frame, 1)
        ]
        return power_to_db(np.stack(powers)).astype(np.float16).transpose(0, 2, 1)[:, None]


@lru_cache(8)
def _make_filter_bank(rate_hz: int, fft_size: int, band_count: int, scale: MelScale) -> Array:
    """Return ``(bins, bands)`` triangles of equal area, scaled to cancel the normalisation of `rfft`."""
    if scale == "htk":
        edges_hz = compute_mel_edges(0, rate_hz / 2, band_count + 2)
    else:
        edges_hz = _compute_slaney_edges(rate_hz / 2, band_count + 2)
    bins_hz = np.fft.rfftfreq(fft_size, 1 / rate_hz)[:, None]
    rising = (bins_hz - edges_hz[:-2]) / (edges_hz[1:-1] - edges_hz[:-2])
    falling = (edges_hz[2:] - bins_hz) / (edges_hz[2:] - edges_hz[1:-1])
    triangles = np.minimum(rising, falling).clip(0)
    return (triangles * 2 / (edges_hz[2:] - edges_hz[:-2]) * fft_size**2).astype(np.float32)


def _compute_slaney_edges(max_hz: float, count: int) -> Array:
    """Return `count` frequencies from 0 to `max_hz` that are evenly spaced on Slaney's mel scale."""
    ratio = max_hz / _SLANEY_KNEE_HZ
    mels = np.linspace(0, _SLANEY_KNEE_MEL * min(ratio, 1) + np.log(max(ratio, 1)) / _SLANEY_LOG_STEP, count)
    linear_hz = _SLANEY_KNEE_HZ * np.minimum(mels / _SLANEY_KNEE_MEL, 1)
    return linear_hz * np.exp(_SLANEY_LOG_STEP * (mels - _SLANEY_KNEE_MEL).clip(0))
