"""A lock that serialises the processing of live sensors.

NumPy and FFmpeg release the GIL in nearly every call. With many threads, the context switches cost more than the
work, and the backlog grows.
"""

import threading
import time
from collections.abc import Generator, Iterable, Iterator
from contextlib import contextmanager

_MAX_HOLD_S = 0.1  # Many times the processing time of a usual block.


class WorkLock:
    """A lock that is bypassed once it has been held for `_MAX_HOLD_S`, so that a slow model delays no other sensor."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._owner: int | None = None
        self._acquired_time = time.monotonic()

    def iterate_locked[T](self, items: Iterable[T]) -> Generator[T]:
        """Yield each item with the lock held, until the caller requests the next item or closes the generator."""
        for item in items:
            self._acquire()
            try:
                yield item
            finally:
                self._release()

    @contextmanager
    def release_temporarily(self) -> Iterator[None]:
        """Release the lock, if this thread holds it, for the duration of a blocking call."""
        was_held = self._release()
        try:
            yield
        finally:
            if was_held:
                self._acquire()

    def _acquire(self) -> None:
        is_held = self._lock.acquire(blocking=False)
        while not is_held and time.monotonic() - self._acquired_time < _MAX_HOLD_S:
            is_held = self._lock.acquire(timeout=_MAX_HOLD_S)
        if is_held:
            self._owner = threading.get_ident()
            self._acquired_time = time.monotonic()

    def _release(self) -> bool:
        if self._owner != threading.get_ident():
            return False
        self._owner = None
        self._lock.release()
        return True


WORK_LOCK = WorkLock()
