"""A recording's properties, spectrogram tiles and playable excerpts, at a cost that is independent of its length."""

import io
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from pathlib import Path
from typing import Any

import av
import numpy as np
import soxr
from numpy.lib.stride_tricks import sliding_window_view

from machinear.core import Array, Audio, InputError, feedback
from machinear.dsp.spectra import compute_power_spectrum, power_to_db, split_frames
from machinear.io.channels import ANY_CHANNEL, Channel, resolve_channel_index
from machinear.io.recordings import Reader, encode
from machinear.io.recordings.ffmpeg import convert_frame, open_container
from machinear.web.workspace.directory import get_version_tag

TILE_COLUMNS = 256
DB_PER_STEP = 0.625  # One byte then spans 160 dB.
_MAX_EXCERPT_S = 60.0  # Bounds the memory of one request.
_WINDOW_S = 0.02  # Resolves both knocks and tones.
_WINDOW_SIZE_RANGE = (256, 2048)  # Samples; bounds the height of a tile.
_MAX_WINDOWS_PER_COLUMN = 4  # A wider column is computed from a short span at its centre.
_BATCH_COLUMNS = 32  # Keeps each FFT batch within the CPU cache.
_MAX_DECODED_BYTES = 4 << 20  # A larger compressed file is too slow to decode for its length alone.
_LOGGER_HEADROOM = 10  # A logger file has no full scale, so it is set 20 dB above the first second's peak.
_PRE_ROLL_S = 0.1  # A lossy decoder's output is incomplete just after a seek.
_MP3_PRE_ROLL_S = 0.4  # An MP3 frame borrows bits from several earlier frames.
_PEAK_CEILING = 0.5  # Leaves headroom for the browser's resampler.
_LIMITER_RADIUS_S = 0.08  # Slow enough not to distort low tones.
_LIMITER_RADIUS_STEPS = 16  # The gain is computed every 5 ms.
_PLAYABLE_RATE_RANGE_HZ = (8000, 96_000)  # The Web Audio API guarantees these rates.


@dataclass(frozen=True, slots=True)
class RecordingInfo:
    """The properties of a recording, named as in the HTTP API.

    Attributes:
        channels: The number of channels, or of a logger file's signals.
        channel: The default channel, from 1.
        channel_names: The names of a logger file's signals.
        full_scale: The sample value that is shown as 0 dB.
        window: The spectrogram's frame length in samples.
        whole_level: The highest tile level that covers every sample.
        stamp: The file's version tag.
    """

    duration_s: float
    rate_hz: int
    channels: int
    channel: int
    channel_names: tuple[str, ...]
    full_scale: float
    codec: str
    window: int
    whole_level: int
    stamp: str
    notes: tuple[str, ...]


def get_recording_info(path: Path) -> RecordingInfo:
    return _read_recording_info(path, get_version_tag(path))


def resolve_channel_number(path: Path, channel: Channel) -> int:
    """Return the number, from 1, of the channel that `Reader` selects for `channel`."""
    with feedback.use_listener(feedback.ProgressOnlyListener()), Reader(path, channel) as reader:
        return _get_channel_number(reader)


def _get_channel_number(reader: Reader) -> int:
    names = reader.channel_names
    return names.index(str(reader.channel)) + 1 if len(names) > 1 else int(reader.channel or 1)


@lru_cache(4096)
def _read_recording_info(path: Path, version: str) -> RecordingInfo:
    with feedback.use_listener(feedback.Collector()) as collector, _open_default_channel(path) as reader:
        first_second = reader.read_samples(0, reader.rate_hz)
        if not len(first_second):
            raise InputError(f"{path} holds no sound.")
        channel = _get_channel_number(reader)
        frame_count = _count_frames(path, reader)
    window = int(np.clip(2 ** round(np.log2(_WINDOW_S * reader.rate_hz)), *_WINDOW_SIZE_RANGE))
    peak = float(np.abs(first_second).max())
    return RecordingInfo(
        duration_s=frame_count / reader.rate_hz,
        rate_hz=reader.rate_hz,
        channels=len(reader.channel_names) or reader.channel_count,
        channel=channel,
        channel_names=tuple(reader.channel_names),
        full_scale=_LOGGER_HEADROOM * peak if reader.codec == "float" and peak else 1.0,
        codec=reader.codec,
        window=window,
        whole_level=int(np.log2(_MAX_WINDOWS_PER_COLUMN * window)),
        stamp=version,
        notes=tuple(collector.notes),
    )


