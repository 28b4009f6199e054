"""What the alarm rules keep across a restart."""

from dataclasses import dataclass, field

from machinear.alarms.coast_down import CoastDownFilter
from machinear.alarms.cusum import ChangeTest, Cusum, ScoreBaseline
from machinear.alarms.records import Alarm, Condition, Observation
from machinear.core import Row
from machinear.runtime.serialization import deserialize


@dataclass(slots=True)
class RuleState:
    """The state of one `AlarmRules`. The store holds its field names, and those of its parts.

    Attributes:
        recently_cleared: The last alarms that cleared, by which flapping is recognised.
        change_tests: One for each change that has evidence and no alarm.
        shift_test: Tests the mean score, whatever the cause.
        recurrence_test: Tests whether sound that is tolerated as interference recurs at one frequency.
        condition_tests: One for each `Condition` value that has evidence and no alarm.
        muffled_s: How much longer a loss of sound is attributed to the microphone.
    """

    active: list[Alarm] = field(default_factory=list)
    recently_cleared: list[Alarm] = field(default_factory=list)
    change_tests: list[ChangeTest] = field(default_factory=list)
    shift_test: Cusum = field(default_factory=Cusum)
    baseline: ScoreBaseline = field(default_factory=ScoreBaseline)
    recurrence_test: Cusum = field(default_factory=Cusum)
    condition_tests: dict[str, Cusum] = field(default_factory=dict)
    coast_down: CoastDownFilter = field(default_factory=CoastDownFilter)
    muffled_s: float = 0.0


def load_rule_state(stored: Row) -> RuleState:
    """Return the state that this version stored, or migrate the one in a store of schema 2."""
    if "suspects" not in stored:
        return deserialize(stored, RuleState)
    coasting = stored["coasting"]
    return RuleState(
        active=[_migrate_alarm(alarm) for alarm in stored["active"]],
        recently_cleared=[_migrate_alarm(alarm) for alarm in stored["ended"]],
        # The first entry pools all changes, and has no counterpart.
        change_tests=[_migrate_change_test(test) for test in stored["suspects"][1:]],
        condition_tests={name: _migrate_cusum(test, "lasting_s") for name, test in stored["states"].items()},
        coast_down=CoastDownFilter(
            _migrate_observations(coasting), coasting["usual_db"], coasting["quiet_s"], coasting["starting"]
        ),
    )


def _migrate_observations(stored: Row) -> list[Observation]:
    return [Observation(*values) for values in stored["signs"]]


def _migrate_cusum(stored: Row, value_key: str) -> Cusum:
    return Cusum(stored[value_key], stored["began"], _migrate_observations(stored))


def _migrate_change_test(stored: Row) -> ChangeTest:
    intermittent = _migrate_cusum(stored, "returning_s")
    return ChangeTest(intermittent.observations[-1], _migrate_cusum(stored, "lasting_s"), intermittent)


def _migrate_alarm(stored: Row) -> Alarm:
    unchanged_keys = ("kind", "began", "raised", "hold_s", "quiet_s", "recent_score", "cleared", "id")
    return Alarm(
        **{key: stored[key] for key in unchanged_keys},
        observations=_migrate_observations(stored),
        is_intermittent=stored["returning"],
        recurrence_weight=stored["weight"],
        condition=Condition(stored["matter"]) if stored["matter"] else None,
    )
