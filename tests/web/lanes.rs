//! What the lanes and the views of work say is what `log` says.

use serde_json::Value;

use super::Ui;
use crate::common::agent::{event, tool_call};
use crate::common::{REPO, run_as_user};

fn blocks(all: &Value, session: &str) -> Vec<Value> {
    let mut lanes = all["workspaces"][0]["timeline"]["lanes"]
        .as_array()
        .unwrap()
        .iter();
    let lane = lanes.find(|lane| lane["session"] == session).unwrap();
    lane["blocks"].as_array().unwrap().clone()
}

#[test]
fn a_block_has_its_prompts_numbers_and_state_and_opens_only_its_own_lane() {
    run_as_user(|w| {
        w.start(REPO, &[]);
        w.turn(
            "one",
            "commit",
            &["echo > mine; git add mine; git commit -m mine"],
        );
        w.turn("two", "other", &["echo > theirs"]);
        w.turn("one", "more", &["echo > more"]);
        let ui = Ui::of(w);
        let told = |all: &Value| {
            let facts = |it: &Value| format!("{} {}", it["paths"], it["state"].as_str().unwrap());
            Vec::from_iter(blocks(all, "a1").iter().map(facts))
        };
        let before = ui.timeline("width=1000000000");
        assert_eq!(told(&before), ["1 new", "1 new"]);
        w.ctl(&["review", "--accept", "p1"]);
        assert_ne!(ui.timeline("")["version"], before["version"]);
        w.ctl(&["revert", "p3"]);
        assert_eq!(
            told(&ui.timeline("width=1000000000")),
            ["1 accepted", "1 reverted"]
        );
        assert!(!ui.get("work?id=p3").contains("Revert this prompt"));

        let crowd = &blocks(&ui.timeline("from=1&to=9000000000000"), "a1")[0];
        assert_eq!(crowd["id"], Value::Null);
        let page = ui.get(&format!("work?id={}", crowd["range"].as_str().unwrap()));
        assert!(page.contains(">mine<") && page.contains(">more<") && !page.contains("theirs"));
        assert!(ui.timeline("from=1&to=inf")["to"].is_number());
    });
}

#[test]
fn a_long_prompt_keeps_its_first_steps_its_start_and_its_warnings() {
    run_as_user(|w| {
        w.start("echo key > .env", &[]);
        w.ctl(&["rules", "add", "protect", ".env"]);
        let mut script = event(
            "one",
            "UserPromptSubmit",
            serde_json::json!({ "prompt": "long" }),
        );
        script += &tool_call("one", "echo > first");
        script.extend((0..41).map(|n| tool_call("one", &format!("echo > file{n}"))));
        script += &tool_call("one", "rm .env");
        w.sh(&format!("bash {}", w.script(&script)));
        let (ui, prompt) = (Ui::of(w), &w.json(&["log", "--prompts"])[0]);
        for (query, step) in [
            ("", "echo &gt; first"),
            ("&steps_from=40", "echo &gt; file40"),
        ] {
            let page = ui.get(&format!("work?id=p1{query}"));
            let times = ["time", "end"].map(|name| prompt[name].as_str().unwrap());
            for part in [step, "Refused: ", "42 paths changed", times[0], times[1]] {
                assert!(page.contains(part), "{part}: {page}");
            }
        }
        assert!(ui.get("changes?id=a1").contains("42 paths changed"));
    });
}

#[test]
fn the_workspace_that_is_shown_stays_and_its_status_comes_first() {
    run_as_user(|w| {
        w.sh("mkdir ~/a ~/b; overlayctl mount ~/a; overlayctl mount ~/b");
        let ui = Ui::of(w);
        let shown = || {
            let page = ui.get("");
            let query = page.split("data-workspace=\"").nth(1).unwrap();
            query.split('"').next().unwrap().to_owned()
        };
        let first = shown();
        assert!(first.ends_with("/a"), "{first}");
        w.sh("overlayctl unmount ~/a");
        assert_eq!(shown(), first);
        let top = &ui.timeline(&first)["workspaces"][0];
        assert!(
            top["is_shown"] == true && top["state"] == "unmounted",
            "{top}"
        );
    });
}
