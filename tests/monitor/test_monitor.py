"""The monitor from end to end, on replays and watched directories."""

import json
import signal
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
from plant import NOON, RATE_HZ, RECORDING, Plant, matches_predict, simulate_audio, wait_until

import machinear
from machinear.cli.main import main
from machinear.monitor.outputs import Outbox
from machinear.monitor.sources.lock import WorkLock
from machinear.monitor.store.writer import StoreWriter
from machinear.simulate.motor import motor

FAULT_ONSET = (("healthy", 20), ("bearing", 20))
RESONANCE_HZ = 3300  # Of the simulated bearing fault.

# Produces a row every 50 ms of virtual time, which passes only while the commit loop waits, and then kills itself.
KILLED_MONITOR = """
import os, signal, sys
from machinear.monitor.config import read_config
from machinear.monitor.service import Monitor

class VirtualClock:
    now_ms = 0

    def wait(self, timeout_s):
        for _ in range(round(timeout_s / 0.05)):
            self.now_ms += 50
            row = {"start": 0.0, "end": 0.05, "label": "normal", "score": 0.5, "time": 1e9 + self.now_ms / 1000}
            monitor.writer.add_row(row | {"sensor": "m1", "model": "motor"})
            if self.now_ms >= int(sys.argv[2]):
                os.kill(os.getpid(), signal.SIGKILL)

monitor = Monitor(read_config(sys.argv[1]))
monitor.commit_regularly(VirtualClock())
"""


@pytest.fixture
def plant(tmp_path):
    with Plant(tmp_path) as plant:
        yield plant


@pytest.fixture(scope="module")
def replayed(tmp_path_factory):
    """A plant whose detector and classifier have replayed a fault twice."""
    with Plant(tmp_path_factory.mktemp("replayed")) as plant:
        labels = ["healthy", "bearing"] * 20
        clips = [motor(label, 1, rate_hz=RATE_HZ, severity=3, seed=seed) for seed, label in enumerate(labels)]
        machinear.Classifier().fit(clips, labels).save(plant.directory / "faults.ear")
        plant.write_recording(RECORDING, *FAULT_ONSET, ("healthy", 45.3))
        plant.configure(f"file:{RECORDING}", models='["motor.ear", "faults.ear"]', top='keep_sound = "all"')
        for _ in range(2):
            assert main(["monitor", str(plant.settings)]) == 0
        yield plant


@pytest.mark.parametrize("model", ["motor", "faults"])
def test_second_replay_replaces_the_first_with_the_rows_of_predict(replayed, model):
    assert matches_predict(replayed, model, replayed.directory / RECORDING)


@pytest.mark.parametrize(("kind", "expected_text"), [("detector", "kHz"), ("classifier", "bearing")])
def test_fault_raises_one_explained_alarm_within_ten_seconds(replayed, kind, expected_text):
    [alarm] = replayed.store.alarms(kind=kind)

    assert alarm["began"] - NOON == pytest.approx(20, abs=1)
    assert alarm["raised"] - NOON <= 30
    assert alarm["cleared"] - NOON == pytest.approx(70, abs=4)
    assert expected_text in alarm["message"]
    hz, before_db, after_db = map(np.array, replayed.store.get_alarm(alarm["id"])["spectra"].values())
    assert (after_db - before_db)[abs(hz - RESONANCE_HZ) < 200].mean() > 5


def read_clip(plant, cli, alarm):
    """Return an alarm's clip, its start in the recording, and the same interval of the recording."""
    assert cli("history", plant.directory / "data", "--clip", alarm["id"]).code == 0
    clip = machinear.read(f"{alarm['id']}.flac")
    start_s = alarm["clip_start"] - NOON
    return clip, start_s, machinear.read(plant.directory / RECORDING, start_s, start_s + clip.duration_s)


def test_clip_holds_the_original_samples_around_the_onset(replayed, cli):
    clip, start_s, original = read_clip(replayed, cli, replayed.store.alarms()[0])

    assert start_s <= 11
    assert start_s + clip.duration_s >= 30
    assert np.array_equal(clip.samples, original.samples)


def test_history_exports_the_replayed_rows(replayed, cli):
    store = replayed.directory / "data"

    assert cli("history", store, "-o", "out.csv", "--model", "motor").code == 0

    rows = machinear.read_table("out.csv")
    assert (len(rows), rows[0]["sensor"], rows[0]["path"]) == (85, "m1", str(replayed.directory / RECORDING))
    assert len(json.loads(cli("history", store, "--json", "--since", "2025-03-31 12:01:00Z").out)) == 50
    assert "finished" in cli("history", store).out


