"""The command ``machinear train KIND``."""

from collections.abc import Callable, Sequence
from pathlib import Path

from machinear.cli import options as opt
from machinear.cli.learning import TrainingOptions, create_task, make_options_class, print_parts
from machinear.cli.output import check_outputs, open_report, print_json, print_text, print_written_paths
from machinear.tasks.base import TASK_PACKAGES
from machinear.tasks.networks.recipe import describe_training_outcome


def __getattr__(kind: str) -> Callable[..., None]:
    """Create the command for a kind of model on demand, so that only its task is imported."""
    if kind not in TASK_PACKAGES:
        raise AttributeError(kind)
    options_class = make_options_class(TrainingOptions, "train", kind)
    default_options = options_class()

    @opt.add_acquisition_options
    def train(
        *inputs: opt.Inputs,
        output: opt.ModelOutput,
        recipe: opt.Recipe = "default",
        options: options_class = default_options,  # type: ignore[valid-type]
    ) -> None:
        _train_model(kind, inputs, output, recipe, options)

    return train


def _train_model(kind: str, inputs: Sequence[Path], output: Path, recipe: str, options: TrainingOptions) -> None:
    task = create_task(kind, options, recipe=recipe)
    task.resolve_recipes()
    data = task.load(list(inputs))
    check_outputs(task.list_input_files(inputs, data), model=output, report=options.report)
    model = task.train(data)
    model.save(output)
    description = task.describe(model)
    if options.report:
        from machinear.tasks.report import add_training_summary

        with open_report(options.report, f"What {output.name} learned", inputs) as report:
            add_training_summary(report, model, description)
    if options.as_json:
        print_json(model.card())
    else:
        print_parts(description)
        if model.metadata.get("training"):
            print_text(describe_training_outcome(model.metadata["training"]))
    print_written_paths(output, options.report)
