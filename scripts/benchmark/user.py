"""The ordinary user that most of the benchmark runs as. The runner itself stays root."""

import ctypes
import os
import pwd
import stat
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import TypeVar

from .lab import output

T = TypeVar("T")
PR_SET_DUMPABLE = 4
NOBODY = pwd.getpwnam("nobody")
# A detached repack would run on into the steps after the commit.
GIT_CONFIG = "[user]\nname = Bench\nemail = bench@example.invalid\n[gc]\nauto = 0\n"


def home() -> Path:
    """It lies beside root's."""
    return Path.home().with_name("user")


def give(path: Path) -> None:
    output("chown", "-R", f"{NOBODY.pw_uid}:{NOBODY.pw_gid}", path)


def prepare(scratch: Path) -> None:
    """Makes both homes, and opens /dev/fuse to all as a desktop does, in this namespace only."""
    for each in (Path.home(), home()):
        each.mkdir()
        (each / ".gitconfig").write_text(GIT_CONFIG)
    give(home())
    dev = scratch / "dev"
    dev.mkdir()
    output("mount", "-t", "tmpfs", "dev", dev)
    os.mknod(dev / "fuse", stat.S_IFCHR, os.stat("/dev/fuse").st_rdev)
    (dev / "fuse").chmod(0o666)
    output("mount", "--bind", dev / "fuse", "/dev/fuse")


def drop_root() -> None:
    os.environ["HOME"] = str(home())
    os.setgroups([])
    os.setgid(NOBODY.pw_gid)
    os.setuid(NOBODY.pw_uid)
    # A change of user leaves the process's own files in /proc to root.
    ctypes.CDLL(None).prctl(PR_SET_DUMPABLE, 1, 0, 0, 0)


def as_user(work: Callable[[], T]) -> T:
    with ProcessPoolExecutor(1, get_context("fork"), drop_root) as child:
        return child.submit(work).result()
