"""Parsing the exports of labelling tools: Audacity, Raven, DCASE, Praat, Sonic Visualiser and Label Studio."""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import pairwise
from typing import Any
from urllib.parse import unquote

from machinear.core import InputError, feedback, normalize_label
from machinear.io.tables.cells import (
    MAX_SECONDS,
    Header,
    Record,
    find_header,
    is_total,
    is_unit_row,
    parse_number,
    parse_seconds,
    remove_thousands_separators,
    split_lines,
    split_unit,
)
from machinear.io.tables.columns import COLUMNS, get_time_scale, normalize_heading

DEFAULT_LABEL = "event"
_HEADINGS = {
    "start": ("start", "begin time", "onset", "start time", "begin", "t start", "beginn", "time", "tmin", "from"),
    "end": ("end", "end time", "offset", "stop", "stop time", "t end", "ende", "tmax", "to"),
    "duration": ("duration", "length", "dauer"),
    "label": ("label", "event label", "annotation", "class", "species", "text", "event", "name", "category", "klasse"),
    "recording": ("path", "filename", "begin file", "begin path", "file"),
    "file_offset": ("file offset",),
}
_TIME_FIELDS = ("start", "end", "duration", "file_offset")
_ELAN_TIME_FORMAT = re.compile(r" *- (hh:mm:ss\.ms|ss\.msec)$")
_NOT_LABEL_HEADING = re.compile(r"(?i)note|comment|remark|file|format|annotator|author|date|time|\bid\b")
_RAVEN_HEADING = re.compile(r"selection|view|channel|begin .*|end .*|.*\(.*\)|")
_LABEL_STUDIO_KEYS = re.compile(r'(?s)"annotations"\s*:\s*\[|"labels"\s*:\s*\[.*"start"|"start".*"labels"\s*:')
_PRAAT_TOKEN = re.compile(r'"((?:[^"]|"")*)"|(?<!\S)([-+]?\.?\d[\d.eE+-]*)(?!\S)|!.*')
# A comment, a code fence, or the frequency range that Audacity writes after a backslash.
_IGNORED_LINE = re.compile(r'[ "]*(\\|```|#(?![A-Z/0]+[!?]|N/A))')
_FILE_SUFFIX = re.compile(r"\.[A-Za-z]\w{1,3}$")
_DATE_OR_UNIX_TIME = re.compile(r"\d[-/.]\d+[-/.]\d|^\d{10}")
_SONIC_VISUALISER_TIME = re.compile(r"\d+\.\d{9}")
_MIN_LOG_ROWS = 3  # Fewer rows do not show whether they are readings.
_MIN_TIME_S = -1  # A label that is dragged to the left edge can start just before 0.


@dataclass(frozen=True, slots=True)
class Annotation:
    """A label as it is written in a file.

    Attributes:
        start_s: The start within the recording.
        end_s: The end, which equals the start for a point label.
        label: The class, or None for the single entry of a recording that is listed with no events.
        location: The file and line, for messages.
        recording: The recording's name, if the file gives one.
    """

    start_s: float
    end_s: float
    label: str | None
    location: str
    recording: str | None = None


def parse_annotations(text: str, file_name: str) -> list[Annotation]:
    """Return the annotations in the text of a label file. The content, not the suffix, determines the format."""
    if _is_textgrid(text):
        return _parse_textgrid(text, file_name)
    if text.lstrip().startswith(("[", "{")):
        return _parse_label_studio(text, file_name)
    header = find_header(text, file_name, _is_header)
    return list(_parse_table(header, file_name) if header else _parse_headerless(text, file_name))


def is_label_text(head: str) -> bool:
    """Return whether a file that starts with `head` holds labels, even invalid ones, and not notes or a sensor log."""
    text = head.lstrip()
    if not text or _is_textgrid(text):
        return True
    if text.startswith(("[", "{")):
        return bool(_LABEL_STUDIO_KEYS.search(text))
    try:
        header = find_header(text, "", _is_header)
        if header:
            return _is_label_table(header)
        rows = [_split_line(line, "")[0] for _, line in _list_data_lines(text)]
    except InputError:
        return True
    rows = [cells[1:] if _starts_with_recording(cells) else cells for cells in rows]
    timed_rows = [cells for cells in rows if _is_valid_time(parse_seconds(cells[0]))]
    return 2 * len(timed_rows) >= len(rows) and not _is_sensor_log(timed_rows)


def _is_textgrid(text: str) -> bool:
    return "ooTextFile" in text.lstrip()[:200]


