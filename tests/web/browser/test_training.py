"""The Train, Models and Discover pages."""

import threading
from dataclasses import replace

import numpy as np
import pytest
from browsing import (
    diagnose_recording,
    get_button,
    get_spectrogram,
    make_upload,
    open_train_form,
    read_events,
    read_saved_events,
    submit_train_form,
)
from plant import RATE_HZ, simulate_audio, train_detector, wait_until
from playwright.sync_api import expect
from served import SHIFT_RATE_HZ, format_labels, run_job, simulate_shift, wait_for_job, write_motor_recordings
from sounds import make_noise, make_tone

import machinear
from machinear.core import InputError
from machinear.io.recordings import encode
from machinear.monitor.store.writer import StoreWriter
from machinear.tasks.detection.task import Detection
from machinear.web.jobs import training

pytestmark = [pytest.mark.browser, pytest.mark.server]
AUDIO, EVENTS = simulate_shift()


def train_model(page, directory):
    submit_train_form(page)
    return machinear.load(directory / "models" / "motor.ear")


def get_normal_question(page):
    return page.get_by_role("group", name="Which of these are normal")


def answer_normal_question(page, name):
    """Check that the form refuses to start without an answer, and give `name`."""
    get_button(page, "Train and").click()
    expect(page.get_by_text("Tick which of these are normal")).to_be_visible()
    get_normal_question(page).get_by_text(name, exact=True).check()


def predict_labels(model, recording):
    return {row["label"] for row in model.predict(recording)}


def simulate_cycles(cycle_count, incomplete_index=None):
    """Return cycles of three tones, 3 s apart. The cycle at `incomplete_index` lacks its second tone."""
    samples = make_noise(3 * cycle_count + 1, SHIFT_RATE_HZ, level=0.01, seed=cycle_count)
    generator = np.random.default_rng(cycle_count)
    for index in range(cycle_count):
        start_s = 3 * index + generator.uniform(0.8, 1.2)
        for step, hz in enumerate((500, 1300, 2700)):
            if (index, step) != (incomplete_index, 1):
                burst = make_tone(hz, 0.4, SHIFT_RATE_HZ, 0.1)
                samples[round((start_s + 0.7 * step) * SHIFT_RATE_HZ) :][: len(burst)] += burst
    return machinear.Audio(samples, SHIFT_RATE_HZ)


def find_groups(page, channel=""):
    """Start a discovery of two groups, and return the locator of their name fields."""
    page.goto("about:blank")
    page.goto("/#/discover")
    page.get_by_label("Number of groups").fill("2")
    page.get_by_label("Channel").fill(channel)
    get_button(page, "Find groups").click()
    page.wait_for_url("**/discover?job=*")
    return page.get_by_placeholder("Name this sound")


def test_cancelled_training_leaves_the_previous_model(page, client, tmp_path, monkeypatch):
    write_motor_recordings(tmp_path, {"ok": "healthy"})
    model_file = tmp_path / "models" / "motor.ear"
    train_detector().save(model_file)
    previous_bytes = model_file.read_bytes()
    is_evaluating = threading.Event()
    may_continue = threading.Event()

    def pause_evaluation(*_):
        is_evaluating.set()
        may_continue.wait(120)
        raise InputError("No evaluation is needed.")

    monkeypatch.setattr(Detection, "cross_validate", pause_evaluation)
    open_train_form(page, "Notice change", "ok")
    get_button(page, "Train and replace").click()
    wait_until(lambda: page.wait_for_timeout(20) or is_evaluating.is_set(), timeout_s=120)
    with page.expect_response(lambda response: response.request.method == "DELETE"):
        get_button(page, "Cancel").click()
    may_continue.set()
    expect(page.get_by_text("Cancelled.")).to_be_visible()
    assert [job["state"] for job in client.get("/jobs").json()] == ["cancelled"]
    assert model_file.read_bytes() == previous_bytes


