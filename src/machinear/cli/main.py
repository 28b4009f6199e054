"""The entry point: the list of commands, and the mapping from errors to exit codes."""

import atexit
import gc
import os
import sys
from collections.abc import Sequence

from cyclopts import App, CycloptsError, Parameter

from machinear import __version__

EXIT_SUCCESS = 0
EXIT_PARTIAL_FAILURE = 1
EXIT_ERROR = 2
EXIT_REJECTED = 3
EXIT_INTERRUPTED = 130

# A command's module is imported only when it runs, which keeps start-up fast.
_COMMANDS = {
    "demo": ("demo:demo", "Try everything on simulated machines."),
    "info": ("info:info", "Show a recording's properties and defects, or a model's card."),
    "analyze": ("analyze:analyze", "Show the speed, harmonics and levels of an unknown machine."),
    "predict": ("predict:predict", "Run a model on recordings, directories or tables."),
    "inspect": ("inspect:inspect", "Pass or fail each recording as one unit."),
    "adapt": ("adapt:adapt", "Add more normal sound to a detector."),
    "discover": ("discover:discover", "Cluster sounds, with no labels."),
    "trend": ("trend:trend", "Track wear over time."),
    "chatter": ("chatter:chatter", "Detect chatter in a cut, and suggest speeds."),
    "bearing": ("bearing:bearing", "Diagnose a bearing by envelope analysis."),
    "monitor": ("monitor:monitor", "Monitor live sensors, and raise alarms."),
    "history": ("history:history", "Export what a monitor stored."),
    "backup": ("backup:backup", "Copy a monitor's store, also while it runs."),
    "serve": ("serve:serve", "Listen, label, train and monitor in a browser."),
}
_MODEL_KINDS = {
    "classifier": "names the state or fault in each clip",
    "segmenter": "finds and names each event in a recording",
    "detector": "flags sound that is unlike normal",
    "cycle": "checks each cycle of a machine that repeats its steps",
    "regressor": "estimates a number, such as speed, from each clip",
}
_COMMANDS_WITHOUT_FORCE = ("info", "monitor", "backup", "serve")
_FORCE_FLAG = "--force"
_FORCE_HELP = (
    f"An output replaces only an earlier output of its kind, and never a recording's labels. {_FORCE_FLAG} lets it "
    "replace any file."
)
_GC_THRESHOLD = 20_000  # Allocations between collections. At the default, imports trigger many useless ones.


def build_app() -> App:
    """Return the parser for all commands."""
    app = App(
        name="machinear",
        help="Monitors machines by sound: finds their events, diagnoses their faults and tracks their wear.",
        version=__version__,
        default_parameter=Parameter(negative=()),
        result_action="return_value",
    )
    train = App(name="train", help="Train a model on recordings.", help_epilogue=_FORCE_HELP)
    evaluate = App(
        name="evaluate",
        help="Cross-validate recipes, or score a saved model: evaluate MODEL.ear DATA...",
        help_epilogue=_FORCE_HELP,
    )
    for kind, purpose in _MODEL_KINDS.items():
        train.command(f"machinear.cli.train:{kind}", name=kind, help=f"A model that {purpose}.")
        evaluate.command(f"machinear.cli.evaluate:{kind}", name=kind, help=f"Cross-validate a model that {purpose}.")
    evaluate.command("machinear.cli.evaluate:model", name="model", help="Score a saved model on other data.")
    app.command(train)
    app.command(evaluate)
    for name, (function, summary) in _COMMANDS.items():
        epilogue = None if name in _COMMANDS_WITHOUT_FORCE else _FORCE_HELP
        app.command(f"machinear.cli.{function}", name=name, help=summary, help_epilogue=epilogue)
    return app


def expand_evaluate_shorthand(arguments: Sequence[str]) -> list[str]:
    """Expand ``evaluate FILE ...`` to ``evaluate model FILE ...``. Other commands are unchanged."""
    match arguments:
        case ["evaluate", first, *rest] if first not in (*_MODEL_KINDS, "model") and not first.startswith("-"):
            return ["evaluate", "model", first, *rest]
    return list(arguments)


def main(arguments: Sequence[str]) -> int:
    """Run one command and return its exit code, which is the command's return value if it has one."""
    from machinear.cli.output import Terminal, force_overwrite
    from machinear.core import InputError, feedback

    options = arguments[: arguments.index("--")] if "--" in arguments else arguments
    force_overwrite.set(_FORCE_FLAG in options)
    arguments = [*(option for option in options if option != _FORCE_FLAG), *arguments[len(options) :]]
    exit_code = None
    with feedback.use_listener(Terminal()) as terminal:
        try:
            exit_code = build_app()(expand_evaluate_shorthand(arguments), exit_on_error=False)
        except CycloptsError:
            return EXIT_ERROR
        except BrokenPipeError:
            os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        except (InputError, OSError) as error:
            terminal.print_once(f"error: {error}")
            return EXIT_ERROR
        except KeyboardInterrupt:
            return EXIT_INTERRUPTED
        finally:
            terminal.close()
    return exit_code or (EXIT_PARTIAL_FAILURE if terminal.failure_count else EXIT_SUCCESS)


def run() -> None:
    """Run the command in `sys.argv` as a whole process."""
    # Clips already run in parallel, so BLAS threads would only spin and slow start-up.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    sys.stdout.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    gc.set_threshold(_GC_THRESHOLD)
    exit_code = None

    # Interpreter teardown takes a fifth of a short run. Exit handlers run in reverse order, so this one runs after
    # threads are joined and libraries have cleaned up. After an uncaught exception, the exit is the normal one.
    @atexit.register
    def exit_without_teardown() -> None:
        if exit_code is not None:
            sys.stdout.flush()
            sys.stderr.flush()
            os._exit(exit_code)

    exit_code = main(sys.argv[1:])
    sys.exit(exit_code)
