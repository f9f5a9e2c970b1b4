//! The three texts of a merge, and a change to ours.

use std::cell::OnceCell;
use std::ops::Range;

use crate::lines::align::{self, Edit, Map};
use crate::lines::follow::Followed;
use crate::lines::text::Lines;
use crate::lines::tokens::Tokens;

pub struct Sides<'a> {
    pub followed: Followed<'a>,
    pub theirs: Lines<'a>,
    /// For each line of ours, the line of the base that it is, unchanged.
    pub ancestors: Map,
    /// For each line of the base, its place in theirs.
    pub in_theirs: Map,
    their_tokens: OnceCell<Tokens<'a>>,
}

impl<'a> Sides<'a> {
    pub fn new(followed: Followed<'a>, theirs: Lines<'a>, hunks: &[Edit]) -> Self {
        Self {
            ancestors: align::inverse(&followed.same, followed.ours.len()),
            in_theirs: align::map_of(hunks, followed.base.len()),
            followed,
            theirs,
            their_tokens: OnceCell::new(),
        }
    }

    pub fn their_tokens(&self) -> &Tokens<'a> {
        (self.their_tokens).get_or_init(|| Tokens::of(self.theirs.text))
    }
}

/// Some bytes of ours, and what takes their place.
#[derive(Debug, Clone)]
pub struct Splice {
    pub range: Range<usize>,
    pub text: Vec<u8>,
}

/// The part `within` of `text` after `splices`, which lie inside it and are in order.
pub fn spliced(text: &[u8], within: Range<usize>, splices: &[Splice]) -> Vec<u8> {
    let (mut result, mut at) = (Vec::new(), within.start);
    for splice in splices {
        result.extend(&text[at..splice.range.start.max(at)]);
        result.extend(&splice.text);
        at = splice.range.end.max(at);
    }
    result.extend(&text[at..within.end]);
    result
}
