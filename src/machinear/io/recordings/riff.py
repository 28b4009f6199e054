"""Checking the data length in a WAV header against the file. Decoders trust it, but recorders leave it stale."""

import os
import re
import struct
from dataclasses import dataclass
from functools import partial
from typing import BinaryIO

_CHUNK_ID = re.compile(rb"[A-Za-z_][ -~]{3}")
_MAX_CHUNKS = 200  # Bounds the search in a damaged file.
# A writer that cannot seek back leaves a length just below one of these.
_PLACEHOLDER_LENGTHS = (0x7FFFFFFF, 0xFFFFFFFF)
_PLACEHOLDER_MARGIN_BYTES = 0x20000


@dataclass(frozen=True, slots=True)
class WavLength:
    """The layout of a WAV file's data chunk.

    Attributes:
        declared_bytes: The length in the header.
        actual_bytes: The length of the audio data in the file.
        is_open_ended: Whether `declared_bytes` is a placeholder for an unknown length.
        offset: The position of the first sample.
        block_bytes: The format chunk's block alignment, which for PCM is the size of one frame.
        sample_bits: The format chunk's bits per sample.
    """

    declared_bytes: int
    actual_bytes: int
    is_open_ended: bool
    offset: int
    block_bytes: int
    sample_bits: int

    @property
    def is_truncated(self) -> bool:
        return self.actual_bytes < self.declared_bytes and not self.is_open_ended


def read_wav_length(file: BinaryIO) -> WavLength | None:
    """Return the layout of `file`, positioned at its start, or None if it is not a WAV file with a data chunk."""
    header = file.read(12)
    if header[:4] not in (b"RIFF", b"RF64", b"BW64") or header[8:] != b"WAVE":
        return None
    file_bytes = os.fstat(file.fileno()).st_size
    ds64_length = None
    block_bytes = sample_bits = 0
    offset = len(header)
    for _ in range(_MAX_CHUNKS):
        file.seek(offset)
        chunk = file.read(24)
        if len(chunk) < 8:
            break
        chunk_id, length = struct.unpack_from("<4sI", chunk)
        offset += 8
        if chunk_id == b"ds64":
            ds64_length = int.from_bytes(chunk[16:24], "little")
        elif chunk_id == b"fmt ":
            block_bytes = int.from_bytes(chunk[20:22], "little")
            sample_bits = int.from_bytes(chunk[22:24], "little")
        elif chunk_id == b"data":
            declared_bytes = length if ds64_length is None else ds64_length
            is_open_ended = ds64_length is None and any(
                0 <= placeholder - length < _PLACEHOLDER_MARGIN_BYTES for placeholder in _PLACEHOLDER_LENGTHS
            )
            end = offset + declared_bytes
            is_valid = end < file_bytes and (
                _is_metadata(file, end, file_bytes) or (declared_bytes > 0 and is_zero_padding(file, end))
            )
            actual_bytes = declared_bytes if is_valid else file_bytes - offset
            return WavLength(declared_bytes, actual_bytes, is_open_ended, offset, block_bytes, sample_bits)
        offset += length + length % 2
    return None


def is_zero_padding(file: BinaryIO, offset: int) -> bool:
    """Return whether all bytes from `offset` on are zero, as in a file that a recorder preallocated."""
    file.seek(offset)
    return not any(chunk.strip(b"\0") for chunk in iter(partial(file.read, 1 << 16), b""))


def _is_metadata(file: BinaryIO, offset: int, file_bytes: int) -> bool:
    """Return whether a chunk or an ID3 tag starts at `offset`, and not samples that a stale length omits."""
    file.seek(offset)
    tail = file.read(24)
    if len(tail) < 8 or tail.lstrip(b"\0")[:3] in (b"ID3", b"TAG", b"APE"):
        return True
    for padding in range(min(4, len(tail) - 7)):
        chunk_id, length = struct.unpack_from("<4sI", tail, padding)
        fits_in_file = offset + padding + length <= file_bytes
        if _CHUNK_ID.fullmatch(chunk_id) and (fits_in_file or chunk_id in (b"LIST", b"id3 ", b"ID3 ")):
            return True
    return False
