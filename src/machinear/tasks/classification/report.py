"""The classifier's report sections: its evaluation, the features that matter, and its predictions."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from machinear.core import UNKNOWN, Array, Row, feedback
from machinear.features.spectral import SpectralFeatures, compute_band_centers
from machinear.io.channels import Channel
from machinear.reports.page import Report
from machinear.reports.plots import MUTED, create_figure, get_colour, set_frequency_axis
from machinear.reports.rows import add_timelines, make_exhibit
from machinear.tasks.base import format_percent
from machinear.tasks.classification.evaluation import ClassScores
from machinear.tasks.classification.features import SplineSpectrum, compute_bspline_basis
from machinear.tasks.classification.heads import Dense, PosteriorHead
from machinear.tasks.classification.model import ClassifierModel, ClassProfile
from machinear.tasks.evaluation import LearningCurve

# These limits keep plots and pages legible.
_MAX_CURVE_COUNT = 10
_MAX_BAR_COUNT = 20
_MAX_EXHIBIT_COUNT = 6
_MAX_CLASS_EXHIBIT_COUNT = 12
_MAX_ANNOTATED_CLASSES = 20
_CURVE_POINT_COUNT = 600
_VIEW_TITLES = {
    "level": "Broad spectrum",
    "detail": "Tones, resonances",
    "harmonics": "Harmonic families",
    "pulsing": "Pulsing",
    "rattle": "Rattle",
    "lines": "Repeating impacts",
}


def add_scores(report: Report, scores: ClassScores, channel: Channel = None) -> None:
    """Add the plots of an evaluation, and its most confident errors."""
    add_learning_curve(report, scores.learning_curve)
    _add_confusion_and_calibration(report, scores)
    if scores.fit_all:
        with feedback.use_listener(feedback.ProgressOnlyListener()):
            add_model(report, scores.fit_all(), "What a model of all this data listens to", 3)
    errors = select_exhibit_rows(scores.list_errors())
    if errors:
        report.add_heading("The most confident mistakes", 3)
        report.add_exhibits(
            make_exhibit(row, f"{row['truth']}, taken for {row['nearest']} ({row['score']:.0%})", channel)
            for row in errors
        )


def add_learning_curve(report: Report, curve: LearningCurve | None) -> None:
    if curve is None:
        return
    with create_figure(2.6) as (figure, axes):
        axes.plot(curve.piece_counts, curve.values, marker="o")
        axes.set(xscale="log", xlabel="Training pieces", ylabel=curve.metric.capitalize(), title="Learning curve")
        axes.set_xticks(curve.piece_counts, [f"{count:,}" for count in curve.piece_counts])
        axes.minorticks_off()
    report.add_plot(figure, f"{curve.describe()}. Every size is tested on the same held-out pieces.")


def select_exhibit_rows(rows: list[Row]) -> list[Row]:
    """Return the first few of `rows`, from different recordings where possible."""
    path_counts: Counter[str] = Counter()
    ranks = []
    for row in rows:
        path_counts[row["path"]] += 1
        ranks.append(path_counts[row["path"]])
    return [rows[index] for index in np.argsort(ranks, kind="stable")[:_MAX_EXHIBIT_COUNT]]


def add_unknown_summary(report: Report, rows: Sequence[Row]) -> None:
    """Add a callout with the commonest reasons for the label `unknown`, if any row has it."""
    reasons = Counter(row.get("problem") or row["change"] for row in rows if row["label"] == UNKNOWN)
    if reasons:
        listing = "; ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common(4))
        report.add_callout(f"{reasons.total():,} rows are unknown: {listing}.")


def _add_confusion_and_calibration(report: Report, scores: ClassScores) -> None:
    counts = scores.confusion
    fractions = counts / np.maximum(counts.sum(axis=1, keepdims=True), 1)
    ticks = range(len(scores.classes))
    with create_figure(float(np.clip(0.35 * len(ticks) + 1.5, 3.4, 8)), columns=2) as (figure, (left, right)):
        left.imshow(fractions, cmap="Blues", vmin=0, vmax=1, aspect="auto")
        left.set_xticks(ticks, scores.classes, rotation=25, ha="right")
        left.set_yticks(ticks, scores.classes)
        left.set(xlabel="Nearest class", ylabel="Truth", title="Confusion matrix")
        left.grid(False)
        if len(ticks) <= _MAX_ANNOTATED_CLASSES:
            for (row, column), count in np.ndenumerate(counts):
                colour = "white" if fractions[row, column] > 0.55 else "black"
                left.text(column, row, count, ha="center", va="center", color=colour)
        outcomes = np.array(sorted((row["score"], row["truth"] == row["nearest"]) for row in scores.rows))
        bins = np.array_split(outcomes, int(np.clip(len(outcomes) // 30, 1, 8)))
        right.plot([0, 1], [0, 1], color=MUTED, linestyle=":")
        right.plot(*np.transpose([values.mean(axis=0) for values in bins]), marker="o", clip_on=False)
        right.set(xlabel="Stated probability", ylabel="Fraction correct", title="Calibration", xlim=(0, 1), ylim=(0, 1))
    report.add_plot(
        figure,
        "Left: pieces by truth and nearest class. Right: a probability can be trusted where it lies on the line.",
    )


def add_model(report: Report, model: ClassifierModel, title: str = "What the model listens to", level: int = 2) -> None:
    """Add the frequencies or features that separate the classes. A network has no such section."""
    if not model.profile:
        return
    report.add_heading(title, level)
    head = model.head
    is_functional = isinstance(model.features, SplineSpectrum) and not model.encoder
    if isinstance(model.features, SpectralFeatures) and isinstance(head, Dense):
        _add_view_evidence(report, model.features, model.classes, model.profile.means, head.weights[0])
    elif is_functional and isinstance(head, Dense | PosteriorHead):
        draws = head.weights if isinstance(head, PosteriorHead) else head.weights[0][None]
        _add_coefficient_functions(report, model.features, model.classes, draws, model.profile.spread)  # type: ignore[arg-type]
    else:
        names = [
            name for extractor in (model.features, model.encoder) if extractor for name in extractor.column_names()
        ]
        _add_variance_ratios(report, names, model.profile)


def _add_coefficient_functions(
    report: Report, splines: SplineSpectrum, classes: Sequence[str], draws: Array, feature_spread: Array
) -> None:
    """Plot beta(f) of the motor paper's equation 12. `draws` is ``(draws, splines, classes)``; several give a band."""
    positions = np.linspace(0, 1, _CURVE_POINT_COUNT)
    frequencies_khz = positions * splines.max_hz / 1000
    spread = np.interp(positions, np.linspace(0, 1, splines.count), feature_spread) * splines.count
    names = list(classes[:_MAX_CURVE_COUNT])
    if len(classes) == 2:
        # Two classes have one function: the log-odds of the second against the first.
        names = [f"{classes[1]} against {classes[0]}"]
        draws = draws[:, :, 1:] - draws[:, :, :1]
    functions = compute_bspline_basis(positions, splines.count, splines.order) @ draws[:, :, : len(names)]
    with create_figure(4.4, 2, sharex=True) as (figure, (top, bottom)):
        for axes, values in ((top, functions), (bottom, functions * spread[:, None])):
            lines = axes.plot(frequencies_khz, values.mean(axis=0))
            if len(draws) > 1:
                for line, (low, high) in zip(lines, np.quantile(values, [0.05, 0.95], axis=0).transpose(2, 0, 1)):
                    axes.fill_between(frequencies_khz, low, high, color=line.get_color(), alpha=0.15, linewidth=0)
        # The leading space stops matplotlib from hiding a name that starts with an underscore.
        top.legend(lines, [f" {name}" for name in names], loc="center left", bbox_to_anchor=(1, 0.5))
        top.set(title="Coefficient function β(f)")
        bottom.set(
            title="β(f) times the spread of the spectra", xlabel="Frequency (kHz)", xlim=(0, frequencies_khz[-1])
        )
    caption = (
        "Where a class's coefficient function is positive, sound is evidence for that class. It grows large in quiet "
        "bands, so the lower plot shows better which frequencies mattered."
    )
    if len(draws) > 1:
        caption += " The shading is the pointwise 90% credible band: where it includes 0, the sign is uncertain."
    report.add_plot(figure, caption)


