"""A pretrained ONNX audio encoder as an extractor. docs/classifying.md specifies the file."""

import math
import os
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np

from machinear.core import MAX_RATE_HZ, MIN_RATE_HZ, Array, InputError, require_extra
from machinear.dsp.spectra import rfft
from machinear.features import graphs
from machinear.features.base import Extractor
from machinear.io.files import PathLike

_MAX_FILE_BYTES = 400 << 20  # Leaves room for the rest of a model within the model file's size limit.
_MAX_WIDTH = 4096  # Columns. Bounds the covariance matrix of the discriminant.
_MAX_WINDOW_S = 60  # Bounds the memory of one input.
_INPUT_RMS = 0.05  # Full scale is 1. A typical level of the audio on which encoders are trained.


@dataclass(frozen=True)
class Encoder(Extractor):
    """Returns the signed square root of a piece's embedding, averaged over the encoder's windows.

    Each piece is normalised to one RMS level, so the result does not depend on the gain.

    Attributes:
        graph: The serialised ONNX model.
        name: The name of its file.
        rate_hz: The sample rate that the network expects.
        window: The number of samples that it takes, or 0 for any. A shorter piece is repeated to fill them.
        width: The length of the embedding.
        max_hz: The input is low-pass filtered at this frequency.
    """

    tag: ClassVar[str] = "Encoder"
    graph: bytes = field(repr=False)
    name: str
    rate_hz: int
    window: int
    width: int
    max_hz: float

    def __post_init__(self) -> None:
        if not (MIN_RATE_HZ <= self.rate_hz <= MAX_RATE_HZ and 0 < self.max_hz <= self.rate_hz / 2):
            raise InputError(f"its rate_hz must be from {MIN_RATE_HZ} to {MAX_RATE_HZ}, got {self.rate_hz}")
        if not (0 <= self.window <= _MAX_WINDOW_S * self.rate_hz and 0 < self.width <= _MAX_WIDTH):
            raise InputError(
                f"it must take at most {_MAX_WINDOW_S} s and return at most {_MAX_WIDTH} features, "
                f"got {self.window} samples and {self.width} features"
            )
        graphs.require_self_contained(self.graph)

    @classmethod
    def open(cls, path: PathLike) -> Self:
        """Read an ONNX file and run it once. Raise `InputError` if it does not meet the specification."""
        require_extra("encoders", "onnxruntime")
        try:
            return cls._read(Path(path))
        except OSError as error:
            raise InputError(f"{path} cannot be opened: {error.strerror}.") from None
        except InputError as error:
            raise InputError(f"{path} cannot be used as an encoder: {error}.") from None

    @classmethod
    def _read(cls, path: Path) -> Self:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise InputError(f"it is larger than {_MAX_FILE_BYTES >> 20} MiB")
        graph = path.read_bytes()
        graphs.require_self_contained(graph)
        session = graphs.load_session(graph)
        inputs = session.get_inputs()
        if [(entry.type, len(entry.shape)) for entry in inputs] != [("tensor(float)", 2)]:
            actual = " and ".join(f"{entry.type} {entry.shape}" for entry in inputs)
            raise InputError(f"it must have one input, float32 (clips, samples), and has {actual}")
        rate_text = session.get_modelmeta().custom_metadata_map.get("rate_hz", "")
        if not rate_text.strip().removesuffix(".0").isdecimal():
            raise InputError("its metadata must give the sample rate, such as rate_hz = 16000")
        rate_hz = int(float(rate_text))
        window = inputs[0].shape[1]
        encoder = cls(graph, path.name, rate_hz, window if isinstance(window, int) else 0, 1, rate_hz / 2)
        noise = np.random.default_rng(0).standard_normal((2, rate_hz), np.float32)
        return replace(encoder, width=encoder(noise, rate_hz).shape[1])

    def column_names(self) -> list[str]:
        return [f"encoder {index}" for index in range(self.width)]

    def __call__(self, pieces: Array, rate_hz: int) -> Array:
        size = max(2, round(pieces.shape[1] * self.rate_hz / rate_hz))
        spectrum = rfft(pieces)[:, : int(self.max_hz * pieces.shape[1] / rate_hz) + 1]
        spectrum[:, 0] = 0
        samples = np.fft.irfft(spectrum, size)
        samples = samples * (_INPUT_RMS / (samples.std(axis=1, keepdims=True, dtype=float) + 1e-30))
        window = self.window or max(size, self.rate_hz)
        # Up to a tenth of a piece may be skipped, which avoids a second window that nearly repeats the first.
        window_count = math.ceil(0.9 * size / window)
        starts = np.linspace(0, max(0, size - window), window_count).astype(int)
        windows = np.take(samples.astype(np.float32), starts[:, None] + np.arange(window), axis=1, mode="wrap")
        embeddings = graphs.run_graph(self.graph, windows.reshape(-1, window))
        if embeddings.ndim < 2 or len(embeddings) != window_count * len(pieces) or not np.isfinite(embeddings).all():
            raise InputError("its encoder must return finite values, (clips, features) or (clips, frames, features)")
        mean = embeddings.reshape(len(pieces), -1, embeddings.shape[-1]).mean(axis=1, dtype=np.float32)
        return np.sign(mean) * np.sqrt(np.abs(mean))


def resolve_encoder(encoder: PathLike | Extractor | None) -> Extractor | None:
    """Return the extractor for the `encoder` option, which is an ONNX file or any `Extractor`."""
    if isinstance(encoder, str | os.PathLike):
        return Encoder.open(encoder)
    if not (encoder is None or isinstance(encoder, Extractor)):
        raise InputError(f"encoder must be the path of an ONNX file or a machinear.Extractor, got {encoder!r}.")
    return encoder


def limit_encoder_band(extractor: Any, max_hz: float) -> Any:
    """Return an `Encoder` low-pass filtered at `max_hz`. Any other extractor, or None, is returned unchanged."""
    if isinstance(extractor, Encoder) and max_hz < extractor.max_hz:
        return replace(extractor, max_hz=float(max_hz))
    return extractor
