"""The report section for a result of `analyze`."""

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from machinear.analysis.bearing.defects import PART_NAMES
from machinear.analysis.spectrum.measurement import Spectrum
from machinear.analysis.spectrum.result import SpectrumResult
from machinear.analysis.spectrum.units import Calibration
from machinear.core import Array, format_frequency
from machinear.dsp.spectra import power_to_db
from machinear.reports.page import Report
from machinear.reports.plots import BAD, MUTED, create_figure, get_colour, set_frequency_axis

_DETAIL_ORDERS = 20.5  # The width of the plots that have a linear frequency axis.
_DEFAULT_DETAIL_HZ = 1000.0  # Their width if there is no speed.
_MARKED_HARMONICS = 4  # Of each bearing defect.


def add_spectrum_section(report: Report, result: SpectrumResult) -> None:
    """Add the speed, the levels, the marked spectra, the spectrogram and the tables."""
    report.add_callout(result.reason, "good" if result.rpm else "warn")
    report.add_figures({"Speed": f"{result.rpm:g} rpm" if result.rpm else "not known"} | result.format_levels())
    report.add_plot(
        _plot_spectrum(result),
        "The spectrum: the whole band above, and the low orders below. Dots mark harmonic families, and triangles "
        "mark sidebands.",
    )
    low_hz, high_hz = result.envelope_band_hz
    report.add_plot(
        _plot_envelope(result),
        f"The envelope spectrum of {low_hz}-{high_hz} Hz, the octave band with the clearest modulation. "
        "Its lines are the rates of repeated impacts.",
    )
    if len(result.spectrogram):
        report.add_plot(
            _plot_spectrogram(result), "The spectrogram. A line that is not horizontal shows a speed change."
        )
    for title, (header, rows) in result.format_tables().items():
        report.add_heading(title, 3)
        report.add_table(header, rows)


def _get_detail_hz(result: SpectrumResult, spectrum: Spectrum) -> float:
    return min(spectrum.max_hz, _DETAIL_ORDERS * result.order_rpm / 60 if result.order_rpm else _DEFAULT_DETAIL_HZ)


def _plot_spectrum(result: SpectrumResult) -> Figure:
    spectrum = result.spectrum
    levels_db = power_to_db(spectrum.rms**2) + Calibration(result.unit).compute_level_db(1)
    with create_figure(5.6, rows=2) as (figure, (band_axes, detail_axes)):
        for axes, max_hz in ((band_axes, spectrum.max_hz), (detail_axes, _get_detail_hz(result, spectrum))):
            count = int(max_hz / spectrum.bin_hz) + 1
            axes.plot(spectrum.hz[2:count], levels_db[2:count], color="#1f2937", linewidth=0.5, zorder=3)
            _mark_families(axes, result, "spectrum", spectrum, levels_db)
            _draw_cursors(axes, [line["hz"] for line in result.mains_lines], "mains", color=BAD, linestyle=":")
            limits_db = (np.percentile(levels_db[2:count], 2) - 5, levels_db[2:count].max() + 8)
            axes.set(xlabel="Frequency (Hz)", ylabel=result.level_unit, xlim=(0, max_hz), ylim=limits_db)
        set_frequency_axis(band_axes, 0, spectrum.max_hz)
        _mark_orders(detail_axes, result)
        _add_legend(figure, detail_axes)
    return figure


def _plot_envelope(result: SpectrumResult) -> Figure:
    envelope = result.envelope
    max_hz = _get_detail_hz(result, envelope)
    count = int(max_hz / envelope.bin_hz) + 1
    with create_figure(3.4) as (figure, axes):
        axes.plot(envelope.hz[2:count], envelope.rms[2:count], color="#1f2937", linewidth=0.6, zorder=3)
        _mark_families(axes, result, "envelope", envelope, envelope.rms)
        for index, defect in enumerate(result.defects):
            harmonics_hz = defect["hz"] * np.arange(1, _MARKED_HARMONICS + 1)
            _draw_cursors(axes, harmonics_hz, PART_NAMES[defect["fault"]], color=get_colour(4 + index), linestyle="--")
        ylabel = f"Envelope RMS ({result.unit})" if result.unit else "Envelope RMS"
        axes.set(xlabel="Modulation frequency (Hz)", ylabel=ylabel, xlim=(0, max_hz))
        axes.set_ylim(0, 1.15 * envelope.rms[2:count].max(initial=0) or 1)
        _mark_orders(axes, result)
        _add_legend(figure, axes)
    return figure


