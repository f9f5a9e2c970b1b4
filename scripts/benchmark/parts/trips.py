"""FUSE requests for each system call, and the least that one request costs."""

import errno
import fcntl
import os
import re
import time
from collections import Counter
from collections.abc import Callable
from pathlib import Path
from statistics import median

from ..figures import Findings, duration, spread, table
from ..lab import KB, Lab, expect, timed
from ..results import Samples, record
from ..rewindfs import logging_requests, mounted
from ..systems import BARE, REWINDFS

TITLE = "Round trips"
IOCTL, STATFS = "refused ioctl", "statfs"
REQUEST = re.compile(r"FUSE\( *\d+\) ino \w+ ([A-Z][A-Z0-9_]*)")
# The caller does not wait for these.
UNANSWERED = {"FORGET", "BATCHFORGET", "BATCH_FORGET"}
UNKNOWN_IOCTL = 0x7A7A
CONTENTS = b"x" * KB


def write(path: str, flags: int) -> None:
    fd = os.open(path, os.O_WRONLY | flags, 0o644)
    os.write(fd, CONTENTS)
    os.close(fd)


def read(path: str) -> None:
    fd = os.open(path, os.O_RDONLY)
    os.read(fd, len(CONTENTS))
    os.close(fd)


def refused_ioctl(fd: int) -> None:
    try:
        fcntl.ioctl(fd, UNKNOWN_IOCTL)
    except OSError as error:
        if error.errno != errno.ENOTTY:
            raise


# In order: each works on the files that the one before it left.
CALLS: dict[str, Callable[[str], object]] = {
    "create, write, close": lambda path: write(path, os.O_CREAT | os.O_EXCL),
    "open with O_TRUNC, write, close": lambda path: write(path, os.O_TRUNC),
    "warm stat": os.stat,
    "warm open, read, close": read,
    "rename": lambda path: os.rename(path, f"{path}.moved"),
    "unlink": lambda path: os.unlink(f"{path}.moved"),
}


def observe(
    root: Path, count: int, observer: Callable[[str, Callable[[], object]], None]
) -> None:
    """Hands the observer each kind of call, as a batch of `count` for it to run."""
    paths = [f"{root}/file{number}" for number in range(count)]

    def batch(call: Callable[[str], object]) -> Callable[[], object]:
        return lambda: [call(path) for path in paths]

    write(f"{root}/open", os.O_CREAT)
    with (root / "open").open("rb") as file:
        floors: dict[str, Callable[[str], object]] = {
            IOCTL: lambda _: refused_ioctl(file.fileno()),
            STATFS: lambda _: os.fstatvfs(file.fileno()),
        }
        for name, call in (floors | CALLS).items():
            if name.startswith("warm"):
                # Twice, because the first read makes the kernel ask for the atime.
                batch(call)()
                batch(call)()
            observer(name, batch(call))


def count_requests(lab: Lab, samples: Samples) -> None:
    count = 100
    with lab.directory() as base:
        root, log = base / "tree", base / "log"
        root.mkdir()
        with logging_requests(root, log), log.open(errors="replace") as lines:

            def tally(name: str, batch: Callable[[], object]) -> None:
                lines.read()
                batch()
                time.sleep(0.1)
                for kind, seen in Counter(REQUEST.findall(lines.read())).items():
                    record(samples, name, kind, seen / count)

            observe(root, count, tally)
    expect("STATFS" in samples.get(STATFS, {}), "the daemon's log shows no requests")


def time_calls(root: Path, system: str, count: int, samples: Samples) -> None:
    def clock(name: str, batch: Callable[[], object]) -> None:
        record(samples, name, system, timed(batch) / count)

    observe(root, count, clock)


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    count = lab.pick(1000, 100)
    for _ in range(lab.rounds):
        with lab.directory() as root:
            time_calls(root, BARE, count, samples)
        with lab.directory() as root, mounted(root):
            time_calls(root, REWINDFS, count, samples)
    count_requests(lab, samples)
    return samples


def judge(samples: Samples) -> Findings:
    floor = min(
        median(samples[name][REWINDFS]) - median(samples[name][BARE])
        for name in (IOCTL, STATFS)
        if name != IOCTL or "IOCTL" in samples[name]
    )
    rows = []
    for name, figures in samples.items():
        kinds = {k: v[0] for k, v in figures.items() if k not in (BARE, REWINDFS)}
        trips = sum(each for kind, each in kinds.items() if kind not in UNANSWERED)
        listed = [f"{each:.2g} {kind}" for kind, each in kinds.items() if each >= 0.05]
        bare = median(figures[BARE])
        rows.append(
            [
                name,
                ", ".join(listed) or "none",
                f"{trips:.1f}",
                duration(bare),
                duration(bare + trips * floor),
                spread(figures[REWINDFS], duration),
            ]
        )
    header = ["", "Requests", "Trips", BARE, "bare disk + trips × floor", REWINDFS]
    note = (
        f"The floor is {duration(floor)}: what a round trip adds when the daemon does "
        "next to nothing. Requests are counted from the daemon's debug log, and the "
        "times come from a mount without it."
    )
    return Findings([table(header, rows), note])
