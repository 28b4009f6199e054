"""Saving a model with its held-out evaluation: a JSON summary for the page, and an HTML report."""

import hashlib
import json
import threading
from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING

from machinear.core import Row, feedback, format_count
from machinear.io.channels import Channel
from machinear.io.files import write_atomically
from machinear.runtime.model import Model
from machinear.web.jobs.runner import Job
from machinear.web.workspace import recycle_bin
from machinear.web.workspace.directory import Workspace, get_model_paths

if TYPE_CHECKING:
    from machinear.reports.page import Report
    from machinear.tasks.base import Evaluation

plot_lock = threading.Lock()
"""Held while a report is drawn, because Matplotlib's settings are global."""

_FINGERPRINT_BLOCK_COUNT = 16  # Spread over the file, so that a silent lead-in does not make two recordings equal.
_FINGERPRINT_BLOCK_BYTES = 1 << 16  # Files up to 1 MiB are hashed whole.


def read_summary(workspace: Workspace, model_file: Path) -> Row | None:
    """Return the model's evaluation summary, or None if it has none or the summary is of an earlier model."""
    try:
        summary = json.loads(workspace.require_inside(get_model_paths(model_file)[1]).read_bytes())
        return summary if summary["model_sha256"] == _compute_sha256(model_file) else None
    except OSError, ValueError, KeyError, TypeError:
        return None


def summarize_evaluation(job: Job, name: str, evaluation: Evaluation, channel: Channel) -> tuple[Row, Report]:
    """Return the summary and the report of the evaluation of the model `name`."""
    from machinear.reports.page import Report
    from machinear.tasks.report import add_evaluation

    with plot_lock:
        report = Report(f"Evaluation of {name}.ear")
        add_evaluation(report, evaluation, channel)
    [scores] = evaluation.scores
    summary = {
        "held_out": job.format_message(evaluation.held_out),
        "warnings": list(dict.fromkeys([*job.status["notes"], *map(job.format_message, evaluation.warnings)])),
        "figures": list(scores.headline.items()),
        "table": next((table[:2] for table in scores.tables), None),
        "scores": evaluation.to_dict()["recipes"][0],
    }
    return summary, report


def make_untested_summary(job: Job, reason: str) -> Row:
    """Return the summary of a model that has no held-out figures."""
    return {"held_out": reason, "warnings": job.status["notes"], "figures": [], "table": None, "scores": {}}


def save_model(job: Job, name: str, model: Model, summary: Row, report: Report | None = None) -> None:
    """Save a job's model. One of the same name goes into the bin, and its entry is the result's `previous`."""
    workspace = job.workspace
    result = Row(model=name)
    with workspace.lock, ExitStack() as replacements:
        job.begin_stage("Saving")  # The last cancellation point.
        paths = get_model_paths(workspace.resolve_model_name(name))
        model_file, summary_file, report_file = map(workspace.require_inside, paths)
        temporary = replacements.enter_context(write_atomically(model_file))
        model.save(temporary)
        if report:
            report.save(replacements.enter_context(write_atomically(report_file)))
        result["evaluation"] = summary | {"model_sha256": _compute_sha256(temporary), "report": bool(report)}
        summary_text = json.dumps(result["evaluation"], indent=1)
        replacements.enter_context(write_atomically(summary_file)).write_text(summary_text)
        if model_file.exists():
            result["previous"] = recycle_bin.discard_model(workspace, name, is_replaced=True)["id"]
    job.publish(**result)


def _compute_sha256(model_file: Path) -> str:
    return hashlib.sha256(model_file.read_bytes()).hexdigest()


def compute_fingerprint(recording: Path) -> str:
    """Return ``SIZE-DIGEST``, which identifies a recording's content under any name."""
    size_bytes = recording.stat().st_size
    digest = hashlib.sha256()
    with open(recording, "rb") as file:
        for index in range(_FINGERPRINT_BLOCK_COUNT):
            file.seek(index * size_bytes // _FINGERPRINT_BLOCK_COUNT)
            digest.update(file.read(_FINGERPRINT_BLOCK_BYTES))
    return f"{size_bytes}-{digest.hexdigest()[:32]}"


def describe_known_faults(workspace: Workspace, faults: Iterable[Path], earlier: Mapping[str, str]) -> Row:
    """Return the keys of a summary that list the recordings of `faults` and the `earlier` known faults."""
    fingerprints = {**earlier, **{workspace.get_relative_name(path): compute_fingerprint(path) for path in faults}}
    return {"faults": list(fingerprints), "fault_fingerprints": fingerprints}


def get_known_faults(summary: Row) -> dict[str, str]:
    """Return the fingerprint of each known fault by name, or ``""`` if the summary does not store it."""
    return dict.fromkeys(summary.get("faults", []), "") | summary.get("fault_fingerprints", {})


def locate_known_faults(workspace: Workspace, fingerprints: Mapping[str, str]) -> list[Path]:
    """Return the known faults by content, wherever they are now, including the bin. Missing ones get a note."""
    if not fingerprints:
        return []
    sizes = {fingerprint.partition("-")[0] for fingerprint in fingerprints.values()}
    candidates = [*recycle_bin.list_deleted_recordings(workspace), *workspace.list_recordings()]
    paths = {compute_fingerprint(path): path for path in candidates if str(path.stat().st_size) in sizes}
    located = {
        name: paths.get(fingerprint) or workspace.resolve_name(name) for name, fingerprint in fingerprints.items()
    }
    missing = [name for name, path in located.items() if not path.is_file()]
    if missing:
        feedback.note(
            f"{format_count(len(missing), 'known fault')} could not be found or checked, such as {missing[0]}."
        )
    return [path for path in located.values() if path.is_file()]


def list_outliers(workspace: Workspace, model: Model) -> list[Row]:
    """Return the spans that training excluded as outliers, each with the `name` of its recording.

    `path` is relative to the workspace, or None if the recording is elsewhere.
    """
    outliers = []
    for row in model.metadata.get("outliers", []):
        path = Path(row["path"] or "")
        name = workspace.get_relative_name(path) if path.is_relative_to(workspace.root) else None
        outliers.append(row | {"path": name, "name": path.name})
    return outliers
