//! The tree as it is now, as far as history needs to read it.

use std::ffi::OsString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;

use crate::sys::xattr::{self, Xattrs};
use crate::sys::{self, Access, Cursor, Dir, Kind, Meta, RelPath, Timestamp};

/// What a `Meta` does not hold.
#[derive(Debug, Default, Clone, PartialEq)]
pub struct Extras {
    pub xattrs: Xattrs,
    pub link: Option<Vec<u8>>,
}

/// No method follows a symlink.
pub trait LiveTree: Send {
    fn meta(&mut self, path: &RelPath) -> io::Result<Option<Meta>>;
    /// The directory in which names below `dir` are being looked up. It may have left that path.
    fn entered(&mut self, dir: &RelPath) -> io::Result<Option<Meta>> {
        self.meta(dir)
    }
    fn list(&mut self, dir: &RelPath) -> io::Result<Vec<OsString>>;
    fn extras(&mut self, path: &RelPath, kind: Kind) -> io::Result<Extras>;
    fn open(&mut self, path: &RelPath) -> io::Result<Box<dyn LiveFile>>;
    /// Visits everything, until `each` returns false.
    fn scan(&mut self, each: &mut dyn FnMut(&RelPath, &Meta) -> bool) -> io::Result<()>;
}

pub trait LiveFile {
    fn read_up_to(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize>;
    /// The parts of `range` that are not holes.
    fn data_extents(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>>;
    fn size_and_ctime(&self) -> io::Result<(u64, Timestamp)>;
}

impl LiveTree for Cursor {
    fn meta(&mut self, path: &RelPath) -> io::Result<Option<Meta>> {
        Cursor::meta(self, path)
    }

    fn entered(&mut self, dir: &RelPath) -> io::Result<Option<Meta>> {
        Cursor::meta(self, &dir.join("."))
    }

    fn list(&mut self, dir: &RelPath) -> io::Result<Vec<OsString>> {
        Cursor::list(self, dir)
    }

    fn extras(&mut self, path: &RelPath, kind: Kind) -> io::Result<Extras> {
        let file = Cursor::open(self, path, Access::Path)?;
        let link = (kind == Kind::Symlink)
            .then(|| Dir::of(&file).read_link(""))
            .transpose()?;
        Ok(Extras {
            xattrs: xattr::all(file.as_fd())?,
            link: link.map(OsStringExt::into_vec),
        })
    }

    fn open(&mut self, path: &RelPath) -> io::Result<Box<dyn LiveFile>> {
        Ok(Box::new(Cursor::open(self, path, Access::Read)?))
    }

    fn scan(&mut self, each: &mut dyn FnMut(&RelPath, &Meta) -> bool) -> io::Result<()> {
        self.tree().scan(&RelPath::root(), each)
    }
}

impl LiveFile for File {
    fn read_up_to(&self, buffer: &mut [u8], offset: u64) -> io::Result<usize> {
        sys::read_up_to(self, buffer, offset)
    }

    fn data_extents(&self, range: Range<u64>) -> io::Result<Vec<Range<u64>>> {
        sys::data_extents(self, range)
    }

    fn size_and_ctime(&self) -> io::Result<(u64, Timestamp)> {
        let now = self.metadata()?;
        Ok((
            now.len(),
            Timestamp(now.ctime() * sys::clock::SECOND + now.ctime_nsec()),
        ))
    }
}
