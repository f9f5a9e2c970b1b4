"""Runs one workload, in turns, on the bare disk, RewindFS and its peers."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from . import user
from .lab import Lab, output, rotated
from .results import Samples, record
from .rewindfs import Mount, home_mounted, mounted

BARE, REWINDFS = "bare disk", "RewindFS"
# All else is mounted by the ordinary user, who also does the work under the home mount.
AS_ROOT, HOME = "as root", "home mount"
BINDFS_CACHING = (
    "entry_timeout=3600,attr_timeout=3600,negative_timeout=3600,kernel_cache"
)
PEER_COMMANDS = {
    "bindfs": ["bindfs", "--no-allow-other", "-o", BINDFS_CACHING, "upper"],
    # Its defaults are its best: timeouts that never end, and the writeback cache.
    "fuse-overlayfs": [
        "fuse-overlayfs",
        "-o",
        "lowerdir=lower,upperdir=upper,workdir=work",
    ],
}
PEERS = list(PEER_COMMANDS)
OURS = [REWINDFS, HOME, AS_ROOT]
MOUNTS = [*OURS, *PEERS]
CPU, DRAIN = "daemon CPU time", "time to drain the indexer"

# Works in an empty directory, and returns the seconds that each of its steps took.
Workload = Callable[[Path], dict[str, float]]


@contextmanager
def peer_mounted(peer: str, root: Path) -> Iterator[None]:
    for name in ("lower", "upper", "work"):
        (root.parent / name).mkdir()
    output(*PEER_COMMANDS[peer], root, cwd=root.parent)
    try:
        yield
    finally:
        output("fusermount3", "-u", root)


def with_costs(mount: Mount, work: Callable[[], dict[str, float]]) -> dict[str, float]:
    cpu_before = mount.cpu_seconds()
    seconds = work()
    drain = mount.drain()
    return seconds | {DRAIN: drain, CPU: mount.cpu_seconds() - cpu_before}


def run_on(system: str, lab: Lab, workload: Workload) -> dict[str, float]:
    with lab.directory() as base:
        root = base / "tree"
        root.mkdir()
        os.sync()
        if system == BARE:
            return workload(root)
        if system in PEERS:
            with peer_mounted(system, root):
                return workload(root)
        if system == HOME:
            project = root / "project"
            project.mkdir()
            user.give(root)
            with home_mounted(root) as mount:
                work = partial(workload, project)
                return with_costs(mount, partial(user.as_user, work))
        with mounted(root) as mount:
            return with_costs(mount, partial(workload, root))


def compare(lab: Lab, workload: Workload) -> Samples:
    """Needs root."""
    samples: Samples = {}
    for turn in range(lab.rounds):
        print(f"  round {turn + 1} of {lab.rounds}", file=sys.stderr)
        for system in rotated([BARE, *MOUNTS], turn):
            run = partial(run_on, system, lab, workload)
            seconds = run() if system in (AS_ROOT, HOME) else user.as_user(run)
            for step, value in seconds.items():
                record(samples, step, system, value)
    return samples
