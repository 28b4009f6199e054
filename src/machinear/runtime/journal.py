"""An append-only log of finished work, from which an interrupted run resumes."""

import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Self

from machinear.core import InputError, Remedy


class Journal:
    """A JSON Lines file that is deleted when its `with` block ends without an exception.

    Args:
        path: The file.
        fingerprint: Identifies the run's model, inputs and options; it is the first line.
        resume: Keep the entries of an earlier run, which must have the same fingerprint.
    """

    def __init__(self, path: Path, fingerprint: str, resume: bool) -> None:
        self.path = path
        self._header = json.dumps({"machinear_run": fingerprint}).encode() + b"\n"
        self._resume = resume

    def __enter__(self) -> Self:
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._file = open(self.path, "ab+")
        self._file.seek(0)
        header = self._file.readline()
        if self._resume and header == self._header:
            return self
        if self._resume and header.endswith(b"\n"):
            self._file.close()
            raise InputError(
                f"{self.path} is from a run with another model, other inputs or other options, or the files have "
                "changed since.",
                Remedy("Leave out {option} to start again.", "--resume"),
            )
        self._file.truncate(0)
        self._file.write(self._header)
        self._file.flush()
        return self

    def __exit__(self, exception_type: type[BaseException] | None, *_: object) -> None:
        if exception_type is None or self._file.closed or self._file.seek(0, os.SEEK_END) == len(self._header):
            self.discard()
        self._file.close()

    def discard(self) -> None:
        """Close and delete the file."""
        self._file.close()
        self.path.unlink(missing_ok=True)

    def replay(self) -> Iterator[Any]:
        """Yield the entries of the earlier run, and remove an incomplete last line."""
        valid_bytes = self._file.seek(len(self._header))
        for line in self._file:
            if not line.endswith(b"\n"):
                break
            try:
                entry = json.loads(line)
            except ValueError:
                break
            valid_bytes += len(line)
            yield entry
        self._file.truncate(valid_bytes)

    def add(self, entry: Any) -> None:
        """Append a JSON-serialisable value, and flush it."""
        self._file.write(json.dumps(entry).encode() + b"\n")
        self._file.flush()
