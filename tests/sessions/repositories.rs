//! What a restore does to remotes, the index and submodules.

use crate::common::agent::each;
use crate::common::{Workspace, assert_same, run_as_user};

const CLEAN: &str = "git init -q -b main; seq 30 > a; seq 9 > b; git add -A; git commit -qm first;";
const ORIGIN: &str = "git init -q -b main --bare ~/origin; git remote add origin ~/origin; git push -qu origin main;";

fn revert(w: &Workspace, text: &str) -> crate::common::Ran {
    w.ctl(&["revert", &w.ids(text).0])
}

/// The tips of the branch and of the remote's, and what is not committed, once git has found nothing wrong.
fn state(w: &Workspace) -> String {
    w.sh("git fsck --no-dangling 2>&1; for tip in HEAD origin/main; do git log -1 --format=%s $tip; done; git status -s")
}

#[test]
fn what_a_remote_has_stays_with_its_record() {
    run_as_user(|w| {
        w.start(
            &format!("{CLEAN} {ORIGIN} git push -q origin main:old"),
            &[],
        );
        w.turn(
            "one",
            "ship",
            &[
                "sed -i s/^3$/three/ a; git commit -qam fix; git push -q",
                "echo x >> b; git add b",
            ],
        );
        let report = w.json(&["revert", &w.ids("ship").0, "--dry-run"]);
        assert_eq!(each(&report["kept_commits"], "subject"), ["fix"]);
        assert_eq!(report["pushed"], true);
        revert(w, "ship").says("What was pushed stays");
        assert_eq!(state(w), "fix\nfix\n M a\n");

        w.sh("git checkout -q a; git checkout -qb side; echo side > c; git add c; git commit -qm side; git checkout -q main");
        w.turn("one", "land", &["git merge -q side", "git push -q"]);
        revert(w, "land").says("What was pushed stays");
        assert_eq!(state(w), "side\nside\n D c\n");

        w.sh("git checkout -q c; git pack-refs --all; git clone -q ~/origin ~/other; cd ~/other; echo y > d; git add d; git commit -qm theirs; git push -q");
        w.turn(
            "one",
            "sync",
            &[
                "git pull -q",
                "git push -q origin --delete old; git branch -qD side",
                "git commit -q --allow-empty -m local",
            ],
        );
        revert(w, "sync").says("takes 1 commit out");
        assert_eq!(state(w), "side\ntheirs\n");
        assert_eq!(
            w.sh("git branch -a --format='%(refname:short)' | xargs"),
            "main side origin/main\n"
        );

        w.turn("one", "wreck", &["git remote remove origin"]);
        revert(w, "wreck");
        assert_eq!(state(w), "side\ntheirs\n");
    });
}

#[test]
fn what_the_agent_staged_goes_and_what_the_user_staged_stays() {
    run_as_user(|w| {
        w.start(
            &format!("{CLEAN} echo mine >> a; git add a; git update-index --split-index"),
            &[],
        );
        w.turn(
            "one",
            "stage",
            &["echo agent >> a; echo o > other; git add -A", "git rm -q b"],
        );
        w.sh("echo m > mine; git add mine; touch later; git add -N later");
        let staged = w.sh("git ls-files -s");
        revert(w, "stage");
        assert_eq!(
            w.sh("git status -s; git show :a | tail -1"),
            "M  a\n A later\nA  mine\nmine\n"
        );
        w.ctl(&["undo"]);
        assert_eq!(w.sh("git ls-files -s"), staged);

        // What the user has committed since is not staged as a change back.
        w.sh("git commit -qm other other");
        revert(w, "stage");
        assert_eq!(
            w.sh("git status -s; git fsck --no-dangling 2>&1"),
            "M  a\n A later\nA  mine\n D other\n"
        );

        w.agent_step("echo s > step; git add step");
        let step = w.json(&["log", "-n1"])[0]["id"]
            .as_str()
            .unwrap()
            .to_owned();
        w.sh("git commit -qam all --dry-run; git add later");
        w.ctl(&["revert", &step]);
        assert_eq!(w.sh("git status -s"), "M  a\nA  later\nA  mine\n D other\n");
    });
}

#[test]
fn the_agents_lines_go_from_a_file_that_the_user_has_staged_again() {
    run_as_user(|w| {
        w.start(CLEAN, &[]);
        w.turn("one", "stage", &["sed -i s/^3$/agent/ a b; git add a b"]);
        w.sh("sed -i s/^20$/mine/ a; git add a; sed -i s/^25$/unstaged/ a");
        w.sh("sed -i s/agent/changed/ b; git add b");
        let state = || {
            w.sh(
                "git fsck --no-dangling 2>&1; git status -s; git show :a :b | grep '[a-z]' | xargs",
            )
        };
        let (id, before) = (w.ids("stage").0, state());
        w.ctl(&["revert", &id, "--theirs"]);
        assert_eq!(state(), "MM a\nmine\n");
        w.ctl(&["undo"]);
        assert_eq!(state(), before);
        w.ctl(&["revert", &id, "--ours"]);
        assert_eq!(state(), "MM a\nM  b\nmine changed\n");
        w.ctl(&["undo"]);
        let said = w.try_ctl(&["revert", &id, "--markers"]).exits(3);
        said.says("stay staged in b");
        w.ctl(&["undo"]);

        // What has been committed is not staged as a change back.
        w.sh("git commit -qm mine; git add a");
        w.ctl(&["revert", &id, "--theirs"]);
        assert_eq!(state(), "MM a\n M b\nagent mine unstaged changed\n");
    });
}

