"""A dry run of the settings: what would alarm, how soon and how often falsely, and whether everything can start."""

import errno
import math
import os
import sqlite3
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace

from machinear.alarms.replay import FalseAlarms, count_false_alarms, measure_alarm_delays
from machinear.core import Array, InputError, Row
from machinear.monitor.config import Config, SensorConfig
from machinear.monitor.inference.rules import Rule, load_learned_rules
from machinear.monitor.outputs.base import Output, require_bindable
from machinear.monitor.service import prepare_components
from machinear.monitor.store import Store, is_store
from machinear.tasks.detection.model import NormalDetector
from machinear.tasks.detection.sensitivity import SYNTHETIC_FAULTS

_HEARTBEAT_TIMEOUT_S = 10.0  # A running monitor stores a heartbeat every second.


def check_config(config: Config) -> Iterator[str]:
    """Yield a line for each sensor, and indented lines for its detectors and inputs.

    Raises:
        InputError: If the settings are invalid, or after the last line if a directory or an output cannot be used.
    """
    rules_by_sensor, outputs, inputs = prepare_components(config)
    input_values = inputs.probe_inputs()
    store = None
    statuses: dict[str, Row] = {}
    with suppress(InputError, sqlite3.Error):  # The oldest format cannot be read unmigrated, and has no thresholds.
        if is_store(config.store):
            store = Store(config.store, migrate=False)
            statuses = {status["name"]: status for status in store.list_sensors()}
    for sensor, rules in zip(config.sensor, rules_by_sensor):
        rules = rules or load_learned_rules(sensor, config.store)
        overrides = _apply_stored_thresholds(rules, statuses.get(sensor.name, {}).get("models", []))
        yield f"{sensor.name} ({sensor.redacted_source}): {_summarize_rules(sensor, rules)}"
        yield from overrides
        for rule in rules:
            if rule.base_detector and not sensor.units:
                yield from (f"  {rule.name}: {line}" for line in _describe_detector(store, sensor, rule))
        if sensor.name in input_values:
            yield f"  now: {input_values[sensor.name]}"
    is_running = any(
        status["state"] != "stopped" and time.time() - status["heartbeat"] < _HEARTBEAT_TIMEOUT_S
        for status in statuses.values()
    )
    failures = [*_check_directories(config), *_check_outputs(config, outputs, is_running)]
    if failures:
        raise InputError("\n  ".join(["The monitor cannot work with these settings:", *failures]))


def _apply_stored_thresholds(rules: list[Rule], stored_models: list[Row]) -> list[str]:
    """Give each detector the threshold that a user has set in the store, and return a line for each such change."""
    lines = []
    for rule in rules:
        configured = rule.policy.threshold
        for model in stored_models:
            key = (model["name"], model.get("detector"), model.get("configured_threshold"))
            if rule.base_detector and key == (rule.name, rule.digest, configured) and model["threshold"] != configured:
                rule.model = rule.base_detector.with_threshold(model["threshold"])
                rule.policy = replace(rule.policy, threshold=model["threshold"])
                lines.append(
                    f"  {rule.name}: the threshold {model['threshold']:g}, set through the web app or its API, "
                    f"overrides the configured {configured:g}"
                )
    return lines


def _check_directories(config: Config) -> Iterator[str]:
    for number, sensor in enumerate(config.sensor, 1):
        if sensor.kind == "folder":
            try:
                os.scandir(sensor.location).close()
            except OSError as error:
                yield f"sensor[{number}].source: the directory {sensor.location} cannot be read: {error.strerror}."
    existing = next(path for path in (config.store, *config.store.parents) if os.path.lexists(path))
    if not (existing.is_dir() and os.access(existing, os.W_OK | os.X_OK)):
        yield f"store: {existing} is not a writable directory."


def _check_outputs(config: Config, outputs: Sequence[Output], is_running: bool) -> Iterator[str]:
    """Yield a line for each output that cannot start. Ports in use are expected while the monitor `is_running`."""
    key_of_port: dict[int, str] = {}
    for key, listener in {"opcua": config.opcua, "prometheus": config.prometheus, "web": config.web}.items():
        if not listener:
            continue
        if key_of_port.setdefault(listener.port, key) != key:
            yield f"{key}.port: {listener.port} is also the port of {key_of_port[listener.port]}."
        try:
            require_bindable(listener, key)
        except InputError as error:
            if not (is_running and getattr(error.__cause__, "errno", None) == errno.EADDRINUSE):
                yield str(error)
    for output in outputs:
        try:
            output.check_startup()
        except InputError as error:
            yield str(error)


def _summarize_rules(sensor: SensorConfig, rules: list[Rule]) -> str:
    if sensor.units:
        return f"inspects each recording as a unit, with {next(rule.name for rule in rules if rule.base_detector)}"
    return "; ".join(rule.describe() for rule in rules) or f"learns its normal sound for {sensor.learn:g} s"


def _describe_detector(store: Store | None, sensor: SensorConfig, rule: Rule) -> Iterator[str]:
    model = rule.model
    held_out_rows = model.get_held_out_rows() if isinstance(model, NormalDetector) else []
    if held_out_rows:
        yield f"held-out normal sound gives {count_false_alarms(held_out_rows, rule.policy)}"
    else:
        yield "it keeps no held-out sound, so its false alarms cannot be estimated; train it again"
    span = {"start": 0.0, "end": rule.row_s}
    fault = [span | {"label": "anomalous", "score": 2 * (rule.policy.threshold or 1), "cause": "band"}]
    normal = [span | {"label": "normal", "score": 0.0}]
    steady = _format_delay(measure_alarm_delays(fault, rule.policy, [])[0])
    intermittent = _format_delay(measure_alarm_delays(fault, rule.policy, normal)[0])
    yield f"time to alarm: {steady} for a plain fault, and {intermittent} if it sounds 4 s in every 20"
    if isinstance(model, NormalDetector) and model.can_adapt and len(model.probes):
        delays = [
            f"{name} {_measure_delay(model, probes, rule)}" for name, probes in zip(SYNTHETIC_FAULTS, model.probes)
        ]
        yield f"for the faintest synthetic faults that it detects in held-out sound: {', '.join(delays)}"
    with suppress(InputError, sqlite3.Error):  # The store need not know this sensor yet.
        week = store.simulate_threshold(sensor.name, rule.name, rule.policy.threshold) if store else None
        if week and week["heard_s"]:
            false_alarms = FalseAlarms(max(0, len(week["alarms"]) - week["marked_true_kept"]), week["heard_s"])
            yield f"if all but the alarms marked true are false, its last stored week gives {false_alarms}"


def _measure_delay(model: NormalDetector, probes: Array, rule: Rule) -> str:
    """Return the median time to alarm of the synthetic faults, each repeated indefinitely."""
    span = {"start": 0.0, "end": rule.row_s}
    rows = [span | model.combine_results([result]) for result in model.predict_from_features(probes)]
    delays_s = sorted(measure_alarm_delays([row], rule.policy)[0] or math.inf for row in rows)
    return _format_delay(delays_s[len(delays_s) // 2] if delays_s else None)


def _format_delay(delay_s: float | None) -> str:
    return "never" if delay_s in (None, math.inf) else f"{delay_s:.0f} s"
