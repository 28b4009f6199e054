"""Operators' marks and thresholds, second faults, and replaced detectors."""

import numpy as np
import pytest
from plant import RATE_HZ, Plant, simulate_audio, wait_until

import machinear
from machinear.monitor.sources import directory
from machinear.simulate.motor import motor

HUM_HZ = 1700


@pytest.fixture
def plant(tmp_path, monkeypatch):
    monkeypatch.setattr(directory, "SETTLED_S", 0.1)
    with Plant(tmp_path) as plant:
        plant.configure("folder:incoming", "off_delay = 3")
        yield plant


def process_recording(plant, *parts, hum_hz=0, gain=1):
    """Give the running monitor its next recording, and return the set of its rows' labels."""
    row_count = len(plant.store.list_rows("m1"))
    samples = simulate_audio(*parts, seed=row_count).samples
    hum = 0.5 * samples.std() * np.sin(2 * np.pi * hum_hz / RATE_HZ * np.arange(len(samples)))
    plant.write_audio(f"incoming/20250331T12{row_count // 60:02}{row_count % 60:02}Z.wav", gain * (samples + hum))
    wait_until(lambda: len(plant.store.list_rows("m1")) == row_count + len(samples) // RATE_HZ)
    return {row["label"] for row in plant.store.list_rows("m1")[row_count:]}


def test_false_mark_takes_effect_at_once_survives_a_restart_and_can_be_undone(plant, cli):
    with plant.run_monitor():
        process_recording(plant, ("healthy", 20), hum_hz=HUM_HZ)
        id = plant.find_active_alarm("detector")["id"]
        assert cli("history", "data", "--mark", id, "false").code == 0
        wait_until(lambda: not plant.find_active_alarm("detector"))
        assert process_recording(plant, ("healthy", 10), hum_hz=HUM_HZ) == {"normal"}

    with plant.run_monitor() as monitor:
        assert process_recording(plant, ("healthy", 10), hum_hz=HUM_HZ) == {"normal"}
        assert process_recording(plant, ("bearing", 3), hum_hz=HUM_HZ) == {"anomalous"}
        [rule] = monitor.sensors[0].pipeline.rules
        adapted = rule.model
        assert id in cli("history", "data").out
        assert cli("history", "data", "--mark", id, "undo").code == 0
        wait_until(lambda: rule.model is not adapted)
        assert process_recording(plant, ("healthy", 3), hum_hz=HUM_HZ) == {"anomalous"}


def test_fault_under_an_active_alarm_is_a_second_alarm_even_after_a_restart(plant):
    with plant.run_monitor():
        process_recording(plant, ("healthy", 15), hum_hz=HUM_HZ)

    with plant.run_monitor():
        process_recording(plant, ("bearing", 30), hum_hz=HUM_HZ)

    second, first = plant.store.alarms()
    assert first["change_hz"] == pytest.approx(HUM_HZ, rel=0.05)
    assert second["change_hz"] == pytest.approx(3300, rel=0.3)
    assert first["active"]
    assert second["active"]


@pytest.mark.parametrize("tone_hz", [4400, 5200])
def test_tone_beside_a_shelved_band_is_a_second_alarm_that_is_not_shelved(plant, tone_hz):
    with plant.run_monitor() as monitor:
        process_recording(plant, ("bearing", 12))
        plant.store.shelve_alarm(plant.find_active_alarm("detector")["id"], 3600)
        wait_until(lambda: monitor.alarms.list_active()[0]["shelved_until"])

        process_recording(plant, ("bearing", 30), hum_hz=tone_hz)

        _, second = monitor.alarms.list_active()
    assert second["change_hz"] == pytest.approx(tone_hz, rel=0.05)
    assert second["shelved_until"] is None


def test_false_mark_does_not_learn_a_fault_that_began_later(plant):
    with plant.run_monitor():
        process_recording(plant, ("healthy", 10), ("bearing", 30), hum_hz=HUM_HZ)
        first = plant.store.alarms()[-1]
        plant.store.mark_alarm(first["id"], False)
        wait_until(lambda: plant.store.get_alarm(first["id"])["cleared"])

        assert process_recording(plant, ("bearing", 5), hum_hz=HUM_HZ) == {"anomalous"}


def test_true_mark_undoes_and_then_refuses_a_false_mark_of_the_same_fault(plant, cli):
    with plant.run_monitor():
        process_recording(plant, ("bearing", 12), ("healthy", 5), ("bearing", 12))
    second, first = (alarm["id"] for alarm in plant.store.alarms())
    assert cli("history", "data", "--mark", second, "false").code == 0

    assert second in cli("history", "data", "--mark", first, "true").out
    result = cli("history", "data", "--mark", second, "false")

    assert result.code == 2
    assert first in result.err
    assert not plant.store.get_alarm(second)["adapted"]
    with plant.run_monitor():
        assert process_recording(plant, ("bearing", 3)) == {"anomalous"}


def replace_detector_after_true_mark(plant, faults, **settings):
    """Mark a bearing alarm true, train the sensor's detector again on `faults`, and return the alarm's id."""
    with plant.run_monitor():
        process_recording(plant, ("bearing", 14))
    id = plant.find_active_alarm("detector")["id"]
    plant.store.mark_alarm(id, True)
    clips = [motor(fault, 1, rate_hz=RATE_HZ, severity=3, seed=seed) for seed, fault in enumerate(faults * 50)]
    machinear.Detector(**settings).fit(clips).save(plant.directory / "motor.ear")
    return id


def test_new_detector_that_passes_a_true_fault_raises_one_alarm_until_acknowledged(plant):
    id = replace_detector_after_true_mark(plant, ["healthy", "bearing"], max_hz=6000)

    with plant.run_monitor():
        alarm = wait_until(lambda: plant.find_active_alarm("model"))
    assert f"passes the fault of alarm {id}" in alarm["message"]

    with plant.run_monitor() as monitor:
        assert monitor.alarms.is_active(alarm["id"])
        plant.store.acknowledge_alarm(alarm["id"])
        wait_until(lambda: not plant.find_active_alarm("model"))
    with plant.run_monitor():
        pass
    assert len(plant.store.alarms(kind="model")) == 1


@pytest.mark.parametrize("max_hz", [6000, 5000], ids=["same features", "other features"])
def test_new_detector_that_detects_the_true_faults_raises_no_alarm(plant, max_hz):
    replace_detector_after_true_mark(plant, ["healthy", "healthy"], max_hz=max_hz)

    with plant.run_monitor():
        pass

    assert plant.store.alarms(kind="model") == []


def test_false_mark_accepts_a_lasting_change_of_gain(plant):
    with plant.run_monitor():
        assert process_recording(plant, ("healthy", 30), gain=0.3) == {"normal"}
        [alarm] = plant.store.alarms()
        assert alarm["kind"] == "sensor"
        assert "-10 dB" in alarm["message"]

        plant.store.mark_alarm(alarm["id"], False)
        wait_until(lambda: not plant.find_active_alarm("sensor"))
        process_recording(plant, ("healthy", 60), gain=0.3)

    assert len(plant.store.alarms()) == 1


def test_stop_marked_false_raises_no_further_alarm_and_keeps_its_cause(plant):
    with plant.run_monitor():
        assert process_recording(plant, ("healthy", 10), gain=0.01) == {"unknown"}

        plant.store.mark_alarm(plant.find_active_alarm("stopped")["id"], False)
        wait_until(lambda: not plant.find_active_alarm("stopped"))

        assert process_recording(plant, ("healthy", 10), gain=0.01) == {"normal"}
    assert len(plant.store.alarms()) == 1
    assert plant.store.list_rows("m1")[-1]["cause"] == "stopped"


def test_examples_of_a_true_alarm_separate_the_fault_from_normal_audio(plant):
    def measure_resonance_db(label):
        [path] = plant.directory.glob(f"data/examples/m1/{label}/*.flac")
        samples = machinear.read(path).samples
        assert len(samples) > 5 * RATE_HZ
        power = np.abs(np.fft.rfft(samples)) ** 2 / len(samples)
        return 10 * np.log10(power[abs(np.fft.rfftfreq(len(samples), 1 / RATE_HZ) - 3300) < 200].mean())

    with plant.run_monitor():
        process_recording(plant, ("healthy", 12))
        process_recording(plant, ("bearing", 12))

    plant.store.mark_alarm(plant.find_active_alarm("detector")["id"], True)

    assert measure_resonance_db("anomalous") > measure_resonance_db("normal") + 5


def test_stored_threshold_overrides_the_configured_one_and_can_be_simulated(plant, cli):
    plant.configure("folder:incoming", "threshold = 500")
    with plant.run_monitor() as monitor:
        assert process_recording(plant, ("bearing", 10)) == {"normal"}
        assert cli("history", "data", "--threshold", 1).out.splitlines()[-1].split()[3:7] == ["0", "at", "500", "1"]

        plant.store.set_threshold("m1", "motor", 1.0)
        wait_until(lambda: monitor.sensors[0].pipeline.rules[0].policy.threshold == 1)

        assert process_recording(plant, ("bearing", 10)) == {"anomalous"}
    assert len(plant.store.alarms()) == 1
