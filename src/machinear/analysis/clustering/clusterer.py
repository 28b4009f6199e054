"""Clustering of one set of rows. Clusters are fitted to a bounded sample, and other rows are assigned in batches."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from itertools import batched, islice

import numpy as np

from machinear.analysis.clustering.descriptors import choose_fft_size
from machinear.analysis.clustering.embedding import Features, Sample, fit_speed_correction
from machinear.analysis.clustering.partition import OutlierDetector, choose_cluster_count
from machinear.analysis.clustering.recipes import ClusteringRecipe, Descriptor
from machinear.analysis.clustering.results import Clustering, Group
from machinear.core import UNKNOWN, Array, Span, feedback
from machinear.dsp.quality import is_dead
from machinear.dsp.spectra import get_window, resample
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.parallel import map_clips, map_in_order
from machinear.io.recordings import Reader

MAX_SAMPLE_EVENTS = 2500
"""Events to which the clusters are fitted. The cost of spectral clustering is cubic in it."""

# Events that tune the descriptor. In a large table many events share a background, so it must be known better.
_MIN_TUNING_EVENTS = 64
_MAX_TUNING_EVENTS = 160
_MIN_GAPS = 4  # Fewer do not characterize the background.
_BATCH_EVENTS = 1024  # Bounds the memory for features.
_TYPICAL_COUNT = 5  # Enough to identify a cluster by ear.
_MAX_EXCERPT_SAMPLES = 1 << 18  # Bounds the memory for one event.
_EXCERPT_PIECES = 16  # A longer event is sampled in this many pieces.
_MIN_TONE_WEIGHT = 0.25  # With less, the band of the tones does not explain the clusters.


@dataclass(frozen=True, slots=True, eq=False)
class _Excerpt:
    """An event's samples, shape ``(pieces, samples)``: all of them, or evenly spaced pieces of a long event."""

    pieces: Array
    rate_hz: int
    duration_s: float

    def resample_to(self, rate_hz: int) -> Array:
        return resample(self.pieces, self.rate_hz, rate_hz)


@dataclass(frozen=True, slots=True, eq=False)
class _TuningSet:
    """Some events by row index, and background alone in the shapes of the first of them."""

    events: dict[int, Array]
    backgrounds: list[Array]
    rate_hz: int


