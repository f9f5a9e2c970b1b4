//! Reads shell scripts without running them.

mod expand;
mod fold;
mod invocation;
mod output;
mod script;
pub mod wildcards;

pub use invocation::Invocation;
pub use output::first_lines;
pub use script::{Script, embedded_program, read};
