//! What steps destroyed in a repository that cannot go back whole: branches, tags, stashes, hooks and settings.
//!
//! Invariant: each of those comes back by itself, or is named. No ref comes back without its object.

use std::collections::{BTreeMap, BTreeSet};

use super::remotes::RepositoryChanges;
use crate::error::Result;
use crate::policy::git_files::ref_files;
use crate::rewind::ask_git::git_lines;
use crate::rewind::commits::commits_of;
use crate::store::{Instant, StepId};
use crate::sys::{RelPath, quoted};
use crate::tree::NOW;

/// The object of each branch and tag.
type Refs = BTreeMap<String, String>;

#[derive(Debug, Default)]
pub struct Rescue {
    /// Git's files that go back all the same.
    pub files: Vec<RelPath>,
    /// Those that cannot, each with what is lost and how to get it.
    pub left: Vec<(RelPath, String)>,
}

fn is_named_ref(name: &str) -> bool {
    name.starts_with("refs/heads/") || name.starts_with("refs/tags/")
}

/// Of lines with an object and a name.
fn refs_of<'a>(lines: impl Iterator<Item = &'a str>) -> Refs {
    let all = lines.filter_map(|line| line.split_once(' '));
    let named = all.filter(|(_, name)| is_named_ref(name));
    named.map(|(id, name)| (name.into(), id.into())).collect()
}

/// The lines of a configuration, but for those that come and go with a branch.
fn settings(text: &str) -> BTreeSet<(&str, &str)> {
    let (mut section, mut all) = ("", BTreeSet::new());
    for line in text.lines().map(str::trim) {
        if line.starts_with('[') {
            section = line;
        } else if !section.starts_with("[branch ") && !line.starts_with("repositoryformatversion") {
            all.insert((section, line));
        }
    }
    all
}

struct Repository<'a, 'b> {
    own: &'b RepositoryChanges<'a>,
    /// When the steps ended.
    after: Instant,
}

impl Repository<'_, '_> {
    /// What a file held before the steps, after them, and now.
    fn texts(&self, path: &RelPath) -> Result<[Option<String>; 3]> {
        let text = |at| {
            let bytes = self.own.history.file_at(path, at);
            bytes.map(|it| it.map(|bytes| String::from_utf8_lossy(&bytes).into_owned()))
        };
        Ok([text(self.own.before)?, text(self.after)?, text(NOW)?])
    }

    fn has_changed(&self, path: &RelPath) -> bool {
        self.own.changes.iter().any(|change| change.path == *path)
    }

    fn ask(&self, args: &[&str]) -> Option<Vec<String>> {
        git_lines(self.own.history, &self.own.git, args, "")
    }

    /// Whether `git gc` has left all that a ref to it needs.
    fn has_object(&self, id: &str) -> bool {
        let walk = ["rev-list", "--quiet", "--objects", id, "--not", "--all"];
        id.bytes().all(|it| it.is_ascii_hexdigit()) && self.ask(&walk).is_some()
    }

    fn is_reachable(&self, id: &str) -> bool {
        let only_own = self.ask(&["rev-list", "-1", id, "--not", "--all"]);
        only_own.is_some_and(|commits| commits.is_empty())
    }

