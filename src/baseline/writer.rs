//! Decides when the baseline moves on, and how far.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::time::{Duration, Instant};

use parking_lot::{Mutex, MutexGuard};
use serde::{Deserialize, Serialize};

use super::changed::ChangedPaths;
use super::error::BaselineError;
use super::input::BaselineInput;
use super::pace::{Pace, Urgency};
use super::pass::Pass;
use super::recheck::recheck_all;
use crate::error::Result;
use crate::policy::Action;
use crate::recorder::Recorder;
use crate::store::baseline::{ItemEdit, Omitted, Position, Table, Total};
use crate::store::{Gap, Seq, Store};
use crate::sys::lock_order::{Rank, Ranked, RankedGuard};
use crate::sys::{self, RelPath, Timestamp};

/// A snapshot of history keeps the index's log from being folded in, so filling takes a new one this often.
const SLICE: Duration = Duration::from_secs(2);
/// Changes are followed after a lull this long...
const LULL: Duration = Duration::from_secs(3);
/// ...but no later than this.
const MOST_DELAY: Duration = Duration::from_secs(8);
const AFTER_FAILURE: Duration = Duration::from_secs(30);
const LEFT_OUT_LISTED: u32 = 10;

/// How far to bring the baseline.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Serialize, Deserialize)]
pub enum CatchUp {
    /// Until the blind spots that history knows of have been rechecked. With nothing mounted, that takes a scan.
    Rechecked,
    /// The same after a scan, if changes can go unseen at the moment.
    RecheckedIfBlind,
    /// The same after a scan in any case.
    Rescanned,
    /// Until it has followed every change so far.
    Followed,
    /// Until it has every file.
    Complete,
}

#[derive(Debug, Default, Clone, Serialize, Deserialize)]
pub struct BaselineState {
    pub is_on: bool,
    pub is_complete: bool,
    pub copied: Total,
    pub left_out: Total,
    pub largest_left_out: Vec<(RelPath, u64, Omitted)>,
    pub trouble: Option<String>,
}

pub struct BaselineWriter {
    input: BaselineInput,
    is_mounted: bool,
    is_on: AtomicBool,
    /// Room or permissions may have changed, so what is left out deserves another try.
    retries: AtomicBool,
    /// The position that the items have reached, and whether none is due there.
    reached: AtomicU64,
    is_filled: AtomicBool,
    /// Held by whoever works on the baseline.
    turn: Ranked<Mutex<()>>,
    urgency: Urgency,
    trouble: Mutex<Option<String>>,
}

/// While this lives, the baseline stays as it is.
pub type Turn<'a> = RankedGuard<MutexGuard<'a, ()>>;

impl BaselineWriter {
    /// Without `has_tree`, the workspace has been deleted.
    pub fn new(recorder: Arc<Recorder>, has_tree: bool, is_mounted: bool, is_on: bool) -> Self {
        Self {
            input: BaselineInput { recorder, has_tree },
            is_mounted,
            is_on: is_on.into(),
            retries: is_mounted.into(),
            reached: 0.into(),
            is_filled: false.into(),
            turn: Ranked::new(Rank::BaselineTurn, Mutex::default()),
            urgency: Urgency::default(),
            trouble: Mutex::default(),
        }
    }

    fn store(&self) -> &Store {
        self.input.store()
    }

    pub fn is_on(&self) -> bool {
        self.is_on.load(SeqCst)
    }

    /// Whether nothing was due when it last looked.
    fn is_filled(&self) -> bool {
        self.is_filled.load(SeqCst)
    }

    /// Call when the settings or the room in the store have changed.
    pub fn configure(&self, is_on: bool) {
        self.is_on.store(is_on, SeqCst);
        self.retries.store(true, SeqCst);
        self.store().wake_baseline();
    }