def _plot_spectrogram(result: SpectrumResult) -> Figure:
    levels_db = power_to_db(result.spectrogram)
    low_db, high_db = np.percentile(levels_db, [5, 99.8])
    with create_figure(3.4) as (figure, axes):
        extent = (result.start, result.end, 0, result.rate_hz / 2)
        limits = {"vmin": max(low_db, high_db - 90), "vmax": high_db}
        axes.imshow(levels_db.T, origin="lower", aspect="auto", extent=extent, cmap="magma", **limits)
        axes.hlines(
            result.envelope_band_hz, result.start, result.end, colors="#22d3ee", linestyles="--", label="envelope band"
        )
        marks = {
            f"{family['hz']:.1f} Hz family": family["hz"] * np.array(family["harmonics"])
            for family in result.families
            if family["source"] == "spectrum"
        }
        for index, (label, hz) in enumerate(marks.items()):
            axes.plot(np.full(len(hz), result.end), hz, "<", color=get_colour(index), ms=4, label=label, clip_on=False)
        knee_hz = result.rate_hz / 80
        axes.set_yscale("asinh", linear_width=knee_hz)
        ticks_hz = [step * 10**power for power in range(6) for step in (1, 2, 5) if step * 10**power > knee_hz / 2]
        axes.set_yticks(ticks_hz, list(map(format_frequency, ticks_hz)))
        axes.set(xlabel="Time (s)", ylabel="Frequency", xlim=extent[:2], ylim=extent[2:])
        axes.grid(False)
        _add_legend(figure, axes)
    return figure


def _draw_cursors(axes: Axes, hz: Array | list[float], label: str, **style: object) -> None:
    if len(hz):
        axes.vlines(hz, 0, 1, transform=axes.get_xaxis_transform(), label=label, linewidth=0.8, **style)  # type: ignore[arg-type]


def _mark_orders(axes: Axes, result: SpectrumResult) -> None:
    """Draw a cursor at each order of the shaft, and label the orders on the top axis."""
    if result.order_rpm:
        orders = np.arange(1, int(axes.get_xlim()[1] * 60 / result.order_rpm) + 1)
        hz = orders * result.order_rpm / 60
        _draw_cursors(axes, hz, f"orders of {result.order_rpm:g} rpm", color=MUTED, alpha=0.3)
        axes.secondary_xaxis("top").set_xticks(hz, [f"{order}x" for order in orders], fontsize=7)
        axes.grid(False, axis="x")


def _mark_families(axes: Axes, result: SpectrumResult, source: str, spectrum: Spectrum, values: Array) -> None:
    """Mark the harmonic families and sidebands of `source` on the curve `values`."""

    def draw_markers(hz: Array, marker: str, colour: str, label: str) -> None:
        bins = np.rint(hz / spectrum.bin_hz).astype(int)[:, None] + np.arange(-2, 3)
        axes.plot(hz, values.take(bins, mode="clip").max(axis=1), marker, color=colour, ms=4, label=label, zorder=4)

    for index, family in enumerate(family for family in result.families if family["source"] == source):
        hz = family["hz"] * np.array(family["harmonics"])
        draw_markers(hz, "o", get_colour(index), f"{family['hz']:.1f} Hz family")
    sidebands_hz = [
        group["carrier_hz"] + step * group["spacing_hz"]
        for group in result.sidebands
        if group["source"] == source
        for step in group["steps"]
    ]
    if sidebands_hz:
        draw_markers(np.array(sidebands_hz), "v", get_colour(9), "sidebands")


def _add_legend(figure: Figure, axes: Axes) -> None:
    handles, labels = axes.get_legend_handles_labels()
    if handles:
        figure.legend(handles, labels, loc="outside upper left", ncols=5)
