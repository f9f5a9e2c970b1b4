//! One generation of history: the ledger, which is the truth, and the index made from it.

use std::fs::File;
use std::io::{self, Read};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use minicbor::{Decode, Encode};

use super::index::IndexProgress;
use super::layout::{Layout, ensure_linked, numbered, remove_if_present, sync_dir};
use super::{Base, Entry, Event, Gap, GapCause, Index, Instant, codec, frame};
use crate::error::{Context, Error, Result};
use crate::sys::Timestamp;

const WRITING: &str = "cannot write the ledger";
const READING: &str = "cannot read the ledger";

/// A frame of the ledger, before zstd.
#[derive(Debug, Encode, Decode)]
#[cbor(flat)]
pub enum Page<Entries> {
    #[n(0)]
    Base(#[n(0)] Base),
    /// `last` is as in `IndexProgress`.
    #[n(1)]
    Entries {
        #[n(0)]
        entries: Entries,
        #[n(1)]
        last: Instant,
    },
}

pub fn parse_page(payload: &[u8]) -> Option<Page<Vec<Entry>>> {
    let (mut bytes, most) = (Vec::new(), 2 * frame::MAX_PAYLOAD as u64);
    let mut plain = zstd::Decoder::new(payload).ok()?.take(most);
    plain.read_to_end(&mut bytes).ok()?;
    codec::decode(&bytes, &super::format1::PAGE)
}

fn open_ledger(path: &Path, truncate: bool) -> io::Result<File> {
    let mut options = File::options();
    options.read(true).write(true).create(true);
    options.truncate(truncate).open(path)
}

pub struct Generation {
    pub number: u64,
    pub index: Index,
    pub progress: IndexProgress,
    ledger: File,
    /// A draft is synced once, when it is published.
    draft: Option<PathBuf>,
}

impl Generation {
    /// Opens a generation, and gives the index what the ledger has beyond it.
    pub fn open(layout: &Layout, number: u64) -> Result<Self> {
        let ledger = open_ledger(&layout.ledger(number), false).context(READING)?;
        let open_index =
            || Index::open(&layout.index(number)).and_then(|index| Ok((index.progress()?, index)));
        let (progress, index) = match open_index() {
            Err(err) if is_damage(&err) => {
                tracing::warn!(%err, "rebuilding the index");
                remove_index(&layout.index(number)).context("cannot remove the damaged index")?;
                open_index()?
            }
            opened => opened?,
        };
        let mut generation = Self {
            number,
            index,
            progress,
            ledger,
            draft: None,
        };
        if !generation.ledger_is_short()? {
            generation.replay()?;
        }
        Ok(generation)
    }

    /// Starts a generation that counts only once it is published.
    pub fn draft(layout: &Layout, number: u64, base: Base) -> Result<Self> {
        let path = layout.file("ledger.draft");
        remove_index(&layout.index(number)).context(WRITING)?;
        let ledger = open_ledger(&path, true).context(WRITING)?;
        let index = Index::open(&layout.index(number))?;
        let mut generation = Self {
            number,
            index,
            progress: IndexProgress::default(),
            ledger,
            draft: Some(path),
        };
        generation.write(&Page::Base(base))?;
        Ok(generation)
    }

    /// Syncs what a draft has so far, so that publishing it is quick.
    pub fn sync_draft(&self) -> Result<()> {
        self.ledger.sync_data().context(WRITING)
    }

    pub fn publish(&mut self, layout: &Layout) -> Result<()> {
        self.index.commit()?;
        if let Some(draft) = self.draft.take() {
            self.ledger.sync_all().context(WRITING)?;
            std::fs::rename(draft, layout.ledger(self.number)).context(WRITING)?;
            sync_dir(&layout.dir).context(WRITING)?;
        }
        Ok(())
    }

    /// Deletes the files of every other generation.
    pub fn remove_others(&self, layout: &Layout) -> io::Result<()> {
        for prefix in ["ledger-", "index-"] {
            for other in numbered(&layout.dir, prefix)? {
                if other != self.number {
                    remove_index(&layout.index(other))?;
                    remove_if_present(&layout.ledger(other))?;
                }
            }
        }
        remove_if_present(&layout.file("ledger.draft"))
    }

