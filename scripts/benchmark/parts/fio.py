"""Buffered reads and writes of one large file, timed by fio itself."""

import json
from functools import partial
from pathlib import Path

from ..figures import Findings, comparison, size
from ..lab import MB, Lab, output
from ..results import Samples
from ..systems import compare

TITLE = "fio"


def job(root: Path, file_size: int, pattern: str, block: str, amount: int) -> float:
    report = output(
        *("fio", "--name=job", "--filename=data", "--output-format=json"),
        *("--ioengine=psync", "--fallocate=none", "--invalidate=0", "--refill_buffers"),
        *(
            f"--size={file_size}",
            f"--io_size={amount}",
            f"--rw={pattern}",
            f"--bs={block}",
        ),
        cwd=root,
    )
    totals = json.loads(report)["jobs"][0][pattern.removeprefix("rand")]
    return float(totals["io_bytes"] / totals["bw_bytes"])


def work(file_size: int, root: Path) -> dict[str, float]:
    run = partial(job, root, file_size)
    some = file_size // 8
    sequential = run("write", "1M", file_size)
    scattered = run("randwrite", "4K", some)
    output("dd", "if=data", "of=/dev/null", "bs=1M", cwd=root)
    return {
        f"sequential write, {size(file_size)}": sequential,
        f"random 4 KB writes, {size(some)}": scattered,
        f"warm random 4 KB reads, {size(file_size)}": run("randread", "4K", file_size),
    }


def measure(lab: Lab) -> Samples:
    return compare(lab, partial(work, lab.pick(256, 16) * MB))


def judge(samples: Samples) -> Findings:
    return Findings(comparison(samples))
