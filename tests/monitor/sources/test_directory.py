"""A watched directory, with files that arrive late, in parts, or twice."""

import os
import shutil
import time

import pytest
from plant import NOON, Plant, matches_predict, simulate_audio, wait_until

from machinear.io.recordings import encode
from machinear.monitor.sources import directory


@pytest.fixture
def plant(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "SETTLED_S", 0.2)
    with Plant(tmp_path) as plant:
        plant.configure("folder:incoming", "off_delay = 3")
        yield plant


def wait_for_rows(plant, count):
    wait_until(lambda: len(plant.store.list_rows("m1")) >= count, f"{count} rows")
    return plant.store.list_rows("m1")


def test_each_recording_is_processed_once_and_invalid_ones_are_skipped(plant):
    paths = [plant.write_recording("incoming/a.wav", ("healthy", 4.2))]
    (plant.directory / "incoming/b.wav").write_text("no sound")
    with plant.run_monitor():
        assert "b.wav" in wait_until(lambda: plant.find_active_alarm("sensor"))["message"]
    paths.append(plant.write_recording("incoming/c.wav", ("healthy", 3), seed=7))
    with plant.run_monitor():
        wait_for_rows(plant, 7)
        wait_until(lambda: not plant.find_active_alarm("sensor"))
        assert matches_predict(plant, "motor", paths)
        plant.write_recording("incoming/c.wav", ("healthy", 3), ("healthy", 2), seed=7)
        wait_for_rows(plant, 9)
        assert matches_predict(plant, "motor", paths)
        os.rename(plant.directory / "incoming", plant.directory / "gone")
        assert "missing" in wait_until(lambda: plant.find_active_alarm("sensor"))["message"]


def test_state_is_waiting_before_the_first_recording(plant):
    with plant.run_monitor() as monitor:
        assert monitor.sensors[0].get_status()["state"] == "waiting"


def test_timeout_without_new_recordings_raises_sensor_alarm(plant):
    plant.configure("folder:incoming", "timeout = 1")
    plant.write_recording("incoming/a.wav", ("healthy", 1))
    with plant.run_monitor():
        assert "no new recording" in wait_until(lambda: plant.find_active_alarm("sensor"))["message"]


def test_out_of_order_healthy_recording_clears_no_alarm_after_restart(plant):
    with plant.run_monitor():
        plant.write_recording("incoming/20250331T120000Z.wav", ("bearing", 10))
        wait_for_rows(plant, 10)
    with plant.run_monitor():
        plant.write_recording("incoming/20250331T110000Z.wav", ("healthy", 10))
        wait_for_rows(plant, 20)
        assert plant.find_active_alarm("detector")
        plant.write_recording("incoming/20250331T120010Z.wav", ("healthy", 10))
        wait_until(lambda: not plant.find_active_alarm("detector"))
    assert len(plant.store.alarms()) == 1


def test_out_of_order_faulty_recording_raises_an_active_alarm(plant):
    with plant.run_monitor():
        plant.write_recording("incoming/20250331T120000Z.wav", ("healthy", 2))
        wait_for_rows(plant, 2)
        plant.write_recording("incoming/20250331T110000Z.wav", ("bearing", 10))
        wait_for_rows(plant, 12)
    [alarm] = plant.store.alarms()
    assert alarm["began"] == NOON - 3600
    assert alarm["active"]


def test_silent_recording_after_clock_reset_raises_sensor_alarm(plant):
    with plant.run_monitor():
        plant.write_recording("incoming/20250331T120000Z.wav", ("healthy", 2))
        wait_for_rows(plant, 2)
        plant.write_recording("incoming/20000101T000000Z.wav", ("silence", 10))
        assert "silent" in wait_until(lambda: plant.find_active_alarm("sensor"))["message"]


