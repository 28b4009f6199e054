"""Opening, locking, copying and migrating a store's database."""

import shutil
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

from machinear.core import InputError, Row, feedback
from machinear.io.files import PathLike, write_atomically
from machinear.monitor.store import schema
from machinear.monitor.store.schema import DATABASE_FILE_NAME, SCHEMA_VERSION, read_pragma

_MIGRATION_LOCK_TIMEOUT_S = 5.0  # Lets a concurrent migration of an ordinary store finish.


def is_store(directory: PathLike) -> bool:
    """Return whether `directory` holds a store's database file."""
    return (Path(directory) / DATABASE_FILE_NAME).is_file()


@contextmanager
def open_database(directory: Path) -> Iterator[sqlite3.Connection]:
    """Yield a connection to a store of any schema version. SQLite's errors are raised as `InputError`."""
    if not is_store(directory):
        raise InputError(f"{directory} is not a monitor's store. Give the directory named by 'store' in its settings.")
    try:
        with closing(schema.connect_database(directory)) as connection:
            yield connection
    except sqlite3.Error as error:
        raise InputError(f"The store {directory} cannot be used: {error}.") from None


def acquire_lock(directory: Path, timeout_s: float = 0.0) -> sqlite3.Connection | None:
    """Take the store's exclusive lock. Return a connection that holds it until closed, or None if it is in use.

    SQLite's lock works alike on every platform, and is released however the process ends.
    """
    path = directory / schema.LOCK_FILE_NAME
    lock = sqlite3.connect(path, timeout=timeout_s, isolation_level=None, check_same_thread=False)
    try:
        lock.executescript("PRAGMA journal_mode = OFF; BEGIN EXCLUSIVE")
    except sqlite3.OperationalError:
        lock.close()
        return None
    return lock


def copy_database(directory: Path, destination: Path) -> None:
    """Write a consistent snapshot of a store's database to the file `destination`, without blocking its writer."""
    with open_database(directory) as source, closing(sqlite3.connect(destination)) as target:
        shutil.copymode(directory / DATABASE_FILE_NAME, destination)
        try:
            source.backup(target)
        except sqlite3.Error as error:
            raise InputError(
                f"The database of {directory} cannot be copied to {destination.parent}: {error}."
            ) from None


def migrate_database(directory: Path, *, holds_lock: bool = False) -> None:
    """Bring an empty or older database to `SCHEMA_VERSION`, and refuse any other.

    Args:
        directory: The store.
        holds_lock: Whether the caller has the lock of `acquire_lock`.
    """
    with open_database(directory) as connection:
        has_tables = connection.execute("SELECT 1 FROM sqlite_master").fetchone()
        if has_tables and read_pragma(connection, "application_id") != schema.APPLICATION_ID:
            raise InputError(f"{directory} holds a {DATABASE_FILE_NAME} of another program. Choose another directory.")
        version = read_pragma(connection, "user_version")
        if version > SCHEMA_VERSION:
            raise InputError(
                f"{directory} has store format {version}, and this machinear reads up to {SCHEMA_VERSION}. Upgrade it."
            )
        if version == SCHEMA_VERSION:
            return
        if version == 0 or holds_lock:
            _apply_migrations(connection, directory, version)
            return
        # A running monitor of an older release could not write to the migrated tables, and would lose every row.
        lock = acquire_lock(directory, _MIGRATION_LOCK_TIMEOUT_S)
        if lock:
            with closing(lock):
                migrate_database(directory, holds_lock=True)
        elif read_pragma(connection, "user_version") < SCHEMA_VERSION:
            raise InputError(
                f"{directory} has store format {version}, and cannot be migrated to {SCHEMA_VERSION} while a monitor "
                "is using it. Restart that monitor with this release of machinear, then try again."
            )


def _apply_migrations(connection: sqlite3.Connection, directory: Path, version: int) -> None:
    """Run all migrations after `version` in one transaction, after saving a copy of a database that has data."""
    copy_directory = directory / schema.MIGRATION_BACKUP_DIRECTORY_NAME / f"schema-{version}"
    if version:
        with write_atomically(copy_directory / DATABASE_FILE_NAME) as temporary_path:
            copy_database(directory, temporary_path)
    else:
        connection.executescript(
            f"PRAGMA page_size = {schema.PAGE_BYTES}; PRAGMA auto_vacuum = INCREMENTAL; PRAGMA journal_mode = WAL"
        )
    header = f"PRAGMA application_id = {schema.APPLICATION_ID}; PRAGMA user_version = {SCHEMA_VERSION}"
    try:
        connection.executescript(f"BEGIN IMMEDIATE; {''.join(schema.MIGRATIONS[version:])} {header}; COMMIT")
    except sqlite3.OperationalError:
        connection.rollback()
        if read_pragma(connection, "user_version") < SCHEMA_VERSION:  # Otherwise another process created it first.
            raise
    if version:
        feedback.note(
            f"{directory} was migrated from store format {version} to {SCHEMA_VERSION}. A copy of the previous "
            f"database is in {copy_directory}; delete it when you no longer need to downgrade."
        )


class Database:
    """Base of `Store`. Each call opens its own connection, so one instance serves all threads."""

    def __init__(self, directory: PathLike, *, migrate: bool = True) -> None:
        self.directory = Path(directory)
        if migrate:
            migrate_database(self.directory)

    def query(self, sql: str, *parameters: Any, **named_parameters: Any) -> list[Row]:
        """Run one SQL statement on the tables of `schema`, with either positional or named parameters."""
        with open_database(self.directory) as connection:
            return [dict(record) for record in connection.execute(sql, parameters or named_parameters)]

    @contextmanager
    def _begin_transaction(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection that holds the write lock, and commit unless the block raises."""
        with open_database(self.directory) as connection, connection:
            connection.execute("BEGIN IMMEDIATE")
            yield connection
