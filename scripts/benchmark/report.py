"""Renders results as Markdown."""

from .figures import Verdict, table
from .parts import PARTS
from .results import Results

LEGEND = (
    "Figures are medians, with the least and the greatest in brackets. A figure without "
    "a unit under a file system's name is its time over the bare disk's in the same "
    "round. KB, MB and GB are powers of 1,024."
)
QUICK = "**This was a `--quick` run. Its sizes are too small to judge any target.**"


def machines(results: Results) -> list[str]:
    """One list for each machine, since merged runs need not share one."""
    parts: dict[str, list[str]] = {}
    for name, result in results.items():
        facts = "\n".join(f"- {key}: {value}" for key, value in result.machine.items())
        rounds = f"{result.rounds} round{'s' if result.rounds > 1 else ''}"
        parts.setdefault(f"{facts}\n- Run: {result.date[:10]}, {rounds}", []).append(
            name
        )
    return [f"{facts}, of {', '.join(names)}" for facts, names in parts.items()]


def targets(verdicts: list[Verdict]) -> list[str]:
    rows = (
        [v.work, v.target, v.measured, "yes" if v.met else "**no**"] for v in verdicts
    )
    return [
        "## Targets",
        table(["Work", "Target", "Measured", "Met"], rows),
        f"{sum(verdict.met for verdict in verdicts)} of {len(verdicts)} are met.",
    ]


def render(results: Results) -> str:
    blocks = ["# Benchmark", *machines(results), LEGEND]
    if any(result.quick for result in results.values()):
        blocks.append(QUICK)
    verdicts = []
    for name, result in results.items():
        part = PARTS[name]
        findings = part.judge(result.samples)
        blocks += [f"## {part.TITLE}", *findings.blocks]
        verdicts += findings.verdicts
    return "\n\n".join(blocks + (targets(verdicts) if verdicts else []))
