//! Reads shell scripts without running them.

mod expand;
mod invocation;
mod output;
mod script;

pub use invocation::Invocation;
pub use output::text_file;
pub use script::{Script, read};
