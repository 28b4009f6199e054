import json
from itertools import pairwise

import numpy as np
import pytest
import soundfile
from beeps import FAST_SETTINGS, make_beeps
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from sounds import compute_band_levels

import machinear
from machinear import Audio, InputWarning, Segment, Segmenter
from machinear.dsp.spectra import resample
from machinear.io.annotations.files import read_labels
from machinear.io.recordings import Reader, encode
from machinear.simulate.bay import robot_bay
from machinear.tasks.segmentation.metrics import compute_event_scores, rows_to_events


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    scene = robot_bay(120, seed=1)
    path = tmp_path_factory.mktemp("bay") / "arm.ear"
    Segmenter().fit([scene.audio], [scene.segments]).save(path)
    return machinear.load(path)


@pytest.fixture(scope="module")
def scene():
    return robot_bay(40, seed=2)


@pytest.fixture
def labelled_directory(cli):
    audio, events = make_beeps(0.5, 0, 20)
    encode("a.wav", audio)
    rows = [{"start": event.start_s, "end": event.end_s, "label": f"<{event.label}>"} for event in events]
    machinear.write_table(rows, "a.txt")
    return "."


def make_chirps(duration_s, rate_hz=4000):
    """Return loud sweeps at the event rate of `make_beeps`, in the same noise."""
    phase = np.arange(duration_s * rate_hz) / rate_hz % 0.8
    sweeps = np.sin(2 * np.pi * (200 * phase + 1500 * phase**2)) * (phase < 0.45)
    return 0.1 * sweeps + np.random.default_rng(9).normal(0, 0.01, len(phase))


def measure_level_db(scene, label, edges_hz):
    spans = [event.samples(48_000) for event in scene.segments if event.label == label]
    return np.median([compute_band_levels(scene.audio.samples[span], 48_000, edges_hz) for span in spans])


def predict_stream(model, audio, sections):
    stream = model.stream(audio.rate_hz)
    rows = [row for block in np.array_split(audio.samples, sections) for row in stream.push(block)]
    return [{"path": None} | row for row in rows + stream.finish()]


def predict_ranges(model, audio, cuts):
    return [row for span in pairwise([0, *cuts, None]) for row in model.iter_rows_between(Reader(audio), *span)]


def test_simulated_bay_has_15_kinds_and_faint_arm():
    scene = robot_bay(60)
    assert len({move.kind for move in scene.moves}) == 15
    assert measure_level_db(scene, "x", [23_000, 24_000]) < measure_level_db(scene, "x", [0, 20_000]) - 40


def test_simulated_wear_raises_base_level():
    new_db, worn_db = (measure_level_db(robot_bay(60, wear=wear), "y", [10_000, 18_000]) for wear in (None, {"y": 1}))
    assert worn_db > new_db + 2


@pytest.mark.parametrize("rate_hz", [48_000, 88_200, 96_000])
def test_both_axes_are_detected_at_any_sufficient_rate(model, scene, rate_hz):
    rows = model.predict(Audio(resample(scene.audio.samples, 48_000, rate_hz), rate_hz))
    scores = compute_event_scores([(scene.segments, rows_to_events(rows), 40)])
    assert scores["event_f1"] > 0.95
    assert min(metrics["time_f1"] for metrics in scores["classes"].values()) > 0.97


@settings(max_examples=6)
@given(st.lists(st.integers(0, 40 * 48_000), max_size=60))
def test_stream_matches_file_for_any_block_sizes(model, scene, cuts):
    assert predict_stream(model, scene.audio, sorted(cuts)) == model.predict(scene.audio)


@settings(max_examples=6)
@given(st.lists(st.integers(1, 40 * 48_000), min_size=1, max_size=3))
def test_ranges_concatenate_to_whole_recording(model, scene, cuts):
    assert predict_ranges(model, scene.audio, sorted(cuts)) == model.predict(scene.audio)


def test_stream_latency_is_within_delay_s(model, scene):
    stream = model.stream(48_000)
    blocks = np.split(scene.audio.samples, 800)
    delays_s = [index / 20 - row["end"] for index, block in enumerate(blocks) for row in stream.push(block)]
    assert 0 < max(delays_s) <= model.card()["delay_s"]


@pytest.mark.parametrize(
    "samples",
    [np.zeros(480_000), np.full(480_000, 0.3), np.zeros(1), np.ones(900)],
    ids=["zeros", "offset", "one sample", "short offset"],
)
def test_dead_input_has_no_events(model, samples):
    assert model.predict(Audio(samples, 48_000)) == []


@pytest.mark.parametrize("deviation", [1e-3, 0.2])
def test_unseen_stationary_noise_has_no_events(model, deviation):
    assert model.predict(Audio(np.random.default_rng(0).normal(0, deviation, 480_000), 48_000)) == []


@pytest.mark.parametrize(("duration_s", "rate_hz"), [(0.05, 16_000), (60, 4000)], ids=["50 ms", "60 s"])
def test_hop_and_band_adapt_to_events(duration_s, rate_hz):
    segmenter = clone(Segmenter(settings=FAST_SETTINGS)).fit(*make_beeps(duration_s, 0, rate_hz=rate_hz))
    assert segmenter.score(*make_beeps(duration_s, 1, rate_hz=rate_hz)) > 0.9
    assert segmenter.model_.max_hz < 0.75 * rate_hz / 2


