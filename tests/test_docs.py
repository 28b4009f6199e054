"""The docs' Python examples and commands run, and their links, module paths and API names exist."""

import pkgutil
import re
import shlex
from functools import partial
from itertools import takewhile
from pathlib import Path
from textwrap import dedent

import pytest
from sounds import RATE_HZ, make_beeps, make_motor_sound, save_recording, write_class_directories

import machinear
from machinear.cli.main import EXIT_REJECTED, EXIT_SUCCESS, build_app, expand_evaluate_shorthand
from machinear.simulate.bay import robot_cell
from machinear.simulate.motor import motor
from machinear.tasks.base import TASK_PACKAGES

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE_PATTERN = re.compile(r"^ *```(\w*)\n(.*?)^ *```", re.DOTALL | re.MULTILINE)
SHELL_LANGUAGES = ("", "sh", "console", "bash", "text")


def read_code_blocks(page, *languages):
    return [dedent(code) for language, code in FENCE_PATTERN.findall(page.read_text()) if language in languages]


def read_commands(page):
    """Return the arguments of each `machinear` command in the page's code blocks."""
    script = "\n".join(read_code_blocks(page, *SHELL_LANGUAGES)).replace("\\\n", " ")
    lines = re.findall(r"^(?:\$ )?(?:\w+=\S+ )*machinear (.*)", script, re.MULTILINE)
    return [shlex.split(re.split(r" [|>&]", line)[0], comments=True) for line in lines]


def list_anchors(page):
    """Return the anchor that GitHub gives each heading."""
    headings = re.findall(r"^#+ (.*)", FENCE_PATTERN.sub("", page.read_text()), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def parametrize_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=[page.name for page in pages])


def write_motor_recording(path, duration_s=6):
    """Write WAV data under any suffix: the reader selects a decoder by content."""
    save_recording(path.with_suffix(".wav"), make_motor_sound("healthy", duration_s)).replace(path)


def write_healthy_directory(directory):
    write_motor_recording(directory / "pump.wav", 60)


def write_daily_recordings(directory):
    for day in range(10, 22):
        save_recording(directory / f"2025-03-{day}_120000.wav", make_motor_sound("healthy", 3, day))


def write_labelled_recordings(directory):
    for seed in (0, 2, 4):
        audio, events = make_beeps(16, seed)
        save_recording(directory / f"{seed}.wav", audio.samples, audio.rate_hz)
        lines = [f"{event.start_s}\t{event.end_s}\t{event.label}\n" for event in events]
        (directory / f"{seed}.txt").write_text("".join(lines))


def write_beep_recording(path):
    audio, _ = make_beeps(30, 6)
    save_recording(path, audio.samples, audio.rate_hz)


def write_event_table(path):
    write_beep_recording(path.with_suffix(".wav"))
    rows = [{"path": f"{path.stem}.wav", "start": second + 0.25, "end": second + 0.75} for second in range(30)]
    machinear.write_table(rows, path)


def write_speed_table(path):
    rows = []
    for rpm in (1000, 1200, 1400, 1600, 1800):
        recording = save_recording(
            path.with_name(f"cut-{rpm}.wav"), motor("healthy", 6, rate_hz=RATE_HZ, rpm=rpm, seed=rpm).samples
        )
        rows.append({"path": str(recording), "speed": rpm})
    machinear.write_table(rows, path)


def write_cycle_recording(path, seed=0):
    audio = robot_cell(12, seed=seed, program=("y4", "x6", "y3")).audio
    save_recording(path, audio.samples, audio.rate_hz)


