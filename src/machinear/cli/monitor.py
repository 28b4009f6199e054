"""`machinear monitor`."""

import logging
import signal
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from cyclopts import Parameter

from machinear.cli import output
from machinear.cli.history import format_local_time, print_alarms
from machinear.core import InputError, format_count, require_extra

if TYPE_CHECKING:
    from machinear.monitor.config import Config
    from machinear.monitor.service import Monitor

_METER_DURATION_S = 30.0
_METER_REFRESH_S = 0.1
_METER_FLOOR_DB = -90  # Below the noise of any working microphone.
_METER_STEP_DB = 3


def monitor(
    settings: Annotated[Path | None, Parameter(help="The TOML file that names the store, sensors and outputs.")] = None,
    /,
    *,
    list_devices: Annotated[bool, Parameter(help="Show the microphones with their live levels.")] = False,
    check: Annotated[
        bool, Parameter(help="Check the settings, report what would alarm and how often falsely, and exit.")
    ] = False,
    relearn: Annotated[
        list[str] | None, Parameter(help="Discard this sensor's learned model and wear baselines; may repeat.")
    ] = None,
) -> None:
    """Monitor live sensors, or replay recordings through the alarm rules."""
    require_extra("live", "pydantic", "sounddevice", "paho", "prometheus_client", "apprise")
    if list_devices:
        _show_devices()
        return
    if settings is None:
        raise InputError("Give a settings file (machinear monitor plant.toml), or --list-devices.")
    from machinear.monitor.config import read_config

    config = read_config(settings)
    if config.web:
        require_extra("web", "fastapi", "uvicorn")
        from machinear.web.auth.sessions import build_credentials

        build_credentials(config.web.token, config.web.tokens)  # Raises for an invalid token.
    if check:
        from machinear.monitor.check import check_config

        for line in check_config(config):
            output.print_text(line)
    else:
        _print_replay_summary(_run_monitor(config, relearn or []))


def _run_monitor(config: Config, relearn: list[str]) -> Monitor:
    from machinear.monitor.service import Monitor

    with ExitStack() as stack:
        _start_logging(stack)
        service = stack.enter_context(Monitor(config, relearn))
        web = config.web
        if web:
            from machinear.web.server import serving

            stack.enter_context(serving(config.store, host=web.host, port=web.port, token=web.token, tokens=web.tokens))
        for signal_number in (signal.SIGTERM, signal.SIGINT):
            previous_handler = signal.signal(signal_number, lambda *_: service.stop())
            stack.callback(signal.signal, signal_number, previous_handler)
        service.run()
    return service


def _print_replay_summary(service: Monitor) -> None:
    sensors = [sensor for sensor in service.sensors if sensor.is_finished]
    if not sensors:
        return
    store = service.writer.store
    alarms = [alarm for sensor in sensors for alarm in store.alarms(sensor.name, limit=-1) if alarm["replay"]]
    row_count = sum(sensor.pipeline.row_count for sensor in sensors)
    output.print_text(f"Replayed: {row_count} rows, {format_count(len(alarms), 'alarm')}.")
    print_alarms(sorted(alarms, key=lambda alarm: alarm["raised"]))


class _LogFormatter(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        return f"{format_local_time(record.created)} {output.escape_control_characters(record.message)}"


def _start_logging(stack: ExitStack) -> None:
    handler = logging.StreamHandler(sys.stderr)
    handler.setFormatter(_LogFormatter())
    logger = logging.getLogger("machinear.monitor")
    logger.setLevel(logging.INFO)
    logger.addHandler(handler)
    stack.callback(logger.removeHandler, handler)


def _show_devices() -> None:
    from rich.live import Live
    from rich.text import Text

    from machinear.monitor.sources.microphone import list_input_devices, measure_levels

    sources = {name: output.escape_control_characters(f"device:{name}") for name in list_input_devices()}
    if not sources:
        raise InputError("No microphone was found. Is one plugged in, and may this user use it (the 'audio' group)?")
    width = max(map(len, sources.values()))
    with measure_levels(list(sources)) as levels, Live(auto_refresh=False) as display:
        deadline = time.monotonic() + _METER_DURATION_S
        while True:
            is_done = time.monotonic() > deadline or not (display.console.is_terminal or None in levels.values())
            lines = [f"  {source:<{width}}  {_format_meter(levels[name])}" for name, source in sources.items()]
            display.update(Text("\n".join(lines)), refresh=True)
            if is_done:
                break
            time.sleep(_METER_REFRESH_S)
    print()


def _format_meter(level: float | str | None) -> str:
    """Format a level in dB, a device's error message, or None for a device that has not answered yet."""
    if not isinstance(level, float):
        return level or "..."
    if level <= _METER_FLOOR_DB:
        return "silent"
    return f"{level:4.0f} dB {'#' * round((level - _METER_FLOOR_DB) / _METER_STEP_DB)}"
