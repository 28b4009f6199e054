"""DCASE task 2 directories, and that task's rules for scoring."""

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from machinear.core import InputError, Row
from machinear.io.clips import Clip, resolve_clips
from machinear.tasks.detection.base import ANOMALOUS, NORMAL
from machinear.tasks.detection.evaluation import PARTIAL_AUC_RATE, compute_auc

_DCASE_NAME = re.compile(r"section_(\d+)_(source|target)_test_(normal|anomaly)_|(normal|anomaly)_id_(\d+)_")


def find_machines(directory: Path) -> list[Path]:
    """Return the directories in or below `directory` that have `train` and test files with DCASE task 2 names."""
    machines = []
    for parent, subdirectories, _ in os.walk(directory):
        if "train" in subdirectories:
            test_directories = [Path(parent, name) for name in subdirectories if name.endswith("test")]
            names = [name for test in test_directories for name in os.listdir(test) if name.endswith(".wav")]
            if any(map(_DCASE_NAME.match, names)):
                machines.append(Path(parent))
            elif any(name.startswith(("section_", "id_")) for name in names):
                raise InputError(f"The test files in {parent} carry no labels. Use the task's development set.")
            subdirectories.clear()
    return sorted(machines)


def list_test_clips(machine: Path) -> list[Clip]:
    clips = resolve_clips(sorted(path for path in machine.iterdir() if path.is_dir() and path.name.endswith("test")))
    return list(_label_test_clips(clips, machine.name))


def _label_test_clips(clips: list[Clip], machine: str) -> Iterator[Clip]:
    for clip in clips:
        name = _DCASE_NAME.match(os.path.basename(str(clip.path)))
        if name:
            truth = NORMAL if (name[3] or name[4]) == "normal" else ANOMALOUS
            yield replace(
                clip, row={"label": truth, "machine": machine, "section": name[1] or name[5], "domain": name[2]}
            )


def score_sections(rows: list[Row]) -> list[dict[str, Any]]:
    """Return the areas whose harmonic mean is the official score.

    From 2022 each domain's normal clips are ranked against the anomalies of both, with one partial area for the
    section. In 2021, whose domains lie in separate directories, each domain stands alone. 2020 has no domains.
    """
    sections = []
    for machine, section in sorted({(row["machine"], row["section"]) for row in rows}):
        section_rows = [row for row in rows if (row["machine"], row["section"]) == (machine, section)]
        entry: dict[str, Any] = {"machine": machine, "section": section}
        has_separate_domains = Path(section_rows[0]["path"]).parent.name != "test"
        domains = sorted({row["domain"] for row in section_rows} - {None})
        for domain in domains:
            rows_in_domain = [row for row in section_rows if row["domain"] == domain]
            if has_separate_domains:
                entry[f"{domain}_auc"] = compute_auc(rows_in_domain)
                entry[f"{domain}_partial_auc"] = compute_auc(rows_in_domain, PARTIAL_AUC_RATE)
            else:
                other_faults = [row for row in section_rows if row["domain"] != domain and row["truth"] == ANOMALOUS]
                entry[f"{domain}_auc"] = compute_auc(rows_in_domain + other_faults)
        if not domains:
            entry["auc"] = compute_auc(section_rows)
        if not has_separate_domains:
            entry["partial_auc"] = compute_auc(section_rows, PARTIAL_AUC_RATE)
        sections.append(entry)
    return sections
