"""The options and output that the commands `train` and `evaluate` share."""

import json
from collections.abc import Iterable
from dataclasses import dataclass, fields, make_dataclass
from typing import Annotated, Any, get_type_hints

from cyclopts import Parameter

from machinear.cli import options as opt
from machinear.cli.output import print_table, print_text
from machinear.core import InputError
from machinear.tasks.base import Table, Task, import_task_class


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class RunOptions:
    channel: opt.Channel = None
    jobs: opt.Jobs = None
    as_json: opt.Json = False
    report: opt.ReportPath = None


@Parameter(name="*")
@dataclass(frozen=True, kw_only=True)
class TrainingOptions(RunOptions):
    max_hz: Annotated[float | None, opt.make_positive_parameter("Listen no higher than this frequency.")] = None
    seed: opt.Seed = 0
    assignments: Annotated[
        list[str] | None, Parameter(name="--set", help="Change a setting of the recipe, as NAME=VALUE; may repeat.")
    ] = None
    epochs: Annotated[int | None, opt.make_positive_parameter("For a network: the most passes over the data.")] = None
    max_minutes: Annotated[
        float | None, opt.make_positive_parameter("For a network: the time limit of each training.")
    ] = None
    device: Annotated[
        str | None, Parameter(help="For a network: train on cpu, cuda, cuda:N or mps. Default: a GPU if there is one.")
    ] = None

    @property
    def settings(self) -> dict[str, Any]:
        """The overrides of the recipe. A value of ``--set`` is parsed as JSON if possible, and is otherwise text."""
        settings = {}
        for assignment in self.assignments or ():
            name, separator, text = assignment.partition("=")
            if not separator:
                raise InputError(f"--set {assignment} must have the form NAME=VALUE.")
            try:
                value = json.loads(text)
            except ValueError:
                value = text
            settings[name.strip().replace("-", "_")] = value
        shortcuts = {"epochs": self.epochs, "max_minutes": self.max_minutes, "device": self.device}
        return settings | {name: value for name, value in shortcuts.items() if value is not None}


def make_options_class(base: type[RunOptions], command: str, *kinds: str) -> Any:
    """Return a subclass of `base` with the options that the tasks of `kinds` declare for `command`, all None."""
    extra_fields: dict[str, Any] = {}
    for task in map(import_task_class, kinds):
        hints = get_type_hints(task)
        for field in fields(task):
            option = field.metadata.get("option")
            if option and command in option.commands:
                default_text = "" if field.default in (None, False) else f" Default: {field.default}."
                hint: Any = str if option.parse else hints[field.name]
                parameter = Parameter(name=option.flag, help=option.help + default_text, show_default=False)
                extra_fields.setdefault(field.name, (field.name, Annotated[hint | None, parameter], None))
    options_class = make_dataclass(
        "Options", extra_fields.values(), bases=(base,), module=__name__, frozen=True, kw_only=True
    )
    return Parameter(name="*")(options_class)


def create_task(kind: str, options: RunOptions, **defaults: Any) -> Task:
    """Return the task of `kind` with the `options` that were given, and with `defaults` for the others."""
    task_class = import_task_class(kind)
    task_options = {field.name: field.metadata.get("option") for field in fields(task_class)}
    for name in vars(options).keys() - task_options.keys() - {field.name for field in fields(TrainingOptions)}:
        if getattr(options, name) is not None:
            raise InputError(f"--{name.replace('_', '-')} does not apply to a {kind}.")
    arguments = dict(defaults)
    for name, option in task_options.items():
        value = getattr(options, name, None)
        if value is not None:
            arguments[name] = option.parse(value) if option and option.parse else value
    return task_class(**arguments)


def print_parts(parts: Iterable[str | Table]) -> None:
    for part in parts:
        if isinstance(part, str):
            print_text(part)
            continue
        if part.title:
            print_text(f"\n{part.title}:")
        print_table(part.header, part.lines)
