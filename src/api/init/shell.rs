//! The line in a shell's start-up file that installs the prompt hook.

use std::path::{Path, PathBuf};

use super::InitStep;
use crate::error::{Context, Result};
use crate::policy::edit;
use crate::sys::{self, escape};

/// It ends the line, and is how the line is found again.
const MARK: &str = " # added by overlayctl init";

fn start_up_files() -> [(&'static str, PathBuf); 3] {
    [
        ("bash", sys::home().join(".bashrc")),
        ("zsh", sys::xdg_dir("ZDOTDIR", "").join(".zshrc")),
        (
            "fish",
            sys::xdg_dir("XDG_CONFIG_HOME", ".config").join("fish/config.fish"),
        ),
    ]
}

fn step((shell, file): (&'static str, PathBuf)) -> InitStep {
    InitStep::ShellHook {
        shell,
        path: (&file).into(),
    }
}

/// The login shell, and each other one that has a start-up file.
pub fn in_use() -> impl Iterator<Item = InitStep> {
    let login = PathBuf::from(std::env::var_os("SHELL").unwrap_or_default());
    start_up_files()
        .into_iter()
        .filter(move |(shell, file)| login.ends_with(shell) || file.exists())
        .map(step)
}

pub fn installed() -> impl Iterator<Item = InitStep> {
    let has_hook = |file: &Path| {
        std::fs::read(file).is_ok_and(|bytes| String::from_utf8_lossy(&bytes).contains(MARK))
    };
    start_up_files()
        .into_iter()
        .filter(move |(_, file)| has_hook(file))
        .map(step)
}

/// With `program`, which is quoted for a shell, adds the line; without, removes it. The rest stays byte for byte.
pub fn set_hook(shell: &str, file: &Path, program: Option<&str>) -> Result<()> {
    let old = sys::found(std::fs::read(file))
        .context(format_args!("cannot read {}", escape(file)))?
        .unwrap_or_default();
    let line = program.map(|program| match shell {
        "fish" => format!("type -q {program}; and {program} prompt-hook fish | source{MARK}\n"),
        _ => format!("if command -v {program} >/dev/null; then eval \"$({program} prompt-hook {shell})\"; fi{MARK}\n"),
    });
    let lines = old.split_inclusive(|&byte| byte == b'\n');
    if line
        .iter()
        .any(|line| lines.clone().any(|known| known == line.as_bytes()))
    {
        return Ok(());
    }
    let mut new: Vec<u8> = lines
        .filter(|line| !line.trim_ascii_end().ends_with(MARK.as_bytes()))
        .flatten()
        .copied()
        .collect();
    if let Some(line) = line {
        new.extend(new.last().filter(|&&last| last != b'\n').map(|_| b'\n'));
        new.extend(line.bytes());
    }
    if new == old {
        Ok(())
    } else {
        edit::write(file, new)
    }
}
