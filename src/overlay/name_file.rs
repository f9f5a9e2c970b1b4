//! A copy of the table's names, in memory that outlives the worker. Keeping it takes no system call.
//!
//! Invariant: wherever the worker is killed, the file has the names of every inode that the kernel
//! has been told of, or else it is not marked as whole.
//!
//! After the header come records, up to one of size 0. Each has a byte for its state, a byte for its
//! size in units, and the inode. Each name follows as its parent, its bytes and a zero.

use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::ffi::OsStrExt;
use std::sync::atomic::{Ordering::SeqCst, compiler_fence};

use rustc_hash::FxHashMap;

use crate::recorder::Name;
use crate::sys::memory::SharedMemory;
use crate::sys::{Ino, Timestamp, stream};

/// The first byte, while the file is whole. A change to the layout needs another value.
const WHOLE: u8 = 1;
/// Where the header has the time from which directories have yet to be checked, or 0.
const UNCHECKED: usize = 8;
const UNIT: usize = 16;
const HEADER: usize = UNIT;
const SMALLEST: usize = 64 << 10;

const FREE: u8 = 0;
const FILE: u8 = 1;
const DIR: u8 = 2;
const RECORD_HEAD: usize = 10;

/// An inode of the file, with the directory of its first name.
#[derive(Debug, Clone, Copy)]
pub struct Listed {
    pub ino: Ino,
    pub parent: Ino,
    pub is_dir: bool,
}

#[derive(Debug, Default)]
pub struct NameFile {
    /// `None` if it could not be had. The next worker then scans the tree.
    memory: Option<SharedMemory>,
    /// Where each inode's record is.
    records: FxHashMap<Ino, usize>,
    /// The free records, by size.
    free: Vec<Vec<usize>>,
    free_bytes: usize,
    end: usize,
}

fn number(bytes: &[u8]) -> Option<(u64, &[u8])> {
    let (first, rest) = bytes.split_first_chunk()?;
    Some((u64::from_ne_bytes(*first), rest))
}

/// The state, the size and the inode of the record at `at`.
fn head(bytes: &[u8], at: usize) -> Option<(u8, usize, Ino)> {
    let (&[state, units], rest) = bytes.get(at..)?.split_first_chunk()?;
    let size = usize::from(units) * UNIT;
    (size > 0 && at + size <= bytes.len()).then_some((state, size, Ino(number(rest)?.0)))
}

fn names_at(bytes: &[u8], at: usize) -> impl Iterator<Item = (Ino, &OsStr)> {
    let mut rest = head(bytes, at).map_or(&[][..], |(_, size, _)| &bytes[at..][RECORD_HEAD..size]);
    std::iter::from_fn(move || {
        let (parent, text) = number(rest)?;
        let len = memchr::memchr(0, text).filter(|&len| len > 0)?;
        rest = &text[len + 1..];
        Some((Ino(parent), OsStr::from_bytes(&text[..len])))
    })
}

impl NameFile {
    /// An empty one, which is not yet whole.
    pub fn new() -> io::Result<Self> {
        let file = stream::memory_file("names")?;
        file.set_len(SMALLEST as u64)?;
        Ok(Self::over(SharedMemory::of(file)?))
    }

    fn over(memory: SharedMemory) -> Self {
        Self {
            memory: Some(memory),
            free: vec![Vec::new(); 256],
            end: HEADER,
            ..Self::default()
        }
    }

    /// What the last worker has left, if that is whole.
    pub fn take_over(file: File) -> Option<(Self, Vec<Listed>)> {
        let memory = SharedMemory::of(file).ok()?;
        memory.bytes().get(..HEADER).filter(|it| it[0] == WHOLE)?;
        let (mut this, mut found) = (Self::over(memory), Vec::new());
        while let Some((state, size, ino)) = head(this.bytes(), this.end) {
            let at = this.end;
            this.end += size;
            let first = names_at(this.bytes(), at).next().filter(|_| state != FREE);
            match first.map(|(parent, _)| (parent, state == DIR)) {
                Some((parent, is_dir)) => found.push((
                    at,
                    Listed {
                        ino,
                        parent,
                        is_dir,
                    },
                )),
                None => this.release(at),
            }
        }
        this.records.reserve(found.len());
        // An inode has two records for a moment, before the kernel hears of its new name.
        for (at, listed) in &found {
            if let Some(twin) = this.records.insert(listed.ino, *at) {
                this.release(twin);
            }
        }
        Some((this, found.into_iter().map(|it| it.1).collect()))
    }

