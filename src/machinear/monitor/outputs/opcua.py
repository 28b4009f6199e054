"""A read-only OPC UA server, with an object for each sensor and an event for each change of an alarm."""

import asyncio
import hmac
import socket
import tempfile
import threading
import time
from collections import deque
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, Self

from asyncua import Server, ua
from asyncua.crypto.permission_rules import User, UserRole

from machinear import __version__
from machinear.core import InputError, Row
from machinear.monitor.config import MONITOR_NAME, OpcUaConfig
from machinear.monitor.context.certificates import Identity
from machinear.monitor.context.connection import disable_logging, iterate_with_backoff
from machinear.monitor.outputs.base import Output, require_bindable
from machinear.monitor.outputs.variables import SensorState, Variable
from machinear.monitor.store.writer import StoreWriter

_NAMESPACE_URI = "urn:machinear"
_NAMESPACE_INDEX = 2  # The first after the standard's and the server's.
_UPDATE_INTERVAL_S = 0.1  # Bounds the latency that this output adds to a value.
_MAX_QUEUED_EVENTS = 10_000  # Bounds memory while the server is down.
_VARIANT_TYPES = {
    bool: ua.VariantType.Boolean,
    int: ua.VariantType.Int32,
    float: ua.VariantType.Double,
    str: ua.VariantType.String,
    list: ua.VariantType.String,
}
_EVENT_FIELDS = {"AlarmId": str, "Transition": str, "Rule": str, "Kind": str, "Active": bool, "Replay": bool}
# Event severities, in the ranges "medium high", "medium" and "low" of OPC 10000-5.
_MACHINE_FAULT_SEVERITY = 700
_MONITOR_FAULT_SEVERITY = 500
_INFORMATION_SEVERITY = 200
_MONITOR_ALARM_KINDS = ("sensor", "model", "context", "store", "output")
_ENCRYPTED_POLICIES = [
    ua.SecurityPolicyType.Basic256Sha256_SignAndEncrypt,
    ua.SecurityPolicyType.Aes128Sha256RsaOaep_SignAndEncrypt,
    ua.SecurityPolicyType.Aes256Sha256RsaPss_SignAndEncrypt,
]


