"""What a backup costs, beside plain restic on the same files."""

import time
from pathlib import Path
from statistics import median

from ..figures import Findings, at_most, duration, ratios, size_table
from ..fixtures import write_tree
from ..lab import KB, Lab, expect, output, rotated, shell, timed
from ..results import Samples, record
from ..rewindfs import mounted

TITLE = "Backups"
NOTE = "The files have 1 KB each. The repository is a directory on the same disk."
FIRST, NEXT = "the first snapshot", "one after a single change"
PLAIN, OURS = "plain restic", "RewindFS"
LIMITS = {FIRST: 1.5, NEXT: 1.2}
CHANGES = 3


def change(file: Path) -> None:
    # Tidying up after one snapshot is no part of the next.
    time.sleep(1)
    with file.open("a") as text:
        text.write("changed\n")


def plain(root: Path, file: Path, target: Path, password: Path) -> list[float]:
    restic: list[str | Path] = ["restic", "--quiet", "-r", target, "-p", password]
    output(*restic, "init")
    seconds = [timed(output, *restic, "backup", root)]
    for _ in range(CHANGES):
        change(file)
        seconds.append(timed(output, *restic, "backup", root))
    return seconds


def ours(root: Path, file: Path, target: Path, password: Path) -> list[float]:
    with mounted(root) as mount:
        mount.await_baseline()
        mount.control("backup", "add", str(target), "--password-file", str(password))
        # The daemon has begun the first one.
        start = time.perf_counter()
        while not any((target / "snapshots").iterdir()):
            time.sleep(0.05)
        seconds = [time.perf_counter() - start]
        for _ in range(CHANGES):
            change(file)
            seconds.append(timed(mount.control, "backup", "run"))
        expect(mount.ask("backup", "list")[0]["current"], "the backup is not current")
    return seconds


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    with lab.directory() as root:
        file = write_tree(root, lab.pick(200_000, 500), KB)[0] / "file0"
        for turn in range(lab.rounds):
            for label, work in rotated([(PLAIN, plain), (OURS, ours)], turn):
                with lab.directory() as disk:
                    shell("echo secret > password; sync", disk)
                    first, *later = work(root, file, disk / "target", disk / "password")
                record(samples, FIRST, label, first)
                record(samples, NEXT, label, median(later))
    return samples


def judge(samples: Samples) -> Findings:
    verdicts = [
        at_most(
            work, median(ratios(samples[work][OURS], samples[work][PLAIN])), most, PLAIN
        )
        for work, most in LIMITS.items()
    ]
    table = size_table(samples, dict.fromkeys(LIMITS, duration))
    return Findings([NOTE, table], verdicts)
