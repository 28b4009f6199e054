"""Measuring and printing, for all benchmarks."""

import os
import subprocess
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path

MACHINEAR = [sys.executable, "-m", "machinear"]
PEER_PYTHON = Path(__file__).parents[1] / ".venv-peer" / "bin" / "python"

# A child's peak memory starts from its parent's, so the measured process is launched from a small one.
_LAUNCHER = (
    "import resource, subprocess, sys; subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL);"
    "print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"
)


@dataclass(frozen=True)
class Cost:
    seconds: float
    megabytes: float


def measure_command(arguments: Sequence[object], repeats: int = 1) -> Cost:
    """Return a command's minimum wall time, and the peak memory of its largest process."""
    costs = []
    for _ in range(repeats):
        start = time.perf_counter()
        process = subprocess.run(
            [sys.executable, "-S", "-c", _LAUNCHER, *map(str, arguments)], capture_output=True, text=True
        )
        if process.returncode:
            raise RuntimeError(f"{' '.join(map(str, arguments))} failed:{os.linesep}{process.stderr[-2000:]}")
        costs.append(Cost(time.perf_counter() - start, int(process.stdout) / 1024))
    return min(costs, key=lambda measured: measured.seconds)


def time_function(function: Callable[[], object], repeats: int = 1) -> float:
    """Return the minimum wall time of `work`, in seconds."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return min(times)


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print a Markdown table, with floats to three places."""
    print(f"\n### {title}\n\n| {' | '.join(header)} |\n|{'---|' * len(header)}", flush=True)
    for row in rows:
        print(f"| {' | '.join(f'{cell:.3f}' if isinstance(cell, float) else str(cell) for cell in row)} |", flush=True)
