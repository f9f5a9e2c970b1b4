"""Chooses the file system that stands for the bare disk."""

from pathlib import Path

from .lab import GB, output

CHOICES = ("auto", "native", "image")
IMAGE_SIZE = 24 * GB


def mount_field(field: str, path: Path) -> str:
    return output("findmnt", "-no", field, "--target", path).splitlines()[-1]


def waits_for_discards(path: Path) -> bool:
    """Whether freeing a block waits for the device, as on ext4 without a journal.

    That adds milliseconds to each unlink and overwrite on every system alike, which
    hides their differences and makes removing the large trees take most of the run.
    """
    device = Path(mount_field("SOURCE", path)).resolve().name
    journal = Path("/sys/fs/ext4", device, "journal_task")
    return (
        "discard" in mount_field("OPTIONS", path).split(",")
        and journal.exists()
        and journal.read_text().strip() == "<none>"
    )


def mount_image(image: Path, point: Path) -> None:
    """Mounts a new ext4. The loop device goes away with the mount namespace."""
    with image.open("wb") as file:
        file.truncate(IMAGE_SIZE)
    lazy = "lazy_itable_init=1,lazy_journal_init=1"
    output("mkfs.ext4", "-q", "-i", "8192", "-E", lazy, image)
    output("mount", "-o", "loop,noinit_itable", image, point)
    # Or else every page would be cached twice.
    output("losetup", "--direct-io=on", mount_field("SOURCE", point))


def prepare(point: Path, choice: str) -> str:
    """Makes the directory to work in, and describes what it lies on."""
    point.mkdir()
    kind, source, options = (
        mount_field(f, point) for f in ("FSTYPE", "SOURCE", "OPTIONS")
    )
    if choice == "native" or (choice == "auto" and not waits_for_discards(point)):
        return f"{kind} on {source} ({options})"
    mount_image(point.with_suffix(".img"), point)
    return f"a new ext4 image, with direct I/O to {kind} on {source}"
