//! For a preview that is shown in one request and confirmed in another.

use std::collections::BTreeMap;

use super::prepared::Prepared;
use super::report::Purpose;
use crate::api::workspace::Workspace;
use crate::error::Result;
use crate::policy::may_be_log;
use crate::rewind::{GivenBytes, Newer, Outstanding, Verb, Versions, Want};
use crate::store::Instant;
use crate::sys::RelPath;

/// The versions that a preview would replace, and when it found them.
#[derive(Debug, Clone)]
pub struct Shown {
    seen: Instant,
    paths: Outstanding,
    inside: Versions,
    outside: Versions,
    git: Versions,
    brought: Brought,
}

/// A digest of what each path gets, where that can change though no version here does: a fork goes on
/// working, or a deleted file is made and deleted again.
type Brought = BTreeMap<RelPath, blake3::Hash>;

fn brought_by(prepared: &Prepared) -> Brought {
    let is_merge = matches!(prepared.report.purpose, Purpose::Merge(_));
    let is_undeletion = matches!(prepared.report.purpose, Purpose::Restore { .. });
    let targets = (prepared.job.goal.targets.iter())
        .filter(|it| is_undeletion || (is_merge && !may_be_log(&it.path)));
    let digest = |want: &Want| {
        let mut hasher = blake3::Hasher::new();
        match want {
            Want::As { from, at } if is_undeletion => hasher
                .update(from.as_bytes())
                .update(&at.seq.0.to_le_bytes()),
            Want::As { from, .. } | Want::Earlier { from, .. } => hasher.update(from.as_bytes()),
            Want::Edited { perm, bytes, .. } => hasher.update(&perm.to_le_bytes()).update(bytes),
            Want::Nothing { .. } => &mut hasher,
            Want::Given { given, .. } => {
                hasher.update(&given.meta.mode.to_le_bytes());
                hasher.update(given.link.as_deref().unwrap_or_default());
                match &given.bytes {
                    GivenBytes::Here(bytes) => hasher.update(bytes),
                    GivenBytes::In(_) => hasher.update(&given.meta.ctime.0.to_le_bytes()),
                    GivenBytes::SharedWith(file) => hasher.update(file.as_bytes()),
                    GivenBytes::AsTheyAre => &mut hasher,
                }
            }
        }
        .finalize()
    };
    targets
        .map(|it| (it.path.clone(), digest(&it.want)))
        .collect()
}

impl Shown {
    pub fn of(prepared: &Prepared) -> Self {
        Self {
            seen: prepared.seen,
            paths: Outstanding::of(&prepared.plan),
            inside: prepared.plan.replaces.clone(),
            outside: prepared.outside.shown.clone(),
            brought: brought_by(prepared),
            git: prepared.replaced_in_git(),
        }
    }

    /// Whether `prepared`, which is the same request planned again, would replace other work. If not,
    /// it is kept from the caches and logs that have been written since, where the preview had none.
    pub fn is_outdated(&self, workspace: &Workspace, prepared: &mut Prepared) -> Result<bool> {
        if brought_by(prepared) != self.brought {
            return Ok(true);
        }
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
        let is_renamed = |verb: &Verb| matches!(verb, Verb::Move { from } if (!self.paths.covers(from) || newer.has_path(from)) && !newer.is_noise(from));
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
