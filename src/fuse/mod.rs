//! The FUSE side: callbacks that translate and reply, and the threads that run them.

mod attr;
mod callbacks;
mod crew;
mod escort;
mod race;
mod session;

mod takeover;

pub use session::{Connection, Start, serve};
