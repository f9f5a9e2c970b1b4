//! Path rules in gitignore syntax, and what counts as regenerable.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::sync::atomic::{AtomicI64, AtomicU64, Ordering::Relaxed};

use ignore::Match;
use ignore::gitignore::{Gitignore, GitignoreBuilder};
use parking_lot::RwLock;
use serde::{Deserialize, Serialize};

use crate::store::Class;
use crate::sys::{RelPath, Timestamp};

/// Directories that tools fill, and can fill again. Names that people also use for their own
/// work, such as `build` and `dist`, are left out.
const REGENERABLE: &[&str] = &[
    ".gradle",
    ".mypy_cache",
    ".next",
    ".nox",
    ".nuxt",
    ".parcel-cache",
    ".pytest_cache",
    ".ruff_cache",
    ".svelte-kit",
    ".tox",
    ".turbo",
    ".venv",
    ".zig-cache",
    "__pycache__",
    "node_modules",
];

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Action {
    /// Capture nothing, and let no rewind touch it
    Skip,
    /// Expire its history last
    Keep,
    /// Refuse an agent's changes
    Protect,
    /// Expire its history first, because a tool can make it again
    Regenerable,
    /// With `scope = "repository"`: list it and take it back only with --all, or when it is named
    Spare,
    /// Under a home mount: skip the directory, and bind the real one over it
    Bypass,
}

impl Action {
    pub const ALL: [Self; 6] = [
        Self::Skip,
        Self::Keep,
        Self::Protect,
        Self::Regenerable,
        Self::Spare,
        Self::Bypass,
    ];

    pub fn word(self) -> &'static str {
        ["skip", "keep", "protect", "regenerable", "spare", "bypass"][self as usize]
    }

    /// What `spare` and `bypass` cover is looked up from the root, and cannot be searched for.
    pub fn check(self, pattern: &str) -> Result<(), String> {
        let plain = pattern.trim_start_matches('!').replace('*', "x");
        let (name, wildcards) = match self {
            Self::Spare if !pattern.contains("**") => (&*plain, " but *"),
            Self::Spare => (pattern, " but a single *"),
            Self::Bypass => (pattern, ""),
            _ => return Rules::check_pattern(pattern),
        };
        if literal_path(name).is_none() {
            return Err(format!(
                "the pattern {pattern:?} must start with / and have no wildcard{wildcards}, to serve for `{}`",
                self.word()
            ));
        }
        Rules::check_pattern(pattern)
    }
}

#[derive(Debug)]
pub struct Rule {
    pub action: Action,
    pub pattern: String,
    area: RelPath,
    hits: AtomicU64,
    last_hit: AtomicI64,
}

impl Rule {
    pub fn hit(&self) {
        self.hits.fetch_add(1, Relaxed);
        self.last_hit.store(Timestamp::now().0, Relaxed);
    }

    /// The hits since the last call, and the time of the latest.
    pub fn take_hits(&self) -> (u64, Timestamp) {
        (
            self.hits.swap(0, Relaxed),
            Timestamp(self.last_hit.load(Relaxed)),
        )
    }
}

/// How changes to a path are captured: not at all, or with a class. Worse sorts first.
pub type Treatment = Option<Class>;

#[derive(Debug)]
pub struct Rules {
    pub all: Vec<Rule>,
    matchers: [Gitignore; Action::ALL.len()],
    /// The symlinks at or below which `protect` matches, each with the path that it leads to.
    links: RwLock<BTreeMap<RelPath, RelPath>>,
}

impl Default for Rules {
    fn default() -> Self {
        Self {
            all: Vec::new(),
            matchers: Action::ALL.map(|_| Gitignore::empty()),
            links: RwLock::default(),
        }
    }
}

