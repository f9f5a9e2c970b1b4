//! Memory that outlives the process, for as long as somebody keeps its descriptor.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd};

use memmap2::MmapMut;

/// A mapped `stream::memory_file`, which only one process at a time may use.
#[derive(Debug)]
pub struct SharedMemory {
    file: File,
    map: MmapMut,
}

impl SharedMemory {
    pub fn of(file: File) -> io::Result<Self> {
        // SAFETY: the file has no name, and whoever else has its descriptor only passes that on.
        let map = unsafe { MmapMut::map_mut(&file)? };
        Ok(Self { file, map })
    }

    pub fn bytes(&self) -> &[u8] {
        &self.map
    }

    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.map
    }

    /// Keeps the first `kept` bytes, and has zeros from there to `len`. Those take no memory.
    pub fn resize(self, kept: usize, len: usize) -> io::Result<Self> {
        let Self { file, map } = self;
        drop(map);
        file.set_len(kept as u64)?;
        file.set_len(len as u64)?;
        Self::of(file)
    }
}

impl AsFd for SharedMemory {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.file.as_fd()
    }
}
