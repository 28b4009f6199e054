"""Live inputs from servers on loopback, which are frozen, killed and restarted. The MTConnect agent is simulated."""

import socketserver
import struct
import threading
import time
from collections import Counter
from contextlib import ExitStack
from functools import partial
from http.server import BaseHTTPRequestHandler

import pytest
from plant import wait_until
from servers import Controller, Mosquitto, run_jobs, serve_http, serve_tcp

from machinear.core import Context
from machinear.monitor.config import SensorConfig
from machinear.monitor.context.certificates import Identity
from machinear.monitor.context.live import ContextReading, LiveContext

pytestmark = pytest.mark.server


def create_context(*sensors):
    return LiveContext([SensorConfig(name=str(n), source="device:none", **keys) for n, keys in enumerate(sensors)])


def probe_input(key, config):
    return create_context({key: config}).probe_inputs()["0"]


@pytest.fixture
def stack():
    with ExitStack() as stack:
        yield stack


@pytest.fixture
def start_inputs(stack):
    def start_inputs(**keys):
        inputs = create_context(keys)
        assert len(inputs.jobs) == 1
        stack.enter_context(run_jobs(*inputs.jobs))
        return inputs.get_sensor_context("0")

    return start_inputs


@pytest.fixture(scope="module")
def opcua_url():
    with Controller("opcua") as server:
        yield server.url


@pytest.fixture(scope="module")
def modbus_url():
    with Controller("modbus") as server:
        yield f"{server.url}/7"


def assert_lost_then_recovered(context, inject_fault, repair, expected_rpm):
    """Return the problem that was reported while the speed was lost."""
    inject_fault()
    problem = wait_until(lambda: context.problem)
    wait_until(lambda: context.get_current_values()["rpm"] is None)
    outage_time = time.time()
    reading = context.get_reading(outage_time, outage_time + 1)
    assert reading.context.rpm is None
    assert "rpm" in reading.missing_reason
    repair()
    wait_until(lambda: context.get_current_values()["rpm"] == expected_rpm and not context.problem)
    assert context.get_reading(outage_time, outage_time + 1e-3).context.rpm is None
    return problem


@pytest.mark.parametrize(
    ("node", "expected"),
    [("ns=2;s=Spindle.Speed", "rpm = 1480"), ("ns=2;i=4294967295", "rpm = 600"), ("ns=2;s=Speed", "BadNodeIdUnknown")],
    ids=["string id", "ten-digit id", "unknown id"],
)
def test_opcua_reads_node(opcua_url, node, expected):
    assert probe_input("rpm", f"{opcua_url}#{node}").endswith(expected)


def test_opcua_polls_more_nodes_than_one_read_allows_and_loses_them_in_outages(stack, start_inputs):
    server = stack.enter_context(Controller("opcua"))
    context = start_inputs(
        rpm={"url": f"{server.url}#ns=2;s=Spindle.Speed", "every": 0.1, "stale": 1},
        state={"url": f"{server.url}#nsu=urn:mill;s=Mode", "names": {"2": "roughing"}},
        running=f"{server.url}#ns=2;s=Running",
    )
    expected = ContextReading(Context(1480, "roughing"), True, "")
    wait_until(lambda: context.get_reading(time.time(), time.time() + 0.1) == expected)

    set_uncertain = partial(server.set_values, {"Spindle.Speed": None})
    set_reverse = partial(server.set_values, {"Spindle.Speed": -900.0})
    assert "UncertainLastUsableValue" in assert_lost_then_recovered(context, set_uncertain, set_reverse, 900)
    assert_lost_then_recovered(context, server.freeze, server.resume, 900)
    assert_lost_then_recovered(context, server.kill, server.start, 1480)

    server.set_values({"Running": False, "Spindle.Speed": None})
    wait_until(lambda: context.get_current_values() == {"rpm": None, "state": "roughing", "running": False})
    assert context.problem == ""
    assert context.get_reading(time.time(), time.time() + 1).running is False


