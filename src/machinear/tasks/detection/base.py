"""The interface and the results that all detectors share."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar, NamedTuple, Self

from machinear.core import Array, Audio, InputError, Row
from machinear.dsp.pieces import PieceSplitter
from machinear.io.channels import select_channel
from machinear.runtime.model import AlarmBasis
from machinear.runtime.piecewise import PieceModel

NORMAL = "normal"
ANOMALOUS = "anomalous"


class DetectionResult(NamedTuple):
    """The result for one piece. docs/detecting.md lists the causes."""

    score: float
    label: str
    change: str = ""
    cause: str = ""
    change_hz: float | None = None
    gain_db: float | None = None


class Spectra(NamedTuple):
    """Power density in dB (full scale, per hertz) of a sound, and of the normal sound nearest to it."""

    hz: Array
    normal_db: Array
    observed_db: Array


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class DetectorModel(PieceModel):
    """Scores each piece's distance from normal sound. Calibration puts the threshold at a score of 1.

    Attributes:
        threshold: Pieces that score more are anomalous.
    """

    kind: ClassVar[str] = "detector"
    alarm_basis: ClassVar[AlarmBasis] = AlarmBasis.SCORE
    threshold: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 0 < self.threshold < 1e6:
            raise InputError(
                f"A threshold must be above 0, and 1 is the calibrated one. It cannot be {self.threshold}."
            )

    @property
    def can_adapt(self) -> bool:
        """Whether it is a `NormalDetector` that can be taught more normal sound."""
        return False

    def card(self) -> dict[str, Any]:
        return super().card() | {"threshold": self.threshold} | self.metadata

    def with_threshold(self, threshold: float | None) -> Self:
        return self if threshold is None else replace(self, threshold=float(threshold))

    def compute_spectra(self, audio: Audio) -> Spectra:
        """Return the before-and-after spectra for the most unusual piece of `audio`."""
        self.require_band(audio.rate_hz, "The sound")
        samples = select_channel(
            audio.samples, audio.rate_hz, self.resolve_channel(None) if audio.samples.ndim > 1 else None
        )
        return self._compute_spectra(
            list(PieceSplitter(max(1, round(self.piece_s * audio.rate_hz))).split_blocks([samples])), audio.rate_hz
        )

    @abstractmethod
    def _compute_spectra(self, pieces: list[Array], rate_hz: int) -> Spectra: ...


def find_episodes(rows: Sequence[Row]) -> list[tuple[Row, float]]:
    """Return the worst row and the length of each run of anomalous rows, worst first. One gap does not end a run."""
    runs: list[list[Row]] = []
    for row in (row for row in rows if row["label"] == ANOMALOUS):
        last = runs[-1][-1] if runs and runs[-1][-1].get("path") == row.get("path") else None
        if last and abs(row["start"] - last["end"]) <= row["end"] - row["start"] + 1e-6:
            runs[-1].append(row)
        else:
            runs.append([row])
    worst = [(max(run, key=lambda row: row["score"]), run[-1]["end"] - run[0]["start"]) for run in runs]
    return sorted(worst, key=lambda episode: -episode[0]["score"])