    /// The caller has the turn. Without a goal, it fills for one slice of time.
    fn advance(&self, goal: Option<CatchUp>, pace: &mut Pace<'_>) -> Result<()> {
        let (input, store) = (&self.input, self.store());
        let position = store.with_baseline(Table::position)?;
        let (mut history, since) = (input.history()?, position.as_ref().map(|it| it.at));
        // Records that the items had yet to follow may have been dropped.
        if since.is_some_and(|since| since.seq < history.base.start.seq) {
            input.recheck(vec![RelPath::root()], None)?;
            history = input.history()?;
        }
        let at = history.last_instant()?;
        let mut changed = ChangedPaths::default();
        if let Some(since) = since {
            let new = recheck_all(input, &mut history, since, at, pace)?;
            changed = ChangedPaths::between(store, &history, since.seq, at.seq)?;
            new.into_iter().for_each(|path| changed.add_new(path));
        }
        let mut pass = Pass::new(input, history, at, pace);
        let followed = self.follow(&mut pass, position, &changed, goal);
        // What has been copied is kept, even if the time is up.
        pass.commit().and(followed)?;
        if store.with_baseline(|table| table.due(1))?.is_empty() {
            self.is_filled.store(true, SeqCst);
            store.tidy_baseline()
        } else {
            store.wake_baseline();
            Ok(())
        }
    }

    /// Brings the items from `position` to the instant of the pass.
    fn follow(
        &self,
        pass: &mut Pass<'_, '_>,
        position: Option<Position>,
        changed: &ChangedPaths,
        goal: Option<CatchUp>,
    ) -> Result<()> {
        let (store, at) = (self.store(), pass.at);
        let patterns = [Action::Skip, Action::Keep, Action::Regenerable]
            .map(|action| pass.rules.patterns(action));
        // What may be copied depends on who reads the copy.
        let reader = store.owner.as_ref().map(|owner| format!("{owner:?}"));
        let rules = format!("{patterns:?}{}", reader.unwrap_or_default());
        let has_new_rules = position.as_ref().is_some_and(|it| it.rules != rules);
        if position.is_none() {
            pass.begin()?;
        }
        pass.refresh(changed)?;
        pass.commit()?;
        if self.retries.swap(false, SeqCst) || has_new_rules {
            store.with_baseline(|table| table.make_due(has_new_rules))?;
        }
        self.input
            .recheck(std::mem::take(&mut pass.suspects), None)?;
        let has_moved = position.is_none_or(|position| position.at.seq != at.seq);
        if has_moved || has_new_rules {
            pass.push(ItemEdit::Reach(Position { at, rules }))?;
            pass.commit()?;
        }
        self.is_filled.store(false, SeqCst);
        self.reached.store(at.seq.0, SeqCst);
        match goal {
            None | Some(CatchUp::Complete) => pass.fill(Instant::now() + SLICE),
            Some(_) => Ok(()),
        }
    }

    /// Follows history for as long as the process lives.
    pub fn run(&self) {
        sys::thread::lower_priority();
        loop {
            let Some(turn) = Some(self.turn.lock()).filter(|_| !self.urgency.has_ended()) else {
                return;
            };
            let followed = if self.is_on() {
                self.advance(None, &mut Pace::in_background(&self.urgency))
            } else {
                self.switch_off()
            };
            MutexGuard::unlock_fair(turn.inner);
            let trouble = followed
                .err()
                .filter(|_| !self.urgency.has_ended())
                .map(|err| err.to_string());
            trouble
                .iter()
                .for_each(|err| tracing::error!(err, "cannot keep the baseline"));
            self.trouble.lock().clone_from(&trouble);
            if trouble.is_some() {
                std::thread::sleep(AFTER_FAILURE);
            } else if self.is_filled.load(SeqCst) || !self.is_on() {
                sys::thread::trim_heap();
                _ = self.store().baseline_wakes().recv();
                self.wait_for_lull();
            }
        }
    }

