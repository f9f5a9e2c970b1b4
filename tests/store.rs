//! The store over a year of use: its bounds, rules and settings, and the commands that look after it.

use std::fs;
use std::path::Path;

use crate::common::{REPO, Workspace, assert_same, now, run, run_as_user, snapshot};
use serde_json::{Value, json};

const SECRET: &str = "hunter2-7f3a9c51e8d04b26";

fn store_bytes(w: &Workspace) -> u64 {
    w.json(&["status"])["store_bytes"].as_u64().unwrap()
}

/// Whether a file below `dir` has these bytes, as they are or inside a zstd frame.
fn holds(dir: &Path, wanted: &[u8]) -> bool {
    let has = |bytes: &[u8]| bytes.windows(wanted.len()).any(|window| window == wanted);
    let unpacked = |bytes: &[u8]| {
        let mut plain = Vec::new();
        _ = std::io::copy(
            &mut zstd::Decoder::new(bytes).unwrap().single_frame(),
            &mut plain,
        );
        plain
    };
    fs::read_dir(dir).unwrap().flatten().any(|entry| {
        if entry.path().is_dir() {
            return holds(&entry.path(), wanted);
        }
        let bytes = fs::read(entry.path()).unwrap_or_default();
        let mut frames =
            (0..bytes.len()).filter(|&at| bytes[at..].starts_with(&[0x28, 0xb5, 0x2f, 0xfd]));
        has(&bytes) || frames.any(|at| has(&unpacked(&bytes[at..])))
    })
}

#[test]
fn old_history_expires_and_kept_paths_outlast_it() {
    run_as_user(|w| {
        let (before, _) = w.start(
            "mkdir docs; echo plan > docs/plan; head -c 2M /dev/urandom > big",
            &[],
        );
        w.ctl(&["rules", "add", "keep", "docs/"]);
        w.sh("rm -r big docs");
        w.ctl(&["gc"]);
        assert!(store_bytes(w) > 2 << 20);
        let was = store_bytes(w);

        w.configure("[retention]\nhistory = '1s'\n");
        w.sh("overlayctl reload; sleep 1.1; overlayctl gc");
        assert!(store_bytes(w) < was - (1 << 20));
        w.try_ctl(&["rewind", &before]).exits(1).says("history");
        assert!(!w.path("big").exists());
        assert_eq!(w.ctl(&["show", &before, "docs/plan"]).out, "plan\n");
        w.ctl(&["rewind", &before, "docs"]);
        assert_eq!(w.read("docs/plan"), "plan\n");
        w.ctl(&["verify"]);
    });
}

#[test]
fn thinned_history_is_exact_at_checkpoints_and_says_so_in_between() {
    run_as_user(|w| {
        let (before, tree) = w.start("echo 0 > f", &[]);
        let middle = w.sh("echo 1 > f; echo 2 > f; date +@%s.%N; echo 3 > f; echo 4 > f");
        w.ctl(&["checkpoint", "four"]);
        w.sh("echo 5 > f; echo 6 > f");
        w.configure("[retention]\nthin_after = '0s'\n");
        w.sh("overlayctl reload; overlayctl gc");
        assert!(w.json(&["status"])["thinned_until"].is_string());
        let ran = w.try_ctl(&["rewind", middle.trim()]).says("thinned");
        assert!(ran.code != 0 && w.read("f") == "6\n", "{ran:?}");
        assert_eq!(w.ctl(&["show", "four", "f"]).out, "4\n");
        w.assert_rewinds(&before, &tree);
    });
}

