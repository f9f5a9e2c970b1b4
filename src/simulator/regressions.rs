//! Shrunk scenarios that once broke a promise.

use super::scenario::{
    Actor::*, Edit::*, Instant::*, Meanwhile::*, Op, Op::*, Request::*, Settle::*, Setup, Work::*,
};
use super::seeds::replay;

#[track_caller]
fn keeps_promises(setup: Setup, ops: &[Op]) {
    if let Err(fault) = replay(setup, ops) {
        panic!("{}: {}", fault.promise, fault.detail);
    }
}

const PLAIN: Setup = Setup {
    baseline: false,
    by_repository: false,
};

#[test]
fn a_restore_lists_every_name_of_a_file_that_it_patches() {
    for request in [Rewind(Time(1)), Revert(Step(1), Stop), Undo] {
        keeps_promises(
            PLAIN,
            &[
                Do(User, Link("app/.env", "app/b")),
                Do(User, Ends("app/.env", 11)),
                Restore("", request, Nothing),
                TakeBack,
            ],
        );
    }
}

#[test]
fn an_undo_that_links_a_file_again_lists_the_name_that_it_has() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("lib/a", "lib/.env")),
            Do(User, Write("lib/a", 16)),
            Restore("", Rewind(Before(0)), Nothing),
            TakeBack,
        ],
    );
}
