"""Reading and saving a recording's labels and proposals, with optimistic locking so that no edit is overwritten."""

import hashlib
import math
import os
import tempfile
from bisect import bisect_left
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path

from machinear.core import InputError, Message, Row, Segment, Span, feedback
from machinear.io.annotations.dataset import LabelledSpan
from machinear.io.annotations.files import (
    LABEL_SUFFIXES,
    convert_to_segments,
    find_dropped_annotations,
    find_label_file,
    find_label_files,
    read_labels,
    read_recording_annotations,
)
from machinear.io.annotations.formats import is_label_text
from machinear.io.annotations.proposals import Proposals, get_proposals_path, read_proposals, write_proposals
from machinear.io.clips import is_recording
from machinear.io.files import read_text, read_text_head, write_atomically
from machinear.web.workspace.audio import get_recording_info
from machinear.web.workspace.directory import ConflictError, Workspace, get_version_tag
from machinear.web.workspace.recycle_bin import replace_label_files
from machinear.web.workspace.side_files import (
    choose_label_path,
    format_label_file,
    get_original_path,
    separate_shared_labels,
)

TIME_RESOLUTION_S = 1e-6  # Label files store times to six decimals.
_END_TOLERANCE_S = 1e-3  # A client may round an event's end past the end of the recording.
_MAX_SEARCHED_RECORDINGS = 200  # Bounds the label files that one request for names reads.
_PROPOSALS_SUFFIX = ".proposals.csv"


@dataclass(frozen=True, slots=True)
class AnnotationSet:
    """A recording's labels and proposals.

    Attributes:
        file: The label file, if there is one.
        span: The whole recording, with its events.
        hidden: The file's points and nested labels, which are not events.
        proposals: A model's proposals, and the user's rejections.
        version: Changes with the label file and with the rejections.
    """

    file: Path | None
    span: LabelledSpan
    hidden: list[Segment]
    proposals: Proposals
    version: str

    @property
    def has_user_input(self) -> bool:
        return bool(self.file or self.proposals.rejected)


def read_annotation_set(workspace: Workspace, recording: Path) -> AnnotationSet:
    file = find_label_file(recording)
    info = get_recording_info(recording)
    workspace.require_inside(get_proposals_path(recording))
    proposals = read_proposals(recording)
    # The version is computed first, so that a change during the read makes the next save fail.
    version = _compute_version(file and workspace.require_inside(file), proposals)
    annotations = read_recording_annotations(file, recording) if file else []
    events = tuple(convert_to_segments(annotations, info.duration_s))
    dropped = find_dropped_annotations(annotations, info.duration_s)
    hidden = [Segment(annotation.start_s, annotation.end_s, str(annotation.label)) for annotation in dropped]
    span = LabelledSpan(str(recording), info.rate_hz, 0, info.duration_s, events)
    return AnnotationSet(file, span, hidden, proposals, version)


def _compute_version(file: Path | None, proposals: Proposals) -> str:
    digest = hashlib.sha256(ascii((file and file.name, proposals.rejected)).encode())
    digest.update(file.read_bytes() if file else b"")
    return digest.hexdigest()[:32]


def save_annotations(
    workspace: Workspace,
    recording: Path,
    version: str,
    events: Sequence[Segment],
    rejected: Sequence[Span] | None = None,
    hidden: Sequence[Segment] | None = None,
) -> None:
    """Replace a recording's events, and its `rejected` spans and `hidden` labels unless those are None.

    Raises:
        ConflictError: The annotations have changed since `version` was read.
    """
    events = sorted(events, key=lambda event: event.start_s)
    _validate_events(events, get_recording_info(recording).duration_s)
    with workspace.lock, feedback.use_listener(feedback.Collector()):
        previous = read_annotation_set(workspace, recording)
        _require_version(recording, version)
        hidden = previous.hidden if hidden is None else hidden
        if format_label_file(events, hidden) != format_label_file(previous.span.events, previous.hidden):
            _write_label_file(workspace, recording, previous, events, hidden)
        if rejected is not None and sorted(rejected) != previous.proposals.rejected:
            write_proposals(recording, replace(previous.proposals, rejected=sorted(rejected)))


def _validate_events(events: Sequence[Segment], duration_s: float) -> None:
    for event in events:
        is_forwards = 0 <= round(event.start_s, 6) < round(event.end_s, 6)
        if not is_forwards or event.start_s >= duration_s or event.end_s > duration_s + _END_TOLERANCE_S:
            raise InputError(
                f"An event runs from {event.start_s:g} s to {event.end_s:g} s. "
                f"It must run forwards, within the recording's {duration_s:g} s."
            )
    for first, second in pairwise(events):
        if second.start_s < first.end_s - TIME_RESOLUTION_S:
            raise InputError(f"The events at {first.start_s:g} s and {second.start_s:g} s overlap. Shorten one.")


def _require_version(recording: Path, version: str) -> None:
    if _compute_version(find_label_file(recording), read_proposals(recording)) != version:
        raise ConflictError(f"The labels of {recording} were changed elsewhere. Load them again, then save.")


def _write_label_file(
    workspace: Workspace, recording: Path, previous: AnnotationSet, events: Sequence[Segment], hidden: Sequence[Segment]
) -> None:
    """Write an Audacity file that takes precedence over any tool's export, which stays unchanged."""
    target = previous.file
    if not target or target.suffix.lower() != ".txt" or "selections" in target.name[len(recording.stem) :].lower():
        target = workspace.require_inside(choose_label_path(recording, ".txt"))
    previous_text = read_text(target) if target.exists() else ""
    content = format_label_file(events, hidden, previous_text)
    rewritten_text = format_label_file(previous.span.events, previous.hidden, previous_text).decode()
    is_reproducible = rewritten_text == previous_text.replace("\r\n", "\n")
    loses_band = content.count(b"\n\\") != previous_text.count("\n\\")
    with write_atomically(target) as temporary:
        temporary.write_bytes(content)
        if previous_text and (loses_band or not is_reproducible):
            target.copy(get_original_path(target))
        _require_version(recording, previous.version)
    if not content:
        # An empty file declares that the recording has no events, so it stays only to override an export.
        target.unlink()
        if find_label_file(recording):
            target.touch()