def _add_variance_ratios(report: Report, names: list[str], profile: ClassProfile) -> None:
    ratios = profile.means.var(axis=0) / (profile.spread**2 + 1e-12)
    indices = np.sort(np.argsort(-ratios)[:_MAX_BAR_COUNT])
    with create_figure(2.6) as (figure, axes):
        axes.bar([names[index] for index in indices], ratios[indices])
        axes.set(ylabel="Fraction of variance between classes")
        axes.tick_params("x", rotation=25)
    report.add_plot(figure, "How well each feature alone separates the classes.")


def _add_view_evidence(
    report: Report, views: SpectralFeatures, classes: Sequence[str], means: Array, weights: Array
) -> None:
    # For a linear head, these terms sum to the mean margin of the true class's logit.
    evidence = ((means - means.mean(axis=0)) * (weights.T - weights.T.mean(axis=0))).mean(axis=0)
    evidence /= evidence.sum() + 1e-12
    edges_hz = np.array(views.level_hz)
    detail_evidence, _ = np.histogram(
        compute_band_centers(views.fine_hz), edges_hz, weights=evidence[views.columns["detail"]]
    )
    band_evidence = evidence[views.columns["level"]] + detail_evidence
    view_evidence = {_VIEW_TITLES[name]: evidence[columns].sum() for name, columns in views.columns.items()}
    encoder_evidence = evidence[views.columns[views.names[-1]].stop :]
    if len(encoder_evidence):
        view_evidence["Encoder"] = encoder_evidence.sum()
    with create_figure(4.4, 2, 2, width_ratios=[3, 1], height_ratios=[3, 2]) as (figure, grid):
        (spectra, legend), (by_band, by_view) = grid
        lines = spectra.plot(compute_band_centers(views.level_hz), means[:_MAX_CURVE_COUNT, views.columns["level"]].T)
        spectra.set(title="Mean spectrum of each class", ylabel="dB per Hz")
        legend.axis("off")
        legend.legend(lines, [f" {name}" for name in classes[:_MAX_CURVE_COUNT]], loc="center left")
        by_band.stairs(100 * band_evidence.clip(0), edges_hz, fill=True, color=get_colour(0))
        by_band.set(title="Where the spectrum's evidence lies", ylabel="% of evidence")
        for axes in (spectra, by_band):
            set_frequency_axis(axes, edges_hz[0], edges_hz[-1])
        by_view.barh(list(view_evidence), [100 * max(0, value) for value in view_evidence.values()])
        by_view.invert_yaxis()
        by_view.set(xlabel="% of evidence")
    bands = ", ".join(f"{edges_hz[index]:.0f}-{edges_hz[index + 1]:.0f} Hz" for index in np.argsort(-band_evidence)[:3])
    report.add_plot(figure, f"The model listens up to {edges_hz[-1]:g} Hz. The bands that mattered most: {bands}.")


