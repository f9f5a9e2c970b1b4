"""Small writes to one file, while the truncation of a large one is being captured."""

import os
import subprocess
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

from ..figures import Findings, Format, duration, size, size_table, under
from ..fixtures import write_noise
from ..lab import GB, KB, MB, Lab, expect, timed
from ..results import Samples, record
from ..rewindfs import mounted

TITLE = "Small writes to another file during a truncation"
TRUNCATION, QUIET = "truncation", "median write before it"
MEDIAN, SLOWEST = "median write during it", "slowest write during it"
# About the shortest delay that a person notices.
STALL = 0.1


def append(file: Path) -> None:
    # Not a rewrite: ext4 flushes those, so the next would queue behind the capture's I/O.
    with file.open("ab") as log:
        log.write(b"line\n")


def probe(file: Path, is_over: Callable[[], bool]) -> list[float]:
    latencies: list[float] = []
    while not latencies or not is_over():
        latencies.append(timed(append, file))
        time.sleep(0.001)
    return latencies


def capture(root: Path, file_size: int) -> dict[str, float]:
    write_noise(root / "large", file_size)
    os.sync()
    with mounted(root, saves=file_size):
        end = time.monotonic() + 0.2
        quiet = probe(root / "small", lambda: time.monotonic() > end)
        start = time.perf_counter()
        # Not to nothing, which could be served by moving the file into the store.
        truncate = ["truncate", f"--size={4 * KB}", "large"]
        with subprocess.Popen(truncate, cwd=root) as process:
            busy = probe(root / "small", lambda: process.poll() is not None)
        took = time.perf_counter() - start
        expect(process.returncode == 0, "the truncation failed")
    return {
        TRUNCATION: took,
        QUIET: median(quiet),
        MEDIAN: median(busy),
        SLOWEST: max(busy),
    }


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    for _ in range(lab.rounds):
        for file_size in lab.pick((100 * MB, GB), (2 * MB, 20 * MB)):
            with lab.directory() as root:
                for figure, seconds in capture(root, file_size).items():
                    record(samples, figure, size(file_size), seconds)
    return samples


def judge(samples: Samples) -> Findings:
    formats: dict[str, Format] = dict.fromkeys(samples, duration)
    verdicts = [
        under(f"Slowest write during a capture of {label}", median(v), STALL, duration)
        for label, v in samples[SLOWEST].items()
    ]
    return Findings([size_table(samples, formats)], verdicts)
