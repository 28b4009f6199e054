"""Background jobs with progress and cancellation. Their results are stored on disk."""

import logging
import secrets
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from contextvars import copy_context
from pathlib import Path

from machinear.core import InputError, Row, feedback
from machinear.web.workspace.directory import ConflictError, NotFoundError, Workspace

type Formatter = Callable[[object], str]
"""Converts an error or a note to text for the client."""

_WORKER_COUNT = 2  # A short job need not wait for a training.
_MAX_UNFINISHED_JOBS = 8  # Bounds the queue.
_MAX_STORED_JOBS_PER_KIND = 200  # Counted by kind, so that many diagnoses do not evict a batch or a clustering.
_MAX_NOTES = 20  # A batch of unreadable files would otherwise fill the page.
_UNFINISHED_STATES = ("waiting", "running")
_INTERRUPTED = {"state": "failed", "error": "The server stopped before this job finished. Start it again."}

_logger = logging.getLogger(__name__)


class JobCancelledError(Exception):
    """Raised within a job at its first progress report after cancellation."""


class Job(feedback.Listener):
    """One unit of background work.

    Attributes:
        status: The job's `id`, `kind`, `request`, `state` and progress, named as in the HTTP API.
        result: The output so far, so that proposals can be shown while the evaluation runs.
        private: JSON data that a later request needs, and that the client does not.
        recording_ids: The ID of each input recording, by its name at the start of the job.
    """

    def __init__(self, workspace: Workspace, status: Row, data: Row, format_message: Formatter) -> None:
        self.workspace = workspace
        self.status = status
        self.result: Row = data.get("result", {})
        self.private: Row = data.get("private", {})
        self.recording_ids: dict[str, str] = data.get("recording_ids", {})
        self.format_message = format_message
        self.cancellation = threading.Event()

    @property
    def id(self) -> str:
        return self.status["id"]

    @property
    def is_unfinished(self) -> bool:
        return self.status["state"] in _UNFINISHED_STATES

    def get_recording(self, name: str) -> Path:
        """Return the current path of the input recording that was called `name`."""
        return self.workspace.get_recording(name, self.recording_ids[name])

    def get_file(self, suffix: str) -> Path:
        """Return the path of a file that is deleted with this job."""
        return self.workspace.get_state_path(f"jobs/{self.id}{suffix}")

    def begin_stage(self, stage: str) -> None:
        self.status.update(stage=stage)
        self.report_progress("", 0, None)

    def publish(self, **results: object) -> None:
        self.result = self.result | results

    def report_progress(self, title: str, done: float, total: float | None) -> None:
        if self.cancellation.is_set():
            raise JobCancelledError
        self.status.update(step=title, share=min(1.0, done / total) if total else 0.0)

    def note(self, message: str) -> None:
        notes = [*self.status["notes"], self.format_message(message)]
        self.status.update(notes=list(dict.fromkeys(notes))[:_MAX_NOTES])

    def report_failure(self, error: InputError) -> None:
        self.note(error.message)

    def run(self, work: Callable[[Job], None]) -> None:
        try:
            with feedback.use_listener(self):
                self.begin_stage("Starting")
                self.status.update(state="running")
                work(self)
            self.status.update(state="done")
        except JobCancelledError:
            self.status.update(state="cancelled")
        except (InputError, OSError) as error:
            self.status.update(state="failed", error=self.format_message(error))
        except Exception as error:
            _logger.exception("A %s job failed", self.status["kind"])
            message = f"machinear itself failed ({type(error).__name__}). Its log has more."
            self.status.update(state="failed", error=message)

    def describe(self) -> Row:
        """Return the status and the `result`, with the current name of each recording in them."""
        # The status is copied first, so that a finished status never comes with an incomplete result.
        description = self.status.copy()
        description["result"] = self.result
        return self.workspace.resolve_renames(description, self.recording_ids)


