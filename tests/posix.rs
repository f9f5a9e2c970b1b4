//! The corners of the file system interface that programs rely on.
#![allow(unsafe_code)]

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt, OpenOptionsExt};
use std::os::unix::net::{UnixListener, UnixStream};
use std::time::{Duration, UNIX_EPOCH};

use crate::common::{
    self, NOBODY, Ran, Workspace, assert_same, now, run, run_as_both, run_as_user, scale, snapshot,
};
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, AtFlags, FcntlArg, fcntl};
use nix::sys::fanotify::{
    EventFFlags, Fanotify, FanotifyResponse, InitFlags, MarkFlags, MaskFlags, Response,
};
use nix::unistd::{Whence, lseek};

fn open(w: &Workspace, name: &str, flags: i32) -> File {
    File::options()
        .read(true)
        .write(true)
        .custom_flags(flags)
        .open(w.path(name))
        .unwrap()
}

fn contents(file: &File) -> Vec<u8> {
    let mut bytes = vec![0; file.metadata().unwrap().len() as usize];
    file.read_exact_at(&mut bytes, 0).unwrap();
    bytes
}

fn noise(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    fastrand::Rng::with_seed(len as u64).fill(&mut bytes);
    bytes
}

/// Has the kernel drop a file's pages, so that the next read reaches the daemon.
fn uncache(file: &File) {
    nix::fcntl::posix_fadvise(
        file,
        0,
        0,
        nix::fcntl::PosixFadviseAdvice::POSIX_FADV_DONTNEED,
    )
    .unwrap();
}

/// Touches so many files that the daemon of `start_crowded` closes the descriptors it had.
fn crowd(w: &Workspace) {
    w.sh("mkdir -p crowd; cd crowd; touch $(seq 120)");
}

/// Rewinds to the start, and forward again to the present.
#[track_caller]
fn assert_round_trip(w: &Workspace, (start, before): &(String, common::Tree)) {
    let (end, after) = (now(), w.tree());
    w.assert_rewinds(start, before);
    w.assert_rewinds(&end, &after);
}

fn as_nobody(w: &Workspace, script: &str) -> Ran {
    let ids = [format!("--reuid={NOBODY}"), format!("--regid={NOBODY}")];
    w.command("setpriv")
        .args(ids)
        .args(["--groups=77", "bash", "-ec", script])
        .output()
        .unwrap()
        .into()
}

#[test]
fn flock_excludes_through_every_name_until_the_holder_closes() {
    run_as_both(|w| {
        w.start("touch file; ln file link", &[]);
        let holder = open(w, "file", 0);
        holder.lock_shared().unwrap();
        w.sh("flock -sn link true");
        w.try_sh("flock -xn link true").exits(1);
        holder.lock().unwrap();
        w.try_sh("mv file moved; flock -sn moved true").exits(1);
        let mut waiter = w
            .command("flock")
            .args(["link", "touch", "got"])
            .spawn()
            .unwrap();
        assert!(!w.path("got").exists());
        drop(holder);
        assert!(waiter.wait().unwrap().success() && w.path("got").exists());
    });
}

#[test]
fn record_locks_exclude_by_range() {
    run_as_both(|w| {
        w.start("seq 100 > file", &[]);
        let range = |l_start| libc::flock {
            l_type: libc::F_WRLCK as _,
            l_whence: 0,
            l_start,
            l_len: 10,
            l_pid: 0,
        };
        let lock_elsewhere = |start: u32| {
            let lock = format!(
                "fcntl.lockf(open('file', 'r+'), fcntl.LOCK_EX | fcntl.LOCK_NB, 10, {start})"
            );
            w.try_sh(&format!("python3 -c \"import fcntl; {lock}\""))
        };
        let (holder, other) = (open(w, "file", 0), open(w, "file", 0));
        fcntl(&holder, FcntlArg::F_SETLK(&range(0))).unwrap();
        lock_elsewhere(5).exits(1).says("BlockingIOError");
        lock_elsewhere(10).exits(0);
        assert_eq!(
            fcntl(&other, FcntlArg::F_OFD_SETLK(&range(5))),
            Err(Errno::EAGAIN)
        );
        fcntl(&other, FcntlArg::F_OFD_SETLK(&range(20))).unwrap();
        drop(holder);
        lock_elsewhere(5).exits(0);
        lock_elsewhere(25).exits(1).says("BlockingIOError");
    });
}

