"""Sequential tests that accumulate evidence over rows.

Each is a CUSUM (Page, "Continuous inspection schemes", Biometrika 41, 1954). With the log-likelihood ratio as its
increment and a limit of ``ln(n)``, it gives at most one false alarm in ``n`` independent observations on average
(Lorden, "Procedures for reacting to a change in distribution", Annals of Mathematical Statistics 42, 1971).
The statistics here are those sums rescaled to seconds, so that they do not depend on the length of a row.
"""

import math
from dataclasses import dataclass, field

from machinear.alarms.records import DEFAULT_ON_DELAY_S, MIN_ON_DELAY_ROWS, Observation

TIME_TOLERANCE_S = 1e-4  # Row times are rounded, so their sums fall short of a limit by a few microseconds.
FALSE_ALARM_INTERVAL_S = 30 * 86_400  # The target: one false alarm a month for each test.

# The minimum effect size of an intermittent fault, as the fraction of time in which one change is present.
_HEALTHY_DUTY = 0.01  # A detector's threshold passes 99% of healthy rows.
_FAULTY_DUTY = 0.07
_LOG_ODDS_RATIO = math.log(_FAULTY_DUTY * (1 - _HEALTHY_DUTY) / (_HEALTHY_DUTY * (1 - _FAULTY_DUTY)))
REFERENCE_DUTY = math.log((1 - _HEALTHY_DUTY) / (1 - _FAULTY_DUTY)) / _LOG_ODDS_RATIO
"""The duty cycle above which the statistic of an intermittent fault grows: 3%."""

# A shift in the mean score, in units of the threshold. Held-out rows have a median of 0.5, but calibration on one
# session is optimistic, so the healthy mean is estimated from live audio, starting from a pessimistic prior.
_PRIOR_MEAN_SCORE = 0.8  # The drift on another day.
_PRIOR_WEIGHT_S = 30.0
_BASELINE_MEMORY_S = 3600.0  # Follows slow drift, such as warming up. After a longer gap the prior applies again.
_SCORE_STD = 0.2  # From the calibration: the median is 0.5 and the 99th percentile is 1.
_MIN_EFFECT_SIZE = 3 * _SCORE_STD
MAX_SCORE_DEVIATION = 2 * _SCORE_STD  # Clipping makes the test robust to loud transients.
_MIN_REFERENCE_SCORE = 0.75  # Scores far below a threshold that the user has raised must raise no alarm.
_MAX_REFERENCE_SCORE = 0.9  # However slowly a fault grows, a mean at the threshold must raise an alarm.
_SCORE_CORRELATION_S = 10.0  # The background of a factory changes on this time scale.

_MAX_OBSERVATIONS = 40  # Enough to include every name that one fault's rows have.


@dataclass(slots=True)
class Cusum:
    """A cumulative sum that is reflected at zero.

    Attributes:
        onset_time: When it last left zero, which estimates the change point.
        observations: The most recent rows that increased it since then.
    """

    value: float = 0.0
    onset_time: float = 0.0
    observations: list[Observation] = field(default_factory=list)

    def update(self, increment: float, observation: Observation) -> None:
        """Add the evidence of one row."""
        if not self.value:
            self.onset_time = observation.time
        self.value = max(0.0, self.value + increment)
        if not self.value:
            self.observations = []
        elif increment > 0:
            self.observations = [*self.observations[1 - _MAX_OBSERVATIONS :], observation]

    def has_reached(self, limit: float) -> bool:
        return self.value > 0 and self.value >= limit - TIME_TOLERANCE_S


