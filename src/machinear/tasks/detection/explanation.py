"""Describing in words how a piece differs from normal sound."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np

from machinear.core import Array, Cause, format_frequency
from machinear.dsp.spectra import compute_moving_mean
from machinear.tasks.detection.calibration import Measure
from machinear.tasks.detection.features import FeatureBlocks
from machinear.tasks.detection.residuals import Aligner, Residuals, compute_warp_indices
from machinear.tasks.detection.statistical import Deviation

_MIN_RELATIVE_BANDWIDTH = 0.06  # A narrower band is worded as one frequency.
_NOTABLE_EVIDENCE = 0.8  # Relative to the strongest measure, or to the threshold if that is lower.
_NOTABLE_PULSE_EVIDENCE = 0.6
_PULSE_FAMILY_TOLERANCE = 0.15  # A comb within this fraction of the strongest may be its fundamental.
_FALL_PREFERENCE = 0.6  # A rise pulls the fitted gain up, so a fall must be larger by this ratio to be named.
# The smallest changes that are mentioned.
_NOTABLE_GAIN_DB = 3.0
_NOTABLE_TILT_DB = 1.0
_NOTABLE_BAND_DB = 2.5
_NOTABLE_TRANSIENT_DB = 4.0
# A band is masked by transient sound above this level, and a piece if nearly all bands are, or half by loud sound.
_MASKING_DB = 1.5
_MASKED_FRACTIONS = (0.85, 0.5)
_LOUD_MASKING_DB = 10.0
# A microphone filters: it leaves a plateau that falls towards an end of the band, or a ripple.
_ROLL_OFF_DB = 5.0
_PLATEAU_QUANTILE = 0.65
_MIN_RIPPLE_DB = 1.5
_MAX_RIPPLE_DB = 4.3
_MIN_RIPPLE_CROSSINGS = 3
# A change of speed is named if the shifted tones correlate with the normal ones, and better than unshifted.
_SPEED_RATIOS = np.linspace(0.97, 1.03, 13)
_MIN_SPEED_CORRELATION = 0.45
_MIN_SPEED_CORRELATION_GAIN = 0.15
_MIN_SPEED_CHANGE = 0.008
_IMPACT_MEASURES = [Measure.RATTLE, Measure.IMPACT, Measure.PULSES]
_BAND_MEASURES = [Measure.SPECTRUM, Measure.BAND]


class Change(NamedTuple):
    """The `change`, `cause` and `change_hz` of a `DetectionResult`."""

    text: str = ""
    cause: Cause = Cause.NONE
    frequency_hz: float | None = None


def format_band(low_hz: float, high_hz: float) -> str:
    """Return a band as ``3.1-3.6 kHz`` or ``120-250 Hz``, or as one frequency if it is narrow."""
    if high_hz - low_hz < _MIN_RELATIVE_BANDWIDTH * high_hz:
        return format_frequency((low_hz + high_hz) / 2)
    divisor, unit = (1000, "kHz") if high_hz >= 1000 else (1, "Hz")

    def format_edge(edge_hz: float) -> str:
        digits = 2 if 1000 <= edge_hz < 10_000 or edge_hz < 100 else 3
        return f"{float(f'{edge_hz / divisor:.{digits}g}'):g}"

    return f"{format_edge(low_hz)}-{format_edge(high_hz)} {unit}"


def describe_fault(grid: Aligner, observed: FeatureBlocks, residuals: Residuals, evidence: Array) -> Change:
    """Describe one anomalous piece's strongest spectral and temporal changes.

    Args:
        grid: The frequency grids.
        observed: The piece's features.
        residuals: The piece's residuals.
        evidence: The piece's evidence for each `Measure`.
    """
    notable = _NOTABLE_EVIDENCE * min(1.0, evidence.max())
    spectral = _describe_spectral_change(grid, residuals, evidence, notable)
    temporal = Change()
    if evidence[_IMPACT_MEASURES].max() >= notable:
        temporal = _describe_knocks(grid, observed, residuals, evidence)
    elif evidence[[Measure.ROUGHNESS, Measure.MODULATION]].max() >= notable:
        rate = int(residuals.modulation.mean(axis=0).argmax())
        text = f"rougher, pulsing at {format_band(*grid.features.rates_hz[rate : rate + 2])}"
        temporal = Change(
            _describe_pulses(observed, residuals) if evidence[Measure.PULSES] > 0.5 else text, Cause.ROUGHNESS
        )
    elif evidence[Measure.BURST] >= notable:
        temporal = _describe_bursts(grid, residuals)
    is_spectral = evidence[[*_BAND_MEASURES, Measure.TONE, Measure.RIDGE]].max() >= notable
    primary = spectral if is_spectral or not temporal.text else temporal
    text = ", ".join(change.text for change in (spectral, temporal) if change.text)
    return primary._replace(text=text) if text else Change("unlike its normal sound", Cause.SPECTRUM)


def describe_deviation(grid: Aligner, deviation: Deviation) -> Change:
    """Describe a finding of the statistical scorer.

    Such a change is spread over many sub-bands, and the largest differs from piece to piece. It therefore has no
    frequency, so that the alarm rules count all its rows together.
    """
    level = f"{deviation.difference_db:+.0f} dB"
    if deviation.block == "pattern":
        edges_hz = grid.features.pattern_hz
        rate = deviation.column % (len(edges_hz) - 1)
        return Change(
            f"another rhythm: {level} of pulsing at {format_band(*edges_hz[rate : rate + 2])}", Cause.SPECTRUM
        )
    frequency = format_frequency((grid.cell_hz if deviation.block == "tones" else grid.band_hz)[deviation.column])
    subject = {"tones": "its tones differ", "power": "its spectrum differs", "loud": "its loudest moments differ"}
    return Change(f"{subject[deviation.block]}, most by {level} at {frequency}", Cause.SPECTRUM)


def _describe_spectral_change(grid: Aligner, residuals: Residuals, evidence: Array, notable: float) -> Change:
    cell = int(residuals.tones.argmax())
    band_db = float(np.abs(residuals.aligned * (residuals.spectrum != 0)).max())
    # A loud tone leaks into the adjacent bands, and is still a tone. Regular impacts make lines too, but low ones.
    is_narrow = evidence[Measure.TONE] > evidence[[*_BAND_MEASURES, Measure.PULSES]].max()
    is_narrow |= residuals.tone_rise[cell] > 0.9 * band_db + 3
    if is_narrow and evidence[Measure.TONE] >= notable and evidence[Measure.TONE] > 0.8 * evidence[Measure.PULSES]:
        tone_hz = float(grid.cell_hz[cell])
        return Change(
            f"{residuals.tone_rise[cell]:+.0f} dB at {format_frequency(tone_hz)}", Cause.TONE, round(tone_hz, 1)
        )
    if evidence[Measure.RIDGE] >= max(notable, evidence[_BAND_MEASURES].max()):
        start, stop = _find_half_maximum_span(residuals.ridges, int(residuals.ridges.argmax()))
        tone_hz = float(np.sqrt(grid.features.bands_hz[start] * grid.features.bands_hz[stop]))
        text = f"{residuals.ridges.max():+.0f} dB, wandering near {format_frequency(tone_hz, 2)}"
        return Change(text, Cause.TONE, round(tone_hz, 1))
    if evidence[_BAND_MEASURES].max() >= notable or band_db >= _NOTABLE_BAND_DB:
        return _describe_band(grid, residuals)
    return Change()


def _find_half_maximum_span(values: Array, peak: int) -> tuple[int, int]:
    """Return the start and stop of the run around `peak` that stays above half of the peak's value."""
    half = values[max(0, peak - 1) : peak + 2].max() / 2
    outside = np.flatnonzero(np.r_[True, values < half, True]) - 1
    return int(outside[outside < peak].max()) + 1, int(outside[outside > peak].min())


