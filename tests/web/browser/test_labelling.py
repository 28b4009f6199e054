"""Listening, labelling and reviewing."""

import io
import wave
from unittest.mock import Mock

import numpy as np
import pytest
from browsing import (
    add_label_name,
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
from plant import find_free_port, wait_until
from playwright.sync_api import expect
from served import SHIFT_RATE_HZ, encode_wav, format_labels, simulate_shift, wait_for_job

import machinear
from machinear.core import InputError
from machinear.io.annotations.proposals import Proposals, read_proposals, write_proposals
from machinear.io.recordings import encode
from machinear.tasks.base import import_task_class
from machinear.web.server import serving

pytestmark = [pytest.mark.browser, pytest.mark.server, pytest.mark.filterwarnings("ignore::machinear.InputWarning")]
AUDIO, EVENTS = simulate_shift()


def open_recording(page, directory, events=(), proposed=()):
    """Open a recording with these labels and proposals, and return its label file."""
    encode(directory / "take.wav", AUDIO)
    if events:
        (directory / "take.txt").write_text(format_labels(events))
    if proposed:
        rows = [
            {"start": start, "end": end, "label": label, "score": 0.5 + start / 100} for start, end, label in proposed
        ]
        write_proposals(directory / "take.wav", Proposals(rows, []))
    page.goto("/#/listen?path=take.wav")
    expect(get_spectrogram(page)).to_be_visible()
    return directory / "take.txt"


def to_events(rows):
    return [(row["start"], row["end"], row["label"]) for row in rows]


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)


def start_training(page):
    """Press T, and return the ID of the job that it starts."""
    with page.expect_response("**/api/jobs/train") as response:
        page.keyboard.press("t")
    assert response.value.status == 202, response.value.text()
    return response.value.json()["id"]


def test_upload_label_a_few_train_review_the_least_certain_and_train_again(page, client, tmp_path):
    label_file = tmp_path / "take.txt"
    page.goto("/")
    page.locator(".empty input[type=file]").set_input_files(make_upload("take.wav", encode_wav(AUDIO)))
    page.get_by_role("link", name="take.wav").click()
    expect(page.get_by_text("No labels yet")).to_be_visible()
    page.get_by_label("Model name").fill("moves")
    page.get_by_label("Model name").blur()
    add_label_name(page, "press")
    add_label_name(page, "eject")
    for start_s, end_s, label in EVENTS[:8]:
        page.keyboard.press("1" if label == "press" else "2")
        drag_span(page, start_s, end_s)
    assert read_saved_events(page, label_file) == approximate_events(EVENTS[:8])

    start_training(page)
    review = page.get_by_role("region", name="Review")
    expect(review).to_contain_text("32 proposals")
    proposals = [row for row in read_proposals(tmp_path / "take.wav").rows if row["start"] > 8]
    assert to_events(proposals) == approximate_events(EVENTS[8:], 0.1)
    first, second, third = sorted(proposals, key=lambda row: row["score"])[:3]
    press_keys(page, "n", "a", "x")
    expect(review).to_contain_text("30 proposals")
    read_saved_events(page, label_file)
    assert read_proposals(tmp_path / "take.wav").rejected == [(second["start"], second["end"])]
    press_keys(page, "Control+z", "a")
    assert read_saved_events(page, label_file)[8:] == sorted(to_events([first, third]))

    # The first training may be at any stage by now.
    assert wait_for_job(client, start_training(page))["state"] == "done"
    model = machinear.load(tmp_path / "models" / "moves.ear")
    assert sum(model.metadata["events"].values()) == 10
    # If the unreviewed events had been learnt as background, they would now be missed.
    assert to_events(model.predict(tmp_path / "take.wav")) == approximate_events(EVENTS, 0.1)
    expect(get_button(page, "Cancel")).to_be_hidden()
    page.get_by_role("link", name="See the whole evaluation").click()
    expect(page.get_by_role("heading", name="On sound that it has not heard")).to_be_visible()
    expect(page.get_by_role("row", name="eject").first).to_be_visible()


