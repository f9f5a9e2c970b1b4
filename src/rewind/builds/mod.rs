//! Keeps a restore from leaving a build with stale outputs.

mod makefile;
mod roles;
mod times;

pub use roles::is_named_as_output;
pub use times::BuildTimes;
