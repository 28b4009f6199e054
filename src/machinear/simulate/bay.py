"""A simulated robot bay with known truth, after the SCARA robot of the actuation paper.

The base ("y") is loud and wide-band, and moves for about a fifth of the time. The arm ("x") moves for
about two fifths, and gives only a whistle at 23-24 kHz, nearly 50 dB below the noise of the bay.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from machinear.core import Array, Audio, InputError, Segment
from machinear.dsp.spectra import get_window

RATE_HZ = 48_000
"""The sample rate, which just holds the arm's whistle."""

CYCLE_FAULTS = ("missing", "extra", "order", "delay", "duration")
"""The faults that `robot_cell` can put into a cycle."""

# RMS levels in dB from full scale, as in the paper's recordings.
_BACKGROUND_DB = -34.0
_BASE_DB = -25.0
_ARM_DB = -82.0
_BANGS_PER_S = 0.15  # Stray impacts from elsewhere in the bay.
_BACK_TO_BACK_PROBABILITY = 0.3  # That a move in random order follows the last with no gap.
_WEAR_SLOWDOWN = 0.06  # The fraction by which a fully worn move takes longer.
_FRAME_SIZE = 4096  # Samples in each frame of synthesised noise: 12 Hz between bins.
_BIN_HZ = np.fft.rfftfreq(_FRAME_SIZE, 1 / RATE_HZ)


@dataclass(frozen=True, slots=True)
class Move:
    """One actuation: `label` is its axis, ``"y"`` (base) or ``"x"`` (arm), and `kind` is such as ``"y3"``."""

    start_s: float
    end_s: float
    label: str
    kind: str


@dataclass(frozen=True, slots=True, eq=False)
class Scene:
    """The sound of a bay, every move in it in order, and for a cell each cycle labelled ``normal`` or by its fault."""

    audio: Audio
    moves: list[Move]
    cycles: tuple[Segment, ...] = ()

    @property
    def segments(self) -> list[Segment]:
        """The moves labelled by axis, as a segmenter learns them."""
        return [Segment(move.start_s, move.end_s, move.label) for move in self.moves]


@dataclass(frozen=True, slots=True)
class _MoveProfile:
    duration_s: float
    speeds: tuple[float, ...]  # Evenly spaced through the move, as fractions of the top speed.
    pitch_hz: float  # At top speed: the base's gear mesh, or how far the arm's whistle dips.
    resonances_hz: tuple[float, ...] = ()  # Of the rail along this path.


# As in the paper, y1 and y2 travel one path in opposite directions, and so do y4 and y5.
_PROFILES = {
    "y1": _MoveProfile(1.35, (0, 0.9, 1, 1, 0.7, 0.3, 0), 820, (1900, 5200, 11800)),
    "y2": _MoveProfile(1.35, (0, 0.3, 0.7, 1, 1, 0.9, 0), 790, (1900, 5600, 12600)),
    "y3": _MoveProfile(1.10, (0, 0.8, 1, 0.8, 0), 610, (2600, 7400, 15500)),
    "y4": _MoveProfile(0.95, (0, 1, 0.8, 0.4, 0), 540, (1400, 4300, 9000)),
    "y5": _MoveProfile(0.95, (0, 0.4, 0.8, 1, 0), 560, (1500, 4300, 9900)),
    "y6": _MoveProfile(1.15, (0, 0.9, 1, 1, 0.9, 0), 680, (2600, 6600, 17500)),
    "y7": _MoveProfile(1.20, (0, 1, 0.9, 0.45, 0.45, 0), 1050, (3300, 8400, 13900)),
    "x1": _MoveProfile(1.00, (0, 0.8, 1, 0.8, 0), 780),
    "x2": _MoveProfile(1.00, (0, 0.8, 1, 0.8, 0), 430),
    "x3": _MoveProfile(1.15, (0, 1, 0.7, 0.4, 0.2, 0), 700),
    "x4": _MoveProfile(1.15, (0, 0.2, 0.4, 0.7, 1, 0), 700),
    "x5": _MoveProfile(1.30, (0, 1, 1, 0.4, 1, 1, 0), 600),
    "x6": _MoveProfile(0.90, (0, 1, 1, 1, 1, 0), 580),
    "x7": _MoveProfile(1.20, (0, 1, 1, 1, 1, 1, 0), 270),
    "x8": _MoveProfile(1.10, (0, 0.45, 0.45, 1, 0.45, 0.45, 0), 820),
}


