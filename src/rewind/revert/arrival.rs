//! Tells what has come into a checkout from another one from what it has got by itself.
//!
//! Lines alone cannot: two agents may well add the same one. So a change has arrived only if git, a
//! copy or a restore brought it, and not with a commit that was written in a third checkout.

use std::collections::HashSet;
use std::sync::Arc;

use crate::error::Result;
use crate::history::{History, Revision};
use crate::lines::merge::with_part_in;
use crate::rewind::ask_git::{ask_git, git_lines};
use crate::rewind::commits::{Commit, made_in, written_in};
use crate::rewind::merge::{FileVersion, same_contents};
use crate::store::{Event, Instant, StepKind};
use crate::sys::RelPath;
use crate::sys::clock::SECOND;
use crate::tree::OrDoubt;

/// Some commits, which are known again by their subjects after a cherry-pick or a rebase.
#[derive(Default)]
struct CommitSet {
    ids: HashSet<String>,
    subjects: HashSet<String>,
}

impl CommitSet {
    fn of(commits: impl Iterator<Item = Commit>) -> Self {
        let (ids, subjects) = commits.map(|it| (it.id, it.subject)).unzip();
        Self { ids, subjects }
    }

    fn has(&self, id: &str, subject: &str) -> bool {
        self.ids.contains(id) || self.subjects.contains(subject)
    }
}

/// Where a project's commits were made.
pub struct CommitOrigins {
    /// In the checkout whose work is taken out.
    source: CommitSet,
    /// Neither there nor in the checkout that is changed.
    third: CommitSet,
}

/// What the commits that a checkout has got say of one file.
#[derive(Default)]
struct Committed {
    has_sources: bool,
    /// The file before and after each commit of a third checkout, oldest first.
    by_third: Vec<[Option<Vec<u8>>; 2]>,
}

impl CommitOrigins {
    /// From the reflogs of HEAD in the checkout that is changed, in the source, and in the others.
    pub fn of([here, source, third]: &[Vec<String>; 3]) -> Self {
        let here = CommitSet::of(here.iter().flat_map(|it| written_in(it)));
        let source = CommitSet::of(source.iter().flat_map(|it| made_in(it)));
        let mut third = CommitSet::of(third.iter().flat_map(|it| written_in(it)));
        (third.subjects).retain(|it| !here.subjects.contains(it) && !source.subjects.contains(it));
        Self { source, third }
    }

