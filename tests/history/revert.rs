//! Taking back steps in the middle of history.

use super::{bot, contents};
use crate::common::{REPO, assert_same, now, run, run_as_both, scale, snapshot};

/// The numbers from 1 to 30, a line each, with some of them replaced.
fn numbers(replaced: &[(u32, &str)]) -> String {
    let line = |at| {
        replaced
            .iter()
            .find(|(line, _)| *line == at)
            .map_or(format!("{at}\n"), |(_, s)| format!("{s}\n"))
    };
    (1..=30).map(line).collect()
}

#[test]
fn revert_takes_back_a_middle_step_across_renames_and_saves() {
    run_as_both(|ws| {
        ws.start("mkdir d; seq 30 > d/f", &[]);
        ws.sh("sed -i 2s/.*/early/ d/f");
        let step = bot(ws, "sed -i 10s/.*/bot/ d/f; echo new > d/new");
        ws.sh("mv d/f d/g");
        ws.sh("mv d e");
        ws.sh(
            "vim -es -u NONE -i NONE -c 'set writebackup backupcopy=no' -c '20s/.*/vim/' -c wq e/g",
        );
        let before = ws.tree();
        ws.ctl(&["revert", &step, "--dry-run"]).says("e/g");
        assert_same(&ws.tree(), &before, "after a dry run");
        ws.ctl(&["revert", &step])
            .says("Later steps changed the same files");
        assert_eq!(ws.read("e/g"), numbers(&[(2, "early"), (20, "vim")]));
        assert_eq!(ws.sh("find . -type f"), "./e/g\n");
        ws.ctl(&["undo"]);
        assert_same(&ws.tree(), &before, "after undoing the revert");
    });
}

#[test]
fn revert_of_an_actor_keeps_the_users_edits_in_the_same_file() {
    run(|ws| {
        let (start, _) = ws.start("seq 30 > f", &[]);
        bot(ws, "sed -i 5s/.*/bot/ f");
        ws.sh("sed -i 12s/.*/mine/ f");
        bot(ws, "sed -i -e 5s/.*/again/ -e 20d f; mv f g; chmod +x g");
        ws.sh("sed -i s/^28$/mine/ g");
        ws.ctl(&["revert", "--actor", "bot", "--since", &start]);
        assert_eq!(ws.read("f"), numbers(&[(12, "mine"), (28, "mine")]));
        assert_eq!(ws.sh("stat -c '%n %a' *"), "f 644\n");
        ws.try_ctl(&["revert", "--actor", "bto", "--since", &start])
            .exits(1)
            .says("bot, user");
        ws.try_ctl(&["revert", "s999"])
            .exits(1)
            .says("no step s999");
    });
}

#[test]
fn revert_of_an_actor_sees_through_its_temporary_files() {
    run(|ws| {
        ws.start("seq 30 > f; echo a > a; echo b > b", &[]);
        ws.agent(&[], "sed 5s/.*/bot/ f > tmp; rm a").exits(0);
        ws.sh("touch mine");
        ws.agent(&[], "mv tmp f; mv b a").exits(0);
        ws.sh("sed -i 20s/.*/mine/ f");
        ws.ctl(&["revert", "--actor", "bot", "--since", "1h"]);
        assert_eq!(ws.read("f"), numbers(&[(20, "mine")]));
        assert_eq!(ws.sh("ls | xargs; cat a b"), "a b f mine\na\nb\n");
    });
}

