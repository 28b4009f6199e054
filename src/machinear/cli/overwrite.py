"""Overwrite protection: a command's output may replace only an earlier output of the same kind."""

import os
import re
import zipfile
from pathlib import Path

from machinear.core import InputError
from machinear.io.clips import is_recording
from machinear.io.files import read_text_head
from machinear.io.tables import read_column_names

# Every table that a command writes has one of these sets of columns, and a list of clips has none.
_RESULT_COLUMNS = [
    {"sensor", "began"},
    *({"start", "end", column} for column in ("score", "cluster", "truth", "verdict", "envelope_rms")),
    {"start", "end", "value", "low", "high"},
]
_EMPTY_RESULT = "path,start,end,label\r\n"
_AUDACITY_LABELS = re.compile(r"(\d+\.\d{6}\t\d+\.\d{6}\t.*\n)*")
_FOOTER_BYTES = 4096  # A report's footer is within this distance of its end.


def find_overwrite_conflict(path: Path, kind: str) -> str | None:
    """Return why writing to `path` would lose data, or None if it would not.

    Args:
        kind: ``"table"``, ``"report"``, ``"model"`` or ``"clip"``. Any other kind may replace no file.
    """
    real_path = Path(os.path.realpath(path))
    for candidate in dict.fromkeys([Path(os.path.abspath(path)), real_path]):
        conflict = _find_label_conflict(candidate)
        if conflict:
            return conflict
    if not real_path.exists() or not real_path.stat().st_size:
        return None
    predicates = {"table": _is_result_table, "report": is_report, "model": _is_model, "clip": _is_flac}
    if kind not in predicates:
        return "already exists"
    if not predicates[kind](real_path):
        return f"already exists, and is not a {kind} that machinear wrote"
    if path.name.endswith(".proposals.csv") and "rejected" in real_path.read_text(errors="replace"):
        return "holds answers to proposals"
    return None


def is_report(path: Path) -> bool:
    """Return whether `path` is an HTML report that machinear wrote."""
    with open(path, "rb") as file:
        file.seek(max(0, path.stat().st_size - _FOOTER_BYTES))
        return b"<footer>Made by machinear " in file.read()


def _find_label_conflict(path: Path) -> str | None:
    """Return a reason if `path` holds a recording's labels, or would take precedence over its label file."""
    for name in os.listdir(path.parent) if path.parent.is_dir() else ():
        if name == path.name or not path.name.startswith(os.path.splitext(name)[0]):
            continue
        from machinear.io.annotations.files import find_label_file, rank_label_file  # Rarely needed, slow to import.

        recording = path.with_name(name)
        rank = rank_label_file(recording, path)
        label_path = find_label_file(recording) if rank and is_recording(str(recording)) else None
        if not rank or not label_path or (label_path.suffix.lower() == ".csv" and _is_result_table(label_path)):
            continue
        if label_path == path:
            return f"holds the labels of {recording.name}"
        if rank < (rank_label_file(recording, label_path) or rank):
            return f"would be read as the labels of {recording.name}, instead of {label_path.name}"
    return None


def _is_result_table(path: Path) -> bool:
    text = read_text_head(path)
    if path.suffix.lower() == ".txt":
        return bool(_AUDACITY_LABELS.fullmatch(text))
    columns = set(read_column_names(path) or read_column_names(path, "sensor") or ())
    return any(required <= columns for required in _RESULT_COLUMNS) or text == _EMPTY_RESULT


def _is_model(path: Path) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            return "model.json" in archive.namelist()
    except zipfile.BadZipFile:
        return False


def _is_flac(path: Path) -> bool:
    return read_text_head(path).startswith("fLaC")


def require_writable(path: Path) -> None:
    """Raise `InputError` if a file cannot be created or replaced at `path`."""
    real_path = Path(os.path.realpath(path))
    if real_path.exists() and not real_path.is_file():
        raise InputError(f"{path} is not a regular file, so it cannot be replaced. Choose another name.")
    directory = next(parent for parent in real_path.parents if parent.exists())
    if not directory.is_dir() or not os.access(directory, os.W_OK | os.X_OK):
        raise InputError(f"{path} cannot be written: {directory} is not a writable directory.")
