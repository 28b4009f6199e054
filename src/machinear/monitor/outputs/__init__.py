"""Delivery of rows, states and alarms. Each output has a thread and an outbox, so a slow one delays no other."""

from machinear.core import require_extra
from machinear.monitor.config import Config
from machinear.monitor.outputs.base import Outbox, Output

__all__ = ["Outbox", "Output", "create_outputs"]


def create_outputs(config: Config) -> list[Output]:
    """Return the configured outputs, not yet started. Invalid settings raise `InputError`."""
    outputs: list[Output] = []
    if config.mqtt:
        from machinear.monitor.outputs.mqtt import MqttOutput

        outputs.append(MqttOutput(config.mqtt, repr([config.store, *(sensor.name for sensor in config.sensor)])))
    if config.notify:
        from machinear.monitor.outputs.notify import create_notifiers

        outputs += create_notifiers(config.notify.urls)
    if config.opcua:
        require_extra("plant", "asyncua", "psutil")
        from machinear.monitor.outputs.opcua import OpcUaOutput

        outputs.append(OpcUaOutput(config.opcua, [sensor.name for sensor in config.sensor]))
    return outputs
