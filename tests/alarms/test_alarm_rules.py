"""A pattern has one character for each one-second row; see `ROWS`."""

import json
import math
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from machinear.alarms.records import Observation, Policy, is_same_change
from machinear.alarms.replay import WEEK_S, FalseAlarms, count_false_alarms, measure_alarm_delays, replay_rows
from machinear.alarms.rules import AlarmRules

ROWS = {
    ".": {"label": "normal", "score": 0.3},
    "~": {"label": "normal", "score": 0.95},
    "T": {"label": "anomalous", "score": 3.0, "cause": "tone", "change_hz": 3000.0},
    "t": {"label": "anomalous", "score": 3.0, "cause": "band", "change_hz": 3200.0},
    "H": {"label": "anomalous", "score": 6.0, "cause": "tone", "change_hz": 5000.0},
    "K": {"label": "anomalous", "score": 2.0, "cause": "knocks"},
    "k": {"label": "anomalous", "score": 1.5, "cause": "knocks"},
    "w": {"label": "anomalous", "score": 1.05, "cause": "knocks"},
    "_": {"label": "unknown", "score": 2.0, "cause": "stopped"},
    "-": {"label": "normal", "score": 0.1, "cause": "stopped"},
    "!": {"label": "normal", "score": 0.1, "cause": "stopped", "running": True},
    "o": {"label": "anomalous", "score": 9.0, "cause": "spectrum", "running": False},
    "0": {"label": "unknown", "score": None, "cause": "dead"},
    "f": {"label": "unknown", "score": 2.0, "cause": "no signal"},
    "g": {"label": "normal", "score": 0.4, "cause": "gain", "gain_db": -6.0},
    "p": {"label": "normal", "score": 0.5, "cause": "passing"},
    "h": {"label": "normal", "score": 0.8, "cause": "passing", "change_hz": 5000.0},
    "v": {"label": "normal", "score": 0.8, "cause": "passing", "change_hz": 300.0},
    "P": {"label": "unknown", "score": 2.0, "cause": "passing"},
    "m": {"label": "unknown", "score": 2.0, "cause": "microphone"},
    "d": {"label": "unknown", "score": 2.0, "cause": "dropouts"},
    "S": {"label": "anomalous", "score": 4.0, "cause": "spectrum", "change_hz": 6000.0},
    "c": {"label": "anomalous", "score": 5.0, "cause": "spectrum", "change_hz": 400.0, "gain_db": -4.0},
    "?": {"label": "unknown", "score": 2.0, "cause": "new speed"},
}
SCENARIOS = {
    "shorter than the on delay": ("." * 5 + "T" * 7 + "." * 50, []),
    "raised and cleared": ("." * 5 + "T" * 20 + "." * 50, [("fault", 5, 13, 55)]),
    "normal rows count against": ("TTT." * 10, [("fault", 0, 14, None)]),
    "hysteresis": ("T" * 8 + "~" * 60, [("fault", 0, 8, None)]),
    "dead input counts neither way": ("TTTT" + "0" * 100 + "TTTT", [("fault", 0, 108, None)]),
    "one fault with several causes": ("TtK" * 90, [("fault", 0, 11, None)]),
    "weak fault takes longer": ("k" * 20, [("fault", 0, 16, None)]),
    "stop": ("_" * 60 + "." * 10, [("stopped", 0, 8, 63)]),
    "fault after a stop": ("_" * 60 + "K" * 10, [("stopped", 0, 8, 63), ("fault", 60, 68, None)]),
    "stop clears no fault": ("T" * 10 + "_" * 100, [("fault", 0, 8, None), ("stopped", 10, 18, None)]),
    "learned stop": ("T" * 10 + "-" * 100, [("fault", 0, 8, None)]),
    "stop while scheduled to run": ("!" * 10 + "o" * 100, [("stopped", 0, 8, 13)]),
    "speech during a stop": ("_" * 10 + "PPPP____" * 20, [("stopped", 0, 8, None)]),
    "flapping stop": ("__________....." * 20, [("stopped", 0, 8, 13), ("stopped", 15, 23, None)]),
    "weak rows amid speech": ("pp.wp" * 200, []),
    "isolated weak rows": (("k" + "." * 19) * 200, []),
    "intermittent fault": (("KKKK" + "." * 16) * 10, [("fault", 0, 102, None)]),
    "clear rows amid speech": ("pp.Tp" * 200, [("fault", 3, 109, None)]),
    "fault after speech": ("p" * 60 + "K" * 20, [("fault", 60, 68, None)]),
    "muffled microphone": ("mSS" * 20, [("sensor", 0, 20, None)]),
    "dropouts": ("d" * 30, [("sensor", 0, 20, None)]),
    "coast-down and run-up": ("c" * 25 + "_" * 20 + "c" * 25 + "." * 9, [("stopped", 25, 33, 48)]),
    "quiet run between two stops": ("-" + "c" * 12 + "-", [("fault", 1, 13, None)]),
    "coast-down into silence": ("c" * 12 + "0" * 50 + "..", []),
    "no signal": ("f" * 30 + "." * 30, [("sensor", 0, 20, 60)]),
    "quiet fault": ("c" * 40, [("fault", 0, 30, None)]),
    "brief quiet fault": ("c" * 10 + "..", [("fault", 0, 11, None)]),
    "quiet fault after a stop": ("-" * 10 + "c" * 40, [("fault", 10, 40, None)]),
    "fault at a new gain": ("g" * 200 + "c" * 10, [("sensor", 0, 45, None), ("fault", 200, 208, None)]),
    "intermittent quiet fault": (("cccc" + "." * 16) * 10, [("fault", 0, 105, None)]),
    "brief change of gain": ("g" * 40 + "." * 50, []),
    "fault under a sensor alarm": ("g" * 60 + "T" * 10, [("sensor", 0, 45, None), ("fault", 60, 68, None)]),
    "new speed": ("?" * 400 + "." * 40, [("sensor", 0, 300, 430)]),
    "unknown rows clear no fault": ("T" * 10 + "?" * 200, [("fault", 0, 8, None)]),
    "louder second fault": ("T" * 60 + "H" * 100, [("fault", 0, 8, None), ("fault", 60, 68, None)]),
    "quieter second fault": ("T" * 60 + "K" * 100, [("fault", 0, 8, 98), ("fault", 60, 68, None)]),
    "tolerated sound that recurs alike": ("h" * 600 + "." * 200, [("fault", 0, 120, 720)]),
    "tolerated sound that varies": ("hhhv" * 200, []),
    "isolated rows amid unknown interference": ("PPPPPK" * 50, []),
    "fault amid unknown interference": ("PTT" * 10, [("fault", 1, 14, None)]),
    "interference that ends": ("p" * 1200 + "." * 100, []),
    "interference that never ends": ("p" * 2000, [("sensor", 0, 1800, None)]),
}


