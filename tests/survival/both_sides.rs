//! A change from beneath the mount, and at once a captured one to the same path.

use std::io::Write;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;

use super::random_command;
use crate::common::agent::each;
use crate::common::{self, Workspace, assert_same, now, run_as_user};

/// Each runs beneath the mount, in a directory of its own. `$M` is that directory through the mount.
const CASES: [&str; 23] = [
    r#"echo new > born; rm "$M/born""#,
    r#"echo new > born; echo more >> "$M/born""#,
    r#"echo new > born; mv "$M/born" "$M/file""#,
    r#"echo other > file; rm "$M/file""#,
    r#"echo other > file; echo more >> "$M/file""#,
    r#"echo other > file; mv "$M/file" "$M/moved""#,
    r#"echo other > file; ln "$M/file" "$M/link""#,
    r#"chmod 600 file; echo more >> "$M/file""#,
    r#"mv file moved; rm "$M/moved""#,
    r#"rm file; echo other > "$M/new"; mv "$M/new" "$M/file""#,
    r#"mv dir moved; rm "$M/moved/deep/file""#,
    r#"mkdir made; echo new > "$M/made/born""#,
    r#"rm dir/deep/file; rm -r "$M/dir""#,
    r#"chmod 700 dir; chmod 750 "$M/dir""#,
    r#"test -d "$M/dir"; chmod 700 dir; chmod 750 "$M/dir""#,
    r#"test -d "$M/dir"; chmod 700 dir; rm -r "$M/dir""#,
    // These sleep for longer than file times lag, so that the last change is known to be a later one.
    r#"rm file; echo other > "$M/new"; sleep .05; mv "$M/new" "$M/file""#,
    r#"rm dir/deep/file; echo new > "$M/dir/deep/new"; mv "$M/dir/deep/new" "$M/dir/deep/file"; sleep .05; rm -r dir"#,
    r#"echo other > dir/deep/file; chmod 600 "$M/dir/deep/file"; sleep .05; rm -r dir"#,
    r#"rm -r dir; echo new > dir; echo more >> "$M/file"; sleep .05; touch born"#,
    r#"rm -r dir/deep; mkdir "$M/dir/deep"; echo new > "$M/born"; sleep .05; rm -r dir; mv born dir"#,
    r#"mkdir made; mv "$M/dir" "$M/made"; sleep .05; chmod 700 made"#,
    r#"chmod 700 "$M/dir"; rm -r dir; mkdir dir"#,
];

/// Runs `script` in a shell that is beneath the mount, and takes it back. All must then be as before
/// but the paths that the rewind lists, which are returned.
fn run_and_rewind(w: &Workspace, script: &str, is_watched: bool) -> Vec<String> {
    let mut before = w.tree();
    let inode = |path: &Path| w.path(path).symlink_metadata().unwrap().ino();
    let inodes: Vec<(PathBuf, u64)> = before.keys().map(|it| (it.clone(), inode(it))).collect();
    let mut beneath = w
        .command("bash")
        .args(["-ec", &format!("read; {script}")])
        .stdin(Stdio::piped())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    w.mount(&[]);
    w.await_baseline();
    if is_watched {
        w.sh("ls -R");
    }
    let start = now();
    beneath.stdin.take().unwrap().write_all(b"\n").unwrap();
    assert!(beneath.wait().unwrap().success(), "{script}");
    let ran = w.try_ctl(&["--json", "rewind", &start, "--unseen"]);
    let report: serde_json::Value = serde_json::from_str(&ran.out).expect(script);
    let listed = each(&report["unrestored"], "path");
    assert_eq!(ran.code, if listed.is_empty() { 0 } else { 3 }, "{script}");
    let mut after = w.tree();
    let is_listed = |path: &Path| listed.iter().any(|top| path.starts_with(top));
    // What cannot move back to a listed path stays where it is, with the directories that hold it.
    let is_stranded = |path: &&PathBuf| {
        let mut listed_before = inodes.iter().filter(|(then, _)| is_listed(then));
        is_listed(path) || listed_before.any(|(_, then)| *then == inode(path))
    };
    let stranded: Vec<PathBuf> = after.keys().filter(is_stranded).cloned().collect();
    before.retain(|path, _| !is_listed(path));
    after.retain(|path, _| {
        before.contains_key(path) || !stranded.iter().any(|it| it.starts_with(path))
    });
    assert_same(&after, &before, script);
    w.ctl(&["verify"]);
    listed.into_iter().map(String::from).collect()
}

#[test]
fn they_are_recorded_in_order_whether_or_not_the_directory_is_watched() {
    for is_watched in [true, false] {
        run_as_user(move |w| {
            let mut script = String::new();
            for (number, case) in CASES.iter().enumerate() {
                w.sh(&format!(
                    "mkdir -p {number}/dir/deep; cd {number}; echo one > file; echo two > dir/deep/file"
                ));
                // `cd` would go by the whole path, and so through the mount.
                script += &format!("M=$PWD/{number} env -C {number} sh -ec '{case}'\n");
            }
            assert_eq!(run_and_rewind(w, &script, is_watched), [""; 0]);
        });
    }
}

#[test]
fn random_changes_from_both_sides_are_taken_back_or_listed() {
    let first = common::scale("REWINDFS_FIRST_SEED", 0);
    for seed in first..first + common::scale("REWINDFS_SEEDS", 4) {
        run_as_user(move |w| {
            w.sh(
                "mkdir -p {a,b}/{a,b}; for f in c {a,b}/c {a,b}/{a,b}/{a,b}; do echo $f > $f; done",
            );
            let mut random = fastrand::Rng::with_seed(seed);
            let lines = (0..40).map(|_| {
                let side = if random.bool() { r#"cd "$PWD"; "# } else { "" };
                format!("({side}{})\n", random_command(&mut random))
            });
            let script = format!("# seed {seed}\n{}", lines.collect::<String>());
            let listed = run_and_rewind(w, &script, seed % 2 == 0);
            let is_all = ["a", "b", "c"]
                .iter()
                .all(|top| listed.iter().any(|it| it == top));
            assert!(!is_all, "nothing was compared: {script}");
        });
    }
}
