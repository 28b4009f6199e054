"""Options that have the same meaning in every command."""

import inspect
from collections.abc import Callable
from functools import wraps
from pathlib import Path
from typing import Annotated, Any

from cyclopts import Parameter, validators

from machinear.io.acquisition import acquisition


def make_positive_parameter(help: str, name: str | None = None) -> Parameter:
    """Return an option whose value must be above zero."""
    return Parameter(name=name, help=help, validator=validators.Number(gt=0))


Inputs = Annotated[Path, Parameter(help="Recordings, directories (searched recursively) or tables.", required=True)]
Output = Annotated[
    Path | None, Parameter(name=["--output", "-o"], help="Write the table: .csv, .jsonl or Audacity .txt.")
]
ModelOutput = Annotated[Path, Parameter(name=["--output", "-o"], help="The model file to write (.ear).")]
Json = Annotated[bool, Parameter(name="--json", help="Print only the results, as JSON.")]
ReportPath = Annotated[Path | None, Parameter(name="--report", help="Write a self-contained HTML report.")]
Recipe = Annotated[str, Parameter(name="--recipe", help="The method to use.")]
Recipes = Annotated[
    list[str] | None, Parameter(name="--recipe", help="A method to test; repeat it to compare several.")
]
Channel = Annotated[
    int | str | None,
    Parameter(help="The channel, by name or by number from 1. Default: the model's, or the first with sound."),
]
Seed = Annotated[int, Parameter(help="The random seed.", validator=validators.Number(gte=0, lt=2**32))]
Jobs = Annotated[int | None, make_positive_parameter("The number of cores to use. Default: all.")]
Every = Annotated[float | None, make_positive_parameter("Cut into pieces of this many seconds.", "--every")]

_ACQUISITION_OPTIONS = {
    "rate_hz": Annotated[
        float | None, make_positive_parameter("The sample rate in Hz of loggers' files that state none.", "--rate")
    ],
    "context": Annotated[
        Path | None, Parameter(help="A controller's log with time, and rpm or state, to be joined by time.")
    ],
    "tacho": Annotated[int | str | None, Parameter(help="The channel that holds a tachometer's pulses.")],
    "pulses_per_turn": Annotated[float | None, make_positive_parameter("Tachometer pulses in one turn. Default: 1.")],
}


def add_acquisition_options[T](command: Callable[..., T]) -> Callable[..., T]:
    """Add --rate, --context, --tacho and --pulses-per-turn to `command`, for every recording that it opens."""

    @wraps(command)
    def run_command(*arguments: Any, **options: Any) -> T:
        with acquisition(**{name: options.pop(name, None) for name in _ACQUISITION_OPTIONS}):
            return command(*arguments, **options)

    signature = inspect.signature(command)
    parameters = list(signature.parameters.values())
    for name, annotation in _ACQUISITION_OPTIONS.items():
        parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
    run_command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
    run_command.__annotations__ = command.__annotations__ | _ACQUISITION_OPTIONS
    return run_command
