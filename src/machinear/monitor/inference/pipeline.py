"""Runs one sensor's models, and passes their rows to the outputs, the store and the alarm rules."""

import logging
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, cast

from machinear.alarms.records import Observation
from machinear.alarms.rules import DEAD
from machinear.core import UNKNOWN, Array, Cause, Context, Row
from machinear.dsp.quality import is_dead
from machinear.monitor.alarms.clips import PRE_ROLL_S, ClipRecorder
from machinear.monitor.alarms.controller import AlarmController
from machinear.monitor.config import SensorConfig
from machinear.monitor.context.live import ContextReading
from machinear.monitor.inference.batching import InferenceRequest, SensorBatcher
from machinear.monitor.inference.rules import Prediction, Rule
from machinear.monitor.inference.units import UnitInspector
from machinear.monitor.inference.wear import MAX_MOVE_S, WearMonitor
from machinear.monitor.ring_buffer import RingBuffer
from machinear.monitor.shared import MonitorServices, PersistentState
from machinear.monitor.store import UNIT_MODEL, WEAR_MODEL
from machinear.runtime.model import AlarmBasis, Stream, get_context_columns
from machinear.runtime.piecewise import PieceModel, PieceStream
from machinear.tasks.detection.base import ANOMALOUS

if TYPE_CHECKING:
    from machinear.tasks.cycles.model import CycleStream

log = logging.getLogger(__name__)

_MIN_UNKNOWN_ROWS = 3  # Fewer `unknown` rows do not change the sensor's state.
_MIN_LOOKBACK_S = 2 * PRE_ROLL_S  # For the clip of a `sensor` alarm while there is no model.
_STREAM_BLOCK_S = 0.2  # The longest delay before live audio reaches a model whose rows have no fixed length.
_TIME_TOLERANCE_S = 1e-3


@dataclass(frozen=True, slots=True)
class _ModelRun:
    """One model's stream, which started `origin_s` into the session."""

    controller: AlarmController
    stream: Stream
    batcher: SensorBatcher | None
    origin_s: float

    @property
    def rule(self) -> Rule:
        return self.controller.rule

    def offset_rows(self, rows: Iterable[Row]) -> list[Row]:
        """Return the stream's `rows` with times that count from the start of the session."""
        return [row | {key: round(self.origin_s + row[key], 6) for key in ("start", "end")} for row in rows]


