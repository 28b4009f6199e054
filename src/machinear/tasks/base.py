"""The interface for training and evaluation: a `Task`, its `Recipe`s, and the resulting `Evaluation`."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, replace
from importlib import import_module
from inspect import isabstract
from pathlib import Path
from typing import Any, ClassVar, NamedTuple, get_type_hints

from machinear.core import InputError, Row
from machinear.io.channels import Channel
from machinear.io.clips import Clip
from machinear.runtime.serialization import CORRUPTION_ERRORS, deserialize

TASK_PACKAGES = {
    "classifier": "classification",
    "segmenter": "segmentation",
    "detector": "detection",
    "cycle": "cycles",
    "regressor": "regression",
}
"""The package under `machinear.tasks` for each kind of model."""

ALL_COMMANDS = ("train", "evaluate", "test")
"""The commands that can take a task's option. "test" is ``evaluate MODEL.ear``."""

SAVED_MODEL_NOTICE = "Scored the saved model. The figures are valid only if it was not trained on these recordings."


@dataclass(frozen=True)
class Recipe:
    """A training method, as a frozen value. Its fields are the settings that a user may change."""

    def check_dependencies(self) -> None:
        """Raise `InputError` if a required library is missing. This runs before any audio is read."""


class Table(NamedTuple):
    """A table for the terminal, a report or the web app. Each of `lines` has one cell for each `header` entry."""

    header: list[str]
    lines: list[list[Any]]
    title: str = ""


def format_percent(fraction: float | None) -> str:
    return "-" if fraction is None else f"{fraction:.1%}"


@dataclass(frozen=True, eq=False, repr=False)
class Scores(ABC):
    """One recipe's predictions for labelled audio. Each of `rows` has a `truth` column."""

    kind: ClassVar[str]
    recipe: str
    rows: list[Row]

    @property
    @abstractmethod
    def figures(self) -> dict[str, Any]:
        """All metrics, as JSON values."""

    @property
    @abstractmethod
    def headline(self) -> dict[str, str]:
        """The main metrics as text, the most important first."""

    @property
    def tables(self) -> list[Table]:
        return []

    def __repr__(self) -> str:
        return f"<{self.recipe}: {', '.join(f'{name} {text}' for name, text in self.headline.items())}>"


@dataclass(frozen=True, eq=False, repr=False)
class Evaluation:
    """Recipes compared on the same audio. The terminal, JSON output, reports and the web app all render this.

    Attributes:
        held_out: A sentence that describes the split.
        scores: One entry for each recipe.
        warnings: Reasons to distrust the metrics.
    """

    held_out: str
    scores: Sequence[Scores]
    warnings: list[str] = field(default_factory=list)

    @property
    def figures(self) -> dict[str, Any]:
        """The metrics of the first recipe."""
        return self.scores[0].figures

    @property
    def rows(self) -> list[Row]:
        return [row | {"recipe": scores.recipe} for scores in self.scores for row in scores.rows]

    @property
    def comparison(self) -> Table:
        """The headline metrics, with one line for each recipe."""
        names = list(dict.fromkeys(name for scores in self.scores for name in scores.headline))
        lines = [[scores.recipe, *(scores.headline.get(name, "-") for name in names)] for scores in self.scores]
        return Table(["Recipe", *names], lines)

    @property
    def tables(self) -> list[Table]:
        recipe_tables = [
            table._replace(title=f"{table.title} ({scores.recipe})")
            for scores in self.scores
            for table in scores.tables
        ]
        return [self.comparison, *recipe_tables]

    def to_dict(self) -> dict[str, Any]:
        recipes = [{"recipe": scores.recipe} | scores.figures for scores in self.scores]
        return {"held_out": self.held_out, "warnings": self.warnings, "recipes": recipes}

    def __repr__(self) -> str:
        return f"Evaluation({', '.join(map(repr, self.scores))})"


@dataclass(frozen=True)
class Option:
    """The command-line form of a task's field; see `declare_option`."""

    help: str
    flag: str | None
    parse: Callable[[str], Any] | None
    commands: tuple[str, ...]


def declare_option(
    default: Any,
    help: str,
    *,
    flag: str | None = None,
    parse: Callable[[str], Any] | None = None,
    commands: tuple[str, ...] = ("train", "evaluate"),
) -> Any:
    """Declare a field of a task that is also a command-line option.

    Args:
        default: The field's default value.
        help: The option's help text.
        flag: The option's name, if it differs from the field's.
        parse: Converts the typed text to the value, or raises `InputError`.
        commands: The members of `ALL_COMMANDS` that take the option.
    """
    return field(default=default, metadata={"option": Option(help, flag, parse, commands)})


