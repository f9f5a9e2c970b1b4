//! The use cases that keep a workspace in order: its state, its rules and its store.

mod doctor;
mod maintenance;
mod rules;
mod status;

pub use doctor::*;
pub use maintenance::*;
pub use rules::*;
pub use status::*;