#[test]
fn revert_of_an_actor_puts_files_back_where_their_directory_goes() {
    run(|ws| {
        let (start, _) = ws.start(
            "mkdir d; seq 30 > d/f; for f in a b x y; do echo $f > d/$f; done",
            &[],
        );
        bot(ws, "rm d/a; mv d/b d/c; mkdir d/new");
        ws.sh("sed -i 5s/.*/mine/ d/f");
        bot(ws, "mv d e");
        ws.sh("sed -i 15s/.*/mine/ e/f");
        bot(ws, "mv e/y e/x");
        ws.sh("sed -i 25s/.*/mine/ e/f");
        bot(ws, "mv e d");
        ws.ctl(&["revert", "--actor", "bot", "--since", &start]);
        assert_eq!(
            ws.sh("find * | sort | xargs; cat d/[abxy]"),
            "d d/a d/b d/f d/x d/y\na\nb\nx\ny\n"
        );
        assert_eq!(
            ws.read("d/f"),
            numbers(&[(5, "mine"), (15, "mine"), (25, "mine")])
        );

        let (before, steps) = (
            ws.tree(),
            [bot(ws, "mv d/a out"), bot(ws, "mv d e; chmod 730 e")],
        );
        ws.ctl(&["revert", &steps[0], &steps[1]]);
        assert_same(
            &ws.tree(),
            &before,
            "a file had left the directory before that moved",
        );
        ws.ctl(&["revert", &bot(ws, "mv d e; chmod 730 e")]);
        assert_same(
            &ws.tree(),
            &before,
            "the directory moved and changed its mode",
        );
    });
}

#[test]
fn revert_of_a_rename_never_moves_another_file_back() {
    run(|ws| {
        ws.mount(&[]);
        let renamed = |later: &[&str]| {
            ws.sh("rm -rf ./*; echo B > b; echo C > c");
            let step = bot(ws, "mv b x");
            later.iter().for_each(|script| _ = ws.sh(script));
            step
        };
        for later in [
            &["mv c x"][..],
            &["mv c tmp; mv tmp x"],
            &["rm x", "mv c x"],
            &["rm x c", "echo C > x"],
        ] {
            let step = renamed(later);
            let replacer = format!("{} has put another file there", ws.steps()[0]);
            ws.try_ctl(&["revert", &step])
                .exits(3)
                .says(&replacer)
                .says("--theirs");
            ws.ctl(&["revert", &step, "--ours"]);
            assert_eq!(ws.sh("grep -H . *"), "x:C\n", "{later:?}");
            ws.ctl(&["revert", &step, "--theirs"]);
            assert_eq!(ws.sh("grep -H . *"), "b:B\nx:C\n", "{later:?}");
        }
        for save in [
            "sed -i s/B/saved/ x",
            "rm x; echo saved > x",
            "mv x x~; echo saved > x; rm x~",
        ] {
            ws.ctl(&["revert", &renamed(&[save])]);
            assert_eq!(ws.sh("grep -H . *"), "b:saved\nc:C\n", "{save}");
        }
        ws.ctl(&["revert", &renamed(&["mv c x"]), &ws.steps()[0]]);
        assert_eq!(ws.sh("grep -H . *"), "b:B\nc:C\n");

        ws.sh("mkdir d; mv b c d");
        let step = bot(ws, "mv d e");
        ws.sh("mv e/c e/b");
        ws.ctl(&["revert", &step]);
        assert_eq!(ws.sh("grep -rH . *"), "d/b:C\n");
    });
}

#[test]
fn revert_of_a_deletion_leaves_a_file_alone_that_had_the_name_for_a_while() {
    run(|ws| {
        ws.start("echo old > a", &[]);
        let step = bot(ws, "rm a");
        ws.sh("echo new > a");
        ws.try_ctl(&["revert", &step])
            .exits(3)
            .says("a: the step deleted it, and another file has taken its name");
        ws.sh("mv a z");
        ws.ctl(&["revert", &step]);
        assert_eq!(ws.sh("grep -H . *"), "a:old\nz:new\n");
    });
}

#[test]
fn an_edit_to_a_file_that_was_moved_over_another_never_lands_in_the_other() {
    run(|ws| {
        ws.start("seq -f 'old n = %g' 3 > a; seq -f 'new n = %g' 3 > b", &[]);
        let step = bot(ws, "mv b a");
        ws.sh("sed -i s/2/mine/ a");
        ws.try_ctl(&["revert", &step]).exits(3).says("another file");
    });
}

