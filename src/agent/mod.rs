//! What RewindFS does for agents beyond capture: `run` and its guards, hooks, backups outside the
//! mount, and MCP.

pub mod confine;
mod event;
mod expand;
pub mod hook;
pub mod judge;
pub mod launch;
pub mod mcp;
mod output;
mod risk;
pub mod setup;
mod shell;
mod table;
pub mod uncommitted;

/// An agent whose hooks RewindFS understands.
#[derive(Debug, Clone, Copy, PartialEq, Eq, clap::ValueEnum)]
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
