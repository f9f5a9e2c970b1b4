"""A repository's last commits as a row of trees, with passes of a formatter among them."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

from .languages import LANGUAGES, Language

Tree = dict[str, bytes]

# The line widths that the formatter is given, in turn.
WIDTHS = (72, 100)


@dataclass(frozen=True)
class Change:
    # None for a pass of the formatter.
    commit: str | None
    tree: Tree
    # As it was committed.
    original: Tree


def git(directory: Path, *words: str, stdin: bytes = b"") -> bytes:
    command = ["git", "-C", str(directory), *words]
    return subprocess.run(command, input=stdin, capture_output=True, check=True).stdout


def read_trees(repository: Path, count: int) -> list[tuple[str, Tree]]:
    """The regular files of the last commits on the first-parent line, oldest first."""
    listed = git(
        repository, "rev-list", "--first-parent", f"-{count}", "HEAD", "--", "."
    )
    blobs: dict[str, bytes] = {}
    trees = []
    for commit in reversed(listed.decode().split()):
        tree = {}
        for row in git(repository, "ls-tree", "-rz", commit).split(b"\0")[:-1]:
            facts, path = row.decode(errors="surrogateescape").split("\t", 1)
            mode, _, blob = facts.split()
            # Git is to merge as it does by default.
            if mode.startswith("100") and Path(path).name != ".gitattributes":
                if blob not in blobs:
                    blobs[blob] = git(repository, "cat-file", "blob", blob)
                tree[path] = blobs[blob]
        trees.append((commit, tree))
    return trees


def language_of(tree: Tree) -> Language:
    return max(LANGUAGES, key=lambda it: sum(p.endswith(it.suffix) for p in tree))


def with_passes(
    trees: list[tuple[str, Tree]], language: Language, every: int
) -> list[Change]:
    """After each pass, the commits are as if made with that formatter's settings."""
    changes = [Change(commit, tree, tree) for commit, tree in trees[:every]]
    known: dict[int, dict[bytes, bytes]] = {width: {} for width in WIDTHS}
    for number, start in enumerate(range(every, len(trees), every)):
        width = WIDTHS[number % len(WIDTHS)]
        stretch = [(None, trees[start - 1][1]), *trees[start : start + every]]
        sources = {
            text
            for _, tree in stretch
            for path, text in tree.items()
            if path.endswith(language.suffix)
        }
        new = list(sources - known[width].keys())
        known[width].update(zip(new, language.format(new, width), strict=True))
        for commit, tree in stretch:
            formatted = {
                path: known[width][text] if path.endswith(language.suffix) else text
                for path, text in tree.items()
            }
            changes.append(Change(commit, formatted, tree))
    return changes
