//! Saves paths outside the mount. The command reads them with its own rights, and sends them to the store.

mod tops;

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io;
use std::mem::replace;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};
use std::rc::Rc;
use std::time::Instant;

use super::Client;
use crate::error::{Context, Result, describe};
use crate::location::{SYSTEM_STATE, absolute, state_dir};
use crate::policy::units::show_size;
use crate::policy::{Action, Rules, Settings, has_cache_tag, is_regenerable_name};
use crate::protocol::{Reply, Request};
use crate::store::{Body, Extent, Outside, Saved, StepId};
use crate::sys::{self, Access, Cursor, Dir, Kind, Meta, RelPath, RootDir, xattr};
use crate::tree::{Doubt, DoubtOrError, OrDoubt, Split, failure};

const USUAL_LIMIT: u64 = 100 << 20;
const LONGEST_FILE: u64 = 100 << 20;
/// What one message carries. A larger file travels, and is recorded, in parts.
const BATCH_BYTES: u64 = 4 << 20;
/// For a tool call: a directory's names are recorded up to this size in memory, and this many paths wait their turn.
const MOST_NAME_BYTES: usize = 20 << 20;
const MOST_WAITING: usize = 60_000;
/// Once time is up, this many more files are recorded as not saved.
const LATE_NOTES: usize = 200;
const LATE: &str = "the hook ran out of time";
const TOO_MANY: &str = "it has too many files";
/// What a path counts for against the limit, besides its bytes.
const PATH_BYTES: u64 = 4096;

/// Paths that were not saved in full, and why.
pub type LeftOut = Vec<(PathBuf, String)>;

struct Saver<'a> {
    session: &'a Client,
    /// The tool call, and when its hook must stop. `None` for the rewind in progress.
    call: Option<(&'a str, Instant)>,
    cursor: Cursor,
    excluded: Vec<RelPath>,
    never: Rules,
    limit: u64,
    spent: u64,
    batch: (Vec<Outside>, u64),
    /// Set if the workspace is not recording. Its paths are gathered here, for the store to read itself.
    at_risk: Option<Vec<RelPath>>,
    /// By worth. Each path comes with the tree that is named if it is left out.
    queues: [VecDeque<(RelPath, Rc<RelPath>)>; 3],
    failures: BTreeMap<Rc<RelPath>, Rc<str>>,
}

/// The order in which things are saved, so that the limit is spent on what cannot be made again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    Source,
    Git,
    Regenerable,
}

/// Whether the changes of a tool call to the workspace itself will be captured.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Inside {
    Captured,
    AtRisk,
}

fn unreadable(err: io::Error) -> DoubtOrError {
    Doubt::Failed(describe(&err)).into()
}

fn attributes_only(path: &RelPath, meta: Option<Meta>) -> Outside {
    Outside {
        step: StepId::default(),
        path: path.clone(),
        meta,
        xattrs: xattr::Xattrs::new(),
        link: None,
        saved: None,
        names: None,
    }
}

/// The sorted names in a directory, as many as fit in `most_bytes`, and whether those are all.
fn names_in(dir: &File, most_bytes: usize) -> io::Result<(Vec<Vec<u8>>, bool)> {
    let (mut names, mut bytes) = (Vec::new(), 0);
    for entry in std::fs::read_dir(sys::fd_path(dir.as_fd()))? {
        let name = entry?.file_name().into_vec();
        bytes += name.len() + 2 * size_of::<OsString>();
        if bytes > most_bytes {
            return Ok((names, false));
        }
        names.push(name);
    }
    names.sort_unstable();
    Ok((names, true))
}

fn read_part(file: &File, range: Range<u64>) -> io::Result<Saved> {
    let mut extents = Vec::new();
    for Range { start: offset, end } in sys::data_extents(file, range.clone())? {
        let mut bytes = vec![0; (end - offset) as usize];
        sys::read_up_to(file, &mut bytes, offset)?;
        extents.push(Extent { offset, bytes });
    }
    let body = Body::Inline(extents);
    Ok(Saved { range, body })
}

