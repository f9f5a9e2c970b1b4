//! A machine that the simulator hands to its thread: a clock, a table of processes, a home and a
//! disk's free space. The functions of `sys` answer from it instead of asking the kernel.
//!
//! Invariant: file times and the clock agree. The kernel stamps files with the real time, so each
//! move of the clock starts an epoch, and a stamp is read as a time in the epoch that it falls into.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::fs::{File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, SystemTime};

const SECOND: i64 = 1_000_000_000;
/// Noon on 1 March 2021, UTC. It lies before every real stamp, so the two are never confused.
const START: i64 = 1_614_600_000 * SECOND;
/// Within an epoch, the clock runs this many times slower than the real one. A busy machine then
/// gives nearly the times of an idle one.
const SLOWER: i64 = 64;

thread_local! {
    static MACHINE: RefCell<Option<Machine>> = const { RefCell::new(None) };
}

#[derive(Debug, Clone)]
pub struct SimulatedProcess {
    pub name: String,
    pub parent: u32,
    /// In hundredths of a second since boot.
    pub started: u64,
    pub directory: PathBuf,
    /// The number of its `RunTag`.
    pub run: Option<u64>,
    pub job: Option<super::process::JobTag>,
}

#[derive(Clone, Copy)]
struct Epoch {
    /// No file has a stamp from this one on that was changed before the epoch.
    first_stamp: i64,
    start: i64,
}

#[derive(Clone)]
pub struct Machine {
    pub home: PathBuf,
    pub processes: BTreeMap<u32, SimulatedProcess>,
    pub free_bytes: u64,
    /// Nanoseconds since boot.
    pub uptime: i64,
    epochs: Vec<Epoch>,
    /// A file on the simulated disk, which is changed to see how the kernel stamps it.
    probe: Arc<File>,
}

impl Epoch {
    fn time_of(self, real: i64) -> i64 {
        self.start + (real - self.first_stamp).max(0) / SLOWER
    }
}

impl Machine {
    pub const DISK_BYTES: u64 = 1 << 40;

    pub fn new(home: PathBuf) -> std::io::Result<Self> {
        let mut machine = Self {
            probe: tempfile::tempfile_in(&home)?.into(),
            home,
            processes: BTreeMap::new(),
            free_bytes: Self::DISK_BYTES / 2,
            uptime: 100 * SECOND,
            epochs: Vec::new(),
        };
        machine.begin_epoch(START);
        Ok(machine)
    }

    fn begin_epoch(&mut self, start: i64) {
        let stamp = || {
            let touched = self.probe.set_permissions(Permissions::from_mode(0o600));
            let meta = touched.and_then(|()| self.probe.metadata());
            let meta = meta.expect("the clock's probe can be changed");
            meta.ctime() * SECOND + meta.ctime_nsec()
        };
        let last = stamp();
        // From Linux 6.13 on, a change after a `stat` gets a new stamp at once. Before, it takes a tick.
        let first_stamp = loop {
            match stamp() {
                next if next > last => break next,
                _ => std::thread::sleep(Duration::from_micros(200)),
            }
        };
        self.epochs.push(Epoch { first_stamp, start });
    }

    fn epoch(&self) -> Epoch {
        self.epochs[self.epochs.len() - 1]
    }

    /// Nanoseconds since 1970.
    pub fn now(&self) -> i64 {
        let real = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
        self.epoch().time_of(real.as_nanos() as i64)
    }

    /// Lets time pass.
    pub fn wait(&mut self, nanos: i64) {
        self.uptime += nanos;
        self.begin_epoch((self.epoch().start + nanos).max(self.now() + 1));
    }

    /// Sets the wall clock forward or back.
    pub fn step_clock(&mut self, nanos: i64) {
        self.begin_epoch(self.epoch().start + nanos);
    }
}

/// Hands this thread a machine, or with `None` gives it the real one again.
pub fn install(machine: Option<Machine>) {
    MACHINE.set(machine);
}

/// `None` on the real machine.
pub fn with<T>(work: impl FnOnce(&mut Machine) -> T) -> Option<T> {
    MACHINE.with_borrow_mut(|machine| machine.as_mut().map(work))
}

/// What the clock showed when the kernel gave a file this stamp.
pub(super) fn file_time(stamp: i128) -> i128 {
    let simulated = with(|machine| {
        let stamp = i64::try_from(stamp).ok()?;
        let mut epochs = machine.epochs.iter();
        Some(epochs.rfind(|it| it.first_stamp <= stamp)?.time_of(stamp))
    });
    simulated.flatten().map_or(stamp, i128::from)
}
