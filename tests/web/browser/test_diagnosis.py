"""The Diagnose, Pass or fail, and Analyze pages."""

import json
import re

import pytest
from browsing import DESKTOP, PHONE, diagnose_recording, get_button, get_spectrogram, make_upload, open_browser_page
from plant import RATE_HZ, simulate_audio, train_detector
from playwright.sync_api import expect
from served import encode_wav, run_job, simulate_shift, start_client, write_motor_recordings
from sounds import make_noise, make_tone

import machinear
from machinear.io.recordings import encode
from machinear.simulate.motor import motor

pytestmark = [pytest.mark.browser, pytest.mark.server]
SHAFT_HZ = 24.7
HARMONIC_AMPLITUDES = (0.1, 0.05, 0.04, 0.03, 0.02)


@pytest.fixture
def detector(tmp_path):
    train_detector().save(tmp_path / "motor.ear")
    return train_detector()


@pytest.fixture
def tested_detector(client, tmp_path):
    """The file of a detector that was trained on ``ok`` and tested on ``bad``."""
    write_motor_recordings(tmp_path, {"ok": "healthy", "bad": "bearing"}, 24)
    assert run_job(client, "train", kind="detector", name="motor", data=["ok"], faulty=["bad"])["error"] == ""
    return tmp_path / "models" / "motor.ear"


def simulate_new_fan(duration_s, seed=7):
    """Return a healthy motor with an added tone."""
    samples = motor("healthy", duration_s, rate_hz=RATE_HZ, seed=seed).samples + make_tone(
        5200, duration_s, RATE_HZ, 0.05
    )
    return machinear.Audio(samples, RATE_HZ)


def write_rotating_machine(path):
    harmonics = sum(
        make_tone(order * SHAFT_HZ, 12, RATE_HZ, amplitude) for order, amplitude in enumerate(HARMONIC_AMPLITUDES, 1)
    )
    encode(path, machinear.Audio(harmonics + make_noise(12, RATE_HZ, level=0.005), RATE_HZ))


@pytest.mark.usefixtures("detector")
def test_advice_names_the_fields_of_the_pages(page, tmp_path):
    encode(tmp_path / "take.wav", simulate_shift(4)[0])
    diagnose_recording(page, "take.wav")
    expect(page.locator("main")).to_contain_text("Listen no higher than")
    expect(page.locator("main")).not_to_contain_text("--")


@pytest.mark.usefixtures("detector")
def test_dropped_recording_gets_a_timeline_and_charts(page):
    page.goto("/#/diagnose")
    script = """bytes => {
        const transfer = new DataTransfer();
        transfer.items.add(new File([new Uint8Array(bytes)], 'a.wav'));
        return transfer;
    }"""
    transfer = page.evaluate_handle(script, list(encode_wav(simulate_audio(("healthy", 1), ("bearing", 2)))))
    page.get_by_role("region", name="motor").dispatch_event("drop", {"dataTransfer": transfer})
    expect(page.locator(".verdict")).to_contain_text("Something changed")
    expect(get_spectrogram(page)).to_be_visible()
    expect(page.locator(".chart canvas")).to_have_count(2)


def test_diagnosis_quotes_the_measured_false_alarm_rate(page, tested_detector):
    summary_file = tested_detector.with_suffix(".evaluation.json")
    summary_file.write_text(json.dumps(json.loads(summary_file.read_text()) | {"scores": {"false_alarms": 0.11}}))
    expect(diagnose_recording(page, "bad/take.wav")).to_contain_text("in its test it flagged 11% of normal sound")


@pytest.mark.usefixtures("tested_detector")
def test_renamed_known_fault_cannot_be_declared_normal(page, tmp_path):
    (tmp_path / "bad" / "take.wav").rename(tmp_path / "renamed.wav")
    diagnose_recording(page, "renamed.wav")
    get_button(page, "This is normal").click()
    expect(page.get_by_role("dialog")).to_contain_text("was given to motor as a fault")


