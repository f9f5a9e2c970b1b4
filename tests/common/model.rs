//! Random operations, the tree remembered at each instant, and rewinds to those in any order.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use super::random::Chaos;
use super::{Tree, Workspace, assert_same, now};

/// Runs `test`, and prints its operations if it fails.
pub fn traced(seed: u64, w: &Workspace, chaos: &mut Chaos, test: fn(&Workspace, &mut Chaos)) {
    if let Err(panic) = catch_unwind(AssertUnwindSafe(|| test(w, chaos))) {
        eprintln!("seed {seed}:\n{}", chaos.trace.join("\n"));
        resume_unwind(panic);
    }
}

fn remember(w: &Workspace, chaos: &mut Chaos, instants: &mut Vec<(String, Tree)>) {
    instants.push((now(), w.tree()));
    chaos.trace.push(format!(
        "-- instant {} is {}",
        instants.len() - 1,
        instants[instants.len() - 1].0
    ));
}

pub fn churn(
    w: &Workspace,
    chaos: &mut Chaos,
    instants: &mut Vec<(String, Tree)>,
    operations: usize,
) {
    for _ in 0..operations {
        chaos.step();
        remember(w, chaos, instants);
    }
}

pub fn rewind_anywhere(w: &Workspace, chaos: &mut Chaos, instants: &mut Vec<(String, Tree)>) {
    let (at, before) = (chaos.dice.usize(..instants.len()), w.tree());
    chaos.trace.push(format!("== rewind to instant {at}"));
    w.assert_rewinds(&instants[at].0, &instants[at].1);
    remember(w, chaos, instants);
    if chaos.dice.u8(..4) == 0 && before != w.tree() {
        chaos.trace.push("== undo".into());
        w.ctl(&["undo"]);
        assert_same(&w.tree(), &before, "after undoing the rewind");
    }
}

pub fn any_instant_comes_back(w: &Workspace, chaos: &mut Chaos) {
    w.mount(&[]);
    let mut instants = Vec::new();
    remember(w, chaos, &mut instants);
    for _ in 0..4 {
        churn(w, chaos, &mut instants, 40);
        (0..4).for_each(|_| rewind_anywhere(w, chaos, &mut instants));
    }
    w.ctl(&["verify"]);
}
