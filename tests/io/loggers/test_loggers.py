import json

import h5py
import numpy as np
import pytest
from nptdms import ChannelObject, TdmsWriter
from scipy.io import loadmat, savemat, wavfile
from sounds import make_motor_sound, make_noise, make_tone, save_recording

from machinear import InputError, InputWarning, read
from machinear.core import feedback
from machinear.io.clips import find_recordings, resolve_clips
from machinear.io.recordings import Reader
from machinear.io.timestamps import find_recording_time

RATE_HZ = 12_800
X, Y = (np.round(make_noise(0.25, RATE_HZ, 3.0, seed).astype(float), 4) for seed in (1, 2))
T = np.arange(len(X)) / RATE_HZ
BYTES = np.random.default_rng(0).integers(0, 256, 2000).astype(np.uint8)


def write_columns(path, *columns, header="", delimiter=",", fmt="%.7f", edit=str, encoding="utf-8"):
    np.savetxt(path, np.column_stack(columns), fmt, delimiter, header=header, comments="", encoding="utf-8")
    path.write_text(edit(path.read_text("utf-8")), encoding=encoding)


def write_matlab_73(path):
    with h5py.File(path, "w", userblock_size=512) as file:
        file.update({"rig/x": X[None], "rig/y": Y[None], "rig/Fs": [[float(RATE_HZ)]]})
        file["note"] = np.full((100, 1), 65, np.uint16)
        file["note"].attrs["MATLAB_class"] = np.bytes_("char")
    with open(path, "r+b") as file:
        file.write(b"MATLAB 7.3 MAT-file")


def write_hdf5(path, datasets, attributes=None):
    with h5py.File(path, "w") as file:
        file.update(datasets)
        for name, values in (attributes or {}).items():
            file[name].attrs.update(values)


def write_tdms(path, **properties_by_channel):
    """Write `X` as channel x and `Y` as channel y, in two segments."""
    with TdmsWriter(path) as writer:
        for part in (slice(1000), slice(1000, None)):
            channels = properties_by_channel.items()
            writer.write_segment([ChannelObject("Rig", name, {"x": X, "y": Y}[name][part], p) for name, p in channels])


def write_lvm(path, segment_count=1, x_columns="One", delta_x="7.812500E-5", restarts=False, edit=str):
    lines = ["LabVIEW Measurement\t", "Separator\tTab", f"X_Columns\t{x_columns}", "***End_of_Header***\t"]
    headings = "X_Value\tx\tX_Value\ty" if x_columns == "Multi" else "X_Value\tx\ty"
    for indices in np.array_split(np.arange(len(Y)), segment_count):
        fields = {"Samples": len(indices), "Date": "2025/03/31", "Time": "14:05:00.5", "Delta_X": delta_x}
        lines += ["\t", "Channels\t2\t", *(f"{key}\t{value}\t{value}\t{value}" for key, value in fields.items())]
        lines += ["***End_of_Header***\t\t", f"{headings}\tComment"]
        for index in indices:
            time = "" if x_columns == "No" else f"{T[index - indices[0] * restarts]:.6f}"
            cells = [time, X[index], time, Y[index]] if x_columns == "Multi" else [time, X[index], Y[index]]
            lines.append("\t".join(map(str, cells)))
    path.write_text(edit("\r\n".join(lines) + "\r\n"))


def write_timestamped(path):
    times = np.datetime64("2025-03-31T23:59:59.9") + (T * 1e6).astype("timedelta64[us]")
    path.write_text("Timestamp,y\n" + "".join(f"{time},{value}\n" for time, value in zip(times, Y)))


def use_decimal_commas(text):
    return text.replace(".", ",")


