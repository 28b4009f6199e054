"""The recent values of one live input, and the conversion of raw controller values."""

import math
import re
import threading
import time
from bisect import bisect_right
from typing import Any, NamedTuple

from machinear.core import InputError, normalize_label
from machinear.io.tables.cells import is_missing, parse_rpm
from machinear.monitor.config import InputConfig

_BOOLEAN_NUMBERS = {"true": 1.0, "on": 1.0, "yes": 1.0, "false": 0.0, "off": 0.0, "no": 0.0}
_RUNNING_NAMES = {"run", "running", "active", "started"}
# These include the values of MTConnect's Execution in which no program runs.
_STOPPED_NAMES = {"stop", "stopped", "idle", "standby", "paused", "ready", "interrupted", "wait", "feed_hold"}
_STOPPED_NAMES |= {"optional_stop", "program_stopped", "program_optional_stop", "program_completed"}
_MAX_RPM = 1e6  # Faster than any spindle.
_MIN_MAGNITUDE = 1e-20  # No measurement is nearer to zero; a float read in the wrong byte order often is.
_MAX_MAGNITUDE = 1e20  # Above every 64-bit integer.
_MAX_STATE_LENGTH = 64  # Characters; longer text is a message, not a name.
_CONNECT_TIMEOUT_S = 10.0  # Allowed for the first connection, on top of the wait for its first value.


class _Interval(NamedTuple):
    start: float
    end: float
    value: Any


class LiveSignal:
    """A step function of Unix time, written by a connection's thread and read by others.

    A value is valid until the next one, and at most `config.stale_s` after the server last confirmed it.

    Args:
        key: ``rpm``, ``state`` or ``running``.
        config: The input's settings.
        retention_s: How long past values stay available.
    """

    def __init__(self, key: str, config: InputConfig, retention_s: float) -> None:
        self.key = key
        self.config = config
        self._retention_s = retention_s
        self._stale_s = config.stale_s
        self._convert = {"rpm": _convert_rpm, "state": _convert_state, "running": _convert_running}[key]
        self._lock = threading.Lock()
        self._intervals: list[_Interval] = []
        self._confirmed_time = 0.0
        self._error = ""
        self._first_value_deadline = time.monotonic() + _CONNECT_TIMEOUT_S + min(self._stale_s, 3600)

    @property
    def has_response(self) -> bool:
        """Whether a value or an error has arrived yet."""
        return bool(self._confirmed_time or self._error)

    @property
    def problem(self) -> str:
        """Why there is no value. Empty if there is one, or while the first one is still due."""
        is_connecting = not self.has_response and time.monotonic() < self._first_value_deadline
        return "" if is_connecting or self.get_value() is not None else self.describe_loss()

    def describe_loss(self) -> str:
        """Return the message for a signal that has no value."""
        subject = f"{self.key} ({self.config.redacted_url})"
        if self._error:
            return f"{subject} is lost: {self._error}"
        if self._confirmed_time:
            return f"{subject} has been stale for over {self._stale_s:g} s"
        return f"{subject} has sent no value yet"

    def get_value(self) -> Any:
        """Return the current value, or None."""
        with self._lock:
            last = self._intervals[-1] if self._intervals else None
        return last.value if last and last.start <= time.time() < last.end else None

    def set_value(self, raw: Any, hint: str = "") -> None:
        """Record a value as the server sent it. An invalid one marks the signal as lost, with `hint` in the reason."""
        try:
            value = self._convert(raw, self.config)
        except ValueError as error:
            self.mark_lost(f"it sends {str(raw)[:40]!r}, which {error}{hint}")
            return
        with self._lock:
            start = now = time.time()
            if now < self._confirmed_time:  # The system clock was set back, so the stored times are invalid.
                self._intervals.clear()
            if self._intervals and self._intervals[-1].end > now:
                previous = self._intervals.pop()
                if previous.value == value:
                    start = previous.start
                else:
                    self._intervals.append(previous._replace(end=now))
            self._intervals.append(_Interval(start, now + self._stale_s, value))
            self._confirmed_time = now
            self._error = ""
            if self._intervals[0].end < now - 1.25 * self._retention_s:  # The margin batches the deletions.
                del self._intervals[: self._find_index(now - self._retention_s)]

    def mark_lost(self, reason: str) -> None:
        """End the current value."""
        with self._lock:
            if self._intervals and not self._error:
                last = self._intervals[-1]
                # MQTT reports changes, so its value held until now. A polled one is known only up to the last read.
                valid_until = time.time() if self.config.protocol == "mqtt" else self._confirmed_time
                self._intervals[-1] = last._replace(end=max(last.start, min(last.end, valid_until)))
            self._error = reason

    def get_fractions(self, start: float, end: float) -> dict[Any, float]:
        """Return the fraction of the time from `start` to `end` for which each value was valid."""
        end = max(end, start + 1e-3)
        fractions: dict[Any, float] = {}
        with self._lock:
            for index in range(self._find_index(start), len(self._intervals)):
                interval = self._intervals[index]
                if interval.start >= end:
                    break
                overlap_s = min(interval.end, end) - max(interval.start, start)
                fractions[interval.value] = fractions.get(interval.value, 0.0) + overlap_s / (end - start)
        return fractions

    def _find_index(self, timestamp: float) -> int:
        return bisect_right(self._intervals, timestamp, key=lambda interval: interval.end)