def test_training_restarts_before_the_page_sees_that_the_first_has_ended(page, client, tmp_path, monkeypatch):
    monkeypatch.setattr(import_task_class("segmenter"), "cross_validate", Mock(side_effect=InputError("Skipped.")))
    open_recording(page, tmp_path, EVENTS[:8])
    page.route(lambda url: "/api/jobs/" in url and not url.endswith("/train"), lambda route: route.abort())
    assert wait_for_job(client, start_training(page))["state"] == "done"
    client.delete(f"/jobs/{start_training(page)}")


def test_moves_and_undo_merge_with_a_concurrent_edit(page, tmp_path):
    file = open_recording(page, tmp_path, [(2, 5, "press"), (10, 12, "eject")])
    drag_span(page, 3, 4)
    assert read_saved_events(page, file) == approximate_events([(3, 6, "press"), (10, 12, "eject")])
    drag_span(page, 6, 11)
    assert read_saved_events(page, file) == approximate_events([(3, 10, "press"), (10, 12, "eject")])

    file.write_text(file.read_text().replace("eject", "remote") + format_labels([(30, 31, "remote")]))
    drag_span(page, 20, 22)
    expect(page.get_by_text("changed elsewhere")).to_be_visible()
    merged = [(3, 10, "press"), (10, 12, "remote"), (20, 22, "eject"), (30, 31, "remote")]
    assert read_saved_events(page, file) == approximate_events(merged)
    press_keys(page, "Control+z", "Control+z", "Control+z", "Control+Shift+z")
    assert read_saved_events(page, file) == approximate_events(
        [(3, 6, "press"), (10, 12, "remote"), (30, 31, "remote")]
    )


def test_playback_starts_at_the_cursor(page, tmp_path):
    open_recording(page, tmp_path)
    page.get_by_label("Position").fill("0:20,5")
    page.keyboard.press("Enter")
    with page.expect_request("**/sound/**") as request:
        page.keyboard.press("Space")
    assert "start=20.5&" in request.value.url


def test_playback_of_an_event_stops_at_its_end(page, tmp_path):
    open_recording(page, tmp_path, [(21, 23.5, "press")])
    page.keyboard.press("]")
    expect(page.get_by_label("Position")).to_have_value("0:23.50")
    expect(page.get_by_role("button", name="Play", exact=True)).to_be_visible()


@pytest.mark.parametrize(
    ("remote_events", "drag_s"),
    [
        pytest.param([(30, 32, "press"), (33, 35, "eject")], (32, 33.5), id="position occupied"),
        pytest.param([(1, 2, "eject")], (31, 31.5), id="deleted"),
        pytest.param([(20, 22, "press")], (31, 36), id="moved"),
        pytest.param([(30, 32, "eject")], (31, 25), id="renamed"),
    ],
)
def test_conflicting_edit_is_dropped_and_reported(page, tmp_path, remote_events, drag_s):
    file = open_recording(page, tmp_path, [(30, 32, "press")])
    drag_span(page, 31)
    file.write_text(format_labels(remote_events))
    drag_span(page, *drag_s)
    expect(page.locator("#toasts")).to_contain_text("was not kept")
    expect(page.locator("#toasts")).not_to_contain_text("both kept")
    assert read_saved_events(page, file) == remote_events
    page.keyboard.press("Control+z")
    assert read_saved_events(page, file) == remote_events


def test_points_nested_labels_and_frequency_ranges_survive_edits(page, tmp_path):
    file = open_recording(page, tmp_path, [(10, 20, "cycle")])
    hidden_text = format_labels([(12, 13, "click"), (25, 25, "look here")]) + "\\\t300.000000\t900.000000\n"
    file.write_text(file.read_text() + hidden_text)
    for start_s in (30, 35):
        drag_span(page, start_s, start_s + 2)
        read_saved_events(page, file)
    assert file.read_text().startswith(format_labels([(10, 20, "cycle")]) + hidden_text)
    assert read_events(file) == approximate_events([(10, 20, "cycle"), (30, 32, "cycle"), (35, 37, "cycle")])


