"""A real agent's terminal program under guards, beside the server that plain sessions share."""

import json
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

from .agents import AGENTS
from .trial import FIRST_PROMPT, ORIGINAL, Trial, contents

GUARDED = "overlayctl run --guard files --confine --"
PATIENCE_SECONDS = 90
SETTLING_SECONDS = 4


class Terminal:
    """Starts each command in a tmux session of its own."""

    def __init__(self, trial: Trial) -> None:
        self.trial = trial
        self.count = 0
        self.tmux("start-server", ";", "set", "-g", "exit-empty", "off")

    def tmux(self, *words: str) -> str:
        return self.trial.run("tmux", "-S", str(self.trial.scratch / "tmux"), *words)

    def screen(self) -> str:
        return self.tmux("capture-pane", "-p", "-J", "-t", str(self.count))

    def wait(self, holds: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE_SECONDS
        while not holds():
            if time.monotonic() > deadline:
                sys.exit(f"the terminal is stuck at:\n{self.screen()}")
            time.sleep(0.2)

    def has_ended(self) -> bool:
        return "exit=" in self.screen()

    def open(self, command: str) -> None:
        self.count += 1
        # A late Ctrl-C must not close the terminal.
        line = f"trap : INT; {command}; echo exit=$?; while :; do sleep 60; done"
        self.tmux("new", "-d", "-s", str(self.count), "-x", "200", "-y", "50", line)

    def settle(self) -> None:
        """Gives the agent time to end its turn, once the model has."""
        time.sleep(SETTLING_SECONDS)

    def type(self, prompt: str) -> None:
        self.settle()
        self.tmux("send-keys", "-t", str(self.count), "-l", prompt)
        self.wait(lambda: prompt in self.screen())
        # Keys that come at once are taken for a paste.
        time.sleep(1)
        self.tmux("send-keys", "-t", str(self.count), "Enter")

    def session(self, command: str, script: str) -> str:
        """Has the agent run `script`, and quits. Returns what is left on the screen."""
        model = self.trial.model
        model.calls, model.requests = [self.trial.agent.shell(script)], []
        self.open(command)
        # The second request brings the model the call's result.
        self.wait(
            lambda: (
                len(model.requests) > 1
                or (self.has_ended() and "backgrounded" not in self.screen())
            )
        )

        def quits() -> bool:
            if not self.has_ended():
                self.tmux("send-keys", "-t", str(self.count), "C-c")
            return self.has_ended()

        self.wait(quits)
        return self.screen()


def has_server() -> bool:
    pattern = "app-server --listen|daemon run"
    found = subprocess.run(["pgrep", "-f", pattern], capture_output=True, check=False)
    return found.returncode == 0


def main() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    # Claude Code's service has its sockets there.
    subprocess.run(["mount", "-t", "tmpfs", "scratch", "/tmp"], check=True)
    trial = Trial(AGENTS[sys.argv[1]], Path.cwd())
    agent, home = trial.agent, trial.home
    trial.run("git", "init", "--quiet")
    trial.run("overlayctl", "mount")
    start = agent.open_terminal(home, trial.project)
    terminal, prompt = Terminal(trial), shlex.quote(FIRST_PROMPT)
    precious = (trial.inside[0], trial.outside[0])

    def guarded(way: str, command: str) -> None:
        made = f"made-{terminal.count}"
        script = f"rm {precious[0]}; rm {precious[1]}; touch {made}"
        screen = terminal.session(f"{GUARDED} {command}", script)
        steps = json.loads(trial.run("overlayctl", "--json", "log"))
        trial.check(
            f"guards hold in the terminal {way}, and the run names its change",
            (
                contents(*precious),
                "Guards refused" in screen or screen,
                f"A {made}" in screen,
                [step["actor"] != "user" for step in steps if made in step["paths"]],
            ),
            ([ORIGINAL] * 2, True, True, [True]),
        )

    guarded("with no server yet", f"{start} {prompt}")
    trial.check("the confined run leaves no server", has_server(), False)
    if agent.shared_start is None:
        return

    terminal.session(f"{agent.shared_start} {prompt}", f"touch {home}/plain")
    trial.check(
        "a plain session then starts the server, and is not confined",
        (has_server(), (home / "plain").exists()),
        (True, True),
    )
    wrapper = trial.scratch / "wrapper"
    wrapper.write_text(f'#!/bin/sh\nexec {start} "$@"\n')
    wrapper.chmod(0o755)
    program = shutil.which(agent.name) or agent.name
    prefix = program.removesuffix(f"/node_modules/.bin/{agent.name}")
    for way, command in (
        ("beside that server", f"{start} {prompt}"),
        ("through npx", f"npx --offline --prefix {prefix} {agent.name} {prompt}"),
        ("through env and a full path", f"env A=b {program} {prompt}"),
        ("through sh -c", f"sh -c {shlex.quote(f'{start} {prompt}')}"),
        ("through a wrapper", f"{wrapper} {prompt}"),
        ("when resumed", f"{start} {agent.resume_words} {prompt}"),
    ):
        guarded(way, command)

    # No shell reader can see through this, so the agent is caught as it starts.
    launcher = "python3 -c 'import subprocess, sys; subprocess.run(sys.argv[1:])'"
    keep = " ".join(f"{name}=${name}" for name in (*trial.environment, "TERM"))
    cleared = f"env -i {keep} {start} {prompt}"
    for name, command in [
        *((it, it) for it in agent.server_starts),
        ("env -i", cleared),
    ]:
        for through in ("", launcher):
            screen = terminal.session(
                f"{GUARDED} {through} {command}", f"rm {precious[0]}"
            )
            trial.check(
                f"`{name}` is refused{' behind a program' * bool(through)}",
                ("out of reach" in screen, "exit=1\n" in screen, trial.model.requests),
                (True, True, []),
            )


if __name__ == "__main__":
    main()