impl Rules {
    pub fn check_pattern(pattern: &str) -> Result<(), String> {
        if pattern.trim().is_empty() || pattern.starts_with('#') || pattern.contains(['\n', '\r']) {
            return Err(format!("the pattern {pattern:?} would match nothing"));
        }
        if pattern.starts_with("./") || pattern.starts_with("../") || pattern.starts_with("~/") {
            return Err(format!(
                "the pattern {pattern:?} would match nothing; start it with / to anchor it at the workspace's root"
            ));
        }
        GitignoreBuilder::new("")
            .add_line(None, pattern)
            .map(drop)
            .map_err(|err| err.to_string())
    }

    pub fn new<'a>(rules: impl IntoIterator<Item = (Action, &'a str)>) -> Result<Self, String> {
        let all = rules
            .into_iter()
            .map(|(action, pattern)| Rule {
                action,
                pattern: pattern.to_owned(),
                area: area_of(pattern),
                hits: 0.into(),
                last_hit: 0.into(),
            })
            .collect();
        let mut made = Self {
            all,
            ..Self::default()
        };
        for action in Action::ALL {
            let mut builder = GitignoreBuilder::new(".");
            for pattern in made.patterns(action) {
                builder
                    .add_line(None, &pattern)
                    .map_err(|err| err.to_string())?;
            }
            made.matchers[action as usize] = builder.build().map_err(|err| err.to_string())?;
        }
        Ok(made)
    }

    fn of(&self, action: Action) -> impl Iterator<Item = &Rule> {
        self.all.iter().filter(move |rule| rule.action == action)
    }

    pub fn patterns(&self, action: Action) -> Vec<String> {
        self.of(action).map(|rule| rule.pattern.clone()).collect()
    }

    pub fn has(&self, action: Action) -> bool {
        !self.matchers[action as usize].is_empty()
    }

    /// The directories or files at or below which the rules of an action can match. The root stands for anywhere.
    pub fn areas(&self, action: Action) -> impl Iterator<Item = RelPath> {
        let links = (action == Action::Protect).then(|| self.links.read());
        let targets = Vec::from_iter(links.iter().flat_map(|links| links.values().cloned()));
        self.of(action).map(|rule| rule.area.clone()).chain(targets)
    }

    /// Whether a symlink at `path` would lead to something that is protected by that name.
    pub fn protects_through(&self, path: &RelPath) -> bool {
        self.find(Action::Protect, path, true).is_some()
            || self.areas(Action::Protect).any(|area| area.within(path))
    }

    /// From now on, what is protected at or below `link` is also protected at `target`. Returns whether that is news.
    pub fn add_link(&self, link: RelPath, target: RelPath) -> bool {
        self.links.write().insert(link, target.clone()) != Some(target)
    }

    pub fn may_match_within(&self, action: Action, dir: &RelPath) -> bool {
        self.areas(action)
            .any(|area| area.within(dir) || dir.within(&area))
    }

    /// Whether what is in a directory may be skipped only because the directory is at `dir`.
    pub fn skips_by_position(&self, dir: &RelPath) -> bool {
        self.of(Action::Skip)
            .filter(|rule| rule.pattern.trim_matches('/').contains('/'))
            .any(|rule| rule.area.within(dir) || dir.within(&rule.area))
    }

    /// The rule that covers `path` or a directory above it. As in git, a negated pattern cannot
    /// bring back what lies in a covered directory.
    pub fn find(&self, action: Action, path: &RelPath, is_dir: bool) -> Option<&Rule> {
        let find = |path: &RelPath| Some(self.find_with_depth(action, path, is_dir)?.0);
        let through_link = || {
            let links = (action == Action::Protect).then(|| self.links.read())?;
            links
                .iter()
                .find_map(|(link, target)| find(&path.rebased(target, link)?))
        };
        find(path).or_else(through_link)
    }

    /// Also gives the number of names in the path that matched.
    fn find_with_depth(
        &self,
        action: Action,
        path: &RelPath,
        is_dir: bool,
    ) -> Option<(&Rule, u32)> {
        if !self.of(action).any(|rule| path.within(&rule.area)) {
            return None;
        }
        let matcher = &self.matchers[action as usize];
        let (glob, depth) = path.ancestors().enumerate().find_map(|(up, path)| {
            match matcher.matched(path.as_path(), is_dir || up > 0) {
                Match::Ignore(glob) => Some((glob, path.names().count() as u32)),
                _ => None,
            }
        })?;
        let is_it = |rule: &&Rule| rule.pattern.trim_end() == glob.original().trim_end();
        Some((self.of(action).find(is_it)?, depth))
    }

    /// `tagged` is the depth of the outermost directory on `path` that holds a `CACHE_TAG`.
    /// Returns the rule that decided, if one did.
    pub fn treatment(
        &self,
        path: &RelPath,
        is_dir: bool,
        tagged: Option<u32>,
    ) -> (Treatment, Option<&Rule>) {
        if let Some(rule) = self.find(Action::Skip, path, is_dir) {
            return (None, Some(rule));
        }
        if let Some(rule) = self.find(Action::Keep, path, is_dir) {
            return (Some(Class::Keep), Some(rule));
        }
        let dirs = path.names().count() - usize::from(!is_dir && !path.is_root());
        let by_name = path
            .names()
            .take(dirs)
            .position(is_regenerable_name)
            .map(|position| position as u32 + 1);
        let (rule, by_rule) = self
            .find_with_depth(Action::Regenerable, path, is_dir)
            .unzip();
        let depth = [by_name, tagged, by_rule].into_iter().flatten().min();
        (
            Some(depth.map_or(Class::Source, |depth| Class::Regenerable { depth })),
            rule,
        )
    }
}

