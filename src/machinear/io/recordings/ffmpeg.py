"""Decoding compressed audio and the sound tracks of video with FFmpeg, with time counted in samples."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, lru_cache
from itertools import chain, islice
from typing import Any, BinaryIO

import av
import numpy as np

from machinear.core import Array, InputError, convert_to_float32, feedback
from machinear.io.files import FileVersion, PathLike, get_file_version
from machinear.io.recordings.base import (
    BLOCK_FRAMES,
    Decoder,
    has_chained_streams,
    report_appended_file,
    report_truncation,
    validate_file_rate,
)
from machinear.io.recordings.riff import WavLength, is_zero_padding, read_wav_length

PCM_CONTAINERS = ("wav", "w64", "aiff", "au", "caf")
# Self-contained formats only: a playlist or a script would make FFmpeg open other files.
_ALLOWED_FORMATS = "aac,ac3,aiff,amr,ape,asf,au,avi,caf,eac3,flac,flv,matroska,mov,mp3,mpeg,mpegts,ogg,w64,wav,wv"
_TIMESTAMPED_FORMATS = ("flac", "mov", "ogg", "matroska", "mp3", "aac", "ac3", "eac3", "mpegts")
_EXACT_LENGTH_FORMATS = ("flac", "mov", "aiff", "ogg", "wv")
# FFmpeg reports these for integer samples with padding bits, and then decodes noise.
_MISDETECTED_CODECS = ("pcm_f16le", "pcm_f24le")
_SAMPLE_DTYPES = {"u8": "u1", "s16": "i2", "s32": "i4", "s64": "i8", "flt": "f4", "dbl": "f8"}
_TAG_SIGNATURES = (b"ID3", b"TAG", b"APE")
_XING_HEADER = re.compile(rb"(?s)(?:Xing|Info)\0\0\0[\x01\x03\x05\x07\x09\x0b\x0d\x0f](....)")

_BLOCK_FRAMES = BLOCK_FRAMES // 4  # Smaller than elsewhere, because a short read decodes a whole block.
_MAX_VORBIS_FRAME_SAMPLES = 4096  # Vorbis timestamps are exact only to one frame.
_PRE_ROLL_S = 0.5  # A lossy decoder's output is incomplete just after a seek.
_MIN_SEEK_DISTANCE_S = 20.0  # Decoding up to a nearer position is cheaper than verifying the timestamps.
_MAX_DAMAGE_S = 60  # A longer loss is an error, not silence.
_MAX_DAMAGED_RUNS = 20  # A file with more is rejected.
_MAX_TRAILER_BYTES = 1 << 17  # Data after the last packet that may be an incomplete packet.
_LENGTH_TOLERANCE_S = 0.2  # Encoder delay and padding make a lossy file's header length inexact.


def convert_frame(frame: av.AudioFrame) -> Array:
    """Return a decoded frame as float32 ``(frames, channels)``."""
    dtype = _SAMPLE_DTYPES[frame.format.name.rstrip("p")]
    channel_count = frame.layout.nb_channels
    if frame.format.is_planar and channel_count > 1:
        planes: list[Any] = [av.audio.plane.AudioPlane(frame, index) for index in range(channel_count)]
        samples = np.stack([np.frombuffer(plane, dtype, frame.samples) for plane in planes]).T
    else:
        plane: Any = av.audio.plane.AudioPlane(frame, 0)
        samples = np.frombuffer(plane, dtype, frame.samples * channel_count).reshape(frame.samples, channel_count)
    return convert_to_float32(samples / 2.0**63 if dtype == "i8" else samples)


def open_container(path: PathLike) -> tuple[Any, WavLength | None]:
    """Open a file so that FFmpeg cannot open any other. Return the container and, for WAV, the data layout."""
    absolute_path = os.path.abspath(path)  # In a relative path, FFmpeg would take a colon for a protocol.
    options = {"format_whitelist": _ALLOWED_FORMATS, "protocol_whitelist": "file"}
    with open(absolute_path, "rb") as file:
        wav = read_wav_length(file)
    if wav:
        # By default FFmpeg probes the first packets for embedded streams, which costs more than decoding a short clip.
        options |= {"max_size": "4096", "max_probe_packets": "1"}
        options["ignore_length"] = str(int(wav.actual_bytes != wav.declared_bytes))
    return av.open(absolute_path, format="wav" if wav else None, container_options=options), wav


def encode_pcm(target: str | BinaryIO, pcm: Array, rate_hz: int, format: str) -> None:
    """Write int16 ``(frames, channels)`` to an absolute path or a file, as ``"wav"`` or ``"flac"``."""
    layout = {1: "mono", 2: "stereo"}.get(pcm.shape[1], f"{pcm.shape[1]}c")
    with av.open(target, "w", format=format) as container:
        stream: Any = container.add_stream({"wav": "pcm_s16le", "flac": "flac"}[format], rate_hz, layout=layout)
        for start in range(0, len(pcm), _BLOCK_FRAMES):
            interleaved = pcm[start : start + _BLOCK_FRAMES].reshape(1, -1)
            frame = av.AudioFrame.from_ndarray(interleaved, format="s16", layout=layout)
            frame.sample_rate = rate_hz
            frame.pts = start
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def read_tags(path: str) -> dict[str, str]:
    """Return the metadata of a file and its first audio stream, with keys in lower case; nothing if unreadable."""
    try:
        with open_container(path)[0] as container:
            return _get_tags(container)
    except av.FFmpegError, OSError, IndexError:
        return {}


def _get_tags(container: Any) -> dict[str, str]:
    return {key.lower(): value for key, value in (container.metadata | container.streams.audio[0].metadata).items()}


class FfmpegDecoder(Decoder):
    """Decodes the first audio stream of a file."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._container: Any = None
        self._first_frame: tuple[Any, int] | None = None  # Its timestamp and its sample count.
        self._is_last_packet_damaged = False
        self._open()

    def _open(self) -> None:
        self.close()
        with self._translate_errors():
            self._container, wav = open_container(self._path)
            streams = self._container.streams.audio
            context = streams[0].codec_context if streams else None
            if context is None or not context.sample_rate or context.name in _MISDETECTED_CODECS:
                raise InputError(f"{self._path} has no sound track that can be decoded.")
            self._stream = streams[0]
            context.thread_count = 1
            self.codec = context.name
            self.format = self._container.format.name.partition(",")[0]
            self.bit_rate = context.bit_rate or self._container.bit_rate or 0
            self.rate_hz = validate_file_rate(self._path, context.sample_rate)
            self.channel_count = int(context.layout.nb_channels)
            if self.codec == "flac":
                context.options = {"err_detect": "crccheck+explode"}
        self._tags = _get_tags(self._container)
        if self._stream.duration:
            self.header_frame_count = round(self._stream.duration * self._stream.time_base * self.rate_hz)
        elif self._container.duration:
            self.header_frame_count = round(self._container.duration / av.time_base * self.rate_hz)
        has_exact_length = self.format in _EXACT_LENGTH_FORMATS and self._stream.duration
        self._expected_frame_count = self.header_frame_count if has_exact_length else None
        if wav and wav.is_truncated:
            report_truncation(self._path, wav.actual_bytes / wav.declared_bytes)
        self._restart(self._decode_frames(), 0)

    def _restart(self, frames: Iterator[av.AudioFrame | int], position: int) -> None:
        self._block: Array = np.empty((0, 1), np.float32)
        self._block_start = position
        self._blocks: Iterator[Array] = self._assemble_blocks(frames, position)

    @cached_property
    def _frame_step(self) -> int | None:
        if self.format in PCM_CONTAINERS:
            return 1 if self.is_lossless else None
        if self.format not in _TIMESTAMPED_FORMATS:
            return None
        try:
            return _find_frame_step(self._path, self.format, self.codec, get_file_version(self._path))
        except av.FFmpegError, OSError, ValueError:
            return None

    @property
    def is_seekable(self) -> bool:
        return self._frame_step is not None

    def read_tags(self) -> dict[str, str]:
        return self._tags

    def close(self) -> None:
        if self._container is not None:
            self._container.close()
            self._container = None
            self._blocks = iter(())

    def iter_frames(self, start: int, stop: int | None) -> Iterator[Array]:
        distance_s = (start - self._block_start - len(self._block)) / self.rate_hz
        if self._container is not None and (start < self._block_start or distance_s > _MIN_SEEK_DISTANCE_S):
            self._seek(start)
        while stop is None or start < stop:
            offset = start - self._block_start
            if offset < len(self._block):
                frames = self._block[offset : None if stop is None else stop - self._block_start]
                start += len(frames)
                yield frames
                continue
            block = next(self._blocks, None)
            if block is None:
                return
            self._block_start += len(self._block)
            self._block = block

    @contextmanager
    def _translate_errors(self) -> Iterator[None]:
        """Close the file on an error, and raise an `InputError` that names it."""
        try:
            yield
        except InputError:
            self.close()
            raise
        except (av.FFmpegError, OSError) as error:
            self.close()
            reason = str(error.strerror).rstrip(".")
            if isinstance(error, FileNotFoundError | PermissionError):
                raise InputError(f"{self._path} cannot be opened: {reason}.") from None
            if _is_mp4_without_index(self._path):
                raise InputError(
                    f"{self._path} is cut off before its index, which an MP4 recorder writes last. Copy it again, "
                    "or repair it with a tool such as untrunc."
                ) from None
            raise InputError(f"{self._path} is damaged or is not a recording: {reason}.") from None

    def _seek(self, start: int) -> None:
        target_s = start / self.rate_hz - (0 if self.is_lossless else _PRE_ROLL_S)
        if target_s > 0 and self.is_seekable:
            if self._first_frame is None:
                next(self._blocks, None)
            # FFmpeg cannot seek to some frames, such as a FLAC file's second last. Reopening always works.
            if not any(time_s > 0 and self._try_seek(time_s, start) for time_s in (target_s, target_s - 1)):
                self._open()
        elif start < self._block_start:
            self._open()

    def _try_seek(self, time_s: float, start: int) -> bool:
        """Seek to about `time_s`, and return whether the new position is known and not after frame `start`."""
        if self._first_frame is None or self._first_frame[0] is None or self._frame_step is None:
            return False
        first_pts, first_length = self._first_frame
        time_base = self._stream.time_base
        try:
            self._container.seek(int(first_pts + time_s / time_base), stream=self._stream)
            frames = self._decode_frames()
            frame = next(frames, None)
        except av.FFmpegError:
            return False
        if not isinstance(frame, av.AudioFrame) or frame.pts is None:
            return False
        step_count = round(((frame.pts - first_pts) * time_base * self.rate_hz - first_length) / self._frame_step)
        position = 0 if frame.pts == first_pts else first_length + step_count * self._frame_step
        self._restart(chain([frame], frames), position)
        return 0 <= position <= start

    def _decode_frames(self) -> Iterator[av.AudioFrame | int]:
        """Yield the decoded frames, and between them the sample count of each run of damaged packets.

        Tags between concatenated files, zero padding and an incomplete last packet are skipped.
        """
        last_error: av.FFmpegError | None = None
        frame_length = lost_packets = damaged_runs = data_end = 0
        file_bytes = os.path.getsize(self._path)
        try:
            for packet in self._container.demux(self._stream):
                data_end = max(data_end, (packet.pos or 0) + packet.size)
                try:
                    frames = packet.decode()
                except av.FFmpegError as error:
                    last_error = error
                    content = bytes(packet).lstrip(b"\0")
                    if content and not content.startswith(_TAG_SIGNATURES):
                        lost_packets += 1
                    continue
                if frames and packet.size:  # An empty packet only flushes the decoder.
                    if self._first_frame is None and self.format == "mp3":
                        self._expected_frame_count = _read_xing_frame_count(self._path, packet.pos, self.rate_hz)
                    if last_error and lost_packets:
                        damaged_runs += 1
                        if damaged_runs > _MAX_DAMAGED_RUNS:
                            raise last_error
                        if frame_length and self.format != "flac":
                            yield lost_packets * frame_length
                    frame_length = frames[-1].samples
                    lost_packets = 0
                yield from frames
        except av.FFmpegError as error:
            trailer_end = data_end + _MAX_TRAILER_BYTES
            with open(self._path, "rb") as file:
                if not data_end or damaged_runs > _MAX_DAMAGED_RUNS or not is_zero_padding(file, trailer_end):
                    raise
            last_error = error
            lost_packets = int(file_bytes <= trailer_end)
            if self.format == "ogg":  # The length comes from the last page, which the padding hides.
                self._expected_frame_count = None
        if last_error and self._first_frame is None:
            raise last_error
        self._is_last_packet_damaged = lost_packets > 0
        if data_end:
            report_appended_file(self._path, self.format, data_end, file_bytes)

    def _fill_damage(self, position: int, frame_count: int) -> Iterator[Array]:
        """Yield silence for damaged frames, so that later times stay correct."""
        start_s = position / self.rate_hz
        end_s = (position + frame_count) / self.rate_hz
        if end_s - start_s > _MAX_DAMAGE_S:
            raise InputError(f"{self._path} is damaged from {start_s:.2f} s on.")
        feedback.note(f"{self._path} is damaged from {start_s:.2f} s to {end_s:.2f} s, which is read as silence.")
        for offset in range(0, frame_count, _BLOCK_FRAMES):
            yield np.zeros((min(_BLOCK_FRAMES, frame_count - offset), self.channel_count), np.float32)

    def _assemble_blocks(self, frames: Iterator[av.AudioFrame | int], position: int) -> Iterator[Array]:
        """Join the codec's short frames, the first of which starts at `position`, into blocks."""
        fifo: Any = av.AudioFifo()
        lost_frames = 0
        with self._translate_errors():
            for frame in frames:
                if isinstance(frame, int):
                    lost_frames = frame
                    continue
                self._first_frame = self._first_frame or (frame.pts, frame.samples)
                if frame.sample_rate != self.rate_hz or frame.layout.nb_channels != self.channel_count:
                    raise InputError(f"{self._path} changes its rate or channels part-way. Convert it to WAV.")
                if self.format == "flac":  # FFmpeg drops damaged FLAC frames silently, but they are numbered.
                    lost_frames = (frame.pts or 0) - (self._first_frame[0] or 0) - position
                if lost_frames > 0:
                    if fifo.samples:
                        yield convert_frame(fifo.read())
                    yield from self._fill_damage(position, lost_frames)
                    position += lost_frames
                    lost_frames = 0
                position += frame.samples
                frame.pts = None
                fifo.write(frame)
                if fifo.samples >= _BLOCK_FRAMES:
                    yield convert_frame(fifo.read())
            if fifo.samples:
                yield convert_frame(fifo.read())
        self._check_length(position)

    def _check_length(self, frame_count: int) -> None:
        if not frame_count:
            raise InputError(f"{self._path} holds no sound.")
        tolerance = 0 if self.codec == "flac" else _LENGTH_TOLERANCE_S * self.rate_hz
        if self._expected_frame_count and frame_count < self._expected_frame_count - tolerance:
            report_truncation(self._path, frame_count / self._expected_frame_count)
        elif self._is_last_packet_damaged and frame_count != self._expected_frame_count:
            feedback.note(f"{self._path} is cut off: its sound ends at {frame_count / self.rate_hz:.2f} s.")


