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
const WITH_BASELINE: Setup = Setup {
    baseline: true,
    ..PLAIN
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
fn a_step_still_begins_where_it_did_once_its_first_change_has_expired() {
    let made = Symlink("lib/node_modules/node_modules", 22);
    keeps_promises(
        PLAIN,
        &[
            DiskFull(true),
            Do(User, Append("lib/node_modules/.env", 21)),
            DoBoth(Agent(0), made, Move("lib/a", "a")),
            Do(User, Line("app/src/a", 11, 24)),
            Restore("", Rewind(Before(2)), Nothing),
        ],
    );
}

#[test]
fn a_report_lists_a_move_if_and_only_if_it_was_made() {
    let marked = AtTerminal(Agent(2), Xattr("lib/node_modules/.env", 20));
    let removed = AtTerminal(User, Remove("app/a"));
    let scenarios: [&[Op]; 3] = [
        &[
            Do(User, Write("notes/a", 12)),
            Do(User, Move("notes/a", "app/src/.env")),
            DiskFull(true),
            Restore("", Rewind(Time(0)), Nothing),
        ],
        &[
            Do(User, Move("app/src", "lib/node_modules/.env")),
            Restore("", Rewind(Time(0)), marked),
        ],
        &[
            Do(User, Move("app/src/b", "app/a")),
            Crash,
            Restore("", Revert(Step(0), Theirs), removed),
        ],
    ];
    for ops in scenarios {
        keeps_promises(PLAIN, ops);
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

#[test]
fn a_patch_that_fails_leaves_every_name_of_its_file() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("notes/a", "notes/b")),
            Do(User, Line("notes/a", 5, 20)),
            DiskFull(true),
            Restore("", Undo, Nothing),
        ],
    );
}

#[test]
fn undoing_a_rewind_keeps_a_link_between_repositories() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/src/a", "lib/b")),
            Do(User, Line("app/src/a", 9, 18)),
            Restore("", Rewind(Time(1)), Nothing),
            TakeBack,
        ],
    );
}

#[test]
fn a_revert_that_is_killed_gives_a_directory_its_mode() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Remove("app/src")),
            Restore("", Revert(Step(0), Stop), Killed(1)),
        ],
    );
}

#[test]
fn a_change_after_a_crash_keeps_its_time() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Crash,
            Do(User, Save("app/src/a", 9, 16)),
            Look(2),
            Restore("", RewindUnseen(Time(2)), Nothing),
        ],
    );
}

#[test]
fn a_rewind_keeps_what_was_added_to_an_ignored_file_after_its_preview() {
    for meanwhile in [AtTerminal, OnPage] {
        keeps_promises(
            PLAIN,
            &[
                Do(User, Line("app/.env", 2, 20)),
                Restore("", Rewind(Time(0)), meanwhile(User, Append("app/.env", 21))),
            ],
        );
    }
}

#[test]
fn reverting_a_session_keeps_what_it_did_after_the_preview() {
    keeps_promises(
        PLAIN,
        &[
            Do(Agent(2), Move("app/src/a", "app/src/c")),
            Restore(
                "",
                Revert(SessionOf(0), Stop),
                AtTerminal(Agent(2), Save("app/src/c", 8, 15)),
            ),
        ],
    );
}

#[test]
fn a_step_is_listed_as_it_was_although_its_directory_changed_unseen() {
    for unseen in [Remove("notes/c/a"), Link("app/.env", "notes/c/b")] {
        keeps_promises(
            PLAIN,
            &[
                Do(User, Write("notes/c/a", 11)),
                Unmount,
                Do(User, unseen),
                Look(3),
            ],
        );
    }
}

#[test]
fn a_restore_sees_a_change_through_a_name_beyond_it() {
    for request in [
        Rewind(Time(2)),
        RewindPath(Time(2), "app/src"),
        RestoreFrom(Time(2), "app/src"),
    ] {
        for change in [Write("notes/b", 15), Chmod("notes/b", 0o600)] {
            for afterwards in [Mkdir("notes/c"), Remove("notes/b")] {
                keeps_promises(
                    PLAIN,
                    &[
                        Do(User, Write("app/src/b", 14)),
                        Do(User, Link("app/src/b", "notes/b")),
                        Do(User, change),
                        Do(User, afterwards),
                        Restore("app", request, Nothing),
                        TakeBack,
                    ],
                );
            }
        }
    }
}

