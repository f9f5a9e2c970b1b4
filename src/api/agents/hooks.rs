//! What an agent's hooks ask for, and their set-up.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::siblings::Siblings;
use crate::agent::conversation::end_of;
use crate::agent::risk;
use crate::agent::setup::HookSet;
pub use crate::agent::{Budget, PATCH_HEADER};
use crate::agent::{Product, Tool};
use crate::api::mounts::{NotRecording, cover_if_new_worktree, explain_lapse, is_news, lapse};
use crate::api::report::{PathName, Report, WorkName};
use crate::api::restore::of_steps;
use crate::api::workspace::Workspace;
use crate::changes::summary::Notes;
use crate::changes::{self, PathChange, leaves};
use crate::client::{Client, ControlSocket, Inside};
use crate::error::Result;
use crate::history::Selection;
use crate::location::{Location, absolute, mount_holding};
use crate::protocol::{AgentNews, Reply, Request};
use crate::recorder::ToolCall;
pub use crate::recorder::{CallOutcome, TaskNews};
use crate::store::{Conversation, Turn};
use crate::store::{Layout, Seq, Step, StepKind};
use crate::sys::{self, RelPath, escape, mount, process, quoted};

/// The hook gives up sooner than this, unless it has been given more time.
const DAEMON_PATIENCE: Duration = Duration::from_secs(20);
/// A daemon of another build says so within this time.
const REFUSAL_PATIENCE: Duration = Duration::from_millis(50);
/// A step lists no more paths than this as not saved.
const MOST_MARKS: usize = 20;
const MOST_RESOLVED: usize = 200;
/// The log has less than this of a command.
const LONGEST_LABEL: usize = 4096;

/// An agent, one of its conversations, and a call in that.
pub type AgentCall<'a> = (Product, &'a str, &'a Tool);

/// What an event says of its conversation's transcript, and of the turn in it.
#[derive(Debug, Serialize, Deserialize)]
pub struct TurnPlace {
    pub transcript: Option<PathBuf>,
    pub id: Option<String>,
}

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

/// Installs an agent's hooks, or removes them. `worktrees` adds those that make its worktrees forks,
/// or removes only those.
pub fn set_up_hooks(agent: Product, install: bool, worktrees: bool) -> Result<SetupReport> {
    if worktrees && agent != Product::Claude {
        return Err(crate::api::report::UseError::NoWorktreeHooks.into());
    }
    // An agent that a desktop starts may not have this shell's PATH.
    let program = quoted(crate::host::program("overlayctl"));
    let sets = [
        (HookSet::Usual, install || !worktrees),
        (HookSet::Worktrees, worktrees || !install),
    ];
    let mut changed = false;
    for (set, _) in sets.into_iter().filter(|(_, is_meant)| *is_meant) {
        changed |= agent.set_hooks(set, install.then_some(&program))?;
    }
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
    lapse: Option<NotRecording>,
}

/// The hook, and the agent that has started it, through a shell or not.
pub fn hook_and_host() -> Vec<u32> {
    let parent = std::os::unix::process::parent_id();
    let is_wrapper = process::arguments(parent).is_some_and(|words| {
        words.last().is_some_and(|script| script.contains(" hook ")) && words.len() <= 3
    });
    let host = process::stat(parent).filter(|_| is_wrapper);
    let mut pids = vec![std::process::id(), parent];
    pids.extend(host.map(|stat| stat.parent));
    pids
}

fn started_in() -> impl Iterator<Item = PathBuf> {
    let variables = [
        "CLAUDE_PROJECT_DIR",
        "GEMINI_PROJECT_DIR",
        "CURSOR_PROJECT_DIR",
    ];
    let set = variables.into_iter().filter_map(std::env::var_os);
    set.map(PathBuf::from)
}

/// Where to look for the workspace. The agent may have wandered out of the one it started in.
fn directories(cwd: &Path) -> impl Iterator<Item = PathBuf> {
    let later = started_in().chain(std::env::current_dir());
    std::iter::once(cwd.to_owned()).chain(later)
}

