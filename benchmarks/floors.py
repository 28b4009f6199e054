"""Every command and interface, as a multiple of the floor: decoding the recording, plus one pass of FFTs.

The sound is the simulated robot bay. Commands are whole processes, beside a process that does only the floor's
work. The other interfaces run in a warm process, beside the same work in that process. Needs ffmpeg.
"""

import subprocess
import sys
import urllib.request
import warnings
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path

import h5py
import numpy as np
from nptdms import ChannelObject, TdmsWriter
from scipy.io import savemat

import machinear
from benchmarks.common import MACHINEAR, measure_command, print_table, time_function
from benchmarks.peers import floor
from machinear.io.recordings import encode
from machinear.simulate.bay import robot_bay
from machinear.web.server import serving

INPUTS = [(600, 16_000, "wav"), (600, 48_000, "wav"), (60, 48_000, "wav")]
KINDS = ("classifier", "segmenter", "detector")
SCENE_S, BLOCK_S = 60, 0.1
COMMANDS = {
    "info": "info {sound}",
    **{f"predict {kind}": f"predict {kind}.ear {{sound}} -o out.csv" for kind in KINDS},
    "inspect": "inspect detector.ear {sound}",
    "adapt": "adapt detector.ear {sound} -o new.ear",
    "chatter": "chatter {sound} --rpm 3000 --teeth 4",
    "bearing": "bearing {sound} --rpm 1480 --orders inner=5.4,outer=3.6,ball=4.7",
    "trend": "trend {sound} --every 1 -o out.csv",
    "discover": "discover moves.csv -o out.csv",
    "train classifier": "train classifier moves.csv -o new.ear",
    "train segmenter": "train segmenter moves.csv -o new.ear",
    "train detector": "train detector {sound} -o new.ear",
    "evaluate model": "evaluate classifier.ear moves.csv",
    "monitor": "monitor plant.toml",
}


def run(data: Path, scratch: Path) -> None:
    warnings.simplefilter("ignore", machinear.InputWarning)
    scene = robot_bay(SCENE_S, seed=4)
    encode("scene.wav", scene.audio)
    encoder = next(data.parent.glob("encoders/*.onnx"), None)
    commands = COMMANDS | ({"predict with an encoder": "predict encoder.ear {sound} -o out.csv"} if encoder else {})
    ratios = []
    megabytes = {}
    interfaces = []
    trained_hz = None
    with serving(scratch, port=0) as address:
        for seconds, rate_hz, suffix in INPUTS:
            if rate_hz != trained_hz:
                trained_hz = rate_hz
                write_moves(scene.segments, make_recording(SCENE_S, rate_hz, "wav"), SCENE_S)
                for kind in KINDS:
                    healthy = make_recording(SCENE_S, rate_hz, "wav") if kind == "detector" else "moves.csv"
                    measure_command([*MACHINEAR, "train", kind, healthy, "-o", f"{kind}.ear"])
                if encoder:
                    measure_command(
                        [*MACHINEAR, "train", "classifier", "moves.csv", "--encoder", encoder, "-o", "encoder.ear"]
                    )
            sound = make_recording(seconds, rate_hz, suffix)
            write_moves(scene.segments, sound, seconds)
            Path("plant.toml").write_text(
                f'store = "store-{sound.name}"\n[[sensor]]\nname = "s"\nsource = "file:{sound.name}"\n'
                'models = ["classifier.ear"]\nalarm_on = []\n'
            )
            floor_s = measure_command([sys.executable, floor.__file__, sound], 3).seconds
            command_lines = (line.format(sound=sound.name).split() for line in commands.values())
            costs = [
                measure_command([*MACHINEAR, *arguments, *(["--force"] if "-o" in arguments else [])])
                for arguments in command_lines
            ]
            ratios.append([f"{floor_s:.2f} s", *(f"{measured.seconds / floor_s:.1f}" for measured in costs)])
            megabytes[seconds, rate_hz, suffix] = ["", *(round(measured.megabytes) for measured in costs)]
            interfaces.append(benchmark_in_process(sound, address, 1 if seconds > SCENE_S else 3))
    names = [f"{seconds} s, {rate_hz // 1000} kHz {suffix}" for seconds, rate_hz, suffix in INPUTS]
    memory = [megabytes[seconds, 48_000, "wav"] for seconds in (60, 600)]
    header = ["Command", *names, "MB, 60 s", "MB, 600 s"]
    print_table("Commands, as multiples of the floor", header, zip(["Floor", *commands], *ratios, *memory))
    interface_names = [
        "Floor",
        *(f"{interface} {kind}" for interface in ("Python", "HTTP") for kind in KINDS),
        "FFT alone",
    ]
    interface_names += [f"stream {kind}" for kind in KINDS]
    print_table(
        "Python, HTTP and streams, as multiples of the floor", ["Interface", *names], zip(interface_names, *interfaces)
    )
    benchmark_logger_formats(make_recording(600, 48_000, "wav"))


