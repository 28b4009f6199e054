"""The result of `bearing`, and how the line families of one search are compared to produce it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, fields, replace
from typing import Any

import numpy as np

from machinear.analysis.bearing.defects import PART_NAMES, get_cage_order
from machinear.analysis.bearing.lines import EnvelopeSearch, LineFamily, Rejection
from machinear.analysis.bearing.snapshots import SnapshotSearch
from machinear.core import Array, Row
from machinear.dsp.spectra import power_to_db

NO_FAULT = "none"
CANNOT_TELL = "Cannot tell"
EVIDENCE_HEADER = ("Part", "Expected", "Found", "Score", "Finding")
_MIN_SPEED_DIFFERENCE = 0.05  # Over twice the tolerance, so a defect's lines must have moved.
_SAME_RATE_TOLERANCE = 0.003  # The relative error of a line's frequency.

type Search = EnvelopeSearch | SnapshotSearch


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class BearingResult:
    """The result of `bearing`. The evidence and the spectrum are those of the piece from `start` to `end` seconds.

    Attributes:
        fault: ``inner``, ``outer``, ``ball``, ``cage`` or ``none``.
        reason: The evidence, in a sentence.
        rpm: The stated or measured speed; if it changes, its mean over that piece.
        heard_rpm: The speed estimated from the shaft's harmonics, or None.
        band_hz: The band whose envelope has the best match.
        evidence: For each fault tested: `fault`, `expected_hz`, `found_hz`, `band_hz`, `score`, `doubt` (why the
            match is rejected, or None) and `lines`, each with `harmonic`, `sideband`, `hz` and `height_db`.
        stretches: The number of analysed pieces that gave each answer.
        spectrum_db: The envelope spectrum of that band relative to its noise floor, in bins of `bin_hz`.
        strong_lines_hz: The frequencies of the strong envelope lines that are not shaft harmonics.
        rpm_range: The lowest and highest speed in that piece, if it was order-tracked.
        clips: The number of pooled clips; `duration_s` is their total.
    """

    path: str | None
    fault: str
    reason: str
    rpm: float
    heard_rpm: float | None
    orders: dict[str, float]
    duration_s: float
    start: float
    end: float
    band_hz: list[int]
    evidence: list[Row]
    stretches: dict[str, int]
    spectrum_db: Array = field(repr=False)
    bin_hz: float = field(repr=False)
    strong_lines_hz: Array = field(repr=False)
    rpm_range: list[int] | None = None
    clips: int = 1

    def __repr__(self) -> str:
        return f"BearingResult(fault={self.fault!r}, score={self.score:g}, rpm={self.heard_rpm or self.rpm:g})"

    @property
    def score(self) -> float:
        """The score of the best match, whether or not it is rejected."""
        return max(match["score"] for match in self.evidence)

    @property
    def headline(self) -> str:
        return "no fault named" if self.fault == NO_FAULT else f"{PART_NAMES[self.fault]} fault"

    def format_evidence(self) -> list[list[object]]:
        """Return the evidence as table rows under `EVIDENCE_HEADER`."""
        rows = []
        for match in self.evidence:
            finding = match["doubt"] or ("named" if match["fault"] == self.fault else "also present")
            measured = "-" if match["doubt"] == Rejection.NOISE else f"{match['found_hz']:.1f} Hz"
            expected = f"{match['expected_hz']:.1f} Hz"
            rows.append([PART_NAMES[match["fault"]], expected, measured, match["score"], finding])
        return rows

    def as_dict(self) -> dict[str, Any]:
        """Return every field but the spectrum, as JSON-serialisable values."""
        return {item.name: getattr(self, item.name) for item in fields(self) if item.repr}

    def reject_fault(self, rejection: Rejection, reason: str) -> BearingResult:
        """Return a copy that names no fault, with `rejection` on every match that was accepted."""
        evidence = [match | {"doubt": match["doubt"] or rejection.value} for match in self.evidence]
        return replace(self, fault=NO_FAULT, reason=reason, evidence=evidence)

    def reject_fixed_rate(self, others: Iterable[BearingResult]) -> BearingResult:
        """Reject the fault if one of `others`, at another speed, has the same lines. A defect's lines would move."""
        if self.fault == NO_FAULT or self.rpm_range:
            return self
        rpm = self.heard_rpm or self.rpm
        hz = next(match["found_hz"] for match in self.evidence if match["fault"] == self.fault)
        for other in others:
            other_rpm = other.heard_rpm or other.rpm
            if other.fault != NO_FAULT or other.rpm_range or abs(other_rpm / rpm - 1) < _MIN_SPEED_DIFFERENCE:
                continue
            if all((np.abs(other.strong_lines_hz / (k * hz) - 1) < _SAME_RATE_TOLERANCE).any() for k in (1, 2, 3)):
                return self.reject_fault(
                    Rejection.FIXED_RATE,
                    f"The envelope has lines at {hz:.1f} Hz, which fit the {PART_NAMES[self.fault]} at {rpm:.0f} rpm. "
                    f"They are present at {other_rpm:.0f} rpm too, so they have another source, such as a drive or "
                    "another machine.",
                )
        return self


