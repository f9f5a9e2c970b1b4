//! RewindFS: a FUSE mount that saves what each change destroys, and puts any instant back.
//!
//! The interface is the two programs. This library only holds their code.
#![warn(clippy::too_many_lines)]

mod agent;
mod api;
mod backup;
mod baseline;
mod changes;
mod cli;
mod client;
mod daemon;
mod error;
mod fork;
mod fuse;
#[cfg(test)]
mod fuzz;
mod history;
mod hooks;
mod host;
mod lines;
mod location;
mod mcp;
mod overlay;
mod policy;
mod progress;
mod protocol;
mod recorder;
mod render;
mod rewind;
mod service;
#[cfg(test)]
mod simulator;
mod store;
mod sys;
mod tree;
mod tui;
mod wait;
mod web;
mod wire;

use std::process::ExitCode;

/// Runs `overlayctl` with this process's arguments.
pub fn overlayctl() -> ExitCode {
    cli::main()
}

/// Runs `overlayd` with this process's arguments.
pub fn overlayd() -> ExitCode {
    daemon::main(api::finish_interrupted_restore)
}
