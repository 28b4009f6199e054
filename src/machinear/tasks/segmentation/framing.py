"""Selection of the frame hop and the frequency bands from the labelled events."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from machinear.core import Array, InputError, Remedy, feedback
from machinear.dsp.quality import DEAD_DB, estimate_bandwidth_hz
from machinear.dsp.spectra import compute_mean_spectrum, find_fast_length, power_to_db
from machinear.io.annotations.dataset import LabelledSpan
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.parallel import map_clips
from machinear.io.recordings import Reader
from machinear.tasks.segmentation.data import group_durations, list_gaps
from machinear.tasks.segmentation.features import LOWEST_BIN, Framing

_FRAMES_PER_EVENT = 24  # A median event fits the tagger's receptive field.
_MIN_HOP_S = 0.001  # Bounds the frame rate.
_LONG_HOP_S = 0.1  # Above this the hop grows as a square root, since long events have equally sharp boundaries.
_MAX_STEP_S = 0.05  # A longer frame averages several FFT windows.
_MIN_WINDOW_S = 0.012  # Keeps some frequency resolution at short hops.
_FLOOR_DB = -80.0  # Relative to the mean power density.
_MAX_SAMPLED_CLIPS = 60  # For each class; enough for a median spectrum.
_SAMPLED_HOPS = 48  # The length of a sampled clip: two median events.
_RETAINED_CONTRAST = 0.9  # The fraction of each class's contrast that lies below the top band edge.

type _SpectraByLabel = dict[str | None, Array]  # The key None is background.


@dataclass(frozen=True)
class TrainingData:
    """The input of a recipe's `fit`: labelled spans, class labels and task options. A recipe may add `metadata`."""

    data: Sequence[LabelledSpan]
    classes: tuple[str, ...]
    max_hz: float | None
    channel: Channel
    seed: int
    jobs: int | None
    metadata: dict[str, Any] = field(default_factory=dict)


def choose_hop_s(data: Sequence[LabelledSpan], oversampling: int) -> float:
    """Return a hop that gives the median event 24 frames and each common class at least 8, times `oversampling`."""
    by_class = list(group_durations(data).values())
    min_count = min(3, max(map(len, by_class)))
    shortest_s = min(np.median(durations_s) for durations_s in by_class if len(durations_s) >= min_count)
    hop_s = float(min(np.median(np.concatenate(by_class)), 3 * shortest_s)) / _FRAMES_PER_EVENT
    return max(_MIN_HOP_S, min(hop_s, (hop_s * _LONG_HOP_S) ** 0.5) / oversampling)


