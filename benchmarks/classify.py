"""Classifiers in unseen conditions, on unseen faults and at unseen speeds; and the motor paper's experiments."""

import subprocess
import sys
import warnings
from pathlib import Path

import numpy as np
from sklearn.metrics import log_loss
from sklearn.model_selection import StratifiedShuffleSplit

import machinear
from benchmarks.common import PEER_PYTHON, print_table
from machinear.tasks.classification.evaluation import ClassScores
from machinear.tasks.classification.fitting import ClassifierData
from machinear.tasks.classification.metrics import compute_balanced_accuracy
from machinear.tasks.classification.task import Classification

PEER_DIRECTORY = Path(__file__).with_name("peers")
SPLIT_COUNT = 30
SMALL_SAMPLE_SPLIT_COUNT = 5
CLIPS_PER_CLASS = (2, 5, 20)
PAPER_ACCURACIES = {("teeth-2", "teeth-5"): "88%", ("teeth-1", "teeth-2", "teeth-5"): "67%"}
# The healthy class, the fault in the training data, and the fault that is only tested.
UNSEEN_FAULTS = {
    "clips/drone/clips.csv": ("broken0", "broken3", "broken1"),
    "clips/laser/clips.csv": ("cutting_in_focus", "marking", "cutting_not_in_focus"),
    "speeds/pillow-block/train.csv": ("healthy", "outer", "ball"),
}


def run(data: Path, scratch: Path) -> None:
    warnings.simplefilter("ignore", machinear.InputWarning)
    print_unseen_conditions(data, scratch)
    lines = [
        [Path(name).parent.name, *measure_unseen_fault(data / name, *classes)]
        for name, classes in UNSEEN_FAULTS.items()
    ]
    print_table(
        "A fault that was not in the training data",
        ["Set", "Fault", "Nearest class is healthy", "Called healthy"],
        lines,
    )
    lines = [[directory.name, *measure_unseen_speeds(directory)] for directory in sorted(data.glob("speeds/*"))]
    print_table("Speeds between the learned ones, with rpm given", ["Set", "Right", "Unknown", "Wrong"], lines)
    header = ["Classes", "Paper", "`motor-splines`", "`default`"]
    lines = [
        [", ".join(classes), paper, *measure_motor_accuracy(data, classes)]
        for classes, paper in PAPER_ACCURACIES.items()
    ]
    print_table(f"The motor paper's experiments: mean of {SPLIT_COUNT} random 70/30 splits", header, lines)
    print_small_sample_log_loss(data)


def print_unseen_conditions(data: Path, scratch: Path) -> None:
    """Also evaluate each ONNX file in the directory `encoders` beside `data`."""
    paths = sorted(data.glob("clips/*/clips.csv"))
    classifiers = {f"`{name}`": machinear.Classifier(name) for name in ("default", "motor-splines")}
    for path in sorted(data.parent.glob("encoders/*.onnx")):
        classifiers[f"`default` with {path.name}"] = machinear.Classifier(encoder=path)
    all_scores = {name: [score_table_folds(path, model) for path in paths] for name, model in classifiers.items()}
    results = {name: [scores.accuracy for scores in set_scores] for name, set_scores in all_scores.items()}
    results["librosa log-mel, logistic"] = [
        run_peer(sys.executable, "librosa_script.py", "score", path) for path in paths
    ]
    if PEER_PYTHON.exists():
        results["pyAudioAnalysis, RBF SVM"] = [
            run_peer(PEER_PYTHON, "pyaudioanalysis_clips.py", export_arrays(path, scratch)) for path in paths
        ]
    for key in ("unknown", "sure_and_wrong"):
        results[f"`default`: fraction {key.replace('_', ' ')}"] = [
            scores.figures[key] for scores in all_scores["`default`"]
        ]
    header = ["Method", *(path.parent.name for path in paths), "Mean"]
    lines = [[method, *values, float(np.mean(values))] for method, values in results.items()]
    print_table("Balanced accuracy with whole conditions held out", header, lines)


def score_table_folds(path: Path, classifier: machinear.Classifier) -> ClassScores:
    """Train on each fold's clips alone, so that not even the band and the piece length depend on the test clips."""
    rows = machinear.read_table(path)
    predictions = []
    for fold in sorted({row["fold"] for row in rows}):
        classifier.fit([row for row in rows if row["fold"] != fold])
        predictions += machinear.predict(classifier, [row for row in rows if row["fold"] == fold])
    return ClassScores("", predictions, np.array([row["group"] for row in predictions]))


