"""The autoencoder that is the baseline of DCASE task 2 (Koizumi et al., 2020)."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from machinear.core import Array
from machinear.dsp.spectra import find_fast_length
from machinear.features.mel import MelImage
from machinear.tasks.detection.autoencoder import CONTEXT_FRAMES, Reconstruction, compute_log_errors, stack_frames
from machinear.tasks.networks.recipe import INTERRUPTED, Dataset, NetworkRecipe, choose_validation_mask
from machinear.tasks.networks.settings import FullyConnected
from machinear.tasks.splits import Split

LAYERS = tuple(FullyConnected(units) for units in (128, 128, 128, 128, 8, 128, 128, 128, 128))
_BAND_COUNT = 128
_FRAME_S = 0.064  # 1024 samples at the task's 16 kHz.
_MAX_VECTOR_COUNT = 400_000
_MIN_HELD_OUT_COUNT = 600
_MIN_SCALE = 0.02  # Of the log error.
_MAD_TO_STD = 1.4826


@dataclass(frozen=True)
class Autoencoder(NetworkRecipe):
    """Its settings are those of `TrainingSettings`."""

    epochs: int = 100
    batch: int = 512

    def features(self, rate_hz: int, max_hz: float, piece_s: float) -> MelImage:
        rate_hz = min(rate_hz, max(100, round(2 * max_hz)))
        frame = find_fast_length(round(_FRAME_S * rate_hz))
        return MelImage(
            rate_hz, _BAND_COUNT, max(CONTEXT_FRAMES, round(2 * piece_s / _FRAME_S) - 1), frame, frame, "slaney"
        )

    def fit_network(
        self, image: MelImage, values: Array, split: Split, seed: int, jobs: int | None
    ) -> tuple[Reconstruction, Array, dict[str, Any]]:
        """Return a network, each piece's z-score from a network that did not learn it or else NaN, and its metadata.

        One small fold says little about rare errors, so folds are held out in turn until enough pieces have been.
        """
        runs = stack_frames(values)
        generator = np.random.default_rng(seed)
        runs_per_piece = min(runs.shape[1], _MAX_VECTOR_COUNT // len(runs))
        sampled = [piece_runs[generator.permutation(len(piece_runs))[:runs_per_piece]] for piece_runs in runs]
        inputs = np.concatenate(sampled).reshape(len(runs) * runs_per_piece, -1)
        first_mask = choose_validation_mask(np.ones((len(values), 1), bool), split)
        test_masks = [first_mask, *(mask for _, mask in split if not (mask & first_mask).any())]
        fold_count = int(np.searchsorted(np.cumsum(np.sum(test_masks, axis=1)), _MIN_HELD_OUT_COUNT)) + 1
        test_masks = test_masks[:fold_count]
        settings = replace(self, max_minutes=self.max_minutes / len(test_masks))
        errors = np.full(len(values), np.nan)
        trained = []
        for test_mask in test_masks:
            dataset = Dataset(LAYERS, inputs, None, np.repeat(test_mask, runs_per_piece), seed, jobs)
            network, metadata = settings.train(dataset)
            trained.append((network, metadata))
            errors[test_mask] = compute_log_errors(network, values[test_mask])
            if metadata["training"]["stopped"] == INTERRUPTED:
                trained[0][1]["training"]["stopped"] = INTERRUPTED
                break
        network, metadata = trained[0]
        median = float(np.nanmedian(errors))
        scale = max(_MAD_TO_STD * float(np.nanmedian(np.abs(errors - median))), _MIN_SCALE)
        return Reconstruction(image, network, median, scale), (errors - median) / scale, metadata
