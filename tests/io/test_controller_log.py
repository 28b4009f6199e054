import pytest

from machinear import InputError
from machinear.core import Context
from machinear.io.context import read_log

pytestmark = pytest.mark.filterwarnings("ignore:The column")


@pytest.fixture
def parse_log(tmp_path):
    def parse_lines(header, lines):
        (tmp_path / "log.csv").write_text("\n".join([header, *lines]), "utf-8")
        return read_log(tmp_path / "log.csv")

    return parse_lines


@pytest.mark.parametrize(
    ("header", "ticks_per_s"),
    [
        pytest.param("time,rpm", 1, id="no_unit"),
        pytest.param("time,rpm\nms,1/min", 1000, id="unit_row"),
        pytest.param("time,speed\n[µs],Upm", 1e6, id="unit_row_in_brackets"),
        pytest.param("Time (ms),rpm", 1000, id="heading"),
        pytest.param("timestamp_ms,Speed (rpm)", 1000, id="heading_suffix"),
        pytest.param("Zeit [min],Drehzahl", 1 / 60, id="minutes"),
        pytest.param("Time unit: ms\ntime,rpm", 1000, id="title"),
    ],
)
def test_time_unit_is_applied(parse_log, header, ticks_per_s):
    log = parse_log(header, (f"{n * ticks_per_s},{1000 if n < 5 else 1500}" for n in range(11)))

    assert [log.get_context(3, 4), log.get_context(8, 9)] == [Context(1000), Context(1500)]


def test_times_with_ambiguous_separator_are_rejected(parse_log):
    with pytest.raises(InputError, match="line 4: time '1,000' could have decimals or thousands"):
        parse_log("time (ms),rpm", (f'"{500 * n:,}",1500' for n in range(6)))


def test_unix_milliseconds_are_absolute_times(parse_log):
    log = parse_log("time (ms),rpm", (f"{1_743_422_700_000 + 1000 * n},{1000 + n}" for n in range(10)))

    assert log.get_context(1_743_422_703, 1_743_422_704) == Context(1003)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        pytest.param("time,rpm\nticks,1/min", "time has the unit 'ticks'", id="time_in_ticks"),
        pytest.param("time (cycles),rpm", "time has the unit 'cycles'", id="time_in_cycles"),
        pytest.param("time,speed\ns,m/min", "'speed' has the unit 'm/min'", id="linear_speed"),
        pytest.param("time,Speed (%)", "has the unit '%'", id="relative_speed"),
    ],
)
def test_unknown_unit_is_rejected(parse_log, header, message):
    with pytest.raises(InputError, match=message):
        parse_log(header, (f"{n},50" for n in range(10)))


@pytest.mark.parametrize(
    ("heading", "offset_s"),
    [("machine", 0), ("Asset ID", 0.5), ("machine", 100), ("where", 0)],
    ids=["same_times", "interleaved", "consecutive", "unknown_heading"],
)
def test_log_of_several_machines_is_rejected(parse_log, heading, offset_s):
    lines = [line for n in range(10) for line in (f"{n},A,1500", f"{n + offset_s},B,900")]

    with pytest.raises(InputError, match="must describe one machine"):
        parse_log(f"time,{heading},rpm", lines)


def test_coarse_timestamps_of_one_machine_are_accepted(parse_log):
    log = parse_log("time,machine,tool,rpm", (f"{n // 4},A,T{n // 10},{1500 if n < 22 else 900}" for n in range(40)))

    assert [log.get_context(1, 2), log.get_context(7, 8)] == [Context(1500), Context(900)]
