//! Tool calls, and which of several that overlap a change is for.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use super::lineage::{Process, ProcessRole, plain_words};
use crate::agent::CallKind;
use crate::policy::guard::Agent;
use crate::store::{Cause, StepId};
use crate::sys::Timestamp;
use crate::sys::process::{ProcessId, RunTag};

/// A tool call that an agent's hook has announced.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct ToolCall {
    pub agent: String,
    pub conversation: String,
    /// The subagent that makes it.
    pub subagent: Option<String>,
    /// The agent's own name for the turn, or nothing.
    pub turn: String,
    pub id: String,
    pub command: String,
    pub kind: CallKind,
}

/// A call, and what held when it began. It is remembered for the jobs that outlive it.
pub struct Call {
    pub tool: ToolCall,
    pub host: ProcessId,
    pub agent: Arc<Agent>,
    pub cause: Cause,
    pub run: Option<RunTag>,
    pub began: i64,
    /// It runs in another checkout, whose daemon tags what it starts.
    pub is_visit: bool,
    /// The `plain_words` of its command.
    pub words: String,
}

pub struct OpenCall {
    pub call: Arc<Call>,
    pub step: Option<(StepId, Timestamp)>,
    /// The step under which it has saved paths outside the mount.
    pub saved_in: Option<StepId>,
}

impl Call {
    pub fn is_shell(&self) -> bool {
        self.tool.kind == CallKind::Shell
    }

    /// How much of its command shows in these processes. A shell has all of it among its arguments. A
    /// program that a shell has left behind has only a part.
    fn likeness(&self, processes: &[Arc<Process>]) -> usize {
        let Some(first) = processes.last().filter(|_| self.is_shell()) else {
            return 0;
        };
        if processes.iter().any(|it| it.words.contains(&self.words)) {
            return self.words.trim().len();
        }
        // The command need not name the shell that runs its script.
        let shell = (first.role == ProcessRole::Script).then(|| plain_words(&first.stat.name));
        let rest = shell.and_then(|shell| first.words.strip_prefix(shell.trim_end()));
        let own = rest.unwrap_or(&first.words);
        own.trim().len() * usize::from(self.words.contains(own))
    }

    /// Whether it edits `path`, or needs that as a directory or as a temporary file beside its own.
    fn edits(&self, path: &Path) -> bool {
        let CallKind::Edit(files) = &self.tool.kind else {
            return false;
        };
        let bytes = path.as_os_str().as_encoded_bytes();
        let is_for = |file: &PathBuf| {
            let suffix = bytes.strip_prefix(file.as_os_str().as_encoded_bytes());
            file.starts_with(path) || suffix.is_some_and(|suffix| suffix.starts_with(b"."))
        };
        files.iter().any(is_for)
    }
}

/// The one of `calls`, which are oldest first, that a change at `path` is for. `processes` are the one
/// that makes it and its ancestors below the agent, so none if the agent makes it itself.
pub fn choose<'a>(
    calls: impl DoubleEndedIterator<Item = &'a Arc<Call>> + Clone,
    processes: &[Arc<Process>],
    path: impl FnOnce() -> Option<PathBuf>,
) -> Option<&'a Arc<Call>> {
    let latest = |holds: &dyn Fn(&Call) -> bool| calls.clone().rfind(|call| holds(call));
    if calls.clone().nth(1).is_none() {
        return latest(&|_| true);
    }
    let alike = calls.clone().map(|call| (call.likeness(processes), call));
    let by_command = alike.filter(|it| it.0 > 0).max_by_key(|it| it.0);
    let is_edit = |call: &Call| matches!(call.tool.kind, CallKind::Edit(_));
    let by_path = || {
        let path = latest(&is_edit).and_then(|_| path())?;
        latest(&|call| call.edits(&path))
    };
    let by_kind = || match processes {
        [] => latest(&is_edit),
        _ => latest(&Call::is_shell),
    };
    (by_command.map(|(_, call)| call))
        .or_else(by_path)
        .or_else(by_kind)
        .or_else(|| latest(&|_| true))
}
