"""Selecting one channel, in the same way for files and for streams.

Channels are never mixed: a sum cancels opposite polarity, and comb-filters the spectrum of spaced microphones.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from machinear.core import Array, InputError, Remedy

MAX_CHANNELS = 128  # More than this suggests a transposed array.
SELECTION_WINDOW_S = 5.0  # The start of a recording, on which its channel is selected.
_CELL_S = 0.25  # The resolution at which another channel replaces a constant one.
_MIN_CELL_FRAMES = 64  # Shorter runs of equal samples occur in live signals.
_MIN_RELATIVE_LEVEL = 10 ** (-10 / 20)  # A channel within 10 dB of the loudest one is usable.
_EARLY_RELATIVE_LEVEL = 10 ** (-3 / 20)  # The first cell decides if the first live channel is within 3 dB...
_EARLY_MIN_LEVEL = 10 ** (-50 / 20)  # ...and is clearly above a converter's noise floor.
_NO_SAMPLES = np.empty(0, np.float32)


@dataclass(frozen=True, slots=True)
class DefaultChannel:
    """The channel that a model was trained on, or that a set of recordings shares. A mono recording also matches it."""

    channel: int | str


type Channel = int | str | DefaultChannel | None
"""A number from 1, a name, or None for the first channel that has a signal."""

ANY_CHANNEL = DefaultChannel("")
"""For a caller that needs only a recording's tags and length."""


def unwrap_channel(channel: Channel) -> int | str | None:
    """Return the number or name of `channel`."""
    return channel.channel if isinstance(channel, DefaultChannel) else channel


def resolve_channel_index(
    channel: Channel, channel_count: int, source_name: str, channel_names: Sequence[str] = ()
) -> int | None:
    """Return the index of `channel` from 0, or None if it must be selected by level.

    Args:
        channel: A name matches in any case, or by a unique part: ``DE`` matches ``X105_DE_time``.
        channel_count: The number of channels in the recording.
        source_name: The recording's name in error messages.
        channel_names: The name of each channel, if the format stores names.
    """
    if not 1 <= channel_count <= MAX_CHANNELS:
        raise InputError(f"{source_name} has {channel_count} channels; the limit is {MAX_CHANNELS}. Is it transposed?")
    is_default = isinstance(channel, DefaultChannel)
    if channel == ANY_CHANNEL or (channel_count == 1 and is_default):
        return 0
    if channel is None:
        return 0 if channel_count == 1 else None
    query = str(unwrap_channel(channel)).strip()
    # Columns without headings are named by their position in the file, which takes precedence.
    is_by_column = (
        all(map(str.isdecimal, channel_names)) and min(map(int, channel_names), default=np.inf) <= channel_count
    )
    if query.isdecimal() and not is_by_column and 1 <= int(query) <= channel_count:
        return int(query) - 1
    indices = _match_names(query, channel_names)
    if len(indices) > 1:
        candidates = " or ".join(channel_names[index] for index in indices)
        raise InputError(f"{source_name}: the channel {query!r} could be {candidates}.")
    if not indices:
        missing = query if query.isdecimal() else repr(query)
        origin = ", which the model was trained on" if is_default else ""
        choices = ", ".join(channel_names) or f"1 to {channel_count}"
        raise InputError(
            f"{source_name} has no channel {missing}{origin}. Its channels are {choices}.",
            Remedy("Choose one with {option}.", "--channel"),
        )
    return indices[0]


def _match_names(query: str, names: Sequence[str]) -> list[int]:
    """Return the best matches: exact, then in any case, then as a whole word, then as a substring."""
    if not query:
        return []
    escaped = re.escape(query)
    patterns = [f"^{escaped}$", f"(?i)^{escaped}$", rf"(?i)(?<![^\W_]){escaped}(?![^\W_])"]
    if not query.isdecimal():
        patterns.append(f"(?i){escaped}")
    matches = ([index for index, name in enumerate(names) if re.search(pattern, name)] for pattern in patterns)
    return next(filter(None, matches), [])


def compute_channel_levels(frames: Array, excluded_index: int | None = None) -> Array:
    """Return the standard deviation of each channel of ``(frames, channels)``, with 0 at `excluded_index`."""
    levels = [0 if index == excluded_index else np.std(samples - samples[0]) for index, samples in enumerate(frames.T)]
    return np.nan_to_num(levels)


