"""The interface to network training for recipes, evaluations and reports. Importing it does not import torch."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from machinear.core import Array, InputError, require_extra
from machinear.runtime.model import Model
from machinear.runtime.network import Network
from machinear.tasks.base import Recipe
from machinear.tasks.networks.settings import INTERRUPTED, Dataset, TrainingSettings
from machinear.tasks.splits import Split

VALIDATION_FRACTION = 0.1  # Enough for early stopping, while most examples still train.


@dataclass(frozen=True)
class NetworkRecipe(TrainingSettings, Recipe):
    """The base class of recipes that train a network."""

    def check_dependencies(self) -> None:
        """Raise `InputError`, before any sound is read, if the `networks` extra or the device is missing."""
        require_extra("networks", "torch", "onnx", "onnxruntime")
        from machinear.tasks.networks.training import select_device

        select_device(self.device)

    def train(self, dataset: Dataset) -> tuple[Network, dict[str, Any]]:
        """Return the network with the lowest validation loss, and model metadata with its training history."""
        from machinear.tasks.networks.export import export_onnx
        from machinear.tasks.networks.training import train_network

        network, history = train_network(dataset, self)
        return Network(export_onnx(network, dataset.inputs.shape[1:])), {"training": history}


def choose_validation_mask(has_class: Array, split: Split) -> Array:
    """Return the test mask of the fold that covers the most classes, and then is closest to `VALIDATION_FRACTION`.

    Items with a class that occurs in no other fold stay in training.

    Args:
        has_class: Boolean, shape ``(items, classes)``.
    """
    masks = [test & ~has_class[:, ~has_class[train].any(axis=0)].any(axis=1) for train, test in split]
    masks = [mask for mask in masks if mask.any() and np.sum(~mask) > 1]
    if not masks:
        raise InputError("There is too little sound for the validation set of a network. Use the default recipe.")
    return max(
        reversed(masks), key=lambda mask: (has_class[mask].any(axis=0).sum(), -abs(mask.mean() - VALIDATION_FRACTION))
    )


def describe_training_outcome(history: dict[str, Any]) -> str:
    """Return a sentence on when and why training stopped, given a model's ``metadata["training"]``."""
    return (
        f"Training stopped at epoch {history['epoch'][-1]:g} ({history['stopped']}), "
        f"and kept the network of epoch {history['best_epoch']:g}."
    )


def raise_if_interrupted(model: Model) -> None:
    """Re-raise a Ctrl-C that training caught, so that an evaluation does not score a partly trained fold."""
    if model.metadata.get("training", {}).get("stopped") == INTERRUPTED:
        raise KeyboardInterrupt
