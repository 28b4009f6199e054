"""From rows to alarms. Pure logic, shared by the monitor and by replays.

All delays count seconds of audio, so time without audio counts neither for nor against an alarm.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from machinear.alarms import cusum
from machinear.alarms.cusum import TIME_TOLERANCE_S, ChangeTest, Cusum, ScoreBaseline
from machinear.alarms.records import (
    DEFAULT_ON_DELAY_S,
    FAULT,
    SENSOR,
    STOPPED,
    Alarm,
    Condition,
    Observation,
    Policy,
)
from machinear.alarms.state import RuleState, load_rule_state
from machinear.core import UNKNOWN, Cause, Row
from machinear.runtime.serialization import serialize

DEAD = "dead"
"""The cause to give a row of a dead input, for which the caller raises its own alarm."""

type ResidualScorer = Callable[[Alarm], Observation | None]
"""Scores the current row with a detector that takes an alarm's sound as normal. Returns None if it cannot."""

_CLEAR_SCORE = 2.0  # In units of the threshold. Healthy rows do not reach it, even on another day.
_CLEAR_PROBABILITY = 0.9
_MIN_WEIGHT = 0.1  # Even the least clear anomalous rows raise an alarm if they persist.
_UNKNOWN_CLASS_WEIGHT = 0.5  # A classifier's `unknown` is as likely interference as a fault.
_MAX_CHANGE_TESTS = 12  # Bounds the cost of a row under varying interference.
# Collecting evidence costs as much as scoring, so slow tests ask for it only as they approach their limits.
_MIN_SHIFT_PROGRESS = 0.1
_MAX_EVIDENCE_LEAD_S = 60.0

_LONG_HOLD_S = 120.0  # For faults that are absent from many rows: intermittent ones and small shifts.
_INTERMITTENT_RECURRENCE_WEIGHT = 20.0  # Holds an alarm whose change is present for 5% of the time.
_RESTART_S = 3.0  # Running for this long ends a stop.
_MAX_STOP_HOLD_S = 60.0
_MAX_HOLD_S = 3600.0
_FLAPPING_HOLD_RATIO = 20  # An alarm that returns within this many hold times is flapping.
_RECENTLY_CLEARED_COUNT = 6
_MASKING_SCORE_RATIO = 0.7  # A change can hide another that scores up to 1 / 0.7 times as much.
_RECENT_SCORE_SMOOTHING = 1 / 8

_CONDITION_DELAYS_S = {
    Condition.STOPPED: 0.0,
    Condition.DEGRADED_SIGNAL: 20.0,  # Longer than a person stands in front of a microphone.
    Condition.SENSOR_DRIFT: 45.0,  # Longer than a brief change of load.
    Condition.OUT_OF_RANGE: 300.0,  # Longer than a ramp between two learned speeds.
    Condition.INTERFERENCE: 1800.0,  # Longer than a conversation.
}
_INTERFERENCE_DECAY = 1 / 3  # Interference accumulates if it is present for more than a quarter of the time.
_INTERFERENCE_ERROR_RATE = 0.25  # Anomalous rows that music causes, for each row that it makes unknown.
_RECURRENCE_DELAY_S = 120.0  # Speech and music do not stay at one frequency for this long.
_RECURRENCE_PENALTY = 4.0  # The sound must be present in more than four rows of five.
_DEGRADED_CAUSES = (Cause.MICROPHONE, Cause.NO_SIGNAL, Cause.CLIPPED, Cause.COMPRESSED, Cause.DROPOUTS)
_OUT_OF_RANGE_CAUSES = (Cause.NEW_SPEED, Cause.NEW_STATE, Cause.SHORT, Cause.PASSING)
_MUFFLED_MEMORY_S = 15.0  # A detector recognises a muffled microphone in only some rows.
_DRIFT_GAIN_DB = 6.0  # A smaller change of gain may be a change of load, and is given more time.
_MAX_DRIFT_WEIGHT = 2.0


