"""Microphones and network streams as capture sessions."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

import av
import numpy as np

from machinear.core import Array, InputError, validate_sample_rate
from machinear.dsp.quality import quantize_to_pcm
from machinear.io.channels import Channel, ChannelSelector, unwrap_channel
from machinear.io.recordings.ffmpeg import convert_frame
from machinear.monitor.config import SensorConfig
from machinear.monitor.sources.lock import WORK_LOCK
from machinear.monitor.sources.network import open_stream
from machinear.monitor.sources.session import CaptureSession, coalesce_blocks
from machinear.monitor.sources.sound_cards import SoundCardPool

_BLOCK_S = 0.5  # Trades latency for the overhead of each call.
_MAX_DRIFT = 1e-3  # Of the sample clock against the system clock; ten times a cheap crystal's.
_MAX_LAG_S = 2.0  # More than network jitter explains.
_LAG_TIMEOUT_S = 10.0  # How long that lag may last before the source is reconnected.
_INITIAL_BURST_S = 0.3  # The time in which a server's buffered audio arrives.
_MAX_BUFFERED_S = 120.0  # More audio than this at once is a recording, not a live source's buffer.


@contextmanager
def open_live_session(
    sensor: SensorConfig,
    channel: Channel,
    rate_hz: int | None,
    timeout_s: float,
    stop: threading.Event,
    cards: SoundCardPool,
) -> Iterator[CaptureSession]:
    """Connect to a microphone or a stream. The blocks end only by raising `InputError`, or once `stop` is set."""
    with ExitStack() as stack:
        segment_duration_s = 0.0
        if sensor.kind == "device":
            capture = cards.open_capture(sensor.location, rate_hz, get_channel_number(channel), timeout_s, stop)
            rate_hz, frames = stack.enter_context(capture)
        else:
            rate_hz, frames, segment_duration_s = stack.enter_context(_open_decoder(sensor, timeout_s))
        rate_hz = validate_sample_rate(rate_hz)
        session = CaptureSession(rate_hz, frames, time.time(), segment_duration_s=segment_duration_s)
        blocks = _track_start_time(session, coalesce_blocks(frames, _BLOCK_S * rate_hz, lambda: session.row_hops))
        blocks = stack.enter_context(closing(WORK_LOCK.iterate_locked(blocks)))
        session.blocks = _select_channel(session, blocks, ChannelSelector(rate_hz, channel, "The source"))
        yield session


def get_channel_number(channel: Channel) -> int | None:
    """Return a channel's number, from 1, or None if it is unset or named."""
    number = unwrap_channel(channel)
    return number if isinstance(number, int) else None


def _select_channel(session: CaptureSession, blocks: Iterable[Array], selector: ChannelSelector) -> Iterator[Array]:
    for block in blocks:
        if not np.isfinite(block).all():
            raise InputError("the source sends samples that are NaN or infinite")
        if block.shape[1] > 1:
            session.get_channel = lambda: None if selector.index is None else selector.index + 1
        samples = selector.feed(block)
        if len(samples):
            yield quantize_to_pcm(samples)


def _track_start_time(session: CaptureSession, blocks: Iterable[Array]) -> Iterator[Array]:
    """Yield the blocks, and estimate `session.start_time` from the one with the least delay."""
    frame_count = 0
    origin = np.inf
    pending = []
    last_on_time = opened_time = time.monotonic()
    for block in blocks:
        now = time.monotonic()
        frame_count += len(block)
        elapsed_s = frame_count / session.rate_hz
        origin = min(origin + _MAX_DRIFT * len(block) / session.rate_hz, now - elapsed_s)
        session.start_time = time.time() - now + origin
        lag_s = now - origin - elapsed_s
        if lag_s < _MAX_LAG_S:
            last_on_time = now
        elif now - last_on_time > _LAG_TIMEOUT_S + 2 * session.segment_duration_s:
            raise InputError(f"the audio is {lag_s:.0f} s behind: the source drops some, or this computer is too slow")
        if opened_time - origin > _MAX_BUFFERED_S:
            raise InputError("the audio arrives faster than real time, so it is not live; replay recordings with file:")
        pending.append(block)
        if now - opened_time > _INITIAL_BURST_S:  # Only the end of the burst gives the correct start time.
            yield from pending
            pending = []


@contextmanager
def _open_decoder(sensor: SensorConfig, timeout_s: float) -> Iterator[tuple[int, Iterator[Array], float]]:
    """Yield a stream's sample rate, its ``(frames, channels)`` blocks, and the duration of its segments."""
    with _redact_errors():
        container, segment_duration_s = open_stream(sensor.location, sensor.ca_file, timeout_s)
    with container:
        if not container.streams.audio or container.streams.audio[0].codec_context is None:
            raise InputError("the stream has no audio track that can be decoded")
        stream = container.streams.audio[0]
        stream.codec_context.thread_count = 1
        frames = container.decode(stream)
        with _redact_errors():
            first = next(frames, None)
        if first is None:
            raise InputError("the stream has ended")
        yield first.sample_rate, _convert_frames(first, frames), segment_duration_s


def _convert_frames(first: av.AudioFrame, frames: Iterator[av.AudioFrame]) -> Iterator[Array]:
    yield convert_frame(first)
    with _redact_errors():
        for frame in frames:
            if (frame.sample_rate, frame.layout.nb_channels) != (first.sample_rate, first.layout.nb_channels):
                raise InputError("the stream changed its sample rate or channel count")
            yield convert_frame(frame)
    raise InputError("the stream has ended")


@contextmanager
def _redact_errors() -> Iterator[None]:
    """Replace FFmpeg's errors, which hold the whole URL with its password, by their reason."""
    try:
        yield
    except av.ExitError:
        raise InputError("the stream is frozen") from None
    except av.FFmpegError as error:
        raise InputError(f"the stream cannot be read: {error.strerror}") from None
