"""A large home with many repositories, while another program churns a cache."""

import subprocess
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from ..figures import Findings, Format, Verdict, duration, size, size_table, under
from ..lab import MB, Lab, output, shell, timed
from ..results import Samples, record
from ..rewindfs import home_mounted, mounted

TITLE = "A whole home"
NOTE = (
    "A million empty files in 200,000 directories, a tenth of them in 50 repositories. "
    "Under the home mount, a loop rewrites files in `~/.cache` and in a browser's "
    "profile during `log` and the rewind."
)
MOUNT, MEMORY = "mount", "memory after `find`, once the kernel has let go"
STATUS, LOG, REWIND = "`git status`", "`log`", "rewind of one file"
HOME, OWN, BARE = "home mount", "own mount", "bare disk"
CHURN = (
    "while :; do for n in $(seq 50); do "
    "date > .cache/f$n; date > .config/browser/f$n; done; sleep 0.1; done"
)


def fill(root: Path, directories: int) -> None:
    for number in range(directories):
        directory = root / f"group{number // 100}" / f"part{number}"
        directory.mkdir(parents=True)
        for name in "abcde":
            (directory / name).touch()


def furnish(home: Path, directories: int) -> Path:
    """Returns one of the repositories."""
    fill(home / "data", directories * 9 // 10)
    for number in range(50):
        project = home / "code" / f"project{number}"
        fill(project, directories // 500)
        shell("git init -q; git add .; git commit -qm first", project)
    shell("mkdir -p .cache .config/browser; sync", home)
    return project


@contextmanager
def churning(home: Path) -> Iterator[None]:
    with subprocess.Popen(["sh", "-c", CHURN], cwd=home) as loop:
        try:
            time.sleep(5)
            yield
        finally:
            loop.kill()
    time.sleep(0.2)


def time_status(project: Path, samples: Samples, label: str) -> None:
    for turn in range(22):
        seconds = timed(output, "git", "status", cwd=project)
        if turn >= 2:
            record(samples, STATUS, label, seconds)


def time_commands(project: Path, samples: Samples, label: str) -> None:
    for _ in range(15):
        when = f"@{time.time():.6f}"
        shell("date > group0/part0/a", project)
        for figure, words in ((LOG, ["log"]), (REWIND, ["rewind", when])):
            seconds = timed(output, "overlayctl", *words, cwd=project)
            record(samples, figure, label, seconds)


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    with lab.directory() as scratch:
        home = scratch / "home"
        project = furnish(home, lab.pick(200_000, 1_000))
        time_status(project, samples, BARE)
        with mounted(project) as own:
            own.await_baseline()
            time_commands(project, samples, OWN)
        command = ["mount", "--home", str(home), "--store", str(scratch / "store")]
        for _ in range(lab.rounds):
            record(samples, MOUNT, HOME, timed(output, "overlayctl", *command))
            output("overlayctl", "unmount", home)
        with home_mounted(home) as mount:
            mount.await_baseline()
            time_status(project, samples, HOME)
            with churning(home):
                time_commands(project, samples, HOME)
            shell("find . > /dev/null; sync; echo 2 > /proc/sys/vm/drop_caches", home)
            time.sleep(15)
            record(samples, MEMORY, HOME, mount.memory())
    return samples


def judge(samples: Samples) -> Findings:
    def within(figure: str, other: str, most: float) -> Verdict:
        ratio = median(samples[figure][HOME]) / median(samples[figure][other])
        target = f"at most {most} times the {other}"
        return Verdict(f"{figure} in a home", target, f"{ratio:.2f}", ratio <= most)

    verdicts = [
        under(f"{MOUNT} of a home", median(samples[MOUNT][HOME]), 0.1, duration),
        under(MEMORY, max(samples[MEMORY][HOME]), 150 * MB, size),
        within(STATUS, BARE, 1.1),
        within(LOG, OWN, 2),
        within(REWIND, OWN, 2),
    ]
    groups: list[dict[str, Format]] = [
        {MOUNT: duration, MEMORY: size},
        {STATUS: duration},
        {LOG: duration, REWIND: duration},
    ]
    return Findings([NOTE, *(size_table(samples, it) for it in groups)], verdicts)
