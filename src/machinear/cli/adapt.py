"""machinear adapt"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.cli import options as opt
from machinear.cli.output import check_outputs, print_json, print_table, print_written_paths
from machinear.io.clips import resolve_clips
from machinear.runtime.loading import load
from machinear.tasks.detection import adaptation
from machinear.tasks.detection.task import NORMAL_HELP


@opt.add_acquisition_options
def adapt(
    model_file: Annotated[Path, Parameter(name="MODEL", help="The detector to teach.")],
    /,
    *data: opt.Inputs,
    output: opt.ModelOutput,
    normal: Annotated[list[str] | None, Parameter(help=NORMAL_HELP)] = None,
    target: Annotated[str, Parameter(help="The table's column that says which rows are healthy.")] = "label",
    as_json: opt.Json = False,
    channel: opt.Channel = None,
    jobs: opt.Jobs = None,
) -> None:
    """Teach a detector a new normal state, microphone or sister machine, from half a minute of its sound."""
    model = load(model_file)
    check_outputs([model_file, *data, *resolve_clips(data)], model=output)
    result = adaptation.adapt(model, list(data), normal=normal, target=target, channel=channel, jobs=jobs)
    result.model.save(output)
    if as_json:
        print_json(result.figures)
    else:
        print_table(*result.table[:2])
    print_written_paths(output)
