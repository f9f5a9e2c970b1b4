"""How soon `overlayctl ui` shows a long history."""

import json
import subprocess
import time
from pathlib import Path
from statistics import median
from urllib.request import urlopen

from ..figures import Findings, duration, size_table, under
from ..lab import Lab, expect
from ..results import Samples, record
from ..rewindfs import cpu_seconds, mounted

TITLE = "The timeline"
NOTE = (
    "From starting `overlayctl ui` until the page and its lanes have arrived. The first "
    "lanes have the latest steps, and the page fills in the rest. A long session's page "
    "comes before its diff, and the CPU time is the server's for both, with its start."
)
FIRST, WHOLE = "first view", "every step read"
SESSION, DIFF, CPU = "a session's page", "its diff", "their CPU time"


def make_steps(root: Path, count: int, *launcher: str) -> None:
    """Each command of an interactive shell is a step."""
    loop = f"for n in $(seq {count}); do (echo $n >> file$((n % 1000))); done\n"
    command = [*launcher, "bash", "--norc", "-i"]
    subprocess.run(
        command,
        cwd=root,
        input=loop.encode(),
        capture_output=True,
        check=True,
        start_new_session=True,
    )


def open_page(root: Path, session: str | None = None) -> dict[str, float]:
    seconds: dict[str, float] = {}
    began = time.perf_counter()
    command = ["overlayctl", "ui", "--no-open"]
    with subprocess.Popen(
        command, cwd=root, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, text=True
    ) as server:
        try:
            address = next(iter(server.stdout or ())).strip()
            if session:
                for figure, view in ((SESSION, "work"), (DIFF, "changes")):
                    page = urlopen(f"{address}{view}?id={session}").read()
                    seconds[figure] = time.perf_counter() - began
                expect(b"paths changed" in page, "no diff")
                seconds[CPU] = cpu_seconds(server.pid)
                return seconds
            for part in ("", "app.css", "app.js", "timeline.js"):
                urlopen(address + part).read()
            while WHOLE not in seconds:
                lanes = json.load(urlopen(f"{address}timeline"))
                expect(bool(lanes["workspaces"][0]["timeline"]["lanes"]), "no lanes")
                for figure in [FIRST] if lanes["is_partial"] else [FIRST, WHOLE]:
                    seconds[figure] = seconds.get(figure, time.perf_counter() - began)
        finally:
            server.terminate()
    return seconds


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    count = lab.pick(100_000, 200)
    with lab.directory() as root, mounted(root) as mount:
        make_steps(root, count)
        latest = mount.ask("log", "-n", "1")[0]["id"]
        expect(int(latest[1:]) >= count, f"the latest step is {latest}")
        for _ in range(lab.rounds):
            for figure, seconds in open_page(root).items():
                record(samples, figure, f"{count:,} steps", seconds)
    count = lab.pick(10_000, 300)
    with lab.directory() as root, mounted(root) as mount:
        make_steps(root, count, "overlayctl", "run", "--")
        latest = mount.ask("log", "-n", "1")[0]
        expect(int(latest["id"][1:]) >= count, f"the latest step is {latest['id']}")
        for _ in range(lab.rounds):
            for figure, seconds in open_page(root, latest["session"]).items():
                record(samples, figure, f"{count:,} steps", seconds)
    return samples


def judge(samples: Samples) -> Findings:
    verdicts = [
        under(f"{figure} of {label}", median(seconds), 1, duration)
        for figure in (FIRST, SESSION, DIFF)
        for label, seconds in samples[figure].items()
    ]
    groups = ((FIRST, WHOLE), (SESSION, DIFF, CPU))
    tables = [size_table(samples, dict.fromkeys(group, duration)) for group in groups]
    return Findings([NOTE, *tables], verdicts)
