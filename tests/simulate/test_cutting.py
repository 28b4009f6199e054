import math
from dataclasses import replace

import numpy as np
import pytest

from machinear.core import InputError
from machinear.dsp.spectra import compute_power_spectrum
from machinear.io.recordings import read
from machinear.io.tables import read_table
from machinear.simulate.cutting import Cut, cutting_sound, growth, write_turning_set


def compute_stability_limit(cut, ratio, lobe):
    """Return Tlusty's limit for turning: the cut that starts to chatter at `ratio` times the resonance."""
    response = 1 / (cut.stiffness_n_mm * (1 - ratio**2 + 2j * cut.damping * ratio))
    phase = 2 * math.pi - 2 * math.atan(response.real / response.imag)
    rpm = 60 * ratio * cut.natural_hz / (lobe + phase / (2 * math.pi))
    return replace(cut, rpm=rpm, depth_mm=-1 / (2 * cut.cutting_n_mm2 * response.real))


@pytest.mark.parametrize(("ratio", "lobe"), [(1.03, 20), (1.03, 5), (1.012, 3), (1.09, 2)])
def test_turning_loses_stability_at_textbook_limit(ratio, lobe):
    limit = compute_stability_limit(Cut(1, 1), ratio, lobe)

    assert growth(replace(limit, depth_mm=0.96 * limit.depth_mm)) < 1
    assert growth(replace(limit, depth_mm=1.04 * limit.depth_mm)) > 1


def test_four_tooth_slot_loses_stability_at_textbook_limit():
    # Its force directions sum to a constant, so this is exact: 1 + a K (0.3 - i)(1 - e^-iwT) G = 0.
    cut = Cut(6000, 1, teeth=4, immersion=1, runout=0)
    hz = np.r_[np.arange(-1000, -400, 0.01), np.arange(400, 1000, 0.01)]
    ratio = hz / cut.natural_hz
    response = 1 / (cut.stiffness_n_mm * (1 - ratio**2 + 2j * cut.damping * ratio))
    depths = -1 / (cut.cutting_n_mm2 * (0.3 - 1j) * (1 - np.exp(-2j * np.pi * hz / 400)) * response + 1e-30)
    limit_mm = depths.real[(depths.real > 0) & (np.abs(np.angle(depths)) < 1e-3)].min()

    assert growth(replace(cut, depth_mm=0.95 * limit_mm)) < 1 < growth(replace(cut, depth_mm=1.05 * limit_mm))


def test_unstable_cut_vibrates_near_resonance_with_bounded_amplitude():
    samples = cutting_sound(Cut(3000, 3), 3).samples

    assert 700 < np.argmax(compute_power_spectrum(samples[-16_000:])) < 770
    assert samples[-8000:].std() == pytest.approx(samples[-16_000:-8000].std(), rel=0.3)


def test_invalid_cut_is_refused():
    with pytest.raises(InputError, match="above 0"):
        Cut(0, 1)


def test_turning_set_has_all_task_columns_and_one_group_per_cut(tmp_path):
    rows = read_table(write_turning_set(tmp_path, clips_per_cut=1))

    counts = {"group": 112, "chatter": 2, "speed": 7, "feed": 4, "depth": 4}
    counts |= {"speed_level": 3, "feed_level": 3, "depth_level": 3}
    assert {column: len({row[column] for row in rows}) for column in counts} == counts
    assert {row["chatter"] for row in rows if float(row["depth"]) < 1.2} == {"stable"}
    assert read(rows[-1]["path"], rows[-1]["start"], rows[-1]["end"]).duration_s == 0.2
