"""What every part works with: scratch space, commands and a clock."""

import os
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import ParamSpec, TypeVar

KB, MB, GB = 1 << 10, 1 << 20, 1 << 30

P = ParamSpec("P")
T = TypeVar("T")


@dataclass(frozen=True)
class Lab:
    inputs: Path
    rounds: int
    quick: bool

    def pick(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    @contextmanager
    def directory(self) -> Iterator[Path]:
        """A new directory on the bare disk, removed afterwards."""
        path = Path(tempfile.mkdtemp(dir=Path.home()))
        path.chmod(0o755)
        yield path
        # After a failure something may still be mounted here, so `launch` removes it.
        output("rm", "-rf", "--one-file-system", path)


def rotated(items: Sequence[T], turn: int) -> list[T]:
    """The order for one round, so that nothing always goes first."""
    first = turn % max(len(items), 1)
    return [*items[first:], *items[:first]]


def output(*command: str | Path, cwd: Path | None = None) -> str:
    """Runs a command that must succeed."""
    done = subprocess.run(
        command, cwd=cwd, capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode != 0:
        said = (done.stdout[-1000:] + done.stderr[-2000:]).strip()
        words = " ".join(map(str, command))
        raise RuntimeError(f"`{words}` exited with {done.returncode}: {said}")
    return done.stdout


def shell(script: str, cwd: Path) -> None:
    output("sh", "-ec", script, cwd=cwd)


def timed(work: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> float:
    start = time.perf_counter()
    work(*args, **kwargs)
    return time.perf_counter() - start


def expect(condition: bool, complaint: str) -> None:
    """A time counts only if the work was done."""
    if not condition:
        raise RuntimeError(complaint)


def proc_fields(name: str) -> dict[str, str]:
    """The `key: value` lines of a file in /proc."""
    pairs = (
        line.partition(":") for line in Path("/proc", name).read_text().split("\n")
    )
    return {key.strip(): value.strip() for key, _, value in pairs}


def disk_use(path: Path) -> int:
    # Not `du`, which fails when the daemon removes a file during the walk.
    total = 0
    for directory, _, names in os.walk(path):
        for name in [".", *names]:
            try:
                total += os.lstat(os.path.join(directory, name)).st_blocks * 512
            except FileNotFoundError:
                continue
    return total
