"""Training, clustering, diagnosis and prediction over HTTP."""

import json
import threading
from dataclasses import replace

import numpy as np
import pytest
from plant import RATE_HZ, simulate_audio, train_detector
from served import encode_wav, format_labels, run_job, simulate_shift, start_client, wait_for_job

from machinear import Audio
from machinear.core import feedback
from machinear.io.recordings import encode
from machinear.simulate.motor import motor
from machinear.web.jobs import diagnosis, runner, training

pytestmark = pytest.mark.server
AUDIO, EVENTS = simulate_shift()
LOW_RATE_WAV = encode_wav(simulate_shift(4)[0])


@pytest.fixture
def motor_recordings(tmp_path):
    for seed, fault in enumerate(["healthy", "bearing"] * 3):
        (tmp_path / fault).mkdir(exist_ok=True)
        encode(tmp_path / fault / f"{seed}.wav", motor(fault, 12, rate_hz=RATE_HZ, severity=3, seed=seed))


@pytest.fixture
def detector(tmp_path):
    train_detector().save(tmp_path / "motor.ear")
    return train_detector()


def block_until_cancelled(*_):
    while True:
        feedback.report_progress("", 0, None)
        threading.Event().wait(0.01)


@pytest.mark.parametrize("every_s", [None, 2], ids=["default", "every 2 s"])
def test_http_prediction_matches_python(client, tmp_path, detector, every_s):
    recording = tmp_path / "take.wav"
    encode(recording, simulate_audio(("healthy", 3), ("bearing", 3)))
    query = {"every": every_s} if every_s else {}
    rows = client.post("/models/motor/predict", content=recording.read_bytes(), params=query).json()["rows"]
    # The last digit of a score depends on how many pieces BLAS multiplies at once.
    expected = [
        row | {"score": pytest.approx(row["score"], abs=2e-5)} for row in detector.predict(recording, every_s=every_s)
    ]
    assert [{"path": str(recording)} | row for row in rows] == expected


@pytest.mark.usefixtures("detector")
@pytest.mark.parametrize(
    ("name", "content", "status", "message"),
    [
        pytest.param("nothing", LOW_RATE_WAV, 404, "no model named 'nothing'", id="no model"),
        pytest.param("motor", b"text" * 100, 422, "The recording is damaged", id="not audio"),
        pytest.param("motor", LOW_RATE_WAV, 422, "The recording was recorded at 8000 Hz", id="low rate"),
    ],
)
def test_prediction_error_names_its_cause(client, name, content, status, message):
    response = client.post(f"/models/{name}/predict", content=content)
    assert response.status_code == status
    assert message in response.json()["detail"]


@pytest.mark.usefixtures("detector")
def test_advice_to_a_program_names_request_keys(client):
    detail = client.post("/models/motor/predict", content=LOW_RATE_WAV).json()["detail"]
    assert "'max_hz' 4000" in detail
    assert "--" not in detail


@pytest.mark.usefixtures("motor_recordings")
def test_evaluation_matches_the_command_line_and_is_served(client, cli, tmp_path):
    request = {"kind": "classifier", "name": "faults", "data": ["healthy", "bearing"]}
    evaluation = run_job(client, "train", **request)["result"]["evaluation"]
    expected = json.loads(cli("evaluate", "classifier", "healthy", "bearing", "--json").out)
    assert expected["held_out"].startswith(evaluation["held_out"][:-1])
    assert evaluation["scores"] == expected["recipes"][0]
    assert "bearing" in cli("predict", "models/faults.ear", "bearing/1.wav").out
    assert client.get("/models/faults").json()["evaluation"] == evaluation
    report = client.get("/models/faults/report")
    assert "Balanced accuracy" in report.text
    assert "sandbox" in report.headers["content-security-policy"]
    assert client.get("/models/faults/file").content == (tmp_path / "models" / "faults.ear").read_bytes()
    assert client.post("/jobs/train", json=request).status_code == 409


