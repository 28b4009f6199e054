"""Parsing of server and input addresses.

Each parser raises `ValueError` with the expected syntax. The message omits the address, which may hold a password.
"""

import re
from dataclasses import dataclass
from urllib.parse import unquote, urlsplit

PROTOCOLS = {
    "opc.tcp": "opcua",
    "modbus": "modbus",
    "mqtt": "mqtt",
    "mqtts": "mqtt",
    "mtconnect": "mtconnect",
    "http": "mtconnect",
    "https": "mtconnect",
}
MODBUS_FORMATS = {"int16": ">h", "uint16": ">H", "int32": ">i", "uint32": ">I", "float32": ">f", "float64": ">d"}

_TABLE_OF_PREFIX = {"0": "coil", "1": "discrete", "3": "input", "4": "holding"}
_REGISTER_PATTERN = re.compile(
    r"(?:(?P<table>coil|discrete|input|holding):(?P<address>\d+)|(?P<prefix>[0134])(?P<number>\d{4,5}))"
    rf"(?:\.(?P<bit>\d+)|:(?P<type>{'|'.join(MODBUS_FORMATS)})(?P<swapped>:swapped)?)?"
)
_NODE_PATTERN = re.compile(r"(?:nsu=(?P<uri>[^;]+);|ns=(?P<index>\d+);)?(?P<id>i=(?P<number>\d+)|[sgb]=.+)")
_MTCONNECT_PORT = 5000  # The reference agent's default.


@dataclass(frozen=True, slots=True)
class Register:
    """The location of a Modbus value. `address` counts from 0, and `is_swapped` puts the low word first."""

    unit: int
    table: str
    address: int
    type: str | None
    bit: int | None
    is_swapped: bool


def validate_url(url: str) -> str:
    """Return `url` if it has a host and no unescaped character splits its password."""
    try:
        parts = urlsplit(url)
        is_valid = parts.hostname and parts.port != 0 and "@" not in parts.path + parts.query + parts.fragment
    except ValueError:
        is_valid = False
    if not is_valid:
        raise ValueError("this is not a valid address. In a password write / as %2F, ? as %3F, # as %23 and @ as %40")
    return url


def validate_input_url(url: str) -> str:
    """Return the address of a live input, stripped and with its scheme in lower case."""
    scheme, separator, remainder = url.strip().partition("://")
    protocol = PROTOCOLS.get(scheme.lower())
    if not protocol:
        raise ValueError("start it with opc.tcp://, modbus://, mqtt://, mqtts:// or mtconnect://")
    url = scheme.lower() + separator + remainder
    validate_url(url.partition("#")[0] if protocol == "opcua" else url)  # A node id may contain "@".
    parsers = {"opcua": parse_node, "modbus": parse_register, "mqtt": parse_topic, "mtconnect": parse_data_item}
    parsers[protocol](url)
    return url


def parse_credentials(url: str) -> tuple[str, str]:
    """Return the username and password in `url`. Either may be empty."""
    parts = urlsplit(url)
    return unquote(parts.username or ""), unquote(parts.password or "")


def remove_credentials(url: str) -> str:
    """Return `url` without its username and password."""
    authority = urlsplit(url).netloc
    return url.replace(f"//{authority}", f"//{authority.rpartition('@')[2]}", 1)


def parse_register(url: str) -> Register:
    """Return the register that a ``modbus://`` address names."""
    parts = urlsplit(url)
    unit = parts.path.strip("/") or "1"
    match = _REGISTER_PATTERN.fullmatch(parts.fragment.strip().lower())
    if match and re.fullmatch(r"[0-9]{1,3}", unit) and int(unit) < 256:
        table = match["table"] or _TABLE_OF_PREFIX[match["prefix"]]
        address = int(match["address"]) if match["table"] else int(match["number"]) - 1
        bit = int(match["bit"]) if match["bit"] else None
        has_suffix = bit is not None or match["type"]
        if 0 <= address < 2**16 and (bit or 0) < 16 and (table in ("input", "holding") or not has_suffix):
            return Register(int(unit), table, address, match["type"], bit, bool(match["swapped"]))
    raise ValueError(
        "write it as modbus://HOST/UNIT#holding:100, with input, coil or discrete for holding, or as #40101; "
        f"add .BIT, or one of :{', :'.join(MODBUS_FORMATS)} and then :swapped if the low word comes first"
    )


def parse_node(url: str) -> tuple[str | int, str]:
    """Return an OPC UA node's namespace, as a URI or an index, and its identifier, such as ``s=Speed``.

    The syntax is that of OPC 10000-6: the index is a UInt16, and a numeric identifier a UInt32.
    """
    match = _NODE_PATTERN.fullmatch(url.partition("#")[2].strip())
    if not match:
        raise ValueError("end it with # and the node's id, such as opc.tcp://plc:4840#ns=2;s=Spindle.Speed")
    index = int(match["index"] or 0)
    if index >= 2**16 or int(match["number"] or 0) >= 2**32:
        raise ValueError(f"in the node's id, ns must be below {2**16} and i below {2**32}")
    return match["uri"] or index, match["id"]


def parse_topic(url: str) -> tuple[str, list[str]]:
    """Return an MQTT topic, and the path of keys to the value in a JSON payload."""
    parts = urlsplit(url)
    topic = unquote(parts.path[1:]) or parts.fragment
    field = parts.fragment if parts.path[1:] else ""
    if not topic or topic.endswith("/") or re.search(r"[#+\x00]", topic) or parts.query:
        raise ValueError("write it as mqtt://HOST/TOPIC, with no wildcard, and add #FIELD if the messages are JSON")
    if topic.startswith("spBv1.0/") and not topic.startswith("spBv1.0/STATE/"):  # Only STATE messages are JSON.
        raise ValueError("Sparkplug B payloads are not supported; give a topic with text or JSON, or use OPC UA")
    return topic, field.split(".") if field else []


def parse_data_item(url: str) -> tuple[str, str]:
    """Return the URL of an MTConnect agent's ``current`` request, and the id or name of a data item."""
    parts = urlsplit(url)
    if not parts.fragment.strip():
        raise ValueError("end it with # and a data item's id or name, such as mtconnect://agent:5000/Mill#Srpm")
    path = re.sub(r"(/(current|probe|sample))?/?$", "", parts.path).replace(" ", "%20")
    authority = parts.netloc
    if parts.scheme == "mtconnect" and not parts.port:
        authority += f":{_MTCONNECT_PORT}"
    return f"{parts.scheme.replace('mtconnect', 'http')}://{authority}{path}/current", unquote(parts.fragment.strip())
