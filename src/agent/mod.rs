//! What RewindFS knows of agents: how to start and confine one, and what its tool calls may destroy.

pub mod confine;
pub mod error;
mod git;
pub mod judge;
pub mod launch;
pub mod risk;
pub mod setup;
mod shell;
mod table;
mod tool;
pub mod uncommitted;

pub use tool::Tool;

/// An agent whose hooks RewindFS understands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum, serde::Serialize)]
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
