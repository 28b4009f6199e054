"""Deciding which clips are normal, when the data also holds faults."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from machinear.core import (
    UNKNOWN,
    Array,
    InputError,
    Remedy,
    classify_label,
    contains_fault_name,
    feedback,
    is_recording_id,
    normalize_label,
    select_healthy_labels,
)
from machinear.io.clips import Clip
from machinear.io.files import PathLike
from machinear.tasks.datasets import check_one_per_clip, get_column, normalize_labels, resolve_groups, to_clips
from machinear.tasks.detection.base import ANOMALOUS, NORMAL

DIAGNOSED_DIRECTORY = "diagnosed"
"""Where the web app keeps recordings that were only diagnosed. Nobody has said that they are normal."""

NO_LABEL = "(no label)"
_DCASE_LABEL = re.compile(r"(?:^|_)(normal|anomaly)_(?:id_)?\d")
_NUMBERING = re.compile(r"^[\W\d_]+|[\W\d_]+$")
_NON_VERDICT_COLUMNS = ("path", "start", "end", "score", "time", "rpm", "nearest", "change", "fold")
_VERDICT_HEADING = re.compile(r"(?i)verdict|result|outcome|condition|quality|target|truth|y")
_MAX_CLASS_COUNT = 30  # A column with more values is a measurement or an identifier.
_MAX_LISTED_LABELS = 8


@dataclass(frozen=True)
class HealthData:
    """Clips, and for each its label ("" if it has none), its group, and whether it is a fault.

    Attributes:
        directories: The inputs that are directories.
    """

    clips: list[Clip]
    labels: list[str]
    groups: list[str]
    faulty: Array
    directories: tuple[Path, ...] = ()

    def select_normal(self) -> tuple[list[Clip], list[str]]:
        """Return the normal clips and their groups, with a note on the others."""
        if self.faulty.any():
            names = ", ".join(list(self.count_labels(is_faulty=True))[:_MAX_LISTED_LABELS])
            feedback.note(
                f"{self.faulty.sum()} of {len(self.clips)} clips are not labelled normal, and are left out: {names}."
            )
        indices = np.flatnonzero(~self.faulty)
        return [self.clips[index] for index in indices], [self.groups[index] for index in indices]

    def group_faults(self) -> dict[str, list[Clip]]:
        """Return the faulty clips by label."""
        clips_by_label: dict[str, list[Clip]] = {}
        for index in np.flatnonzero(self.faulty):
            clips_by_label.setdefault(self.labels[index] or NO_LABEL, []).append(self.clips[index])
        return clips_by_label

    def count_labels(self, is_faulty: bool) -> dict[str, int]:
        """Return the number of faulty clips, or of normal clips, that have each label."""
        labels = (label or NO_LABEL for label, faulty in zip(self.labels, self.faulty) if faulty == is_faulty)
        return dict(Counter(labels).most_common())


def load_labelled_clips(
    X: Any,
    y: Any = None,
    groups: Any = None,
    normal: list[str] | None = None,
    rate_hz: int | None = None,
    target: str = "label",
) -> HealthData:
    """Separate faults from normal sound by `y`, by a table's `target` column, or by directory and file names."""
    inputs = list(X) if isinstance(X, list | tuple) or (hasattr(X, "iloc") and X.ndim == 1) else [X]
    directories = tuple(Path(item) for item in inputs if isinstance(item, str | os.PathLike) and os.path.isdir(item))
    clips: list[Clip] = []
    names: list[Any] = []
    roots: dict[int, Path | None] = {}  # The input directory of each clip that its path must label.
    for item in inputs:
        item_clips = to_clips(item if item is X else [item], rate_hz)
        root = Path(item) if isinstance(item, str | os.PathLike) and Path(item) in directories else None
        item_names = get_column(item_clips, target)
        if target == "label" and y is None and not any(normalize_labels(item_names)):
            item_names = _find_verdict_column(item_clips, normal) or item_names
        is_unlabelled = not any(normalize_labels(item_names))
        for index, clip in enumerate(item_clips, len(clips)):
            if clip.path and (clip.row is None or is_unlabelled):
                roots[index] = root
        clips += item_clips
        names += item_names
    if y is not None:
        labels = _convert_to_labels(check_one_per_clip(y, clips, "labels"), normal)
    else:
        if target != "label" and all(name is None for name in names):
            columns = ", ".join(str(key) for clip in clips[:1] for key in clip.row or ()) or "none"
            raise InputError(f"No row has a value under {target!r}. The table's columns are: {columns}.")
        path_labels = _infer_path_labels([(str(clips[index].path), root) for index, root in roots.items()], normal)
        for index, name in zip(roots, path_labels):
            names[index] = name
        labels = normalize_labels(names)
    healthy = select_healthy_labels(labels, normal)
    is_faulty = np.array([label not in healthy for label in labels], bool)
    return HealthData(clips, labels, resolve_groups(clips, groups), is_faulty, directories)


def is_normal(y: Any, normal: list[str] | None = None) -> Array:
    """Return the mask of the labels in `y` that mean normal."""
    labels = _convert_to_labels(list(y), normal)
    healthy = select_healthy_labels(labels, normal)
    return np.array([label in healthy for label in labels])


def infer_directory_labels(paths: Iterable[PathLike], root: PathLike, normal: list[str] | None = None) -> list[str]:
    """Return the label of each recording below the directory `root`, as `load_labelled_clips` reads it."""
    return _infer_path_labels([(os.fspath(path), Path(root)) for path in paths], normal)


