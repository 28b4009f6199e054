"""Microphone capture in a child process.

PortAudio enumerates devices only when it starts, and can hang when a sound server does. A process can be restarted
or killed without affecting other microphones.

The child writes one line of JSON for each message: an object with the device, a string with an error, or a block's
shape followed by its float32 samples.
"""

import json
import math
import os
import queue
import subprocess
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from itertools import islice
from typing import IO, Any

import numpy as np

from machinear.core import Array, InputError, Row
from machinear.dsp.spectra import power_to_db

MAX_QUEUED_BLOCKS = 400  # 20 s of audio.
_BLOCK_S = 0.05  # Bounds the latency that capture adds.
_DEVICE_BUFFER_S = 0.2  # Survives a scheduling delay of the child.
_DEFAULT_RATE_HZ = 48_000
_STARTUP_TIMEOUT_S = 20.0  # Importing NumPy and scanning devices on a loaded computer.
_POLL_S = 0.1  # How soon a stop request is noticed.
_METER_TIMEOUT_S = 5.0
_WARM_UP_BLOCKS = 10  # A device may start with silence.


def _import_sounddevice() -> Any:
    try:
        import sounddevice
    except OSError:
        raise InputError("Microphones need the PortAudio library. On Debian, run: apt install libportaudio2") from None
    return sounddevice


def _format_full_name(sounddevice: Any, device: Row) -> str:
    return f"{device['name']}, {sounddevice.query_hostapis(device['hostapi'])['name']}"


def list_input_devices() -> list[str]:
    """Return each microphone's name for ``device:``, with its host API if the name is not unique."""
    sounddevice = _import_sounddevice()
    devices = [device for device in sounddevice.query_devices() if device["max_input_channels"]]
    names = [device["name"] for device in devices]
    return [
        name if names.count(name) == 1 else _format_full_name(sounddevice, device)
        for name, device in zip(names, devices)
    ]


@contextmanager
def open_microphone(
    name: str, rate_hz: int | None, channel: int | None, timeout_s: float, stop: threading.Event
) -> Iterator[tuple[Row, Iterator[Array]]]:
    """Yield a microphone's `name` and `rate_hz`, and its ``(frames, channels)`` blocks. Failures raise `InputError`."""
    command = [sys.executable, "-P", "-m", __name__, json.dumps([name, rate_hz, channel])]
    messages = queue.Queue[Any](MAX_QUEUED_BLOCKS)
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, start_new_session=True
    ) as child:
        reader = threading.Thread(target=_read_messages, args=(child.stdout, messages), daemon=True)
        reader.start()
        try:
            yield receive_message(messages, _STARTUP_TIMEOUT_S, stop), iter_blocks(messages, timeout_s, stop)
        finally:
            child.kill()
            while reader.is_alive():
                with suppress(queue.Empty):
                    messages.get(timeout=0.01)


def receive_message(messages: queue.Queue[Any], timeout_s: float, stop: threading.Event) -> Any:
    """Return a microphone's next message. An error message or a timeout raises `InputError`."""
    for _ in range(round(timeout_s / _POLL_S)):  # Counting polls excludes time for which this process was suspended.
        with suppress(queue.Empty):
            message = messages.get(timeout=_POLL_S)
            if isinstance(message, str):
                raise InputError(message)
            return message
        if stop.is_set():
            break
    raise InputError("the microphone is frozen")


def iter_blocks(messages: queue.Queue[Any], timeout_s: float, stop: threading.Event) -> Iterator[Array]:
    """Yield a microphone's blocks until `stop` is set."""
    while not stop.is_set():
        yield receive_message(messages, timeout_s, stop)


@contextmanager
def measure_levels(names: list[str]) -> Iterator[dict[str, float | str | None]]:
    """Yield each microphone's level in dBFS, continuously updated: None until it is known, or an error message."""
    levels: dict[str, float | str | None] = dict.fromkeys(names)
    stop = threading.Event()

    def update_level(name: str) -> None:
        try:
            with open_microphone(name, None, None, _METER_TIMEOUT_S, stop) as (_, blocks):
                for block in islice(blocks, _WARM_UP_BLOCKS, None):
                    levels[name] = float(power_to_db(block.var(axis=0).max()))
        except InputError as error:
            levels[name] = str(error)

    with ThreadPoolExecutor(len(names)) as pool:
        pool.map(update_level, names)
        try:
            yield levels
        finally:
            stop.set()


def _read_messages(pipe: IO[bytes], messages: queue.Queue[Any]) -> None:
    for line in pipe:
        if not line.endswith(b"\n"):
            break
        message = json.loads(line)
        if isinstance(message, list):
            byte_count = np.float32().itemsize * math.prod(message)
            data = pipe.read(byte_count)
            if len(data) < byte_count:
                break
            message = np.frombuffer(data, np.float32).reshape(message)
        messages.put(message)
    messages.put("the microphone is lost")


def _write_message(message: Any, payload: bytes = b"") -> None:
    sys.stdout.buffer.write(json.dumps(message).encode() + b"\n" + payload)
    sys.stdout.buffer.flush()


def _capture_audio(name: str, rate_hz: int | None, channel: int | None) -> None:
    sounddevice = _import_sounddevice()
    try:
        device = sounddevice.query_devices(name, "input")
    except ValueError as error:
        reason = "several microphones match" if "Multiple" in str(error) else "no microphone matches"
        raise InputError(f"{reason} {name!r} (see: machinear monitor --list-devices)") from None

    def is_supported(channel_count: int, rate_hz: int) -> bool:
        with suppress(sounddevice.PortAudioError):
            sounddevice.check_input_settings(device["index"], channel_count, samplerate=rate_hz)
            return True
        return False

    # A channel beyond the device's must fail only its sensor, not the others on this sound card.
    channel_count = min(device["max_input_channels"], max(channel or 1, 2))
    if rate_hz is None:
        has_default_rate = is_supported(channel_count, _DEFAULT_RATE_HZ)
        rate_hz = _DEFAULT_RATE_HZ if has_default_rate else round(device["default_samplerate"])
    if not is_supported(channel_count, rate_hz):  # Many interfaces provide all of their channels or none.
        channel_count = device["max_input_channels"]
    stream = sounddevice.InputStream(
        device=device["index"], channels=channel_count, samplerate=rate_hz, dtype="float32", latency=_DEVICE_BUFFER_S
    )
    stream.start()
    _write_message({"rate_hz": rate_hz, "name": _format_full_name(sounddevice, device)})
    while True:
        block, has_overflowed = stream.read(round(_BLOCK_S * rate_hz))
        if has_overflowed:
            raise InputError("the sound card dropped samples")
        _write_message(block.shape, block.tobytes())


def _exit_with_parent() -> None:
    sys.stdin.buffer.read()
    os._exit(0)


if __name__ == "__main__":
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    try:
        _capture_audio(*json.loads(sys.argv[1]))
    except Exception as error:
        _write_message(str(error) if isinstance(error, InputError) else f"the microphone failed: {error.args[0]}")
    os._exit(1)