@pytest.mark.parametrize("waits_for_save", [True, False], ids=["after saving", "while saving"])
@pytest.mark.parametrize(
    ("hidden", "uncovered"),
    [
        pytest.param([(12, 13, "click")], [(12, 13, "click")], id="nested"),
        pytest.param([(12, 12, "in"), (25, 25, "out")], [(12, 12.1, "in"), (25, 25.1, "out")], id="points"),
    ],
)
def test_undo_restores_a_deleted_event_with_its_hidden_labels(page, tmp_path, hidden, uncovered, waits_for_save):
    labels = [(10, 20, "cycle"), *hidden]
    file = open_recording(page, tmp_path, labels)
    drag_span(page, 17)
    held_routes = []
    page.route("**/api/labels/**", lambda route: held_routes.append(route), times=1)
    page.keyboard.press("x")
    wait_until(lambda: page.wait_for_timeout(20) or held_routes)
    if waits_for_save:
        held_routes[0].continue_()
        assert read_saved_events(page, file) == uncovered
        page.keyboard.press("Control+z")
    else:
        page.keyboard.press("Control+z")
        held_routes[0].continue_()
    read_saved_events(page, file)
    assert file.read_text() == format_labels(labels)


@pytest.mark.parametrize("typed_name", ['"big"', "\uff42\uff49\uff47"], ids=["quoted", "full-width"])
def test_undo_works_after_the_server_normalises_a_name(page, tmp_path, typed_name):
    file = open_recording(page, tmp_path, [(10, 20, "press")])
    drag_span(page, 15)
    add_label_name(page, typed_name)
    assert read_saved_events(page, file) == [(10, 20, "big")]
    expect(page.locator(".chip span")).to_have_text(["press", "big"])
    page.keyboard.press("Control+z")
    assert read_saved_events(page, file) == [(10, 20, "press")]


def test_typed_times_are_clipped_to_their_gap(page, tmp_path):
    file = open_recording(page, tmp_path, [(2, 4, "press"), (10, 12, "eject")])
    drag_span(page, 3)
    for start, end, expected in (("1.5", "5.25", (1.5, 5.25)), ("1", "30", (1, 10)), ("20", "21", (20, 21))):
        page.get_by_label("Start").fill(start)
        page.keyboard.press("Tab")
        page.keyboard.type(end)
        page.keyboard.press("Enter")
        expect(page.get_by_label("End", exact=True)).to_be_focused()
        assert read_saved_events(page, file) == sorted([(*expected, "press"), (10, 12, "eject")])


def test_offline_edits_survive_navigation_and_reload(browser, tmp_path):
    port = find_free_port()
    prompt_types = []
    with open_browser_page(browser, f"http://127.0.0.1:{port}") as page:
        page.on("dialog", lambda prompt: prompt_types.append(prompt.type) or prompt.accept())
        with serving(tmp_path, port=port):
            file = open_recording(page, tmp_path, [(2, 4, "press")])
        drag_span(page, 10, 12)
        drag_span(page, 3, 5)
        expect(page.locator(".saved")).to_contain_text("Not saved")
        page.get_by_role("link", name="Models").click()
        page.goto("about:blank")
        assert prompt_types == ["beforeunload"]
        with serving(tmp_path, port=port):
            page.goto("/#/models")
            wait_until(lambda: len(file.read_text().splitlines()) == 2)
            page.goto("/#/listen?path=take.wav")
            assert read_saved_events(page, file) == approximate_events([(4, 6, "press"), (10, 12, "press")])


def test_overlapping_drafts_from_two_tabs_do_not_block_saving(page, tmp_path):
    file = open_recording(page, tmp_path, [(2, 4, "press")])
    page.context.route(
        "**/api/labels/**", lambda route: route.abort() if route.request.method == "PUT" else route.fallback()
    )
    tabs = [page.context.new_page() for _ in range(2)]
    for tab in tabs:
        tab.goto("/#/listen?path=take.wav")
        expect(get_spectrogram(tab)).to_be_visible()
    for tab, spans_s in zip(tabs, [[(10, 12)], [(11, 13), (20, 22)]]):
        for span_s in spans_s:
            drag_span(tab, *span_s)
        expect(tab.locator(".saved")).to_contain_text("Not saved")
        tab.close()
    page.context.unroute_all()
    page.reload()
    expect(page.locator("#toasts")).to_contain_text("was not kept")
    assert read_saved_events(page, file) == approximate_events([(2, 4, "press"), (10, 12, "press"), (20, 22, "press")])


