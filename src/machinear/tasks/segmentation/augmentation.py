"""Training batches for the tagger: augmented labelled frames, and synthetic sounds that are not events."""

from dataclasses import dataclass

import numpy as np

from machinear.core import Array
from machinear.tasks.segmentation.event_model import LOG_POWER_PER_DB
from machinear.tasks.segmentation.features import Framing
from machinear.tasks.segmentation.tagging import PARTS

UNTAGGED = -2
"""The tag of padding frames, which the loss ignores."""

_REJECT = -1  # Indexes the tagger's last output.
_SEQUENCE_FRAMES = 256  # Several receptive fields.
_SEQUENCES_PER_BATCH = 3
_NEGATIVES_PER_BATCH = 4  # Of `_CROP_FRAMES` each, so a quarter of the batch.
_CROP_FRAMES = 64  # About one receptive field.
_LONG_EVENT_FRAMES = 256  # Only a longer event may be cut in its middle.
_GAIN_DEVIATION_DB = 6.0  # Covers a change of distance or gain.
_EQUALIZER_DEVIATIONS_DB = (3.0, 1.5, 1.5, 1.5)  # Cosine terms over the bands; they cover another microphone.
_LOG_TEMPO_DEVIATION = 0.08  # Covers the usual variation in machine speed.
_SYNTHETIC_NOISE_PROBABILITY = 0.25
_BACKGROUND_NOISE_PROBABILITY = 0.5
_DROPOUT_PROBABILITY = 0.05  # Of digital silence in a sequence, as from a disconnected input.
_SPECTRUM_TERMS = 24  # Cosine terms in a synthetic spectrum.
_NOISE_TABLE_FRAMES = 1024  # Drawn once, because gamma variates are slow.
_MAX_QUANTILE_FRAMES = 512  # Enough to estimate a quartile.


@dataclass(frozen=True, eq=False)
class Frames:
    """All training frames, concatenated.

    Attributes:
        levels: In dB, shape ``(frames, bands)``.
        tags: Shape ``(frames,)``.
        events: The start frame, stop frame and class index of each event, shape ``(events, 3)``.
    """

    levels: Array
    tags: Array
    events: Array
    framing: Framing


