"""Generates the Cargo and npm projects and fetches what they depend on, once."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

# RewindFS depends on all of these, so its lockfile pins them and they are in the cache.
CRATES = {"serde": ["derive"], "serde_json": [], "toml": [], "similar": []}
QUICK_CRATES: dict[str, list[str]] = {"itoa": []}
PACKAGES = {
    "eslint": "8.57.0",
    "express": "4.19.2",
    "jest": "29.7.0",
    "typescript": "5.4.5",
    "webpack": "5.91.0",
}
QUICK_PACKAGES = {"debug": "4.3.4"}
NPM_FLAGS = ["--ignore-scripts", "--no-audit", "--no-fund", "--no-update-notifier"]

MODULE = """\
use std::collections::BTreeMap;

const EDIT: usize = 0;

#[derive(Debug, Clone, PartialEq, Eq, PartialOrd, Ord)]
struct Word(String);

pub fn count(text: &str) -> usize {
    let mut seen = BTreeMap::new();
    for word in text.split_whitespace() {
        *seen.entry(Word(word.to_owned())).or_insert(0) += 1;
    }
    format!("{seen:?}").len() + EDIT
}
"""


def is_ready(directory: Path, recipe: str) -> bool:
    """Whether the directory was made to this recipe. If not, it is emptied."""
    stamp = directory / "recipe"
    if stamp.exists() and stamp.read_text() == recipe:
        return True
    print(f"Preparing the {directory.name} project", file=sys.stderr)
    shutil.rmtree(directory, ignore_errors=True)
    (directory / "project").mkdir(parents=True)
    return False


def prepare_cargo(directory: Path, lockfile: Path, quick: bool) -> None:
    """Makes `project`, and `vendor` with the sources of its crates."""
    crates = QUICK_CRATES if quick else CRATES
    modules = [f"part{number}" for number in range(2 if quick else 20)]
    recipe = repr((crates, modules, MODULE))
    if is_ready(directory, recipe):
        return
    project = directory / "project"
    manifest = ["[workspace]", "[package]", 'name = "sample"', 'edition = "2021"']
    manifest += ["[dependencies]"]
    manifest += [
        f'{name} = {{ version = "*", features = {json.dumps(features)} }}'
        for name, features in crates.items()
    ]
    (project / "Cargo.toml").write_text("\n".join(manifest) + "\n")
    shutil.copyfile(lockfile, project / "Cargo.lock")

    (project / "src").mkdir()
    for module in modules:
        (project / "src" / f"{module}.rs").write_text(MODULE)
    total = " + ".join(f'{module}::count("a b a")' for module in modules)
    main = [f"use {name} as _;" for name in crates]
    main += [f"mod {module};" for module in modules]
    main += [f'fn main() {{ println!("{{}}", {total}); }}']
    (project / "src" / "main.rs").write_text("\n".join(main) + "\n")

    # Vendored, so that the builds as root leave the user's cache alone.
    vendor = ["cargo", "vendor", "--quiet", "--respect-source-config", "../vendor"]
    subprocess.run(vendor, cwd=project, stdout=subprocess.DEVNULL, check=True)
    (directory / "recipe").write_text(recipe)


def prepare_npm(directory: Path, quick: bool) -> None:
    """Makes `project` with its lockfile, and `cache` with every package in it."""
    packages = QUICK_PACKAGES if quick else PACKAGES
    asked = subprocess.check_output(["npm", "config", "get", "registry"], text=True)
    registry = asked.strip()
    recipe = repr((packages, registry))
    if is_ready(directory, recipe):
        return
    project = directory / "project"
    manifest = {"name": "sample", "private": True, "dependencies": packages}
    (project / "package.json").write_text(json.dumps(manifest))
    # The cache is keyed by address, so the offline installs must name the same registry.
    (project / ".npmrc").write_text(f"registry={registry}\n")
    install = ["npm", "install", "--loglevel=error", f"--cache={directory / 'cache'}"]
    # Without addresses in the lockfile, `npm ci` would spend its time on metadata.
    install.append("--omit-lockfile-registry-resolved=false")
    subprocess.run([*install, *NPM_FLAGS], cwd=project, stdout=sys.stderr, check=True)
    shutil.rmtree(project / "node_modules")
    (directory / "recipe").write_text(recipe)
