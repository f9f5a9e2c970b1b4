//! The same calls on the mount and on a plain directory give the same results.
//! `REWINDFS_SEEDS` runs more seeds, from `REWINDFS_FIRST_SEED` on.
#![allow(unsafe_code)]

mod common;

use std::ffi::{CString, OsStr};
use std::fs::{self, File};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirEntryExt, FileExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use common::random::Chaos;
use common::{Workspace, assert_same, now, scale, snapshot};
use nix::fcntl::{AT_FDCWD, FallocateFlags, RenameFlags};
use nix::unistd::{AccessFlags, Whence};

/// Calls that mostly look or fail, on paths that need not make sense.
struct Prober {
    dice: fastrand::Rng,
    root: PathBuf,
}

impl Prober {
    fn name(&mut self) -> PathBuf {
        let names: [&[u8]; 5] = [b"a", b"b", b"c", b"d d", b"\xff\n"];
        let mut path = PathBuf::new();
        for _ in 0..[1, 1, 1, 2, 2, 3][self.dice.usize(..6)] {
            path.push(OsStr::from_bytes(names[self.dice.usize(..names.len())]));
        }
        match self.dice.u8(..24) {
            0 => path.join("n".repeat(256)),
            1 => path.join("."),
            2 => path.join(""),
            3 => path.join(".."),
            _ => path,
        }
    }

    fn probe(&mut self) -> String {
        let (kind, one, other) = (self.dice.u8(..16), self.name(), self.name());
        let result = self.call(kind, &self.root.join(&one), &self.root.join(&other));
        format!("probe {kind} on {one:?} and {other:?}: {:?}", result.map_err(|err| err.raw_os_error()))
    }

    fn call(&mut self, kind: u8, path: &Path, other: &Path) -> io::Result<String> {
        let (offset, len, choice) = (self.dice.u64(..20_000), self.dice.usize(..20_000), self.dice.usize(..60));
        let open =
            |write, flags| File::options().read(true).write(write).custom_flags(flags | libc::O_NONBLOCK).open(path);
        let done = |()| String::new();
        match kind {
            0 | 1 => path.symlink_metadata().map(|meta| {
                let size = if meta.is_dir() { 0 } else { meta.len() };
                format!("{:o} {} {}:{} {size}", meta.mode(), meta.nlink(), meta.uid(), meta.gid())
            }),
            2 | 3 => {
                let describe = |entry: fs::DirEntry| {
                    let agrees = entry.metadata().map(|meta| meta.ino() == entry.ino()).ok();
                    Ok(format!("{:?} {:?} {agrees:?}", entry.file_name(), entry.file_type()?.is_dir()))
                };
                let mut entries = fs::read_dir(path)?.map(|entry| describe(entry?)).collect::<io::Result<Vec<_>>>()?;
                entries.sort();
                Ok(entries.join(", "))
            }
            4 => {
                let mut bytes = vec![0; len];
                let read = open(false, 0)?.read_at(&mut bytes, offset)?;
                Ok(blake3::hash(&bytes[..read]).to_string())
            }
            5 => fs::read_link(path).map(|target| format!("{target:?}")),
            6 => Ok(nix::unistd::access(path, AccessFlags::from_bits_truncate(choice as i32 % 8)).map(done)?),
            7 => {
                let flags = [libc::O_DIRECTORY, libc::O_NOFOLLOW, libc::O_CREAT | libc::O_EXCL, libc::O_TRUNC];
                open(choice % 3 > 0, flags[choice % 4]).map(drop).map(done)
            }
            8 if path.is_file() => {
                let whence = [Whence::SeekData, Whence::SeekHole, Whence::SeekEnd][choice % 3];
                let from_end = (path.metadata()?.len() + offset % 2) as i64;
                Ok(nix::unistd::lseek(open(false, 0)?, from_end, whence)?.to_string())
            }
            9 => {
                let (path, mut value) = (CString::new(path.as_os_str().as_bytes())?, [0u8; 64]);
                let name = [c"user.x0", c"user.x1", c"trusted.x", c"unknown.x"][choice % 4];
                // SAFETY: the strings are NUL-terminated and the length is less than the buffer's.
                let len = unsafe { libc::lgetxattr(path.as_ptr(), name.as_ptr(), value.as_mut_ptr().cast(), choice) };
                if len < 0 { Err(io::Error::last_os_error()) } else { Ok(format!("{len} {value:?}")) }
            }
            10 => Ok(nix::unistd::truncate(path, if choice == 0 { i64::MAX } else { offset as i64 }).map(done)?),
            11 => {
                let flags = [RenameFlags::empty(), RenameFlags::RENAME_NOREPLACE, RenameFlags::RENAME_EXCHANGE];
                Ok(nix::fcntl::renameat2(AT_FDCWD, path, AT_FDCWD, other, flags[choice % 3]).map(done)?)
            }
            12 => fs::hard_link(path, other).map(done),
            13 => fs::remove_dir(path).map(done),
            14 => {
                // Without `KEEP_SIZE`, punching is refused.
                let flags = FallocateFlags::FALLOC_FL_PUNCH_HOLE;
                let flags = if choice % 2 == 0 { flags } else { flags | FallocateFlags::FALLOC_FL_KEEP_SIZE };
                Ok(nix::fcntl::fallocate(open(choice % 3 > 0, 0)?, flags, offset as i64, len as i64).map(done)?)
            }
            _ => fs::create_dir(path).map(done),
        }
    }
}

