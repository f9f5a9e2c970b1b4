//! Following lines through history: in a revert, in `blame`, and `diff -w`.

use serde_json::{Value, json};

use crate::common::{Workspace, run_as_user};

/// For each line, its prompt's text, or else its actor, or `-` if it is older than history.
#[track_caller]
fn writers(w: &Workspace, args: &[&str]) -> String {
    let writer = |line: &Value| {
        let known = line["prompt"].as_str().or(line["actor"].as_str());
        known.unwrap_or("-").to_owned()
    };
    let lines = w.json(&[&["blame"], args].concat());
    Vec::from_iter(lines.as_array().unwrap().iter().map(writer)).join(" ")
}

#[test]
fn a_prompt_comes_out_from_under_a_formatter_and_from_beside_later_work() {
    run_as_user(|w| {
        w.start(
            r"printf 'call(first, retries(3), last)\nend()\n' > a.js",
            &[],
        );
        let edits = [
            "sed -i -e s/3/9/ -e '1a one()' a.js",
            "echo 'x(1)' > new.js",
        ];
        w.turn("a", "retries", &edits);
        w.turn("a", "second", &["sed -i '2a two()' a.js; mv a.js b.js"]);
        let formatted = "call(\n  first,\n  retries(9),\n  last,\n);\none();\ntwo();\nend();\n";
        w.write("b.js", formatted);
        w.write("new.js", "x(1);\n");
        let all = "retries retries retries retries retries retries second -";
        assert_eq!(writers(w, &["b.js"]), all);
        w.ctl(&["revert", &w.ids("retries").0]);
        let wanted = formatted.replace('9', "3").replace("one();\n", "");
        assert_eq!((w.read("b.js"), w.sh("ls")), (wanted, "b.js\n".into()));
        w.ctl(&["undo"]);
        assert_eq!(writers(w, &["b.js"]), all);

        w.sh("overlayctl checkpoint tidy; sed -i -e 's/^ */\t/' -e s/two/three/ b.js");
        w.sh(r"printf 'x(\n  1);\n\n' > new.js");
        let patch = w.ctl(&["diff", "-w", "tidy"]).out;
        let changed = patch.lines().filter(|line| line.starts_with(['+', '-']));
        let wanted = ["--- a/b.js", "+++ b/b.js", "-two();", "+\tthree();"];
        assert_eq!(Vec::from_iter(changed), wanted);
        assert_eq!(
            w.ctl(&["diff", "-w", "--name-status", "tidy"]).out,
            "M\tb.js\n"
        );
    });
}

#[test]
fn a_conflict_shows_both_sides_and_theirs_drops_only_the_overlap() {
    run_as_user(|w| {
        w.start(r"printf 'top\nn = 3\n' > f", &[]);
        w.turn("a", "nine", &["sed -i s/3/9/ f; echo 'made()' > g"]);
        w.turn("a", "five", &[r"sed -i 's/9/5 \x1b[2J/' f"]);
        let function = "function later() {\n  return 1\n}\n";
        w.turn(
            "a",
            "add one",
            &[&format!("printf '{function}' | tee -a g >> f")],
        );
        let (nine, five) = (w.ids("nine").0, w.ids("five").0);
        let refused = w.try_ctl(&["revert", &nine, "--", "f"]).exits(3);
        let said = refused
            .says(&format!("changed since by {five} \"five\"\n"))
            .says("- n = 5")
            .says("+ n = 3")
            .out;
        assert!(!said.contains(['\x1b', '{']), "{said}");
        let report = w.json(&["revert", &nine, "--theirs", "--dry-run"]);
        let (conflict, now) = (&report["conflicts"][0], ["n = 5 \x1b[2J"]);
        assert_eq!(conflict["later"][0]["prompt_id"], five);
        let lines = json!([{ "line": 2, "ours": now, "theirs": ["n = 3"], "dropped": now }]);
        assert_eq!(conflict["lines"], lines);
        w.ctl(&["revert", &nine, "--theirs"])
            .says("--theirs drops 1 line of later work, at line 2");
        assert_eq!(w.read("f"), format!("top\nn = 3\n{function}"));
        assert_eq!(w.read("g"), function);
    });
}

