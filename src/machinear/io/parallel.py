"""Processing many clips in parallel, in order and in constant memory."""

import math
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from functools import partial
from itertools import chain, islice

import numpy as np

from machinear.core import Array, InputError, feedback
from machinear.io.channels import (
    SELECTION_WINDOW_S,
    Channel,
    DefaultChannel,
    compute_channel_levels,
    find_usable_channel,
)
from machinear.io.clips import Clip
from machinear.io.planning import MAX_CHUNK_CLIPS, order_by_recording, plan_chunks
from machinear.io.recordings import Reader

_BUFFERED_CHUNKS_PER_WORKER = 3  # Keeps the workers busy while the caller consumes a result.
_MIN_CHUNKS_PER_WORKER = 4  # Balances the load when clips differ in cost.
_MAX_SAMPLED_RECORDINGS = 24  # Recordings from which a common channel is selected.
_UNPLUGGED_RELATIVE_LEVEL = 10 ** (-30 / 20)  # A channel 30 dB below the loudest has no microphone.
_MAX_UNPLUGGED_FRACTION = 0.2  # Of the recordings; above this they are wired differently.


def resolve_worker_count(jobs: int | None) -> int:
    """Return `jobs`, or the number of usable cores if it is None or -1."""
    if jobs is None or jobs == -1:
        return os.process_cpu_count() or 1
    if jobs < 1:
        raise InputError(f"jobs must be 1 or more, got {jobs}.")
    return jobs


def map_in_order[T, R](
    function: Callable[[T], R],
    chunks: Iterable[T],
    jobs: int | None = None,
    make_executor: Callable[[int], Executor] = ThreadPoolExecutor,
) -> Iterator[R]:
    """Yield ``function(chunk)`` in order, working only a few chunks ahead.

    Args:
        function: Its notes and failures are forwarded to the caller's listener.
        chunks: The tasks, which are consumed lazily.
        jobs: The worker count, as for `resolve_worker_count`.
        make_executor: Takes the worker count. It is not called for a single chunk or a single worker.
    """
    worker_count = resolve_worker_count(jobs)
    remaining_chunks = iter(chunks)
    first_chunks = list(islice(remaining_chunks, 2))
    chunks = chain(first_chunks, remaining_chunks)
    if worker_count == 1 or len(first_chunks) < 2:
        yield from map(function, chunks)
        return
    executor = make_executor(worker_count)
    try:
        task = partial(_call_collecting_feedback, function)
        for result, collector in executor.map(task, chunks, buffersize=_BUFFERED_CHUNKS_PER_WORKER * worker_count):
            collector.forward_messages()
            yield result
    finally:
        executor.shutdown(cancel_futures=True)


def _call_collecting_feedback[T, R](function: Callable[[T], R], chunk: T) -> tuple[R, feedback.Collector]:
    with feedback.use_listener(feedback.Collector()) as collector:
        return function(chunk), collector


def visit_clips[R](function: Callable[[Reader, Clip], R], channel: Channel, clips: Sequence[Clip]) -> list[R | None]:
    """Return ``function(reader, clip)`` for each clip. Consecutive clips of one recording share a reader.

    A clip that raises `InputError` is reported as a failure, and its result is None.
    """
    results: list[R | None] = []
    reader: Reader | None = None
    is_reusable = False
    try:
        for clip in clips:
            try:
                if reader is None or not is_reusable or reader.source != clip.source:
                    if reader:
                        reader.close()
                    reader = Reader(clip.source, channel)
                results.append(function(reader, clip))
                is_reusable = True
            except InputError as error:
                is_reusable = False
                results.append(None)
                feedback.report_failure(error)
    finally:
        if reader:
            reader.close()
    return results


def map_clips[R](
    function: Callable[[Reader, Clip], R],
    clips: Sequence[Clip],
    *,
    channel: Channel = None,
    jobs: int | None = None,
    title: str = "Listening",
) -> Iterator[tuple[int, R]]:
    """Yield ``(index, function(reader, clip))`` for each usable clip, by recording and then by time, on threads.

    `title` labels the progress reports.
    """
    order = order_by_recording(clips)
    balanced_clip_count = len(clips) // (_MIN_CHUNKS_PER_WORKER * resolve_worker_count(jobs))
    max_clips = max(1, min(MAX_CHUNK_CLIPS // 2, balanced_clip_count))
    chunks = (chunk.clips for chunk in plan_chunks(clips, math.inf, lambda _: (0.0, False), order, max_clips))
    results = chain.from_iterable(map_in_order(partial(visit_clips, function, channel), chunks, jobs))
    for result, index in zip(feedback.track_progress(results, title, len(order)), order):
        if result is not None:
            yield index, result


def select_common_channel(clips: Sequence[Clip], channel: Channel) -> Channel:
    """Return `channel` if it is given, or else one channel for all `clips`, so that they share a microphone.

    Return None if there is no choice to make, or if the microphone is not on the same channel throughout.
    """
    if channel is not None:
        return channel
    one_per_source = list({clip.source: clip for clip in clips}.values())
    stride = len(one_per_source) // _MAX_SAMPLED_RECORDINGS + 1
    with feedback.use_listener(feedback.Collector()):
        all_levels = visit_clips(_measure_channel_levels, None, one_per_source[::stride])
    relative_levels = [levels / levels.max() for levels in all_levels if levels is not None and levels.any()]
    if all((levels == 1).all() for levels in relative_levels):
        return None
    channel_count = min(map(len, relative_levels))
    level_matrix = np.array([levels[:channel_count] for levels in relative_levels])
    index = find_usable_channel(np.median(level_matrix, axis=0))
    if index is None or np.mean(level_matrix[:, index] < _UNPLUGGED_RELATIVE_LEVEL) > _MAX_UNPLUGGED_FRACTION:
        return None
    return DefaultChannel(index + 1)


def _measure_channel_levels(reader: Reader, _clip: Clip) -> Array | None:
    blocks = list(reader.iter_frames(0, round(SELECTION_WINDOW_S * reader.rate_hz))) if reader.channel_count > 1 else []
    return compute_channel_levels(np.concatenate(blocks), reader.tacho_index) if blocks else None
