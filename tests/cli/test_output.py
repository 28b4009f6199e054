"""Standard output stays valid JSON, and the exit code stays correct, however a command ends."""

import json
import subprocess
import sys

import pytest

from machinear import InputError
from machinear.cli.output import emit_rows, print_json

ROWS = [{"path": name, "start": 0.0, "end": 1.0, "label": "idle"} for name in ("a.wav", "b.wav")]


def yield_then_raise(rows, error_class):
    yield from rows
    raise error_class


@pytest.mark.parametrize("error_class", [InputError, KeyboardInterrupt, OSError])
@pytest.mark.parametrize("output_name", [None, "rows.csv", "rows.jsonl"])
def test_json_list_is_closed_and_no_file_is_written_after_error(capsys, tmp_path, error_class, output_name):
    with pytest.raises(error_class):
        emit_rows(yield_then_raise(ROWS, error_class("stopped")), output_name and tmp_path / output_name, True)

    assert json.loads(capsys.readouterr().out) == ROWS
    assert not list(tmp_path.iterdir())


def test_json_list_is_closed_when_table_writer_rejects_rows(capsys, tmp_path):
    with pytest.raises(InputError, match="one recording"):
        emit_rows(ROWS, tmp_path / "labels.txt", True)

    assert json.loads(capsys.readouterr().out) == ROWS


def test_error_before_first_row_prints_nothing(capsys):
    with pytest.raises(InputError):
        emit_rows(yield_then_raise([], InputError("stopped")), None, True)

    assert capsys.readouterr().out == ""


def test_no_rows_print_empty_list(capsys):
    emit_rows([], None, True)

    assert capsys.readouterr().out == "[]\n"


@pytest.mark.parametrize("print_rows", [print_json, lambda rows: emit_rows(rows, None, True)], ids=["value", "rows"])
def test_non_finite_numbers_print_as_null(capsys, print_rows):
    print_rows([{"score": float("nan"), "levels_db": [-float("inf"), 1.5]}])

    assert json.loads(capsys.readouterr().out) == [{"score": None, "levels_db": [None, 1.5]}]


def test_process_exit_runs_handlers_and_flushes_output():
    script = (
        "import atexit; from machinear.cli import main;"
        "main.main = lambda _: atexit.register(print, 'cleaned up', end='') and 3; main.run()"
    )

    process = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)

    assert (process.returncode, process.stdout) == (3, "cleaned up")
