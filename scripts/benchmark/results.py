"""Raw measurements, and the JSON file in which separate runs meet."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path

# By figure, then by system or size: one value for each repetition, in seconds or bytes.
Samples = dict[str, dict[str, list[float]]]


@dataclass(frozen=True)
class Result:
    date: str
    machine: dict[str, str]
    rounds: int
    quick: bool
    samples: Samples


# By the name of the part.
Results = dict[str, Result]


def record(samples: Samples, figure: str, variant: str, value: float) -> None:
    samples.setdefault(figure, {}).setdefault(variant, []).append(value)


def load(file: Path) -> Results:
    parts = json.loads(file.read_text()) if file.exists() else {}
    return {name: Result(**fields) for name, fields in parts.items()}


def save(file: Path, results: Results) -> None:
    file.parent.mkdir(parents=True, exist_ok=True)
    draft = file.with_name(f"{file.name}.new")
    draft.write_text(json.dumps({k: asdict(v) for k, v in results.items()}, indent=1))
    draft.replace(file)
