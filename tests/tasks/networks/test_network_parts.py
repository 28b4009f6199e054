"""The networks' front ends, layers, export and ONNX runner, each against an independent answer."""

import librosa
import numpy as np
import onnx
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from onnx import TensorProto, helper, numpy_helper
from scipy import signal, stats
from sounds import make_noise, make_tone

from machinear.core import InputError
from machinear.features.robot import Spectrogram, compute_statistics
from machinear.runtime.network import Network
from machinear.runtime.serialization import CORRUPTION_ERRORS
from machinear.tasks.networks.architecture import build_network
from machinear.tasks.networks.export import export_onnx
from machinear.tasks.networks.recipe import choose_validation_mask
from machinear.tasks.networks.settings import Dataset
from machinear.tasks.papers import dcase
from machinear.tasks.papers.lathe import ChatterCnn
from machinear.tasks.papers.robot import TABLES, RobotMlp
from machinear.tasks.splits import Split

# Each size is floor((before + 2 * padding - kernel) / stride) + 1, calculated from the tables.
SHAPES = {
    "robot-cnn1": (
        TABLES[1],
        (1, 4097, 25),
        [(50, 1367, 25), (50, 685, 23), (50, 343, 11), (75, 114, 5), (100, 38, 2), (100, 36, 2), (3,)],
    ),
    "robot-cnn2": (
        TABLES[2],
        (1, 4097, 25),
        [(50, 2047, 25), (50, 1021, 25), (50, 509, 13), (75, 253, 7), (100, 127, 3), (100, 63, 1), (3,)],
    ),
    "robot-cnn3": (
        TABLES[3],
        (1, 4097, 25),
        [(50, 2041, 25), (50, 1017, 25), (50, 509, 13), (75, 255, 7), (100, 85, 3), (100, 42, 1), (3,)],
    ),
    "robot-mlp": (RobotMlp().build_layers(), (14,), [(32,), (32,), (32,), (3,)]),
    "robot-mlp, shallow": (RobotMlp(hidden=1).build_layers(), (14,), [(32,), (3,)]),
    "chatter-cnn": (
        ChatterCnn().layers(),
        (1, 150, 150),
        [(16, 146, 146), (16, 73, 73), (32, 69, 69), (32, 34, 34), (64,), (32,), (3,)],
    ),
    "autoencoder": (dcase.LAYERS, (640,), [*4 * [(128,)], (8,), *4 * [(128,)], (640,)]),
}


def build_untrained_network(name, shape):
    inputs = np.random.default_rng(0).normal(100, 20, (4, *shape)).astype(np.float32)
    targets = None if name == "autoencoder" else np.ones((4, 3))
    return build_network(
        Dataset(SHAPES[name][0], inputs, targets, np.zeros(4, bool), 0, 1, name == "chatter-cnn")
    ), inputs


@pytest.mark.parametrize("name", SHAPES)
def test_exported_layer_shapes_match_paper_tables(name):
    _, shape, expected = SHAPES[name]
    model = onnx.load_from_string(export_onnx(build_untrained_network(name, shape)[0], shape))

    onnx.checker.check_model(model)
    graph = onnx.shape_inference.infer_shapes(model, strict_mode=True).graph
    sizes = {
        value.name: tuple(dimension.dim_value for dimension in value.type.tensor_type.shape.dim[1:])
        for value in graph.value_info
    }
    sizes[graph.output[0].name] = expected[-1]
    assert [sizes[node.output[0]] for node in graph.node if node.op_type in ("Conv", "MaxPool", "Gemm")] == expected
    assert {node.op_type for node in graph.node} <= {
        "Mul",
        "Add",
        "Conv",
        "Relu",
        "MaxPool",
        "ReduceMean",
        "Flatten",
        "Gemm",
    }


