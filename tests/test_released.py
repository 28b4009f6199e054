"""Files written by each released format keep opening, whole. Never write the files in `released` again."""

import json
import shutil
from pathlib import Path

import pytest
from sounds import make_beeps

from machinear import load
from machinear.alarms.records import Policy
from machinear.alarms.rules import AlarmRules
from machinear.monitor.store import Store
from machinear.monitor.store.evidence import Evidence
from machinear.tasks.detection.explanation import format_band

RELEASED = Path(__file__).with_name("released")


# The cycle model needs sound with cycles, and is tested in tasks/cycles.
MODEL_PATHS = sorted(path for path in RELEASED.glob("*/*.ear") if path.stem != "cycle")


@pytest.mark.parametrize("path", MODEL_PATHS, ids=lambda path: f"{path.parent.name}/{path.stem}")
def test_released_model_gives_its_recorded_answers(path):
    expected = json.loads((path.parent / "answers.json").read_text())[path.stem]

    rows = load(path).predict(make_beeps(4, seed=1)[0])

    assert len(rows) == len(expected) > 0
    for row, stored in zip(rows, expected):
        for key, value in stored.items():
            assert row[key] == (pytest.approx(value, rel=0.01, abs=0.01) if isinstance(value, float) else value)


@pytest.mark.parametrize("directory", sorted(RELEASED.glob("[12]/store")), ids=lambda path: path.parent.name)
def test_released_store_returns_its_rows_alarms_and_clips(tmp_path, directory):
    expected = json.loads((directory.parent / "answers.json").read_text())["store"]

    store = Store(shutil.copytree(directory, tmp_path / "store"))

    for stored, actual in ((expected["rows"], store.list_rows("motor")), (expected["alarms"], store.alarms())):
        assert [{key: new[key] for key in row} for row, new in zip(stored, actual, strict=True)] == stored
    assert store.get_clip(expected["alarms"][0]["id"]).startswith(b"fLaC")


def test_schema_2_store_keeps_thresholds_evidence_and_alarm_state(tmp_path):
    expected = json.loads((RELEASED / "2/answers.json").read_text())["store"]

    store = Store(shutil.copytree(RELEASED / "2/store", tmp_path / "store"))

    assert store.list_gaps() == expected["gaps"]
    assert store.list_sensors()[0]["models"][0]["threshold"] == 1.25
    assert store.get_timeline("motor", "detector", 0, 2e9)[0]["score"] == max(row["score"] for row in expected["rows"])
    assert [list(Evidence.deserialize(record).features.shape) for record in store.query("SELECT * FROM evidence")] == [
        expected["evidence"]
    ]
    [state] = store.query("SELECT value FROM state WHERE key = 'rules:detector'")
    assert [alarm.id for alarm in AlarmRules(Policy(), json.loads(state["value"])).active] == [store.alarms()[0]["id"]]


def test_band_across_one_kilohertz_keeps_its_format_1_wording():
    assert format_band(502, 1000) == "0.502-1 kHz"
