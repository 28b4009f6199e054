"""The robot actuation paper's segmenter: a network classifies overlapping windows, and runs of a class are events."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar

import numpy as np

from machinear.core import Array, Row
from machinear.dsp.buffer import SampleBuffer
from machinear.dsp.quality import is_dead
from machinear.features.robot import Spectrogram, WindowStatistics
from machinear.io.channels import Channel
from machinear.runtime.archive import require
from machinear.runtime.model import TIME_DECIMALS, Stream
from machinear.runtime.network import Network
from machinear.runtime.numerics import softmax
from machinear.tasks.segmentation.shared_convolution import (
    ConvolutionWeights,
    SharedConvolution,
    parse_convolution_weights,
)

STRIDE = 5
"""Spectrogram frames between consecutive windows, as in the paper."""

BACKGROUND = 0
"""The index of the network's background output. The classes follow it."""


@dataclass(frozen=True, eq=False)
class SlidingWindowSegmenter:
    """Classifies windows that are centred at multiples of `hop_s`.

    Attributes:
        weighted: Whether a boundary between two windows is interpolated from their probabilities, or lies midway.
    """

    tag: ClassVar[str] = "Slider"
    stored_names: ClassVar = {"extractor": "view"}
    extractor: Spectrogram | WindowStatistics
    network: Network
    weighted: bool

    @property
    def hop_s(self) -> float:
        return STRIDE * self.extractor.hop_s

    @property
    def delay_s(self) -> float:
        """The maximum time from the end of an event to its row."""
        rate_hz = self.extractor.rate_hz
        return self.hop_s + (self.extractor.get_window_size(rate_hz) / 2 + 1) / rate_hz

    @cached_property
    def _convolution_weights(self) -> ConvolutionWeights | None:
        return parse_convolution_weights(self.network.graph)

    def create_evaluator(self) -> Callable[[Array], Array]:
        """Return a function from one window's features to logits. It is for one stream, since it may have a cache."""
        if self._convolution_weights:
            return SharedConvolution(self._convolution_weights)
        return lambda features: self.network(features[None])[0]

    def validate(self, class_count: int) -> None:
        """Raise `InputError` unless the network has finite outputs for background and `class_count` classes."""
        rate_hz = self.extractor.rate_hz
        noise = np.random.default_rng(0).standard_normal(self.extractor.get_window_size(rate_hz), np.float32)
        logits = self.create_evaluator()(self.extractor(noise, rate_hz))
        is_valid = logits.shape == (1 + class_count,) and np.isfinite(logits).all()
        require(is_valid, f"the network must give {1 + class_count} finite outputs, got shape {logits.shape}")

    def create_stream(
        self,
        classes: tuple[str, ...],
        rate_hz: int,
        channel: Channel = None,
        *,
        is_batched: bool = False,
        span_s: tuple[float, float] = (0.0, math.inf),
    ) -> SlidingWindowStream:
        """Return a stream of the events that start in `span_s`. `is_batched` has no effect on this method."""
        return SlidingWindowStream(self, classes, rate_hz, channel, span_s)


class SlidingWindowStream(Stream):
    """Runs a `SlidingWindowSegmenter`.

    Attributes:
        first_sample: The index in the recording of the first sample that `feed` must receive.
        is_done: Whether every event that starts in `span_s` has been returned.
    """

    def __init__(
        self,
        method: SlidingWindowSegmenter,
        classes: tuple[str, ...],
        rate_hz: int,
        channel: Channel,
        span_s: tuple[float, float],
    ) -> None:
        super().__init__(rate_hz, channel)
        self._method = method
        self._classes = classes
        self._start_s, self._stop_s = span_s
        self._compute_logits = method.create_evaluator()
        self._window_size = method.extractor.get_window_size(rate_hz)
        self._window_index = max(0, int(self._start_s / method.hop_s) - 2)
        self.first_sample = max(0, self._window_start)
        self._buffer = SampleBuffer(self.first_sample)
        self._previous_probabilities: Array | None = None
        self._run_output = BACKGROUND
        self._run_start_s = 0.0
        self._run_probability_sum = 0.0
        self._run_length = 0
        self.is_done = False

    @property
    def _window_start(self) -> int:
        return round(self._window_index * self._method.hop_s * self.rate_hz) - self._window_size // 2

    def feed(self, samples: Array) -> list[Row]:
        self._buffer.append(samples)
        return self._classify_windows(self._buffer.end - self._window_size // 2)

    def flush(self) -> list[Row]:
        rows = self._classify_windows(self._buffer.end)
        return rows + self._start_run(BACKGROUND, self._buffer.end / self.rate_hz)

    def _classify_windows(self, centre_stop: int) -> list[Row]:
        """Classify the windows that are centred before sample `centre_stop`. Digital silence is background."""
        rows = []
        while not self.is_done and self._window_start + self._window_size // 2 < centre_stop:
            samples = self._buffer.read_range_reflected(self._window_start, self._window_start + self._window_size)
            if is_dead(samples):
                probabilities = np.eye(1 + len(self._classes))[BACKGROUND]
            else:
                logits = self._compute_logits(self._method.extractor(samples, self.rate_hz))
                probabilities = softmax(logits.astype(float))
            rows += self._add_window(probabilities)
            self._window_index += 1
        self._buffer.drop_before(self._window_start)
        return rows

    def _add_window(self, probabilities: Array) -> list[Row]:
        rows = []
        output = int(probabilities.argmax())
        centre_s = self._window_index * self._method.hop_s
        previous = self._previous_probabilities
        if previous is None:
            rows = self._start_run(output, centre_s)
        elif output != self._run_output:
            # The boundary is where the two classes' linearly interpolated probabilities cross.
            margin = probabilities[output] - probabilities[self._run_output]
            previous_margin = previous[self._run_output] - previous[output]
            fraction = margin / (margin + previous_margin) if self._method.weighted else 0.5
            rows = self._start_run(output, centre_s - float(fraction) * self._method.hop_s)
        self._previous_probabilities = probabilities
        self._run_probability_sum += float(probabilities[output])
        self._run_length += 1
        is_event_pending = output != BACKGROUND and self._start_s <= self._run_start_s < self._stop_s
        self.is_done = centre_s >= self._stop_s and not is_event_pending
        return rows

    def _start_run(self, output: int, time_s: float) -> list[Row]:
        """Start a run of `output`, and return the row of the previous run if it is an event within the span."""
        rows = []
        time_s = round(time_s, TIME_DECIMALS)
        if self._run_output != BACKGROUND and self._start_s <= self._run_start_s < min(self._stop_s, time_s):
            label = self._classes[self._run_output - 1]
            score = round(self._run_probability_sum / self._run_length, 4)
            rows.append({"start": self._run_start_s, "end": time_s, "label": label, "score": score})
        self._run_output = output
        self._run_start_s = time_s
        self._run_probability_sum = 0.0
        self._run_length = 0
        return rows
