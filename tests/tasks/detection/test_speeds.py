"""Like is compared with like. The motor is simulated."""

import pandas as pd
import pytest
from sounds import RATE_HZ, get_label_fraction, save_recording

from machinear import Detector
from machinear.simulate.motor import motor

pytestmark = pytest.mark.filterwarnings("ignore:.*too few to promise")


def write_table(directory, *runs, seconds=5, seed=1):
    """Each run is a fault, its true speed, and the columns that the table gives for it."""
    rows = []
    for n, (fault, rpm, columns) in enumerate(runs):
        sound = motor(fault, seconds, rate_hz=RATE_HZ, rpm=rpm, seed=seed + n).samples * rpm / 1500
        path = save_recording(directory / f"{seed}-{n}.wav", sound)
        rows += [{"path": str(path), "start": at, "end": at + 1} | columns for at in range(seconds)]
    return pd.DataFrame(rows)


@pytest.fixture(scope="module")
def speed_model(tmp_path_factory):
    runs = [("healthy", rpm, {"rpm": rpm}) for rpm in (900, 1200, 1500, 1800)]
    return Detector().fit(write_table(tmp_path_factory.mktemp("speeds"), *runs, seconds=25, seed=100)).model_


@pytest.mark.parametrize("rpm", [1050, 1350, 1650])
def test_between_learned_speeds_health_passes_and_a_fault_does_not(speed_model, tmp_path, rpm):
    rows = speed_model.predict(write_table(tmp_path, ("healthy", rpm, {"rpm": rpm}), ("bearing", rpm, {"rpm": rpm})))

    assert (get_label_fraction("normal", rows[:5]), get_label_fraction("anomalous", rows[5:])) == (1, 1)


def test_a_speed_far_outside_the_learned_ones_is_unknown(speed_model, tmp_path):
    rows = speed_model.predict(write_table(tmp_path, ("healthy", 3000, {"rpm": 3000})))

    assert get_label_fraction("unknown", rows) == 1
    assert rows[0]["change"] == "3000 rpm is a new speed; it knows 900 to 1800 rpm"


def test_a_sound_that_is_normal_in_one_state_is_not_in_another(tmp_path):
    runs = ("healthy", 1480, {"state": "Idle"}), ("bearing", 1480, {"state": "grinding"})
    model = Detector().fit(write_table(tmp_path, *runs, seconds=30, seed=100)).model_

    for state, label in (("GRINDING", "normal"), ("idle", "anomalous"), ("dressing", "unknown")):
        assert get_label_fraction(label, model.predict(write_table(tmp_path, ("bearing", 1480, {"state": state})))) == 1
