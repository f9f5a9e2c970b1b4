//! The names that hard-linked files have now. Nothing lists them, so directories are searched.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet, hash_map};

use parking_lot::Mutex;

use super::inode::is_shut;
use super::steps::outermost;
use super::{History, Reach, Steps};
use crate::error::Result;
use crate::store::{Change, Instant, Op, Seq, StepId, StepKind, StepSpan};
use crate::sys::{BLOCK, Ino, Meta, RelPath, Timestamp};
use crate::tree::{Node, Split, Tree};

/// Looking at a live file costs about as much as going through this many records.
const RECORDS_PER_FILE: usize = 8;

/// What a search has found.
#[derive(Debug, Default)]
pub struct Links {
    names: HashMap<Ino, BTreeSet<RelPath>>,
    /// A directory of the user's own whose mode kept the search out.
    pub shut: Option<RelPath>,
}

impl Links {
    /// Finds the files that `count` at `tops`, and below those that are marked as deep.
    pub fn find(
        files: &dyn Tree,
        tops: impl IntoIterator<Item = (RelPath, bool)>,
        counts: impl Fn(&Meta) -> bool,
    ) -> Result<Self> {
        let mut links = Self::default();
        for (top, deep) in tops {
            let top = files.node(&top).split()?.ok().flatten();
            let Some(top) = top.filter(|top| deep || !top.meta.is_dir()) else {
                continue;
            };
            files.scan(top, &mut |Node { path, meta, .. }| {
                if is_shut(meta) {
                    links.shut.get_or_insert_with(|| path.clone());
                } else if !meta.is_dir() && counts(meta) {
                    let names = links.names.entry(meta.ino).or_default();
                    names.insert(path.clone());
                }
            })?;
        }
        Ok(links)
    }

    /// Finds the files that had several names at `at`, and have had a change since that `counts`.
    /// Only the name that was used has a record of it.
    ///
    /// It goes through the files at `tops` or through the records since, whichever are fewer. If the
    /// records show no such change, nothing is searched.
    pub fn changed_since(
        history: &History,
        at: Instant,
        tops: impl IntoIterator<Item = (RelPath, bool)>,
        counts: impl Fn(&Change) -> bool,
    ) -> Result<Self> {
        let (index, tops) = (&history.index, Vec::from_iter(tops));
        let is_changed = |ino| {
            let mut is_first = true;
            let is_changed = index.find_change(ino, at.seq, |_, change| {
                // A file that gets its second name later has a record at its first.
                let was_alone = std::mem::take(&mut is_first) && !change.meta.has_other_names();
                if was_alone || change.op == Op::Born || change.is_death() {
                    return Some(false);
                }
                (change.alters() && counts(change)).then_some(true)
            });
            is_changed.map(|it| it == Some(true))
        };
        let mut most = tops.len().max(1);
        while index.has_more_entries(at.seq, most * RECORDS_PER_FILE)? {
            if let Some(files) = few_files(history.files(), &tops, most)? {
                let mut links = Self::default();
                for Node { path, meta, .. } in files {
                    if is_changed(meta.ino)? {
                        links.names.entry(meta.ino).or_default().insert(path);
                    }
                }
                return Ok(links);
            }
            most *= 4;
        }
        let mut changed = HashSet::new();
        for ino in index.inodes_since(at.seq)? {
            changed.extend(is_changed(ino)?.then_some(ino));
        }
        if changed.is_empty() {
            return Ok(Self::default());
        }
        Self::find(history.files(), tops, |meta| changed.contains(&meta.ino))
    }

    pub fn of(&self, ino: Ino) -> impl Iterator<Item = &RelPath> {
        self.names.get(&ino).into_iter().flatten()
    }

    pub fn all(&self) -> impl Iterator<Item = &RelPath> {
        self.names.values().flatten()
    }
}

