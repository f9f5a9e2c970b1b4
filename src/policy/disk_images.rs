//! Where virtual machines keep their disks in a home. No tool can make those again, so their deletion is
//! saved like any other. Saving each write of a running machine would double its cost, so that is left out.

use crate::sys::RelPath;

const DIRECTORIES: &[&str] = &[
    ".android/avd",
    ".docker/desktop",
    ".lima",
    ".local/share/gnome-boxes/images",
    ".local/share/libvirt/images",
    ".minikube",
    "VirtualBox VMs",
];

/// The smaller files there are a machine's settings.
const LEAST_BYTES: u64 = 1 << 20;

pub fn is_disk_image(path: &RelPath, size: u64) -> bool {
    size > LEAST_BYTES
        && DIRECTORIES
            .iter()
            .any(|dir| path.as_path().starts_with(dir))
}