def are_events_impulsive(training: TrainingData) -> bool:
    """Return whether most events last under 2 s, and have half of their energy in an eighth of their duration."""
    clips = [Clip(span.source, event.start_s, event.end_s) for span in training.data for event in span.events]
    short_clips = [clip for clip in clips if (clip.end_s or 0) - clip.start_s < 2]

    def is_impulsive(reader: Reader, clip: Clip) -> bool:
        # The first difference removes low-frequency noise, which would mask a click.
        energies = np.sort([part.sum() for part in np.array_split(np.diff(clip.read_samples(reader)) ** 2, 48)])
        return bool(energies[-6:].sum() > energies[:-6].sum())

    sample = short_clips[:: len(short_clips) // 32 + 1]
    with feedback.use_listener(feedback.ProgressOnlyListener()):
        flags = [flag for _, flag in map_clips(is_impulsive, sample, channel=training.channel, jobs=training.jobs)]
    return sum(flags) * len(short_clips) > len(flags) * len(clips) / 2


def choose_framing(training: TrainingData, hop_s: float, max_bands: int, rng: np.random.Generator) -> Framing:
    """Return frames of about `hop_s`, with bands that are dense where classes differ and end where none do."""
    rate_hz = min(span.rate_hz for span in training.data)
    windows = min(1024, int(np.ceil(hop_s / _MAX_STEP_S)))
    step = find_fast_length(max(1, round(hop_s / windows * rate_hz)))
    size = find_fast_length(max(32, 2 * step, min(4 * step, round(_MIN_WINDOW_S * rate_hz))))
    bins_hz = np.arange(size // 2 + 1) * rate_hz / size
    framing = Framing(rate_hz, step, size, windows, bins_hz[:2], 1.0)
    spectra = _sample_spectra(training, framing, rng)
    mean_spectrum = np.mean(np.concatenate(list(spectra.values())), axis=0)
    power = mean_spectrum[LOWEST_BIN:].sum()
    if power_to_db(power) < DEAD_DB:
        remedy = Remedy("Check the recording and {option}.", "--channel")
        raise InputError(f"{training.data[0].name} is silent where it is labelled.", remedy)
    floor = float(power) * 10 ** (_FLOOR_DB / 10) / (rate_hz / 2)
    low_hz = (LOWEST_BIN - 0.5) * bins_hz[1]
    limit_hz = min(training.max_hz or np.inf, rate_hz / 2)
    if limit_hz < bins_hz[LOWEST_BIN + 2]:
        remedy = Remedy(f"Set {{option}} to {bins_hz[LOWEST_BIN + 3]:.0f} or more.", "--max-hz")
        raise InputError(f"A bandwidth of {limit_hz:g} Hz is too low for events this short.", remedy)
    levels = {label: power_to_db(values + floor * bins_hz[1]) for label, values in spectra.items()}
    contrasts = _compute_contrasts(levels, (bins_hz > low_hz) & (bins_hz <= limit_hz))
    tops_hz = [
        1.1 * bins_hz[np.searchsorted(np.cumsum(contrast), _RETAINED_CONTRAST)]
        for contrast in contrasts
        if contrast.any()
    ]
    if len(tops_hz) < len(contrasts) or not tops_hz:
        resampled = np.interp(np.linspace(0, bins_hz[-1], 513), bins_hz, mean_spectrum)
        tops_hz.append(estimate_bandwidth_hz(resampled, rate_hz))
    top_hz = min(limit_hz, max(*tops_hz, limit_hz / 8, 16 * bins_hz[1]))
    total_contrast = np.sum([np.zeros_like(bins_hz), *contrasts], axis=0)
    return replace(framing, edges_hz=_allocate_bands(bins_hz, total_contrast, low_hz, top_hz, max_bands), floor=floor)


def _sample_spectra(training: TrainingData, framing: Framing, rng: np.random.Generator) -> _SpectraByLabel:
    """Return the power spectra of a sample of each class and of background, each of shape ``(clips, bins)``."""
    length_s = _SAMPLED_HOPS * framing.hop_s
    clips: dict[str | None, list[Clip]] = defaultdict(list)
    for span in training.data:
        for event in span.events:
            margin_s = max(0, event.end_s - event.start_s - length_s) / 2
            clips[event.label].append(Clip(span.source, event.start_s + margin_s, event.end_s - margin_s))
        for start_s, end_s in list_gaps(span, span.events):
            if end_s - start_s > length_s / 12:
                edges_s = np.linspace(start_s, end_s, 2 + min(8, int(2 * (end_s - start_s) / length_s)))
                clips[None] += [
                    Clip(span.source, low, min(high, low + length_s / 2)) for low, high in pairwise(edges_s)
                ]
    sample = [
        (label, candidates[index])
        for label, candidates in clips.items()
        for index in rng.permutation(len(candidates))[:_MAX_SAMPLED_CLIPS]
    ]
    spectra = defaultdict(list)
    read = partial(_read_spectrum, framing)
    results = map_clips(
        read, [clip for _, clip in sample], channel=training.channel, jobs=training.jobs, title="Choosing bands"
    )
    for index, spectrum in results:
        spectra[sample[index][0]].append(spectrum)
    if not spectra:
        raise InputError("None of the labelled sound could be read.")
    return {label: np.array(values) for label, values in spectra.items()}


def _read_spectrum(framing: Framing, reader: Reader, clip: Clip) -> Array:
    size = framing.get_fft_size(reader.rate_hz)
    start = round(clip.start_s * reader.rate_hz)
    samples = reader.read_samples(start, max(start + 8, round((clip.end_s or 0) * reader.rate_hz)))
    if len(samples) < 2:
        return np.zeros(framing.size // 2 + 1)
    power = compute_mean_spectrum(samples - samples.mean(), size)
    bins_hz = np.arange(framing.size // 2 + 1) * framing.rate_hz / framing.size
    return np.interp(bins_hz, np.arange(len(power)) * reader.rate_hz / size, power)


def _compute_contrasts(levels: _SpectraByLabel, bin_mask: Array) -> list[Array]:
    """Return the distribution over bins of each class's difference from background, and from its nearest class.

    Each sums to 1, so that a faint class counts as much as a loud one, or is zero if it is not significant.
    """
    kernel = np.hanning(7) / np.hanning(7).sum()
    levels = {label: np.apply_along_axis(np.convolve, 1, values, kernel, "same") for label, values in levels.items()}
    medians = {label: np.median(values, axis=0) for label, values in levels.items()}
    residuals = np.concatenate([np.abs(values - medians[label]) for label, values in levels.items()])
    deviation_db = np.maximum(1.48 * np.median(residuals, axis=0), 0.5)

    def compute_contrast(first: str | None, second: str | None) -> Array:
        threshold = 4 * np.sqrt(1 / len(levels[first]) + 1 / len(levels[second]))  # Four standard errors.
        return bin_mask * np.maximum(np.abs(medians[first] - medians[second]) / deviation_db - threshold, 0) ** 2

    labels = [label for label in levels if label is not None]
    contrasts = [compute_contrast(label, None) for label in labels if None in levels]
    if len(labels) > 1:
        for label in labels:
            contrasts.append(min((compute_contrast(label, other) for other in labels if other != label), key=np.sum))
    return [contrast / max(contrast.sum(), 1e-12) for contrast in contrasts]


def _allocate_bands(bins_hz: Array, contrast: Array, low_hz: float, top_hz: float, max_bands: int) -> Array:
    """Return band edges in Hz from a mixture of a mel-like scale, a linear scale and `contrast`, on bin edges."""
    bin_hz = bins_hz[1]
    is_inner = (bins_hz > low_hz + bin_hz) & (bins_hz < top_hz - bin_hz / 4)
    edges_hz = np.r_[low_hz, bins_hz[is_inner] - bin_hz / 2, top_hz]
    widths_hz = np.diff(edges_hz)
    scales = [
        np.diff(np.log(min(700, top_hz / 12) + edges_hz)),
        widths_hz,
        np.interp(edges_hz[:-1] + widths_hz / 2, bins_hz, contrast) + 1e-12,
    ]
    density = np.sum([weight * scale / scale.sum() for weight, scale in zip((0.5, 0.2, 0.3), scales)], axis=0)
    indices = np.searchsorted(np.cumsum(density), np.arange(1, max_bands) / max_bands) + 1
    return edges_hz[np.unique(np.r_[0, np.minimum(indices, len(widths_hz)), len(widths_hz)])]
