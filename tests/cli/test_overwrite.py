"""No command's output replaces a user's files."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from machinear import Audio, read_table
from machinear.io.recordings import encode

LABELS = "1.000000\t2.000000\tknock\n"
USER_FILES = {
    "lab/000.txt": LABELS,
    "lab/001.TextGrid": 'File type = "ooTextFile"\n',
    "lab/002.csv": "start,end,label\n1,2,knock\n",
    "notes.txt": "Ask about the bearing.\n",
    "parts.csv": "part,price\nbearing,12\n",
    "clips.csv": "path,label\nlab/000.flac,good\n",
    "grades.csv": "path,truth,score\nlab/000.flac,good,5\n",
    "plant.toml": "[store]\n",
    "index.html": "<p>Our plant</p>",
    "thesis.ear": "Not a model.",
}
MODEL = "model.ear"
RELEASED = Path(__file__).parents[1] / "released" / "1"
TABLE_AND_REPORT = [
    f"predict {MODEL} lab", f"evaluate {MODEL} lab", "evaluate classifier lab", "evaluate detector lab",
    "evaluate segmenter lab", "discover lab", "trend lab", "bearing lab --rpm 1800 --orders outer=3.6",
    "chatter lab --rpm 1800 --teeth 2", "history store",
]  # fmt: skip
TRAINING = ["train classifier lab", "train detector lab", "train segmenter lab"]


@pytest.fixture
def user_files(cli):
    Path("lab").mkdir()
    for index in range(3):
        encode(f"lab/00{index}.flac", Audio(np.random.default_rng(index).normal(0, 0.1, 32_000), 8000))
    for name, text in USER_FILES.items():
        Path(name).write_text(text)
    shutil.copy(RELEASED / "detector.ear", MODEL)
    shutil.copytree(RELEASED / "store", "store")
    Path("link.txt").symlink_to("lab/000.txt")
    yield
    assert {name: Path(name).read_text() for name in USER_FILES} == USER_FILES


def assert_overwrite_refused(cli, command, option, names):
    for name in names:
        result = cli(*command.split(), option, name)
        assert (result.code, f"{name} " in result.err, "--force" in result.err) == (2, True, True), result.err


@pytest.mark.parametrize("command", [*TABLE_AND_REPORT, f"inspect {MODEL} lab"])
def test_table_does_not_replace_labels_or_user_files(cli, user_files, command):
    names = ["lab/000.txt", "link.txt", "lab/001.txt", "lab/002.csv", "notes.txt", "parts.csv", "clips.csv"]
    assert_overwrite_refused(cli, command, "-o", [*names, "grades.csv"])


@pytest.mark.parametrize("command", [*TABLE_AND_REPORT, *(f"{train} -o new.ear" for train in TRAINING)])
def test_report_does_not_replace_other_html(cli, user_files, command):
    assert_overwrite_refused(cli, command, "--report", ["index.html"])


@pytest.mark.parametrize("command", [*TRAINING, f"adapt {MODEL} lab"])
def test_model_replaces_only_a_model(cli, user_files, command):
    assert_overwrite_refused(cli, command, "-o", ["plant.toml", "thesis.ear", "lab/001.TextGrid"])
    assert cli(*command.split(), "-o", "lab/000.flac").code == 2


def test_earlier_result_is_replaced_and_force_replaces_any_file(cli, user_files):
    Path("mine.csv").write_text("part,price\n")
    trend = ["trend", "lab", "--every", "0.25", "-o", "mine.csv"]
    assert [cli(*trend).code, cli(*trend, "--force").code, cli(*trend).code] == [2, 0, 0]
    assert len(read_table("mine.csv")) == 48
    assert "is one of this command's inputs" in cli("trend", "mine.csv", "-o", "mine.csv").err
