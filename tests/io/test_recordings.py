import csv
import json
import struct
import subprocess
import sys

import numpy as np
import pytest
import soundfile
from hypothesis import given
from hypothesis import strategies as st
from scipy.io import wavfile
from scipy.signal import correlate
from sounds import RATE_HZ, convert_with_ffmpeg, make_noise, make_tone, save_recording

from machinear import Audio, InputError, InputWarning, read
from machinear.core import feedback
from machinear.io.recordings import Reader, encode
from machinear.io.recordings.ffmpeg import FfmpegDecoder

PCM_GUID = bytes.fromhex("0100000000001000800000aa00389b71")
TIMESTAMP_GAP = "-af asetpts=PTS+gte(T\\,5)*3/TB"


@pytest.fixture
def transcode(tmp_path, program):
    """Return a function that saves samples through FFmpeg under a file name."""
    return lambda samples, name, options="", rate_hz=RATE_HZ: convert_with_ffmpeg(
        program("ffmpeg"), save_recording(tmp_path / "source.wav", samples, rate_hz), tmp_path / name, options
    )


def make_pcm_wav(data, channel_count, sample_bytes, bits, valid_bits=None, declared_bytes=None):
    """Return a WAV file's bytes. With `valid_bits`, the format is WAVE_FORMAT_EXTENSIBLE."""
    block_bytes = channel_count * sample_bytes
    fields = struct.pack(
        "<HHIIHH", 0xFFFE if valid_bits else 1, channel_count, RATE_HZ, RATE_HZ * block_bytes, block_bytes, bits
    )
    if valid_bits:
        fields += struct.pack("<HHI", 22, valid_bits, 0) + PCM_GUID
    length = struct.pack("<I", len(data) if declared_bytes is None else declared_bytes)
    body = b"WAVEfmt " + struct.pack("<I", len(fields)) + fields + b"data" + length + data
    return b"RIFF" + struct.pack("<I", len(body)) + body


