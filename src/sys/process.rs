//! What `/proc` says about other processes, and the settings of this one.
//!
//! What a FUSE handler asks is one `read` into a buffer on the stack, of which only a few fields are parsed.

use std::fs;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::PathBuf;
use std::process::{Command, ExitStatus};

use minicbor::{Decode, Encode};
use nix::libc;
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal};
use procfs_core::process::{Io, LimitValue, Limits, StatM, Status};
use procfs_core::{FromRead, LoadAverage};
use serde::{Deserialize, Serialize};

use super::read_proc;

/// A process, told apart from a later one with the same pid by its start time.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ProcessId {
    pub pid: u32,
    pub started: u64,
}

#[derive(Debug, Clone)]
pub struct Stat {
    pub id: ProcessId,
    pub name: String,
    pub parent: u32,
    /// The letter of proc(5): `T` is stopped, and `Z` has ended.
    pub state: char,
    pub has_terminal: bool,
    /// It has forked but not called exec, so it still has its parent's command line.
    pub forked: bool,
    /// It is one of the later threads of a process.
    pub is_thread: bool,
    /// The core that it last ran on.
    pub core: usize,
}

impl Stat {
    pub fn is_stopped(&self) -> bool {
        ['T', 't'].contains(&self.state)
    }
}

impl ProcessId {
    /// `None` once the process has been collected.
    pub fn stat(self) -> Option<Stat> {
        stat(self.pid).filter(|stat| stat.id == self)
    }

    /// `None` once it has ended.
    pub fn living(self) -> Option<Stat> {
        self.stat().filter(|stat| stat.state != 'Z')
    }
}

fn read_small(path: String, buffer: &mut [u8]) -> Option<&[u8]> {
    let len = fs::File::open(path).ok()?.read(buffer).ok()?;
    Some(&buffer[..len])
}

/// Works for a thread id too. It never waits for the process.
pub fn stat(pid: u32) -> Option<Stat> {
    #[cfg(test)]
    if let Some(process) = super::simulated::with(|it| it.processes.get(&pid).cloned()) {
        return process.map(|process| Stat {
            id: ProcessId {
                pid,
                started: process.started,
            },
            name: process.name,
            parent: process.parent,
            state: 'R',
            has_terminal: true,
            forked: false,
            is_thread: false,
            core: 0,
        });
    }
    const FORKED_WITHOUT_EXEC: u64 = 0x40;
    let mut buffer = [0; 1024];
    let line = read_small(format!("/proc/{pid}/task/{pid}/stat"), &mut buffer)?;
    let open = line.iter().position(|&byte| byte == b'(')?;
    let close = line.iter().rposition(|&byte| byte == b')')?;
    let fields = Vec::from_iter(str::from_utf8(line.get(close + 2..)?).ok()?.split(' '));
    // Numbered as in proc(5), where the state, the first field after the name, is 3.
    let field = |number: usize| fields.get(number - 3).copied();
    Some(Stat {
        id: ProcessId {
            pid,
            started: field(22)?.parse().ok()?,
        },
        name: String::from_utf8_lossy(&line[open + 1..close]).into_owned(),
        parent: field(4)?.parse().ok()?,
        state: field(3)?.chars().next()?,
        has_terminal: field(7)? != "0",
        forked: field(9)?.parse::<u64>().ok()? & FORKED_WITHOUT_EXEC != 0,
        is_thread: field(38)? == "-1",
        core: field(39)?.parse().ok()?,
    })
}

/// The process that thread `tid` belongs to.
pub fn process_of(tid: u32) -> Option<Stat> {
    let thread = stat(tid)?;
    if !thread.is_thread {
        return Some(thread);
    }
    let mut buffer = [0; 512];
    let status = String::from_utf8_lossy(read_small(format!("/proc/{tid}/status"), &mut buffer)?);
    let tgid = status.lines().find_map(|line| line.strip_prefix("Tgid:"))?;
    stat(tgid.trim().parse().ok()?)
}

/// Can wait for the process, and so for a request that the process has made of the daemon.
pub fn arguments(pid: u32) -> Option<Vec<String>> {
    let mut buffer = [0; 4096];
    let line = read_small(format!("/proc/{pid}/cmdline"), &mut buffer)?;
    let line = line.strip_suffix(b"\0").unwrap_or(line);
    (!line.is_empty()).then(|| {
        line.split(|&byte| byte == 0)
            .map(|word| String::from_utf8_lossy(word).into_owned())
            .collect()
    })
}

/// How many threads are running or waiting for a core, by an open `/proc/loadavg`.
pub fn runnable(loadavg: &fs::File) -> Option<usize> {
    let mut buffer = [0; 128];
    let len = std::os::unix::fs::FileExt::read_at(loadavg, &mut buffer, 0).ok()?;
    Some(LoadAverage::from_read(&buffer[..len]).ok()?.cur as usize)
}

