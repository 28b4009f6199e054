"""Labelling by cluster: sounds are grouped, a user names each group, and the names become labels."""

from bisect import bisect_left, bisect_right
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from statistics import median

from machinear.core import InputError, Row, Segment, feedback, normalize_label
from machinear.io.channels import Channel
from machinear.web.jobs.runner import Formatter, Job
from machinear.web.workspace.annotations import (
    TIME_RESOLUTION_S,
    read_annotation_set,
    replace_proposals,
    save_annotations,
)
from machinear.web.workspace.audio import resolve_channel_number
from machinear.web.workspace.recycle_bin import replace_label_files

_MAX_OUTLIER_EXAMPLES = 5  # As many players as fit on a card.
_MAX_NOTES = 20  # A batch of unreadable label files would otherwise fill the page.


def find_clusters(recordings: Sequence[Path], cluster_count: int | None, channel: Channel, job: Job) -> None:
    from machinear.analysis.clustering.discover import discover

    job.begin_stage("Grouping sounds")
    discovery = discover(list(recordings), clusters=cluster_count, channel=channel)
    rows: list[Row] = [row | {"path": job.workspace.get_relative_name(row["path"])} for row in discovery.rows]
    job.private = {"rows": rows}

    def describe_example(index: int) -> Row:
        return rows[index] | {"channel": resolve_channel_number(job.get_recording(rows[index]["path"]), channel)}

    groups = [
        {
            "cluster": group.name,
            "count": len(group.members),
            "duration_s": median(rows[index]["end"] - rows[index]["start"] for index in group.members),
            "typical": list(map(describe_example, group.typical)),
        }
        for group in discovery.groups
    ]
    examples = list(map(describe_example, discovery.outliers[:_MAX_OUTLIER_EXAMPLES]))
    job.publish(
        summary=discovery.summary(), groups=groups, outliers={"count": len(discovery.outliers), "oddest": examples}
    )


def label_clusters(job: Job, names: Mapping[str, str], overwrite: bool, format_message: Formatter) -> Row:
    """Label the sounds of each named cluster, and make proposals of the others.

    A label that any clustering wrote is replaced unless a user has edited it since. Other labels are replaced only with
    `overwrite`.

    Args:
        job: A finished clustering.
        names: The label of each cluster, or ``""`` for background.
        overwrite: Replace every label that conflicts with a name. The previous label files go into the bin.
        format_message: Formats the notes.

    Returns:
        The numbers of labels `added` and `removed`, the number of sounds `skipped` because they have another label,
        the labelled `recordings`, and `notes`.
    """
    rows_by_name = defaultdict(list)
    for row in job.private["rows"]:
        rows_by_name[row["path"]].append(row)
    unknown_clusters = set(names) - {row["cluster"] for row in job.private["rows"]}
    if unknown_clusters:
        raise InputError(f"There is no group named {min(unknown_clusters)!r}.")
    counts = Counter(added=0, removed=0, skipped=0)
    labelled_names = []
    with job.workspace.lock, feedback.use_listener(feedback.Collector()) as collector:
        for name, rows in rows_by_name.items():
            try:
                recording = job.get_recording(name)
                counts.update(_label_recording(job, recording, rows, names, overwrite))
            except InputError as error:
                collector.note(error.message)
                continue
            if any(names.get(row["cluster"]) for row in rows):
                labelled_names.append(job.workspace.get_relative_name(recording))
    job.publish(names=names)
    return {**counts, "recordings": labelled_names, "notes": list(map(format_message, collector.notes[:_MAX_NOTES]))}


def _label_recording(
    job: Job, recording: Path, rows: list[Row], names: Mapping[str, str], overwrite: bool
) -> dict[str, int]:
    workspace = job.workspace
    previous = read_annotation_set(workspace, recording)
    named = sorted(
        (
            Segment(row["start"], min(row["end"], previous.span.end_s), normalize_label(names[row["cluster"]]))
            for row in rows
            if row["cluster"] in names and row["start"] < previous.span.end_s
        ),
        key=lambda sound: sound.start_s,
    )
    # The origin file lists each annotation that a clustering wrote, with its job. A rejection's label is empty.
    origin_file = f"cluster_labels/{workspace.get_recording_id(recording)}.json"
    origins = {Segment(*fields): job_id for fields, job_id in workspace.read_state(origin_file).get("annotations", [])}

    def is_superseded(annotation: Segment) -> bool:
        return origins.get(annotation) == job.id or (annotation in origins and bool(_find_overlaps(named, annotation)))

    def is_overwritten(event: Segment) -> bool:
        return overwrite and any(sound.label != event.label for sound in _find_overlaps(named, event))

    retained = [event for event in previous.span.events if not is_superseded(event) and not is_overwritten(event)]
    retained_rejections = {span for span in previous.proposals.rejected if not is_superseded(Segment(*span, ""))}
    events = list(retained)
    skipped_count = 0
    for sound in named:
        skipped_count += any(event.label != sound.label for event in _find_overlaps(retained, sound))
        if sound.label and not _find_overlaps(events, sound):
            events.insert(bisect_left(events, sound.start_s, key=lambda event: event.start_s), sound)
    rejected = retained_rejections | {(sound.start_s, sound.end_s) for sound in named if not sound.label}

    # Proposals are written first, because labels without them would declare the unnamed sounds to be background.
    unnamed: list[Row] = [row | {"label": row["cluster"], "score": 0.0} for row in rows if row["cluster"] not in names]
    if unnamed and (named or previous.has_user_input):
        spans = [Segment(row["start"], row["end"], row["label"]) for row in unnamed]
        replace_proposals(workspace, recording, previous.proposals.find_unreviewed(spans) + unnamed)
    if previous.file and any(map(is_overwritten, previous.span.events)):
        replace_label_files(workspace, recording, [], recording.name)
    version = read_annotation_set(workspace, recording).version
    save_annotations(workspace, recording, version, events, list(rejected), previous.hidden)

    current = read_annotation_set(workspace, recording)
    # Saving may round the times of retained events, so they are matched by overlap.
    new_events = {event for event in current.span.events if not _find_overlaps(retained, event)}
    new_rejections = {Segment(*span, "") for span in set(current.proposals.rejected) - retained_rejections}
    origins = {key: job_id for key, job_id in origins.items() if not is_superseded(key)}
    origins |= dict.fromkeys(new_events | new_rejections, job.id)
    workspace.write_state(origin_file, {"annotations": [(astuple(key), job_id) for key, job_id in origins.items()]})
    replaced_events = set(previous.span.events) - set(retained)
    return {
        "added": len(new_events - replaced_events),
        "removed": len(replaced_events - new_events),
        "skipped": skipped_count,
    }


def _find_overlaps(segments: list[Segment], target: Segment) -> list[Segment]:
    """Return those of the ordered, disjoint `segments` that overlap `target`."""
    first = bisect_right(segments, target.start_s + TIME_RESOLUTION_S, key=lambda segment: segment.end_s)
    stop = bisect_left(segments, target.end_s - TIME_RESOLUTION_S, key=lambda segment: segment.start_s)
    return segments[first:stop]
