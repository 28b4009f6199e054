"""machinear listens to machines: it finds their moves, names their faults and tracks their wear."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from machinear.analysis.bearing.diagnosis import bearing as bearing
    from machinear.analysis.chatter.diagnosis import chatter as chatter
    from machinear.analysis.clustering.discover import discover as discover
    from machinear.analysis.spectrum.survey import analyze as analyze
    from machinear.analysis.wear.trend import trend as trend
    from machinear.core import Audio as Audio
    from machinear.core import InputError as InputError
    from machinear.core import InputWarning as InputWarning
    from machinear.core import Segment as Segment
    from machinear.features.base import Extractor as Extractor
    from machinear.io.acquisition import acquisition as acquisition
    from machinear.io.recordings import read as read
    from machinear.io.tables import read_table as read_table
    from machinear.io.tables import write_table as write_table
    from machinear.runtime.batch import predict as predict
    from machinear.runtime.loading import load as load
    from machinear.tasks.classification.estimator import Classifier as Classifier
    from machinear.tasks.classification.estimator import Features as Features
    from machinear.tasks.cycles.estimator import CycleDetector as CycleDetector
    from machinear.tasks.detection.adaptation import adapt as adapt
    from machinear.tasks.detection.estimator import Detector as Detector
    from machinear.tasks.detection.inspection import inspect as inspect
    from machinear.tasks.pipelines import evaluate as evaluate
    from machinear.tasks.regression.estimator import Regressor as Regressor
    from machinear.tasks.segmentation.estimator import Segmenter as Segmenter

__version__ = "0.3.0"

# Names load on first use, so that running a model never pays for importing scikit-learn.
_MODULE_BY_NAME = {
    "Audio": "core",
    "Classifier": "tasks.classification.estimator",
    "CycleDetector": "tasks.cycles.estimator",
    "Detector": "tasks.detection.estimator",
    "Extractor": "features.base",
    "Features": "tasks.classification.estimator",
    "InputError": "core",
    "InputWarning": "core",
    "Regressor": "tasks.regression.estimator",
    "Segment": "core",
    "Segmenter": "tasks.segmentation.estimator",
    "acquisition": "io.acquisition",
    "adapt": "tasks.detection.adaptation",
    "analyze": "analysis.spectrum.survey",
    "bearing": "analysis.bearing.diagnosis",
    "chatter": "analysis.chatter.diagnosis",
    "discover": "analysis.clustering.discover",
    "evaluate": "tasks.pipelines",
    "inspect": "tasks.detection.inspection",
    "load": "runtime.loading",
    "predict": "runtime.batch",
    "read": "io.recordings",
    "read_table": "io.tables",
    "trend": "analysis.wear.trend",
    "write_table": "io.tables",
}
__all__ = list(_MODULE_BY_NAME)


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'machinear' has no attribute {name!r}")
    return getattr(import_module(f"machinear.{_MODULE_BY_NAME[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