def test_keep_sound_off_stores_no_audio(plant, cli):
    plant.write_recording(RECORDING, *FAULT_ONSET, ("silence", 8))
    plant.configure(f"file:{RECORDING}", top="keep_sound = false")

    assert "2 alarms" in cli("monitor", plant.settings).out

    clip_starts = sorted((alarm["kind"], alarm["clip_start"]) for alarm in plant.store.alarms())
    assert clip_starts == [("detector", None), ("sensor", None)]
    assert not any(b"fLaC" in path.read_bytes() for path in (plant.directory / "data").rglob("*.*"))


def test_default_clip_keeps_the_fault_level_but_not_the_waveform(plant, cli):
    plant.write_recording(RECORDING, *FAULT_ONSET)
    plant.configure(f"file:{RECORDING}")
    cli("monitor", plant.settings)

    [alarm] = plant.store.alarms()
    clip, _, original = read_clip(plant, cli, alarm)

    in_band = abs(np.fft.rfftfreq(len(clip.samples), 1 / RATE_HZ) - RESONANCE_HZ) < 200
    actual, expected = (np.fft.rfft(audio.samples)[in_band] for audio in (clip, original))
    assert np.linalg.norm(actual) == pytest.approx(np.linalg.norm(expected), rel=0.3)
    assert abs(np.vdot(actual, expected)) < 0.3 * np.linalg.norm(actual) * np.linalg.norm(expected)


def test_stop_has_a_separate_alarm_and_hides_no_fault_at_restart(plant, cli):
    healthy, faulty = simulate_audio(*FAULT_ONSET).samples.reshape(2, -1)
    stop = np.random.default_rng(0).normal(0, healthy.std() / 30, 20 * RATE_HZ)
    plant.write_audio(RECORDING, np.concatenate([healthy, stop, faulty]))
    plant.configure(f"file:{RECORDING}")

    cli("monitor", plant.settings)

    alarms = [(alarm["kind"], alarm["began"] - NOON, alarm["active"]) for alarm in plant.store.alarms()]
    assert alarms == [("detector", 40, True), ("stopped", 20, False)]


def test_silence_is_a_sensor_alarm_with_a_gap(plant, cli):
    plant.write_recording(RECORDING, ("healthy", 10), ("silence", 20), ("healthy", 10))
    plant.configure(f"file:{RECORDING}")

    cli("monitor", plant.settings)

    [alarm] = plant.store.alarms()
    [gap] = plant.store.list_gaps()
    assert (alarm["kind"], alarm["active"]) == ("sensor", False)
    assert "silent" in gap["reason"]
    assert (gap["start"] - NOON, gap["end"] - NOON) == pytest.approx((10, 30), abs=1.1)
    assert "silent" in cli("history", "data", "--gaps").out


def test_chatter_alarm_names_its_frequency(plant, cli, data):
    plant.configure(f"file:{data}/milling/chatter.flac", "chatter = {rpm = 1656, teeth = 6}", models="[]")

    cli("monitor", plant.settings)

    assert float(plant.store.alarms()[0]["message"].split()[2]) == pytest.approx(899, abs=10)


@pytest.mark.server
def test_delay_shelf_and_acknowledgement_survive_restarts_and_govern_notifications(plant, cli):
    url, messages, _ = plant.start_webhook()
    plant.configure("folder:incoming", "on_delay = 6", "off_delay = 3", "[notify]", f'urls = "{url}"', "remind = 1")

    def process_fault(name, duration_s):
        row_count = len(plant.store.list_rows("m1"))
        plant.write_recording(f"incoming/{name}.wav", ("bearing", duration_s))
        wait_until(lambda: len(plant.store.list_rows("m1")) == row_count + duration_s)

    with plant.run_monitor():
        process_fault("a", 4)
    assert not plant.store.alarms()

    with plant.run_monitor():
        process_fault("b", 3)
        alarm = wait_until(lambda: plant.find_active_alarm("detector"))
        wait_until(lambda: len(messages) > 1)
    assert [message["title"] for message in messages[:2]] == ["m1: ALARM", "m1: ALARM still active"]
    assert alarm["message"] in messages[0]["message"]

    assert "acknowledged" in cli("history", "data", "--acknowledge", alarm["id"]).out
    messages.clear()
    with plant.run_monitor() as monitor:
        process_fault("c", 2)
        assert [stored["id"] for stored in plant.store.alarms()] == [alarm["id"]]
        assert messages == []
        assert "shelved" in cli("history", "data", "--shelve", alarm["id"], "--for", "1h").out
        wait_until(lambda: monitor.alarms.list_active()[0]["shelved_until"])

    with plant.run_monitor():
        plant.write_recording("incoming/d.wav", ("healthy", 8), ("bearing", 8))
        wait_until(lambda: len(plant.store.alarms()) == 2)
        assert messages == []
        plant.store.shelve_alarm(alarm["id"], 0)
        assert plant.find_active_alarm("detector")["id"] in wait_until(lambda: messages)[0]["message"]


