"""Finding a recording's label file, and reading it as ordered segments that do not overlap."""

import glob
import math
import os
import re
import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path

from machinear.core import InputError, Segment, feedback
from machinear.io.annotations.formats import Annotation, is_label_text, parse_annotations
from machinear.io.clips import END_TOLERANCE_S
from machinear.io.files import PathLike, read_text, read_text_head

LABEL_SUFFIXES = (".txt", ".textgrid", ".tsv", ".lab", ".csv", ".json")  # In order of precedence.
_NAME_AFTER_STEM = re.compile(r"(?:\.audacity|[._ -]labels?|\.table\.\d+\.selections|\.selections)?(\.\w+)")
_POINT_DURATION_S = 0.1  # The length that a point label gets.
_MAX_ROUNDING_OVERLAP_S = 0.0015  # Adjacent labels that are rounded to milliseconds may overlap by this much.


def find_label_file(recording: PathLike) -> Path | None:
    """Return the label file beside a recording, or None.

    For ``a.wav`` it is ``a`` or ``a.wav`` with one of `LABEL_SUFFIXES`, or a tool's name for it, such as
    ``a.Table.1.selections.txt``.
    """
    return next(filter(_is_label_file, find_label_candidates(recording)), None)


def find_label_files(recording: PathLike) -> list[Path]:
    """Return all label files of a recording, in order of precedence."""
    return list(filter(_is_label_file, find_label_candidates(recording)))


def find_label_candidates(recording: PathLike) -> list[Path]:
    """Return the files that are named like a recording's labels. They may also hold notes or a sensor log."""
    path = Path(recording)
    siblings = (sibling for sibling in path.parent.glob(glob.escape(path.stem) + "*") if sibling != path)
    ranked = [(rank_label_file(path, sibling), sibling) for sibling in siblings]
    return [sibling for _, sibling in sorted(item for item in ranked if item[0]) if sibling.is_file()]


def rank_label_file(recording: Path, candidate: Path) -> tuple[int, int] | None:
    """Return the sort key of `candidate` among a recording's label files, or None if its name is not such a file's."""
    if not candidate.name.startswith(recording.stem):
        return None
    name_after_stem = candidate.name[len(recording.stem) :].lower().removeprefix(recording.suffix.lower())
    match = _NAME_AFTER_STEM.fullmatch(name_after_stem)
    return (LABEL_SUFFIXES.index(match[1]), len(candidate.name)) if match and match[1] in LABEL_SUFFIXES else None


def _is_label_file(path: Path) -> bool:
    try:
        return is_label_text(read_text_head(path))
    except InputError:
        return True  # Reading it then reports the cause.


def read_labels(path: PathLike, recording: PathLike | None = None, duration_s: float = math.inf) -> list[Segment]:
    """Return the events in a label file of any supported format.

    Args:
        path: The label file.
        recording: The recording whose labels to return, if the file covers several.
        duration_s: The recording's length, against which the labels are checked.
    """
    return convert_to_segments(read_recording_annotations(path, recording), duration_s)


def read_annotations(path: PathLike) -> list[Annotation]:
    """Return all annotations in a label file."""
    return parse_annotations(read_text(path), os.fspath(path))


def read_recording_annotations(path: PathLike, recording: PathLike | None) -> list[Annotation]:
    """Return the annotations in a label file that belong to `recording`."""
    annotations = read_annotations(path)
    names = {annotation.recording for annotation in annotations if annotation.recording}
    if len(names) < 2:
        return annotations
    if recording is None:
        raise InputError(f"{path} covers {len(names)} recordings. Say which one is meant.")
    stem = Path(recording).stem
    matches = {name for name in names if stem.casefold() in list_stems(name)}
    matches = matches or {name for name in names if sanitize_stem(stem) in map(sanitize_stem, list_stems(name))}
    if not matches:
        raise InputError(f"{path} covers {len(names)} recordings, but {Path(recording).name} is not among them.")
    return [annotation for annotation in annotations if annotation.recording in matches]


def list_stems(name: str) -> list[str]:
    """Return the case-folded stem of a recording's `name` in an export, with and without Label Studio's prefix."""
    stem = os.path.splitext(re.split(r"[/\\]|\?d=", name)[-1])[0].casefold()
    return [stem, re.sub(r"^[0-9a-f]{8}-", "", stem)]


