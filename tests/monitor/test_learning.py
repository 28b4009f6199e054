"""Sensors that learn their own model."""

import pytest
from plant import NOON, RECORDING, Plant, wait_until

import machinear
from machinear.simulate.bay import robot_cell


@pytest.fixture
def plant(tmp_path):
    with Plant(tmp_path) as plant:
        yield plant


def test_sensor_without_a_model_learns_saves_and_alarms(plant, cli):
    plant.write_recording(RECORDING, ("healthy", 150), ("broken-tooth", 25))
    plant.configure(f"file:{RECORDING}", 'learn = "2min"', models="[]")

    assert cli("monitor", plant.settings).code == 0

    [alarm] = plant.store.alarms()
    assert alarm["began"] - NOON == pytest.approx(150, abs=2)
    assert machinear.load(plant.directory / "data/models/replay/m1.ear").kind == "detector"


def test_replay_that_ends_while_learning_fails(plant, cli):
    plant.write_recording(RECORDING, ("healthy", 10))
    plant.configure(f"file:{RECORDING}", models="[]")

    result = cli("monitor", plant.settings)

    assert result.code == 1
    assert "nothing was scored" in result.err


def test_learning_continues_after_a_restart_unless_relearn_is_set(plant):
    def get_progress(monitor):
        return monitor.sensors[0].get_status()["detail"]

    plant.write_recording("incoming/a.wav", ("healthy", 25))
    plant.configure("folder:incoming", "learn = 40", models="[]")
    with plant.run_monitor() as monitor:
        wait_until(lambda: get_progress(monitor) == "25 of 40 s")

    with plant.run_monitor() as monitor:
        assert get_progress(monitor) == "25 of 40 s"
    with plant.run_monitor(relearn=["m1"]) as monitor:
        assert get_progress(monitor) == "0 of 40 s"


def test_model_is_trained_from_the_audio_of_two_runs(plant):
    plant.write_recording("incoming/a.wav", ("healthy", 25))
    plant.configure("folder:incoming", "learn = 40", models="[]")
    with plant.run_monitor() as monitor:
        wait_until(lambda: monitor.sensors[0].get_status()["detail"] == "25 of 40 s")

    plant.write_recording("incoming/b.wav", ("healthy", 15), seed=200)
    with plant.run_monitor() as monitor:
        wait_until(lambda: monitor.sensors[0].get_status()["state"] == "watching")

    assert [path.name for path in (plant.directory / "data/models").glob("m1.*")] == ["m1.ear"]


def test_corrupt_checkpoint_restarts_learning(plant):
    plant.configure("folder:incoming", "learn = 40", models="[]")
    (plant.directory / "data/models").mkdir(parents=True)
    (plant.directory / "data/models/m1.learning").write_bytes(b"truncated")

    with plant.run_monitor() as monitor:
        assert monitor.sensors[0].get_status()["detail"] == "0 of 40 s"


def test_sensor_learns_a_cycle_and_alarms_on_a_missing_step(plant, cli):
    scene = robot_cell(40, seed=1, faults=dict.fromkeys(range(35, 40), "missing"))
    plant.write_audio(RECORDING, scene.audio.samples, scene.audio.rate_hz)
    learn_s = int(scene.cycles[30].start_s)
    plant.configure(f"file:{RECORDING}", f"learn = {learn_s}", 'learn_task = "cycle"', models="[]")

    assert cli("monitor", plant.settings).code == 0

    [alarm] = plant.store.alarms()
    assert (alarm["kind"], alarm["cause"]) == ("cycle", "missing")
    assert alarm["began"] - NOON == pytest.approx(scene.cycles[35].start_s, abs=1)


def test_learned_model_survives_a_restart_until_relearn(plant):
    plant.write_recording("incoming/a.wav", ("healthy", 45))
    plant.configure("folder:incoming", "learn = 30", models="[]")

    with plant.run_monitor():
        wait_until(lambda: plant.store.list_rows("m1"))

    with plant.run_monitor() as monitor:
        assert monitor.sensors[0].get_status()["state"] == "watching"
    with plant.run_monitor(relearn=["m1"]) as monitor:
        assert monitor.sensors[0].get_status()["state"] == "learning"
