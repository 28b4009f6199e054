"""End-of-line inspection: each recording is a unit with one verdict, and raises an alarm unless it passes."""

import os
import time
from collections.abc import Callable

from machinear.core import UNKNOWN, Row
from machinear.monitor.alarms.clips import ClipRecorder
from machinear.monitor.alarms.evidence import (
    MAX_EVIDENCE_PIECES,
    compute_alarm_spectra,
    extract_evidence,
    may_store_evidence,
)
from machinear.monitor.config import SensorConfig
from machinear.monitor.inference.rules import Prediction, Rule
from machinear.monitor.ring_buffer import RingBuffer
from machinear.monitor.shared import MonitorServices
from machinear.monitor.store import UNIT_MODEL
from machinear.monitor.store.evidence import Evidence
from machinear.tasks.detection.base import ANOMALOUS
from machinear.tasks.detection.units import PASS, compute_unit_verdict


class UnitInspector:
    """Passes the verdicts of `machinear inspect` to `publish`. An alarm stays active until the next unit."""

    def __init__(
        self,
        sensor: SensorConfig,
        rule: Rule,
        services: MonitorServices,
        clips: ClipRecorder,
        publish: Callable[[Row], None],
    ) -> None:
        self.rule = rule
        self._sensor = sensor
        self._writer = services.writer
        self._registry = services.alarms
        self._clips = clips
        self._publish = publish

    def start_session(self, ring: RingBuffer) -> None:
        self._ring = ring
        self._rows: list[Row] = []
        self._pieces: list[Evidence] = []

    def add_row(self, row: Row) -> None:
        self._rows.append(row)
        prediction = Prediction.from_row(row, 0.0)
        if row["label"] == ANOMALOUS and may_store_evidence(self.rule, prediction):
            piece = extract_evidence(self.rule, prediction, self._ring)
            if piece:
                self._pieces = [*self._pieces[1 - MAX_EVIDENCE_PIECES :], piece]

    def finish_unit(self) -> None:
        """Give the verdict on a recording that has been read to its end."""
        session = self._ring.session
        if not self._rows or session.processed_until_s.get(UNIT_MODEL) == self._rows[-1]["end"]:
            return
        end_s = self._rows[-1]["end"]
        session.processed_until_s[UNIT_MODEL] = end_s
        verdict = compute_unit_verdict(self._rows, self.rule.policy.threshold or 1.0)
        alarm_id = self._report(
            {"path": session.path, "start": 0.0, "end": end_s, "time": session.start_time} | verdict
        )
        if alarm_id:
            self._document_alarm(alarm_id, end_s)

    def report_unreadable(self, path: str, reason: str) -> None:
        row: Row = {"path": path, "start": 0.0, "end": 0.0, "time": time.time(), "verdict": UNKNOWN, "label": UNKNOWN}
        self._report(row | {"score": None, "change": reason, "cause": ""})

    def _report(self, row: Row) -> str | None:
        """Publish a verdict, and return the id of its alarm if it raises one."""
        self._publish(row | {"threshold": self.rule.policy.threshold})
        raised = row["time"] + row["end"]
        self._registry.clear_rule(self._sensor.name, UNIT_MODEL, raised)
        if row["verdict"] == PASS:
            return None
        outcome = "cannot be scored" if row["verdict"] == UNKNOWN else "fails"
        return self._registry.raise_alarm(
            self._sensor.name,
            UNIT_MODEL,
            UNIT_MODEL,
            f"{os.path.basename(row['path'])} {outcome}: {row['change']}",
            row["time"],
            raised,
            score=row["score"],
            cause=row["cause"],
            replay=self._sensor.is_replay,
        ).id

    def _document_alarm(self, alarm_id: str, end_s: float) -> None:
        ring = self._ring
        if self._pieces:
            self._writer.set_evidence(alarm_id, self.rule.digest, Evidence.concatenate(self._pieces))
        buffered = [row for row in self._rows if row["start"] >= ring.start_s] or self._rows[-1:]
        first_anomaly = next((row for row in buffered if row["label"] == ANOMALOUS), buffered[0])
        self._clips.record_clip(alarm_id, first_anomaly["start"], end_s)
        worst = Prediction.from_row(max(buffered, key=lambda row: row["score"]), 0.0)
        spectra = compute_alarm_spectra(self.rule, ring.read_range(0, 0), worst, ring)
        if spectra:
            self._writer.set_spectra(alarm_id, spectra)