def find_usable_channel(levels: Array) -> int | None:
    """Return the index of the first level within 10 dB of the highest, or None if all are 0."""
    return int(np.argmax(levels >= levels.max() * _MIN_RELATIVE_LEVEL)) if levels.any() else None


class ChannelSelector:
    """Extracts one channel from ``(frames, channels)`` blocks. The result does not depend on the block sizes.

    Without a `channel`, it buffers the first 5 s, or 0.25 s where that is conclusive, and selects the first channel
    within 10 dB of the loudest. Another channel replaces it for each 0.25 s cell in which it is constant.

    Args:
        rate_hz: The sample rate.
        channel: The requested channel.
        name: The source's name in error messages.
        excluded_index: A channel that is never selected by level, such as a tachometer's.

    Attributes:
        index: The selected channel from 0, or None until it is known.
    """

    def __init__(
        self, rate_hz: int, channel: Channel = None, name: str = "The sound", excluded_index: int | None = None
    ) -> None:
        self.index: int | None = None
        self._channel = channel
        self._name = name
        self._excluded_index = excluded_index
        self._cell_frames = max(_MIN_CELL_FRAMES, round(_CELL_S * rate_hz))
        self._window_frames = round(SELECTION_WINDOW_S * rate_hz)
        self._channel_count = 0
        self._is_fixed = False
        self.restart(0)

    def restart(self, position: int) -> None:
        """Continue at frame `position` of the same recording."""
        self._buffer: list[Array] = []
        self._buffered_frames = 0
        self._position = position
        self._checked_until = 0

    def feed(self, block: Array) -> Array:
        """Return the samples that are now final, possibly none. The caller must not modify `block` afterwards."""
        if block.ndim == 1:
            block = block[:, None]
        if not self._channel_count:
            self.index = resolve_channel_index(self._channel, block.shape[1], self._name)
            self._channel_count = block.shape[1]
            self._is_fixed = self.index is not None
        elif block.shape[1] != self._channel_count:
            raise InputError(f"{self._name} changed from {self._channel_count} channels to {block.shape[1]}.")
        if self._is_fixed:
            return np.ascontiguousarray(block[:, self.index])
        completes_first_cell = self._buffered_frames < self._cell_frames <= self._buffered_frames + len(block)
        self._buffer.append(block)
        self._buffered_frames += len(block)
        if self.index is None and completes_first_cell:
            levels = compute_channel_levels(np.concatenate(self._buffer)[: self._cell_frames], self._excluded_index)
            first_live = int(np.argmax(levels > 0))
            if levels[first_live] >= max(_EARLY_MIN_LEVEL, levels.max() * _EARLY_RELATIVE_LEVEL):
                self.index = first_live
        if self.index is None and self._buffered_frames < self._window_frames:
            return _NO_SAMPLES
        return self._drain(is_final=False)

    def finish(self) -> Array:
        """Return the buffered samples."""
        return self._drain(is_final=True) if self._buffered_frames else _NO_SAMPLES

    def _select_index(self, frames: Array, default: int) -> int:
        index = find_usable_channel(compute_channel_levels(frames, self._excluded_index))
        return default if index is None else index

    def _drain(self, is_final: bool) -> Array:
        frames = self._buffer[0] if len(self._buffer) == 1 else np.concatenate(self._buffer)
        if self.index is None:
            self.index = self._select_index(frames[: self._window_frames], default=int(self._excluded_index == 0))
        samples = frames[:, self.index].copy()
        start = max(0, self._checked_until - self._position)
        while start < len(frames):
            stop = start + self._cell_frames - (self._position + start) % self._cell_frames
            cell = frames[start:stop]
            if (samples[start:stop] != samples[start]).any():
                self._checked_until = self._position + stop
            elif stop > len(frames) and not is_final:
                samples = samples[:start]
                break
            elif len(cell) >= _MIN_CELL_FRAMES:
                samples[start:stop] = cell[:, self._select_index(cell, default=self.index)]
            start = stop
        self._position += len(samples)
        self._buffered_frames = len(frames) - len(samples)
        self._buffer = [frames[len(samples) :]] if self._buffered_frames else []
        return samples


def select_channel(frames: Array, rate_hz: int, channel: Channel = None) -> Array:
    """Return one channel, ``(frames,)``, of a whole signal shaped ``(frames,)`` or ``(frames, channels)``."""
    selector = ChannelSelector(rate_hz, channel)
    samples = selector.feed(frames)
    remainder = selector.finish()
    return np.concatenate([samples, remainder]) if len(remainder) else samples
