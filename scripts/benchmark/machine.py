"""Describes the hardware and software that a result came from."""

import os
import platform
import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager

from .lab import output, proc_fields


def version(program: str) -> str:
    try:
        lines = output(program, "--version").splitlines()
    except FileNotFoundError:
        return f"no {program}"
    return next((line for line in lines if line.startswith(program)), program)


@contextmanager
def busy_cores() -> Iterator[None]:
    command = ["sh", "-c", "while :; do :; done"]
    loops = [subprocess.Popen(command) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for loop in loops:
            loop.kill()
            loop.wait()


def wake_up(own_core: int, other_core: int) -> float:
    """The microseconds that a byte takes to reach a sleeping process, through a pipe."""
    count, usual = 5000, os.sched_getaffinity(0)
    pipe = subprocess.PIPE
    with subprocess.Popen(["cat"], stdin=pipe, stdout=pipe, bufsize=0) as echo:
        assert echo.stdin and echo.stdout
        os.sched_setaffinity(echo.pid, {other_core})
        os.sched_setaffinity(0, {own_core})
        began = time.perf_counter()
        for _ in range(count):
            echo.stdin.write(b".")
            echo.stdout.read(1)
        seconds = time.perf_counter() - began
    os.sched_setaffinity(0, usual)
    return seconds / count / 2 * 1e6


def describe(disk: str) -> dict[str, str]:
    model = proc_fields("cpuinfo").get("model name", platform.machine())
    memory = int(proc_fields("meminfo")["MemTotal"].split()[0]) / 2**20
    programs = ("overlayctl", "bindfs", "fuse-overlayfs")
    first, last = min(os.sched_getaffinity(0)), max(os.sched_getaffinity(0))
    near, far = wake_up(first, first), wake_up(first, last)
    return {
        "Processor": f"{model}, {len(os.sched_getaffinity(0))} cores",
        "Memory": f"{memory:.0f} GB",
        "A wake-up": f"{near:.1f} µs on the same core, {far:.1f} µs on another",
        "Disk": disk,
        "Kernel": f"Linux {platform.release()}",
        "Programs": ", ".join(version(program) for program in programs),
    }
