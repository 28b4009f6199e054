"""The interface of every trained model. A file is processed as a stream, so there is one path through a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any, ClassVar

import numpy as np

from machinear.core import (
    MAX_RATE_HZ,
    MIN_RATE_HZ,
    Array,
    Context,
    InputError,
    Remedy,
    Row,
    convert_to_float32,
    validate_sample_rate,
)
from machinear.io.channels import Channel, ChannelSelector, DefaultChannel
from machinear.io.clips import MAX_ARRAY_CHANNELS, Clip, resolve_clips
from machinear.io.files import PathLike
from machinear.io.parallel import visit_clips
from machinear.io.recordings import Reader
from machinear.runtime.archive import require, write_archive

TIME_DECIMALS = 6  # Times in rows have microsecond resolution.
_MAX_REPR_CLASSES = 8  # Keeps a model's repr on one line.

DEFAULT_CHUNK_S = 120.0  # Sound per batch task: amortizes its overhead, and balances workers.


class AlarmBasis(Enum):
    """The property of a model's rows on which the monitor raises alarms."""

    SCORE = auto()
    PROBABILITY = auto()
    EVENT = auto()
    VALUE = auto()


class Stream(ABC):
    """Turns blocks of samples into rows. The rows do not depend on the block sizes.

    Attributes:
        context: The machine's speed and state. Set it before each block for which it has changed.
    """

    def __init__(self, rate_hz: int, channel: Channel = None) -> None:
        self.rate_hz = rate_hz
        self.context = Context()
        self._channel_selector = ChannelSelector(rate_hz, channel)

    def push(self, block: Any) -> list[Row]:
        """Add samples, shape ``(frames,)`` or ``(frames, channels)``, and return the rows that they complete."""
        # Audio drivers reuse their buffers, so the stream keeps a copy.
        samples = convert_to_float32(block).copy()
        if samples.ndim == 2 and samples.shape[1] > max(len(samples), MAX_ARRAY_CHANNELS):
            raise InputError(f"A block must have shape (frames, channels), got {samples.shape}. Transpose it.")
        return self._feed_finite(self._channel_selector.feed(samples))

    def finish(self) -> list[Row]:
        """End the stream, and return the remaining rows."""
        return self._feed_finite(self._channel_selector.finish()) + self.flush()

    def _feed_finite(self, samples: Array) -> list[Row]:
        if not np.isfinite(samples).all():
            raise InputError("The sound holds values that are NaN or infinite.")
        return self.feed(samples) if len(samples) else []

    @abstractmethod
    def feed(self, samples: Array) -> list[Row]:
        """Implement `push` for finite float32 mono samples that the caller will not modify."""

    def flush(self) -> list[Row]:
        """Return the remaining rows, after the last call of `feed`."""
        return []


