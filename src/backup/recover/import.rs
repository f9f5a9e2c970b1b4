//! Makes a store from the history in a snapshot.
//!
//! History knows a file by its inode number and joins its records by ctime, and both are new here.
//! So the records get the new numbers, and each file gets one more, from its old ctime to its new.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::path::Path;

use super::pages::{DownloadedHistory, saved_pieces};
use crate::backup::history_files::{self, About, SavedInode, Share};
use crate::error::Result;
use crate::store::{
    Author, Blind, Body, Change, Class, Entry, Event, Gap, GapCause, Import, Instant, Layout, Loss,
    Op, Seq,
};
use crate::sys::clock::FILE_CLOCK_LAG;
use crate::sys::{self, Cursor, Ino, Meta, RelPath, Timestamp};

/// Inodes that are no more get numbers from here on, which no disk uses.
const FIRST_UNUSED: u64 = 1 << 47;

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

/// Takes the entries of the snapshot, and then adds its own.
pub struct Importer {
    import: Import,
    last: Instant,
    numbers: Renumbering,
    /// The inodes that have records.
    recorded: HashSet<Ino>,
    gaps: Vec<Gap>,
    /// Since when the old machine had been unmounted, or had a process beneath the mount.
    closed: Option<Timestamp>,
    exposed: Option<Timestamp>,
    /// The paths of which a version is damaged in the backup, and how many pages of entries are.
    pub damaged: BTreeSet<RelPath>,
    pub lost_pages: usize,
}

/// One that matches only this path. A rule cannot hold every name.
fn pattern(path: &RelPath) -> Option<String> {
    let text = path
        .as_path()
        .to_str()
        .filter(|it| !it.contains(char::is_control))?;
    let escaped = text.chars().flat_map(|it| {
        r"\*?[]{} "
            .contains(it)
            .then_some('\\')
            .into_iter()
            .chain([it])
    });
    Some(['/'].into_iter().chain(escaped).collect())
}

impl Importer {
    /// `unlike` are the paths that are not as the snapshot's list has them. A rewind to before now
    /// leaves alone what the patterns `skips` match, and the regenerable trees, which no backup has.
    pub fn run(
        history: &DownloadedHistory,
        unlike: &BTreeSet<RelPath>,
        mut skips: Vec<String>,
        cursor: &mut Cursor,
        layout: &Layout,
    ) -> Result<Self> {
        let About { at, base, .. } = &history.about;
        let (mut numbers, mut blind) = (Renumbering::default(), Vec::new());
        for SavedInode {
            path, meta, share, ..
        } in &history.inodes
        {
            let now = cursor.meta(path).ok().flatten();
            let now = now.filter(|now| {
                now.kind() == meta.kind() && (meta.is_dir() || !unlike.contains(path))
            });
            numbers
                .living
                .extend(now.map(|now| (meta.ino, (*meta, now))));
            match (share, now) {
                (Share::Regenerable, _) => match pattern(path) {
                    Some(pattern) => skips.push(pattern),
                    None => blind.push((Blind::Expired, path)),
                },
                (Share::Whole, Some(_)) if !unlike.contains(path) => {}
                _ => blind.push((Blind::Beneath, path)),
            }
        }
        if !sys::is_root() {
            let root = history.root();
            numbers.owners = [(root.uid, root.gid), (sys::uid(), sys::gid())];
        }
        let mut base = base.clone();
        base.adopted = base.adopted.iter().map(|&ino| numbers.ino(ino)).collect();
        base.last_seq = base.last_seq.min(at.seq);
        let mut importer = Self {
            last: base.keep_start.min(base.start),
            import: Import::begin(layout, base)?,
            numbers,
            recorded: HashSet::new(),
            gaps: Vec::new(),
            closed: None,
            exposed: None,
            damaged: BTreeSet::new(),
            lost_pages: 0,
        };
        importer.take_pages(history)?;
        importer.last = *at;
        // What was open on the old machine ends with the snapshot.
        for (from, cause) in [
            (importer.exposed, GapCause::Beneath),
            (importer.closed, GapCause::Unmounted),
        ] {
            if let Some(from) = from {
                let to = at.time.max(from);
                importer.append(Event::Gap(Gap { from, to, cause }))?;
                importer.gaps.push(Gap { from, to, cause });
            }
        }
        importer.append(Event::Opened)?;
        // History reads no further than a path's first record, so the markers come before those.
        for (cause, path) in blind {
            importer.append(Change::blind(cause, path.clone()).into())?;
        }
        importer.join(&history.inodes, at.time)?;
        if !skips.is_empty() {
            importer.append(Event::Skips { patterns: skips })?;
        }
        Ok(importer)
    }

