//! The guarded runs that still have a process. A run's guard outlives its launcher, for as long as
//! anything that it started does.

use std::sync::Arc;

use parking_lot::Mutex;

use crate::policy::guard::Agent;
use crate::sys::clock::seconds_up;
use crate::sys::process::{self, ProcessId, RunTag};

struct LiveRun {
    mark: RunTag,
    agent: Arc<Agent>,
    /// A process of the run. No other is looked for while it lives.
    member: Option<ProcessId>,
}

#[derive(Default)]
struct Runs {
    live: Vec<LiveRun>,
    /// In `seconds_up`.
    checked_at: Option<u32>,
}

#[derive(Default)]
pub struct LiveRuns(Mutex<Runs>);

impl Runs {
    fn drop_ended(&mut self) {
        for run in &mut self.live {
            run.member = run.member.filter(|id| id.living().is_some());
        }
        if self.live.iter().all(|run| run.member.is_some()) {
            return;
        }
        // Twice, since a process that forks and ends can slip through one pass.
        for pid in process::all().chain(process::all()) {
            let Some(mark) = RunTag::of(pid) else {
                continue;
            };
            let is_it = |run: &&mut LiveRun| run.mark == mark && run.member.is_none();
            if let Some(run) = self.live.iter_mut().find(is_it) {
                run.member = process::stat(pid)
                    .filter(|stat| stat.state != 'Z')
                    .map(|stat| stat.id);
            }
        }
        self.live.retain(|run| run.member.is_some());
    }
}

impl LiveRuns {
    /// Without `launcher`, the run may be long over.
    pub fn add(&self, mark: RunTag, agent: &Arc<Agent>, launcher: Option<ProcessId>) {
        if agent.is_guarded() {
            self.0.lock().live.push(LiveRun {
                mark,
                agent: agent.clone(),
                member: launcher,
            });
        }
    }

    /// Whether this holds for the agent of some run. One that has ended counts for up to a second more.
    pub fn any(&self, holds: impl Fn(&Agent) -> bool) -> bool {
        let mut runs = self.0.lock();
        if !runs.live.is_empty() && runs.checked_at != Some(seconds_up()) {
            runs.drop_ended();
            runs.checked_at = Some(seconds_up());
        }
        runs.live.iter().any(|run| holds(&run.agent))
    }
}
