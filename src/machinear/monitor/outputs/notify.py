"""Notification of users about alarms, through Apprise."""

import hashlib
import json
import threading
import time
from collections.abc import Sequence
from functools import cache
from typing import Any

import apprise

from machinear.core import InputError, Row
from machinear.io.timestamps import format_iso_time
from machinear.monitor.outputs.base import Message, Outbox, Output
from machinear.monitor.store.writer import StoreWriter

_MIN_RETRY_S = 1.0
_MAX_RETRY_S = 120.0  # Stays below the rate limits of mail servers.
_POLL_S = 0.2  # How soon a stop request is noticed.
# Keys of a stored message that are not passed to Apprise.
_ALARM_ID_KEY = "alarm"
_RECIPIENT_IDS_KEY = "told"
# The attributes in which Apprise's on-call services hold the key that ties a resolution to its incident.
_INCIDENT_KEY_ATTRIBUTES = ("dedup", "entity_id", "alias", "external_id", "thirdparty")


def create_notifiers(urls: Sequence[str]) -> list[Notifier]:
    """Return one output for each recipient of each URL, since Apprise fails as a whole if one recipient does."""
    services_by_url = [_split_recipients(url, number) for number, url in enumerate(urls, 1)]
    group = _RecipientGroup([recipient_id for services in services_by_url for recipient_id in services])
    return [
        Notifier(service, url_number, recipient_number if len(services) > 1 else None, recipient_id, group)
        for url_number, services in enumerate(services_by_url, 1)
        for recipient_number, (recipient_id, service) in enumerate(services.items(), 1)
    ]


def _split_recipients(url: str, url_number: int) -> dict[str, Any]:
    """Return one service for each recipient, including cc and bcc, under an id that holds no secret."""
    service: Any = apprise.Apprise.instantiate(url)
    if service is None:
        raise InputError(f"notify.urls[{url_number}]: Apprise cannot parse this address. See its list of services.")
    options = apprise.plugins.url_to_dict(url) or {}
    targets = options.get("targets") or []
    if hasattr(service, "cc"):  # Mail: only the service has separated the addresses from their display names.
        targets = [target if isinstance(target, str) else target[-1] for target in getattr(service, "targets", ())]
    copies = [address for key in ("cc", "bcc") for address in sorted(getattr(service, key, None) or ())]
    if copies:
        options |= {"cc": None, "bcc": None}
    recipients = targets + copies if copies or len(service) > 1 else []
    services: dict[str, Any] = {
        target: apprise.Apprise.instantiate(options | {"targets": [target]}) for target in recipients
    }
    if len(services) < 2 or None in services.values():
        services = {" ".join(targets): service}
    for recipient_service in services.values():
        if _find_incident_attributes(recipient_service) and not options.get("action"):
            recipient_service.action = "map"  # Otherwise some services open an incident for a cleared alarm.
    server = (options.get("host"), options.get("port"), None if targets else options.get("fullpath"))
    return {hashlib.sha256(repr((server, target)).encode()).hexdigest()[:8]: services[target] for target in services}


def _find_incident_attributes(service: Any) -> list[str]:
    """Return the attributes that identify an incident, or none if `service` is not an on-call service."""
    if "map" not in service.template_args.get("action", {}).get("values", ()):
        return []
    attributes = [name for name in _INCIDENT_KEY_ATTRIBUTES if hasattr(service, name)]
    # For Opsgenie and Jira, Apprise closes every alert of the entity, if one is given.
    return [*attributes, "entity"] if getattr(service, "entity", None) else attributes


class _RecipientGroup:
    """The ids of all recipients, and the notifications that were queued before any recipient claimed them."""

    def __init__(self, ids: list[str]) -> None:
        self.ids = ids
        self.read_queued = cache(
            lambda writer: writer.query("SELECT * FROM outbox WHERE output LIKE 'notify-%' ORDER BY id")
        )


