//! The use cases that only read history.

mod accept;
mod browse;
mod changes;
mod deleted;
mod diff;
mod groups;
mod log;
mod news;
mod places;
mod project;
mod show;
mod states;
mod steps;
mod timeline;
mod versions;
mod work;

pub use accept::*;
pub use browse::*;
pub use changes::*;
pub use deleted::*;
pub use diff::*;
pub use groups::*;
pub use log::*;
pub use news::*;
pub use places::*;
pub use show::*;
pub use states::*;
pub use steps::*;
pub use timeline::*;
pub use versions::*;
pub use work::*;