class JobManager:
    """Runs jobs and stores them in the workspace. Only statuses and unfinished jobs stay in memory."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._lock = threading.RLock()
        self._executor = ThreadPoolExecutor(_WORKER_COUNT, "job")
        self._is_closing = False
        self._unstored_jobs: dict[str, Job] = {}
        self._statuses: dict[str, Row] = {}
        for path in workspace.get_state_path("jobs").glob("*.status.json"):
            with suppress(InputError, OSError, KeyError):
                status = workspace.read_state(f"jobs/{path.name}")
                self._statuses[status["id"]] = status

    def start_job(
        self, kind: str, request: Row, work: Callable[[Job], None], recordings: Iterable[Path], formatter: Formatter
    ) -> Row:
        """Queue `work` on the input `recordings`, and return the job's status."""
        status = {
            "id": secrets.token_hex(8),
            "kind": kind,
            "state": "waiting",
            "stage": "Waiting",
            "step": "",
            "share": 0.0,
            "began": time.time(),
            "error": "",
            "request": request,
            "notes": [],
        }
        job = Job(self._workspace, status, {"recording_ids": self._workspace.get_recording_ids(recordings)}, formatter)
        with self._lock:
            if len(self.list_unfinished_jobs()) >= _MAX_UNFINISHED_JOBS:
                raise ConflictError(f"{_MAX_UNFINISHED_JOBS} jobs are unfinished. Wait for one, or cancel it.")
            self._unstored_jobs[job.id] = job
            self._statuses[job.id] = status
            # This status is correct if the process ends before the job does.
            with suppress(InputError, OSError):
                self._workspace.write_state(f"jobs/{job.id}.status.json", status | _INTERRUPTED)
                same_kind = [other for other in self.list_statuses() if other["kind"] == kind]
                for expired in same_kind[_MAX_STORED_JOBS_PER_KIND:]:
                    self.delete_job(expired["id"])
        initial_status = status.copy()
        self._executor.submit(copy_context().run, self._run_job, job, work)
        return initial_status

    def _run_job(self, job: Job, work: Callable[[Job], None]) -> None:
        job.run(work)
        if not (self._is_closing and job.status["state"] == "cancelled"):
            self.store_job(job)

    def store_job(self, job: Job) -> None:
        """Write a finished job to disk. If that fails, as in a read-only directory, it stays in memory."""
        data = {"result": job.result, "private": job.private, "recording_ids": job.recording_ids}
        with self._lock:
            if job.id not in self._statuses:
                return
            try:
                self._workspace.write_state(f"jobs/{job.id}.json", data)
                self._workspace.write_state(f"jobs/{job.id}.status.json", job.status)
                self._unstored_jobs.pop(job.id, None)
            except (InputError, OSError) as error:
                self._unstored_jobs[job.id] = job
                job.note(f"This result lasts only until the server stops. {error}")

    def list_statuses(self) -> list[Row]:
        """Return the status of every job, newest first."""
        with self._lock:
            return sorted((status.copy() for status in self._statuses.values()), key=lambda status: -status["began"])

    def list_unfinished_jobs(self) -> list[Job]:
        with self._lock:
            return [job for job in self._unstored_jobs.values() if job.is_unfinished]

    def get_job(self, job_id: str) -> Job:
        with self._lock:
            if job_id not in self._statuses:
                limit = _MAX_STORED_JOBS_PER_KIND
                raise NotFoundError(f"There is no job {job_id!r}. The latest {limit} jobs of each kind are kept.")
            if job_id in self._unstored_jobs:
                return self._unstored_jobs[job_id]
            data = self._workspace.read_state(f"jobs/{job_id}.json")
            return Job(self._workspace, self._statuses[job_id], data, self._workspace.strip_root)

    def get_completed_job(self, job_id: str, kind: str) -> Job:
        job = self.get_job(job_id)
        if (job.status["kind"], job.status["state"]) != (kind, "done"):
            actual = f"a {job.status['kind']} job that is {job.status['state']}"
            raise InputError(f"This needs a finished {kind} job, and {job_id} is {actual}.")
        return job

    def delete_job(self, job_id: str) -> None:
        """Cancel a job if it is unfinished, and delete its status and result."""
        with self._lock:
            job = self.get_job(job_id)
            job.cancellation.set()
            for file in job.get_file("").parent.glob(f"{job_id}.*"):
                file.unlink()
            del self._statuses[job_id]
            self._unstored_jobs.pop(job_id, None)

    def close(self) -> None:
        self._is_closing = True
        for job in self.list_unfinished_jobs():
            job.cancellation.set()
        self._executor.shutdown()
