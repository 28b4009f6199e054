"""Splitting delimited text into cells, and parsing the numbers, times and units in them."""

import csv
import io
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import islice
from typing import NamedTuple

from machinear.core import InputError, Row, feedback

MAX_SECONDS = 1e9  # A larger time is a Unix timestamp, not a position in a recording.
_DELIMITERS = ",;\t|"
_MAX_TITLE_LINES = 50  # Lines that are searched for the header.
_TIME_UNITS_S = {
    name: seconds
    for seconds, names in {
        1e-9: "ns nsec nanos nanosecond nanoseconds",
        1e-6: "us μs usec micros microsecond microseconds",
        1e-3: "ms msec millis millisecond milliseconds",
        1.0: "s sec secs second seconds sek",
        60.0: "min mins minute minutes",
        3600.0: "h hr hrs hour hours",
        86_400.0: "d day days",
    }.items()
    for name in names.split()
}
_BRACKETED_UNIT = re.compile(r"(.*?)[ _]*[(\[]([^()\[\]]*)[)\]]")
_TRAILING_WORD = re.compile(r"(.*?)(?:[ _]in)?(?<![ _]of)[ _/]+(\w+)")
_TIME_UNIT_SETTING = re.compile(r"(?i)\b(?:time|x|t|zeit)[ _]?(?:units?|einheit)\b[^\w\r\n]+(\w+)")
_CLOCK = re.compile(r"(?:(\d+):)?(\d+):([0-5]?\d(?:\.\d*)?)")
_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}([.,'\s])\d{3}(?:\1\d{3})*(?!\1)([.,]\d+)?")
_DECIMALS_OR_THOUSANDS = re.compile(r"[1-9]\d{0,2}([.,])\d{3}")
_TOTAL = re.compile(
    r"(?i)((grand|sub)[ -]?)?(totals?|sum|summe|gesamt|totale|totaal|average|mean|count|итого|合計|合计|합계)"
    r"\b[^.]{0,30}|.{1,30} total"
)
_UNIT = re.compile(r"(?i)[\[(][^\d]{0,20}[\])]|-|hz|db|rpm|[1ru]/min|min-1|text|[ymdhs:./ -]{5,}")
_MISSING_VALUE = re.compile(
    r"(?i)|[-\u2013\u2014?*]+|nan?|n[/.]a\.?|<na>|null|none|unavailable|unknown|no data|#.*[!?A]|bad( (input|quality))?"
)


class Line(NamedTuple):
    """A line's number from 1, and its stripped cells."""

    number: int
    cells: list[str]


class Record(NamedTuple):
    """A table's row, and the number of its line from 1."""

    line_number: int
    row: Row


class Header(NamedTuple):
    """A table's delimiter and header line, and an iterator over the lines below it."""

    delimiter: str
    line: Line
    body: Iterator[Line]


def split_lines(text: str, delimiter: str, file_name: str) -> Iterator[Line]:
    """Yield each line of CSV `text` that has a non-empty cell. `file_name` is for error messages."""
    reader = csv.reader(io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True)
    try:
        for raw_cells in reader:
            cells = [cell.strip() for cell in raw_cells]
            if any(cells):
                yield Line(reader.line_num, cells)
    except csv.Error as error:
        raise InputError(f"{file_name}, line {reader.line_num}: {error}. Is a quote left open?") from None


def find_header(text: str, file_name: str, is_header: Callable[[list[str]], bool]) -> Header | None:
    """Return the first line whose cells satisfy `is_header`, split at the delimiter that gives the most cells."""
    candidates = []
    for delimiter in _DELIMITERS:
        lines = split_lines(text, delimiter, file_name)
        line = next((line for line in islice(lines, _MAX_TITLE_LINES) if is_header(line.cells)), None)
        if line:
            candidates.append(Header(delimiter, line, lines))
    return max(candidates, key=lambda header: len(header.line.cells), default=None)


def parse_number(cell: str) -> float | None:
    """Return a finite number that is written with a decimal point or comma, or None if `cell` is not one."""
    if not cell.isascii():
        cell = unicodedata.normalize("NFKC", cell).replace("\u2212", "-").replace("\u2019", "'")
    match = _GROUPED_DIGITS.fullmatch(cell)
    if match:
        separator, decimals = match.groups()
        if decimals or separator not in ".," or cell.count(separator) > 1:
            cell = cell.replace(separator, "")
    try:
        value = float(cell.replace(",", "."))
    except ValueError:
        return None
    return value if math.isfinite(value) and "_" not in cell else None


def parse_seconds(cell: str, unit_s: float = 1.0) -> float | None:
    """Return ``90.5``, ``90,5 s``, ``1:30.5`` or ``0:01:30.5`` in seconds, or None if `cell` is none of these.

    A plain number counts units of `unit_s` seconds.
    """
    if ":" in cell:
        match = _CLOCK.fullmatch(cell.replace(",", "."))
        seconds = 3600 * float(match[1] or 0) + 60 * float(match[2]) + float(match[3]) if match else math.nan
    else:
        value = parse_number(cell.removesuffix("s").rstrip())
        if value is None or unit_s == 1 or cell.endswith("s"):
            return value
        seconds = value * unit_s
    return round(seconds, 9) if math.isfinite(seconds) else None


def parse_rpm(cell: object, location: str) -> float | None:
    """Return ``1500``, ``1 500 rpm`` or ``-1500`` as 1500, and a missing value as None. Errors name `location`."""
    if is_missing(cell):
        return None
    rpm = parse_number(re.sub(r"(?i) ?(rpm|(r|u|1|rev)?/min)$", "", str(cell).strip()))
    if rpm is None:
        raise InputError(f"{location}: rpm is {str(cell)[:40]!r}. Give a number, or put names of speeds under 'state'.")
    return int(abs(rpm)) if rpm.is_integer() else abs(rpm)


def parse_time_unit(unit: str) -> float | None:
    """Return the seconds in a unit such as ``ms`` or ``[min]``, or None if it is not a unit of time."""
    return _TIME_UNITS_S.get(unicodedata.normalize("NFKC", unit).casefold().strip(" ()[]."))


def split_unit(heading: str) -> tuple[str, str]:
    """Return the name and the unit, possibly empty, of ``speed (Hz)``, ``start_ms`` or ``time in s``."""
    heading = unicodedata.normalize("NFKC", heading)
    match = _BRACKETED_UNIT.fullmatch(heading)
    if match:
        return match[1], match[2]
    match = _TRAILING_WORD.fullmatch(heading)
    return (match[1], match[2]) if match and parse_time_unit(match[2]) else (heading, "")


def find_time_unit(title: str) -> str:
    """Return the unit that a line such as ``Time unit: ms`` in `title` sets, or an empty string."""
    match = _TIME_UNIT_SETTING.search(title)
    return match[1] if match else ""


def is_total(cell: str) -> bool:
    """Return whether `cell` is the caption of a summary row, such as ``Total`` or ``Mean``."""
    return bool(_TOTAL.fullmatch(cell))


def is_unit_row(cells: Iterable[str]) -> bool:
    """Return whether a row only gives the units of the headings above it."""
    filled_cells = [cell for cell in cells if cell]
    return bool(filled_cells) and all(_UNIT.fullmatch(cell) or parse_time_unit(cell) for cell in filled_cells)


def is_missing(cell: object) -> bool:
    """Return whether a cell is empty, or holds a common placeholder for a missing value."""
    return cell is None or bool(_MISSING_VALUE.fullmatch(str(cell).strip()))


def remove_thousands_separators(
    records: list[Record], columns: Sequence[str], delimiter: str, file_name: str, expects_large: bool = False
) -> None:
    """Infer from the other cells in `columns` whether ``1,250`` has decimals or thousands, and edit it in place.

    `expects_large` is for values such as speeds, for which 1250 is far more likely than 1.25.
    """
    ambiguous = []
    other_cells = []
    for record in records:
        for column in filter(record.row.get, columns):
            match = _DECIMALS_OR_THOUSANDS.fullmatch(record.row[column])
            if match:
                ambiguous.append((record, column, match[1]))
            else:
                other_cells.append(record.row[column])
    if not ambiguous:
        return
    decimal_marks = {mark for cell in other_cells for mark in re.findall(r"([.,])\d*$", cell)}
    if expects_large:  # 900.000 is 900 with three decimals.
        decimal_marks |= {mark for record, column, mark in ambiguous if record.row[column].index(mark) == 3}
    has_integers = any(map(str.isdigit, other_cells))
    conventional_mark = "," if delimiter == ";" else "."
    for (line_number, row), column, mark in ambiguous:
        is_conventional = mark == conventional_mark and (not decimal_marks or delimiter == ",")
        if mark in decimal_marks or (is_conventional and not (expects_large and has_integers)):
            continue
        if not decimal_marks and not expects_large:
            raise InputError(
                f"{file_name}, line {line_number}: {column} {row[column]!r} could have decimals or thousands. "
                "Save the table without thousands separators."
            )
        row[column] = row[column].replace(mark, "")


def unify_spellings(texts: list[str]) -> list[str]:
    """Replace texts that differ only in case, or in the format of a number, by their most frequent spelling."""
    spelling_by_key: dict[object, str] = {}
    replacements = {}
    for text, _ in Counter(texts).most_common():
        if re.fullmatch(r"-?(0|[1-9]\d*)([.,]\d+)?", text):
            replacements[text] = spelling_by_key.setdefault(parse_number(text), text.replace(",", "."))
            continue
        # A single letter is a code, in which case may be significant.
        key = unicodedata.normalize("NFKC", text.casefold() if len(text) > 1 else text)
        replacements[text] = spelling_by_key.setdefault(key, text)
        if replacements[text] != text:
            feedback.note(f"{text!r} is taken to mean {replacements[text]!r}.")
    return [replacements[text] for text in texts]
