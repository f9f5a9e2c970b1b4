"""What a daemon with nothing to do costs."""

import time

from ..figures import Findings, duration, size, table, under
from ..fixtures import write_tree
from ..lab import KB, MB, Lab
from ..results import Samples
from ..rewindfs import mounted

TITLE = "Idle daemon"
# The least that `top` or `ps` can show.
CLOCK_TICK = 0.01


def measure(lab: Lab) -> Samples:
    span = lab.pick(10, 1)
    with lab.directory() as root, mounted(root) as mount:
        write_tree(root, 100, KB)
        mount.drain()
        time.sleep(2)  # The journal is synced within a second of the last change.
        before = mount.cpu_seconds()
        time.sleep(span)
        cpu = mount.cpu_seconds() - before
        return {"idle": {"span": [span], "cpu": [cpu], "memory": [mount.memory()]}}


def judge(samples: Samples) -> Findings:
    span, cpu, memory = (samples["idle"][key][0] for key in ("span", "cpu", "memory"))
    header = [f"CPU time in {span:g} s", "Memory of supervisor and worker"]
    return Findings(
        [table(header, [[duration(cpu), size(memory)]])],
        [
            under(f"Idle CPU time in {span:g} s", cpu, CLOCK_TICK, duration),
            under("Idle memory", memory, 30 * MB, size),
        ],
    )