def _open_default_channel(path: Path) -> Reader:
    try:
        return Reader(path)
    except InputError:  # A logger file with several signals has no default. The page offers a menu of them.
        return Reader(path, ANY_CHANNEL)


def _count_frames(path: Path, reader: Reader) -> int:
    if path.stat().st_size <= _MAX_DECODED_BYTES or reader.has_exact_seek or not reader.is_seekable:
        return reader.count_frames()
    # Except in MP4, the length in a compressed file's header may be an estimate.
    return (reader.header_frame_count if reader.format == "mov" else _sum_packet_frames(path)) or reader.count_frames()


def _sum_packet_frames(path: Path) -> int:
    """Return the total length of a file's packets in frames, or 0 if they do not state it."""
    try:
        with open_container(path)[0] as container:
            stream = container.streams.audio[0]
            packets = ((packet.pts or 0, packet.duration or 0) for packet in container.demux(stream))
            frames_per_tick = stream.time_base * stream.codec_context.sample_rate
            if frames_per_tick <= 1:
                return round(frames_per_tick * sum(duration for _, duration in packets))
            # A time base coarser than a sample, as in Matroska, rounds each duration, and the errors would accumulate.
            return round(frames_per_tick * (max(map(sum, packets), default=0) - (stream.start_time or 0)))
    except av.FFmpegError:
        return 0


@contextmanager
def _open_channel(path: Path, channel: int | None) -> Iterator[Reader]:
    info = get_recording_info(path)
    index = resolve_channel_index(channel or info.channel, info.channels, str(path)) or 0
    selected = info.channel_names[index] if info.channel_names else index + 1
    with feedback.use_listener(feedback.Collector()), Reader(path, selected) as reader:
        yield reader


