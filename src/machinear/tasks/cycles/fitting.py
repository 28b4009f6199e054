"""Training a cycle model: choosing the bands, finding the steps, and estimating how much healthy cycles vary."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import islice, pairwise
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from machinear.core import Array, InputError, Remedy, Segment, feedback
from machinear.dsp.quality import DEAD_DB, compute_coarse_spectrum, estimate_bandwidth_hz
from machinear.dsp.spectra import (
    compute_moving_mean,
    compute_power_spectrum,
    find_fast_length,
    power_to_db,
    split_frames,
)
from machinear.io.channels import Channel, unwrap_channel
from machinear.io.clips import Clip
from machinear.io.parallel import map_clips, select_common_channel
from machinear.io.planning import measure_duration
from machinear.io.recordings import Reader
from machinear.runtime.model import require_band
from machinear.tasks.cycles.alignment import BLOCK_FRAMES, DISTANCE_FLOOR, Hmm, compute_excess
from machinear.tasks.cycles.diagnosis import (
    LOG_TO_DB,
    NOT_ALIGNED,
    Distribution,
    Layout,
    Measurements,
    Program,
    find_sequence_deviation,
    measure_cycle,
    summarize_residuals,
)
from machinear.tasks.cycles.discovery import (
    MIN_CYCLE_COUNT,
    MIN_PROGRAM_CYCLE_COUNT,
    Alignment,
    Corpus,
    discover_programs,
    find_active,
    pool_frames,
)
from machinear.tasks.cycles.model import CycleModel, convert_to_power, find_dead_frames
from machinear.tasks.cycles.tracking import MIN_WAIT_FRAMES, CycleTracker, TrackedCycle, TrackerSettings
from machinear.tasks.segmentation.features import LOWEST_BIN, Framer, Framing

RECOMMENDED_CYCLE_COUNT = 25
"""With fewer cycles of a program, its limits are rough estimates."""

_HOP_S = 0.02  # Resolves a click, and times a one-second move to 2%.
_BAND_COUNT = 48  # Enough for a tone to stand out of its band; decoding time grows in proportion.
_MIN_BAND_COUNT = 8  # The spectral envelope is taken over seven bands.
_FLOOR_DB = -80.0  # Relative to the mean spectrum. Differences below it are numerical noise.
_SURVEY_S = 120.0  # Sound from which the bands are chosen.
_MAX_TRAINING_S = 7200.0  # Thirty cycles of four minutes. It bounds the memory of training.
_MAX_CALIBRATION_CYCLES = 600  # More would not change the distributions.
_MIN_STRUCTURE = 0.3  # The fraction of the variation within a cycle that its template must explain.
_MAX_WARP_FRACTION = 0.25  # Sound that needs more of its frames stretched has no fixed timing.
_JUMP_COSTS = (4.0, 6.0, 9.0, 14.0, 20.0, 30.0, 45.0)  # Tried in turn, until healthy cycles do not jump.
_JUMP_MARGIN = 2.0  # Times that cost, for cycles that training has not heard.
_MAX_IRREGULAR_FRACTION = 0.04  # So that one faulty cycle among thirty does not set the jump cost.
_MIN_GAP_STATES = 8  # A shorter silence lies within a step, as between a switch's press and its release.
_MIN_STEP_STATES = 20  # Continuous sound is not divided into shorter steps.
_MAX_VALLEY_DEPTH = 0.5  # A dip to this fraction of the lower peak beside it separates two moves.
_MIN_CONTRAST = 4.0  # A change of spectrum whose square is this many times the variance around it does too.
_MIN_TIMING_FRAMES = 0.8  # Both edges of an interval are rounded to frames.
_MIN_TIMING_FRACTION = 0.015  # So that a change under 7.5% is never a fault.
_MIN_PRESENCE_SCALE = 0.05  # So that a step is missing only if it loses a quarter of its level.
_MIN_GAIN_SCALE_DB = 1.5  # So that a change of level under 7.5 dB is left to the wear tracker.
_MIN_RESIDUAL_SCALE_DB = 0.7  # Thirty cycles can make a band look steadier than it is.
_MIN_SOUND_LIMITS = ((8.0,), (2.5,))  # Standard deviations, for the largest band and for the RMS of all.
_SOUND_LIMIT_DEVIATIONS = 4.0  # Of the logarithm of a healthy cycle's statistic, above its median.
_OUTLIER_DEVIATIONS = 6.0  # Robust deviations beyond which a training value is a fault, and does not widen the scale.


def fit_model(
    clips: Sequence[Clip],
    events: Sequence[Sequence[Segment]],
    *,
    max_hz: float | None,
    channel: Channel,
    seed: int,
    jobs: int | None,
) -> CycleModel:
    """Learn the cycles in healthy sound.

    Args:
        clips: The sound.
        events: For each clip, its labelled steps, timed from the start of its recording. These may be empty.
        max_hz: The highest frequency to use, or None for all that the recordings hold.
        channel: The channel to read.
        seed: Seeds the search for the cycle.
        jobs: How many threads read sound.

    Raises:
        InputError: The sound has no cycle, or too few of them.
    """
    channel = select_common_channel(clips, channel)
    framing = _choose_framing(clips, max_hz, channel, jobs)
    recordings = _read_frames(clips, framing, channel, jobs)
    duration_s = sum(map(len, recordings.values())) * framing.hop_s
    feedback.report_progress("Finding the cycle", 0, None)
    discovered = discover_programs(list(recordings.values()), framing.hop_s, seed)
    if discovered is None:
        raise _make_refusal(f"no pattern of sound repeats in these {duration_s:.0f} s")
    corpus, templates = discovered
    framing = replace(framing, windows=corpus.pooling)
    recordings = {index: pool_frames(power, corpus.pooling) for index, power in recordings.items()}
    alignment = corpus.align(templates)
    _require_cycle(corpus, templates, alignment)
    # The commonest program comes first.
    templates = [templates[index] for index in np.argsort([-len(rows) for rows in alignment.occurrences], stable=True)]
    layouts = _name_steps(templates, [find_steps(corpus, template) for template in templates], [{}] * len(templates))
    settings = _calibrate_tracker(corpus, layouts)
    if any(events):
        labelled = [(power, clips[index].start_s, events[index]) for index, power in recordings.items()]
        layouts = _apply_labels(layouts, settings, labelled, framing.hop_s)
    programs, metadata = _fit_programs(corpus, layouts, settings, list(recordings.values()), framing.hop_s)
    return CycleModel(
        recipe="default",
        rate_hz=framing.rate_hz,
        max_hz=float(framing.edges_hz[-1]),
        metadata=metadata | {"duration_s": round(duration_s, 2), "seed": int(seed)},
        channel=unwrap_channel(channel),
        framing=framing,
        tracker=settings,
        programs=programs,
        background=corpus.typical_background,
        cycle_time_s=metadata["cycle_time_s"],
        has_silent_waits=bool(find_dead_frames(corpus.power, framing).mean() > 0.01),
    )


def _make_refusal(reason: str) -> InputError:
    return InputError(
        f"No cycle was found: {reason}. Training needs about 30 cycles of a machine that repeats the same steps.",
        Remedy("For steady sound, use: machinear train detector"),
    )


def _choose_framing(clips: Sequence[Clip], max_hz: float | None, channel: Channel, jobs: int | None) -> Framing:
    """Return frames of about `_HOP_S`, in bands that are narrow where tones come and go."""
    surveyed = clips[:: math.ceil(len(clips) / 12)]

    def read_start(reader: Reader, clip: Clip) -> tuple[int, Array]:
        sample_count = round(_SURVEY_S / len(surveyed) * reader.rate_hz)
        blocks: list[Array] = []
        for block in clip.iter_blocks(reader):
            blocks.append(block[: sample_count - sum(map(len, blocks))].copy())
            if len(blocks[-1]) < len(block):
                break
        return reader.rate_hz, np.concatenate(blocks)

    with feedback.use_listener(feedback.Collector()) as collector:
        excerpts = [result for _, result in map_clips(read_start, surveyed, channel=channel, jobs=jobs)]
    if not excerpts:
        raise next(iter(collector.failures), InputError("There is no sound to learn from."))
    rate_hz = min(rate for rate, _ in excerpts)
    samples = np.concatenate([excerpt - excerpt.mean() for rate, excerpt in excerpts if rate == rate_hz])
    step = find_fast_length(max(2 * _MIN_BAND_COUNT, round(_HOP_S * rate_hz)))
    if len(samples) < 4 * BLOCK_FRAMES * step * MIN_CYCLE_COUNT // 2:
        raise _make_refusal(f"{len(samples) / rate_hz:.2g} s of sound is too short")
    mean_power = float(np.square(samples).mean())
    if power_to_db(mean_power) < DEAD_DB:
        raise InputError("The training sound is silent.", Remedy("Check the recording and {option}.", "--channel"))
    bin_hz = rate_hz / (2 * step)
    top_hz = min(max_hz or math.inf, estimate_bandwidth_hz(compute_coarse_spectrum(samples), rate_hz))
    bin_edges_hz = np.r_[np.arange(LOWEST_BIN + 0.5, top_hz / bin_hz - 0.5) * bin_hz, top_hz]
    if len(bin_edges_hz) <= _MIN_BAND_COUNT:
        min_hz = (_MIN_BAND_COUNT + LOWEST_BIN + 2) * bin_hz
        raise InputError(f"max_hz must be at least {min_hz:.0f} Hz for a cycle model, got {top_hz:g}.")
    floor = mean_power * 10 ** (_FLOOR_DB / 10) / (rate_hz / 2)
    spectra = pool_frames(compute_power_spectrum(split_frames(samples, 2 * step, 2 * step)), BLOCK_FRAMES)
    levels = np.log(spectra[:, LOWEST_BIN + 1 :][:, : len(bin_edges_hz) - 1] + floor * bin_hz)
    return Framing(rate_hz, step, 2 * step, 1, _choose_band_edges(levels, bin_edges_hz), floor)


def _choose_band_edges(levels: Array, bin_edges_hz: Array) -> Array:
    """Share the bands between the mel scale, a linear scale, and the bins of `levels` whose fine detail varies."""
    detail = levels - compute_moving_mean(levels, 33)
    variation = compute_moving_mean(np.square(np.diff(detail, axis=0)).mean(axis=0), 3)
    variation = np.maximum(variation - 1.2 * np.median(variation), 0)
    mel_widths = np.diff(np.log(700 + bin_edges_hz))
    density = 0.55 * mel_widths / mel_widths.sum() + 0.2 / len(variation) + 0.25 * variation / (variation.sum() + 1)
    band_count = int(np.clip(len(density) // 3, _MIN_BAND_COUNT, _BAND_COUNT))
    # A band narrower than the window's main lobe, about three bins, adds nothing.
    cumulative = np.r_[0, np.cumsum(np.minimum(density, density.sum() / band_count / 3))]
    return np.interp(np.linspace(0, cumulative[-1], band_count + 1), cumulative, bin_edges_hz)


def _read_frames(clips: Sequence[Clip], framing: Framing, channel: Channel, jobs: int | None) -> dict[int, Array]:
    """Return the band power of each usable clip by its index, up to `_MAX_TRAINING_S` in all."""
    max_frames = round(_MAX_TRAINING_S / framing.hop_s)

    def read_clip(reader: Reader, clip: Clip) -> Array:
        require_band(float(framing.edges_hz[-1]), reader.rate_hz, reader.name)
        framer = Framer(framing, reader.rate_hz)
        parts = []
        for block in clip.iter_blocks(reader):
            parts.append(framer.feed(block))
            if framer.position > _MAX_TRAINING_S * reader.rate_hz:
                break
        return convert_to_power(np.concatenate([*parts, framer.finish()]))

    # Clips are skipped evenly, since later ones may hold other programs.
    stride = max(1, math.ceil(sum(measure_duration(clip)[0] for clip in clips) / _MAX_TRAINING_S))
    recordings = {}
    for index, power in map_clips(read_clip, clips[::stride], channel=channel, jobs=jobs):
        recordings[index * stride] = power
        max_frames -= len(power)
        if max_frames <= 0:
            break
    if stride > 1 or max_frames <= 0:
        used_s = sum(map(len, recordings.values())) * framing.hop_s
        feedback.note(f"Training uses {used_s / 60:.0f} minutes of the sound; its limit is {_MAX_TRAINING_S / 60:.0f}.")
    if not recordings:
        raise InputError("None of the training sound could be read.")
    return dict(sorted(recordings.items()))


def _require_cycle(corpus: Corpus, templates: list[Array], alignment: Alignment) -> None:
    """Raise an error unless the templates describe sound that repeats with a fixed shape and timing."""
    cycle_count = sum(map(len, alignment.occurrences))
    if cycle_count < MIN_CYCLE_COUNT:
        raise _make_refusal(f"the sound repeats only {cycle_count} times, and at least {MIN_CYCLE_COUNT} are needed")
    structure, warp_fraction = _measure_regularity(corpus, templates, alignment)
    if structure < _MIN_STRUCTURE:
        raise _make_refusal("the sound is steady, or it changes in a different way each time")
    # Several steps in a fixed order are a cycle even if each varies. One or two may be any similar sounds.
    step_counts = [len(find_steps(corpus, template)) for template in templates]
    has_fixed_order = structure > 2 * _MIN_STRUCTURE and max(step_counts) > 2
    # Single steps of one length are variants of one stroke.
    lengths = [len(template) for template, step_count in zip(templates, step_counts) if step_count == 1]
    has_unordered_steps = len(lengths) > 2 and max(lengths) > 1.1 * min(lengths)
    if has_unordered_steps or (warp_fraction > _MAX_WARP_FRACTION and not has_fixed_order):
        raise _make_refusal("similar sounds recur, but with no fixed order and timing")


def _measure_regularity(corpus: Corpus, templates: list[Array], alignment: Alignment) -> tuple[float, float]:
    """Return the fraction of the variance within cycles that is explained, and that of step frames that are warped."""
    states = Hmm(templates, corpus.weights).power
    expected = compute_excess(states[alignment.path] + corpus.background, corpus.background, corpus.weights)
    unexplained = total = 0.0
    for rows in alignment.occurrences:
        # The frames around a cycle count too, so that a single steady step has a shape.
        margin = BLOCK_FRAMES
        for first, last in rows[:, [0, -1]]:
            frames = slice(max(0, first - margin), last + margin)
            unexplained += (corpus.excess[frames] - expected[frames]).var(axis=0).sum()
            total += corpus.excess[frames].var(axis=0).sum()
    is_active = find_active(corpus.compute_activity(states))[alignment.path]
    warp_fraction = np.mean(np.diff(alignment.path)[is_active[1:] & is_active[:-1]] != 1)
    return 1 - unexplained / total, float(warp_fraction)


def _iter_cycles(
    layouts: list[Layout], settings: TrackerSettings, recordings: Sequence[Array]
) -> Iterator[TrackedCycle]:
    """Yield the cycles that prediction finds in `recordings`."""
    for power in recordings:
        tracker = CycleTracker(layouts, settings)
        parts = np.array_split(power, 1 + len(power) // 8192)
        for index, part in enumerate(parts, 1):
            yield from (item for item in tracker.feed(part, index == len(parts)) if isinstance(item, TrackedCycle))


def _calibrate_tracker(corpus: Corpus, layouts: list[Layout]) -> TrackerSettings:
    """Return the settings under which the corpus's cycles are decoded without jumps."""
    templates = [layout.template for layout in layouts]
    alignment = corpus.align(templates)
    ends = np.concatenate([rows[:, [0, -1]] for rows in alignment.occurrences])
    ends = ends[np.argsort(ends[:, 0])]
    is_active = find_active(corpus.compute_activity(Hmm(templates, corpus.weights).power))[alignment.path]
    settings = TrackerSettings(
        weights=corpus.weights,
        margins=corpus.margins,
        window_blocks=corpus.window_blocks,
        min_wait_frames=max(MIN_WAIT_FRAMES, int(0.8 * np.quantile(ends[1:, 0] - ends[:-1, 1], 0.05))),
        outlier_cost=float(np.quantile(alignment.frame_costs[is_active], 0.95)) + math.log(2),
        jump_cost=_JUMP_COSTS[0],
    )
    irregular_counts = []
    for jump_cost in _JUMP_COSTS:
        cycles = _iter_cycles(layouts, replace(settings, jump_cost=jump_cost), corpus.pieces)
        irregular_counts.append(
            sum(bool(find_sequence_deviation(item.frames, layouts[item.program])) for item in cycles)
        )
        if irregular_counts[-1] <= _MAX_IRREGULAR_FRACTION * len(ends):
            break
    # Cycles that jump at every cost are faulty, and must not raise it.
    allowed = min(irregular_counts) + _MAX_IRREGULAR_FRACTION * len(ends)
    jump_cost = next(cost for cost, count in zip(_JUMP_COSTS, irregular_counts) if count <= allowed)
    return replace(settings, jump_cost=_JUMP_MARGIN * jump_cost)


