//! For a preview that is shown now and confirmed in another request: whether it still holds.

use std::collections::BTreeSet;

use super::prepared::Prepared;
use super::report::Purpose;
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::history::{History, Ignores, Selection};
use crate::rewind::review::touching;
use crate::rewind::undo::is_incidental;
use crate::store::Seq;
use crate::sys::RelPath;

/// Stands for what a preview showed, and for when it did.
#[derive(Debug, Clone, PartialEq, Eq)]
pub struct Stamp {
    seen: u64,
    digest: String,
}

impl std::fmt::Display for Stamp {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "{}-{}", self.seen, self.digest)
    }
}

impl Stamp {
    pub fn parse(text: &str) -> Option<Self> {
        let (seen, digest) = text.split_once('-')?;
        Some(Self {
            seen: seen.parse().ok()?,
            digest: digest.into(),
        })
    }
}

/// A dev server's logs and caches, and git's index, change all the time. They are left to `is_incidental`.
fn stamp_in(history: &History, prepared: &Prepared) -> Stamp {
    let (ignores, report) = (Ignores::new(history, History::NOW), &prepared.report);
    let is_noise = |path: &RelPath| {
        path.in_git_dir()
            || path
                .ancestors()
                .any(|above| ignores.covers(&above, above != *path))
    };
    let paths: Vec<_> = prepared
        .plan
        .summary
        .iter()
        .filter(|(path, _)| !is_noise(path))
        .collect();
    let conflicts = if let Purpose::Revert { conflicts, .. } = &report.purpose {
        &conflicts[..]
    } else {
        &[]
    };
    let shown = format!(
        "{paths:?} {conflicts:?} {:?} {:?} {:?}",
        report.unrestored, report.outside, report.lost_commits
    );
    Stamp {
        seen: prepared.seen.seq.0,
        digest: blake3::hash(shown.as_bytes()).to_hex()[..32].into(),
    }
}

pub fn stamp(workspace: &Workspace, prepared: &Prepared) -> Result<Stamp> {
    Ok(stamp_in(&workspace.snapshot()?, prepared))
}

/// Whether `prepared` would do something else than the preview with that stamp showed, or to newer work.
pub fn is_stale(workspace: &Workspace, prepared: &Prepared, shown: &Stamp) -> Result<bool> {
    let (history, seen) = (workspace.snapshot()?, Seq(shown.seen));
    let planned: BTreeSet<&RelPath> = prepared.plan.summary.keys().collect();
    let since = history
        .steps_in(&Selection::default(), seen)
        .collect::<Result<Vec<_>>>()?;
    for span in touching(&history, since, seen, |path| planned.contains(path))? {
        if !is_incidental(&history, span.step.id)? {
            return Ok(true);
        }
    }
    Ok(stamp_in(&history, prepared).digest != shown.digest)
}