def _fold_case(name: object) -> str:
    return normalize_label(name).casefold()


def _indicates_health(name: str) -> bool:
    """Return whether `name` says healthy or faulty, or contains a word for a fault."""
    return classify_label(name) == "healthy" or classify_label(name) == "faulty" or contains_fault_name(name)


def _find_verdict_column(clips: list[Clip], normal: list[str] | None) -> list[str] | None:
    """Return the values of the one column that separates faults from healthy sound, whatever its heading."""
    normal_keys = set(map(_fold_case, normal or ()))
    candidates = {}
    for heading in dict.fromkeys(key for clip in clips for key in clip.row or () if key not in _NON_VERDICT_COLUMNS):
        values = normalize_labels(get_column(clips, heading))
        keys = {value.casefold() for value in values}
        if len(keys) > _MAX_CLASS_COUNT:
            continue
        kinds = set(map(classify_label, keys))
        is_suggestive = _indicates_health(str(heading)) or bool(_VERDICT_HEADING.fullmatch(str(heading)))
        is_suggestive = is_suggestive or ("healthy" in kinds and heading not in ("state", "group"))
        is_verdict = any(map(contains_fault_name, keys)) or "faulty" in kinds or (is_suggestive and len(keys) > 1)
        if (normal_keys & keys) if normal_keys else is_verdict:
            candidates[heading] = values
    if len(candidates) > 1 or (not normal_keys and any("" in values for values in candidates.values())):
        raise InputError(
            f"The table has no 'label' column, but {' and '.join(map(repr, candidates))} may tell faults "
            "from healthy sound.",
            Remedy("Choose the column with {option}.", "--target"),
            Remedy("Name its healthy values with {option}.", "--normal"),
        )
    for heading, values in candidates.items():
        feedback.note(f"The table has no 'label' column, so {heading!r} says which sound is healthy.")
        return values
    return None


def _convert_to_labels(y: list[Any], normal: list[str] | None) -> list[str]:
    kind = np.asarray(y).dtype.kind
    if normal or kind not in "biuf":
        return normalize_labels(y)
    if kind == "b" or not np.isin(y, [1, -1]).all():
        raise InputError(
            "y must be 1 for normal and -1 for a fault, or words. For other codes, name one with `normal`."
        )
    return [NORMAL if value == 1 else ANOMALOUS for value in y]


def _infer_path_labels(recordings: Sequence[tuple[str, Path | None]], normal: list[str] | None) -> list[str]:
    """Label each path, with its input directory or None, by the name that says most about its health."""
    normal_keys = set(map(_fold_case, normal or ()))

    def is_informative(name: str) -> bool:
        return _fold_case(name) in normal_keys or _indicates_health(name)

    def get_stem(path: str) -> str:
        stem = Path(path).stem
        dcase_match = _DCASE_LABEL.search(stem)
        if dcase_match:
            return dcase_match[1]
        return stem if stem.casefold() in normal_keys else _NUMBERING.sub("", stem)

    stems = [get_stem(path) for path, _ in recordings]
    parents = {Path(path).parent for path, _ in recordings}
    loose_parents = {Path(path).parent for path, root in recordings if root is None}
    has_several_roots = len({root for _, root in recordings}) > 1
    uses_parents = len(loose_parents) > 1 and any(is_informative(parent.name) for parent in loose_parents)
    # Several stems that are each numbered, as H_1, H_2, IR_1 and IR_2, are classes too.
    stem_counts = Counter(map(get_stem, {path for path, root in recordings if root}))
    class_counts = [count for stem, count in stem_counts.items() if not is_recording_id(stem)]
    has_numbered_classes = len(class_counts) > 1 and min(class_counts) > 1 and len(parents) == 1
    uses_stems = has_numbered_classes or any(map(is_informative, set(stems)))
    # Directories named only 0 and 1 are more likely class codes than counters.
    has_class_codes = {parent.name for parent in parents} == {"0", "1"}

    labels = []
    for (path, root), stem in zip(recordings, stems):
        subdirectories: tuple[str, ...] = ()
        if root is None:
            names = [Path(path).parent.name] if uses_parents else []
        else:
            root = Path(os.path.abspath(root))
            subdirectories = Path(os.path.abspath(path)).relative_to(root).parts[:-1]
            is_named = classify_label(root.name) in ("healthy", "faulty") or _fold_case(root.name) in normal_keys
            names = [root.name, *subdirectories] if has_several_roots or is_named else list(subdirectories)
        if uses_stems:
            names.append(stem)
        names = [name for name in names if is_informative(name) or not is_recording_id(name)]
        # The deepest name decides, but a file in a directory of faults is not cleared by its own name.
        faults = [
            name for name in names[-2:] if classify_label(name) == "faulty" and name.casefold() not in normal_keys
        ]
        chosen = [name for name in names if _fold_case(name) in normal_keys]
        exact = [name for name in names if classify_label(name) in ("healthy", "faulty")]
        decisive = (faults if uses_stems else []) or chosen or exact
        if DIAGNOSED_DIRECTORY in subdirectories:
            labels.append(UNKNOWN)
        elif decisive:
            labels.append(decisive[-1])
        else:
            labels.append("/".join(names) or (Path(path).parent.name if has_class_codes else ""))
    return labels
