"""The time of `log`, when every step has changed one large file in place."""

from statistics import median

from ..figures import Findings, at_most, duration, size_table
from ..fixtures import source_lines
from ..lab import KB, MB, Lab, expect, timed
from ..results import Samples, record
from ..rewindfs import mounted

TITLE = "`log` of many steps on one 2 MB file"
LOG = "whole log"


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    counts = lab.pick((80, 800), (2, 20))
    with lab.directory() as root:
        (root / "file").write_text("".join(source_lines(2 * MB)))
        with mounted(root) as mount:
            for step in range(1, counts[-1] + 1):
                with (root / "file").open("r+b") as file:
                    file.seek(step * KB)
                    file.write(b"\x01")
                # A checkpoint ends the step.
                mount.control("checkpoint")
                if step not in counts:
                    continue
                expect(len(mount.ask("log", "-n", "0")) == step, "steps are missing")
                for _ in range(lab.rounds):
                    seconds = timed(mount.control, "log", "-n", "0")
                    record(samples, LOG, f"{step} steps", seconds)
    return samples


def judge(samples: Samples) -> Findings:
    few, many = (median(times) for times in samples[LOG].values())
    verdict = at_most("`log` of ten times the steps", many / few, 12, "the shorter")
    return Findings([size_table(samples, {LOG: duration})], [verdict])
