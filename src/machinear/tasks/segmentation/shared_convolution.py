"""Evaluation of a convolutional network on overlapping spectrogram windows, computing each shared column once.

The network zero-pads each window in time, so one pass over the whole recording would give different outputs.
Instead, in the leading layers that have a time stride of 1, each column is memoized by the columns that it depends on.
Those layers have most of the cost. Every product has a fixed shape, so the outputs do not depend on what is cached.
"""

from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import count, takewhile
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from machinear.core import Array
from machinear.dsp.spectra import split_frames

_WARM_UP_SIZE = 700  # Rows and columns; the size with which the gain was measured.


class _Column(NamedTuple):
    """One input column of a layer, multiplied by each time tap of its kernel: shape ``(rows, taps, channels)``."""

    identifier: int
    products: Array


type _Taps = list[tuple[int, _Column]]


@dataclass(frozen=True, eq=False)
class _Convolution:
    """A convolution followed by ReLU.

    Attributes:
        kernel: Shape ``(time taps, height, input channels, output channels)``.
        stride: In frequency, then in time, as is `padding`.
    """

    kernel: Array
    bias: Array
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    @cached_property
    def _stacked_taps(self) -> Array:
        """The kernel with shape ``(patch size, time taps * output channels)``."""
        return self.kernel.transpose(1, 2, 0, 3).copy().reshape(-1, len(self.kernel) * len(self.bias))

    def _extract_patches(self, maps: Array, time_padding: int) -> Array:
        """Return the frequency patches of zero-padded `maps` as a view, shape ``(columns, rows, patch size)``."""
        column_count, row_count, channel_count = maps.shape
        row_padding = self.padding[0]
        padded = np.zeros((column_count + 2 * time_padding, row_count + 2 * row_padding, channel_count), np.float32)
        padded[time_padding : time_padding + column_count, row_padding : row_padding + row_count] = maps
        patch_size = self.kernel.shape[1] * channel_count
        return split_frames(padded.reshape(len(padded), -1), patch_size, self.stride[0] * channel_count)

    def __call__(self, maps: Array) -> Array:
        """Convolve whole feature maps, shape ``(columns, rows, channels)``."""
        windows = sliding_window_view(self._extract_patches(maps, self.padding[1]), len(self.kernel), axis=0)
        patches = np.ascontiguousarray(windows[:: self.stride[1]].swapaxes(2, 3))
        matrix = self.kernel.reshape(-1, len(self.bias))
        return np.maximum(patches.reshape(-1, len(matrix)) @ matrix + self.bias, 0).reshape(*patches.shape[:2], -1)

    def multiply_column(self, values: Array) -> Array:
        """Convolve one column, shape ``(rows, input channels)``, along frequency with each time tap."""
        patches = self._extract_patches(values[None], 0)[0].copy()
        return (patches @ self._stacked_taps).reshape(len(patches), len(self.kernel), -1)

    def list_taps(self, columns: list[_Column]) -> list[_Taps]:
        """Return the ``(tap, input column)`` pairs of each output column, without those in the padding."""
        width = len(self.kernel)
        starts = range(-self.padding[1], len(columns) + self.padding[1] - width + 1)
        return [
            [(tap, columns[start + tap]) for tap in range(width) if 0 <= start + tap < len(columns)] for start in starts
        ]

    def sum_taps(self, taps: _Taps) -> Array:
        """Return one output column, shape ``(rows, output channels)``."""
        first_tap, first_column = taps[0]
        total = first_column.products[:, first_tap] + self.bias
        for tap, column in taps[1:]:
            total += column.products[:, tap]
        return np.maximum(total, 0, out=total)


@dataclass(frozen=True, eq=False)
class ConvolutionWeights:
    """Standardization of each image row, convolutions, and one dense layer.

    Attributes:
        first_width: The width in time of the first kernel. Its taps are stored as input channels, because an image
            has only one channel and a product for each tap would be mostly memory traffic.
        first_padding: The first layer's padding in time.
    """

    scale: Array
    shift: Array
    first_width: int
    first_padding: int
    layers: list[_Convolution]
    dense_weights: Array
    dense_biases: Array


def parse_convolution_weights(graph: bytes) -> ConvolutionWeights | None:
    """Return the weights of an ONNX graph from `networks.export`, or None if it has any other architecture."""
    import onnx

    model = onnx.load_model_from_string(graph).graph
    operators = [node.op_type for node in model.node]
    if "Conv" not in operators or operators != [
        "Mul",
        "Add",
        *["Conv", "Relu"] * operators.count("Conv"),
        "Flatten",
        "Gemm",
    ]:
        return None
    tensors = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.initializer}
    parameters: list[list[Any]] = [
        [*(tensors[name] for name in node.input[1:]), {item.name: tuple(item.ints) for item in node.attribute}]
        for node in model.node
        if len(node.input) > 1
    ]
    scale, shift, *convolutions, dense = parameters
    layers = [
        _Convolution(kernel.transpose(3, 2, 1, 0).copy(), bias, attributes["strides"], attributes["pads"][:2])
        for kernel, bias, attributes in convolutions
    ]
    first = layers[0]
    if first.stride[1] != 1:
        return None
    layers[0] = _Convolution(first.kernel.swapaxes(0, 2).copy(), first.bias, first.stride, (first.padding[0], 0))
    return ConvolutionWeights(scale[0], shift[0], len(first.kernel), first.padding[1], layers, dense[0], dense[1])


class SharedConvolution:
    """Maps consecutive images, shape ``(1, rows, columns)``, to logits. It caches the columns of the last image."""

    def __init__(self, weights: ConvolutionWeights) -> None:
        # OpenBLAS was measured at half speed on small products until the process has computed a large one.
        np.matmul(*np.ones((2, _WARM_UP_SIZE, _WARM_UP_SIZE), np.float32))
        self._weights = weights
        self._identifiers = count()
        self._cache: dict[Hashable, _Column] = {}

    def __call__(self, image: Array) -> Array:
        weights = self._weights
        previous_cache = self._cache
        cache = self._cache = {}

        def get_column(layer: _Convolution, key: Hashable, compute_values: Callable[[], Array]) -> _Column:
            column = cache.get((layer, key)) or previous_cache.get((layer, key))
            column = cache[layer, key] = column or _Column(
                next(self._identifiers), layer.multiply_column(compute_values())
            )
            return column

        standardized = (image.astype(np.float32) * weights.scale + weights.shift)[0].T
        padded = np.zeros((len(standardized) + 2 * weights.first_padding, standardized.shape[1]), np.float32)
        padded[weights.first_padding :][: len(standardized)] = standardized
        slabs = [padded[start : start + weights.first_width] for start in range(len(padded) - weights.first_width + 1)]
        shared_layers = list(takewhile(lambda layer: layer.stride[1] == 1, weights.layers))
        layer = shared_layers[0]
        columns = [get_column(layer, slab.tobytes(), slab.transpose) for slab in slabs]
        for next_layer in shared_layers[1:]:
            columns = [
                get_column(
                    next_layer, tuple((tap, column.identifier) for tap, column in taps), partial(layer.sum_taps, taps)
                )
                for taps in layer.list_taps(columns)
            ]
            layer = next_layer
        maps = np.array([layer.sum_taps(taps) for taps in layer.list_taps(columns)])
        for layer in weights.layers[len(shared_layers) :]:
            maps = layer(maps)
        return weights.dense_weights @ maps.T.ravel() + weights.dense_biases
