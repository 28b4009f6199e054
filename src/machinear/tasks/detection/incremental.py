"""Learning a detector from live sound of any duration, in bounded memory, by keeping features and not audio."""

import json
import zipfile
from collections import deque
from dataclasses import dataclass, replace
from typing import ClassVar, Self

import numpy as np

from machinear.core import Array, Audio, Context, InputError
from machinear.dsp.quality import is_dead
from machinear.io.clips import Clip
from machinear.io.files import PathLike, write_atomically
from machinear.runtime.band_check import BandCheck
from machinear.runtime.serialization import CORRUPTION_ERRORS, Members, deserialize, serialize
from machinear.tasks.detection.calibration import DEFAULT_FALSE_ALARM_RATE
from machinear.tasks.detection.features import SteadyFeatures
from machinear.tasks.detection.fitting import MIN_PIECE_COUNT, NearestNormal, TrainingSet
from machinear.tasks.detection.model import NormalDetector
from machinear.tasks.detection.outliers import record_outliers
from machinear.tasks.detection.sensitivity import MAX_TRIAL_COUNT, Trial, add_sensitivity
from machinear.tasks.examples import Examples

_MAX_PIECE_COUNT = 4000  # Twice the memory bank, so that halving leaves it full.
_DOCUMENT_NAME = "state.json"


@dataclass(frozen=True)
class _Layout:
    """What the first pieces determine."""

    tag: ClassVar[str] = "TrainerLayout"
    features: SteadyFeatures
    max_hz: float
    piece_s: float
    silence_db: float
    band_check: BandCheck | None


@dataclass(frozen=True, eq=False)
class _Checkpoint:
    tag: ClassVar[str] = "TrainerCheckpoint"
    rate_hz: int
    layout: _Layout | None
    values: Array
    contexts: tuple[tuple[float | None, str | None], ...]
    piece_count: int
    stride: int
    duration_s: float


class IncrementalTrainer:
    """Collects the features of pieces, evenly over all the sound that it is given.

    Attributes:
        rate_hz: The sample rate of the pieces.
        duration_s: The duration of the sound so far.
    """

    def __init__(self, rate_hz: int) -> None:
        self.rate_hz = rate_hz
        self.duration_s = 0.0
        self._layout: _Layout | None = None
        self._values: list[Array] = []
        self._contexts: list[Context] = []
        self._piece_count = 0
        self._stride = 1
        # The only audio, never saved: the first pieces until they have set the layout, and later the last few.
        self._recent: deque[tuple[Audio, Context]] = deque(maxlen=MIN_PIECE_COUNT)

    def add(self, piece: Array, context: Context) -> None:
        """Add the next piece of float32 mono samples. A dead input is ignored."""
        if is_dead(piece):
            return
        self.duration_s += len(piece) / self.rate_hz
        self._recent.append((Audio(piece.copy(), self.rate_hz), context))
        if self._layout:
            self._add_features(self._layout, piece, context)
        elif len(self._recent) == MIN_PIECE_COUNT:
            self._layout = self._choose_layout()
            for audio, piece_context in self._recent:
                self._add_features(self._layout, audio.samples, piece_context)

    def fit(self) -> NormalDetector:
        """Return the detector of the sound so far. Outliers are listed by their time in that sound."""
        layout = self._layout
        if layout is None:
            raise InputError(f"A detector needs at least {MIN_PIECE_COUNT} pieces of sound, got {len(self._recent)}.")
        values = np.array(self._values, np.float32)
        is_clipped = layout.features.split_blocks(values).clipped > 0
        indices = np.flatnonzero(~is_clipped) if 2 * is_clipped.sum() <= len(values) else np.arange(len(values))
        zeros = np.zeros(len(values), int)
        fields = {name: getattr(layout, name) for name in ("max_hz", "piece_s", "silence_db", "band_check")}
        data = TrainingSet(
            layout.features, values, self._contexts, zeros, zeros, fields | {"rate_hz": self.rate_hz}, self._stride
        )
        result = data.fit_neighbors(indices, DEFAULT_FALSE_ALARM_RATE, "default", NearestNormal())

        def locate_piece(index: int) -> tuple[None, float, float]:
            start_s = index * self._stride * layout.piece_s
            return None, start_s, start_s + layout.piece_s

        model = replace(result.model, metadata=result.model.metadata | record_outliers(result.outliers, locate_piece))
        mask = result.entry_folds != result.split.fold[-1]
        trials = [Trial(audio, context, mask) for audio, context in self._recent]
        return add_sensitivity(model, trials[-MAX_TRIAL_COUNT:], seed=0)

    def save(self, path: PathLike) -> None:
        """Write the progress atomically. It holds no audio."""
        checkpoint = _Checkpoint(
            rate_hz=self.rate_hz,
            layout=self._layout,
            values=np.array(self._values, np.float16),
            contexts=tuple((context.rpm, context.state) for context in self._contexts),
            piece_count=self._piece_count,
            stride=self._stride,
            duration_s=self.duration_s if self._layout else 0.0,
        )
        members: Members = {}
        document = json.dumps(serialize(checkpoint, members, "state"))
        with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
            for name, content in ({_DOCUMENT_NAME: document.encode()} | members).items():
                archive.writestr(name, content)

    @classmethod
    def load(cls, path: PathLike) -> Self:
        """Return the trainer that `save` wrote, or raise `InputError` if the file is damaged."""
        try:
            with zipfile.ZipFile(path) as archive:
                members = {name: archive.read(name) for name in archive.namelist()}
            checkpoint = deserialize(json.loads(members[_DOCUMENT_NAME]), _Checkpoint, members)
        except (*CORRUPTION_ERRORS, zipfile.BadZipFile) as error:
            raise InputError(f"The learning checkpoint {path} is damaged: {error}") from None
        trainer = cls(checkpoint.rate_hz)
        trainer.duration_s = checkpoint.duration_s
        trainer._layout = checkpoint.layout
        trainer._values = list(checkpoint.values)
        trainer._contexts = [Context(*context) for context in checkpoint.contexts]
        trainer._piece_count = checkpoint.piece_count
        trainer._stride = checkpoint.stride
        return trainer

    def _choose_layout(self) -> _Layout:
        piece_s = round(float(np.median([audio.duration_s for audio, _ in self._recent])), 6)
        examples = Examples([Clip(audio) for audio, _ in self._recent], piece_s=piece_s, jobs=1)
        features = SteadyFeatures.for_band(examples.flat_hz, piece_s, is_extended=True)
        return _Layout(features, examples.top_hz, piece_s, examples.model_fields["silence_db"], examples.band_check)

    def _add_features(self, layout: _Layout, piece: Array, context: Context) -> None:
        if self._piece_count % self._stride == 0:
            self._values.append(layout.features(piece[None], self.rate_hz)[0].astype(np.float16))
            self._contexts.append(context)
        self._piece_count += 1
        if len(self._values) == _MAX_PIECE_COUNT:
            self._values = self._values[::2]
            self._contexts = self._contexts[::2]
            self._stride *= 2
