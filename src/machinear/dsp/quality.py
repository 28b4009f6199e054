"""Faults of the recording itself: dead input, clipping, and a bandwidth below the Nyquist frequency."""

import numpy as np

from machinear.core import Array
from machinear.dsp.spectra import average_bands, compute_mean_spectrum, power_to_db

DEAD_DB = -90.0  # About one step of 16-bit PCM. PCM that varies less is a dead input.

_PCM_STEPS = np.float32(2**31)  # Steps from zero to full scale in 32-bit PCM.
_PRECHECK_SAMPLES = 64  # Enough to reject most live signals without reading the whole piece.
_CUTOFF_DROP_DB = 22.0  # Low-pass filters of codecs fall by more than this within `_CUTOFF_RATIO`; machines do not.
_CUTOFF_RATIO = 2 ** (1 / 6)  # A sixth of an octave.
_LOG_BAND_WIDTH = 0.025  # In natural-log frequency: about five bands per `_CUTOFF_RATIO`.
_MIN_CUTOFF_HZ = 2800.0  # No codec cuts below the telephone band.


def is_below_level(samples: Array, level_db: float) -> Array:
    """Return whether each piece along the last axis has a standard deviation below `level_db` and no click."""
    level = 10 ** (level_db / 20)
    for part in (samples[..., :_PRECHECK_SAMPLES], samples):
        has_low_range = part.max(axis=-1) - part.min(axis=-1) <= 100 * level
        if not has_low_range.any():
            return has_low_range
    return has_low_range & (np.std(samples - samples[..., :1], axis=-1) < level)


def is_dead(samples: Array) -> Array:
    """Return whether each piece along the last axis is silence, a constant, or dither alone.

    The level test applies only to PCM. Values in g or pascals have no full scale, and may be small and valid.
    """
    is_quiet = is_below_level(samples, DEAD_DB)
    if not is_quiet.any():
        return is_quiet
    return is_quiet & ((quantize_to_pcm(samples) == samples).all(axis=-1) | (np.ptp(samples, axis=-1) == 0))


def quantize_to_pcm(samples: Array) -> Array:
    """Round to the steps of 32-bit PCM, which marks floats from a decoder or sound card as having a full scale."""
    return np.rint(samples * _PCM_STEPS) / _PCM_STEPS


def count_clipped_samples(samples: Array) -> int:
    """Count the samples in runs of two or more at full scale. A signal that exceeds 1 has no full scale."""
    low = float(samples.min())
    high = float(samples.max())
    if not 0.99 <= max(-low, high) <= 1 or high - low <= 0.5:
        return 0
    is_at_rail = np.isin(samples, [rail for rail in (low, high) if abs(rail) >= 0.99])
    is_repeated = is_at_rail[1:] & (samples[1:] == samples[:-1])
    return int(np.count_nonzero(np.r_[is_repeated, False] | np.r_[False, is_repeated]))


def is_clipped(piece: Array) -> bool:
    """Return whether more than 0.1% of a piece is clipped, which is enough to change its spectrum."""
    return count_clipped_samples(piece) > 0.001 * len(piece)


def compute_coarse_spectrum(samples: Array) -> Array:
    """Return the 513-bin mean power spectrum that `estimate_bandwidth_hz` expects."""
    return compute_mean_spectrum(samples, 1024)


def compute_band_edge_density_db(power: Array, rate_hz: int, top_hz: float) -> float:
    """Return the median density of a coarse spectrum from 0.97 to 1 times `top_hz`, in dB per hertz."""
    bin_hz = rate_hz / 2 / (len(power) - 1)
    last = min(int(top_hz / bin_hz), len(power) - 1)
    return float(power_to_db(np.median(power[int(0.97 * last) : last + 1]) / bin_hz))


def estimate_bandwidth_hz(power: Array, rate_hz: int, cliff_db: float = _CUTOFF_DROP_DB) -> float:
    """Return the cutoff frequency of a codec or resampler, or the Nyquist frequency if there is no cutoff.

    Args:
        power: A mean power spectrum from 0 Hz to the Nyquist frequency.
        rate_hz: The sample rate.
        cliff_db: A cutoff falls by this much within a sixth of an octave, and the spectrum stays low above it.
    """
    levels_db = power_to_db(power)
    bin_hz = rate_hz / 2 / (len(power) - 1)
    first_bin = max(8, int(min(_MIN_CUTOFF_HZ, rate_hz / 4) / bin_hz))
    edge_count = 2 + int(np.log(len(power) / first_bin) / _LOG_BAND_WIDTH)
    edges = np.unique(np.geomspace(first_bin, len(power), edge_count).round()).astype(int)
    starts = edges[:-1]
    band_db = average_bands(levels_db, edges)
    max_above_db = np.maximum.accumulate(band_db[::-1])[::-1]
    # The last band also represents frequencies beyond it, so that a cutoff just below Nyquist is detected.
    stopband_db = max_above_db[np.minimum(np.searchsorted(starts, starts * _CUTOFF_RATIO), len(starts) - 1)]
    # Two adjacent bands must be high, so that an isolated peak or a harmonic series is not taken for a passband.
    drops = np.flatnonzero(np.minimum(band_db, np.r_[band_db[0], band_db[:-1]]) - stopband_db > cliff_db)
    if not len(drops):
        return rate_hz / 2
    transition_band = drops[np.flatnonzero(np.diff(drops, prepend=-2) > 1)[-1]]
    stopband_bin = min(len(power), int(starts[drops[-1]] * _CUTOFF_RATIO) + 1)
    # A resampler's roll-off starts well before its steepest part.
    passband_db = band_db[np.searchsorted(starts, starts[transition_band] / _CUTOFF_RATIO) : transition_band + 1].max()
    return float(np.flatnonzero(levels_db[:stopband_bin] > passband_db - cliff_db / 2)[-1] * bin_hz)
