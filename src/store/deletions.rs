//! What deleted files take in the store. For its first day none of it counts against the quota, since
//! it adds nothing to the disk. When room is short, large deletions give it back and other history stays.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{Duration, Instant};

use super::entry::Sink;
use super::journal::RECORD_BYTES;
use super::policy::PROTECTED;
use super::query::sql;
use super::rewrite::Sweep;
use super::{Change, Class, Entry, EntryKind, Exemption, Index, Loss, Seq, Store};
use crate::error::Result;
use crate::sys::clock::SECOND;

/// A step that deletes less is never asked to give its space back.
pub const LARGE_DELETION: u64 = 1 << 20;
const BETWEEN_TRIES: Duration = Duration::from_secs(1);
const HOUR: i64 = 3600 * SECOND;

/// A file that shares its blobs with an earlier one holds bytes, but has stored none.
struct HeldDeletion {
    held: u64,
    stored: u64,
    seq: Seq,
}

impl Index {
    /// A row for each step and hour, since a step can go on for days.
    pub(super) fn add_deletions(&self, entries: &[Entry]) -> Result<()> {
        let mut rows: BTreeMap<[i64; 2], [i64; 4]> = BTreeMap::new();
        for entry in entries {
            let Some(change) = entry.change().filter(|change| change.exemption.is_some()) else {
                continue;
            };
            let key = [change.by.step.0 as i64, entry.time.0 / HOUR];
            let [_, last, bytes, yielding] = rows.entry(key).or_insert([sql(entry.seq), 0, 0, 0]);
            *last = sql(entry.seq);
            *bytes += (change.stored + RECORD_BYTES) as i64;
            if change.yields() {
                *yielding += change.held_bytes() as i64;
            }
        }
        rows.into_iter().try_for_each(|([step, hour], [first, last, bytes, yielding])| {
            let insert = "INSERT INTO deletions VALUES (?1, ?2, ?3, ?4, ?5, ?6) ON CONFLICT DO UPDATE \
                SET last = max(last, ?4), bytes = bytes + ?5, yielding = yielding + ?6";
            self.run(insert, [step, hour, first, last, bytes, yielding]).map(drop)
        })
    }

    /// The bytes of the store that do not count against the quota.
    pub fn exempt_bytes(&self) -> Result<u64> {
        let query = "SELECT coalesce(sum(bytes), 0) FROM deletions WHERE last > ?";
        Ok(self.column(query, [sql(self.ago(PROTECTED)?.seq)])?[0])
    }

    /// The latest deletions whose bytes were let go for lack of room, newest first.
    pub fn given_back(&self, most: usize) -> Result<Vec<Entry>> {
        let query = "entries WHERE kind >= 10 AND kind = ? ORDER BY seq DESC LIMIT ?";
        self.all(query, [EntryKind::GivenBack as i64, most as i64])
    }

    /// The entries that may go, in the rows of `deletions` that meet `condition`.
    fn deletions(
        &self,
        condition: &str,
        may_go: impl Fn(&Entry, &Change) -> bool,
    ) -> Result<Vec<HeldDeletion>> {
        let query = format!(
            "deletions CROSS JOIN entries ON seq BETWEEN first AND last \
             AND entries.step = deletions.step WHERE {condition}"
        );
        let mut found = Vec::new();
        self.visit(&query, [], |entry| {
            let change = entry.change().filter(|change| {
                change.held_bytes() > 0 && change.class != Class::Keep && may_go(&entry, change)
            });
            found.extend(change.map(|change| HeldDeletion {
                held: change.held_bytes(),
                stored: change.stored,
                seq: entry.seq,
            }));
            Ok(())
        })?;
        Ok(found)
    }
}

/// While this lives, a copy that has no record yet does not count against the quota.
pub struct Uncounted(Arc<AtomicU64>, u64);

impl Drop for Uncounted {
    fn drop(&mut self) {
        self.0.fetch_sub(self.1, Relaxed);
    }
}

impl Store {
    pub fn leave_uncounted(&self, bytes: u64) -> Uncounted {
        self.quota.uncounted.fetch_add(bytes, Relaxed);
        Uncounted(self.quota.uncounted.clone(), bytes)
    }

    pub(super) fn count_deletions(&self, index: &Index) -> Result<()> {
        let query = "SELECT 1 FROM deletions WHERE yielding >= ?";
        let has_large = index.has_row(query, [LARGE_DELETION as i64])?;
        self.quota.can_give_back.store(has_large, Relaxed);
        self.quota.exempt.store(index.exempt_bytes()?, Relaxed);
        Ok(())
    }

