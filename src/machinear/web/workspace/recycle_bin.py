"""The recycle bin. Deleted and replaced files stay in it, as plain files, until a user empties it."""

import json
import re
import secrets
import shutil
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from machinear.core import Row
from machinear.io.annotations.files import find_label_files
from machinear.io.annotations.proposals import get_proposals_path
from machinear.web.workspace import side_files
from machinear.web.workspace.directory import NotFoundError, Workspace, get_model_paths

_BIN_DIRECTORY = ".bin"
_METADATA_FILE = ".about.json"


def discard_recording(workspace: Workspace, recording: Path) -> Row:
    """Move a recording and its side files into the bin, and return the entry."""
    with workspace.lock:
        recording_id = workspace.get_recording_id(recording)
        entry = _create_entry(workspace, "recording", workspace.get_relative_name(recording), recording, recording_id)
        side_files.move_recording(workspace, recording, entry / recording.name)
        workspace.assign_recording_id(recording_id, None)
        return _describe_entry(entry)


def discard_model(workspace: Workspace, name: str, *, is_replaced: bool = False) -> Row:
    """Move a model and its evaluation into the bin. One that `is_replaced` is copied, so it is never missing."""
    with workspace.lock:
        entry = _create_entry(workspace, "model", name, workspace.get_model_file(name), None, is_replaced)
        for file in workspace.list_model_files(name):
            if is_replaced:
                file.copy_into(entry, preserve_metadata=True)
            else:
                file.move_into(entry)
        return _describe_entry(entry)


def replace_label_files(workspace: Workspace, recording: Path, sources: Sequence[Path], listed_name: str) -> None:
    """Move a recording's label files into the bin, and copy `sources`, in order of precedence, in their place.

    `listed_name` is the recording's name in any of `sources` that covers several recordings.
    """
    with workspace.lock:
        for file in find_label_files(recording):
            workspace.require_inside(file)
        side_files.separate_shared_labels(recording)
        previous_files = find_label_files(recording)
        if previous_files:
            name = workspace.get_relative_name(recording)
            entry = _create_entry(workspace, "labels", name, recording, workspace.get_recording_id(recording), True)
            for file in previous_files:
                file.move_into(entry)
        for source in sources:
            source.copy(side_files.choose_label_path(recording, source.suffix))
        side_files.extract_exported_labels(recording, listed_name)


def list_entries(workspace: Workspace) -> list[Row]:
    """Return the bin's entries, newest first."""
    entries = []
    for metadata_file in workspace.require_inside(workspace.root / _BIN_DIRECTORY).glob(f"*/{_METADATA_FILE}"):
        with suppress(OSError, ValueError):
            entries.append(_describe_entry(metadata_file.parent))
    return sorted(entries, key=lambda entry: -entry["time"])


def list_deleted_recordings(workspace: Workspace) -> list[Path]:
    """Return the paths, within the bin, of its recordings."""
    entries = [entry for entry in list_entries(workspace) if entry["kind"] == "recording"]
    return [_get_entry(workspace, entry["id"]) / Path(entry["name"]).name for entry in entries]


def restore_entry(workspace: Workspace, entry_id: str) -> Row:
    """Restore an entry, and return it with the `name` that it now has.

    A model or labels that replaced it move into the bin. A recording whose name is taken gets a number.
    """
    with workspace.lock:
        entry = _get_entry(workspace, entry_id)
        metadata = _describe_entry(entry)
        restore = {"recording": _restore_recording, "labels": _restore_labels, "model": _restore_model}
        name = restore[metadata["kind"]](workspace, entry, metadata)
        shutil.rmtree(entry)
    return metadata | {"name": name}


def _restore_recording(workspace: Workspace, entry: Path, metadata: Row) -> str:
    target = workspace.resolve_name(metadata["name"])
    if not target.exists():
        # A process that was still reading the deleted recording may have written proposals for it.
        get_proposals_path(target).unlink(missing_ok=True)
    recording_id = metadata.get("recording_id") or secrets.token_hex(8)
    return workspace.get_relative_name(side_files.add_recording(workspace, entry / target.name, target, recording_id))


def _restore_labels(workspace: Workspace, entry: Path, metadata: Row) -> str:
    recording = workspace.get_recording(metadata["name"], metadata.get("recording_id"))
    former_name = Path(metadata["name"]).name
    replace_label_files(workspace, recording, find_label_files(entry / former_name), former_name)
    return workspace.get_relative_name(recording)


def _restore_model(workspace: Workspace, entry: Path, metadata: Row) -> str:
    name = metadata["name"]
    previous_files = workspace.list_model_files(name)
    if workspace.resolve_model_name(name).exists():
        discard_model(workspace, name, is_replaced=True)
    targets = [workspace.require_inside(path) for path in get_model_paths(workspace.resolve_name(metadata["from"]))]
    targets = [target for target in targets if (entry / target.name).exists()]
    for target in targets:
        target.parent.mkdir(parents=True, exist_ok=True)
        (entry / target.name).move(target)
    for file in set(previous_files) - set(targets):
        file.unlink()
    return name


def erase_entry(workspace: Workspace, entry_id: str) -> None:
    with workspace.lock:
        shutil.rmtree(_get_entry(workspace, entry_id))


def _create_entry(
    workspace: Workspace, kind: str, name: str, origin: Path, recording_id: str | None, is_replaced: bool = False
) -> Path:
    entry_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
    entry = workspace.require_inside(workspace.root / _BIN_DIRECTORY / entry_id)
    metadata = {
        "kind": kind,
        "name": name,
        "from": workspace.get_relative_name(origin),
        "recording_id": recording_id,
        "time": time.time(),
        "replaced": is_replaced,
    }
    entry.mkdir(parents=True)
    (entry / _METADATA_FILE).write_text(json.dumps(metadata))
    return entry


def _get_entry(workspace: Workspace, entry_id: str) -> Path:
    entry = workspace.root / _BIN_DIRECTORY / entry_id
    if not (re.fullmatch(r"[\da-f-]+", entry_id) and (entry / _METADATA_FILE).is_file()):
        raise NotFoundError(f"The bin has no entry {entry_id!r}.")
    return workspace.require_inside(entry)


def _describe_entry(entry: Path) -> Row:
    size_bytes = sum(file.lstat().st_size for file in entry.iterdir() if file.name != _METADATA_FILE)
    return json.loads((entry / _METADATA_FILE).read_bytes()) | {"id": entry.name, "bytes": size_bytes}
