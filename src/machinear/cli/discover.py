"""`machinear discover`."""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter, validators

from machinear.analysis.clustering import discover as analysis
from machinear.cli import options
from machinear.cli.output import check_outputs, emit_rows, open_report, print_table, print_text, print_written_paths
from machinear.io.clips import resolve_clips

Clusters = Annotated[
    int | None,
    Parameter(
        help="How many groups to make of each label. Default: chosen from the data.", validator=validators.Number(gt=0)
    ),
]
EncoderPath = Annotated[Path | None, Parameter(help="A pretrained ONNX audio encoder, as one more feature set.")]


@options.add_acquisition_options
def discover(
    *inputs: options.Inputs,
    clusters: Clusters = None,
    recipe: options.Recipe = "default",
    encoder: EncoderPath = None,
    output: options.Output = None,
    as_json: options.Json = False,
    report: options.ReportPath = None,
    channel: options.Channel = None,
    seed: options.Seed = 0,
    jobs: options.Jobs = None,
) -> None:
    """Group sounds, with no labels.

    Adds `cluster` to a table of events, within each label and state if it has any. In bare recordings it
    first finds the events or steady states. Recipes: default, robot-kmeans, robot-autoencoder.
    """
    clips = resolve_clips(inputs)
    check_outputs([*inputs, *clips, *filter(None, [encoder])], table=output, report=report)
    result = analysis.discover(
        clips, clusters=clusters, recipe=recipe, encoder=encoder, channel=channel, seed=seed, jobs=jobs
    )
    emit_rows(result.rows, output, as_json)
    if report:
        from machinear.analysis.clustering.report import add_discovery

        with open_report(report, "Groups of sounds", inputs) as page:
            add_discovery(page, result)
    if not as_json:
        print_text(result.summary())
        print_table(*result.tabulate_groups())
    print_written_paths(output, report)