def robot_bay(duration_s: float, *, seed: int = 0, wear: Mapping[str, float] | None = None) -> Scene:
    """Return the sound of one robot that moves in random order among fans, hum and bangs, at 48 kHz.

    Args:
        duration_s: The length of the sound. No move is cut by its end.
        seed: Changes the order, timing, jitter and noise, but never the robot.
        wear: From 0 (new) to 1 for an axis or a kind, such as ``{"y3": 0.5}``; a kind overrides its axis.
            A worn move has more friction noise, rattles, and takes up to 6% longer.
    """
    wear_by_kind = _resolve_wear(wear or {})
    if not duration_s > 0:
        raise InputError(f"duration_s must be above 0, not {duration_s}.")
    plan_rng, background_rng, move_rng = np.random.default_rng(seed).spawn(3)
    moves = list(_plan_random_moves(duration_s, wear_by_kind, plan_rng))
    return Scene(_render_moves(moves, duration_s, wear_by_kind, background_rng, move_rng), moves)


def robot_cell(
    cycle_count: int,
    *,
    seed: int = 0,
    faults: Mapping[int, str] | None = None,
    wear: Mapping[str, float] | None = None,
    program: Sequence[str] = ("y4", "x6", "y3", "y7", "x2"),
) -> Scene:
    """Return the sound of the same robot repeating one program, with a wait of 1 to 2 s before each cycle.

    Args:
        cycle_count: The number of cycles.
        seed: Changes the timing, jitter and noise, but never the program.
        faults: One of `CYCLE_FAULTS` by the index of a cycle. It affects the middle move, which is skipped, repeated,
            swapped with the next, followed by a stall of 3 s, or 20% slower.
        wear: As for `robot_bay`.
        program: The kinds of move in a cycle, at least three.
    """
    faults = faults or {}
    wear_by_kind = _resolve_wear(wear or {})
    if cycle_count < 1:
        raise InputError(f"cycle_count must be at least 1, got {cycle_count}.")
    if len(program) < 3 or not set(program) <= _PROFILES.keys():
        raise InputError(f"program must list at least 3 of x1 to x8 and y1 to y7, got {program!r}.")
    if not set(faults.values()) <= set(CYCLE_FAULTS):
        raise InputError(f"faults must be among {', '.join(CYCLE_FAULTS)}, got {dict(faults)!r}.")
    plan_rng, background_rng, move_rng = np.random.default_rng(seed).spawn(3)
    moves: list[Move] = []
    cycles = []
    end_s = 0.0
    for index in range(cycle_count):
        fault = faults.get(index)
        start_s = round(end_s + plan_rng.uniform(1, 2), 3)
        moves += _plan_cycle(program, fault, start_s, wear_by_kind, plan_rng)
        end_s = moves[-1].end_s
        cycles.append(Segment(start_s, end_s, fault or "normal"))
    return Scene(_render_moves(moves, end_s + 1, wear_by_kind, background_rng, move_rng), moves, tuple(cycles))


def _resolve_wear(wear: Mapping[str, float]) -> dict[str, float]:
    for name, amount in wear.items():
        if name not in (*_PROFILES, "x", "y") or not 0 <= amount <= 1:
            raise InputError(f"wear takes 0 to 1 for x, y, x1 to x8 or y1 to y7, not {amount} for {name!r}.")
    return {kind: wear.get(kind, wear.get(kind[0], 0.0)) for kind in _PROFILES}


def _plan_random_moves(duration_s: float, wear: dict[str, float], rng: np.random.Generator) -> Iterator[Move]:
    """Yield permutations of the kinds, so that a short scene has them all. Each arm move comes twice."""
    kinds = [kind for kind in _PROFILES for _ in range(1 if kind[0] == "y" else 2)]
    start_s = round(rng.uniform(0.4, 1.2), 3)
    while True:
        for kind in map(str, rng.permutation(kinds)):
            end_s = round(start_s + _PROFILES[kind].duration_s * rng.normal(1 + _WEAR_SLOWDOWN * wear[kind], 0.025), 3)
            if end_s > duration_s:
                return
            yield Move(start_s, end_s, kind[0], kind)
            is_back_to_back = rng.random() < _BACK_TO_BACK_PROBABILITY
            start_s = end_s if is_back_to_back else round(end_s + 0.1 + rng.gamma(2, 0.45), 3)


