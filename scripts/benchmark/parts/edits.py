"""The store's size after many small edits that each rewrite a whole source file."""

import random

from ..figures import Findings, size, size_table, under
from ..fixtures import source_lines
from ..lab import MB, Lab, expect
from ..results import Samples, record
from ..rewindfs import mounted

TITLE = "One-line edits, each rewriting a 1 MB source file"
STORE, GROWTH = "store on disk", "growth since the mount"


def measure(lab: Lab) -> Samples:
    samples: Samples = {}
    counts = lab.pick((20, 200), (2, 20))
    lines = source_lines(MB)
    original = "".join(lines)
    chance = random.Random(2)
    with lab.directory() as root:
        file = root / "source.rs"
        file.write_text(original)
        with mounted(root) as mount:
            empty = mount.store_bytes()
            for edit in range(1, counts[-1] + 1):
                lines[chance.randrange(len(lines))] = f"    // Edit number {edit}.\n"
                file.write_text("".join(lines))
                if edit in counts:
                    used = mount.store_bytes()
                    record(samples, STORE, f"{edit} edits", used)
                    record(samples, GROWTH, f"{edit} edits", used - empty)
            first = mount.control("show", "start", file.name)
            expect(first == original, "the store lacks the first version")
    return samples


def judge(samples: Samples) -> Findings:
    label, (used,) = list(samples[STORE].items())[-1]
    return Findings(
        [size_table(samples, {STORE: size, GROWTH: size})],
        [under(f"Store after {label}", used, 5 * MB, size)],
    )
