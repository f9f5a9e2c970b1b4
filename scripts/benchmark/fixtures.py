"""Files and trees to work on."""

import os
import random
from pathlib import Path

from .lab import MB

FILES_PER_DIRECTORY = 500


def write_noise(path: Path, size: int) -> None:
    """Writes random bytes that repeat, so that an unmount has few chunks to pack."""
    block = memoryview(os.urandom(min(size, 16 * MB)))
    with path.open("wb") as file:
        for offset in range(0, size, len(block)):
            file.write(block[: size - offset])


def write_tree(root: Path, files: int, file_size: int) -> list[Path]:
    """Writes files, all different unless empty, and returns their directories."""
    directories = []
    for number, first in enumerate(range(0, files, FILES_PER_DIRECTORY)):
        directory = root / f"group{number // 50}" / f"part{number}"
        directory.mkdir(parents=True)
        directories.append(directory)
        parent = os.open(directory, os.O_DIRECTORY)
        for at in range(first, min(files, first + FILES_PER_DIRECTORY)):
            fd = os.open(f"file{at}", os.O_WRONLY | os.O_CREAT, 0o644, dir_fd=parent)
            if file_size:
                os.write(fd, os.urandom(file_size // 2).hex().encode())
            os.close(fd)
        os.close(parent)
    return directories


def source_lines(size: int) -> list[str]:
    """Lines that compress about as well as code does."""
    chance = random.Random(1)
    words = [
        "".join(chance.choices("etaoinshrdlucmfp", k=chance.randint(3, 10)))
        for _ in range(2000)
    ]
    lines = []
    while size > 0:
        name, call, first, second = chance.choices(words, k=4)
        lines.append(f"    let {name} = self.{call}({first}, &{second})?;\n")
        size -= len(lines[-1])
    return lines
