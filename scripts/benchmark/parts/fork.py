"""Forking a project with a large `node_modules`, against copying it on the bare disk."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from ..figures import (
    Findings,
    Format,
    Verdict,
    at_most,
    digits,
    duration,
    ratios,
    size,
    size_table,
)
from ..fixtures import write_noise, write_tree
from ..lab import GB, KB, MB, Lab, disk_use, output, rotated, shell, timed
from ..results import Samples, record
from ..rewindfs import Mount, home_mounted, mounted

TITLE = "Fork of a project with 50,000 files in `node_modules`"
NOTE = (
    "The files have 2 KB each. The project also has 500 source files and 64 MB of "
    "ignored data, and is read just before it is copied or forked. "
    "The stores are measured once their baselines are complete. "
    "The btrfs and xfs are images on the same disk."
)
COPY, FORK, RATIO = "`cp -a` on the bare disk", "fork", "ratio"
TREE, GROWTH, SHARED = "the tree", "growth of the stores", "data that is shared"
OWN, HOME = "own mount", "home mount"
REFLINKING = ("btrfs", "xfs")
READ_ALL = "find . -type f -exec cat {} + > /dev/null"


def furnish(project: Path, lab: Lab) -> None:
    write_tree(project / "node_modules", lab.pick(50_000, 500), 2 * KB)
    write_tree(project / "src", 500, 2 * KB)
    write_noise(project / "data.bin", 64 * MB)
    (project / ".gitignore").write_text("node_modules\ndata.bin\n")
    shell("git init -q; git add .; git commit -qm first", project)


def shared_bytes(file: Path) -> int:
    """How much of a file lies in extents that another file has too."""
    rows = output("filefrag", "-v", "-s", "-b1024", file).splitlines()
    return sum(int(row.split(":")[3]) * KB for row in rows if "shared" in row)


def fork_once(mount: Mount, project: Path, samples: Samples, label: str) -> None:
    fork, before = project.with_name("fork"), mount.store_bytes()
    took = timed(output, "overlayctl", "fork", "now", fork, cwd=project)
    record(samples, FORK, label, took)
    covering = Mount(fork)
    covering.await_baseline()
    is_own = covering.store != mount.store
    after = mount.store_bytes() + (covering.store_bytes() if is_own else 0)
    record(samples, GROWTH, label, after - before)
    output("diff", "--recursive", "--brief", "--exclude=.git", project, fork)
    if is_own:
        covering.close()
        if label in REFLINKING:
            record(samples, SHARED, label, shared_bytes(fork / "data.bin"))
        shutil.rmtree(fork)
    else:
        fork.rename(fork.with_name(f"fork{len(samples[FORK][label])}"))


def compare(base: Path, lab: Lab, samples: Samples, label: str) -> None:
    project, twin = base / "home" / "project", base / "twin"
    furnish(project, lab)
    output("cp", "-a", project, twin)
    record(samples, TREE, label, disk_use(twin))
    covered = home_mounted(project.parent) if label == HOME else mounted(project)
    with covered as mount:
        mount.await_baseline()
        for turn in range(lab.rounds):
            for figure in rotated((COPY, FORK), turn):
                os.sync()
                # The machine may have dropped one tree from its cache, and not the other.
                shell(READ_ALL, project if figure == FORK else twin)
                if figure == FORK:
                    fork_once(mount, project, samples, label)
                else:
                    took = timed(output, "cp", "-a", twin, base / "copy")
                    record(samples, COPY, label, took)
                    shutil.rmtree(base / "copy")


@contextmanager
def image_of(kind: str, base: Path) -> Iterator[Path]:
    image, point = base / "image", base / kind
    with image.open("wb") as file:
        file.truncate(4 * GB)
    point.mkdir()
    output(f"mkfs.{kind}", "-q", image)
    output("mount", "-o", "loop", image, point)
    try:
        yield point
    finally:
        output("umount", "--lazy", point)


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    for label in (OWN, HOME):
        with lab.directory() as base:
            compare(base, lab, samples, label)
    for kind in filter(lambda kind: shutil.which(f"mkfs.{kind}"), REFLINKING):
        with lab.directory() as base, image_of(kind, base) as point:
            compare(point, lab, samples, kind)
    return samples


def judge(samples: Samples) -> Findings:
    ratio = {n: ratios(samples[FORK][n], samples[COPY][n]) for n in samples[COPY]}
    verdicts = [
        at_most(f"Fork, {label}", median(ratio[label]), 1, "`cp -a`")
        for label in (OWN, HOME)
    ]
    for label, growths in samples[GROWTH].items():
        share = median(growths) / samples[TREE][label][0]
        work = f"Growth of the stores by a fork, {label}"
        verdicts.append(
            Verdict(work, "under 1% of the tree", f"{share:.2%}", share < 0.01)
        )
    for label, shared in samples.get(SHARED, {}).items():
        work, least = f"Reflinks in a fork, {label}", min(shared)
        verdicts.append(Verdict(work, "all 64 MB", size(least), least >= 64 * MB))
    formats: dict[str, Format] = {COPY: duration, FORK: duration, RATIO: digits}
    formats |= {TREE: size, GROWTH: size}
    return Findings([NOTE, size_table(samples | {RATIO: ratio}, formats)], verdicts)
