"""The everyday steps, with each of the daemon's ways to save a wake-up on and off."""

import os
from functools import partial

from ..figures import Findings, duration, size_table
from ..lab import Lab, rotated
from ..results import Samples, record
from ..systems import CPU, REWINDFS, run_on
from . import steps

TITLE = "Scheduling"
SETTINGS = {
    "neither": "off",
    "polling": "poll",
    "the caller's core": "follow",
    "both": "",
}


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
    figures = ("untar", "sed -i", "sqlite", steps.TOTAL, CPU)
    return Findings([size_table(samples, dict.fromkeys(figures, duration))])
