//! What RewindFS knows of agents: how to start and confine one, and what its tool calls may destroy.

mod budget;
mod carried;
pub mod confine;
pub mod conversation;
pub mod error;
pub mod git;
pub mod handoff;
pub mod judge;
pub mod known;
pub mod launch;
mod named;
pub mod risk;
pub mod setup;
mod shell;
mod table;
mod tool;
pub mod uncommitted;
pub mod watch;

pub use budget::Budget;
pub use tool::{CallKind, PATCH_HEADER, Tool};

/// An agent whose hooks RewindFS understands.
#[derive(
    Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize, serde::Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Product {
    /// Claude Code
    Claude,
    Codex,
    /// Gemini CLI
    Gemini,
    Cursor,
}

impl Product {
    pub fn name(self) -> &'static str {
        ["claude", "codex", "gemini", "cursor"][self as usize]
    }
}
