"""Fetches a kernel from the distribution's archive, without installing it."""

import re
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path


def output(*command: str | Path) -> str:
    return subprocess.check_output(command, text=True)


@dataclass(frozen=True)
class Kernel:
    root: Path
    """The unpacked package."""

    @property
    def image(self) -> Path:
        return next(self.root.glob("boot/vmlinuz-*"))

    def module_files(self, names: list[str]) -> list[Path]:
        """The modules and all that they depend on, in the order to load them."""
        release = self.image.name.removeprefix("vmlinuz-")
        where = ("--dirname", self.root, "--set-version", release)
        plan = output("/sbin/modprobe", *where, "--all", "--show-depends", *names)
        files = re.findall(r"^insmod (\S+)", plan, re.MULTILINE)
        return [Path(file) for file in dict.fromkeys(files)]


def newest_package(series: str) -> str:
    names = output("apt-cache", "pkgnames", f"linux-image-{series}.").split()
    generic = [name for name in names if re.search(r"\d-amd64$", name)]
    if not generic:
        sys.exit(f"apt knows no kernel of the series {series}; try 6.1 or 6.12")
    return max(generic, key=lambda name: [int(n) for n in re.findall(r"\d+", name)])


def fetch(series: str, cache: Path) -> Kernel:
    kernel = Kernel(cache / series)
    if not any(kernel.root.glob("lib/modules/*/modules.dep")):
        kernel.root.mkdir(parents=True, exist_ok=True)
        download = ["apt-get", "download", newest_package(series)]
        subprocess.run(download, cwd=kernel.root, check=True)
        for package in kernel.root.glob("*.deb"):
            output("dpkg-deb", "--extract", package, kernel.root)
            package.unlink()
        if not (kernel.root / "lib").exists():
            (kernel.root / "lib").symlink_to("usr/lib")
        release = kernel.image.name.removeprefix("vmlinuz-")
        output("/sbin/depmod", "--basedir", kernel.root, release)
    return kernel
