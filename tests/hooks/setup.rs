//! Installing the hooks in an agent's settings.

use std::fs;

use crate::common::run_as_user;
use serde_json::{Value, json};

const SETTINGS: [(&str, &str); 4] = [
    ("claude", ".claude/settings.json"),
    ("codex", ".codex/hooks.json"),
    ("gemini", ".gemini/settings.json"),
    ("cursor", ".cursor/hooks.json"),
];

#[test]
fn setup_keeps_other_settings_is_repeatable_and_can_be_removed() {
    run_as_user(|w| {
        for (agent, file) in SETTINGS {
            let (file, real) = (w.home.join(file), w.home.join(format!("{agent}.json")));
            let read = || fs::read_to_string(&file).unwrap();
            w.ctl(&["setup", agent]);
            assert!(read().contains(&format!("overlayctl hook {agent}")));

            let theirs = json!({ "version": 1, "model": "m", "hooks": {
                "PreToolUse": [{ "matcher": "Bash", "hooks": [{ "type": "command", "command": "theirs" }] }],
                "stop": [{ "command": "theirs" }],
            }});
            fs::write(&real, theirs.to_string()).unwrap();
            w.sh(&format!("chmod 640 {real:?}; ln -sf {real:?} {file:?}"));
            w.ctl(&["setup", agent]).says("Installed");
            let once = read();
            w.ctl(&["setup", agent]).says("already");
            assert!(
                read() == once && once.matches("theirs").count() == 2 && once.contains(" hook ")
            );
            w.ctl(&["setup", agent, "--remove"]).says("Removed");
            w.ctl(&["setup", agent, "--remove"]).says("no hooks");
            assert_eq!(serde_json::from_str::<Value>(&read()).unwrap(), theirs);
            assert!(file.is_symlink() && w.sh(&format!("stat -c %a {real:?}")) == "640\n");

            for broken in [
                "{\"model\": ",
                "[]",
                "{\"hooks\": 7}",
                r#"{"hooks": {}, "hooks": {}}"#,
            ] {
                fs::write(&file, broken).unwrap();
                w.try_ctl(&["setup", agent]).exits(1).says("not changed");
                assert_eq!(read(), broken);
            }
        }
    });
}

#[test]
fn setup_keeps_comments_and_writes_through_a_dangling_symlink() {
    run_as_user(|w| {
        let (file, settings) = (
            w.home.join(".gemini/settings.json"),
            "// mine\n{\n  \"model\": \"m\" /* why */\n}\n",
        );
        w.sh("mkdir ~/.gemini ~/dotfiles; ln -s ../dotfiles/gemini.json ~/.gemini/settings.json");
        w.ctl(&["setup", "gemini"]);
        assert!(file.is_symlink() && w.sh("cat ~/dotfiles/gemini.json").contains("hook gemini"));
        fs::write(&file, settings).unwrap();
        w.ctl(&["setup", "gemini"]);
        let text = fs::read_to_string(&file).unwrap();
        assert!(
            ["// mine", "/* why */", "hook gemini"]
                .iter()
                .all(|part| text.contains(part)),
            "{text}"
        );
    });
}

#[test]
fn setup_warns_when_the_settings_switch_all_hooks_off() {
    run_as_user(|w| {
        w.sh(r#"mkdir ~/.claude; echo '{"disableAllHooks": true}' > ~/.claude/settings.json"#);
        w.ctl(&["setup", "claude"]).says("will not run");
    });
}
