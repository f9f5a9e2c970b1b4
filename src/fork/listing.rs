//! Lists all that a directory held at an instant, and where each thing is to be had.
//!
//! Most of a tree is as it was, and asking history about each name would take longer than copying it. So
//! a name is taken from the disk if no record mentions it and its ctime is older than the instant.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::OsStr;

use super::moment::{Moment, ROUNDS};
use crate::error::Result;
use crate::history::History;
use crate::policy::{CACHE_TAG, git_files, is_regenerable_name};
use crate::store::{Loss, Seq};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{Meta, RelPath};
use crate::tree::{Doubt, Extras, Names, Node, OrDoubt, Recipe, Split, Tree};

pub(super) enum Source {
    /// A file that is at this live path, and unchanged since the instant.
    Unchanged(RelPath),
    /// A file of which history has nothing, so that the live one stands in, whatever happens to it.
    Present(RelPath),
    Recorded(Box<(Recipe, Extras)>),
    /// A file that is being written. History is asked again when it is copied.
    Busy,
}

pub(super) struct Item {
    pub meta: Meta,
    pub source: Source,
    /// The origin has had something else at this path since.
    pub is_superseded: bool,
}

/// Paths are relative to the directory.
#[derive(Default)]
pub struct Listing {
    /// The directory, as it was called at the instant.
    pub(super) top: RelPath,
    pub(super) items: BTreeMap<RelPath, Item>,
    /// What history cannot give.
    pub left: BTreeMap<RelPath, Doubt>,
    /// The regenerable trees and the skipped paths that are as they are now.
    pub from_present: BTreeSet<RelPath>,
    /// Other worktrees inside, and git's records of any. A copy would claim the live ones.
    pub other_worktrees: BTreeSet<RelPath>,
}

/// Whether the contents of a `.git` file make its directory a linked worktree.
pub(super) fn is_worktree_pointer(contents: &[u8]) -> bool {
    let git_dir = git_files::pointer("/".as_ref(), contents);
    git_dir.parent().is_some_and(|it| it.ends_with("worktrees"))
}

impl Listing {
    /// Without `has_git`, the directory's own `.git` is left out.
    pub fn of(moment: &mut Moment<'_>, top: &RelPath, has_git: bool) -> Result<Self> {
        let mut listing = Self {
            top: top.clone(),
            ..Self::default()
        };
        let mut due = vec![RelPath::root()];
        for round in 0.. {
            let mut scan = Scan {
                moment,
                listing: &mut listing,
                has_git,
            };
            due.iter().try_for_each(|path| scan.afresh(path))?;
            let Some(seen) = moment.history().map(History::latest).transpose()? else {
                break;
            };
            moment.refresh()?;
            due = listing.overtaken(moment, seen.seq, has_git)?;
            if due.is_empty() || round == ROUNDS {
                let given_up = due.into_iter().map(|path| (path, Doubt::Changing));
                listing.left.extend(given_up);
                break;
            }
        }
        Scan {
            moment,
            listing: &mut listing,
            has_git,
        }
        .renew_regenerable()?;
        Ok(listing)
    }

    pub(super) fn then(&self, path: &RelPath) -> RelPath {
        self.top.join(path.as_path())
    }

    fn forget(&mut self, top: &RelPath) {
        let from_top = self.items.range(top.clone()..).map(|(path, _)| path);
        let near = from_top.take_while(|path| path.as_bytes().starts_with(top.as_bytes()));
        for path in Vec::from_iter(near.filter(|path| path.within(top)).cloned()) {
            self.items.remove(&path);
        }
        self.left.retain(|path, _| !path.within(top));
        self.from_present.retain(|path| !path.within(top));
    }