@pytest.mark.parametrize(
    ("move", "name"),
    [(os.rename, "done/a.wav"), (os.rename, "a-done.wav"), (shutil.copyfile, "done/a.wav")],
    ids=["moved", "renamed", "copied"],
)
def test_moved_recording_is_not_reprocessed_but_a_new_one_with_equal_content_is(plant, move, name):
    (plant.directory / "incoming/done").mkdir()
    path = plant.write_recording("incoming/a.wav", ("bearing", 10), ("healthy", 5))
    with plant.run_monitor():
        wait_for_rows(plant, 15)
    move(path, plant.directory / "incoming" / name)
    with plant.run_monitor():
        shutil.copyfile(plant.directory / "incoming" / name, plant.directory / "incoming/b.wav")
        wait_until(lambda: sum(row["path"].endswith("b.wav") for row in plant.store.list_rows("m1")) == 15)
    assert len(plant.store.list_rows("m1")) == 30


@pytest.mark.parametrize(
    ("suffix", "is_preallocated"),
    [("wav", True), ("wav", False), ("flac", True)],
    ids=["preallocated WAV", "growing WAV", "preallocated FLAC"],
)
def test_stalled_copy_is_processed_to_its_end_with_continuous_times(plant, suffix, is_preallocated):
    path = plant.directory / f"a.{suffix}"
    encode(path, simulate_audio(("healthy", 12)), suffix)
    whole = path.read_bytes()
    copy = plant.directory / f"incoming/a.{suffix}"
    part = whole[: len(whole) * 3 // 4]
    copy.write_bytes(part.ljust(len(whole), b"\0") if is_preallocated else part)
    with plant.run_monitor():
        wait_for_rows(plant, 6)
        with open(copy, "r+b") as file:
            file.write(whole)
        rows = wait_for_rows(plant, 12)
    assert matches_predict(plant, "motor", copy)
    assert [row["time"] - rows[0]["time"] for row in rows] == pytest.approx([row["start"] for row in rows], abs=1e-3)
    assert plant.store.alarms() == []


def test_zero_tail_is_silence_and_is_reprocessed_once_filled(plant, monkeypatch):
    monkeypatch.setattr(directory, "STALLED_S", 0.5)
    with plant.run_monitor():
        plant.write_recording("incoming/a.wav", ("healthy", 4), ("silence", 8))
        assert "silent" in wait_until(lambda: plant.find_active_alarm("sensor"))["message"]
        assert [row["score"] is None for row in wait_for_rows(plant, 12)] == [False] * 4 + [True] * 8
        path = plant.write_recording("incoming/a.wav", ("healthy", 4), ("healthy", 8))
        wait_until(lambda: matches_predict(plant, "motor", path))


def test_monitor_downtime_is_a_gap(plant):
    with plant.run_monitor():
        wait_until(plant.store.list_sensors)
    between = time.time()
    with plant.run_monitor():
        [gap] = wait_until(plant.store.list_gaps)
    assert gap["start"] < between < gap["end"]
    assert gap["reason"] == "the monitor was not running"


def test_replayed_directory_is_ordered_by_time(plant, cli):
    for name in ("Off/20250331T120010Z.wav", "On/20250331T120000Z.wav", "On/20250331T120020Z.wav"):
        (plant.directory / "incoming" / name).parent.mkdir(exist_ok=True)
        plant.write_recording(f"incoming/{name}", ("healthy", 1))
    plant.configure("file:incoming")
    cli("monitor", plant.settings)
    assert [row["time"][17:19] for row in plant.store.iter_rows()] == ["00", "10", "20"]


def test_alarm_after_clock_reset_clears_once_the_new_clock_is_confirmed(plant, monkeypatch):
    monkeypatch.setattr("machinear.monitor.sources.files._JITTER_S", 0.1)
    with plant.run_monitor():
        plant.write_recording("incoming/20250331T120000Z.wav", ("healthy", 2))
        wait_for_rows(plant, 2)
        plant.write_recording("incoming/20000101T000000Z.wav", ("bearing", 10))
        wait_until(lambda: plant.find_active_alarm("detector"))
        reset_time = time.time()
        plant.write_recording("incoming/20000101T000010Z.wav", ("healthy", 10))
        wait_until(lambda: not plant.find_active_alarm("detector"))
    [alarm] = plant.store.alarms()
    assert alarm["cleared"] > reset_time - 11
