"""Publication of rows, alarms and sensor states over MQTT."""

import hashlib
import json
import os
import socket
import threading
import time
from collections import defaultdict, deque
from typing import Any

from paho.mqtt.client import Client

from machinear.core import InputError, Row
from machinear.io.timestamps import format_iso_time
from machinear.monitor.config import MqttConfig
from machinear.monitor.context.broker import BrokerConnector, exchange_packets
from machinear.monitor.context.connection import iterate_with_backoff
from machinear.monitor.outputs.base import Message, Output
from machinear.monitor.outputs.variables import SensorState

_TIME_KEYS = ("time", "began", "raised", "cleared", "acknowledged", "shelved_until")
_STATUS_TOPIC = "status"
_POLL_S = 0.03  # Bounds the latency that this output adds to a message.
_DENIED_RETRY_S = 1.0  # How often a denied topic is tried again.
_SHUTDOWN_S = 2.0  # Allowed for the final states and the offline status.
_MAX_BATCH = 1000  # Messages between two network exchanges, so that keep-alives still go out.


class MqttOutput(Output):
    """A message is delivered once the broker has accepted it. A topic that the broker denies delays no other.

    Args:
        config: The settings.
        identity: Text that distinguishes this monitor from others. It gives a stable client id, so after a power cut
            the broker ends the old connection first, and cannot publish its will over the new status.
    """

    name = "mqtt"

    def __init__(self, config: MqttConfig, identity: str) -> None:
        digest = hashlib.sha256(repr([socket.gethostname(), config.topic, identity]).encode()).hexdigest()
        self._connector = BrokerConnector(config, "mqtt", f"machinear-{digest[:12]}", config.timeout)
        self._config = config
        self.alarm_delay_s = config.timeout
        self.problem = "the MQTT broker has not responded yet"
        self._lock = threading.Lock()
        self._sensors: dict[str, SensorState] = defaultdict(SensorState)
        self._retained = {_STATUS_TOPIC: "online"}
        self._sent_retained: dict[str, str] = {}
        # A retained value is a message with an empty id. Only its latest value matters, so it is never resent.
        self._in_flight: dict[int, Message] = {}
        self._resend_queue: deque[Message] = deque()
        self._denial_reasons: dict[str, str] = {}
        self._denied_messages: dict[str, list[Message]] = {}
        self._deferred_topics: set[str] = set()

    def check_startup(self) -> None:
        client_id = f"machinear-{os.urandom(6).hex()}"  # The stable id would disconnect a running monitor.
        try:
            with BrokerConnector(self._config, "mqtt", client_id, self._config.timeout).connect():
                pass
        except ConnectionError as error:
            raise InputError(f"mqtt: {error}.") from None

    def publish_row(self, row: Row) -> None:
        if self._config.rows:
            self.outbox.put({"topic": f"{row['sensor']}/rows", "body": _format_times(row)}, urgent=False)
        with self._lock:
            self._sensors[row["sensor"]].set_row(row)
            self._retain_measurements(row["sensor"])

    def publish_state(self, status: Row) -> None:
        name = status["name"]
        body = {"sensor": name, "area": status.get("area"), "state": status["state"], "detail": status["detail"]}
        with self._lock:
            self._retained[f"{name}/state"] = json.dumps(body)
            self._sensors[name].set_status(status)
            self._retain_measurements(name)

    def publish_alarm(self, event: str, alarm: Row, notify_users: bool) -> None:
        body = {key: value for key, value in _format_times(alarm).items() if key != "announced"}
        body["verdict"] = None if body["verdict"] is None else bool(body["verdict"])
        self.outbox.put({"topic": f"{alarm['sensor']}/alarms", "body": {"event": event} | body}, urgent=True)

    def run(self, stop: threading.Event) -> None:
        for _ in iterate_with_backoff(stop):
            try:
                with self._connector.connect((f"{self._config.topic}/{_STATUS_TOPIC}", "offline")) as client:
                    client.on_publish = self._on_publish
                    self._send_messages(client, stop)
                    self._send_offline_status(client)
            except ConnectionError as error:
                self.problem = str(error)
            self._resend_queue.extendleft(message for message in reversed(self._in_flight.values()) if message.id)
            self._in_flight = {}
            self._sent_retained = {}

    def _retain_measurements(self, sensor: str) -> None:
        measurements = self._sensors[sensor].get_measurements()
        if measurements:
            self._retained[f"{sensor}/values"] = json.dumps(measurements)

    def _send_messages(self, client: Client, stop: threading.Event) -> None:
        # An MQTT 3.1.1 broker may deny a message by disconnecting, so the problem lasts until the resent ones pass.
        unconfirmed_ids = {message.id for message in self._resend_queue}
        last_retry = time.monotonic()
        while not stop.is_set():
            if time.monotonic() - last_retry > _DENIED_RETRY_S:
                last_retry = time.monotonic()
                self._retry_denied_topics(client)
            self._send_retained(client)
            sent_count = self._send_batch(client)
            exchange_packets(client, 0 if sent_count else _POLL_S)
            if unconfirmed_ids:
                unconfirmed_ids &= {message.id for message in (*self._resend_queue, *self._in_flight.values())}
            if not unconfirmed_ids:
                self.problem = self._describe_denials()

    def _send_batch(self, client: Client) -> int:
        """Send queued messages while the broker has capacity, and return how many were taken from the queue."""
        count = 0
        while self._has_capacity() and count < _MAX_BATCH:
            message = self._resend_queue.popleft() if self._resend_queue else self.outbox.take(0)
            if not message:
                break
            count += 1
            if message.content["topic"] in self._denial_reasons:
                self._hold_denied(message)
            else:
                self._send(client, message)
        return count

    def _send_offline_status(self, client: Client) -> None:
        with self._lock:
            del self._retained[_STATUS_TOPIC]  # Reinserting it makes it the last to be sent.
            self._retained[_STATUS_TOPIC] = "offline"
        deadline = time.monotonic() + _SHUTDOWN_S
        while (self._in_flight or self._sent_retained != self._retained) and time.monotonic() < deadline:
            self._send_retained(client)
            exchange_packets(client, _POLL_S)

    def _has_capacity(self) -> bool:
        return len(self._in_flight) < self._connector.max_in_flight

    def _send(self, client: Client, message: Message) -> None:
        body = message.content["body"]
        topic = f"{self._config.topic}/{message.content['topic']}"
        result = client.publish(topic, json.dumps(body) if message.id else body, qos=1, retain=not message.id)
        self._in_flight[result.mid] = message

    def _send_retained(self, client: Client) -> None:
        for topic, payload in self._retained.copy().items():
            if self._sent_retained.get(topic) != payload and self._has_capacity():
                self._sent_retained[topic] = payload
                self._send(client, Message("", {"topic": topic, "body": payload}))

    def _on_publish(self, _client: Any, _data: Any, packet_id: int, reason: Any, _properties: Any) -> None:
        message = self._in_flight.pop(packet_id)
        topic = message.content["topic"]
        if reason.is_failure:
            self._denial_reasons[topic] = str(reason)
            if message.id:
                self._hold_denied(message)
            return
        if message.id:
            self.outbox.mark_delivered(message.id)
        if self._denial_reasons.pop(topic, None):
            self._resend_queue += self._denied_messages.pop(topic, [])
            if topic in self._deferred_topics:
                self._deferred_topics.remove(topic)
                self.outbox.requeue_deferred()

    def _hold_denied(self, message: Message) -> None:
        """Keep a denied topic's alarms in memory, and one of its rows for retries. Other rows stay in the store."""
        topic = message.content["topic"]
        messages = self._denied_messages.setdefault(topic, [])
        if messages and topic.endswith("/rows"):
            self._deferred_topics.add(topic)
            self.outbox.mark_deferred()
        else:
            messages.append(message)
            messages.sort(key=lambda other: other.id)

    def _retry_denied_topics(self, client: Client) -> None:
        topics_in_flight = {message.content["topic"] for message in self._in_flight.values()}
        for topic in list(self._denial_reasons):
            if topic in topics_in_flight or not self._has_capacity():
                continue
            self._denial_reasons[topic] = self._denial_reasons.pop(topic)  # Round robin.
            if self._denied_messages.get(topic):
                self._send(client, self._denied_messages[topic].pop(0))
            else:
                self._sent_retained.pop(topic, None)

    def _describe_denials(self) -> str:
        if not self._denial_reasons:
            return ""
        topic = min(self._denial_reasons)
        other_count = len(self._denial_reasons) - 1
        others = f" and {other_count} more" if other_count else ""
        return f"the MQTT broker denies the topic {self._config.topic}/{topic}{others}: {self._denial_reasons[topic]}"


def _format_times(values: Row) -> Row:
    return values | {key: format_iso_time(values[key]) for key in _TIME_KEYS if values.get(key) is not None}
