//! What RewindFS does for agents beyond capture: hooks, guards for `run`, and backups outside the mount.

pub mod judge;
