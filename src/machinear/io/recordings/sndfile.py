"""Decoding uncompressed audio and intact FLAC with libsndfile, which opens a file several times faster than FFmpeg."""

import io
import os
import re
from collections.abc import Iterator
from contextlib import ExitStack

import numpy as np
import soundfile

from machinear.core import Array, InputError, convert_to_float32
from machinear.io.recordings.base import (
    BLOCK_FRAMES,
    Decoder,
    has_chained_streams,
    report_appended_file,
    report_truncation,
    validate_file_rate,
)
from machinear.io.recordings.riff import WavLength

# For each libsndfile subtype: FFmpeg's codec name, which models store, and the bytes per sample.
_SUBTYPES = {
    "PCM_U8": ("pcm_u8", 1),
    "PCM_S8": ("pcm_s8", 1),
    "ALAW": ("pcm_alaw", 1),
    "ULAW": ("pcm_mulaw", 1),
    "PCM_16": ("pcm_s16", 2),
    "PCM_24": ("pcm_s24", 3),
    "PCM_32": ("pcm_s32", 4),
    "FLOAT": ("pcm_f32", 4),
    "DOUBLE": ("pcm_f64", 8),
}
_MAX_FRAMES = 1 << 60  # libsndfile reports an unknown length as the largest 64-bit integer.
# libsndfile shortens a truncated AIFF, Wave64, AU or CAF file, and reports that only in its log.
_TRUNCATION_LOG = re.compile(r"(?:SSND|riff|data|Data Size) +: (\d+) \(should be (\d+)\)")


class _SoundFile(soundfile.SoundFile):
    def seekable(self) -> bool:
        """Return False to skip the seek that soundfile makes after each read, for which FLAC decodes frames again."""
        return False


class _FileTail(io.FileIO):
    """A binary file whose positions count from `offset`."""

    def __init__(self, path: str, offset: int) -> None:
        super().__init__(path)
        self._offset = offset
        self.seek(0)

    def seek(self, position: int, whence: int = os.SEEK_SET, /) -> int:
        return super().seek(position + self._offset if whence == os.SEEK_SET else position, whence) - self._offset

    def tell(self) -> int:
        return super().tell() - self._offset


def open_decoder(path: str, format: str, file_bytes: int, wav: WavLength | None) -> Decoder | None:
    """Return a decoder, or None if the file needs FFmpeg.

    Args:
        path: The file.
        format: FFmpeg's name for the container.
        file_bytes: The size of the file.
        wav: The layout of a WAV file's data chunk.
    """
    try:
        sound_file = _SoundFile(os.fsencode(os.path.abspath(path)))
    except soundfile.LibsndfileError:
        return None
    with ExitStack() as cleanup:
        cleanup.enter_context(sound_file)
        if sound_file.subtype not in _SUBTYPES or sound_file.frames > _MAX_FRAMES or has_chained_streams(path, format):
            return None
        decoder = _SndfileDecoder(path, sound_file, format, file_bytes, wav)
        cleanup.pop_all()
    return decoder


class _SndfileDecoder(Decoder):
    def __init__(self, path: str, sound_file: _SoundFile, format: str, file_bytes: int, wav: WavLength | None) -> None:
        self._path = path
        self._file = sound_file
        self._position = 0
        self._raw_file: _FileTail | None = None
        self._fallback: Decoder | None = None
        self.format = format
        self.rate_hz = validate_file_rate(path, sound_file.samplerate)
        self.channel_count = sound_file.channels
        subtype = sound_file.subtype
        # ALSA and some loggers declare 24 bits, but store each sample in 32.
        self._is_padded = (
            wav is not None
            and (wav.sample_bits, wav.block_bytes) == (24, 4 * self.channel_count)
            and subtype != "FLOAT"
        )
        if self._is_padded:
            subtype = "PCM_32"
        self.codec, sample_bytes = _SUBTYPES[subtype]
        frame_bytes = sample_bytes * self.channel_count
        self.bit_rate = 8 * frame_bytes * self.rate_hz
        self._frame_count = wav.actual_bytes // frame_bytes if wav else sound_file.frames
        self.header_frame_count = self._frame_count
        # Converting 16-bit samples to float is faster in NumPy than in libsndfile.
        self._dtype = "int32" if self._is_padded else "int16" if sample_bytes <= 2 else "float32"
        if not self._frame_count:
            raise InputError(f"{path} holds no sound.")
        if format == "flac":
            self.codec = "flac"
            return
        if sample_bytes > 1:
            self.codec += "le" if wav or format == "w64" or sound_file.endian == "LITTLE" else "be"
        if wav and (self._is_padded or self._frame_count > sound_file.frames):
            self._reopen_raw(wav.offset, subtype)
        self._report_damage(wav, frame_bytes, file_bytes)

    def _reopen_raw(self, offset: int, subtype: str) -> None:
        """Bypass a WAV header that gives the wrong length or sample width."""
        self._file.close()
        self._raw_file = _FileTail(self._path, offset)
        self._file = _SoundFile(self._raw_file, "r", self.rate_hz, self.channel_count, subtype, "LITTLE", "RAW")

    def _report_damage(self, wav: WavLength | None, frame_bytes: int, file_bytes: int) -> None:
        if wav is None:
            match = _TRUNCATION_LOG.search(self._file.extra_info)
            if match and int(match[2]) < int(match[1]):
                report_truncation(self._path, int(match[2]) / int(match[1]))
        elif wav.is_truncated:
            report_truncation(self._path, wav.actual_bytes / wav.declared_bytes)
        data_end = self._frame_count * frame_bytes + (wav.offset if wav else 0)
        report_appended_file(self._path, self.format, data_end, file_bytes)

    def iter_frames(self, start: int, stop: int | None) -> Iterator[Array]:
        end = self._frame_count if stop is None else min(stop, self._frame_count)
        while start < end and self._fallback is None:
            block = self._read_block(start, min(end - start, BLOCK_FRAMES))
            if block is None:
                # FFmpeg continues past damaged FLAC frames, and reports their times.
                from machinear.io.recordings.ffmpeg import FfmpegDecoder

                self._fallback = FfmpegDecoder(self._path)
            else:
                start += len(block)
                yield block
        if self._fallback is not None:
            yield from self._fallback.iter_frames(start, stop)

    def _read_block(self, start: int, frame_count: int) -> Array | None:
        """Return exactly `frame_count` frames, or None if the file is damaged there."""
        block = np.empty((frame_count, self.channel_count), self._dtype)
        try:
            if start != self._position:
                self._file.seek(start)
            if self._file.buffer_read_into(block, self._dtype) < frame_count:
                return None
        except soundfile.LibsndfileError:
            return None
        self._position = start + frame_count
        if self._is_padded and (block & 0xFF).any():
            block <<= 8  # The padding is the high byte, as ALSA writes it, and not the low byte.
        return convert_to_float32(block)

    def read_tags(self) -> dict[str, str]:
        # soundfile exposes neither Broadcast WAV's origination time nor arbitrary Vorbis comments.
        from machinear.io.recordings.ffmpeg import read_tags

        return read_tags(self._path)

    def close(self) -> None:
        for resource in (self._file, self._raw_file, self._fallback):
            if resource is not None:
                resource.close()