#[test]
fn a_tmpfile_has_no_name_until_it_is_linked() {
    run_as_both(|w| {
        let start = w.start_crowded("");
        let link = |file: &File, name: &str| {
            let source = format!("/proc/thread-self/fd/{}", file.as_raw_fd());
            nix::unistd::linkat(
                AT_FDCWD,
                source.as_str(),
                AT_FDCWD,
                &w.path(name),
                AtFlags::AT_SYMLINK_FOLLOW,
            )
        };
        let file = open(w, "", libc::O_TMPFILE);
        file.write_all_at(b"unnamed", 0).unwrap();
        assert_eq!(
            (file.metadata().unwrap().nlink(), w.sh("ls -A")),
            (0, String::new())
        );
        assert_eq!(
            link(&open(w, "", libc::O_TMPFILE | libc::O_EXCL), "never"),
            Err(Errno::ENOENT)
        );
        crowd(w);
        link(&file, "named").unwrap();
        let linked = (now(), w.tree());
        file.write_all_at(b"re", 0).unwrap();
        assert_eq!(
            (file.metadata().unwrap().nlink(), w.read("named")),
            (1, "renamed".into())
        );
        assert_round_trip(w, &linked);
        w.assert_rewinds(&start.0, &start.1);
    });
}

#[test]
fn direct_and_buffered_io_see_each_other() {
    run_as_both(|w| {
        let start = w.start(
            "head -c 3M /dev/urandom > file; head -c 2M /dev/urandom > new",
            &[],
        );
        w.sh("cat file > /dev/null; dd if=new of=file bs=1M oflag=direct conv=notrunc; cmp -n 2M new file");
        w.sh(
            "echo buffered | dd of=file conv=notrunc; dd if=file bs=64k iflag=direct | cmp - file",
        );
        w.sh("dd if=file of=copy bs=4k count=9 iflag=direct oflag=direct,dsync; cmp -n 36k file copy");
        assert_round_trip(w, &start);
    });
}

#[test]
fn opening_with_o_trunc_truncates_the_real_file() {
    run_as_both(|w| {
        let start = w.start(
            "for name in first second third; do seq 1000 > $name; done",
            &[],
        );
        // The kernel sends `open` only once, so the first takes another way than the rest.
        for name in ["first", "second", "third"] {
            open(w, name, libc::O_TRUNC).write_all(b"new").unwrap();
        }
        w.unmount();
        assert_eq!(w.sh("cat first second third"), "newnewnew");
        assert_round_trip(w, &start);
    });
}

#[test]
fn parallel_appends_lose_nothing_and_never_mix() {
    run_as_both(|w| {
        let start = w.start("touch log0; ln log0 log1", &[]);
        let line = |writer: usize, number: usize| {
            format!("{writer} {number} {}\n", "x".repeat(number * 37 % 5000))
        };
        std::thread::scope(|scope| {
            for writer in 0..4 {
                let mut file = open(w, &format!("log{}", writer % 2), libc::O_APPEND);
                scope.spawn(move || {
                    (0..200).for_each(|n| file.write_all(line(writer, n).as_bytes()).unwrap())
                });
            }
        });
        w.unmount();
        let mut next = [0; 4];
        for got in w.read("log0").split_inclusive('\n') {
            let writer: usize = got[..1].parse().unwrap();
            assert_eq!(got, line(writer, next[writer]));
            next[writer] += 1;
        }
        assert_eq!(next, [200; 4]);
        assert_round_trip(w, &start);
    });
}

