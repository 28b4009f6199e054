"""The detector's features: statistics pooled over a piece, from which no speech can be recovered. Levels are in dB."""

from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from itertools import pairwise
from math import prod
from typing import Any, ClassVar, NamedTuple, Self

import numpy as np

from machinear.core import Array, InputError
from machinear.dsp.lines import estimate_noise_floor
from machinear.dsp.quality import is_clipped
from machinear.dsp.spectra import (
    MIN_POWER,
    average_bands,
    compute_moving_mean,
    compute_power,
    find_fast_length,
    get_cached_bin_edges,
    get_window,
    power_to_db,
    rfft,
    split_frames,
)
from machinear.features.base import Extractor

type Edges = tuple[float, ...]

RIDGE_RADIUS = 2  # Bands: a tone may wander by about 9% and stay within one ridge.
_QUIET_FRACTION = 0.4  # Speech leaves at least this fraction of the frames of a band untouched.
_LOUD_FRACTION = 0.05  # The frames that hold the clicks of a valve or a relay.
_HELD_FRAMES = 4  # Half a second of long frames.
_COMB_WEIGHTS = (0.7, 0.65, 0.6, 0.55, 0.5)  # Harmonics 2 to 6. Under 1, so a lone line is not found at a subharmonic.
_WHITENING_HZ = 12  # Narrower than the spacing of a machine's tones, which whitening must remove.
_FADE_S = 0.01
_TREND_POINTS = 81  # Envelope changes slower than about 12 Hz are level, and not ripple.
_SEGMENT_POINTS = 250  # A quarter of a second: about one syllable.
_SMOOTHING_POINTS = 5  # The duration of an impact.
_RIPPLE_TREND_LIMIT = 1.3  # Ripple counts less where the level exceeds its lower tercile by this factor.
_MAX_RIPPLE = 3.0  # One click must not fill the envelope spectrum.
_PATTERN_RATES = np.geomspace(0.001, 0.45, 14)  # Band edges as fractions of the envelope's sample rate.
_DROPOUT_BLOCK_S = 0.0025  # A lost packet spans at least 5 ms, and so a whole block.
_MIN_POINTS = 128
_MAX_EDGES = 1000


class FeatureBlocks(NamedTuple):
    """The columns of `SteadyFeatures` by name, with one row per piece.

    Attributes:
        steady: The power density in `bands_hz` over the quietest frames.
        mean: The mean level of each band over all frames.
        upper: The level of each band that a third of the frames exceed.
        tones: The strongest bin of each of `cells_hz` over the quietest long frames.
        held: The highest level that one bin of each cell sustains for half a second.
        depth: The modulation depth of each octave's envelope in the quieter half of the piece.
        impact: The sharpest rise of each octave's envelope.
        modulation: ``(octaves, rates)``: the modulation depth in each band of `rates_hz`.
        pulses: ``(octaves, pulse rates)``: the prominence of a comb of six harmonics in the envelope spectrum.
        pulse_hz: The exact rate of the strongest comb in each band of `pulses_hz`.
        duration_s: The duration of the piece.
        clipped: 1 if the recorder clipped the piece, else 0.
        dropout_s: The duration of exact zeros. This and the following blocks are empty unless `is_extended`.
        peaks: The strongest bin of each cell in any long frame.
        ridges: As `steady`, for the maximum over adjacent bands in each frame, which follows a wandering tone.
        power: The mean power of each band, which loud frames dominate.
        loud: The level of each band over its loudest frames.
        pattern: ``(octaves, rates)``: the coarse spectrum of each octave's envelope over the whole piece.
    """

    steady: Array
    mean: Array
    upper: Array
    tones: Array
    held: Array
    depth: Array
    impact: Array
    modulation: Array
    pulses: Array
    pulse_hz: Array
    duration_s: Array
    clipped: Array
    dropout_s: Array
    peaks: Array
    ridges: Array
    power: Array
    loud: Array
    pattern: Array


