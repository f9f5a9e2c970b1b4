//! `hook`, `setup` and `mcp`.

use serde_json::json;

use super::output::{self, json_path, quoted};
use super::{Context, Exit};
use crate::agent::Product;
use crate::error::Result;
use crate::sys::escape;

/// Receive one of an agent's hook events on standard input. `setup` installs this
#[derive(Debug, clap::Args)]
pub struct HookArgs {
    pub agent: Product,
}

/// Install an agent's hooks, which label its steps and save files outside the mount
#[derive(Debug, clap::Args)]
pub struct SetupArgs {
    agent: Product,
    /// Take the hooks out again
    #[arg(long)]
    remove: bool,
}

pub fn setup(context: &Context, args: &SetupArgs) -> Result<Exit> {
    // An agent that a desktop starts may not have this shell's PATH.
    let program = quoted(crate::daemon::program("overlayctl"));
    let (changed, file) = (args.agent.set_hooks((!args.remove).then_some(&program))?, args.agent.settings_file());
    if context.json {
        output::json(
            &json!({ "agent": args.agent.name(), "file": json_path(&file), "installed": !args.remove, "changed": changed }),
        );
        return Ok(Exit::Done);
    }
    let said = match (args.remove, changed) {
        (false, true) => "Installed the hooks in",
        (false, false) => "The hooks are already in",
        (true, true) => "Removed the hooks from",
        (true, false) => "There are no hooks to remove in",
    };
    println!("{said} {}.", escape(&file));
    if !args.remove && args.agent == Product::Codex {
        println!("Codex runs them only once you have trusted them under /hooks.");
    }
    Ok(Exit::Done)
}