def measure_unseen_fault(path: Path, healthy: str, known_fault: str, unseen_fault: str) -> list[object]:
    rows = machinear.read_table(path)
    model = machinear.Classifier(normal=[healthy]).fit([row for row in rows if row["label"] in (healthy, known_fault)])
    predictions = list(machinear.predict(model, [row for row in rows if row["label"] == unseen_fault]))
    return [
        unseen_fault,
        *(float(np.mean([row[key] == healthy for row in predictions])) for key in ("nearest", "label")),
    ]


def measure_unseen_speeds(directory: Path) -> list[float]:
    rows = list(machinear.predict(machinear.Classifier().fit(directory / "train.csv"), directory / "test.csv"))
    correct = float(np.mean([row["label"] == row["truth"] for row in rows]))
    unknown = float(np.mean([row["label"] == "unknown" for row in rows]))
    return [correct, unknown, round(abs(1 - correct - unknown), 3)]


def run_peer(python: object, script: str, *arguments: object) -> float:
    command = [str(python), PEER_DIRECTORY / script, *map(str, arguments)]
    return float(subprocess.check_output(command, text=True).split()[-1])


def export_arrays(path: Path, scratch: Path) -> Path:
    rows = machinear.read_table(path)
    clips = [machinear.read(row["path"], row["start"], row["end"]) for row in rows]
    length = min(len(clip.samples) for clip in clips)
    np.savez(
        scratch / "clips.npz",
        samples=np.array([clip.samples[:length] for clip in clips]) * 32768,
        rate=clips[0].rate_hz,
        label=[row["label"] for row in rows],
        fold=[int(row["fold"]) for row in rows],
    )
    return scratch / "clips.npz"


def predict_probabilities(pieces: ClassifierData, train_indices: np.ndarray, test_indices: np.ndarray) -> np.ndarray:
    model = pieces.fit(0, np.isin(np.arange(len(pieces.labels)), train_indices), with_detectors=False)
    return np.array([result.probabilities for result in pieces.predict_pieces(model, test_indices)])


def measure_motor_accuracy(data: Path, classes: tuple[str, ...]) -> list[float]:
    task = Classification()
    clips = task.load([data / "drill" / name for name in classes])
    means = []
    for pieces in task.prepare_data(clips, ["motor-splines", "default"]):
        labels = np.unique(pieces.labels, return_inverse=True)[1]
        accuracies = [
            compute_balanced_accuracy(labels[test], predict_probabilities(pieces, train, test).argmax(axis=1))
            for train, test in StratifiedShuffleSplit(SPLIT_COUNT, test_size=0.3, random_state=0).split(labels, labels)
        ]
        means.append(float(np.mean(accuracies)))
    return means


def print_small_sample_log_loss(data: Path) -> None:
    task = Classification()
    recipes = ["motor-splines", "motor-splines-bayes"]
    sources = {
        "drill, the paper's three classes": [data / "drill" / name for name in ("teeth-1", "teeth-2", "teeth-5")],
        **{name: data / "clips" / name / "clips.csv" for name in ("drone", "laser", "lathe")},
    }
    lines = []
    for name, source in sources.items():
        for pieces in task.prepare_data(task.load(source), recipes):
            lines.append([name, f"`{pieces.name}`", *(measure_log_loss(pieces, count) for count in CLIPS_PER_CLASS)])
    header = ["Set", "Recipe", *(f"{count} clips a class" for count in CLIPS_PER_CLASS)]
    print_table(f"Log loss on the other clips: mean of {SMALL_SAMPLE_SPLIT_COUNT} random draws", header, lines)


def measure_log_loss(pieces: ClassifierData, clips_per_class: int) -> float:
    """Return the mean log loss in nats, with classes weighted equally."""
    generator = np.random.default_rng(0)
    labels = np.unique(pieces.labels, return_inverse=True)[1]
    losses = []
    for _ in range(SMALL_SAMPLE_SPLIT_COUNT):
        draws = [generator.choice(np.flatnonzero(labels == label), clips_per_class, False) for label in set(labels)]
        train = np.concatenate(draws)
        test = np.setdiff1d(np.arange(len(labels)), train)
        weights = 1 / np.bincount(labels[test])[labels[test]]
        losses.append(log_loss(labels[test], predict_probabilities(pieces, train, test), sample_weight=weights))
    return float(np.mean(losses))
