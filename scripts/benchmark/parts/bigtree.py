"""Mounting, memory and queries, as the tree and its history grow."""

import os
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from pathlib import Path

from ..figures import (
    Findings,
    Format,
    against_smallest,
    duration,
    size,
    size_table,
    under,
)
from ..fixtures import write_tree
from ..lab import MB, Lab, expect, output, rotated, shell, timed
from ..results import Samples, record
from ..rewindfs import Mount, mounted

TITLE = "Large trees and long histories"
NOTE = (
    "The files are empty. History holds one change of mode for each, made by a command "
    "for each directory, and then the edits of one source file that the queries are about."
)
MOUNT, REWIND, LOG, DIFF = (
    "mount",
    "rewind of one file",
    "`log -n 5`",
    "`diff` of a step",
)
FRESH, INODES = "memory after the mount", "inodes that the kernel holds"
FIND_PEAK, CHANGE_PEAK = "peak memory in `find`", "peak memory in the changes"
CHANGES, DRAIN = "making the changes", "draining the indexer"
REPEATS_PER_ROUND = 3
EDITED = "main.py"


@contextmanager
def memory_watched(mount: Mount) -> Iterator[list[int]]:
    """Yields a list that fills with readings until the block ends."""
    readings = [mount.memory()]
    stop = threading.Event()

    def watch() -> None:
        while not stop.wait(0.02):
            readings.append(mount.memory())
        readings.append(mount.memory())

    with ThreadPoolExecutor(1) as pool:
        watcher = pool.submit(watch)
        try:
            yield readings
        finally:
            stop.set()
        watcher.result()


def inodes_held(found: int) -> int:
    """All that `find` saw, unless the kernel says that it holds fewer in all mounts."""
    slabs = Path("/proc/slabinfo")
    for line in slabs.read_text().splitlines() if slabs.exists() else []:
        if line.startswith("fuse_inode "):
            return min(found, int(line.split()[1]))
    return found


def time_mounts(lab: Lab, roots: dict[str, Path], samples: Samples) -> None:
    for turn in range(lab.rounds * REPEATS_PER_ROUND):
        for label in rotated(list(roots), turn):
            took = timed(output, "overlayctl", "mount", roots[label])
            Mount(roots[label]).close()
            record(samples, MOUNT, label, took)


def edit(mount: Mount) -> None:
    shell(f"echo 'print(1)' >> {EDITED}", mount.root)


def fill_history(mount: Mount, directories: list[Path]) -> dict[str, float]:
    figures: dict[str, float] = {FRESH: mount.memory()}
    with memory_watched(mount) as readings:
        # Asking for the size makes `find` look at every inode.
        found = output("find", "-printf", "%s\n", cwd=mount.root).count("\n")
    figures |= {FIND_PEAK: max(readings), INODES: inodes_held(found)}
    with memory_watched(mount) as readings:
        figures[CHANGES] = sum(
            timed(output, "chmod", "--recursive", "g+w", directory)
            for directory in directories
        )
        figures[DRAIN] = mount.drain()
    for _ in range(5):
        edit(mount)
    return figures | {CHANGE_PEAK: max(readings)}


def time_queries(mount: Mount) -> dict[str, float]:
    before = (mount.root / EDITED).read_bytes()
    edit(mount)
    step = mount.ask("log", "-n", "1")[0]
    expect(step["paths"] == [EDITED], f"the latest step is not the edit: {step}")
    seconds = {
        LOG: timed(mount.control, "log", "-n", "5"),
        DIFF: timed(mount.control, "diff", step["id"]),
        REWIND: timed(mount.control, "rewind", "--yes", step["id"], EDITED),
    }
    expect((mount.root / EDITED).read_bytes() == before, "the rewind left the edit")
    return seconds


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    counts = lab.pick((1_000, 100_000, 1_000_000), (100, 300, 3_000))
    with lab.directory() as base, ExitStack() as stack:
        roots, directories = {}, {}
        for count in counts:
            label = f"{count:,} files"
            roots[label] = base / str(count)
            directories[label] = write_tree(roots[label], count, 0)
            (roots[label] / EDITED).write_text("print(0)\n" * 100)
        (base / "empty").mkdir()
        os.sync()
        larger = dict(list(roots.items())[1:])
        time_mounts(lab, {"an empty directory": base / "empty", **larger}, samples)

        mounts = {}
        for label, root in roots.items():
            print(f"  changing {label}", file=sys.stderr)
            mounts[label] = stack.enter_context(mounted(root))
            for figure, value in fill_history(
                mounts[label], directories[label]
            ).items():
                record(samples, figure, label, value)
        os.sync()
        for turn in range(lab.rounds * REPEATS_PER_ROUND):
            for label in rotated(list(mounts), turn):
                for figure, value in time_queries(mounts[label]).items():
                    record(samples, figure, label, value)
    return samples


def judge(samples: Samples) -> Findings:
    formats: dict[str, Format] = {
        **dict.fromkeys((CHANGES, DRAIN, REWIND, LOG, DIFF), duration),
        **dict.fromkeys((FRESH, FIND_PEAK, CHANGE_PEAK), size),
        INODES: "{:,.0f}".format,
    }
    verdicts = []
    for figure in (MOUNT, REWIND, LOG, DIFF):
        verdicts += against_smallest(figure, samples[figure], 2)
    for label, (inodes,) in samples[INODES].items():
        peak = max(samples[FIND_PEAK][label] + samples[CHANGE_PEAK][label])
        work = f"Peak memory (64 MB and 300 B an inode), {label}"
        verdicts.append(under(work, peak, 64 * MB + 300 * inodes, size))
    tables = [size_table(samples, {MOUNT: duration}), size_table(samples, formats)]
    return Findings([NOTE, *tables], verdicts)
