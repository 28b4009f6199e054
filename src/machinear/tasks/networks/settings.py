"""A network's layers, data and training settings, as plain values."""

import re
from dataclasses import dataclass
from typing import Literal

from machinear.core import Array, InputError

INTERRUPTED = "interrupted"


@dataclass(frozen=True)
class Conv:
    """A convolution with `depth` output channels, and a ReLU. Pairs are (frequency, time)."""

    kernel: tuple[int, int]
    depth: int
    stride: tuple[int, int] = (1, 1)
    padding: tuple[int, int] = (0, 0)


@dataclass(frozen=True)
class Pool:
    """Max pooling over squares of `size`."""

    size: int = 2


@dataclass(frozen=True)
class FullyConnected:
    """A fully connected layer and a ReLU. Training drops a fraction `dropout` of its outputs."""

    units: int
    dropout: float = 0.0


type Layer = Conv | Pool | FullyConnected


@dataclass(frozen=True, eq=False)
class Dataset:
    """Layers, and the examples to fit them to.

    Attributes:
        layers: The hidden layers. A fully connected output layer always follows them.
        inputs: Shape ``(examples, features)`` or ``(examples, 1, rows, columns)``.
        targets: Shape ``(examples, classes)``, each row a distribution times a weight; None for an autoencoder.
        validation_mask: True for the examples that are used only for validation.
        is_stationary: The images show stationary sound, so the first dense layer shares its weights over time. Such
            a network trains on random crops with mixup, under a group lasso penalty on the image rows.
    """

    layers: tuple[Layer, ...]
    inputs: Array
    targets: Array | None
    validation_mask: Array
    seed: int
    jobs: int | None
    is_stationary: bool = False


@dataclass(frozen=True)
class TrainingSettings:
    """The settings that all network recipes share.

    Attributes:
        epochs: The maximum number of passes over the training examples.
        max_minutes: The time limit. Adam's learning rate decays to zero by whichever limit comes first.
        patience: Stop after this many epochs without a lower validation loss; None is a third of `epochs`, at least 2.
        optimiser: "adam", or "sgd" with momentum 0.9 at a constant learning rate.
        rate: The learning rate.
        batch: The batch size.
        device: "cpu", "cuda", "cuda:N", "mps", or "auto" for a GPU if there is one.
        precision: "auto" uses bfloat16 for convolutions if the hardware supports it. Weights stay float32.
    """

    epochs: int = 30
    max_minutes: float = 25.0
    patience: int | None = None
    optimiser: Literal["adam", "sgd"] = "adam"
    rate: float = 0.001
    batch: int = 64
    device: str = "auto"
    precision: Literal["auto", "float32", "bfloat16"] = "auto"

    def __post_init__(self) -> None:
        for name, lower_bound in {"epochs": 0, "max_minutes": 0, "patience": 0, "rate": 0, "batch": 1}.items():
            value = getattr(self, name)
            if value is not None and not value > lower_bound:
                raise InputError(f"The setting {name} must be above {lower_bound}, got {value}.")
        if not re.fullmatch(r"auto|cpu|mps|cuda(:(0|[1-9][0-9]?))?", self.device):
            raise InputError(f"There is no device {self.device!r}. Choose auto, cpu, cuda, cuda:N or mps.")
