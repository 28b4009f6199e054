"""The interface that every decoder implements, and the damage reports that they share."""

import os
import re
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from functools import lru_cache

from machinear.core import Array, InputError, feedback, validate_sample_rate
from machinear.io.files import FileVersion, get_file_version

BLOCK_FRAMES = 1 << 18  # Large enough to amortise the cost of a call, and 1 MB for each channel.
_SCAN_BYTES = 1 << 20  # The size of one read when searching a file.
_MIN_APPENDED_BYTES = 4096  # Less data after the last sample is metadata.
# Only the first of several concatenated files can be read in these formats...
_FILE_SIGNATURES = {
    "wav": b"WAVEfmt ",
    "aiff": b"AIFFCOMM",
    "caf": b"caff\0\1",
    "mov": b"ftyp",
    "asf": b"0&\xb2u\x8ef\xcf\x11",
}
# ...and in these FFmpeg reads all of them, but the timestamps restart.
_STREAM_SIGNATURES = {"ogg": rb"OggS\0\x02", "flac": rb"fLaC[\0\x80]\0\0\x22"}
_MAX_SIGNATURE_BYTES = 8


class Decoder(ABC):
    """Random access to the frames of one recording. `Reader` describes the attributes."""

    rate_hz: int
    channel_count: int
    header_frame_count: int | None = None
    format: str
    codec: str
    bit_rate = 0
    channel_names: Sequence[str] = ()
    channel_name: str | None = None

    @property
    def is_lossless(self) -> bool:
        return self.codec.startswith("pcm_") or self.codec in ("float", "flac", "alac")

    @property
    def is_seekable(self) -> bool:
        return True

    @abstractmethod
    def iter_frames(self, start: int, stop: int | None) -> Iterator[Array]:
        """Yield float32 ``(frames, channels)`` blocks that cover ``[start, stop)``, or end with the recording."""

    def read_tags(self) -> dict[str, str]:
        """Return the metadata, with keys in lower case."""
        return {}

    def close(self) -> None:  # noqa: B027
        """Release the file, if there is one."""


def validate_file_rate(path: str, rate_hz: int) -> int:
    """Return `rate_hz`, or raise an `InputError` that names the file if it is out of range."""
    try:
        return validate_sample_rate(rate_hz)
    except InputError as error:
        raise error.with_prefix(f"{path}: ") from None


def report_truncation(path: str, fraction: float) -> None:
    """Note that a file holds only `fraction` of the length in its header."""
    feedback.note(f"{path} is cut off or has gaps: it holds {fraction:.1%} of the sound that its header states.")


def report_appended_file(path: str, format: str, offset: int, file_bytes: int) -> None:
    """Note a second file header that closely follows `offset`, the end of the audio data in bytes."""
    if format not in _FILE_SIGNATURES or file_bytes - offset < _MIN_APPENDED_BYTES:
        return
    with open(path, "rb") as file:
        file.seek(max(offset, 2 * _MAX_SIGNATURE_BYTES))
        if _FILE_SIGNATURES[format] in file.read(_SCAN_BYTES):
            feedback.note(f"{path} has a second file joined to it, which is not read. Join them with ffmpeg.")


def has_chained_streams(path: str, format: str) -> bool:
    """Return whether an Ogg or FLAC file is a concatenation of several. This scans the file once."""
    return format in _STREAM_SIGNATURES and _count_matches(path, _STREAM_SIGNATURES[format], get_file_version(path)) > 1


@lru_cache(256)
def _count_matches(path: str, pattern: bytes, _version: FileVersion) -> int:
    count = 0
    with open(path, "rb") as file:
        for offset in range(0, os.path.getsize(path), _SCAN_BYTES):
            file.seek(offset)
            chunk = file.read(_SCAN_BYTES + _MAX_SIGNATURE_BYTES)
            count += sum(match.start() < _SCAN_BYTES for match in re.finditer(pattern, chunk))
    return count
