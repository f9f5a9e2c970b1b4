//! For a preview that is shown in one request and confirmed in another.

use super::prepared::Prepared;
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::rewind::{Newer, Outstanding, Verb, Versions};
use crate::store::Instant;

/// The versions that a preview would replace, and when it found them.
#[derive(Debug, Clone)]
pub struct Shown {
    seen: Instant,
    paths: Outstanding,
    inside: Versions,
    outside: Versions,
    git: Versions,
}

impl Shown {
    pub fn of(prepared: &Prepared) -> Self {
        Self {
            seen: prepared.seen,
            paths: Outstanding::of(&prepared.plan),
            inside: prepared.plan.replaces.clone(),
            outside: prepared.outside.shown.clone(),
            git: prepared.replaced_in_git(),
        }
    }

    /// Whether `prepared`, which is the same request planned again, would replace other work. If not,
    /// it is kept from the caches and logs that have been written since, where the preview had none.
    pub fn is_outdated(&self, workspace: &Workspace, prepared: &mut Prepared) -> Result<bool> {
        let history = workspace.acting().snapshot()?;
        let newer = Newer::since(&history, self.seen, None, &Default::default())?;
        let inside = newer.unshown(&prepared.plan.replaces, &self.inside);
        let git = prepared.replaced_in_git();
        let outside = prepared
            .outside
            .shown
            .beyond(&self.outside)
            .chain(git.beyond(&self.git))
            .next();
        // What is only moved is not replaced, but it has been renamed since if it comes from elsewhere.
        let is_renamed = |verb: &Verb| matches!(verb, Verb::Move { from } if !self.paths.covers(from) && !newer.is_noise(from));
        if !inside.is_empty() || outside.is_some() || prepared.plan.summary.values().any(is_renamed)
        {
            return Ok(true);
        }
        // The commit spares what was written after `seen`, unless the summary has its path.
        let plan = &mut prepared.plan;
        for (path, _) in plan.replaces.beyond(&self.inside) {
            if !self.paths.covers(path) {
                plan.summary.remove(path);
                prepared.seen = self.seen;
            }
        }
        Ok(false)
    }
}
