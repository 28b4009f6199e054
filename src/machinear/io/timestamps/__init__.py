"""When a recording starts: from a table's `time` column, from its file name, or from the recorder's tags."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, timezone
from functools import lru_cache
from itertools import pairwise

from machinear.core import InputError
from machinear.io.files import FileVersion, get_file_version
from machinear.io.tables.cells import parse_time_unit
from machinear.io.timestamps.parsing import (
    MAX_ZONE_OFFSET_H,
    MONTHS,
    ZONE_OFFSETS_H,
    make_time,
    parse_hour,
    parse_month,
    parse_time,
    parse_year,
    parse_zone,
    translate_date,
)

# The patterns are strings, which `re` compiles on first use, because most commands parse no date.
# The optional clock after a date. A minus may also precede a take number, so it is a sign only before a real offset.
_CLOCK = (
    r"(?:(?: at |[-_ Tt$,]{0,3}|\.)"
    r"(?P<hour>\d\d|\d(?=[.:]|[-_]\d\d[-_]\d\d[\s_]?[AaPp][Mm]))(?P<separator>[-_.:h]?)(?P<minute>\d\d)"
    r"(?:[-_.:m]?(?P<second>\d\d)(?:[.,]\d{1,6}|\d{3}|_\d{3}(?=[Z+]))?s?)?(?:[\s_]?(?P<meridiem>[AaPp])[Mm](?![a-z]))?"
    rf"(?:[-_ (]?(?P<zone>(?<=\d)[Zz]|utc|{'|'.join(name.upper() for name in ZONE_OFFSETS_H if name != 'z')})"
    r"(?![A-Za-z]))?(?:[_ (]{0,2}(?P<sign>\+|(?<=[CT])-|-(?=(?:0[1-9]|1[0-2]):?00|0[239]:?30))"
    r"(?P<hours>1[0-4]|0?\d)(?:[-_:.]?(?P<minutes>00|30|45))?(?![a-z]))?)?(?!\d)"
)
_MONTH = rf"(?<![A-Za-z])(?P<month>(?i:{'|'.join(MONTHS)})[a-z]{{0,6}})"
_YEAR_FIRST = r"(?<!\d)(?P<year>(?:19|20)\d\d)([-_. ]?)(?P<month>\d\d|(?<!\d)\d)\2(?P<day>\d\d|(?<!\d)\d)" + _CLOCK
_YEAR_LAST = r"(?<!\d)(?P<day>\d\d|\d(?!\d))([-_.]?)(?P<month>\d\d|(?<!\d)\d(?!\d))\2(?P<year>20\d\d)" + _CLOCK
_DATE_PATTERNS = [
    _YEAR_FIRST,
    _YEAR_LAST,
    rf"(?<!\d)(?P<year>20\d\d)[-_. ]?{_MONTH}[-_. ]?(?P<day>\d\d?){_CLOCK}",  # 2025-Mar-31
    rf"{_MONTH}[-_. ]?(?P<day>\d\d?)(?:st|nd|rd|th)?[-_., ]+(?P<year>20\d\d){_CLOCK}",  # March 31st, 2025
    rf"(?<!\d)(?P<day>\d\d?)(?:st|nd|rd|th)?[-_. ]{{0,2}}{_MONTH}[-_., ]{{0,2}}(?P<year>20\d\d){_CLOCK}",  # 31 Mar 2025
    rf"(?<!\d)(?P<day>\d\d)([-_. ]?){_MONTH}\2(?P<year>[123]\d){_CLOCK}",  # 31-Mar-25
    r"(?<!\d)(?P<year>\d\d)(?P<month>\d\d)(?P<day>\d\d)(?=[-_]\d{6}(?!\d))" + _CLOCK,  # 250331_140500
]
_DATE_PREFILTER = r"(19|20)\d\d|\d{6}|\d\d[-_. ]?[A-Za-z]{3,9}[-_. ]?\d\d"
_DETACHED_CLOCK = r"(?<![^-_ a-z])(?:[01]\d|2[0-3])([-_.:]?)[0-5]\d\1[0-5]\d(?![^-_ ])"
_DATE_DIRECTORIES = r"(?<![^/])(20\d\d)[-/](\d\d?)/(\d\d?)/"
_AMBIGUOUS_DATE = r"(?<!\d)(\d\d?)([-_.]?)(\d\d?)\2(20\d\d|(?<!\d)\d\d)(?!\d)"
_UNIX_TIME = r"(?<!\d)(1\d{9})(?:\d{3})?(?!\d)"
_AUDIOMOTH_COMMENT = r"Recorded at (\S+) (\d\d/\d\d/\d{4}) \((UTC[^)]*)\)"
_LOCAL_CLOCK = r" \d\d?:[\d:.,]+( ?[AP]M)?$|T[\d:.]+$"
_EXTRA_DURATION_UNITS_S = {"m": 60, "w": 604_800, "week": 604_800, "weeks": 604_800}
_ZONE_STEP_S = 900  # Every zone's offset is a multiple of this.
_MAX_ZONE_DIFFERENCE_S = 26 * 3600  # From UTC-12 to UTC+14.
_MAX_TAG_LAG_S = 60  # A recorder writes the name and the tag within this time.
_MIN_AMBIGUOUS_YEAR = 2010  # An earlier year is an unlikely reading of two digits.


@dataclass(frozen=True, slots=True)
class FilenameStyle:
    """Conventions that a set of file names shows, and that one name alone may not.

    Attributes:
        day_first: Whether ``03-04-2025`` has the day first, or None if no name shows it.
        has_take_numbers: Whether the digits after a date are a counter, as ``20250331_0075`` proves.
    """

    day_first: bool | None = None
    has_take_numbers: bool = False


@dataclass(frozen=True, slots=True)
class _Timestamp:
    """A parsed time. It `is_imprecise` if its clock is missing or may be a take number."""

    time: datetime
    has_zone: bool
    is_imprecise: bool = False


def parse_duration(text: str) -> float | None:
    """Return ``90s``, ``15 min``, ``12h``, ``7d`` or ``2 weeks`` in seconds, or None if `text` is not a duration."""
    match = re.fullmatch(r"(\d+(?:[.,]\d+)?) ?([a-z]+)", text.strip().lower())
    if not match:
        return None
    unit_s = parse_time_unit(match[2]) or _EXTRA_DURATION_UNITS_S.get(match[2])
    return float(match[1].replace(",", ".")) * unit_s if unit_s else None


def format_iso_time(time: datetime | float) -> str:
    """Return a time, or Unix seconds in local time, in ISO 8601 with its offset."""
    if not isinstance(time, datetime):
        time = datetime.fromtimestamp(time, UTC).astimezone()
    return time.isoformat(timespec="milliseconds" if time.microsecond else "seconds")


def parse_time_column(cells: Sequence[object]) -> list[datetime | None]:
    """Return a column's times, with None for an empty cell. A time without an offset is this computer's local time.

    The whole column decides whether ``03/04/2025`` has the day or the month first; if it does not, that is an error.
    """
    texts = ["" if cell is None or cell != cell else " ".join(str(cell).split()) for cell in cells]
    day_first = [parse_time(text, day_first=True) for text in texts]
    month_first = [time if text[:4].isdigit() else parse_time(text, False) for text, time in zip(texts, day_first)]
    not_day_first = [index for index, text in enumerate(texts) if text and not day_first[index]]
    not_month_first = [index for index, text in enumerate(texts) if text and not month_first[index]]
    for index in not_day_first:
        if not month_first[index]:
            raise InputError(
                f"Row {index + 1}: the time {texts[index]!r} cannot be read. Write it as 2025-03-31 14:05:00."
            )
    if not_day_first and not_month_first:
        raise InputError(
            f"Row {not_day_first[0] + 1} has the month first ({texts[not_day_first[0]]!r}) and row "
            f"{not_month_first[0] + 1} the day ({texts[not_month_first[0]]!r}). Write all times as 2025-03-31 14:05:00."
        )
    if not not_day_first and not not_month_first and day_first != month_first:
        index = next(index for index in range(len(texts)) if day_first[index] != month_first[index])
        raise InputError(
            f"Row {index + 1}: {texts[index]!r} could be {day_first[index]:%d %B} or {month_first[index]:%d %B}, and "
            "no other row shows which. Write the times year first, as 2025-03-31 14:05:00."
        )
    return _resolve_repeated_hour(month_first if not_day_first else day_first, texts)


def _resolve_repeated_hour(times: list[datetime | None], texts: list[str]) -> list[datetime | None]:
    """Use the row order to distinguish the two occurrences of an hour when daylight saving time ends."""
    for index in range(1, len(times)):
        previous, time = times[index - 1 : index + 1]
        if previous and time and time < previous and re.search(_LOCAL_CLOCK, texts[index]):
            second_occurrence = time.replace(tzinfo=None, fold=1).astimezone()
            if second_occurrence > previous:
                times[index] = second_occurrence
    return times


def find_recording_time(
    path: str, tags: Mapping[str, str], duration_s: float = 0.0, style: FilenameStyle | None = None
) -> datetime | None:
    """Return when a recording starts, or None if neither its name nor its tags say.

    The name takes precedence, because editing or copying may rewrite the tags. Tags that agree with the name supply
    what it lacks: the zone, the time of day, or which number is the month.

    Args:
        path: The recording.
        tags: The recorder's metadata.
        duration_s: The recording's length, because some phones tag its end.
        style: The naming conventions; by default those of the other files in its directory.
    """
    from_name = _parse_path(path, style)
    from_tags = _parse_tags(tags, duration_s)
    if not from_name or not from_tags:
        timestamp = from_name or from_tags
        return timestamp.time if timestamp else None
    if from_name.has_zone and not from_name.is_imprecise:
        return from_name.time
    if re.match(_AUDIOMOTH_COMMENT, tags.get("comment", "")):
        return from_tags.time
    day_difference = abs((from_tags.time.date() - from_name.time.date()).days)
    if from_name.is_imprecise and day_difference <= (1 if from_tags.has_zone else 0):
        return from_tags.time
    lag_s = (from_tags.time - from_name.time).total_seconds()
    if from_tags.has_zone and abs(lag_s) <= _MAX_ZONE_DIFFERENCE_S:
        # A lag of whole zone steps, from the start or the end, gives the zone in which the name was written.
        for start_lag_s in (lag_s, lag_s - duration_s):
            shift_s = round(start_lag_s / _ZONE_STEP_S) * _ZONE_STEP_S
            offset = (from_name.time.utcoffset() or timedelta()) - timedelta(seconds=shift_s)
            if abs(start_lag_s - shift_s) <= _MAX_TAG_LAG_S and abs(offset) <= timedelta(hours=MAX_ZONE_OFFSET_H):
                return from_name.time.replace(tzinfo=timezone(offset))
    return from_name.time


def parse_filename_time(path: str) -> datetime | None:
    """Return the time in a name such as ``pump_20250331_140500.wav``, or in its directories and name together."""
    timestamp = _parse_path(path, None)
    return timestamp.time if timestamp else None


def infer_filename_style(paths: Iterable[str]) -> FilenameStyle:
    """Return the naming conventions of a set of recordings."""
    day_first_values = set()
    has_take_numbers = False
    for path in paths:
        name = os.path.basename(path)
        text = name if _has_numeric_date(name) else _join_directories(path)
        match = re.search(_YEAR_FIRST, text)
        if match:
            hour, minute, second = (int(field or 0) for field in match.group("hour", "minute", "second"))
            has_take_numbers |= _has_digits_only_clock(match) and (hour > 23 or max(minute, second) > 59)
            continue
        match = re.search(_YEAR_LAST, text)
        valid_orders = _find_valid_orders(match) if match else set()
        if len(valid_orders) == 1:
            day_first_values |= valid_orders
    return FilenameStyle(day_first_values.pop() if len(day_first_values) == 1 else None, has_take_numbers)


def sort_by_filename_date(paths: Sequence[str]) -> list[str] | None:
    """Sort recordings whose names hold ambiguous dates, such as ``03-04-25``; return None if they hold none.

    Raises:
        InputError: The valid readings of the dates give different orders.
    """
    matches = [re.search(_AMBIGUOUS_DATE, os.path.splitext(os.path.basename(path))[0]) for path in paths]
    dates = [match.group(1, 3, 4) for match in matches if match]
    if len(dates) < len(paths):
        return None
    field_orders = [(2, 1, 0), (2, 0, 1)]  # The indices of the year, the month and the day.
    if all(len(date[2]) == 2 for date in dates):
        field_orders.append((0, 1, 2))
    orders = []
    for year, month, day in field_orders:
        times = [make_time([2000 + int(date[year]) % 2000, date[month], int(date[day]) % 2000]) for date in dates]
        if all(time and _MIN_AMBIGUOUS_YEAR <= time.year <= datetime.now().year + 1 for time in times):
            orders.append([path for _, _, path in sorted(zip(times, range(len(paths)), paths))])
    for order, other_order in pairwise(orders):
        for path, other_path in zip(order, other_order):
            if path != other_path:
                raise InputError(
                    f"The date in {os.path.basename(path)} can be read in several ways, and no other name shows which. "
                    "Name the recordings year first (pump_2025-03-31.wav), or give a table with a 'time' column."
                )
    return orders[0] if orders else None


def _parse_tags(tags: Mapping[str, str], duration_s: float) -> _Timestamp | None:
    """Parse Broadcast WAV, MP4, Vorbis or AudioMoth tags. A year or a day without a clock is ignored."""
    match = re.match(_AUDIOMOTH_COMMENT, tags.get("comment", ""))
    if match:
        time = parse_time(f"{match[2]} {match[1]} {match[3]}", day_first=True)
        return _Timestamp(time, has_zone=True) if time else None
    date = tags.get("date", "")
    creation_time = tags.get("creation_time", "")
    if len(creation_time) == len("14:05:00"):  # Broadcast WAV stores the two separately, with any separator.
        fields = re.findall(r"\d+", f"{date} {creation_time}")
        time = make_time(fields) if len(fields) == 6 else None
        return _Timestamp(time, has_zone=False) if time else None
    for text in (tags.get("com.apple.quicktime.creationdate", ""), creation_time, date):
        time = parse_time(text, day_first=True) if re.match(r"\d{4}-.*:", text) else None
        if time:
            if text == creation_time and any(key.startswith("com.android.") for key in tags):
                time -= timedelta(seconds=duration_s)  # Android tags the end of the recording.
            return _Timestamp(time, has_zone=bool(re.search(r":.*[-+ZC]", text)))
    return None


def _join_directories(path: str) -> str:
    """Return a file's stem after its directory, or after those that give its date and hour, as ``2025/03/31/14``."""
    parts = os.path.splitext(path)[0].split(os.sep)
    text = re.sub(_DATE_DIRECTORIES, r"\1-\2-\3/", "/".join(parts[-6:]))
    match = re.search(r"(?<![^/])(20\d\d-\d\d?-\d\d?)/(.*)", text)
    return f"{match[1]} {match[2].replace('/', '_')}" if match else " ".join(parts[-2:])