/// The parts of `paths` that neither this workspace nor the hook saves: those on other file systems
/// inside it, and in other workspaces. They are relative to `/`.
fn on_other_mounts(client: &Client, paths: &[PathBuf]) -> Result<Vec<RelPath>> {
    let (place, inner) = (client.workspace.place(), client.overmounted()?);
    let mut mounts = client.workspace.mounts_beyond_project();
    mounts.retain(|mount| mount.store != client.workspace.layout.dir);
    let mut tops = Vec::from_iter(mounts.into_iter().map(|mount| mount.point));
    tops.extend(inner.iter().map(|top| place.join(top.as_path())));
    let mut found = BTreeSet::new();
    for (number, path) in paths.iter().enumerate().take_while(|_| !tops.is_empty()) {
        // Following symlinks asks the mount about each name.
        let path = if number < MOST_RESOLVED {
            absolute(path)?
        } else {
            path.clone()
        };
        let is_own = |top: &&PathBuf| place.starts_with(top) && path.starts_with(place);
        for top in tops.iter().filter(|top| !is_own(top)) {
            if path.starts_with(top) && found.len() < MOST_MARKS {
                found.extend(RelPath::from_root(&path));
            } else if path.starts_with(top) || top.starts_with(&path) {
                found.extend(RelPath::from_root(top));
            }
        }
    }
    Ok(RelPath::outermost(&found))
}

fn announced((agent, conversation, tool): AgentCall<'_>, cwd: &Path) -> ToolCall {
    ToolCall {
        agent: agent.name().into(),
        conversation: conversation.into(),
        subagent: tool.subagent.clone(),
        turn: tool.turn.clone(),
        id: tool.id.clone(),
        kind: tool.kind(cwd),
        command: tool.label().chars().take(LONGEST_LABEL).collect(),
    }
}

fn not_saved(why: &str) -> String {
    format!("what it may destroy outside the mount was not saved in full: {why}")
}

/// The mark in the log for a call that its hook has given up on.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct NotSaved {
    call: Box<ToolCall>,
    what: String,
    cwd: PathBuf,
}

impl NotSaved {
    pub fn new(cwd: &Path, call: AgentCall<'_>, why: &str) -> Self {
        Self {
            call: announced(call, cwd).into(),
            what: not_saved(why),
            cwd: cwd.to_owned(),
        }
    }

    fn request(&self) -> Request {
        Request::NotSaved {
            call: (*self.call).clone(),
            what: vec![self.what.clone()],
            paths: Vec::new(),
        }
    }

    /// Leaves it with the daemon, which writes it when it goes on if it is stalled. Says whether one has taken it.
    pub fn send(self) -> bool {
        // By the paths' spelling alone, since the mount may be what does not answer.
        let mounts = mount::mounts().unwrap_or_default();
        let holding = |dir: PathBuf| mount_holding(&mounts, &dir);
        let Some(Ok(Some(socket))) = directories(&self.cwd)
            .find_map(holding)
            .map(|mount| ControlSocket::open(&Layout::new(&mount.store), Some(REFUSAL_PATIENCE)))
        else {
            return false;
        };
        socket.leave(&self.request())
    }

    /// Writes it in the usual way, which opens the store if nothing is mounted.
    pub fn write(self) -> Result<()> {
        AgentWorkspace::find(&self.cwd, &[]).map_or(Ok(()), |found| {
            let written = found.workspace.client.call(self.request());
            found.unless_warned(written.map(drop))
        })
    }
}

impl AgentWorkspace {
    /// `callers` are the processes whose changes are meant.
    pub fn find(cwd: &Path, callers: &[u32]) -> Option<Self> {
        cover_if_new_worktree(cwd);
        let location = directories(cwd).find_map(|dir| Location::find(&dir).ok())?;
        let workspace = Workspace::with(Client::open(location).ok()?, absolute(cwd).ok()?);
        let lapse = lapse(&workspace, callers);
        let patience = (lapse != Some(NotRecording::Unmounted)).then_some(DAEMON_PATIENCE);
        workspace.client.patience.set(patience);
        Some(Self { workspace, lapse })
    }

    pub fn place(&self) -> &Path {
        self.workspace.place()
    }

    /// What the user should be told, once in each conversation, if nothing records the agent.
    pub fn warning(&self, conversation: &str) -> Option<String> {
        let is_news = |&lapse: &_| is_news(&self.workspace, conversation, lapse);
        let (cause, cure) = explain_lapse(&self.workspace, self.lapse.filter(is_news)?);
        let cause = cause.replace("this process", "the agent");
        let saved = if self.saves_nothing() {
            ""
        } else {
            " Only the files that a tool call names are saved."
        };
        Some(format!(
            "RewindFS is not recording: {cause}.{saved} To fix that, quit the agent, {cure}, and start it again."
        ))
    }

