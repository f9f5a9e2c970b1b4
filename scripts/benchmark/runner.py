"""Runs the parts inside the namespaces, in the scratch directory that `launch` made."""

import json
import os
import sys
import time
import traceback
from datetime import UTC, datetime
from pathlib import Path

from . import disk, machine, results
from .lab import Lab
from .parts import PARTS

# A detached repack would run on into the steps after the commit.
GIT_CONFIG = "[user]\nname = Bench\nemail = bench@example.invalid\n[gc]\nauto = 0\n"


def main() -> None:
    order = json.loads(sys.argv[1])
    scratch = Path.cwd()
    os.umask(0o022)
    described = machine.describe(disk.prepare(Path.home(), order["disk"]))
    (Path.home() / ".gitconfig").write_text(GIT_CONFIG)
    os.environ["GIT_OPTIONAL_LOCKS"] = "0"  # so that `git status` only reads
    del os.environ["PYTHONPATH"]

    lab = Lab(Path.home(), Path(order["inputs"]), order["rounds"], order["quick"])
    finished: results.Results = {}
    for name in order["parts"]:
        print(f"Measuring {name}", file=sys.stderr)
        start = time.monotonic()
        try:
            samples = PARTS[name].measure(lab)
        except Exception:  # noqa: BLE001 (the other parts are still worth their time)
            traceback.print_exc()
            continue
        date = datetime.now(UTC).isoformat(timespec="seconds")
        finished[name] = results.Result(date, described, lab.rounds, lab.quick, samples)
        results.save(scratch / "results.json", finished)
        print(f"  took {time.monotonic() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
