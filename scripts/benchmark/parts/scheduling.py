"""The everyday steps, with each scheduling switch on and off."""

import os
from functools import partial

from ..figures import Findings, duration, spread, table
from ..lab import Lab, rotated
from ..results import Samples, record
from ..systems import CPU, REWINDFS, run_on
from . import steps

TITLE = "Scheduling"
SWITCHES = ["poll", "follow", "avoid", "closer", "flush"]
SETTINGS = {
    "all on": "",
    **{f"no {off}": ",".join(on for on in SWITCHES if on != off) for off in SWITCHES},
    "no follow, no poll": "avoid,closer,flush",
}
FIGURES = ("sed -i", "git reset", "sqlite", "rm -rf", steps.TOTAL, CPU)


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    with lab.directory() as inputs:
        workload = partial(steps.work, steps.prepare(lab, inputs))
        for turn in range(lab.rounds):
            for label in rotated(list(SETTINGS), turn):
                os.environ["OVERLAYD_SCHEDULING"] = SETTINGS[label]
                for step, seconds in run_on(REWINDFS, lab, workload).items():
                    record(samples, step, label, seconds)
    return samples


def judge(samples: Samples) -> Findings:
    rows = (
        [label, *(spread(samples[figure][label], duration) for figure in FIGURES)]
        for label in samples[steps.TOTAL]
    )
    return Findings([table(["", *FIGURES], rows)])
