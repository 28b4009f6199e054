"""Resynthesis that preserves machine faults and removes speech.

Speech is carried by spectral changes over about 0.1 s. There is no speech detector: every signal is resynthesised from
random noise and from four statistics of each 5 s block, none of which can represent such changes.

- Tones that last the whole block, unchanged: a squeal, mains hum, gear mesh.
- The block's mean spectrum at 2 Hz resolution: a hiss, a resonance.
- Each band's modulation at rates that are constant over the block: bearing impacts, regular knocks.
- The times and energies of isolated clicks, all given one mean shape: irregular knocks.

Everything else is discarded, so the process cannot be inverted.
"""

from itertools import pairwise

import numpy as np

from machinear.core import Array
from machinear.dsp.lines import estimate_noise_floor
from machinear.dsp.spectra import (
    compute_mean_spectrum,
    compute_moving_mean,
    compute_power,
    find_fast_length,
    get_window,
    split_frames,
)

BLOCK_S = 5.0  # Much longer than a word.
_FRAME_S = 0.5  # Gives the mean spectrum a resolution of 2 Hz.
_FLOOR_SPAN_HZ = 200.0  # Wider than a drifting tone.
_MAX_PEAK_RATIO = 3.0  # Power above this multiple of the floor belongs to a tone.
_ENVELOPE_RATE_HZ = 2000  # Represents modulation up to 1 kHz, above bearing defect rates.
_MIN_BAND_HZ = 500.0  # A narrower band cannot carry fast modulation.
# A line is the maximum within 4 Hz, far above the median of 16 Hz. Only a component that lasts seconds is so narrow.
_PEAK_RADIUS_BINS = 20
_FLOOR_BINS = 80
_LINE_RADIUS_BINS = 2  # The Hann window's main lobe.
_MIN_TONE_RATIO = 20.0  # Power over the median; noise exceeds it in one bin per million.
_MIN_MODULATION_RATIO = 14.0  # The same for envelope spectra, which have fewer bins.
_MAX_SYLLABLE_HZ = 12.0  # Speech has a rhythm below this rate, so lines there must be three times as strong.
_LEVEL_WINDOW_S = 0.15  # Follows the level of syllables but not of impacts.
_CLICK_S = 0.04  # The decay time of a knock.
_CLICK_GAP_S = 0.02  # Glottal pulses are closer together than this.
_CLICK_RISE_S = 0.004  # The attack time of a knock.
_MIN_CLICK_Z = 12.0  # In standard deviations of the noise envelope.
_EPSILON = 1e-12  # Prevents division by zero on silence.


