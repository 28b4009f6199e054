"""Printing and output files. Results go to standard output, and everything else to standard error."""

import json
import os
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any

from machinear.core import InputError, Remedy, Row, feedback
from machinear.io.clips import RECORDING_SUFFIXES, Clip
from machinear.io.tables import OUTPUT_SUFFIXES, write_table

if TYPE_CHECKING:
    from machinear.reports.page import Report

force_overwrite: ContextVar[bool] = ContextVar("force_overwrite", default=False)
_PROGRESS_DELAY_S = 0.5  # A shorter run shows no progress bar, and does not import rich.
_MAX_SUBTITLE_INPUTS = 5  # Keeps a report's subtitle short.


class Terminal(feedback.Listener):
    """Prints each distinct note and failure once, and draws a progress bar during long work."""

    def __init__(self) -> None:
        self.failure_count = 0
        self._printed_lines: set[str] = set()
        self._start_time = time.monotonic()
        self._bar: Any = None
        self._title = ""

    def report_progress(self, title: str, done: float, total: float | None) -> None:
        if done == total or title != self._title:
            self.close()
        self._title = title
        if done == total or not sys.stderr.isatty() or time.monotonic() - self._start_time < _PROGRESS_DELAY_S:
            return
        if self._bar is None:
            from rich.console import Console
            from rich.markup import escape
            from rich.progress import Progress

            self._bar = Progress(console=Console(stderr=True), transient=True, redirect_stdout=False)
            self._bar.add_task(escape(title), total=total)
            self._bar.start()
        self._bar.update(0, completed=done, total=total)

    def close(self) -> None:
        """Remove the progress bar."""
        if self._bar is not None:
            self._bar.stop()
            self._bar = None

    def note(self, message: str) -> None:
        self.print_once(f"note: {message}")

    def report_failure(self, error: InputError) -> None:
        self.failure_count += 1
        self.print_once(f"failed: {error}")

    def print_once(self, line: str) -> None:
        """Print `line` to standard error, unless it was printed before."""
        if line not in self._printed_lines:
            self._printed_lines.add(line)
            print(escape_control_characters(line), file=sys.stderr)


def escape_control_characters(text: object) -> str:
    """Escape non-printable characters other than newline, so that users' text cannot control the terminal."""
    return "".join(char if char.isprintable() or char == "\n" else repr(char)[1:-1] for char in str(text))


def check_outputs(
    inputs: Iterable[Path | str | Clip],
    *,
    table: Path | None = None,
    report: Path | None = None,
    model: Path | None = None,
    clip: Path | None = None,
    others: Iterable[Path] = (),
) -> None:
    """Raise `InputError` if an output has the wrong suffix, cannot be written, or would overwrite other data.

    Unless `force_overwrite` is set, each may replace only an earlier output of its kind, and `others` may replace
    nothing.
    """
    for option, path, suffixes in (("-o", table, OUTPUT_SUFFIXES), ("--report", report, (".html", ".htm"))):
        if path and path.suffix.lower() not in suffixes:
            raise InputError(f"{option} {path} must end in {' or '.join(suffixes)}.")
    if model and model.suffix.lower() in {*RECORDING_SUFFIXES, *OUTPUT_SUFFIXES}:
        raise InputError(f"-o {model} is named like a recording or a table. End a model's name in .ear.")
    outputs = [(table, "table"), (report, "report"), (model, "model"), (clip, "clip"), *((path, "") for path in others)]
    requested = [(path, kind) for path, kind in outputs if path]
    if not requested:
        return
    from machinear.cli.overwrite import find_overwrite_conflict, require_writable

    if len({os.path.realpath(path) for path, _ in requested}) < len(requested):
        raise InputError(f"Two outputs would both be written to {report or table}. Give them different names.")
    sources = {item.path if isinstance(item, Clip) else item for item in inputs}
    for path, kind in requested:
        require_writable(path)
        if force_overwrite.get():
            continue
        if _is_among(path, sources):
            conflict: str | None = "is one of this command's inputs, and would be lost"
        else:
            conflict = find_overwrite_conflict(path, kind)
        if conflict:
            remedy = Remedy("Or add {option} to overwrite it.", "--force")
            raise InputError(f"{path} {conflict}. Choose another name.", remedy)


def _is_among(path: Path, sources: Iterable[Path | str | None]) -> bool:
    """Return whether `path` is the same file as one of `sources`, with a single `stat` call for each."""
    if not path.exists():
        return False
    status = path.stat()
    for source in filter(None, sources):
        with suppress(OSError):
            if os.path.samestat(status, os.stat(source)):
                return True
    return False


def emit_rows(rows: Iterable[Row], output: Path | None, as_json: bool) -> None:
    """Consume `rows` once: write them to `output` if given, and print them as a JSON list if `as_json`.

    If an error or Ctrl-C ends the work, the list holds the rows so far and is still closed. If there were none,
    nothing is printed, since an empty list would look like a result.
    """
    is_list_open = False

    def print_rows() -> Iterator[Row]:
        nonlocal is_list_open
        for row in rows:
            text = (",\n " if is_list_open else "[") + _encode_json(row)
            is_list_open = True
            sys.stdout.write(text)
            yield row

    pending = print_rows() if as_json else rows
    try:
        if output:
            write_table(pending, output)
        else:
            for _ in pending:
                pass
    finally:
        if is_list_open:
            print("]")
    if as_json and not is_list_open:
        print("[]")


def print_json(value: Any) -> None:
    """Print `value` as indented JSON."""
    print(_encode_json(value, indent=2))


def _encode_json(value: Any, indent: int | None = None) -> str:
    """Return standard JSON, which has no NaN or infinity: those become null."""
    try:
        return json.dumps(value, indent=indent, allow_nan=False)
    except ValueError:
        return json.dumps(json.loads(json.dumps(value), parse_constant=lambda _: None), indent=indent)


def print_table(header: Sequence[str] | None, rows: Iterable[Sequence[object]]) -> None:
    """Print aligned, indented columns."""
    lines = [[escape_control_characters(cell) for cell in row] for row in ([header, *rows] if header else rows)]
    widths = [max(map(len, column)) for column in zip(*lines)]
    for line in lines:
        print("  " + "  ".join(cell.ljust(width) for cell, width in zip(line, widths)).rstrip())


def print_text(text: str) -> None:
    """Print `text` with control characters escaped."""
    print(escape_control_characters(text))


def print_written_paths(*paths: Path | None) -> None:
    """Print to standard error the `paths` that are not None."""
    names = [str(path) for path in paths if path]
    if names:
        print(escape_control_characters(f"Wrote {' and '.join(names)}"), file=sys.stderr)


@contextmanager
def open_report(path: Path, title: str, inputs: Sequence[Path]) -> Iterator[Report]:
    """Yield an empty report, and save it to `path` on success."""
    from machinear.reports.page import Report  # matplotlib is slow to import.

    report = Report(title, ", ".join(source.name for source in inputs[:_MAX_SUBTITLE_INPUTS]))
    yield report
    report.save(path)