    /// Whether the ledger has lost frames that the index still has.
    pub fn ledger_is_short(&self) -> Result<bool> {
        Ok(self.ledger.metadata().context(READING)?.len() < self.progress.ledger_len)
    }

    /// Replaces the base that the ledger started with.
    pub fn set_base(&mut self, base: Base) -> Result<()> {
        self.write(&Page::Base(base))
    }

    pub fn append(&mut self, entries: &[Entry], last: Instant) -> Result<()> {
        self.write(&Page::Entries { entries, last })
    }

    /// Adds entries among the earlier ones. A try that failed on a full disk may have left its page in
    /// the ledger, from where the index has taken it since.
    pub fn insert(&mut self, entries: &[Entry]) -> Result<()> {
        match self.indexed_in_place_of(entries)? {
            None => self.append(entries, self.progress.last),
            Some(known) if known == entries[0] => Ok(()),
            Some(_) => Err(super::StoreError::Rewritten.into()),
        }
    }

    /// The entry that has the number of the first of `entries`.
    fn indexed_in_place_of(&self, entries: &[Entry]) -> Result<Option<Entry>> {
        (entries.first()).map_or(Ok(None), |first| self.index.entry(first.seq))
    }

    fn write(&mut self, page: &Page<&[Entry]>) -> Result<()> {
        let at = self.progress.ledger_len;
        let write = || {
            let (mut plain, mut bytes) = (Vec::new(), Vec::new());
            codec::encode(&mut plain, page)?;
            frame::push(&mut bytes, at, |out| {
                zstd::bulk::compress(&plain, 1).map(|packed| out.extend(packed))
            })?;
            self.ledger.write_all_at(&bytes, at)?;
            if self.draft.is_none() {
                self.ledger.sync_data()?;
            }
            ensure_linked(&self.ledger).map(|()| at + bytes.len() as u64)
        };
        let end = write()
            .inspect_err(|_| _ = self.ledger.set_len(at))
            .context(WRITING)?;
        self.apply(page, end)
    }

    fn apply(&mut self, page: &Page<impl AsRef<[Entry]>>, end: u64) -> Result<()> {
        self.index.begin()?;
        let progress = &mut self.progress;
        match page {
            Page::Base(base) => {
                self.index.set_base(base)?;
                (progress.last.seq, progress.last.time) = (base.last_seq, base.start.time);
                progress.last_step = base.last_step;
            }
            Page::Entries { entries, last } => {
                self.index.add(entries.as_ref())?;
                progress.last = Instant {
                    seq: last.seq.max(progress.last.seq),
                    time: last.time,
                };
                let steps = entries.as_ref().iter().filter_map(|it| match &it.event {
                    Event::Step(step) => Some(step.id),
                    event => event.step(),
                });
                progress.last_step = steps.fold(progress.last_step, Ord::max);
            }
        }
        progress.ledger_len = end;
        self.index.set_fact("progress", progress)?;
        self.index.commit()
    }

    fn replay(&mut self) -> Result<()> {
        let ledger = self.ledger.try_clone().context(READING)?;
        let mut reader = frame::Reader::new(&ledger, self.progress.ledger_len).context(READING)?;
        if reader.has_tail() {
            // A killed daemon may have left it unsynced, and the journal is about to be deleted.
            ledger.sync_data().context(WRITING)?;
        }
        let mut lost = false;
        while let Some(frame) = reader.next().context(READING)? {
            let page = parse_page(frame.payload);
            lost |= frame.after_damage || page.is_none();
            match page {
                // A store of format 2 can have a page twice.
                Some(Page::Entries { entries, .. })
                    if self.indexed_in_place_of(&entries)?.is_some() => {}
                Some(Page::Entries { entries, last }) if lost && !entries.is_empty() => {
                    let entries = self.after_loss(entries)?;
                    self.apply(&Page::Entries { entries, last }, frame.span.end)?;
                    lost = false;
                }
                Some(page) => self.apply(&page, frame.span.end)?,
                None => {}
            }
        }
        if reader.has_tail() {
            ledger.set_len(reader.end).context(WRITING)?;
        }
        self.progress.ledger_len = reader.end;
        if self.index.base_if_any()?.is_none() {
            // Nothing of the ledger was left, so history starts over.
            self.set_base(Base::starting_at(self.progress.last.seq, Timestamp::now()))?;
        }
        Ok(())
    }

