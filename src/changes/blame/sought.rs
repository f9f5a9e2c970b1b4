//! Lines that a step added and may have taken from somewhere, and the places that they may be from.

use rustc_hash::FxHashSet;

use super::origin::Origin;
use crate::history::FileText;
use crate::lines::{LineKey, Lines, MOVE_WEIGHT, Rewrite, SharedRun, shared_runs};

/// Blocks of lines, with a `None` between two and in place of a line that has been found.
pub type Keys = Vec<Option<LineKey>>;

/// A line of some version, and the line of the blamed file that came from it.
pub type Tracked = (usize, usize);

/// How lines could have got from one place to another, which decides how much has to be the same.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Transport {
    /// The file began as a copy of the other.
    Copied,
    /// Git, a restore or a copy wrote them.
    Carried,
    /// One step or prompt removed them and added them.
    Moved,
    /// The user did, at different times.
    Pasted,
}

impl Transport {
    fn accepts(self, run: &SharedRun) -> bool {
        let ([is_all_added, is_all_removed], has_word) = (run.is_whole, run.weight > 0);
        match self {
            Self::Copied => has_word || run.len > 1,
            Self::Carried if has_word => {
                is_all_added || is_all_removed || 2 * run.weight >= MOVE_WEIGHT
            }
            Self::Carried => is_all_added && is_all_removed,
            Self::Moved => {
                run.weight >= MOVE_WEIGHT
                    || (has_word && is_all_removed && (is_all_added || run.len > 1))
            }
            Self::Pasted => run.weight >= MOVE_WEIGHT && run.len > 1,
        }
    }
}

/// Lines in a row that one revision added.
#[derive(Clone)]
pub struct Block {
    pub keys: Keys,
    /// For each, the lines of the blamed file that came from it.
    pub heirs: Vec<Vec<usize>>,
    /// Theirs, unless they are found.
    pub origin: Origin,
    pub is_carried: bool,
    /// It is one line in the place of another.
    pub is_edit: bool,
}

impl Block {
    pub fn is_open(&self) -> bool {
        self.heirs.iter().any(|heirs| !heirs.is_empty())
    }

    /// Finds its lines in `keys`, and takes them out of both. Gives each heir with its place there.
    pub fn find_in(&mut self, keys: &mut Keys, transport: Transport) -> Vec<Tracked> {
        let mut found = Vec::new();
        for run in shared_runs([&self.keys, keys], |run| transport.accepts(run)) {
            for (own, other) in (0..run.len).map(|by| (run.starts[0] + by, run.starts[1] + by)) {
                (self.keys[own], keys[other]) = (None, None);
                found.extend(self.heirs[own].drain(..).map(|heir| (other, heir)));
            }
        }
        found
    }

    /// Whether `find_in` could find anything among these.
    pub fn may_be_in(&self, keys: &FxHashSet<LineKey>) -> bool {
        let has_word = self.keys.iter().flatten().any(|key| key.weight > 0);
        (self.keys.iter().flatten()).any(|key| (key.weight > 0 || !has_word) && keys.contains(key))
    }
}

/// The lines that one revision took out of a file.
#[derive(Default)]
pub struct Removed {
    pub keys: Keys,
    /// For each, its number in the version before.
    pub lines: Vec<usize>,
}

impl Removed {
    pub fn of(before: &FileText, rewrites: &[Rewrite]) -> Self {
        let mut removed = Self::default();
        for rewrite in rewrites.iter().filter(|it| !it.old.is_empty()) {
            let stays = FxHashSet::from_iter(rewrite.sources.iter().flatten().cloned().flatten());
            let lines = Lines::of(&before.text[rewrite.bytes[0].clone()]);
            for (at, line) in rewrite.old.clone().zip(lines.all()) {
                let key =
                    Some(LineKey::of(line)).filter(|key| key.weight == 0 || !stays.contains(&at));
                removed.keys.push(key);
                removed.lines.push(at);
            }
            removed.keys.push(None);
            removed.lines.push(0);
        }
        removed
    }

    pub fn set(&self) -> FxHashSet<LineKey> {
        self.keys.iter().flatten().copied().collect()
    }

    /// The lines of `block` that are among these.
    pub fn claim(&mut self, block: &mut Block, transport: Transport) -> Vec<Tracked> {
        let found = block.find_in(&mut self.keys, transport).into_iter();
        found.map(|(at, heir)| (self.lines[at], heir)).collect()
    }
}
