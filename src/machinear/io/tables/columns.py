"""The table's standard columns, and the synonyms and units that other headings use for them."""

import re
from collections.abc import Iterable, Mapping

from machinear.core import InputError, Row, normalize_label
from machinear.io.tables.cells import is_missing, parse_number, parse_seconds, parse_time_unit, split_unit

COLUMNS = frozenset(
    ["path", "start", "end", "label", "nearest", "score", "truth", "group", "time", "cluster", "status", "rpm", "state"]
)
# Headings that replace a missing column. The time columns match with any unit.
_SYNONYMS = {
    "path": r"file ?path|(audio|wav|sound) ?(path|file(name)?)|file ?name|fname|file|recording|audio|wav|datei(name)?",
    "start": "start",
    "end": "end",
    "label": r"event label|labels|class( ?name| label)?|category|annotation|klasse|kategorie|classe|clase|etiqueta",
    "time": r"time( ?stamp)?( utc)?|date ?time|recorded( at)?|(uhr)?zeit(stempel)?|date|datum",
    "rpm": r"(\w+ ){1,2}(rpm|1 min|r min|u min|rev min)|drehzahl",
    "state": r"(machine|operating) (state|mode)",
}
_TIME_COLUMNS = ("start", "end", "time")
# Pairs that replace `start` and `end` only together, and only if they hold numbers.
_SPAN_SYNONYMS = [
    ("onset", "offset"),
    ("start", "stop"),
    ("begin", "end"),
    ("start time", "end time"),
    ("begin time", "end time"),
]
_MAX_SPAN_TIME_S = 1e6  # A larger value under such a heading is a date.
_TIME_OF_DAY = re.compile(r"\d\d?:[\d:.,]+ ?[\w+:-]{0,6}")
_CLOCK_FORMAT = re.compile(r"(?i)-?|([hm]+:)*s+([.,]\w+)?")


def normalize_heading(heading: str) -> str:
    """Return the standard column for a heading such as ``Start (s)``, or the heading itself."""
    name = re.sub(r"[ _]*(\(s\)|\[s\]|_s)$", "", normalize_label(heading).lower())
    return name if name in COLUMNS else heading


def list_columns(headings: Iterable[str]) -> list[str]:
    """Return the normalised `headings`, followed by the standard columns for which they include a synonym."""
    names = [normalize_heading(heading) for heading in headings]
    return [*names, *_find_synonyms(names)]


def get_time_scale(unit: str, location: str) -> float:
    """Return the seconds in a time column's `unit`, which may be empty or a format such as ``mm:ss``."""
    scale = 1.0 if _CLOCK_FORMAT.fullmatch(unit.strip("()[] ")) else parse_time_unit(unit)
    if scale is None:
        raise InputError(f"{location} has the unit {unit!r}. Give the times in s, ms, us, min or h, or as h:mm:ss.")
    return scale


def add_standard_columns(rows: list[Row], heading_units: Mapping[str, str] | None = None) -> dict[str, str]:
    """Fill missing standard columns from their synonyms, in place. The synonyms stay, so options can still name them.

    Args:
        rows: Rows whose keys are normalised headings.
        heading_units: The cells of a row of units, by heading.

    Returns:
        The unit of each column, from `heading_units` or from its heading; an empty string if there is none.
    """
    names = list(dict.fromkeys(name for row in rows for name in row))
    units = {name: (heading_units or {}).get(name) or split_unit(name)[1] for name in names}
    sources = _find_synonyms(names)
    heading_by_name = {_simplify(split_unit(name)[0]): name for name in names}
    for synonyms in _SPAN_SYNONYMS:
        if set(synonyms) <= heading_by_name.keys() and not {"start", "end"} <= {*names, *sources}:
            headings = [heading_by_name[synonym] for synonym in synonyms]
            if all(_holds_positions(rows, heading, units[heading]) for heading in headings):
                sources.update(zip(("start", "end"), headings))
    date_heading = heading_by_name.get("date") or heading_by_name.get("datum")
    for row in rows:
        row |= {column: row[heading] for column, heading in sources.items() if heading in row}
        if "path" in sources:
            row.pop(sources["path"], None)
        if date_heading and row.get(date_heading) and _TIME_OF_DAY.fullmatch(str(row.get("time"))):
            row["time"] = f"{row[date_heading]} {row['time']}"
    return units | {column: units[heading] for column, heading in sources.items()}


def convert_spans_to_seconds(rows: list[Row], units: Mapping[str, str], source_name: str) -> None:
    """Convert `start` and `end` from their `units` to seconds, in place. Cells that are not times are left alone."""
    for column in ("start", "end"):
        scale = get_time_scale(units.get(column, ""), f"{source_name}: {column}")
        for row in rows if scale != 1 else ():
            if not is_missing(row.get(column)):
                seconds = parse_seconds(str(row[column]), scale)
                row[column] = row[column] if seconds is None else seconds


def _holds_positions(rows: list[Row], heading: str, unit: str) -> bool:
    max_value = _MAX_SPAN_TIME_S / (parse_time_unit(unit) or 1)
    values = (parse_number(str(row[heading])) for row in rows if row.get(heading))
    return all(value is not None and value < max_value for value in values)


def _simplify(heading: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", heading.lower()))


def _find_synonyms(names: list[str]) -> dict[str, str]:
    """Return, for each standard column that is not in `names`, the heading that replaces it."""
    sources = {}
    for column, pattern in _SYNONYMS.items():
        matches = [
            name
            for name in names
            if name not in COLUMNS
            and re.fullmatch(pattern, _simplify(split_unit(name)[0] if column in _TIME_COLUMNS else name))
        ]
        if column not in names and matches and (column != "rpm" or len(matches) == 1):
            sources[column] = max(matches, key=_rank_synonym)
    return sources


def _rank_synonym(heading: str) -> tuple[bool, ...]:
    """Prefer "File name" to "Recording" for the path, and "Timestamp" to "Date" for the time."""
    name = _simplify(heading)
    return "path" in name, "file" in name, name not in ("date", "datum")