pub fn all() -> impl Iterator<Item = u32> {
    let listing = fs::read_dir("/proc").ok();
    // No simulated process holds a file open.
    #[cfg(test)]
    let listing = listing.filter(|_| super::simulated::with(|_| ()).is_none());
    let entries = listing.into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// The working directory of a process. It asks no file system.
pub fn directory(pid: u32) -> Option<PathBuf> {
    #[cfg(test)]
    if let Some(process) = super::simulated::with(|it| it.processes.get(&pid).cloned()) {
        return process.map(|process| process.directory);
    }
    fs::read_link(format!("/proc/{pid}/cwd")).ok()
}

/// The supplementary groups of a process.
pub fn groups(pid: u32) -> Vec<u32> {
    read_proc(format_args!("{pid}/status")).map_or(Vec::new(), |status: Status| status.groups)
}

pub fn resident_bytes(pid: u32) -> Option<u64> {
    read_proc(format_args!("{pid}/statm")).map(|it: StatM| it.resident * super::page_size())
}

/// How much a process has read and written so far.
pub fn bytes_moved(pid: u32) -> [u64; 2] {
    read_proc(format_args!("{pid}/io")).map_or([0; 2], |io: Io| [io.rchar, io.wchar])
}

/// Starts a session without a terminal, and closes what was inherited beyond the standard streams.
/// Call it before anything is opened.
pub fn leave_terminal() {
    _ = nix::unistd::setsid();
    // SAFETY: nothing in this process owns a descriptor above 2 yet.
    unsafe { libc::syscall(libc::SYS_close_range, 3, u32::MAX, 0) };
}

/// Has the command start with no signal blocked, whatever this process blocks.
pub fn unblock_signals_in(command: &mut Command) {
    // SAFETY: the closure makes one system call and allocates nothing, so it may run after a fork.
    unsafe { command.pre_exec(|| Ok(SigSet::empty().thread_set_mask()?)) };
}

/// Has the command killed when the thread that starts it ends.
pub fn end_with_this_thread(command: &mut Command) {
    // SAFETY: the closure makes one system call and allocates nothing, so it may run after a fork.
    unsafe { command.pre_exec(|| Ok(prctl::set_pdeathsig(Signal::SIGKILL)?)) };
}

/// Ends the process quietly when its reader has gone, as other commands do.
pub fn die_on_broken_pipe() {
    // SAFETY: the default action runs no code of this process.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_DFL) };
}

/// Raises the limit on open descriptors as far as it goes, and returns it.
pub fn raise_descriptor_limit() -> u64 {
    let (current, most) = getrlimit(Resource::RLIMIT_NOFILE).unwrap_or((1024, 1024));
    setrlimit(Resource::RLIMIT_NOFILE, most, most).map_or(current, |()| most)
}

/// Grows the table of descriptors to hold `count`. Call it before starting a thread: from then on, each
/// doubling of the table stalls its caller for an RCU grace period, which takes several milliseconds.
pub fn reserve_descriptors(count: u64) {
    let last = raise_descriptor_limit().min(count) - 1;
    let duplicate = nix::fcntl::FcntlArg::F_DUPFD_CLOEXEC(last as i32);
    _ = nix::fcntl::fcntl(std::io::stdin(), duplicate).and_then(nix::unistd::close);
}

/// A number that a process passes on to all its descendants, however they detach.
///
/// It is kept as the hard limit on file locks, which Linux has not enforced since 2.4. Unlike the
/// environment, that survives `env -i` and can be read without waiting for the process. A hard
/// limit can only go down, so later marks are smaller.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, Encode, Decode)]
#[cbor(transparent)]
pub struct RunTag(u64);

impl std::fmt::Display for RunTag {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.0.fmt(f)
    }
}

impl RunTag {
    const TOP: u64 = 1 << 62;

    pub fn fresh() -> Self {
        use std::hash::{BuildHasher, RandomState};
        // Runs that start together can read the same time, so the low bits are random.
        let millis = (super::Timestamp::now().0 / 1_000_000) as u64;
        let since = (millis << 20) | (RandomState::new().hash_one(()) >> 44);
        let by_time = Self::TOP.saturating_sub(since);
        Self(Self::of(std::process::id()).map_or(by_time, |inherited| {
            by_time.min(inherited.0.saturating_sub(1))
        }))
    }

    pub fn wear(self) -> std::io::Result<()> {
        Ok(setrlimit(Resource::RLIMIT_LOCKS, self.0, self.0)?)
    }

    pub fn of(pid: u32) -> Option<Self> {
        tags(pid).0
    }
}

/// A number that is put on a running process, which passes it on to what it starts from then on.
///
/// It is the soft limit beside a `RunTag`'s hard one, and smaller than any of those. Its high bits
/// are a family, and its low ones count within that.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub struct JobTag(u64);