@dataclass(frozen=True, slots=True, eq=False)
class Clusterer:
    """Clusters subsets of `clips`.

    Attributes:
        gaps: The background just before a clip, by the clip's index.
        rpm: The speed during each clip, or NaN.
        uses_duration: Whether each clip's duration is a feature.
        cluster_count: None chooses it from the data.
    """

    clips: list[Clip]
    gaps: dict[int, Span]
    rpm: Array
    uses_duration: Array
    recipe: ClusteringRecipe
    cluster_count: int | None
    channel: Channel
    seed: int
    jobs: int | None

    def __call__(self, name: str, members: Array) -> Clustering | None:
        """Return the clusters of the clips at the indices `members`, or None if all are silent or unreadable."""
        member_count = len(members)
        members = np.random.default_rng(self.seed).permutation(members)
        tuning_count = int(np.clip(member_count // 6, _MIN_TUNING_EVENTS, _MAX_TUNING_EVENTS))
        for offset in range(0, member_count, tuning_count):
            tuning = self._read_tuning_set(members[offset:], tuning_count)
            if tuning:
                members = members[offset:]
                break
        else:
            return None
        descriptor = self.recipe.tune(list(tuning.events.values()), tuning.backgrounds, tuning.rate_hz)
        [(sample, features)] = self._iter_features(name, descriptor, members[:MAX_SAMPLE_EVENTS], MAX_SAMPLE_EVENTS)
        remove_speed = fit_speed_correction(features, self.rpm[sample])
        controls = self._extract_controls(descriptor, tuning, sample, features)
        features = remove_speed(features, self.rpm[sample])
        embedding = self.recipe.embed(Sample(features, self.rpm[sample], *controls), self.seed)
        points, coordinates = embedding(features)
        detector = OutlierDetector(coordinates)
        is_inlier = (detector.training_scores == 0) | (len(sample) <= 2 * (self.cluster_count or 0))
        partitioner = self.recipe.partitioner
        count = self.cluster_count or choose_cluster_count(partitioner, embedding, coordinates[is_inlier], self.seed)
        count = min(count, int(is_inlier.sum()))
        partition = partitioner(points[is_inlier], count, self.seed)(count)

        sample_scores = np.where(is_inlier, 0, detector.training_scores)
        batches = [(sample, partition(points), partition.compute_distances(points), sample_scores)]
        others = members[MAX_SAMPLE_EVENTS:]
        for indices, batch in self._iter_features(name, descriptor, others, _BATCH_EVENTS, embedding.weights):
            vectors, coordinates = embedding(remove_speed(batch, self.rpm[indices]))
            batches.append((indices, partition(vectors), partition.compute_distances(vectors), detector(coordinates)))
        indices, labels, distances, scores = map(np.concatenate, zip(*batches))
        groups = _make_groups(name, *(column[scores == 0] for column in (indices, labels, distances)))
        if self.cluster_count and len(groups) < self.cluster_count:
            feedback.note(
                f"'{name}' has too few different sounds for {self.cluster_count} groups, and got {len(groups)}."
            )
        if len(indices) < member_count:
            skipped = member_count - len(indices)
            feedback.note(f"{skipped} of the sounds in '{name}' are silent or unread; their cluster is '{UNKNOWN}'.")
        outliers = indices[np.argsort(-scores)[: np.count_nonzero(scores)]].tolist()
        band_hz = descriptor.narrow_band_hz() if embedding.weights.get("tones", 0) > _MIN_TONE_WEIGHT else None
        return Clustering(name, groups, outliers, embedding.weights, band_hz, sample, points)

    def _read_tuning_set(self, members: Array, count: int) -> _TuningSet | None:
        """Read the first `count` events, and as many gaps. Return None if none of those events has sound."""
        indices = members[:count].tolist()
        clips = [self.clips[index] for index in indices]
        if self.recipe.uses_background:
            gap_indices = islice((index for index in members.tolist() if index in self.gaps), count)
            clips += [Clip(self.clips[index].source, *self.gaps[index]) for index in gap_indices]
        with feedback.use_listener(feedback.Collector()) as collector:  # The full pass reports each failure once.
            results = map_clips(_read_excerpt, clips, channel=self.channel, jobs=self.jobs)
            excerpts = sorted((position, excerpt) for position, excerpt in results if excerpt)
        events = {indices[position]: excerpt for position, excerpt in excerpts if position < len(indices)}
        if not events:
            collector.forward_messages()
            return None
        rate_hz = min(excerpt.rate_hz for excerpt in events.values())
        max_rate_hz = max(excerpt.rate_hz for excerpt in events.values())
        if rate_hz < max_rate_hz:
            feedback.note(f"The rates run from {rate_hz} to {max_rate_hz} Hz, so all is compared at {rate_hz} Hz.")
        samples = [excerpt.resample_to(rate_hz) for excerpt in events.values()]
        fft_size = choose_fft_size(samples)
        gaps = [excerpt.resample_to(rate_hz) for _, excerpt in excerpts[len(events) :]]
        gaps = [gap for gap in gaps if gap.shape[1] >= fft_size]
        has_background = min(len(gaps), len(samples)) >= _MIN_GAPS
        backgrounds = _splice_backgrounds(gaps, samples[: len(gaps)], fft_size // 4) if has_background else []
        return _TuningSet(dict(zip(events, samples)), backgrounds, rate_hz)

    def _extract_controls(
        self, descriptor: Descriptor, tuning: _TuningSet, sample: Array, features: Features
    ) -> list[Features]:
        """Return the `backgrounds`, `before` and `after` features of a `Sample`, or nothing without background."""
        positions = {index: position for position, index in enumerate(sample.tolist())}
        backgrounds = {index: sound for index, sound in zip(tuning.events, tuning.backgrounds) if index in positions}
        if not backgrounds:
            return []

        def extract_pair(index: int) -> tuple[Features, Features]:
            clip = self.clips[index]
            duration_s = (clip.end_s or 0) - clip.start_s if self.uses_duration[index] else 1.0
            mixture = tuning.events[index] + backgrounds[index]
            return descriptor(backgrounds[index], duration_s), descriptor(mixture, duration_s)

        alone, mixed = zip(*map_in_order(extract_pair, backgrounds, self.jobs))
        rows = [positions[index] for index in backgrounds]
        before = {name: values[rows] for name, values in features.items()}
        return [_stack_features(alone), before, _stack_features(mixed)]

    def _iter_features(
        self, name: str, descriptor: Descriptor, members: Array, batch_size: int, sets: Collection[str] | None = None
    ) -> Iterator[tuple[Array, Features]]:
        """Yield the indices and features of the `members` that have sound, in batches."""
        members = np.sort(members)
        clips = [self.clips[index] for index in members]
        timed_clip_ids = {id(self.clips[index]) for index in members[self.uses_duration[members]]}

        def extract_features(reader: Reader, clip: Clip) -> Features | None:
            excerpt = _read_excerpt(reader, clip)
            if excerpt is None:
                return None
            duration_s = excerpt.duration_s if id(clip) in timed_clip_ids else 1.0
            return descriptor(excerpt.resample_to(descriptor.rate_hz), duration_s, sets)

        title = f"Listening to '{name}'"
        results = map_clips(extract_features, clips, channel=self.channel, jobs=self.jobs, title=title)
        for batch in batched(results, batch_size, strict=False):
            positions, features = zip(*batch)
            yield members[list(positions)], _stack_features(features)


def _read_excerpt(reader: Reader, clip: Clip) -> _Excerpt | None:
    """Return at most `_MAX_EXCERPT_SAMPLES` of `clip`, or None if it is silent."""
    rate_hz = reader.rate_hz
    end_s = clip.end_s
    if end_s is None and (reader.header_frame_count is None or reader.header_frame_count > _MAX_EXCERPT_SAMPLES):
        end_s = reader.count_frames() / rate_hz
    if end_s is None or (end_s - clip.start_s) * rate_hz <= _MAX_EXCERPT_SAMPLES:
        samples = clip.read_samples(reader)
        excerpt = _Excerpt(samples[None], rate_hz, len(samples) / rate_hz)
    else:
        piece_s = _MAX_EXCERPT_SAMPLES / _EXCERPT_PIECES / rate_hz
        starts_s = np.linspace(clip.start_s, end_s - piece_s, _EXCERPT_PIECES)
        pieces = [Clip(clip.source, start_s, start_s + piece_s).read_samples(reader) for start_s in starts_s]
        length = min(map(len, pieces))
        excerpt = _Excerpt(np.array([piece[:length] for piece in pieces]), rate_hz, end_s - clip.start_s)
    return None if is_dead(excerpt.pieces).all() else excerpt


def _splice_backgrounds(gaps: Sequence[Array], events: Sequence[Array], fade_samples: int) -> list[Array]:
    """Return background alone in the shape of each of `events`, from `gaps` joined by equal-power cross-fades."""
    fade_in = np.sqrt(get_window(2 * fade_samples)[:fade_samples])
    fade_out = np.sqrt(1 - fade_in**2)
    pieces = [piece - piece.mean() for gap in gaps for piece in gap]
    parts = []
    for previous, piece in zip([pieces[-1], *pieces], pieces):
        parts.append(previous[-fade_samples:] * fade_out + piece[:fade_samples] * fade_in)
        parts.append(piece[fade_samples:-fade_samples])
    loop = np.concatenate(parts)
    starts = np.arange(len(events)) * len(loop) // len(events)
    loop = np.resize(loop, len(loop) + max(event.size for event in events))
    return [loop[start : start + event.size].reshape(event.shape) for start, event in zip(starts, events)]


def _stack_features(items: Sequence[Features]) -> Features:
    return {name: np.array([item[name] for item in items]) for name in items[0]}


def _make_groups(name: str, indices: Array, labels: Array, distances: Array) -> list[Group]:
    """Return a group for each label, numbered from the largest."""
    clusters = [np.flatnonzero(labels == label) for label in np.unique(labels)]
    clusters.sort(key=lambda cluster: (-len(cluster), indices[cluster].min()))
    groups = []
    for rank, cluster in enumerate(clusters, 1):
        typical = cluster[np.argsort(distances[cluster])[:_TYPICAL_COUNT]]
        groups.append(Group(f"{name}-{rank}", sorted(indices[cluster].tolist()), indices[typical].tolist()))
    return groups
