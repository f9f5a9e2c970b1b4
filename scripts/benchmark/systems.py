"""Runs one workload, in turns, on the bare disk, RewindFS and its peers."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

from .lab import Lab, output, rotated
from .results import Samples, record
from .rewindfs import mounted

BARE, REWINDFS = "bare disk", "RewindFS"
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
MOUNTS = [REWINDFS, *PEERS]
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


def run_on(system: str, root: Path, workload: Workload) -> dict[str, float]:
    if system == BARE:
        return workload(root)
    if system in PEERS:
        with peer_mounted(system, root):
            return workload(root)
    with mounted(root) as mount:
        cpu_before = mount.cpu_seconds()
        seconds = workload(root)
        drain = mount.drain()
        return seconds | {DRAIN: drain, CPU: mount.cpu_seconds() - cpu_before}


def compare(lab: Lab, workload: Workload) -> Samples:
    samples: Samples = {}
    for turn in range(lab.rounds):
        print(f"  round {turn + 1} of {lab.rounds}", file=sys.stderr)
        for system in rotated([BARE, *MOUNTS], turn):
            with lab.directory() as base:
                root = base / "tree"
                root.mkdir()
                os.sync()
                for step, seconds in run_on(system, root, workload).items():
                    record(samples, step, system, seconds)
    return samples
