"""Training of the frame tagger and the event classifier, in NumPy."""

from collections.abc import Iterable
from itertools import chain, zip_longest

import numpy as np

from machinear.core import Array, feedback
from machinear.runtime.numerics import compute_squared_distances
from machinear.tasks.segmentation.augmentation import UNTAGGED, Augmenter, Frames
from machinear.tasks.segmentation.event_model import (
    CONTEXT,
    LOG_POWER_PER_DB,
    KernelClassifier,
    extract_event_features,
)
from machinear.tasks.segmentation.tagging import PARTS, Tagger, log_softmax, stack_taps

# The rates are high and the momentum is low, because training takes only a few hundred steps.
_MUON_RATE = 0.07
_MUON_WEIGHT_DECAY = 0.02
_ADAM_RATE = 0.02
_ADAM_WEIGHT_DECAY = 0.05
_MOMENTUM = 0.85
_LABEL_SMOOTHING = 0.02  # Keeps frame probabilities from saturating.
_MIN_DEVIATION_DB = 3  # Keeps standardization from amplifying a nearly constant band.

_MAX_EXEMPLARS = 1200  # Bounds the kernel matrix and the model file.
_PERTURBED_EVENTS = 160  # Enough to estimate the nuisance directions.
_DIMENSIONS = 192  # Principal components in which events are compared.
_NUISANCE_DIMENSIONS = 5  # About as many as the gain and the equalizer have.
_BOUNDARY_DEVIATION_FRAMES = 1.5  # The decoder's typical boundary error.
_RIDGE = 0.02  # Relative to the kernel's unit diagonal.
_TAGGER_WEIGHT = 1.0  # The tagger and the event classifier count equally.
_RELEVANCE_EXPONENT = 0.4  # Applied to the between-class fraction of a feature's variance.
_MAX_NUISANCE_FRACTION = 0.002  # Of the total variance; a direction with more nuisance variance is shrunk.


def train_tagger(
    frames: Frames, augmenter: Augmenter, class_count: int, width: int, depth: int, steps: int, rng: np.random.Generator
) -> Tagger:
    """Minimize cross-entropy, with a short warm-up and a linear decay of the learning rate.

    Hidden weights use Muon (Jordan et al., 2024), which needs far fewer steps than Adam. The output layer and the
    biases use AdamW (Loshchilov and Hutter, 2019).

    Args:
        width: Channels in each hidden layer.
        depth: The number of convolutions.
    """
    mean = frames.levels.mean(axis=0)
    scale = 1 / np.maximum(frames.levels.std(axis=0), _MIN_DEVIATION_DB)
    shapes = [(len(mean), width), *[(3 * width, width)] * depth, (width, 2 + PARTS * class_count)]
    weights = [
        rng.normal(0, (0.5 if layer else 1) / np.sqrt(shape[0]), shape).astype(np.float32)
        for layer, shape in enumerate(shapes)
    ]
    biases = [np.zeros(column_count, np.float32) for _, column_count in shapes]
    parameters = [*weights, *biases]
    moments = [np.zeros((2, *parameter.shape), np.float32) for parameter in parameters]
    for step in feedback.track_progress(range(1, steps + 1), "Learning", steps):
        levels, tags = augmenter.draw_batch()
        gradients = compute_gradients(weights, biases, (levels - mean) * scale, tags)
        schedule = min(1, step / 5, 1.5 * (1 - step / (steps + 1)))
        for index, (parameter, gradient, (momentum, variance)) in enumerate(zip(parameters, gradients, moments)):
            momentum += (1 - _MOMENTUM) * (gradient - momentum)
            if index <= depth:
                update = _orthogonalize_matrix(momentum + (1 - _MOMENTUM) * (gradient - momentum))
                parameter -= _MUON_RATE * schedule * (update + _MUON_WEIGHT_DECAY * parameter)
            else:
                variance += 0.01 * (gradient * gradient - variance)
                update = momentum / (1 - _MOMENTUM**step) / (np.sqrt(variance / (1 - 0.99**step)) + 1e-8)
                parameter -= _ADAM_RATE * schedule * (update + _ADAM_WEIGHT_DECAY * parameter)
    return Tagger(mean, scale, tuple(weights), tuple(biases))


def _orthogonalize_matrix(matrix: Array) -> Array:
    """Return `matrix` with its singular values near 1, by Muon's quintic Newton-Schulz iteration."""
    matrix = matrix / (np.linalg.norm(matrix) + 1e-12)
    for _ in range(4):
        gram = matrix.T @ matrix
        matrix = 3.4445 * matrix + matrix @ (2.0315 * gram @ gram - 4.775 * gram)
    return matrix


def compute_gradients(weights: list[Array], biases: list[Array], inputs: Array, tags: Array) -> list[Array]:
    """Return the gradient of the mean cross-entropy for each weight, then each bias. `inputs` is standardized."""
    layer_inputs = []
    relu_masks = []
    hidden = np.zeros((len(inputs), len(biases[0])), inputs.dtype)
    zeros = np.zeros_like(hidden)  # `maximum` is several times faster with an array than with a scalar.
    for layer in range(len(weights) - 1):
        layer_inputs.append(stack_taps(hidden, 2 ** (layer - 1)) if layer else inputs)
        activations = layer_inputs[-1] @ weights[layer]
        activations += biases[layer]
        relu_masks.append(activations > 0)
        hidden += np.maximum(activations, zeros, out=activations)
    error = np.exp(log_softmax(hidden @ weights[-1] + biases[-1])) - _LABEL_SMOOTHING / weights[-1].shape[1]
    error[np.arange(len(tags)), tags] -= 1 - _LABEL_SMOOTHING
    error *= ((tags != UNTAGGED) / len(tags)).astype(error.dtype)[:, None]
    ones = np.ones(len(tags), error.dtype)
    weight_gradients = [hidden.T @ error]
    bias_gradients = [ones @ error]
    hidden_gradient = error @ weights[-1].T
    for layer in reversed(range(len(relu_masks))):
        error = hidden_gradient * relu_masks[layer]
        weight_gradients.append(layer_inputs[layer].T @ error)
        bias_gradients.append(ones @ error)
        if layer:
            dilation = 2 ** (layer - 1)
            earlier, current, later = weights[layer].reshape(3, -1, error.shape[1])
            hidden_gradient += error @ current.T
            hidden_gradient[:-dilation] += error[dilation:] @ earlier.T
            hidden_gradient[dilation:] += error[:-dilation] @ later.T
    return weight_gradients[::-1] + bias_gradients[::-1]


