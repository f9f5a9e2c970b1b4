//! What goes when history is too old or takes too much room, and in which order.

use std::time::{Duration, SystemTime};

use super::archive::Archive;
use super::layout::remove_if_present;
use super::prune::Prune;
use super::rewrite::Sweep;
use super::{HeldId, Instant, Seq};
use crate::error::{Context, Result};
use crate::sys::{RelPath, Timestamp};

/// This much of history never makes room, unless it is regenerable.
pub const PROTECTED: Duration = Duration::from_secs(86_400);
const HOUR: Duration = Duration::from_secs(3600);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub struct Limits {
    pub quota: u64,
    /// The free space that saving must leave on the store's disk.
    pub floor: u64,
    pub regenerable_for: Duration,
    pub thin_after: Duration,
    pub retain_for: Duration,
    pub keep_for: Duration,
}

pub type IsKept<'a> = &'a dyn Fn(&RelPath) -> bool;

impl Archive {
    fn ago(&self, age: Duration) -> Result<Instant> {
        Ok(self.volume.index.instant_at(Timestamp::now().minus(age))?.unwrap_or_default())
    }

    fn prune(&mut self, prune: &Prune<'_>) -> Result<()> {
        self.rewrite(|index, sink| prune.run(index, sink), Sweep::Thrifty)
    }

    /// Applies the age limits, and drops everything up to `before` too.
    pub fn collect(&mut self, limits: &Limits, before: Option<Instant>, is_kept: IsKept<'_>) -> Result<()> {
        let cutoff = SystemTime::now() - limits.regenerable_for;
        self.drop_regenerable(|used| used < cutoff)?;
        let before = before.unwrap_or_default();
        self.prune(&Prune {
            start: self.ago(limits.retain_for)?.max(before),
            keep_start: self.ago(limits.keep_for.max(limits.retain_for))?.max(before),
            regenerable_up_to: self.ago(limits.regenerable_for)?.seq,
            thin_up_to: self.ago(limits.thin_after)?.seq,
            is_kept,
        })
    }

    /// Deletes regenerable bytes, least recently used first, while `goes` says so.
    fn drop_regenerable(&mut self, mut goes: impl FnMut(SystemTime) -> bool) -> Result<()> {
        let index = &self.volume.index;
        self.packs.sync(index)?;
        index.commit()?;
        let packs = index
            .packs()?
            .into_iter()
            .filter(|(pack, _)| pack.is_regenerable())
            .map(|(pack, _)| (pack.path(&self.layout), Some(pack)));
        let loose = index
            .numbers("SELECT id FROM loose WHERE regenerable")?
            .into_iter()
            .map(|id| (self.layout.held_file(HeldId(id)), None));
        let mut files: Vec<_> = packs
            .chain(loose)
            .filter_map(|(path, pack)| Some((path.metadata().ok()?.modified().ok()?, path, pack)))
            .collect();
        files.sort();
        let mut gone = Vec::new();
        for (_, path, pack) in files.into_iter().take_while(|(used, ..)| goes(*used)) {
            remove_if_present(&path).context("cannot delete expired history")?;
            gone.extend(pack);
        }
        self.packs.delete(index, &gone)
    }

    /// Gives up history, the least precious first, until `is_enough`. Without `may_rewrite`, only
    /// does what is quick. Returns whether it rewrote the ledger.
    pub fn make_room(&mut self, is_enough: &dyn Fn() -> bool, may_rewrite: bool, is_kept: IsKept<'_>) -> Result<bool> {
        self.drop_regenerable(|_| !is_enough())?;
        self.volume.index.rest()?;
        if is_enough() || !may_rewrite {
            return Ok(false);
        }
        let protected = self.ago(PROTECTED)?;
        let base = self.volume.index.base()?;
        let mut prune = Prune {
            start: base.start,
            keep_start: base.keep_start,
            regenerable_up_to: Seq::END,
            thin_up_to: protected.seq,
            is_kept,
        };
        self.prune(&prune)?;
        // Halving the age each time gives up little more than is needed, in few passes.
        for kept_too in [false, true] {
            loop {
                let oldest = if kept_too { prune.keep_start } else { prune.start };
                if is_enough() || oldest.seq >= protected.seq {
                    break;
                }
                let age = Duration::from_nanos(Timestamp::now().0.saturating_sub(oldest.time.0).max(0) as u64);
                let next = if age / 2 > PROTECTED + HOUR { self.ago(age / 2)? } else { protected };
                let next = if next > oldest { next.min(protected) } else { protected };
                *(if kept_too { &mut prune.keep_start } else { &mut prune.start }) = next;
                self.prune(&prune)?;
            }
        }
        Ok(true)
    }
}
