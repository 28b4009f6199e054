"""Writing, reading and pruning a store, and acting on its alarms."""

import io
import math
import sqlite3
import time
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest
from stores import DAY_S, HOUR_S

import machinear
from machinear import Audio, InputError
from machinear.io.recordings import encode
from machinear.monitor.store import Store, UnknownAlarmError
from machinear.monitor.store.writer import StoreWriter

QUOTA_BYTES = 10 << 20
CLIP_BYTES = 400_000


@pytest.fixture
def store_with_clip(builder):
    """A store whose alarm a1 begins 2 s into a clip of 5 s."""
    flac = io.BytesIO()
    encode(flac, Audio(np.random.default_rng(0).normal(0, 0.1, 40_000), 8000), "flac")
    builder.add_alarm("a1", 2)
    builder.writer.set_clip("a1", builder.origin, flac.getvalue())
    return builder.flush()


@pytest.mark.parametrize(("age_s", "expected"), [(-HOUR_S, "watching"), (60, "dead")], ids=["fresh", "stale"])
def test_sensor_state_depends_on_heartbeat_age(builder, age_s, expected):
    builder.add_sensor(heartbeat=time.time() - age_s)

    assert builder.flush().list_sensors()[0]["state"] == expected


def test_list_rows_returns_newest_rows_with_all_columns(builder):
    builder.add_sensor()
    for index in range(100):
        builder.add_row(index, score=index, threshold=1.5, change="none")

    rows = builder.flush().list_rows("m1", limit=2)

    assert [(row["score"], row["threshold"], row["change"]) for row in rows] == [(98, 1.5, "none"), (99, 1.5, "none")]


def test_wear_trend_keeps_highest_row_of_each_span(builder):
    for index in range(100):
        builder.add_row(index, "wear", label="xy"[index % 2], score=index, status="ok")

    assert [row["score"] for row in builder.flush().get_wear_trends("m1", points=4)["y"]] == [23, 49, 73, 99]


def test_spectrogram_returns_columns_after_since(builder):
    for index in range(100):
        builder.writer.add_spectrogram("m1", 100 + index, 0.5, 4000, np.full((2, 8), -index / 2))

    spectrogram = builder.flush().get_spectrogram("m1", since=198.2)

    assert spectrogram["times"] == [198.5, 199, 199.5]
    assert spectrogram["levels_db"][:, 0].tolist() == [-49, -49.5, -49.5]


def test_iter_rows_filters_by_sensor_model_and_time(builder):
    for index in range(100):
        builder.add_row(index)
        builder.add_row(index, "wear")
        builder.add_row(index, "wear", sensor="m2")

    assert len(list(builder.flush().iter_rows(["m1"], "wear", since=150))) == 50


def test_hourly_totals_count_and_time_cycles(builder):
    for duration_s, label in [(4, "normal"), (5, "normal"), (9, "anomalous"), (60, "unknown")]:
        builder.add_row(duration_s, "cell", end=duration_s, label=label, program=1)
    builder.add_row(65, "cell", end=99, label="unknown", program=None)
    builder.add_row(70, "cell", end=1, program=1, running=False)
    builder.add_row(HOUR_S, "cell", end=7, program=2)

    hours = builder.flush().list_hourly_totals("m1", "cell", 0, DAY_S)

    columns = ("time", "cycle_count", "anomalous_count", "mean_s", "min_s", "max_s")
    assert [[hour[key] for key in columns] for hour in hours] == [[0, 4, 1, 6, 4, 9], [HOUR_S, 1, 0, 7, 7, 7]]


def test_hourly_totals_aggregate_known_values(builder):
    for value in (None, -10.0, math.nan, 20.0):
        builder.add_row(0, "speed", value=value)
    builder.add_row(0, "speed", value=50.0, label="unknown", cause="out of range")
    builder.add_row(0, "speed", value=900.0, label="unknown", cause="other sound")

    [hour] = builder.flush().list_hourly_totals("m1", "speed", 0, DAY_S)

    assert (hour["mean_value"], hour["min_value"], hour["max_value"]) == (20, -10, 50)


def test_hourly_totals_reject_period_over_ten_years(builder):
    with pytest.raises(InputError, match="ten years"):
        builder.flush().list_hourly_totals("m1", "speed", 0, 1e10)


def test_user_actions_survive_monitor_update_of_alarm(builder, store_with_clip):
    store_with_clip.shelve_alarm("a1", HOUR_S)
    store_with_clip.mark_alarm("a1", False)
    builder.add_alarm("a1", 2, cleared_s=10)

    [alarm] = builder.flush().alarms()

    assert alarm["active"] is False
    assert alarm["verdict"] is False
    assert alarm["shelved_until"] > alarm["acknowledged"] > 0
    assert store_with_clip.alarms(pending=True) == []


