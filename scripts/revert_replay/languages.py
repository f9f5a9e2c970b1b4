"""How each language is formatted and parsed. None of this runs a project's code or reads its settings."""

import ast
import subprocess
import tempfile
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path


def succeeds(command: list[str], text: bytes) -> bool:
    done = subprocess.run(command, input=text, capture_output=True, check=False)
    return done.returncode == 0


def in_directory(command: list[str], suffix: str, texts: list[bytes]) -> list[bytes]:
    """The texts after a command that changes files in place."""
    with tempfile.TemporaryDirectory() as scratch:
        files = [Path(scratch, f"{at}{suffix}") for at in range(len(texts))]
        for file, text in zip(files, texts, strict=True):
            file.write_bytes(text)
        subprocess.run([*command, "."], cwd=scratch, capture_output=True, check=False)
        return [file.read_bytes() for file in files]


def prettier(texts: list[bytes], width: int) -> list[bytes]:
    options = ["--no-config", "--no-editorconfig", f"--print-width={width}"]
    return in_directory(["prettier", *options, "--write"], ".js", texts)


def ruff(texts: list[bytes], width: int) -> list[bytes]:
    options = ["--isolated", "--no-cache", f"--line-length={width}"]
    return in_directory(["ruff", "format", *options], ".py", texts)


RUSTFMT = ["rustfmt", "--edition=2024", "--config-path=/dev/null"]


def rustfmt(texts: list[bytes], width: int) -> list[bytes]:
    command = [*RUSTFMT, f"--config=max_width={width}"]
    return [
        subprocess.run(command, input=text, capture_output=True, check=False).stdout
        or text
        for text in texts
    ]


def is_python(text: bytes) -> bool:
    try:
        with warnings.catch_warnings(action="ignore"):
            ast.parse(text)
    except SyntaxError:
        return False
    return True


def is_javascript(text: bytes) -> bool:
    commands = (["node", f"--input-type={it}", "-c"] for it in ("commonjs", "module"))
    return any(succeeds(command, text) for command in commands)


@dataclass(frozen=True)
class Language:
    name: str
    suffix: str
    programs: list[str]
    # A text that does not parse stays as it is.
    format: Callable[[list[bytes], int], list[bytes]]
    parses: Callable[[bytes], bool]


LANGUAGES = [
    Language("JavaScript", ".js", ["prettier", "node"], prettier, is_javascript),
    Language("Python", ".py", ["ruff"], ruff, is_python),
    Language("Rust", ".rs", ["rustfmt"], rustfmt, lambda it: succeeds(RUSTFMT, it)),
]
