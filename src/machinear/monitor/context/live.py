"""Each sensor's speed, state and running flag, at the current time or over a recent interval."""

import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from machinear.core import Context, require_extra
from machinear.monitor.config import InputConfig, SensorConfig
from machinear.monitor.context.addresses import parse_data_item
from machinear.monitor.context.connection import Connection
from machinear.monitor.context.signals import LiveSignal

_MIN_COVERAGE = 0.8  # The fraction of an interval for which a value must be known; tolerates one missed poll.
_LIVE_RETENTION_S = 600.0  # Longer than any model's row.
_DIRECTORY_RETENTION_S = 86_400.0  # Recorders may upload once a day.
_DEFAULT_ALARM_DELAY_S = 5.0  # The same as a live source's default timeout.
_PROBE_TIMEOUT_S = 16.0  # Just above the default stale time of MQTT.


@dataclass(frozen=True, slots=True)
class ContextReading:
    """The inputs' values over an interval of audio.

    Attributes:
        running: False if the machine was meant to be off for any part of it, and None if that is unknown.
        missing_reason: Which inputs had no value, or an empty string.
    """

    context: Context
    running: bool | None
    missing_reason: str


class SensorContext:
    """One sensor's inputs. A `problem` becomes an alarm after `alarm_delay_s`."""

    def __init__(self, signals: dict[str, LiveSignal], alarm_delay_s: float) -> None:
        self.signals = signals
        self.alarm_delay_s = alarm_delay_s

    @property
    def problem(self) -> str:
        """Why inputs have no value. Empty while `running` is false, since the other sources may be off too."""
        if "running" in self.signals and self.signals["running"].get_value() is False:
            return ""
        return "; ".join(filter(None, (signal.problem for signal in self.signals.values())))

    def get_current_values(self) -> dict[str, Any]:
        """Return each input's value, or None where it has none."""
        return {key: signal.get_value() for key, signal in self.signals.items()}

    def get_reading(self, start: float, end: float) -> ContextReading:
        """Return the mean speed and the dominant state between two Unix times."""
        fractions = {key: signal.get_fractions(start, end) for key, signal in self.signals.items()}
        is_off = False in fractions.get("running", {})
        if is_off:
            del fractions["running"]
        known = {key: values for key, values in fractions.items() if sum(values.values()) >= _MIN_COVERAGE}
        rpm = None
        if "rpm" in known:
            speeds = known["rpm"]
            rpm = round(sum(speed * fraction for speed, fraction in speeds.items()) / sum(speeds.values()), 3)
        state = next((name for name, fraction in known.get("state", {}).items() if fraction >= _MIN_COVERAGE), None)
        running = False if is_off else ("running" in known or None)
        missing = [
            self.signals[key].problem or f"{key} is not known for that time" for key in fractions if key not in known
        ]
        return ContextReading(Context(rpm, state), running, "; ".join(missing))


class LiveContext:
    """The inputs of all sensors but replays. The constructor validates settings, and does not connect.

    Attributes:
        jobs: One ``job(stop)`` for each server. Each needs a thread.
    """

    def __init__(self, sensors: Sequence[SensorConfig]) -> None:
        self._contexts: dict[str, SensorContext] = {}
        servers: dict[object, tuple[list[LiveSignal], str]] = {}
        for number, sensor in enumerate(sensors, 1):
            if sensor.is_replay or not sensor.inputs:
                continue
            retention_s = _LIVE_RETENTION_S if sensor.is_live else _DIRECTORY_RETENTION_S
            alarm_delay_s = sensor.timeout if sensor.is_live and sensor.timeout else _DEFAULT_ALARM_DELAY_S
            signals = {key: LiveSignal(key, config, retention_s) for key, config in sensor.inputs.items()}
            self._contexts[sensor.name] = SensorContext(signals, alarm_delay_s)
            for key, signal in signals.items():
                servers.setdefault(_make_server_key(signal.config), ([], f"sensor[{number}].{key}"))[0].append(signal)
        self.jobs = [_create_connection(signals, config_key).run for signals, config_key in servers.values()]

    def get_sensor_context(self, sensor: str) -> SensorContext | None:
        """Return the inputs of the sensor with this name, or None if it has none."""
        return self._contexts.get(sensor)

    def probe_inputs(self) -> dict[str, str]:
        """Connect briefly, and return one line for each sensor with its values or why they are missing."""
        stop = threading.Event()
        deadline = time.monotonic() + _PROBE_TIMEOUT_S
        threads = [threading.Thread(target=job, args=(stop,), daemon=True) for job in self.jobs]
        for thread in threads:
            thread.start()
        signals = [signal for context in self._contexts.values() for signal in context.signals.values()]
        results: dict[LiveSignal, str] = {}
        while len(results) < len(signals):
            time.sleep(0.02)
            for signal in signals:
                if signal not in results and (signal.has_response or time.monotonic() > deadline):
                    results[signal] = _describe_signal(signal)
        stop.set()
        for thread in threads:
            thread.join(2)
        return {
            name: "; ".join(results[signal] for signal in context.signals.values())
            for name, context in self._contexts.items()
        }


def _describe_signal(signal: LiveSignal) -> str:
    value = signal.get_value()
    if value is None:
        return signal.describe_loss()
    if signal.key == "running":
        return f"running = {'yes' if value else 'no'}"
    return f"rpm = {value:g}" if signal.key == "rpm" else f"state = {value}"


def _make_server_key(config: InputConfig) -> object:
    """Return a key that is equal for inputs that can share a connection."""
    url = urlsplit(config.url)
    endpoint = ""
    if config.protocol == "opcua":
        endpoint = url.path.rstrip("/")
    elif config.protocol == "mtconnect":
        endpoint = parse_data_item(config.url)[0]
    return url.scheme, url.netloc, endpoint, config.credentials, config.ca_file, config.cert_file, config.key_file


def _create_connection(signals: list[LiveSignal], config_key: str) -> Connection:
    match signals[0].config.protocol:
        case "opcua":
            require_extra("plant", "asyncua")
            from machinear.monitor.context.opcua import OpcUaConnection

            return OpcUaConnection(signals, config_key)
        case "modbus":
            require_extra("plant", "pymodbus")
            from machinear.monitor.context.modbus import ModbusConnection

            return ModbusConnection(signals, config_key)
        case "mqtt":
            from machinear.monitor.context.mqtt import MqttConnection

            return MqttConnection(signals, config_key)
        case _:
            from machinear.monitor.context.mtconnect import MtConnectConnection

            return MtConnectConnection(signals, config_key)