    pub fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        self.memory.as_ref().map(AsFd::as_fd)
    }

    fn bytes(&self) -> &[u8] {
        self.memory.as_ref().map_or(&[], SharedMemory::bytes)
    }

    /// No write before this one comes after it, and none after it comes before.
    fn put(&mut self, at: usize, bytes: &[u8]) {
        if let Some(memory) = &mut self.memory {
            compiler_fence(SeqCst);
            memory.bytes_mut()[at..][..bytes.len()].copy_from_slice(bytes);
            compiler_fence(SeqCst);
        }
    }

    pub fn mark_whole(&mut self) {
        self.put(0, &[WHOLE]);
    }

    /// The time after which a directory may have changed without the kernel being told.
    pub fn unchecked_since(&self) -> Option<Timestamp> {
        let (time, _) = number(self.bytes().get(UNCHECKED..)?)?;
        (time != 0).then_some(Timestamp(time.cast_signed()))
    }

    pub fn set_unchecked_since(&mut self, since: Option<Timestamp>) {
        self.put(UNCHECKED, &since.map_or(0, |it| it.0).to_ne_bytes());
    }

    pub fn has(&self, ino: Ino) -> bool {
        self.records.contains_key(&ino)
    }

    pub fn names(&self, ino: Ino) -> Vec<Name> {
        let found = self.records.get(&ino).into_iter();
        let names = found.flat_map(|&at| names_at(self.bytes(), at));
        names.map(|(dir, name)| Name::new(dir, name)).collect()
    }

    /// Without names, the inode leaves the file. Hard links beyond a record's 4 KB are searched for, as
    /// are those that nobody has looked up.
    pub fn set(&mut self, ino: Ino, is_dir: bool, names: &[Name]) {
        let (mut len, mut count) = (RECORD_HEAD, 0);
        for name in names {
            let longer = len + size_of::<Ino>() + name.name.len() + 1;
            if longer > usize::from(u8::MAX) * UNIT {
                break;
            }
            (len, count) = (longer, count + 1);
        }
        let units = len.div_ceil(UNIT);
        let Some(at) = (count > 0).then(|| self.allot(units)).flatten() else {
            return self.remove(ino);
        };
        let mut next = at + 2;
        let mut append = |bytes: &[u8]| {
            self.put(next, bytes);
            next += bytes.len();
        };
        append(&ino.0.to_ne_bytes());
        for Name { parent, name } in &names[..count] {
            append(&parent.0.to_ne_bytes());
            append(name.as_bytes());
            append(&[0]);
        }
        append(&[0; UNIT][..units * UNIT - len]);
        self.put(at, &[if is_dir { DIR } else { FILE }]);
        if let Some(old) = self.records.insert(ino, at) {
            self.release(old);
        }
    }

    pub fn remove(&mut self, ino: Ino) {
        if let Some(at) = self.records.remove(&ino) {
            self.release(at);
            if self.end > SMALLEST && self.free_bytes > self.end / 8 * 7 {
                self.compact();
            }
        }
    }

    fn allot(&mut self, units: usize) -> Option<usize> {
        let size = units * UNIT;
        if let Some(at) = self.free.get_mut(units)?.pop() {
            self.free_bytes -= size;
            return Some(at);
        }
        if self.end + size > self.bytes().len() {
            self.while_torn(|_| {});
        }
        self.memory.as_ref()?;
        let at = self.end;
        self.end += size;
        self.put(at + 1, &[units as u8]);
        Some(at)
    }

    fn release(&mut self, at: usize) {
        if let Some((_, size, _)) = head(self.bytes(), at) {
            self.put(at, &[FREE]);
            self.free[size / UNIT].push(at);
            self.free_bytes += size;
        }
    }

    /// Gives the memory of the free records back.
    fn compact(&mut self) {
        self.while_torn(|this| {
            let mut records = Vec::from_iter(this.records.iter().map(|(ino, at)| (*at, *ino)));
            records.sort_unstable();
            let Some(mut memory) = this.memory.take() else {
                return;
            };
            let (mut end, mut moved) = (HEADER, FxHashMap::default());
            for (at, ino) in records {
                let size = usize::from(memory.bytes()[at + 1]) * UNIT;
                memory.bytes_mut().copy_within(at..at + size, end);
                moved.insert(ino, end);
                end += size;
            }
            *this = Self::over(memory);
            (this.records, this.end) = (moved, end);
        });
    }

    /// Does `work` and then gives the file room to grow. If that fails, it is never whole again.
    fn while_torn(&mut self, work: impl FnOnce(&mut Self)) {
        let Some(&mark) = self.bytes().first() else {
            return;
        };
        self.put(0, &[0]);
        work(self);
        let (end, memory) = (self.end, self.memory.take());
        self.memory = memory.and_then(|it| it.resize(end, SMALLEST + 2 * end).ok());
        if self.memory.is_none() {
            *self = Self::default();
        }
        self.put(0, &[mark]);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn reopened(file: &NameFile) -> Option<(NameFile, Vec<Listed>)> {
        NameFile::take_over(file.descriptor()?.try_clone_to_owned().unwrap().into())
    }

    #[test]
    fn the_next_worker_finds_exactly_the_names_that_were_set() {
        let (mut file, mut chance) = (NameFile::new().unwrap(), fastrand::Rng::with_seed(1));
        assert!(reopened(&file).is_none());
        file.mark_whole();
        file.set_unchecked_since(Some(Timestamp(7)));
        let mut wanted = FxHashMap::default();
        for round in 0..6 {
            for _ in 0..3000 {
                let (ino, count) = (Ino(chance.u64(2..4000)), chance.usize(..12));
                let mut name = |_| {
                    let text = "n".repeat(chance.usize(1..=255));
                    Name::new(Ino(chance.u64(..)), text.as_ref())
                };
                let names = Vec::from_iter((0..count).map(&mut name));
                file.set(ino, ino.0 % 2 == 0, &names);
                wanted.insert(ino, names);
            }
            wanted.retain(|_, names| !names.is_empty());
            if round % 2 == 1 {
                let before = file.bytes().len();
                (wanted.extract_if(|ino, _| ino.0 > 50)).for_each(|(ino, _)| file.remove(ino));
                assert!(file.bytes().len() < before / 4);
            }
            let listed;
            (file, listed) = reopened(&file).unwrap();
            assert_eq!(listed.len(), wanted.len());
            for it in listed {
                assert_eq!(file.names(it.ino), wanted[&it.ino]);
                assert_eq!(it.parent, wanted[&it.ino][0].parent);
                assert_eq!(it.is_dir, it.ino.0 % 2 == 0);
            }
            assert_eq!(file.unchecked_since(), Some(Timestamp(7)));
        }
    }
}