@dataclass(eq=False, repr=False)
class Task(ABC):
    """One kind of model and the user's options for it. Each estimator is its task plus scikit-learn's methods.

    Attributes:
        recipe: The name of one of `recipes`, or a `Recipe`.
        settings: Overrides of the recipe's fields, such as ``{"layout": "13-10-1"}``.
        max_hz: The upper limit of the analysed band.
        rate_hz: The sample rate of bare arrays, and of logger files that state none.
        channel: A channel name, or a number from 1. The default is the first channel with a signal.
        seed: The seed of every random choice.
        jobs: The number of cores that read audio. The default is all.
        cv: The folds of `cross_validate`; see `splits.make_requested_split`. Training ignores it.
    """

    kind: ClassVar[str]
    recipes: ClassVar[Mapping[str, Any]]

    recipe: Any = "default"
    settings: Mapping[str, Any] | None = None
    _: KW_ONLY
    max_hz: float | None = None
    rate_hz: int | None = None
    channel: Channel = None
    seed: int = 0
    jobs: int | None = None
    cv: Any = None

    def resolve_recipes(self, recipes: Sequence[Any] | None = None) -> dict[str, Any]:
        """Return `recipes` (by default the task's `recipe`) by name, with `settings` applied."""
        selected = select_recipes(self.recipes, recipes or [self.recipe], self.settings or {})
        for recipe in selected.values():
            recipe.check_dependencies()
        return selected

    @abstractmethod
    def load(self, X: Any, y: Any = None, groups: Any = None) -> Any:
        """Return the labelled data for the other methods, from recordings, directories, tables or arrays."""

    def list_input_files(self, inputs: Sequence[Path], data: Any) -> Iterable[Path | str | Clip]:
        """Return every file that `data` refers to, so that no output overwrites one."""
        return [*inputs, *data.clips]

    @abstractmethod
    def train(self, data: Any) -> Any:
        """Return a frozen model trained on all of `data`."""

    @abstractmethod
    def describe(self, model: Any) -> list[str | Table]:
        """Return the paragraphs and tables to show after training."""

    @abstractmethod
    def cross_validate(self, data: Any, recipes: Sequence[Any] | None = None) -> Evaluation:
        """Repeat each recipe's whole training on the same folds, and score it on the held-out audio."""

    @abstractmethod
    def test(self, model: Any, data: Any) -> Evaluation:
        """Score a trained model on `data`."""


def import_task_class(kind: str) -> type[Task]:
    """Return the task that trains this kind of model, without importing the other tasks."""
    package = TASK_PACKAGES[kind]
    return getattr(import_module(f"machinear.tasks.{package}.task"), package.capitalize())


def select_recipes(
    available: Mapping[str, Any], requested: Sequence[Any], settings: Mapping[str, Any]
) -> dict[str, Any]:
    """Return the `requested` recipes by name.

    Args:
        available: The task's recipes by name.
        requested: Names or `Recipe` objects.
        settings: Overrides. Each applies to the recipes that have that field, and at least one must have it.
    """
    selected: dict[str, Any] = {}
    for request in requested:
        name, recipe = _find_recipe(available, request)
        if selected.get(name, recipe) != recipe:
            name = f"{name} ({len(selected) + 1})"
        selected[name] = recipe
    unmatched = {key for key in settings if not any(key in vars(recipe) for recipe in selected.values())}
    for name, recipe in selected.items():
        applicable = {key: value for key, value in settings.items() if key in vars(recipe) or key in unmatched}
        selected[name] = _apply_settings(name, recipe, applicable)
    return selected


def _find_recipe(available: Mapping[str, Any], request: Any) -> tuple[str, Any]:
    """Return a name and a recipe. An object must derive from an available recipe's class or abstract base."""
    if isinstance(request, str) and request in available:
        return request, available[request]
    classes = [type(recipe) for recipe in available.values()]
    accepted = tuple(base for cls in classes for base in cls.__mro__ if base is cls or isabstract(base))
    # A task without settings uses `Recipe` itself, from which every other task's recipes derive.
    is_valid = type(request) is Recipe if Recipe in classes else isinstance(request, accepted)
    if not is_valid:
        raise InputError(f"There is no recipe {request!r} for this task. Choose from: {', '.join(available)}.")
    names = (name for name, recipe in available.items() if recipe == request)
    return next(names, type(request).__name__), request


def _apply_settings(name: str, recipe: Any, settings: Mapping[str, Any]) -> Any:
    overrides = {}
    for key, value in settings.items():
        if key not in vars(recipe):
            field_names = ", ".join(vars(recipe)) or "none"
            raise InputError(f"The recipe {name!r} has no setting {key!r}. It has: {field_names}.")
        try:
            hint = get_type_hints(type(recipe))[key]
            overrides[key] = deserialize(list(value) if isinstance(value, tuple) else value, hint)
        except CORRUPTION_ERRORS:
            default = getattr(recipe, key)
            raise InputError(f"The setting {key} cannot be {value!r}. Its default is {default!r}.") from None
    return replace(recipe, **overrides)
