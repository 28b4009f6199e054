"""Applies the alarm rules to one model's rows on one sensor, and stores what documents each alarm."""

from collections import deque
from functools import cached_property

from machinear.alarms.records import FAULT, SENSOR, STOPPED, Alarm, Condition, Observation
from machinear.alarms.rules import AlarmRules
from machinear.monitor.alarms.clips import PRE_ROLL_S, ClipRecorder
from machinear.monitor.alarms.evidence import (
    MAX_EVIDENCE_PIECES,
    AlarmSound,
    compute_alarm_spectra,
    extract_evidence,
    may_store_evidence,
)
from machinear.monitor.config import SensorConfig
from machinear.monitor.inference.rules import Prediction, Rule
from machinear.monitor.ring_buffer import RingBuffer
from machinear.monitor.shared import MonitorServices, PersistentState
from machinear.monitor.store.evidence import Evidence
from machinear.tasks.detection.base import NORMAL

RULES_KEY = "rules"
_IDLE_SAVE_INTERVAL_S = 60.0
_MAX_ONSET_S = 30.0  # Bounds the buffer: a clip has at most this much between the change and the alarm.


class AlarmController:
    """Raises and clears the alarms of one `rule`."""

    def __init__(
        self, sensor: SensorConfig, rule: Rule, services: MonitorServices, state: PersistentState, clips: ClipRecorder
    ) -> None:
        self.rule = rule
        self._sensor = sensor
        self._writer = services.writer
        self._registry = services.alarms
        self._state = state
        self._state_key = f"{RULES_KEY}:{rule.name}"
        self._clips = clips
        self._rules = AlarmRules(rule.policy, state.get(self._state_key))
        self._is_stored_idle = self._rules.is_idle
        self._unsaved_s = 0.0
        self._has_reference = False
        self._burst_start_s = 0.0
        self._burst_end_time = 0.0
        self._pending_pieces: deque[tuple[float, Evidence]] = deque(maxlen=MAX_EVIDENCE_PIECES)
        self._sounds: dict[str, AlarmSound] = {}

    @property
    def lookback_s(self) -> float:
        """The length of buffered audio that an alarm's clip needs."""
        return PRE_ROLL_S + min(self.rule.policy.on_s, _MAX_ONSET_S) + 1.5 * self.rule.row_s + self.rule.latency_s

    def resume(self) -> None:
        """Take over the alarms that the registry has restored, with their evidence."""
        for record in self._registry.get_active(self._sensor.name, self.rule.name):
            if all(alarm.id != record.id for alarm in self._rules.active):
                kind = record.kind if record.kind in (STOPPED, SENSOR) else FAULT
                observation = Observation(record.began, 0.0, record.score, record.cause, record.change_hz)
                self._rules.adopt_alarm(kind, observation, record.raised, record.id)
            query = "SELECT * FROM evidence WHERE alarm = ? AND detector = ?"
            for stored in self._writer.query(query, record.id, self.rule.digest):
                evidence = Evidence.deserialize(stored)
                pairs = zip(evidence.features, evidence.contexts)
                self._sounds[record.id] = AlarmSound([Evidence(row[None], [context]) for row, context in pairs])

    def process_prediction(self, prediction: Prediction, ring: RingBuffer) -> None:
        """Process one row, whose audio is in `ring`."""
        rules = self._rules
        observation = prediction.observation
        rules.policy = self.rule.policy
        self._unsaved_s += observation.duration_s
        for alarm in [alarm for alarm in rules.active if not self._registry.is_active(alarm.id)]:
            rules.remove_alarm(alarm, observation.time)
            self._sounds.pop(alarm.id, None)
        scorer = _RowScorer(self.rule, prediction, ring, self._sounds)
        transitions = rules.process(observation, scorer.score_residual, may_clear=not ring.session.is_historical)
        if rules.is_evidence:
            self._track_onset(prediction, ring)
        if (rules.is_evidence or rules.confirmed) and may_store_evidence(self.rule, prediction):
            self._collect_evidence(scorer, observation.time)
        for alarm in transitions:
            if alarm.cleared is None:
                self._raise_alarm(alarm, prediction, ring)
            else:
                self._registry.clear_alarm(alarm.id, alarm.cleared)
                self._sounds.pop(alarm.id, None)
            self._is_stored_idle = False
        if self._has_reference and rules.is_idle:
            self._clips.clear_reference()
            self._has_reference = False

    def save_state(self) -> None:
        """Store the state of the rules. While they are idle only the baseline changes, so that is seldom needed."""
        is_idle = self._rules.is_idle
        if not (is_idle and self._is_stored_idle) or self._unsaved_s >= _IDLE_SAVE_INTERVAL_S:
            self._unsaved_s = 0.0
            self._state.save(self._state_key, self._rules.serialize())
        self._is_stored_idle = is_idle

    def _track_onset(self, prediction: Prediction, ring: RingBuffer) -> None:
        start_s = prediction.start_s
        # By the time of the alarm, a live buffer may have discarded the audio before the change.
        if not (self._has_reference or ring.session.path):
            self._clips.add_reference(ring.read_range(start_s - PRE_ROLL_S, start_s - self.rule.row_s))
            self._has_reference = True
        if abs(prediction.observation.time - self._burst_end_time) >= self.rule.row_s:
            self._burst_start_s = start_s
        self._burst_end_time = prediction.observation.end_time

    def _collect_evidence(self, scorer: _RowScorer, time: float) -> None:
        """Keep a row's features. An active alarm gets only rows that sound like those that raised it."""
        if self._rules.is_evidence:
            if scorer.piece:
                self._pending_pieces.append((time, scorer.piece))
            return
        for alarm in self._rules.confirmed:
            residual = scorer.score_residual(alarm)
            if residual and residual.label == NORMAL and scorer.piece:
                pieces = self._sounds[alarm.id].pieces
                if len(pieces) < MAX_EVIDENCE_PIECES:
                    pieces.append(scorer.piece)
                    self._writer.set_evidence(alarm.id, self.rule.digest, Evidence.concatenate(pieces))

    def _raise_alarm(self, alarm: Alarm, prediction: Prediction, ring: RingBuffer) -> None:
        rule = self.rule
        representative = alarm.representative
        alarm.id = self._registry.raise_alarm(
            self._sensor.name,
            rule.name,
            rule.kind if alarm.kind == FAULT else alarm.kind,
            _describe_alarm(alarm, rule),
            alarm.began,
            alarm.raised,
            score=representative.score,
            cause=representative.cause,
            change_hz=representative.change_hz,
            replay=self._sensor.is_replay,
        ).id
        times = {observation.time for observation in alarm.observations}
        pieces = [piece for time, piece in self._pending_pieces if time in times]
        if pieces:
            self._sounds[alarm.id] = AlarmSound(pieces)
            self._writer.set_evidence(alarm.id, rule.digest, Evidence.concatenate(pieces))
        onset_s = self._burst_start_s if alarm.is_intermittent else alarm.began - ring.session.start_time
        change_s = min(prediction.start_s, onset_s)
        if alarm.kind == SENSOR:
            change_s = max(change_s, prediction.start_s - PRE_ROLL_S)
        self._clips.record_clip(alarm.id, change_s, prediction.end_s)
        before, _ = self._clips.read_pre_roll(change_s, rule.row_s)
        spectra = compute_alarm_spectra(rule, before, prediction, ring)
        if spectra:
            self._writer.set_spectra(alarm.id, spectra)


