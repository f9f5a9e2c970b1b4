//! Any instant of a random history comes back exactly.
//! `REWINDFS_SEEDS` runs more seeds, from `REWINDFS_FIRST_SEED` on.

use crate::common::model::{any_instant_comes_back, churn, rewind_anywhere, traced};
use crate::common::random::Chaos;
use crate::common::{self, Tree, Workspace, assert_same, scale, snapshot};

fn for_seeds(as_user: bool, usual: u64, test: fn(&Workspace, &mut Chaos)) {
    let first = scale("REWINDFS_FIRST_SEED", 0);
    for seed in first..first + scale("REWINDFS_SEEDS", usual) {
        (if as_user {
            common::run_as_user
        } else {
            common::run
        })(move |w: &mut Workspace| {
            let mut chaos = Chaos::new(&w.dir, seed);
            // Hard links and holes from before the mount have no records.
            (0..60).for_each(|_| _ = chaos.step());
            chaos.close_files();
            chaos.hostile_modes = as_user;
            traced(seed, w, &mut chaos, test);
        });
    }
}

#[test]
fn any_instant_comes_back_for_root() {
    for_seeds(false, 1, any_instant_comes_back);
}

#[test]
fn any_instant_comes_back_for_a_user_whatever_the_modes() {
    for_seeds(true, 2, any_instant_comes_back);
}

#[test]
fn any_instant_comes_back_mounted_or_not() {
    for_seeds(false, 1, |w, chaos| {
        let mut instants = Vec::new();
        for _ in 0..3 {
            w.mount(&[]);
            churn(w, chaos, &mut instants, 40);
            rewind_anywhere(w, chaos, &mut instants);
            chaos.close_files();
            w.unmount();
            (0..3).for_each(|_| rewind_anywhere(w, chaos, &mut instants));
        }
    });
}

#[test]
fn any_instant_can_be_exported() {
    for_seeds(false, 1, |w, chaos| {
        w.mount(&[]);
        let (mut instants, present) = (Vec::new(), &mut Tree::new());
        churn(w, chaos, &mut instants, 120);
        *present = w.tree();
        for (number, (when, tree)) in instants.iter().enumerate().step_by(17) {
            let copy = w.home.join(format!("export-{number}"));
            w.ctl(&["export", when, copy.to_str().unwrap()]);
            assert_same(
                &snapshot(&copy),
                tree,
                &format!("in the export of instant {number}"),
            );
        }
        assert_same(&w.tree(), present, "in the workspace");
    });
}

#[test]
fn checkpoints_survive_thinning() {
    for_seeds(false, 2, |w, chaos| {
        w.configure("retention.thin_after = \"0s\"");
        w.mount(&[]);
        let mut checkpoints = Vec::new();
        for number in 0..6 {
            (0..40).for_each(|_| _ = chaos.step());
            w.ctl(&["checkpoint", &format!("mark{number}")]);
            checkpoints.push((format!("mark{number}"), w.tree()));
        }
        let entries = || w.json(&["verify"])["entries"].as_u64().unwrap();
        let before = entries();
        w.ctl(&["gc"]);
        assert!(entries() < before, "nothing was thinned");
        chaos.dice.shuffle(&mut checkpoints);
        checkpoints
            .iter()
            .for_each(|(name, tree)| w.assert_rewinds(name, tree));
    });
}
