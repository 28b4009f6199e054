"""The settings of live inputs, and the meaning of their values over time."""

import time

import pytest
from pydantic import ValidationError

from machinear.core import Context
from machinear.monitor.config import InputConfig, SensorOptions
from machinear.monitor.context.live import ContextReading, SensorContext
from machinear.monitor.context.signals import LiveSignal

NODE = "opc.tcp://plc#ns=2;s=A"
INVALID_INPUTS = {
    "number": ("rpm", 1500, "give the address"),
    "no scheme": ("rpm", "plc:4840", "start it with opc.tcp://"),
    "no node": ("rpm", "opc.tcp://me:s3cret@plc:4840", "the node's id"),
    "node above UInt32": ("rpm", "opc.tcp://plc#ns=2;i=4294967296", "i below 4294967296"),
    "unescaped password": ("rpm", "opc.tcp://me:s3cret#1@plc#ns=2;s=A", "write / as %2F"),
    "no table": ("rpm", "modbus://plc#100", "holding:100"),
    "register 0": ("rpm", "modbus://plc#40000", "holding:100"),
    "unit above 255": ("rpm", "modbus://plc/300#40001", "UNIT"),
    "float coil": ("running", "modbus://plc#coil:1:float32", "holding:100"),
    "multi-level wildcard": ("rpm", "mqtt://me:s3cret@broker/line/#", "no wildcard"),
    "single-level wildcard": ("rpm", "mqtt://broker/+/rpm", "no wildcard"),
    "Sparkplug B": ("state", "mqtt://broker/spBv1.0/plant/DDATA/edge/mill", "Sparkplug B"),
    "no data item": ("rpm", "mtconnect://agent/Mill", "data item"),
    "scale on state": ("state", {"url": NODE, "scale": 2}, "scale applies only to rpm"),
    "never stale": ("rpm", {"url": NODE, "stale": "never"}, "stale must be a duration"),
    "stale too short": ("rpm", {"url": NODE, "every": 5, "stale": 5}, "1.5 times every"),
    "ca_file alone": ("rpm", {"url": NODE, "ca_file": __file__}, "encryption needs cert_file"),
    "ca_file without TLS": ("rpm", {"url": "mqtt://broker/a", "ca_file": __file__}, "mqtts://"),
    "table under when": ("running", {"url": NODE, "when": {"a": 1}}, "valid string"),
}
IMPLAUSIBLE_SPEEDS = [True, "fast", "", None, float("nan"), float("inf"), 3e38, 2.5e-41, "2.5e-41", b"1", (1, 2)]
# The key, its options, and pairs of a raw value and its meaning. None is a lost value.
CONVERSIONS = {
    "speeds": ("rpm", {}, [(1480, 1480), (-900.0, 900), ("1480 rpm", 1480), ("1480,5", 1480.5), (0, 0)]),
    "implausible speeds": ("rpm", {}, [(raw, None) for raw in IMPLAUSIBLE_SPEEDS]),
    "scale": ("rpm", {"scale": 60}, [(24.5, 1470)]),
    "names": ("state", {"names": {"2": "cut"}}, [(2.0, "cut"), (3.0, "3"), (" arm\u00a0up ", "arm up")]),
    "invalid states": ("state", {}, [("x" * 99, None), ("\x12\x08Mode", None)]),
    "padded state": ("state", {}, [("Auto\0\0\0", "Auto")]),
    "numeric names of a coil": ("state", {"names": {"0": "idle", "1": "cut"}}, [(True, "cut"), (False, "idle")]),
    "Boolean names of a register": ("state", {"names": {"true": "cut"}}, [(1, "cut"), (True, "cut"), (2, "2")]),
    "running": ("running", {}, [(True, True), (False, False), ("0.0", False), ("1", True), ("ON", True)]),
    "running names": ("running", {}, [("FEED_HOLD", False), ("ACTIVE", True), ("eh", None)]),
    "above": ("running", {"above": 50}, [(3, False), (-900, True), ("on", None), (2.5e-41, None)]),
    "when": ("running", {"when": ["Auto", 3]}, [("AUTO", True), (3.0, True), (1, False), ("Manual", False)]),
    "when 1": ("running", {"when": 1}, [(True, True), (False, False), ("ON", True), ("01", True), (None, None)]),
    "when true": ("running", {"when": True}, [(1, True), (1.0, True), (0, False), (2, False), ("Auto", None)]),
    "when on": ("running", {"when": "on"}, [(True, True), (1, True), ("Standby", False)]),
    "when text": ("running", {"when": "Auto"}, [("OFF", False), (True, None), (2, None)]),
    "when a code": ("running", {"when": 2}, [(True, None), ("Auto", None)]),
}


@pytest.mark.parametrize(("key", "config", "message"), INVALID_INPUTS.values(), ids=INVALID_INPUTS)
def test_invalid_input_is_explained_without_the_password(key, config, message):
    with pytest.raises(ValidationError, match=message) as error:
        SensorOptions(**{key: config})
    assert "s3cret" not in str(error.value)


def test_redacted_url_omits_credentials():
    config = InputConfig(url=' OPC.TCP://me:s3cret@plc:4840#ns=3;s="DB@1".x ')
    assert config.redacted_url == 'opc.tcp://plc:4840#ns=3;s="DB@1".x'


@pytest.mark.parametrize(("key", "options", "pairs"), CONVERSIONS.values(), ids=CONVERSIONS)
def test_raw_value_is_converted_or_lost(key, options, pairs):
    signal = LiveSignal(key, InputConfig(url=NODE, **options), 60)
    for raw, expected in pairs:
        signal.set_value(raw)
        assert signal.get_value() == expected, raw
        assert bool(signal.problem) == (expected is None), raw


def test_reading_aggregates_values_over_its_interval(monkeypatch):
    signals = {key: LiveSignal(key, InputConfig(url=NODE), 600) for key in ("rpm", "state", "running")}
    timeline = [(1000, "a", False)] * 5 + [(1000, "a", True)] * 5 + [(2000, "b", True)] * 5 + [()] * 10
    for second, values in enumerate([*timeline, (3000, "b", True)]):
        monkeypatch.setattr(time, "time", lambda second=second: 1e9 + second)
        for signal, value in zip(signals.values(), values):
            signal.set_value(value)

    def get_reading(start_s, end_s):
        return SensorContext(signals, 5).get_reading(1e9 + start_s, 1e9 + end_s)

    assert get_reading(6, 8) == ContextReading(Context(1000, "a"), True, "")
    assert get_reading(4.9, 6) == ContextReading(Context(1000, "a"), False, "")
    assert get_reading(9, 11) == ContextReading(Context(1500, None), True, "")
    for reading in (get_reading(18, 19), get_reading(-5, -4)):
        assert reading.context == Context()
        assert reading.running is None
        assert "rpm is not known" in reading.missing_reason
