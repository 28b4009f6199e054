"""Network recipes: training, stopping conditions, saving and prediction."""

import json
import signal
import subprocess
import sys
import zipfile
from dataclasses import replace
from itertools import pairwise

import numpy as np
import onnx
import pytest
import torch
from sounds import make_noise, make_tone, save_recording

import machinear
from machinear.core import Audio, InputError, InputWarning, Segment, feedback
from machinear.io.recordings import Reader
from machinear.tasks.networks.recipe import NetworkRecipe
from machinear.tasks.networks.settings import Dataset, FullyConnected

RATE = 8000
pytestmark = pytest.mark.filterwarnings("ignore::machinear.core.InputWarning")


@pytest.fixture(autouse=True, scope="module")
def limit_torch_threads():
    torch.set_num_threads(1)


def make_dataset(learnable=True):
    rng = np.random.default_rng(0)
    inputs = rng.normal(50, 10, (160, 6)).astype(np.float32)
    labels = inputs[:, 0] > 50 if learnable else rng.random(160) > 0.5
    return Dataset((FullyConnected(32),), inputs, np.eye(2)[labels.astype(int)], np.arange(160) >= 128, 0, 1)


def compute_validation_loss(network, dataset):
    logits = torch.from_numpy(network(dataset.inputs[dataset.validation_mask])).double()
    return torch.nn.functional.cross_entropy(logits, torch.from_numpy(dataset.targets[dataset.validation_mask])).item()


class InterruptingListener(feedback.Collector):
    """Raises SIGINT in this process at training step `step`."""

    def __init__(self, step):
        super().__init__()
        self.remaining_steps = step

    def report_progress(self, title, result, total):
        self.remaining_steps -= title == "Training"
        if title == "Training" and self.remaining_steps == 0:
            signal.raise_signal(signal.SIGINT)


@pytest.mark.parametrize(
    "settings", [{}, {"optimiser": "sgd"}, {"precision": "bfloat16"}], ids=["adam", "sgd", "bfloat16"]
)
def test_each_optimiser_and_precision_converges(settings):
    network, metadata = NetworkRecipe(epochs=12, batch=16, rate=0.01, device="cpu", **settings).train(make_dataset())

    assert compute_validation_loss(network, make_dataset()) < 0.3
    assert metadata["training"]["precision"] == settings.get("precision", "float32")


def test_early_stopping_keeps_best_network():
    noisy = make_dataset(learnable=False)
    network, metadata = NetworkRecipe(epochs=500, patience=5, batch=16, rate=0.03).train(noisy)

    curve = metadata["training"]
    assert (curve["stopped"], curve["epoch"][-1]) == ("no more progress", curve["best_epoch"] + 5)
    assert compute_validation_loss(network, noisy) == pytest.approx(min(curve["validation_loss"]), abs=1e-4)
    assert curve["validation_loss"][-1] > min(curve["validation_loss"])


def test_validation_examples_do_not_affect_weights():
    baseline = make_dataset()
    corrupted = replace(baseline, inputs=np.where(baseline.validation_mask[:, None], 0, baseline.inputs))

    assert NetworkRecipe(epochs=1).train(baseline)[0].graph == NetworkRecipe(epochs=1).train(corrupted)[0].graph


def test_time_limit_gives_usable_network():
    network, metadata = NetworkRecipe(epochs=10**6, max_minutes=1e-9).train(make_dataset())

    assert metadata["training"]["stopped"] == "time limit"
    assert compute_validation_loss(network, make_dataset()) < np.log(2)


def test_interrupt_keeps_best_network():
    with feedback.use_listener(InterruptingListener(step=60)) as listener:
        network, metadata = NetworkRecipe(epochs=10**6, batch=16, rate=0.01).train(make_dataset())

    assert (metadata["training"]["stopped"], metadata["training"]["epoch"][-1]) == ("interrupted", 7.5)
    assert compute_validation_loss(network, make_dataset()) == pytest.approx(
        min(metadata["training"]["validation_loss"]), abs=1e-4
    )
    assert "Keeping the best network" in listener.notes[0]


def test_seed_is_reproducible_and_torch_state_is_restored():
    state = torch.get_rng_state()

    first, repeated, other = (
        NetworkRecipe(epochs=2).train(replace(make_dataset(), seed=index, jobs=2))[0].graph for index in (1, 1, 2)
    )

    assert first == repeated != other
    assert torch.equal(state, torch.get_rng_state())
    assert torch.get_num_threads() == 1


def test_divergence_error_names_learning_rate():
    with pytest.raises(InputError, match="diverged at a rate of 1e"):
        NetworkRecipe(optimiser="sgd", rate=1e30, batch=16).train(make_dataset())


def make_hum(hz, seconds, seed):
    return make_tone(hz, seconds, RATE, 0.05) + make_noise(seconds, RATE, 0.02, seed)


