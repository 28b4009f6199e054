"""The table that commands share: read from CSV or JSON Lines, and written as either or as Audacity labels."""

import csv
import json
import math
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable
from functools import cache, partial
from itertools import chain, takewhile
from pathlib import Path
from typing import IO, Any, NamedTuple

import numpy as np

from machinear.core import InputError, Row, normalize_label
from machinear.io.files import HEAD_BYTES, PathLike, read_text, read_text_head, write_atomically
from machinear.io.tables.cells import (
    MAX_SECONDS,
    Header,
    Line,
    Record,
    find_header,
    find_time_unit,
    is_missing,
    is_total,
    is_unit_row,
    parse_number,
    parse_rpm,
    parse_seconds,
    remove_thousands_separators,
    split_lines,
)
from machinear.io.tables.columns import (
    add_standard_columns,
    convert_spans_to_seconds,
    list_columns,
    normalize_heading,
)

OUTPUT_SUFFIXES = (".csv", ".jsonl", ".txt")
_LABEL_COLUMNS = ("label", "nearest", "truth", "group", "cluster", "state")
_SUFFIX = re.compile(r"\.(?!\d+$)\w{2,4}$")
_FILE_NAME = re.compile(r"[^\0]{1,1000}\.[A-Za-z]\w{1,3}")
_WINDOWS_ROOT = re.compile(r"[A-Za-z]:[\\/]|\\\\")
_FORMULA = re.compile(r"'*[=+\-@\t\r].", re.DOTALL)
_MAX_PATH_DEPTH = 100  # Bounds the recursion of the case-insensitive search.


class RawTable(NamedTuple):
    """A table's rows with unparsed cells, and the unit of each column that states one."""

    records: list[Record]
    units: dict[str, str]


def read_table(path: PathLike) -> list[Row]:
    """Return the rows of a CSV or JSON Lines table.

    `path` is absolute, `start` and `end` are seconds, and `rpm` and `score` are numbers. Summary rows are dropped.
    """
    resolve_path = cache(partial(resolve_recording_path, directory=os.path.dirname(os.path.abspath(path))))
    records = [record for record in read_raw_table(path, "path").records if not _is_total_row(record.row, resolve_path)]
    while len(records) > 1 and _ends_with_footer([record.row for record in records], resolve_path):
        records.pop()
    return [_parse_row(row, f"{path}, line {line_number}", resolve_path) for line_number, row in records]


def read_raw_table(path: PathLike, required_column: str) -> RawTable:
    """Read a CSV or JSON Lines file. The header of a CSV file is the first line that names `required_column`."""
    file_name = os.fspath(path)
    if file_name.lower().endswith((".xlsx", ".xls", ".ods")):
        raise InputError(f"{file_name} is a workbook. Save the sheet as CSV and give that.")
    text = read_text(path)
    if text.lstrip().startswith("{"):
        return _parse_json_lines(text, file_name)
    return _parse_csv(text, file_name, required_column)


def read_column_names(path: PathLike, required_column: str = "path") -> list[str] | None:
    """Return a table's columns from its first lines, or None if it is not a table with `required_column`."""
    text = read_text_head(path)
    try:
        if text.lstrip().startswith("{"):
            names = list(_parse_json_lines(text.lstrip().partition("\n")[0], "").records[0].row)
        else:
            header = _find_table_header(text, os.fspath(path), required_column)
            names = list_columns(header.line.cells) if header else []
    except InputError:
        return None
    return names if required_column in names else None


def resolve_recording_path(cell: str, directory: str) -> str:
    """Return the absolute path for a cell of a table in `directory`. The cell may use Windows conventions."""
    direct_path = os.path.normpath(os.path.join(directory, cell))
    if os.path.exists(direct_path):
        return direct_path
    parts = cell.replace("\\", "/").split("/")
    # A path with a drive comes from another computer, so only its tail can match here.
    for first in range(1, len(parts)) if _WINDOWS_ROOT.match(cell) else [0]:
        path = _find_ignoring_case(os.path.normpath(os.path.join(directory, "/".join(parts[first:]))))
        if path:
            return path
    return direct_path


