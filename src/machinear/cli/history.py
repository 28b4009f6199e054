"""`machinear history`."""

import getpass
import math
import os
import time
from collections.abc import Callable
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from machinear.cli import options, output
from machinear.core import InputError, Row
from machinear.io.files import write_atomically
from machinear.io.timestamps import format_iso_time, parse_duration, parse_time_column

if TYPE_CHECKING:
    from machinear.monitor.store import Attribution, Store

_VERDICTS = {"true": True, "false": False, "undo": None}
_TIME_COLUMNS = ("time", "began", "ended", "raised", "cleared", "acknowledged", "shelved_until", "clip_start")
_EXPORTED_NAMES = {"start": "began", "end": "ended"}  # In a table, start and end are offsets into a recording.
_RECENT_ACTION_COUNT = 5  # In the overview; --audit lists all.


def history(
    directory: Annotated[Path, Parameter(name="store", help="The monitor's store.")],
    /,
    *,
    out: options.Output = None,
    report: Annotated[
        Path | None, Parameter(help="Write the report of each machine as HTML, by default for a week.")
    ] = None,
    as_json: options.Json = False,
    sensor: Annotated[list[str] | None, Parameter(help="Only this sensor; may repeat.")] = None,
    model: Annotated[str | None, Parameter(help="Only this model's rows, such as drill or wear.")] = None,
    since: Annotated[str | None, Parameter(help="From this time (2025-03-31 06:00), or this long ago (24h).")] = None,
    until: Annotated[str | None, Parameter(help="Up to this time, or this long ago.")] = None,
    alarms: Annotated[bool, Parameter(help="List the alarms instead of the rows.")] = False,
    gaps: Annotated[bool, Parameter(help="List the intervals without audio instead of the rows.")] = False,
    audit: Annotated[bool, Parameter(help="List who acknowledged, shelved, marked or set a threshold.")] = False,
    acknowledge: Annotated[
        list[str] | None, Parameter(help="Acknowledge the alarm with this id, or all; may repeat.")
    ] = None,
    shelve: Annotated[
        list[str] | None, Parameter(help="Stop notifications for this alarm's change; may repeat.")
    ] = None,
    duration: Annotated[str, Parameter(name="--for", help="How long to shelve for; 0s unshelves.")] = "8h",
    clip: Annotated[str | None, Parameter(help="Save the audio of the alarm with this id as ID.flac.")] = None,
    mark: Annotated[
        tuple[str, str] | None,
        Parameter(help="An alarm's id, then true, false or undo. Its detector learns from a false one."),
    ] = None,
    note: Annotated[str, Parameter(help="The reason for --acknowledge, --shelve or --mark, for the audit trail.")] = "",
    user: Annotated[str | None, Parameter(help="The name for the audit trail; by default your account's.")] = None,
    threshold: Annotated[
        float | None, Parameter(help="Count the alarms that this threshold would have raised in the last week.")
    ] = None,
) -> None:
    """Show the state of a monitor, export what it stored, or act on its alarms."""
    from machinear.monitor.store import Attribution, Store
    from machinear.monitor.store.schema import DAY_S

    output.check_outputs([], table=out, report=report)
    start = _parse_time("--since", since) if since else 0.0
    end = _parse_time("--until", until) if until else math.inf
    if alarms + gaps + audit > 1:
        raise InputError("--alarms, --gaps and --audit are separate tables. Give one of them.")
    if (note or user) and not (acknowledge or shelve or mark):
        raise InputError("--note and --user describe an action. Add --acknowledge, --shelve or --mark.")
    store = Store(directory)
    sensors = sensor or []

    def emit_records(records: list[Row], print_records: Callable[[list[Row]], None]) -> None:
        records = [record for record in records if record["sensor"] in sensors or not sensors]
        if out or as_json:
            output.emit_rows(map(_export_record, records), out, as_json)
        else:
            print_records(records)

    if report:
        from machinear.monitor.weekly import build_report

        build_report(store, start, end, sensors).save(report)
    if acknowledge or shelve or clip or mark:
        attribution = Attribution(user or _get_account_name(), "history", note)
        duration_s = parse_duration(duration)
        if duration_s is None:
            raise InputError(f"--for needs a duration with its unit, such as 30min, 8h or 7d, got {duration!r}.")
        if mark and mark[1].lower() not in _VERDICTS:
            raise InputError(f"--mark takes an alarm's id and then true, false or undo, got {mark[1]!r}.")
        for alarm_id in {*(acknowledge or ()), *(shelve or ()), *(mark or ())[:1]} - {"all"}:
            store.get_alarm(alarm_id)  # Rejects an unknown id before any action is taken.
        if clip:
            _save_clip(store, clip)
        _acknowledge_alarms(store, acknowledge or [], sensors, attribution)
        print_alarms([store.shelve_alarm(alarm_id, duration_s, attribution) for alarm_id in shelve or []])
        if mark:
            _mark_alarm(store, mark[0], _VERDICTS[mark[1].lower()], attribution, as_json)
    elif threshold is not None:
        _print_threshold_simulation(store, sensors, model, threshold, (time.time() - start) / DAY_S if start else 7)
    elif alarms:
        emit_records(_select_overlapping(store.alarms(limit=-1), "began", "cleared", start, end), print_alarms)
    elif gaps:
        emit_records(_select_overlapping(store.list_gaps(limit=-1), "start", "end", start, end), _print_gaps)
    elif audit:
        emit_records(store.list_audit_entries(since=start, until=end, limit=-1)[::-1], _print_audit_entries)
    elif out or as_json:
        rows = store.iter_rows(sensors, model, start, end)
        first_row = next(rows, None)
        if first_row is None:
            names = ", ".join(status["name"] for status in store.list_sensors())
            raise InputError(f"{directory} has no such rows. Its sensors are: {names or 'none'}.")
        output.emit_rows(chain([first_row], rows), out, as_json)
    elif not report:
        _print_overview(store)
    output.print_written_paths(out, report)


