//! Makes a workspace and its store from a snapshot.
//!
//! History knows a file by its inode number and joins its records by ctime, and both are new here.
//! So the records get the new numbers, and each file gets one more, from its old ctime to its new.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::io::{self, Read};

use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;

use super::contents::{FILES, HISTORY};
use super::history_files::{
    self, ABOUT, About, CHANGES, ENTRIES, FORMAT, INODES, SavedInode, Share,
};
use super::{BackupError, Restic, Snapshot};
use crate::error::{Context, Result};
use crate::store::layout::numbered;
use crate::store::{
    Author, Blind, BlobId, Body, Change, Class, Entry, Event, Gap, GapCause, Identity, Import,
    Layout, Loss, Op,
};
use crate::sys::{
    self, Access, Alter, Cursor, Ino, Kind, Meta, NewNode, RelPath, RootDir, SetTime, Timestamp,
    escape,
};

const DOWNLOAD: &str = ".rewindfs-recovering";
const WRITING: &str = "cannot write the recovered files";
/// Inodes that are no more get numbers from here on, which no disk uses.
const FIRST_UNUSED: u64 = 1 << 47;

#[derive(Debug, Default)]
pub struct Recovered {
    pub files: u64,
    pub bytes: u64,
    /// What the workspace had and the backup has not: regenerable trees, and anything else.
    pub regenerable: Vec<RelPath>,
    pub missing: Vec<RelPath>,
}

fn read_page<T: for<'a> minicbor::Decode<'a, ()>>(file: &Path) -> Result<T> {
    let bytes = fs::read(file).unwrap_or_default();
    let what = "history".into();
    Ok(history_files::decode(&bytes).ok_or(BackupError::Malformed { what })?)
}

/// `dir` is empty, and `layout` a new store whose lock the caller holds.
pub fn recover(
    restic: &Restic<'_>,
    snapshot: &Snapshot,
    dir: &Path,
    layout: &Layout,
) -> Result<Recovered> {
    let download = dir.join(DOWNLOAD);
    fs::DirBuilder::new()
        .mode(0o700)
        .create(&download)
        .context(WRITING)?;
    restic.run(&[
        "restore".as_ref(),
        snapshot.id.as_ref(),
        "--no-lock".as_ref(),
        "--target".as_ref(),
        download.as_path(),
    ])?;
    let source = download.join(HISTORY);
    let about: About = read_page(&source.join(ABOUT))?;
    if about.format > FORMAT {
        return Err(BackupError::NewerFormat.into());
    }
    let mut inodes: Vec<SavedInode> = Vec::new();
    for number in numbered(&source.join(INODES), "").context(WRITING)? {
        let page = source.join(INODES).join(number.to_string());
        inodes.append(&mut read_page(&page)?);
    }
    let what = "list of files".into();
    let root = inodes.iter().find(|inode| inode.path.is_root());
    let root = root.ok_or(BackupError::Malformed { what })?.meta;
    let tree = RootDir::open(dir).context(format_args!("cannot open {}", escape(dir)))?;
    let (tree, files) = (layout.numbered_tree(tree, true), download.join(FILES));
    move_up(&files, dir).context(WRITING)?;
    let mut cursor = tree.cursor();
    for inode in &inodes {
        match sys::found(amend(&mut cursor, inode)) {
            Err(err) if sys::is_denied(&err) => {}
            amended => _ = amended.context(WRITING)?,
        }
    }
    let (recovered, mut appender) = import(&source, about, &inodes, &mut cursor, layout)?;
    sys::remove_tree(&download).context(WRITING)?;
    let top = sys::reopen(&tree, Access::Read).context(WRITING)?;
    // Only root can give a directory away.
    _ = Alter::Chown {
        uid: Some(root.uid),
        gid: Some(root.gid),
    }
    .apply(&top);
    for alter in [Alter::Chmod { perm: root.perm() }, set_mtime(&root)] {
        alter.apply(&top).context(WRITING)?;
    }
    sys::sync_file_system(&top).context(WRITING)?;
    // Capture counts as having gone on until now, so that none of these new ctimes lies in a gap.

    let at = Timestamp::now();
    appender.add(Event::Closed { at, crashed: false })?;
    appender.import.finish()?;
    Identity::of(dir, &tree)
        .and_then(|identity| layout.set_identity(&identity))
        .context("cannot write to the store")?;
    sys::clock::wait_for_file_clock(at);
    Ok(recovered)
}

fn set_mtime(meta: &Meta) -> Alter<'static> {
    let (atime, mtime) = (SetTime::Keep, SetTime::At(meta.mtime));
    Alter::Times { atime, mtime }
}

