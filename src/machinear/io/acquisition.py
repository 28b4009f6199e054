"""Acquisition settings that a recording does not store: its sample rate, tachometer channel and controller log."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from machinear.core import Audio, InputError, Remedy, validate_sample_rate
from machinear.io.files import PathLike


@dataclass(frozen=True, slots=True)
class Acquisition:
    """The arguments of `acquisition`, with `context` as the absolute `log_path`."""

    rate_hz: int | None = None
    log_path: str | None = None
    tacho: int | str | None = None
    pulses_per_turn: float = 1.0


_DEFAULT = Acquisition()
_current: ContextVar[Acquisition] = ContextVar("acquisition", default=_DEFAULT)


@contextmanager
def acquisition(
    *,
    rate_hz: float | None = None,
    context: PathLike | None = None,
    tacho: int | str | None = None,
    pulses_per_turn: float | None = None,
) -> Iterator[None]:
    """Apply acquisition settings to the recordings that are named inside this block.

    Args:
        rate_hz: The sample rate of logger files that store none.
        context: A controller log with `time`, and `rpm` or `state`, to be joined by time.
        tacho: The channel of the tachometer, by name or by number from 1.
        pulses_per_turn: The tachometer's pulses per revolution; by default 1.
    """
    if pulses_per_turn is not None and tacho is None:
        raise InputError(
            "The pulses per turn are given without a tachometer channel.",
            Remedy("Choose the channel with {option}.", "--tacho"),
        )
    arguments: dict[str, Any] = {
        "rate_hz": None if rate_hz is None else validate_sample_rate(rate_hz),
        "log_path": context and os.path.abspath(context),
        "tacho": tacho,
        "pulses_per_turn": pulses_per_turn,
    }
    overrides = {name: value for name, value in arguments.items() if value is not None}
    token = _current.set(replace(_current.get(), **overrides))
    try:
        yield
    finally:
        _current.reset(token)


# A source carries its settings, because a context variable does not reach other threads, processes or computers.
class _BoundPath(str):
    acquisition: Acquisition


@dataclass(frozen=True, slots=True, eq=False)
class _BoundAudio(Audio):
    acquisition: Acquisition


def bind_path(path: str) -> str:
    """Return `path` bound to the current settings, unless it is already bound."""
    settings = _current.get()
    if isinstance(path, _BoundPath) or settings == _DEFAULT:
        return path
    bound_path = _BoundPath(path)
    bound_path.acquisition = settings
    return bound_path


def bind_audio(audio: Audio) -> Audio:
    """Return `audio` bound to the current settings, if they name a tachometer channel."""
    settings = _current.get()
    return audio if settings.tacho is None else _BoundAudio(audio.samples, audio.rate_hz, settings)


def get_acquisition(source: object) -> Acquisition:
    """Return the settings that `source` is bound to, or else the current ones."""
    return getattr(source, "acquisition", None) or _current.get()
