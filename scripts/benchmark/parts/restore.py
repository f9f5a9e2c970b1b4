"""Rewinding an `rm -rf`, against copying the same files on the bare disk."""

import os
from pathlib import Path
from statistics import median

from ..figures import Findings, Format, at_most, digits, duration, ratios, size_table
from ..fixtures import write_tree
from ..lab import KB, Lab, output, timed
from ..results import Samples, record
from ..rewindfs import mounted

TITLE = "Rewind of `rm -rf`, on files of 2 KB"
COPY, REWIND, RATIO = "`cp -a` on the bare disk", "rewind", "ratio"
REMOVE, DRAIN = "`rm -rf` itself", "draining the indexer before the rewind"


def copy_remove_rewind(original: Path, root: Path) -> dict[str, float]:
    os.sync()
    seconds = {COPY: timed(output, "cp", "-a", original, root / "files")}
    with mounted(root) as mount:
        mount.control("checkpoint", "whole")
        seconds[REMOVE] = timed(output, "rm", "-rf", "files", cwd=root)
        seconds[DRAIN] = mount.drain()
        os.sync()
        seconds[REWIND] = timed(mount.control, "rewind", "whole", "--yes")
    output("diff", "--recursive", "--brief", original, root / "files")
    return seconds


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    for files in lab.pick((5_000, 50_000), (50, 500)):
        with lab.directory() as base:
            write_tree(base / "original", files, 2 * KB)
            for turn in range(lab.rounds):
                root = base / f"round{turn}"
                root.mkdir()
                for figure, took in copy_remove_rewind(base / "original", root).items():
                    record(samples, figure, f"{files:,} files", took)
    return samples


def judge(samples: Samples) -> Findings:
    ratio = {n: ratios(samples[REWIND][n], samples[COPY][n]) for n in samples[COPY]}
    formats: dict[str, Format] = dict.fromkeys((REMOVE, DRAIN, COPY, REWIND), duration)
    return Findings(
        [size_table(samples | {RATIO: ratio}, formats | {RATIO: digits})],
        [
            at_most(f"Rewind of `rm -rf`, {label}", median(values), 2, "`cp -a`")
            for label, values in ratio.items()
        ],
    )
