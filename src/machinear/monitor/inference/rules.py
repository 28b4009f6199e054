"""A sensor's models, each with the policy that turns its rows into alarms."""

import hashlib
from collections.abc import Callable
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, cast

from machinear.alarms.records import Observation, Policy
from machinear.analysis.chatter.stream import CHATTER
from machinear.core import (
    UNKNOWN,
    Cause,
    Context,
    InputError,
    Row,
    classify_label,
    feedback,
    normalize_label,
    select_healthy_labels,
)
from machinear.io.channels import Channel, DefaultChannel
from machinear.monitor.config import ChatterConfig, SensorConfig, ValueLimits
from machinear.monitor.inference.chatter import LiveChatterStream
from machinear.monitor.sources.watchdog import SENSOR_RULE
from machinear.monitor.store import UNIT_MODEL, WEAR_MODEL
from machinear.runtime.loading import load
from machinear.runtime.model import AlarmBasis, Model, Stream
from machinear.runtime.piecewise import PieceModel
from machinear.tasks.detection.base import DetectorModel

if TYPE_CHECKING:
    from machinear.tasks.cycles.model import CycleModel
    from machinear.tasks.detection.model import NormalDetector

LEARNED = "learned"
CONTEXT = "context"
_BELOW_LIMIT = "low"
_ABOVE_LIMIT = "high"
_STOPPED_LABELS = ("off", "stop", "stopped", "standstill", "silence", "silent", "background", "ambient")
_CHATTER_ON_DELAY_S = 1.0  # Chatter damages the workpiece within seconds.
_DEFAULT_RATE_HZ = 48_000
_DIGEST_LENGTH = 16


class Prediction(NamedTuple):
    """One row of a model. `start_s` and `end_s` count from the start of the capture session."""

    start_s: float
    end_s: float
    context: Context
    observation: Observation

    @classmethod
    def from_row(cls, row: Row, time: float) -> Prediction:
        """Convert a table row that starts at the timestamp `time`."""
        return cls(row["start"], row["end"], Context(row.get("rpm"), row.get("state")), Observation.from_row(row, time))


