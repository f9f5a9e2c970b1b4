"""An agent's everyday file work, on a copy of Python's standard library."""

import os
import shlex
import sys
import sysconfig
import tarfile
import time
from functools import partial
from pathlib import Path
from statistics import median

from ..figures import (
    Findings,
    against_bare,
    against_peers,
    at_most,
    compared_steps,
    comparison,
    ratios,
)
from ..lab import MB, Lab, shell, timed
from ..results import Samples
from ..systems import AS_ROOT, BARE, CPU, HOME, REWINDFS, compare

TITLE = "Everyday steps"
TOTAL = "total"
WARM_READS = ("git status", "grep")
COMPILED = ["asyncio", "email", "encodings", "multiprocessing", "unittest", "xml"]
LEFT_OUT = {"__pycache__", "lib-dynload", "site-packages"}

REWRITE_EACH = """
import sys
for path in filter(None, sys.stdin.read().split("\\0")):
    with open(path, "rb") as source:
        contents = source.read()
    with open(path, "wb") as source:
        source.write(contents + b"#x")
"""
INSERT_ROWS = """
import sqlite3, sys
database = sqlite3.connect("app.db", isolation_level=None)
database.execute("PRAGMA journal_mode = WAL")
database.execute("PRAGMA synchronous = NORMAL")
database.execute("CREATE TABLE notes (body)")
for _ in range(int(sys.argv[1])):
    database.execute("INSERT INTO notes VALUES (?)", [200 * "x"])
"""


def pack_library(archive: Path, packages: list[str] | None) -> None:
    library = Path(sysconfig.get_path("stdlib"))

    def keep(member: tarfile.TarInfo) -> tarfile.TarInfo | None:
        is_wanted = Path(member.name).name not in LEFT_OUT and member.size <= MB
        return member if is_wanted else None

    with tarfile.open(archive, "w", format=tarfile.GNU_FORMAT) as tar:
        for name in packages or sorted(os.listdir(library)):
            tar.add(library / name, f"src/{name}", filter=keep)


def prepare(lab: Lab, inputs: Path) -> dict[str, str]:
    """Writes the inputs, and returns the script of each step."""
    compiled = lab.pick(COMPILED, ["json"])
    big = lab.pick(256, 8)
    pack_library(inputs / "library.tar", compiled if lab.quick else None)
    (inputs / "noise").write_bytes(os.urandom(big * MB))
    source = shlex.quote(str(inputs))
    python = f"{shlex.quote(sys.executable)} -S"
    each_module = "find src -name '*.py' -print0"
    copy_noise = f"dd status=none if={source}/noise of=big"
    return {
        "untar": f"tar --extract --no-same-owner --file {source}/library.tar",
        "git commit": "git init --quiet; git add --all; git commit --quiet -m first",
        "git status": "; ".join(["git status --short"] * 10),
        "grep": "; ".join(["grep --recursive --count import src"] * 5),
        "sed -i": f"{each_module} | xargs --null sed --in-place '1s/^/#e\\n/'",
        "overwrite": f"{each_module} | {python} -c {shlex.quote(REWRITE_EACH)}",
        "git reset": "git reset --hard --quiet",
        "compile": f"cd src; {python} -m compileall -q {' '.join(compiled)}",
        "sqlite": f"{python} -c {shlex.quote(INSERT_ROWS)} {lab.pick(5000, 100)}",
        f"write {big}M": f"{copy_noise} bs=1M",
        "edit big": f"{copy_noise} bs=4K seek=999 count=1 conv=notrunc",
        "rm -rf": "rm -rf .git app.db big src",
    }


def warm_up(root: Path) -> None:
    # Git rereads any file that is as new as its index, so the index must be younger.
    time.sleep(1.1)
    shell("git update-index -q --refresh; grep --recursive --count import src", root)


def work(scripts: dict[str, str], root: Path) -> dict[str, float]:
    seconds = {}
    for step, script in scripts.items():
        if step == WARM_READS[0]:
            warm_up(root)
        seconds[step] = timed(shell, script, root)
    return seconds | {TOTAL: sum(seconds.values())}


def measure(lab: Lab) -> Samples:
    with lab.directory() as inputs:
        return compare(lab, partial(work, prepare(lab, inputs)))


def judge(samples: Samples) -> Findings:
    verdicts = against_bare(samples, TOTAL, 1.7) + against_bare(samples, "sqlite", 3)
    for system in (REWINDFS, HOME):
        to_root = median(ratios(samples[TOTAL][system], samples[TOTAL][AS_ROOT]))
        cpu = median(ratios(samples[CPU][system], samples[TOTAL][BARE]))
        verdicts += [
            at_most(f"{TOTAL}, {system}", to_root, 1.15, "root's"),
            at_most(f"{CPU}, {system}", cpu, 1, "the steps on the bare disk"),
        ]
    for step in compared_steps(samples):
        verdicts += against_peers(samples, step)
        if step in WARM_READS:
            verdicts += against_bare(samples, step, 1.1)
    return Findings(comparison(samples), verdicts)
