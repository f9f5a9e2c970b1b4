"""Drives RewindFS through its command line, and watches its daemon through /proc."""

import json
import os
import shutil
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from .lab import KB, disk_use, expect, output, proc_fields, timed


def cpu_seconds(pid: int) -> float:
    # The id that clock_getcpuclockid(3) returns. /proc counts only in ticks.
    return time.clock_gettime(~pid << 3 | 2)


class Mount:
    """A directory that RewindFS covers."""

    def __init__(self, root: Path) -> None:
        self.root = root
        status = self.ask("status")
        self.store = Path(status["store"])
        self.quota: int = status["quota_bytes"]
        worker = status["daemon_pid"]
        supervisor = int(proc_fields(f"{worker}/status")["PPid"])
        self.pids: list[int] = [supervisor, worker]

    def control(self, *arguments: str) -> str:
        return output("overlayctl", *arguments, cwd=self.root)

    def ask(self, *arguments: str) -> Any:
        return json.loads(self.control("--json", *arguments))

    def drain(self) -> float:
        """Waits for the indexer, and returns how long that took."""
        return timed(self.control, "log", "-n", "1", "--since", "now")

    def await_baseline(self) -> None:
        while not self.ask("status").get("baseline", {"complete": True})["complete"]:
            time.sleep(0.1)

    def store_bytes(self) -> int:
        self.drain()
        return disk_use(self.store)

    def cpu_seconds(self) -> float:
        return sum(map(cpu_seconds, self.pids))

    def memory(self) -> int:
        statuses = [proc_fields(f"{pid}/status") for pid in self.pids]
        kinds = ("RssAnon", "RssFile")
        return sum(int(s[kind].split()[0]) * KB for s in statuses for kind in kinds)

    def peak_memory(self) -> int:
        return int(proc_fields(f"{self.pids[-1]}/status")["VmHWM"].split()[0]) * KB

    def bytes_read(self) -> int:
        return sum(int(proc_fields(f"{pid}/io")["rchar"]) for pid in self.pids)

    def bytes_written(self) -> int:
        return sum(int(proc_fields(f"{pid}/io")["wchar"]) for pid in self.pids)

    def close(self) -> None:
        """Unmounts, and drops the history."""
        output("overlayctl", "unmount", self.root)
        shutil.rmtree(self.store)


@contextmanager
def home_mounted(home: Path) -> Iterator[Mount]:
    """Needs root."""
    output("overlayctl", "mount", "--home", home, "--store", home.with_name("store"))
    mount = Mount(home)
    try:
        yield mount
    finally:
        mount.close()


@contextmanager
def mounted(root: Path, saves: int = 0) -> Iterator[Mount]:
    """Mounts with default settings, unless their quota cannot hold `saves` bytes."""
    output("overlayctl", "mount", root)
    mount = Mount(root)
    if mount.quota < saves * 1.25:
        mount.close()
        output("overlayctl", "mount", "--quota", f"{2 * saves // KB}K", root)
        mount = Mount(root)
    try:
        yield mount
    finally:
        mount.close()


@contextmanager
def logging_requests(root: Path, log: Path) -> Iterator[Mount]:
    """Mounts with a daemon that writes a line to `log` for each FUSE request."""
    environment = os.environ | {"OVERLAYD_LOG": "fuser=debug"}
    with log.open("wb") as file:
        daemon = subprocess.Popen(["overlayd", root], stderr=file, env=environment)
    while not root.is_mount():
        expect(daemon.poll() is None, f"overlayd has exited: {log.read_text()}")
        time.sleep(0.02)
    mount = Mount(root)
    try:
        yield mount
    finally:
        mount.close()
        daemon.wait()
