"""Small writes and `status`, while `verify` and `gc` work through a large store."""

import subprocess
from statistics import median

from ..figures import Findings, Format, duration, size_table, under
from ..fixtures import write_noise
from ..lab import MB, Lab, expect, timed
from ..results import Samples, record
from ..rewindfs import Mount, mounted
from .stall import STALL, append

TITLE = "Other work during verify and gc"
WHOLE, WRITE, STATUS = "the command", "slowest write", "slowest status"


def disturb(mount: Mount, command: str) -> dict[str, float]:
    writes: list[float] = []
    statuses: list[float] = []

    def run() -> None:
        with subprocess.Popen(
            ["overlayctl", "--json", command], cwd=mount.root, stdout=subprocess.DEVNULL
        ) as process:
            while not writes or process.poll() is None:
                writes.append(timed(append, mount.root / "small"))
                statuses.append(timed(mount.ask, "status"))
        expect(process.returncode == 0, f"{command} failed")

    return {WHOLE: timed(run), WRITE: max(writes), STATUS: max(statuses)}


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    saved, files = lab.pick((500 * MB, 50_000), (5 * MB, 100))
    with lab.directory() as root:
        write_noise(root / "large", saved)
        with mounted(root, saves=saved) as mount:
            (root / "large").unlink()
            for number in range(files):
                (root / str(number)).touch()
            mount.drain()
            for command in ("verify", "gc") * lab.rounds:
                for figure, seconds in disturb(mount, command).items():
                    record(samples, figure, command, seconds)
    return samples


def judge(samples: Samples) -> Findings:
    formats: dict[str, Format] = dict.fromkeys(samples, duration)
    verdicts = [
        under(f"Slowest write during {command}", median(times), STALL, duration)
        for command, times in samples[WRITE].items()
    ]
    return Findings([size_table(samples, formats)], verdicts)
