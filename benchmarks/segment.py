"""Segmenter accuracy on real and simulated events, and speed on an hour of audio beside pyAudioAnalysis."""

import time
import wave
from dataclasses import replace
from itertools import pairwise
from pathlib import Path

import numpy as np

from benchmarks.common import MACHINEAR, PEER_PYTHON, measure_command, print_table
from machinear import Audio, Segment, Segmenter, read, read_table
from machinear.core import feedback
from machinear.dsp.spectra import resample
from machinear.io.annotations.dataset import load_labelled_spans
from machinear.simulate.bay import RATE_HZ, robot_bay
from machinear.tasks.segmentation.metrics import compute_event_scores, rows_to_events

PEER_WINDOW_S = 1.0  # As in the documentation of its hidden Markov model.
PEER_STEP_S = 0.1  # Fine enough for these moves.
PEER_IMPORTS = "from pyAudioAnalysis import audioSegmentation as s; import numpy as np; "
PEER_TRAIN = f"s.train_hmm_from_file('bay.wav', 'bay.segments', 'hmm', {PEER_WINDOW_S}, {PEER_STEP_S})"
PEER_PREDICT = "flags, names, *_ = s.hmm_segmentation('hour.wav', 'hmm'); np.save('peer', np.array(names)[flags])"
TRAINING_S = 240


def run(data: Path, scratch: Path) -> None:
    with feedback.use_listener(feedback.Collector()):
        benchmark_accuracy(data)
    benchmark_hour(scratch)


def iter_datasets(data):
    """Yield a name, training spans and test spans."""
    for directory in sorted(path.parent for path in data.glob("events/*/train")):
        yield directory.name, load_labelled_spans(directory / "train"), load_labelled_spans(directory / "test")
    first, second = (load_labelled_spans(sorted(data.glob(f"robot-arm/trial{number}*.flac"))) for number in (1, 2))
    yield "robot arm, trial 1 to 2", first, second
    yield "robot arm, trial 2 to 1", second, first
    [video] = load_labelled_spans(data / "milling/cuts.mp4")
    remainder = video.crop(video.events[10].start_s - 0.25, video.end_s)
    yield "milling, ten cuts to the next ten", [replace(video, events=video.events[:10])], [remainder]
    scenes = [robot_bay(TRAINING_S, seed=1), robot_bay(300, seed=2)]
    yield "bay (simulated)", *(load_labelled_spans(scene.audio, scene.segments) for scene in scenes)


def benchmark_accuracy(data):
    negatives = [read(data / name, 0, 30) for name in ("milling/chatter.flac", "milling/idle.flac", "voices.flac")]
    lines = []
    for name, train, test in iter_datasets(data):
        task = Segmenter()
        start_time = time.perf_counter()
        model = task.train(task.parts(train))
        training_s = time.perf_counter() - start_time
        figures = task.test(model, test).figures
        resampled = [Audio(resample(audio.samples, audio.rate_hz, model.rate_hz), model.rate_hz) for audio in negatives]
        accuracy = [
            figures["event_f1"],
            f"{figures['sequence_error']:.2%}",
            f"{1000 * figures['boundary_error_s']:.1f}",
        ]
        timing = [f"{training_s:.1f}", f"{model.card()['delay_s']:.1f}"]
        lines.append([name, figures["true_events"], *accuracy, len(model.predict(resampled)), *timing])
    false_positives = f"events in {sum(audio.duration_s for audio in negatives):.0f} s of a mill and of speech"
    header = ["set", "events", "event F1", "sequence error", "boundary ms", false_positives, "training s", "delay s"]
    print_table("Segmenting", header, lines)


def write_scenes(path, scene_s, seeds):
    """Write one scene for each seed, concatenated, and return their events."""
    events = []
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, RATE_HZ, 0, "NONE", ""))
        for index, seed in enumerate(seeds):
            scene = robot_bay(scene_s, seed=seed)
            file.writeframes(np.rint(scene.audio.samples * 32767).astype("<i2").tobytes())
            offset_s = index * scene_s
            events += [Segment(item.start_s + offset_s, item.end_s + offset_s, item.label) for item in scene.segments]
    return events


def benchmark_hour(scratch):
    training_events = write_scenes(scratch / "bay.wav", TRAINING_S, [1])
    truth = write_scenes(scratch / "hour.wav", 300, range(10, 22))
    Segmenter().fit(scratch / "bay.wav", training_events).save(scratch / "bay.ear")
    baseline = measure_command([*MACHINEAR, "predict", "bay.ear", "hour.wav", "-o", "hour.csv"], 2)
    results = {"machinear": (baseline, rows_to_events(read_table("hour.csv")))}
    if PEER_PYTHON.exists():
        results["pyAudioAnalysis"] = run_peer(training_events)
    lines = []
    for name, (usage, predictions) in results.items():
        scores = compute_event_scores([(truth, predictions, 3600)])
        accuracy = [scores["event_f1"], *(scores["classes"][axis]["time_f1"] for axis in "xy")]
        timing = [f"{usage.seconds:.1f}", f"{usage.seconds / baseline.seconds:.1f}"]
        lines.append([name, *timing, round(usage.megabytes), *accuracy])
    header = ["tool", "seconds", "times ours", "MB", "event F1", "time F1, x", "time F1, y"]
    print_table("An hour of the simulated bay", header, lines)


def run_peer(training_events):
    """Return the cost of pyAudioAnalysis on the hour, and its events."""
    edges_s = [0, *(edge_s for event in training_events for edge_s in (event.start_s, event.end_s)), TRAINING_S]
    labels = [*(label for event in training_events for label in ("none", event.label)), "none"]
    # It timestamps a window with its start, so labels and predictions are shifted to refer to its centre.
    shift_s = (PEER_WINDOW_S - PEER_STEP_S) / 2
    lines = [
        f"{max(0, start_s - shift_s)}\t{end_s - shift_s}\t{label}\n"
        for (start_s, end_s), label in zip(pairwise(edges_s), labels)
        if end_s > max(start_s, shift_s)
    ]
    Path("bay.segments").write_text("".join(lines))
    measure_command([PEER_PYTHON, "-c", PEER_IMPORTS + PEER_TRAIN])
    usage = measure_command([PEER_PYTHON, "-c", PEER_IMPORTS + PEER_PREDICT])
    predicted = np.load("peer.npy")
    boundaries = [0, *(np.flatnonzero(predicted[1:] != predicted[:-1]) + 1), len(predicted)]
    return usage, [
        Segment(start * PEER_STEP_S + shift_s, stop * PEER_STEP_S + shift_s, str(predicted[start]))
        for start, stop in pairwise(boundaries)
        if predicted[start] != "none"
    ]
