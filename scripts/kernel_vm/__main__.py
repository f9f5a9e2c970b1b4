"""Usage: python3 -m kernel_vm SERIES PROGRAM [ARGUMENT...]

The guest has no network. It sees this machine's files read-only, and has a disk
of its own for /srv, /tmp, /var/tmp and /run. The exit code is the program's.
"""

import lzma
import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from .kernel import Kernel, fetch, output

MODULES = "virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 fuse loop"
FILE_SYSTEMS = "btrfs xfs overlay"
PROGRAMS = ("overlayctl", "overlayd")
LIMIT_SECONDS = 14400
# Wide vectors, five levels of page tables and hardening are all slow to emulate.
# With random addresses, every start of a program has its code translated again.
CPU = "Nehalem"
UNHARDENED = "mitigations=off init_on_alloc=0 hardened_usercopy=off audit=0 norandmaps"
# With a shell above them, all that the tests run would be one command, and so one step.
APART = f"unshare --mount --pid --fork --mount-proc tini -- timeout {LIMIT_SECONDS}"
VERDICT = "the program exited with "

INIT = """#!/busybox sh
/busybox mkdir -p /bin /guest
/busybox --install /bin
export PATH=/bin
for file in /*.ko; do insmod "$file"; done
mount -t 9p -o ro,trans=virtio,msize=262144,cache=loose files /guest
for pair in proc:proc sysfs:sys devtmpfs:dev; do
    mount -t "${{pair%:*}}" none "/guest/${{pair#*:}}"
done
mount -t ext4 /guest/dev/vda /guest/srv
for name in tmp var/tmp run dev/shm; do
    mkdir -p -m 1777 "/guest/srv/.$name" "/guest/$name"
    mount --bind "/guest/srv/.$name" "/guest/$name"
done
mkdir /guest/dev/pts && mount -t devpts none /guest/dev/pts
ln -s /proc/self/fd /guest/dev/fd
ln -s fd/0 /guest/dev/stdin; ln -s fd/1 /guest/dev/stdout; ln -s fd/2 /guest/dev/stderr
mount -t cgroup2 none /guest/sys/fs/cgroup
ip link set lo up
cp /busybox /guest/run/busybox
exec switch_root /guest /bin/sh -c {job}
"""


def build_initramfs(kernel: Kernel, command: list[str], scratch: Path) -> Path:
    kept = {k: v for k, v in os.environ.items() if k == "PATH" or "REWINDFS" in k}
    kept["REWINDFS_PATIENCE"] = "15"
    # Tests link to programs on their own disk. Each copy would be translated anew.
    built = Path(kept.get("REWINDFS_PROGRAMS") or Path(command[0]).parent.parent)
    programs = [str(file) for name in PROGRAMS for file in built.glob(name)]
    copy = shlex.join(["cp", "-t", "/srv", *programs]) if programs else ":"
    kept["REWINDFS_PROGRAMS"] = "/srv"
    variables = [f"{name}={value}" for name, value in kept.items()]
    env = ["/usr/bin/env", "-C", os.getcwd(), *variables]
    program = shlex.join([*env, *APART.split(), *command])
    job = f"{copy}; {program} </dev/null; echo {VERDICT}$?; /run/busybox poweroff -f"

    files = scratch / "initramfs"
    files.mkdir()
    shutil.copy("/bin/busybox", files)
    modules = kernel.module_files(f"{MODULES} {FILE_SYSTEMS}".split())
    for order, module in enumerate(modules):
        data = module.read_bytes()
        unpacked = lzma.decompress(data) if module.suffix == ".xz" else data
        (files / f"{order:03}.ko").write_bytes(unpacked)
    (files / "init").write_text(INIT.format(job=shlex.quote(job)))
    (files / "init").chmod(0o755)

    archive = scratch / "initramfs.cpio"
    names = "\n".join(file.name for file in files.iterdir()).encode()
    pack = ["cpio", "--create", "--format=newc", "--quiet", f"--file={archive}"]
    subprocess.run(pack, input=names, cwd=files, check=True)
    return archive


def boot(kernel: Kernel, initramfs: Path, disk: Path) -> int:
    share = "local,path=/,mount_tag=files,security_model=none,readonly=on"
    qemu = [
        *("timeout", "--foreground", str(LIMIT_SECONDS)),
        *("qemu-system-x86_64", "-nographic"),
        *("-accel", "tcg,thread=multi", "-cpu", CPU, "-smp", "1", "-m", "3072"),
        *("-nic", "none", "-no-reboot", "-virtfs", f"{share},multidevs=remap"),
        *("-drive", f"if=virtio,format=raw,cache=unsafe,file={disk}"),
        *("-kernel", str(kernel.image), "-initrd", str(initramfs)),
        *("-append", f"console=ttyS0 loglevel=3 panic=-1 {UNHARDENED}"),
    ]
    code = 1
    with subprocess.Popen(
        qemu, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, errors="replace"
    ) as guest:
        for line in guest.stdout or ():
            print(line.replace("\x1bc", ""), end="", flush=True)
            if line.startswith(VERDICT):
                code = int(line.removeprefix(VERDICT))
    return code


def main() -> int:
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    kernel = fetch(sys.argv[1], cache / "rewindfs/kernels")
    with tempfile.TemporaryDirectory(dir="/var/tmp") as name:
        scratch = Path(name)
        output("/sbin/mkfs.ext4", "-q", "-F", scratch / "disk", "8G")
        initramfs = build_initramfs(kernel, sys.argv[2:], scratch)
        return boot(kernel, initramfs, scratch / "disk")


if __name__ == "__main__":
    sys.exit(main())
