"""A simulated month of three machines in watched directories, with the monitor killed at random times. Needs Linux.

For another duration: python -m benchmarks.soak DATA DAYS
"""

import math
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import cache, partial
from pathlib import Path

import numpy as np

import machinear
from benchmarks.common import MACHINEAR, print_table
from benchmarks.monitor import measure_usage, start_process
from machinear.dsp.spectra import resample
from machinear.io.recordings import encode
from machinear.monitor.store import Store
from machinear.simulate.bay import robot_cell
from machinear.simulate.motor import motor
from machinear.tasks.cycles.estimator import CycleDetector

DAY_COUNT = 30
DAY_S = 86_400
START_TIME = 1_743_379_200  # A midnight, in UTC.
RATE_HZ = 8000
CELL_RATE_HZ = 16_000
RECORDING_S = 30
CYCLES_PER_RECORDING = 5
SHIFT_HOURS = (6, 22)
BREAK_HOURS = (12, 18)
RADIO_HOURS = (9, 10, 11)
SPEEDS_RPM = (1180, 1330, 1480)
SPEECH_PROBABILITY = 0.15
MICROPHONE_MOVE_FRACTION = 0.35  # Of the whole duration.
FAULT_ONSET_FRACTION = 0.6
FINAL_SEVERITY = 1.5  # 1 is just audible.
BURST_S = 4
BURST_PERIOD_S = 30
FAULTY_CYCLE_PROBABILITY = 0.2


@dataclass(frozen=True)
class Machine:
    name: str
    model: str
    interval_s: int
    description: str


MACHINES = (
    Machine("motor", "motor", 1800, "growing bearing fault"),
    Machine("pump", "motor", 1800, f"fault for {BURST_S} s in {BURST_PERIOD_S}"),
    Machine("cell", "cell", 7200, f"step missing in {FAULTY_CYCLE_PROBABILITY:.0%} of cycles"),
)


def run(data: Path, scratch: Path, day_count: int = DAY_COUNT) -> None:
    rng = np.random.default_rng(0)
    clips = [machinear.Audio(simulate_motor(rng, SPEEDS_RPM[index % 3], 1, 0.0), RATE_HZ) for index in range(600)]
    machinear.Detector().fit(clips).save(scratch / "motor.ear")
    CycleDetector().fit(simulate_cell(40, 0, {})).save(scratch / "cell.ear")
    settings = ['store = "soak"']
    paths = {}
    with ProcessPoolExecutor(2) as executor:
        for machine in MACHINES:
            (scratch / machine.name).mkdir()
            times_of_day = range(3600 * SHIFT_HOURS[0], 3600 * SHIFT_HOURS[1], machine.interval_s)
            starts_s = [day * DAY_S + time_s for day in range(day_count) for time_s in times_of_day]
            write = partial(write_recording, scratch / machine.name, data, day_count)
            paths[machine] = list(executor.map(write, starts_s, chunksize=16))
            settings += ["[[sensor]]", f'name = "{machine.name}"', f'source = "folder:{machine.name}"']
            settings.append(f'models = "{machine.model}.ear"')
    (scratch / "soak.toml").write_text("\n".join(settings))

    peak_megabytes = run_with_kills(scratch, {machine: recordings[-1] for machine, recordings in paths.items()}, rng)

    columns = [summarize_machine(scratch, machine, paths[machine], day_count) for machine in MACHINES]
    print_table(
        f"{day_count} simulated days of two shifts, with stops, three speeds, speech, a radio and a moved microphone. "
        f"Faults begin on day {FAULT_ONSET_FRACTION * day_count:g}. {len(peak_megabytes) - 1} kills; peak memory "
        f"{peak_megabytes[0]:.0f} MB in the first run and {peak_megabytes[-1]:.0f} MB in the last",
        ["Figure", *(f"{machine.name}: {machine.description}" for machine in MACHINES)],
        [[name, *(column[name] for column in columns)] for name in columns[0]],
    )


def summarize_machine(scratch: Path, machine: Machine, paths: list[Path], day_count: int) -> dict[str, object]:
    store = Store(scratch / "soak")
    stored = Counter((row["path"], row["start"]) for row in store.iter_rows([machine.name], machine.model))
    expected_count = len(machinear.load(scratch / f"{machine.model}.ear").predict(paths))
    alarms = store.alarms(machine.name, limit=-1)
    fault_days = [(alarm["raised"] - START_TIME) / DAY_S for alarm in alarms if alarm["kind"] in ("detector", "cycle")]
    true_days = [day for day in fault_days if day >= FAULT_ONSET_FRACTION * day_count]
    kinds = Counter(alarm["kind"] for alarm in alarms)
    return {
        "Recordings": len(paths),
        "False alarms": len(fault_days) - len(true_days),
        "First true alarm on day": min(true_days, default="none"),
        "True alarms": len(true_days),
        "Stops reported": f"{kinds['stopped']} of {day_count * len(BREAK_HOURS) if machine.name == 'motor' else 0}",
        "Sensor alarms": kinds["sensor"],
        "Wear alarms": kinds["wear"],
        "Rows lost": expected_count - len(stored),
        "Rows duplicated": stored.total() - len(stored),
    }