    /// The paths that may be listed wrongly, because they came or went after `seen`, where the snapshot ended.
    fn overtaken(&self, moment: &Moment<'_>, seen: Seq, has_git: bool) -> Result<Vec<RelPath>> {
        let (Some(history), mut changed) = (moment.history(), BTreeSet::new()) else {
            return Ok(Vec::new());
        };
        history.index.scan_changes(seen, |_, change| {
            changed.extend(change.op.changes_name().then(|| change.path.clone()));
        })?;
        let changing = self.left.iter().filter(|(_, it)| **it == Doubt::Changing);
        let mut due = Vec::from_iter(changing.map(|(path, _)| path.clone()));
        let changed = RelPath::outermost(&changed);
        let names = history.renames().former_names(&changed, moment.at.seq)?;
        for then in names.all() {
            let Some(path) = then.rebased(&self.top, &RelPath::root()) else {
                due.extend(self.top.within(then).then(RelPath::root));
                continue;
            };
            let is_left_out = !self.items.contains_key(&path.parent())
                || (!has_git && path.as_bytes() == b".git")
                || path.within_any(self.from_present.iter().chain(&self.other_worktrees));
            let Ok(wanted) = history.node(then, moment.at).split()? else {
                due.extend((!is_left_out).then_some(path));
                continue;
            };
            let is_right = match (wanted, self.items.get(&path)) {
                (Some(node), Some(item)) => !node.is_dir() && node.meta.same_inode(&item.meta),
                (wanted, listed) => wanted.is_none() && listed.is_none(),
            };
            due.extend((!is_right && !is_left_out).then_some(path));
        }
        Ok(RelPath::outermost(&due))
    }

    /// Whether something is listed at `path`.
    pub fn has(&self, path: &RelPath) -> bool {
        self.items.contains_key(path)
    }

    /// Keeps the directories, and those other things for which `stays` holds.
    pub(super) fn retain_files(&mut self, stays: impl Fn(&RelPath) -> bool) {
        (self.items).retain(|path, item| item.meta.is_dir() || stays(path));
    }
}

struct Scan<'a> {
    moment: &'a Moment<'a>,
    listing: &'a mut Listing,
    has_git: bool,
}

