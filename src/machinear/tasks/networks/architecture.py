"""Builds and initializes the torch network for a `Dataset`."""

import numpy as np
import torch
from torch import Tensor, nn

from machinear.core import Array
from machinear.tasks.networks.settings import Conv, Dataset, FullyConnected, Pool

_MAX_MOMENT_VALUES = 1 << 24  # Input statistics come from a subsample of this size, to bound memory.
_RELATIVE_SCALE_FLOOR = 0.1  # Keeps standardization from amplifying a nearly constant feature.
_BLUR_FRACTION = 0.2  # The standard deviation of the initial blur, as a fraction of the kernel size.


class Affine(nn.Module):
    """A fixed ``values * scale + shift``."""

    def __init__(self, scale: Array, shift: Array) -> None:
        super().__init__()
        self.register_buffer("scale", torch.tensor(scale, dtype=torch.float32))
        self.register_buffer("shift", torch.tensor(shift, dtype=torch.float32))

    def forward(self, values: Tensor) -> Tensor:
        return values * self.scale + self.shift


class TimeMean(nn.Module):
    """The mean over time. A dense layer after it is equivalent to one that shares its weights over time."""

    def forward(self, values: Tensor) -> Tensor:
        return values.mean(dim=3)


def build_network(dataset: Dataset) -> nn.Sequential:
    """Return the dataset's layers, preceded by the standardization of each input feature or image row.

    Hidden layers use batch normalization (Ioffe and Szegedy, 2015), which export folds into their weights.
    Convolutions start at the scale of He et al. (2015).
    """
    mean, scale = _compute_moments(dataset)
    network = nn.Sequential(Affine(1 / scale, -mean / scale))
    for layer in dataset.layers:
        channel_count = _infer_output_shape(network, dataset)[0]
        match layer:
            case Conv(kernel, depth, stride, padding):
                conv = nn.Conv2d(channel_count, depth, kernel, stride, padding, bias=False)
                weight = _draw_stationary_kernels(conv) if dataset.is_stationary else _draw_blurred_kernels(conv)
                conv.weight.data = weight / weight.std() * (2 / weight[0].numel()) ** 0.5
                network.extend([conv, nn.BatchNorm2d(depth), nn.ReLU(inplace=True)])
            case Pool(size):
                network.append(nn.MaxPool2d(size))
            case FullyConnected(units, dropout):
                _append_linear(network, dataset, units)
                network.extend([nn.BatchNorm1d(units), nn.ReLU(), nn.Dropout(dropout)])
    _append_linear(network, dataset, (dataset.inputs if dataset.targets is None else dataset.targets).shape[1])
    # With a zero output layer, the first steps are not spent on undoing random predictions.
    for parameter in network[-1].parameters():
        nn.init.zeros_(parameter)
    if dataset.targets is None:
        network.append(Affine(scale, mean))
    return network


def _compute_moments(dataset: Dataset) -> tuple[Array, Array]:
    train_indices = np.flatnonzero(~dataset.validation_mask)
    stride = len(train_indices) * dataset.inputs[0].size // _MAX_MOMENT_VALUES + 1
    sample = dataset.inputs[train_indices[::stride]].astype(np.float32)
    axes = (0, 3) if sample.ndim == 4 else 0
    mean = sample.mean(axes, float, keepdims=True)[0]
    deviation = sample.std(axes, float, keepdims=True)[0]
    return mean, np.hypot(deviation, _RELATIVE_SCALE_FLOOR * deviation.mean() + 1e-6)


def _infer_output_shape(network: nn.Sequential, dataset: Dataset) -> tuple[int, ...]:
    with torch.no_grad():
        return tuple(network.eval()(torch.zeros(1, *dataset.inputs.shape[1:])).shape[1:])


def _append_linear(network: nn.Sequential, dataset: Dataset, units: int) -> None:
    if len(_infer_output_shape(network, dataset)) > 1:
        network.extend([TimeMean(), nn.Flatten()] if dataset.is_stationary else [nn.Flatten()])
    network.append(nn.Linear(_infer_output_shape(network, dataset)[0], units))


def compute_receptive_width(dataset: Dataset) -> int:
    """Return the number of image columns that affect one output column of the last convolution or pooling."""
    width = 1
    for layer in reversed(dataset.layers):
        match layer:
            case Conv(kernel, _, stride):
                width = (width - 1) * stride[1] + kernel[1]
            case Pool(size):
                width *= size
    return min(width, dataset.inputs.shape[-1])


def compute_row_norms(network: nn.Sequential) -> Tensor:
    """Return the L2 norm of the first dense layer's weights for each row of the last feature maps."""
    depth = [module for module in network if isinstance(module, nn.Conv2d)][-1].out_channels
    dense = next(module for module in network if isinstance(module, nn.Linear))
    return torch.linalg.vector_norm(dense.weight.view(dense.out_features, depth, -1), dim=(0, 1))


def _draw_blurred_kernels(conv: nn.Conv2d) -> Tensor:
    """Return Gaussian-blurred noise. White kernels respond mostly to the spectrogram's estimation noise."""
    blurs = []
    for size in conv.kernel_size:
        indices = torch.arange(size)
        blurs.append(torch.exp(-0.5 * ((indices[:, None] - indices) / max(1, _BLUR_FRACTION * size)) ** 2))
    return blurs[0] @ torch.randn_like(conv.weight) @ blurs[1]


def _draw_stationary_kernels(conv: nn.Conv2d) -> Tensor:
    """Return noise that is constant over time. Half of a first layer has zero mean, to respond to faint tones."""
    weight = torch.randn_like(conv.weight[..., :1]).repeat(1, 1, 1, conv.kernel_size[1])
    if conv.in_channels == 1:
        weight[1::2] -= weight[1::2].mean(dim=2, keepdim=True)
    return weight