def _name_steps(templates: list[Array], steps: list[Array], labels: list[dict[int, str]]) -> list[Layout]:
    """Return the layouts. A step is named by its entry in `labels`, or else by its number; every name is unique."""
    layouts = []
    for index, (template, ranges, step_labels) in enumerate(zip(templates, steps, labels)):
        counts = Counter(step_labels.values())
        prefix = f"program {index + 1} " if len(templates) > 1 else ""
        names = []
        for step in range(len(ranges)):
            label = step_labels.get(step)
            numbered = f"step {step + 1}"
            names.append(
                prefix + (numbered if label is None else label if counts[label] == 1 else f"{label} ({numbered})")
            )
        layouts.append(Layout(template, ranges, tuple(names)))
    return layouts


def _apply_labels(
    layouts: list[Layout],
    settings: TrackerSettings,
    labelled: Sequence[tuple[Array, float, Sequence[Segment]]],
    hop_s: float,
) -> list[Layout]:
    """Return `layouts` with the labelled events as steps, in place of the steps that they overlap.

    Args:
        layouts: The programs as they were found.
        settings: Their tracker's settings.
        labelled: Each clip's band power, its start in its recording, and its events.
        hop_s: The length of a frame.
    """
    votes: list[dict[str, Array]] = [defaultdict(partial(np.zeros, len(layout.template))) for layout in layouts]
    for power, start_s, events in labelled:
        for cycle in _iter_cycles(layouts, settings, [power] if events else []):
            positions = cycle.frames.positions
            for event in events:
                start, stop = (round((time - start_s) / hop_s) - cycle.offset for time in (event.start_s, event.end_s))
                inside = positions[max(0, start) : max(0, stop)]
                if np.any(inside != NOT_ALIGNED):
                    votes[cycle.program][event.label][inside[inside != NOT_ALIGNED].min() : inside.max() + 1] += 1
    if not any(votes):
        feedback.note("No label lies within a whole cycle, so the steps are numbered.")
    steps, labels = [], []
    for layout, program_votes in zip(layouts, votes):
        names = list(program_votes)
        # Row 0 stands for no label. A label needs half of its best count, and the most of any label.
        counts = np.array([np.zeros(len(layout.template)), *(v * (v >= v.max() / 2) for v in program_votes.values())])
        winners = counts.argmax(axis=0)
        edges = [0, *(np.flatnonzero(np.diff(winners)) + 1).tolist(), len(winners)]
        ranges: dict[tuple[int, int], str | None] = {
            (start, stop): names[winners[start] - 1] for start, stop in pairwise(edges) if winners[start]
        }
        for start, stop in layout.steps.tolist():
            free = np.flatnonzero(winners[start:stop] == 0)
            if len(free) > (stop - start) / 2 and free[-1] - free[0] == len(free) - 1:
                ranges[start + int(free[0]), start + int(free[-1]) + 1] = None
        ordered = sorted(ranges)
        steps.append(np.array(ordered))
        labels.append({index: name for index, name in enumerate(map(ranges.get, ordered)) if name is not None})
    return _name_steps([layout.template for layout in layouts], steps, labels)


