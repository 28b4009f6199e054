"""The sample rate of a logged signal: parsing the evidence in a file, and reconciling it."""

import re
from dataclasses import dataclass

import numpy as np

from machinear.core import MAX_RATE_HZ, MIN_RATE_HZ, Array, InputError, Remedy, feedback
from machinear.io.tables.cells import parse_time_unit

TIME_OF_DAY = "its times of day"  # The name of a rate that comes from written clock times.
RATE_TOLERANCE = 0.01  # Relative; rates that differ by less are the same.
_MAX_ROUNDING_ERROR = 0.001  # Relative; an interval that is rounded more coarsely does not determine the rate.
# Below these rates in Hz, the bare name more often means a shaft frequency, or a sensor's full scale.
_AMBIGUOUS_NAMES_MIN_HZ = {"rate": 8000, "freq": np.inf, "frequency": np.inf, "hz": np.inf}
_HEADER_FS_MIN_HZ = 1000
_RATE_NAME = re.compile(
    r"(?:.* )?(?:sr|f ?s|f ?samp(?:le)?|sfreq|srate|rate hz|abtast ?(?:rate|frequenz)"
    r"|(?:sampl(?:e|ing)|scan|data) ?(?:rate|freq(?:uency)?)|samples per second|odr)(?: in)?(?: (k?)(?:hz|s s|sps))?"
)
_INTERVAL_NAME = re.compile(
    r"(?:dt|delta ?[xt]|wf increment|time ?step|sampl(?:e|ing) ?(?:interval|period|time))(?: in)?(?: (\w+))?"
)


@dataclass(frozen=True, slots=True)
class Rate:
    """One piece of evidence for a sample rate.

    Attributes:
        name: The variable, attribute or column that gives it.
        hz: The rate.
        is_certain: False if it may be another quantity, or in another unit.
        tolerance: The relative error that rounding may have caused.
        is_text_header: Whether it is a number in free text above the samples, which the user can override.
    """

    name: str
    hz: float
    is_certain: bool = True
    tolerance: float = 0.0
    is_text_header: bool = False

    def matches(self, other: Rate) -> bool:
        return abs(other.hz / self.hz - 1) <= max(RATE_TOLERANCE, self.tolerance + other.tolerance)


def split_path(name: str) -> tuple[str, str]:
    """Return the group with its trailing slash, and the last component. The slash of a unit is no separator."""
    leaf = re.split(r"/(?!s\b)(?![^(\[]*[)\]])", name)[-1]
    return name.removesuffix(leaf), leaf


def simplify_name(name: str) -> str:
    """Return the last component of a name such as ``bearing/SampleRate_Hz``, as ``sample rate hz``."""
    leaf = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])", " ", split_path(name)[1])
    return " ".join(re.findall(r"[^\W_]+", leaf.casefold()))


def parse_rate(name: str, value: float, time_unit: str = "", is_text_header: bool = False) -> list[Rate]:
    """Return the rate that a named number gives, as a list of at most one.

    Args:
        name: Such as ``fs``, ``Sample rate (kHz)`` or ``dt_ms``.
        value: The number.
        time_unit: The unit of an interval whose name has none; by default seconds.
        is_text_header: See `Rate`.
    """
    if not 0 < value < np.inf:
        return []
    simple_name = simplify_name(name)
    match = _RATE_NAME.fullmatch(simple_name)
    if match:
        may_be_full_scale = is_text_header and simple_name == "fs" and value < _HEADER_FS_MIN_HZ
        return [Rate(name, value * (1000 if match[1] else 1), not may_be_full_scale, 0.0, is_text_header)]
    if simple_name in _AMBIGUOUS_NAMES_MIN_HZ:
        return [Rate(name, value, value >= _AMBIGUOUS_NAMES_MIN_HZ[simple_name], 0.0, is_text_header)]
    match = _INTERVAL_NAME.fullmatch(simple_name)
    unit_s = parse_time_unit(match[1] or time_unit or "s") if match else None
    if unit_s is None:
        return []
    rate_hz = 1 / (value * unit_s)
    mantissa = f"{value:.6e}".partition("e")[0].rstrip("0")
    rounding_error = 0.5 * 10.0 ** (2 - len(mantissa)) / float(mantissa)
    if abs(rate_hz - round(rate_hz)) < 1e-6 * rate_hz:
        return [Rate(name, round(rate_hz), True, rounding_error if is_text_header else 0.0, is_text_header)]
    if rounding_error > _MAX_ROUNDING_ERROR:
        return [Rate(f"{name}, which is rounded", rate_hz, False, rounding_error, is_text_header)]
    return [Rate(name, _round_rate(rate_hz, rounding_error), True, rounding_error, is_text_header)]