def add_side_file(
    workspace: Workspace, recording: Path, name: str, content: bytes, listed_name: str, *, labels_only: bool = False
) -> str:
    """Attach an uploaded file to `recording`, and return what it holds: ``labels``, ``proposals`` or ``other``.

    Args:
        workspace: The served directory.
        recording: The recording to which the file belongs.
        name: The file's name on the client.
        content: The file's bytes.
        listed_name: The recording's name in an export that covers several recordings.
        labels_only: Refuse a file that does not hold labels.
    """
    suffix = Path(name).suffix.lower()
    if suffix not in LABEL_SUFFIXES:
        raise InputError(f"{name} is not named like a label file, which ends in one of {', '.join(LABEL_SUFFIXES)}.")
    is_proposals = name.lower().endswith(_PROPOSALS_SUFFIX)
    with workspace.lock, stage_upload(name, _PROPOSALS_SUFFIX if is_proposals else suffix, content) as staged:
        if not is_proposals and is_label_text(read_text_head(staged)):
            if not read_labels(staged, listed_name, get_recording_info(recording).duration_s):
                raise InputError(f"{name} holds no labels.")
            replace_label_files(workspace, recording, [staged], listed_name)
            return "labels"
        if labels_only:
            raise InputError(f"{name} holds {'proposals' if is_proposals else 'notes or a log'}, not labels.")
        if is_proposals:
            uploaded = read_proposals(str(staged).removesuffix(_PROPOSALS_SUFFIX))
            workspace.require_inside(get_proposals_path(recording))
            rejected = sorted({*read_proposals(recording).rejected, *uploaded.rejected})
            write_proposals(recording, replace(uploaded, rejected=rejected))
            return "proposals"
        separate_shared_labels(recording)
        target = workspace.require_inside(recording.with_suffix(suffix))
        if target in find_label_files(recording):
            target.move(choose_label_path(recording, suffix))
        if os.path.lexists(target):
            raise ConflictError(f"There is already a file named {target}, and {name} holds no labels.")
        staged.copy(target)
        return "other"


@contextmanager
def stage_upload(name: str, suffix: str, content: bytes) -> Iterator[Path]:
    """Yield a temporary file with `content`. Errors call it `name`, and notes are discarded."""
    with tempfile.TemporaryDirectory() as directory, feedback.use_listener(feedback.Collector()):
        staged = Path(directory, f"upload{suffix}")
        staged.write_bytes(content)
        with rename_in_errors(staged, name):
            yield staged


@contextmanager
def rename_in_errors(path: Path, name: str) -> Iterator[None]:
    """Replace `path` by `name` in any `InputError` from the block."""
    try:
        yield
    except InputError as error:
        raise type(error)(replace_path(error.message, path, name)) from None


def replace_path(message: str, path: Path, name: str) -> Message:
    """Return `message` with `name` in place of `path`, and the same remedies."""
    parsed = Message(message)
    return Message(parsed.text.replace(str(path), name), *parsed.remedies)


def select_annotated_candidates(recordings: Sequence[Path]) -> list[Path]:
    """Return those of `recordings` that may have labels or proposals. Each directory is listed only once."""
    text_names = {
        directory: sorted(name for name in os.listdir(directory) if name.lower().endswith(LABEL_SUFFIXES))
        for directory in {recording.parent for recording in recordings}
    }

    def has_text_file(recording: Path) -> bool:
        names = text_names[recording.parent]
        index = bisect_left(names, recording.stem)
        return index < len(names) and names[index].startswith(recording.stem)

    return list(filter(has_text_file, recordings))


def list_label_names(workspace: Workspace, directory: Path) -> list[str]:
    """Return the labels in use among the recordings directly in `directory`."""
    names: set[str] = set()
    recordings = list(filter(is_recording, select_annotated_candidates(sorted(directory.iterdir()))))
    for recording in recordings[:_MAX_SEARCHED_RECORDINGS]:
        with suppress(InputError), feedback.use_listener(feedback.Collector()):
            file = find_label_file(recording)
            if file:
                names |= _read_label_names(workspace.require_inside(file), recording, get_version_tag(file))
    return sorted(names)


@lru_cache(4 * _MAX_SEARCHED_RECORDINGS)
def _read_label_names(file: Path, recording: Path, _version: str) -> frozenset[str]:
    return frozenset(event.label for event in read_labels(file, recording))


def relabel_proposals(recording: Path, labels: Mapping[Span, str]) -> None:
    """Set the label of each proposal whose span is in `labels`."""
    previous = read_proposals(recording)
    rows = [row | {"label": labels.get((row["start"], row["end"]), row["label"])} for row in previous.rows]
    if rows != previous.rows:
        write_proposals(recording, replace(previous, rows=rows))


def replace_proposals(workspace: Workspace, recording: Path, rows: Sequence[Row], until_s: float = math.inf) -> None:
    """Replace the proposals that start before `until_s`, and keep the rejections. The caller holds the lock."""
    workspace.require_inside(get_proposals_path(recording))
    previous = read_proposals(recording)
    later_rows = [row for row in previous.rows if row["start"] >= until_s]
    write_proposals(recording, replace(previous, rows=[*rows, *later_rows]))
