//! Writes a listing into a directory, on several threads, and by reflink where the disk can.
//!
//! A file that was changed while it was copied is copied again from a later snapshot, so each has the
//! bytes of the instant. A failure to write ends it all, since half a fork is of no use.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::FileExt;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use super::listing::{Item, Listing, Source, parts_of};
use super::moment::{Moment, ROUNDS};
use crate::error::{Context, Error, Result, describe};
use crate::history::History;
use crate::sys::xattr::{self, Xattrs};
use crate::sys::{self, Access, Alter, Cursor, Kind, Meta, NewNode, RelPath, RootDir, SetTime};
use crate::tree::{Contents, Doubt, DoubtOrError, Node, OnDisk, OrDoubt, Recipe, Split, failure};

/// Files are handed to the threads this many at a time.
const SHARE: usize = 128;
/// However few the cores: a tree that is not in the cache has each thread wait for the disk, file by file.
const MOST_THREADS: usize = 8;

/// What has been written. The directories stay open to their owner until `finish`.
pub struct Copied<'a> {
    listing: &'a Listing,
    into: &'a RootDir,
    pub files: u64,
    pub bytes: u64,
    /// What could not be had after all.
    pub left: BTreeMap<RelPath, Doubt>,
}

/// One thread's way to both trees.
struct Copier<'a> {
    history: Option<&'a History>,
    live: Cursor,
    into: Cursor,
    /// Build outputs of the present are in the fork, and must not pass for those of its older sources.
    outdates_builds: bool,
    /// New files get just the mode that is asked for.
    has_no_umask: bool,
}

fn writing<T>(path: &RelPath, done: io::Result<T>) -> Result<T> {
    done.map_err(|source| Error::Io {
        doing: format!("cannot write {path} in the fork"),
        source,
    })
}

/// Gives an inode of this process its attributes. Only root can keep another user's as the owner.
fn settle(file: &File, meta: &Meta, xattrs: &Xattrs, has_mode: bool) -> OrDoubt<()> {
    let mut refused = Ok(());
    let user = sys::uid();
    if (meta.uid, meta.gid) != (user, sys::gid()) {
        let (uid, gid) = (sys::is_root().then_some(meta.uid), Some(meta.gid));
        _ = Alter::Chown { uid, gid }.apply(file);
    }
    // Policy gives a new file its label.
    for xattr in xattrs.iter().filter(|it| it.0 != b"security.selinux") {
        if let Err(err) = Alter::set_xattr(xattr).apply(file) {
            let (name, why) = (sys::escape(OsStr::from_bytes(xattr.0)), describe(&err));
            refused = failure(format!("it is there, but without its xattr {name}: {why}"));
        }
    }
    let is_own = meta.uid == user || sys::is_root();
    let perm = meta.perm() & if is_own { 0o7777 } else { 0o1777 };
    let (atime, mtime) = (SetTime::At(meta.atime), SetTime::At(meta.mtime));
    let chmod = (!has_mode && meta.kind() != Kind::Symlink).then_some(Alter::Chmod { perm });
    for change in chmod.into_iter().chain([Alter::Times { atime, mtime }]) {
        let applied = change.apply(file);
        applied.context("cannot set the mode and times of a file in the fork")?;
    }
    refused
}

/// Copies the data in `range`, to the same offsets. Returns where it ends.
fn copy_data(from: &File, meta: &Meta, to: &File, range: Range<u64>) -> io::Result<u64> {
    let extents = match meta.blocks * 512 < meta.size {
        true => sys::data_extents(from, range)?,
        false => vec![range],
    };
    extents.into_iter().try_fold(0, |_, Range { start, end }| {
        Ok(start + sys::copy_range(from, start, to, start, end - start)?)
    })
}

