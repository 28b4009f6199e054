"""The monitor's SQLite store, as other threads and processes read it and act on it, while the monitor runs or not.

Methods return JSON-compatible values unless they state otherwise. Times are Unix times in seconds.
"""

from machinear.monitor.store.alarms import UnknownAlarmError
from machinear.monitor.store.audit import Attribution
from machinear.monitor.store.database import is_store
from machinear.monitor.store.marks import MarkOperations, UnsafeMarkError
from machinear.monitor.store.schema import DATABASE_FILE_NAME, MONITOR_DOWN_REASON, UNIT_MODEL, WEAR_MODEL
from machinear.monitor.store.thresholds import ThresholdOperations

__all__ = [
    "DATABASE_FILE_NAME",
    "MONITOR_DOWN_REASON",
    "UNIT_MODEL",
    "WEAR_MODEL",
    "Attribution",
    "Store",
    "UnknownAlarmError",
    "UnsafeMarkError",
    "is_store",
]


class Store(MarkOperations, ThresholdOperations):
    """An existing store. One instance serves all threads and needs no closing.

    Args:
        directory: The directory that ``store`` names in the monitor's settings.
        migrate: Whether to migrate an older schema version, after saving a copy of the database under ``backups/``.
            If False, a method that needs a newer version raises `InputError`.
    """
