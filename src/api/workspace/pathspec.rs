//! Reads the paths that a user names, with globs and exclusions as git writes them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::{Glob, GlobMatcher};

use super::handle::Workspace;
use super::scope::View;
use crate::api::report::{PathName, UseError};
use crate::error::Result;
use crate::history::{History, Pattern, RegenerableTrees, Selection};
use crate::location::absolute;
use crate::store::{Instant, Seq};
use crate::sys::{Kind, RelPath, quoted};

/// The renames of a glob's matches are followed if there are no more matches than this.
const MOST_FOLLOWED: usize = 256;
/// As many as the kernel follows.
const MOST_LINKS: usize = 40;
const EXCLUDING: [&str; 3] = [":!", ":^", ":(exclude)"];

/// One of the user's words.
#[derive(Debug, Clone)]
pub(in crate::api) struct Spec {
    pub typed: PathBuf,
    pub is_exclusion: bool,
    /// The path, or the part of it before the first wildcard.
    pub path: RelPath,
    pub glob: Option<GlobMatcher>,
    /// The symlink that `path` ends in or passes through now, and where `path` then leads.
    through: Option<(RelPath, RelPath)>,
}

impl Spec {
    /// What it matches, under every name that `path` has had.
    pub fn pattern(&self, history: &History) -> Result<Pattern> {
        with_former_names(history, std::slice::from_ref(&self.path), self.glob.clone())
    }
    /// A symlink that is as it was at `since` has nothing to restore, so what it leads to is meant.
    pub fn follow_link(&mut self, history: &History, since: Instant) {
        if let Some((link, target)) = self.through.take()
            && let (Ok(Some(then)), Ok(Some(now))) = (
                history.node(&link, since),
                history.node(&link, History::NOW),
            )
            && matches!(history.mismatch(&then, &now), Ok(None))
        {
            self.path = target;
        }
    }
}

/// A path or a glob that history has nothing of.
#[derive(Debug, Clone)]
pub struct Unmatched {
    pub typed: PathName,
    pub is_glob: bool,
    pub near: Vec<PathName>,
}

impl Unmatched {
    /// The next step.
    pub fn hint(&self) -> String {
        let near: Vec<String> = self.near.iter().map(|path| quoted(&path.0)).collect();
        if near.is_empty() {
            "check the spelling".into()
        } else {
            format!("did you mean {}?", near.join(" or "))
        }
    }
}

fn has_wildcard(name: &OsStr) -> bool {
    name.as_bytes().iter().any(|byte| b"*?[".contains(byte))
}

pub(in crate::api) fn glob(text: &Path) -> Result<GlobMatcher> {
    let glob = Glob::new(&text.to_string_lossy()).map_err(|err| UseError::BadGlob {
        glob: text.into(),
        cause: err.kind().to_string(),
    })?;
    Ok(glob.compile_matcher())
}

/// The words that are no exclusions.
pub(in crate::api) fn named(specs: &[Spec]) -> impl Iterator<Item = &Spec> + Clone {
    specs.iter().filter(|spec| !spec.is_exclusion)
}

fn with_former_names(
    history: &History,
    paths: &[RelPath],
    glob: Option<GlobMatcher>,
) -> Result<Pattern> {
    let names = history.renames().former_names(paths, Seq(0))?;
    Ok(Pattern { names, glob })
}

fn is_known(history: &History, path: &RelPath) -> Result<bool> {
    Ok(!matches!(history.live_meta(path), Ok(None)) || history.renames().has_records_of(path)?)
}

impl Workspace {
    /// A link to a directory stands for itself alone, as does a path that has a history of its own.
    fn through_link(
        &self,
        history: &History,
        path: &RelPath,
    ) -> Result<Option<(RelPath, RelPath)>> {
        let is_link = |path: &RelPath| matches!(history.live_meta(path), Ok(Some(meta)) if meta.kind() == Kind::Symlink);
        let Some(link) = path.ancestors().filter(is_link).last() else {
            return Ok(None);
        };
        // The file at the end may have been deleted, and then only the links themselves say which it was.
        let mut whole = absolute(&self.place().join(path.as_path()))?;
        for _ in 0..MOST_LINKS {
            let Ok(next) = whole.read_link() else { break };
            whole.pop();
            whole = absolute(&whole.join(next))?;
        }
        let is_itself = if link == *path {
            whole.is_dir()
        } else {
            history.renames().has_records_of(path)?
        };
        let target = self.location().relative(&whole).filter(|_| !is_itself);
        Ok(target.map(|target| (link, target)))
    }