def test_changed_mark_moves_example_to_other_label(store_with_clip):
    first_path = Path(store_with_clip.mark_alarm("a1", True)["example"])
    second_path = Path(store_with_clip.mark_alarm("a1", False)["example"])

    assert (first_path.parent.name, second_path.parent.name) == ("anomalous", "normal")
    assert list(store_with_clip.directory.rglob("a1.flac")) == [second_path]
    assert machinear.read(second_path).duration_s == 3


def test_removed_mark_deletes_examples(store_with_clip):
    store_with_clip.mark_alarm("a1", True)

    assert store_with_clip.mark_alarm("a1", None)["example"] is None
    assert not list(store_with_clip.directory.rglob("*.flac"))


def test_unknown_alarm_id_is_named_in_error(store_with_clip):
    with pytest.raises(UnknownAlarmError, match="no alarm 'b2'"):
        store_with_clip.acknowledge_alarm("b2")


def test_shelf_of_cleared_acknowledged_alarm_is_listed_until_unshelved(builder):
    builder.add_alarm("older", 0, cleared_s=1)
    builder.add_alarm("shelved", 2, cleared_s=3)
    store = builder.flush()
    store.shelve_alarm("shelved", HOUR_S)
    store.acknowledge_all()

    assert [alarm["id"] for alarm in store.alarms(state="shelved")] == ["shelved"]
    assert store.count_alarms()["shelved"] == 1
    store.shelve_alarm("older", 0)
    assert store.alarms(state="shelved") == []


def test_shelf_of_replayed_alarm_is_listed_after_next_replay(builder):
    builder.add_alarm("a1", replay=True)
    builder.flush().shelve_alarm("a1", HOUR_S)
    builder.writer.reset_sensor("m1", replay=True)

    assert [alarm["id"] for alarm in builder.flush().alarms(state="shelved")] == ["a1"]


def test_quota_deletes_oldest_rows_and_clips_but_no_alarm(builder):
    builder.writer.quota_bytes = QUOTA_BYTES
    for batch in range(40):
        for index in range(1000 * batch, 1000 * batch + 1000):
            builder.add_row(index, score=index, change="x" * 200)
        builder.add_alarm(f"a{batch}")
        builder.writer.set_clip(f"a{batch}", 0, bytes(CLIP_BYTES))
        store = builder.flush()
        assert sum(path.stat().st_size for path in store.directory.iterdir()) <= QUOTA_BYTES

    scores = [row["score"] for row in store.iter_rows()]
    assert scores == list(range(40_000 - len(scores), 40_000))
    assert 5000 < len(scores) < 40_000
    assert len(store.alarms()) == 40
    assert store.get_clip("a0") is None
    assert len(store.get_clip("a39")) == CLIP_BYTES


@pytest.mark.parametrize("has_live_sensors", [False, True], ids=["replay alone", "beside live sensors"])
def test_replay_over_quota_deletes_no_live_data(builder, has_live_sensors):
    builder.writer.quota_bytes = QUOTA_BYTES
    builder.writer.has_live_sensors = has_live_sensors
    for index in range(1000):
        builder.add_row(index)
    builder.add_alarm("a1")
    builder.writer.set_clip("a1", 0, bytes(CLIP_BYTES))
    for batch in range(20):
        for index in range(1000):
            builder.add_row(index, "replayed", replay=True, change="x" * 400)
        builder.add_alarm(f"r{batch}", 0, cleared_s=10, replay=True)
        builder.writer.set_clip(f"r{batch}", 0, bytes(CLIP_BYTES))
        store = builder.flush()

    assert store.get_clip("r0") is None
    assert len(store.get_clip("a1")) == CLIP_BYTES
    assert len(list(store.iter_rows(model="motor"))) == 1000


def test_second_writer_is_refused(builder):
    with pytest.raises(InputError, match="Another monitor"):
        StoreWriter(builder.writer.directory)


def test_directory_without_database_is_refused(tmp_path):
    with pytest.raises(InputError, match="not a monitor's store"):
        Store(tmp_path)


def test_file_that_is_no_database_is_refused(tmp_path):
    (tmp_path / "monitor.sqlite").write_text("not a database, though long enough to have a header" * 5)

    with pytest.raises(InputError, match="cannot be used"):
        Store(tmp_path)


def test_newer_schema_is_refused(builder):
    with closing(sqlite3.connect(builder.writer.directory / "monitor.sqlite")) as connection:
        connection.execute("PRAGMA user_version = 99")

    with pytest.raises(InputError, match="format 99"):
        Store(builder.writer.directory)