#[test]
fn a_flood_of_build_output_never_pushes_out_source() {
    for dir in ["node_modules", "out"] {
        run_as_user(move |w| {
            let setup =
                "mkdir node_modules out; echo mine > main.c; head -c 1M /dev/urandom | tee out/o > node_modules/o
                echo 'Signature: 8a477f597d28d172789f06886806bc55' > out/CACHEDIR.TAG";
            let (before, _) = w.start(setup, &["--quota", "16M"]);
            let build = |times: u32| {
                w.sh(&format!(
                    "for i in $(seq {times}); do head -c 1M /dev/urandom > {dir}/o; done"
                ))
            };
            w.sh("rm main.c");
            build(6);
            assert_eq!(
                w.json(&["rules", "suggest"])[0]["pattern"],
                format!("/{dir}/")
            );
            build(34);
            w.sh(
                "head -c 3M /dev/urandom > photo; cp photo ~; overlayctl checkpoint shot; rm photo",
            );
            assert!(store_bytes(w) <= 16 << 20);
            w.sh("overlayctl show shot photo | cmp - ~/photo");
            assert_eq!(
                w.json(&["rules", "explain", &format!("{dir}/o")])["treatment"],
                "regenerable"
            );
            w.try_ctl(&["rewind", &before])
                .exits(3)
                .says(dir)
                .says("expired");
            assert_eq!(w.read("main.c"), "mine\n");
        });
    }
}

#[test]
fn a_store_full_of_the_last_day_refuses_changes_until_gc_frees_it() {
    run_as_user(|w| {
        let (before, _) = w.start(
            "echo mine > main.c; head -c 512K /dev/urandom > data",
            &["--quota", "16M"],
        );
        assert_eq!(w.json(&["status"])["warnings"], json!([]));
        let flood = "rm main.c; for i in $(seq 60); do head -c 512K /dev/urandom > data; done";
        w.try_sh(flood).exits(1).says("No space left on device");
        assert!(store_bytes(w) <= 16 << 20);
        w.ctl(&["status"])
            .says("of its quota")
            .says("reload --quota 32M");
        assert_eq!(w.json(&["status"])["largest"][0]["path"], "data");
        w.try_ctl(&["doctor"]).exits(1).says("how to make room");
        w.ctl(&["gc"]);
        w.ctl(&["rewind", &before, "main.c"]);
        assert_eq!(w.read("main.c"), "mine\n");

        w.ctl(&["gc", "--before", "now"]);
        assert!(store_bytes(w) < 4 << 20);
        let (freed, tree) = (now(), w.tree());
        w.sh("rm data main.c");
        w.assert_rewinds(&freed, &tree);
    });
}

#[test]
fn what_is_moved_into_a_skipped_path_and_deleted_there_is_not_lost() {
    run_as_user(|w| {
        w.configure("[rules]\nskip = ['tmp/']\n");
        let (before, _) = w.start(
            "mkdir -p tmp src/deep; echo a > a; echo b > src/deep/b; echo old > tmp/junk",
            &[],
        );
        w.sh("mv a src tmp; echo more >> tmp/a; rm -r tmp/a tmp/src; echo new > tmp/junk");
        let rewound = w.try_ctl(&["rewind", &before]).exits(3);
        rewound
            .says("not taken back:\n  tmp/junk: a `skip` rule covers it, so it was not saved\nTo");
        assert_eq!(
            [w.read("a"), w.read("src/deep/b"), w.read("tmp/junk")],
            ["a\n", "b\n", "new\n"]
        );
    });
}

#[test]
fn what_is_moved_out_of_a_skipped_path_is_never_removed() {
    run_as_user(|w| {
        w.configure("[rules]\nskip = ['/tmp/', '*.log']\n");
        let files =
            "mkdir -p tmp/dir; for f in tmp/{a,b,c,dir/d} app.log old; do echo $f > $f; done";
        w.start(files, &[]);
        let cases = [
            ("mv tmp/a a", "a", "tmp/a"),
            ("mv tmp/b old", "old", "tmp/b"),
            ("mkdir new; mv tmp/c new", "new/c", "tmp/c"),
            ("mv tmp/dir dir", "dir/d", "tmp/dir/d"),
            ("mv app.log app.txt", "app.txt", "app.log"),
        ];
        for (script, path, text) in cases {
            let before = now();
            w.ctl(&["run", "--", "sh", "-c", script]);
            for restore in [&["undo", "--yes"][..], &["rewind", &before]] {
                w.try_ctl(restore).exits(3).says("it was moved here from");
                assert_eq!(w.read(path).trim(), text, "{script}");
            }
        }
        // What a step has made there is only passing through.
        let build = "import os; open('tmp/x', 'w').close(); os.rename('tmp/x', 'built')";
        w.ctl(&["run", "--", "python3", "-c", build]);
        w.ctl(&["undo", "--yes"]);
        w.sh("test ! -e built");
    });
}

