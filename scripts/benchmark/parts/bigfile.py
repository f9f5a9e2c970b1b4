"""Overwriting 4 KB of a file, and unlinking it, at sizes far apart."""

import os
import random
from pathlib import Path
from statistics import median

from ..figures import (
    Findings,
    Format,
    against_smallest,
    duration,
    size,
    size_table,
    under,
)
from ..fixtures import write_noise
from ..lab import GB, KB, MB, Lab, rotated, timed
from ..results import Samples, record
from ..rewindfs import Mount, mounted

TITLE = "Large files"
FIRST, LATER = "first 4 KB overwrite", "later 4 KB overwrites"
GROWTH = "store's growth from the first"
UNLINK, COPIED = "unlink", "written by the daemon meanwhile"
BLOCK = 4 * KB
SPARE = "spare"


def overwrite(file: Path, offset: int, block: bytes) -> None:
    fd = os.open(file, os.O_WRONLY)
    os.pwrite(fd, block, offset)
    os.close(fd)


def time_overwrite(file: Path) -> float:
    offset = random.randrange(file.stat().st_size // BLOCK) * BLOCK
    return timed(overwrite, file, offset, os.urandom(BLOCK))


def overwrites(mount: Mount, labels: list[str], samples: Samples) -> None:
    # A process's first change also pays for finding out who made it.
    time_overwrite(mount.root / SPARE)
    for label in labels:
        before = mount.store_bytes()
        record(samples, FIRST, label, time_overwrite(mount.root / label))
        record(samples, GROWTH, label, mount.store_bytes() - before)
    later = [
        [time_overwrite(mount.root / label) for label in labels] for _ in range(100)
    ]
    for label, seconds in zip(labels, zip(*later, strict=True), strict=True):
        record(samples, LATER, label, median(seconds))


def unlinks(mount: Mount, labels: list[str], samples: Samples) -> None:
    mount.drain()
    (mount.root / SPARE).unlink()
    for label in labels:
        file = mount.root / label
        file.stat()
        before = mount.bytes_written()
        record(samples, UNLINK, label, timed(file.unlink))
        record(samples, COPIED, label, mount.bytes_written() - before)


def measure(lab: Lab) -> Samples:
    large = lab.pick([400 * MB, 4 * GB], [5 * MB, 50 * MB])
    overwritten = [size(count) for count in (4 * MB, *large)]
    unlinked = [size(count) for count in (BLOCK, *large)]
    samples: Samples = {f: {s: [] for s in overwritten} for f in (FIRST, LATER, GROWTH)}
    for turn in range(lab.rounds):
        with lab.directory() as root:
            write_noise(root / SPARE, 4 * MB)
            for count in (BLOCK, 4 * MB, *large):
                write_noise(root / size(count), count)
            os.sync()
            with mounted(root, saves=sum(large)) as mount:
                overwrites(mount, rotated(overwritten, turn), samples)
                # Smallest first, so that none waits for work on a larger one.
                unlinks(mount, unlinked, samples)
    return samples


def judge(samples: Samples) -> Findings:
    largest = list(samples[UNLINK])[-1]
    growth, copied = (max(samples[figure][largest]) for figure in (GROWTH, COPIED))
    overwriting: dict[str, Format] = {FIRST: duration, LATER: duration, GROWTH: size}
    return Findings(
        [
            size_table(samples, overwriting),
            size_table(samples, {UNLINK: duration, COPIED: size}),
        ],
        [
            *against_smallest("First 4 KB overwrite", samples[FIRST], 2),
            *against_smallest("Later 4 KB overwrites", samples[LATER], 2),
            under(
                f"Store's growth from an overwrite, {largest}", growth, 128 * KB, size
            ),
            *against_smallest("Unlink", samples[UNLINK], 10),
            under(f"Written during an unlink (no copy), {largest}", copied, MB, size),
        ],
    )
