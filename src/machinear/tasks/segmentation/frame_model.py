"""The default segmenter: band levels, a frame tagger, Viterbi decoding, then classification of each event."""

import math
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from machinear.core import Array, Row
from machinear.io.channels import Channel
from machinear.runtime.archive import require
from machinear.runtime.model import TIME_DECIMALS, Stream
from machinear.tasks.segmentation.event_model import CONTEXT, KernelClassifier, LinearClassifier
from machinear.tasks.segmentation.features import TILE, Framer, Framing, round_up
from machinear.tasks.segmentation.tagging import (
    CHUNK,
    PARTS,
    Tagger,
    ViterbiDecoder,
    ViterbiStream,
    find_boundaries,
    log_softmax,
)

_MAX_BATCH_FRAMES = 128 * CHUNK  # Enough to amortize NumPy's overhead for each call.
_MAX_TRELLIS_CELLS = 1 << 19  # Frames times states in a batch, which bounds memory with many classes.
_MIN_LOG_P = -8.0  # Limits how much one frame can count against a path.
_NO_REJECTION_LOG_ODDS = -50.0  # For a tagger without a reject output.


@dataclass(frozen=True, eq=False)
class FrameSegmenter:
    """The trained components of the default segmenter.

    Attributes:
        has_reject_output: Whether the tagger's last output is for sound unlike every class, which gives no event.
    """

    tag: ClassVar[str] = "Tracker"
    stored_names: ClassVar = {"classifier": "namer", "has_reject_output": "rejects"}
    framing: Framing
    tagger: Tagger
    decoder: ViterbiDecoder
    classifier: KernelClassifier | LinearClassifier
    has_reject_output: bool = False

    @property
    def hop_s(self) -> float:
        return self.framing.hop_s

    @property
    def context_frames(self) -> int:
        """The frames to each side of a chunk that affect its tags."""
        return self.tagger.radius + CHUNK

    @property
    def delay_s(self) -> float:
        """The maximum time from the end of an event to its row."""
        return (CHUNK + self.context_frames + 2) * self.hop_s + 1.1 * self.framing.size / self.framing.rate_hz

    def validate(self, class_count: int) -> None:
        """Raise `InputError` unless every component has outputs for `class_count` classes."""
        silence = np.tile(self.framing.silence, (2 * self.tagger.radius + TILE, 1))
        tag_count = 1 + PARTS * class_count
        require(self.score_frames(silence)[0].shape == (TILE, tag_count), f"the tagger must have {tag_count} tags")
        probabilities = self.classifier(silence, np.zeros(class_count))
        is_valid = len(self.decoder.min_frames) == class_count and probabilities.shape == (class_count,)
        require(is_valid, f"the decoder and the event classifier must have {class_count} classes")

    def score_frames(self, levels: Array) -> tuple[Array, Array]:
        """Return each frame's log score for each tag, and its posteriors, shape ``(frames, classes + 1)``.

        Both are conditional on the sound not being rejected. The last posterior is the log odds of rejection.
        """
        log_p = self.tagger(levels)
        reject_log_odds = np.full(len(log_p), _NO_REJECTION_LOG_ODDS, np.float32)
        if self.has_reject_output:
            conditional = log_softmax(log_p[:, :-1])
            reject_log_odds = log_p[:, -1] - (log_p[:, 0] - conditional[:, 0])
            log_p = conditional
        part_p = np.exp(log_p[:, 1:])
        posteriors = np.column_stack([sum(part_p[:, part::PARTS] for part in range(PARTS)), reject_log_odds])
        return np.maximum(log_p, np.float32(_MIN_LOG_P)), posteriors

    def create_stream(
        self,
        classes: tuple[str, ...],
        rate_hz: int,
        channel: Channel = None,
        *,
        is_batched: bool = False,
        span_s: tuple[float, float] = (0.0, math.inf),
    ) -> FrameSegmenterStream:
        """Return a stream of the events that start in `span_s`. `is_batched` trades latency for throughput."""
        return FrameSegmenterStream(self, classes, rate_hz, channel, is_batched, span_s)


