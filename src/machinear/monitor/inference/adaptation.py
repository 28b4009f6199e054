"""Applies operators' marks and thresholds to the running models."""

import logging
import shutil
import sqlite3
import time
from collections import defaultdict
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from statistics import fmean
from typing import TYPE_CHECKING, cast

from machinear.core import InputError, Row
from machinear.io.files import write_atomically
from machinear.monitor.alarms.registry import AlarmRegistry
from machinear.monitor.inference.rules import Rule
from machinear.monitor.sensor import Sensor
from machinear.monitor.store.evidence import Evidence, apply_adaptations, get_detector_path
from machinear.monitor.store.writer import StoreWriter
from machinear.runtime.loading import load
from machinear.tasks.detection.base import NORMAL

if TYPE_CHECKING:
    from machinear.tasks.detection.model import NormalDetector

log = logging.getLogger(__name__)

MODEL_ALARM = "model"
"""The kind of alarm that reports a new detector's failure to detect a known fault."""

_MIN_RETAINED_DETECTION = 0.6  # A new detector must flag this fraction of what the old one flagged.
_MAX_VERIFIED_FAULTS = 20  # Bounds the start-up time.
_FALSE_MARKS_QUERY = """
    SELECT id, sensor, detector FROM evidence JOIN alarms ON id = alarm WHERE taught ORDER BY raised, id
"""
_TRUE_MARKS_QUERY = f"""
    SELECT evidence.*, rule, message FROM evidence JOIN alarms ON id = alarm
    WHERE sensor = ? AND verdict AND kind IN ('detector', 'unit') ORDER BY raised DESC LIMIT {_MAX_VERIFIED_FAULTS}
"""


