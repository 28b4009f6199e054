"""Parsing one date and time, in the formats that people, spreadsheets and loggers write."""

import re
import unicodedata
from collections.abc import Sequence
from datetime import UTC, datetime, timedelta, timezone, tzinfo

from machinear.io.tables.cells import parse_number

MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
ZONE_OFFSETS_H = {
    "z": 0, "utc": 0, "gmt": 0, "cet": 1, "cest": 2, "mez": 1, "mesz": 2, "eet": 2, "eest": 3, "jst": 9, "kst": 9,
    "est": -5, "edt": -4, "cdt": -5, "mst": -7, "mdt": -6, "pst": -8, "pdt": -7, "bst": 1, "msk": 3, "brt": -3,
    "sgt": 8, "hkt": 8, "awst": 8, "aest": 10, "aedt": 11, "nzst": 12, "nzdt": 13,
}  # fmt: skip
MAX_ZONE_OFFSET_H = 14  # No time zone is further from UTC.
# German, French, Spanish, Italian, Portuguese and Dutch names that do not start like the English ones.
_FOREIGN_MONTHS = {
    "jan": "ene|enero|gennaio",
    "feb": "fev|fevr|fevrier|fevereiro",
    "mar": "mrz|maerz|mrt|maart",
    "apr": "avr|avril|abr|abril",
    "may": "mai|maggio|maio|mei",
    "jun": "juin|giu|giugno",
    "jul": "juil|juillet|lug|luglio",
    "aug": "aout|ago|agosto",
    "sep": "settembre|setembro",
    "oct": "okt|oktober|ott|ottobre|outubro",
    "dec": "dez|dezember|dezembro|dic|diciembre|dicembre",
}
# The patterns are strings, which `re` compiles on first use, because most commands parse no date.
_FOREIGN_MONTH = (
    f"(?i)(?<![a-z])(?:{'|'.join(f'(?P<{month}>{names})' for month, names in _FOREIGN_MONTHS.items())})(?![a-z])"
)
_CJK_DATE = r"(\d{4})[年년] ?(\d\d?)[月월] ?(\d\d?)[日일]"
_CJK_CLOCK = r"(\d\d?)[時时点시] ?(\d\d?)[分분](?: ?(\d\d?)[秒초])?"
# Each rewrites another format as a date followed by a clock with colons.
_REWRITES = {
    r"^(?:dt|ldt|date_and_time)#| uhr$| de(?= )": "",  # IEC 61131-3 literals, and filler words.
    r"^([a-z]{3} \d\d?) (\d.*) (\d{4})$": r"\1 \3 \2",  # C's ctime.
    r"^(\d\d?:\d\d(?::\d\d)?(?: ?[ap]m)?),? (.*\d{4}.*)$": r"\2 \1",  # The clock first.
    r"^(\d{4}):(\d\d):(\d\d) ": r"\1-\2-\3 ",  # Exif.
    r"(/\d{4}):": r"\1 ",  # Common Log Format.
    r"(?<=\d)([ _t]\d\d?)[-.](\d\d)[-.](\d\d)$": r"\1:\2:\3",  # 14.05.00
    r"(?<=\d)( \d\d?)[h.](\d\d)$": r"\1:\2",  # 14h05
    r"( \d\d?)( ?[ap]m)$": r"\1:00\2",  # 2 pm
}
_WEEKDAY = r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*\.?,? "
_CLOCK = (
    r"(?:,? at |,? |t|_|-(?=\d\d:\d\d:))(?P<hour>\d{1,2}):(?P<minute>\d\d)(?::(?P<second>\d\d(?:[.,]\d+)?))?"
    r" ?(?:(?P<meridiem>[ap])\.?m\.?)? ?(?P<zone>[a-z]{1,4})? ?"
    r"(?:(?P<sign>[+-])(?P<hours>\d{1,2}):?(?P<minutes>\d\d)?)?$"
)
_DATE = r"(\d{1,4}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(\d{1,2}|[a-z]{3,9})(?:st|nd|rd|th)?[-/., ]+(\d{1,4})\.?"
_DIGITS_ONLY = r"((?:19|20)\d\d)(\d\d)(\d\d)(?:(\d\d)(\d\d)(\d\d)?)?"
_WITH_IANA_ZONE = r"(.*\d)[ \[]([A-Z][a-z]+/[A-Z][\w/]+)\]?"
_SPREADSHEET_EPOCH = datetime(1899, 12, 30)
_SPREADSHEET_DAYS = (30_000, 80_000)  # 1982 to 2119.
_UNIX_SECONDS = (5e8, 5e9)  # 1985 to 2128.
_VALID_YEARS = range(1971, 2200)  # 1970 is a clock that was never set.


