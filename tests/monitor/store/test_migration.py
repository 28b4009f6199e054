"""Released stores open whole, and a migration keeps a copy. Never write the files in `tests/released` again."""

import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from stores import StoreBuilder

from machinear import InputError
from machinear.monitor.store import Store, database, schema
from machinear.monitor.store.evidence import Evidence
from machinear.monitor.weekly import build_report

RELEASED = Path(__file__).parents[2] / "released"

pytestmark = pytest.mark.filterwarnings("ignore:.*was migrated")


def copy_released_store(version, tmp_path):
    return shutil.copytree(RELEASED / str(version) / "store", tmp_path / "store")


def dump_database(directory):
    with closing(sqlite3.connect(directory / "monitor.sqlite")) as connection:
        return [schema.read_pragma(connection, "user_version"), *connection.iterdump()]


def assert_records_contain(records, expected):
    """Later versions may add keys."""
    assert [{key: record[key] for key in old} for record, old in zip(records, expected, strict=True)] == expected


@pytest.fixture
def schema_3_store(tmp_path):
    """A monitor wrote it from simulated sound: a motor with two marked alarms, and a robot's cycles."""
    return Store(copy_released_store(3, tmp_path))


@pytest.fixture
def answers():
    return json.loads((RELEASED / "3/store-answers.json").read_text())


def test_schema_3_store_returns_its_rows_and_totals(schema_3_store, answers):
    for sensor, expected in answers["rows"].items():
        assert_records_contain(schema_3_store.list_rows(sensor), expected)
    start = answers["cycle_totals"][0]["time"]
    assert_records_contain(
        schema_3_store.list_hourly_totals("robot", "cell", start, start + 1), answers["cycle_totals"]
    )
    assert_records_contain(
        schema_3_store.query("SELECT * FROM installations ORDER BY sensor"), answers["installations"]
    )


def test_schema_3_store_returns_its_alarms_clip_and_evidence(schema_3_store, answers):
    evidence = map(Evidence.deserialize, schema_3_store.query("SELECT * FROM evidence ORDER BY alarm"))

    assert_records_contain(schema_3_store.alarms(), answers["alarms"])
    assert schema_3_store.get_clip(answers["clip_alarm"]).startswith(b"fLaC")
    assert [list(part.features.shape) for part in evidence] == answers["evidence_shapes"]


def test_schema_3_store_returns_what_users_set(schema_3_store, answers):
    motor = schema_3_store.list_sensors()[0]

    assert_records_contain(schema_3_store.list_audit_entries(), answers["audit"])
    assert [alarm["id"] for alarm in schema_3_store.alarms(state="shelved")] == answers["shelved"]
    assert (motor["area"], motor["models"][0]["threshold"]) == ("Hall 1", 1.25)


def test_report_explains_false_mark_that_a_true_mark_reverted(schema_3_store, answers):
    start = answers["cycle_totals"][0]["time"]

    assert "matches an alarm that is marked true" in build_report(schema_3_store, start, start + 60).render_html()


@pytest.mark.parametrize("version", [1, 2], ids="schema {}".format)
def test_history_copies_database_before_migrating(cli, tmp_path, version):
    directory = copy_released_store(version, tmp_path)
    expected = dump_database(directory)

    result = cli("history", directory)

    copy_directory = directory / "backups" / f"schema-{version}"
    assert result.code == 0
    assert str(copy_directory) in result.err
    assert dump_database(copy_directory) == expected
    assert dump_database(directory)[0] == schema.SCHEMA_VERSION
    assert cli("history", directory).err == ""


@pytest.mark.parametrize("version", [1, 2], ids="schema {}".format)
def test_migrated_store_accepts_rows_and_continues_totals(tmp_path, version):
    context = {"rpm": 1480.0, "state": "drilling", "running": True}
    with closing(StoreBuilder(copy_released_store(version, tmp_path), origin=0)) as builder:
        old_rows = builder.flush().list_rows("motor")
        builder.add_row(old_rows[-1]["time"] + 9, old_rows[0]["model"], sensor="motor", **context)
        store = builder.flush()

    *rows, new_row = store.list_rows("motor")
    [totals] = store.query("SELECT total(count) AS count, total(raw_scores) AS scores FROM hours")
    assert rows == old_rows
    assert new_row.items() >= context.items()
    assert totals == {"count": len(rows) + 1, "scores": pytest.approx(sum(row["score"] for row in [*rows, new_row]))}


def test_migration_recovers_raw_scores_of_pruned_hours(tmp_path):
    directory = copy_released_store(2, tmp_path)
    with closing(sqlite3.connect(directory / "monitor.sqlite")) as connection:
        [expected] = connection.execute("SELECT 2 * total(scores) FROM hours").fetchone()
        connection.executescript("DELETE FROM rows; UPDATE peaks SET threshold = 2")

    assert Store(directory).query("SELECT total(raw_scores) AS sum FROM hours") == [{"sum": pytest.approx(expected)}]


def test_migration_dates_installation_from_first_data(tmp_path):
    store = Store(copy_released_store(1, tmp_path))

    [installation] = store.query("SELECT * FROM installations")
    assert installation["time"] == store.list_rows("motor")[0]["time"]


def test_migration_links_shelf_to_its_alarm(tmp_path):
    directory = copy_released_store(2, tmp_path)
    with closing(sqlite3.connect(directory / "monitor.sqlite")) as connection:
        connection.executescript("""
            DELETE FROM shelves; INSERT INTO shelves SELECT sensor, rule, 1e11, cause, change_hz FROM alarms LIMIT 1;
            UPDATE alarms SET cleared = raised, acknowledged = raised;
        """)

    assert Store(directory).count_alarms()["shelved"] == 1


def test_store_of_running_older_monitor_is_not_migrated(tmp_path, monkeypatch):
    monkeypatch.setattr(database, "_MIGRATION_LOCK_TIMEOUT_S", 0)
    directory = copy_released_store(2, tmp_path)
    expected = dump_database(directory)

    with closing(database.acquire_lock(directory)), pytest.raises(InputError, match="Restart that monitor"):
        Store(directory)

    assert dump_database(directory) == expected


def test_failed_migration_changes_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(schema, "MIGRATIONS", (*schema.MIGRATIONS, "DROP TABLE absent;"))
    directory = copy_released_store(1, tmp_path)
    expected = dump_database(directory)

    with pytest.raises(InputError, match="no such table"):
        Store(directory)

    assert dump_database(directory) == expected


def test_store_is_not_migrated_if_copy_cannot_be_written(tmp_path):
    directory = copy_released_store(2, tmp_path)
    (directory / "backups").touch()

    with pytest.raises(InputError, match="backups"):
        Store(directory)

    assert dump_database(directory)[0] == 2


def test_store_opened_without_migration_is_unchanged(tmp_path):
    directory = copy_released_store(2, tmp_path)
    expected = dump_database(directory)

    store = Store(directory, migrate=False)

    assert store.list_models("motor")[0]["threshold"] == 1.25
    assert store.simulate_threshold("motor", "detector")["heard_s"] > 0
    assert dump_database(directory) == expected