def benchmark_logger_formats(sound: Path) -> None:
    """Time `predict` on the same samples in each logger's format."""
    audio = machinear.read(sound)
    samples = audio.samples
    rate_hz = audio.rate_hz
    np.save("run.npy", samples)
    savemat("run.mat", {"x": samples})
    with h5py.File("run.h5", "w") as file:
        file["x"] = samples
    with TdmsWriter("run.tdms") as writer:
        for part in np.array_split(samples, 600):
            writer.write_segment([ChannelObject("run", "x", part)])
    lines = "".join(f"{value:.6f}\n" for value in samples[: SCENE_S * rate_hz].tolist())
    Path("run.csv").write_text(lines * (len(samples) // (SCENE_S * rate_hz)))
    paths = [sound, *(Path(f"run.{suffix}") for suffix in ("npy", "h5", "tdms", "mat", "csv"))]
    costs = [measure_command([*MACHINEAR, "predict", "classifier.ear", path, "--rate", rate_hz]) for path in paths]
    rows = [
        [path.suffix, f"{measured.seconds:.1f} s", round(measured.megabytes)] for path, measured in zip(paths, costs)
    ]
    print_table("Classifying ten minutes at 48 kHz from a logger's file", ["Format", "Time", "MB"], rows)


def make_recording(seconds: int, rate_hz: int, suffix: str) -> Path:
    """Return a file in which the scene repeats for `seconds`."""
    path = Path(f"bay-{seconds}-{rate_hz}.{suffix}").resolve()
    command = [
        "ffmpeg",
        "-v",
        "error",
        "-y",
        "-stream_loop",
        "-1",
        "-i",
        "scene.wav",
        "-t",
        seconds,
        "-ar",
        rate_hz,
    ]
    if not path.exists():
        subprocess.run([*map(str, command), path], check=True)
    return path


def write_moves(moves: list[machinear.Segment], sound: Path, seconds: int) -> None:
    rows = [
        {"path": sound, "start": offset + move.start_s, "end": offset + move.end_s, "label": move.label}
        for offset, move in product(range(0, seconds, SCENE_S), moves)
    ]
    machinear.write_table([row for row in rows if row["end"] < seconds], "moves.csv")


def benchmark_in_process(sound: Path, address: str, repeats: int) -> list[str]:
    """Return the floor and the ratios for files, then the same for streams, whose floor has no decoding."""
    models = [machinear.load(f"{kind}.ear") for kind in KINDS]
    audio = machinear.read(sound)
    body = sound.read_bytes()

    def post_recording(kind: str) -> None:
        headers = {"Content-Type": "application/octet-stream"}
        with urllib.request.urlopen(
            urllib.request.Request(f"{address}/api/models/{kind}/predict", body, headers)
        ) as response:
            response.read()

    def run_stream(model: object) -> None:
        live = model.stream(audio.rate_hz)
        size = round(BLOCK_S * audio.rate_hz)
        for offset in range(0, len(audio.samples), size):
            live.push(audio.samples[offset : offset + size])
        live.finish()

    def compare_with_floor(floor_function: Callable[[], object], functions: list[Callable[[], object]]) -> list[str]:
        floor_s = time_function(floor_function, repeats + 1)
        return [
            f"{1000 * floor_s:.0f} ms",
            *(f"{time_function(function, repeats) / floor_s:.1f}" for function in functions),
        ]

    files = [partial(model.predict, sound) for model in models] + [partial(post_recording, kind) for kind in KINDS]
    streams = [partial(run_stream, model) for model in models]
    return compare_with_floor(partial(floor.decode_and_transform, sound), files) + compare_with_floor(
        partial(floor.transform, audio.samples), streams
    )
