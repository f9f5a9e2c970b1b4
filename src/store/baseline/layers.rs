//! The copy of a large file that is changed in place: its first copy, under a layer for each later move.
//! So following the file stores what has changed, and writes no list of all its pieces.
//!
//! These types are part of the store format.

use minicbor::{Decode, Encode};

use crate::store::{Body, Saved, Seq};

/// An item's layers are those of its inode and of `first`, up to the item's own position.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Stack {
    /// The position of the lowest layer, which has the whole file.
    #[n(0)]
    pub first: Seq,
    /// About how many bytes the others take, and have been cut off the file.
    #[n(1)]
    pub weight: u64,
    /// The layers that are to be stored with the item.
    #[cbor(skip)]
    pub new: Vec<Layer>,
}

/// The bytes that some ranges had at one position in history.
#[derive(Debug, Clone, PartialEq, Encode, Decode)]
pub struct Layer {
    #[n(0)]
    pub seq: Seq,
    #[n(1)]
    pub parts: Vec<Saved>,
}

impl Layer {
    pub fn bodies(&self) -> impl Iterator<Item = &Body> {
        self.parts.iter().map(|part| &part.body)
    }
}

impl Stack {
    /// Begins with a copy of `size` bytes that was made at `seq`.
    pub fn on(body: Body, size: u64, seq: Seq) -> Self {
        let range = 0..size;
        let parts = vec![Saved { range, body }];
        Self {
            first: seq,
            weight: 0,
            new: vec![Layer { seq, parts }],
        }
    }
}
