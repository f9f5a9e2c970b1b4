//! A tree in memory, its store, and random steps.

use std::sync::Arc;
use std::time::Duration;

use super::memory::{MemoryTree, Snapshot};
use crate::history::History;
use crate::rewind::{self, Attempt, Goal, RestoreOutcome, Round, WritableTree};
use crate::store::{
    Author, Event, Instant, Layout, Limits, Policy, Seq, Step, StepId, StepKind, Store,
};
use crate::sys::{Alter, NewNode, RelPath, Timestamp};

const FOREVER: Duration = Duration::from_secs(1 << 28);

pub struct World {
    pub tree: MemoryTree,
    pub store: Arc<Store>,
    pub dice: fastrand::Rng,
    last_step: StepId,
    _dir: tempfile::TempDir,
}

pub fn path(text: &str) -> RelPath {
    RelPath::from_path(text.as_ref()).unwrap()
}

/// Runs `test` in a new world for each seed. The output of a failed test names the seed.
pub fn for_seeds(seeds: usize, test: impl Fn(&mut World)) {
    for seed in 0..crate::fuzz::rounds(seeds) as u64 {
        eprintln!("seed {seed}");
        test(&mut World::new(seed));
    }
}

impl World {
    /// `gc` thins all of its history, and lets nothing expire.
    pub fn new(seed: u64) -> Self {
        let dir = tempfile::tempdir_in("/dev/shm").unwrap();
        let layout = Layout::new(dir.path());
        layout.create().unwrap();
        let limits = Limits {
            quota: 1 << 40,
            floor: 0,
            regenerable_for: FOREVER,
            thin_after: Duration::ZERO,
            retain_for: FOREVER,
            keep_for: FOREVER,
        };
        let policy = Policy {
            limits,
            strict: false,
            is_kept: Arc::new(|_, _| false),
            is_skipped: None,
        };
        let store = Arc::new(Store::open(&layout, None, policy, None).unwrap());
        store.open_session().unwrap();
        let tree = MemoryTree::new(store.clone());
        let dice = fastrand::Rng::with_seed(seed);
        Self {
            tree,
            store,
            dice,
            last_step: StepId(0),
            _dir: dir,
        }
    }

    pub fn history(&self) -> History {
        let now = Timestamp::now();
        self.store.drain().unwrap();
        History::over(&self.store.layout, Box::new(self.tree.clone()), now).unwrap()
    }

    /// This instant, and the tree that a rewind to it must give.
    pub fn mark(&self) -> (Instant, Snapshot) {
        (
            Instant {
                seq: self.store.next_seq().previous(),
                time: Timestamp::now(),
            },
            self.tree.snapshot(),
        )
    }

    pub fn begin_step(&mut self, kind: StepKind) -> StepId {
        let id = StepId(self.last_step.0 + 1);
        let step = Step {
            id,
            actor: "user".into(),
            command: String::new(),
            kind,
            prompt: None,
            session: None,
            directory: None,
            log: None,
        };
        self.store.note(&[Event::Step(step)]).unwrap();
        self.tree.act_as(Author {
            step: id,
            process: Seq(0),
        });
        self.last_step = id;
        id
    }

    /// Writes a whole file, in a step of its own.
    pub fn save(&mut self, name: &str, text: &str) -> StepId {
        let (step, file) = (self.begin_step(StepKind::Command), path(name));
        _ = self.tree.make(&file, NewNode::File { perm: 0o644 });
        self.tree.alter(&file, Alter::Truncate { size: 0 }).unwrap();
        self.tree
            .alter(
                &file,
                Alter::Write {
                    offset: 0,
                    data: text.as_bytes(),
                },
            )
            .unwrap();
        step
    }

    pub fn read(&self, name: &str) -> String {
        String::from_utf8(self.tree.snapshot()[&path(name)].1.clone()).unwrap()
    }

    /// A step of a few random changes. Those that make no sense fail, and leave no trace.
    pub fn random_step(&mut self) -> StepId {
        let step = self.begin_step(StepKind::Command);
        for _ in 0..self.dice.usize(1..8) {
            let known: Vec<RelPath> = self.tree.snapshot().into_keys().collect();
            let (dice, tree) = (&mut self.dice, &mut self.tree);
            let old = known[dice.usize(..known.len())].clone();
            let near = &known[dice.usize(..known.len())];
            let new = if dice.bool() {
                near.parent()
            } else {
                near.clone()
            }
            .join(["a", "b", "c"][dice.usize(..3)]);
            let data = vec![dice.u8(b'a'..=b'z'); dice.usize(1..40)];
            _ = match dice.u8(..12) {
                0 | 1 => tree.make(&new, NewNode::File { perm: 0o644 }),
                2 => tree.make(&new, NewNode::Dir { perm: 0o755 }),
                3 => tree.make(&new, NewNode::Symlink { target: new.name() }),
                _ if old.is_root() => Ok(()),
                4 | 5 => tree
                    .alter(
                        &old,
                        Alter::Write {
                            offset: dice.u64(..30),
                            data: &data,
                        },
                    )
                    .map(drop),
                6 => tree
                    .alter(
                        &old,
                        Alter::Truncate {
                            size: dice.u64(..30),
                        },
                    )
                    .map(drop),
                7 => tree
                    .alter(
                        &old,
                        Alter::Chmod {
                            perm: 0o700 | dice.u32(..0o100),
                        },
                    )
                    .map(drop),
                8 | 9 => tree.rename(&old, &new),
                10 => tree.link(&old, &new),
                _ => tree
                    .remove(&old, false)
                    .or_else(|_| tree.remove(&old, true)),
            };
        }
        step
    }

    /// Plans `goal`, lets `meanwhile` happen, and carries the plan out.
    pub fn restore(
        &mut self,
        goal: &Goal,
        kind: StepKind,
        meanwhile: impl FnOnce(&mut Self),
    ) -> RestoreOutcome {
        let history = self.history();
        let plan = rewind::plan(&history, goal, &Round::first(goal, &kind)).unwrap();
        let seen = history.latest().unwrap();
        meanwhile(self);
        let step = self.begin_step(kind.clone());
        let attempt = Attempt {
            goal,
            step,
            kind: &kind,
            seen,
            history: &|| Ok(self.history()),
            stage: None,
            progress: &|_, _| (),
        };
        rewind::carry_out(&attempt, &mut self.tree.clone(), Some(plan)).unwrap()
    }

    #[track_caller]
    pub fn assert_rewinds(&mut self, (at, wanted): &(Instant, Snapshot)) {
        let outcome = self.restore(
            &Goal::rewind(&[RelPath::root()], *at),
            StepKind::Rewind,
            |_| (),
        );
        assert!(outcome.left.is_empty(), "{outcome:?}");
        assert_eq!(self.tree.snapshot(), *wanted);
    }
}
