"""The expected spectrum of a healthy machine at and between the speeds of its baseline."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from machinear.analysis.wear.baseline import compute_band_edges_hz, compute_median
from machinear.core import Array

_SAME_SPEED_RATIO = 1.03  # Speeds this close share a spectrum: a tone moves by one band at most.
_MAX_EXTRAPOLATION_RATIO = 1.1  # Further outside the baseline's speeds, the spectrum cannot be predicted.
_TONE_BANDS = 5  # A rise in fewer adjacent bands may be a single tone.
_UNCERTAINTY_DB = 20.0  # For each unit of log speed from the nearest known one, as a tone may meet a resonance there.
_FAN_LAW_DB = 50 / math.log(10)  # For each unit of log speed: a fan's noise grows with the fifth power of its speed.


@dataclass(frozen=True, slots=True, eq=False)
class SpeedMap:
    """The median `Measurement.vector` at each of `rpms`, which ascend."""

    rpms: Array
    vectors: Array

    @classmethod
    def fit(cls, vectors: Array, rpms: Array, rate_hz: int) -> tuple[Self, Array]:
        """Return the map of a baseline's `vectors`, and how far each of them lies outside what the map expects."""
        lowest_rpms: list[float] = []
        for rpm in np.sort(rpms):
            if not lowest_rpms or rpm > _SAME_SPEED_RATIO * lowest_rpms[-1]:
                lowest_rpms.append(rpm)
        groups = np.searchsorted(lowest_rpms, rpms, "right") - 1
        masks = [groups == group for group in range(len(lowest_rpms))]
        full_map = cls(
            np.array([compute_median(rpms[mask]) for mask in masks]),
            np.array([compute_median(vectors[mask]) for mask in masks]),
        )
        # A speed with a row or two would explain those perfectly, so they are compared with the other speeds.
        maps = [
            cls(np.delete(full_map.rpms, group), np.delete(full_map.vectors, group, 0))
            if mask.sum() < 3 and len(masks) > 1
            else full_map
            for group, mask in enumerate(masks)
        ]
        shifts = [maps[group].compute_shift(row, rpm, rate_hz)[0] for group, row, rpm in zip(groups, vectors, rpms)]
        return full_map, np.array(shifts)

    def describe_uncovered_speed(self, rpm: float | None) -> str | None:
        """Return why a row at `rpm` cannot be compared with the baseline, or None if it can."""
        low, high = self.rpms[[0, -1]]
        covered = f"{low:.0f} rpm" if low == high else f"{low:.0f} to {high:.0f} rpm"
        if rpm is None:
            is_one_speed = high <= _SAME_SPEED_RATIO**2 * low
            return None if is_one_speed else f"its speed is not known, and the baseline has {covered}"
        if low / _MAX_EXTRAPOLATION_RATIO <= rpm <= high * _MAX_EXTRAPOLATION_RATIO:
            return None
        return f"new speed: {rpm:.0f} rpm; the baseline has {covered}"

    def remove_resonances(self, rises_db: Array, rpm: float | None, rate_hz: int) -> Array:
        """Return each band's rise without single tones at a speed that the baseline lacks, where any may resonate.

        The shaft's own rate stays, since unbalance shows only there.
        """
        if rpm is None or np.abs(np.log(rpm / self.rpms)).min() <= math.log(_SAME_SPEED_RATIO):
            return rises_db
        eroded_db = sliding_window_view(np.pad(rises_db, _TONE_BANDS // 2, "edge"), _TONE_BANDS).min(axis=1)
        return np.where(compute_band_edges_hz(rate_hz)[: len(rises_db)] <= rpm / 60, rises_db, eroded_db)

    def compute_shift(self, vector: Array, rpm: float | None, rate_hz: int) -> tuple[Array, Array]:
        """Return how far `vector` lies above or below what is healthy at `rpm`, and the band levels expected there.

        Tones follow the speed and resonances do not, and a band may hold either, so it may be as loud as either is.
        """
        rpm = float(compute_median(self.rpms)) if rpm is None else rpm
        upper = int(np.searchsorted(self.rpms, rpm))
        neighbours = [max(upper - 1, 0), min(upper, len(self.rpms) - 1)]
        log_ratios = np.log(rpm / self.rpms[neighbours])
        is_between = neighbours[0] != neighbours[1]
        weights = np.abs(log_ratios[::-1]) / np.abs(log_ratios).sum() if is_between else np.array([0.5, 0.5])
        fixed = weights @ self.vectors[neighbours]
        scaled = [_scale_frequencies(self.vectors[n, :-1], ratio, rate_hz) for n, ratio in zip(neighbours, log_ratios)]
        moved_db = np.tensordot(weights, scaled, 1)
        distance = np.abs(log_ratios).min()
        margin_db = (_UNCERTAINTY_DB if is_between else _UNCERTAINTY_DB + _FAN_LAW_DB) * distance
        high = np.r_[np.maximum(fixed[:-1], moved_db.max(axis=0)) + margin_db, fixed[-1] + distance]
        low = np.r_[np.minimum(fixed[:-1], moved_db.min(axis=0)) - margin_db, fixed[-1] - distance]
        return vector - np.clip(vector, low, high), fixed[:-1]


def _scale_frequencies(bands_db: Array, log_ratio: float, rate_hz: int) -> Array:
    """Return the bands with each frequency times ``exp(log_ratio)``, and a band less and more: ``(3, band_count)``."""
    edges_hz = compute_band_edges_hz(rate_hz)[: len(bands_db) + 1]
    centres_hz = (edges_hz[1:] + edges_hz[:-1]) / 2
    indices = np.arange(len(bands_db))
    sources = np.interp(centres_hz * math.exp(-log_ratio), centres_hz, indices)
    blur = np.minimum(np.abs(sources - indices), 1.0)
    return np.array([np.interp(sources + side * blur, indices, bands_db) for side in (-1, 0, 1)])
