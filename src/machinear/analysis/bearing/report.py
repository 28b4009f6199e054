"""The report section for a result of `bearing`."""

import numpy as np
from matplotlib.figure import Figure

from machinear.analysis.bearing.defects import FAULTS, PART_NAMES
from machinear.analysis.bearing.lines import HARMONIC_COUNT, Rejection
from machinear.analysis.bearing.result import CANNOT_TELL, EVIDENCE_HEADER, NO_FAULT, BearingResult
from machinear.reports.page import Report
from machinear.reports.plots import MUTED, create_figure, get_colour


def add_bearing_section(report: Report, result: BearingResult) -> None:
    """Add the verdict, the envelope spectrum with each fault's lines marked, and the evidence table."""
    if result.fault != NO_FAULT:
        tone = "bad"
    elif result.reason.startswith(CANNOT_TELL) or any(match["doubt"] != Rejection.NOISE for match in result.evidence):
        tone = "warn"
    else:
        tone = "good"
    report.add_callout(f"{result.headline.capitalize()}. {result.reason}", tone)
    report.add_figures(
        {
            "Fault": result.fault,
            "Stated speed": f"{result.rpm:.0f} rpm",
            "Estimated speed": _format_estimated_speed(result),
            "Band (kHz)": f"{result.band_hz[0] / 1000:.2f}-{result.band_hz[1] / 1000:.2f}",
            "Pieces that agree": f"{result.stretches.get(result.fault, 0)} of {sum(result.stretches.values())}",
        }
    )
    report.add_plot(
        _plot_envelope_spectrum(result),
        f"The envelope spectrum of the band, from {result.start:.1f} to {result.end:.1f} s. Dashed lines mark each "
        "fault's expected harmonics. Dots are the detected harmonics, and rings their sidebands.",
    )
    report.add_table(EVIDENCE_HEADER, result.format_evidence())


def _format_estimated_speed(result: BearingResult) -> str:
    if result.rpm_range:
        return f"{result.rpm_range[0]}-{result.rpm_range[1]} rpm"
    return f"{result.heard_rpm:g} rpm" if result.heard_rpm else "not detected"


def _plot_envelope_spectrum(result: BearingResult) -> Figure:
    shaft_hz = (result.heard_rpm or result.rpm) / 60
    max_hz = (len(result.spectrum_db) - 1) * result.bin_hz
    amplitude = 10 ** (result.spectrum_db / 20)
    with create_figure(3.6) as (figure, axes):
        full_height = {"ymin": 0, "ymax": 1, "transform": axes.get_xaxis_transform()}
        shaft_lines_hz = np.arange(shaft_hz, max_hz, shaft_hz)
        axes.vlines(shaft_lines_hz, color=MUTED, linewidth=0.5, alpha=0.3, label="shaft", **full_height)
        for match in result.evidence:
            colour = get_colour(FAULTS.index(match["fault"]))
            is_named = match["fault"] == result.fault
            style = {"linewidth": 1.2, "alpha": 0.9} if is_named else {"linewidth": 0.7, "alpha": 0.6}
            expected_hz = match["expected_hz"] * np.arange(1, HARMONIC_COUNT + 1)
            label = PART_NAMES[match["fault"]]
            axes.vlines(expected_hz, color=colour, label=label, linestyle=(0, (4, 3)), **style, **full_height)
            is_in_plot = match["doubt"] != Rejection.NOISE and match["band_hz"] == result.band_hz
            if is_in_plot and (is_named or result.fault == NO_FAULT):
                for line in match["lines"]:
                    fill = "white" if line["sideband"] else colour
                    axes.plot(line["hz"], 10 ** (line["height_db"] / 20), "o", color=colour, mfc=fill, ms=5, zorder=4)
        axes.plot(np.arange(len(amplitude)) * result.bin_hz, amplitude, color="#1f2937", linewidth=0.6, zorder=3)
        axes.set(
            xlabel="Impact rate (Hz), at the mean speed" if result.rpm_range else "Impact rate (Hz)",
            ylabel="Amplitude relative to the noise",
            xlim=(0, max_hz),
            ylim=(0, max(8.0, 1.08 * amplitude[2:].max())),
        )
        axes.grid(False, axis="x")
        axes.legend(ncols=5, loc="lower left", bbox_to_anchor=(0, 1), borderaxespad=0)
    return figure
