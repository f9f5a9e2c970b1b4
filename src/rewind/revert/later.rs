//! What has been done to a file since the step that is being taken back.

use std::cell::{Cell, RefCell};
use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use crate::error::Result;
use crate::history::{FileText, History};
use crate::lines::merge::{OnConflict, Overlap, merge_text};
use crate::store::{Instant, Seq, Step, StepId};
use crate::sys::RelPath;
use crate::tree::Split;

/// Of versions beyond this many bytes, the older ones are left out. Lines are then followed over them in one go.
const MOST_KEPT: usize = 256 << 20;

/// Beyond this many versions, those between two steps that are both taken back are left out.
const MANY: usize = 64;

/// Once a revert has followed lines through this many versions in all, it follows those of each
/// further step through the `NEAREST` only. Otherwise its time would grow with the square of the steps.
const MOST_FOLLOWED: usize = 4_000;
const NEAREST: usize = 2;

type Version = (Option<StepId>, Arc<Vec<u8>>);

#[derive(Default)]
pub struct LaterVersions {
    /// Each with the step that made it, oldest first.
    versions: Vec<Version>,
    lacks_latest: bool,
}

/// How far a revert has gone back through the files that have many versions. It takes steps back
/// newest first, so it can go on from there.
#[derive(Default)]
pub struct Walks {
    by_file: RefCell<HashMap<RelPath, Walk>>,
    followed: Cell<usize>,
}

struct Walk {
    /// Newest first.
    versions: Vec<Version>,
    bytes: usize,
    reached: Seq,
    /// The file before the last of them.
    oldest: FileText,
}

impl Walks {
    /// As `LaterVersions::of`, for a revert of the `rejected` steps.
    pub fn later(
        &self,
        history: &History,
        path: &RelPath,
        [since, present]: [Instant; 2],
        rejected: &BTreeSet<StepId>,
    ) -> Result<LaterVersions> {
        let mut walks = self.by_file.borrow_mut();
        let mut walk = match walks.remove(path).filter(|it| it.reached >= since.seq) {
            Some(walk) => walk,
            None => match history.file_text(path, present).split()? {
                Ok(oldest) => Walk {
                    versions: Vec::new(),
                    bytes: 0,
                    reached: present.seq,
                    oldest,
                },
                Err(_) => return Ok(LaterVersions::default()),
            },
        };
        let is_rejected = |step: Option<StepId>| step.is_some_and(|it| rejected.contains(&it));
        history.revisions(walk.oldest.clone(), since.seq, |revision| {
            let newer = walk.versions.last().filter(|_| walk.versions.len() > MANY);
            if !newer.is_some_and(|newer| is_rejected(newer.0) && is_rejected(revision.step)) {
                walk.bytes += revision.after.text.len();
                let text = (walk.bytes <= MOST_KEPT).then_some(revision.after.text);
                (walk.versions).push((revision.step, text.unwrap_or_default()));
            }
            walk.oldest = revision.before;
            true
        })?;
        walk.reached = since.seq;
        let lacks_latest = walk.versions.len() > MANY && self.followed.get() > MOST_FOLLOWED;
        let count = if lacks_latest {
            NEAREST
        } else {
            walk.versions.len()
        };
        self.followed.set(self.followed.get() + count);
        let versions = walk.versions.iter().rev().take(count).cloned().collect();
        let others: usize = walks.values().map(|it| it.bytes).sum();
        // There is no going on from a version that is lost.
        let is_known = walk.versions.last().is_some_and(|it| it.0.is_some());
        if is_known && walk.versions.len() > MANY && others + walk.bytes <= MOST_KEPT {
            walks.insert(path.clone(), walk);
        }
        Ok(LaterVersions {
            versions,
            lacks_latest,
        })
    }
}

impl LaterVersions {
    /// Those of the file that is at `path` in the `present`.
    pub fn of(history: &History, path: &RelPath, [since, present]: [Instant; 2]) -> Result<Self> {
        Walks::default().later(history, path, [since, present], &BTreeSet::new())
    }

    /// Leaves out those before the first that has the change from `before` to `after`, which was made
    /// elsewhere. Returns whether there is one.
    pub fn start_at_arrival(&mut self, [before, after]: [&[u8]; 2]) -> bool {
        let arrival = self.versions.iter().position(|(_, text)| {
            let without = merge_text([after, text, before], &[], OnConflict::Stop, "");
            without.overlaps.is_empty() && without.text != **text
        });
        arrival
            .inspect(|&at| drop(self.versions.drain(..at)))
            .is_some()
    }

    pub fn texts(&self) -> Vec<Arc<Vec<u8>>> {
        self.versions.iter().map(|(_, text)| text.clone()).collect()
    }

    /// The steps that made the `overlaps`, or if that is not known, all. The `rejected` ones are left out.
    pub fn steps(
        &self,
        history: &History,
        overlaps: &[Overlap],
        rejected: &BTreeSet<StepId>,
    ) -> Result<Vec<Step>> {
        let kept = |versions: &mut dyn Iterator<Item = usize>| {
            let steps = versions.filter_map(|at| self.versions.get(at)?.0);
            BTreeSet::from_iter(steps.filter(|step| !rejected.contains(step)))
        };
        let mut ids = kept(&mut overlaps.iter().flat_map(|it| it.changed_in.iter().copied()));
        if ids.is_empty() && !self.lacks_latest {
            ids = kept(&mut (0..self.versions.len()));
        }
        let spans = ids
            .into_iter()
            .filter_map(|id| history.index.step(id).transpose());
        spans.map(|span| Ok(span?.step)).collect()
    }
}