    /// A word that names something as it stands, such as `[id].tsx`, is no glob.
    fn spec(&self, history: &History, typed: &Path) -> Result<Spec> {
        let is_name = |text: &Path| {
            matches!(
                self.path(text).and_then(|it| is_known(history, &it)),
                Ok(true)
            )
        };
        let excluded = EXCLUDING
            .iter()
            .find_map(|mark| typed.as_os_str().as_bytes().strip_prefix(mark.as_bytes()));
        let excluded = excluded
            .filter(|_| !is_name(typed))
            .map(|rest| Path::new(OsStr::from_bytes(rest)));
        let text = excluded.unwrap_or(typed);
        let (mut dir, mut rest) = (PathBuf::new(), PathBuf::new());
        for part in text.iter() {
            let is_in_glob =
                !rest.as_os_str().is_empty() || (has_wildcard(part) && !is_name(&dir.join(part)));
            if is_in_glob { &mut rest } else { &mut dir }.push(part);
        }
        let glob = (!rest.as_os_str().is_empty())
            .then(|| glob(&rest))
            .transpose()?;
        let path = self.path(&dir)?;
        Ok(Spec {
            through: match excluded {
                Some(_) => None,
                None => self.through_link(history, &path)?,
            },
            typed: typed.to_owned(),
            is_exclusion: excluded.is_some(),
            path,
            glob,
        })
    }

    pub(in crate::api) fn specs(&self, history: &History, typed: &[PathBuf]) -> Result<Vec<Spec>> {
        typed
            .iter()
            .map(|typed| self.spec(history, typed))
            .collect()
    }

    /// A path as it would be typed from here.
    pub(in crate::api) fn as_typed(&self, path: &RelPath) -> PathName {
        path.rebased(&self.here(), &RelPath::root()).map_or_else(
            || PathName(self.place().join(path.as_path())),
            |inside| (&inside).into(),
        )
    }
}

impl View<'_> {
    /// What the words select. If none includes anything, they take from the scope.
    pub fn select(self, specs: &[Spec]) -> Result<Selection> {
        let (scope, mut selection) = (self.scope, self.scope.selection.clone());
        if named(specs).next().is_some() {
            let mut hidden = [&scope.checkout.foreign[..], &scope.unlisted].concat();
            hidden.retain(|hidden| !named(specs).any(|spec| spec.path.within(hidden)));
            (selection.included, selection.excluded) = (Vec::new(), vec![Pattern::literal(hidden)]);
            selection.is_named = true;
        }
        for spec in specs {
            let glob = spec.glob.clone();
            if spec.is_exclusion {
                let tops = scope.tops().iter();
                let former = tops.filter_map(|top| spec.path.rebased(scope.top(), top));
                let names = Pattern::literal(former.chain([spec.path.clone()]));
                selection.excluded.push(Pattern { glob, ..names });
            } else {
                let mut paths = vec![spec.path.clone()];
                paths.extend(spec.through.iter().map(|(_, target)| target.clone()));
                let pattern = with_former_names(self.history, &paths, glob)?;
                selection.included.push(pattern);
            }
        }
        Ok(selection)
    }

    /// The same, with the earlier names of the files that globs match.
    pub fn select_following(self, specs: &[Spec]) -> Result<Selection> {
        let mut selection = self.select(specs)?;
        for spec in named(specs).filter(|spec| spec.glob.is_some()) {
            let matches = recorded_matches(self.history, spec)?;
            if matches.len() <= MOST_FOLLOWED {
                let pattern = with_former_names(self.history, &matches, None)?;
                selection.included.push(pattern);
            }
        }
        Ok(selection)
    }

    /// Whether a word leads into a tree that tools can make again, and whether one leads into `.git`.
    pub fn names_noise(self, specs: &[Spec]) -> (bool, bool) {
        let mut trees = RegenerableTrees::new(self.history);
        (
            named(specs).any(|spec| trees.holding(&spec.path, History::NOW).is_some()),
            named(specs).any(|spec| spec.path.in_git_dir()),
        )
    }

    pub fn near_miss(self, spec: &Spec) -> Result<Unmatched> {
        let wanted = spec.glob.as_ref().map_or(spec.path.clone(), |_| {
            spec.path.join(spec.typed.file_name().unwrap_or_default())
        });
        let near = self
            .history
            .deleted()
            .near_names(self.scope.top(), &wanted)?;
        Ok(Unmatched {
            typed: (&spec.typed).into(),
            is_glob: spec.glob.is_some(),
            near: near.iter().map(|it| self.workspace.as_typed(it)).collect(),
        })
    }

    /// The paths that neither exist nor have any history, and the globs that match nothing with history.
    pub fn unmatched(self, specs: &[Spec]) -> Result<Vec<Unmatched>> {
        let mut unmatched = Vec::new();
        for spec in named(specs) {
            let matches = if spec.glob.is_some() {
                !recorded_matches(self.history, spec)?.is_empty()
            } else {
                let path = spec.through.as_ref().filter(|(link, _)| *link != spec.path);
                let path = path.map_or(&spec.path, |(_, target)| target);
                path.is_root() || is_known(self.history, path)?
            };
            if !matches {
                unmatched.push(self.near_miss(spec)?);
            }
        }
        Ok(unmatched)
    }
}

fn recorded_matches(history: &History, spec: &Spec) -> Result<Vec<RelPath>> {
    let mut matches = Vec::new();
    for top in spec.pattern(history)?.names.all() {
        history.index.recorded_paths(top, |rest, _| {
            if spec.glob.iter().any(|glob| glob.is_match(rest.as_path())) {
                matches.push(top.join(rest.as_path()));
            }
            Ok(())
        })?;
    }
    Ok(matches)
}