def measure_rate(name: str, times: Array, unit: str = "") -> list[Rate]:
    """Return the rates at which the ascending `times`, called `name`, may advance.

    Without a `unit`, the times are seconds unless that makes the rate too low for sound.
    """
    unit_s = parse_time_unit(unit)
    times = (times - times[0]).astype(float)
    steps = np.diff(times)
    if not np.isfinite(times).all() or not times[-1] > 0 or (unit_s is None and (steps == 1).all()):
        return []
    max_deviation = np.abs(times - np.linspace(0, times[-1], len(times))).max()
    median_step = float(np.median(steps[steps > 0]))
    is_even = max_deviation <= max(3 * median_step, _MAX_ROUNDING_ERROR * times[-1])
    # Rounded times leave the rate about as uncertain as they deviate from a straight line.
    tolerance = max(max_deviation / times[-1], 1e-7) if is_even else _MAX_ROUNDING_ERROR
    rate = len(steps) / times[-1] if is_even else 1 / median_step
    if not is_even:
        name = f"the usual step of {name}, which is uneven"
    if unit_s or (not unit and (rate >= MIN_RATE_HZ or not is_even)):
        return [Rate(name, _round_rate(rate / (unit_s or 1), tolerance), is_even, tolerance)]
    return [
        Rate(
            f"{name}, if it counts {unit}",
            _round_rate(rate / (parse_time_unit(unit) or 1), tolerance),
            False,
            tolerance,
        )
        for unit in ("seconds", "milliseconds", "microseconds", "nanoseconds")
    ]


def _round_rate(rate_hz: float, tolerance: float) -> float:
    """Return the number with the fewest digits within the relative `tolerance`, as loggers use round rates."""
    candidates = (round(rate_hz, digits) for digits in range(-6, 1))
    return float(next((value for value in candidates if abs(value - rate_hz) <= tolerance * rate_hz), rate_hz))


def resolve_rate(path: str, declared: list[Rate], measured: list[Rate], given_hz: int | None) -> int:
    """Return the sample rate in Hz, or raise an `InputError` that lists the candidates.

    Args:
        path: The file, for messages.
        declared: The rates that its metadata gives for the signal.
        measured: The rates that its time axes give.
        given_hz: The user's rate. It decides where the file is ambiguous or has no rate, and overrides a text header.
    """
    certain = [rate for rate in declared + measured if rate.is_certain]
    best = min(certain, key=lambda rate: rate.tolerance, default=None)
    candidates = [rate for rate in measured + declared if MIN_RATE_HZ <= rate.hz <= MAX_RATE_HZ]
    given = None if given_hz is None else Rate("", given_hz)
    if best and all(map(best.matches, certain)) and (not measured or any(map(best.matches, measured))):
        if best in candidates:
            return _apply_given_rate(path, best, given, is_overridable=best.is_text_header and not measured)
        if given is None or best.name == TIME_OF_DAY:
            raise InputError(
                f"{path} is not a recording: by {best.name} it has {best.hz:g} samples a second, and sound has "
                f"from {MIN_RATE_HZ} to {MAX_RATE_HZ}."
            )
    is_contradictory = any(rate.is_certain for rate in candidates)
    if given and (not is_contradictory or any(map(given.matches, candidates))):
        return round(given.hz)
    listed = " or ".join(f"{rate.hz:g} Hz ({rate.name})" for rate in candidates)
    problem = f"has an ambiguous sample rate: it may be {listed}" if listed else "does not state its sample rate"
    raise InputError(f"{path} {problem}.", Remedy("Give the rate with {option} (in Python, rate_hz).", "--rate"))


def _apply_given_rate(path: str, stated: Rate, given: Rate | None, is_overridable: bool) -> int:
    if given is None:
        return round(stated.hz)
    if stated.matches(given):
        return round(given.hz)
    if is_overridable:
        feedback.note(f"The header of {path} gives {stated.hz:g} Hz ({stated.name}). It is read at {given.hz:g} Hz.")
        return round(given.hz)
    feedback.note(f"{path} states its own rate, {stated.hz:g} Hz, which is used in place of {given.hz:g} Hz.")
    return round(stated.hz)