def _plan_cycle(
    program: Sequence[str], fault: str | None, start_s: float, wear: dict[str, float], rng: np.random.Generator
) -> Iterator[Move]:
    kinds = list(program)
    middle = len(kinds) // 2
    if fault == "missing":
        del kinds[middle]
    elif fault == "extra":
        kinds.insert(middle, kinds[middle])
    elif fault == "order":
        kinds.insert(middle, kinds.pop(middle + 1))
    for index, kind in enumerate(kinds):
        stretch = rng.normal(1 + _WEAR_SLOWDOWN * wear[kind], 0.01)
        gap_s = rng.normal(0.3, 0.01)
        if index == middle and fault == "duration":
            stretch *= 1.2
        if index == middle and fault == "delay":
            gap_s += 3
        end_s = round(start_s + _PROFILES[kind].duration_s * stretch, 3)
        yield Move(start_s, end_s, kind[0], kind)
        start_s = round(end_s + gap_s, 3)


def _render_moves(
    moves: list[Move],
    duration_s: float,
    wear: dict[str, float],
    background_rng: np.random.Generator,
    move_rng: np.random.Generator,
) -> Audio:
    samples = _synthesize_background(round(duration_s * RATE_HZ), background_rng)
    for move, rng in zip(moves, move_rng.spawn(len(moves))):
        start = round(move.start_s * RATE_HZ)
        stop = round(move.end_s * RATE_HZ)
        synthesize = _synthesize_base_move if move.label == "y" else _synthesize_arm_move
        samples[start:stop] += synthesize(_PROFILES[move.kind], stop - start, wear[move.kind], rng)
    return Audio(np.clip(samples, -1, 1, out=samples), RATE_HZ)


def _db_to_amplitude(level_db: float) -> float:
    return float(10 ** (level_db / 20))