@lru_cache(256)
def _find_frame_step(path: str, format: str, codec: str, _version: FileVersion) -> int | None:
    """Return the grid, in samples, on which frames start. It corrects timestamps that are rounded to milliseconds.

    Return None if the timestamps do not count the samples, as after a gap or a concatenation.
    """
    if has_chained_streams(path, format):
        return None
    if format == "flac":
        return 1
    with open_container(path)[0] as container:
        stream = container.streams.audio[0]
        samples_per_tick = float(stream.time_base * stream.codec_context.sample_rate)
        if format == "mov" and codec.startswith("pcm_"):
            return 1 if samples_per_tick == 1 else None
        if codec == "vorbis":
            is_exact = samples_per_tick == 1 and _is_contiguous(container, stream, None, _MAX_VORBIS_FRAME_SAMPLES)
            return 1 if is_exact else None
        lengths = [frame.samples for frame in islice(container.decode(stream), 3)]
        if len(lengths) < 3 or lengths[1] != lengths[2]:
            return None
        packet_ticks = lengths[1] / samples_per_tick
        index = stream.index_entries
        last = len(index) - 1
        if format == "mov" and last > 1 and index[last].timestamp + 4 * packet_ticks > (stream.duration or 0):
            # An MP4 index lists every timestamp, so the last one shows whether packets are missing before it.
            drift = index[last].timestamp - index[1].timestamp - (last - 1) * packet_ticks
            return lengths[1] if abs(drift) < packet_ticks / 4 else None
        return lengths[1] if _is_contiguous(container, stream, packet_ticks, packet_ticks / 4) else None


