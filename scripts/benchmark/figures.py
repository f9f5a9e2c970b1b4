"""Turns samples into medians, ratios, tables and verdicts."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from statistics import median

from .lab import GB, KB, MB
from .results import Samples
from .systems import BARE, CPU, DRAIN, HOME, MOUNTS, OURS, PEERS, REWINDFS

Format = Callable[[float], str]


@dataclass(frozen=True)
class Verdict:
    work: str
    target: str
    measured: str
    met: bool


@dataclass(frozen=True)
class Findings:
    """What one part adds to the report: Markdown blocks, and its targets."""

    blocks: list[str]
    verdicts: list[Verdict] = field(default_factory=list)


def digits(value: float) -> str:
    """About three significant digits, never with an exponent."""
    return f"{value:,.{0 if abs(value) >= 100 else 1 if abs(value) >= 10 else 2}f}"


def duration(seconds: float) -> str:
    if seconds >= 1:
        return f"{digits(seconds)} s"
    if seconds >= 1e-3:
        return f"{digits(seconds * 1e3)} ms"
    return f"{digits(seconds * 1e6)} µs"


def size(count: float) -> str:
    for unit, name in ((GB, "GB"), (MB, "MB"), (KB, "KB")):
        if abs(count) >= unit:
            return f"{round(count / unit, 1):g} {name}"
    return f"{count:.0f} B"


def spread(values: Sequence[float], show: Format = digits) -> str:
    """The median, then the least and the greatest."""
    middle, least, greatest = show(median(values)), show(min(values)), show(max(values))
    return middle if least == greatest else f"{middle} ({least} to {greatest})"


def ratios(values: Sequence[float], reference: Sequence[float]) -> list[float]:
    """Each value over the reference of the same round."""
    return [value / base for value, base in zip(values, reference, strict=True)]


def to_bare(samples: Samples, step: str, system: str) -> list[float]:
    return ratios(samples[step][system], samples[step][BARE])


def compared_steps(samples: Samples) -> list[str]:
    return [step for step in samples if BARE in samples[step]]


def at_most(work: str, ratio: float, limit: float, reference: str) -> Verdict:
    target = f"at most {limit:g} times {reference}"
    return Verdict(work, target, f"{ratio:.2f}", ratio <= limit)


def against_bare(samples: Samples, step: str, limit: float) -> list[Verdict]:
    """Judges the ordinary user's work, under a project's mount and under the home's."""
    return [
        at_most(
            f"{step}, {system}",
            median(to_bare(samples, step, system)),
            limit,
            "the bare disk",
        )
        for system in (REWINDFS, HOME)
    ]


def against_peers(samples: Samples, step: str) -> list[Verdict]:
    """A loss counts only if even the best round is behind the faster peer's worst."""
    peer = min((samples[step][system] for system in PEERS), key=median)
    return [
        Verdict(
            f"{step}, {system}",
            "no slower than the faster peer",
            f"{median(samples[step][system]) / median(peer):.2f}",
            min(samples[step][system]) <= max(peer),
        )
        for system in (REWINDFS, HOME)
    ]


def under(work: str, value: float, limit: float, show: Format) -> Verdict:
    return Verdict(work, f"under {show(limit)}", show(value), value < limit)


def against_smallest(
    work: str, by_size: dict[str, list[float]], limit: float
) -> list[Verdict]:
    """Judges each size against the first."""
    smallest, *larger = by_size
    base = median(by_size[smallest])
    return [
        at_most(
            f"{work}, {label}",
            median(by_size[label]) / base,
            limit,
            f"that for {smallest}",
        )
        for label in larger
    ]


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def size_table(samples: Samples, formats: dict[str, Format]) -> str:
    """A row for each of these figures, and a column for each size."""
    labels = list(samples[next(iter(formats))])
    rows = (
        [figure, *(spread(samples[figure][label], show) for label in labels)]
        for figure, show in formats.items()
    )
    return table(["", *labels], rows)


def comparison(samples: Samples) -> list[str]:
    """The ratios to the bare disk, and what RewindFS spent in the background."""
    rows = (
        [
            step,
            duration(median(samples[step][BARE])),
            *(spread(to_bare(samples, step, system)) for system in MOUNTS),
        ]
        for step in compared_steps(samples)
    )
    costs = (
        [cost, *(spread(samples[cost][system], duration) for system in OURS)]
        for cost in (CPU, DRAIN)
    )
    return [table(["", BARE, *MOUNTS], rows), table(["", *OURS], costs)]
