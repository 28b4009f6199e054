"""Frame tagging with a dilated convolutional network, and Viterbi decoding of its scores.

Tag 0 is background. Tag ``1 + PARTS * class_index + part`` is one part of an event.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from machinear.core import Array
from machinear.runtime.archive import require
from machinear.tasks.segmentation.features import TILE, round_up

PARTS = 4
"""The parts of an event: its onset, two halves of its middle, and its offset."""

CHUNK = 64
"""Frames that are decoded together. It is also the decoder's look-ahead."""


@dataclass(frozen=True, eq=False)
class Tagger:
    """A dense layer, residual three-tap convolutions whose dilation doubles (Bai et al., 2018), and a dense layer.

    Attributes:
        mean: With `scale`, standardizes each band's level.
    """

    tag: ClassVar[str] = "Tagger"
    mean: Array
    scale: Array
    weights: tuple[Array, ...]
    biases: tuple[Array, ...]

    def __post_init__(self) -> None:
        counts = (len(self.weights), len(self.biases))
        require(2 <= counts[0] == counts[1] <= 10, f"the tagger must have 2 to 10 weights and biases, got {counts}")

    @cached_property
    def radius(self) -> int:
        """The receptive field to each side, in frames, rounded up to whole tiles."""
        return round_up(2 ** (len(self.weights) - 2) - 1, TILE)

    def __call__(self, levels: Array) -> Array:
        """Return log probabilities, ``(frames - 2 * radius, tags)``, for whole tiles of `levels` in dB."""
        hidden = np.maximum(self._apply_layer((levels - self.mean) * self.scale, 0), 0)
        for layer in range(1, len(self.weights) - 1):
            hidden += np.maximum(self._apply_layer(stack_taps(hidden, 2 ** (layer - 1)), layer), 0)
        return log_softmax(self._apply_layer(hidden[self.radius : len(hidden) - self.radius], -1))

    def _apply_layer(self, values: Array, layer: int) -> Array:
        product = (values.reshape(-1, TILE, values.shape[1]) @ self.weights[layer]).reshape(len(values), -1)
        product += self.biases[layer]
        return product


def stack_taps(values: Array, dilation: int) -> Array:
    """Return frames ``t - dilation``, ``t`` and ``t + dilation``, zero-padded, shape ``(frames, 3 * channels)``."""
    stacked = np.empty((len(values), 3, values.shape[1]), values.dtype)
    stacked[:dilation, 0] = stacked[-dilation:, 2] = 0
    stacked[dilation:, 0] = values[:-dilation]
    stacked[:, 1] = values
    stacked[:-dilation, 2] = values[dilation:]
    return stacked.reshape(len(values), -1)


def log_softmax(logits: Array) -> Array:
    logits = logits - logits.max(axis=-1, keepdims=True)
    return logits - np.log(np.exp(logits).sum(axis=-1, keepdims=True))


@dataclass(frozen=True, eq=False)
class ViterbiDecoder:
    """Viterbi (1967) decoding in which each class is a left-to-right chain of states.

    Each chunk is decoded with one chunk of context to each side. The result therefore depends only on nearby
    frames, and many chunks can be decoded at once.

    Attributes:
        min_frames: The length of each class's chain, which is its minimum event duration.
        penalty: The log odds against starting an event.
    """

    tag: ClassVar[str] = "Decoder"
    stored_names: ClassVar = {"min_frames": "shortest"}
    min_frames: tuple[int, ...]
    penalty: float

    def __post_init__(self) -> None:
        is_valid = self.min_frames and all(PARTS <= length <= CHUNK for length in self.min_frames)
        require(is_valid, f"min_frames must each be from {PARTS} to {CHUNK}, got {self.min_frames}")


