"""Installs the agents as the user, then tries each as root in namespaces of its own."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .agents import AGENTS, Agent

SCRIPTS = Path(__file__).resolve().parents[1]
TRIALS = (
    "trial",
    "parallel",
    "home",
    "terminal",
    "background",
    "retry",
    "worktree",
    "page",
)
TRIAL_SECONDS = 600


def parse_arguments() -> argparse.Namespace:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    parser = argparse.ArgumentParser(
        prog="scripts/test-agents",
        description="Test the hooks with real agent CLIs. Each gets a fresh home, "
        "a dummy key, and no network but a scripted model on loopback.",
    )
    add = parser.add_argument
    add("agents", nargs="*", metavar="AGENT", help=f"default: {' '.join(AGENTS)}")
    for flag, default, purpose in (
        ("--bin", SCRIPTS.parent / "target/debug", "holds overlayd and overlayctl"),
        ("--cache", cache / "rewindfs/agents", "the agents are installed here"),
        ("--scratch", Path("/var/tmp"), "the trials run below this"),
    ):
        text = f"{purpose} (default: %(default)s)"
        add(flag, type=Path, default=default, metavar="DIR", help=text)
    add("--trial", action="append", choices=TRIALS, help="default: all")
    add("--keep", action="store_true", help="keep the homes, output and requests")
    arguments = parser.parse_args()
    for name in arguments.agents:
        if name not in AGENTS:
            parser.error(f"{name} is not one of {', '.join(AGENTS)}")
    for name in ("overlayd", "overlayctl"):
        if not (arguments.bin / name).is_file():
            parser.error(f"there is no {name} in {arguments.bin}; run `cargo build`")
    return arguments


def install(agent: Agent, cache: Path) -> Path:
    """Returns the directory that holds the agent's command."""
    prefix = cache / f"{agent.name}-{agent.version}"
    finished = prefix / "installed"
    if not finished.exists():
        prefix.mkdir(parents=True, exist_ok=True)
        npm = ["npm", "install", "--no-audit", "--no-fund", "--no-package-lock"]
        package = f"{agent.package}@{agent.version}"
        subprocess.run([*npm, "--prefix", str(prefix), package], check=True)
        finished.touch()
    return prefix / "node_modules/.bin"


def try_agent(agent: Agent, module: str, arguments: argparse.Namespace) -> list[bool]:
    """Prints each check as it is made, and returns whether each passed."""
    path = [
        arguments.bin.resolve(),
        install(agent, arguments.cache.resolve()),
        Path(shutil.which("node") or "/usr/bin/node").parent,
        "/usr/bin:/bin:/usr/sbin:/sbin",
    ]
    as_root = [] if os.geteuid() == 0 else ["sudo"]
    scratch = tempfile.mkdtemp(prefix=f"rewindfs-{agent.name}-", dir=arguments.scratch)
    command = [
        *as_root,
        *("unshare", "--mount", "--pid", "--net", "--fork", "--mount-proc"),
        *("--kill-child", "timeout", "--verbose", str(TRIAL_SECONDS)),
        *("env", "-i", f"PATH={':'.join(map(str, path))}", f"PYTHONPATH={SCRIPTS}"),
        *(sys.executable, "-B", "-m", f"agent_trials.{module}", agent.name),
    ]
    results = []
    try:
        with subprocess.Popen(
            command,
            cwd=scratch,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            text=True,
        ) as trial:
            for line in trial.stdout or ():
                print(line, end="", flush=True)
                results.append(line.startswith("ok"))
        if trial.returncode != 0:
            print(f"FAIL {agent.name}: the trial did not finish")
            results.append(False)
    finally:
        if arguments.keep:
            print(f"kept {scratch}")
        else:
            remove = [*as_root, "rm", "-rf", "--one-file-system", scratch]
            subprocess.run(remove, check=False)
    return results


def main() -> int:
    arguments = parse_arguments()
    names = arguments.agents or AGENTS
    results = [
        ok
        for name in names
        for module in arguments.trial or TRIALS
        for ok in try_agent(AGENTS[name], module, arguments)
    ]
    print(f"{results.count(True)} passed, {results.count(False)} failed")
    return 0 if all(results) else 1


if __name__ == "__main__":
    sys.exit(main())
