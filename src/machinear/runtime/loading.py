"""Loading of model files."""

from pkgutil import resolve_name

from machinear.core import InputError
from machinear.io.files import PathLike
from machinear.runtime.archive import read_archive, require
from machinear.runtime.model import Model
from machinear.runtime.serialization import CORRUPTION_ERRORS, deserialize

_MODEL_CLASSES = {
    "CheckedClassifier": "classification.checked_model:CheckedClassifier",
    "ClassifierModel": "classification.model:ClassifierModel",
    "CycleModel": "cycles.model:CycleModel",
    "DetectorModel": "detection.format1:Format1Detector",
    "NormalDetector": "detection.model:NormalDetector",
    "RegressorModel": "regression.model:RegressorModel",
    "SegmenterModel": "segmentation.model:SegmenterModel",
}
"""The class under `machinear.tasks` for each `tag`. Only the one that a file names is imported."""


def load(path: PathLike) -> Model:
    """Return the model in a ``.ear`` file.

    Raises:
        InputError: If the file is missing, corrupt, too large, or of a newer format.
    """
    document, members = read_archive(path)
    try:
        model_class = resolve_name(f"machinear.tasks.{_MODEL_CLASSES[document['model']['type']]}")
        model: Model = deserialize(document["model"], model_class, members)
        require(model.kind == document["kind"], f"its kind is {document['kind']!r}, but it holds a {model.kind}")
        model.validate()
    except InputError as error:
        raise error.with_prefix(f"{path} cannot be used: ") from None
    except CORRUPTION_ERRORS as error:
        raise InputError(f"{path} is damaged ({type(error).__name__}: {error}). Train the model again.") from None
    return model
