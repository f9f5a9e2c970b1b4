//! A hook saves what it can of any input, and marks the rest in the log.

use std::fs;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use super::saved;
use crate::common::{self, Workspace, run_as_user};

/// Sends what the shell commands in `source` print as one event, and ends the call. Neither the
/// hook nor its worker may have more than 100 MB of data.
#[track_caller]
fn hook(w: &Workspace, source: &str) {
    let stop = json!({ "hook_event_name": "Stop", "session_id": "one" });
    let script = format!(
        "(cd ~; {source}) | (ulimit -d 100000; exec overlayctl hook claude) || exit 1
         echo '{stop}' | overlayctl hook claude"
    );
    assert_eq!(w.sh(&format!("bash {}", w.script(&script))), "");
}

/// The start of an event, whose object is still open.
fn head(w: &Workspace, name: &str, tool: &str) -> String {
    let fields = json!({
        "hook_event_name": name, "session_id": "one", "cwd": w.dir,
        "tool_name": tool, "tool_use_id": common::now(),
    });
    fields.to_string().replace('}', ",")
}

fn bulk(megabytes: u32) -> String {
    format!(
        r"yes '{}\n' | tr -d '\n' | head -c {megabytes}000000",
        "x".repeat(998)
    )
}

/// More than a hook may keep in memory, or what an emulated machine can read in a hook's time.
fn huge() -> String {
    bulk((120 / common::slowness()).max(20))
}

