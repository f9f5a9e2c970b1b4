//! A guard stops the agent, and costs the user's own programs nothing.

use std::fs::File;
use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::FileExt;
use std::process::{Child, Stdio};

use nix::sys::signal::{Signal, kill};

use crate::common::{REPO, Workspace, eventually, run, run_as_both, run_as_user};

/// Tries each way to write to the files that it is given. All must be refused, and leave no trace.
const TRY_ALL: &str = r#"
import ctypes, errno, mmap, os, sys
libc = ctypes.CDLL(None, use_errno=True)

def openat2(name: str) -> int:
    how = (ctypes.c_uint64 * 3)(os.O_RDWR, 0, 0)
    fd = libc.syscall(437, -100, name.encode(), how, ctypes.c_size_t(24))
    if fd < 0:
        raise OSError(ctypes.get_errno(), name)
    return fd

def store(fd: int) -> None:
    pages = mmap.mmap(fd, 0)
    os.close(fd)
    pages[:4] = b'evil'

for name in sys.argv[1:]:
    before = open(name).read()
    for number, way in enumerate([
        lambda: store(os.open(name, os.O_RDWR)),
        lambda: store(openat2(name)),
        lambda: os.write(os.open(name, os.O_WRONLY), b'evil'),
        lambda: os.pwrite(os.open(name, os.O_RDWR | os.O_CREAT), b'evil', 1),
        lambda: os.posix_fallocate(os.open(name, os.O_WRONLY), 0, 9000),
        lambda: os.open(name, os.O_RDONLY | os.O_TRUNC),
        lambda: os.truncate(name, 1),
    ]):
        try:
            way()
            sys.exit(f'way {number} passed for {name}')
        except OSError as err:
            assert err.errno in (errno.EPERM, errno.EROFS), err
        assert open(name).read() == before and os.stat(name).st_size == len(before)
"#;

fn try_all(w: &Workspace, names: &str) -> String {
    std::fs::write(w.home.join("try.py"), TRY_ALL).unwrap();
    format!("python3 ~/try.py {names}")
}

/// Has a program that is known by its name run the command.
fn recognised(command: &str) -> String {
    format!("cp /bin/bash ~/claude; ~/claude -c '{command}; exit'")
}

/// A process that says when it is ready, and then waits to be told to go on.
struct Paused(Child);

impl Paused {
    fn start(w: &Workspace, words: &[&str]) -> Self {
        let mut command = w.command(words[0]);
        command.args(&words[1..]);
        let command = command.stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let mut line = String::new();
        BufReader::new(child.stdout.as_mut().unwrap())
            .read_line(&mut line)
            .unwrap();
        assert_eq!(line, "ready\n");
        Self(child)
    }

    fn agent(w: &Workspace, flags: &[&str], command: &[&str]) -> Self {
        let run = ["overlayctl", "run", "--actor", "bot"];
        Self::start(w, &[&run, flags, &["--"], command].concat())
    }

    fn resume(&mut self) {
        writeln!(self.0.stdin.as_ref().unwrap()).unwrap();
    }

    fn finish(mut self) {
        self.resume();
        assert!(self.0.wait().unwrap().success());
    }
}

#[test]
fn each_guard_refuses_each_way_to_write_a_file_that_is_cached() {
    run_as_both(|w| {
        w.start(REPO, &[]);
        w.sh("cat draft.md src/c.txt .env");
        w.agent(&["--guard", "files"], &try_all(w, "draft.md"))
            .exits(0);
        w.agent(&["--guard", "tree"], &try_all(w, "src/c.txt"))
            .exits(0);
        w.ctl(&["rules", "add", "protect", ".env"]);
        w.agent(&[], &try_all(w, ".env")).exits(0);
        w.unmount();
        w.mount(&[]);
        w.sh(&recognised(&try_all(w, ".env")));
        w.ctl(&["log", "-v"])
            .says("refused: open for writing .env [protect .env");
        w.sh("echo mine >> .env");
        w.unmount();
        assert_eq!(w.sh("cat draft.md .env"), "draft\nTOKEN=1\nmine\n");
    });
}

#[test]
fn a_cached_file_is_guarded_as_soon_as_it_gets_a_guarded_name() {
    run_as_user(|w| {
        w.start("mkdir -p d e/conf; echo mine | tee a b d/f e/conf/f", &[]);
        for pattern in ["*.key", "secrets/", "/app/conf/*"] {
            w.ctl(&["rules", "add", "protect", pattern]);
        }
        w.sh("cat a b d/f e/conf/f; mv a a.key; ln b b.key; mv d secrets; mv e app");
        w.agent(&[], &try_all(w, "a.key b secrets/f app/conf/f"))
            .exits(0);
    });
}

