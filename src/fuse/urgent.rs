//! Puts right the cached pages that a write waits for.
//!
//! Each job has a thread of its own, since any other may be waiting for that very write.

use std::io;
use std::ops::Range;
use std::thread::{self, JoinHandle};
use std::time::Duration;

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use crate::sys::{self, Ino, process};

const BETWEEN_LOOKS: Duration = Duration::from_millis(1);

pub struct Repair {
    pub ino: Ino,
    pub bytes: Range<u64>,
    /// What belongs at the start of `bytes`. It is put there first, as a drop writes dirty pages back.
    pub contents: Vec<u8>,
}

/// The sender is told which thread does the repair, and is dropped when that is done.
/// `None` ends the thread that takes jobs.
type RepairJob = Option<(Repair, Sender<u32>)>;

#[derive(Clone)]
pub struct UrgentQueue(Sender<RepairJob>);

pub struct Jobs(Receiver<RepairJob>);

impl UrgentQueue {
    pub fn new() -> (Self, Jobs) {
        let (queue, jobs) = crossbeam_channel::unbounded();
        (Self(queue), Jobs(jobs))
    }

    /// Waits for the repair, however long that waits for a core. But the write's own caller may have
    /// its last page locked until it is answered, so this gives up once the repair has been blocked at
    /// `looks` looks in a row. Returns whether it is done. If not, it will be.
    pub fn repair(&self, repair: Repair, looks: u32) -> bool {
        let (sender, progress) = crossbeam_channel::bounded(1);
        _ = self.0.send(Some((repair, sender)));
        let Ok(thread) = progress.recv() else {
            return false;
        };
        let mut blocked = 0;
        while progress.recv_timeout(BETWEEN_LOOKS) == Err(RecvTimeoutError::Timeout) {
            let is_runnable = process::stat(thread).is_some_and(|stat| stat.state == 'R');
            blocked = if is_runnable { 0 } else { blocked + 1 };
            if blocked >= looks {
                return false;
            }
        }
        true
    }

    /// Later jobs are not done.
    pub fn close(&self) {
        _ = self.0.send(None);
    }
}

impl Jobs {
    /// The thread ends when the queue is closed and every job is done.
    pub fn start(
        self,
        make: impl Fn(Repair) + Send + Sync + 'static,
    ) -> io::Result<JoinHandle<()>> {
        let serve = move || {
            let make = &make;
            thread::scope(move |scope| {
                for (repair, progress) in self.0.iter().map_while(|job| job) {
                    let work = move || {
                        _ = progress.send(sys::cores::thread_id());
                        // It outlives a kill until the write is answered, and the next worker needs the index's lock for that.
                        _ = sys::thread::leave_descriptor_table();
                        make(repair);
                    };
                    _ = thread::Builder::new().spawn_scoped(scope, work);
                }
            });
        };
        sys::thread::spawn("urgent", serve)
    }
}