def test_evaluation_of_an_overwritten_model_is_not_served(client, tmp_path, detector):
    (tmp_path / "motor.evaluation.json").write_text(json.dumps({"model_sha256": "of an earlier model", "figures": []}))
    [model] = client.get("/models").json()
    assert model["card"]["kind"] == "detector"
    assert model["evaluation"] is None


def test_invalid_model_is_listed_with_its_error(client, tmp_path):
    (tmp_path / "broken.ear").write_text("not a model")
    [model] = client.get("/models").json()
    assert "broken.ear" in model["error"]


@pytest.mark.usefixtures("motor_recordings")
def test_detector_learns_only_normal_sound(client):
    job = run_job(client, "train", kind="detector", name="health", data=[""], faulty=["bearing"])
    scores = job["result"]["evaluation"]["scores"]
    assert scores["anomalous_clips"] == scores["normal_clips"]
    assert scores["caught"] == 1
    assert client.get("/models/health").json()["card"]["clips"] == scores["normal_clips"]


@pytest.mark.usefixtures("detector")
def test_diagnosis_locates_a_fault_in_time_and_frequency(client, tmp_path):
    encode(tmp_path / "take.wav", simulate_audio(("healthy", 5), ("bearing", 4), ("healthy", 5)))
    result = run_job(client, "diagnose", model="motor", path="take.wav")["result"]
    worst = result["findings"][0]
    assert result["tone"] == "bad"
    assert "kHz" in result["headline"]
    assert 5 <= worst["start"] < 9
    _, peak_hz = max((after_db - before_db, hz) for hz, before_db, after_db in zip(*worst["spectra"].values()))
    assert peak_hz == pytest.approx(3300, abs=400)


@pytest.mark.usefixtures("detector")
def test_unreadable_unit_is_listed_as_unknown(client, tmp_path):
    encode(tmp_path / "a.wav", simulate_audio(("healthy", 3)))
    (tmp_path / "b.wav").write_text("truncated")
    (tmp_path / "c.wav").write_bytes(LOW_RATE_WAV)
    units = run_job(client, "inspect", model="motor", data=[""])["result"]["units"]
    assert {unit["path"]: unit["verdict"] for unit in units} == {
        "a.wav": "pass",
        "b.wav": "unknown",
        "c.wav": "unknown",
    }


def test_diagnosis_reports_the_channel_of_the_model(client, tmp_path):
    replace(train_detector(), channel=2).save(tmp_path / "motor.ear")
    samples = np.stack([simulate_audio((fault, 3)).samples for fault in ("healthy", "bearing")], axis=1)
    encode(tmp_path / "take.wav", Audio(samples, RATE_HZ))
    result = run_job(client, "diagnose", model="motor", path="take.wav")["result"]
    assert result["channel"] == 2
    assert result["tone"] == "bad"


def test_cancelled_training_saves_no_model(client, tmp_path, monkeypatch):
    encode(tmp_path / "take.wav", AUDIO)
    (tmp_path / "take.txt").write_text(format_labels(EVENTS))
    monkeypatch.setattr(training, "load_training_data", block_until_cancelled)
    job_id = client.post("/jobs/train", json={"kind": "segmenter", "name": "moves", "data": [""]}).json()["id"]
    client.delete(f"/jobs/{job_id}")
    assert wait_for_job(client, job_id)["state"] == "cancelled"
    assert client.get("/models").json() == []


def test_job_that_a_shutdown_interrupts_is_reported_as_failed(tmp_path, monkeypatch):
    encode(tmp_path / "take.wav", AUDIO)
    monkeypatch.setattr(diagnosis, "analyze_spectrum", block_until_cancelled)
    with start_client(tmp_path) as client:
        job_id = client.post("/jobs/analyze", json={"path": "take.wav"}).json()["id"]
    with start_client(tmp_path) as client:
        assert "server stopped" in client.get(f"/jobs/{job_id}").json()["error"]


