"""Reports on a cycle model: the learned cycle, the cycles of a shift, and an evaluation."""

import itertools
import os
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes

from machinear.core import UNKNOWN, Array, Audio, InputError, Row, feedback, format_frequency
from machinear.io.channels import Channel
from machinear.io.recordings import read
from machinear.reports.page import Exhibit, Report
from machinear.reports.plots import BAD, GOOD, MUTED, create_figure, get_colour
from machinear.reports.rows import format_row_location
from machinear.tasks.cycles.diagnosis import LOG_TO_DB, Program
from machinear.tasks.cycles.model import ANOMALOUS, NORMAL, CycleModel, convert_to_power
from machinear.tasks.cycles.task import CycleScores
from machinear.tasks.segmentation.features import Framer

_MAX_EXHIBITS = 8  # Each holds sound, so more would make the page slow to open.
_MAX_TABLE_ROWS = 50  # The table of rows has the rest.
_MARGIN_S = 0.5  # Sound shown on each side of a cycle.
_LABEL_COLOURS = {NORMAL: GOOD, ANOMALOUS: BAD, UNKNOWN: MUTED}


def add_model(report: Report, model: CycleModel) -> None:
    """Add each program's template as a spectrogram with its steps."""
    report.add_heading("The learned cycle")
    for number, program in enumerate(model.programs, 1):
        with create_figure(3.0) as (figure, axes):
            _draw_template(axes, model, program)
            axes.set(xlabel="Time from the start of the cycle (s)")
        subject = f"Program {number}" if len(model.programs) > 1 else "The cycle"
        report.add_plot(
            figure, f"{subject}, as the median of its healthy runs. Brighter is further above the background."
        )


def add_predictions(report: Report, model: CycleModel, rows: Sequence[Row], channel: Channel = None) -> None:
    """Add the cycle times of `rows`, and each anomalous cycle beside the template; or the steps' durations."""
    rows = [row for row in rows if not row.get("problem")]
    if model.emits_steps:
        _add_step_durations(report, rows)
    elif rows:
        _add_cycles(report, model, rows, channel)
    else:
        report.add_callout("No whole cycle was found.")
    add_model(report, model)


def add_scores(report: Report, scores: CycleScores, channel: Channel = None) -> None:
    """Add the rows of an evaluation whose label differs from their truth."""
    errors = [row for row in scores.rows if row["label"] != row["truth"]]
    if errors:
        report.add_heading("Errors", 3)
        lines = [[format_row_location(row), row["truth"], row["label"], row["change"]] for row in errors]
        report.add_table(["Where", "Truth", "Label", "Change"], lines[:_MAX_TABLE_ROWS])


def _add_cycles(report: Report, model: CycleModel, rows: list[Row], channel: Channel) -> None:
    counts = Counter(row["label"] for row in rows)
    cycles_by_path = defaultdict(list)
    for row in rows:
        if row["program"]:
            cycles_by_path[row["path"]].append(row)
    times_s = [b["start"] - a["start"] for cycles in cycles_by_path.values() for a, b in itertools.pairwise(cycles)]
    report.add_figures(
        {
            "Cycles": f"{sum(map(len, cycles_by_path.values())):,}",
            "Anomalous": f"{counts[ANOMALOUS]:,}",
            "Unknown": f"{counts[UNKNOWN]:,}",
            "Median cycle time": f"{np.median(times_s):.2f} s" if times_s else "-",
            "In training": f"{model.cycle_time_s:.2f} s",
        }
    )
    for change, count in Counter(row["change"] for row in rows if row["label"] == UNKNOWN).items():
        report.add_callout(f"{count:,} of the rows could not be judged: {change}.")
    if counts[NORMAL] == len(rows):
        report.add_callout("Every cycle is normal.", "good")
    if cycles_by_path:
        _add_cycle_times(report, list(cycles_by_path.values()))
    anomalous = [row for row in rows if row["label"] == ANOMALOUS]
    if not anomalous:
        return
    report.add_heading("Anomalous cycles")
    lines = [[format_row_location(row), row["cause"], row["change"], f"{row['score']:.1f}"] for row in anomalous]
    report.add_table(["Where", "Cause", "Change", "Score"], lines[:_MAX_TABLE_ROWS])
    # The worst cycle of each cause comes first, so that one frequent fault does not hide the others.
    ranks: Counter[str] = Counter()
    ranked = []
    for row in sorted(anomalous, key=lambda row: -row["score"]):
        ranks[row["cause"]] += 1
        ranked.append((ranks[row["cause"]], row))
    for _, row in sorted(ranked, key=lambda item: item[0])[:_MAX_EXHIBITS]:
        _add_comparison(report, model, row, channel)
    if len(anomalous) > _MAX_EXHIBITS:
        report.add_text(f"{_MAX_EXHIBITS} of the {len(anomalous):,} anomalous cycles are shown with their sound.")


