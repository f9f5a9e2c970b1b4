//! Settings, path rules and guards. The decisions here are pure: callers bring the facts.

pub mod git_index;
pub mod guard;
mod rules;
mod settings;
pub mod units;

pub use rules::{Action, CACHE_TAG, Rule, Rules, Treatment};
pub use settings::{Durability, Judge, Settings, ToolRule, config_dir, settings_files};
