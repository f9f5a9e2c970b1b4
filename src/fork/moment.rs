//! The instant that a fork is made of: the real files, and the history that says how they differed.

use crate::error::Result;
use crate::history::History;
use crate::policy::{Action, Rules};
use crate::store::Instant;
use crate::sys::{Kind, RelPath, RootDir};
use crate::tree::{Doubt, LiveFiles, NOW, Names, Node, OrDoubt, Split, Tree};

/// Changes that were made after a snapshot get this many later ones to show in.
pub(super) const ROUNDS: usize = 10;

type Snapshots<'a> = Box<dyn Fn() -> Result<History> + 'a>;

pub struct Moment<'a> {
    /// The real directory, which is far quicker to read than the mount.
    pub(super) live: RootDir,
    pub(super) at: Instant,
    /// Without one, the present stands for the instant.
    past: Option<(History, Snapshots<'a>)>,
    files: LiveFiles,
    skips: Vec<Rules>,
}

impl<'a> Moment<'a> {
    /// `snapshot` gives a later history each time.
    pub fn of_history(
        live: RootDir,
        (history, at): (History, Instant),
        snapshot: impl Fn() -> Result<History> + 'a,
    ) -> Result<Self> {
        Ok(Self {
            at,
            skips: history.skips_since(at)?,
            past: Some((history, Box::new(snapshot))),
            ..Self::present(live)
        })
    }

    /// For a directory that has no history.
    pub fn present(live: RootDir) -> Self {
        Self {
            files: LiveFiles::new(&live),
            live,
            at: NOW,
            past: None,
            skips: Vec::new(),
        }
    }

    pub(super) fn history(&self) -> Option<&History> {
        self.past.as_ref().map(|(history, _)| history)
    }

    pub(super) fn files(&self) -> &LiveFiles {
        &self.files
    }

    /// Takes in what has happened since the last snapshot.
    pub(super) fn refresh(&mut self) -> Result<()> {
        if let Some((history, snapshot)) = &mut self.past {
            *history = snapshot()?;
            history.instants().check_has(self.at)?;
        }
        Ok(())
    }

    /// Whether a `skip` rule has kept the path out of history at some time since.
    pub(super) fn is_skipped(&self, path: &RelPath, is_dir: bool) -> bool {
        let mut sets = self.skips.iter();
        sets.any(|rules| rules.find(Action::Skip, path, is_dir).is_some())
    }

    /// `ask` gets what was at `path`, and the tree that it is of.
    pub(super) fn with_node<T>(
        &self,
        path: &RelPath,
        ask: impl Fn(&dyn Tree, Node) -> OrDoubt<T>,
    ) -> OrDoubt<Option<T>> {
        let past = self.history().filter(|_| !self.is_skipped(path, false));
        let past = past.map(|history| history.at(self.at));
        let tree = past.as_ref().map_or::<&dyn Tree, _>(&self.files, |it| it);
        tree.node(path)?.map(|node| ask(tree, node)).transpose()
    }

    fn patiently<T>(
        &mut self,
        path: &RelPath,
        ask: impl Fn(&dyn Tree, Node) -> OrDoubt<T>,
    ) -> Result<Option<T>> {
        for _ in 0..ROUNDS {
            match self.with_node(path, &ask).split()? {
                Ok(answer) => return Ok(answer),
                Err(Doubt::Changing) => self.refresh()?,
                Err(_) => break,
            }
        }
        self.with_node(path, &ask).or_refuse(path)
    }

    /// The bytes of a file, or `None` if there was no file.
    pub fn read(&mut self, path: &RelPath) -> Result<Option<Vec<u8>>> {
        let read = self.patiently(path, |tree, node| match node.is_file() {
            true => tree.bytes(&node, u64::MAX),
            false => Ok(None),
        });
        Ok(read?.flatten())
    }

    /// The target of a symlink, or `None` if there was no symlink.
    pub fn link(&mut self, path: &RelPath) -> Result<Option<Vec<u8>>> {
        let link = self.patiently(path, |tree, node| match node.meta.kind() {
            Kind::Symlink => Ok(tree.extras(&node)?.link),
            _ => Ok(None),
        });
        Ok(link?.flatten())
    }

    /// Every name that a directory may have held, or `None` if there was no directory.
    pub fn names(&mut self, path: &RelPath) -> Result<Option<Names>> {
        let names = self.patiently(path, |tree, node| {
            node.is_dir().then(|| tree.names(&node)).transpose()
        });
        Ok(names?.flatten())
    }
}
