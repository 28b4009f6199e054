"""Parsing columns of numbers in delimited text, as loggers and spreadsheets save them."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import batched, islice, takewhile

import numpy as np

from machinear.core import MIN_RATE_HZ, Array, InputError
from machinear.io.files import HEAD_BYTES, open_text, read_text_head
from machinear.io.loggers.rates import TIME_OF_DAY, Rate, measure_rate, parse_rate
from machinear.io.loggers.signals import MIN_SIGNAL_LENGTH, LoggerContents, Signal, TimeAxis
from machinear.io.tables import read_column_names
from machinear.io.tables.cells import find_time_unit, parse_number, parse_time_unit
from machinear.io.tables.columns import list_columns
from machinear.io.timestamps import parse_time_column

_DELIMITERS = (";", "\t", "|", ",", None)  # None is any whitespace.
_BATCH_LINES = 1 << 15  # Lines for each call of the parser.
_PROBE_LINES = 8  # Consecutive lines that must have the same layout.
_MAX_FOOTER_LINES = 10  # More lines that are not numbers are an error.
_MAX_CLOCK_LINES = 1 << 18  # Lines from which written times give the rate.
_MAX_UNIT_LENGTH = 6  # Characters of a unit that is not in brackets.
_CLOCK_COLUMN_COUNT = 4  # Hour, minute, second and fraction.
_CLOCK = re.compile(
    r"(?:(?P<date>\d{1,4}[-/.]\d\d?[-/.]\d{1,4})[ T])?"
    r"(?P<hour>\d\d?):(?P<minute>\d\d):(?P<second>\d\d(?:[.,]\d+)?) ?(?P<zone>Z|[-+][\d:]+)?"
)
_SETTING = re.compile(
    r"([^\W\d][\w ./()\[\]]*?)[ \"]*[:=,;\t][\s\",;]*(\d+(?:[.,]\d+)*(?:[eE][-+]?\d+)?) ?([^\W\d][\w/]*)?"
)
_DECIMATION_NAME = re.compile(r"(?i)decimat|down.?sampl")


@dataclass(frozen=True, slots=True)
class Layout:
    """Where the numbers are in a text file.

    Attributes:
        header_lines: The lines above the numbers.
        first_cells: The cells of the first line of numbers.
        numeric_columns: The indices of the cells that are numbers in every line.
        delimiter: The separator between cells, or None for any whitespace.
    """

    header_lines: list[str]
    first_cells: list[str]
    numeric_columns: list[int]
    delimiter: str | None


def find_layout(path: str) -> Layout | None:
    """Return the layout of a file, or None if it does not start with a long run of numbers."""
    lines = re.split(r"\r\n|\r|\n", read_text_head(path))
    layout = max(
        filter(None, (_try_delimiter(lines, delimiter) for delimiter in _DELIMITERS)),
        key=lambda layout: (not _splits_decimals(layout, lines), len(layout.numeric_columns)),
        default=None,
    )
    if layout is None:
        return None
    row_count = sum(map(bool, lines[len(layout.header_lines) :]))
    fills_head = sum(map(len, lines)) > 0.75 * HEAD_BYTES
    return layout if fills_head or max(row_count, len(layout.numeric_columns)) >= MIN_SIGNAL_LENGTH else None


def find_signal_layout(path: str) -> Layout | None:
    """Return `find_layout`, or None if the file is a table of recordings, which may have columns of numbers too."""
    layout = find_layout(path)
    if layout is None or not read_column_names(path):
        return layout
    # A heading such as "audio" is a synonym of `path`, unless its column holds samples.
    header_line = next((line for line in reversed(layout.header_lines) if line.strip()), "")
    headings = _split_cells(header_line, layout.delimiter)
    path_column = next((index for index, heading in enumerate(headings) if "path" in list_columns([heading])), -1)
    if path_column not in layout.numeric_columns:
        return None
    return None if all(map(str.isdecimal, _read_cells(path, layout, path_column, MIN_SIGNAL_LENGTH))) else layout


def read_columns(path: str, max_lines: int | None = None) -> LoggerContents:
    """Parse the first `max_lines` of numbers in a file, or all of them."""
    layout = find_layout(path)
    if layout is None:
        raise InputError(f"{path} is not a recording: it holds no column of {MIN_SIGNAL_LENGTH} numbers or more.")
    columns = _read_numbers(path, layout, max_lines).T
    row_count = columns.shape[1]
    time_unit = find_time_unit("\n".join(layout.header_lines))
    contents = LoggerContents(rates=_parse_header_rates(layout, time_unit))
    if row_count < MIN_SIGNAL_LENGTH:  # Each line is a signal.
        contents.add_variable("", columns, time_unit)
        return contents
    signals = [Signal(name, column, row_count) for name, column in zip(_parse_headings(layout), columns)]
    seconds_of_day = _combine_clock_columns(columns)
    if seconds_of_day is not None:
        contents.time_axes.append(TimeAxis(TIME_OF_DAY, row_count, measure_rate(TIME_OF_DAY, seconds_of_day, "s")))
        signals = signals[_CLOCK_COLUMN_COUNT:]
    for signal in signals:
        contents.add_vector(signal, time_unit)
    _add_clock_column(contents, path, layout, row_count)
    return contents


def _split_cells(line: str, delimiter: str | None) -> list[str]:
    return [cell.strip().strip('"') for cell in line.split(delimiter)]


def _try_delimiter(lines: list[str], delimiter: str | None) -> Layout | None:
    """Return the layout if the lines in the middle agree in which of their cells are numbers."""

    def find_numbers(line_index: int) -> list[int]:
        cells = enumerate(_split_cells(lines[line_index], delimiter))
        return [i for i, cell in cells if cell.lower() == "nan" or (parse_number(cell) is not None and " " not in cell)]

    filled_lines = [index for index, line in enumerate(lines) if line.strip()]
    probe_lines = filled_lines[len(filled_lines) // 2 :][:_PROBE_LINES]
    if not probe_lines:
        return None
    sparsest_line = min(probe_lines, key=lambda index: len(find_numbers(index)))
    numeric_columns = find_numbers(sparsest_line)
    # The column of a slower sensor is mostly empty.
    sparse_columns = {index for index, cell in enumerate(_split_cells(lines[sparsest_line], delimiter)) if not cell}

    def has_layout(line_index: int) -> bool:
        return [index for index in find_numbers(line_index) if index not in sparse_columns] == numeric_columns

    probe_cells = _split_cells(lines[probe_lines[0]], delimiter)
    text_cell_count = sum(cell[:1].isalpha() and cell.lower() != "nan" for cell in probe_cells)
    if not numeric_columns or text_cell_count > len(numeric_columns) or not all(map(has_layout, probe_lines)):
        return None
    start = next(
        position
        for position, index in enumerate(filled_lines)
        if index == probe_lines[0] or all(map(has_layout, filled_lines[position : position + _PROBE_LINES]))
    )
    cells = _split_cells(lines[filled_lines[start]], delimiter)
    # pandas numbers unnamed columns from 0.
    is_numbering = all(cells[index] == str(number) for number, index in enumerate(numeric_columns))
    if is_numbering and len(numeric_columns) > 1 and start + 1 < len(filled_lines):
        start += 1
    first_line = filled_lines[start]
    return Layout(lines[:first_line], _split_cells(lines[first_line], delimiter), numeric_columns, delimiter)


def _splits_decimals(layout: Layout, lines: list[str]) -> bool:
    """Return whether commas are decimal marks, as in ``0,052``, that only look like delimiters between integers."""
    header_lines = layout.header_lines
    if layout.delimiter != "," or (header_lines and header_lines[-1].count(",") + 1 == len(layout.first_cells)):
        return False
    body = "\n".join(lines[len(header_lines) :][:300])
    return bool(re.search(r"(?m),0\d+(\s|;|$)|(^|\s|;)-0,", body)) and "." not in body and ",-" not in body


def _parse_header_rates(layout: Layout, time_unit: str) -> list[Rate]:
    rates = []
    is_decimated = False
    for line in layout.header_lines:
        # In a header, 25,600 has a thousands separator.
        settings = [
            (f"{name} {unit}".strip().replace("/", " "), parse_number(re.sub(r",(?=\d00$)", "", value)) or 0)
            for name, value, unit in _SETTING.findall(line)
        ]
        name, *cells = _split_cells(line, layout.delimiter) or [""]
        values = [parse_number(cell) or 0 for cell in cells if cell]
        if len(values) > 1 and min(values) >= MIN_RATE_HZ:  # One value for each channel.
            settings = [(name, value) for value in dict.fromkeys(values)]
        for name, value in settings:
            rates += parse_rate(name, value, time_unit, is_text_header=True)
            is_decimated |= value > 1 and bool(_DECIMATION_NAME.search(name))
    if is_decimated:
        return [replace(rate, name=f"{rate.name}, perhaps before decimation", is_certain=False) for rate in rates]
    return rates


def _iter_body_lines(path: str, layout: Layout) -> Iterator[str]:
    with open_text(path) as file:
        yield from islice(file, len(layout.header_lines), None)


def _read_cells(path: str, layout: Layout, column: int, max_lines: int) -> list[str]:
    rows = (_split_cells(line, layout.delimiter) for line in islice(_iter_body_lines(path, layout), max_lines))
    return [cells[column] for cells in rows if column < len(cells)]


def _read_numbers(path: str, layout: Layout, max_lines: int | None) -> Array:
    """Return ``(rows, numeric columns)``. A footer and a truncated last line are skipped."""

    def parse_lines(lines: list[str]) -> Array | None:
        if layout.delimiter != ",":
            lines = [line.replace(",", ".") for line in lines]
        try:
            return np.loadtxt(lines, delimiter=layout.delimiter, usecols=layout.numeric_columns, quotechar='"', ndmin=2)
        except ValueError:
            return None

    def is_valid(line: str) -> bool:
        return bool(line.strip()) and parse_lines([line]) is not None

    parts = []
    lines = islice(_iter_body_lines(path, layout), max_lines)
    for batch_index, batch in enumerate(batched(lines, _BATCH_LINES, strict=False)):
        data_lines = [line for line in batch if not line.isspace() and line[0] != "#"]
        numbers = parse_lines(data_lines) if data_lines else None
        if numbers is None and data_lines:
            valid_lines = list(takewhile(is_valid, data_lines))
            bad_line, *later_lines = data_lines[len(valid_lines) :] + list(islice(lines, _MAX_FOOTER_LINES))
            if len(later_lines) >= _MAX_FOOTER_LINES or any(map(is_valid, later_lines)):
                line_number = len(layout.header_lines) + batch_index * _BATCH_LINES + batch.index(bad_line) + 1
                raise InputError(
                    f"{path}, line {line_number}: {bad_line.strip()[:60]!r} lacks some of the "
                    f"{len(layout.numeric_columns)} numbers that the lines above it have."
                )
            numbers = parse_lines(valid_lines) if valid_lines else None
        if numbers is not None:
            parts.append(numbers)
    return np.concatenate(parts)


def _parse_headings(layout: Layout) -> list[str]:
    """Return each numeric column's name with its unit, or its position from 1 if it has no unique name."""
    columns = layout.numeric_columns
    rows: list[list[str]] = []
    for line in reversed([line.lstrip("#% ") for line in layout.header_lines if line.strip()][-2:]):
        # Where spaces are the delimiter, they also precede a unit in brackets.
        cells = _split_cells(re.sub(r" +(?=[(\[])", "", line) if layout.delimiter is None else line, layout.delimiter)
        if not columns[-1] < len(cells) <= len(layout.first_cells) + 1 or _SETTING.match(line.strip()):
            break
        rows.insert(0, [cells[column] for column in columns])
    names = rows[-1] if rows else [""] * len(columns)
    if len(rows) == 2 and all(
        len(cell) <= _MAX_UNIT_LENGTH or cell[0] in "([" or parse_time_unit(cell) for cell in rows[1]
    ):
        names = [name and f"{name} ({unit.strip('()[]')})" for name, unit in zip(*rows)]
    return [name if name and names.count(name) == 1 else str(column + 1) for column, name in zip(columns, names)]


