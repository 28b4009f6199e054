"""The OPC UA server, read by an independent client (node-opcua) and by asyncua's."""

import asyncio
import json
import subprocess
import threading
from contextlib import ExitStack
from ipaddress import ip_address
from pathlib import Path

import pytest
from asyncua import Client, ua
from cryptography import x509
from plant import Plant, find_free_port, wait_until
from servers import is_listening

from machinear.core import InputError
from machinear.monitor.config import read_config
from machinear.monitor.context.certificates import Identity
from machinear.monitor.outputs.variables import SensorState

pytestmark = pytest.mark.server

CLIENT = Path(__file__).parents[2] / "opcua_client"


class NodeClient:
    def __init__(self, plant, program, port, *login):
        node = program("node")
        if not (CLIENT / "node_modules").is_dir():
            program("node-opcua (npm ci --prefix tests/opcua_client)")
        wait_until(lambda: is_listening(port))
        arguments = node, CLIENT / "read.js", f"opc.tcp://127.0.0.1:{port}", plant.directory / "pki", *login
        self.lines = []
        self.process = plant.start_process(*arguments, stdout=subprocess.PIPE, text=True)
        threading.Thread(target=self._read_lines, daemon=True).start()
        self.first = wait_until(
            lambda: next((line for line in self.lines if {"write", "error"} & line.keys()), None), None, 180
        )

    def _read_lines(self):
        for line in self.process.stdout:
            if line.startswith('{"'):
                self.lines.append(json.loads(line))

    def __getitem__(self, path):
        return [line for line in self.lines if line.get("path") == path][-1]

    def get_events(self, notifier):
        return [line for line in self.lines if line.get("event") == notifier and line["2:Kind"] == "detector"]


@pytest.fixture
def plant(tmp_path):
    with Plant(tmp_path) as plant:
        yield plant


def test_independent_client_reads_values_qualities_and_events(plant, program):
    port = find_free_port()
    login = 'username = "scada"', 'password = "s3cret"'
    plant.configure("folder:incoming", "on_delay = 3", "off_delay = 2", "[opcua]", f"port = {port}", *login)
    plant.enter_context(plant.run_monitor())
    client = NodeClient(plant, program, port, "scada", "s3cret")
    assert client.first["write"] in ("BadNotWritable", "BadUserAccessDenied")
    assert client["m1/Models/motor/Score"]["status"] == "BadWaitingForInitialData"

    plant.write_recording("incoming/a.wav", ("bearing", 12))
    alarm = wait_until(lambda: plant.find_active_alarm("detector"))
    last = wait_until(lambda: plant.store.list_rows("m1")[11:])[0]
    wait_until(lambda: client["m1/Models/motor/Score"]["value"] == last["score"] and client.get_events("ns=2;s=m1"))
    wait_until(
        lambda: client["m1/Alarms"]["value"] and client["m1/AlarmActive"]["value"] and client.get_events("i=2253")
    )
    assert client["m1/Models/motor/Score"]["time"] == pytest.approx(last["time"], abs=0.002)
    values = {name: client[f"m1/Models/motor/{name}"]["value"] for name in ("Label", "Change", "Threshold")}
    assert values == {"Label": "anomalous", "Change": last["change"], "Threshold": last["threshold"]}
    for notifier in ("i=2253", "ns=2;s=m1"):
        [event] = client.get_events(notifier)
        expected = {"SourceName": "m1", "2:AlarmId": alarm["id"], "2:Transition": "raised", "2:Active": True}
        assert event.items() >= (expected | {"Message": client["m1/Alarms"]["value"][0], "Severity": 700}).items()
    assert client.get_events("i=2253")[0]["EventId"] == client.get_events("ns=2;s=m1")[0]["EventId"]

    plant.write_recording("incoming/b.wav", ("healthy", 30))
    wait_until(
        lambda: client.get_events("i=2253")[-1]["2:Transition"] == "cleared" and not client["m1/AlarmCount"]["value"]
    )
    plant.write_recording("incoming/c.wav", ("silence", 10))
    wait_until(lambda: client["m1/State"]["value"] == "deaf" and client["m1/Models/motor/Score"]["status"] != "Good")
    assert client["m1/Models/motor/Score"].items() >= {"status": "BadSensorFailure", "value": None}.items()

    async def read_unencrypted():
        async with Client(f"opc.tcp://scada:s3cret@127.0.0.1:{port}", timeout=60) as plain:
            await plain.get_node("ns=2;s=m1/State").read_value()

    with pytest.raises(ua.UaError):
        asyncio.run(read_unencrypted())
    assert "BadUserAccessDenied" in NodeClient(plant, program, port, "scada", "wrong").first["error"]
    assert (plant.directory / "data/opcua/key.pem").stat().st_mode & 0o077 == 0


