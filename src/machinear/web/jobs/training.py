"""Training, and proposing events. A model is saved last, so a failed or cancelled job leaves the previous one."""

import math
import time
from collections.abc import Iterable
from dataclasses import fields, replace

from machinear.core import InputError, Row, feedback
from machinear.io.channels import Channel
from machinear.runtime import batch
from machinear.runtime.model import Model
from machinear.tasks.base import Task, import_task_class
from machinear.web.jobs import evaluations
from machinear.web.jobs.runner import Job
from machinear.web.jobs.training_data import Selection, load_training_data
from machinear.web.workspace.annotations import replace_proposals

_PROPOSAL_INTERVAL_S = 2.0  # How often the proposals for a long recording are saved, so that review can begin.


def train_model(name: str, selection: Selection, options: Row, job: Job) -> None:
    """Train, evaluate and save a model. Its task takes those of `options` that it has as fields and that are set."""
    job.begin_stage("Training")
    task_class = import_task_class(selection.kind)
    option_names = [field.name for field in fields(task_class) if options.get(field.name) is not None]
    task = task_class(**{option_name: options[option_name] for option_name in option_names})
    task.resolve_recipes()
    task, data, warnings, faults = load_training_data(task, selection)
    model = task.train(data)
    if selection.kind == "segmenter":
        propose_events(model, options["propose"], task.channel, job)
    summary = evaluations.describe_known_faults(job.workspace, faults, {})
    outlier_names = {row["path"] for row in evaluations.list_outliers(job.workspace, model)}
    summary["recording_ids"] = {key: value for key, value in job.recording_ids.items() if key in outlier_names}
    job.begin_stage("Testing on held-out sound")
    try:
        # Notes on what a fold lacks do not apply to the user's data as a whole.
        with feedback.use_listener(feedback.ProgressOnlyListener()):
            evaluation = task.cross_validate(data)
    except InputError as error:
        job.note(error.message.with_prefix("With some of its sound held out: "))
        summary |= evaluations.make_untested_summary(job, "It could not be tested.")
        evaluations.save_model(job, name, model, summary | {"learned": _describe_model(task, model, job)})
        return
    job.begin_stage("Writing the report")
    evaluation = replace(evaluation, warnings=[*evaluation.warnings, *warnings])
    results, report = evaluations.summarize_evaluation(job, name, evaluation, task.channel)
    # The evaluation supersedes the accuracy that a classifier estimates during training.
    metadata = {key: value for key, value in model.metadata.items() if key != "held_out_accuracy"}
    summary["learned"] = _describe_model(task, replace(model, metadata=metadata), job)
    evaluations.save_model(job, name, model, summary | results, report)


def _describe_model(task: Task, model: Model, job: Job) -> list[object]:
    return [job.format_message(part) if isinstance(part, str) else part for part in task.describe(model)]


def propose_events(model: Model, names: Iterable[str], channel: Channel, job: Job) -> None:
    """Save the events that `model` finds in each of the job's recordings `names` as its proposals."""

    def save_proposals(name: str, rows: list[Row], until_s: float = math.inf) -> None:
        with job.workspace.lock:  # The recording may have been renamed or deleted since the job read it.
            replace_proposals(job.workspace, job.get_recording(name), rows, until_s)
        job.publish(revision=job.result.get("revision", 0) + 1)

    for name in names:
        job.begin_stage(f"Finding events in {name.rpartition('/')[2]}")
        rows = []
        saved_at_s = time.monotonic()
        try:
            for row in batch.predict(model, job.get_recording(name), channel=channel):
                rows.append(row)
                if time.monotonic() - saved_at_s > _PROPOSAL_INTERVAL_S:
                    save_proposals(name, rows, row["end"])
                    saved_at_s = time.monotonic()
            save_proposals(name, rows)
        except InputError as error:
            feedback.report_failure(error)
