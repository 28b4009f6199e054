"""One sensor's thread. It reopens its source after a failure, and no error in it affects another sensor."""

import logging
import os
import random
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from enum import StrEnum

from machinear.core import Array, Context, InputError, Row, feedback
from machinear.dsp.quality import is_dead
from machinear.io.channels import Channel, DefaultChannel
from machinear.io.clips import find_recordings
from machinear.monitor.alarms.clips import BASELINE_MOVE_KEY, ClipRecorder
from machinear.monitor.alarms.controller import RULES_KEY
from machinear.monitor.config import SensorConfig
from machinear.monitor.context.live import ContextReading, SensorContext
from machinear.monitor.inference.learning import LogListener, create_learner
from machinear.monitor.inference.pipeline import InferencePipeline
from machinear.monitor.inference.rules import (
    LEARNED,
    Rule,
    build_rule,
    get_learned_model_path,
    load_learned_rules,
    resolve_channel,
    resolve_rate_hz,
)
from machinear.monitor.inference.spectrogram import LiveSpectrogram
from machinear.monitor.ring_buffer import RingBuffer
from machinear.monitor.shared import MonitorServices, PersistentState
from machinear.monitor.sources.directory import DirectoryWatcher
from machinear.monitor.sources.files import open_file_session, sort_recordings
from machinear.monitor.sources.live import open_live_session
from machinear.monitor.sources.session import CaptureSession
from machinear.monitor.sources.watchdog import SENSOR_RULE, Watchdog
from machinear.monitor.store import WEAR_MODEL

log = logging.getLogger(__name__)

_MIN_RETRY_DELAY_S = 0.1
_MAX_RETRY_DELAY_S = 3.0
_STABLE_CONNECTION_S = 30.0  # After a connection of this length, the retry delay starts at its minimum again.
_MIN_RECOVERY_S = 3.0  # Uninterrupted audio for this long clears a `sensor` alarm.
_MIN_SCAN_INTERVAL_S = 0.5
_MAX_SCAN_CPU_FRACTION = 0.05  # A large directory is scanned less often.
_SEGMENT_S = 1.0  # The time resolution of silence in a file.
_CONTEXT_SEGMENT_S = 0.25  # The time resolution of speed and state.
_NO_READING = ContextReading(Context(), None, "")
_AUDIO_KEY = ""  # The entry of `processed_until_s` for the audio itself, beside those of the models.


class SensorState(StrEnum):
    """The `state` of a sensor's status."""

    STARTING = "starting"
    WAITING = "waiting"
    LEARNING = "learning"
    WATCHING = "watching"
    UNSURE = "unsure"
    MACHINE_OFF = "off"
    NO_AUDIO = "deaf"
    FINISHED = "finished"
    STOPPED = "stopped"


