"""Order tracking: resampling at equal shaft angles, so that components that follow the speed become stationary.

`resample_by_angle` uses a known speed (computed order tracking; Fyfe and Munck 1997). `track_orders_tacholess`
estimates the speed from the signal. On a logarithmic frequency axis a speed change shifts all of a machine's lines
equally, so aligning the frames' spectra gives the relative speed to about 0.1%. The phases of the strongest lines then
refine it. The caller decides which line is the shaft rate.
"""

from typing import NamedTuple

import numpy as np

from machinear.core import Array
from machinear.dsp.envelope import whiten_spectrum
from machinear.dsp.lines import compute_snr
from machinear.dsp.spectra import compute_power, find_fast_length, get_window, rfft, split_frames

_UPSAMPLING = 4  # Cubic interpolation is accurate only well below Nyquist, and its error would look like modulation.
_MAX_KNOTS = 4096  # Points at which the speed is integrated; finer steps change nothing measurable.
_FRAME_REVOLUTIONS = 8  # Separates adjacent orders by 8 bins while the speed changes little within a frame.
_MIN_FRAMES = 6  # Each frame is compared with at least three that do not overlap it.
_FLOOR_BINS = 6 * _FRAME_REVOLUTIONS  # Six orders.
_MIN_ORDER = 0.6  # Includes the shaft line of a machine that is well below the stated speed.
_MAX_ORDER = 100  # Higher orders smear within one frame.
_LOG_STEP = 0.00125  # The spacing of the log-frequency grid, as a fraction of the speed.
_GRID_SIZE = 4608  # FFT length of the correlation: orders 0.6 to 100, plus `_GRID_PADDING`.
_GRID_PADDING = 512  # Steps of zero padding, so that shifted spectra do not wrap around.
_MAX_SHIFT = 48  # In grid steps: 6% between the frames that are compared.
_MIN_SNR = 4.0  # Noise exceeds this in 2% of bins.
_SHIFT_PENALTY = 0.03  # Viterbi cost per grid step, relative to a typical frame's best correlation.
_MIN_SPEED_CHANGE = 0.004  # A smaller relative change is within the error of the alignment.
_PHASE_LINE_COUNT = 16  # Further lines are too weak to improve the phase estimate.


class TrackedSignal(NamedTuple):
    """Samples at equal shaft angles. The speed ranged from `min_speed` to `max_speed` times its mean."""

    samples: Array
    min_speed: float
    max_speed: float


def resample_by_angle(samples: Array, speed: Array) -> Array:
    """Return the signal as it would be at the shaft's mean speed, with the same length.

    Args:
        samples: Shape ``(sample_count,)``.
        speed: Positive, in any unit, at evenly spaced times from the first sample to the end of the last.
    """
    count = len(samples)
    knot_times = np.linspace(0, count, min(count, _MAX_KNOTS) + 1)
    knot_speeds = np.interp(knot_times, np.linspace(0, count, len(speed)), speed)
    angles = np.r_[0, np.cumsum(knot_speeds[1:] + knot_speeds[:-1])]
    positions = np.interp(np.arange(count), angles * (count / angles[-1]), _UPSAMPLING * knot_times)
    upsampled = np.fft.irfft(rfft(samples), _UPSAMPLING * count, norm="forward")
    index = positions.astype(np.intp)
    fraction = (positions - index).astype(np.float32)
    # Cubic Lagrange interpolation between b and c.
    a, b, c, d = (upsampled.take(index + offset, mode="wrap") for offset in (-1, 0, 1, 2))
    curvature = (2 - fraction) * (a - 2 * b + c) + (1 + fraction) * (b - 2 * c + d)
    return b + fraction * (c - b - (1 - fraction) / 6 * curvature)