    /// If the disk lacks `wanted` bytes above its floor, lets go of the user's large deletions outside
    /// repositories, as far as it takes. Returns whether that made room.
    pub fn give_back(&self, wanted: u64) -> bool {
        let lacking = || wanted as i64 - self.above_floor();
        let is_unindexed = || self.journal.backlog().exempt > 0 && self.layout.is_home();
        let failed = *self.quota.none_to_give.lock();
        let has_failed = failed.is_some_and(|at| at.elapsed() < BETWEEN_TRIES);
        let may_have_some =
            self.quota.can_give_back.load(Relaxed) || (!has_failed && is_unindexed());
        if !may_have_some || lacking() <= 0 || self.is_pinned() {
            return false;
        }
        let _alone = self.maintenance.lock();
        let give = || -> Result<bool> {
            // The latest deletions may be the largest, but older ones serve if those cannot be indexed.
            _ = self.drain();
            while lacking() > 0 {
                let condition = format!("yielding >= {LARGE_DELETION}");
                let (index, _) = self.snapshot()?;
                let found = index.deletions(&condition, |_, change| change.yields())?;
                drop(index);
                let can_free: i64 = found.iter().map(|file| file.held as i64).sum();
                // Writing history again takes a while, so it frees enough to last.
                let wanted = (lacking() + self.limits().floor as i64).max(1) as u64;
                if (can_free < lacking() && !self.is_below_floor())
                    || !self.let_go(found, wanted)?
                {
                    *self.quota.none_to_give.lock() = Some(Instant::now());
                    return Ok(false);
                }
            }
            Ok(true)
        };
        crate::sys::cores::at_full_priority(give)
            .inspect_err(|err| tracing::error!(%err, "cannot give space back"))
            .unwrap_or(false)
    }

    /// Past their first day, deletions count against the quota. The large ones, and what programs made and
    /// deleted in passing, go before they can crowd out anything else. The caller holds `maintenance`.
    pub(super) fn evict_deletions(&self, is_enough: &dyn Fn() -> bool) -> Result<()> {
        let quota = self.limits().quota;
        while !is_enough() && self.spare().0 < (quota / 10) as i64 {
            let (index, _) = self.snapshot()?;
            let is_old = format!("last <= {}", sql(index.ago(PROTECTED)?.seq));
            let query = format!("SELECT coalesce(sum(bytes), 0) FROM deletions WHERE {is_old}");
            let all = index.numbers(&query)?[0];
            // Many small ones can crowd out as much as a large one.
            let large = if all > quota / 2 {
                0
            } else {
                (quota / 100).max(LARGE_DELETION)
            };
            let mut found =
                index.deletions(&format!("{is_old} AND bytes >= {large}"), |_, _| true)?;
            found.extend(index.deletions(
                &format!("{is_old} AND bytes < {large} AND yielding > 0"),
                |entry, change| change.yields() && change.meta.btime > entry.time.plus(-HOUR),
            )?);
            drop(index);
            if !self.let_go(found, ((quota / 10) as i64 - self.spare().0).max(1) as u64)? {
                break;
            }
        }
        Ok(())
    }

    /// Drops the bytes of the largest of these, until they add up to `wanted`.
    fn let_go(&self, mut found: Vec<HeldDeletion>, mut wanted: u64) -> Result<bool> {
        found.sort_unstable_by_key(|file| (std::cmp::Reverse(file.held), file.seq));
        // The smallest free next to nothing, and may be the dearest.
        let mut spare = found.iter().map(|file| file.held).sum::<u64>() / 100;
        while let Some(file) = found.pop_if(|file| file.held <= spare) {
            spare -= file.held;
        }
        let mut going = HashSet::new();
        for file in found {
            if wanted == 0 {
                break;
            }
            going.insert(file.seq);
            let freed = Some(file.stored).filter(|&bytes| bytes > 0);
            wanted = wanted.saturating_sub(freed.unwrap_or(file.held));
        }
        if going.is_empty() {
            return Ok(false);
        }
        let produce = |index: &Index, sink: Sink<'_>| {
            index.scan(Seq(0), Seq::END, |mut entry| {
                if going.contains(&entry.seq) {
                    entry.event.lose_bytes(Loss::NoRoom);
                }
                sink(entry)
            })?;
            index.base()
        };
        self.freeing(|| self.rewrite(produce, Sweep::Lazy))?;
        Ok(true)
    }
}

impl Change {
    fn held_bytes(&self) -> u64 {
        let pieces = self.saved.iter().flat_map(|saved| saved.body.pieces());
        self.stored
            .max(pieces.map(|piece| u64::from(piece.len)).sum())
    }

    fn yields(&self) -> bool {
        self.exemption == Some(Exemption::Yielding)
    }
}
