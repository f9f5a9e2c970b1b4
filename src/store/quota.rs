//! Keeps the store within its quota and off the last of the disk.

use std::fs::File;
use std::io;
use std::sync::atomic::{AtomicBool, AtomicI64, AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::journal::RECORD_BYTES;
use super::policy::Eviction;
use super::{Class, Layout, Store};
use crate::error::Result;
use crate::sys;

/// The most that is handed out between two looks at the disk.
const ALLOWANCE: i64 = 32 << 20;
/// Kept back of the quota, because the index grows after a change has been let in.
const INDEX_MARGIN: u64 = 16 << 20;
/// Beyond this many journal segments, writers help the indexer.
const MOST_SEGMENTS: usize = 32;
/// What a regenerable record may come to take, with its path in the index and its copy in a draft.
const CHURN_BYTES: u64 = 4 * RECORD_BYTES;
/// The most that passes between two looks at a store that has no room.
const ALLOWANCE_BEYOND: i64 = 1 << 20;
/// This empty file says that the quota has refused a change, and that nothing was done about it since.
const REFUSED: &str = "over-quota";
const BETWEEN_REWRITES: Duration = Duration::from_secs(600);

#[derive(Debug, Default)]
pub struct Quota {
    /// Bytes that may be taken, of the quota and of the disk, before looking again.
    quota: AtomicI64,
    disk: AtomicI64,
    /// The same for changes that pass although the quota is full, and for files that grow.
    beyond: AtomicI64,
    growth: AtomicI64,
    /// The indexed bytes that do not count against the quota.
    pub(super) exempt: AtomicU64,
    pub(super) uncounted: std::sync::Arc<AtomicU64>,
    /// When no deletion could give its space back.
    pub(super) none_to_give: Mutex<Option<Instant>>,
    /// Whether history has a deletion that would give its space back.
    pub(super) can_give_back: AtomicBool,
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

/// Where the bytes of a change go.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Room {
    InQuota,
    BeyondQuota,
    /// They are regenerable, and expire at once.
    None,
}

fn take(allowance: &AtomicI64, bytes: i64) -> bool {
    bytes == 0 || allowance.fetch_sub(bytes, Relaxed) >= bytes
}

impl Store {
    /// The bytes of the store that count against the quota.
    pub fn quota_use(&self) -> u64 {
        let exempt = self.journal.backlog().exempt + self.quota.exempt.load(Relaxed);
        self.layout
            .disk_use()
            .saturating_sub(exempt + self.quota.uncounted.load(Relaxed))
    }

    /// How much is left of the quota, and of the disk above the floor.
    pub fn spare(&self) -> (i64, i64) {
        let limits = self.limits();
        let usable = limits.quota - (limits.quota / 32).min(INDEX_MARGIN);
        (usable as i64 - self.quota_use() as i64, self.above_floor())
    }

    pub fn is_below_floor(&self) -> bool {
        self.above_floor() < 0
    }

    pub(super) fn above_floor(&self) -> i64 {
        let (free, owed) = self.free_and_owed();
        free.saturating_sub(owed) as i64 - self.limits().floor as i64
    }

    /// Makes the next change look at the disk again.
    pub(super) fn forget_allowance(&self) {
        let of = &self.quota;
        for allowance in [&of.quota, &of.disk, &of.beyond, &of.growth] {
            allowance.store(0, Relaxed);
        }
        *self.quota.attempts.lock() = Attempts::default();
    }

    /// Whether to save the bytes. `false` is only for regenerable ones, which then expire at once.
    pub fn admit(&self, need: Need) -> io::Result<bool> {
        Ok(self.find_room(need, false)? != Room::None)
    }

    /// With `may_exceed`, only the disk's floor refuses the change.
    pub fn find_room(&self, need: Need, may_exceed: bool) -> io::Result<Room> {
        let (cost, disk) = ((need.bytes + RECORD_BYTES) as i64, need.disk_bytes() as i64);
        if need.class.is_regenerable() {
            self.quota.churn.fetch_add(1, Relaxed);
        }
        if take(&self.quota.disk, disk) {
            if take(&self.quota.quota, cost) {
                return Ok(Room::InQuota);
            }
            if may_exceed && !need.class.is_regenerable() && take(&self.quota.beyond, cost) {
                return Ok(Room::BeyondQuota);
            }
        }
        sys::cores::at_full_priority(|| self.look_for_room(need, may_exceed, cost, disk))
    }

    /// A deletion adds nothing to the disk, so the quota has no say. The floor has, if it must be `copied`.
    pub fn has_room_for_deletion(&self, copied: u64) -> bool {
        self.help_indexer();
        take(&self.quota.disk, copied as i64)
            || sys::cores::at_full_priority(|| self.has_disk_for(copied))
    }

    /// For a file that grows. Deleted files may take the store past its quota, but not the last of the disk:
    /// that is refused, if it `may_refuse`.
    pub fn admit_growth(&self, bytes: u64, may_refuse: bool) -> io::Result<()> {
        if take(&self.quota.growth, bytes as i64) {
            return Ok(());
        }
        sys::cores::at_full_priority(|| {
            let is_to_blame = || self.layout.disk_use() > self.limits().quota;
            if !self.has_disk_for(bytes) && may_refuse && is_to_blame() {
                return Err(self.refuse(bytes, false));
            }
            let spare = self.above_floor() - bytes as i64;
            self.quota
                .growth
                .store(spare.clamp(ALLOWANCE_BEYOND, ALLOWANCE), Relaxed);
            Ok(())
        })
    }

    /// Whether `bytes` fit above the floor, once all that gives way to a full disk has.
    fn has_disk_for(&self, bytes: u64) -> bool {
        let fits = || {
            let spare = self.above_floor() - bytes as i64;
            self.quota.disk.store(spare.min(ALLOWANCE), Relaxed);
            spare >= 0
        };
        let is_worth_trying = || {
            let (cached, spare) = (self.layout.regenerable_use() as i64, self.above_floor());
            cached > 0 && (spare < 0 || spare + cached >= bytes as i64) && !self.is_pinned()
        };
        fits()
            || (is_worth_trying() && self.evict_regenerable_bytes(&fits).is_ok() && fits())
            || (self.give_back(bytes) && fits())
    }

    fn help_indexer(&self) {
        if self.journal.backlog().segments > MOST_SEGMENTS {
            _ = sys::cores::at_full_priority(|| self.index_oldest(super::Seq::END, None));
        }
    }

    /// Looks at the disk, and makes room if need be.
    fn look_for_room(
        &self,
        need: Need,
        may_exceed: bool,
        cost: i64,
        disk: i64,
    ) -> io::Result<Room> {
        self.help_indexer();
        let fits = |slack: i64| {
            let (quota, free) = self.spare();
            self.quota
                .quota
                .store((quota - cost).min(ALLOWANCE), Relaxed);
            self.quota.disk.store((free - disk).min(ALLOWANCE), Relaxed);
            quota - slack >= cost && (disk == 0 || free - slack >= disk)
        };
        let is_regenerable = need.class.is_regenerable();
        // What the disk keeps back for root is not for a rewind to use either.
        if need.is_rewind && self.above_floor() + self.limits().floor as i64 >= disk {
            fits(0);
            self.quota.quota.fetch_max(ALLOWANCE_BEYOND, Relaxed);
            self.quota.disk.fetch_max(ALLOWANCE_BEYOND, Relaxed);
            return Ok(Room::InQuota);
        }
        if fits(0) || (disk > 0 && !is_regenerable && self.has_disk_for(disk as u64) && fits(0)) {
            return Ok(Room::InQuota);
        }
        // Freeing somewhat more than is needed spares the next changes the same work.
        let slack = (self.limits().quota / 20).min(256 << 20) as i64;
        let hopeless = cost as u64 > self.limits().quota;
        // Regenerable bytes are not worth other history, but the record of their change must be written.
        let needs_record = self.spare().0 < 16 * RECORD_BYTES as i64;
        let is_optional = is_regenerable && need.bytes > 0 && !needs_record;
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
                return Ok(Room::InQuota);
            }
            self.quota.attempts.lock().failed[eviction as usize] = Some(Instant::now());
        }
        // Regenerable records can go whenever there are enough of them, so they never fail a change: neither
        // their own, nor one that finds them in the room that was just made.
        let (quota, free) = self.spare();
        let churned = (self.quota.churn.load(Relaxed) * CHURN_BYTES) as i64;
        match () {
            () if is_regenerable => Ok(Room::None),
            () if disk > 0 && free < disk => Err(self.refuse(need.bytes, false)),
            () if quota + churned >= cost => Ok(Room::InQuota),
            () if may_exceed => {
                self.quota.beyond.store(ALLOWANCE_BEYOND, Relaxed);
                Ok(Room::BeyondQuota)
            }
            () => Err(self.refuse(need.bytes, true)),
        }
    }

    /// The error for a change that needed `bytes`.
    pub fn refuse(&self, bytes: u64, is_over_quota: bool) -> io::Error {
        let limit = if is_over_quota {
            _ = File::create(self.layout.file(REFUSED));
            "its quota"
        } else {
            "the floor of free disk space"
        };
        self.refusals.fetch_add(1, Relaxed);
        self.report_trouble(format!(
            "a change that needed {bytes} bytes was refused, because the store has reached {limit}"
        ));
        sys::errno(sys::ENOSPC)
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
        self.evict_deletions(is_enough)?;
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
}

impl Layout {
    pub fn has_refused_for_quota(&self) -> bool {
        self.file(REFUSED).exists()
    }

    pub(super) fn forget_refusals(&self) {
        _ = std::fs::remove_file(self.file(REFUSED));
    }
}
