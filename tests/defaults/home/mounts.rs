//! Other file systems in a covered home.

use super::{admin, is_covered};
use crate::common::{Workspace, eventually, now, run};

/// A FUSE mount of the owner's, and a disk with another mount in it.
fn cover_with_mounts(w: &Workspace, propagation: &str) {
    w.furnish_home("mkdir -p ~/media/phone ~/disk");
    admin(
        w,
        &format!(
            "mount --make-r{propagation} /; install -d -o 65534 device; echo photo > device/a
        truncate -s 16M image; mkfs.ext4 -q image; mount -o loop image ~/disk; echo data > ~/disk/b
        mkdir ~/disk/inner; mount -t tmpfs inner ~/disk/inner; echo scratch > ~/disk/inner/c"
        ),
    );
    w.owner("cd /; bindfs --no-allow-other ~/../device ~/media/phone");
    w.try_mount_home("")
        .exits(0)
        .says("disk is a file system of its own");
    assert_readable(w);
}

#[track_caller]
fn assert_readable(w: &Workspace) {
    assert_eq!(
        w.owner("cd ~; cat media/phone/a disk/b disk/inner/c"),
        "photo\ndata\nscratch\n"
    );
}

#[test]
fn they_keep_working_and_can_be_unmounted() {
    for propagation in ["private", "shared"] {
        run(move |w| {
            cover_with_mounts(w, propagation);
            let start = now();
            w.owner(&format!(
                "overlayctl reload --restart; rm draft.md; overlayctl rewind {start} --all"
            ));
            assert_readable(w);
            w.as_owner("cd ~/disk; overlayctl status --check")
                .exits(3)
                .says("file system of its own");

            w.owner("fusermount3 -u ~/media/phone");
            admin(w, "umount ~/disk/inner ~/disk");
            assert_eq!(w.owner("find ~/media/phone ~/disk -mindepth 1"), "");
            eventually("the device is free", || {
                admin(w, "losetup -j image").is_empty()
            });
            admin(w, "overlayctl unmount ~");
            assert!(!admin(w, "cat /proc/mounts").contains(w.home.to_str().unwrap()));
        });
    }
}

#[test]
fn they_and_later_ones_stay_when_the_home_is_uncovered_or_the_daemon_dies() {
    for (propagation, is_killed) in [("private", false), ("shared", false), ("shared", true)] {
        run(move |w| {
            cover_with_mounts(w, propagation);
            w.owner("cd ~; mkdir later; bindfs --no-allow-other ../device later; cat later/a");
            if is_killed {
                let worker = w.owner_json("status")["daemon_pid"].clone();
                admin(w, &format!("kill -9 $(ps -o ppid= -p {worker}) {worker}"));
                eventually("the home is uncovered", || {
                    !is_covered(w) && w.as_owner("cd ~; cat later/a media/phone/a disk/b").code == 0
                });
            } else {
                admin(w, "overlayctl unmount ~");
            }
            assert_readable(w);
            assert_eq!(w.owner("cat ~/later/a"), "photo\n");
        });
    }
}

#[test]
fn a_disk_in_the_home_can_have_a_cover_of_its_own() {
    run(|w| {
        cover_with_mounts(w, "shared");
        admin(
            w,
            "umount ~/disk/inner; overlayctl mount ~/disk --store disk-store",
        );
        admin(w, "overlayctl unmount ~");
        let again = w.try_mount_home("").exits(0);
        assert!(!again.err.contains("file system of its own"), "{again:?}");
        assert_eq!(
            admin(w, "cd ~/disk; rm b; overlayctl restore b >&2; cat b"),
            "data\n"
        );
    });
}

#[test]
fn a_bypass_directory_is_bound_as_soon_as_it_is_made() {
    run(|w| {
        w.start_home("", "");
        w.owner("mkdir -p ~/.local/share/containers/storage");
        eventually("it is bound", || {
            w.owner("stat -fc %T ~/.local/share/containers/storage") != w.owner("stat -fc %T ~")
        });
    });
}

#[test]
fn an_overlay_can_have_its_upper_layer_in_the_home() {
    run(|w| {
        let start = w.start_home("cd ~; mkdir -p lower/dir upper work; echo a > lower/a; echo b > lower/b; touch lower/dir/c", "");
        let sandbox = |script: &str| {
            w.owner(&format!(
                "cd ~; unshare -Urm sh -ec 'mount -t overlay -o userxattr,lowerdir=lower,upperdir=upper,workdir=work overlay /mnt; cd /mnt; {script}'"
            ))
        };
        sandbox("echo more >> a; mv b renamed; rm -r dir; mkdir dir");
        assert_eq!(
            sandbox("find . -type f | sort | xargs grep ."),
            "./a:a\n./a:more\n./renamed:b\n"
        );
        w.owner(&format!("overlayctl rewind {start} ~/upper"));
        assert_eq!(w.owner("ls -A ~/upper"), "");
    });
}
