"""Samples the training windows of a sliding-window network, equally many for each class and for background."""

import math
from collections.abc import Callable, Sequence
from itertools import pairwise

import numpy as np

from machinear.core import Array, InputError, Remedy
from machinear.dsp.buffer import SampleBuffer
from machinear.dsp.quality import is_dead
from machinear.features.robot import COLUMNS, MAX_HOP, MIN_HOP, Spectrogram, WindowStatistics
from machinear.io.annotations.dataset import LabelledSpan
from machinear.io.clips import Clip
from machinear.io.parallel import map_clips
from machinear.io.recordings import Reader
from machinear.tasks.networks.recipe import VALIDATION_FRACTION, choose_validation_mask
from machinear.tasks.segmentation.framing import TrainingData
from machinear.tasks.segmentation.sliding_window import BACKGROUND, STRIDE
from machinear.tasks.splits import factorize, make_grouped_split

_SHORT_EVENT_PERCENTILE = 5  # The window fits short events, ignoring a few outliers.
_MIN_BLOCK_COUNT = 10  # So that one block can be the validation set.
_MAX_BLOCK_S = 120  # A block is read into memory whole.
_MIN_WINDOW_COUNT = 8  # Batch normalization needs several examples.


def choose_hop_length(data: Sequence[LabelledSpan], rate_hz: int, window_s: float | None) -> int:
    """Return the power-of-two hop, in samples, whose window is nearest to `window_s` or to the shortest events."""
    durations_s = [event.end_s - event.start_s for span in data for event in span.events]
    hop = (window_s or np.percentile(durations_s, _SHORT_EVENT_PERCENTILE)) * rate_hz / (COLUMNS - 1)
    return 1 << round(math.log2(np.clip(hop, MIN_HOP, MAX_HOP)))


class TrainingWindows:
    """Random windows for training, and `VALIDATION_FRACTION` as many for validation.

    The sound is cut into blocks that no window crosses, so the two sets have no sample in common.

    Args:
        count: The number of training windows; None is one for every two frames, up to `max_count`.
    """

    def __init__(
        self, training: TrainingData, extractor: Spectrogram | WindowStatistics, count: int | None, max_count: int
    ) -> None:
        self._training = training
        self._extractor = extractor
        total_s = sum(span.duration_s for span in training.data)
        count = count or min(max_count, max(_MIN_WINDOW_COUNT, round(total_s / extractor.hop_s / 2)))
        self._blocks = _split_blocks(training.data, min(total_s / _MIN_BLOCK_COUNT, _MAX_BLOCK_S))
        self._intervals = [_list_intervals(block, training.classes) for block in self._blocks]
        has_class = np.array([np.isin(range(1 + len(training.classes)), outputs) for *_, outputs in self._intervals])
        groups = factorize([block.group for block in self._blocks])
        sources = factorize([block.source for block in self._blocks])
        split = make_grouped_split(np.zeros(len(has_class), int), groups, sources)
        self._is_validation = choose_validation_mask(has_class, split)
        self._centres_s: list[list[float]] = [[] for _ in self._blocks]
        rng = np.random.default_rng(training.seed)
        self._sample_centres(np.flatnonzero(~self._is_validation), count, rng)
        self._sample_centres(np.flatnonzero(self._is_validation), count * VALIDATION_FRACTION, rng)

    def _sample_centres(self, block_indices: Array, count: float, rng: np.random.Generator) -> None:
        """Draw `count` window centres in these blocks, stratified over the total duration of each class."""
        block_of_interval = np.repeat(block_indices, [self._intervals[index].shape[1] for index in block_indices])
        starts_s, ends_s, outputs = np.hstack([self._intervals[index] for index in block_indices])
        count_per_class = math.ceil(count / len(np.unique(outputs)))
        for output in np.unique(outputs):
            intervals = np.flatnonzero(outputs == output)
            cumulative_s = np.cumsum(ends_s[intervals] - starts_s[intervals])
            offsets_s = (np.arange(count_per_class) + rng.random(count_per_class)) / count_per_class * cumulative_s[-1]
            for offset_s, index in zip(offsets_s, np.searchsorted(cumulative_s, offsets_s)):
                centre_s = ends_s[intervals[index]] - (cumulative_s[index] - offset_s)
                self._centres_s[block_of_interval[intervals[index]]].append(centre_s)

    def extract_examples(self, extract: Callable[[Array, int], Array]) -> tuple[Array, Array, Array]:
        """Return ``extract(samples, rate_hz)`` of each non-silent window, the targets, and the validation mask."""
        centres_by_clip = {block.clip: centres_s for block, centres_s in zip(self._blocks, self._centres_s)}

        def extract_clip(reader: Reader, clip: Clip) -> list[tuple[float, Array]]:
            size = self._extractor.get_window_size(reader.rate_hz)
            buffer = SampleBuffer()
            buffer.append(clip.read_samples(reader))
            windows = []
            for centre_s in centres_by_clip[clip]:
                start = int((centre_s - clip.start_s) * reader.rate_hz) - size // 2
                samples = buffer.read_range_reflected(start, start + size)
                if not is_dead(samples):
                    windows.append((centre_s, extract(samples, reader.rate_hz)))
            return windows

        block_indices = [index for index, block in enumerate(self._blocks) if centres_by_clip[block.clip]]
        clips = [self._blocks[index].clip for index in block_indices]
        results = map_clips(extract_clip, clips, channel=self._training.channel, jobs=self._training.jobs)
        examples = [
            (features, self._compute_target(block_indices[index], centre_s), self._is_validation[block_indices[index]])
            for index, windows in results
            for centre_s, features in windows
        ]
        if not 0 < sum(is_validation for *_, is_validation in examples) < len(examples) - 1:
            remedy = Remedy("Choose another channel with {option}.", "--channel")
            raise InputError(f"{self._training.data[0].name} is silent where it is labelled.", remedy)
        inputs, targets, validation_mask = map(np.array, zip(*examples))
        return inputs, targets, validation_mask

    def _compute_target(self, block_index: int, centre_s: float) -> Array:
        """Return each class's fraction of the time within one stride of the centre, which encodes event edges."""
        starts_s, ends_s, outputs = self._intervals[block_index]
        radius_s = STRIDE * self._extractor.hop_s
        overlaps_s = (np.minimum(ends_s, centre_s + radius_s) - np.maximum(starts_s, centre_s - radius_s)).clip(0)
        return np.bincount(outputs.astype(int), overlaps_s / overlaps_s.sum(), 1 + len(self._training.classes))


def _split_blocks(data: Sequence[LabelledSpan], block_s: float) -> list[LabelledSpan]:
    blocks = []
    for span in data:
        edges_s = np.linspace(span.start_s, span.end_s, 1 + max(1, round(span.duration_s / block_s))).tolist()
        blocks += [span.crop(start_s, end_s) for start_s, end_s in pairwise(edges_s) if end_s > start_s]
    return blocks


def _list_intervals(block: LabelledSpan, classes: tuple[str, ...]) -> Array:
    """Return the start, end and network output index of each event and gap, shape ``(3, intervals)``."""
    edges_s = [block.start_s]
    outputs = [BACKGROUND]
    for event in block.events:
        edges_s += [event.start_s, event.end_s]
        outputs += [1 + classes.index(event.label), BACKGROUND]
    intervals = np.array([edges_s, [*edges_s[1:], block.end_s], outputs])
    return intervals[:, intervals[1] > intervals[0]]
