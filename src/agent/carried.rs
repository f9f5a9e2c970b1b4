//! The commands that another one runs somewhere else, or by a name that only it can look up.
//!
//! Their paths mean nothing here, so they count only for what they do that cannot be undone.

use super::known::{base_name, unversioned};
use super::shell::Invocation;

/// Programs that may run any of their arguments, with those after it.
const CARRIERS: &[&str] = &[
    "bun",
    "cross-env",
    "deno",
    "doppler",
    "dotenv",
    "dotenvx",
    "env-cmd",
    "foreman",
    "hatch",
    "heroku",
    "infisical",
    "mise",
    "node",
    "op",
    "php",
    "pnpm",
    "python",
    "railway",
    "ruby",
    "sail",
    "spring",
    "tsx",
    "yarn",
];
/// Those that do so only after `exec` or `run`.
const CONTAINERS: &[&str] = &[
    "docker",
    "docker-compose",
    "kubectl",
    "nerdctl",
    "podman",
    "podman-compose",
];
/// After these, a package manager's arguments are packages.
const INSTALLS: &[&str] = &[
    "add", "i", "info", "install", "pip", "remove", "update", "upgrade", "why",
];
/// A command is looked for among this many words of each line, and in this many lines.
const MOST_WORDS: usize = 40;
const MOST_LINES: usize = 40;

/// Each command that a word of the script may begin.
fn tails(script: &str) -> Vec<Invocation> {
    let mut found = Vec::new();
    for line in script
        .split(['\n', ';', '&', '|'])
        .filter(|line| !line.trim().is_empty())
        .take(MOST_LINES)
    {
        let words = line.split_whitespace().take(MOST_WORDS);
        let words =
            Vec::from_iter(words.map(|word| word.trim_matches(['"', '\'', '@']).to_owned()));
        if words
            .first()
            .is_some_and(|first| first == "echo" || first.starts_with('#'))
        {
            continue;
        }
        found.extend((0..words.len()).map(|at| Invocation::new(words[at..].to_vec(), "".as_ref())));
    }
    found
}

/// What `call` may run.
pub fn commands(call: &Invocation) -> Vec<Invocation> {
    let (program, words) = (
        unversioned(call.program()),
        &call.words[1.min(call.words.len())..],
    );
    let words = &words[..words.len().min(MOST_WORDS)];
    let position = |wanted: &[&str]| words.iter().position(|word| wanted.contains(&&**word));
    let (start, end) = match () {
        () if CONTAINERS.contains(&program) => (position(&["exec", "run"]), None),
        () if CARRIERS.contains(&program) => (Some(0), position(INSTALLS)),
        () => (None, None),
    };
    let words = start.and_then(|start| words.get(start..end.unwrap_or(words.len())));
    let mut found = tails(&words.unwrap_or_default().join(" "));
    // A word that stands alone is as likely an image or a service.
    found.retain(|it| it.words.len() > 1 && !base_name(&it.words[0]).starts_with('-'));
    found
}

/// What the recipes may run that a call of `make` asks for.
pub fn recipes(call: &Invocation) -> Vec<Invocation> {
    let text = super::shell::embedded_program(call).filter(|_| call.program() == "make");
    let lines = text.iter().flat_map(|it| it.input.lines());
    let lines = Vec::from_iter(lines.filter(|line| line.starts_with('\t')));
    tails(&lines.join("\n"))
}