TIMING = {"wf_increment": 1 / RATE_HZ}
# Each file holds `Y` at `RATE_HZ`. The values are its writer, the channel, and the rate if the file has none.
FILES = {
    "plain.mat": (lambda p: savemat(p, {"x": X, "y": Y[:, None], "fs": RATE_HZ}), "y", None),
    "struct.mat": (lambda p: savemat(p, {"rig": {"gs": Y, "rate": 25, "sr": RATE_HZ}, "BPFO": 81.1}), None, None),
    "timed.mat": (lambda p: savemat(p, {"t": T, "acc": Y, "rpm": 1500 + X}, do_compression=True), None, None),
    "matrix.mat": (lambda p: savemat(p, {"data": np.stack([X, Y])}), 2, RATE_HZ),
    "cells.mat": (lambda p: savemat(p, {"Y": [{"Name": "f", "Data": X}, {"Name": "vib", "Data": Y}]}), "vib", RATE_HZ),
    "rate_per_signal.mat": (lambda p: savemat(p, {"x": X, "x_fs": 1000, "y": Y, "y_fs": RATE_HZ}), "y", None),
    "time_unit.mat": (lambda p: savemat(p, {"y": Y, "dt": 1000 / RATE_HZ, "time_unit": "ms"}), None, None),
    "other_members.mat": (
        lambda p: savemat(p, {"y": Y, "fs": RATE_HZ, "fft": X + 1j, "mask": X > 0, "image": np.ones((200, 300))}),
        None,
        None,
    ),
    "version_73.mat": (write_matlab_73, "Y", None),
    "attribute.h5": (lambda p: write_hdf5(p, {"data": np.c_[X, Y]}, {"data": {"sampling_rate": RATE_HZ}}), 2, None),
    "time_unit.h5": (lambda p: write_hdf5(p, {"t": T * 1e6, "y": Y}, {"t": {"units": "us"}}), None, None),
    "rate_unit.h5": (lambda p: write_hdf5(p, {"fs": 12.8, "y": Y}, {"fs": {"units": "kHz"}}), None, None),
    "rate_per_group.h5": (lambda p: write_hdf5(p, {"a/x": X, "a/t": T * 4, "b/y": Y, "b/t": T}), "y", None),
    "settings_group.h5": (lambda p: write_hdf5(p, {"data/y": Y, "setup/fs": RATE_HZ, "photo": BYTES}), None, None),
    "plain.tdms": (lambda p: write_tdms(p, x={"wf_increment": 1e-3}, y=TIMING), "y", None),
    "time_unit.tdms": (
        lambda p: write_tdms(p, y={"wf_increment": 1000 / RATE_HZ, "wf_xunit_string": "ms"}),
        None,
        None,
    ),
    "spectrum.tdms": (lambda p: write_tdms(p, x={"wf_increment": 1e-3, "wf_xunit_string": "Hz"}, y=TIMING), None, None),
    "vector.npy": (lambda p: np.save(p, Y), None, RATE_HZ),
    "big_endian.npy": (lambda p: np.save(p, np.stack([X, Y]).astype(">f8")), 2, RATE_HZ),
    "plain.npz": (lambda p: np.savez(p, signal=Y, sample_rate=RATE_HZ), None, None),
    "pickled_member.npz": (lambda p: np.savez(p, signal=Y, fs=RATE_HZ, settings={"gain": 2}), None, None),
    "segments.lvm": (lambda p: write_lvm(p, 4), "y", None),
    "restarting_times.lvm": (lambda p: write_lvm(p, 4, delta_x="0.000078", restarts=True), "y", None),
    "rounded_interval.lvm": (lambda p: write_lvm(p, delta_x="0.00008"), "y", None),
    "no_time_column.lvm": (lambda p: write_lvm(p, 2, "No", edit=use_decimal_commas), "y", None),
    "time_per_channel.lvm": (lambda p: write_lvm(p, 2, "Multi", edit=lambda text: text.replace("\t", ",")), "y", None),
    "bare.txt": (lambda p: write_columns(p, Y), None, RATE_HZ),
    "one_heading.csv": (lambda p: write_columns(p, Y, header="Acceleration (g)"), None, RATE_HZ),
    "timed.csv": (lambda p: write_columns(p, T, X, Y, header="Time (s),acc_x,acc_y", fmt="%.5f"), "acc_y", None),
    "unit_row.csv": (lambda p: write_columns(p, T * 1000, Y, header="time,y\nms,m/s²", encoding="cp1252"), None, None),
    "minutes.csv": (lambda p: write_columns(p, T / 60, Y, header="time [min],y", fmt="%.12f"), None, None),
    "unit_suffix.csv": (lambda p: write_columns(p, T * 1000, Y, header="elapsed_ms,y"), None, None),
    "unit_setting.csv": (lambda p: write_columns(p, T * 1000, Y, header="Time unit: ms\nt,y"), None, None),
    "decimated.csv": (lambda p: write_columns(p, T, Y, header="fs: 25600 Hz\nDecimation: 2\nt,y"), None, None),
    "full_scale.csv": (lambda p: write_columns(p, T, Y, header="FS: 200\ntime (s),y"), None, None),
    "wrapping_time.csv": (lambda p: write_columns(p, T % 0.1, Y, header="time (s),y"), None, RATE_HZ),
    "counter.csv": (lambda p: write_columns(p, np.arange(len(Y)), X, Y, header=",0,1", fmt="%.9g"), 1, RATE_HZ),
    "unnamed.tsv": (lambda p: write_columns(p, T, X, Y, delimiter="\t", encoding="utf-16"), 3, None),
    "german.csv": (
        lambda p: write_columns(p, T, Y, header="Zeit;y", delimiter=";", edit=use_decimal_commas),
        None,
        None,
    ),
    "german_bare.csv": (lambda p: write_columns(p, Y, edit=use_decimal_commas), None, RATE_HZ),
    "shift_jis.csv": (lambda p: write_columns(p, T, Y, header="時間、秒,加速度", encoding="shift_jis"), None, None),
    "spaced.dat": (
        lambda p: write_columns(p, X, Y, header="# fs = 12.8 kHz\n# x [g] y [g]", delimiter="  "),
        "y",
        None,
    ),
    "titled.csv": (lambda p: write_columns(p, X, Y, header="Rig 4\nSample rate,12800\nGain,10\n\nx,y"), "y", None),
    "footer.csv": (
        lambda p: write_columns(p, X, Y, edit=lambda text: text.replace("\n", ",\r\n") + "End\n"),
        2,
        RATE_HZ,
    ),
    "truncated.csv": (
        lambda p: write_columns(p, X, Y, header='"x","y"', edit=lambda text: text + "0.12"),
        "y",
        RATE_HZ,
    ),
    "one_row.csv": (lambda p: np.savetxt(p, Y[None], "%.4f", ","), None, RATE_HZ),
    "timestamped.csv": (write_timestamped, None, None),
}
# The values are the writer, the channel, and the expected message.
AMBIGUOUS_FILES = {
    "signals.mat": (lambda p: savemat(p, {"DE": X, "FE": Y, "X1RPM": 1797}), None, "DE, FE.*--channel.*--rate"),
    "partial_name.mat": (lambda p: savemat(p, {"DE_time": X, "FE_time": Y}), "time", "could be DE_time or FE_time"),
    "missing_name.mat": (lambda p: savemat(p, {"DE": X, "FE": Y}), "BA", "no channel 'BA'. Its channels are DE, FE"),
    "no_rate.mat": (lambda p: savemat(p, {"DE": X, "FE": Y}), 2, "does not state its sample rate"),
    "two_rates.mat": (
        lambda p: savemat(p, {"y": Y, "fs": 12_000, "SampleRate": 48_000}),
        None,
        r"12000 Hz \(fs\) or 48000 Hz \(SampleRate\)",
    ),
    "shaft_rate.mat": (lambda p: savemat(p, {"y": Y, "rate": 1500}), None, r"may be 1500 Hz \(rate\)"),
    "rate_and_times.mat": (lambda p: savemat(p, {"y": Y, "t": T, "fs": 25_600}), None, "12800 Hz .* or 25600 Hz"),
    "other_group.h5": (lambda p: write_hdf5(p, {"a/x": X, "a/fs": 1000, "b/y": Y}), "y", "does not state"),
    "no_unit.csv": (lambda p: write_columns(p, T * 1000, Y), None, "12800 Hz .*milliseconds"),
    "unknown_unit.csv": (lambda p: write_columns(p, T, Y, header="time (rev),y"), None, "ambiguous"),
    "uneven.csv": (lambda p: write_columns(p, T + (T > 0.1), Y, header="time,y"), None, "uneven"),
    "rate_and_times.csv": (lambda p: write_columns(p, T, Y, header="fs: 25600\nt,y"), None, "12800 Hz .* or 25600 Hz"),
    "rate_per_column.csv": (lambda p: write_columns(p, X, Y, header="fs,1000,12800\nx,y"), "y", "1000 Hz .* or 12800"),
    "decimated.csv": (lambda p: write_columns(p, Y, header="fs: 25600\nDecimation: 2\ny"), None, "before decimation"),
    "rounded.lvm": (lambda p: write_lvm(p, x_columns="No", delta_x="0.000078"), "y", "Delta_X, which is rounded"),
    "changing_rate.lvm": (
        lambda p: write_lvm(p, 2, edit=lambda text: text.replace("7.812500E-5", "0.001", 3)),
        "y",
        "Delta_X differs from that of the first segment",
    ),
}


