"""The services that the sensors of one monitor share, and the state that each keeps across a restart."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from machinear.monitor.alarms.clips import ClipWorker
    from machinear.monitor.alarms.registry import AlarmRegistry
    from machinear.monitor.config import SensorConfig
    from machinear.monitor.inference.batching import BatchQueue
    from machinear.monitor.outputs import Output
    from machinear.monitor.sources.sound_cards import SoundCardPool
    from machinear.monitor.store.writer import StoreWriter


@dataclass(frozen=True, slots=True)
class MonitorServices:
    """Shared by all sensors. `batch_queue` is None if there are too few live sensors to gain from batching."""

    writer: StoreWriter
    alarms: AlarmRegistry
    outputs: Sequence[Output]
    keep_sound: str
    sound_cards: SoundCardPool
    batch_queue: BatchQueue | None
    clip_worker: ClipWorker


class PersistentState(dict[str, Any]):
    """A sensor's stored state as it was at start-up. A replay neither reads nor changes a live sensor's."""

    def __init__(self, sensor: SensorConfig, writer: StoreWriter) -> None:
        self._sensor = sensor
        self._writer = writer
        if not sensor.is_replay:
            records = writer.query("SELECT key, value FROM state WHERE sensor = ?", sensor.name)
            self.update((record["key"], json.loads(record["value"])) for record in records)

    def save(self, key: str, value: Any) -> None:
        """Store a JSON value for the next run. None deletes it."""
        if value is None:
            self.pop(key, None)
        if not self._sensor.is_replay:
            self._writer.set_state(self._sensor.name, key, value)
