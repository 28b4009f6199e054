"""Converting sample values to physical units."""

import math
import re
from dataclasses import dataclass

from machinear.core import InputError, Remedy
from machinear.dsp.spectra import power_to_db

STANDARD_GRAVITY = 9.80665  # In m/s^2, by definition.
UNITS = ("g", "m/s2", "mm/s", "Pa")

_REFERENCE_PRESSURE_PA = 20e-6  # 0 dB SPL.
_UNIT_SPELLINGS = {unit.lower(): unit for unit in UNITS} | {"m/s^2": "m/s2", "m/s²": "m/s2"}
_SENSITIVITY = re.compile(r"\s*(\d*\.?\d+(?:e[-+]?\d+)?)\s*(?:(m?V)\s*/\s*(.+?))?\s*", re.IGNORECASE)


@dataclass(frozen=True, slots=True)
class Calibration:
    """The physical unit of a signal.

    Attributes:
        unit: One of `UNITS`, or None if the signal is not calibrated.
        sensitivity: The sample value that corresponds to one `unit`.
        allows_pcm: Whether `sensitivity` is valid for samples that are fractions of a recorder's full scale.
    """

    unit: str | None = None
    sensitivity: float = 1.0
    allows_pcm: bool = True

    def compute_level_db(self, mean_square: float) -> float:
        """Return the level of a mean square in `unit`: dB SPL for pascals, otherwise dB relative to 1."""
        reference = _REFERENCE_PRESSURE_PA if self.unit == "Pa" else 1
        return float(power_to_db(mean_square / reference**2))

    def describe_level_unit(self, is_pcm: bool) -> str:
        """Return the unit of `compute_level_db`."""
        if self.unit is None:
            return "dB re full scale" if is_pcm else "dB re 1 (unit not given)"
        return "dB SPL" if self.unit == "Pa" else f"dB re 1 {self.unit}"

    def validate_pcm(self, name: str) -> None:
        """Raise `InputError` if this calibration cannot apply to the PCM recording `name`."""
        if not self.allows_pcm:
            raise InputError(
                f"{name} stores fractions of its recorder's full scale, not volts or {self.unit}.",
                Remedy(
                    f"Set {{option}} to 1 divided by the full scale in {self.unit}, such as 0.0625 for 16 {self.unit}.",
                    "--sensitivity",
                ),
            )


def parse_calibration(unit: str | None, sensitivity: float | str | None) -> Calibration:
    """Return a validated calibration.

    Args:
        unit: One of `UNITS`. It may be omitted if `sensitivity` names it.
        sensitivity: The sample value per unit, or text such as ``100 mV/g`` for samples in volts. Default: 1.
    """
    if sensitivity is None:
        return Calibration() if unit is None else Calibration(_parse_unit(unit), allows_pcm=False)
    match = _SENSITIVITY.fullmatch(str(sensitivity))
    if not match or not 0 < float(match[1]) < math.inf:
        raise InputError(f"sensitivity must be a number above 0, or like 100mV/g, got {sensitivity!r}.")
    value, voltage_unit, sensor_unit = match.groups()
    units = {_parse_unit(name) for name in (unit, sensor_unit) if name is not None}
    if not units:
        raise InputError(f"sensitivity {sensitivity} needs a unit.", Remedy("Give it with {option}.", "--unit"))
    if len(units) > 1:
        raise InputError(f"unit must be that of the sensitivity, got {unit} and {sensitivity}.")
    scale = 1e-3 if voltage_unit and voltage_unit.lower() == "mv" else 1
    return Calibration(units.pop(), float(value) * scale, allows_pcm=not voltage_unit)


def _parse_unit(unit: str) -> str:
    spelling = str(unit).strip().lower()
    if spelling not in _UNIT_SPELLINGS:
        raise InputError(f"unit must be one of {', '.join(UNITS)}, got {unit!r}.")
    return _UNIT_SPELLINGS[spelling]
