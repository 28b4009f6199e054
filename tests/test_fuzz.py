"""Every parser in the project returns a result or raises InputError, however its input is mutated."""

import json
import os
import random
import re
from contextlib import suppress
from pathlib import Path

import pytest

from machinear import InputError, load, read_table
from machinear.core import feedback
from machinear.io.annotations.files import read_labels
from machinear.io.context import read_log
from machinear.monitor.config import read_config

ROUND_COUNT = int(os.environ.get("FUZZ_ROUNDS", 150))
INVALID_TOKENS = [
    "0", "-1", "1e999", "1e-320", "nan", "1,5", "9:99", '""', "null", "true", "[]", "{}", "[[", "${X}", "${", "//",
    "", "9" * 20, "9" * 5000, "[" * 3000, "\\u0000", "\\ud800", *'²\\=%@:~\n\r\t\0";,\ufeff',
]  # fmt: skip
LABEL_STUDIO_TASKS = [
    {"data": {"audio": "a.wav"}, "annotations": [{"result": [{"value": {"start": 1, "end": 2, "labels": ["x"]}}]}]}
]
SAMPLES = {
    "table.csv": (read_table, "path;start;end;label;score\nC:\\in\\a.wav;0;1,5;x;0,5\na.wav;1:30;1.250,5;y;1\n"),
    "table.jsonl": (read_table, '{"path": "a.wav", "start": 0, "end": 1.5, "label": "x"}\n{"path": "b.wav"}\n'),
    "log.csv": (read_log, "time,machine,rpm,state\nms,,1/min,\n0,A,1500,idle\n500,A,900,cut\n1000,A,,cut\n"),
    "audacity.txt": (read_labels, "0.5\t1.0\tx\n\\\t100\t200\n1.0\t2.0\ty\n"),
    "raven.txt": (read_labels, "Selection\tView\tBegin Time (s)\tEnd Time (s)\tSpecies\n1\tSpectrogram 1\t1\t2\tx\n"),
    "dcase.tsv": (read_labels, "filename\tonset\toffset\tevent_label\na.wav\t0.0\t1.0\tx\na.wav\t2\t3\ty\n"),
    "regions.csv": (read_labels, "0.0,1,9.2,A\n9.2,2,4.4,B\n"),
    "studio.json": (read_labels, json.dumps(LABEL_STUDIO_TASKS)),
    "praat.TextGrid": (
        read_labels,
        'File type = "ooTextFile"\nObject class = "TextGrid"\n\n0\n2\n<exists>\n1\n"IntervalTier"\n"t"\n0\n2\n2\n'
        '0\n1\n"x"\n1\n2\n""\n',
    ),
    "plant.toml": (
        read_config,
        'store = "s"\nquota = "2GB"\n[[sensor]]\nname = "a"\nsource = "rtsp://u:p@localhost:8554/a"\nlearn = "10min"\n'
        'on_delay = 8\n[[sensor]]\nname = "b"\nsource = "folder:in"\nchatter = {rpm = 1656, teeth = 6}\n'
        '[mqtt]\nurl = "mqtt://localhost:1883"\n[prometheus]\nport = 9747\n[web]\nport = 8000\n',
    ),
}


def mutate_text(text, rng):
    tokens = re.findall(r"[\w.]+|.", text, re.DOTALL)
    for _ in range(rng.randint(1, 3)):
        index = rng.randrange(len(tokens))
        tokens[index : index + rng.choice([0, 1, 1, 1, 4])] = [
            rng.choice(rng.choice([INVALID_TOKENS, INVALID_TOKENS, tokens]))
        ]
    return "".join(tokens)


@pytest.mark.parametrize("name", SAMPLES)
def test_mutated_text_gives_result_or_error_naming_the_file(tmp_path, name):
    parse, text = SAMPLES[name]
    path = tmp_path / name
    rng = random.Random(name)
    path.write_text(text)
    assert parse(path)

    for _ in range(ROUND_COUNT):
        path.write_text(mutate_text(text, rng), encoding="utf-8")
        message = name
        try:
            with feedback.use_listener(feedback.Collector()):
                parse(path)
        except InputError as error:
            message = str(error)
        assert name in message


@pytest.mark.parametrize("name", ["classifier", "segmenter"])
def test_corrupted_model_is_rejected_or_unchanged(tmp_path, name):
    original = Path(__file__).with_name("released") / f"1/{name}.ear"
    rng = random.Random(0)
    card = load(original).card()

    for _ in range(ROUND_COUNT):
        content = bytearray(original.read_bytes())
        # No checksum covers the central directory at the end of the archive.
        content[rng.choice([rng.randrange(len(content)), -rng.randrange(1, 900)])] = rng.randrange(256)
        (tmp_path / "m.ear").write_bytes(content)
        with suppress(InputError):
            assert load(tmp_path / "m.ear").card() == card
