"""machinear demo"""

from pathlib import Path
from typing import Annotated

from cyclopts import Parameter

from machinear.cli.options import Seed
from machinear.cli.output import print_text, print_written_paths
from machinear.core import feedback
from machinear.demo import Demo


def demo(
    *,
    directory: Annotated[
        Path, Parameter(name="--folder", help="Where to put the sound, the models and the report.")
    ] = Path("machinear-demo"),
    seed: Seed = 0,
) -> None:
    """Simulate motors and a robot, run each job on them, and write one report."""
    runner = Demo(directory, seed)
    print_text("All sound in this demo is simulated.")
    for step in runner.steps:
        with feedback.use_listener(feedback.ProgressOnlyListener()) as listener:
            print_text(f"- {step()}")
        for error in listener.failures:
            feedback.report_failure(error)
    print_text(f"Try it yourself: machinear predict {directory / 'motor.ear'} {directory / 'motor-shift.wav'}")
    print_written_paths(runner.save_report())
