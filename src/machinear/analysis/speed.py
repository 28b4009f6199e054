"""Estimating a shaft's speed from the lines of a spectrum and of an envelope spectrum.

A candidate speed predicts a line at each of its orders. Its evidence is the log-likelihood ratio of the observed lines
against unrelated lines of the same density, as in probabilistic data association (Bar-Shalom and Tse 1975). A matched
order adds evidence and a missing order subtracts it, so multiples and fractions of the true speed score lower.

Candidates are extracted greedily. The lines of each are then neutral for the next, so every candidate's evidence is
what no stronger candidate explains. Lines at multiples of the mains frequency are neutral from the start.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from machinear.core import Array
from machinear.dsp.lines import SpectralLines

MAINS_HZ = (50.0, 60.0)
MAX_ORDER = 12  # Higher orders are too rarely present to tell speeds apart.
MAX_SLIP = 0.06  # A loaded induction motor runs up to this fraction below its synchronous speed.
STRONG_EVIDENCE = 12.0  # In nats: about three lines, which the search over all speeds does not give by chance.

_MAINS_TOLERANCE = 1e-3  # Grids are regulated to within about 0.05 Hz.
_MAX_LINES = 200  # Weaker lines are too dense to be evidence.
_SEED_COUNT = 30  # Candidates are the submultiples of this many of the highest lines in each spectrum.
_BIN_ERROR = 0.25  # The standard deviation of a line's frequency, in bins...
_SPEED_JITTER = 3e-4  # ...plus this fraction of the frequency, for speed fluctuation.
_DENSITY_BINS = 200  # The density of lines is counted within this distance of a line...
_DENSITY_FRACTION = 0.3  # ...or within this fraction of its frequency, if that is more.
_DENSITY_MARGIN_DB = 3.0  # Lines that are weaker by more than this do not count, so a high line is stronger evidence.
# The probability of a line at order k is p / (1 + (k / corner)^2) + 0.02. The evidence is averaged over these
# (p, corner) pairs: a shaft with almost no lines, one with low orders only, and one with many orders.
_DETECTION_PROFILES = ((0.1, 4), (0.6, 4), (0.8, 12))
_ENVELOPE_WEIGHT = 0.5  # Bearing defects dominate envelope spectra, so a family there is less often the shaft.
_MIN_EVIDENCE = 3.0  # In nats: one clear line at a low order.
_MAX_CANDIDATES = 8  # Enough for a shaft, its defects and a second machine.
_MIN_SEPARATION = 0.02  # Candidates that differ by a smaller fraction are the same shaft.
_MULTIPLE_TOLERANCE = 0.002  # The relative error within which one candidate is a multiple of another.
_FUNDAMENTAL_BONUS = 1.5  # Added to the score: unbalance gives nearly every shaft a line at order 1.
_MIN_LEAD = 1.0  # The score by which a selected candidate must lead: a factor of 1.65 in evidence.
_TYPICAL_HZ = 30.0  # The centre of the prior without a stated speed: a four-pole motor.
_TYPICAL_LOG_SPREAD = 0.8  # Puts 370 to 8,900 rpm within two standard deviations.
_DEFECT_ORDER_RANGE = (2.9, 15.0)  # The race and ball orders of common bearings, above the shaft-to-cage ratio.
_DEFECT_LOG_PRIOR = -3.0  # A family at such an order of another candidate is more often a defect than a shaft.
_SLIP_LOG_PRIOR = -0.3  # Slightly favours the stated speed over one that slip explains.
_OTHER_SPEED_LOG_PRIOR = -2.0  # Any other speed needs 2.7 times the evidence of the stated one.


@dataclass(frozen=True, slots=True, eq=False)
class LineSet:
    """The lines of one spectrum, whose bins are `bin_hz` apart and end at `max_hz`."""

    lines: SpectralLines
    bin_hz: float
    max_hz: float
    is_envelope: bool = False


@dataclass(frozen=True, slots=True)
class SpeedCandidate:
    """A rate whose harmonics are present.

    Attributes:
        evidence: The log-likelihood ratio, in nats, of the lines that no stronger candidate explains.
        orders: The orders at which those lines lie.
        has_fundamental: Whether the spectrum itself, as opposed to the envelope spectrum, has a line at order 1.
        is_predicted: Whether the rate agrees with a stated speed, allowing for slip.
        log_prior: How plausible the rate was before the lines were seen, up to a constant.
    """

    hz: float
    evidence: float
    orders: frozenset[int]
    has_fundamental: bool
    is_predicted: bool
    log_prior: float

    @property
    def score(self) -> float:
        """The ranking key. The evidence is compressed, because gears and bearings make longer series than a shaft."""
        return 2 * math.log(self.evidence) + _FUNDAMENTAL_BONUS * self.has_fundamental + self.log_prior


def is_mains_harmonic(hz: Array, bin_hz: float, mains_hz: float) -> Array:
    """Return whether each frequency is a multiple of `mains_hz`, within the grid's tolerance and the resolution."""
    return np.abs(hz - mains_hz * np.maximum(1, np.rint(hz / mains_hz))) < 0.3 * bin_hz + _MAINS_TOLERANCE * hz