class OpcUaOutput(Output):
    """With a username it accepts only encrypted sessions. The settings allow anonymous access only on loopback."""

    name = "opcua"

    def __init__(self, config: OpcUaConfig, sensor_names: list[str]) -> None:
        disable_logging("asyncua")
        self._config = config
        self._identity = None
        if config.cert_file and config.key_file:
            self._identity = Identity.read(config.cert_file, config.key_file, "opcua")
        self._sensors = {name: SensorState() for name in (*sensor_names, MONITOR_NAME)}
        self._lock = threading.Lock()
        self._changed_sensors: set[str] = set()
        self._events: deque[tuple[str, Row]] = deque(maxlen=_MAX_QUEUED_EVENTS)

    def attach_store(self, writer: StoreWriter) -> None:
        super().attach_store(writer)
        require_bindable(self._config, "opcua")
        self._identity = self._load_identity(writer.directory / "opcua")
        for name, sensor in self._sensors.items():
            sensor.wear = writer.store.get_latest_wear(name)
            active = writer.store.alarms(name, state="active", limit=-1)
            sensor.alarms = {alarm["id"]: alarm for alarm in active if not alarm["replay"]}

    def check_startup(self) -> None:
        """Start and stop the server on a free loopback port, with a temporary certificate if it needs one."""
        stop = threading.Event()
        stop.set()
        with tempfile.TemporaryDirectory() as directory:
            identity = self._load_identity(Path(directory))
        try:
            asyncio.run(self._serve("opc.tcp://127.0.0.1:0", identity, stop))
        except Exception as error:
            raise InputError(f"opcua: the server cannot start: {type(error).__name__}: {error}") from None

    def publish_row(self, row: Row) -> None:
        with self._lock:
            self._sensors[row["sensor"]].set_row(row)
            self._changed_sensors.add(row["sensor"])

    def publish_state(self, status: Row) -> None:
        with self._lock:
            self._sensors[status["name"]].set_status(status)
            self._changed_sensors.add(status["name"])

    def publish_alarm(self, event: str, alarm: Row, notify_users: bool) -> None:
        sensor = self._sensors.get(alarm["sensor"])
        if not sensor:
            return
        with self._lock:
            if alarm["cleared"]:
                sensor.alarms.pop(alarm["id"], None)
            else:
                sensor.alarms[alarm["id"]] = alarm
            if event in ("raised", "cleared"):
                sensor.alarms_time = alarm[event]
            self._changed_sensors.add(alarm["sensor"])
            self._events.append((event, alarm))

    def run(self, stop: threading.Event) -> None:
        host = f"[{self._config.host}]" if ":" in self._config.host else self._config.host
        for _ in iterate_with_backoff(stop):
            try:
                asyncio.run(self._serve(f"opc.tcp://{host}:{self._config.port}", self._identity, stop))
            except Exception as error:
                self.problem = f"the OPC UA server has failed: {type(error).__name__}: {error}"

    def _load_identity(self, directory: Path) -> Identity | None:
        if self._identity or not self._config.username:
            return self._identity
        try:
            return Identity.load_or_create(directory, self._config.host)
        except (OSError, ValueError) as error:
            raise InputError(f"opcua: the server's certificate cannot be created: {error}.") from None

    async def _serve(self, endpoint: str, identity: Identity | None, stop: threading.Event) -> None:
        server = await _create_server(self._config, endpoint, identity)
        address_space = await _AddressSpace.create(server)
        with self._lock:
            self._changed_sensors = set(self._sensors)
        await self._apply_changes(address_space)
        async with server:
            self.problem = ""
            while not stop.is_set():
                await asyncio.sleep(_UPDATE_INTERVAL_S)
                await self._apply_changes(address_space)
            await self._apply_changes(address_space)

    async def _apply_changes(self, address_space: _AddressSpace) -> None:
        with self._lock:
            variables = {name: list(self._sensors[name].iter_variables()) for name in self._changed_sensors}
            events = list(self._events)
            self._changed_sensors.clear()
            self._events.clear()
        for name in self._sensors:
            for variable in variables.get(name, ()):
                await address_space.write_variable(name, variable)
        for event, alarm in events:
            await address_space.emit_event(event, alarm)


async def _create_server(config: OpcUaConfig, endpoint: str, identity: Identity | None) -> Server:
    server = Server(user_manager=_ReadOnlyUserManager(config))  # type: ignore[arg-type]
    await server.init()
    server.set_server_name("machinear")
    server.application_type = ua.ApplicationType.Server
    await server.set_build_info(_NAMESPACE_URI, "machinear", "machinear", __version__, "", datetime.now(UTC))
    await server.set_application_uri(identity.uri if identity else f"urn:{socket.gethostname()}:machinear")
    await server.register_namespace(_NAMESPACE_URI)
    server.set_endpoint(endpoint)
    server.set_security_policy(_ENCRYPTED_POLICIES if identity else [ua.SecurityPolicyType.NoSecurity])
    server.set_identity_tokens([ua.UserNameIdentityToken if config.username else ua.AnonymousIdentityToken])
    if identity:
        await server.load_certificate(identity.certificate, "der")
        await server.load_private_key(identity.private_key, format="der")
    return server


class _ReadOnlyUserManager:
    """Grants only the User role. asyncua's default makes anyone named admin an administrator."""

    def __init__(self, config: OpcUaConfig) -> None:
        self._config = config

    def get_user(
        self, _server: Any, username: str | None = None, password: str | None = None, certificate: Any = None
    ) -> User | None:
        config = self._config
        # An unencrypted channel is always open, for discovery. It has no certificate, and gets no session.
        if (config.username or config.cert_file) and not certificate:
            return None
        actual = repr((username, password)).encode()
        expected = repr((config.username, config.password)).encode()
        return User(UserRole.User) if not config.username or hmac.compare_digest(actual, expected) else None


