import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from distributed import Client
from sounds import RATE_HZ, convert_with_ffmpeg, make_beeps, make_motor_sound, save_recording

import machinear
from machinear import Audio, Classifier, InputError, read_table
from machinear.io.clips import resolve_clips
from machinear.runtime import batch

MACHINEAR = [sys.executable, "-m", "machinear"]


def wait_until(condition, timeout_s=90):
    deadline = time.monotonic() + timeout_s
    while not condition():
        assert time.monotonic() < deadline, f"condition is still false after {timeout_s} s"
        time.sleep(0.005)


@pytest.fixture(scope="module")
def archive(tmp_path_factory):
    """A model, a directory of one long recording and many short ones, and the rows that a single pass gives."""
    root = tmp_path_factory.mktemp("archive")
    sounds = [make_motor_sound(fault, 12) for fault in ("healthy", "bearing")]
    model = Classifier(rate_hz=RATE_HZ).fit(sounds, ["healthy", "bearing"]).model_
    model.save(root / "m.ear")
    save_recording(root / "in/long.wav", np.resize(np.concatenate(sounds), round(2400.4 * RATE_HZ)))
    for index in range(70):
        save_recording(root / f"in/short{index}.flac", sounds[index % 2][index * 1000 :][:RATE_HZ])
    return root, model.predict(root / "in")


def count_journal_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def test_parallel_spans_match_single_pass(archive, tmp_path):
    root, expected = archive

    subprocess.run(
        [*MACHINEAR, "predict", root / "m.ear", root / "in", "-o", tmp_path / "o.csv", "--jobs", "2"], check=True
    )

    assert sum(chunk.span is not None for chunk in batch.plan_batch(resolve_clips(root / "in"))) == 20
    assert read_table(tmp_path / "o.csv") == expected
    assert os.listdir(tmp_path) == ["o.csv"]


@pytest.mark.parametrize(
    ("seconds", "every_s"),
    [(240.2, None), (240.6, 0.7), (247, 7), (300, 200)],
    ids=["default", "short-rows", "remainder", "long-rows"],
)
def test_split_recording_preserves_remainder_handling(archive, seconds, every_s):
    model = machinear.load(archive[0] / "m.ear")
    sound = Audio(np.resize(make_motor_sound(seconds=12), round(seconds * RATE_HZ)), RATE_HZ)

    assert list(machinear.predict(model, sound, every_s=every_s, jobs=2)) == model.predict(sound, every_s=every_s)


def test_resume_after_kill_neither_loses_nor_repeats_rows(archive, tmp_path, cli):
    root, expected = archive
    arguments = ["predict", root / "m.ear", root / "in", "-o", tmp_path / "o.csv"]
    journal = tmp_path / "o.csv.partial"
    with subprocess.Popen([*MACHINEAR, *arguments], start_new_session=True) as first:
        wait_until(lambda: count_journal_lines(journal) > 2)
        os.killpg(first.pid, signal.SIGKILL)
    # Mark a finished row, to show that it is reused and not recomputed, and append a partial line.
    journal.write_bytes(journal.read_bytes().replace(b'"healthy"', b'"marked"', 1) + b'{"rows": [{"pa')

    assert "other options" in cli(*arguments, "--resume", "--every", "2").err
    assert cli(*arguments, "--resume", "--jobs", "1").code == 0

    assert read_table(tmp_path / "o.csv") == [expected[0] | {"label": "marked"}, *expected[1:]]
    assert os.listdir(tmp_path) == ["o.csv"]


