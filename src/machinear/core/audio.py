"""Audio in memory, its labelled spans, and the machine's context."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from machinear.core.errors import InputError

type Array = NDArray[Any]
type Span = tuple[float, float]
"""A start and an end, in seconds."""

MIN_RATE_HZ = 100  # Slower data is a process log, not sound or vibration.
MAX_RATE_HZ = 1_000_000  # Covers ultrasound and acoustic emission.


@dataclass(frozen=True, slots=True, eq=False)
class Audio:
    """Sound in memory.

    Attributes:
        samples: ``(frames,)`` or ``(frames, channels)``, converted to float32 with full scale at 1.
        rate_hz: The sample rate.
    """

    samples: Array
    rate_hz: int

    def __post_init__(self) -> None:
        object.__setattr__(self, "samples", convert_to_float32(self.samples))
        object.__setattr__(self, "rate_hz", validate_sample_rate(self.rate_hz))

    @property
    def duration_s(self) -> float:
        return len(self.samples) / self.rate_hz


@dataclass(frozen=True, slots=True)
class Segment:
    """A labelled span of a recording, ``[start_s, end_s)``."""

    start_s: float
    end_s: float
    label: str

    def samples(self, rate_hz: int) -> slice:
        """Return the indices that this segment covers at `rate_hz`."""
        return slice(round(self.start_s * rate_hz), round(self.end_s * rate_hz))


@dataclass(frozen=True, slots=True)
class Context:
    """The machine's speed and the name of its state; None where unknown."""

    rpm: float | None = None
    state: str | None = None


def convert_to_float32(values: Any) -> Array:
    """Return ``(frames,)`` or ``(frames, channels)`` as float32. Integers of 8, 16 or 32 bits are scaled as PCM."""
    samples = np.asarray(values)
    if samples.ndim not in (1, 2) or samples.dtype.kind not in "iuf":
        raise InputError(
            f"Sound must be numbers shaped (frames,) or (frames, channels), not {samples.dtype} {samples.shape}."
        )
    if samples.dtype.kind == "f" or samples.itemsize > 4:
        return samples.astype(np.float32, copy=False)
    scaled = samples.astype(np.float32)
    scaled *= 2.0 ** (1 - 8 * samples.itemsize)
    if samples.dtype.kind == "u":
        scaled -= 1
    return scaled


def validate_sample_rate(rate_hz: float | None) -> int:
    """Return `rate_hz` rounded to an integer, or raise `InputError` if it is missing or out of range."""
    if rate_hz is None:
        raise InputError("An array of samples needs its rate: pass rate_hz, or wrap it as Audio(samples, rate_hz).")
    if not MIN_RATE_HZ <= rate_hz <= MAX_RATE_HZ:
        raise InputError(f"The sample rate must be from {MIN_RATE_HZ} to {MAX_RATE_HZ} Hz, not {rate_hz}.")
    return round(rate_hz)
