"""machinear bearing"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.analysis.bearing import diagnosis
from machinear.analysis.bearing.defects import resolve_defect_orders
from machinear.analysis.bearing.pieces import ReaderCache, is_snapshot
from machinear.analysis.bearing.result import EVIDENCE_HEADER, BearingResult
from machinear.analysis.inputs import get_end_s, get_row_settings, get_row_value
from machinear.cli.analysis_common import (
    Geometry,
    Orders,
    analyze_each,
    format_clip_title,
    load_checked_clips,
    print_results_json,
)
from machinear.cli.options import Channel, Jobs, Json, Output, ReportPath, add_acquisition_options
from machinear.cli.output import open_report, print_table, print_text, print_written_paths
from machinear.core import InputError, Row
from machinear.io.clips import Clip
from machinear.io.tables import write_table
from machinear.runtime.model import add_context_columns

_RPM_HELP = "The shaft's speed or the motor's nameplate speed, for rows that have none."
_POOL_HELP = "Give one answer for all the clips of each group or folder. Default: only for clips that are too short."


@add_acquisition_options
def bearing(
    source: Annotated[Path, Parameter(name="INPUT", help="A recording of the bearing, or a folder or table of them.")],
    /,
    *,
    rpm: Annotated[float | None, Parameter(help=_RPM_HELP)] = None,
    orders: Orders = None,
    geometry: Geometry = None,
    pool: Annotated[bool, Parameter(help=_POOL_HELP, negative=())] = False,
    channel: Channel = None,
    jobs: Jobs = None,
    output: Output = None,
    as_json: Json = False,
    report: ReportPath = None,
) -> None:
    """Name a bearing's fault by envelope analysis."""
    clips, common_channel = load_checked_clips(source, channel, output, report)
    has_bearing_column = any(any(get_row_settings(clip, orders=None, geometry=None)) for clip in clips)
    if orders or geometry or not has_bearing_column:
        resolve_defect_orders(orders, geometry)  # Fails once, instead of once for each clip.
    diagnose = partial(diagnosis.bearing, rpm=rpm, orders=orders, geometry=geometry, channel=common_channel, jobs=jobs)
    results = _reject_fixed_rates(list(analyze_each(source, _pool_clips(clips, rpm, pool), diagnose)))
    if output:
        write_table((row for pooled_clips, result in results for row in _iter_rows(pooled_clips, result)), output)
    if report:
        from machinear.analysis.bearing.report import add_bearing_section

        with open_report(report, "Bearing", [source]) as page:
            for pooled_clips, result in results:
                page.add_heading(_format_title(pooled_clips))
                add_bearing_section(page, result)
    if as_json:
        print_results_json(source, clips, [result.as_dict() for _, result in results])
    else:
        for pooled_clips, result in results:
            print_text(f"{_format_title(pooled_clips)}: {result.headline}\n{result.reason}")
            if len(results) == 1:
                print_table(EVIDENCE_HEADER, result.format_evidence())
    print_written_paths(output, report)


def _get_machine_key(clip: Clip) -> str:
    """Return the clip's group, or else its directory."""
    return str(get_row_value(clip, "group") or Path(str(clip.path)).parent)


def _pool_clips(clips: list[Clip], rpm: float | None, pool_all: bool) -> list[list[Clip]]:
    """Return the clips for each answer. Snapshots are pooled if they share a machine, a bearing and a channel."""
    pools: defaultdict[object, list[Clip]] = defaultdict(list)
    with ReaderCache(None) as readers:
        for index, clip in enumerate(clips):
            is_pooled = pool_all or (len(clips) > 1 and is_snapshot(clip, readers, rpm))
            settings = get_row_settings(clip, orders=None, geometry=None, channel=None)
            pools[(_get_machine_key(clip), str(settings)) if is_pooled else index].append(clip)
    return list(pools.values())


def _reject_fixed_rates(results: list[tuple[list[Clip], BearingResult]]) -> list[tuple[list[Clip], BearingResult]]:
    """Reject each fault whose lines are also in a result for the same machine at another speed."""
    by_machine = defaultdict(list)
    for clips, result in results:
        by_machine[_get_machine_key(clips[0])].append(result)
    return [(clips, result.reject_fixed_rate(by_machine[_get_machine_key(clips[0])])) for clips, result in results]


def _format_title(clips: list[Clip]) -> str:
    if len(clips) == 1:
        return format_clip_title(clips[0])
    path = Path(str(clips[0].path))
    name = path.name if all(clip.path == clips[0].path for clip in clips) else path.parent.name
    return f"{get_row_value(clips[0], 'group', name)}, {len(clips):,} snapshots"


def _iter_rows(clips: list[Clip], result: BearingResult) -> Iterator[Row]:
    columns = {"label": result.fault, "score": result.score, "heard_rpm": result.heard_rpm, "reason": result.reason}
    with ReaderCache(None) as readers:
        for clip in clips:
            with suppress(InputError):  # An unreadable snapshot has already been reported.
                is_pooled = len(clips) > 1
                duration_s = (
                    get_end_s(clip, readers.get_reader(clip)) - clip.start_s if is_pooled else result.duration_s
                )
                yield add_context_columns({"start": 0.0, "end": duration_s} | columns, clip)
