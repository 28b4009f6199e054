import subprocess
import time
from datetime import UTC, datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

from machinear import InputError
from machinear.io.recordings import Reader
from machinear.io.timestamps import (
    find_recording_time,
    format_iso_time,
    parse_duration,
    parse_filename_time,
    parse_time_column,
)

EXPECTED_TIME = "2025-03-31T14:05:00+02:00"


@pytest.fixture(autouse=True)
def use_berlin_time(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setenv("TZ", "CET-1CEST,M3.5.0,M10.5.0/3")
        time.tzset()
        yield
    time.tzset()


@pytest.mark.parametrize(
    "cell",
    [
        "2025-03-31T12:05:00Z", "2025-03-31 14:05", "2025/3/31 14:05:00", "31.03.2025 14:05", "31/03/25 14:05",
        "3/31/2025 2:05 PM", "3/31/25 2:05:00 p.m.", "31-Mar-2025 14:05", "Monday, March 31st, 2025 at 2:05 pm",
        "Mon, 31 Mar 2025 12:05:00 GMT", "2025-03-31 08:05:00 -0400", "2025-03-31 12:05 UTC", "31 March 2025, 14:05",
        "45747.586805556", "45747,586805556", "1743422700", 1743422700000, "20250331140500", "20250331_140500",
        datetime(2025, 3, 31, 12, 5, tzinfo=UTC), "31.03.2025 14:05 Uhr", "31. Mrz 2025 14:05",
        "2025年3月31日 14時05分",
        "Mon Mar 31 13:05:00 BST 2025", "31/03/2025 14h05", "DT#2025-03-31-14:05:00", "31/Mar/2025:13:05:00 +0100",
        "2025-03-31 21:05:00 Asia/Tokyo", "14:05 31.03.2025", "31 de marzo de 2025 14.05.00",
    ],
)  # fmt: skip
def test_time_formats_parse_to_same_instant(cell):
    assert parse_time_column([cell, ""]) == [datetime.fromisoformat(EXPECTED_TIME), None]


@pytest.mark.parametrize(
    ("cells", "expected_month"),
    [(["03/04/2025", "13/04/2025"], 4), (["03/04/2025", "03/14/2025"], 3), (["03.04.2025"], 4)],
    ids=["day_first", "month_first", "dots"],
)
def test_one_unambiguous_row_sets_date_order(cells, expected_month):
    assert parse_time_column(cells)[0].month == expected_month


@pytest.mark.parametrize(
    ("cells", "cause"),
    [
        (["03/04/2025", "05/04/2025"], "could be 03 April or 04 March"),
        (["13/04/2025", "04/13/2025"], "Row 2 has the month first"),
        (["2025-03-31", "14:05"], "Row 2: the time '14:05' cannot be read"),
        (["2025-02-30"], "cannot be read"),
        (["12.5"], "cannot be read"),
    ],
    ids=["ambiguous_order", "mixed_order", "clock_only", "invalid_day", "small_number"],
)
def test_invalid_time_column_error_names_the_cause(cells, cause):
    with pytest.raises(InputError, match=cause):
        parse_time_column(cells)


@given(st.text("0123456789-/.:, TZ+apmar", max_size=24))
def test_arbitrary_text_gives_aware_time_or_input_error(text):
    try:
        [parsed] = parse_time_column([text])
    except InputError:
        return
    assert parsed is None or parsed.tzinfo


@pytest.mark.parametrize(
    "path",
    [
        "pump_20250331_140500.wav", "S4A01234_20250331$140500.wav", "2025-03-31T14-05-00.flac", "REC20250331140500.mp3",
        "250331_140500.WAV", "2025-03-31 at 2.05.00 PM.m4a", "mic2_20250331T120500Z.wav", "1743422700.wav",
        "2025_03_31_14h05.wav", "2025-03-31/14-05-00.wav", "PXL_20250331_120500123.mp4",
        "2024-01-01/2025.03.31 14.05.wav", "p_20250331T130500+0100.wav", "p_20250331_210500+0900.wav",
        "p_2025-03-31T07-05-00-0500.wav", "p_2025-03-31_17.35.00+05.30.wav", "p_20250331_090500_GMT-3.wav",
        "p_20250331_080500(-0400).wav",
        "p_31-03-2025_14-05.wav", "p_03-31-2025_2-05-00PM.wav", "p_31-Mar-25_1405.wav", "p 31 März 2025 14.05.wav",
        "2025.03.31.14.05.00.wav", "p_140500_20250331.wav", "p_20250331_ch1_140500.wav", "2025/03/31/pump/140500.wav",
        "p_2025年3月31日_14時05分.wav",
    ],
)  # fmt: skip
def test_recorder_file_names_give_start_time(path):
    assert parse_filename_time(path) == datetime.fromisoformat(EXPECTED_TIME)


@pytest.mark.parametrize("path", ["take12.wav", "ZOOM0001.WAV", "pump_1500rpm_48000.wav", "20251399_000000.wav"])
def test_other_numbers_in_file_name_are_not_times(path):
    assert parse_filename_time(path) is None


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.wav", "-write_bext 1 -metadata origination_date=2025-03-31 -metadata origination_time=14:05:00"),
        ("a.m4a", "-metadata creation_time=2025-03-31T12:05:00Z"),
        ("a.flac", "-metadata date=2025-03-31T14:05:00+02:00"),
    ],
    ids=["broadcast_wav", "mp4", "flac"],
)
def test_recorder_tags_give_start_time(program, tmp_path, name, options):
    subprocess.run(
        [program("ffmpeg"), "-v", "error", "-f", "lavfi", "-i", "sine=d=0.2", *options.split(), tmp_path / name]
    )
    with Reader(tmp_path / name) as reader:
        assert find_recording_time(name, reader.tags) == datetime.fromisoformat(EXPECTED_TIME)


