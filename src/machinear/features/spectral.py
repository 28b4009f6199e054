"""The default features: several views of a piece of audio, all computed from one DFT, all in decibels.

===========  ===========================================================================
`level`      Power density in mel-spaced bands: the spectral shape and the level.
`fine`       Power density in bands 1.5% wide.
`detail`     `fine` minus its moving mean: tones and resonances, independent of level.
`harmonics`  The cepstrum: evenly spaced families of tones.
`pulsing`    The modulation spectrum of each wide band's envelope.
`rattle`     The same after whitening, so that tones do not mask impacts.
`lines`      Peaks of the whitened envelope spectrum, where bearing and gear defects show.
`knocks`     Each wide band's peak short-time power over its mean.
===========  ===========================================================================

Band edges are fixed in hertz, so truncating the DFT resamples a piece of any sample rate.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import accumulate, groupby, pairwise
from typing import ClassVar, Literal, Self

import numpy as np

from machinear.core import Array, InputError
from machinear.dsp.spectra import (
    average_bands,
    compute_moving_mean,
    compute_power,
    find_fast_length,
    get_cached_bin_edges,
    power_to_db,
    rfft,
)
from machinear.features.base import Extractor

View = Literal["level", "fine", "detail", "harmonics", "pulsing", "rattle", "lines", "knocks"]
Edges = tuple[float, ...]

FULL_SIZE_BAND_HZ = 4000  # For a narrower band, from a slow sensor, all frequency grids shrink in proportion.
_PORTABLE_BANDS_HZ = (7_500.0, 15_000.0)  # The bands that 16 kHz recorders and phone codecs preserve.
_PASSBAND_FRACTION = 0.96  # Closer to the Nyquist frequency, the recorder's anti-alias filter dominates.
_WIDE_EDGES_HZ = (20, 250, 500, 1000, 1750, 2750, 4000, 5500, 7500, 10500, 15000, *(15000 * 1.5 ** np.arange(1, 10)))
_MODULATION_EDGES_HZ = (1.5, 3.5, 6.5, 11, 17, 26, 40, 60, 90, 135, 200, 300, 450)
_CEPSTRUM_TREND_HZ = 200  # Broader spectral features are resonances, not harmonic ripple.
_MIN_SAMPLE_COUNT = 128  # Shorter pieces are repeated, so that every view has bins.
_MAX_GRID_SIZE = 2000  # Bounds the memory that a model file can request.
_MAX_WIDE_BAND_COUNT = 50  # The same, for envelopes.


def list_candidate_bands_hz(rate_hz: int, top_hz: float) -> list[float]:
    """Return the upper band limits for training to try, narrowest first, for audio with content up to `top_hz`."""
    bands_hz = [band_hz for band_hz in _PORTABLE_BANDS_HZ if band_hz < top_hz]
    if not bands_hz:
        return [min(top_hz, round(_PASSBAND_FRACTION * rate_hz / 2, 0))]
    return bands_hz if top_hz < 1.1 * bands_hz[-1] else [*bands_hz, top_hz]


def compute_band_centers(edges: Edges) -> Array:
    return np.convolve(edges, [0.5, 0.5], "valid")


@dataclass(frozen=True)
class SpectralFeatures(Extractor):
    """Returns the views in `names`, concatenated.

    Attributes:
        level_hz, fine_hz, wide_hz: The band edges of `level`, of `fine` and `detail`, and of the envelopes.
        rates_hz: The modulation frequency edges of `pulsing` and `rattle`.
        lines_hz: The modulation frequency edges of `lines`.
        periods_s: The quefrency edges of `harmonics`.
        harmonics_below_hz: The top of the band that enters the cepstrum.
        whitening_hz: The width of the moving mean that whitens the spectrum.
        trend_bands: The width of the moving mean that `detail` and `lines` subtract.
        taper_s: The length of the fade at each end of a piece.
        knock_s: The integration time of `knocks`.
    """

    tag: ClassVar[str] = "Views"
    names: tuple[View, ...]
    level_hz: Edges
    fine_hz: Edges
    wide_hz: Edges
    rates_hz: Edges
    lines_hz: Edges
    periods_s: Edges
    harmonics_below_hz: float = 7500.0
    whitening_hz: float = 30.0
    trend_bands: int = 15
    taper_s: float = 0.025
    knock_s: float = 0.01

    def __post_init__(self) -> None:
        for name in ("level_hz", "fine_hz", "wide_hz", "rates_hz", "lines_hz", "periods_s"):
            edges = getattr(self, name)
            max_count = _MAX_WIDE_BAND_COUNT if name == "wide_hz" else _MAX_GRID_SIZE
            if not (1 < len(edges) < max_count and all(low < high for low, high in pairwise((0, *edges)))):
                raise InputError(f"{name} must have 2 to {max_count - 1} positive, strictly increasing edges")
        if max(self.max_modulation_hz, self.whitening_hz, self.trend_bands) >= _MAX_GRID_SIZE:
            raise InputError(f"rates_hz, lines_hz, whitening_hz and trend_bands must be below {_MAX_GRID_SIZE}")
        if not min(self.taper_s, self.knock_s, self.trend_bands) > 0:
            raise InputError("taper_s, knock_s and trend_bands must be positive")

    @classmethod
    def from_max_hz(cls, max_hz: float, names: tuple[View, ...]) -> Self:
        """Return an extractor of the views `names`, with the standard bands below `max_hz`."""
        scale = min(1.0, max_hz / FULL_SIZE_BAND_HZ)

        def truncate_edges(edges_hz: Array) -> Edges:
            lower_edges_hz = edges_hz[:-1][(edges_hz[:-1] + edges_hz[1:]) * scale / 2 < max_hz] * scale
            return (*lower_edges_hz.round(4).tolist(), float(max_hz))

        return cls(
            names,
            level_hz=truncate_edges(720 * np.exp(np.arange(140) * 0.0507) - 700),
            fine_hz=truncate_edges(200 * np.expm1(np.arange(0.1, 8, 0.015))),
            wide_hz=truncate_edges(np.array(_WIDE_EDGES_HZ)),
            rates_hz=tuple((scale * np.array(_MODULATION_EDGES_HZ)).tolist()),
            lines_hz=tuple((scale * 20 * np.expm1(np.arange(0.2, 3.3, 0.04))).round(4).tolist()),
            periods_s=tuple((np.geomspace(1 / 500, 1 / 8, 49) / scale).round(7).tolist()),
        )

    @property
    def max_modulation_hz(self) -> float:
        return max(self.rates_hz[-1], self.lines_hz[-1])

    @cached_property
    def rates_per_band(self) -> list[int]:
        """The number of modulation bands in each wide band, whose width limits its envelope's frequency."""
        upper_edges_hz = np.array(self.rates_hz[1:])
        return [max(1, int(np.sum(upper_edges_hz <= 1.2 * width_hz))) for width_hz in np.diff(self.wide_hz)]

    @cached_property
    def _grids(self) -> dict[str, Edges]:
        """The edges of each one-dimensional view."""
        return {
            "level": self.level_hz,
            "fine": self.fine_hz,
            "detail": self.fine_hz,
            "harmonics": self.periods_s,
            "lines": self.lines_hz,
            "knocks": self.wide_hz,
        }

    @cached_property
    def columns(self) -> dict[str, slice]:
        """The columns of each view in the feature matrix."""
        widths = [
            len(self._grids[name]) - 1 if name in self._grids else sum(self.rates_per_band) for name in self.names
        ]
        return {name: slice(*bounds) for name, bounds in zip(self.names, pairwise(accumulate(widths, initial=0)))}

    def column_names(self) -> list[str]:
        def format_bands(edges: Sequence[float], unit: str = "Hz") -> list[str]:
            return [f"{low:.5g}-{high:.5g} {unit}" for low, high in pairwise(edges)]

        modulation_bands = [
            f"{band} at {rate}"
            for band, count in zip(format_bands(self.wide_hz), self.rates_per_band)
            for rate in format_bands(self.rates_hz)[:count]
        ]
        bands = {name: format_bands(edges, "s" if name == "harmonics" else "Hz") for name, edges in self._grids.items()}
        return [f"{name} {band}" for name in self.names for band in bands.get(name, modulation_bands)]

    def __call__(self, pieces: Array, rate_hz: int) -> Array:
        return self.concatenate_views(self.compute_views(pieces, rate_hz))

    def concatenate_views(self, views: dict[str, Array]) -> Array:
        """Return the feature matrix for the result of `compute_views`."""
        return np.concatenate([views[name] for name in self.names], axis=1, dtype=np.float32)

    def compute_views(self, pieces: Array, rate_hz: int) -> dict[str, Array]:
        """Return the views of ``(pieces, samples)`` by name, each ``(pieces, columns)``.

        The result also has the power `density` in each DFT bin. With any envelope view, it has the whitened
        `envelope` spectrum on the same bins, and their frequencies in `envelope_hz`.
        """
        spectrum, bin_hz = self._compute_spectrum(pieces, rate_hz)
        bin_count = spectrum.shape[1]
        density = compute_power(spectrum)
        density *= np.float32(2 / bin_hz)
        # The floor is relative, so that the spectral holes of a codec do not dominate the logarithm.
        density += _compute_row_means(density) * np.float32(1e-9) + np.float32(1e-20)
        views = {
            name: power_to_db(average_bands(density, get_cached_bin_edges(self._grids[name], bin_hz, bin_count)))
            for name in ("level", "fine")
        }
        views["detail"] = views["fine"] - compute_moving_mean(views["fine"], self.trend_bands)
        views["density"] = density
        if views.keys() >= set(self.names):
            return views
        log_density = np.log(density)
        log_mean = _compute_row_means(log_density)
        log_density -= log_mean
        whitening = compute_moving_mean(log_density, max(5, round(self.whitening_hz / bin_hz)))
        whitening += log_mean
        whitening *= np.float32(-0.5)
        views |= self._compute_envelope_views(spectrum, np.exp(whitening, out=whitening), bin_hz)
        if "harmonics" in self.names:
            views["harmonics"] = self._compute_cepstrum(log_density, bin_hz)
        return views

    def _compute_spectrum(self, pieces: Array, rate_hz: int) -> tuple[Array, float]:
        """Return the DFT of the tapered pieces up to the top band, and its bin width in Hz."""
        if pieces.shape[1] < _MIN_SAMPLE_COUNT:
            pieces = np.pad(pieces, [(0, 0), (0, _MIN_SAMPLE_COUNT - pieces.shape[1])], "wrap")
        size = find_fast_length(pieces.shape[1])
        samples = pieces[:, :size] - _compute_row_means(pieces[:, :size])
        _apply_taper(samples, min(round(self.taper_s * rate_hz), size // 10))
        return rfft(samples)[:, : int(self.fine_hz[-1] * size / rate_hz) + 2], rate_hz / size

    def _compute_cepstrum(self, log_density: Array, bin_hz: float) -> Array:
        size = find_fast_length(max(2, min(log_density.shape[1], int(self.harmonics_below_hz / bin_hz))))
        trend = compute_moving_mean(log_density[:, :size], max(5, round(_CEPSTRUM_TREND_HZ / bin_hz)))
        cepstrum = rfft(np.subtract(log_density[:, :size], trend, out=trend))
        edges = get_cached_bin_edges(self.periods_s, 1 / (size * bin_hz), cepstrum.shape[1])
        return power_to_db(average_bands(compute_power(cepstrum[:, : edges[-1] + 1]), edges) / bin_hz + 1e-9)

    def _compute_envelope_views(self, spectrum: Array, whitening: Array, bin_hz: float) -> dict[str, Array]:
        """Demodulate each wide band by shifting it to 0 Hz, where a short inverse DFT gives its envelope."""
        modulation_bin_count = int(self.max_modulation_hz / bin_hz) + 2
        modulation_spectra = []
        peak_powers = []
        for size, bands in _group_bands(self.wide_hz, bin_hz, spectrum.shape[1], modulation_bin_count):
            # The first axis has the plain and the whitened spectrum.
            baseband = np.zeros((2, len(spectrum), len(bands), size), np.complex64)
            for index, (start, stop) in enumerate(bands):
                baseband[0, :, index, : stop - start] = spectrum[:, start:stop]
                np.multiply(
                    spectrum[:, start:stop], whitening[:, start:stop], out=baseband[1, :, index, : stop - start]
                )
            envelopes = np.abs(np.fft.ifft(baseband, norm="ortho", out=baseband))
            envelopes *= size / (np.einsum("...i->...", envelopes)[..., None] + np.float32(size * 1e-30))
            if "knocks" in self.names:
                span = int(min(max(1, self.knock_s * size * bin_hz), size))
                energies = np.add.reduceat(np.square(envelopes[0]), np.arange(0, size, span), axis=-1)
                peak_powers.append(energies.max(axis=-1) / span)
            envelopes -= 1
            _apply_taper(envelopes, size // 10)
            modulation_spectra.append(compute_power(rfft(envelopes)[..., :modulation_bin_count]))
        modulation = np.concatenate(modulation_spectra, axis=2)
        modulation /= np.float32(bin_hz)
        modulation += np.float32(1e-10)
        rate_edges = get_cached_bin_edges(self.rates_hz, bin_hz, modulation_bin_count)
        pulsing, rattle = power_to_db(average_bands(modulation, rate_edges)[..., self._rate_mask])
        pooled = np.einsum("pbk,b->pk", modulation[1], self._pooling_weights)
        lines = power_to_db(average_bands(pooled, get_cached_bin_edges(self.lines_hz, bin_hz, modulation_bin_count)))
        views = {
            "pulsing": pulsing,
            "rattle": rattle,
            "lines": lines - compute_moving_mean(lines, self.trend_bands),
            "envelope": pooled,
            "envelope_hz": np.arange(modulation_bin_count) * bin_hz,
        }
        if peak_powers:
            views["knocks"] = power_to_db(np.hstack(peak_powers) + 1e-3)
        return views

    @cached_property
    def _rate_mask(self) -> Array:
        """``(wide bands, modulation bands)``: the pairs that `rates_per_band` includes."""
        return np.arange(len(self.rates_hz) - 1) < np.array(self.rates_per_band)[:, None]

    @cached_property
    def _pooling_weights(self) -> Array:
        """Each wide band's weight in the pooled envelope spectrum: its width, if it has every modulation band."""
        return (np.diff(self.wide_hz) * self._rate_mask[:, -1]).astype(np.float32)


@lru_cache(256)
def _group_bands(
    edges_hz: Edges, bin_hz: float, bin_count: int, modulation_bin_count: int
) -> list[tuple[int, list[tuple[int, int]]]]:
    """Return ``(envelope length, [(start bin, stop bin), ...])`` for each run of bands that can share an FFT call."""
    min_size = find_fast_length(max(16, int(2.4 * modulation_bin_count)))

    def choose_size(band: tuple[int, int]) -> int:
        return min_size << max(0, math.ceil(math.log2(1.05 * (band[1] - band[0]) / min_size)))

    bands = [
        (min(start, bin_count - 1), min(bin_count, max(stop, start + 1)))
        for start, stop in pairwise(get_cached_bin_edges(edges_hz, bin_hz, bin_count).tolist())
    ]
    return [(size, list(run)) for size, run in groupby(bands, choose_size)]


def _compute_row_means(values: Array) -> Array:
    """Return ``values.mean(axis=-1, keepdims=True)`` with less overhead for each call."""
    return np.add.reduce(values, axis=-1, keepdims=True) / values.shape[-1]


@lru_cache(256)
def _make_ramps(size: int) -> tuple[Array, Array]:
    rising = (np.sin(np.pi / 2 * (np.arange(size) + 0.5) / size) ** 2).astype(np.float32)
    return rising, rising[::-1].copy()


def _apply_taper(rows: Array, size: int) -> None:
    """Fade the first and last `size` values of the last axis, in place."""
    if size:
        rising, falling = _make_ramps(size)
        rows[..., :size] *= rising
        rows[..., -size:] *= falling
