"""The base of models that score fixed-length pieces of sound independently, such as classifiers and detectors."""

import math
from abc import abstractmethod
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

import numpy as np

from machinear.core import UNKNOWN, Array, Cause, Context, InputError, Row, feedback
from machinear.dsp.pieces import NO_CONTEXT, Batcher, PendingResult, PieceSplitter, merge_contexts
from machinear.dsp.quality import DEAD_DB, is_below_level, quantize_to_pcm
from machinear.features.base import Extractor
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.parallel import map_in_order, visit_clips
from machinear.io.planning import plan_chunks
from machinear.io.recordings import Reader
from machinear.runtime.archive import require
from machinear.runtime.band_check import BandCheck
from machinear.runtime.model import TIME_DECIMALS, Model, Stream, add_clip_columns, get_context_columns, require_band

MIN_PIECE_S = 0.005  # Shorter pieces have too few samples for a spectrum.
MAX_PIECE_S = 10.0  # Bounds the memory of a batch and the delay of a live row.
_CHUNK_S = 30.0  # Sound per task: enough to fill a batch, and little enough to balance threads.
_MIN_SILENCE_DB = -400  # Only a corrupt file has a lower level.
_PROBE_SAMPLES = 2048  # A synthetic piece of this length fills any extractor's frame.


def submit_clip_pieces(
    batcher: Batcher, reader: Reader, clip: Clip, piece_s: float, stride: int = 1, with_context: bool = True
) -> list[tuple[float, PendingResult]]:
    """Submit every `stride`-th piece of `clip` to `batcher`, and return each one's start in seconds and result."""
    splitter = PieceSplitter(max(1, round(piece_s * reader.rate_hz)))
    submitted = []
    for index, piece in islice(enumerate(splitter.split_blocks(clip.iter_blocks(reader))), 0, None, stride):
        start_s = clip.start_s + index * splitter.size / reader.rate_hz
        context = clip.get_context(start_s, start_s + len(piece) / reader.rate_hz) if with_context else NO_CONTEXT
        submitted.append((start_s, batcher.add(piece, reader.rate_hz, context)))
    return submitted


def map_clip_pieces(
    function: Callable[..., Sequence[Any] | Array],
    clips: list[Clip],
    piece_s: float,
    max_hz: float,
    channel: Channel,
    jobs: int | None,
    with_context: bool = False,
) -> Iterator[list[Any]]:
    """Yield, for each clip, the results of `function` for its pieces. An unusable clip gives an empty list.

    Args:
        function: Maps pieces, shape ``(piece_count, sample_count)``, and their rate to one result for each.
        max_hz: A recording whose Nyquist frequency is lower is unusable.
        with_context: Also pass the pieces' contexts to `function`, where any is known.
    """

    def process_chunk(chunk: list[Clip]) -> list[list[Any]]:
        batcher = Batcher(function)

        def submit_clip(reader: Reader, clip: Clip) -> list[tuple[float, PendingResult]]:
            require_band(max_hz, reader.rate_hz, reader.name)
            return submit_clip_pieces(batcher, reader, clip, piece_s, with_context=with_context)

        submitted = visit_clips(submit_clip, channel, chunk)
        batcher.flush()
        return [[pending.result for _, pending in pieces or ()] for pieces in submitted]

    chunks = (chunk.clips for chunk in plan_chunks(clips, _CHUNK_S))
    return chain.from_iterable(map_in_order(process_chunk, chunks, jobs))