/// Ranges that cover a file, each with at most `BATCH_BYTES` of data. An empty file has one.
fn parts(file: &File, size: u64) -> io::Result<Vec<(Range<u64>, u64)>> {
    let (mut parts, mut start, mut bytes) = (Vec::new(), 0, 0);
    for mut extent in sys::data_extents(file, 0..size)? {
        while bytes + (extent.end - extent.start) > BATCH_BYTES {
            extent.start += BATCH_BYTES - bytes;
            parts.push((start..extent.start, BATCH_BYTES));
            (start, bytes) = (extent.start, 0);
        }
        bytes += extent.end - extent.start;
    }
    parts.push((start..size, bytes));
    Ok(parts)
}

impl Client {
    /// Mounts, stores and the kernel's trees.
    fn never_saved(&self, inside: Inside) -> Result<Vec<RelPath>> {
        let mounts = self.workspace.mounts_beyond_project();
        let mounts = mounts.into_iter().flat_map(|it| [it.point, it.store]);
        let fixed = [
            self.workspace.root.clone(),
            self.workspace.layout.dir.clone(),
            absolute(&state_dir())?,
            SYSTEM_STATE.into(),
            "/dev".into(),
            "/proc".into(),
            "/sys".into(),
        ];
        let is_at_risk = |path: &PathBuf| inside == Inside::AtRisk && *path == self.workspace.root;
        Ok(mounts
            .chain(fixed)
            .filter(|path| !is_at_risk(path))
            .filter_map(|path| RelPath::from_root(&path))
            .collect())
    }

    /// Saves `paths` for a tool call, until the instant that comes with its id. With `None`, it saves them for the rewind in progress.
    pub fn save_outside(
        &self,
        call: Option<(&str, Instant)>,
        paths: &[PathBuf],
        inside: Inside,
        settings: &Settings,
    ) -> Result<LeftOut> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let excluded = self.never_saved(inside)?;
        let (mut tops, unseen): (BTreeSet<RelPath>, _) = match call {
            Some((_, deadline)) => {
                let third = deadline.saturating_duration_since(Instant::now()) / 3;
                // The real directory answers far sooner than the mount.
                let mut bare = self.tree().map(RootDir::cursor);
                let may_be_link = |path: &Path| {
                    let inside = bare.as_mut().zip(self.workspace.relative(path));
                    let meta = inside.and_then(|(bare, path)| bare.meta(&path).ok());
                    meta.is_none_or(|meta| meta.is_some_and(|meta| meta.kind() == Kind::Symlink))
                };
                tops::of_call(paths, &excluded, may_be_link, Instant::now() + third)?
            }
            None => {
                let tops = paths.iter().filter_map(|path| tops::first_missing(path));
                (tops.collect(), Vec::new())
            }
        };
        tops.retain(|top| !top.is_root() && !top.within_any(&excluded));
        let never = settings.outside.never.iter().filter(|_| call.is_some());
        let never = never.map(|pattern| (Action::Skip, &*pattern.0));
        let root = RootDir::open("/".as_ref()).context("cannot open /")?;
        let limit = settings.outside.limit.unwrap_or(USUAL_LIMIT);
        // A rewind must be able to save at least what it replaces.
        let limit = if call.is_some() {
            limit
        } else {
            4 * limit.max(USUAL_LIMIT)
        };
        let mut saver = Saver {
            session: self,
            call,
            cursor: root.cursor(),
            excluded,
            never: Rules::new(never).unwrap_or_default(),
            limit,
            spent: 0,
            batch: (Vec::new(), 0),
            at_risk: (inside == Inside::AtRisk).then(Vec::new),
            queues: Default::default(),
            failures: BTreeMap::new(),
        };
        // Single files first, so that one large directory cannot crowd them out.
        let (dirs, files): (Vec<&RelPath>, Vec<&RelPath>) =
            tops.iter().partition(|top| top.absolute().is_dir());
        let outermost = dirs
            .into_iter()
            .filter(|top| !top.above().any(|above| tops.contains(&above)));
        let in_order = files.into_iter().chain(outermost);
        saver.queues[0].extend(in_order.map(|top| (top.clone(), top.clone().into())));
        drop(tops);
        saver.save()?;
        saver.flush()?;
        let failures = saver.failures.into_iter();
        let mut left_out: LeftOut = failures
            .map(|(top, why)| (top.absolute(), why.to_string()))
            .collect();
        if let Some(((call, _), paths)) = call.zip(saver.at_risk.filter(|paths| !paths.is_empty()))
            && let Reply::Unsaved(unsaved) = self.call(Request::SaveAtRisk {
                call: call.into(),
                paths,
            })?
        {
            for path in unsaved {
                let path = self.workspace.root.join(path.as_path());
                left_out.push((path, "it could not be read".into()));
            }
        }
        if let [first, rest @ ..] = &unseen[..] {
            let why = format!("{LATE}, for {} more paths too", rest.len());
            left_out.insert(0, (first.to_path_buf(), why));
        }
        Ok(left_out)
    }
}

