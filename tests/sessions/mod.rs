//! Sessions and prompts. The modules have worktrees, finding things, the repository scope, and
//! agents that nothing records.

mod background;
mod finding;
mod lines;
mod long;
mod projects;
mod repositories;
mod retry;
mod scope;
mod states;
mod unrecorded;
mod worktrees;

use crate::common::agent::{each, event, tool_call, turn_script};
use crate::common::terminal::Terminal;
use crate::common::{self, REPO, run, run_as_user};
use serde_json::json;

#[test]
fn a_prompt_is_listed_compared_and_taken_back_as_one() {
    run_as_user(|w| {
        w.start("seq 40 > f", &[]);
        w.turn("one", "first", &["sed -i s/^3$/three/ f"]);
        w.turn("one", "only a question", &["true"]);
        w.turn(
            "one",
            "second",
            &[
                "sed -i s/^20$/draft/ f; touch gone",
                "sed -i s/draft/twenty/ f; rm gone; echo x > helper",
            ],
        );
        w.turn("one", "third", &["sed -i s/^38$/late/ f"]);
        let prompts = w.json(&["log", "--prompts"]);
        assert_eq!(each(&prompts, "text"), ["third", "second", "first"]);
        assert_eq!(each(&prompts[1]["changes"], "path"), ["f", "helper"]);
        let (second, session) = w.ids("second");
        assert_eq!(
            each(&w.json(&["log", "--of", &second]), "session"),
            [&session; 2]
        );
        let patch = w.ctl(&["diff", &second]).out;
        assert!(
            patch.contains("-20\n+twenty") && !patch.contains("draft") && !patch.contains("three"),
            "{patch}"
        );
        assert!(
            w.ctl(&["show", &format!("after {second}"), "f"])
                .out
                .contains("twenty")
        );
        assert!(!w.ctl(&["show", &second, "f"]).out.contains("twenty"));
        w.try_ctl(&["show", &second, "helper"])
            .exits(1)
            .says(&format!("{second}+"));
        assert_eq!(w.ctl(&["show", &format!("{second}+"), "helper"]).out, "x\n");
        let found = w.json(&["bisect", &session, "--", "sh", "-c", "! grep -q twenty f"]);
        assert_eq!(found["step"], prompts[1]["steps"][1]);
        w.ctl(&["revert", &second])
            .says(&format!("prompt {second} \"second\" (2 steps)"));
        assert_eq!(w.sh("ls; grep '[a-z]' f"), "f\nthree\nlate\n");
        w.ctl(&["rewind", &session]);
        assert_eq!(w.read("f"), w.sh("seq 40"));
        w.try_ctl(&["diff", "p99"])
            .exits(1)
            .says("no prompt p99")
            .says("log --prompts");
    });
}

#[test]
fn agents_at_the_same_time_never_mix_and_a_resumed_session_stays_one() {
    run_as_user(|w| {
        w.start("seq 60 > shared", &[]);
        let agent = |name: &str, line: u32| {
            let edit = format!("flock ~/lock sed -i s/^{line}$/{name}/ shared");
            w.script(&turn_script(
                name,
                name,
                &[
                    &format!("for i in 1 2 3 4 5; do echo $i > {name}$i; sleep 0.02; done"),
                    &edit,
                ],
            ))
        };
        w.sh(&format!(
            "bash {} & bash {} & bash {} & wait",
            agent("a", 5),
            agent("b", 30),
            agent("c", 55)
        ));
        w.ctl(&["reload", "--restart"]);
        w.turn("b", "more of b", &["echo > b6"]);
        w.unmount();
        w.mount(&[]);
        w.turn("b", "the rest of b", &["echo > b7"]);
        let sessions = w.json(&["log", "--sessions"]);
        assert_eq!(
            (
                sessions.as_array().unwrap().len(),
                sessions[0]["prompts"].as_array().unwrap().len()
            ),
            (3, 3)
        );
        let text = w.ctl(&["log"]).out;
        assert_eq!(
            text.matches("prompt: ").count(),
            5,
            "each prompt is quoted once:\n{text}"
        );
        w.ctl(&["revert", &w.ids("b").1]);
        assert_eq!(
            w.sh("ls | xargs; grep '[a-z]' shared | xargs"),
            "a1 a2 a3 a4 a5 c1 c2 c3 c4 c5 shared\na c\n"
        );
    });
}