@pytest.mark.parametrize("name", SHAPES)
def test_exported_network_matches_torch(name):
    torch.manual_seed(0)
    shape = (1, 513, 25) if "robot-cnn" in name else SHAPES[name][1]
    network, inputs = build_untrained_network(name, shape)
    with torch.no_grad():
        for weights in network.parameters():
            weights += 0.05 * torch.randn_like(weights)
        network.train()(torch.from_numpy(inputs))
        expected = network.eval()(torch.from_numpy(inputs)).numpy()

    assert Network(export_onnx(network, shape))(inputs) == pytest.approx(
        expected, abs=1e-4 * np.abs(expected).max().item()
    )


def test_spectrogram_matches_scipy():
    extractor = Spectrogram(48_000, 2048)
    sound = make_noise(2, 48_000)[: extractor.get_window_size(48_000)]

    *_, density = signal.spectrogram(sound, 48_000, "blackmanharris", 4096, 2048, 8192, detrend=False)

    assert density.shape == (4097, 25)
    assert extractor.compute_levels(sound, 48_000)[1:-1] == pytest.approx(10 * np.log10(density[1:-1]), abs=0.02)


@pytest.mark.parametrize("hop", [64, 2048, 8192])
@pytest.mark.parametrize("rate_hz", [16_000, 44_100])
def test_image_is_rate_independent_and_spans_bounds(hop, rate_hz):
    extractor = Spectrogram(16_000, hop, -90, -50)

    def make_image(rate_hz):
        return extractor(make_tone(3000, 14, rate_hz, 0.002)[: extractor.get_window_size(rate_hz)], rate_hz)[0].astype(
            int
        )

    assert make_image(rate_hz).shape == (513 if hop == 64 else 4097, 25)
    assert make_image(rate_hz).mean(axis=1).argmax() == pytest.approx((extractor.bin_count - 1) * 3 / 8, abs=1)
    assert (make_image(rate_hz).min(), make_image(rate_hz).max()) == pytest.approx((0, make_image(16_000).max()), abs=2)
    assert extractor(make_noise(14, rate_hz, 10)[: extractor.get_window_size(rate_hz)], rate_hz).max() == 255


def test_engineered_features_match_scipy():
    sound = (make_noise(0.5, 48_000) + make_tone(7000, 0.5, 48_000)).astype(float) ** 3
    spectrum = signal.savgol_filter(np.abs(np.fft.rfft(sound)) / len(sound), 101, 3)[2000:]

    def compute_shape_statistics(x):
        peak = np.abs(x).max()
        rms = np.sqrt(np.mean(x**2))
        return [stats.kurtosis(x, fisher=False), stats.skew(x), peak / rms, peak * rms]

    assert compute_statistics(sound, 48_000)[[0, 1, 2, 3, 10, 11, 12, 13]] == pytest.approx(
        compute_shape_statistics(sound) + compute_shape_statistics(spectrum)
    )


def test_autoencoder_features_match_librosa():
    sound = make_noise(1, 16_000)[:15_872] + make_tone(440, 1, 16_000)[:15_872]
    power = np.abs(512 * signal.stft(sound, nperseg=1024, boundary=None)[2]) ** 2

    image = dcase.Autoencoder().features(16_000, 8000, 0.992)(sound[None], 16_000)

    assert image[0, 0] == pytest.approx(10 * np.log10(librosa.filters.mel(sr=16_000, n_fft=1024) @ power), abs=0.03)


def test_chatter_image_is_pre_emphasised_and_150_square():
    sound = make_noise(0.2, 16_000)
    first = (
        np.abs(np.fft.rfft(signal.lfilter([1, -0.98], 1, sound)[1:2001] * signal.get_window("hann", 2000), 4000)) ** 2
    )
    filters = librosa.filters.mel(sr=16_000, n_fft=4000, n_mels=150, htk=True)

    image = ChatterCnn().features(16_000, 8000)(sound[None], 16_000)

    assert image.shape == (1, 1, 150, 150)
    assert image[0, 0, :, 0] == pytest.approx(10 * np.log10(filters @ first), abs=0.05)


