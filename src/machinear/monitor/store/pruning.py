"""Keeping a store within its quota. Data from replays is deleted first, and a replay never displaces live data."""

import sqlite3

from machinear.monitor.store.schema import DAY_S, HOUR_S, PAGE_BYTES, read_pragma

_MAX_CLIP_FRACTION = 0.5  # Of the budget, so that a flood of alarms leaves space for rows.
_NEARLY_FULL_FRACTION = 0.95  # Of the budget: aggregates expire only once rows are being pruned.
_EVIDENCE_GRACE_S = 30 * DAY_S  # Unmarked evidence expires this long before the oldest row.
_AGGREGATE_GRACE_S = 430 * DAY_S  # Hourly aggregates expire this long before it, to allow year-on-year comparison.
_MAX_VACUUM_PAGE_COUNT = 2000  # For each commit, to keep it short.

_DELETE_CLIP = """
    DELETE FROM clips WHERE alarm = (
        SELECT alarm FROM clips JOIN alarms ON id = alarm WHERE {} ORDER BY acknowledged IS NULL, clips.rowid LIMIT 1
    )
"""
_DELETE_REPLAY_CLIP = _DELETE_CLIP.format("replay")
_DELETE_CLEARED_CLIP = _DELETE_CLIP.format("cleared")
_DELETE_ANY_CLIP = _DELETE_CLIP.format("true")
_DELETE_REPLAY_ROWS = """
    DELETE FROM rows WHERE id IN (SELECT id FROM rows INDEXED BY replayed_rows WHERE replay LIMIT 1000)
"""
# In order of increasing value to the user.
_DELETE_LIVE_DATA = (
    "DELETE FROM rows WHERE id IN (SELECT id FROM rows ORDER BY id LIMIT 1000)",
    _DELETE_CLEARED_CLIP,
    "DELETE FROM outbox WHERE id IN (SELECT id FROM outbox WHERE NOT urgent LIMIT 1000)",
    'DELETE FROM gaps WHERE rowid IN (SELECT rowid FROM gaps WHERE "end" ORDER BY start LIMIT 100)',
    """
    DELETE FROM alarms WHERE id IN (
        SELECT id FROM alarms WHERE cleared AND verdict IS NULL
        AND NOT EXISTS (SELECT 1 FROM shelves WHERE alarm = id) ORDER BY raised LIMIT 20
    )
    """,
    "DELETE FROM hours WHERE hour < (SELECT min(hour) + 24 FROM hours)",
    "DELETE FROM peaks WHERE time < (SELECT min(time) + 86400 FROM peaks)",
    _DELETE_ANY_CLIP,
    "DELETE FROM audit WHERE id IN (SELECT id FROM audit ORDER BY id LIMIT 100)",
)
# Without these, data that outlasts the rows would eventually leave no space for any row.
_DELETE_EXPIRED_DATA = (
    f"""
    DELETE FROM evidence
    WHERE alarm IN (SELECT id FROM alarms WHERE cleared < ? - {_EVIDENCE_GRACE_S} AND verdict IS NULL)
    """,
    f"DELETE FROM hours WHERE hour < (? - {_AGGREGATE_GRACE_S}) / {HOUR_S}",
    f"DELETE FROM peaks WHERE span_s = {HOUR_S} AND slot < (? - {_AGGREGATE_GRACE_S}) / {HOUR_S}",
)


def prune_database(
    connection: sqlite3.Connection, budget_bytes: float, *, include_live: bool, include_expired: bool
) -> None:
    """Delete the oldest data until the database fits in `budget_bytes`, in the caller's transaction.

    Args:
        connection: The writer's connection.
        budget_bytes: The size limit of the database file.
        include_live: Whether data from live sensors may be deleted.
        include_expired: Whether to also delete expired evidence and aggregates, which takes table scans.

    Raises:
        OSError: If `include_live` is set and nothing that may be deleted remains.
    """
    if include_expired and include_live and _get_used_bytes(connection) > _NEARLY_FULL_FRACTION * budget_bytes:
        [oldest_time] = connection.execute("SELECT (SELECT time FROM rows ORDER BY id LIMIT 1)").fetchone()
        for sql in _DELETE_EXPIRED_DATA:
            connection.execute(sql, (oldest_time,))
    while _get_used_bytes(connection) > budget_bytes:
        [clip_bytes] = connection.execute("SELECT total(length(flac)) FROM clips").fetchone()
        statements = _list_deletions(include_live, clips_first=clip_bytes > max(0, _MAX_CLIP_FRACTION * budget_bytes))
        if not any(connection.execute(sql).rowcount for sql in statements):
            if include_live:
                raise OSError("the quota is used up by models, examples, marked alarms and undelivered messages")
            break
    excess_page_count = read_pragma(connection, "page_count") - int(budget_bytes // PAGE_BYTES)
    for _ in range(min(_MAX_VACUUM_PAGE_COUNT, excess_page_count)):
        connection.execute("PRAGMA incremental_vacuum(1)").fetchall()


def _list_deletions(include_live: bool, *, clips_first: bool) -> list[str]:
    """Return the statements to try, in order, until one deletes something."""
    statements = [_DELETE_REPLAY_ROWS, _DELETE_REPLAY_CLIP]
    if clips_first:
        statements.reverse()
    if include_live and clips_first:
        statements += [_DELETE_CLEARED_CLIP, _DELETE_ANY_CLIP]
    if include_live:
        statements += _DELETE_LIVE_DATA
    return statements


def _get_used_bytes(connection: sqlite3.Connection) -> int:
    return (read_pragma(connection, "page_count") - read_pragma(connection, "freelist_count")) * PAGE_BYTES
