"""A model's proposed events, stored beside a recording, and the spans that count as labelled during their review.

A user who reviews the least certain proposals first leaves true events unlabelled between the labels. Those must
not be learned as background.
"""

import math
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import pairwise
from pathlib import Path
from statistics import median

from machinear.core import InputError, Row, Segment, Span
from machinear.io.annotations.dataset import LabelledSpan, trim_unlabelled_ends
from machinear.io.annotations.formats import DEFAULT_LABEL
from machinear.io.files import FileVersion, PathLike, get_file_version
from machinear.io.tables import read_table, write_table

REJECTED = "rejected"
_REJECTION_LABEL = "\0"  # Marks a rejected proposal, which counts as reviewed but holds no event.
_SKIPPED_GAP_RATIO = 10  # The user skipped a gap that is this many times the median...
_MIN_SKIPPED_GAP_S = 30.0  # ...and at least this long.


@dataclass(frozen=True, slots=True)
class Proposals:
    """Proposed `rows` with `start`, `end`, `label` and `score`, and the spans in which the user found no event."""

    rows: list[Row]
    rejected: list[Span]

    def find_unreviewed(self, events: Sequence[Segment]) -> list[Row]:
        """Return the rows that match no event or rejected span. Two spans match if either holds the other's middle."""
        spans = [(event.start_s, event.end_s) for event in events] + self.rejected
        starts_s = sorted(start_s for start_s, _ in spans)
        ends_s = sorted(end_s for _, end_s in spans)
        middles_s = sorted((start_s + end_s) / 2 for start_s, end_s in spans)

        def is_reviewed(start_s: float, end_s: float) -> bool:
            middle_s = (start_s + end_s) / 2
            is_covered = bisect_right(starts_s, middle_s) > bisect_right(ends_s, middle_s)
            return is_covered or bisect_left(middles_s, end_s) > bisect_left(middles_s, start_s)

        return [row for row in self.rows if not is_reviewed(row["start"], row["end"])]


def get_proposals_path(recording: PathLike) -> Path:
    """Return the path of a recording's proposals, whether or not it exists."""
    return Path(recording).with_name(f"{Path(recording).name}.proposals.csv")


def read_proposals(recording: PathLike) -> Proposals:
    """Read a recording's proposals: a table as `predict` writes it, in which `status` is empty or ``rejected``."""
    path = get_proposals_path(recording)
    return _read_proposals(path, get_file_version(path)) if path.is_file() else Proposals([], [])


@lru_cache(8)
def _read_proposals(path: Path, _version: FileVersion) -> Proposals:
    rows = read_table(path)
    if not all("start" in row and "end" in row for row in rows):
        raise InputError(f"{path} needs a start and an end in every row. Correct it, or delete it.")
    proposals = Proposals([], [])
    for row in sorted(rows, key=lambda row: row["start"]):
        status = str(row.get("status") or "").casefold()
        if status == REJECTED:
            proposals.rejected.append((row["start"], row["end"]))
        elif status:
            raise InputError(f"{path} has the status {status!r}. A proposal's status is empty or {REJECTED!r}.")
        else:
            label = row.get("label") or DEFAULT_LABEL
            score = row["score"] if isinstance(row.get("score"), float) else 0.0
            proposals.rows.append({"start": row["start"], "end": row["end"], "label": label, "score": score})
    return proposals


def write_proposals(recording: PathLike, proposals: Proposals) -> None:
    """Replace a recording's proposals file."""
    rows = [{column: row[column] for column in ("start", "end", "label", "score")} for row in proposals.rows]
    rows += [{"start": start_s, "end": end_s, "status": REJECTED} for start_s, end_s in proposals.rejected]
    write_table(({"path": str(recording)} | row for row in rows), get_proposals_path(recording))


def select_reviewed_spans(recordings: Sequence[LabelledSpan], in_progress: bool = False) -> list[LabelledSpan]:
    """Apply `trim_unlabelled_ends`, and remove the unreviewed parts of recordings that have proposals.

    Only the edges of a gap between reviewed spans are used if it holds an unreviewed proposal, or if it is so much
    longer than the others that the user skipped it. `in_progress` treats recordings without proposals likewise.
    """
    proposals_by_name = {
        span.source: read_proposals(span.source)
        for span in recordings
        if isinstance(span.source, str) and (in_progress or get_proposals_path(span.source).is_file())
    }
    gaps_s = (later.start_s - earlier.end_s for span in recordings for earlier, later in pairwise(span.events))
    margin_s = max(0.0, min(gaps_s, default=math.inf) / 2)
    parts = []
    for span in trim_unlabelled_ends([_add_rejections(span, proposals_by_name.get(span.name)) for span in recordings]):
        if span.name not in proposals_by_name:
            parts.append(span)
            continue
        starts_s = [event.start_s for event in span.events]
        unreviewed = proposals_by_name[span.name].find_unreviewed(span.events)
        for start_s, end_s in _find_reviewed_ranges(span, unreviewed, margin_s):
            reviewed = span.events[bisect_left(starts_s, start_s) : bisect_left(starts_s, end_s)]
            events = tuple(event for event in reviewed if event.label != _REJECTION_LABEL)
            parts.append(replace(span, start_s=start_s, end_s=end_s, events=events))
    return parts


def _add_rejections(span: LabelledSpan, proposals: Proposals | None) -> LabelledSpan:
    """Insert a placeholder event for each rejected proposal that overlaps no event."""
    events = list(span.events)
    for start_s, end_s in proposals.rejected if proposals else ():
        index = bisect_right(events, start_s, key=lambda event: event.end_s)
        is_inside = span.start_s <= start_s and end_s <= span.end_s
        if is_inside and (index == len(events) or events[index].start_s >= end_s):
            events.insert(index, Segment(start_s, end_s, _REJECTION_LABEL))
    return replace(span, events=tuple(events))


def _find_reviewed_ranges(span: LabelledSpan, unreviewed: list[Row], margin_s: float) -> Iterator[Span]:
    """Yield the parts of `span` between its unreviewed gaps. `margin_s` is the edge of a skipped gap that is used."""
    events = span.events
    if not events:
        if not unreviewed:
            yield span.start_s, span.end_s
        return
    max_edge_s = median(event.end_s - event.start_s for event in events) / 2
    median_gap_s = median([later.start_s - earlier.end_s for earlier, later in pairwise(events)] or [0.0])
    skipped_gap_s = max(_MIN_SKIPPED_GAP_S, _SKIPPED_GAP_RATIO * median_gap_s)
    middles_s = [(row["start"] + row["end"]) / 2 for row in unreviewed]
    gap_starts_s = [span.start_s, *(event.end_s for event in events)]
    gap_ends_s = [*(event.start_s for event in events), span.end_s]
    range_start_s = span.start_s
    for index, (gap_start_s, gap_end_s) in enumerate(zip(gap_starts_s, gap_ends_s)):
        rows = unreviewed[bisect_left(middles_s, gap_start_s) : bisect_left(middles_s, gap_end_s)]
        is_skipped = 0 < index < len(events) and gap_end_s - gap_start_s > skipped_gap_s
        if not rows and not is_skipped:
            continue
        leading_edge_s = (rows[0]["start"] - gap_start_s) / 2 if rows else margin_s
        trailing_edge_s = (gap_end_s - rows[-1]["end"]) / 2 if rows else margin_s
        if index > 0:
            yield range_start_s, gap_start_s + max(0.0, min(max_edge_s, leading_edge_s))
        if index == len(events):
            return
        range_start_s = gap_end_s - max(0.0, min(max_edge_s, trailing_edge_s))
    yield range_start_s, span.end_s
