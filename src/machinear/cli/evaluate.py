"""The commands ``machinear evaluate KIND`` and ``machinear evaluate MODEL.ear``."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.cli import options as opt
from machinear.cli.learning import RunOptions, TrainingOptions, create_task, make_options_class, print_parts
from machinear.cli.output import check_outputs, emit_rows, open_report, print_json, print_written_paths
from machinear.core import feedback
from machinear.io.channels import Channel
from machinear.runtime.loading import load
from machinear.tasks.base import TASK_PACKAGES, Evaluation


def __getattr__(name: str) -> Callable[..., None]:
    """Create the command for a kind of model, or for a saved "model", on demand."""
    if name not in (*TASK_PACKAGES, "model"):
        raise AttributeError(name)
    return _make_test_command() if name == "model" else _make_cross_validation_command(name)


def _make_cross_validation_command(kind: str) -> Callable[..., None]:
    options_class = make_options_class(TrainingOptions, "evaluate", kind)
    default_options = options_class()

    @opt.add_acquisition_options
    def evaluate(
        *inputs: opt.Inputs,
        recipes: opt.Recipes = None,
        output: opt.Output = None,
        options: options_class = default_options,  # type: ignore[valid-type]
    ) -> None:
        """Cross-validate recipes on the same folds: a table's fold column, or whole groups, recordings or blocks."""
        _cross_validate(kind, inputs, recipes, output, options)

    return evaluate


def _make_test_command() -> Callable[..., None]:
    options_class = make_options_class(RunOptions, "test", *TASK_PACKAGES)
    default_options = options_class()

    @opt.add_acquisition_options
    def evaluate(
        model_file: Annotated[Path, Parameter(name="MODEL", help="A model made by train.")],
        /,
        *inputs: opt.Inputs,
        output: opt.Output = None,
        options: options_class = default_options,  # type: ignore[valid-type]
    ) -> None:
        """Score a saved model on labelled data that it has not seen."""
        _test_model(model_file, inputs, output, options)

    return evaluate


def _cross_validate(
    kind: str, inputs: Sequence[Path], recipes: list[str] | None, output: Path | None, options: TrainingOptions
) -> None:
    task = create_task(kind, options)
    task.resolve_recipes(recipes)
    data = task.load(list(inputs))
    check_outputs(task.list_input_files(inputs, data), table=output, report=options.report)
    _write_evaluation(task.cross_validate(data, recipes), inputs, output, options, options.channel)


def _test_model(model_file: Path, inputs: Sequence[Path], output: Path | None, options: RunOptions) -> None:
    model = load(model_file)
    defaults = {name: value for name, value in model.card().items() if name == "target"}
    task = create_task(model.kind, options, **defaults)
    data = task.load(list(inputs))
    check_outputs([model_file, *task.list_input_files(inputs, data)], table=output, report=options.report)
    _write_evaluation(task.test(model, data), inputs, output, options, model.resolve_channel(options.channel))


def _write_evaluation(
    evaluation: Evaluation, inputs: Sequence[Path], output: Path | None, options: RunOptions, channel: Channel
) -> None:
    emit_rows(evaluation.rows, output, as_json=False)
    if options.report:
        from machinear.tasks.report import add_evaluation

        with open_report(options.report, f"{evaluation.scores[0].kind.capitalize()} evaluation", inputs) as report:
            add_evaluation(report, evaluation, channel)
    for warning in evaluation.warnings:
        feedback.note(warning)
    if options.as_json:
        print_json(evaluation.to_dict())
    else:
        print_parts([evaluation.held_out + "\n", *evaluation.tables])
    print_written_paths(output, options.report)