def _combine_clock_columns(columns: Array) -> Array | None:
    """Return the seconds of the day, if the first columns are the hour, the minute, the second and its fraction."""
    clock = columns[:_CLOCK_COLUMN_COUNT]
    if len(columns) <= _CLOCK_COLUMN_COUNT or (clock % 1).any() or (clock < 0).any():
        return None
    hour, minute, second, fraction = clock
    ticks_per_s = next((ticks for ticks in (10, 100, 1000) if fraction.max() < ticks), 1e6)
    seconds = np.unwrap(3600 * hour + 60 * minute + second + fraction / ticks_per_s, period=86_400)
    is_in_range = (clock[:3].max(axis=1) < [24, 60, 61]).all()
    return seconds if is_in_range and np.mean(np.diff(seconds) > 0) > 0.9 else None


def _add_clock_column(contents: LoggerContents, path: str, layout: Layout, row_count: int) -> None:
    """Add the rate and the start from a column of times such as ``2025-03-31 14:05:00.000039``, if there is one."""
    column = next((index for index, cell in enumerate(layout.first_cells) if _CLOCK.fullmatch(cell)), None)
    if column is None:
        return
    cells = _read_cells(path, layout, column, min(row_count, _MAX_CLOCK_LINES))
    clocks = list(filter(None, map(_CLOCK.fullmatch, cells)))
    seconds = [
        3600 * int(clock["hour"]) + 60 * int(clock["minute"]) + float(clock["second"].replace(",", "."))
        for clock in clocks
    ]
    rates = measure_rate(TIME_OF_DAY, np.unwrap(seconds, period=86_400), "s")
    contents.time_axes.append(TimeAxis(TIME_OF_DAY, row_count, rates))
    first_clock = clocks[0]
    start = parse_time_column([first_clock[0]])[0] if re.match(r"\d{4}-", first_clock[0]) else None
    if start:
        contents.tags["date"] = (start if first_clock["zone"] else start.replace(tzinfo=None)).isoformat()
