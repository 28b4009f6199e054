import json
import tracemalloc
from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from scipy import stats
from sklearn.metrics import adjusted_rand_score

from machinear import Audio, InputError, InputWarning, read_table, write_table
from machinear.analysis.clustering import clusterer
from machinear.analysis.clustering.activity import detect_activity
from machinear.analysis.clustering.autoencoder import ConvAutoencoder
from machinear.analysis.clustering.discover import discover
from machinear.analysis.clustering.partition import prepare_cosine_kmeans
from machinear.analysis.clustering.recipes import RECIPES
from machinear.features.robot import compute_statistics
from machinear.io.clips import Clip
from machinear.io.recordings import Reader, encode
from machinear.simulate.bay import robot_bay

RATE_HZ = 8000


def write_beeps(path, pitches):
    """Write a 0.2 s beep every half second over noise, and return a row for each."""
    rng = np.random.default_rng(0)
    samples = rng.normal(0, 0.003, (len(pitches), RATE_HZ // 2))
    for slot, pitch in zip(samples, pitches):
        slot[1600:3200] += rng.uniform(0.08, 0.12) * np.sin(2 * np.pi * pitch * np.arange(1600) / RATE_HZ)
    encode(path, Audio(samples.ravel(), RATE_HZ))
    return [{"path": str(path), "start": index / 2 + 0.2, "end": index / 2 + 0.4} for index in range(len(pitches))]


def get_clusters(rows):
    return [row["cluster"] for row in rows]


def test_bay_axes_cluster_into_kinds_without_given_count(tmp_path):
    scene = robot_bay(200, seed=2)
    encode(tmp_path / "bay.wav", scene.audio)
    rows = [
        {"path": tmp_path / "bay.wav", "start": move.start_s, "end": move.end_s, "label": move.label}
        for move in scene.moves
    ]

    result = discover(rows)

    for axis in "xy":
        kinds, names = zip(
            *[(move.kind, name) for move, name in zip(scene.moves, get_clusters(result.rows)) if move.label == axis]
        )
        assert adjusted_rand_score(kinds, names) > 0.8
        assert all(name.startswith(f"{axis}-") or name == "outlier" for name in names)
    assert 22_500 < result.clusterings[0].band_hz[0] < 23_300


@pytest.mark.parametrize("pitches", [[900], [500, 1300], [400, 900, 1700, 2900]])
def test_cluster_count_equals_number_of_pitches(tmp_path, pitches):
    result = discover(write_beeps(tmp_path / "a.wav", pitches * 30))

    assert adjusted_rand_score(pitches * 30, get_clusters(result.rows)) == 1


def test_single_odd_pitch_is_only_outlier(tmp_path):
    result = discover(write_beeps(tmp_path / "a.wav", [500, 1300] * 30 + [3100]), clusters=2)

    assert result.outliers == [60]
    assert get_clusters(result.rows) == ["kind-1", "kind-2"] * 30 + ["outlier"]


def test_events_beyond_sample_are_assigned_to_fitted_clusters(tmp_path, monkeypatch):
    monkeypatch.setattr(clusterer, "MAX_SAMPLE_EVENTS", 60)
    pitches = [500, 1300, 2500] * 60

    result = discover(write_beeps(tmp_path / "a.wav", pitches))

    assert len(result.clusterings[0].sample) == 60
    assert adjusted_rand_score(pitches, get_clusters(result.rows)) == 1
    assert all(set(group.typical) <= set(group.members) for group in result.groups)


@pytest.mark.parametrize("recipe", ["default", "robot-kmeans", "robot-autoencoder"])
@pytest.mark.parametrize("count", [1, 2, 7, 17, 40])
def test_identical_events_form_one_cluster(tmp_path, recipe, count):
    result = discover(write_beeps(tmp_path / "a.wav", [700]) * count, recipe=recipe)

    assert get_clusters(result.rows) == ["kind-1"] * count


def test_events_in_recording_are_detected_once_and_clustered(tmp_path):
    pitches = [500, 1300, 2500] * 110
    truth = write_beeps(tmp_path / "a.wav", pitches)

    rows = discover(tmp_path / "a.wav").rows

    for edge in ("start", "end"):
        assert [row[edge] for row in rows] == pytest.approx([row[edge] for row in truth], abs=0.04)
    assert adjusted_rand_score(pitches, get_clusters(rows)) > 0.95


def test_steady_states_are_split_at_changes_and_clustered():
    rng = np.random.default_rng(0)
    states = [0, 1, 2, 0, 2, 1]
    length = round(12.4 * RATE_HZ)
    hums = [
        gain * np.sin(2 * np.pi * hz * np.arange(length) / RATE_HZ) for gain, hz in [(0, 0), (0.1, 300), (0.1, 1500)]
    ]
    samples = np.concatenate([hums[state] + rng.normal(0, 0.01, length) for state in states])

    rows = discover(samples, rate_hz=RATE_HZ).rows

    assert all(before["end"] == after["start"] for before, after in pairwise(rows))
    assert all(min(abs(row["start"] - 12.4 * index) for row in rows) < 0.25 for index in range(6))
    assert (
        adjusted_rand_score([states[int((row["start"] + row["end"]) / 24.8)] for row in rows], get_clusters(rows)) > 0.9
    )


def test_activity_detection_memory_is_independent_of_duration():
    def measure_peak_bytes(duration_s):
        audio = Audio(np.random.default_rng(0).normal(0, 0.01, duration_s * 4000), 4000)
        tracemalloc.start()
        assert detect_activity(Reader(audio), Clip(audio)).events == []
        peak_bytes = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak_bytes

    assert measure_peak_bytes(1600) < 1.2 * measure_peak_bytes(400)


def test_statistics_match_textbook_values():
    noise = np.random.default_rng(0).gamma(2, 0.1, 48_000)
    sine = 0.5 * np.sin(2 * np.pi * 100 * np.arange(48_000) / 48_000)

    noise_statistics, sine_statistics = (compute_statistics(samples, 48_000) for samples in (noise, sine))

    rms = 0.5 / np.sqrt(2)
    assert len(sine_statistics) == 14
    assert noise_statistics[:2] == pytest.approx([stats.kurtosis(noise, fisher=False), stats.skew(noise)])
    assert sine_statistics[2:10] == pytest.approx(
        [np.sqrt(2), 0.5 * rms, 1 / np.pi, 0.125, rms, 0.125, rms, 0.5], rel=1e-3
    )


def test_cosine_kmeans_clusters_by_direction():
    angles = np.random.default_rng(0).normal([0, 2, 4] * 20, 0.1)
    points = np.c_[np.cos(angles), np.sin(angles)]

    assert adjusted_rand_score([0, 2, 4] * 20, prepare_cosine_kmeans(points, 3, 0)(3)(points)) == 1


def test_autoencoder_gradients_match_finite_differences():
    rng = np.random.default_rng(0)
    network = ConvAutoencoder(rng)
    images, targets = rng.normal(size=(2, 3, 16 * 128))
    network.weights = [array.astype(float) for array in network.weights]
    network.biases = [array.astype(float) for array in network.biases]
    expected = network.forward(targets)[0]

    def compute_loss():
        return np.mean(np.square(network.forward(images)[-1] - expected)) / 2

    for values, gradient in zip(
        network.weights + network.biases, network.compute_gradients(images, targets), strict=True
    ):
        before = compute_loss()
        step = rng.normal(0, 1e-8, values.shape)
        values += step
        assert compute_loss() - before == pytest.approx((gradient * step).sum(), rel=1e-2)


def make_events_over_loop(count, rate_hz=4000):
    """Return noise bursts in three bands over a loud, nonstationary background that repeats every 2 s."""
    rng = np.random.default_rng(0)
    size = rate_hz // 5

    def make_band_noise(centre_hz, length):
        shape = np.exp(-(((np.fft.rfftfreq(length, 1 / rate_hz) - centre_hz) / 120) ** 2))
        sound = np.fft.irfft(np.fft.rfft(rng.normal(size=length)) * shape, length)
        return sound / sound.std()

    loop = np.concatenate([0.03 * make_band_noise(rng.uniform(100, 1000), size) for _ in range(10)])[:-77]
    samples = np.resize(loop + rng.normal(0, 0.01, len(loop)), (2 * count + 1) * size * 5 // 4)
    kinds = rng.integers(3, size=count)
    starts = (np.arange(count) * 2.5 + rng.uniform(1, 1.25, count)) * size
    for kind, start in zip(kinds, starts.astype(int)):
        samples[start : start + size] += 0.008 * make_band_noise([1150, 1450, 1750][kind], size)
    audio = Audio(samples, rate_hz)
    return kinds, [Clip(audio, start / rate_hz, (start + size) / rate_hz, {}) for start in starts]


@pytest.mark.parametrize(("recipe", "count"), [("default", 60), ("default", 900), ("robot-autoencoder", 120)])
def test_clusters_ignore_repeating_background(recipe, count):
    kinds, clips = make_events_over_loop(count)

    assert adjusted_rand_score(kinds, get_clusters(discover(clips, recipe=recipe).rows)) > 0.9


def test_modulation_rate_separates_clusters():
    rng = np.random.default_rng(0)
    time_s = np.arange(RATE_HZ // 2) / RATE_HZ
    rates_hz = np.tile([12, 25, 45], 20)
    samples = [
        0.05 * rng.normal(size=len(time_s)) * (1.1 + np.sin(2 * np.pi * (hz * time_s + rng.random())))
        for hz in rates_hz
    ]
    audio = Audio(np.concatenate(samples), RATE_HZ)

    result = discover([Clip(audio, index / 2, index / 2 + 0.5, {}) for index in range(60)])

    assert adjusted_rand_score(rates_hz, get_clusters(result.rows)) == 1


def test_cluster_count_resolves_kinds_within_distant_families(tmp_path):
    pitches = [300, 340, 3000, 3150, 3300] * 12

    assert adjusted_rand_score(pitches, get_clusters(discover(write_beeps(tmp_path / "a.wav", pitches)).rows)) == 1


def test_recipe_object_is_accepted(tmp_path):
    recipe = replace(RECIPES["default"], partitioner=prepare_cosine_kmeans)
    pitches = [500, 2000] * 10

    result = discover(write_beeps(tmp_path / "a.wav", pitches), recipe=recipe)

    assert (result.recipe, adjusted_rand_score(pitches, get_clusters(result.rows))) == ("custom", 1)


@pytest.mark.parametrize("count", [160, 240])
def test_faint_whistles_in_factory_noise_cluster_by_tones(data, count):
    rows = read_table(data / "events/whistles/subclasses.csv")[:count]

    result = discover(rows)

    assert adjusted_rand_score([row["truth"] for row in rows], get_clusters(result.rows)) > 0.9
    assert result.clusterings[0].weights["tones"] > 0.7
    assert repr(result) == f"<Discovery: {count} sounds in {len(result.groups)} groups, with 0 outliers>"
    assert len(repr(result.groups + result.clusterings)) < 400


def test_gaps_that_resemble_events_are_not_background():
    rng = np.random.default_rng(0)
    time_s = np.arange(10 * RATE_HZ) / RATE_HZ
    hums = [
        Audio(0.1 * np.sin(2 * np.pi * hz * time_s) + rng.normal(0, 0.01, len(time_s)), RATE_HZ) for hz in (300, 900)
    ]

    result = discover([Clip(hum, index / 2 + 0.25, index / 2 + 0.5, {}) for hum in hums for index in range(20)])

    assert get_clusters(result.rows) == ["kind-1"] * 20 + ["kind-2"] * 20


def test_each_state_is_clustered_separately(tmp_path):
    rows = write_beeps(tmp_path / "a.wav", [500, 1300] * 20)
    rows = [row | {"state": "idle" if index < 20 else "cutting"} for index, row in enumerate(rows)]

    result = discover(rows, clusters=2)

    assert get_clusters(result.rows) == ["kind-idle-1", "kind-idle-2"] * 10 + ["kind-cutting-1", "kind-cutting-2"] * 10
    assert [row["state"] for row in result.rows] == [row["state"] for row in rows]


def test_rpm_column_removes_speed_from_clusters():
    rng = np.random.default_rng(0)
    time_s = np.arange(RATE_HZ // 2) / RATE_HZ
    speeds = rng.choice([900, 1200, 1500, 1800], 96)
    faulty = rng.integers(2, size=96)
    clips = []
    for rpm, fault in zip(speeds.tolist(), faulty):
        mesh = sum(0.05 / k * np.sin(2 * np.pi * (k * rpm / 6 * time_s + rng.random())) for k in range(1, 6))
        rub = np.convolve(rng.normal(0, 0.004, len(time_s)), np.sin(2 * np.arange(16)) * np.hanning(16), "same")
        samples = rpm / 1800 * (mesh + fault * rub + rng.normal(0, 0.01, len(time_s)))
        clips.append(Clip(Audio(samples, RATE_HZ), row={"rpm": rpm}))

    with_rpm, without_rpm = (
        discover(inputs, clusters=2) for inputs in (clips, [Clip(clip.source, row={}) for clip in clips])
    )

    assert (
        adjusted_rand_score(faulty, get_clusters(with_rpm.rows))
        > 0.9
        > 0.3
        > adjusted_rand_score(faulty, get_clusters(without_rpm.rows))
    )


def test_encoder_separates_sounds_with_equal_spectra(cli, tmp_path):
    onnx = pytest.importorskip("onnx")
    helper = onnx.helper
    float_type = onnx.TensorProto.FLOAT
    graph = helper.make_graph(
        [helper.make_node(op, ["x"], [op], axes=[1]) for op in ("ReduceMax", "ReduceMin")]
        + [helper.make_node("Concat", ["ReduceMax", "ReduceMin"], ["y"], axis=1)],
        "peaks",
        [helper.make_tensor_value_info("x", float_type, ["clips", 2000])],
        [helper.make_tensor_value_info("y", float_type, ["clips", 2])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 13)], ir_version=8)
    helper.set_model_props(model, {"rate_hz": str(RATE_HZ)})
    onnx.save(model, "peaks.onnx")
    # The power spectrum does not depend on the sign of the pulses.
    signs = [1, -1] * 30
    rng = np.random.default_rng(0)
    encode(
        "a.wav",
        Audio(
            np.ravel([sign * 0.5 * (np.arange(2000) % 50 == 0) + rng.normal(0, 0.02, 2000) for sign in signs]), RATE_HZ
        ),
    )
    write_table([{"path": "a.wav", "start": index / 4, "end": index / 4 + 0.25} for index in range(60)], "events.csv")

    with_encoder, without_encoder = (
        cli("discover", "events.csv", "--json", *flags) for flags in (["--encoder", "peaks.onnx"], [])
    )

    assert adjusted_rand_score(signs, get_clusters(json.loads(with_encoder.out))) == 1
    assert adjusted_rand_score(signs, get_clusters(json.loads(without_encoder.out))) < 0.2


def test_silent_rows_are_unknown_and_other_rates_are_resampled(tmp_path):
    rows = write_beeps(tmp_path / "a.wav", [500, 1300] * 8)
    encode(tmp_path / "dead.wav", Audio(np.zeros(RATE_HZ), RATE_HZ))
    tone = 0.1 * np.sin(2 * np.pi * 500 * np.arange(3200) / 16_000) + np.random.default_rng(1).normal(0, 0.004, 3200)
    encode(tmp_path / "fast.wav", Audio(tone, 16_000))
    rows += [{"path": tmp_path / "fast.wav", "end": 0.2}, {"path": tmp_path / "dead.wav"}]

    with pytest.warns(InputWarning, match="silent|compared at 8000 Hz"):
        result = discover(rows, clusters=2)

    assert get_clusters(result.rows) == ["kind-1", "kind-2"] * 8 + ["kind-1", "unknown"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"recipe": "best"}, "robot-kmeans"),
        ({"clusters": 0}, "from 1 to"),
        ({"clusters": 9}, "of 4 sounds"),
        ({"recipe": "robot-kmeans", "encoder": "e.onnx"}, "its own features"),
        ({"encoder": "e.onnx"}, "cannot be opened"),
    ],
    ids=["unknown recipe", "zero clusters", "too many clusters", "encoder with paper recipe", "missing encoder"],
)
def test_invalid_options_raise_input_error(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        discover(write_beeps(tmp_path / "a.wav", [500] * 4), **options)


def test_command_preserves_rows_and_reports_each_cluster(cli, tmp_path):
    rows = [*write_beeps(tmp_path / "a.wav", [500, 1300] * 10)[::-1], {"path": str(tmp_path / "lost.wav")}]
    write_table([row | {"label": "<b>", "note": f"n{index}"} for index, row in enumerate(rows)], "events.csv")

    result = cli("discover", "events.csv", "--clusters", 2, "-o", "kinds.csv", "--report", "kinds.html", "--json")

    written = read_table("kinds.csv")
    page = (tmp_path / "kinds.html").read_text()
    assert (result.code, result.err.count("lost.wav")) == (1, 1)
    assert [row["note"] for row in written] == [f"n{index}" for index in range(21)]
    assert get_clusters(written) == get_clusters(json.loads(result.out)) == ["<b>-1", "<b>-2"] * 10 + ["unknown"]
    assert (page.count("<audio"), page.count("<img"), "<b>" in page) == (6, 7, False)


def test_command_refuses_to_overwrite_input_table(cli, tmp_path):
    write_table(write_beeps(tmp_path / "a.wav", [500] * 4), "events.csv")

    assert cli("discover", "events.csv", "-o", "events.csv").code == 2
