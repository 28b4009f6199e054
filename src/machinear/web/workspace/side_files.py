"""A recording and its side files as one unit: labels, copies of original labels, proposals, logs and notes."""

import glob
import os
import re
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, pairwise
from pathlib import Path

from machinear.core import InputError, Segment
from machinear.io.annotations.files import (
    find_label_candidates,
    find_label_files,
    rank_label_file,
    read_annotations,
    read_recording_annotations,
)
from machinear.io.annotations.proposals import get_proposals_path, read_proposals, write_proposals
from machinear.io.clips import is_recording
from machinear.io.files import write_atomically
from machinear.io.loggers import is_logger_file
from machinear.io.tables import format_audacity_label
from machinear.web.workspace.directory import (
    ConflictError,
    Workspace,
    find_conflict,
    require_no_conflict,
    select_recordings,
)

# In an Audacity file, a label's frequency range is on the next line, which starts with a backslash.
_LABEL_WITH_BAND = re.compile(r"^([\d.]+\t[\d.]+)\t.*\n(\\\t.*?)\r?$", re.MULTILINE)


def list_side_files(recording: Path) -> list[Path]:
    """Return the existing files that belong to `recording`."""
    is_media = not is_logger_file(recording.name)
    files = [file for file in find_label_candidates(recording) if is_media or not is_recording(file)]
    originals = recording.parent.glob(f"{glob.escape(recording.stem)}*.original*")
    files += [file for file in originals if rank_label_file(recording, file.with_suffix(""))]
    proposals_file = get_proposals_path(recording)
    return [*files, proposals_file] if proposals_file.exists() else files


def find_other_formats(recording: Path) -> list[Path]:
    """Return the other recordings with the stem of `recording`, to which ``STEM.txt`` would also apply."""
    siblings = (
        path for path in recording.parent.glob(f"{glob.escape(recording.stem)}.*") if path.stem == recording.stem
    )
    return [path for path in select_recordings({recording, *siblings}) if path != recording]


def rename_recording(workspace: Workspace, recording: Path, new_name: str) -> None:
    """Move a recording with its side files and its ID. No file is replaced."""
    target = workspace.resolve_name(new_name)
    if target.suffix.lower() != recording.suffix.lower():
        raise InputError(f"The new name must also end in {recording.suffix}.")
    require_no_conflict(_find_move_conflict(recording, target))
    if target != recording:
        recording_id = workspace.get_recording_id(recording)
        move_recording(workspace, recording, target)
        workspace.assign_recording_id(recording_id, target)


def add_recording(workspace: Workspace, source: Path, target: Path, recording_id: str) -> Path:
    """Move a recording and its side files to `target`, and return its path.

    The name gets a number if the recording would replace a file, or share or inherit side files.
    """
    numbered = (target.with_stem(f"{target.stem} ({number})") if number > 1 else target for number in count(1))
    path = next(path for path in numbered if not _find_move_conflict(source, path))
    move_recording(workspace, source, path)
    workspace.assign_recording_id(recording_id, path)
    return path


def move_recording(workspace: Workspace, source: Path, target: Path) -> None:
    """Move a recording and its side files. Those that it shares with a recording in another format are copied."""
    shared = {file for other in find_other_formats(source) for file in list_side_files(other)}
    targets = _map_side_files(source, target)
    for file in [*targets, *targets.values()]:
        workspace.require_inside(file)
    proposals = None
    with suppress(InputError):  # An invalid file is moved unchanged.
        proposals = read_proposals(source)
    target.parent.mkdir(parents=True, exist_ok=True)
    source.move(target)
    for file, new_file in targets.items():
        if file in shared:
            file.copy(new_file, preserve_metadata=True)
        else:
            file.move(new_file)
    if proposals and get_proposals_path(target).exists():
        write_proposals(target, proposals)  # Each row names the recording.
    extract_exported_labels(target, source.name)