#[test]
fn a_prompts_diff_leaves_out_what_others_did_to_its_file_meanwhile() {
    run_as_user(|w| {
        w.start("seq 40 > f", &[]);
        w.turn("one", "mine", &["sed -i s/^2$/early/ f"]);
        w.turn("two", "theirs", &["sed -i s/^20$/other/ f"]);
        w.sh(&format!(
            "bash {}",
            w.script(&tool_call("one", "sed -i s/^39$/late/ f"))
        ));
        let patch = w.ctl(&["diff", &w.ids("mine").0]).out;
        assert!(
            patch.contains("+early") && patch.contains("+late") && !patch.contains("other"),
            "{patch}"
        );
    });
}

#[test]
fn one_process_can_hold_two_conversations() {
    run_as_user(|w| {
        w.start("", &[]);
        let call = json!({ "tool_use_id": "1", "tool_name": "Bash", "tool_input": { "command": "touch first; true" } });
        let script = [
            event("one", "UserPromptSubmit", json!({ "prompt": "first" })),
            event("one", "PreToolUse", call.clone()),
            turn_script("two", "second", &["touch second"]),
            "bash -c 'touch first; true'\n".into(),
            event("one", "PostToolUse", call),
        ];
        w.sh(&format!("bash {}", w.script(&script.concat())));
        for prompt in w.json(&["log", "--prompts"]).as_array().unwrap() {
            assert_eq!(
                each(&prompt["changes"], "path"),
                [prompt["text"].as_str().unwrap()]
            );
        }
        assert_ne!(w.ids("first").1, w.ids("second").1);
    });
}