@pytest.mark.skipif(sys.platform == "win32", reason="needs SIGKILL")
@pytest.mark.parametrize("kill_time_ms", [1000, 3350])
def test_kill_loses_less_than_one_second_of_rows(plant, kill_time_ms):
    plant.configure("folder:incoming")

    result = subprocess.run([sys.executable, "-c", KILLED_MONITOR, plant.settings, str(kill_time_ms)], timeout=120)

    assert result.returncode == -signal.SIGKILL
    stored_ms = [round(1000 * (row["time"] - 1e9)) for row in plant.store.query("SELECT time FROM rows")]
    assert stored_ms == list(range(50, stored_ms[-1] + 1, 50))
    assert kill_time_ms - stored_ms[-1] < 1000


def test_outbox_keeps_order_through_a_long_outage_and_a_restart(tmp_path, monkeypatch):
    with closing(StoreWriter(tmp_path)) as writer:
        monkeypatch.setattr(writer, "wait_until_flushed", lambda _: writer.flush() or True)
        for first_index in (0, 6000):
            outbox = Outbox("mqtt", writer)
            for index in range(first_index, first_index + 6000):
                outbox.put({"index": index}, index == 5000)
            writer.flush()
        delivered = []
        while not outbox.is_empty:
            id, message = outbox.take(0)
            delivered.append(message["index"])
            outbox.mark_delivered(id)
        writer.flush()

        assert delivered == [5000, *range(5000), *range(5001, 12_000)]
        assert Outbox("mqtt", writer).is_empty


@pytest.mark.parametrize(
    ("source", "lines", "expected"),
    [
        ("folder:x", ["on_dealy = 3"], "sensor[1].on_dealy: there is no such key. Did you mean on_delay?"),
        ("folder:x", ['learn = "soon"'], "sensor[1].learn: give seconds"),
        ("folder:x", ['quota = "1GB"'], "sensor[1].quota: this key belongs at the top"),
        ("folder:x", ['alarm_on = "broke"'], "sensor[1].alarm_on: no model has the label 'broke'"),
        ("folder:x", ["limits = {motor = {max = 3}}"], "sensor[1].limits: 'motor' is not one of"),
        ("folder:x", ["chatter = {rpm = 900}"], "sensor[1].chatter.teeth: this key is required"),
        ("folder:x", ["chatter = {rpm = 900, teeth = 0}"], "sensor[1].chatter: teeth"),
        ("folder:x", ["[[sensor]]", 'name = "M1"', 'source = "folder:y"'], "two sensors have the name"),
        ("folder:x", ["[[sensor]]", 'name = "../a"', 'source = "folder:y"'], "sensor[2].name: use up to"),
        (
            "folder:x",
            ["[[sensor]]", 'name = "b"', 'source = "folder:y"', 'models = "plant.toml"'],
            "sensor[2].models: ",
        ),
        ("folder:x", ["[mqtt]", 'url = "me:s3cret@127.0.0.1"'], "mqtt.url: start it with mqtt://"),
        ("folder:x", ["[notify]", 'urls = ["nothing://s3cret"]'], "notify.urls[1]: Apprise cannot parse"),
        ("folder:x", ["[web", ""], "not valid TOML"),
        ("folder:.", [], "contains the store"),
        ("file:absent.wav", [], "absent.wav does not exist"),
        ("folder:${MACHINEAR_UNSET}", [], "MACHINEAR_UNSET is not set"),
        ("rtps://me:s3cret@127.0.0.1/a", [], "sensor[1].source: start it with"),
        ("rtsp://me:12/s3cret@127.0.0.1/a", [], "write / as %2F"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, list) else value,
)
def test_invalid_setting_is_reported_with_its_key_before_anything_starts(plant, cli, source, lines, expected):
    plant.configure(source, *lines)

    result = cli("monitor", plant.settings, "--check")

    assert result.code == 2
    assert expected in result.err
    assert "s3cret" not in result.err
    assert cli("monitor", plant.settings).code == 2
    assert not (plant.directory / "data").exists()


def test_work_lock_does_not_wait_for_a_blocked_holder():
    lock = WorkLock()
    order = []

    for item in lock.iterate_locked(["blocked"]):
        other = threading.Thread(target=lambda: order.extend(lock.iterate_locked(["other"])))
        other.start()
        other.join(30)
        order.append(item)

    assert order == ["other", "blocked"]