#[test]
fn holes_stay_holes_and_can_be_sought() {
    run_as_both(|w| {
        const FAR: i64 = 1 << 36;
        w.start("truncate -s 1T sparse", &[]);
        let file = open(w, "sparse", 0);
        file.write_all_at(&noise(8192), FAR as u64).unwrap();
        assert_eq!(lseek(&file, 0, Whence::SeekData), Ok(FAR));
        assert_eq!(lseek(&file, FAR, Whence::SeekHole), Ok(FAR + 8192));
        assert_eq!(
            lseek(&file, FAR + 8192, Whence::SeekData),
            Err(Errno::ENXIO)
        );
        assert!(file.metadata().unwrap().blocks() < 100);
        let written = (now(), w.tree());
        w.sh(&format!(
            "fallocate -p -o {FAR} -l 4096 sparse; cp sparse copy; rm sparse"
        ));
        assert_eq!(
            lseek(open(w, "copy", 0), 0, Whence::SeekData),
            Ok(FAR + 4096)
        );
        assert_round_trip(w, &written);
    });
}

#[test]
fn an_open_file_outlives_its_name_and_later_writes_stay_out_of_history() {
    run_as_both(|w| {
        let sizes = [100, 200_000, 3 << 20];
        let cases: Vec<_> = sizes
            .iter()
            .flat_map(|&size| ["rm", "mv"].map(|how| (format!("{how}{size}"), size)))
            .collect();
        cases
            .iter()
            .for_each(|(name, size)| w.write(name, noise(*size)));
        let start = w.start_crowded("");
        let files: Vec<File> = cases.iter().map(|(name, _)| open(w, name, 0)).collect();
        w.sh("rm rm*; for name in mv*; do echo other > new; mv new $name; done");
        crowd(w);
        let mut expected = Vec::new();
        for (file, (name, size)) in files.iter().zip(&cases) {
            assert_eq!(file.metadata().unwrap().nlink(), 0, "{name}");
            assert!(contents(file) == noise(*size), "{name}");
            file.write_all_at(b"later", 0).unwrap();
            file.set_len(*size as u64 - 10).unwrap();
            file.sync_all().unwrap();
            assert_eq!(file.metadata().unwrap().nlink(), 0, "{name}");
            expected.push([b"later", &noise(*size)[5..size - 10]].concat());
        }
        assert_round_trip(w, &start);
        files.iter().for_each(uncache);
        assert!(files.iter().map(contents).eq(expected));
        w.ctl(&["verify"]);
    });
}

#[test]
fn a_file_created_read_only_is_writable_through_its_descriptor() {
    run_as_user(|w| {
        let start = w.start_crowded("");
        let mut file = File::options()
            .write(true)
            .create_new(true)
            .mode(0o444)
            .open(w.path("object"))
            .unwrap();
        file.write_all(b"one ").unwrap();
        crowd(w);
        file.write_all(b"two three").unwrap();
        crowd(w);
        file.set_len(7).unwrap();
        assert_eq!(w.sh("stat -c %a object; cat object"), "444\none two");
        w.try_sh("echo more >> object")
            .exits(1)
            .says("Permission denied");
        assert_round_trip(w, &start);
    });
}

#[test]
fn a_listing_shows_each_lasting_name_once_while_others_are_unlinked() {
    run(|w| {
        w.start(
            "mkdir d; cd d; touch $(seq -f stays%g 1500) $(seq -f goes%g 1500)",
            &[],
        );
        // The second listing starts from what the kernel has cached of the first.
        for doomed in ["goes", "stays"] {
            let mut seen = BTreeSet::new();
            w.sh("[ -e d/goes1 ] || ls d");
            for (number, entry) in (1..).zip(fs::read_dir(w.path("d")).unwrap()) {
                let name = entry.unwrap().file_name().into_string().unwrap();
                let victim = if doomed == "goes" {
                    format!("goes{number}")
                } else {
                    name.clone()
                };
                assert!(seen.insert(name), "a name came twice");
                if number <= 1500 {
                    fs::remove_file(w.path("d").join(victim)).unwrap();
                }
            }
            assert_eq!(
                seen.iter().filter(|name| name.starts_with("stays")).count(),
                1500
            );
        }
        fs::remove_dir(w.path("d")).unwrap();
    });
}

