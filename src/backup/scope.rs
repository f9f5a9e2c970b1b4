//! Which paths of a workspace go into a snapshot.

use std::path::Path;

use crate::error::{Context, Result};
use crate::policy::{Action, Rules};
use crate::store::Layout;
use crate::sys::{RelPath, mount};

/// The rules that decide it, as they pass between processes.
pub type Patterns = Vec<(Action, String)>;

/// A home holds the stores of the projects that were covered before it, with their backups' passwords.
pub const STORES_IN_HOME: &str = "/.local/state/overlayctl/";

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum PathScope {
    Included,
    Regenerable,
    Skipped,
}

pub struct BackupScope {
    rules: Rules,
    /// Where other file systems lie over the workspace. Even a look at one could hang.
    mounts: Vec<RelPath>,
}

pub fn patterns(rules: &Rules) -> Patterns {
    let counts = |action| matches!(action, Action::Skip | Action::Keep | Action::Regenerable);
    let rules = rules.all.iter().filter(|rule| counts(rule.action));
    rules
        .map(|rule| (rule.action, rule.pattern.clone()))
        .collect()
}

impl BackupScope {
    pub fn new(patterns: &Patterns, layout: &Layout) -> Result<Self> {
        let own = layout.is_home().then_some((Action::Skip, STORES_IN_HOME));
        let patterns = patterns.iter().map(|(action, text)| (*action, &**text));
        let rules = Rules::new(patterns.chain(own)).map_err(std::io::Error::other);
        Ok(Self {
            rules: rules.context("cannot use the rules")?,
            mounts: other_mounts(layout).context("cannot list the mounts")?,
        })
    }

    /// `tagged` is the depth of the outermost directory on the path that calls itself a cache.
    pub fn of(&self, path: &RelPath, is_dir: bool, tagged: Option<u32>) -> PathScope {
        match self.rules.treatment(path, is_dir, tagged).0 {
            _ if path.is_root() => PathScope::Included,
            None => PathScope::Skipped,
            Some(class) if class.is_regenerable() => PathScope::Regenerable,
            Some(_) => PathScope::Included,
        }
    }

    /// Whether anything in the directory may be included.
    pub fn enters(&self, dir: &RelPath, tagged: Option<u32>) -> bool {
        match self.of(dir, true, tagged) {
            PathScope::Regenerable => self.rules.may_match_within(Action::Keep, dir),
            scope => scope == PathScope::Included,
        }
    }

    /// The names in `dir` at which another file system is mounted.
    pub fn mounts_in(&self, dir: &RelPath) -> Vec<&std::ffi::OsStr> {
        let inside = self.mounts.iter().filter(|it| it.parent() == *dir);
        inside.map(RelPath::name).collect()
    }
}

/// A project's inner disks lie beneath its cover, and are a part of it. A home's do not.
fn other_mounts(layout: &Layout) -> std::io::Result<Vec<RelPath>> {
    let (table, is_home) = (mount::table("thread-self")?, layout.is_home());
    let cover = table
        .iter()
        .find(|it| it.is_rewindfs && it.source == layout.dir && it.root == Path::new("/"));
    let root = layout.identity().map(|identity| identity.path);
    let Some(top) = cover.map(|cover| &cover.point).or(root.as_ref()) else {
        return Ok(Vec::new());
    };
    let others = table.iter().filter(|it| {
        it.lies_below(top) && cover.map_or(is_home || it.is_fuse(), |cover| it.parent == cover.id)
    });
    let inside = others.filter_map(|it| RelPath::from_path(it.point.strip_prefix(top).ok()?));
    Ok(inside.collect())
}
