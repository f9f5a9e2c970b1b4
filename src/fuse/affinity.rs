//! Decides when to serve a lone caller on the caller's own core.
//!
//! Most of a round trip can be the time it takes to wake the caller's core. That goes away if the two
//! share a core, but the kernel wakes the caller on an idle one. It counts a core as idle if only a
//! `SCHED_IDLE` thread runs there, so the pool keeps one such thread, the *follower*, to pin there.
//!
//! Invariant: the follower starves beside any other thread, so it is relieved at the first look that
//! finds it has served nobody, or finds a second caller or a crowded machine.

use std::sync::atomic::{AtomicU32, Ordering::Relaxed};

use crate::sys::process;

/// With this many requests between two looks, a caller does little else.
const MANY_REQUESTS: u64 = 3;
/// After a second caller has turned up, this many looks pass before one is followed again.
const WARY_LOOKS: u32 = 4;

const NOBODY: u32 = 0;
const SEVERAL: u32 = u32::MAX;

/// The thread that has made all requests since the last look.
#[derive(Default)]
pub struct Callers(AtomicU32);

impl Callers {
    /// `caller` is 0 for the kernel's own requests.
    pub fn note(&self, caller: u32) {
        let known = self.0.load(Relaxed);
        if caller != NOBODY && known != caller {
            self.0
                .store(if known == NOBODY { caller } else { SEVERAL }, Relaxed);
        }
    }
}

/// What the watchdog finds, at short intervals.
#[derive(Debug, Default, Clone, Copy)]
pub struct Look {
    /// How many were served since the last look.
    pub requests: u64,
    pub is_following: bool,
    pub is_crowded: bool,
}

#[derive(Default)]
pub struct CoreAffinity {
    /// For how many more looks nobody is followed.
    wary: u32,
}

impl CoreAffinity {
    /// Returns the core to serve on.
    pub fn look(&mut self, callers: &Callers, look: Look) -> Option<usize> {
        let caller = callers.0.swap(NOBODY, Relaxed);
        self.wary = if caller == SEVERAL || look.is_crowded {
            WARY_LOOKS
        } else {
            self.wary.saturating_sub(1)
        };
        let is_busy = look.requests >= if look.is_following { 1 } else { MANY_REQUESTS };
        (self.wary == 0 && is_busy && caller != NOBODY)
            .then(|| Some(process::stat(caller)?.core))
            .flatten()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Whether this thread is followed after each look.
    fn followed(looks: &[(&[u32], Look)]) -> Vec<bool> {
        let (mut affinity, callers) = (CoreAffinity::default(), Callers::default());
        let mut is_following = false;
        let after = |(threads, look): &(&[u32], Look)| {
            let own = crate::sys::cores::thread_id();
            threads.iter().for_each(|thread| callers.note(own + thread));
            is_following = affinity
                .look(
                    &callers,
                    Look {
                        is_following,
                        ..*look
                    },
                )
                .is_some();
            is_following
        };
        looks.iter().map(after).collect()
    }

    fn served(requests: u64) -> Look {
        Look {
            requests,
            ..Look::default()
        }
    }

    #[test]
    fn a_standstill_a_crowd_and_a_second_caller_each_end_the_following() {
        for second in [
            (&[][..], served(0)),
            (
                &[0],
                Look {
                    is_crowded: true,
                    ..served(9)
                },
            ),
            (&[0, 1], served(9)),
        ] {
            assert_eq!(followed(&[(&[0], served(9)), second]), [true, false]);
        }
    }

    #[test]
    fn it_takes_many_requests_to_begin_following_and_one_to_go_on() {
        let (one, many) = ((&[0][..], served(1)), (&[0][..], served(9)));
        assert_eq!(followed(&[one, many, one]), [false, true, true]);
    }
}