def _is_contiguous(container: Any, stream: Any, packet_ticks: float | None, tolerance_ticks: float) -> bool:
    """Return whether each packet starts where the previous one ended. None takes each packet's own duration."""
    is_mp3 = container.format.name == "mp3"
    expected_pts = None
    for packet in container.demux(stream):
        if not packet.size:
            continue
        if expected_pts is None:
            expected_pts = packet.pts
        lacks_sync_byte = is_mp3 and memoryview(packet)[0] != 0xFF
        if packet.pts is None or abs(packet.pts - expected_pts) > tolerance_ticks or lacks_sync_byte:
            return False
        expected_pts += packet_ticks or packet.duration or 0
    return True


def _read_xing_frame_count(path: str, first_packet_offset: int, rate_hz: int) -> int | None:
    """Return the length in an MP3's Xing header. For a padded file, FFmpeg estimates another from the file size."""
    with open(path, "rb") as file:
        offset = file.seek(max(0, first_packet_offset - 4096))
        match = _XING_HEADER.search(file.read(first_packet_offset - offset))
    samples_per_packet = 1152 if rate_hz >= 32_000 else 576
    encoder_padding = 2 * 1152
    return int.from_bytes(match[1]) * samples_per_packet - encoder_padding if match else None


def _is_mp4_without_index(path: str) -> bool:
    """Return whether this is an MP4 file that ends before its ``moov`` box."""
    with open(path, "rb") as file:
        header = file.read(16)
        if header[4:8] != b"ftyp":
            return False
        while len(header) == 16 and header[4:8] != b"moov":
            box_bytes = int.from_bytes(header[:4])
            if box_bytes == 1:  # A 64-bit size follows.
                box_bytes = int.from_bytes(header[8:])
            if not 8 <= box_bytes <= 1 << 48:
                return True
            file.seek(box_bytes - 16, os.SEEK_CUR)
            header = file.read(16)
        return len(header) < 16
