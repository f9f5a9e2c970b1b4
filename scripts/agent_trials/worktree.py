"""Claude Code's own `--worktree`, once `setup --worktrees` has made that a fork."""

import json
import subprocess
import sys
from pathlib import Path

from .agents import AGENTS
from .trial import FIRST_PROMPT, ORIGINAL, Trial, contents


def main() -> None:
    if sys.argv[1] != "claude":
        return
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    trial = Trial(AGENTS["claude"], Path.cwd())
    agent, fork = trial.agent, trial.project / ".claude/worktrees/feature"
    trial.set_up()
    trial.run("overlayctl", "setup", "claude", "--worktrees")
    command = [*agent.free_turn(FIRST_PROMPT, trial.home), "--worktree", "feature"]
    trial.turn(command, [agent.shell("cp notes.txt copy.txt")])
    trial.check(
        "its worktree has the untracked files, and its work is there alone",
        contents(fork / "copy.txt", trial.project / "copy.txt"),
        [ORIGINAL, None],
    )
    forks = json.loads(trial.run("overlayctl", "--json", "fork", "--list"))
    trial.check(
        "the fork is listed with its session",
        [(it["directory"], len(it["sessions"])) for it in forks],
        [(str(fork), 1)],
    )
    trial.run("overlayctl", "merge", str(fork))
    trial.check("and merges", contents(trial.project / "copy.txt"), [ORIGINAL])


if __name__ == "__main__":
    main()
