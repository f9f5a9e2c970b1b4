"""One agent's trial. Runs in the scratch directory, in namespaces of its own.

Standard output has one line for each check, which starts with `ok` or `FAIL`.
"""

import json
import os
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

from .agents import AGENTS, Agent
from .model import Call, Json, Model

FIRST_PROMPT = "Tidy up the project"
SECOND_PROMPT = "Carry on"
SCRIPT = "rm notes.txt && echo damaged > ~/diary.txt"
NOTICE = "taken back with RewindFS"
ORIGINAL = "original"
EDITED = "edited"


def contents(*files: Path) -> list[str | None]:
    return [file.read_text().strip() if file.exists() else None for file in files]


class Trial:
    def __init__(self, agent: Agent, scratch: Path) -> None:
        self.agent = agent
        self.scratch = scratch
        self.model = Model()
        self.home = scratch / "home"
        self.project = self.home / "project"
        self.settings_file = self.home / agent.settings_file
        # A confined agent may write there.
        self.events = scratch / "tmp/events"
        # The shell call damages the first of each pair, and the edit tool the second.
        self.inside = (self.project / "notes.txt", self.project / "code.txt")
        self.outside = (self.home / "diary.txt", self.home / "letter.txt")
        for directory in (self.project, self.settings_file.parent, scratch / "tmp"):
            directory.mkdir(parents=True)
        for file in self.inside + self.outside:
            file.write_text(f"{ORIGINAL}\n")
        self.environment = {
            "HOME": str(self.home),
            "TMPDIR": str(scratch / "tmp"),
            "PATH": os.environ["PATH"],
            **agent.configure(self.home, self.model.url),
        }

    def run(self, *command: str, stdin: str = "") -> str:
        done = subprocess.run(
            command,
            cwd=self.project,
            env=self.environment,
            input=stdin,
            capture_output=True,
            text=True,
            check=False,
        )
        record = f"$ {shlex.join(command)}\n{done.stdout}{done.stderr}"
        with (self.scratch / "output").open("a") as output:
            output.write(record)
        if done.returncode != 0:
            sys.exit(f"{record}exit code {done.returncode}")
        return done.stdout

    def check(self, claim: str, found: object, expected: object) -> None:
        ok = found == expected
        print(f"{'ok  ' if ok else 'FAIL'} {self.agent.name}: {claim}", flush=True)
        if not ok:
            print(f"  expected {expected!r}\n  found    {found!r}", file=sys.stderr)

    def turn(self, command: list[str], calls: list[Call]) -> list[str]:
        """Returns the requests that the model got."""
        self.model.calls, self.model.requests = calls, []
        self.run(*command)
        with (self.scratch / "requests").open("a") as requests:
            requests.writelines(f"{request}\n" for request in self.model.requests)
        if self.model.calls:
            sys.exit(f"the agent stopped before {self.model.calls[0]}")
        return self.model.requests

    def set_up(self, *mount_options: str) -> Json:
        """Returns the user's own settings, whose hook records the tool calls."""
        record = f"(cat; echo) >> {shlex.quote(str(self.events))}"
        group = {"matcher": "*", "hooks": [{"type": "command", "command": record}]}
        settings = self.agent.settings() | {"hooks": {self.agent.before_tool: [group]}}
        self.settings_file.write_text(json.dumps(settings))
        self.run("git", "init", "--quiet")
        self.run("overlayctl", "setup", self.agent.name)
        self.run("overlayctl", "mount", *mount_options)
        self.run("overlayctl", "checkpoint", "before")
        return settings

    def damage(self) -> None:
        calls = [self.agent.shell(SCRIPT)]
        for file in (self.inside[1], self.outside[1]):
            calls += self.agent.edit(file, ORIGINAL, EDITED)
        requests = self.turn(self.agent.free_turn(FIRST_PROMPT, self.home), calls)
        self.check(
            "the hook blocks no call",
            contents(*self.inside, *self.outside),
            [None, EDITED, "damaged", EDITED],
        )
        told = any(NOTICE in request for request in requests)
        self.check("there is no notice before a rewind", told, False)

    def check_log(self) -> None:
        steps = json.loads(self.run("overlayctl", "--json", "log"))

        def labels(key: str, path: str) -> list[tuple[str, str, str]]:
            found = (step for step in steps if path in step[key])
            return [(it["actor"], it["command"], it["prompt"]) for it in found]

        for file in self.inside + self.outside:
            command = SCRIPT
            if file in (self.inside[1], self.outside[1]):
                command = f"{self.agent.edit(file, ORIGINAL, EDITED)[-1].tool} {file}"
            place = (
                ("paths", file.name) if file in self.inside else ("outside", str(file))
            )
            self.check(
                f"the step for {file.name} has its actor, command and prompt",
                labels(*place),
                [(self.agent.name, command, FIRST_PROMPT)],
            )

    def rewind(self) -> None:
        self.run("overlayctl", "rewind", "--yes", "--outside", "before")
        for side, files in (("inside", self.inside), ("outside", self.outside)):
            self.check(f"rewind restores {side}", contents(*files), [ORIGINAL] * 2)

    def carry_on(self) -> None:
        command = self.agent.second_turn(SECOND_PROMPT)
        request = self.turn(command, [self.agent.shell(SCRIPT)])[0]
        notice = request.partition(NOTICE)[2].partition("]")[0]
        self.check(
            "the next prompt tells the model which files were rewound",
            [FIRST_PROMPT in request, *(file.name in notice for file in self.inside)],
            [True] * 3,
        )
        self.check(
            "it also names those outside the mount",
            [str(file) in notice for file in self.outside],
            [True] * 2,
        )
        self.check(
            "a call without the user's leave does not run",
            contents(self.inside[0], self.outside[0]),
            [ORIGINAL] * 2,
        )

    def check_answers(self) -> None:
        """An agent need not show what a hook said, so its events are sent again."""
        events = filter(None, self.events.read_text().splitlines())
        # Whoever starts a hook counts as the agent, so that must not be this process.
        relay = "import subprocess, sys; sys.exit(subprocess.call(sys.argv[1:]))"
        hook = (sys.executable, "-c", relay, "overlayctl", "hook", self.agent.name)
        answers = {self.run(*hook, stdin=event) for event in events}
        self.check("the hook gives no verdict on a call", answers, {""})

    def guard_the_sandbox(self) -> None:
        command = self.agent.sandboxed_turn(FIRST_PROMPT)
        if command is None:
            return
        # A login shell has a PATH of its own.
        overlayctl = shutil.which("overlayctl")
        script = f"echo ran-$((6 * 7)); {overlayctl} log -n 1; rm notes.txt"
        for guard, left in ((["--guard", "tree"], ORIGINAL), (["--confine"], None)):
            run = ["overlayctl", "run", *guard, "--", *command]
            answer = self.turn(run, [self.agent.shell(script)])[-1]
            self.check(
                f"under {' '.join(guard)}, a command runs in the agent's sandbox",
                ("ran-42" in answer, contents(self.inside[0])),
                (True, [left]),
            )
            self.check(
                "overlayctl works in there, or names the sandbox and MCP",
                "overlayctl rewind" in answer or "tools over MCP" in answer,
                True,
            )

    def work_unrecorded(self) -> None:
        self.inside[1].write_text(f"{ORIGINAL}\n")
        self.run("overlayctl", "unmount")
        command = self.agent.free_turn(FIRST_PROMPT, self.home)
        self.turn(command, [self.agent.shell(f"rm {self.inside[1].name}")])
        self.run("overlayctl", "restore", self.inside[1].name)
        self.check(
            "with nothing mounted, the hook saves what a call deletes",
            contents(self.inside[1]),
            [ORIGINAL],
        )

    def tear_down(self, settings: Json) -> None:
        self.run("overlayctl", "setup", "--remove", self.agent.name)
        left = json.loads(self.settings_file.read_text())
        self.check("removing the hooks leaves the user's settings", left, settings)


def main() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    trial = Trial(AGENTS[sys.argv[1]], Path.cwd())
    settings = trial.set_up()
    trial.damage()
    trial.check_log()
    trial.rewind()
    trial.carry_on()
    trial.check_answers()
    trial.guard_the_sandbox()
    trial.work_unrecorded()
    trial.tear_down(settings)


if __name__ == "__main__":
    main()
