"""Runs the parts inside the namespaces, in the scratch directory that `launch` made."""

import json
import os
import sys
import time
import traceback
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from . import disk, machine, results, user
from .lab import Lab, output
from .parts import NEED_ROOT, PARTS


def within_reach(directory: str, scratch: Path) -> Path:
    """The same directory, read-only, under a path that the ordinary user can follow."""
    point = scratch / "lent" / directory.lstrip("/")
    point.mkdir(parents=True, exist_ok=True)
    output("mount", "--bind", "--read-only", directory, point)
    return point


def main() -> None:
    order = json.loads(sys.argv[1])
    scratch = Path.cwd()
    scratch.chmod(0o755)
    os.umask(0o022)
    lent = {name: within_reach(path, scratch) for name, path in order["lent"].items()}
    path = [lent["binaries"], *([lent["rust"] / "bin"] if "rust" in lent else [])]
    os.environ["PATH"] = ":".join([*map(str, path), os.environ["PATH"]])
    described = machine.describe(disk.prepare(Path.home().parent, order["disk"]))
    user.prepare(scratch)
    os.environ["GIT_OPTIONAL_LOCKS"] = "0"  # so that `git status` only reads
    del os.environ["PYTHONPATH"]

    lab = Lab(lent["inputs"], order["rounds"], order["quick"])
    finished: results.Results = {}
    for name in order["parts"]:
        print(f"Measuring {name}", file=sys.stderr)
        start = time.monotonic()
        try:
            measure = partial(PARTS[name].measure, lab)
            samples = measure() if name in NEED_ROOT else user.as_user(measure)
        except Exception:  # noqa: BLE001 (the other parts are still worth their time)
            traceback.print_exc()
            continue
        date = datetime.now(UTC).isoformat(timespec="seconds")
        finished[name] = results.Result(date, described, lab.rounds, lab.quick, samples)
        results.save(scratch / "results.json", finished)
        print(f"  took {time.monotonic() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