#[test]
fn a_copy_that_the_baseline_was_behind_on_does_not_pass_for_a_later_version() {
    for seen in [Ends("lib/a", 12), Save("lib/a", 3, 12), Xattr("lib/a", 12)] {
        for unseen in [Remove("lib/a"), Append("lib/a", 13)] {
            for request in [RestoreFrom(Time(2), "lib/a"), RewindUnseen(Time(2))] {
                keeps_promises(
                    WITH_BASELINE,
                    &[
                        Do(User, seen),
                        Wait(1),
                        Crash,
                        Do(User, unseen),
                        Restore("", request, Nothing),
                    ],
                );
            }
        }
    }
}

#[test]
fn a_file_that_moved_unseen_was_not_at_both_of_its_names() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Write("lib/a", 12)),
            Unmount,
            Do(User, Move("lib/a", "lib/c/a")),
            Look(0),
            Restore("", Rewind(Time(0)), Nothing),
        ],
    );
}

#[test]
fn a_rewind_on_the_page_leaves_a_cache_that_its_preview_did_not_show() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Line("lib/a", 2, 20)),
            Restore(
                "",
                Rewind(Time(0)),
                OnPage(Agent(1), Write("node_modules/src", 22)),
            ),
        ],
    );
}

#[test]
fn two_names_that_go_back_to_different_versions_get_a_file_each() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("notes/a", "app/src/doc")),
            Do(Agent(0), Line("notes/a", 2, 12)),
            Do(Agent(0), Ends("app/src/doc", 13)),
            Restore("", Revert(SessionOf(2), Stop), Nothing),
            TakeBack,
        ],
    );
}

#[test]
fn an_undo_names_a_cache_whose_part_of_the_step_has_expired() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Write("app/node_modules/a", 11)),
            DoBoth(
                Agent(0),
                Remove("app/node_modules/a"),
                Line("app/src/b", 3, 19),
            ),
            QuotaFull(true),
            Do(User, Chmod("lib/a", 0o644)),
            Restore("", Undo, Nothing),
        ],
    );
}

#[test]
fn a_diff_sees_a_change_through_a_name_beyond_it() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/src/b", "notes/b")),
            Do(User, Write("notes/b", 15)),
            Look(1),
        ],
    );
}

#[test]
fn a_step_is_not_said_to_have_added_a_directory_that_came_unseen() {
    for (seen, unseen) in [
        (Move("notes/a", "lib/b"), Mkdir("notes/a")),
        (Mkdir("doc"), Move("notes", "doc/a")),
    ] {
        keeps_promises(PLAIN, &[Do(User, seen), Unmount, Do(User, unseen), Look(2)]);
    }
}

#[test]
fn a_saved_file_that_is_then_edited_unseen_does_not_count_as_new() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Do(User, Save("lib/a", 9, 10)),
            Crash,
            Do(User, Line("lib/a", 0, 13)),
            Restore("", RewindUnseen(Time(1)), Nothing),
        ],
    );
}

#[test]
fn a_rewind_names_a_skipped_path_that_a_step_from_elsewhere_destroyed() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Write("app/tmp/a", 17)),
            DoBoth(User, Remove("app/tmp"), Line("lib/a", 2, 21)),
            Restore("app", Rewind(Time(1)), Nothing),
        ],
    );
}

#[test]
fn a_revert_gives_a_directory_its_own_attributes() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Chmod("app/src", 0o700)),
            Do(User, Move("app/src/b", "notes/b/c")),
            Restore("", Rewind(Time(1)), Nothing),
            Restore("", Revert(Step(2), Stop), Nothing),
        ],
    );
}

#[test]
fn undoing_a_rewind_links_a_name_to_its_twin_again() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Mkdir("app/node_modules")),
            Do(User, Link("app/src/b", "app/node_modules/c")),
            Do(User, Line("lib/a", 4, 15)),
            Restore("", Rewind(Time(1)), Nothing),
            TakeBack,
        ],
    );
}

