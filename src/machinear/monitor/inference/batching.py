"""Running the pieces of many models and sensors in shared batches, on several cores.

NumPy's overhead for each call exceeds the work on one piece, and threads run in parallel only during long calls.
"""

import multiprocessing
import os
import signal
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import BrokenExecutor, Future, ProcessPoolExecutor
from itertools import count, product
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import numpy as np

from machinear.core import Array, Context
from machinear.dsp.pieces import NO_CONTEXT, Batcher, PendingResult
from machinear.features.base import Extractor
from machinear.features.cache import enable_feature_cache, extract_cached
from machinear.monitor.sources.lock import WORK_LOCK
from machinear.runtime.piecewise import PieceModel

_MAX_WAIT_S = 0.05  # How long a piece waits for those of other sensors: a tenth of the permitted delay.
_IDLE_POLL_S = 0.25
_MAX_SENSORS_PER_BATCH = 12
_FFT_BATCH_SIZE = 4  # The FFT is vectorised over this many pieces.


class InferenceRequest(NamedTuple):
    """One piece for one model. Running it sets ``pending.result``."""

    model: PieceModel
    pending: PendingResult
    piece: Array
    rate_hz: int


type RequestRunner = Callable[[list[InferenceRequest]], None]


def run_requests(requests: list[InferenceRequest]) -> None:
    """Set the result of each request. Each extractor runs once, on the pieces of all the models that use it."""
    requests_by_model: defaultdict[PieceModel, list[InferenceRequest]] = defaultdict(list)
    for request in requests:
        requests_by_model[request.model].append(request)
    with enable_feature_cache():
        _prefetch_features(requests_by_model)
        for model, group in requests_by_model.items():
            batcher = Batcher(model.predict_batch_checked)
            outputs = [batcher.add(request.piece, request.rate_hz, request.pending.context) for request in group]
            batcher.flush()
            for request, output in zip(group, outputs):
                request.pending.result = output.result


def _prefetch_features(requests_by_model: dict[PieceModel, list[InferenceRequest]]) -> None:
    """Fill the feature cache with one batch for each extractor, across the models that have few pieces each."""
    batches: defaultdict[tuple[Extractor, int, int], list[Array]] = defaultdict(list)
    for model, group in requests_by_model.items():
        if len(group) < _FFT_BATCH_SIZE:
            for extractor, request in product(model.extractors, group):
                batches[extractor, request.rate_hz, len(request.piece)].append(request.piece)
    for (extractor, rate_hz, _), pieces in batches.items():
        if len(pieces) > 1:
            extract_cached(extractor, np.stack(pieces), rate_hz)


class _Submission(NamedTuple):
    deadline: float
    requests: list[InferenceRequest]
    future: Future[None]


class BatchQueue:
    """Collects the requests of several sensors into batches. Call `serve` on one thread for each core."""

    def __init__(self) -> None:
        self._condition = threading.Condition()
        self._submissions: list[_Submission] = []

    def submit_and_wait(self, requests: list[InferenceRequest]) -> None:
        """Queue one sensor's requests, and block until they have their results."""
        submission = _Submission(time.monotonic() + _MAX_WAIT_S, requests, Future())
        with self._condition:
            self._submissions.append(submission)
            if len(self._submissions) in (1, _MAX_SENSORS_PER_BATCH):
                self._condition.notify()
        with WORK_LOCK.release_temporarily():
            submission.future.result()

    def serve(self, stop: threading.Event, runner: RequestRunner = run_requests) -> None:
        """Pass batches to `runner` until `stop` is set."""
        while not stop.is_set():
            with self._condition:
                wait_s = self._submissions[0].deadline - time.monotonic() if self._submissions else _IDLE_POLL_S
                if wait_s > 0 and len(self._submissions) < _MAX_SENSORS_PER_BATCH:
                    self._condition.wait(wait_s)
                    continue
                batch = self._submissions[:_MAX_SENSORS_PER_BATCH]
                del self._submissions[:_MAX_SENSORS_PER_BATCH]
                if self._submissions:
                    self._condition.notify()
            _run_batch(batch, runner)


def _run_batch(batch: list[_Submission], runner: RequestRunner) -> None:
    try:
        runner([request for submission in batch for request in submission.requests])
    except Exception as error:
        if len(batch) == 1:
            batch[0].future.set_exception(error)
            return
        for submission in batch:  # Only the sensor that caused the error may fail.
            _run_batch([submission], runner)
    else:
        for submission in batch:
            submission.future.set_result(None)


class SensorBatcher(Batcher):
    """Adds one stream's pieces to `requests`, which its sensor's streams share. `get_model` gives the current model."""

    def __init__(
        self, requests: list[InferenceRequest], get_model: Callable[[], PieceModel], queue: BatchQueue | None
    ) -> None:
        self._requests = requests
        self._get_model = get_model
        self._runner = queue.submit_and_wait if queue else run_requests

    def add(self, piece: Array, rate_hz: int, context: Context = NO_CONTEXT) -> PendingResult:
        pending = PendingResult(len(piece), context)
        self._requests.append(InferenceRequest(self._get_model(), pending, piece, rate_hz))
        return pending

    def flush(self) -> None:
        requests = self._requests.copy()
        self._requests.clear()
        if requests:
            self._runner(requests)


class InferenceWorker:
    """Calls `run_requests` in a child process, for one thread. Each model is sent once. A dead child is replaced."""

    def __init__(self) -> None:
        self._id_counter = count()
        self._start_process()

    def __call__(self, requests: list[InferenceRequest]) -> None:
        try:
            results = self._submit(requests)
        except BrokenExecutor:
            self.close()
            self._start_process()
            results = self._submit(requests)
        for request, result in zip(requests, results):
            request.pending.result = result

    def close(self) -> None:
        self._executor.kill_workers()

    def _start_process(self) -> None:
        self._model_ids: WeakKeyDictionary[PieceModel, int] = WeakKeyDictionary()
        self._executor = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _initialize_worker)
        self._executor.submit(os.getpid)  # Starts the process, so that the first batch need not wait for its imports.

    def _submit(self, requests: list[InferenceRequest]) -> list[Any]:
        new_models = {}
        for request in requests:
            if request.model not in self._model_ids:
                self._model_ids[request.model] = next(self._id_counter)
                new_models[self._model_ids[request.model]] = request.model
        encoded = [(self._model_ids[model], *fields) for model, *fields in requests]
        return self._executor.submit(_run_in_worker, new_models, set(self._model_ids.values()), encoded).result()


_worker_models: dict[int, PieceModel] = {}


def _initialize_worker() -> None:
    """Limit BLAS to one thread, leave signals to the monitor, and exit when it does, even if it is killed."""
    from threadpoolctl import threadpool_limits

    def exit_with_parent() -> None:
        parent = multiprocessing.parent_process()
        assert parent
        parent.join()
        os._exit(0)

    threadpool_limits(1)
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=exit_with_parent, daemon=True).start()


def _run_in_worker(new_models: dict[int, PieceModel], live_ids: set[int], encoded: list[tuple[Any, ...]]) -> list[Any]:
    _worker_models.update(new_models)
    for model_id in _worker_models.keys() - live_ids:
        del _worker_models[model_id]
    requests = [InferenceRequest(_worker_models[model_id], *fields) for model_id, *fields in encoded]
    run_requests(requests)
    return [request.pending.result for request in requests]
