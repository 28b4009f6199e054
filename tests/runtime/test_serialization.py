import json
from collections import deque
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
import pytest

from machinear.core import Array, InputError
from machinear.runtime.serialization import deserialize, serialize


class Severity(StrEnum):
    LOW = "low"


class Point(NamedTuple):
    time: float
    hz: float | None = None


@dataclass
class Circle:
    tag: ClassVar = "Circle"
    stored_names: ClassVar = {"radius": "reach"}
    radius: float


@dataclass
class Ring(Circle):
    tag: ClassVar = "Ring"
    stored_names: ClassVar = {"inner_radius": "hole"}
    inner_radius: float = 0.5


@dataclass(slots=True)
class Buffer[T]:
    items: list[T] = field(default_factory=list)


type Shape = Circle | Ring
type Pair[T] = tuple[T, T]

VALUES = {
    "enum": (Severity.LOW, Severity),
    "named-tuple": (Point(1.5), Point),
    "generic": (Buffer([Point(1.0, 50.0)]), Buffer[Point]),
    "alias-in-union": ([Ring(2.0), None, Circle(1.0)], list[Shape | None]),
    "generic-alias": ((Point(1.0), Point(2.0)), Pair[Point]),
    "scalar-union": ((1, "left", None), tuple[int | str | None, ...]),
    "integer-keys": ({3: deque([1.0])}, dict[int, deque[float]]),
    "enum-keys": ({Severity.LOW: float("inf")}, dict[Severity, float]),
    "plain-json": ({"loss": [1, {"a": None}]}, dict[str, Any]),
}


def round_trip(value, annotation, members=None):
    return deserialize(json.loads(json.dumps(serialize(value, members))), annotation, members)


@pytest.mark.parametrize("name", VALUES)
def test_round_trip_preserves_values_and_types(name):
    value, annotation = VALUES[name]

    assert repr(round_trip(value, annotation)) == repr(value)


@pytest.mark.parametrize("members", [None, {}], ids=["inline", "members"])
@pytest.mark.parametrize("array", [np.eye(2, dtype=np.float32), np.empty((0, 3), int)], ids=["float32", "empty"])
def test_round_trip_preserves_array_dtype_and_shape(array, members):
    np.testing.assert_array_equal(round_trip(array, Array | None, members), array, strict=True)


def test_stored_names_are_inherited():
    assert serialize(Ring(2.0, 1.0)) == {"type": "Ring", "reach": 2.0, "hole": 1.0}


def test_missing_field_takes_default():
    assert deserialize({"type": "Ring", "reach": 2}, Shape) == Ring(2.0)


@pytest.mark.parametrize(
    ("data", "annotation", "message"),
    [
        pytest.param("1", float, "expected a number, got '1'", id="text-for-number"),
        pytest.param(float("nan"), float, "expected a number, got nan", id="nan"),
        pytest.param("ab", list[str], "expected a list", id="text-for-list"),
        pytest.param("rms", Literal["adam"], "expected one of", id="literal"),
        pytest.param({"type": "Square"}, Shape, "'Square' is unknown", id="unknown-tag"),
    ],
)
def test_mismatched_data_is_rejected(data, annotation, message):
    with pytest.raises(InputError, match=message):
        deserialize(data, annotation, {})
