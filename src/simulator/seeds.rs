//! Runs the scenarios of many seeds, and shrinks those that fail.

use std::collections::BTreeMap;
use std::fmt::Write;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;

use super::fault::{Checked, Fault};
use super::generate::Generator;
use super::scenario::{Op, Setup, without};
use super::world::World;

const USUAL_SCENARIOS: u64 = 500;
const ATTEMPT_LENGTH: usize = 14;
/// Of the failures that break the same promise, this many are shrunk and printed.
const SHOWN: usize = 3;

struct Failure {
    seed: u64,
    setup: Setup,
    ops: Vec<Op>,
    fault: Fault,
}

fn catching(run: impl FnOnce() -> Checked) -> Checked {
    catch_unwind(AssertUnwindSafe(run)).unwrap_or_else(|_| {
        Err(Fault {
            promise: "nothing panics",
            detail: "the message is above".into(),
        })
    })
}

pub fn replay(setup: Setup, ops: &[Op]) -> Checked {
    catching(|| {
        let mut world = World::new(setup)?;
        let applied = ops.iter().try_for_each(|&op| world.apply(op));
        let mut checked = applied.and_then(|()| world.finish());
        if let Err(fault) = &mut checked
            && variable("REWINDFS_RECORDS", 0) > 0
        {
            fault.detail = format!("{}\n{}", fault.detail, world.records()?);
        }
        checked
    })
}

fn run_seed(seed: u64) -> Option<Failure> {
    let mut generator = Generator::new(seed);
    let (setup, length, mut ops) = (generator.setup(), generator.length(), Vec::new());
    let checked = catching(|| {
        let mut world = World::new(setup)?;
        while ops.len() < length {
            let op = generator.next(&world.record, world.is_mounted(), ops.last().copied());
            ops.push(op);
            world.apply(op)?;
        }
        for op in super::merged::scenario(seed, &world.record) {
            ops.push(op);
            world.apply(op)?;
        }
        for number in 0..if seed.is_multiple_of(3) {
            ATTEMPT_LENGTH
        } else {
            0
        } {
            ops.push(generator.attempt(&world.record, number));
            world.apply(ops[ops.len() - 1])?;
        }
        if seed % 6 == 1 {
            ops.push(Op::Serve(2 + (seed % 4) as u32));
            world.apply(ops[ops.len() - 1])?;
        }
        world.finish()
    });
    checked.err().map(|fault| Failure {
        seed,
        setup,
        ops,
        fault,
    })
}

impl Failure {
    /// Takes the scenario in place of its own, if that is another one and breaks the same promise.
    fn try_instead(&mut self, setup: Setup, ops: Vec<Op>) -> bool {
        let is_new = (setup, &ops) != (self.setup, &self.ops);
        match is_new.then(|| replay(setup, &ops)) {
            Some(Err(fault)) if fault.promise == self.fault.promise => {
                (self.setup, self.ops, self.fault) = (setup, ops, fault);
                true
            }
            _ => false,
        }
    }

    /// Returns whether it got any simpler.
    fn shrink_once(&mut self) -> bool {
        let mut is_simpler = false;
        for count in [4, 1] {
            let mut end = self.ops.len();
            while end >= count {
                let is_dropped = self.try_instead(self.setup, without(&self.ops, end - count..end));
                end -= count;
                is_simpler |= is_dropped;
            }
        }
        for at in 0..self.ops.len() {
            is_simpler |= self.ops[at].simpler().into_iter().any(|op| {
                let mut ops = self.ops.clone();
                ops[at] = op;
                self.try_instead(self.setup, ops)
            });
        }
        is_simpler |= self.try_instead(
            Setup {
                baseline: false,
                ..self.setup
            },
            self.ops.clone(),
        );
        is_simpler
            | self.try_instead(
                Setup {
                    by_repository: false,
                    ..self.setup
                },
                self.ops.clone(),
            )
    }

    fn describe(mut self) -> String {
        let length = self.ops.len();
        while self.shrink_once() {}
        let Self {
            seed,
            setup,
            ops,
            fault,
        } = self;
        let mut text = format!(
            "REWINDFS_FIRST_SEED={seed} REWINDFS_SCENARIOS=1 breaks \"{}\". Of its {length} operations, {} are enough:\n",
            fault.promise,
            ops.len()
        );
        _ = writeln!(text, "    keeps_promises({setup:?}, &[");
        ops.iter()
            .for_each(|op| _ = writeln!(text, "        {op:?},"));
        text + "    ]);\n" + &fault.detail + "\n"
    }
}

fn variable(name: &str, usual: u64) -> u64 {
    std::env::var(name).map_or(usual, |text| {
        text.parse().expect("the variable is a number")
    })
}

#[test]
fn every_scenario_keeps_the_promises() {
    let (first, count) = (
        variable("REWINDFS_FIRST_SEED", 0),
        variable("REWINDFS_SCENARIOS", USUAL_SCENARIOS),
    );
    let every = variable("REWINDFS_EVERY", 1);
    let (next, failed) = (
        AtomicU64::new(first),
        Mutex::new(BTreeMap::<_, Vec<u64>>::new()),
    );
    let work = || {
        let seeds = std::iter::repeat_with(|| next.fetch_add(1, Relaxed));
        for failure in seeds
            .take_while(|&seed| seed < first + count)
            .filter(|seed| seed.is_multiple_of(every))
            .filter_map(run_seed)
        {
            let mut failed = failed.lock();
            let alike = failed.entry(failure.fault.promise).or_default();
            alike.push(failure.seed);
            if alike.len() <= SHOWN {
                drop(failed);
                println!("{}", failure.describe());
            }
        }
    };
    std::thread::scope(|scope| {
        for _ in 0..std::thread::available_parallelism().map_or(1, usize::from) {
            scope.spawn(work);
        }
    });
    let failed = failed.into_inner();
    assert!(failed.is_empty(), "these seeds break promises: {failed:?}");
}
