"""How fast the baseline is made, and what that costs."""

import shutil
import time
from pathlib import Path
from statistics import median

from ..figures import (
    Findings,
    Format,
    Verdict,
    at_most,
    digits,
    ratios,
    size,
    size_table,
    under,
)
from ..fixtures import write_tree
from ..lab import KB, MB, Lab, output, rotated, shell, timed
from ..results import Samples, record
from ..rewindfs import Mount, mounted
from .cargo import CLEAN, work

TITLE = "The baseline"
NOTE = "The files are hexadecimal noise. The build runs while 100,000 files are copied."
SMALL, LARGE = "files of 4 KB", "files of 4 MB"
FILES, BYTES, MEMORY = "files a second", "bytes a second", "peak memory"
REREAD, BUILD = "read after a remount", "clean `cargo build`, seconds"
COPYING, OFF = "beside the baseline", "with it off"


def copy(root: Path, count: int, length: int, label: str, samples: Samples) -> None:
    with mounted(root) as mount:
        seconds = timed(mount.await_baseline)
        record(samples, FILES, label, count / seconds)
        record(samples, BYTES, label, count * length / seconds)
        record(samples, MEMORY, label, mount.peak_memory())
        for verb in ("unmount", "mount"):
            output("overlayctl", verb, root)
        again = Mount(root)
        again.await_baseline()
        record(samples, REREAD, label, again.bytes_read())


def build_beside(lab: Lab, root: Path, label: str) -> float:
    settings = Path.home() / ".config/overlayctl/config.toml"
    settings.parent.mkdir(parents=True, exist_ok=True)
    settings.write_text(f"baseline = {str(label == COPYING).lower()}\n")
    with lab.directory() as project, mounted(root):
        seconds = work(lab.inputs / "cargo", project)[CLEAN]
    shutil.rmtree(settings.parent)
    return seconds


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    for label, count, length in (
        (LARGE, lab.pick(200, 4), 4 * MB),
        (SMALL, lab.pick(100_000, 500), 4 * KB),
    ):
        with lab.directory() as root:
            write_tree(root, count, length)
            shell("sync", root)
            # The baseline waits for files that have only just changed.
            time.sleep(3)
            for turn in range(lab.rounds):
                copy(root, count, length, label, samples)
                for state in rotated([COPYING, OFF] if label == SMALL else [], turn):
                    record(samples, BUILD, state, build_beside(lab, root, state))
    return samples


def judge(samples: Samples) -> Findings:
    files, rate = median(samples[FILES][SMALL]), median(samples[BYTES][LARGE])
    peak = max(max(values) for values in samples[MEMORY].values())
    slowed = median(ratios(samples[BUILD][COPYING], samples[BUILD][OFF]))
    verdicts = [
        Verdict(f"baseline, {FILES}", "at least 5,000", digits(files), files >= 5000),
        Verdict(f"baseline, {BYTES}", "at least 100 MB", size(rate), rate >= 100 * MB),
        under(f"baseline, {MEMORY}", peak, 100 * MB, size),
        at_most(f"a build {COPYING}", slowed, 1.05, f"that {OFF}"),
    ]
    formats: dict[str, Format] = {
        FILES: digits,
        BYTES: size,
        MEMORY: size,
        REREAD: size,
    }
    tables = [size_table(samples, formats), size_table(samples, {BUILD: digits})]
    return Findings([NOTE, *tables], verdicts)