@dataclass(frozen=True, eq=False, kw_only=True)
class PieceModel(Model):
    """Scores pieces of `piece_s` seconds, the length that it was trained on. A longer row combines several.

    Attributes:
        silence_db: Pieces below this level are a dead input. It is below `DEAD_DB` if the training sound was.
        band_check: For a detector: turns alarms that the encoding can explain into `unknown`.
    """

    piece_s: float
    silence_db: float = DEAD_DB
    band_check: BandCheck | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        require(
            MIN_PIECE_S <= self.piece_s <= MAX_PIECE_S,
            f"piece_s must be in [{MIN_PIECE_S}, {MAX_PIECE_S}], got {self.piece_s}",
        )
        require(
            _MIN_SILENCE_DB <= self.silence_db <= DEAD_DB,
            f"silence_db must be in [{_MIN_SILENCE_DB}, {DEAD_DB}], got {self.silence_db}",
        )

    @abstractmethod
    def predict_batch(self, pieces: Array, rate_hz: int, contexts: Sequence[Context] | None = None) -> Sequence[Any]:
        """Return a result for each of `pieces`, shape ``(piece_count, sample_count)``.

        `contexts` is omitted if no piece has a known speed or state.
        """

    @abstractmethod
    def combine_results(self, results: Sequence[Any]) -> Row:
        """Return the columns of a row that consists of pieces with these `results`."""

    @property
    def row_duration_s(self) -> float:
        return self.piece_s

    @property
    def extractors(self) -> tuple[Extractor, ...]:
        """The extractors that `predict_batch` calls through `features.cache`."""
        return ()

    def is_short(self, pieces: Array, rate_hz: int) -> bool:
        """Return whether `pieces` last less than half of `piece_s`."""
        return 2 * (pieces.shape[-1] + 1) < self.piece_s * rate_hz

    def predict_batch_checked(self, pieces: Array, rate_hz: int, *contexts: Sequence[Context]) -> Sequence[Any]:
        """Run `predict_batch` with pieces below `silence_db` treated as a dead input, then apply `band_check`."""
        is_silent = is_below_level(pieces, self.silence_db)
        if is_silent.any():
            pieces = np.where(is_silent[:, None], quantize_to_pcm(pieces), pieces)
        results = self.predict_batch(pieces, rate_hz, *contexts)
        if self.band_check is None:
            return results
        return [self.band_check.check_cutoff(result, piece, rate_hz) for result, piece in zip(results, pieces)]

    def predict_clip_pieces(self, clips: list[Clip], channel: Channel, jobs: int | None) -> Iterator[list[Any]]:
        """Yield the results of each clip's pieces, computed on `jobs` threads."""
        channel = self.resolve_channel(channel)
        return map_clip_pieces(self.predict_batch_checked, clips, self.piece_s, self.max_hz, channel, jobs, True)

    def card(self) -> dict[str, Any]:
        return super().card() | {"piece_s": self.piece_s}

    def validate(self) -> None:
        sample_count = max(_PROBE_SAMPLES, round(self.piece_s * self.rate_hz))
        noise = np.random.default_rng(0).standard_normal((1, sample_count), np.float32)
        with np.errstate(all="ignore"):
            row = self.combine_results(self.predict_batch(noise, self.rate_hz))
        for column in ("score", "value"):
            number = row.get(column) or 0.0
            require(math.isfinite(number), f"its {column} for white noise must be finite, got {number}")

    def _create_stream(self, rate_hz: int, channel: Channel, every_s: float | None, live: bool) -> PieceStream:
        return PieceStream(self, Batcher(self.predict_batch_checked), rate_hz, every_s, channel, live)

    def _create_clip_stream(self, batcher: Batcher, reader: Reader, clip: Clip, every_s: float | None) -> PieceStream:
        self.require_band(reader.rate_hz, reader.name)
        if clip.row is not None and every_s is None:
            every_s = math.inf  # One output row for each input row.
        return PieceStream(self, batcher, reader.rate_hz, every_s, clip=clip, coding=reader.lossy_coding)

    def predict_clips(self, clips: list[Clip], channel: Channel, every_s: float | None) -> list[Row]:
        """Share batches among clips. A table row whose sound cannot be read stays in the output, as `unknown`."""
        batcher = Batcher(self.predict_batch_checked)

        def submit_clip(reader: Reader, clip: Clip) -> PieceStream:
            stream = self._create_clip_stream(batcher, reader, clip, every_s)
            for block in clip.iter_blocks(reader):
                stream.submit_samples(block)
            stream.submit_remainder()
            return stream

        streams = visit_clips(submit_clip, self.resolve_channel(channel), clips)
        batcher.flush()
        rows = []
        for clip, stream in zip(clips, streams):
            if stream:
                clip_rows = [add_clip_columns(row, clip) for row in stream.pop_rows()]
                _report_compressed(clip_rows, clip)
                rows += clip_rows
                if clip.end_s is not None and abs(rows[-1]["end"] - clip.end_s) < 2 / stream.rate_hz:
                    rows[-1]["end"] = clip.end_s  # The requested time, not rounded to a sample.
            elif clip.row is not None:
                silence = np.zeros((1, _PROBE_SAMPLES), np.float32)
                columns = self.combine_results(self.predict_batch(silence, self.rate_hz))
                row = {"start": 0.0, "end": 0.0, **columns, "label": UNKNOWN, "problem": "not read"}
                rows.append(add_clip_columns(row, clip) | {"end": clip.end_s})
        return rows

    def iter_rows_between(
        self, reader: Reader, start: int, stop: int | None, every_s: float | None = None
    ) -> Iterator[Row]:
        batcher = Batcher(self.predict_batch_checked)
        clip = Clip(reader.source)  # type: ignore[arg-type]
        stream = self._create_clip_stream(batcher, reader, clip, every_s)
        row_size = round(stream.row_size)
        first_row = math.ceil(start / row_size)
        stop_row = None if stop is None else math.ceil(stop / row_size)
        # One extra row on each side makes a short remainder join the same row as in a single pass.
        first_read_row = max(0, first_row - 1)
        read_stop = None if stop_row is None else (stop_row + 1) * row_size
        stream.skip_to(first_read_row * row_size)
        for block in reader.iter_blocks(first_read_row * row_size, read_stop):
            stream.submit_samples(block)
        selection = slice(first_row - first_read_row, None if stop_row is None else stop_row - first_read_row)
        rows = [{"path": reader.path, **row} for row in stream.flush()[selection]]
        _report_compressed(rows, clip)
        yield from rows