def test_replaced_model_can_be_restored(page, client, tmp_path):
    write_motor_recordings(tmp_path, {"ok": "healthy"})
    model_file = tmp_path / "models" / "motor.ear"
    train_detector().save(model_file)
    previous_bytes = model_file.read_bytes()
    open_train_form(page, "Notice change", "ok")
    assert train_model(page, tmp_path).metadata["clips"] < train_detector().metadata["clips"]
    get_button(page, "Go back to that one").click()
    expect(page.locator("#toasts")).to_contain_text("is back")
    assert model_file.read_bytes() == previous_bytes
    assert len(client.get("/bin").json()) == 1


def test_training_failure_is_shown_on_models_until_dismissed(page, client, tmp_path, monkeypatch):
    encode(tmp_path / "take.wav", AUDIO)
    may_continue = threading.Event()
    load_data = training.load_training_data
    monkeypatch.setattr(
        training, "load_training_data", lambda *arguments: may_continue.wait(120) and load_data(*arguments)
    )
    client.post("/jobs/train", json={"kind": "segmenter", "name": "moves", "data": [""]})
    page.goto("/#/models")
    expect(page.get_by_role("link", name="Follow it")).to_be_visible()
    may_continue.set()
    expect(page.get_by_role("alert")).to_contain_text("no labels yet")
    page.reload()
    get_button(page, "Dismiss").click()
    expect(page.get_by_role("alert")).to_have_count(0)


def test_everything_excludes_generated_directories_and_faults(page, tmp_path):
    write_motor_recordings(tmp_path, {"pump/pass": "healthy", "pump/fail": "bearing"}, 24)
    write_motor_recordings(
        tmp_path, dict.fromkeys(["diagnosed", "pump/pass/diagnosed", "plant/examples/m1/normal"], "bearing")
    )
    StoreWriter(tmp_path / "plant").close()
    open_train_form(page, "Notice change", "Everything but diagnosed and examples")
    assert predict_labels(train_model(page, tmp_path), tmp_path / "diagnosed" / "take.wav") == {"anomalous"}
    expect(page.locator(".figures")).to_contain_text("Faults caught")
    expect(page.locator("main")).to_contain_text("Taken as normal: pass.")


def test_directory_names_preselect_the_normal_classes(page, tmp_path):
    write_motor_recordings(tmp_path, {"pump/pass": "healthy", "pump/fail": "bearing"}, 1)
    open_train_form(page, "Notice change", "pump/fail", "pump/pass")
    expect(get_normal_question(page).get_by_label("pass")).to_be_checked()
    expect(get_normal_question(page).get_by_label("fail")).not_to_be_checked()


def test_detector_form_asks_if_names_are_ambiguous(page, tmp_path):
    write_motor_recordings(tmp_path, {"red": "healthy", "blue": "bearing"})
    open_train_form(page, "Notice change", "Everything")
    answer_normal_question(page, "red")
    assert predict_labels(train_model(page, tmp_path), tmp_path / "blue" / "take.wav") == {"anomalous"}
    expect(page.locator("main")).to_contain_text("It could not be tested")  # It has just enough sound to learn from.


def test_classifier_diagnosis_uses_the_chosen_normal_class(page, tmp_path):
    write_motor_recordings(tmp_path, {"m1/red": "healthy", "m1/blue": "bearing"})
    open_train_form(page, "Name the state", "Everything")
    answer_normal_question(page, "red")
    assert train_model(page, tmp_path).healthy_classes == ("red",)
    expect(diagnose_recording(page, "m1/red/take.wav")).to_have_class("verdict good")
    expect(diagnose_recording(page, "m1/blue/take.wav")).to_have_class("verdict bad")


def test_classifier_page_states_one_accuracy(page, tmp_path):
    write_motor_recordings(tmp_path, {"ok": "healthy", "worn": "bearing"})
    open_train_form(page, "Name the state", "ok", "worn")
    assert "held_out_accuracy" in train_model(page, tmp_path).metadata
    expect(page.get_by_text("Balanced accuracy")).to_have_count(1)


def test_classifier_with_one_tested_class_claims_no_accuracy(page, tmp_path):
    write_motor_recordings(tmp_path, {"ok/1": "healthy", "ok/2": "healthy", "ok/3": "healthy"}, 4)
    write_motor_recordings(tmp_path, {"worn": "bearing"}, 1)
    open_train_form(page, "Name the state", "ok", "worn")
    submit_train_form(page)
    expect(page.locator(".figures dd").first).to_have_text("-")
    page.goto("/#/models")
    expect(page.locator(".figures")).to_contain_text("the only class tested")


