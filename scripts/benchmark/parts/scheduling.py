"""The everyday steps and `npm ci`, with each scheduling switch on and off."""

import os
from functools import partial
from pathlib import Path

from ..figures import Findings, duration, spread, table
from ..lab import Lab, rotated
from ..results import Samples, record
from ..systems import CPU, REWINDFS, run_on
from . import npm, steps

TITLE = "Scheduling"
SWITCHES = ["poll", "follow", "trial", "avoid", "closer"]
SETTINGS = {
    "all on": "",
    **{f"no {off}": ",".join(on for on in SWITCHES if on != off) for off in SWITCHES},
    "all off": "off",
}
INSTALL = "npm ci"
FIGURES = ("git reset", "compile", "rm -rf", steps.TOTAL, CPU, INSTALL)


def measure(lab: Lab) -> Samples:
    def install(root: Path) -> dict[str, float]:
        return {INSTALL: sum(npm.work(lab.inputs / "npm", root).values())}

    samples: Samples = {}
    with lab.directory() as inputs:
        everyday = partial(steps.work, steps.prepare(lab, inputs))
        for turn in range(lab.rounds):
            for label in rotated(list(SETTINGS), turn):
                os.environ["OVERLAYD_SCHEDULING"] = SETTINGS[label]
                # In this order, the CPU time is that of the steps.
                seconds = run_on(REWINDFS, lab, install)
                seconds |= run_on(REWINDFS, lab, everyday)
                for step, value in seconds.items():
                    record(samples, step, label, value)
    return samples


def judge(samples: Samples) -> Findings:
    rows = (
        [label, *(spread(samples[figure][label], duration) for figure in FIGURES)]
        for label in samples[steps.TOTAL]
    )
    return Findings([table(["", *FIGURES], rows)])
