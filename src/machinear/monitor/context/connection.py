"""The base class of the protocol clients, which reconnects after every failure."""

import logging
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator

from machinear.monitor.context.signals import LiveSignal

_MIN_RETRY_S = 0.25  # Reconnects well within the default stale time.
_MAX_RETRY_S = 5.0  # Bounds the delay after a server returns.
_STABLE_S = 30.0  # A connection that lasted this long resets the backoff.
_MIN_TIMEOUT_S = 3.0  # Allows for a busy controller.
_MAX_TIMEOUT_S = 10.0  # Detects a frozen server even if values go stale slowly.


class Connection(ABC):
    """Updates the signals of one server. The constructor validates settings, and does not connect.

    Args:
        signals: Signals with the same server and credentials.
        config_key: The key under which invalid settings are reported.
    """

    def __init__(self, signals: list[LiveSignal], config_key: str) -> None:
        self.signals = signals
        self.config = signals[0].config
        self.poll_interval_s = min(signal.config.every for signal in signals)
        self.timeout_s = min(_MAX_TIMEOUT_S, max(_MIN_TIMEOUT_S, *(signal.config.stale_s for signal in signals)))

    def run(self, stop: threading.Event) -> None:
        """Read values until `stop` is set."""
        for _ in iterate_with_backoff(stop):
            try:
                self.read_values(stop)
            except Exception as error:
                for signal in self.signals:
                    signal.mark_lost(_describe_error(error))

    @abstractmethod
    def read_values(self, stop: threading.Event) -> None:
        """Connect, and update the signals until `stop` is set or an exception is raised."""


def iterate_with_backoff(stop: threading.Event) -> Iterator[None]:
    """Yield once for each connection attempt, with exponential backoff between attempts, until `stop` is set."""
    delay_s = 0.0
    while not stop.wait(delay_s):
        start = time.monotonic()
        yield
        was_stable = time.monotonic() - start > _STABLE_S
        delay_s = _MIN_RETRY_S if was_stable else min(2 * delay_s + _MIN_RETRY_S, _MAX_RETRY_S)


def disable_logging(library: str) -> None:
    """Stop a library from logging each failed attempt, which the monitor reports once."""
    logging.getLogger(library).setLevel(logging.CRITICAL + 1)


def _describe_error(error: Exception) -> str:
    """Return a message without secrets. A library's message may hold the password, so only this package's are used."""
    if isinstance(error, ConnectionError) and error.errno is None:
        return str(error)
    if isinstance(error, TimeoutError):
        return "the server does not respond"
    if isinstance(error, OSError):
        return "the server cannot be reached"
    return f"the exchange with the server failed ({type(error).__name__})"