impl Saver<'_> {
    fn is_left_alone(&self, path: &RelPath, is_dir: bool) -> bool {
        let from_home = RelPath::from_root(&sys::home())
            .and_then(|home| path.rebased(&home, &RelPath::root()))
            .unwrap_or_else(|| path.clone());
        self.excluded.contains(path) || self.never.find(Action::Skip, &from_home, is_dir).is_some()
    }

    fn worth(&mut self, dir: &RelPath) -> Worth {
        match () {
            () if is_regenerable_name(dir.name())
                || self.cursor.dir(dir).is_ok_and(has_cache_tag) =>
            {
                Worth::Regenerable
            }
            () if dir.name() == ".git" => Worth::Git,
            () => Worth::Source,
        }
    }

    fn is_late(&self) -> bool {
        self.call
            .is_some_and(|(_, deadline)| Instant::now() > deadline)
    }

    /// By worth, and then breadth first, so that within the limit, the home's own files come before its depths.
    fn save(&mut self) -> Result<()> {
        let (late, mut late_paths) = (Rc::<str>::from(LATE), 0);
        while let Some((rank, (path, top))) = self
            .queues
            .iter_mut()
            .enumerate()
            .find_map(|(rank, queue)| Some((rank, queue.pop_front()?)))
        {
            late_paths += usize::from(self.is_late());
            if late_paths > LATE_NOTES {
                self.failures.entry(top).or_insert_with(|| late.clone());
                continue;
            }
            let meta = self.cursor.meta(&path);
            let seen = meta.as_ref().ok().copied().flatten();
            let is_dir = seen.is_some_and(|meta| meta.is_dir());
            if is_dir
                && let worth = self.worth(&path) as usize
                && worth > rank
            {
                self.queues[worth].push_back((path.clone(), path.into()));
                continue;
            }
            if self.is_left_alone(&path, is_dir) {
                continue;
            }
            let bytes = seen
                .filter(|meta| meta.is_file())
                .map_or(0, |meta| meta.size.min(meta.blocks * 512));
            let why = if late_paths > 0 {
                late.clone()
            } else if bytes > LONGEST_FILE || self.spent + bytes + PATH_BYTES > self.limit {
                let limit = if bytes > LONGEST_FILE {
                    self.limit.min(LONGEST_FILE)
                } else {
                    self.limit
                };
                format!("it is over the limit of {}", show_size(limit)).into()
            } else {
                let taken = meta
                    .map_err(unreadable)
                    .and_then(|meta| self.take(&path, meta, (rank, &top)));
                match taken.split()? {
                    Ok(()) => {
                        self.spent += bytes + PATH_BYTES;
                        continue;
                    }
                    Err(doubt) => doubt.to_string().into(),
                }
            };
            self.failures.insert(top, why);
            self.note_unsaved(&path, seen)?;
        }
        Ok(())
    }

    /// Records a file without its bytes, so that a restore can tell that it has been lost.
    fn note_unsaved(&mut self, path: &RelPath, meta: Option<Meta>) -> Result<()> {
        let is_outside = self.session.workspace.relative(&path.absolute()).is_none();
        if self.call.is_some()
            && is_outside
            && meta.is_some_and(|meta| meta.is_file() && meta.size > 0)
        {
            self.send(attributes_only(path, meta), 0)?;
        }
        Ok(())
    }

    /// Queues what is in a directory. Returns all its names, unless they are too many.
    fn enter(
        &mut self,
        (path, dir): (&RelPath, &File),
        (rank, top): (usize, &Rc<RelPath>),
    ) -> io::Result<Option<Vec<Vec<u8>>>> {
        let waiting: usize = self.queues.iter().map(VecDeque::len).sum();
        let (most_bytes, room) = match self.call {
            Some(_) => (MOST_NAME_BYTES, MOST_WAITING.saturating_sub(waiting)),
            None => (usize::MAX, usize::MAX),
        };
        let (names, are_all) = names_in(dir, most_bytes)?;
        if !are_all || names.len() > room {
            self.failures.insert(top.clone(), TOO_MANY.into());
        }
        let children = names.iter().take(room);
        self.queues[rank]
            .extend(children.map(|name| (path.join(OsStr::from_bytes(name)), top.clone())));
        Ok(are_all.then_some(names))
    }

    /// Saves one path. A doubt says why it could not be read.
    fn take(
        &mut self,
        path: &RelPath,
        meta: Option<Meta>,
        place: (usize, &Rc<RelPath>),
    ) -> OrDoubt<()> {
        if let Some(at_risk) = &mut self.at_risk
            && let Some(inside) = self.session.workspace.relative(&path.absolute())
        {
            at_risk.push(inside);
            if meta.is_some_and(|meta| meta.is_dir()) {
                let dir = self.cursor.open(path, Access::Path).map_err(unreadable)?;
                self.enter((path, &dir), place).map_err(unreadable)?;
            }
            return Ok(());
        }
        let (mut saved, file) = self.read(path, meta, place).map_err(unreadable)?;
        let Some((file, size)) = file.zip(meta.map(|meta| meta.size)) else {
            let names = saved.names.iter().flatten();
            let bytes = names.map(|name| name.len() as u64 + 64).sum();
            return Ok(self.send(saved, bytes)?);
        };
        for (range, bytes) in parts(&file, size).map_err(unreadable)? {
            if range.start > 0 && self.is_late() {
                return failure(LATE);
            }
            saved.saved = Some(read_part(&file, range).map_err(unreadable)?);
            self.send(replace(&mut saved, attributes_only(path, meta)), bytes)?;
        }
        Ok(())
    }

    /// All but a file's bytes. A regular file is returned open.
    fn read(
        &mut self,
        path: &RelPath,
        meta: Option<Meta>,
        place: (usize, &Rc<RelPath>),
    ) -> io::Result<(Outside, Option<File>)> {
        let mut saved = attributes_only(path, meta);
        let Some(meta) = meta else {
            return Ok((saved, None));
        };
        let file = self.cursor.open(path, Access::for_bytes(meta.is_file()))?;
        saved.xattrs = xattr::all(file.as_fd())?;
        match meta.kind() {
            Kind::Symlink => saved.link = Some(Dir::of(&file).read_link("")?.into_vec()),
            Kind::Dir => saved.names = self.enter((path, &file), place)?,
            _ => {}
        }
        Ok((saved, meta.is_file().then_some(file)))
    }

    fn send(&mut self, saved: Outside, bytes: u64) -> Result<()> {
        self.batch.0.push(saved);
        self.batch.1 += bytes + PATH_BYTES;
        if self.batch.1 >= BATCH_BYTES {
            self.flush()?;
        }
        Ok(())
    }

    fn flush(&mut self) -> Result<()> {
        let (paths, _) = std::mem::take(&mut self.batch);
        if !paths.is_empty() {
            let call = self.call.map(|(id, _)| id.to_owned());
            self.session.call(Request::SaveOutside { call, paths })?;
        }
        Ok(())
    }
}
