//! The text, the JSON and the exit code of each command, pinned. After a change that is meant,
//! `INSTA_UPDATE=always scripts/test output::` writes the snapshots again.

use crate::common::{Workspace, run};

const PROJECT: &str = "
git init -q -b main; mkdir src; seq 20 > src/a.txt; echo b > src/b.txt; printf '.env\\nout/\\n' > .gitignore
git add -A; git commit -qm first; echo TOKEN=1 > .env; echo draft > draft.md; echo alias > ~/.bashrc
mkdir ~/.claude
";

/// An agent's tool call, with its hooks.
const TOOL_CALL: &str = r#"
event() { echo "{\"hook_event_name\": \"$1\", \"session_id\": \"one\", \"prompt\": \"tidy up\", \"tool_use_id\": \"1\",
    \"tool_name\": \"Bash\", \"tool_input\": {\"command\": \"rm draft.md ~/.bashrc\"}}" | overlayctl hook claude; }
event UserPromptSubmit; event PreToolUse; rm draft.md ~/.bashrc; event PostToolUse; true
"#;

/// The commands, in the order in which they are run.
const STORY: &[&str] = &[
    "mount",
    "checkpoint first",
    "run --actor bot -- sed -i s/^3$/three/ src/a.txt",
    "run --actor bot -- mv src/b.txt src/c.txt",
    "run --actor bot -- rm .env",
    "run --actor bot -- sed -i s/^three$/drei/ src/a.txt",
    TOOL_CALL,
    "log",
    "log -n 1 src/a.txt",
    "diff first",
    "diff s1 --stat",
    "diff first --name-status",
    "show first .env",
    "show first missing",
    "revert s1",
    "revert s3 --dry-run",
    "revert s3",
    "revert s5 --outside",
    "revert s99",
    "undo",
    "redo",
    "rewind first --dry-run",
    "rewind first src/a.txt",
    "rewind first",
    "rewind banana",
    "export s2 ../copy",
    "bisect --since first --until s5 -- test -e .env",
    "rules add skip *.log",
    "rules list",
    "rules explain a.log",
    "rules suggest",
    "rules remove *.log",
    "reload",
    "release",
    "verify",
    "drill first",
    "status",
    "list",
    "purge --yes .env",
    "gc",
    "setup claude",
    "setup claude --remove",
    "service list",
    "unmount",
    "unmount",
];

fn transcript(w: &Workspace, flags: &[&str]) -> String {
    // The size of a commit's object depends on its dates.
    w.sh(&format!(
        "export GIT_{{AUTHOR,COMMITTER}}_DATE='2020-01-01 00:00Z'\n{PROJECT}"
    ));
    let mut text = String::new();
    for line in STORY {
        if *line == TOOL_CALL {
            w.sh(line);
            continue;
        }
        if *line == "status" {
            w.await_baseline();
        }
        let ran = w.try_ctl(&[flags, &line.split(' ').collect::<Vec<_>>()].concat());
        let errors: String = ran.err.lines().map(|line| format!("! {line}\n")).collect();
        text += &format!(
            "$ overlayctl {line}\n{}{errors}[exit {}]\n\n",
            ran.out, ran.code
        );
    }
    text.replace(w.scratch.to_str().unwrap(), "")
}

fn pinned(name: &'static str, flags: &'static [&'static str]) {
    run(move |w| {
        let filters = vec![
            (
                r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(\.\d+)?( ?[+-]\d\d:\d\d)?",
                "TIME",
            ),
            (r"-[0-9a-f]{12}\b", "-HASH"),
            (r"checkpoint-\d+", "checkpoint-N"),
            (r"pid \d+", "pid N"),
            (
                r#"("(\w*pid|store_bytes\w*|deleted_bytes|quota_bytes|seconds|entries|blobs)"): [\d.e-]+"#,
                "$1: N",
            ),
            (r" *[\d.]+ [KMG]iB", " SIZE"),
            (r"in [\d.]+ s\b", "in N s"),
            // Git's sample hooks differ from one version to the next.
            (r"Baseline   \d+", "Baseline   N"),
            (
                r#"("complete": true,\s+"files"): \d+(,\s+"bytes"): \d+"#,
                "$1: N$2: N",
            ),
            (r"Checked \d+ entries and \d+", "Checked N entries and N"),
        ];
        let text = transcript(w, flags);
        insta::with_settings!({ filters => filters, omit_expression => true, prepend_module_to_snapshot => false }, { insta::assert_snapshot!(name, text) });
    });
}

#[test]
fn text_stays_as_it_is() {
    pinned("text", &[]);
}

#[test]
fn json_stays_as_it_is() {
    pinned("json", &["--json"]);
}