def test_public_test_files_match_reference_decoders(data):
    with open(data / "audio-files/expected.csv") as file:
        expected_rows = list(csv.DictReader(file))
    assert len(expected_rows) > 50
    for row in expected_rows:
        with Reader(data / "audio-files" / row["file"], channel=1) as reader:
            samples = reader.read_samples().astype(float)
        actual = reader.rate_hz, reader.channel_count, len(samples)
        assert actual == (int(row["rate_hz"]), int(row["channels"]), int(row["frames"])), row["file"]
        rms = np.sqrt(np.mean(samples**2))
        assert rms == pytest.approx(float(row["rms_first_channel"]), rel=1e-3, abs=2e-5), row["file"]


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("s24.wav", "-c:a pcm_s24le"),
        ("f64.wav", "-c:a pcm_f64le"),
        ("s64.wav", "-c:a pcm_s64le"),
        ("rf64.wav", "-rf64 always"),
        ("a 10:11:12.flac", ""),
        ("x.aiff", ""),
        ("x.w64", ""),
        ("x.caf", ""),
        ("x.au", ""),
        ("alac.m4a", "-c:a alac"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_lossless_formats_return_exact_samples_from_any_start(transcode, name, options):
    expected = np.rint(make_noise(30) * 32768) / 32768

    with Reader(transcode(expected, name, options)) as reader:
        for start, stop in [(400_001, 400_900), (17, 70_000), (479_000, None)]:
            assert np.array_equal(reader.read_samples(start, stop), expected[start:stop])
        assert reader.count_frames() == len(expected)


@pytest.mark.parametrize("declared_bytes", [None, 0], ids=["finalised", "stale_length"])
@pytest.mark.parametrize(
    ("bits", "valid_bits", "shift", "mask"),
    [
        pytest.param(32, 24, 8, 0xFFFFFFFF, id="extensible_24_in_32"),
        pytest.param(32, 20, 12, 0xFFFFFFFF, id="extensible_20_in_32"),
        pytest.param(24, None, 8, 0xFFFFFFFF, id="plain_left_justified"),
        pytest.param(24, None, 0, 0xFFFFFFFF, id="alsa_sign_extended"),
        pytest.param(24, None, 0, 0x00FFFFFF, id="alsa_zero_extended"),
    ],
)
def test_padded_wav_samples_keep_their_values(tmp_path, bits, valid_bits, shift, mask, declared_bytes):
    expected = np.column_stack([make_noise(), make_noise(seed=1)])
    integers = np.rint(expected * 2 ** ((valid_bits or bits) - 1)).astype(np.int64) << shift & mask
    path = tmp_path / "a.wav"
    path.write_bytes(make_pcm_wav(integers.astype("<u4").tobytes(), 2, 4, bits, valid_bits, declared_bytes))

    assert read(path, channel=2).samples == pytest.approx(expected[:, 1], abs=2e-6)


def test_twelve_bit_wav_keeps_its_values(tmp_path):
    integers = np.rint(make_noise() * 2**11).astype("<i2") << 4
    (tmp_path / "a.wav").write_bytes(make_pcm_wav(integers.tobytes(), 1, 2, 12))

    assert np.array_equal(read(tmp_path / "a.wav").samples * 32768, integers)


@pytest.mark.parametrize("subtype", ["PCM_16", "PCM_24", "FLOAT"])
def test_big_endian_wav_keeps_its_values(tmp_path, subtype):
    soundfile.write(tmp_path / "a.wav", make_noise(), RATE_HZ, subtype, "BIG")

    assert read(tmp_path / "a.wav").samples == pytest.approx(make_noise(), abs=1e-4)


@pytest.mark.parametrize("name", ["a.wav", "a.flac"])
def test_reading_wav_or_flac_does_not_import_ffmpeg(tmp_path, name):
    script = "import machinear, sys; machinear.read(sys.argv[1]); print('av' in sys.modules)"

    output = subprocess.check_output(
        [sys.executable, "-c", script, save_recording(tmp_path / name, make_noise())], text=True
    )

    assert output.strip() == "False"


@pytest.mark.parametrize("format", ["wav", "flac"])
@pytest.mark.parametrize("rate_hz", [100, 48_828, 97_656, 384_000])
def test_encode_round_trips_at_any_rate(tmp_path, format, rate_hz):
    encode(tmp_path / "a.audio", Audio(make_noise(), rate_hz), format)

    audio = read(tmp_path / "a.audio")

    assert audio.rate_hz == rate_hz
    assert audio.samples == pytest.approx(make_noise(), abs=2**-16)


@pytest.mark.parametrize("suffix", ["m4a", "mp3", "ogg", "opus"])
def test_seek_in_lossy_file_is_sample_accurate(transcode, suffix):
    path = transcode(make_noise(26), f"a.{suffix}")
    whole = read(path)

    part = read(path, 23, 24)

    correlation = correlate(whole.samples[22 * whole.rate_hz : 25 * whole.rate_hz], part.samples, "valid")
    assert correlation.argmax() == whole.rate_hz


@pytest.mark.parametrize("declared_bytes", [0, 4000, 0xFFFFFFFF])
@pytest.mark.filterwarnings("error")
def test_wav_with_stale_length_is_read_in_full(tmp_path, declared_bytes):
    content = make_pcm_wav((make_noise(2) * 32768).astype("<i2").tobytes(), 1, 2, 16, declared_bytes=declared_bytes)
    (tmp_path / "a.wav").write_bytes(content[:4] + struct.pack("<I", 36) + content[8:])

    assert read(tmp_path / "a.wav").samples == pytest.approx(make_noise(2), abs=1e-4)
    assert read(tmp_path / "a.wav", 1).samples == pytest.approx(make_noise(2)[RATE_HZ:], abs=1e-4)


def test_chunk_after_data_is_not_decoded(tmp_path):
    path = tmp_path / "a.wav"
    path.write_bytes(make_pcm_wav(bytes(2000), 1, 2, 16) + b"note" + struct.pack("<I", 400) + b"\x7f" * 400)

    assert read(path).samples.tolist() == [0] * 1000


@pytest.mark.parametrize(
    "name", ["a.wav", "a.flac", "a.mp3", "a.aiff", "a.au", "a.w64", "a.m4a", "a.aac", "a.ts", "a.wma"]
)
@pytest.mark.parametrize("fraction", [0.5, 0.9])
def test_truncated_file_is_read_with_a_note(transcode, name, fraction):
    path = transcode(make_noise(20), name, {"a.m4a": "-movflags +faststart", "a.ts": "-c:a aac"}.get(name, ""))
    whole = read(path).samples
    path.write_bytes(path.read_bytes()[: round(path.stat().st_size * fraction)])

    with pytest.warns(InputWarning, match=f"{name} is cut off"):
        part = read(path).samples

    assert len(part) / len(whole) == pytest.approx(fraction, abs=0.03)
    assert np.array_equal(part[:-4096], whole[: len(part) - 4096])


def test_mp4_without_index_is_rejected(transcode):
    path = transcode(make_noise(5), "a.m4a")
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])

    with pytest.raises(InputError, match=r"a\.m4a is cut off before its index"):
        read(path)


