"""Training a model from a sensor's own audio."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from concurrent.futures import Future
from dataclasses import replace
from pathlib import Path

import numpy as np

from machinear.core import Array, Audio, Context, InputError, feedback
from machinear.dsp.pieces import PieceSplitter
from machinear.dsp.quality import is_dead
from machinear.dsp.spectra import resample
from machinear.monitor.config import SensorConfig
from machinear.monitor.sources.session import CaptureSession
from machinear.runtime.model import Model

log = logging.getLogger(__name__)

_PIECE_S = 1
_CHECKPOINT_INTERVAL_S = 60.0
_TRAINING_LOCK = threading.Lock()  # Sensors that finish together train in turn, which bounds CPU and memory.


class LogListener(feedback.Listener):
    """Writes a sensor's notes and failures to the log."""

    def __init__(self, sensor: str) -> None:
        self._sensor = sensor
        self._reported: set[str] = set()

    def note(self, message: str) -> None:
        log.info("%s: %s", self._sensor, message)

    def report_failure(self, error: InputError) -> None:
        if str(error) not in self._reported:  # An unreadable directory fails at every scan.
            self._reported.add(str(error))
            log.warning("%s: %s", self._sensor, error)


class Learner(ABC):
    """Collects `sensor.learn` seconds of audio, then trains a model on a thread and saves it as `model_path`.

    Attributes:
        channel: The channel that it learns from, if there was a choice.
        training: Set once enough audio has arrived.
    """

    def __init__(self, sensor: SensorConfig, model_path: Path) -> None:
        self.channel: int | str | None = None
        self.training: Future[Model] | None = None
        self._sensor = sensor
        self._model_path = model_path
        self._duration_s = 0.0

    @property
    def progress(self) -> str:
        return "training its model" if self.training else f"{self._duration_s:.0f} of {self._sensor.learn:.0f} s"

    def start_session(self, session: CaptureSession) -> None:
        """Start audio that does not continue the audio before it."""
        self._session = session
        self._splitter = PieceSplitter(_PIECE_S * session.rate_hz, live=True)
        self._context = Context()

    def add_audio(self, samples: Array, context: Context) -> None:
        self._context = context
        self._add_pieces(self._splitter.feed(samples))

    def finish_session(self) -> None:
        """Use the remainder of a file, so that recordings shorter than a piece count too."""
        self._add_pieces(self._splitter.finish())

    def save_checkpoint(self) -> None:  # noqa: B027
        """Save the progress for the next run, if this kind of learner can."""

    @abstractmethod
    def _add_piece(self, piece: Array) -> None:
        """Collect a piece of the current session, and add its length to `_duration_s`."""

    @abstractmethod
    def _fit(self) -> Model: ...

    def _add_pieces(self, pieces: list[Array]) -> None:
        for piece in pieces:
            if self.training:
                return
            self.channel = self.channel or self._session.get_channel()
            self._add_piece(piece)
            if self._duration_s >= self._sensor.learn:
                self.training = Future()
                threading.Thread(target=self._train, args=(self.training,), daemon=True).start()

    def _train(self, training: Future[Model]) -> None:
        name = self._sensor.name
        try:
            with _TRAINING_LOCK, feedback.use_listener(LogListener(name)):
                model = replace(self._fit(), channel=self.channel)
        except Exception as error:
            training.set_exception(error)
            return
        try:
            model.save(self._model_path)
            _get_checkpoint_path(self._model_path).unlink(missing_ok=True)
            log.info("%s: learned its normal sound, and saved it as %s", name, self._model_path)
        except (InputError, OSError) as error:
            log.warning("%s: the learned model is in use but not saved: %s", name, error)
        training.set_result(model)


class DetectorLearner(Learner):
    """Keeps features, and saves them regularly so that a restart continues from them."""

    def __init__(self, sensor: SensorConfig, model_path: Path) -> None:
        from machinear.tasks.detection.incremental import IncrementalTrainer

        super().__init__(sensor, model_path)
        self._checkpoint_path = _get_checkpoint_path(model_path)
        self._checkpoint_time = time.monotonic()
        self._trainer: IncrementalTrainer | None = None
        if self._checkpoint_path.exists():
            try:
                self._trainer = IncrementalTrainer.load(self._checkpoint_path)
                self._duration_s = self._trainer.duration_s
            except InputError as error:
                log.warning("%s: learning starts again, since its progress cannot be read: %s", sensor.name, error)

    def save_checkpoint(self) -> None:
        self._checkpoint_time = time.monotonic()
        if self._trainer is None or self._sensor.is_replay or self._model_path.exists():
            return
        try:
            self._trainer.save(self._checkpoint_path)
        except (InputError, OSError) as error:
            log.warning("%s: the progress of learning cannot be saved: %s", self._sensor.name, error)

    def _add_piece(self, piece: Array) -> None:
        from machinear.tasks.detection.incremental import IncrementalTrainer

        if is_dead(piece):
            return
        rate_hz = self._session.rate_hz
        self._trainer = self._trainer or IncrementalTrainer(rate_hz)
        self._trainer.add(resample(piece, rate_hz, self._trainer.rate_hz), self._context)
        self._duration_s = self._trainer.duration_s
        if time.monotonic() - self._checkpoint_time > _CHECKPOINT_INTERVAL_S:
            self.save_checkpoint()

    def _fit(self) -> Model:
        assert self._trainer
        return self._trainer.fit()


class CycleLearner(Learner):
    """Keeps the audio in memory, since finding a cycle needs all of it."""

    def __init__(self, sensor: SensorConfig, model_path: Path) -> None:
        super().__init__(sensor, model_path)
        self._segments: list[tuple[list[Array], int]] = []

    def start_session(self, session: CaptureSession) -> None:
        super().start_session(session)
        self._is_new_segment = True

    def _add_piece(self, piece: Array) -> None:
        is_silent = is_dead(piece)
        rate_hz = self._session.rate_hz
        if not is_silent:
            if self._is_new_segment:
                self._segments.append(([], rate_hz))
            self._segments[-1][0].append(piece.copy())
            self._duration_s += len(piece) / rate_hz
        self._is_new_segment = bool(is_silent)

    def _fit(self) -> Model:
        from machinear.tasks.cycles.task import Cycles

        task = Cycles(jobs=1)
        return task.train(task.load([Audio(np.concatenate(pieces), rate_hz) for pieces, rate_hz in self._segments]))


def create_learner(sensor: SensorConfig, model_path: Path, resume: bool) -> Learner:
    """Return the learner for `sensor.learn_task`. Unless `resume`, the progress of earlier runs is discarded."""
    if not resume:
        _get_checkpoint_path(model_path).unlink(missing_ok=True)
    return CycleLearner(sensor, model_path) if sensor.learn_task == "cycle" else DetectorLearner(sensor, model_path)


def _get_checkpoint_path(model_path: Path) -> Path:
    return model_path.with_suffix(".learning")
