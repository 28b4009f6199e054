"""Live inputs from MQTT topics."""

import json
import os
import threading
from typing import Any

from machinear.monitor.config import NEVER_S
from machinear.monitor.context.addresses import parse_topic
from machinear.monitor.context.broker import BrokerConnector, exchange_packets
from machinear.monitor.context.connection import Connection
from machinear.monitor.context.signals import LiveSignal

_MAX_PAYLOAD_BYTES = 1 << 20  # Bounds the time spent on parsing one message.
_POLL_S = 0.2  # How soon a stop request is noticed.


class MqttConnection(Connection):
    """Subscribes to the topics of one broker. A payload is UTF-8 text or JSON."""

    def __init__(self, signals: list[LiveSignal], config_key: str) -> None:
        super().__init__(signals, config_key)
        self._connector = BrokerConnector(self.config, config_key, f"machinear-{os.urandom(6).hex()}", self.timeout_s)
        self._subscribers: dict[str, list[tuple[LiveSignal, list[str]]]] = {}
        self._topic_of_request: dict[int | None, str] = {}
        for signal in signals:
            topic, keys = parse_topic(signal.config.url)
            self._subscribers.setdefault(topic, []).append((signal, keys))

    def read_values(self, stop: threading.Event) -> None:
        with self._connector.connect() as client:
            client.on_message = self._on_message
            client.on_subscribe = self._on_subscribe
            self._topic_of_request = {client.subscribe(topic)[1]: topic for topic in self._subscribers}
            while not stop.is_set():
                exchange_packets(client, _POLL_S)

    def _on_subscribe(self, _client: Any, _data: Any, message_id: int, reasons: list[Any], _properties: Any) -> None:
        if reasons[0].is_failure:
            for signal, _ in self._subscribers[self._topic_of_request[message_id]]:
                signal.mark_lost(f"the MQTT broker denies the topic: {reasons[0]}")

    def _on_message(self, _client: Any, _data: Any, message: Any) -> None:
        for signal, keys in self._subscribers.get(message.topic, ()):
            if message.retain and signal.config.stale_s != NEVER_S:  # A retained message may be of any age.
                continue
            try:
                signal.set_value(_select_field(_parse_payload(message.payload), keys))
            except ValueError as error:
                signal.mark_lost(str(error))


def _parse_payload(payload: bytes) -> Any:
    if len(payload) > _MAX_PAYLOAD_BYTES:
        raise ValueError(f"its message is larger than {_MAX_PAYLOAD_BYTES} bytes")
    try:
        text = payload.decode("utf-8-sig").strip()
    except UnicodeDecodeError:
        raise ValueError("its message is binary data, such as Sparkplug B, not UTF-8 text or JSON") from None
    try:
        return json.loads(text)
    except ValueError, RecursionError:
        if text.startswith(("{", "[", "<")):
            raise ValueError("its message is structured, but is not valid JSON") from None
        return text


def _select_field(value: Any, keys: list[str]) -> Any:
    for key in keys:
        fields = {str(index): item for index, item in enumerate(value)} if isinstance(value, list) else value
        if not isinstance(fields, dict):
            raise ValueError(f"its message is not JSON with the field {key!r}")
        if key not in fields:
            raise ValueError(f"its message has no field {key!r}, but: {', '.join(fields)[:200]}")
        value = fields[key]
    if isinstance(value, dict):
        raise ValueError(f"its message is JSON; name one field after #, of: {', '.join(value)[:200]}")
    return value