def _is_label_table(header: Header) -> bool:
    columns = _find_columns(header.line.cells)
    first_line = next(header.body, None)
    if first_line and any(map(_DATE_OR_UNIX_TIME.search, first_line.cells[columns["start"] :][:1])):
        return False
    has_other_columns = sum(map(bool, header.line.cells)) > len(columns)
    return "end" in columns or "duration" in columns or not has_other_columns


def _is_sensor_log(rows: list[list[str]]) -> bool:
    """Return whether rows are readings: as spans, nearly all would run backwards or overlap the next one."""
    if len(rows) < _MIN_LOG_ROWS or _SONIC_VISUALISER_TIME.fullmatch(rows[0][0]):
        return False
    starts = [parse_seconds(cells[0]) or 0 for cells in rows]
    if all(len(cells) == 1 for cells in rows):
        return sum(next_start <= start for start, next_start in pairwise(starts)) > len(rows) / 4
    second_values = [parse_seconds(cells[1]) if len(cells) > 1 else None for cells in rows]
    spans = [(start, start if end is None else end) for start, end in zip(starts, second_values)]
    is_numeric = all(parse_number(cell) is not None for cells in rows for cell in cells)
    if is_numeric and sum(end < start for start, end in spans) > len(rows) / 3:
        return True
    is_invalid = [end < start or start < next_start < end - 0.01 for (start, end), (next_start, _) in pairwise(spans)]
    has_label_shape = all(len(cells) == 3 and end > start for cells, (start, end) in zip(rows, spans))
    is_aperiodic = len({round(next_start - start, 6) for start, next_start in pairwise(starts)}) > 2
    if has_label_shape and is_aperiodic and parse_number(rows[0][2]) is None:
        return False
    return sum(is_invalid) > 0.8 * len(is_invalid)


def _make_annotation(start: Any, end: Any, label: Any, location: str, recording: str | None = None) -> Annotation:
    start_s = _parse_time(start, location)
    end_s = _parse_time(end, location)
    if end_s < start_s:
        raise InputError(f"{location}: the label ends at {end_s:g} s, before it starts at {start_s:g} s. Swap the two.")
    return Annotation(start_s, end_s, normalize_label(str(label)) or DEFAULT_LABEL, location, recording)


def _is_valid_time(seconds: float | None) -> bool:
    return seconds is not None and _MIN_TIME_S < seconds <= MAX_SECONDS


def _parse_time(cell: Any, location: str, unit_s: float = 1.0) -> float:
    seconds = parse_seconds(str(cell), unit_s)
    if seconds is None or not _is_valid_time(seconds):
        raise InputError(f"{location}: {str(cell)[:40]!r} is not a time. Give seconds from 0, such as 90.5 or 1:30.5.")
    return max(seconds, 0.0)


def _find_columns(headings: list[str]) -> dict[str, int]:
    """Return the column index of each key of `_HEADINGS` that the header has."""
    names = [split_unit(_ELAN_TIME_FORMAT.sub("", heading.lower().replace("_", " ")))[0] for heading in headings]
    indices = {key: [names.index(name) for name in synonyms if name in names] for key, synonyms in _HEADINGS.items()}
    if "selection" in names:  # In a Raven table, any column of the user's may hold the labels.
        indices["label"] += [index for index, cell in enumerate(headings) if not _RAVEN_HEADING.fullmatch(cell.lower())]
    return {key: matches[0] for key, matches in indices.items() if matches}


def _is_header(cells: list[str]) -> bool:
    return "start" in _find_columns(cells) and all(parse_seconds(cell) is None for cell in cells)


def _is_total_row(cells: list[str], start_column: int) -> bool:
    """Return whether a row is a summary, as opposed to an event with a label such as "count"."""
    has_time = start_column < len(cells) and parse_seconds(cells[start_column]) is not None
    return is_total(cells[0]) and (not has_time or cells[0].lower().startswith("total"))


def _parse_table(header: Header, file_name: str) -> Iterator[Annotation]:
    """Parse Raven, DCASE, and any other table with named columns."""
    headings = header.line.cells
    lines = [line for line in header.body if line.cells != headings]
    columns = _find_columns(headings)
    if "label" not in columns and "selection" not in map(str.lower, headings):
        columns |= _find_label_column(headings, [line.cells for line in lines], columns, file_name)
    units = {key: split_unit(headings[columns[key]])[1] for key in _TIME_FIELDS if key in columns}
    records = [
        Record(line_number, {key: cells[index] if index < len(cells) else "" for key, index in columns.items()})
        for line_number, cells in lines
    ]
    remove_thousands_separators(records, _TIME_FIELDS, header.delimiter, file_name)
    for (line_number, cells), (_, row) in zip(lines, records):
        location = f"{file_name}, line {line_number}"
        if is_unit_row(cells):
            units = {key: row[key] or unit for key, unit in units.items()}
        elif _IGNORED_LINE.match(cells[0]) or _is_total_row(cells, columns["start"]):
            continue
        elif any(cells[len(headings) :]):
            raise InputError(f"{location}: {len(cells)} cells under {len(headings)} headings. Is a quote missing?")
        elif row.get("recording") and not (row["start"] or row.get("end") or row.get("label")):
            yield Annotation(0, 0, None, location, row["recording"])
        else:
            yield _parse_table_row(row, units, location)