@pytest.mark.filterwarnings("error")
def test_concatenated_mp3_is_read_in_full(transcode):
    path = transcode(make_noise(5), "a.mp3")
    path.write_bytes(path.read_bytes() + b"TAG" + bytes(125) + path.read_bytes() * 2)

    assert read(path).duration_s == pytest.approx(15, abs=0.3)


@pytest.mark.filterwarnings("error")
def test_zero_padded_mp3_keeps_its_duration(transcode):
    path = transcode(make_noise(5), "a.mp3")
    path.write_bytes(path.read_bytes() + bytes(50_000))

    assert read(path).duration_s == pytest.approx(5, abs=0.1)


@pytest.mark.parametrize("name", ["a.wav", "a.flac", "a.ogg", "a.opus", "a.ts", "a.wv"])
@pytest.mark.filterwarnings("error")
def test_trailing_zeros_are_ignored(transcode, name):
    path = transcode(make_noise(3), name)
    expected = read(path).samples
    path.write_bytes(path.read_bytes() + bytes(300_000))

    assert np.array_equal(read(path).samples, expected)


@pytest.mark.parametrize("name", ["a.wav", "a.aiff", "a.m4a", "a.wma"])
def test_unreadable_appended_file_is_noted(transcode, name):
    path = transcode(make_noise(3), name)
    path.write_bytes(path.read_bytes() * 2)

    with pytest.warns(InputWarning, match=f"{name} has a second file joined to it"):
        assert read(path).duration_s == pytest.approx(3, abs=0.1)


def test_damaged_mp4_frames_are_noted_and_preserve_later_times(transcode):
    path = transcode(make_noise(6, 32_000), "a.mp4", rate_hz=32_000)
    intact = read(path).samples
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 9000] = bytes(range(100, 250)) * 60
    path.write_bytes(content)

    with pytest.warns(InputWarning, match=r"a\.mp4 is damaged from [23]\.\d+ s"):
        samples = read(path).samples

    assert correlate(intact[128_000:], samples[160_000:176_000], "valid").argmax() == 32_000


