//! Real programs work on the mount, and what they did rewinds exactly.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Stdio;

use crate::common::{self, REPO, Workspace, now, run, run_as_user};

/// Runs `work` on a mount, rewinds it, and rewinds that. Returns what `work` printed.
#[track_caller]
fn works_and_rewinds(w: &Workspace, setup: &str, work: &str) -> String {
    let (start, before) = w.start(setup, &[]);
    let printed = w.sh(work);
    let (end, after) = (now(), w.tree());
    // Without --all, a linked worktree would stay.
    for (when, wanted) in [(start, before), (end, after)] {
        w.ctl(&["rewind", "--all", &when]);
        common::assert_same(&w.tree(), &wanted, &when);
    }
    printed
}

#[test]
fn git_stashes_branches_and_collects_garbage() {
    run_as_user(|w| {
        let work = "git stash -qu; test -z \"$(git status --porcelain)\"; git worktree add -q cache/side -b side
            (cd cache/side; echo side > side.txt; git add -A; git commit -qm side)
            git merge -q side; git stash pop -q --index; git gc -q --prune=now --aggressive; git fsck --strict >&2
            git clone -q . cache/clone; git -C cache/clone fsck >&2; git status --porcelain";
        let status = works_and_rewinds(w, REPO, work);
        assert_eq!(status, "M  src/a.txt\n M src/b.txt\n?? draft.md\n");
        assert_eq!(
            w.sh("git fsck --strict >&2; git log --format=%s"),
            "side\nfirst\n"
        );
    });
}

#[test]
fn cargo_builds_links_and_rebuilds_only_what_changed() {
    // As root, because the toolchain may be out of another user's reach.
    run(|w| {
        let cargo = Path::new(env!("CARGO"));
        w.env.push(("CARGO".into(), cargo.display().to_string()));
        w.env.push((
            "RUSTC".into(),
            cargo.with_file_name("rustc").display().to_string(),
        ));
        let setup = r#"git init -q; echo /target > .gitignore; mkdir src; echo 'fn main() { println!("one"); }' > src/main.rs
            printf '[package]\nname = "hello"\nedition = "2021"\n' > Cargo.toml"#;
        let build = "\"$CARGO\" run --offline";
        assert_eq!(works_and_rewinds(w, setup, build), "one\n");
        assert_eq!(w.sh(build), "one\n");
        assert!(!w.try_sh(build).exits(0).err.contains("Compiling"));
        let built = now();
        assert_eq!(
            w.sh(&format!("sed -i s/one/two/ src/main.rs; {build}")),
            "two\n"
        );
        w.ctl(&["rewind", &built]);
        assert_eq!(w.sh(build), "one\n");
    });
}

#[test]
fn npm_packs_installs_and_runs_local_packages() {
    run(|w| {
        w.env.push((
            "PATH".into(),
            format!(
                "{}/bin:{}",
                w.scratch.display(),
                std::env::var("PATH").unwrap()
            ),
        ));
        w.env.extend(
            [
                ("offline", "true"),
                ("audit", "false"),
                ("update_notifier", "false"),
            ]
            .map(|(name, value)| (format!("npm_config_{name}"), value.into())),
        );
        let setup = r#"mkdir tool linked; echo '{"name": "app"}' > package.json
            echo '{"name": "tool", "version": "1.0.0", "bin": "cli.js"}' > tool/package.json
            printf '#!/usr/bin/env node\nconsole.log(require("linked"))' > tool/cli.js
            echo '{"name": "linked", "version": "1.0.0"}' > linked/package.json
            echo 'module.exports = "works"' > linked/index.js"#;
        let work = "{ npm pack ./tool; npm install ./tool-1.0.0.tgz ./linked; npm ci; } >&2; node_modules/.bin/tool";
        assert_eq!(works_and_rewinds(w, setup, work), "works\n");
        assert_eq!(w.sh("node_modules/.bin/tool"), "works\n");
    });
}

#[test]
fn pip_installs_into_a_virtual_environment() {
    run_as_user(|w| {
        let setup = r"mkdir tool-1.dist-info; echo 'def main(): print(42)' > tool.py; cd tool-1.dist-info
            printf 'Metadata-Version: 2.1\nName: tool\nVersion: 1\n' > METADATA; touch RECORD
            printf 'Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n' > WHEEL
            printf '[console_scripts]\ntool = tool:main\n' > entry_points.txt; cd ..
            python3 -m zipfile -c tool-1-py3-none-any.whl tool.py tool-1.dist-info; rm -r tool.py tool-1.dist-info";
        let work = "python3 -m venv .venv; .venv/bin/pip --disable-pip-version-check install -q --no-index *.whl
            .venv/bin/tool";
        assert_eq!(works_and_rewinds(w, setup, work), "42\n");
        assert_eq!(w.sh(".venv/bin/tool"), "42\n");
    });
}

