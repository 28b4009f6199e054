"""The frozen cycle model: one row for each cycle, or for each step."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Self

import numpy as np

from machinear.core import UNKNOWN, Array, Audio, Cause, InputError, Row
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.recordings import Reader
from machinear.runtime.archive import require
from machinear.runtime.model import AlarmBasis, Model, Stream, add_context_columns
from machinear.tasks.cycles.alignment import BLOCK_FRAMES, compute_activity, compute_excess
from machinear.tasks.cycles.diagnosis import (
    CONTEXT_FRAMES,
    Deviation,
    Program,
    StepSpan,
    find_deviations,
    find_sequence_deviation,
    find_step_spans,
)
from machinear.tasks.cycles.tracking import (
    CHUNK_FRAMES,
    CycleTracker,
    IdleStretch,
    TrackedCycle,
    TrackerSettings,
    compute_max_cycle_frames,
)
from machinear.tasks.segmentation.features import Framer, Framing

NORMAL = "normal"
ANOMALOUS = "anomalous"

_CHUNK_S = 900.0  # Each chunk of a batch also decodes the half minute around it, so chunks are long.
_MASKED_ACTIVITY = 0.1  # A background that leaves less than this fraction of a program's activity masks it.
_UNEXPLAINED_ACTIVITY = 0.4  # Sound between cycles with this fraction of a program's activity is not a wait.
# Pairs of a first cause and the cause after realignment, for which the second is the better explanation.
_RENAMED_CAUSES = ((Cause.DELAY, Cause.EXTRA), (Cause.SOUND, Cause.EXTRA), (Cause.MISSING, Cause.MISSING))
_MASKED_CHANGE = "the background is too loud to follow the cycle"
_DEAD_CHANGE = "the input is silent"


def convert_to_power(levels_db: Array) -> Array:
    """Return a `Framer`'s levels as power."""
    return np.exp(levels_db * np.float32(math.log(10) / 10))


def find_dead_frames(power: Array, framing: Framing) -> Array:
    """Return a mask of the frames of ``(frame_count, band_count)`` power that hold nothing above the floor."""
    return power.sum(axis=1) < 1.01 * convert_to_power(framing.silence).sum()