class NegativeSampler:
    """Synthesizes the band power of machines, voices, whistles and impacts at about the level of the events.

    Args:
        event_levels: The mean level of event frames in each band, in dB.
        event_frames: The median event duration.
    """

    def __init__(self, framing: Framing, event_levels: Array, event_frames: int, rng: np.random.Generator) -> None:
        self._event_levels = event_levels
        self._event_frames = event_frames
        self._rng = rng
        self._bin_hz = framing.rate_hz / framing.size
        self._edges_hz = framing.edges_hz
        self._white_levels = framing.silence - framing.silence.mean() + event_levels.mean()
        self._band_positions = np.linspace(0, 1, framing.bands, dtype=np.float32)
        self._cosines = np.cos(np.pi * np.outer(np.arange(1, _SPECTRUM_TERMS + 1), self._band_positions))
        # The power of noise in a band is gamma-distributed, with one degree for each independent bin.
        degrees = np.clip(framing.windows * np.diff(framing.edges_hz) / self._bin_hz / 1.5, 1, 100)
        self._noise_table = rng.gamma(degrees, 1 / degrees, (_NOISE_TABLE_FRAMES, framing.bands)).astype(np.float32)

    def draw_stationary(self, frame_count: int) -> Array:
        """Return noise, often with tones or amplitude modulation, shape ``(frame_count, bands)``."""
        rng = self._rng
        power = self._draw_spectrum() * self._draw_noise(frame_count)
        if rng.random() < 0.6:
            has_tone = rng.random(len(self._band_positions)) < rng.uniform(0.02, 0.3)
            power += power.mean(axis=0) * has_tone * 10 ** rng.uniform(0, 2.5, len(has_tone))
        if rng.random() < 0.6:
            modulation = np.sin(np.arange(frame_count) * np.exp(rng.uniform(-3.5, 1)) + rng.uniform(0, 7))
            power *= 10 ** (rng.uniform(0, 0.8) * modulation[:, None] * self._draw_gaussian())
        return power

    def draw_transients(self, frame_count: int) -> Array:
        """Return short sounds with silence between them, shape ``(frame_count, bands)``."""
        rng = self._rng
        power = np.zeros((frame_count, len(self._band_positions)))
        start = int(rng.integers(min(self._event_frames, frame_count // 2)))
        spectrum = self._draw_spectrum()
        is_harmonic = rng.random() < 0.5
        while start < frame_count:
            length = max(2, round(self._event_frames * np.exp(rng.normal(0, 0.7))))
            time = np.arange(1, min(length, frame_count - start) + 1)[:, None] * (1 / (length + 1))
            envelope = np.minimum(1, np.minimum(time, 1 - time) / rng.uniform(0.01, 0.5)) ** 4
            envelope *= 10 ** (-time * max(0, rng.normal(0.5, 2)))
            sound = spectrum * 10 ** (3 * (self._draw_gaussian() - 0.5)) * self._draw_noise(len(time))
            if is_harmonic:
                sound *= self._draw_harmonic_comb(time)
            power[start : start + length] = envelope * sound
            start += length + int(rng.exponential(self._event_frames / 2))
        return power

    def _draw_noise(self, frame_count: int) -> Array:
        return _draw_cyclic_slice(self._noise_table, frame_count, self._rng)

    def _draw_gaussian(self) -> Array:
        return np.exp(-np.square((self._band_positions - self._rng.random()) / np.exp(self._rng.uniform(-3, 0.5))))

    def _draw_spectrum(self) -> Array:
        rng = self._rng
        event_weight = rng.random()
        amplitudes_db = rng.normal(0, 10, _SPECTRUM_TERMS) / np.arange(1, _SPECTRUM_TERMS + 1) ** 0.8
        amplitudes_db[0] += rng.uniform(0, 20) * (1 - event_weight)
        levels = event_weight * self._event_levels + (1 - event_weight) * self._white_levels
        return 10 ** ((levels + amplitudes_db @ self._cosines) / 10)

    def _draw_harmonic_comb(self, time: Array) -> Array:
        """Return each band's gain for the harmonics of a gliding tone. `time` is in (0, 1), shape ``(frames, 1)``."""
        rng = self._rng
        initial_hz = np.exp(rng.uniform(np.log(1.5 * self._bin_hz), np.log(self._edges_hz[-1] / 3)))
        pitch_hz = initial_hz * np.exp(rng.normal(0, 0.15) * time + rng.normal(0, 0.1) * np.sin(7 * time))
        lower_count = np.floor((self._edges_hz[:-1] - self._bin_hz / 2).clip(0) / pitch_hz)
        harmonic_count = np.floor((self._edges_hz[1:] + self._bin_hz / 2) / pitch_hz) - lower_count
        return 10 ** rng.uniform(-3, -1) + harmonic_count * pitch_hz / (np.diff(self._edges_hz) + self._bin_hz)


class Augmenter:
    """Splices events and background in random order, with random tempo, gain, equalization and noise."""

    def __init__(self, frames: Frames, rng: np.random.Generator) -> None:
        self._frames = frames
        self._rng = rng
        self._silence = frames.framing.silence
        starts, stops, classes = frames.events.T
        can_splice = frames.tags <= 0
        can_splice[starts] = True
        for start, stop in zip(starts, stops):
            can_splice[start + _CROP_FRAMES : max(0, stop - _CROP_FRAMES)] = stop - start > _LONG_EVENT_FRAMES
        self._splice_points = np.r_[0, np.flatnonzero(can_splice), len(can_splice)]
        self._boundaries = np.r_[starts, stops]
        weights = np.tile(np.bincount(classes)[classes] ** -0.5, 2)  # Oversamples rare classes.
        self._boundary_cdf = np.cumsum(weights) / weights.sum()
        self._background_indices = np.flatnonzero(frames.tags == 0)
        self._cosines = np.cos(np.outer(np.arange(1, 5), np.linspace(0, np.pi, frames.levels.shape[1])))
        event_levels = frames.levels[frames.tags > 0].mean(axis=0)
        self._negatives = NegativeSampler(frames.framing, event_levels, int(np.median(stops - starts)), rng)
        noises = [self._negatives.draw_stationary(_SEQUENCE_FRAMES // 2) for _ in range(24)]
        noises += [self._negatives.draw_transients(_SEQUENCE_FRAMES) for _ in range(16)]
        salient_bands = _find_salient_bands(frames)
        self._noises = [_convert_to_db(noise) + _compute_masking_gain_db(salient_bands, noise) for noise in noises]

    def draw_batch(self) -> tuple[Array, Array]:
        """Return levels in dB, shape ``(frames, bands)``, and the tag of each frame."""
        sequences = [self._draw_sequence() for _ in range(_SEQUENCES_PER_BATCH)]
        sequences += [self._draw_negative(_CROP_FRAMES) for _ in range(_NEGATIVES_PER_BATCH)]
        levels, tags = zip(*sequences)
        return np.concatenate(levels), np.concatenate(tags)

    def perturb_levels(self, levels: Array) -> Array:
        """Return `levels` with random added noise, gain and equalization."""
        rng = self._rng
        draw = rng.random()
        if draw < _SYNTHETIC_NOISE_PROBABILITY:
            noise = _draw_cyclic_slice(self._noises[rng.integers(len(self._noises))], len(levels), rng)
            levels = _add_levels(levels, noise + np.float32(rng.uniform(-20, 0)))
        elif len(self._background_indices) and draw < _SYNTHETIC_NOISE_PROBABILITY + _BACKGROUND_NOISE_PROBABILITY:
            levels = _add_levels(levels, self._draw_background(len(levels)) + np.float32(rng.uniform(-10, 3)))
        return self._equalize_levels(levels)

    def _equalize_levels(self, levels: Array) -> Array:
        gain_db = self._rng.normal(0, _GAIN_DEVIATION_DB)
        gains_db = gain_db + self._rng.standard_normal(4) * _EQUALIZER_DEVIATIONS_DB @ self._cosines
        return np.maximum(levels + gains_db.astype(np.float32), self._silence)

    def _draw_background(self, frame_count: int) -> Array:
        return self._frames.levels[_draw_cyclic_slice(self._background_indices, frame_count, self._rng)]

    def _draw_negative(self, frame_count: int) -> tuple[Array, Array]:
        """Return levels and tags with no event: stationary noise, or transients over noise or real background."""
        rng = self._rng
        tags = np.full(frame_count, _REJECT)
        if rng.random() < 0.25:
            power = self._negatives.draw_stationary(frame_count) * 10 ** rng.uniform(-2.5, 2.5)
            return self._equalize_levels(_convert_to_db(power)), tags
        transients = self._negatives.draw_transients(frame_count) * 10 ** rng.normal(0.3, 0.8)
        if len(self._background_indices) and rng.random() < 0.5:
            background = _convert_to_power(self._draw_background(frame_count))
            tags[np.mean(transients > background, axis=1) < 0.05] = 0
        else:
            background = self._negatives.draw_stationary(frame_count) * 10 ** rng.uniform(-4, -0.5)
        return self._equalize_levels(_convert_to_db(background + transients)), tags

    def _draw_sequence(self) -> tuple[Array, Array]:
        rng = self._rng
        crops = [self._draw_crop()]
        while sum(map(len, crops)) < _SEQUENCE_FRAMES:
            crops.append(self._draw_crop())
        indices = np.concatenate(crops)
        indices = indices[rng.integers(len(indices) - _SEQUENCE_FRAMES + 1) :][:_SEQUENCE_FRAMES]
        levels = self.perturb_levels(self._frames.levels[indices])
        tags = self._frames.tags[indices]
        if rng.random() < _DROPOUT_PROBABILITY:
            start = rng.integers(_SEQUENCE_FRAMES)
            dropout = slice(start, start + rng.integers(_CROP_FRAMES // 2, 2 * _CROP_FRAMES))
            levels[dropout] = self._silence
            tags[dropout] = 0
        return levels, tags

    def _draw_crop(self) -> Array:
        """Return time-stretched frame indices between two splice points. Half of all crops hold an event boundary."""
        rng = self._rng
        if rng.random() < 0.5:
            offset = int(rng.integers(len(self._frames.tags)))
        else:
            boundary = self._boundaries[self._boundary_cdf[:-1].searchsorted(rng.random())]
            offset = max(0, int(boundary - rng.integers(_CROP_FRAMES)))
        first, last = self._splice_points.searchsorted([offset + 1, offset + _CROP_FRAMES])
        start = self._splice_points[first - 1]
        length = self._splice_points[min(last, len(self._splice_points) - 1)] - start
        frame_count = max(1, round(length * np.exp(rng.normal(0, _LOG_TEMPO_DEVIATION))))
        return start + ((np.arange(frame_count) + 0.5) * (length / frame_count)).astype(np.intp)


def _draw_cyclic_slice(values: Array, count: int, rng: np.random.Generator) -> Array:
    return values.take(rng.integers(len(values)) + np.arange(count), axis=0, mode="wrap")


def _find_salient_bands(frames: Frames) -> list[tuple[Array, Array]]:
    """Return, for each class, a mask of the bands in which it most exceeds the background, and its levels there."""
    classes = np.where(frames.tags < 0, UNTAGGED, (frames.tags - 1) // PARTS)  # Background becomes -1.
    quartiles = {}
    for class_index in np.unique(classes):
        levels = frames.levels[classes == class_index]
        quartiles[class_index] = np.quantile(levels[:: len(levels) // _MAX_QUANTILE_FRAMES + 1], 0.75, axis=0)
    salient_bands = []
    for class_index, levels in quartiles.items():
        if class_index >= 0:
            excess_db = levels - quartiles.get(-1, frames.framing.silence)
            mask = excess_db >= min(excess_db.max(), excess_db.max() / 2)
            salient_bands.append((mask, levels[mask]))
    return salient_bands


def _compute_masking_gain_db(salient_bands: list[tuple[Array, Array]], noise_power: Array) -> np.float32:
    """Return the lowest gain at which the noise masks half of the salient bands of some class."""
    noise_db = _convert_to_db(noise_power.mean(axis=0))
    return np.float32(min(np.median(levels - noise_db[mask]) for mask, levels in salient_bands))


def _add_levels(first_db: Array, second_db: Array) -> Array:
    return _convert_to_db(_convert_to_power(first_db) + _convert_to_power(second_db))


def _convert_to_power(levels: Array) -> Array:
    return np.exp(levels * LOG_POWER_PER_DB)


def _convert_to_db(power: Array) -> Array:
    return np.log(power.astype(np.float32, copy=False) + np.float32(1e-35)) / LOG_POWER_PER_DB