@dataclass(eq=False)
class Rule:
    """A model on a sensor. Operators' marks and thresholds replace `model` and `policy` while the monitor runs.

    Attributes:
        create_stream: Starts the model for a sample rate. None if its pieces are batched with other models' pieces.
        row_s: The typical duration of a row, or 0 if rows are events.
        latency_s: The longest time from the end of a row until the model reports it.
        base_detector: A detector as it was trained.
        path: The model's file.
        digest: Identifies the contents of that file.
        limits: The permitted range of a regressor's value.
    """

    name: str
    kind: str
    basis: AlarmBasis
    policy: Policy
    model: Model | None = None
    create_stream: Callable[[int], Stream] | None = None
    row_s: float = 0.0
    latency_s: float = 0.0
    base_detector: DetectorModel | None = None
    path: Path | None = None
    digest: str = ""
    limits: ValueLimits | None = None

    def __post_init__(self) -> None:
        self.configured_threshold = self.policy.threshold

    @property
    def entry(self) -> Row:
        """Its entry in the `models` of the sensor's status."""
        return self._constant_entry | {"threshold": self.policy.threshold}

    @cached_property
    def _constant_entry(self) -> Row:
        entry: Row = {
            "name": self.name,
            "kind": self.kind,
            "healthy": list(self.model.healthy_classes) if self.model else [],
            "alarm_on": list(self.policy.bad_labels),
        }
        if self.base_detector:
            entry["trained_threshold"] = self.base_detector.threshold
            entry["configured_threshold"] = self.configured_threshold
            entry["detector"] = self.digest
            entry["policy"] = asdict(self.policy)
        if self.model and self.basis is AlarmBasis.VALUE:
            entry["target"] = self.model.card().get("target")
            entry["min_value"] = self.limits and self.limits.min
            entry["max_value"] = self.limits and self.limits.max
        return entry

    @property
    def finds_events(self) -> bool:
        return bool(self.model) and self.basis is AlarmBasis.EVENT

    @property
    def finds_cycles(self) -> bool:
        return self.basis is AlarmBasis.SCORE and not self.base_detector

    @property
    def is_adaptable(self) -> bool:
        return bool(self.digest and self.base_detector and self.base_detector.can_adapt)

    @property
    def detector(self) -> DetectorModel | None:
        """`model`, if it is a detector."""
        return cast("DetectorModel", self.model) if self.base_detector else None

    @property
    def adaptable_detector(self) -> NormalDetector | None:
        """`model`, if it is a detector that can learn from marks."""
        return cast("NormalDetector", self.model) if self.is_adaptable else None

    def describe(self) -> str:
        """Return what raises its alarms."""
        policy = self.policy
        if policy.threshold is not None:
            trigger = f"scores above {policy.threshold:g}"
        elif self.limits:
            bounds = {"below": self.limits.min, "above": self.limits.max}
            trigger = "values " + " or ".join(
                f"{side} {bound:g}" for side, bound in bounds.items() if bound is not None
            )
        elif policy.bad_labels:
            trigger = ", ".join(policy.bad_labels)
        elif self.basis is AlarmBasis.VALUE:
            return f"{self.name} raises no alarm; set limits for it if it should"
        else:
            return f"no label of {self.name} is an alarm; name any that should be under alarm_on"
        return f"{self.name} alarms on {trigger} after {policy.on_s:.3g} s"

    def describe_fault(self, observation: Observation) -> str:
        """Return the message of a fault alarm whose representative row is `observation`."""
        if self.basis is AlarmBasis.SCORE:
            return observation.change or "a small, persistent change from its normal sound"
        if observation.cause == UNKNOWN:
            return observation.change or "unlike any sound that the model knows"
        if self.limits or self.kind == CHATTER:
            return observation.change
        return f"{observation.cause} ({observation.score or 0:.0%} sure)"

    def interpret_row(self, row: Row, time: float) -> Prediction:
        """Convert a row that starts at the timestamp `time`, with the label and cause that the alarm rules need."""
        label = row["label"]
        if row.get("running") and str(label).casefold() in _STOPPED_LABELS:
            row = row | {"cause": Cause.STOPPED}
        elif self.kind == CHATTER and label == CHATTER:
            row = row | {"change": f"chatter at {row['chatter_hz']:.0f} Hz"}
        elif row.get("program") is not None:
            # The wait between cycles varies freely, so every cycle counts as one typical cycle time.
            prediction = Prediction.from_row(row, time)
            return prediction._replace(observation=prediction.observation._replace(duration_s=self.row_s))
        elif self.limits and row["value"] is not None and row["cause"] != Cause.OTHER_SOUND:
            row = row | _check_limits(row["value"], self.limits)
        return Prediction.from_row(row, time)


def _check_limits(value: float, limits: ValueLimits) -> Row:
    if limits.min is not None and value < limits.min:
        return {"label": _BELOW_LIMIT, "change": f"{value:g} is below the limit of {limits.min:g}"}
    if limits.max is not None and value > limits.max:
        return {"label": _ABOVE_LIMIT, "change": f"{value:g} is above the limit of {limits.max:g}"}
    return {}


def load_model(path: Path) -> Model:
    """Load a model, and prefix each note about it with its path."""
    with feedback.use_listener(feedback.Collector()) as collector:
        model = load(path)
    for note in collector.notes:
        feedback.note(f"{path}: {note}")
    return model


def load_rules(sensor: SensorConfig, key: str, load_cached: Callable[[Path], Model]) -> list[Rule]:
    """Return the rules for a sensor's `models` and `chatter`. An `InputError` names the setting, below `key`."""
    try:
        models = {path.stem: load_cached(path) for path in sensor.models}
        for model in models.values():
            model.require_band((sensor.is_live and sensor.rate_hz) or model.rate_hz, "With this rate_hz, the sound")
    except InputError as error:
        raise error.with_prefix(f"{key}.models: ") from None
    has_detector = any(model.kind == DetectorModel.kind for model in models.values())
    try:
        _validate_settings(sensor, models, has_detector)
        rules = [build_rule(sensor, path.stem, models[path.stem], path, has_detector) for path in sensor.models]
        chatter_rules = [_build_chatter_rule(sensor, sensor.chatter)] if sensor.chatter else []
    except InputError as error:
        raise error.with_prefix(f"{key}.") from None
    # One stop must be one alarm, so a single model reports stops: a detector if there is one.
    candidates = (rule for rule in rules if rule.row_s)
    reporter = min(candidates, key=lambda rule: (not rule.base_detector, bool(rule.create_stream)), default=None)
    for rule in rules:
        rule.policy = replace(rule.policy, states=rule is reporter)
    return rules + chatter_rules