class ViterbiStream:
    """Runs a `ViterbiDecoder` on consecutive chunks of log scores.

    Each chunk takes part in three forward passes: as left context, as the centre, and as right context.
    The exit states (background, and the end of each chain) come first, so that they form one slice.
    """

    def __init__(self, decoder: ViterbiDecoder) -> None:
        chains = [
            1 + PARTS * class_index + assign_parts(length, length / PARTS)
            for class_index, length in enumerate(decoder.min_frames)
        ]
        tags = np.concatenate([[0], *chains])
        exits = np.cumsum([0, *decoder.min_frames])
        order = np.r_[exits, np.setdiff1d(np.arange(len(tags)), exits)]
        # Two extra rows follow the states: the best exit score, and that score less the penalty.
        predecessors = np.r_[len(tags), np.argsort(order)[:-1]]
        predecessors[exits[:-1] + 1] = len(tags) + 1
        self._tags = tags[order]
        self._predecessors = predecessors[order]
        self._exit_count = len(exits)
        self._penalty = np.array(decoder.penalty, np.float32)
        self._left_scores = np.zeros((len(tags), 1), np.float32)
        self._centre_trellis = np.zeros((CHUNK + 1, len(tags) + 2, 1), np.float32)

    def __call__(self, scores: Array) -> Array:
        """Return a tag for each row of `scores` (whole chunks), delayed by one chunk. Two chunks are warm-up."""
        emissions = np.ascontiguousarray(scores.reshape(-1, CHUNK, scores.shape[1]).transpose(1, 2, 0))[:, self._tags]
        chunk_count = emissions.shape[2]
        zeros = np.zeros_like(emissions[0])
        centre_scores = self._centre_trellis[-1, :-2]
        if chunk_count == 1:  # The three passes run as three columns, at the cost of one.
            centre = right = self._run_forward(np.hstack([centre_scores, zeros, self._left_scores]), emissions)
            left_scores = centre[-1, :-2, 1:2]
        else:
            left_scores = self._run_forward(zeros, emissions)[-1, :-2]
            centre = self._run_forward(np.hstack([self._left_scores, left_scores[:, :-1]]), emissions)
            right = self._run_forward(np.hstack([centre_scores, centre[-1, :-2, :-1]]), emissions)
        path = []
        for column, state in enumerate(right[-1, :-2, :chunk_count].argmax(axis=0).tolist()):
            state = self._trace_back(right, column, state)[-1]
            path += self._trace_back(centre if column else self._centre_trellis, max(column - 1, 0), state)[-2::-1]
        self._left_scores = left_scores[:, -1:].copy()
        self._centre_trellis = centre[..., -1:].copy()
        return self._tags[path]

    def _run_forward(self, best: Array, emissions: Array) -> Array:
        """Return each state's best score before each frame and after the last, ``(CHUNK + 1, rows, columns)``."""
        trellis = np.zeros((CHUNK + 1, len(best) + 2, best.shape[1]), np.float32)
        states = trellis[:, :-2]
        states[0] = best
        states[1:] = emissions
        incoming = np.empty_like(best)
        for rows, exits, exit_score, entry_score, next_scores in zip(
            trellis, trellis[:, : self._exit_count], trellis[:, -2], trellis[:, -1], states[1:]
        ):
            np.subtract(np.maximum.reduce(exits, 0, None, exit_score), self._penalty, entry_score)
            rows.take(self._predecessors, 0, incoming, "clip")
            np.maximum(incoming, best, out=incoming)
            best = np.add(incoming, next_scores, next_scores)
        return trellis

    def _trace_back(self, trellis: Array, column: int, state: int) -> list[int]:
        """Return the best path that ends in `state`, from the last frame to the one before the first."""
        path = [state]
        predecessors = self._predecessors.data  # A memoryview is much faster than an array for scalar indexing.
        scores = trellis.data
        for frame in range(CHUNK - 1, -1, -1):
            predecessor = predecessors[state]
            if scores[frame, predecessor, column] > scores[frame, state, column]:
                is_exit_row = predecessor >= len(predecessors)
                state = int(trellis[frame, : self._exit_count, column].argmax()) if is_exit_row else predecessor
            path.append(state)
        return path


def assign_parts(frame_count: int, edge_frames: float) -> Array:
    """Return the part of each frame of an event whose onset and offset each last `edge_frames`."""
    return np.searchsorted([edge_frames, frame_count / 2, frame_count - edge_frames], np.arange(frame_count) + 0.5)


def find_boundaries(tags: Array, previous_tag: int) -> Array:
    """Return the indices at which an event starts or ends. `previous_tag` precedes ``tags[0]``."""
    previous = np.concatenate([[previous_tag], tags[:-1]])
    is_restart = (tags % PARTS == 1) & (previous % PARTS == 0)
    return np.flatnonzero(((tags > 0) != (previous > 0)) | is_restart)
