//! The model and differential tests, and what is particular to each, on file systems other than the usual ext4.

use crate::common::random::Chaos;
use crate::common::{self, Workspace, differential, model, run, scale};

#[derive(Clone, Copy)]
enum Kind {
    Btrfs,
    Xfs,
    Overlay,
    /// Its inodes are too small for birth times, and for nanoseconds.
    OldExt4,
}

/// Puts the home, with workspace and store, on a new file system.
fn move_to(w: &Workspace, kind: Kind) {
    let image = |size, make| {
        format!("truncate -s {size} image; {make} image >/dev/null; mount -o loop image home")
    };
    let mount = match kind {
        Kind::Btrfs => image("400M", "mkfs.btrfs -q"),
        Kind::Xfs => image("400M", "mkfs.xfs -q"),
        Kind::OldExt4 => image("200M", "mkfs.ext4 -q -b 4096 -I 128"),
        Kind::Overlay => "mkdir upper work; mount -t overlay -o lowerdir=lower,upperdir=upper,workdir=work,redirect_dir=on,index=on overlay home".into(),
    };
    let copy = if matches!(kind, Kind::Overlay) {
        ""
    } else {
        "cp -a lower/. home"
    };
    outside(w, &format!("mv home lower; mkdir home; {mount}; {copy}"));
}

fn outside(w: &Workspace, script: &str) {
    common::Ran::from(
        w.command("bash")
            .current_dir(&w.scratch)
            .args(["-ec", script])
            .output()
            .unwrap(),
    )
    .exits(0);
}

fn seeds() -> std::ops::Range<u64> {
    let first = scale("REWINDFS_FIRST_SEED", 0);
    first..first + scale("REWINDFS_SEEDS", 1)
}

fn model_and_differential(kind: Kind) {
    for seed in seeds() {
        run(move |w| {
            // On overlayfs, these files lie in the lower layer.
            let mut chaos = Chaos::new(&w.dir, seed);
            (0..60).for_each(|_| _ = chaos.step());
            chaos.close_files();
            move_to(w, kind);
            model::traced(seed, w, &mut chaos, model::any_instant_comes_back);
        });
        run(move |w| {
            move_to(w, kind);
            // A directory of overlayfs that has a lower part counts its links differently.
            outside(w, "cd home; rmdir my*; mkdir 'my work-tree,1'");
            differential::random_calls_agree(w, seed, false);
        });
    }
}

#[test]
fn btrfs() {
    model_and_differential(Kind::Btrfs);
}

#[test]
fn xfs() {
    model_and_differential(Kind::Xfs);
}

#[test]
fn overlayfs() {
    model_and_differential(Kind::Overlay);
}

#[test]
fn ext4_without_birth_times() {
    model_and_differential(Kind::OldExt4);
}

#[test]
fn history_in_btrfs_subvolumes_outlives_a_remount() {
    run(|w| {
        move_to(w, Kind::Btrfs);
        let (start, before) = w.start(
            "for name in a b; do btrfs -q subvolume create $name; seq 400000 > $name/f; done",
            &[],
        );
        w.sh("echo a | dd of=a/f conv=notrunc status=none; mv b/f b/g; echo b >> b/g");
        w.unmount();
        // Subvolumes get their device numbers in the order in which they are first used.
        outside(
            w,
            "mkdir other; for _ in $(seq 100); do umount home && break; sleep 0.1; done; mount -t tmpfs other other; mount -o loop image home; ls home/*/b home/*/a",
        );
        w.mount(&[]);
        w.assert_rewinds(&start, &before);
    });
}

#[test]
fn a_listing_on_btrfs_ends_while_its_files_are_replaced() {
    run(|w| {
        move_to(w, Kind::Btrfs);
        w.start("seq -f %0100g 600 | xargs touch", &[]);
        let mut listed = 0;
        for entry in std::fs::read_dir(&w.dir).unwrap().take(5000) {
            std::fs::write(w.path(".new"), "").unwrap();
            std::fs::rename(w.path(".new"), entry.unwrap().path()).unwrap();
            listed += 1;
        }
        assert_eq!(listed, 600);
    });
}

#[test]
fn copy_up_on_overlayfs_is_no_change_from_beneath() {
    run(|w| {
        w.sh("mkdir d; seq 400000 > d/big; echo old > d/small");
        move_to(w, Kind::Overlay);
        let (start, before) = w.start("", &[]);
        w.sh("cat d/* > /dev/null; echo more >> d/big; chmod 600 d/small; echo new > d/small; touch d/new; cat d/* > /dev/null");
        w.assert_rewinds(&start, &before);
        assert_eq!(w.json(&["status"])["gaps"], serde_json::json!([]));
    });
}

#[test]
fn without_birth_times_purge_spares_a_file_that_reused_the_inode_number() {
    run(|w| {
        move_to(w, Kind::OldExt4);
        // Or a file of the store could take the number.
        let store = format!("--store={}", w.scratch.join("store").display());
        w.start("echo secret > key", &[&store]);
        let numbers = w.sh("stat -c %i key; rm key; overlayctl checkpoint >&2
            for try in $(seq 200); do echo notes > notes$try; done; stat -c %i notes*; overlayctl checkpoint written >&2; rm notes*");
        let (key, others) = numbers.split_once('\n').unwrap();
        assert!(
            others.lines().any(|number| number == key),
            "the number was not reused"
        );
        w.ctl(&["purge", "key", "--yes"]);
        w.ctl(&["rewind", "written"]);
        assert_eq!(w.sh("cat notes* | uniq -c | xargs"), "200 notes\n");
    });
}
