"""Reports on a detector: what it learned, what it flagged, and its evaluation."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from machinear.core import UNKNOWN, Row
from machinear.reports.page import Exhibit, Report
from machinear.reports.plots import BAD, GOOD, MUTED, create_figure, get_colour, set_frequency_axis
from machinear.reports.rows import add_timelines, format_row_location, make_exhibit, read_excerpt
from machinear.tasks.base import format_percent
from machinear.tasks.detection.base import ANOMALOUS, NORMAL, DetectorModel, find_episodes
from machinear.tasks.detection.evaluation import DetectionScores
from machinear.tasks.detection.model import NormalDetector

LOSS = "Mean squared error (dB²)"
_MAX_EXHIBIT_COUNT = 6


def add_model(report: Report, model: NormalDetector) -> None:
    report.add_figures(
        {
            "Normal pieces": f"{model.metadata['clips']:,}",
            "Piece length": f"{model.piece_s:g} s",
            "Listens up to": f"{model.memory.features.bands_hz[-1]:g} Hz",
            "False alarms set for": format_percent(model.metadata["false_alarms"]),
        }
    )
    hz = model.memory.aligner.band_hz
    low, median, high = np.quantile(model.memory.blocks.steady, [0.05, 0.5, 0.95], axis=0)
    with create_figure() as (figure, axes):
        axes.fill_between(hz, low, high, alpha=0.2, linewidth=0)
        axes.plot(hz, median, color=get_colour(0))
        axes.set(ylabel="dB per Hz")
        set_frequency_axis(axes, hz[0], hz[-1])
    report.add_plot(figure, "Normal sound: its median spectrum, and the range that holds nine pieces in ten.")
    rare_rows = [*model.metadata.get("outliers", ()), *model.metadata.get("rare_states", ())]
    if rare_rows:
        report.add_heading("Rare sound in the training data", 3)
        worst = sorted(rare_rows, key=lambda row: -row["score"])[:_MAX_EXHIBIT_COUNT]
        report.add_exhibits(make_exhibit(row, row["change"], model.channel) for row in worst)


def add_predictions(report: Report, model: DetectorModel, rows: Sequence[Row], channel: int | None = None) -> None:
    counts = Counter(row["label"] for row in rows)
    report.add_figures(
        {
            "Rows": f"{len(rows):,}",
            "Anomalous": f"{counts[ANOMALOUS]:,} ({counts[ANOMALOUS] / max(1, len(rows)):.1%})",
            "Expected by chance": format_percent(model.metadata.get("false_alarms")),
            "Cannot tell": f"{counts[UNKNOWN]:,}",
        }
    )
    if counts[UNKNOWN]:
        reasons = Counter(row.get("cause") or row["change"] for row in rows if row["label"] == UNKNOWN)
        listed = ", ".join(f"{reason} ({count:,})" for reason, count in reasons.most_common())
        report.add_callout(f"{counts[UNKNOWN]:,} rows could not be judged: {listed}.", "bad")
    elif not counts[ANOMALOUS]:
        report.add_callout("Everything sounds normal.", "good")

    def draw_scores(axes: Axes, recording_rows: list[Row]) -> None:
        midpoints_s, scores = np.transpose([((row["start"] + row["end"]) / 2, row["score"]) for row in recording_rows])
        scores[[row["label"] == UNKNOWN for row in recording_rows]] = np.nan
        unknown_spans = [(row["start"], row["end"] - row["start"]) for row in recording_rows if row["label"] == UNKNOWN]
        axes.broken_barh(unknown_spans, (0, 1), transform=axes.get_xaxis_transform(), color="#d5d9e0")
        axes.plot(midpoints_s, scores, linewidth=0.9)
        axes.plot(midpoints_s[scores > model.threshold], scores[scores > model.threshold], ".", color=BAD, markersize=4)
        axes.axhline(model.threshold, color=BAD, linestyle="--", linewidth=0.9)
        axes.set(ylabel="Score", ylim=(0, None))

    add_timelines(
        report,
        rows,
        draw_scores,
        "Each row's distance from normal. Above the dashed line it is anomalous; grey could not be judged.",
        channel,
    )
    if worst := find_episodes(rows)[:_MAX_EXHIBIT_COUNT]:
        report.add_heading("What changed")
        report.add_exhibits(_make_spectrum_exhibit(model, row, channel) for row, _ in worst)


def _make_spectrum_exhibit(model: DetectorModel, row: Row, channel: int | None) -> Exhibit:
    detail = f"{format_row_location(row)}, score {row['score']:.2f}"
    if (audio := read_excerpt(row, channel, 60.0)) is None:
        return Exhibit(row["change"], detail)
    hz, normal_db, observed_db = model.compute_spectra(audio)
    with create_figure(2.1, width=3.4) as (figure, axes):
        axes.plot(hz, normal_db, color=MUTED, linewidth=0.8, label="normal")
        axes.plot(hz, observed_db, color=BAD, linewidth=0.8, label="heard")
        axes.set(ylabel="dB per Hz")
        axes.legend(loc="best")
        set_frequency_axis(axes, hz[0], hz[-1])
    return Exhibit(row["change"], detail, audio, figure)


def add_scores(report: Report, scores: DetectionScores, channel: int | None = None) -> None:
    from sklearn.metrics import roc_curve

    faulty = np.array([row["truth"] == ANOMALOUS for row in scores.rows])
    values = np.array([row["score"] for row in scores.rows])
    with create_figure(3.2, columns=2, width_ratios=[2, 1]) as (figure, (left, right)):
        top = max(1.5 * scores.threshold, float(np.quantile(values, 0.98)))
        for mask, name, color in ((~faulty, NORMAL, GOOD), (faulty, ANOMALOUS, BAD)):
            left.hist(values[mask].clip(0, top), np.linspace(0, top, 41), color=color, alpha=0.6, label=name)
        left.axvline(scores.threshold, color="k", linestyle="--", linewidth=0.9, label="threshold")
        left.set(xlabel="Score", ylabel="Pieces")
        left.legend()
        if faulty.any() and not faulty.all():
            right.plot(*roc_curve(faulty, values)[:2], clip_on=False)
            right.plot(
                np.mean(values[~faulty] > scores.threshold),
                np.mean(values[faulty] > scores.threshold),
                "ko",
                clip_on=False,
            )
        right.set(xlabel="False alarms", ylabel="Faults caught", xlim=(0, 1), ylim=(0, 1))
    report.add_plot(figure, "Left: scores by truth. Right: what each threshold would catch; the dot is the one in use.")
    ranked = sorted(scores.rows, key=lambda row: -row["score"])
    alarms = [row for row in ranked if row["truth"] == NORMAL and row["label"] != NORMAL][:3]
    missed = [row for row in ranked[::-1] if row["truth"] == ANOMALOUS and row["label"] == NORMAL][:3]
    if alarms or missed:
        report.add_heading("The worst mistakes", 3)
        titles = [f"False alarm: {row['change']}" for row in alarms] + ["Missed fault"] * len(missed)
        report.add_exhibits(make_exhibit(row, title, channel) for row, title in zip(alarms + missed, titles))
