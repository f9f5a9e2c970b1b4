"""`npm ci` from a warm cache."""

import json
import os
import shutil
from functools import partial
from pathlib import Path

from ..figures import Findings, against_bare, compared_steps, comparison
from ..lab import Lab, output, timed
from ..projects import NPM_FLAGS
from ..results import Samples
from ..systems import compare

TITLE = "npm"


def work(inputs: Path, root: Path) -> dict[str, float]:
    project, cache = inputs / "project", Path.home() / "npm-cache"
    # npm writes to its cache, so each user needs a copy.
    if not cache.exists():
        shutil.copytree(inputs / "cache", cache)
        os.sync()
    shutil.copytree(project, root, dirs_exist_ok=True)
    locked = json.loads((project / "package-lock.json").read_text())["packages"]
    install = ["npm", "ci", "--offline", f"--cache={cache}", *NPM_FLAGS]
    return {f"npm ci, {len(locked) - 1} packages": timed(output, *install, cwd=root)}


def measure(lab: Lab) -> Samples:
    output("npm", "config", "list")  # reads npm itself into the page cache
    return compare(lab, partial(work, lab.inputs / "npm"))


def judge(samples: Samples) -> Findings:
    step = compared_steps(samples)[0]
    return Findings(comparison(samples), against_bare(samples, step, 1.25))
