"""The monitor: it runs a thread for each sensor and output, and supervises them and the store."""

import logging
import math
import os
import socket
import threading
import time
from collections.abc import Callable, Collection, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import cache, partial
from typing import Self

from machinear.alarms.rules import Debouncer
from machinear.core import InputError, Row, feedback
from machinear.monitor.alarms.clips import ClipWorker
from machinear.monitor.alarms.registry import AlarmRecord, AlarmRegistry
from machinear.monitor.config import MONITOR_NAME, Config
from machinear.monitor.context.live import LiveContext
from machinear.monitor.inference.adaptation import MODEL_ALARM, ModelAdapter
from machinear.monitor.inference.batching import BatchQueue, InferenceWorker, RequestRunner, run_requests
from machinear.monitor.inference.rules import CONTEXT, Rule, load_model, load_rules, resolve_channel, resolve_rate_hz
from machinear.monitor.outputs import Output, create_outputs
from machinear.monitor.sensor import Sensor, SensorState
from machinear.monitor.shared import MonitorServices
from machinear.monitor.sources.live import get_channel_number
from machinear.monitor.sources.sound_cards import SoundCardPool
from machinear.monitor.sources.watchdog import SENSOR_RULE
from machinear.monitor.store import WEAR_MODEL
from machinear.monitor.store.writer import StoreWriter

log = logging.getLogger(__name__)

_COMMIT_INTERVAL_S = 0.25  # Bounds what a kill loses.
_TICK_S = 0.25
_POLL_INTERVAL_S = 0.5  # How soon an operator's action takes effect.
_HEARTBEAT_INTERVAL_S = 1.0
_SENSOR_SHUTDOWN_TIMEOUT_S = 6.0
_OUTPUT_SHUTDOWN_TIMEOUT_S = 3.0
_DRAIN_TIMEOUT_S = 2.0
_REPLAY_DRAIN_TIMEOUT_S = 60.0  # A replay produces messages faster than outputs accept them.
_STORE_RULE = "store"
_STORE_RECOVERY_S = 5.0
_INPUT_RECOVERY_S = 2.0
_MIN_SENSORS_TO_BATCH = 16  # With fewer live sensors, waiting for each other gains nothing.
_MIN_SENSORS_FOR_WORKERS = 64  # With more, their threads leave too little of the interpreter for inference.
_MAX_WORKER_COUNT = 4


def prepare_components(config: Config) -> tuple[list[list[Rule]], list[Output], LiveContext]:
    """Return each sensor's rules, the outputs and the inputs, none of them started. Invalid settings raise."""
    load_cached = cache(load_model)
    rules = [load_rules(sensor, f"sensor[{number}]", load_cached) for number, sensor in enumerate(config.sensor, 1)]
    return rules, create_outputs(config), LiveContext(config.sensor)