def test_damaged_flac_frames_are_noted_and_preserve_later_times(transcode):
    path = transcode(make_noise(10), "a.flac")
    content = bytearray(path.read_bytes())
    content[len(content) // 2 : len(content) // 2 + 500] = bytes(500)
    path.write_bytes(content)

    with pytest.warns(InputWarning, match=r"a\.flac is damaged from 4\.8\d s to 4\.9\d s"):
        samples = read(path).samples

    assert samples[6 * RATE_HZ :] == pytest.approx(make_noise(10)[6 * RATE_HZ :], abs=1e-4)


@given(st.floats(0.05, 0.95), st.integers(1, 9000))
def test_damaged_flac_decodes_as_with_ffmpeg_alone(tmp_path, position, length):
    path = save_recording(tmp_path / "a.flac", make_noise(20))
    content = bytearray(path.read_bytes())
    start = round(position * len(content))
    content[start : start + length] = bytes(length)
    path.write_bytes(content)

    with feedback.use_listener(feedback.Collector()):
        expected = np.concatenate(list(FfmpegDecoder(str(path)).iter_frames(0, None)))
        assert np.array_equal(read(path).samples, expected[:, 0])


@pytest.mark.parametrize(
    ("name", "options", "copy_count", "is_seekable"),
    [
        pytest.param("a.wav", "-c:a adpcm_ima_wav", 1, False, id="ima_adpcm"),
        pytest.param("a.wav", "-c:a adpcm_ms", 1, False, id="ms_adpcm"),
        pytest.param("a.wma", "", 1, False, id="wma"),
        pytest.param("a.ogg", "", 2, False, id="chained_vorbis"),
        pytest.param("a.opus", "-compression_level 0", 2, False, id="chained_opus"),
        pytest.param("a.mp3", "", 2, False, id="concatenated_mp3"),
        pytest.param("a.flac", "", 2, False, id="concatenated_flac"),
        pytest.param("a.m4a", f"-aac_coder fast {TIMESTAMP_GAP}", 1, False, id="aac_with_gap"),
        pytest.param("a.m4a", f"-c:a alac {TIMESTAMP_GAP}", 1, False, id="alac_with_gap"),
        pytest.param("a.mka", f"-c:a flac {TIMESTAMP_GAP}", 1, False, id="matroska_with_gap"),
        pytest.param("a.ogg", TIMESTAMP_GAP, 1, False, id="vorbis_with_gap"),
        pytest.param("a.m4a", "-aac_coder fast", 1, True, id="aac"),
        pytest.param("a.mka", "-c:a flac -ar 44100", 1, True, id="matroska"),
        pytest.param("a.webm", "-compression_level 0", 1, True, id="webm"),
        pytest.param("a.ts", "-c:a mp2 -ar 44100", 1, True, id="mpegts"),
        pytest.param("a.mp3", "-q:a 4", 1, True, id="vbr_mp3"),
    ],
)
def test_partial_read_starts_at_same_sample_as_full_pass(transcode, name, options, copy_count, is_seekable):
    path = transcode(make_noise(26), name, options)
    path.write_bytes(path.read_bytes() * copy_count)
    whole = read(path)
    start_s = 26 * copy_count - 3

    with Reader(path) as reader:
        part = reader.read_samples(start_s * whole.rate_hz, (start_s + 1) * whole.rate_hz)
        assert reader.is_seekable == is_seekable

    assert whole.duration_s == pytest.approx(26 * copy_count, abs=0.3)
    assert correlate(whole.samples[(start_s - 5) * whole.rate_hz :], part, "valid").argmax() == 5 * whole.rate_hz


def test_invalid_files_are_reported_and_others_are_processed(cli, tmp_path):
    save_recording(tmp_path / "in/good.wav", make_tone(440))
    (tmp_path / "in/empty.wav").touch()
    (tmp_path / "in/text.mp3").write_text("not sound " * 100)
    wavfile.write(tmp_path / "in/nan.wav", RATE_HZ, np.full(RATE_HZ, np.nan, np.float32))

    result = cli("info", "in", "--json")

    assert result.code == 1
    assert [description["path"] for description in json.loads(result.out)] == [str(tmp_path / "in/good.wav")]
    for message in ("empty.wav is empty", "text.mp3 is damaged", "nan.wav holds values that are not sound"):
        assert message in result.err


def test_tag_that_is_not_utf8_is_tolerated(tmp_path):
    tag_chunk = b"LIST" + struct.pack("<I", 16) + b"INFOINAM" + struct.pack("<I", 4) + b"\xe9t\xe9\0"
    content = make_pcm_wav(bytes(2000), 1, 2, 16) + tag_chunk
    (tmp_path / "a.wav").write_bytes(content[:4] + struct.pack("<I", len(content) - 8) + content[8:])

    with Reader(tmp_path / "a.wav") as reader:
        assert len(reader.read_samples()) == 1000
        assert reader.tags["title"][1] == "t"


def test_playlist_cannot_open_another_file(tmp_path):
    save_recording(tmp_path / "other.wav", make_tone(440))
    (tmp_path / "list.mp3").write_text("ffconcat version 1.0\nfile other.wav\n")

    with pytest.raises(InputError, match="not a recording"):
        read(tmp_path / "list.mp3")


@given(st.lists(st.tuples(st.integers(0, 700_000), st.integers(1, 300_000)), max_size=4))
def test_array_ranges_in_any_order_match_slices(ranges):
    samples = np.arange(600_000, dtype=np.float32)
    reader = Reader(Audio(samples, RATE_HZ))

    for start, length in ranges:
        assert np.array_equal(reader.read_samples(start, start + length), samples[start : start + length])


def test_info_measures_clipping_and_silence(cli, tmp_path):
    save_recording(
        tmp_path / "a.wav",
        np.r_[make_noise(3, 48_000), np.zeros(48_000), make_tone(50, 1, 48_000, level=np.sqrt(2))],
        48_000,
    )

    [description] = json.loads(cli("info", "a.wav", "--json").out)

    assert [description[key] for key in ("rate_hz", "channels", "duration_s", "bandwidth_hz")] == [48_000, 1, 5, 24_000]
    assert description["silent"] == pytest.approx(0.2, abs=0.01)
    assert description["clipped"] == pytest.approx(0.1, abs=0.005)  # A sine of amplitude √2 exceeds 1 half the time.


def test_info_measures_bandwidth_of_upsampled_file(cli, transcode):
    transcode(make_noise(2), "up.wav", "-ar 48000")

    assert json.loads(cli("info", "up.wav", "--json").out)[0]["bandwidth_hz"] == pytest.approx(8000, abs=700)
    assert "nothing above" in cli("info", "up.wav").out
