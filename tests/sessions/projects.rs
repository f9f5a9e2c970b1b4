//! A repository and its worktrees have one list of prompts, and a revert changes the checkout that it is run in.

use crate::common::agent::{each, turn_script};
use crate::common::{NOBODY, Ran, Workspace, run, run_as_user};
use serde_json::Value;

/// Runs a script as the owner, in the main checkout.
type Shell<'a> = &'a dyn Fn(&str) -> Ran;

const MAIN: &str = "git init -q -b main; seq 30 > a; seq 9 > b; echo c > c; echo .env > .gitignore; echo KEY > .env; git add -A; git commit -qm first";

/// `side` is where the worktree goes.
fn work_is_listed_shown_and_taken_out(w: &Workspace, shell: Shell<'_>, side: &str) {
    let sh = |script: &str| shell(script).exits(0).out;
    let turn = |dir: &str, prompt: &str, commands: &[&str]| {
        sh(&format!(
            "cd {dir}; bash {}",
            w.script(&turn_script(dir, prompt, commands))
        ))
    };
    let list = |dir: &str| -> Value {
        serde_json::from_str(&sh(&format!("cd {dir}; overlayctl --json log --prompts"))).unwrap()
    };
    sh(&format!("git worktree add -q {side}"));
    turn(".", "here", &["sed -i s/^1$/one/ a; git commit -qam here"]);
    turn(
        side,
        "feature",
        &[
            "git merge -q main",
            "sed -i s/^10$/ten/ a; mkdir lib; echo new > lib/new; mv b moved; rm c; echo KEY > .env",
            "git add -A; git commit -qm feature",
        ],
    );
    turn(
        side,
        "later",
        &["sed -i s/^20$/twenty/ a; git commit -qam later"],
    );
    turn(side, "unmerged", &["echo x > unmerged"]);
    let prompts = list(".");
    assert_eq!(
        each(&prompts, "text"),
        ["unmerged", "later", "feature", "here"]
    );
    assert_eq!(each(&prompts, "id"), ["p4", "p3", "p2", "p1"]);
    assert_eq!(each(&list(side), "id"), each(&prompts, "id"));
    let places = sh(&format!("cd {side}; pwd; pwd; pwd; cd - > /dev/null; pwd"));
    assert_eq!(each(&prompts, "worktree"), Vec::from_iter(places.lines()));
    assert_ne!(prompts[0]["session"], prompts[3]["session"]);
    let said = sh("overlayctl log --prompts");
    assert!(
        said.contains("side)") && !said.contains("also changed"),
        "{said}"
    );

    sh(&format!(
        "git cherry-pick side~1; git cherry-pick side; git worktree remove --force {side}; git branch -qD side"
    ));
    sh("sed -i s/^30$/mine/ a; git mv a renamed; git commit -qam mine; touch .env");
    assert_eq!(each(&list("."), "worktree"), Vec::from_iter(places.lines()));
    shell("overlayctl diff p3").exits(0).says("+twenty");
    shell("overlayctl revert p4")
        .exits(1)
        .says("has not been merged here");
    shell("overlayctl revert p1 p2")
        .exits(1)
        .says("one after the other");
    shell("overlayctl run --actor bot -- overlayctl revert p2")
        .exits(1)
        .says("may not revert");
    let state = || sh("grep '[a-z]' renamed | xargs; git status -s; cat .env");
    shell("overlayctl revert p2").exits(0).says("merged here");
    let reverted = "one twenty mine\n D lib/new\n D moved\n M renamed\n?? b\n?? c\nKEY\n";
    assert_eq!(state(), reverted);
    assert_eq!(
        sh("ls -I trees | xargs; cat c; wc -l < b"),
        "b c renamed\nc\n9\n"
    );
    shell("overlayctl revert p2")
        .exits(1)
        .says("has been taken out");
    sh("overlayctl review --accept p4; overlayctl log --of p3 | grep twenty");
    assert_eq!(
        each(&list("."), "state"),
        ["accepted", "new", "reverted", "new"]
    );
    sh("overlayctl undo");
    assert_eq!(list(".")[2]["state"], "new");
    sh("overlayctl revert p2..p3 -- renamed");
    assert_eq!(list(".")[1]["state"], "partly_reverted");
    assert_eq!(state(), "one mine\n M renamed\nKEY\n");
    sh("git checkout -q renamed");
    turn(".", "reword", &["sed -i s/twenty/changed/ renamed"]);
    let said = shell("overlayctl revert p3").exits(3);
    said.says("changed since by p5 \"reword\"");
}

#[test]
fn a_worktree_with_a_mount_of_its_own_is_a_part_of_the_project() {
    run_as_user(|w| {
        w.start(MAIN, &[]);
        work_is_listed_shown_and_taken_out(w, &|script| w.try_sh(script), "~/side");
    });
}

#[test]
fn so_is_one_inside_the_main_checkout() {
    run_as_user(|w| {
        w.start(&format!("{MAIN}; echo trees > .git/info/exclude"), &[]);
        work_is_listed_shown_and_taken_out(w, &|script| w.try_sh(script), "trees/side");
    });
}

#[test]
fn so_is_one_in_a_covered_home() {
    run(|w| {
        w.start_home(&format!("mkdir -p ~/code/main; cd ~/code/main; {MAIN}"), "");
        let shell = |script: &str| w.as_owner(&format!("cd ~/code/main; {script}"));
        work_is_listed_shown_and_taken_out(w, &shell, "~/code/side");

        // One beyond the home is mounted by the owner, although root's daemon comes across it.
        let far = w.scratch.join("far").display().to_string();
        w.sh(&format!("install -d -o {NOBODY} {far}"));
        shell(&format!(
            "git worktree add -q {far}/tree; cd {far}/tree; overlayctl status --check"
        ))
        .exits(0);
        let turn = w.script(&turn_script(
            "far",
            "far",
            &["git rm -q b; git commit -qm far"],
        ));
        shell(&format!(
            "cd {far}/tree; bash {turn}; grep {far}/tree.*user_id={NOBODY} /proc/self/mounts"
        ))
        .exits(0);
        shell("overlayctl log --prompts")
            .says("p6")
            .says("far/tree");
        let reverted = shell(&format!(
            "cd {far}/tree; overlayctl revert p6 >&2; git status -s; git log -1 --format=%s"
        ));
        assert_eq!(reverted.exits(0).out, "mine\n");
    });
}
