//! What an agent's hooks ask for, and their set-up.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use super::{Lapse, PathName, Product, Report, Tool, WorkName, Workspace, outside};
use crate::agent::{judge, risk};
use crate::client::{Client, Inside};
use crate::error::Result;
use crate::history::summary::Filter;
use crate::location::Location;
use crate::overlay::ToolCall;
use crate::protocol::{Reply, Request};
use crate::store::{Step, StepKind};
use crate::sys::{escape, process, quoted};

const DAEMON_PATIENCE: Duration = Duration::from_secs(5);

#[derive(Debug, Serialize)]
pub struct SetupReport {
    pub agent: Product,
    pub file: PathName,
    pub installed: bool,
    pub changed: bool,
    /// The agent's settings keep every hook from running.
    pub switched_off: bool,
}

impl Report for SetupReport {}

/// Installs an agent's hooks, or removes them.
pub fn set_up_hooks(agent: Product, install: bool) -> Result<SetupReport> {
    // An agent that a desktop starts may not have this shell's PATH.
    let program = quoted(crate::daemon::program("overlayctl"));
    let changed = agent.set_hooks(install.then_some(&program))?;
    Ok(SetupReport {
        switched_off: agent.has_hooks_switched_off(),
        agent,
        file: PathName(agent.settings_file()),
        installed: install,
        changed,
    })
}

/// The workspace that an agent works in, as one of its hooks finds it.
pub struct AgentWorkspace {
    workspace: Workspace,
    lapse: Option<Lapse>,
}

/// The hook, and the agent that has started it, through a shell or not.
fn hook_and_host() -> Vec<u32> {
    let parent = std::os::unix::process::parent_id();
    let is_wrapper = process::arguments(parent).is_some_and(|words| {
        words.last().is_some_and(|script| script.contains(" hook ")) && words.len() <= 3
    });
    [std::process::id(), parent]
        .into_iter()
        .chain(
            process::stat(parent)
                .filter(|_| is_wrapper)
                .map(|stat| stat.parent),
        )
        .collect()
}

impl AgentWorkspace {
    /// The agent may have wandered out of the one it started in.
    pub fn find(cwd: &Path) -> Option<Self> {
        let started_in = [
            "CLAUDE_PROJECT_DIR",
            "GEMINI_PROJECT_DIR",
            "CURSOR_PROJECT_DIR",
        ]
        .into_iter()
        .filter_map(std::env::var_os);
        let mut dirs = [cwd.to_owned()]
            .into_iter()
            .chain(started_in.map(PathBuf::from))
            .chain(std::env::current_dir());
        let workspace = Workspace::with(
            Client::open(dirs.find_map(|dir| Location::find(&dir).ok())?).ok()?,
            crate::location::absolute(cwd).ok()?,
        );
        let lapse = workspace.lapse(&hook_and_host());
        workspace
            .client
            .patience
            .set((lapse != Some(Lapse::Unmounted)).then_some(DAEMON_PATIENCE));
        Some(Self { workspace, lapse })
    }

    pub fn place(&self) -> &Path {
        self.workspace.place()
    }

    /// What the user should be told, once in each conversation, if nothing records the agent.
    pub fn warning(&self, conversation: &str) -> Option<String> {
        let (cause, cure) = self.workspace.explain_lapse(
            self.lapse
                .filter(|&lapse| self.workspace.is_news(conversation, lapse))?,
        );
        let cause = cause.replace("this process", "the agent");
        let saved = if self.lapse == Some(Lapse::DeadMount) {
            ""
        } else {
            " Only the files that a tool call names are saved."
        };
        Some(format!(
            "RewindFS is not recording: {cause}.{saved} To fix that, quit the agent, {cure}, and start it again."
        ))
    }

    /// How much longer than usual `begin_tool_call` may take, for the judge.
    pub fn judge_timeout(&self) -> Duration {
        let settings = self.workspace.settings().ok();
        settings
            .and_then(|settings| settings.judge)
            .map_or(Duration::ZERO, |it| {
                judge::timeout(&it) + Duration::from_secs(1)
            })
    }

