//! Makes the items exactly the tree of a pass's instant, although programs changed it while it was read.
//!
//! Their records say what those paths were, so they are read again. That reads the live tree too, so
//! each correction notes what it has read, and the next one corrects that.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::changed::{ChangedPaths, PathChanges};
use super::error::BaselineError;
use super::pass::{Pass, Reads};
use crate::error::Result;
use crate::store::Seq;
use crate::store::baseline::ItemEdit;
use crate::sys::RelPath;

const MOST_CORRECTIONS: usize = 30;

impl Pass<'_, '_> {
    pub fn make_exact(&mut self) -> Result<()> {
        self.fill(None)?;
        let mut seen = self.renew_history()?;
        let mut marks =
            ChangedPaths::between(self.input.store(), &self.history, self.at.seq, seen)?;
        for _ in 0..MOST_CORRECTIONS {
            self.reads = Some(Reads::default());
            self.refresh(&marks, false)?;
            self.commit()?;
            self.fill(None)?;
            let reads = self.reads.take().unwrap_or_default();
            if reads.lookups.0.is_empty()
                && !reads
                    .visits
                    .values()
                    .any(|it| it.is_listed || it.has_missed)
            {
                return Ok(());
            }
            let latest = self.renew_history()?;
            let changed = ChangedPaths::between(self.input.store(), &self.history, seen, latest)?;
            marks = self.plan_correction(reads, &changed, seen)?;
            seen = latest;
        }
        Err(BaselineError::Restless.into())
    }

    fn renew_history(&mut self) -> Result<Seq> {
        (self.history, self.later) = (Arc::new(self.input.history()?), None);
        Ok(self.history.latest()?.seq)
    }

    /// Makes each directory due again that moved away from its reader. Returns those of the paths
    /// that have `changed` since `seen` which were read, by their names at the instant.
    fn plan_correction(
        &mut self,
        reads: Reads,
        changed: &ChangedPaths,
        seen: Seq,
    ) -> Result<ChangedPaths> {
        let (mut marks, mut emptied) = (ChangedPaths::default(), BTreeSet::new());
        let mut listed_as: BTreeMap<RelPath, Vec<RelPath>> = BTreeMap::new();
        for (dir, visit) in reads.visits {
            if dir.ancestors().any(|above| emptied.contains(&above)) {
                continue;
            }
            let mut stays = self.history.trail(&dir, self.at.seq)?.stays;
            stays.retain(|stay| stay.before > seen);
            if visit.has_missed && stays.iter().any(|stay| stay.before != Seq::END) {
                self.push(ItemEdit::Remove(dir.clone()))?;
                self.put(&dir, visit.item, true)?;
                emptied.insert(dir);
            } else if visit.is_listed {
                // The other names of a linked file are marked as the items have them.
                for name in stays.into_iter().map(|stay| stay.path).chain([dir.clone()]) {
                    listed_as.entry(name).or_default().push(dir.clone());
                }
            }
        }
        for (path, PathChanges { is_deep, .. }) in
            changed.0.iter().filter(|(path, _)| !path.is_root())
        {
            for dir in listed_as.get(&path.parent()).into_iter().flatten() {
                marks.0.entry(dir.join(path.name())).or_default().is_deep |= is_deep;
            }
        }
        for (path, mark) in reads.lookups.0 {
            if self.history.has_record_at(&path, self.at.seq)? {
                marks.0.entry(path).or_default().is_deep |= mark.is_deep;
            }
        }
        self.commit()?;
        Ok(marks)
    }
}
