"""Defect orders of rolling bearings: the impacts of a damaged part per revolution of the shaft."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from machinear.core import InputError, Remedy

FAULTS = ("inner", "outer", "ball", "cage")
PART_NAMES = {"inner": "inner race", "outer": "outer race", "ball": "ball or roller", "cage": "cage"}

_FAULT_ALIASES = {"bpfi": "inner", "bpfo": "outer", "ftf": "cage", "roller": "ball"}
_MAX_ORDER = 100  # A larger value is a frequency in hertz.
_ASSIGNMENT = re.compile(r"[\s,;]*([A-Za-z_]+)\s*[=:]\s*(\d+(?:[.,]\d+)?|\.\d+)[\s,;]*")
# A bearing number, with optional suffixes for seals and clearance, which do not change the defect orders.
_BEARING_NUMBER = re.compile(r"(\d{3,5})(?:[-/ ]?(?:2?(?:RS[HLR1]?|RZ|ZR?)|ZZ|DDU|LL[BU]|VV|C[2-5NM]))*", re.IGNORECASE)
_ORDERS_EXAMPLE = "inner=5.415,outer=3.585,ball=4.714"
_GEOMETRY_EXAMPLE = "balls=9,ball_diameter=7.94,pitch_diameter=39.04"

# Deep-groove ball bearings: the ball count, the ball diameter in 64ths of an inch, and the pitch diameter in mm.
# The source is NSK's catalogue "Rolling Bearings", CAT. No. E1102e. The pitch diameter is the mean of its bore and
# outside diameter. The balls are the standard size and count that reproduce both of its load ratings within 1%, by
# ISO 76 (C0r = f0 * balls * ball_diameter^2) and ISO 281. The pitch diameter of the 6205 is that of the Case Western
# Reserve University test rig.
_CATALOGUE = {
    6000: (7, 12, 18), 6001: (8, 12, 20), 6002: (9, 12, 23.5), 6003: (10, 12, 26), 6004: (9, 16, 31),
    6005: (10, 16, 36), 6006: (11, 18, 42.5), 6007: (11, 20, 48.5), 6008: (12, 20, 54), 6009: (13, 22, 60),
    6010: (14, 22, 65), 6011: (13, 26, 72.5), 6012: (14, 26, 77.5), 6013: (15, 26, 82.5), 6014: (14, 30, 90),
    6015: (15, 30, 95), 6016: (14, 34, 102.5), 6017: (15, 34, 107.5), 6018: (14, 38, 115), 6019: (15, 38, 120),
    6020: (15, 38, 125),
    6200: (8, 12, 20), 6201: (7, 15, 22), 6202: (8, 15, 25), 6203: (8, 17, 28.5), 6204: (8, 20, 33.5),
    6205: (9, 20, 39.04), 6206: (9, 24, 46), 6207: (9, 28, 53.5), 6208: (9, 30, 60), 6209: (10, 30, 65),
    6210: (10, 32, 70), 6211: (10, 36, 77.5), 6212: (10, 40, 85), 6213: (10, 42, 92.5), 6214: (10, 44, 97.5),
    6215: (11, 44, 102.5), 6216: (10, 48, 110), 6217: (10, 52, 117.5), 6218: (10, 56, 125), 6219: (10, 60, 132.5),
    6220: (10, 64, 140),
    6300: (6, 18, 22.5), 6301: (6, 20, 24.5), 6302: (7, 20, 28.5), 6303: (7, 22, 32), 6304: (7, 24, 36),
    6305: (8, 26, 43.5), 6306: (8, 30, 51), 6307: (8, 34, 57.5), 6308: (8, 38, 65), 6309: (8, 44, 72.5),
    6310: (8, 48, 80), 6311: (8, 52, 87.5), 6312: (8, 56, 95), 6313: (8, 60, 102.5), 6314: (8, 64, 110),
}  # fmt: skip

type OrdersLike = Mapping[str, float] | str
type GeometryLike = Geometry | Mapping[str, float] | str | int


@dataclass(frozen=True, slots=True)
class Geometry:
    """A bearing with a rotating inner ring. Both diameters are in any one unit; `contact_angle` is in degrees."""

    balls: int
    ball_diameter: float
    pitch_diameter: float
    contact_angle: float = 0.0

    def __post_init__(self) -> None:
        if not 3 <= self.balls <= 2 * _MAX_ORDER or self.balls != int(self.balls):
            raise InputError(f"balls must be a whole number from 3 to {2 * _MAX_ORDER}, got {self.balls:g}.")
        if not 0 <= self.contact_angle <= 90:
            raise InputError(f"contact_angle must be from 0 to 90 degrees, got {self.contact_angle:g}.")
        if not 0 < self.ball_diameter <= self.pitch_diameter * math.sin(math.pi / self.balls):
            raise InputError(
                f"{self.balls:g} balls with ball_diameter {self.ball_diameter:g} do not fit pitch_diameter "
                f"{self.pitch_diameter:g}. Count one row, and give both diameters in the same unit."
            )

    def compute_orders(self) -> dict[str, float]:
        """Return the four defect orders. A ball's defect strikes both races, so `ball` is twice the spin order."""
        ratio = self.ball_diameter / self.pitch_diameter * math.cos(math.radians(self.contact_angle))
        return {
            "inner": self.balls * (1 + ratio) / 2,
            "outer": self.balls * (1 - ratio) / 2,
            "ball": self.pitch_diameter / self.ball_diameter * (1 - ratio**2),
            "cage": (1 - ratio) / 2,
        }


