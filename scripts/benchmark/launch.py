"""Prepares a run as the user, then starts it as root in namespaces of its own."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from . import projects, results

CHECKOUT = Path(__file__).resolve().parents[2]
OUTPUT = CHECKOUT / "target" / "bench"
PACKAGES = [
    "build-essential",
    "e2fsprogs",
    "fuse3",
    "time",
    "git",
    "bindfs",
    "fuse-overlayfs",
    "fio",
    "restic",
]
TIMEOUT_PER_ROUND = 1200


def install_and_build() -> Path:
    """Returns the directory of the release binaries."""
    npm = [] if shutil.which("npm", path="/usr/local/bin:/usr/bin") else ["npm"]
    subprocess.run([CHECKOUT / "scripts/install-deps", *PACKAGES, *npm], check=True)
    subprocess.run(
        ["cargo", "build", "--release", "--locked"], cwd=CHECKOUT, check=True
    )
    metadata = ["cargo", "metadata", "--no-deps", "--format-version=1"]
    target = json.loads(subprocess.check_output(metadata, cwd=CHECKOUT))
    return Path(target["target_directory"], "release")


def run(
    parts: list[str],
    binaries: Path | None,
    parent: Path,
    disk: str,
    rounds: int,
    quick: bool,
) -> results.Results:
    """Returns the results of those parts that finished."""
    binaries = (binaries or install_and_build()).resolve()
    for name in ("overlayd", "overlayctl"):
        if not (binaries / name).is_file():
            raise FileNotFoundError(f"there is no {name} in {binaries}")

    # Downloads happen here, where the user's own registry settings apply.
    inputs = OUTPUT / ("inputs-quick" if quick else "inputs")
    inputs.mkdir(parents=True, exist_ok=True)
    lent = {"binaries": str(binaries), "inputs": str(inputs)}
    if {"cargo", "baseline"} & set(parts):
        projects.prepare_cargo(inputs / "cargo", CHECKOUT / "Cargo.lock", quick)
        # rustup's proxies would look for the toolchain in the scratch home.
        sysroot = subprocess.check_output(["rustc", "--print=sysroot"], text=True)
        lent["rust"] = sysroot.strip()
    if "npm" in parts:
        projects.prepare_npm(inputs / "npm", quick)

    as_root = [] if os.geteuid() == 0 else ["sudo"]
    scratch = Path(tempfile.mkdtemp(prefix="rewindfs-bench-", dir=parent)).resolve()
    environment = {
        "HOME": scratch / "disk" / "root",
        "PATH": "/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin",
        "PYTHONPATH": CHECKOUT / "scripts",
        "LANG": "C.UTF-8",
    }
    order = {
        "parts": parts,
        "lent": lent,
        "rounds": rounds,
        "quick": quick,
        "disk": disk,
    }
    limit = str(TIMEOUT_PER_ROUND * rounds)
    command = [
        *as_root,
        *("timeout", "--foreground", "--verbose", "--signal=KILL", limit),
        *("unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child"),
        *("env", "-i", *(f"{name}={value}" for name, value in environment.items())),
        # Process 1 must reap the daemons, which a shell does.
        *("bash", "-c", '"$@"; exit', "init"),
        *(sys.executable, "-B", "-m", "benchmark.runner", json.dumps(order)),
    ]
    try:
        subprocess.run(command, cwd=scratch, stdin=subprocess.DEVNULL, check=False)
        return results.load(scratch / "results.json")
    finally:
        remove = [*as_root, "rm", "-rf", "--one-file-system", str(scratch)]
        subprocess.run(remove, check=False)