/// The files that `Links::find` would come across. `None` if there are more than `most` paths, or if
/// some cannot be seen.
fn few_files(
    files: &dyn Tree,
    tops: &[(RelPath, bool)],
    mut most: usize,
) -> Result<Option<Vec<Node>>> {
    let (mut due, mut found) = (tops.to_vec(), Vec::new());
    while let Some((path, deep)) = due.pop() {
        match files.node(&path).split()? {
            Ok(Some(dir)) if dir.is_dir() && deep => {
                // Its size tells of a long listing beforehand.
                let is_long = dir.meta.size.saturating_sub(BLOCK) / 64 > most as u64;
                let names = (!is_long && !is_shut(&dir.meta)).then(|| files.names(&dir));
                match names.transpose().split()? {
                    Ok(Some(names)) if names.len() <= most => {
                        most -= names.len();
                        due.extend(names.iter().map(|name| (path.join(name), true)));
                    }
                    _ => return Ok(None),
                }
            }
            Ok(node) => found.extend(node.filter(|node| !node.is_dir())),
            Err(_) => return Ok(None),
        }
    }
    Ok(Some(found))
}

#[derive(Default)]
pub struct LinkCache {
    /// The files with several names in each project that has been searched.
    projects: Mutex<HashMap<RelPath, Links>>,
    users: Mutex<HashMap<(Ino, Timestamp), Users>>,
}

/// The steps that have used each name of one file.
type Users = HashMap<RelPath, BTreeSet<StepId>>;

impl History {
    /// All names that a file had at its instant. Its project is searched, once, only if records do not
    /// tell them all. Names beyond that, which have no record, are left out.
    pub fn names_of(&self, file: &Node) -> Result<BTreeSet<RelPath>> {
        let (renames, Node { meta, at, .. }) = (self.renames(), file);
        let add = |names: &mut BTreeSet<RelPath>, now: RelPath| -> Result<()> {
            let then = renames
                .directory_origin(&now.parent(), at.seq)?
                .join(now.name());
            if matches!(self.node(&then, *at).split()?, Ok(Some(it)) if it.meta.same_inode(meta)) {
                names.insert(then);
            }
            Ok(())
        };
        let (mut names, mut recorded) = (BTreeSet::from([file.path.clone()]), HashMap::new());
        self.index.find_change(meta.ino, Seq(0), |entry, change| {
            recorded.insert(change.path.clone(), entry.seq);
            (entry.seq > at.seq && change.is_death()).then_some(())
        })?;
        for (path, seq) in recorded {
            add(&mut names, renames.place_now(&path, seq)?)?;
        }
        if names.len() < meta.nlink as usize {
            let project = (self.repositories()).project_of(&renames.place_now(&file.path, at.seq)?);
            let mut searched = self.links.projects.lock();
            if !searched.contains_key(&project) {
                let found = Links::find(
                    self.files(),
                    [(project.clone(), true)],
                    Meta::has_other_names,
                )?;
                searched.insert(project.clone(), found);
            }
            let live = Vec::from_iter(searched[&project].of(meta.ino).cloned());
            drop(searched);
            live.into_iter().try_for_each(|now| add(&mut names, now))?;
        }
        Ok(names)
    }
}

