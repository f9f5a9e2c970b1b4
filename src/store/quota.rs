//! Keeps the store within its quota and off the last of the disk.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::retention::Eviction;
use super::{Class, Layout, Store};
use crate::error::Result;
use crate::sys::{self, Alter};

/// What a record is taken to cost, in journal and index, apart from the bytes that it saves.
const RECORD_BYTES: u64 = 256;
/// The most that is handed out between two looks at the disk.
const ALLOWANCE: i64 = 32 << 20;
/// Kept back of the quota, because the index grows after a change has been let in.
const INDEX_MARGIN: u64 = 16 << 20;
/// Beyond this many journal segments, writers help the indexer.
const MOST_SEGMENTS: usize = 32;
/// Set aside so that deleting files, and `gc`, still work on a full disk.
const RESERVE_BYTES: u64 = 1 << 20;
/// It is spent a slice at a time, because whatever filled the disk may take what is left over.
const RESERVE_SLICE: u64 = 128 << 10;
const RESERVE: &str = "reserve";
/// This empty file says that the quota has refused a change, and that nothing was done about it since.
const REFUSED: &str = "over-quota";
const BETWEEN_REWRITES: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct Quota {
    /// Bytes that may be taken, of the quota and of the disk, before looking again.
    quota: AtomicI64,
    disk: AtomicI64,
    /// The regenerable changes since the ledger was last written again to make room.
    churn: AtomicU64,
    attempts: Mutex<Attempts>,
}

#[derive(Debug, Default)]
struct Attempts {
    /// When each kind of `Eviction` last failed to make room.
    failed: [Option<Instant>; 2],
    rewrote: Option<Instant>,
}

/// What a change asks of the store.
#[derive(Debug, Clone, Copy)]
pub struct Need {
    pub bytes: u64,
    pub class: Class,
    /// The change frees as much of the disk as it saves, so the floor does not stand in its way.
    pub is_removal: bool,
    /// A rewind may go over the quota and below the floor.
    pub is_rewind: bool,
}

impl Need {
    fn disk_bytes(&self) -> u64 {
        if self.is_removal && !self.class.is_regenerable() {
            0
        } else {
            self.bytes
        }
    }
}

impl Store {
    /// How much is left of the quota, and of the disk above the floor.
    pub fn spare(&self) -> (i64, i64) {
        let limits = self.limits();
        let usable = limits.quota - (limits.quota / 32).min(INDEX_MARGIN);
        (
            usable as i64 - self.layout.disk_use() as i64,
            self.above_floor(),
        )
    }

    pub(super) fn is_below_floor(&self) -> bool {
        self.above_floor() < 0
    }

    fn above_floor(&self) -> i64 {
        let free = sys::space(&self.held.dir)
            .map_or(0, |space| space.free)
            .saturating_sub(self.spent_reserve());
        free as i64 - self.limits().floor as i64
    }

    /// Makes the next change look at the disk again.
    pub(super) fn forget_allowance(&self) {
        self.quota.quota.store(0, Relaxed);
        *self.quota.attempts.lock() = Attempts::default();
    }

    /// Whether to save the bytes. `false` is only for regenerable ones, which then expire at once.
    pub fn admit(&self, need: Need) -> io::Result<bool> {
        let (cost, disk) = ((need.bytes + RECORD_BYTES) as i64, need.disk_bytes() as i64);
        if need.class.is_regenerable() {
            self.quota.churn.fetch_add(1, Relaxed);
        }
        let in_allowance = self.quota.quota.fetch_sub(cost, Relaxed) >= cost
            && (disk == 0 || self.quota.disk.fetch_sub(disk, Relaxed) >= disk);
        if in_allowance {
            return Ok(true);
        }
        sys::cores::at_full_priority(|| self.admit_anew(need, cost, disk))
    }

