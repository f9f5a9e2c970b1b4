//! The two threads behind a live store: one syncs the journal, one indexes it. Both sleep
//! without a timer that matters while nothing changes.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError};

use super::policy::Eviction;
use super::{Seq, Store};
use crate::sys;

const SYNC_AFTER: Duration = Duration::from_millis(800);
/// Indexing waits for a lull this long, so that it does not compete with a burst of changes...
const LULL: Duration = Duration::from_millis(400);
/// ...but no longer than this.
const MOST_DELAY: Duration = Duration::from_secs(20);
const BETWEEN_LOOKS: Duration = Duration::from_secs(5);
const HOUR: Duration = Duration::from_secs(3600);

impl Store {
    pub fn start_background(self: &Arc<Self>) -> std::io::Result<()> {
        let (tell_indexer, work) = crossbeam_channel::bounded(1);
        let (syncer, indexer) = (self.clone(), self.clone());
        sys::thread::spawn("syncer", move || {
            while syncer.changes.recv().is_ok() {
                _ = tell_indexer.try_send(());
                thread::sleep(SYNC_AFTER);
                _ = syncer.sync();
            }
        })?;
        sys::thread::spawn("indexer", move || indexer.index_forever(&work)).map(drop)
    }

    fn index_forever(&self, work: &Receiver<()>) {
        sys::thread::lower_priority();
        while self.wait_for_work(work) {
            while self.journal.backlog().segments > 0 {
                self.wait_for_lull();
                if let Err(err) = self.drain() {
                    self.report_trouble(format!("indexing failed and will be tried again: {err}"));
                    self.give_back(0);
                    thread::sleep(Duration::from_secs(1));
                }
            }
            if let Err(err) = self.tidy() {
                self.report_trouble(format!("old history could not be expired: {err}"));
            }
            sys::thread::trim_heap();
        }
    }

    /// Returns after an hour at the latest. `false` if no more work can come.
    fn wait_for_work(&self, work: &Receiver<()>) -> bool {
        let began = Instant::now();
        // The disk can also be filled by programs that the mount never hears of.
        let watches_disk = self.quota.can_give_back.load(Relaxed);
        loop {
            match work.recv_timeout(if watches_disk { BETWEEN_LOOKS } else { HOUR }) {
                Err(RecvTimeoutError::Timeout)
                    if began.elapsed() < HOUR && !self.is_below_floor() => {}
                woken => return woken != Err(RecvTimeoutError::Disconnected),
            }
        }
    }

    fn wait_for_lull(&self) {
        let (began, mut seen) = (Instant::now(), Seq::END);
        while began.elapsed() < MOST_DELAY {
            let backlog = self.journal.backlog();
            if backlog.next == seen || backlog.segments > 16 {
                return;
            }
            seen = backlog.next;
            thread::sleep(LULL);
        }
    }

    /// Applies the age limits once a day, and makes room before writers have to wait for it.
    fn tidy(&self) -> crate::error::Result<()> {
        self.refill_reserve();
        self.read(|index| self.count_deletions(index))?;
        let stamp = self.layout.file("collected");
        match stamp.metadata().and_then(|meta| meta.modified()) {
            // One in the future was made by a wrong clock.
            Ok(last) if !last.elapsed().is_ok_and(|age| age <= 24 * HOUR) && !self.is_pinned() => {
                self.collect(None, false)?
            }
            Ok(_) => {}
            Err(_) => _ = std::fs::write(stamp, ""),
        }
        let margin = (self.limits().quota / 20) as i64;
        let is_enough = || matches!(self.spare(), (quota, disk) if quota >= margin && disk >= 0);
        if !is_enough() {
            let eviction = if self.spare().0 < margin {
                Eviction::OldHistory
            } else {
                Eviction::RegenerableBytes
            };
            self.make_room(&is_enough, eviction)?;
        }
        self.give_back(0);
        self.delete_retired(false)?;
        self.with_archive(super::archive::Archive::rest)
    }
}
