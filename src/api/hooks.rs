//! What an agent's hooks ask for, and their set-up.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::Serialize;

use super::{PathName, Product, Report, Tool, Workspace};
use crate::agent::{judge, risk};
use crate::client::Client;
use crate::error::Result;
use crate::history::summary::Filter;
use crate::location::Location;
use crate::overlay::ToolCall;
use crate::protocol::{Config, Reply, Request};
use crate::store::StepKind;
use crate::sys::{escape, quoted};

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

impl Workspace {
    /// The mounted workspace that an agent works in. It may have wandered out of the one it started in.
    pub fn of_agent(cwd: &Path) -> Option<Self> {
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
        let client = Client::open(dirs.find_map(|dir| Location::mounted_at(&dir))?).ok()?;
        client.patience.set(Some(DAEMON_PATIENCE));
        Some(Self {
            client,
            dir: cwd.to_owned(),
        })
    }

    /// How much longer than usual `begin_tool_call` may take, for the judge.
    pub fn judge_timeout(&self) -> Duration {
        let settings = Config::last_used(&self.location().layout).settings().ok();
        settings
            .and_then(|settings| settings.judge)
            .map_or(Duration::ZERO, |it| {
                judge::timeout(&it) + Duration::from_secs(1)
            })
    }

    /// Opens a step for the call, and saves what it may destroy outside the mount. Returns what went wrong on the way.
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
        let Reply::IsNew(true) = self.client.call(Request::BeginCall(call))? else {
            return Ok(Vec::new());
        };
        // The daemon's copy of the settings, which an agent cannot have changed.
        let settings = Config::last_used(&self.location().layout).settings()?;
        let risk = risk::assess(tool, &self.dir, &settings);
        let left_out = self
            .client
            .save_outside(Some(&tool.id), &risk.paths, &settings)?;
        let too_large = left_out
            .iter()
            .map(|(path, why)| format!("{} was not saved in full: {why}", escape(path)));
        let irreversible: Vec<String> = risk.irreversible.into_iter().chain(too_large).collect();
        if !irreversible.is_empty() {
            self.client.call(Request::SaveOutside {
                call: Some(tool.id.clone()),
                paths: Vec::new(),
                irreversible,
            })?;
        }
        Ok(risk.warnings)
    }

    /// Ends one call of the agent, or all.
    pub fn end_tool_calls(&self, id: Option<&str>) -> Result<()> {
        self.client
            .call(Request::EndCalls {
                id: id.map(str::to_owned),
            })
            .map(drop)
    }

    /// Notes a new prompt. Returns the paths that have been taken back since the conversation's last one.
    pub fn begin_prompt(&self, conversation: &str, prompt: &str) -> Result<BTreeSet<PathName>> {
        let request = Request::Prompt {
            conversation: conversation.into(),
            prompt: prompt.into(),
        };
        let Reply::RewoundSince(Some(since)) = self.client.call(request)? else {
            return Ok(BTreeSet::new());
        };
        let (history, mut paths) = (self.client.history()?, BTreeSet::new());
        for span in history
            .steps(since)
            .filter(|span| !matches!(span, Ok(span) if span.step.kind == StepKind::Command))
        {
            let summary = history.summary(
                span?,
                &Filter {
                    most_changes: 1000,
                    ..Filter::default()
                },
            )?;
            let changed = summary
                .leaves()
                .into_iter()
                .flat_map(|change| change.paths())
                .map(PathName::from);
            paths.extend(changed.map(|path| path.git_dir().unwrap_or(path)));
            paths.extend(summary.outside.iter().map(|path| PathName(path.absolute())));
        }
        Ok(paths)
    }
}
