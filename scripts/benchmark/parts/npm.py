"""`npm ci` from a warm cache."""

import json
import shutil
from functools import partial
from pathlib import Path

from ..figures import Findings, comparison
from ..lab import Lab, output, timed
from ..projects import NPM_FLAGS
from ..results import Samples
from ..systems import compare

TITLE = "npm"


def work(project: Path, cache: Path, root: Path) -> dict[str, float]:
    shutil.copytree(project, root, dirs_exist_ok=True)
    locked = json.loads((project / "package-lock.json").read_text())["packages"]
    install = ["npm", "ci", "--offline", f"--cache={cache}", *NPM_FLAGS]
    return {f"npm ci, {len(locked) - 1} packages": timed(output, *install, cwd=root)}


def measure(lab: Lab) -> Samples:
    inputs = lab.inputs / "npm"
    with lab.directory() as base:
        # npm writes to its cache, and the original belongs to the user.
        shutil.copytree(inputs / "cache", base / "cache")
        output("npm", "config", "list")  # reads npm itself into the page cache
        return compare(lab, partial(work, inputs / "project", base / "cache"))


def judge(samples: Samples) -> Findings:
    return Findings(comparison(samples))
