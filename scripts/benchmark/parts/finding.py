"""Finding a deleted file, a file's patches and a text in a long history."""

import os
import random
import subprocess
import time
from pathlib import Path
from statistics import median

from ..figures import Findings, Format, Verdict, duration, size, size_table, under
from ..fixtures import write_tree
from ..lab import KB, MB, Lab, expect, shell, timed
from ..results import Samples, record
from ..rewindfs import Mount, mounted

TITLE = "Finding things"
NOTE = (
    "The history has one change for each of 100,000 files, a tenth of them deletions, "
    "and 20 edits of one file. Text is searched in 400 MB of versions that share no line."
)
DELETED, PATCHES = "`log --deleted GLOB`", "`log -p FILE`"
RATE, MEMORY = "`log -S`, text a second", "`log -S`, peak memory"
NEEDLE = "MAGIC_TIMEOUT"
EDITS = 20


def time_lookups(lab: Lab, samples: Samples) -> None:
    count = lab.pick(100_000, 1_000)
    with lab.directory() as root:
        directories = write_tree(root, count, 0)
        (root / "retry_backoff.py").write_text("pass\n")
        (root / "main.py").write_text("print(0)\n" * 100)
        with mounted(root) as mount:
            shell("rm retry_backoff.py", root)
            for number, directory in enumerate(directories):
                verb = "chmod -R g+w" if number % 10 else "rm -r"
                edits = number % (len(directories) // EDITS or 1) == 0
                shell(f"{verb} {directory}" + "; echo 1 >> main.py" * edits, root)
            expect(len(mount.ask("log", "--deleted", "*backoff*")) == 1, "not found")
            expect("+1" in mount.control("log", "-p", "main.py"), "no patch")
            for _ in range(3 * lab.rounds):
                for figure, words in (
                    (DELETED, ("--deleted", "*backoff*")),
                    (PATCHES, ("-p", "main.py")),
                ):
                    seconds = timed(mount.control, "log", *words)
                    record(samples, figure, f"{count:,} changes", seconds)


def distinct_text(length: int, chance: random.Random) -> bytes:
    """Lines that compress about as well as source code."""
    digits = chance.randbytes(length // 4).hex()
    lines = (
        f"    value = compute(0x{digits[at : at + 24]})\n"
        for at in range(0, len(digits) - 24, 24)
    )
    return "".join(lines).encode()[:length]


def search(mount: Mount) -> tuple[float, int]:
    """The seconds and the peak memory of one search."""
    began = time.perf_counter()
    command = ["time", "--format=%M", "overlayctl", "log", "-S", NEEDLE]
    done = subprocess.run(command, cwd=mount.root, capture_output=True, check=True)
    expect(b"file0" in done.stdout, "the text was not found")
    return time.perf_counter() - began, int(done.stderr.split()[-1]) * KB


def write_versions(mount: Mount, files: list[Path], length: int, total: int) -> int:
    chance, written = random.Random(1), 0
    while written < total:
        for file in files:
            written += file.write_bytes(distinct_text(length, chance))
        mount.control("checkpoint")
    shell(f"echo {NEEDLE} >> file0", mount.root)
    mount.drain()
    return written


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    time_lookups(lab, samples)
    for length in (16 * KB, 256 * KB):
        with lab.directory() as root, mounted(root) as mount:
            files = [root / f"file{number}" for number in range(50)]
            written = write_versions(mount, files, length, lab.pick(400 * MB, 4 * MB))
            os.sync()
            for _ in range(lab.rounds):
                seconds, memory = search(mount)
                record(samples, RATE, f"files of {size(length)}", written / seconds)
                record(samples, MEMORY, f"files of {size(length)}", memory)
    return samples


def judge(samples: Samples) -> Findings:
    verdicts = [
        under(f"{figure}, {label}", median(seconds), 0.1, duration)
        for figure in (DELETED, PATCHES)
        for label, seconds in samples[figure].items()
    ]
    for label, rates in samples[RATE].items():
        rate, peak = median(rates), max(samples[MEMORY][label])
        verdicts += [
            Verdict(
                f"{RATE}, {label}", "at least 200 MB", size(rate), rate >= 200 * MB
            ),
            under(f"{MEMORY}, {label}", peak, 200 * MB, size),
        ]
    lookups: dict[str, Format] = dict.fromkeys((DELETED, PATCHES), duration)
    searches: dict[str, Format] = dict.fromkeys((RATE, MEMORY), size)
    tables = [size_table(samples, lookups), size_table(samples, searches)]
    return Findings([NOTE, *tables], verdicts)
