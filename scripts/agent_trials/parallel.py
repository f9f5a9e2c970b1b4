"""Two real agents at work in one project at once, and then taken back apart."""

import json
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from .agents import AGENTS
from .model import Model
from .trial import Trial

SHARED = "shared.txt"


class Worker:
    """One conversation, with a model of its own."""

    def __init__(self, trial: Trial, name: str, line: int) -> None:
        self.trial, self.name, self.line = trial, name, line
        self.model = Model()
        # Each has its own settings, which name its model, and its own latest conversation.
        home = trial.scratch / f"home-{name}"
        settings = home / trial.agent.settings_file
        settings.parent.mkdir(parents=True)
        settings.write_text(json.dumps(trial.agent.settings()))
        self.environment = trial.environment | {"HOME": str(home)}
        self.environment |= trial.agent.configure(home, self.model.url)
        self.run("overlayctl", "setup", trial.agent.name)

    def run(self, *command: str) -> None:
        subprocess.run(
            command,
            cwd=self.trial.project,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            check=True,
        )

    def work(self, other: "Worker", both: threading.Barrier) -> None:
        """In each of two prompts, its call lasts until the other's has begun."""
        agent, project = self.trial.agent, self.trial.project
        for number, resumes in ((1, False), (2, True)):
            own, theirs = f"{self.name}{number}", f"{other.name}{number}"
            wait = f"until [ -e {theirs} ]; do sleep 0.1; done"
            edit = f"flock .git sed -i s/^{self.line + number * 10}$/{own}/ {SHARED}"
            self.model.calls = [agent.shell(f"touch {own}; {wait}"), agent.shell(edit)]
            both.wait()
            self.run(*agent.free_turn(f"Write {own}", project, resumes))


def main() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    trial = Trial(AGENTS[sys.argv[1]], Path.cwd())
    (trial.project / SHARED).write_text("".join(f"{n}\n" for n in range(100)))
    trial.set_up()
    left, right = Worker(trial, "left", 0), Worker(trial, "right", 50)
    both = threading.Barrier(2)
    with ThreadPoolExecutor() as pool:
        for job in [
            pool.submit(left.work, right, both),
            pool.submit(right.work, left, both),
        ]:
            job.result()

    def state() -> str:
        return trial.run(
            "sh", "-c", f"(ls *[12]; grep '[a-z]' {SHARED}) | xargs"
        ).strip()

    listed = json.loads(trial.run("overlayctl", "--json", "log", "--prompts"))
    prompts = {prompt["text"].split()[-1]: prompt for prompt in listed}
    # Codex's sandbox makes mount points such as `.codex`, which the last to leave removes.
    trial.check(
        "in parallel, each prompt has its own files",
        {
            name: [it["path"] for it in prompt["changes"] if it["path"][0] != "."]
            for name, prompt in prompts.items()
        },
        {name: [name, SHARED] for name in ("left1", "left2", "right1", "right2")},
    )
    sessions = {name: prompt["session"] for name, prompt in prompts.items()}
    trial.check(
        "a resumed conversation stays one session",
        (len(set(sessions.values())), sessions["left1"]),
        (2, sessions["left2"]),
    )
    trial.run("overlayctl", "revert", prompts["left1"]["id"])
    rest = "left2 right1 right2"
    trial.check("one prompt is reverted alone", state(), f"{rest} {rest}")
    trial.run("overlayctl", "revert", sessions["right1"])
    trial.check("one session is reverted alone", state(), "left2 left2")


if __name__ == "__main__":
    main()
