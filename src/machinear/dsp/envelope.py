"""Envelope spectra of many bands at once (Randall and Antoni 2011, "Rolling element bearing diagnostics")."""

import numpy as np

from machinear.core import Array
from machinear.dsp.lines import estimate_noise_floor
from machinear.dsp.spectra import MIN_POWER, compute_power, find_fast_length, get_window, rfft

_MAX_SPLIT_LEVEL = 4  # A band narrower than 1/16 of the spectrum holds too few sidebands.


def list_envelope_bands(bin_count: int, min_width: int) -> list[tuple[int, int]]:
    """Return bin ranges ``[start, stop)``: the whole spectrum, then half-overlapping halves, quarters and so on."""
    bands = [(0, bin_count)]
    for level in range(1, _MAX_SPLIT_LEVEL + 1):
        width = bin_count >> level
        if width >= min_width:
            bands += [(k * width // 2, k * width // 2 + width) for k in range(2 ** (level + 1) - 1)]
    return bands


def whiten_spectrum(spectrum: Array) -> Array:
    """Normalise each DFT bin to unit magnitude, which removes tones and resonances and preserves impact times.

    This is cepstrum pre-whitening (Borghesani et al. 2013).
    """
    return spectrum / np.maximum(np.abs(spectrum), np.float32(MIN_POWER))


def flatten_noise_floor(spectrum: Array) -> Array:
    """Divide a DFT by its noise floor. Unlike whitening, this preserves the lines of exactly periodic impacts."""
    floor = estimate_noise_floor(compute_power(spectrum), max(64, len(spectrum) // 64))
    return spectrum / np.sqrt(floor).astype(np.float32)


def compute_envelope_spectrum(band: Array, bin_count: int, exponent: int) -> Array:
    """Return the power spectrum of a band's envelope, shape ``(..., bin_count)``, with the bin spacing of `band`.

    Args:
        band: Consecutive DFT bins, shape ``(..., band_width)``.
        bin_count: The number of bins to return.
        exponent: 1 for the magnitude envelope, which is robust to isolated impulses. 2 for the squared envelope, in
            which two tones give one beat line without harmonics.
    """
    size = find_fast_length(max(round(1.15 * (band.shape[-1] + bin_count)), 3 * bin_count))
    # NumPy vectorises the FFT across rows only if the input is already padded.
    padded = np.zeros((*band.shape[:-1], size), band.dtype)
    padded[..., : band.shape[-1]] = band
    envelope = np.abs(np.fft.ifft(padded, norm="ortho")) ** exponent
    envelope -= envelope.mean(axis=-1, keepdims=True)
    return compute_power(rfft(envelope * get_window(size))[..., :bin_count])
