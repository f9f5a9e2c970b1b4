//! How the conflicts of a revert or a merge are to be settled: all one way, or each its own.

use std::collections::BTreeMap;

use super::merge::{ConflictChoice, OnConflict, Overlap};
use crate::sys::RelPath;

/// Names one overlap by its lines, so that a choice never passes to others, or else a whole file's conflict.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct ConflictId(pub u64);

impl ConflictId {
    fn of(path: &RelPath, overlap: Option<&Overlap>) -> Self {
        let mut hasher = blake3::Hasher::new();
        hasher.update(path.as_bytes());
        if let Some(Overlap {
            line, ours, theirs, ..
        }) = overlap
        {
            hasher.update(&[0]).update(&line.to_le_bytes());
            hasher.update(ours).update(&[0]).update(theirs);
        }
        let hash = *hasher.finalize().as_bytes();
        Self(u64::from_le_bytes(std::array::from_fn(|at| hash[at])))
    }
}

pub type Chosen = BTreeMap<ConflictId, OnConflict>;

#[derive(Debug, Default, Clone)]
pub struct Choices {
    /// For those that have none of their own.
    pub usual: OnConflict,
    pub chosen: Chosen,
}

impl From<OnConflict> for Choices {
    fn from(usual: OnConflict) -> Self {
        let chosen = Chosen::new();
        Self { usual, chosen }
    }
}

/// The parts of one file's conflict, each with how it is to be settled. They are its overlaps, or the whole.
#[derive(Debug, Clone)]
pub struct Settlement {
    pub parts: Vec<(ConflictId, OnConflict)>,
    choice: ConflictChoice,
}

impl Settlement {
    pub fn has(&self, way: OnConflict) -> bool {
        self.parts.iter().any(|(_, own)| *own == way)
    }

    pub fn is_all(&self, way: OnConflict) -> bool {
        self.parts.iter().all(|(_, own)| *own == way)
    }

    /// Whether this kind of conflict can be settled that way.
    pub fn allows(&self, way: OnConflict) -> bool {
        match way {
            OnConflict::Stop => false,
            OnConflict::Markers => self.choice == ConflictChoice::SideOrMarkers,
            OnConflict::Ours | OnConflict::Theirs => self.choice >= ConflictChoice::Side,
        }
    }

    pub fn is_complete(&self) -> bool {
        self.parts.iter().all(|(_, way)| self.allows(*way))
    }
}

impl Choices {
    fn of(&self, id: ConflictId) -> OnConflict {
        self.chosen.get(&id).copied().unwrap_or(self.usual)
    }

    /// With no overlap, for the whole file.
    pub fn at(&self, path: &RelPath, overlap: Option<&Overlap>) -> OnConflict {
        self.of(ConflictId::of(path, overlap))
    }

    pub fn has(&self, way: OnConflict) -> bool {
        self.usual == way || self.chosen.values().any(|own| *own == way)
    }

    pub fn settlement(
        &self,
        path: &RelPath,
        choice: ConflictChoice,
        overlaps: &[Overlap],
    ) -> Settlement {
        let ids = match choice {
            ConflictChoice::SideOrMarkers if !overlaps.is_empty() => {
                Vec::from_iter(overlaps.iter().map(|it| ConflictId::of(path, Some(it))))
            }
            _ => vec![ConflictId::of(path, None)],
        };
        let parts = ids.into_iter().map(|id| (id, self.of(id))).collect();
        Settlement { parts, choice }
    }
}