def _fit_programs(
    corpus: Corpus, layouts: list[Layout], settings: TrackerSettings, recordings: list[Array], hop_s: float
) -> tuple[tuple[Program, ...], dict[str, Any]]:
    """Return the programs that have enough regular cycles in `recordings`, and the model's metadata."""
    measurements: list[list[Measurements]] = [[] for _ in layouts]
    irregular_count = 0
    cycle_times = []
    for index in np.random.default_rng(0).permutation(len(recordings)):
        power = recordings[index]
        starts = []
        remaining = _MAX_CALIBRATION_CYCLES - sum(map(len, measurements))
        # Every program needs its cycles, even if it runs only late in the sound.
        limit = None if len(layouts) > 1 else max(0, remaining)
        for cycle in islice(_iter_cycles(layouts, settings, [power]), limit):
            starts.append(cycle.offset + cycle.frames.runs[0][0])
            if find_sequence_deviation(cycle.frames, layouts[cycle.program]):
                irregular_count += 1
            elif len(measurements[cycle.program]) < _MAX_CALIBRATION_CYCLES:
                measurements[cycle.program].append(measure_cycle(cycle.frames, layouts[cycle.program])[0])
        cycle_times += np.diff(starts).tolist()
    usable = [
        (layout, cycles) for layout, cycles in zip(layouts, measurements) if len(cycles) >= MIN_PROGRAM_CYCLE_COUNT
    ]
    counts = [len(cycles) for _, cycles in usable]
    if sum(counts) < max(MIN_CYCLE_COUNT, irregular_count):
        raise _make_refusal(f"only {sum(counts)} cycles are whole and have their steps in one order")
    programs = tuple(
        _fit_program(layout, cycles, float(corpus.compute_activity(layout.template).mean()))
        for layout, cycles in usable
    )
    cycle_time_s = hop_s * float(np.median(cycle_times or [len(layouts[0].template)]))
    return programs, {"cycles": counts, "irregular_cycles": irregular_count, "cycle_time_s": round(cycle_time_s, 3)}


