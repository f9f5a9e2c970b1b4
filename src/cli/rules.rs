//! `rules`.

use std::path::PathBuf;

use super::Cli;
use super::terminal::confirm;
use crate::api::{self, Action, Completion};
use crate::error::Result;

/// Say which paths to skip, to keep longer, or to protect from agents
#[derive(Debug, clap::Args)]
pub struct RulesArgs {
    #[command(subcommand)]
    action: Option<Subcommand>,
}

#[derive(Debug, clap::Subcommand)]
enum Subcommand {
    /// List the rules, with how often and when each last applied
    List,
    /// Add a rule
    Add {
        action: Action,
        /// A pattern as in .gitignore, relative to the workspace's root
        glob: String,
        /// For all workspaces. Other mounted ones take it up at `overlayctl reload`
        #[arg(long)]
        global: bool,
    },
    /// Remove the rules with this pattern
    Remove {
        /// The pattern, after an action such as `skip` if only that rule is meant
        #[arg(required = true, num_args = 1..=2, value_name = "GLOB")]
        words: Vec<String>,
    },
    /// Say how a path is treated, and why
    Explain { path: PathBuf },
    /// Propose skip rules for what fills the store, or turn plain words into rules
    Suggest {
        /// What you want, in your own words. This needs a judge in the settings
        words: Option<String>,
        /// Add the rules that the words give without asking
        #[arg(long, short, requires = "words")]
        yes: bool,
    },
}

pub fn run(cli: &Cli, args: RulesArgs) -> Result<Completion> {
    let workspace = cli.workspace()?;
    match args.action.unwrap_or(Subcommand::List) {
        Subcommand::List => cli.show(&api::list_rules(&workspace)?),
        Subcommand::Add {
            action,
            glob,
            global,
        } => cli.show(&api::add_rule(&workspace, action, &glob, global)?),
        Subcommand::Remove { words } => cli.show(&api::remove_rules(
            &workspace,
            (words.len() > 1).then(|| &*words[0]),
            &words[words.len() - 1],
        )?),
        Subcommand::Explain { path } => cli.show(&api::explain(&workspace, &path)?),
        Subcommand::Suggest { words: None, .. } => cli.show(&api::suggest_rules(&workspace)?),
        Subcommand::Suggest {
            words: Some(words),
            yes,
        } => {
            let mut rules = api::propose_rules(&workspace, &words)?;
            let asks = !yes && cli.can_ask();
            for rule in &mut rules {
                if yes || (asks && confirm(&format!("Add the rule: {rule} ?"))?) {
                    api::accept_rule(&workspace, rule)?;
                }
            }
            if asks && !rules.is_empty() {
                Ok(Completion::Done)
            } else {
                cli.show(&rules)
            }
        }
    }
}
