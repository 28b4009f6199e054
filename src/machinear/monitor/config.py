"""The schema and the reader of the monitor's settings file.

Validation errors name the key. They never repeat a value that may hold a password.
"""

import os
import re
import tomllib
import unicodedata
from difflib import get_close_matches
from pathlib import Path
from typing import Annotated, Any, Literal, Self, get_args
from urllib.parse import urlsplit

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from machinear.core import InputError
from machinear.io.files import PathLike, read_text
from machinear.io.timestamps import parse_duration
from machinear.monitor.context import addresses

MONITOR_NAME = "monitor"  # The sensor name of alarms about the store and the outputs.
NEVER_S = 1e8  # The longest duration that a setting accepts, about three years; "never" maps to it.

_STREAM_SCHEMES = ("rtsp", "rtsps", "http", "https")
_MIN_QUOTA_BYTES = 20_000_000  # Leaves space for the database's log and a few alarm clips.
_POLLED_STALE_S = 3.0  # Several polls at the default interval.
_PUBLISHED_STALE_S = 15.0  # MQTT publishers commonly send every 10 s or faster.
_INPUT_OF_OPTION = {"scale": "rpm", "names": "state", "when": "running", "above": "running"}


def _parse_seconds(value: Any) -> Any:
    if not isinstance(value, str):
        return value
    duration_s = parse_duration(f"{value}s" if value[-1:].isdigit() else value)
    if duration_s is None:
        raise ValueError('give seconds, or a duration with its unit, such as "90s", "10min" or "2h"')
    return duration_s


def _parse_never(value: Any) -> Any:
    return NEVER_S if isinstance(value, str) and value.strip().lower() == "never" else value


def _expand_variables(text: str) -> str:
    def get_variable(match: re.Match[str]) -> str:
        if match[1] not in os.environ:
            raise ValueError(f"the environment variable {match[1]} is not set")
        return os.environ[match[1]]

    return re.sub(r"\$\{(\w+)\}", get_variable, text)


def _resolve_path(path: Path, info: ValidationInfo) -> Path:
    """Return `path` made absolute from the settings file's directory, which is the validation context."""
    return Path(os.path.abspath((info.context or Path()) / os.path.expanduser(path)))