@dataclass(frozen=True, eq=False, kw_only=True)
class Model(ABC):
    """A trained model as plain arrays and settings.

    Attributes:
        rate_hz: The sample rate of its features; other rates are resampled.
        max_hz: The upper edge of the band that it needs.
        metadata: Training statistics as JSON data, for the card and for reports. Predictions never read it.
        channel: The channel that it was trained on, by number or name, if the recordings had several.
    """

    kind: ClassVar[str]
    alarm_basis: ClassVar[AlarmBasis] = AlarmBasis.EVENT
    finds_events: ClassVar[bool] = False
    """Whether each row is an event of any length, as opposed to a fixed-length interval."""
    stored_names: ClassVar[dict[str, str]] = {"metadata": "facts"}

    recipe: str
    rate_hz: int
    max_hz: float
    metadata: dict[str, Any]
    channel: int | str | None = None

    def __post_init__(self) -> None:
        require(
            MIN_RATE_HZ <= self.rate_hz <= MAX_RATE_HZ,
            f"rate_hz must be in [{MIN_RATE_HZ}, {MAX_RATE_HZ}], got {self.rate_hz}",
        )
        require(0 < self.max_hz <= self.rate_hz / 2, f"max_hz must be in (0, {self.rate_hz / 2:g}], got {self.max_hz}")

    def __init_subclass__(cls) -> None:
        cls.__repr__ = Model.__repr__  # type: ignore[method-assign]  # The generated repr would print every array.

    def __repr__(self) -> str:
        labels = list(self.class_labels)
        if len(labels) > _MAX_REPR_CLASSES:
            labels[_MAX_REPR_CLASSES:] = ["..."]
        suffix = f": {', '.join(labels)}" if labels else ""
        return f"<{self.kind} {self.recipe!r} up to {self.max_hz:g} Hz{suffix}>"

    @property
    def facts(self) -> dict[str, Any]:
        """The public name of `metadata`, as in the model file."""
        return self.metadata

    @property
    def chunk_duration_s(self) -> float:
        """The duration of sound in each task of a batch."""
        return DEFAULT_CHUNK_S

    @property
    def class_labels(self) -> tuple[str, ...]:
        """The labels of the learned classes; empty if the model has none."""
        return ()

    @property
    def healthy_classes(self) -> tuple[str, ...]:
        """The `class_labels` that training established as healthy."""
        return ()

    @property
    def row_duration_s(self) -> float | None:
        """The default duration of a row, or None if rows vary in duration."""
        return None

    @abstractmethod
    def card(self) -> dict[str, Any]:
        """Return the summary that ``machinear info`` shows, as JSON data."""
        card = {"kind": self.kind, "recipe": self.recipe, "rate_hz": self.rate_hz, "max_hz": self.max_hz}
        return card if self.channel is None else card | {"channel": self.channel}

    def resolve_channel(self, requested: Channel) -> Channel:
        """Return `requested`, or the training channel if it is None."""
        return DefaultChannel(self.channel) if requested is None and self.channel is not None else requested

    def select_table(self, name: str) -> Model:
        """Return a variant of this model whose rows are those of a second table, such as a cycle model's ``"steps"``.

        A model that offers such a table overrides this. The variant works wherever a model does.
        """
        raise InputError(f"A {self.kind} model has no table of {name}.")

    @abstractmethod
    def validate(self) -> None:
        """Raise an error if the components are inconsistent, as in a corrupt file."""

    @abstractmethod
    def _create_stream(self, rate_hz: int, channel: Channel, every_s: float | None, live: bool) -> Stream: ...

    def stream(
        self, rate_hz: int, *, channel: Channel = None, every_s: float | None = None, live: bool = False
    ) -> Stream:
        """Return a stream for sound that arrives in blocks.

        Args:
            rate_hz: The sample rate of the blocks.
            channel: The channel, from 1; by default the training channel.
            every_s: The row length of a piecewise model in seconds; by default its `piece_s`.
            live: Emit each row as soon as it is complete. A short remainder at the end is then dropped, where it
                would otherwise join the last row.
        """
        rate_hz = validate_sample_rate(rate_hz)
        self.require_band(rate_hz, "The sound")
        return self._create_stream(rate_hz, self.resolve_channel(channel), every_s, live)

    def require_band(self, rate_hz: int, name: str) -> None:
        """Raise `InputError` if the recording `name`, at `rate_hz`, lacks part of this model's band."""
        require_band(self.max_hz, rate_hz, name)

    def predict(
        self, inputs: Any, *, rate_hz: int | None = None, channel: Channel = None, every_s: float | None = None
    ) -> list[Row]:
        """Return the rows for recordings, directories, tables, or arrays at `rate_hz`. See `stream` for the rest."""
        return self.predict_clips(resolve_clips(inputs, rate_hz), channel, every_s)

    def predict_clips(self, clips: list[Clip], channel: Channel, every_s: float | None) -> list[Row]:
        """Return the rows for `clips` in order, on this thread. Unusable clips go to `feedback.report_failure`."""

        def predict_clip(reader: Reader, clip: Clip) -> list[Row]:
            return list(self.iter_rows(reader, clip, every_s))

        return [row for rows in visit_clips(predict_clip, self.resolve_channel(channel), clips) for row in rows or ()]

    def iter_rows(self, reader: Reader, clip: Clip, every_s: float | None = None) -> Iterator[Row]:
        """Yield the rows of one clip, with times from the start of its recording."""
        self.require_band(reader.rate_hz, reader.name)
        stream = self._create_stream(reader.rate_hz, None, every_s, False)
        for block in clip.iter_blocks(reader):
            yield from (add_context_columns(row, clip) for row in stream.feed(block))
        yield from (add_context_columns(row, clip) for row in stream.finish())

    @abstractmethod
    def iter_rows_between(self, reader: Reader, start: int, stop: int | None) -> Iterator[Row]:
        """Yield those of the whole recording's rows that start in frames ``[start, stop)``, reading little else."""

    def save(self, path: PathLike) -> None:
        """Write the model file atomically."""
        write_archive(path, self.kind, self)


def add_context_columns(row: Row, clip: Clip) -> Row:
    """Return `add_clip_columns` of `row`, with the speed and state during it unless it already has them."""
    columns = get_context_columns(clip.get_context(clip.start_s + row["start"], clip.start_s + row["end"]))
    return add_clip_columns(row | {key: value for key, value in columns.items() if key not in row}, clip)


def add_clip_columns(row: Row, clip: Clip) -> Row:
    """Convert the times of `row` from clip time to recording time, and add `path` and the input table's columns.

    The input's `label` becomes `truth`, unless the input has that column too.
    """
    times = {key: round(clip.start_s + row[key], TIME_DECIMALS) for key in ("start", "end")}
    output = {"path": clip.path, **times} | row | times
    if clip.row is None:
        return output
    input_columns = {("truth" if key == "label" else key): value for key, value in clip.row.items()}
    if "truth" in clip.row:
        input_columns["truth"] = clip.row["truth"]
    return output | {key: value for key, value in input_columns.items() if key not in output}


def get_context_columns(context: Context) -> Row:
    """Return the columns `rpm` and `state`, omitting each that is unknown."""
    columns: Row = {}
    if context.rpm is not None:
        columns["rpm"] = round(context.rpm, 2) if context.rpm % 1 else int(context.rpm)
    if context.state is not None:
        columns["state"] = context.state
    return columns


def require_band(max_hz: float, rate_hz: int, name: str) -> None:
    """Raise `InputError` if the Nyquist frequency of the recording `name` is below `max_hz`."""
    if rate_hz / 2 < max_hz:
        raise InputError(
            f"{name} was recorded at {rate_hz} Hz, so it holds nothing above {rate_hz / 2:g} Hz, but this model "
            f"listens up to {max_hz:g} Hz. Record at {2 * max_hz:g} Hz or more.",
            Remedy(f"Or train again with {{option}} {rate_hz / 2:g}.", "--max-hz"),
        )