def _parse_time(option: str, text: str) -> float:
    """Return the Unix time for a date and time, or for a duration before now."""
    age_s = parse_duration(text)
    if age_s is not None:
        return time.time() - age_s
    try:
        [moment] = parse_time_column([text])
    except InputError:
        moment = None
    if moment is None:
        raise InputError(f"{option} must be a time (2025-03-31 06:00) or a time ago (24h), got {text!r}.")
    return moment.timestamp()


def _get_account_name() -> str | None:
    """Return the account of the person who runs the command, also through sudo as the service's account."""
    try:
        return os.environ.get("SUDO_USER") or getpass.getuser()
    except OSError:  # A container's user id may have no name.
        return None


def _select_overlapping(records: list[Row], start_key: str, end_key: str, start: float, end: float) -> list[Row]:
    overlapping = (record for record in records if record[start_key] < end and (record[end_key] or math.inf) >= start)
    return sorted(overlapping, key=lambda record: record[start_key])


def _export_record(record: Row) -> Row:
    exported = {_EXPORTED_NAMES.get(key, key): value for key, value in record.items()}
    return exported | {key: format_iso_time(exported[key]) for key in _TIME_COLUMNS if exported.get(key)}


def _save_clip(store: Store, alarm_id: str) -> None:
    path = Path(Path(f"{store.get_alarm(alarm_id)['id']}.flac").name)
    output.check_outputs([], clip=path)
    flac = store.get_clip(alarm_id)
    if not flac:
        raise InputError(f"No audio is stored for the alarm {alarm_id}.")
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(flac)
    output.print_written_paths(path)


def _acknowledge_alarms(store: Store, alarm_ids: list[str], sensors: list[str], attribution: Attribution) -> None:
    if "all" in alarm_ids:
        count = sum(store.acknowledge_all(sensor, attribution=attribution) for sensor in sensors or [""])
        output.print_text(f"Alarms acknowledged: {count}.")
    print_alarms([store.acknowledge_alarm(alarm_id, attribution) for alarm_id in alarm_ids if alarm_id != "all"])


def _mark_alarm(store: Store, alarm_id: str, verdict: bool | None, attribution: Attribution, as_json: bool) -> None:
    from machinear.monitor.store.marks import describe_clear_condition

    alarm = store.mark_alarm(alarm_id, verdict, attribution)
    if as_json:
        output.emit_rows([_export_record(alarm)], None, True)
        return
    print_alarms([alarm])
    adaptation = alarm["adaptation"]
    if adaptation:
        comparisons = {"this alarm, now normal" if verdict is False else "this alarm": adaptation}
        comparisons |= {f"{fault['id']}, marked true": fault for fault in adaptation["faults"]}
        rows = ([name, f"{flagged['before']:.0%}", f"{flagged['after']:.0%}"] for name, flagged in comparisons.items())
        output.print_table(["sound of", "flagged before", "flagged now"], rows)
        for reverted_id in adaptation["undone"]:
            output.print_text(f"What was learned from {reverted_id} would let this fault pass, so it is undone.")
        if verdict is False:
            output.print_text(
                f"{alarm['sensor']} takes this sound for normal from now on. To undo: --mark {alarm_id} undo"
            )
    elif verdict is False:
        if alarm["kind"] != "wear":
            output.print_text(f"Nothing was learned: {alarm['not_adapted']}.")
        if alarm["active"]:
            output.print_text(describe_clear_condition(alarm))