#[test]
fn a_revert_that_was_undone_can_be_made_again() {
    run(|ws| {
        ws.start("seq 30 > a; echo b > b", &[]);
        let steps = [bot(ws, "mv a c"), bot(ws, "mv b a")];
        ws.sh("sed -i 5s/.*/mine/ c");
        for _ in 0..2 {
            ws.ctl(&["revert", &steps[0], &steps[1]]);
            assert_eq!(
                (ws.read("a"), ws.sh("ls | xargs; cat b")),
                (numbers(&[(5, "mine")]), "a b\nb\n".into())
            );
            ["undo", "redo", "undo"]
                .iter()
                .for_each(|command| _ = ws.ctl(&[command]));
        }
    });
}

#[test]
fn revert_by_path_knows_a_file_by_any_of_its_names() {
    run(|ws| {
        ws.start(
            "for f in a b c e; do echo $f > $f; done; mkdir d; echo f > d/f; echo g > d/g",
            &[],
        );
        let step = bot(ws, "mv a moved; mv b c; echo bot >> e; rm -r d");
        ws.sh("mv e later");
        let changed = "c:b later:e later:bot moved:a\n";
        for (paths, wanted) in [
            (["a", "moved"], "a:a c:b later:e later:bot\n"),
            (["b", "c"], "b:b c:c later:e later:bot moved:a\n"),
            (["e", "later"], "c:b later:e moved:a\n"),
            (["d/f", "./d/f"], "c:b d/f:f later:e later:bot moved:a\n"),
        ] {
            for path in paths {
                ws.ctl(&["revert", &step, "--", path]);
                assert_eq!(ws.sh("grep -rH . * | xargs"), wanted, "{path}");
                ws.ctl(&["undo"]);
            }
        }
        ws.try_ctl(&["revert", &step, "--", "a", "typo"])
            .exits(1)
            .says("nothing at or below typo");
        assert_eq!(ws.sh("grep -rH . * | xargs"), changed);
    });
}

#[test]
fn revert_restores_deleted_directories_and_keeps_those_in_use() {
    run(|ws| {
        ws.start(
            "mkdir -p old/empty moved; echo o > old/o; echo m > moved/m; chmod 750 old",
            &[],
        );
        let step = bot(
            ws,
            "rm -r old; mv moved there; mkdir -p new/deep used; touch new/deep/n used/u",
        );
        ws.sh("echo mine > used/mine; echo more >> there/m");
        ws.ctl(&["revert", &step]);
        assert_eq!(
            ws.sh("find * | sort | xargs"),
            "moved moved/m old old/empty old/o used used/mine\n"
        );
        assert_eq!(ws.sh("stat -c %a old; cat moved/m"), "750\nm\nmore\n");
    });
}

#[test]
fn revert_takes_back_the_hunks_that_are_picked() {
    run(|ws| {
        ws.start("seq 30 > f", &[]);
        let step = bot(
            ws,
            "sed -i -e 2s/.*/one/ -e 15s/.*/two/ -e 29s/.*/three/ f; echo g > g; echo h > h",
        );
        ws.sh("sed -i 8s/.*/mine/ f");
        ws.sh(&format!(
            r"printf 'n\nwhat\ny\nn\ny\nq\n' | overlayctl revert --patch {step}"
        ));
        assert_eq!(
            ws.read("f"),
            numbers(&[(2, "one"), (8, "mine"), (29, "three")])
        );
        assert_eq!(ws.sh("ls"), "f\nh\n");
        ws.try_ctl(&["--json", "revert", "--patch", &step])
            .exits(2)
            .says("--patch");
    });
}

#[test]
fn a_conflict_changes_nothing_until_a_side_is_chosen() {
    run(|ws| {
        ws.start("seq 30 > f; echo clean > clean", &[]);
        let step = bot(ws, "sed -i -e 5s/.*/bot/ -e 25s/.*/bot/ f; rm clean");
        ws.sh("sed -i 5s/.*/mine/ f");
        let before = ws.tree();
        ws.try_ctl(&["revert", &step])
            .exits(3)
            .says("f: later changes overlap at line 5")
            .says("--markers");
        assert_same(&ws.tree(), &before, "after a conflict");
        let markers = format!("<<<<<<< now\nmine\n=======\n5\n>>>>>>> before {step}");
        for (flag, code, line) in [
            ("--ours", 0, "mine"),
            ("--theirs", 0, "5"),
            ("--markers", 3, &markers),
        ] {
            ws.try_ctl(&["revert", &step, flag]).exits(code);
            assert_eq!(
                (ws.read("f"), ws.read("clean")),
                (numbers(&[(5, line)]), "clean\n".into()),
                "{flag}"
            );
            ws.ctl(&["undo"]);
        }
    });
}

