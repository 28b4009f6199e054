"""Progress, notes and per-input failures of long-running work, sent to the current listener."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from machinear.core import InputError, InputWarning, Message, Remedy


class Listener:
    """The default listener: it ignores progress, turns notes into warnings, and raises the first failure."""

    def report_progress(self, title: str, done: float, total: float | None) -> None:
        """Handle progress of `done` out of `total`. An exception from here cancels the work."""

    def note(self, message: str) -> None:
        warnings.warn(message, InputWarning, stacklevel=3)

    def report_failure(self, error: InputError) -> None:
        """Handle one unusable input of several. If this returns, the other inputs are still processed."""
        raise error


class Collector(Listener):
    """Stores notes and failures, to be shown or forwarded later."""

    def __init__(self) -> None:
        self.notes: list[str] = []
        self.failures: list[InputError] = []

    def note(self, message: str) -> None:
        if message not in self.notes:
            self.notes.append(message)

    def report_failure(self, error: InputError) -> None:
        self.failures.append(error)

    def forward_messages(self) -> None:
        """Send the stored notes and failures to the current listener."""
        for message in self.notes:
            note(message)
        for error in self.failures:
            report_failure(error)


class ProgressOnlyListener(Collector):
    """Forwards only progress, for a second pass over inputs whose failures were already reported."""

    def __init__(self) -> None:
        super().__init__()
        self._outer = get_listener()

    def report_progress(self, title: str, done: float, total: float | None) -> None:
        self._outer.report_progress(title, done, total)


_DEFAULT = Listener()
_current: ContextVar[Listener] = ContextVar("listener", default=_DEFAULT)


@contextmanager
def use_listener[L: Listener](listener: L) -> Iterator[L]:
    """Send all feedback from this thread to `listener`."""
    token = _current.set(listener)
    try:
        yield listener
    finally:
        _current.reset(token)


def get_listener() -> Listener:
    """Return this thread's listener."""
    return _current.get()


def note(text: str, *remedies: Remedy) -> None:
    """Tell the user about a property of the input that does not stop the work."""
    _current.get().note(Message(text, *remedies))


def report_failure(error: InputError) -> None:
    """Report one unusable input of several. The default listener raises `error`."""
    _current.get().report_failure(error)


def report_progress(title: str, done: float, total: float | None) -> None:
    """Report that `done` out of `total` units of the work named `title` are finished."""
    _current.get().report_progress(title, done, total)


def track_progress[T](items: Iterable[T], title: str, total: int | None = None) -> Iterator[T]:
    """Yield `items`, reporting progress after each."""
    done = 0
    report_progress(title, 0, total)
    for done, item in enumerate(items, 1):
        yield item
        report_progress(title, done, total)
    report_progress(title, done, done)