def _synthesize_noise(sample_count: int, response: Array, rng: np.random.Generator) -> Array:
    """Return Gaussian noise of unit power whose amplitude spectrum over `_BIN_HZ` follows `response`."""
    hop = _FRAME_SIZE // 2
    spectra = rng.standard_normal((sample_count // hop + 2, len(_BIN_HZ), 2), np.float32).view(np.complex64)[..., 0]
    spectra *= (response * _FRAME_SIZE / (2 * np.linalg.norm(response))).astype(np.float32)
    frames = np.fft.irfft(spectra) * np.sqrt(get_window(_FRAME_SIZE))
    return (frames[1:, :hop] + frames[:-1, hop:]).ravel()[:sample_count]


def _compute_resonance_response(resonances_hz: Array, quality: float) -> Array:
    return np.sum(1 / np.hypot(1, quality * (_BIN_HZ[:, None] / resonances_hz - 1)), axis=1)


def _compute_lowpass_response(cutoff_hz: float, order: int) -> Array:
    return 1 / np.hypot(1, (_BIN_HZ / cutoff_hz) ** order)


def _integrate_phase(pitch_hz: Array, rng: np.random.Generator) -> Array:
    """Return the phase in radians of a tone that follows `pitch_hz`."""
    turns = rng.random() + np.cumsum(pitch_hz, dtype=np.float64) / RATE_HZ
    return (2 * np.pi * (turns - np.floor(turns))).astype(np.float32)


def _synthesize_background(sample_count: int, rng: np.random.Generator) -> Array:
    """Return fans whose level drifts, mains hum, the microphone's own hiss, and bangs."""
    samples = np.empty(sample_count, np.float32)
    fan_resonances = 1 + 0.6 * _compute_resonance_response(np.array([480, 1300, 3100]), 8)
    fan_response = _compute_lowpass_response(250, 1) * _compute_lowpass_response(9000, 2) * fan_resonances + 8e-4
    times_s = np.arange(RATE_HZ) / RATE_HZ
    hum = sum(0.25 / k * np.sin(2 * np.pi * (120 * k * times_s + rng.random())) for k in (1, 2, 3, 5))
    levels_db = np.convolve(rng.normal(_BACKGROUND_DB, 3, sample_count // RATE_HZ + 6), np.ones(5) / 5, "valid")
    gains = 10 ** (levels_db / 20)
    for start in range(0, sample_count, 10 * RATE_HZ):
        block = samples[start : start + 10 * RATE_HZ]
        block[:] = _synthesize_noise(len(block), fan_response, rng) + np.resize(hum, len(block))
        block *= np.interp((start + np.arange(len(block))) / RATE_HZ, np.arange(len(gains)), gains)
    for start in rng.integers(0, max(1, sample_count), rng.poisson(_BANGS_PER_S * sample_count / RATE_HZ)):
        decay = rng.uniform(0.015, 0.09) * RATE_HZ
        block = samples[start : start + round(7 * decay)]
        response = _compute_lowpass_response(rng.uniform(1500, 8000), 1) * _compute_lowpass_response(15000, 3)
        response *= 0.5 + _compute_resonance_response(rng.uniform(300, 9000, 4), 15)
        gain = _db_to_amplitude(rng.uniform(-30, -15))
        block += gain * _synthesize_noise(len(block), response, rng) * np.exp(-np.arange(len(block)) / decay)
    return samples


def _sample_speed(profile: _MoveProfile, sample_count: int, rng: np.random.Generator) -> Array:
    """Return the speed at each sample: the profile with random variation and rounded corners."""
    speeds = np.array(profile.speeds) * rng.normal(1, 0.025, len(profile.speeds))
    coarse = np.interp(np.linspace(0, 1, 200), np.linspace(0, 1, len(speeds)), speeds)
    smooth = np.convolve(coarse, np.hanning(21) / np.hanning(21).sum(), "same")
    return np.interp(np.arange(sample_count), np.linspace(0, sample_count, 200), smooth).astype(np.float32)


def _make_fade_envelope(sample_count: int, fade_s: float) -> Array:
    indices = np.arange(sample_count, dtype=np.float32)
    return np.minimum(1, np.minimum(indices, indices[::-1]) / np.float32(fade_s * RATE_HZ))


def _make_rattle_envelope(speed: Array, rng: np.random.Generator) -> Array:
    """Return the envelope of knocks that come 35 times a second at top speed."""
    return np.exp(-3 * _integrate_phase(35 * speed, rng))


def _synthesize_base_move(profile: _MoveProfile, sample_count: int, wear: float, rng: np.random.Generator) -> Array:
    """Return the noise of the rail and the harmonics of the gear mesh."""
    gain = _db_to_amplitude(rng.normal(_BASE_DB, 1.5))
    speed = _sample_speed(profile, sample_count, rng)
    resonances_hz = np.array(profile.resonances_hz) * rng.normal(1, 0.015, 3)
    lowpass = _compute_lowpass_response(6000, 1) * _compute_lowpass_response(19000, 20)
    rail = _synthesize_noise(sample_count, lowpass * (0.5 + _compute_resonance_response(resonances_hz, 10)), rng)
    phase = _integrate_phase(profile.pitch_hz * speed, rng)
    mesh = sum(rng.normal(0.5, 0.08) / k * np.sin(k * phase) for k in (1, 2, 3, 5, 8))
    sound = (rail + mesh) * (0.15 + speed)
    if wear:
        response = _compute_lowpass_response(19000, 20) * (1 - _compute_lowpass_response(4000, 2))
        friction = _synthesize_noise(sample_count, response, rng)
        sound += wear * friction * (0.8 * speed + 3 * _make_rattle_envelope(speed, rng))
    return gain * sound * _make_fade_envelope(sample_count, 0.02)


def _synthesize_arm_move(profile: _MoveProfile, sample_count: int, wear: float, rng: np.random.Generator) -> Array:
    """Return a sideband of the drive's switching, which dips with speed: the "cups" of the paper's figure 2."""
    gain = _db_to_amplitude(rng.normal(_ARM_DB, 2))
    speed = _sample_speed(profile, sample_count, rng)
    whistle = np.sin(_integrate_phase(rng.normal(23_900, 8) - profile.pitch_hz * speed, rng))
    flutter = np.interp(np.arange(sample_count), np.linspace(0, sample_count, 12), rng.normal(1, 0.12, 12))
    sound = np.sqrt(2) * whistle * flutter * (0.55 + 0.5 * speed)
    if wear:
        friction = _synthesize_noise(sample_count, 1 - _compute_lowpass_response(21000, 20), rng)
        sound += wear * friction * (1.5 * speed + 5 * _make_rattle_envelope(speed, rng))
    return gain * sound * _make_fade_envelope(sample_count, 0.03)
