"""Four programs that write at once, while others keep every core busy."""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from multiprocessing import get_context
from pathlib import Path

from ..figures import Findings, against_peers, comparison, duration, size_table, under
from ..lab import KB, Lab, timed
from ..machine import busy_cores
from ..results import Samples
from ..systems import HOME, REWINDFS, compare

TITLE = "Four writers on busy cores"
ALL, SLOWEST = "four writers", "slowest call"


def write(directory: Path, count: int) -> float:
    """Saves files as an editor does, and returns the time of the slowest system call."""
    directory.mkdir()
    slowest = 0.0
    for number in range(count):
        draft, began = directory / "draft", time.perf_counter()
        fd = os.open(draft, os.O_WRONLY | os.O_CREAT)
        slowest = max(
            slowest,
            time.perf_counter() - began,
            timed(os.write, fd, os.urandom(4 * KB)),
            timed(os.close, fd),
            timed(os.rename, draft, directory / f"file{number % 100}"),
        )
    return slowest


def work(count: int, root: Path) -> dict[str, float]:
    directories = [root / name for name in "abcd"]
    with busy_cores(), ProcessPoolExecutor(4, get_context("fork")) as writers:
        began = time.perf_counter()
        slowest = max(writers.map(partial(write, count=count), directories))
        return {ALL: time.perf_counter() - began, SLOWEST: slowest}


def measure(lab: Lab) -> Samples:
    return compare(lab, partial(work, lab.pick(1000, 20)))


def judge(samples: Samples) -> Findings:
    verdicts = against_peers(samples, ALL) + [
        under(f"{SLOWEST}, {system}", max(samples[SLOWEST][system]), 0.1, duration)
        for system in (REWINDFS, HOME)
    ]
    times = {name: figures for name, figures in samples.items() if name != SLOWEST}
    slowest = size_table(samples, {SLOWEST: duration})
    return Findings([*comparison(times), slowest], verdicts)