@pytest.fixture
def recordings(tmp_path):
    for seed, (name, hz) in enumerate(3 * [("stable", 400), ("chatter", 900)]):
        save_recording(tmp_path / "recordings" / name / f"{seed}.wav", make_hum(hz, 2, seed), RATE)
    return "recordings"


def test_chatter_cnn_trains_reports_and_predicts_without_torch(cli, recordings, tmp_path):
    arguments = ["train", "classifier", recordings, "-o", "m.ear", "--recipe", "chatter-cnn", "--device", "cpu"]
    trained = cli(*arguments, "--epochs", 4, "--report", "m.html")
    save_recording(tmp_path / "new.wav", np.r_[make_hum(400, 0.4, 10), make_hum(900, 0.4, 11)], RATE)
    block_imports = "import sys; sys.modules.update(dict.fromkeys(['torch', 'sklearn', 'scipy']))"
    script = f"{block_imports}; from machinear.cli.main import run; run()"

    result = subprocess.run(
        [sys.executable, "-c", script, "predict", "m.ear", "new.wav", "--json"], capture_output=True
    )

    assert "Training stopped at epoch 4 (last epoch)" in trained.out
    assert "one fold of whole recordings" in trained.out
    assert "How the network learned" in (tmp_path / "m.html").read_text()
    assert [row["label"] for row in json.loads(result.stdout)] == 2 * ["stable"] + 2 * ["chatter"]


def test_evaluation_trains_once_per_fold(cli, recordings, monkeypatch):
    datasets = []
    train = NetworkRecipe.train
    monkeypatch.setattr(NetworkRecipe, "train", lambda self, dataset: datasets.append(dataset) or train(self, dataset))

    result = cli(
        "evaluate", "classifier", recordings, "--recipe", "chatter-cnn", "--epochs", 1, "--set", "depths=[2,2]"
    )

    assert f"in {len(datasets)} folds" in result.out


def test_interrupt_aborts_evaluation(cli, recordings, monkeypatch, capsys):
    train = NetworkRecipe.train

    def interrupted(self, dataset):
        with feedback.use_listener(InterruptingListener(step=1)):
            return train(self, dataset)

    monkeypatch.setattr(NetworkRecipe, "train", interrupted)

    with pytest.raises(SystemExit, match="130"):
        cli("evaluate", "classifier", recordings, "--recipe", "chatter-cnn")

    assert capsys.readouterr().out == ""


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--recipe", "chatter-cnn", "--device", "gpu"], "There is no device 'gpu'"),
        (["--recipe", "chatter-cnn", "--device", "cuda:99"], "finds no device 'cuda:99' here"),
        (["--recipe", "chatter-cnn", "--set", "batch=1"], "batch must be above 1"),
        (["--epochs", "3"], "'default' has no setting 'epochs'"),
    ],
    ids=["unknown-device", "absent-device", "batch-of-one", "not-a-network"],
)
def test_invalid_setting_is_named(cli, recordings, arguments, message):
    result = cli("train", "classifier", recordings, "-o", "m.ear", *arguments)

    assert result.code == 2
    assert message in result.err


def test_missing_extra_error_gives_install_command(cli, recordings, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)

    assert (
        "pip install '.[networks]'"
        in cli("train", "detector", recordings, "-o", "m.ear", "--recipe", "autoencoder").err
    )


@pytest.fixture(scope="module")
def autoencoder():
    states = [make_hum(400 if index % 2 else 700, 0.5, index) for index in range(100)]
    with pytest.warns(InputWarning, match="too few to promise"):
        return machinear.Detector("autoencoder", settings={"epochs": 15, "batch": 64}, rate_hz=RATE).fit(states)


def test_autoencoder_accepts_both_normal_states_and_flags_new_tone(autoencoder, tmp_path):
    autoencoder.save(tmp_path / "m.ear")
    sound = np.r_[
        make_hum(400, 0.5, 200),
        make_hum(700, 0.5, 201),
        make_hum(400, 0.5, 202) + make_tone(2000, 0.5, RATE),
        np.zeros(4000),
    ]

    rows = machinear.load(tmp_path / "m.ear").predict(sound, rate_hz=RATE)

    assert [row["label"] for row in rows] == ["normal", "normal", "anomalous", "unknown"]
    assert "kHz" in rows[2]["change"]
    losses = autoencoder.model_.metadata["training"]["validation_loss"]
    assert losses[-1] < 0.9 * losses[0]


def test_model_file_with_external_weights_is_rejected(autoencoder, cli, tmp_path):
    autoencoder.save("good.ear")
    with zipfile.ZipFile("good.ear") as good, zipfile.ZipFile("bad.ear", "w") as bad:
        for name in good.namelist():
            content = good.read(name)
            if name.endswith(".onnx"):
                onnx.save(onnx.load_from_string(content), "split.onnx", save_as_external_data=True, location="w.bin")
                content = (tmp_path / "split.onnx").read_bytes()
            bad.writestr(name, content)

    assert cli("info", "good.ear").code == 0
    assert "bad.ear cannot be used: its network refers to data outside the file" in cli("info", "bad.ear").err