def test_opcua_encryption_requires_the_configured_server_and_credentials(stack, tmp_path):
    for name in ("server", "client"):
        Identity.load_or_create(tmp_path / name, "127.0.0.1")
    server = stack.enter_context(Controller("opcua", tmp_path / "server"))
    unencrypted = {"url": f"{server.url}#ns=2;s=Spindle.Speed", "username": "me", "password": "s3cret"}
    valid = unencrypted | {
        "cert_file": tmp_path / "client/certificate.der",
        "key_file": tmp_path / "client/key.pem",
        "ca_file": tmp_path / "server/certificate.der",
    }

    assert probe_input("rpm", valid) == "rpm = 1480"
    for config, cause in [
        (unencrypted, "needs encryption"),
        (valid | {"ca_file": valid["cert_file"]}, "not the one in ca_file"),
        (valid | {"password": "s3cret2"}, "BadUserAccessDenied"),
    ]:
        result = probe_input("rpm", config)
        assert cause in result
        assert "s3cret" not in result


@pytest.mark.parametrize(
    ("address", "expected"),
    [
        ("holding:0", "rpm = 14800"),
        ("40001", "rpm = 14800"),
        ("holding:1:float32", "rpm = 1234.5"),
        ("40004:float32:swapped", "rpm = 1234.5"),
        ("holding:7:float32:swapped", "rpm = 1480"),
        ("holding:9:float32", "rpm = 0"),
        ("holding:10:float32", "rpm = 0"),
        ("holding:5:int16", "rpm = 900"),
        ("holding:5:uint16", "rpm = 64636"),
        ("input:0", "rpm = 600"),
        ("300001", "rpm = 600"),
        ("coil:0", "running = no"),
        ("00002", "running = yes"),
        ("discrete:0", "running = yes"),
        ("holding:6.2", "running = yes"),
        ("holding:6.1", "running = no"),
    ],
)
def test_modbus_decodes_each_type(modbus_url, address, expected):
    assert probe_input(expected.partition(" ")[0], f"{modbus_url}#{address}") == expected


@pytest.mark.parametrize(
    ("key", "address", "cause"),
    [
        ("rpm", "holding:5", "either 64636 or -900"),
        ("rpm", "holding:40001", "no such address"),
        ("rpm", "holding:7:float32", "add :swapped"),
        ("running", "holding:7:float32", "add :swapped"),
        ("state", "holding:7:float32", "add :swapped"),
        ("rpm", "holding:1:float32:swapped", "remove :swapped"),
        ("rpm", "holding:8:uint32", "add :swapped"),
        ("rpm", "holding:13:float32", "implausible"),
        ("rpm", "holding:12:int16", "invalid measurement"),
    ],
)
def test_modbus_reports_ambiguous_and_implausible_values_as_lost(modbus_url, key, address, cause):
    assert cause in probe_input(key, f"{modbus_url}#{address}")


def test_modbus_loses_values_in_outages(stack, start_inputs):
    server = stack.enter_context(Controller("modbus"))
    context = start_inputs(rpm={"url": f"{server.url}/7#holding:0", "scale": 0.1, "every": 0.1, "stale": 1})
    server.set_values({0: 9005})
    wait_until(lambda: context.get_current_values() == {"rpm": 900.5})
    assert_lost_then_recovered(context, server.freeze, server.resume, 900.5)
    assert_lost_then_recovered(context, server.kill, server.start, 1480)


