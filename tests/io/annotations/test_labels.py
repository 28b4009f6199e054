import json
from itertools import pairwise

import pytest
from sounds import make_noise, save_recording

from machinear import InputError, InputWarning, Segment
from machinear.io.annotations.dataset import load_labelled_spans, trim_unlabelled_ends
from machinear.io.annotations.files import find_label_file, read_labels

pytestmark = pytest.mark.filterwarnings("ignore::machinear.InputWarning")

EVENTS = [Segment(0.5, 1.25, "open"), Segment(2, 3, "shut tight")]
KNOCK = Segment(1, 2, "knock")
KNOCK_REGION = {"start": 1, "end": 2, "labels": ["knock"]}
EVENT_FILES = {
    "audacity": "0.5\t1.25\topen\n\\\t100\t200\n2\t3\tshut tight\n",
    "decimal_commas": "2,0\t3,0\tshut tight\r\n\r\n0,5\t1,25\topen",
    "spaces": "0.5 1.25 open\n2 3 shut tight\n",
    "title": "Shift 2\nLabel;Start (s);End (s)\nopen;0,5;1,25\nshut tight;0:02;0:03\n",
    "sonic_visualiser": '0.500000000,7,0.750000000,open\n2.000000000,7,1.000000000,"shut tight"\n',
    "raven": "Selection\tView\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tMove\n1\tWaveform 1\t0.5\t1.25\t0\topen\n"
    "1\tSpectrogram 1\t0.5\t1.25\t0\topen\n2\tWaveform 1\t2\t3\t0\tshut tight\n",
    "milliseconds": "start_ms,end_ms,label\n500,1250,open\n2000,3000,shut tight\n",
    "duration_in_milliseconds": "Start (s),Duration (ms),label\n0.5,750,open\n2,1000,shut tight\n",
    "unit_row": "start,end,label\n[ms],[ms],\n500,1250,open\n2000,3000,shut tight\n",
}
NOT_LABELS = {
    "prose.txt": "Recorded by the night shift.\nMicrophone 2, 30 cm from the pump.\n",
    "settings.txt": "rpm: 1480\ngain: 20\n",
    "diary.txt": "14:05 started the pump\n14:20 valve half open\n14:45 stopped\n",
    "steps.txt": "1. Start the pump\n2. Open the valve\n",
    "speed.txt": "1480 rpm\n",
    "process_log.csv": "time,temperature,pressure\n0,21.5,1.2\n1,21.6,1.3\n2,21.6,1.2\n",
    "speed_log.csv": "time,rpm\n0,1480\n1,1481\n2,1479\n",
    "headerless_log.csv": "0,21.5\n1,21.6\n2,21.6\n3,21.7\n",
    "decimal_commas.csv": "0;21,5;1,2\n1;21,6;1,3\n2;21,6;1,2\n3;21,6;1,2\n",
    "dates.csv": "2025-03-31 14:05:00,21.5\n2025-03-31 14:05:01,21.6\n",
    "clock.csv": "14:05:00,21.5\n14:05:01,21.6\n14:05:02,21.6\n",
    "unix_times.csv": "1743422700,21.5\n1743422701,21.6\n1743422702,21.6\n",
    "axes.tsv": "0.0\t0.01\t-0.02\t0.98\n0.1\t0.02\t-0.01\t0.99\n0.2\t0.01\t0.00\t1.01\n0.3\t0.01\t0.00\t1.01\n",
    "metadata.json": '{"microphone": "ECM8000", "gain": 20, "start": "2025-03-31"}',
}


@pytest.fixture
def recording(tmp_path):
    return save_recording(tmp_path / "pump (1) a.wav", make_noise(10, 1000), 1000)


