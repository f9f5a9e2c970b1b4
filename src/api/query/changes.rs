//! Net changes as every front end gets them: listed, counted, and outlined for a person.

use std::collections::{BTreeMap, HashMap, HashSet};

use schemars::JsonSchema;
use serde::Serialize;

use crate::api::report::PathName;
use crate::api::workspace::Scope;
use crate::changes::{
    Counts, Difference, LARGE_DELETION, PathChange, Told, is_large_deletion, told,
};
use crate::history::{History, Ignores, RegenerableTrees};
use crate::sys::RelPath;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, JsonSchema)]
#[serde(rename_all = "lowercase")]
pub enum ChangeKind {
    Added,
    Deleted,
    Modified,
    Attributes,
    Renamed,
    Unknown,
}

/// The net change of one path.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct ChangeReport {
    pub path: PathName,
    pub change: ChangeKind,
    /// The name before a rename.
    pub from: Option<PathName>,
    #[serde(skip)]
    pub is_dir: bool,
    /// What the kind leaves unsaid.
    #[serde(skip)]
    pub detail: Option<String>,
}

impl ChangeReport {
    pub(in crate::api) fn new(change: &PathChange, scope: &Scope) -> Self {
        let (kind, detail) = match &change.difference {
            Difference::Added => (ChangeKind::Added, None),
            Difference::Deleted => (ChangeKind::Deleted, None),
            Difference::Modified => (ChangeKind::Modified, None),
            Difference::Attributes => (ChangeKind::Attributes, Some("attributes".into())),
            Difference::Renamed { modified } => {
                (ChangeKind::Renamed, modified.then(|| "modified".into()))
            }
            Difference::Unknown(doubt) => (ChangeKind::Unknown, Some(doubt.to_string())),
        };
        let (path, old) = (scope.name(&change.path), change.paths().next());
        Self {
            from: old.map(|old| scope.name(old)).filter(|old| *old != path),
            path,
            change: kind,
            is_dir: change.is_dir(),
            detail,
        }
    }

    /// The name before a rename, and the path.
    pub fn paths(&self) -> impl Iterator<Item = &PathName> {
        self.from.iter().chain([&self.path])
    }
}

/// What a step, a prompt, a session or a run changed in the end.
#[derive(Debug, Clone, Serialize, JsonSchema)]
pub struct NetChanges {
    /// A directory that came or went with its contents is counted, and not listed.
    pub changes: Vec<ChangeReport>,
    pub counts: Counts,
    /// Without git's own files.
    #[serde(skip)]
    pub own_counts: Counts,
    /// The same for a person. What is gone comes first.
    #[serde(skip)]
    pub outline: Vec<OutlineItem>,
    #[serde(skip)]
    pub is_large_deletion: bool,
}

/// A path, or a directory that stands for all the changes in it.
#[derive(Debug, Clone)]
pub struct OutlineItem {
    pub change: ChangeReport,
    pub folded: Option<Counts>,
}

/// Why the changes in a directory are told in one line.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Fold {
    Git,
    Ignored,
    Deleted,
}

/// The order of an outline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Prominence {
    /// Git cannot bring it back.
    Lost,
    Deleted,
    /// Tools can make it again.
    Cleared,
    Changed,
    Noise,
}

/// Makes reports of the changes in one snapshot.
pub(in crate::api) struct Reporter<'a> {
    pub history: &'a History,
    pub scope: &'a Scope,
    /// `None` if nothing is to be folded.
    ignores: Option<Ignores<'a>>,
}

impl<'a> Reporter<'a> {
    pub fn new(history: &'a History, scope: &'a Scope, folds: bool) -> Self {
        Self {
            history,
            scope,
            ignores: folds.then(|| Ignores::new(history, History::NOW)),
        }
    }

