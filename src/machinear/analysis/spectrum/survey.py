"""`analyze`: the speed, line families and levels of a machine, without a model."""

import math
from collections.abc import Iterable
from typing import Any

import numpy as np

from machinear.analysis.bearing.defects import GeometryLike, OrdersLike, resolve_defect_orders
from machinear.analysis.bearing.lines import TOLERANCE
from machinear.analysis.inputs import (
    MAX_RPM,
    find_speed,
    get_row_channel,
    get_row_settings,
    get_row_value,
    get_single_clip,
    read_blocks_with_progress,
    sample_rpm,
)
from machinear.analysis.spectrum.families import (
    MIN_SPACING_BINS,
    find_harmonic_families,
    find_mains_lines,
    find_sidebands,
)
from machinear.analysis.spectrum.measurement import (
    MomentAccumulator,
    SpectrogramAccumulator,
    Spectrum,
    SpectrumAccumulator,
)
from machinear.analysis.spectrum.result import SpectrumResult, round_significant
from machinear.analysis.spectrum.units import STANDARD_GRAVITY, Calibration, parse_calibration
from machinear.analysis.speed import LineSet, SpeedCandidate, rank_speeds, select_speed
from machinear.core import Array, InputError, Row, feedback
from machinear.dsp.quality import estimate_bandwidth_hz, is_dead, quantize_to_pcm
from machinear.dsp.spectra import find_fast_length
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.recordings import Reader

VELOCITY_BAND_HZ = (10.0, 1000.0)  # The band of ISO 20816-3.

_MIN_RPM = 1  # Of a stated speed.
_MIN_SAMPLES = 256  # Fewer leave no room for a noise floor around a line.
_FRAME_S = 4.0  # Resolves the slip of an induction motor from mains hum.
_FRAME_REVOLUTIONS = 32  # A stated slow speed lengthens the frame to this.
_MAX_FRAME_SAMPLES = 1 << 21  # Bounds memory.
_MAX_ENVELOPE_HZ = 1000.0  # Covers the defect harmonics of a bearing at 3,000 rpm.
_ENVELOPE_ORDERS = 20  # A stated high speed extends the envelope spectrum to this.
_MAX_SPEED_COUNT = 5
_ORDER_COUNT = 10
_MAX_VELOCITY_BIN_HZ = 2.5  # With wider bins, components below the band leak into it.
_LINE_RADIUS_BINS = 2.5  # Contains the main lobe of a Hann window.
_LINE_RADIUS_FRACTION = 0.002  # Contains the spread from a fluctuating speed.


