"""Reading a media file, a logger file or an array as a stream of sample blocks, and writing audio."""

import os
from collections.abc import Iterator
from functools import cached_property
from typing import BinaryIO, Self

import numpy as np

from machinear.core import Array, Audio, InputError
from machinear.dsp.quality import quantize_to_pcm
from machinear.io.acquisition import Acquisition, acquisition, get_acquisition
from machinear.io.channels import Channel, ChannelSelector, resolve_channel_index
from machinear.io.files import PathLike
from machinear.io.loggers import is_logger_file
from machinear.io.recordings.base import BLOCK_FRAMES, Decoder
from machinear.io.recordings.riff import read_wav_length

type Source = PathLike | Audio

_MAX_SAMPLE_VALUE = 1e12  # The square of a larger value could overflow float32 in a spectrum.
_HEADER_BUFFER_BYTES = 4096  # Holds a typical header in one read.
_INTEGER_CODEC_PREFIXES = ("pcm_s", "pcm_u", "flac")
_EIGHT_BIT_CODECS = ("pcm_u8", "pcm_s8", "pcm_alaw", "pcm_mulaw")
_OTHER_LOSSLESS_CODECS = ("ape", "wavpack", "wmalossless")
# The containers that libsndfile reads, by their first four bytes.
_SNDFILE_FORMATS = {
    b"RIFF": "wav",
    b"RIFX": "wav",
    b"RF64": "wav",
    b"riff": "w64",
    b"FORM": "aiff",
    b"caff": "caf",
    b".snd": "au",
    b"fLaC": "flac",
}


class _ArrayDecoder(Decoder):
    codec = "pcm_f32le"
    format = "array"

    def __init__(self, audio: Audio) -> None:
        self._frames = audio.samples[:, None] if audio.samples.ndim == 1 else audio.samples
        self.rate_hz = audio.rate_hz
        self.header_frame_count, self.channel_count = self._frames.shape

    def iter_frames(self, start: int, stop: int | None) -> Iterator[Array]:
        frames = self._frames[start:stop]
        return (frames[offset : offset + BLOCK_FRAMES] for offset in range(0, len(frames), BLOCK_FRAMES))


def _open_decoder(path: str, channel: Channel, settings: Acquisition) -> Decoder:
    """Return the decoder for a file. Each backend is imported on first use, to keep start-up short."""
    try:
        with open(path, "rb", buffering=_HEADER_BUFFER_BYTES) as file:
            format = _SNDFILE_FORMATS.get(file.read(4))
            file.seek(0)
            wav = read_wav_length(file)
            file_bytes = file.seek(0, os.SEEK_END)
    except OSError as error:
        raise InputError(f"{path} cannot be opened: {error.strerror or error}.") from None
    if not file_bytes:
        raise InputError(f"{path} is empty.")
    if format:
        from machinear.io.recordings.sndfile import open_decoder

        decoder = open_decoder(path, format, file_bytes, wav)
        if decoder is not None:
            return decoder
    elif is_logger_file(path):
        from machinear.io.loggers.decoder import LoggerDecoder

        return LoggerDecoder(path, channel, settings)
    from machinear.io.recordings.ffmpeg import FfmpegDecoder

    return FfmpegDecoder(path)


