//! Which session and prompt an agent's process works for.
//!
//! A session is a conversation if hooks name one, else a run, else one process of an agent.

use std::collections::{HashMap, HashSet};
use std::io;

use super::lineage::{Lineage, ProcessRole, shortened};
use crate::store::{Cause, Caused, Counter, Event, PromptId, Seq, SessionId, StepId, Store};
use crate::sys::process::{ProcessId, RunTag};

/// How many changes of conversation are remembered of one process, and of how many processes.
const REMEMBERED: usize = 256;

/// What can stand for a session. As text, it outlives the daemon.
pub enum SessionKey<'a> {
    Conversation(&'a str),
    Run(RunTag),
    Process(ProcessId),
}

const CONVERSATION: &str = "conversation ";

impl SessionKey<'_> {
    fn text(&self) -> String {
        match self {
            Self::Conversation(id) => format!("{CONVERSATION}{}", shortened(id)),
            Self::Run(mark) => format!("run {mark}"),
            Self::Process(ProcessId { pid, started }) => {
                format!("process {pid} {started} {}", crate::sys::boot_id())
            }
        }
    }
}

/// A session's latest prompt, and how far history had got by then.
pub struct LatestPrompt {
    pub id: PromptId,
    pub seq: Seq,
    pub last_step: StepId,
    /// An earlier prompt that the agent has gone back to since, at the end of one of its tasks.
    resumed: Option<PromptId>,
}

#[derive(Default)]
pub struct Sessions {
    by_key: HashMap<String, SessionId>,
    conversations: HashSet<SessionId>,
    prompts: HashMap<SessionId, LatestPrompt>,
    words: HashMap<PromptId, String>,
    /// For each agent's process: when it turned to which conversation, in the ticks of start times.
    turns: HashMap<ProcessId, Vec<(u64, SessionId)>>,
    last_session: SessionId,
    last_prompt: PromptId,
}

impl Sessions {
    /// Takes in an entry that has been written.
    pub fn learn(&mut self, event: Event, seq: Seq, last_step: StepId) {
        self.learn_words(&event);
        match event {
            Event::Session { id, key } => {
                self.conversations
                    .extend(key.starts_with(CONVERSATION).then_some(id));
                self.last_session = self.last_session.max(id);
                self.by_key.insert(key, id);
            }
            Event::Prompt { id, session, .. } => {
                self.last_prompt = self.last_prompt.max(id);
                let latest = LatestPrompt {
                    id,
                    seq,
                    last_step,
                    resumed: None,
                };
                self.prompts.insert(session, latest);
            }
            Event::Origin {
                of: Caused::Turn,
                cause,
            } => {
                let latest = self.prompts.get_mut(&cause.session);
                if let Some(latest) = latest.filter(|latest| latest.seq < seq) {
                    latest.resumed = cause.prompt;
                }
            }
            _ => {}
        }
    }

    /// Keeps the project's other stores from the numbers that history has.
    pub fn claim_numbers(&self, store: &Store) {
        (store.layout).note_number(Counter::Sessions, self.last_session.0);
        (store.layout).note_number(Counter::Prompts, self.last_prompt.0);
    }

    /// Lets steps here belong to another checkout's prompt.
    pub fn take_in(
        &mut self,
        store: &Store,
        (session, prompt): (SessionId, PromptId),
        words: &str,
    ) -> Cause {
        if self.words.insert(prompt, shortened(words)).is_none() {
            (store.layout).note_number(Counter::Sessions, session.0);
        }
        let prompt = Some(prompt);
        Cause { session, prompt }
    }

    pub fn forget_words(&mut self) {
        self.words.clear();
    }

    pub fn learn_words(&mut self, event: &Event) {
        if let Event::Prompt { id, text, .. } = event {
            self.words.insert(*id, text.clone());
        }
    }

    fn record(&mut self, store: &Store, event: Event, last_step: StepId) -> io::Result<()> {
        let at = store.note(std::slice::from_ref(&event))?;
        self.learn(event, at.seq, last_step);
        Ok(())
    }

    pub fn find(&self, key: &SessionKey<'_>) -> Option<SessionId> {
        self.by_key.get(&key.text()).copied()
    }