#[test]
fn a_new_skipped_path_does_not_hide_a_loss_in_a_gap() {
    keeps_promises(
        PLAIN,
        &[
            Unmount,
            Do(User, Remove("app/.env")),
            Mount,
            Do(User, Write("app/tmp/a", 18)),
            Restore("", Rewind(Time(0)), Nothing),
        ],
    );
}

#[test]
fn a_rewind_names_what_newer_work_keeps_out_of_a_directory_that_comes_back() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Move("notes", "lib/c")),
            Restore("", Rewind(Time(0)), AtTerminal(Agent(0), Remove("lib/c"))),
        ],
    );
}

#[test]
fn a_diff_sees_a_change_through_a_name_that_has_another_file_now() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/src/b", "b")),
            Do(User, Append("app/src/b", 17)),
            Restore("", Revert(Step(1), Stop), Nothing),
            Look(1),
        ],
    );
}

#[test]
fn a_file_that_was_replaced_in_a_gap_was_never_missing() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Unmount,
            Do(User, Save("notes/a", 1, 14)),
            Do(User, Ends("notes/a", 16)),
            Restore("", RewindUnseen(Time(2)), Nothing),
        ],
    );
}

#[test]
fn a_named_path_that_was_deleted_unseen_and_made_again_is_in_doubt() {
    for again in [Write("app/.env", 12), Move("app/src/a", "app/.env")] {
        keeps_promises(
            PLAIN,
            &[
                Unmount,
                Do(User, Remove("app/.env")),
                Mount,
                Do(User, again),
                Restore("", RewindPath(Time(0), "app/.env"), Nothing),
            ],
        );
    }
}

#[test]
fn setting_the_clock_back_hides_no_earlier_gap() {
    keeps_promises(
        PLAIN,
        &[
            Unmount,
            Do(User, Append("notes/a", 11)),
            Mount,
            Wait(90),
            SetClock(-3600),
            Do(User, Append("lib/a", 12)),
            Look(0),
            Restore("", Rewind(Time(0)), Nothing),
        ],
    );
}

#[test]
fn a_directory_that_moved_in_a_gap_did_not_move_when_it_was_made() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Unmount,
            Do(User, Move("notes", "lib/c")),
            Restore("", RewindUnseen(Time(1)), Nothing),
        ],
    );
}

#[test]
fn a_rewind_on_the_page_does_not_take_back_a_rename_made_after_its_preview() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Move("app/src/a", "notes/b")),
            Restore(
                "",
                Rewind(Time(0)),
                OnPage(Agent(0), Move("notes/b", "app/src/doc")),
            ),
        ],
    );
}

#[test]
fn a_recovery_keeps_the_hole_at_the_end_of_a_file() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Truncate("lib/a", 70000)),
            BackUp([None; 4]),
            Recover(0, 0),
        ],
    );
}

#[test]
fn a_directory_that_was_busy_during_a_snapshot_still_shows_a_gap() {
    keeps_promises(
        PLAIN,
        &[
            Unmount,
            Do(User, Remove("app/src/b")),
            Mount,
            BackUp([Some(Write("app/src/c", 12)), None, None, None]),
            Recover(0, 0),
        ],
    );
}

#[test]
fn a_recovered_history_doubts_a_directory_that_had_moved_into_a_cache() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Move("app/src", "lib/node_modules/c")),
            BackUp([None; 4]),
            Recover(0, 0),
        ],
    );
}

#[test]
fn an_xattr_that_was_set_unseen_does_not_pass_for_an_old_one() {
    for seen in [Append("lib/a", 11), Link("lib/a", "lib/b")] {
        keeps_promises(
            PLAIN,
            &[
                Do(User, seen),
                Unmount,
                Do(User, Xattr("lib/a", 12)),
                Restore("", Rewind(Time(0)), Nothing),
            ],
        );
    }
}

#[test]
fn a_recovered_history_doubts_a_directory_that_was_carried_into_a_cache() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Move("app/src", "lib/b/c")),
            Do(User, Move("lib/b", "lib/c/node_modules")),
            BackUp([None; 4]),
            Recover(0, 0),
        ],
    );
}

