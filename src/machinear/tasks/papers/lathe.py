"""The recipes of "Machine auscultation: enabling machine diagnostics using convolutional neural networks and
large-scale machine audio data".
"""

import warnings
from dataclasses import dataclass
from typing import ClassVar, Literal

import numpy as np

from machinear.core import MIN_RATE_HZ, Array, InputError
from machinear.dsp.spectra import find_fast_length
from machinear.features.mel import MelImage
from machinear.runtime.network import Network
from machinear.tasks.classification.features import ThirteenFeatures
from machinear.tasks.classification.heads import Dense
from machinear.tasks.classification.recipe import ClassifierRecipe, Fitting
from machinear.tasks.networks.recipe import NetworkRecipe, choose_validation_mask
from machinear.tasks.networks.settings import Conv, Dataset, FullyConnected, Layer, Pool

Layout = Literal["13-5-1", "13-10-1", "13-20-1", "13-10-10-1", "13-20-20-1", "13-30-30-1"]

_IMAGE_SIZE = 150  # Pixels on each side, as in the paper.
_PRE_EMPHASIS = 0.98  # As in the paper.
_FRAME_S = 0.125  # Shorter frames smear the spectral lines that indicate the speed.


def _choose_rate_hz(rate_hz: int, max_hz: float) -> int:
    """Return the sample rate whose Nyquist frequency is `max_hz`."""
    return min(rate_hz, max(MIN_RATE_HZ, round(2 * max_hz)))


@dataclass(frozen=True)
class ChatterMlp(ClassifierRecipe):
    """A sigmoid network on thirteen features.

    Attributes:
        layout: One of the paper's six. With more than two classes there is one output for each.
        optimiser: "lbfgs", or the paper's slower "sgd" with momentum.
        epochs: The maximum number of passes over the data.
    """

    layout: Layout = "13-20-20-1"
    optimiser: Literal["lbfgs", "sgd"] = "lbfgs"
    epochs: int = 300

    def __post_init__(self) -> None:
        if self.epochs < 1:
            raise InputError(f"epochs must be at least 1, got {self.epochs}.")

    def features(self, rate_hz: int, max_hz: float) -> ThirteenFeatures:
        return ThirteenFeatures(_choose_rate_hz(rate_hz, max_hz))

    def head(self, fitting: Fitting) -> Dense:
        from sklearn.exceptions import ConvergenceWarning
        from sklearn.neural_network import MLPClassifier

        values = fitting.values.astype(float)
        mean = values.mean(axis=0)
        scale = values.std(axis=0) + 1e-6
        network = MLPClassifier(
            [int(size) for size in self.layout.split("-")[1:-1]],
            activation="logistic",
            solver=self.optimiser,
            alpha=0.1 if self.optimiser == "lbfgs" else 1e-4,
            batch_size=min(20, len(values)),
            learning_rate_init=0.1,
            max_iter=self.epochs,
            n_iter_no_change=50,
            random_state=fitting.seed,
        )
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            network.fit((values - mean) / scale, fitting.labels)
        return Dense.from_standardized(mean, scale, network.coefs_, network.intercepts_)


@dataclass(frozen=True)
class ChatterCnn(NetworkRecipe, ClassifierRecipe):
    """A convolutional network on mel spectrograms. It also has the settings of `NetworkRecipe`.

    Attributes:
        kernel: The side length of both convolutions' kernels.
        depths: The number of feature maps of each convolution.
        units: The sizes of the two dense layers.
        dropout: The fraction of their outputs that training drops.
    """

    piece_s: ClassVar[float | None] = 0.2
    uses_validation_set: ClassVar[bool] = True
    epochs: int = 40
    patience: int | None = 20
    rate: float = 0.005
    batch: int = 20
    kernel: int = 5
    depths: tuple[int, int] = (16, 32)
    units: tuple[int, int] = (64, 32)
    dropout: float = 0.3

    def __post_init__(self) -> None:
        super().__post_init__()
        if not 2 <= self.kernel <= 25:
            raise InputError(f"kernel must be from 2 to 25, got {self.kernel}.")
        if not all(1 <= size <= 512 for size in (*self.depths, *self.units)):
            raise InputError(f"depths and units must be from 1 to 512, got {self.depths} and {self.units}.")
        if not 0 <= self.dropout < 1:
            raise InputError(f"dropout must be in [0, 1), got {self.dropout}.")

    def layers(self) -> tuple[Layer, ...]:
        stages = [layer for depth in self.depths for layer in (Conv((self.kernel, self.kernel), depth), Pool())]
        return (*stages, *(FullyConnected(units, self.dropout) for units in self.units))

    def features(self, rate_hz: int, max_hz: float) -> MelImage:
        rate_hz = _choose_rate_hz(rate_hz, max_hz)
        frame_size = find_fast_length(round(_FRAME_S * rate_hz))
        return MelImage(rate_hz, _IMAGE_SIZE, _IMAGE_SIZE, frame_size, 2 * frame_size, "htk", _PRE_EMPHASIS)

    def get_validation_mask(self, fitting: Fitting) -> Array:
        return choose_validation_mask(np.eye(fitting.class_count, dtype=bool)[fitting.labels], fitting.split)

    def head(self, fitting: Fitting) -> Network:
        validation_mask = self.get_validation_mask(fitting)
        targets = np.eye(fitting.class_count)[fitting.labels]
        # Scaling the targets weights the classes equally in each set.
        for mask in (validation_mask, ~validation_mask):
            counts = targets[mask].sum(axis=0)
            targets[mask] *= mask.sum() / np.count_nonzero(counts) / np.maximum(counts, 1)
        dataset = Dataset(
            self.layers(), fitting.values, targets, validation_mask, fitting.seed, fitting.jobs, is_stationary=True
        )
        network, metadata = self.train(dataset)
        fitting.metadata.update(metadata)
        return network
