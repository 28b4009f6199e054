"""Parsing LabVIEW measurement files, which have a file header and one or more segments with headers of their own."""

import re
from array import array
from collections.abc import Iterator
from itertools import chain, islice

import numpy as np

from machinear.core import InputError
from machinear.io.files import open_text
from machinear.io.loggers.rates import measure_rate, parse_rate
from machinear.io.loggers.signals import LoggerContents, Signal, TimeAxis
from machinear.io.tables.cells import parse_number, parse_time_unit

SIGNATURE = "LabVIEW Measurement"
_TIME_HEADING = "X_Value"
_CONSTANT_FIELDS = (_TIME_HEADING, "Delta_X")  # Segments form one signal only if they agree in these.

type _Header = dict[str, list[str]]


def read_lvm(path: str, max_lines: int | None = None) -> LoggerContents:
    """Parse the first `max_lines` of a file, or all of it. The segments are concatenated."""
    with open_text(path) as file:
        first_line = next(file)
        delimiter = "," if first_line.startswith(f"{SIGNATURE},") else "\t"
        header, columns = _parse_lines(islice(chain([first_line], file), max_lines), delimiter, path)
    contents = LoggerContents()
    headings = header.get(_TIME_HEADING, [])
    time_index = 0
    for index, heading in enumerate(headings):
        if heading == _TIME_HEADING:
            time_index = index
        elif index in columns:
            # With one time column for each channel, a channel's fields may stand above either of its columns.
            indices = [index, time_index] if time_index == index - 1 > 0 else [index]
            fields = {key: _get_field(cells, indices) for key, cells in header.items()}
            name = heading if heading and headings.count(heading) == 1 else f"{heading} {index + 1}".strip()
            _add_channel(contents, name, columns[index], columns.get(time_index), fields)
    return contents


def _get_field(cells: list[str], indices: list[int]) -> str:
    return next((cells[index] for index in indices if index < len(cells) and cells[index]), "")


def _parse_lines(lines: Iterator[str], delimiter: str, path: str) -> tuple[_Header, dict[int, array[float]]]:
    """Return the first segment's header lines by their first cell, and the numbers in each column."""
    header: _Header = {}
    columns: dict[int, array[float]] = {}
    numeric_column_count = 0
    is_special_block = False
    for line_number, line in enumerate(lines, 1):
        if line.startswith("***"):
            is_special_block = line.startswith("***Start_Special")
        elif is_special_block:
            continue
        elif line[0].isalpha() or not numeric_column_count:
            cells = [cell.strip() for cell in line.split(delimiter)]
            if header.setdefault(cells[0], cells) != cells and cells[0] in _CONSTANT_FIELDS:
                raise InputError(
                    f"{path}, line {line_number}: {cells[0]} differs from that of the first segment. "
                    "Save each segment in a file of its own."
                )
            if cells[0] == _TIME_HEADING:
                numeric_column_count = cells.index("Comment") if "Comment" in cells else len(cells)
        else:
            for index, cell in enumerate(line.split(delimiter)[:numeric_column_count]):
                if cell and not cell.isspace():
                    try:
                        value = float(cell.replace(",", "."))
                    except ValueError:
                        raise InputError(f"{path}, line {line_number}: {cell[:40]!r} is not a number.") from None
                    if index not in columns:
                        columns[index] = array("d")
                    columns[index].append(value)
    return header, columns


def _add_channel(
    contents: LoggerContents, name: str, values: array[float], times: array[float] | None, fields: dict[str, str]
) -> None:
    time_unit = fields.get("X_Unit_Label") or "s"
    if (fields.get("X_Dimension") or "Time") != "Time" or parse_time_unit(time_unit) is None:
        return  # A spectrum, for example.
    interval = parse_number(fields.get("Delta_X", "")) or 0
    # For a signal without timing, LabVIEW writes an interval of 1 s.
    has_timing = interval * (parse_time_unit(time_unit) or 1) != 1
    rates = parse_rate("Delta_X", interval, time_unit, is_text_header=True) if has_timing else []
    measured = []
    if times and has_timing and len(times) == len(values):
        measured = measure_rate(_TIME_HEADING, np.asarray(times), time_unit)
        segment_length = int(parse_number(fields.get("Samples", "")) or 0)
        if segment_length > 1 and not any(rate.is_certain for rate in measured):
            # The times restart or jump between segments.
            measured = measure_rate(_TIME_HEADING, np.asarray(times[:segment_length]), time_unit)
    start = f"{fields.get('Date', '').replace('/', '-')}T{fields.get('Time', '').replace(',', '.')}"
    tags = {"date": start} if re.fullmatch(r"2\d{3}-\d\d-\d\dT[\d:.]+", start) else {}
    time_axis = TimeAxis(_TIME_HEADING, len(values), measured)
    contents.add_vector(Signal(name, np.asarray(values), len(values), None, rates, time_axis, tags))
