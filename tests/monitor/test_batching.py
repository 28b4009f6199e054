"""Shared batches, and inference in a worker process."""

import multiprocessing
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest
from plant import RATE_HZ, simulate_audio, train_detector, wait_until

from machinear.dsp.pieces import PendingResult
from machinear.monitor.inference.batching import BatchQueue, InferenceRequest, InferenceWorker, run_requests

INVALID_PIECE = np.array(["not audio"])
EXPECTED_LABELS = ["normal"] * 3 + ["anomalous"] * 2 + ["unknown"]


def make_pieces():
    return simulate_audio(("healthy", 3), ("bearing", 2), ("silence", 1)).samples.reshape(-1, RATE_HZ)


def make_request(model, piece):
    return InferenceRequest(model, PendingResult(RATE_HZ), piece, RATE_HZ)


def predict_labels(runner, model):
    requests = [make_request(model, piece) for piece in make_pieces()]
    runner(requests)
    return [request.pending.result.label for request in requests]


def test_models_with_equal_features_share_one_extraction(monkeypatch):
    pieces = make_pieces()
    pieces[1] = pieces[0]
    pieces[1, 1:400] += 0.3  # Differs from the first in samples that the cache's key skips.
    detector = train_detector()
    requests = [
        make_request(model, piece)
        for index, piece in enumerate(pieces)
        for model in (detector.with_threshold(1 + index / 10), detector)
    ]
    expected = [request.model.predict_batch_checked(request.piece[None], RATE_HZ)[0] for request in requests]
    extractor_class = type(detector.extractors[0])
    extract = extractor_class.__call__
    batch_sizes = []

    def extract_and_count(extractor, batch, rate_hz):
        batch_sizes.append(len(batch))
        return extract(extractor, batch, rate_hz)

    monkeypatch.setattr(extractor_class, "__call__", extract_and_count)

    run_requests(requests)

    results = [request.pending.result for request in requests]
    assert [result.label for result in results] == [result.label for result in expected]
    assert [result.score for result in results] == pytest.approx([result.score for result in expected], rel=1e-3)
    assert batch_sizes == [len(pieces)]


def test_invalid_audio_fails_only_one_sensor():
    queue = BatchQueue()
    stop = threading.Event()
    requests = [make_request(train_detector(), piece) for piece in (*make_pieces()[2:4], INVALID_PIECE)]

    with ThreadPoolExecutor(4) as executor:
        executor.submit(queue.serve, stop)
        futures = [executor.submit(queue.submit_and_wait, [request]) for request in requests]
        errors = [future.exception() for future in futures]
        stop.set()

    assert [bool(error) for error in errors] == [False, False, True]
    assert [request.pending.result.label for request in requests[:2]] == ["normal", "anomalous"]


def test_worker_process_survives_a_new_model_a_kill_and_an_error():
    other_processes = set(multiprocessing.active_children())
    with closing(InferenceWorker()) as worker:
        assert predict_labels(worker, train_detector()) == EXPECTED_LABELS
        assert predict_labels(worker, train_detector().with_threshold(1000)) == ["normal"] * 5 + ["unknown"]

        [process] = set(multiprocessing.active_children()) - other_processes
        process.kill()
        with pytest.raises(TypeError):
            worker([make_request(train_detector(), INVALID_PIECE)])

        assert predict_labels(worker, train_detector()) == EXPECTED_LABELS
    wait_until(lambda: set(multiprocessing.active_children()) <= other_processes)