def _parse_path(path: str, style: FilenameStyle | None) -> _Timestamp | None:
    stem = os.path.splitext(os.path.basename(path))[0]
    for text in map(translate_date, (stem, _join_directories(path))):
        if not re.search(_DATE_PREFILTER, text):
            continue
        for pattern in _DATE_PATTERNS:
            for match in map(_attach_clock, re.finditer(pattern, text)):
                day_first = _is_day_first(match, path, style) if pattern is _YEAR_LAST else True
                if day_first is None:
                    return None
                may_be_take = _has_digits_only_clock(match) and (not match["second"] or match["hour"] == "00")
                is_take = may_be_take and (style or _get_directory_style(path)).has_take_numbers
                # Pixel phones name their files in UTC.
                timestamp = _make_timestamp(match, day_first, is_take, is_utc=stem.startswith("PXL_"))
                if timestamp:
                    return timestamp if match.string == text else replace(timestamp, is_imprecise=True)
        unix_time = re.search(_UNIX_TIME, stem)
        if unix_time:
            return _Timestamp(datetime.fromtimestamp(int(unix_time[1]), UTC), has_zone=True)
    return None


def _is_day_first(match: re.Match[str], path: str, style: FilenameStyle | None) -> bool | None:
    """Return the order of a date whose year is last, or None if it is ambiguous."""
    valid_orders = _find_valid_orders(match)
    if len(valid_orders) == 1:
        return valid_orders.pop()
    if valid_orders and int(match["day"]) != int(match["month"]):
        return (style or _get_directory_style(path)).day_first
    return True