def _parse_table_row(row: dict[str, str], units: dict[str, str], location: str) -> Annotation:
    def get_seconds(key: str) -> float:
        return _parse_time(row[key], location, get_time_scale(units[key], f"{location}: {key}")) if key in row else 0

    start_s = get_seconds("start")
    end_s = get_seconds("end") if "end" in row else start_s + get_seconds("duration")
    label = row.get("label", "")
    if end_s == start_s and _SONIC_VISUALISER_TIME.fullmatch(row["start"]) and parse_number(label) is not None:
        label = ""  # Sonic Visualiser numbers its instants.
    if "file_offset" in row:  # Raven's times run on through a sequence of files.
        end_s += get_seconds("file_offset") - start_s
        start_s = get_seconds("file_offset")
    return _make_annotation(start_s, round(end_s, 9), label, location, row.get("recording") or None)


def _find_label_column(
    headings: list[str], rows: list[list[str]], columns: dict[str, int], file_name: str
) -> dict[str, int]:
    """Return the first unassigned column that holds text in most rows, under the key ``label``."""
    for index, heading in enumerate(headings):
        if index in columns.values() or normalize_heading(heading) in COLUMNS or _NOT_LABEL_HEADING.search(heading):
            continue
        text_count = sum(index < len(cells) and any(map(str.isalpha, cells[index])) for cells in rows)
        if 2 * text_count > len(rows):
            feedback.note(f"{file_name} has no 'label' column, so {heading!r} names the events.")
            return {"label": index}
    return {}


def _list_data_lines(text: str) -> list[tuple[int, str]]:
    lines = enumerate(map(str.rstrip, re.split(r"\r\n?|\n", text)), 1)
    return [(number, line) for number, line in lines if line.strip(" \t,;") and not _IGNORED_LINE.match(line)]


def _starts_with_recording(cells: list[str]) -> bool:
    return len(cells) > 2 and bool(_FILE_SUFFIX.search(cells[0]))


def _parse_headerless(text: str, file_name: str) -> Iterator[Annotation]:
    """Parse Audacity and DCASE lines (start, end, label), and Sonic Visualiser's layers."""
    for line_number, line in _list_data_lines(text):
        location = f"{file_name}, line {line_number}"
        cells, delimiter = _split_line(line, file_name)
        recording = cells.pop(0) if _starts_with_recording(cells) else None
        start = cells[0]
        is_number = [parse_number(cell) is not None for cell in cells] + [False] * 3
        if is_total(start):
            continue
        if len(cells) == 1 or (len(cells) == 2 and (parse_seconds(cells[1]) is None or _is_instant(cells))):
            # An instant. Sonic Visualiser numbers them by default (1.1, 1.2), which is not a class.
            yield _make_annotation(start, start, "" if is_number[1] else "".join(cells[1:]), location)
        elif len(cells) == 3 and is_number[1] and _is_instant(cells) and not _is_region(cells):
            # A time, a value and a label.
            yield _make_annotation(start, start, cells[2], location)
        elif len(cells) > 3 and is_number[2] and is_number[3] and (len(cells) > 4 or not _is_region(cells)):
            # A box: start, end, two frequencies and a label.
            if all(map(str.isdigit, cells[:4])) and delimiter == ",":
                raise InputError(
                    f"{location}: commas seem to mark both decimals and columns. Separate columns by tabs."
                )
            yield _make_annotation(start, cells[1], " ".join(cells[4:]), location)
        elif is_number[2] and (len(cells) == 4 or (delimiter == "," and _is_region(cells))):
            # A region: start, value, duration and label.
            end_s = round(_parse_time(start, location) + _parse_time(cells[2], location), 9)
            yield _make_annotation(start, end_s, "".join(cells[3:]), location)
        else:
            yield _make_annotation(start, cells[1], " ".join(cells[2:]), location, recording)


def _is_instant(cells: list[str]) -> bool:
    """Return whether a line is Sonic Visualiser's time with a label or value, not a start and an end."""
    return bool(_SONIC_VISUALISER_TIME.fullmatch(cells[0])) and len(cells[1].partition(".")[2]) < 6


