"""The parts of the benchmark. Each measures one thing and judges its own samples."""

from typing import Protocol

from ..figures import Findings
from ..lab import Lab
from ..results import Samples
from . import (
    backup,
    baseline,
    bigfile,
    bigtree,
    blame,
    busy,
    cargo,
    crowd,
    edits,
    finding,
    fio,
    fork,
    home,
    idle,
    longlog,
    npm,
    restore,
    scheduling,
    session,
    stall,
    steps,
    takeover,
    timeline,
    trips,
    upkeep,
)


class Part(Protocol):
    TITLE: str

    def measure(self, lab: Lab) -> Samples: ...

    def judge(self, samples: Samples) -> Findings: ...


SECTIONS: dict[str, dict[str, Part]] = {
    "steps": {"steps": steps},
    "cores": {"crowd": crowd, "scheduling": scheduling},
    "builds": {"cargo": cargo, "npm": npm, "fio": fio},
    "trips": {"trips": trips},
    # Last, because the disk stays busy for a while after a million files are removed.
    "scaling": {
        "idle": idle,
        "edits": edits,
        "longlog": longlog,
        "session": session,
        "finding": finding,
        "blame": blame,
        "timeline": timeline,
        "baseline": baseline,
        "backup": backup,
        "stall": stall,
        "upkeep": upkeep,
        "bigfile": bigfile,
        "busy": busy,
        "restore": restore,
        "fork": fork,
        "bigtree": bigtree,
        "home": home,
        "takeover": takeover,
    },
}
PARTS = {name: part for parts in SECTIONS.values() for name, part in parts.items()}


# These choose who mounts and who works, or ask the kernel about its caches. The others
# run as the ordinary user throughout.
NEED_ROOT = {"steps", "crowd", "cargo", "npm", "fio", "bigtree", "home", "fork", "busy"}
NEED_ROOT |= {"session", "takeover"}


def select(names: list[str]) -> list[str]:
    """The parts that these names of sections and parts stand for; all, given none."""
    return [
        part
        for section, parts in SECTIONS.items()
        for part in parts
        if not names or section in names or part in names
    ]