def find_steps(corpus: Corpus, template: Array) -> Array:
    """Return the range of states of each step, shape ``(step_count, 2)``.

    Silences separate steps. Continuous sound is divided where its level dips or its spectrum changes.
    """
    activity = corpus.compute_activity(template)
    active = np.flatnonzero(find_active(activity))
    breaks = np.flatnonzero(np.diff(active) > _MIN_GAP_STATES)
    excess = np.log1p(template / corpus.typical_background) * corpus.weights
    sounds = zip(active[np.r_[0, breaks + 1]], active[np.r_[breaks, -1]] + 1)
    # A range with less evidence than this is left of the background, and cannot be timed.
    ranges = [(a, b) for a, b in sounds if activity[a:b].sum() > min(1.0, activity.sum() / 20)]
    return np.array([step for start, stop in ranges for step in _divide(excess, int(start), int(stop))])


def _divide(excess: Array, start: int, stop: int) -> list[tuple[int, int]]:
    """Divide states ``[start, stop)`` recursively, at the deepest valley or else at the clearest change point."""
    length = stop - start
    if length < 2 * _MIN_STEP_STATES:
        return [(start, stop)]
    values = excess[start:stop]
    cuts = np.arange(_MIN_STEP_STATES, length - _MIN_STEP_STATES + 1)
    # A drive's steady noise lies under all of its moves, and would hide the dips between them.
    level = np.linalg.norm(np.maximum(values - np.quantile(values, 0.2, axis=0), 0), axis=1)
    level = np.convolve(level, np.ones(5) / 5, "same") + math.sqrt(DISTANCE_FLOOR) / 2
    peaks = np.minimum(np.maximum.accumulate(level), np.maximum.accumulate(level[::-1])[::-1])
    depths = (level / peaks)[cuts]
    windows = sliding_window_view(values, _MIN_STEP_STATES, axis=0)
    means, variances = windows.mean(axis=-1), windows.var(axis=-1).sum(axis=1)
    contrasts = np.square(means[cuts] - means[cuts - _MIN_STEP_STATES]).sum(axis=1)
    contrasts /= variances[cuts] + variances[cuts - _MIN_STEP_STATES] + DISTANCE_FLOOR / 4
    if contrasts.max() > _MIN_CONTRAST:
        cut = start + int(cuts[contrasts.argmax()])
    elif depths.min() < _MAX_VALLEY_DEPTH:
        cut = start + int(cuts[depths.argmin()])
    else:
        return [(start, stop)]
    return _divide(excess, start, cut) + _divide(excess, cut, stop)