def test_adaptation_checks_a_renamed_fault_and_saves_only_on_request(page, client, tmp_path, tested_detector):
    encode(tmp_path / "new-fan.wav", simulate_new_fan(24))
    client.patch("/recordings/bad/take.wav", json={"to": "renamed.wav"})
    previous_bytes = tested_detector.read_bytes()
    expect(diagnose_recording(page, "new-fan.wav")).to_contain_text("Something changed")
    get_button(page, "This is normal").click()
    expect(page.get_by_role("row", name="The new sound")).to_contain_text("100.0%")
    expect(page.get_by_role("row", name="The faults given").get_by_role("cell").last).to_have_text("100.0%")
    assert tested_detector.read_bytes() == previous_bytes
    get_button(page, "Keep the taught model").click()
    expect(page.locator(".verdict")).to_contain_text("Sounds normal")
    expect(diagnose_recording(page, "renamed.wav")).to_contain_text("Something changed")


def test_short_unit_is_declared_normal_together_with_others(page, tmp_path, detector):
    for index in range(4):
        encode(tmp_path / f"unit{index}.wav", simulate_new_fan(2 * detector.piece_s, seed=index))
    diagnose_recording(page, "unit0.wav")
    get_button(page, "This is normal").click()
    expect(page.get_by_role("dialog")).to_contain_text("Tick at least")
    expect(get_button(page, "Preview the effect")).to_be_disabled()
    for index in range(1, 4):
        page.get_by_role("dialog").get_by_label(f"unit{index}.wav").check()
    get_button(page, "Preview the effect").click()
    get_button(page, "Keep the taught model").click()
    expect(page.locator(".verdict")).to_contain_text("Sounds normal")


def test_unknown_clip_has_a_reason_and_no_score(page, tmp_path):
    labels = ["healthy", "bearing"] * 8
    clips = [motor(fault, 1, rate_hz=RATE_HZ, severity=3, seed=seed) for seed, fault in enumerate(labels)]
    machinear.Classifier().fit(clips, labels).model_.save(tmp_path / "motor.ear")
    encode(tmp_path / "take.wav", machinear.Audio(make_tone(3000, 3, RATE_HZ), RATE_HZ))
    expect(diagnose_recording(page, "take.wav")).to_contain_text("cannot judge")
    expect(page.locator(".clip small")).to_have_text(re.compile(r"An example · at [\d:.]+$"))


@pytest.mark.usefixtures("detector")
def test_batch_lists_verdicts_and_exports_them(page, tmp_path):
    faults = {"a.wav": "healthy", "b.wav": "bearing", "=c.wav": "silence"}
    page.goto("/#/diagnose")
    uploads = [make_upload(name, encode_wav(simulate_audio((fault, 3)))) for name, fault in faults.items()]
    page.locator("input[type=file]").set_input_files(uploads)
    expect(page.locator(".verdict")).to_contain_text("1 of 3 units fails")
    expect(page.locator("td .pill")).to_have_text(["Fail", "Cannot tell", "Pass"])
    with page.expect_download() as download:
        page.get_by_role("link", name="Download the table").click()
    download.value.save_as(tmp_path / "units.csv")
    expected = {
        str(tmp_path / "diagnosed" / name): verdict for name, verdict in zip(faults, ("pass", "fail", "unknown"))
    }
    assert {row["path"]: row["verdict"] for row in machinear.read_table(tmp_path / "units.csv")} == expected
    get_button(page, "b.wav").click()
    expect(page.locator(".verdict")).to_contain_text("Something changed")


def test_failed_one_piece_unit_opens_as_changed(page, client, tmp_path, detector):
    encode(tmp_path / "unit.wav", simulate_audio(("bearing", detector.piece_s)))
    [row] = detector.predict(tmp_path / "unit.wav")
    detector.with_threshold(row["score"] / 1.2).save(tmp_path / "motor.ear")
    page.goto(f"/#/inspect?job={run_job(client, 'inspect', model='motor', data=[''])['id']}")
    expect(page.locator("td .pill")).to_have_text(["Fail"])
    get_button(page, "unit.wav").click()
    expect(page.locator(".verdict")).to_contain_text("Something changed")
    expect(diagnose_recording(page, "unit.wav")).to_contain_text("Something changed")


