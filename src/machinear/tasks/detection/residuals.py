"""Differences between pieces and their nearest normal pieces, after compensating for nuisance changes.

The nuisance changes are gain, microphone tilt, small changes of speed, recorder noise and transient sound.
"""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np

from machinear.core import Array
from machinear.dsp.spectra import compute_moving_mean, power_to_db, split_frames
from machinear.features.spectral import compute_band_centers
from machinear.tasks.detection.features import RIDGE_RADIUS, FeatureBlocks, SteadyFeatures, apply_max_filter

# Gain and tilt.
_MAX_TILT_DB = 2.0  # Per octave: the difference between two ordinary microphones.
_FIT_ITERATIONS = 6
_GAIN_ONLY_ITERATIONS = 2  # The gain converges first, so that a raised band is not fitted as tilt.
_FIT_SMOOTHING_DB = 0.5  # Errors below this are weighted as in least squares.

# A change of speed of about 2%.
_SLIP_BAND_FRACTION = 0.8  # The part of the step to an adjacent band that it explains.
_SLIP_RESIDUAL_DB = 0.6  # A dominant tone moves the whole step, less this.
_SLIP_CELLS = 2
_VALLEY_MARGIN_DB = (7.0, 1.0)  # How far a band stays above its weakest cell, at each of _VALLEY_RELIEF_DB.
_VALLEY_RELIEF_DB = (0.0, 20.0)
_RESONANCE_RADIUS = 3  # Bands. At a new speed a tone may meet a resonance, so only wider rises count.

# Recorder noise, which does not follow the gain.
_RECORDER_RANGE_DB = 50.0  # Bands this far below the peak are assumed to hold the recorder's own noise.
_NOISE_FLOOR_QUANTILE = 0.1

# Transient sound. Allowances are in dB per dB by which it raises the mean level.
_SUSTAINED_ALLOWANCE = 3.0
_HELD_TONE_ALLOWANCE = 4.0
_IMPACT_ALLOWANCE = 2.0
_HELD_TONE_BIAS_DB = 3.5  # A maximum over time scatters more than a quantile does.
_BROADBAND_RADIUS = 4  # Bands. Speech is wider than this, and a tone that starts is narrower.
_OCTAVE_RADIUS = 6  # Bands that reach into an octave's envelope.

# Tones.
_PROMINENCE_RADIUS = 7  # Cells.
_MASKING_DB_PER_DECADE = 4.0  # Critical bands widen with frequency.
_TONE_SCATTER_QUANTILE = 0.8
_TONE_SCATTER_DB = 3.0  # If the normal tones scatter more than this, one more tone is weaker evidence.
_RIDGE_FLANK = 2 * RIDGE_RADIUS + 2  # Bands from the centre of a ridge to beyond its edge.

# Bursts of noise, such as an intermittent leak.
_BURST_RADIUS = 4  # Bands: half an octave in all, which is wider than a formant.
_MIN_BURST_DUTY = 0.3  # The mean level must rise by this fraction of the burst, which a click does not do.
_BURST_OCTAVES = 1.25  # Sound further than this from the burst's edge belongs to something else.
_BURST_DISTANT_WEIGHT = 1.5  # Above 1, so that a sloping broadband sound is no burst.

# Music and other sequences of short tones.
_NOTE_WIDTH_OCTAVES = 0.2  # A note does not mask its own frequency, so a lone tone that starts is still a fault.
_NOTE_REACH_OCTAVES = 0.9  # It masks up to this far above itself, and all lower frequencies, where notes last longer.
_NOTE_RADIUS = 5  # Cells. A wider rise is noise, and not a note.
_CONSTANT_LEVEL_DB = 1.0  # The level of a constant sound varies by this much between frames.
_NOTE_MIN_DB = 4.0  # The largest of a piece's noise peaks reaches this by chance.
_NOTE_ALLOWANCE = 4.0  # dB per dB beyond _NOTE_MIN_DB.


