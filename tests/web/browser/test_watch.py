"""The Watch, sensor and alarm pages, and the weekly report as they open it."""

import signal
import socket
import time
from contextlib import closing

import numpy as np
import pytest
from browsing import PHONE, TOKEN, get_button, open_browser_page
from plant import Plant, find_free_port, train_detector, wait_until
from playwright.sync_api import expect
from stores import CYCLE, DAY_S, DETECTOR, HOUR_S, REGRESSOR, WEAR, StoreBuilder

from machinear.web.server import serving

pytestmark = [pytest.mark.browser, pytest.mark.server]

GREEN = "main .good"
UNLIMITED_REGRESSOR = REGRESSOR | {"min_value": None, "max_value": None}
NAMING_SEGMENTER = {"name": "motor", "kind": "segmenter", "alarm_on": []}


@pytest.fixture
def builder(tmp_path):
    with closing(StoreBuilder(tmp_path)) as builder:
        yield builder


def open_page(page, builder, route=""):
    builder.flush()
    page.goto(f"/#/{route}")


def open_report(page, builder):
    """Open the weekly report from the overview, and return the locator of its body."""
    open_page(page, builder)
    get_button(page, "Weekly report").click()
    with page.expect_popup() as popup:
        page.get_by_role("link", name="Open").click()
    return popup.value.locator("body")