def _find_ignoring_case(path: str) -> str | None:
    if os.path.exists(path):
        return path
    directory, name = os.path.split(path)
    parent = _find_ignoring_case(directory) if name and path.count(os.sep) <= _MAX_PATH_DEPTH else None
    if not parent or not os.path.isdir(parent):
        return None
    matches = [entry for entry in os.listdir(parent) if entry.casefold() == name.casefold()]
    return os.path.join(parent, matches[0]) if len(matches) == 1 else None


def _names_file(cell: str, resolve_path: Callable[[str], str]) -> bool:
    return bool(cell) and (bool(_SUFFIX.search(cell)) or os.path.exists(resolve_path(cell.replace("\0", ""))))


def _is_total_row(row: Row, resolve_path: Callable[[str], str]) -> bool:
    """Return whether a row has a caption such as ``Total`` and no recording."""
    if _names_file(str(row.get("path") or ""), resolve_path):
        return False
    return any(is_total(str(value)) for value in row.values())


def _ends_with_footer(rows: list[Row], resolve_path: Callable[[str], str]) -> bool:
    """Return whether the last row is a remark or a summary, as opposed to a row whose recording is missing."""
    *body, last_row = rows
    cells = {column: str(value) for column, value in last_row.items() if value not in (None, "")}
    values = {column: parse_seconds(cell) for column, cell in cells.items() if column != "path"}
    if "path" in cells:
        is_remark = not values and len(last_row) > 1 and " " in cells["path"]
        follows_files = len(body) > 1 and all(_SUFFIX.search(str(row.get("path"))) for row in body[:2])
        is_summary = follows_files and bool(values) and None not in values.values()
        return (is_remark or is_summary) and not _names_file(cells["path"], resolve_path)
    first_column = next(iter(last_row), None)
    if first_column != "label" and values == {first_column: None}:
        return True
    return bool(values) and all(
        value and math.isclose(value, sum(parse_seconds(str(row.get(column))) or 0 for row in body), rel_tol=1e-3)
        for column, value in values.items()
    )


def _parse_json_lines(text: str, file_name: str) -> RawTable:
    table = RawTable([], {})
    for line_number, line in enumerate(text.split("\n"), 1):
        if not line.strip():
            continue
        try:
            value = json.loads(line)
        except ValueError, RecursionError:
            value = None
        if not isinstance(value, dict):
            raise InputError(f"{file_name}, line {line_number}: each line of a JSON Lines table must be one object.")
        row = {normalize_heading(key): cell for key, cell in value.items()}
        units = add_standard_columns([row])
        convert_spans_to_seconds([row], units, file_name)
        table.records.append(Record(line_number, row))
        table.units.update(units)
    return table


def _find_table_header(text: str, file_name: str, required_column: str) -> Header | None:
    """Find the header by `required_column`. A column of existing files is `path` under any heading."""
    header = find_header(text, file_name, lambda cells: required_column in list_columns(cells))
    if header or required_column != "path":
        return header
    directory = os.path.dirname(os.path.abspath(file_name))

    def find_file_columns(cells: list[str]) -> set[int]:
        indices = (index for index, cell in enumerate(cells) if _FILE_NAME.fullmatch(cell))
        return {index for index in indices if os.path.isfile(resolve_recording_path(cells[index], directory))}

    first_row = find_header(text, file_name, lambda cells: bool(find_file_columns(cells)))
    if not first_row:
        return None
    delimiter, first_line, remaining_lines = first_row
    indices = find_file_columns(first_line.cells) & find_file_columns(next(remaining_lines, first_line).cells)
    lines = split_lines(text, delimiter, file_name)
    title_lines = list(takewhile(lambda line: line.number < first_line.number, lines))
    if not title_lines or len(indices) != 1 or len(title_lines[-1].cells) != len(first_line.cells):
        return None
    title_lines[-1].cells[indices.pop()] = "path"
    return Header(delimiter, title_lines[-1], chain([first_line], lines))