/// Moves the names of `from` to `to`.
fn move_up(from: &Path, to: &Path) -> io::Result<()> {
    use std::os::unix::fs::PermissionsExt;
    let open_up = |dir: &Path| fs::set_permissions(dir, PermissionsExt::from_mode(0o700));

    open_up(from)?;
    for entry in fs::read_dir(from)?.collect::<io::Result<Vec<_>>>()? {
        let (meta, new) = (entry.metadata()?, to.join(entry.file_name()));
        // Moving a directory writes to it.
        let is_shut = meta.is_dir() && meta.permissions().mode() & 0o200 == 0;
        is_shut.then(|| open_up(&entry.path())).transpose()?;
        fs::rename(entry.path(), &new)?;
        is_shut
            .then(|| fs::set_permissions(&new, meta.permissions()))
            .transpose()?;
    }

    Ok(())
}

/// Adds what restic does not restore: holes, sockets, the xattrs of read-only files, and targets of symlinks that are not UTF-8.
fn amend(cursor: &mut Cursor, inode: &SavedInode) -> io::Result<()> {
    let SavedInode { path, meta, .. } = inode;
    let node = match (meta.kind(), &inode.link) {
        _ if !matches!(inode.share, Share::Whole | Share::Part) => return Ok(()),
        (Kind::Socket, _) => Some(NewNode::Special {
            mode: meta.mode,
            rdev: 0,
        }),
        (Kind::Symlink, Some(link)) if std::str::from_utf8(link).is_err() => {
            Some(NewNode::Symlink {
                target: std::ffi::OsStr::from_bytes(link),
            })
        }
        _ if inode.holes.is_empty() && inode.xattrs.is_empty() => return Ok(()),
        _ => None,
    };
    if let Some(node) = node {
        let dir = cursor.dir(&path.parent())?;
        sys::found(dir.remove(path.name(), false))?;
        dir.make(path.name(), node)?;
    }
    let file = cursor.open(path, Access::Path)?;
    let set_mode = |perm| {
        (meta.kind() != Kind::Symlink)
            .then(|| Alter::Chmod { perm }.apply(&file))
            .transpose()
            .map(drop)
    };
    set_mode(0o700)?;
    if !inode.holes.is_empty() {
        let writable = sys::reopen(&file, Access::ReadWrite)?;
        // A disk that has no holes keeps the zeros.
        _ = inode
            .holes
            .iter()
            .try_for_each(|hole| Alter::punch(hole.clone()).apply(&writable).map(drop));
        set_mtime(meta).apply(&writable)?;
    }
    for (name, value) in &inode.xattrs {
        // As for restic, a label that cannot be set here is no reason to fail.
        _ = Alter::SetXattr {
            name: std::ffi::OsStr::from_bytes(name),
            value,
            flags: 0,
        }
        .apply(&file);
    }
    set_mode(meta.perm())
}

/// From the old machine's numbers to this one's.
#[derive(Default)]
struct Renumbering {
    /// For each inode that lives, what it was and what it is.
    living: HashMap<Ino, (Meta, Meta)>,
    dead: HashMap<Ino, Ino>,
    /// The user and group that the workspace had, and has.
    owners: [(u32, u32); 2],
}

impl Renumbering {
    fn ino(&mut self, old: Ino) -> Ino {
        let unused = Ino(FIRST_UNUSED + self.dead.len() as u64);
        self.living.get(&old).map_or_else(
            || *self.dead.entry(old).or_insert(unused),
            |(_, new)| new.ino,
        )
    }

    fn meta(&mut self, meta: &mut Meta) {
        let [(old_uid, old_gid), (uid, gid)] = self.owners;
        let btime = self
            .living
            .get(&meta.ino)
            .filter(|(old, _)| old.btime == meta.btime)
            .map_or(meta.btime, |(_, new)| new.btime);
        *meta = Meta {
            ino: self.ino(meta.ino),
            btime,
            uid: if meta.uid == old_uid { uid } else { meta.uid },
            gid: if meta.gid == old_gid { gid } else { meta.gid },
            ..*meta
        };
    }
}

/// Adds entries after those of the snapshot.
struct Appender {
    import: Import,
    last: crate::store::Instant,
}

impl Appender {
    fn add(&mut self, event: Event) -> Result<()> {
        self.last = crate::store::Instant {
            seq: self.last.seq.plus(1),
            time: Timestamp::now().max(self.last.time),
        };
        self.import.add(Entry {
            seq: self.last.seq,
            time: self.last.time,
            event,
        })
    }
}

