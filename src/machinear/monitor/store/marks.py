"""Marking an alarm true or false. A false mark adapts the detector, and either mark saves a labelled example."""

import tempfile
import time
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from machinear.core import UNKNOWN, Array, Audio, Cause, InputError, Row
from machinear.io.files import write_atomically
from machinear.io.recordings import encode, read
from machinear.monitor.store.alarms import AlarmOperations
from machinear.monitor.store.audit import ANONYMOUS, Action, Attribution, record_action
from machinear.monitor.store.evidence import Evidence, apply_adaptations, get_detector_path

if TYPE_CHECKING:
    from machinear.tasks.detection.model import NormalDetector

_KINDS_WITH_EXAMPLES = ("detector", "classifier", "segmenter", "cycle", "regressor", "chatter", "wear", "unit")
_ACTIONS = {True: Action.MARK_TRUE, False: Action.MARK_FALSE, None: Action.UNMARK}
_MIN_EXAMPLE_S = 0.2  # Shorter audio is too little to train on.
_ONSET_MARGIN_S = 1.0  # A change may have begun in the row before the one that first showed it.
_MIN_RETAINED_RECALL = 0.6  # A fault passes once less than this fraction of its flagged pieces stays flagged.
_TIME_EPSILON_S = 1e-3  # Includes a row that starts with the clip.


class UnsafeMarkError(InputError):
    """A false mark would let a fault that is marked true pass."""


