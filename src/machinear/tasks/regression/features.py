"""The regressor's features: broad spectral views, and spectral lines on a logarithmic frequency axis."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from machinear.core import Array
from machinear.dsp.spectra import power_to_db
from machinear.features.base import Extractor
from machinear.features.spectral import FULL_SIZE_BAND_HZ, SpectralFeatures
from machinear.runtime.archive import require
from machinear.tasks.classification.heads import compute_broad_levels

LOG_FREQUENCY_STEP = 0.005  # Natural logarithm, so 0.5% for each cell: about the speed drift of a regulated drive.
_MIN_TONE_HZ = 10  # Lower frequencies hold drift and handling noise.
_MIN_MODULATION_HZ = 5  # The shaft rate at 300 rpm. Slower shafts show in their harmonics.
_MIN_CELL_RADIUS_BINS = 0.75  # A tone between two DFT bins must still fall within one cell.
_FLOOR_RADIUS_BINS = 5  # The noise floor must be estimated from more bins than a tone covers.
_FLOOR_RADIUS_CELLS = (15, 100)  # The limits of that radius: wider than a line, and narrower than the spectral slope.
_ENVELOPE_WEIGHT = 1.5  # Envelope lines are weaker than tones, and resonances do not produce them.


@dataclass(frozen=True)
class LineFeatures(Extractor):
    """Returns the columns of `spectral`, then the line spectra of the signal and of its envelope.

    A line spectrum is the level in dB above the local noise floor, in cells of `LOG_FREQUENCY_STEP`. A change of
    speed shifts it without changing its shape.

    Attributes:
        spectral: Supplies the DFT. It has the views `level`, `detail`, `pulsing` and `rattle`.
        resolution_hz: The DFT bin width of the training pieces.
    """

    tag: ClassVar[str] = "LineFeatures"
    spectral: SpectralFeatures
    resolution_hz: float

    def __post_init__(self) -> None:
        require(self.resolution_hz > 0, f"resolution_hz must be positive, got {self.resolution_hz}")

    @classmethod
    def from_max_hz(cls, max_hz: float, piece_s: float) -> Self:
        return cls(SpectralFeatures.from_max_hz(max_hz, ("level", "detail", "pulsing", "rattle")), 1 / piece_s)

    @cached_property
    def _cells_hz(self) -> tuple[Array, Array]:
        """The cell centres of the two line spectra."""
        max_hz = self.spectral.fine_hz[-1]
        scale = min(1.0, max_hz / FULL_SIZE_BAND_HZ)
        tone_cells = np.arange(np.log(scale * _MIN_TONE_HZ), np.log(max_hz), LOG_FREQUENCY_STEP)
        envelope_cells = np.arange(
            np.log(scale * _MIN_MODULATION_HZ), np.log(self.spectral.rates_hz[-1]), LOG_FREQUENCY_STEP
        )
        return np.exp(tone_cells), np.exp(envelope_cells)

    def column_names(self) -> list[str]:
        cells = zip(("tone", "envelope"), self._cells_hz)
        return self.spectral.column_names() + [f"{name} {hz:.5g} Hz" for name, cells_hz in cells for hz in cells_hz]

    def __call__(self, pieces: Array, rate_hz: int) -> Array:
        views = self.spectral.compute_views(pieces, rate_hz)
        bin_hz = float(views["envelope_hz"][1])
        tone_cells_hz, envelope_cells_hz = self._cells_hz
        tones = self._compute_line_spectrum(views["density"], bin_hz, tone_cells_hz)
        envelope = _ENVELOPE_WEIGHT * self._compute_line_spectrum(views["envelope"], bin_hz, envelope_cells_hz)
        return np.hstack([self.spectral.concatenate_views(views), tones, envelope], dtype=np.float32)

    def get_line_spectra(self, values: Array) -> Array:
        return values[:, self.spectral.columns["rattle"].stop :]

    def compute_broad_features(self, values: Array) -> Array:
        """Return the broad band levels and modulation depths, which vary smoothly with the operating point."""
        columns = self.spectral.columns
        _, levels_db = compute_broad_levels(values[:, columns["level"]])
        return np.hstack([levels_db, values[:, columns["pulsing"]], values[:, columns["rattle"]]])

    def _compute_line_spectrum(self, density: Array, bin_hz: float, cells_hz: Array) -> Array:
        min_radius_hz = _MIN_CELL_RADIUS_BINS * self.resolution_hz
        radii_hz = np.maximum(min_radius_hz, cells_hz * LOG_FREQUENCY_STEP)
        levels_db = power_to_db(_average_intervals(density, cells_hz / bin_hz, radii_hz / bin_hz))
        floor_radii = np.log1p(_FLOOR_RADIUS_BINS * self.resolution_hz / cells_hz) / LOG_FREQUENCY_STEP
        floor_db = _average_intervals(levels_db, np.arange(len(cells_hz)), floor_radii.clip(*_FLOOR_RADIUS_CELLS))
        # Low cells share DFT bins. The weight makes each bin count once in a sum of squares.
        return (levels_db - floor_db) * np.sqrt(np.minimum(1, cells_hz * LOG_FREQUENCY_STEP / min_radius_hz))


def _average_intervals(values: Array, centers: Array, radii: Array) -> Array:
    """Return the mean of each row of `values` within `radii` of `centers`. Both are fractional column indices."""
    column_count = values.shape[1]
    sums = np.zeros((len(values), column_count + 1))
    np.cumsum(values, axis=1, dtype=float, out=sums[:, 1:])
    starts = (centers + 0.5 - radii).clip(0, column_count - 1)
    stops = (centers + 0.5 + radii).clip(max=column_count)

    def integrate_to(positions: Array) -> Array:
        indices = np.minimum(positions.astype(int), column_count - 1)
        return sums[:, indices] + (positions - indices) * values[:, indices]

    return (integrate_to(stops) - integrate_to(starts)) / (stops - starts)
