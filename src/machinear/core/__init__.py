"""The types, errors and label names that every layer shares."""

from importlib.util import find_spec
from typing import Any

import numpy as np

from machinear.core.audio import MAX_RATE_HZ as MAX_RATE_HZ
from machinear.core.audio import MIN_RATE_HZ as MIN_RATE_HZ
from machinear.core.audio import Array as Array
from machinear.core.audio import Audio as Audio
from machinear.core.audio import Context as Context
from machinear.core.audio import Segment as Segment
from machinear.core.audio import Span as Span
from machinear.core.audio import convert_to_float32 as convert_to_float32
from machinear.core.audio import validate_sample_rate as validate_sample_rate
from machinear.core.causes import Cause as Cause
from machinear.core.errors import InputError as InputError
from machinear.core.errors import InputWarning as InputWarning
from machinear.core.errors import Message as Message
from machinear.core.errors import Remedy as Remedy
from machinear.core.labels import OUTLIER as OUTLIER
from machinear.core.labels import UNKNOWN as UNKNOWN
from machinear.core.labels import classify_label as classify_label
from machinear.core.labels import contains_fault_name as contains_fault_name
from machinear.core.labels import is_recording_id as is_recording_id
from machinear.core.labels import normalize_label as normalize_label
from machinear.core.labels import select_healthy_labels as select_healthy_labels

Row = dict[str, Any]
"""One line of the table that every command reads and writes: `path`, `start`, `end`, `label` and so on."""

# Freeing a 30 MB block raises glibc's mmap threshold, so that it reuses the memory of smaller arrays. Otherwise each
# block of samples is mapped and page-faulted again, which costs a third of the run time. These pages are never touched.
np.empty(30 << 20, np.uint8)


def format_frequency(frequency_hz: float, digits: int = 3) -> str:
    """Return a frequency rounded to `digits` significant digits, as ``250 Hz`` or ``3.15 kHz``."""
    rounded_hz = float(f"{frequency_hz:.{digits}g}")
    return f"{rounded_hz / 1000:g} kHz" if rounded_hz >= 1000 else f"{rounded_hz:g} Hz"


def format_count(count: int, noun: str) -> str:
    """Return a count with its noun: ``1 alarm``, ``1,200 alarms``."""
    return f"1 {noun}" if count == 1 else f"{count:,} {noun}s"


def require_extra(extra: str, *modules: str) -> None:
    """Raise an `InputError` with the command that installs `extra`, unless all of `modules` can be imported."""
    for module in modules:
        if find_spec(module) is None:
            raise InputError(
                f"This needs the '{extra}' extra ({module} is not installed). "
                f"In machinear's source directory, run: pip install '.[{extra}]'"
            )