impl Scan<'_> {
    fn note(&mut self, path: &RelPath, listed: OrDoubt<()>) -> Result<()> {
        if let Err(doubt) = listed.split()? {
            self.listing.left.insert(path.clone(), doubt);
        }
        Ok(())
    }

    fn add(&mut self, path: &RelPath, meta: Meta, source: Source, is_superseded: bool) {
        let item = Item {
            meta,
            source,
            is_superseded,
        };
        self.listing.items.insert(path.clone(), item);
    }

    /// Lists `path` and all below it, in place of what is listed there.
    fn afresh(&mut self, path: &RelPath) -> Result<()> {
        self.listing.forget(path);
        let then = self.listing.then(path);
        match self.moment.history() {
            Some(history) if !self.moment.is_skipped(&then, true) => {
                self.recorded(history, path, history.node(&then, self.moment.at))
            }
            _ => self.present(path, &then),
        }
    }

    /// Lists what is at `live` now, as `path`.
    fn present(&mut self, path: &RelPath, live: &RelPath) -> Result<()> {
        let listed = self.moment.files().node(live).and_then(|node| {
            self.listing
                .from_present
                .extend(node.as_ref().map(|_| path.clone()));
            node.map_or(Ok(()), |node| self.live(path, node, false))
        });
        self.note(path, listed)
    }

    /// Takes out of `names` what a fork must not have. Returns false if that is the whole directory.
    fn sift(&mut self, path: &RelPath, names: &mut Names) -> bool {
        let has = |names: &Names, name: &str| names.contains(OsStr::new(name));
        if has(names, "HEAD") && has(names, "objects") && names.remove(OsStr::new("worktrees")) {
            self.listing.other_worktrees.insert(path.join("worktrees"));
        }
        if path.is_root() {
            names.retain(|name| self.has_git || name != ".git");
        } else if has(names, ".git") {
            let read = |tree: &dyn Tree, node: Node| tree.text(&node);
            let pointer = self
                .moment
                .with_node(&self.listing.then(path).join(".git"), read);
            if matches!(pointer, Ok(Some(Some(text))) if is_worktree_pointer(&text)) {
                self.listing.other_worktrees.insert(path.clone());
                return false;
            }
        }
        true
    }

    /// Lists a live node. With `is_exact`, it is as it was, and what is below it must be so too.
    fn live(&mut self, path: &RelPath, node: Node, is_exact: bool) -> OrDoubt<()> {
        let files = self.moment.files();
        if node.is_file() {
            let source = match is_exact {
                true => Source::Unchanged(node.path),
                false => Source::Present(node.path),
            };
            self.add(path, node.meta, source, false);
            return Ok(());
        }
        let names = node.is_dir().then(|| files.names(&node)).transpose()?;
        let mut names = names.unwrap_or_default();
        if self.sift(path, &mut names) {
            let source = Source::Recorded((Recipe::default(), files.extras(&node)?).into());
            self.add(path, node.meta, source, false);
            for name in names {
                let (path, live) = (path.join(&name), node.path.join(&name));
                let listed = files.node(&live).and_then(|child| match child {
                    Some(child) if !is_exact => self.live(&path, child, false),
                    Some(child) if self.is_old(&child) => self.live(&path, child, true),
                    _ if is_exact => Ok(self.afresh(&path)?),
                    _ => Ok(()),
                });
                self.note(&path, listed)?;
            }
        }
        Ok(())
    }

    /// Whether nothing has happened to the inode since the instant, seen or unseen. A rename counts too.
    fn is_old(&self, live: &Node) -> bool {
        live.meta.ctime.plus(FILE_CLOCK_LAG) <= self.moment.at.time
    }

    fn recorded(
        &mut self,
        history: &History,
        path: &RelPath,
        node: OrDoubt<Option<Node>>,
    ) -> Result<()> {
        let listed = node.and_then(|node| match node {
            Some(dir) if dir.is_dir() => self.recorded_dir(history, path, dir),
            Some(file) => self.recorded_file(history, path, &file),
            None => Ok(()),
        });
        self.note(path, listed)
    }

    fn recorded_file(&mut self, history: &History, path: &RelPath, file: &Node) -> OrDoubt<()> {
        let source = match parts_of(history, file).split()? {
            Ok(parts) => Source::Recorded(parts.into()),
            Err(Doubt::Changing) if file.is_file() => Source::Busy,
            Err(doubt) => return Err(doubt.into()),
        };
        self.add(path, file.meta, source, !file.is_unchanged());
        Ok(())
    }

    fn recorded_dir(&mut self, history: &History, path: &RelPath, dir: Node) -> OrDoubt<()> {
        let mut names = history.candidates(&dir)?;
        if !self.sift(path, &mut names) {
            return Ok(());
        }
        let source = Source::Recorded((Recipe::default(), history.extras_of(&dir)?).into());
        let mtime = history.mtime_of_dir(&dir)?;
        self.add(path, Meta { mtime, ..dir.meta }, source, false);
        let doubt = history.directory_doubt(&dir)?;
        (self.listing.left).extend(doubt.map(|doubt| (path.clone(), doubt)));
        let (touched, home) = (history.touched(&dir)?, history.home_of_dir(&dir)?);
        for name in names {
            let (path, live) = (path.join(&name), home.as_ref().map(|it| it.join(&name)));
            let now = live.and_then(|live| self.moment.files().node(&live).ok()?);
            let is_dir = now.as_ref().is_some_and(Node::is_dir);
            match now {
                Some(now) if self.moment.is_skipped(&dir.path.join(&name), is_dir) => {
                    self.present(&path, &now.path)?
                }
                Some(now) if !touched.contains(&name) && self.is_old(&now) => {
                    let listed = self.live(&path, now, true);
                    self.note(&path, listed)?
                }
                _ => self.recorded(history, &path, history.child(&dir, &name))?,
            }
        }
        Ok(())
    }

    /// A regenerable tree that history cannot give whole is taken from the present, whole. A mixture of
    /// two installs is of no use to anyone.
    fn renew_regenerable(&mut self) -> Result<()> {
        let Some(history) = self.moment.history() else {
            return Ok(());
        };
        let mut trees = BTreeSet::new();
        for (path, doubt) in &self.listing.left {
            let is_tree = |dir: &RelPath| {
                is_regenerable_name(dir.name())
                    || self.listing.has(&dir.join(CACHE_TAG))
                    || (dir == path && *doubt == Doubt::Lost(Loss::Expired))
            };
            trees.extend(path.ancestors().filter(is_tree).last());
        }
        for tree in RelPath::outermost(&trees) {
            let then = self.listing.then(&tree);
            let live = history.renames().place_now(&then, self.moment.at.seq)?;
            self.listing.forget(&tree);
            self.present(&tree, &live)?;
            if !self.listing.has(&tree) {
                self.listing.left.insert(tree, Doubt::Lost(Loss::Expired));
            }
        }
        Ok(())
    }
}

/// The bytes and the other attributes of anything but a directory.
pub(super) fn parts_of(history: &History, node: &Node) -> OrDoubt<(Recipe, Extras)> {
    let home = history.home(node, None)?;
    let recipe = node.is_file().then(|| history.recipe(node, home.as_ref()));
    let recipe = recipe.transpose()?.unwrap_or_default();
    Ok((recipe, history.extras(node, home.as_ref())?))
}
