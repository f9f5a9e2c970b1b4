"""The everyday steps and the four writers, with each scheduling switch on and off."""

import os
from functools import partial

from ..figures import Findings, duration, spread, table
from ..lab import Lab, rotated
from ..results import Samples, record
from ..systems import CPU, REWINDFS, run_on
from . import crowd, steps

TITLE = "Scheduling"
SWITCHES = ["poll", "follow", "trial", "avoid", "closer", "crowd"]
SETTINGS = {
    "all on": "",
    **{f"no {off}": ",".join(on for on in SWITCHES if on != off) for off in SWITCHES},
    "all off": "off",
}
FIGURES = ("sed -i", "git reset", "sqlite", "rm -rf", steps.TOTAL, CPU, crowd.ALL)


def measure(lab: Lab) -> Samples:
    writers = partial(crowd.work, lab.pick(1000, 20))
    samples: Samples = {}
    with lab.directory() as inputs:
        everyday = partial(steps.work, steps.prepare(lab, inputs))
        for turn in range(lab.rounds):
            for label in rotated(list(SETTINGS), turn):
                os.environ["OVERLAYD_SCHEDULING"] = SETTINGS[label]
                # In this order, the CPU time is that of the steps.
                seconds = run_on(REWINDFS, lab, writers)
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
