"""Live inputs from an MTConnect agent, polled with the ``current`` request."""

import threading
import time
from contextlib import suppress
from xml.etree import ElementTree
from xml.etree.ElementTree import Element

from machinear.monitor.context.addresses import parse_data_item
from machinear.monitor.context.connection import Connection
from machinear.monitor.context.signals import LiveSignal
from machinear.monitor.sources.network import HttpClient, HttpStatusError, create_tls_context

_UNAVAILABLE = "UNAVAILABLE"
_MAX_RESPONSE_BYTES = 1 << 24  # Enough for an agent with hundreds of devices.
_MAX_SUGGESTIONS = 12  # Data items listed in one error message.
_HEADERS = {"Accept": "application/xml, text/xml", "Cache-Control": "no-cache"}


class MtConnectConnection(Connection):
    """Polls one agent, or one of its devices."""

    def __init__(self, signals: list[LiveSignal], config_key: str) -> None:
        super().__init__(signals, config_key)
        self._url = parse_data_item(self.config.url)[0]
        tls = create_tls_context(self.config.ca_file, self.config.cert_file, self.config.key_file, config_key)
        self._client = HttpClient(self._url, self.config.credentials, tls, self.timeout_s)
        self._creation_time = ""
        self._creation_time_changed = 0.0

    def read_values(self, stop: threading.Event) -> None:
        while not stop.is_set():
            streams = self._fetch_streams()
            for signal in self.signals:
                try:
                    signal.set_value(_find_value(streams, parse_data_item(signal.config.url)[1]))
                except LookupError as error:
                    signal.mark_lost(str(error))
            stop.wait(self.poll_interval_s)

    def _fetch_streams(self) -> Element:
        try:
            root = ElementTree.fromstring(self._client.fetch(self._url, _MAX_RESPONSE_BYTES, _HEADERS)[0])
        except HttpStatusError as error:
            with suppress(ElementTree.ParseError):
                _raise_agent_error(ElementTree.fromstring(error.body))
            raise
        except ElementTree.ParseError:
            raise ConnectionError("the response is not XML, so the server is not an MTConnect agent") from None
        _raise_agent_error(root)
        header = root.find("{*}Header")
        if _get_tag(root) != "MTConnectStreams" or header is None:
            raise ConnectionError("the response is not an MTConnectStreams document")
        # An observation's timestamp is that of its last change. Only the header shows that the response is new.
        creation_time = header.get("creationTime", "")
        if creation_time != self._creation_time:
            self._creation_time = creation_time
            self._creation_time_changed = time.monotonic()
        elif creation_time and time.monotonic() - self._creation_time_changed > self.timeout_s - 1:
            raise ConnectionError("the agent, or a proxy before it, repeats an old response")
        return root


def _raise_agent_error(root: Element) -> None:
    """Raise `ConnectionError` with the first error of an MTConnectError document."""
    if _get_tag(root) == "MTConnectError":
        for error in [*root.iterfind("{*}Errors/*"), *root.iterfind("{*}Error")]:
            message = " ".join(" ".join(error.itertext()).split())[:200]
            raise ConnectionError(f"the agent reports {error.get('errorCode') or _get_tag(error)}: {message}")


def _find_value(streams: Element, name: str) -> str:
    """Return the value of the data item with this id, or else this name, or else this element name."""
    observations = [
        (device, item)
        for device in streams.iterfind(".//{*}DeviceStream")
        for category in ("Samples", "Events")
        for item in device.iterfind(f".//{{*}}{category}/*")
    ]
    for get_name in (lambda item: item.get("dataItemId"), lambda item: item.get("name"), _get_tag):
        matches = [(device, item) for device, item in observations if get_name(item) == name]
        if matches:
            break
    if len(matches) != 1:
        common = [pair for pair in observations if _get_tag(pair[1]) in ("RotaryVelocity", "SpindleSpeed", "Execution")]
        ids = ", ".join(
            f"{item.get('dataItemId')} ({device.get('name')} {_get_tag(item)})"
            for device, item in (matches or common)[:_MAX_SUGGESTIONS]
        )
        reason = "several data items have this name" if matches else "the agent has no such data item"
        raise LookupError(f"{reason}; give an id, such as {ids}" if ids else reason)
    [(device, item)] = matches
    if _get_text(item) == _UNAVAILABLE or _is_superseded_by_outage(device, item):
        raise LookupError(f"the agent reports {_UNAVAILABLE}: it has lost the machine")
    return _get_text(item)


def _is_superseded_by_outage(device: Element, item: Element) -> bool:
    """Return whether the device became unavailable after the observation was made.

    UNAVAILABLE alone proves nothing: it is the initial value of Availability, and the reference agent leaves it so
    unless the adapter sets it or AutoAvailable is on.
    """
    availability = device.find(".//{*}Events/{*}Availability")
    if availability is None or _get_text(availability) != _UNAVAILABLE:
        return False
    return int(availability.get("sequence", 0)) > int(item.get("sequence", 0))


def _get_text(element: Element) -> str:
    return (element.text or "").strip()


def _get_tag(element: Element) -> str:
    """Return an element's name without its namespace, which changes with each version of the standard."""
    return element.tag.rpartition("}")[2]