@dataclass(frozen=True, eq=False)
class Residuals:
    """Differences from normal sound in dB, with one row per piece. Shapes follow `FeatureBlocks`.

    Attributes:
        gain_db: The compensated flat gain.
        tilt_db: The compensated slope per octave.
        transient_db: How much more each band's level varies in time than it normally does.
        sustained_db: The same for sound that fills at least a third of the piece.
        band_note_db: The rise of each band that music explains: it varies in time, among short tones.
        cell_note_db: The same for each cell.
        aligned: The difference of the steady spectrum after compensating gain and tilt.
        spectrum: The part of `aligned` that neither a small change of speed nor transient sound explains.
        overall: The difference of the mean spectrum, with no compensation.
        tones: The excess of a narrow peak, in both level and prominence, over all neighbours.
        tone_rise: The level of each cell above the expected sound.
        ridges: The excess of a peak that is always present but varies in frequency.
        bursts: The excess of the loudest frames, if it is noise-like and confined to one region of the spectrum.
        embedding: The relative distance between encoder embeddings, or 0.
    """

    gain_db: Array
    tilt_db: Array
    transient_db: Array
    sustained_db: Array
    band_note_db: Array
    cell_note_db: Array
    aligned: Array
    spectrum: Array
    overall: Array
    tones: Array
    tone_rise: Array
    ridges: Array
    bursts: Array
    depth: Array
    impact: Array
    modulation: Array
    pulses: Array
    embedding: Array

    def __getitem__(self, index: Array | slice | int) -> Self:
        return type(self)(*[values[index] for values in vars(self).values()])

    @classmethod
    def concatenate(cls, batches: Sequence[Self]) -> Self:
        return cls(*(np.concatenate([getattr(batch, field.name) for batch in batches]) for field in fields(cls)))

    def mask_notes(self) -> Self:
        """Return the residuals without the rises that music explains."""
        return replace(
            self,
            spectrum=np.minimum(self.spectrum, np.maximum(self.spectrum - self.band_note_db, 0)),
            tones=self.tones - self.cell_note_db,
            bursts=self.bursts - self.band_note_db / _NOTE_ALLOWANCE,
        )

    def intersect(self, rows: Array, other: Self) -> None:
        """Keep in `rows` only the part of each residual that `other`, from a second reference, also shows."""
        for field in fields(self):
            values = getattr(self, field.name)
            other_values = getattr(other, field.name)
            values[rows] = np.clip(0, np.minimum(values[rows], other_values), np.maximum(values[rows], other_values))


class Neighborhood(NamedTuple):
    """The nearest normal pieces of each piece.

    Attributes:
        blocks: Their features, shape ``(pieces, neighbours, ...)``, nearest first.
        weights: The weights of the first few in the expected sound, shape ``(pieces, k)``.
        prominences: Their maximum prominence in `tones` and in `held`, shape ``(2, pieces, cells)``.
        speed_ratios: Each piece's speed divided by its neighbours', or None if all are equal.
    """

    blocks: FeatureBlocks
    weights: Array
    prominences: Array
    speed_ratios: Array | None

    def average(self, values: Array) -> Array:
        """Return the weighted mean of ``(pieces, neighbours, ...)`` over the neighbours."""
        return np.einsum("nk,nk...->n...", self.weights, values[:, : self.weights.shape[1]])

    def include_speed_shift(self, values: Array, grid_hz: Array, combine: np.ufunc = np.maximum) -> Array:
        """Combine `values` with their copy at the piece's speed: tones follow the speed, and resonances do not."""
        if self.speed_ratios is None:
            return values
        indices = compute_warp_indices(grid_hz, self.speed_ratios)
        return combine(values, np.take_along_axis(values, indices if values.ndim == 2 else indices[:, None], axis=-1))