def _describe_band(grid: Aligner, residuals: Residuals) -> Change:
    strength = np.convolve(residuals.spectrum, np.ones(3), "same")
    peak = int(strength.argmax() if strength.max() > -_FALL_PREFERENCE * strength.min() else strength.argmin())
    sign = np.sign(strength[peak]) or 1
    change_db = sign * residuals.aligned
    if sign < 0 and residuals.gain_db > _NOTABLE_GAIN_DB:  # The other bands rose.
        sign = 1
        change_db = _restore_gain_and_tilt(grid, residuals)
        peak = int(change_db.argmax())
    start, stop = _find_half_maximum_span(change_db, peak)
    low_hz = grid.features.bands_hz[start]
    high_hz = grid.features.bands_hz[stop]
    text = f"{sign * np.quantile(change_db[start:stop], 0.8):+.0f} dB at {format_band(low_hz, high_hz)}"
    return Change(text, Cause.BAND if sign > 0 else Cause.SPECTRUM, round((low_hz * high_hz) ** 0.5, 1))


def _describe_bursts(grid: Aligner, residuals: Residuals) -> Change:
    start, stop = _find_half_maximum_span(residuals.bursts, int(residuals.bursts.argmax()))
    low_hz = grid.features.bands_hz[start]
    high_hz = grid.features.bands_hz[stop]
    text = f"bursts of {residuals.bursts.max():+.0f} dB at {format_band(low_hz, high_hz)}"
    return Change(text, Cause.BAND, round((low_hz * high_hz) ** 0.5, 1))


