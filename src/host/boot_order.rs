//! Where a system service goes in the order of boot and shutdown.
//!
//! This is a drop-in and no part of the template: a drop-in cannot take an order back, and the early
//! one would make a cycle with a disk that waits for the network.

use std::path::Path;

use super::systemctl::{Manager, instance};
use crate::location::SYSTEM_STATE;
use crate::sys::mount::{self, TableEntry};

const NETWORK_TYPES: &[&str] = &[
    "afs",
    "ceph",
    "cifs",
    "davfs",
    "gfs2",
    "glusterfs",
    "lustre",
    "ncpfs",
    "nfs",
    "nfs4",
    "ocfs2",
    "smb3",
    "sshfs",
];

/// Every ordinary service starts after `basic.target`, and stops before it.
const LOCAL: &str = "Before=basic.target";
/// The network itself comes after `basic.target`. What uses a network disk waits for `remote-fs.target`.
const NETWORK: &str = "After=network-online.target remote-fs-pre.target\nBefore=remote-fs.target";
/// The automounter starts after `remote-fs.target`, so only logins, cron and containers can wait.
const AUTOMOUNTER: &str = "After=remote-fs.target autofs.service";

pub fn is_on_network(entry: &TableEntry) -> bool {
    NETWORK_TYPES.contains(&entry.fs_type.trim_start_matches("fuse."))
}

/// Only systemd knows of a local file system on a network device, which fstab marks `_netdev`.
fn waits_for_network(places: &[&Path]) -> bool {
    let units: Vec<String> = places
        .iter()
        .flat_map(|place| place.ancestors())
        .filter(|above| above.parent().is_some())
        .map(|above| format!("{}.mount", instance(above)))
        .collect();
    let mut words = vec!["show", "--property=After", "--value", "--"];
    words.extend(units.iter().map(String::as_str));
    Manager::System.systemctl(&words).is_ok_and(|after| {
        (after.split_whitespace())
            .any(|unit| ["remote-fs-pre.target", "network-online.target"].contains(&unit))
    })
}

pub fn drop_in(dir: &Path) -> String {
    let places = [dir, Path::new(SYSTEM_STATE)];
    let mut disks = mount::table("thread-self").unwrap_or_default();
    // A root file system is there from the start, wherever it comes from.
    disks.retain(|disk| {
        disk.point.parent().is_some() && places.iter().any(|place| place.starts_with(&disk.point))
    });
    let is_automounted =
        |disk: &TableEntry| disk.fs_type == "autofs" && disk.source != Path::new("systemd-1");
    let order = if disks.iter().any(is_automounted) {
        AUTOMOUNTER
    } else if disks.iter().any(is_on_network) || waits_for_network(&places) {
        NETWORK
    } else {
        LOCAL
    };
    // A disk inside a home may have a service of its own.
    let outer: String = (dir.ancestors().skip(1))
        .filter(|above| above.parent().is_some())
        .map(|above| format!(" overlayd@{}.service", instance(above)))
        .collect();
    format!(
        "[Unit]\nDefaultDependencies=no\nAfter=sysinit.target{outer}\n{order}\n\
         Conflicts=shutdown.target\nBefore=shutdown.target\n"
    )
}
