"""Conversion between typed values and JSON, for model files and for the state that a monitor stores.

Deserialization follows type annotations, so stored data can build only the classes that the annotations name, and
every value is checked against its type. A dataclass may declare two class variables:

- ``tag``: a name that never changes. It is stored as ``"type"``, and selects the class within a union.
- ``stored_names``: ``{"python_name": "stored_name"}`` for each field that was renamed after a release.

A field that is absent from the data takes its default, so a new field with a default needs no migration.
"""

import dataclasses
import io
import math
from collections import deque
from enum import Enum
from functools import cache
from types import NoneType
from typing import Any, Literal, TypeAliasType, TypeVar, Union, get_args, get_origin, get_type_hints

import numpy as np

from machinear.core import Array, InputError
from machinear.features.base import Extractor
from machinear.features.stored import STORED_EXTRACTORS, import_extractor_class

type Members = dict[str, bytes]
"""The binary members of a model file, by name."""
type _Bindings = dict[TypeVar, Any]

CORRUPTION_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    EOFError,
    MemoryError,
)
"""The exceptions that building an object from corrupt data can raise."""


def serialize(value: Any, members: Members | None = None, name: str = "") -> Any:
    """Return `value` as JSON-compatible data.

    Args:
        value: A scalar, enum or array, or a dataclass, named tuple, tuple, list, deque or dict of these.
        members: If given, arrays and ONNX bytes are added to it, and the data holds their names. Otherwise arrays
            are stored inline.
        name: The prefix of the members' names.
    """
    if dataclasses.is_dataclass(value):
        data = {"type": value.tag} if hasattr(value, "tag") else {}
        for stored_name, python_name in get_field_names(value.__class__).items():
            data[stored_name] = serialize(getattr(value, python_name), members, f"{name}.{stored_name}")
        return data
    match value:
        case Enum():
            return value.value
        case np.generic():
            return value.item()
        case np.ndarray() if members is None:
            return {"dtype": value.dtype.name, "shape": list(value.shape), "values": value.ravel().tolist()}
        case np.ndarray() if members is not None:
            buffer = io.BytesIO()
            np.save(buffer, value, allow_pickle=False)
            members[f"{name}.npy"] = buffer.getvalue()
            return f"{name}.npy"
        case bytes() if members is not None:
            members[f"{name}.onnx"] = value
            return f"{name}.onnx"
        case tuple() | list() | deque():
            return [serialize(item, members, f"{name}.{index}") for index, item in enumerate(value)]
        case dict():
            return {str(serialize(key)): serialize(item, members, f"{name}.{key}") for key, item in value.items()}
    return value


def deserialize(data: Any, annotation: Any, members: Members | None = None) -> Any:
    """Return the value of type `annotation` that `serialize` turned into `data`.

    Args:
        data: Parsed JSON.
        annotation: A type such as ``Alarm``, ``list[Alarm]``, ``Filter[Sign] | None`` or a ``type`` alias.
        members: As for `serialize`. If given, numbers must also be finite.

    Raises:
        Exception: One of `CORRUPTION_ERRORS`, if `data` does not match `annotation`.
    """
    return _deserialize(data, annotation, members, {})


@cache
def get_field_names(cls: Any) -> dict[str, str]:
    """Return ``{stored_name: python_name}`` for the constructor fields of a dataclass."""
    renames: dict[str, str] = {}
    for base in reversed(cls.__mro__):
        renames |= vars(base).get("stored_names", {})
    return {renames.get(field.name, field.name): field.name for field in dataclasses.fields(cls) if field.init}


_get_annotations = cache(get_type_hints)