@pytest.mark.parametrize("name", FILES)
@pytest.mark.filterwarnings("error")
def test_logger_file_gives_its_samples_and_rate(tmp_path, name):
    write_file, channel, rate_hz = FILES[name]
    path = tmp_path / name
    write_file(path)

    whole = read(path, channel=channel, rate_hz=rate_hz)
    part = read(path, 0.1, 0.2, channel=channel, rate_hz=rate_hz)

    assert whole.rate_hz == RATE_HZ
    assert np.array_equal(whole.samples, Y.astype(np.float32))
    assert np.array_equal(part.samples, whole.samples[1280:2560])
    assert find_recordings(tmp_path) == [clip.path for clip in resolve_clips(path)] == [str(path)]


@pytest.mark.parametrize("name", FILES)
def test_corrupted_logger_file_is_read_or_rejected_by_name(tmp_path, name):
    write_file, channel, rate_hz = FILES[name]
    path = tmp_path / name
    write_file(path)
    content = path.read_bytes()

    for corrupted in (b"", content[:100], content[: len(content) // 2], content[:300] + bytes(200) + content[500:]):
        path.write_bytes(corrupted)
        try:
            with feedback.use_listener(feedback.Collector()):
                assert np.isfinite(read(path, channel=channel, rate_hz=rate_hz).samples).all()
        except InputError as error:
            assert name in str(error)  # noqa: PT017


@pytest.mark.parametrize("name", AMBIGUOUS_FILES)
def test_ambiguous_logger_file_is_rejected_with_candidates(tmp_path, name):
    write_file, channel, message = AMBIGUOUS_FILES[name]
    write_file(tmp_path / name)

    with pytest.raises(InputError, match=message):
        read(tmp_path / name, channel=channel)


@pytest.mark.parametrize(
    ("name", "rate_hz"), [("two_rates.mat", 48_000), ("rate_and_times.csv", RATE_HZ), ("rounded.lvm", RATE_HZ)]
)
def test_given_rate_resolves_ambiguity(tmp_path, name, rate_hz):
    write_file, channel, _ = AMBIGUOUS_FILES[name]
    write_file(tmp_path / name)

    assert read(tmp_path / name, channel=channel, rate_hz=rate_hz).rate_hz == rate_hz


def test_given_rate_must_match_one_of_conflicting_rates(tmp_path):
    write_columns(tmp_path / "a.csv", T, Y, header="fs: 25600\nt,y")

    with pytest.raises(InputError, match="ambiguous sample rate"):
        read(tmp_path / "a.csv", rate_hz=8000)


def test_stored_rate_takes_precedence_over_given_rate(tmp_path):
    savemat(tmp_path / "a.mat", {"y": Y, "fs": RATE_HZ})

    with pytest.warns(InputWarning, match="states its own rate, 12800 Hz"):
        assert read(tmp_path / "a.mat", rate_hz=8000).rate_hz == RATE_HZ


def test_given_rate_takes_precedence_over_text_header(tmp_path):
    write_columns(tmp_path / "a.csv", Y, header="Sample rate: 25600 Hz\ny")

    with pytest.warns(InputWarning, match="gives 25600 Hz"):
        assert read(tmp_path / "a.csv", rate_hz=RATE_HZ).rate_hz == RATE_HZ


def test_matlab_object_store_is_not_a_signal(tmp_path):
    # SciPy does not write a name that starts with an underscore, so it is patched in.
    savemat(tmp_path / "a.mat", {"fs": RATE_HZ, "xxfunction_workspace__": BYTES})
    (tmp_path / "a.mat").write_bytes((tmp_path / "a.mat").read_bytes().replace(b"xxfunction", b"__function"))

    with pytest.raises(InputError, match=r"holds no signal.*timetables"):
        read(tmp_path / "a.mat")


def load_reference_samples(path):
    if path.suffix == ".csv":
        return np.loadtxt(path, delimiter=";" if ";" in path.read_text() else ",")[:, 5]
    variables = loadmat(path, simplify_cells=True)
    return (
        variables["bearing"]["gs"] if "bearing" in variables else variables.get("Data", variables.get("X105_FE_time"))
    )


@pytest.mark.parametrize(
    ("name", "rate_hz", "options"),
    [
        ("cwru/IR007_0.mat", 12_000, "--channel FE --rate 12000"),
        ("mfpt/OuterRaceFault_vload_6.mat", 48_828, ""),
        ("uestc/O_1200_2.mat", 20_000, ""),
        ("femto/Bearing1_1/acc_00002.csv", 25_600, "--channel 6"),
        ("femto/Bearing1_4/acc_00001.csv", 25_600, "--channel 6"),
    ],
)
def test_real_logger_file_matches_its_samples_saved_as_wav(cli, data, tmp_path, name, rate_hz, options):
    path = data / "logger-files" / name
    wavfile.write(tmp_path / "a.wav", rate_hz, load_reference_samples(path).astype(np.float32))

    [actual] = json.loads(cli("info", path, *options.split(), "--json").out)
    [expected] = json.loads(cli("info", "a.wav", "--json").out)

    keys = expected.keys() - {"path", "format", "codec", "channels"}
    assert {key: actual[key] for key in keys} == {key: expected[key] for key in keys}
    assert (actual["clipped"], actual["silent"]) == (0, 0)


def test_invalid_line_is_reported_by_number(tmp_path):
    path = tmp_path / "a.csv"
    write_columns(path, X, Y, header="x,y")
    lines = path.read_text().split("\n")
    path.write_text("\n".join([*lines[:3000], "0.5,", *lines[3000:]]))

    with pytest.raises(InputError, match=r"a\.csv, line 3001"):
        read(path, channel="x", rate_hz=RATE_HZ)


def test_pickle_in_numpy_file_is_not_loaded(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{"y": Y}], object))

    with pytest.raises(InputError, match="not a recording"):
        read(tmp_path / "a.npy", rate_hz=RATE_HZ)


