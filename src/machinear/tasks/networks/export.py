"""Export of a trained network to ONNX.

The graph is built directly, because torch's exporter takes seconds for each fold and stores source file paths.
"""

from typing import Any

from onnx import NodeProto, TensorProto, helper, numpy_helper
from torch import Tensor, nn
from torch.nn.utils import fuse_conv_bn_eval, fuse_linear_bn_eval

from machinear.runtime.network import INPUT_NAME
from machinear.tasks.networks.architecture import Affine, TimeMean

_OPSET = 17  # The last in which ReduceMean takes its axes as an attribute.
_IR_VERSION = 8  # The file format that goes with that opset.


def export_onnx(network: nn.Sequential, shape: tuple[int, ...]) -> bytes:
    """Return `network` for inputs of shape ``(batch, *shape)``, with batch normalization folded and no dropout."""
    nodes: list[NodeProto] = []
    initializers: list[TensorProto] = []

    def add_node(operator: str, *tensors: Tensor, **attributes: Any) -> None:
        name = f"{operator}{len(nodes)}"
        inputs = [nodes[-1].output[0] if nodes else INPUT_NAME]
        for index, tensor in enumerate(tensors):
            inputs.append(f"{name}.{index}")
            initializers.append(numpy_helper.from_array(tensor.detach().numpy(), inputs[-1]))
        nodes.append(helper.make_node(operator, inputs, [name], **attributes))

    for module in _fold_normalization(network):
        match module:
            case Affine():
                add_node("Mul", module.scale)
                add_node("Add", module.shift)
            case TimeMean():
                add_node("ReduceMean", axes=[3], keepdims=0)
            case nn.Conv2d():
                add_node("Conv", module.weight, module.bias, strides=module.stride, pads=2 * module.padding)
            case nn.MaxPool2d():
                add_node("MaxPool", kernel_shape=2 * [module.kernel_size], strides=2 * [module.stride])
            case nn.Linear():
                add_node("Gemm", module.weight, module.bias, transB=1)
                output_count = module.out_features
            case _:
                add_node({nn.ReLU: "Relu", nn.Flatten: "Flatten"}[type(module)])
    graph_input = helper.make_tensor_value_info(INPUT_NAME, TensorProto.FLOAT, ["batch", *shape])
    graph_output = helper.make_tensor_value_info(nodes[-1].output[0], TensorProto.FLOAT, ["batch", output_count])
    graph = helper.make_graph(nodes, "machinear", [graph_input], [graph_output], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", _OPSET)], ir_version=_IR_VERSION)
    return model.SerializeToString()


def _fold_normalization(network: nn.Sequential) -> list[nn.Module]:
    modules: list[nn.Module] = []
    for module in network.eval():
        if isinstance(module, nn.BatchNorm2d):
            modules[-1] = fuse_conv_bn_eval(modules[-1], module)
        elif isinstance(module, nn.BatchNorm1d):
            modules[-1] = fuse_linear_bn_eval(modules[-1], module)
        elif not isinstance(module, nn.Dropout):
            modules.append(module)
    return modules
