//! What a mount needs of the machine, and what is set up there for it: checks, programs, other
//! mounts and systemd units. Commands and the daemon both use it.

pub mod boot_order;
mod error;
pub mod exposure;
mod launch;
pub mod logins;
pub mod nested;
pub mod preflight;
pub mod programs;
mod systemctl;
pub mod systemd;

pub use error::MountError;
pub use launch::{MountOptions, command, cover_mark, start};
pub use programs::{own_program, program};