def test_directory_scan_skips_tables_labels_and_slow_logs(tmp_path):
    write_columns(tmp_path / "acc.csv", T, Y, header="time,y")
    write_columns(tmp_path / "acc.txt", T * 1000, T * 1000 + 0.01, np.arange(len(T)) % 3, delimiter="\t")
    write_columns(tmp_path / "log.csv", T * RATE_HZ * 0.5, X, header="time (s),current")
    (tmp_path / "rows.csv").write_text("path,start\n" + "acc.csv,0\n" * 200)
    (tmp_path / "notes.txt").write_text("Bearing 2 changed at 14:05.\n" * 200)

    assert find_recordings(tmp_path) == [str(tmp_path / "acc.csv")]


def test_directory_scan_beside_media_requires_rate_and_distinct_stem(tmp_path):
    write_columns(tmp_path / "acc.csv", T, Y, header="time,y")
    save_recording(tmp_path / "acc.wav", make_noise())
    np.save(tmp_path / "features.npy", X)

    assert find_recordings(tmp_path) == [str(tmp_path / "acc.wav")]


def test_directory_scan_skips_real_temperature_logs(data):
    assert len(resolve_clips(data / "logger-files/femto", 25_600)) == 6


@pytest.mark.parametrize("scale", [1e-6, 40])
def test_physical_units_are_neither_silence_nor_clipping(cli, tmp_path, scale):
    np.save(tmp_path / "healthy.npy", make_motor_sound("healthy", 20, 0, 8000) * scale)
    np.save(tmp_path / "later.npy", make_motor_sound("healthy", 4, 1, 8000) * scale)
    np.save(tmp_path / "worn.npy", make_motor_sound("bearing", 4, 2, 8000) * scale)

    [description] = json.loads(cli("info", "healthy.npy", "--rate", 8000, "--json").out)
    training = cli("train", "detector", "healthy.npy", "--rate", 8000, "-o", "m.ear")
    rows = json.loads(cli("predict", "m.ear", "later.npy", "worn.npy", "--rate", 8000, "--json").out)

    assert (description["faults"], training.code) == ([], 0)
    assert "full scale" not in cli("info", "healthy.npy", "--rate", 8000).out
    assert "clipped" not in training.err
    assert [row["label"] for row in rows[4:]] == ["anomalous"] * 4
    assert [row["label"] for row in rows[:4]].count("normal") >= 3


