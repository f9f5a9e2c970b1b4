//! `overlayctl --help`, with the commands grouped by purpose.

use std::fmt::Write;

use clap::CommandFactory;

/// Each group starts at the named command, and they are in the order of `Command`.
const GROUPS: &[(&str, &str)] = &[
    ("log", "Every day"),
    ("fork", "Try again"),
    ("ui", "Look closer"),
    ("init", "Cover a directory"),
    ("run", "Agents"),
    ("backup", "Off this machine"),
    ("rules", "Settings and disk space"),
    ("doctor", "Checks"),
];

pub fn command() -> clap::Command {
    let command = super::Arguments::command();
    // Scripts read this list: it is one paragraph under `Commands:`, with each command after two spaces.
    let mut list = String::from("Commands:\n");
    for each in command.get_subcommands().filter(|each| !each.is_hide_set()) {
        if let Some((_, title)) = GROUPS.iter().find(|(first, _)| *first == each.get_name()) {
            _ = writeln!(list, " {title}");
        }
        _ = writeln!(
            list,
            "  {:12} {}",
            each.get_name(),
            each.get_about().unwrap_or_default()
        );
    }
    command.help_template(format!(
        "{{about}}\n\n{{usage-heading}} {{usage}}\n\n{list}\nOptions:\n{{options}}{{after-help}}"
    ))
}
