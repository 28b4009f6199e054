"""The default segmenter's recipe."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from machinear.core import Array, InputError
from machinear.io.annotations.dataset import LabelledSpan
from machinear.io.clips import Clip
from machinear.io.parallel import map_clips
from machinear.io.recordings import Reader
from machinear.tasks.base import Recipe
from machinear.tasks.segmentation.augmentation import UNTAGGED, Augmenter, Frames
from machinear.tasks.segmentation.features import TILE, Framer, Framing
from machinear.tasks.segmentation.frame_model import FrameSegmenter
from machinear.tasks.segmentation.framing import TrainingData, are_events_impulsive, choose_framing, choose_hop_s
from machinear.tasks.segmentation.tagging import PARTS, ViterbiDecoder, assign_parts
from machinear.tasks.segmentation.training import fit_event_classifier, interleave_items, train_tagger

_PIECE_FRAMES = 4096  # The unit in which a large training set is subsampled.
_MAX_EVENT_PIECE_FRAMES = 300_000  # About 115 MB at 96 bands.
_MAX_BACKGROUND_PIECE_FRAMES = 40_000  # Pieces with events contain background too.
_PADDING_FRAMES = 8  # Covers the event classifier's context at the ends of a piece.
_MAX_EDGE_FRAMES = 6  # The onset and offset of a long event stay short.
_MAX_CHAIN_STATES = 32  # For each class; bounds the cost of decoding.
_SETTING_RANGES: dict[str, tuple[float, float]] = {
    "hop_s": (0.0005, 60),
    "bands": (4, 512),
    "width": (4, 512),
    "depth": (1, 8),
    "steps": (1, 10**6),
    "penalty": (0, 1000),
}


@dataclass(frozen=True)
class FrameSegmenterRecipe(Recipe):
    """Band levels, a small convolutional frame tagger, Viterbi decoding, and a classifier of whole events.

    Attributes:
        hop_s: The time between frames; None derives it from the event durations.
        bands: The maximum number of frequency bands.
        width: The tagger's channel count.
        depth: Its convolutions, which cover ``2 ** depth - 1`` frames to each side. None is 5, or 6 for clicks.
        steps: Its training steps; None derives them from the numbers of events and classes.
        penalty: The log odds against starting an event. Raise it for fewer false positives.
    """

    hop_s: float | None = None
    bands: int = 96
    width: int = 48
    depth: int | None = None
    steps: int | None = None
    penalty: float = 4.0

    def __post_init__(self) -> None:
        require_setting_ranges(self, _SETTING_RANGES)

    def fit(self, training: TrainingData) -> tuple[FrameSegmenter, int, float]:
        """Return the `method`, `rate_hz` and `max_hz` of a `SegmenterModel`."""
        rng = np.random.default_rng(training.seed)
        class_count = len(training.classes)
        # Clicks differ within milliseconds, so they get twice the frame rate, receptive field and steps.
        oversampling = 2 if not self.hop_s and are_events_impulsive(training) else 1
        hop_s = self.hop_s or choose_hop_s(training.data, oversampling)
        training = replace(training, data=_sample_pieces(training.data, hop_s, rng))
        framing = choose_framing(training, hop_s, self.bands, rng)
        frames = _load_frames(training, framing)
        steps = self.steps or int(np.clip(7 * oversampling * np.sqrt(class_count * len(frames.events)), 160, 600))
        augmenter = Augmenter(frames, rng)
        classifier = fit_event_classifier(frames, augmenter, class_count, rng)
        tagger = train_tagger(frames, augmenter, class_count, self.width, self.depth or 4 + oversampling, steps, rng)
        decoder = ViterbiDecoder(_choose_min_frames(frames, class_count), self.penalty)
        method = FrameSegmenter(framing, tagger, decoder, classifier, has_reject_output=True)
        return method, framing.rate_hz, float(framing.edges_hz[-1])


def require_setting_ranges(recipe: Recipe, ranges: dict[str, tuple[float, float]]) -> None:
    """Raise `InputError` unless each named setting of `recipe` is None or in its inclusive range."""
    for name, (low, high) in ranges.items():
        value = getattr(recipe, name)
        if value is not None and not low <= value <= high:
            raise InputError(f"The setting {name} must be from {low} to {high}, got {value}.")


def _sample_pieces(data: Sequence[LabelledSpan], hop_s: float, rng: np.random.Generator) -> list[LabelledSpan]:
    """Split the spans between events, and select pieces round-robin by class up to the frame limits."""
    pieces = [piece for span in data for piece in span.split(_PIECE_FRAMES * hop_s)]
    indices_by_label: dict[str | None, list[int]] = defaultdict(list)
    for index in rng.permutation(len(pieces)).tolist():
        for label in dict.fromkeys(event.label for event in pieces[index].events) or [None]:
            indices_by_label[label].append(index)

    def take_prefix(indices: list[int], max_frames: int, min_count: int) -> list[int]:
        count = int(np.searchsorted(np.cumsum([pieces[index].duration_s for index in indices]), max_frames * hop_s))
        return indices[: max(min_count, count)]

    selected = take_prefix(indices_by_label.pop(None, []), _MAX_BACKGROUND_PIECE_FRAMES, 1)
    with_events = list(dict.fromkeys(interleave_items(indices_by_label.values())))
    selected += take_prefix(with_events, _MAX_EVENT_PIECE_FRAMES, len(indices_by_label))
    return [pieces[index] for index in sorted(selected)]


def _read_levels(framing: Framing, reader: Reader, clip: Clip) -> tuple[int, Array]:
    """Return the index of the clip's first frame, and its levels."""
    first = round(clip.start_s / framing.hop_s)
    stop = round((clip.end_s or 0) / framing.hop_s)
    framer = Framer(framing, reader.rate_hz, first // TILE * TILE)
    blocks = reader.iter_blocks(framer.first_sample, round((stop + 2) * framing.hop_s * reader.rate_hz))
    levels = np.concatenate([*map(framer.feed, blocks), framer.finish()])
    return first, levels[first % TILE :][: max(1, stop - first)]


def _load_frames(training: TrainingData, framing: Framing) -> Frames:
    all_levels = []
    all_tags = []
    events = []
    offset = _PADDING_FRAMES
    clips = [piece.clip for piece in training.data]
    results = map_clips(partial(_read_levels, framing), clips, channel=training.channel, jobs=training.jobs)
    for index, (first, levels) in results:
        if not len(levels):
            continue
        tags = np.zeros(len(levels), np.intp)
        for event in training.data[index].events:
            start = round(event.start_s / framing.hop_s) - first
            stop = min(len(tags), max(start + 1, round(event.end_s / framing.hop_s) - first))
            if start < stop:
                class_index = training.classes.index(event.label)
                parts = assign_parts(stop - start, min((stop - start) / PARTS, _MAX_EDGE_FRAMES))
                tags[start:stop] = 1 + PARTS * class_index + parts
                events.append((offset + start, offset + stop, class_index))
        all_levels.append(np.pad(levels, ((_PADDING_FRAMES, _PADDING_FRAMES), (0, 0)), "symmetric"))
        all_tags.append(np.pad(tags, _PADDING_FRAMES, constant_values=UNTAGGED))
        offset += len(all_tags[-1])
    if not events:
        raise InputError("None of the labelled events could be read.")
    return Frames(np.concatenate(all_levels), np.concatenate(all_tags), np.array(events), framing)


def _choose_min_frames(frames: Frames, class_count: int) -> tuple[int, ...]:
    """Return each class's minimum duration: 60% of the 5th percentile of its training events."""
    starts, stops, classes = frames.events.T
    lengths = [
        np.percentile((stops - starts)[classes == index], 5) if index in classes else 0 for index in range(class_count)
    ]
    return tuple(int(np.clip(0.6 * length, PARTS, _MAX_CHAIN_STATES)) for length in lengths)
