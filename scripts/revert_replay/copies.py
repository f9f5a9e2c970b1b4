"""The directories in which a story is replayed: a repository, and a mount."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import Any

from .story import Tree, git


def differing(one: Tree, other: Tree) -> list[str]:
    return sorted(p for p in one.keys() | other.keys() if one.get(p) != other.get(p))


def write(root: Path, old: Tree, new: Tree) -> None:
    for path in old.keys() - new.keys():
        (root / path).unlink()
    for path in filter(new.__contains__, differing(old, new)):
        (root / path).parent.mkdir(parents=True, exist_ok=True)
        (root / path).write_bytes(new[path])


def reread(root: Path, tree: Tree, paths: list[str]) -> Tree:
    """`tree`, with these paths as they are under `root`."""
    kept = {path: text for path, text in tree.items() if path not in paths}
    files = (path for path in paths if (root / path).is_file())
    return kept | {path: (root / path).read_bytes() for path in files}


def names(output: bytes) -> list[str]:
    return output.decode(errors="surrogateescape").split("\0")[:-1]


class Repository:
    def __init__(self, root: Path, tree: Tree) -> None:
        root.mkdir()
        git(root, "init", "-q")
        self.root = root
        self.tree: Tree = {}
        self.commit(tree)

    def commit(self, tree: Tree) -> str:
        write(self.root, self.tree, tree)
        self.tree = tree
        git(self.root, "add", "--all", "--force")
        git(self.root, "commit", "-q", "--allow-empty", "-m", "replayed")
        return git(self.root, "rev-parse", "HEAD").decode().strip()

    def last_renames(self) -> list[tuple[str, str]]:
        options = ("-z", "-M", "--diff-filter=R", "--name-status")
        words = names(git(self.root, "diff", *options, "HEAD^", "HEAD"))
        return list(zip(words[1::3], words[2::3], strict=True))

    def try_revert(self, commit: str) -> Tree | None:
        """What `git revert` gives, or None for a conflict."""
        try:
            git(self.root, "revert", "--no-commit", commit)
            options = ("-z", "--cached", "--no-renames", "--name-only")
            return reread(self.root, self.tree, names(git(self.root, "diff", *options)))
        except subprocess.CalledProcessError as failure:
            if failure.returncode != 1:
                raise
            return None
        finally:
            git(self.root, "reset", "-q", "--hard")


class Mount:
    def __init__(self, root: Path, tree: Tree) -> None:
        root.mkdir()
        write(root, {}, tree)
        self.root, self.tree = root, tree
        subprocess.run(["overlayctl", "mount", root], check=True, capture_output=True)

    def close(self) -> None:
        subprocess.run(
            ["overlayctl", "unmount", self.root], check=True, capture_output=True
        )

    def ask(self, *words: str) -> tuple[int, Any]:
        command = ["overlayctl", "--json", *words]
        done = subprocess.run(command, cwd=self.root, capture_output=True, check=False)
        if done.returncode not in (0, 3):
            raise RuntimeError(f"{shlex.join(command)}: {done.stderr.decode()}")
        return done.returncode, json.loads(done.stdout)

    def prompt(self, text: str, tree: Tree, renames: list[tuple[str, str]]) -> str:
        """Plays an agent that makes `tree` in one tool call. Returns the prompt's id."""
        staged = self.root.with_name("staged")
        staged.mkdir()
        changed = [path for path in differing(self.tree, tree) if path in tree]
        write(staged, {}, {path: tree[path] for path in changed})
        gone = self.tree.keys() - tree.keys() - {old for old, _ in renames}
        commands = [["rm", "--", path] for path in gone]
        for old, new in renames:
            commands += [
                ["mkdir", "-p", f"./{os.path.dirname(new)}"],
                ["mv", "--", old, new],
            ]
        commands.append(["cp", "-r", f"{staged}/.", "."])

        def hook(name: str, **fields: Any) -> str:
            event = {"hook_event_name": name, "session_id": "replay", **fields}
            return f"overlayctl hook claude <<< {shlex.quote(json.dumps(event))}"

        call = {
            "tool_use_id": text,
            "tool_name": "Bash",
            "tool_input": {"command": "true"},
        }
        script = [
            hook("UserPromptSubmit", prompt=text),
            hook("PreToolUse", **call),
            *map(shlex.join, commands),
            hook("PostToolUse", **call),
            "true",
        ]
        lines = os.fsencode("\n".join(script))
        subprocess.run(
            ["bash", "-e"], input=lines, cwd=self.root, capture_output=True, check=True
        )
        shutil.rmtree(staged)
        self.tree = tree
        newest = self.ask("log", "-n", "1")[1][0]
        if newest["prompt"] != text:
            raise RuntimeError(f"the changes of {text} were not recorded under it")
        return str(newest["prompt_id"])

    def try_revert(self, prompt: str) -> tuple[Tree | None, Any]:
        """What `overlayctl revert` gives, or None for a conflict, and its report."""
        code, report = self.ask("revert", prompt)
        if code != 0:
            return None, report
        ends = (it.get(end) for it in report["changes"] for end in ("path", "from"))
        paths = [path for path in ends if path]
        result = reread(self.root, self.tree, paths)
        if paths:
            self.ask("undo")
        if reread(self.root, self.tree, paths) != self.tree:
            raise RuntimeError(f"undo did not take back the revert of {prompt}")
        return result, report