#[test]
fn undo_leaves_the_record_of_a_remote_and_a_rewind_says_that_it_does_not() {
    run_as_user(|w| {
        let (start, clean) = w.start(&format!("{CLEAN} {ORIGIN}"), &[]);
        w.sh("echo x >> a; git commit -qam fix; git push -q");
        w.ctl(&["undo"]).says("What was pushed stays on the remote");
        assert_eq!(state(w), "first\nfix\n");
        w.ctl(&["redo"]);
        w.sh("echo y >> a; git commit -qam second");
        w.sh("git push -q");
        w.sh("git clone -q ~/origin ~/other; cd ~/other; git commit -q --allow-empty -m theirs; git push -q");
        w.sh("git fetch -q");
        w.ctl(&["undo"]).says("Passed over").says("second");
        assert_eq!(state(w), "fix\ntheirs\n");
        w.sh("git pull -q");
        w.ctl(&["undo"]);
        assert_eq!(state(w), "fix\ntheirs\n");
        w.ctl(&["rewind", &start])
            .says("`git fetch` brings it up to date");
        assert_same(&w.tree(), &clean, "a rewind is exact");
    });
}

#[test]
fn a_submodule_goes_back_with_its_head() {
    for scope in ["workspace", "repository"] {
        run_as_user(move |w| {
            w.configure(&format!("scope = '{scope}'"));
            w.start(&format!("mkdir ~/up; (cd ~/up; {CLEAN}); {CLEAN} git -c protocol.file.allow=always submodule add -q ~/up web
                cd web; echo local >> a; git commit -qam unpushed"), &[]);
            let state =
                || w.sh("git log -1 --format=%s; cd web; git log -1 --format=%s; git status -s");
            w.sh("cd web; overlayctl checkpoint good; git reset -q --hard origin/main");
            w.sh("git commit -qm outer .gitmodules");
            w.sh("cd web; overlayctl undo");
            assert_eq!(state(), "outer\nunpushed\n");
            w.sh("cd web; overlayctl redo");
            assert_eq!(state(), "outer\nfirst\n");
            w.sh("cd web; overlayctl rewind good --keep-git");
            assert_eq!(state(), "outer\nfirst\n M a\n");
            w.sh("cd web; overlayctl rewind good");
            assert_eq!(state(), "outer\nunpushed\n");
            w.turn_in(
                "web",
                "one",
                "inner",
                &["echo more >> b; git commit -qam inner"],
            );
            w.sh(&format!("cd web; overlayctl revert {}", w.ids("inner").0));
            assert_eq!(state(), "outer\nunpushed\n");
        });
    }
}

#[test]
fn the_recipes_bring_back_what_a_rebase_a_reset_and_a_clean_destroyed() {
    run_as_user(|w| {
        let branches = "git branch base; echo mine > a; git commit -qam mine; git checkout -q base; echo theirs > a; git commit -qam theirs; git checkout -q main";
        let (_, clean) = w.start(
            &format!("{CLEAN} echo .env > .git/info/exclude; echo KEY > .env; {branches}"),
            &[],
        );
        let step_of = |words: &str| {
            w.sh(&format!(
                "overlayctl log | grep -m1 '{words}' | grep -om1 '^s[0-9]*'"
            ))
        };
        for rest in ["true", "git rebase --skip"] {
            w.sh(&format!("git rebase base || {rest}"));
            w.ctl(&["rewind", step_of("git rebase base").trim()]);
            assert_same(&w.tree(), &clean, rest);
        }
        w.sh("echo staged >> a; git add a; echo unstaged >> a; echo draft > draft");
        let status = w.sh("git status -s --ignored");
        w.sh("git reset -q --hard base");
        w.sh("git clean -qfdx");
        w.sh("echo later > later");
        let steps = [step_of("git reset"), step_of("git clean")];
        w.ctl(&["revert", steps[0].trim(), steps[1].trim()]);
        let kept = status.replace("!!", "?? later\n!!");
        assert_eq!(
            w.sh("git status -s --ignored; git log -1 --format=%s"),
            kept + "mine\n"
        );
    });
}

#[test]
fn what_a_prompt_destroyed_in_git_comes_back_or_is_named_after_later_work() {
    run_as_user(|w| {
        let kept = "git branch packed; git pack-refs --all; git branch wip/loose; git tag v1
            echo wip >> a; git stash -q; echo true > .git/hooks/check
            git commit -q --allow-empty -m mine";
        w.start(&format!("{CLEAN} {kept}"), &[]);
        let state =
            "git for-each-ref; git stash list; cat .git/hooks/check; git fsck --no-dangling 2>&1";
        let before = w.sh(state);
        let drop =
            "git stash drop -q; git branch -qD wip/loose; git tag -d v1; rm .git/hooks/check";
        w.turn("one", "tidy", &[drop]);
        w.sh("echo m > mine; git add mine");
        revert(w, "tidy");
        assert_eq!(w.sh(state), before);
        assert_eq!(w.sh("git status -s"), "A  mine\n");

        let reset = "git branch -qD packed; git reset -q --soft HEAD~";
        w.turn("one", "reset", &[reset]);
        w.sh("echo m > more; git add more");
        let said = w.try_ctl(&["revert", &w.ids("reset").0]).exits(3).out;
        let cures = Vec::from_iter(said.split('`').filter(|it| it.starts_with("git ")));
        assert_eq!(cures.len(), 2, "{said}");
        w.sh(&cures.join("\n"));
        assert_eq!(
            w.sh("git log -1 --format=%s rescued; git branch --list packed"),
            "mine\n  packed\n"
        );
    });
}
