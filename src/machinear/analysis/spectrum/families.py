"""Grouping spectral lines into mains hum, harmonic families and sidebands."""

import numpy as np

from machinear.analysis.speed import (
    MAINS_HZ,
    MAX_ORDER,
    STRONG_EVIDENCE,
    LineSet,
    compute_frequency_error_hz,
    find_harmonic_series,
    is_mains_harmonic,
)
from machinear.core import Array, Row

MIN_SPACING_BINS = 8  # Closer harmonics or sidebands are not resolved from their neighbours and the floor.

_MIN_HARMONICS = 3  # Two lines are in a ratio of small integers too often by chance.
_MAX_FAMILIES = 4  # For each spectrum.
_CARRIER_COUNT = 8  # This many of the strongest lines are tested for sidebands.
_NEIGHBOUR_COUNT = 8  # Sidebands are among this many of the strongest lines near their carrier.
_MIN_CARRIER_ORDER = 3  # A carrier is at least this many spacings above 0 Hz.


def find_mains_lines(line_set: LineSet, shaft_hz: float | None) -> tuple[float | None, Array]:
    """Return the mains frequency, or None, and the indices of its lines. Orders of `shaft_hz` are excluded."""
    hz = line_set.lines.hz
    is_available = np.ones(len(hz), bool)
    if shaft_hz:
        errors_hz = np.abs(hz - shaft_hz * np.rint(hz / shaft_hz))
        is_available = errors_hz > compute_frequency_error_hz(hz, line_set.bin_hz)
    best_hz = None
    best_indices = np.empty(0, np.intp)
    for mains_hz in MAINS_HZ:
        is_mains = is_available & is_mains_harmonic(hz, line_set.bin_hz, mains_hz) & (hz < (MAX_ORDER + 0.5) * mains_hz)
        indices = np.flatnonzero(is_mains)
        # Hum has a line at the mains frequency or at twice it.
        if (hz[indices] < 2.5 * mains_hz).any() and len(indices) > len(best_indices):
            best_hz = mains_hz
            best_indices = indices[np.argsort(hz[indices])]
    return best_hz, best_indices


def find_harmonic_families(line_set: LineSet) -> list[Row]:
    """Return the strongest families, each with its fundamental `hz` and the `harmonics` that are present."""
    lines = LineSet(line_set.lines, line_set.bin_hz, line_set.max_hz)
    candidates = find_harmonic_series([lines], MIN_SPACING_BINS * line_set.bin_hz, line_set.max_hz / _MIN_HARMONICS)
    families = [
        {"hz": round(candidate.hz, 3), "harmonics": sorted(candidate.orders)}
        for candidate in sorted(candidates, key=lambda candidate: -candidate.evidence)
        if 1 in candidate.orders and len(candidate.orders) >= _MIN_HARMONICS and candidate.evidence >= STRONG_EVIDENCE
    ]
    return families[:_MAX_FAMILIES]


def find_sidebands(line_set: LineSet) -> list[Row]:
    """Return strong lines that have a symmetric pair of weaker lines.

    Each has `carrier_hz`, `spacing_hz`, the signed `steps` at which sidebands are present, and `level_db`, that of
    the strongest sideband relative to the carrier.
    """
    hz = line_set.lines.hz
    power = line_set.lines.power
    is_sideband = np.zeros(len(hz), bool)
    groups: list[Row] = []
    for carrier in range(min(_CARRIER_COUNT, len(hz))):
        offsets_hz = hz - hz[carrier]
        is_near = (np.abs(offsets_hz) < hz[carrier] / _MIN_CARRIER_ORDER) & (np.arange(len(hz)) > carrier)
        neighbours = np.flatnonzero(is_near & (np.abs(offsets_hz) >= MIN_SPACING_BINS * line_set.bin_hz))
        neighbours = neighbours[:_NEIGHBOUR_COUNT]
        offsets_hz = offsets_hz[neighbours]
        tolerance_hz = 2 * compute_frequency_error_hz(np.abs(offsets_hz), line_set.bin_hz)
        is_mirrored = np.abs(offsets_hz[:, None] + offsets_hz) < tolerance_hz
        if is_sideband[carrier] or not is_mirrored.any():
            continue
        spacing_hz = float(np.abs(offsets_hz[:, None] - offsets_hz)[is_mirrored].min() / 2)
        steps = np.rint(offsets_hz / spacing_hz)
        is_member = np.abs(offsets_hz - steps * spacing_hz) < tolerance_hz * np.abs(steps)
        carrier_order = round(hz[carrier] / spacing_hz)
        is_harmonic = abs(hz[carrier] - carrier_order * spacing_hz) < carrier_order * tolerance_hz.min()
        if is_harmonic and carrier_order <= MAX_ORDER:
            continue  # These are neighbours in one harmonic family.
        is_sideband[neighbours[is_member]] = True
        groups.append(
            {
                "carrier_hz": round(float(hz[carrier]), 2),
                "spacing_hz": round(spacing_hz, 3),
                "steps": sorted(steps[is_member].astype(int).tolist()),
                "level_db": round(10 * float(np.log10(power[neighbours[is_member]].max() / power[carrier])), 1),
            }
        )
    return groups[:_MAX_FAMILIES]
