"""Writing a store as a monitor would, with contents that the test chooses."""

import time

from machinear.monitor.store.writer import StoreWriter

HOUR_S = 3600
DAY_S = 86_400
DETECTOR = {"name": "motor", "kind": "detector", "threshold": 1.0, "configured_threshold": 1.0, "detector": "0"}
SEGMENTER = {"name": "moves", "kind": "segmenter", "threshold": None}
WEAR = {"name": "wear", "kind": "wear", "threshold": None}
CYCLE = {"name": "cell", "kind": "cycle", "threshold": 1.0}
REGRESSOR = {"name": "speed", "kind": "regressor", "threshold": None, "min_value": 1400, "max_value": 1600}


class StoreBuilder:
    """Times are seconds after `origin`, a Unix time. Changes reach the store at `flush`."""

    def __init__(self, directory, origin=None):
        self.writer = StoreWriter(directory)
        self.origin = time.time() if origin is None else origin

    def add_sensor(self, name="m1", models=(DETECTOR,), **fields):
        status = {"name": name, "source": "device:hw", "state": "watching", "detail": "", "models": list(models)}
        self.writer.set_sensor_status(status | {"heartbeat": time.time() + HOUR_S} | fields)

    def add_row(self, offset_s=0.0, model="motor", *, replay=False, **columns):
        row = {"sensor": "m1", "model": model, "time": self.origin + offset_s, "start": 0.0, "end": 1.0}
        threshold = 1.0 if model in ("motor", "cell") else None
        self.writer.add_row(row | {"label": "normal", "score": 0.5, "threshold": threshold} | columns, replay)

    def add_alarm(self, alarm_id, began_s=-60.0, cleared_s=None, **fields):
        alarm = {"id": alarm_id, "sensor": "m1", "rule": "motor", "kind": "detector", "message": f"change {alarm_id}"}
        alarm |= {"began": self.origin + began_s, "raised": self.origin + began_s, "score": 2.0}
        alarm["cleared"] = None if cleared_s is None else self.origin + cleared_s
        self.writer.set_alarm(alarm | {"replay": False, "announced": True} | fields)

    def flush(self):
        """Commit, and return the `Store`."""
        self.writer.flush()
        assert not self.writer.write_error
        return self.writer.store

    def close(self):
        self.writer.close()