#[test]
fn a_removed_skip_rule_captures_again_and_its_blind_time_deletes_nothing() {
    run_as_user(|w| {
        w.start("mkdir tmp; echo old > tmp/f", &[]);
        w.ctl(&["rules", "add", "skip", "tmp/"]);
        let blind = now();
        w.sh("echo unseen > tmp/f; echo unseen > tmp/g");
        w.ctl(&["rules", "remove", "tmp/"]);
        let (seen, tree) = (now(), w.tree());
        w.sh("rm -r tmp");
        w.assert_rewinds(&seen, &tree);
        w.ctl(&["rewind", &blind])
            .says("Left alone by a skip rule:\n  tmp");
        assert_same(&w.tree(), &tree, "after a rewind into the blind time");
    });
}

#[test]
fn rules_are_listed_explained_and_removed_without_spoiling_the_file() {
    run_as_user(|w| {
        w.configure("# mine\n[rules]\nkeep = ['*.md'] # notes\n");
        w.mount(&[]);
        w.ctl(&["rules", "add", "skip", "*.log", "--global"]);
        w.sh("echo x > a.log");
        w.unmount();
        let rules = w.json(&["rules", "list"]);
        assert!(
            rules[0]["hits"].as_u64() > Some(0) && rules[0]["last_used"].is_string(),
            "{rules}"
        );
        assert_eq!(
            rules[1],
            json!({ "action": "keep", "pattern": "*.md", "hits": 0, "last_used": null })
        );
        for (path, treatment) in [("x/a.log", "skip"), ("a.md", "keep"), ("a.c", "capture")] {
            assert_eq!(w.json(&["rules", "explain", path])["treatment"], treatment);
        }
        for useless in ["", "./build", "a{"] {
            w.try_ctl(&["rules", "add", "skip", useless]).exits(2);
        }
        w.try_ctl(&["rules", "remove", "keep", "*.log"])
            .exits(1)
            .says("no rule");
        w.ctl(&["rules", "remove", "skip", "*.log"]);
        assert_eq!(
            w.json(&["rules", "explain", "a.log"])["treatment"],
            "capture"
        );
        assert!(
            w.sh("cat ~/.config/overlayctl/config.toml")
                .starts_with("# mine\n[rules]\nkeep = ['*.md'] # notes\n")
        );
    });
}

#[test]
fn a_mistake_in_the_settings_is_given_with_file_line_and_cause() {
    run_as_user(|w| {
        for (text, line, cause) in [
            ("\nqouta = '1G'", 2, "qouta"),
            ("\u{feff}# size\r\n\r\nquota = 'lots'\r\n", 3, "not a size"),
            ("[retention]\nhistory = 30", 2, "not a span"),
            (
                "[rules]\nskip = [\n  'a',\n  './b',\n]",
                4,
                "would match nothing",
            ),
            ("\n[rules\n", 2, "]"),
        ] {
            w.configure(text);
            for command in ["mount", "doctor"] {
                w.try_ctl(&[command])
                    .exits(1)
                    .says(&format!("config.toml, line {line}: "))
                    .says(cause);
            }
            assert!(!w.is_mounted());
        }
        w.configure("\u{feff}quota = '64M'\r\n[rules]\r\nskip = ['*.log']\r\n");
        w.mount(&[]);
        w.ctl(&["rules", "add", "keep", "*.md", "--global"]);
        assert_eq!(w.json(&["status"])["quota_bytes"], 64 << 20);
        assert_eq!(w.json(&["rules", "list"]).as_array().unwrap().len(), 2);
    });
}

