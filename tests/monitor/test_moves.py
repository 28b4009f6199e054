"""Segmenters and cycle models in the monitor, and the wear of their moves."""

import numpy as np
import pytest
from plant import NOON, RECORDING, Plant, matches_predict, wait_until

import machinear
from machinear.simulate.bay import robot_bay, robot_cell
from machinear.tasks.cycles.estimator import CycleDetector

BAY_RATE_HZ = 48_000


@pytest.fixture
def plant(tmp_path):
    with Plant(tmp_path) as plant:
        yield plant


@pytest.fixture(scope="module")
def segmenter():
    scene = robot_bay(60, seed=1)
    return machinear.Segmenter().fit([scene.audio], [scene.segments]).model_


@pytest.fixture(scope="module")
def wearing_scenes():
    return [robot_bay(150, seed=2), robot_bay(90, seed=3, wear={"y": 0.6})]


@pytest.fixture(scope="module")
def cycle_model():
    return CycleDetector().fit(robot_cell(30, seed=1).audio).model_


def write_scenes(plant, name, *scenes):
    return plant.write_audio(name, np.concatenate([scene.audio.samples for scene in scenes]), BAY_RATE_HZ)


def test_worn_axis_raises_an_alarm_whose_clip_compares_two_moves(plant, cli, segmenter, wearing_scenes):
    segmenter.save(plant.directory / "moves.ear")
    path = write_scenes(plant, RECORDING, *wearing_scenes)
    plant.configure(f"file:{RECORDING}", "wear_baseline = 20", models='"moves.ear"')

    cli("monitor", plant.settings)

    assert matches_predict(plant, "moves", path)
    [alarm] = plant.store.alarms()
    assert alarm["rule"] == "wear:y"
    assert alarm["raised"] - NOON > 150
    trends = plant.store.get_wear_trends("m1")
    assert trends["y"][-1]["score"] > trends["x"][-1]["score"]
    assert cli("history", "data", "--clip", alarm["id"]).code == 0
    longest_s = max(move.end_s - move.start_s for scene in wearing_scenes for move in scene.moves if move.label == "y")
    after_s = machinear.read(f"{alarm['id']}.flac").duration_s - alarm["clip_change_s"]
    assert all(0.3 * longest_s < length_s < 1.2 * longest_s for length_s in (alarm["clip_change_s"], after_s))


def test_false_mark_clears_a_wear_alarm_and_starts_a_new_baseline(plant, segmenter, wearing_scenes):
    segmenter.save(plant.directory / "moves.ear")
    write_scenes(plant, "incoming/a.wav", *wearing_scenes)
    plant.configure("folder:incoming", "wear_baseline = 20", models='"moves.ear"')
    with plant.run_monitor():
        wait_until(lambda: any(row["end"] > 230 for row in plant.store.list_rows("m1", "moves")))
    plant.store.mark_alarm(plant.find_active_alarm("wear")["id"], False)

    with plant.run_monitor():
        wait_until(lambda: not plant.find_active_alarm("wear"))
        path = write_scenes(plant, "incoming/b.wav", robot_bay(20, seed=4, wear={"y": 0.6}))

        def list_statuses():
            rows = plant.store.list_rows("m1", "wear")
            return {row["status"] for row in rows if row["path"] == str(path) and row["label"] == "y"}

        assert wait_until(list_statuses) == {"learning"}
    assert len(plant.store.alarms()) == 1


def test_event_in_alarm_on_raises_an_alarm_at_once(plant, cli, segmenter):
    segmenter.save(plant.directory / "moves.ear")
    scene = robot_bay(60, seed=1)
    write_scenes(plant, RECORDING, scene)
    plant.configure(f"file:{RECORDING}", 'alarm_on = "y"', "off_delay = 60", models='"moves.ear"')

    cli("monitor", plant.settings)

    [alarm] = plant.store.alarms()
    first_move = next(move for move in scene.moves if move.label == "y")
    assert alarm["began"] - NOON == pytest.approx(first_move.start_s, abs=0.2)


def test_cycle_model_gives_the_rows_of_predict_an_alarm_and_wear_for_each_step(plant, cli, cycle_model):
    cycle_model.save(plant.directory / "cell.ear")
    path = write_scenes(plant, RECORDING, robot_cell(12, seed=2, faults=dict.fromkeys(range(6, 12), "missing")))
    plant.configure(f"file:{RECORDING}", models='"cell.ear"')

    assert cli("monitor", plant.settings).code == 0

    assert matches_predict(plant, "cell", path)
    [alarm] = plant.store.alarms()
    assert (alarm["kind"], alarm["cause"]) == ("cycle", "missing")
    assert {row["label"] for row in plant.store.list_rows("m1", "wear")} == set(cycle_model.step_names)