def test_tags_supply_clock_for_name_with_date_only():
    tags = {"comment": "Recorded at 13:05:00 31/03/2025 (UTC+1) by AudioMoth 24F3190361DA539A"}

    assert format_iso_time(find_recording_time("pump 2025-03-31.wav", tags).timestamp()) == EXPECTED_TIME


def test_year_tag_is_not_a_start_time():
    assert find_recording_time("a.wav", {"date": "2025"}) is None


@pytest.mark.parametrize(
    ("text", "expected_s"),
    [("90s", 90), ("15 min", 900), ("15m", 900), ("1,5h", 5400), ("7d", 604_800), ("2 weeks", 1_209_600), ("7", None)],
)
def test_parse_duration_applies_unit(text, expected_s):
    assert parse_duration(text) == expected_s


BROADCAST_WAV_TAGS = {"date": "2025-03-31", "creation_time": "14:05:00"}
ANDROID_TAGS = {"creation_time": "2025-03-31T12:06:30Z", "com.android.version": "14"}


@pytest.mark.parametrize(
    ("name", "tags"),
    [
        ("20250331_120500.WAV", {"comment": "Recorded at 12:05:00 31/03/2025 (UTC) by AudioMoth 24F3190361DA539A"}),
        ("20250331_0002.wav", BROADCAST_WAV_TAGS),
        ("20250331_000002.wav", BROADCAST_WAV_TAGS),
        ("SN123456_20250331.wav", BROADCAST_WAV_TAGS),
        ("clip.mp4", ANDROID_TAGS),
        ("VID_20250331_210500.mp4", ANDROID_TAGS),  # Filmed in Tokyo.
        ("pump_20250331_140500.m4a", {"creation_time": "2025-06-01T10:00:00Z"}),  # Edited later.
    ],
    ids=["audiomoth", "take_number", "long_take_number", "serial_number", "android", "android_abroad", "edited"],
)
def test_file_name_and_tags_are_combined(name, tags):
    assert find_recording_time(name, tags, duration_s=90) == datetime.fromisoformat(EXPECTED_TIME)


def test_ambiguous_date_in_file_name_gives_no_time(tmp_path):
    assert parse_filename_time(str(tmp_path / "p_03-04-2025.wav")) is None


@pytest.mark.parametrize(
    "stems", [["p_03-04-2025", "p_14-04-2025"], ["20250403_0002", "20250403_0075"]], ids=["date_order", "take_numbers"]
)
def test_sibling_file_names_resolve_ambiguity(tmp_path, stems):
    for stem in stems:
        (tmp_path / f"{stem}.wav").touch()

    assert format_iso_time(parse_filename_time(str(tmp_path / f"{stems[0]}.wav"))) == "2025-04-03T00:00:00+02:00"