def _format_value(raw: Any) -> str:
    """Return a scalar as normalised text, with ``3.0`` as ``3``. Implausible values raise `ValueError`."""
    if not isinstance(raw, str | int | float) or is_missing(raw):
        raise ValueError("is not a single value")
    text = str(raw).lower() if isinstance(raw, bool) else str(raw)
    if re.search(r"[\x00-\x08\x0e-\x1f\ufffd]", text.rstrip("\0")):  # Controllers pad strings with NUL.
        raise ValueError("is binary data, not text")
    if isinstance(raw, float) and raw and not _MIN_MAGNITUDE < abs(raw) < _MAX_MAGNITUDE:
        raise ValueError("is implausible: check the byte order at its source")
    return re.sub(r"^(-?\d+)\.0$", r"\1", normalize_label(text.rstrip("\0")))


def _parse_number(text: str) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    if not math.isfinite(number) or (number and not _MIN_MAGNITUDE < abs(number) < _MAX_MAGNITUDE):
        raise ValueError("is implausible: check the byte order at its source")
    return number


def _canonicalize(text: str) -> float | str:
    """Return a key that is equal for every spelling of one value, such as ``1``, ``1.0``, ``true`` and ``ON``."""
    text = normalize_label(text).casefold()
    if re.fullmatch(r"[-+]?\d+(\.\d*)?", text):
        return float(text)
    return _BOOLEAN_NUMBERS.get(text, text)


def _convert_rpm(raw: Any, config: InputConfig) -> float:
    text = _format_value(raw)
    rpm = _parse_number(text)
    if rpm is None:
        try:
            rpm = parse_rpm(text.removeprefix("-"), "")
        except InputError:
            rpm = None
    if rpm is None or abs(rpm) * config.scale >= _MAX_RPM:
        raise ValueError(f"is not a speed below {_MAX_RPM:,.0f} rpm")
    return round(abs(rpm) * config.scale, 3)  # The sign is only the direction.


def _convert_state(raw: Any, config: InputConfig) -> str:
    text = _format_value(raw)
    if len(text) > _MAX_STATE_LENGTH:
        raise ValueError(f"is longer than the {_MAX_STATE_LENGTH} characters of a state's name")
    names = {_canonicalize(code): name for code, name in config.names.items()}
    return normalize_label(config.names.get(text) or names.get(_canonicalize(text), text))


def _convert_running(raw: Any, config: InputConfig) -> bool:
    text = _format_value(raw)
    if config.when:
        return _match_when(text, config.when)
    number = _parse_number(text)
    if number is not None:
        return abs(number) > (config.above or 0)
    if config.above is not None:
        raise ValueError("is not a number, as 'above' requires")
    key = _canonicalize(text)
    if key not in {0.0, 1.0} | _RUNNING_NAMES | _STOPPED_NAMES:
        raise ValueError("is neither on nor off; list the values that mean running under 'when'")
    return key == 1 or key in _RUNNING_NAMES


def _match_when(text: str, when: list[str]) -> bool:
    """Return whether a value is in `when`. A type that can never match raises `ValueError`, and is no stop."""
    key = _canonicalize(text)
    expected = {_canonicalize(value) for value in when}
    is_boolean = text.casefold() in ("true", "false")
    if is_boolean:
        can_match = not expected.isdisjoint({0.0, 1.0})
    elif isinstance(key, str):
        can_match = any(isinstance(value, str) for value in expected) or any(map(_is_switch_name, when))
    else:
        can_match = any(isinstance(value, float) for value in expected) or _is_switch_name(text)
    if not can_match:
        raise ValueError(f"has another type than the values of 'when' ({', '.join(when)})")
    return key in expected


def _is_switch_name(text: str) -> bool:
    """Return whether `text` is a Boolean that also occurs among named modes, as in OFF, MANUAL and AUTO."""
    return text.casefold() in ("on", "off", "yes", "no")