impl Copier<'_> {
    fn open_live(&mut self, live: &RelPath) -> OrDoubt<File> {
        let opened = sys::found(self.live.open(live, Access::Read));
        let opened = opened.map_err(|err| DoubtOrError::reading(live, err))?;
        Ok(opened.ok_or(Doubt::Changing)?)
    }

    fn make(&mut self, path: &RelPath, new: NewNode<'_>) -> io::Result<File> {
        let dir = self.into.dir(&path.parent())?;
        let made = dir.make(path.name(), new)?;
        made.map_or_else(|| dir.open(path.name(), Access::Path), Ok)
    }

    fn remove(&mut self, path: &RelPath) {
        _ = (self.into.dir(&path.parent())).and_then(|dir| dir.remove(path.name(), false));
    }

    /// Makes a regular file. `fill` returns where its data ends.
    fn file(
        &mut self,
        (path, item): (&RelPath, &Item),
        xattrs: &Xattrs,
        fill: impl FnOnce(&mut Self, &File) -> OrDoubt<u64>,
    ) -> OrDoubt<()> {
        let mut meta = item.meta;
        if item.is_superseded && self.outdates_builds {
            meta.mtime = sys::Timestamp::now().0.into();
        }
        let has_mode = self.has_no_umask && meta.perm() <= 0o777 && xattrs.is_empty();
        let perm = if has_mode { meta.perm() } else { 0o600 };
        let made = self.make(path, NewNode::File { perm });
        let file = writing(path, made)?;
        let end = fill(self, &file).inspect_err(|_| self.remove(path))?;
        if end != meta.size {
            writing(path, file.set_len(meta.size))?;
        }
        settle(&file, &meta, xattrs, has_mode)
    }

    fn of_live(&mut self, path: &RelPath, item: &Item, live: &RelPath) -> OrDoubt<()> {
        let (from, meta) = (self.open_live(live)?, &item.meta);
        let xattrs = xattr::all(from.as_fd()).map_err(|err| DoubtOrError::reading(live, err))?;
        self.file((path, item), &xattrs, |_, to| {
            let end = writing(path, copy_data(&from, meta, to, 0..meta.size))?;
            if matches!(item.source, Source::Unchanged(_)) {
                check_unchanged(&from, meta)?;
            }
            Ok(end)
        })
    }

    fn of_recipe(&mut self, path: &RelPath, recipe: &Recipe, to: &File) -> OrDoubt<u64> {
        let history = self.history.ok_or(Doubt::Changing)?;
        if let Some(base) = &recipe.base {
            let from = self.open_live(&base.path)?;
            for range in recipe.in_base() {
                writing(path, copy_data(&from, &base.meta, to, range))?;
            }
            check_unchanged(&from, &base.meta)?;
        }
        let (mut contents, mut at) = (history.contents(recipe), 0);
        for shared in recipe.in_base().chain(Some(recipe.size..recipe.size)) {
            write(path, &mut contents, at..shared.start, to)?;
            at = shared.end;
        }
        Ok(0)
    }

    fn item(&mut self, path: &RelPath, item: &Item) -> OrDoubt<()> {
        let (recipe, extras) = match &item.source {
            Source::Unchanged(live) | Source::Present(live) => {
                return self.of_live(path, item, live);
            }
            Source::Busy => return Err(Doubt::Changing.into()),
            Source::Recorded(parts) => (&parts.0, &parts.1),
        };
        let Meta { mode, rdev, .. } = item.meta;
        let new = match item.meta.kind() {
            Kind::File => {
                let fill = |copier: &mut Self, to: &File| copier.of_recipe(path, recipe, to);
                return self.file((path, item), &extras.xattrs, fill);
            }
            Kind::Symlink => NewNode::Symlink {
                target: OsStr::from_bytes(extras.link.as_deref().unwrap_or_default()),
            },
            _ => NewNode::Special { mode, rdev },
        };
        match self.make(path, new) {
            Err(err) if err.raw_os_error() == Some(sys::EPERM) => failure(describe(&err)),
            made => settle(&writing(path, made)?, &item.meta, &extras.xattrs, false),
        }
    }
}

fn check_unchanged(file: &File, meta: &Meta) -> OrDoubt<()> {
    match sys::size_and_ctime(file) {
        Ok(now) if now == (meta.size, meta.ctime) => Ok(()),
        _ => Err(Doubt::Changing.into()),
    }
}

fn write(path: &RelPath, from: &mut Contents<'_>, range: Range<u64>, to: &File) -> OrDoubt<()> {
    from.stream(range, |offset, data| {
        Ok(writing(path, to.write_all_at(data, offset))?)
    })
}

type Job<'a> = (&'a RelPath, &'a Item);

impl<'a> Copied<'a> {
    fn copier<'b>(&self, moment: &'b Moment<'_>) -> Copier<'b> {
        let is_tree = |path| {
            self.listing
                .items
                .get(path)
                .is_some_and(|it| it.meta.is_dir())
        };
        Copier {
            history: moment.history(),
            live: moment.live.cursor(),
            into: self.into.cursor(),
            has_no_umask: false,
            outdates_builds: self.listing.from_present.iter().any(is_tree),
        }
    }

