//! What goes when history is too old or takes too much room, and in which order.

use std::time::{Duration, SystemTime};

use super::archive::Archive;
use super::days::DAY;
use super::layout::remove_if_present;
use super::policy::PROTECTED;
use super::prune::{Cutoffs, Prune, Skipped};
use super::rewrite::Sweep;
use super::{HeldId, Instant, Policy, Seq, Store};
use crate::error::{Context, Result};
use crate::sys::Timestamp;

const HOUR: Duration = Duration::from_secs(3600);

impl Cutoffs {
    fn start_of(&mut self, kept: bool) -> &mut Instant {
        if kept {
            &mut self.keep_start
        } else {
            &mut self.start
        }
    }
}

impl Archive {
    /// Deletes regenerable bytes, least recently used first, while `goes` says so.
    fn drop_regenerable(&mut self, mut goes: impl FnMut(SystemTime) -> bool) -> Result<()> {
        let index = &self.generation.index;
        self.packs.sync(index)?;
        index.commit()?;
        let mut paths = Vec::new();
        for (pack, _) in index.packs()? {
            paths.extend(
                pack.is_regenerable()
                    .then(|| (pack.path(&self.layout), Some(pack))),
            );
        }
        for id in index.numbers("SELECT id FROM loose WHERE regenerable")? {
            paths.push((self.layout.held_file(HeldId(id)), None));
        }
        let mut files: Vec<_> = paths
            .into_iter()
            .filter_map(|(path, pack)| Some((path.metadata().ok()?.modified().ok()?, path, pack)))
            .collect();
        files.sort();
        let mut gone = Vec::new();
        for (_, path, pack) in files.into_iter().take_while(|(used, ..)| goes(*used)) {
            remove_if_present(&path).context("cannot delete expired history")?;
            gone.extend(pack);
        }
        self.packs.delete(index, &gone)?;
        index.rest()
    }
}

/// The caller of each of these holds `maintenance`.
impl Store {
    fn ago(&self, age: Duration) -> Result<Instant> {
        self.read(|index| index.ago(age))
    }

    /// With `drops_skipped`, the history of paths that are now skipped goes too.
    fn prune(&self, cutoffs: Cutoffs, drops_skipped: bool) -> Result<()> {
        self.rewrite(self.pruner(cutoffs, drops_skipped), Sweep::Lazy)
    }

    /// What feeds a sink with the entries that stay.
    pub(super) fn pruner(
        &self,
        cutoffs: Cutoffs,
        drops_skipped: bool,
    ) -> impl Fn(&super::Index, super::Sink<'_>) -> Result<super::Base> {
        let policy: Policy = self.policy.read().clone();
        move |index, sink| {
            let is_skipped = policy.is_skipped.as_deref().filter(|_| drops_skipped);
            let skipped = is_skipped.map(|test| Skipped::find(index, test));
            Prune {
                cutoffs,
                is_kept: &*policy.is_kept,
                skipped: skipped.transpose()?,
                lasting: Default::default(),
            }
            .run(index, sink)
        }
    }

    /// Where the age limits cut history, or else `before`, and since when regenerable bytes must have been used.
    pub(super) fn age_limits(&self, before: Instant) -> Result<(Cutoffs, SystemTime)> {
        let limits = self.limits();
        let regenerable = self.ago(limits.regenerable_for)?;
        let used = regenerable
            .time
            .min(Timestamp::now().minus(limits.regenerable_for));
        let cutoffs = Cutoffs {
            start: self.ago(limits.retain_for)?.max(before),
            keep_start: self
                .ago(limits.keep_for.max(limits.retain_for))?
                .max(before),
            regenerable_up_to: regenerable.seq,
            thin_up_to: self.ago(limits.thin_after)?.seq,
        };
        let used = SystemTime::UNIX_EPOCH + Duration::from_nanos(used.0.max(0) as u64);
        Ok((cutoffs, used))
    }

    /// Applies the age limits, and drops everything up to `before` too.
    pub(super) fn expire(&self, before: Instant, drops_skipped: bool) -> Result<()> {
        let (cutoffs, oldest) = self.age_limits(before)?;
        self.with_archive(|archive| archive.drop_regenerable(|used| used < oldest))?;
        self.prune(cutoffs, drops_skipped)
    }

    /// This one needs no lock but the archive's.
    pub(super) fn evict_regenerable_bytes(&self, is_enough: &dyn Fn() -> bool) -> Result<()> {
        self.delete_retired(false)?;
        self.with_archive(|archive| archive.drop_regenerable(|_| !is_enough()))
    }

    /// Gives up history, the least precious first, until `is_enough`.
    pub(super) fn evict_history(&self, is_enough: &dyn Fn() -> bool) -> Result<()> {
        let (protected, base) = (self.ago(PROTECTED)?, self.read(super::Index::base)?);
        let mut prune = Cutoffs {
            start: base.start,
            keep_start: base.keep_start,
            regenerable_up_to: Seq::END,
            thin_up_to: protected.seq,
        };
        self.prune(prune, true)?;
        // Halving the age each time gives up little more than is needed, in few passes.
        for kept_too in [false, true] {
            let mut age = DAY * (self.read(super::Index::days)?.len() as u32 + 1);
            loop {
                let oldest = *prune.start_of(kept_too);
                if is_enough() || oldest.seq >= protected.seq {
                    break;
                }
                age /= 2;
                let next = if age > PROTECTED + HOUR {
                    self.ago(age)?.min(protected)
                } else {
                    protected
                };
                if next <= oldest {
                    continue;
                }
                *prune.start_of(kept_too) = next;
                self.prune(prune, false)?;
            }
        }
        Ok(())
    }
}