def track_orders_tacholess(samples: Array, samples_per_revolution: float) -> TrackedSignal | None:
    """Order-track a signal from its own lines. Return None if no speed change is detected.

    Args:
        samples: Shape ``(sample_count,)``.
        samples_per_revolution: The approximate period of the shaft.
    """
    size = 2 * find_fast_length(max(8, round(_FRAME_REVOLUTIONS * samples_per_revolution / 2)))
    if len(samples) < (_MIN_FRAMES + 1) * size / 2:
        return None
    snr = compute_snr(compute_power(_compute_spectrograms(samples, size, size // 2)), _FLOOR_BINS)
    shifts = _estimate_shifts(_compute_log_frequency_salience(snr))
    if shifts is None or np.ptp(shifts) * _LOG_STEP < _MIN_SPEED_CHANGE:
        return None
    speed = np.exp(_LOG_STEP * _interpolate_frames(shifts, size, size // 2, len(samples)))
    speed /= speed.mean()
    tracked = _refine_by_phase(resample_by_angle(samples, speed), size)
    return TrackedSignal(tracked, float(speed.min()), float(speed.max()))


def _compute_spectrograms(samples: Array, size: int, hop: int) -> Array:
    """Return the STFTs of the signal and of its whitened envelope, shape ``(2, frame_count, bin_count)``."""
    envelope = np.abs(np.fft.irfft(whiten_spectrum(rfft(samples)), len(samples), norm="ortho"))
    signals = np.stack([samples - samples.mean(), envelope - envelope.mean()])
    return rfft(split_frames(signals, size, hop) * get_window(size))[..., : _MAX_ORDER * _FRAME_REVOLUTIONS]


def _compute_log_frequency_salience(snr: Array) -> Array:
    """Return the log SNR of non-stationary lines on the log-frequency grid, shape ``(2, frame_count, step_count)``."""
    salience = np.log(np.maximum(snr / _MIN_SNR, 1))
    is_non_stationary = np.sort(snr, axis=1)[:, [snr.shape[1] // 5]] < _MIN_SNR / 2
    salience *= is_non_stationary
    bins = _MIN_ORDER * _FRAME_REVOLUTIONS * np.exp(_LOG_STEP * np.arange(_GRID_SIZE - _GRID_PADDING))
    bins = bins[bins < snr.shape[-1] - 1]
    index = bins.astype(np.intp)
    fraction = (bins % 1).astype(np.float32)
    # Low lines are wider on this axis, and would otherwise outweigh the high lines that resolve the speed best.
    weight = np.sqrt(_LOG_STEP * index, dtype=np.float32)
    return salience[..., index] * (weight * (1 - fraction)) + salience[..., index + 1] * (weight * fraction)


def _estimate_shifts(salience: Array) -> Array | None:
    """Return each frame's shift in grid steps relative to the first frame, or None unless most frames align."""
    if np.median(np.square(salience).sum(axis=(0, 2))) < 2:
        return None
    spectra = np.fft.rfft(salience, _GRID_SIZE, norm="ortho")
    # Frames two hops apart do not overlap, so their noise is independent.
    slopes = _decode_shift_path(_cross_correlate(spectra[:, 2:], spectra[:, :-2])) / 2
    shifts = np.r_[0, np.cumsum(np.convolve(np.pad(slopes, 1, "edge"), [0.5, 0.5], "valid"))]
    for _ in range(2):
        phase_ramps = np.exp((2j * np.pi / _GRID_SIZE) * np.outer(shifts, np.arange(spectra.shape[-1])))
        aligned = spectra * phase_ramps.astype(np.complex64)
        correlations = _cross_correlate(aligned, _average_disjoint_frames(aligned))
        corrections = _decode_shift_path(correlations)
        shifts = shifts + corrections
    aligned_peak = correlations[np.arange(len(shifts)), _MAX_SHIFT + corrections.round().astype(int)]
    unaligned_peak = _cross_correlate(spectra, _average_disjoint_frames(spectra))[:, _MAX_SHIFT]
    is_significant = np.mean(aligned_peak > 2 * np.median(correlations, axis=1) + 0.5) >= 0.7
    return shifts if is_significant and np.median(aligned_peak) > 1.15 * np.median(unaligned_peak) else None


def _average_disjoint_frames(spectra: Array) -> Array:
    """Return, for each frame, the mean of the frames that do not overlap it."""
    padded = np.pad(spectra, ((0, 0), (1, 1), (0, 0)))
    return (spectra.sum(axis=1, keepdims=True) - padded[:, :-2] - spectra - padded[:, 2:]) / (spectra.shape[1] - 3)


def _cross_correlate(spectra: Array, references: Array) -> Array:
    """Return each frame's correlation with its reference, shape ``(frame_count, 2 * _MAX_SHIFT + 1)``."""
    cross_spectra = (spectra * references.conj()).sum(axis=0)
    correlations = np.fft.irfft(cross_spectra, _GRID_SIZE, norm="ortho") * np.float32(_GRID_SIZE**0.5)
    return np.hstack([correlations[:, -_MAX_SHIFT:], correlations[:, : _MAX_SHIFT + 1]])


def _decode_shift_path(correlations: Array) -> Array:
    """Return the smooth sequence of shifts with the highest correlation (Viterbi), refined by parabolic fits."""
    scores = correlations / max(float(np.median(correlations.max(axis=1))), 1e-9)
    states = np.arange(correlations.shape[1])
    transition_costs = (_SHIFT_PENALTY * np.abs(states[:, None] - states)).astype(np.float32)
    totals = [scores[0]]
    for row in scores[1:]:
        totals.append(row + (totals[-1] - transition_costs).max(axis=1))
    path = [int(totals[-1].argmax())]
    for total in totals[-2::-1]:
        path.append(int((total - transition_costs[path[-1]]).argmax()))
    best = np.clip(path[::-1], 1, len(states) - 2)
    left, middle, right = scores[np.arange(len(best)), best + np.array([[-1], [0], [1]])]
    return best - _MAX_SHIFT + ((right - left) / np.maximum(2 * (2 * middle - left - right), 1e-9)).clip(-0.5, 0.5)


def _interpolate_frames(values: Array, size: int, hop: int, sample_count: int) -> Array:
    """Interpolate values at frame centres to evenly spaced times that span the signal."""
    extended = np.pad(values, 3, "reflect", reflect_type="odd")
    centres = size / 2 + hop * np.arange(-3, len(values) + 3)
    return np.interp(np.linspace(0, sample_count, 4 * len(values)), centres, extended)


def _refine_by_phase(samples: Array, size: int) -> Array:
    """Remove the residual speed error, estimated from the phase advance of the strongest lines between frames."""
    hop = size // 4
    spectra = _compute_spectrograms(samples, size, hop)
    # After tracking, only the shaft's lines stay in one bin. Mains hum now drifts.
    snr = np.quantile(compute_snr(compute_power(spectra), _FLOOR_BINS), 0.1, axis=1)
    peaks = snr * (snr >= np.roll(snr, 1, 1)) * (snr > np.roll(snr, -1, 1))
    peaks[:, : _FRAME_REVOLUTIONS // 2] = 0
    signals, bins = np.unravel_index(np.argsort(-peaks, axis=None)[:_PHASE_LINE_COUNT], peaks.shape)
    weights = np.minimum(peaks[signals, bins], 100) * (peaks[signals, bins] > _MIN_SNR)
    if not weights.any():
        return samples
    advances = spectra[signals, 1:, bins] * spectra[signals, :-1, bins].conj()
    errors = np.angle(advances * advances.sum(axis=1, keepdims=True).conj()) / (2 * np.pi * hop / size * bins[:, None])
    weights = weights * bins**2
    speed = 1 + _interpolate_frames(weights @ errors / weights.sum(), size + hop, hop, len(samples))
    return resample_by_angle(samples, speed)