@pytest.mark.parametrize("depth", [1, 8])
def test_stream_and_ranges_match_file_at_any_depth_and_length(depth):
    model = Segmenter(settings={"steps": 40, "depth": depth, "width": 16}).fit(*make_beeps(0.5, 0)).model_
    long_audio, _ = make_beeps(0.5, 1, 30)
    for audio in (long_audio, Audio(long_audio.samples[:5000], 4000)):
        expected = model.predict(audio)
        assert predict_stream(model, audio, 90) == predict_ranges(model, audio, [3000, 70_000]) == expected != []


def test_clicks_get_half_the_hop_of_tones():
    tones, events = make_beeps(0.5, 0)
    clicks = Audio(tones.samples.copy(), 4000)
    for event in events:
        clicks.samples[event.samples(4000)][200:260] += np.random.default_rng(0).normal(0, 0.5, 60)
    hops_s = [Segmenter(settings={"steps": 1}).fit(audio, events).model_.method.hop_s for audio in (tones, clicks)]
    assert hops_s == pytest.approx([0.5 / 24, 0.5 / 48], rel=0.1)


def test_single_event_is_enough_to_train():
    audio, events = make_beeps(0.5, 0, 1)
    with pytest.warns(InputWarning, match="Only one or two"):
        assert Segmenter(settings=FAST_SETTINGS).fit(audio, events).score(audio, events) == 1


def test_class_with_one_event_warns_and_preserves_other_classes():
    audio, events = make_beeps(0.5, 0, 20)
    events[3] = Segment(events[3].start_s, events[3].end_s, "odd")
    with pytest.warns(InputWarning, match="'odd'"):
        segmenter = Segmenter(settings=FAST_SETTINGS).fit(audio, events)
    assert segmenter.score(*make_beeps(0.5, 1)) > 0.8


def test_ten_real_cuts_generalize_to_next_ten(data):
    video = data / "milling/cuts.mp4"
    cuts = read_labels(data / "milling/cuts.txt")
    with pytest.warns(InputWarning, match="left out"):
        [predicted] = Segmenter().fit(video, cuts[:10]).predict(video)
    assert compute_event_scores([(cuts, predicted, 80)])["event_f1"] == 1


def test_birdsong_model_detects_birdsong_but_not_milling(data):
    songs = sorted(data.glob("events/finch/train/*.flac"))
    model = Segmenter(settings=FAST_SETTINGS).fit(songs[:4]).model_
    assert model.predict([data / "milling/chatter.flac", data / "milling/idle.flac"]) == []
    assert len(model.predict(songs[5])) == pytest.approx(len(read_labels(songs[5].with_suffix(".txt"))), rel=0.1)


def test_out_of_distribution_sounds_are_rejected():
    model = Segmenter().fit(*make_beeps(0.5, 0, 20)).model_
    impacts = np.random.default_rng(0).normal(0, 0.2, 40_000) * np.exp(-(np.arange(40_000) % 4000) / 600)
    assert model.predict([Audio(make_chirps(10), 4000), Audio(impacts, 4000)]) == []


def test_other_sounds_before_first_label_are_background():
    audio, events = make_beeps(0.5, 0, 20)
    audio = Audio(np.r_[make_chirps(20), audio.samples], 4000)
    [span] = Segmenter().load(audio, [Segment(event.start_s + 20, event.end_s + 20, event.label) for event in events])
    assert (span.start_s, span.end_s) == (0, audio.duration_s)


def test_spans_with_unlabelled_events_are_excluded_and_reported():
    audio, events = make_beeps(0.5, 0, 90)
    task = Segmenter(settings=FAST_SETTINGS)
    with pytest.warns(InputWarning, match="left out"):
        spans = task.load(audio, events[:12] + events[60:75])
    evaluation = task.test(task.train(spans), spans)
    assert (evaluation.figures["event_f1"], evaluation.figures["unscored_events"]) == (1, 63)
    assert sum(row["truth"] == "unknown" for row in evaluation.rows) == 63
    assert any("63 more events" in warning for warning in evaluation.warnings)


def test_model_stores_training_channel(tmp_path):
    audio, events = make_beeps(0.5, 0)
    stereo = np.c_[np.random.default_rng(0).normal(0, 0.1, len(audio.samples)), audio.samples]
    path = tmp_path / "stereo.wav"
    soundfile.write(path, stereo, 4000)
    model = Segmenter(settings=FAST_SETTINGS, channel=2).fit(path, events).model_
    stream = model.stream(4000)
    assert len(model.predict(path)) == len(stream.push(stereo) + stream.finish()) == len(events)


def test_predict_command_writes_labels_and_escaped_report(cli, labelled_directory, tmp_path):
    assert cli("train", "segmenter", labelled_directory, "-o", "m.ear", "--set", "steps=100").code == 0
    assert cli("predict", "m.ear", "a.wav", "-o", "events.txt", "--report", "p.html").code == 0
    assert len((tmp_path / "events.txt").read_text().splitlines()) == 20
    assert "&lt;low&gt;" in (tmp_path / "p.html").read_text()


def test_evaluate_command_refuses_to_overwrite_labels(cli, labelled_directory):
    assert cli("train", "segmenter", labelled_directory, "-o", "m.ear", "--set", "steps=1").code == 0
    assert "would be lost" in cli("evaluate", "m.ear", "a.wav", "-o", "a.txt").err


def test_evaluate_command_holds_out_time_blocks_of_single_recording(cli, labelled_directory, tmp_path):
    output = cli("evaluate", "segmenter", labelled_directory, "--set", "steps=60", "--json", "--report", "e.html").out
    [result] = json.loads(output)["recipes"]
    assert result["held_out"].startswith("5 blocks in time")
    assert result["event_f1"] > 0.9
    assert "Learned from" not in (tmp_path / "e.html").read_text()