@pytest.mark.parametrize("bus_timeout_s", [0, 3], ids=["gateway drops the request", "gateway blocks its bus"])
def test_modbus_silent_unit_does_not_interrupt_another_behind_the_gateway(stack, start_inputs, bus_timeout_s):
    bus = threading.Lock()
    silent_units = {2}
    request_counts = Counter()

    class Gateway(socketserver.StreamRequestHandler):
        def handle(self):
            for request in iter(lambda: self.rfile.read(12), b""):
                transaction, _, _, unit, function_code = struct.unpack_from(">HHHBB", request)
                request_counts[unit] += 1
                with bus:
                    if unit in silent_units:
                        time.sleep(bus_timeout_s)
                    else:
                        self.wfile.write(struct.pack(">HHHBBBH", transaction, 0, 5, unit, function_code, 2, 1480))

    url = f"modbus://127.0.0.1:{stack.enter_context(serve_tcp(Gateway))}"
    context = start_inputs(rpm=f"{url}/1#holding:0", state=f"{url}/2#holding:0", running=f"{url}/2#holding:1")
    wait_until(lambda: context.get_current_values()["rpm"])
    start = time.time()
    wait_until(lambda: request_counts[2] >= 3)

    assert context.signals["rpm"].get_fractions(start, time.time())[1480] > 0.8
    assert "unit 2 does not respond" in context.problem
    silent_units.clear()
    wait_until(lambda: context.get_current_values() == {"rpm": 1480, "state": "1480", "running": True})


def test_mqtt_ignores_retained_messages_and_loses_stale_values(stack, start_inputs, program, tmp_path):
    broker = stack.enter_context(Mosquitto(program, tmp_path))
    publisher, _ = broker.connect_admin()
    publisher.reconnect_delay_set(0.2, 0.2)
    publisher.publish("mill/drive", '{"spindle": {"rpm": 3000}}', qos=1, retain=True).wait_for_publish()
    publisher.publish("mill/mode", "Setup", qos=1, retain=True).wait_for_publish()
    context = start_inputs(
        rpm={"url": f"{broker.url}/mill/drive#spindle.rpm", "stale": 1},
        state={"url": f"{broker.url}/mill/mode", "stale": "never"},
    )
    wait_until(lambda: context.get_current_values()["state"] == "Setup")
    assert not context.signals["rpm"].has_response
    payloads = ['{"spindle": {"rpm": "1480"}}']

    def publish_payloads(stop):
        while not stop.wait(0.1):
            for payload in list(payloads):
                publisher.publish("mill/drive", payload)

    def restart_broker():
        broker.start()
        wait_until(lambda: publisher.publish("mill/mode", "Setup") and context.get_current_values()["state"])

    stack.enter_context(run_jobs(publish_payloads))
    wait_until(lambda: context.get_current_values()["rpm"] == 1480)
    resume_publishing = partial(payloads.append, '{"spindle": {"rpm": 9e2}}')
    assert "stale" in assert_lost_then_recovered(context, payloads.clear, resume_publishing, 900)
    assert_lost_then_recovered(context, broker.kill, restart_broker, 900)
    payloads[0] = '{"speed": 900}'
    wait_until(lambda: "no field 'spindle', but: speed" in context.problem)


@pytest.mark.parametrize(
    ("payload", "cause"),
    [
        (b"\x08\xe8\x07\x12\x08\x0a\x04Mode\x50\x02\x18\x01", "binary data"),
        (b"\x12\x08\x0a\x04Mode\x50\x02", "binary data"),
        (b'{"mode": "Set', "not valid JSON"),
    ],
    ids=["Sparkplug B", "Sparkplug B that is valid UTF-8", "truncated JSON"],
)
def test_mqtt_payload_that_is_not_text_is_not_a_state(stack, program, tmp_path, payload, cause):
    broker = stack.enter_context(Mosquitto(program, tmp_path))
    broker.connect_admin()[0].publish("mill/mode", payload, qos=1, retain=True).wait_for_publish()
    assert cause in probe_input("state", {"url": f"{broker.url}/mill/mode", "stale": "never"})