def _require_file(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{path} is not a file")
    return path


def _wrap_in_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _format_scalar(value: Any) -> Any:
    return str(value) if isinstance(value, int | float) else value


Seconds = Annotated[float, BeforeValidator(_parse_seconds), Field(ge=0, le=NEVER_S)]
Secret = Annotated[str, AfterValidator(_expand_variables)]
AbsolutePath = Annotated[Path, AfterValidator(_resolve_path)]
File = Annotated[AbsolutePath, AfterValidator(_require_file)]
Port = Annotated[int, Field(ge=1, le=65535)]
Scalar = Annotated[str, BeforeValidator(_format_scalar)]


class Section(BaseModel):
    """An immutable table of the settings file, which rejects unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, hide_input_in_errors=True)


class ServerConfig(Section):
    """The address, credentials and certificates with which the monitor connects to a server."""

    url: Secret
    username: str | None = None
    password: Secret | None = None
    ca_file: File | None = None
    cert_file: File | None = None
    key_file: File | None = None

    @property
    def credentials(self) -> tuple[str, str]:
        """The username and password, from their keys or else from `url`. Either may be empty."""
        username, password = addresses.parse_credentials(self.url)
        return self.username or username, self.password or password


class InputConfig(ServerConfig):
    """One value on a controller, written as its address alone or as a table with `url`."""

    scale: Annotated[float, Field(gt=0)] = 1.0
    names: dict[str, str] = Field(default_factory=dict)
    when: Annotated[list[Scalar], BeforeValidator(_wrap_in_list), Field(min_length=1)] | None = None
    above: Annotated[float, Field(ge=0)] | None = None
    every: Annotated[Seconds, Field(ge=0.05, le=3600)] = 0.5
    stale: Annotated[Seconds, BeforeValidator(_parse_never)] | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_shorthand(cls, value: Any) -> Any:
        if not isinstance(value, str | dict | cls):
            raise ValueError('give the address to read it from, such as "opc.tcp://plc:4840#ns=2;s=Spindle.Speed"')
        return {"url": value} if isinstance(value, str) else value

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        return addresses.validate_input_url(url)

    @model_validator(mode="after")
    def _validate_options(self) -> Self:
        scheme = urlsplit(self.url).scheme
        files = (self.ca_file, self.cert_file, self.key_file)
        if self.when and self.above is not None:
            raise ValueError("give when or above, not both")
        if self.protocol != "mqtt" and not 1.5 * self.every <= self.stale_s < NEVER_S:
            raise ValueError(f"stale must be a duration of at least 1.5 times every ({self.every:g} s)")
        if any(files) and scheme not in ("opc.tcp", "mqtts", "https"):
            raise ValueError("certificates are given, so the url must start with opc.tcp://, mqtts:// or https://")
        if any(files) and scheme == "opc.tcp" and not all(files):
            raise ValueError("encryption needs cert_file, key_file, and the server's certificate as ca_file")
        if self.protocol == "modbus" and self.credentials[0]:
            raise ValueError("Modbus TCP has no authentication; remove the username")
        return self

    @property
    def protocol(self) -> str:
        """``opcua``, ``modbus``, ``mqtt`` or ``mtconnect``."""
        return addresses.PROTOCOLS[self.url.partition(":")[0]]

    @property
    def stale_s(self) -> float:
        """How long a value stays valid after the server last confirmed it."""
        default_s = _PUBLISHED_STALE_S if self.protocol == "mqtt" else max(_POLLED_STALE_S, 3 * self.every)
        return self.stale or default_s

    @property
    def redacted_url(self) -> str:
        """The address without its username and password."""
        return addresses.remove_credentials(self.url)


class ChatterConfig(Section):
    rpm: float | None = None
    teeth: int


class ValueLimits(Section):
    """The range of a regressor's value outside which it raises an alarm."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _validate_range(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("give min, max or both")
        if self.min is not None and self.max is not None and self.min >= self.max:
            raise ValueError(f"min must be below max, got {self.min:g} and {self.max:g}")
        return self


class SensorOptions(Section):
    """The keys that both ``[defaults]`` and ``[[sensor]]`` accept."""

    area: Annotated[str, Field(max_length=64)] | None = None
    models: Annotated[list[File], BeforeValidator(_wrap_in_list), Field(default_factory=list)]
    chatter: ChatterConfig | None = None
    channel: int | str | None = None
    log: File | None = None
    units: bool = False
    threshold: Annotated[float, Field(gt=0)] | None = None
    limits: dict[str, ValueLimits] = Field(default_factory=dict)
    rate_hz: Annotated[int, Field(ge=1000, le=1_000_000)] | None = None
    ca_file: File | None = None
    timeout: Annotated[Seconds, Field(ge=1)] | None = None
    every: Annotated[Seconds, Field(ge=0.05, le=60)] | None = None
    learn: Annotated[Seconds, Field(ge=30)] = 600.0
    learn_task: Literal["detector", "cycle"] = "detector"
    alarm_on: Annotated[list[str], BeforeValidator(_wrap_in_list)] | None = None
    on_delay: Seconds | None = None
    off_delay: Seconds = 30.0
    hysteresis: Annotated[float, Field(ge=0, le=0.5)] = 0.1
    wear: bool = True
    wear_baseline: Annotated[int, Field(ge=8, le=5000)] = 200
    rpm: InputConfig | None = None
    state: InputConfig | None = None
    running: InputConfig | None = None

    @field_validator("area")
    @classmethod
    def _normalize_area(cls, area: str | None) -> str | None:
        return " ".join(unicodedata.normalize("NFC", area or "").split()) or None

    @field_validator("channel", mode="before")
    @classmethod
    def _validate_channel(cls, channel: Any) -> Any:
        if isinstance(channel, str) and channel.strip().isdecimal():
            channel = int(channel)
        if not (isinstance(channel, str) or (type(channel) is int and channel >= 1)):
            raise ValueError("give a number from 1, or the name of a logger's channel")
        return channel

    @field_validator("rpm", "state", "running")
    @classmethod
    def _validate_input_options(cls, config: InputConfig | None, info: ValidationInfo) -> InputConfig | None:
        for option, input_name in _INPUT_OF_OPTION.items():
            if config and option in config.model_fields_set and input_name != info.field_name:
                raise ValueError(f"{option} applies only to {input_name}")
        return config

    @property
    def inputs(self) -> dict[str, InputConfig]:
        """The configured live inputs, by key."""
        inputs = {"rpm": self.rpm, "state": self.state, "running": self.running}
        return {key: config for key, config in inputs.items() if config}


class SensorConfig(SensorOptions):
    """One ``[[sensor]]`` table, with the values of ``[defaults]`` filled in unless `defaults` is false."""

    name: str
    source: Secret
    defaults: bool = True

    @field_validator("name")
    @classmethod
    def _validate_name(cls, name: str) -> str:
        name = unicodedata.normalize("NFC", name)
        if not re.fullmatch(r"\w([\w .-]{0,62}\w)?", name) or name.casefold() == MONITOR_NAME:
            raise ValueError(
                f"use up to 64 letters, digits, spaces, dots and dashes, and not the name {MONITOR_NAME!r}"
            )
        return name

    @field_validator("source")
    @classmethod
    def _validate_source(cls, source: str, info: ValidationInfo) -> str:
        scheme, _, location = source.strip().partition(":")
        scheme = scheme.lower()
        location = location.strip()
        if scheme not in (*_STREAM_SCHEMES, "device", "folder", "file") or not location:
            raise ValueError("start it with device:, rtsp://, http://, https://, folder: or file:")
        if scheme in _STREAM_SCHEMES:
            addresses.validate_url(source.strip())
        elif scheme != "device":
            location = str(_resolve_path(Path(location), info))
            if scheme == "file" and not os.path.exists(location):
                raise ValueError(f"{location} does not exist")
        return f"{scheme}:{location}"

    @model_validator(mode="after")
    def _validate_recording_options(self) -> Self:
        if self.is_live and (self.units or self.log or isinstance(self.channel, str)):
            raise ValueError("units, log and a channel's name are for recordings, so they need folder: or file:")
        return self

    @property
    def is_live(self) -> bool:
        return self.kind in ("device", "stream")

    @property
    def is_replay(self) -> bool:
        return self.kind == "file"

    @property
    def kind(self) -> str:
        """``device``, ``stream``, ``folder`` or ``file``."""
        scheme = self.source.partition(":")[0]
        return "stream" if scheme in _STREAM_SCHEMES else scheme

    @property
    def location(self) -> str:
        """The device's name, the stream's URL or the absolute path."""
        return self.source if self.kind == "stream" else self.source.partition(":")[2]

    @property
    def redacted_source(self) -> str:
        """The source without secrets. A URL ends at its host, since cameras also take passwords in the path."""
        if self.kind != "stream":
            return self.source
        url = urlsplit(addresses.remove_credentials(self.source))
        return f"{url.scheme}://{url.netloc}"


class MqttConfig(ServerConfig):
    topic: Annotated[str, Field(pattern=r"^[^#+$\x00][^#+\x00]*$")] = "machinear"
    rows: bool = True
    timeout: Annotated[Seconds, Field(ge=1, le=3600)] = 15.0

    @field_validator("url")
    @classmethod
    def _validate_url(cls, url: str) -> str:
        if not url.startswith(("mqtt://", "mqtts://")):
            raise ValueError("start it with mqtt://, or with mqtts:// for TLS")
        return addresses.validate_url(url)

    @model_validator(mode="after")
    def _validate_tls(self) -> Self:
        if (self.ca_file or self.cert_file) and not self.url.startswith("mqtts:"):
            raise ValueError("certificates are given, so the url must start with mqtts://")
        return self


class NotifyConfig(Section):
    urls: Annotated[list[Secret], BeforeValidator(_wrap_in_list)]
    remind: Annotated[Seconds, Field(ge=1)] = 4 * 3600.0


class ListenerConfig(Section):
    """The address on which the monitor serves a protocol."""

    host: str = "127.0.0.1"
    port: Port


class PrometheusConfig(ListenerConfig):
    port: Port = 9747


class WebConfig(ListenerConfig):
    port: Port = 8000
    token: Secret | None = None
    tokens: dict[str, Secret] = Field(default_factory=dict)


class OpcUaConfig(ListenerConfig):
    port: Port = 4840
    username: Annotated[str, Field(min_length=1)] | None = None
    password: Secret | None = None
    cert_file: File | None = None
    key_file: File | None = None

    @model_validator(mode="after")
    def _validate_access(self) -> Self:
        if bool(self.cert_file) != bool(self.key_file):
            raise ValueError("give both cert_file and key_file, or neither to have them generated")
        if self.username and self.password:
            return self
        if self.host.lower() not in ("127.0.0.1", "::1", "localhost"):
            raise ValueError("other computers can reach this host, so give both a username and a password")
        if self.username or self.password is not None:
            raise ValueError("give both a username and a password")
        return self


class Config(Section):
    """The whole settings file."""

    store: AbsolutePath
    quota: ByteSize = ByteSize(2_000_000_000)
    keep_sound: Literal["no speech", "all", "none"] = "no speech"
    defaults: SensorOptions | None = None
    sensor: Annotated[list[SensorConfig], Field(min_length=1)]
    mqtt: MqttConfig | None = None
    prometheus: PrometheusConfig | None = None
    notify: NotifyConfig | None = None
    opcua: OpcUaConfig | None = None
    web: WebConfig | None = None

    @field_validator("keep_sound", mode="before")
    @classmethod
    def _normalize_keep_sound(cls, value: Any) -> str:
        text = re.sub(r"[\s_-]+", " ", str(value).strip().lower())
        if text in ("true", "yes", "on", "1"):
            return "no speech"
        return "none" if text in ("false", "no", "off", "0") else text

    @field_validator("quota")
    @classmethod
    def _validate_quota(cls, quota: ByteSize) -> ByteSize:
        if quota < _MIN_QUOTA_BYTES:
            raise ValueError(f'give at least "20MB", with its unit, got {quota:d} bytes')
        return quota

    @field_validator("sensor", mode="before")
    @classmethod
    def _apply_defaults(cls, sensors: Any, info: ValidationInfo) -> Any:
        """Add each key of ``[defaults]`` that a sensor omits. Invalid defaults are reported once, and not applied."""
        defaults = info.data.get("defaults")
        if not defaults or not isinstance(sensors, list):
            return sensors
        values = {key: getattr(defaults, key) for key in defaults.model_fields_set}
        return [
            values | sensor if isinstance(sensor, dict) and sensor.get("defaults", True) is True else sensor
            for sensor in sensors
        ]

    @field_validator("sensor")
    @classmethod
    def _validate_sensors(cls, sensors: list[SensorConfig], info: ValidationInfo) -> list[SensorConfig]:
        names = [sensor.name.casefold() for sensor in sensors]
        for sensor in sensors:
            if names.count(sensor.name.casefold()) > 1:
                raise ValueError(f"two sensors have the name {sensor.name!r}")
            if sensor.kind == "folder" and "store" in info.data and info.data["store"].is_relative_to(sensor.location):
                raise ValueError(f"the directory that {sensor.name!r} watches contains the store; move the store")
        return sensors


def read_config(path: PathLike) -> Config:
    """Read a TOML settings file. Relative paths in it are resolved from the file's directory.

    Raises:
        InputError: If the file is not TOML or has invalid settings. The message has one line for each invalid key.
    """
    text = read_text(path).removeprefix("\ufeff")
    try:
        values = tomllib.loads(text)
    except (ValueError, RecursionError) as error:
        hint = "Text needs straight quotes, and a Windows path single ones: 'C:\\sound'."
        raise InputError(f"{path} is not valid TOML: {error}. {hint}") from None
    try:
        return Config.model_validate(values, context=Path(path).parent)
    except ValidationError as error:
        raise InputError("\n  ".join([f"{path} has invalid settings:", *map(_format_error, error.errors())])) from None


def _format_error(error: Any) -> str:
    """Return one pydantic error as ``key: reason``, with list indices counted from 1."""
    location = error["loc"]
    key = "".join(f"[{part + 1}]" if isinstance(part, int) else f".{part}" for part in location)[1:]
    if error["type"] == "extra_forbidden":
        return f"{key}: {_explain_unknown_key(location)}"
    if error["type"] == "missing":
        return f"{key}: this key is required."
    if key == "sensor" and error["type"] == "list_type":
        return "sensor: start each sensor with [[sensor]], in double brackets."
    if key == "defaults" and error["type"] == "model_type":
        return "defaults: start the table with [defaults], in single brackets."
    return f"{key}: {error['msg'].removeprefix('Value error, ')}."


def _explain_unknown_key(location: tuple[Any, ...]) -> str:
    *parents, name = location
    section: Any = Config
    for parent in parents:
        if parent in section.model_fields:  # List indices and dictionary keys do not select a type.
            types = get_args(section.model_fields[parent].annotation)
            section = next(member for member in types if issubclass(member, Section))
    if section is not Config and name in Config.model_fields:
        return "this key belongs at the top of the file, above every [section]."
    if section is SensorOptions and name in SensorConfig.model_fields:
        return "this key belongs in each [[sensor]]."
    matches = get_close_matches(name.lower(), section.model_fields, 1)
    advice = f"Did you mean {matches[0]}?" if matches else f"Valid keys: {', '.join(section.model_fields)}."
    return f"there is no such key. {advice}"
