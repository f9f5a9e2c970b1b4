//! What the kernel caches of the mount agrees with what programs write.

use std::fs::{File, Permissions};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, PermissionsExt};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};

use crate::common::{Workspace, eventually, run_as_both, run_as_user};
use crate::fault_injection::{in_role, noise};

const COUNT_CACHED: &str = "
import ctypes
pages = mmap.mmap(os.open('large', os.O_RDWR), 0)
cached = ctypes.create_string_buffer(len(pages) // mmap.PAGESIZE)
assert ctypes.CDLL(None).mincore(ctypes.byref(ctypes.c_char.from_buffer(pages)), len(pages), cached) == 0
print(cached.raw.count(1) * mmap.PAGESIZE)";

fn python(w: &Workspace, script: &str) -> String {
    w.sh(&format!(
        "python3 - <<'END'\nimport mmap, os\n{script}\nEND"
    ))
}

/// Appends in small pieces until `meanwhile` is over, while two readers follow as `tail -f` does.
fn assert_followed(w: &Workspace, meanwhile: impl FnOnce() + Send) {
    let (bytes, mut writer) = (noise(1, 1 << 20), File::create(w.path("log")).unwrap());
    let has_ended = AtomicBool::new(false);
    let follow = || {
        let (mut reader, mut read) = (File::open(w.path("log")).unwrap(), Vec::new());
        while !has_ended.load(SeqCst) {
            reader.read_to_end(&mut read).unwrap();
        }
        reader.read_to_end(&mut read).unwrap();
        read
    };
    thread::scope(|scope| {
        let (readers, disturbing) = (
            [scope.spawn(follow), scope.spawn(follow)],
            scope.spawn(meanwhile),
        );
        let mut len = 0;
        let written = bytes
            .chunks(100)
            .take_while(|piece| {
                let goes_on = len <= 200_000 || !disturbing.is_finished();
                len += if goes_on { piece.len() } else { 0 };
                goes_on
            })
            .try_for_each(|piece| writer.write_all(piece));
        has_ended.store(true, SeqCst);
        written.unwrap();
        for reader in readers {
            let read = reader.join().unwrap();
            let wrong: Vec<_> = (0..read.len())
                .filter(|&at| read[at] != bytes[at])
                .map(|at| (at, read[at]))
                .take(400)
                .collect();
            assert_eq!((read.len(), wrong), (len, vec![]));
        }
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
fn a_change_of_mode_from_beneath_leaves_a_files_pages_cached() {
    run_as_user(|w| {
        let bare = File::open(&w.dir).unwrap();
        w.start("", &[]);
        w.write("large", noise(1, 1 << 20));
        let large = format!("/proc/thread-self/fd/{}/large", bare.as_raw_fd());
        let held = File::open(w.path("large")).unwrap();
        std::fs::set_permissions(large, Permissions::from_mode(0o600)).unwrap();
        eventually("the mode shows", || {
            held.metadata().unwrap().permissions().mode() & 0o777 == 0o600
        });
        assert_eq!(python(w, COUNT_CACHED), "1048576\n");
    });
}

#[test]
fn a_reader_gets_exactly_a_logs_bytes_while_its_mode_changes_from_beneath() {
    run_as_both(|w| {
        let bare = File::open(&w.dir).unwrap();
        w.start("", &[]);
        assert_followed(w, || {
            let log = format!("/proc/thread-self/fd/{}/log", bare.as_raw_fd());
            for mode in [0o600, 0o644].repeat(100) {
                std::fs::set_permissions(&log, Permissions::from_mode(mode)).unwrap();
                thread::sleep(Duration::from_millis(5));
            }
        });
    });
}

#[test]
fn a_write_is_read_back_although_its_page_is_dropped_meanwhile() {
    run_as_user(|w| {
        let bare = File::open(&w.dir).unwrap();
        w.start("head -c 4096 /dev/zero > file", &[]);
        let mut options = File::options();
        let file = options.read(true).write(true).open(w.path("file")).unwrap();
        let beneath = format!("/proc/thread-self/fd/{}/file", bare.as_raw_fd());
        let beneath = options.open(beneath).unwrap();
        thread::scope(|scope| {
            // Each write from beneath has the daemon drop the page, and the reader fetches it again.
            let dropping = scope.spawn(|| {
                for _ in 0..200 {
                    beneath.write_all_at(b"x", 100).unwrap();
                    let began = Instant::now();
                    while began.elapsed() < Duration::from_millis(5) {
                        file.read_exact_at(&mut [0; 8], 0).unwrap();
                    }
                }
            });
            for number in (0u64..).take_while(|_| !dropping.is_finished()) {
                let mut read = [0; 8];
                file.write_all_at(&number.to_le_bytes(), 0).unwrap();
                file.read_exact_at(&mut read, 0).unwrap();
                assert_eq!(u64::from_le_bytes(read), number);
            }
        });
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
fn a_write_that_fails_is_neither_read_back_nor_written_back() {
    run_as_user(|w| {
        w.sh("head -c 9000 /dev/zero | tee plain mapped > cold");
        // It starts beneath the mount. While it has a file locked there, each write to that file fails.
        let script = "
import fcntl, mmap, os, sys
names = ['plain', 'mapped', 'cold']
print(flush=True)
input()
bare = [open(name) for name in names]
plain, mapped, cold = [os.open(f'{sys.argv[1]}/{name}', os.O_RDWR) for name in names]
os.read(plain, 9000)
pages = mmap.mmap(mapped, 0)
for at, size in [(10, 4), (4000, 4200), (4096, 4096)] * 5:
    for fd, lock in zip([plain, mapped, cold], bare):
        pages[0] = pages[8999] = 1
        fcntl.flock(lock, fcntl.LOCK_EX)
        try:
            os.pwrite(fd, b'x' * size, at)
            sys.exit('the write passed')
        except OSError:
            fcntl.flock(lock, fcntl.LOCK_UN)
        assert b'x' not in os.pread(fd, 9000, 0) + pages[:]
pages.flush()";
        let mut command = w.command("python3");
        command.args(["-c", script]).arg(&w.dir);
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut writer = command.spawn().unwrap();
        writer.stdout.take().unwrap().read_exact(&mut [0]).unwrap();
        w.mount(&[]);
        writer.stdin.take().unwrap().write_all(b"\n").unwrap();
        assert!(writer.wait().unwrap().success());
        w.unmount();
        assert_eq!(w.read("mapped"), format!("\x01{}\x01", "\0".repeat(8998)));
    });
}

#[test]
fn only_the_start_of_a_large_new_file_is_cached_twice() {
    run_as_user(|w| {
        w.start("", &[]);
        let bytes = noise(1, 41 << 20);
        w.write("large", &bytes);
        eventually("16 MiB and the unfinished piece are left", || {
            python(w, COUNT_CACHED).trim().parse::<u64>().unwrap() <= 17 << 20
        });
        assert!(std::fs::read(w.path("large")).unwrap() == bytes);
    });
}

#[test]
fn creating_opens_a_file_that_has_just_appeared_from_beneath() {
    run_as_both(|w| {
        let bare = File::open(&w.dir).unwrap();
        w.start("", &[]);
        for name in (0..50).map(|number| number.to_string()) {
            assert!(!w.path(&name).exists());
            std::fs::write(
                format!("/proc/thread-self/fd/{}/{name}", bare.as_raw_fd()),
                "from beneath",
            )
            .unwrap();
            w.write(&name, "new");
            assert_eq!(w.read(&name), "new");
        }
    });
}
