//! The FUSE side: callbacks that translate and reply, and the threads that run them.

mod affinity;
mod attr;
mod callbacks;
mod follower;
mod invalidator;
mod pool;
mod reply;
mod session;
mod takeover;
mod teller;
mod urgent;
mod watchdog;

pub use attr::attr;
pub use callbacks::MountEvents;
pub use session::{Connection, ConnectionKind, serve};
