"""Copying a whole store consistently, also while its monitor runs."""

import os
import shutil
import sqlite3
from contextlib import closing, suppress
from pathlib import Path

from machinear.core import InputError
from machinear.io.files import PathLike, write_atomically
from machinear.monitor.store import schema
from machinear.monitor.store.database import copy_database, open_database
from machinear.monitor.store.schema import DATABASE_FILE_NAME

# The database is copied through SQLite. The others belong to one running monitor or to an earlier release.
_EXCLUDED_NAMES = {
    *(DATABASE_FILE_NAME + suffix for suffix in ("", "-wal", "-shm", "-journal")),
    schema.LOCK_FILE_NAME,
    schema.RESERVE_FILE_NAME,
    schema.MIGRATION_BACKUP_DIRECTORY_NAME,
}


def back_up_store(store: PathLike, destination: PathLike) -> None:
    """Copy a store of any schema version into a new or empty directory, which is then a store itself.

    The source is neither changed nor migrated. The database gets its name last, so an interrupted copy is no store.

    Args:
        store: The store's directory.
        destination: A directory outside `store` that is empty or does not exist.
    """
    store = Path(store)
    destination = Path(destination)
    with open_database(store) as connection:
        connection.execute("SELECT 1 FROM alarms LIMIT 1")
    if destination.resolve().is_relative_to(store.resolve()):
        raise InputError(f"The destination {destination} is inside the store {store}. Choose a directory outside it.")
    if destination.exists() and (not destination.is_dir() or any(destination.iterdir())):
        raise InputError(f"The destination {destination} exists and is not an empty directory. Choose a new name.")
    if not destination.exists():
        destination.mkdir(parents=True)
        shutil.copymode(store, destination)
    try:
        with write_atomically(destination / DATABASE_FILE_NAME) as temporary_path:
            # A file exists before any record refers to it, so the snapshot comes before the files.
            copy_database(store, temporary_path)
            _check_integrity(temporary_path, store)
            for path in store.iterdir():
                if path.name not in _EXCLUDED_NAMES:
                    _copy_tree(path, destination / path.name)
    except BaseException:
        for path in destination.iterdir():  # The directory itself stays: it may be a mount point or a link.
            if path.is_dir(follow_symlinks=False):
                shutil.rmtree(path, ignore_errors=True)
            else:
                path.unlink()
        raise


def _check_integrity(path: Path, store: Path) -> None:
    with closing(sqlite3.connect(path)) as connection:
        try:
            [result] = connection.execute("PRAGMA quick_check(1)").fetchone()
        except sqlite3.DatabaseError as error:
            result = str(error)
    if result != "ok":
        raise InputError(f"The database of {store} is damaged, so no backup was written: {result}.")


def _copy_tree(source: Path, target: Path) -> None:
    """Copy a file, link or directory with its permissions. What the monitor deletes meanwhile is skipped."""
    with suppress(FileNotFoundError):
        if source.is_symlink():
            target.symlink_to(source.readlink())
        elif source.is_dir():
            target.mkdir()
            shutil.copymode(source, target)
            for path in source.iterdir():
                _copy_tree(path, target / path.name)
        elif source.is_file():
            with source.open("rb") as source_file, target.open("xb") as target_file:
                shutil.copymode(source, target)
                shutil.copyfileobj(source_file, target_file)
                target_file.flush()
                os.fsync(target_file.fileno())
            shutil.copystat(source, target)