def compute_frequency_error_hz(hz: Array, bin_hz: float) -> Array:
    """Return the standard deviation of the measured frequency of lines at `hz`."""
    return _BIN_ERROR * bin_hz + _SPEED_JITTER * hz


def rank_speeds(
    line_sets: Sequence[LineSet],
    low_hz: float,
    high_hz: float,
    stated_hz: tuple[float, float] | None = None,
    *,
    ignore_mains: bool = True,
) -> list[SpeedCandidate]:
    """Return the shaft rates from `low_hz` to `high_hz` that the lines support, by decreasing score.

    Args:
        line_sets: The lines of a spectrum and, optionally, of an envelope spectrum of the same signal.
        low_hz: The lowest rate to consider.
        high_hz: The highest rate to consider.
        stated_hz: The range of rates that agree with a stated speed, if there is one. Slip extends it downwards.
        ignore_mains: Whether lines at multiples of 50 or 60 Hz are neutral.
    """
    candidates = _merge_multiples(find_harmonic_series(line_sets, low_hz, high_hz, stated_hz, ignore_mains))
    return sorted(_penalize_defect_rates(candidates), key=lambda candidate: -candidate.score)


def find_harmonic_series(
    line_sets: Sequence[LineSet],
    low_hz: float,
    high_hz: float,
    stated_hz: tuple[float, float] | None = None,
    ignore_mains: bool = True,
) -> list[SpeedCandidate]:
    """Return the harmonic series in the order of their extraction, with the arguments of `rank_speeds`."""
    line_sets = [_select_highest_lines(line_set, (MAX_ORDER + 0.5) * high_hz) for line_set in line_sets]
    seeds_hz = np.concatenate([line_set.lines.hz[:_SEED_COUNT] for line_set in line_sets])
    rates_hz = (seeds_hz[:, None] / np.arange(1, MAX_ORDER + 1)).ravel()
    rates_hz = rates_hz[(rates_hz >= low_hz) & (rates_hz <= high_hz)]
    matchers = [_LineMatcher(line_set, rates_hz, ignore_mains) for line_set in line_sets]
    log_priors, is_predicted = _compute_log_priors(rates_hz, stated_hz)
    is_available = np.ones(len(rates_hz), bool)
    candidates: list[SpeedCandidate] = []
    evidence = np.sum([matcher.compute_evidence() for matcher in matchers], axis=0)
    while len(candidates) < _MAX_CANDIDATES and (is_available & (evidence >= _MIN_EVIDENCE)).any():
        best = int(np.argmax(np.where(is_available & (evidence >= _MIN_EVIDENCE), evidence + log_priors, -np.inf)))
        orders, lines_hz, errors_hz = np.hstack([matcher.get_matches(best) for matcher in matchers])
        if math.gcd(*orders.astype(int).tolist()) != 1:
            # The lines are the harmonics of a multiple of this rate.
            is_available[best] = False
            continue
        weights = orders / errors_hz**2
        candidate = SpeedCandidate(
            hz=float(weights @ lines_hz / (weights @ orders)),
            evidence=float(evidence[best]),
            orders=frozenset(orders.astype(int).tolist()),
            has_fundamental=any(matcher.has_fundamental(best) for matcher in matchers),
            is_predicted=bool(is_predicted[best]),
            log_prior=float(log_priors[best]),
        )
        candidates.append(candidate)
        is_available &= np.abs(rates_hz / candidate.hz - 1) > _MIN_SEPARATION
        # A rate without a line of its own may be a common divisor of real families, which keep their lines.
        if 1 in candidate.orders:
            for matcher in matchers:
                matcher.neutralize_lines(best)
            evidence = np.sum([matcher.compute_evidence() for matcher in matchers], axis=0)
    return candidates