/// Announces a shell command, and returns its step.
#[track_caller]
fn announce(w: &Workspace, command: &str) -> Value {
    let (file, input) = (w.scratch.join("event"), json!({ "command": command }));
    let head = head(w, "PreToolUse", "Bash");
    fs::write(&file, format!(r#"{head}"tool_input":{input}}}"#)).unwrap();
    hook(w, &format!("cat {file:?}"));
    let step = newest(w);
    let label = step["command"].as_str().unwrap();
    assert!(command.starts_with(label.trim_end_matches('…')), "{label}");
    step
}

fn newest(w: &Workspace) -> Value {
    w.json(&["log", "-n", "1"])[0].clone()
}

fn is_marked(step: &Value) -> bool {
    step["irreversible"].to_string().contains("not saved")
}

/// For the cases that only end when time is up.
fn shorten_time(w: &mut Workspace) {
    let seconds = common::stretched(Duration::from_secs(3)).as_secs();
    w.env
        .push(("OVERLAYCTL_HOOK_SECONDS".into(), seconds.to_string()));
}

#[test]
fn a_huge_write_has_its_path_saved_in_any_order_of_fields() {
    run_as_user(|w| {
        w.start("touch ~/first ~/last ~/nested", &[]);
        let (home, bulk) = (w.home.display(), huge());
        let head = || head(w, "PreToolUse", "Write");
        let nest = |bracket| format!("head -c 1000000 /dev/zero | tr '\\0' '{bracket}'");
        for (name, start, middle, end) in [
            (
                "first",
                format!(
                    r#"{}"tool_input":{{"file_path":"{home}/first","content":""#,
                    head()
                ),
                bulk.clone(),
                r#""}}"#.into(),
            ),
            (
                "last",
                r#"{"tool_input":{"content":""#.into(),
                bulk.clone(),
                format!(
                    r#"\ud83d","file_path":"{home}/last"}},{}"a":0}}"#,
                    &head()[1..]
                ),
            ),
            (
                "nested",
                format!(r#"{}"tool_input":{{"a":"#, head()),
                format!("{}; {}", nest('['), nest(']')),
                format!(r#","file_path":"{home}/nested"}}}}"#),
            ),
        ] {
            hook(
                w,
                &format!("printf %s '{start}'; {middle}; printf %s '{end}'"),
            );
            let step = newest(w);
            assert!(saved(w, &step) == [name] && !is_marked(&step), "{step}");
        }
    });
}

#[test]
fn a_huge_prompt_is_logged_by_its_start() {
    run_as_user(|w| {
        w.start("touch ~/a", &[]);
        let head = head(w, "UserPromptSubmit", "");
        hook(
            w,
            &format!(
                r#"printf %s '{head}"prompt":"Read '; {}; echo '"}}'"#,
                huge()
            ),
        );
        let prompt = announce(w, "rm ~/a")["prompt"].to_string();
        assert!(prompt.starts_with("\"Read xxx"), "{prompt}");
    });
}

#[test]
fn the_files_of_a_huge_patch_or_here_document_are_saved() {
    run_as_user(|w| {
        w.start("touch ~/a ~/b ~/c", &[]);
        let (home, bulk) = (w.home.display(), bulk(4));
        let [a, b, c] = ["a", "b", "c"].map(|name| format!(r"*** Update File: {home}/{name}\n"));
        let head = head(w, "PreToolUse", "apply_patch");
        hook(
            w,
            &format!(
                r#"printf %s '{head}"tool_input":{{"command":"{a}'; {bulk}; printf %s '{b}'; {bulk}; printf %s '{c}"}}}}'"#
            ),
        );
        let step = newest(w);
        assert!(
            saved(w, &step) == ["a", "b", "c"] && !is_marked(&step),
            "{step}"
        );

        let lines = "Some text.\n".repeat(400_000);
        let step = announce(w, &format!("cat > ~/a <<EOF\n{lines}EOF\nrm ~/b"));
        assert!(saved(w, &step) == ["a", "b"] && is_marked(&step), "{step}");
    });
}

#[test]
fn a_command_that_explodes_is_marked_and_its_plain_paths_are_saved() {
    run_as_user(|w| {
        w.start("touch ~/a", &[]);
        let names: String = (0..200_000).map(|n| format!("n{n} ")).collect();
        let nest = |opens: &str, closes: &str| {
            format!("{}x{}", opens.repeat(20_000), closes.repeat(20_000))
        };
        for command in [
            format!("rm {names}~/a {names}"),
            format!("rm {} ~/a", "{a,b}".repeat(40)),
            format!("rm {} ~/a", nest("{a,", "}")),
            format!("echo {}; rm ~/a", nest("$(", ")")),
            format!("{}; rm ~/a", nest("if :; then ", "; fi")),
        ] {
            let step = announce(w, &command);
            assert!(saved(w, &step) == ["a"] && is_marked(&step), "{step}");
        }
    });
}

#[test]
fn thousands_of_names_or_matches_all_come_back() {
    run_as_user(|w| {
        let (start, _) = w.start("mkdir ~/d ~/e; touch ~/d/{1..2100} ~/e/{1..100}", &[]);
        let names: String = (1..=100).map(|n| format!("\"$HOME/e/{n}\" ")).collect();
        let command = format!("rm ~/d/* {names}");
        assert!(!is_marked(&announce(w, &command)));
        w.sh(&command);
        w.ctl(&["rewind", &start, "--outside"]);
        assert_eq!(w.sh("find ~/d ~/e -type f | wc -l"), "2200\n");
    });
}

#[test]
fn a_long_list_of_names_in_a_file_is_read() {
    run_as_user(|w| {
        w.start("touch ~/a; (echo ~/a; yes '' | head -300000) > list", &[]);
        assert_eq!(saved(w, &announce(w, "xargs rm < list")), ["a"]);
        w.sh("yes '' | head -3000000 >> list");
        assert!(is_marked(&announce(w, "xargs rm < list")));
    });
}

#[test]
fn a_file_that_is_saved_in_parts_comes_back_whole() {
    run_as_user(|w| {
        let (start, _) = w.start(
            "head -c 5M /dev/urandom > ~/big; truncate -s 20M ~/big; head -c 5M /dev/urandom >> ~/big",
            &[],
        );
        let sum = w.sh("cksum ~/big");
        assert_eq!(saved(w, &announce(w, "rm ~/big")), ["big"]);
        w.sh("rm ~/big");
        w.ctl(&["rewind", &start, "--outside"]);
        assert_eq!(w.sh("cksum ~/big"), sum);
    });
}

#[test]
fn an_event_that_never_ends_counts_as_far_as_it_came() {
    run_as_user(|w| {
        w.start("touch ~/endless ~/stalled", &[]);
        shorten_time(w);
        // The second writes nothing more, and ends when its reader does.
        let stall = "python3 -c 'import select; p = select.poll(); p.register(1, 0); p.poll()'";
        for (name, rest) in [("endless", "yes"), ("stalled", stall)] {
            let (head, path) = (head(w, "PreToolUse", "Write"), w.home.join(name));
            hook(
                w,
                &format!(
                    r#"printf %s '{head}"tool_input":{{"file_path":{path:?},"content":"'; {rest}"#
                ),
            );
            let step = newest(w);
            assert!(saved(w, &step) == [name] && is_marked(&step), "{step}");
        }
        hook(w, stall);
        common::eventually("an event that never began is marked", || {
            let step = newest(w);
            step["command"] == "(unknown)" && is_marked(&step)
        });
    });
}

#[test]
fn a_call_that_a_stalled_daemon_missed_is_marked_when_it_goes_on() {
    run_as_user(|w| {
        w.start("touch ~/a", &[]);
        shorten_time(w);
        let event = head(w, "PreToolUse", "Bash") + r#""tool_input":{"command":"rm ~/a"}}"#;
        let (worker, mut hook) = (w.worker(), w.command("sh"));
        let script = format!("echo '{event}' | overlayctl hook claude");
        common::freeze(worker);
        let ran = hook.current_dir(&w.home).args(["-c", &script]).output();
        kill(worker, Signal::SIGCONT).unwrap();
        assert_eq!(common::Ran::from(ran.unwrap()).exits(0).out, "");
        common::eventually("the call is marked", || is_marked(&newest(w)));
        let step = newest(w);
        assert_eq!([&step["actor"], &step["command"]], ["claude", "rm ~/a"]);
    });
}