#[test]
fn a_link_comes_back_although_its_directory_has_left_the_rewound_paths() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/.env", "app/src/.env/c")),
            Do(User, Move("app/src/.env", "doc")),
            Restore("app", Rewind(Time(1)), Nothing),
        ],
    );
}

#[test]
fn a_fork_has_a_file_that_has_moved_away_and_a_merge_changes_every_name_of_one() {
    let ops = [
        Do(User, Link("app/.env", "app/b")),
        Do(User, Move("app/src/a", "lib/c")),
        Fork(1),
        Do(User, Ends("try/b", 22)),
        Merge(Stop, true),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn a_merge_follows_a_renamed_directory_that_an_undo_has_made_again() {
    let ops = [
        Fork(0),
        Do(User, Move("app/src", "app/b/c")),
        Do(User, Write("try/src/c", 23)),
        Do(User, Move("try/src", "try/doc")),
        Merge(Theirs, true),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn blame_follows_hard_links_and_not_a_later_copy() {
    let scenarios: [&[_]; 4] = [
        &[Write("app/.env", 19), Link("app/.env", "app/a")],
        &[
            Link("notes/a", "app/run.log"),
            Line("notes/a", 3, 18),
            Save("notes/a", 8, 19),
            Append("app/run.log", 27),
        ],
        &[
            Write("lib/b", 11),
            Link("lib/b", "app/a"),
            Append("lib/b", 17),
            Remove("lib/b"),
            Save("app/a", 1, 24),
        ],
        &[
            Write("app/a", 11),
            CheckOut("app/a", "app/copy"),
            Remove("app/copy"),
        ],
    ];
    for edits in scenarios {
        keeps_promises(PLAIN, &Vec::from_iter(edits.iter().map(|&it| Do(User, it))));
    }
}

#[test]
fn a_merged_rename_that_was_undone_is_a_rename_again() {
    let ops = [
        Fork(0),
        Do(User, Write("try/c", 23)),
        Merge(Stop, false),
        Do(User, Move("try/c", "try/src/doc")),
        Merge(Stop, true),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn work_that_history_starts_in_the_middle_of_is_not_said_to_be_taken_back() {
    for request in [Revert(SessionOf(2), Stop), Revert(PromptOf(2), Stop)] {
        let ops = [
            Prompt(0),
            Do(Agent(0), Line("app/src/a", 2, 11)),
            Do(Agent(0), Line("app/src/b", 2, 12)),
            GcBefore(2),
            Gc,
            Restore("", request, Nothing),
        ];
        keeps_promises(PLAIN, &ops);
    }
}

#[test]
fn a_diff_doubts_the_names_of_a_directory_that_was_removed_after_a_gap() {
    let ops = [
        Crash,
        Do(User, Remove("app/src/a")),
        Mount,
        Do(User, Remove("app/src")),
        Look(0),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn a_file_that_is_replaced_by_way_of_another_name_is_one_change() {
    let ops = [
        Do(Agent(1), Remove("app/.env")),
        Do(Agent(1), Write("app/doc", 23)),
        Do(Agent(1), Move("app/doc", "app/.env")),
        Look(0),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn a_deleted_link_comes_back_without_the_prompts_edit() {
    for between in [Idle, Unmount] {
        let ops = [
            Do(User, Link("app/.env", "app/c")),
            Prompt(0),
            Do(Agent(0), Ends("app/.env", 12)),
            between,
            Mount,
            Do(Agent(0), Remove("app/c")),
            Restore("", Revert(PromptOf(2), Stop), Nothing),
        ];
        keeps_promises(PLAIN, &ops);
    }
}

#[test]
fn a_change_that_a_crash_cut_off_counts_although_its_file_moved_unseen() {
    let ops = [
        Do(User, Punch("app/src/b", 0)),
        Crash,
        Do(User, Move("app/src", "lib/c")),
        Look(0),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn a_merged_rename_goes_back_although_its_old_name_was_used_again() {
    let merge = [
        CheckOut("wt/src/merged", "app/src/merged"),
        CheckOut("wt/doc/moved", "app/doc/moved"),
    ];
    let ops = [
        Do(User, AddWorktree("wt")),
        Do(User, Write("app/src/merged", 9000)),
        Do(User, CheckOut("app/src/merged", "wt/src/merged")),
        Prompt(2),
        Do(Agent(2), Move("wt/src/merged", "wt/doc/moved")),
        Do(Agent(2), Append("wt/src/merged", 9002)),
        DoBoth(User, merge[0], merge[1]),
        RevertMerged(4),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn a_merge_sets_no_xattr_through_a_link_beyond_its_checkout() {
    let ops = [
        Do(User, Link("app/.env", "notes/c")),
        Fork(1),
        Do(User, Xattr("try/.env", 21)),
        Merge(Stop, true),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn a_report_lists_no_file_whose_bytes_went_after_the_preview() {
    let saved = AtTerminal(User, Save("app/a", 3, 21));
    let ops = [
        Do(User, Move("lib/a", "app/a")),
        Unmount,
        Restore("", RewindPath(Time(0), "lib/a"), saved),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn a_file_that_has_lost_its_other_name_can_go_back_to_two_versions() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/src/a", "notes/c")),
            Prompt(0),
            Do(Agent(0), Patch("notes/c", 1100000, 19)),
            Do(Agent(0), Remove("notes")),
            Do(Agent(0), Write("app/src/a", 24)),
            Restore("", Retry(3, Ours), Nothing),
            Look(0),
        ],
    );
}

#[test]
fn a_merge_brings_a_file_that_the_last_one_skipped_and_that_has_moved_since() {
    let ops = [
        Do(User, Write("app/tmp/a", 21)),
        Fork(1),
        Do(User, Write("try/tmp/node_modules", 26)),
        Merge(Stop, false),
        Do(User, Move("try/tmp/node_modules", "try/src/run.log")),
        Merge(Stop, false),
    ];
    keeps_promises(PLAIN, &ops);
}

#[test]
fn a_directory_with_a_record_of_its_own_is_still_doubted_after_a_gap() {
    for end in [Restore("", Rewind(Time(0)), Nothing), Recover(0, 0)] {
        keeps_promises(
            PLAIN,
            &[
                Do(User, Chmod("app/src", 0o700)),
                Unmount,
                Do(User, Remove("app/src/a")),
                BackUp([None; 4]),
                end,
            ],
        );
    }
}

#[test]
fn a_directory_that_moved_and_then_vanished_unseen_is_doubted() {
    for setup in [PLAIN, WITH_BASELINE] {
        keeps_promises(
            setup,
            &[
                Do(User, Move("notes", "app/node_modules/node_modules")),
                Unmount,
                Do(User, Move("app/node_modules", "lib/b")),
                Look(0),
            ],
        );
    }
}

#[test]
fn a_revert_may_want_one_file_under_two_names_that_it_had_in_turn() {
    keeps_promises(
        PLAIN,
        &[
            Do(Agent(2), Line("notes/a", 3, 10)),
            Do(User, Link("notes/a", ".env")),
            Do(Agent(2), Remove("notes/a")),
            Do(Agent(2), Xattr(".env", 16)),
            Restore("", Revert(SessionOf(0), Stop), Nothing),
            Look(2),
        ],
    );
}

#[test]
fn a_prompt_lists_no_name_as_gone_that_it_has_given_another_file() {
    let [first, second] =
        [Remove("app/.env"), Move("lib/a", "app/.env")].map(|it| Do(Agent(0), it));
    keeps_promises(PLAIN, &[Prompt(0), first, second, Look(0)]);
}

#[test]
fn a_revert_takes_an_edit_out_of_a_link_that_it_also_brings_back() {
    for edit in [Save(".env", 1, 11), Move(".env", "lib/c"), Remove(".env")] {
        let edits = [edit, Line("notes/a", 5, 12)];
        for [first, second] in [edits, [edits[1], edits[0]]] {
            keeps_promises(
                PLAIN,
                &[
                    Do(User, Link("notes/a", ".env")),
                    Do(Agent(0), first),
                    Do(Agent(0), second),
                    Restore("", Revert(SessionOf(1), Stop), Nothing),
                    TakeBack,
                ],
            );
        }
    }
}

#[test]
fn a_directory_that_cannot_move_back_is_named_where_it_stays() {
    let newer = AtTerminal(User, Append("app/src/a", 19));
    keeps_promises(
        PLAIN,
        &[
            Do(User, Move("app/src", "src")),
            Restore("app", Rewind(Time(0)), Nothing),
            Restore("", Rewind(Time(0)), newer),
        ],
    );
}

#[test]
fn a_log_that_the_fork_has_renamed_and_edited_is_merged() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Move("app/.env", "app/run.log")),
            Fork(1),
            Do(User, Move("try/run.log", "try/c")),
            Do(User, Line("app/run.log", 9, 29)),
            Do(User, Line("try/c", 3, 32)),
            Merge(Stop, true),
        ],
    );
}

#[test]
fn a_session_keeps_its_prompt_across_gc_and_a_remount() {
    keeps_promises(
        PLAIN,
        &[
            Do(Agent(0), Move("app/src/b", "lib/src")),
            Do(Agent(1), Commit("app", 11)),
            GcBefore(1),
            Prompt(0),
            Unmount,
            Mount,
            Do(Agent(0), Ends("lib/src", 20)),
        ],
    );
}

#[test]
fn a_restore_keeps_the_doubt_whose_evidence_it_wipes_out() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/src/a", "app/src/run.log/doc")),
            Crash,
            Do(User, Xattr("app/src", 14)),
            Restore("", RewindPath(Time(0), "app/src"), Nothing),
        ],
    );
}

#[test]
fn an_unseen_link_does_not_hide_an_edit_that_a_crash_followed() {
    let link = Do(User, Link("app/src/b", "lib/b"));
    keeps_promises(
        WITH_BASELINE,
        &[Do(User, Append("app/src/b", 11)), Crash, link, Look(0)],
    );
}

#[test]
fn blame_follows_a_write_through_a_link_that_was_made_unseen() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Write("app/c", 13)),
            Unmount,
            Do(User, Link("app/c", "b")),
            Mount,
            Do(User, Write("b", 21)),
            Do(User, Remove("b")),
        ],
    );
}

#[test]
fn no_name_is_linked_to_one_that_newer_work_has_kept() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("lib/a", "lib/b")),
            Do(User, Link("lib/a", "notes/c/doc")),
            Do(User, Append("lib/b", 22)),
            Restore("", Undo, OnPage(User, Move("notes/c", "notes/src"))),
        ],
    );
}