@pytest.mark.usefixtures("detector")
def test_results_survive_many_diagnoses_a_rename_and_a_restart(browser, tmp_path):
    encode(tmp_path / "unit.wav", simulate_audio(("bearing", 1)))
    encode(tmp_path / "shift.wav", simulate_shift()[0])
    with start_client(tmp_path) as client:
        run_job(client, "inspect", model="motor", data=["unit.wav"])
        run_job(client, "discover", data=["shift.wav"], clusters=2)
        for _ in range(32):
            run_job(client, "diagnose", model="motor", path="unit.wav")
        client.patch("/recordings/unit.wav", json={"to": "renamed unit.wav"})
        client.patch("/recordings/shift.wav", json={"to": "renamed shift.wav"})
    with start_client(tmp_path) as client, open_browser_page(browser, client.address) as page:
        page.goto("/#/diagnose")
        page.get_by_role("region", name="Earlier batches").get_by_role("link").click()
        get_button(page, "renamed unit.wav").click()
        expect(page.locator(".verdict")).to_contain_text("Something changed")
        page.goto("/#/discover")
        page.get_by_placeholder("Name this sound").first.fill("press")
        get_button(page, "Save as labels").click()
        expect(page.locator(".save-bar")).to_contain_text("Added")
    assert (tmp_path / "renamed shift.txt").exists()


def test_analysis_puts_harmonic_cursors_on_the_shaft_and_on_a_clicked_peak(page, tmp_path):
    write_rotating_machine(tmp_path / "take.wav")
    page.goto("/#/listen?path=take.wav")
    get_button(page, "Analyze").click()
    page.get_by_label("Expected speed").fill("1480")
    get_button(page, "Analyze").click()
    expect(page.locator(".verdict")).to_contain_text("1,482 rpm")
    spectrum = page.get_by_role("region", name="Spectrum", exact=True)
    fundamental = spectrum.get_by_label("Fundamental")
    assert float(fundamental.input_value()) == pytest.approx(SHAFT_HZ, abs=0.05)
    levels_db = [float(text) for text in spectrum.locator(".harmonics tr").last.locator("td").all_inner_texts()[1:3]]
    assert levels_db[0] - levels_db[1] == pytest.approx(6, abs=1.5)  # The amplitudes differ by a factor of 2.
    spectrum.get_by_label("Show up to").select_option("200")
    plot = spectrum.locator(".u-over")
    plot.click(position={"x": plot.bounding_box()["width"] * 3 * SHAFT_HZ / 200 + 3, "y": 100})
    assert float(fundamental.input_value()) == pytest.approx(3 * SHAFT_HZ, abs=0.05)


@pytest.mark.usefixtures("detector")
@pytest.mark.parametrize(
    "device", [PHONE, {"viewport": {"width": 900, "height": 700}}, DESKTOP], ids=["phone", "tablet", "desktop"]
)
def test_no_page_scrolls_horizontally(browser, client, tmp_path, device):
    write_rotating_machine(tmp_path / "take.wav")
    requests = {
        "analyze": {"path": "take.wav"},
        "diagnose": {"model": "motor", "path": "take.wav"},
        "inspect": {"model": "motor", "data": [""]},
    }
    results = [f"{kind}?job={run_job(client, kind, **request)['id']}" for kind, request in requests.items()]
    others = [
        "recordings",
        "listen?path=take.wav",
        "discover",
        "models",
        "model?name=motor",
        "train",
        "diagnose",
        "bin",
        "api",
    ]
    with open_browser_page(browser, client.address, **device) as page:
        for address in results + others:
            page.goto("about:blank")
            page.goto(f"/#/{address}")
            expect(page.locator(".verdict" if address in results else "h1")).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") <= device["viewport"]["width"], address
