//! Ways through the index that history takes again and again.

use std::ffi::{OsStr, OsString};
use std::ops::ControlFlow;

use crate::error::Result;
use crate::store::{Change, Entry, Index, PathId, Seq};
use crate::sys::Ino;
use crate::tree::Stay;

impl Index {
    /// The first answer that `each` gives to a change of this inode number after `after`.
    pub fn find_change<T>(
        &self,
        ino: Ino,
        after: Seq,
        mut each: impl FnMut(&Entry, &Change) -> Option<T>,
    ) -> Result<Option<T>> {
        let mut found = None;
        self.of_inode(ino, after, |entry| {
            found = entry.change().and_then(|change| each(&entry, change));
            Ok(match found {
                Some(_) => ControlFlow::Break(()),
                None => ControlFlow::Continue(()),
            })
        })?;
        Ok(found)
    }

    /// Whether one of those, up to `before`, `counts`.
    pub fn has_change(
        &self,
        ino: Ino,
        (after, before): (Seq, Seq),
        counts: impl Fn(&Entry, &Change) -> bool,
    ) -> Result<bool> {
        let verdict = |entry: &Entry, change: &Change| {
            (entry.seq >= before || counts(entry, change)).then_some(entry.seq < before)
        };
        Ok(self.find_change(ino, after, verdict)? == Some(true))
    }

    /// The first entry at a path, between two positions, whose change `counts`.
    pub(super) fn find_at(
        &self,
        path: Option<PathId>,
        (mut after, before): (Seq, Seq),
        mut counts: impl FnMut(Seq, &Change) -> Result<bool>,
    ) -> Result<Option<Entry>> {
        while let Some(entry) = path.map_or(Ok(None), |id| self.first_at_path(id, after, before))? {
            if matches!(entry.change(), Some(change) if counts(entry.seq, change)?) {
                return Ok(Some(entry));
            }
            after = entry.seq;
        }
        Ok(None)
    }

    /// The same for a name in a directory, wherever that has been.
    pub(super) fn find_named(
        &self,
        stays: &[Stay],
        name: &OsStr,
        mut counts: impl FnMut(&Stay, Seq, &Change) -> Result<bool>,
    ) -> Result<Option<Entry>> {
        for stay in stays {
            let counts = |seq, change: &Change| counts(stay, seq, change);
            let during = (stay.after, stay.before);
            if let Some(entry) = self.find_at(self.id_in(stay, name)?, during, counts)? {
                return Ok(Some(entry));
            }
        }
        Ok(None)
    }

    pub(super) fn id_in(&self, stay: &Stay, name: &OsStr) -> Result<Option<PathId>> {
        stay.id.map_or(Ok(None), |dir| self.child_id(dir, name))
    }

    /// The names with an entry at or below them since the stay began.
    pub(super) fn touched_in(&self, stay: &Stay) -> Result<Vec<(OsString, PathId)>> {
        stay.id
            .map_or(Ok(Vec::new()), |dir| self.touched_children(dir, stay.after))
    }
}