def select_speed(candidates: Sequence[SpeedCandidate]) -> SpeedCandidate | None:
    """Return the first of ranked `candidates`, or None if its evidence is weak or the second is nearly as good.

    A rate that a stated speed predicts needs less evidence than one that was searched for over a wide range.
    """
    if not candidates:
        return None
    best = candidates[0]
    is_supported = best.evidence >= STRONG_EVIDENCE
    is_supported |= best.is_predicted and (best.has_fundamental or len(best.orders) > 1)
    has_lead = len(candidates) == 1 or best.score - candidates[1].score >= _MIN_LEAD
    return best if is_supported and has_lead else None


def _compute_log_priors(rates_hz: Array, stated_hz: tuple[float, float] | None) -> tuple[Array, Array]:
    """Return the log prior of each rate, and whether the stated speed predicts it."""
    if stated_hz is None:
        return -0.5 * (np.log(rates_hz / _TYPICAL_HZ) / _TYPICAL_LOG_SPREAD) ** 2, np.zeros(len(rates_hz), bool)
    low_hz, high_hz = stated_hz
    is_predicted = (rates_hz >= min(low_hz, (low_hz + high_hz) / 2 * (1 - MAX_SLIP))) & (rates_hz <= high_hz)
    return np.where(is_predicted, np.where(rates_hz < low_hz, _SLIP_LOG_PRIOR, 0), _OTHER_SPEED_LOG_PRIOR), is_predicted


def _select_highest_lines(line_set: LineSet, max_hz: float) -> LineSet:
    """Return up to `_MAX_LINES` lines below `max_hz`, by decreasing height above the floor."""
    lines = line_set.lines
    indices = np.flatnonzero(lines.hz < max_hz)
    indices = indices[np.argsort(-lines.height_db[indices])[:_MAX_LINES]]
    return replace(line_set, lines=SpectralLines(lines.hz[indices], lines.power[indices], lines.height_db[indices]))


def _merge_multiples(candidates: list[SpeedCandidate]) -> list[SpeedCandidate]:
    """Add each candidate that is a multiple of a slower one, such as a blade-pass rate, to the slower one."""
    merged: list[SpeedCandidate] = []
    for candidate in sorted(candidates, key=lambda candidate: candidate.hz):
        for index, shaft in enumerate(merged):
            order = round(candidate.hz / shaft.hz)
            if shaft.has_fundamental and abs(candidate.hz / (order * shaft.hz) - 1) < _MULTIPLE_TOLERANCE:
                orders = shaft.orders | {order * harmonic for harmonic in candidate.orders}
                merged[index] = replace(shaft, evidence=shaft.evidence + candidate.evidence, orders=orders)
                break
        else:
            merged.append(candidate)
    return merged


def _penalize_defect_rates(candidates: list[SpeedCandidate]) -> list[SpeedCandidate]:
    """Lower the prior of each candidate that could be the rate of a bearing defect on a slower candidate's shaft."""
    shafts_hz = np.array([shaft.hz for shaft in candidates if shaft.has_fundamental and len(shaft.orders) > 2])
    penalized = []
    for candidate in candidates:
        ratios = candidate.hz / shafts_hz
        is_defect_rate = ((ratios > _DEFECT_ORDER_RANGE[0]) & (ratios < _DEFECT_ORDER_RANGE[1])).any()
        penalty = _DEFECT_LOG_PRIOR if is_defect_rate and not candidate.is_predicted else 0
        penalized.append(replace(candidate, log_prior=candidate.log_prior + penalty))
    return penalized


