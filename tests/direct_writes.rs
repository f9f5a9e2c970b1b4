//! A descriptor that creates a file and cannot read it writes past the kernel's cache. No program can tell.

use std::fs::File;
use std::io::{Read, Write};
use std::os::unix::fs::FileExt;
use std::thread;

use nix::sys::signal::{Signal, kill};

use crate::common::{Workspace, eventually, now, run, run_as_both, run_as_user};
use crate::fault_injection::{in_role, mark, noise};

fn python(w: &Workspace, script: &str) -> String {
    w.sh(&format!(
        "python3 - <<'END'\nimport mmap, os\n{script}\nEND"
    ))
}

/// Appends in small pieces until `meanwhile` is over, while a reader follows as `tail -f` does.
fn assert_followed(w: &Workspace, meanwhile: impl FnOnce() + Send) {
    let (bytes, mut writer) = (noise(1, 1 << 20), File::create(w.path("log")).unwrap());
    let mut reader = File::open(w.path("log")).unwrap();
    thread::scope(|scope| {
        let (bytes, disturbing) = (&bytes, scope.spawn(meanwhile));
        let writing = scope.spawn(move || {
            let mut len = 0;
            for piece in bytes.chunks(100) {
                writer.write_all(piece).unwrap();
                len += piece.len();
                if len > 50_000 && disturbing.is_finished() {
                    break;
                }
            }
            len
        });
        let mut read = Vec::new();
        while !writing.is_finished() {
            reader.read_to_end(&mut read).unwrap();
        }
        reader.read_to_end(&mut read).unwrap();
        assert!(read == bytes[..writing.join().unwrap()]);
    });
}

#[test]
fn a_reader_that_follows_a_new_log_gets_exactly_its_bytes() {
    run_as_both(|w| {
        w.start("", &[]);
        assert_followed(w, || {});
    });
}

#[test]
fn a_new_log_and_its_reader_outlive_a_restart() {
    run_as_user(|w| {
        w.start("", &[]);
        assert_followed(w, || {
            for _ in 0..3 {
                let old = w.worker();
                kill(in_role("background")[0], Signal::SIGHUP).unwrap();
                eventually("another worker serves", || w.worker() != old);
            }
        });
    });
}

#[test]
fn writes_through_either_kind_of_descriptor_are_read_back_and_rewound() {
    run_as_both(|w| {
        let mut marks = vec![w.start("", &[])];
        let creator = File::create(w.path("file")).unwrap();
        let other = File::options()
            .read(true)
            .write(true)
            .open(w.path("file"))
            .unwrap();
        let (mut dice, mut wanted) = (fastrand::Rng::with_seed(1), Vec::new());
        for turn in 0..400 {
            let (file, at) = (
                [&creator, &creator, &other][dice.usize(..3)],
                dice.usize(..20_000),
            );
            if dice.u8(..10) == 0 {
                file.set_len(at as u64).unwrap();
                wanted.resize(at, 0);
            } else {
                let bytes = noise(turn, dice.usize(1..9000));
                file.write_all_at(&bytes, at as u64).unwrap();
                wanted.resize(wanted.len().max(at + bytes.len()), 0);
                wanted[at..][..bytes.len()].copy_from_slice(&bytes);
            }
            if dice.bool() {
                assert!(
                    std::fs::read(w.path("file")).unwrap() == wanted,
                    "turn {turn}"
                );
            }
            if turn % 100 == 0 {
                marks.push(mark(w));
            }
        }
        drop((creator, other));
        marks
            .iter()
            .for_each(|(when, tree)| w.assert_rewinds(when, tree));
    });
}

#[test]
fn a_write_and_a_store_to_the_same_page_of_a_mapping_both_last() {
    run_as_both(|w| {
        w.start("", &[]);
        let script = "
creator = os.open('file', os.O_WRONLY | os.O_CREAT)
os.write(creator, b'........')
pages = mmap.mmap(os.open('file', os.O_RDWR), 8)
for at in range(0, 8, 2):
    pages[at] = ord('m')
    os.pwrite(creator, b'w', at + 1)
    print(pages[:].decode())";
        assert_eq!(
            python(w, script),
            "mw......\nmwmw....\nmwmwmw..\nmwmwmwmw\n"
        );
        w.unmount();
        assert_eq!(w.read("file"), "mwmwmwmw");
    });
}

#[test]
fn a_write_is_not_lost_to_a_mapping_that_is_stored_to_meanwhile() {
    run_as_user(|w| {
        w.start("", &[]);
        let script = "
creator = os.open('file', os.O_WRONLY | os.O_CREAT)
os.write(creator, b'.' * 501)
pages = mmap.mmap(os.open('file', os.O_RDWR), 501)
storing = os.fork()
while not storing:
    pages[500] = ord('m')
for at in range(500):
    os.pwrite(creator, b'w', at)
os.kill(storing, 9)
os.wait()
pages[500] = ord('m')
pages.flush()";
        python(w, script);
        w.unmount();
        assert_eq!(w.read("file"), "w".repeat(500) + "m");
    });
}

#[test]
fn the_creators_write_clears_setuid() {
    run_as_user(|w| {
        w.start("", &[]);
        let work = "exec 3>file; chmod 6755 file; stat -c %a file; echo text >&3";
        assert_eq!(w.sh(work), "6755\n");
        eventually("the bits are gone", || w.sh("stat -c %a file") == "755\n");
    });
}

#[test]
fn capabilities_that_the_creators_write_clears_come_back_with_a_rewind() {
    run(|w| {
        w.start("", &[]);
        let mut creator = File::create(w.path("file")).unwrap();
        creator.write_all(b"one").unwrap();
        w.sh("setfattr -n security.capability -v 0x0100000200200000000000000000000000000000 file");
        let (when, before) = (now(), w.tree());
        creator.write_all(b"two").unwrap();
        drop(creator);
        w.try_sh("getfattr -n security.capability file").exits(1);
        w.assert_rewinds(&when, &before);
    });
}
