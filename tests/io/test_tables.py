import csv
import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from machinear import InputError, read_table, write_table
from machinear.core import normalize_label
from machinear.io.files import HEAD_BYTES, read_text, read_text_head

CLEAN_TABLE = "path,start,end,label\nin/a.wav,0,1.5,é\nin/a.wav,90.25,1250,b\n"
FUZZ_TOKENS = ["path", "start", "a.wav", "1,5", "1.250", "1e999", "0:61", "C:\\", "nan", *'1-";,{²\n\0\t']


@pytest.fixture
def parse_table(tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.wav").touch()

    def parse_text(text, encoding="utf-8"):
        (tmp_path / "t.csv").write_bytes(text.encode(encoding))
        return read_table(tmp_path / "t.csv")

    return parse_text


def test_clean_table_is_parsed(parse_table, tmp_path):
    path = str(tmp_path / "in/a.wav")

    assert parse_table(CLEAN_TABLE) == [
        {"path": path, "start": 0, "end": 1.5, "label": "é"},
        {"path": path, "start": 90.25, "end": 1250, "label": "b"},
    ]


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        pytest.param(CLEAN_TABLE, "utf-8-sig", id="byte_order_mark"),
        pytest.param(CLEAN_TABLE, "cp1252", id="cp1252"),
        pytest.param(CLEAN_TABLE.replace(",", "\t"), "utf-16", id="utf16_tabs"),
        pytest.param(CLEAN_TABLE.replace("\n", "\r"), "utf-8", id="carriage_returns"),
        pytest.param(
            "sep=;\r\nPath;Start (s);END;Label\r\nin\\a.wav;0;1,5;é\r\n;;;\r\nIN\\A.WAV;90,25;1.250;b\r\n",
            "cp1252",
            id="german_excel",
        ),
        pytest.param(
            "Line 3, March\n\npath, start, end, label,\nin/a.wav, 0:00, 00:01.5, é,\nin/a.wav, 1:30.25, 0:20:50, b,",
            "utf-8",
            id="title_and_clock_times",
        ),
        pytest.param(
            'path,start,end,label\nC:\\Users\\x\\in\\a.wav,0,1.5,é\nin/a.wav,90.25,"1,250.00",b',
            "utf-8",
            id="drive_and_thousands",
        ),
    ],
)
def test_dialect_matches_clean_table(parse_table, text, encoding):
    assert parse_table(text, encoding) == parse_table(CLEAN_TABLE)


ROW_VARIANTS = {
    "total": "Filename,Start,End,Class\n{0},1,2,a\n{0},3,4.5,b\nTotal,,6.5,\n",
    "unit_row": "File Name;Start (s);End (s);Label\n;s;s;\n{0};1;2;a\n{0};3;4,5;b\nSumme;4;6,5;\n",
    "subtotal": "audio_path,onset,offset,category\n{0},1,2,a\nSubtotal a,,2,\n{0},3,4.5,b\n,4,6.5,\n",
    "french": "Fichier;Start;End;Label\n{0};1;2;a\n{0};3;4,5;b\nTOTAL GÉNÉRAL;;;2\n",
    "footer": "Sound file,Begin Time (s),End Time (s),Labels\n{0},1,2,a\n{0},3,4.5,b\n2 rows,,,\nMade on Monday,,,\n",
    "japanese": "Clip,Start,End,Label\n{0},1,2,a\n{0},3,4.5,b\n合計,4,6.5,\n",
    "average": "Name,Start,End,Label\n{0},1,2,a\n{0},3,4.5,b\nAvg,2,3.25,\n",
    "code_fence": "```csv\npath,start,end,label\n{0},\uff11,2,a\n{0},3,4.5,b\n```\n",
    "milliseconds_in_heading": "path,start_ms,End (ms),label\n{0},1000,2000,a\n{0},3000,4500,b\n",
    "milliseconds_in_unit_row": "path,start,end,label\n,[ms],[ms],\n{0},1000,2000,a\n{0},3000,4500,b\n",
    "milliseconds_in_synonym": "path,onset (ms),offset (ms),label\n{0},1000,2000,a\n{0},3000,4500,b\n",
}


