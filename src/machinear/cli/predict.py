"""machinear predict"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.cli import options
from machinear.cli.output import check_outputs, emit_rows, open_report, print_table, print_text, print_written_paths
from machinear.core import UNKNOWN, InputError, Row
from machinear.io.clips import resolve_clips
from machinear.runtime import batch
from machinear.runtime.journal import Journal
from machinear.runtime.loading import load

_MAX_LISTED_ROWS = 20  # More rows than fit on a screen are summarized by label.


@options.add_acquisition_options
def predict(
    model_file: Annotated[Path, Parameter(name="MODEL", help="A model made by train.")],
    /,
    *inputs: options.Inputs,
    output: options.Output = None,
    as_json: options.Json = False,
    report: options.ReportPath = None,
    every_s: options.Every = None,
    threshold: Annotated[
        float | None, options.make_positive_parameter("Flag scores above this. Default: the model's threshold.")
    ] = None,
    steps: Annotated[bool, Parameter(help="For a cycle model: write a row for each step, not each cycle.")] = False,
    channel: options.Channel = None,
    jobs: options.Jobs = None,
    resume: Annotated[bool, Parameter(help="Continue an interrupted run with the same -o.")] = False,
    dask: Annotated[str | None, Parameter(help="The address of a Dask scheduler to run on.")] = None,
) -> None:
    """Run a model on recordings, directories or tables."""
    model = load(model_file)
    clips = resolve_clips(inputs)
    check_outputs([model_file, *inputs, *clips], table=output, report=report)
    if not clips:
        raise InputError("The inputs contain no recordings.")
    if resume and not output:
        raise InputError("--resume needs the -o of the interrupted run.")
    if every_s and model.finds_events:
        raise InputError(f"--every does not apply to a {model.kind} model, which writes a row for each event.")
    if threshold:
        if not hasattr(model, "with_threshold"):
            raise InputError(f"--threshold is for detectors, and {model_file} is a {model.kind}.")
        model = model.with_threshold(threshold)
    if steps:
        model = model.select_table("steps")
    job = batch.PredictionJob(model, model.resolve_channel(channel), every_s)
    runner = batch.make_dask_runner(job, dask) if dask else batch.make_process_runner(job, jobs)
    summary = _RowSummary(keep_all_rows=bool(report))
    journal = None
    if output:
        fingerprint = batch.compute_fingerprint(model_file.read_bytes() + repr((threshold, steps)).encode(), job, clips)
        journal = Journal(output.with_name(f"{output.name}.partial"), fingerprint, resume)
    with journal or nullcontext():
        emit_rows(summary.track_rows(batch.run_batch(runner, clips, journal, model.chunk_duration_s)), output, as_json)
    if report:
        from machinear.tasks.report import get_report_module

        with open_report(report, f"Predictions of {model_file.name}", inputs) as page:
            get_report_module(model.kind).add_predictions(page, model, summary.rows, channel=job.channel)
    if not as_json:
        summary.print_summary("steps" if steps else "events" if model.finds_events else "clips", bool(output))
    print_written_paths(output, report)


class _RowSummary:
    """Accumulates totals by label. It keeps only the first rows, unless `keep_all_rows`."""

    def __init__(self, keep_all_rows: bool) -> None:
        self.rows: list[Row] = []
        self._keep_all_rows = keep_all_rows
        self._label_counts: Counter[str] = Counter()
        self._durations_s: dict[str, float] = defaultdict(float)
        self._unknown_causes: Counter[str] = Counter()
        self._worst_anomaly: Row | None = None

    def track_rows(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            label = row["label"]
            self._label_counts[label] += 1
            self._durations_s[label] += (row["end"] or row["start"]) - row["start"]
            cause = row.get("problem") or row.get("cause")
            if label == UNKNOWN and cause:
                self._unknown_causes[cause] += 1
            if label == "anomalous" and (not self._worst_anomaly or row["score"] > self._worst_anomaly["score"]):
                self._worst_anomaly = row
            if self._keep_all_rows or len(self.rows) < _MAX_LISTED_ROWS:
                self.rows.append(row)
            yield row

    def print_summary(self, noun: str, has_output_file: bool) -> None:
        total = self._label_counts.total()
        if not total:
            print_text(f"No {noun} were found.")
            return
        if not has_output_file and total <= _MAX_LISTED_ROWS:
            print_table(["recording", "seconds", "label", "score", ""], map(_format_row, self.rows))
            return
        print_text(f"{total:,} {noun}:")
        lines = (
            [label, f"{count:,}", f"{count / total:.1%}", f"{self._durations_s[label]:,.1f}"]
            for label, count in self._label_counts.most_common()
        )
        print_table(["label", noun, "share", "seconds"], lines)
        if self._unknown_causes:
            causes = (f"{cause} ({count:,})" for cause, count in self._unknown_causes.most_common())
            print_text(f"Unknown: {', '.join(causes)}")
        worst = self._worst_anomaly
        if worst and worst.get("change"):
            print_text(f"Worst: {Path(worst['path']).name} at {worst['start']:g} s, {worst['change']}")
        if not has_output_file:
            print_text("Add -o rows.csv for every row, or --report page.html for a timeline.")


def _format_row(row: Row) -> list[str]:
    remarks = [row.get("change")]
    if row.get("nearest", row["label"]) != row["label"]:
        remarks.append(f"nearest: {row['nearest']}")
    if all(isinstance(row.get(column), float) for column in ("value", "low", "high")):
        remarks.append(f"value: {row['value']:g} ({row['low']:g} to {row['high']:g})")
    span = f"{row['start']:.2f}-{row['end'] or row['start']:.2f}"
    score = "" if row.get("score") is None else f"{row['score']:.2f}"
    return [Path(row["path"]).name, span, row["label"], score, row.get("problem") or "; ".join(filter(None, remarks))]
