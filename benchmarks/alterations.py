"""Nuisance changes and synthetic faults that the detection benchmark applies to real healthy clips."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

import numpy as np
import soxr

import machinear
from machinear.core import Array, Audio
from machinear.tasks.detection.sensitivity import synthesize_fault

type Alteration = Callable[[Array, int, np.random.Generator], Array]
"""Returns an altered copy of mono samples, given their sample rate in Hz and a random generator."""

GAIN_RANGE_DB = (3, 6)  # In either direction, as after moving a microphone.
SPEED_RANGE = (0.01, 0.02)  # Relative and in either direction, as an induction motor's slip varies with load.
SPEECH_RANGE_DB = (-9, -3)  # Relative to the machine: people who talk near it.
FAULT_LEVELS_DB = {"squeal": 0, "leak": 6, "knocks": 0}  # Relative to the machine in the fault's band.
MIN_FAULT_HZ = 700  # Lower bands hold the shaft's own harmonics.
MAX_FAULT_HZ = 12_000  # Many microphones roll off above this.
MAX_FAULT_RATE_FRACTION = 0.3  # Keeps the fault's octave below the Nyquist frequency.


def make_alterations(data_directory: Path) -> dict[str, Alteration]:
    """Return the nuisance changes and then the synthetic faults, by name."""
    speech = machinear.read(data_directory / "voices.flac")
    nuisances = {"gain": change_gain, "speed": change_speed, "speech": partial(add_speech, speech)}
    return nuisances | {fault: partial(add_fault, fault) for fault in FAULT_LEVELS_DB}


def change_gain(samples: Array, rate_hz: int, generator: np.random.Generator) -> Array:
    gain_db = generator.choice([-1, 1]) * generator.uniform(*GAIN_RANGE_DB)
    return samples * 10 ** (gain_db / 20)


def change_speed(samples: Array, rate_hz: int, generator: np.random.Generator) -> Array:
    speed_ratio = 1 + generator.choice([-1, 1]) * generator.uniform(*SPEED_RANGE)
    return soxr.resample(samples, rate_hz * speed_ratio, rate_hz)


def add_speech(speech: Audio, samples: Array, rate_hz: int, generator: np.random.Generator) -> Array:
    """Add a random excerpt of `speech`."""
    excerpt_length = len(samples) * speech.rate_hz // rate_hz + 2  # The resampler rounds the length.
    excerpt = np.roll(speech.samples, generator.integers(len(speech.samples)))[:excerpt_length]
    excerpt = np.resize(soxr.resample(excerpt, speech.rate_hz, rate_hz), len(samples))
    level_db = generator.uniform(*SPEECH_RANGE_DB)
    return samples + excerpt * samples.std() / excerpt.std() * 10 ** (level_db / 20)


def add_fault(fault: str, samples: Array, rate_hz: int, generator: np.random.Generator) -> Array:
    """Add one of `FAULT_LEVELS_DB` at a log-uniform random frequency."""
    max_hz = min(MAX_FAULT_RATE_FRACTION * rate_hz, MAX_FAULT_HZ)
    center_hz = np.exp(generator.uniform(np.log(MIN_FAULT_HZ), np.log(max_hz)))
    fault_samples = synthesize_fault(fault, samples, rate_hz, center_hz, generator)
    return samples + fault_samples * 10 ** (FAULT_LEVELS_DB[fault] / 20)