def test_validation_uses_whole_groups_and_keeps_every_class_in_training():
    labels = np.array([0, 1, 0, 1, 2, 2, 0])
    groups = np.array([0, 0, 1, 1, 1, 1, 2])
    split = Split("groups", groups, groups)

    validation_mask = choose_validation_mask(np.eye(3, dtype=bool)[labels], split)

    assert set(labels[validation_mask]) == {0, 1}
    assert len(set(groups[validation_mask])) == 1
    assert set(labels[~validation_mask]) == {0, 1, 2}


def make_weights(is_external):
    tensor = numpy_helper.from_array(np.ones(2, np.float32), "w")
    if is_external:
        onnx.external_data_helper.set_external_data(tensor, "weights.bin")
        tensor.ClearField("raw_data")
    return tensor


def make_graph(nodes=(), **fields):
    source, result = (helper.make_tensor_value_info(name, TensorProto.FLOAT, ["n", 2]) for name in ("input", "out"))
    return helper.make_graph(
        [*nodes, helper.make_node("Add", ["input", "w"], ["out"])], "g", [source], [result], **fields
    )


def make_model(graph, **fields):
    return onnx.ModelProto(graph=graph, opset_import=[helper.make_opsetid("", 17)], ir_version=8, **fields)


def make_sparse(tensor):
    return helper.make_sparse_tensor(tensor, numpy_helper.from_array(np.arange(2)), [2])


def make_constant(**value):
    return helper.make_node("Constant", [], ["w"], **value)


def make_branch(inner):
    return make_graph([helper.make_node("If", ["c"], ["w"], then_branch=inner)])


TENSOR_LOCATIONS = {
    "initializer": lambda tensor: make_model(make_graph(initializer=[tensor])),
    "sparse initializer": lambda tensor: make_model(make_graph(sparse_initializer=[make_sparse(tensor)])),
    "attribute": lambda tensor: make_model(make_graph([make_constant(value=tensor)])),
    "sparse attribute": lambda tensor: make_model(make_graph([make_constant(sparse_value=make_sparse(tensor))])),
    "list attribute": lambda tensor: make_model(make_graph([make_constant(values=[tensor])])),
    "subgraph": lambda tensor: make_model(make_branch(make_graph(initializer=[tensor]))),
    "attribute two subgraphs down": lambda tensor: make_model(
        make_branch(make_branch(make_graph([make_constant(value=tensor)])))
    ),
    "training graph": lambda tensor: make_model(
        make_graph(), training_info=[onnx.TrainingInfoProto(algorithm=make_graph(initializer=[tensor]))]
    ),
    "function": lambda tensor: make_model(
        make_graph(), functions=[helper.make_function("", "f", [], [], [make_constant(value=tensor)], [])]
    ),
}


@pytest.mark.parametrize("location", TENSOR_LOCATIONS)
def test_external_tensor_data_is_rejected(location):
    Network(TENSOR_LOCATIONS[location](make_weights(is_external=False)).SerializeToString())

    with pytest.raises(InputError, match="refers to data outside the file"):
        Network(TENSOR_LOCATIONS[location](make_weights(is_external=True)).SerializeToString())


def test_non_standard_operator_is_rejected():
    with pytest.raises(InputError, match="not standard ONNX"):
        Network(
            make_model(
                make_graph([helper.make_node("EPContext", [], ["w"], domain="com.microsoft")])
            ).SerializeToString()
        )


@given(st.data())
def test_truncated_network_is_rejected(data):
    serialized = make_model(make_graph(initializer=[make_weights(is_external=False)])).SerializeToString()
    assert Network(serialized)(np.ones((1, 2))).tolist() == [[2, 2]]

    with pytest.raises(CORRUPTION_ERRORS, match="its network"):
        Network(serialized[: data.draw(st.integers(0, len(serialized) - 1))])(np.ones((1, 2)))