def add_predictions(report: Report, model: ClassifierModel, rows: Sequence[Row], channel: Channel = None) -> None:
    """Add the label counts, timelines, and the most and least confident rows."""
    counts = Counter(row["label"] for row in rows)
    fractions = {f"“{name}”": format_percent(count / len(rows)) for name, count in counts.most_common(5)}
    report.add_figures({"Rows": f"{len(rows):,}"} | fractions)
    add_unknown_summary(report, rows)
    labels = [name for name in (*model.classes, UNKNOWN) if counts[name]]

    def draw_labels(axes: Axes, timeline_rows: list[Row]) -> None:
        for lane, label in enumerate(labels):
            spans = [(row["start"], row["end"] - row["start"]) for row in timeline_rows if row["label"] == label]
            colour = MUTED if label == UNKNOWN else get_colour(model.classes.index(label))
            axes.broken_barh(spans, (lane - 0.35, 0.7), color=colour, linewidth=0.6)
        axes.set_yticks(range(len(labels)), labels)
        axes.set_ylim(len(labels) - 0.4, -0.6)

    def format_title(row: Row) -> str:
        return (
            f"unknown, nearest {row['nearest']}" if row["label"] == UNKNOWN else f"{row['label']} ({row['score']:.0%})"
        )

    add_timelines(report, rows, draw_labels, "The predicted class of each row.", channel)
    most_confident = [
        max((row for row in rows if row["label"] == label), key=lambda row: row["score"])
        for label in labels[:_MAX_CLASS_EXHIBIT_COUNT]
        if label != UNKNOWN
    ]
    report.add_heading("The clearest sound of each class")
    report.add_exhibits(make_exhibit(row, format_title(row), channel) for row in most_confident)
    least_confident = select_exhibit_rows(sorted(rows, key=lambda row: (row["label"] != UNKNOWN, row["score"])))
    report.add_heading("The least certain sounds")
    report.add_exhibits(make_exhibit(row, format_title(row), channel) for row in least_confident)
