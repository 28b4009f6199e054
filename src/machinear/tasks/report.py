"""The report sections that all tasks share. Each task's `report` module adds its specific plots."""

from collections.abc import Sequence
from importlib import import_module
from types import ModuleType

from machinear.io.channels import Channel
from machinear.reports.page import Report
from machinear.reports.plots import MUTED, create_figure
from machinear.runtime.model import Model
from machinear.tasks.base import TASK_PACKAGES, Evaluation, Table
from machinear.tasks.networks.recipe import describe_training_outcome

_MAX_MARKED_POINTS = 40  # More markers would hide the curve.


def get_report_module(kind: str) -> ModuleType:
    """Return the module with `add_scores` and `add_predictions` for a kind of model.

    It may also define `add_model`, and `LOSS`, the name of its networks' loss function.
    """
    return import_module(f"machinear.tasks.{TASK_PACKAGES[kind]}.report")


def add_training_summary(report: Report, model: Model, description: Sequence[str | Table]) -> None:
    """Add the result of `Task.describe`, and the plots of a trained model."""
    for section in description:
        if isinstance(section, str):
            report.add_text(section)
        else:
            _add_titled_table(report, section)
    module = get_report_module(model.kind)
    if hasattr(module, "add_model"):
        module.add_model(report, model)
    add_loss_curve(report, model, getattr(module, "LOSS", "Cross-entropy"))


def add_evaluation(report: Report, evaluation: Evaluation, channel: Channel = None) -> None:
    """Add the headline figures and the warnings, then each recipe's tables and plots."""
    is_comparison = len(evaluation.scores) > 1
    if is_comparison:
        report.add_table(evaluation.comparison.header, evaluation.comparison.lines)
    else:
        report.add_figures(evaluation.scores[0].headline)
    report.add_text(evaluation.held_out)
    for warning in evaluation.warnings:
        report.add_callout(warning)
    for scores in evaluation.scores:
        report.add_heading(f"Recipe: {scores.recipe}")
        if is_comparison:
            report.add_figures(scores.headline)
        for table in scores.tables:
            _add_titled_table(report, table)
        get_report_module(scores.kind).add_scores(report, scores, channel)


def _add_titled_table(report: Report, table: Table) -> None:
    report.add_heading(table.title, 3)
    report.add_table(table.header, table.lines)


def add_loss_curve(report: Report, model: Model, loss_name: str) -> None:
    """Add the training and validation loss over epochs, if `model` is a network."""
    history = model.metadata.get("training")
    if not history:
        return
    report.add_heading("How the network learned")
    report.add_figures(
        {
            "Training examples": f"{history['examples']:,}",
            "Validation examples": f"{history['validation_examples']:,}",
            "Lowest validation loss": f"{min(history['validation_loss']):.3g}",
            "Trained on": f"{history['device']}, {history['precision']}",
        }
    )
    report.add_text(describe_training_outcome(history))
    marker = "o" if len(history["epoch"]) <= _MAX_MARKED_POINTS else ""
    with create_figure() as (figure, axes):
        for key, label in (("loss", "training"), ("validation_loss", "validation")):
            axes.plot(history["epoch"], history[key], marker=marker, markersize=3, label=label)
        axes.axvline(history["best_epoch"], color=MUTED, linestyle=":", label="saved network")
        axes.set(xlabel="Epoch", ylabel=loss_name, xlim=(0, None), ylim=(0, None))
        axes.legend()
    report.add_plot(
        figure,
        "If both curves still fall at the end, train for longer. If only the training loss falls, add more sound.",
    )