@dataclass(frozen=True, eq=False, kw_only=True)
class CycleModel(Model):
    """Finds each cycle of a machine, and compares its order, timing and sound with those of healthy cycles.

    A row has `start`, `end`, `label`, `score`, `cause`, `change` and `program`.

    Attributes:
        framing: The frames and bands.
        tracker: The settings for dividing frames into cycles.
        programs: Each program that the machine runs, the commonest first.
        background: The typical background power of each band in training.
        cycle_time_s: The typical time from the start of one cycle to the start of the next.
        has_silent_waits: Whether digital silence is normal, as behind a noise gate.
        threshold: The score above which a cycle is anomalous.
        emits_steps: Whether a row is a step, and not a cycle.
    """

    tag: ClassVar[str] = "CycleModel"
    kind: ClassVar[str] = "cycle"
    alarm_basis: ClassVar[AlarmBasis] = AlarmBasis.SCORE
    finds_events: ClassVar[bool] = True

    framing: Framing
    tracker: TrackerSettings
    programs: tuple[Program, ...]
    background: Array
    cycle_time_s: float
    has_silent_waits: bool
    threshold: float = 1.0
    emits_steps: bool = False

    @property
    def row_duration_s(self) -> float:
        return self.cycle_time_s

    @property
    def chunk_duration_s(self) -> float:
        return _CHUNK_S

    @property
    def step_names(self) -> tuple[str, ...]:
        """The `label` of each step of every program."""
        return tuple(name for program in self.programs for name in program.layout.names)

    @property
    def delay_s(self) -> float:
        """The longest time from the end of a complete cycle to its row."""
        return (self.tracker.window_blocks * BLOCK_FRAMES + CONTEXT_FRAMES + 2 * CHUNK_FRAMES) * self.framing.hop_s

    @property
    def max_span_s(self) -> float:
        """The longest time from the start of any cycle to its row, which a stalled cycle reaches."""
        frame_count = compute_max_cycle_frames([program.layout for program in self.programs])
        return self.delay_s + frame_count * self.framing.hop_s

    def with_threshold(self, threshold: float | None) -> Self:
        """Return the model that flags scores above `threshold`, or this model for None."""
        if threshold is not None and not 0 < threshold < math.inf:
            raise InputError(f"threshold must be above 0, got {threshold}.")
        return self if threshold is None else replace(self, threshold=float(threshold))

    def select_table(self, name: str) -> Model:
        """Return, for ``"steps"``, the model whose rows are steps, with the `cycle_start` of each."""
        return replace(self, emits_steps=True) if name == "steps" else super().select_table(name)

    def card(self) -> dict[str, Any]:
        hop_s = self.framing.hop_s
        programs = [
            {
                "duration_s": round(len(program.layout.template) * hop_s, 3),
                "steps": [
                    {"name": name, "start_s": round(start * hop_s, 3), "end_s": round(stop * hop_s, 3)}
                    for name, (start, stop) in zip(program.layout.names, program.layout.steps.tolist())
                ],
            }
            for program in self.programs
        ]
        timing = {"hop_s": round(hop_s, 6), "delay_s": round(self.delay_s, 2)}
        return super().card() | {"threshold": self.threshold, "programs": programs} | timing | self.metadata

    def validate(self) -> None:
        band_count = self.framing.bands
        shapes = {self.background.shape, self.tracker.weights.shape}
        shapes |= {program.layout.template.shape[1:] for program in self.programs}
        require(self.programs and shapes == {(band_count,)}, f"every part must have {band_count} bands")
        require(self.threshold > 0 and self.cycle_time_s > 0, "threshold and cycle_time_s must be positive")

    def _create_stream(self, rate_hz: int, channel: Channel, every_s: float | None, live: bool) -> CycleStream:
        return CycleStream(self, rate_hz, channel)

    def iter_rows_between(self, reader: Reader, start: int, stop: int | None) -> Iterator[Row]:
        """Yield the rows of the whole recording's cycles that start in samples ``[start, stop)``.

        Decoding begins early enough to pass one normal cycle first, after which earlier sound has no effect.
        """
        self.require_band(reader.rate_hz, reader.name)
        recording = Clip(reader.source if isinstance(reader.source, Audio) else reader.name)
        start_s = start / reader.rate_hz
        stop_s = math.inf if stop is None else stop / reader.rate_hz
        window_s = self.tracker.window_blocks * BLOCK_FRAMES * self.framing.hop_s
        for lead_s in window_s + np.sort([1.3 * self.cycle_time_s, 3.5 * self.cycle_time_s, 2 * self.max_span_s]):
            first_frame = max(0, int((start_s - lead_s) / self.framing.hop_s)) // CHUNK_FRAMES * CHUNK_FRAMES
            stream = CycleStream(self, reader.rate_hz, None, first_frame)
            cycles = []
            for block in reader.iter_blocks(stream.first_sample):
                cycles += stream.decode(block)
                if stream.reported_s >= stop_s:
                    break
            else:
                cycles += stream.decode(None)
            settled_s = first_frame * self.framing.hop_s + window_s
            if not first_frame or any(
                settled_s <= row["start"] < start_s and row["label"] == NORMAL for row, _ in cycles
            ):
                break
        for row, steps in cycles:
            if start_s <= row["start"] < stop_s:
                yield from (add_context_columns(item, recording) for item in (steps if self.emits_steps else [row]))

    def assess_cycle(self, cycle: TrackedCycle) -> tuple[Row, list[Row]]:
        """Return the row of `cycle`, and a row for each of its steps."""
        program = self.programs[cycle.program]
        frames = cycle.frames
        deviations, spans = find_deviations(frames, program, self.framing.hop_s, self.framing.edges_hz, self.threshold)
        score = max(deviation.score for deviation in deviations)
        if score > self.threshold and deviations[0].cause != Cause.ORDER:
            realigned = cycle.realign()
            named = find_sequence_deviation(realigned, program.layout)
            if named and (named.cause == Cause.ORDER or (deviations[0].cause, named.cause) in _RENAMED_CAUSES):
                frames = realigned if realigned.runs else frames
                deviations = [named._replace(score=score)]
                spans = find_step_spans(realigned, program.layout)
        start, stop = frames.runs[0][0], frames.runs[-1][1]
        row = self._get_times(cycle.offset + start, cycle.offset + stop)
        row |= {"label": ANOMALOUS if score > self.threshold else NORMAL} | self._describe(score, deviations[0])
        row["program"] = cycle.program + 1
        # A dropout in the wait beside a cycle may hide its first or last step.
        is_dead = not self.has_silent_waits and find_dead_frames(frames.power, self.framing).any()
        if is_dead and score > self.threshold:
            return row | {"label": UNKNOWN, "cause": Cause.NO_SIGNAL.value, "change": _DEAD_CHANGE}, []
        if self._is_masked(program, frames.background[start:stop]):
            return row | {"label": UNKNOWN, "cause": Cause.OTHER_SOUND.value, "change": _MASKED_CHANGE}, []
        return row, [self._make_step_row(cycle, span, deviations, row["start"]) for span in spans]

    def assess_idle(self, stretch: IdleStretch) -> Row | None:
        """Return an ``unknown`` row unless `stretch` is a wait in which a cycle would have been heard."""
        activity = np.square(compute_excess(stretch.power, stretch.background, self.tracker.weights)).sum(axis=1).mean()
        cause = Cause.OTHER_SOUND
        if not self.has_silent_waits and find_dead_frames(stretch.power, self.framing).mean() > 0.5:
            cause = Cause.NO_SIGNAL
            change = _DEAD_CHANGE
        elif all(self._is_masked(program, stretch.background) for program in self.programs):
            change = _MASKED_CHANGE
        elif activity > _UNEXPLAINED_ACTIVITY * min(program.activity for program in self.programs):
            change = "sound that matches no learned program"
        else:
            return None
        times = self._get_times(stretch.offset, stretch.offset + len(stretch.power))
        return times | {"label": UNKNOWN, "score": 0.0, "cause": cause.value, "change": change, "program": None}

    def _is_masked(self, program: Program, background: Array) -> bool:
        activity = compute_activity(program.layout.template, background.mean(axis=0), self.tracker.weights).mean()
        return bool(activity < _MASKED_ACTIVITY * program.activity)

    def _get_times(self, start: int, stop: int) -> Row:
        return {"start": round(start * self.framing.hop_s, 6), "end": round(stop * self.framing.hop_s, 6)}

    def _describe(self, score: float, deviation: Deviation) -> Row:
        if score <= self.threshold:
            return {"score": round(score, 3), "cause": Cause.NONE.value, "change": ""}
        return {"score": round(score, 3), "cause": deviation.cause.value, "change": deviation.change}

    def _make_step_row(
        self, cycle: TrackedCycle, span: StepSpan, deviations: list[Deviation], cycle_start_s: float
    ) -> Row:
        step_deviations = [deviation for deviation in deviations if deviation.step == span.step]
        row = self._get_times(cycle.offset + span.start, cycle.offset + span.stop)
        row["label"] = self.programs[cycle.program].layout.names[span.step]
        row |= self._describe(
            max((deviation.score for deviation in step_deviations), default=0.0), (step_deviations or deviations)[0]
        )
        return row | {"cycle_start": cycle_start_s}


