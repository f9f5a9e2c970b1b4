//! The ways of starting an agent in which a server runs its commands.
//!
//! A run's guards and its name reach only the processes that descend from it. A server that is there
//! already escapes them, and one that the run starts would keep them for later sessions. So a run
//! switches such servers off, and refuses a start that insists on one.

use std::ffi::OsString;
use std::path::Path;
use std::process::Command;
use std::time::{Duration, Instant};

use super::known;
use super::shell::{self, Invocation};

use crate::error::causes;
use crate::sys::process::find_program;

/// With this set, Claude Code neither starts nor joins its background service.
const CLAUDE_SWITCH: &str = "CLAUDE_CODE_DISABLE_AGENT_VIEW";
/// With this set, even to nothing, Codex acts as with `--no-daemon`. A flag would not get through
/// a wrapper, and older versions reject it.
const CODEX_SWITCH: &str = "CODEX_EXEC_SERVER_URL";

/// How long a wrapper script is read for.
const PATIENCE: Duration = Duration::from_secs(1);

/// The subcommands of Codex that do not use its shared server.
const CODEX_ALONE: &[&str] = &[
    "app-server",
    "apply",
    "completion",
    "debug",
    "doctor",
    "e",
    "exec",
    "exec-server",
    "features",
    "help",
    "login",
    "logout",
    "mcp",
    "mcp-server",
    "plugin",
    "review",
    "sandbox",
    "update",
];

/// Options that may come before a subcommand, and whose next word is not one.
const TAKES_VALUE: &[&str] = &[
    "--add-dir",
    "--agent",
    "--ask-for-approval",
    "--cd",
    "--config",
    "--disable",
    "--enable",
    "--image",
    "--log-level",
    "--model",
    "--name",
    "--profile",
    "--prompt",
    "--resume",
    "--sandbox",
    "-C",
    "-a",
    "-c",
    "-i",
    "-m",
    "-n",
    "-p",
    "-r",
    "-s",
];

causes! {
    #[derive(Clone)]
    pub enum Handoff {
        Server { how: String, instead: &'static str } =>
            "`{how}` has a server run the agent's commands, out of reach of this run's guards and log", "{instead}";
        SwitchLost { agent: &'static str, variable: &'static str, value: &'static str } =>
            "{agent} was started without {variable}, so its shared server could run its commands, out of reach of this run's guards and log",
            "pass `{variable}={value}` on to it, as `run` sets it";
    }
}

/// Has the agents that `command` starts, however indirectly, run their commands themselves.
pub fn switch_servers_off(command: &mut Command) {
    command.env(CLAUDE_SWITCH, "1");
    command.env(
        CODEX_SWITCH,
        std::env::var_os(CODEX_SWITCH).unwrap_or_default(),
    );
}

type Environment<'a> = &'a dyn Fn(&str) -> Option<String>;

/// One start of an agent.
pub struct Start<'a> {
    pub agent: &'static str,
    pub args: &'a [String],
    /// Looks up a variable of its environment. `None` if the environment does not matter or is not known.
    pub environment: Option<Environment<'a>>,
}

impl Start<'_> {
    fn words(&self) -> impl Iterator<Item = &str> {
        self.args
            .iter()
            .map(String::as_str)
            .take_while(|word| *word != "--")
    }

    /// The first of these options that it is given.
    fn option(&self, names: &[&str]) -> Option<String> {
        self.words()
            .filter_map(|word| word.split('=').next())
            .find(|name| names.contains(name))
            .map(str::to_owned)
    }

    fn value(&self, name: &str) -> Option<&str> {
        let mut words = self
            .words()
            .skip_while(|word| word.split('=').next() != Some(name));
        let joined = words.next()?.split_once('=');
        joined.map(|(_, value)| value).or_else(|| words.next())
    }

    fn operands(&self) -> Vec<&str> {
        let before = [""].into_iter().chain(self.words());
        self.words()
            .zip(before)
            .filter(|(word, before)| !word.starts_with('-') && !TAKES_VALUE.contains(before))
            .map(|(word, _)| word)
            .collect()
    }

    fn variable(&self, name: &str) -> Option<String> {
        self.environment?(name)
    }

    fn uses_docker(&self) -> bool {
        let variable = format!("{}_SANDBOX", self.agent.to_uppercase());
        let chosen = self.variable(&variable).filter(|it| !it.is_empty());
        let asked = || {
            self.option(&["-s", "--sandbox"])
                .filter(|name| self.value(name) != Some("false"))
                .map(|_| "true".into())
        };
        match chosen.or_else(asked).as_deref() {
            Some("1" | "true") => find_program("docker").is_some(),
            Some("docker" | "runsc" | "lxc") => true,
            _ => false,
        }
    }

    /// The words that ask for a server, and what to do instead.
    fn server(&self) -> Option<(String, &'static str)> {
        const OWN_TERMINAL: &str = "start a session of its own under `run`. To keep that going in the background, start `run` inside tmux";
        const RUN_THE_SERVER: &str =
            "leave that out, or start the server itself under `run` and attach to it without `run`";
        let operands = self.operands();
        let subcommand = |instead| Some((operands[0].to_owned(), instead));
        let option = |names, instead| self.option(names).map(|name| (name, instead));
        match (self.agent, &operands[..]) {
            (
                "codex",
                ["app-server", "daemon", "stop" | "version", ..] | ["remote-control", "stop", ..],
            )
            | ("claude", ["daemon", "stop" | "status" | "logs", ..])
            | ("cursor", ["persist", "list" | "stop", ..]) => None,
            (
                "codex",
                ["agents" | "queue" | "remote-control", ..]
                | ["app-server", "daemon" | "proxy", ..],
            )
            | ("claude", ["agents" | "attach" | "respawn" | "daemon", ..])
            | ("cursor", ["persist", ..]) => subcommand(OWN_TERMINAL),
            // Plain sessions look for their server at this address.
            ("codex", ["app-server", ..]) if self.value("--listen") == Some("unix://") => Some((
                "app-server --listen unix://".into(),
                "give it a socket of its own, as in `--listen unix:///tmp/guarded.sock`",
            )),
            ("codex", _) => option(&["--remote"], RUN_THE_SERVER),
            ("claude", _) => option(
                &["--bg", "--background", "--tmux", "--desktop"],
                OWN_TERMINAL,
            ),
            ("opencode", ["attach", ..]) => subcommand(RUN_THE_SERVER),
            ("opencode", _) => option(&["--attach"], RUN_THE_SERVER),
            ("copilot", _) => option(&["--connect"], RUN_THE_SERVER),
            ("amp", _) if self.value("--executor")?.starts_with("runner") => {
                option(&["--executor"], RUN_THE_SERVER)
            }
            _ => None,
        }
    }

    pub fn handoff(&self) -> Option<Handoff> {
        let agent = self.agent;
        if self.option(&["-h", "--help", "--version"]).is_some() {
            return None;
        }
        if let Some((words, instead)) = self.server() {
            let how = format!("{agent} {words}");
            return Some(Handoff::Server { how, instead });
        }
        let lost = |variable, value| {
            (self.environment.is_some() && self.variable(variable).is_none()).then_some(
                Handoff::SwitchLost {
                    agent,
                    variable,
                    value,
                },
            )
        };
        match agent {
            "gemini" | "qwen" => self.uses_docker().then(|| Handoff::container(agent)),
            "claude" if self.option(&["-p", "--print"]).is_none() => lost(CLAUDE_SWITCH, "1"),
            "codex" => match self.variable(CODEX_SWITCH).as_deref() {
                Some("" | "none") => None,
                Some(_) => Some(Handoff::Server {
                    how: format!("{CODEX_SWITCH}=… codex"),
                    instead: "unset that variable, or start that server itself under `run`",
                }),
                None => lost(CODEX_SWITCH, "").filter(|_| {
                    let first = self.operands().first().copied().unwrap_or_default();
                    self.option(&["--no-daemon"]).is_none() && !CODEX_ALONE.contains(&first)
                }),
            },
            _ => None,
        }
    }
}

