//! Which system call a thread is waiting in, as far as it matters to a mount that gets no `open`.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use nix::libc;
use procfs_core::process::Status;

/// A thread that has made a request is asleep a moment later, or as soon as it gets a core.
const PATIENCE: Duration = Duration::from_secs(5);
const BETWEEN_LOOKS: Duration = Duration::from_micros(20);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Call {
    Open { flags: i32 },
    Other,
}

impl Call {
    /// The flags, if it opens a file for writing.
    pub fn write_flags(self) -> Option<i32> {
        match self {
            Self::Open { flags } if flags & (libc::O_ACCMODE | libc::O_TRUNC) != 0 => Some(flags),
            _ => None,
        }
    }

    /// For a thread that waits for the daemon. It takes the right to trace that thread.
    pub fn of(thread: u32) -> io::Result<Self> {
        let began = Instant::now();
        let file = File::open(format!("/proc/{thread}/syscall"))?;
        let mut buffer = [0; 256];
        loop {
            let len = file.read_at(&mut buffer, 0)?;
            let line = String::from_utf8_lossy(&buffer[..len]);
            if !line.starts_with("running") {
                return Self::parse(thread, &line);
            }
            if began.elapsed() > PATIENCE {
                return Err(io::ErrorKind::TimedOut.into());
            }
            std::thread::sleep(BETWEEN_LOOKS);
        }
    }

    /// The line has the call's number, and then its arguments in hexadecimal.
    fn parse(thread: u32, line: &str) -> io::Result<Self> {
        let words: Vec<&str> = line.split_whitespace().collect();
        let argument = |at: usize| {
            let digits = words.get(at + 1).and_then(|word| word.strip_prefix("0x"));
            digits
                .and_then(|digits| u64::from_str_radix(digits, 16).ok())
                .ok_or(io::ErrorKind::InvalidData)
        };
        let flags = match words.first().and_then(|number| number.parse().ok()) {
            Some(libc::SYS_openat | libc::SYS_open_by_handle_at) => argument(2)?,
            Some(libc::SYS_openat2) => {
                // They are the first field of a `struct open_how`.
                let mut flags = [0; 8];
                File::open(format!("/proc/{thread}/mem"))?
                    .read_exact_at(&mut flags, argument(2)?)?;
                u64::from_ne_bytes(flags)
            }
            #[cfg(target_arch = "x86_64")]
            Some(libc::SYS_open) => argument(1)?,
            #[cfg(target_arch = "x86_64")]
            Some(libc::SYS_creat) => (libc::O_WRONLY | libc::O_TRUNC) as u64,
            _ => return Ok(Self::Other),
        };
        Ok(Self::Open {
            flags: flags as i32,
        })
    }
}

/// Yama's setting. At 1, as on Ubuntu, an ordinary process may trace only its descendants.
static PTRACE_SCOPE: LazyLock<u8> = LazyLock::new(|| {
    let scope = fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    scope.trim().parse().unwrap_or(0)
});

static HAS_CAPABILITY: LazyLock<bool> = LazyLock::new(|| {
    const CAP_SYS_PTRACE: u64 = 1 << 19;
    super::read_proc("thread-self/status").is_some_and(|it: Status| it.capeff & CAP_SYS_PTRACE != 0)
});

pub fn only_ancestors_may_trace() -> bool {
    *PTRACE_SCOPE == 1
}

fn is_held_by_yama() -> bool {
    *PTRACE_SCOPE >= if *HAS_CAPABILITY { 3 } else { 1 }
}

/// Whether this process may look at the calls of those that it serves, whoever started them.
pub fn may_trace_strangers() -> bool {
    !is_held_by_yama() && (*HAS_CAPABILITY || !super::is_root())
}

/// Yama logs each look that it refuses. It allows those into a user namespace, such as a sandbox's.
pub fn is_worth_a_look(thread: u32) -> bool {
    let namespace = |process: &str| fs::read_link(format!("/proc/{process}/ns/user")).ok();
    !is_held_by_yama()
        || namespace(&thread.to_string()).is_some_and(|theirs| Some(theirs) != namespace("self"))
}