    /// Has `key` stand for `id`, or with `None` for the session that it stands for, or else a new one.
    pub fn bind(
        &mut self,
        store: &Store,
        key: &SessionKey<'_>,
        id: Option<SessionId>,
    ) -> io::Result<SessionId> {
        let known = self.find(key);
        let next = || SessionId((store.layout).take_number(Counter::Sessions, self.last_session.0));
        let id = id.or(known).unwrap_or_else(next);
        if known != Some(id) {
            let key = key.text();
            self.record(store, Event::Session { id, key }, StepId(0))?;
        }
        Ok(id)
    }

    /// Notes that the process `host`, for which `own` stands, works on a conversation from `now` on.
    pub fn turn_to(
        &mut self,
        store: &Store,
        conversation: &str,
        (host, own): (ProcessId, SessionKey<'_>),
        now: u64,
    ) -> io::Result<SessionId> {
        let key = SessionKey::Conversation(conversation);
        // What an agent did before its first prompt is a part of that conversation.
        let begun = self
            .find(&own)
            .filter(|id| !self.conversations.contains(id));
        let id = match conversation {
            "" => self.bind(store, &own, None)?,
            _ => self.bind(store, &key, self.find(&key).or(begun))?,
        };
        self.bind(store, &own, Some(id))?;
        if self.turns.len() >= REMEMBERED {
            self.turns.retain(|id, _| id.stat().is_some());
        }
        let turns = self.turns.entry(host).or_default();
        if turns.last().is_none_or(|(_, last)| *last != id) {
            turns.drain(..turns.len().saturating_sub(REMEMBERED));
            turns.push((now, id));
        }
        Ok(id)
    }

    /// The conversation that a process was started in. One that is older than all, such as the agent
    /// itself or its MCP server, serves the latest.
    pub fn conversation_of(
        &self,
        lineage: &Lineage,
        is_launcher: impl Fn(ProcessId) -> bool,
    ) -> Option<SessionId> {
        let mut started = 0;
        for process in &lineage.chain {
            if let Some(turns) = self.turns.get(&process.stat.id) {
                let turn = turns.iter().rfind(|(since, _)| *since <= started);
                return turn.or(turns.last()).map(|(_, id)| *id);
            }
            if matches!(process.role, ProcessRole::Agent(_)) || is_launcher(process.stat.id) {
                break;
            }
            started = process.stat.id.started;
        }
        None
    }

    pub fn latest_prompt(&self, session: SessionId) -> Option<&LatestPrompt> {
        self.prompts.get(&session)
    }

    pub fn words_of(&self, prompt: PromptId) -> Option<String> {
        let words = self.words.get(&prompt);
        words.filter(|words| !words.is_empty()).cloned()
    }

    pub fn has_hooks(&self, process: ProcessId) -> bool {
        self.turns.contains_key(&process)
    }

    /// What the agent itself works on, as opposed to its subagents and jobs.
    pub fn current(&self, session: SessionId) -> Cause {
        let prompt = (self.latest_prompt(session)).map(|it| it.resumed.unwrap_or(it.id));
        Cause { session, prompt }
    }

    /// Has the agent work on `cause` until its next prompt, or with `None`, on its latest.
    pub fn go_back_to(
        &mut self,
        store: &Store,
        session: SessionId,
        cause: Option<Cause>,
    ) -> io::Result<()> {
        let latest = self.latest_prompt(session).map(|it| it.id);
        let prompt = cause.and_then(|cause| cause.prompt).or(latest);
        let (of, cause) = (Caused::Turn, Cause { session, prompt });
        if cause == self.current(session) {
            return Ok(());
        }
        self.record(store, Event::Origin { of, cause }, StepId(0))
    }

    pub fn begin_prompt(
        &mut self,
        store: &Store,
        session: SessionId,
        text: &str,
        last_step: StepId,
    ) -> io::Result<()> {
        let id = PromptId((store.layout).take_number(Counter::Prompts, self.last_prompt.0));
        let text = shortened(text);
        self.record(store, Event::Prompt { id, session, text }, last_step)
    }
}
