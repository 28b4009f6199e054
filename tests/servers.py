"""Real protocol servers on loopback, which tests can kill, freeze and restart."""

import json
import signal
import socket
import socketserver
import ssl
import subprocess
import sys
import threading
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta
from http.server import ThreadingHTTPServer
from ipaddress import ip_address
from pathlib import Path
from urllib.request import ProxyHandler, build_opener

from cryptography import x509
from cryptography.hazmat.primitives import hashes
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.hazmat.primitives.serialization import Encoding, NoEncryption, PrivateFormat
from paho.mqtt.client import CallbackAPIVersion, Client
from plant import find_free_port, wait_until


def is_listening(port):
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))


def fetch_metrics(port):
    with build_opener(ProxyHandler({})).open(f"http://127.0.0.1:{port}/metrics") as response:
        return response.read().decode()


@contextmanager
def run_jobs(*jobs):
    """Run each ``job(stop)`` on a thread, and fail if one exits early."""
    stop = threading.Event()
    threads = [threading.Thread(target=job, args=(stop,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    try:
        yield
        assert all(thread.is_alive() for thread in threads)
    finally:
        stop.set()
        for thread in threads:
            thread.join(30)


class ServerProcess(ExitStack):
    """A process that runs `command` and listens on `port` until the ``with`` block ends."""

    command = ()

    def __init__(self):
        super().__init__()
        self.port = find_free_port()
        self.process = None
        self.callback(self.kill)

    def start(self):
        output = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
        self.process = subprocess.Popen(list(map(str, self.command)), stdin=subprocess.PIPE, text=True, **output)
        wait_until(lambda: self.process.poll() is not None or is_listening(self.port), "the server", 120)
        assert self.process.poll() is None

    def kill(self):
        if self.process:
            self.process.kill()
            self.process.communicate()
            self.process = None

    def freeze(self):
        self.process.send_signal(signal.SIGSTOP)

    def resume(self):
        self.process.send_signal(signal.SIGCONT)


class Controller(ServerProcess):
    """An OPC UA or Modbus server of controllers.py."""

    def __init__(self, protocol, *arguments):
        super().__init__()
        self.command = (sys.executable, Path(__file__).with_name("controllers.py"), protocol, self.port, *arguments)
        self.url = f"{protocol.replace('opcua', 'opc.tcp')}://127.0.0.1:{self.port}"
        self.start()

    def set_values(self, values):
        print(json.dumps(values), file=self.process.stdin, flush=True)


class Mosquitto(ServerProcess):
    """An MQTT broker. The user ``admin`` may use any topic, and others those given to `allow_topics`."""

    def __init__(self, program, directory):
        super().__init__()
        self.command = (program("mosquitto"), "-c", directory / "broker.conf")
        self.url = f"mqtt://127.0.0.1:{self.port}"
        self._acl_file = directory / "acl"
        (directory / "broker.conf").write_text(
            f"user root\nlistener {self.port} 127.0.0.1\nallow_anonymous true\nacl_file {self._acl_file}\n"
        )
        self.allow_topics("#")
        self.start()

    def allow_topics(self, *topics):
        lines = [*(f"topic readwrite {topic}" for topic in topics), "user admin", "topic readwrite #"]
        self._acl_file.write_text("\n".join(lines) + "\n")
        if self.process:
            self.process.send_signal(signal.SIGHUP)

    def connect_admin(self):
        """Return a client that subscribes to all topics, and the list of each ``(topic, payload)`` that it receives."""
        client = Client(CallbackAPIVersion.VERSION2)
        received = []
        subscribed = threading.Event()
        client.username_pw_set("admin")
        client.on_connect = lambda *_: client.subscribe("#", qos=1)
        client.on_subscribe = lambda *_: subscribed.set()
        client.on_message = lambda _client, _data, message: received.append((message.topic, message.payload))
        client.connect("127.0.0.1", self.port)
        client.loop_start()
        self.callback(client.loop_stop)
        self.callback(client.disconnect)
        wait_until(subscribed.is_set)
        return client, received


def create_certificate(directory, name="server"):
    """Return the paths of a self-signed certificate for 127.0.0.1, and of its key."""
    key = ec.generate_private_key(ec.SECP256R1())
    subject = x509.Name.from_rfc4514_string(f"CN={name}")
    validity = (datetime.now(UTC) - timedelta(days=1), datetime.now(UTC) + timedelta(days=1))
    certificate = (
        x509.CertificateBuilder(subject, subject, key.public_key(), x509.random_serial_number(), *validity)
        .add_extension(x509.SubjectAlternativeName([x509.IPAddress(ip_address("127.0.0.1"))]), critical=False)
        .add_extension(x509.BasicConstraints(ca=True, path_length=None), critical=True)
        .sign(key, hashes.SHA256())
    )
    cert_file = directory / f"{name}.crt"
    key_file = directory / f"{name}.key"
    cert_file.write_bytes(certificate.public_bytes(Encoding.PEM))
    key_file.write_bytes(key.private_bytes(Encoding.PEM, PrivateFormat.PKCS8, NoEncryption()))
    return cert_file, key_file


@contextmanager
def serve_tcp(handler, server_type=socketserver.ThreadingTCPServer, tls=None):
    """Serve on a thread, with TLS if `tls` has a certificate and its key, and yield the port."""
    with server_type(("127.0.0.1", 0), handler) as server:
        server.daemon_threads = True
        if tls:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*tls)
            server.socket = context.wrap_socket(server.socket, server_side=True)
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server.server_address[1]
        finally:
            server.shutdown()


@contextmanager
def serve_http(handler, tls=None):
    """Like `serve_tcp`, but yield the base URL."""
    with serve_tcp(handler, ThreadingHTTPServer, tls) as port:
        yield f"{'https' if tls else 'http'}://127.0.0.1:{port}"