def _is_region(cells: list[str]) -> bool:
    """Return whether a line is Sonic Visualiser's time, value and duration."""
    return bool(_SONIC_VISUALISER_TIME.fullmatch(cells[0]) and _SONIC_VISUALISER_TIME.fullmatch(cells[2]))


def _split_line(line: str, file_name: str) -> tuple[list[str], str]:
    """Return the cells and the delimiter, which is the first one that leaves a time in the first cell."""
    if "\t" in line:
        # Audacity never quotes, so an unpaired quotation mark is part of the label.
        return [re.sub(r'^"(.*)"$', r"\1", cell.strip()) for cell in line.split("\t")], "\t"
    cells = line.split(None, 2)
    if len(cells) > 1 and None not in map(parse_seconds, cells[:2]) and not cells[0].endswith(","):
        return cells, " "
    for delimiter in ";|,":
        cells = next((split.cells for split in split_lines(line, delimiter, file_name)), [line])
        if len(cells) > 1 and (delimiter == "," or parse_seconds(cells[0]) is not None):
            return cells if cells[-1] else cells[:-1], delimiter
    return [line.strip()], ","


def _parse_textgrid(text: str, file_name: str) -> list[Annotation]:
    """Parse the first interval tier that has labels, or else the first such point tier, of a Praat TextGrid."""
    tokens = _tokenize_textgrid(text)
    tiers: list[tuple[bool, str, list[Annotation]]] = []
    try:
        *_, tier_count = [next(tokens)[1] for _ in range(5)]
        for _ in range(int(tier_count)):
            tier_type, tier_name, _, _, item_count = [next(tokens)[1] for _ in range(5)]
            is_point_tier = tier_type != "IntervalTier"
            annotations = []
            for _ in range(int(item_count)):
                line_number, start = next(tokens)
                end = start if is_point_tier else next(tokens)[1]
                label = next(tokens)[1].strip()
                if label:
                    annotations.append(_make_annotation(start, end, label, f"{file_name}, line {line_number}"))
            if annotations:
                tiers.append((is_point_tier, tier_name, annotations))
    except InputError:
        raise
    except StopIteration, ValueError:
        raise InputError(f"{file_name} is cut off or is not a TextGrid. Save it again from Praat as text.") from None
    _, tier_name, annotations = min(tiers, key=lambda tier: tier[0], default=(False, "", []))
    if len(tiers) > 1:
        feedback.note(f"{file_name} has {len(tiers)} tiers with labels. Only {tier_name!r} is read.")
    return annotations


def _tokenize_textgrid(text: str) -> Iterator[tuple[int, str]]:
    """Yield each string and number with its line number. In the long and the short format, all else is comment."""
    line_number = 1
    position = 0
    for match in _PRAAT_TOKEN.finditer(text):
        line_number += text.count("\n", position, match.start())
        position = match.start()
        if match.lastindex:
            yield line_number, match[match.lastindex].replace('""', '"')


def _parse_label_studio(text: str, file_name: str) -> list[Annotation]:
    """Parse a JSON or JSON-MIN export."""
    try:
        document = json.loads(text)
        annotations = []
        for number, task in enumerate([document] if isinstance(document, dict) else document, 1):
            annotations += _parse_label_studio_task(task, f"{file_name}, task {task.get('id', number)}")
    except json.JSONDecodeError as error:
        raise InputError(f"{file_name}, line {error.lineno}: {error.msg}. Export it again as JSON.") from None
    except InputError:
        raise
    except ValueError, LookupError, TypeError, AttributeError, StopIteration, RecursionError:
        raise InputError(f"{file_name} is not a Label Studio export of labelled audio. Export it as JSON.") from None
    return annotations


def _parse_label_studio_task(task: dict[str, Any], location: str) -> list[Annotation]:
    """Parse the last completed annotation of one task."""
    data = task.get("data", task)
    url = data.get("audio") or next(value for value in data.values() if isinstance(value, str) and "/" in value)
    recording = unquote(re.sub(r"\?(?!d=).*", "", url))
    if "annotations" in task:
        completed = [annotation for annotation in task["annotations"] if not annotation.get("was_cancelled")]
        if not completed:
            return []
        regions = [result["value"] for result in completed[-1]["result"] if "labels" in result.get("value", ())]
    else:
        regions = [item for value in task.values() if isinstance(value, list) for item in value if "labels" in item]
    return [
        _make_annotation(
            region["start"], region["end"], "+".join(region["labels"]), f"{location}, region {number}", recording
        )
        for number, region in enumerate(regions, 1)
    ] or [Annotation(0, 0, None, location, recording)]