def _map_side_files(source: Path, target: Path) -> dict[Path, Path]:
    stem_length = len(source.stem)
    return {file: target.with_name(target.stem + file.name[stem_length:]) for file in list_side_files(source)}


def _find_move_conflict(source: Path, target: Path) -> Path | None:
    targets = _map_side_files(source, target)
    inherited = [*find_label_files(target), get_proposals_path(target)]
    return find_conflict([target, *find_other_formats(target), *targets.values(), *inherited], [source, *targets])


def extract_exported_labels(recording: Path, listed_name: str) -> None:
    """Convert label files that cover several recordings, and list this one as `listed_name`, to Audacity files.

    Such an export selects labels by name, so it cannot serve a renamed recording. It is kept as ``.original``.
    """
    if Path(listed_name).stem == recording.stem:
        return
    for rank, file in enumerate(find_label_files(recording)):
        with suppress(InputError):  # An invalid file is left unchanged.
            if len({annotation.recording for annotation in read_annotations(file) if annotation.recording}) < 2:
                continue
            annotations = read_recording_annotations(file, listed_name)
            file.move(get_original_path(file))
            if rank == 0:
                lines = (format_audacity_label(a.start_s, a.end_s, a.label) for a in annotations if a.label is not None)
                with write_atomically(choose_label_path(recording, ".txt")) as temporary:
                    temporary.write_bytes("".join(lines).encode(errors="replace"))


def separate_shared_labels(recording: Path) -> None:
    """Replace each label file that recordings in several formats share by a copy for each of them."""
    others = find_other_formats(recording)
    for file in find_label_files(recording):
        owners = [other for other in others if rank_label_file(other, file)]
        if owners:
            for owner in [recording, *owners]:
                file.copy(choose_label_path(owner, file.suffix))
            file.unlink()


def choose_label_path(recording: Path, suffix: str) -> Path:
    """Return an unused path for a label file of `recording` that applies to no other recording."""
    stem = recording.name if find_other_formats(recording) else recording.stem
    paths = [recording.with_name(f"{stem}{infix}{suffix}") for infix in ("", ".labels", "_labels", "-labels")]
    for path in paths:
        if not os.path.lexists(path):
            return path
    raise ConflictError(f"Every name for the labels of {recording} is taken. Rename {paths[0]}.")


def get_original_path(label_file: Path) -> Path:
    """Return an unused path for a copy of `label_file`."""
    paths = (label_file.with_name(f"{label_file.name}.original{number or ''}") for number in count())
    return next(path for path in paths if not os.path.lexists(path))


def format_label_file(events: Sequence[Segment], hidden: Sequence[Segment] = (), previous_text: str = "") -> bytes:
    """Return the content of an Audacity label file.

    Args:
        events: Disjoint events, in order.
        hidden: Points and nested labels. One that no event covers is read back as an event.
        previous_text: The file's current content. A label with unchanged times keeps its frequency range.
    """
    bands = {times: f"{band}\n" for times, band in _LABEL_WITH_BAND.findall(previous_text)}
    edges_s = [edge_s for event in events for edge_s in (event.start_s, event.end_s)]
    lines = []
    for label in sorted([*events, *_split_at_edges(hidden, edges_s)], key=lambda label: label.start_s):
        line = format_audacity_label(label.start_s, label.end_s, label.label)
        lines += [line, bands.get(line.rpartition("\t")[0], "")]
    return "".join(lines).encode(errors="replace")


def _split_at_edges(labels: Sequence[Segment], edges_s: list[float]) -> Iterator[Segment]:
    """Split `labels` at the events' edges, because the reader halves a partial overlap and would move the event."""
    for label in labels:
        cuts_s = edges_s[bisect_right(edges_s, label.start_s) : bisect_left(edges_s, label.end_s)]
        for start_s, end_s in pairwise([label.start_s, *dict.fromkeys(cuts_s), label.end_s]):
            yield Segment(start_s, end_s, label.label)