def _restore_gain_and_tilt(grid: Aligner, residuals: Residuals) -> Array:
    return residuals.aligned + residuals.gain_db + residuals.tilt_db * (grid.band_octaves - grid.band_octaves.mean())


def _describe_knocks(grid: Aligner, observed: FeatureBlocks, residuals: Residuals, evidence: Array) -> Change:
    if evidence[Measure.PULSES] >= _NOTABLE_PULSE_EVIDENCE:
        octave = int(residuals.pulses.max(axis=1).argmax())
        text = _describe_pulses(observed, residuals)
    else:
        rises_db = residuals.depth if evidence[Measure.RATTLE] > evidence[Measure.IMPACT] else residuals.impact
        octave = int(rises_db.argmax())
        low_hz, _, high_hz = grid.features.half_octaves_hz[octave : octave + 3]
        text = f"knocks of {max(rises_db[octave], residuals.impact[octave]):+.0f} dB at {format_band(low_hz, high_hz)}"
    return Change(text, Cause.KNOCKS, round(float(grid.octave_hz[octave]), 1))


def _describe_pulses(observed: FeatureBlocks, residuals: Residuals) -> str:
    """Impacts make a family of lines, and its lowest strong line is their rate."""
    rises_db = residuals.pulses.max(axis=0)
    lowest = np.argmax(rises_db >= rises_db.max() - _PULSE_FAMILY_TOLERANCE * abs(rises_db.max()))
    return f"pulsing at {observed.pulse_hz[lowest]:.0f} Hz"