def remove_speech(samples: Array, rate_hz: int, seed: int | None = None) -> Array:
    """Return a resynthesised mono signal of the same length and level. Changes are smoothed over a few seconds.

    Args:
        samples: Shape ``(sample_count,)``.
        rate_hz: The sample rate.
        seed: Seeds the noise.
    """
    if len(samples) < 0.05 * rate_hz + 64:
        return np.zeros(len(samples), np.float32)
    centred = samples - samples.mean()
    scale = float(np.abs(centred).max())
    if not scale:
        return np.zeros(len(samples), np.float32)
    normalized = (centred / scale).astype(np.float32)
    size = find_fast_length(min(len(samples), round(BLOCK_S * rate_hz)))
    random = np.random.default_rng(seed)
    tones = _extract_tones(normalized, rate_hz)
    residual = normalized - tones
    texture = np.zeros_like(normalized)
    weights = np.zeros_like(normalized)
    fade = np.sin(np.pi * (np.arange(size, dtype=np.float32) + 0.5) / size)
    block_count = -(-2 * (len(samples) - size) // size) + 1
    for start in np.linspace(0, len(samples) - size, block_count).round().astype(int):
        texture[start : start + size] += fade * _synthesize_texture(residual[start : start + size], rate_hz, random)
        weights[start : start + size] += fade**2
    return (tones + texture / np.sqrt(weights)) * np.float32(scale)


def _extract_tones(samples: Array, rate_hz: int) -> Array:
    """Return the stationary tones of a signal. A signal much shorter than a block has none."""
    hop = find_fast_length(round(BLOCK_S * rate_hz / 2))
    size = 2 * hop
    padded = np.pad(samples, (hop, size))
    tones = np.zeros_like(padded)
    for start in range(0, len(samples) + hop, hop):
        spectrum = np.fft.rfft(padded[start : start + size] * get_window(size), norm="ortho")
        mask = _mask_lines(_divide_by_floor(compute_power(spectrum)), _MIN_TONE_RATIO)
        tones[start : start + size] += np.fft.irfft(spectrum * mask, norm="ortho")
    return tones[hop : hop + len(samples)]


def _divide_by_floor(power: Array) -> Array:
    return power / estimate_noise_floor(power + _EPSILON**2, _FLOOR_BINS)


def _mask_lines(ratios: Array, min_ratio: float) -> Array:
    """Return a mask of the bins in lines whose power over the floor exceeds `min_ratio`."""
    mask = np.zeros(len(ratios), bool)
    for index in np.flatnonzero(ratios > min_ratio):
        if ratios[index] == ratios[max(0, index - _PEAK_RADIUS_BINS) : index + _PEAK_RADIUS_BINS + 1].max():
            mask[max(0, index - _LINE_RADIUS_BINS) : index + _LINE_RADIUS_BINS + 1] = True
    return mask


def _synthesize_texture(block: Array, rate_hz: int, random: np.random.Generator) -> Array:
    """Return noise with the mean spectrum, the stationary modulation and the clicks of one block."""
    size = len(block)
    duration_s = size / rate_hz
    frame_size = min(find_fast_length(round(_FRAME_S * rate_hz)), size // 4)
    mean_power = compute_mean_spectrum(block, frame_size) + _EPSILON**2
    spectra = (mean_power, _limit_isolated_peaks(mean_power, rate_hz / frame_size))
    positions = np.arange(size // 2 + 1) * frame_size / size
    power, broadband = np.array([np.interp(positions, np.arange(len(x)), x) for x in spectra], np.float32)

    ramp_size = max(1, min(size // 8, rate_hz // 50))
    tapered = block.copy()
    tapered[:ramp_size] *= get_window(2 * ramp_size)[:ramp_size]
    tapered[-ramp_size:] *= get_window(2 * ramp_size)[ramp_size:]
    observed = np.fft.rfft(tapered, norm="ortho") * np.sqrt(broadband / power)
    step_count = find_fast_length(round(duration_s * min(_ENVELOPE_RATE_HZ, rate_hz)))
    bands = [slice(*pair) for pair in pairwise(_list_band_edges(len(observed), duration_s))]
    envelopes = np.stack([compute_power(_to_analytic(observed[band], step_count)).mean(axis=1) for band in bands])
    envelopes /= envelopes.mean(axis=1, keepdims=True) + _EPSILON**2
    widths_hz = np.array([band.stop - band.start for band in bands]) / duration_s
    gains = _extract_modulation(envelopes, step_count / duration_s, widths_hz)

    spectrum = _draw_random_phase_spectrum(broadband, random)
    for band, gain in zip(bands, gains):
        modulated = _to_analytic(spectrum[band], step_count) * np.sqrt(gain)[:, None]
        bins = np.fft.fft(modulated.ravel(), norm="ortho")[: band.stop - band.start]
        spectrum[band] = bins * np.sqrt(broadband[band].sum() / max(compute_power(bins).sum(), _EPSILON**3))
    spectrum += _draw_random_phase_spectrum(power - broadband, random)
    return np.fft.irfft(spectrum, size, norm="ortho") * np.float32(np.sqrt(frame_size / 2))


def _draw_random_phase_spectrum(power: Array, random: np.random.Generator) -> Array:
    phases = random.random(len(power), np.float32) * np.float32(2 * np.pi)
    return np.sqrt(power) * (np.cos(phases) + 1j * np.sin(phases))


def _limit_isolated_peaks(power: Array, bin_hz: float) -> Array:
    """Attenuate drifting tones, which would mask the modulation. A comb of peaks is modulation, and is preserved."""
    span = min(len(power), max(9, round(_FLOOR_SPAN_HZ / bin_hz)))
    maxima = np.maximum.reduceat(power, np.arange(0, len(power), span))
    comb_level = np.repeat(np.median(split_frames(np.pad(maxima, 1, "reflect"), 3, 1), axis=1), span)[: len(power)]
    return np.minimum(power, _MAX_PEAK_RATIO * np.maximum(estimate_noise_floor(power, span), comb_level))


def _list_band_edges(bin_count: int, duration_s: float) -> list[int]:
    """Return the bin edges of half-octave bands that are at least `_MIN_BAND_HZ` wide."""
    min_width = _MIN_BAND_HZ * duration_s
    edges = [0]
    while True:
        edge = round(max(edges[-1] + min_width, edges[-1] * 2**0.5))
        if edge >= bin_count - min_width:
            return [*edges, bin_count]
        edges.append(edge)


def _to_analytic(bins: Array, step_count: int) -> Array:
    """Return a band's analytic signal, shape ``(step_count, samples_per_step)``."""
    return np.fft.ifft(bins, -(-len(bins) // step_count) * step_count, norm="ortho").reshape(step_count, -1)


def _extract_modulation(envelopes: Array, rate_hz: float, widths_hz: Array) -> Array:
    """Return the periodic part and the clicks of unit-mean power envelopes, shape ``(band_count, step_count)``."""
    clicks = _extract_clicks(envelopes, rate_hz, widths_hz)
    residual = np.maximum(envelopes - clicks, 0)
    # Dividing by the local level weights impacts in pauses and impacts under loud speech equally.
    local_level = compute_moving_mean(residual, round(_LEVEL_WINDOW_S * rate_hz)) + _EPSILON
    spectra = np.fft.rfft(residual / local_level - 1)
    ratios = _divide_by_floor(compute_power(spectra))
    ratios[:, : round(_MAX_SYLLABLE_HZ * envelopes.shape[1] / rate_hz)] /= 3
    # A line that is weak in each of three adjacent bands is significant in their mean.
    pooled_ratios = compute_moving_mean(ratios.T, 3).T
    mask = _mask_lines(ratios.max(axis=0), _MIN_MODULATION_RATIO)
    mask |= _mask_lines(pooled_ratios.max(axis=0), _MIN_MODULATION_RATIO / 2)
    mask[:_PEAK_RADIUS_BINS] = False  # Too few cycles per block to establish periodicity.
    periodic = np.maximum(1 + np.fft.irfft(spectra * mask, envelopes.shape[1]), 0.01)
    return (periodic * residual.mean(axis=1, keepdims=True) + clicks + _EPSILON).astype(np.float32)


def _extract_clicks(envelopes: Array, rate_hz: float, widths_hz: Array) -> Array:
    """Return the power envelopes of isolated clicks, each replaced by a scaled copy of their mean shape."""
    result = np.zeros_like(envelopes)
    length, gap, rise = (max(2, round(seconds * rate_hz)) for seconds in (_CLICK_S, _CLICK_GAP_S, _CLICK_RISE_S))
    level = estimate_noise_floor(compute_moving_mean(envelopes, rise) + _EPSILON, round(_LEVEL_WINDOW_S * rate_hz))
    excess = envelopes - level
    z_scores = (compute_moving_mean(excess / level, rise) * np.sqrt(widths_hz * rise / rate_hz)[:, None]).max(axis=0)
    onsets = [
        index - rise
        for index in np.flatnonzero(z_scores > _MIN_CLICK_Z)
        if gap + 2 * rise <= index < envelopes.shape[1] - length
        and z_scores[index] == z_scores[index - gap : index + gap].max()
        and z_scores[index] > 3 * z_scores[index - gap - rise : index - 2 * rise].max(initial=0)
    ]
    if onsets:
        clicks = np.maximum(split_frames(excess, length, 1)[:, onsets].swapaxes(0, 1), 0)
        # A speech onset also rises suddenly, but does not decay.
        decays = clicks[..., : length // 2].sum(axis=(1, 2)) > 1.5 * clicks[..., length // 2 :].sum(axis=(1, 2))
        energies = clicks[decays].sum(axis=(1, 2))
        shape = clicks[decays].sum(axis=0) / (energies.sum() + _EPSILON)
        for onset, energy in zip(np.array(onsets)[decays], energies):
            result[:, onset : onset + length] += energy * shape
    return result