# For each page, the function that writes each input that its commands name.
INPUT_WRITERS = {
    "README": {"healthy": write_healthy_directory, "today.m4a": write_motor_recording},
    "analyzing": {"pump.wav": write_motor_recording},
    "bearings": {"pump.wav": write_motor_recording},
    "chatter": {"cut.m4a": write_motor_recording},
    "classifying": {
        "recordings": write_class_directories,
        "shift.m4a": write_motor_recording,
        "next-week": write_class_directories,
    },
    "cycles": {
        "healthy.wav": write_cycle_recording,
        "shift.wav": partial(write_cycle_recording, seed=1),
    },
    "detecting": {"healthy": write_healthy_directory, "today.wav": write_motor_recording},
    "discovering": {"moves.csv": write_event_table, "recordings": write_labelled_recordings},
    "regression": {"cuts.csv": write_speed_table, "shift.m4a": write_motor_recording},
    "segmenting": {
        "labelled": write_labelled_recordings,
        "shift.wav": write_beep_recording,
        "other": write_labelled_recordings,
    },
    "wear": {"recordings": write_daily_recordings},
}
# Any other command or option needs more than those inputs: a store, a cluster, an encoder, a log or a second channel.
RUNNABLE_COMMANDS = {
    "adapt", "analyze", "bearing", "chatter", "discover", "evaluate", "info", "inspect", "predict", "train", "trend",
}  # fmt: skip
RUNNABLE_OPTIONS = {
    "-o", "--baseline", "--clusters", "--geometry", "--json", "--max-rpm", "--orders", "--recipe", "--report", "--rpm",
    "--steps", "--target", "--teeth",
}  # fmt: skip


@parametrize_pages([page for page in PAGES if read_code_blocks(page, "python")])
@pytest.mark.filterwarnings("ignore::machinear.InputWarning")
def test_python_examples_run_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    namespace = {}

    for code in read_code_blocks(page, "python"):
        exec(compile(code, str(page), "exec"), namespace)

    assert set(namespace) != {"__builtins__"}


def test_parser_accepts_every_command():
    commands = [arguments for page in PAGES for arguments in read_commands(page)]

    assert len(commands) > 20
    for arguments in commands:
        build_app().parse_args(expand_evaluate_shorthand(arguments), exit_on_error=False)


@parametrize_pages([page for page in PAGES if page.stem in INPUT_WRITERS])
def test_commands_run_in_order_on_simulated_inputs(page, cli):
    writers = INPUT_WRITERS[page.stem]
    used_inputs = set()

    for command, *arguments in read_commands(page):
        positionals = takewhile(lambda argument: not argument.startswith("-"), arguments)
        missing_inputs = {
            str(Path(name)) for name in positionals if name not in TASK_PACKAGES and not Path(name).exists()
        }
        options = {argument for argument in arguments if argument.startswith("-")}
        if command in RUNNABLE_COMMANDS and options <= RUNNABLE_OPTIONS and missing_inputs <= writers.keys():
            for name in missing_inputs:
                writers[name](Path(name))
            used_inputs |= missing_inputs
            result = cli(command, *arguments)
            assert result.code in (EXIT_SUCCESS, EXIT_REJECTED), (command, *arguments, result.err)

    assert used_inputs == writers.keys()


@parametrize_pages([*PAGES, ROOT / "CHANGELOG.md"])
def test_links_resolve_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked_page = page.parent / target if target else page
        assert linked_page.exists(), target
        assert not anchor or anchor in list_anchors(linked_page), f"{target}#{anchor}"


def test_readme_links_to_every_page():
    linked_names = set(re.findall(r"\]\(docs/([\w.]+\.md)", (ROOT / "README.md").read_text()))

    assert linked_names == {page.name for page in PAGES[1:]}


def test_architecture_names_existing_source_paths():
    source_directory = ROOT / "src/machinear"
    paths = re.findall(r"`(?!src/)(\w+/[\w/.]+)`", (ROOT / "docs/architecture.md").read_text())

    assert len(paths) > 20
    assert [path for path in paths if not (source_directory / path).exists()] == []


def test_api_reference_lists_every_top_level_name():
    documented_names = set(re.findall(r"`(\w+)[`(]", (ROOT / "docs/api.md").read_text()))

    assert set(machinear.__all__) <= documented_names


def test_api_reference_names_importable_objects():
    names = re.findall(r"`((?:analysis|io|monitor|simulate|tasks|web)\.[\w.]+)", (ROOT / "docs/api.md").read_text())

    assert len(names) > 10
    for name in names:
        assert callable(pkgutil.resolve_name(f"machinear.{name}")), name
