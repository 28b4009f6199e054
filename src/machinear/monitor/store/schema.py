"""The store's file format. Released stores must always open: change the format only by appending to `MIGRATIONS`."""

import sqlite3
from pathlib import Path

from machinear.alarms.records import is_same_change

DATABASE_FILE_NAME = "monitor.sqlite"
LOCK_FILE_NAME = "monitor.lock"
RESERVE_FILE_NAME = "monitor.reserve"
MIGRATION_BACKUP_DIRECTORY_NAME = "backups"
PAGE_BYTES = 4096  # SQLite's default, fixed here because the quota is computed from page counts.
APPLICATION_ID = 0x4D454152  # "MEAR" in ASCII.
HOUR_S = 3600
DAY_S = 86_400
_BUSY_TIMEOUT_S = 10  # Far longer than any commit of the monitor.

WEAR_MODEL = "wear"
"""The model name of the rows that track each move's wear."""
UNIT_MODEL = "unit"
"""The model name of the rows that give each unit's verdict."""
MONITOR_DOWN_REASON = "the monitor was not running"
"""The reason of a gap that the monitor caused, by being stopped or suspended, and not the sensor."""

# A row's key in the table `hours`. The placeholder is the prefix of its columns: "" or "new.".
_HOUR_KEY = """
    CAST({0}time / 3600 AS INTEGER), {0}sensor, {0}model, coalesce({0}label, ''),
    CASE WHEN {0}running = 0 THEN 'off' WHEN json_valid({0}more)
    THEN coalesce(json_extract({0}more, '$.cause'), json_extract({0}more, '$.status'), '') ELSE '' END, {0}replay
"""
_PEAK_COLUMNS = ("time", "path", "start", '"end"', "score", "threshold", "more", "rpm", "state", "running")

# Times are Unix times in seconds. Columns that hold JSON may gain keys without a new version.
_VERSION_1 = """
    CREATE TABLE sensors (
        name TEXT PRIMARY KEY,
        source TEXT NOT NULL,       -- without credentials
        state TEXT NOT NULL,
        detail TEXT NOT NULL,
        heartbeat REAL NOT NULL,    -- when the monitor last wrote this record
        heard REAL,                 -- when audio last arrived
        level_db REAL,
        rate_hz INTEGER,
        models TEXT NOT NULL        -- JSON: a list of {name, kind, threshold}
    );
    CREATE TABLE rows (
        id INTEGER PRIMARY KEY,
        sensor TEXT NOT NULL,
        model TEXT NOT NULL,
        time REAL NOT NULL,
        path TEXT,
        start REAL NOT NULL,
        "end" REAL NOT NULL,
        label TEXT,
        score REAL,
        threshold REAL,
        more TEXT NOT NULL,         -- JSON: the row's other columns
        replay INTEGER NOT NULL
    );
    CREATE INDEX rows_by_time ON rows (sensor, model, time);
    CREATE TABLE gaps (
        sensor TEXT NOT NULL,
        start REAL NOT NULL,
        "end" REAL,
        reason TEXT NOT NULL,
        replay INTEGER NOT NULL,
        PRIMARY KEY (sensor, start)
    );
    CREATE TABLE alarms (
        id TEXT PRIMARY KEY,
        sensor TEXT NOT NULL,
        rule TEXT NOT NULL,
        kind TEXT NOT NULL,
        message TEXT NOT NULL,
        began REAL NOT NULL,
        raised REAL NOT NULL,
        cleared REAL,
        score REAL,
        replay INTEGER NOT NULL,
        announced INTEGER NOT NULL, -- whether a notification was sent; shelving defers it
        spectra TEXT,               -- JSON: {hz, before_db, after_db}
        acknowledged REAL,
        verdict INTEGER
    );
    CREATE INDEX alarms_by_time ON alarms (raised);
    CREATE TABLE clips (
        alarm TEXT PRIMARY KEY REFERENCES alarms ON DELETE CASCADE,
        start REAL NOT NULL,
        flac BLOB NOT NULL
    );
    CREATE TABLE shelves (sensor TEXT NOT NULL, rule TEXT NOT NULL, until REAL NOT NULL, PRIMARY KEY (sensor, rule));
    CREATE TABLE spectrogram (
        sensor TEXT NOT NULL,
        slot INTEGER NOT NULL,      -- the index in a ring buffer
        time REAL NOT NULL,
        step_s REAL NOT NULL,
        top_hz REAL NOT NULL,
        bands INTEGER NOT NULL,
        levels BLOB NOT NULL,       -- (columns, bands), one byte each: half decibels below full scale
        PRIMARY KEY (sensor, slot)
    );
    CREATE TABLE outbox (id TEXT PRIMARY KEY, output TEXT NOT NULL, urgent INTEGER NOT NULL, message TEXT NOT NULL);
    CREATE TABLE state (sensor TEXT NOT NULL, key TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (sensor, key));
"""