def evaluate_search(search: Search, path: str | None, rpm: float, start_s: float, end_s: float) -> BearingResult:
    """Search for each fault and return the result for one piece, whose stated speed is `rpm`."""
    orders = dict(search.orders)
    # The cage is always searched for, because its harmonics coincide with the outer race's lines.
    cage_order = get_cage_order(orders)
    searched_orders = orders | ({"cage": cage_order} if cage_order else {})
    families = {fault: search.find_family(fault, order) for fault, order in searched_orders.items()}
    if "ball" in families and families["ball"].rejection:
        families["ball"] = search.find_tumbling_ball(orders["ball"]) or families["ball"]
    best = _select_family(families)
    evidence = {fault: _describe_family(search, family, searched_orders[fault]) for fault, family in families.items()}
    return BearingResult(
        path=path,
        fault=best.fault if best.fault in orders and not best.rejection else NO_FAULT,
        reason=_format_reason(evidence[best.fault], best.fault in orders, evidence.values()),
        rpm=round(float(rpm), 2),
        heard_rpm=round(60 * search.shaft_rate * search.bin_hz, 1) if search.is_shaft_detected else None,
        orders={fault: round(order, 4) for fault, order in orders.items()},
        duration_s=end_s - start_s,
        start=round(start_s, 3),
        end=round(end_s, 3),
        band_hz=evidence[best.fault]["band_hz"],
        evidence=list(evidence.values()),
        stretches={},
        spectrum_db=power_to_db(search.snr[best.band_index]),
        bin_hz=search.bin_hz,
        strong_lines_hz=search.list_strong_lines_hz(),
    )


def _select_family(families: dict[str, LineFamily]) -> LineFamily:
    best = max(families.values(), key=lambda family: (family.rejection is None, family.score))
    ambiguous = max(families.values(), key=lambda family: (family.rejection == Rejection.SHAFT_HARMONIC, family.score))
    if ambiguous.rejection == Rejection.SHAFT_HARMONIC and ambiguous.score > 1.5 * best.score:
        return ambiguous  # The accepted family is probably a by-product of this much stronger one.
    ball = families.get("ball")
    # A damaged ball also modulates at the cage rate, but a damaged cage makes only multiples of that rate.
    if best.fault == "cage" and ball and not ball.rejection:
        return ball if abs(math.remainder(ball.rate, best.rate)) > 0.1 * best.rate else best
    return best


def _describe_family(search: Search, family: LineFamily, order: float) -> Row:
    bin_hz = search.bin_hz
    return {
        "fault": family.fault,
        "expected_hz": round(order * search.shaft_rate * bin_hz, 2),
        "found_hz": round(family.rate * bin_hz, 2) if family.lines else None,
        "band_hz": [round(edge * bin_hz) for edge in search.bands[family.band_index]],
        "score": round(family.score, 1),
        "doubt": family.rejection.value if family.rejection else None,
        "lines": [
            {
                "harmonic": line.harmonic,
                "sideband": line.sideband,
                "hz": round(line.frequency * bin_hz, 2),
                "height_db": round(10 * math.log10(line.snr), 1),
            }
            for line in family.lines
        ],
    }


def _format_reason(best: Row, is_requested: bool, evidence: Iterable[Row]) -> str:
    if best["doubt"]:
        rejections = [
            f"The match for the {PART_NAMES[match['fault']]} at {match['found_hz']:.1f} Hz is rejected: "
            f"{match['doubt']}."
            for match in evidence
            if match["doubt"] not in (None, Rejection.NOISE)
        ]
        return " ".join(["No family of defect lines passes the tests.", *rejections])
    if not is_requested:
        return f"The envelope has lines at the cage rate, {best['found_hz']:.1f} Hz, as a damaged ball or cage makes."
    sideband_count = sum(bool(line["sideband"]) for line in best["lines"])
    caveat = " A damaged ball can cause the same lines." if best["fault"] == "cage" else ""
    return (
        f"The {best['band_hz'][0]}-{best['band_hz'][1]} Hz band has impacts at {best['found_hz']:.1f} Hz "
        f"({PART_NAMES[best['fault']]}: {best['expected_hz']:.1f} Hz), up to "
        f"{max(line['height_db'] for line in best['lines']):.0f} dB above the noise. "
        f"Harmonics: {len(best['lines']) - sideband_count}; sidebands: {sideband_count}.{caveat}"
    )
