"""Connections to an MQTT broker, for inputs and outputs."""

import ssl
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any
from urllib.parse import urlsplit

from paho.mqtt.client import Client
from paho.mqtt.enums import CallbackAPIVersion, MQTTProtocolVersion

from machinear.monitor.config import ServerConfig
from machinear.monitor.sources.network import create_tls_context

_PLAIN_PORT = 1883
_TLS_PORT = 8883
_UNSUPPORTED_PROTOCOL_VERSION = 132  # The CONNACK reason code.
_MAX_IN_FLIGHT = 100  # Unacknowledged messages; bounds the duplicates after a lost connection.
_CONNECTION_LOST = "the MQTT broker is lost or frozen"


class BrokerConnector:
    """Opens connections, each with a new client, so that none resends the queue of an earlier one.

    It prefers MQTT 5, which reports denied messages, and falls back to 3.1.1. Failures raise a `ConnectionError`
    whose message holds no secret.

    Attributes:
        max_in_flight: How many unacknowledged messages the broker accepts.
    """

    def __init__(self, config: ServerConfig, config_key: str, client_id: str, timeout_s: float) -> None:
        self._config = config
        self._url = urlsplit(config.url)
        self._client_id = client_id
        self._timeout_s = timeout_s
        self._tls = None
        if self._url.scheme == "mqtts":
            self._tls = create_tls_context(config.ca_file, config.cert_file, config.key_file, config_key)
        self._has_used_v5 = False
        self.max_in_flight = _MAX_IN_FLIGHT

    @contextmanager
    def connect(self, will: tuple[str, str] | None = None) -> Iterator[Client]:
        """Yield a client, to be driven by `exchange_packets`. `will` is the topic and payload of a retained will."""
        client = self._try_version(MQTTProtocolVersion.MQTTv5, will)
        client = client or self._try_version(MQTTProtocolVersion.MQTTv311, will)
        if client is None:
            raise ConnectionError("the MQTT broker closes the connection: check the port, and mqtt:// or mqtts://")
        try:
            yield client
            client.disconnect()
        finally:
            _close_socket(client)

    def _try_version(self, version: MQTTProtocolVersion, will: tuple[str, str] | None) -> Client | None:
        """Return a connected client, or None if the broker appears not to support `version`."""
        client = Client(CallbackAPIVersion.VERSION2, self._client_id, protocol=version, reconnect_on_failure=False)
        username, password = self._config.credentials
        if username:
            client.username_pw_set(username, password)
        if self._tls:
            client.tls_set_context(self._tls)
        if will:
            client.will_set(*will, qos=1, retain=True)
        client.max_inflight_messages_set(0)
        responses: list[tuple[Any, Any]] = []
        client.on_connect = lambda _client, _data, _flags, reason, properties: responses.append((reason, properties))
        port = self._url.port or (_TLS_PORT if self._tls else _PLAIN_PORT)
        try:
            client.connect(self._url.hostname or "", port, keepalive=max(1, round(self._timeout_s)))
        except ssl.SSLCertVerificationError:
            raise ConnectionError("the MQTT broker's certificate is not trusted: name its issuer as ca_file") from None
        except OSError, UnicodeError:
            raise ConnectionError("the MQTT broker cannot be reached") from None
        start = time.monotonic()
        with suppress(ConnectionError):
            while not responses and time.monotonic() - start < self._timeout_s:
                exchange_packets(client, 0.1)
        reason, properties = responses[0] if responses else (None, None)
        if reason is not None and not reason.is_failure:
            self._has_used_v5 = version == MQTTProtocolVersion.MQTTv5
            self.max_in_flight = min(_MAX_IN_FLIGHT, getattr(properties, "ReceiveMaximum", _MAX_IN_FLIGHT))
            return client
        _close_socket(client)
        if reason is not None and reason != _UNSUPPORTED_PROTOCOL_VERSION:
            raise ConnectionError(f"the MQTT broker refuses the connection: {reason}")
        # Some old brokers disconnect without a CONNACK. That does not explain a timeout, or one that accepted MQTT 5.
        if reason is None and (self._has_used_v5 or time.monotonic() - start > 0.9 * self._timeout_s):
            raise ConnectionError(_CONNECTION_LOST)
        return None


def exchange_packets(client: Client, timeout_s: float) -> None:
    """Send queued packets, and run the client's callbacks for those that arrive within `timeout_s`."""
    try:
        has_failed = bool(client.loop(timeout_s)) or client.socket() is None
    except Exception:  # Paho raises errors of many types on bytes that are not MQTT.
        has_failed = True
    if has_failed:
        raise ConnectionError(_CONNECTION_LOST)


def _close_socket(client: Client) -> None:
    client_socket = client.socket()
    if client_socket:
        with suppress(OSError):
            client_socket.close()
