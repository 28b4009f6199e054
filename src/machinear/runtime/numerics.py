"""Array functions that several models use for inference."""

import numpy as np

from machinear.core import Array


def softmax(logits: Array) -> Array:
    """Return probabilities over the last axis."""
    odds = np.exp(logits - logits.max(axis=-1, keepdims=True))
    return odds / odds.sum(axis=-1, keepdims=True)


def compute_squared_distances(rows: Array, others: Array) -> Array:
    """Return the squared Euclidean distance of each of `rows` from each of `others`, ``(rows, others)``."""
    distances = rows @ others.T
    distances *= -2
    distances += np.einsum("ij,ij->i", rows, rows)[:, None]
    distances += np.einsum("ij,ij->i", others, others)
    return np.maximum(distances, 0, out=distances)