#[test]
fn a_link_is_found_after_the_clock_was_set_back() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/src/b", "lib/doc")),
            Do(Agent(0), Truncate("lib/doc", 20)),
            SetClock(-3600),
            Restore("", Revert(Step(1), Stop), Nothing),
            Restore("", Rewind(Before(1)), Nothing),
        ],
    );
}

#[test]
fn undoing_a_merge_leaves_the_one_before_it_in_effect() {
    keeps_promises(
        PLAIN,
        &[
            Fork(0),
            Do(User, Append("try/src/a", 25)),
            Do(User, Write("try/src/c", 26)),
            Do(User, Append("app/src/a", 28)),
            Merge(Ours, false),
            Do(User, Line("try/src/c", 1, 31)),
            Do(User, Remove("app/src")),
            Merge(Theirs, true),
        ],
    );
}

#[test]
fn a_directory_that_newer_work_has_kept_is_not_called_removed() {
    let newer = AtTerminal(Agent(0), Write("b/.env", 16));
    keeps_promises(
        WITH_BASELINE,
        &[
            Unmount,
            Do(User, Mkdir("b")),
            Restore("", RewindUnseen(Time(0)), newer),
        ],
    );
}

#[test]
fn no_copy_passes_for_what_a_change_left_just_before_a_crash() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Do(User, Append("app/src/a", 10)),
            Crash,
            Do(User, Append("app/src/a", 12)),
            Mount,
            Fork(1),
        ],
    );
}