_VERSION_2 = f"""
    ALTER TABLE rows ADD rpm REAL;
    ALTER TABLE rows ADD state TEXT;
    ALTER TABLE rows ADD running INTEGER;
    CREATE INDEX replayed_rows ON rows (sensor) WHERE replay;
    CREATE INDEX wear_by_move ON rows (sensor, label, time) WHERE model = 'wear';
    CREATE INDEX gaps_by_end ON gaps ("end");
    DELETE FROM spectrogram;        -- Version 1 stored it at a resolution that could carry speech.

    ALTER TABLE alarms ADD cause TEXT NOT NULL DEFAULT '';
    ALTER TABLE alarms ADD change_hz REAL;
    ALTER TABLE alarms ADD superseded INTEGER NOT NULL DEFAULT 0;  -- from an earlier replay; retained for its mark
    CREATE INDEX alarms_by_end ON alarms (cleared);
    CREATE INDEX alarms_in_order ON alarms (cleared IS NULL, raised) WHERE NOT superseded;
    CREATE INDEX alarms_by_state ON alarms (superseded, acknowledged, cleared, sensor, kind);
    CREATE INDEX alarms_by_sensor ON alarms (sensor, cleared);
    ALTER TABLE clips ADD change_s REAL;  -- the offset at which the changed sound starts
    ALTER TABLE clips ADD joined INTEGER;  -- whether the audio before that offset is from an earlier time
    ALTER TABLE shelves RENAME TO rule_shelves;
    CREATE TABLE shelves (
        sensor TEXT NOT NULL, rule TEXT NOT NULL, until REAL NOT NULL, cause TEXT NOT NULL DEFAULT '', change_hz REAL
    );
    INSERT INTO shelves (sensor, rule, until) SELECT * FROM rule_shelves;
    DROP TABLE rule_shelves;

    CREATE TABLE evidence (         -- a detector's features during an alarm; they carry no speech
        alarm TEXT PRIMARY KEY REFERENCES alarms ON DELETE CASCADE,
        detector TEXT NOT NULL,     -- the digest of its file, which names its copy in models/used
        features BLOB NOT NULL,     -- NumPy's format: (pieces, features)
        contexts TEXT NOT NULL,     -- JSON: [rpm, state] for each piece
        taught INTEGER NOT NULL DEFAULT 0  -- whether the sensor's detector is adapted to these features
    );
    CREATE INDEX taught_evidence ON evidence (detector) WHERE taught;
    CREATE TABLE thresholds (       -- overrides; each applies while the detector and `configured` are unchanged
        sensor TEXT NOT NULL,
        model TEXT NOT NULL,
        detector TEXT NOT NULL,
        configured REAL NOT NULL,
        threshold REAL NOT NULL,
        PRIMARY KEY (sensor, model, detector)
    );

    -- `hours` and `peaks` answer queries on long periods without reading rows, and outlast their pruning.
    CREATE TABLE hours (
        hour INTEGER NOT NULL,      -- hours since 1970
        sensor TEXT NOT NULL,
        model TEXT NOT NULL,        -- '' for the audio itself, with the label 'heard', or 'off' if not running
        label TEXT NOT NULL,
        note TEXT NOT NULL,         -- a row's cause, a move's wear status, or 'off' if not running
        replay INTEGER NOT NULL,
        count INTEGER NOT NULL,
        seconds REAL NOT NULL,
        shortest_s REAL NOT NULL,
        longest_s REAL NOT NULL,
        scores REAL NOT NULL,       -- the sum of score / threshold, or of score where there is no threshold
        first_row INTEGER,
        PRIMARY KEY (hour, sensor, model, label, note, replay)
    ) WITHOUT ROWID;
    CREATE TABLE peaks (            -- the row with the highest score in each hour, and in each day
        sensor TEXT NOT NULL,
        model TEXT NOT NULL,
        span_s INTEGER NOT NULL,
        slot INTEGER NOT NULL,      -- spans since 1970
        label TEXT NOT NULL,
        replay INTEGER NOT NULL,
        {", ".join(_PEAK_COLUMNS)},
        PRIMARY KEY (sensor, model, span_s, slot, label, replay)
    ) WITHOUT ROWID;
    CREATE VIEW spans (span_s) AS VALUES (3600), (86400);
    INSERT INTO hours SELECT {_HOUR_KEY.format("")}, count(*), total("end" - start), min("end" - start),
        max("end" - start), total(score / coalesce(threshold, 1)), min(id) FROM rows GROUP BY 1, 2, 3, 4, 5, 6;
    INSERT INTO peaks SELECT sensor, model, span_s, CAST(time / span_s AS INTEGER), coalesce(label, ''), replay,
        {", ".join(_PEAK_COLUMNS).replace("score", "max(score)")} FROM rows, spans GROUP BY 1, 2, 3, 4, 5, 6;
"""

