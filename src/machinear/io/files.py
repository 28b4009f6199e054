"""Reading text files, detecting changed files, and replacing files atomically."""

import io
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

from machinear.core import InputError

type PathLike = str | os.PathLike[str]
type FileVersion = tuple[int, int, int] | None

MAX_TEXT_BYTES = 1 << 30  # Text files are parsed into memory.
HEAD_BYTES = 1 << 16  # Enough for a header and the first rows.
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]  # In order of preference.


def get_file_version(path: PathLike) -> FileVersion:
    """Return a cache key that changes when the file is modified or replaced, or None if it cannot be accessed."""
    try:
        status = os.stat(path)
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


@contextmanager
def open_text(path: PathLike, is_strict: bool = False) -> Iterator[TextIO]:
    """Open a UTF-8, UTF-16 or Windows-1252 file for reading. Line endings are not translated.

    Args:
        path: A file of at most `MAX_TEXT_BYTES`.
        is_strict: Detect the encoding from the whole file and reject undecodable bytes. Otherwise detect it from the
            first `HEAD_BYTES` and replace them, which suits long files of numbers.
    """
    from charset_normalizer import from_bytes

    try:
        with open(path, "rb") as file:
            if is_strict:
                check_text_size(path)
            sample = file.read(-1 if is_strict else HEAD_BYTES)
            if file.peek(1):
                # An even offset beside a line feed is a character boundary in each encoding.
                line_end = max(0, sample.rfind(b"\n"))
                sample = sample[: line_end + line_end % 2] or sample
            matches = {match.encoding for match in from_bytes(sample, cp_isolation=_ENCODINGS, threshold=10)}
            encoding = min(matches, key=_ENCODINGS.index, default="utf_8").replace("utf_8", "utf_8_sig")
            file.seek(0)
            with io.TextIOWrapper(file, encoding, "strict" if is_strict else "replace", newline="") as text:
                yield text
    except UnicodeError:
        raise InputError(f"{path} is not text. Save it as UTF-8.") from None
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}.") from None


def check_text_size(path: PathLike) -> None:
    """Raise `InputError` if a text file is larger than `MAX_TEXT_BYTES`."""
    if os.path.getsize(path) > MAX_TEXT_BYTES:
        raise InputError(f"{path} is larger than {MAX_TEXT_BYTES >> 30} GiB, the limit for text. Split it.")


def read_text(path: PathLike) -> str:
    """Return the whole content of a text file."""
    with open_text(path, is_strict=True) as file:
        return file.read()


def read_text_head(path: PathLike) -> str:
    """Return the complete lines among the first `HEAD_BYTES` characters of a file, for format detection."""
    with open_text(path) as file:
        text = file.read(HEAD_BYTES)
    if len(text) < HEAD_BYTES:
        return text
    return text[: text.rfind("\n") + 1] or text


@contextmanager
def write_atomically(path: PathLike) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` when the block ends without an exception."""
    target = Path(os.path.realpath(path))
    if target.exists() and not target.is_file():
        raise InputError(f"{path} is not a plain file, so it cannot be replaced. Choose another name.")
    temporary_path = target.with_name(f".{target.name[:100]}.{os.urandom(4).hex()}.tmp")
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        temporary_path.touch(target.stat().st_mode if target.exists() else 0o666)
    except OSError as error:
        raise InputError(f"{path} cannot be written: {error.strerror}.") from None
    try:
        yield temporary_path
        with open(temporary_path, "rb+") as file:
            os.fsync(file.fileno())
        os.replace(temporary_path, target)
    finally:
        temporary_path.unlink(missing_ok=True)
