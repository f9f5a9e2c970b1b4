"""A clean `cargo build`, then builds after an edit."""

import json
import shutil
from functools import partial
from pathlib import Path

from ..figures import Findings, against_bare, comparison
from ..lab import Lab, output, timed
from ..projects import MODULE
from ..results import Samples
from ..systems import compare

TITLE = "Cargo"
EDITS = 3
CLEAN, INCREMENTAL = "cargo build, clean", "cargo build, incremental"


def work(inputs: Path, root: Path) -> dict[str, float]:
    shutil.copytree(inputs / "project", root, dirs_exist_ok=True)
    build = [
        *("cargo", "build", "--offline", "--locked", "--quiet"),
        '--config=source.crates-io.replace-with="vendor"',
        f"--config=source.vendor.directory={json.dumps(str(inputs / 'vendor'))}",
    ]
    clean = timed(output, *build, cwd=root)
    incremental = 0.0
    for edit in range(1, EDITS + 1):
        edited = MODULE.replace("usize = 0", f"usize = {edit}")
        (root / "src" / "part0.rs").write_text(edited)
        incremental += timed(output, *build, cwd=root)
    return {CLEAN: clean, INCREMENTAL: incremental / EDITS}


def measure(lab: Lab) -> Samples:
    # Or else the first system would pay for reading the compiler from the disk.
    with lab.directory() as base:
        (base / "warm.rs").write_text(f"{MODULE}\nfn main() {{}}\n")
        output("rustc", "warm.rs", cwd=base)
    return compare(lab, partial(work, lab.inputs / "cargo"))


def judge(samples: Samples) -> Findings:
    verdicts = against_bare(samples, CLEAN, 1.05)
    verdicts += against_bare(samples, INCREMENTAL, 1.15)
    return Findings(comparison(samples), verdicts)
