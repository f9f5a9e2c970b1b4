//! What every report is made of, and the errors of use.

mod completion;
mod error;
mod values;

pub use completion::*;
pub use error::*;
pub use values::*;
