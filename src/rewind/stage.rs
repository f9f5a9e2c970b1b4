//! Builds a new directory in the store, on the bare disk and on every core. The daemon then moves
//! it into the tree whole, which spares several round trips and a record for each file.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::AsFd;
use std::path::PathBuf;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::executor::Executor;
use super::plan::ActionKind;
use super::plan::PlanAction;
use super::writer::{Direct, WritableTree};
use crate::error::{Context, Result};
use crate::history::History;
use crate::store::Layout;
use crate::sys::{self, Meta, NewNode, RelPath, RootDir, Timestamp};
use crate::tree::{Split, Storage};

/// Files are handed to the threads this many at a time.
const SHARE: usize = 128;
const MOST_THREADS: usize = 8;

/// Files that were written from bytes with the right hash, and found to have the right attributes.
/// While one's inode stays exactly so, verifying it needs no second reading.
pub type Built = HashMap<RelPath, Meta>;

pub struct StagedDir<'a> {
    /// Where the directory waits. It is gone from there once the daemon has taken it.
    pub place: PathBuf,
    /// The actions that are still to be done, in the tree.
    pub rest: Vec<&'a PlanAction>,
    pub built: Built,
}

/// An action that was done, with its inode if that needs no more verifying.
type Done<'a> = (&'a PlanAction, Option<Meta>);

struct StagingArea<'a> {
    tree: RootDir,
    top: &'a RelPath,
    name: RelPath,
    /// Whether new files could inherit an ACL here, which the plan would not expect.
    has_xattrs: bool,
}

impl StagingArea<'_> {
    fn perform<'a>(
        &self,
        storage: &dyn Storage,
        actions: impl Iterator<Item = &'a PlanAction>,
    ) -> Result<Vec<Done<'a>>> {
        let mut direct = Direct::new(&self.tree);
        let mut builder = Executor::new(&mut direct)?;
        let mut done = Vec::new();
        for action in actions {
            let path = action.path.rebased(self.top, &self.name);
            let path = path.unwrap_or_default();
            if builder.perform(storage, action, &path).split()?.is_err() {
                continue;
            }
            let ActionKind::Create(wanted, _) = &action.kind else {
                done.push((action, None));
                continue;
            };
            let meta = &wanted.meta;
            let is_plain = !self.has_xattrs && wanted.extras.xattrs.is_empty();
            let is_right = |now: &Meta| {
                (now.mode, now.uid, now.gid, now.size) == (meta.mode, meta.uid, meta.gid, meta.size)
            };
            let inode = (is_plain && meta.is_file() && meta.nlink == 1)
                .then(|| builder.writer.meta(&path).ok().flatten())
                .flatten();
            done.push((action, inode.filter(is_right)));
        }
        Ok(done)
    }
}

/// Builds `top` from those of `inside` that make something new. `None` if the store cannot be used.
/// What fails here is left to be tried again in the tree.
pub fn build<'a>(
    storage: &dyn Storage,
    layout: &Layout,
    top: &RelPath,
    inside: &'a [PlanAction],
    progress: &dyn Fn(usize),
) -> Result<Option<StagedDir<'a>>> {
    let stage = layout.stage();
    let name = RelPath::root().join(layout.staged_name(top));
    _ = sys::remove_tree(&stage);
    let prepared = std::fs::create_dir(&stage).and_then(|()| {
        let tree = RootDir::open(&stage)?;
        Direct::new(&tree).make(&name, NewNode::PRIVATE_DIR)?;
        Ok((!sys::xattr::all(tree.as_fd())?.is_empty(), tree))
    });
    let Ok((has_xattrs, tree)) = prepared else {
        return Ok(None);
    };
    let area = StagingArea {
        tree,
        top,
        name,
        has_xattrs,
    };

    // What lies in a directory that is moved in later has no parent here, and simply fails.
    let creates = |dirs: bool| {
        inside.iter().filter(move |action| !action.replace && matches!(&action.kind, ActionKind::Create(wanted, _) if wanted.meta.is_dir() == dirs))
    };
    let mut done = area.perform(storage, creates(true))?;
    let files: Vec<&PlanAction> = creates(false).collect();
    let next = AtomicUsize::new(0);
    let shares = || std::iter::from_fn(|| files.chunks(SHARE).nth(next.fetch_add(1, Relaxed)));
    let cores = std::thread::available_parallelism().map_or(1, usize::from);
    let threads = cores.min(MOST_THREADS).min(files.len().div_ceil(SHARE));
    std::thread::scope(|scope| {
        // New files need only saved bytes, so these threads have no use for the live tree.
        let help = || {
            let history = History::open(layout, None, Timestamp::MAX)?;
            area.perform(&history, shares().flatten().copied())
        };
        let helpers: Vec<_> = (1..threads).map(|_| scope.spawn(help)).collect();
        let own = shares().inspect(|_| progress(next.load(Relaxed) * SHARE));
        done.extend(area.perform(storage, own.flatten().copied())?);
        helpers.into_iter().try_for_each(|helper| {
            let more = helper.join().or(Err(io::Error::other("a thread panicked")));
            more.context("cannot restore")?
                .map(|more| done.extend(more))
        })
    })?;

    // A directory gets its attributes here only if nothing is left to be done inside it.
    let mut rest = without(Vec::from_iter(inside), &done);
    let is_settle = |action: &&PlanAction| matches!(action.kind, ActionKind::Settle(_, None));
    let unfinished = rest.iter().filter(|action| !is_settle(action));
    let open: HashSet<RelPath> = unfinished.flat_map(|it| it.path.ancestors()).collect();
    let settles = inside.iter().filter(is_settle);
    let settles = settles.filter(|action| action.path != *top && !open.contains(&action.path));
    rest = without(rest, &area.perform(storage, settles)?);
    let built = |(action, inode): Done<'_>| Some((action.path.clone(), inode?));
    Ok(Some(StagedDir {
        place: stage.join(area.name.as_path()),
        rest,
        built: done.into_iter().filter_map(built).collect(),
    }))
}

fn without<'a>(mut actions: Vec<&'a PlanAction>, done: &[Done<'_>]) -> Vec<&'a PlanAction> {
    let done = HashSet::<_>::from_iter(done.iter().map(|it| std::ptr::from_ref(it.0)));
    actions.retain(|action| !done.contains(&std::ptr::from_ref(*action)));
    actions
}