def _fit_program(layout: Layout, cycles: Sequence[Measurements], activity: float) -> Program:
    """Return the program whose distributions are those of the healthy `cycles`."""
    intervals = np.array([cycle.intervals for cycle in cycles])
    residuals = np.array([cycle.residuals for cycle in cycles])
    min_interval_scales = np.hypot(_MIN_TIMING_FRAMES, _MIN_TIMING_FRACTION * np.median(intervals, axis=0))
    # Each fold is scored by the others, since a cycle always looks normal to a distribution that includes it.
    fold_of_cycle = np.arange(len(cycles)) % 10
    held_out = np.empty_like(residuals)
    for fold in np.unique(fold_of_cycle):
        is_held_out = fold_of_cycle == fold
        held_out[is_held_out] = _fit_residuals(residuals[~is_held_out]).standardize(residuals[is_held_out])
    statistics = np.log(summarize_residuals(held_out).max(axis=-1) + 1e-3).transpose(1, 0, 2)
    median, upper = np.quantile(statistics, [0.5, 0.84], axis=0)
    return Program(
        layout=layout,
        intervals=_fit_distribution(intervals, min_interval_scales),
        presence=_fit_distribution(np.array([cycle.presence for cycle in cycles]), _MIN_PRESENCE_SCALE),
        gain=_fit_distribution(np.array([[cycle.gain] for cycle in cycles]), _MIN_GAIN_SCALE_DB / LOG_TO_DB),
        residuals=_fit_residuals(residuals),
        sound_limits=np.maximum(np.exp(median + _SOUND_LIMIT_DEVIATIONS * (upper - median)), _MIN_SOUND_LIMITS),
        activity=activity,
    )


def _fit_residuals(residuals: Array) -> Distribution:
    return _fit_distribution(residuals, _MIN_RESIDUAL_SCALE_DB / LOG_TO_DB)


def _fit_distribution(values: Array, min_scale: Array | float) -> Distribution:
    """Return the median over the first axis, and the RMS deviation from it with outliers clipped."""
    centres = np.median(values, axis=0)
    deviations = np.abs(values - centres)
    # The 90th percentile of a normal variable's absolute deviation is 1.645 standard deviations.
    robust_scales = np.maximum(np.quantile(deviations, 0.9, axis=0) / 1.645, min_scale)
    clipped = np.minimum(deviations, _OUTLIER_DEVIATIONS * robust_scales)
    return Distribution(centres, np.maximum(np.sqrt(np.square(clipped).mean(axis=0)), min_scale))
