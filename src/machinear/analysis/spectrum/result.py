"""The result of `analyze`."""

from collections.abc import Iterator
from dataclasses import dataclass, field, fields
from itertools import zip_longest
from typing import Any

from machinear.analysis.bearing.defects import PART_NAMES
from machinear.analysis.spectrum.measurement import Spectrum
from machinear.core import Array, Row

type Table = tuple[list[str], list[list[str]]]


@dataclass(frozen=True, slots=True, eq=False)
class SpectrumResult:
    """The result of `analyze`. Amplitudes are in `unit`, or in the file's own values if that is None.

    Attributes:
        start: The start of the analysed span, in seconds; `end` is its end.
        rpm: The speed from a tachometer, or the first of `speeds` if it clearly leads, or None.
        reason: The evidence on the speed, in a sentence.
        speeds: Candidates by rank, each with `rpm`, `hz`, `score`, `evidence` (nats) and the `orders` present.
        level_db: The level of `rms`, in `level_unit`.
        kurtosis: 3 for Gaussian noise and 1.5 for a sine.
        velocity_mm_s: The RMS velocity in `velocity_band_hz`, or None unless `unit` is a vibration unit.
        order_rpm: The speed to which all orders refer: `rpm`, or else the stated speed, or else the first candidate.
        orders: For orders 1 to 10: `order`, `hz`, `rms`, `level_db`, `velocity_mm_s`, and `height_db` above the
            noise, which is None where there is no line.
        mains_hz: 50 or 60 if there is mains hum, or None.
        mains_lines: Its lines, each with `hz`, `rms` and `level_db`.
        families: Harmonic families, each with `source` (``spectrum`` or ``envelope``), `hz`, `order` and `harmonics`.
        sidebands: Each has `source`, `carrier_hz`, `spacing_hz`, `spacing_order`, `steps`, and `level_db` relative
            to the carrier.
        defects: If a bearing was given, for each part: `fault`, `hz`, and the `height_db` of an envelope line there.
        spectrum: The mean spectrum.
        envelope: The mean envelope spectrum of `envelope_band_hz`.
        spectrogram: Power from `start` to `end` and from 0 Hz to half of `rate_hz`, ``(column_count, bin_count)``.
    """

    path: str | None
    start: float
    end: float
    rate_hz: int
    rpm: float | None
    reason: str
    speeds: list[Row]
    unit: str | None
    level_unit: str
    level_db: float
    rms: float
    peak: float
    crest_factor: float
    kurtosis: float
    velocity_mm_s: float | None
    velocity_band_hz: list[float] | None
    order_rpm: float | None
    orders: list[Row]
    mains_hz: float | None
    mains_lines: list[Row]
    families: list[Row]
    sidebands: list[Row]
    defects: list[Row]
    envelope_band_hz: list[int]
    spectrum: Spectrum = field(repr=False)
    envelope: Spectrum = field(repr=False)
    spectrogram: Array = field(repr=False)

    def as_dict(self, *, spectra: bool = False) -> dict[str, Any]:
        """Return the fields as JSON-serialisable values.

        With `spectra`, `spectrum` and `envelope` are included, each as `bin_hz` and a list `rms` of every bin.
        """
        values = {item.name: getattr(self, item.name) for item in fields(self) if item.repr}
        if spectra:
            for name, spectrum in {"spectrum": self.spectrum, "envelope": self.envelope}.items():
                values[name] = {"bin_hz": spectrum.bin_hz, "rms": list(map(round_significant, spectrum.rms.tolist()))}
        return values

    def iter_spectrum_rows(self) -> Iterator[Row]:
        """Yield a row for each bin, with `path`, `start`, `end`, `hz`, `rms` and `envelope_rms`."""
        span = {"path": self.path, "start": self.start, "end": self.end}
        columns = zip_longest(self.spectrum.hz.tolist(), self.spectrum.rms.tolist(), self.envelope.rms.tolist())
        for hz, rms, envelope_rms in columns:
            envelope_cell = None if envelope_rms is None else round_significant(envelope_rms)
            yield span | {"hz": round(hz, 6), "rms": round_significant(rms), "envelope_rms": envelope_cell}

    def format_levels(self) -> dict[str, str]:
        """Return the overall levels as text, by name."""
        levels = {"Level": f"{self.level_db:.1f} {self.level_unit}"}
        if self.unit:
            levels |= {"RMS": f"{self.rms:g} {self.unit}", "Peak": f"{self.peak:g} {self.unit}"}
        if self.velocity_band_hz:
            low_hz, high_hz = self.velocity_band_hz
            levels[f"Velocity, {low_hz:g}-{high_hz:g} Hz"] = f"{self.velocity_mm_s:g} mm/s RMS"
        return levels | {"Crest factor": f"{self.crest_factor:.1f}", "Kurtosis": f"{self.kurtosis:.1f}"}

    def format_tables(self) -> dict[str, Table]:
        """Return the header and the rows of each non-empty table as text, by title."""
        speeds = [
            [f"{row['rpm']:.1f}", f"{row['hz']:.2f}", f"{row['score']:.1f}", _join(row["orders"])]
            for row in self.speeds
        ]
        order_columns = {"order": "Order", "hz": "Hz", "level_db": self.level_unit}
        if self.unit:
            order_columns["rms"] = f"{self.unit} RMS"
        if self.velocity_band_hz and self.unit != "mm/s":
            order_columns["velocity_mm_s"] = "mm/s RMS"
        orders = [[*(f"{row[key]:g}" for key in order_columns), _format_height(row)] for row in self.orders]
        families = [
            [row["source"], f"{row['hz']:.2f}", _format_order(row["order"]), _join(row["harmonics"])]
            for row in self.families
        ]
        sidebands = [
            [
                row["source"],
                f"{row['carrier_hz']:.1f}",
                f"{row['spacing_hz']:.2f}",
                _format_order(row["spacing_order"]),
                _join(row["steps"]),
                f"{row['level_db']:.0f}",
            ]
            for row in self.sidebands
        ]
        mains = [[f"{row['hz']:.1f}", f"{row['level_db']:.1f}"] for row in self.mains_lines]
        defects = [[PART_NAMES[row["fault"]], f"{row['hz']:.1f}", _format_height(row)] for row in self.defects]
        tables = {
            "Speed candidates": (["rpm", "Hz", "Score", "Orders present"], speeds),
            f"Orders of {self.order_rpm} rpm": ([*order_columns.values(), "Above noise"], orders),
            "Harmonic families": (["In", "Hz", "Order", "Harmonics present"], families),
            "Sidebands": (["In", "Carrier (Hz)", "Spacing (Hz)", "Order", "Steps", "dB re carrier"], sidebands),
            f"Mains lines ({self.mains_hz or 0:g} Hz)": (["Hz", self.level_unit], mains),
            "Bearing defect rates in the envelope": (["Part", "Hz", "Above noise"], defects),
        }
        return {title: table for title, table in tables.items() if table[1]}


def round_significant(value: float) -> float:
    """Round to four significant digits."""
    return float(f"{value:.4g}")


def _join(values: list[int]) -> str:
    return ", ".join(map(str, values))


def _format_order(order: float | None) -> str:
    return "-" if order is None else f"{order:.2f}"


def _format_height(row: Row) -> str:
    return "no line" if row["height_db"] is None else f"{row['height_db']:.0f} dB"
