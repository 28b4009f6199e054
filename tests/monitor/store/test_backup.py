"""`machinear backup`, and restoring from its copy."""

import shutil
import threading
from pathlib import Path

import pytest
from plant import Plant, wait_until

from machinear.monitor.store import Store, backup, is_store


def test_backup_of_live_store_has_data_that_is_only_in_the_log(builder, cli, tmp_path):
    builder.add_alarm("a1")
    store = builder.flush()
    store.mark_alarm("a1", True)
    assert b"change a1" not in (store.directory / "monitor.sqlite").read_bytes()

    assert cli("backup", store.directory, "copy").code == 0

    assert Store(tmp_path / "copy").alarms() == store.alarms()
    assert Store(tmp_path / "copy").list_audit_entries() == store.list_audit_entries()


def test_backup_during_writes_is_one_consistent_snapshot(builder, tmp_path):
    stop_event = threading.Event()

    def write_pairs():
        count = 0
        while not stop_event.is_set():
            count += 1
            builder.add_row(count)
            builder.add_alarm(f"a{count}")
            builder.flush()

    thread = threading.Thread(target=write_pairs)
    thread.start()
    try:
        wait_until(builder.writer.store.alarms)
        for index in range(5):
            backup.back_up_store(builder.writer.directory, tmp_path / str(index))
    finally:
        stop_event.set()
        thread.join()

    for index in range(5):
        copy = Store(tmp_path / str(index))
        assert len(list(copy.iter_rows())) == copy.count_alarms()["all"] > 0


def test_backup_copies_other_files_with_their_permissions(builder, cli, tmp_path):
    directory = builder.writer.directory
    key_path = directory / "opcua" / "key.pem"
    key_path.parent.mkdir()
    key_path.write_text("private")
    for path in (key_path, directory / "monitor.sqlite"):
        path.chmod(0o600)

    cli("backup", directory, "copy")

    files = {path.name: path.stat().st_mode & 0o777 for path in (tmp_path / "copy").rglob("*") if path.is_file()}
    assert files == {"key.pem": 0o600, "monitor.sqlite": 0o600}
    assert (tmp_path / "copy/opcua/key.pem").read_text() == "private"


def test_backup_does_not_migrate(cli, tmp_path):
    directory = shutil.copytree(Path(__file__).parents[2] / "released/1/store", tmp_path / "old")

    assert cli("backup", directory, "copy").code == 0

    for name in ("old", "copy"):
        assert Store(tmp_path / name, migrate=False).query("PRAGMA user_version") == [{"user_version": 1}]


@pytest.mark.parametrize(
    ("source", "destination", "reason"),
    [
        pytest.param("store", "store/copy", "inside the store", id="inside"),
        pytest.param("store", "used", "not an empty directory", id="not empty"),
        pytest.param("store", "used/notes.txt", "not an empty directory", id="file"),
        pytest.param("used", "copy", "not a monitor's store", id="no store"),
    ],
)
def test_unusable_path_is_refused(builder, cli, tmp_path, source, destination, reason):
    (tmp_path / "used").mkdir()
    (tmp_path / "used/notes.txt").write_text("notes")

    result = cli("backup", source, destination)

    assert result.code == 2
    assert reason in result.err
    assert (tmp_path / "used/notes.txt").read_text() == "notes"


def test_damaged_database_gives_no_backup(builder, cli, tmp_path):
    for index in range(2000):
        builder.add_row(index)
    builder.flush().query("PRAGMA wal_checkpoint(TRUNCATE)")
    damaged = shutil.copytree(builder.writer.directory, tmp_path / "damaged")
    with (damaged / "monitor.sqlite").open("r+b") as file:
        file.seek(-8192, 2)
        file.write(bytes(8192))

    result = cli("backup", damaged, "copy")

    assert result.code == 2
    assert "is damaged" in result.err
    assert not is_store(tmp_path / "copy")


def test_failure_halfway_leaves_destination_empty(builder, cli, tmp_path, monkeypatch):
    def fail_copy(*_):
        raise OSError("No space left on device")

    (builder.writer.directory / "notes.txt").touch()
    (tmp_path / "copy").mkdir()
    monkeypatch.setattr(shutil, "copyfileobj", fail_copy)

    assert cli("backup", "store", "copy").code == 2
    assert list((tmp_path / "copy").iterdir()) == []


@pytest.mark.server
def test_monitor_resumes_from_restored_backup_with_its_false_mark(cli, tmp_path):
    with Plant(tmp_path) as plant:
        plant.configure("folder:incoming")
        plant.write_recording("incoming/1.wav", ("bearing", 15))
        with plant.run_monitor():
            wait_until(lambda: len(plant.store.list_rows("m1")) == 15)
            [alarm] = plant.store.alarms()
            plant.store.mark_alarm(alarm["id"], False)
            assert cli("backup", "data", "copy").code == 0
        shutil.rmtree(tmp_path / "data")

        assert cli("backup", "copy", "data").code == 0

        plant.write_recording("incoming/2.wav", ("bearing", 10))
        with plant.run_monitor():
            wait_until(lambda: len(plant.store.list_rows("m1")) >= 25)
        assert [row["label"] for row in plant.store.iter_rows()] == ["anomalous"] * 15 + ["normal"] * 10
        assert [(one["id"], one["adapted"]) for one in plant.store.alarms()] == [(alarm["id"], True)]
        assert plant.store.get_clip(alarm["id"]).startswith(b"fLaC")
        assert plant.store.mark_alarm(alarm["id"], None)["adaptation"]["after"] == 1
