//! Appends blobs to packs.

use std::collections::{BTreeSet, HashMap};
use std::fs::File;
use std::io;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use rusqlite::params;

use super::{BlobLocation, BlobReader, PackId, PackKind, RAW, SALT, ZSTD};
use crate::error::{Context, Result};
use crate::store::layout::{Layout, ensure_linked, numbered, remove_if_present, sync_dir};
use crate::store::{BlobId, Index, frame};
use crate::sys;

const PACK_BYTES: u64 = 16 << 20;

const FLUSH_BYTES: usize = 512 << 10;

const WRITING: &str = "cannot write a pack";

struct OpenPack {
    id: PackId,
    file: File,
    /// The length that the index knows to be durable.
    committed: u64,
    written: u64,
    buffer: Vec<u8>,
}

impl OpenPack {
    fn flush(&mut self) -> io::Result<()> {
        self.file.write_all_at(&self.buffer, self.written)?;
        self.written += self.buffer.len() as u64;
        self.buffer.clear();
        Ok(())
    }
}

impl Drop for OpenPack {
    /// What was not synced, or whose sync failed, must not be found and trusted later.
    fn drop(&mut self) {
        if self.written > self.committed || !self.buffer.is_empty() {
            _ = self.file.set_len(self.committed);
        }
        // A pack fills up when much is saved at once, which must not push the user's files out of memory.
        if self.committed >= PACK_BYTES {
            sys::drop_cache(&self.file);
        }
    }
}

pub struct PackWriter {
    layout: Layout,
    /// The pack of each kind that is being filled.
    open: [Option<OpenPack>; 3],
    next: u64,
    /// The bytes that it has added since it was opened.
    pub added: u64,
    /// Where each pack went on beyond the index. That was written for a segment which is about to be indexed again.
    pub unclaimed: HashMap<PackId, u64>,
    compressor: zstd::bulk::Compressor<'static>,
    scratch: Vec<u8>,
    /// Checks a blob before a new record comes to depend on it.
    reader: BlobReader,
    /// Regenerable packs whose blobs were wanted again, so that they expire later.
    reused: BTreeSet<PackId>,
}

impl PackWriter {
    /// Brings the index in line with the pack files.
    pub fn open(layout: &Layout, index: &Index) -> Result<Self> {
        const DOING: &str = "cannot read the packs";
        let numbers = numbered(&layout.packs(), "").context(DOING)?;
        let on_disk = Vec::from_iter(numbers.into_iter().map(PackId));
        let mut known: HashMap<PackId, u64> = index.packs()?.into_iter().collect();
        let len_of =
            |pack: PackId| std::fs::metadata(pack.path(layout)).map_or(0, |meta| meta.len());
        index.begin()?;
        let cut_short = known.extract_if(|&pack, &mut len| len_of(pack) < len);
        index.forget_packs(&Vec::from_iter(cut_short.map(|(pack, _)| pack)))?;
        let mut unclaimed = HashMap::new();
        for &pack in &on_disk {
            let from = known.get(&pack).copied();
            if from == Some(len_of(pack)) {
                continue;
            }
            let file = File::open(pack.path(layout)).context(DOING)?;
            file.sync_data().context(DOING)?;
            unclaimed.insert(pack, from.unwrap_or(0));
            let mut reader = frame::Reader::new(&file, from.unwrap_or(0)).context(DOING)?;
            while let Some(frame) = reader.next().context(DOING)? {
                let Some(blob) = frame.payload.first_chunk().copied().map(BlobId) else {
                    continue;
                };
                if !pack.is_regenerable() || index.place(&blob)?.is_none() {
                    let (offset, size) =
                        (frame.span.start, (frame.span.end - frame.span.start) as u32);
                    index.set_place(&blob, BlobLocation { pack, offset, size })?;
                }
            }
            index.set_pack_len(pack, len_of(pack))?;
        }
        index.commit()?;
        // A reader may still look for a retired pack by its number.
        let retired = numbered(&layout.retired(), "packs-").context(DOING)?;
        let all = on_disk.into_iter().chain(retired.into_iter().map(PackId));
        let next = all.map(|pack| pack.number() + 1).max().unwrap_or(0);
        let compressor = zstd::bulk::Compressor::new(1).context(DOING)?;
        Ok(Self {
            layout: layout.clone(),
            open: Default::default(),
            next,
            added: 0,
            unclaimed,
            compressor,
            scratch: Vec::new(),
            reader: BlobReader::new(layout)?,
            reused: BTreeSet::new(),
        })
    }

