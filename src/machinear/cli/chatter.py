"""machinear chatter"""

from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.analysis.chatter import diagnosis
from machinear.analysis.inputs import get_row_channel
from machinear.cli.analysis_common import analyze_each, format_clip_title, load_checked_clips, print_results_json
from machinear.cli.options import Channel, Json, Output, ReportPath, add_acquisition_options
from machinear.cli.output import open_report, print_table, print_text, print_written_paths
from machinear.io.tables import write_table
from machinear.runtime.model import add_context_columns

_MAX_PRINTED_SPANS = 8  # Keeps the summary on one screen; -o has them all.


@add_acquisition_options
def chatter(
    source: Annotated[Path, Parameter(name="INPUT", help="A recording of a cut, or a folder or table of them.")],
    /,
    *,
    teeth: Annotated[
        int | None, Parameter(help="The number of teeth (1 for turning), for rows that have none.")
    ] = None,
    rpm: Annotated[float | None, Parameter(help="The spindle speed, to within 3%, for rows that have none.")] = None,
    max_rpm: Annotated[float | None, Parameter(help="Suggest nothing faster. Default: 1.25 times the speed.")] = None,
    min_rpm: Annotated[float | None, Parameter(help="Suggest nothing slower. Default: half the speed.")] = None,
    channel: Channel = None,
    output: Output = None,
    as_json: Json = False,
    report: ReportPath = None,
) -> None:
    """Detect chatter in a cut, and suggest speeds."""
    clips, common_channel = load_checked_clips(source, channel, output, report)
    diagnose = partial(
        diagnosis.chatter, rpm=rpm, teeth=teeth, max_rpm=max_rpm, min_rpm=min_rpm, channel=common_channel
    )
    results = list(analyze_each(source, clips, diagnose))
    if output:
        # The timeline's own values take precedence, because its times are already relative to the file's start.
        write_table(
            (add_context_columns(row, clip) | row for clip, result in results for row in result.timeline), output
        )
    if report:
        from machinear.analysis.chatter.report import add_chatter_section

        with open_report(report, "Chatter", [source]) as page:
            for clip, result in results:
                page.add_heading(format_clip_title(clip))
                add_chatter_section(page, result, clip.source, get_row_channel(clip, common_channel))
    if as_json:
        print_results_json(source, clips, [result.as_dict() for _, result in results])
    else:
        for clip, result in results:
            _print_result(format_clip_title(clip), result)
    print_written_paths(output, report)


def _print_result(title: str, result: diagnosis.ChatterResult) -> None:
    details = f" at {result.chatter_hz:.0f} Hz, from {result.onset_s:.1f} s" if result.chatter_hz else ""
    print_text(f"{title}: {result.verdict}{details}\n{result.reason}")
    if result.advice:
        spans = [row for row in result.timeline if row["chatter_hz"]]
        rows = [(f"{row['start']:.1f} to {row['end']:.1f} s", f"{row['chatter_hz']:.0f} Hz") for row in spans]
        if len(rows) > _MAX_PRINTED_SPANS:
            rows[_MAX_PRINTED_SPANS:] = [(f"and {len(rows) - _MAX_PRINTED_SPANS} more", "")]
        print_table(None, rows)
        print_text(result.advice)