def test_loud_event_in_a_quiet_recording_is_limited(page, tmp_path):
    samples = np.random.default_rng(0).normal(0, 0.001, 600 * SHIFT_RATE_HZ)
    samples[round(300.3 * SHIFT_RATE_HZ) :][: SHIFT_RATE_HZ // 20] += 0.8 * np.sin(np.arange(SHIFT_RATE_HZ // 20))
    encode(tmp_path / "take.wav", machinear.Audio(samples, SHIFT_RATE_HZ))
    page.goto("/#/listen?path=take.wav&at=300")
    expect(get_spectrogram(page)).to_be_visible()
    with page.expect_request("**/sound/**") as request:
        page.keyboard.press("Space")
    with wave.open(io.BytesIO(page.request.get(request.value.url).body())) as file:
        played = np.frombuffer(file.readframes(file.getnframes()), "<i2") / 32768
    assert abs(played).max() == pytest.approx(0.5, abs=0.02)
    assert played[SHIFT_RATE_HZ:].std() > 0.05


def test_names_keep_their_keys_and_colours_across_reloads_and_recordings(page, tmp_path):
    encode(tmp_path / "next.wav", AUDIO)
    encode(tmp_path / "other.wav", AUDIO)
    (tmp_path / "other.txt").write_text(format_labels([(1, 2, "move")]))
    file = open_recording(page, tmp_path)
    for start_s, name in ((1, "zip"), (11, "arm")):
        add_label_name(page, name)
        drag_span(page, start_s, start_s + 2)
    read_saved_events(page, file)

    def read_colours():
        expect(page.locator(".chip span")).to_have_text(["move", "zip", "arm"])
        return [swatch.get_attribute("style") for swatch in page.locator(".chip .swatch").all()]

    colours = read_colours()
    page.reload()
    assert read_colours() == colours
    page.goto("/#/listen?path=next.wav")
    expect(page.get_by_text("No labels yet")).to_be_visible()
    assert read_colours() == colours


def test_unused_name_releases_its_key(page, tmp_path):
    file = open_recording(page, tmp_path)
    add_label_name(page, "typo")
    add_label_name(page, "press")
    drag_span(page, 1, 3)
    read_saved_events(page, file)
    page.reload()
    expect(page.locator(".chip span")).to_have_text(["press"])


def test_rename_all_includes_proposals_and_is_undone_exactly(page, tmp_path):
    file = open_recording(page, tmp_path, EVENTS[:2], EVENTS[2:6])
    page.locator(".chip", has_text="press").click(button="right")
    submit_name(page, "eject")
    expect(page.locator(".proposal b")).to_have_text(["eject"] * 4)
    assert [label for *_, label in read_saved_events(page, file)] == ["eject"] * 2
    assert [row["label"] for row in read_proposals(tmp_path / "take.wav").rows] == ["eject"] * 4
    page.keyboard.press("Control+z")
    assert read_saved_events(page, file) == EVENTS[:2]
    assert [row["label"] for row in read_proposals(tmp_path / "take.wav").rows] == ["press", "eject"] * 2


def test_double_click_reviews_one_proposal(page, tmp_path):
    file = open_recording(page, tmp_path, EVENTS[:2], EVENTS[2:6])
    get_button(page, "Review the least certain").dblclick()
    expect(get_button(page, "Reject")).to_be_visible()
    expect(page.get_by_role("region", name="Review")).to_contain_text("4 proposals")
    get_button(page, "Reject").dblclick()
    read_saved_events(page, file)
    assert read_proposals(tmp_path / "take.wav").rejected == [EVENTS[2][:2]]


def test_rejection_can_be_removed_after_a_reload(page, tmp_path):
    file = open_recording(page, tmp_path, EVENTS[:2], EVENTS[2:6])
    review = page.get_by_role("region", name="Review")
    press_keys(page, "n", "x")
    read_saved_events(page, file)
    page.reload()
    expect(review).to_contain_text("1 rejected")
    get_button(page, "Go through them").click()
    get_button(page, "Take back the rejection").click()
    expect(review).to_contain_text("4 proposals")
    read_saved_events(page, file)
    assert read_proposals(tmp_path / "take.wav").rejected == []
