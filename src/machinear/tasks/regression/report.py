"""The regressor's report sections: its evaluation, what it learned, and its predictions."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from machinear.core import UNKNOWN, Row
from machinear.io.channels import Channel
from machinear.reports.page import Report
from machinear.reports.plots import MUTED, WARN, create_figure, get_colour
from machinear.reports.rows import add_timelines, make_exhibit
from machinear.tasks.base import format_percent
from machinear.tasks.classification.report import add_learning_curve, add_unknown_summary, select_exhibit_rows
from machinear.tasks.regression.evaluation import RegressionScores
from machinear.tasks.regression.model import RegressorModel

_MAX_PLOTTED_ROWS = 2000  # More intervals only overlap.


def add_scores(report: Report, scores: RegressionScores, channel: Channel = None) -> None:
    """Add the estimates against the truth, and the largest errors."""
    add_learning_curve(report, scores.learning_curve)
    rows = sorted(scores.rows, key=lambda row: (row["truth"], row["value"]))
    rows = rows[:: len(rows) // _MAX_PLOTTED_ROWS + 1]
    truths, values, lows, highs = np.array(
        [[row[key] for key in ("truth", "value", "low", "high")] for row in rows], float
    ).T
    is_unknown = np.array([row["label"] == UNKNOWN for row in rows])
    with create_figure(3.6, columns=2, width_ratios=[2, 3], sharey=True) as (figure, (left, right)):
        left.axline((truths[0], truths[0]), slope=1, color=MUTED, linestyle=":")
        left.scatter(truths[~is_unknown], values[~is_unknown], s=10, alpha=0.5, label="estimated")
        if is_unknown.any():
            left.scatter(truths[is_unknown], values[is_unknown], s=14, marker="x", color=WARN, label="unknown")
            left.legend()
        left.set(xlabel=f"True {scores.target}", ylabel=f"Estimated {scores.target}", title="Estimate against truth")
        positions = np.arange(len(rows))
        right.fill_between(positions, lows, highs, step="mid", alpha=0.25, linewidth=0, label="90% interval")
        right.plot(positions, values, ".", markersize=3, color=get_colour(0), label="estimate")
        right.step(positions, truths, where="mid", color="black", linewidth=1, label="truth")
        right.set(xlabel="Pieces, in order of truth", title="Intervals")
        right.legend(loc="center left", bbox_to_anchor=(1, 0.5))
    report.add_plot(figure, "Left: exact estimates lie on the line. Right: the truth should lie in 9 of 10 intervals.")
    largest_errors = select_exhibit_rows(sorted(scores.rows, key=lambda row: -abs(row["value"] - row["truth"])))
    report.add_heading("The largest errors", 3)
    report.add_exhibits(
        make_exhibit(row, f"{row['truth']:g}, estimated as {row['value']:g}", channel) for row in largest_errors
    )


def add_model(report: Report, model: RegressorModel) -> None:
    """Add the learned relation between the target and line frequency, if the model uses one."""
    head = model.alignment_head
    if head is None:
        return
    report.add_heading("What the model listens to")
    with create_figure(2.8) as (figure, axes):
        axes.plot(head.knot_values, head.knot_values / head.knot_values[0], ":", color=MUTED, label="proportional")
        axes.plot(head.knot_values, np.exp(head.knot_positions), marker="o", label="measured")
        axes.set(xlabel=model.target, ylabel="Relative frequency of the lines")
        axes.legend()
    report.add_plot(figure, f"How the spectral lines move with {model.target}. A true speed follows the dotted line.")


def add_predictions(report: Report, model: RegressorModel, rows: Sequence[Row], channel: Channel = None) -> None:
    """Add the estimates over time, and the rows with the extreme values."""
    estimated = sorted((row for row in rows if row["label"] != UNKNOWN), key=lambda row: row["value"])
    figures = {"Rows": f"{len(rows):,}", "Unknown": format_percent(1 - len(estimated) / len(rows))}
    examples = (
        {"Lowest": estimated[0], "Median": estimated[len(estimated) // 2], "Highest": estimated[-1]}
        if estimated
        else {}
    )
    report.add_figures(figures | {f"{name} {model.target}": f"{row['value']:g}" for name, row in examples.items()})
    add_unknown_summary(report, rows)

    def draw_values(axes: Axes, timeline_rows: list[Row]) -> None:
        times = np.ravel([(row["start"], row["end"]) for row in timeline_rows])
        columns = np.array([[row[key] for key in ("value", "low", "high")] for row in timeline_rows], float)
        columns[[row["label"] == UNKNOWN for row in timeline_rows]] = np.nan
        values, lows, highs = columns.repeat(2, axis=0).T
        axes.fill_between(times, lows, highs, alpha=0.25, linewidth=0)
        axes.plot(times, values)
        axes.fill_between(times, 0, 1, np.isnan(values), color=MUTED, alpha=0.2, transform=axes.get_xaxis_transform())
        axes.set(ylabel=model.target)

    add_timelines(report, rows, draw_values, "The estimate and its 90% interval. Grey rows are unknown.", channel)
    if examples:
        report.add_heading("Examples")
        report.add_exhibits(make_exhibit(row, f"{name}: {row['value']:g}", channel) for name, row in examples.items())