    /// Whether the steps committed to the ref with this reflog. The revert lists those commits.
    fn has_committed(&self, reflog: &RelPath) -> Result<bool> {
        for change in self.own.changes.iter().filter(|it| it.path == *reflog) {
            if !commits_of(self.own.history, change)?.is_empty() {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn rescue_refs(&self, live: &Refs, rescue: &mut Rescue) -> Result<()> {
        let git = &self.own.git;
        let packed = self.texts(&self.own.packed_refs())?;
        let packed = packed.map(|text| refs_of(text.unwrap_or_default().lines()));
        let files = self.own.changes.iter().filter(|it| !it.is_dir());
        let loose = files.flat_map(|change| change.paths());
        let loose = loose.filter_map(|path| path.rebased(git, &RelPath::root()));
        let loose = loose.filter_map(|name| String::from_utf8(name.as_bytes().into()).ok());
        let unpacked = packed[0].keys().filter(|it| !packed[1].contains_key(*it));
        let unpacked = unpacked.filter(|_| self.has_changed(&self.own.packed_refs()));
        let names = loose.filter(|it| is_named_ref(it)).chain(unpacked.cloned());
        for name in BTreeSet::from_iter(names) {
            let [file, reflog] = ref_files(git, &RelPath::root().join(&name));
            let texts = self.texts(&file)?;
            let [old, left] = [0, 1].map(|at| {
                let text = texts[at].as_ref().or(packed[at].get(&name));
                text.map(|text| text.trim())
            });
            let Some(old) = old.filter(|&old| Some(old) != left) else {
                continue;
            };
            let is_in_the_way = |other: &String| {
                let (own, other) = (format!("{name}/"), format!("{other}/"));
                own.starts_with(&other) || other.starts_with(&own)
            };
            let is_free = left.is_none() && !live.keys().any(is_in_the_way);
            if is_free && texts[0].is_some() && self.has_object(old) {
                let [_, logged, log_now] = self.texts(&reflog)?;
                rescue.files.push(file);
                rescue.files.extend((logged == log_now).then_some(reflog));
            } else if is_free || !(self.is_reachable(old) || self.has_committed(&reflog)?) {
                let cure = match () {
                    () if !self.has_object(old) => "git has dropped that since".into(),
                    () if is_free => {
                        format!("`git update-ref {} {old}` brings it back", quoted(&name))
                    }
                    () => format!("`git branch rescued {old}` keeps its commits"),
                };
                let reason =
                    format!("it was at {old:.10}, and the repository has changed since; {cure}");
                rescue.left.push((file, reason));
            }
        }
        Ok(())
    }

    fn rescue_stash(&self, rescue: &mut Rescue) -> Result<()> {
        let files = ref_files(&self.own.git, &RelPath::root().join("refs").join("stash"));
        if !self.has_changed(&files[1]) {
            return Ok(());
        }
        let logs = self.texts(&files[1])?;
        let [old, left, now] = logs.each_ref().map(|log| {
            let lines = log.iter().flat_map(|log| log.lines());
            BTreeSet::from_iter(lines.filter_map(|line| line.split(' ').nth(1)))
        });
        let lost = Vec::from_iter(old.difference(&left).filter(|id| !now.contains(*id)));
        let [_, top_left, top_now] = self.texts(&files[0])?;
        let is_untouched = logs[1] == logs[2] && top_left == top_now;
        if !lost.is_empty() && is_untouched && lost.iter().all(|id| self.has_object(id)) {
            rescue.files.extend(files);
            return Ok(());
        }
        for id in lost {
            let cure = match self.has_object(id) {
                true => format!("`git stash store {id}` brings it back"),
                false => "git has dropped its objects since".into(),
            };
            let reason = format!("the entry {id:.10} was dropped; {cure}");
            rescue.left.push((files[0].clone(), reason));
        }
        Ok(())
    }

    /// Hooks and the list of excluded files rest on nothing else. The configuration may.
    fn rescue_settings(&self, first: StepId, rescue: &mut Rescue) -> Result<()> {
        let git = &self.own.git;
        let (own, config) = (
            [git.join("hooks"), git.join("info").join("exclude")],
            git.join("config"),
        );
        let files = self.own.changes.iter().filter(|it| !it.is_dir());
        let paths = BTreeSet::from_iter(files.flat_map(|change| change.paths()));
        for path in paths
            .into_iter()
            .filter(|it| it.within_any(&own) || **it == config)
        {
            let texts = self.texts(path)?;
            if *path != config && texts[1] == texts[2] {
                rescue.files.push(path.clone());
                continue;
            }
            let [old, left, now] =
                (texts.each_ref()).map(|it| settings(it.as_deref().unwrap_or_default()));
            if old.difference(&left).any(|line| !now.contains(line)) {
                let reason = format!(
                    "some of its lines were replaced, and the repository has changed since; `overlayctl show {first} PATH` prints what it held before"
                );
                rescue.left.push((path.clone(), reason));
            }
        }
        Ok(())
    }
}

impl Rescue {
    /// Adds what the steps from `first`, which ended at `after`, destroyed in one repository.
    pub fn add(
        &mut self,
        own: &RepositoryChanges<'_>,
        first: StepId,
        after: Instant,
    ) -> Result<()> {
        let repository = Repository { own, after };
        let Some(live) = repository.ask(&["for-each-ref", "--format=%(objectname) %(refname)"])
        else {
            return Ok(());
        };
        repository.rescue_refs(&refs_of(live.iter().map(String::as_str)), self)?;
        repository.rescue_stash(self)?;
        repository.rescue_settings(first, self)
    }
}
