"""The smallest fault that a detector catches, measured by adding synthetic faults to held-out sound."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from machinear.core import Array, Audio, Context, feedback
from machinear.dsp.spectra import compute_power_spectrum, power_to_db, rfft
from machinear.io.clips import Clip
from machinear.io.parallel import map_clips
from machinear.io.recordings import Reader
from machinear.tasks.base import Table
from machinear.tasks.detection.base import ANOMALOUS
from machinear.tasks.detection.fitting import DetectorData, FitResult
from machinear.tasks.detection.memory_bank import select_evenly
from machinear.tasks.detection.model import NormalDetector

SYNTHETIC_FAULTS = ("squeal", "leak", "knocks")
MAX_TRIAL_COUNT = 8
_MIN_TRIAL_COUNT = 4
_TRIALS_DURATION_S = 10.0
_LEVEL_RANGE_DB = (-14.0, 18.0)  # Relative to the machine's own sound in the fault's band.
_BISECTION_STEPS = 4  # A resolution of 2 dB.
_CAUGHT_FRACTION = 0.75
_INSENSITIVE_DB = 10.0  # A fault that must be this loud is obvious to anyone.
_KNOCK_RATES_HZ = (5.0, 40.0)
_KNOCK_DECAY_S = 0.003


class Trial(NamedTuple):
    """A held-out piece: its sound, its context, and the mask of the memory bank's entries outside its fold."""

    audio: Audio
    context: Context
    mask: Array


def synthesize_fault(
    fault: str, samples: Array, rate_hz: int, center_hz: float, generator: np.random.Generator
) -> Array:
    """Return one of `SYNTHETIC_FAULTS` near `center_hz`, with the power that `samples` have in its band.

    A squeal's band is a third of an octave. A leak is an octave of noise, and knocks are bursts of such noise.
    """
    time_s = np.arange(len(samples)) / rate_hz
    octaves = np.abs(np.log2(np.maximum(np.fft.rfftfreq(len(samples), 1 / rate_hz), 1e-9) / center_hz))
    in_band = octaves <= max(1 / 6 if fault == "squeal" else 1 / 2, octaves.min())
    if fault == "squeal":
        sound = np.sin(2 * np.pi * center_hz * time_s)
    else:
        elapsed_s = time_s % (1 / generator.uniform(*_KNOCK_RATES_HZ))
        envelope = np.exp(-elapsed_s / max(_KNOCK_DECAY_S, 3 / center_hz)) if fault == "knocks" else 1
        sound = np.fft.irfft(rfft(generator.standard_normal(len(samples)) * envelope) * in_band, len(samples))
    power = compute_power_spectrum(samples - samples.mean())[in_band].sum()
    return (sound * np.sqrt(power / (np.mean(sound**2) + 1e-30))).astype(np.float32)


def read_trials(data: DetectorData, result: FitResult, jobs: int | None) -> list[Trial]:
    """Read a few of the pieces that `result` learned, spread over the data."""
    count = int(np.clip(_TRIALS_DURATION_S / data.piece_s, _MIN_TRIAL_COUNT, MAX_TRIAL_COUNT))
    folds = result.split.fold
    positions = select_evenly(len(folds), 2 * count + 1)[1::2]
    if result.model.network:  # Its network has learned the pieces of every other fold.
        positions = np.flatnonzero(folds == folds[-1])[:count]
    indices = result.indices[positions].tolist()

    def read_audio(reader: Reader, clip: Clip) -> Audio:
        return Audio(clip.read_samples(reader), reader.rate_hz)

    clips = [data.examples.get_piece_clip(index) for index in indices]
    with feedback.use_listener(feedback.ProgressOnlyListener()):
        pieces = list(map_clips(read_audio, clips, channel=result.model.channel, jobs=jobs, title="Planting faults"))
    return [
        Trial(audio, data.contexts[indices[trial]], result.entry_folds != folds[positions[trial]])
        for trial, audio in pieces
    ]


def add_sensitivity(model: NormalDetector, trials: Sequence[Trial], seed: int) -> NormalDetector:
    """Return `model` with its probes, and with the level at which it catches three in four of each fault."""
    if not trials:
        return model
    top_hz = model.memory.features.bands_hz[-1]
    centers_hz = np.geomspace(min(700, top_hz / 8), min(12_000, 0.7 * top_hz), len(trials))
    outcomes = []
    for index, (trial, center_hz) in enumerate(zip(trials, np.random.default_rng(seed).permutation(centers_hz))):
        generator = np.random.default_rng([seed, index])
        audio = trial.audio
        faults = [
            synthesize_fault(name, audio.samples, audio.rate_hz, center_hz, generator) for name in SYNTHETIC_FAULTS
        ]
        outcomes.append(_find_min_levels(_make_detector(model, trial), audio.samples, np.stack(faults)))
    levels_db, probes = (np.stack(column, axis=1) for column in zip(*outcomes))
    max_level_db = _LEVEL_RANGE_DB[1]
    typical_db = np.quantile(levels_db, _CAUGHT_FRACTION, axis=1, method="inverted_cdf").tolist()
    sensitivity = {name: level if level < max_level_db else None for name, level in zip(SYNTHETIC_FAULTS, typical_db)}
    caught = tuple(values[levels < max_level_db].astype(np.float16) for values, levels in zip(probes, levels_db))
    return replace(model, metadata=model.metadata | {"hears_db": sensitivity}, probes=caught)


type _Detect = Callable[[Array], tuple[Array, Array]]


def _make_detector(model: NormalDetector, trial: Trial) -> _Detect:
    """Return a function from pieces to the mask of anomalous ones and their features."""

    def detect(pieces: Array) -> tuple[Array, Array]:
        values = model.extract_features(pieces, trial.audio.rate_hz)
        network_scores = model.compute_network_scores(pieces, trial.audio.rate_hz)
        results = model.predict_from_features(values, [trial.context] * len(pieces), trial.mask, network_scores)
        return np.array([result.label == ANOMALOUS for result in results]), values

    return detect


def _find_min_levels(detect: _Detect, samples: Array, faults: Array) -> tuple[Array, Array]:
    """Return each fault's lowest detected level in dB, by bisection, and the features of the sound at that level."""
    low_db, high_db = (np.full(len(faults), level_db) for level_db in _LEVEL_RANGE_DB)
    probes = np.empty(0)
    for step in range(_BISECTION_STEPS):
        level_db = (low_db + high_db) / 2
        is_caught, values = detect(samples + faults * (10 ** (level_db / 20)).astype(np.float32)[:, None])
        probes = np.where(is_caught[:, None], values, probes) if step else values
        low_db = np.where(is_caught, low_db, level_db)
        high_db = np.where(is_caught, level_db, high_db)
    return high_db, probes


def make_sensitivity_table(sensitivity_db: dict[str, float | None]) -> Table:
    def format_size(fault: str, level_db: float | None) -> str:
        if level_db is None:
            return "not heard, however loud"
        if fault == "squeal":
            return f"{level_db:+.0f} dB against the machine's own third of an octave"
        return f"an octave raised by {power_to_db(1 + 10 ** (level_db / 10)):.1f} dB"

    lines = [[fault, format_size(fault, level_db)] for fault, level_db in sensitivity_db.items()]
    return Table(["fault", "smallest size"], lines, "It hears three in four of these, planted in held-out sound")


def find_insensitive_faults(sensitivity_db: dict[str, float | None]) -> list[str]:
    return [fault for fault, level_db in sensitivity_db.items() if level_db is None or level_db > _INSENSITIVE_DB]