impl JobTag {
    const TOP: u64 = 1 << 56;
    const SERIAL_BITS: u32 = 16;

    pub fn of_new_family() -> Self {
        use std::hash::{BuildHasher, RandomState};
        let random = RandomState::new().hash_one(()) % Self::TOP;
        Self(random >> Self::SERIAL_BITS << Self::SERIAL_BITS)
    }

    pub fn family(self) -> u64 {
        self.0 >> Self::SERIAL_BITS
    }

    /// `None` if the family has no more.
    pub fn next(self) -> Option<Self> {
        Some(Self(self.0 + 1)).filter(|next| next.family() == self.family())
    }

    /// With `None`, takes off the one that the process wears.
    pub fn put_on(pid: u32, tag: Option<Self>) -> std::io::Result<()> {
        #[cfg(test)]
        if super::simulated::with(|it| it.processes.get_mut(&pid).map(|it| it.job = tag)).is_some()
        {
            return Ok(());
        }
        let mut limit = swap_lock_limit(pid, None)?;
        let soft = tag.map_or(limit.rlim_max, |tag| tag.0);
        if std::mem::replace(&mut limit.rlim_cur, soft) != soft {
            swap_lock_limit(pid, Some(&limit))?;
        }
        Ok(())
    }
}

/// Returns a process's limit on file locks as it was.
fn swap_lock_limit(pid: u32, new: Option<&libc::rlimit>) -> std::io::Result<libc::rlimit> {
    let mut old = libc::rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    let new = new.map_or(std::ptr::null(), std::ptr::from_ref);
    // SAFETY: `old` is a valid place for the result, and `new` is valid or null, which changes nothing.
    super::check(unsafe { libc::prlimit(pid as i32, libc::RLIMIT_LOCKS, new, &mut old) })?;
    Ok(old)
}

/// The tags that a process wears.
pub fn tags(pid: u32) -> (Option<RunTag>, Option<JobTag>) {
    #[cfg(test)]
    if let Some(process) = super::simulated::with(|it| it.processes.get(&pid).cloned()) {
        return process.map_or((None, None), |it| (it.run.map(RunTag), it.job));
    }
    // Another user's process: the table is readable by all.
    let listed = || {
        let table: Limits = read_proc(format_args!("{pid}/limits"))?;
        let limit = table.max_file_locks;
        Some(
            [limit.soft_limit, limit.hard_limit].map(|value| match value {
                LimitValue::Value(value) => value,
                LimitValue::Unlimited => u64::MAX,
            }),
        )
    };
    let limit = swap_lock_limit(pid, None).map(|it| [it.rlim_cur, it.rlim_max]);
    let [soft, hard] = limit.ok().or_else(listed).unwrap_or([u64::MAX; 2]);
    (
        (hard < RunTag::TOP).then_some(RunTag(hard)),
        (soft < JobTag::TOP).then_some(JobTag(soft)),
    )
}

/// Where `PATH` leads to a program.
pub fn find_program(name: &str) -> Option<PathBuf> {
    std::env::split_paths(&std::env::var_os("PATH")?)
        .map(|dir| dir.join(name))
        .find(|path| path.is_file())
}

/// Sets the umask of every thread that has not set its own.
pub fn set_umask(mask: u32) {
    nix::sys::stat::umask(nix::sys::stat::Mode::from_bits_truncate(mask));
}

/// Makes this process the parent of those of its descendants whose own parents end.
pub fn adopt_orphans() {
    _ = prctl::set_child_subreaper(true);
}

/// Collects a child that has ended, if there is one.
pub fn reap() -> std::io::Result<Option<(u32, ExitStatus)>> {
    let mut status = 0;
    // SAFETY: `status` is a valid place for the result.
    let pid = super::check(unsafe { libc::waitpid(-1, &mut status, libc::WNOHANG) })?;
    Ok((pid != 0).then(|| (pid as u32, ExitStatusExt::from_raw(status))))
}

/// Whether a setuid program would get its owner's rights.
pub fn may_gain_privileges() -> bool {
    prctl::get_no_new_privs() != Ok(true)
}

/// The path that a process was started from, even if another file has since been put there.
pub fn program(pid: u32) -> Option<PathBuf> {
    let Ok(link) = fs::read_link(format!("/proc/{pid}/exe")) else {
        // Of another user's process, only the command line can be read.
        let named = PathBuf::from(arguments(pid)?.first()?);
        return named.canonicalize().ok().filter(|real| *real == named);
    };
    let link = link.as_os_str().as_bytes();
    Some(std::ffi::OsStr::from_bytes(link.strip_suffix(b" (deleted)").unwrap_or(link)).into())
}

#[cfg(test)]
mod tests {
    use super::RunTag;

    #[test]
    fn runs_that_start_together_get_tags_of_their_own() {
        for _ in 0..10 {
            assert_ne!(RunTag::fresh(), RunTag::fresh());
        }
    }
}