class Notifier(Output):
    """One recipient, named by its position in the settings, since its URL is a secret.

    Its messages are queued under `recipient_id`, so that they follow it when its position changes.
    """

    def __init__(
        self, service: Any, url_number: int, recipient_number: int | None, recipient_id: str, group: _RecipientGroup
    ) -> None:
        self._url_name = self.name = f"notify-{url_number}"
        self._description = f"notify.urls[{url_number}]"
        if recipient_number:
            self.name += f".{recipient_number}"
            self._description = f"recipient {recipient_number} of {self._description}"
        self._id = recipient_id
        self._group = group
        self._service = service
        self._key_prefixes = {
            name: getattr(service, name) or "machinear" for name in _find_incident_attributes(service)
        }
        self._apprise = apprise.Apprise(service)

    def attach_store(self, writer: StoreWriter) -> None:
        """Also claim this recipient's messages from its former position, and those of a recipient that it replaces."""
        self.outbox = Outbox(f"{self._url_name}/{self._id}", writer)
        ids = self._group.ids
        claimed = []
        for record in self._group.read_queued(writer):
            url_name, _, recipient_id = record["output"].partition("/")
            content = json.loads(record["message"])
            has_moved = recipient_id == self._id and url_name != self._url_name and ids.count(recipient_id) == 1
            is_new = self._id not in content.get(_RECIPIENT_IDS_KEY, ())
            if has_moved or (is_new and url_name == self._url_name and recipient_id not in ids):
                if content not in claimed:
                    claimed.append(content)
                    self.outbox.put(content, urgent=True)
                writer.delete_message(record["id"])

    def publish_alarm(self, event: str, alarm: Row, notify_users: bool) -> None:
        if not notify_users or alarm["rule"] == self.name:
            return
        summary = {"cleared": "cleared", "raised": "ALARM"}.get(event, "ALARM still active")
        if alarm["replay"]:
            summary += " (replay)"
        times = f"Since {format_iso_time(round(alarm['began']))}."
        if alarm["cleared"]:
            times += f" Cleared at {format_iso_time(round(alarm['cleared']))}."
        content = {
            "title": f"{alarm['sensor']}: {summary}",
            "body": f"{alarm['message']}\n{times} Sensor {alarm['sensor']}, rule {alarm['rule']}, id {alarm['id']}.",
            "notify_type": "success" if alarm["cleared"] else "failure",
            _ALARM_ID_KEY: alarm["id"],
            _RECIPIENT_IDS_KEY: self._group.ids,
        }
        self.outbox.put(content, urgent=True)

    def run(self, stop: threading.Event) -> None:
        pending: list[Message] = []
        retry_delay_s = _MIN_RETRY_S
        retry_time = 0.0
        failure_count = 0
        while not stop.is_set():
            is_due = bool(pending) and time.monotonic() >= retry_time
            new_message = self.outbox.take(0 if is_due else _POLL_S)
            if new_message:
                pending.append(new_message)
            elif not is_due:
                continue
            if self._deliver(pending, pending[0]):
                retry_delay_s = _MIN_RETRY_S
                retry_time = 0.0
                if not pending:
                    self.problem = ""
                continue
            self.problem = f"notifications to {self.name} ({self._description}) cannot be delivered"
            pending.extend(iter(lambda: self.outbox.take(0), None))
            # The service may be refusing only this message. Then it must delay only the later ones of its alarm.
            first_of_alarm = {message.content.get(_ALARM_ID_KEY): message for message in reversed(pending)}
            others = sorted(message for message in first_of_alarm.values() if message is not pending[0])
            failure_count += 1
            if others and self._deliver(pending, others[-1 if new_message else failure_count % len(others)]):
                retry_delay_s = _MIN_RETRY_S
            retry_time = time.monotonic() + retry_delay_s
            retry_delay_s = min(2 * retry_delay_s, _MAX_RETRY_S)

    def _deliver(self, pending: list[Message], message: Message) -> bool:
        """Send a message, and remove it from `pending` and the outbox if the service accepts it."""
        content = message.content
        for attribute, prefix in self._key_prefixes.items():
            setattr(self._service, attribute, f"{prefix}-{content.get(_ALARM_ID_KEY, message.id)}")
        is_sent = self._apprise.notify(content["body"], content["title"], content["notify_type"], body_format="text")
        if is_sent:
            pending.remove(message)
            self.outbox.mark_delivered(message.id)
        return bool(is_sent)
