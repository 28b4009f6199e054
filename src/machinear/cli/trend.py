"""`machinear trend`."""

from typing import Annotated

from cyclopts import Parameter

from machinear.cli import options, output


@options.add_acquisition_options
def trend(
    *inputs: options.Inputs,
    baseline: Annotated[
        str, Parameter(help="The healthy start of each series: a share (20%), a time (7d, 12h) or a count of rows.")
    ] = "20%",
    by: Annotated[
        list[str] | None, Parameter(help="A column that names an operating condition, such as load; may repeat.")
    ] = None,
    every: options.Every = None,
    rpm: Annotated[float | None, options.make_positive_parameter("The shaft's speed, for rows that have none.")] = None,
    orders: Annotated[
        str | None, Parameter(help="Follow a bearing's defect lines: inner=A,outer=B,ball=C,cage=D, as for bearing.")
    ] = None,
    geometry: Annotated[
        str | None, Parameter(help="In place of --orders: balls=N,ball_diameter=D,pitch_diameter=P.")
    ] = None,
    out: options.Output = None,
    as_json: options.Json = False,
    report: options.ReportPath = None,
    channel: options.Channel = None,
    jobs: options.Jobs = None,
) -> None:
    """Follow wear over time: each label, cluster, state and operating condition against its own baseline."""
    from machinear.analysis.wear.background import ROOM_CHANGED
    from machinear.analysis.wear.trend import format_summary
    from machinear.analysis.wear.trend import trend as compute_trend
    from machinear.core import feedback
    from machinear.io.clips import resolve_clips

    clips = resolve_clips(inputs)
    output.check_outputs([*inputs, *clips], table=out, report=report)
    result = compute_trend(
        clips,
        baseline=baseline,
        by=by,
        every_s=every,
        rpm=rpm,
        orders=orders,
        geometry=geometry,
        channel=channel,
        jobs=jobs,
    )
    output.emit_rows(result.rows, out, as_json)
    if result.room_since is not None:
        feedback.note(
            f"All moves and the background changed at about {result.format_time(result.room_since)}: {ROOM_CHANGED}."
        )
    if not as_json:
        output.print_text(f"Followed {len(result.rows)} rows. At the last of each series:")
        output.print_table(["series", "rows", "status", "index (dB)", "since", "change"], format_summary(result))
        for line in result.summary():
            if line["alarm_rows"] and line["status"] != "alarm":
                output.print_text(f"{line['series']} was in alarm for {line['alarm_rows']} earlier rows.")
    if report:
        from machinear.analysis.wear.report import add_trend

        with output.open_report(report, "Wear over time", inputs) as page:
            add_trend(page, result)
    output.print_written_paths(out, report)
