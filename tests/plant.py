"""A small plant for the monitor's tests: a simulated motor, and real servers on loopback."""

import json
import os
import socket
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from functools import cache
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import machinear
from machinear.io.files import write_atomically
from machinear.io.recordings import encode
from machinear.monitor.config import read_config
from machinear.monitor.service import Monitor
from machinear.monitor.store import Store
from machinear.simulate.motor import motor

RATE_HZ = 16_000
NOON = 1743422400  # 2025-03-31, in UTC
RECORDING = "take_20250331T120000Z.wav"  # Starts at NOON.


def simulate_audio(*parts, seed=100):
    """Join ``(fault, duration_s)`` parts of one motor. The fault "silence" is a dead input."""
    segments = [
        np.zeros(round(duration_s * RATE_HZ), np.float32)
        if fault == "silence"
        else motor(fault, duration_s, rate_hz=RATE_HZ, severity=3, seed=part_seed).samples
        for part_seed, (fault, duration_s) in enumerate(parts, seed)
    ]
    return machinear.Audio(np.concatenate(segments), RATE_HZ)


@cache
def train_detector():
    clips = [motor("healthy", 1, rate_hz=RATE_HZ, seed=seed) for seed in range(1000, 1300)]
    return machinear.Detector(max_hz=6000).fit(clips).model_


def matches_predict(plant, model, paths):
    """Return whether the stored rows of `model` are those of `predict`, up to the rounding errors of batching."""
    expected_rows = machinear.load(plant.directory / f"{model}.ear").predict(paths)
    stored_rows = list(plant.store.iter_rows(model=model))
    return len(stored_rows) == len(expected_rows) > 0 and all(
        stored.get(key) == (pytest.approx(value, rel=1e-3) if key == "score" else value)
        for expected, stored in zip(expected_rows, stored_rows)
        for key, value in expected.items()
    )


def wait_until(predicate, description=None, timeout_s=60):
    """Return the first true result of `predicate`."""
    deadline = time.monotonic() + timeout_s
    while True:
        result = predicate()
        if result:
            return result
        assert time.monotonic() < deadline, f"timed out waiting for {description or predicate}"
        time.sleep(0.05)


def find_free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


class Plant(ExitStack):
    """A directory with a detector and a settings file. It stops every process and server that it starts."""

    def __init__(self, directory):
        super().__init__()
        self.directory = directory
        self.log = []
        self.environment = dict(os.environ)
        self.settings = directory / "plant.toml"
        train_detector().save(directory / "motor.ear")
        (directory / "incoming").mkdir()

    @property
    def store(self):
        return Store(self.directory / "data")

    def configure(self, source, *lines, top="", models='["motor.ear"]'):
        """Write the settings of one sensor, m1. `top` goes before its section, and `lines` after."""
        header = f'store = "data"\n{top}\n[[sensor]]\nname = "m1"\nsource = "{source}"\nmodels = {models}\n'
        self.settings.write_text(header + "\n".join(lines))

    def write_audio(self, name, samples, rate_hz=RATE_HZ):
        """Write a recording atomically."""
        with write_atomically(self.directory / name) as temporary_path:
            encode(temporary_path, machinear.Audio(samples, rate_hz))
        return self.directory / name

    def write_recording(self, name, *parts, seed=100):
        """Write the result of `simulate_audio`."""
        return self.write_audio(name, simulate_audio(*parts, seed=seed).samples)

    def start_process(self, *arguments, **options):
        options = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL} | options
        process = subprocess.Popen(list(map(str, arguments)), stdin=subprocess.DEVNULL, env=self.environment, **options)
        self.callback(process.wait)
        self.callback(process.kill)
        return process

    def spawn_monitor(self):
        """Start `machinear monitor`, and wait until the store has this run's heartbeat."""
        start_time = time.time()
        command = [sys.executable, "-m", "machinear", "monitor", self.settings]
        process = self.start_process(*command, stderr=subprocess.PIPE, text=True)
        threading.Thread(target=self._capture_log, args=(process,), daemon=True).start()
        wait_until(lambda: (self.directory / "data" / "monitor.reserve").exists() or process.poll())
        wait_until(
            lambda: process.poll() or any(status["heartbeat"] > start_time for status in self.store.list_sensors())
        )
        assert process.poll() is None, self.log
        return process

    def _capture_log(self, process):
        for line in process.stderr:
            self.log.append(line)
            print(line, end="")

    @contextmanager
    def run_monitor(self, **options):
        """Run the monitor on a thread of this process."""
        with Monitor(read_config(self.settings), **options) as monitor:
            thread = threading.Thread(target=monitor.run)
            thread.start()
            try:
                yield monitor
            finally:
                monitor.stop()
                thread.join()

    def find_active_alarm(self, kind, sensor="m1"):
        return next((alarm for alarm in self.store.alarms(sensor) if alarm["kind"] == kind and alarm["active"]), None)

    def start_webhook(self):
        """Return an Apprise URL, the list of messages that it receives, and an event that enables its responses."""
        messages = []
        is_responding = threading.Event()

        class WebhookHandler(BaseHTTPRequestHandler):
            def do_POST(self):
                message = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if is_responding.wait(3):
                    messages.append(message)
                self.send_response(200 if is_responding.is_set() else 503)
                self.end_headers()

            def log_message(self, *_):
                pass

        server = self.enter_context(ThreadingHTTPServer(("127.0.0.1", 0), WebhookHandler))
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        self.callback(server.shutdown)
        is_responding.set()
        return f"json://127.0.0.1:{server.server_port}/hook", messages, is_responding
