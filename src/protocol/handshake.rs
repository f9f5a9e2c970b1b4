//! How a supervisor starts a worker. An upgrade replaces only the worker, so none of this may change.
//!
//! The worker is `overlayd --role worker`, with a socket as its standard input. It gets the real
//! directory, the store's lock and the control socket, and then a `Brief`. It answers once the store is
//! open, gets the FUSE connection, and answers again once it serves.
//!
//! Its standard output is a file in memory with the settings in force, which it rewrites at a reload.
//! If that is empty, the store's copy holds. The FUSE connection is the last descriptor of its message.
//! Before it may come the two ends of a socket, through which workers pass descriptors on.

use std::ffi::OsString;

use crate::sys::signal::{SigSet, Signal};
use serde::{Deserialize, Serialize};

/// The exit code with which a worker asks to be replaced.
pub const RESTART: u8 = 75;

#[derive(Debug, Serialize, Deserialize)]
pub struct WorkerSetup {
    pub root: OsString,
    pub point: OsString,
    pub store: OsString,
    pub owner: u32,
    pub is_takeover: bool,
}

/// The signals that a supervisor passes on. SIGHUP asks for a new worker, and the others for an unmount.
pub fn signals() -> SigSet {
    [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]
        .into_iter()
        .collect()
}
