"""The whole monitor with a Modbus server: alarms, stored rows, ``--check``, metrics and the weekly report."""

import re

import pytest
from plant import Plant, find_free_port, wait_until
from servers import Controller, fetch_metrics

pytestmark = pytest.mark.server


def test_running_input_gates_alarms_and_its_loss_is_an_alarm(tmp_path, program, cli, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with Plant(tmp_path) as plant, Controller("modbus") as plc:
        port = find_free_port()
        metrics_port = find_free_port()
        inputs = [
            f'rpm = {{ url = "{plc.url}/7#40001", scale = 0.1 }}',
            f'state = {{ url = "{plc.url}/7#holding:1", names = {{ 1 = "drilling" }} }}',
            f'running = "{plc.url}/7#holding:6.0"',
        ]
        delays = "on_delay = 2", "timeout = 3"
        plant.configure(f"http://127.0.0.1:{port}/sound", *delays, *inputs, "[prometheus]", f"port = {metrics_port}")
        plc.set_values({1: 1})

        wait_until(
            lambda: "rpm = 1480; state = drilling; running = no" in cli("monitor", plant.settings, "--check").out
        )
        arguments = (
            "-re",
            "-stream_loop",
            -1,
            "-i",
            plant.write_recording("bad.wav", ("bearing", 60)),
            "-f",
            "wav",
            "-listen",
            1,
        )
        plant.start_process(program("ffmpeg"), *arguments, f"http://127.0.0.1:{port}/sound")
        plant.enter_context(plant.run_monitor())

        wait_until(
            lambda: plant.store.query("SELECT total(seconds) > 4 AS long FROM hours WHERE label = 'off'")[0]["long"]
        )
        assert not [alarm for alarm in plant.store.alarms() if alarm["kind"] != "sensor"]
        assert 'machinear_sensor_state{sensor="m1",state="off"} 1.0' in fetch_metrics(metrics_port)

        plc.set_values({6: 1})
        wait_until(lambda: plant.find_active_alarm("detector"))
        assert plant.store.list_rows("m1")[-1].items() >= {"rpm": 1480, "state": "drilling", "running": True}.items()
        assert 'machinear_rpm{sensor="m1"} 1480.0' in fetch_metrics(metrics_port)

        plc.kill()
        assert re.search(
            r"rpm \(modbus://127.0.0.1:\d+/7#40001\) is lost",
            wait_until(lambda: plant.find_active_alarm("context"))["message"],
        )
        wait_until(lambda: "rpm" not in plant.store.list_rows("m1")[-1])
        metrics = fetch_metrics(metrics_port)
        assert 'machinear_input_up{input="rpm",sensor="m1"} 0.0' in metrics
        assert "machinear_rpm{" not in metrics
        assert cli("history", "data", "--since", "7d", "--report", "week.html").code == 0
        assert (tmp_path / "week.html").read_text().count("m1: In alarm since") >= 2

        plc.start()
        wait_until(lambda: not plant.find_active_alarm("context"))
