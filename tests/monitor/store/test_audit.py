"""The audit trail, in Python and through `machinear history`."""

import csv
import json

import pytest
from stores import HOUR_S

from machinear import InputError
from machinear.monitor.store import Attribution

ANNA = Attribution("anna", "web", "checked on site")


@pytest.fixture
def store(builder):
    builder.add_sensor()
    builder.add_alarm("a1")
    builder.add_alarm("a2", sensor="m2", kind="classifier")
    return builder.flush()


@pytest.mark.parametrize(
    ("method", "arguments", "expected"),
    [
        pytest.param("acknowledge_alarm", ("a1",), "acknowledged", id="acknowledge"),
        pytest.param("acknowledge_all", ("m1", None, None), "acknowledged", id="acknowledge all"),
        pytest.param("shelve_alarm", ("a1", 90 * 24 * HOUR_S), "shelved for 2160 h", id="shelve"),
        pytest.param("shelve_alarm", ("a1", 0), "unshelved", id="unshelve"),
        pytest.param("mark_alarm", ("a1", True), "marked true", id="mark true"),
        pytest.param("mark_alarm", ("a1", False), "marked false", id="mark false"),
        pytest.param("mark_alarm", ("a1", None), "removed the mark", id="unmark"),
        pytest.param("set_threshold", ("m1", "motor", 50), "changed the threshold of motor from 1 to 50", id="set"),
        pytest.param("set_threshold", ("m1", "motor", None), "reset the threshold of motor from 1 to 1", id="reset"),
    ],
)
def test_action_is_recorded_with_user_and_note(store, method, arguments, expected):
    getattr(store, method)(*arguments, ANNA)

    [entry] = store.list_audit_entries()
    assert entry["description"] == expected
    assert (entry["sensor"], entry["user"], entry["origin"], entry["note"]) == ("m1", "anna", "web", "checked on site")


def test_refused_action_is_not_recorded(store):
    with pytest.raises(InputError, match="above 0"):
        store.set_threshold("m1", "motor", -1)

    assert store.list_audit_entries() == []


def test_repeated_acknowledgement_is_recorded_only_with_a_note(store):
    for attribution in (Attribution("ben"), Attribution("carl"), ANNA):
        store.acknowledge_alarm("a1", attribution)

    assert [entry["user"] for entry in store.list_audit_entries(alarm_id="a1")] == ["anna", "ben"]


def test_history_records_account_behind_sudo(store, cli, monkeypatch):
    monkeypatch.setenv("SUDO_USER", "dora")

    cli("history", "store", "--acknowledge", "all", "--note", "shift handover")

    lines = cli("history", "store", "--audit").out.splitlines()[1:]
    assert len(lines) == 2
    assert all("dora (history)" in line and line.endswith("shift handover") for line in lines)


def test_history_exports_audit_trail_of_one_sensor(store, cli):
    cli("history", "store", "--shelve", "a1", "--shelve", "a2", "--for", "2h", "--user", "ben")

    [entry] = json.loads(cli("history", "store", "--audit", "--sensor", "m2", "--json").out)

    assert (entry["user"], entry["action"], entry["alarm"], entry["value"]) == ("ben", "shelve", "a2", 2 * HOUR_S)


def test_note_stays_text_in_terminal_and_spreadsheet(store, cli, tmp_path):
    cli("history", "store", "--acknowledge", "a1", "--note", "=1+1\n\x1b[2J")

    cli("history", "store", "--audit", "-o", "audit.csv")

    with (tmp_path / "audit.csv").open(encoding="utf-8-sig") as file:
        [entry] = csv.DictReader(file)
    assert entry["note"].startswith("'=1+1")
    assert cli("history", "store", "--audit").out.splitlines()[1].endswith(r"=1+1 \x1b[2J")


def test_overview_lists_latest_actions_and_shelves_of_cleared_alarms(builder, store, cli):
    cli("history", "store", "--shelve", "a1", "--acknowledge", "all", "--user", "ben")
    builder.add_alarm("a1", cleared_s=0)
    builder.flush()

    overview = cli("history", "store").out

    assert "a1" in overview.partition("still shelved")[2].partition("Latest actions")[0]
    assert "ben (history)" in overview


def test_false_mark_that_teaches_nothing_says_how_alarm_ends(store, cli):
    assert "It clears when its cause ends" in cli("history", "store", "--mark", "a2", "false").out


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        pytest.param(["--note", "x"], "Add --acknowledge", id="note without action"),
        pytest.param(["--acknowledge", "a1", "--note", "x" * 1001], "at most 1000", id="long note"),
        pytest.param(["--audit", "--alarms"], "Give one of them", id="two tables"),
        pytest.param(["--since", "soon"], "--since must be a time", id="bad time"),
        pytest.param(["--acknowledge", "a1", "--shelve", "b9"], "no alarm 'b9'", id="unknown id"),
        pytest.param(["--acknowledge", "a1", "--mark", "a1", "maybe"], "true, false or undo", id="bad verdict"),
    ],
)
def test_history_refuses_bad_arguments_before_acting(store, cli, arguments, reason):
    result = cli("history", "store", *arguments)

    assert result.code == 2
    assert reason in result.err
    assert store.list_audit_entries() == []
