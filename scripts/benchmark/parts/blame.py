"""The time of `blame` for a long file with many versions."""

import random
from statistics import median

from ..figures import Findings, duration, size_table, under
from ..lab import Lab, expect, timed
from ..results import Samples, record
from ..rewindfs import mounted

TITLE = "`blame` of 2,000 lines"
NOTE = "Each version is a step that writes the whole file, with one line changed, one added and one removed."
BLAME = "`blame`"
LINES = 2_000


def line(chance: random.Random, version: int) -> str:
    return f"    value_{version} = compute(0x{chance.randbytes(6).hex()})\n"


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    chance, versions = random.Random(1), lab.pick(1_000, 20)
    lines = [line(chance, 0) for _ in range(LINES)]
    with lab.directory() as root:
        (root / "file.py").write_text("".join(lines))
        with mounted(root) as mount:
            for version in range(1, versions + 1):
                del lines[chance.randrange(LINES)]
                lines.insert(chance.randrange(LINES), line(chance, version))
                lines[chance.randrange(LINES)] = line(chance, version)
                (root / "file.py").write_text("".join(lines))
                # A checkpoint ends the step.
                mount.control("checkpoint")
            blamed = mount.ask("blame", "file.py")
            pairs = {(it["text"].split()[0], it["step"]) for it in blamed}
            is_one_to_one = all(len(set(it)) == len(pairs) for it in zip(*pairs))
            expect(
                is_one_to_one and ("value_0", None) in pairs,
                "a line has the wrong step",
            )
            for _ in range(3 * lab.rounds):
                seconds = timed(mount.control, "blame", "file.py")
                record(samples, BLAME, f"{versions:,} versions", seconds)
    return samples


def judge(samples: Samples) -> Findings:
    verdicts = [
        under(f"`blame` of 2,000 lines, {label}", median(seconds), 0.2, duration)
        for label, seconds in samples[BLAME].items()
    ]
    return Findings([NOTE, size_table(samples, {BLAME: duration})], verdicts)
