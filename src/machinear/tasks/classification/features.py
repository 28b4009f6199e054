"""The features of the motor and chatter papers' recipes. The default recipe uses `features.spectral`."""

import warnings
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, ClassVar

import numpy as np

from machinear.core import MAX_RATE_HZ, Array, InputError, validate_sample_rate
from machinear.dsp.spectra import power_to_db, resample, rfft
from machinear.features.base import Extractor
from machinear.features.mel import apply_pre_emphasis

_MAX_SPECTRUM_SIZE = 50_000  # Bins. Longer spectra are averaged down, to bound the basis matrix.
_MAX_SPLINE_COUNT = 500  # Bounds the basis matrix too.
_MAX_SPLINE_ORDER = 8  # Higher orders add only rounding error.
_WAVELET_LEVEL_COUNT = 5  # As in the chatter paper.
_MIN_WAVELET_SIZE = 64  # Samples. Leaves coefficients at the last level.


def compute_bspline_basis(points: Array, count: int, order: int = 4) -> Array:
    """Return ``(len(points), count)`` B-splines with evenly spaced knots on [0, 1], by the Cox-de Boor recursion."""
    knots = np.r_[np.zeros(order - 1), np.linspace(0, 1, count - order + 2), np.ones(order - 1)]
    positions = np.clip(points, 0, np.nextafter(1, 0))[:, None]
    basis = ((knots[:-1] <= positions) & (positions < knots[1:])).astype(float)
    for degree in range(1, order):
        spans = knots[degree:] - knots[:-degree]
        weights = (positions - knots[:-degree]) / np.where(spans > 0, spans, 1)
        basis = weights[:, :-1] * basis[:, :-1] + (1 - weights[:, 1:]) * basis[:, 1:]
    return basis


@dataclass(frozen=True)
class SplineSpectrum(Extractor):
    """Returns the integral of each B-spline times the spline fit of the min-max scaled magnitude spectrum.

    With the coefficient function in the same basis, the integral in equation 12 of "Functional Logistic Regression
    for Motor Fault Classification Using Acoustic Data in Frequency Domain" is a dot product with these features.

    Attributes:
        max_hz: The top of the spectrum.
        count: The number of B-splines.
        order: Their order; 4 is cubic.
    """

    tag: ClassVar[str] = "SplineSpectrum"
    max_hz: float
    count: int = 45
    order: int = 4

    def __post_init__(self) -> None:
        if not (1 <= self.order <= _MAX_SPLINE_ORDER and self.order <= self.count <= _MAX_SPLINE_COUNT):
            raise InputError(
                f"order must be from 1 to {_MAX_SPLINE_ORDER} and splines from order to {_MAX_SPLINE_COUNT}, "
                f"got {self.order} and {self.count}."
            )
        if not 0 < self.max_hz <= MAX_RATE_HZ:
            raise InputError(f"max_hz must be in (0, {MAX_RATE_HZ}], got {self.max_hz}.")

    def column_names(self) -> list[str]:
        return [f"spline {index}" for index in range(self.count)]

    def __call__(self, pieces: Array, rate_hz: int) -> Array:
        pieces = np.pad(pieces, [(0, 0), (0, max(0, 8 * self.count - pieces.shape[1]))])
        magnitudes = np.abs(rfft(pieces - pieces.mean(axis=1, keepdims=True)))
        magnitudes = magnitudes[:, : int(self.max_hz * pieces.shape[1] / rate_hz) + 1]
        magnitudes -= magnitudes.min(axis=1, keepdims=True)
        magnitudes /= magnitudes.max(axis=1, keepdims=True) + np.float32(1e-30)
        step = magnitudes.shape[1] // _MAX_SPECTRUM_SIZE + 1
        if step > 1:
            magnitudes = magnitudes[:, : magnitudes.shape[1] // step * step].reshape(len(pieces), -1, step).mean(axis=2)
        return magnitudes @ _make_integration_matrix(magnitudes.shape[1], self.count, self.order)


@lru_cache(8)
def _make_integration_matrix(bin_count: int, count: int, order: int) -> Array:
    # The residual of a least-squares fit is orthogonal to the basis. The spectrum therefore has the same integral
    # against each basis function as its spline fit, and the fit need not be computed.
    return compute_bspline_basis(np.linspace(0, 1, bin_count), count, order) / bin_count


@dataclass(frozen=True)
class ThirteenFeatures(Extractor):
    """Returns two amplitudes, five spectral peaks and six Daubechies-5 energies, in decibels.

    These are the features of "Machine auscultation: enabling machine diagnostics using convolutional neural
    networks and large-scale machine audio data".

    Attributes:
        rate_hz: Pieces are resampled to this rate.
        emphasis: The pre-emphasis coefficient.
    """

    tag: ClassVar[str] = "ThirteenFeatures"
    rate_hz: int
    emphasis: float = 0.98

    def __post_init__(self) -> None:
        validate_sample_rate(self.rate_hz)

    def column_names(self) -> list[str]:
        return ["peak amplitude", "mean amplitude", "P1", "P2", "P3", "P4", "P5", "A5", "D5", "D4", "D3", "D2", "D1"]

    def __call__(self, pieces: Array, rate_hz: int) -> Array:
        import pywt

        samples = resample(pieces, rate_hz, self.rate_hz)
        samples = np.pad(samples, [(0, 0), (0, max(0, _MIN_WAVELET_SIZE - samples.shape[1]))])
        samples = apply_pre_emphasis(samples, self.emphasis)
        spectrum = 2 * np.abs(rfft(samples))
        peak_bins = spectrum[:, 1:].argmax(axis=1)[:, None] + 1
        peaks = []
        for harmonic in (1, 2, 3):
            bins = harmonic * peak_bins + np.arange(-harmonic, harmonic + 1)
            peaks.append(np.take_along_axis(spectrum, bins.clip(1, spectrum.shape[1] - 1), axis=1).max(axis=1))
        rectified = np.abs(samples)
        amplitudes: list[Any] = [rectified.max(axis=1), rectified.mean(axis=1), *peaks, peaks[0] + peaks[1], sum(peaks)]
        with warnings.catch_warnings(action="ignore"):
            levels = pywt.wavedec(samples, "db5", level=_WAVELET_LEVEL_COUNT, axis=1)
        energies = [np.square(coefficients).sum(axis=1) / samples.shape[1] for coefficients in levels]
        return power_to_db(np.column_stack([*np.square(amplitudes), *energies]))