def add_audio_hours(builder, hours, sensor="m1", **columns):
    """Add whole hours of audio, counted from the current one, with one row each."""
    for hour in hours:
        start = (builder.origin // HOUR_S + hour) * HOUR_S
        builder.writer.add_audio_duration(sensor, start, HOUR_S, False)
        builder.add_row(time=start, end=HOUR_S, sensor=sensor, **columns)


def record_canvas_texts(page):
    """From the next load on, collect every text drawn on a canvas in `window.texts`."""
    page.add_init_script("""window.texts = []; const fillText = CanvasRenderingContext2D.prototype.fillText;
        CanvasRenderingContext2D.prototype.fillText = function (...args) {
            texts.push(args[0]); fillText.apply(this, args) }""")


def wait_for_canvas_texts(page, *texts):
    wait_until(lambda: set(texts) <= set(page.evaluate("texts")), texts)


def test_stalled_connection_shows_no_contact_and_recovers(page, builder):
    builder.add_row()
    builder.add_sensor()
    sensor_page = page.context.new_page()
    open_page(sensor_page, builder, "sensor?name=m1")
    open_page(page, builder)
    expect(page.locator(".verdict")).to_contain_text("Everything sounds normal")
    expect(sensor_page.locator(".heading")).to_contain_text("Watching")
    expect(sensor_page.locator("main")).to_contain_text("normal, 0.50")

    page.context.route("**/api/**", lambda route: None)

    for stalled_page in (page, sensor_page):
        expect(stalled_page.locator("main .pill")).to_have_text("No contact")
        expect(stalled_page.locator(GREEN)).to_have_count(0)
        expect(stalled_page.locator("main")).not_to_contain_text("0.50")
    expect(page.locator(".verdict")).to_contain_text("No contact")
    builder.add_alarm("a")
    builder.flush()
    page.context.route("**/api/**", lambda route: route.continue_())
    expect(page.locator(".verdict")).to_contain_text("1 active alarm")
    expect(page.locator("#offline")).to_be_hidden()


def test_stopped_monitor_is_named_in_banner(page, builder):
    builder.add_sensor(state="stopped")
    open_page(page, builder)

    expect(page.locator(".verdict")).to_contain_text("monitor stopped")


@pytest.mark.parametrize("route", ["", "sensor?name=m1"], ids=["overview", "sensor"])
def test_frozen_monitor_is_blamed_and_no_stale_reading_is_shown(page, builder, route):
    builder.add_row(score=0.22)
    builder.add_sensor(heartbeat=time.time() - 60, level_db=-21.0, context={"rpm": 1480})
    open_page(page, builder, route)

    expect(page.locator("main .pill")).to_have_text("No contact")
    expect(page.locator("main")).to_contain_text("The monitor has not responded")
    for stale_text in ("0.22", "-21 dB", "1,480 rpm"):
        expect(page.locator("main")).not_to_contain_text(stale_text)


@pytest.mark.parametrize(
    ("expected", "status", "rows"),
    [
        pytest.param("Nothing heard yet", {"state": "waiting"}, [], id="waiting"),
        pytest.param("Nothing judged yet", {}, [], id="no row"),
        pytest.param("Nothing recent", {}, [{"offset_s": -5 * HOUR_S}], id="old row"),
        pytest.param("Cannot tell", {}, [{"offset_s": -90, "label": "unknown"}], id="last row unknown"),
        pytest.param("Last sound was unusual", {}, [{"offset_s": -60, "label": "anomalous"}], id="last row anomalous"),
        pytest.param("No move heard yet", {}, [{}], id="no move"),
        pytest.param("Names sounds only", {"models": [NAMING_SEGMENTER]}, [{}], id="no alarm label"),
        pytest.param("No limits set", {"models": [UNLIMITED_REGRESSOR]}, [{"model": "speed"}], id="no limit"),
        pytest.param("Learning 1 move", {}, [{}, {"model": "wear", "status": "learning"}], id="move learning"),
        pytest.param("Cannot tell 1 move", {}, [{}, {"model": "wear", "status": "unknown"}], id="move unknown"),
        pytest.param("Cannot tell", {"state": "unsure"}, [{}], id="unsure"),
    ],
)
def test_sensor_without_evidence_of_health_is_not_green(page, builder, expected, status, rows):
    builder.add_sensor(**{"models": (DETECTOR, WEAR)} | status)
    for row in rows:
        builder.add_row(**row)
    open_page(page, builder)

    expect(page.locator(".sensor .pill")).to_have_text(expected)
    expect(page.locator(GREEN)).to_have_count(0)


def test_old_spectrogram_is_titled_with_its_time(page, builder):
    builder.add_row(-10 * DAY_S)
    builder.writer.add_spectrogram("m1", time.time() - 10 * DAY_S, 0.5, 8000, np.full((4, 32), -60.0))
    builder.add_sensor()
    open_page(page, builder)
    expect(page.locator(".sensor .pill")).to_have_text("Nothing recent")

    page.locator(".sensor").click()

    expect(page.get_by_role("heading", name="The minute up to")).to_be_visible()


def test_twenty_sensors_fit_on_one_screen_grouped_by_area(page, builder):
    for index in range(20):
        builder.add_sensor(f"m{index}", area=["Press line", "<b>Cell</b>", "Utilities", ""][index % 4])
        builder.add_row(sensor=f"m{index}")
    builder.add_alarm("a", sensor="m4")
    open_page(page, builder)

    expect(page.locator(".area h3")).to_contain_text(["<b>Cell</b>", "Press line", "Utilities", "No area"])
    expect(page.locator(".area h3").nth(1)).to_contain_text("1 in alarm")
    expect(page.locator(".sensor")).to_have_count(20)
    for sensor in page.locator(".sensor").all():
        expect(sensor).to_be_in_viewport(ratio=1)


def test_selected_layout_survives_reload(page, builder):
    builder.add_sensor()
    open_page(page, builder)
    expect(page.locator(".sensor canvas")).to_have_count(1)

    get_button(page, "Compact").click()
    page.reload()

    expect(page.locator(".compact .sensor")).to_have_count(1)


@pytest.fixture
def many_alarms(builder):
    """111 cleared alarms, of which the oldest three are wear alarms."""
    builder.add_row()
    builder.add_sensor()
    for index in range(111):
        fields = {"kind": "wear", "rule": "wear:press"} if index < 3 else {}
        builder.add_alarm(f"a{index}", index - 1000, index - 999, **fields)


def test_alarms_are_counted_paged_filtered_and_acknowledged_beyond_one_page(page, builder, many_alarms):
    builder.flush().shelve_alarm("a0", HOUR_S)
    open_page(page, builder)
    expect(page.locator(".verdict")).to_contain_text("111 alarms not yet acknowledged. 3 alarms shelved.")
    get_button(page, "Older").click()
    expect(page.locator(".pager")).to_contain_text("26 to 50 of 111")
    expect(page.locator(".alarm b").first).to_have_text("change a85")
    page.get_by_label("Kind").select_option("detector")
    get_button(page, "Acknowledge all 108").click()
    expect(page.locator(".verdict")).to_contain_text("3 alarms not yet")
    expect(page.locator(".verdict.good")).to_have_count(0)
    page.get_by_label("Kind").select_option("")
    page.get_by_label("State").select_option("unacknowledged")
    expect(page.locator(".alarm b")).to_have_text(["change a2", "change a1", "change a0"])
    get_button(page, "Acknowledge all 3").click()
    expect(page.locator(".verdict")).to_contain_text("Everything sounds normal")


@pytest.mark.parametrize("control", ["back", "breadcrumb"])
def test_returning_from_alarm_restores_filters_and_page(page, builder, many_alarms, control):
    builder.add_sensor("m2")
    filters = {"State": "cleared", "Kind": "detector", "Sensor": "m1"}
    open_page(page, builder)
    for label, value in filters.items():
        page.get_by_label(label, exact=True).select_option(value)
    get_button(page, "Older").click()
    page.get_by_role("link", name="change a85").click()
    expect(page.get_by_role("heading", level=1)).to_have_text("change a85")

    if control == "back":
        page.go_back()
    else:
        page.locator(".crumbs").get_by_text("Watch").click()

    expect(page.locator(".pager")).to_contain_text("26 to 50 of 108")
    for label, value in filters.items():
        expect(page.get_by_label(label, exact=True)).to_have_value(value)


def test_shelved_filter_lists_cleared_acknowledged_alarm(page, builder):
    builder.add_sensor()
    builder.add_alarm("shelved", -60, -50)
    builder.add_alarm("other", -40, -30, rule="other")
    store = builder.flush()
    store.shelve_alarm("shelved", HOUR_S)
    store.acknowledge_all()
    open_page(page, builder)

    page.get_by_label("State").select_option("shelved")

    expect(page.locator(".alarm b")).to_have_text(["change shelved"])
    expect(page.locator(".verdict")).to_contain_text("1 alarm shelved")


def test_named_user_and_note_appear_in_audit_trail(browser, builder, tmp_path):
    builder.add_sensor()
    builder.add_alarm("a")
    with serving(tmp_path, port=0, tokens={"anna": TOKEN}) as address, open_browser_page(browser, address) as page:
        open_page(page, builder, "alarm?id=a")
        page.get_by_label("Token").fill(TOKEN)
        get_button(page, "Sign in").click()
        expect(get_button(page, "Sign out anna")).to_be_visible()

        page.get_by_label("Note").fill("<b>bearing</b> ordered")
        get_button(page, "8 hours").click()
        expect(page.locator(".audit li")).to_have_count(1)
        get_button(page, "Acknowledge").click()

        for route in ("alarm?id=a", "sensor?name=m1", "watch"):
            page.goto(f"/#/{route}")
            expect(page.locator(".audit li span")).to_have_text(["Acknowledged", "Shelved for 8 h"])
            expect(page.locator(".audit li small")).to_contain_text(["anna (web)"] * 2)
            expect(page.locator(".audit q")).to_have_text(["<b>bearing</b> ordered"])


def test_wear_table_shows_current_status_and_distinct_colours(page, builder):
    for offset_s, status, score in [(-9000, "ok", 0.1), (-2, "alarm", 1.46), (-1, "ok", 0.2)]:
        for index in range(15):
            builder.add_row(offset_s, "wear", label=f"move {index}", status=status, score=score, change="")
    builder.add_sensor(models=[WEAR])
    open_page(page, builder, "sensor?name=m1")

    expect(page.locator("td .pill")).to_have_text(["ok"] * 15)
    expect(page.locator("table").last).not_to_contain_text("1.46")
    wait_until(lambda: len({swatch.get_attribute("style") for swatch in page.locator("td .swatch").all()}) == 15)


def test_band_spectrum_has_frequency_labels(page, builder):
    builder.add_alarm("a", kind="wear")
    spectra = {"hz": np.geomspace(53.7, 7311, 40).tolist(), "before_db": [-60] * 40, "after_db": [-50] * 40}
    builder.writer.set_spectra("a", spectra)
    record_canvas_texts(page)
    open_page(page, builder, "alarm?id=a")

    wait_for_canvas_texts(page, "100", "1k", "5k")


def test_double_click_shelves_once(page, builder):
    builder.add_alarm("a")
    open_page(page, builder, "alarm?id=a")
    get_button(page, "8 hours").hover()

    for click_count in (1, 2):
        page.mouse.down(click_count=click_count)
        page.mouse.up(click_count=click_count)
        expect(get_button(page, "Unshelve")).to_be_visible()

    get_button(page, "Acknowledge").click()
    expect(get_button(page, "Acknowledged")).to_be_visible()
    assert builder.writer.store.get_alarm("a")["shelved_until"]


@pytest.fixture
def two_faults(builder):
    """Ten minutes with a fault of score 1.5 and one of 3, two machine states, and silence at the end."""
    builder.add_sensor()
    for index in range(600):
        row = {"cause": ""}
        if 100 <= index < 160 or 400 <= index < 460:
            row = {"label": "anomalous", "score": 1.5 if index < 160 else 3.0, "cause": "tone"}
        elif index >= 500:
            row = {"label": "unknown", "score": 36.0, "cause": "no signal"}
        builder.add_row(index - 600, rpm=1500.0, state="cutting" if index < 300 else "idle", **row)


def test_score_chart_shows_speed_states_and_silence(page, builder, two_faults):
    record_canvas_texts(page)
    open_page(page, builder, "sensor?name=m1")

    wait_for_canvas_texts(page, "cutting", "idle", "no signal", "1000", "3")
    assert "30" not in page.evaluate("texts")


def test_threshold_is_simulated_and_set_with_note(page, builder, two_faults):
    open_page(page, builder, "sensor?name=m1")
    page.get_by_text("Threshold 1: try another").click()
    expect(page.locator("details")).to_contain_text("would have raised 2 alarms")
    page.get_by_label("Threshold").fill("2")
    get_button(page, "Try it").click()
    expect(page.locator("details")).to_contain_text("would have raised 1 alarm, against 2 at 1")
    page.get_by_label("Note").fill("new fan nearby")

    get_button(page, "Use this threshold").click()

    expect(get_button(page, "Go back to 1")).to_be_visible()
    expect(page.locator(".audit li")).to_contain_text("from 1 to 2new fan nearby")
    assert builder.writer.store.list_models("m1")[0]["threshold"] == 2


def test_unknown_row_hides_no_fault_in_long_timeline(page, builder):
    hour_start = time.time() // HOUR_S * HOUR_S
    builder.add_row(time=hour_start - 90, label="unknown", score=36.0, cause="clipped")
    builder.add_row(time=hour_start - 89, label="anomalous", score=7.0)
    builder.add_sensor()
    open_page(page, builder, "sensor?name=m1")

    with page.expect_response("**/timeline?*") as response:
        page.get_by_label("Time shown").select_option("Week's peaks")

    assert [row["score"] for row in response.value.json()] == [7]


def test_units_and_chatter_show_their_verdicts(page, builder):
    for offset_s, verdict, label in [(-40, "fail", "anomalous"), (-30, "pass", "normal")]:
        builder.add_row(offset_s, "unit", path=f"/in/{verdict}.wav", verdict=verdict, label=label, change="")
    builder.add_row(-30, "chatter", label="unsure", score=0.15)
    builder.add_sensor(models=[{"name": name, "kind": name, "threshold": None} for name in ("unit", "chatter")])
    open_page(page, builder, "sensor?name=m1")

    expect(page.locator("td .pill")).to_have_text(["Pass", "Fail"])
    expect(page.locator(".heading .pill")).to_have_text("Cannot tell")
    expect(page.locator("main")).not_to_contain_text("15%")


def test_cycle_panel_shows_counts_and_times(page, builder):
    for index, (duration_s, label) in enumerate([(11, "normal"), (12, "normal"), (19, "anomalous"), (2, "unknown")]):
        builder.add_row(20 * index - 80, "cell", end=duration_s, label=label, program=1)
    builder.add_sensor(models=[CYCLE])
    open_page(page, builder, "sensor?name=m1")

    expect(page.locator(".figures dd")).to_have_text(["4", "1", "14.00 s", "11.00 s", "19.00 s"])
    expect(page.locator(".chart canvas")).to_have_count(2)
    page.get_by_label("Time shown").select_option("Week, by hour")
    expect(page.locator(".u-legend").first.get_by_text("High")).to_be_visible()


@pytest.mark.parametrize("period", ["Latest", "Day, by hour"])
def test_regressor_chart_includes_both_limits(page, builder, period):
    for index in range(20):
        builder.add_row(index - 20, "speed", label="estimated", score=None, value=1500.0, low=1490.0, high=1510.0)
    builder.add_sensor(models=[REGRESSOR])
    record_canvas_texts(page)
    open_page(page, builder, "sensor?name=m1")
    page.get_by_label("Time shown").select_option(period)

    expect(page.locator("main")).to_contain_text("1,500 (1,490 to 1,510)")
    expect(page.locator(".u-series:visible", has_text="Limit")).to_have_count(2)
    wait_for_canvas_texts(page, "1,400", "1,600")


def test_report_shows_alarm_message_as_text(page, builder):
    builder.add_row()
    builder.add_alarm("a", -60, -59, message="a <b>new</b> tone")
    builder.add_sensor()

    expect(open_report(page, builder)).to_contain_text("a <b>new</b> tone")


def test_wear_alarm_marked_false_says_how_it_ends_on_page_and_in_report(page, builder):
    builder.add_sensor(models=[WEAR])
    add_audio_hours(builder, [-1], model="wear", label="press", score=10, status="alarm")
    builder.add_alarm("a", kind="wear", rule="wear:press")
    open_page(page, builder, "alarm?id=a")

    get_button(page, "False alarm").click()

    expect(page.locator(".callout")).to_contain_text("still active. The monitor clears it and learns a new baseline")
    report = open_report(page, builder)
    expect(report).to_contain_text("learns a new baseline")
    expect(report).not_to_contain_text("needs a look")


def test_report_lists_strongest_fault_first(page, builder):
    for name, score in [("a", 1.2), ("z", 30)]:
        builder.add_sensor(name)
        builder.add_alarm(name, sensor=name, score=score)

    expect(open_report(page, builder).get_by_text("In alarm since")).to_contain_text(["change z", "change a"])


def test_report_of_new_sensor_with_lowered_threshold_has_no_finding(page, builder):
    builder.add_sensor()
    add_audio_hours(builder, range(-10, -5))
    add_audio_hours(builder, range(-5, 2), threshold=0.55)
    builder.flush().set_threshold("m1", "motor", 0.55)

    report = open_report(page, builder)

    expect(report).to_contain_text("Nothing that was heard needs a look")
    expect(report).to_contain_text("The threshold of motor is set to 0.55")
    expect(report.locator("table").first.locator("td").nth(3)).to_have_text("none")


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


def test_alarm_of_real_monitor_is_played_acknowledged_shelved_and_marked_on_phone(browser, tmp_path):
    with Plant(tmp_path) as plant:
        port = find_free_port()
        plant.configure("folder:incoming", "[web]", f"port = {port}", f'token = "{TOKEN}"')
        monitor = plant.spawn_monitor()
        wait_until(lambda: is_listening(port))
        with open_browser_page(browser, f"http://127.0.0.1:{port}", **PHONE) as page:
            page.goto("/")
            page.get_by_label("Token").fill(TOKEN)
            get_button(page, "Sign in").tap()
            expect(page.get_by_role("heading", name="No alarms")).to_be_visible()
            plant.write_recording("incoming/a.wav", ("healthy", 15), ("bearing", 25))
            expect(page.locator(".verdict")).to_contain_text("1 active alarm")
            for signal_number, expected in [(signal.SIGSTOP, "No contact"), (signal.SIGCONT, "1 active alarm")]:
                monitor.send_signal(signal_number)
                expect(page.locator(".verdict h2")).to_contain_text(expected)
            page.locator(".sensor").tap()
            expect(page.locator(".chart canvas")).to_be_visible()
            assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]
            page.locator(".alarm a").tap()
            expect(page.get_by_role("heading", level=1)).to_contain_text("kHz")
            expect(page.locator(".chart canvas")).to_be_visible()
            get_button(page, "Play").tap()
            expect(get_button(page, "Pause")).to_be_visible()

            get_button(page, "Acknowledge").tap()
            get_button(page, "8 hours").tap()
            expect(page.locator(".heading")).to_contain_text("Shelved until")
            [alarm] = plant.store.alarms()
            assert alarm["shelved_until"] - alarm["acknowledged"] == pytest.approx(8 * HOUR_S, abs=300)

            examples = tmp_path / "data" / "examples" / "m1"
            get_button(page, "This is normal").tap()
            expect(page.locator(".decide")).to_contain_text("flagged 100% of this sound before, and flags 0% now")
            expect(page.locator(".heading")).to_contain_text("False alarm")
            assert [path.parent.name for path in examples.rglob(f"{alarm['id']}.flac")] == ["normal"]
            get_button(page, "True alarm").tap()
            expect(page.locator(".decide")).to_contain_text("Saved as examples/m1/anomalous")
            expect(page.locator(".heading")).to_contain_text("True alarm")
            [example] = examples.rglob(f"{alarm['id']}.flac")
            assert len(list(examples.glob("normal/*.flac"))) == 1
            assert {row["label"] for row in train_detector().predict(example)[1:]} == {"anomalous"}
            assert page.request.get("/api/models").json() == []  # The store's copy of the detector is not listed.

            page.goto("/")
            expect(page.locator(".sensor")).to_be_visible()
            monitor.terminate()
            assert monitor.wait(60) == 0
            expect(page.locator(".verdict")).to_contain_text("No contact")
