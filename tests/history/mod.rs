//! Who changed what, and taking back only that: `run`, `log`, `diff`, `revert` and `bisect`.

mod revert;

use std::fs;
use std::os::unix::process::ExitStatusExt;

use crate::common::{
    REPO, Tree, Workspace, assert_same, eventually, now, run, run_as_both, snapshot,
};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

/// Runs a script as the agent `bot`, in one step. Returns its id.
#[track_caller]
fn bot(ws: &Workspace, script: &str) -> String {
    ws.agent_step(script);
    ws.steps().remove(0)
}

/// Each step's actor and paths, oldest first.
fn story(ws: &Workspace, filters: &[&str]) -> Vec<String> {
    let line = |step: &Value| {
        let paths: Vec<&str> = step["paths"]
            .as_array()
            .unwrap()
            .iter()
            .flat_map(Value::as_str)
            .collect();
        format!("{}: {}", step["actor"].as_str().unwrap(), paths.join(" "))
    };
    ws.json(&[&["log"], filters].concat())
        .as_array()
        .unwrap()
        .iter()
        .rev()
        .map(line)
        .collect()
}

/// A merge promises no inode, and so no hard links or holes.
fn contents(mut tree: Tree) -> Tree {
    tree.values_mut()
        .for_each(|item| (item.links, item.extents) = (None, Vec::new()));
    tree
}

#[test]
fn run_mounts_the_repository_and_says_how_to_take_the_work_back() {
    run_as_both(|ws| {
        ws.sh(REPO);
        let before = ws.tree();
        let ran = ws.try_sh("cd src; overlayctl run --actor bot -- sh -c 'echo out; rm c.txt; echo n > new; exit 7'");
        let ran = ran
            .exits(7)
            .says("bot changed 2 paths")
            .says("D src/c.txt")
            .says("A src/new");
        assert_eq!(ran.out, "out\n");
        assert!(ws.is_mounted());
        ws.sh(ran
            .err
            .lines()
            .find_map(|line| line.strip_prefix("To take it back:"))
            .unwrap());
        assert_same(&ws.tree(), &before, "after the suggested command");
        assert_eq!(ws.json(&["run", "--", "echo", "not JSON"])["exit_code"], 0);
        let wrong = ws.try_ctl(&["--json", "run"]).exits(2);
        assert!(
            serde_json::from_str::<Value>(&wrong.out).unwrap()["error"]
                .as_str()
                .unwrap()
                .contains("<CMD>")
        );
        ws.try_ctl(&["run", "--", "no-such-program"])
            .exits(127)
            .says("cannot run no-such-program");
        ws.try_ctl(&["run", "--actor", "user", "--", "true"])
            .exits(2)
            .says("cannot name an agent");
    });
}

#[test]
fn run_passes_signals_on_and_dies_as_its_command_did() {
    run(|ws| {
        ws.mount(&[]);
        let start = |script| {
            ws.command("overlayctl")
                .args(["run", "--", "bash", "-c", script])
                .spawn()
                .unwrap()
        };
        let mut trapping = start("trap 'exit 9' TERM; : > ready; while :; do sleep 0.05; done");
        eventually("the command runs", || ws.path("ready").exists());
        kill(Pid::from_raw(trapping.id() as i32), Signal::SIGTERM).unwrap();
        assert_eq!(trapping.wait().unwrap().code(), Some(9));
        for (script, signal) in [
            ("kill -TERM $$", 15),
            ("kill -KILL $$", 9),
            ("kill -SEGV $$", 11),
        ] {
            assert_eq!(
                start(script).wait().unwrap().signal(),
                Some(signal),
                "{script}"
            );
        }
    });
}

#[test]
fn a_descendant_that_detaches_stays_the_agents() {
    run(|ws| {
        ws.mount(&[]);
        let late = "until [ -e ~/go ]; do sleep 0.05; done; echo late > late";
        ws.agent(
            &[],
            &format!("(setsid env -i HOME=$HOME sh -c '{late}' >/dev/null 2>&1 &)"),
        )
        .exits(0);
        ws.sh("touch ~/go");
        eventually("it writes", || ws.path("late").exists());
        assert_eq!(story(ws, &[]), ["bot: late"]);
    });
}