    /// Looks at the disk, and makes room if need be.
    fn admit_anew(&self, need: Need, cost: i64, disk: i64) -> io::Result<bool> {
        if self.journal.backlog().segments > MOST_SEGMENTS {
            _ = self.index_oldest(super::Seq::END, None);
        }
        let fits = |slack: i64| {
            let (quota, free) = self.spare();
            self.quota
                .quota
                .store((quota - cost).min(ALLOWANCE), Relaxed);
            self.quota.disk.store((free - disk).min(ALLOWANCE), Relaxed);
            quota - slack >= cost && (disk == 0 || free - slack >= disk)
        };
        // What the disk keeps back for root is not for a rewind to use either.
        if need.is_rewind && self.above_floor() + self.limits().floor as i64 >= disk {
            fits(0);
            self.quota.quota.fetch_max(1 << 20, Relaxed);
            self.quota.disk.fetch_max(1 << 20, Relaxed);
            return Ok(true);
        }
        if fits(0) {
            return Ok(true);
        }
        // Freeing somewhat more than is needed spares the next changes the same work.
        let slack = (self.limits().quota / 20).min(256 << 20) as i64;
        let hopeless = cost as u64 > self.limits().quota;
        // Regenerable bytes are not worth other history, but the record of their change must be written.
        let needs_record = self.spare().0 < 16 * RECORD_BYTES as i64;
        let is_optional = need.class.is_regenerable() && need.bytes > 0 && !needs_record;
        let eviction = if is_optional {
            Eviction::RegenerableBytes
        } else {
            Eviction::OldHistory
        };
        let failed = self.quota.attempts.lock().failed[eviction as usize];
        if !hopeless
            && failed.is_none_or(|at| {
                at.elapsed() > Duration::from_secs(1) || (!is_optional && self.has_churned())
            })
        {
            if let Err(err) = self.make_room(&|| fits(slack), eviction) {
                tracing::error!(%err, "cannot make room");
            }
            if fits(0) {
                return Ok(true);
            }
            self.quota.attempts.lock().failed[eviction as usize] = Some(Instant::now());
        }
        if need.class.is_regenerable() && self.spare().0 >= RECORD_BYTES as i64 {
            return Ok(false);
        }
        let is_over_quota = self.spare().0 < cost;
        if is_over_quota {
            _ = File::create(self.layout.file(REFUSED));
        }
        let limit = if is_over_quota {
            "its quota"
        } else {
            "the floor of free disk space"
        };
        self.refusals.fetch_add(1, Relaxed);
        self.report_trouble(format!(
            "a change that needed {} bytes saved was refused, because the store has reached {limit}",
            need.bytes
        ));
        Err(sys::errno(libc::ENOSPC))
    }

    /// Whether enough regenerable records have come that writing the ledger again would free some room.
    fn has_churned(&self) -> bool {
        self.quota.churn.load(Relaxed) * RECORD_BYTES >= self.limits().quota / 100
    }

    /// Indexes what is waiting, which compresses it, and then lets history go until `is_enough`.
    pub(super) fn make_room(&self, is_enough: &dyn Fn() -> bool, eviction: Eviction) -> Result<()> {
        self.drain()?;
        if is_enough() || self.is_pinned() {
            return Ok(());
        }
        self.evict_regenerable_bytes(is_enough)?;
        if is_enough() || eviction == Eviction::RegenerableBytes {
            return Ok(());
        }
        let _alone = self.maintenance.lock();
        self.shed_baseline(is_enough)?;
        let rewrote = self.quota.attempts.lock().rewrote;
        if !is_enough()
            && (self.has_churned() || rewrote.is_none_or(|at| at.elapsed() > BETWEEN_REWRITES))
        {
            self.quota.churn.store(0, Relaxed);
            self.evict_history(is_enough)?;
            self.quota.attempts.lock().rewrote = Some(Instant::now());
        }
        Ok(())
    }

    fn full_reserve(&self) -> u64 {
        RESERVE_BYTES.min(self.limits().quota / 16)
    }

    fn spent_reserve(&self) -> u64 {
        self.full_reserve().saturating_sub(
            self.layout
                .file(RESERVE)
                .metadata()
                .map_or(0, |meta| meta.len()),
        )
    }

    /// Indexing leaves half of the reserve, or it would use up what deleting needs.
    pub(super) fn spend_reserve_on_indexing(&self) -> bool {
        spend_reserve(&self.layout, self.full_reserve() / 2)
    }

    pub(super) fn refill_reserve(&self) {
        let (spent, free) = (
            self.spent_reserve(),
            sys::space(&self.held.dir).map_or(0, |space| space.free),
        );
        let len = spent.min(free.saturating_sub(RESERVE_SLICE));
        if len > 0 {
            let grow = Alter::Allocate {
                offset: self.full_reserve() - spent,
                len,
                mode: 0,
            };
            _ = File::options()
                .append(true)
                .create(true)
                .open(self.layout.file(RESERVE))
                .and_then(|file| grow.apply(&file));
        }
    }
}

impl Layout {
    pub fn has_refused_for_quota(&self) -> bool {
        self.file(REFUSED).exists()
    }

    pub(super) fn forget_refusals(&self) {
        _ = std::fs::remove_file(self.file(REFUSED));
    }
}

/// Frees a slice of what the reserve has beyond `keep`. Returns whether there was any.
pub fn spend_reserve(layout: &Layout, keep: u64) -> bool {
    let shrink = |file: File| {
        let len = file.metadata()?.len();
        if len > keep {
            file.set_len(len.saturating_sub(RESERVE_SLICE).max(keep))
                .map(|()| true)
        } else {
            Ok(false)
        }
    };
    File::options()
        .write(true)
        .open(layout.file(RESERVE))
        .and_then(shrink)
        .unwrap_or(false)
}
