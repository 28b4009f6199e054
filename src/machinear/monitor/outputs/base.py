"""The interface of every output, and its persistent message queue."""

import json
import socket
import sqlite3
import threading
import time
from abc import ABC, abstractmethod
from collections import deque
from contextlib import suppress
from typing import NamedTuple

from machinear.core import InputError, Row
from machinear.monitor.config import ListenerConfig
from machinear.monitor.store.writer import StoreWriter

_MAX_IN_MEMORY = 2000  # Messages that are not urgent; older ones are read back from the store.
_PAGE_SIZE = 5000  # Messages read back at once.
_FLUSH_TIMEOUT_S = 2.0  # Several commit intervals of the store.


class Message(NamedTuple):
    """A queued message. Ids sort in the order of queueing."""

    id: str
    content: Row


class Outbox:
    """A queue that keeps messages in the store until they are delivered.

    Urgent messages, and the newest others, are also in memory, so that they go out if the store fails.
    """

    def __init__(self, name: str, writer: StoreWriter) -> None:
        self.name = name
        self._writer = writer
        self._changed = threading.Condition()
        self._urgent = deque(self._read_stored("urgent"))
        self._recent: deque[Message] = deque()
        self._backlog: deque[Message] = deque()
        [newest] = writer.query("SELECT max(id) AS id FROM outbox WHERE output = ?", name)
        # Messages with ids in (_last_loaded_id, _last_evicted_id] are only in the store.
        self._last_loaded_id = ""
        self._last_evicted_id = newest["id"] or ""
        self._serial = max(time.time_ns(), int(self._last_evicted_id[:20] or 0))
        self._in_flight_count = 0

    @property
    def is_empty(self) -> bool:
        """Whether every message has been delivered or deferred."""
        return not (self._in_flight_count or self._urgent or self._backlog or self._recent or self._has_evicted)

    @property
    def _has_evicted(self) -> bool:
        return self._last_loaded_id < self._last_evicted_id

    def put(self, content: Row, urgent: bool) -> None:
        """Queue a JSON-serialisable message."""
        with self._changed:
            self._serial += 1
            message = Message(self._format_id(), content)
            self._writer.enqueue_message(message.id, self.name, urgent, content)
            (self._urgent if urgent else self._recent).append(message)
            if len(self._recent) > _MAX_IN_MEMORY:
                self._last_evicted_id = self._recent.popleft().id
            self._changed.notify()

    def take(self, timeout_s: float) -> Message | None:
        """Return the next message, urgent ones first, or None after `timeout_s`. Call from one thread only."""
        if self._has_evicted and not self._urgent and not self._backlog:
            self._load_backlog()
        with self._changed:
            if not (self._urgent or self._backlog or self._has_evicted or self._recent):
                self._changed.wait(timeout_s)
            queue = self._urgent or (self._backlog if self._backlog or self._has_evicted else self._recent)
            if not queue:
                return None
            self._in_flight_count += 1
            message = queue.popleft()
            if queue is self._recent:
                self._last_loaded_id = message.id
            return message

    def mark_delivered(self, message_id: str) -> None:
        """Delete a message that `take` returned."""
        self._in_flight_count -= 1
        self._writer.delete_message(message_id)

    def mark_deferred(self) -> None:
        """Release a message that is not urgent. It stays in the store until `requeue_deferred` or the next start."""
        self._in_flight_count -= 1

    def requeue_deferred(self) -> None:
        """Queue all stored messages that are not urgent again. Call from the thread that calls `take`."""
        with self._changed:
            self._backlog.clear()
            self._recent.clear()
            self._last_loaded_id = ""
            self._last_evicted_id = self._format_id()

    def _format_id(self) -> str:
        return f"{self._serial:020}-{self.name}"

    def _load_backlog(self) -> None:
        last_id = self._last_evicted_id
        with suppress(sqlite3.Error):  # The store's alarm reports this.
            if self._writer.wait_until_flushed(_FLUSH_TIMEOUT_S):
                condition = "NOT urgent AND id > ? AND id <= ?"
                self._backlog += self._read_stored(condition, self._last_loaded_id, last_id, limit=_PAGE_SIZE)
                self._last_loaded_id = self._backlog[-1].id if len(self._backlog) == _PAGE_SIZE else last_id

    def _read_stored(self, condition: str, *parameters: str, limit: int = -1) -> list[Message]:
        query = f"SELECT id, message FROM outbox WHERE output = ? AND {condition} ORDER BY id LIMIT {limit}"
        records = self._writer.query(query, self.name, *parameters)
        return [Message(record["id"], json.loads(record["message"])) for record in records]


class Output(ABC):
    """A destination for messages. `attach_store` precedes `run`, and the ``publish_`` methods must not block.

    Attributes:
        problem: Why it cannot deliver, or an empty string. It becomes an alarm after `alarm_delay_s`.
    """

    name: str
    outbox: Outbox
    problem = ""
    alarm_delay_s = 30.0

    def attach_store(self, writer: StoreWriter) -> None:
        """Resume the messages that are queued in the store."""
        self.outbox = Outbox(self.name, writer)

    def check_startup(self) -> None:  # noqa: B027
        """Raise `InputError` if the output cannot start. This publishes nothing and disturbs no running monitor."""

    def publish_row(self, row: Row) -> None:  # noqa: B027
        """Publish a model's row."""

    def publish_state(self, status: Row) -> None:  # noqa: B027
        """Publish a change of a sensor's state."""

    @abstractmethod
    def publish_alarm(self, event: str, alarm: Row, notify_users: bool) -> None:
        """Publish a change of an alarm. `notify_users` is false for changes that only other systems need."""

    @abstractmethod
    def run(self, stop: threading.Event) -> None:
        """Deliver messages until `stop` is set."""


def require_bindable(config: ListenerConfig, config_key: str) -> None:
    """Raise `InputError` unless a server can listen on the configured host and port."""
    family = socket.AF_INET6 if ":" in config.host else socket.AF_INET
    try:
        socket.create_server((config.host, config.port), family=family).close()
    except (OSError, TypeError, UnicodeError) as error:
        raise InputError(f"{config_key}: {config.host}:{config.port} cannot be served: {error}.") from error
