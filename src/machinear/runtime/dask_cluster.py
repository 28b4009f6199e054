"""Running chunks on a Dask cluster, and reporting its failures as `InputError`."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import CancelledError
from contextlib import suppress
from itertools import islice
from typing import Any

from machinear.core import InputError, Remedy, feedback, require_extra

WORKER_TIMEOUT_S = 30.0  # Dask itself would wait indefinitely for a worker.
_CONNECT_TIMEOUT_S = 20.0
_CLOSE_TIMEOUT_S = 3.0
_POLL_INTERVAL_S = 1.0
_PENDING_CHUNKS_PER_THREAD = 4  # Hides the latency of the scheduler.


def map_on_cluster[T, R](function: Callable[[T], R], address: str, chunks: Iterator[T]) -> Iterator[R]:
    """Yield ``function(chunk)`` in order, computed by the workers of the Dask scheduler at `address`.

    The workers need the same machinear version, and the recordings at the same paths.
    """
    require_extra("dask", "distributed")
    from distributed import Client, KilledWorker
    from distributed.client import ClosedClientError

    try:
        client = Client(address, timeout=_CONNECT_TIMEOUT_S, set_as_default=False)
    except OSError, ValueError:
        raise InputError(f"No Dask scheduler answers at {address}.") from None
    # The client would log a traceback for each failure that is reported below.
    log_levels = {logger: logger.level for logger in map(logging.getLogger, ("distributed", "distributed.client"))}
    for logger in log_levels:
        logger.setLevel(logging.CRITICAL)
    try:
        # Submitted, not scattered, so that the scheduler can recompute it if its worker dies.
        shared_function = client.submit(tuple, [function], pure=False)
        _wait_for_future(client, address, shared_function)
        futures = (client.submit(_call_shared, shared_function, chunk, pure=False) for chunk in chunks)
        pending = deque(islice(futures, _PENDING_CHUNKS_PER_THREAD * max(2, sum(client.nthreads().values()))))
        while pending:
            _wait_for_future(client, address, pending[0])
            result = pending.popleft().result()
            pending.extend(islice(futures, 1))
            yield result
    except KilledWorker:
        remedy = Remedy("See their logs, then use {option}.", "--resume")
        raise InputError("A chunk killed several Dask workers.", remedy) from None
    except ImportError as error:
        raise InputError(f"The Dask workers cannot run this ({error}). Install the same machinear there.") from None
    except CancelledError, ClosedClientError, OSError:
        remedy = Remedy("Start it again, then use {option}.", "--resume")
        raise InputError(f"The Dask scheduler at {address} was lost.", remedy) from None
    finally:
        with suppress(OSError):
            client.close(timeout=_CLOSE_TIMEOUT_S)
        for logger, level in log_levels.items():
            logger.setLevel(level)


def _call_shared[T, R](shared_function: tuple[Callable[[T], R]], chunk: T) -> R:
    return shared_function[0](chunk)


def _wait_for_future(client: Any, address: str, future: Any) -> None:
    """Block until `future` is done, or raise if the cluster has no workers for `WORKER_TIMEOUT_S`."""
    deadline = time.monotonic() + WORKER_TIMEOUT_S
    is_reported = False
    while True:
        with suppress(TimeoutError):
            future.exception(_POLL_INTERVAL_S)
            return
        if client.status != "running":
            raise CancelledError
        if client.nthreads():
            deadline = time.monotonic() + WORKER_TIMEOUT_S
        elif time.monotonic() > deadline:
            raise InputError(
                f"The Dask cluster at {address} has had no workers for {WORKER_TIMEOUT_S:g} s. "
                f"Start some with: dask worker {address}"
            )
        elif not is_reported:
            is_reported = True
            feedback.note(f"The Dask cluster at {address} has no workers. Waiting for one.")