_VERSION_3 = f"""
    CREATE TABLE audit (            -- what users did; an entry outlasts its alarm
        id INTEGER PRIMARY KEY,
        time REAL NOT NULL,
        user TEXT,
        origin TEXT NOT NULL,       -- the interface: 'web', 'history' or 'python'
        note TEXT NOT NULL,
        action TEXT NOT NULL,
        sensor TEXT NOT NULL,
        rule TEXT NOT NULL,
        alarm TEXT,
        value REAL,                 -- a new threshold, or a shelf's duration in seconds
        previous_value REAL
    );
    CREATE INDEX audit_by_time ON audit (time);
    CREATE INDEX audit_by_alarm ON audit (alarm, time);
    CREATE INDEX audit_by_sensor ON audit (sensor, time);

    ALTER TABLE shelves ADD alarm TEXT;  -- the alarm that was shelved
    UPDATE shelves SET alarm = (
        SELECT id FROM alarms WHERE alarms.sensor = shelves.sensor AND alarms.rule = shelves.rule
        AND same_change(alarms.cause, alarms.change_hz, shelves.cause, shelves.change_hz) ORDER BY raised DESC
    );

    CREATE TABLE installations (    -- the earliest time at which each sensor was monitored
        sensor TEXT NOT NULL, replay INTEGER NOT NULL, time REAL NOT NULL, PRIMARY KEY (sensor, replay)
    );
    INSERT INTO installations SELECT sensor, replay, min(time) FROM (
        SELECT sensor, replay, time FROM rows
        UNION ALL SELECT sensor, replay, start FROM gaps
        UNION ALL SELECT sensor, replay, (hour + 1) * 3600 - min(seconds, 3600) FROM hours
    ) GROUP BY sensor, replay;

    ALTER TABLE hours ADD raw_scores REAL NOT NULL DEFAULT 0;  -- the sum of score, whatever the threshold
    ALTER TABLE hours ADD cycle_count INTEGER NOT NULL DEFAULT 0;  -- rows that have a cycle model's program
    ALTER TABLE hours ADD value_count INTEGER NOT NULL DEFAULT 0;  -- these four aggregate a regressor's value
    ALTER TABLE hours ADD value_sum REAL NOT NULL DEFAULT 0;
    ALTER TABLE hours ADD min_value REAL;
    ALTER TABLE hours ADD max_value REAL;
    -- An hour whose rows were pruned takes the threshold of its peak. The others are summed from their rows.
    UPDATE hours SET raw_scores = scores * coalesce((
        SELECT threshold FROM peaks WHERE (peaks.sensor, peaks.model, span_s, slot, peaks.label, peaks.replay)
        = (hours.sensor, hours.model, 3600, hours.hour, hours.label, hours.replay)
    ), 1);
    WITH sums (hour, sensor, model, label, note, replay, count, raw_scores) AS (
        SELECT {_HOUR_KEY.format("")}, count(*), total(score) FROM rows GROUP BY 1, 2, 3, 4, 5, 6
    )
    UPDATE hours SET raw_scores = sums.raw_scores FROM sums
    WHERE (hours.hour, hours.sensor, hours.model, hours.label, hours.note, hours.replay, hours.count)
    = (sums.hour, sums.sensor, sums.model, sums.label, sums.note, sums.replay, sums.count);

    DROP TRIGGER IF EXISTS roll_up;  -- Stores that were written at version 2 have one for the columns of that version.
    CREATE TRIGGER roll_up AFTER INSERT ON rows BEGIN
        INSERT INTO hours SELECT
            {_HOUR_KEY.format("new.")}, 1, duration_s, duration_s, duration_s,
            coalesce(new.score / coalesce(new.threshold, 1), 0), new.id, coalesce(new.score, 0),
            program IS NOT NULL, value IS NOT NULL, coalesce(value, 0), value, value
        FROM (
            SELECT new."end" - new.start AS duration_s,
            iif(json_valid(new.more), json_extract(new.more, '$.program'), NULL) AS program,
            iif(json_valid(new.more), json_extract(new.more, '$.value'), NULL) AS value
        ) WHERE true
        ON CONFLICT (hour, sensor, model, label, note, replay) DO UPDATE SET
            count = count + 1, seconds = seconds + excluded.seconds,
            shortest_s = min(shortest_s, excluded.shortest_s), longest_s = max(longest_s, excluded.longest_s),
            scores = scores + excluded.scores, raw_scores = raw_scores + excluded.raw_scores,
            first_row = min(first_row, excluded.first_row), cycle_count = cycle_count + excluded.cycle_count,
            value_count = value_count + excluded.value_count, value_sum = value_sum + excluded.value_sum,
            min_value = coalesce(min(min_value, excluded.min_value), min_value, excluded.min_value),
            max_value = coalesce(max(max_value, excluded.max_value), max_value, excluded.max_value);
        INSERT INTO peaks SELECT
            new.sensor, new.model, span_s, CAST(new.time / span_s AS INTEGER), coalesce(new.label, ''), new.replay,
            {", ".join(f"new.{name}" for name in _PEAK_COLUMNS)} FROM spans WHERE true
        ON CONFLICT (sensor, model, span_s, slot, label, replay) DO UPDATE SET
            {", ".join(f"{name} = excluded.{name}" for name in _PEAK_COLUMNS)}
            WHERE score IS NULL OR excluded.score > score;
    END;
"""

MIGRATIONS = (_VERSION_1, _VERSION_2, _VERSION_3)
"""Script ``n`` brings a database from version ``n`` to ``n + 1``. An empty database has version 0."""
SCHEMA_VERSION = len(MIGRATIONS)


def connect_database(directory: Path) -> sqlite3.Connection:
    """Open a store's existing database. Each statement commits at once unless the caller begins a transaction."""
    uri = f"{(directory / DATABASE_FILE_NAME).absolute().as_uri()}?mode=rw"
    connection = sqlite3.connect(uri, timeout=_BUSY_TIMEOUT_S, isolation_level=None, uri=True, check_same_thread=False)
    connection.row_factory = sqlite3.Row
    connection.execute("PRAGMA foreign_keys = ON")
    connection.create_function("same_change", 4, is_same_change, deterministic=True)
    return connection


def read_pragma(connection: sqlite3.Connection, name: str) -> int:
    """Return the value of an integer pragma, such as ``user_version``."""
    return int(connection.execute(f"PRAGMA {name}").fetchone()[0])