def describe_microphone_change(grid: Aligner, residuals: Residuals, evidence: Array) -> Change | None:
    """Describe a change that a covered, moved or replaced microphone makes: it filters, where a fault adds sound."""
    if evidence[[*_IMPACT_MEASURES, Measure.BURST]].max() >= 1:
        return None
    change_db = compute_moving_mean(_restore_gain_and_tilt(grid, residuals), 3)
    plateau_db = np.quantile(change_db, _PLATEAU_QUANTILE)
    low_loss_db = plateau_db - change_db[:3].mean()
    high_loss_db = plateau_db - change_db[-len(change_db) // 8 :].mean()
    has_rise = change_db.max() >= plateau_db + _MAX_RIPPLE_DB or evidence[[Measure.TONE, Measure.RIDGE]].max() >= 1
    if max(low_loss_db, high_loss_db) > _ROLL_OFF_DB > plateau_db and not has_rise:
        passband_hz = grid.band_hz[change_db > plateau_db - 3]
        if high_loss_db > low_loss_db:
            return Change(f"muffled above {format_frequency(passband_hz[-1])}: check the microphone", Cause.MICROPHONE)
        return Change(f"cut off below {format_frequency(passband_hz[0])}: check the microphone", Cause.MICROPHONE)
    ripple_db = residuals.aligned / (1 + np.square(residuals.transient_db))
    crossing_count = np.count_nonzero(np.diff(np.sign(ripple_db[np.abs(ripple_db) > _MIN_RIPPLE_DB])))
    other_evidence = np.delete(evidence, _BAND_MEASURES).max()
    if other_evidence < 0.9 and ripple_db.max() < _MAX_RIPPLE_DB and crossing_count >= _MIN_RIPPLE_CROSSINGS:
        text = f"{ripple_db.min():+.0f} to {ripple_db.max():+.0f} dB by turns: check the microphone"
        return Change(text, Cause.MICROPHONE)
    return None


def detect_masking(residuals: Residuals) -> Array:
    """Return the mask of pieces in which transient sound hides the machine.

    The level of a machine whose own sound dips varies too, but that machine is quieter than normal.
    """
    masked_fraction = np.mean(residuals.sustained_db > _MASKING_DB, axis=1)
    min_fraction = np.where(residuals.gain_db > _LOUD_MASKING_DB, _MASKED_FRACTIONS[1], _MASKED_FRACTIONS[0])
    return (masked_fraction >= min_fraction) & (residuals.gain_db > -_NOTABLE_GAIN_DB)


def describe_nuisance(grid: Aligner, residuals: Residuals, speed_change: float) -> Change:
    """Describe the notable changes that were compensated in a normal piece."""
    changes = []
    if abs(residuals.tilt_db) >= _NOTABLE_TILT_DB:
        text = f"tilted by {residuals.tilt_db:+.1f} dB an octave, as by another microphone"
        changes.append(Change(text, Cause.MICROPHONE))
    if abs(residuals.gain_db) >= _NOTABLE_GAIN_DB:
        changes.append(Change(f"{residuals.gain_db:+.0f} dB overall", Cause.GAIN))
    if speed_change:
        changes.append(
            Change(f"about {abs(speed_change):.0%} {'faster' if speed_change > 0 else 'slower'}", Cause.SPEED)
        )
    band = residuals.transient_db.argmax()
    if (
        residuals.transient_db[band] > _MASKING_DB
        and residuals.overall[band] - residuals.gain_db > _NOTABLE_TRANSIENT_DB
    ):
        center_hz = float(grid.band_hz[band])
        change_hz = round(center_hz, 1) if grid.features.is_extended else None  # Format 2 detectors give none.
        changes.append(Change(f"passing sound near {format_frequency(center_hz)}", Cause.PASSING, change_hz))
    return changes[0]._replace(text=", ".join(change.text for change in changes)) if changes else Change()


@lru_cache(256)
def _get_warp_indices(grid: Aligner) -> Array:
    return compute_warp_indices(grid.cell_hz[1:], _SPEED_RATIOS)


def estimate_speed_changes(grid: Aligner, tones: Array, normal_tones: Array) -> Array:
    """Return each piece's relative change of speed against its normal piece, or 0 if none is evident.

    Args:
        grid: The frequency grids.
        tones: The `tones` block of the pieces, shape ``(pieces, cells)``.
        normal_tones: That of the nearest normal pieces.
    """
    slopes = np.diff(tones)
    normal_slopes = np.diff(normal_tones)
    correlations = np.einsum("nc,nrc->nr", slopes, normal_slopes.take(_get_warp_indices(grid), axis=1))
    correlations /= np.sqrt(np.vecdot(slopes, slopes) * np.vecdot(normal_slopes, normal_slopes))[:, None] + 1e-9
    changes = _SPEED_RATIOS[correlations.argmax(axis=1)] - 1
    unshifted = correlations[:, len(_SPEED_RATIOS) // 2]
    is_evident = correlations.max(axis=1) > np.maximum(_MIN_SPEED_CORRELATION, unshifted + _MIN_SPEED_CORRELATION_GAIN)
    return changes * (is_evident & (np.abs(changes) > _MIN_SPEED_CHANGE))
