"""Helpers for testing against a real server on loopback, and simulated sound for it."""

import io
import time
from contextlib import contextmanager
from functools import cache

import httpx
import numpy as np

import machinear
from machinear.io.recordings import encode
from machinear.simulate.motor import motor
from machinear.web.server import serving

SHIFT_RATE_HZ = 8000
MOTOR_RATE_HZ = 16_000
_TONES_HZ = {"press": 700, "eject": 2300}
_JOB_TIMEOUT_S = 300  # Generous, for a loaded machine.


@contextmanager
def start_client(directory, token=None):
    """Serve `directory`, and yield an HTTP client for its API."""
    with (
        serving(directory, port=0, token=token) as address,
        httpx.Client(base_url=f"{address}/api", timeout=120, trust_env=False) as client,
    ):
        client.address = address
        yield client


def run_job(client, kind, /, **request):
    """Start a job, and return its final status and result."""
    response = client.post(f"/jobs/{kind}", json=request)
    assert response.status_code == 202, response.text
    return wait_for_job(client, response.json()["id"])


def wait_for_job(client, job_id):
    deadline = time.monotonic() + _JOB_TIMEOUT_S
    while True:
        job = client.get(f"/jobs/{job_id}").json()
        if job["state"] not in ("waiting", "running"):
            return job
        assert time.monotonic() < deadline, job
        time.sleep(0.05)


@cache
def simulate_shift(duration_s=40, seed=0):
    """Return the sound of a machine that presses and ejects in turn, once a second, and its (start, end, label)s."""
    generator = np.random.default_rng(seed)
    samples = generator.normal(0, 0.01, duration_s * SHIFT_RATE_HZ)
    times_s = np.arange(SHIFT_RATE_HZ // 2) / SHIFT_RATE_HZ
    events = []
    for second in range(duration_s):
        label = list(_TONES_HZ)[second % 2]
        start_s = round(second + generator.uniform(0.2, 0.35), 3)
        samples[round(start_s * SHIFT_RATE_HZ) :][: len(times_s)] += 0.1 * np.sin(
            2 * np.pi * _TONES_HZ[label] * times_s
        )
        events.append((start_s, round(start_s + 0.5, 3), label))
    return machinear.Audio(samples, SHIFT_RATE_HZ), events


def write_motor_recordings(root, faults_by_directory, duration_s=12):
    """Write ``take.wav``, of a simulated motor with the given fault, into each directory below `root`."""
    for seed, (directory, fault) in enumerate(faults_by_directory.items()):
        (root / directory).mkdir(parents=True, exist_ok=True)
        encode(root / directory / "take.wav", motor(fault, duration_s, rate_hz=MOTOR_RATE_HZ, severity=3, seed=seed))


def list_visible_files(root):
    names = (path.relative_to(root).as_posix() for path in root.rglob("*") if path.is_file())
    return sorted(name for name in names if not name.startswith("."))


def encode_wav(audio):
    file = io.BytesIO()
    encode(file, audio)
    return file.getvalue()


def format_labels(events):
    """Return `events` as the text of an Audacity label file."""
    return "".join(f"{start_s:.6f}\t{end_s:.6f}\t{label}\n" for start_s, end_s, label in events)


def to_json_events(events):
    return [{"start": start_s, "end": end_s, "label": label} for start_s, end_s, label in events]