def test_axis_resting_near_one_g_is_not_clipped(cli, tmp_path):
    write_columns(tmp_path / "z.csv", np.minimum(0.99 + make_noise(1, RATE_HZ, 0.003), 1), fmt="%.3f")

    assert json.loads(cli("info", "z.csv", "--rate", RATE_HZ, "--json").out)[0]["faults"] == []


@pytest.mark.parametrize(("dtype", "scale"), [("int32", 1), ("int16", 32768)], ids=["adc_counts", "pcm"])
def test_integer_scale_depends_on_width(tmp_path, dtype, scale):
    counts = np.rint(make_tone(440, level=2000))
    np.save(tmp_path / "a.npy", counts.astype(dtype))

    assert np.array_equal(read(tmp_path / "a.npy", rate_hz=RATE_HZ).samples * scale, counts)


def read_start_time(path, channel=None):
    with Reader(path, channel) as reader:
        return find_recording_time(reader.name, reader.tags)


def test_tdms_start_time_is_per_channel(tmp_path):
    start = TIMING | {"wf_start_time": np.datetime64("2025-03-31T14:05:00")}
    write_tdms(tmp_path / "a.tdms", x=start, y=start | {"wf_start_offset": 90.0})

    assert read_start_time(tmp_path / "a.tdms", "x").isoformat() == "2025-03-31T14:05:00+00:00"
    assert read_start_time(tmp_path / "a.tdms", "y").isoformat() == "2025-03-31T14:06:30+00:00"