@dataclass(frozen=True, repr=False)
class SteadyFeatures(Extractor):
    """Extracts `FeatureBlocks`, concatenated into one row per piece.

    Attributes:
        bands_hz: The edges of the broad bands, which are measured on frames of `frame_s`.
        cells_hz: The edges of the narrow cells, which are measured on frames of `tone_frame_s`.
        half_octaves_hz: Each two adjacent bands form an octave, whose whitened envelope is sampled at `envelope_hz`.
        rates_hz: The edges of the modulation bands.
        pulses_hz: The edges of the bands in which impact rates are searched.
        is_extended: Whether the blocks from `dropout_s` on are extracted.
    """

    tag: ClassVar[str] = "SteadyFeatures"
    bands_hz: Edges
    cells_hz: Edges
    half_octaves_hz: Edges
    rates_hz: Edges
    pulses_hz: Edges
    frame_s: float
    tone_frame_s: float
    envelope_hz: float
    is_extended: bool = False

    def __post_init__(self) -> None:
        for name in ("bands_hz", "cells_hz", "half_octaves_hz", "rates_hz", "pulses_hz"):
            edges = getattr(self, name)
            if not (2 < len(edges) < _MAX_EDGES and edges[0] > 0 and (np.diff(edges) > 0).all()):
                raise InputError(f"{name} must be 3 to {_MAX_EDGES} positive, increasing edges, got {edges[:5]}")
        if not 0 < self.frame_s <= self.tone_frame_s <= 10:
            raise InputError(f"0 < frame_s <= tone_frame_s <= 10 must hold, got {self.frame_s}, {self.tone_frame_s}")
        if not 0 < self.envelope_hz <= 10_000:
            raise InputError(f"envelope_hz must be in (0, 10000], got {self.envelope_hz}")

    def __repr__(self) -> str:
        return f"<SteadyFeatures up to {self.bands_hz[-1]:g} Hz>"

    @classmethod
    def for_band(cls, max_hz: float, piece_s: float, is_extended: bool = False) -> Self:
        """Return the standard grids below `max_hz`. Below 4 kHz all frequencies scale with `max_hz`."""
        scale = min(1.0, max_hz / 4000)

        def make_grid(low_hz: float, high_hz: float, log_step: float, linear_below_hz: float = 0.0) -> Edges:
            start = scale * (low_hz + linear_below_hz)
            stop = high_hz + scale * linear_below_hz
            count = round(np.log(stop / start) / log_step)
            return tuple((np.geomspace(start, stop, count + 1) - scale * linear_below_hz).round(4).tolist())

        return cls(
            bands_hz=make_grid(30, max_hz, log_step=0.04, linear_below_hz=400),
            cells_hz=make_grid(30, max_hz, log_step=0.0125, linear_below_hz=400),
            half_octaves_hz=make_grid(350, max_hz, log_step=np.log(2) / 2),
            rates_hz=tuple(scale * hz for hz in (7.0, 30.0, 80.0, 180.0, 450.0)),
            pulses_hz=make_grid(6, 400 * scale, log_step=0.15),
            frame_s=min(0.064 / scale, piece_s / 6),
            tone_frame_s=min(0.2 / scale, piece_s / 3),
            envelope_hz=1000 * scale,
            is_extended=is_extended,
        )

    @property
    def width(self) -> int:
        return self._offsets[-1]

    @property
    def comparison_width(self) -> int:
        """The number of leading columns that the comparison with neighbours reads."""
        return self._offsets[FeatureBlocks._fields.index("pattern")]

    @property
    def pattern_hz(self) -> Array:
        """The edges of the modulation bands of `FeatureBlocks.pattern`."""
        return _PATTERN_RATES * self.envelope_hz

    @cached_property
    def _shapes(self) -> dict[str, tuple[int, ...]]:
        bands = (len(self.bands_hz) - 1,)
        cells = (len(self.cells_hz) - 1,)
        octave_count = len(self.half_octaves_hz) - 2
        pulse_count = len(self.pulses_hz) - 1
        basic = {
            "steady": bands,
            "mean": bands,
            "upper": bands,
            "tones": cells,
            "held": cells,
            "depth": (octave_count,),
            "impact": (octave_count,),
            "modulation": (octave_count, len(self.rates_hz) - 1),
            "pulses": (octave_count, pulse_count),
            "pulse_hz": (pulse_count,),
            "duration_s": (),
            "clipped": (),
        }
        extended = {
            "dropout_s": (1,),
            "peaks": cells,
            "ridges": bands,
            "power": bands,
            "loud": bands,
            "pattern": (octave_count, len(_PATTERN_RATES) - 1),
        }
        return basic | (extended if self.is_extended else dict.fromkeys(extended, (0,)))

    @cached_property
    def _offsets(self) -> list[int]:
        return np.cumsum([0, *map(prod, self._shapes.values())]).tolist()

    @cached_property
    def _indexers(self) -> list[tuple[Any, tuple[int, ...]]]:
        spans = zip(pairwise(self._offsets), self._shapes.values())
        return [((..., slice(start, stop) if shape else start), shape) for (start, stop), shape in spans]

    @cached_property
    def _bandwidths_hz(self) -> Array:
        return np.diff(self.bands_hz)

    def column_names(self) -> list[str]:
        return [
            " ".join([name, *map(str, index)]) for name, shape in self._shapes.items() for index in np.ndindex(shape)
        ]

    def split_blocks(self, values: Array) -> FeatureBlocks:
        """Return views of ``(..., columns)``. Blocks beyond the given columns are empty."""
        blocks = []
        for indexer, shape in self._indexers:
            block = values[indexer]
            blocks.append(block.reshape(values.shape[:-1] + shape) if len(shape) > 1 and block.size else block)
        return FeatureBlocks(*blocks)

    def compute_level_db(self, values: Array) -> Array:
        """Return the level of each piece's steady sound over the whole band, in dB relative to full scale."""
        return power_to_db(10 ** (self.split_blocks(values).steady.astype(float) / 10) @ self._bandwidths_hz)

    def __call__(self, pieces: Array, rate_hz: int) -> Array:
        """Return float32 ``(pieces, width)`` for ``(pieces, samples)``."""
        blocks = {
            "duration_s": np.full(len(pieces), pieces.shape[1] / rate_hz),
            "clipped": np.array([piece.max() >= 0.99 and is_clipped(piece) for piece in pieces]),
        }
        if self.is_extended:
            blocks["dropout_s"] = _measure_dropouts(pieces, rate_hz)
        padding = max(_MIN_POINTS, round(1.5 * self.tone_frame_s * rate_hz)) - pieces.shape[1]
        if padding > 0:
            pieces = np.pad(pieces, [(0, 0), (0, padding)], "symmetric")
        pieces = pieces - pieces.mean(axis=1, keepdims=True)
        blocks |= self._extract_bands(pieces, rate_hz)
        blocks |= self._extract_tones(pieces, rate_hz)
        blocks |= self._extract_modulation(pieces, rate_hz)
        columns = [blocks[name].reshape(len(pieces), -1) for name in self._shapes if name in blocks]
        return np.hstack(columns, dtype=np.float32)

    def _extract_bands(self, pieces: Array, rate_hz: int) -> dict[str, Array]:
        power, edges, density_db = _compute_spectrogram(pieces, rate_hz, self.frame_s, self.bands_hz)
        power = average_bands(power, edges)
        # Overlapping bands change smoothly when a tone moves from one to the next.
        levels = power_to_db(smooth_bands(power, 1 / 4)) + np.float32(density_db)
        ordered = _sort_over_time(levels)
        frame_count = ordered.shape[-1]
        blocks = {
            "steady": _average_lowest(ordered),
            "mean": levels.mean(axis=1),
            "upper": ordered[..., 2 * frame_count // 3],
        }
        if self.is_extended:
            blocks["ridges"] = _average_lowest(_sort_over_time(apply_max_filter(levels, RIDGE_RADIUS)))
            blocks["power"] = power_to_db(power.mean(axis=1)) + density_db
            blocks["loud"] = _average_lowest(ordered[..., ::-1], _LOUD_FRACTION)
        return blocks

    def _extract_tones(self, pieces: Array, rate_hz: int) -> dict[str, Array]:
        power, edges, density_db = _compute_spectrogram(pieces, rate_hz, self.tone_frame_s, self.cells_hz)
        run_count = max(1, power.shape[1] - _HELD_FRAMES + 1)
        shifted = (power[:, start : start + run_count] for start in range(power.shape[1] - run_count + 1))
        held = reduce(np.minimum, shifted).max(axis=1)
        ordered = power_to_db(_sort_over_time(np.maximum.reduceat(power, edges[:-1], axis=-1)))
        blocks = {
            "tones": _average_lowest(ordered) + density_db,
            "held": power_to_db(np.maximum.reduceat(held, edges[:-1], axis=-1)) + density_db,
        }
        if self.is_extended:
            blocks["peaks"] = ordered[..., -1] + density_db
        return blocks

    def _compute_envelopes(self, pieces: Array, rate_hz: int) -> tuple[Array, float]:
        """Return ``(pieces, octaves, points)`` and their sample rate. Whitening keeps tones from hiding impacts."""
        size = find_fast_length(pieces.shape[1])
        bin_hz = rate_hz / size
        scale = self.envelope_hz / 1000
        fade_length = max(1, min(round(_FADE_S * rate_hz / scale), size // 20))
        fade = get_window(2 * fade_length)
        faded = pieces[:, :size].copy()
        faded[:, :fade_length] *= fade[:fade_length]
        faded[:, -fade_length:] *= fade[fade_length:]
        edges = get_cached_bin_edges(self.half_octaves_hz, bin_hz, size // 2)
        spectrum = rfft(faded)[:, : edges[-1] + 1]
        trend = compute_moving_mean(compute_power(spectrum), max(5, round(_WHITENING_HZ * scale / bin_hz)))
        spectrum *= 1 / np.sqrt(np.maximum(trend, MIN_POWER**1.5, dtype=np.float32))
        point_count = find_fast_length(max(_MIN_POINTS, round(self.envelope_hz / bin_hz)))
        powers = _compute_band_powers(spectrum, tuple(edges.tolist()), point_count)
        trim = max(1, round(fade_length * point_count / size))
        envelopes = np.sqrt(powers[:, 1:, trim:-trim] + powers[:, :-1, trim:-trim] + np.float32(MIN_POWER))
        return envelopes, point_count * bin_hz

    def _extract_modulation(self, pieces: Array, rate_hz: int) -> dict[str, Array]:
        envelopes, envelope_hz = self._compute_envelopes(pieces, rate_hz)
        point_count = envelopes.shape[-1]
        trend = compute_moving_mean(envelopes, min(_TREND_POINTS, point_count // 4)) + np.float32(MIN_POWER)
        ripple = envelopes / trend - 1
        segment_count = max(4, round(point_count / _SEGMENT_POINTS))
        length = find_fast_length(point_count // segment_count)

        def split_segments(values: Array) -> Array:
            return split_frames(values, length, (point_count - length) // (segment_count - 1))[..., :segment_count, :]

        smoothed = compute_moving_mean(ripple, _SMOOTHING_POINTS)
        variances = np.square(split_segments(smoothed)).mean(axis=-1) + 1e-6
        spectra = compute_power(rfft(split_segments(ripple) * np.sqrt(get_window(length))))
        edges = get_cached_bin_edges(self.rates_hz, envelope_hz / length, length // 2)
        blocks = {
            "depth": _average_lowest(power_to_db(_sort_over_time(variances, 2)), 0.5),
            "impact": 2 * power_to_db(1 + smoothed.max(axis=-1)),
            "modulation": _average_lowest(power_to_db(_sort_over_time(average_bands(spectra, edges) + 1e-9, 2)), 0.75),
        }
        if self.is_extended:
            size = find_fast_length(point_count)
            pattern = compute_power(rfft(envelopes[..., :size]))
            edges = get_cached_bin_edges(tuple(self.pattern_hz), envelope_hz / size, size // 2).clip(1)
            blocks["pattern"] = power_to_db(average_bands(pattern, edges) / pattern[..., :1] + 1e-9)
        # Moments that are louder than the rest, as syllables are, count less.
        lower_trend = np.sort(trend[..., ::8], axis=-1)[..., [point_count * 3 // 80]]
        ripple *= np.square(np.minimum(_RIPPLE_TREND_LIMIT * lower_trend / trend, 1))
        return blocks | self._extract_pulses(np.minimum(ripple, _MAX_RIPPLE), envelope_hz)

    def _extract_pulses(self, ripple: Array, envelope_hz: float) -> dict[str, Array]:
        point_count = ripple.shape[-1]
        size = find_fast_length(2 * point_count + point_count // 16)
        padded = np.zeros((*ripple.shape[:-1], size), np.float32)
        padded[..., :point_count] = ripple * np.sqrt(get_window(point_count))
        power = compute_power(rfft(padded))
        bin_hz = envelope_hz / size
        lines = power_to_db(power / estimate_noise_floor(power, max(32, round(self.envelope_hz / 20 / bin_hz))) + 0.5)
        line_maxima = np.maximum(np.maximum(lines[..., :-2], lines[..., 2:]), lines[..., 1:-1])
        variances = np.ones(lines.shape[-1], np.float32)
        for harmonic, weight in enumerate(_COMB_WEIGHTS, 2):
            harmonic_lines = line_maxima[..., harmonic - 1 :: harmonic]
            lines[..., 1 : 1 + harmonic_lines.shape[-1]] += np.float32(weight) * harmonic_lines
            variances[1 : 1 + harmonic_lines.shape[-1]] += weight**2
        edges = get_cached_bin_edges(self.pulses_hz, bin_hz, len(variances) - 1)
        combs = (lines / np.sqrt(variances))[..., : edges[-1] + 1]
        first_bins = edges[:-1, None]
        last_bins = np.maximum(edges[1:] - 1, edges[:-1])[:, None]
        band_bins = np.minimum(first_bins + np.arange((last_bins - first_bins).max() + 1), last_bins)
        peak_bins = edges[:-1] + combs.max(axis=1)[:, band_bins].argmax(axis=2)
        return {"pulses": np.maximum.reduceat(combs, edges[:-1], axis=-1), "pulse_hz": peak_bins * bin_hz}


def apply_max_filter(values: Array, radius: int) -> Array:
    """Return the sliding maximum over the last axis, with window size ``2 * radius + 1``."""
    maxima = values.copy()
    for step in range(1, radius + 1):
        np.maximum(maxima[..., step:], values[..., :-step], out=maxima[..., step:])
        np.maximum(maxima[..., :-step], values[..., step:], out=maxima[..., :-step])
    return maxima


def smooth_bands(values: Array, side_weight: float) -> Array:
    """Return the three-point weighted mean over the last axis, with each adjacent value weighted `side_weight`."""
    padded = np.concatenate([values[..., :1], values, values[..., -1:]], axis=-1)
    return (padded[..., 2:] + padded[..., :-2]) * side_weight + values * (1 - 2 * side_weight)


def _measure_dropouts(pieces: Array, rate_hz: int) -> Array:
    """Return the seconds of each piece that lie in whole blocks of exact zeros."""
    size = max(16, round(_DROPOUT_BLOCK_S * rate_hz))
    blocks = pieces[:, : pieces.shape[1] // size * size].reshape(len(pieces), -1, size)
    is_zero = blocks[..., 0] == 0
    is_zero[is_zero] = ~blocks[is_zero].any(axis=-1)
    return is_zero.sum(axis=1) * size / rate_hz


def _compute_spectrogram(pieces: Array, rate_hz: int, frame_s: float, edges_hz: Edges) -> tuple[Array, Array, float]:
    """Return the power ``(pieces, frames, bins)``, the edges as bin indices, and the dB offset to power density."""
    size = find_fast_length(max(16, round(frame_s * rate_hz)))
    remainder = pieces.shape[1] - size
    window = get_window(size)
    frames = split_frames(pieces, size, remainder // max(1, round(2 * remainder / size)))
    frame_count = frames.shape[1]
    edges = get_cached_bin_edges(edges_hz, rate_hz / size, size // 2)
    power = np.empty((len(pieces), frame_count, edges[-1] + 1), np.float32)
    # One piece's frames stay in the cache. The FFT transforms four frames in the time of one or two.
    padding = -frame_count % 4 if frame_count % 4 > 1 else 0
    windowed = np.zeros((frame_count + padding, size), np.float32)
    for piece_frames, piece_power in zip(frames, power):
        np.multiply(piece_frames, window, out=windowed[:frame_count])
        np.abs(rfft(windowed)[:frame_count, : edges[-1] + 1], out=piece_power)
        piece_power *= piece_power
    return power, edges, float(power_to_db(2 * size**2 / float(window @ window) / rate_hz))


def _compute_band_powers(spectrum: Array, edges: tuple[int, ...], point_count: int) -> Array:
    """Return ``(pieces, bands, point_count)``: each band's power over time, from its inverse DFT.

    A wide band needs several samples per point. They are computed as that many interleaved DFTs of `point_count`,
    so that one call serves all bands.
    """
    bands, twiddles, row_sums = _plan_interleaving(edges, point_count)
    rows = np.zeros((len(spectrum), len(twiddles), point_count), np.complex64)
    for low, high, first_row, small_dft in bands:
        start = first_row * point_count
        rows.reshape(len(rows), -1)[:, start : start + high - low] = spectrum[:, low:high]
        if len(small_dft) > 1:
            band_rows = slice(first_row, first_row + len(small_dft))
            rows[:, band_rows] = small_dft @ rows[:, band_rows]
    rows *= twiddles
    return row_sums @ compute_power(np.fft.ifft(rows, norm="ortho"))


@lru_cache(8)
def _plan_interleaving(
    edges: tuple[int, ...], point_count: int
) -> tuple[list[tuple[int, int, int, Array]], Array, Array]:
    """Return each band's bins, first row and small DFT; each row's twiddle factors; and the rows of each band."""
    bands = []
    twiddles: list[Array] = []
    for low, high in pairwise(edges):
        high = max(high, low + 1)
        row_count = int(1.1 * (high - low) / point_count) + 1
        rows = np.arange(row_count)[:, None]
        small_dft = np.exp(2j * np.pi * rows * rows.T / row_count) / row_count**0.5
        bands.append((low, high, len(twiddles), small_dft.astype(np.complex64)))
        twiddles += list(np.exp(2j * np.pi * rows * np.arange(point_count) / (row_count * point_count)))
    row_sums = np.repeat(np.eye(len(bands), dtype=np.float32), [len(band[-1]) for band in bands], axis=1)
    return bands, np.array(twiddles, np.complex64), row_sums


def _sort_over_time(values: Array, time_axis: int = 1) -> Array:
    """Return `values` with `time_axis` swapped to the end and sorted."""
    ordered = values.swapaxes(time_axis, -1).copy()
    ordered.sort()
    return ordered


def _average_lowest(ordered: Array, fraction: float = _QUIET_FRACTION) -> Array:
    count = max(1, round(fraction * ordered.shape[-1]))
    return ordered[..., :count].sum(axis=-1) / count