def _make_timestamp(match: re.Match[str], day_first: bool, is_take: bool, is_utc: bool) -> _Timestamp | None:
    year, month, day = match.group("year", "month", "day") if day_first else match.group("year", "day", "month")
    date = [parse_year(year), parse_month(month), int(day)]
    zone = parse_zone(match) or (UTC if is_utc else None)
    hour = parse_hour(match)
    time = None if is_take else make_time([*date, hour, match["minute"], match["second"]], zone)
    if time:
        lacks_clock = not (hour or match["separator"] or match["zone"])
        return _Timestamp(
            time, zone is not None, lacks_clock or (_has_digits_only_clock(match) and not match["second"])
        )
    # The digits after the date are a take number.
    time = make_time(date) if len(year) == 4 or not month.isdigit() else None
    return _Timestamp(time, has_zone=False, is_imprecise=True) if time else None


def _has_digits_only_clock(match: re.Match[str]) -> bool:
    return bool(match["hour"]) and not any(match.group("separator", "meridiem", "zone", "sign"))


def _attach_clock(match: re.Match[str]) -> re.Match[str]:
    """Join a date that has no clock with one elsewhere in the name, as in ``20250331_ch1_140500``."""
    if match["hour"]:
        return match
    remainder = f"{match.string[: match.start()]} {match.string[match.end() :]}"
    clocks = [clock[0] for clock in re.finditer(_DETACHED_CLOCK, remainder)]
    # Six digits that start with 00 are more likely a counter.
    if len(clocks) != 1 or re.match(r"00\d", clocks[0]):
        return match
    return match.re.match(f"{match[0]} {clocks[0]}") or match


def _find_valid_orders(match: re.Match[str]) -> set[bool]:
    """Return the values of `day_first` that make a valid date of a `_YEAR_LAST` match."""
    year, first, second = match.group("year", "day", "month")
    orders = {True} if make_time([year, second, first]) else set()
    if make_time([year, first, second]) and not (orders and match[2] == "."):  # Dots mean day first.
        orders.add(False)
    return orders


def _has_numeric_date(name: str) -> bool:
    return bool(re.search(_YEAR_FIRST, name) or re.search(_YEAR_LAST, name))


def _get_directory_style(path: str) -> FilenameStyle:
    """Return the conventions among the siblings of the dated name, which may be the recording's directory."""
    directory, name = os.path.split(os.path.abspath(path))
    if not _has_numeric_date(name) and re.search(_YEAR_LAST, os.path.basename(directory)):
        directory = os.path.dirname(directory)
    try:
        return _read_directory_style(directory, get_file_version(directory))
    except OSError:
        return FilenameStyle()


@lru_cache(16)
def _read_directory_style(directory: str, _version: FileVersion) -> FilenameStyle:
    return infer_filename_style(os.path.join(directory, name) for name in os.listdir(directory))
