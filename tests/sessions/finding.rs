//! Finding deleted files and changed text, globs, and output that stays short.

use crate::common::agent::each;
use crate::common::terminal::Terminal;
use crate::common::{REPO, Workspace, assert_same, run, run_as_user};

fn step(w: &Workspace, script: &str) {
    w.agent(&[], script).exits(0);
}

#[test]
fn deleted_files_are_found_by_any_name_and_restored() {
    run_as_user(|w| {
        w.start("mkdir -p lib/net node_modules; echo v1 > lib/net/retry.py; echo old > lib/stale.py; echo > node_modules/x.py; echo n > notes; echo k > kept", &[]);
        for script in [
            "echo v2 > lib/net/retry.py; sed -i s/k/K/ kept",
            "rm lib/stale.py node_modules/x.py",
            "mv notes memo",
            "rm memo",
            "rm lib/net/retry.py",
            "mv lib pkg",
        ] {
            step(w, script);
        }
        let deleted = |words: &[&str]| {
            each(&w.json(&[&["log", "--deleted"], words].concat()), "path").join(" ")
        };
        assert_eq!(deleted(&[]), "pkg/net/retry.py memo pkg/stale.py");
        for word in [
            "*retry*",
            "retry.py",
            "r*.py",
            "pkg/net",
            "pkg/*/*.py",
            "lib/net/retry.py",
        ] {
            assert_eq!(deleted(&[word]), "pkg/net/retry.py", "{word}");
        }
        assert_eq!(
            (deleted(&["notes"]), deleted(&["*.py", ":!pkg/net"])),
            ("memo".into(), "pkg/stale.py".into())
        );
        assert_eq!(deleted(&["x.py", "--regenerable"]), "node_modules/x.py");
        w.ctl(&["log", "--deleted", "rerty.py"])
            .says("did you mean lib/net/retry.py");
        w.ctl(&["restore", "pkg/net/retry.py", "notes"]);
        assert_eq!(w.sh("cat pkg/net/retry.py notes"), "v2\nn\n");
        w.try_ctl(&["restore", "kept"]).exits(1).says("--from");
        w.try_ctl(&["restore", "pkg/stael.py"])
            .exits(1)
            .says("stale.py");
        w.ctl(&["restore", "--from", "start", "kept", "pkg/net/retry.py"]);
        assert_eq!(w.sh("cat kept pkg/net/retry.py"), "k\nv1\n");
        w.sh("touch young");
        w.try_ctl(&["restore", "--from", "start", "young"])
            .exits(1)
            .says("did not exist");
        assert!(w.path("young").exists());
    });
}

#[test]
fn a_directory_comes_back_as_it_was_deleted() {
    run_as_user(|w| {
        w.start(
            &format!("{REPO} ln -s a.txt src/link; mkdir src/empty; chmod 700 src/inner"),
            &[],
        );
        step(w, "rm src/d.txt");
        let before = w.tree();
        step(w, "rm -r src");
        w.ctl(&["restore", "src"]);
        assert_same(&w.tree(), &before, "after the restore");
        step(w, "rm src/inner/i.txt");
        step(w, "rmdir src/inner; touch src/inner");
        w.try_ctl(&["restore", "src/inner/i.txt"])
            .exits(1)
            .says("no longer a directory");
        w.sh("rm src/inner");
        w.ctl(&["restore", "src/inner/i.txt", "src/*.txt"]);
        assert!(w.path("src/inner/i.txt").exists() && w.path("src/d.txt").exists());
    });
}

