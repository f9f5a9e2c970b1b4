"""The time of each command in a long session of an agent, under a home mount."""

import json
import random
import shutil
import subprocess
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from statistics import median

from .. import user
from ..figures import Findings, at_most, duration, size_table, under
from ..lab import Lab, expect, output, shell, timed
from ..results import Samples, record
from ..rewindfs import home_mounted

TITLE = "A long session"
NOTE = (
    "An agent makes ten edits to a prompt, a third of them in one file of 2,000 lines, "
    "each saved by a rename. A shell from before the mount keeps a gap open in history. "
    "The restores but the last are previews. One takes back every other prompt, and so "
    "keeps edits between its own."
)
REVERT = "the whole `revert`"
COMMANDS = [
    "revert a1 --dry-run",
    "revert a1 --dry-run -- 0.py",
    "undo --dry-run",
    "rewind a1 --dry-run",
    "diff a1",
    "log",
    "log -n 0",
    "log --prompts -n 0",
    "log --sessions",
    "blame 0.py",
    "status",
]
PROJECT = (
    "git init -q; for n in $(seq 299); do seq 300 > $n.py; done; seq 2000 > 0.py; "
    "git add .; git commit -qm first"
)


def script(project: Path, steps: range, chance: random.Random) -> Iterator[str]:
    """Each command is a step even without the hooks of a tool call, which would take minutes."""
    for step in steps:
        if step % 10 == 0:
            event = {
                "hook_event_name": "UserPromptSubmit",
                "session_id": "long",
                "cwd": str(project),
                "prompt": f"task {step}",
            }
            yield f"overlayctl hook claude <<'END'\n{json.dumps(event)}\nEND\n"
        name, lines = (1 + chance.randrange(299), 300) if step % 3 else (0, 2000)
        yield f"sh -c 'exec sed -i {1 + chance.randrange(lines)}cx={step} {name}.py'\n"


def work(lab: Lab, project: Path, agent: Path) -> Samples:
    samples: Samples = {}
    chance, done = random.Random(1), 0
    control = partial(output, "overlayctl", cwd=project)
    for steps in lab.pick((1_000, 10_000), (10, 100)):
        commands = "".join(script(project, range(done, steps), chance))
        subprocess.run([agent, "-e"], input=commands.encode(), cwd=project, check=True)
        done, label = steps, f"{steps:,} steps"
        (session,) = json.loads(control("--json", "log", "--sessions"))
        expect(len(session["steps"]) == steps, "steps are missing")
        for words in COMMANDS * lab.rounds:
            record(samples, f"`{words}`", label, timed(control, *words.split()))
        odd = [f"p{number}" for number in range(1, steps // 10 + 1, 2)]
        for _ in range(lab.rounds):
            seconds = timed(control, "revert", "--dry-run", "--ours", *odd)
            record(samples, "`revert --dry-run` of every other prompt", label, seconds)
    record(samples, REVERT, label, timed(control, "revert", "a1"))
    expect(not output("git", "status", "-s", cwd=project), "the revert left something")
    return samples


def measure(lab: Lab) -> Samples:
    with lab.directory() as scratch:
        home = scratch / "home"
        project = home / "project"
        project.mkdir(parents=True)
        shell(PROJECT, project)
        user.give(home)
        # The daemon knows an agent by the name of its program.
        agent = Path(shutil.copy("/bin/sh", scratch / "claude"))
        with subprocess.Popen(["sleep", "infinity"], cwd=home) as beneath:
            try:
                with home_mounted(home):
                    return user.as_user(partial(work, lab, project, agent))
            finally:
                beneath.kill()


def judge(samples: Samples) -> Findings:
    figures = [figure for figure in samples if figure != REVERT]
    verdicts = [
        under(f"{REVERT} of {label}", median(seconds), 10, duration)
        for label, seconds in samples[REVERT].items()
    ]
    for figure in figures:
        few, many = (median(times) for times in samples[figure].values())
        verdicts.append(
            at_most(f"{figure} of ten times the steps", many / few, 13, "the shorter")
        )
    table = size_table(samples, dict.fromkeys(figures, duration))
    return Findings([NOTE, table], verdicts)
