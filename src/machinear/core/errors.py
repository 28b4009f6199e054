"""Errors and messages for the user, with advice kept apart so that each interface can word it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self


@dataclass(frozen=True, slots=True)
class Remedy:
    """One sentence of advice that depends on the interface.

    Attributes:
        text: The sentence. ``{option}`` stands for the name of `option`.
        option: The command-line flag, or None for advice that applies only to the command line or to Python.
    """

    text: str
    option: str | None = None

    def format(self, option_name: str | None) -> str:
        """Return the sentence with `option_name` in place of ``{option}``."""
        return self.text.replace("{option}", option_name or "")


class Message(str):
    """A statement and its remedies. As a string it is worded for the command line."""

    text: str
    remedies: tuple[Remedy, ...]

    def __new__(cls, text: str, *remedies: Remedy) -> Self:
        if isinstance(text, Message):
            remedies = (*text.remedies, *remedies)
            text = text.text
        message = super().__new__(cls, " ".join([text, *(remedy.format(remedy.option) for remedy in remedies)]))
        message.text = text
        message.remedies = remedies
        return message

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.text, *self.remedies)

    def with_prefix(self, prefix: str) -> Message:
        """Return the message with `prefix` before its statement."""
        return Message(prefix + self.text, *self.remedies)

    def format_with_labels(self, option_labels: Mapping[str, str]) -> str:
        """Return the message for an interface that has only the options in `option_labels`, a label for each flag."""
        advice = [
            remedy.format(option_labels[remedy.option])
            for remedy in self.remedies
            if remedy.option is not None and remedy.option in option_labels
        ]
        return " ".join([self.text, *advice])


class InputError(ValueError):
    """An input cannot be used. `message` names the input, the rule that it breaks, and any remedies."""

    def __init__(self, text: str, *remedies: Remedy) -> None:
        self.message = Message(text, *remedies)
        super().__init__(self.message)

    def with_prefix(self, prefix: str) -> InputError:
        """Return the error with `prefix` before its statement, and the same remedies."""
        return InputError(self.message.with_prefix(prefix))


class InputWarning(UserWarning):
    """A property of the input that the user should know. Processing continues."""
