"""Shared sound cards. An ALSA device cannot be opened twice, so one capture feeds every sensor on a card."""

import queue
import re
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from machinear.core import Array, InputError
from machinear.monitor.sources.microphone import MAX_QUEUED_BLOCKS, iter_blocks, open_microphone, receive_message

_CAPTURE_TIMEOUT_S = 3600.0  # Effectively none, since each subscriber has a timeout.
_JOIN_TIMEOUT_S = 5.0  # Allowed for a capture to release its device.


class _Request(NamedTuple):
    name: str
    rate_hz: int | None
    channel: int | None


class _SoundCard:
    """One capture, which lasts while it has subscribers. Each gets the blocks, and an error message at the end."""

    def __init__(self, name: str, rate_hz: int | None, channel_count: int) -> None:
        self.requested_rate_hz = rate_hz
        self.channel_count = channel_count
        self.rate_hz = 0
        self.last_block_time = time.monotonic()
        self.subscribers: tuple[queue.Queue[Any], ...] = ()
        self.opened = threading.Event()
        self.stop = threading.Event()
        self.thread = threading.Thread(target=self._capture, args=(name,), daemon=True)
        self._names = {name}

    def matches_name(self, name: str) -> bool:
        """Return whether sounddevice would select this card for `name`."""
        pattern = ".*".join(map(re.escape, name.split()))
        return any(re.search(pattern, known_name, re.IGNORECASE) for known_name in tuple(self._names))

    def can_serve(self, request: _Request) -> bool:
        has_rate = (request.rate_hz or 0) <= (self.requested_rate_hz or self.rate_hz)
        return has_rate and (request.channel or 1) <= self.channel_count

    def _capture(self, name: str) -> None:
        reason = "the microphone is reopened for another sensor"
        microphone = open_microphone(name, self.requested_rate_hz, self.channel_count, _CAPTURE_TIMEOUT_S, self.stop)
        try:
            with microphone as (device, blocks):
                self.rate_hz = device["rate_hz"]
                self._names.add(device["name"])
                self.opened.set()
                for block in blocks:
                    self.last_block_time = time.monotonic()
                    for subscriber in self.subscribers:
                        try:
                            subscriber.put_nowait(block)
                        except queue.Full:
                            _send_error(subscriber, "this computer is too slow for the microphone")
        except InputError as error:
            if not self.stop.is_set():
                reason = str(error)
        finally:
            self.stop.set()
            for subscriber in self.subscribers:
                _send_error(subscriber, reason)
            self.opened.set()


def _send_error(subscriber: queue.Queue[Any], reason: str) -> None:
    with suppress(queue.Empty):
        while subscriber.full():
            subscriber.get_nowait()
    subscriber.put_nowait(reason)


class SoundCardPool:
    """The open sound cards.

    Args:
        requests: Each sensor's ``(name, rate_hz, channel)``, so that a card is opened once with settings for all.
    """

    def __init__(self, requests: Sequence[tuple[str, int | None, int | None]] = ()) -> None:
        self._requests = {_Request(*request) for request in requests}
        self._lock = threading.Lock()
        self._cards: list[_SoundCard] = []

    @contextmanager
    def open_capture(
        self, name: str, rate_hz: int | None, channel: int | None, timeout_s: float, stop: threading.Event
    ) -> Iterator[tuple[int, Iterator[Array]]]:
        """Yield a microphone's sample rate and its ``(frames, channels)`` blocks. Failures raise `InputError`."""
        messages = queue.Queue[Any](MAX_QUEUED_BLOCKS)
        card = self._subscribe(_Request(name, rate_hz, channel), messages)
        try:
            while not (card.opened.wait(0.1) or stop.is_set()):
                pass
            if not card.rate_hz:
                receive_message(messages, timeout_s, stop)  # Raises the reason why it did not open.
            yield card.rate_hz, iter_blocks(messages, timeout_s, stop)
        finally:
            with self._lock:
                card.subscribers = tuple(other for other in card.subscribers if other is not messages)
                is_frozen = time.monotonic() - card.last_block_time >= 0.9 * timeout_s
                if is_frozen or not card.subscribers:
                    card.stop.set()
            if card.stop.is_set():
                card.thread.join(_JOIN_TIMEOUT_S)

    def _subscribe(self, request: _Request, messages: queue.Queue[Any]) -> _SoundCard:
        with self._lock:
            self._requests.add(request)
            self._cards = [card for card in self._cards if not card.stop.is_set()]
            existing = next((card for card in self._cards if card.matches_name(request.name)), None)
            if existing and existing.can_serve(request):
                existing.subscribers += (messages,)
                return existing
            requests = [
                other
                for other in self._requests
                if other.name == request.name or (existing and existing.matches_name(other.name))
            ]
            rate_hz = max(other.rate_hz or 0 for other in requests) or None
            card = _SoundCard(request.name, rate_hz, max(other.channel or 1 for other in requests))
            card.subscribers = (messages,)
            self._cards.append(card)
            if existing:
                existing.stop.set()
                existing.thread.join(_JOIN_TIMEOUT_S)
            card.thread.start()
            return card