def sanitize_stem(stem: str) -> str:
    """Return a stem as Label Studio's upload stores it: spaces become ``_``, and most punctuation is removed."""
    return re.sub(r"[^-\w.]", "", unicodedata.normalize("NFC", stem.casefold().strip().replace(" ", "_")))


def convert_to_segments(annotations: Iterable[Annotation], duration_s: float = math.inf) -> list[Segment]:
    """Return annotations as ordered, disjoint events within `duration_s`. Each kind of correction gets a note."""
    events = _correct_annotations(_sort_unique(annotations), duration_s)
    return [Segment(event.start_s, event.end_s, str(event.label)) for event in events]


def find_dropped_annotations(annotations: Iterable[Annotation], duration_s: float = math.inf) -> list[Annotation]:
    """Return the annotations that `convert_to_segments` drops: points among spans, and spans inside others."""
    ordered = _sort_unique(annotations)
    with feedback.use_listener(feedback.Collector()):
        retained = {(event.location, event.label) for event in _correct_annotations(ordered, duration_s)}
    return [annotation for annotation in ordered if (annotation.location, annotation.label) not in retained]


def _sort_unique(annotations: Iterable[Annotation]) -> list[Annotation]:
    # Raven lists a selection once for each view and channel.
    unique = {(event.start_s, event.end_s, event.label): event for event in annotations if event.label is not None}
    return sorted(unique.values(), key=lambda event: (event.start_s, -event.end_s))


def _correct_annotations(events: list[Annotation], duration_s: float) -> list[Annotation]:
    return _resolve_overlaps(_clip_to_duration(_resolve_points(events), duration_s))


def _report_first(messages: Sequence[str]) -> None:
    if len(messages) > 1:
        feedback.note(f"{messages[0]} The same goes for {len(messages) - 1} more.")
    elif messages:
        feedback.note(messages[0])


def _resolve_points(events: list[Annotation]) -> list[Annotation]:
    """Drop point labels if there are spans too; otherwise extend them to short spans."""
    points = [event for event in events if event.end_s == event.start_s]
    if len(points) < len(events):
        _report_first([f"{point.location}: this label is a point in time, so it is left out." for point in points])
    else:
        message = f"this point in time is read as an event of up to {_POINT_DURATION_S} s."
        _report_first([f"{point.location}: {message}" for point in points])
        next_starts_s = [point.start_s for point in points[1:]] + [math.inf]
        events = [
            replace(point, end_s=min(point.start_s + _POINT_DURATION_S, next_start_s))
            for point, next_start_s in zip(points, next_starts_s)
        ]
    return [event for event in events if event.end_s > event.start_s]


def _clip_to_duration(events: list[Annotation], duration_s: float) -> list[Annotation]:
    messages = []
    for event in events:
        if event.start_s >= duration_s:
            raise InputError(
                f"{event.location}: the label starts at {event.start_s:g} s, past the end of the recording "
                f"({duration_s:g} s). Check that the times are seconds and belong to this recording."
            )
        if event.end_s > duration_s + END_TOLERANCE_S:
            messages.append(
                f"{event.location}: the label runs to {event.end_s:g} s, past the end, and is cut at {duration_s:g} s."
            )
    _report_first(messages)
    return [replace(event, end_s=duration_s) if event.end_s > duration_s else event for event in events]


def _resolve_overlaps(events: list[Annotation]) -> list[Annotation]:
    """Drop an event that lies inside the previous one, and split a partial overlap at its middle."""
    disjoint: list[Annotation] = []
    partial_messages = []
    nested_messages = []
    for event in events:
        if not disjoint or event.start_s >= disjoint[-1].end_s:
            disjoint.append(event)
            continue
        previous = disjoint[-1]
        prefix = f"{event.location}: the label overlaps {previous.location.rpartition(', ')[2]}"
        if event.end_s <= previous.end_s:
            nested_messages.append(f"{prefix} entirely, so it is left out.")
            continue
        overlap_s = previous.end_s - event.start_s
        if overlap_s > _MAX_ROUNDING_OVERLAP_S:
            partial_messages.append(f"{prefix} by {overlap_s:.3g} s, so each gets half.")
        middle_s = (max(event.start_s, previous.start_s) + previous.end_s) / 2
        disjoint[-1] = replace(previous, end_s=middle_s)
        disjoint.append(replace(event, start_s=middle_s))
    _report_first(partial_messages)
    _report_first(nested_messages)
    return disjoint