@contextmanager
def start_dask_cluster(directory, worker_count):
    """Yield the address, and the processes of the scheduler and the workers."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    address = f"tcp://127.0.0.1:{port}"
    dask = [sys.executable, "-m", "dask"]
    local = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    commands = [[*dask, "scheduler", "--port", str(port), *local]]
    commands += [[*dask, "worker", address, "--nthreads", "1", "--no-nanny", *local]] * worker_count
    processes = [subprocess.Popen(command, cwd=directory, stderr=subprocess.DEVNULL) for command in commands]
    try:
        with Client(address, timeout=90) as client:
            wait_until(lambda: len(client.nthreads()) == worker_count)
        yield address, processes
    finally:
        for process in processes:
            process.kill()
            process.wait()


@pytest.mark.server
def test_dask_survives_killed_worker_and_reports_lost_scheduler(archive, tmp_path):
    root, expected = archive
    outcomes = []
    with start_dask_cluster(tmp_path, 2) as (address, processes):
        for killed_process, output in ((processes[1], tmp_path / "o.csv"), (processes[0], tmp_path / "lost.csv")):
            arguments = ["predict", root / "m.ear", root / "in", "-o", output, "--dask", address]
            with subprocess.Popen([*MACHINEAR, *arguments], stderr=subprocess.PIPE, text=True) as run:
                wait_until(lambda output=output: count_journal_lines(output.with_suffix(".csv.partial")) > 2)
                killed_process.kill()
                outcomes.append((run.communicate(timeout=120)[1], run.returncode))

    assert [code for _, code in outcomes] == [0, 2]
    assert read_table(tmp_path / "o.csv") == expected
    assert "was lost. Start it again, then use --resume" in outcomes[1][0]
    assert "Traceback" not in outcomes[1][0]
    assert count_journal_lines(tmp_path / "lost.csv.partial") > 2


@pytest.mark.server
def test_dask_without_workers_times_out(archive, tmp_path, monkeypatch, cli):
    with start_dask_cluster(tmp_path, 0) as (address, _):
        monkeypatch.setattr("machinear.runtime.dask_cluster.WORKER_TIMEOUT_S", 2)
        done = cli("predict", archive[0] / "m.ear", archive[0] / "in", "--dask", address)

    assert done.code == 2
    assert "has no workers. Waiting" in done.err
    assert f"dask worker {address}" in done.err


def test_windows_process_count_is_capped(archive, monkeypatch):
    counts = []
    monkeypatch.setattr(
        batch.futures, "ProcessPoolExecutor", lambda count, *_: counts.append(count) or ThreadPoolExecutor(1)
    )
    monkeypatch.setattr(batch, "sys", SimpleNamespace(platform="win32"))
    job = batch.PredictionJob(machinear.load(archive[0] / "m.ear"))

    rows = list(
        batch.run_batch(batch.make_process_runner(job, 128), resolve_clips([archive[0] / "in/short0.flac"] * 65))
    )

    assert (counts, len(rows)) == ([61], 65)


def test_segmenter_ignores_every_s_in_split_recording():
    model = machinear.load(Path(__file__).parents[1] / "released/1/segmenter.ear")
    sound, _ = make_beeps(200, 0)

    assert list(machinear.predict(model, sound, every_s=1)) == model.predict(sound)


def test_predict_rejects_unfitted_estimator():
    with pytest.raises(InputError, match="fitted estimator"):
        machinear.predict(Classifier(), [])


def test_predict_accepts_fitted_estimator():
    sounds = [make_motor_sound(fault, 4) for fault in ("healthy", "bearing")]

    rows = machinear.predict(Classifier(rate_hz=RATE_HZ).fit(sounds, ["a", "b"]), sounds[1], every_s=4)

    assert [row["label"] for row in rows] == ["b"]


def test_unseekable_recording_stays_in_one_chunk(tmp_path, program):
    pcm_path = save_recording(tmp_path / "a.wav", np.resize(make_motor_sound(), 400 * RATE_HZ))
    adpcm_path = convert_with_ffmpeg(program("ffmpeg"), pcm_path, tmp_path / "b.wav", "-c:a adpcm_ima_wav")

    tables = [
        [{"path": path, "start": index, "end": index + 1} for index in range(400)] for path in (pcm_path, adpcm_path)
    ]

    assert [len(batch.plan_batch(resolve_clips(rows))) for rows in tables] == [7, 1]


@pytest.mark.parametrize(
    ("arguments", "exit_code", "message"),
    [
        pytest.param(["t.csv", "empty.wav"], 1, "failed:", id="one-input-fails"),
        pytest.param(["empty.wav", "-o", "old.csv"], 2, "error:", id="all-inputs-fail"),
        pytest.param(["t.csv", "-o", "./t.csv"], 2, "one of this command's inputs", id="output-is-input"),
        pytest.param(["t.csv", "--frobnicate"], 2, "frobnicate", id="unknown-option"),
        pytest.param(["t.csv", "--steps"], 2, "A classifier model has no table of steps", id="no-steps"),
    ],
)
def test_failure_sets_exit_code_and_preserves_files(archive, cli, tmp_path, arguments, exit_code, message):
    files = {"empty.wav": "", "t.csv": f"path\n{archive[0] / 'in/short0.flac'}\n", "old.csv": "old"}
    for name, text in files.items():
        (tmp_path / name).write_text(text)

    result = cli("predict", archive[0] / "m.ear", *arguments)

    assert result.code == exit_code
    assert message in result.err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files