def analyze(
    source: Any,
    *,
    rpm: float | None = None,
    unit: str | None = None,
    sensitivity: float | str | None = None,
    orders: OrdersLike | None = None,
    geometry: GeometryLike | None = None,
    rate_hz: int | None = None,
    channel: Channel = None,
) -> SpectrumResult:
    """Estimate a machine's speed, and measure its spectrum, envelope spectrum and levels.

    A table's columns with the names of these arguments take precedence over them.

    Args:
        source: A recording, a table's row, `Audio`, or an array at `rate_hz`.
        rpm: The nameplate or expected speed, which is tested against the other candidates.
        unit: ``g``, ``m/s2``, ``mm/s`` or ``Pa``.
        sensitivity: The sample value per `unit` (default 1), or text such as ``100mV/g`` for samples in volts.
        orders: A bearing's defect orders, as in `bearing`, to be looked up in the envelope spectrum.
        geometry: In place of `orders`: the bearing's dimensions, or its number, such as ``6205``.
        rate_hz: The sample rate of an array.
        channel: The channel, by name or by number from 1. Default: the first that has a signal.
    """
    clip = get_single_clip(source, rate_hz)
    calibration = parse_calibration(get_row_value(clip, "unit", unit), get_row_value(clip, "sensitivity", sensitivity))
    bearing_settings = get_row_settings(clip, orders=orders, geometry=geometry)
    defect_orders = {} if bearing_settings == (None, None) else resolve_defect_orders(*bearing_settings)
    with Reader(clip.source, get_row_channel(clip, channel)) as reader:
        stated_hz, is_measured = _find_stated_rate(clip, reader, rpm)
        signal = _Signal(reader.rate_hz, stated_hz)
        signal.add_blocks(read_blocks_with_progress(reader, clip, "Analysing the spectrum"), calibration, reader.name)
    rms, peak, kurtosis = signal.moments.compute_statistics()
    spectrogram = signal.spectrogram.finish()
    spectrum, envelopes = signal.spectra.finish()
    band_hz = _select_envelope_band(envelopes, spectrogram, reader.rate_hz)
    envelope = envelopes[band_hz]
    line_sets = {
        "spectrum": LineSet(spectrum.find_lines(), spectrum.bin_hz, spectrum.max_hz),
        "envelope": LineSet(envelope.find_lines(), envelope.bin_hz, envelope.max_hz, is_envelope=True),
    }

    stated_range_hz = (stated_hz * (1 - TOLERANCE), stated_hz * (1 + TOLERANCE)) if stated_hz else None
    max_hz = min(MAX_RPM / 60, spectrum.max_hz)
    candidates = rank_speeds(list(line_sets.values()), MIN_SPACING_BINS * spectrum.bin_hz, max_hz, stated_range_hz)
    selected = select_speed(candidates)
    estimated_hz = selected.hz if selected else None
    shaft_hz = stated_hz if is_measured else estimated_hz
    order_hz = shaft_hz or stated_hz or (candidates[0].hz if candidates else None)
    mains_hz, mains_indices = find_mains_lines(line_sets["spectrum"], shaft_hz)
    mains_lines = line_sets["spectrum"].lines
    velocity = _convert_to_velocity(spectrum, calibration.unit)
    velocity_band_hz = [VELOCITY_BAND_HZ[0], min(VELOCITY_BAND_HZ[1], spectrum.max_hz)]

    def to_order(hz: float) -> float | None:
        return round(hz / order_hz, 3) if order_hz else None

    return SpectrumResult(
        path=clip.path,
        start=clip.start_s,
        end=round(clip.start_s + signal.moments.sample_count / reader.rate_hz, 6),
        rate_hz=reader.rate_hz,
        rpm=round(60 * shaft_hz, 1) if shaft_hz else None,
        reason=_describe_speed(candidates, selected, stated_hz, is_measured, mains_hz),
        speeds=list(map(_describe_candidate, candidates[:_MAX_SPEED_COUNT])),
        unit=calibration.unit,
        level_unit=calibration.describe_level_unit(signal.is_pcm),
        level_db=round(calibration.compute_level_db(rms**2), 2),
        rms=round_significant(rms),
        peak=round_significant(peak),
        crest_factor=round_significant(peak / rms),
        kurtosis=round_significant(kurtosis),
        velocity_mm_s=_measure_rms(velocity, *velocity_band_hz),
        velocity_band_hz=velocity_band_hz if velocity else None,
        order_rpm=round(60 * order_hz, 1) if order_hz else None,
        orders=_measure_orders(spectrum, velocity, line_sets["spectrum"], order_hz, calibration) if order_hz else [],
        mains_hz=mains_hz,
        mains_lines=[
            _describe_line(mains_lines.hz[index], mains_lines.power[index], calibration) for index in mains_indices
        ],
        families=[
            {"source": name} | family | {"order": to_order(family["hz"])}
            for name, line_set in line_sets.items()
            for family in find_harmonic_families(line_set)
        ],
        sidebands=[
            {"source": name} | group | {"spacing_order": to_order(group["spacing_hz"])}
            for name, line_set in line_sets.items()
            for group in find_sidebands(line_set)
        ],
        defects=_measure_defects(line_sets["envelope"], defect_orders, order_hz) if order_hz else [],
        envelope_band_hz=[round(edge_hz) for edge_hz in band_hz],
        spectrum=spectrum,
        envelope=envelope,
        spectrogram=spectrogram,
    )