fn bare_dir(w: &Workspace) -> PathBuf {
    let bare = w.home.join("bare");
    fs::create_dir(&bare).unwrap();
    bare
}

/// A store to a mapping fills as much of a hole as the kernel keeps in one piece, which is more on
/// most disks than on the mount. So the bytes must be equal, and the disk's holes must be holes.
#[track_caller]
fn assert_alike(got: &Path, wanted: &Path, when: &str) {
    let (mut got_tree, wanted_tree) = (snapshot(got), snapshot(wanted));
    for (name, item) in &mut got_tree {
        let Some(other) = wanted_tree.get(name).filter(|other| other.extents != item.extents) else { continue };
        let within = |inner: &(u64, u64)| other.extents.iter().any(|outer| outer.0 <= inner.0 && inner.1 <= outer.1);
        if item.extents.iter().all(within) && fs::read(got.join(name)).unwrap() == fs::read(wanted.join(name)).unwrap()
        {
            (item.extents, item.hash) = (other.extents.clone(), other.hash.clone());
        }
    }
    assert_same(&got_tree, &wanted_tree, when);
}

fn random_calls_agree(as_user: bool) {
    let first = scale("REWINDFS_FIRST_SEED", 0);
    for seed in first..first + scale("REWINDFS_SEEDS", 4) {
        (if as_user { common::run_as_user } else { common::run })(move |w: &mut Workspace| {
            let bare = bare_dir(w);
            let mut sides = [&w.dir, &bare].map(|root| {
                let mut chaos = Chaos::new(root, seed);
                chaos.hostile_modes = as_user;
                (chaos, Prober { dice: fastrand::Rng::with_seed(!seed), root: root.clone() })
            });
            for round in 0..2 {
                w.mount(&[]);
                for step in 0..300 {
                    let [got, wanted] = sides.each_mut().map(|(chaos, prober)| {
                        chaos.step();
                        [std::mem::take(&mut chaos.trace), vec![prober.probe(), prober.probe()]].concat()
                    });
                    let when = format!("seed {seed}, round {round}, step {step}");
                    assert_eq!(got, wanted, "{when}");
                    if step % 20 == 19 {
                        assert_alike(&w.dir, &bare, &when);
                    }
                }
                sides.iter_mut().for_each(|(chaos, _)| chaos.close_files());
                w.unmount();
                assert_alike(&w.dir, &bare, &format!("seed {seed}, beneath the mount"));
            }
        });
    }
}

#[test]
fn random_calls_agree_for_root() {
    random_calls_agree(false);
}

#[test]
fn random_calls_agree_for_a_user_whatever_the_modes() {
    random_calls_agree(true);
}

/// `crowd` touches so many files and directories that the daemon closes the descriptors it had.
const PRELUDE: &str = r#"
    set +e; exec 2>&1; top=$PWD
    crowd() { (cd "$top/crowd"; touch $(seq 1100)); }
"#;

/// Runs a script on both sides, as root and as a user, and rewinds it.
fn script_agrees(script: &'static str) {
    common::run_as_both(move |w: &mut Workspace| {
        let bare = bare_dir(w);
        fs::create_dir(bare.join("crowd")).unwrap();
        let (start, before) = w.start("mkdir crowd", &[]);
        let [got, wanted] = [&w.dir, &bare].map(|dir| {
            let output = w.command("bash").current_dir(dir).arg("-c").arg([PRELUDE, script].concat()).output();
            common::Ran::from(output.unwrap()).out
        });
        assert_eq!(got, wanted);
        let (end, after) = (now(), w.tree());
        assert_same(&after, &snapshot(&bare), "after the script");
        w.assert_rewinds(&start, &before);
        w.assert_rewinds(&end, &after);
    });
}

