"""The robot actuation paper's segmenters: three convolutional networks, and its preliminary feed-forward one."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from machinear.core import Array
from machinear.features.robot import COLUMNS, Spectrogram, WindowStatistics
from machinear.tasks.networks.recipe import Dataset, NetworkRecipe
from machinear.tasks.networks.settings import Conv, FullyConnected, Layer
from machinear.tasks.networks.windows import TrainingWindows, choose_hop_length
from machinear.tasks.segmentation.fitting import require_setting_ranges
from machinear.tasks.segmentation.framing import TrainingData
from machinear.tasks.segmentation.sliding_window import SlidingWindowSegmenter

TABLES = {
    1: (
        Conv((5, 5), 50, (3, 1), (4, 2)),
        Conv((5, 5), 50, (2, 1), (3, 1)),
        Conv((5, 5), 50, (2, 2), (2, 1)),
        Conv((5, 5), 75, (3, 2), (1, 1)),
        Conv((3, 3), 100, (3, 2), (0, 0)),
        Conv((3, 3), 100, (1, 1), (0, 1)),  # Printed with no padding, but only two columns are left.
    ),
    2: (
        Conv((11, 9), 50, (2, 1), (3, 4)),
        Conv((9, 7), 50, (2, 1), (1, 3)),
        Conv((7, 5), 50, (2, 2), (1, 2)),
        Conv((5, 3), 75, (2, 2), (0, 1)),
        Conv((3, 3), 100, (2, 3), (1, 1)),
        Conv((3, 3), 100, (2, 3), (0, 0)),
    ),
    3: (
        Conv((25, 5), 50, (2, 1), (4, 2)),
        Conv((15, 3), 50, (2, 1), (3, 1)),
        Conv((5, 3), 50, (2, 2), (2, 1)),
        Conv((3, 3), 75, (2, 2), (1, 1)),
        Conv((3, 3), 100, (3, 2), (0, 0)),
        Conv((3, 3), 100, (2, 1), (0, 0)),
    ),
}
"""The convolutions of the paper's tables 1 to 3."""

_MAX_WINDOWS = 20_000  # Bounds the time for one epoch.
_MAX_IMAGE_BYTES = 256 << 20  # Bounds the memory for training images.


@dataclass(frozen=True)
class _SlidingWindowRecipe(NetworkRecipe, ABC):
    """A network that classifies sliding windows.

    Attributes:
        window_s: The approximate window length; None derives it from the shortest events.
        windows: The number of training windows; None is as many as the audio and 256 MiB allow.
        weighted: Whether boundaries are interpolated from the windows' probabilities.
    """

    window_s: float | None = None
    windows: int | None = None
    weighted: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        require_setting_ranges(self, {"window_s": (0.001, 600), "windows": (8, _MAX_WINDOWS)})

    @abstractmethod
    def build_layers(self) -> tuple[Layer, ...]: ...

    @abstractmethod
    def _prepare_windows(
        self, rate_hz: int, hop: int, training: TrainingData
    ) -> tuple[Spectrogram | WindowStatistics, TrainingWindows]: ...

    def fit(self, training: TrainingData) -> tuple[SlidingWindowSegmenter, int, float]:
        """Return the `method`, `rate_hz` and `max_hz` of a `SegmenterModel`."""
        self.check_dependencies()
        rate_hz = min(span.rate_hz for span in training.data)
        rate_hz = min(rate_hz, max(100, int(2 * (training.max_hz or rate_hz))))
        hop = choose_hop_length(training.data, rate_hz, self.window_s)
        extractor, windows = self._prepare_windows(rate_hz, hop, training)
        inputs, targets, validation_mask = windows.extract_examples(extractor)
        dataset = Dataset(self.build_layers(), inputs, targets, validation_mask, training.seed, training.jobs)
        network, metadata = self.train(dataset)
        training.metadata.update({"window_s": round((COLUMNS - 1) * extractor.hop_s, 6)} | metadata)
        return SlidingWindowSegmenter(extractor, network, self.weighted), rate_hz, rate_hz / 2


@dataclass(frozen=True)
class RobotCnn(_SlidingWindowRecipe):
    """A convolutional network on spectrograms. `table` is the paper's table that lists its layers."""

    table: Literal[1, 2, 3] = 3
    epochs: int = 3
    batch: int = 8

    def build_layers(self) -> tuple[Layer, ...]:
        return TABLES[self.table]

    def _prepare_windows(self, rate_hz: int, hop: int, training: TrainingData) -> tuple[Spectrogram, TrainingWindows]:
        extractor = Spectrogram(rate_hz, hop)
        max_count = min(_MAX_WINDOWS, _MAX_IMAGE_BYTES // (extractor.bin_count * COLUMNS))
        windows = TrainingWindows(training, extractor, self.windows, max_count)

        def measure_range_db(samples: Array, rate_hz: int) -> Array:
            levels = extractor.compute_levels(samples, rate_hz)
            return np.array([levels.min(), levels.max()])

        ranges_db, _, validation_mask = windows.extract_examples(measure_range_db)
        ranges_db = ranges_db[~validation_mask]
        return replace(extractor, low_db=float(ranges_db.min()), high_db=float(ranges_db.max()) + 1e-3), windows


@dataclass(frozen=True)
class RobotMlp(_SlidingWindowRecipe):
    """A feed-forward network on 14 statistics, with `hidden` layers of `units` each."""

    hidden: Literal[1, 3] = 3
    units: int = 32
    epochs: int = 100
    rate: float = 0.003

    def __post_init__(self) -> None:
        super().__post_init__()
        require_setting_ranges(self, {"units": (1, 4096)})

    def build_layers(self) -> tuple[Layer, ...]:
        return self.hidden * (FullyConnected(self.units),)

    def _prepare_windows(
        self, rate_hz: int, hop: int, training: TrainingData
    ) -> tuple[WindowStatistics, TrainingWindows]:
        extractor = WindowStatistics(rate_hz, hop)
        return extractor, TrainingWindows(training, extractor, self.windows, _MAX_WINDOWS)
