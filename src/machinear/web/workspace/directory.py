"""The served directory. Every name in a request becomes a path here, and no path may leave the directory."""

import hashlib
import json
import os
import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import Any

from machinear.core import InputError
from machinear.io.clips import is_recording, make_natural_sort_key
from machinear.io.files import FileVersion, PathLike, get_file_version, write_atomically
from machinear.io.loggers import is_logger_file
from machinear.monitor.store import is_store
from machinear.monitor.store.evidence import get_detector_path
from machinear.runtime.loading import load
from machinear.runtime.model import Model

_DIAGNOSED_DIRECTORY = "diagnosed"
_STATE_DIRECTORY = ".machinear"
_IDENTITIES_FILE = "recording_ids.json"
_MAX_NAME_BYTES = 200  # Leaves room for a side file's suffixes within the common limit of 255.


class NotFoundError(InputError):
    """The requested resource does not exist."""


class ConflictError(InputError):
    """The request would overwrite other work."""


class Workspace:
    """A directory of recordings, side files and models.

    Each recording has an ID that survives renaming, deletion and restoration, and that a later recording of the same
    name does not inherit. An ID is derived from the name until the app moves the recording, so reading writes nothing.

    Attributes:
        id: Distinguishes directories that are served at the same address, without revealing their paths.
        lock: Held while a file is checked and replaced.
    """

    def __init__(self, root: PathLike) -> None:
        self.root = Path(os.path.realpath(root))
        if not self.root.is_dir():
            raise InputError(f"{root} is not a folder. Give a folder of recordings, or a monitor's store.")
        self.id = _compute_digest(os.fsencode(self.root))
        self.lock = threading.RLock()

    def contains_path(self, path: PathLike) -> bool:
        return Path(os.path.realpath(path)).is_relative_to(self.root)

    def require_inside(self, path: Path) -> Path:
        if not self.contains_path(path):
            raise InputError(f"{path} is a link that leaves the folder. Copy what it points to into the folder.")
        return path

    def resolve_name(self, name: str) -> Path:
        """Return the path of a name such as ``line1/a.wav``, which need not exist. ``""`` is the root."""
        parts = name.split("/") if name else []
        if not all(map(_is_valid_part, parts)) or Path(name).anchor:
            raise InputError(f"{name[:300]!r} is not a name inside the folder. Give one such as line1/take.wav.")
        return self.require_inside(self.root.joinpath(*parts))

    def get_relative_name(self, path: PathLike) -> str:
        return Path(path).relative_to(self.root).as_posix()

    def strip_root(self, message: object) -> str:
        """Return `message` with its paths relative to the root."""
        return str(message).replace(os.path.join(self.root, ""), "").encode(errors="replace").decode()

    def get_state_path(self, name: str) -> Path:
        """Return the path of a file in the app's hidden state directory."""
        return self.require_inside(self.root / _STATE_DIRECTORY / name)

    def read_state(self, name: str) -> dict[str, Any]:
        """Return the JSON object in a state file; it is empty if the file is missing."""
        return _read_json_object(self.get_state_path(name))

    def write_state(self, name: str, state: Mapping[str, Any]) -> None:
        with write_atomically(self.get_state_path(name)) as temporary:
            temporary.write_text(json.dumps(state))

    def get_recording(self, name: str, recording_id: str | None = None) -> Path:
        """Return the recording `name`; or, given its ID, the recording that had this name, wherever it is now."""
        if recording_id:
            names_by_id, _ = self._read_identities()
            current_name = names_by_id.get(recording_id, name)
            if (
                not current_name
                or self.get_recording_ids([self.resolve_name(current_name)])[current_name] != recording_id
            ):
                raise NotFoundError(f"{name} was deleted. If it is in the bin, put it back.")
            name = current_name
        path = self.resolve_name(name)
        if not (is_recording(path) and path.is_file()):
            raise NotFoundError(f"The folder has no recording named {name!r}.")
        return path

    def get_recording_ids(self, recordings: Iterable[Path]) -> dict[str, str]:
        """Return the ID of each recording, by relative name."""
        names_by_id, ids_by_name = self._read_identities()

        def derive_id(name: str) -> str:
            digests = (_compute_digest(f"{generation} {name}".encode()) for generation in count())
            return next(digest for digest in digests if digest not in names_by_id)

        return {name: ids_by_name.get(name) or derive_id(name) for name in map(self.get_relative_name, recordings)}

    def get_recording_id(self, recording: Path) -> str:
        [recording_id] = self.get_recording_ids([recording]).values()
        return recording_id

    def assign_recording_id(self, recording_id: str, path: Path | None) -> None:
        """Record that the recording with this ID is now at `path`, or deleted if that is None."""
        with self.lock:
            names_by_id = self.read_state(_IDENTITIES_FILE)
            if path:
                names_by_id[self.get_recording_id(path)] = None
            names_by_id[recording_id] = self.get_relative_name(path) if path else None
            self.write_state(_IDENTITIES_FILE, names_by_id)

    def resolve_renames(self, value: Any, ids_by_name: Mapping[str, str]) -> Any:
        """Return JSON data in which each object whose `path` is in `ids_by_name` has its current `path` and `id`."""
        names_by_id, _ = self._read_identities()

        def resolve_item(item: Any) -> Any:
            if isinstance(item, list):
                return [resolve_item(element) for element in item]
            if not isinstance(item, dict):
                return item
            recording_id = ids_by_name.get(item.get("path") or "")
            if recording_id:
                return item | {"path": names_by_id.get(recording_id) or item["path"], "id": recording_id}
            return {key: resolve_item(element) for key, element in item.items()}

        return resolve_item(value)

    def _read_identities(self) -> tuple[dict[str, str | None], dict[str, str]]:
        path = self.get_state_path(_IDENTITIES_FILE)
        return _read_identities(path, get_file_version(path))

    def list_recordings(self) -> list[Path]:
        return select_recordings(self.iter_files(self.root))

    def expand_recordings(self, names: Iterable[str]) -> list[Path]:
        """Return the named recordings and those below the named directories, less generated subdirectories."""
        recordings: list[Path] = []
        for name in names:
            path = self.resolve_name(name)
            if path.is_dir():
                recordings += select_recordings(self.iter_files(path, include_generated=False))
            else:
                recordings.append(self.get_recording(name))
        return list(dict.fromkeys(recordings))

    def list_model_names(self) -> list[str]:
        files = (path for path in self.iter_files(self.root) if path.suffix == ".ear" and not _is_monitor_copy(path))
        names = [self.get_relative_name(path).removesuffix(".ear") for path in files]
        return [name if name.removeprefix("models/") in names else name.removeprefix("models/") for name in names]

    def resolve_model_name(self, name: str) -> Path:
        """Return ``NAME.ear`` if that exists, or else ``models/NAME.ear``, which need not exist."""
        path = self.resolve_name(f"{name}.ear")
        return path if path.is_file() else self.resolve_name(f"models/{name}.ear")

    def get_model_file(self, name: str) -> Path:
        path = self.resolve_model_name(name)
        if not path.is_file():
            raise NotFoundError(f"The folder has no model named {name!r}. See /api/models for those that it has.")
        return path

    def load_model(self, name: str) -> Model:
        path = self.get_model_file(name)
        return _load_model(path, get_version_tag(path))

    def list_model_files(self, name: str) -> list[Path]:
        """Return those of a model's `get_model_paths` that exist."""
        return [path for path in get_model_paths(self.resolve_model_name(name)) if path.exists()]

    def rename_model(self, name: str, new_name: str) -> None:
        """Rename a model and its evaluation. No file is replaced."""
        with self.lock:
            pairs = zip(get_model_paths(self.get_model_file(name)), get_model_paths(self.resolve_model_name(new_name)))
            targets = {source: self.require_inside(target) for source, target in pairs if source.exists()}
            require_no_conflict(find_conflict(targets.values(), targets))
            for source, target in targets.items():
                target.parent.mkdir(parents=True, exist_ok=True)
                source.move(target)

    def iter_files(self, directory: Path, include_generated: bool = True) -> Iterator[Path]:
        """Yield the visible files below `directory`, in natural order."""
        try:
            with os.scandir(directory) as listing:
                entries = sorted(listing, key=lambda entry: make_natural_sort_key(entry.name))
        except OSError:
            return
        for entry in entries:
            if not _is_valid_part(entry.name):
                continue
            if entry.is_dir(follow_symlinks=False):
                if include_generated or not is_generated_directory(Path(entry)):
                    yield from self.iter_files(Path(entry), include_generated)
            elif (not entry.is_symlink() or self.contains_path(entry)) and os.path.isfile(entry):
                yield Path(entry)