#[test]
fn sockets_and_fifos_carry_data() {
    run_as_both(|w| {
        let start = w.start("mkfifo old", &[]);
        let listener = UnixListener::bind(w.path("socket")).unwrap();
        w.sh("mv socket moved");
        UnixStream::connect(w.path("moved"))
            .unwrap()
            .write_all(b"hello")
            .unwrap();
        let mut heard = String::new();
        listener
            .accept()
            .unwrap()
            .0
            .read_to_string(&mut heard)
            .unwrap();
        assert_eq!(heard, "hello");
        assert_eq!(
            w.sh("mkfifo new; echo through > old & cat old > new & cat new; wait; rm old"),
            "through\n"
        );
        assert_round_trip(w, &start);
    });
}

#[test]
fn a_default_acl_takes_the_place_of_the_umask() {
    run_as_both(|w| {
        let start = w.start("mkdir plain shared", &[]);
        w.sh("setfacl -dm u::rwx,u:7:rwx,g::rwx,o::rx shared");
        let modes = w.sh("umask 077; for d in plain shared; do
            touch $d/file; mkdir $d/dir; mkfifo $d/fifo; stat -c %a $d/file $d/dir $d/fifo | xargs; done");
        assert_eq!(modes, "600 700 600\n664 775 664\n");
        assert!(w.sh("getfacl -n shared/dir").contains("default:user:7:rwx"));
        assert!(
            w.sh("chmod 640 shared/file; getfacl -n shared/file")
                .contains("mask::r--")
        );
        assert_eq!(
            w.sh("setfacl -m u:7:rw plain/file; stat -c %a plain/file"),
            "660\n"
        );
        assert_eq!(
            w.sh("setfacl -b plain/file; stat -c %a plain/file"),
            "600\n"
        );
        assert_round_trip(w, &start);
    });
}

/// Prints the mode of a setuid and setgid file after each kind of change.
const SETUID: &str = r#"
    echo source > source
    for change in 'echo >> f' 'truncate -s 1 f' ': > f' 'fallocate -l 9000 f' 'chown $UID f' 'cp source f' \
        'dd if=/dev/zero of=f bs=4k count=1 oflag=direct conv=notrunc' 'touch f'; do
        echo text > f; chmod 6755 f; eval "$change"; stat -c %a f
    done | xargs
"#;
const CLEARED: &str = "755 755 755 755 755 755 755 6755\n";

#[test]
fn a_users_writes_clear_setuid_and_setgid() {
    run_as_user(|w| {
        let start = w.start("echo old > f; chmod 6755 f", &[]);
        assert_eq!(w.sh(SETUID), CLEARED);
        assert_round_trip(w, &start);
    });
}

#[test]
fn setuid_is_cleared_by_who_writes_and_not_by_who_mounted() {
    run(|w| {
        w.start("chmod 777 .", &["--allow-other"]);
        assert_eq!(w.sh(SETUID), "6755 6755 6755 6755 755 6755 6755 6755\n");
        assert_eq!(
            w.sh("chown :2 f; chmod 2705 f; chown 1 f; stat -c %a f"),
            "2705\n"
        );
        w.sh("rm f source");
        assert_eq!(as_nobody(w, SETUID).exits(0).out, CLEARED);
        w.sh("echo text > roots; chmod 6777 roots");
        assert_eq!(
            as_nobody(w, "echo >> roots; stat -c %a roots").exits(0).out,
            "777\n"
        );
    });
}

#[test]
fn a_users_mount_clears_setuid_of_a_file_that_belongs_to_another() {
    run(|w| {
        w.sh("chown 65534:65534 .. .; for name in appended cut; do echo text > $name; chmod 6777 $name; done");
        let work = "overlayctl mount >&2; cd \"$PWD\"; echo more >> appended; truncate -s 2 cut; stat -c '%a %s' *";
        assert_eq!(as_nobody(w, work).exits(0).out, "777 10\n777 2\n");
    });
}

#[test]
fn times_before_1970_and_after_2262_are_kept() {
    run_as_both(|w| {
        w.start("touch early late", &[]);
        let times = [
            ("early", UNIX_EPOCH - Duration::new(86_400, 250)),
            ("late", UNIX_EPOCH + Duration::new(10 << 30, 7)),
        ];
        let check = || {
            times.map(|(name, time)| {
                assert_eq!(w.path(name).metadata().unwrap().modified().unwrap(), time)
            })
        };
        times
            .iter()
            .for_each(|(name, time)| open(w, name, 0).set_modified(*time).unwrap());
        check();
        let set = now();
        w.sh("echo changed > early; rm late");
        w.ctl(&["rewind", "--preserve-times", &set]);
        check();
        w.unmount();
        check();
    });
}

#[test]
fn paths_beyond_path_max_work_and_rewind() {
    run_as_both(|w| {
        let at_depth = |script: &str| {
            let descend = "for (1..18) { mkdir 'd' x 250; chdir 'd' x 250 or die $! } exec 'sh', '-ec', @ARGV";
            Ran::from(
                w.command("perl")
                    .args(["-e", descend, script])
                    .output()
                    .unwrap(),
            )
            .exits(0)
            .out
        };
        let start = w.start_crowded("");
        at_depth("echo deep > file; ln file link; ln -s file symlink");
        let built = now();
        crowd(w);
        at_depth("echo changed > file; mv link moved");
        w.sh("rm -r d*");
        w.ctl(&["rewind", &built]);
        assert_eq!(
            at_depth("ls; cat symlink; stat -c %h link"),
            "file\nlink\nsymlink\ndeep\n2\n"
        );
        w.assert_rewinds(&start.0, &start.1);
    });
}

#[test]
fn inode_numbers_are_those_of_the_disk_at_every_mount() {
    run_as_both(|w| {
        // FUSE has birth times from Linux 6.6 on.
        let has_birth_times = w.try_sh("{ echo 6.6; uname -r; } | sort -CV").code == 0;
        let born = if has_birth_times { "%.9W" } else { "" };
        let list = format!("find . -mindepth 1 -exec stat -c '%n %i %h %.9Z {born}' {{}} + | sort");
        let numbers = || w.sh(&list);
        w.start("mkdir d; touch d/old; ln d/old link", &[]);
        w.sh("mkdir e; echo new > e/new; ln -s new e/symlink; mv d e");
        let first = numbers();
        w.unmount();
        assert_eq!(numbers(), first);
        w.mount(&[]);
        assert_eq!(numbers(), first);
    });
}

#[test]
fn a_file_system_mounted_inside_is_served_and_rewound() {
    run(|w| {
        let setup = "for d in one two; do mkdir $d; mount -t tmpfs inner $d; seq 50000 > $d/big; echo $d > $d/small; done";
        let start = w.start(setup, &[]);
        assert_eq!(w.sh("stat -c %d:%i . */ */* | sort -u | wc -l"), "7\n");
        assert_eq!(
            w.sh("stat -f -c %b one two | uniq | wc -l; stat -f -c %b . one | uniq | wc -l"),
            "1\n2\n"
        );
        let errno = |result: std::io::Result<()>| result.unwrap_err().raw_os_error().unwrap();
        assert_eq!(
            errno(fs::rename(w.path("one/big"), w.path("two/big"))),
            libc::EXDEV
        );
        assert_eq!(
            errno(fs::hard_link(w.path("one/big"), w.path("link"))),
            libc::EXDEV
        );
        assert_eq!(errno(fs::remove_dir(w.path("one"))), libc::EBUSY);
        w.sh("rm one/big; mv two/big .; echo more >> one/small; mkdir two/d; mv two/small two/d");
        assert_round_trip(w, &start);
    });
}

#[test]
fn a_dead_mount_inside_spoils_no_listing() {
    run(|w| {
        let setup = "mkdir dead; touch file; mount -i -t fuse -o fd=3,rootmode=40000,user_id=0,group_id=0 dead dead 3<>/dev/fuse";
        w.sh(setup);
        w.mount(&[]);
        assert_eq!(w.sh("echo *"), "dead file\n");
        w.try_sh("ls dead").exits(2).says("not connected");
    });
}

#[test]
fn a_mount_at_another_path_changes_and_rewinds_the_real_files() {
    run_as_both(|w| {
        w.sh("mkdir ../view; echo old > file; seq 50000 > big");
        let (view, before) = (w.home.join("view"), w.tree());
        w.ctl(&["mount", "--at", view.to_str().unwrap()]);
        let start = now();
        assert_same(&snapshot(&view), &before, "in the view");
        w.sh("cd ../view; echo new > file; rm big; mkdir d");
        assert_eq!(w.sh("ls; cat file"), "d\nfile\nnew\n");
        w.sh(&format!("cd ../view; overlayctl rewind {start}"));
        assert_same(&snapshot(&view), &before, "in the view");
        assert_same(&w.tree(), &before, "in the real directory");
        w.ctl(&["unmount"]);
        assert_eq!(w.sh("ls -A ../view"), "");
    });
}

#[test]
fn many_thousands_of_files_need_no_more_than_1024_descriptors() {
    run(|w| {
        let dirs = scale("REWINDFS_THOUSANDS_OF_FILES", 4);
        for dir in 0..dirs {
            fs::create_dir(w.path(dir.to_string())).unwrap();
            (0..1000).for_each(|file| w.write(&format!("{dir}/{file}"), ""));
        }
        w.sh("ulimit -n 1024; overlayctl mount");
        let limits = fs::read_to_string(format!("/proc/{}/limits", w.worker())).unwrap();
        assert!(limits.lines().any(|line| {
            line.split_whitespace()
                .eq("Max open files 1024 1024 files".split(' '))
        }));
        let start = now();
        // Seeking data needs a descriptor of each file in the daemon.
        for name in (0..dirs * 1000).map(|number| format!("{}/{}", number / 1000, number % 1000)) {
            assert_eq!(
                lseek(open(w, &name, 0), 0, Whence::SeekData),
                Err(Errno::ENXIO),
                "{name}"
            );
        }
        w.sh("for file in 0/* 1/*; do echo new > $file; done; rm -r 1 2 3");
        w.sh(&format!("ulimit -n 1024; overlayctl rewind {start}"));
        assert_eq!(
            w.sh("find . -type f -empty | wc -l"),
            format!("{}\n", dirs * 1000)
        );
    });
}

#[test]
fn unlinked_files_that_stay_open_leave_descriptors_for_other_work() {
    run(|w| {
        w.sh("ulimit -n 1024; overlayctl mount");
        w.sh("for n in $(seq 850); do exec {fd}> scratch; rm scratch; done; touch $(seq 500); echo still >&$fd");
    });
}

#[test]
fn other_users_are_kept_out_unless_allowed() {
    run(|w| {
        w.start("echo public > file", &[]);
        as_nobody(w, "cat file").exits(1).says("Permission denied");
    });
}

#[test]
fn other_users_have_the_rights_that_modes_and_acls_give_them() {
    run(|w| {
        let setup = "echo text | tee public secret group granted; chmod 600 secret granted; chgrp 77 group
            chmod 660 group; setfacl -m u:65534:r granted; mkdir -m 1777 sticky; touch sticky/roots; mkdir -m 700 shut";
        let (_, before) = w.start(setup, &["--allow-other"]);
        as_nobody(w, "cat public group granted; : >> group").exits(0);
        for refused in [
            "cat secret",
            "echo >> public",
            "echo >> granted",
            "touch new",
            "rm -f public",
            "ls shut",
        ] {
            as_nobody(w, refused).says("Permission denied");
        }
        for refused in [
            "chmod 666 public",
            "chown 65534 group",
            "rm -f sticky/roots",
            "touch -d @0 group",
        ] {
            as_nobody(w, refused)
                .exits(1)
                .says("Operation not permitted");
        }
        assert_same(&w.tree(), &before, "after the refusals");
        w.sh("setfacl -x u:65534 granted");
        as_nobody(w, "cat granted")
            .exits(1)
            .says("Permission denied");
    });
}

#[test]
fn new_files_belong_to_their_creator() {
    run(|w| {
        let start = w.start(
            "mkdir -m 777 open; mkdir -m 2770 team; chgrp 77 team",
            &["--allow-other"],
        );
        let create =
            "for d in open team; do touch $d/f; mkdir $d/d; ln -s f $d/l; mkfifo $d/p; done";
        as_nobody(w, create).exits(0);
        assert_eq!(
            w.sh("touch roots; stat -c %u:%g open/* team/* roots | uniq"),
            "65534:65534\n65534:77\n0:0\n"
        );
        w.sh("test -g team/d");
        assert_round_trip(w, &start);
    });
}

#[test]
fn changes_through_a_containers_bind_mount_are_captured() {
    run(|w| {
        let start = w.start(
            "mkdir ../app src; seq 50000 > src/big; echo old > src/file; chown -R 65534 src",
            &["--allow-other"],
        );
        w.sh(
            "unshare --mount --pid --fork sh -ec 'mount --bind src ../app; cd ../app
            setpriv --reuid=65534 sh -ec \"rm big; echo new > file; mkdir made\"'",
        );
        assert_eq!(w.sh("ls src; cat src/file"), "file\nmade\nnew\n");
        assert_round_trip(w, &start);
    });
}

#[test]
fn another_user_can_neither_read_the_store_nor_command_the_daemon() {
    run(|w| {
        let (start, _) = w.start("chmod 777 .; echo secret > file", &["--allow-other"]);
        w.sh("rm file");
        let (store, before) = (w.store(), w.tree());
        assert_eq!(store.metadata().unwrap().mode() & 0o777, 0o700);
        w.env.push(("STORE".into(), store.to_str().unwrap().into()));
        w.sh("test -S \"$STORE/control\"");
        as_nobody(w, "ls \"$STORE\"")
            .exits(2)
            .says("Permission denied");
        let connect = "import os, socket; os.chdir(os.environ['STORE']); socket.socket(socket.AF_UNIX).connect('control')";
        as_nobody(w, &format!("python3 -c \"{connect}\""))
            .exits(1)
            .says("Permission denied");
        for command in [
            format!("show {start} file"),
            format!("rewind {start}"),
            "log".into(),
            "unmount".into(),
        ] {
            assert_eq!(
                as_nobody(w, &format!("overlayctl {command}")).exits(1).out,
                ""
            );
        }
        assert!(w.is_mounted());
        assert_same(&w.tree(), &before, "after the refusals");
    });
}

#[test]
fn a_rewind_follows_no_symlink_out_of_the_tree() {
    run_as_both(|w| {
        w.sh("mkdir -p ../outside/sub; echo theirs | tee ../outside/{file,extra,sub/file}; chmod 600 ../outside/file");
        let outside = snapshot(&w.home.join("outside"));
        let (start, before) = w.start(
            "mkdir -p dir/sub; echo ours | tee file dir/file dir/sub/file",
            &[],
        );
        let swap =
            "touch dir/extra; rm -r dir file; ln -s ../outside dir; ln -s ../outside/file file";
        w.sh(swap);
        w.try_ctl(&["rewind", &start, "dir/sub/file"]);
        w.assert_rewinds(&start, &before);
        w.sh(swap);
        w.unmount();
        w.assert_rewinds(&start, &before);
        // Swapped unseen, after changes that the rewind wants to take back.
        w.mount(&[]);
        w.sh("echo changed | tee file dir/file dir/extra dir/sub/file");
        w.unmount();
        w.sh(swap);
        w.try_ctl(&["rewind", &start]);
        assert_same(
            &snapshot(&w.home.join("outside")),
            &outside,
            "outside the tree",
        );
    });
}

#[test]
fn on_xfs_copies_share_blocks_and_rewinds_are_exact() {
    run(|w| {
        w.sh("cd ..; truncate -s 2G disk.img; mkfs.xfs -q -m reflink=1 disk.img; mkdir xfs; mount -o loop disk.img xfs
            mkdir xfs/tree");
        w.dir = w.home.join("xfs/tree");
        let store = w.home.join("xfs/store");
        let start = w.start(
            "head -c 20M /dev/urandom > big",
            &["--store", store.to_str().unwrap()],
        );
        w.sh("echo edit | dd of=big bs=1 seek=5000000 conv=notrunc; cp big copy; truncate -s 1000001 big");
        assert_round_trip(w, &start);
        let mut chaos = common::random::Chaos::new(&w.dir, 1);
        for _ in 0..3 {
            let instant = (now(), w.tree());
            (0..60).for_each(|_| _ = chaos.step());
            assert_round_trip(w, &instant);
        }
        w.ctl(&["verify"]);
        chaos.close_files();
        w.sh("cp copy twin");
        w.unmount();
        assert!(
            w.sh("sync twin; filefrag -v twin").contains("shared"),
            "the copy has blocks of its own"
        );
    });
}

#[test]
fn a_capture_that_is_stuck_on_one_file_holds_up_no_other() {
    run(|w| {
        w.sh("head -c 5M /dev/urandom > slow; echo old > other");
        let (real, before) = (File::open(w.path("slow")).unwrap(), w.tree());
        w.mount(&[]);
        let start = now();
        // The daemon's read of the real file waits until this test permits it.
        let gate = Fanotify::init(
            InitFlags::FAN_CLASS_CONTENT | InitFlags::FAN_CLOEXEC,
            EventFFlags::O_RDONLY,
        )
        .unwrap();
        gate.mark(
            MarkFlags::FAN_MARK_ADD,
            MaskFlags::FAN_ACCESS_PERM,
            &real,
            None::<&str>,
        )
        .unwrap();
        let mut stuck = w
            .command("truncate")
            .args(["-s", "0", "slow"])
            .spawn()
            .unwrap();
        let held = gate.read_events().unwrap();

        assert_eq!(
            w.sh("cat other; echo new > other; mkdir d; mv other d; mv d e; sync e/other; rm -r e"),
            "old\n"
        );
        assert!(stuck.try_wait().unwrap().is_none());
        assert_eq!(real.metadata().unwrap().len(), 5 << 20);

        gate.write_response(FanotifyResponse::new(
            held[0].fd().unwrap(),
            Response::FAN_ALLOW,
        ))
        .unwrap();
        drop(gate);
        assert!(stuck.wait().unwrap().success());
        w.assert_rewinds(&start, &before);
    });
}

#[test]
fn a_copy_of_a_sparse_file_has_what_was_stored_into_its_mapping() {
    common::run(|w| {
        w.start("truncate -s 8M sparse", &[]);
        w.sh(r#"python3 -c "
import mmap, subprocess
file = open('sparse', 'r+b')
pages = mmap.mmap(file.fileno(), 0)
pages[5000000:5000004] = b'live'
subprocess.run(['cp', '--reflink=never', 'sparse', '../copy'], check=True, close_fds=False)""#);
        assert_eq!(
            &std::fs::read(w.home.join("copy")).unwrap()[5_000_000..5_000_004],
            b"live"
        );
    });
}

#[test]
fn a_listing_is_whole_after_one_that_began_at_the_end() {
    run_as_user(|w| {
        let end = w.sh(
            "mkdir dir; touch dir/a; perl -e 'opendir D, q(dir); 1 while readdir D; print telldir D'",
        );
        w.start("", &[]);
        let from_end = format!("perl -e 'opendir D, q(dir); seekdir D, {end}; print readdir D'");
        assert_eq!(w.sh(&format!("{from_end}; ls dir")), "a\n");
    });
}
