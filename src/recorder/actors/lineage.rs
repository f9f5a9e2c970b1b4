//! Reads a process's ancestry: which command it is a part of, and which agent started that.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use crossbeam_channel::{Receiver, Sender};
use parking_lot::Mutex;

use crate::agent::known::{self, base_name};
use crate::sys::clock::SECOND;
use crate::sys::process::{self, JobTag, ProcessId, RunTag, Stat};

const SHELLS: &[&str] = &[
    "ash", "bash", "csh", "dash", "elvish", "fish", "ksh", "mksh", "nu", "sh", "tcsh", "xonsh",
    "zsh",
];

/// Editors that an agent may open for the user, who then saves in them.
const EDITORS: &[&str] = &[
    "code",
    "code-insiders",
    "code-oss",
    "codium",
    "cursor",
    "emacs",
    "gedit",
    "gnome-text-edit",
    "gvim",
    "idea",
    "kate",
    "pycharm",
    "sublime_text",
    "webstorm",
    "windsurf",
    "zed-editor",
];

const OPTIONS_WITH_VALUE: &[&str] = &[
    "--rcfile",
    "--init-file",
    "--init-command",
    "-C",
    "-o",
    "-O",
];
/// `/proc` gives start times in hundredths of a second.
pub const TICK: i64 = SECOND / 100;
const MOST_ANCESTORS: usize = 64;
const MOST_COMMAND_CHARS: usize = 600;
/// How long a request waits for a command line before it makes do with the program's name.
const PATIENCE: Duration = Duration::from_millis(50);

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum ProcessRole {
    Agent(&'static str),
    InteractiveShell,
    Script,
    Other,
}

impl ProcessRole {
    pub fn gives_commands(self) -> bool {
        matches!(self, Self::Agent(_) | Self::InteractiveShell)
    }
}

#[derive(Debug)]
pub struct Process {
    pub stat: Stat,
    pub role: ProcessRole,
    pub command: String,
    /// The `plain_words` of its whole command line.
    pub words: String,
    /// It is a shell that takes its commands from standard input.
    pub reads_commands: bool,
}

/// A process and its ancestors, nearest first.
#[derive(Debug)]
pub struct Lineage {
    pub chain: Vec<Arc<Process>>,
    pub mark: Option<RunTag>,
    pub job: Option<JobTag>,
}

fn role(stat: &Stat, words: &[String]) -> ProcessRole {
    let program = words.first().map_or(&*stat.name, |word| base_name(word));
    let rest = words.get(1..).unwrap_or_default();
    let agent = known::by_command(words)
        .map(|(name, _)| name)
        .or_else(|| known::by_program(&stat.name));
    // A child that has not yet called exec only looks like its parent.
    if let Some(name) = agent.filter(|_| !stat.forked) {
        return ProcessRole::Agent(name);
    }
    // Like the shell that may have started it, a hook only stands between its worker and the agent.
    if program == "overlayctl" && rest.iter().any(|word| word == "hook") {
        return ProcessRole::Script;
    }
    if !SHELLS.contains(&program) {
        return ProcessRole::Other;
    }
    if reads_commands(stat, words) && (stat.has_terminal || has_flag(rest, 'i')) {
        ProcessRole::InteractiveShell
    } else {
        ProcessRole::Script
    }
}

fn has_flag(arguments: &[String], letter: char) -> bool {
    (arguments.iter())
        .any(|word| word.starts_with('-') && !word.starts_with("--") && word.contains(letter))
}

fn reads_commands(stat: &Stat, words: &[String]) -> bool {
    let Some((program, rest)) = words.split_first() else {
        return false;
    };
    let takes_value = |word: &String| OPTIONS_WITH_VALUE.contains(&&**word);
    let has_script = rest
        .iter()
        .enumerate()
        .any(|(at, word)| !word.starts_with('-') && (at == 0 || !takes_value(&rest[at - 1])));
    SHELLS.contains(&base_name(program)) && !stat.forked && !has_flag(rest, 'c') && !has_script
}

/// Only the letters and digits, with a space around each run of them. So quoting does not show.
pub fn plain_words(text: &str) -> String {
    let words = text.split(|c: char| !c.is_alphanumeric());
    let words = words.filter(|word| !word.is_empty());
    words.fold(" ".into(), |all, word| all + word + " ")
}

/// The words as they would be typed, with the program's directory left out.
fn command_line(words: &[String]) -> String {
    let plain = |word: &str| {
        !word.is_empty()
            && word
                .chars()
                .all(|c| c.is_alphanumeric() || "-_./:=@,+%".contains(c))
    };
    let quoted = |word: &str| {
        // Not `shlex`, which cuts a word into several quoted parts. This text is for reading.
        if plain(word) {
            word.to_owned()
        } else {
            format!("'{}'", word.replace('\'', r"'\''"))
        }
    };
    let program = words.first().map(|word| base_name(word).to_owned());
    let arguments = words.iter().skip(1).map(|word| quoted(word));
    shortened(&Vec::from_iter(program.into_iter().chain(arguments)).join(" "))
}

pub fn shortened(text: &str) -> String {
    text.char_indices()
        .nth(MOST_COMMAND_CHARS)
        .map_or_else(|| text.to_owned(), |(at, _)| format!("{}…", &text[..at]))
}

impl Process {
    /// Whether `stat` is this process, and it still runs the same program.
    pub fn is(&self, stat: &Stat) -> bool {
        (stat.id, &stat.name, stat.forked) == (self.stat.id, &self.stat.name, self.stat.forked)
    }

    pub fn is_used_by_hand(&self) -> bool {
        self.role == ProcessRole::InteractiveShell || EDITORS.contains(&&*self.stat.name)
    }

    /// Codex has bubblewrap built in, under the name of its own helper.
    pub fn is_sandbox(&self) -> bool {
        ["bwrap", "codex-linux-sandbox"]
            .iter()
            .any(|name| self.stat.name == *name || self.command.split(' ').next() == Some(name))
    }
}

impl Lineage {
    pub fn process(&self) -> &Process {
        &self.chain[0]
    }

    pub fn descends_from(&self, id: ProcessId) -> bool {
        self.chain.iter().any(|process| process.stat.id == id)
    }

    pub fn known_agent(&self) -> Option<(&'static str, ProcessId)> {
        self.chain.iter().find_map(|process| match process.role {
            ProcessRole::Agent(name) => Some((name, process.stat.id)),
            _ => None,
        })
    }

    /// The process whose command this is a part of. `is_launcher` knows `overlayctl run`.
    pub fn leader(&self, is_launcher: impl Fn(ProcessId) -> bool) -> &Arc<Process> {
        let chain = &self.chain;
        let gives_commands = |at: usize| {
            chain[at].role.gives_commands()
                || chain
                    .get(at + 1)
                    .is_some_and(|parent| is_launcher(parent.stat.id))
        };
        if let Some(boss) = (0..chain.len()).find(|&at| gives_commands(at)) {
            return &chain[boss.saturating_sub(1)];
        }
        // Nobody is typing: a service, an editor or a test. A shell script counts as one command,
        // and so does a program with its helpers of the same name.
        let outermost_script = chain
            .iter()
            .rfind(|process| process.role == ProcessRole::Script && process.stat.id.pid != 1);
        outermost_script
            .or(chain
                .iter()
                .take_while(|process| process.stat.name == chain[0].stat.name)
                .last())
            .unwrap_or(&chain[0])
    }
}

type Question = (u32, Sender<Option<Vec<String>>>);

/// Reads lineages, and remembers the processes that it has met.
#[derive(Debug)]
pub struct ProcessTree {
    known: Mutex<HashMap<ProcessId, Arc<Process>>>,
    /// Reading a command line can wait on a process that waits on the daemon, so a helper does it.
    helper: Sender<Question>,
}

impl ProcessTree {
    pub fn new() -> std::io::Result<Self> {
        let (helper, questions): (_, Receiver<Question>) = crossbeam_channel::bounded(4);
        crate::sys::thread::spawn("cmdline", move || {
            for (pid, answer) in questions {
                _ = answer.send(process::arguments(pid));
            }
        })?;
        Ok(Self {
            known: Mutex::default(),
            helper,
        })
    }

    pub fn trace(&self, thread: u32) -> Option<Lineage> {
        let first = process::process_of(thread)?;
        let (mark, job) = process::tags(first.id.pid);
        let ancestry = std::iter::successors(Some(first), |child| process::stat(child.parent));
        Some(Lineage {
            chain: ancestry
                .take(MOST_ANCESTORS)
                .map(|stat| self.meet(stat))
                .collect(),
            mark,
            job,
        })
    }

    fn meet(&self, stat: Stat) -> Arc<Process> {
        if let Some(known) = self.known.lock().get(&stat.id).filter(|it| it.is(&stat)) {
            return known.clone();
        }
        let (answer, answered) = crossbeam_channel::bounded(1);
        let asked = self.helper.try_send((stat.id.pid, answer)).ok();
        let words = asked.and_then(|()| answered.recv_timeout(PATIENCE).ok()?);
        let words = words.unwrap_or_else(|| vec![stat.name.clone()]);
        let program = words.first().map_or("", |word| base_name(word));
        let arguments = words.get(1..).unwrap_or_default().join(" ");
        let process = Arc::new(Process {
            words: plain_words(&format!("{program} {arguments}")),
            reads_commands: reads_commands(&stat, &words),
            role: role(&stat, &words),
            command: command_line(&words),
            stat,
        });
        let mut known = self.known.lock();
        if known.len() >= 2048 {
            known.clear();
        }
        known.insert(process.stat.id, process.clone());
        process
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn role_of(line: &str, has_terminal: bool) -> ProcessRole {
        let words: Vec<String> = line.split(' ').map(String::from).collect();
        let stat = Stat {
            id: ProcessId { pid: 2, started: 0 },
            name: base_name(&words[0]).into(),
            parent: 1,
            state: 'R',
            has_terminal,
            forked: false,
            is_thread: false,
            core: 0,
        };
        role(&stat, &words)
    }

    #[test]
    fn shells_and_agents_are_told_from_other_programs() {
        assert_eq!(role_of("-zsh", true), ProcessRole::InteractiveShell);
        assert_eq!(
            role_of("/bin/bash --init-file /opt/editor/rc.sh", true),
            ProcessRole::InteractiveShell
        );
        assert_eq!(role_of("bash -lc make", true), ProcessRole::Script);
        assert_eq!(role_of("bash build.sh", true), ProcessRole::Script);
        assert_eq!(role_of("bash", false), ProcessRole::Script);
        assert_eq!(
            role_of(
                "node --no-warnings /usr/lib/node_modules/@google/gemini-cli/dist/index.js",
                true
            ),
            ProcessRole::Agent("gemini")
        );
        assert_eq!(
            role_of("python3.12 /home/a/.local/bin/aider", true),
            ProcessRole::Agent("aider")
        );
        for (line, agent) in [
            (
                "/home/a/.local/share/claude/versions/2.1.358 daemon run",
                "claude",
            ),
            (
                "/usr/lib/node_modules/opencode-ai/bin/opencode.exe",
                "opencode",
            ),
            (
                "/home/a/.local/bin/agent --use-system-ca /home/a/.local/share/cursor-agent/versions/1/index.js",
                "cursor",
            ),
            (
                "/usr/share/cursor/resources/app/resources/helpers/cursorsandbox",
                "cursor",
            ),
            (
                "/home/a/.vscode/extensions/openai.chatgpt-1/bin/linux-x86_64/codex app-server",
                "codex",
            ),
            (
                "node /home/a/node_modules/@anthropic-ai/claude-agent-sdk/cli.js",
                "claude",
            ),
        ] {
            assert_eq!(role_of(line, false), ProcessRole::Agent(agent), "{line}");
        }
        for line in [
            "vim claude",
            "agent start",
            "python3 /home/a/src/aider/tests/run.py",
            "/usr/share/cursor/cursor --type=utility",
        ] {
            assert_eq!(role_of(line, true), ProcessRole::Other, "{line}");
        }
    }
}