def interleave_items[T](sequences: Iterable[Iterable[T]]) -> list[T]:
    """Return the first item of each sequence, then the second of each, and so on."""
    return [item for item in chain(*zip_longest(*sequences)) if item is not None]


def fit_event_classifier(
    frames: Frames, augmenter: Augmenter, class_count: int, rng: np.random.Generator
) -> KernelClassifier:
    """Fit a kernel that weights discriminative features, and shrinks the directions that augmentation changes."""
    shuffled = rng.permutation(frames.events)
    by_class = (shuffled[shuffled[:, 2] == class_index] for class_index in range(class_count))
    events = np.array(interleave_items(by_class)[:_MAX_EXEMPLARS])
    background = frames.levels[frames.tags == 0]
    floor_db = np.median(background[:: len(background) // 1024 + 1], 0) if len(background) else frames.framing.silence
    floor = np.exp(LOG_POWER_PER_DB * floor_db)

    def get_levels(start: int, stop: int) -> Array:
        return frames.levels.take(np.arange(start - CONTEXT, max(stop, start + 1) + CONTEXT), axis=0, mode="clip")

    features = np.array([extract_event_features(get_levels(start, stop), floor) for start, stop, _ in events])
    indices = np.arange(_PERTURBED_EVENTS) % len(events)
    spans = events[indices, :2] + np.rint(rng.normal(0, _BOUNDARY_DEVIATION_FRAMES, (len(indices), 2))).astype(int)
    perturbed = [extract_event_features(augmenter.perturb_levels(get_levels(*span)), floor) for span in spans]
    shifts = np.array(perturbed) - features[indices]
    centre = features.mean(axis=0)
    one_hot = np.eye(class_count, dtype=np.float32)[events[:, 2]]
    features -= centre
    scale = _compute_feature_scale(features, shifts, one_hot)
    features = features * scale

    variances, nuisance = _compute_principal_axes(shifts * scale, _NUISANCE_DIMENSIONS, rng)
    max_variance = _MAX_NUISANCE_FRACTION * np.square(features).sum(axis=1).mean() + 1e-6
    shrinkage = nuisance * (1 - (1 + variances / max_variance) ** -0.5)
    _, axes = _compute_principal_axes(features - features @ nuisance @ shrinkage.T, _DIMENSIONS, rng)
    axes -= nuisance @ (shrinkage.T @ axes)
    distances = compute_squared_distances(features @ axes, features @ axes)
    bandwidth = float(np.median(distances[::4])) + 1e-6
    axes /= bandwidth**0.5
    weights = _solve_ridge(np.exp(-distances / bandwidth), one_hot)
    max_frames = min(2 * int((frames.events[:, 1] - frames.events[:, 0]).max()), 1 << 16)
    return KernelClassifier(max_frames, _TAGGER_WEIGHT, floor, centre, axes * scale[:, None], features @ axes, weights)


def _compute_feature_scale(features: Array, shifts: Array, one_hot: Array) -> Array:
    """Return a scale that standardizes each feature, and favours those with high between-class variance."""
    counts = np.maximum(one_hot.sum(axis=0), 1)
    variance = features.var(axis=0) + shifts.var(axis=0) + 0.01
    between = (np.square(one_hot.T @ features) / counts[:, None]).sum(axis=0) / len(features)
    return (between / variance + 0.01 + (len(counts) - 1) / len(features)) ** _RELEVANCE_EXPONENT / np.sqrt(variance)


def _compute_principal_axes(values: Array, count: int, rng: np.random.Generator) -> tuple[Array, Array]:
    """Return the mean squares along the `count` leading axes, and the axes as columns (Halko et al., 2011).

    Importing scikit-learn's randomized PCA would take longer than the whole of a short training run.
    """
    gram = values @ values.T
    basis = rng.standard_normal((len(values), min(len(values), count + count // 4 + 2)), np.float32)
    for _ in range(2):
        basis = np.linalg.qr(gram @ basis)[0]
    eigenvalues, eigenvectors = np.linalg.eigh(basis.T @ gram @ basis)
    eigenvalues = np.maximum(eigenvalues[-count:], 1e-4 * eigenvalues[-1] + 1e-6)
    return eigenvalues / len(values), values.T @ (basis @ eigenvectors[:, -count:] / np.sqrt(eigenvalues))


def _solve_ridge(kernel: Array, one_hot: Array) -> Array:
    """Return kernel ridge weights, scaled so that the leave-one-out probabilities are calibrated."""
    event_count, class_count = one_hot.shape
    inverse = np.linalg.inv(kernel + np.float32(_RIDGE) * np.eye(event_count, dtype=np.float32))
    weights = inverse @ (one_hot - 1 / class_count)
    held_out = one_hot - 1 / class_count - weights / np.diag(inverse)[:, None]
    targets = (event_count * one_hot + 1 / class_count) / (event_count + 1)
    return weights * min(np.geomspace(3, 30, 16), key=lambda gain: -(targets * log_softmax(gain * held_out)).sum())