def _parse_csv(text: str, file_name: str, required_column: str) -> RawTable:
    header = _find_table_header(text, file_name, required_column)
    if header is None:
        raise InputError(f"{file_name} has no column named {required_column!r}. A table's header must name one.")
    names = [normalize_heading(_unescape_formula(cell)) for cell in header.line.cells]
    for name in names:
        if name and names.count(name) > 1:
            raise InputError(f"{file_name}, line {header.line.number}: the column '{name}' is there twice. Rename one.")
    records: list[Record] = []
    heading_units: dict[str, str] = {}
    for line in header.body:
        if any(line.cells[len(names) :]):
            raise InputError(
                f"{file_name}, line {line.number}: {len(line.cells)} cells under {len(names)} headings. "
                f"Put quotes around a cell that holds {header.delimiter!r}."
            )
        is_comment = line.cells[0].startswith(("#", "```")) and not any(line.cells[1:]) and len(names) > 1
        if is_comment or line.cells == header.line.cells:
            continue
        cells = chain(line.cells, [""] * len(names))
        row = {name: _unescape_formula(cell) for name, cell in zip(names, cells) if name}
        if not records and _holds_units(line, row, required_column):
            heading_units = row | heading_units
        else:
            records.append(Record(line.number, row))
    rows = [record.row for record in records]
    units = add_standard_columns(rows, heading_units)
    title = "\n".join(text[:HEAD_BYTES].splitlines()[: header.line.number - 1])
    units |= {column: find_time_unit(title) for column in ("start", "end", "time") if not units.get(column)}
    remove_thousands_separators(records, ("start", "end"), header.delimiter, file_name)
    if required_column == "time":
        remove_thousands_separators(records, ("time",), header.delimiter, file_name)
    remove_thousands_separators(records, ("rpm",), header.delimiter, file_name, expects_large=True)
    convert_spans_to_seconds(rows, units, file_name)
    return RawTable(records, units)


def _holds_units(line: Line, row: Row, required_column: str) -> bool:
    """Return whether a line below the header gives units. In a log, so does any line whose time has no digit."""
    if is_unit_row(line.cells):
        return True
    standard_row = dict(row)
    add_standard_columns([standard_row])
    time = standard_row.get("time", "")
    return required_column == "time" and not is_missing(time) and not any(map(str.isdigit, time))


def _parse_row(row: Row, location: str, resolve_path: Callable[[str], str]) -> Row:
    if not isinstance(row.get("path"), str) or not row["path"] or "\0" in row["path"]:
        raise InputError(f"{location}: the row names no recording under 'path'.")
    row["path"] = resolve_path(row["path"])
    for column in ("start", "end"):
        if row.get(column) in (None, ""):
            row.pop(column, None)
            continue
        seconds = parse_seconds(str(row[column]))
        if seconds is None or not 0 <= seconds <= MAX_SECONDS:
            raise InputError(f"{location}: {column} is {row[column]!r}. Give seconds from 0, such as 90.5 or 1:30.5.")
        row[column] = seconds
    if "end" in row and row["end"] <= row.get("start", 0):
        raise InputError(f"{location}: end ({row['end']:g}) must come after start ({row.get('start', 0):g}).")
    score = parse_number(row["score"]) if isinstance(row.get("score"), str) else None
    if score is not None:
        row["score"] = score
    for column in _LABEL_COLUMNS:
        if isinstance(row.get(column), str):
            row[column] = normalize_label(row[column])
    if "rpm" in row:
        row["rpm"] = parse_rpm(row["rpm"], location)
    return row