class ModelAdapter:
    """Keeps the sensors' models consistent with the store. Call `poll` at start-up, and then regularly."""

    def __init__(self, writer: StoreWriter, registry: AlarmRegistry, sensors: Sequence[Sensor]) -> None:
        self._writer = writer
        self._registry = registry
        self._sensors = sensors
        self._applied: dict[Rule, tuple[float | None, list[str]]] = {}

    def poll(self) -> None:
        with suppress(sqlite3.Error):  # The `store` alarm reports a failing store.
            records = self._writer.query("SELECT * FROM thresholds")
            thresholds: dict[object, float] = {tuple(record.values())[:-1]: record["threshold"] for record in records}
            false_marks: defaultdict[tuple[str, str], list[str]] = defaultdict(list)
            for record in self._writer.query(_FALSE_MARKS_QUERY):
                false_marks[record["sensor"], record["detector"]].append(record["id"])
            for sensor in self._sensors:
                if sensor.pipeline.wear:
                    sensor.pipeline.wear.apply_marks()
                for rule in (rule for rule in sensor.pipeline.rules if rule.digest):
                    is_new = rule not in self._applied
                    key = (sensor.name, rule.name, rule.digest, rule.configured_threshold)
                    threshold = thresholds.get(key, rule.configured_threshold)
                    self._update_detector(sensor, rule, threshold, false_marks[sensor.name, rule.digest])
                    self._clear_model_alarms(sensor, rule)
                    if is_new:
                        self._copy_detector(rule)
                        self._verify_known_faults(sensor, rule)

    def delete_unused_copies(self) -> None:
        """Delete the store's copies of detectors that no sensor uses and no alarm refers to."""
        digests = {record["detector"] for record in self._writer.query("SELECT DISTINCT detector FROM evidence")}
        digests |= {rule.digest for sensor in self._sensors for rule in sensor.pipeline.rules}
        for path in get_detector_path(self._writer.directory, "any").parent.glob("*.ear"):
            if path.stem not in digests:
                path.unlink(missing_ok=True)

    def _copy_detector(self, rule: Rule) -> None:
        path = get_detector_path(self._writer.directory, rule.digest)
        try:
            if rule.path and rule.is_adaptable and not path.exists():
                with write_atomically(path) as temporary_path:
                    shutil.copyfile(rule.path, temporary_path)
        except (InputError, OSError) as error:
            log.warning("Alarms of %s cannot be marked false until the next start: %s", rule.name, error)

    def _update_detector(self, sensor: Sensor, rule: Rule, threshold: float | None, alarm_ids: list[str]) -> None:
        detector = rule.base_detector
        if self._applied.setdefault(rule, (rule.configured_threshold, [])) == (threshold, alarm_ids) or not detector:
            return
        if rule.is_adaptable:
            query = "SELECT * FROM evidence WHERE alarm = ?"
            evidence = [Evidence.deserialize(record) for id in alarm_ids for record in self._writer.query(query, id)]
            detector = apply_adaptations(cast("NormalDetector", detector), evidence)
        rule.model = detector.with_threshold(threshold)
        rule.policy = replace(rule.policy, threshold=threshold)
        self._applied[rule] = (threshold, alarm_ids)
        log.info("%s: %s, and has learned from %d false alarms", sensor.name, rule.describe(), len(alarm_ids))
        for id in alarm_ids:
            self._registry.clear_alarm(id, time.time())

    def _clear_model_alarms(self, sensor: Sensor, rule: Rule) -> None:
        """Clear the rule's `model` alarm once it is acknowledged, or the detector that it names is replaced."""
        for alarm in self._registry.get_active(sensor.name, f"{MODEL_ALARM}:{rule.name}"):
            if alarm.acknowledged or alarm.cause != rule.digest:
                self._registry.clear_alarm(alarm.id, time.time())

    def _verify_known_faults(self, sensor: Sensor, rule: Rule) -> None:
        """Raise one alarm for each new detector that passes a fault which was marked true under an earlier one."""
        rule_name = f"{MODEL_ALARM}:{rule.name}"
        query = "SELECT 1 FROM alarms WHERE sensor = ? AND rule = ? AND cause = ? AND NOT replay"
        if sensor.settings.is_replay or self._writer.query(query, sensor.name, rule_name, rule.digest):
            return
        other_rules = [other.name for other in sensor.pipeline.rules if other is not rule]
        problems = []
        for fault in self._writer.query(_TRUE_MARKS_QUERY, sensor.name):
            if fault["detector"] == rule.digest or fault["rule"] in other_rules:
                continue
            try:
                outcome = "" if self._detects_fault(sensor, rule, fault) else "passes"
            except InputError:
                outcome = "cannot be checked against"
            if outcome:
                problems.append(f"{outcome} the fault of alarm {fault['alarm']} ({fault['message']})")
        if problems:
            message = f"the new model {rule.name} {', and '.join(problems)}, marked true"
            now = time.time()
            self._registry.raise_alarm(sensor.name, rule_name, MODEL_ALARM, message, now, now, cause=rule.digest)

    def _detects_fault(self, sensor: Sensor, rule: Rule, fault: Row) -> bool:
        """Compare the rule's detector with the one that raised `fault`: on its features, or else on its audio."""
        directory = self._writer.directory
        old = cast("NormalDetector", load(get_detector_path(directory, fault["detector"])))
        new = cast("NormalDetector", rule.model)
        evidence = Evidence.deserialize(fault)
        has_same_features = rule.is_adaptable and (new.extractors, new.encoder) == (old.extractors, old.encoder)

        def compute_flagged_fraction(detector: NormalDetector) -> float:
            if has_same_features:
                results = detector.predict_from_features(evidence.features, evidence.contexts)
                return fmean(result.label != NORMAL for result in results)
            rows = detector.predict(directory / "examples" / sensor.name / "anomalous" / f"{fault['alarm']}.flac")
            return fmean(row["label"] != NORMAL for row in rows)

        return compute_flagged_fraction(new) >= _MIN_RETAINED_DETECTION * compute_flagged_fraction(old)