class _RowScorer:
    """Computes one row's features, and its residual for each alarm, on demand and at most once."""

    def __init__(self, rule: Rule, prediction: Prediction, ring: RingBuffer, sounds: dict[str, AlarmSound]) -> None:
        self._rule = rule
        self._prediction = prediction
        self._ring = ring
        self._sounds = sounds
        self._residuals: dict[str, Observation] = {}

    @cached_property
    def piece(self) -> Evidence | None:
        return extract_evidence(self._rule, self._prediction, self._ring)

    def score_residual(self, alarm: Alarm) -> Observation | None:
        detector = self._rule.adaptable_detector
        sound = self._sounds.get(alarm.id)
        if alarm.id not in self._residuals and sound and detector and self.piece:
            self._residuals[alarm.id] = sound.score_residual(detector, self.piece, self._prediction.observation)
        return self._residuals.get(alarm.id)


def _describe_alarm(alarm: Alarm, rule: Rule) -> str:
    observation = alarm.representative
    match alarm.condition:
        case None:
            description = rule.describe_fault(observation)
            return f"{description}, intermittently" if alarm.is_intermittent else description
        case Condition.STOPPED if observation.is_running:
            return "the machine is silent, though it is meant to run"
        case Condition.STOPPED:
            return "the machine has stopped"
        case Condition.INTERFERENCE:
            return f"{observation.change or 'other sound'} keeps recurring: check whether it comes from the machine"
        case Condition.SENSOR_DRIFT if ":" not in observation.change:
            return f"{observation.change}: check the microphone, its position and its gain"
        case _:
            return f"the sound cannot be scored: {observation.change or observation.cause}"
