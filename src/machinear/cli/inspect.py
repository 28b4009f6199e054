"""machinear inspect"""

import os
from collections import Counter
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.cli import options as opt
from machinear.cli.main import EXIT_REJECTED, EXIT_SUCCESS
from machinear.cli.output import check_outputs, emit_rows, print_table, print_text, print_written_paths
from machinear.core import UNKNOWN
from machinear.io.clips import resolve_clips
from machinear.runtime.loading import load
from machinear.tasks.detection import inspection
from machinear.tasks.detection.units import FAIL, PASS

_MAX_LISTED_COUNT = 50


@opt.add_acquisition_options
def inspect(
    model_file: Annotated[Path, Parameter(name="MODEL", help="A detector that has learned good units.")],
    /,
    *units: opt.Inputs,
    threshold: Annotated[
        float | None, opt.make_positive_parameter("A unit that scores more fails. Default: the model's own.")
    ] = None,
    output: opt.Output = None,
    as_json: opt.Json = False,
    channel: opt.Channel = None,
    jobs: opt.Jobs = None,
) -> int:
    """Give one verdict for each recording. Exits 3 if any unit fails or cannot be judged."""
    model, clips = load(model_file), resolve_clips(units)
    check_outputs([model_file, *units, *clips], table=output)
    rows = inspection.inspect(model, clips, threshold=threshold, channel=channel, jobs=jobs)
    emit_rows(rows, output, as_json)
    counts = Counter(row["verdict"] for row in rows)
    if not as_json:
        listed_rows = rows if len(rows) <= _MAX_LISTED_COUNT else [row for row in rows if row["verdict"] != PASS]
        common_directory = os.path.commonpath([os.path.dirname(os.path.abspath(row["path"])) for row in rows])
        lines = [
            [os.path.relpath(r["path"], common_directory), r["verdict"], f"{r['score']:.2f}", r["change"]]
            for r in listed_rows
        ]
        if lines:
            print_table(["unit", "verdict", "score", "what changed"], lines)
        print_text(f"{counts[PASS]:,} passed, {counts[FAIL]:,} failed, and {counts[UNKNOWN]:,} could not be judged.")
    print_written_paths(output)
    return EXIT_SUCCESS if counts[PASS] == len(rows) else EXIT_REJECTED