#[test]
fn a_time_is_unclear_as_soon_as_the_clock_has_been_set_back_again() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Ends("lib/a", 10)),
            SetClock(-1),
            Do(User, Line("lib/a", 10, 12)),
            Do(User, Line("app/src/a", 1, 13)),
            Wait(5),
            Do(User, Line("app/src/b", 1, 14)),
            SetClock(-180_000),
            Fork(5),
        ],
    );
}

#[test]
fn a_preview_is_shown_again_if_what_it_moves_has_taken_another_of_its_paths() {
    let newer = OnPage(Agent(2), Move("lib/b", "lib/a"));
    keeps_promises(
        PLAIN,
        &[
            Do(User, Save("lib/a", 4, 12)),
            Do(User, Move("lib/a", "app/.env")),
            Do(User, Move("notes", "lib/b")),
            Restore("", Rewind(Before(0)), newer),
        ],
    );
}

#[test]
fn an_earlier_snapshots_list_does_not_give_a_directory_its_old_mode() {
    keeps_promises(
        PLAIN,
        &[
            BackUp([None, None, Some(Write("app/src/b", 15)), None]),
            BackUp([None; 4]),
            Do(User, Chmod("app/src", 0o700)),
            BackUp([None; 4]),
            Recover(110, 1),
        ],
    );
}

