import os
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

import pytest

import machinear
from machinear import core

ROOT = Path(__file__).parents[1]


def test_the_wheel_holds_every_file_and_runs_the_demo_outside_the_checkout(tmp_path):
    build = [sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, ROOT]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        wheel.extractall(tmp_path / "site")
        shipped = set(wheel.namelist())
    with tarfile.open(next(tmp_path.glob("*.tar.gz"))) as archive:
        assert not [name for name in archive.getnames() if "node_modules" in name or "/.venv" in name]
    sources = [path for path in (ROOT / "src").rglob("*") if path.is_file() and "__pycache__" not in path.parts]
    # Without `site`, the editable install is not seen: only the wheel and the libraries are.
    paths = os.pathsep.join([str(tmp_path / "site"), sysconfig.get_path("purelib")])

    result = subprocess.run(
        [sys.executable, "-S", "-m", "machinear", "demo"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": paths},
        capture_output=True,
        text=True,
    )

    assert {path.relative_to(ROOT / "src").as_posix() for path in sources} <= shipped
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "machinear-demo/report.html").read_text().count("<img") > 10
    alarms = {
        row["label"] for row in machinear.read_table(tmp_path / "machinear-demo/wear.csv") if row["status"] == "alarm"
    }
    assert alarms == {"y"}


def test_every_public_name_loads():
    assert all(callable(getattr(machinear, name)) for name in machinear.__all__)


@pytest.mark.parametrize(("arguments", "extra"), [(["serve", "."], "web"), (["monitor", "plant.toml"], "live")])
def test_a_missing_extra_gives_the_line_that_installs_it(cli, monkeypatch, arguments, extra):
    monkeypatch.setattr(core, "find_spec", lambda name: None)

    result = cli(*arguments)

    assert (result.code, f"pip install '.[{extra}]'" in result.err) == (2, True)
