"""The robot actuation paper's proposed next step: the code of a convolutional autoencoder as an event's features."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np

from machinear.analysis.clustering.descriptors import EventDescriptor, fit_descriptor
from machinear.analysis.clustering.embedding import (
    Embedding,
    Features,
    Sample,
    fit_discriminant_embedding,
    validate_backgrounds,
)
from machinear.core import Array, feedback
from machinear.dsp.spectra import average_bands, average_time_slices

_FEATURE_SET = "code"
_IMAGE_SHAPE = (16, 128)  # Time slices and frequency rows.
_KERNELS = ((2, 16), (2, 2))  # Each is also its stride. They are asymmetric, as in the paper's networks.
_CHANNELS = (16, 32)
_CODE_SIZE = 24
_MAX_STEPS = 600  # About a second of training.
_BATCH_SIZE = 32
_LEARNING_RATE = 3e-3
_NOISE_DEVIATION = 0.3  # Relative to the standardized images.
_TONE_ROW_FRACTION = 0.4  # Of the rows; the rest follow the band weights.


@dataclass(frozen=True, slots=True, eq=False)
class ImageDescriptor:
    """Maps an event to a flattened log spectrogram, whose rows are dense where events exceed the background."""

    base: EventDescriptor
    edges: Array
    weights: Array

    @property
    def rate_hz(self) -> int:
        return self.base.rate_hz

    def narrow_band_hz(self) -> None:
        return None

    def __call__(self, event: Array, duration_s: float, sets: Collection[str] | None = None) -> dict[str, Array]:
        rows = average_bands(self.base.compute_spectrogram(event), self.edges)
        levels = np.log(average_time_slices(rows, _IMAGE_SHAPE[0]))
        mean_level = np.mean(levels @ self.weights) / self.weights.sum()
        return {_FEATURE_SET: ((levels - mean_level) * self.weights).ravel().astype(np.float32)}


def fit_image_descriptor(events: Sequence[Array], backgrounds: Sequence[Array], rate_hz: int) -> ImageDescriptor:
    """Allocate the image rows by the band weights and tone weights of `fit_descriptor`."""
    base = fit_descriptor(events, backgrounds, rate_hz)
    bin_weights, band_density, tone_density = np.zeros((3, len(base.stationary_levels)))
    widths = np.diff(base.edges)
    covered = slice(base.edges[0], base.edges[-1])
    bin_weights[covered] = np.repeat(base.body_weights / base.body_weights.max(), widths)
    band_density[covered] = bin_weights[covered] / np.repeat(widths, widths)
    tone_density[base.tone_bins] = base.tone_weights**2 * (bin_weights[base.tone_bins] + 1e-6)
    density = (1 - _TONE_ROW_FRACTION) * band_density / band_density.sum()
    density += _TONE_ROW_FRACTION * tone_density / tone_density.sum()
    edges = np.searchsorted(np.cumsum(density), np.linspace(0.001, 0.999, _IMAGE_SHAPE[1] + 1))
    return ImageDescriptor(base, edges, average_bands(bin_weights, edges) + 1e-6)


def fit_code_embedding(sample: Sample, seed: int) -> Embedding:
    """Train an autoencoder on the sample's images, and fit a metric to its codes."""
    sample, _ = validate_backgrounds(sample)
    images = sample.events[_FEATURE_SET]
    mean = images.mean(axis=0)
    scale = np.float32(1 / ((images - mean).std() + 1e-2))
    network = ConvAutoencoder(np.random.default_rng(seed))
    network.fit((images - mean) * scale)

    def encode_images(features: Features) -> Array:
        return network.forward((features[_FEATURE_SET] - mean) * scale, network.code_layer + 1)[-1]

    return fit_discriminant_embedding({_FEATURE_SET: 1.0}, encode_images, sample, seed)


class ConvAutoencoder:
    """Two strided convolutions and a dense layer as the encoder, and their mirror image as the decoder.

    With the pixels ordered patch by patch, each layer is one matrix that is applied to consecutive runs of values.
    """

    def __init__(self, rng: np.random.Generator) -> None:
        (time_1, frequency_1), (time_2, frequency_2) = _KERNELS
        pixels = np.arange(np.prod(_IMAGE_SHAPE))
        grid = pixels.reshape(_IMAGE_SHAPE[0] // time_1 // time_2, time_2, time_1, -1, frequency_2, frequency_1)
        encoder_shapes = [
            (time_1 * frequency_1, _CHANNELS[0]),
            (time_2 * frequency_2 * _CHANNELS[0], _CHANNELS[1]),
            (grid.shape[0] * grid.shape[3] * _CHANNELS[1], _CODE_SIZE),
        ]
        shapes = [*encoder_shapes, *(shape[::-1] for shape in reversed(encoder_shapes))]
        self._rng = rng
        self._pixel_order = grid.transpose(0, 3, 1, 4, 2, 5).ravel()
        self.code_layer = len(encoder_shapes) - 1
        self._linear_layers = (self.code_layer, len(shapes) - 1)
        self.weights = [rng.normal(0, shape[0] ** -0.5, shape).astype(np.float32) for shape in shapes]
        self.biases = [np.zeros(shape[1], np.float32) for shape in shapes]

    def forward(self, images: Array, layer_count: int | None = None) -> list[Array]:
        """Return the reordered input and the output of each layer, with one row for each flattened image."""
        activations = [images[:, self._pixel_order]]
        for layer, (weight, bias) in enumerate(zip(self.weights[:layer_count], self.biases)):
            output = (activations[-1].reshape(-1, len(weight)) @ weight + bias).reshape(len(images), -1)
            activations.append(output if layer in self._linear_layers else np.tanh(output))
        return activations

    def compute_gradients(self, images: Array, targets: Array) -> list[Array]:
        """Return the gradient of half the mean squared error for each weight, then each bias."""
        activations = self.forward(images)
        error = (activations[-1] - targets[:, self._pixel_order]) / targets.size
        weight_gradients = []
        bias_gradients = []
        for layer, weight in reversed(list(enumerate(self.weights))):
            if layer not in self._linear_layers:
                error = error * (1 - np.square(activations[layer + 1]))
            error = error.reshape(-1, weight.shape[1])
            weight_gradients.append(activations[layer].reshape(-1, len(weight)).T @ error)
            bias_gradients.append(error.sum(axis=0))
            error = (error @ weight.T).reshape(len(images), -1)
        return weight_gradients[::-1] + bias_gradients[::-1]

    def fit(self, images: Array) -> None:
        """Train with Adam to reconstruct each image from a noisy copy (Vincent et al., 2008)."""
        parameters = [*self.weights, *self.biases]
        moments = [np.zeros((2, *parameter.shape), np.float32) for parameter in parameters]
        noise = self._rng.normal(0, _NOISE_DEVIATION, (8 * _BATCH_SIZE, images.shape[1])).astype(np.float32)
        step_count = min(_MAX_STEPS, 4 * len(images))
        for step in feedback.track_progress(range(1, step_count + 1), "Learning the code", step_count):
            batch = images[self._rng.integers(len(images), size=_BATCH_SIZE)]
            gradients = self.compute_gradients(batch + noise[self._rng.integers(len(noise), size=_BATCH_SIZE)], batch)
            rate = _LEARNING_RATE * (1 - step / (step_count + 1)) * (1 - 0.99**step) ** 0.5 / (1 - 0.9**step)
            for parameter, (momentum, variance), gradient in zip(parameters, moments, gradients):
                momentum += 0.1 * (gradient - momentum)
                variance += 0.01 * (gradient * gradient - variance)
                parameter -= rate * momentum / (np.sqrt(variance) + 1e-10)
