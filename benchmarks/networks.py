"""The papers' networks beside the defaults, on the same splits. This part takes about half an hour on one core."""

import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from sklearn.metrics import balanced_accuracy_score

import machinear
from benchmarks.common import print_table
from machinear.core import Row, feedback
from machinear.io.annotations.dataset import load_labelled_spans
from machinear.io.tables import read_table
from machinear.simulate.bay import robot_bay
from machinear.simulate.cutting import write_turning_set
from machinear.tasks.networks.recipe import NetworkRecipe

# The budgets are counted in examples, with no time limit, so that a slower machine gives the same networks.
NO_TIME_LIMIT = {"max_minutes": 1e6, "device": "cpu"}
ONE_PASS = {"windows": 2000, "epochs": 1}
SEGMENTERS = {"default": {}, "robot-cnn1": ONE_PASS, "robot-cnn2": ONE_PASS, "robot-cnn3": ONE_PASS, "robot-mlp": {}}
PAPERS_F1 = {"robot-cnn1": (0.946, 0.840), "robot-cnn2": (0.908, 0.885), "robot-cnn3": (0.979, 0.890)}
PAPERS_ACCURACY = {"chatter": 0.97, "speed": 0.93, "feed": 0.92, "depth": 0.90}
CLASSIFIERS = ["default", "chatter-mlp", "chatter-cnn"]
TURNING_TASKS = ["chatter", "speed", "feed", "depth"]
LEVEL_TASKS = ["speed_level", "feed_level", "depth_level"]
CLIP_EPOCHS = 8
TURNING_SEED = 1  # The network's settings were chosen on the set of seed 0.


def measure_cpu_time(function: Callable[[], Any]) -> tuple[Any, float]:
    start = time.process_time()
    with feedback.use_listener(feedback.Collector()):
        return function(), time.process_time() - start


def evaluate_on_bay(recipe: str, settings: dict[str, Any]) -> list[object]:
    """Train on 240 s of the simulated bay, and test on another 120 s."""
    train, test = (
        load_labelled_spans(scene.audio, scene.segments) for scene in (robot_bay(240, seed=0), robot_bay(120, seed=1))
    )
    segmenter = machinear.Segmenter(recipe, settings=None if recipe == "default" else settings | NO_TIME_LIMIT, jobs=1)
    model, training_s = measure_cpu_time(lambda: segmenter.train(train))
    figures, prediction_s = measure_cpu_time(lambda: segmenter.test(model, test).figures)
    base, arm = (figures["classes"][axis]["paper_f1"] for axis in "yx")
    paper_f1 = PAPERS_F1.get(recipe, ("", ""))
    speed = f"{figures['seconds'] / prediction_s:,.1f}"
    return [recipe, base, paper_f1[0], arm, paper_f1[1], float(figures["event_f1"]), round(training_s), speed]


def compute_fold_accuracy(recipe: str, rows: list[Row], **settings: Any) -> float:
    """Train on all but fold 0, and return the balanced accuracy on that."""
    train, test = ([row for row in rows if (int(row["fold"]) == 0) == is_test] for is_test in (False, True))
    classifier = machinear.Classifier(
        recipe, settings=settings | NO_TIME_LIMIT if recipe == "chatter-cnn" else None, jobs=1
    )
    predictions, _ = measure_cpu_time(lambda: classifier.fit(train).model_.predict(test))
    return float(
        balanced_accuracy_score([row["truth"] for row in predictions], [row["nearest"] for row in predictions])
    )


def make_turning_tasks(scratch: Path, *, is_random_split: bool) -> dict[str, list[Row]]:
    """Return the clips under each task's labels, in four folds: of whole cuts, or of clips, as in the paper."""
    rows = read_table(write_turning_set(scratch / "turning", seed=TURNING_SEED))
    if is_random_split:
        rows = [row | {"group": f"{index}"} for index, row in enumerate(rows)]
    groups = sorted({row["group"] for row in rows})
    folds = dict(zip(groups, np.random.default_rng(0).permutation(len(groups)) % 4))
    return {
        task: [row | {"label": str(row[task]), "fold": int(folds[row["group"]])} for row in rows]
        for task in (TURNING_TASKS + LEVEL_TASKS if is_random_split else TURNING_TASKS)
    }


def run(data: Path, scratch: Path) -> None:
    NetworkRecipe().check_dependencies()
    print_table(
        "The robot paper's F1 on the simulated bay, beside the paper's own on its robot",
        ["recipe", "base", "paper", "arm", "paper", "event F1", "training (CPU s)", "speed (x real time)"],
        (evaluate_on_bay(recipe, settings) for recipe, settings in SEGMENTERS.items()),
    )
    for title, is_random_split in (("clips split at random, as in the paper", True), ("whole cuts held out", False)):
        print_table(
            f"Balanced accuracy on simulated turning, {title}",
            ["task", *CLASSIFIERS, "the paper's CNN"],
            (
                [task, *(compute_fold_accuracy(recipe, rows) for recipe in CLASSIFIERS), PAPERS_ACCURACY.get(task, "")]
                for task, rows in make_turning_tasks(scratch, is_random_split=is_random_split).items()
            ),
        )
    print_table(
        "Balanced accuracy on real clips, with the conditions of fold 0 held out",
        ["set", *CLASSIFIERS],
        (
            [
                path.parent.name,
                *(compute_fold_accuracy(recipe, read_table(path), epochs=CLIP_EPOCHS) for recipe in CLASSIFIERS),
            ]
            for path in sorted(data.glob("clips/*/clips.csv"))
        ),
    )