    /// Runs `work` for each job, on several threads if there are many, and notes what fails.
    fn in_parallel(
        &mut self,
        (moment, jobs): (&Moment<'_>, &[Job<'a>]),
        progress: &dyn Fn(usize, usize),
        work: impl Fn(&mut Copier<'_>, Job<'a>) -> OrDoubt<()> + Sync,
    ) -> Result<()> {
        let (next, (tell, told)) = (AtomicUsize::new(0), crossbeam_channel::unbounded());
        let threads = jobs.len().div_ceil(SHARE).clamp(1, MOST_THREADS);
        // Files in one directory are made one at a time, so the threads work far apart.
        let mut shares = Vec::from_iter(jobs.chunks(SHARE).enumerate());
        let apart = shares.len().div_ceil(threads).max(1);
        shares.sort_by_key(|(number, _)| number % apart);
        let run = |mut copier: Copier<'_>, tell: crossbeam_channel::Sender<()>| {
            let mut left = Vec::new();
            while let Some(&(_, share)) = shares.get(next.fetch_add(1, Relaxed)) {
                for &job in share {
                    let done = work(&mut copier, job).split();
                    let done = done.inspect_err(|_| next.store(jobs.len(), Relaxed))?;
                    left.extend(done.err().map(|doubt| (job.0.clone(), doubt)));
                }
                _ = tell.send(());
            }
            Ok::<_, Error>(left)
        };
        if jobs.len() <= SHARE {
            let left = run(self.copier(moment), tell)?;
            self.left.extend(left);
            return Ok(());
        }
        let run = |copier, tell| {
            let has_no_umask = sys::thread::set_umask(0).is_ok();
            run(
                Copier {
                    has_no_umask,
                    ..copier
                },
                tell,
            )
        };
        let copiers = Vec::from_iter((0..threads).map(|_| (self.copier(moment), tell.clone())));
        drop(tell);
        let left: Result<Vec<_>> = std::thread::scope(|scope| {
            let spawn = |(copier, tell)| scope.spawn(|| run(copier, tell));
            let threads = Vec::from_iter(copiers.into_iter().map(spawn));
            for (done, ()) in told.iter().enumerate() {
                progress(done * SHARE, jobs.len());
            }
            threads.into_iter().map(sys::thread::join).collect()
        });
        self.left.extend(left?.into_iter().flatten());
        Ok(())
    }

    /// The files that changed while they were being copied. They no longer count as left.
    fn take_changing(&mut self) -> Vec<Job<'a>> {
        let changing = (self.left).extract_if(.., |_, doubt| *doubt == Doubt::Changing);
        let jobs = changing.filter_map(|(path, _)| self.listing.items.get_key_value(&path));
        // What has gone from a tree of the present is not missed.
        jobs.filter(|(_, item)| !matches!(item.source, Source::Present(_)))
            .collect()
    }

    fn copy_changed(&mut self, moment: &mut Moment<'_>) -> Result<()> {
        let (listing, at) = (self.listing, moment.at);
        for _ in 0..ROUNDS / 3 {
            let jobs = self.take_changing();
            if jobs.is_empty() {
                return Ok(());
            }
            moment.refresh()?;
            self.in_parallel((moment, &jobs), &|_, _| (), |copier, (path, item)| {
                let history = copier.history.ok_or(Doubt::Changing)?;
                let node = history.node(&listing.then(path), at)?;
                let node = node.ok_or(Doubt::Changing)?;
                let source = Source::Recorded(parts_of(history, &node)?.into());
                copier.item(path, &Item { source, ..*item })
            })?;
        }
        for job in self.take_changing() {
            let mut copied = Err(Doubt::Changing);
            for _ in 0..ROUNDS {
                if copied == Err(Doubt::Changing) {
                    copied = self.copy_busy(moment, job).split()?;
                }
            }
            (self.left).extend(copied.err().map(|doubt| (job.0.clone(), doubt)));
        }
        Ok(())
    }

    /// For a file that is never at rest, such as a log. It is copied as it is, and what the writes
    /// meanwhile have saved is laid over that.
    fn copy_busy(&self, moment: &mut Moment<'_>, (path, item): Job<'_>) -> OrDoubt<()> {
        let (then, at) = (self.listing.then(path), moment.at);
        let node = |moment: &Moment<'_>| -> OrDoubt<Node> {
            let history = moment.history().ok_or(Doubt::Changing)?;
            Ok(history.node(&then, at)?.ok_or(Doubt::Changing)?)
        };
        moment.refresh()?;
        let history = moment.history().ok_or(Doubt::Changing)?;
        let home = history.home(&node(moment)?, None)?;
        let rough = writing(path, sys::Dir::of(self.into).tmpfile(0o600))?;
        let mut ctime = None;
        if let Some(home) = &home {
            let from = self.copier(moment).open_live(&home.path)?;
            let copied = copy_data(&from, &home.meta, &rough, 0..item.meta.size);
            writing(path, copied.and_then(|_| rough.set_len(item.meta.size)))?;
            ctime = sys::size_and_ctime(&from).ok().map(|(_, ctime)| ctime);
        }
        moment.refresh()?;
        let (node, history) = (node(moment)?, moment.history().ok_or(Doubt::Changing)?);
        let recipe = history.recipe_over_copy(&node, ctime)?;
        let (file, version, xattrs) = (rough, None, history.extras_of(&node)?.xattrs);
        let mut contents = history.contents(&recipe).over(OnDisk { file, version });
        let mut copier = self.copier(moment);
        copier.file((path, item), &xattrs, |_, to| {
            write(path, &mut contents, 0..recipe.size, to).map(|()| 0)
        })
    }

    /// Gives the directories their modes and times, innermost first. That of the top comes last, since
    /// moving a directory takes the right to write to it.
    pub fn finish(&mut self) -> Result<()> {
        let mut cursor = self.into.cursor();
        for (path, item) in self.listing.items.iter().rev() {
            if let (true, Source::Recorded(parts)) = (item.meta.is_dir(), &item.source) {
                let dir = writing(path, cursor.open(path, Access::Read))?;
                let mode = item.meta.mode | if path.is_root() { 0o700 } else { 0 };
                let settled = settle(&dir, &Meta { mode, ..item.meta }, &parts.1.xattrs, false);
                (self.left).extend(settled.split()?.err().map(|doubt| (path.clone(), doubt)));
            }
        }
        Ok(())
    }
}

