//! One mount over many repositories: `scope = "repository"`, and the history that they had before.

use crate::common::agent::each;
use crate::common::{REPO, Workspace, assert_same, now, run_as_user, snapshot};

fn json_in(w: &Workspace, dir: &str, words: &str) -> serde_json::Value {
    serde_json::from_str(&w.sh(&format!("cd {dir}; overlayctl --json {words}"))).unwrap()
}

fn two_repositories(w: &Workspace) -> String {
    w.configure("scope = \"repository\"");
    w.start(&format!("mkdir one two docs; echo thesis > docs/a; echo more > docs/b; (cd one; {REPO}); cd two; {REPO}"), &[]).0
}

#[test]
fn commands_keep_to_the_repository_and_follow_it_when_it_moves() {
    run_as_user(|w| {
        let start = two_repositories(w);
        let before = snapshot(&w.path("one"));
        for script in [
            "echo 1 > one/src/a.txt; echo 1 > two/draft.md",
            "rm two/.env",
            "mkdir code; mv one code/moved",
            "rm code/moved/draft.md",
        ] {
            w.agent(&[], script).exits(0);
        }
        let log = json_in(w, "code/moved/src", "log");
        assert_eq!(
            log.as_array()
                .unwrap()
                .iter()
                .map(|step| step["paths"].to_string())
                .filter(|paths| paths != "[]")
                .collect::<String>(),
            r#"["draft.md"]["src/a.txt"]"#
        );
        assert_eq!(
            each(&json_in(w, "code/moved", "log --deleted"), "path"),
            ["draft.md"]
        );
        assert_eq!(
            json_in(w, "code/moved", "log --all")
                .as_array()
                .unwrap()
                .len(),
            5
        );
        w.sh(&format!("cd code/moved; overlayctl diff {start} | git apply -R --check; overlayctl export {start} ../copy"));
        assert_same(&snapshot(&w.path("code/copy")), &before, "in the export");
        w.sh(&format!("cd code/moved; overlayctl revert --actor bot --since {start} -- src; overlayctl restore draft.md"));
        assert_same(
            &snapshot(&w.path("code/moved")),
            &before,
            "after the revert",
        );
        assert_eq!(
            w.sh("cat two/draft.md; ls -A two | grep -c env || true"),
            "1\n0\n"
        );
        // In no repository, the scope is the directory.
        w.sh(&format!(
            "cd docs; rm a; overlayctl rewind {start}; test -e a; test -e ../code/moved"
        ));
    });
}

#[test]
fn what_an_agent_did_elsewhere_is_shown_and_taken_back_on_request() {
    run_as_user(|w| {
        let start = two_repositories(w);
        let before = w.tree();
        let wreck = |prompt| {
            w.turn_in(
                "one",
                "one",
                prompt,
                &["rm -r ../docs", "rm draft.md; mkdir ../two/node_modules"],
            )
        };
        let is_whole = || {
            w.sh("rmdir two/node_modules");
            assert_same(&w.tree(), &before, "in the end")
        };
        wreck("tidy");
        assert!(
            w.sh("cd one; overlayctl log --prompts")
                .contains("docs, 2 files")
        );
        assert_eq!(
            json_in(w, "two", "log --prompts")[0]["changes"][0]["path"],
            "node_modules"
        );
        let id = w.ids("tidy").0;
        assert!(
            w.sh(&format!(
                "cd one; overlayctl revert {id}; test -e draft.md; test ! -e ../docs"
            ))
            .contains("--outside takes it back")
        );
        assert!(
            w.sh(&format!("cd one; overlayctl diff {id} --outside"))
                .contains("-thesis")
        );
        w.sh(&format!("cd one; overlayctl revert {id} --outside; overlayctl undo; test ! -e ../docs; overlayctl redo"));
        is_whole();
        wreck("again");
        w.sh(&format!(
            "echo mine > letter; cd one; overlayctl rewind {start} --outside; rm ../letter"
        ));
        is_whole();
        wreck("once more");
        w.sh("cd one; overlayctl undo; overlayctl undo --outside");
        is_whole();
    });
}

#[test]
fn a_larger_mount_leaves_a_projects_earlier_history_in_reach() {
    run_as_user(|w| {
        let code = w.dir.clone();
        w.sh("mkdir app");
        w.dir = code.join("app");
        let (start, before) = w.start(&format!("{REPO} seq 30000 > big"), &[]);
        w.sh(
            "overlayctl checkpoint good; echo old >> big; rm .env; echo x > src/a.txt; touch born",
        );
        w.unmount();
        w.dir = code.clone();
        w.ctl(&["mount"]).says("history in a store of its own");
        w.sh("mv app renamed");
        w.dir = code.join("renamed");
        w.agent(&[], "sed -i 1d big; rm -r src/inner; touch later")
            .exits(0)
            .says("changed 4 paths");
        let (latest, wreck) = (now(), w.tree());
        w.ctl(&["log"]).says("--earlier");
        w.ctl(&["log", "--earlier"]).says("D .env");
        assert_eq!(w.ctl(&["show", "good", "big"]).out, w.sh("seq 30000"));
        w.ctl(&["restore", "--earlier", ".env"]);
        assert_eq!(w.read(".env"), "TOKEN=1\n");
        for name in ["born", "later"] {
            w.try_ctl(&["restore", "--from", "good", name]).exits(1);
            assert!(w.path(name).exists());
        }
        w.assert_rewinds(&start, &before);
        w.assert_rewinds(&latest, &wreck);
        assert_eq!(w.sh("ls -A .."), "renamed\n");
    });
}

#[test]
fn the_store_that_was_used_last_answers_and_forget_deletes_just_one() {
    run_as_user(|w| {
        let code = w.dir.clone();
        w.sh("mkdir app; overlayctl mount app; touch \"$PWD/app/early\"; overlayctl unmount app");
        w.start("", &[]);
        w.sh("touch app/late");
        w.try_ctl(&["forget", "--yes", "."])
            .exits(1)
            .says("is mounted");
        w.unmount();
        assert!(w.sh("cd app; overlayctl log").contains("app/late"));
        w.sh("cd app; overlayctl run -- true");
        assert!(w.is_mounted());
        w.try_ctl(&["forget", "app"]).exits(2).says("--yes");
        w.agent(&[], "overlayctl forget --yes app")
            .exits(1)
            .says("may not");
        w.ctl(&["forget", "--yes", "app"]);
        w.try_ctl(&["forget", "--yes", "app"])
            .exits(1)
            .says("no history of its own");
        assert_eq!(
            each(&w.json(&["list"]), "workspace"),
            [code.to_str().unwrap()]
        );
        assert_eq!(w.sh("ls app | xargs"), "early late\n");
    });
}
