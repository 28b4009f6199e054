"""The web app on small and large inputs: views in Chromium, predictions over HTTP, and Watch."""

import json
import re
import shutil
import statistics
import subprocess
import time
import wave
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http.client import HTTPConnection
from pathlib import Path

import numpy as np
from playwright.sync_api import Browser, sync_playwright

import machinear
from benchmarks.common import MACHINEAR, print_table, time_function
from machinear.core import feedback
from machinear.monitor.store.writer import StoreWriter
from machinear.simulate.bay import Scene, robot_bay
from machinear.simulate.motor import motor

REPEATS = 3  # The smallest count whose median ignores one outlier.
LENGTHS_S = {"second.wav": 1, "minute.wav": 60, "ten.wav": 600, "shift.wav": 8 * 3600}
PAGES = {
    "Watch": ["overview", "alarms?limit=25", "alarms/counts", "sensors/s/spectrogram"],
    "One sensor": [
        *(f"{path}sensor=s" for path in ("overview?", "alarms?limit=25&", "alarms/counts?")),
        *(f"sensors/s/{path}" for path in ("spectrogram", "rows?model=normal&limit=900", "wear", "gaps?limit=8")),
    ],
}
# Performs an action, and returns the milliseconds until every tile of the spectrogram is drawn.
TIME_VIEW_SCRIPT = """async ([action, value]) => {
    const startMs = performance.now();
    if (action === "open") location.hash = value;
    else if (action === "keys") for (const key of value) document.body.dispatchEvent(new KeyboardEvent("keydown", {key, bubbles: true}));
    else Object.assign(document.querySelector(".time"), {value}).dispatchEvent(new Event("change"));
    do await new Promise(requestAnimationFrame); while (!document.querySelector('.spectrogram[aria-busy="false"]'));
    return performance.now() - startMs;
}"""  # noqa: E501


@contextmanager
def start_server(directory: Path) -> Iterator[int]:
    with subprocess.Popen(
        [*MACHINEAR, "serve", directory, "--port", "0"], stdout=subprocess.PIPE, text=True
    ) as process:
        try:
            yield int(re.search(r"127\.0\.0\.1:(\d+)", process.stdout.readline())[1])
        finally:
            process.terminate()


def time_views(browser: Browser, port: int, path: Path, length_s: float) -> dict[str, float]:
    """Return the milliseconds of each kind of view. The server's and the browser's caches start empty."""
    path.touch()
    with browser.new_context(viewport={"width": 1440, "height": 900}) as context:
        page = context.new_page()
        page.goto(f"http://127.0.0.1:{port}/#/models")
        page.get_by_role("heading", name="Models", exact=True).wait_for()
        times = {"First view": page.evaluate(TIME_VIEW_SCRIPT, ["open", f"#/listen?path={path.name}"])}
        times["Jump to the end"] = page.evaluate(TIME_VIEW_SCRIPT, ["time", str(length_s)])
        page.evaluate(TIME_VIEW_SCRIPT, ["keys", "++"])
        jumps = [page.evaluate(TIME_VIEW_SCRIPT, ["time", str(fraction * length_s)]) for fraction in (0.1, 0.6, 0.35)]
        times["Jump, zoomed in (slowest of 3)"] = max(jumps)
        times["Show everything"] = page.evaluate(TIME_VIEW_SCRIPT, ["keys", "0"])
        times["Zoom in from there (slowest of 8 steps)"] = max(
            page.evaluate(TIME_VIEW_SCRIPT, ["keys", "+"]) for _ in range(8)
        )
        return times


