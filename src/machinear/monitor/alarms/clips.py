"""Alarm clips. All audio that the monitor stores passes through here, where `keep_sound` is applied."""

import base64
import io
import logging
import tempfile
from collections import deque
from collections.abc import Callable
from concurrent.futures import Executor
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from machinear.core import Array, Audio
from machinear.dsp.privacy import remove_speech
from machinear.io.recordings import encode, read
from machinear.monitor.ring_buffer import RingBuffer
from machinear.monitor.shared import PersistentState
from machinear.monitor.store.writer import StoreWriter

log = logging.getLogger(__name__)

PRE_ROLL_S = 10.0  # Audio before the change, for comparison.
POST_ROLL_S = 5.0  # Audio after the alarm is raised.
BASELINE_MOVE_KEY = "move"
_MIN_PRE_ROLL_S = 3.0  # With less in the buffer, earlier reference audio is used.
_MAX_QUEUED_CLIPS = 8
_MIN_ENCODABLE_PEAK = 2**-16  # One step of 16-bit audio.


class ClipWorker:
    """Encodes the clips of live sensors in the background. An alarm's newer clip replaces one that is queued."""

    def __init__(self, executor: Executor) -> None:
        self._executor = executor
        self._jobs: dict[str, Callable[[], None]] = {}

    @property
    def is_overloaded(self) -> bool:
        return len(self._jobs) >= _MAX_QUEUED_CLIPS

    def submit(self, alarm_id: str, job: Callable[[], None]) -> None:
        self._jobs[alarm_id] = job
        self._executor.submit(self._run_job, alarm_id)

    def _run_job(self, alarm_id: str) -> None:
        job = self._jobs.pop(alarm_id, None)
        try:
            if job:
                job()
        except Exception as error:
            log.warning("The clip of alarm %s could not be stored: %s", alarm_id, error)


@dataclass(frozen=True, slots=True)
class _ClipRequest:
    alarm_id: str
    change_s: float
    end_s: float


class ClipRecorder:
    """Stores one sensor's alarm clips, through `worker` if there is one. Times count from the session's start."""

    def __init__(self, writer: StoreWriter, keep_sound: str, worker: ClipWorker | None) -> None:
        self.keep_sound = keep_sound
        self._writer = writer
        self._worker = worker
        self._requests: list[_ClipRequest] = []
        self._reference: deque[Audio] = deque()

    def start_session(self, ring: RingBuffer) -> None:
        self._ring = ring
        self._requests = []

    def add_reference(self, samples: Array) -> None:
        """Retain normal audio, for an alarm that is raised when the buffer no longer holds any."""
        self._reference.append(Audio(samples.copy(), self._ring.session.rate_hz))
        while sum(audio.duration_s for audio in self._reference) > PRE_ROLL_S and len(self._reference) > 1:
            self._reference.popleft()

    def clear_reference(self) -> None:
        self._reference.clear()

    def read_pre_roll(self, change_s: float, margin_s: float = 0.0) -> tuple[Array, bool]:
        """Return the audio up to `margin_s` before a change, and whether it had to come from an earlier time."""
        rate_hz = self._ring.session.rate_hz
        buffered = self._ring.read_range(change_s - PRE_ROLL_S, change_s - margin_s)
        earlier = [audio.samples for audio in self._reference if audio.rate_hz == rate_hz]
        if len(buffered) < _MIN_PRE_ROLL_S * rate_hz and sum(map(len, earlier)) > len(buffered):
            return np.concatenate(earlier), True
        return buffered, False

    def record_clip(self, alarm_id: str, change_s: float, raised_s: float) -> None:
        """Store the audio so far, in case the monitor is killed, and again once the post-roll has arrived."""
        request = _ClipRequest(alarm_id, max(change_s, self._ring.start_s), raised_s + POST_ROLL_S)
        self._store_request(request)
        if request.end_s > self._ring.end_s:
            self._requests.append(request)
            self._update_retention()

    def store_completed(self, is_final: bool = False) -> None:
        """Store the clips whose post-roll has arrived or, if `is_final`, all of them."""
        for request in [request for request in self._requests if is_final or request.end_s <= self._ring.end_s]:
            self._store_request(request)
            self._requests.remove(request)
            self._update_retention()

    def store_clip(self, alarm_id: str, change_time: float, before: Array, after: Array, is_spliced: bool) -> None:
        """Store the audio `before` and `after` the timestamp `change_time`. `is_spliced` if they are not contiguous."""
        if self.keep_sound == "none" or not len(before) + len(after):
            return
        rate_hz = self._ring.session.rate_hz
        before_s = len(before) / rate_hz

        def encode_and_store() -> None:
            flac = self.encode_parts([before, after], rate_hz)
            self._writer.set_clip(alarm_id, change_time - before_s, flac, before_s, is_spliced)

        if self._worker:
            self._worker.submit(alarm_id, encode_and_store)
        else:
            encode_and_store()

    def encode_parts(self, parts: list[Array], rate_hz: int) -> bytes:
        """Return `parts` joined as FLAC. Speech is removed from each separately, so that none affects another."""
        if self.keep_sound != "all":
            parts = [remove_speech(part, rate_hz) for part in parts if len(part)]
        samples = np.concatenate(parts)
        # A logger's values, in g or pascals, can exceed full scale or lie far below it.
        peak = float(np.abs(samples).max(initial=0))
        scale = 0.5 / peak if peak > 1 or 0 < peak < _MIN_ENCODABLE_PEAK else 1
        flac = io.BytesIO()
        encode(flac, Audio(samples * np.float32(scale), rate_hz), "flac")
        return flac.getvalue()

    def _update_retention(self) -> None:
        self._ring.retain_from_s = min((request.change_s - PRE_ROLL_S for request in self._requests), default=None)

    def _store_request(self, request: _ClipRequest) -> None:
        before, is_spliced = self.read_pre_roll(request.change_s)
        after = self._ring.read_range(request.change_s, request.end_s)
        self.store_clip(request.alarm_id, self._ring.session.to_timestamp(request.change_s), before, after, is_spliced)


class BaselineMoves:
    """One typical move from the baseline of each wear series, kept in the sensor's state for a wear alarm's clip."""

    def __init__(self, clips: ClipRecorder, state: PersistentState) -> None:
        self._clips = clips
        self._state = state
        prefix = f"{BASELINE_MOVE_KEY}:"
        self._encoded = {key.removeprefix(prefix): text for key, text in state.items() if key.startswith(prefix)}
        if clips.keep_sound == "none":
            self.clear()

    def __contains__(self, series: str) -> bool:
        return series in self._encoded

    def load_move(self, series: str) -> Audio:
        with tempfile.TemporaryDirectory() as directory:
            path = Path(directory, "move.flac")
            path.write_bytes(base64.b64decode(self._encoded[series]))
            return read(path)

    def save_move(self, series: str, move: Audio) -> None:
        if self._clips.keep_sound != "none":
            self._encoded[series] = base64.b64encode(self._clips.encode_parts([move.samples], move.rate_hz)).decode()
            self._state.save(f"{BASELINE_MOVE_KEY}:{series}", self._encoded[series])

    def delete_move(self, series: str) -> None:
        self._encoded.pop(series, None)
        self._state.save(f"{BASELINE_MOVE_KEY}:{series}", None)

    def clear(self) -> None:
        for series in list(self._encoded):
            self.delete_move(series)
