//! Linked worktrees: each goes back alone.

use crate::common::{REPO, Workspace, assert_same, eventually, now, run, run_as_user};

fn three_worktrees(w: &Workspace, others: [&str; 2]) -> String {
    let [a, b] = others;
    w.start(&format!("mkdir main; cd main; {REPO} echo trees/ >> .git/info/exclude; git worktree add -q {a}; git worktree add -q {b}"), &[]).0
}

fn commit_in(w: &Workspace, trees: &[&str]) {
    for tree in trees {
        w.sh(&format!(
            "cd {tree}; echo {tree} >> src/d.txt; git commit -qm $(basename {tree}) src/d.txt"
        ));
    }
}

/// The last commit of each branch, once git has found nothing wrong.
fn tips(w: &Workspace) -> String {
    w.sh("cd main; git fsck --no-dangling 2>&1; for branch in main a b; do git log -1 --format=%s $branch --; done | xargs")
}

#[test]
fn a_rewind_keeps_to_its_worktree_beside_or_inside_the_main_one_and_with_packed_refs() {
    for (places, pack) in [
        (["../a", "../b"], ""),
        (["trees/a", "trees/b"], ""),
        (["../a", "../b"], "git -C main gc -q"),
    ] {
        run_as_user(move |w| {
            three_worktrees(w, places);
            let [a, b] = places.map(|place| format!("main/{place}"));
            w.sh(pack);
            let start = now();
            commit_in(w, &["main", &a, &b]);
            w.sh(pack);
            let committed = w.tree();
            w.sh(&format!("cd {a}; overlayctl rewind {start}"));
            assert_eq!(
                (tips(w), w.sh(&format!("git -C {a} status -s"))),
                ("main first b\n".into(), String::new())
            );
            w.sh(&format!("cd {a}; overlayctl undo"));
            assert_eq!(tips(w), "main a b\n");
            // The packs that `gc` had replaced are back, and stay.
            if pack.is_empty() {
                assert_same(&w.tree(), &committed, "after the undo");
            }
            let said = w.sh(&format!("cd main; overlayctl rewind {start}"));
            assert!(said.contains("Other worktrees"), "{said}");
            assert_eq!(
                (
                    tips(w),
                    w.sh(&format!("git -C {a} status -s; git -C {b} status -s"))
                ),
                ("first a b\n".into(), String::new())
            );
            w.sh(&format!("cd main; overlayctl rewind {start} --all"));
            assert_eq!(tips(w), "first first first\n");
        });
    }
}

#[test]
fn the_main_checkout_keeps_the_branch_of_a_removed_worktree_and_brings_back_a_destroyed_one() {
    run_as_user(|w| {
        let start = three_worktrees(w, ["../a", "trees/b"]);
        commit_in(w, &["a"]);
        w.sh(
            "cd main; git worktree remove ../a; rm -r trees; git worktree prune; git branch -qD b",
        );
        w.sh(&format!(
            "cd main; overlayctl rewind {start}; git -C trees/b status"
        ));
        assert_eq!(tips(w), "first a first\n");
    });
}

#[test]
fn undo_and_revert_take_back_one_worktrees_commit_under_the_others() {
    run_as_user(|w| {
        three_worktrees(w, ["../a", "../b"]);
        w.turn_in(
            "a",
            "one",
            "work on a",
            &["echo a > new", "git add new; git commit -qm a"],
        );
        commit_in(w, &["main", "b"]);
        w.ctl(&["revert", &w.ids("work on a").0])
            .says("takes 1 commit out");
        assert_eq!(
            (tips(w), w.sh("git -C a status -s")),
            ("main first b\n".into(), String::new())
        );
        w.sh("cd main; overlayctl undo");
        assert_eq!(tips(w), "first first b\n");
        w.sh("cd b; overlayctl undo");
        assert_eq!(
            (tips(w), w.sh("git -C b status -s")),
            ("first first first\n".into(), String::new())
        );
    });
}

/// Makes the workspace a linked worktree of `~/main`.
fn linked(w: &Workspace) {
    w.sh(&format!("here=$PWD; mkdir ~/main; cd ~/main; {REPO} git branch spare; git worktree add -q -b a \"$here\"; git worktree add -q ../b"));
}

#[test]
fn hooks_save_a_worktrees_part_of_a_git_directory_outside_the_mount() {
    run_as_user(|w| {
        linked(w);
        let (start, _) = w.start(
            "echo stashed >> src/a.txt; git stash -q; git -C ~/main pack-refs --all",
            &[],
        );
        w.turn(
            "one",
            "wreck",
            &[
                "echo x > new; git add new; git commit -qm a",
                "git stash drop -q",
                "git branch -qD spare",
            ],
        );
        w.sh("cd ~/b; git commit -q --allow-empty -m b");
        w.ctl(&["rewind", &start, "--dry-run"])
            .says("--outside")
            .says("refs/heads/a");
        w.ctl(&["rewind", &start, "--outside"]);
        let state = "git status -s; git stash list | wc -l; for branch in a b spare; do git log -1 --format=%s $branch --; done";
        assert_eq!(w.sh(state), "1\nfirst\nb\nfirst\n");
    });
}

#[test]
fn a_hook_finds_a_worktree_and_a_remote_by_their_names() {
    run_as_user(|w| {
        let setup = format!(
            "{REPO} git worktree add -q ~/far/side; echo only > ~/far/side/draft; git clone -q --bare . ~/hub; git remote add hub ~/hub"
        );
        let (start, _) = w.start(&setup, &[]);
        w.turn(
            "one",
            "tidy",
            &[
                "git worktree remove --force side",
                "git push -q hub --delete side",
            ],
        );
        w.ctl(&["rewind", &start, "--outside"]);
        assert_eq!(
            w.sh("git -C ~/far/side status -s; git -C ~/hub branch --list side"),
            "?? draft\n  side\n"
        );
    });
}