def _validate_settings(sensor: SensorConfig, models: dict[str, Model], has_detector: bool) -> None:
    optional_names = {CONTEXT: sensor.inputs, CHATTER: sensor.chatter, UNIT_MODEL: sensor.units}
    reserved_names = [SENSOR_RULE, WEAR_MODEL, *(name for name, is_used in optional_names.items() if is_used)]
    if len(models) < len(sensor.models) or models.keys() & set(reserved_names):
        raise InputError(f"models: each file needs a unique name, other than {', '.join(reserved_names)}.")
    channels = {str(model.channel) for model in models.values() if model.channel is not None}
    if sensor.channel is None and len(channels) > 1:
        listing = " and ".join(sorted(channels))
        raise InputError(f"models: they were trained on the channels {listing}. Give each a sensor, or set channel.")
    labels = {label for model in models.values() for label in model.class_labels} | {UNKNOWN}
    for label in sensor.alarm_on or ():
        if _fold_label(label) not in map(_fold_label, labels):
            raise InputError(f"alarm_on: no model has the label {label!r}. They have: {', '.join(sorted(labels))}.")
    regressors = [name for name, model in models.items() if model.alarm_basis is AlarmBasis.VALUE]
    for name in sensor.limits:
        if name not in regressors:
            raise InputError(
                f"limits: {name!r} is not one of this sensor's regressors ({', '.join(regressors) or 'none'})."
            )
    learns_detector = not (models or sensor.chatter) and sensor.learn_task == DetectorModel.kind
    if sensor.threshold is not None and not (has_detector or learns_detector):
        raise InputError("threshold: only a detector has a threshold, and this sensor has none.")
    if sensor.units and not has_detector:
        raise InputError("units: inspecting units needs a detector under models.")


def build_rule(sensor: SensorConfig, name: str, model: Model, path: Path, has_detector: bool = True) -> Rule:
    """Return the rule for one model. `has_detector` says whether a detector already reports unfamiliar sound."""
    basis = model.alarm_basis
    create_stream = None
    row_s = model.row_duration_s or 0.0
    if isinstance(model, PieceModel):
        row_s = sensor.every or row_s
    else:
        create_stream = partial(model.stream, every_s=None if row_s else sensor.every, live=sensor.is_live)
    policy = Policy.for_rows(row_s, on_s=sensor.on_delay, off_s=sensor.off_delay, hysteresis=sensor.hysteresis)
    create_rule = partial(Rule, name, model.kind, basis, model=model, create_stream=create_stream, row_s=row_s)

    if isinstance(model, DetectorModel):
        threshold = sensor.threshold or model.threshold
        # A row of several pieces has their highest score, to which the calibration does not apply.
        policy = replace(policy, threshold=threshold, calibrated=round(row_s / model.piece_s) <= 1)
        digest = hashlib.sha256(path.read_bytes()).hexdigest()[:_DIGEST_LENGTH] if path.is_file() else ""
        # Sensors that share a model object share its batches, so it is copied only if necessary.
        configured = model if threshold == model.threshold else model.with_threshold(threshold)
        return create_rule(policy, model=configured, base_detector=model, path=path, digest=digest)
    if basis is AlarmBasis.SCORE:
        cycle_model = cast("CycleModel", model)
        policy = replace(policy, threshold=cycle_model.threshold, calibrated=False)
        return create_rule(policy, latency_s=cycle_model.delay_s)
    policy = replace(policy, threshold=None)
    if basis is AlarmBasis.VALUE:
        limits = sensor.limits.get(name)
        bad_labels = (_BELOW_LIMIT, _ABOVE_LIMIT) if has_detector else (_BELOW_LIMIT, _ABOVE_LIMIT, UNKNOWN)
        return create_rule(replace(policy, bad_labels=bad_labels if limits else ()), limits=limits)
    requested = set(map(_fold_label, sensor.alarm_on or ()))
    labels = [label for label in model.class_labels if _fold_label(label) in requested]
    if basis is AlarmBasis.EVENT:
        return create_rule(replace(policy, on_s=0, bad_labels=tuple(labels)))
    if sensor.alarm_on is None:
        labels = _select_fault_labels(name, model)
    if UNKNOWN in requested or (sensor.alarm_on is None and not has_detector):
        labels.append(UNKNOWN)
    return create_rule(replace(policy, bad_labels=tuple(sorted(labels)), probabilities=True))


