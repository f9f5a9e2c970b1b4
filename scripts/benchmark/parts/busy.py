"""Large files that a program changes all the time: a database, a log and a disk image."""

import os
import random
import sqlite3
import time
from collections.abc import Callable
from contextlib import closing
from functools import partial
from pathlib import Path
from statistics import median

from .. import user
from ..figures import Findings, Format, at_most, digits, size, size_table, under
from ..lab import GB, KB, MB, Lab, disk_use, proc_fields
from ..results import Samples, record
from ..rewindfs import Mount, home_mounted, mounted

TITLE = "Busy large files"
NOTE = (
    "An ordinary user makes nine changes a second to a file of 1 GB in a repository, "
    "for 40 seconds. The costs are for each change, until the baseline has followed. "
    "The worker's writes include the program's own."
)
DATABASE, AT_HOME = "SQLite update", "the same, home mount"
LOG, IMAGE = "line of a log", "4 KB of a disk image"
GROWTH, OWN, WRITES = "store's growth", "program's writes", "worker's writes"
MULTIPLE, CPU = "as a multiple", "percent of a core"
PAUSE = 1 / 9
ROW = 1000
NAME = "large"


def make_database(file: Path, total: int) -> None:
    rows = ((row, os.urandom(480).hex()) for row in range(total // ROW))
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("CREATE TABLE notes (id INTEGER PRIMARY KEY, body)")
        database.executemany("INSERT INTO notes VALUES (?, ?)", rows)


def make_plain(file: Path, total: int) -> None:
    with file.open("wb") as opened:
        for _ in range(total // MB):
            opened.write(os.urandom(MB))


def repeat(change: Callable[[], object], times: int) -> int:
    """Returns the bytes that this process has written meanwhile."""
    before, start = int(proc_fields("self/io")["wchar"]), time.monotonic()
    for turn in range(times):
        change()
        time.sleep(max(0, start + (turn + 1) * PAUSE - time.monotonic()))
    return int(proc_fields("self/io")["wchar"]) - before


def update_rows(file: Path, total: int, times: int) -> int:
    statement = "UPDATE notes SET body = ? WHERE id = ?"
    with closing(sqlite3.connect(file, isolation_level=None)) as database:

        def update() -> None:
            row = random.randrange(total // ROW)
            database.execute(statement, (os.urandom(480).hex(), row))

        return repeat(update, times)


def append_lines(file: Path, total: int, times: int) -> int:
    with file.open("ab", buffering=0) as log:
        return repeat(lambda: log.write(os.urandom(60).hex().encode() + b"\n"), times)


def write_blocks(file: Path, total: int, times: int) -> int:
    with file.open("r+b", buffering=0) as image:

        def write() -> None:
            offset = random.randrange(total // (4 * KB)) * 4 * KB
            os.pwrite(image.fileno(), os.urandom(4 * KB), offset)

        return repeat(write, times)


def costs(mount: Mount, work: Callable[[], int], times: int) -> dict[str, float]:
    mount.await_baseline()
    # This folds in the index's log, which would otherwise shrink meanwhile.
    mount.control("gc")
    stored, written = disk_use(mount.store), mount.bytes_written()
    cpu = mount.cpu_seconds()
    own = work()
    mount.await_baseline()
    cpu, written = mount.cpu_seconds() - cpu, mount.bytes_written() - written
    time.sleep(1)
    return {
        GROWTH: (disk_use(mount.store) - stored) / times,
        OWN: own / times,
        WRITES: written / times,
        MULTIPLE: written / own,
        CPU: 100 * cpu / (times * PAUSE),
    }


def run(lab: Lab, label: str) -> dict[str, float]:
    total, times = lab.pick(GB, 16 * MB), lab.pick(360, 18)
    change = {LOG: append_lines, IMAGE: write_blocks}.get(label, update_rows)
    with lab.directory() as base:
        project = base / "tree" / "project"
        (project / ".git").mkdir(parents=True)
        (make_database if change is update_rows else make_plain)(project / NAME, total)
        os.sync()
        work = partial(change, project / NAME, total, times)
        if label == AT_HOME:
            user.give(project.parent)
            with home_mounted(project.parent) as mount:
                return costs(mount, partial(user.as_user, work), times)
        with mounted(project, saves=2 * total) as mount:
            return costs(mount, work, times)


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    for label in [DATABASE, AT_HOME, LOG, IMAGE] * lab.rounds:
        once = partial(run, lab, label)
        for figure, value in (
            once() if label == AT_HOME else user.as_user(once)
        ).items():
            record(samples, figure, label, value)
    return samples


def judge(samples: Samples) -> Findings:
    formats: dict[str, Format] = {GROWTH: size, OWN: size, WRITES: size}
    formats |= {MULTIPLE: digits, CPU: digits}
    verdicts = []
    for label in (DATABASE, AT_HOME):
        of = {figure: median(samples[figure][label]) for figure in formats}
        verdicts += [
            under(f"{label}: {GROWTH}", of[GROWTH], 32 * KB, size),
            at_most(f"{label}: {WRITES}", of[MULTIPLE], 5, "the program's"),
            under(f"{label}: {CPU}", of[CPU], 3, digits),
        ]
    return Findings([NOTE, size_table(samples, formats)], verdicts)
