"""The classification task and its recipes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from machinear.core import InputError
from machinear.core.errors import Message, Remedy
from machinear.features.encoder import resolve_encoder
from machinear.io.tables.cells import parse_number
from machinear.tasks.base import ALL_COMMANDS, SAVED_MODEL_NOTICE, Evaluation, Table, Task, declare_option
from machinear.tasks.classification.discriminant import Discriminant
from machinear.tasks.classification.evaluation import ClassScores, cross_validate
from machinear.tasks.classification.fitting import ClassifierData
from machinear.tasks.classification.model import ClassifierModel
from machinear.tasks.classification.recipe import ClassifierRecipe
from machinear.tasks.datasets import LabelledClips, load_labelled_clips
from machinear.tasks.evaluation import LEARNING_CURVE_HELP, find_recording_artifacts, predict_labelled_clips
from machinear.tasks.papers.lathe import ChatterCnn, ChatterMlp
from machinear.tasks.papers.motor import BayesianMotorSplines, MotorSplines
from machinear.tasks.splits import factorize

RECIPES: dict[str, ClassifierRecipe] = {
    "default": Discriminant(),
    "motor-splines": MotorSplines(),
    "motor-splines-bayes": BayesianMotorSplines(),
    "chatter-mlp": ChatterMlp(),
    "chatter-cnn": ChatterCnn(),
}


@dataclass(eq=False, repr=False, kw_only=True)
class Classification(Task):
    """Learn to name the state or fault in each piece, from a folder per class or a table."""

    kind = "classifier"
    recipes = RECIPES

    target: str = declare_option("label", "The table's column that holds the classes.", commands=ALL_COMMANDS)
    piece_s: float | None = declare_option(
        None, "Cut into pieces of this many seconds. Default: from the data.", flag="--every"
    )
    normal: list[str] | None = declare_option(  # noqa: RUF009
        None, "A class that means healthy, and is only given to sound that passes as normal; may repeat."
    )
    encoder: Path | None = declare_option(None, "A pretrained ONNX audio encoder, as extra features.")  # noqa: RUF009
    learning_curve: bool = declare_option(False, LEARNING_CURVE_HELP, commands=("evaluate",))

    def load(self, X: Any, y: Any = None, groups: Any = None) -> LabelledClips:
        return load_labelled_clips(X, y, groups, target=self.target, rate_hz=self.rate_hz)

    def prepare_data(self, data: LabelledClips, recipes: Sequence[Any] | None = None) -> list[ClassifierData]:
        """Return `data` as pieces and features, for each recipe."""
        encoder = resolve_encoder(self.encoder)
        options: Any = {"piece_s": self.piece_s, "max_hz": self.max_hz, "channel": self.channel, "jobs": self.jobs}
        return [
            ClassifierData(data, name, recipe, encoder=encoder, normal=self.normal, **options)
            for name, recipe in self.resolve_recipes(recipes).items()
        ]

    def train(self, data: LabelledClips) -> ClassifierModel:
        [pieces] = self.prepare_data(data)
        model = pieces.fit(self.seed)
        warnings = find_recording_artifacts(pieces.examples, pieces.labels) + model.metadata["warnings"]
        return replace(model, metadata=model.metadata | {"warnings": warnings})

    def describe(self, model: ClassifierModel) -> list[str | Table]:
        card = model.card()
        counts = card["clips"]
        parts: list[str | Table] = [
            f"Learned {len(counts)} classes from {sum(counts.values()):,} pieces of {model.piece_s:g} s, "
            f"listening up to {model.max_hz:g} Hz.",
            Table(["class", "pieces"], [list(item) for item in counts.items()]),
        ]
        if "held_out_accuracy" in card:
            low, high = card["held_out_interval"]
            accuracy = f"{card['held_out_accuracy']:.1%} (95% interval {low:.0%} to {high:.0%})"
            parts.append(f"Balanced accuracy {accuracy}, holding out {card['held_out']}.")
        if "rpm" in card:
            parts.append(f"It knows {' to '.join(dict.fromkeys(map(str, card['rpm'])))} rpm.")
        if "states" in card:
            parts.append(f"It knows the states {', '.join(card['states'])}.")
        if model.tag != ClassifierModel.tag:
            parts.append(f"It says {' or '.join(model.healthy)} only of sound that also passes as normal.")
        elif not model.healthy:
            remedy = Remedy("If one is, name it with {option}, or an unseen fault may get that label.", "--normal")
            parts.append(Message("No class is taken as healthy.", remedy))
        if len(counts) > 2 and all(parse_number(name) is not None for name in counts):
            text = "Every class is a number. A classifier gives only these values; a regressor also estimates others."
            parts.append(Message(text, Remedy(f"Try: machinear train regressor --target {self.target}")))
        return parts + card["warnings"]

    def cross_validate(self, data: LabelledClips, recipes: Sequence[Any] | None = None) -> Evaluation:
        return cross_validate(self.prepare_data(data, recipes), self.cv, self.seed, self.learning_curve)

    def test(self, model: ClassifierModel, data: LabelledClips) -> Evaluation:
        spellings = {name.casefold(): name for name in model.classes}
        truths = [spellings.get(label.casefold(), label) for label in data.labels]
        rows = predict_labelled_clips(model, data, truths, self.channel, self.jobs)
        members = factorize([row.pop("group") or row["path"] for row in rows])
        true_classes = {row["truth"] for row in rows}
        unlearned = sorted(true_classes - set(model.classes))
        if len(unlearned) == len(true_classes):
            raise InputError(f"The model knows {', '.join(model.classes)}, and this data has none of them.")
        warnings = [f"The model was not trained on {', '.join(unlearned)}."] if unlearned else []
        scores = ClassScores(model.recipe, rows, members, model.healthy)
        return Evaluation(SAVED_MODEL_NOTICE, [scores], warnings + scores.find_scarce_classes())
