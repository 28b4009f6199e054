"""Distinguishes a change in the machine from the effect of a codec or a resampler on its sound."""

import math
from dataclasses import dataclass
from typing import Any, ClassVar

from machinear.core import UNKNOWN, Array, Cause
from machinear.dsp.quality import compute_band_edge_density_db, compute_coarse_spectrum, estimate_bandwidth_hz
from machinear.runtime.archive import require

_MISSING_BAND_DB = 8.0  # A drop at the top of the band by this much suggests a low-pass filter.
_CUTOFF_DROP_DB = 12.0  # The spectrum must fall by this much at a cutoff.
_SLIGHT_CUTOFF_RATIO = 0.9  # A cutoff above this fraction of `top_hz` affects only the top of the band.
_UNAFFECTED_RATIO = 0.85  # A change below this fraction of the cutoff is outside the filter's transition band.
_CODEC_RANGE_DB = 50.0  # A lossy codec preserves bands down to this far below the overall level.
_EIGHT_BIT_NOISE_DB = -47.0  # Quantization noise of 8-bit PCM, relative to full scale.
_MIN_BITS_PER_SAMPLE = 1.3  # Below this, at the Nyquist rate of the band, a codec alters any sound.
_SIMILAR_BIT_RATE_RATIO = 0.8  # Variable bit rates differ this much between files with the same settings.
_MAX_TOP_HZ = 1e7  # Bounds that only a corrupt file exceeds.
_MAX_ABS_DB = 400


@dataclass(frozen=True, slots=True)
class BandCheck:
    """Properties of the training sound, used to turn alarms that encoding can explain into `unknown`.

    Attributes:
        top_hz: The upper edge of the training sound's band.
        density_db: The minimum power per hertz just below `top_hz`.
        level_db: The minimum level over the whole band.
        codecs: Each lossy codec in the training data, and its lowest bit rate.
    """

    tag: ClassVar[str] = "BandCheck"
    top_hz: float
    density_db: float
    level_db: float
    codecs: tuple[tuple[str, int], ...] = ()

    def __post_init__(self) -> None:
        require(0 < self.top_hz < _MAX_TOP_HZ, f"top_hz must be in (0, {_MAX_TOP_HZ:g}), got {self.top_hz}")
        for name, value in (("level_db", self.level_db), ("density_db", self.density_db)):
            require(abs(value) < _MAX_ABS_DB, f"{name} must be within {_MAX_ABS_DB} dB of 0, got {value}")

    def find_cutoff_hz(self, piece: Array, rate_hz: int) -> float | None:
        """Return the low-pass cutoff of `piece`, or None if it has the training sound's power up to `top_hz`."""
        power = compute_coarse_spectrum(piece)
        if compute_band_edge_density_db(power, rate_hz, self.top_hz) > self.density_db - _MISSING_BAND_DB:
            return None
        cutoff_hz = estimate_bandwidth_hz(power, rate_hz, _CUTOFF_DROP_DB)
        return cutoff_hz if cutoff_hz < self.top_hz else None

    def check_cutoff(self, result: Any, piece: Array, rate_hz: int) -> Any:
        """Return a detector's `result` for `piece`, as `unknown` if a low-pass filter explains it."""
        if not _is_abnormal(result) or result.cause == Cause.BAND:  # A filter cannot raise a band.
            return result
        cutoff_hz = self.find_cutoff_hz(piece, rate_hz)
        if not cutoff_hz:
            return result
        is_below_cutoff = result.cause != Cause.MICROPHONE and (result.change_hz or 0) < _UNAFFECTED_RATIO * cutoff_hz
        if is_below_cutoff and (result.cause == Cause.TONE or cutoff_hz > _SLIGHT_CUTOFF_RATIO * self.top_hz):
            return result
        return _mark_compressed(
            result,
            f"holds nothing above {cutoff_hz / 1000:.1f} kHz, and the model listens up to {self.top_hz / 1000:.1f} kHz",
        )

    def check_codec(self, result: Any, codec: str, bit_rate: int) -> Any:
        """Return a detector's `result`, as `unknown` if a codec that was absent from training explains it.

        Args:
            bit_rate: In bits per second, or 0 if it is unknown.
        """
        if not _is_abnormal(result) or result.cause == Cause.TONE:  # No codec creates a steady tone.
            return result
        if any(codec == name and bit_rate >= _SIMILAR_BIT_RATE_RATIO * min_rate for name, min_rate in self.codecs):
            return result
        noise_db = _EIGHT_BIT_NOISE_DB if codec in ("pcm_u8", "pcm_s8") else self.level_db - _CODEC_RANGE_DB
        preserves_top_band = self.density_db + 10 * math.log10(self.top_hz) > noise_db
        has_too_few_bits = 0 < bit_rate < _MIN_BITS_PER_SAMPLE * 2 * self.top_hz
        if preserves_top_band and not has_too_few_bits:
            return result
        encoding = codec.removesuffix("float")
        if bit_rate:
            encoding += f" at {bit_rate / 1000:.0f} kb/s"
        return _mark_compressed(result, f"is saved as {encoding}, which alters this machine's sound")


def _is_abnormal(result: Any) -> bool:
    return bool(result.label == "anomalous" or (result.label == UNKNOWN and result.cause == Cause.MICROPHONE))


def _mark_compressed(result: Any, description: str) -> Any:
    return result._replace(label=UNKNOWN, change=description, cause=Cause.COMPRESSED, change_hz=None)
