//! What shells and packages take from the program: the prompt hook, completions and man pages.

use std::path::{Path, PathBuf};

use clap::CommandFactory;
use clap_complete::Shell as Dialect;

use crate::api::{Completion, CoverSigns, own_home};
use crate::error::{Context, Result};

#[derive(Debug, Clone, Copy, clap::ValueEnum)]
pub enum Shell {
    Bash,
    Zsh,
    Fish,
}

/// Print a prompt hook that moves a shell into the mount whenever it finds itself beneath or outside it, and says when a home has lost its cover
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

/// It is said once each time that the home loses its cover.
const UNCOVERED: &str = "RewindFS: your home is not covered, so changes to it are not being saved. `overlayctl doctor` says why.";

/// `.` and `$PWD` are different directories exactly when a mount has come or gone at or above it.
/// The words in capitals between `@` are filled in. A prompt starts no program.
const POSIX_FUNCTION: &str = r#"__overlayctl_reenter() {
    local code=$? back=${OLDPWD-} mounts=
    if ! [ . -ef "$PWD" ] && [ -d "$PWD" ]; then
        builtin cd -- "$PWD" && OLDPWD=$back
    fi
    if [ -e @ENABLED@ ] || [ -e @MOUNTED@ ]; then
        @READ@
        case $mounts in
            '' | *@LINE@*) __overlayctl_told= ;;
            *) [ -n "${__overlayctl_told-}" ] || echo @UNCOVERED@ >&2; __overlayctl_told=1 ;;
        esac
    fi
    return $code
}"#;

const BASH_READ: &str = "IFS= read -rd '' mounts </proc/self/mounts || :";
/// Its `read` takes one byte at a time.
const ZSH_READ: &str = "mounts=$(</proc/self/mounts)";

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
    if test -e @ENABLED@; or test -e @MOUNTED@
        read -lz mounts </proc/self/mounts
        if string replace -q -- @LINE@ '' "$mounts"
            set -g __overlayctl_told
        else if test -z "$__overlayctl_told"
            echo @UNCOVERED@ >&2
            set -g __overlayctl_told 1
        end
    end
end"#;

pub fn prompt_hook(args: &PromptHookArgs) -> Completion {
    let hook = match args.shell {
        Shell::Bash => format!("{POSIX_FUNCTION}\n{BASH}").replace("@READ@", BASH_READ),
        Shell::Zsh => format!("{POSIX_FUNCTION}\n{ZSH}").replace("@READ@", ZSH_READ),
        Shell::Fish => FISH.into(),
    };
    let word = |text: &Path| match (args.shell, text.to_string_lossy()) {
        (Shell::Fish, text) => format!("'{}'", text.replace('\\', r"\\").replace('\'', r"\'")),
        (_, text) => format!("'{}'", text.replace('\'', r"'\''")),
    };
    let signs = CoverSigns::of(&own_home());
    println!(
        "{}",
        hook.replace("@UNCOVERED@", &word(UNCOVERED.as_ref()))
            .replace("@ENABLED@", &word(&signs.promises[0]))
            .replace("@MOUNTED@", &word(&signs.promises[1]))
            .replace("@LINE@", &word(&signs.mount_line))
    );
    Completion::Done
}

pub fn manuals(args: &ManualArgs) -> Result<Completion> {
    let write = |dir: &Path| {
        std::fs::create_dir_all(dir)?;
        for mut command in [
            super::help::command(),
            crate::daemon::DaemonArguments::command(),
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
