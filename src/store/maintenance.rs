//! `gc`, `purge` and `verify`. They work on snapshots, so they hold up no change and no query.

use super::archive::Archive;
use super::entry::Sink;
use super::reserve::Spender;
use super::rewrite::{Sweep, unchanged};
use super::{Index, Purged, Store, Verdict, purge, remove_index, verify};
use crate::error::Result;
use crate::sys::{RelPath, Timestamp};

impl Store {
    /// Applies the age limits and the quota, and drops all history up to `before` too. With
    /// `drops_skipped`, the history of paths that are now skipped goes as well.
    pub fn collect(&self, before: Option<Timestamp>, drops_skipped: bool) -> Result<()> {
        let _alone = self.maintenance.lock();
        self.freeing(|| self.drop_history(before, drops_skipped))
    }

    /// Gives work that frees room all of the reserve, if the disk is full.
    pub(super) fn freeing<T>(&self, work: impl FnOnce() -> Result<T>) -> Result<T> {
        let mut reserve = Spender::of_all(&self.layout);
        while self.is_below_floor() && reserve.spend() {}
        let done = work();
        self.refill_reserve();
        self.forget_allowance();
        done
    }

    fn drop_history(&self, before: Option<Timestamp>, drops_skipped: bool) -> Result<()> {
        self.drain_discarding(before)?;
        let instant = |time| self.read(|index| index.instant_at(time));
        let before = before.map_or(Ok(None), instant)?;
        self.expire(before.unwrap_or_default(), drops_skipped)?;
        let is_enough = || self.spare().0 >= 0;
        self.evict_regenerable_bytes(&is_enough)?;
        self.evict_deletions(&is_enough)?;
        self.shed_baseline(&is_enough)?;
        if !is_enough() {
            self.evict_history(&is_enough)?;
        }
        _ = std::fs::write(self.layout.file("collected"), "");
        *self.trouble.lock() = None;
        self.layout.forget_refusals();
        Ok(())
    }

    /// `paths` are in the workspace; `outside` are relative to `/`.
    pub fn purge(&self, paths: &[RelPath], outside: &[RelPath]) -> Result<Purged> {
        let _alone = self.maintenance.lock();
        let mut purged = Purged::default();
        self.freeing(|| {
            self.drain()?;
            let erase = |index: &Index, sink: Sink<'_>| {
                let (base, files) = purge::run(index, paths, outside, sink, &mut purged)?;
                self.purge_baseline(paths, files).map(|()| base)
            };
            self.rewrite(erase, Sweep::Thorough)
        })?;
        Ok(purged)
    }

    /// With `repair`, rebuilds whichever of ledger and index is damaged from the other.
    pub fn verify(&self, repair: bool) -> Result<Verdict> {
        let _alone = repair.then(|| self.maintenance.lock());
        // A damaged index can be what stops the indexer, and must still be reported.
        let drained = self.drain();
        let verdict = self.check()?;
        if !verdict.index_damaged {
            drained?;
        }
        if !repair || verdict.problems.is_empty() {
            return Ok(verdict);
        }
        if verdict.ledger_damaged && !verdict.index_damaged {
            self.rewrite(unchanged, Sweep::Lazy)?;
        }
        // A blob also seems damaged when the index has its place wrong, so only a second look tells what is lost.
        self.rebuild_index()?;
        self.drain()?;
        if verdict
            .problems
            .iter()
            .any(|it| it.part == verify::Part::Baseline)
        {
            self.repair_baseline()?;
        }
        let after = self.check()?;
        if after.ledger_damaged {
            self.rewrite(unchanged, Sweep::Lazy)?;
        }
        Ok(verdict.with_losses_of(after))
    }

    fn check(&self) -> Result<Verdict> {
        loop {
            let subject = self.with_archive(verify::CheckedStore::of)?;
            let verdict = subject.verify()?;
            // A purge honours no lease, so what seems missing may only have moved.
            if verdict.problems.is_empty()
                || self.with_archive(|archive| Ok(archive.generation.number))? == subject.generation
            {
                return Ok(verdict);
            }
        }
    }

    /// Makes the index again from the ledger and the packs.
    fn rebuild_index(&self) -> Result<()> {
        let mut slot = self.archive.lock();
        *slot = None;
        remove_index(&self.layout)?;
        *slot = Some(Archive::open(&self.layout)?);
        Ok(())
    }
}
