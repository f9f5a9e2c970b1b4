//! The use cases that start an agent or answer its hooks.

mod hooks;
mod run;
mod siblings;

pub use hooks::*;
pub use run::*;