def is_generated_directory(directory: Path) -> bool:
    """Return whether the app or a monitor fills `directory`, which may therefore hold any fault."""
    return directory.name == _DIAGNOSED_DIRECTORY or (directory.name == "examples" and is_store(directory.parent))


def select_recordings(files: Iterable[Path]) -> list[Path]:
    """Return the recordings among `files`. A logger file with a media file's stem is its context, and is omitted."""
    recordings = list(filter(is_recording, files))
    media_stems = {file.with_suffix("") for file in recordings if not is_logger_file(file.name)}
    return [file for file in recordings if not (is_logger_file(file.name) and file.with_suffix("") in media_stems)]


def get_model_paths(model_file: Path) -> tuple[Path, Path, Path]:
    """Return the paths of a model, its evaluation summary and its evaluation report."""
    return model_file, model_file.with_suffix(".evaluation.json"), model_file.with_suffix(".evaluation.html")


def get_version_tag(path: Path) -> str:
    """Return a string that changes whenever the file does."""
    status = path.stat()
    return f"{status.st_mtime_ns:x}-{status.st_size:x}-{status.st_ino:x}"


def find_conflict(targets: Iterable[Path], sources: Iterable[Path]) -> Path | None:
    """Return the first of `targets` that exists and is none of `sources`, even on a case-insensitive file system."""
    for target in filter(os.path.lexists, targets):
        if not (target.exists() and any(map(target.samefile, sources))):
            return target
    return None


def require_no_conflict(conflict: Path | None) -> None:
    if conflict:
        raise ConflictError(f"There is already a file named {conflict}. Choose another name.")


def _is_monitor_copy(model_file: Path) -> bool:
    stores = model_file.parents[2:3]
    return any(model_file == get_detector_path(store, model_file.stem) and is_store(store) for store in stores)


def _is_valid_part(part: str) -> bool:
    """Return False for a hidden name, ``..``, a Windows path, or a name that JSON cannot encode."""
    if any(character == "\\" or character < " " or "\ud800" <= character <= "\udfff" for character in part):
        return False
    return 0 < len(part.encode()) <= _MAX_NAME_BYTES and part[0] != "." and part != "__MACOSX"


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:16]


def _read_json_object(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_bytes()))
    except FileNotFoundError:
        return {}
    except ValueError, TypeError:
        raise InputError(f"{path} is not a JSON object. Delete it.") from None


@lru_cache(4)
def _read_identities(path: Path, _version: FileVersion) -> tuple[dict[str, str | None], dict[str, str]]:
    """Return the stored names by ID, with None for a deleted recording, and the inverse."""
    names_by_id = _read_json_object(path)
    return names_by_id, {name: recording_id for recording_id, name in names_by_id.items() if name}


@lru_cache(16)
def _load_model(path: Path, _version: str) -> Model:
    return load(path)
