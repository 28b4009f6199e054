"""Training clips cut into pieces, and their features. Audio is read in parallel, and samples are not retained."""

import math
import zlib
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from machinear.core import Array, Audio, Context, InputError, feedback
from machinear.core.errors import Remedy
from machinear.dsp.pieces import Batcher
from machinear.dsp.quality import (
    DEAD_DB,
    compute_band_edge_density_db,
    compute_coarse_spectrum,
    estimate_bandwidth_hz,
    is_clipped,
    is_dead,
)
from machinear.dsp.spectra import power_to_db
from machinear.io.channels import Channel, unwrap_channel
from machinear.io.clips import Clip
from machinear.io.parallel import map_clips, map_in_order, select_common_channel, visit_clips
from machinear.io.planning import Chunk, order_by_recording, plan_chunks
from machinear.io.recordings import Reader
from machinear.runtime.band_check import BandCheck
from machinear.runtime.piecewise import MAX_PIECE_S, MIN_PIECE_S, submit_clip_pieces
from machinear.tasks.splits import Split, factorize, make_requested_split

type FeatureFunction = Callable[[Array, int], Array]

MAX_PIECE_COUNT = 50_000  # Bounds the memory of the features when the recordings last for days.
_DEFAULT_PIECE_S = 1.0  # Resolves 1 Hz, and does not average away a brief fault.
_MIN_AUTOMATIC_PIECE_S = 0.2  # Shorter pieces do not resolve shaft harmonics.
_MIN_PIECES_PER_CLASS = 8  # With fewer, the clips are cut up so that some pieces can be held out.
_SILENCE_MARGIN_DB = 20  # An input this far below the quietest training recording has no signal.
_CHUNK_S = 30.0  # Audio for each parallel job: long enough to amortise its overhead.
_PADDING_BLOCK_COUNT = 50  # Measures the silent fraction of a piece to 2%.
_MIN_PADDING_BLOCK_SIZE = 32  # Samples. A shorter run of equal values occurs in real signals.
_DIGEST_SAMPLE_COUNT = 1024  # A CRC of every sample would take a tenth as long as the features.
_PROBE_S = 2.0  # Enough for a stable coarse spectrum.
_MAX_PROBED_RECORDINGS = 200  # Enough to estimate the lowest decile of the bandwidths.
_MAX_PROBE_POSITIONS = 4  # A recording may start with silence.
_MIN_DIVISIBLE_S = 40.0  # A shorter recording is not worth dividing between cores.
_FLAT_FRACTION = 0.9  # Anti-alias filters and codecs attenuate the top tenth of the band.
_COMMON_RATES_HZ = (8000, 11_025, 16_000, 22_050, 24_000, 32_000, 44_100, 48_000, 96_000)


@dataclass(frozen=True, slots=True)
class RecordingFormat:
    """How a recording is stored. The last three fields are measured on a sample of the recordings."""

    codec: str
    rate_hz: int
    channel_count: int
    duration_s: float
    is_divisible: bool
    lossy_coding: tuple[str, int] | None
    bandwidth_hz: float | None = None
    level_db: float | None = None
    spectrum: Array | None = field(default=None, compare=False, repr=False)


class Piece(NamedTuple):
    """A span of a recording that is one training example.

    Attributes:
        clip: The index of its clip.
        digest: A checksum of its samples.
        context: The machine's speed and state.
        silent_fraction: The fraction that is digital silence, if it starts or ends with that; otherwise 0.
    """

    clip: int
    start_s: float
    end_s: float
    digest: int
    context: Context = Context()
    silent_fraction: float = 0.0


class _Extraction(NamedTuple):
    piece: Piece
    values: Array | None  # None for a piece with no signal.
    is_clipped: bool