impl Handoff {
    pub fn container(agent: &str) -> Self {
        Self::Server {
            how: format!("{agent} --sandbox"),
            instead: "switch its container off, and use `run --confine` in its place",
        }
    }
}

/// `None` if the call does not start an agent.
fn of_call(call: &Invocation) -> Option<Option<Handoff>> {
    let (agent, args) = known::by_command(&call.words)?;
    let inherited = |name: &str| match name {
        CLAUDE_SWITCH => Some("1".into()),
        CODEX_SWITCH => Some(std::env::var(name).unwrap_or_default()),
        _ => std::env::var(name).ok(),
    };
    let environment = |name: &str| {
        let own = call.variables.get(name).cloned();
        own.or_else(|| inherited(name).filter(|_| !call.clears_environment))
    };
    let start = Start {
        agent,
        args,
        environment: Some(&environment),
    };
    Some(start.handoff())
}

/// What can be told before `command` runs, by looking through runners, shells and wrapper scripts.
pub fn foresee(command: &[OsString], dir: &Path) -> Option<Handoff> {
    let words = command.iter().map(|word| word.to_string_lossy().into());
    let mut call = Invocation::new(words.collect(), dir);
    call.unwrap();
    if let Some(Some(handoff)) = of_call(&call) {
        return Some(handoff);
    }
    if let Some(file) = find_program(call.words.first()?).filter(|file| file.is_absolute()) {
        call.words[0] = file.to_string_lossy().into_owned();
    }
    let text = shlex::try_join(call.words.iter().map(String::as_str)).ok()?;
    let script = shell::read(&text, &call.cwd, Instant::now() + PATIENCE);
    // Every branch has been taken. If one starts the agent otherwise, only running the script can tell.
    let verdicts = script.commands.iter().filter_map(|call| {
        let is_unknown = call.program().contains('\u{fffd}');
        of_call(call).or(is_unknown.then_some(None))
    });
    verdicts.collect::<Option<Vec<_>>>()?.pop()
}
