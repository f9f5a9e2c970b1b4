//! Reads the files of a manifest as they were at its instant, while programs go on changing them.
//!
//! What is read of a busy file may be torn. But each byte that was changed since the instant has
//! been saved, so laying those over what was read gives that version.

use std::fs::File;
use std::ops::Range;
use std::sync::Arc;

use super::manifest::{Manifest, Refresh};
use super::scan::find;
use crate::error::Result;
use crate::history::History;
use crate::sys::{self, Access, Meta, RelPath, RootDir};
use crate::tree::{Doubt, DoubtOrError, Node, OpenFile, OrDoubt, Recipe, Split};

/// Each part of a busy file costs a new snapshot of history, so they are large.
const WINDOW: u64 = 32 << 20;
const TRIES: usize = 8;
/// restic reads a few files side by side.
const MOST_OPEN: usize = 4;

pub struct FileReader {
    tree: Option<RootDir>,
    /// The directory of the last file, and those above it, by their places in the manifest.
    dirs: Vec<(usize, Arc<File>)>,
    /// It is let go of now and then, or the index's log would grow for as long as an upload takes.
    history: Option<Arc<History>>,
    /// The one that was read last is at the end.
    open: Vec<Reading>,
}

struct Reading {
    index: usize,
    file: Option<File>,
    /// Whether the live file is still the version that is wanted.
    is_quiet: bool,
    window: Window,
}

/// A part of a file.
#[derive(Default, Clone)]
struct Window {
    start: u64,
    bytes: Vec<u8>,
}

impl Window {
    fn get(&self, range: Range<u64>) -> Option<&[u8]> {
        let start = range.start.checked_sub(self.start)? as usize;
        self.bytes.get(start..(range.end - self.start) as usize)
    }
}

impl OpenFile for &Window {
    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> OrDoubt<()> {
        let bytes = self.get(offset..offset + buffer.len() as u64);
        buffer.copy_from_slice(bytes.ok_or(Doubt::Changing)?);
        Ok(())
    }

    fn data(&mut self, range: Range<u64>) -> OrDoubt<Vec<Range<u64>>> {
        Ok(vec![range])
    }
}

impl FileReader {
    pub fn new(tree: Option<&RootDir>) -> Self {
        Self {
            tree: tree.cloned(),
            dirs: Vec::new(),
            history: None,
            open: Vec::new(),
        }
    }

    fn history(&mut self, refresh: Refresh<'_>) -> Result<Arc<History>> {
        let fresh = || refresh().map(|history| Arc::new(history.hiding_unseen()));
        let history = self.history.take().map_or_else(fresh, Ok)?;
        Ok(self.history.insert(history).clone())
    }

    pub fn release_history(&mut self) {
        self.history = None;
    }

    /// `range` lies within the file's size.
    pub fn read(
        &mut self,
        manifest: &Manifest,
        index: usize,
        range: Range<u64>,
        refresh: Refresh<'_>,
    ) -> OrDoubt<Vec<u8>> {
        let meta = &manifest.items[index].meta;
        let known = self.open.iter().position(|it| it.index == index);
        let mut reading = match known {
            Some(known) => self.open.remove(known),
            None => Reading {
                index,
                file: self.open_listed(manifest, index),
                is_quiet: !manifest.items[index].has_changed,
                window: Window::default(),
            },
        };
        let quiet = (reading.file.as_ref().filter(|_| reading.is_quiet))
            .map(|file| self.copy(file, range.clone()))
            .transpose()?
            .filter(|(_, now)| (now.ctime, now.size) == (meta.ctime, meta.size));
        let bytes = match (quiet, reading.window.get(range.clone())) {
            (Some((window, _)), _) => window.bytes,
            (_, Some(bytes)) => bytes.to_vec(),
            _ => {
                let wide = range.start..(range.start + WINDOW).max(range.end).min(meta.size);
                reading.is_quiet = false;
                reading.window = self.read_busy(manifest, &mut reading, wide, refresh)?;
                reading.window.bytes[..(range.end - range.start) as usize].to_vec()
            }
        };
        if range.end < meta.size {
            self.keep(reading);
        }
        Ok(bytes)
    }

    /// Reads saved bytes. A blob is larger than what the kernel asks for at a time, so more is kept.
    pub fn read_saved(
        &mut self,
        index: usize,
        recipe: impl FnOnce() -> Recipe,
        range: Range<u64>,
        refresh: Refresh<'_>,
    ) -> OrDoubt<Vec<u8>> {
        let mut known = self.open.iter().filter(|it| it.index == index);
        if let Some(bytes) = known.find_map(|it| it.window.get(range.clone())) {
            return Ok(bytes.to_vec());
        }
        let (recipe, start) = (recipe(), range.start);
        let end = (start + WINDOW).max(range.end).min(recipe.size);
        let mut bytes = vec![0; (end - start) as usize];
        self.history(refresh)?
            .contents(&recipe)
            .read(start, &mut bytes)?;
        let wanted = bytes[..(range.end - start) as usize].to_vec();
        if range.end < end {
            self.keep(Reading {
                index,
                file: None,
                is_quiet: false,
                window: Window { start, bytes },
            });
        }
        Ok(wanted)
    }

