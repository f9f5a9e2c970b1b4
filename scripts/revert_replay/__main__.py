"""Replays each repository's last commits as prompts, with passes of a formatter among them, and
reverts each from under the next ten, with overlayctl and with git. Prints a Markdown table.

JavaScript needs prettier and node, Python needs ruff, and Rust needs rustfmt, all on the PATH.
The repositories are only read."""

import argparse
import difflib
import json
import os
import shutil
import sys
import tempfile
from collections import Counter
from contextlib import closing
from pathlib import Path

from .copies import Mount, Repository, differing
from .languages import Language
from .story import WIDTHS, Change, Tree, language_of, read_trees, with_passes

LATER = 10
GIT_SETTINGS = "[user]\nname = replay\nemail = replay@example.invalid\n[gc]\nauto = 0\n"
COLUMNS = {
    "reverts": "Reverts",
    "git": "Clean with git",
    "ours": "Clean with `revert`",
    "parse": "Of those, still parse",
    "differ": "Differ where both are clean",
    "only git": "Clean only with git",
    "checked": "Checked without the formatter",
    "wrong": "Of those, differ",
}


def same_code(one: Tree, other: Tree, language: Language) -> bool:
    """Whether two trees are the same once formatted, but for where the lines break."""
    paths = differing(one, other)
    if not all(p.endswith(language.suffix) and p in one and p in other for p in paths):
        return False
    texts = language.format([t[p] for t in (one, other) for p in paths], WIDTHS[0])
    bare = [text.translate(None, b" \t\r\n,") for text in texts]
    return bare[: len(paths)] == bare[len(paths) :]


def patch(old: Tree, new: Tree) -> str:
    lines: list[str] = []
    for path in differing(old, new):
        was, now = (it.get(path, b"").decode(errors="replace") for it in (old, new))
        lines += difflib.unified_diff(
            was.splitlines(True), now.splitlines(True), path, path
        )
    return "".join(lines)


def judge(
    now: Tree, ours: Tree | None, gits: Tree | None, language: Language
) -> list[str]:
    """The columns that one revert counts in."""
    if ours is None:
        return ["reverts"] + ["git", "only git"] * (gits is not None)
    sources = (
        p for p in differing(now, ours) if p.endswith(language.suffix) and p in ours
    )
    parses = all(
        language.parses(ours[path]) or (path in now and not language.parses(now[path]))
        for path in sources
    )
    facts = {
        "parse": parses,
        "git": gits is not None,
        "differ": gits not in (None, ours),
    }
    return ["reverts", "ours", *(name for name, holds in facts.items() if holds)]


def replay(
    story: list[Change], language: Language, scratch: Path, keep: Path | None
) -> dict[bool, Counter[str]]:
    """The counts of the reverts with a pass of the formatter among the later changes, and without."""
    counts: dict[bool, Counter[str]] = {False: Counter(), True: Counter()}
    formatted = Repository(scratch / "formatted", story[0].tree)
    plain = Repository(scratch / "plain", story[0].original)
    # Of each commit: its place in the story, its prompt, and its two replayed commits.
    done: list[tuple[int, str | None, str, str]] = []
    with closing(Mount(scratch / "mount", story[0].tree)) as mount:
        for at, change in list(enumerate(story))[1:]:
            commits = formatted.commit(change.tree), plain.commit(change.original)
            prompt = None
            if change.tree != mount.tree:
                text = change.commit or f"format {at}"
                prompt = mount.prompt(text, change.tree, formatted.last_renames())
            if change.commit is None:
                continue
            done.append((at, prompt, *commits))
            then, prompt, commit, plain_commit = done[max(len(done) - 1 - LATER, 0)]
            if len(done) <= LATER or prompt is None:
                continue
            (ours, report), gits = (
                mount.try_revert(prompt),
                formatted.try_revert(commit),
            )
            columns = judge(change.tree, ours, gits, language)
            has_pass = at - then > LATER
            if has_pass and ours is not None and gits is None:
                wanted = plain.try_revert(plain_commit)
                if wanted is not None:
                    columns += ["checked"] + ["wrong"] * (
                        not same_code(ours, wanted, language)
                    )
            counts[has_pass].update(columns)
            if keep is not None and columns != ["reverts", "ours", "parse", "git"]:
                result = (
                    json.dumps(report["conflicts"], indent=1)
                    if ours is None
                    else patch(change.tree, ours)
                )
                parts = [
                    ", ".join(columns),
                    patch(story[then - 1].tree, story[then].tree),
                    result,
                ]
                parts += [patch(change.tree, gits)] if gits is not None else []
                (keep / f"{story[then].commit}.txt").write_text(
                    "\n\n=====\n".join(parts)
                )
    return counts


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        prog="scripts/measure-reverts", description=__doc__
    )
    parser.add_argument("repositories", nargs="+", type=Path, metavar="REPOSITORY")
    parser.add_argument(
        "--commits", type=int, default=200, help="how many to revert in each (200)"
    )
    parser.add_argument(
        "--format-every", type=int, default=40, metavar="COMMITS", help="(40)"
    )
    parser.add_argument(
        "--bin", type=Path, help="where overlayctl and overlayd are, if not on the PATH"
    )
    parser.add_argument(
        "--keep",
        type=Path,
        metavar="DIR",
        help="where to write the commit's patch, our result and git's, unless both are clean and agree",
    )
    options = parser.parse_args()
    if min(options.commits, options.format_every) < 1:
        parser.error("the numbers of commits must be at least 1")
    if options.bin:
        os.environ["PATH"] = f"{options.bin.resolve()}:{os.environ['PATH']}"
    if options.keep:
        options.keep.mkdir(parents=True, exist_ok=True)
    row("Project", "Formatter since", *COLUMNS.values())
    row(*["---"] * (2 + len(COLUMNS)))
    total: Counter[str] = Counter()
    for repository in options.repositories:
        trees = read_trees(repository, options.commits + LATER + 1)
        language = language_of(trees[-1][1])
        for program in ["overlayctl", *language.programs]:
            if not shutil.which(program):
                sys.exit(f"{program} is not on the PATH")
        story = with_passes(trees, language, options.format_every)
        with tempfile.TemporaryDirectory() as scratch:
            Path(scratch, "gitconfig").write_text(GIT_SETTINGS)
            os.environ["GIT_CONFIG_GLOBAL"] = f"{scratch}/gitconfig"
            for name in ("CONFIG", "DATA", "STATE"):
                os.environ[f"XDG_{name}_HOME"] = f"{scratch}/{name.lower()}"
            counts = replay(story, language, Path(scratch), options.keep)
        name = f"{repository.resolve().name} at {trees[-1][0][:8]}, {language.name}"
        for has_pass, own in counts.items():
            row(name, "yes" if has_pass else "no", *(own[it] for it in COLUMNS))
            total += own
    row("All", "", *(total[it] for it in COLUMNS))


if __name__ == "__main__":
    main()