@dataclass(slots=True)
class Debouncer:
    """On and off delays for a binary state. Each counts seconds for the transition, less seconds against it.

    Attributes:
        onset_time: When the pending transition began.
    """

    on_s: float
    off_s: float
    elapsed_s: float = 0.0
    onset_time: float = 0.0

    def update(self, is_active: bool, has_problem: bool, time: float, duration_s: float) -> bool:
        """Count an interval that starts at `time`, and return whether the state must toggle."""
        if not self.elapsed_s:
            self.onset_time = time
        if has_problem == is_active:
            self.elapsed_s = max(0.0, self.elapsed_s - duration_s)
            return False
        self.elapsed_s += duration_s
        if self.elapsed_s < (self.off_s if is_active else self.on_s) - TIME_TOLERANCE_S:
            return False
        self.elapsed_s = 0.0
        return True


def compute_min_relevant_score(threshold: float, hysteresis: float, mean_score: float) -> float:
    """Return the score below which a row neither helps to raise an alarm nor keeps one active."""
    return threshold * min(ScoreBaseline(mean_score / threshold).reference_score, 1 - hysteresis)


class AlarmRules:
    """Processes one model's rows in order.

    Args:
        policy: May be replaced between rows.
        state: The result of an earlier `serialize`.

    Attributes:
        is_evidence: Whether the last row counted towards an alarm that is not active yet.
        confirmed: The active fault alarms whose change is present in the last row.
    """

    def __init__(self, policy: Policy, state: Row | None = None) -> None:
        self.policy = policy
        self.is_evidence = False
        self.confirmed: list[Alarm] = []
        self._state = load_rule_state(state) if state else RuleState()
        self._transitions: list[Alarm] = []
        self._may_clear = True

    @property
    def active(self) -> list[Alarm]:
        """The alarms that are raised and not cleared, oldest first."""
        return self._state.active

    @property
    def is_idle(self) -> bool:
        """Whether there is no active alarm and no evidence for one."""
        state = self._state
        has_evidence = (
            state.change_tests or state.condition_tests or state.shift_test.value or state.recurrence_test.value
        )
        return not (state.active or state.coast_down.pending or has_evidence)

    def serialize(self) -> Row:
        """Return the state as plain JSON."""
        return serialize(self._state)

    def process_row(self, row: Row, time: float) -> list[Alarm]:
        """Process a table row that starts at `time`, and return the alarms that it raised or cleared."""
        return self.process(Observation.from_row(row, time))

    def process(
        self, observation: Observation, score_residual: ResidualScorer = lambda _: None, may_clear: bool = True
    ) -> list[Alarm]:
        """Process one row, and return the alarms that it raised or cleared.

        Args:
            observation: The row.
            score_residual: Reveals a second fault under an active alarm.
            may_clear: False for a row that may be older than those before it.
        """
        self.is_evidence = False
        self.confirmed = []
        self._transitions = []
        self._may_clear = may_clear
        if observation.is_running is False or observation.cause in (Cause.STOPPED, Cause.NO_SIGNAL, DEAD):
            self._process_silence(observation)
        else:
            self._process_sound(self._attribute_muffling(observation), score_residual)
        return self._transitions

    def adopt_alarm(self, kind: str, observation: Observation, raised: float, id: str) -> None:
        """Make active an alarm of which only one row is known."""
        condition = None
        if kind == STOPPED:
            condition = Condition.STOPPED
        elif kind == SENSOR:
            condition = _get_unknown_condition(observation.cause) or Condition.SENSOR_DRIFT
        alarm = Alarm(kind, observation.time, raised, [observation], self.policy.off_s, condition=condition, id=id)
        self.active.append(alarm)

    def remove_alarm(self, alarm: Alarm, time: float) -> None:
        """End an active alarm at `time`, whatever its rows say."""
        alarm.cleared = max(time, alarm.raised)
        self.active.remove(alarm)

    def _process_silence(self, observation: Observation) -> None:
        for delayed in self._state.coast_down.record_stop():
            self._process_anomaly(delayed, observation.time)
        is_running = observation.is_running
        if observation.cause == DEAD and is_running is not False:
            return
        if is_running is not None:
            self._test_condition(Condition.STOPPED, observation, is_running)
        elif observation.cause == Cause.NO_SIGNAL:
            self._test_condition(Condition.DEGRADED_SIGNAL, observation, True)
        else:
            self._test_condition(Condition.STOPPED, observation, observation.label == UNKNOWN)

    def _attribute_muffling(self, observation: Observation) -> Observation:
        """Attribute a loss of sound to the microphone if a recent row showed a degraded signal."""
        state = self._state
        state.muffled_s = max(0.0, state.muffled_s - observation.duration_s)
        if observation.label == UNKNOWN and observation.cause in _DEGRADED_CAUSES:
            state.muffled_s = max(_MUFFLED_MEMORY_S, 2 * self.policy.on_s)
        elif observation.cause == Cause.SPECTRUM and observation.change_hz and state.muffled_s:
            return observation._replace(label=UNKNOWN, cause=Cause.MICROPHONE)
        return observation

    def _process_sound(self, observation: Observation, score_residual: ResidualScorer) -> None:
        policy = self.policy
        is_unknown = observation.label == UNKNOWN
        condition = None
        if is_unknown:
            # For a classifier, `unknown` without a cause is a class like any other.
            default_condition = Condition.OUT_OF_RANGE if policy.threshold else None
            condition = _get_unknown_condition(observation.cause) or default_condition
        is_interference = observation.cause == Cause.PASSING
        if not (is_unknown and is_interference):  # Speech beside a stopped machine is not a restart.
            self._test_condition(Condition.STOPPED, observation, False)
        for tested in (Condition.DEGRADED_SIGNAL, Condition.OUT_OF_RANGE):
            self._test_condition(tested, observation, tested == condition)
        if not self._get_alarm(Condition.OUT_OF_RANGE):
            weight = 1.0 if is_interference else _INTERFERENCE_DECAY
            self._test_condition(Condition.INTERFERENCE, observation, is_interference, weight)
        self._test_recurrence(observation)

        if policy.threshold is None:
            is_anomalous = observation.label in policy.bad_labels and not condition
        else:
            is_anomalous = not is_unknown and (observation.score or 0) > policy.threshold
        if is_unknown and not is_anomalous:
            if is_interference:
                self._discount_interference(observation)
            return
        if is_anomalous and policy.threshold is None:
            observation = observation._replace(cause=observation.label or "")
        for released in self._state.coast_down.filter_row(observation, is_anomalous):
            scorer = score_residual if released is observation else lambda _: None
            self._process_anomaly(released, observation.end_time, scorer)
        if is_anomalous:
            self.is_evidence |= bool(self._state.coast_down.pending)
        else:
            self._test_drift(observation)
            self._process_normal(observation)

    def _process_normal(self, observation: Observation) -> None:
        self._count_absent(observation)
        threshold = self.policy.threshold
        relative_score = (observation.score or 0) / threshold if threshold else 0.0
        for alarm in self._get_faults():
            hold_score = self._state.baseline.reference_score if alarm.is_shift else 1 - self.policy.hysteresis
            is_marginal = relative_score > hold_score
            is_recurring = observation.cause == Cause.PASSING and alarm.matches(observation)
            self._count_quiet(alarm, observation, -1.0 if is_marginal or is_recurring else 1.0)
        self._test_shift(observation, observation.end_time)

    def _process_anomaly(
        self, observation: Observation, now: float, score_residual: ResidualScorer = lambda _: None
    ) -> None:
        faults = self._get_faults()
        self.confirmed = []
        unexplained, is_exhaustive = self._attribute_anomaly(observation, score_residual)
        if unexplained:
            self._test_change(unexplained, now)
            self._test_shift(observation, now)
            return
        self._count_absent(observation)
        # A detector names only the strongest change of a row, so a weaker one may still be present.
        masking_score = (observation.score or 0) / _MASKING_SCORE_RATIO if self.policy.threshold else -math.inf
        for alarm in faults:
            is_ruled_out = is_exhaustive and alarm.raised > self.confirmed[-1].raised
            if alarm not in self.confirmed and (is_ruled_out or alarm.recent_score >= masking_score):
                self._count_quiet(alarm, observation, 1.0)

    def _attribute_anomaly(
        self, observation: Observation, score_residual: ResidualScorer
    ) -> tuple[Observation | None, bool]:
        """Confirm the active alarms that explain a row, removing each one's sound from it in turn.

        Returns:
            The change that no alarm explains, if any, and whether the row is normal without the confirmed ones.
        """

        def is_normal(residual: Observation | None) -> bool:
            return bool(residual and (residual.score or 0) <= (self.policy.threshold or 0))

        faults = self._get_faults()[::-1]
        while True:
            alarm = next((fault for fault in faults if fault.matches(observation)), None)
            # The rows of one fault can have several causes.
            alarm = alarm or next((fault for fault in faults if is_normal(score_residual(fault))), None)
            if alarm is None:
                return observation, False
            if alarm in self.confirmed:
                return None, False
            self.confirmed.append(alarm)
            alarm.recent_score += _RECENT_SCORE_SMOOTHING * ((observation.score or 0) - alarm.recent_score)
            self._count_quiet(alarm, observation, -alarm.recurrence_weight)
            residual = score_residual(alarm)
            if residual is None or residual.label == UNKNOWN or is_normal(residual):
                return None, is_normal(residual)
            observation = residual

    def _test_change(self, observation: Observation, now: float) -> None:
        """Count a row for its own change. It says nothing about other changes, which it may mask."""
        policy = self.policy
        tests = self._state.change_tests
        test = next((test for test in tests if observation.matches(test.latest)), None)
        if test is None:
            test = ChangeTest(observation)
            tests.sort(key=lambda other: -other.intermittent.value)
            tests[_MAX_CHANGE_TESTS - 1 :] = [test]
        test.add_present(observation, self._compute_weight(observation), policy.on_s)
        self.is_evidence = True
        if test.continuous.has_reached(policy.on_s):
            # Without an on delay every anomalous row raises an alarm, so each one must also restart the hold time.
            self._raise_fault(test.continuous, now, policy.off_s, recurrence_weight=1.0 if policy.on_s else 1e9)
        elif test.intermittent.has_reached(cusum.compute_intermittent_limit(policy.on_s)):
            self._raise_fault(
                test.intermittent,
                now,
                self._long_hold_s,
                recurrence_weight=_INTERMITTENT_RECURRENCE_WEIGHT,
                is_intermittent=True,
            )

    def _compute_weight(self, observation: Observation) -> float:
        """Return how much an anomalous row counts, from `_MIN_WEIGHT` at the decision boundary to 1."""
        policy = self.policy
        score = observation.score or 0.0
        if policy.threshold:
            weight = (score / policy.threshold - 1) / (_CLEAR_SCORE - 1)
        elif observation.label == UNKNOWN:
            weight = _UNKNOWN_CLASS_WEIGHT
        elif not policy.probabilities:
            weight = 1.0
        else:
            weight = (max(0.0, score - 0.5) / (_CLEAR_PROBABILITY - 0.5)) ** 2
        return min(1.0, max(_MIN_WEIGHT, weight))

    def _test_shift(self, observation: Observation, now: float) -> None:
        policy = self.policy
        if not (policy.threshold and policy.calibrated) or self._get_faults():
            return
        test = self._state.shift_test
        relative_score = (observation.score or 0) / policy.threshold
        baseline = self._state.baseline
        if not test.value:  # The baseline must not absorb a shift that is being tested.
            baseline.update(relative_score, observation)
        increment = baseline.compute_increment(relative_score, observation.duration_s)
        if increment <= 0 and not test.value:
            return
        if _is_varying_interference(observation, test.observations):
            increment = -abs(increment)
        if (observation.score or 0) <= policy.threshold:  # Its cause names what was tolerated, not a change.
            observation = observation._replace(cause="", change_hz=None, change="")
        test.update(increment, observation)
        limit = baseline.compute_limit(policy.on_s)
        self.is_evidence |= increment > 0 and test.value > _MIN_SHIFT_PROGRESS * limit
        if test.has_reached(limit):
            self._raise_fault(test, now, self._long_hold_s, is_shift=True)

    def _test_recurrence(self, observation: Observation) -> None:
        """Raise a fault if nearly every row has passing sound at one frequency: interference would vary or end."""
        test = self._state.recurrence_test
        if not (test.value or observation.cause == Cause.PASSING):
            return
        is_recurring = (
            observation.cause == Cause.PASSING
            and observation.change_hz is not None
            and all(map(observation.matches, test.observations[-1:]))
            and not any(alarm.matches(observation) for alarm in self._get_faults())
        )
        test.update(observation.duration_s * (1 if is_recurring else -_RECURRENCE_PENALTY), observation)
        delay_s = max(self.policy.on_s, _RECURRENCE_DELAY_S)
        self.is_evidence |= is_recurring and test.value > delay_s - _MAX_EVIDENCE_LEAD_S
        if test.has_reached(delay_s):
            self._state.recurrence_test = Cusum()
            self._raise_fault(test, observation.end_time, self._long_hold_s, is_intermittent=True)

    def _discount_interference(self, observation: Observation) -> None:
        """Count a row that interference has masked against every fault test, since it also causes anomalous rows."""
        state = self._state
        discount_s = _INTERFERENCE_ERROR_RATE * observation.duration_s
        state.shift_test.update(-discount_s * cusum.MAX_SCORE_DEVIATION, observation)
        for test in state.change_tests:
            test.continuous.update(-discount_s, observation)
            test.intermittent.update(-discount_s, observation)

    def _count_absent(self, observation: Observation) -> None:
        state = self._state
        for test in state.change_tests:
            test.add_absent(observation)
        state.change_tests = [test for test in state.change_tests if not test.is_idle]

    @property
    def _long_hold_s(self) -> float:
        return max(self.policy.off_s, _LONG_HOLD_S * max(1.0, self.policy.on_s / DEFAULT_ON_DELAY_S))

    def _raise_fault(self, test: Cusum, now: float, hold_s: float, **fields: Any) -> None:
        """Raise an alarm on the evidence of `test`. `fields` are further fields of `Alarm`."""
        state = self._state
        # Changes that are in progress together are one fault under several causes.
        concurrent = [other.continuous for other in state.change_tests if other.continuous.value]
        observations = list(dict.fromkeys(row for part in (test, *concurrent) for row in part.observations))
        began = min(now, *(part.onset_time for part in (test, *concurrent)))
        alarm = Alarm(FAULT, began, now, observations, hold_s, **fields)
        alarm.recent_score = alarm.representative.score or 0.0
        state.change_tests = [other for other in state.change_tests if not alarm.matches(other.latest)]
        state.shift_test = Cusum()
        self._activate(alarm)

    def _test_drift(self, observation: Observation) -> None:
        has_drifted = observation.cause in (Cause.GAIN, Cause.MICROPHONE) and not self._get_alarm(Condition.STOPPED)
        weight = 1.0
        if has_drifted and observation.cause == Cause.GAIN and observation.gain_db:
            weight = min(_MAX_DRIFT_WEIGHT, (observation.gain_db / _DRIFT_GAIN_DB) ** 2)
        self._test_condition(Condition.SENSOR_DRIFT, observation, has_drifted, weight)

    def _test_condition(
        self, condition: Condition, observation: Observation, is_present: bool, weight: float = 1.0
    ) -> None:
        """Count `weight` times a row's duration for or against `condition`."""
        policy = self.policy
        tests = self._state.condition_tests
        if not (policy.states and (is_present or tests or self.active)):
            return
        alarm = self._get_alarm(condition)
        if alarm:
            self._count_quiet(alarm, observation, -alarm.recurrence_weight if is_present else weight)
            return
        test = tests.pop(condition, None) or Cusum()
        test.update(observation.duration_s * (weight if is_present else -weight), observation)
        delay_s = max(policy.on_s, _CONDITION_DELAYS_S[condition])
        self.is_evidence |= is_present and test.value > delay_s - _MAX_EVIDENCE_LEAD_S
        if is_present and test.has_reached(delay_s):
            kind = STOPPED if condition == Condition.STOPPED else SENSOR
            hold_s = min(policy.off_s, _RESTART_S) if kind == STOPPED else policy.off_s
            began = min(test.onset_time, observation.time)
            self._activate(Alarm(kind, began, observation.end_time, test.observations, hold_s, condition=condition))
        elif test.value:
            tests[condition] = test

    def _activate(self, alarm: Alarm) -> None:
        """Add an alarm. If it returns soon after it cleared, hold it through the next pause of that length."""
        max_hold_s = _MAX_STOP_HOLD_S if alarm.kind == STOPPED else _MAX_HOLD_S
        for earlier in self._state.recently_cleared:
            pause_s = alarm.began - (earlier.cleared or 0) + earlier.hold_s
            is_flapping = 0 < pause_s < min(_FLAPPING_HOLD_RATIO * earlier.hold_s, max_hold_s / 2)
            is_same = earlier.condition == alarm.condition and (
                alarm.condition or earlier.matches(alarm.representative)
            )
            if is_flapping and is_same:
                alarm.hold_s = max(alarm.hold_s, 2 * pause_s)
                alarm.recurrence_weight = max(alarm.recurrence_weight, _INTERMITTENT_RECURRENCE_WEIGHT)
        self.active.append(alarm)
        self._transitions.append(alarm)

    def _count_quiet(self, alarm: Alarm, observation: Observation, weight: float) -> None:
        """Count `weight` times a row's duration towards clearing `alarm`."""
        if weight > 0 and not self._may_clear:
            return
        remaining_s = alarm.hold_s - alarm.quiet_s
        alarm.quiet_s = max(0.0, alarm.quiet_s + weight * observation.duration_s)
        if weight > 0 and alarm.quiet_s >= alarm.hold_s - TIME_TOLERANCE_S:
            self.remove_alarm(alarm, observation.time + min(observation.duration_s, remaining_s / weight))
            self._state.recently_cleared = [*self._state.recently_cleared, alarm][-_RECENTLY_CLEARED_COUNT:]
            self._transitions.append(alarm)

    def _get_faults(self) -> list[Alarm]:
        return [alarm for alarm in self.active if alarm.kind == FAULT]

    def _get_alarm(self, condition: Condition) -> Alarm | None:
        return next((alarm for alarm in self.active if alarm.condition == condition), None)


def _is_varying_interference(observation: Observation, earlier: list[Observation]) -> bool:
    """Return whether a row has passing sound, or a tone unlike the `earlier` ones, as in music."""
    if observation.cause != Cause.TONE:
        return observation.cause == Cause.PASSING
    tones = [other for other in earlier if other.cause == Cause.TONE]
    return bool(tones) and not any(map(observation.matches, tones))


def _get_unknown_condition(cause: str) -> Condition | None:
    """Return the condition that an `unknown` row with this `cause` indicates."""
    if cause in _DEGRADED_CAUSES:
        return Condition.DEGRADED_SIGNAL
    return Condition.OUT_OF_RANGE if cause in _OUT_OF_RANGE_CAUSES else None