class Examples:
    """The usable pieces of `clips`, by recording and time. The first call of `extract_features` fills `pieces`.

    Args:
        clips: The training clips.
        labels: One class for each clip, used to choose `piece_s`.
        piece_s: The piece length. The default is the clips' length, unless they are long or too few.
        max_hz: The upper limit of the band.
        channel: The channel to read. The default is one that suits all clips.
        jobs: The number of cores.
        drop_clipped: Whether to drop clipped pieces, unless most are clipped.
        max_piece_count: Long recordings are subsampled to about this many pieces.

    Attributes:
        formats: The format of each recording that could be opened.
        rate_hz: The lowest sample rate among them.
        top_hz: The top of the band that they all contain, or `max_hz` if their rate allows it.
        flat_hz: The top of the band that no codec, resampler or anti-alias filter attenuates.
        estimated_piece_count: About how many `pieces` there will be.
    """

    def __init__(
        self,
        clips: list[Clip],
        labels: list[str] | None = None,
        *,
        piece_s: float | None = None,
        max_hz: float | None = None,
        channel: Channel = None,
        jobs: int | None = None,
        drop_clipped: bool = False,
        max_piece_count: int = MAX_PIECE_COUNT,
    ) -> None:
        self.clips = clips
        self.channel = select_common_channel(clips, channel)
        self.formats = _probe_formats(clips, self.channel, jobs)
        if not self.formats:
            raise InputError("There is no usable recording to learn from.")
        self._durations_s = {
            index: (clip.end_s or self.formats[clip.source].duration_s) - clip.start_s
            for index, clip in enumerate(clips)
            if clip.source in self.formats
        }
        self.rate_hz, self.top_hz, self.flat_hz = _find_common_band(self.formats.values(), max_hz)
        self.piece_s = self._choose_piece_s(labels) if piece_s is None else piece_s
        if not MIN_PIECE_S <= self.piece_s <= MAX_PIECE_S:
            raise InputError(f"Pieces must last from {MIN_PIECE_S} to {MAX_PIECE_S:g} s, not {self.piece_s:g} s.")
        self.pieces: list[Piece] = []
        self._jobs = jobs
        self._drop_clipped = drop_clipped
        total_count = sum(self._durations_s.values()) / self.piece_s
        self.stride = max(1, math.ceil(total_count / max_piece_count))
        self.estimated_piece_count = math.ceil(total_count / self.stride)
        self._features: dict[FeatureFunction, Array] = {}

    @property
    def contexts(self) -> list[Context]:
        """The machine's speed and state in each of `pieces`."""
        return [piece.context for piece in self.pieces]

    @property
    def durations_s(self) -> Array:
        """The duration of each of `pieces`."""
        return np.array([piece.end_s - piece.start_s for piece in self.pieces])

    @property
    def model_fields(self) -> dict[str, Any]:
        """The fields of a `PieceModel` that follow from the training audio, besides its rate and band."""
        silence_db = min(DEAD_DB, self._min_level_db - _SILENCE_MARGIN_DB)
        return {"piece_s": self.piece_s, "channel": unwrap_channel(self.channel), "silence_db": silence_db}

    @property
    def band_check(self) -> BandCheck | None:
        """The reference with which a detector distinguishes a fault from a change of recording format."""
        formats = self.formats.values()
        levels_db = [
            compute_band_edge_density_db(entry.spectrum, entry.rate_hz, self.flat_hz)
            for entry in formats
            if entry.spectrum is not None
        ]
        if not levels_db:
            return None
        # In descending order, each codec's lowest bit rate is the one that remains.
        codecs = dict(sorted((entry.lossy_coding for entry in formats if entry.lossy_coding), reverse=True))
        return BandCheck(self.flat_hz, round(min(levels_db), 1), self._min_level_db, tuple(codecs.items()))

    @property
    def _min_level_db(self) -> float:
        levels_db = [entry.level_db for entry in self.formats.values() if entry.level_db is not None]
        return float(round(min(levels_db, default=0.0)))

    def broadcast_to_pieces(self, values: Sequence[Any] | Array) -> Array:
        """Return ``(pieces,)`` from one value for each clip."""
        return np.asarray(values)[[piece.clip for piece in self.pieces]]

    def get_recording_ids(self) -> Array:
        """Return an integer code for the recording of each piece."""
        return factorize(self.clips[piece.clip].source for piece in self.pieces)

    def get_piece_clip(self, index: int) -> Clip:
        piece = self.pieces[index]
        return replace(self.clips[piece.clip], start_s=piece.start_s, end_s=piece.end_s)

    def make_requested_split(self, labels: Any, groups: Sequence[str], cv: Any = None) -> Split | None:
        """Return `splits.make_requested_split` for the pieces. `labels` and `groups` have one entry for each clip."""
        split = make_requested_split(self.clips, labels, groups, cv)
        return split and split.select([piece.clip for piece in self.pieces])

    def extract_features(self, extractor: FeatureFunction) -> Array:
        """Return ``(pieces, ...)``. The result is cached for each extractor."""
        if extractor in self._features:
            return self._features[extractor]
        is_first_pass = not self._features
        chunks = list(self._plan_chunks())
        with feedback.use_listener(feedback.get_listener() if is_first_pass else feedback.ProgressOnlyListener()):
            results = map_in_order(partial(self._extract_chunk, extractor), chunks, self._jobs)
            extractions = list(chain.from_iterable(feedback.track_progress(results, "Listening", len(chunks))))
            usable = _select_usable(extractions)
        pieces = [extraction.piece for extraction in usable]
        if not is_first_pass and pieces != self.pieces:
            raise InputError("The recordings changed while they were being read. Try again.")
        self.pieces = pieces
        self._features[extractor] = np.array([extraction.values for extraction in usable])
        return self._features[extractor]

    def _choose_piece_s(self, labels: list[str] | None) -> float:
        clip_s = float(np.median(list(self._durations_s.values())))
        class_durations_s: defaultdict[str, float] = defaultdict(float)
        for index, duration_s in self._durations_s.items():
            class_durations_s[labels[index] if labels else ""] += duration_s
        # Without labels, the data counts as four classes.
        max_s = float(np.median(list(class_durations_s.values()))) / _MIN_PIECES_PER_CLASS / (1 if labels else 4)
        if clip_s > 1.05 * MAX_PIECE_S or clip_s > max(2 * max_s, _DEFAULT_PIECE_S):
            return _DEFAULT_PIECE_S if max_s >= _DEFAULT_PIECE_S / 2 else max(_MIN_AUTOMATIC_PIECE_S, round(max_s, 1))
        # Files cut to a round length often differ from it by a few samples.
        if abs(round(clip_s, 2) - clip_s) < 0.01 * clip_s:
            clip_s = round(clip_s, 2)
        return min(max(round(clip_s, 6), MIN_PIECE_S), MAX_PIECE_S)

    def _plan_chunks(self) -> Iterator[Chunk]:
        """Divide long clips at piece boundaries, so that all cores can read them."""

        def measure_clip(clip: Clip) -> tuple[float, bool]:
            recording = self.formats[clip.source]
            return min(clip.end_s or math.inf, recording.duration_s) - clip.start_s, recording.is_divisible

        chunk_s = self.piece_s * math.ceil(_CHUNK_S / self.piece_s)
        return plan_chunks(self.clips, chunk_s, measure_clip, order_by_recording(self.clips, self._durations_s))

    def _extract_chunk(self, extractor: FeatureFunction, chunk: Chunk) -> list[_Extraction]:
        def process_batch(pieces: Array, rate_hz: int, *_: object) -> list[tuple[int, float, Array | None, bool]]:
            return [
                (
                    _compute_digest(samples),
                    silent_fraction,
                    None if has_no_signal else values,
                    self._drop_clipped and is_clipped(samples),
                )
                for samples, silent_fraction, has_no_signal, values in zip(
                    pieces, _measure_padding(pieces).tolist(), is_dead(pieces), extractor(pieces, rate_hz)
                )
            ]

        batcher = Batcher(process_batch)
        clips = [replace(chunk.clips[0], start_s=chunk.span[0], end_s=chunk.span[1])] if chunk.span else chunk.clips
        submit = partial(submit_clip_pieces, batcher, piece_s=self.piece_s, stride=self.stride)
        submissions = visit_clips(submit, self.channel, clips)
        batcher.flush()
        extractions = []
        for index, clip, submitted in zip(chunk.indices, clips, submissions):
            for start_s, pending in submitted or ():
                end_s = start_s + pending.length / self.formats[clip.source].rate_hz
                digest, silent_fraction, values, clipped = pending.result
                piece = Piece(index, round(start_s, 6), round(end_s, 6), digest, pending.context, silent_fraction)
                extractions.append(_Extraction(piece, values, clipped))
        return extractions


