"""Time-domain simulation of regenerative milling and turning (Altintas, "Manufacturing Automation").

The tool has one vibration mode. Each tooth cuts the surface that the previous tooth left, so the force depends on the
vibration one tooth period earlier. A tooth that leaves the workpiece exerts no force, which bounds the chatter.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle, product
from pathlib import Path
from typing import NamedTuple

import numpy as np
import soxr

from machinear.core import Array, Audio, InputError
from machinear.io.files import PathLike
from machinear.io.recordings import encode
from machinear.io.tables import write_table

_STEPS_PER_CYCLE = 24  # Integration steps per period of the tool's mode; keeps stability limits within 5%.
_ENTRY_RAMP_S = 0.1  # The time in which the depth of cut rises from zero.
_RADIAL_FORCE_RATIO = 0.3  # A mill's radial force divided by its tangential force.
_SPINDLE_ORDERS = np.array([1, 2, 3, 4, 6, 23])  # Unbalance, the drive and one gear mesh.
# The values in the turning set, with their levels.
_SPEED_LEVELS = {800: "low", 1000: "low", 1200: "medium", 1400: "medium", 1600: "medium", 1800: "high", 2000: "high"}
_FEED_LEVELS = {0.05: "low", 0.1: "medium", 0.15: "medium", 0.2: "high"}
_DEPTH_LEVELS = {0.5: "low", 1.0: "medium", 2.0: "medium", 3.0: "high"}
_SETTLING_S = 1.0  # Clips start after the entry transient has decayed or chatter has developed.
_CLIP_S = 0.2  # The clip length of the lathe-chatter paper.


@dataclass(frozen=True, slots=True)
class Cut:
    """The parameters of a cut and of the machine. One tooth means turning; more means milling.

    Attributes:
        feed_mm: The feed per tooth.
        immersion: The engaged fraction of a mill's diameter in down-milling; 1 is a slot.
        cutting_n_mm2: The force per chip area: along the mode in turning, tangential in milling.
        runout: The eccentricity of the teeth (or of the workpiece, in turning), as a fraction of the feed.
    """

    rpm: float
    depth_mm: float
    feed_mm: float = 0.1
    teeth: int = 1
    immersion: float = 0.5
    natural_hz: float = 700.0
    damping: float = 0.03
    stiffness_n_mm: float = 20_000.0
    cutting_n_mm2: float = 1000.0
    runout: float = 0.1

    def __post_init__(self) -> None:
        for name in ("rpm", "depth_mm", "feed_mm", "teeth", "natural_hz"):
            if not getattr(self, name) > 0:
                raise InputError(f"{name} must be above 0, got {getattr(self, name)}.")
        if not 0 < self.immersion <= 1:
            raise InputError(f"immersion must be in (0, 1], got {self.immersion}.")

    @property
    def steps_per_tooth(self) -> int:
        return max(32, math.ceil(_STEPS_PER_CYCLE * self.natural_hz * 60 / (self.rpm * self.teeth)))

    @property
    def step_hz(self) -> float:
        return self.steps_per_tooth * self.teeth * self.rpm / 60


class _EngagedTooth(NamedTuple):
    surface_index: int
    direction_conjugate: complex
    feed_mm: float
    runout_mm: float
    cuts_at_rest: bool  # False where runout makes a short tooth miss the workpiece even without vibration.


def growth(cut: Cut) -> float:
    """Return the factor by which a small vibration grows per tooth period. Above 1 the cut is unstable.

    It is computed from the linearised motion without feed or noise, so it is independent of `cutting_sound`.
    """
    period_count = max(40, round(0.4 * cut.rpm * cut.teeth / 60)) // 4
    motion, _ = _integrate_motion(cut, np.full(4 * period_count * cut.steps_per_tooth, cut.depth_mm), linear=True)
    amplitudes = np.abs(motion).reshape(4, -1).max(axis=1)
    return float((amplitudes[-1] / amplitudes[-2]) ** (1 / period_count))


def cutting_sound(
    cut: Cut,
    duration_s: float = 3.0,
    *,
    entry_s: float = 0.5,
    noise: float = 1.0,
    speeds: Sequence[float] | Array = (1.0,),
    rate_hz: int = 16_000,
    seed: int = 0,
) -> Audio:
    """Return the sound of a cut.

    Args:
        cut: The cut and the machine.
        duration_s: The length of the sound.
        entry_s: When the tool enters the workpiece.
        noise: Scales the sound of other machines.
        speeds: Multiples of `cut.rpm` at evenly spaced times from start to end: ``(1, 1.3)`` is a run-up of 30%.
        rate_hz: The sample rate.
        seed: Seeds the noise and the other machines.
    """
    if not all(0.5 <= speed <= 4 for speed in speeds):
        raise InputError(f"speeds must be from 0.5 to 4 times the cut's rpm, got {min(speeds):g} to {max(speeds):g}.")
    random = np.random.default_rng(seed)
    # The motion is integrated at equal angles. An angle is expressed as the time that a constant speed would take.
    times_s = np.arange(math.ceil((duration_s + 0.05) * cut.step_hz)) / cut.step_hz
    speed = np.interp(times_s, np.linspace(0, duration_s, len(speeds)), speeds)
    angles_s = times_s + (np.cumsum(speed - 1) - speed[0] + 1) / cut.step_hz
    step_angles_s = np.arange(round(angles_s[-1] * cut.step_hz) + 1) / cut.step_hz
    step_times_s = np.interp(step_angles_s, angles_s, times_s)
    step_speeds = np.interp(step_angles_s, angles_s, speed)
    # Uneven hardness excites the mode weakly even in a stable cut.
    hardness = 1 + 0.02 * random.standard_normal(len(step_speeds))
    depths_mm = cut.depth_mm * np.clip((step_times_s - entry_s) / _ENTRY_RAMP_S, 0, 1) * hardness
    motion, chip_mm2 = _integrate_motion(cut, depths_mm, step_speeds)
    velocity = np.gradient(motion.real + 0.5 * motion.imag) * step_speeds * cut.step_hz / (2 * np.pi * cut.natural_hz)
    chip_noise = 0.01 * np.sqrt(chip_mm2) * random.standard_normal(len(step_speeds))
    phases = 2 * np.pi * (np.outer(step_angles_s, _SPINDLE_ORDERS * cut.rpm / 60) + random.random(len(_SPINDLE_ORDERS)))
    amplitudes = 0.002 * _SPINDLE_ORDERS**-0.3 * (_SPINDLE_ORDERS * cut.rpm / 30 < cut.step_hz)
    spindle = np.sin(phases.astype(np.float32)) @ amplitudes
    # A regulated spindle's speed fluctuates by about 0.02%.
    true_angles_s = angles_s + 2e-4 / np.pi * np.sin(np.pi * times_s)
    machine = np.interp(true_angles_s, step_angles_s, 0.6 * velocity + chip_noise + spindle)
    samples = soxr.resample(machine, cut.step_hz, rate_hz)[: round(duration_s * rate_hz)]
    return Audio(np.tanh(samples + noise * _synthesize_background(len(samples), rate_hz, random)), rate_hz)


def write_turning_set(folder: PathLike, *, clips_per_cut: int = 8, seed: int = 0) -> Path:
    """Write 112 turning cuts (7 speeds, 4 feeds, 4 depths) to `folder`, and return the table of their 0.2 s clips.

    The columns are `path`, `start`, `end`, `group` (the cut), `chatter`, `speed`, `feed`, `depth`, and the last
    three again as ``low``, ``medium`` or ``high`` in `speed_level`, `feed_level` and `depth_level`.
    """
    random = np.random.default_rng(seed)
    Path(folder).mkdir(parents=True, exist_ok=True)
    rows = []
    for index, (rpm, feed_mm, depth_mm) in enumerate(product(_SPEED_LEVELS, _FEED_LEVELS, _DEPTH_LEVELS)):
        # Reclamping the tool moves its resonance, and the background level varies between cuts.
        cut = Cut(rpm, depth_mm, feed_mm, natural_hz=700 * random.uniform(0.98, 1.02))
        noise = random.uniform(0.7, 1.4)
        duration_s = _SETTLING_S + clips_per_cut * _CLIP_S
        path = Path(folder).resolve() / f"cut{index:03}.wav"
        encode(path, cutting_sound(cut, duration_s, entry_s=0, noise=noise, seed=int(random.integers(2**32))))
        metadata = {
            "group": path.stem,
            "chatter": "chatter" if growth(cut) > 1 else "stable",
            "speed": f"{rpm}",
            "feed": f"{feed_mm:g}",
            "depth": f"{depth_mm:g}",
            "speed_level": _SPEED_LEVELS[rpm],
            "feed_level": _FEED_LEVELS[feed_mm],
            "depth_level": _DEPTH_LEVELS[depth_mm],
        }
        for clip_index in range(clips_per_cut):
            start_s = _SETTLING_S + _CLIP_S * clip_index
            rows.append({"path": str(path), "start": round(start_s, 3), "end": round(start_s + _CLIP_S, 3)} | metadata)
    table_path = Path(folder) / "clips.csv"
    write_table(rows, table_path)
    return table_path


def _list_engaged_teeth(cut: Cut) -> list[list[_EngagedTooth]]:
    """Return the teeth that are in the workpiece at each step of one revolution."""
    step_count = cut.steps_per_tooth * cut.teeth
    if cut.teeth == 1:
        feeds_mm = cut.feed_mm * (1 + cut.runout * np.cos(2 * np.pi * np.arange(step_count) / step_count))
        return [[_EngagedTooth(step, 1, feed_mm, 0.0, True)] for step, feed_mm in enumerate(feeds_mm.tolist())]
    entry_angle = math.acos(2 * cut.immersion - 1)
    runout_mm = [cut.runout * cut.feed_mm * math.cos(2 * math.pi * tooth / cut.teeth) for tooth in range(cut.teeth)]
    steps: list[list[_EngagedTooth]] = [[] for _ in range(step_count)]
    for tooth, index in product(range(cut.teeth), range(step_count)):
        angle = 2 * math.pi * (index + 0.5) / step_count
        if entry_angle <= angle < math.pi:
            feed_mm = cut.feed_mm * math.sin(angle)
            direction_conjugate = complex(math.sin(angle), -math.cos(angle))
            cuts_at_rest = all(runout_mm[tooth] + lag * feed_mm > runout_mm[tooth - lag] for lag in range(1, cut.teeth))
            engaged = _EngagedTooth(index, direction_conjugate, feed_mm, runout_mm[tooth], cuts_at_rest)
            steps[(index + tooth * cut.steps_per_tooth) % step_count].append(engaged)
    return steps


def _integrate_motion(
    cut: Cut, depths_mm: Array, speeds: Array | float = 1.0, linear: bool = False
) -> tuple[Array, Array]:
    """Return the tool position (x + iy, mm) and the chip area (mm^2) at each step, given depth and relative speed."""
    steps = _list_engaged_teeth(cut)
    if linear:
        steps = [[t._replace(feed_mm=0.0, runout_mm=0.0) for t in teeth if t.cuts_at_rest] for teeth in steps]
    # An impulse-invariant recurrence, which adds no numerical damping or delay.
    phase_step = np.broadcast_to(2 * math.pi * cut.natural_hz / cut.step_hz / speeds, len(depths_mm))
    decay = np.exp(-cut.damping * phase_step)
    damped_ratio = math.sqrt(1 - cut.damping**2)
    lag1_gains = 2 * decay * np.cos(phase_step * damped_ratio)
    lag2_gains = decay**2
    impulse_gains = -phase_step * decay * np.sin(phase_step * damped_ratio) / damped_ratio
    chip_gains = impulse_gains * cut.cutting_n_mm2 / cut.stiffness_n_mm * depths_mm
    if cut.teeth > 1:
        chip_gains = chip_gains * (_RADIAL_FORCE_RATIO - 1j)
    surface_mm = [0.0] * len(steps)
    position: complex = 1e-9 if linear else 0.0
    previous_position: complex = 0.0
    positions = []
    thicknesses_mm = []
    coefficients = zip(lag1_gains.tolist(), lag2_gains.tolist(), chip_gains.tolist(), cycle(steps))
    for lag1_gain, lag2_gain, chip_gain, teeth in coefficients:
        chip_vector: complex = 0.0
        thickness_mm = 0.0
        for index, direction_conjugate, feed_mm, runout_mm, _ in teeth:
            radial_mm = (position * direction_conjugate).real + runout_mm
            chip_mm = radial_mm + feed_mm - surface_mm[index]
            if chip_mm > 0 or linear:
                surface_mm[index] = radial_mm
                chip_vector += chip_mm * direction_conjugate.conjugate()
                thickness_mm += chip_mm
            else:
                surface_mm[index] -= feed_mm
        positions.append(position)
        thicknesses_mm.append(thickness_mm)
        next_position = lag1_gain * position - lag2_gain * previous_position + chip_gain * chip_vector
        previous_position = position
        position = next_position
    return np.array(positions), np.array(thicknesses_mm) * depths_mm


def _synthesize_background(sample_count: int, rate_hz: int, random: np.random.Generator) -> Array:
    """Return other machines: low-frequency noise, mains hum, a pump's harmonics, a whine and occasional knocks."""
    times_s = np.arange(sample_count) / rate_hz
    response = 1 / np.sqrt(1 + np.fft.rfftfreq(sample_count, 1 / rate_hz) / 200)
    samples = 0.008 * np.fft.irfft(np.fft.rfft(random.standard_normal(sample_count)) * response, sample_count)
    pump_hz = random.uniform(140, 260)
    for hz in (100, pump_hz, 2 * pump_hz, 3 * pump_hz, random.uniform(500, 3000)):
        amplitude = random.uniform(0.0005, 0.002)
        samples += amplitude * np.sin((2 * np.pi * (hz * times_s + random.random())).astype(np.float32))
    for start in random.integers(sample_count, size=random.poisson(0.3 * sample_count / rate_hz)):
        delays_s = times_s[: min(sample_count - start, rate_hz // 5)]
        knock = 0.05 * np.exp(-40 * delays_s) * np.sin(random.uniform(2e3, 2e4) * delays_s)
        samples[start : start + len(knock)] += knock
    return samples
