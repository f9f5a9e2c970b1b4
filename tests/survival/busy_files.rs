//! Large files that are changed in place cost about what is written, and still come back whole.

use super::baseline::{assert_has_all, worker_counter};
use crate::common::{Workspace, now, run, run_as_user};

fn packed_bytes(w: &Workspace) -> u64 {
    let packs = std::fs::read_dir(w.store().join("packs")).unwrap();
    packs.map(|it| it.unwrap().metadata().unwrap().len()).sum()
}

fn layers(w: &Workspace) -> u32 {
    let baseline = w.store().join("baseline");
    let query = format!("sqlite3 -readonly {baseline:?} 'select count(*) from layers'");
    w.sh(&query).trim().parse().unwrap()
}

/// Python that gives a few bytes of `big` new values, in a page that it writes whole.
const UPDATE: &str = "
import os, random, subprocess, time
big = os.open('big', os.O_RDWR)
def update():
    at = random.randrange(4096) * 4096
    page = bytearray(os.pread(big, 4096, at))
    page[1030:1090] = os.urandom(60)
    os.pwrite(big, page, at)
";

#[test]
fn updates_store_what_they_change() {
    run_as_user(|w| {
        w.start("head -c 16M /dev/urandom > big", &[]);
        w.await_baseline();
        let (start, before, packed) = (now(), w.tree(), packed_bytes(w));
        for _ in 0..3 {
            w.sh(&format!(
                "python3 -c \"{UPDATE}for _ in range(20): update()\"; echo line >> big"
            ));
            w.await_baseline();
        }
        // The old sector and the new one, for each.
        let each = (packed_bytes(w) - packed) / 60;
        assert!(each < 1300, "{each} bytes for each update");
        assert_eq!(layers(w), 4);
        w.sh("ln big twin; mv big moved; fallocate -p -o 1M -l 1M moved; truncate -s 15M moved");
        w.await_baseline();
        w.sh("truncate -s 17M twin; echo end >> twin");
        w.await_baseline();
        w.assert_rewinds(&start, &before);
        w.await_baseline();
        w.ctl(&["gc", "--before", "now"]);
        w.ctl(&["verify"]);
        assert_has_all(w);
    });
}

#[test]
fn a_file_that_never_rests_is_not_read_again() {
    run_as_user(|w| {
        w.start("head -c 16M /dev/urandom > big", &[]);
        w.await_baseline();
        let read = worker_counter(w, "rchar");
        // Each `status` has the baseline follow.
        let updates = w.sh(&format!(
            "python3 -c \"{UPDATE}
updates = 0
for _ in range(6):
    update()
    status = subprocess.Popen(['overlayctl', 'status'], stdout=subprocess.DEVNULL)
    while status.poll() is None: update(); updates += 1; time.sleep(0.02)
print(updates)\""
        ));
        w.await_baseline();
        let read = worker_counter(w, "rchar") - read;
        let most = (12 << 20) + updates.trim().parse::<u64>().unwrap() * (16 << 10);
        assert!(read < most, "{read} bytes were read for {updates}");
        assert!(layers(w) >= 2);
        assert_has_all(w);
    });
}

#[test]
fn layers_go_with_a_rewrite_and_a_purge() {
    run(|w| {
        w.start("head -c 2M /dev/urandom > big", &[]);
        let write = |w: &Workspace, kilobytes: u32| {
            w.sh(&format!(
                "dd if=/dev/urandom of=big bs=1K count={kilobytes} seek=300 conv=notrunc"
            ));
            w.await_baseline();
            layers(w)
        };
        w.await_baseline();
        assert_eq!([4, 600, 600, 4].map(|size| write(w, size)), [2, 3, 0, 2]);
        assert_has_all(w);
        w.await_baseline();
        assert_eq!(write(w, 4), 2);
        w.sh("ln big twin; mv big moved");
        w.await_baseline();
        w.ctl(&["purge", "--yes", "big"]);
        assert_eq!((layers(w), packed_bytes(w)), (0, 0));
    });
}

#[test]
fn layers_of_a_sparse_file_are_bounded_by_its_data() {
    run(|w| {
        w.start(
            "head -c 1M /dev/urandom > image; truncate -s 20G image",
            &[],
        );
        w.await_baseline();
        w.sh("dd if=/dev/urandom of=image bs=1M count=1 conv=notrunc");
        w.await_baseline();
        assert_eq!(layers(w), 0);
    });
}