#[test]
fn purge_leaves_no_trace_of_a_secret_in_the_store() {
    for mounted in [true, false] {
        run_as_user(move |w| {
            let (before, _) = w.start("mkdir conf; echo other > other", &[]);
            let store = w.store();
            w.agent(&[], &format!("echo {SECRET} > conf/key; sleep 0.2; :"))
                .exits(0);
            w.sh("cat conf/key >> conf/key.new; mv conf/key.new conf/key; mv conf etc; mv etc/key etc/env");
            let leaked = now();
            w.sh("echo clean > etc/env; rm other");
            assert!(
                w.ctl(&["show", &leaked, "etc/env"]).out.contains(SECRET)
                    && holds(&store, SECRET.as_bytes())
            );
            if !mounted {
                w.unmount();
            }
            w.try_ctl(&["purge", "etc/env"]).exits(2).says("--yes");
            w.ctl(&["purge", "--yes", "etc/env"])
                .says("still in the workspace");
            assert!(
                !holds(&store, SECRET.as_bytes()),
                "{}",
                w.try_sh(&format!("grep -rl {SECRET} ~/.local")).out
            );
            assert!(!w.ctl(&["--json", "log"]).out.contains(SECRET));
            assert_ne!(
                w.try_ctl(&["show", &leaked, "etc/env"]).says("purged").code,
                0
            );
            assert_eq!(w.ctl(&["show", &before, "other"]).out, "other\n");
            w.ctl(&["verify"]);
        });
    }
}

#[test]
fn purge_follows_an_editors_saves_but_spares_files_that_only_shared_a_name() {
    run_as_user(|w| {
        w.start(&format!("echo {SECRET} > key"), &[]);
        w.sh("echo bystander > tmp; mv tmp other; overlayctl checkpoint then; rm other");
        w.sh("mv key key~; echo second > key; rm key~; echo third > tmp; mv tmp key; mv key env; rm env");
        w.ctl(&["purge", "--yes", "env"]);
        assert!(!holds(&w.store(), SECRET.as_bytes()));
        assert_eq!(w.ctl(&["show", "then", "other"]).out, "bystander\n");
    });
}

#[test]
fn purge_names_the_other_paths_that_hold_the_same_bytes() {
    run_as_user(|w| {
        w.start(&format!("echo {SECRET} | tee key > backup"), &[]);
        w.sh("rm key backup");
        w.try_ctl(&["purge", "--yes", "key"])
            .exits(3)
            .says("backup");
        w.ctl(&["purge", "--yes", "backup"]);
        assert!(!holds(&w.store(), SECRET.as_bytes()));
    });
}

#[test]
fn a_drill_passes_on_a_sound_store_and_fails_on_a_damaged_one() {
    run_as_user(|w| {
        w.start("head -c 300K /dev/urandom > data; mkdir ~/scratch", &[]);
        w.sh("echo new > data");
        let drill = ["drill", "--scratch", "../scratch"];
        assert_eq!(w.json(&["status"])["last_drill"], Value::Null);
        assert_eq!(w.json(&drill)["bytes"], 300 << 10);
        w.ctl(&["status"]).says("passed");
        w.unmount();
        let damage = "find packs -type f -exec dd if=/dev/zero of={} bs=1K seek=100 count=1 conv=notrunc ';'";
        w.sh(&format!("cd '{}'; {damage}", w.store().display()));
        w.try_ctl(&drill).exits(3).says("FAILED").says("data");
        assert_eq!(w.json(&["status"])["last_drill"]["ok"], false);
        assert_eq!(w.sh("ls -A ~/scratch; cat data"), "new\n");
    });
}

#[test]
fn export_has_what_is_moved_or_deleted_while_it_runs() {
    run_as_user(|w| {
        let (start, tree) = w.start(
            "mkdir first moved renamed boxed shut; touch first/{1..1500}
            for f in moved/a renamed/b boxed/c removed rotated log log.1 swapped; do echo $f > $f; done",
            &[],
        );
        w.sh("mv renamed earlier; mkdir box; mv boxed box; echo later > log");
        for (number, change) in [
            "mv moved away",
            "mkdir new",
            "rm -r earlier",
            "rm removed",
            "mv rotated old",
            "mv box crate",
            "mv log log.1",
            "rm swapped; mkdir swapped",
            "chmod 700 shut",
        ]
        .iter()
        .enumerate()
        {
            // It makes the directory once it has its snapshot of history.
            w.sh(&format!(
                "overlayctl export {start} ../{number} & until [ -d ../{number} ]; do kill -0 $!; done
                kill -STOP $!; {change}; kill -CONT $!; wait $!"
            ));
            assert_same(&snapshot(&w.home.join(number.to_string())), &tree, change);
        }
    });
}

