"""Live inputs from Modbus TCP."""

import struct
import threading
import time
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

from pymodbus.client import ModbusTcpClient
from pymodbus.exceptions import ModbusException

from machinear.monitor.context.addresses import MODBUS_FORMATS, Register, parse_register
from machinear.monitor.context.connection import Connection, disable_logging
from machinear.monitor.context.signals import LiveSignal

_DEFAULT_PORT = 502
# The exception codes of the Modbus Application Protocol Specification, section 7.
_DEVICE_ERRORS = {1: "the device has no such table", 2: "the device has no such address; holding:0 is register 40001"}
_GATEWAY_ERRORS = {10: "the gateway has no such unit", 11: "the unit behind the gateway does not respond"}
_MAX_RETRY_S = 10.0  # Bounds the delay after a silent unit returns.
_MIN_PLAUSIBLE = 1e-3  # Speeds are rounded to this, so a smaller float would read as a stop.
_MAX_PLAUSIBLE = 1e7  # Above any speed or state code.
# Analog modules report overflow and a broken wire with the limits of their range.
_ERROR_VALUES = {"int16": (-(2**15), 2**15 - 1), "uint16": (2**16 - 1,), None: (2**15 - 1,)}


@dataclass(eq=False)
class _Unit:
    """One device behind the server. `retry_delay_s` is 0 while it responds."""

    registers: list[tuple[LiveSignal, Register]] = field(default_factory=list)
    retry_delay_s: float = 0.0
    retry_time: float = 0.0


class ModbusConnection(Connection):
    """Polls the units of one server over one connection.

    A gateway serves one request at a time, so waiting for a silent unit delays the others. Each cycle therefore ends
    at its first timeout, silent units are polled last and with backoff, and the timeout is short enough that no value
    of another unit goes stale. The request after a timeout gets the full timeout, since the gateway may still be
    waiting for the silent unit.
    """

    def __init__(self, signals: list[LiveSignal], config_key: str) -> None:
        super().__init__(signals, config_key)
        disable_logging("pymodbus")
        units: dict[int, _Unit] = {}
        for signal in signals:
            register = parse_register(signal.config.url)
            units.setdefault(register.unit, _Unit()).registers.append((signal, register))
        self._units = list(units.values())
        self._short_timeout_s = self.timeout_s
        if len(units) > 1:
            slack_s = min(signal.config.stale_s for signal in signals) - self.poll_interval_s
            self._short_timeout_s = min(self.timeout_s, slack_s / 2)

    def read_values(self, stop: threading.Event) -> None:
        url = urlsplit(self.config.url)
        client = ModbusTcpClient(url.hostname or "", port=url.port or _DEFAULT_PORT, retries=0)
        client.comm_params.timeout_connect = self._short_timeout_s  # pymodbus also uses it for responses.
        with closing(client):
            while not stop.is_set():
                now = time.monotonic()
                due_units = [unit for unit in self._units if unit.retry_time <= now]
                for unit in sorted(due_units, key=lambda unit: unit.retry_time):
                    has_responded = self._poll_unit(client, unit)
                    client.comm_params.timeout_connect = self._short_timeout_s if has_responded else self.timeout_s
                    if stop.is_set() or not has_responded:
                        break
                else:
                    stop.wait(self.poll_interval_s)

    def _poll_unit(self, client: ModbusTcpClient, unit: _Unit) -> bool:
        """Read a unit's registers, and return whether it responded."""
        if not client.connect():
            raise ConnectionError("the server cannot be reached")
        for signal, register in unit.registers:
            try:
                _update_signal(signal, register, _request(client, register))
            except ValueError as error:
                signal.mark_lost(str(error))
            except TimeoutError as error:
                for unit_signal, _ in unit.registers:
                    unit_signal.mark_lost(str(error))
                unit.retry_delay_s = min(2 * unit.retry_delay_s + self.poll_interval_s, _MAX_RETRY_S)
                unit.retry_time = time.monotonic() + unit.retry_delay_s
                return False
        unit.retry_delay_s = unit.retry_time = 0.0
        return True


def _request(client: Any, register: Register) -> Any:
    """Return the response. Raise `TimeoutError` if the unit is silent, and `ValueError` if it rejects the request."""
    read = {
        "coil": client.read_coils,
        "discrete": client.read_discrete_inputs,
        "input": client.read_input_registers,
        "holding": client.read_holding_registers,
    }[register.table]
    word_count = struct.calcsize(MODBUS_FORMATS[register.type or "uint16"]) // 2
    try:
        response = read(register.address, count=word_count, device_id=register.unit)
    except ModbusException, OSError:
        client.close()  # Discards a late response.
        raise TimeoutError(f"unit {register.unit} does not respond in time") from None
    if response.isError():
        code = response.exception_code
        if code in _GATEWAY_ERRORS:
            raise TimeoutError(_GATEWAY_ERRORS[code])
        raise ValueError(_DEVICE_ERRORS.get(code, f"the device reports exception code {code}"))
    if register.table in ("input", "holding") and len(response.registers) != word_count:
        raise ValueError(f"the device returns {len(response.registers)} registers, expected {word_count}")
    return response


def _update_signal(signal: LiveSignal, register: Register, response: Any) -> None:
    if register.table in ("coil", "discrete"):
        signal.set_value(bool(response.bits[0]))
    elif register.bit is not None:
        signal.set_value(bool(response.registers[0] >> register.bit & 1))
    elif len(response.registers) > 1:
        hint = "; remove :swapped from its address" if register.is_swapped else "; add :swapped to its address"
        hint += " if the word order is wrong"
        signal.set_value(_decode_registers(response.registers, register, hint), hint)
    else:
        value = _unpack(response.registers, register.type or "uint16", ">")
        if not register.type and value >= 2**15:
            raise ValueError(f"it holds either {value} or {value - 2**16}; end its address with :uint16 or :int16")
        if signal.key == "rpm" and value in _ERROR_VALUES[register.type]:
            raise ValueError(f"it holds {value}, the limit of its type, which marks an invalid measurement")
        signal.set_value(value)


def _decode_registers(registers: list[int], register: Register, hint: str) -> float:
    """Return a 32- or 64-bit value. A float that is plausible only in another byte order raises `ValueError`."""
    assert register.type
    value = _unpack(registers[::-1] if register.is_swapped else registers, register.type, ">")
    if isinstance(value, int) or _is_plausible(value):
        return value
    alternatives = [_unpack(order, register.type, endian) for order in (registers, registers[::-1]) for endian in "><"]
    if abs(value) < _MIN_PLAUSIBLE and not any(map(_is_plausible, alternatives)):
        return 0.0  # Zero, or a filtered value that has decayed towards it.
    raise ValueError(f"it holds the implausible value {value:.3g}{hint}")


def _unpack(registers: list[int], type_name: str, endian: str) -> Any:
    return struct.unpack(MODBUS_FORMATS[type_name], struct.pack(f"{endian}{len(registers)}H", *registers))[0]


def _is_plausible(value: float) -> bool:
    return _MIN_PLAUSIBLE <= abs(value) < _MAX_PLAUSIBLE
