//! A repository and its worktrees have one list of prompts, and a revert changes the checkout that it is run in.

use crate::common::agent::{each, event, tool_call, turn_script};
use crate::common::terminal::Terminal;
use crate::common::{NOBODY, Ran, Workspace, run, run_as_user};
use serde_json::{Value, json};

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

#[test]
fn what_this_checkout_has_got_by_itself_is_not_taken_for_merged_work() {
    run_as_user(|w| {
        let files = "seq 5 > d; printf '\\0' > bin; git add -A; git commit -qm more";
        let trees = "git worktree add -q trees/side; git worktree add -q trees/third";
        w.start(
            &format!("{MAIN}; {files}; echo trees > .git/info/exclude; {trees}"),
            &[],
        );
        let same = "sed -i s/^10$/ten/ a; git mv b moved; git rm -q c; echo new > new; printf '\\0x' > bin";
        let third = "sed -i s/^3$/three/ d; echo both > both";
        let own = "sed -i s/^20$/twenty/ a; git add -A; git commit -qm feature";
        w.turn_in("trees/side", "one", "feature", &[same, third, own]);
        let refused = || {
            w.try_ctl(&["revert", "p1", "--dry-run"]).says("trees/side");
            let plan = w.try_ctl(&["--json", "revert", "p1", "--dry-run"]).out;
            let plan: Value = serde_json::from_str(&plan).unwrap_or_default();
            let changes = plan["changes"].as_array().cloned().unwrap_or_default();
            let is_there = |it: &Value| {
                it["path"]
                    .as_str()
                    .is_some_and(|it| it.starts_with("trees/") || it.starts_with(".git"))
            };
            assert!(changes.iter().all(is_there), "{plan}");
        };
        w.sh(same);
        w.sh("git add -A; git stash -q; git stash pop -q; git add -A; git commit -qm mine");
        refused();
        w.sh(&format!(
            "cd trees/third; {third}; git add -A; git commit -qm third"
        ));
        w.sh("git cherry-pick third");
        refused();
        w.sh("git merge -q --no-edit side");
        w.ctl(&["revert", "p1"]);
        assert_eq!(w.sh("git status -s; grep '[a-z]' a"), " M a\nten\n");

        // Whoever settles a conflict has merged, and so has whoever applies a patch.
        w.sh("git commit -qam back; sed -i s/^5$/mine/ a; git commit -qam five");
        w.turn_in(
            "trees/side",
            "one",
            "five",
            &["sed -i s/^5$/five/ a; git commit -qam 5"],
        );
        w.sh("git merge -q side || true");
        w.sh("sed -i -e '/^[<=>]/d' -e /mine/d a; git commit -qam merged");
        w.turn_in("trees/side", "one", "one", &["sed -i s/^1$/one/ d"]);
        w.sh("git -C trees/side diff | git apply");
        // An edit that was tried here and dropped does not hide the merge.
        w.turn_in(
            "trees/side",
            "one",
            "nine",
            &["sed -i s/^9$/nine/ moved; git rm -q new; git commit -qm 9 moved new"],
        );
        w.sh("sed -i s/^9$/nine/ moved; rm new");
        w.sh("git checkout -q moved new; git cherry-pick side");
        w.ctl(&["revert", "p2.."]);
        assert_eq!(
            w.sh("grep -h '[a-z]' a d moved new | xargs"),
            "ten three new\n"
        );
    });
}

#[test]
fn a_prompt_that_reaches_into_a_sibling_is_shown_and_reviewed_from_either() {
    run_as_user(|w| {
        w.start(&format!("{MAIN}; git worktree add -q ~/side"), &[]);
        let job = "(until [ -e ~/go ]; do sleep 0.02; done; echo job > job; touch ~/done) > /dev/null 2>&1 &";
        let visits = [
            "cd ../side && sed -i s/^10$/ten/ a",
            &format!("cd ~/side; {job}"),
        ];
        w.turn("one", "visit", &visits);
        w.sh("touch ~/go; until [ -e ~/done ]; do sleep 0.02; done");
        // Here the agent itself goes there, and its hooks with it.
        let wander = event("one", "UserPromptSubmit", json!({ "prompt": "wander" }))
            + "export CLAUDE_PROJECT_DIR=$PWD; cd ../side\n"
            + &tool_call("one", "echo far > far")
            + &event("one", "Stop", json!({}));
        w.sh(&format!("bash {}", w.script(&wander)));
        for dir in [".", "~/side"] {
            let prompts = w.sh(&format!("cd {dir}; overlayctl --json log --prompts"));
            let prompts: Value = serde_json::from_str(&prompts).unwrap();
            assert_eq!(each(&prompts, "text"), ["wander", "visit"]);
            assert_eq!(each(&prompts, "session"), ["a1", "a1"]);
            assert_eq!(each(&prompts[1]["changes"], "path"), ["a", "job"]);
            assert!(
                each(&prompts, "worktree")
                    .iter()
                    .all(|it| it.ends_with("/side"))
            );
        }
        let shown = "overlayctl show p1 a | sed -n 10p; overlayctl show p1+ \"$PWD/a\" | sed -n 10p; overlayctl show 'after p2' far";
        assert_eq!(w.sh(shown), "10\nten\nfar\n");
        w.ctl(&["blame", "--at", "p2+", "a"]).says("visit");
        w.ctl(&["diff", "p1", "p2+"]).says("+ten").says("+far");
        assert_eq!(
            w.sh("overlayctl export p2 ~/copy >&2; ls ~/copy | xargs"),
            "a b c job\n"
        );

        w.sh("git -C ~/side commit -qam ten; git merge -q side");
        let terminal = Terminal::open(w);
        terminal.start("overlayctl review");
        terminal.shows("side) visit");
        terminal.press(&["/", "wander", "Enter"]);
        terminal.shows("+far");
        terminal.reject("all of prompt p2, in ~/side");
        terminal.shows("[reverted]");
        terminal.press(&["/", "visit", "Enter"]);
        terminal.shows("+ten");
        terminal.reject("all of prompt p1, in this checkout");
        terminal.shows("Rejected");
        assert_eq!(
            w.sh("git status -s; git -C ~/side status -s"),
            " M a\n?? job\n"
        );
        terminal.press(&["u", "u", "Escape"]);
        terminal.shows("that are new");
        terminal.press(&["A"]);
        terminal.shows("Accepted 2 prompts");
        assert_eq!(
            w.sh("git status -s; git -C ~/side status -s"),
            "?? far\n?? job\n"
        );
    });
}
