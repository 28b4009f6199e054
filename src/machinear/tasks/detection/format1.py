"""The detector of model format 1. It is frozen, so that its files keep their answers, and nothing trains one."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from typing import Any, ClassVar

import numpy as np

from machinear.core import UNKNOWN, Array, Context, Row, feedback
from machinear.dsp.quality import is_dead
from machinear.dsp.spectra import compute_moving_mean
from machinear.features.spectral import SpectralFeatures, compute_band_centers
from machinear.runtime.archive import require
from machinear.tasks.detection.autoencoder import Reconstruction, convert_to_scores
from machinear.tasks.detection.base import ANOMALOUS, NORMAL, DetectionResult, DetectorModel, Spectra
from machinear.tasks.detection.explanation import format_band

MEASURES = ("spectrum", "tone", "band", "pulse", "knock")
_BAND_WIDTH = 9


def get_spans(views: SpectralFeatures) -> tuple[slice, slice, slice]:
    """Return where the spectrum, the three modulation views and the knocks lie among a detector's features."""
    columns = views.columns
    return columns["fine"], slice(columns["pulsing"].start, columns["lines"].stop), columns["knocks"]


def _compress(z: Array) -> Array:
    """Keep usual values as they are and take the logarithm of extreme ones, like the other measures."""
    return np.arcsinh(z / 4)


@dataclass(frozen=True, eq=False)
class Neighbours:
    """Remembered normal pieces. Each is compared only with its nearest, so a machine may have many normal states.

    Attributes:
        bank: Features of normal pieces, ``(count, features)`` in dB.
        scale: The unit of each feature when looking for neighbours.
        noise: How much each feature of a normal piece differs from that of its neighbours.
        medians, scales: The median and standard deviation of each of `MEASURES` on held-out normal sound.
        gates: How far each measure after the first must stand out before it adds to the score.
        deepest_drop_db: A fall in overall level counts no more beyond this; a stop is not a worse fault.
    """

    tag: ClassVar[str] = "Neighbours"
    stored_names: ClassVar[dict[str, str]] = {"medians": "centres", "scales": "spreads"}
    bank: Array
    scale: Array
    noise: Array
    medians: Array
    scales: Array
    gates: Array
    count: int = 3
    deepest_drop_db: float = 4.0

    def __post_init__(self) -> None:
        require(
            self.bank.ndim == 2 and len(self.bank) and self.count > 0,
            "the bank must have rows, and count must be positive",
        )

    @cached_property
    def _indexes(self) -> dict[int, tuple[Array, Array, Array]]:
        return {}

    def find_nearest(self, features: Array, span: slice) -> Array:
        """Return the remembered features in `span` that are nearest to each piece's, ``(pieces, count, features)``."""
        if span.start not in self._indexes:
            center = self.bank[:, span].mean(axis=0)
            scaled = ((self.bank[:, span] - center) / self.scale[span]).astype(np.float32)
            self._indexes[span.start] = center, scaled, np.square(scaled).sum(axis=1) / 2
        center, scaled, half_norms = self._indexes[span.start]
        queries = ((features[:, span] - center) / self.scale[span]).astype(np.float32)
        count = min(self.count, len(self.bank))
        indices = np.argpartition(half_norms - queries @ scaled.T, count - 1, axis=1)[:, :count]
        return self.bank[np.sort(indices, axis=1), span].astype(float)

    def compute_measures(self, views: SpectralFeatures, features: Array) -> tuple[Array, Array]:
        """Return ``(pieces, MEASURES)``, and how each feature differs from the nearest normal, in dB."""
        fine, pulse, knocks = get_spans(views)
        differences = features[:, None] - np.concatenate(
            [self.find_nearest(features, span) for span in get_spans(views)], axis=2
        )
        change = differences.mean(axis=1)
        spectrum = differences[..., fine] - np.minimum(
            differences[..., fine].mean(axis=2, keepdims=True) + self.deepest_drop_db, 0
        )
        tones = (change[:, fine] - np.median(change[:, fine], axis=1, keepdims=True)) / self.noise[fine]
        measures = [
            np.log(np.square(spectrum / self.scale[fine]).mean(axis=(1, 2)) + 1e-4),
            _compress(tones.max(axis=1)),
            _compress(3 * compute_moving_mean(tones, _BAND_WIDTH).max(axis=1)),
            np.log(np.square(differences[..., pulse] / self.scale[pulse]).mean(axis=(1, 2)) + 1e-4),
            _compress((change[:, knocks] / self.noise[knocks]).max(axis=1)),
        ]
        return np.stack(measures, axis=1), change

    def compute_scores(self, measures: Array) -> Array:
        """Return the spectrum's robust z-score, plus the most that any other measure shows beyond normal sound."""
        z = (measures - self.medians) / self.scales
        return z[:, 0] + np.maximum(z[:, 1:] - self.gates, 0).max(axis=1)


_NOTABLE_Z = 3.5
_NOTABLE_DB = 2.0
_WHOLE_BAND = 0.85


