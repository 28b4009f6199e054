import os
import shutil
import signal
from dataclasses import dataclass
from pathlib import Path

os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

import pytest
from hypothesis import HealthCheck, settings

from machinear.cli.main import main

settings.register_profile(
    "quick", max_examples=25, deadline=None, derandomize=True, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("quick")

DATA = Path(os.environ.get("MACHINEAR_DATA", Path(__file__).parents[2] / "shared" / "data"))


@pytest.fixture(autouse=True, scope="session")
def restore_sigint_handler():
    """A shell starts a background job with SIGINT ignored, and the tests of Ctrl-C would then never end."""
    signal.signal(signal.SIGINT, signal.default_int_handler)


def skip_missing(description):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{description} is absent")


@pytest.fixture(scope="session")
def data():
    """The directory of public recordings."""
    return DATA if DATA.is_dir() else skip_missing(f"the data directory {DATA}")


@pytest.fixture(scope="session")
def program():
    """Finds a system program by name."""
    return lambda name: (
        shutil.which(name, path=f"{os.environ['PATH']}:/usr/sbin") or skip_missing(f"the program {name}")
    )


@dataclass
class Outcome:
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Runs the command in this process, in an empty directory."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        return Outcome(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run
