"""Validation and execution of untrusted ONNX graphs."""

import math
import os
from functools import lru_cache
from typing import Any

import numpy as np

from machinear.core import Array, InputError, require_extra

_MAX_BATCH_VALUES = 1 << 18  # Input values in one call, which bounds the memory for activations.


def run_graph(graph: bytes, inputs: Array) -> Array:
    """Return the first output of a single-input graph for `inputs`, shape ``(batch, ...)``."""
    session = load_session(graph)
    try:
        [graph_input] = session.get_inputs()
        batch_size = 1 if graph_input.shape[0] == 1 else max(1, _MAX_BATCH_VALUES // math.prod(inputs.shape[1:]))
        starts = range(0, len(inputs) or 1, batch_size)
        batches = (np.ascontiguousarray(inputs[start : start + batch_size], np.float32) for start in starts)
        return np.concatenate([session.run(None, {graph_input.name: batch})[0] for batch in batches])
    except Exception as error:  # onnxruntime's errors share no narrower class.
        raise InputError(f"its network rejects an input of shape {inputs.shape} ({error})") from None


@lru_cache(8)
def load_session(graph: bytes) -> Any:
    """Return a single-threaded onnxruntime session for `graph`."""
    require_extra("encoders", "onnxruntime")
    # Unless this is set before the import, onnxruntime sends telemetry.
    os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    options = onnxruntime.SessionOptions()
    # Clips already run in parallel, and a session without a thread pool survives a fork.
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    options.add_session_config_entry("session.load_model_format", "ONNX")
    try:
        return onnxruntime.InferenceSession(graph, options, ["CPUExecutionProvider"])
    except Exception as error:
        raise InputError(f"its network cannot be loaded ({error})") from None


def require_self_contained(graph: bytes) -> None:
    """Reject a graph with weights in other files, or with non-standard operators, some of which open files."""
    require_extra("encoders", "onnx")
    import onnx
    from google.protobuf.message import DecodeError, Message

    try:
        messages: list[Any] = [onnx.load_model_from_string(graph)]
    except DecodeError:
        raise InputError("its network is not ONNX, or is truncated") from None
    while messages:
        message = messages.pop()
        if isinstance(message, onnx.TensorProto):
            if message.external_data or message.data_location != onnx.TensorProto.DEFAULT:
                raise InputError("its network refers to data outside the file, which a model may not read")
            continue
        if isinstance(message, onnx.NodeProto) and message.domain not in ("", "ai.onnx"):
            raise InputError(f"its network uses operator domain {message.domain!r}, which is not standard ONNX")
        for field, value in message.ListFields():
            if field.message_type:
                messages.extend([value] if isinstance(value, Message) else value)
