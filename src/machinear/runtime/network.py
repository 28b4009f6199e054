"""A neural network stored as ONNX, which runs without torch."""

from dataclasses import dataclass
from typing import ClassVar

from machinear.core import Array
from machinear.features import graphs

INPUT_NAME = "input"


@dataclass(frozen=True, eq=False)
class Network:
    """Maps a batch of inputs to a batch of outputs. `graph` is a serialized ONNX model that contains its weights."""

    tag: ClassVar[str] = "Network"
    graph: bytes

    def __post_init__(self) -> None:
        graphs.require_self_contained(self.graph)

    def __call__(self, inputs: Array) -> Array:
        return graphs.run_graph(self.graph, inputs)
