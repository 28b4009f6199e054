"""The level of each defect's envelope lines in one signal, for trending over a bearing's life."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from machinear.analysis.bearing.lines import TOLERANCE
from machinear.core import Array
from machinear.dsp.spectra import compute_power, find_fast_length, get_window, power_to_db, rfft

_HARMONICS = np.arange(1, 4)
_MIN_IMPACTS = 6  # With fewer, the main lobes of adjacent harmonics overlap the reference positions.
_HIGH_PASS_FRACTION = 1 / 16  # Of the band; removes shaft tones and mains hum.
_ZERO_PADDING = 4  # Keeps the scalloping loss below 0.1 dB.
_REFERENCE_OFFSETS = (-0.43, -0.31, 0.31, 0.43)  # From each harmonic, in defect rates: where only noise is expected.


class DefectLine(NamedTuple):
    """`level_db` is the mean square of the modulation, in the signal's unit. `height_db` is its excess over noise."""

    level_db: float
    height_db: float


def measure_defect_lines(
    samples: Array, rate_hz: int, rpm: float, orders: Mapping[str, float]
) -> dict[str, DefectLine]:
    """Measure the first three harmonics of each defect in the envelope of the high-passed signal.

    Any noise raises every `level_db`, but only a defect raises its `height_db`, which is otherwise near 0. A defect
    with fewer than six impacts in `samples`, or with harmonics above the Nyquist frequency, is omitted.

    Args:
        samples: Shape ``(sample_count,)``.
        rate_hz: The sample rate.
        rpm: The shaft speed, to within 2%.
        orders: The defect orders by fault name.
    """
    size = find_fast_length(len(samples))
    spectrum = rfft(samples[:size])
    spectrum[: round(_HIGH_PASS_FRACTION * len(spectrum))] = 0
    envelope = np.abs(np.fft.ifft(2 * spectrum, size, norm="forward"))
    windowed = (envelope - envelope.mean()) * get_window(size)
    power = compute_power(rfft(windowed, _ZERO_PADDING * size)) * (8 * _ZERO_PADDING**2)
    lines = {}
    for fault, order in orders.items():
        rate_bins = order * rpm / 60 * _ZERO_PADDING * size / rate_hz
        if _MIN_IMPACTS * _ZERO_PADDING <= rate_bins < len(power) / (_HARMONICS[-1] + 1):
            step_count = 3 + round(2 * TOLERANCE * rate_bins * _HARMONICS[-1])
            bins = np.outer(rate_bins * (1 + np.linspace(-TOLERANCE, TOLERANCE, step_count)), _HARMONICS)
            # The reference positions get the same maximum search, so its bias cancels.
            line_power, *noise_powers = (
                power[np.rint(bins + offset * rate_bins).astype(int)].sum(axis=1).max()
                for offset in (0, *_REFERENCE_OFFSETS)
            )
            level_db = float(power_to_db(line_power))
            lines[fault] = DefectLine(level_db, level_db - float(power_to_db(np.median(noise_powers))))
    return lines