class _Signal:
    """The accumulators of one pass over a signal. `is_pcm` tells whether its samples are fractions of a full scale."""

    def __init__(self, rate_hz: int, stated_hz: float | None) -> None:
        frame_s = max(_FRAME_S, _FRAME_REVOLUTIONS / stated_hz) if stated_hz else _FRAME_S
        frame_size = find_fast_length(min(_MAX_FRAME_SAMPLES, max(_MIN_SAMPLES, round(frame_s * rate_hz))))
        self.moments = MomentAccumulator()
        self.spectra = SpectrumAccumulator(
            rate_hz, frame_size, max(_MAX_ENVELOPE_HZ, _ENVELOPE_ORDERS * (stated_hz or 0))
        )
        self.spectrogram = SpectrogramAccumulator(rate_hz)
        self.is_pcm = False

    def add_blocks(self, blocks: Iterable[Array], calibration: Calibration, name: str) -> None:
        """Accumulate the whole signal. Raise `InputError` if it is silent, too short or not valid for `calibration`."""
        is_live = False
        for block in blocks:
            if not is_live and not is_dead(block):
                is_live = True
                self.is_pcm = _is_pcm(block)
                if self.is_pcm:
                    calibration.validate_pcm(name)
            samples = block / np.float32(calibration.sensitivity)
            for accumulator in (self.moments, self.spectra, self.spectrogram):
                accumulator.add_samples(samples)
        if self.moments.sample_count < _MIN_SAMPLES:
            raise InputError(f"{name} must have at least {_MIN_SAMPLES} samples, got {self.moments.sample_count}.")
        if not is_live:
            raise InputError(f"{name} is silent. Check the sensor and the channel.")


def _is_pcm(samples: Array) -> bool:
    return bool(np.abs(samples).max() <= 1 and (quantize_to_pcm(samples) == samples).all())


def _find_stated_rate(clip: Clip, reader: Reader, rpm: float | None) -> tuple[float | None, bool]:
    """Return the median stated shaft rate in Hz, or None, and whether a tachometer measured it."""
    speed, is_measured = find_speed(clip, reader, rpm, _MIN_RPM)
    rpm_values = np.empty(0) if speed is None else sample_rpm(speed, clip, reader)
    rpm_values = rpm_values[rpm_values >= _MIN_RPM]
    if not len(rpm_values):
        return None, False
    low, median, high = np.percentile(rpm_values, [5, 50, 95]).tolist()
    if high - low > TOLERANCE * median:
        feedback.note(
            f"The speed of {reader.name} ranges from {low:.0f} to {high:.0f} rpm, which smears its lines. "
            "Analyse a span at a constant speed."
        )
    return median / 60, is_measured


def _select_envelope_band(
    envelopes: dict[tuple[float, float], Spectrum], spectrogram: Array, rate_hz: int
) -> tuple[float, float]:
    """Return the band whose envelope lines have the greatest total height."""
    # Above a codec's cutoff, the only modulation is its frame rate.
    bandwidth_hz = estimate_bandwidth_hz(spectrogram.mean(axis=0), rate_hz) if len(spectrogram) else math.inf
    return max(envelopes, key=lambda band: (band[0] < bandwidth_hz, (envelopes[band].find_lines().height_db - 3).sum()))


def _convert_to_velocity(spectrum: Spectrum, unit: str | None) -> Spectrum | None:
    """Return the spectrum in mm/s, or None if it is not of vibration or does not resolve the band's lower edge."""
    if unit in (None, "Pa") or spectrum.bin_hz > _MAX_VELOCITY_BIN_HZ or spectrum.max_hz <= VELOCITY_BAND_HZ[0]:
        return None
    if unit == "mm/s":
        return spectrum
    mm_s2_per_unit = 1000 * (STANDARD_GRAVITY if unit == "g" else 1)
    gains = mm_s2_per_unit / (2 * np.pi * np.maximum(spectrum.hz, spectrum.bin_hz))
    return Spectrum(spectrum.power * gains**2, spectrum.bin_hz, spectrum.average_count)


