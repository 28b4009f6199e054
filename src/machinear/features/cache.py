"""A feature cache, so that models with equal extractors process each piece once."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import numpy as np

from machinear.core import Array
from machinear.features.base import Extractor

_KEY_SAMPLE_COUNT = 32  # Samples in a piece's hash key. Pieces with equal keys are then compared in full.


@dataclass(slots=True)
class _Entry:
    piece: Array
    values: Array | None = None


type _Cache = dict[tuple[Extractor, int, int], dict[bytes, list[_Entry]]]
_active_cache: ContextVar[_Cache | None] = ContextVar("feature_cache", default=None)


@contextmanager
def enable_feature_cache() -> Iterator[None]:
    """Make `extract_cached` retain its results on this thread until the block ends."""
    with _active_cache.set({}):
        yield


def extract_cached(extractor: Extractor, pieces: Array, rate_hz: int) -> Array:
    """Return ``extractor(pieces, rate_hz)``. Within `enable_feature_cache`, only new pieces are computed."""
    cache = _active_cache.get()
    if cache is None:
        return extractor(pieces, rate_hz)
    buckets = cache.setdefault((extractor, rate_hz, pieces.shape[1]), {})
    entries = []
    for piece in pieces:
        bucket = buckets.setdefault(piece[:: len(piece) // _KEY_SAMPLE_COUNT + 1].tobytes(), [])
        entry = next((entry for entry in bucket if np.array_equal(entry.piece, piece)), None)
        if entry is None:
            entry = _Entry(piece)
            bucket.append(entry)
        entries.append(entry)
    missing = [index for index, entry in enumerate(entries) if entry.values is None]
    if missing:
        for index, values in zip(missing, extractor(pieces[missing], rate_hz)):
            entries[index].values = values
    return np.array([entry.values for entry in entries])