impl Steps<'_> {
    /// The steps that changed a file, if it has several names, after one position and up to another.
    pub fn altering_linked(self, file: &Meta, [after, upto]: [Seq; 2]) -> Result<BTreeSet<StepId>> {
        let mut steps = BTreeSet::new();
        if file.has_other_names() {
            self.index.find_change(file.ino, after, |entry, change| {
                let counts = entry.seq <= upto && change.alters() && change.meta.same_inode(file);
                steps.extend(counts.then_some(change.by.step));
                (entry.seq >= upto).then_some(())
            })?;
        }
        Ok(steps)
    }

    /// The names under which a file has been changed, moved or removed, and whether by one of `steps`.
    fn names_used(self, file: &Meta, steps: &BTreeSet<StepId>) -> Result<Vec<(RelPath, bool)>> {
        let (_index_first, cache) = (self.index.lock(), &self.history.links);
        let (inode, mut users) = ((file.ino, file.btime), cache.users.lock());
        if let hash_map::Entry::Vacant(unknown) = users.entry(inode) {
            let mut found = Users::new();
            self.index.find_change(file.ino, Seq(0), |_, change| {
                // The name that a link is made from gets a record, but stays as it was.
                if change.meta.same_inode(file) && (change.alters() || change.op.changes_name()) {
                    found
                        .entry(change.path.clone())
                        .or_default()
                        .insert(change.by.step);
                }
                None::<()>
            })?;
            unknown.insert(found);
        }
        let each = users[&inode].iter();
        Ok(each
            .map(|(name, by)| (name.clone(), !by.is_disjoint(steps)))
            .collect())
    }

    /// The step's reach, and the other names in the same project of the files that it wrote to. It
    /// changed those too, although no record names them. A name that the steps `together` have used counts
    /// wherever it is, and even if it has gone since.
    pub fn reach_through_links(
        self,
        span: &StepSpan,
        scope: &[RelPath],
        together: &BTreeSet<StepId>,
    ) -> Result<Vec<Reach>> {
        let mut reach = self.reach(span, scope)?;
        let mut written: BTreeMap<(RelPath, Ino), Meta> = BTreeMap::new();
        self.index.of_step_near(span, scope, |entry| {
            let linked = entry.change().filter(|change| {
                matches!(change.op, Op::Data | Op::Attr)
                    && change.meta.has_other_names()
                    && !change.class.is_regenerable()
                    && change.path.within_any(scope)
            });
            written
                .extend(linked.map(|change| ((change.path.clone(), change.meta.ino), change.meta)));
            Ok(())
        })?;
        if written.is_empty() {
            return Ok(reach);
        }
        // A restore writes to a file only if it covers all of its names, in whatever project.
        let project_of = |path: &RelPath| match scope.iter().find(|top| path.within(top)) {
            Some(top) if span.step.kind != StepKind::Command => top.clone(),
            _ => self.history.repositories().project_of(path),
        };
        let by_path: HashMap<&RelPath, &Reach> = reach.iter().map(|it| (&it.path, it)).collect();
        let mut projects: BTreeMap<RelPath, HashMap<Ino, (Meta, &Reach)>> = BTreeMap::new();
        for ((path, _), meta) in written {
            if let Some(own) = path.ancestors().find_map(|above| by_path.get(&above)) {
                let files = projects.entry(project_of(&path)).or_default();
                files.insert(meta.ino, (meta, own));
            }
        }
        let mut others = Vec::new();
        for (project, files) in projects {
            let links = Links::find(self.history.files(), [(project.clone(), true)], |meta| {
                files.contains_key(&meta.ino)
            })?;
            for (meta, own) in files.values() {
                // A later save has given such a name a file of its own, with the change in it.
                let is_saved_over = |name: &RelPath| {
                    project_of(name) == project
                        && matches!(self.history.live_meta(name), Ok(Some(now)) if now.is_file())
                };
                let used = self.names_used(meta, together)?.into_iter();
                let used = used.filter(|(name, is_theirs)| *is_theirs || is_saved_over(name));
                let mut names = BTreeSet::from_iter(used.map(|(name, _)| name));
                for now in links.of(meta.ino).filter(|it| project_of(it) == project) {
                    let dir =
                        (self.history.renames()).directory_origin(&now.parent(), own.before.seq)?;
                    names.insert(dir.join(now.name()));
                }
                for name in names.into_iter().filter(|name| name.within_any(scope)) {
                    let then = self.history.node(&name, own.before).split()?;
                    if matches!(then, Ok(Some(node)) if node.meta.same_inode(meta)) {
                        others.push(Reach {
                            path: name,
                            deep: false,
                            ..(*own).clone()
                        });
                    }
                }
            }
        }
        reach.extend(others);
        Ok(outermost(reach))
    }
}
