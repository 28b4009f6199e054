"""The report of `discover`: similarity plots, and spectrograms and clips of each cluster."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from scipy.signal.windows import tukey

from machinear.analysis.clustering.embedding import fit_pca
from machinear.analysis.clustering.results import Clustering, Discovery, Group
from machinear.core import OUTLIER, UNKNOWN, Array, Audio, feedback
from machinear.dsp.spectra import rfft
from machinear.io.recordings import read
from machinear.reports.page import Exhibit, Report
from machinear.reports.plots import create_figure, draw_spectrogram, get_colour

_FEATURE_SET_DESCRIPTIONS = {
    "body": "the spectrum over time",
    "bursts": "clicks and bursts",
    "rhythm": "how fast the level pulses",
    "tones": "the paths of narrow tones",
    "statistics": "the paper's 14 statistics of waveform and spectrum",
    "code": "an autoencoder's code",
    "encoder": "the pretrained encoder",
}
_MAX_GROUPS = 60  # With `_MAX_CLIP_S`, bounds the size of the page.
_MAX_CLIP_S = 4.0
_MAX_HEAT_MAP_EVENTS = 600  # About one for each pixel.
_MAX_AUDIBLE_HZ = 12_000  # Many adults cannot hear faint tones above this.
_PLAYBACK_LOW_HZ = 500  # A higher band is shifted down to start here.


def add_discovery(report: Report, result: Discovery) -> None:
    """Add the headline counts and, for each label, its plots, clusters and outliers."""
    figures = {
        "Sounds": f"{len(result.rows):,}",
        "Groups": len(result.groups),
        "Outliers": f"{len(result.outliers):,}",
        "Recipe": result.recipe,
    }
    report.add_figures(figures)
    report.add_text(
        "Listen to each group, then rename it in the table's cluster column. The groups are model-labelled."
    )
    unknown_count = sum(row["cluster"] == UNKNOWN for row in result.rows)
    if unknown_count:
        report.add_callout(
            f"{unknown_count:,} of the sounds are silent or could not be read. Their cluster is '{UNKNOWN}'."
        )
    largest = sorted(result.groups, key=lambda group: -len(group.members))[:_MAX_GROUPS]
    if len(largest) < len(result.groups):
        report.add_callout(f"Only the {_MAX_GROUPS} largest groups are drawn and played.")
    for clustering in result.clusterings:
        report.add_heading(f"Groups of '{clustering.name}'" if len(result.clusterings) > 1 else "The groups")
        band = " The tones lie from {:,.0f} to {:,.0f} Hz.".format(*clustering.band_hz) if clustering.band_hz else ""
        sets = [
            f"{_FEATURE_SET_DESCRIPTIONS.get(name, name)} ({weight:.0%})" for name, weight in clustering.weights.items()
        ]
        report.add_text(f"Compared by {', '.join(sets)}.{band}")
        report.add_table(*result.tabulate_groups(clustering.groups))
        groups = [group for group in clustering.groups if group in largest]
        if groups:
            _add_groups(report, result, clustering, groups)


def _add_groups(report: Report, result: Discovery, clustering: Clustering, groups: Sequence[Group]) -> None:
    if len(clustering.sample) > 2:
        report.add_plot(
            _plot_similarity(result, clustering),
            "Left: the angle between each pair of sounds, from 0 (alike, blue) to 1 (opposite, red); a clear group is "
            "a blue square. Right: the first two principal components, in which distinct groups may still overlap.",
        )

    def add_clips(name: str, count: int, indices: Sequence[int], titles: Sequence[str]) -> None:
        report.add_heading(f"{name}: {count:,} of the sounds", 3)
        report.add_exhibits([_make_exhibit(result, clustering, index, title) for index, title in zip(indices, titles)])

    for group in feedback.track_progress(groups, "Drawing the groups", len(groups)):
        add_clips(group.name, len(group.members), group.typical, ["Most typical", "Typical", "Typical"])
    if clustering.outliers:
        add_clips("Outliers", len(clustering.outliers), clustering.outliers, ["Furthest", *["Outlier"] * 5])


def _make_exhibit(result: Discovery, clustering: Clustering, index: int, title: str) -> Exhibit:
    clip = result.clips[index]
    end_s = min(clip.end_s or np.inf, clip.start_s + _MAX_CLIP_S)
    audio = read(clip.source, clip.start_s, end_s, channel=result.channel)
    detail = result.format_location(index)
    band_hz = clustering.band_hz
    with create_figure(1.7, width=3.2) as (figure, axes):
        if band_hz and band_hz[0] > _MAX_AUDIBLE_HZ:
            _draw_band(axes, audio, band_hz)
            rate_hz = max(8000, round(2.5 * (band_hz[1] - band_hz[0] + 1000)))
            samples = _shift_band(audio, band_hz, _PLAYBACK_LOW_HZ, rate_hz).samples
            audio = Audio(samples / max(float(np.abs(samples).max()), 1e-12), rate_hz)
            detail += f", played {(band_hz[0] - _PLAYBACK_LOW_HZ) / 1000:.1f} kHz lower"
        else:
            draw_spectrogram(axes, audio, columns=300)
    return Exhibit(title, detail, audio, figure)


def _shift_band(audio: Audio, band_hz: tuple[float, float], new_low_hz: float, rate_hz: int) -> Audio:
    """Return only `band_hz` of `audio`, shifted to start at `new_low_hz` and sampled at `rate_hz`."""
    low_bin, high_bin, new_low_bin = (round(hz * audio.duration_s) for hz in (*band_hz, new_low_hz))
    spectrum = rfft(audio.samples * tukey(len(audio.samples), 0.05))
    size = max(2, round(rate_hz * audio.duration_s))
    return Audio(np.fft.irfft(np.r_[np.zeros(new_low_bin), spectrum[low_bin:high_bin], 0], size) * size, rate_hz)


def _draw_band(axes: Axes, audio: Audio, band_hz: tuple[float, float]) -> None:
    low_hz, high_hz = band_hz
    draw_spectrogram(axes, _shift_band(audio, band_hz, 0, max(200, round(2 * (high_hz - low_hz)))), columns=300)
    image = axes.images[0]
    image.set_extent((0, audio.duration_s, low_hz / 1000, high_hz / 1000))
    max_db = image.get_clim()[1]
    image.set_clim(max_db - 25, max_db)


def _plot_similarity(result: Discovery, clustering: Clustering) -> Figure:
    names = [*(group.name for group in clustering.groups), OUTLIER]
    labels = np.array([names.index(result.rows[index]["cluster"]) for index in clustering.sample])
    with create_figure(4.4, columns=2) as (figure, (left_axes, right_axes)):
        _draw_heat_map(left_axes, clustering.points, labels, names)
        _draw_components(right_axes, clustering.points, labels, names[:-1])
    return figure


def _draw_heat_map(axes: Axes, points: Array, labels: Array, names: Sequence[str]) -> None:
    order = np.argsort(labels, kind="stable")[:: -(-len(labels) // _MAX_HEAT_MAP_EVENTS)]
    angles = np.arccos(np.clip(points[order] @ points[order].T, -1, 1)) / np.pi
    image = axes.imshow(angles, cmap="RdYlBu_r", vmin=0, vmax=1, interpolation="nearest", aspect="auto")
    unique_labels, starts, sizes = np.unique(labels[order], return_index=True, return_counts=True)
    has_tick = sizes > len(order) / 40
    ticks = (starts + (sizes - 1) / 2)[has_tick]
    tick_labels = [names[label][-16:] for label in unique_labels[has_tick]]
    axes.set_xticks(ticks, tick_labels, rotation=90)
    axes.set_yticks(ticks, tick_labels)
    axes.set_title("Cosine similarity")
    axes.grid(False)
    axes.figure.colorbar(image, ax=axes, shrink=0.7)


def _draw_components(axes: Axes, points: Array, labels: Array, names: Sequence[str]) -> None:
    *_, components = fit_pca(np.pad(points, ((0, 0), (0, 1))), seed=0, count=2)
    explained = components.var(axis=0) / max(points.var(axis=0).sum(), 1e-12)
    for label, name in enumerate(names):
        cluster = components[labels == label]
        if len(cluster):
            colour = get_colour(label)
            axes.scatter(
                cluster[:, 0],
                cluster[:, 1],
                s=12,
                color=colour,
                marker="os^D"[label // 10 % 4],
                alpha=0.7,
                linewidths=0,
            )
            box = {"boxstyle": "round,pad=0.2", "facecolor": "white", "edgecolor": colour, "alpha": 0.85}
            centre = tuple(np.median(cluster, axis=0))
            axes.annotate(name[-16:], centre, (0, 9), textcoords="offset points", ha="center", fontsize=7, bbox=box)
    outliers = components[labels == len(names)]
    if len(outliers):
        axes.scatter(outliers[:, 0], outliers[:, 1], s=24, color="black", marker="x", linewidths=1, label=OUTLIER)
        axes.legend()
    axes.margins(0.1)
    axes.set(title="Principal components", xlabel=f"First ({explained[0]:.0%})", ylabel=f"Second ({explained[1]:.0%})")
