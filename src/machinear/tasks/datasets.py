"""Conversion of a task's inputs to clips, labels and groups."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from machinear.core import OUTLIER, UNKNOWN, InputError, feedback, normalize_label
from machinear.core.errors import Remedy
from machinear.io.clips import MAX_ARRAY_CHANNELS, Clip, resolve_clips
from machinear.io.tables.cells import unify_spellings

_NUMERIC_KINDS = "iuf"


@dataclass(frozen=True)
class LabelledClips:
    """Clips, with one label and one group for each. `cache` lets recipes share decoded pieces and features."""

    clips: list[Clip]
    labels: list[str]
    groups: list[str]
    cache: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)


def load_labelled_clips(
    X: Any, y: Any = None, groups: Any = None, *, target: str = "label", rate_hz: int | None = None
) -> LabelledClips:
    """Pair the clips in `X` with their labels, and drop the clips that have none.

    Args:
        X: Recordings, directories, tables or arrays.
        y: One label for each clip. The default is a table's `target` column, or the name of the clip's directory.
        groups: One group for each clip. The default is a table's `group` column.
        target: The name of the label column.
        rate_hz: The sample rate of arrays.
    """
    if y is not None:
        clips = to_clips(X, rate_hz)
        values = check_one_per_clip(y, clips, "labels")
        missing_count = sum(map(_is_null, values))
        if missing_count:
            raise InputError(f"{missing_count} of the labels are missing. Leave those clips out.")
        return LabelledClips(clips, list(map(str, values)), resolve_groups(clips, groups))
    clips = []
    values = []
    for item in to_input_list(X):
        item_clips = resolve_clips(item, rate_hz)
        is_table = item_clips and item_clips[0].row is not None
        clips += item_clips
        values += get_column(item_clips, target) if is_table else _get_directory_labels(item, item_clips)
    if target == "cluster":
        values = [None if value in (OUTLIER, UNKNOWN) else value for value in values]
    labels = normalize_labels(values)
    if not any(labels):
        _raise_no_labels(clips, target)
    if "" in labels:
        feedback.note(f"{labels.count('')} of {len(labels)} clips have no {target} or class folder, and are left out.")
    entries = [entry for entry in zip(clips, labels, resolve_groups(clips, groups)) if entry[1]]
    return LabelledClips(*map(list, zip(*entries)))


def _raise_no_labels(clips: list[Clip], target: str) -> NoReturn:
    if not (clips and clips[0].row):
        raise InputError(
            "There are no labelled recordings. Give a folder for each class, or a table with path and label."
        )
    raise InputError(
        f"No row has a value under {target!r}. The table's columns are: {', '.join(clips[0].row)}.",
        Remedy("Choose one with {option}.", "--target"),
    )


def _get_directory_labels(source: Any, clips: list[Clip]) -> list[str]:
    """Label each recording with its subdirectory of `source`, or with `source` if that has no subdirectories."""
    if not isinstance(source, str | os.PathLike):
        raise InputError("Arrays of samples need labels: pass y.")
    root = Path(os.path.abspath(source))
    if not root.is_dir():
        return [root.stem]
    relative_parts = [Path(str(clip.path)).relative_to(root).parts for clip in clips]
    if all(len(parts) == 1 for parts in relative_parts):
        return [root.name] * len(clips)
    return [parts[0] if len(parts) > 1 else "" for parts in relative_parts]


def to_clips(X: Any, rate_hz: int | None) -> list[Clip]:
    """Return the clips of scikit-learn's `X`. Each row of a matrix is a clip, unless it is ``(frames, channels)``."""
    if hasattr(X, "columns") and "path" not in X.columns and X.to_numpy().dtype.kind in _NUMERIC_KINDS:
        X = X.to_numpy()
    is_matrix = isinstance(X, np.ndarray) and X.ndim > 1 and X.dtype.kind in _NUMERIC_KINDS
    is_recording = is_matrix and X.ndim == 2 and X.shape[1] < len(X) and X.shape[1] <= MAX_ARRAY_CHANNELS
    return resolve_clips(list(X) if is_matrix and not is_recording else X, rate_hz)


def to_input_list(X: Any) -> list[Any]:
    """Return the items of a list, or of a series or array of paths. Any other value is one item."""
    is_path_array = getattr(X, "ndim", 0) == 1 and X.dtype.kind not in _NUMERIC_KINDS
    return list(X) if is_path_array or isinstance(X, list | tuple | Iterator) else [X]


def resolve_groups(clips: list[Clip], groups: Sequence[Any] | None) -> list[str]:
    """Return each clip's group. If only some clips have one, each other recording is a separate group."""
    values = get_column(clips, "group") if groups is None else check_one_per_clip(groups, clips, "groups")
    names = normalize_labels(values)
    if not any(names):
        return names
    # The NUL prefix cannot collide with a group name from a table.
    return [name or f"\0{clip.path}" for name, clip in zip(names, clips)]


def check_one_per_clip(values: Any, clips: list[Clip], description: str) -> list[Any]:
    """Return `values` as a list, or raise `InputError` unless there is one for each clip."""
    is_column = getattr(values, "shape", ())[1:] == (1,)
    values = list(np.ravel(values) if is_column else values)
    if len(values) != len(clips):
        raise InputError(f"There are {len(clips)} clips but {len(values)} {description}. Give one for each clip.")
    return values


def get_column(clips: list[Clip], name: str) -> list[Any]:
    """Return each clip's value in the table column `name`, matched without case, or None."""

    def get_cell(row: dict[str, Any]) -> Any:
        if name in row:
            return row[name]
        return next((value for key, value in row.items() if str(key).casefold() == name.casefold()), None)

    return [get_cell(clip.row or {}) for clip in clips]


def normalize_labels(values: list[Any]) -> list[str]:
    """Return cells as text, with one spelling for those that differ only in case or in number format."""
    return unify_spellings(["" if _is_null(value) else normalize_label(value) for value in values])


def _is_null(value: Any) -> bool:
    """Return whether `value` is the missing value of Python, NumPy or pandas."""
    return not isinstance(value, str) and str(value) in ("None", "nan", "<NA>", "NaT")