    /// Opens a step for the call, and saves what it may destroy where nothing captures it. Returns what went wrong on the way.
    pub fn begin_tool_call(
        &self,
        agent: Product,
        conversation: &str,
        tool: &Tool,
    ) -> Result<Vec<String>> {
        let call = ToolCall {
            agent: agent.name().into(),
            conversation: conversation.into(),
            id: tool.id.clone(),
            command: tool.label(),
        };
        let Workspace { client, dir, .. } = &self.workspace;
        let Reply::IsNew(true) = client.call(Request::BeginCall(call))? else {
            return Ok(Vec::new());
        };
        let settings = self.workspace.settings()?;
        let risk = risk::assess(tool, dir, &settings);
        let inside = if self.lapse.is_some() && !client.is_outdated() {
            Inside::AtRisk
        } else {
            Inside::Captured
        };
        let left_out = client.save_outside(Some(&tool.id), &risk.paths, inside, &settings)?;
        let too_large = left_out
            .iter()
            .map(|(path, why)| format!("{} was not saved in full: {why}", escape(path)));
        let irreversible: Vec<String> = risk.irreversible.into_iter().chain(too_large).collect();
        if !irreversible.is_empty() {
            client.call(Request::SaveOutside {
                call: Some(tool.id.clone()),
                paths: Vec::new(),
                irreversible,
            })?;
        }
        Ok(risk.warnings)
    }

    /// Without a daemon, no call stays open after the hook that began it.
    fn end(&self, request: Request) -> Result<()> {
        let client = &self.workspace.client;
        if !client.is_served() {
            return Ok(());
        }
        client
            .call(if client.knows(&request)? {
                request
            } else {
                Request::EndCalls { id: None }
            })
            .map(drop)
    }

    pub fn end_tool_call(&self, id: &str) -> Result<()> {
        self.end(Request::EndCalls {
            id: Some(id.into()),
        })
    }

    pub fn end_turn(&self, conversation: &str) -> Result<()> {
        self.end(Request::EndTurn {
            conversation: conversation.into(),
        })
    }

    /// Notes a new prompt. Returns the paths that have been taken back since the conversation's last
    /// one, as far as they concern it.
    pub fn begin_prompt(&self, conversation: &str, prompt: &str) -> Result<BTreeSet<PathName>> {
        let workspace = &self.workspace;
        let request = Request::Prompt {
            conversation: conversation.into(),
            prompt: prompt.into(),
        };
        let Reply::RewoundSince(Some(since)) = workspace.client.call(request)? else {
            return Ok(BTreeSet::new());
        };
        let (session, history, mut paths) = (
            workspace.own_session()?,
            workspace.client.history()?,
            BTreeSet::new(),
        );
        let repository = workspace.repository(&history, &[])?.now;
        let filter = Filter {
            most_changes: 1000,
            ..Filter::default()
        };
        let is_no_news = |step: &Step| {
            step.kind == StepKind::Command
                || (session.is_some() && step.session_id().map(Into::into) == session)
        };
        for span in history
            .steps(since)
            .filter(|span| !span.as_ref().is_ok_and(|span| is_no_news(&span.step)))
        {
            let summary = history.summary(span?, &filter)?;
            for path in summary
                .leaves()
                .into_iter()
                .flat_map(|change| change.paths())
            {
                let concerns = match history.sessions_at(path, summary.span.first)? {
                    sessions if session.is_none() || sessions.is_empty() => {
                        path.within(&repository)
                    }
                    sessions => sessions.iter().any(|id| Some((*id).into()) == session),
                };
                paths.extend(
                    concerns
                        .then(|| PathName::from(path))
                        .map(|path| path.git_dir().unwrap_or(path)),
                );
            }
            if !summary.outside.is_empty() {
                let own = session.map(|name| history.steps_of(name.0).unwrap_or_default());
                let saved = own
                    .map(|spans| outside::of_steps(&history, &spans, false))
                    .transpose()?;
                paths.extend(
                    summary
                        .outside
                        .iter()
                        .filter(|path| saved.as_ref().is_none_or(|saved| saved.covers(path)))
                        .map(|path| PathName(path.absolute())),
                );
            }
        }
        Ok(paths)
    }
}

impl Workspace {
    /// The session of the agent that this process belongs to.
    pub fn own_session(&self) -> Result<Option<WorkName>> {
        if !self.client.knows(&Request::OwnSession)? {
            return Ok(None);
        }
        Ok(
            if let Reply::Session(id) = self.client.call(Request::OwnSession)? {
                id.map(Into::into)
            } else {
                None
            },
        )
    }
}