    /// The store cannot be reached: its daemon has died, or it is that of a system service which is stopped.
    fn saves_nothing(&self) -> bool {
        let store = &self.workspace.location().layout.dir;
        match self.lapse {
            Some(NotRecording::DeadMount) => true,
            Some(NotRecording::Unmounted) => !sys::may_write(store),
            _ => false,
        }
    }

    /// The user who has been warned that nothing is saved need not hear it at each call.
    fn unless_warned<T: Default>(&self, result: Result<T>) -> Result<T> {
        result.or_else(|err| self.saves_nothing().then(T::default).ok_or(err))
    }

    /// Opens a step for the call, and saves what it may destroy where nothing captures it. Returns what went wrong on the way.
    /// A retry finds the step open, and takes all that a script names to be at risk.
    pub fn begin_tool_call(
        &self,
        call: AgentCall<'_>,
        budget: &Budget,
        is_retry: bool,
    ) -> Result<Vec<String>> {
        let (Workspace { client, dir, .. }, tool) = (&self.workspace, call.2);
        let (siblings, own) = (Siblings::of(&client.workspace), announced(call, dir));
        let begun = client.call(Request::Agent(
            match siblings.errand(client, &own, &Vec::from_iter(started_in())) {
                Some(errand) => AgentNews::BeginErrand(own.clone(), errand),
                None => AgentNews::BeginCall(own.clone()),
            },
        ));
        let is_new = begun.map(|reply| is_retry || matches!(reply, Reply::IsNew(true)));
        if !self.unless_warned(is_new)? {
            return Ok(Vec::new());
        }
        let settings = self.workspace.settings()?;
        let risk = risk::assess(tool, dir, &settings, budget, !is_retry);
        let inside = if self.lapse.is_some() {
            Inside::AtRisk
        } else {
            Inside::Captured
        };
        let mark = |client: &Client, what: Vec<String>, paths: Vec<RelPath>| {
            let (is_needed, call) = (!what.is_empty() || !paths.is_empty(), announced(call, dir));
            let mark = || client.call(Request::NotSaved { call, what, paths });
            is_needed.then(mark).transpose()
        };
        let cut = risk
            .is_cut
            .then(|| not_saved("the call is too large or too involved for the hook to follow"));
        let what = risk.irreversible.into_iter().chain(cut).collect();
        mark(client, what, on_other_mounts(client, &risk.paths)?)?;
        // The agent has wandered here from the workspace that has its prompt.
        if let Some(origin) = started_in().find_map(|dir| Location::find(&dir).ok())
            && origin.layout.dir != client.workspace.layout.dir
            && let Ok(origin) = Client::open(origin)
        {
            origin.patience.set(Some(DAEMON_PATIENCE));
            mark(&origin, Vec::new(), on_other_mounts(&origin, &risk.paths)?)?;
        }
        let until = Some((&*tool.id, budget.end()));
        let left_out = client.save_outside(until, &risk.paths, inside, &settings)?;
        let more = left_out.len().saturating_sub(MOST_MARKS);
        let marks = left_out
            .iter()
            .take(MOST_MARKS)
            .map(|(path, why)| format!("{} was not saved in full: {why}", escape(path)))
            .chain((more > 0).then(|| format!("{more} more paths were not saved")));
        mark(client, marks.collect(), Vec::new())?;
        siblings.visit(client, (tool, dir), &own);
        Ok(risk.warnings)
    }

    /// Without a daemon, no call stays open after the hook that began it.
    fn end(&self, request: Request) -> Result<()> {
        let client = &self.workspace.client;
        if !client.is_served() {
            return Ok(());
        }
        client.call(request).map(drop)
    }

    pub fn end_tool_call(&self, conversation: &str, id: &str, outcome: CallOutcome) -> Result<()> {
        Siblings::of(self.workspace.location()).leave(conversation, Some(id));
        let id = id.into();
        self.end(Request::Agent(AgentNews::EndCall { id, outcome }))
    }

