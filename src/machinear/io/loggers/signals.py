"""What every logger format is parsed to: named signals, time axes, and numbers that may give a sample rate."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from machinear.core import Array
from machinear.io.channels import MAX_CHANNELS
from machinear.io.loggers.rates import Rate, measure_rate, parse_rate, simplify_name, split_path
from machinear.io.tables.cells import parse_time_unit, split_unit

MIN_SIGNAL_LENGTH = 64  # Samples; a shorter vector is a list of settings.
_AXIS_PROBE_LENGTH = 1 << 12  # Samples that show whether a vector is monotonic.
_AXIS_MAX_LENGTH = 1 << 22  # Samples from which a time axis gives the rate.
_CONSTANT_PROBE_LENGTH = 1 << 20  # Samples that show whether a signal is constant.
_TIME_NAME = re.compile(r"t|x value|(?:\w+ )?time ?(?:stamps?|vector|axis)?(?: \w+)?|zeit|date ?time")
_NOT_SOUND_NAME = re.compile(
    r"(?:t|time|timestamp|zeit)(?: \w?s)?"
    r"|(?:.* )?(?:rpm|speed|temp|temperature|labels?|state|status|index|load)(?: .*)?"
)


@dataclass(frozen=True, slots=True, eq=False)
class Signal:
    """One sensor's samples.

    Attributes:
        name: Its path in the file, such as ``bearing/gs``.
        values: A vector or matrix that can be sliced, and may load lazily.
        length: The sample count.
        column: If `values` is a matrix, the index of this signal along its shorter axis.
        rates: The rates that the file declares for this signal alone.
        time_axis: The time axis that the format assigns to this signal.
        tags: Metadata, as in `Reader`.
    """

    name: str
    values: Any
    length: int
    column: int | None = None
    rates: Sequence[Rate] = ()
    time_axis: TimeAxis | None = None
    tags: Mapping[str, str] = field(default_factory=dict)

    def read(self, start: int, stop: int) -> Array:
        if self.column is None:
            return np.asarray(self.values[start:stop])
        if self.values.shape[0] == self.length:
            return np.asarray(self.values[start:stop, self.column])
        return np.asarray(self.values[self.column, start:stop])

    @property
    def may_be_sound(self) -> bool:
        """False for times, a speed, a temperature, a constant, or bytes such as flags or an embedded file."""
        if _NOT_SOUND_NAME.fullmatch(simplify_name(self.name)):
            return False
        samples = self.read(0, _CONSTANT_PROBE_LENGTH)
        return samples.itemsize > 1 and samples.min() != samples.max()


@dataclass(frozen=True, slots=True)
class TimeAxis:
    """An ascending vector and the `rates` that it may have. Unless it `is_named_time`, it may be a counter."""

    name: str
    length: int
    rates: list[Rate]
    is_named_time: bool = True


@dataclass(slots=True)
class LoggerContents:
    """The signals of a file, its time axes, the rates that it declares outside any one signal, and its tags."""

    signals: list[Signal] = field(default_factory=list)
    time_axes: list[TimeAxis] = field(default_factory=list)
    rates: list[Rate] = field(default_factory=list)
    tags: dict[str, str] = field(default_factory=dict)

    def add_variable(self, name: str, values: Any, time_unit: str = "", rates: Sequence[Rate] = ()) -> None:
        """Add a number, a vector, or a matrix with a signal along its longer axis. Anything else is ignored."""
        if isinstance(values, np.ndarray) and values.ndim > 2:
            values = values.squeeze()
        shape = values.shape
        if values.dtype.kind not in "iuf" or shape is None or len(shape) > 2:
            return
        if np.prod(shape) == 1:
            self.rates += parse_rate(name, float(np.ravel(values[()])[0]), time_unit)
        elif len(shape) == 1:
            self.add_vector(Signal(name, values, shape[0], None, rates), time_unit)
        elif min(shape) <= MAX_CHANNELS:  # A larger matrix is an image or a spectrogram.
            for column in range(min(shape)):
                column_name = name if min(shape) == 1 else f"{name}:{column + 1}".lstrip(":")
                self.add_vector(Signal(column_name, values, max(shape), column, rates), time_unit)

    def add_vector(self, signal: Signal, time_unit: str = "") -> None:
        """Add a vector as a signal, or as a time axis in `time_unit` if it never decreases."""
        if signal.length < MIN_SIGNAL_LENGTH:
            return
        leaf, unit = split_unit(split_path(signal.name)[1])
        if not unit and parse_time_unit(leaf) and len(leaf) > 1:  # A heading such as "seconds" or "ms".
            unit = leaf
        is_named_time = bool(_TIME_NAME.fullmatch(simplify_name(leaf)) or parse_time_unit(unit))
        steps = np.diff(signal.read(0, _AXIS_PROBE_LENGTH).astype(float))
        if not (steps < 0).any() and np.mean(steps > 0) > (0 if is_named_time else 0.01):
            rates = measure_rate(signal.name, signal.read(0, _AXIS_MAX_LENGTH), unit or time_unit)
            is_first_column = re.fullmatch(r"(.*:)?1", leaf) is not None
            self.time_axes.append(TimeAxis(signal.name, signal.length, rates, is_named_time or is_first_column))
        else:
            self.signals.append(signal)

    def find_rates(self, signal: Signal) -> tuple[list[Rate], list[Rate]]:
        """Return the rates that the file declares for `signal`, and those that its time axes give."""
        certain = self._select_nearest([rate for rate in self.rates if rate.is_certain], signal)
        uncertain = [rate for rate in self.rates if not rate.is_certain]
        declared = list(signal.rates) or certain or self._select_nearest(uncertain, signal)
        axes = [signal.time_axis] if signal.time_axis else []
        axes = axes or self._select_nearest([axis for axis in self.time_axes if axis.length == signal.length], signal)
        named_axes = [axis for axis in axes if axis.is_named_time and axis.rates]
        if named_axes or any(rate.is_certain for rate in declared):
            axes = named_axes
        return declared, [rate for axis in axes for rate in axis.rates]

    def _select_nearest[T: (Rate, TimeAxis)](self, items: list[T], signal: Signal) -> list[T]:
        """Return the items that apply to `signal`: named after it, else in its nearest group, else in no signal's."""
        prefixes = tuple(f"{simplify_name(split_unit(other.name)[0])} " for other in self.signals)
        prefix = prefixes[self.signals.index(signal)]
        ranked: dict[float, list[T]] = {}
        for item in items:
            group = split_path(item.name)[0]
            name = simplify_name(item.name)
            if name.startswith(prefixes) and not name.startswith(prefix):
                continue
            if signal.name.startswith(group):
                ranked.setdefault(len(group) + (0.5 if name.startswith(prefix) else 0), []).append(item)
            elif not any(other.name.startswith(group) for other in self.signals):
                ranked.setdefault(-1, []).append(item)
        return ranked[max(ranked)] if ranked else []
