"""End-of-line testing: one verdict for all the rows of a unit's recording."""

import statistics
from collections import Counter
from collections.abc import Sequence

from machinear.core import UNKNOWN, Cause, Row
from machinear.tasks.detection.base import ANOMALOUS, NORMAL

PASS = "pass"
FAIL = "fail"
GROSS_SCORE_RATIO = 1.5  # One piece this far above the threshold fails a unit by itself.
_FALSE_ALARM_RATE = 0.01
_MAX_EXACT_COUNT = 20_000  # Beyond this the binomial terms underflow, and the quantile is scaled instead.
_MAX_MASKED_FRACTION = 0.25  # Speech may hide this much of a unit.
_MAX_TRANSIENT_FRACTION = 0.5  # Transient sound in more of the rows may be the unit's own.
_MAX_GAIN_DB = 6.0  # Units are tested at one position, so a larger change of level is the unit's.


def compute_binomial_quantile(piece_count: int) -> int:
    """Return the number of flagged pieces among `piece_count` healthy ones that only 1% of units exceed."""
    count = min(piece_count, _MAX_EXACT_COUNT)
    quantile = 0
    probability = cumulative = (1 - _FALSE_ALARM_RATE) ** count
    while cumulative < 1 - _FALSE_ALARM_RATE - 1e-9:
        quantile += 1
        probability *= (count - quantile + 1) / quantile * _FALSE_ALARM_RATE / (1 - _FALSE_ALARM_RATE)
        cumulative += probability
    return quantile * max(piece_count, _MAX_EXACT_COUNT) // _MAX_EXACT_COUNT


def compute_unit_score(rows: Sequence[Row]) -> float:
    """Return the score that more of `rows` reach than chance explains, or that one gross row gives."""
    scores = sorted((row["score"] for row in rows), reverse=True)
    return round(max(scores[compute_binomial_quantile(len(scores))], scores[0] / GROSS_SCORE_RATIO), 5)


def compute_unit_verdict(rows: Sequence[Row], threshold: float) -> Row:
    """Return `verdict` (pass, fail or unknown), `label`, `score`, `change` and `cause` for a unit's rows."""
    scored = [row for row in rows if row["label"] != UNKNOWN]
    score = compute_unit_score(scored) if scored else 0.0
    inconclusive = find_inconclusive_row(rows)
    if score > threshold:
        verdict, label, explanation = FAIL, ANOMALOUS, max(scored, key=lambda row: row["score"])
    elif inconclusive:
        verdict, label, explanation = UNKNOWN, UNKNOWN, inconclusive
        score = round(max(threshold * (1 + 1e-4), *(row["score"] for row in rows)), 5)
    else:
        verdict, label, explanation = PASS, NORMAL, {}
    change = explanation.get("problem") or explanation.get("change") or ""
    return {
        "verdict": verdict,
        "label": label,
        "score": score,
        "change": change,
        "cause": explanation.get("cause") or "",
    }


def find_inconclusive_row(rows: Sequence[Row]) -> Row | None:
    """Return a row that shows why the unit may not pass although its scores allow it, or None."""
    unknown = [row for row in rows if row["label"] == UNKNOWN or row.get("cause") == Cause.STOPPED]
    if len(unknown) < _MAX_MASKED_FRACTION * len(rows):
        # A stop that good units make too is normal, unless it fills the test.
        unknown = [row for row in unknown if row["label"] == UNKNOWN and row.get("cause") != Cause.PASSING]
    elif len(unknown) < len(rows):
        unknown = [row for row in unknown if row["label"] == UNKNOWN]
    if unknown:
        [(cause, _)] = Counter(row.get("cause") for row in unknown).most_common(1)
        return next(row for row in unknown if row.get("cause") == cause)
    gain_db = statistics.median(row.get("gain_db") or 0 for row in rows if row.get("cause") != Cause.STOPPED)
    if abs(gain_db) > _MAX_GAIN_DB:
        return {"change": f"{gain_db:+.0f} dB overall, against the good units", "cause": Cause.GAIN.value}
    transient = [row for row in rows if row.get("cause") == Cause.PASSING]
    return transient[0] if len(transient) > _MAX_TRANSIENT_FRACTION * len(rows) else None