def compute_tile(path: Path, level: int, index: int, channel: int | None) -> bytes:
    """Return up to `TILE_COLUMNS` columns of ``2 ** level`` samples, with a byte for each of ``window / 2`` bins.

    A byte is the bin's power in steps of `DB_PER_STEP` below full scale.
    """
    info = get_recording_info(path)
    window = info.window
    column_size = 1 << level
    frame_count = round(info.duration_s * info.rate_hz)
    tile_size = TILE_COLUMNS * column_size
    starts = range(index * tile_size, min(frame_count, (index + 1) * tile_size), column_size)
    if not starts:
        return b""
    if level <= info.whole_level:
        hop = min(column_size, window // 2)
        sample_count = len(starts) * column_size - hop + window
        samples = _read_padded(path, starts[0] + (hop - window) // 2, sample_count, channel)
        frames = split_frames(samples, window, hop).reshape(len(starts), -1, window)
    else:
        span_size = 2 * window
        span_starts = [max(0, min(start + (column_size - span_size) // 2, frame_count - span_size)) for start in starts]
        frames = split_frames(_read_spans(path, span_starts, span_size, channel), window, window // 2)
    batches = (frames[first : first + _BATCH_COLUMNS] for first in range(0, len(starts), _BATCH_COLUMNS))
    power = np.concatenate([compute_power_spectrum(batch).mean(axis=1) for batch in batches])
    levels_db = power_to_db(power[:, 1:] / info.full_scale**2)
    return np.rint(levels_db / -DB_PER_STEP).clip(0, 255).astype(np.uint8).tobytes()


def _read_padded(path: Path, start: int, sample_count: int, channel: int | None) -> Array:
    with _open_channel(path, channel) as reader:
        samples = reader.read_samples(max(0, start), start + sample_count)
    leading = max(0, -start)
    return np.pad(samples, (leading, sample_count - leading - len(samples)), "reflect" if len(samples) else "constant")


def _read_spans(path: Path, starts: Sequence[int], size: int, channel: int | None) -> Array:
    """Return ``(len(starts), size)`` samples, with zeros where the recording has none."""
    with _open_channel(path, channel) as reader:
        if reader.has_exact_seek or reader.channel_names or not reader.is_seekable:
            spans = (reader.read_samples(start, start + size) for start in starts)
            return np.stack([np.pad(span, (0, size - len(span))) for span in spans])
        channel_index = int(reader.channel or 1) - 1
    # For exact positions in a compressed file, `Reader` decodes seconds after each seek, which a picture does not need.
    try:
        with open_container(path)[0] as container:
            stream = container.streams.audio[0]
            stream.codec_context.thread_count = 1
            decoded = np.stack([_decode_span(container, stream, start, size) for start in starts])
    except av.FFmpegError as error:
        raise InputError(f"{path} is damaged or is not a recording: {error.strerror}.") from None
    return np.nan_to_num(decoded[..., channel_index])


def _decode_span(container: Any, stream: Any, start: int, size: int) -> Array:
    """Return ``(size, channel_count)`` samples from about frame `start`."""
    rate_hz = stream.codec_context.sample_rate
    origin = stream.start_time or 0
    frames_per_tick = float(stream.time_base * rate_hz)
    samples = np.zeros((size, stream.codec_context.layout.nb_channels), np.float32)
    pre_roll_s = _MP3_PRE_ROLL_S if container.format.name == "mp3" else _PRE_ROLL_S
    filled_count = 0
    try:
        container.seek(origin + int(max(0, start / rate_hz - pre_roll_s) / stream.time_base), stream=stream)
        for frame in container.decode(stream):
            skip_count = 0
            if not filled_count and frame.pts is not None:
                skip_count = max(0, start - round((frame.pts - origin) * frames_per_tick))
            if skip_count < frame.samples:
                part = convert_frame(frame)[skip_count:][: size - filled_count]
                samples[filled_count : filled_count + len(part)] = part
                filled_count += len(part)
            if filled_count == size:
                break
    except av.FFmpegError, ValueError:
        pass  # A damaged span is drawn as a dark column. Playback and analysis report the damage.
    return samples


def encode_excerpt(path: Path, start_s: float, end_s: float, channel: int | None, gain_db: float | None) -> bytes:
    """Return a span as a WAV file that any browser plays. If `gain_db` is None, its peak is normalised."""
    if not 0 < end_s - start_s <= _MAX_EXCERPT_S:
        raise InputError(f"An excerpt lasts up to {_MAX_EXCERPT_S:g} s, not from {start_s:g} s to {end_s:g} s.")
    info = get_recording_info(path)
    start = round(start_s * info.rate_hz)
    stop = round(end_s * info.rate_hz)
    # The limiter reads past both ends, on a grid from the recording's start, so that adjacent excerpts join exactly.
    step = max(1, round(_LIMITER_RADIUS_S / _LIMITER_RADIUS_STEPS * info.rate_hz))
    margin_steps = 3 * _LIMITER_RADIUS_STEPS
    first = max(0, start // step - margin_steps) * step
    with _open_channel(path, channel) as reader:
        extended = reader.read_samples(first, stop + margin_steps * step) / info.full_scale
    excerpt = slice(start - first, stop - first)
    samples = extended[excerpt]
    if not len(samples):
        raise InputError(f"{path} has no sound from {start_s:g} s to {end_s:g} s.")
    if gain_db is None:
        samples = samples * (_PEAK_CEILING / max(float(np.abs(samples).max()), 1e-4))
    elif gain_db > 0 or info.full_scale != 1:  # A logger's values may exceed the estimated full scale at any gain.
        samples = samples * _compute_limiter_gain(extended, 10 ** (gain_db / 20), step)[excerpt]
    else:
        samples = samples * 10 ** (gain_db / 20)
    rate_hz = int(np.clip(info.rate_hz, *_PLAYABLE_RATE_RANGE_HZ))
    if rate_hz != info.rate_hz:
        samples = soxr.resample(samples, info.rate_hz, rate_hz)
    file = io.BytesIO()
    encode(file, Audio(samples, rate_hz))
    return file.getvalue()


def _compute_limiter_gain(samples: Array, gain: float, step: int) -> Array:
    """Return `gain` for each sample, reduced smoothly around any peak that would exceed `_PEAK_CEILING`."""
    starts = np.arange(0, len(samples), step)
    peaks = np.maximum.reduceat(np.abs(samples), starts)
    allowed_db = 20 * np.log10(np.minimum(gain, _PEAK_CEILING / np.maximum(peaks, 1e-9)))

    def make_windows(values: Array, radius: int) -> Array:
        return sliding_window_view(np.pad(values, radius, "edge"), 2 * radius + 1)

    minimum_db = make_windows(allowed_db, _LIMITER_RADIUS_STEPS + 1).min(axis=1)
    smoothed_db = make_windows(minimum_db, _LIMITER_RADIUS_STEPS).mean(axis=1)
    return np.interp(np.arange(len(samples)), starts + step / 2, 10 ** (smoothed_db / 20))