def _add_cycle_times(report: Report, recordings: list[list[Row]]) -> None:
    """Plot each cycle's time, duration and score, over time for one recording and in order for several."""
    cycles = [row for rows in recordings for row in rows]
    starts_s = np.array([row["start"] for row in cycles])
    x = starts_s / 60 if len(recordings) == 1 else np.arange(1, len(cycles) + 1)
    periods_s = np.concatenate([np.diff([row["start"] for row in rows], append=np.nan) for rows in recordings])
    series = {
        "Start to next start (s)": periods_s,
        "Start to end (s)": np.array([row["end"] for row in cycles]) - starts_s,
        "Score": np.array([row["score"] for row in cycles]),
    }
    labels = np.array([row["label"] for row in cycles])
    with create_figure(5.0, len(series), sharex=True) as (figure, panels):
        for axes, (title, values) in zip(panels, series.items()):
            for label, colour in _LABEL_COLOURS.items():
                if np.any(labels == label):
                    axes.scatter(x[labels == label], values[labels == label], 12, colour, linewidths=0, label=label)
            axes.set(ylabel=title)
        panels[0].legend(loc="lower right", bbox_to_anchor=(1, 1), ncols=3)
        panels[0].set(title=os.path.basename(cycles[0]["path"] or "") if len(recordings) == 1 else "")
        panels[-1].set(xlabel="Time (min)" if len(recordings) == 1 else "Cycle", ylim=(0, None))
        figure.align_ylabels()
    report.add_plot(
        figure, "One dot for each cycle. The time to the next start includes the wait, which may vary freely."
    )


def _add_comparison(report: Report, model: CycleModel, row: Row, channel: Channel) -> None:
    """Add one cycle under its program's template on the same time axis, with its sound."""
    audio = _read_cycle(row, channel)
    if audio is None:
        return
    program = model.programs[row["program"] - 1]
    framer = Framer(model.framing, audio.rate_hz)
    power = convert_to_power(np.concatenate([framer.feed(audio.samples), framer.finish()]))
    background = np.maximum(model.background, np.quantile(power, 0.1, axis=0))
    with create_figure(3.8, 2, sharex=True) as (figure, (upper, lower)):
        _draw_template(upper, model, program)
        start_s = -min(_MARGIN_S, row["start"])
        _draw_levels(lower, model, program, np.maximum(power / background, 1), start_s)
        duration_s = max(audio.duration_s + start_s, len(program.layout.template) * model.framing.hop_s)
        upper.set(ylabel="Learned")
        lower.set(ylabel="This cycle", xlabel="Time from the start of the cycle (s)", xlim=(start_s, duration_s))
    report.add_heading(f"{format_row_location(row)}: {row['change']}", 3)
    report.add_plot(figure, "The learned cycle above, and this cycle below.")
    piece_length = 10 * audio.rate_hz
    report.add_exhibits(
        Exhibit(f"Sound from {start_s + start / audio.rate_hz:.1f} s", "", Audio(audio.samples[start:], audio.rate_hz))
        for start in range(0, min(len(audio.samples) - audio.rate_hz // 2, 3 * piece_length), piece_length)
    )


def _read_cycle(row: Row, channel: Channel) -> Audio | None:
    """Return a cycle's sound with its margins, or None if it is not in a file that can still be read."""
    if not row["path"]:
        return None
    try:
        with feedback.use_listener(feedback.Collector()):
            return read(row["path"], max(0, row["start"] - _MARGIN_S), row["end"] + _MARGIN_S, channel=channel)
    except InputError:
        return None


def _add_step_durations(report: Report, rows: list[Row]) -> None:
    durations_s = defaultdict(list)
    for row in rows:
        durations_s[row["label"]].append(row["end"] - row["start"])
    fault_counts = Counter(row["label"] for row in rows if row["cause"])
    report.add_table(
        ["Step", "Count", "Median (s)", "Shortest (s)", "Longest (s)", "Anomalous"],
        [
            [name, len(values), *(f"{value:.2f}" for value in np.quantile(values, [0.5, 0, 1])), fault_counts[name]]
            for name, values in durations_s.items()
        ],
    )


def _draw_template(axes: Axes, model: CycleModel, program: Program) -> None:
    _draw_levels(axes, model, program, 1 + program.layout.template / model.background, 0.0)
    transform = axes.get_xaxis_transform()
    layout = program.layout
    for index, (name, (start_s, end_s)) in enumerate(zip(layout.names, layout.steps * model.framing.hop_s)):
        colour = get_colour(index)
        axes.plot(
            [start_s, end_s],
            [1.02, 1.02],
            color=colour,
            linewidth=4,
            solid_capstyle="butt",
            transform=transform,
            clip_on=False,
        )
        # Names alternate between two lines, so that those of short steps do not overlap.
        height = 1.06 + 0.13 * (index % 2 if len(layout.names) > 8 else 0)
        short_name = name.split(" ", 2)[2] if len(model.programs) > 1 else name
        axes.text((start_s + end_s) / 2, height, short_name, color=colour, ha="center", fontsize=8, transform=transform)


def _draw_levels(axes: Axes, model: CycleModel, program: Program, ratios: Array, start_s: float) -> None:
    """Draw power over background, shape ``(frame_count, band_count)``, on the colour scale of `program`."""
    top_db = max(6.0, LOG_TO_DB * float(np.log1p(np.quantile(program.layout.template / model.background, 0.995))))
    extent = (start_s, start_s + len(ratios) * model.framing.hop_s, 0, ratios.shape[1])
    levels_db = LOG_TO_DB * np.log(ratios.T)
    axes.imshow(levels_db, origin="lower", aspect="auto", extent=extent, cmap="magma", vmin=0, vmax=top_db)
    ticks = np.linspace(0, ratios.shape[1], 5).astype(int)
    axes.set_yticks(ticks, [format_frequency(model.framing.edges_hz[tick], 2) for tick in ticks])
    axes.grid(False)