#[test]
fn a_change_after_the_clock_was_set_back_does_not_hide_a_gaps_deletion() {
    keeps_promises(
        PLAIN,
        &[
            Unmount,
            Do(User, Remove("app/src/b")),
            Mount,
            SetClock(-3600),
            Do(User, Save("app/src/a", 2, 21)),
            Look(0),
        ],
    );
}

#[test]
fn what_expired_before_the_baseline_followed_it_did_not_come_unseen() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Do(User, AddWorktree("wt")),
            QuotaFull(true),
            SetClock(32_400_000),
            Do(User, Patch("app/src/a", 20, 11)),
            QuotaFull(false),
            Do(User, Write("wt/c", 13)),
            Do(User, Commit("lib", 14)),
            Restore("", RewindUnseen(Before(6)), Nothing),
            Restore("", RewindUnseen(Time(4)), Nothing),
        ],
    );
}

#[test]
fn a_file_from_an_earlier_snapshot_with_another_mode_is_named() {
    let first = BackUp([None, None, Some(Chmod("lib/a", 0o700)), None]);
    keeps_promises(PLAIN, &[first, BackUp([None; 4]), Recover(128, 0)]);
}

#[test]
fn a_directory_that_went_unseen_before_it_was_copied_is_doubted() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Do(User, AddWorktree("app/wt")),
            Crash,
            Mount,
            Crash,
            Do(User, RemoveWorktree("app/wt")),
            Look(2),
        ],
    );
}

#[test]
fn a_directorys_mode_from_a_gap_is_named_although_a_file_came_later() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Unmount,
            Do(User, Chmod("app/src", 0o700)),
            Mount,
            Do(User, Write("app/src/c", 10)),
            Restore("", Rewind(Time(0)), Nothing),
        ],
    );
}

#[test]
fn a_revert_takes_an_edit_out_of_a_link_whose_directory_it_moves_back() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/.env", "app/src/c")),
            Do(Agent(0), Append("app/.env", 10)),
            Do(Agent(0), Move("app/src", "app/doc")),
            Restore("", Revert(SessionOf(1), Stop), Nothing),
            TakeBack,
        ],
    );
}

#[test]
fn a_directory_whose_last_change_is_on_a_lost_page_is_doubted() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Truncate("lib/a", 20)),
            Do(User, Commit("lib", 11)),
            Prompt(0),
            Do(User, Append("app/src/a", 12)),
            DoBoth(User, AddWorktree("app/wt"), Remove("app/src/b")),
            Do(User, Remove("lib/a")),
            BackUp([None; 4]),
            Recover(237, 2),
        ],
    );
}

#[test]
fn a_directory_from_an_earlier_snapshot_is_doubted_beside_a_lost_page() {
    keeps_promises(
        PLAIN,
        &[
            BackUp([None; 4]),
            BackUp([None; 4]),
            Do(User, Remove("notes/a")),
            BackUp([None; 4]),
            Recover(254, 2),
        ],
    );
}