    pub fn put(&mut self, index: &Index, bytes: &[u8], mut kind: PackKind) -> Result<BlobId> {
        let mut salted = Vec::new();
        let bytes = if kind == PackKind::Private {
            salted.resize(SALT, 0);
            getrandom::fill(&mut salted)
                .map_err(|_| sys::errno(sys::EIO))
                .context(WRITING)?;
            salted.extend(bytes);
            &salted
        } else {
            bytes
        };
        let blob = BlobId::of(bytes);
        match index.place(&blob)? {
            // The new copy also serves the records that named the damaged one.
            Some(place) if !self.is_sound(&blob, place) => {
                kind = match place.pack.kind() {
                    PackKind::Regenerable => kind,
                    lasting => lasting,
                };
            }
            Some(place) if !place.pack.is_regenerable() => {
                let unclaimed = self.unclaimed.get(&place.pack);
                if unclaimed.is_some_and(|&from| place.offset >= from) {
                    self.added += u64::from(place.size);
                }
                return Ok(blob);
            }
            Some(place) if kind == PackKind::Regenerable => {
                self.reused.insert(place.pack);
                return Ok(blob);
            }
            _ => {}
        }
        let mut scratch = std::mem::take(&mut self.scratch);
        scratch.clear();
        scratch.reserve(zstd::zstd_safe::compress_bound(bytes.len()));
        self.compressor
            .compress_to_buffer(bytes, &mut scratch)
            .context(WRITING)?;
        let (codec, data) = if scratch.len() < bytes.len() {
            (ZSTD, &scratch[..])
        } else {
            (RAW, bytes)
        };
        self.append(index, &blob, kind, &[&blob.0, &[codec], data])?;
        self.scratch = scratch;
        Ok(blob)
    }

    fn is_sound(&mut self, blob: &BlobId, place: BlobLocation) -> bool {
        let is_new = |pack: &OpenPack| pack.id == place.pack && place.offset >= pack.committed;
        self.open.iter().flatten().any(is_new)
            || (self.reader.payload(place)).is_ok_and(|payload| payload.starts_with(&blob.0))
    }

    /// Adds a frame whose payload is `parts`.
    pub fn append(
        &mut self,
        index: &Index,
        blob: &BlobId,
        kind: PackKind,
        parts: &[&[u8]],
    ) -> Result<()> {
        index.begin()?;
        let slot = kind as usize;
        if matches!(&self.open[slot], Some(pack) if pack.written >= PACK_BYTES) {
            self.close(index)?;
        }
        let pack = match &mut self.open[slot] {
            Some(pack) => pack,
            empty => {
                let id = PackId::new(self.next, kind);
                self.next += 1;
                let mut options = File::options();
                let is_private = kind == PackKind::Private;
                options.write(true).create_new(true);
                options.mode(if is_private { 0o600 } else { 0o644 });
                let file = options.open(id.path(&self.layout)).context(WRITING)?;
                sync_dir(&self.layout.packs()).context(WRITING)?;
                empty.insert(OpenPack {
                    id,
                    file,
                    committed: 0,
                    written: 0,
                    buffer: Vec::new(),
                })
            }
        };
        let start = pack.buffer.len();
        frame::push(&mut pack.buffer, pack.written, |out| {
            parts.iter().for_each(|part| out.extend_from_slice(part));
            Ok(())
        })
        .context(WRITING)?;
        let place = BlobLocation {
            pack: pack.id,
            offset: pack.written + start as u64,
            size: (pack.buffer.len() - start) as u32,
        };
        index.set_place(blob, place)?;
        self.added += u64::from(place.size);
        if pack.buffer.len() >= FLUSH_BYTES {
            pack.flush().context(WRITING)?;
        }
        Ok(())
    }

    /// Makes every blob so far durable. The caller commits the index afterwards.
    pub fn sync(&mut self, index: &Index) -> Result<()> {
        // An open file would hide that its pack has been deleted, and keep the space taken.
        self.reader.file = None;
        for pack in self.open.iter_mut().flatten() {
            pack.flush()
                .and_then(|()| ensure_linked(&pack.file))
                .context(WRITING)?;
            if pack.written > pack.committed {
                pack.file.sync_data().context(WRITING)?;
                pack.committed = pack.written;
                index.set_pack_len(pack.id, pack.written)?;
            }
        }
        for pack in std::mem::take(&mut self.reused) {
            _ = File::open(pack.path(&self.layout))
                .and_then(|file| file.set_modified(std::time::SystemTime::now()));
        }
        Ok(())
    }

    /// Syncs, and has later blobs go to new packs.
    pub fn close(&mut self, index: &Index) -> Result<()> {
        self.sync(index)?;
        self.open = Default::default();
        Ok(())
    }

    /// Takes a closed pack out of use. `blobs` are all that the index may still have in it.
    pub fn retire<'a>(
        &mut self,
        index: &Index,
        pack: PackId,
        blobs: impl Iterator<Item = &'a BlobId>,
    ) -> Result<()> {
        self.sync(index)?;
        self.layout
            .retire(&pack.path(&self.layout))
            .context("cannot delete a pack")?;
        index.begin()?;
        for blob in blobs {
            index.run(
                "DELETE FROM blobs WHERE hash = ? AND pack = ?",
                params![&blob.0, pack.0 as i64],
            )?;
        }
        index.run("DELETE FROM packs WHERE id = ?", [pack.0 as i64])?;
        index.commit()
    }

    /// Files go first, so that this works on a full disk. If the rows stay, `open` drops them.
    pub fn delete(&mut self, index: &Index, packs: &[PackId]) -> Result<()> {
        for slot in &mut self.open {
            slot.take_if(|pack| packs.contains(&pack.id));
        }
        self.sync(index)?;
        for pack in packs {
            remove_if_present(&pack.path(&self.layout)).context("cannot delete a pack")?;
        }
        index.begin()?;
        index.forget_packs(packs)?;
        index.commit()
    }
}
