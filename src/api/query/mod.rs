//! The use cases that only read history.

mod browse;
mod changes;
mod deleted;
mod diff;
mod groups;
mod log;
mod show;
mod steps;
mod timeline;

pub use browse::*;
pub use changes::*;
pub use deleted::*;
pub use diff::*;
pub use groups::*;
pub use log::*;
pub use show::*;
pub use steps::*;
pub use timeline::*;