@dataclass(frozen=True, eq=False)
class Aligner:
    """Computes `Residuals` on the frequency grids of `features`."""

    features: SteadyFeatures

    @cached_property
    def band_hz(self) -> Array:
        return compute_band_centers(self.features.bands_hz)

    @cached_property
    def cell_hz(self) -> Array:
        return compute_band_centers(self.features.cells_hz)

    @cached_property
    def octave_hz(self) -> Array:
        return np.array(self.features.half_octaves_hz[1:-1])

    @cached_property
    def band_octaves(self) -> Array:
        """The abscissa of the tilt: log2 of each band's frequency, constant in the lowest bands."""
        return np.log2(np.maximum(self.band_hz, self.features.envelope_hz / 10)).astype(np.float32)

    @cached_property
    def _pulse_hz(self) -> Array:
        return compute_band_centers(self.features.pulses_hz)

    @cached_property
    def _band_of_cell(self) -> Array:
        return np.searchsorted(self.features.bands_hz[1:-1], self.cell_hz)

    @cached_property
    def _first_cell_of_band(self) -> Array:
        return np.searchsorted(self.cell_hz, self.features.bands_hz[:-1])

    @cached_property
    def _band_of_octave(self) -> Array:
        return np.searchsorted(self.features.bands_hz[1:-1], self.octave_hz)

    @cached_property
    def _masking_db(self) -> Array:
        decades = np.log10(np.maximum(self.cell_hz / self.features.envelope_hz, 1))
        return (_MASKING_DB_PER_DECADE * decades).astype(np.float32)

    @cached_property
    def _note_mask(self) -> Array:
        """``(bands, bands)``: 1 where a note in the second band masks the first."""
        octaves = np.log2(self.band_hz[:, None] / self.band_hz)
        return ((np.abs(octaves) > _NOTE_WIDTH_OCTAVES) & (octaves < _NOTE_REACH_OCTAVES)).astype(np.float32)

    def compute_residuals(
        self, observed: FeatureBlocks, neighborhood: Neighborhood, band_weights: Array, level_excess_db: Array
    ) -> Residuals:
        """Compare pieces with their nearest normal pieces.

        Args:
            observed: The features of the pieces.
            neighborhood: Their nearest normal pieces.
            band_weights: The weight of each band in the fit of gain and tilt, shape ``(pieces, bands)``.
            level_excess_db: How much more than normal the mean and the upper level exceed the steady level,
                shape ``(pieces, 2, bands)``.
        """
        neighbors = neighborhood.blocks
        expected = neighborhood.average(neighbors.steady)
        level_excess_db = compute_moving_mean(apply_max_filter(level_excess_db, 1), 3)
        transient_db = level_excess_db[:, 0]
        sustained_db = level_excess_db.min(axis=1)
        gain_db, tilt_db, trend_db = self._fit_gain_and_tilt(observed.steady - expected, band_weights)
        steady = observed.steady - trend_db
        cell_minima = np.minimum.reduceat(neighborhood.average(neighbors.tones), self._first_cell_of_band, axis=1)
        valleys = apply_min_filter(cell_minima, 1)
        relief_db = apply_max_filter(expected, 1) - valleys

        # Bring each neighbour to the gain of the expected sound.
        offsets_db = np.einsum("nkb,nb->nk", expected[:, None] - neighbors.steady, band_weights)[..., None]
        tones, tone_rise = self._compare_tones(observed, neighborhood, offsets_db, trend_db, transient_db, sustained_db)
        ridges = bursts = band_note_db = np.zeros_like(steady)
        cell_note_db = np.zeros_like(tones)
        if self.features.is_extended:
            ridges = self._compare_ridges(observed, neighborhood, trend_db, sustained_db)
            bursts = self._compare_loud_frames(observed, neighborhood, trend_db, steady - expected)
            bursts = np.minimum(bursts, transient_db / _MIN_BURST_DUTY)
            band_note_db, cell_note_db = self._measure_notes(observed, neighborhood, offsets_db, trend_db)

        nearby_db = apply_max_filter(transient_db, _OCTAVE_RADIUS)[:, self._band_of_octave]
        impact_allowance_db = _IMPACT_ALLOWANCE * nearby_db
        combs = neighborhood.include_speed_shift(neighbors.pulses.max(axis=1), self._pulse_hz)
        return Residuals(
            gain_db=gain_db,
            tilt_db=tilt_db,
            transient_db=transient_db,
            sustained_db=sustained_db,
            band_note_db=band_note_db,
            cell_note_db=cell_note_db,
            aligned=steady - expected,
            spectrum=self._compare_spectra(steady, expected, valleys, relief_db, trend_db, sustained_db, neighborhood),
            overall=observed.mean - neighborhood.average(neighbors.mean),
            tones=tones,
            tone_rise=tone_rise,
            ridges=ridges,
            bursts=bursts,
            depth=observed.depth - neighborhood.average(neighbors.depth) - nearby_db,
            impact=observed.impact - neighborhood.average(neighbors.impact) - impact_allowance_db,
            modulation=observed.modulation - neighborhood.average(neighbors.modulation) - nearby_db[..., None],
            pulses=observed.pulses - apply_max_filter(combs, 1) - impact_allowance_db[..., None],
            embedding=np.zeros(len(gain_db), np.float32),
        )

    def _fit_gain_and_tilt(self, difference_db: Array, band_weights: Array) -> tuple[Array, Array, Array]:
        """Return the gain, the tilt and the line itself, fitted by least absolute error with reweighting."""
        octaves = self.band_octaves - (band_weights @ self.band_octaves)[:, None]
        trend = gain = (difference_db * band_weights).sum(axis=1, keepdims=True)
        tilt = np.zeros_like(gain)
        for iteration in range(_FIT_ITERATIONS):
            weights = band_weights / (np.abs(difference_db - trend) + _FIT_SMOOTHING_DB)
            if iteration >= _GAIN_ONLY_ITERATIONS:
                moments = weights * octaves
                tilt = np.vecdot(difference_db - gain, moments) / np.vecdot(moments, octaves)
                tilt = tilt.clip(-_MAX_TILT_DB, _MAX_TILT_DB)[:, None]
            slope = tilt * octaves
            gain = (np.vecdot(difference_db - slope, weights) / weights.sum(axis=1))[:, None]
            trend = gain + slope
        return gain[:, 0], tilt[:, 0], trend

    def _compare_spectra(
        self,
        steady: Array,
        expected: Array,
        valleys: Array,
        relief_db: Array,
        trend_db: Array,
        sustained_db: Array,
        neighborhood: Neighborhood,
    ) -> Array:
        """Return how far `steady` lies outside the range that nuisance changes make of `expected`."""
        upper = expected + _compute_slip_allowance(apply_max_filter(expected, 1) - expected)
        lower = expected - _compute_slip_allowance(expected - apply_min_filter(expected, 1))
        upper = neighborhood.include_speed_shift(upper, self.band_hz)
        lower = neighborhood.include_speed_shift(lower, self.band_hz, np.minimum)
        # When strong tones move, the valleys between them can widen to a whole band.
        margin_db = np.interp(relief_db, _VALLEY_RELIEF_DB, _VALLEY_MARGIN_DB).astype(np.float32)
        lower = np.minimum(lower, valleys + margin_db)
        noise_below_db, noise_above_db = _compute_recorder_allowance(expected, trend_db)
        rise = np.maximum(steady - upper - noise_above_db - _SUSTAINED_ALLOWANCE * sustained_db, 0)
        fall = np.minimum(steady - lower - noise_below_db, 0) / (1 + np.square(sustained_db))
        spectrum = rise + fall
        if neighborhood.speed_ratios is None:
            return spectrum
        broad_rise = np.maximum(_apply_opening(spectrum, _RESONANCE_RADIUS), 0)
        return np.where(neighborhood.speed_ratios[:, None] == 1, spectrum, np.minimum(spectrum, broad_rise))

    def _compare_tones(
        self,
        observed: FeatureBlocks,
        neighborhood: Neighborhood,
        offsets_db: Array,
        trend_db: Array,
        transient_db: Array,
        sustained_db: Array,
    ) -> tuple[Array, Array]:
        """Return `Residuals.tones` and `Residuals.tone_rise`, from steady or held tones, whichever is larger."""
        cells = self._band_of_cell

        def compare(levels: Array, neighbor_levels: Array, normal_prominence: Array) -> tuple[Array, Array]:
            expected = neighborhood.average(neighbor_levels + offsets_db)
            aligned = levels - trend_db[:, cells]
            level_excess = aligned - self._widen_cells(expected, neighborhood)
            prominence_excess = compute_prominence(levels) - self._widen_cells(normal_prominence, neighborhood).clip(-1)
            return np.minimum(level_excess, prominence_excess), aligned - expected

        steady, steady_rise = compare(observed.tones, neighborhood.blocks.tones, neighborhood.prominences[0])
        held, held_rise = compare(observed.held, neighborhood.blocks.held, neighborhood.prominences[1])
        steady -= _SUSTAINED_ALLOWANCE * sustained_db[:, cells]
        broadband_db = _apply_opening(transient_db, _BROADBAND_RADIUS)
        held -= _HELD_TONE_ALLOWANCE * broadband_db[:, cells] + _HELD_TONE_BIAS_DB
        scatter_db = np.abs(steady_rise - _compute_row_quantile(steady_rise, 0.5))
        scatter_db = _compute_row_quantile(scatter_db / (1 + np.square(transient_db[:, cells])), _TONE_SCATTER_QUANTILE)
        confidence = 1 / np.hypot(1, np.maximum(scatter_db - _TONE_SCATTER_DB, 0))
        tones = (np.maximum(steady, held) - self._masking_db) * confidence
        return tones, np.where(steady > held, steady_rise, held_rise)

    def _widen_cells(self, values: Array, neighborhood: Neighborhood) -> Array:
        return apply_max_filter(neighborhood.include_speed_shift(values, self.cell_hz), _SLIP_CELLS)

    def _compare_ridges(
        self, observed: FeatureBlocks, neighborhood: Neighborhood, trend_db: Array, sustained_db: Array
    ) -> Array:
        """Return how far each ridge exceeds both the expected sound and the rise on either side of it."""
        expected = neighborhood.include_speed_shift(neighborhood.average(neighborhood.blocks.ridges), self.band_hz)
        rise = observed.ridges - trend_db - apply_max_filter(expected, 1)
        flank_rise = rise + _SUSTAINED_ALLOWANCE * sustained_db
        bands = np.arange(rise.shape[1])
        below = flank_rise.take(bands - _RIDGE_FLANK, axis=1, mode="clip")
        above = flank_rise.take(bands + _RIDGE_FLANK, axis=1, mode="clip")
        return rise - np.maximum(np.maximum(below, above), 0)

    def _compare_loud_frames(
        self, observed: FeatureBlocks, neighborhood: Neighborhood, trend_db: Array, aligned: Array
    ) -> Array:
        """Return `Residuals.bursts`. Speech, music and slams are tonal or spread further, and so give none."""
        rise = observed.loud - trend_db - neighborhood.average(neighborhood.blocks.loud) - np.maximum(aligned, 0)
        plateau = _apply_opening(rise, _BURST_RADIUS)
        peak_octaves = self.band_octaves[plateau.argmax(axis=1), None]
        is_distant = np.abs(self.band_octaves - peak_octaves) > _BURST_OCTAVES
        distant_db = np.where(is_distant, compute_moving_mean(rise, _BURST_RADIUS), 0).max(axis=1, keepdims=True)
        return plateau - _BURST_DISTANT_WEIGHT * distant_db

    def _measure_notes(
        self, observed: FeatureBlocks, neighborhood: Neighborhood, offsets_db: Array, trend_db: Array
    ) -> tuple[Array, Array]:
        """Return `band_note_db` and `cell_note_db`. A note is a new peak that sounds during only part of the piece."""
        neighbors = neighborhood.blocks
        normal_peaks = self._widen_cells(neighborhood.average(neighbors.peaks + offsets_db), neighborhood)
        novelty_db = observed.peaks - trend_db[:, self._band_of_cell] - normal_peaks
        brevity_db = observed.peaks - observed.tones - neighborhood.average(neighbors.peaks - neighbors.tones)
        novelty_db -= _apply_opening(np.maximum(novelty_db, 0), _NOTE_RADIUS)
        notes_db = np.maximum.reduceat(np.minimum(novelty_db, brevity_db), self._first_cell_of_band, axis=1)
        notes_db = _NOTE_ALLOWANCE * np.maximum(notes_db - _NOTE_MIN_DB, 0)
        allowance_db = np.zeros_like(notes_db)
        for row in np.flatnonzero(notes_db.any(axis=1)):
            allowance_db[row] = (notes_db[row] * self._note_mask).max(axis=1)
        # A rise that is constant throughout the piece is not music, whatever else sounds.
        band_variation_db = observed.loud - observed.steady - neighborhood.average(neighbors.loud - neighbors.steady)
        band_limit_db = _NOTE_ALLOWANCE * (apply_max_filter(band_variation_db, 1) - _CONSTANT_LEVEL_DB)
        cell_limit_db = _NOTE_ALLOWANCE * (observed.peaks - observed.tones - _CONSTANT_LEVEL_DB)
        return band_limit_db.clip(0, allowance_db), cell_limit_db.clip(0, allowance_db[:, self._band_of_cell])