    fn keep(&mut self, reading: Reading) {
        self.open.drain(..self.open.len().saturating_sub(MOST_OPEN));
        self.open.push(reading);
    }

    /// Finds a file that is still in its directory, whatever that and those above it are called by now.
    fn open_listed(&mut self, manifest: &Manifest, index: usize) -> Option<File> {
        let (tree, items) = (self.tree.as_ref()?, &manifest.items);
        let above = std::iter::successors(Some(items[index].parent), |&dir| {
            (dir != 0).then(|| items[dir].parent)
        });
        let above = Vec::from_iter(above);
        let shared = self
            .dirs
            .iter()
            .zip(above.iter().rev())
            .take_while(|(own, dir)| own.0 == **dir);
        self.dirs.truncate(shared.count());
        for &dir in above.iter().rev().skip(self.dirs.len()) {
            let opened = match self.dirs.last() {
                Some((_, parent)) => find(tree, parent, &items[dir].name, &items[dir].meta)?.into(),
                None => tree.root().clone(),
            };
            self.dirs.push((dir, opened));
        }
        find(
            tree,
            &self.dirs.last()?.1,
            &items[index].name,
            &items[index].meta,
        )
        .inspect(sys::keep_atime)
    }

    /// `None` unless that inode is there.
    fn open_at(&self, path: &RelPath, meta: &Meta) -> Option<File> {
        let tree = self.tree.as_ref()?;
        let parent = tree.cursor().open(&path.parent(), Access::Path).ok()?;
        find(tree, &parent, path.name(), meta).inspect(sys::keep_atime)
    }

    /// A part of the live file, and its attributes afterwards.
    fn copy(&self, file: &File, range: Range<u64>) -> OrDoubt<(Window, Meta)> {
        let numbering = &self.tree.as_ref().ok_or(Doubt::Changing)?.numbering;
        let (start, mut bytes) = (range.start, vec![0; (range.end - range.start) as usize]);
        let now = sys::read_up_to(file, &mut bytes, start).and_then(|_| numbering.of(file));
        let fault = |err| Doubt::Failed(format!("it cannot be read: {}", sys::describe(&err)));
        Ok((Window { start, bytes }, now.map_err(fault)?))
    }

    fn read_busy(
        &mut self,
        manifest: &Manifest,
        reading: &mut Reading,
        range: Range<u64>,
        refresh: Refresh<'_>,
    ) -> OrDoubt<Window> {
        let item = &manifest.items[reading.index];
        // The snapshot of history is later than this.
        let mut rough: Option<(Window, Meta)> = None;
        for _ in 0..TRIES {
            let history = self.history(refresh)?;
            let node =
                history.child_given(&manifest.node(item.parent), &item.name, Some(item.meta));
            let node = node?.filter(|node| node.meta.same_inode(&item.meta));
            let node = node.ok_or(Doubt::Unseen)?;
            match history.recipe_over_copy(&node, rough.as_ref().map(|(_, now)| now.ctime)) {
                Err(DoubtOrError::Doubt(Doubt::Changing | Doubt::Unseen)) => {}
                recipe if node.meta.ctime == item.meta.ctime => {
                    let (recipe, base) = (recipe?, rough.unwrap_or_default().0);
                    let (start, mut bytes) =
                        (range.start, vec![0; (range.end - range.start) as usize]);
                    let mut contents = history.contents(&recipe).over(&base);
                    return contents
                        .read(start, &mut bytes)
                        .map(|()| Window { start, bytes });
                }
                _ => return Err(Doubt::Unseen.into()),
            }
            if let Some((window, now)) = rough
                && keeps_contents(&history, &node, &now)?
            {
                return Ok(window);
            }
            if reading.file.is_none() {
                // It may have moved again since this snapshot of history.
                let home = history.home(&node, None).split()?.ok().flatten();
                reading.file = home.and_then(|home| self.open_at(&home.path, &item.meta));
                reading.file = reading
                    .file
                    .take()
                    .or_else(|| self.open_listed(manifest, reading.index));
            }
            let file = reading.file.as_ref();
            rough = file
                .map(|file| self.copy(file, range.clone()))
                .transpose()?;
            // Only a directory above it has moved.
            reading.is_quiet = node.is_unchanged()
                && rough
                    .as_ref()
                    .is_some_and(|(_, now)| now.ctime == item.meta.ctime);
            if let Some((window, _)) = rough.take_if(|_| reading.is_quiet) {
                return Ok(window);
            }
            self.release_history();
        }
        Err(Doubt::Changing.into())
    }
}

/// A ctime also moves without a record when a hard link is made or dropped outside the workspace.
fn keeps_contents(history: &History, node: &Node, now: &Meta) -> Result<bool> {
    Ok(!history.is_written_since(node)?
        && (now.size, now.mtime) == (node.meta.size, node.meta.mtime))
}