class _AddressSpace:
    """The server's nodes. Each has its path as its id, such as ``ns=2;s=drill-1/Models/drill/Score``."""

    def __init__(self, server: Server, event_generator: Any) -> None:
        self._server = server
        self._event_generator = event_generator
        self._nodes: dict[tuple[str, ...], Any] = {(): server.nodes.objects}
        self._written: dict[tuple[str, ...], Variable] = {}

    @classmethod
    async def create(cls, server: Server) -> Self:
        type_path = ("", "AlarmEventType")
        event_type = await server.get_node(ua.NodeIds.BaseEventType).add_object_type_with_id(*_make_names(type_path))
        for name, value_type in _EVENT_FIELDS.items():
            await event_type.add_property_with_id(*_make_names((*type_path, name)), _make_default_value(value_type))
        return cls(server, await server.get_event_generator(event_type.nodeid))

    async def write_variable(self, sensor: str, variable: Variable) -> None:
        path = (sensor, *variable.path)
        if self._written.get(path) == variable:
            return
        self._written[path] = variable
        if path not in self._nodes:
            parent = await self._ensure_object(path[:-1])
            self._nodes[path] = await parent.add_variable_with_id(
                *_make_names(path), _make_default_value(variable.type)
            )
        data_value = ua.DataValue(
            ua.Variant() if variable.value is None else ua.Variant(variable.value, _VARIANT_TYPES[variable.type]),
            ua.StatusCode(getattr(ua.StatusCodes, variable.quality)),
            SourceTimestamp=_to_datetime(variable.time),
            ServerTimestamp=_to_datetime(time.time()),
        )
        await self._server.write_attribute_value(self._nodes[path].nodeid, data_value)

    async def emit_event(self, transition: str, alarm: Row) -> None:
        """Report one event, with one EventId, through the sensor's object and through the Server object."""
        event = self._event_generator.event
        event.SourceNode = event.emitting_node = (await self._ensure_object((alarm["sensor"],))).nodeid
        event.SourceName = alarm["sensor"]
        event.Transition = transition
        event.AlarmId = alarm["id"]
        event.Rule = alarm["rule"]
        event.Kind = alarm["kind"]
        event.Active = not alarm["cleared"]
        event.Replay = bool(alarm["replay"])
        event.Severity = _INFORMATION_SEVERITY
        if transition in ("raised", "reminder", "unshelved"):
            is_monitor_fault = alarm["kind"] in _MONITOR_ALARM_KINDS
            event.Severity = _MONITOR_FAULT_SEVERITY if is_monitor_fault else _MACHINE_FAULT_SEVERITY
        timestamp = alarm[transition] if transition in ("raised", "cleared") else time.time()
        await self._event_generator.trigger(_to_datetime(timestamp), alarm["message"])
        # asyncua does not follow HasNotifier references, and a second `trigger` would assign a new EventId.
        event.emitting_node = self._server.nodes.server.nodeid
        await self._server.iserver.subscription_service.trigger_event(event)

    async def _ensure_object(self, path: tuple[str, ...]) -> Any:
        if path not in self._nodes:
            parent = await self._ensure_object(path[:-1])
            node = self._nodes[path] = await parent.add_object_with_id(*_make_names(path))
            if len(path) == 1:
                await node.set_event_notifier([ua.EventNotifier.SubscribeToEvents])
                await self._server.nodes.server.add_reference(node.nodeid, ua.NodeIds.HasNotifier)
        return self._nodes[path]


def _make_names(path: tuple[str, ...]) -> tuple[ua.NodeId, ua.QualifiedName]:
    """Return the node id and the browse name of the node at `path`."""
    node_id = ua.NodeId(ua.String("/".join(path)), ua.Int16(_NAMESPACE_INDEX))
    return node_id, ua.QualifiedName(path[-1], _NAMESPACE_INDEX)


def _make_default_value(value_type: type) -> ua.Variant:
    return ua.Variant(value_type(), _VARIANT_TYPES[value_type])


def _to_datetime(timestamp: float) -> Any:
    return datetime.fromtimestamp(timestamp, UTC)
