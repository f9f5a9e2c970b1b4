//! What shells and packages take from the program: the prompt hook, completions and man pages.

use std::path::{Path, PathBuf};

use clap::CommandFactory;
use clap_complete::Shell as Dialect;

use crate::api::Completion;
use crate::error::{Context, Result};

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

/// Print a prompt hook that moves a shell into the mount whenever it finds itself beneath or outside it
#[derive(Debug, clap::Args)]
#[command(
    after_help = "Add to ~/.bashrc:     eval \"$(overlayctl prompt-hook bash)\"\nor ~/.zshrc:          eval \"$(overlayctl prompt-hook zsh)\"\nor config.fish:       overlayctl prompt-hook fish | source"
)]
pub struct PromptHookArgs {
    shell: Shell,
}

/// Write man pages and shell completions into a directory
#[derive(Debug, clap::Args)]
pub struct ManualArgs {
    dir: PathBuf,
}

/// `.` and `$PWD` are different directories exactly when a mount has come or gone at or above it.
const POSIX_FUNCTION: &str = r#"__overlayctl_reenter() {
    local code=$? back=$OLDPWD
    if ! [ . -ef "$PWD" ] && [ -d "$PWD" ]; then
        builtin cd -- "$PWD" && OLDPWD=$back
    fi
    return $code
}"#;

const BASH: &str = r#"case "${PROMPT_COMMAND[*]-}" in
    *__overlayctl_reenter*) ;;
    *) PROMPT_COMMAND="__overlayctl_reenter${PROMPT_COMMAND:+;$PROMPT_COMMAND}" ;;
esac"#;

const ZSH: &str = "autoload -Uz add-zsh-hook
add-zsh-hook precmd __overlayctl_reenter
add-zsh-hook preexec __overlayctl_reenter";

const FISH: &str = r#"function __overlayctl_reenter --on-event fish_prompt --on-event fish_preexec
    if not command test . -ef "$PWD"; and test -d "$PWD"
        builtin cd "$PWD"
    end
end"#;

pub fn prompt_hook(args: &PromptHookArgs) -> Completion {
    match args.shell {
        Shell::Bash => println!("{POSIX_FUNCTION}\n{BASH}"),
        Shell::Zsh => println!("{POSIX_FUNCTION}\n{ZSH}"),
        Shell::Fish => println!("{FISH}"),
    }
    Completion::Done
}

pub fn manuals(args: &ManualArgs) -> Result<Completion> {
    let write = |dir: &Path| {
        std::fs::create_dir_all(dir)?;
        for mut command in [
            super::help::command(),
            crate::api::DaemonArguments::command(),
        ] {
            let name = command.get_name().to_owned();
            for dialect in [Dialect::Bash, Dialect::Zsh, Dialect::Fish] {
                clap_complete::generate_to(dialect, &mut command.clone(), &name, dir)?;
            }
            command = command.disable_help_subcommand(true);
            clap_mangen::generate_to(command, dir)?;
        }
        Ok::<_, std::io::Error>(Completion::Done)
    };
    write(&args.dir).context("cannot write the manuals")
}
