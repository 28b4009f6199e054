"""Normalising labels, and the fixed lists of names that mean healthy, faulty or an operating state."""

import re
import unicodedata
from collections.abc import Iterable
from typing import Any, Literal

from machinear.core.errors import InputError, Remedy

type LabelKind = Literal["healthy", "faulty", "state"]

UNKNOWN = "unknown"
OUTLIER = "outlier"
# docs/inputs.md lists these names. A label must equal one, apart from case and the separator between its parts.
LABEL_NAMES: dict[LabelKind, tuple[str, ...]] = {
    "healthy": ("healthy", "normal", "ok", "good", "pass", "io", "no fault", "stable"),
    "faulty": (
        "faulty", "fault", "anomalous", "anomaly", "abnormal", "nok", "not ok", "ng", "bad", "fail", "nio", "chatter",
        "defective", "defect", "broken", "damaged", "worn",
    ),
    "state": ("idle", "running", "cutting", "stopped", "standby", "off"),
}  # fmt: skip
_KIND_BY_NAME = {name: kind for kind, names in LABEL_NAMES.items() for name in names}
_INVISIBLE = re.compile("\x1b\\[[\\d;]*m|[\0\u00ad\u200b\u200e\u200f\u202a-\u202e\u2060\ufeff]")
# Full-width letters and digits, and the hyphens that word processors insert.
_ASCII_EQUIVALENTS = {code + 0xFEE0: code for code in range(128) if chr(code).isalnum()} | {0x2010: 45, 0x2011: 45}
# The text that may stand beside the digits of a date or of a numbered recording.
_RECORDING_ID_TOKEN = (
    r"take|rec|recording|run|session|trial|batch|part|clip|file|sample|day|week|t|z|utc|h|am|pm|jan(uary)?|feb(ruary)?"
    r"|mar(ch)?|apr(il)?|may|june?|july?|aug(ust)?|sep(t|tember)?|oct(ober)?|nov(ember)?|dec(ember)?"
)
_CLASS_CODE = r"-?\d\d?(\.0)?"
_MAX_LISTED_LABELS = 20  # In an error message.


def normalize_label(label: object) -> str:
    """Return a label with single spaces, none at the ends, and no invisible characters. None and NaN become ``""``."""
    text = _INVISIBLE.sub("", _convert_to_text(label)).translate(_ASCII_EQUIVALENTS)
    return " ".join(unicodedata.normalize("NFC", text).split())


def classify_label(label: object) -> LabelKind | None:
    """Return the list of `LABEL_NAMES` that holds `label`, or None. ``No_Fault`` is healthy, and ``fine`` is None."""
    return _KIND_BY_NAME.get(re.sub("[-_]", " ", normalize_label(label).casefold()))


def contains_fault_name(label: object) -> bool:
    """Return whether a part of `label` is a faulty name, as in ``pump_fault_2``: a reason to ask, not a verdict."""
    return any(_KIND_BY_NAME.get(token) == "faulty" for token in _split_tokens(label))


def is_recording_id(label: object) -> bool:
    """Return whether a name is empty, a date or a counter, such as ``2025-03-31`` or ``take 2``, and so not a class."""
    tokens = _split_tokens(label)
    has_digits = any(map(str.isdigit, normalize_label(label)))
    return not tokens or (has_digits and all(re.fullmatch(_RECORDING_ID_TOKEN, token) for token in tokens))


def select_healthy_labels(
    labels: Iterable[Any], given: Iterable[Any] | None = None, option: str = "--normal"
) -> set[str]:
    """Return those of `labels` that stand for healthy sound, spelled as they are there.

    Without `given`, states and unlabelled sound are healthy. Beside a healthy name, every other label is a fault. With
    no healthy name, dates and counters are healthy too, and so is a single class that contains no faulty name.

    Args:
        labels: The labels of the data.
        given: The user's choice of healthy labels, in any case.
        option: The option that sets `given`, for the error message.

    Raises:
        InputError: The names do not determine the answer, or one of `given` is not among them.
    """
    names = set(map(_convert_to_text, labels))
    listed = ", ".join(sorted(filter(None, names))[:_MAX_LISTED_LABELS]) or "none"
    keys = {name: normalize_label(name).casefold() for name in names}
    given_keys = {normalize_label(name).casefold() for name in ([given] if isinstance(given, str) else given or ())}
    if given_keys:
        missing_keys = given_keys.difference(keys.values())
        if missing_keys:
            raise InputError(f"No clip is labelled {min(missing_keys)!r}. The labels are: {listed}.")
        return {name for name in names if keys[name] in given_keys}
    kinds = {name: classify_label(name) for name in names if keys[name] not in (UNKNOWN, OUTLIER)}
    if "healthy" in kinds.values():
        return {name for name, kind in kinds.items() if kind in ("healthy", "state") or not keys[name]}
    healthy = {name for name, kind in kinds.items() if kind != "faulty"}
    class_keys = {keys[name] for name in kinds} - {""}
    has_other_name = any(kinds[name] is None and not is_recording_id(name) for name in healthy)
    has_class_codes = sum(bool(re.fullmatch(_CLASS_CODE, key)) for key in class_keys) > 1
    is_ambiguous = has_other_name and (len(class_keys) > 1 or any(map(contains_fault_name, healthy)))
    if names and (not healthy or has_class_codes or is_ambiguous):
        raise InputError(
            f"The names do not say which sound is healthy: {listed}.", Remedy("Choose with {option}.", option)
        )
    return healthy


def _split_tokens(label: object) -> list[str]:
    return re.findall(r"[^\W\d_]+", normalize_label(label).casefold())


def _convert_to_text(label: object) -> str:
    return "" if label is None or label != label else str(label)