@pytest.fixture
def write_file(tmp_path):
    def write_text(text, name="a.txt", encoding="utf-8"):
        (tmp_path / name).write_bytes(text.encode(encoding))
        return tmp_path / name

    return write_text


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("audacity/405_marron1_June_14_2016_69640887.audacity.txt", (0, 0.7698, "SIL")),
        ("audacity/spinetail.txt", (0.1014, 0.3675, "SP")),
        ("dcase/dev_1_ebr_0_nec_1_poly_0.txt", (0.5, 1.04, "clearthroat")),
        ("praat/the_north_wind_and_the_sun.short.utf8.TextGrid", (0.0683, 0.0887, "ð")),
        ("praat/the_north_wind_and_the_sun.utf16.TextGrid", (0.0683, 0.0887, "ð")),
        ("raven/Recording_1_Segment_02.Table.1.selections.txt", (154.3878, 154.9116, "EATO")),
        ("sonic-visualiser/boxes.csv", (0, 1.856, "Area of no interest")),
        ("sonic-visualiser/regions.csv", (0, 9.2, "A")),
        ("sonic-visualiser/instants.csv", (0.0116, 0.1116, "event")),
    ],
)
def test_real_export_gives_its_first_label(data, name, expected):
    events = read_labels(data / "label-files" / name)

    assert (round(events[0].start_s, 4), round(events[0].end_s, 4), events[0].label) == expected
    assert all(earlier.end_s <= later.start_s for earlier, later in pairwise(events))


def test_label_studio_export_is_filtered_by_recording(data):
    [export] = (data / "label-files/label-studio").glob("*.json")

    [event] = read_labels(export, "25-10-19_1136-brazil-1.alog.wav")

    assert (round(event.start_s, 1), event.label) == (414.6, "first_crack")


def test_dcase_table_is_filtered_by_recording(data):
    table = data / "label-files/dcase/validation.excerpt.tsv"

    assert read_labels(table, "Y0cH_NlhhMAs_30.000_40.000.wav") == [Segment(1.71, 6.005, "Cat")]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("format", EVENT_FILES)
def test_formats_give_same_events(write_file, format, encoding):
    assert read_labels(write_file(EVENT_FILES[format], encoding=encoding)) == EVENTS


@pytest.mark.parametrize(
    "header",
    [
        "start,end,category",
        "start,end,move",
        "Begin Time \uff08s\uff09,End Time \uff08s\uff09,Annotation",
        "t_start,t_end,label",
        "Start,Ende,Klasse",
        "Begin Time - ss.msec,End Time - ss.msec,default",
    ],
)
def test_heading_synonyms_give_same_events(tmp_path, write_file, header):
    write_file(f"{header}\n0.5,1.25,open\n2,3,shut tight\n", "a.csv")

    assert read_labels(find_label_file(tmp_path / "a.wav")) == EVENTS


def test_thousands_separator_is_inferred_from_other_times(write_file):
    assert read_labels(write_file('start,end,label\n"1,200.5","1,201",a\n')) == [Segment(1200.5, 1201, "a")]


def test_notes_column_is_not_the_label(write_file):
    assert read_labels(write_file("start,end,notes\n1,2,loud\n")) == [Segment(1, 2, "event")]


@pytest.mark.parametrize(
    "text",
    [
        pytest.param("0.500000000,1.1\n0.900000000,1.2\n2.000000000,1.3\n", id="commas"),
        pytest.param("0.500000000\t1\n0.900000000\t2\n2.000000000\t3\n", id="tabs"),
        pytest.param('0.500000000,"1.1"\r\n0.900000000,"1.2"\r\n2.000000000,"2.1"\r\n', id="quoted"),
        pytest.param("TIME,LABEL\n0.500000000,1.1\n0.900000000,1.2\n2.000000000,1.3\n", id="header"),
    ],
)
def test_numbered_sonic_visualiser_instants_are_one_class(recording, text):
    recording.with_suffix(".csv").write_text(text)

    events = read_labels(find_label_file(recording))

    assert [(event.start_s, event.label) for event in events] == [(0.5, "event"), (0.9, "event"), (2, "event")]
    assert [event.end_s for event in events] == pytest.approx([0.6, 1, 2.1])


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("5\t4\tb", "before it starts"),
        ("12\t13\tb", "past the end"),
        ("\t4\tb", "not a time"),
        ("#REF!\t4\tb", "not a time"),
    ],
    ids=["reversed", "past_the_end", "empty_start", "spreadsheet_error"],
)
def test_invalid_label_error_names_file_and_line(write_file, line, cause):
    with pytest.raises(InputError, match=rf"a\.txt, line 2: .*{cause}"):
        read_labels(write_file(f"1\t2\ta\n{line}\n"), duration_s=10)