class MarkOperations(AlarmOperations):
    def mark_alarm(self, alarm_id: str, verdict: bool | None, attribution: Attribution = ANONYMOUS) -> Row:
        """Acknowledge an alarm and mark it true or false, or with None remove its mark.

        A false mark adapts that sensor's detector to the alarm's sound, at once in a running monitor. A true mark
        reverts the false marks that would let its fault pass.

        Returns:
            The alarm, with `adaptation`, `not_adapted` and `example`. `adaptation` has `before` and `after`, the
            fractions of the alarm's sound that the detector flags; `faults`, the same with an `id` for each alarm
            marked true; and `undone`, the ids of reverted false marks. If it is None, `not_adapted` gives the reason.
            `example` is the path of the changed sound, under ``examples/SENSOR/anomalous`` or ``normal``, or None.

        Raises:
            UnsafeMarkError: If a false mark would let a fault that is marked true pass. Nothing is changed.
        """
        alarm = self.get_alarm(alarm_id)
        # Planning is slow, so it runs before the write lock is taken, and again only if another mark intervened.
        records = self._list_related_evidence(alarm)
        adaptation = self._plan_adaptation(alarm, verdict, records)
        with self._begin_transaction() as connection:
            current_records = self._list_related_evidence(alarm)
            if current_records != records:
                adaptation = self._plan_adaptation(alarm, verdict, current_records)
            sql = "UPDATE alarms SET verdict = ?, acknowledged = coalesce(acknowledged, ?) WHERE id = ?"
            connection.execute(sql, (verdict, time.time(), alarm_id))
            connection.execute("UPDATE evidence SET taught = ? WHERE alarm = ?", (verdict is False, alarm_id))
            record_action(connection, attribution, _ACTIONS[verdict], alarm)
            for reverted_id in adaptation["undone"] if adaptation else ():
                connection.execute("UPDATE evidence SET taught = 0 WHERE alarm = ?", (reverted_id,))
                record_action(connection, attribution, Action.UNLEARN, self.get_alarm(reverted_id))
        return self.get_alarm(alarm_id) | {
            "adaptation": adaptation,
            "not_adapted": None if adaptation else _explain_missing_adaptation(alarm),
            "example": self._save_examples(alarm, verdict),
        }

    def _list_related_evidence(self, alarm: Row) -> list[Row]:
        """Return the evidence of `alarm` and of the marked alarms of its sensor and detector; none if it has none."""
        sql = """
            SELECT evidence.*, verdict, message FROM evidence JOIN alarms ON id = alarm
            WHERE sensor = :sensor AND detector = (SELECT detector FROM evidence WHERE alarm = :id)
            AND (id = :id OR taught OR verdict) ORDER BY raised, id
        """
        return self.query(sql, id=alarm["id"], sensor=alarm["sensor"])

    def _plan_adaptation(self, alarm: Row, verdict: bool | None, records: list[Row]) -> Row | None:
        """Return the `adaptation` of `mark_alarm` without storing anything, or None if there is no evidence."""
        if not records:
            return None
        alarm_id = alarm["id"]
        trial = _AdaptationTrial(self._load_detector(alarm["sensor"], records[0]["detector"]), alarm, records)
        previous_ids = {record["alarm"] for record in records if record["taught"]}
        learned_ids = previous_ids | {alarm_id} if verdict is False else previous_ids - {alarm_id}
        before = trial.adapt_detector(previous_ids)
        after = trial.adapt_detector(learned_ids)
        reverted_ids = set()
        if verdict and trial.is_passed(after, alarm_id):
            reverted_ids = {other for other in learned_ids if trial.is_passed(trial.adapt_detector([other]), alarm_id)}
            after = trial.adapt_detector(learned_ids - reverted_ids)
            if trial.is_passed(after, alarm_id):  # Only their combination lets it pass.
                reverted_ids = learned_ids
                after = trial.detector
        faults = [record for record in records if record["verdict"] and record["alarm"] != alarm_id]
        for fault in faults:
            if verdict is False and trial.is_passed(after, fault["alarm"]):
                raise UnsafeMarkError(
                    f"If the sound of {alarm_id} were normal, the fault of alarm {fault['alarm']} "
                    f"({fault['message']}), which is marked true, would pass. Nothing was changed. If that mark is "
                    "wrong, remove it first."
                )

        def compare_detectors(evidence_id: str) -> Row:
            return {
                "before": trial.compute_flagged_fraction(before, evidence_id),
                "after": trial.compute_flagged_fraction(after, evidence_id),
            }

        return compare_detectors(alarm_id) | {
            "faults": [{"id": fault["alarm"]} | compare_detectors(fault["alarm"]) for fault in faults],
            "undone": [record["alarm"] for record in records if record["alarm"] in reverted_ids],
        }

    def _load_detector(self, sensor: str, digest: str) -> NormalDetector:
        """Return the store's copy of a detector, with the threshold that `sensor` uses."""
        from machinear.runtime.loading import load
        from machinear.tasks.detection.model import NormalDetector

        path = get_detector_path(self.directory, digest)
        detector = load(path)
        if not isinstance(detector, NormalDetector):
            raise InputError(f"{path} is not a detector.")
        for entry in self.list_models(sensor):
            if entry.get("detector") == digest:
                return detector.with_threshold(entry["threshold"])
        return detector

    def _save_examples(self, alarm: Row, verdict: bool | None) -> str | None:
        """Save the clip's changed sound under the label of `verdict`, and the sound before it under ``normal``."""
        directory = self.directory / "examples" / alarm["sensor"]
        labelled_paths = {
            True: directory / "anomalous" / f"{alarm['id']}.flac",
            False: directory / "normal" / f"{alarm['id']}.flac",
        }
        baseline_path = directory / "normal" / f"{alarm['id']}-before.flac"
        all_paths = (*labelled_paths.values(), baseline_path)
        for path in all_paths:
            if not path.resolve().is_relative_to(self.directory.resolve()):
                raise InputError(f"{path} is outside the store.")
        if verdict is None:
            for path in all_paths:
                path.unlink(missing_ok=True)
            return None
        example_path = labelled_paths[verdict]
        previous_path = labelled_paths[not verdict]
        if previous_path.exists():  # The clip may have been pruned since that mark, leaving this as the only copy.
            example_path.parent.mkdir(exist_ok=True)
            previous_path.replace(example_path)
        flac = self.get_clip(alarm["id"])
        if flac and alarm["kind"] in _KINDS_WITH_EXAMPLES:
            clip = _decode_flac(flac)
            for path, samples in zip((example_path, baseline_path), self._split_clip(alarm, clip)):
                if len(samples) >= _MIN_EXAMPLE_S * clip.rate_hz:
                    with write_atomically(path) as temporary_path:
                        encode(temporary_path, Audio(samples, clip.rate_hz), "flac")
        return str(example_path) if example_path.exists() else None

    def _split_clip(self, alarm: Row, clip: Audio) -> tuple[Array, Array]:
        """Return a clip's changed samples and its baseline samples. Stored rows locate an intermittent change."""
        offsets_s = np.arange(len(clip.samples), dtype=np.float32) / clip.rate_hz
        margin_s = 0.0 if alarm["kind"] == "wear" else _ONSET_MARGIN_S
        changed_mask = offsets_s >= alarm["clip_change_s"]
        baseline_mask = offsets_s < alarm["clip_change_s"] - margin_s
        if alarm["kind"] in ("detector", "classifier"):
            start = alarm["clip_start"]
            fault_label = "anomalous" if alarm["kind"] == "detector" else alarm["cause"]
            is_joined = bool(self.query("SELECT 1 FROM clips WHERE alarm = ? AND joined", alarm["id"]))
            sql = "SELECT * FROM rows WHERE sensor = ? AND model = ? AND time > ? AND time < ?"
            for row in self.query(
                sql, alarm["sensor"], alarm["rule"], start - _TIME_EPSILON_S, start + clip.duration_s
            ):
                index = round((row["time"] - start) * clip.rate_hz)
                span = slice(max(0, index), index + round((row["end"] - row["start"]) * clip.rate_hz))
                if fault_label and row["label"] != fault_label:
                    changed_mask[span] = False
                if not is_joined and row["label"] in (fault_label, UNKNOWN):
                    baseline_mask[span] = False
        return clip.samples[changed_mask], clip.samples[baseline_mask]