#[test]
fn sqlite_in_wal_mode_serves_two_processes() {
    run_as_user(|w| {
        let setup = "sqlite3 db 'pragma journal_mode = wal; create table t (writer, n, filler)'";
        let work = r#"write() {
                for n in $(seq 150); do echo "insert into t values ($1, $n, randomblob(3000));"; done |
                    sqlite3 -bail -cmd '.timeout 100000' -cmd 'pragma wal_autocheckpoint = 20' db >&2
            }
            write 1 & first=$!; write 2; wait $first"#;
        works_and_rewinds(w, setup, work);
        let check = "sqlite3 db 'pragma integrity_check; select count(*) from t'";
        assert_eq!(w.sh(check), "ok\n300\n");

        // A checkpoint while a connection is open and has the shared index mapped.
        let mut open = w
            .command("sqlite3")
            .arg("db")
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .spawn()
            .unwrap();
        writeln!(
            open.stdin.as_ref().unwrap(),
            "delete from t where writer = 1; select 'done';"
        )
        .unwrap();
        assert_eq!(
            BufReader::new(open.stdout.as_mut().unwrap())
                .lines()
                .next()
                .unwrap()
                .unwrap(),
            "done"
        );
        w.ctl(&["checkpoint", "half"]);
        let half = w.tree();
        w.sh("sqlite3 db 'delete from t'");
        assert!(open.wait().unwrap().success());
        w.assert_rewinds("half", &half);
        assert_eq!(w.sh(check), "ok\n150\n");
    });
}

/// A tree beside the workspace with a bit of everything.
const ORIGINAL: &str = "mkdir -p ../original/{dir,sealed}; cd ../original; seq 200000 > dir/big; ln dir/big link
    ln -s dir/big symlink; mkfifo fifo; truncate -s 5M sparse; echo text > sealed/file; setfattr -n user.a -v 1 dir/big
    setfacl -m u:7:r dir/big; touch -d 2001-02-03 sealed/file; chmod 444 sealed/file; chmod 555 sealed";

#[track_caller]
fn assert_is_a_copy(w: &Workspace) {
    common::assert_same(
        &common::snapshot(&w.path("copy")),
        &common::snapshot(&w.home.join("original")),
        "in the copy",
    );
}

#[test]
fn rsync_mirrors_a_tree_and_updates_it_in_place() {
    run_as_user(|w| {
        let work = "mirror() { rsync -aHAXS --delete \"$@\" ../original/ copy; }; mirror; touch copy/extra
            echo edit | dd of=../original/link conv=notrunc; mirror -c --inplace --no-whole-file; mirror -ci";
        assert_eq!(works_and_rewinds(w, ORIGINAL, work), "");
        assert_is_a_copy(w);
    });
}

#[test]
fn tar_unpacks_and_packs_a_tree() {
    run_as_user(|w| {
        let work =
            "mkdir copy; tar -C ../original -cS --acls --xattrs . | tar -C copy -xp --acls --xattrs
            tar -C copy -czSf copy.tgz .; tar -C ../original -df copy.tgz";
        assert_eq!(works_and_rewinds(w, ORIGINAL, work), "");
        assert_is_a_copy(w);
    });
}

#[test]
fn vim_saves_by_renaming_and_by_overwriting() {
    run_as_user(|w| {
        let setup = "echo old | tee renamed copied linked sealed; ln linked twin; chmod 750 renamed; chmod 444 sealed";
        let work = r#"edit() { vim -Nes -u NONE -i NONE -c "set backup backupcopy=$2" -c s/old/new/ -c 'wq!' $1; }
            edit renamed no; edit copied yes; edit linked auto; edit sealed auto
            cat renamed copied twin sealed renamed~ | xargs; stat -c %a renamed sealed"#;
        assert_eq!(
            works_and_rewinds(w, setup, work),
            "new new new new old\n750\n444\n"
        );
    });
}

#[test]
fn a_watcher_hears_of_changes_and_of_their_rewind() {
    run_as_user(|w| {
        let (start, before) = w.start("echo old > edited; echo old > deleted", &[]);
        let mut watcher = w.command("inotifywait");
        watcher.args([
            "-m",
            "-e",
            "create,modify,delete,move",
            "--format",
            "%e %f",
            ".",
        ]);
        let mut watcher = watcher
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        let mut notes = BufReader::new(watcher.stderr.take().unwrap()).lines();
        assert!(notes.any(|line| line.unwrap().contains("established")));
        let mut events = BufReader::new(watcher.stdout.take().unwrap())
            .lines()
            .map(Result::unwrap);

        w.sh("echo new >> edited; rm deleted; mkdir made; mv made moved");
        let heard: Vec<String> = events.by_ref().take(5).collect();
        let moves = ["MOVED_FROM,ISDIR made", "MOVED_TO,ISDIR moved"];
        assert_eq!(
            heard,
            [
                &["MODIFY edited", "DELETE deleted", "CREATE,ISDIR made"][..],
                &moves
            ]
            .concat()
        );

        w.assert_rewinds(&start, &before);
        w.write("end", "");
        let heard: Vec<String> = events.take_while(|event| event != "CREATE end").collect();
        for name in [" edited", " deleted", " moved"] {
            assert!(
                heard.iter().any(|event| event.ends_with(name)),
                "nothing of{name} in {heard:?}"
            );
        }
        watcher.kill().unwrap();
        watcher.wait().unwrap();
    });
}

#[test]
fn fio_reads_back_what_it_wrote_in_every_way() {
    run_as_user(|w| {
        let fio = "fio --size=4M --rw=randwrite --bsrange=4k-64k --verify=crc32c --verify_fatal=1 --verify_state_save=0 \
            --fallocate=none --end_fsync=1";
        let jobs = "--name=plain --name=mapped --ioengine=mmap --name=direct --direct=1 --ioengine=libaio --iodepth=8";
        works_and_rewinds(
            w,
            "head -c 4M /dev/urandom | tee plain.0.0 mapped.0.0 > direct.0.0",
            &format!("{fio} {jobs}"),
        );
        w.unmount();
        w.sh(&format!("{fio} --verify_only {jobs}"));
    });
}