#[test]
fn a_directory_that_can_be_read_but_not_searched_lists_its_names() {
    script_agrees(
        "mkdir -p d/sub; touch d/file; chmod 400 d; echo d/*; ls d; cat d/file; stat -c %a d; chmod 700 d; ls -F d; cat d/file",
    );
}

#[test]
fn open_files_and_working_directories_outlast_the_modes_above_them() {
    script_agrees(
        "mkdir -p a/b/c; echo one > a/b/file; exec 3>>a/b/file 4<a/b/file; cd a/b/c
        chmod 0 ../../b \"$top/a\"; crowd; echo two >&3; crowd; cat <&4; crowd; echo new > new; crowd; ls; cat new
        crowd; mv new newer; crowd; mkdir sub; stat -c %a \"$top/a\"; chmod 700 \"$top/a\"; stat -c %a ..; chmod 700 ..",
    );
}

#[test]
fn files_that_their_owner_may_not_read_can_be_written_run_and_removed() {
    script_agrees(
        "echo one > w; setfattr -n user.a -v 1 w; chmod 200 w; crowd; echo two >> w; crowd; sync w; echo three > w
        setfattr -n user.a -v 2 w; getfattr -n user.a w; cp /bin/echo x; chmod 100 x; crowd; ./x ran
        seq 50000 > big; chmod 0 big; crowd; mv big moved; ln moved link; rm -f moved link
        mkdir -m 300 box; echo in > box/f; ls box; cat box/f; mkdir -m 0 shut; rmdir shut; chmod 700 w x box",
    );
}

#[test]
fn a_store_to_a_mapping_keeps_setuid() {
    script_agrees(
        r#"echo text > f; chmod 6755 f
        python3 -c "import mmap; f = open('f', 'r+'); mmap.mmap(f.fileno(), 0)[:1] = b'n'"; touch f; stat -c %a f"#,
    );
}

#[test]
fn a_removed_directory_stays_usable_as_far_as_on_the_disk() {
    script_agrees("mkdir d; cd d; rmdir ../d; crowd; ls -a; stat -c %h .; touch f; mkdir e; chmod 700 .; stat -c %a .");
}

#[test]
fn a_running_program_can_be_replaced_but_not_overwritten() {
    script_agrees(
        "cp /bin/cat cat; mkfifo in out; ./cat < in > out & exec 3> in 4< out; echo up >&3; read line <&4
        echo x >> cat; cp /bin/true new; mv new cat; echo still >&3; exec 3>&-; cat <&4; wait; ./cat; echo $?",
    );
}

#[test]
fn calls_set_the_times_that_they_set_on_the_disk() {
    script_agrees(
        r#"mkdir d; echo text > d/f
        for call in 'echo >> d/f' ': > d/f' ': > d/f' 'truncate -s 9 d/f' 'truncate -s 9 d/f' 'chmod 600 d/f' \
            'ln d/f d/g' 'mv d/g d/h' 'rm d/h' 'fallocate -l 9000 d/f' 'fallocate -p -l 4096 d/f' 'touch -a d/f' \
            'setfattr -n user.a d/f' ': >> d/f' 'mkdir d/e' 'rmdir d/e' 'chown $UID d/f' 'cp /etc/passwd d/f'; do
            touch -d @1000 d d/f; eval "$call"; echo "$call:" $(find d -newermt @2000 | sort)
        done; rm d/f"#,
    );
}

#[test]
fn limits_on_names_targets_and_attributes_are_those_of_the_disk() {
    script_agrees(
        r#"long() { head -c $1 /dev/zero | tr '\0' n; }
        touch $(long 255); touch $(long 256); mkdir $(long 2000); ln -s $(long 4095) far; readlink far | wc -c
        ln -s $(long 4096) farther; ln -s loop loop; cat loop; touch f; setfattr -n user.$(long 251) f
        setfattr -n user.big -v $(long 3000) f; getfattr --only-values -n user.big f | wc -c
        setfattr -n user.huge -v $(long 60000) f; setfattr -x user.huge f; setfattr -h -n user.a loop
        getconf NAME_MAX .; stat -f -c '%S %b' ."#,
    );
}
