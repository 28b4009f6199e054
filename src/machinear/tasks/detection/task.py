"""The detection task: training and evaluating a detector of sound that is unlike normal."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from machinear.core import Array, InputError, Row, feedback
from machinear.features.encoder import limit_encoder_band, resolve_encoder
from machinear.io.clips import Clip
from machinear.io.tables.cells import parse_number
from machinear.runtime import batch
from machinear.runtime.model import add_clip_columns
from machinear.tasks.base import ALL_COMMANDS, SAVED_MODEL_NOTICE, Evaluation, Table, Task, declare_option
from machinear.tasks.detection import dcase, sensitivity
from machinear.tasks.detection.autoencoder import convert_to_scores
from machinear.tasks.detection.base import DetectorModel
from machinear.tasks.detection.calibration import DEFAULT_FALSE_ALARM_RATE
from machinear.tasks.detection.data import NO_LABEL, HealthData, load_labelled_clips
from machinear.tasks.detection.evaluation import DetectionScores, add_truth
from machinear.tasks.detection.fitting import RECIPES, DetectorData
from machinear.tasks.detection.model import NormalDetector
from machinear.tasks.detection.outliers import format_location, record_outliers
from machinear.tasks.evaluation import find_recording_artifacts
from machinear.tasks.examples import Examples
from machinear.tasks.networks.recipe import raise_if_interrupted
from machinear.tasks.splits import Split, make_grouped_split

NORMAL_HELP = "A label that means healthy; may repeat. Default: standard names such as ok, pass or healthy."
THRESHOLD_HELP = "Scores above this are anomalous. Default: the model's own, which calibration makes 1."
_MAX_RECORDED_LABELS = 20
_OUTLIER_TITLES = {"outliers": "Rare sound that was left out", "rare_states": "Rare sound that was learned"}


def _parse_false_alarm_rate(text: str) -> float:
    rate = parse_number(text.removesuffix("%").strip())
    if rate is not None and text.endswith("%"):
        rate /= 100
    if rate is None or not 0 < rate <= 0.5:
        raise InputError(f"The false-alarm rate must be a fraction up to a half, such as 1% or 0.01, got {text!r}.")
    return rate


@dataclass(eq=False, repr=False, kw_only=True)
class Detection(Task):
    """Learn a machine's normal sound. It needs no labels and no recording of a fault."""

    kind = "detector"
    recipes = RECIPES

    false_alarms: float = declare_option(
        DEFAULT_FALSE_ALARM_RATE,
        "The fraction of normal pieces that may be flagged, as 1% or 0.01.",
        parse=_parse_false_alarm_rate,
    )
    threshold: float | None = declare_option(None, THRESHOLD_HELP, commands=ALL_COMMANDS)
    normal: list[str] | None = declare_option(None, NORMAL_HELP, commands=ALL_COMMANDS)  # noqa: RUF009
    target: str = declare_option("label", "The table's column that says which rows are healthy.", commands=ALL_COMMANDS)
    piece_s: float | None = declare_option(
        None, "Cut into pieces of this many seconds. Default: from the data.", flag="--every"
    )
    encoder: Path | None = declare_option(None, "An ONNX audio encoder, whose embedding is one more measure.")  # noqa: RUF009

    def load(self, X: Any, y: Any = None, groups: Any = None) -> HealthData:
        return load_labelled_clips(X, y, groups, self.normal, self.rate_hz, self.target)

    def train(self, data: HealthData) -> NormalDetector:
        [(name, recipe)] = self.resolve_recipes().items()
        pieces = self._extract(*data.select_normal(), drop_clipped=True)
        result = pieces.fit(slice(None), self.false_alarms, name, recipe, self.seed, self.jobs)
        trials = sensitivity.read_trials(pieces, result, self.jobs)
        model = sensitivity.add_sensitivity(result.model.with_threshold(self.threshold), trials, self.seed)
        self._note_limitations(model)

        def locate_piece(index: int) -> tuple[str | None, float, float]:
            piece = pieces.examples.pieces[index]
            return pieces.examples.clips[piece.clip].path, piece.start_s, piece.end_s

        label_counts = dict(list(data.count_labels(is_faulty=False).items())[:_MAX_RECORDED_LABELS])
        metadata = model.metadata | {"normal": label_counts} | record_outliers(result.outliers, locate_piece)
        return replace(model, metadata=metadata)

    def describe(self, model: NormalDetector) -> list[str | Table]:
        metadata = model.metadata
        conditions = []
        if "rpm" in metadata:
            conditions.append(" to ".join(dict.fromkeys(map(str, metadata["rpm"]))) + " rpm")
        if "states" in metadata:
            conditions.append(f"the states {', '.join(metadata['states'])}")
        if "stops" in metadata:
            conditions.append(f"stops ({metadata['stops']} pieces), which will raise no alarm")
        labels = metadata.get("normal", {})
        normal_text = f"Taken as normal: {', '.join(labels) if labels.keys() - {NO_LABEL} else 'all of it'}."
        parts: list[str | Table] = [
            f"Learned {metadata['clips']:,} normal pieces of {model.piece_s:g} s, "
            f"listening up to {metadata['listens_to_hz']:g} Hz.",
            f"{normal_text} It knows {'; '.join(conditions)}." if conditions else normal_text,
            f"Scores above {model.threshold:g} are anomalous. 1 is set for {100 * metadata['false_alarms']:g}% false "
            f"alarms, holding out {metadata['held_out']}.",
        ]
        if "hears_db" in metadata:
            parts.append(sensitivity.make_sensitivity_table(metadata["hears_db"]))
        for key, title in _OUTLIER_TITLES.items():
            if key in metadata:
                lines = [[format_location(row), f"{row['score']:.1f}", row["change"]] for row in metadata[key]]
                parts.append(Table(["where", "score", "change"], lines, title))
        return parts

    def cross_validate(self, data: HealthData, recipes: Sequence[Any] | None = None) -> Evaluation:
        """On a DCASE task 2 directory, follow that task's rules instead."""
        methods = self.resolve_recipes(recipes)
        machines = [machine for directory in data.directories for machine in dcase.find_machines(directory)]
        if machines:
            return self._evaluate_dcase(machines, methods)
        pieces = self._extract(data.clips, data.groups, drop_clipped=False)
        is_faulty = pieces.examples.broadcast_to_pieces(data.faulty)
        split = pieces.examples.make_requested_split(data.faulty, data.groups, self.cv)
        if split is None:
            split = make_grouped_split(is_faulty.astype(int), pieces.groups, pieces.recordings)
            if len(np.unique(split.fold[~is_faulty])) < 2:
                zeros = np.zeros_like(pieces.groups)
                split = make_grouped_split(is_faulty.astype(int), zeros, zeros)
        rows = {
            name: self._predict_held_out(pieces, is_faulty, split, name, recipe) for name, recipe in methods.items()
        }
        evaluation = _make_evaluation(f"Held out {split.describe()}.", rows, False, self.threshold or 1.0)
        artifacts = find_recording_artifacts(pieces.examples, np.where(is_faulty, "anomalous", "normal"))
        return replace(evaluation, warnings=[*evaluation.warnings, *split.warnings, *artifacts])

    def test(self, model: DetectorModel, data: HealthData) -> Evaluation:
        machines = [machine for directory in data.directories for machine in dcase.find_machines(directory)]
        dcase_clips = [clip for machine in machines for clip in dcase.list_test_clips(machine)]
        model = model.with_threshold(self.threshold)
        if dcase_clips:
            rows = self._predict(model, dcase_clips)
        else:
            rows = self._predict(model, list(map(add_truth, data.clips, data.faulty)), model.piece_s)
        return _make_evaluation(SAVED_MODEL_NOTICE, {model.recipe: rows}, bool(dcase_clips), model.threshold)

    def _note_limitations(self, model: NormalDetector) -> None:
        # With no false alarm in 3 / p pieces, the rate is below p with 95% confidence.
        required_count = math.ceil(3 / self.false_alarms)
        if model.metadata["clips"] < required_count:
            feedback.note(
                f"{model.metadata['clips']} pieces are too few to promise {100 * self.false_alarms:g}% false alarms, "
                f"so the threshold is an estimate. That takes {required_count} pieces "
                f"({required_count * model.piece_s / 60:.2g} minutes)."
            )
        missed_faults = sensitivity.find_insensitive_faults(model.metadata.get("hears_db", {}))
        if missed_faults:
            feedback.note(
                f"This model hardly hears {' or '.join(missed_faults)}, since its normal sound varies so much. Record "
                "each state for longer, give the table `state` or `rpm`, or check that no fault is in the sound."
            )

    def _evaluate_dcase(self, machines: list[Path], methods: dict[str, Any]) -> Evaluation:
        rows: dict[str, list[Row]] = {name: [] for name in methods}
        for machine in machines:
            pieces = self._extract(*load_labelled_clips(machine / "train").select_normal(), drop_clipped=True)
            for name, recipe in methods.items():
                rows[name] += self._predict(
                    self._fit_fold(pieces, slice(None), name, recipe), dcase.list_test_clips(machine)
                )
        held_out = "Trained on each machine's train folder, and tested on its test folder."
        return _make_evaluation(held_out, rows, True, self.threshold or 1.0)

    def _predict_held_out(
        self, pieces: DetectorData, is_faulty: Array, split: Split, name: str, recipe: Any
    ) -> list[Row]:
        """Learn the normal sound of the other folds, and predict all of each fold. Rows are in order of time."""
        is_clean = ~is_faulty & (pieces.features.split_blocks(pieces.values).clipped == 0)
        is_learnable = is_clean if 2 * is_clean.sum() > np.sum(~is_faulty) else ~is_faulty
        folds = list(split.iter_folds())
        indexed_rows = []
        for fold, train_mask, test_mask in feedback.track_progress(folds, f"Testing {name}", len(folds)):
            model = self._fit_fold(pieces, train_mask & is_learnable, name, recipe)
            network_scores = None
            if model.network:
                images = pieces.examples.extract_features(model.network.image)[test_mask]
                network_scores = convert_to_scores(model.network.compute_z_scores(images), model.network_limit)
            indices = np.flatnonzero(test_mask).tolist()
            contexts = [pieces.contexts[index] for index in indices]
            results = model.predict_from_features(pieces.values[test_mask], contexts, None, network_scores)
            for index, result in zip(indices, results):
                clip = add_truth(pieces.examples.get_piece_clip(index), is_faulty[index])
                span = {"start": 0.0, "end": (clip.end_s or 0.0) - clip.start_s}
                indexed_rows.append(
                    (index, add_clip_columns(span | model.combine_results([result]), clip) | {"fold": fold})
                )
        return [row for _, row in sorted(indexed_rows, key=lambda entry: entry[0])]

    def _fit_fold(self, pieces: DetectorData, selection: Array | slice, name: str, recipe: Any) -> NormalDetector:
        with feedback.use_listener(feedback.Collector()):
            model = pieces.fit(selection, self.false_alarms, name, recipe, self.seed, self.jobs).model
        raise_if_interrupted(model)
        return model.with_threshold(self.threshold)

    def _extract(self, clips: list[Clip], groups: list[str], drop_clipped: bool) -> DetectorData:
        encoder = resolve_encoder(self.encoder)
        examples = Examples(
            clips,
            piece_s=self.piece_s,
            max_hz=self.max_hz,
            channel=self.channel,
            jobs=self.jobs,
            drop_clipped=drop_clipped,
        )
        encoder = limit_encoder_band(encoder, examples.flat_hz)
        return DetectorData(examples, np.array(groups), encoder=encoder, is_extended=True)

    def _predict(self, model: DetectorModel, clips: list[Clip], every_s: float | None = None) -> list[Row]:
        rows = batch.predict(model, clips, channel=self.channel, every_s=every_s, jobs=self.jobs)
        return [row for row in rows if "problem" not in row]


def _make_evaluation(held_out: str, rows: dict[str, list[Row]], by_section: bool, threshold: float) -> Evaluation:
    scores = [
        DetectionScores(name, recipe_rows, dcase.score_sections(recipe_rows) if by_section else [], threshold)
        for name, recipe_rows in rows.items()
    ]
    return Evaluation(held_out, scores, scores[0].get_warnings())