class Reader:
    """Reads ranges of one recording, counted in frames. Ranges in ascending order cost one pass over the file.

    Args:
        source: A path, or audio in memory.
        channel: The channel that `iter_blocks` and `read_samples` return.

    Attributes:
        path: The file, or None for audio in memory.
        name: The recording's name in messages.
        rate_hz: The sample rate.
        channel_count: The number of channels in `iter_frames`. For a logger file that is 1, the selected signal.
        channel_names: The names of all signals in a logger file; empty for other recordings.
        tacho_index: The tachometer's channel in `iter_frames`, from 0.
        header_frame_count: The length according to the header, which may be missing or wrong.
        format: The container, such as ``wav``.
        codec: The sample encoding, such as ``pcm_s16le``.
    """

    def __init__(self, source: Source, channel: Channel = None) -> None:
        settings = get_acquisition(source)
        self.source = source
        self.path = None if isinstance(source, Audio) else str(os.fspath(source))
        self.name = self.path or "The sound"
        decoder = _ArrayDecoder(source) if isinstance(source, Audio) else _open_decoder(self.name, channel, settings)
        self._decoder = decoder
        self.rate_hz = decoder.rate_hz
        self.channel_count = decoder.channel_count
        self.channel_names = list(decoder.channel_names)
        self.header_frame_count = decoder.header_frame_count
        self.format = decoder.format
        self.codec = decoder.codec
        self.tacho_index: int | None = None
        if self.channel_count > 1:
            try:
                self.tacho_index = resolve_channel_index(settings.tacho, self.channel_count, self.name)
            except InputError:
                self.close()
                raise
        if self.channel_names:
            channel = None  # The decoder has selected it.
        self._selector = ChannelSelector(self.rate_hz, channel, self.name, self.tacho_index)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._decoder.close()

    @cached_property
    def tags(self) -> dict[str, str]:
        """The recorder's metadata, with keys in lower case."""
        return self._decoder.read_tags()

    @property
    def is_seekable(self) -> bool:
        """Whether a read can start in the middle without decoding everything before it. This may scan the file once."""
        return self._decoder.is_seekable

    @property
    def has_exact_seek(self) -> bool:
        """Whether such a read returns the same samples as a full pass. AAC, for one, synthesises noise anew."""
        return self._decoder.is_lossless and self.is_seekable

    @property
    def lossy_coding(self) -> tuple[str, int] | None:
        """The codec and its bit/s for each channel (0 if unknown), or None if it preserves 16-bit audio."""
        is_lossless = self._decoder.is_lossless or self.codec in _OTHER_LOSSLESS_CODECS
        if is_lossless and self.codec not in _EIGHT_BIT_CODECS:
            return None
        return self.codec, self._decoder.bit_rate // self.channel_count

    @property
    def channel(self) -> int | str | None:
        """The selected channel, as a name or a number from 1; None if the recording has only one."""
        if len(self.channel_names) > 1:
            return self._decoder.channel_name
        return self._select_channel() + 1 if self.channel_count > 1 else None

    def _select_channel(self) -> int:
        """Select from the start of the recording, so that all of its clips use the same channel."""
        if self._selector.index is None:
            self._selector.restart(0)
            for block in self.iter_frames():
                self._selector.feed(block)
                if self._selector.index is not None:
                    break
            self._selector.finish()
        return self._selector.index or 0

    def iter_blocks(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Yield the selected channel's float32 samples ``[start, stop)``, or fewer if the recording ends first."""
        if (start or stop is not None) and self.channel_count > 1:
            self._select_channel()
        self._selector.restart(start)
        for block in self.iter_frames(start, stop):
            samples = self._selector.feed(block)
            if len(samples):
                yield self._validate_samples(samples)
        samples = self._selector.finish()
        if len(samples):
            yield self._validate_samples(samples)

    def _validate_samples(self, samples: Array) -> Array:
        if self.codec.startswith(_INTEGER_CODEC_PREFIXES):
            return samples
        if not -_MAX_SAMPLE_VALUE < samples.min() <= samples.max() < _MAX_SAMPLE_VALUE:
            raise InputError(f"{self.name} holds values that are not sound (NaN or infinite). Export it again.")
        return samples if self._decoder.is_lossless else quantize_to_pcm(samples)

    def read_samples(self, start: int = 0, stop: int | None = None) -> Array:
        """Return `iter_blocks` as one array, ``(frames,)``."""
        blocks = list(self.iter_blocks(start, stop))
        return blocks[0] if len(blocks) == 1 else np.concatenate(blocks or [np.empty(0, np.float32)])

    def iter_frames(self, start: int = 0, stop: int | None = None) -> Iterator[Array]:
        """Yield float32 ``(frames, channels)`` blocks that cover ``[start, stop)``."""
        return self._decoder.iter_frames(start, stop)

    def count_frames(self) -> int:
        """Return the true length, decoding only the last second where the format allows that."""
        start = max(0, (self.header_frame_count or 0) - self.rate_hz) if self.has_exact_seek else 0
        tail_frames = sum(map(len, self.iter_frames(start)))
        if start and not tail_frames:  # The header overstates the length.
            return sum(map(len, self.iter_frames()))
        return start + tail_frames


def read(
    source: Source,
    start_s: float = 0.0,
    end_s: float | None = None,
    *,
    channel: Channel = None,
    rate_hz: int | None = None,
) -> Audio:
    """Return one channel of a recording, at its original sample rate and level.

    Args:
        source: A path, or audio in memory.
        start_s: The start of the range to read.
        end_s: Its end; by default the end of the recording.
        channel: A number from 1, or a name; by default the first channel that has a signal.
        rate_hz: The sample rate of a logger file that stores none.
    """
    if not isinstance(source, str | os.PathLike | Audio):
        raise InputError(f"source must be a path or an Audio, got {type(source).__name__}. Wrap an array in Audio.")
    with acquisition(rate_hz=rate_hz), Reader(source, channel) as reader:
        start = max(0, round(start_s * reader.rate_hz))
        stop = None if end_s is None else round(end_s * reader.rate_hz)
        return Audio(reader.read_samples(start, stop), reader.rate_hz)


def encode(target: PathLike | BinaryIO, audio: Audio, format: str = "wav") -> None:
    """Write `audio` with 16 bits per sample. Values beyond full scale are clipped.

    Args:
        target: A path, or a binary file.
        audio: The samples, with one or more channels.
        format: ``"wav"`` or ``"flac"``.
    """
    # libsndfile cannot write FLAC at every sample rate.
    from machinear.io.recordings.ffmpeg import encode_pcm

    pcm = np.clip(np.rint(audio.samples * 32768), -32768, 32767).astype("<i2").reshape(len(audio.samples), -1)
    encode_pcm(os.path.abspath(target) if isinstance(target, str | os.PathLike) else target, pcm, audio.rate_hz, format)