    pub fn tell_of_task(&self, conversation: &str, news: TaskNews) -> Result<()> {
        let conversation = conversation.into();
        let told =
            (self.workspace.client).call(Request::Agent(AgentNews::Task { conversation, news }));
        self.unless_warned(told.map(drop))
    }

    pub fn end_turn(&self, conversation: &str) -> Result<()> {
        Siblings::of(self.workspace.location()).leave(conversation, None);
        self.end(Request::Agent(AgentNews::EndTurn {
            conversation: conversation.into(),
        }))
    }

    /// Notes a new prompt. Returns where the conversation's last one was, if something has been taken back since.
    pub fn begin_prompt(&self, conversation: &str, prompt: &str) -> Result<Option<Seq>> {
        Siblings::of(self.workspace.location()).leave(conversation, None);
        let request = Request::Prompt {
            conversation: conversation.into(),
            prompt: prompt.into(),
        };
        Ok(match self.workspace.client.call(request)? {
            Reply::RewoundSince(since) => since,
            _ => None,
        })
    }

    /// Notes where the prompt that has just begun lies in its conversation, for a retry or a fork.
    pub fn mark_turn(&self, agent: Product, conversation: &str, place: &TurnPlace) -> Result<()> {
        let (variable, cwd) = (
            agent.name().to_uppercase() + "_PROJECT_DIR",
            &self.workspace.dir,
        );
        let started_in = std::env::var_os(variable).and_then(|dir| absolute(dir.as_ref()).ok());
        let transcript = place.transcript.as_ref().map(|path| cwd.join(path));
        let (offset, tail) = transcript.as_deref().map(end_of).unwrap_or_default();
        let turn = Turn {
            agent: agent.name().into(),
            conversation: conversation.into(),
            id: place.id.clone(),
            directory: RelPath::from_root(started_in.as_ref().unwrap_or(cwd)).unwrap_or_default(),
            transcript: transcript.and_then(|path| RelPath::from_root(&path)),
            offset,
            tail,
            ..Turn::default()
        };
        let request = Request::Conversation(Conversation::Turn(turn));
        self.workspace.client.call(request).map(drop)
    }

    /// The paths that have been taken back, as far as they concern the agent's conversation.
    pub fn taken_back(&self, since: Seq) -> Result<BTreeSet<PathName>> {
        let workspace = &self.workspace;
        let session = own_session(workspace)?;
        let history = workspace.client.history()?;
        let mut paths = BTreeSet::new();
        let repository = workspace.repository(&history, &[])?.now;
        let is_no_news = |step: &Step| {
            matches!(
                step.kind,
                StepKind::Command | StepKind::Merge | StepKind::RemoveFork
            ) || (session.is_some() && step.session_id().map(Into::into) == session)
        };
        for span in history.steps().since(since) {
            let (span, everything) = (span?, Selection::default());
            if is_no_news(&span.step) {
                continue;
            }
            let reach = history.steps().reach_in(&span, &everything)?;
            // A hook has little time, and the agent is told of only the first few.
            let (some, _) = changes::sample(&history, reach, 1000)?;
            let saved_outside = Notes::of(&history, &span, &everything)?.outside;
            for path in leaves(&some).flat_map(PathChange::paths) {
                let concerns = match history.steps().sessions_at(path, span.first)? {
                    sessions if session.is_none() || sessions.is_empty() => {
                        path.within(&repository)
                    }
                    sessions => sessions.iter().any(|id| Some((*id).into()) == session),
                };
                if concerns {
                    let path = PathName::from(path);
                    paths.insert(path.git_dir().unwrap_or(path));
                }
            }
            if !saved_outside.is_empty() {
                let own = session.map(|name| history.steps().of(name.0).unwrap_or_default());
                let saved = own
                    .map(|spans| of_steps(&history, &spans, false))
                    .transpose()?;
                let is_own = |path: &&RelPath| saved.iter().all(|saved| saved.covers(path));
                paths.extend(saved_outside.iter().filter(is_own).map(PathName::outside));
            }
        }
        Ok(paths)
    }
}

/// The session of the agent that this process belongs to.
pub fn own_session(workspace: &Workspace) -> Result<Option<WorkName>> {
    Ok(match workspace.client.call(Request::OwnSession)? {
        Reply::Session(id) => id.map(Into::into),
        _ => None,
    })
}
