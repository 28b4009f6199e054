"""The model file: a zip of `model.json`, `.npy` arrays and `.onnx` networks. It contains no executable code."""

import dataclasses
import json
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

from machinear import __version__
from machinear.core import InputError, Remedy
from machinear.io.files import PathLike, write_atomically
from machinear.runtime.serialization import CORRUPTION_ERRORS, Members, deserialize, get_field_names, serialize

FORMAT_VERSION = 3
MAX_BYTES = 512 << 20  # Uncompressed size limit, so that a zip bomb cannot exhaust memory.
_MAX_JSON_BYTES = 16 << 20  # Parsed JSON takes many times its size in memory.
_DOCUMENT_NAME = "model.json"
_ZIP_SIGNATURE = b"PK\3\4"


def require(condition: object, message: str) -> None:
    """Raise `InputError` with `message` unless `condition` holds. Model components validate their fields with it."""
    if not condition:
        raise InputError(message)


def write_archive(path: PathLike, kind: str, model: Any) -> None:
    """Save `model` atomically. The same model always gives the same bytes.

    Raises:
        InputError: If the file could not be loaded again.
    """
    members: Members = {}
    tree = serialize(model, members, "model")
    document = {"format": FORMAT_VERSION, "written_by": f"machinear {__version__}", "kind": kind, "model": tree}
    try:
        text = json.dumps(document, indent=1, allow_nan=False)
        total_bytes = len(text) + sum(map(len, members.values()))
        require(total_bytes <= MAX_BYTES and len(text) <= _MAX_JSON_BYTES, f"{total_bytes >> 20} MiB is too large")
        restored = deserialize(json.loads(text)["model"], type(model), members)
        for expected, actual in zip(_iter_component_types(model), _iter_component_types(restored)):
            require(expected is actual, f"its {expected.__name__} would be loaded as a {actual.__name__}")
    except CORRUPTION_ERRORS as error:
        raise InputError(
            f"{path} was not written, since it could not be loaded again: {error}. A model file holds only "
            "machinear's own components; docs/api.md says how to add one."
        ) from None
    with write_atomically(path) as temporary_path, zipfile.ZipFile(temporary_path, "w") as archive:
        for name, content in ({_DOCUMENT_NAME: text.encode()} | members).items():
            archive.writestr(zipfile.ZipInfo(name), content, zipfile.ZIP_DEFLATED, compresslevel=1)


def _iter_component_types(value: Any) -> Iterator[Any]:
    if dataclasses.is_dataclass(value):
        yield value.__class__
        value = [getattr(value, name) for name in get_field_names(value.__class__).values()]
    if isinstance(value, tuple | list):
        for item in value:
            yield from _iter_component_types(item)


def is_archive(path: PathLike) -> bool:
    """Return whether `path` is a readable file that starts like a zip."""
    try:
        with open(path, "rb") as file:
            return file.read(len(_ZIP_SIGNATURE)) == _ZIP_SIGNATURE
    except OSError:
        return False


def read_archive(path: PathLike) -> tuple[dict[str, Any], Members]:
    """Return the parsed `model.json` and the other members.

    Raises:
        InputError: If the file is missing, corrupt, too large, or of a newer format.
    """
    try:
        with zipfile.ZipFile(path) as archive:
            total_bytes = sum(entry.file_size for entry in archive.infolist())
            if total_bytes > MAX_BYTES or archive.getinfo(_DOCUMENT_NAME).file_size > _MAX_JSON_BYTES:
                raise InputError(f"{path} unpacks to {total_bytes >> 20} MiB, which is too large for a model.")
            members = {entry.filename: archive.open(entry).read(entry.file_size) for entry in archive.infolist()}
        document = json.loads(members.pop(_DOCUMENT_NAME))
        if document["format"] > FORMAT_VERSION:
            raise InputError(
                f"{path} has model format {document['format']}, and this machinear reads up to {FORMAT_VERSION}. "
                "Upgrade machinear."
            )
    except InputError:
        raise
    except (FileNotFoundError, PermissionError, IsADirectoryError) as error:
        raise InputError(f"{path} cannot be opened: {error.strerror}.") from None
    except (*CORRUPTION_ERRORS, OSError, zipfile.BadZipFile, zlib.error):
        remedy = Remedy("Create one with: machinear train")
        raise InputError(f"{path} is damaged or is not a machinear model.", remedy) from None
    return document, members