#[test]
fn a_confined_agent_commits_from_a_worktree_which_git_then_removes_whole() {
    let test = |w: &mut Workspace| {
        linked(w);
        w.agent(&["--confine"], "set -e; touch new; git add new; git commit -qm a; echo draft > draft; ! touch ~/main/src/a.txt").exits(0);
        let before = now();
        w.sh("here=$PWD; cd ~/main; git worktree remove --force \"$here\"; git log -1 --format=%s a | grep -x a");
        assert!(!w.dir.exists());
        eventually("the daemon ends", || {
            crate::common::processes()
                .iter()
                .all(|(_, name)| name != "overlayd")
        });
        assert_eq!(w.ctl(&["show", &before, "draft"]).out, "draft\n");
    };
    run(test);
    run_as_user(test);
}

/// The names of the mounts in the home.
fn mounted(w: &Workspace) -> String {
    w.sh("findmnt -rnt fuse.rewindfs -o TARGET | grep \"^$HOME/[a-z]*$\" | xargs -rn1 basename | sort | xargs")
}

#[test]
fn a_sibling_worktree_is_covered_with_its_repository_and_is_in_nobodys_way() {
    run_as_user(|w| {
        w.sh(&format!("{REPO} git worktree add -q ~/old"));
        w.ctl(&["mount"]).says("old is covered too");
        w.ctl(&["rules", "add", "protect", "/kept"]);
        w.sh("git worktree add -q ~/new; cd ~/new; overlayctl status --check; echo only > draft; rm draft; overlayctl restore draft");
        assert_eq!(
            (mounted(w), w.sh("cat ~/new/draft")),
            ("new old\n".into(), "only\n".into())
        );
        assert!(w.sh("cd ~/new; overlayctl rules list").contains("/kept"));

        // Git gives no sign that it has finished this one, so the hook is the first to come across it.
        w.sh("git worktree add -q --lock ~/late; echo precious > ~/late/draft");
        let said = w.turn_in("../late", "one", "tidy", &["rm draft"]).out;
        assert!(said.contains("RewindFS is not recording"), "{said}");
        assert_eq!(
            w.sh("cd ~/late; overlayctl restore draft >&2; cat draft"),
            "precious\n"
        );

        let old = w.sh("cd ~/old; overlayctl --json status");
        let old: serde_json::Value = serde_json::from_str(&old).unwrap();
        let old = old["store"].as_str().unwrap();
        w.sh("rm -r ~/old; git worktree prune; git worktree remove --force ~/new; git worktree add -q ~/new");
        assert_eq!(mounted(w), "late new\n");
        assert_eq!(
            w.sh("cd ~/new; overlayctl restore draft >&2; cat draft"),
            "only\n"
        );

        // A removed one's history goes after 30 days of use, however long ago those were.
        for (days, stays) in [(30, true), (31, false)] {
            w.sh(&format!("seq {days} > {old}/gone"));
            w.sh(&format!("git worktree add -q ~/day{days}"));
            assert_eq!(std::path::Path::new(old).exists(), stays, "{days}");
        }
        w.unmount();
        assert_eq!(mounted(w), "\n");
        w.configure("worktrees = false");
        w.ctl(&["mount"]).says("late is not covered");
        w.sh("git worktree add -q ~/bare");
        assert_eq!(mounted(w), "\n");
    });
}

#[test]
fn a_worktree_with_a_mount_of_its_own_goes_back_with_its_head_and_index() {
    run_as_user(|w| {
        let origin = "git init -q --bare ~/origin; git remote add origin ~/origin";
        w.start(&format!("{REPO} {origin}; git worktree add -q ~/side"), &[]);
        let side = |script: &str| w.try_sh(&format!("cd ~/side; {script}"));
        let state =
            || side("git fsck --no-dangling 2>&1; git log --format=%s | xargs; git status -s").out;
        let revert = |text| side(&format!("overlayctl revert {}", w.ids(text).0)).exits(0);
        side("echo 1 > one; git add one; git commit -qm one; overlayctl checkpoint good");
        side("git reset -q --hard HEAD~");
        side("overlayctl undo").exits(0);
        assert_eq!(state(), "one first\n");
        side("git commit -q --allow-empty -m two; git -C \"$OLDPWD\" commit -qm main");
        side("overlayctl rewind good")
            .exits(0)
            .says("takes 1 commit out");
        assert_eq!(state(), "one first\n");
        side("overlayctl undo").exits(0);
        assert_eq!(state(), "two one first\n");

        w.turn_in(
            "../side",
            "a",
            "commit",
            &["echo 3 > three", "git add three; git commit -qm three"],
        );
        revert("commit").says("takes 1 commit out");
        assert_eq!(state(), "two one first\n");
        w.turn_in("../side", "a", "stage", &["echo o > other; git add other"]);
        side("echo m > mine; git add mine");
        revert("stage");
        assert_eq!(state(), "two one first\nA  mine\n");
        w.turn_in(
            "../side",
            "a",
            "ship",
            &[
                "echo 4 >> one",
                "git commit -qm four one",
                "git push -qu origin side",
            ],
        );
        revert("ship").says("What was pushed stays");
        assert_eq!(state(), "four two one first\nA  mine\n M one\n");
        assert_eq!(w.sh("git log --format=%s | xargs"), "main first\n");
    });
}