def _select_fault_labels(name: str, model: Model) -> list[str]:
    labels = model.class_labels
    if not model.healthy_classes and all(classify_label(label) == "faulty" for label in labels):
        return list(labels)
    try:
        healthy = model.healthy_classes or select_healthy_labels(labels)
    except InputError:
        raise InputError(
            f"alarm_on: the classes of {name} ({', '.join(labels)}) do not say which are faults. "
            "List those, or give [] for no alarm."
        ) from None
    return [label for label in labels if label not in healthy]


def _build_chatter_rule(sensor: SensorConfig, chatter: ChatterConfig) -> Rule:
    has_live_rpm = bool((sensor.rpm and not sensor.is_replay) or sensor.log)
    if chatter.rpm is None and not has_live_rpm:
        raise InputError("chatter.rpm: this key is required, unless the sensor has a live rpm.")
    try:
        trial_rpm = 60.0 if chatter.rpm is None else chatter.rpm
        LiveChatterStream(sensor.rate_hz or _DEFAULT_RATE_HZ, rpm=trial_rpm, teeth=chatter.teeth)
    except InputError as error:
        raise error.with_prefix("chatter: ") from None
    on_s = _CHATTER_ON_DELAY_S if sensor.on_delay is None else sensor.on_delay
    policy = Policy(on_s, sensor.off_delay, None, bad_labels=(CHATTER,), states=False)
    create_stream = partial(LiveChatterStream, rpm=None if has_live_rpm else chatter.rpm, teeth=chatter.teeth)
    return Rule(CHATTER, CHATTER, AlarmBasis.EVENT, policy, create_stream=create_stream)


def get_learned_model_path(sensor: SensorConfig, store: Path) -> Path:
    return store / "models" / ("replay" if sensor.is_replay else "") / f"{sensor.name}.ear"


def load_learned_rules(sensor: SensorConfig, store: Path) -> list[Rule]:
    """Return the rule for the model that a sensor learned in an earlier run, if there is one."""
    path = get_learned_model_path(sensor, store)
    if sensor.is_replay or not path.exists():
        return []
    rule = build_rule(sensor, LEARNED, load_model(path), path)
    if rule.kind != sensor.learn_task:
        raise InputError(
            f"{sensor.name} has learned a {rule.kind} model, but learn_task is {sensor.learn_task!r}. "
            f"Start once with: --relearn {sensor.name}"
        )
    if rule.base_detector and not rule.is_adaptable:
        feedback.note(f"To do so, start once with: --relearn {sensor.name}")
    return [rule]


def resolve_channel(sensor: SensorConfig, rules: list[Rule]) -> Channel:
    """Return the configured channel, or else the one that the models were trained on."""
    trained = [rule.model.channel for rule in rules if rule.model and rule.model.channel is not None]
    return DefaultChannel(trained[0]) if trained and sensor.channel is None else sensor.channel


def resolve_rate_hz(sensor: SensorConfig, rules: list[Rule]) -> int | None:
    """Return the sample rate that a microphone must have, or None if the default is enough."""
    required_hz = max((rule.model.rate_hz for rule in rules if rule.model), default=0)
    return sensor.rate_hz or (required_hz if required_hz > _DEFAULT_RATE_HZ else None)


def _fold_label(label: str) -> str:
    return normalize_label(label).casefold()
