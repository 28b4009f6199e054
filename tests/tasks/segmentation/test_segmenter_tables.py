import json
from collections import Counter

import pytest
from beeps import make_beeps
from sklearn.model_selection import LeaveOneGroupOut

import machinear
from machinear import InputError, InputWarning, Segmenter, read_table, write_table
from machinear.io.recordings import encode
from machinear.simulate.bay import robot_cell
from machinear.tasks.segmentation.data import UnlabelledSpan

MINIMAL_SETTINGS = {"steps": 30, "width": 16}


@pytest.fixture
def rows(tmp_path):
    """24 events of one recording, with their class in the column `pitch`."""
    audio, events = make_beeps(0.5, 0, 24)
    path = str(tmp_path / "a.wav")
    encode(path, audio)
    return [{"path": path, "start": event.start_s, "end": event.end_s, "pitch": event.label} for event in events]


def count_labels(spans):
    return Counter(event.label for span in spans for event in span.events)


def test_discover_table_trains_one_class_for_each_cluster(cli, rows):
    assert cli("discover", "a.wav", "-o", "kinds.csv").code == 0
    assert cli("train", "segmenter", "kinds.csv", "-o", "m.ear", "--set", "steps=80").code == 0
    labels = [row["label"] for row in machinear.load("m.ear").predict("a.wav")]
    assert labels == [row["cluster"] for row in read_table("kinds.csv")]
    assert len(set(zip(labels, (row["pitch"] for row in rows), strict=True))) == len(set(labels)) == 2


def test_target_option_selects_column_for_training_and_testing(cli, rows):
    write_table([row | {"label": "beep"} for row in rows], "events.csv")
    assert cli("train", "segmenter", "events.csv", "--target", "pitch", "-o", "m.ear", "--set", "steps=80").code == 0
    [result] = json.loads(cli("evaluate", "m.ear", "events.csv", "--target", "pitch", "--json").out)["recipes"]
    assert (list(result["classes"]), result["event_f1"]) == (["high", "low"], 1)


def test_missing_target_column_lists_available_columns(rows):
    with pytest.raises(InputError, match=r"'kind'.*pitch"):
        Segmenter(target="kind").load(rows)


def test_label_column_takes_precedence_over_cluster_with_note(rows):
    with pytest.warns(InputWarning, match="--target"):
        spans = Segmenter().load([row | {"label": "beep", "cluster": row["pitch"]} for row in rows])
    assert count_labels(spans) == {"beep": 24}


@pytest.mark.parametrize("cluster", ["outlier", "unknown", ""], ids=["outlier", "unknown", "empty"])
def test_row_without_cluster_is_neither_class_nor_background(rows, cluster):
    rows = [row | {"cluster": cluster if index == 5 else row["pitch"]} for index, row in enumerate(rows)]
    with pytest.warns(InputWarning, match="1 of 24 rows"):
        spans = Segmenter().load(rows)
    [excluded] = [span for span in spans if isinstance(span, UnlabelledSpan)]
    assert (excluded.start_s, excluded.end_s) == pytest.approx((rows[5]["start"], rows[5]["end"]))
    assert count_labels(spans) == Counter(row["pitch"] for row in rows[:5] + rows[6:])


def test_fold_column_divides_one_recording(cli, rows):
    folds = ["a"] * 6 + ["b"] * 12 + ["a"] * 6
    write_table([row | {"label": row["pitch"], "fold": fold} for row, fold in zip(rows, folds)], "events.csv")
    result = cli("evaluate", "segmenter", "events.csv", "--set", "steps=60", "--json", "-o", "errors.csv")
    assert "2 folds of the table's fold column" in json.loads(result.out)["held_out"]
    scored = sorted((row for row in read_table("errors.csv") if row["truth"]), key=lambda row: row["start"])
    assert [row["fold"] for row in scored] == folds


def test_partly_empty_fold_column_is_refused(rows):
    task = Segmenter(target="pitch")
    spans = task.load([row | {"fold": index // 8 or ""} for index, row in enumerate(rows)])
    with pytest.raises(InputError, match="no value in the fold column"):
        task.cross_validate(spans)


def test_group_column_divides_one_recording(rows):
    spans = Segmenter(target="pitch").load([row | {"group": f"part {index // 8}"} for index, row in enumerate(rows)])
    assert [(span.group, len(span.events)) for span in spans] == [("part 0", 8), ("part 1", 8), ("part 2", 8)]


def test_integer_cv_sets_fold_count():
    task = Segmenter(settings=MINIMAL_SETTINGS, cv=2)
    evaluation = task.cross_validate(task.load(*make_beeps(0.5, 0, 20)))
    assert {row["fold"] for row in evaluation.rows} == {0, 1}


@pytest.mark.parametrize(
    ("cv", "expected"),
    [([([0, 1], [2])], {0: 14}), (LeaveOneGroupOut(), {0: 10 + 14, 1: 12})],
    ids=["index pairs", "splitter"],
)
def test_cv_indexes_recordings(cv, expected):
    recordings, events = zip(*(make_beeps(0.5, count, count) for count in (10, 12, 14)))
    task = Segmenter(settings=MINIMAL_SETTINGS, cv=cv)
    evaluation = task.cross_validate(task.load(list(recordings), events, groups=["a", "b", "a"]))
    assert Counter(row["fold"] for row in evaluation.rows if row["truth"]) == expected


def test_cycle_steps_table_trains_segmenter(cli):
    encode("cell.wav", robot_cell(30, seed=1).audio)
    assert cli("train", "cycle", "cell.wav", "-o", "cycle.ear").code == 0
    assert cli("predict", "cycle.ear", "cell.wav", "--steps", "-o", "steps.csv").code == 0
    assert cli("train", "segmenter", "steps.csv", "-o", "steps.ear", "--set", "steps=100").code == 0
    [result] = json.loads(cli("evaluate", "steps.ear", "steps.csv", "--json").out)["recipes"]
    assert set(result["classes"]) == {row["label"] for row in read_table("steps.csv")}
    assert result["event_f1"] > 0.9