@pytest.mark.usefixtures("detector")
def test_jobs_expire_only_within_their_kind(client, tmp_path, monkeypatch):
    monkeypatch.setattr(runner, "_MAX_STORED_JOBS_PER_KIND", 2)
    encode(tmp_path / "take.wav", simulate_audio(("healthy", 3)))
    batch_id = run_job(client, "inspect", model="motor", data=[""])["id"]
    job_ids = [run_job(client, "diagnose", model="motor", path="take.wav")["id"] for _ in range(3)]
    assert [job["id"] for job in client.get("/jobs").json()] == [job_ids[2], job_ids[1], batch_id]
    assert not list(tmp_path.rglob(f"{job_ids[0]}*"))


def test_named_cluster_becomes_labels_around_existing_ones(client, tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    (tmp_path / "take.txt").write_text(format_labels([(0.1, 0.9, "manual")]))
    job = run_job(client, "discover", data=[""], clusters=2)
    [presses] = [group for group in job["result"]["groups"] if int(group["typical"][0]["start"]) % 2 == 0]
    outcome = client.post(f"/jobs/{job['id']}/labels", json={"names": {presses["cluster"]: "press"}}).json()
    labels = client.get("/labels/take.wav").json()
    manual, *added = labels["events"]
    assert manual == {"start": 0.1, "end": 0.9, "label": "manual"}
    assert outcome["added"] == len(added) > 16
    assert outcome["skipped"] == 1
    for event in added:
        start_s, end_s, label = EVENTS[int(event["start"])]
        assert event == {"start": pytest.approx(start_s, abs=0.1), "end": pytest.approx(end_s, abs=0.1), "label": label}
    assert labels["unanswered"] == 39 - len(added)
    eject_times_s = [(start_s + end_s) / 2 for start_s, end_s, label in EVENTS if label == "eject"]
    assert not any(span["start"] < time_s < span["end"] for span in labels["checked"] for time_s in eject_times_s)


def test_naming_again_leaves_imported_labels_with_rounded_times(client, tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    (tmp_path / "take.csv").write_text("start,end,label\n0.12345678,0.87654321,imported\n")
    job = run_job(client, "discover", data=[""], clusters=2)
    for name in ("first", "second"):
        names = {group["cluster"]: name for group in job["result"]["groups"]}
        client.post(f"/jobs/{job['id']}/labels", json={"names": names})
    assert {event["label"] for event in client.get("/labels/take.wav").json()["events"]} == {"imported", "second"}


def test_table_cannot_name_a_recording_outside_the_workspace(tmp_path):
    encode(tmp_path / "private.wav", AUDIO)
    (tmp_path / "served").mkdir()
    (tmp_path / "served" / "table.csv").write_text("path,label\n../private.wav,ok\n")
    with start_client(tmp_path / "served") as client:
        response = client.post("/jobs/train", json={"kind": "detector", "name": "m", "table": "table.csv"})
    assert "outside the served folder" in response.json()["detail"]


@pytest.mark.usefixtures("motor_recordings")
@pytest.mark.parametrize("kind", ["detector", "classifier"])
def test_table_column_supplies_the_classes(client, tmp_path, kind):
    rows = [
        f"{path.relative_to(tmp_path)},{'red' if 'healthy' in path.parts else 'blue'}"
        for path in tmp_path.glob("*/*.wav")
    ]
    client.post("/tables/table.csv", content="\n".join(["path,colour", *rows]))
    request = {"kind": kind, "table": "table.csv", "target": "colour"}
    assert {item["name"]: item["normal"] for item in client.post("/jobs/classes", json=request).json()} == {
        "red": None,
        "blue": None,
    }
    assert run_job(client, "train", name="m", normal=["red"], **request)["error"] == ""
    assert run_job(client, "diagnose", model="m", path="bearing/1.wav")["result"]["tone"] == "bad"