def make_scene(seconds, seed, rate_hz=RATE):
    """Return hiss with whistles and bursts of about half a second, and their times."""
    rng = np.random.default_rng(seed)
    sound = make_noise(seconds, RATE, 0.01, seed)
    events = []
    start_s = 0.5
    while True:
        end_s = start_s + rng.uniform(0.4, 0.6)
        if end_s >= seconds - 0.3:
            break
        part = sound[round(start_s * RATE) : round(end_s * RATE)]
        label = ("whistle", "burst")[len(events) % 2]
        part += (make_tone(2500, 1, RATE, 0.1) if label == "whistle" else make_noise(1, RATE, 0.1, len(events)))[
            : len(part)
        ]
        events.append(Segment(start_s, end_s, label))
        start_s = end_s + rng.uniform(0.5, 0.8)
    return Audio(np.fft.irfft(np.fft.rfft(sound), len(sound) * rate_hz // RATE) * rate_hz / RATE, rate_hz), events


@pytest.fixture(scope="module")
def mlp():
    return machinear.Segmenter("robot-mlp", {"epochs": 30}).fit(*make_scene(30, 0))


@pytest.fixture(scope="module")
def cnn():
    return machinear.Segmenter("robot-cnn1", settings={"epochs": 1, "windows": 300}).fit(*make_scene(20, 0))


@pytest.mark.parametrize("rate_hz", [RATE, 22_050])
@pytest.mark.parametrize("recipe", ["mlp", "cnn"])
def test_robot_network_finds_events_at_any_rate(recipe, rate_hz, request, tmp_path):
    request.getfixturevalue(recipe).save(tmp_path / "m.ear")
    sound, events = make_scene(5, 1, rate_hz)

    rows = [row for row in machinear.load(tmp_path / "m.ear").predict(sound) if row["end"] - row["start"] > 0.2]

    assert [row["label"] for row in rows] == [event.label for event in events]
    assert [(row["start"], row["end"]) for row in rows] == [
        pytest.approx((event.start_s, event.end_s), abs=0.1) for event in events
    ]


def test_window_fits_shortest_events_with_stride_of_five_frames(cnn):
    card = cnn.model_.card()

    assert (card["window_s"], card["hop_s"]) == (24 * 128 / RATE, 5 * 128 / RATE)


def test_unweighted_boundaries_lie_midway_between_windows(mlp):
    baseline = replace(mlp.model_, method=replace(mlp.model_.method, weighted=False))

    strides = [
        row[edge] / baseline.method.hop_s for row in baseline.predict(make_scene(5, 1)[0]) for edge in ("start", "end")
    ]

    assert len(strides) >= 6
    assert np.mod(strides, 1) == pytest.approx(0.5, abs=1e-3)


def test_rows_are_independent_of_blocks_and_spans(mlp):
    sound = make_scene(6, 2)[0]
    model = mlp.model_
    expected = model.predict(sound)
    stream = model.stream(RATE)
    cuts = [0, *sorted(np.random.default_rng(0).integers(1, len(sound.samples), 25).tolist())]

    streamed = [row for block in np.split(sound.samples, cuts[1:]) for row in stream.push(block)] + stream.finish()
    with Reader(sound) as reader:
        span_rows = [
            row for start, stop in pairwise([*cuts, None]) for row in model.iter_rows_between(reader, start, stop)
        ]

    assert len(expected) >= 4
    assert [{"path": None} | row for row in streamed] == expected == span_rows


@pytest.mark.parametrize("samples", [0, 1, 8000])
def test_silence_has_no_events(cnn, samples):
    stream = cnn.stream(RATE)

    assert stream.push(np.zeros(samples)) + stream.finish() == []


def test_command_trains_robot_network_and_plots_loss(cli, tmp_path):
    sound, events = make_scene(10, 0)
    save_recording(tmp_path / "bay.wav", sound.samples, RATE)
    (tmp_path / "bay.txt").write_text("".join(f"{event.start_s}\t{event.end_s}\t{event.label}\n" for event in events))
    arguments = ["bay.wav", "--recipe", "robot-mlp", "--epochs", 2, "--max-minutes", 5, "--device", "cpu"]

    trained = cli("train", "segmenter", *arguments, "-o", "m.ear", "--report", "m.html")
    evaluated = cli("evaluate", "segmenter", *arguments)

    assert "Training stopped at epoch 2 (last epoch)" in trained.out
    assert "How the network learned" in (tmp_path / "m.html").read_text()
    assert "robot-mlp" in evaluated.out


def test_training_process_exits_without_extension_leak_messages(recordings, tmp_path):
    arguments = ["train", "classifier", recordings, "-o", "m.ear", "--recipe", "chatter-cnn", "--epochs", "1"]

    process = subprocess.run(
        [sys.executable, "-m", "machinear", *arguments], cwd=tmp_path, capture_output=True, text=True
    )

    assert process.returncode == 0
    assert process.stderr.splitlines()[-1] == "Wrote m.ear"
