"""The commands of docs/installing.md, run under a temporary prefix.

Programs that need root, systemd or the network are replaced by scripts. uv is real, but takes Python and the
dependencies from the environment of the tests.
"""

import os
import re
import signal
import subprocess
import sys
import time
import tomllib
from contextlib import suppress
from pathlib import Path

import pytest
from plant import wait_until

from machinear.core import Audio
from machinear.io.recordings import encode
from machinear.monitor.store import Store

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/installing.md").read_text()
SITE_PACKAGES = "\n".join(path for path in sys.path if path.endswith("site-packages"))
SUBSTITUTES = {
    **dict.fromkeys(["apt-get", "useradd", "pipx", "chown"], "true"),
    "runuser": 'shift 3; exec "$@"',
    "uv": """
        if [ "$1" = venv ]; then
            directory=${*: -1}
            "$PYTHON" -m uv venv --offline --python "$PYTHON" "$directory"
            echo "$SITE_PACKAGES" > "$(echo "$directory"/lib/*/site-packages)/dependencies.pth"
        else
            "$PYTHON" -m uv "${@/--compile-bytecode/--quiet}" --offline --no-cache --no-deps --no-build-isolation
        fi""",
    "systemctl": """
        case $1 in
        enable | start)
            : > "$PREFIX/log"
            $(sed -n 's/^ExecStart=//p' "$PREFIX/etc/systemd/system/machinear.service") &> "$PREFIX/log" &
            echo $! > "$PREFIX/pid"
            until grep -q drill-1 "$PREFIX/log"; do kill -0 $!; sleep 0.1; done;;
        stop)
            kill "$(cat "$PREFIX/pid")"
            while [ -e "/proc/$(cat "$PREFIX/pid")/exe" ]; do sleep 0.1; done
            rm "$PREFIX/pid";;
        esac""",
}


def relocate_paths(text, prefix):
    text = re.sub(r"(?<![\w/])/(?=opt\b|etc\b|var/|usr/local/)", f"{prefix}/", text)
    return re.sub(r" -o \w+ -g \w+", "", text).replace("device:USB Audio", f"folder:{prefix}/incoming")


@pytest.fixture
def run_section(tmp_path):
    """Return a function that runs the shell blocks under a heading of the page."""
    for name in ("bin", "incoming", "checkout/deploy", "usr/local/sbin", "etc/systemd/system"):
        (tmp_path / name).mkdir(parents=True)
    for name, script in SUBSTITUTES.items():
        (tmp_path / "bin" / name).write_text(f"#!/bin/bash -e\n{script}\n")
        (tmp_path / "bin" / name).chmod(0o755)
    checkout = tmp_path / "checkout"
    for name in ("src", "pyproject.toml", "README.md", "LICENSE"):
        (ROOT / name).copy(checkout / name)
    for name in ("machinear", "machinear.service"):
        (checkout / "deploy" / name).write_text(relocate_paths((ROOT / "deploy" / name).read_text(), tmp_path))
    environment = os.environ | {"PYTHON": sys.executable, "SITE_PACKAGES": SITE_PACKAGES, "PREFIX": str(tmp_path)}
    environment["PATH"] = f"{tmp_path}/bin:{tmp_path}/usr/local/sbin:{os.defpath}"

    def run_section(heading, **variables):
        section = PAGE.partition(f"\n## {heading}\n")[2].partition("\n## ")[0]
        script = "".join(re.findall(r"```sh\n(.*?)```", section, re.DOTALL))
        assert script
        command = ["bash", "-eu", "-c", relocate_paths(script, tmp_path)]
        subprocess.run(command, cwd=checkout, env=environment | variables, check=True, timeout=300)

    yield run_section
    with suppress(FileNotFoundError, ProcessLookupError):
        os.kill(int((tmp_path / "pid").read_text()), signal.SIGKILL)


@pytest.mark.server
def test_documented_steps_install_back_up_upgrade_and_restore(run_section, tmp_path):
    pytest.importorskip("uv")
    store_path = tmp_path / "var/lib/machinear/store"
    run_section("Install")
    run_section("Configure and start")
    encode(tmp_path / "incoming/silent.wav", Audio([0.0] * 48_000, 8000))
    [alarm] = wait_until(Store(store_path).alarms)

    run_section("Back up")
    [backup] = [path for path in (tmp_path / "var/backups/machinear").iterdir() if path.is_dir()]
    run_section("Upgrade")
    Store(store_path).acknowledge_alarm(alarm["id"])
    (tmp_path / "etc/machinear/plant.toml").unlink()
    restore_time = time.time()
    run_section("Restore", backup=str(backup))

    [restored] = Store(store_path).alarms()
    assert restored["id"] == alarm["id"]
    assert not restored["acknowledged"]
    wait_until(lambda: Store(store_path).list_sensors()[0]["heartbeat"] > restore_time)


def test_service_user_and_extras_match_the_steps():
    user = re.search(r"(?m)^User=(\w+)$", (ROOT / "deploy/machinear.service").read_text())[1]
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]

    assert re.search(rf"(?m)^useradd .* {user}$", PAGE)
    assert {name for names in re.findall(r"'\.\[(.*)\]'", PAGE) for name in names.split(",")} <= extras.keys()
