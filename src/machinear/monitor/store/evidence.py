"""A detector's features during an alarm, and adapting the detector to them."""

import io
import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING, Self

import numpy as np

from machinear.core import Array, Context, Row

if TYPE_CHECKING:
    from machinear.tasks.detection.model import NormalDetector


@dataclass(frozen=True, slots=True, eq=False)
class Evidence:
    """A detector's `features`, of shape ``(piece_count, feature_count)``, and the context of each piece."""

    features: Array
    contexts: list[Context]

    @classmethod
    def concatenate(cls, parts: Sequence[Evidence]) -> Self:
        """Return the pieces of all `parts`, in order."""
        contexts = [context for part in parts for context in part.contexts]
        return cls(np.concatenate([part.features for part in parts]), contexts)

    @classmethod
    def deserialize(cls, record: Row) -> Self:
        """Decode a record of the table ``evidence``."""
        features = np.load(io.BytesIO(record["features"]), allow_pickle=False)
        return cls(features, [Context(*values) for values in json.loads(record["contexts"])])

    def serialize(self) -> tuple[bytes, str]:
        """Return the columns ``features`` and ``contexts`` of the table ``evidence``."""
        buffer = io.BytesIO()
        np.save(buffer, self.features, allow_pickle=False)
        return buffer.getvalue(), json.dumps([[context.rpm, context.state] for context in self.contexts])


def apply_adaptations(model: NormalDetector, adaptations: Sequence[Evidence]) -> NormalDetector:
    """Return a copy of `model` that treats each of `adaptations` as normal. A stop is still reported as a stop."""
    from machinear.tasks.detection.model import CERTAIN_STOP_DB

    for evidence in adaptations:
        level_db = float(np.median(model.memory.features.compute_level_db(evidence.features)))
        if level_db < model.quiet_db - CERTAIN_STOP_DB:
            model = replace(model, stop_db=level_db)
        else:
            model = model.adapt_to(evidence.features, evidence.contexts)
    return model


def get_detector_path(store: Path, digest: str) -> Path:
    """Return the path of a store's copy of a detector, with which marks are checked without the settings file."""
    return store / "models" / "used" / f"{Path(digest).name}.ear"
