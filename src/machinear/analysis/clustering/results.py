"""The result of `discover`."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from machinear.core import Array, Row, format_count
from machinear.io.channels import Channel
from machinear.io.clips import Clip


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Group:
    """One value of `cluster`. `members` and `typical` are row indices; `typical` is nearest to the centre first."""

    name: str
    members: list[int]
    typical: list[int]

    def __repr__(self) -> str:
        return f"<Group {self.name!r}: {len(self.members):,} members>"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Clustering:
    """The clusters of one label and state, or of the events or steady states that were detected.

    Attributes:
        groups: Largest first.
        outliers: Row indices, most distant first.
        weights: The weight of each feature set.
        band_hz: The band of the tones, if the clusters depend on tones in one narrow band.
        sample: The indices of the rows to which the clusters were fitted.
        points: The embedding of each of those rows, a unit vector.
    """

    name: str
    groups: list[Group]
    outliers: list[int]
    weights: Mapping[str, float]
    band_hz: tuple[float, float] | None
    sample: Array
    points: Array

    def __repr__(self) -> str:
        return f"<Clustering {self.name!r}: {len(self.groups)} groups>"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Discovery:
    """The table with its `cluster` column, the clip of each row, and the clusters."""

    rows: list[Row]
    clips: list[Clip]
    clusterings: list[Clustering]
    recipe: str
    channel: Channel

    @property
    def groups(self) -> list[Group]:
        return [group for clustering in self.clusterings for group in clustering.groups]

    @property
    def outliers(self) -> list[int]:
        return [index for clustering in self.clusterings for index in clustering.outliers]

    def summary(self) -> str:
        """Return a sentence with the numbers of sounds, groups and outliers."""
        return (
            f"{format_count(len(self.rows), 'sound')} in {format_count(len(self.groups), 'group')}, "
            f"with {format_count(len(self.outliers), 'outlier')}."
        )

    def __repr__(self) -> str:
        return f"<Discovery: {self.summary().removesuffix('.')}>"

    def tabulate_groups(self, groups: Sequence[Group] | None = None) -> tuple[list[str], list[list[str]]]:
        """Return the header and lines of a table of `groups`, by default all."""
        lines = []
        for group in groups or self.groups:
            clips = (self.clips[index] for index in group.members)
            durations_s = [clip.end_s - clip.start_s for clip in clips if clip.end_s is not None]
            duration = f"{np.median(durations_s):.3g} s" if durations_s else ""
            count = len(group.members)
            location = self.format_location(group.typical[0])
            lines.append([group.name, f"{count:,}", f"{count / len(self.rows):.1%}", duration, location])
        return ["Cluster", "Count", "Share", "Median duration", "Most typical"], lines

    def format_location(self, index: int) -> str:
        """Return the file and time of a row, such as ``shift.wav at 12.40 s``."""
        clip = self.clips[index]
        name = os.path.basename(clip.path or "the array")
        return name if clip.end_s is None and not clip.start_s else f"{name} at {clip.start_s:.2f} s"
