//! Which line is which, from one version of a text to another. Revert and blame both ask here.
//!
//! All of it is a pure function of bytes. It knows no language, only what most have in common:
//! words, brackets, strings, separators and indentation.

mod align;
mod blocks;
mod descent;
mod follow;
pub mod merge;
mod moves;
mod nesting;
mod scan;
mod text;
mod tokens;

pub use descent::{Rewrite, rewrites};
pub use moves::{LineKey, MOVE_WEIGHT, SharedRun, shared_runs};
pub use text::{Lines, is_blank, is_unended};
pub use tokens::differ_only_in_layout;