def run_with_kills(scratch: Path, last_paths: dict[Machine, Path], rng: np.random.Generator) -> list[float]:
    """Run the monitor, killing it repeatedly, until it reaches `last_paths`. Return each run's peak memory in MB."""

    def read_progress() -> list[str | None]:
        try:
            store = Store(scratch / "soak")
            return [store.list_rows(machine.name, machine.model, limit=1)[0]["path"] for machine in last_paths]
        except machinear.InputError, IndexError:
            return []

    final_progress = list(map(str, last_paths.values()))
    peak_megabytes: list[float] = []
    while True:
        initial_progress = read_progress()
        kill_time = math.inf
        peak_megabytes.append(0.0)
        with start_process(*MACHINEAR, "monitor", scratch / "soak.toml") as monitor:
            while time.monotonic() < kill_time:
                if monitor.poll() is not None:
                    raise RuntimeError(f"The monitor exited with status {monitor.returncode}.")
                peak_megabytes[-1] = max(peak_megabytes[-1], measure_usage(monitor).megabytes)
                progress = read_progress()
                if progress == final_progress:
                    time.sleep(5)  # For the remainder of the last recordings.
                    return peak_megabytes
                if progress != initial_progress and kill_time == math.inf:
                    kill_time = time.monotonic() + rng.uniform(0.2, 8)
                time.sleep(0.1)
            monitor.kill()


def simulate_motor(rng: np.random.Generator, rpm: float, duration_s: float, severity: float) -> np.ndarray:
    """Return the motor under a random load, which changes its slip and its level."""
    rpm *= rng.uniform(0.99, 1.01)
    audio = motor("bearing", duration_s, rate_hz=RATE_HZ, rpm=rpm, severity=severity, seed=int(rng.integers(1 << 30)))
    return audio.samples * 10 ** (rng.uniform(-1, 1) / 20)


def simulate_cell(cycle_count: int, seed: int, faults: dict[int, str]) -> machinear.Audio:
    audio = robot_cell(cycle_count, seed=seed, faults=faults).audio
    return machinear.Audio(resample(audio.samples, audio.rate_hz, CELL_RATE_HZ), CELL_RATE_HZ)


@cache
def load_interference(path: Path) -> np.ndarray:
    """Return a recording at `RATE_HZ`, scaled to an RMS of 1."""
    audio = machinear.read(path)
    return resample(audio.samples, audio.rate_hz, RATE_HZ) / audio.samples.std()


def add_interference(samples: np.ndarray, data: Path, hour: int, rng: np.random.Generator) -> np.ndarray:
    """Add the radio at -10 dB during its hours, and otherwise sometimes speech at -6 dB."""
    if hour in RADIO_HOURS:
        interference = 0.316 * load_interference(data / "interference/music.flac")
    elif rng.random() < SPEECH_PROBABILITY:
        interference = 0.5 * load_interference(data / "voices.flac")
    else:
        return samples
    return samples + samples.std() * np.resize(np.roll(interference, rng.integers(len(interference))), len(samples))


def simulate_recording(name: str, data: Path, day_count: int, start_s: int) -> machinear.Audio:
    rng = np.random.default_rng([*name.encode(), start_s])
    elapsed_fraction = start_s / DAY_S / day_count
    fault_progress = max(0.0, elapsed_fraction - FAULT_ONSET_FRACTION) / (1 - FAULT_ONSET_FRACTION)
    if name == "cell":
        is_faulty = rng.random(CYCLES_PER_RECORDING) < (FAULTY_CYCLE_PROBABILITY if fault_progress else 0)
        return simulate_cell(CYCLES_PER_RECORDING, start_s, dict.fromkeys(np.flatnonzero(is_faulty), "missing"))
    hours = start_s % DAY_S / 3600
    rpm = SPEEDS_RPM[start_s // 7200 % 3]
    if name == "pump":
        samples = simulate_motor(rng, rpm, RECORDING_S, 0.0)
        in_burst = (np.arange(len(samples)) / RATE_HZ + rng.uniform(0, BURST_PERIOD_S)) % BURST_PERIOD_S < BURST_S
        if fault_progress:
            samples = np.where(in_burst, simulate_motor(rng, rpm, RECORDING_S, 2 * FINAL_SEVERITY), samples)
        return machinear.Audio(add_interference(samples, data, int(hours), rng), RATE_HZ)
    samples = simulate_motor(rng, rpm, RECORDING_S, FINAL_SEVERITY * fault_progress)
    if hours in BREAK_HOURS:
        samples = rng.normal(0, samples.std() / 30, len(samples))
    else:
        samples = add_interference(samples, data, int(hours), rng)
    if elapsed_fraction > MICROPHONE_MOVE_FRACTION:  # Further away, and slightly off axis.
        hz = np.fft.rfftfreq(len(samples), 1 / RATE_HZ)
        samples = np.fft.irfft(np.fft.rfft(samples) * 0.5 / np.hypot(1, hz / 3000), len(samples))
    return machinear.Audio(samples, RATE_HZ)


def write_recording(directory: Path, data: Path, day_count: int, start_s: int) -> Path:
    path = directory / datetime.fromtimestamp(START_TIME + start_s, UTC).strftime("%Y%m%dT%H%M%SZ.wav")
    encode(path, simulate_recording(directory.name, data, day_count, start_s))
    return path


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        run(Path(sys.argv[1]).resolve(), Path(scratch), int(sys.argv[2]))