#[test]
fn a_known_agent_is_recognised_and_each_of_its_commands_is_a_step() {
    run(|ws| {
        ws.start("cp /bin/bash ~/claude", &[]);
        ws.sh(r#"~/claude -c 'sh -c "echo 1 > a; touch b"; touch c; true'; true"#);
        ws.sh("touch d");
        assert_eq!(story(ws, &[]), ["claude: a b", "claude: c", "user: d"]);
        assert_eq!(ws.json(&["log"])[1]["command"], "touch c");
    });
}

#[test]
fn two_agents_and_the_user_work_at_once_and_are_told_apart() {
    run(|ws| {
        let (start, _) = ws.start("true", &[]);
        ws.sh(r#"
            work='touch ~/$0; until [ -e ~/one -a -e ~/two -a -e ~/user ]; do sleep 0.02; done
                  for n in $(seq 15); do echo $n > $0-$n; sleep 0.01; done'
            overlayctl run --actor one -- sh -c "$work" one &
            overlayctl run --actor two -- sh -c "$work" two &
            sh -c "$work" user; wait"#);
        for step in ws.json(&["log"]).as_array().unwrap() {
            let own = |path: &Value| {
                path.as_str()
                    .unwrap()
                    .starts_with(step["actor"].as_str().unwrap())
            };
            assert!(step["paths"].as_array().unwrap().iter().all(own), "{step}");
        }
        ws.ctl(&["revert", "--actor", "one", "--since", &start]);
        assert_eq!(
            ws.sh("ls | cut -d- -f1 | uniq -c | xargs"),
            "15 two 15 user\n"
        );
    });
}

#[test]
fn log_filters_by_path_actor_and_time() {
    run(|ws| {
        ws.start("mkdir d", &[]);
        ws.sh("touch d/a");
        let early = now();
        bot(ws, "touch b d/c");
        let late = now();
        ws.sh("touch e");
        assert_eq!(story(ws, &["d"]), ["user: d/a", "bot: d/c"]);
        assert_eq!(story(ws, &["--actor", "user"]), ["user: d/a", "user: e"]);
        assert_eq!(
            story(ws, &["--since", &early, "--until", &late]),
            ["bot: b d/c"]
        );
        assert_eq!(
            story(ws, &["--since", "1h"]),
            story(ws, &[]),
            "history is younger than that"
        );
        assert_eq!(story(ws, &["-n", "1"]), ["user: e"]);
        ws.ctl(&["log", "-n", "1"]).says("older steps follow");
        ws.ctl(&["log", "--actor", "nobody"]).says("No such steps");
    });
}

#[test]
fn log_shows_the_net_effect_and_folds_noise() {
    run(|ws| {
        ws.start(REPO, &[]);
        let latest = || ws.json(&["log", "-n", "1"])[0]["changes"].clone();
        ws.sh("echo new > src/.tmp; mv src/.tmp src/c.txt");
        assert_eq!(
            latest(),
            json!([{ "path": "src/c.txt", "change": "modified", "from": null }])
        );
        ws.sh("mv src/inner lib");
        assert_eq!(
            latest(),
            json!([{ "path": "lib", "change": "renamed", "from": "src/inner" }])
        );
        ws.sh("sed -i 1d src/a.txt; mv src/a.txt a.txt");
        assert_eq!(
            latest(),
            json!([{ "path": "a.txt", "change": "renamed", "from": "src/a.txt" }])
        );
        ws.sh("sed -i s/absent/x/ src/d.txt; echo draft > draft.md");
        assert_eq!(ws.steps().len(), 3, "the same bytes are no change");

        ws.sh(r"touch cache/{1,2,3} $'red\e[31m'; git commit -qm second");
        let folded = ws
            .ctl(&["log", "-n", "1"])
            .says("· cache/ (3 paths)")
            .says("· .git/\n")
            .says("A red");
        assert!(
            !folded.out.contains("refs/heads") && !folded.out.contains('\x1b'),
            "{}",
            folded.out
        );
        ws.ctl(&["log", "--verbose"])
            .says("A cache/2")
            .says("M .git/refs/heads/main");
    });
}

#[test]
fn log_follows_new_steps() {
    run(|ws| {
        ws.mount(&[]);
        ws.sh("touch old");
        let out = ws.home.join("out");
        let file = fs::File::create(&out).unwrap();
        let mut follower = ws
            .command("overlayctl")
            .args(["--json", "log", "--follow"])
            .stdout(file)
            .spawn()
            .unwrap();
        let seen = || -> Vec<Value> {
            let text = fs::read_to_string(&out).unwrap();
            text.lines()
                .flat_map(serde_json::from_str::<Value>)
                .map(|step| step["paths"][0].clone())
                .collect()
        };
        eventually("the old step is printed", || seen() == ["old"]);
        ws.sh("mkdir new");
        eventually("the new step is printed", || seen().len() > 1);
        ws.ctl(&["undo"]);
        eventually("the undo is printed", || seen().len() > 2);
        assert_eq!(seen(), ["old", "new", "new"]);
        follower.kill().and_then(|()| follower.wait()).unwrap();
    });
}

#[test]
fn git_applies_a_diff_in_both_directions() {
    const BEFORE: &str = r#"
        printf 'a\r\nb\r\n' > crlf; printf 'a\nb' > gains; printf 'a\nb\n' > loses; printf 'a\rb\r' > cr
        printf 'caf\xe9\n' > latin; echo x | tee mode both emptied to-link to-dir gone > /dev/null
        for name in 'a b' $'tab\there' $'new\nline' 'quo"te\' $'\xff\xfe' é -dash; do echo 1 > "./$name"; done
        touch filled 'empty gone' 'empty mode'; ln -s one link; 
        seq 30 > moved; seq 40 > edited; seq 5 > 'm v'; echo 1 > swap1; echo 2 > swap2
        mkdir dir was-dir; echo f > dir/f; echo g > was-dir/g
    "#;
    const CHANGE: &str = r#"
        printf 'a\r\nc\r\n' > crlf; printf 'a\nb\n' > gains; printf 'a\nb' > loses; printf 'a\rc\r' > cr
        printf 'th\xe9\n' > latin; chmod +x mode both 'empty mode'; echo y >> both; : > emptied; echo z > filled
        for name in 'a b' $'tab\there' $'new\nline' 'quo"te\' $'\xff\xfe' é -dash; do echo 2 >> "./$name"; done
        rm gone 'empty gone' to-link to-dir; touch 'empty new' $'empty\tnew'
        ln -sfn two link; ln -s one to-link; ln -s 'o n' new-link; mkdir to-dir; echo h > to-dir/h
        mv moved $'moved\té'; mv edited edited2; echo 41 >> edited2; mv 'm v' 'm w'; mv dir dir2
        rm -r was-dir; echo now > was-dir; mv swap1 t; mv swap2 swap1; mv t swap2
    "#;
    run(|ws| {
        let (start, before) = ws.start(&format!("{BEFORE} cp -a . ~/copy"), &[]);
        ws.sh(CHANGE);
        let copy = || snapshot(&ws.home.join("copy"));
        ws.sh(&format!(
            "overlayctl diff {start} > ~/patch; overlayctl diff now {start} > ~/back"
        ));
        for (apply, wanted) in [("~/patch", ws.tree()), ("-R ~/patch", before.clone())] {
            ws.sh(&format!("cd ~/copy; git apply {apply}"));
            assert_same(&copy(), &wanted, apply);
        }
        ws.sh("cd ~/copy; git apply ~/patch; git apply ~/back");
        assert_same(&copy(), &before, "with the instants swapped");

        // Some versions of `git apply -R` bring a deleted symlink back as a file, from git's own patches too.
        let linked = now();
        ws.sh("rm -r ~/copy; cp -a . ~/copy; rm link new-link; echo file > link");
        ws.sh(&format!(
            "overlayctl diff {linked} > ~/patch; cd ~/copy; git apply ~/patch"
        ));
        assert_same(&copy(), &ws.tree(), "with symlinks deleted");
    });
}

#[test]
fn diff_sums_up_what_a_patch_cannot_carry() {
    run(|ws| {
        ws.start(r"seq 30 > text; seq 3 > old; printf 'a\0b' > binary; truncate -s 200M huge; git init -q", &[]);
        let step = bot(
            ws,
            r"sed -i 2d text; mv old new; printf 'c\0' >> binary; echo x >> huge; git config some.key value",
        );
        ws.sh("touch later");
        let patch = ws
            .ctl(&["diff", &step])
            .says("# binary: binary")
            .says("# huge: binary or large")
            .says("# .git/");
        assert!(
            patch.out.len() < 1000 && !patch.out.contains("later"),
            "{}",
            patch.out
        );
        ws.sh(&format!("overlayctl diff {step} | git apply -R --check"));
        let names = ws
            .ctl(&["diff", &step, "--name-status", "--", "text", "old", "new"])
            .out;
        assert_eq!(names, "R\told\tnew\nM\ttext\n");
        ws.ctl(&["diff", &step, "--stat"])
            .says("| binary")
            .says("1 -")
            .says("4 files changed, 0 lines added, 1 removed");
        ws.try_ctl(&["diff", &step, "text"])
            .exits(2)
            .says("put `--` before paths");
    });
}

#[test]
fn bisect_finds_the_step_that_broke_a_command_and_leaves_the_workspace_alone() {
    run_as_both(|ws| {
        let check =
            r"printf '#!/bin/sh\ntouch litter; [ -e skip ] && exit 125; grep -q good f\n' > check";
        let (start, _) = ws.start(&format!("echo good > f; {check}; chmod +x check"), &[]);
        let bisect = |since: &str| ws.try_ctl(&["bisect", "--since", since, "--", "./check"]);
        ws.sh("touch 1");
        bisect(&start).exits(1).says("does not fail");
        ws.sh("touch 2");
        let culprit = bot(ws, "echo bad > f");
        let broken = now();
        ws.sh("touch skip");
        ws.sh("rm skip");
        let (before, steps) = (ws.tree(), ws.steps());
        bisect(&start)
            .exits(0)
            .says("This step broke it")
            .says(&format!("overlayctl revert {culprit}"));
        bisect(&broken).exits(1).says("does not pass");
        assert_same(&ws.tree(), &before, "after bisect");
        assert_eq!(ws.steps(), steps);

        ws.sh("echo good > f");
        let mended = now();
        ws.sh("touch skip");
        ws.sh("rm skip; echo bad > f");
        bisect(&mended).exits(3).says("One of these steps");
    });
}

#[test]
fn a_write_to_a_file_with_several_names_is_listed_under_each() {
    crate::common::run_as_user(|w| {
        w.start(
            "mkdir d; echo 1 > a; ln a b; ln a d/c; ln a ../beyond; cat a b",
            &[],
        );
        w.sh("cat a b; echo 2 >> b");
        let step = w.json(&["log"])[0].clone();
        assert_eq!(step["counts"]["modified"], 3, "{step}");
        w.sh("mv d e; rm a");
        let id = step["id"].as_str().unwrap();
        // The name with the records comes first, and the kernel does not say which was used.
        assert_eq!(
            w.sh(&format!("overlayctl diff --name-status {id} | sort")),
            "M\ta\nM\tb\nM\td/c\n"
        );
        w.sh("cat b; echo 3 >> b");
        let (id, named) = (w.json(&["log"])[0]["id"].clone(), w.json(&["log", "e/c"]));
        assert_eq!(
            (&named[0]["id"], &named[0]["changes"][0]["path"]),
            (&id, &"e/c".into())
        );
    });
}