@pytest.mark.parametrize(("name", "expected"), [("timestamped.csv", "31 23:59:59"), ("segments.lvm", "31 14:05:00")])
def test_text_file_gives_its_local_start_time(tmp_path, name, expected):
    write_file, channel, _ = FILES[name]
    write_file(tmp_path / name)

    assert f"{read_start_time(tmp_path / name, channel):%d %H:%M:%S}" == expected


def test_numeric_file_without_suffix_is_a_recording(cli, tmp_path):
    values = np.random.default_rng(0).normal(0, 0.1, (2000, 4)).round(3)
    (tmp_path / "run").mkdir()
    np.savetxt(tmp_path / "run/2004.02.12.10.32.39", values, "%.3f", "\t")
    (tmp_path / "run/README").write_text("Four bearings on one shaft. " * 20)

    [description] = json.loads(cli("info", "run", "--channel", 3, "--rate", 20_000, "--json").out)

    assert description["level_db"] == pytest.approx(20 * np.log10(values[:, 2].std()), abs=0.1)


@pytest.mark.parametrize("header", ["time,audio,temperature", "time,x,temperature"])
def test_signal_beside_slower_sensor_is_read_in_full(cli, tmp_path, header):
    values = np.random.default_rng(0).normal(0, 0.1, 3000).round(4)
    lines = (f"{index / 8000},{value},{'' if index % 500 else 21.5}" for index, value in enumerate(values))
    (tmp_path / "run.csv").write_text("\n".join([header, *lines]))

    [description] = json.loads(cli("info", "run.csv", "--json").out)

    assert (description["rate_hz"], description["frames"]) == (8000, 3000)
    assert read(tmp_path / "run.csv").samples == pytest.approx(values)
