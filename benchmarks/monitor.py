"""The delay and cost of many live sensors on simulated motors. Needs Linux and mosquitto."""

import json
import os
import shutil
import socket
import struct
import subprocess
import threading
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

import numpy as np
from paho.mqtt.client import CallbackAPIVersion, Client

import machinear
from benchmarks.common import MACHINEAR, print_table
from machinear.monitor.store import Store
from machinear.simulate.motor import FAULTS, motor

SENSOR_COUNT = 160
DURATION_S = 30
RATE_HZ = 48_000
PACKET_S = 0.04
CONNECT_TIMEOUT_S = 60
WARM_UP_S = 5
UNKNOWN_WAV_SIZE = 2**32 - 1


class Usage(NamedTuple):
    cpu_s: float
    megabytes: float


def run(data: Path, scratch: Path) -> None:
    measure_live_sensors(scratch, SENSOR_COUNT, DURATION_S)


@contextmanager
def start_process(*arguments: object) -> Iterator[subprocess.Popen[bytes]]:
    with subprocess.Popen(list(map(str, arguments)), stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        try:
            yield process
        finally:
            process.terminate()


def measure_usage(process: subprocess.Popen[bytes]) -> Usage:
    """Return the CPU time so far and the resident memory of a process and its children."""
    children = Path(f"/proc/{process.pid}/task/{process.pid}/children").read_text().split()
    stats = [Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split() for pid in (process.pid, *children)]
    cpu_s = sum(int(fields[11]) + int(fields[12]) for fields in stats) / os.sysconf("SC_CLK_TCK")
    return Usage(cpu_s, sum(int(fields[21]) for fields in stats) * os.sysconf("SC_PAGE_SIZE") / 2**20)


def serve_streams(server: socket.socket, start_times: dict[str, float], stop: threading.Event) -> None:
    """Serve endless WAV over HTTP in real time: a packet is sent when its last sample would have been captured."""
    pcm = (motor("healthy", 20, rate_hz=RATE_HZ, seed=9999).samples * 32768).astype("<i2").tobytes()
    packet_bytes = 2 * round(PACKET_S * RATE_HZ)
    header = b"HTTP/1.0 200 OK\r\n\r\n" + struct.pack("<4sI4s", b"RIFF", UNKNOWN_WAV_SIZE, b"WAVE")
    header += struct.pack("<4sIHHIIHH", b"fmt ", 16, 1, 1, RATE_HZ, 2 * RATE_HZ, 2, 16)
    header += struct.pack("<4sI", b"data", UNKNOWN_WAV_SIZE)
    connections: dict[str, socket.socket] = {}
    sent_bytes: dict[str, int] = {}
    server.setblocking(False)
    while not stop.wait(0.01):
        with suppress(BlockingIOError):
            while True:
                connection, _ = server.accept()
                name = connection.recv(4096).split()[1].decode()[1:]
                connection.sendall(header)
                connections[name] = connection
                sent_bytes[name] = 0
                start_times[name] = time.time()
        for name, connection in connections.items():
            due_bytes = int((time.time() - start_times[name]) / PACKET_S) * packet_bytes
            with suppress(ConnectionError, BlockingIOError):  # A sensor that falls behind delays no other.
                while sent_bytes[name] < due_bytes:
                    offset = sent_bytes[name] % len(pcm)
                    chunk = pcm[offset : offset + due_bytes - sent_bytes[name]]
                    sent_bytes[name] += connection.send(chunk, socket.MSG_DONTWAIT)
    for connection in connections.values():
        connection.close()


def start_broker(stack: ExitStack, scratch: Path, messages: list[tuple[float, bytes]]) -> int:
    """Start mosquitto and a subscriber that appends ``(arrival time, row)`` to `messages`. Return the port."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    (scratch / "broker.conf").write_text(f"listener {port} 127.0.0.1\nallow_anonymous true\nset_tcp_nodelay true\n")
    stack.enter_context(
        start_process(shutil.which("mosquitto") or "/usr/sbin/mosquitto", "-c", scratch / "broker.conf")
    )
    client = Client(CallbackAPIVersion.VERSION2)
    client.on_connect = lambda *_: client.subscribe("machinear/+/rows")
    client.on_message = lambda _client, _data, message: messages.append((time.time(), message.payload))
    client.connect_async("127.0.0.1", port)
    client.loop_start()
    stack.callback(client.loop_stop)
    return port


def measure_live_sensors(scratch: Path, sensor_count: int, duration_s: int) -> None:
    healthy = [motor("healthy", 1, rate_hz=RATE_HZ, seed=seed) for seed in range(300)]
    machinear.Detector().fit(healthy).save(scratch / "normal.ear")
    labels = FAULTS * 20
    clips = [motor(label, 1, seed=seed) for seed, label in enumerate(labels)]
    machinear.Classifier().fit(clips, labels).save(scratch / "faults.ear")
    start_times: dict[str, float] = {}
    messages: list[tuple[float, bytes]] = []
    with ExitStack() as stack:
        server = stack.enter_context(socket.create_server(("127.0.0.1", 0), backlog=256))
        stop = threading.Event()
        server_thread = threading.Thread(target=serve_streams, args=(server, start_times, stop))
        server_thread.start()
        stack.callback(server_thread.join)
        stack.callback(stop.set)
        lines = [f'store = "live"\n[mqtt]\nurl = "mqtt://127.0.0.1:{start_broker(stack, scratch, messages)}"']
        for index in range(sensor_count):
            source = f"http://127.0.0.1:{server.getsockname()[1]}/s{index}"
            lines.append(f'[[sensor]]\nname = "s{index}"\nsource = "{source}"\nmodels = ["normal.ear", "faults.ear"]')
        (scratch / "live.toml").write_text("\n".join(lines))
        monitor = stack.enter_context(start_process(*MACHINEAR, "monitor", scratch / "live.toml"))
        deadline = time.monotonic() + CONNECT_TIMEOUT_S
        while len(start_times) < sensor_count:
            if monitor.poll() is not None or time.monotonic() > deadline:
                raise RuntimeError(f"Only {len(start_times)} sensors connected. Exit status: {monitor.poll()}.")
            time.sleep(0.1)
        time.sleep(WARM_UP_S)
        start_time = time.time()
        initial_usage = measure_usage(monitor)
        time.sleep(duration_s)
        final_usage = measure_usage(monitor)
        time.sleep(2)  # For the last rows to arrive.
    delays_s = []
    for arrival_time, payload in messages:
        row = json.loads(payload)
        end_time = start_times[row["sensor"]] + row["end"]
        if start_time <= end_time < start_time + duration_s:
            delays_s.append(arrival_time - end_time)
    figures = [
        f"{len(delays_s)} of {2 * sensor_count * duration_s}",
        (final_usage.cpu_s - initial_usage.cpu_s) / duration_s,
        round(final_usage.megabytes),
        *np.percentile(delays_s, [50, 99, 100]).tolist(),
        len(Store(scratch / "live").list_gaps()),
    ]
    print_table(
        f"{sensor_count} HTTP streams at 48 kHz, each with a detector and a classifier; "
        "from last sample to MQTT subscriber",
        ["Rows", "Cores used", "Memory (MB)", "Median delay (s)", "99th percentile (s)", "Longest (s)", "Gaps"],
        [figures],
    )