    /// Of the commits that the checkout at `top` has got `since`.
    fn at(
        &self,
        (history, top): (&History, &RelPath),
        path: &RelPath,
        since: Instant,
    ) -> Committed {
        let (name, mut all) = (
            path.rebased(top, &RelPath::root()).unwrap_or_default(),
            Committed::default(),
        );
        let has_any = !self.source.ids.is_empty() || !self.third.ids.is_empty();
        let Some(name) = name.as_path().to_str().filter(|_| has_any) else {
            return all;
        };
        let range = format!("HEAD@{{{}}}..HEAD", since.time.0 / SECOND - 1);
        let list = [
            "--literal-pathspecs",
            "log",
            "--reverse",
            "--full-history",
            "--no-merges",
            "--no-show-signature",
            "--format=%H %s",
            &range,
            "--",
            name,
        ];
        let lines = git_lines(history, top, &list, "").unwrap_or_default();
        for (id, subject) in lines.iter().filter_map(|line| line.split_once(' ')) {
            let blob = |it: String| ask_git(history, top, &["cat-file", "blob", &it], "");
            if self.third.has(id, subject) {
                (all.by_third).push([format!("{id}^:{name}"), format!("{id}:{name}")].map(blob));
            } else {
                all.has_sources |= self.source.has(id, subject);
            }
        }
        all
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Way {
    Own,
    /// It may have come from another checkout, or back from a stash or a branch of this one.
    Carried,
    /// Git has merged or picked commits.
    Merged,
}

/// A new version of the file.
struct Update {
    way: Way,
    path: RelPath,
    at: Instant,
    is_there: bool,
    /// Before and after. What is no text is empty.
    texts: [Arc<Vec<u8>>; 2],
}

/// What has happened to one file of a checkout since a step began elsewhere.
pub struct Updates<'a> {
    history: &'a History,
    /// Oldest first.
    all: Vec<Update>,
    committed: Committed,
}

fn way_of(history: &History, revision: &Revision) -> Result<Way> {
    let index = &history.index;
    let step = revision.step.map(|id| index.step(id)).transpose()?;
    // Whoever settles a conflict finishes the merge.
    let mut lines = revision.before.text.split(|&byte| byte == b'\n');
    if (step.flatten()).is_none_or(|span| span.step.kind != StepKind::Command)
        || lines.any(|line| line.starts_with(b"<<<<<<< "))
    {
        return Ok(Way::Carried);
    }
    let last = index.entry(revision.after.at.seq)?;
    let process = last.and_then(|entry| Some(entry.change()?.by.process));
    let process = process.map(|seq| index.entry(seq)).transpose()?.flatten();
    let Some(Event::Process { command, .. }) = process.map(|entry| entry.event) else {
        return Ok(Way::Carried);
    };
    let is_renamed = revision.before.path != revision.after.path;
    Ok(match Vec::from_iter(command.split(' ').take(2))[..] {
        ["git", "rm" | "mv" | "clean"] => Way::Own,
        ["git", "merge" | "cherry-pick"] => Way::Merged,
        ["mv", ..] if is_renamed || revision.after.meta.is_none() => Way::Own,
        ["patch", ..] => Way::Carried,
        _ if revision.is_carried => Way::Carried,
        _ => Way::Own,
    })
}

impl<'a> Updates<'a> {
    /// Those of the file that is at `path` in the `present`, in the checkout at `top`.
    pub fn of(
        (history, top): (&'a History, &RelPath),
        path: &RelPath,
        [since, present]: [Instant; 2],
        origins: &CommitOrigins,
    ) -> OrDoubt<Self> {
        let mut all = Vec::new();
        history.revisions(history.file_text(path, present)?, since.seq, |revision| {
            all.push(way_of(history, &revision).map(|way| Update {
                way,
                path: revision.after.path,
                at: revision.after.at,
                is_there: revision.after.meta.is_some(),
                texts: [revision.before.text, revision.after.text],
            }));
            true
        })?;
        Ok(Self {
            history,
            all: all.into_iter().rev().collect::<Result<_>>()?,
            committed: origins.at((history, top), path, since),
        })
    }

    /// Whether every change to it is known to have been made here.
    pub fn are_all_own(&self) -> bool {
        !self.all.is_empty() && self.all.iter().all(|update| update.way == Way::Own)
    }

    /// Whether it was renamed here to `path`.
    pub fn has_own_name(&self, path: &RelPath) -> bool {
        let first = self.all.iter().find(|it| it.is_there && it.path == *path);
        first.is_some_and(|update| update.way == Way::Own)
    }

    /// `before`, with as much of the change to `after` as the checkout got by itself before the rest arrived.
    pub fn with_own_part(&self, [before, after]: [&[u8]; 2]) -> Vec<u8> {
        let mut text = before.to_vec();
        for [old, new] in &self.committed.by_third {
            let [old, new] = [old, new].map(|it| it.as_deref().unwrap_or_default());
            if with_part_in([&text, after], old) == text {
                text = with_part_in([&text, after], new);
            }
        }
        let of_third = text.clone();
        for update in &self.all {
            let [old, new] = &update.texts;
            // What it has dropped again by then is no longer its own.
            if self.is_sources(update) {
                text = with_part_in([&of_third, &text], old);
            }
            match with_part_in([&text, after], new) {
                more if more != text && update.way != Way::Own => break,
                more => text = more,
            }
        }
        text
    }

    fn is_sources(&self, update: &Update) -> bool {
        update.way == Way::Merged && self.committed.has_sources
    }

    /// Whether it became `after`, or with `None` was deleted, by the checkout's own doing.
    pub fn is_own_version(&self, after: Option<&FileVersion<'a>>) -> OrDoubt<bool> {
        let mut commits = self.committed.by_third.iter();
        let Some(after) = after else {
            // A stash or a rebase puts it back for a moment.
            let last = self
                .all
                .iter()
                .rfind(|it| it.way == Way::Own || self.is_sources(it));
            return Ok(last.is_some_and(|it| it.way == Way::Own && !it.is_there)
                || commits.any(|[_, it]| it.is_none()));
        };
        for [old, new] in commits.filter(|_| after.node.is_file()) {
            let size = new.as_ref().map_or(0, Vec::len) as u64;
            if old != new && new.is_some() && after.tree.bytes(&after.node, size)? == *new {
                return Ok(true);
            }
        }
        let mut is_own = false;
        for update in self.all.iter().filter(|update| update.is_there) {
            let node = self.history.node(&update.path, update.at)?;
            let version = FileVersion::of(self.history, node.as_ref());
            if version.as_ref().map(FileVersion::perm) == Some(after.perm())
                && same_contents(version.as_ref(), Some(after))?
            {
                if self.is_sources(update) || (!is_own && update.way != Way::Own) {
                    return Ok(false);
                }
                is_own = true;
            }
        }
        Ok(is_own)
    }
}
