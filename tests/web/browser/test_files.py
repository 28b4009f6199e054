"""A recording and its side files through upload, rename, bin and restore; renaming models; signing out."""

import json

import httpx
import pytest
from browsing import (
    TOKEN,
    approximate_events,
    drag_span,
    get_button,
    get_spectrogram,
    make_upload,
    open_browser_page,
    read_events,
    read_saved_events,
    submit_name,
)
from plant import train_detector, wait_until
from playwright.sync_api import expect
from served import encode_wav, format_labels, list_visible_files, simulate_shift, to_json_events

from machinear.io.annotations.proposals import Proposals, read_proposals, write_proposals
from machinear.io.recordings import encode
from machinear.web.server import serving

pytestmark = [pytest.mark.browser, pytest.mark.server]
AUDIO, EVENTS = simulate_shift(4)
SPEED_LOG = b"time,rpm\n0,1500\n1,1510\n2,1490\n"


@pytest.fixture
def labelled_recording(tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    (tmp_path / "take.txt").write_text(format_labels(EVENTS))


def upload_files(page, contents_by_name):
    page.goto("/")
    uploads = [make_upload(name, content) for name, content in contents_by_name.items()]
    page.locator(".actions input[type=file]").set_input_files(uploads)


def open_rename_dialog(page, name):
    get_button(page, f"More for {name}").click()
    get_button(page, "Rename or move").click()


def restore_newest_entry(page):
    page.goto("/#/bin")
    get_button(page, "Put back").first.click()
    expect(page.locator("#toasts")).to_contain_text("is back")


def make_label_studio_export(labels_by_name):
    """Return an export with one event, from 1 s to 2 s, for each recording."""
    tasks = []
    for name, label in labels_by_name.items():
        result = {"type": "labels", "value": {"start": 1, "end": 2, "labels": [label]}}
        tasks.append({"data": {"audio": f"/data/upload/1/0123abcd-{name}"}, "annotations": [{"result": [result]}]})
    return json.dumps(tasks).encode()


@pytest.mark.usefixtures("labelled_recording")
def test_side_files_follow_rename_bin_and_restore(page, tmp_path):
    encode(tmp_path / "other.wav", AUDIO)
    (tmp_path / "take.csv").write_bytes(SPEED_LOG)
    (tmp_path / "take.txt.original").write_text("0\t1\tfirst\n")
    write_proposals(tmp_path / "take.wav", Proposals([], [(3.8, 3.9)]))
    suffixes = (".csv", ".txt", ".txt.original", ".wav", ".wav.proposals.csv")
    expected = [*(f"line 1/press{suffix}" for suffix in suffixes), "other.wav"]
    page.goto("/")
    open_rename_dialog(page, "take.wav")
    submit_name(page, "other.wav")
    expect(page.get_by_role("dialog")).to_contain_text("already a file named other.wav")
    submit_name(page, "line 1/press.wav")
    page.get_by_role("link", name="line 1").click()
    assert list_visible_files(tmp_path) == expected
    get_button(page, "More for line 1/press.wav").click()
    get_button(page, "Move to the bin").click()
    page.locator("#toasts").get_by_role("link", name="bin").click()
    assert list_visible_files(tmp_path) == ["other.wav"]
    get_button(page, "Put back").click()
    expect(page.get_by_text("The bin is empty")).to_be_visible()
    assert list_visible_files(tmp_path) == expected
    assert (tmp_path / "line 1" / "press.txt").read_text() == format_labels(EVENTS)
    assert read_proposals(tmp_path / "line 1" / "press.wav").rejected == [(3.8, 3.9)]


def test_model_is_renamed_binned_and_erased(page, tmp_path):
    train_detector().save(tmp_path / "motor.ear")
    page.goto("/#/model?name=motor")
    open_rename_dialog(page, "motor")
    submit_name(page, "pump")
    get_button(page, "More for pump").click()
    assert list_visible_files(tmp_path) == ["models/pump.ear"]
    get_button(page, "Move to the bin").click()
    expect(page.get_by_text("No models yet")).to_be_visible()
    page.goto("/#/bin")
    get_button(page, "Empty the bin").click()
    assert len(list(tmp_path.rglob("pump.ear"))) == 1
    get_button(page, "Delete for good").click()
    expect(page.get_by_text("The bin is empty")).to_be_visible()
    assert not list(tmp_path.rglob("*.ear"))


def test_uploaded_labels_follow_their_recording_to_a_numbered_name(page, tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    upload_files(
        page, {"take.txt": format_labels(EVENTS).encode(), "take.wav": encode_wav(AUDIO), "lost.txt": b"1 2 a"}
    )
    expect(page.get_by_role("alert").last).to_contain_text("No recording here is named like lost.txt")
    page.get_by_role("link", name="take (2).wav").click()
    assert read_saved_events(page, tmp_path / "take (2).txt") == EVENTS


@pytest.mark.usefixtures("labelled_recording")
def test_label_file_is_replaced_downloaded_and_restored(page, tmp_path):
    table = b"start,end,label\n1,2,knock\n"
    page.goto("/#/listen?path=take.wav")
    page.locator("input[type=file]").set_input_files(make_upload("export.csv", b"start,end,label\n1,99x,late\n"))
    expect(page.locator("#toasts")).to_contain_text("export.csv, line 2")
    page.locator("input[type=file]").set_input_files(make_upload("export.csv", table))
    expect(page.locator(".saved")).to_contain_text("take.csv")
    get_button(page, "More for").click()
    with page.expect_download() as download:
        page.get_by_role("link", name="Download labels").click()
    assert download.value.path().read_bytes() == table
    restore_newest_entry(page)
    assert list_visible_files(tmp_path) == ["take.txt", "take.wav"]


def test_uploaded_proposals_do_not_replace_labels(page, tmp_path):
    proposals = b"path,start,end,label,score,status\nkeys.wav,3.0,3.1,knock,0.5,\nkeys.wav,3.8,3.9,,,rejected\n"
    upload_files(
        page,
        {
            "keys.wav": encode_wav(AUDIO),
            "keys.txt": format_labels(EVENTS).encode(),
            "keys.wav.proposals.csv": proposals,
        },
    )
    expect(page.locator(".state .pill")).to_have_text(["1 to review", "4 labels"])
    assert read_events(tmp_path / "keys.txt") == EVENTS
    assert read_proposals(tmp_path / "keys.wav").rejected == [(3.8, 3.9)]


@pytest.mark.parametrize("label_file", ["take.txt", "take.csv"])
def test_uploaded_log_does_not_replace_labels(page, client, tmp_path, label_file):
    encode(tmp_path / "take.wav", AUDIO)
    (tmp_path / label_file).write_text(format_labels(EVENTS))
    upload_files(page, {"take.csv": SPEED_LOG})
    expect(page.locator("#toasts")).to_contain_text("take.csv holds no labels")
    assert client.get("/labels/take.wav").json()["events"] == to_json_events(EVENTS)
    assert (tmp_path / "take.csv").read_bytes() == SPEED_LOG


def test_labels_from_a_multi_recording_export_survive_a_rename(page, tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    (tmp_path / "take.json").write_bytes(make_label_studio_export({"take.wav": "press", "other.wav": "eject"}))
    page.goto("/#/listen?path=take.wav")
    open_rename_dialog(page, "take.wav")
    submit_name(page, "other.wav")
    expect(page.locator(".saved")).to_contain_text("other.txt")
    assert read_events(tmp_path / "other.txt") == [(1, 2, "press")]


def test_multi_recording_export_labels_an_upload_that_gets_a_number(page, tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    export = make_label_studio_export({"take.wav": "press", "other.wav": "eject"})
    upload_files(page, {"take.wav": encode_wav(AUDIO), "take.json": export})
    expect(page.locator("#toasts")).to_contain_text("Gave 1 label to take (2).wav")
    assert read_events(tmp_path / "take (2).txt") == [(1, 2, "press")]


def test_edit_follows_a_recording_that_another_tab_renamed(page, client, tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    page.goto("/#/listen?path=take.wav")
    expect(get_spectrogram(page)).to_be_visible()
    client.patch("/recordings/take.wav", json={"to": "renamed.wav"})
    client.post("/recordings/take.wav", content=encode_wav(AUDIO))
    drag_span(page, 1, 2, duration_s=4)
    expect(page.get_by_role("heading", level=1)).to_have_text("renamed.wav")
    assert read_saved_events(page, tmp_path / "renamed.txt") == approximate_events([(1, 2, "event")])
    assert list_visible_files(tmp_path) == ["renamed.txt", "renamed.wav", "take.wav"]


def test_edit_of_a_deleted_recording_waits_for_its_restoration(page, client, tmp_path):
    encode(tmp_path / "take.wav", AUDIO)
    page.goto("/#/listen?path=take.wav")
    expect(get_spectrogram(page)).to_be_visible()
    client.delete("/recordings/take.wav")
    client.post("/recordings/take.wav", content=encode_wav(AUDIO))
    drag_span(page, 1, 2, duration_s=4)
    expect(page.locator("#toasts")).to_contain_text("take.wav was deleted")
    restore_newest_entry(page)
    wait_until(lambda: page.wait_for_timeout(50) or (tmp_path / "take (2).txt").exists())
    assert list_visible_files(tmp_path) == ["take (2).txt", "take (2).wav", "take.wav"]


@pytest.mark.usefixtures("labelled_recording")
def test_orphaned_proposals_do_not_block_a_restore(page, client, tmp_path):
    write_proposals(tmp_path / "take.wav", Proposals([], [(3.8, 3.9)]))
    client.delete("/recordings/take.wav")
    write_proposals(tmp_path / "take.wav", Proposals([{"start": 0, "end": 1, "label": "a", "score": 0.5}], []))
    restore_newest_entry(page)
    assert list_visible_files(tmp_path) == ["take.txt", "take.wav", "take.wav.proposals.csv"]
    assert read_proposals(tmp_path / "take.wav").rejected == [(3.8, 3.9)]


@pytest.mark.usefixtures("labelled_recording")
def test_restored_labels_follow_a_renamed_recording(page, client, tmp_path):
    client.put("/label-files/take.wav", content=format_labels([(1, 2, "new")]))
    client.patch("/recordings/take.wav", json={"to": "line/renamed.wav"})
    client.post("/recordings/take.wav", content=encode_wav(AUDIO))
    restore_newest_entry(page)
    assert list_visible_files(tmp_path) == ["line/renamed.txt", "line/renamed.wav", "take.wav"]
    assert read_events(tmp_path / "line" / "renamed.txt") == EVENTS


@pytest.mark.usefixtures("labelled_recording")
def test_restored_recording_shares_no_label_file(page, client, tmp_path):
    client.delete("/recordings/take.wav")
    encode(tmp_path / "take.flac", AUDIO, "flac")
    restore_newest_entry(page)
    assert client.get("/labels/take.flac").json()["events"] == []
    assert client.get("/labels/take (2).wav").json()["events"] == to_json_events(EVENTS)


@pytest.mark.usefixtures("labelled_recording")
def test_replacing_shared_labels_leaves_the_other_format_labelled(page, client, tmp_path):
    encode(tmp_path / "take.flac", AUDIO, "flac")
    upload_files(page, {"take.wav.txt": format_labels([(1, 2, "new")]).encode()})
    expect(page.locator("#toasts")).to_contain_text("Gave 1 label to take.wav")
    assert client.get("/labels/take.flac").json()["events"] == to_json_events(EVENTS)


def test_sign_out_revokes_only_that_cookie(browser, tmp_path):
    def get_status(cookies):
        return httpx.get(f"{address}/api/folder", cookies=cookies, trust_env=False).status_code

    with serving(tmp_path, port=0, token=TOKEN) as address, open_browser_page(browser, address) as page:
        other_cookies = dict(httpx.post(f"{address}/api/session", json={"token": TOKEN}, trust_env=False).cookies)
        page.goto("/")
        page.get_by_label("Token").fill(TOKEN)
        page.keyboard.press("Enter")
        expect(get_button(page, "Sign out")).to_be_visible()
        page_cookies = {cookie["name"]: cookie["value"] for cookie in page.context.cookies()}
        assert get_status(page_cookies) == 200
        get_button(page, "Sign out").click()
        expect(page.get_by_label("Token")).to_be_visible()
        assert get_status(page_cookies) == 401
        assert get_status(other_cookies) == 200
    with serving(tmp_path, port=0, token=TOKEN) as address:
        assert get_status(page_cookies) == 401
        assert get_status(other_cookies) == 200