    pub fn net(&self, changes: &[PathChange]) -> NetChanges {
        let mut folder = Folder::new(self, changes);
        let (mut listed, mut counts, mut items) = (Vec::new(), Counts::default(), Vec::new());
        let unfolded = |change: &PathChange| (rank_of(change), self.item(change));
        let mut folded = BTreeMap::<_, (Counts, Vec<&PathChange>)>::new();
        for (change, told) in told(changes) {
            counts.add(change);
            let shown = (told == Told::Listed).then_some(change);
            listed.extend(shown.map(|change| ChangeReport::new(change, self.scope)));
            if let Some(top) = folder.top_of(&change.path, change.is_dir()) {
                let (counts, inside) = folded.entry(top).or_default();
                counts.add(change);
                inside.extend(shown);
            } else {
                items.extend(shown.map(unfolded));
            }
        }
        for ((top, fold), (counts, inside)) in folded {
            let rank = folder.rank(&top, fold, counts);
            if fold == Fold::Deleted && counts.total() < LARGE_DELETION {
                items.extend(inside.into_iter().map(unfolded));
            } else if let [only] = inside[..] {
                items.push((rank, self.item(only)));
            } else {
                items.push((rank, folder.item(&top, counts)));
            }
        }
        items.sort_by_key(|(rank, _)| *rank);
        NetChanges {
            changes: listed,
            own_counts: Counts::without_git(changes),
            counts,
            outline: items.into_iter().map(|(_, item)| item).collect(),
            is_large_deletion: is_large_deletion(self.history, changes),
        }
    }

    fn item(&self, change: &PathChange) -> OutlineItem {
        OutlineItem {
            change: ChangeReport::new(change, self.scope),
            folded: None,
        }
    }
}

fn rank_of(change: &PathChange) -> Prominence {
    match change.difference {
        Difference::Deleted if !change.path.in_git_dir() => Prominence::Deleted,
        _ => Prominence::Changed,
    }
}

/// Finds the directory that each of some changes is folded into.
struct Folder<'a> {
    reporter: &'a Reporter<'a>,
    deleted: HashSet<&'a RelPath>,
    tops: HashMap<RelPath, Option<(RelPath, Fold)>>,
}

impl<'a> Folder<'a> {
    fn new(reporter: &'a Reporter<'a>, changes: &'a [PathChange]) -> Self {
        let deleted = (changes.iter())
            .filter(|change| change.is_dir() && change.difference == Difference::Deleted);
        Self {
            reporter,
            deleted: deleted.map(|change| &change.path).collect(),
            tops: HashMap::new(),
        }
    }

    /// The outermost one, at or above `path`.
    fn top_of(&mut self, path: &RelPath, is_dir: bool) -> Option<(RelPath, Fold)> {
        let Reporter { scope, ignores, .. } = self.reporter;
        let ignores = ignores
            .as_ref()
            .filter(|_| !path.is_root() && !scope.tops().contains(path))?;
        let parent = path.parent();
        if !self.tops.contains_key(&parent) {
            let top = self.top_of(&parent, true);
            self.tops.insert(parent.clone(), top);
        }
        self.tops[&parent].clone().or_else(|| {
            let fold = match () {
                () if path.name() == ".git" => Fold::Git,
                () if ignores.covers(path, is_dir) => Fold::Ignored,
                () if is_dir && self.deleted.contains(path) => Fold::Deleted,
                () => return None,
            };
            Some((path.clone(), fold))
        })
    }

    fn rank(&self, top: &RelPath, fold: Fold, counts: Counts) -> Prominence {
        let is_gone = self.deleted.contains(top);
        let mut trees = RegenerableTrees::new(self.reporter.history);
        if counts.deleted == 0 || (fold == Fold::Git && !is_gone) {
            return Prominence::Noise;
        }
        match trees.holding(top, History::NOW) {
            Some(_) if is_gone => Prominence::Cleared,
            Some(_) => Prominence::Noise,
            None => Prominence::Lost,
        }
    }

    fn item(&self, top: &RelPath, counts: Counts) -> OutlineItem {
        let is_gone = self.deleted.contains(top);
        OutlineItem {
            change: ChangeReport {
                path: self.reporter.scope.name(top),
                change: if is_gone {
                    ChangeKind::Deleted
                } else {
                    ChangeKind::Modified
                },
                from: None,
                is_dir: true,
                detail: None,
            },
            folded: Some(counts),
        }
    }
}
