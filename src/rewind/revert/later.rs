//! What has been done to a file since the step that is being taken back.

use std::collections::BTreeSet;
use std::sync::Arc;

use crate::error::Result;
use crate::history::History;
use crate::lines::merge::{OnConflict, Overlap, merge_text};
use crate::store::{Instant, Step, StepId};
use crate::sys::RelPath;
use crate::tree::Split;

/// Of versions beyond this many bytes, the older ones are left out. Lines are then followed over them in one go.
const MOST_KEPT: usize = 256 << 20;

/// Each version with the step that made it, oldest first.
#[derive(Default)]
pub struct LaterVersions(Vec<(Option<StepId>, Arc<Vec<u8>>)>);

impl LaterVersions {
    /// Those of the file that is at `path` in the `present`.
    pub fn of(history: &History, path: &RelPath, [since, present]: [Instant; 2]) -> Result<Self> {
        let (mut all, mut kept) = (Vec::new(), 0);
        if let Ok(file) = history.file_text(path, present).split()? {
            history.revisions(file, since.seq, |revision| {
                kept += revision.after.text.len();
                all.push((
                    revision.step,
                    if kept <= MOST_KEPT {
                        revision.after.text
                    } else {
                        Arc::default()
                    },
                ));
                true
            })?;
        }
        all.reverse();
        Ok(Self(all))
    }

    /// Leaves out those before the first that has the change from `before` to `after`, which was made
    /// elsewhere. Returns whether there is one.
    pub fn start_at_arrival(&mut self, [before, after]: [&[u8]; 2]) -> bool {
        let arrival = self.0.iter().position(|(_, text)| {
            let without = merge_text([after, text, before], &[], OnConflict::Stop, "");
            without.overlaps.is_empty() && without.text != **text
        });
        arrival.inspect(|&at| drop(self.0.drain(..at))).is_some()
    }

    pub fn texts(&self) -> Vec<Arc<Vec<u8>>> {
        self.0.iter().map(|(_, text)| text.clone()).collect()
    }

    /// The steps that made the `overlaps`, or if that is not known, all. The `rejected` ones are left out.
    pub fn steps(
        &self,
        history: &History,
        overlaps: &[Overlap],
        rejected: &[StepId],
    ) -> Result<Vec<Step>> {
        let kept = |versions: &mut dyn Iterator<Item = usize>| {
            let steps = versions.filter_map(|at| self.0.get(at)?.0);
            BTreeSet::from_iter(steps.filter(|step| !rejected.contains(step)))
        };
        let mut ids = kept(&mut overlaps.iter().flat_map(|it| it.changed_in.iter().copied()));
        if ids.is_empty() {
            ids = kept(&mut (0..self.0.len()));
        }
        let spans = ids
            .into_iter()
            .filter_map(|id| history.index.step(id).transpose());
        spans.map(|span| Ok(span?.step)).collect()
    }
}