#[test]
fn a_binary_conflict_offers_sides_but_no_markers() {
    run(|ws| {
        ws.start(r"printf 'old\0' > binary", &[]);
        let step = bot(ws, r"printf 'bot\0' > binary");
        ws.sh(r"printf 'mine\0' > binary");
        let refused = ws
            .try_ctl(&["revert", &step, "--markers"])
            .exits(3)
            .says("binary")
            .says("--theirs");
        assert!(!refused.out.contains("--markers"), "{}", refused.out);
        assert_eq!(ws.read("binary"), "mine\0");
        ws.ctl(&["revert", &step, "--theirs"]);
        assert_eq!(ws.read("binary"), "old\0");
    });
}

#[test]
fn a_failed_check_undoes_the_revert_and_keeps_what_was_typed_meanwhile() {
    run(|ws| {
        ws.start("seq 30 > f", &[]);
        let step = bot(ws, "sed -i 5s/.*/bot/ f");
        let failed = ws
            .try_ctl(&[
                "--json",
                "revert",
                &step,
                "--check",
                "sed -i 20s/.*/typed/ f; false",
            ])
            .exits(1);
        assert_eq!(ws.read("f"), numbers(&[(5, "bot"), (20, "typed")]));
        failed.says("the check failed");
        ws.ctl(&["revert", &step, "--check", "! grep -q bot f"]);
        assert_eq!(ws.read("f"), numbers(&[(20, "typed")]));
    });
}

#[test]
fn revert_never_drops_a_later_commit() {
    run(|ws| {
        ws.start(REPO, &[]);
        let step = bot(ws, "echo bot > bot; git add bot; git commit -qm bot");
        ws.sh("touch src/c.txt; git status");
        ws.ctl(&["revert", &step]).says("takes 1 commit out");
        assert_eq!(
            ws.sh("git fsck --no-dangling; git log --format=%s"),
            "first\n"
        );
        ws.ctl(&["undo"]);

        ws.sh("git commit -qam mine");
        let before = ws.tree();
        for side in [&[][..], &["--theirs"], &["--ours"], &["--markers"]] {
            let refused = ws
                .try_ctl(&[&["revert", &step], side].concat())
                .exits(3)
                .says("--keep-git");
            assert!(
                !refused.out.contains("--theirs"),
                "no side settles this:\n{}",
                refused.out
            );
        }
        assert_same(&ws.tree(), &before, "after a refused revert");
        ws.ctl(&["revert", &step, "--keep-git"]);
        assert_eq!(
            ws.sh("git fsck --no-dangling; git log --format=%s; test ! -e bot"),
            "mine\nbot\nfirst\n"
        );
    });
}

