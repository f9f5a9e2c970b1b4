//! Who wrote each line of a file.
//!
//! The lines are followed back through the file's versions to the one that has them first. Lines
//! that a step only moved, or that git or a restore brought back, are looked for where they were
//! before. Invariant: a line is credited to an earlier writer only on more evidence than that a
//! short line is the same.

mod elsewhere;
mod origin;
mod sought;
mod walk;

pub use elsewhere::{Checkout, Copied, blame};
pub use origin::Origin;