class InferencePipeline:
    """Runs a sensor's rules on the audio that is appended to its ring buffer.

    For each block, call `submit_audio`, `run_models` and `dispatch_rows`.

    Attributes:
        latest_rows: The newest row of each model and of each kind of move.
        cycle_counts: The number of cycles since start-up, by model and label.
        unknown_reason: Why the audio cannot be scored at present, or an empty string.
    """

    def __init__(
        self,
        sensor: SensorConfig,
        services: MonitorServices,
        state: PersistentState,
        clips: ClipRecorder,
        read_context: Callable[[float, float], ContextReading],
    ) -> None:
        self.wear: WearMonitor | None = None
        self.units: UnitInspector | None = None
        self.latest_rows: dict[str, Row] = {}
        self.row_count = 0
        self.cycle_counts: Counter[tuple[str, str]] = Counter()
        self.unknown_reason = ""
        self._sensor = sensor
        self._services = services
        self._state = state
        self._clips = clips
        self._read_context = read_context
        self._controllers: list[AlarmController] = []
        self._wear_rule: Rule | None = None
        self._unknown_row_count = 0

    @property
    def rules(self) -> list[Rule]:
        return [controller.rule for controller in self._controllers]

    @property
    def lookback_s(self) -> float:
        """The length of audio that the ring buffer must hold."""
        lengths_s = [controller.lookback_s for controller in self._controllers] or [_MIN_LOOKBACK_S]
        return max(*lengths_s, MAX_MOVE_S + self._wear_rule.latency_s if self._wear_rule else 0)

    def list_models(self) -> list[Row]:
        """Return the `models` of the sensor's status."""
        derived = [name for name, part in ((WEAR_MODEL, self.wear), (UNIT_MODEL, self.units)) if part]
        return [rule.entry for rule in self.rules] + [
            {"name": name, "kind": name, "threshold": None} for name in derived
        ]

    def add_rule(self, rule: Rule) -> None:
        """Add a model. It starts with the next block."""
        sensor = self._sensor
        self._controllers.append(AlarmController(sensor, rule, self._services, self._state, self._clips))
        log.info("%s: %s", sensor.name, rule.describe())
        if (rule.finds_events or rule.finds_cycles) and sensor.wear and not self.wear:
            self._wear_rule = rule
            publish_wear = partial(self._publish_row, WEAR_MODEL)
            self.wear = WearMonitor(sensor, self._services, self._state, self._clips, publish_wear)
        if rule.base_detector and sensor.units and not self.units:
            publish_unit = partial(self._publish_row, UNIT_MODEL, UNIT_MODEL)
            self.units = UnitInspector(sensor, rule, self._services, self._clips, publish_unit)

    def resume(self) -> None:
        """Take over the alarms that the registry has restored."""
        for controller in self._controllers:
            controller.resume()

    def start_session(self, ring: RingBuffer) -> None:
        session = ring.session
        self._ring = ring
        self._runs: list[_ModelRun] = []
        self._requests: list[InferenceRequest] = []
        self._completed: list[tuple[_ModelRun, Row]] = []
        self._moves: list[Row] = []
        self._detector_rows: list[Row] = []
        self._stored_until_s = dict(session.processed_until_s)
        for rule in self.rules:
            # The silent end of a file that was still being written may have been filled in since.
            if session.path and rule.row_s and rule.name in self._stored_until_s:
                since = session.to_timestamp(self._stored_until_s[rule.name] - _TIME_TOLERANCE_S)
                self._services.writer.delete_rows(self._sensor.name, rule.name, session.path, since)
        for part in (self.wear, self.units):
            if part:
                part.start_session(ring)

    def submit_audio(self, samples: Array, start_s: float, context: Context) -> None:
        """Pass the next samples, which are already in the ring buffer, to each model."""
        for controller in self._controllers[len(self._runs) :]:
            self._runs.append(self._start_run(controller, start_s))
        for run in self._runs:
            run.stream.context = context
            if run.batcher:
                cast("PieceStream", run.stream).submit_samples(samples)
                continue
            if run.rule.finds_events:  # Time without an event clears its alarm, so it gets a row without a label.
                end_s = start_s + len(samples) / run.stream.rate_hz
                self._completed.append((run, {"start": start_s, "end": end_s, "label": None}))
            self._collect_rows(run, run.stream.feed(samples))

    def run_models(self, is_final: bool = False) -> None:
        """Score the complete pieces. If `is_final`, also end the streams, except for a live piece that was cut off."""
        for run in self._runs:
            if is_final and (self._ring.session.path or not run.batcher):
                self._collect_rows(run, run.stream.finish())
            elif run.batcher:
                run.batcher.flush()
                self._collect_rows(run, cast("PieceStream", run.stream).pop_rows())

    def dispatch_rows(self) -> None:
        """Publish and store the completed rows, and apply the alarm rules to them."""
        completed = self._completed
        if not completed:
            return
        self._completed = []
        detector_rows = [row for run, row in completed if run.rule.base_detector and run.rule.policy.states]
        self._detector_rows = self._detector_rows[-1:] + detector_rows
        for run, row in completed:
            if self.units and run.rule is self.units.rule:
                self.units.add_row(row)
            if self._is_new(run.rule, row):
                self._dispatch_row(run.controller, row)
        for controller in {run.controller for run, _ in completed}:
            controller.save_state()
        moves = self._moves
        self._moves = []
        for move in moves:
            if self.wear and self._is_new(cast("Rule", self._wear_rule), move):
                self._add_context(move)
                self.wear.process_move(move)

    def _collect_rows(self, run: _ModelRun, rows: Iterable[Row]) -> None:
        """Queue a stream's rows, and the moves or cycle steps whose wear is tracked."""
        rows = run.offset_rows(rows)
        self._completed += [(run, row) for row in rows]
        if run.rule.finds_cycles:
            rows = run.offset_rows(cast("CycleStream", run.stream).pop_steps())
        if run.rule is self._wear_rule:
            self._moves += rows

    def _is_new(self, rule: Rule, row: Row) -> bool:
        """Return whether a row lies beyond the part of a growing file that an earlier session stored."""
        return bool((row["start"] + row["end"]) / 2 >= self._stored_until_s.get(rule.name, 0))

    def _add_context(self, row: Row) -> None:
        reading = self._read_context(row["start"], row["end"])
        row |= {key: value for key, value in get_context_columns(reading.context).items() if row.get(key) is None}
        if reading.running is not None:
            row["running"] = reading.running

    def _start_run(self, controller: AlarmController, origin_s: float) -> _ModelRun:
        rule = controller.rule
        session = self._ring.session
        if rule.create_stream:
            session.row_hops += (round(_STREAM_BLOCK_S * session.rate_hz),)
            return _ModelRun(controller, rule.create_stream(session.rate_hz), None, origin_s)

        def get_model() -> PieceModel:
            return cast("PieceModel", rule.model)

        is_live = self._sensor.is_live
        batcher = SensorBatcher(self._requests, get_model, self._services.batch_queue if is_live else None)
        stream = PieceStream(get_model(), batcher, session.rate_hz, self._sensor.every, live=is_live)
        session.row_hops += (round(stream.row_size),)
        return _ModelRun(controller, stream, batcher, origin_s)

    def _dispatch_row(self, controller: AlarmController, row: Row) -> None:
        rule = controller.rule
        ring = self._ring
        time = ring.session.to_timestamp(row["start"])
        if row["label"] is None:
            controller.process_prediction(Prediction.from_row(row, time), ring)
            return
        self._add_context(row)
        published = row | {"threshold": rule.policy.threshold}
        # A dead input has its own alarm, and is no evidence about the machine.
        if rule.row_s and row["label"] == UNKNOWN and is_dead(ring.read_range(row["start"], row["end"])):
            self._publish_row(rule.name, rule.name, published | {"score": None})
            controller.process_prediction(Prediction.from_row(row | {"cause": DEAD}, time), ring)
            return
        self._publish_row(rule.name, rule.name, published)
        ring.session.processed_until_s[rule.name] = row["end"]
        if rule.finds_cycles and row["program"] is not None:
            self.cycle_counts[rule.name, row["label"]] += 1
        prediction = rule.interpret_row(row, time)
        if rule.row_s and rule.basis is not AlarmBasis.SCORE:
            prediction = self._add_detector_level(rule, prediction)
        is_inspected = self.units and rule is self.units.rule
        is_ignored_event = rule.finds_events and row["label"] not in rule.policy.bad_labels
        if not (is_inspected or is_ignored_event):
            controller.process_prediction(prediction, ring)
        if rule.policy.states and not ring.session.is_historical:
            self._update_unknown_reason(prediction.observation)
            if ring.session.path and prediction.observation.label not in (UNKNOWN, ANOMALOUS, *rule.policy.bad_labels):
                self._clips.add_reference(ring.read_range(row["start"], row["end"]))

    def _add_detector_level(self, rule: Rule, prediction: Prediction) -> Prediction:
        """Add the gain and the stops that the sensor's detector found, by which a coast-down is recognised."""
        detector_row = next((row for row in reversed(self._detector_rows) if row["start"] < prediction.end_s), None)
        if detector_row is None:
            return prediction
        observation = prediction.observation._replace(gain_db=detector_row.get("gain_db"))
        if detector_row.get("cause") == Cause.STOPPED and observation.label not in rule.policy.bad_labels:
            observation = observation._replace(cause=Cause.STOPPED)
        return prediction._replace(observation=observation)

    def _update_unknown_reason(self, observation: Observation) -> None:
        is_unknown = observation.label == UNKNOWN and observation.cause != Cause.STOPPED
        row_count = self._unknown_row_count + (1 if is_unknown else -1)
        self._unknown_row_count = max(0, min(2 * _MIN_UNKNOWN_ROWS, row_count))
        if is_unknown and self._unknown_row_count >= _MIN_UNKNOWN_ROWS:
            self.unknown_reason = observation.change or "unlike any sound that the model knows"
        elif not self._unknown_row_count:
            self.unknown_reason = ""

    def _publish_row(self, model: str, key: str, row: Row) -> None:
        """Send a row to the outputs and the store, and keep it in `latest_rows` under `key`."""
        is_historical = False
        if "time" not in row:
            session = self._ring.session
            row = {"path": session.path, **row, "time": session.to_timestamp(row["start"])}
            is_historical = session.is_historical
        row = row | {"sensor": self._sensor.name, "model": model}
        for output in self._services.outputs:
            output.publish_row(row)
        self._services.writer.add_row(row, self._sensor.is_replay)
        if not is_historical:
            # Replaced, not modified, since other threads iterate over it.
            self.latest_rows = self.latest_rows | {key: row}
        self.row_count += 1