def fetch_api(port: int, path: str, body: bytes | None = None) -> bytes:
    with closing(HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST" if body else "GET", f"/api/{path}", body)
        response = connection.getresponse()
        content = response.read()
    assert response.status == 200, content
    return content


def measure_medians_ms(*calls: Callable[[], object], repeats: int = REPEATS) -> list[float]:
    """Time the calls in turn, so that a change of load affects them equally."""
    return (1000 * np.median([[time_function(call) for call in calls] for _ in range(repeats)], axis=0)).tolist()


def write_shift(path: Path, audio: machinear.Audio, length_s: int) -> None:
    pcm = np.rint(audio.samples[: length_s * audio.rate_hz] * 32767).astype("<i2").tobytes()
    with wave.open(str(path), "wb") as file:
        file.setparams((1, 2, audio.rate_hz, 0, "NONE", ""))
        for _ in range(max(1, length_s // 60)):
            file.writeframesraw(pcm)


def benchmark_views(port: int, directory: Path) -> None:
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"), args=["--no-sandbox"])
        pair = ("minute.wav", "shift.wav")
        rounds = [
            [time_views(browser, port, directory / name, LENGTHS_S[name]) for name in pair] for _ in range(REPEATS)
        ]
    lines = []
    for view in rounds[0][0]:
        short_ms, long_ms = (statistics.median(pair[index][view] for pair in rounds) for index in range(2))
        lines.append([view, f"{short_ms:.0f}", f"{long_ms:.0f}", f"{long_ms / short_ms:.2f}"])
    title = f"A whole view in Chromium (simulated 48 kHz WAV in the disk cache; median of {REPEATS})"
    print_table(title, ["View", "One minute, ms", "Eight hours, ms", "Ratio"], lines)


def benchmark_predictions(port: int, directory: Path, scene: Scene) -> None:
    faults = ["healthy", "bearing"] * 30
    clips = [motor(fault, 1, seed=seed) for seed, fault in enumerate(faults)]
    with feedback.use_listener(feedback.Collector()):
        models = {
            "classifier": machinear.Classifier().fit(clips, faults).model_,
            "detector": machinear.Detector().fit(clips[::2]).model_,
            "segmenter": machinear.Segmenter().fit([scene.audio], [scene.segments]).model_,
        }
        lines = []
        for name, model in models.items():
            model.save(directory / f"{name}.ear")
            lines.append([name])
            for path in (directory / "second.wav", directory / "minute.wav", directory / "ten.wav"):
                post = partial(fetch_api, port, f"models/{name}/predict", path.read_bytes())
                labels = [row["label"] for row in json.loads(post())["rows"]]
                assert labels == [row["label"] for row in model.predict(path)]
                lines[-1].append("{:.0f} ({:.0f})".format(*measure_medians_ms(post, partial(model.predict, path))))
    title = f"Milliseconds to predict 48 kHz sound over HTTP, and (in brackets) in Python; median of {REPEATS}"
    print_table(title, ["Model", "One second", "One minute", "Ten minutes"], lines)


def simulate_store(directory: Path, days: int) -> Path:
    """Write a detector's rows, the wear of 15 moves, and an alarm and a gap every two hours.

    The last day has a row every 30 s and a move every minute. Earlier days have a quarter of that, to save time.
    """
    writer = StoreWriter(directory)
    now = time.time()
    generator = np.random.default_rng(0)
    models = [{"name": "normal", "kind": "detector", "threshold": 1.0}, {"name": "wear", "kind": "wear"}]
    status = {"name": "s", "source": "device:s", "state": "stopped", "detail": "", "heartbeat": now}
    writer.set_sensor_status(status | {"models": models})
    for hour in range(-24 * days, 0):
        start_time = now + 3600 * hour
        count = 120 if hour >= -24 else 30
        for index, score in enumerate(generator.random(count).tolist()):
            row = {"sensor": "s", "time": start_time + 3600 * index / count, "start": 0.0, "score": score}
            writer.add_row(row | {"model": "normal", "end": 30.0, "label": "normal", "threshold": 1.0})
            if index % 2:
                writer.add_row(
                    row | {"model": "wear", "end": 2.0, "label": f"move {index % 15}", "status": "ok", "change": ""}
                )
        if hour % 2:
            alarm = {"id": f"{hour}", "sensor": "s", "rule": "normal", "kind": "detector", "message": "a tone"}
            times = {"began": start_time, "raised": start_time + 8, "cleared": start_time + 60}
            writer.set_alarm(alarm | times | {"replay": False, "announced": True})
            writer.set_gap("s", start_time + 100, start_time + 105, "the stream has ended")
        if not hour % 24:
            writer.flush()
    writer.close()
    writer.store.query("UPDATE alarms SET acknowledged = raised WHERE raised < ?", now - 86_400)
    return directory


def benchmark_watch_pages(day: Path, year: Path) -> None:
    def fetch_page(port: int, paths: list[str]) -> list[bytes]:
        return [fetch_api(port, path) for path in paths]

    with start_server(day) as day_port, start_server(year) as year_port:
        ports = (day_port, year_port)
        lines = []
        for name, paths in PAGES.items():
            day_ms, year_ms = measure_medians_ms(
                *(partial(fetch_page, port, paths) for port in ports), repeats=7 * REPEATS
            )
            lines.append([name, f"{day_ms:.0f}", f"{year_ms:.0f}", f"{year_ms / day_ms:.2f}"])
    title = f"All that a page asks when it opens, over HTTP, of a simulated store; median of {7 * REPEATS}"
    print_table(title, ["Page", "A day stored, ms", "A year stored, ms", "Ratio"], lines)


def run(data: Path, temporary_directory: Path) -> None:
    scene = robot_bay(60)
    directory = temporary_directory / "recordings"
    directory.mkdir()
    for name, length_s in LENGTHS_S.items():
        write_shift(directory / name, scene.audio, length_s)
    with start_server(directory) as port:
        benchmark_views(port, directory)
        benchmark_predictions(port, directory, scene)
    benchmark_watch_pages(
        simulate_store(temporary_directory / "day", 1), simulate_store(temporary_directory / "year", 365)
    )