@dataclass(slots=True, eq=False)
class ChangeTest:
    """Tests whether one change, a cause at a frequency, is a fault: either continuous or intermittent.

    Attributes:
        latest: The last row with this change.
        continuous: Weighted seconds with the change, less seconds without it.
        intermittent: Weighted seconds with the change, in excess of `REFERENCE_DUTY`.
        burst_s: Length of the current burst.
    """

    latest: Observation
    continuous: Cusum = field(default_factory=Cusum)
    intermittent: Cusum = field(default_factory=Cusum)
    burst_s: float = 0.0

    @property
    def is_idle(self) -> bool:
        return not (self.continuous.value or self.intermittent.value)

    def add_present(self, observation: Observation, weight: float, on_delay_s: float) -> None:
        """Count a row that has the change. `weight`, in (0, 1], is how clear it is."""
        # The rows of one burst are not independent, so only its start counts as a recurrence.
        max_burst_s = max(on_delay_s, DEFAULT_ON_DELAY_S) / 2
        counted_s = max(0.0, min(observation.duration_s, max_burst_s - self.burst_s))
        self.burst_s += counted_s
        self.latest = observation
        self.continuous.update(weight * observation.duration_s, observation)
        self.intermittent.update((weight - REFERENCE_DUTY) * counted_s, observation)

    def add_absent(self, observation: Observation) -> None:
        """Count a row that does not have the change."""
        self.burst_s = max(0.0, self.burst_s - observation.duration_s)
        self.continuous.update(-observation.duration_s, observation)
        self.intermittent.update(-REFERENCE_DUTY * observation.duration_s, observation)


@dataclass(slots=True)
class ScoreBaseline:
    """The healthy mean score, in units of the threshold, which parameterises the Gaussian CUSUM for a shift.

    Attributes:
        weight_s: The seconds of audio that `mean` rests on.
        update_time: The time of the last row in it.
    """

    mean: float = _PRIOR_MEAN_SCORE
    weight_s: float = _PRIOR_WEIGHT_S
    update_time: float = 0.0

    @property
    def reference_score(self) -> float:
        """The score above which the statistic grows: halfway to the smallest shift that must be detected."""
        return max(_MIN_REFERENCE_SCORE, min(_MAX_REFERENCE_SCORE, self.mean + _MIN_EFFECT_SIZE / 2))

    def update(self, relative_score: float, observation: Observation) -> None:
        """Add a row to the moving average."""
        if abs(observation.time - self.update_time) > _BASELINE_MEMORY_S:
            self.mean = _PRIOR_MEAN_SCORE
            self.weight_s = _PRIOR_WEIGHT_S
        total_s = self.weight_s + observation.duration_s
        self.mean += (min(relative_score, 1.0) - self.mean) * observation.duration_s / total_s
        self.weight_s = min(_BASELINE_MEMORY_S, total_s)
        self.update_time = observation.end_time

    def compute_increment(self, relative_score: float, duration_s: float) -> float:
        """Return a row's evidence for a shift."""
        deviation = relative_score - self.reference_score
        return duration_s * max(-MAX_SCORE_DEVIATION, min(MAX_SCORE_DEVIATION, deviation))

    def compute_limit(self, on_delay_s: float) -> float:
        """Return the limit for the sum of the increments. It is higher the closer `mean` is to the reference."""
        effect_size = min(_MIN_EFFECT_SIZE, 2 * (self.reference_score - min(self.mean, _PRIOR_MEAN_SCORE)))
        limit = _compute_limit(max(_SCORE_CORRELATION_S, on_delay_s / MIN_ON_DELAY_ROWS)) * _SCORE_STD**2 / effect_size
        return max(limit, on_delay_s * MAX_SCORE_DEVIATION)


def compute_intermittent_limit(on_delay_s: float) -> float:
    """Return the limit for `ChangeTest.intermittent`: that of a Bernoulli CUSUM."""
    return _compute_limit(max(on_delay_s, DEFAULT_ON_DELAY_S) / MIN_ON_DELAY_ROWS) / _LOG_ODDS_RATIO


def _compute_limit(observation_s: float) -> float:
    """Return Lorden's limit times the duration of one independent observation."""
    return observation_s * math.log(max(math.e, FALSE_ALARM_INTERVAL_S / observation_s))