class CycleStream(Stream):
    """Sound in, cycles out. A cycle that the start or the end of the sound cuts off gives no row.

    Attributes:
        first_sample: The sample from which it must be fed to begin at `first_frame`.
    """

    def __init__(self, model: CycleModel, rate_hz: int, channel: Channel, first_frame: int = 0) -> None:
        super().__init__(rate_hz, channel)
        self._model = model
        self._framer = Framer(model.framing, rate_hz, first_frame)
        self._tracker = CycleTracker([program.layout for program in model.programs], model.tracker, first_frame)
        self._steps: list[Row] = []
        self.first_sample = self._framer.first_sample

    @property
    def reported_s(self) -> float:
        """The time before which no further cycle can start."""
        return self._tracker.reported_frames * self._model.framing.hop_s

    def track(self, samples: Array | None) -> list[TrackedCycle | IdleStretch]:
        """Return the cycles and the waits that `samples` settle. None ends the stream."""
        levels_db = self._framer.finish() if samples is None else self._framer.feed(samples)
        return self._tracker.feed(convert_to_power(levels_db), is_last=samples is None)

    def decode(self, samples: Array | None) -> list[tuple[Row, list[Row]]]:
        """Return each row that `samples` settle, with the rows of its steps. None ends the stream."""
        results = []
        for item in self.track(samples):
            if isinstance(item, TrackedCycle):
                results.append(self._model.assess_cycle(item))
            elif row := self._model.assess_idle(item):
                results.append((row, []))
        return results

    def feed(self, samples: Array) -> list[Row]:
        self._steps = []
        return self._select_rows(self.decode(samples))

    def flush(self) -> list[Row]:
        return self._select_rows(self.decode(None))

    def pop_steps(self) -> list[Row]:
        """Return the steps of the cycles that the latest call returned. The next block discards them."""
        steps = self._steps
        self._steps = []
        return steps

    def _select_rows(self, cycles: list[tuple[Row, list[Row]]]) -> list[Row]:
        steps = [step for _, cycle_steps in cycles for step in cycle_steps]
        self._steps += steps
        return steps if self._model.emits_steps else [row for row, _ in cycles]
