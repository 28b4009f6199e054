"""Run the benchmarks: python -m benchmarks --data DIRECTORY [PART...]"""

import argparse
import contextlib
import os
import tempfile
from importlib import import_module
from pathlib import Path

PARTS = [
    "dcase", "detect", "cycles", "classify", "regress", "segment", "discover", "trend", "analyze", "chatter",
    "bearing", "speed", "floors", "monitor", "soak", "web", "weekly", "privacy",
]  # fmt: skip
SLOW_PARTS = ["networks"]

if __name__ == "__main__":
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="the directory of public recordings")
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"default: {' '.join(PARTS)}; also: {SLOW_PARTS[0]}")
    arguments = parser.parse_args()
    unknown = set(arguments.parts) - {*PARTS, *SLOW_PARTS}
    if unknown:
        parser.error(f"there is no part named {', '.join(unknown)}")
    data_directory = arguments.data.resolve()
    if not data_directory.is_dir():
        parser.error(f"{data_directory} is not a directory; name it with: make bench DATA=DIRECTORY")
    for part in arguments.parts or PARTS:
        print(f"\n## {part}", flush=True)
        run = import_module(f"benchmarks.{part}").run
        with tempfile.TemporaryDirectory() as scratch_directory, contextlib.chdir(scratch_directory):
            run(data_directory, Path(scratch_directory))
