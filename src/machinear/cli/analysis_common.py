"""Running an analysis of one recording on every clip of INPUT: a recording, a directory or a table."""

from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.analysis.inputs import get_row_channel
from machinear.cli.output import check_outputs, print_json
from machinear.core import InputError, Row, feedback
from machinear.io.channels import Channel
from machinear.io.clips import Clip, resolve_clips
from machinear.io.parallel import select_common_channel

Orders = Annotated[
    str | None,
    Parameter(help="Defect orders: any of inner=A,outer=B,ball=C,cage=D. ball is twice the spin frequency."),
]
Geometry = Annotated[
    str | None,
    Parameter(
        help="In place of --orders: a bearing number such as 6205, or balls=N,ball_diameter=D,pitch_diameter=P "
        "and optionally contact_angle=DEGREES."
    ),
]


def load_checked_clips(
    source: Path, channel: Channel, output: Path | None, report: Path | None
) -> tuple[list[Clip], Channel]:
    """Return the clips and a channel that suits them all, after checking that the outputs can be written."""
    clips = resolve_clips(source)
    check_outputs([source, *clips], table=output, report=report)
    return clips, select_common_channel(clips, channel) if len(clips) > 1 else channel


def analyze_each[S, T](source: Path, inputs: list[S], analyze: Callable[[S], T]) -> Iterator[tuple[S, T]]:
    """Yield each input with its result. If there are several, those that fail are reported and skipped."""
    result_count = 0
    for item in inputs:
        try:
            result = analyze(item)
        except InputError as error:
            if len(inputs) == 1:
                raise
            feedback.report_failure(error)
            continue
        result_count += 1
        yield item, result
    if not result_count:
        raise InputError(f"Nothing in {source} could be analysed.")


def print_results_json(source: Path, clips: list[Clip], results: list[Row]) -> None:
    """Print a recording's result as one JSON object, and those of a directory or a table as a list."""
    print_json(results if source.is_dir() or clips[0].row is not None else results[0])


def format_clip_title(clip: Clip) -> str:
    """Return the clip's file name, with its span and its channel if a table gives them."""
    span = "" if clip.end_s is None else f", {clip.start_s:g} to {clip.end_s:g} s"
    channel = get_row_channel(clip, None)
    return Path(str(clip.path)).name + span + ("" if channel is None else f", channel {channel}")