def apply_min_filter(values: Array, radius: int) -> Array:
    """Return the sliding minimum over the last axis, with window size ``2 * radius + 1``."""
    return -apply_max_filter(-values, radius)


def compute_warp_indices(grid_hz: Array, speed_ratios: Array) -> Array:
    """Return ``(ratios, grid)``: the index in `grid_hz` from which each frequency has moved at each speed ratio."""
    return np.rint(np.interp(grid_hz / speed_ratios[:, None], grid_hz, np.arange(len(grid_hz)))).astype(np.intp)


def compute_prominence(levels_db: Array) -> Array:
    """Return the level of each of ``(pieces, cells)`` above the median of the surrounding cells."""
    radius = _PROMINENCE_RADIUS
    padded = levels_db.take(np.arange(-radius, levels_db.shape[1] + radius), axis=1, mode="clip")
    return levels_db - np.sort(split_frames(padded, 2 * radius + 1, 1), axis=-1)[..., radius]


def _apply_opening(values: Array, radius: int) -> Array:
    """Return the morphological opening, which removes peaks narrower than ``2 * radius + 1``."""
    return apply_max_filter(apply_min_filter(values, radius), radius)


def _compute_slip_allowance(step_db: Array) -> Array:
    """Return the part of the level step to an adjacent band that a small change of speed explains."""
    return np.maximum(_SLIP_BAND_FRACTION * step_db, step_db - _SLIP_RESIDUAL_DB)


def _compute_recorder_allowance(expected: Array, trend_db: Array) -> tuple[Array, Array]:
    """Return the lower and upper allowance for bands that hold recorder noise, which does not follow `trend_db`."""
    floor_db = _compute_row_quantile(expected, _NOISE_FLOOR_QUANTILE)
    floor_db = np.where(expected.max(axis=1, keepdims=True) - floor_db > _RECORDER_RANGE_DB, floor_db, -np.inf)
    noise_fraction = np.minimum(10 ** ((floor_db - expected) / 10), 1)
    shift_db = power_to_db(1 + noise_fraction * (10 ** (-trend_db / 10) - 1))
    return np.minimum(shift_db, 0), np.maximum(shift_db, power_to_db(1 + noise_fraction / 2))


def _compute_row_quantile(values: Array, quantile: float) -> Array:
    """Return shape ``(rows, 1)``. Sorting short rows takes a fraction of the time of `np.quantile`."""
    return np.sort(values, axis=1)[:, [int(quantile * values.shape[1])]]
