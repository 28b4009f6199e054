"""The entry point of clustering."""

import math
from collections import defaultdict
from typing import Any

import numpy as np
from sklearn import config_context
from threadpoolctl import threadpool_limits

from machinear.analysis.clustering.activity import STEADY, WHOLE, find_sounds
from machinear.analysis.clustering.clusterer import Clusterer
from machinear.analysis.clustering.recipes import ENCODER, RECIPES, ClusteringRecipe
from machinear.analysis.clustering.results import Discovery
from machinear.core import OUTLIER, UNKNOWN, Array, Context, InputError, Row, Span, feedback, normalize_label
from machinear.features.base import Extractor
from machinear.features.encoder import resolve_encoder
from machinear.io.channels import Channel
from machinear.io.clips import Clip, GapFinder, resolve_clips
from machinear.io.files import PathLike
from machinear.io.parallel import select_common_channel
from machinear.runtime.model import TIME_DECIMALS, get_context_columns

MAX_CLUSTERS = 500
"""The limit of `clusters`, which leaves five sampled events for each."""

_MAX_GAP_S = 1.0  # Enough background for one event.


def discover(
    inputs: Any,
    *,
    clusters: int | None = None,
    recipe: str | ClusteringRecipe = "default",
    encoder: PathLike | Extractor | None = None,
    rate_hz: int | None = None,
    channel: Channel = None,
    seed: int = 0,
    jobs: int | None = None,
) -> Discovery:
    """Cluster similar sounds, separately for each label and state if there are any.

    Args:
        inputs: Tables or rows of events; or recordings, directories and arrays, in which sounds are detected first.
        clusters: The number of clusters for each label and state. None chooses it from the data.
        recipe: ``"default"``, the robot paper's ``"robot-kmeans"`` or ``"robot-autoencoder"``, or a `ClusteringRecipe`.
        encoder: An ONNX audio encoder, whose embedding becomes one more feature set of the default recipe.
        rate_hz: The sample rate of arrays.
        channel: The channel, by name or by number from 1. None is the first that has sound.
        seed: Seeds every random choice.
        jobs: The number of threads that read audio. None is one for each core.
    """
    method = _resolve_recipe(recipe, encoder)
    if clusters is not None and clusters not in range(1, MAX_CLUSTERS + 1):
        raise InputError(f"clusters must be a whole number from 1 to {MAX_CLUSTERS}, got {clusters}.")
    input_clips = resolve_clips(inputs, rate_hz)
    channel = select_common_channel(input_clips, channel)
    clips, rows, names = _list_sounds(input_clips, channel, jobs)
    if clusters and 0 < len(rows) < clusters:
        raise InputError(f"{clusters} groups cannot be made of {len(rows)} sounds. Ask for fewer.")
    contexts = [_read_context(clip) for clip in clips]
    rpm = np.array([math.nan if context.rpm is None else context.rpm for context in contexts])
    # The duration of a whole file, or of a piece of a steady state, does not depend on the machine.
    uses_duration = np.array([clip.end_s is not None and name != STEADY for clip, name in zip(clips, names)])
    gaps = _find_gaps(clips, uses_duration)
    clusterer = Clusterer(clips, gaps, rpm, uses_duration, method, clusters and int(clusters), channel, seed, jobs)
    # On matrices this small, scikit-learn's validation and OpenMP barriers would take longer than the work.
    with config_context(assume_finite=True, skip_parameter_validation=True), threadpool_limits(1, "openmp"):
        results = [clusterer(name, np.array(members)) for name, members in _group_indices(names, contexts).items()]
    clusterings = [clustering for clustering in results if clustering]
    if not clusterings:
        raise InputError("There is no sound to group: the input is empty, silent or cannot be read.")
    if encoder is not None and not any(ENCODER in clustering.weights for clustering in clusterings):
        feedback.note("The encoder showed the groups less clearly than the other features, so it got no weight.")
    rows = [row | get_context_columns(context) | {"cluster": UNKNOWN} for row, context in zip(rows, contexts)]
    discovery = Discovery(rows, clips, clusterings, recipe if isinstance(recipe, str) else "custom", channel)
    for name, indices in [(OUTLIER, discovery.outliers), *((group.name, group.members) for group in discovery.groups)]:
        for index in indices:
            rows[index]["cluster"] = name
    return discovery


def _resolve_recipe(recipe: str | ClusteringRecipe, encoder: PathLike | Extractor | None) -> ClusteringRecipe:
    resolved = RECIPES.get(recipe) if isinstance(recipe, str) else recipe
    if not isinstance(resolved, ClusteringRecipe):
        raise InputError(f"There is no recipe {recipe!r} for this job. Choose from: {', '.join(RECIPES)}.")
    if encoder is not None and resolved.embed is not RECIPES["default"].embed:
        raise InputError(f"The recipe {recipe!r} has its own features. Leave out the encoder, or use the default.")
    extractor = resolve_encoder(encoder)
    return resolved if extractor is None else resolved.with_encoder(extractor)


def _list_sounds(inputs: list[Clip], channel: Channel, jobs: int | None) -> tuple[list[Clip], list[Row], list[str]]:
    """Return a clip, a row and a cluster name prefix for each table row, and for each sound in the other inputs."""
    recording_indices = [index for index, clip in enumerate(inputs) if clip.row is None]
    sounds = find_sounds([inputs[index] for index in recording_indices], channel, jobs)
    sounds_by_input = {recording_indices[position]: spans for position, spans in sounds.items()}
    clips: list[Clip] = []
    rows: list[Row] = []
    names: list[str] = []
    for index, clip in enumerate(inputs):
        if clip.row is not None:
            names.append(normalize_label(clip.row.get("label")) or WHOLE)
            clips.append(clip)
            rows.append(clip.row)
        for name, span in sounds_by_input.get(index, ()):
            start_s, end_s = (round(edge_s, TIME_DECIMALS) for edge_s in span)
            names.append(name)
            clips.append(Clip(clip.source, start_s, None if name == WHOLE else end_s))
            rows.append({"path": clip.path, "start": start_s, "end": end_s})
    return clips, rows, names


def _read_context(clip: Clip) -> Context:
    try:
        return clip.get_context(clip.start_s, math.inf if clip.end_s is None else clip.end_s)
    except InputError as error:
        feedback.report_failure(error)
        return Context()


def _group_indices(names: list[str], contexts: list[Context]) -> dict[str, list[int]]:
    """Return the indices of the rows that are clustered together. A label with several states is split by state."""
    states = defaultdict(set)
    for name, context in zip(names, contexts):
        states[name].add(context.state)
    indices = defaultdict(list)
    for index, (name, context) in enumerate(zip(names, contexts)):
        is_split = context.state and len(states[name]) > 1 and context.state != name
        indices[f"{name}-{context.state}" if is_split else name].append(index)
    return dict(sorted(indices.items()))


def _find_gaps(clips: list[Clip], is_event: Array) -> dict[int, Span]:
    """Return the background before each event, no longer than the median event, with a guard interval at each end."""
    durations_s = [(clips[index].end_s or 0) - clips[index].start_s for index in np.flatnonzero(is_event)]
    if not durations_s:
        return {}
    median_s = float(np.median(durations_s))
    max_gap_s = min(median_s, _MAX_GAP_S)
    finder = GapFinder(guard_s=median_s / 50, min_duration_s=max_gap_s / 16, max_duration_s=max_gap_s)
    return finder.find_preceding_gaps(clips)
