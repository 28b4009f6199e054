"""Saving labels over HTTP, and the spans that count as labelled during a review."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from served import SHIFT_RATE_HZ, format_labels, list_visible_files, simulate_shift, to_json_events

import machinear
from machinear.core import feedback
from machinear.io.annotations.dataset import LabelledSpan, load_labelled_spans
from machinear.io.annotations.proposals import Proposals, select_reviewed_spans, write_proposals
from machinear.io.recordings import encode

pytestmark = pytest.mark.server
AUDIO, EVENTS = simulate_shift()


@pytest.fixture(autouse=True)
def recording(tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    return tmp_path / "take.wav"


def save_events(client, events, version=None):
    version = version or client.get("/labels/take.wav").json()["version"]
    return client.put("/labels/take.wav", json={"version": version, "events": to_json_events(events)})


def test_saved_labels_are_readable_by_the_library(client, tmp_path):
    events = [(1, 2.5, '<b>Öl</b>, "2"'), (2.5, 3, "=1+1")]
    assert save_events(client, [*events, (4, 5, "two\tlines\n here")]).json()["file"] == "take.txt"
    [span] = load_labelled_spans(tmp_path)
    assert list(span.events) == [machinear.Segment(*event) for event in [*events, (4, 5, "two lines here")]]


def test_existing_label_file_is_served(client, tmp_path):
    (tmp_path / "take.txt").write_text(format_labels(EVENTS))
    assert client.get("/labels/take.wav").json()["events"] == to_json_events(EVENTS)


def test_stale_version_is_refused(client, tmp_path):
    version = save_events(client, EVENTS[:2]).json()["version"]
    (tmp_path / "take.txt").write_text(format_labels(EVENTS[:3]))
    assert save_events(client, EVENTS[:1], version).status_code == 409
    assert (tmp_path / "take.txt").read_text() == format_labels(EVENTS[:3])


def test_exactly_one_concurrent_save_succeeds(client, tmp_path):
    version = save_events(client, EVENTS[:2]).json()["version"]
    with ThreadPoolExecutor(6) as pool:
        statuses = list(
            pool.map(lambda index: save_events(client, EVENTS[: 10 + index], version).status_code, range(6))
        )
    assert sorted(statuses) == [200] + [409] * 5
    assert (tmp_path / "take.txt").read_text() == format_labels(EVENTS[: 10 + statuses.index(200)])


def test_export_of_another_tool_is_not_modified(client, tmp_path):
    raven_text = "Selection\tBegin Time (s)\tEnd Time (s)\tLow Freq (Hz)\tAnnotation\n1\t1\t2\t300\tpress\n"
    export = tmp_path / "take.Table.1.selections.txt"
    export.write_text(raven_text)
    assert save_events(client, [(1, 2, "eject")]).json()["events"] == to_json_events([(1, 2, "eject")])
    assert save_events(client, []).json()["events"] == []
    assert export.read_text() == raven_text


def test_file_that_loses_a_frequency_range_is_copied_once(client, tmp_path):
    text = "1.000000\t2.000000\tpress\n\\\t300.0\t900.0\n"
    (tmp_path / "take.txt").write_text(text)
    for count in (1, 2):
        save_events(client, EVENTS[:count])
    assert [path.read_text() for path in tmp_path.glob("take.txt.*")] == [text]


def test_removing_the_last_label_removes_the_file(client, tmp_path):
    save_events(client, EVENTS[:1])
    assert save_events(client, []).json()["file"] is None
    assert list_visible_files(tmp_path) == ["take.wav"]


@pytest.mark.parametrize(
    ("events", "message"),
    [
        pytest.param([(2, 1, "a")], "must run forwards", id="reversed"),
        pytest.param([(39, 41, "a")], "within the recording's 40 s", id="past the end"),
        pytest.param([(1, 3, "a"), (2, 4, "b")], "overlap", id="overlapping"),
        pytest.param([(1, 2, " ")], "events.0.label", id="blank label"),
    ],
)
def test_invalid_events_are_refused(client, events, message):
    assert message in save_events(client, events).json()["detail"]


def test_invalid_label_file_is_reported_and_not_overwritten(client, tmp_path):
    (tmp_path / "take.txt").write_text("1\t2\tpress\nsoon\t4\teject\n")
    assert client.get("/labels/take.wav").json()["detail"].startswith("take.txt, line 2")
    assert save_events(client, EVENTS, "any").status_code == 422
    assert "soon" in (tmp_path / "take.txt").read_text()


def draw_reviewed_spans(recording, labelled, proposed=(), rejected=(), duration_s=40):
    """Return a character for each second: ``#`` if it is reviewed. Each event fills the middle of the given second."""
    rows = [{"start": second + 0.25, "end": second + 0.75, "label": "a", "score": 0.5} for second in proposed]
    write_proposals(recording, Proposals(rows, [(second + 0.25, second + 0.75) for second in rejected]))
    events = tuple(machinear.Segment(second + 0.25, second + 0.75, "a") for second in labelled)
    with feedback.use_listener(feedback.Collector()):
        spans = select_reviewed_spans([LabelledSpan(str(recording), SHIFT_RATE_HZ, 0, duration_s, events)])
    assert [event for span in spans for event in span.events] == list(events)
    flags = (any(span.start_s <= second + 0.5 < span.end_s for span in spans) for second in range(duration_s))
    return "".join("#" if is_reviewed else "." for is_reviewed in flags)


def test_unreviewed_proposals_are_not_background(recording):
    diagram = draw_reviewed_spans(recording, [0, 2, 4, 12], proposed=range(0, 20, 2), rejected=[16], duration_s=20)
    assert diagram == "#####.......#...#..."


def test_rejected_proposals_are_background(recording):
    assert draw_reviewed_spans(recording, [0, 2, 4, 12], proposed=[6, 10], rejected=[6, 10], duration_s=14) == "#" * 14


def test_unusually_long_gap_is_not_background(recording):
    assert draw_reviewed_spans(recording, [0, 1, 2, 3, 56, 57, 58, 59], duration_s=60) == "####" + "." * 52 + "####"


def test_regular_long_gaps_are_background(recording):
    assert draw_reviewed_spans(recording, [10, 50, 90], duration_s=100) == "#" * 100


def test_no_margin_is_background_if_events_can_touch(recording):
    events = tuple(machinear.Segment(start_s, start_s + 1, "a") for start_s in (20, 21, 23, 25))
    with feedback.use_listener(feedback.Collector()):
        [span] = select_reviewed_spans([LabelledSpan(str(recording), SHIFT_RATE_HZ, 0, 60, events)], in_progress=True)
    assert (span.start_s, span.end_s, span.events) == (20, 26, events)