def resolve_defect_orders(orders: OrdersLike | None, geometry: GeometryLike | None) -> dict[str, float]:
    """Return validated defect orders by fault name, from exactly one of the arguments.

    Args:
        orders: A mapping, or text such as ``inner=5.4,outer=3.6``.
        geometry: A `Geometry`, its fields as a mapping or as text, or a bearing number such as ``6205``.
    """
    if orders is not None and geometry is None:
        values = _parse_assignments(orders, FAULTS, "orders", _ORDERS_EXAMPLE)
    elif geometry is not None and orders is None:
        values = _parse_geometry(geometry).compute_orders()
    else:
        raise InputError(
            f"Give either the bearing's orders or its geometry, got {'neither' if orders is None else 'both'}.",
            Remedy("For example: {option} 6205.", "--geometry"),
        )
    for fault, order in values.items():
        low, high = (0.2, 0.8) if fault == "cage" else (1, _MAX_ORDER)
        if not low < order <= high:
            raise InputError(
                f"The {fault} order must be from {low:g} to {high:g}, got {order:g}. "
                "Give multiples of the shaft rate, not hertz."
            )
    if values.get("inner", math.inf) < values.get("outer", 0):
        raise InputError(
            f"The inner order must exceed the outer order, got {values['inner']:g} and {values['outer']:g}. Swap them."
        )
    return {fault: float(values[fault]) for fault in FAULTS if fault in values}


def get_cage_order(orders: Mapping[str, float]) -> float | None:
    """Return the cage order: as given, or derived from the orders of both races, or None."""
    if "cage" not in orders and "inner" in orders and "outer" in orders:
        return orders["outer"] / (orders["inner"] + orders["outer"])
    return orders.get("cage")


def _parse_geometry(geometry: GeometryLike) -> Geometry:
    if isinstance(geometry, Geometry):
        return geometry
    if isinstance(geometry, int | float):
        geometry = f"{geometry:g}"
    if isinstance(geometry, str) and not _ASSIGNMENT.search(geometry):
        return _look_up_geometry(geometry)
    field_names = Geometry.__match_args__
    values = _parse_assignments(geometry, field_names, "geometry", _GEOMETRY_EXAMPLE)
    for name in field_names[:3]:
        if name not in values:
            raise InputError(f"geometry lacks {name}. Give it like {_GEOMETRY_EXAMPLE}.")
    return Geometry(**values)  # type: ignore[arg-type]


def _look_up_geometry(designation: str) -> Geometry:
    match = _BEARING_NUMBER.fullmatch(designation.strip())
    if not match or int(match[1]) not in _CATALOGUE:
        raise InputError(
            f"geometry {designation!r} is not a known bearing number (6000 to 6020, 6200 to 6220, 6300 to 6314). "
            f"Give its dimensions, like {_GEOMETRY_EXAMPLE}, or its orders."
        )
    balls, ball_size, pitch_diameter_mm = _CATALOGUE[int(match[1])]
    return Geometry(balls, ball_size * 25.4 / 64, pitch_diameter_mm)


def _parse_assignments(source: OrdersLike, names: tuple[str, ...], parameter: str, example: str) -> dict[str, float]:
    """Return the values of a mapping or of ``name=value`` text, whose keys must be distinct members of `names`."""
    if isinstance(source, Mapping):
        pairs = list(source.items())
    else:
        text = re.sub(r"(?<=[a-z])-", "_", str(source).lower())
        if _ASSIGNMENT.sub("", text):
            raise InputError(f"{parameter} '{source}' cannot be read. Give name=value pairs, like {example}.")
        pairs = [(name, float(value.replace(",", "."))) for name, value in _ASSIGNMENT.findall(text)]
    values = {_FAULT_ALIASES.get(name.lower(), name.lower()): value for name, value in pairs}
    if "bsf" in values:
        raise InputError(
            "BSF is the ball spin order in some data sheets and twice that in others. Give ball=TWICE_SPIN."
        )
    if not values or len(values) < len(pairs) or values.keys() - set(names):
        raise InputError(f"{parameter} may name each of {', '.join(names)} once, like {example}; got {source!r}.")
    return values