def test_classes_exclude_a_selected_parent_and_qualify_equal_names(page, tmp_path):
    write_motor_recordings(tmp_path, {"pumpA/ok": "healthy", "pumpA/worn": "bearing", "pumpB/ok": "broken-tooth"}, 6)
    open_train_form(page, "Name the state", "pumpA", "pumpA/ok", "pumpA/worn", "pumpB/ok")
    expect(page.get_by_text("Classes: pumpA/ok, pumpA/worn, pumpB/ok")).to_be_visible()
    expect(get_normal_question(page)).to_be_visible()
    get_normal_question(page).get_by_text("None of them").check()
    assert train_model(page, tmp_path).class_labels == ("pumpA/ok", "pumpA/worn", "pumpB/ok")


def test_one_label_file_does_not_hide_the_class_directories(page, tmp_path):
    write_motor_recordings(tmp_path, {"ok": "healthy", "worn": "bearing"}, 4)
    (tmp_path / "ok" / "take.txt").write_text(format_labels([(0, 1, "click"), (2, 3, "knock")]))
    open_train_form(page, "Name the state", "Everything")
    expect(page.get_by_text("Classes: ok, worn")).to_be_visible()
    page.get_by_label("Take the classes from").select_option("labels")
    expect(page.get_by_text("Classes: click, knock")).to_be_visible()


def test_regressor_is_trained_from_an_uploaded_table_and_charted(page, tmp_path):
    def write_machine(name, rpm):
        harmonics = sum(make_tone(order * rpm / 60, 4, RATE_HZ, 0.05) for order in (4, 8, 12, 16))
        encode(tmp_path / name, machinear.Audio(harmonics + make_noise(4, RATE_HZ, level=0.01, seed=rpm), RATE_HZ))

    speeds = range(1200, 1801, 50)
    for rpm in [*speeds, 1525]:
        write_machine(f"{rpm}.wav", rpm)
    table = "path,site,load\n" + "".join(f"{rpm}.wav,north,{rpm / 10}\n" for rpm in speeds)
    open_train_form(page, "Estimate a value")
    page.locator("input[type=file]").set_input_files(make_upload("loads.csv", table.encode()))
    expect(page.get_by_label("Column to learn").locator("option")).to_have_text(["load"])
    submit_train_form(page)
    expect(page.locator(".properties")).to_contain_text("load, from 120 to 180")
    headline = diagnose_recording(page, "1525.wav").locator("h2")
    expect(headline).to_contain_text("load: median")
    assert float(headline.inner_text().split()[-1]) == pytest.approx(152.5, abs=5)
    expect(page.locator(".chart canvas")).to_be_visible()


def test_cycle_is_trained_and_its_missing_step_is_shown(page, client, tmp_path):
    (tmp_path / "cell").mkdir()
    encode(tmp_path / "cell" / "take.wav", simulate_cycles(32))
    encode(tmp_path / "test.wav", simulate_cycles(6, incomplete_index=3))
    open_train_form(page, "Supervise a cycle", "cell")
    with page.expect_response("**/api/jobs/train") as response:
        get_button(page, "Train and").click()
    assert wait_for_job(client, response.value.json()["id"])["error"] == ""
    model = machinear.load(tmp_path / "models" / "motor.ear")
    expect(page.locator(".program li")).to_have_text(list(model.step_names))
    expect(diagnose_recording(page, "test.wav")).to_contain_text("1 of 6 cycles is anomalous")
    expect(page.locator(".cycles tbody tr").first).to_contain_text("missing")
    expect(page.get_by_role("row", name=model.step_names[0]).last).to_be_visible()


