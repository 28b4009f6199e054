"""The command against a librosa script, in whole-process time and memory; and the speedup from a second core."""

import shutil
import sys
import wave
from pathlib import Path

from benchmarks.common import MACHINEAR, measure_command, print_table

LIBROSA = [sys.executable, Path(__file__).with_name("peers") / "librosa_script.py"]
CLIP_COUNT = 3000


def run(data: Path, scratch: Path) -> None:
    clips = sorted(data.glob("drill/*/*.wav"))
    (scratch / "many").mkdir()
    for index in range(CLIP_COUNT):
        shutil.copyfile(clips[index % len(clips)], scratch / f"many/{index}.wav")
    hour = concatenate_clips(clips, scratch / "hour.wav", 3600)
    predict = [*MACHINEAR, "predict", "m.ear", "-o", "out.csv"]
    jobs = {
        "Train on 150 clips": (
            [*MACHINEAR, "train", "classifier", data / "drill", "-o", "m.ear"],
            "train",
            data / "drill",
        )
    }
    for name, source in {"One clip": clips[0], f"{CLIP_COUNT:,} clips": "many", "An hour": hour}.items():
        jobs[name] = [*predict, source], "predict", source
    lines = []
    for name, (command, *peer_arguments) in jobs.items():
        measured = measure_command(command, 2)
        peer = measure_command([*LIBROSA, *peer_arguments], 2)
        lines.append(
            [name, f"{measured.seconds:.2f} s", f"{peer.seconds:.2f} s", f"{peer.seconds / measured.seconds:.1f}x"]
        )
        lines[-1] += [f"{measured.megabytes:.0f} MB", f"{peer.megabytes:.0f} MB"]
    print_table(
        "Classifying at 44.1 kHz", ["Job", "machinear", "librosa", "Ratio", "Memory", "librosa's memory"], lines
    )

    lines = []
    for name, source in {
        "Ten hours in one file": [concatenate_clips(clips, hour, 36_000)],
        f"{3 * CLIP_COUNT:,} clips": ["many"] * 3,
    }.items():
        serial, parallel = (measure_command([*predict, *source, "--jobs", jobs]) for jobs in (1, 2))
        lines.append(
            [name, f"{serial.seconds:.1f} s", f"{parallel.seconds:.1f} s", f"{serial.seconds / parallel.seconds:.2f}x"]
        )
        lines[-1].append(f"{parallel.megabytes:.0f} MB")
    print_table("One worker and two", ["Input", "One", "Two", "Ratio", "Memory"], lines)


def concatenate_clips(clips: list[Path], path: Path, duration_s: int) -> Path:
    """Write one-second clips in a loop, for `duration_s` in total."""
    clip_bytes = []
    for clip in clips:
        with wave.open(str(clip)) as source:
            parameters = source.getparams()
            clip_bytes.append(source.readframes(parameters.framerate).ljust(2 * parameters.framerate, b"\0"))
    with wave.open(str(path), "wb") as target:
        target.setparams(parameters)
        for second in range(duration_s):
            target.writeframesraw(clip_bytes[second % len(clips)])
    return path
