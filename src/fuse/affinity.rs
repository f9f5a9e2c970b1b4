//! Serves a lone caller on the caller's own core.
//!
//! Most of a round trip can be the time it takes to wake the caller's core. That goes away if the two
//! share a core, but the kernel wakes the caller on an idle one. It counts a core as idle if only a
//! `SCHED_IDLE` thread runs there, so the serving thread becomes one, and is pinned to the caller's.
//!
//! Invariant: such a thread starves beside any other, so it is set free at the first look that
//! finds it stalled, or finds a second caller.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Instant;

use parking_lot::Mutex;

use super::trial::StrategyTrial;
use crate::sys::cores::{self, ThreadDefaults};
use crate::sys::process;

/// A caller is worth following if it made this many requests between two looks.
const LEAST_REQUESTS: u64 = 3;
/// After a second caller has turned up, this many looks pass before one is followed again.
const WARY_LOOKS: u32 = 4;

const NOBODY: u64 = 0;
const SEVERAL: u64 = u64::MAX;

pub struct CoreAffinity {
    /// `None` if a thread could not get its priority back.
    usual: Option<ThreadDefaults>,
    /// The thread ids of the caller and of the server, in all requests since the last look.
    pair: AtomicU64,
    is_on: AtomicBool,
    state: Mutex<AffinityState>,
}

#[derive(Default)]
struct AffinityState {
    /// The thread that is pinned, and its core.
    pinned: Option<(u32, usize)>,
    wary: u32,
    trial: StrategyTrial,
    /// When the lap began, unless something other than the trial has decided how it is run.
    lap_began: Option<Instant>,
}

impl CoreAffinity {
    pub fn new() -> Self {
        Self {
            usual: ThreadDefaults::of_this_thread(),
            pair: NOBODY.into(),
            is_on: false.into(),
            state: Mutex::default(),
        }
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(Relaxed)
    }

    /// The current thread is serving `caller`, which is 0 for the kernel's own requests.
    pub fn note(&self, caller: u32) {
        let (pair, known) = (
            u64::from(caller) << 32 | u64::from(cores::thread_id()),
            self.pair.load(Relaxed),
        );
        if caller != 0 && known != pair {
            self.pair
                .store(if known == NOBODY { pair } else { SEVERAL }, Relaxed);
        }
    }

    /// Call at short intervals, with the number of requests since the last call.
    pub fn look(&self, requests: u64, is_crowded: bool) {
        let (Some(usual), pair) = (&self.usual, self.pair.swap(NOBODY, Relaxed)) else {
            return;
        };
        let mut state = self.state.lock();
        state.wary = if pair == SEVERAL || is_crowded {
            WARY_LOOKS
        } else {
            state.wary.saturating_sub(1)
        };
        let is_busy = requests
            >= if state.pinned.is_some() {
                1
            } else {
                LEAST_REQUESTS
            };
        let may_follow = state.wary == 0 && pair != NOBODY && is_busy;
        let began = std::mem::replace(&mut state.lap_began, may_follow.then(Instant::now));
        let pace = began
            .filter(|_| may_follow)
            .map(|began| requests as f64 / began.elapsed().as_secs_f64());
        let wanted = (state.trial.lap(pace) && may_follow)
            .then(|| process::stat((pair >> 32) as u32))
            .flatten()
            .map(|caller| (pair as u32, caller.core));
        self.pin(usual, &mut state, wanted);
    }

    pub fn end(&self) {
        if let Some(usual) = self.usual.as_ref().filter(|_| self.is_on()) {
            // Starving with the lock held would stop the very thread that ends starvation.
            usual.restore(cores::thread_id());
            let mut state = self.state.lock();
            state.lap_began = None;
            self.pin(usual, &mut state, None);
        }
    }

    fn pin(&self, usual: &ThreadDefaults, state: &mut AffinityState, wanted: Option<(u32, usize)>) {
        if state.pinned == wanted {
            return;
        }
        if let Some((thread, _)) = state
            .pinned
            .filter(|(thread, _)| Some(*thread) != wanted.map(|(next, _)| next))
        {
            usual.restore(thread);
        }
        wanted.inspect(|&(thread, core)| usual.idle_on(thread, core));
        state.pinned = wanted;
        self.is_on.store(wanted.is_some(), Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc::channel;

    use super::*;

    /// The scheduling policy of a thread, and the cores that it may use.
    fn standing(thread: u32) -> (String, nix::sched::CpuSet) {
        let stat = std::fs::read_to_string(format!("/proc/self/task/{thread}/stat")).unwrap();
        let policy = stat
            .rsplit(") ")
            .next()
            .unwrap()
            .split(' ')
            .nth(41 - 3)
            .unwrap();
        (
            policy.into(),
            nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(thread as i32)).unwrap(),
        )
    }

    #[test]
    fn the_serving_thread_is_set_free_by_a_stall_a_crowd_and_a_second_caller() {
        let (affinity, own) = (CoreAffinity::new(), cores::thread_id());
        let ((tell, told), (_stay, leave)) = (channel(), channel::<()>());
        std::thread::spawn(move || (tell.send(cores::thread_id()), leave.recv()));
        let server = told.recv().unwrap();
        let usual = standing(server);
        let serve = |pair| affinity.pair.store(pair, Relaxed);
        let lone = u64::from(own) << 32 | u64::from(server);
        for (pair, requests, is_crowded) in
            [(NOBODY, 0, false), (lone, 9, true), (SEVERAL, 9, false)]
        {
            for _ in 0..WARY_LOOKS {
                serve(lone);
                affinity.state.lock().trial = StrategyTrial::default();
                affinity.look(9, false);
            }
            assert_eq!(
                standing(server).0 == libc::SCHED_IDLE.to_string(),
                affinity.usual.is_some()
            );
            serve(pair);
            affinity.look(requests, is_crowded);
            assert_eq!(standing(server), usual);
        }
    }
}