#[test]
fn a_copy_from_before_a_save_is_not_taken_for_that_save() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Do(User, Save("notes/a", 1, 10)),
            Crash,
            Do(User, Save("notes/a", 4, 11)),
            Gc,
            Look(0),
        ],
    );
}

#[test]
fn an_xattr_step_is_listed_after_its_file_has_gone_unseen() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, AddWorktree("wt")),
            Do(User, Xattr("app/.env", 13)),
            Do(User, Move("app/.env", "wt/doc/.env")),
            Unmount,
            Do(User, RemoveWorktree("wt")),
            Look(0),
        ],
    );
}

#[test]
fn a_file_that_went_unseen_is_doubted_after_the_clock_was_set_back() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Write("app/src/doc/doc", 10)),
            SetClock(-3600),
            Crash,
            Do(User, Remove("app/src/doc")),
            Mount,
            Look(2),
        ],
    );
}

#[test]
fn a_gap_from_before_the_clock_was_set_back_blocks_no_undo() {
    keeps_promises(
        WITH_BASELINE,
        &[
            Unmount,
            Do(User, Chmod("app/.env", 448)),
            Mount,
            SetClock(-180000),
            Do(User, Write("app/src/run.log", 12)),
            DoBoth(Agent(2), Mkdir("lib/node_modules"), Write("app/src/b", 14)),
            Do(User, Move("app/src", "notes/run.log")),
            Fork(7),
            Do(User, Move("try/.env", ".env/node_modules")),
            Merge(Ours, true),
        ],
    );
}

#[test]
fn a_source_file_that_was_written_through_a_link_in_a_cache_is_listed() {
    keeps_promises(
        PLAIN,
        &[
            Do(Agent(1), Link("app/.env", "node_modules/b")),
            Do(Agent(1), Append("node_modules/b", 16)),
            Do(Agent(1), Remove("node_modules")),
            Look(1),
        ],
    );
}

#[test]
fn a_merge_does_not_take_a_restored_link_for_a_rename() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/src/b", "app/src/.env/.env")),
            Do(Agent(1), Link("app/src/b", "app/src/node_modules")),
            Restore(
                "",
                Revert(SessionOf(1), Stop),
                AtTerminal(Agent(1), Link("app/src/node_modules", ".env/node_modules")),
            ),
            Do(User, Write(".env/node_modules", 30)),
            Fork(3),
            Do(User, Remove("try/src")),
            Do(User, Save("app/src/b", 0, 35)),
            Merge(Theirs, true),
        ],
    );
}

#[test]
fn a_merge_finds_a_renamed_file_in_a_restored_directory() {
    keeps_promises(
        PLAIN,
        &[
            Fork(0),
            Do(User, Move("app/src/b", "app/src/a")),
            Do(User, Move("app/src", "app/b")),
            Do(User, Remove("try/src")),
            Merge(Ours, true),
        ],
    );
}

#[test]
fn a_stopped_rewind_names_every_link_that_its_preview_showed() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("lib/a", "b")),
            Do(User, Link("lib/a", "src/run.log")),
            BackUp([
                Some(Append("lib/a", 16)),
                None,
                Some(Remove("b")),
                Some(Xattr("src", 19)),
            ]),
            Restore(
                "",
                Rewind(Time(2)),
                AtTerminal(Agent(1), Write("b/doc", 23)),
            ),
        ],
    );
}

#[test]
fn a_restore_that_changed_two_linked_files_at_one_name_is_taken_back_whole() {
    keeps_promises(
        PLAIN,
        &[
            Do(User, Link("app/src/a", "app/src/c")),
            Do(Agent(0), Chmod("app/src/a", 0o600)),
            Do(Agent(0), Remove("app/src/c")),
            Do(Agent(0), Link("app/src/b", "app/src/c")),
            Do(Agent(0), Write("app/src/c", 10)),
            Restore("", Revert(SessionOf(1), Stop), Nothing),
            TakeBack,
            TakeBack,
        ],
    );
}
