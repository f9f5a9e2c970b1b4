"""Describes the hardware and software that a result came from."""

import os
import platform

from .lab import output, proc_fields


def version(program: str) -> str:
    try:
        lines = output(program, "--version").splitlines()
    except FileNotFoundError:
        return f"no {program}"
    return next((line for line in lines if line.startswith(program)), program)


def describe(disk: str) -> dict[str, str]:
    model = proc_fields("cpuinfo").get("model name", platform.machine())
    memory = int(proc_fields("meminfo")["MemTotal"].split()[0]) / 2**20
    programs = ("overlayctl", "bindfs", "fuse-overlayfs")
    return {
        "Processor": f"{model}, {len(os.sched_getaffinity(0))} cores",
        "Memory": f"{memory:.0f} GB",
        "Disk": disk,
        "Kernel": f"Linux {platform.release()}",
        "Programs": ", ".join(version(program) for program in programs),
    }
