"""Helpers for driving the pages in a browser."""

import os
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect

from machinear.io.annotations.files import read_labels

TIMEOUT_MS = int(os.environ.get("MACHINEAR_BROWSER_TIMEOUT_MS", 120_000))  # Generous, for a loaded machine.
DESKTOP = {"viewport": {"width": 1300, "height": 900}}
PHONE = {"viewport": {"width": 390, "height": 800}, "is_mobile": True, "has_touch": True}
TOKEN = "a-token-of-this-test"
_AXIS_WIDTH_PX = 44  # The spectrogram's frequency axis.


@contextmanager
def open_browser_page(browser, address, **device):
    """Yield a page. On exit, assert that no script failed, violated the security policy, or used another server."""
    errors = []

    def watch_page(page):
        page.on("pageerror", errors.append)
        page.on("console", lambda line: "Content Security Policy" in line.text and errors.append(line.text))
        page.on("request", lambda request: address in request.url or errors.append(request.url))

    with browser.new_context(base_url=address, **device or DESKTOP) as context:
        context.set_default_timeout(TIMEOUT_MS)
        context.on("page", watch_page)
        yield context.new_page()
        assert not errors, errors


def get_button(page, name):
    return page.get_by_role("button", name=name)


def get_spectrogram(page):
    """Return a locator that matches once the spectrogram is completely drawn."""
    return page.locator('.spectrogram[aria-busy="false"]')


def drag_span(page, start_s, end_s=None, duration_s=40):
    """Drag across a spectrogram that shows `duration_s` from the start, or click it if `end_s` is None."""
    box = get_spectrogram(page).bounding_box()

    def get_x(time_s):
        return box["x"] + _AXIS_WIDTH_PX + time_s / duration_s * (box["width"] - _AXIS_WIDTH_PX)

    page.mouse.move(get_x(start_s), box["y"] + 100)
    page.mouse.down()
    page.mouse.move(get_x(end_s or start_s), box["y"] + 100, steps=2)
    page.mouse.up()


def make_upload(name, content):
    return {"name": name, "mimeType": "application/octet-stream", "buffer": content}


def submit_name(page, name):
    """Type `name` into the open dialog, and submit it."""
    page.get_by_role("dialog").get_by_role("textbox").fill(name)
    page.keyboard.press("Enter")


def add_label_name(page, name):
    page.keyboard.press("l")
    submit_name(page, name)
    expect(page.get_by_role("dialog")).to_have_count(0)


def read_events(label_file):
    return [(event.start_s, event.end_s, event.label) for event in read_labels(label_file)]


def read_saved_events(page, label_file):
    """Wait until the page has saved its edits, and return the events in `label_file`."""
    expect(page.locator(".saved")).to_contain_text("Saved in")
    return read_events(label_file)


def approximate_events(events, tolerance_s=0.06):
    return [
        (pytest.approx(start_s, abs=tolerance_s), pytest.approx(end_s, abs=tolerance_s), label)
        for start_s, end_s, label in events
    ]


def open_train_form(page, kind_title, *directories):
    """Open the Train page for a model named ``motor``, and check `directories` in its first list."""
    page.goto("about:blank")
    page.goto("/#/train")
    page.get_by_label(kind_title).check()
    page.get_by_label("Name", exact=True).fill("motor")
    for directory in directories:
        page.locator(".ticks").first.get_by_text(directory, exact=True).check()


def submit_train_form(page):
    get_button(page, "Train and").click()
    expect(page.get_by_role("heading", name="Model card")).to_be_visible()


def diagnose_recording(page, name):
    """Run the only model on a recording, and return the locator of the verdict."""
    page.goto("/#/diagnose")
    page.get_by_label("A recording in the folder").select_option(name)
    return page.locator(".verdict")
