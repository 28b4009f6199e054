"""Recorder clocks that step, and the watchdog of a monitor that is suspended."""

import time
from unittest.mock import Mock

import pytest

from machinear.core import Audio
from machinear.io.recordings import encode
from machinear.monitor.config import SensorConfig
from machinear.monitor.sources.files import RecorderClock, sort_recordings
from machinear.monitor.sources.session import CaptureSession
from machinear.monitor.sources.watchdog import Watchdog

START = 1.7e9
HOUR_S = 3600
YEAR_S = 365 * 86_400
DURATION_S = 600


def assign_times(monkeypatch, clock_errors_s, interval_s=DURATION_S):
    """Return the error of each file's assigned time, and whether it is historical. The monitor restarts after each."""
    state = {}
    results = []
    for index, clock_error_s in enumerate(clock_errors_s):
        true_start = START + index * DURATION_S
        arrival_time = START + DURATION_S + index * interval_s
        monkeypatch.setattr(time, "time", lambda now=arrival_time: now)
        session = CaptureSession(8000, iter([]), true_start + clock_error_s, has_timestamp=True, duration_s=DURATION_S)
        RecorderClock("m1", state, state.__setitem__).assign_time(session, arrival_time, None)
        results.append((session.start_time - true_start, session.is_historical))
    return results


@pytest.mark.parametrize("step_s", [HOUR_S, 20 * YEAR_S], ids=["end of summer time", "reset"])
def test_clock_step_back_is_corrected_from_the_second_file_until_the_clock_is_set(monkeypatch, step_s):
    results = assign_times(monkeypatch, [0, *[-step_s] * 9, 0, 0])
    assert results == [(0, False), (-step_s, True), *[(0, False)] * 10]


@pytest.mark.parametrize("error_s", [2 * HOUR_S, YEAR_S], ids=["hours", "a year"])
def test_file_dated_in_the_future_is_timed_by_arrival_and_affects_no_other(monkeypatch, error_s):
    assert assign_times(monkeypatch, [0, error_s, 0, 0]) == [(0, False)] * 4


def test_late_upload_keeps_its_time_and_affects_no_other(monkeypatch):
    assert assign_times(monkeypatch, [0, -HOUR_S, 0]) == [(0, False), (-HOUR_S, True), (0, False)]


def test_bulk_copy_of_old_recordings_is_not_a_clock_step(monkeypatch):
    assert assign_times(monkeypatch, [0, *[-YEAR_S] * 9], interval_s=5)[1:] == [(-YEAR_S, True)] * 9


@pytest.mark.parametrize(("interval_s", "order"), [(10, [0, 1]), (0.1, [1, 0])], ids=["real time", "bulk copy"])
def test_backlog_keeps_arrival_order_unless_it_was_copied_in_bulk(tmp_path, interval_s, order):
    paths = [str(tmp_path / name) for name in ("20250331T120000Z.wav", "20000101T000000Z.wav")]
    for path in paths:
        encode(path, Audio([0.1] * 80_000, 8000))
    sensor = SensorConfig(name="m1", source=f"folder:{tmp_path}")
    assert sort_recordings(sensor, paths, [START, START + interval_s]) == [paths[index] for index in order]


@pytest.mark.parametrize("monotonic_pause_s", [600, 0], ids=["stopped process", "suspended computer"])
def test_suspension_is_a_gap_of_the_monitor_and_raises_no_sensor_alarm(monkeypatch, monotonic_pause_s):
    def set_clocks(wall_s, monotonic_s):
        monkeypatch.setattr(time, "time", lambda: START + wall_s)
        monkeypatch.setattr(time, "monotonic", lambda: 1000 + monotonic_s)

    set_clocks(0, 0)
    writer = Mock(query=Mock(return_value=[]))
    alarms = Mock()
    watchdog = Watchdog(SensorConfig(name="m1", source="device:none"), writer, alarms)
    watchdog.record_audio(START - 1, 1, is_silent=False)
    watchdog.check_timeout()

    set_clocks(600, monotonic_pause_s)
    watchdog.record_failure("the sound card dropped samples")
    watchdog.check_timeout()
    set_clocks(601, monotonic_pause_s + 1)
    watchdog.record_audio(START + 600, 1, is_silent=False)

    alarms.raise_if_inactive.assert_not_called()
    writer.set_gap.assert_called_with("m1", START, START + 600, "the monitor was not running", False)