class _LineMatcher:
    """The matches between the lines of one spectrum and the orders of every candidate rate."""

    def __init__(self, line_set: LineSet, rates_hz: Array, ignore_mains: bool) -> None:
        self._line_set = line_set
        self._hz = hz = line_set.lines.hz
        self._errors_hz = compute_frequency_error_hz(hz, line_set.bin_hz)
        is_mains = np.any([is_mains_harmonic(hz, line_set.bin_hz, mains_hz) for mains_hz in MAINS_HZ], axis=0)
        self._is_neutral = is_mains & ignore_mains
        orders = np.rint(hz / rates_hz[:, None])
        z_scores = (hz - orders * rates_hz[:, None]) / self._errors_hz
        is_match = (np.abs(z_scores) < 3) & (orders >= 1) & (orders <= MAX_ORDER)
        self._rate_indices, self._line_indices = np.nonzero(is_match)
        self._orders = orders[is_match]
        chance = math.sqrt(2 * math.pi) * self._errors_hz * self._estimate_line_density()
        self._likelihood_ratios = np.exp(-0.5 * z_scores[is_match] ** 2) / chance[self._line_indices]
        self._is_observable = np.outer(rates_hz, np.arange(1, MAX_ORDER + 1)) < line_set.max_hz

    def _estimate_line_density(self) -> Array:
        """Return, around each line, the number of lines per hertz that are about as high or higher."""
        height_db = self._line_set.lines.height_db
        radius_hz = np.maximum(_DENSITY_BINS * self._line_set.bin_hz, _DENSITY_FRACTION * self._hz)
        is_near = np.abs(self._hz[:, None] - self._hz) < radius_hz[:, None]
        counts = (is_near & (height_db >= height_db[:, None] - _DENSITY_MARGIN_DB)).sum(axis=1)
        return counts / (radius_hz + np.minimum(radius_hz, self._hz))

    def compute_evidence(self) -> Array:
        """Return the weighted log-likelihood ratio of each rate, shape ``(rate_count,)``."""
        ratios = self._likelihood_ratios
        ratios = np.where(self._is_neutral[self._line_indices], np.minimum(ratios, 1), ratios)
        by_profile = []
        for peak_probability, corner_order in _DETECTION_PROFILES:
            probabilities = peak_probability / (1 + (np.arange(1, MAX_ORDER + 1) / corner_order) ** 2) + 0.02
            odds = (probabilities / (1 - probabilities))[self._orders.astype(int) - 1]
            matched = np.bincount(self._rate_indices, np.log1p(ratios * odds), len(self._is_observable))
            by_profile.append(matched + self._is_observable @ np.log1p(-probabilities))
        evidence = np.logaddexp.reduce(by_profile, axis=0) - math.log(len(by_profile))
        # A spectrum without the shaft's lines says nothing against the lines of the other spectrum.
        return np.maximum(evidence, 0) * (_ENVELOPE_WEIGHT if self._line_set.is_envelope else 1)

    def get_matches(self, rate_index: int) -> Array:
        """Return the order, frequency and frequency error of one rate's non-neutral lines, shape ``(3, count)``."""
        mask = (self._rate_indices == rate_index) & ~self._is_neutral[self._line_indices]
        indices = self._line_indices[mask]
        return np.stack([self._orders[mask], self._hz[indices], self._errors_hz[indices]])

    def has_fundamental(self, rate_index: int) -> bool:
        return not self._line_set.is_envelope and 1 in self.get_matches(rate_index)[0]

    def neutralize_lines(self, rate_index: int) -> None:
        self._is_neutral[self._line_indices[self._rate_indices == rate_index]] = True