    /// A damaged page becomes a gap, as a damaged part of a ledger does.
    fn take_pages(&mut self, history: &DownloadedHistory) -> Result<()> {
        let mut lost: Option<Seq> = None;
        for (first, page) in history.pages()? {
            let Some(entries) = history.entries(&page) else {
                (lost, self.lost_pages) = (lost.or(Some(first)), self.lost_pages + 1);
                continue;
            };
            for entry in entries {
                lost.take()
                    .map(|seq| self.take_gap(seq, entry.time))
                    .transpose()?;
                self.take(entry, &page)?;
            }
        }
        lost.map_or(Ok(()), |seq| self.take_gap(seq, history.about.at.time))
    }

    fn take_gap(&mut self, seq: Seq, to: Timestamp) -> Result<()> {
        let (from, cause) = (self.last.time.min(to), GapCause::Damage);
        let event = Event::Gap(Gap { from, to, cause });
        self.take(
            Entry {
                seq,
                time: from,
                event,
            },
            "".as_ref(),
        )
    }

    fn take(&mut self, mut entry: Entry, page: &Path) -> Result<()> {
        self.take_bytes(&mut entry, page)?;
        match &mut entry.event {
            Event::Change(change) if !matches!(change.op, Op::Blind(_)) => {
                self.recorded.insert(change.meta.ino);
                self.numbers.meta(&mut change.meta);
            }
            Event::Gap(gap) => {
                self.exposed.take_if(|since| *since == gap.from);
                self.gaps.push(*gap);
            }
            Event::Exposed { since } => self.exposed = Some(*since),
            Event::Closed { at, .. } => (self.closed, self.exposed) = (Some(*at), None),
            Event::Opened => self.closed = None,
            _ => {}
        }
        self.last = entry.instant();
        self.import.add(entry)
    }

    /// Puts an entry's saved bytes into the packs.
    fn take_bytes(&mut self, entry: &mut Entry, page: &Path) -> Result<()> {
        let (is_included, mut is_whole) = (history_files::saved_bytes(entry).is_some(), true);
        for bytes in saved_pieces(entry, page) {
            is_whole &= bytes
                .map(|bytes| self.import.add_blob(&bytes))
                .transpose()?
                .is_some();
        }
        match &entry.event {
            _ if is_whole => {}
            Event::Change(change) => _ = self.damaged.insert(change.path.clone()),
            Event::Outside(outside) => _ = self.damaged.insert(outside.path.clone()),
            _ => {}
        }
        if let Some(saved) = entry.event.saved_mut() {
            saved.body = match saved.body.pieces() {
                _ if matches!(saved.body, Body::Lost(_)) => return Ok(()),
                _ if !is_whole => Body::Lost(Loss::Damaged),
                pieces if is_included || pieces.is_empty() => Body::Packed(pieces.to_vec()),
                _ => Body::Lost(Loss::Expired),
            };
        }
        Ok(())
    }

    /// A directory that changed while the snapshot was taken is listed with a later ctime than it had
    /// at `at`. Its mtime is right, and stands in. Where records are lost, any of them may have been its own.
    fn ctime_at(&self, meta: &Meta, at: Timestamp) -> Timestamp {
        let damage = self.gaps.iter().rfind(|gap| gap.cause == GapCause::Damage);
        match damage {
            _ if !meta.is_dir() || meta.ctime <= at => meta.ctime,
            Some(gap) => gap.to,
            None => Timestamp::saturating(meta.mtime),
        }
    }

    fn join(&mut self, inodes: &[SavedInode], at: Timestamp) -> Result<()> {
        let mut joined = HashSet::new();
        for SavedInode { path, meta, .. } in inodes {
            let ctime = self.ctime_at(meta, at);
            let mut gaps = self.gaps.iter();
            let is_evidence =
                gaps.any(|gap| gap.from < ctime.plus(FILE_CLOCK_LAG) && ctime <= gap.to);
            let needs_record = is_evidence || (self.recorded.contains(&meta.ino) && !meta.is_dir());
            let living = self.numbers.living.get(&meta.ino);
            if let Some(&(mut old, new)) =
                living.filter(|_| needs_record && joined.insert(meta.ino))
            {
                self.numbers.meta(&mut old);
                old.ctime = ctime;
                let (by, class) = (Author::default(), Class::Source);
                let mut join = Change::new(Op::Attr, by, path.clone(), class, old);
                join.ctime_after = new.ctime;
                self.append(join.into())?;
            }
        }
        Ok(())
    }

    fn append(&mut self, event: Event) -> Result<()> {
        let (seq, time) = (self.last.seq.plus(1), Timestamp::now().max(self.last.time));
        self.last = Instant { seq, time };
        self.import.add(Entry { seq, time, event })
    }

    /// Capture counts as having gone on until now, so that none of the new ctimes lies in a gap.
    pub fn finish(mut self) -> Result<()> {
        let at = Timestamp::now();
        self.append(Event::Closed { at, crashed: false })?;
        self.import
            .finish()
            .inspect(|()| sys::clock::wait_for_file_clock(at))
    }
}