#[test]
fn reverting_every_step_since_an_instant_gives_that_instant_or_changes_nothing() {
    const NAMES: [&str; 9] = ["a", "b", "c", "d", "e", "d/a", "d/b", "e/a", "d/e"];
    run(|ws| {
        ws.mount(&[]);
        let (seeds, mut completed) = (scale("REWINDFS_REVERT_SEEDS", 12), 0);
        for seed in 0..seeds {
            let mut dice = fastrand::Rng::with_seed(seed);
            ws.sh("rm -rf ./*; mkdir d; seq 20 > a; seq 30 > b; seq 40 > d/a");
            let (start, wanted) = (now(), contents(ws.tree()));
            let mut operation = || {
                let [old, new] = [(); 2].map(|()| dice.choice(NAMES).unwrap());
                let number = dice.u32(1..20);
                match dice.u8(..12) {
                    0 | 1 => format!("seq {number} 30 > {new}"),
                    2 => format!("sed -i {number}s/$/x/ {old}"),
                    3 => format!("echo {number} >> {old}"),
                    4..8 => format!("mv -T {old} {new}"),
                    8 => format!("rm -r {old}"),
                    9 => format!("mkdir {new}"),
                    10 => format!("chmod 7{}0 {old}", number % 8),
                    _ => format!("ln -sT /nowhere/{number} {new}"),
                }
            };
            let scripts: Vec<String> = (0..6)
                .map(|at| (0..=at % 3).map(|_| operation() + "; ").collect())
                .collect();
            scripts
                .iter()
                .for_each(|script| _ = ws.sh(&format!("set +e; {script} true")));
            let before = ws.tree();
            let ran = ws.try_ctl(&["revert", "--actor", "user", "--since", &start]);
            let story = format!("seed {seed}, {scripts:#?}, {ran:?}");
            if ran.code == 3 {
                assert_same(&ws.tree(), &before, &story);
            } else {
                assert!(
                    ran.code == 0 || ran.err.contains("has made no step"),
                    "{story}"
                );
                assert_same(&contents(ws.tree()), &wanted, &story);
                completed += 1;
            }
        }
        assert!(
            completed * 4 >= seeds * 3,
            "only {completed} of {seeds} reverts were free of conflicts"
        );
    });
}

#[test]
fn reverting_an_actor_gives_the_tree_with_only_the_users_edits_or_changes_nothing() {
    const FILES: [&str; 7] = ["a", "b", "c", "d/a", "d/b", "e/a", "e/b"];
    const DIRS: [&str; 3] = ["d", "e", "d/e"];
    const SETUP: &str =
        "rm -rf ./*; mkdir d; for f in a b d/a d/b; do seq 30 | sed s,^,$f:, > $f; done";
    run(|ws| {
        ws.start("mkdir ~/model", &[]);
        let (seeds, mut completed) = (scale("REWINDFS_REVERT_SEEDS", 6), 0);
        for seed in 0..seeds {
            let (mut dice, mut scripts) = (fastrand::Rng::with_seed(seed), Vec::new());
            ws.sh(&format!("{SETUP}; cd ~/model; {SETUP}"));
            let start = now();
            for round in 0..4 {
                let mut operation = || {
                    let [old, new] = [(); 2].map(|()| dice.choice(FILES).unwrap());
                    match dice.u8(..10) {
                        0 | 1 => format!("sed -i {}s/$/bot/ {old}; ", dice.u8(2..8)),
                        2..6 => format!("mv -T {old} {new}; "),
                        6 => format!("rm {old}; "),
                        7 => format!("echo new > {new}; "),
                        _ => format!(
                            "mv -T {} {}; ",
                            dice.choice(DIRS).unwrap(),
                            dice.choice(DIRS).unwrap()
                        ),
                    }
                };
                scripts.push(format!("touch bot{round}; {}{}", operation(), operation()));
                ws.agent(&[], &scripts[scripts.len() - 1]);
                // The user edits one of the first files, wherever it is by now.
                let (file, line) = (
                    dice.choice(["a", "b", "d/a", "d/b"]).unwrap(),
                    12 + 4 * round,
                );
                scripts.push(format!(
                    "f=$(grep -rlx {file}:1) || exit 0; sed -i {line}s/$/mine/ $f ~/model/{file}"
                ));
                ws.sh(&scripts[scripts.len() - 1]);
            }
            for attempt in ["first", "after an undo"] {
                let before = ws.tree();
                let ran = ws.try_ctl(&["revert", "--actor", "bot", "--since", &start]);
                let story = format!("seed {seed}, {attempt}, {scripts:#?}, {ran:?}");
                if ran.code == 3 {
                    assert_same(&ws.tree(), &before, &story);
                    break;
                }
                assert_same(
                    &contents(ws.tree()),
                    &contents(snapshot(&ws.home.join("model"))),
                    &story,
                );
                ws.ctl(&["undo"]);
                completed += 1;
            }
        }
        assert!(
            completed >= seeds,
            "only {completed} of {} reverts were free of conflicts",
            2 * seeds
        );
    });
}
