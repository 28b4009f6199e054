"""`evaluate`: machinear's estimators and any scikit-learn estimator, on the same pieces and folds."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn.base import clone, is_outlier_detector, is_regressor

from machinear.core import Array, InputError, Row
from machinear.dsp.spectra import resample
from machinear.tasks.base import Evaluation, Task
from machinear.tasks.classification import evaluation as classification
from machinear.tasks.classification.task import Classification
from machinear.tasks.detection.base import ANOMALOUS, NORMAL
from machinear.tasks.detection.evaluation import DetectionScores
from machinear.tasks.detection.task import Detection
from machinear.tasks.evaluation import describe_split, predict_held_out
from machinear.tasks.examples import Examples
from machinear.tasks.regression.model import ESTIMATED
from machinear.tasks.regression.task import Regression
from machinear.tasks.splits import factorize, make_grouped_split, make_time_block_split

_MAX_MATRIX_BYTES = 2 << 30  # Each fold copies most of the matrix.


def evaluate(estimator: Any, X: Any, y: Any = None, groups: Any = None, **options: Any) -> Evaluation:
    """Cross-validate `estimator`, which is not modified.

    The folds are those of `cv`, else those of a table's `fold` column. By default they hold out whole groups, else
    whole recordings, else blocks in time.

    Args:
        estimator: One of machinear's, or any scikit-learn classifier, regressor, outlier detector or pipeline. That
            gets a float32 matrix ``(pieces, samples)`` at the recordings' lowest sample rate.
        X, y, groups: As for `fit`.
        options: `cv` (a number of folds, a scikit-learn splitter, or pairs of clip indices), and other arguments of
            the matching `Classifier`, `Regressor` or `Detector`, such as `target`, `rate_hz` and `piece_s`.
    """
    if isinstance(estimator, Task):
        task = clone(estimator).set_params(**options)
        return task.cross_validate(task.load(X, y, groups))
    if isinstance(estimator, type) or not all(hasattr(estimator, name) for name in ("fit", "predict", "get_params")):
        raise InputError(f"evaluate needs an estimator with fit, predict and get_params, got {estimator!r}.")
    final_step = estimator[-1] if hasattr(estimator, "steps") else estimator
    has_tags = hasattr(final_step, "__sklearn_tags__")
    evaluate_kind: Any = _evaluate_classifier
    if has_tags and is_regressor(final_step):
        evaluate_kind = _evaluate_regressor
    elif has_tags and is_outlier_detector(final_step):
        evaluate_kind = _evaluate_detector
    return evaluate_kind(estimator, type(final_step).__name__, (X, y, groups), options)


def _evaluate_classifier(estimator: Any, name: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Evaluation:
    task = Classification(**options)
    [data] = task.prepare_data(task.load(*inputs))
    data.name = name
    predict = partial(_predict_classes, *_prepare_estimator(estimator, data.examples), data.labels)
    split = data.make_evaluation_split(task.cv)
    scores = classification.score_folds(data, split, predict)
    scores = classification.add_random_split_accuracy(scores, data, predict, task.seed)
    if task.learning_curve:
        scores = classification.add_learning_curve(scores, data, split, predict, task.seed)
    return classification.make_evaluation(data, split, [scores])


def _predict_classes(estimator: Any, samples: Array, labels: Array, train_mask: Array, indices: Array) -> list[Row]:
    classes, codes = np.unique(labels[train_mask], return_inverse=True)
    fitted = clone(estimator).fit(samples[train_mask], codes)
    predicted = np.asarray(fitted.predict(samples[indices]))
    if predicted.shape != indices.shape or not np.isin(predicted, codes).all():
        raise InputError("A classifier's predict must return one of the labels that it was fitted to.")
    predicted = predicted.astype(int)
    scores: Any = [None] * len(indices)
    if hasattr(fitted, "predict_proba"):
        scores = fitted.predict_proba(samples[indices])[np.arange(len(indices)), predicted].round(4).tolist()
    return [
        {"label": name, "nearest": name, "score": score} for name, score in zip(classes[predicted].tolist(), scores)
    ]


def _evaluate_regressor(estimator: Any, name: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Evaluation:
    task = Regression(**options)
    clips = task.load(*inputs)
    data = task.prepare_data(clips)
    estimator, samples = _prepare_estimator(estimator, data.examples)

    def predict_values(train_mask: Array, indices: Array) -> list[Row]:
        values = np.ravel(clone(estimator).fit(samples[train_mask], data.targets[train_mask]).predict(samples[indices]))
        if values.shape != indices.shape or not np.isfinite(values).all():
            raise InputError("A regressor's predict must return one finite number for each piece.")
        return [{"label": ESTIMATED, "value": value, "low": None, "high": None} for value in values.tolist()]

    return task.score_predictors(clips, {name: predict_values})


def _evaluate_detector(estimator: Any, name: str, inputs: tuple[Any, ...], options: dict[str, Any]) -> Evaluation:
    """Train on the normal pieces of each fold. `score` is 1 minus the decision function, so above 1 is anomalous."""
    task = Detection(**options)
    data = task.load(*inputs)
    examples = Examples(data.clips, piece_s=task.piece_s, max_hz=task.max_hz, channel=task.channel, jobs=task.jobs)
    estimator, samples = _prepare_estimator(estimator, examples)
    is_faulty = examples.broadcast_to_pieces(data.faulty)
    split = examples.make_requested_split(data.faulty, data.groups, task.cv)
    if split is None:
        groups = factorize(examples.broadcast_to_pieces(data.groups))
        split = make_grouped_split(is_faulty.astype(int), groups, examples.get_recording_ids())
        if len(set(split.fold[~is_faulty].tolist())) < 2:
            split = make_time_block_split(is_faulty.astype(int))

    def predict_fold(train_mask: Array, indices: Array) -> dict[int, Row]:
        if not np.any(train_mask & ~is_faulty):
            return {}
        fitted = clone(estimator).fit(samples[train_mask & ~is_faulty])
        predicted = np.asarray(fitted.predict(samples[indices]))
        if not np.isin(predicted, (-1, 1)).all():
            raise InputError("An outlier detector's predict must return 1 for normal and -1 for anomalous.")
        scores = 1 - np.ravel(fitted.decision_function(samples[indices]))
        return {
            index: {
                "label": NORMAL if prediction == 1 else ANOMALOUS,
                "score": score,
                "truth": ANOMALOUS if is_faulty[index] else NORMAL,
            }
            for index, prediction, score in zip(indices.tolist(), predicted, scores.tolist())
        }

    rows, _ = predict_held_out(examples, split, predict_fold, f"Testing {name}")
    if not rows:
        raise InputError(f"With {split.describe()} held out, no fold has normal sound to train on.")
    return Evaluation(describe_split(split), [DetectionScores(name, rows)], list(split.warnings))


@dataclass(frozen=True)
class _Resampler:
    """Returns each piece as `sample_count` samples at `rate_hz`, repeated or truncated as needed."""

    rate_hz: int
    sample_count: int

    def __call__(self, pieces: Array, rate_hz: int) -> Array:
        samples = resample(pieces, rate_hz, self.rate_hz)
        return np.take(samples, np.arange(self.sample_count), axis=1, mode="wrap").astype(np.float32)


def _prepare_estimator(estimator: Any, examples: Examples) -> tuple[Any, Array]:
    """Return a copy of `estimator` with each unset `rate_hz` of its steps filled in, and the sample matrix."""
    sample_count = round(examples.piece_s * examples.rate_hz)
    byte_count = 4 * sample_count * examples.estimated_piece_count
    if byte_count > _MAX_MATRIX_BYTES:
        raise InputError(
            f"As one matrix this sound takes {byte_count / 2**30:.1f} GiB, and the limit is "
            f"{_MAX_MATRIX_BYTES >> 30} GiB. Give fewer clips."
        )
    samples = examples.extract_features(_Resampler(examples.rate_hz, sample_count))
    names = [name for name, value in estimator.get_params().items() if name.endswith("__rate_hz") and value is None]
    return clone(estimator).set_params(**dict.fromkeys(names, examples.rate_hz)), samples
