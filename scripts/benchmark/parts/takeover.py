"""How long programs wait while a new worker takes over a large home."""

import errno
import os
import signal
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from multiprocessing.synchronize import Event
from pathlib import Path

from .. import user
from ..figures import Findings, duration, size_table, under
from ..lab import Lab, expect, output
from ..results import Samples, record
from ..rewindfs import Mount, home_mounted

TITLE = "A new worker"
NOTE = (
    "The longest that a program waits to append to an open file and to write a new one, "
    "from before the old worker ends until two seconds after the new one serves. "
    "The kernel knows every file, from a `find`."
)
RESTART, CRASH = "`reload --restart`", "a crash"
FILES_PER_DIRECTORY = 100


def fill(home: Path, files: int) -> None:
    for number in range(files // FILES_PER_DIRECTORY):
        directory = home / f"group{number // 100}" / f"part{number}"
        directory.mkdir(parents=True)
        for name in range(FILES_PER_DIRECTORY):
            os.mknod(f"{directory}/file{name}")


class Writer:
    """Runs in a process of the user's, which inherits the events."""

    started: Event
    ended: Event

    @classmethod
    def longest_wait(cls, directory: Path) -> float:
        longest = 0.0
        with (directory / "log").open("ab", buffering=0) as log:
            cls.started.set()
            while not cls.ended.wait(0.01):
                start = time.perf_counter()
                try:
                    log.write(b"line\n")
                    (directory / f"note{start}").write_text("text")
                except OSError as error:
                    # Before Linux 6.9, a request that the dead worker had taken fails.
                    expect(error.errno == errno.EIO, f"a write failed: {error}")
                longest = max(longest, time.perf_counter() - start)
        return longest


def replace_worker(mount: Mount, how: str) -> None:
    old = mount.ask("status")["daemon_pid"]
    if how == RESTART:
        mount.control("reload", "--restart")
    else:
        os.kill(old, signal.SIGKILL)
        time.sleep(0.5)
    expect(mount.ask("status")["daemon_pid"] != old, "the old worker still serves")
    time.sleep(2)


def pause(mount: Mount, how: str) -> float:
    context = get_context("fork")
    Writer.started, Writer.ended = context.Event(), context.Event()
    with ProcessPoolExecutor(1, context, user.drop_root) as child:
        wait = child.submit(Writer.longest_wait, mount.root / "group0" / "part0")
        try:
            expect(Writer.started.wait(30), "the writer has not started")
            replace_worker(mount, how)
        finally:
            Writer.ended.set()
        return wait.result()


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    files = lab.pick(1_000_000, 2_000)
    with lab.directory() as scratch:
        home = scratch / "home"
        fill(home, files)
        user.give(home)
        with home_mounted(home) as mount:
            output("find", home, "-size", "+1G")
            for how in [RESTART, CRASH] * lab.rounds:
                record(samples, how, f"{files:,} files", pause(mount, how))
    return samples


def judge(samples: Samples) -> Findings:
    verdicts = [
        under(f"pause, {how}, {label}", max(seconds), 1, duration)
        for how, by_size in samples.items()
        for label, seconds in by_size.items()
    ]
    table = size_table(samples, {RESTART: duration, CRASH: duration})
    return Findings([NOTE, table], verdicts)