def test_loopback_server_is_anonymous_and_read_only_and_restores_active_alarms(plant):
    port = find_free_port()
    plant.configure("folder:incoming", "on_delay = 3")
    with plant.run_monitor():
        plant.write_recording("incoming/a.wav", ("bearing", 12))
        wait_until(lambda: plant.find_active_alarm("detector"))

    async def connect_as_admin():
        async with Client(f"opc.tcp://admin@127.0.0.1:{port}", timeout=60):
            pass

    async def read_alarms():
        async with Client(f"opc.tcp://127.0.0.1:{port}", timeout=60) as client:
            node = await client.nodes.objects.get_child_from_string("2:m1/2:Alarms")
            for change in (node.write_value(["all is well"]), node.delete()):
                with pytest.raises(ua.UaStatusCodeError):
                    await change
            return await node.read_value()

    plant.configure("folder:incoming", "on_delay = 3", "[opcua]", f"port = {port}")
    with plant.run_monitor():
        wait_until(lambda: is_listening(port))
        assert asyncio.run(read_alarms()) == [plant.find_active_alarm("detector")["message"]]
        with pytest.raises(ua.UaError):
            asyncio.run(connect_as_admin())
        plant.configure("folder:incoming", "[opcua]", f"port = {port}")
        plant.settings.write_text(plant.settings.read_text().replace('"data"', '"other"'))
        with pytest.raises(InputError, match=rf"opcua: 127\.0\.0\.1:{port} cannot be served"), ExitStack() as stack:
            stack.enter_context(plant.run_monitor())


def test_older_recording_does_not_replace_the_latest_row():
    sensor = SensorState()
    sensor.set_status({"state": "watching", "detail": "", "models": [{"name": "motor", "kind": "classifier"}]})
    for time, label in [(2e8, "bearing"), (1e8, "healthy")]:
        sensor.set_row({"model": "motor", "path": f"{label}.wav", "time": time, "label": label})
    assert {variable.path[-1]: variable.value for variable in sensor.iter_variables()}["Label"] == "bearing"


@pytest.mark.parametrize(
    "lines",
    ['host = "0.0.0.0"', 'host = ""', 'host = "10.0.0.5"\nusername = "a"\npassword = ""'],
    ids=["all interfaces", "empty host", "empty password"],
)
def test_host_other_than_loopback_requires_credentials(plant, lines):
    plant.configure("folder:incoming", "[opcua]", lines)
    with pytest.raises(InputError, match="other computers can reach this host, so give both a username and a password"):
        read_config(plant.settings)


def test_cycle_and_regressor_variables():
    sensor = SensorState()
    models = [{"name": "arm", "kind": "cycle"}, {"name": "feed", "kind": "regressor"}]
    sensor.set_status({"state": "watching", "detail": "", "models": models})
    sensor.set_row(
        {"model": "arm", "program": 1, "time": 1e9, "label": "anomalous", "start": 1.0, "end": 5.5, "score": 2.0}
    )
    sensor.set_row({"model": "feed", "time": 1e9, "label": "", "value": 0.0, "low": -1.0, "high": 1.0})

    values = {"/".join(variable.path[1:]): variable.value for variable in sensor.iter_variables()}

    expected = {"arm/CycleTime": 4.5, "arm/CycleCount": 1, "arm/AnomalousCount": 1, "feed/Value": 0, "feed/Score": None}
    assert values.items() >= expected.items()


def test_generated_certificate_has_the_fields_that_the_specification_requires(tmp_path):
    certificate = x509.load_der_x509_certificate(Identity.load_or_create(tmp_path, "0.0.0.0").certificate)

    names = certificate.extensions.get_extension_for_class(x509.SubjectAlternativeName).value
    assert ip_address("127.0.0.1") in names.get_values_for_type(x509.IPAddress)
    assert certificate.subject.get_attributes_for_oid(x509.NameOID.ORGANIZATION_NAME)
    assert not certificate.extensions.get_extension_for_class(x509.BasicConstraints).value.ca
