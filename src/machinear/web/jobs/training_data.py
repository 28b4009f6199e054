"""Converting the directories, recordings or table that a user selects into a task's training data."""

import posixpath
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from machinear.core import InputError, Remedy, Row, classify_label, feedback, normalize_label, select_healthy_labels
from machinear.io.annotations.dataset import LabelledSpan
from machinear.io.annotations.files import find_label_file
from machinear.io.annotations.proposals import get_proposals_path
from machinear.io.clips import Clip
from machinear.tasks.detection.data import infer_directory_labels
from machinear.web.workspace.annotations import read_annotation_set, select_annotated_candidates
from machinear.web.workspace.directory import Workspace
from machinear.web.workspace.tables import read_table_clips

_ONE_CLASS_KINDS = ("detector", "cycle")  # These learn only normal sound, and are tested on faults.
_MAX_LISTED_CLASSES = 20  # In an error message.
_PROPOSAL_BIAS_WARNING = "Labels that were accepted from proposals tend to agree with the model, which flatters it."


@dataclass(frozen=True)
class Selection:
    """The data that a user selected for a `kind` of model. The fields are those of `routes.jobs.DataRequest`."""

    workspace: Workspace
    kind: str
    data: list[str]
    faulty: list[str]
    normal: list[str] | None
    table: str | None
    target: str | None
    classes_from: str | None

    def list_recordings(self) -> list[Path]:
        """Return every selected recording. This also validates the names."""
        if self.table:
            return list(dict.fromkeys(Path(str(clip.path)) for clip in read_table_clips(self.workspace, self.table)))
        return self.workspace.expand_recordings([*self.data, *self.faulty])


@dataclass(frozen=True)
class SoundClass:
    """A class and its recordings. `is_normal` is None if neither the user nor the names determine it."""

    name: str
    recordings: list[Path]
    is_normal: bool | None = None


class TrainingData(NamedTuple):
    """A task, its data, warnings for an evaluation on that data, and the recordings of known faults."""

    task: Any
    data: Any
    warnings: Sequence[str] = ()
    faults: Sequence[Path] = ()


def list_classes(selection: Selection) -> list[SoundClass]:
    """Return the classes that training would use; none for a kind that does not distinguish normal classes."""
    if selection.kind in _ONE_CLASS_KINDS:
        return _list_table_health_classes(selection) if selection.table else _list_health_classes(selection)
    if selection.kind != "classifier":
        return []
    if selection.table:
        recordings_by_label = _group_table_recordings(selection)
    else:
        recordings_by_label = _group_recordings((row["label"], row["path"]) for row in _make_classifier_rows(selection))
    label_kinds = set(map(classify_label, recordings_by_label))
    healthy = None
    if selection.normal is not None:
        healthy = set(selection.normal)
    elif "healthy" in label_kinds or label_kinds == {"faulty"}:
        healthy = _infer_healthy_labels(recordings_by_label)
    return _make_classes(recordings_by_label, healthy)


def load_training_data(task: Any, selection: Selection) -> TrainingData:
    if selection.table:
        read_table_clips(selection.workspace, selection.table)
        data = task.load(selection.workspace.resolve_name(selection.table))
        classes = list_classes(selection) if selection.kind in _ONE_CLASS_KINDS else []
        return TrainingData(task, data, faults=_list_faulty_recordings(classes))
    if selection.kind in _ONE_CLASS_KINDS:
        return _load_health_classes(task, _list_health_classes(selection))
    if selection.kind == "classifier":
        return TrainingData(task, task.load(_make_classifier_rows(selection)))
    if selection.kind != "segmenter":
        raise InputError(f"A {selection.kind} learns from a table that gives a number for each recording.")
    spans = _read_labelled_spans(selection, "Open one and label ten events, or start from Discover.")
    with feedback.use_listener(feedback.ProgressOnlyListener()):  # The page already shows which parts are used.
        parts = task.parts(spans)
    has_proposals = any(get_proposals_path(span.name).exists() for span in spans)
    return TrainingData(task, parts, [_PROPOSAL_BIAS_WARNING] if has_proposals else [])


def _group_recordings[Key](pairs: Iterable[tuple[Key, Path]]) -> dict[Key, list[Path]]:
    recordings_by_key = defaultdict(list)
    for key, recording in dict.fromkeys(pairs):
        recordings_by_key[key].append(recording)
    return recordings_by_key


def _make_classes(recordings_by_label: dict[str, list[Path]], healthy: set[str] | None) -> list[SoundClass]:
    return [
        SoundClass(label, recordings, None if healthy is None else label in healthy)
        for label, recordings in recordings_by_label.items()
    ]


def _infer_healthy_labels(labels: Iterable[str]) -> set[str] | None:
    """Return the labels whose names mean healthy, or None if the names are ambiguous."""
    if all(classify_label(label) == "faulty" for label in labels):
        return set()
    with suppress(InputError):
        return select_healthy_labels(labels)
    return None


def _group_table_recordings(selection: Selection) -> dict[str, list[Path]]:
    def get_label(clip: Clip) -> str:
        return normalize_label((clip.row or {}).get(selection.target or "label"))

    clips = read_table_clips(selection.workspace, str(selection.table))
    return _group_recordings((get_label(clip), Path(str(clip.path))) for clip in clips if get_label(clip))


def _list_table_health_classes(selection: Selection) -> list[SoundClass]:
    recordings_by_label = _group_table_recordings(selection)
    healthy = _infer_healthy_labels(recordings_by_label) if selection.normal is None else set(selection.normal)
    return _make_classes(recordings_by_label, healthy)


