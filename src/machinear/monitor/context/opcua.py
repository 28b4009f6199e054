"""Live inputs from an OPC UA server. They are polled, not subscribed to, so each response confirms the value."""

import asyncio
import threading
from contextlib import suppress
from itertools import batched
from urllib.parse import unquote, urlsplit

from asyncua import Client, ua
from asyncua.crypto import security_policies
from asyncua.crypto.uacrypto import CertProperties

from machinear.monitor.context.addresses import parse_node, remove_credentials
from machinear.monitor.context.certificates import Identity, read_certificate
from machinear.monitor.context.connection import Connection, disable_logging
from machinear.monitor.context.signals import LiveSignal

_DEFAULT_PORT = 4840
_POLICIES = (  # In order of preference. The older policies are deprecated.
    security_policies.SecurityPolicyAes256Sha256RsaPss,
    security_policies.SecurityPolicyAes128Sha256RsaOaep,
    security_policies.SecurityPolicyBasic256Sha256,
)
_SESSION_TIMEOUT_MS = 30_000  # Controllers allow few sessions, and keep a broken one for this long.
_KEEPALIVE_S = 10.0  # Keeps the session open when polls are rare.


class OpcUaConnection(Connection):
    """Polls the nodes of one server, with encryption if certificates are configured."""

    def __init__(self, signals: list[LiveSignal], config_key: str) -> None:
        super().__init__(signals, config_key)
        disable_logging("asyncua")
        config = self.config
        url = urlsplit(remove_credentials(config.url))
        authority = url.netloc if url.port else f"{url.netloc}:{_DEFAULT_PORT}"
        self._url = f"opc.tcp://{authority}{url.path}"
        self._identity = None
        if config.cert_file and config.key_file and config.ca_file:
            self._identity = Identity.read(config.cert_file, config.key_file, config_key)
            self._server_certificate = read_certificate(config.ca_file, config_key)

    def read_values(self, stop: threading.Event) -> None:
        try:
            asyncio.run(self._poll(stop))
        except ua.UaStatusCodeError as error:
            raise ConnectionError(f"the server responds with {ua.StatusCode(error.code).name}") from None

    async def _poll(self, stop: threading.Event) -> None:
        client = Client(self._url, self.timeout_s, watchdog_intervall=_KEEPALIVE_S)
        client.name = client.description = "machinear"
        client.session_timeout = _SESSION_TIMEOUT_MS
        await self._configure_security(client)
        await client.connect()
        try:
            node_ids = await self._resolve_node_ids(client)
            batch_size = await _read_max_nodes_per_read(client) or len(node_ids)
            while not stop.is_set():
                for batch in batched(zip(self.signals, node_ids), batch_size, strict=False):
                    values = await client.uaclient.read_attributes([pair[1] for pair in batch], ua.AttributeIds.Value)
                    for (signal, _), value in zip(batch, values, strict=True):
                        _update_signal(signal, value)
                await asyncio.to_thread(stop.wait, self.poll_interval_s)
        finally:
            with suppress(Exception):
                await asyncio.wait_for(client.disconnect(), 1)
            client.disconnect_socket()

    async def _configure_security(self, client: Client) -> None:
        endpoints = await client.connect_and_get_server_endpoints()
        username, password = self.config.credentials
        if username:
            client.set_user(username)
            client.set_password(password)
        if not self._identity:
            if all(endpoint.SecurityMode != ua.MessageSecurityMode.None_ for endpoint in endpoints):
                raise ConnectionError("the server needs encryption: give cert_file, key_file and ca_file")
            return
        encrypted = {
            endpoint.SecurityPolicyUri: endpoint
            for endpoint in endpoints
            if endpoint.SecurityMode == ua.MessageSecurityMode.SignAndEncrypt
        }
        policy = next((policy for policy in _POLICIES if policy.URI in encrypted), None)
        if not policy:
            raise ConnectionError("the server offers no SignAndEncrypt endpoint with Basic256Sha256 or newer")
        if not (encrypted[policy.URI].ServerCertificate or b"").startswith(self._server_certificate):
            raise ConnectionError("the server's certificate is not the one in ca_file")
        client.application_uri = self._identity.uri
        await client.set_security(
            policy,
            CertProperties(self._identity.certificate, "der"),
            CertProperties(self._identity.private_key, "der"),
            server_certificate=CertProperties(self._server_certificate, "der"),
        )

    async def _resolve_node_ids(self, client: Client) -> list[ua.NodeId]:
        """Return the signals' node ids. A namespace's index may change when the server restarts."""
        nodes = [parse_node(signal.config.url) for signal in self.signals]
        has_uris = any(isinstance(namespace, str) for namespace, _ in nodes)
        uris = [unquote(uri) for uri in await client.get_namespace_array()] if has_uris else []
        node_ids = []
        for namespace, identifier in nodes:
            try:
                index = uris.index(unquote(namespace)) if isinstance(namespace, str) else namespace
                node_ids.append(ua.NodeId.from_string(f"ns={index};{identifier}"))
            except ValueError, ua.UaError:
                node_ids.append(ua.NodeId())  # The server rejects the null id, so only this input is lost.
        return node_ids


async def _read_max_nodes_per_read(client: Client) -> int:
    """Return the server's limit on the nodes in one Read request (OPC 10000-5), or 0 if it states none."""
    node_id = ua.NodeId.from_string(f"i={ua.ObjectIds.Server_ServerCapabilities_OperationLimits_MaxNodesPerRead}")
    [result] = await client.uaclient.read_attributes([node_id], ua.AttributeIds.Value)
    return int(result.Value.Value or 0) if result.Value else 0


def _update_signal(signal: LiveSignal, result: ua.DataValue) -> None:
    if result.StatusCode and not result.StatusCode.is_good():
        signal.mark_lost(f"the server reports the status {result.StatusCode.name}")
        return
    value = result.Value.Value if result.Value else None
    signal.set_value(value.Text if isinstance(value, ua.LocalizedText) else value)
