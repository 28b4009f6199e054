"""The workspace's training tables. A table may name only recordings inside the workspace."""

import os
from contextlib import suppress
from functools import lru_cache
from itertools import count
from pathlib import Path

from machinear.core import InputError, Row, feedback
from machinear.io.clips import Clip, is_recording, resolve_clips
from machinear.io.tables import read_table
from machinear.io.tables.cells import parse_number
from machinear.web.workspace.annotations import stage_upload
from machinear.web.workspace.directory import NotFoundError, Workspace, get_version_tag

_TABLE_SUFFIXES = (".csv", ".tsv", ".jsonl")
_SPAN_COLUMNS = ("path", "start", "end")  # These locate the sound, and cannot be a target.


def list_tables(workspace: Workspace) -> list[Row]:
    """Return the `path`, the number of `rows`, the `columns` and the `numeric_columns` of each table."""
    tables = []
    for path in workspace.iter_files(workspace.root):
        if path.suffix.lower() in _TABLE_SUFFIXES and not path.name.endswith(".proposals.csv"):
            description = _describe_table(path, get_version_tag(path))
            if description:
                tables.append({"path": workspace.get_relative_name(path)} | description)
    return tables


@lru_cache(4096)
def _describe_table(path: Path, _version: str) -> Row | None:
    rows = []
    with suppress(InputError), feedback.use_listener(feedback.Collector()):
        rows = [] if is_recording(path) else read_table(path)
    if not rows:
        return None
    columns = [name for name in dict.fromkeys(name for row in rows for name in row) if name not in _SPAN_COLUMNS]
    numeric = [name for name in columns if any(parse_number(str(row.get(name))) is not None for row in rows)]
    return {"rows": len(rows), "columns": columns, "numeric_columns": numeric}


def add_table(workspace: Workspace, name: str, content: bytes) -> str:
    """Save an uploaded table, and return its name. A name that is taken gets a number."""
    target = workspace.resolve_name(name)
    if target.suffix.lower() not in _TABLE_SUFFIXES:
        raise InputError(f"{name} is not named like a table, which ends in one of {', '.join(_TABLE_SUFFIXES)}.")
    with workspace.lock, stage_upload(target.name, target.suffix, content) as staged:
        if not read_table(staged):
            raise InputError(f"{target.name} has no rows.")
        numbered = (target.with_stem(f"{target.stem} ({number})") if number > 1 else target for number in count(1))
        path = next(path for path in numbered if not os.path.lexists(path))
        path.parent.mkdir(parents=True, exist_ok=True)
        staged.copy(path)
    return workspace.get_relative_name(path)


def read_table_clips(workspace: Workspace, name: str) -> list[Clip]:
    """Return the clips of a table, after checking that each is inside the workspace."""
    path = workspace.resolve_name(name)
    if not (path.suffix.lower() in _TABLE_SUFFIXES and path.is_file()):
        raise NotFoundError(f"The folder has no table named {name!r}.")
    with feedback.use_listener(feedback.Collector()):
        for row in read_table(path):
            _require_inside(workspace, name, row["path"])
        clips = resolve_clips(path)
    for clip in clips:  # A row that names a directory may include links.
        _require_inside(workspace, name, str(clip.path))
    return clips


def _require_inside(workspace: Workspace, table_name: str, path: str) -> None:
    if not (workspace.contains_path(path) and Path(path).is_relative_to(workspace.root)):
        raise InputError(f"{table_name} names {Path(path).name}, which is outside the served folder. Copy it in.")
