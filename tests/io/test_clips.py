import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from sounds import RATE_HZ, make_noise, make_tone, save_recording

from machinear import InputError, read
from machinear.io.clips import Clip, GapFinder, find_recordings, resolve_clips
from machinear.io.recordings import Reader


def test_directory_scan_is_in_natural_order_and_skips_system_files(tmp_path):
    for name in ["t10.wav", "t2.WAV", "._t2.wav", "notes.txt", "__MACOSX/t1.wav", "z/deep/t1.m4a"]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    (tmp_path / "z/loop").symlink_to(tmp_path)

    assert find_recordings(tmp_path) == [str(tmp_path / name) for name in ["t2.WAV", "t10.wav", "z/deep/t1.m4a"]]


def test_clip_past_the_end_reports_recording_duration(tmp_path):
    path = str(save_recording(tmp_path / "a.wav", make_tone(440, 2)))

    with Reader(path) as reader, pytest.raises(InputError, match="lasts 2 s, but 1 s to 3 s"):
        Clip(path, 1, 3).read_samples(reader)


@pytest.mark.parametrize("shape", [(3, 16_000), (200, 100), (8, 8), (100, 2, 2)], ids=str)
def test_ambiguous_array_shape_is_rejected(shape):
    with pytest.raises(InputError, match="several clips or several channels"):
        resolve_clips(np.zeros(shape), RATE_HZ)


def test_data_frame_and_its_series_resolve_to_clips(tmp_path):
    paths = [str(tmp_path / "a.wav"), str(tmp_path / "b.wav")]
    frame = pd.DataFrame({"path": paths, "start": pd.array([0.5, None], "Float64")}, index=[7, 3])

    assert [(clip.path, clip.start_s) for clip in resolve_clips(frame)] == [(paths[0], 0.5), (paths[1], 0)]
    assert [clip.path for clip in resolve_clips([frame["path"], frame.iloc[0]])] == [*paths, paths[0]]


@pytest.mark.parametrize(
    "samples",
    [pd.Series(make_noise()), pd.DataFrame({"x": make_noise(), "y": 0.0}), make_noise().tolist()],
    ids=["series", "frame", "list"],
)
def test_numeric_container_is_one_recording(samples):
    [clip] = resolve_clips(samples, RATE_HZ)

    assert np.array_equal(read(clip.source).samples, make_noise())


def test_series_of_arrays_is_several_recordings():
    assert len(resolve_clips(pd.Series([make_noise(), make_noise(2)]), RATE_HZ)) == 2


def test_data_frame_without_path_is_rejected():
    with pytest.raises(InputError, match="needs a column named 'path'"):
        resolve_clips(pd.DataFrame({"where": ["a.wav"], "start": [0.5]}))


@pytest.mark.parametrize(("unit", "scale"), [("s", 1), ("ms", 1000)])
def test_data_frame_accepts_table_synonyms_and_units(tmp_path, unit, scale):
    columns = {f"Start ({unit})": [1.5 * scale], f"End ({unit})": [2 * scale]}

    [clip] = resolve_clips(pd.DataFrame({"Filename": [tmp_path / "a.wav"], "Class": ["idle"]} | columns))

    assert (clip.path, clip.start_s, clip.end_s, clip.row["label"]) == (str(tmp_path / "a.wav"), 1.5, 2, "idle")


def test_gaps_avoid_neighbours_and_other_recordings():
    clips = [Clip("a", 9, 10), Clip("a", 1, 4), Clip("b", 5, None), Clip("a", 2, 3), Clip("a", 5, 6), Clip("b", 20, 21)]

    gaps = GapFinder(0.25, 0.5, 2).find_preceding_gaps(clips)

    assert gaps == {0: (6.75, 8.75), 1: (0.25, 0.75), 2: (2.75, 4.75), 4: (4.25, 4.75)}


@given(st.lists(st.tuples(st.integers(0, 40), st.integers(1, 8)), max_size=12))
def test_no_gap_overlaps_any_clip(spans):
    clips = [Clip("a", start_s, start_s + duration_s) for start_s, duration_s in spans]

    for start_s, end_s in GapFinder().find_preceding_gaps(clips).values():
        assert all(end_s < clip.start_s or clip.end_s < start_s for clip in clips)
