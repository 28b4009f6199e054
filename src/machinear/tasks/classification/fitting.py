"""Fitting a classifier: band selection, the head, and calibration on held-out pieces.

`health` is imported only for data with a healthy class, because it loads the detector.
"""

from collections import Counter
from typing import Any

import numpy as np

from machinear.core import UNKNOWN, Array, InputError, classify_label, feedback, select_healthy_labels
from machinear.core.errors import Remedy
from machinear.features.base import Extractor
from machinear.features.encoder import limit_encoder_band
from machinear.runtime.network import Network
from machinear.tasks.classification import metrics
from machinear.tasks.classification.calibration import (
    MIN_ACCURACY_GAIN,
    BandTrial,
    fit_condition_novelty,
    fit_operating_range,
)
from machinear.tasks.classification.heads import get_state_key
from machinear.tasks.classification.model import ClassificationResult, ClassifierModel, ClassProfile
from machinear.tasks.classification.recipe import ClassifierRecipe, Fitting
from machinear.tasks.datasets import LabelledClips
from machinear.tasks.evaluation import GENERALIZATION_CAVEAT
from machinear.tasks.examples import Examples
from machinear.tasks.splits import Split, factorize, make_grouped_split

_MAX_CLASS_COUNT = 500  # A column with more values holds identifiers or measurements.
_MAX_LISTED_CLASSES = 20  # Keeps a warning readable.


class ClassifierData:
    """Labelled clips as pieces, for one recipe.

    Args:
        data: The clips.
        name: The recipe's name.
        recipe: The recipe.
        encoder: An extractor whose columns are added to the recipe's.
        normal: The healthy classes. The default follows from the class names.
        piece_s, jobs, options: Arguments of `Examples`.

    Attributes:
        labels, groups, recordings: ``(pieces,)``.
    """

    def __init__(
        self,
        data: LabelledClips,
        name: str,
        recipe: ClassifierRecipe,
        *,
        encoder: Extractor | None = None,
        normal: list[str] | None = None,
        piece_s: float | None = None,
        jobs: int | None = None,
        **options: Any,
    ) -> None:
        _check_classes(set(data.labels))
        self.healthy_classes = select_healthy_classes(set(data.labels), normal)
        self.name = name
        self.recipe = recipe
        self._clips = data
        self._encoder = encoder
        self._jobs = jobs
        piece_s = recipe.piece_s if piece_s is None else piece_s
        key = (piece_s, *options.items())
        if key not in data.cache:
            data.cache[key] = Examples(data.clips, data.labels, piece_s=piece_s, jobs=jobs, **options)
        self.examples: Examples = data.cache[key]
        self._bands_hz = recipe.list_bands_hz(self.examples.rate_hz, self.examples.top_hz)
        self.examples.extract_features(recipe.features(self.examples.rate_hz, self._bands_hz[0]))
        self.labels = self.examples.broadcast_to_pieces(data.labels)
        self.groups = factorize(self.examples.broadcast_to_pieces(data.groups))
        self.recordings = self.examples.get_recording_ids()
        for label in sorted(set(data.labels) - set(self.labels)):
            feedback.note(f"The class {label!r} has no usable sound, and is left out.")
        _check_classes(set(self.labels))

    def make_evaluation_split(self, cv: Any = None) -> Split:
        """Return the folds of `cv` or of the table's `fold` column, or else the default split."""
        return self.examples.make_requested_split(self._clips.labels, self._clips.groups, cv) or self._make_split()

    def fit(self, seed: int, train_mask: Array | None = None, with_detectors: bool = True) -> ClassifierModel:
        """Fit a model to the pieces in `train_mask`, by default all."""
        model = self._fit_classifier(seed, np.ones(len(self.labels), bool) if train_mask is None else train_mask)
        if not (with_detectors and model.healthy):
            return model
        from machinear.tasks.classification.health import add_detectors

        return add_detectors(model, self.examples, self.labels, self.groups, seed, train_mask)

    def predict_pieces(self, model: ClassifierModel, indices: Array) -> list[ClassificationResult]:
        """Return the results for the pieces at `indices`, from cached features."""
        from machinear.tasks.classification.checked_model import CheckedClassifier
        from machinear.tasks.classification.health import detect_examples

        contexts = [self.examples.pieces[index].context for index in indices]
        results = model.predict_from_features(self._get_values(model.features, model.encoder)[indices], contexts)
        if not isinstance(model, CheckedClassifier):
            return results
        return model.verify_results(
            results, lambda subset: detect_examples(model.detectors[0], self.examples, indices[subset])
        )

    def _make_split(self, mask: Array | slice = slice(None)) -> Split:
        """Keep each class on both sides within each state, because a model rejects a state that it has not learned."""
        strata = factorize(zip(self.labels, map(get_state_key, self.examples.contexts)))
        return make_grouped_split(factorize(strata[mask]), self.groups[mask], self.recordings[mask])

    def _get_values(self, features: Extractor, encoder: Extractor | None) -> Array:
        values = self.examples.extract_features(features)
        if encoder is None:
            return values
        if values.ndim > 2:
            raise InputError(f"The recipe {self.name!r} learns from images, and cannot take an encoder.")
        return np.hstack([values, self.examples.extract_features(encoder)], dtype=np.float32)

    def _fit_classifier(self, seed: int, mask: Array) -> ClassifierModel:
        classes, labels = np.unique(self.labels[mask], return_inverse=True)
        trial = self._select_band(seed, mask, labels)
        fitting = trial.fitting
        novelty = None
        if fitting.values.ndim == 2:
            novelty = trial.fit_failure_rate(fit_condition_novelty(fitting, self.groups[mask]))
        for candidate in self.recipe.list_candidate_heads(fitting):
            trial.try_auxiliary_head(candidate)
        head = trial.head or self.recipe.head(fitting)
        profile = None
        if not isinstance(head, Network):
            class_means = np.stack([fitting.values[labels == label].mean(axis=0) for label in range(len(classes))])
            profile = ClassProfile(class_means, fitting.values.std(axis=0))
        healthy = [name for name in self.healthy_classes if name in classes]
        return ClassifierModel(
            recipe=self.name,
            rate_hz=self.examples.rate_hz,
            max_hz=trial.band_hz,
            **self.examples.model_fields,
            classes=tuple(classes.tolist()),
            features=fitting.features,
            encoder=limit_encoder_band(self._encoder, trial.band_hz),
            head=head,
            temperature=1.0 if self.recipe.is_calibrated else trial.choose_temperature(head),
            auxiliary_heads=tuple(trial.auxiliary_heads),
            distribution_check=self.recipe.fit_distribution_check(fitting),
            novelty=novelty,
            operating_range=fit_operating_range(fitting.contexts),
            profile=profile,
            healthy=tuple(healthy),
            metadata=self._make_metadata(trial, mask) | {"healthy": healthy} | fitting.metadata,
        )

    def _select_band(self, seed: int, mask: Array, labels: Array) -> BandTrial:
        """Return the trial of the narrowest band whose held-out accuracy is about as high as any."""
        split = self._make_split(mask)
        contexts = [self.examples.pieces[index].context for index in np.flatnonzero(mask)]

        def run_trial(band_hz: float) -> BandTrial:
            features = self.recipe.features(self.examples.rate_hz, band_hz)
            values = self._get_values(features, limit_encoder_band(self._encoder, band_hz))
            values = values if mask.all() else values[mask]
            fitting = Fitting(features, values, labels, split, seed, jobs=self._jobs, contexts=contexts)
            return BandTrial.run(self.recipe, band_hz, fitting)

        best = run_trial(self._bands_hz[0])
        for band_hz in self._bands_hz[1:]:
            if best.accuracy >= 1 - MIN_ACCURACY_GAIN:
                break
            trial = run_trial(band_hz)
            if trial.accuracy > best.accuracy + MIN_ACCURACY_GAIN:
                best = trial
        return best

    def _make_metadata(self, trial: BandTrial, mask: Array) -> dict[str, Any]:
        labels = self.labels[mask].tolist()
        counts = dict(sorted(Counter(labels).items()))
        tested_classes = set(trial.tested_labels.tolist())
        metadata: dict[str, Any] = {"clips": counts}
        if len(tested_classes) > 1:
            members = trial.fitting.split.member[trial.tested_mask]
            interval = metrics.compute_accuracy_interval(
                trial.tested_labels, trial.probabilities.argmax(axis=1), members
            )
            metadata["held_out"] = trial.held_out
            metadata["held_out_accuracy"] = round(trial.accuracy, 4)
            metadata["held_out_interval"] = [round(bound, 4) for bound in interval]
        if self._encoder:
            metadata["encoder"] = getattr(self._encoder, "name", type(self._encoder).__name__)
        durations_s = self.examples.durations_s[mask].tolist()
        warnings = metrics.find_scarce_classes(labels, self.recordings[mask].tolist(), durations_s)
        untested = [name for index, name in enumerate(counts) if index not in tested_classes][:_MAX_LISTED_CLASSES]
        if untested:
            warnings.append(f"Not tested, because no fold has them in both training and test: {', '.join(untested)}.")
        if trial.fitting.split.unit != "groups":
            warnings.append(GENERALIZATION_CAVEAT)
        return metadata | {"warnings": warnings}