/// Puts an entry's saved bytes into the packs, checking them against their hashes.
fn import_bytes(import: &mut Import, entry: &mut Entry, file: &Path) -> Result<()> {
    let is_included = history_files::saved_bytes(entry).is_some();
    let Some(saved) = entry
        .event
        .saved_mut()
        .filter(|saved| !matches!(saved.body, Body::Lost(_)))
    else {
        return Ok(());
    };
    let (pieces, mut source) = (saved.body.pieces().to_vec(), fs::File::open(file).ok());
    saved.body = if is_included || pieces.is_empty() {
        Body::Packed(pieces.clone())
    } else {
        Body::Lost(Loss::Expired)
    };
    for piece in pieces.iter().filter(|_| is_included) {
        let mut bytes = Vec::new();
        let read = |file: &mut fs::File| file.take(piece.len.into()).read_to_end(&mut bytes);
        if matches!(source.as_mut().map(read), Some(Ok(_))) && BlobId::of(&bytes) == piece.blob {
            import.add_blob(&bytes)?;
        } else {
            saved.body = Body::Lost(Loss::Damaged);
        }
    }
    Ok(())
}

fn import(
    source: &Path,
    About { at, mut base, .. }: About,
    inodes: &[SavedInode],
    cursor: &mut Cursor,
    layout: &Layout,
) -> Result<(Recovered, Appender)> {
    let (mut numbers, mut recovered, mut blind) =
        (Renumbering::default(), Recovered::default(), Vec::new());
    for SavedInode {
        path, meta, share, ..
    } in inodes
    {
        let now =
            cursor.meta(path).ok().flatten().filter(|now| {
                now.kind() == meta.kind() && (!now.is_file() || now.size == meta.size)
            });
        numbers
            .living
            .extend(now.map(|now| (meta.ino, (*meta, now))));
        match (share, now) {
            (Share::Regenerable, _) => {
                recovered.regenerable.push(path.clone());
                blind.push((Blind::Expired, path));
            }
            (Share::LeftOut, _) | (_, None) => {
                recovered.missing.push(path.clone());
                blind.push((Blind::Beneath, path));
            }
            (Share::Part, _) => blind.push((Blind::Beneath, path)),
            (Share::Whole, Some(now)) if now.is_file() => {
                (recovered.files, recovered.bytes) =
                    (recovered.files + 1, recovered.bytes + now.size)
            }
            _ => {}
        }
    }
    if let Some(root) = inodes.iter().find(|inode| inode.path.is_root())
        && !sys::is_root()
    {
        numbers.owners = [(root.meta.uid, root.meta.gid), (sys::uid(), sys::gid())];
    }
    base.adopted = base.adopted.iter().map(|&ino| numbers.ino(ino)).collect();
    base.last_seq = base.last_seq.min(at.seq);
    let (mut import, mut recorded) = (Import::begin(layout, base)?, HashSet::new());
    let (mut gaps, mut closed, mut exposed) = (Vec::new(), None, None);
    for number in numbered(&source.join(CHANGES), "").context(WRITING)? {
        let page = source.join(CHANGES).join(number.to_string());
        for mut entry in read_page::<Vec<Entry>>(&page.join(ENTRIES))? {
            let file = page.join(entry.seq.0.to_string());
            import_bytes(&mut import, &mut entry, &file)?;
            match &mut entry.event {
                Event::Change(change) if !matches!(change.op, Op::Blind(_)) => {
                    recorded.insert(change.meta.ino);
                    numbers.meta(&mut change.meta);
                }
                Event::Gap(gap) => {
                    exposed.take_if(|since| *since == gap.from);
                    gaps.push(*gap);
                }
                Event::Exposed { since } => exposed = Some(*since),
                Event::Closed { at, .. } => (closed, exposed) = (Some(*at), None),
                Event::Opened => closed = None,
                _ => {}
            }
            import.add(entry)?;
        }
    }
    let mut appender = Appender { import, last: at };
    // What was open on the old machine ends with the snapshot.
    for (from, cause) in [(exposed, GapCause::Beneath), (closed, GapCause::Unmounted)] {
        if let Some(from) = from {
            let to = at.time.max(from);
            appender.add(Event::Gap(Gap { from, to, cause }))?;
            gaps.push(Gap { from, to, cause });
        }
    }
    appender.add(Event::Opened)?;
    let mut joined = HashSet::new();
    for SavedInode { path, meta, .. } in inodes {
        let is_evidence = gaps
            .iter()
            .any(|gap| gap.from < meta.ctime && meta.ctime <= gap.to);
        let needs_record = is_evidence || (recorded.contains(&meta.ino) && !meta.is_dir());
        if let Some(&(mut old, new)) = numbers
            .living
            .get(&meta.ino)
            .filter(|_| needs_record && joined.insert(meta.ino))
        {
            numbers.meta(&mut old);
            let mut join = Change::new(
                Op::Attr,
                Author::default(),
                path.clone(),
                Class::Source,
                old,
            );
            join.ctime_after = new.ctime;
            appender.add(join.into())?;
        }
    }
    blind
        .into_iter()
        .try_for_each(|(cause, path)| appender.add(Change::blind(cause, path.clone()).into()))?;
    Ok((recovered, appender))
}
