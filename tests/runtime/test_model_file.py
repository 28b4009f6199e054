import io
import json
import zipfile

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sounds import RATE_HZ, make_motor_sound

from machinear import Audio, Classifier, Detector, InputError, load
from machinear.runtime import archive

SOUND = Audio(make_motor_sound("bearing", 2, 9), RATE_HZ)


@pytest.fixture(scope="module")
def saved_models(tmp_path_factory):
    directory = tmp_path_factory.mktemp("models")
    clips = [Audio(make_motor_sound(fault, 12), RATE_HZ) for fault in ("healthy", "bearing")]
    models = {"c.ear": Classifier().fit(clips, ["ok", "bad"]), "d.ear": Detector(false_alarms=0.3).fit(clips[0])}
    for name, estimator in models.items():
        estimator.save(directory / name)
    return {directory / name: estimator.model_ for name, estimator in models.items()}


def write_modified_archive(source, target, modify):
    with zipfile.ZipFile(source) as original:
        members = {name: original.read(name) for name in original.namelist()}
    document = json.loads(members["model.json"])
    modify(document, members)
    with zipfile.ZipFile(target, "w") as modified:
        for name, content in (members | {"model.json": json.dumps(document)}).items():
            modified.writestr(name, content)
    return target


def test_round_trip_preserves_rows_and_bytes(saved_models, tmp_path):
    for path, model in saved_models.items():
        assert load(path).predict(SOUND) == model.predict(SOUND)
        assert {name.rpartition(".")[2] for name in zipfile.ZipFile(path).namelist()} == {"json", "npy"}
        load(path).save(tmp_path / "again.ear")
        assert (tmp_path / "again.ear").read_bytes() == path.read_bytes()


def test_newer_format_is_rejected(saved_models, tmp_path):
    path = write_modified_archive(next(iter(saved_models)), tmp_path / "m.ear", lambda root, _: root.update(format=4))

    with pytest.raises(InputError, match=r"format 4.*Upgrade"):
        load(path)


def test_truncated_file_is_rejected(saved_models, tmp_path):
    (tmp_path / "cut.ear").write_bytes(next(iter(saved_models)).read_bytes()[:3000])

    with pytest.raises(InputError, match=r"cut\.ear is damaged"):
        load(tmp_path / "cut.ear")


def test_oversized_file_is_rejected(saved_models, monkeypatch):
    monkeypatch.setattr(archive, "MAX_BYTES", 1000)

    with pytest.raises(InputError, match="too large"):
        load(next(iter(saved_models)))


def test_metadata_is_stored_and_exposed_as_facts(saved_models):
    path, model = next(iter(saved_models.items()))

    assert archive.read_archive(path)[0]["model"]["facts"] == load(path).facts == model.metadata


def test_pickled_array_is_rejected(saved_models, tmp_path):
    pickled = io.BytesIO()
    np.save(pickled, np.array([{"a": 1}], object), allow_pickle=True)

    def insert_pickle(_, members):
        members["model.head.weights.0.npy"] = pickled.getvalue()

    with pytest.raises(InputError, match="allow_pickle"):
        load(write_modified_archive(next(iter(saved_models)), tmp_path / "m.ear", insert_pickle))


def test_failed_save_preserves_existing_file(saved_models, tmp_path, monkeypatch):
    (tmp_path / "m.ear").write_text("old")
    monkeypatch.setattr(zipfile.ZipFile, "writestr", lambda *_, **__: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        next(iter(saved_models.values())).save(tmp_path / "m.ear")

    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


INVALID_VALUES = st.sampled_from(
    [None, -1, 0, 1e-9, 1e30, 10**400, True, "", "Dense", "model.memory.bank.npy", [], [1], {}]
)


@settings(max_examples=150)
@given(st.integers(0, 1), st.lists(st.integers(0, 99), min_size=1, max_size=4), INVALID_VALUES)
def test_corrupt_field_gives_working_model_or_input_error(
    saved_models, tmp_path, model_index, key_indices, invalid_value
):
    def corrupt_field(document, _):
        parent = document
        key = "model"
        for key_index in key_indices:
            if isinstance(parent[key], dict | list) and parent[key]:
                parent = parent[key]
                key = list(parent if isinstance(parent, dict) else range(len(parent)))[key_index % len(parent)]
        parent[key] = invalid_value

    try:
        model = load(write_modified_archive(list(saved_models)[model_index], tmp_path / "m.ear", corrupt_field))
    except InputError as error:
        assert "m.ear" in str(error)  # noqa: PT017
    else:
        assert all(np.isfinite(row["score"]) for row in model.predict(SOUND))
