//! For a preview that is shown in one request and confirmed in another.

use super::prepared::Prepared;
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::rewind::{Newer, Versions};
use crate::store::Instant;

/// The versions that a preview would replace, and when it found them.
#[derive(Debug, Clone)]
pub struct Shown {
    seen: Instant,
    inside: Versions,
    outside: Versions,
}

impl Shown {
    pub fn of(prepared: &Prepared) -> Self {
        Self {
            seen: prepared.seen,
            inside: prepared.plan.replaces.clone(),
            outside: prepared.outside.shown.clone(),
        }
    }

    /// Whether `prepared`, which is the same request planned again, would replace anything else.
    pub fn is_outdated(&self, workspace: &Workspace, prepared: &Prepared) -> Result<bool> {
        let history = workspace.acting().snapshot()?;
        let newer = Newer::since(&history, self.seen, None, &Default::default())?;
        let inside = newer.unshown(&prepared.plan.replaces, &self.inside);
        let mut outside = prepared.outside.shown.beyond(&self.outside);
        Ok(!inside.is_empty() || outside.next().is_some())
    }
}
