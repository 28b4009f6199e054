"""The interface of a feature extractor."""

from abc import ABC, abstractmethod
from typing import ClassVar

from machinear.core import Array


class Extractor(ABC):
    """Converts pieces of audio to feature vectors. Write one as a frozen dataclass whose fields are its settings.

    A piece's features must not depend on the rest of the batch, and should be nearly equal at any sample rate.
    To be saved in a model, an extractor needs a `tag` that never changes and an entry in `STORED_EXTRACTORS`.
    """

    tag: ClassVar[str]

    def __init_subclass__(cls) -> None:
        """Default `tag` to the class name, so that an error can name an extractor that cannot be saved."""
        cls.tag = getattr(cls, "tag", cls.__name__)

    @abstractmethod
    def __call__(self, pieces: Array, rate_hz: int) -> Array:
        """Return ``(pieces, columns)`` for float32 ``(pieces, samples)`` with full scale at 1."""

    @abstractmethod
    def column_names(self) -> list[str]:
        """Return a unique name for each column."""
