import numpy as np
import pytest

from machinear.analysis.bearing.levels import measure_defect_lines
from machinear.simulate.bearing import ORDERS, bearing_sound


def test_modulated_tone_has_textbook_level():
    times_s = np.arange(16_000) / 16_000
    samples = 0.2 * (1 + 0.5 * np.cos(2 * np.pi * 3.5848 * 30 * times_s)) * np.sin(2 * np.pi * 4000 * times_s)

    lines = measure_defect_lines(samples, 16_000, 1790, ORDERS)

    assert lines["outer"].level_db == pytest.approx(10 * np.log10(0.1**2 / 2), abs=0.2)


@pytest.mark.parametrize("duration_s", [0.1, 1])
@pytest.mark.parametrize("fault", ["inner", "outer"])
def test_only_damaged_part_rises_above_noise(fault, duration_s):
    def measure_median_heights(severity):
        pieces = bearing_sound(fault, severity=severity, duration_s=6).samples.reshape(-1, round(16_000 * duration_s))
        results = [measure_defect_lines(piece, 16_000, 1800, ORDERS) for piece in pieces]
        return {part: np.median([lines[part].height_db for lines in results]) for part in ("inner", "outer", "ball")}

    healthy_db = measure_median_heights(0)
    damaged_db = measure_median_heights(3)

    assert max(healthy_db.values()) < 3
    assert damaged_db.pop(fault) > max(5, *damaged_db.values())


def test_defect_with_too_few_impacts_is_omitted():
    lines = measure_defect_lines(bearing_sound(duration_s=0.1).samples, 16_000, 1800, ORDERS)

    assert set(lines) == {"inner", "outer", "ball"}
