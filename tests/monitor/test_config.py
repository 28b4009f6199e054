"""``[defaults]`` and areas in the settings file, and ``machinear monitor --check``."""

import socket

import pytest
from plant import Plant, find_free_port, wait_until
from servers import Mosquitto, is_listening

from machinear.core import InputError
from machinear.monitor.config import read_config


def read_sensors(tmp_path, defaults, *sensors):
    tables = [f'[[sensor]]\nname = "m{n}"\nsource = "folder:in"\n{keys}' for n, keys in enumerate(sensors)]
    path = tmp_path / "plant.toml"
    path.write_text("\n".join(['store = "data"', "[defaults]", defaults, *tables]))
    return read_config(path).sensor


def test_defaults_fill_the_keys_that_a_sensor_omits(tmp_path):
    (tmp_path / "motor.ear").touch()
    defaults = 'area = " Hall  1"\nlearn = "2h"\nmodels = "motor.ear"\nrpm = { url = "modbus://plc#40001", scale = 2 }'

    inherits, overrides, opts_out = read_sensors(
        tmp_path, defaults, "", 'area = "Yard"\nmodels = []', "defaults = false"
    )

    assert (inherits.area, inherits.learn, inherits.models) == ("Hall 1", 7200, [tmp_path / "motor.ear"])
    assert inherits.rpm.scale == 2
    assert (overrides.area, overrides.learn, overrides.models) == ("Yard", 7200, [])
    assert (opts_out.area, opts_out.learn, opts_out.rpm) == (None, 600, None)


@pytest.mark.parametrize(
    ("defaults", "expected"),
    [
        ('learn = "soon"', "defaults.learn: give seconds"),
        ("treshold = 2", "defaults.treshold: there is no such key. Did you mean threshold?"),
        ('name = "a"', "defaults.name: this key belongs in each [[sensor]]."),
        ("limits = { feed = { min = 2, max = 1 } }", "defaults.limits.feed: min must be below max"),
        ("limits = { feed = { maxi = 1 } }", "defaults.limits.feed.maxi: there is no such key. Did you mean max?"),
    ],
    ids=["invalid value", "misspelled key", "key of one sensor", "empty range", "misspelled limit"],
)
def test_invalid_default_is_reported_once_under_its_key(tmp_path, defaults, expected):
    with pytest.raises(InputError) as error:
        read_sensors(tmp_path, defaults, "", "")
    [line] = str(error.value).splitlines()[1:]
    assert line.strip().startswith(expected)


@pytest.fixture
def plant(tmp_path):
    with Plant(tmp_path) as plant:
        yield plant


def test_check_fails_for_a_missing_directory(plant, cli):
    plant.configure("folder:absent")
    result = cli("monitor", plant.settings, "--check")
    assert result.code != 0
    assert "sensor[1].source" in result.err


def test_check_fails_for_a_store_that_cannot_be_created(plant, cli):
    plant.configure("folder:incoming")
    plant.settings.write_text(plant.settings.read_text().replace('"data"', '"motor.ear/data"'))
    result = cli("monitor", plant.settings, "--check")
    assert result.code != 0
    assert "store:" in result.err


@pytest.mark.parametrize("section", ["opcua", "prometheus", "web"])
def test_check_fails_for_a_port_in_use(plant, cli, section):
    with socket.create_server(("127.0.0.1", 0)) as other:
        plant.configure("folder:incoming", f"[{section}]", f"port = {other.getsockname()[1]}")
        result = cli("monitor", plant.settings, "--check")
    assert result.code != 0
    assert f"{section}: 127.0.0.1" in result.err


def test_check_fails_if_the_opcua_server_cannot_start(plant, cli, monkeypatch):
    monkeypatch.setattr("asyncua.Server.init", None)
    plant.configure("folder:incoming", "[opcua]", f"port = {find_free_port()}")
    result = cli("monitor", plant.settings, "--check")
    assert result.code != 0
    assert "opcua: the server cannot start" in result.err


@pytest.mark.server
def test_check_fails_unless_the_broker_accepts_a_connection(plant, cli, program, tmp_path):
    with Mosquitto(program, tmp_path) as broker:
        plant.configure("folder:incoming", "[mqtt]", f'url = "{broker.url}"')
        assert cli("monitor", plant.settings, "--check").code == 0
    result = cli("monitor", plant.settings, "--check")
    assert result.code != 0
    assert "mqtt: the MQTT broker cannot be reached" in result.err


@pytest.mark.server
def test_check_beside_a_running_monitor_passes_and_shows_its_threshold(plant, cli):
    port = find_free_port()
    plant.configure("folder:incoming", "[prometheus]", f"port = {port}")
    with plant.run_monitor():
        wait_until(lambda: is_listening(port) and plant.store.list_sensors())
        plant.store.set_threshold("m1", "motor", 50)
        result = cli("monitor", plant.settings, "--check")
    assert result.code == 0
    assert "scores above 50" in result.out
    assert "overrides" in result.out