class _AdaptationTrial:
    """Measures how adapting `detector` to some alarms changes what it flags in the evidence of others."""

    def __init__(self, detector: NormalDetector, marked_alarm: Row, records: list[Row]) -> None:
        self.detector = detector
        self._evidence = {record["alarm"]: Evidence.deserialize(record) for record in records}
        # Rows of a changed gain or microphone are labelled normal, so in a sensor alarm their cause counts as flagged.
        self._sensor_alarm_id = marked_alarm["id"] if marked_alarm["kind"] == "sensor" else None

    def adapt_detector(self, alarm_ids: Iterable[str]) -> NormalDetector:
        """Adapt in the order in which the alarms were raised, as the monitor does."""
        selected_ids = set(alarm_ids)
        adaptations = [evidence for alarm_id, evidence in self._evidence.items() if alarm_id in selected_ids]
        return apply_adaptations(self.detector, adaptations)

    def compute_flagged_fraction(self, detector: NormalDetector, alarm_id: str) -> float:
        evidence = self._evidence[alarm_id]
        flagged_causes = (Cause.GAIN, Cause.MICROPHONE) if alarm_id == self._sensor_alarm_id else ()
        results = detector.predict_from_features(evidence.features, evidence.contexts)
        flags = [result.label != "normal" or result.cause in flagged_causes for result in results]
        return round(float(np.mean(flags)), 3)

    def is_passed(self, detector: NormalDetector, alarm_id: str) -> bool:
        original_fraction = self.compute_flagged_fraction(self.detector, alarm_id)
        return self.compute_flagged_fraction(detector, alarm_id) < _MIN_RETAINED_RECALL * original_fraction


def _explain_missing_adaptation(alarm: Row) -> str:
    if alarm["kind"] == "detector":
        return "its detector cannot adapt. Train it again, with the default recipe"
    return "only a detector learns from its alarms"


def describe_clear_condition(alarm: Row) -> str:
    """Return a sentence on how an alarm ends that is marked false, is still active, and adapted no detector."""
    if alarm["adaptable"]:
        return "Its sound matches an alarm that is marked true, so it was not learned. Repair that fault, or unmark it."
    if alarm["kind"] == "wear":
        return "The monitor clears it and learns a new baseline for that move, as soon as it is running."
    return "It clears when its cause ends. Until then, shelve it to suppress its notifications."


def _decode_flac(flac: bytes) -> Audio:
    with tempfile.TemporaryDirectory() as directory:
        path = Path(directory, "clip.flac")
        path.write_bytes(flac)
        return read(path)
