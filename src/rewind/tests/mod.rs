//! Planning, merging and retention, on a tree in memory. `REWINDFS_FUZZ` runs more seeds.

mod memory;
mod world;

use memory::Snapshot;
use world::{World, for_seeds, path};

use super::merge::OnConflict;
use super::rejection::Rejection;
use super::revert::{Revert, revert};
use super::{Goal, Round, WritableTree, plan};
use crate::store::{Instant, StepId, StepKind};
use crate::sys::RelPath;
use crate::tree::{Doubt, Tree};

/// The marks before each of `steps` random steps, and after the last.
fn random_history(world: &mut World, steps: usize) -> Vec<(Instant, Snapshot)> {
    let mut marks = vec![world.mark()];
    for _ in 0..steps {
        world.random_step();
        marks.push(world.mark());
    }
    marks
}

fn plan_revert(world: &World, step: StepId) -> Option<Revert> {
    let history = world.history();
    let rejection = Rejection::whole(&history, history.index.step(step).unwrap()?).unwrap();
    Some(
        revert(
            &history,
            vec![rejection],
            &[step],
            OnConflict::Stop,
            super::revert::GitChoice::TakeBack,
        )
        .unwrap(),
    )
}

#[test]
fn any_instant_comes_back_and_so_do_those_between_rewinds() {
    for_seeds(20, |world| {
        let mut marks = random_history(world, 25);
        for _ in 0..5 {
            let mark = marks[world.dice.usize(..marks.len())].clone();
            world.assert_rewinds(&mark);
            marks.extend(random_history(world, 2));
        }
    });
}

#[test]
fn planning_changes_nothing_and_the_present_needs_no_action() {
    for_seeds(20, |world| {
        let marks = random_history(world, 20);
        let actions = |at| {
            let goal = Goal::rewind(&[RelPath::root()], at);
            plan(
                &world.history(),
                &goal,
                &Round::first(&goal, &StepKind::Rewind),
            )
            .unwrap()
            .actions
            .len()
        };
        assert_eq!(actions(marks[20].0), 0);
        assert!(actions(marks[10].0) > 0 || marks[10].1 == marks[20].1);
        assert_eq!(world.tree.snapshot(), marks[20].1);
    });
}

#[test]
fn a_rewind_of_one_directory_leaves_all_other_names() {
    for_seeds(20, |world| {
        let (marks, scope) = (random_history(world, 25), path("a"));
        world.restore(
            &Goal::rewind(std::slice::from_ref(&scope), marks[12].0),
            StepKind::Rewind,
            |_| (),
        );
        let names = |tree: &Snapshot, inside| {
            tree.keys()
                .filter(|path| path.within(&scope) == inside)
                .cloned()
                .collect::<Vec<_>>()
        };
        let now = world.tree.snapshot();
        assert_eq!(names(&now, true), names(&marks[12].1, true));
        assert_eq!(names(&now, false), names(&marks[25].1, false));
    });
}

#[test]
fn a_save_between_plan_and_restore_is_kept() {
    for (kind, other) in [(StepKind::Rewind, "old"), (StepKind::Revert, "new")] {
        let mut world = World::new(0);
        let save_both =
            |world: &mut World, text| ["saved", "other"].map(|name| world.save(name, text));
        save_both(&mut world, "old");
        let goal = Goal::rewind(&[RelPath::root()], world.mark().0);
        save_both(&mut world, "new");
        let outcome = world.restore(&goal, kind, |world| _ = world.save("saved", "newer"));
        assert_eq!(outcome.left, [(path("saved"), Doubt::Newer)].into());
        assert_eq!([world.read("saved"), world.read("other")], ["newer", other]);
    }
}

#[test]
fn reverting_the_last_step_gives_the_names_and_bytes_before_it() {
    for_seeds(40, |world| {
        let (_, before) = random_history(world, 12).remove(12);
        let step = world.random_step();
        let Some(revert) = plan_revert(world, step) else {
            return;
        };
        assert!(revert.conflicts.is_empty(), "{:?}", revert.conflicts);
        world.restore(&revert.goal, StepKind::Revert, |_| ());
        let bytes = |tree: Snapshot| {
            tree.into_iter()
                .map(|(path, (_, bytes, _))| (path, bytes))
                .collect::<Vec<_>>()
        };
        assert_eq!(bytes(world.tree.snapshot()), bytes(before));
    });
}

#[test]
fn edits_to_separate_lines_revert_in_any_order_across_a_rename() {
    for_seeds(10, |world| {
        let mut lines: Vec<String> = (0..18).map(|number| format!("{number}\n")).collect();
        world.save("f", &lines.concat());
        let edit = |line: usize| {
            lines[line] = format!("edit of {line}\n");
            (line, world.save("f", &lines.concat()))
        };
        let mut edits: Vec<(usize, StepId)> = (0..18).step_by(3).map(edit).collect();
        world.begin_step(StepKind::Command);
        world.tree.rename(&path("f"), &path("g")).unwrap();
        world.dice.shuffle(&mut edits);
        for (line, step) in edits {
            world.restore(
                &plan_revert(world, step).unwrap().goal,
                StepKind::Revert,
                |_| (),
            );
            lines[line] = format!("{line}\n");
            assert_eq!(world.read("g"), lines.concat());
        }
    });
}

#[test]
fn a_later_edit_to_the_same_line_is_a_conflict() {
    let mut world = World::new(0);
    let [_, step, _] = ["one\n", "two\n", "three\n"].map(|text| world.save("f", text));
    let conflicts = plan_revert(&world, step).unwrap().conflicts;
    assert_eq!(
        conflicts
            .into_iter()
            .map(|conflict| conflict.path)
            .collect::<Vec<_>>(),
        [path("f")]
    );
}

#[test]
fn thinning_drops_entries_and_keeps_every_step_boundary() {
    let dropped = std::cell::Cell::new(0);
    for_seeds(15, |world| {
        let mut marks = random_history(world, 25);
        let entries = || world.store.verify(false).unwrap().entries;
        let before = entries();
        world.store.collect(None, false).unwrap();
        dropped.set(dropped.get() + before - entries());
        world.dice.shuffle(&mut marks);
        marks
            .iter()
            .take(6)
            .for_each(|mark| world.assert_rewinds(mark));
    });
    assert!(dropped.get() > 0);
}

#[test]
fn expiry_refuses_earlier_instants_and_keeps_later_ones() {
    for_seeds(15, |world| {
        let marks = random_history(world, 24);
        world.store.collect(Some(marks[12].0.time), false).unwrap();
        assert!(world.history().instants().check_has(marks[2].0).is_err());
        [12, 24, 17]
            .iter()
            .for_each(|&at| world.assert_rewinds(&marks[at]));
    });
}

#[test]
fn threads_that_share_a_history_all_read_the_right_bytes() {
    let mut world = World::new(1);
    let (marks, history) = (random_history(&mut world, 40), world.history());
    let check = |(at, tree): &(Instant, Snapshot)| {
        for (path, (mode, bytes, _)) in tree {
            let node = history.node(path, *at).unwrap().unwrap();
            assert_eq!(node.meta.mode, *mode);
            assert!(
                !node.meta.is_file()
                    || history.at(*at).bytes(&node, 1000).unwrap().as_ref() == Some(bytes)
            );
        }
    };
    std::thread::scope(|scope| {
        (0..4).for_each(|_| _ = scope.spawn(|| marks.iter().for_each(check)))
    });
}