def _sum_power(spectrum: Spectrum, low_hz: float, high_hz: float) -> float:
    """Return the mean square from `low_hz` to `high_hz` inclusive."""
    first = max(0, math.ceil(low_hz / spectrum.bin_hz))
    return float(spectrum.power[first : math.floor(high_hz / spectrum.bin_hz) + 1].sum())


def _measure_rms(spectrum: Spectrum | None, low_hz: float, high_hz: float) -> float | None:
    return round_significant(math.sqrt(_sum_power(spectrum, low_hz, high_hz))) if spectrum else None


def _find_height_db(line_set: LineSet, hz: float, radius_hz: float) -> float | None:
    """Return the height of the highest line within `radius_hz` of `hz`, or None."""
    heights_db = line_set.lines.height_db[np.abs(line_set.lines.hz - hz) <= radius_hz]
    return round(float(heights_db.max()), 1) if len(heights_db) else None


def _describe_line(hz: float, mean_square: float, calibration: Calibration) -> Row:
    level_db = round(calibration.compute_level_db(mean_square), 1)
    return {"hz": round(float(hz), 2), "rms": round_significant(math.sqrt(mean_square)), "level_db": level_db}


def _measure_orders(
    spectrum: Spectrum, velocity: Spectrum | None, line_set: LineSet, shaft_hz: float, calibration: Calibration
) -> list[Row]:
    rows = []
    for order in range(1, min(_ORDER_COUNT, int(spectrum.max_hz / shaft_hz)) + 1):
        hz = order * shaft_hz
        radius_hz = min(shaft_hz / 2, max(_LINE_RADIUS_BINS * spectrum.bin_hz, _LINE_RADIUS_FRACTION * hz))
        band_hz = (hz - radius_hz, hz + radius_hz)
        row = {"order": order} | _describe_line(hz, _sum_power(spectrum, *band_hz), calibration)
        row["velocity_mm_s"] = _measure_rms(velocity, *band_hz)
        row["height_db"] = _find_height_db(line_set, hz, radius_hz)
        rows.append(row)
    return rows


def _measure_defects(line_set: LineSet, defect_orders: dict[str, float], shaft_hz: float) -> list[Row]:
    rates_hz = {fault: order * shaft_hz for fault, order in defect_orders.items()}
    return [
        {"fault": fault, "hz": round(hz, 2), "height_db": _find_height_db(line_set, hz, TOLERANCE * hz)}
        for fault, hz in rates_hz.items()
    ]


def _describe_candidate(candidate: SpeedCandidate) -> Row:
    return {
        "rpm": round(60 * candidate.hz, 1),
        "hz": round(candidate.hz, 3),
        "score": round(candidate.score, 1),
        "evidence": round(candidate.evidence, 1),
        "orders": sorted(candidate.orders),
    }


def _describe_speed(
    candidates: list[SpeedCandidate],
    selected: SpeedCandidate | None,
    stated_hz: float | None,
    is_measured: bool,
    mains_hz: float | None,
) -> str:
    stated = f"{60 * (stated_hz or 0):.0f} rpm"
    if is_measured:
        return f"The tachometer gives {stated}."
    if selected:
        reason = f"The most likely speed is {60 * selected.hz:.1f} rpm, with lines at {len(selected.orders)} orders."
        if not stated_hz:
            return f"{reason} Compare it with the nameplate."
        return f"{reason} That {'agrees' if selected.is_predicted else 'does not agree'} with the stated {stated}."
    if candidates:
        speeds = " or ".join(f"{60 * candidate.hz:.1f}" for candidate in candidates[:2])
        return f"Cannot tell the speed: it may be {speeds} rpm, but no candidate has a clear lead in evidence."
    caveat = f" A shaft that is synchronous with the {mains_hz:g} Hz mains would look like hum." if mains_hz else ""
    return f"Cannot tell the speed: there is no harmonic family. The speed may be changing.{caveat}"