def _deserialize(data: Any, annotation: Any, members: Members | None, bindings: _Bindings) -> Any:
    annotation = _resolve(annotation, bindings)
    origin = get_origin(annotation) or annotation
    arguments = get_args(annotation)

    def convert(item: Any, item_annotation: Any) -> Any:
        return _deserialize(item, item_annotation, members, bindings)

    if origin is Any:
        return data
    if origin is Union:
        return convert(data, _select_union_member(data, _flatten_union(annotation, bindings)))
    if origin is Literal:
        _require_match(data in arguments, data, f"one of {arguments}")
        return data
    if origin is Extractor:
        _require_known_tag(data.get("type") in STORED_EXTRACTORS, data)
        return convert(data, import_extractor_class(data["type"]))
    if origin is np.ndarray:
        return _deserialize_array(data, members)
    if origin is bytes and members is not None:
        return members[data]
    if origin is float:
        _require_match(isinstance(data, int | float) and (members is None or math.isfinite(data)), data, "a number")
        return float(data)
    if issubclass(origin, Enum):
        return origin(data)
    if dataclasses.is_dataclass(origin) or hasattr(origin, "_fields"):
        resolved = [_resolve(argument, bindings) for argument in arguments]
        return _deserialize_record(data, origin, members, dict(zip(origin.__type_params__, resolved)))
    if origin is dict:
        key_type, item_type = (_resolve(argument, bindings) for argument in arguments)
        return {key_type(key): convert(item, item_type) for key, item in data.items()}
    if origin in (tuple, list, deque):
        _require_match(isinstance(data, list), data, "a list")
        has_fixed_length = origin is tuple and arguments[-1] is not Ellipsis
        item_types = arguments if has_fixed_length else arguments[:1] * len(data)
        return origin(map(convert, data, item_types, strict=True))
    _require_match(isinstance(data, origin), data, origin.__name__)
    return data


def _deserialize_record(data: Any, cls: Any, members: Members | None, bindings: _Bindings) -> Any:
    """Build a dataclass from a dict, or a named tuple from a list."""
    annotations = _get_annotations(cls)
    if hasattr(cls, "_fields"):
        fields = dict(zip(cls._fields[: len(data)], data, strict=True))
    else:
        python_names = get_field_names(cls)
        fields = {python_names[key]: item for key, item in data.items() if key != "type" or key in python_names}
    return cls(**{name: _deserialize(item, annotations[name], members, bindings) for name, item in fields.items()})


def _deserialize_array(data: Any, members: Members | None) -> Array:
    if members is None:
        return np.array(data["values"], data["dtype"]).reshape(data["shape"])
    array = np.load(io.BytesIO(members[data]), allow_pickle=False)
    _require_match(array.dtype.kind in "biuf" and np.isfinite(array).all(), data, "an array of finite numbers")
    return array


def _resolve(annotation: Any, bindings: _Bindings) -> Any:
    """Replace a type variable with its binding, and a ``type`` alias with its value."""
    origin = get_origin(annotation) or annotation
    if isinstance(origin, TypeVar):
        return bindings.get(origin, Any)
    if isinstance(origin, TypeAliasType):
        arguments = get_args(annotation)
        return _resolve(origin.__value__[arguments] if arguments else origin.__value__, bindings)
    return annotation


def _flatten_union(annotation: Any, bindings: _Bindings) -> list[Any]:
    annotation = _resolve(annotation, bindings)
    if get_origin(annotation) is not Union:
        return [annotation]
    return [option for argument in get_args(annotation) for option in _flatten_union(argument, bindings)]


def _select_union_member(data: Any, options: list[Any]) -> Any:
    """Select by the JSON type of `data`, then by its tag, and otherwise take the only option that is not None."""
    if type(data) in options:
        return type(data)
    if isinstance(data, int) and float in options:
        return float
    options = [option for option in options if option is not NoneType]
    if len(options) > 1:
        tag = data.get("type") if isinstance(data, dict) else None
        options = [option for option in options if tag and getattr(option, "tag", None) == tag]
        _require_known_tag(options, data)
    return options[0]


def _require_match(condition: object, data: Any, expected: str) -> None:
    if not condition:
        raise InputError(f"expected {expected}, got {data!r}")


def _require_known_tag(condition: object, data: Any) -> None:
    if not condition:
        tag = data.get("type") if isinstance(data, dict) else data
        raise InputError(f"component type {tag!r} is unknown to this version")