def select_healthy_classes(classes: set[str], normal: Any) -> list[str]:
    """Return the classes that mean healthy: those in `normal` (one or a list), or else those with a healthy name.

    Operating states count as healthy only beside another class.
    """
    requested = [] if normal is None else [normal] if np.isscalar(normal) else list(normal)
    if requested or any(classify_label(name) == "healthy" for name in classes):
        return sorted(select_healthy_labels(classes, list(map(str, requested))))
    try:
        healthy = select_healthy_labels(classes)
    except InputError:
        healthy = {name for name in classes if classify_label(name) == "state"}
    return [] if healthy == classes else sorted(healthy)


def _check_classes(classes: set[str]) -> None:
    if not 2 <= len(classes) <= _MAX_CLASS_COUNT:
        sample = ", ".join(map(repr, sorted(map(str, classes))[:3]))
        advice = "To learn from healthy sound alone, use: machinear train detector"
        if len(classes) > _MAX_CLASS_COUNT:
            advice = "To estimate a number, use: machinear train regressor"
        raise InputError(
            f"A classifier needs from 2 to {_MAX_CLASS_COUNT} classes, and this data has {len(classes)} ({sample}). "
            "Give a folder for each class.",
            Remedy(advice),
        )
    if UNKNOWN in classes:
        feedback.note(f"A class is named {UNKNOWN!r}, which is also the label for unfamiliar sound. Rename it.")
