//! Watches the processes of a run, and ends an agent that turns to a server after all: one that a
//! program started in a way that could not be foreseen. Agents take far longer to start than a round does.

use std::collections::HashSet;
use std::time::{Duration, Instant};

use crossbeam_channel::{Receiver, RecvTimeoutError, Sender};

use super::handoff::{Handoff, Start};
use super::known;
use crate::error::{Context, Error, Result};
use crate::sys::process::{self, RunTag, Stat};
use crate::sys::signal::{self, Signal};
use crate::sys::stream::TerminalModes;

/// Rounds come faster while the command is starting.
const STARTING: Duration = Duration::from_secs(3);
const FIRST_PAUSE: Duration = Duration::from_millis(10);
const PAUSE: Duration = Duration::from_millis(50);
/// If the run goes on this long after an agent was ended, the reason cannot wait for its end.
const SILENCE: Duration = Duration::from_millis(500);

pub struct Watch {
    running: Sender<()>,
    verdict: Receiver<Option<Handoff>>,
    terminal: Option<TerminalModes>,
}

/// The agent that a process is, and its arguments. Its name alone will not do: agents start their own
/// program again as a helper, such as ripgrep, whose arguments may be anything.
fn agent_of(stat: &Stat) -> Option<(&'static str, Vec<String>)> {
    let words = process::arguments(stat.id.pid).filter(|_| !stat.forked)?;
    let is_script = words
        .get(1)
        .is_some_and(|script| known::base_name(script) == stat.name);
    known::by_command(&words)
        .or_else(|| known::by_command(&words[1..]).filter(|_| is_script))
        .map(|(agent, args)| (agent, args.to_vec()))
}

/// Gemini CLI and Qwen Code look for the image of their sandbox, and then start it.
fn container_of(docker: &Stat) -> Option<(u32, Handoff)> {
    let words = process::arguments(docker.id.pid)?;
    let is_for_sandbox = words.iter().any(|word| word.starts_with("SANDBOX="))
        || words.windows(2).any(|pair| pair == ["images", "-q"]);
    let (agent, _) = agent_of(&process::stat(docker.parent)?)?;
    (is_for_sandbox && ["gemini", "qwen"].contains(&agent))
        .then(|| (docker.parent, Handoff::container(agent)))
}

/// The agent's process that must end because of this process, and why.
fn offence(pid: u32) -> Option<(u32, Handoff)> {
    let stat = process::stat(pid)?;
    if stat.name == "docker" {
        return container_of(&stat);
    }
    let words = process::arguments(pid);
    let (agent, args) = agent_of(&stat)?;
    // An agent's helpers may get any environment, and only its terminal program turns to a server unasked.
    let mut ancestors = std::iter::successors(process::stat(stat.parent), |child| {
        process::stat(child.parent)
    });
    let is_own_helper = ancestors.any(|above| {
        RunTag::of(above.id.pid) == RunTag::of(pid)
            && agent_of(&above).is_some_and(|(name, _)| name == agent)
    });
    let variables = (stat.has_terminal && !is_own_helper)
        .then(|| std::fs::read(format!("/proc/{pid}/environ")).ok())
        .flatten()
        // That of a process which ends or calls exec meanwhile is empty or cut short.
        .filter(|all| !all.is_empty() && process::arguments(pid) == words);
    let lookup = |name: &str| {
        let value = variables
            .as_ref()?
            .split(|&byte| byte == 0)
            .find_map(|entry| entry.strip_prefix(name.as_bytes())?.strip_prefix(b"="))?;
        Some(String::from_utf8_lossy(value).into_owned())
    };
    let start = Start {
        agent,
        args: &args,
        environment: variables.is_some().then_some(&lookup),
    };
    Some((pid, start.handoff()?))
}

/// `strangers` are the processes that are known not to be the run's.
fn round(mark: RunTag, strangers: &mut HashSet<u32>) -> Option<Handoff> {
    let (others, own): (HashSet<u32>, HashSet<u32>) =
        process::all().partition(|pid| strangers.contains(pid) || RunTag::of(*pid) != Some(mark));
    *strangers = others;
    let mut reason = None;
    for pid in own {
        if let Some((agent, handoff)) = offence(pid) {
            for pid in [agent, pid] {
                _ = signal::send(pid, Signal::SIGKILL);
            }
            reason = Some(handoff);
        }
    }
    reason
}

impl Watch {
    /// `tell` hears of an agent that was ended in the middle of the run.
    pub fn begin(mark: RunTag, tell: fn(Error)) -> Result<Self> {
        let ((running, ended), (report, verdict)) =
            (crossbeam_channel::bounded(0), crossbeam_channel::bounded(1));
        crate::sys::thread::spawn_without_signals(move || {
            let (began, mut strangers) = (Instant::now(), HashSet::new());
            let (mut latest, mut untold) = (None, None);
            loop {
                let pause = if began.elapsed() < STARTING {
                    FIRST_PAUSE
                } else {
                    PAUSE
                };
                let is_over = ended.recv_timeout(pause) != Err(RecvTimeoutError::Timeout);
                if let Some(handoff) = round(mark, &mut strangers) {
                    (latest, untold) = (Some(handoff), Some(Instant::now()));
                }
                if is_over {
                    _ = report.send(latest);
                    return;
                }
                if untold.take_if(|since| since.elapsed() > SILENCE).is_some() {
                    latest.iter().for_each(|why| tell(why.clone().into()));
                }
            }
        })
        .context("cannot start a thread")?;
        Ok(Self {
            running,
            verdict,
            terminal: TerminalModes::save(),
        })
    }

    /// Looks once more, for a server that the run leaves behind. Returns why an agent was ended, if one was.
    pub fn end(self) -> Option<Handoff> {
        drop(self.running);
        let handoff = self.verdict.recv().ok()??;
        // It had no chance to leave raw mode.
        self.terminal.inspect(TerminalModes::restore);
        Some(handoff)
    }
}