@pytest.mark.parametrize("variant", ROW_VARIANTS)
def test_synonyms_units_and_summary_rows_give_same_rows(parse_table, tmp_path, variant):
    path = str(tmp_path / "in/a.wav")

    rows = parse_table(ROW_VARIANTS[variant].format("in/a.wav"))

    values = [[row[column] for column in ("path", "start", "end", "label")] for row in rows]
    assert values == [[path, 1, 2, "a"], [path, 3, 4.5, "b"]]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        pytest.param("take,label\na.wav,x", "no column named 'path'", id="no_path_column"),
        pytest.param("path,start\na.wav,soon", "line 2: start is 'soon'", id="not_a_time"),
        pytest.param("path,start,end\n\na.wav,3,2", r"line 3: end \(2\) must come after start \(3\)", id="reversed"),
        pytest.param("path,start,end\na.wav,1,5,2,5", "line 2: 5 cells under 3 headings", id="too_many_cells"),
        pytest.param("path;start\na.wav;1.250", "decimals or thousands", id="ambiguous_separator"),
        pytest.param("path,Label,label\na.wav,x,y", "'label' is there twice", id="duplicate_column"),
        pytest.param("path,label\n,x", "line 2: the row names no recording", id="empty_path"),
        pytest.param("path,start (samples)\na.wav,16000", "start has the unit 'samples'", id="unknown_unit"),
    ],
)
def test_invalid_table_error_names_the_cause(parse_table, text, message):
    with pytest.raises(InputError, match=message):
        parse_table(text)


@given(st.sampled_from(["", "path,start,end\n", "path;score\n"]), st.lists(st.sampled_from(FUZZ_TOKENS), max_size=12))
def test_arbitrary_text_gives_rows_or_input_error(parse_table, header, tokens):
    try:
        rows = parse_table(header + "".join(tokens))
    except InputError as error:
        assert "t.csv" in str(error)  # noqa: PT017
    else:
        assert all(row["path"] for row in json.loads(json.dumps(rows, allow_nan=False)))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("prefix", ["", "x"], ids=["even", "odd"])
def test_head_of_long_file_is_decoded_like_whole_file(tmp_path, encoding, prefix):
    text = prefix + "m/s²,µ°é\n" * (HEAD_BYTES // 8)
    (tmp_path / "t.csv").write_bytes(text.encode(encoding))

    head = read_text_head(tmp_path / "t.csv")

    assert read_text(tmp_path / "t.csv") == text
    assert head == text[: text.rindex("\n", 0, HEAD_BYTES) + 1]


@given(
    st.text(st.characters(exclude_categories=["Cs", "Cc"]), max_size=12).map(normalize_label),
    st.sampled_from(["csv", "jsonl"]),
)
def test_any_label_round_trips(tmp_path, label, suffix):
    path = str(tmp_path / "=a.wav")
    rows = [{"path": path, "start": 1.25, "end": 2.0, "label": text} for text in (label, f"'={label}x")]

    write_table(rows, tmp_path / f"t.{suffix}")

    assert read_table(tmp_path / f"t.{suffix}") == rows


@pytest.mark.parametrize("suffix", ["csv", "jsonl"])
def test_data_frame_round_trips(tmp_path, suffix):
    frame = pd.DataFrame(
        {"path": [tmp_path / "a.wav"] * 2, "start": [1.5, np.nan], "time": pd.to_datetime(["2025"] * 2)}
    )

    write_table(frame, tmp_path / f"t.{suffix}")

    rows = read_table(tmp_path / f"t.{suffix}")
    assert [(row.get("start"), row["time"][:10]) for row in rows] == [(1.5, "2025-01-01"), (None, "2025-01-01")]


def test_json_lines_output_has_null_for_non_finite_numbers(tmp_path):
    write_table([{"score": np.float32("nan"), "rpm": float("inf")}], tmp_path / "t.jsonl")

    assert (tmp_path / "t.jsonl").read_text() == '{"score": null, "rpm": null}\n'


def test_csv_escapes_formulas_and_includes_late_columns(tmp_path):
    write_table([{"label": "=1+1", "score": -2.5}, {"label": "-", "change": "+7 dB"}], tmp_path / "t.csv")

    with open(tmp_path / "t.csv") as file:
        assert list(csv.reader(file)) == [["label", "score", "change"], ["'=1+1", "-2.5", ""], ["-", "", "'+7 dB"]]


def test_failed_write_preserves_existing_table(tmp_path):
    (tmp_path / "t.txt").write_text("old")
    rows = [{"path": name, "start": 0, "end": 1, "label": "x"} for name in ("a.wav", "b.wav")]

    with pytest.raises(InputError, match="one recording"):
        write_table(rows, tmp_path / "t.txt")

    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_audacity_output_has_three_tab_separated_columns(tmp_path):
    write_table([{"path": "a.wav", "start": 0.5, "end": 1, "label": "two\twords"}], tmp_path / "t.txt")

    assert (tmp_path / "t.txt").read_text() == "0.500000\t1.000000\ttwo words\n"
