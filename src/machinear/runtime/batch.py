"""Runs one model over many recordings, on threads, processes or a Dask cluster, with identical rows and order."""

import hashlib
import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from concurrent import futures
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any

from machinear.core import InputError, Message, Remedy, Row, feedback
from machinear.io import planning
from machinear.io.acquisition import get_acquisition
from machinear.io.channels import Channel
from machinear.io.clips import Clip, resolve_clips
from machinear.io.parallel import map_in_order, resolve_worker_count, visit_clips
from machinear.io.planning import Chunk
from machinear.io.recordings import Reader
from machinear.runtime.journal import Journal
from machinear.runtime.model import DEFAULT_CHUNK_S, Model
from machinear.runtime.piecewise import PieceModel
from machinear.runtime.serialization import deserialize, serialize

_MAX_WINDOWS_PROCESSES = 61  # The limit of ProcessPoolExecutor on Windows.
_PROGRESS_TITLE = "Predicting"

type ChunkResult = dict[str, Any]
"""A chunk's `rows`, `notes` and `failures`, as JSON data."""
type Runner = Callable[[Iterator[Chunk]], Iterator[ChunkResult]]
"""Maps chunks to their results, in order."""


@dataclass(frozen=True)
class PredictionJob:
    """A model with its options, which any worker can apply to a chunk."""

    model: Model
    channel: Channel = None
    every_s: float | None = None

    def __call__(self, chunk: Chunk) -> ChunkResult:
        with feedback.use_listener(feedback.Collector()) as collector:
            if chunk.span is None:
                rows = self.model.predict_clips(chunk.clips, self.channel, self.every_s)
            else:
                channel = self.model.resolve_channel(self.channel)
                rows = visit_clips(partial(self._predict_span, *chunk.span), channel, chunk.clips)[0] or []
        notes = [_serialize_message(Message(note)) for note in collector.notes]
        failures = [_serialize_message(error.message) for error in collector.failures]
        return {"rows": rows, "notes": notes, "failures": failures}

    def _predict_span(self, start_s: float, end_s: float | None, reader: Reader, _: Clip) -> list[Row]:
        start = round(start_s * reader.rate_hz)
        stop = None if end_s is None else round(end_s * reader.rate_hz)
        if isinstance(self.model, PieceModel):
            return list(self.model.iter_rows_between(reader, start, stop, self.every_s))
        return list(self.model.iter_rows_between(reader, start, stop))


def _serialize_message(message: Message) -> Any:
    return serialize((message.text, message.remedies))


def _deserialize_message(data: Any) -> Message:
    text, remedies = deserialize(data, tuple[str, list[Remedy]])
    return Message(text, *remedies)


def plan_batch(clips: list[Clip], chunk_s: float = DEFAULT_CHUNK_S) -> list[Chunk]:
    """Return chunks of about `chunk_s` of sound. They do not depend on the number of workers."""
    return list(planning.plan_chunks(clips, chunk_s, planning.measure_duration))


def resolve_model(model: Any, rate_hz: int | None, channel: Channel) -> tuple[Model, int | None, Channel]:
    """Return the model, rate and channel. A fitted estimator gives its model, and defaults for the other two."""
    if isinstance(model, Model):
        return model, rate_hz, channel
    fitted_model = getattr(model, "model_", None)
    if not isinstance(fitted_model, Model):
        raise InputError(f"model must come from load() or be a fitted estimator, got a {type(model).__name__}.")
    return fitted_model, rate_hz or getattr(model, "rate_hz", None), channel or getattr(model, "channel", None)


def compute_fingerprint(model_bytes: bytes, job: PredictionJob, clips: list[Clip]) -> str:
    """Return a digest of everything that determines a run's rows, including each file's size and modification time."""
    options = job.channel, job.every_s, job.model.chunk_duration_s, planning.MAX_CHUNK_CLIPS
    digest = hashlib.sha256(model_bytes + repr(options).encode())
    for clip in clips:
        acquisition = get_acquisition(clip.source)
        digest.update(ascii((clip, acquisition)).encode())
        for path in filter(None, (clip.path, acquisition.log_path)):
            with suppress(OSError):
                status = os.stat(path)
                digest.update(b"%d %d" % (status.st_size, status.st_mtime_ns))
    return digest.hexdigest()


