"""The trained segmenter, which detects and classifies the events in a stream."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from machinear.core import Audio, Row
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.recordings import Reader
from machinear.runtime.archive import require
from machinear.runtime.model import Model, Stream, add_context_columns
from machinear.tasks.segmentation.frame_model import FrameSegmenter
from machinear.tasks.segmentation.sliding_window import SlidingWindowSegmenter

_WINDOWS_PER_CHUNK = 128  # A few more are computed at each end of a chunk, which is then a small overhead.


@dataclass(frozen=True, eq=False, kw_only=True)
class SegmenterModel(Model):
    """Gives one row for each event: `start`, `end`, `label`, and `score`, the probability that it is correct."""

    tag: ClassVar[str] = "SegmenterModel"
    kind: ClassVar[str] = "segmenter"
    finds_events: ClassVar[bool] = True
    classes: tuple[str, ...]
    method: FrameSegmenter | SlidingWindowSegmenter

    @property
    def class_labels(self) -> tuple[str, ...]:
        return self.classes

    @property
    def chunk_duration_s(self) -> float:
        # A network is slow enough that workers should share even a short recording.
        if isinstance(self.method, SlidingWindowSegmenter):
            return min(super().chunk_duration_s, _WINDOWS_PER_CHUNK * self.method.hop_s)
        return super().chunk_duration_s

    def card(self) -> dict[str, Any]:
        timing = {"hop_s": round(self.method.hop_s, 6), "delay_s": round(self.method.delay_s, 3)}
        return super().card() | {"classes": list(self.classes)} | timing | self.metadata

    def validate(self) -> None:
        is_valid = len(set(self.classes)) == len(self.classes) > 0
        require(is_valid, f"classes must be one or more distinct labels, got {self.classes}")
        self.method.validate(len(self.classes))

    def _create_stream(self, rate_hz: int, channel: Channel, every_s: float | None, live: bool) -> Stream:
        return self.method.create_stream(self.classes, rate_hz, channel)

    def iter_rows(self, reader: Reader, clip: Clip, every_s: float | None = None) -> Iterator[Row]:
        self.require_band(reader.rate_hz, reader.name)
        stream = self.method.create_stream(self.classes, reader.rate_hz, is_batched=True)
        for block in clip.iter_blocks(reader):
            yield from (add_context_columns(row, clip) for row in stream.feed(block))
        yield from (add_context_columns(row, clip) for row in stream.finish())

    def iter_rows_between(self, reader: Reader, start: int, stop: int | None) -> Iterator[Row]:
        self.require_band(reader.rate_hz, reader.name)
        recording = Clip(reader.source if isinstance(reader.source, Audio) else reader.name)
        span_s = (start / reader.rate_hz, math.inf if stop is None else stop / reader.rate_hz)
        stream = self.method.create_stream(self.classes, reader.rate_hz, is_batched=True, span_s=span_s)
        for block in reader.iter_blocks(stream.first_sample):
            yield from (add_context_columns(row, recording) for row in stream.feed(block))
            if stream.is_done:
                return
        yield from (add_context_columns(row, recording) for row in stream.finish())