def make_rows(pattern):
    return [{"start": index, "end": index + 1} | ROWS[character] for index, character in enumerate(pattern)]


def make_score_rows(scores):
    rows = [{"start": 0, "end": 1, "label": "normal", "score": score} for score in scores]
    return [row | {"label": "anomalous", "cause": "band"} if row["score"] > 1 else row for row in rows]


def summarize(alarms):
    return [(alarm.kind, alarm.began, alarm.raised, alarm.cleared) for alarm in alarms]


def replay_pattern(pattern, **settings):
    return summarize(replay_rows(make_rows(pattern), Policy(**settings)))


@pytest.mark.parametrize(("pattern", "expected"), SCENARIOS.values(), ids=SCENARIOS)
def test_pattern_raises_documented_alarms(pattern, expected):
    assert replay_pattern(pattern) == expected


def test_intermittent_second_fault_is_a_second_alarm():
    assert len(replay_pattern("T" * 60 + ("HHHH" + "T" * 16) * 10)) == 2


def test_interference_in_a_third_of_the_time_eventually_raises_an_alarm():
    assert [kind for kind, *_ in replay_pattern(("p" * 10 + "." * 20) * 600)] == ["sensor"]


@pytest.mark.parametrize(("burst_s", "period_s"), [(4, 20), (2, 20), (1, 4), (5, 60), (10, 60), (20, 120)])
def test_intermittent_fault_raises_at_most_two_alarms_and_clears(burst_s, period_s):
    alarms = replay_pattern(("T" * burst_s + "." * (period_s - burst_s)) * (3600 // period_s) + "." * 600)

    assert 1 <= len(alarms) <= 2
    assert alarms[0][2] < (120 if (burst_s, period_s) == (4, 20) else 480)
    assert 3600 - period_s < alarms[-1][3] < 4200


def test_two_days_with_3_percent_transients_raise_no_alarm():
    rng = np.random.default_rng(0)
    pattern = np.full(2 * 86_400, ".")
    for index in 5 * rng.integers(0, len(pattern) // 5, len(pattern) // 45):
        pattern[index : index + rng.choice([1, 1, 1, 2, 3])] = rng.choice(list("THk"))

    assert np.mean(pattern != ".") > 0.03
    assert count_false_alarms(make_rows(pattern), Policy()).count == 0


@pytest.mark.parametrize("median", [0.5, 0.7, 0.85])
def test_healthy_drift_raises_no_alarm_in_eight_hours(median):
    scores = np.random.default_rng(0).normal(np.interp(np.arange(8 * 3600), [3600, 4 * 3600], [0.5, median]), 0.15)

    assert count_false_alarms(make_score_rows(scores), Policy()).count == 0


def test_scores_just_under_the_threshold_accumulate_into_one_alarm():
    scores = np.r_[np.full(100, 0.5), np.random.default_rng(0).uniform(0.94, 1.0, 3600), np.full(200, 0.5)]

    [alarm] = replay_rows(make_score_rows(scores), Policy())

    assert alarm.began == 100
    assert alarm.raised < 300
    assert alarm.cleared > 3700


def test_step_from_low_live_scores_is_one_alarm_that_lasts_as_long_as_the_step():
    scores = np.random.default_rng(0).normal(np.repeat([0.45, 0.87, 0.45], [1000, 3600, 200]), 0.1)

    [alarm] = replay_rows(make_score_rows(scores), Policy())

    assert alarm.began == pytest.approx(1000, abs=5)
    assert alarm.raised < 1120
    assert alarm.cleared > 4600


def test_drift_after_a_night_raises_no_alarm():
    rules = AlarmRules(Policy())
    scores = np.random.default_rng(0).normal(np.repeat([0.5, 0.85], 3600), 0.15)
    times = np.r_[np.arange(3600), 86_400 + np.arange(3600)]

    assert not any(rules.process_row(row, time) for row, time in zip(make_score_rows(scores), times))


def test_melody_of_weak_tones_raises_no_alarm():
    rng = np.random.default_rng(0)
    tones = [ROWS["T"] | {"score": 1.3, "change_hz": 110 * 2 ** (note / 4)} for note in rng.integers(0, 20, 600)]
    rows = [row | {"start": 0, "end": 1} for tone in tones for row in (tone, {"label": "normal", "score": 0.7})]

    assert replay_rows(rows, Policy()) == []


def test_scores_under_the_threshold_of_an_uncalibrated_model_raise_no_alarm():
    assert replay_pattern("~" * 3600, calibrated=False) == []


@pytest.mark.parametrize(
    ("pattern", "threshold", "alarm_count"), [("k" * 60, 2.0, 0), ("~" * 20, 0.5, 1)], ids=["raised", "lowered"]
)
def test_threshold_overrides_the_labels(pattern, threshold, alarm_count):
    assert len(replay_pattern(pattern, threshold=threshold)) == alarm_count


def test_zero_on_delay_raises_on_the_first_anomalous_row():
    assert replay_pattern("..w.", on_s=0) == [("fault", 2, 3, None)]


def test_residual_reveals_a_masked_fault_and_its_end():
    rules = AlarmRules(Policy())
    transitions = []
    for time, (row, residual_row) in enumerate(zip(make_rows("T" * 120), make_rows("." * 20 + "K" * 40 + "." * 60))):

        def score_residual(alarm, residual=Observation.from_row(residual_row, time)):  # noqa: B008
            return residual if alarm.representative.cause == "tone" else None

        transitions += rules.process(Observation.from_row(row, time), score_residual)

    assert summarize(dict.fromkeys(transitions)) == [("fault", 0, 8, None), ("fault", 20, 28, 90)]


def test_historical_rows_raise_alarms_but_clear_none():
    rules = AlarmRules(Policy())
    for time, row in enumerate(make_rows("T" * 10 + "." * 100)):
        rules.process(Observation.from_row(row, time), may_clear=False)

    assert summarize(rules.active) == [("fault", 0, 8, None)]


@pytest.mark.parametrize(("tone_hz", "expected"), [(3100, True), (4600, False), (5200, False)])
def test_tone_matches_only_a_band_that_is_near_it(tone_hz, expected):
    assert is_same_change("band", 3400, "tone", tone_hz) == expected


def test_each_class_of_a_classifier_has_a_separate_alarm():
    labels = ["bearing"] * 60 + ["leak"] * 60 + ["unknown"] * 60
    rows = [{"start": 0, "end": 1, "label": label, "score": 0.9} for label in labels]

    alarms = replay_rows(rows, Policy(threshold=None, bad_labels=("bearing", "leak")))

    assert [(alarm.representative.cause, alarm.cleared) for alarm in alarms] == [("bearing", 98), ("leak", None)]


@pytest.mark.parametrize(("probability", "period_s", "alarm_count"), [(0.7, 10, 0), (0.99, 10, 1), (0.7, 1, 1)])
def test_rows_of_a_classifier_are_weighted_by_probability(probability, period_s, alarm_count):
    labels = ["healthy" if index % period_s else "leak" for index in range(3600)]
    rows = [{"start": 0, "end": 1, "label": label, "score": probability} for label in labels]

    assert len(replay_rows(rows, Policy(threshold=None, bad_labels=("leak",), probabilities=True))) == alarm_count


@given(st.lists(st.tuples(st.sampled_from(list(ROWS)), st.integers(1, 50)), max_size=12), st.integers(1, 40))
def test_restart_from_serialized_state_changes_no_alarm(runs, restart_interval):
    def collect_transitions(should_restart):
        rules = AlarmRules(Policy())
        transitions = []
        for index, row in enumerate(make_rows("".join(character * count for character, count in runs))):
            if should_restart and index % restart_interval == 0:
                rules = AlarmRules(Policy(), json.loads(json.dumps(rules.serialize())))
            transitions += summarize(rules.process_row(row, index))
        return transitions

    assert collect_transitions(should_restart=True) == collect_transitions(should_restart=False)


def test_state_of_a_schema_2_store_continues_and_clears_its_alarm(tmp_path):
    directory = shutil.copytree(Path(__file__).parents[1] / "released/2/store", tmp_path / "store")
    with closing(sqlite3.connect(directory / "monitor.sqlite")) as database:
        [[text]] = database.execute("SELECT value FROM state WHERE key = 'rules:detector'")
    rules = AlarmRules(Policy(), json.loads(text))

    transitions = [
        alarm for row in make_rows("t" * 20 + "." * 30) for alarm in rules.process_row(row, 2e9 + row["start"])
    ]

    assert [(alarm.id, alarm.cleared) for alarm in transitions] == [("c9e23aa8a4", 2e9 + 50)]


def test_stored_state_names_are_stable():
    """Renaming a field needs an entry in its class's `stored_names`."""

    def collect_keys(value):
        if isinstance(value, dict):
            return set(value).union(*map(collect_keys, value.values()))
        return set().union(*map(collect_keys, value)) if isinstance(value, list) else set()

    rules = AlarmRules(Policy())
    for row in make_rows("T" * 10 + "K"):
        rules.process_row(row, row["start"])

    expected = """
        active recently_cleared change_tests shift_test baseline mean weight_s update_time is_shift
        recurrence_test condition_tests coast_down muffled_s
        kind began raised observations hold_s is_intermittent recurrence_weight quiet_s recent_score cleared condition
        id latest continuous intermittent burst_s value onset_time pending reference_db reduced_s is_starting
    """
    assert collect_keys(rules.serialize()) == set(expected.split())
    assert " ".join(Observation._fields) == "time duration_s score cause change_hz change label gain_db is_running"


def test_false_alarm_bound_matches_poisson_quantiles():
    assert FalseAlarms(0, WEEK_S).upper_bound_per_week == pytest.approx(-math.log(0.05))
    assert FalseAlarms(2, WEEK_S / 2).upper_bound_per_week == pytest.approx(2 * 6.296, abs=0.001)
    assert "no false alarm in 5.0 min: at most 6,000 a week" in str(FalseAlarms(0, 300))


@pytest.mark.parametrize(
    ("faulty", "healthy", "expected"),
    [("TT", "", [8, 8]), ("T", ".", [102]), (".", "", [None])],
    ids=["continuous", "intermittent", "undetected"],
)
def test_measure_alarm_delays(faulty, healthy, expected):
    assert measure_alarm_delays(make_rows(faulty), Policy(), make_rows(healthy)) == expected
