"""Spectrogram tiles, excerpts and uploads."""

import io
import struct
import subprocess
import wave
from pathlib import Path

import numpy as np
import pytest
from served import encode_wav, list_visible_files, simulate_shift, start_client
from sounds import convert_with_ffmpeg, make_noise

import machinear
from machinear.io.acquisition import acquisition
from machinear.io.recordings import encode

pytestmark = pytest.mark.server
RATE_HZ = 48_000
BIN_HZ = 47  # The spacing of a tile's bins at this rate.
SHORT_WAV = encode_wav(simulate_shift(4)[0])


def make_tone(hz, duration_s, amplitude=0.2):
    return amplitude * np.sin(2 * np.pi * hz * np.arange(round(duration_s * RATE_HZ)) / RATE_HZ)


def fetch_tile(client, name, level, index=0, **query):
    """Return a tile's levels in dB, the frequency of each bin, and the time at the centre of each column."""
    info = client.get(f"/recordings/{name}").json()
    response = client.get(f"/tiles/{name}", params={"level": level, "index": index} | query)
    assert response.status_code == 200, response.text
    levels_db = -info["db_per_step"] * np.frombuffer(response.content, np.uint8).reshape(-1, info["window"] // 2)
    hz = np.arange(1, info["window"] // 2 + 1) * info["rate_hz"] / info["window"]
    times_s = (index * info["columns"] + np.arange(len(levels_db)) + 0.5) * 2**level / info["rate_hz"]
    return levels_db, hz, times_s


def fetch_excerpt(client, name, start_s, end_s, gain_db):
    response = client.get(f"/sound/{name}", params={"start": start_s, "end": end_s, "gain_db": gain_db})
    with wave.open(io.BytesIO(response.content)) as file:
        return np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768


@pytest.mark.parametrize(
    "encoding", ["wav", "wav -c:a pcm_s24le", "wav -c:a pcm_f32le", "aiff", "flac", "m4a", "mp3", "webm"]
)
def test_tiles_show_time_frequency_and_level_of_a_tone(client, tmp_path, program, encoding):
    samples = np.r_[make_tone(1000, 3), make_tone(6000, 2), make_tone(1000, 3)]
    encode(tmp_path / "source.wav", machinear.Audio(np.c_[0 * samples, samples], RATE_HZ))
    suffix, *options = encoding.split()
    name = f"copy.{suffix}"
    subprocess.run([program("ffmpeg"), "-v", "error", "-i", "source.wav", *options, name], cwd=tmp_path, check=True)
    info = client.get(f"/recordings/{name}").json()
    assert info["duration_s"] == pytest.approx(8, abs=0.03)
    assert info["channel"] == 2
    assert info["whole_level"] == 12
    for level, index in ((7, 4), (11, 0), (13, 0), (15, 0)):
        levels_db, hz, times_s = fetch_tile(client, name, level, index)
        is_steady = (abs(times_s[:, None] - [0, 3, 5, 8]).min(axis=1) > 0.05) & (times_s < 8)
        expected_hz = np.where(abs(times_s - 4) < 1, 6000, 1000)
        assert hz[levels_db.argmax(axis=1)][is_steady] == pytest.approx(expected_hz[is_steady], abs=BIN_HZ)
        power_db = 10 * np.log10((10 ** (levels_db / 10)).sum(axis=1))
        assert power_db[is_steady] == pytest.approx(10 * np.log10(0.2**2 / 2), abs=1)
    assert fetch_tile(client, name, 13, channel=1)[0].max() < -70


def test_tile_of_eight_hours_reads_a_small_fraction_of_the_file(client, tmp_path):
    counters = Path("/proc/self/io")
    if not counters.exists():
        pytest.skip("this system does not count the bytes that a process reads")
    size_bytes = 8 * 3600 * RATE_HZ * 2
    tone_centre_s = 7 * 3600 + 50
    with open(tmp_path / "shift.wav", "wb") as file:
        file.write(struct.pack("<4sI4s4sI", b"RIFF", size_bytes + 36, b"WAVE", b"fmt ", 16))
        file.write(struct.pack("<HHIIHH4sI", 1, 1, RATE_HZ, 2 * RATE_HZ, 2, 16, b"data", size_bytes))
        file.seek(44 + 7 * 3600 * RATE_HZ * 2)
        file.write((make_tone(6000, 100) * 32767).astype("<i2").tobytes())
        file.truncate(44 + size_bytes)

    def count_bytes_read():
        return int(counters.read_text().split()[1])

    for level in range(6, 24):
        initial_bytes = count_bytes_read()
        levels_db, _, times_s = fetch_tile(client, "shift.wav", level, tone_centre_s * RATE_HZ >> level + 8)
        assert count_bytes_read() - initial_bytes < size_bytes / 200
        distances_s = abs(times_s - tone_centre_s)
        is_steady = abs(distances_s - 50) > 0.1
        assert np.array_equal((levels_db.max(axis=1) > -30)[is_steady], (distances_s < 50)[is_steady])
    assert client.get("/recordings/shift.wav").json()["duration_s"] == 8 * 3600


def test_adjacent_excerpts_equal_the_recording(client, tmp_path):
    encode(tmp_path / "take.flac", simulate_shift(6)[0], "flac")
    parts = [fetch_excerpt(client, "take.flac", *span, gain_db=0) for span in ((1.2345, 3.2345), (3.2345, 9))]
    assert np.array_equal(np.concatenate(parts), machinear.read(tmp_path / "take.flac", 1.2345).samples)


@pytest.mark.parametrize(
    ("start_s", "end_s", "message"),
    [(0, 61, "up to 60 s"), (7, 8, "no sound"), (0, "nan", "query.end")],
    ids=["too long", "past the end", "not a number"],
)
def test_invalid_excerpt_is_refused(client, tmp_path, start_s, end_s, message):
    (tmp_path / "take.wav").write_bytes(SHORT_WAV)
    assert message in client.get("/sound/take.wav", params={"start": start_s, "end": end_s}).json()["detail"]


def test_long_mp3_without_a_length_header_is_served_to_its_end(client, tmp_path, program, monkeypatch):
    monkeypatch.setattr("machinear.web.workspace.audio._MAX_DECODED_BYTES", 0)
    # FFmpeg estimates the length from the first frames, which are the largest here.
    encode(tmp_path / ".source.wav", machinear.Audio(np.r_[make_noise(5, RATE_HZ), make_tone(6000, 35)], RATE_HZ))
    convert_with_ffmpeg(program("ffmpeg"), tmp_path / ".source.wav", tmp_path / "take.mp3", "-q:a 2 -write_xing 0")
    assert client.get("/recordings/take.mp3").json()["duration_s"] == pytest.approx(40, abs=0.1)
    levels_db, hz, times_s = fetch_tile(client, "take.mp3", 13)
    assert hz[levels_db.argmax(axis=1)][(times_s > 6) & (times_s < 39.9)] == pytest.approx(6000, abs=BIN_HZ)
    assert client.get("/sound/take.mp3", params={"start": 39, "end": 40}).status_code == 200


def test_amplified_excerpts_are_limited_and_continuous(client, tmp_path):
    burst = np.r_[make_tone(0, 1.97), make_tone(900, 0.05, 0.9), make_tone(0, 1.98)]
    encode(tmp_path / "take.wav", machinear.Audio(make_noise(4, RATE_HZ, level=0.001) + burst, RATE_HZ))
    whole, first, second = (
        fetch_excerpt(client, "take.wav", *span, gain_db=40) for span in ((0, 4), (0, 1.9), (1.9, 4))
    )
    assert abs(whole).max() <= 0.501
    assert whole[:RATE_HZ].std() == pytest.approx(0.1, rel=0.05)
    assert np.r_[first, second] == pytest.approx(whole, abs=1e-4)


def test_logger_file_without_a_rate_is_refused(client, tmp_path):
    np.savez(tmp_path / "rig.npz", drive=make_tone(1000, 2))
    detail = client.get("/recordings/rig.npz").json()["detail"]
    assert "does not state its sample rate" in detail
    assert "--" not in detail


def test_logger_signals_are_served_by_name_at_the_server_rate(tmp_path):
    np.savez(tmp_path / "rig.npz", drive=3000 * make_tone(1000, 2), fan=1000 * make_tone(6000, 2))
    with acquisition(rate_hz=RATE_HZ), start_client(tmp_path) as client:
        assert client.get("/recordings/rig.npz").json()["channel_names"] == ["drive", "fan"]
        for level, channel, expected_hz in ((10, 1, 1000), (14, 2, 6000)):
            levels_db, hz, _ = fetch_tile(client, "rig.npz", level, channel=channel)
            assert hz[levels_db.argmax(axis=1)] == pytest.approx(expected_hz, abs=BIN_HZ)


def test_logger_burst_above_the_estimated_full_scale_is_limited(client, tmp_path):
    samples = np.sin(np.arange(3 * 8000)) * np.repeat([0.2, 0.2, 50], 8000)
    np.savez(tmp_path / "rig.npz", vibration=samples, sample_rate=8000)
    assert abs(fetch_excerpt(client, "rig.npz", 0, 3, gain_db=0)[-8000:]).max() == pytest.approx(0.5, abs=0.02)


def test_upload_does_not_replace_a_recording(client, tmp_path):
    url = "/recordings/line 1/Prüfung %231.wav"
    assert client.post(url, content=SHORT_WAV).json()["path"] == "line 1/Prüfung #1.wav"
    info = client.post(url, content=encode_wav(simulate_shift(6)[0])).json()
    assert info["path"] == "line 1/Prüfung #1 (2).wav"
    assert info["duration_s"] == 6
    assert (tmp_path / "line 1" / "Prüfung #1.wav").read_bytes() == SHORT_WAV


@pytest.mark.parametrize("side_file", ["old.txt", "old.wav.proposals.csv"])
def test_upload_does_not_inherit_side_files(client, tmp_path, side_file):
    (tmp_path / side_file).write_text("0\t1\tpress\n")
    assert client.post("/recordings/old.wav", content=SHORT_WAV).json()["path"] == "old (2).wav"


@pytest.mark.parametrize(
    ("name", "options"), [("memo.m4a", "-f ipod"), ("browser.webm", "-f webm -live 1")], ids=["m4a", "webm"]
)
def test_phone_recording_is_accepted(client, tmp_path, program, name, options):
    command = [program("ffmpeg"), "-v", "error", "-i", "-", *options.split(), tmp_path / ".encoded"]
    subprocess.run(command, input=SHORT_WAV, check=True)
    info = client.post(f"/recordings/{name}", content=(tmp_path / ".encoded").read_bytes()).json()
    assert info["duration_s"] == pytest.approx(4, abs=0.15)
    assert list_visible_files(tmp_path) == [name]


@pytest.mark.parametrize(
    ("name", "body", "message"),
    [
        pytest.param("a.wav", {"content": b""}, "a.wav is empty", id="empty"),
        pytest.param("a.wav", {"content": b"text" * 100}, "a.wav is damaged or is not a recording", id="not audio"),
        pytest.param("a.docx", {"content": SHORT_WAV}, "not named like a recording", id="suffix"),
        pytest.param("a.wav", {"files": {"file": SHORT_WAV}}, "--data-binary", id="form"),
    ],
)
def test_invalid_upload_is_refused_and_leaves_no_file(client, tmp_path, name, body, message):
    assert message in client.post(f"/recordings/{name}", **body).json()["detail"]
    assert not list(tmp_path.iterdir())