class Sensor:
    """A source with its models and its watchdog.

    Args:
        settings: Its section of the settings file.
        rules: Its models. Without any, it learns one.
        services: What it shares with other sensors.
        context: Its live speed, state and running inputs, if it has any.
        relearn: Whether to discard its learned model and wear baselines.

    Attributes:
        failures: The errors of a replay.
        is_finished: Whether a replay has reached its end.
    """

    def __init__(
        self,
        settings: SensorConfig,
        rules: list[Rule],
        services: MonitorServices,
        context: SensorContext | None,
        relearn: bool,
    ) -> None:
        self.settings = settings
        self.name = settings.name
        self.context = context
        self.failures: list[InputError] = []
        self.is_finished = False
        self._services = services
        self._writer = services.writer
        self._writer.reset_sensor(self.name, settings.is_replay)
        self._state = PersistentState(settings, self._writer)
        self._model_path = get_learned_model_path(settings, self._writer.directory)
        if relearn:
            self._discard_learned_state()
        self.watchdog = Watchdog(settings, self._writer, services.alarms)
        self._clips = ClipRecorder(
            self._writer, services.keep_sound, services.clip_worker if settings.is_live else None
        )
        self._spectrogram = LiveSpectrogram(self.name, self._writer, is_private=services.keep_sound != "all")
        self.pipeline = InferencePipeline(settings, services, self._state, self._clips, self._read_context)
        rules = rules or load_learned_rules(settings, self._writer.directory)
        self._learner = None if rules else create_learner(settings, self._model_path, resume=not relearn)
        for rule in rules:
            self.pipeline.add_rule(rule)
        if settings.is_live:
            self.watchdog.recovery_s = max([_MIN_RECOVERY_S, *(rule.row_s for rule in rules)])
        self._ring: RingBuffer | None = None
        self._recorded_alarm_id: str | None = None

    @property
    def is_machine_off(self) -> bool:
        """Whether the `running` input says that the machine is scheduled to be off."""
        return bool(self.context and self.context.get_current_values().get("running") is False)

    def get_state(self) -> tuple[SensorState, str]:
        """Return its state, and a description of it."""
        learner = self._learner
        if self.is_finished:
            return SensorState.FINISHED, self.watchdog.problem
        if self.watchdog.problem:
            return SensorState.NO_AUDIO, self.watchdog.problem
        if not self._ring and self.settings.kind != "folder":
            return SensorState.STARTING, ""
        if self.is_machine_off:
            return SensorState.MACHINE_OFF, "the machine is meant to be off"
        if learner:
            return SensorState.LEARNING, learner.progress
        if not (self._ring or self.watchdog.last_audio_time):
            return SensorState.WAITING, "no recording has come yet"
        reason = self.pipeline.unknown_reason
        return SensorState.UNSURE if reason else SensorState.WATCHING, reason

    def get_status(self) -> Row:
        """Return the JSON document that the store and the outputs get."""
        state, detail = self.get_state()
        wear = self.pipeline.wear
        return {
            "name": self.name,
            "area": self.settings.area,
            "source": self.settings.redacted_source,
            "state": state.value,
            "detail": detail,
            "heartbeat": time.time(),
            "heard": self.watchdog.last_audio_time,
            "level_db": None if state == SensorState.NO_AUDIO else self._spectrogram.level_db,
            "rate_hz": self._ring and self._ring.session.rate_hz,
            "models": self.pipeline.list_models(),
            "context": self.context.get_current_values() if self.context else {},
            "timeout_s": self.watchdog.timeout_s,
            "moves_learning": len(wear.learning_labels) if wear else 0,
        }

    def run(self, stop: threading.Event) -> None:
        """Process the source until `stop` is set or a replay ends."""
        self._stop = stop
        for alarm in self._services.alarms.get_active(self.name, SENSOR_RULE):
            self._recorded_alarm_id = alarm.id
        self.pipeline.resume()
        with feedback.use_listener(LogListener(self.name)):
            if self.settings.is_live:
                self._run_live()
            elif self.settings.is_replay:
                self._run_replay()
            else:
                self._watch_directory()
        if self.pipeline.wear:
            self.pipeline.wear.save()
        if self._learner:
            self._learner.save_checkpoint()

    def _resolve_channel(self) -> Channel:
        if self._learner and self._learner.channel and self.settings.channel is None:
            return DefaultChannel(self._learner.channel)
        return resolve_channel(self.settings, self.pipeline.rules)

    def _run_live(self) -> None:
        rate_hz = resolve_rate_hz(self.settings, self.pipeline.rules)
        delay_s = _MIN_RETRY_DELAY_S
        # Without jitter, sensors would connect together and then compete for the CPU at the end of every piece.
        while not self._stop.wait(delay_s + random.random()):
            connect_time = time.monotonic()
            with (
                self._handle_errors(),
                open_live_session(
                    self.settings,
                    self._resolve_channel(),
                    rate_hz,
                    self.watchdog.timeout_s,
                    self._stop,
                    self._services.sound_cards,
                ) as session,
            ):
                self.watchdog.segment_duration_s = session.segment_duration_s
                self._process_session(session)
            was_stable = time.monotonic() - connect_time > _STABLE_CONNECTION_S
            delay_s = _MIN_RETRY_DELAY_S if was_stable else min(2 * delay_s, _MAX_RETRY_DELAY_S)

    def _watch_directory(self) -> None:
        watcher = DirectoryWatcher(self.settings, self._state, self._state.save)
        while not self._stop.is_set():
            cpu_start_s = time.thread_time()
            paths = []
            with self._handle_errors():
                paths = watcher.find_ready_files()
            interval_s = max(_MIN_SCAN_INTERVAL_S, (time.thread_time() - cpu_start_s) / _MAX_SCAN_CPU_FRACTION)
            for path in paths:
                with self._handle_errors(path), watcher.open_session(path, self._resolve_channel()) as opened:
                    if opened:
                        self._process_session(*opened)
                if self._stop.is_set():
                    return
            self._stop.wait(interval_s)

    def _run_replay(self) -> None:
        location = self.settings.location
        paths = sort_recordings(self.settings, find_recordings(location)) if os.path.isdir(location) else [location]
        for path in paths:
            with self._handle_errors(path), open_file_session(self.settings, path, self._resolve_channel()) as session:
                self._process_session(session)
            if self._stop.is_set():
                return
        if self._learner:
            reason = f"the replay ended while learning ({self._learner.progress}), so nothing was scored"
            self.failures.append(InputError(f"{self.name}: {reason}. Give it a model, or a shorter 'learn'."))
        self.watchdog.close_gap()
        self.is_finished = True

    @contextmanager
    def _handle_errors(self, path: str | None = None) -> Iterator[None]:
        """Report any error as a failure of the source, or of the recording at `path`, and suppress it."""
        try:
            yield
        except Exception as error:
            if self._stop.is_set():
                return
            reason = str(error) if isinstance(error, InputError) else f"{type(error).__name__}: {error}"
            reason = reason.replace(self.settings.source, self.settings.redacted_source)
            self.watchdog.record_failure(reason)
            if path and self.pipeline.units:
                self.pipeline.units.report_unreadable(path, reason)
            self._record_outage_clip(is_final=True)
            if self.settings.is_replay:
                self.failures.append(InputError(f"{self.name}: {reason}"))

    def _process_session(self, session: CaptureSession, save_progress: Callable[[], None] | None = None) -> None:
        def emit_rows(is_final: bool = False, is_complete: bool = False) -> None:
            self.pipeline.run_models(is_final)
            # A kill must not separate a file's rows from its progress.
            with self._writer.group_changes() if save_progress else nullcontext():
                self.pipeline.dispatch_rows()
                if is_complete and self.pipeline.units:
                    self.pipeline.units.finish_unit()
                if save_progress:
                    save_progress()

        for rule in self.pipeline.rules:
            if rule.model:
                rule.model.require_band(session.rate_hz, session.path or "The sound")
        ring = self._ring = RingBuffer(session, self.pipeline.lookback_s)
        for part in (self._clips, self._spectrogram, self.pipeline):
            part.start_session(ring)
        if self._learner:
            self._learner.start_session(session)
        is_complete = False
        try:
            for block in session.blocks:
                if self._stop.is_set():
                    session.is_incomplete = bool(session.path)
                    return
                self._process_block(ring, block)
                emit_rows()
                self._clips.store_completed()
                self._activate_learned_model(ring)
            if self._learner and session.path and not session.is_incomplete:
                self._learner.finish_session()
                self._activate_learned_model(ring)
            is_complete = True
        finally:
            if not session.is_incomplete:
                emit_rows(is_final=True, is_complete=is_complete)
            self._clips.store_completed(is_final=True)

    def _process_block(self, ring: RingBuffer, block: Array) -> None:
        session = ring.session
        block_start_s = ring.end_s
        if session.path:
            self._writer.wait_for_capacity()
        ring.append(block)
        segment_s = _CONTEXT_SEGMENT_S if self.context or session.get_context else _SEGMENT_S
        segment_count = max(1, int(len(block) / session.rate_hz / segment_s))
        for index in range(segment_count):
            start = index * len(block) // segment_count
            stop = (index + 1) * len(block) // segment_count
            start_s = block_start_s + start / session.rate_hz
            end_s = block_start_s + stop / session.rate_hz
            reading = self._read_context(start_s, end_s)
            self.pipeline.submit_audio(block[start:stop], start_s, reading.context)
            if end_s > session.processed_until_s.get(_AUDIO_KEY, 0) + 1e-6:
                self._record_new_audio(session, block[start:stop], start_s, end_s, reading)
        if not session.is_historical:
            self._spectrogram.update()

    def _record_new_audio(
        self, session: CaptureSession, samples: Array, start_s: float, end_s: float, reading: ContextReading
    ) -> None:
        """Pass audio that no earlier run has processed to the watchdog, the store's totals and the learner."""
        is_silent = bool(is_dead(samples))
        is_off = reading.running is False
        start_time = session.to_timestamp(start_s)
        self.watchdog.record_audio(start_time, end_s - start_s, is_silent, is_off, is_historical=session.is_historical)
        self._record_outage_clip()
        if is_off or not is_silent:
            self._writer.add_audio_duration(self.name, start_time, end_s - start_s, is_off, self.settings.is_replay)
            session.processed_until_s[_AUDIO_KEY] = end_s
        if self._learner and (is_off or reading.missing_reason):
            self._learner.start_session(session)
        elif self._learner:
            self._learner.add_audio(samples, reading.context)

    def _read_context(self, start_s: float, end_s: float) -> ContextReading:
        assert self._ring
        session = self._ring.session
        reading = _NO_READING
        if self.context:
            reading = self.context.get_reading(session.to_timestamp(start_s), session.to_timestamp(end_s))
        return replace(reading, context=session.get_context(start_s, end_s)) if session.get_context else reading

    def _activate_learned_model(self, ring: RingBuffer) -> None:
        """Start using the learned model once it is trained. A file waits for the training; live audio does not."""
        training = self._learner.training if self._learner else None
        if training is None or not (ring.session.path or training.done()):
            return
        try:
            model = training.result()
        except Exception:
            self._learner = create_learner(self.settings, self._model_path, resume=False)
            raise
        self.pipeline.add_rule(build_rule(self.settings, LEARNED, model, self._model_path))
        self._learner = None
        ring.length_s = self.pipeline.lookback_s
        if self.pipeline.wear:
            self.pipeline.wear.start_session(ring)

    def _record_outage_clip(self, is_final: bool = False) -> None:
        """Store the last audio before a new `sensor` alarm, in which a failing cable is often audible."""
        ring = self._ring
        for alarm in self._services.alarms.get_active(self.name, SENSOR_RULE):
            if alarm.id == self._recorded_alarm_id or not ring:
                continue
            self._recorded_alarm_id = alarm.id
            # If many sensors fail at once, the cause is the network, which no clip shows.
            if not (self.settings.is_live and self._services.clip_worker.is_overloaded):
                self._clips.record_clip(alarm.id, min(ring.end_s, alarm.began - ring.session.start_time), ring.end_s)
                self._clips.store_completed(is_final)

    def _discard_learned_state(self) -> None:
        for key in list(self._state):
            if key.partition(":")[0] in (WEAR_MODEL, BASELINE_MOVE_KEY, RULES_KEY):
                self._state.save(key, None)
        if self._model_path.exists():
            self._model_path.replace(self._model_path.with_suffix(f".{time.strftime('%Y%m%d-%H%M%S')}.old"))
        log.info("%s: learns its normal sound and its wear baselines again", self.name)