def _report_compressed(rows: list[Row], clip: Clip) -> None:
    """Report `clip` as failed if its encoding makes more than half of its `rows` unknown."""
    descriptions = [row["change"] for row in rows if row.get("cause") == Cause.COMPRESSED]
    if 2 * len(descriptions) > len(rows):
        [(description, _)] = Counter(descriptions).most_common(1)
        advice = "Use the original recording, or train again on recordings with the same encoding."
        feedback.report_failure(InputError(f"{clip.path or 'The sound'} {description}. {advice}"))


@dataclass(slots=True)
class _ContextSpan:
    """The context of samples ``[start, stop)``."""

    start: int
    stop: int
    context: Context


class PieceStream(Stream):
    """Produces rows of `every_s` seconds, each from equal pieces close to the model's `piece_s`.

    A piece's context comes from `clip` if one is given, and otherwise from `context` at the time of each block.

    Attributes:
        row_size: The length of a row in samples; infinite if the whole clip is one row.
    """

    def __init__(
        self,
        model: PieceModel,
        batcher: Batcher,
        rate_hz: int,
        every_s: float | None,
        channel: Channel = None,
        live: bool = False,
        clip: Clip | None = None,
        coding: tuple[str, int] | None = None,
    ) -> None:
        super().__init__(rate_hz, channel)
        every_s = model.piece_s if every_s is None else every_s
        if not every_s >= MIN_PIECE_S:
            raise InputError(f"Pieces must last at least {MIN_PIECE_S} s, got {every_s} s.")
        self._pieces_per_row = max(1, round(every_s / model.piece_s)) if math.isfinite(every_s) else math.inf
        piece_s = every_s / self._pieces_per_row if math.isfinite(every_s) else model.piece_s
        self._splitter = PieceSplitter(max(1, round(piece_s * rate_hz)), live)
        self.row_size = self._pieces_per_row * self._splitter.size
        self._model = model
        self._batcher = batcher
        self._live = live
        self._clip = clip
        self._coding = coding
        self._pending: deque[PendingResult] = deque()
        self._context_spans: deque[_ContextSpan] = deque()
        self._has_ended = False
        self.skip_to(0)

    def skip_to(self, position: int) -> None:
        """Declare that the next sample has index `position` in the clip."""
        self._row_start = position
        self._piece_start = position
        self._input_position = position

    def submit_samples(self, samples: Array) -> None:
        """Submit the pieces that `samples` complete to the batcher."""
        if not self._context_spans or self._context_spans[-1].context != self.context:
            self._context_spans.append(_ContextSpan(self._input_position, self._input_position, self.context))
        self._input_position += len(samples)
        self._context_spans[-1].stop = self._input_position
        self._submit_pieces(self._splitter.feed(samples))

    def submit_remainder(self) -> None:
        """End the input, and submit the remaining pieces."""
        self._submit_pieces(self._splitter.finish())
        self._has_ended = True

    def _submit_pieces(self, pieces: list[Array]) -> None:
        for piece in pieces:
            context = self._pop_context(self._piece_start, self._piece_start + len(piece))
            self._piece_start += len(piece)
            self._pending.append(self._batcher.add(piece, self.rate_hz, context))

    def _pop_context(self, start: int, stop: int) -> Context:
        if self._clip:
            offset_s = self._clip.start_s
            return self._clip.get_context(offset_s + start / self.rate_hz, offset_s + stop / self.rate_hz)
        spans = self._context_spans
        overlaps = [
            (min(stop, span.stop) - max(start, span.start), span.context) for span in spans if span.start < stop
        ]
        while spans and spans[0].stop <= stop:
            spans.popleft()
        return merge_contexts(overlaps)

    def pop_rows(self) -> Iterator[Row]:
        """Yield the complete rows. The batcher must have been flushed."""
        # A remainder of less than half a row joins the row before it, so a row waits for that many more pieces.
        lookahead = 0 if self._live or self._pieces_per_row == 1 else self._pieces_per_row / 2
        while len(self._pending) >= self._pieces_per_row + lookahead:
            yield self._pop_row(int(self._pieces_per_row))
        if self._pending and self._has_ended:
            yield self._pop_row(len(self._pending))

    def _pop_row(self, piece_count: int) -> Row:
        pieces = [self._pending.popleft() for _ in range(piece_count)]
        start_s = round(self._row_start / self.rate_hz, TIME_DECIMALS)
        self._row_start += sum(piece.length for piece in pieces)
        end_s = round(self._row_start / self.rate_hz, TIME_DECIMALS)
        context = merge_contexts([(piece.length, piece.context) for piece in pieces])
        results = [piece.result for piece in pieces]
        if self._coding and self._model.band_check:
            results = [self._model.band_check.check_codec(result, *self._coding) for result in results]
        return {"start": start_s, "end": end_s} | self._model.combine_results(results) | get_context_columns(context)

    def feed(self, samples: Array) -> list[Row]:
        self.submit_samples(samples)
        self._batcher.flush()
        return list(self.pop_rows())

    def flush(self) -> list[Row]:
        self.submit_remainder()
        self._batcher.flush()
        return list(self.pop_rows())
