"""The weekly report, on stores whose contents the test writes itself."""

import shutil
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import pytest
from stores import CYCLE, DAY_S, DETECTOR, HOUR_S, REGRESSOR, SEGMENTER, WEAR, StoreBuilder

from machinear.core import InputError
from machinear.monitor.store import MONITOR_DOWN_REASON, Attribution, Store
from machinear.monitor.weekly import build_report
from machinear.monitor.weekly.findings import list_findings
from machinear.monitor.weekly.summary import Period, summarize_period

START = (time.time() // HOUR_S - 48) * HOUR_S
DAY = Period(START, START + DAY_S, is_current=False)
ALL_CLEAR = "Nothing that was heard needs a look"


class HourlyBuilder(StoreBuilder):
    """Takes times in hours from `START`."""

    def install_sensor(self, name="m1", **fields):
        self.add_sensor(name, (DETECTOR, SEGMENTER, WEAR, CYCLE, REGRESSOR), **fields)
        self.add_audio([-100], name)

    def add_rows(self, hour, count, duration_s, model="motor", **columns):
        for index in range(count):
            self.add_row(hour * HOUR_S + index, model, end=duration_s, **columns)

    def add_audio(self, hours, sensor="m1", *, is_off=False, replay=False, **columns):
        for hour in hours:
            self.writer.add_audio_duration(sensor, START + hour * HOUR_S, HOUR_S, is_off, replay)
            if not is_off:
                self.add_rows(hour, 4, 900, sensor=sensor, replay=replay, **columns)

    def add_gap(self, start_hour, end_hour, reason, sensor="m1"):
        self.writer.set_gap(sensor, START + start_hour * HOUR_S, end_hour and START + end_hour * HOUR_S, reason)

    def summarize_machine(self):
        [machine] = summarize_period(self.flush(), DAY).machines
        return machine

    def list_findings(self):
        return list_findings(summarize_period(self.flush(), DAY))

    def render_day(self):
        return build_report(self.flush(), DAY.start, DAY.end).render_html()


@pytest.fixture
def builder(tmp_path):
    with closing(HourlyBuilder(tmp_path / "store", START)) as builder:
        yield builder


@pytest.fixture
def healthy_builder(builder):
    """One sensor that was normal all day."""
    builder.install_sensor()
    builder.add_audio(range(24))
    return builder


def sum_hours(machine):
    return [round(seconds.sum() / HOUR_S, 3) for seconds in (machine.running_s, machine.stopped_s, machine.missing_s)]


def test_each_hour_is_running_stopped_or_missing_and_replay_is_excluded(builder):
    builder.install_sensor()
    builder.add_audio(range(-5, 10))
    builder.add_audio(range(10, 14), is_off=True)
    builder.add_audio([14], label="unknown", cause="stopped")
    builder.add_audio([15], label="unknown", cause="new speed")
    builder.writer.add_audio_duration("m1", START + 16 * HOUR_S, HOUR_S, False)
    builder.add_rows(16, 12, 900)  # Overlapping rows, of which a quarter are stopped.
    builder.add_rows(16, 4, 900, label="unknown", cause="stopped")
    builder.add_audio(range(17, 30), replay=True)
    builder.add_gap(17, None, "no sound arrives")

    machine = builder.summarize_machine()

    assert sum_hours(machine) == [11.75, 5.25, 7]
    assert machine.unknown_s.sum() == HOUR_S
    assert machine.gaps_s == {"no sound arrives": 7 * HOUR_S}


def test_rows_of_stopped_machine_add_no_running_time_score_or_cycle(builder):
    builder.install_sensor()
    for hour in range(24):
        builder.writer.add_audio_duration("m1", START + hour * HOUR_S, HOUR_S / 2, False)
        builder.writer.add_audio_duration("m1", START + hour * HOUR_S, HOUR_S / 2, True)
        builder.add_rows(hour, 3, 450, running=True)
        builder.add_rows(hour, 1, 450, score=hour, cause="stopped")  # A stop that the detector has learned.
        builder.add_rows(hour, 2, 450, label="unknown", cause="stopped", running=False)
        builder.add_rows(hour, 2, 450, label="anomalous", score=hour, running=False)
        builder.add_rows(hour, 2, 1, "moves", label="press", running=False)

    machine = builder.summarize_machine()

    assert sum_hours(machine) == [9, 15, 0]
    assert machine.scores["motor"].compute_trend() == (0.5, 0.5)
    assert machine.events == []
    assert builder.list_findings() == []


def test_time_before_installation_is_not_missing(builder):
    builder.add_sensor()
    builder.writer.add_audio_duration("m1", START + 19.5 * HOUR_S, HOUR_S / 2, True)
    builder.add_audio([20, 21, 23])

    assert sum_hours(builder.summarize_machine()) == [3, 0.5, 1]


def test_period_before_installation_has_no_finding(builder):
    builder.add_sensor()

    assert builder.list_findings() == []
    assert "No sensor was installed in this period" in builder.render_day()


def test_moves_are_counted_timed_and_compared_with_previous_period(healthy_builder):
    for hour, count, duration_s in [(-3, 50, 2.0), (1, 40, 2.1), (20, 40, 2.3)]:
        healthy_builder.add_rows(hour, count, duration_s, "moves", label="press")

    [event] = healthy_builder.summarize_machine().events
    [finding] = healthy_builder.list_findings()

    assert [event.count, event.mean_s, event.min_s, event.max_s] == pytest.approx([80, 2.2, 2.1, 2.3])
    assert finding.text == "The move 'press' takes 10% longer than in the period before."


def test_cycles_are_counted_timed_and_anomalous_ones_grouped_by_cause(healthy_builder):
    healthy_builder.add_rows(-3, 50, 10, "cell")
    healthy_builder.add_rows(1, 37, 12, "cell", program=1)
    healthy_builder.add_rows(2, 2, 8, "cell", label="anomalous", cause="missing", program=1)
    healthy_builder.add_rows(2, 1, 20, "cell", label="anomalous", cause="delay", program=1)
    healthy_builder.add_rows(3, 5, 100, "cell", label="unknown", program=None)
    healthy_builder.add_rows(3, 2, 30, "cell", label="unknown", program=1)

    [event] = healthy_builder.summarize_machine().events
    page = healthy_builder.render_day()

    assert [event.count, event.mean_s, event.min_s, event.max_s] == [42, 12, 8, 20]
    assert "3 of 42 cycles of cell were anomalous (missing: 2, delay: 1)" in page
    assert "takes 20% longer" in page


def test_regressor_values_are_listed_with_limits(healthy_builder):
    for value, label in [(1450, "estimated"), (1550, "estimated"), (9000, "unknown")]:
        healthy_builder.add_rows(1, 1, 1, "speed", value=value, label=label)

    expected = "<td>speed</td><td>1500</td><td>1450 to 1550</td><td>at least 1400, at most 1600</td>"
    assert expected in healthy_builder.render_day()


def test_wear_has_trend_and_latest_status(healthy_builder):
    for hour, index_db, status in [(1, 1.0, "ok"), (20, 3.0, "watch")]:
        healthy_builder.add_rows(hour, 40, 2, "wear", label="press", score=index_db, status=status, change="+4 dB")
    for move, hour, status in [("press", 0, "learning"), ("press", 19, "unknown"), ("new", 0, "learning")]:
        healthy_builder.add_rows(hour, 90, 2, "wear", label=move, score=None, status=status)

    wear = healthy_builder.summarize_machine().wear["press"]
    [finding] = healthy_builder.list_findings()

    assert (wear.status, wear.compute_trend(), wear.change) == ("watch", (1, 3), "+4 dB")
    assert finding.text == "The move 'press' has changed (watch): +4 dB. Its damage index went from 1.0 to 3.0 dB."
    assert "<td>new</td><td>learning</td><td></td>" in healthy_builder.render_day()


def test_wear_alarm_marked_false_is_reported_with_how_it_ends(healthy_builder):
    healthy_builder.add_rows(23, 9, 2, "wear", label="press", score=10, status="alarm")
    healthy_builder.add_alarm("a1", 23 * HOUR_S, kind="wear", rule="wear:press")
    healthy_builder.flush().mark_alarm("a1", False)

    alarm_finding, trend_finding = healthy_builder.list_findings()

    assert "new baseline" in alarm_finding.text
    assert "10.0 dB" in trend_finding.text
    assert "false alarm, active for 1.0\N{NO-BREAK SPACE}h" in healthy_builder.render_day()


def test_alarm_of_one_move_does_not_hide_wear_of_another(healthy_builder):
    for move in ("press", "eject"):
        healthy_builder.add_rows(23, 9, 2, "wear", label=move, score=5, status="watch")
    healthy_builder.add_alarm("a1", 23 * HOUR_S, kind="wear", rule="wear:press")

    assert [finding.text[:16] for finding in healthy_builder.list_findings()[1:]] == ["The move 'eject'"]


def test_findings_are_ordered_by_urgency(builder):
    for name in ("drifting", "faulty", "healthy", "intermittent"):
        builder.install_sensor(name)
        builder.add_audio(range(12), name)
        builder.add_audio(range(12, 24), name, score=0.9 if name == "drifting" else 0.5)
    builder.install_sensor("silent")
    for sensor, began_h, cleared_h in [("faulty", -30, 30), ("intermittent", 3, 4), ("healthy", -9, -8)]:
        builder.add_alarm(sensor, began_h * HOUR_S, cleared_h * HOUR_S, sensor=sensor)
    builder.add_alarm("later", 25 * HOUR_S, sensor="healthy")

    assert [finding.sensor for finding in builder.list_findings()] == ["faulty", "silent", "intermittent", "drifting"]


def test_active_faults_are_ordered_by_mark_then_score_then_age(builder):
    for name, score, began_h in [("a", 1.5, 9), ("b", 1.5, 2), ("c", 30, 20), ("d", 1.2, 22)]:
        builder.install_sensor(name)
        builder.add_audio(range(24), name)
        builder.add_alarm(name, began_h * HOUR_S, sensor=name, score=score)
    builder.flush().mark_alarm("d", True)

    assert [finding.sensor for finding in builder.list_findings()] == ["d", "c", "b", "a"]


@pytest.mark.parametrize(
    ("score", "threshold", "is_drift"),
    [(0.5, 0.55, False), (0.9, 1, True), (0.9, 50, True)],
    ids=["threshold lowered", "score rises", "score rises under raised threshold"],
)
def test_drift_follows_score_not_threshold(builder, score, threshold, is_drift):
    builder.install_sensor()
    builder.add_audio(range(12))
    builder.add_audio(range(12, 24), score=score, threshold=threshold)

    assert ["drifting" in finding.text for finding in builder.list_findings()] == [True] * is_drift


def test_raised_threshold_is_a_finding_and_its_author_is_named(healthy_builder):
    store = healthy_builder.flush()
    store.set_threshold("m1", "motor", 50, Attribution("anna", "web", "new fan nearby"))

    findings, _, machines = build_report(store).render_html().partition("All machines")

    assert "The threshold of motor is set to 50" in findings
    assert "<td>anna (web)</td><td>changed the threshold of motor from 1 to 50</td><td>new fan nearby</td>" in machines


def test_threshold_is_reported_as_it_was_at_end_of_period(healthy_builder):
    store = healthy_builder.flush()
    store.set_threshold("m1", "motor", 50)
    assert healthy_builder.summarize_machine().overrides == []

    store.query("UPDATE audit SET time = ?", START - DAY_S)
    store.set_threshold("m1", "motor", None)
    assert [entry["threshold"] for entry in healthy_builder.summarize_machine().overrides] == [50]


def test_dead_monitor_is_reported_only_for_periods_after_its_last_heartbeat(healthy_builder):
    healthy_builder.install_sensor(heartbeat=DAY.end)

    assert ALL_CLEAR in healthy_builder.render_day()
    assert "so nothing is watched" in build_report(healthy_builder.flush()).render_html()


@pytest.mark.parametrize("has_resumed", [True, False], ids=["resumed", "still frozen"])
@pytest.mark.parametrize("running_hours", [0, 12], ids=["whole day", "half day"])
def test_monitor_downtime_is_one_finding_and_blames_no_sensor(builder, has_resumed, running_hours):
    for name in ("m1", "m2", "m3"):
        builder.install_sensor(name, heartbeat=1e10 if has_resumed else START + running_hours * HOUR_S)
        builder.add_audio(range(running_hours), name)
        if has_resumed:
            builder.add_gap(running_hours, 30, MONITOR_DOWN_REASON, name)

    [finding] = builder.list_findings()

    assert finding.sensor == "The monitor"
    assert f"for {24 - running_hours}.0\N{NO-BREAK SPACE}h" in finding.text


def test_user_text_is_escaped(builder):
    builder.install_sensor(area="<i>")
    builder.add_audio(range(3))
    builder.add_alarm("a1", HOUR_S, message="<script>")
    for model in ("moves", "wear"):
        builder.add_rows(1, 2, 1, model, label=r"<b>$\x$", status="ok")

    page = build_report(builder.flush(), START - 400 * DAY_S).render_html()

    assert "&lt;script&gt;" in page
    assert not [tag for tag in ("<script>", "<b>", "<i>") if tag in page]


def test_unknown_sensor_is_refused(healthy_builder):
    with pytest.raises(InputError, match=r"no sensor 'b'\. It has: m1"):
        build_report(healthy_builder.flush(), sensors=["b"])


def test_future_period_is_refused(builder):
    with pytest.raises(InputError, match="past period"):
        build_report(builder.flush(), time.time() + HOUR_S)


@pytest.mark.filterwarnings("ignore:.*was migrated")
def test_schema_1_store_is_summarized_from_its_rows(tmp_path):
    store = Store(shutil.copytree(Path(__file__).parents[2] / "released/1/store", tmp_path / "old"))
    rows = store.list_rows("motor")

    period = Period.from_times(rows[0]["time"] - HOUR_S, rows[-1]["time"] + HOUR_S)
    [machine] = summarize_period(store, period, ["motor"]).machines

    assert machine.running_s.sum() == pytest.approx(sum(row["end"] - row["start"] for row in rows))
    assert rows[0]["model"] in machine.scores


def test_query_cost_is_independent_of_history_length(builder, monkeypatch):
    steps = []
    connect = sqlite3.connect

    def connect_with_counter(*arguments, **options):
        connection = connect(*arguments, **options)
        connection.set_progress_handler(lambda: steps.append(1), 10)
        return connection

    def count_steps_after_adding(days):
        for day in days:
            builder.add_audio(range(24 * day, 24 * day + 24, 4))
            builder.add_alarm(str(day), day * DAY_S + HOUR_S, day * DAY_S + 2 * HOUR_S)
            builder.add_gap(24 * day, 24 * day + 0.01, "lost")
        store = builder.flush()
        steps.clear()
        summarize_period(store, DAY)
        return len(steps)

    builder.install_sensor()
    monkeypatch.setattr(sqlite3, "connect", connect_with_counter)

    assert count_steps_after_adding(range(-1, 1)) == pytest.approx(count_steps_after_adding(range(-365, -1)), rel=0.1)
