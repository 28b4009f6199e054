"""Model-free detection of events and steady states in recordings that come without a table."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import chain, pairwise

import numpy as np
from scipy.ndimage import grey_closing, grey_opening, uniform_filter1d

from machinear.core import Array, InputError, Span
from machinear.dsp.buffer import WindowBuffer
from machinear.dsp.spectra import compute_bin_edges, compute_mel_edges, compute_power_spectrum, power_to_db, sum_bands
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.io.parallel import map_clips
from machinear.io.recordings import Reader

# The prefixes of cluster names: for an event, a piece of a steady state, and a whole recording or unlabelled row.
EVENT = "event"
STEADY = "steady"
WHOLE = "kind"

_MAX_SOUNDS = 2_000_000  # Bounds the memory for the table.
_MAX_EVENT_S = 6.0  # Anything longer is part of the background.
_SHORT_RECORDING_S = 3.0  # A recording this short is one sound.
_BAND_COUNT = 24  # Wide enough that the level of noise is stable.
_TONE_BAND_BINS = 16  # Narrow enough that a faint tone is the band's peak.
_CHUNK_S = 60.0  # Analysed at once, which bounds memory.
_MARGIN_S = 15.0  # Context on each side of a chunk, which covers the background filter.
_STATE_CHANGE_DB = 6.0  # A smaller change in the background is drift.
_MAX_EVENTS_PER_S = 10  # A faster rate is modulation of a steady sound.
_MIN_PAUSE_S = 3.0  # A shorter gap between events is not a steady state.

type _Run = tuple[int, int]  # A start frame and a stop frame.


@dataclass(slots=True)
class Activity:
    """The result of one pass over a recording.

    Attributes:
        change_times_s: When the background steps from one state to another.
        min_background_db: With `max_background_db`, the range of the background in each band.
    """

    duration_s: float = 0.0
    events: list[Span] = field(default_factory=list)
    change_times_s: list[float] = field(default_factory=list)
    min_background_db: Array = field(default_factory=lambda: np.full(_BAND_COUNT, np.inf))
    max_background_db: Array = field(default_factory=lambda: np.full(_BAND_COUNT, -np.inf))


def find_sounds(recordings: Sequence[Clip], channel: Channel, jobs: int | None) -> dict[int, list[tuple[str, Span]]]:
    """Return, by the index of each readable recording, its spans in order, each an `EVENT`, `STEADY` or `WHOLE`.

    A constant background is omitted. If the background varies, fewer than ten events are ignored.
    """
    activities: dict[int, Activity] = {}
    sound_count = 0
    for index, activity in map_clips(detect_activity, recordings, channel=channel, jobs=jobs, title="Finding sounds"):
        activities[index] = activity
        sound_count += len(activity.events) + int(activity.duration_s / 10)
        _require_sound_limit(sound_count)
    long = [activity for activity in activities.values() if activity.duration_s > _SHORT_RECORDING_S]
    long_s = sum(activity.duration_s for activity in long)
    if len(long) <= len(activities) / 2 and long_s <= len(activities) * _SHORT_RECORDING_S:
        return {index: [(WHOLE, (0.0, activity.duration_s))] for index, activity in activities.items()}
    min_db = np.min([activity.min_background_db for activity in long], axis=0)
    max_db = np.max([activity.max_background_db for activity in long], axis=0)
    has_states = np.sort(max_db - min_db)[-2] > _STATE_CHANGE_DB
    has_events = sum(len(activity.events) for activity in long) >= (10 if has_states else 2)
    piece_s = float(np.clip(round(long_s / 600), 1, 10))
    sounds = {}
    for index, activity in activities.items():
        events = activity.events if has_events else []
        pieces = _iter_steady_pieces(activity, events, piece_s) if has_states or not has_events else ()
        spans = [(EVENT, span) for span in events] + [(STEADY, span) for span in pieces]
        sounds[index] = sorted(spans, key=lambda item: item[1])
    return sounds


def _require_sound_limit(count: int) -> None:
    if count > _MAX_SOUNDS:
        raise InputError(f"These recordings hold over {_MAX_SOUNDS:,} sounds. Give fewer of them at a time.")


def _iter_steady_pieces(activity: Activity, events: Sequence[Span], piece_s: float) -> Iterator[Span]:
    """Cut the gaps between `events` at each change of state, and then into pieces of about `piece_s`."""
    edges_s = [0.0, *chain.from_iterable(events), activity.duration_s]
    changes_s = np.array(activity.change_times_s)
    for start_s, end_s in zip(edges_s[::2], edges_s[1::2]):
        if not events or end_s - start_s >= _MIN_PAUSE_S:
            first, stop = np.searchsorted(changes_s, [start_s + 0.5, end_s - 0.5])
            for low_s, high_s in pairwise([start_s, *changes_s[first:stop], end_s]):
                yield from pairwise(np.linspace(low_s, high_s, max(1, round((high_s - low_s) / piece_s)) + 1).tolist())


def detect_activity(reader: Reader, clip: Clip) -> Activity:
    """Analyse a whole recording, with about 90 s of band levels in memory at a time."""
    activity = Activity()
    size = int(2 ** np.clip(round(np.log2(reader.rate_hz / 50)), 7, 12))
    hop_s = size / 2 / reader.rate_hz
    bin_hz = reader.rate_hz / size
    edges = compute_bin_edges(compute_mel_edges(2 * bin_hz, reader.rate_hz / 2, _BAND_COUNT + 1), bin_hz, size // 2)
    edges = np.maximum(edges, 2 + 2 * np.arange(_BAND_COUNT + 1))
    margin = round(_MARGIN_S / hop_s)
    buffer: list[Array] = []
    buffer_start = chunk_start = 0
    windows = WindowBuffer(size, size // 2)
    for block in clip.iter_blocks(reader):
        buffer.append(_compute_levels(windows.push_samples(block), edges))
        chunk_stop = buffer_start + sum(map(len, buffer)) - margin
        if chunk_stop - chunk_start >= round(_CHUNK_S / hop_s):
            levels = np.vstack(buffer)
            _analyze_chunk(activity, levels, buffer_start, range(chunk_start, chunk_stop), hop_s, edges)
            buffer = [levels[-2 * margin :]]
            buffer_start = chunk_stop - margin
            chunk_start = chunk_stop
            _require_sound_limit(len(activity.events))
    activity.duration_s = windows.sample_count / reader.rate_hz
    levels = np.vstack(buffer)
    if len(levels) >= 8:
        _analyze_chunk(activity, levels, buffer_start, range(chunk_start, buffer_start + len(levels)), hop_s, edges)
    return activity


def _compute_levels(frames: Array, edges: Array) -> Array:
    """Return, in dB, each frame's band levels followed by the peak prominence in each narrow band."""
    power = compute_power_spectrum(frames) + np.float32(1e-19)
    narrow = power[:, 1:].reshape(len(power), frames.shape[1] // 2 // _TONE_BAND_BINS, _TONE_BAND_BINS)
    # Pairwise maxima are many times faster than a reduction over so short an axis.
    peaks = narrow
    while peaks.shape[2] > 1:
        peaks = np.maximum(peaks[..., ::2], peaks[..., 1::2])
    mean_db = np.log10(narrow) @ np.full(_TONE_BAND_BINS, 10 / _TONE_BAND_BINS, np.float32)
    return np.hstack([power_to_db(sum_bands(power, edges)), power_to_db(peaks[..., 0]) - mean_db]).astype(np.float32)


def _analyze_chunk(activity: Activity, levels: Array, first: int, chunk: range, hop_s: float, edges: Array) -> None:
    """Add the events and state changes that begin in the frames `chunk`. `levels` starts at frame `first`."""
    bands = levels[:, :_BAND_COUNT]
    excess_db, noise_db = _subtract_background(bands, 2, hop_s)
    # A tone lowers the variance of its band, which returns to that of noise when the tone stops.
    noise_db = np.maximum(noise_db, 4 / np.sqrt(np.diff(edges)))
    runs = _find_runs(excess_db, np.maximum(3, 3.5 * noise_db), np.maximum(8, 7 * noise_db))
    envelope_db = power_to_db(np.mean(10 ** (np.minimum(excess_db, 200) / 10), axis=1))
    runs = [part for run in _merge_runs(runs, round(0.015 / hop_s)) for part in _split_at_dips(run, envelope_db, hop_s)]
    runs = _add_faint_tones(runs, levels[:, _BAND_COUNT:], hop_s)
    if len(runs) <= _MAX_EVENTS_PER_S * len(levels) * hop_s:
        for start, stop in runs:
            start_s = (first + start + 0.5) * hop_s
            is_overlapping = activity.events and start_s < activity.events[-1][1]
            if first + start in chunk and stop - start > 1 and not is_overlapping:
                activity.events.append((start_s, (first + stop + 0.5) * hop_s))
    background = _estimate_background(uniform_filter1d(bands, _count_frames(0.3, hop_s), axis=0), hop_s)
    changes = first + _find_state_changes(background, hop_s)
    activity.change_times_s += [(frame + 1) * hop_s for frame in changes.tolist() if frame in chunk]
    activity.min_background_db = np.minimum(activity.min_background_db, np.quantile(background[::8], 0.05, axis=0))
    activity.max_background_db = np.maximum(activity.max_background_db, np.quantile(background[::8], 0.95, axis=0))


def _subtract_background(levels: Array, smoothing_frames: int, hop_s: float) -> tuple[Array, Array]:
    """Return each band's excess over its background, and a robust standard deviation of it, both in dB."""
    smoothed = uniform_filter1d(levels, smoothing_frames, axis=0)
    # The closing removes the deep, brief minima of noise.
    excess_db = smoothed - _estimate_background(grey_closing(smoothed, size=(5, 1)), hop_s)
    lag = min(smoothing_frames + 1, len(smoothed) - 1)
    noise_db = np.median(np.abs(smoothed[lag:] - smoothed[:-lag])[::3], axis=0) * 1.05
    # The opening tracks the minima of the noise, so it is biased below the median.
    excess_db -= np.minimum(np.median(excess_db[::3], axis=0), 3 * noise_db)
    return excess_db, noise_db


def _estimate_background(levels: Array, hop_s: float) -> Array:
    """Return a morphological opening, which preserves steps and removes anything shorter than `_MAX_EVENT_S`."""
    return grey_opening(levels, size=(_count_frames(_MAX_EVENT_S, hop_s) | 1, 1))


def _count_frames(duration_s: float, hop_s: float) -> int:
    return max(1, round(duration_s / hop_s))


def _find_runs(excess_db: Array, low_db: Array, high_db: Array) -> list[_Run]:
    """Hysteresis thresholding: return the runs with a band above `low_db` that contain a value above `high_db`."""
    edges = np.flatnonzero(np.diff((excess_db > low_db).any(axis=1), prepend=False, append=False)).tolist()
    is_high = np.max(excess_db - high_db, axis=1) > 0
    return [(start, stop) for start, stop in zip(edges[::2], edges[1::2]) if is_high[start:stop].any()]


def _merge_runs(runs: list[_Run], max_gap: int) -> list[_Run]:
    merged: list[_Run] = []
    for start, stop in runs:
        if merged and start - merged[-1][1] <= max_gap:
            start = merged.pop()[0]
        merged.append((start, stop))
    return merged


def _find_peaks(values: Array, **conditions: float) -> Array:
    from scipy.signal import find_peaks  # Slow to import, and a table of events never needs it.

    return find_peaks(values, **conditions)[0]


def _split_at_dips(run: _Run, envelope_db: Array, hop_s: float) -> Iterator[_Run]:
    """Separate adjacent events at deep minima of the envelope."""
    start, stop = run
    min_length = _count_frames(0.25, hop_s)
    dips = []
    if stop - start > 2 * min_length:
        dips = (start + _find_peaks(-envelope_db[start:stop], prominence=12, distance=min_length)).tolist()
    return pairwise([start, *(dip for dip in dips if start + min_length <= dip <= stop - min_length), stop])


def _add_faint_tones(runs: list[_Run], prominence_db: Array, hop_s: float) -> list[_Run]:
    """Add the tones that are too narrow to raise a band's level. A brief impact within a tone does not split it."""
    excess_db, noise_db = _subtract_background(prominence_db, _count_frames(0.15, hop_s), hop_s)
    for start, stop in runs:
        excess_db[start:stop] = 0
    fragments = _find_runs(excess_db, np.maximum(1, 3.5 * noise_db), np.maximum(2, 7 * noise_db))
    min_length = _count_frames(0.3, hop_s)
    starts = {start for start, stop in fragments if stop - start > _count_frames(0.12, hop_s)}
    stops = {stop for start, stop in fragments if start in starts}
    impacts = {(start, stop) for start, stop in runs if stop - start < min_length and start in stops and stop in starts}
    tones = [
        (start, stop) for start, stop in _merge_runs(sorted([*fragments, *impacts]), 0) if stop - start >= min_length
    ]
    return sorted([*(set(runs) - impacts), *tones])


def _find_state_changes(background: Array, hop_s: float) -> Array:
    """Return the frames at which the background steps, judged by the three bands that change most."""
    radius = min(_count_frames(0.5, hop_s), (len(background) - 1) // 2)
    steps_db = np.sort(np.abs(background[2 * radius :] - background[: -2 * radius]), axis=1)[:, -3:].mean(axis=1)
    steps_db = uniform_filter1d(steps_db, 2 * radius)
    return _find_peaks(steps_db, height=_STATE_CHANGE_DB / 2, distance=4 * radius) + radius
