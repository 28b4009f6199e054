"""The reconstruction error of an autoencoder of normal sound, as an anomaly score."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from machinear.core import Array
from machinear.features.mel import MelImage
from machinear.runtime.archive import require
from machinear.runtime.network import Network

CONTEXT_FRAMES = 5


def stack_frames(images: Array) -> Array:
    """Return every run of five frames of ``(pieces, 1, bands, columns)``, as a view ``(pieces, runs, 5, bands)``."""
    return sliding_window_view(images[:, 0], CONTEXT_FRAMES, axis=2).transpose(0, 2, 3, 1)


def compute_log_errors(network: Network, images: Array) -> Array:
    """Return the logarithm of each piece's mean squared error."""
    vectors = (runs.reshape(len(runs), -1).astype(np.float32) for runs in stack_frames(images))
    return np.log([np.square(network(vector) - vector).mean(dtype=float) + 1e-9 for vector in vectors])


@dataclass(frozen=True, eq=False)
class Reconstruction:
    """`median` and `scale` describe `compute_log_errors` on held-out normal sound."""

    tag: ClassVar[str] = "Reconstruction"
    stored_names: ClassVar[dict[str, str]] = {"median": "centre", "scale": "spread"}
    image: MelImage
    network: Network
    median: float
    scale: float

    def __post_init__(self) -> None:
        require(self.scale > 0, f"scale must be positive, got {self.scale}")

    def compute_z_scores(self, images: Array) -> Array:
        """Return each piece's error as a robust z-score."""
        return (compute_log_errors(self.network, images) - self.median) / self.scale


def convert_to_scores(z: Array, limit: float) -> Array:
    """Return z-scores as positive scores that are 1 at `limit`."""
    return np.logaddexp2(0, z) / np.logaddexp2(0, limit)
