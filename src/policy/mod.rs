//! Settings, path rules and guards. The decisions here are pure: callers bring the facts.

mod cache_tag;
mod disk_images;
pub mod edit;
mod fork_draft;
pub mod git_files;
pub mod git_index;
pub mod guard;
mod logs;
mod probe;
mod rules;
mod settings;
pub mod units;

pub use cache_tag::{CACHE_TAG, has_cache_tag};
pub use disk_images::is_disk_image;
pub use fork_draft::{draft_name, is_draft_name};
pub use logs::{is_surely_log, may_be_log};
pub use probe::{is_probe, probe_name};
pub use rules::{Action, Rule, Rules, Treatment, is_regenerable_name, literal_path};
pub use settings::{
    Durability, Judge, ScopeSetting, Settings, ToolRule, config_dir, settings_files,
};

/// The settings that a home mount starts from.
pub const HOME_SETTINGS: &str = include_str!("home.toml");