#[test]
fn a_run_offers_to_take_back_only_itself() {
    run_as_user(|w| {
        w.start("", &[]);
        let take_back = |said: &str| w.sh(said.split("To take it back:").nth(1).expect(said));
        w.agent(&[], "touch earlier").exits(0);
        let said = w.sh("overlayctl run --actor bot -- sh -c 'until [ -e ours ]; do sleep 0.02; done; touch theirs' 2>/dev/null &
                         overlayctl run --actor bot -- sh -c 'touch ours; until [ -e theirs ]; do sleep 0.02; done' 2>&1; wait");
        assert!(!said.contains("theirs"), "{said}");
        take_back(&said);
        assert_eq!(w.sh("ls | xargs"), "earlier theirs\n");
        // A session that an earlier run began is not this run's to take back.
        let resume = |prompt: &str| {
            w.ctl(&[
                "run",
                "--",
                "bash",
                &w.script(&turn_script("one", prompt, &[&format!("touch {prompt}")])),
            ])
            .err
        };
        resume("begun");
        take_back(&resume("resumed"));
        assert_eq!(w.sh("ls | xargs"), "begun earlier theirs\n");
        assert_eq!(w.ids("begun").1, w.ids("resumed").1);
    });
}

#[test]
fn an_agent_reverts_and_hears_of_its_own_session_only() {
    run_as_user(|w| {
        w.start("git init -q a; git init -q b", &[]);
        w.turn_in("a", "one", "first", &["echo 1 > one"]);
        w.turn_in("a", "two", "second", &["echo 2 > two"]);
        w.turn_in("b", "three", "third", &["echo 3 > three"]);
        let (first, second) = (w.ids("first").0, w.ids("second").0);
        w.turn_in(
            "a",
            "two",
            "meddle",
            &[&format!("overlayctl revert {first}")],
        )
        .says("its other sessions");
        w.turn_in(
            "a",
            "two",
            "retreat",
            &[&format!("overlayctl revert {second}")],
        );
        assert_eq!(w.sh("ls a"), "one\n");

        w.ctl(&["revert", &first]);
        assert!(w.turn_in("a", "one", "again", &[]).out.contains("a/one"));
        assert_eq!(
            w.turn_in("a", "two", "again", &[]).out + &w.turn_in("b", "three", "again", &[]).out,
            ""
        );
        // What the user takes back of their own work concerns those who work in that repository.
        w.sh("touch b/mine");
        w.sh("cd b; overlayctl undo");
        assert_eq!(w.turn_in("a", "two", "again", &[]).out, "");
        assert!(w.turn_in("b", "three", "again", &[]).out.contains("b/mine"));
    });
}

#[test]
fn reverting_a_prompt_says_what_becomes_of_its_commit() {
    run_as_user(|w| {
        let (_, before) = w.start(REPO, &[]);
        let commit = [
            "echo new > feature",
            "git add feature; git commit -qm 'Add a feature' feature",
        ];
        w.turn("one", "feature", &commit);
        w.ctl(&["revert", &w.ids("feature").0])
            .says("takes 1 commit out")
            .says("Add a feature");
        common::assert_same(&w.tree(), &before, "after the revert");
        w.turn("one", "again", &commit);
        w.sh("git commit -qm later");
        let report = w.json(&["revert", &w.ids("again").0]);
        assert_eq!(each(&report["kept_commits"], "subject"), ["Add a feature"]);
        assert_eq!(
            w.sh("git fsck --no-dangling; git log --format=%s | xargs; git status -s feature"),
            "later Add a feature first\n D feature\n"
        );
    });
}

#[test]
fn a_checkpoint_wins_over_an_id_and_is_listed() {
    run_as_user(|w| {
        w.start("echo 0 > f", &[]);
        w.turn("one", "first", &["echo 1 > f"]);
        w.sh("overlayctl checkpoint p1; overlayctl checkpoint a1; echo 2 > f; overlayctl checkpoint a1");
        assert_eq!(
            each(&w.json(&["checkpoint", "--list"]), "name"),
            ["a1", "p1"]
        );
        w.ctl(&["diff", "p1"]).says("-1\n+2");
        w.ctl(&["rewind", "p1"]);
        assert_eq!(w.read("f"), "1\n");
    });
}

#[test]
fn ids_are_not_used_again_and_a_purge_erases_the_prompt() {
    run_as_user(|w| {
        w.start("", &[]);
        w.turn(
            "one",
            "the key is HUNTER2",
            &["echo key > .env", "touch other"],
        );
        w.turn("one", "is HUNTER2 safe?", &[]);
        let old = w.ids("the key is HUNTER2");
        w.ctl(&["purge", "--yes", ".env"]);
        w.unmount();
        w.try_sh(&format!("grep -r HUNTER2 {:?}", w.store()))
            .exits(1);
        w.ctl(&["gc", "--before", "now"]);
        w.mount(&[]);
        w.turn("two", "new", &["touch new"]);
        assert_eq!(
            (old, w.ids("new")),
            (("p1".into(), "a1".into()), ("p3".into(), "a2".into()))
        );
    });
}

#[test]
fn review_opens_on_prompts_and_searches() {
    run(|w| {
        w.start(&format!("{REPO} seq 30 > f"), &[]);
        w.turn(
            "one",
            "rework f",
            &["sed -i s/^2$/NEEDLE/ f", "sed -i s/^28$/second/ f"],
        );
        w.turn("one", "write docs", &["echo docs > docs"]);
        w.sh("touch src/c.txt; git status");
        let (terminal, prompt) = (Terminal::open(w), w.ids("rework f").0);
        terminal.start("overlayctl review");
        let screen = terminal.shows("rework f");
        assert!(
            !screen.contains("sed -i") && !screen.contains("git status"),
            "{screen}"
        );
        terminal.press(&["j", "l", "l", "j"]);
        terminal.reject(&format!("hunk 2 of f in {prompt}"));
        terminal.shows("Rejected hunk 2");
        assert_eq!(w.sh("grep '[a-zA-Z]' f"), "NEEDLE\n");
        terminal.press(&["h", "h", "o"]);
        terminal.shows("sed -i s/^28");
        terminal.press(&["/", "docs", "Enter"]);
        assert!(!terminal.shows("With \"docs\"").contains("rework"));
        terminal.reject(&format!("all of prompt {}", w.ids("write docs").0));
        terminal.shows("Rejected all");
        assert!(!w.path("docs").exists());
    });
}
