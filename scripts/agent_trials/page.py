"""A real agent keeps working on one prompt, while the page in Chromium previews and reverts it."""

import json
import queue
import subprocess
import sys
import threading
from pathlib import Path

from .agents import AGENTS, Agent
from .model import Call, Model
from .trial import Trial

REMOTE = Path(__file__).resolve().parents[2] / "tests/web/remote.js"
PROMPT = "Mark some lines"
REFUSED, DONE = "Nothing was changed", "Done, as step"
AGAIN = "Preview it again"
APPENDS = 8
CALL_SECONDS = 120


class PacedModel(Model):
    """Keeps the agent waiting in its turn until there is a call to make. `None` ends the turn."""

    def __init__(self) -> None:
        self.waiting: queue.Queue[Call | None] = queue.Queue()
        self.asked = threading.Semaphore(0)
        super().__init__()

    def next_call(self, request: str) -> Call | None:
        if not json.loads(request).get("tools"):
            return None
        self.asked.release()
        return self.waiting.get()

    def begin(self, calls: list[Call]) -> None:
        for call in calls:
            self.waiting.put(call)

    def await_requests(self, count: int) -> None:
        """The agent asks again once it has made a call."""
        for _ in range(count):
            if not self.asked.acquire(timeout=CALL_SECONDS):
                sys.exit("the agent has stopped asking the model")

    def make(self, calls: list[Call]) -> None:
        self.begin(calls)
        self.await_requests(len(calls))


def start(trial: Trial, *command: str, **variables: str) -> subprocess.Popen[str]:
    return subprocess.Popen(
        command,
        cwd=trial.project,
        env=trial.environment | variables,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        text=True,
        start_new_session=True,
    )


class Page:
    def __init__(self, trial: Trial) -> None:
        self.server = start(trial, "overlayctl", "ui", "--no-open")
        self.address = next(iter(self.server.stdout or ())).strip()
        self.browser = start(
            trial, "node", str(REMOTE), BROWSER_HOME=str(trial.scratch), TMPDIR="/tmp"
        )

    def do(self, *action: str) -> str:
        """Returns the text of the view afterwards."""
        print(json.dumps(action), file=self.browser.stdin, flush=True)
        answer = next(iter(self.browser.stdout or ()), None)
        return str(json.loads(answer)) if answer else sys.exit(f"cannot {action}")

    def open_prompt(self) -> None:
        self.do("open", f"{self.address}work?id=p1")

    def confirm_or_look_again(self) -> str:
        """A write in the very moment of the revert stops that, and gives no new preview."""
        answer = self.do("confirm")
        return self.do("press", AGAIN) if AGAIN in answer else answer

    def close(self) -> None:
        self.browser.communicate()
        self.server.terminate()


def line(number: int) -> str:
    return f"line-{number:02}"


def try_page(agent: Agent, scratch: Path, is_home: bool) -> None:
    trial, model = Trial(agent, scratch), PacedModel()
    trial.environment |= agent.configure(trial.home, model.url)
    file, original = trial.project / "count.txt", [line(n) for n in range(1, 61)]
    file.write_text("\n".join(original) + "\n")
    home_options = ("--home", str(trial.home), "--store", str(scratch / "store"))
    trial.set_up(*home_options * is_home)

    def mark(number: int) -> None:
        model.make(agent.edit(file, line(number), f"{line(number)} marked"))

    def marked() -> list[int]:
        lines = file.read_text().splitlines()
        return [at + 1 for at, text in enumerate(lines) if "marked" in text]

    def check(claim: str, found: object, expected: object) -> None:
        trial.check(
            f"in a {'home' if is_home else 'project'}, {claim}", found, expected
        )

    running = start(trial, *agent.free_turn(PROMPT, trial.home))
    if running.stdin:
        running.stdin.close()
    model.await_requests(1)
    mark(30)
    mark(50)
    page = Page(trial)
    page.open_prompt()
    page.do("await", "line-50 marked")
    page.do("hide")
    mark(5)
    preview = page.do("revert hunk", line(50))
    shown = [n for n in (5, 30, 50) if line(n) in preview]
    check("the preview has the hunk that was pressed", shown, [50])
    outcome = DONE in page.do("confirm"), marked()
    check("that hunk goes back, and no other", outcome, (True, [5, 30]))

    page.open_prompt()
    page.do("await", "line-30 marked")
    mark(15)
    page.do("await", "line-15 marked")
    page.do("press", "Revert this prompt")
    model.make([agent.shell("rm notes.txt")])
    answer = page.do("confirm")
    check(
        "a deletion after the preview gives a new one, and changes nothing",
        (REFUSED in answer, "notes.txt" in answer, marked(), trial.inside[0].exists()),
        (True, True, [5, 15, 30], False),
    )
    mark(40)
    outcome = REFUSED in page.do("confirm"), marked()
    check("so does an edit", outcome, (True, [5, 15, 30, 40]))

    page.do("press", "Cancel")
    added = [f"added-{n}" for n in range(APPENDS)]
    model.begin([agent.shell(f"sleep 0.3; echo {it} >> {file.name}") for it in added])
    model.await_requests(1)
    page.do("revert hunk", line(30))
    is_done = any(DONE in page.confirm_or_look_again() for _ in range(100))
    model.await_requests(APPENDS - 1)
    check(
        "a hunk comes out of a file that the agent is adding to, and no line is lost",
        (is_done, marked(), file.read_text().splitlines()[len(original) :]),
        (True, [5, 15, 40], added),
    )

    page.open_prompt()
    page.do("press", "Revert this prompt")
    answer = page.do("confirm")
    check(
        "the rest of the running prompt goes back",
        (DONE in answer, file.read_text().splitlines(), trial.inside[0].exists()),
        (True, original, True),
    )
    mark(20)
    model.waiting.put(None)
    check("the agent goes on to its end", (running.wait(), marked()), (0, [20]))
    page.close()


def main() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    for name, is_home in (("mounted", False), ("covered", True)):
        try_page(AGENTS[sys.argv[1]], Path.cwd() / name, is_home)


if __name__ == "__main__":
    main()