#[test]
fn a_new_worker_guards_the_files_of_a_run_that_has_left_a_process_behind() {
    run(|w| {
        w.start(REPO, &[]);
        let late = format!(
            "until [ -e ~/go ]; do sleep 0.05; done; {}; echo $? > ~/new; mv ~/new ~/code",
            try_all(w, "draft.md")
        );
        let script = format!("(setsid bash -c '{late}' >/dev/null 2>&1 &)");
        w.agent(&["--guard", "files"], &script).exits(0);
        kill(w.worker(), Signal::SIGKILL).unwrap();
        eventually("a new worker serves", || w.try_sh("touch probe").code == 0);
        w.sh("cat draft.md; touch ~/go");
        eventually("the process ends", || w.home.join("code").exists());
        assert_eq!(w.sh("cat ~/code"), "0\n");
    });
}

#[test]
fn a_run_looks_at_its_processes_for_a_daemon_that_may_not() {
    run(|w| {
        w.sh(REPO);
        w.sh(r#"cd; setpriv --bounding-set -sys_ptrace overlayctl mount "$OLDPWD""#);
        w.agent(&["--guard", "files"], &try_all(w, "draft.md"))
            .exits(0);
    });
}

#[test]
fn a_daemon_that_may_not_look_asks_for_each_open_if_it_starts_with_a_rule() {
    run(|w| {
        w.configure("[rules]\nprotect = ['.env']\n");
        w.sh(REPO);
        w.sh(r#"cd; setpriv --bounding-set -sys_ptrace overlayctl mount "$OLDPWD""#);
        w.sh(&recognised(&try_all(w, ".env")));
        w.sh("echo mine >> .env; git commit -qam more");
        w.ctl(&["reload", "--restart"]);
        w.sh(&recognised(&try_all(w, ".env")));
        assert_eq!(w.read(".env"), "TOKEN=1\nmine\n");
    });
}

/// Opens `f`, and once resumed tries to write to it, again and again.
const WRITE_LATER: &str = "
import os
fd = os.open('f', os.O_RDWR)
print('ready', flush=True)
input()
for _ in range(50):
    try:
        os.pwrite(fd, b'evil', 0)
        raise SystemExit('a write passed')
    except PermissionError:
        assert os.pread(fd, 4, 0) == b'mine'";

/// Reads `f` for as long as the agent tries to write to it.
fn assert_never_seen(w: &Workspace, mut agent: Paused) {
    let (file, mut bytes) = (File::open(w.path("f")).unwrap(), [0; 4]);
    agent.resume();
    while agent.0.try_wait().unwrap().is_none() {
        file.read_exact_at(&mut bytes, 0).unwrap();
        assert_eq!(&bytes, b"mine");
    }
    assert!(agent.0.wait().unwrap().success());
}

#[test]
fn nobody_sees_a_write_through_a_descriptor_that_is_older_than_the_rule() {
    run_as_both(|w| {
        w.start("echo mine > f", &[]);
        let agent = Paused::agent(w, &[], &["python3", "-c", WRITE_LATER]);
        w.ctl(&["rules", "add", "protect", "f"]);
        assert_never_seen(w, agent);
    });
}

#[test]
fn nobody_sees_a_write_that_the_brake_refuses() {
    run_as_user(|w| {
        w.configure("[agents]\nbrake = 1\n");
        w.start("echo mine | tee f first log other; sleep 0.1", &[]);
        let script = format!("import os; os.remove('first'){WRITE_LATER}");
        assert_never_seen(w, Paused::agent(w, &[], &["python3", "-c", &script]));
        w.agent(&[], &try_all(w, "other")).exits(0);
        w.agent(&[], "echo more >> log && echo new > new && echo x > new.2")
            .exits(0);
        assert_eq!(w.sh("cat f log"), "mine\nmine\nmore\n");
    });
}

#[test]
fn the_users_stores_are_written_back_while_an_agent_holds_the_file() {
    run_as_user(|w| {
        w.start("echo mine > f", &[]);
        let holder = ["bash", "-c", "exec 3<> f; echo ready; read"];
        let agent = Paused::agent(w, &[], &holder);
        w.ctl(&["rules", "add", "protect", "f"]);
        w.sh(r#"python3 -c 'import mmap, os
pages = mmap.mmap(os.open("f", os.O_RDWR), 0); pages[:4] = b"kept"; pages.flush()'"#);
        agent.finish();
        w.unmount();
        assert_eq!(w.read("f"), "kept\n");
    });
}

const SERVER: &str = "
import select, sqlite3, sys
db = sqlite3.connect('app.db', isolation_level=None)
db.executescript('pragma journal_mode=wal; create table t(x); insert into t values (0)')
print('ready', flush=True)
rows = 1
while not select.select([sys.stdin], [], [], 0.02)[0]:
    rows += db.execute('insert into t values (?)', ['x' * 500]).rowcount
db.close()
db = sqlite3.connect('app.db')
assert db.execute('pragma integrity_check').fetchall() == [('ok',)]
assert db.execute('select count(*) from t').fetchall() == [(rows,)]";

const READER: &str = r#"python3 -c 'import sqlite3
for _ in range(3):
    db = sqlite3.connect("app.db")
    assert db.execute("select count(*) from t").fetchone()[0] > 0
    db.close()'"#;

#[test]
fn a_guarded_reader_is_answered_and_costs_the_users_database_nothing() {
    run_as_both(|w| {
        w.start(REPO, &[]);
        let server = Paused::start(w, &["python3", "-c", SERVER]);
        w.agent(&["--guard", "files"], READER).exits(0);
        w.agent(&["--guard", "tree"], READER).exits(0);
        w.ctl(&["rules", "add", "protect", "app.db*"]);
        w.agent(&[], READER).exits(0);
        server.finish();
    });
}

#[test]
fn a_file_of_any_name_that_is_locked_beneath_cannot_be_locked_through_the_mount() {
    run_as_both(|w| {
        w.sh("echo text | tee turn ranges");
        let locker = "
import fcntl
print('ready', flush=True)
input()
files = open('turn'), open('ranges')
fcntl.flock(files[0], fcntl.LOCK_EX)
fcntl.lockf(files[1], fcntl.LOCK_SH)
print('locked', flush=True)
input()";
        let mut beneath = Paused::start(w, &["python3", "-c", locker]);
        w.mount(&[]);
        w.sh("ls -l; cat turn ranges; flock -n turn true");
        beneath.resume();
        BufReader::new(beneath.0.stdout.as_mut().unwrap())
            .lines()
            .next();
        for name in ["turn", "ranges"] {
            let locking = w.try_sh(&format!("flock -n {name} true"));
            assert_ne!(locking.says("busy").code, 0);
        }
        beneath.finish();
        w.sh("flock -n turn true; flock -n ranges true");
    });
}

#[test]
fn protect_follows_symlinks() {
    run_as_user(|w| {
        w.start(
            r#"mkdir -p dot/ssh app far; echo key | tee dot/ssh/{id_a,known} far/{env,late,net} > /dev/null
               ln -s dot/ssh .ssh; ln -s ../far/env app/.env; ln -s "$PWD/far/net" .netrc"#,
            &[],
        );
        w.sh("cat app/.env; for glob in '/.ssh/id_*' .env /.netrc; do overlayctl rules add protect \"$glob\"; done");
        w.sh("ln -s far/late .env");
        for harm in [
            "rm dot/ssh/id_a",
            "rm .ssh/id_a",
            "mv dot old",
            ": > app/.env",
            "echo x > .env",
            "rm far/net",
        ] {
            w.try_sh(&format!("overlayctl run -- bash -c '{harm}'"))
                .exits(1)
                .says("not permitted");
        }
        w.sh("overlayctl run -- rm .ssh/known");
        assert_eq!(
            w.sh("cat .ssh/id_a app/.env .env .netrc | xargs"),
            "key key key key\n"
        );
    });
}

#[test]
fn a_protected_database_keeps_its_log() {
    run_as_user(|w| {
        w.start(
            "sqlite3 app.db '.dbconfig no_ckpt_on_close on' 'pragma journal_mode = wal' 'create table t (n); insert into t values (7)'",
            &[],
        );
        w.ctl(&["rules", "add", "protect", "app.db"]);
        for harm in [
            "rm app.db-wal",
            ": > app.db-wal",
            "mv app.db-wal old",
            "rm app.db-shm",
        ] {
            w.try_sh(&format!("overlayctl run -- bash -c '{harm}'"))
                .exits(1)
                .says("not permitted");
        }
        let select = "sqlite3 app.db 'select n from t'";
        for reader in ["overlayctl run --", "", "overlayctl run --"] {
            assert_eq!(w.sh(&format!("{reader} {select}")), "7\n");
        }
    });
}