def _list_faulty_recordings(classes: list[SoundClass]) -> list[Path]:
    """Return the recordings that belong only to faulty classes."""
    other = {path for sound_class in classes if sound_class.is_normal is not False for path in sound_class.recordings}
    return [path for sound_class in classes for path in sound_class.recordings if path not in other]


def _list_health_classes(selection: Selection) -> list[SoundClass]:
    """Return the classes in the selected directories. Unless `normal` is set, each directory's names decide."""
    workspace = selection.workspace
    class_by_recording: dict[Path, tuple[str, bool | None]] = {}
    faults = {path: (name, False) for name in selection.faulty for path in workspace.expand_recordings([name])}
    for name in sorted(selection.data, key=len):  # A subdirectory overrides its parent.
        recordings = [path for path in workspace.expand_recordings([name]) if path not in faults]
        root = workspace.resolve_name(name)
        labels = [root.name]
        if root.is_dir():
            labels = [label or root.name for label in infer_directory_labels(recordings, root)]
        if selection.normal is not None:
            healthy: set[str] | None = set(selection.normal)
        elif set(labels) <= {root.name} and classify_label(root.name) != "faulty":
            healthy = set(labels)  # A directory that is selected as normal is so, unless it is named as a fault.
        else:
            healthy = _infer_healthy_labels(labels)
        for path, label in zip(recordings, labels):
            class_by_recording[path] = (label, None if healthy is None else label in healthy)
    class_by_recording.update(faults)
    groups = _group_recordings((key, path) for path, key in class_by_recording.items())
    return [SoundClass(label, paths, is_normal) for (label, is_normal), paths in groups.items()]


def _load_health_classes(task: Any, classes: list[SoundClass]) -> TrainingData:
    ambiguous = [sound_class.name for sound_class in classes if sound_class.is_normal is None]
    if ambiguous:
        raise InputError(
            f"The names do not say which sound is healthy: {', '.join(ambiguous[:_MAX_LISTED_CLASSES])}.",
            Remedy("Choose with {option}.", "--normal"),
        )
    normal = [sound_class.name for sound_class in classes if sound_class.is_normal]
    if not normal:
        raise InputError("None of this sound is normal, so there is nothing to learn. Choose a folder of normal sound.")
    normal_keys = {name.casefold() for name in normal}
    labels: dict[Path, str] = {}
    for sound_class in classes:
        # A directory of faults may have the same name as a normal directory elsewhere.
        is_name_taken = not sound_class.is_normal and sound_class.name.casefold() in normal_keys
        label = f"{sound_class.name} (faults)" if is_name_taken else sound_class.name
        labels |= dict.fromkeys(sound_class.recordings, label)
    task = replace(task, normal=normal)
    return TrainingData(task, task.load(list(labels), list(labels.values())), faults=_list_faulty_recordings(classes))


def _make_classifier_rows(selection: Selection) -> list[Row]:
    """Return a classifier's table, with a class for each directory or for each label of an event.

    By default label files are used if a single directory is selected and most of its recordings have one.
    """
    classes = [] if selection.classes_from == "labels" else _list_directory_classes(selection.workspace, selection.data)
    if classes and selection.classes_from is None and len(selection.data) == 1:
        recordings = selection.workspace.expand_recordings(selection.data)
        labelled_count = sum(bool(find_label_file(path)) for path in select_annotated_candidates(recordings))
        if 2 * labelled_count > len(recordings):
            classes = []
    if classes:
        return [{"path": path, "label": sound_class.name} for sound_class in classes for path in sound_class.recordings]
    if selection.classes_from == "directories":
        raise InputError("There is no folder for each of two or more classes here.")
    return [
        {"path": Path(span.name), "start": event.start_s, "end": event.end_s, "label": event.label}
        for span in _read_labelled_spans(selection, "Choose a folder for each of two or more classes.")
        for event in span.events
    ]


def _list_directory_classes(workspace: Workspace, names: Sequence[str]) -> list[SoundClass]:
    """Return a class for each of several directories, or for those at the first level of one that has several.

    A directory that is selected with one of its subdirectories is no class. Equal names are qualified by their paths.
    """
    if not all(workspace.resolve_name(name).is_dir() for name in names):
        return []
    selected = [name for name in dict.fromkeys(names) if not any(_is_within(other, name) for other in names)]
    while len(selected) == 1:
        root = workspace.resolve_name(selected[0])
        relative_paths = (path.relative_to(root) for path in workspace.expand_recordings(selected))
        subdirectories = dict.fromkeys(root / path.parts[0] for path in relative_paths if len(path.parts) > 1)
        selected = list(map(workspace.get_relative_name, subdirectories))
    labels = [posixpath.basename(name) for name in selected]
    if len({normalize_label(label).casefold() for label in labels}) < len(labels):
        common_path = posixpath.commonpath(selected)
        labels = [name[len(common_path) :].lstrip("/") for name in selected]
    return [SoundClass(label, workspace.expand_recordings([name])) for label, name in zip(labels, selected)]


def _is_within(name: str, ancestor: str) -> bool:
    return name != ancestor and (not ancestor or name.startswith(f"{ancestor}/"))


def _read_labelled_spans(selection: Selection, advice: str) -> list[LabelledSpan]:
    spans = []
    recordings = select_annotated_candidates(selection.workspace.expand_recordings(selection.data))
    for recording in feedback.track_progress(recordings, "Reading labels", len(recordings)):
        try:
            if find_label_file(recording) or get_proposals_path(recording).exists():
                annotations = read_annotation_set(selection.workspace, recording)
                if annotations.has_user_input:
                    spans.append(annotations.span)
        except InputError as error:
            feedback.report_failure(error)
    if not any(span.events for span in spans):
        raise InputError(f"These recordings have no labels yet. {advice}")
    return spans