def parse_time(text: str, day_first: bool) -> datetime | None:
    """Return `text` as an aware time, or None if it is not one. Without a zone it is this computer's local time.

    `day_first` selects the order of a date such as ``03/04/2025``.
    """
    match = re.fullmatch(_DIGITS_ONLY, text)
    if match:
        return make_time(match.groups())
    number = parse_number(text)
    if number is not None:
        return _convert_serial_time(number)
    try:
        return _localize(datetime.fromisoformat(text))
    except ValueError:
        pass
    match = re.fullmatch(_WITH_IANA_ZONE, text)
    if match:
        return _parse_in_zone(match[1], match[2], day_first)
    text = re.sub(_WEEKDAY, "", " ".join(translate_date(text[:100]).lower().split()))
    time = _parse_date_and_clock(text, day_first)
    if time:
        return time
    for pattern, replacement in _REWRITES.items():
        text = re.sub(pattern, replacement, text)
    return _parse_date_and_clock(text, day_first)


def translate_date(text: str) -> str:
    """Return `text` with English month names, and with Chinese, Japanese and Korean dates in ISO order."""
    if not text.isascii():
        text = unicodedata.normalize("NFC", re.sub("[\u0300-\u036f]", "", unicodedata.normalize("NFKD", text)))
        text = re.sub(_CJK_DATE, lambda match: "{}-{:0>2}-{:0>2} ".format(*match.groups()), text)
        text = re.sub(_CJK_CLOCK, lambda match: "{:0>2}:{:0>2}:{:0>2}".format(*match.groups("0")), text)
    return re.sub(_FOREIGN_MONTH, lambda match: str(match.lastgroup), text)


def make_time(fields: Sequence[str | int | None], zone: tzinfo | None = None) -> datetime | None:
    """Return the aware time with these year, month, day, hour, minute and second `fields`, or None if invalid."""
    try:
        return _localize(datetime(*(int(field or 0) for field in fields)).replace(tzinfo=zone))  # type: ignore[arg-type]
    except ValueError:
        return None


def parse_year(year: str) -> int:
    """Return a year of four digits, or of two from 2000."""
    return int(year) + 2000 if len(year) == 2 else int(year)


def parse_month(month: str) -> int:
    """Return the number of a month that is given in digits or by its English name."""
    return int(month) if month.isdigit() else MONTHS.index(month[:3].lower()) + 1


def parse_hour(clock: re.Match[str]) -> int:
    """Return the hour from 0 to 23, from the groups ``hour`` and ``meridiem``."""
    hour = int(clock["hour"] or 0)
    if not clock["meridiem"] or hour > 12:
        return hour
    return hour % 12 + (12 if clock["meridiem"] in "Pp" else 0)


def parse_zone(clock: re.Match[str]) -> tzinfo | None:
    """Return the zone from the groups ``sign``, ``hours`` and ``minutes``, or else ``zone``; None if they are empty."""
    if clock["sign"]:
        offset = timedelta(hours=int(clock["hours"] or 0), minutes=int(clock["minutes"] or 0))
        return timezone(-offset if clock["sign"] == "-" else offset)
    return timezone(timedelta(hours=ZONE_OFFSETS_H[clock["zone"].lower()])) if clock["zone"] else None


def _localize(time: datetime) -> datetime | None:
    if time.year not in _VALID_YEARS:
        return None
    return time if time.tzinfo else time.astimezone()


def _parse_in_zone(text: str, zone_name: str, day_first: bool) -> datetime | None:
    """Parse a time in a zone such as ``Europe/Berlin``. An explicit offset takes precedence."""
    from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

    time = parse_time(text, day_first)
    if not time or re.search(r":\d\d(\.\d+)? ?[-+]\d", text):
        return time
    try:
        return time.replace(tzinfo=ZoneInfo(zone_name))
    except ZoneInfoNotFoundError, ValueError, OSError:
        return None


def _convert_serial_time(number: float) -> datetime | None:
    """Convert a spreadsheet's day count, or Unix time in s, ms, us or ns. Their ranges do not overlap."""
    if _SPREADSHEET_DAYS[0] <= number < _SPREADSHEET_DAYS[1]:
        return _localize(_SPREADSHEET_EPOCH + timedelta(seconds=round(number * 86_400, 3)))
    for ticks_per_s in (1, 1e3, 1e6, 1e9):
        if _UNIX_SECONDS[0] < number / ticks_per_s < _UNIX_SECONDS[1]:
            return datetime.fromtimestamp(number / ticks_per_s, UTC)
    return None


def _parse_date_and_clock(text: str, day_first: bool) -> datetime | None:
    clock = re.search(_CLOCK, text)
    date = re.fullmatch(_DATE, text[: clock.start()] if clock else text)
    if not date:
        return None
    first, second, _ = date.groups()
    if len(first) == 4 and first.isdigit():
        year, month, day = date.groups()
    elif second.isalpha() or (first.isdigit() and (day_first or "." in date[0])):  # Dots always mean day first.
        day, month, year = date.groups()
    else:
        month, day, year = date.groups()
    if not day.isdigit() or (month.isalpha() and month[:3] not in MONTHS):
        return None
    fields = [parse_year(year), parse_month(month), int(day)]
    if not clock:
        return make_time(fields)
    seconds = float((clock["second"] or "0").replace(",", "."))
    if int(clock["hours"] or 0) > MAX_ZONE_OFFSET_H or seconds >= 61 or (clock["zone"] or "z") not in ZONE_OFFSETS_H:
        return None
    time = make_time([*fields, parse_hour(clock), int(clock["minute"])], parse_zone(clock))
    return time and time + timedelta(seconds=seconds)