const WILDCARDS: [char; 5] = ['*', '?', '[', '{', '\\'];

/// The one path that an anchored pattern without wildcards names.
pub fn literal_path(pattern: &str) -> Option<RelPath> {
    let rest = pattern
        .strip_prefix('/')
        .filter(|rest| !rest.contains(WILDCARDS))?;
    RelPath::from_path(rest.as_ref()).filter(|path| !path.is_root())
}

/// As in git, a pattern is anchored by a slash anywhere but at its end.
fn area_of(pattern: &str) -> RelPath {
    let pattern = pattern
        .trim_end()
        .trim_start_matches('!')
        .trim_end_matches('/');
    let names = pattern
        .split('/')
        .filter(|_| pattern.contains('/'))
        .take_while(|name| !name.contains(WILDCARDS));
    RelPath::from_path(&names.collect::<std::path::PathBuf>()).unwrap_or_default()
}

pub fn is_regenerable_name(name: &OsStr) -> bool {
    REGENERABLE.iter().any(|known| name == *known)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn treatment(path: &str, is_dir: bool) -> Treatment {
        let rules = Rules::new([
            (Action::Skip, "cache/"),
            (Action::Skip, "*.log"),
            (Action::Skip, "!audit.log"),
            (Action::Keep, "node_modules/mine"),
        ])
        .unwrap();
        rules
            .treatment(&RelPath::from_path(path.as_ref()).unwrap(), is_dir, None)
            .0
    }

    #[test]
    fn rules_follow_gitignore() {
        assert_eq!(treatment("a/cache/x", false), None);
        assert_eq!(treatment("cache", false), Some(Class::Source));
        assert_eq!(treatment("x.log", false), None);
        assert_eq!(treatment("audit.log", false), Some(Class::Source));
        assert_eq!(treatment("cache/audit.log", false), None);
    }

    #[test]
    fn the_outermost_regenerable_directory_counts_unless_kept() {
        assert_eq!(
            treatment("web/node_modules/a/node_modules/b", false),
            Some(Class::Regenerable { depth: 2 })
        );
        assert_eq!(treatment("node_modules", false), Some(Class::Source));
        assert_eq!(
            treatment("node_modules/mine/index.js", false),
            Some(Class::Keep)
        );
    }
}