def _print_threshold_simulation(
    store: Store, sensors: list[str], model: str | None, threshold: float, days: float
) -> None:
    rows = []
    for status in store.list_sensors():
        for entry in status["models"]:
            is_selected = (status["name"] in sensors or not sensors) and model in (None, entry["name"])
            if is_selected and entry["kind"] == "detector":
                result = store.simulate_threshold(status["name"], entry["name"], threshold, days)
                hours = f"{result['heard_s'] / 3600:.1f}"
                current_count = f"{result['now']} at {entry['threshold']:g}"
                retained = f"{result['marked_true_kept']} of {result['marked_true']}"
                rows.append([status["name"], entry["name"], hours, current_count, len(result["alarms"]), retained])
    if not rows:
        raise InputError(f"{store.directory} has no such sensor with a detector.")
    output.print_table(["sensor", "model", "hours", "alarms", f"at {threshold:g}", "true ones kept"], rows)


def _print_overview(store: Store) -> None:
    rows = []
    for status in store.list_sensors():
        level = "" if status["level_db"] is None else f"{status['level_db']:.0f} dB"
        last_audio = format_local_time(status["heard"]) if status["heard"] else "never"
        rows.append([status["name"], status["state"], last_audio, level, status["detail"]])
    output.print_table(["sensor", "state", "last heard", "level", "detail"], rows)
    pending_alarms = store.alarms(pending=True)
    count = store.count_alarms()["pending"]
    truncation = f" (the first {len(pending_alarms)} follow; --alarms gives all)" if count > len(pending_alarms) else ""
    output.print_text(
        f"\nActive or unacknowledged alarms: {count or 'none'}{truncation}. For the rows, add: -o out.csv"
    )
    print_alarms(pending_alarms)
    shelved_alarms = [alarm for alarm in store.alarms(state="shelved") if alarm["acknowledged"] and not alarm["active"]]
    if shelved_alarms:
        output.print_text("\nCleared, and still shelved. To unshelve: --shelve ID --for 0s")
        print_alarms(shelved_alarms)
    adapted_alarms = [alarm for alarm in store.alarms(state="marked", limit=-1) if alarm["adapted"]]
    if adapted_alarms:
        output.print_text("\nMarked false, and learned as normal. To undo: --mark ID undo")
        print_alarms(adapted_alarms)
    recent_actions = store.list_audit_entries(limit=_RECENT_ACTION_COUNT)
    if recent_actions:
        output.print_text("\nLatest actions. For all of them, add: --audit")
        _print_audit_entries(recent_actions[::-1])


def format_local_time(unix_time: float) -> str:
    """Return a local time such as ``2025-03-31 14:00:00``."""
    return time.strftime("%Y-%m-%d %H:%M:%S", time.localtime(unix_time))


def print_alarms(alarms: list[Row]) -> None:
    """Print a table of alarms as `Store.alarms` returns them, or nothing if there are none."""
    rows = []
    for alarm in alarms:
        states = ["active" if alarm["active"] else "cleared"]
        if alarm["acknowledged"]:
            states.append("acknowledged")
        if alarm["verdict"] is not None:
            states.append("marked true" if alarm["verdict"] else "marked false")
        if alarm["shelved_until"]:
            states.append(f"shelved until {format_local_time(alarm['shelved_until'])}")
        raised = format_local_time(alarm["raised"])
        rows.append([alarm["id"], alarm["sensor"], alarm["rule"], raised, ", ".join(states), alarm["message"]])
    if rows:
        output.print_table(["id", "sensor", "rule", "raised", "state", "what changed"], rows)


def _print_gaps(gaps: list[Row]) -> None:
    rows = []
    for gap in gaps:
        end = format_local_time(gap["end"]) if gap["end"] else "now"
        rows.append([gap["sensor"], format_local_time(gap["start"]), end, gap["reason"]])
    output.print_table(["sensor", "from", "to", "reason"], rows)


def _print_audit_entries(entries: list[Row]) -> None:
    from machinear.monitor.store.audit import describe_author

    rows = []
    for entry in entries:
        when = format_local_time(entry["time"])
        note = " ".join(entry["note"].split())  # A line break in a note must not look like another entry.
        rows.append([when, describe_author(entry), entry["sensor"], entry["alarm"] or "", entry["description"], note])
    output.print_table(["time", "who", "sensor", "alarm", "action", "note"], rows)