#[test]
fn blame_follows_lines_through_git_and_into_other_files() {
    run_as_user(|w| {
        w.start(
            "git init -qb main; mkdir d; seq 6 > d/f; git add -A; git commit -qm first",
            &[],
        );
        w.turn(
            "a",
            "alpha",
            &["git checkout -qb topic; echo alpha >> d/f; git commit -qam a; git checkout -q main"],
        );
        w.turn("a", "top", &["sed -i 1s/1/top/ d/f", "git commit -qam top"]);
        w.sh("git checkout -q topic");
        w.sh("git rebase -q main");
        w.sh("echo mine >> d/f");
        let function = r"printf 'def total(items):\n    return sum(items)\n' >> d/f";
        w.turn("b", "total", &[function]);
        w.sh("git stash -q");
        w.turn(
            "a",
            "three",
            &["sed -i s/3/three/ d/f; git commit -qam three"],
        );
        w.sh("git stash pop -q");
        w.sh("git mv d/f d/g; mv d e; sed -i 's/^/  /' e/g");
        assert_eq!(
            writers(w, &["e/g"]),
            "top - three - - - alpha user total total"
        );
        assert_eq!(writers(w, &["-L", "7,+2", "e/g"]), "alpha user");
        assert_eq!(
            writers(w, &["--at", &w.ids("three").0, "e/g"]),
            "top - - - - - alpha"
        );

        w.turn(
            "a",
            "split",
            &["(echo new; tail -2 e/g) > h", "sed -i 9,10d e/g"],
        );
        assert_eq!(writers(w, &["h"]), "split total total");
        w.ctl(&["blame", "h"])
            .says("def total")
            .says(&w.ids("total").0);
        // Whoever writes a line again has written it.
        w.ctl(&["revert", &w.ids("three").0]);
        assert_eq!(writers(w, &["-L3", "e/g"]), "-");
        w.turn("a", "again", &["sed -i s/3/three/ e/g"]);
        assert_eq!(writers(w, &["-L3", "e/g"]), "again");
        w.sh("ln h link; echo linked >> link");
        assert_eq!(writers(w, &["-L3,", "h"]), "total user");
    });
}

#[test]
fn blame_says_what_it_cannot_know_and_refuses_what_has_no_lines() {
    run_as_user(|w| {
        w.start(
            r"echo old > f; printf 'a\0' > binary; mkdir d; : > empty",
            &[],
        );
        w.turn("a", "one", &["echo one >> f"]);
        w.await_baseline();
        w.unmount();
        w.sh("echo unseen >> f");
        w.mount(&[]);
        w.turn("a", "two", &["sed -i '$a two' f"]);
        let lines = w.try_ctl(&["--json", "blame", "f"]).out;
        let lines: Value = serde_json::from_str(&lines).unwrap();
        assert_eq!(
            [&lines[2]["actor"], &lines[3]["prompt"]],
            ["unknown", "two"]
        );
        assert_eq!(writers(w, &["empty"]), "");
        for (args, code, words) in [
            (&["binary"][..], 1, "binary"),
            (&["d"], 1, "not a file"),
            (&["typo"], 1, "did not exist"),
            (&["-L", "9,10", "f"], 1, "its last line is 4"),
            (&["-L", "3,2", "f"], 2, "FROM,TO"),
            (&["-L", "0", "f"], 2, "FROM,TO"),
        ] {
            w.try_ctl(&[&["blame"], args].concat())
                .exits(code)
                .says(words);
        }
        w.ctl(&["purge", "--yes", "f"]);
        w.try_ctl(&["blame", "f"])
            .exits(3)
            .says("cannot say who wrote");
    });
}

#[test]
fn blame_credits_the_prompts_of_a_fork_and_of_a_worktree() {
    run_as_user(|w| {
        w.start(
            "git init -qb main; seq 4 > f; git add -A; git commit -qm first",
            &[],
        );
        w.turn("a", "before", &["sed -i s/1/one/ f; git commit -qam one"]);
        w.sh("overlayctl fork now ~/try");
        w.turn_in(
            "../try",
            "b",
            "forked",
            &["sed -i s/3/three/ f; echo new > g"],
        );
        assert!(w.sh("cd ~/try; overlayctl blame -L1 f").contains("before"));
        w.sh("sed -i s/2/two/ f; mv f h");
        w.sh("overlayctl merge ~/try");
        assert_eq!(writers(w, &["h"]), "before user forked -");
        w.sh("overlayctl fork --remove ~/try");
        assert_eq!(writers(w, &["g"]), "forked");
        w.ctl(&["blame", "g"]).says("in ~/try: forked");

        w.sh("git add -A; git commit -qm merged; git worktree add -q ../side");
        w.turn_in(
            "../side",
            "c",
            "aside",
            &["echo side >> h; git commit -qam side"],
        );
        w.sh("git worktree remove ../side");
        w.sh("git merge -q side");
        assert_eq!(writers(w, &["h"]), "before user forked - aside");
    });
}

#[test]
fn blame_tells_twin_functions_apart_and_counts_a_space_in_a_string() {
    run_as_user(|w| {
        w.start("", &[]);
        let function =
            |name: &str| format!(r#"printf '{name}() {{\n  say("good day to you")\n}}\n' >> f"#);
        w.turn("a", "one", &[&function("first")]);
        w.turn("a", "two", &[&function("second")]);
        w.turn("a", "swap", &["sed -i '1,3{H;d};${G;s/\\n\\n/\\n/}' f"]);
        assert_eq!(w.sh("head -1 f"), "second() {\n");
        assert_eq!(writers(w, &["f"]), "two two two one one one");
        w.turn("a", "join", &["sed -i '2s/good day/goodday/' f"]);
        assert_eq!(writers(w, &["-L", "2,2", "f"]), "join");
    });
}
