"""Cross-validation folds that keep related pieces together."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from numbers import Integral
from typing import Any, Literal

import numpy as np

from machinear.core import Array, InputError, feedback
from machinear.io.clips import Clip, make_natural_sort_key
from machinear.tasks.datasets import get_column, normalize_labels

FOLD_COUNT = 5
"""The default number of folds, so that each model trains on about 80% of the data."""

type SplitUnit = Literal["groups", "recordings", "blocks in time", "random pieces", "fold column", "cv"]


@dataclass(frozen=True, eq=False)
class Split:
    """An assignment of items (clips or pieces) to folds.

    Attributes:
        unit: What is held out together, or the source of folds that the user chose.
        fold: Each item's fold number, ``(items,)``.
        member: The group, recording or block of each item, ``(items,)``. Items of one member are correlated.
        fold_names: The user's name for each fold number, if any.
        masks: Explicit train and test masks, ``(items, folds, 2)``, for folds that need not be a partition.
        warnings: Reasons to distrust the split.
    """

    unit: SplitUnit
    fold: Array
    member: Array
    fold_names: tuple[str, ...] = ()
    masks: Array | None = None
    warnings: tuple[str, ...] = ()

    def iter_folds(self) -> Iterator[tuple[str | int, Array, Array]]:
        """Yield ``(name, train_mask, test_mask)`` for each fold that has both training and test items."""
        numbers = sorted(set(self.fold.tolist())) if self.masks is None else range(self.masks.shape[1])
        for number in numbers:
            if self.masks is None:
                test_mask = self.fold == number
                train_mask = ~test_mask
            else:
                train_mask, test_mask = self.masks[:, number].T
            if train_mask.any() and test_mask.any():
                yield self.fold_names[number] if self.fold_names else number, train_mask, test_mask

    def __iter__(self) -> Iterator[tuple[Array, Array]]:
        """Yield ``(train_mask, test_mask)`` for each of `iter_folds`."""
        return ((train_mask, test_mask) for _, train_mask, test_mask in self.iter_folds())

    def select(self, indices: Any) -> Split:
        """Return the split of the items at `indices`, which may be a mask and may repeat items."""
        masks = None if self.masks is None else self.masks[indices]
        return replace(self, fold=self.fold[indices], member=self.member[indices], masks=masks)

    def describe(self) -> str:
        """Return a phrase to follow "Held out"."""
        fold_count = len(set(self.fold.tolist())) if self.masks is None else self.masks.shape[1]
        if self.unit == "fold column":
            return f"the {fold_count} folds of the table's fold column"
        if self.unit == "cv":
            return f"the {fold_count} folds given as cv"
        prefix = "whole " if self.unit in ("groups", "recordings") else ""
        return f"{prefix}{self.unit} ({len(set(self.member.tolist()))}, in {fold_count} folds)"


def factorize(values: Iterable[Any]) -> Array:
    """Return an integer code for each value. Codes count from 0 in order of first appearance."""
    codes: dict[Any, int] = {}
    return np.array([codes.setdefault(value, len(codes)) for value in values], int)


def make_grouped_split(labels: Array, groups: Array, recordings: Array, fold_count: int = FOLD_COUNT) -> Split:
    """Hold out the largest unit that leaves most classes on both sides: groups, recordings or blocks in time.

    Args:
        labels, groups, recordings: Integer codes, ``(items,)``, with items in time order.
        fold_count: The maximum number of folds.
    """
    if _can_hold_out(labels, groups):
        return Split("groups", _assign_balanced_folds(labels, groups, fold_count), groups)
    if _can_hold_out(labels, recordings):
        # Consecutive files are often cut from one take, so they share a fold.
        _, first_indices, member = np.unique(recordings, return_index=True, return_inverse=True)
        return Split("recordings", _assign_consecutive_folds(labels[first_indices], fold_count)[member], member)
    return make_time_block_split(labels, fold_count)


def make_time_block_split(series: Array, fold_count: int = FOLD_COUNT) -> Split:
    """Cut the items of each value in `series` (a class or a group) into consecutive blocks, one for each fold."""
    fold = _assign_consecutive_folds(series, fold_count)
    return Split("blocks in time", fold, factorize(zip(series, fold)))


def make_random_split(labels: Array, seed: int) -> Split:
    """Assign items to folds at random, stratified by `labels`."""
    order = np.random.default_rng(seed).permutation(len(labels))
    fold = _assign_consecutive_folds(labels[order], FOLD_COUNT)[np.argsort(order)]
    return Split("random pieces", fold, np.arange(len(labels)))


def make_requested_split(clips: list[Clip], labels: Any, groups: Sequence[str], cv: Any = None) -> Split | None:
    """Return the split of `clips` that the user chose, or None if the task should choose.

    Args:
        clips: Their table rows may have a `fold` column, which applies if `cv` is None.
        labels: One class or value for each clip.
        groups: One group for each clip; all empty if there are none.
        cv: A number of grouped folds, a scikit-learn splitter, or ``(train, test)`` pairs of clip indices.
    """
    recordings = factorize(clip.source for clip in clips)
    has_groups = any(groups)
    member = factorize(groups) if has_groups else recordings
    if isinstance(cv, Integral):
        if int(cv) < 2:
            raise InputError(f"cv must be at least 2, got {cv}.")
        strata = np.zeros(len(clips), int) if np.asarray(labels).dtype.kind == "f" else factorize(labels)
        return make_grouped_split(strata, factorize(groups), recordings, int(cv))
    if cv is None:
        split = _read_fold_column(clips, member)
    else:
        masks = _compute_cv_masks(cv, np.asarray(labels), np.asarray(groups) if has_groups else None)
        split = Split("cv", masks[:, :, 1].argmax(axis=1), member, masks=masks)
    if split and has_groups and any(set(member[train]) & set(member[test]) for train, test in split):
        warning = "The chosen folds put clips of one group in both training and test, so the figures are optimistic."
        return replace(split, warnings=(warning,))
    return split


def _read_fold_column(clips: list[Clip], member: Array) -> Split | None:
    cells = normalize_labels(get_column(clips, "fold"))
    if not any(cells):
        return None
    if "" in cells:
        raise InputError(
            f"{cells.count('')} of {len(cells)} clips have no value in the fold column. "
            "Give each clip a fold, or remove the column."
        )
    names = sorted(set(cells), key=make_natural_sort_key)
    if len(names) == 1:
        feedback.note(f"The fold column is not used, because its only value is {names[0]!r}.")
        return None
    numbers = {name: number for number, name in enumerate(names)}
    return Split("fold column", np.array([numbers[cell] for cell in cells]), member, tuple(names))


def _compute_cv_masks(cv: Any, labels: Array, groups: Array | None) -> Array:
    """Return the train and test masks of `cv`, ``(clips, folds, 2)``."""
    from sklearn.model_selection import check_cv

    try:
        pairs = list(check_cv(cv).split(np.zeros((len(labels), 1)), labels, groups))
        masks = np.zeros((len(labels), len(pairs), 2), bool)
        for number, (train_indices, test_indices) in enumerate(pairs):
            masks[train_indices, number, 0] = True
            masks[test_indices, number, 1] = True
    except (ValueError, TypeError, IndexError) as error:
        raise InputError(f"cv cannot split these {len(labels)} clips: {error}") from None
    if not pairs or masks.all(axis=2).any():
        raise InputError("cv must give at least one fold, and no clip may be in a fold's training and test sets.")
    return masks


def _can_hold_out(labels: Array, members: Array) -> bool:
    """Return whether most classes occur in more than one member."""
    pairs = set(zip(labels.tolist(), members.tolist()))
    member_counts = np.bincount(factorize(label for label, _ in pairs))
    return bool(2 * np.sum(member_counts > 1) > len(member_counts))


def _assign_consecutive_folds(series: Array, fold_count: int) -> Array:
    fold = np.zeros(len(series), int)
    for offset, value in enumerate(sorted(set(series.tolist()))):
        mask = series == value
        ranks = np.arange(mask.sum())
        # Short series start in different folds, so that every fold gets some.
        fold[mask] = ranks * fold_count // len(ranks) if len(ranks) >= fold_count else (ranks + offset) % fold_count
    return fold


def _assign_balanced_folds(labels: Array, groups: Array, fold_count: int) -> Array:
    """Assign each group, largest first, to the fold that has the smallest fraction of its classes."""
    group_codes = np.unique(groups, return_inverse=True)[1]
    label_codes = np.unique(labels, return_inverse=True)[1]
    fractions = np.zeros((group_codes.max() + 1, label_codes.max() + 1))
    np.add.at(fractions, (group_codes, label_codes), 1)
    fractions /= fractions.sum(axis=0)
    fold_fractions = np.zeros((fold_count, fractions.shape[1]))
    group_folds = np.zeros(len(fractions), int)
    for group in np.argsort(-fractions.max(axis=1), kind="stable"):
        # The second term breaks ties in favour of the smallest fold.
        group_folds[group] = np.argmin(fold_fractions @ fractions[group] + 1e-9 * fold_fractions.sum(axis=1))
        fold_fractions[group_folds[group]] += fractions[group]
    return group_folds[group_codes]