/// `into` stands for the top of the listing. It may have the directories already, but none of the files.
pub fn copy<'a>(
    listing: &'a Listing,
    moment: &mut Moment<'_>,
    into: &'a RootDir,
    progress: &dyn Fn(usize, usize),
) -> Result<Copied<'a>> {
    let mut copied = Copied {
        listing,
        into,
        files: 0,
        bytes: 0,
        left: BTreeMap::new(),
    };
    let (mut jobs, mut first_names, mut links) = (Vec::new(), HashMap::new(), Vec::new());
    let mut cursor = into.cursor();
    for (path, item @ Item { meta, .. }) in listing.items.iter().filter(|it| !it.0.is_root()) {
        if meta.is_dir() {
            let parent = writing(path, cursor.dir(&path.parent()))?;
            match parent.make(path.name(), NewNode::PRIVATE_DIR) {
                Err(err) if err.raw_os_error() == Some(sys::EEXIST) => {}
                made => _ = writing(path, made)?,
            }
            continue;
        }
        let inode = (meta.ino, meta.btime, meta.mtime, meta.size);
        let first = (meta.has_other_names()).then(|| *first_names.entry(inode).or_insert(path));
        match first.filter(|first| *first != path) {
            Some(first) => links.push((first, path)),
            None => jobs.push((path, item)),
        }
    }
    let work = |copier: &mut Copier<'_>, (path, item): Job<'_>| copier.item(path, item);
    copied.in_parallel((moment, &jobs), progress, work)?;
    copied.copy_changed(moment)?;
    for (first, path) in &links {
        let link = |file| cursor.dir(&path.parent())?.link(path.name(), file);
        let linked = into.cursor().open(first, Access::Path).and_then(link);
        if let Some(doubt) = copied.left.get(*first) {
            copied.left.insert((*path).clone(), doubt.clone());
        } else {
            writing(path, sys::found(linked))?;
        }
    }
    for (path, item) in listing.items.iter().filter(|it| it.1.meta.is_file()) {
        if !copied.left.contains_key(path) {
            (copied.files, copied.bytes) = (copied.files + 1, copied.bytes + item.meta.size);
        }
    }
    Ok(copied)
}