    /// Deletes the baseline. It is made again once the result is dropped.
    pub fn start_over(&self) -> Result<Turn<'_>> {
        let _hurry = self.urgency.hurry();
        let turn = self.turn.lock();
        self.store().wake_baseline();
        self.switch_off().map(|()| turn)
    }

    fn switch_off(&self) -> Result<()> {
        self.reached.store(0, SeqCst);
        self.is_filled.store(false, SeqCst);
        if self.store().has_baseline() {
            self.store().drop_baseline()
        } else {
            Ok(())
        }
    }

    fn wait_for_lull(&self) {
        let (began, mut seen, mut quiet_since) = (Instant::now(), Seq::END, Instant::now());
        while began.elapsed() < MOST_DELAY
            && quiet_since.elapsed() < LULL
            && !self.retries.load(SeqCst)
        {
            let last = self.store().last_change();
            if std::mem::replace(&mut seen, last) != last {
                quiet_since = Instant::now();
            }
            std::thread::sleep(LULL / 6);
        }
        _ = self.store().baseline_wakes().try_recv();
    }

    fn has_reached(&self, seq: Seq) -> bool {
        self.reached.load(SeqCst) >= seq.0
    }

    fn is_complete_at(&self, seq: Seq) -> bool {
        self.has_reached(seq) && self.is_filled() && !self.retries.load(SeqCst)
    }

    /// Does the work in this thread, at full speed. It gives up after `patience`.
    pub fn catch_up(&self, goal: CatchUp, patience: Option<Duration>) -> Result<Turn<'_>> {
        if !self.is_on() {
            return Err(BaselineError::SwitchedOff.into());
        }
        let store = self.store();
        let deadline = patience.map(|patience| Instant::now() + patience);
        let _hurry = self.urgency.hurry();
        let turn = match deadline {
            Some(deadline) => self
                .turn
                .lock_until(deadline)
                .ok_or(BaselineError::OutOfTime)?,
            None => self.turn.lock(),
        };
        let is_blind = !self.is_mounted || self.input.recorder.coverage.gaps.is_exposed();
        let scans = match goal {
            CatchUp::Rechecked => !self.is_mounted,
            CatchUp::RecheckedIfBlind => is_blind,
            CatchUp::Rescanned => true,
            CatchUp::Followed | CatchUp::Complete => false,
        };
        if scans {
            let open = self
                .input
                .history()?
                .gaps
                .iter()
                .next_back()
                .copied()
                .filter(|gap| gap.to == Timestamp::MAX);
            let to = Timestamp::now();
            self.input
                .recheck(vec![RelPath::root()], open.map(|gap| Gap { to, ..gap }))?;
        }
        let (last, mut pace) = (store.last_change(), Pace::until(deadline));
        match goal {
            CatchUp::Complete => {
                while !self.is_complete_at(last) {
                    self.advance(Some(CatchUp::Complete), &mut pace)?;
                }
            }
            CatchUp::Followed if store.has_baseline() && !self.has_reached(last) => {
                self.advance(Some(goal), &mut pace)?
            }
            _ if store.has_baseline() && !self.has_reached(store.last_recheck()) => {
                self.advance(Some(goal), &mut pace)?
            }
            _ => {}
        }
        Ok(turn)
    }

    /// Whether `catch_up` has anything to do. That takes no lock.
    pub fn needs(&self, goal: CatchUp) -> bool {
        let store = self.store();
        self.is_on()
            && match goal {
                CatchUp::Complete => self.is_mounted && !self.is_complete_at(store.last_change()),
                // A disk that is only unplugged should not pass for deleted because somebody looked at the log.
                CatchUp::Rechecked if !self.input.has_tree => false,
                CatchUp::Rechecked if self.is_mounted => {
                    store.has_baseline() && !self.has_reached(store.last_recheck())
                }
                _ => store.has_baseline(),
            }
    }

    /// Stops the background work, and copies the last changes. Call it once capture has ended.
    pub fn finish(&self, patience: Duration) {
        self.urgency.end();
        if self.is_on() && self.input.has_tree && (self.is_mounted || self.store().has_baseline()) {
            _ = self
                .catch_up(CatchUp::Complete, Some(patience))
                .map(drop)
                .inspect_err(|err| tracing::warn!(%err, "the baseline is behind"));
        }
    }

    /// `is_current` says whether it has just caught up.
    pub fn state(&self, is_current: bool) -> BaselineState {
        let mut state = BaselineState {
            is_on: self.is_on(),
            trouble: self.trouble.lock().clone(),
            ..BaselineState::default()
        };
        let mut read = || {
            if let Some(table) = Table::snapshot(&self.store().layout)?.filter(|_| state.is_on) {
                ([state.copied, state.left_out], state.largest_left_out) =
                    (table.totals()?, table.left_out(LEFT_OUT_LISTED)?);
                state.is_complete = is_current && table.due(1)?.is_empty();
            }
            Ok::<_, crate::error::Error>(())
        };
        let failure = read().err().map(|err| err.to_string());
        BaselineState {
            trouble: failure.or(state.trouble),
            ..state
        }
    }
}