    /// Accounts for lost frames ahead of `entries`: by a gap, or if the base went, by a later start.
    fn after_loss(&self, mut entries: Vec<Entry>) -> Result<Vec<Entry>> {
        let first = entries[0].just_before();
        if self.index.base_if_any()?.is_none() {
            // The base also said which history is thinned, so this is all that can be vouched for.
            self.index
                .set_base(&Base::starting_at(first.seq, entries[0].time))?;
        } else if self.index.entry(first.seq)?.is_none() {
            let gap = Gap::new(self.progress.last.time..entries[0].time, GapCause::Damage);
            let (seq, time, event) = (first.seq, entries[0].time, Event::Gap(gap));
            entries.insert(0, Entry { seq, time, event });
        }
        Ok(entries)
    }
}

/// Whether the error comes from a damaged index.
pub fn is_damage(err: &Error) -> bool {
    use rusqlite::ErrorCode::{DatabaseCorrupt, NotADatabase, ReadOnly, Unknown};
    match err {
        Error::Index(err) => matches!(
            err.sqlite_error_code(),
            // A flipped bit in its header can make it read-only, and so does a kill while it is being made.
            Some(DatabaseCorrupt | NotADatabase | ReadOnly | Unknown) | None
        ),
        _ => matches!(err.cause(), Some(super::StoreError::DamagedIndex)),
    }
}

pub fn remove_index(path: &Path) -> io::Result<()> {
    for suffix in ["-wal", "-shm", "-journal", ""] {
        let mut name = path.as_os_str().to_owned();
        name.push(suffix);
        remove_if_present(name.as_ref())?;
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::store::archive::Archive;
    use crate::store::{Seq, StepId};

    fn entry(seq: u64, step: u64) -> [Entry; 1] {
        let (seq, time) = (Seq(seq), Timestamp(7));
        let event = Event::CallEnded { step: StepId(step) };
        [Entry { seq, time, event }]
    }

    /// A store whose ledger has a page that its index has failed to take.
    fn after_failed_insert(layout: &Layout) -> Generation {
        layout.create().unwrap();
        let mut generation = Archive::open(layout).unwrap().generation;
        let later = entry(9, 1);
        generation.append(&later, later[0].instant()).unwrap();
        generation.index.run("PRAGMA query_only = 1", []).unwrap();
        generation.insert(&entry(5, 1)).unwrap_err();
        drop(generation);
        Archive::open(layout).unwrap().generation
    }

    #[test]
    fn an_insert_that_is_tried_again_writes_no_second_page() {
        let dir = tempfile::tempdir().unwrap();
        let mut generation = after_failed_insert(&Layout::new(dir.path()));
        let len = generation.progress.ledger_len;
        generation.insert(&entry(5, 1)).unwrap();
        generation.insert(&entry(5, 2)).unwrap_err();
        assert_eq!(generation.ledger.metadata().unwrap().len(), len);
        assert_eq!(
            generation.index.entry(Seq(5)).unwrap().as_slice(),
            entry(5, 1)
        );
    }

    #[test]
    fn a_ledger_that_has_a_page_twice_opens() {
        let dir = tempfile::tempdir().unwrap();
        let layout = Layout::new(dir.path());
        let mut generation = after_failed_insert(&layout);
        let last = generation.progress.last;
        generation.append(&entry(5, 1), last).unwrap_err();
        drop(generation);
        let mut generation = Archive::open(&layout).unwrap().generation;
        generation.insert(&entry(6, 1)).unwrap();
        assert_eq!(
            generation.index.entry(Seq(5)).unwrap().as_slice(),
            entry(5, 1)
        );
        assert_eq!(generation.progress.last, last);
    }
}