class FrameSegmenterStream(Stream):
    """Runs a `FrameSegmenter`.

    Attributes:
        first_sample: The index in the recording of the first sample that `feed` must receive.
        is_done: Whether every event that starts in `span_s` has been returned.
    """

    def __init__(
        self,
        method: FrameSegmenter,
        classes: tuple[str, ...],
        rate_hz: int,
        channel: Channel,
        is_batched: bool,
        span_s: tuple[float, float],
    ) -> None:
        super().__init__(rate_hz, channel)
        self._method = method
        self._classes = classes
        self._start_s, self._stop_s = span_s
        trellis_frames = _MAX_TRELLIS_CELLS // sum(method.decoder.min_frames) // CHUNK * CHUNK
        self._max_batch = max(CHUNK, min(_MAX_BATCH_FRAMES, trellis_frames))
        self._min_batch = self._max_batch if is_batched else CHUNK
        self._first_frame = max(0, (int(self._start_s / method.hop_s) - 2) // CHUNK * CHUNK)
        self._scored_stop = self._first_frame - CHUNK
        self._buffer_start = self._buffer_stop = max(0, self._first_frame - method.context_frames)
        self._buffer: list[Array] = []
        self._framer = Framer(method.framing, rate_hz, self._buffer_start)
        self._viterbi = ViterbiStream(method.decoder)
        self._pending_posteriors = np.zeros((CHUNK, len(classes) + 1), np.float32)
        self._last_tag = 0
        self._event_start = 0
        self._event_parts: list[tuple[Array, Array]] = []
        self._silence_db = method.framing.silence + 0.01
        self.first_sample = self._framer.first_sample
        self.is_done = False

    def feed(self, samples: Array) -> list[Row]:
        method = self._method
        self._append_levels(self._framer.feed(samples))
        rows: list[Row] = []
        # Frames before the start of the recording reflect those after it, so those must have arrived.
        while self._buffer_stop >= method.context_frames:
            ready_count = (self._buffer_stop - method.tagger.radius - self._scored_stop) // CHUNK * CHUNK
            if ready_count < CHUNK:
                break
            reaches_stop = (self._scored_stop + ready_count - CHUNK) * method.hop_s >= self._stop_s
            if ready_count < self._min_batch and not reaches_stop:
                break
            rows += self._decode_frames(min(ready_count, self._max_batch))
        return rows

    def flush(self) -> list[Row]:
        self._append_levels(self._framer.finish())
        rows: list[Row] = []
        while self._buffer and self._scored_stop < self._buffer_stop + CHUNK:
            remaining_count = round_up(self._buffer_stop + CHUNK - self._scored_stop, CHUNK)
            rows += self._decode_frames(min(remaining_count, self._max_batch))
        rows += self._close_event(self._buffer_stop)
        self._last_tag = 0
        return rows

    def _append_levels(self, levels: Array) -> None:
        if len(levels):
            self._buffer.append(levels)
            self._buffer_stop += len(levels)

    def _decode_frames(self, count: int) -> list[Row]:
        """Score the next `count` frames, and return the events that end in the same range one chunk earlier."""
        method = self._method
        radius = method.tagger.radius
        first = self._scored_stop - CHUNK
        buffered = np.concatenate(self._buffer)
        indices = _reflect_indices(np.arange(first - radius, self._scored_stop + count + radius), self._buffer_stop)
        levels = buffered[np.maximum(indices - self._buffer_start, 0)]
        scores, posteriors = method.score_frames(levels[-count - 2 * radius :])
        scores[: max(0, -self._scored_stop)] = scores[max(0, self._buffer_stop - self._scored_stop) :] = 0
        tags = self._viterbi(scores)[: self._buffer_stop - first]
        posteriors = np.concatenate([self._pending_posteriors, posteriors])
        self._pending_posteriors = posteriors[count:]
        self._scored_stop += count
        buffer_start = max(self._buffer_start, self._scored_stop - method.context_frames)
        self._buffer = [buffered[buffer_start - self._buffer_start :]]
        self._buffer_start = buffer_start
        warm_up = max(0, self._first_frame - first)
        if warm_up >= len(tags):
            return []
        levels = levels[radius - CONTEXT + warm_up :]
        return self._collect_events(first + warm_up, tags[warm_up:], levels, posteriors[warm_up:])

    def _collect_events(self, first: int, tags: Array, levels: Array, posteriors: Array) -> list[Row]:
        """Return the events that end in `tags`, which start at frame `first`. `levels` starts `CONTEXT` earlier."""

        def extend_event(start: int, stop: int) -> None:
            stop = min(stop, self._event_start + self._method.classifier.max_frames - first)
            if self._last_tag and stop > start:
                self._event_parts.append((levels[start : stop + 2 * CONTEXT], posteriors[start:stop]))

        rows = []
        previous = 0
        for boundary in find_boundaries(tags, self._last_tag).tolist():
            extend_event(previous, boundary)
            rows += self._close_event(first + boundary)
            self._last_tag = tags[boundary]
            self._event_start = first + boundary
            previous = boundary
        extend_event(previous, len(tags))
        self._last_tag = tags[-1]
        self.is_done = self._get_time_s(self._event_start if self._last_tag else first + len(tags)) >= self._stop_s
        return rows

    def _get_time_s(self, frame: int) -> float:
        return round(frame * self._method.hop_s, TIME_DECIMALS)

    def _close_event(self, stop: int) -> list[Row]:
        """Return the row of the event that ends at frame `stop`, unless it is too short, silent or rejected."""
        parts = self._event_parts
        self._event_parts = []
        start_s = self._get_time_s(self._event_start)
        if not parts or not self._start_s <= start_s < self._stop_s:
            return []
        levels, posteriors = parts[0]
        if len(parts) > 1:
            levels = np.concatenate([levels, *(part_levels[2 * CONTEXT :] for part_levels, _ in parts[1:])])
            posteriors = np.concatenate([part_posteriors for _, part_posteriors in parts])
        means = posteriors.sum(axis=0) / len(posteriors)
        class_p = means[:-1]
        reject_log_odds = means[-1]
        if reject_log_odds > 0 or (levels[CONTEXT:-CONTEXT] < self._silence_db).all():
            return []
        probabilities = self._method.classifier(levels, np.log(class_p + 1e-4))
        best = int(probabilities.argmax())
        if 2 * (stop - self._event_start) <= self._method.decoder.min_frames[best]:
            return []
        score = float(probabilities[best]) * min(1.0, float(class_p.sum())) / (1 + math.exp(reject_log_odds))
        end_s = min(self._get_time_s(stop), round(self._framer.position / self.rate_hz, TIME_DECIMALS))
        return [{"start": start_s, "end": end_s, "label": self._classes[best], "score": round(score, 4)}]


def _reflect_indices(indices: Array, length: int) -> Array:
    """Map indices outside ``[0, length)`` into it, by symmetric reflection."""
    wrapped = indices % (2 * length)
    return np.minimum(wrapped, 2 * length - 1 - wrapped)
