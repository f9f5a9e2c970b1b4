//! The file system behind a mount: the inodes that the kernel knows, their descriptors, and what the
//! kernel has cached of them. Every change goes through `recorder`.

pub mod ahead;
mod files;
mod filesystem;
mod handles;
pub mod handover;
mod inherited;
mod inodes;
mod listing;
mod name_file;
mod page_cache;
mod stale;
mod unseen;
mod watches;

pub use files::{Found, KernelInodes};
pub use filesystem::Overlay;
pub use inherited::Inherited;
pub use listing::list;
pub use name_file::Listed;
pub use stale::Stale;
