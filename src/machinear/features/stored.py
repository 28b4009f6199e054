"""The extractors that a model file can hold. Each is imported only when a model names it."""

from importlib import import_module

from machinear.features.base import Extractor

STORED_EXTRACTORS = {
    "Encoder": "features.encoder:Encoder",
    "LineFeatures": "tasks.regression.features:LineFeatures",
    "MelImage": "features.mel:MelImage",
    "SplineSpectrum": "tasks.classification.features:SplineSpectrum",
    "SteadyFeatures": "tasks.detection.features:SteadyFeatures",
    "ThirteenFeatures": "tasks.classification.features:ThirteenFeatures",
    "Views": "features.spectral:SpectralFeatures",
}
"""The module and class for each `tag`."""


def import_extractor_class(tag: str) -> type[Extractor]:
    module, name = STORED_EXTRACTORS[tag].split(":")
    return getattr(import_module(f"machinear.{module}"), name)
