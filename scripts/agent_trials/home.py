"""A real agent in a covered home, where it keeps its own settings and conversations too."""

import json
import subprocess
import sys
from pathlib import Path

from .agents import AGENTS
from .trial import FIRST_PROMPT, ORIGINAL, SECOND_PROMPT, Trial, contents


def main() -> None:
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    trial = Trial(AGENTS[sys.argv[1]], Path.cwd())
    agent, home = trial.agent, trial.home
    trial.set_up("--home", str(home), "--store", str(trial.scratch / "store"))
    # No rule can tell from the command what the script will do.
    (home / "tidy").write_text("rm notes.txt ../*.txt\n")
    trial.turn(agent.free_turn(FIRST_PROMPT, home), [agent.shell("sh ../tidy")])
    lost = (trial.inside[0], *trial.outside)
    trial.check("in a covered home, a call runs", contents(*lost), [None] * 3)

    prompt = json.loads(trial.run("overlayctl", "--json", "log", "--prompts"))[0]
    trial.check(
        "its prompt names what it deleted elsewhere",
        "diary.txt" in json.dumps(prompt["elsewhere"]),
        True,
    )
    trial.run("overlayctl", "revert", "--outside", prompt["id"])
    trial.check("all of that comes back", contents(*lost), [ORIGINAL] * 3)
    request = trial.turn(agent.second_turn(SECOND_PROMPT), [])[0]
    trial.check("the conversation goes on", FIRST_PROMPT in request, True)


if __name__ == "__main__":
    main()
