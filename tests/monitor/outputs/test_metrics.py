"""Prometheus metrics of a running monitor."""

import pytest
from plant import Plant, find_free_port, wait_until
from prometheus_client.parser import text_string_to_metric_families
from servers import fetch_metrics

from machinear.simulate.bay import robot_cell
from machinear.tasks.cycles.estimator import CycleDetector

pytestmark = pytest.mark.server


def test_metrics_give_the_area_and_the_count_and_duration_of_cycles(tmp_path):
    port = find_free_port()
    audio = robot_cell(4, seed=2).audio
    model = CycleDetector().fit(robot_cell(30, seed=1).audio).model_
    model.save(tmp_path / "cell.ear")

    def fetch_samples():
        return [sample for family in text_string_to_metric_families(fetch_metrics(port)) for sample in family.samples]

    with Plant(tmp_path) as plant:
        expected = model.predict(plant.write_audio("incoming/a.wav", audio.samples, audio.rate_hz))
        plant.configure("folder:incoming", 'area = "Hall 1"', "[prometheus]", f"port = {port}", models='"cell.ear"')
        with plant.run_monitor():
            wait_until(lambda: len(plant.store.list_rows("m1", "cell")) == len(expected))
            samples = fetch_samples()

    by_name = {sample.name: sample for sample in samples}
    assert sum(sample.value for sample in samples if sample.name == "machinear_cycles_total") == 4
    assert by_name["machinear_cycle_duration_seconds"].value == pytest.approx(
        expected[-1]["end"] - expected[-1]["start"]
    )
    assert by_name["machinear_sensor_info"].labels == {"sensor": "m1", "area": "Hall 1"}
