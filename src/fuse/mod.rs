//! The FUSE side: callbacks that translate and reply, and the threads that run them.

mod affinity;
mod attr;
mod callbacks;
mod pool;
mod session;
mod trial;

mod takeover;

pub use attr::attr;
pub use session::{Connection, MountEvents, Start, serve};