def write_table(rows: Any, path: PathLike) -> int:
    """Write a table atomically and in constant memory, and return its row count.

    Args:
        rows: An iterable of rows, or a data frame. A recording in or below the table's directory is written as a
            relative path, so that the two can be moved together.
        path: Its suffix selects CSV (``.csv``), JSON Lines (``.jsonl``) or Audacity labels (``.txt``).
    """
    suffix = Path(path).suffix.lower()
    if suffix not in OUTPUT_SUFFIXES:
        raise InputError(f"{path} must end in .csv, .jsonl or .txt (labels for Audacity).")
    if hasattr(rows, "columns"):
        rows = rows.astype(object).where(rows.notna(), None).to_dict("records")
    directory = os.path.join(os.path.dirname(os.path.abspath(path)), "")
    rows = (row | {"path": _make_relative(row["path"], directory)} if row.get("path") else row for row in rows)
    write_rows = {".csv": _write_csv, ".jsonl": _write_json_lines, ".txt": _write_audacity_labels}[suffix]
    with _open_spool() as spool:
        row_count = write_rows(rows, spool)
        spool.seek(0)
        with write_atomically(path) as temporary_path, open(temporary_path, "wb") as file:
            shutil.copyfileobj(spool.buffer, file)
    return row_count


def format_audacity_label(start_s: float, end_s: float, label: str) -> str:
    """Return one line of an Audacity label file."""
    return f"{start_s:.6f}\t{end_s:.6f}\t{normalize_label(label)}\n"


def _open_spool() -> Any:
    """Return an anonymous text file, which leaves nothing behind if the process is killed."""
    return tempfile.TemporaryFile("w+", encoding="utf-8", errors="surrogateescape", newline="")


def _make_relative(path: PathLike, directory: str) -> str:
    relative_path = os.path.abspath(path).removeprefix(directory)
    return f"./{relative_path}" if _FORMULA.match(relative_path) or relative_path[:1] in "# " else relative_path


def _escape_formula(value: Any) -> Any:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    if isinstance(value, str) and _FORMULA.match(value) and parse_number(value) is None:
        return f"'{value}"
    return value


def _unescape_formula(cell: str) -> str:
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell


def _write_csv(rows: Iterable[Row], file: IO[str]) -> int:
    columns: dict[str, None] = {}
    row_count = 0
    # The body is spooled, because even the last row may add a column to the header.
    with _open_spool() as body:
        writer = csv.writer(body, lineterminator="\r\n")
        for row in rows:
            if not row.keys() <= columns.keys():
                columns |= dict.fromkeys(row)
            writer.writerow([_escape_formula(row.get(column)) for column in columns])
            row_count += 1
        body.seek(0)
        header = list(columns) or ["path", "start", "end", "label"]
        writer = csv.writer(file, lineterminator="\r\n")
        writer.writerow(map(_escape_formula, header))
        writer.writerows(cells + [""] * (len(header) - len(cells)) for cells in csv.reader(body))
    return row_count


def _convert_for_json(value: Any) -> Any:
    """Return a NumPy scalar as a Python scalar, and anything else, such as a time or a path, as text."""
    return value.item() if isinstance(value, np.generic) else str(value)


def _is_non_finite(value: Any) -> bool:
    return isinstance(value, float | np.floating) and not math.isfinite(value)


def _write_json_lines(rows: Iterable[Row], file: IO[str]) -> int:
    row_count = 0
    for row in rows:
        # JSON has no NaN or infinity.
        cells = {column: None if _is_non_finite(value) else value for column, value in row.items()}
        file.write(json.dumps(cells, ensure_ascii=False, default=_convert_for_json) + "\n")
        row_count += 1
    return row_count


def _write_audacity_labels(rows: Iterable[Row], file: IO[str]) -> int:
    row_count = 0
    paths = set()
    for row in rows:
        paths.add(row.get("path"))
        if len(paths) > 1:
            raise InputError("Audacity labels describe one recording, and these rows cover several. Write a .csv.")
        if row.get("end") is None:
            raise InputError("Audacity labels need an end for each row, and this table has none. Write a .csv.")
        labels = (row[column] for column in ("status", "cluster", "label") if row.get(column) not in (None, ""))
        file.write(format_audacity_label(row.get("start") or 0, row["end"], str(next(labels, ""))))
        row_count += 1
    return row_count
