"""Jobs for detectors: inspecting units, and adapting to more normal sound."""

from collections.abc import Sequence
from pathlib import Path

from machinear.core import InputError, feedback
from machinear.io.channels import Channel
from machinear.runtime.loading import load
from machinear.runtime.model import Model
from machinear.tasks.detection.adaptation import adapt
from machinear.tasks.detection.inspection import inspect
from machinear.web.jobs import evaluations
from machinear.web.jobs.runner import Job
from machinear.web.workspace.directory import ConflictError, get_version_tag

_ADAPTED_NOTICE = "It was taught more normal sound after its training. These are the shares flagged before and after."


def inspect_units(model: Model, units: Sequence[Path], threshold: float | None, channel: Channel, job: Job) -> None:
    job.begin_stage("Inspecting")
    rows = inspect(model, list(units), threshold=threshold, channel=channel)
    for row in rows:
        row["path"] = job.workspace.get_relative_name(row["path"])
        row["change"] = job.format_message(row["change"])
    job.publish(units=rows)


def adapt_detector(name: str, normal: Sequence[Path], faulty: Sequence[Path], channel: Channel, job: Job) -> None:
    """Adapt a copy of a detector, for `save_adapted_detector`. Its known faults must still be detected afterwards."""
    job.begin_stage("Learning the new sound")
    workspace = job.workspace
    with workspace.lock:
        model_file = workspace.get_model_file(name)
        model = workspace.load_model(name)
        version = get_version_tag(model_file)
        previous_summary = evaluations.read_summary(workspace, model_file) or {}
    known_faults = evaluations.get_known_faults(previous_summary)
    faults = list(dict.fromkeys([*faulty, *evaluations.locate_known_faults(workspace, known_faults)]))
    fault_fingerprints = {*map(evaluations.compute_fingerprint, faults), *known_faults.values()}
    for recording in normal:
        if evaluations.compute_fingerprint(recording) in fault_fingerprints:
            raise InputError(f"{recording} was given to {name} as a fault. If it is normal, train again with it.")
    if not faults:
        feedback.note("No recording of a fault is known for this model, so only synthetic faults could be checked.")
    labels = dict.fromkeys(normal, "normal") | dict.fromkeys(faults, "the known faults")
    adaptation = adapt(model, list(labels), list(labels.values()), normal=["normal"], channel=channel)
    summary = evaluations.make_untested_summary(job, _ADAPTED_NOTICE) | {"table": adaptation.table[:2]}
    summary |= evaluations.describe_known_faults(workspace, faulty, known_faults)
    summary["recording_ids"] = previous_summary.get("recording_ids", {})
    adaptation.model.save(job.get_file(".ear"))
    job.private = {"version": version, "summary": summary}
    job.publish(figures=adaptation.figures, table=summary["table"])


def save_adapted_detector(job: Job) -> None:
    """Replace a detector by the copy that `job` adapted, unless the detector has changed since."""
    name = job.status["request"]["model"]
    with job.workspace.lock:
        if get_version_tag(job.workspace.get_model_file(name)) != job.private["version"]:
            raise ConflictError(f"{name} has changed since these figures were made. Try it again.")
        evaluations.save_model(job, name, load(job.get_file(".ear")), job.private["summary"])
