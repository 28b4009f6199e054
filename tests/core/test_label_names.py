from pathlib import Path

import pytest

from machinear.core import InputError, classify_label, is_recording_id, normalize_label, select_healthy_labels
from machinear.core.labels import LABEL_NAMES


@pytest.mark.parametrize(
    ("healthy", "faulty"),
    [
        ("PASS", "Fail"),
        ("IO", "NIO"),
        ("OK", "NOK"),
        ("ok", "not-ok"),
        ("No\u00a0Fault ", "chatter"),
        ("no_fault", "worn"),
    ],
)
def test_listed_names_match_in_any_case_and_with_any_separator(healthy, faulty):
    assert (classify_label(healthy), classify_label(faulty)) == ("healthy", "faulty")
    assert select_healthy_labels([faulty, healthy]) == {healthy}


@pytest.mark.parametrize("kind", LABEL_NAMES)
def test_docs_list_exactly_the_recognised_names(kind):
    manual = (Path(__file__).parents[2] / "docs/inputs.md").read_text()

    assert "| " + ", ".join(f"`{name}`" for name in LABEL_NAMES[kind]) + " |" in manual
    assert {classify_label(name) for name in LABEL_NAMES[kind]} == {kind}


@pytest.mark.parametrize(
    "name",
    [
        "fine",
        "gut",
        "bearing",
        "normal wear",
        "not good",
        "high-pass",
        "healthy 2",
        "unknown",
        "",
        None,
        float("nan"),
        3,
    ],
)
def test_other_names_are_not_classified(name):
    assert classify_label(name) is None


@pytest.mark.parametrize(
    ("names", "excluded"),
    [
        (["no fault", "bearing", "idle"], ["bearing"]),
        (["normal", "1", "2"], ["1", "2"]),
        (["good", "noise"], ["noise"]),
        (["normal", "", "unknown"], ["unknown"]),
        (["idle", "running"], []),
        (["idle", "cutting", "chatter"], ["chatter"]),
        (["2025-03-30", "2025-03-31", "31 March 2025", "20250331T140500Z"], []),
        (["take1", "take 2", "day_03", "001"], []),
        (["day1", "day2", "faulty"], ["faulty"]),
        (["compressor", ""], []),
        ([], []),
    ],
    ids=",".join,
)
def test_unambiguous_names_select_healthy_labels(names, excluded):
    assert select_healthy_labels(names) == set(names) - set(excluded)


@pytest.mark.parametrize(
    "names",
    [["coarse", "fine"], ["gut", "schlecht"], ["A", "B"], ["ball", "inner", "outer"], ["0", "1"], [1, -1], [1, 2, 3],
     ["class1", "class2"], ["running", "bearing"], ["faulty"], ["fail", "other"], ["before", "after"], ["m", "s"],
     ["T", "F"], ["yes", "no"], ["pump_ok", "pump_slow"], ["bearing fault"]],
    ids=str,
)  # fmt: skip
def test_ambiguous_names_ask_for_the_option(names):
    with pytest.raises(InputError, match="Choose with alarm_on"):
        select_healthy_labels(names, option="alarm_on")


def test_given_labels_override_names():
    assert select_healthy_labels(["Arm  up", "ok", "bad"], ["arm up", "BAD"]) == {"Arm  up", "bad"}


def test_mistyped_given_label_is_rejected():
    with pytest.raises(InputError, match=r"No clip is labelled 'god'\. The labels are: bad, good"):
        select_healthy_labels(["good", "bad"], ["god"])


@pytest.mark.parametrize("name", ["2025-03-31", "take 2", "Rec0004", "3 May", "007", ""])
def test_dates_and_counters_are_recording_ids(name):
    assert is_recording_id(name)


@pytest.mark.parametrize("name", ["pump 2", "class 1", "fault_2025-03-31", "run"])
def test_class_names_are_not_recording_ids(name):
    assert not is_recording_id(name)


@pytest.mark.parametrize(
    ("label", "expected"),
    [
        pytest.param("arm\u00a0up", "arm up", id="no_break_space"),
        pytest.param("arm\u202fup", "arm up", id="narrow_space"),
        pytest.param(" arm  up\t", "arm up", id="extra_whitespace"),
        pytest.param("\ufeffarm up\u200b\0", "arm up", id="invisible_characters"),
        pytest.param("re\u0301glage", "r\u00e9glage", id="combining_accent"),
        pytest.param("arm\u2011up \uff12", "arm-up 2", id="typographic_forms"),
        pytest.param("\x1b[32marm-up 2\x1b[0m", "arm-up 2", id="terminal_colours"),
    ],
)
def test_normalize_label_removes_invisible_differences(label, expected):
    assert normalize_label(label) == expected