#[test]
fn export_writes_the_old_tree_elsewhere_and_overwrites_nothing() {
    run_as_user(|w| {
        let (before, tree) = w.start(&format!("{REPO} ln draft.md hard; ln -s src soft"), &[]);
        w.sh("rm -rf .git src/inner; echo new > draft.md; touch extra");
        let wrecked = w.tree();
        w.ctl(&["export", &before, "../out"]);
        w.try_ctl(&["export", "now", "../out"])
            .exits(1)
            .says("already exists");
        w.try_ctl(&["export", &before, "inside"])
            .exits(1)
            .says("inside the workspace");
        assert_same(&snapshot(&w.home.join("out")), &tree, "in the export");
        assert_same(&w.tree(), &wrecked, "in the workspace");
    });
}

#[test]
fn doctor_finds_a_bypassing_process_a_dead_mount_and_a_closed_device() {
    run(|w| {
        let mut bystander = w.command("sleep").arg("200").spawn().unwrap();
        w.mount(&[]);
        w.try_ctl(&["doctor"])
            .exits(1)
            .says(&format!("pid {} sleep", bystander.id()))
            .says("cd \"$PWD\"");
        bystander.kill().and_then(|()| bystander.wait()).unwrap();
        w.ctl(&["doctor"]);
        w.kill_daemon();
        w.try_ctl(&["doctor"])
            .exits(1)
            .says("dead mount")
            .says("overlayctl mount");
        w.mount(&[]);
        // The node is this namespace's own.
        w.try_sh("chmod 600 ~/../dev/fuse; setpriv --reuid 65534 overlayctl doctor")
            .exits(1)
            .says("chmod 666 /dev/fuse");
    });
}

#[test]
fn a_moved_workspace_keeps_its_history_and_rules() {
    run_as_user(|w| {
        let (before, tree) = w.start("echo old > f", &[]);
        w.sh("overlayctl rules add keep f; rm f");
        w.unmount();
        let moved = w.home.join("moved");
        fs::rename(&w.dir, &moved).unwrap();
        w.dir = moved;
        assert_eq!(w.json(&["list"])[0]["state"], "missing");
        assert_eq!(w.ctl(&["show", &before, "f"]).out, "old\n");
        w.mount(&[]);
        assert_eq!(w.json(&["rules", "list"])[0]["pattern"], "f");
        assert_eq!(w.json(&["list"]).as_array().unwrap().len(), 1);
        w.assert_rewinds(&before, &tree);
    });
}

#[test]
fn a_deleted_workspace_is_found_again_and_restored() {
    run_as_user(|w| {
        let (before, _) = w.start("mkdir src; echo old > src/f", &[]);
        w.try_sh(r#"rm -rf "$PWD""#).exits(1);
        w.unmount();
        fs::remove_dir(&w.dir).unwrap();
        assert_eq!(w.json(&["list"])[0]["workspace"].as_str(), w.dir.to_str());
        w.ctl(&["export", &before, "../out"]);
        assert_eq!(
            fs::read_to_string(w.home.join("out/src/f")).unwrap(),
            "old\n"
        );
        w.try_ctl(&["rewind", &before]).exits(1).says("mkdir");
        fs::create_dir(&w.dir).unwrap();
        // The root itself went unseen, and with it its mode.
        w.try_ctl(&["rewind", &before])
            .exits(3)
            .says("cannot restore 1 path:\n  .: ");
        assert_eq!(w.read("src/f"), "old\n");
    });
}

#[test]
fn a_store_elsewhere_is_remembered_and_outlives_the_home() {
    run_as_user(|w| {
        let store = w.scratch.join("my store");
        let flags = ["--store", store.to_str().unwrap()];
        w.try_ctl(&["mount", "--store", "inside"])
            .exits(1)
            .says("inside one another");
        let (before, tree) = w.start("echo old > f", &flags);
        w.unmount();
        w.mount(&[]);
        assert_eq!(w.store(), store);
        w.try_sh("rm -rf ~").exits(1);
        w.assert_rewinds(&before, &tree);
        fs::create_dir(w.home.join("second")).unwrap();
        w.try_ctl(&["mount", "../second", flags[0], flags[1]])
            .exits(1)
            .says("belongs to");
    });
}