class Monitor:
    """Validates the settings and locks the store. Use it in a ``with`` block, and call `run` once.

    With 64 or more live sensors it starts processes, so a script needs an ``if __name__ == "__main__"`` guard.

    Args:
        config: The settings, from `read_config`.
        relearn: Names of the sensors that discard their learned model and their wear baselines.
    """

    def __init__(self, config: Config, relearn: Collection[str] = ()) -> None:
        names = [sensor.name for sensor in config.sensor]
        for name in relearn:
            if name not in names:
                raise InputError(f"There is no sensor {name!r} to relearn. There are: {', '.join(names)}.")
        rules, self.outputs, self._inputs = prepare_components(config)
        replay_names = {sensor.name for sensor in config.sensor if sensor.is_replay}
        self._is_replay_only = len(replay_names) == len(names)
        self._is_stopping = False
        with ExitStack() as stack:
            self.writer = stack.enter_context(
                closing(StoreWriter(config.store, config.quota, not self._is_replay_only))
            )
            for output in self.outputs:
                output.attach_store(self.writer)
            reminder_interval_s = config.notify.remind if config.notify else math.inf
            self.alarms = AlarmRegistry(self.writer, self._publish_alarm, reminder_interval_s)
            services = self._create_services(config, rules, stack)
            self.sensors = [
                Sensor(
                    sensor, sensor_rules, services, self._inputs.get_sensor_context(sensor.name), sensor.name in relearn
                )
                for sensor, sensor_rules in zip(config.sensor, rules)
            ]
            self._adapter = ModelAdapter(self.writer, self.alarms, self.sensors)
            # A replay into a plant's store leaves that plant's alarms, messages and detectors unchanged.
            if not self._is_replay_only:
                self.writer.delete_unconfigured(names, [output.outbox.name for output in self.outputs])
                self.alarms.resume(self._is_configured, replay_names)
                self._adapter.delete_unused_copies()
            self._adapter.poll()
            if config.prometheus:
                from machinear.monitor.outputs.metrics import MetricsCollector

                collector = MetricsCollector(self.sensors, self.outputs, self.alarms, self.writer)
                stack.enter_context(collector.serve_http(config.prometheus))
            self._resources = stack.pop_all()
        self._debouncers = {(MONITOR_NAME, _STORE_RULE): Debouncer(0, _STORE_RECOVERY_S)}
        for output in self.outputs:
            self._debouncers[MONITOR_NAME, output.name] = Debouncer(output.alarm_delay_s, 0)
        for sensor in self.sensors:
            if sensor.context:
                self._debouncers[sensor.name, CONTEXT] = Debouncer(sensor.context.alarm_delay_s, _INPUT_RECOVERY_S)
        self._published_states: dict[str, str] = {}
        self._heartbeat_time = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._resources.close()

    def stop(self) -> None:
        """Make `run` return. Safe in a signal handler, and from any thread."""
        self._is_stopping = True

    def run(self) -> None:
        """Run until `stop` is called, or until every source is a replay that has ended."""
        stop_sensors = threading.Event()
        stop_connections = threading.Event()
        stop_services = threading.Event()
        service_threads = _start_threads([self.commit_regularly, self._poll_store, *self._batch_jobs], stop_services)
        connection_jobs = [*(output.run for output in self.outputs), *self._inputs.jobs]
        connection_threads = _start_threads(connection_jobs, stop_connections)
        sensor_threads = _start_threads([sensor.run for sensor in self.sensors], stop_sensors)
        essential_threads = service_threads + connection_threads
        essential_threads += [
            thread for thread, sensor in zip(sensor_threads, self.sensors) if not sensor.settings.is_replay
        ]
        tick_time = time.monotonic()
        try:
            while not self._is_stopping and any(thread.is_alive() for thread in sensor_threads):
                if not all(thread.is_alive() for thread in essential_threads):
                    raise RuntimeError("A thread of the monitor has died. The monitor stops so that it is restarted.")
                elapsed_s = time.monotonic() - tick_time
                tick_time += elapsed_s
                self._supervise(elapsed_s)
                time.sleep(_TICK_S)
        finally:
            stop_sensors.set()
            _join_threads(sensor_threads, _SENSOR_SHUTDOWN_TIMEOUT_S)
            self._adapter.poll()
            for sensor in self.sensors:
                stopped = {} if sensor.is_finished else {"state": SensorState.STOPPED.value, "detail": ""}
                self._report_status(sensor.get_status() | stopped)
            self._drain_outboxes()
            stop_connections.set()
            _join_threads(connection_threads, _OUTPUT_SHUTDOWN_TIMEOUT_S)
            stop_services.set()
            for thread in service_threads:
                thread.join()
        for sensor in self.sensors:
            for failure in sensor.failures:
                feedback.report_failure(failure)

    def _create_services(self, config: Config, rules: list[list[Rule]], stack: ExitStack) -> MonitorServices:
        live_count = sum(sensor.is_live for sensor in config.sensor)
        queue = BatchQueue() if live_count >= _MIN_SENSORS_TO_BATCH else None
        self._batch_jobs = []
        if queue:
            for _ in range(min(os.process_cpu_count() or 1, _MAX_WORKER_COUNT)):
                runner: RequestRunner = run_requests
                if live_count >= _MIN_SENSORS_FOR_WORKERS:
                    runner = stack.enter_context(closing(InferenceWorker()))
                self._batch_jobs.append(partial(queue.serve, runner=runner))
        devices = [
            (
                sensor.location,
                resolve_rate_hz(sensor, sensor_rules),
                get_channel_number(resolve_channel(sensor, sensor_rules)),
            )
            for sensor, sensor_rules in zip(config.sensor, rules)
            if sensor.kind == "device"
        ]
        clip_worker = ClipWorker(stack.enter_context(ThreadPoolExecutor(1)))
        sound_cards = SoundCardPool(devices)
        return MonitorServices(
            self.writer, self.alarms, self.outputs, config.keep_sound, sound_cards, queue, clip_worker
        )

    def _publish_alarm(self, event: str, alarm: Row, should_notify: bool) -> None:
        for output in self.outputs:
            output.publish_alarm(event, alarm, should_notify)

    def _is_configured(self, alarm: AlarmRecord) -> bool:
        """Return whether the settings still have the rule that raised `alarm`."""
        if alarm.sensor == MONITOR_NAME:
            return alarm.rule in (_STORE_RULE, *(output.name for output in self.outputs))
        sensor = next((sensor for sensor in self.sensors if sensor.name == alarm.sensor), None)
        if sensor is None:
            return False
        rule = WEAR_MODEL if alarm.kind == WEAR_MODEL else alarm.rule.removeprefix(f"{MODEL_ALARM}:")
        model_names = [model["name"] for model in sensor.pipeline.list_models()]
        return rule in (SENSOR_RULE, *model_names) or bool(sensor.context and rule == CONTEXT)

    def commit_regularly(self, stop: threading.Event) -> None:
        """Commit the store until `stop` is set. `run` calls this on a thread."""
        while not stop.wait(_COMMIT_INTERVAL_S):
            self.writer.flush()

    def _poll_store(self, stop: threading.Event) -> None:
        while not stop.wait(_POLL_INTERVAL_S):
            self.alarms.poll_operator_actions()
            self._adapter.poll()

    def _supervise(self, elapsed_s: float) -> None:
        is_heartbeat_due = time.monotonic() - self._heartbeat_time >= _HEARTBEAT_INTERVAL_S
        if is_heartbeat_due:
            self._heartbeat_time = time.monotonic()
            _notify_systemd("READY=1\nWATCHDOG=1")
        for sensor in self.sensors:
            sensor.watchdog.check_timeout(is_machine_off=sensor.is_machine_off)
            if sensor.context:
                self._update_health_alarm(sensor.name, CONTEXT, CONTEXT, sensor.context.problem, elapsed_s)
            if is_heartbeat_due or sensor.get_state()[0] != self._published_states.get(sensor.name):
                self._report_status(sensor.get_status())
        self.alarms.send_reminders()
        error = self.writer.write_error
        problem = f"the store cannot be written, so rows are being lost: {error}" if error else ""
        self._update_health_alarm(MONITOR_NAME, _STORE_RULE, _STORE_RULE, problem, elapsed_s)
        for output in self.outputs:
            self._update_health_alarm(MONITOR_NAME, output.name, "output", output.problem, elapsed_s)

    def _report_status(self, status: Row) -> None:
        if self._published_states.get(status["name"]) != status["state"]:
            self._published_states[status["name"]] = status["state"]
            log.info("%s: %s (%s)", status["name"], status["state"], status["source"])
            for output in self.outputs:
                output.publish_state(status)
        self.writer.set_sensor_status(status)

    def _update_health_alarm(self, name: str, rule: str, kind: str, problem: str, elapsed_s: float) -> None:
        """Raise or clear the alarm of the store, an output or a sensor's inputs."""
        active = self.alarms.get_active(name, rule)
        debouncer = self._debouncers[name, rule]
        now = time.time()
        if not debouncer.update(bool(active), bool(problem), now, elapsed_s):
            return
        if not active:
            self.alarms.raise_if_inactive(
                name, rule, kind, problem, debouncer.onset_time, now, replay=self._is_replay_only
            )
            return
        self.alarms.clear_rule(name, rule, now)
        if rule == _STORE_RULE:
            reason = "the store could not be written"
            for sensor in self.sensors:
                self.writer.set_gap(
                    sensor.name, active[0].began, debouncer.onset_time, reason, sensor.settings.is_replay
                )

    def _drain_outboxes(self) -> None:
        """Give the outputs time to send their queued messages."""
        start_time = time.monotonic()
        while True:
            pending = [output for output in self.outputs if not output.outbox.is_empty]
            if not pending:
                return
            is_urgent = self._is_stopping or all(output.problem for output in pending)
            if time.monotonic() - start_time > (_DRAIN_TIMEOUT_S if is_urgent else _REPLAY_DRAIN_TIMEOUT_S):
                names = ", ".join(output.name for output in pending)
                log.warning("Messages for %s stay in the store until the next start", names)
                return
            time.sleep(0.05)


def _start_threads(jobs: Iterable[Callable[[threading.Event], None]], stop: threading.Event) -> list[threading.Thread]:
    threads = [threading.Thread(target=job, args=(stop,), daemon=True) for job in jobs]
    for thread in threads:
        thread.start()
    return threads


def _join_threads(threads: list[threading.Thread], timeout_s: float) -> None:
    deadline = time.monotonic() + timeout_s
    for thread in threads:
        thread.join(max(0, deadline - time.monotonic()))


def _notify_systemd(message: str) -> None:
    """Send `message` by the sd_notify protocol, if systemd has asked for it."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as connection:
        connection.sendto(message.encode(), socket.MSG_DONTWAIT, f"\0{address[1:]}" if address[0] == "@" else address)
