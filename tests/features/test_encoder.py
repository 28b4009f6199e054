"""An ONNX encoder as an extractor."""

import json

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper
from scipy import signal
from sounds import RATE_HZ, make_noise, make_tone, save_recording

import machinear
from machinear import Audio, Classifier, InputError
from machinear.features.encoder import Encoder, limit_encoder_band

FREQUENCIES_HZ = np.array([500, 1000, 2000, 3000])


def write_filter_bank(path, rate="8000", shape=("clips", 4000), domain=""):
    """Write an encoder whose embedding is the amplitude at each of `FREQUENCIES_HZ`."""
    phases = 2 * np.pi * np.outer(np.arange(4000) / 8000, FREQUENCIES_HZ)
    bases = {"sin": np.sin(phases), "cos": np.cos(phases)}
    weights = [numpy_helper.from_array((basis / 2000).astype(np.float32), name) for name, basis in bases.items()]
    nodes = [helper.make_node("MatMul", ["sound", name], [f"{name}1"]) for name in bases]
    nodes += [helper.make_node("Mul", [f"{name}1"] * 2, [f"{name}2"]) for name in bases]
    nodes += [helper.make_node("Add", ["sin2", "cos2"], ["sum"], domain=domain)]
    nodes += [helper.make_node("Sqrt", ["sum"], ["embedding"])]
    inputs = [helper.make_tensor_value_info("sound", TensorProto.FLOAT, shape)]
    outputs = [helper.make_tensor_value_info("embedding", TensorProto.FLOAT, None)]
    graph = helper.make_graph(nodes, "bank", inputs, outputs, weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8)
    helper.set_model_props(model, {"rate_hz": rate} if rate else {})
    onnx.save(model, path)
    return path


@pytest.fixture
def encoder_path(tmp_path):
    """An encoder, beside a directory ``in`` with two classes that it separates."""
    for name, hz in (("low", 500), ("high", 2000)):
        save_recording(tmp_path / f"in/{name}/a.wav", make_noise(10) + make_tone(hz, 10, level=0.05))
    return write_filter_bank(tmp_path / "e.onnx")


@pytest.mark.parametrize("shape", [("clips", 4000), (1, 4000)], ids=["free batch", "fixed batch"])
@pytest.mark.parametrize(
    ("duration_s", "rate_hz", "level"),
    [(0.5, 8000, 0.2), (0.1, 48_000, 1e-4), (2.3, 44_100, 0.9)],
    ids=["native", "short and faint", "long and loud"],
)
def test_tone_gives_the_analytic_embedding(tmp_path, shape, duration_s, rate_hz, level):
    encoder = Encoder.open(write_filter_bank(tmp_path / "e.onnx", shape=shape))

    values = encoder(np.float32([make_tone(hz, duration_s, rate_hz, level) for hz in (1000, 3000)]), rate_hz)

    assert values**2 == pytest.approx(0.05 * np.sqrt(2) * np.eye(4)[[1, 3]], abs=1e-3)


def test_band_limit_removes_higher_tones(tmp_path):
    encoder = limit_encoder_band(Encoder.open(write_filter_bank(tmp_path / "e.onnx")), 2500)

    assert encoder(np.float32([make_tone(1000) + make_tone(3000)]), RATE_HZ)[0] ** 2 == pytest.approx(
        [0, 0.0707, 0, 0], abs=1e-3
    )


def test_evaluate_accepts_an_encoder(cli, encoder_path):
    outcome = cli("evaluate", "classifier", "in", "--encoder", encoder_path, "--json")

    assert json.loads(outcome.out)["recipes"][0]["balanced_accuracy"] == 1


def test_train_stores_the_encoder_in_the_model(cli, encoder_path):
    outcome = cli("train", "classifier", "in", "--encoder", encoder_path, "-o", "m.ear", "--json", "--report", "m.html")
    encoder_path.unlink()

    audio = Audio(signal.resample(make_noise(seed=5) + make_tone(2000, level=0.05), 44_100), 44_100)
    assert json.loads(outcome.out)["encoder"] == "e.onnx"
    assert [row["label"] for row in machinear.load("m.ear").predict(audio)] == ["high"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        pytest.param({"rate": None}, "metadata must give the sample rate", id="no rate"),
        pytest.param({"rate": "7"}, "rate_hz must be from", id="rate too low"),
        pytest.param({"shape": ("clips", 1, 4000)}, r"one input, float32 \(clips, samples\)", id="three axes"),
        pytest.param({"shape": ("clips", "samples")}, "input", id="false free length"),
        pytest.param({"domain": "com.example"}, "standard ONNX", id="custom operator"),
    ],
)
def test_invalid_encoder_is_refused_by_name(tmp_path, options, message):
    path = write_filter_bank(tmp_path / "e.onnx", **options)

    with pytest.raises(InputError, match=rf"e\.onnx cannot be used as an encoder: .*{message}"):
        Classifier(encoder=path, rate_hz=RATE_HZ).fit([make_noise()] * 2, ["a", "b"])


@pytest.mark.parametrize("content", [None, b"", b"not a network"], ids=["missing", "empty", "text"])
def test_file_that_is_not_onnx_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "e.onnx").write_bytes(content)

    with pytest.raises(InputError, match=r"e\.onnx cannot be"):
        Encoder.open(tmp_path / "e.onnx")
