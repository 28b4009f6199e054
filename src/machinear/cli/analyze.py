"""machinear analyze"""

from collections.abc import Iterator
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.analysis.spectrum import survey
from machinear.analysis.spectrum.result import SpectrumResult
from machinear.cli.analysis_common import (
    Geometry,
    Orders,
    analyze_each,
    format_clip_title,
    load_checked_clips,
    print_results_json,
)
from machinear.cli.options import Channel, Json, ReportPath, add_acquisition_options
from machinear.cli.output import emit_rows, open_report, print_table, print_text, print_written_paths
from machinear.core import InputError, Row

_OUTPUT_HELP = "Write the spectrum and the envelope spectrum: .csv or .jsonl."
_UNIT_HELP = "The signal's unit: g, m/s2, mm/s or Pa. Vibration is also given as velocity, and Pa as dB SPL."
_SENSITIVITY_HELP = "The file's value for one unit: 0.0625 if full scale is 16 g, or 100mV/g for values in volts."


@add_acquisition_options
def analyze(
    source: Annotated[Path, Parameter(name="INPUT", help="A recording of a machine, or a folder or table of them.")],
    /,
    *,
    rpm: Annotated[float | None, Parameter(help="A nameplate or expected speed, to be tested.")] = None,
    unit: Annotated[str | None, Parameter(help=_UNIT_HELP)] = None,
    sensitivity: Annotated[str | None, Parameter(help=_SENSITIVITY_HELP)] = None,
    orders: Orders = None,
    geometry: Geometry = None,
    channel: Channel = None,
    output: Annotated[Path | None, Parameter(name=["--output", "-o"], help=_OUTPUT_HELP)] = None,
    as_json: Json = False,
    report: ReportPath = None,
) -> None:
    """Estimate a machine's speed, and measure its spectrum and levels."""
    if output and output.suffix.lower() not in (".csv", ".jsonl"):
        raise InputError(f"-o must end in .csv or .jsonl, got {output}.")
    clips, common_channel = load_checked_clips(source, channel, output, report)
    analyze_clip = partial(
        survey.analyze,
        rpm=rpm,
        unit=unit,
        sensitivity=sensitivity,
        orders=orders,
        geometry=geometry,
        channel=common_channel,
    )
    summaries = []
    with open_report(report, "Spectrum", [source]) if report else nullcontext() as page:

        def iter_rows() -> Iterator[Row]:
            """Present each result as it is computed, so that only one set of spectra is in memory."""
            for clip, result in analyze_each(source, clips, analyze_clip):
                summaries.append(result.as_dict())
                if page:
                    from machinear.analysis.spectrum.report import add_spectrum_section

                    page.add_heading(format_clip_title(clip))
                    add_spectrum_section(page, result)
                if not as_json:
                    _print_result(format_clip_title(clip), result, with_tables=len(clips) == 1)
                if output:
                    yield from result.iter_spectrum_rows()

        emit_rows(iter_rows(), output, as_json=False)
    if as_json:
        print_results_json(source, clips, summaries)
    print_written_paths(output, report)


def _print_result(title: str, result: SpectrumResult, *, with_tables: bool) -> None:
    print_text(f"{title}: {result.reason}")
    print_table(None, result.format_levels().items())
    if with_tables:
        for table_title, (header, rows) in result.format_tables().items():
            print_text(f"\n{table_title}")
            print_table(header, rows)
