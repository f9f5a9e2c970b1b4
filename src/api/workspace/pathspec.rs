//! Reads the paths that a user names, with globs and exclusions as git writes them.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use globset::{Glob, GlobMatcher};

use super::handle::Workspace;
use super::scope::Scope;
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

impl Workspace {
    fn is_known(&self, history: &History, path: &RelPath) -> Result<bool> {
        Ok(!matches!(history.live_meta(path), Ok(None))
            || history.renames().has_records_of(path)?)
    }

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
            self.path(text)
                .and_then(|path| self.is_known(history, &path))
                .unwrap_or(false)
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

    /// What the words select. If none includes anything, they take from the scope.
    pub(in crate::api) fn select(
        &self,
        history: &History,
        scope: &Scope,
        specs: &[Spec],
    ) -> Result<Selection> {
        let mut selection = scope.selection.clone();
        if specs.iter().any(|spec| !spec.is_exclusion) {
            let is_named = |hidden: &RelPath| {
                specs
                    .iter()
                    .any(|spec| !spec.is_exclusion && spec.path.within(hidden))
            };
            let hidden = scope
                .checkout
                .foreign
                .iter()
                .chain(&scope.unlisted)
                .filter(|path| !is_named(path));
            (selection.included, selection.excluded) =
                (Vec::new(), vec![Pattern::literal(hidden.cloned())]);
            selection.is_named = true;
        }
        for spec in specs {
            if spec.is_exclusion {
                let names = scope
                    .tops()
                    .iter()
                    .filter_map(|top| spec.path.rebased(scope.top(), top))
                    .chain([spec.path.clone()]);
                selection.excluded.push(Pattern {
                    glob: spec.glob.clone(),
                    ..Pattern::literal(names)
                });
            } else {
                let mut paths = vec![spec.path.clone()];
                paths.extend(spec.through.iter().map(|(_, target)| target.clone()));
                let names = history.renames().former_names(&paths, Seq(0))?;
                selection.included.push(Pattern {
                    names,
                    glob: spec.glob.clone(),
                });
            }
        }
        Ok(selection)
    }

    /// The same, with the earlier names of the files that globs match.
    pub(in crate::api) fn select_following(
        &self,
        history: &History,
        scope: &Scope,
        specs: &[Spec],
    ) -> Result<Selection> {
        let mut selection = self.select(history, scope, specs)?;
        for spec in specs
            .iter()
            .filter(|spec| !spec.is_exclusion && spec.glob.is_some())
        {
            let matches = recorded_matches(history, spec)?;
            if matches.len() <= MOST_FOLLOWED {
                selection.included.push(Pattern {
                    names: history.renames().former_names(&matches, Seq(0))?,
                    glob: None,
                });
            }
        }
        Ok(selection)
    }

    /// Whether a word leads into a tree that tools can make again, and whether one leads into `.git`.
    pub(in crate::api) fn names_noise(history: &History, specs: &[Spec]) -> (bool, bool) {
        let mut trees = RegenerableTrees::new(history);
        let mut named = specs.iter().filter(|spec| !spec.is_exclusion);
        (
            named
                .clone()
                .any(|spec| trees.holding(&spec.path, History::NOW).is_some()),
            named.any(|spec| spec.path.in_git_dir()),
        )
    }

    /// A path as it would be typed from here.
    pub(in crate::api) fn as_typed(&self, path: &RelPath) -> PathName {
        path.rebased(&self.here(), &RelPath::root()).map_or_else(
            || PathName(self.place().join(path.as_path())),
            |inside| (&inside).into(),
        )
    }

    pub(in crate::api) fn near_miss(
        &self,
        history: &History,
        scope: &Scope,
        spec: &Spec,
    ) -> Result<Unmatched> {
        let wanted = spec.glob.as_ref().map_or(spec.path.clone(), |_| {
            spec.path.join(spec.typed.file_name().unwrap_or_default())
        });
        let near = history
            .deleted()
            .near_names(scope.top(), &wanted)?
            .iter()
            .map(|path| self.as_typed(path))
            .collect();
        Ok(Unmatched {
            typed: (&spec.typed).into(),
            is_glob: spec.glob.is_some(),
            near,
        })
    }

    /// The paths that neither exist nor have any history, and the globs that match nothing with history.
    pub(in crate::api) fn unmatched(
        &self,
        history: &History,
        scope: &Scope,
        specs: &[Spec],
    ) -> Result<Vec<Unmatched>> {
        let mut unmatched = Vec::new();
        for spec in specs.iter().filter(|spec| !spec.is_exclusion) {
            let matches = if spec.glob.is_some() {
                !recorded_matches(history, spec)?.is_empty()
            } else {
                let path = spec.through.as_ref().filter(|(link, _)| *link != spec.path);
                let path = path.map_or(&spec.path, |(_, target)| target);
                path.is_root() || self.is_known(history, path)?
            };
            if !matches {
                unmatched.push(self.near_miss(history, scope, spec)?);
            }
        }
        Ok(unmatched)
    }
}

fn recorded_matches(history: &History, spec: &Spec) -> Result<Vec<RelPath>> {
    let mut matches = Vec::new();
    for top in history
        .renames()
        .former_names(std::slice::from_ref(&spec.path), Seq(0))?
        .all()
    {
        history.index.recorded_paths(top, |rest, _| {
            matches.extend(
                spec.glob
                    .iter()
                    .filter(|glob| glob.is_match(rest.as_path()))
                    .map(|_| top.join(rest.as_path())),
            );
            Ok(())
        })?;
    }
    Ok(matches)
}