def _describe_change(views: SpectralFeatures, change: Array, noise: Array, envelope: Array, envelope_hz: Array) -> str:
    """Return such as ``+7 dB at 3.1-3.6 kHz, pulsing at 107 Hz``, from one piece's difference in dB from normal."""
    z, columns = change / noise, views.columns
    level, evidence = _describe_level(views, change[columns["fine"]], z[columns["fine"]])
    pulsing = _describe_pulsing(views, z, envelope, envelope_hz)
    knock = int(z[columns["knocks"]].argmax())
    knocks = None
    if not pulsing and z[columns["knocks"]][knock] > _NOTABLE_Z and change[columns["knocks"]][knock] > _NOTABLE_DB:
        knocks = (
            f"knocks of {change[columns['knocks']][knock]:+.0f} dB at {format_band(*views.wide_hz[knock : knock + 2])}"
        )
    is_notable = evidence > _NOTABLE_Z or not (pulsing or knocks)
    return ", ".join(part for part in (level if is_notable else None, pulsing, knocks) if part)


def _describe_level(views: SpectralFeatures, change: Array, z: Array) -> tuple[str, float]:
    """Name the run of bands that has moved most surely in one direction, and say how surely."""
    best = (-np.inf, 0, 1)
    for sign in (1, -1):
        # The largest sum of a run, with a charge for each band so that the run ends where the change does.
        penalty = max(1.0, 0.4 * float(np.max(sign * z)))
        running = np.r_[0, np.cumsum(sign * z - penalty)]
        stop = int(np.argmax((running - np.minimum.accumulate(running))[1:])) + 1
        start = int(np.argmin(running[:stop]))
        best = max(best, (float(np.sum(sign * z[start:stop]) / np.sqrt(stop - start)), start, stop))
    evidence, start, stop = best
    is_broadband = (
        abs(np.median(change)) > 2 and np.mean(abs(change - np.median(change)) < abs(np.median(change))) > _WHOLE_BAND
    )
    if is_broadband and abs(change[start:stop].mean()) < 2 * abs(np.median(change)):
        return f"{np.median(change):+.0f} dB overall", evidence
    mean_db = change[start:stop].mean()
    return (
        f"{mean_db:+.{int(abs(mean_db) < 1)}f} dB at {format_band(views.fine_hz[start], views.fine_hz[stop])}",
        evidence,
    )


def _describe_pulsing(views: SpectralFeatures, z: Array, envelope: Array, envelope_hz: Array) -> str | None:
    lines = z[views.columns["lines"]]
    if lines.max() > _NOTABLE_Z + 0.5:
        # Impacts make a family of lines, and its lowest strong one is their rate.
        line = int(np.argmax(lines > max(_NOTABLE_Z, 0.5 * lines.max())))
        low_hz, high_hz = views.lines_hz[max(0, line - 1)], views.lines_hz[min(line + 2, len(lines))]
        if (inside := (low_hz <= envelope_hz) & (envelope_hz <= high_hz)).any():
            return f"pulsing at {envelope_hz[inside][envelope[inside].argmax()]:.0f} Hz"
    rates = np.concatenate([np.arange(count) for count in views.rates_per_band])
    by_rate = np.bincount(rates, z[views.columns["pulsing"]]) / np.sqrt(np.bincount(rates))
    if by_rate.max() > 2 * _NOTABLE_Z and by_rate.max() > 2 * np.median(by_rate):
        return f"pulsing at {format_band(*list(pairwise(views.rates_hz))[by_rate.argmax()])}"
    return None


ADVICE = (
    "This detector is from machinear 0.1, and takes a change of gain or speed, or talk, for a fault. Train it again."
)


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class Format1Detector(DetectorModel):
    """If it has a `network`, that gives the score, and `normal` serves only to say what changed."""

    tag: ClassVar[str] = "DetectorModel"
    views: SpectralFeatures
    normal: Neighbours
    limit: float
    network: Reconstruction | None = None

    def validate(self) -> None:
        require(self.limit > -20, f"limit must exceed -20, got {self.limit}")
        super().validate()
        feedback.note(ADVICE)

    def card(self) -> dict[str, Any]:
        return super().card() | {"advice": ADVICE}

    def predict_batch(
        self, pieces: Array, rate_hz: int, contexts: Sequence[Context] | None = None
    ) -> list[DetectionResult]:
        views = self.views.compute_views(pieces, rate_hz)
        measures, changes = self.normal.compute_measures(self.views, self.views.concatenate_views(views))
        network = self.network
        z = (
            network.compute_z_scores(network.image(pieces, rate_hz))
            if network
            else self.normal.compute_scores(measures)
        )
        results = []
        for index, (score, is_silent) in enumerate(zip(convert_to_scores(z, self.limit).tolist(), is_dead(pieces))):
            if is_silent:
                results.append(DetectionResult(max(score, 2 * self.threshold), UNKNOWN, "no signal"))
            elif score > self.threshold:
                change = _describe_change(
                    self.views, changes[index], self.normal.noise, views["envelope"][index], views["envelope_hz"]
                )
                results.append(DetectionResult(score, ANOMALOUS, change))
            else:
                results.append(DetectionResult(score, NORMAL))
        return results

    def combine_results(self, results: Sequence[DetectionResult]) -> Row:
        worst = max(results, key=lambda result: result.score)
        return {"label": worst.label, "score": round(worst.score, 5), "change": worst.change}

    def _compute_spectra(self, pieces: list[Array], rate_hz: int) -> Spectra:
        features = np.vstack([self.views(piece[None], rate_hz) for piece in pieces])
        measures, changes = self.normal.compute_measures(self.views, features)
        worst, fine = self.normal.compute_scores(measures).argmax(), self.views.columns["fine"]
        observed_db = features[worst, fine].astype(float)
        return Spectra(compute_band_centers(self.views.fine_hz), observed_db - changes[worst, fine], observed_db)