def test_model_page_plays_the_outliers_that_training_left_out(page, tmp_path):
    encode(tmp_path / "take.wav", simulate_audio(("healthy", 3), ("bearing", 1)))
    outlier = {"start": 3.0, "end": 4.0, "score": 9.0, "change": "more noise at 3.3 kHz"}
    outliers = [outlier | {"path": path} for path in (str(tmp_path / "take.wav"), "/elsewhere/old.wav", None)]
    replace(train_detector(), metadata=train_detector().metadata | {"outliers": outliers}).save(tmp_path / "motor.ear")
    page.goto("/#/model?name=motor")
    expect(page.locator(".outliers").get_by_role("button", name="Play")).to_be_enabled()
    expect(page.locator(".outliers")).to_contain_text("old.wav at 0:03.0 · more noise at 3.3 kHz")
    page.get_by_role("link", name="take.wav at 0:03.0").click()
    expect(page.get_by_label("Position")).to_have_value("0:03.00")


def test_group_names_become_labels_and_are_not_parsed_as_markup(page, tmp_path):
    name = "<b>a&amp;b #1?.wav"
    encode(tmp_path / name, AUDIO)
    find_groups(page).first.fill("<i>press</i>")
    expect(get_button(page, "Play").first).to_be_enabled()
    get_button(page, "Save as labels").click()
    page.get_by_role("link", name="Check them and train").click()
    expect(page.get_by_role("heading", level=1)).to_have_text(name)
    expect(page.locator(".chip").first).to_contain_text("<i>press</i>")
    assert len(read_saved_events(page, (tmp_path / name).with_suffix(".txt"))) > 16


def test_typed_group_names_survive_navigation(page, tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    names = find_groups(page)
    names.first.fill("press")
    page.locator(".clip a").first.click()
    expect(get_spectrogram(page)).to_be_visible()
    page.go_back()
    expect(names.first).to_have_value("press")


def test_saved_group_names_can_be_corrected(page, tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    names = find_groups(page)
    names.first.fill("prses")
    names.last.fill("eject")
    get_button(page, "Save as labels").click()
    expect(page.locator(".save-bar")).to_contain_text("Added")
    expected = [
        (start_s, end_s, "press") for start_s, end_s, label in read_events(tmp_path / "take.txt") if label == "prses"
    ]
    names.first.fill("press")
    page.get_by_label("Background").last.check()
    get_button(page, "Save as labels").click()
    expect(page.locator(".save-bar")).to_contain_text("Corrected")
    assert read_events(tmp_path / "take.txt") == expected
    assert len(expected) > 16


def test_second_run_replaces_earlier_names_and_reports_manual_labels(page, client, tmp_path):
    label_file = tmp_path / "take.txt"
    encode(tmp_path / "take.wav", AUDIO)
    label_file.write_text(format_labels([(0.1, 0.9, "manual")]))
    first_job = run_job(client, "discover", data=[""], clusters=2)
    old_names = {group["cluster"]: "old" for group in first_job["result"]["groups"]}
    client.post(f"/jobs/{first_job['id']}/labels", json={"names": old_names})
    page.goto(f"/#/discover?job={run_job(client, 'discover', data=[''], clusters=2)['id']}")
    for index in range(2):
        page.get_by_placeholder("Name this sound").nth(index).fill("new")
    get_button(page, "Save as labels").click()
    expect(page.locator(".save-bar")).to_contain_text("1 sound kept another label")
    assert {label for *_, label in read_events(label_file)} == {"manual", "new"}
    get_button(page, "Replace those too").click()
    expect(page.locator(".save-bar")).to_contain_text("Corrected 1 label.")
    assert {label for *_, label in read_events(label_file)} == {"new"}
    assert [entry["kind"] for entry in client.get("/bin").json()] == ["labels"]


def test_groups_are_played_and_drawn_from_the_chosen_channel(page, tmp_path):
    samples = np.c_[make_noise(40, SHIFT_RATE_HZ, level=0.01), AUDIO.samples]
    encode(tmp_path / "take.wav", machinear.Audio(samples, SHIFT_RATE_HZ))
    urls = []
    page.on("request", lambda request: urls.append(request.url))
    find_groups(page, channel="2")
    expect(get_button(page, "Play").first).to_be_enabled()
    page.locator(".clip a").first.click()
    expect(get_spectrogram(page)).to_be_visible()
    expect(page.get_by_label("Channel")).to_have_value("2")
    assert all("channel=2" in url for url in urls if "/tiles/" in url or "/sound/" in url)