def _select_usable(extractions: list[_Extraction]) -> list[_Extraction]:
    """Drop silent pieces, and clipped pieces unless they are the majority."""
    audible = [extraction for extraction in extractions if extraction.values is not None]
    unclipped = [extraction for extraction in audible if not extraction.is_clipped]
    total = len(extractions)
    if not audible:
        raise InputError("There is no sound to learn from: every clip is silent or unusable.")
    if len(audible) < total:
        feedback.note(f"{total - len(audible)} of {total} clips are silent, and are left out.")
    is_mostly_clipped = 2 * len(unclipped) < len(audible)
    if len(unclipped) < len(audible):
        outcome = "so clipping is learned as normal" if is_mostly_clipped else "and are left out"
        feedback.note(f"{len(audible) - len(unclipped)} of {total} clips are clipped, {outcome}. Turn the gain down.")
    return audible if is_mostly_clipped else unclipped


def _compute_digest(samples: Array) -> int:
    """Return a 64-bit checksum: the CRC-32 of a subsample, and the sum of all the samples' bit patterns."""
    subsample = samples[:: len(samples) // _DIGEST_SAMPLE_COUNT + 1]
    return zlib.crc32(subsample.tobytes()) << 32 | int(samples.view(np.uint32).sum(dtype=np.uint32))


def _measure_padding(pieces: Array) -> Array:
    """Return `Piece.silent_fraction` for each of ``(pieces, samples)``."""
    size = min(pieces.shape[1], max(_MIN_PADDING_BLOCK_SIZE, pieces.shape[1] // _PADDING_BLOCK_COUNT))
    fractions = np.zeros(len(pieces))
    for index in np.flatnonzero(is_dead(pieces[:, :size]) | is_dead(pieces[:, -size:])):
        blocks = pieces[index, : pieces.shape[1] // size * size].reshape(-1, size)
        fractions[index] = is_dead(blocks).mean()
    return fractions


def _probe_formats(clips: list[Clip], channel: Channel, jobs: int | None) -> dict[str | Audio, RecordingFormat]:
    """Return the format of each recording that can be opened."""
    first_clips = list({clip.source: clip for clip in reversed(clips)}.values())[::-1]
    sampled_sources = {clip.source for clip in first_clips[:: len(first_clips) // _MAX_PROBED_RECORDINGS + 1]}

    def probe_format(reader: Reader, clip: Clip) -> RecordingFormat:
        rate_hz = reader.rate_hz
        frame_count = reader.header_frame_count or reader.count_frames()
        is_divisible = frame_count > _MIN_DIVISIBLE_S * rate_hz and reader.has_exact_seek
        if is_divisible:
            # The header of a truncated file overstates its length.
            frame_count = reader.count_frames()
        recording = RecordingFormat(
            reader.codec, rate_hz, reader.channel_count, frame_count / rate_hz, is_divisible, reader.lossy_coding
        )
        if clip.source not in sampled_sources:
            return recording
        first_frame = round(clip.start_s * rate_hz)
        size = round(_PROBE_S * rate_hz)
        step = max(size, (frame_count - first_frame) // _MAX_PROBE_POSITIONS + 1)
        for start in range(first_frame, frame_count, step):
            samples = reader.read_samples(start, start + size)
            if len(samples) > 1 and not is_dead(samples):
                spectrum = compute_coarse_spectrum(samples)
                bandwidth_hz = estimate_bandwidth_hz(spectrum, rate_hz)
                level_db = float(power_to_db(samples.var()))
                return replace(recording, bandwidth_hz=bandwidth_hz, level_db=level_db, spectrum=spectrum)
        return recording

    results = map_clips(probe_format, first_clips, channel=channel, jobs=jobs, title="Opening")
    return {first_clips[index].source: recording for index, recording in results}


def _find_common_band(formats: Collection[RecordingFormat], max_hz: float | None) -> tuple[int, float, float]:
    """Return `rate_hz`, `top_hz` and `flat_hz` of `Examples`."""
    if max_hz is not None and not max_hz >= 10:
        raise InputError(f"max_hz must be at least 10, got {max_hz}.")
    rate_counts = Counter(entry.rate_hz for entry in formats)
    rate_hz = min(rate_counts)
    if len(rate_counts) > 1:
        listing = ", ".join(f"{count} at {rate} Hz" for rate, count in sorted(rate_counts.items()))
        feedback.note(f"The recordings differ in rate ({listing}), so only the band below {rate_hz / 2:g} Hz is used.")
    # Above the lowest decile of the bandwidths, a model would learn the codec and not the machine.
    bandwidths_hz = sorted(entry.bandwidth_hz for entry in formats if entry.bandwidth_hz)
    content_hz = round(bandwidths_hz[(len(bandwidths_hz) - 1) // 10], -1) if bandwidths_hz else math.inf
    top_hz = float(min(rate_hz / 2, max_hz or content_hz))
    if top_hz > 1.1 * content_hz:
        feedback.note(
            f"Some recordings hold nothing above {content_hz / 1000:.1f} kHz, since they were compressed or "
            "resampled. Above that the model learns their format.",
            Remedy("Leave out {option} to stay below it.", "--max-hz"),
        )
    # A limit at half a common rate is meant to admit recordings at that rate, with their roll-off.
    is_flat = top_hz == max_hz and 2 * top_hz not in (rate_hz, *_COMMON_RATES_HZ)
    return rate_hz, top_hz, top_hz if is_flat else float(round(_FLAT_FRACTION * top_hz))
