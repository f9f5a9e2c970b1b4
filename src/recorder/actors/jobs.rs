//! Ties a process to the tool call that started it, for as long as it runs and however it detaches.
//!
//! While an agent has a shell call open, its process wears a `JobTag`, which all that it starts
//! inherits. The tag's serial number stands for the calls that were open then, and is known only in
//! memory. Its family stands for the prompt, and is in history, so it outlives the worker.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use super::calls::Call;
use super::lineage::{Lineage, Process, ProcessRole, TICK};
use crate::policy::guard::Agent;
use crate::store::{Cause, Caused, Event, Store};
use crate::sys::process::{self, JobTag, ProcessId};

/// The calls of this many tags are remembered.
const REMEMBERED: usize = 2048;

/// What one process of an agent has started for one prompt.
pub struct Family {
    pub cause: Cause,
    pub agent: Arc<Agent>,
    host: u32,
    /// None of its processes started earlier, in the ticks of start times.
    since: u64,
}

/// What is known of a process that a tool call has started.
pub struct Job<'a> {
    pub family: &'a Family,
    /// It is of one of these. There are none if they have been forgotten.
    pub calls: &'a [Arc<Call>],
    /// The process, and its ancestors up to the one that the call started or left behind.
    pub processes: &'a [Arc<Process>],
}

#[derive(Default)]
pub struct Jobs {
    families: HashMap<u64, Family>,
    latest: HashMap<(ProcessId, Cause), JobTag>,
    calls: HashMap<JobTag, Vec<Arc<Call>>>,
    oldest_first: VecDeque<JobTag>,
}

impl Jobs {
    /// Takes in an entry that has been written.
    pub fn learn(&mut self, event: &Event) {
        if let Event::Origin { of, cause } = event
            && let Caused::Jobs {
                family,
                actor,
                host,
                since,
            } = of
        {
            let known = Family {
                cause: *cause,
                agent: Arc::new(Agent::new(actor, None)),
                host: *host,
                since: *since,
            };
            self.families.insert(*family, known);
        }
    }

    fn begin_family(&mut self, store: &Store, tag: JobTag, call: &Call) {
        let of = Caused::Jobs {
            family: tag.family(),
            actor: call.agent.name.clone(),
            host: call.host.pid,
            since: (call.began / TICK) as u64,
        };
        let cause = call.cause;
        let event = Event::Origin { of, cause };
        self.learn(&event);
        // Without it, only a later worker would not know these jobs.
        _ = store.note(&[event]);
    }

    fn next_tag(&mut self, store: &Store, call: &Call) -> JobTag {
        let key = (call.host, call.cause);
        let known = self.latest.get(&key).and_then(|tag| tag.next());
        let tag = known.unwrap_or_else(JobTag::of_new_family);
        if known.is_none() {
            self.begin_family(store, tag, call);
        }
        if self.latest.len() >= REMEMBERED {
            self.latest.clear();
        }
        self.latest.insert(key, tag);
        tag
    }

    /// Has what `host` starts from now on count for one of its `open` calls, which are oldest first.
    pub fn tag(&mut self, store: &Store, host: ProcessId, open: Vec<Arc<Call>>) {
        let shell = open.iter().rfind(|call| call.is_shell());
        let tag = shell.map(|call| self.next_tag(store, call));
        // If this is not allowed, its calls are still known by ancestry while they last.
        _ = JobTag::put_on(host.pid, tag);
        if let Some(tag) = tag {
            self.remember(tag, open);
        }
    }

    /// Learns the tag that another daemon has just put on the host of `call`.
    pub fn share(&mut self, store: &Store, call: Arc<Call>) {
        let Some(tag) = process::tags(call.host.pid).1.filter(|_| call.is_shell()) else {
            return;
        };
        if !self.families.contains_key(&tag.family()) {
            self.begin_family(store, tag, &call);
        }
        self.remember(tag, vec![call]);
    }

    fn remember(&mut self, tag: JobTag, open: Vec<Arc<Call>>) {
        self.calls.insert(tag, open);
        self.oldest_first.push_back(tag);
        if self.oldest_first.len() > REMEMBERED {
            self.calls.remove(&self.oldest_first[0]);
            self.oldest_first.pop_front();
        }
    }

    /// Their commands may spell out what has been purged.
    pub fn forget_calls(&mut self) {
        self.calls.clear();
    }

    /// `has_hooks` knows the agents that announce calls of their own.
    pub fn of<'a>(
        &'a self,
        lineage: &'a Lineage,
        has_hooks: impl Fn(ProcessId) -> bool,
    ) -> Option<Job<'a>> {
        let tag = lineage.job?;
        let family = self.families.get(&tag.family())?;
        let is_older =
            |it: &Arc<Process>| it.stat.id.pid == family.host || it.stat.id.started < family.since;
        let count = lineage.chain.iter().position(is_older);
        let processes = &lineage.chain[..count.unwrap_or(lineage.chain.len())];
        let first = processes.last()?;
        // These go on to do what others tell them, so their start says nothing of their later work.
        let serves_others = (first.reads_commands && first.stat.parent == family.host)
            || (processes.iter()).any(|it| it.is_used_by_hand() || has_hooks(it.stat.id));
        (!serves_others).then(|| Job {
            family,
            calls: self.calls.get(&tag).map_or(&[], Vec::as_slice),
            processes,
        })
    }
}

/// Whether a hook's parent can be an agent. It is not if the hook was typed, or has been orphaned.
pub fn may_be_tagged(host: &Process) -> bool {
    let adopts = host.stat.id.pid == 1 || host.stat.name == "systemd";
    matches!(host.role, ProcessRole::Agent(_)) || !(adopts || host.is_used_by_hand())
}