#[test]
fn text_is_searched_across_renames_line_endings_and_encodings() {
    run_as_user(|w| {
        w.start(r"printf 'caf\xe9\r\n' > f; mkdir node_modules; head -c 1048570 /dev/zero | tr '\0' x > big", &[]);
        for script in [
            r"printf 'MAGIC\r\nline\r\n' >> f",
            "echo other >> f",
            "mv f g",
            "echo MAGIC > node_modules/m",
            "sed -i /MAGIC/d g",
            "echo ACROSS_WINDOWS >> big",
        ] {
            step(w, script);
        }
        let found = |words: &[&str]| {
            w.json(&[&["log", "-S"], words].concat())
                .as_array()
                .unwrap()
                .iter()
                .map(|step| step["paths"][0].as_str().unwrap())
                .collect::<Vec<_>>()
                .join(" ")
        };
        assert_eq!(
            [
                found(&["MAGIC"]),
                found(&["MAGIC\nline"]),
                found(&["MAGIC", "g"])
            ],
            ["g f"; 3]
        );
        assert_eq!(
            [
                found(&["MAGIC", "--regenerable"]),
                found(&["MAGIC", "node_modules"]),
                found(&["ACROSS_WINDOWS"])
            ],
            ["g node_modules/m f", "node_modules/m", "big"]
        );
        assert_eq!(
            w.sh(r"rm g; overlayctl log -S $'caf\xe9' | grep -c '^s'"),
            "1\n"
        );
        w.sh(r"overlayctl log -p g > ~/patches; grep -q $'^+MAGIC\r' ~/patches; LC_ALL=C grep -q $'^ caf\xe9' ~/patches; grep -q 'rename from f' ~/patches");
        assert!(
            w.json(&["log", "-p", "-S", "MAGIC"])[0]["patch"]
                .as_str()
                .unwrap()
                .contains("-MAGIC")
        );
        w.try_ctl(&["log", "-S", ""]).exits(2);
    });
}

#[test]
fn every_command_takes_globs_and_exclusions() {
    run_as_user(|w| {
        let (start, _) = w.start("mkdir -p src/deep gen; for f in src/a.py src/deep/b.py src/c.js gen/d.py 'src/[id].js' old.txt; do echo 0 > $f; done", &[]);
        let edited = || w.sh("grep -rl 1 . | sort | xargs");
        step(w, "echo 1 > old.txt");
        step(
            w,
            "for f in src/a.py src/deep/b.py src/c.js gen/d.py src/\\[*; do echo 1 > \"$f\"; done; mv old.txt new.md",
        );
        let id = w.steps().remove(0);
        let diff = |words: &[&str]| {
            each(
                &w.json(&[&["diff", &start, "--"], words].concat())["changes"],
                "path",
            )
            .join(" ")
        };
        assert_eq!(diff(&["*.py"]), "gen/d.py src/a.py src/deep/b.py");
        assert_eq!(diff(&["*.py", ":!gen", ":^src/deep"]), "src/a.py");
        assert_eq!(diff(&[":(exclude)*.py", ":!src"]), "new.md");
        assert_eq!(diff(&["src/[id].js"]), "src/[id].js");
        assert_eq!(w.json(&["log", "*.md"]).as_array().unwrap().len(), 2);
        w.ctl(&["log", "src/a.pu"]).says("did you mean src/a.py");
        w.ctl(&["diff", &start, "--", "*.rs"])
            .says("matches nothing");
        w.try_ctl(&["log", "[a"]).exits(2).says("no valid glob");
        w.try_ctl(&["rewind", &start, "*.rs"]).exits(1);
        w.try_ctl(&["revert", &id, "--", "src/a.pu"])
            .exits(1)
            .says("did you mean");
        w.ctl(&["revert", &id, "--", "*.js", ":!src/c.js"]);
        assert_eq!(
            edited(),
            "./gen/d.py ./new.md ./src/a.py ./src/c.js ./src/deep/b.py\n"
        );
        w.ctl(&["rewind", &start, "src/*.py"]);
        assert_eq!(edited(), "./gen/d.py ./new.md ./src/c.js\n");
        w.ctl(&["rewind", &start, ":!gen", ":!*.js"]);
        assert_eq!(edited(), "./gen/d.py ./src/c.js\n");
    });
}

#[test]
fn a_terminal_gets_one_line_for_a_regenerable_tree() {
    run(|w| {
        let (start, _) = w.start(REPO, &[]);
        w.sh("mkdir -p node_modules/x target; echo LIBRARY > node_modules/x/i.js; echo 'Signature: 8a477f597d28d172789f06886806bc55' > target/CACHEDIR.TAG; echo SECRET >> .env");
        let terminal = Terminal::open(w);
        terminal.start(&format!("overlayctl diff {start}"));
        let screen = terminal.shows("exit=0");
        assert!(
            screen.contains("# node_modules/: 3 paths")
                && screen.contains("# target/")
                && screen.contains("+SECRET")
                && !screen.contains("LIBRARY"),
            "{screen}"
        );
        terminal.start(&format!("overlayctl diff {start} -- node_modules"));
        terminal.shows("+LIBRARY");
        w.ctl(&["diff", &start]).says("+LIBRARY");
    });
}