def test_invalid_table_row_error_names_file_and_line(recording, write_file):
    table = write_file(f"path,start,end\n{recording.name},1,2\n{recording.name},20,21\n", "t.csv")

    with pytest.raises(InputError, match=r"t\.csv, line 3: .*past the end"):
        load_labelled_spans(table)


def test_overlap_is_split_in_the_middle_with_a_note(write_file):
    with pytest.warns(InputWarning, match=r"a\.txt, line 2: .*overlaps line 1"):
        assert read_labels(write_file("1\t3\ta\n2\t4\tb\n")) == [Segment(1, 2.5, "a"), Segment(2.5, 4, "b")]


def test_label_file_must_match_whole_stem(tmp_path, write_file):
    write_file("", "take[1]0.txt")
    assert find_label_file(tmp_path / "take[1].wav") is None

    raven_table = write_file("", "take[1].Table.1.selections.txt")
    assert find_label_file(tmp_path / "take[1].wav") == raven_table


@pytest.mark.parametrize("name", NOT_LABELS)
def test_notes_and_logs_beside_recording_are_not_labels(recording, write_file, name):
    write_file(NOT_LABELS[name], f"{recording.stem}.{name.partition('.')[2]}")

    assert find_label_file(recording) is None
    with pytest.raises(InputError, match="holds notes or readings"):
        load_labelled_spans(recording)

    export = write_file(json.dumps([{"audio": "/a.wav", "label": [KNOCK_REGION]}]), f"{recording.stem}_labels.json")
    assert find_label_file(recording) == export


EXPORTS = {
    "table.csv": "path,start,end,label\npump (1) a.wav,1,2,knock\n",
    "dcase.tsv": "filename\tonset\toffset\tevent_label\npump (1) a.wav\t1\t2\tknock\n",
    "events.csv": "file,onset,offset,event\npump (1) a.wav,1,2,knock\n",
    "raven.txt": "Selection\tBegin Time (s)\tEnd Time (s)\tBegin File\tFile Offset (s)\tAnnotation\n"
    "1\t61\t62\tpump (1) a.wav\t1\tknock\n",
    "upload.json": json.dumps(
        [
            {
                "data": {"audio": "/data/upload/3/0a1b2c3d-pump_1_a.wav"},
                "annotations": [{"result": [{"value": KNOCK_REGION}]}],
            }
        ]
    ),
    "local_files.json": json.dumps([{"audio": "/data/local-files/?d=x/pump%20(1)%20a.wav", "label": [KNOCK_REGION]}]),
}


@pytest.mark.parametrize("name", EXPORTS)
def test_export_finds_its_recording(recording, write_file, name):
    [span] = load_labelled_spans(write_file(EXPORTS[name], name))

    assert (span.source, span.events) == (str(recording), (KNOCK,))


def test_spelling_variants_are_one_class(recording):
    spellings = ["arm up", "arm\u00a0up", "arm  up", " arm up\u200b", "Arm up", "arm\u3000up"]
    lines = [f"{start_s}\t{start_s}.5\t{label}\n" for start_s, label in enumerate(spellings)]
    recording.with_suffix(".txt").write_text("".join(lines), "utf-8")

    assert {event.label for event in load_labelled_spans(recording)[0].events} == {"arm up"}


def test_only_an_end_far_longer_than_the_gaps_is_trimmed(tmp_path, write_file):
    write_file("".join(f"{start_s}\t{start_s + 1}\tmove\n" for start_s in range(2, 20, 2)))

    with pytest.warns(InputWarning, match="--fully-labelled"):
        [span] = trim_unlabelled_ends(
            load_labelled_spans(save_recording(tmp_path / "a.wav", make_noise(100, 1000), 1000))
        )

    assert (span.start_s, span.end_s) == (0, 19.5)