def run_batch(
    runner: Runner, clips: list[Clip], journal: Journal | None = None, chunk_s: float = DEFAULT_CHUNK_S
) -> Iterator[Row]:
    """Yield the rows of `clips` in order. Results that `journal` holds are reused, and new ones are added to it.

    Raises:
        InputError: If every clip failed.
    """
    chunks = plan_batch(clips, chunk_s)
    total_s = sum(chunk.duration_s for chunk in chunks)
    done_s = 0.0
    has_usable_clip = not chunks
    reported: set[str] = set()
    for result, chunk in zip(_iter_results(runner, chunks, journal), chunks, strict=True):
        # Every span of a split recording may give the same message.
        if not (chunk.span and chunk.span[0]):
            reported.clear()
        notes = [_deserialize_message(data) for data in result["notes"]]
        failures = [_deserialize_message(data) for data in result["failures"]]
        for message in notes:
            if message not in reported:
                feedback.note(message)
        for message in failures:
            if message not in reported:
                feedback.report_failure(InputError(message))
        reported.update(notes, failures)
        has_usable_clip = has_usable_clip or len(failures) < len(chunk.clips)
        yield from result["rows"]
        done_s += chunk.duration_s
        feedback.report_progress(_PROGRESS_TITLE, done_s, total_s)
    feedback.report_progress(_PROGRESS_TITLE, total_s, total_s)
    if not has_usable_clip:
        if journal:
            journal.discard()
        raise InputError("No input could be used.")


def _iter_results(runner: Runner, chunks: list[Chunk], journal: Journal | None) -> Iterator[ChunkResult]:
    remaining = iter(chunks)
    for result in islice(journal.replay(), len(chunks)) if journal else ():
        next(remaining)
        yield result
    for result in runner(remaining):
        if journal:
            journal.add(result)
        yield result


def make_thread_runner(job: PredictionJob, jobs: int | None) -> Runner:
    """Return a runner with `jobs` threads; None is one for each core."""
    return partial(map_in_order, job, jobs=jobs)


def make_process_runner(job: PredictionJob, jobs: int | None) -> Runner:
    """Return a runner with `jobs` child processes. It forks on Linux, so the caller must be single-threaded."""

    def create_executor(worker_count: int) -> futures.Executor:
        import multiprocessing  # A single chunk needs no executor, and this import is slow.

        context = multiprocessing.get_context("fork" if sys.platform == "linux" else "spawn")
        if sys.platform == "win32":
            worker_count = min(worker_count, _MAX_WINDOWS_PROCESSES)
        return futures.ProcessPoolExecutor(worker_count, context, _initialize_worker, (job,))

    def run_chunks(chunks: Iterator[Chunk]) -> Iterator[ChunkResult]:
        global _process_job
        _process_job = job  # A single chunk runs in this process.
        try:
            yield from map_in_order(_run_process_job, chunks, jobs, create_executor)
        except futures.BrokenExecutor:
            remedy = Remedy("Run again with {option}.", "--resume")
            raise InputError("A worker process was killed, perhaps because memory ran out.", remedy) from None

    return run_chunks


_process_job: PredictionJob
"""Set once in each process, so that the model is not pickled with every chunk."""


def _initialize_worker(job: PredictionJob) -> None:
    import multiprocessing

    global _process_job
    _process_job = job
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    parent: Any = multiprocessing.parent_process()

    def exit_with_parent() -> None:
        parent.join()
        os._exit(1)

    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_process_job(chunk: Chunk) -> ChunkResult:
    return _process_job(chunk)


def make_dask_runner(job: PredictionJob, address: str) -> Runner:
    """Return a runner on the Dask cluster whose scheduler is at `address`."""
    from machinear.runtime.dask_cluster import map_on_cluster

    return partial(map_on_cluster, job, address)


def predict(
    model: Any,
    inputs: Any,
    *,
    rate_hz: int | None = None,
    channel: Channel = None,
    every_s: float | None = None,
    jobs: int | None = None,
    dask: str | None = None,
) -> Iterator[Row]:
    """Yield the rows of ``model.predict(inputs)`` as they are computed, in parallel.

    Args:
        model: A loaded model, or a fitted estimator, whose `rate_hz` and `channel` are then the defaults.
        inputs: Recordings, directories, tables, rows, `Audio`, or arrays at `rate_hz`.
        channel: A name, or a number from 1; by default the training channel.
        every_s: The row length of a piecewise model, in seconds.
        jobs: The number of threads; by default one for each core.
        dask: The address of a Dask scheduler to run on instead.
    """
    model, rate_hz, channel = resolve_model(model, rate_hz, channel)
    job = PredictionJob(model, channel, every_s)
    runner = make_dask_runner(job, dask) if dask else make_thread_runner(job, resolve_worker_count(jobs))
    return run_batch(runner, resolve_clips(inputs, rate_hz), chunk_s=model.chunk_duration_s)