class Agent:
    """Responds to ``current`` with the documents of the MTConnect standard."""

    def __init__(self, stack):
        self.rpm = "1480"
        self.availability_sequence = 1  # The initial UNAVAILABLE, which the reference agent keeps by default.
        self.creation_time = None
        self.requested_paths = set()
        agent = self

        class Handler(BaseHTTPRequestHandler):
            def do_GET(self):
                agent.requested_paths.add(self.path)
                status, body = agent.build_response(self.path)
                self.send_response(status)
                self.end_headers()
                self.wfile.write(body.encode())

        self.url = stack.enter_context(serve_http(Handler)).replace("http", "mtconnect")

    def build_response(self, path):
        devices = {"/current": ["Mill", "Lathe"], "/Mill/current": ["Mill"]}.get(path)
        if not devices:
            body = """<MTConnectError xmlns="urn:mtconnect.org:MTConnectError:1.3"><Header/>
                <Errors><Error errorCode="NO_DEVICE">Could not find the device</Error></Errors></MTConnectError>"""
            return 404, body
        common = 'timestamp="2020-01-01T00:00:00Z" sequence="10"'
        streams = "".join(
            f"""<DeviceStream name="{name}" uuid="{name}">
            <ComponentStream component="Device" componentId="{name}"><Events>
              <Availability dataItemId="{name}_avail" sequence="{self.availability_sequence}">UNAVAILABLE</Availability>
              </Events></ComponentStream>
            <ComponentStream component="Rotary" componentId="{name}_c"><Samples>
              <RotaryVelocity dataItemId="{name}_s" name="Srpm" subType="ACTUAL" {common}>{self.rpm}</RotaryVelocity>
              </Samples><Condition><Normal dataItemId="{name}_l" type="LOAD" {common}/></Condition></ComponentStream>
            <ComponentStream component="Path" componentId="{name}_p"><Events>
              <Execution dataItemId="{name}_e" {common}>ACTIVE</Execution></Events></ComponentStream></DeviceStream>"""
            for name in devices
        )
        creation_time = self.creation_time or time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
        body = f"""<?xml version="1.0" encoding="UTF-8"?>
            <MTConnectStreams xmlns="urn:mtconnect.org:MTConnectStreams:2.2">
            <Header creationTime="{creation_time}" instanceId="1"/><Streams>{streams}</Streams></MTConnectStreams>"""
        return 200, body


@pytest.fixture
def agent(stack, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    return Agent(stack)


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("#Mill_s", "rpm = 1480"),
        ("#Srpm", "several data items have this name; give an id, such as Mill_s (Mill RotaryVelocity), Lathe_s"),
        ("#S", "no such data item"),
        ("/Saw#S", "NO_DEVICE: Could not find the device"),
    ],
    ids=["id", "ambiguous name", "unknown name", "unknown device"],
)
def test_mtconnect_finds_data_item(agent, suffix, expected):
    assert expected in probe_input("rpm", agent.url + suffix)


@pytest.mark.parametrize(
    ("attribute", "value", "cause"),
    [
        ("rpm", "UNAVAILABLE", "UNAVAILABLE"),
        ("availability_sequence", 11, "UNAVAILABLE"),
        ("creation_time", "x", "old"),
    ],
    ids=["item unavailable", "device became unavailable", "cached response"],
)
def test_mtconnect_loses_unavailable_and_old_values(agent, start_inputs, attribute, value, cause):
    url = f"{agent.url}/Mill"
    context = start_inputs(
        rpm={"url": f"{url}#Srpm", "every": 0.1}, state=f"{url}#Execution", running=f"{url}/current#Mill_e"
    )
    wait_until(lambda: context.get_current_values() == {"rpm": 1480, "state": "ACTIVE", "running": True})
    inject_fault = partial(setattr, agent, attribute, value)
    repair = partial(setattr, agent, attribute, getattr(agent, attribute))

    assert cause in assert_lost_then_recovered(context, inject_fault, repair, 1480)
    assert agent.requested_paths == {"/Mill/current"}
