//! A snapshot has every file, or names what it lacks.

use serde_json::json;

use super::backups::{add, make_repository, recover, restic};
use crate::common::agent::each;
use crate::common::terminal::Terminal;
use crate::common::{self, REPO, Workspace, assert_same, run, run_as_user, snapshot};

/// As the owner of a covered home. Returns what it said.
pub fn make_owners_repository(w: &Workspace) {
    make_repository(w);
    w.sh("cd ~/..; echo correct horse > password; mkdir new; chown -R nobody target new");
}

pub fn add_as_owner(w: &Workspace) -> String {
    make_owners_repository(w);
    w.owner("overlayctl backup add ~/../target --password-file ~/../password")
}

#[test]
fn a_snapshot_is_whole_with_a_full_quota_and_with_no_baseline() {
    for settings in ["", "baseline = false"] {
        run_as_user(move |w| {
            w.configure(settings);
            let setup = format!(
                "{REPO} mkdir big; for f in $(seq 12); do head -c 2M /dev/urandom > big/$f; done"
            );
            w.start(&setup, &["--quota", "20M"]);
            let target = add(w);
            w.agent(
                &[],
                "rm big/?; for f in big/*; do head -c 2M /dev/urandom > $f; done",
            );
            w.ctl(&["backup", "run"]).says("current");
            let (dir, ran) = recover(w, &target, &[]);
            ran.exits(0);
            assert_same(&snapshot(&dir), &w.tree(), settings);
        });
    }
}

#[test]
fn add_says_what_will_go_and_a_snapshot_leaves_out_just_that() {
    run_as_user(|w| {
        w.configure("[rules]\nskip = ['/tmp']\nkeep = ['*.patch']");
        w.start(
            "mkdir -p tmp cache node_modules/{a,b} .venv/lib; seq 100 | tee f tmp/f cache/f node_modules/{a/f,a/my.patch,b/f} .venv/lib/f
            echo 'Signature: 8a477f597d28d172789f06886806bc55' > cache/CACHEDIR.TAG",
            &[],
        );
        let added =
            w.sh("overlayctl --json backup add ~/../target --password-file <(echo correct horse)");
        let added: serde_json::Value = serde_json::from_str(&added).unwrap();
        assert_eq!((&added["files"], &added["bytes"]), (&json!(2), &json!(584)));
        assert_eq!(added["skipped"], json!(["tmp"]));
        assert_eq!(
            added["regenerable"],
            json!([".venv", "cache", "node_modules/b", "node_modules/a/f"])
        );
        w.ctl(&["backup", "run"]);
        assert_eq!(
            restic(w, "ls -q latest | grep ^/files/"),
            "/files/f\n/files/node_modules\n/files/node_modules/a\n/files/node_modules/a/my.patch\n"
        );
        w.configure("");
        w.ctl(&["reload"]);
        assert_eq!(w.json(&["status"])["backups"][0]["current"], false);
    });
}

#[test]
fn a_path_that_cannot_be_read_costs_only_itself_and_is_named() {
    run_as_user(|w| {
        w.start("mkdir shut; echo old | tee shut/f locked open", &[]);
        let target = add(w);
        w.sh("overlayctl backup run; echo new | tee open locked; chmod 0 shut locked");
        w.try_ctl(&["backup", "run"])
            .exits(3)
            .says("incomplete")
            .says("locked: no permission");
        let backup = w.json(&["status"])["backups"][0].clone();
        assert_eq!(
            (&backup["current"], &backup["incomplete"]),
            (&json!(false), &json!(true))
        );
        assert_eq!(each(&backup["missing"], "path"), ["locked", "shut"]);
        w.ctl(&["status"]).says("incomplete");
        let shown = &crate::web::Ui::of(w).timeline("")["workspaces"][0]["status"]["backups"][0];
        assert!(shown["incomplete"] == true && shown["current"] == false);
        w.try_ctl(&["drill"]).exits(3).says("incomplete");
        w.try_ctl(&["backup", "run", "--forget-older", "--yes"])
            .exits(1)
            .says("whole ones before it stay");

        let (dir, ran) = recover(w, &target, &[]);
        ran.exits(3).says("come from an earlier one").says("locked");
        assert_eq!(
            w.sh(&format!("cd {dir:?}; cat open locked shut/f")),
            "new\nold\nold\n"
        );
        w.sh("chmod 700 shut locked");
        w.ctl(&["backup", "run"]).says("current");
    });
}

#[test]
fn a_file_that_loses_its_version_while_it_is_read_is_named() {
    run(|w| {
        w.start_home(
            "mkdir ~/'VirtualBox VMs'; head -c 8M /dev/urandom > ~/'VirtualBox VMs'/disk",
            "",
        );
        let script = "import os, time\nf = os.open(os.path.expanduser('~/VirtualBox VMs/disk'), os.O_RDWR)\n\
            while True: os.pwrite(f, os.urandom(9), 0); time.sleep(0.001)";
        let mut machine = w
            .shell_of(common::NOBODY, &format!("exec python3 -c \"{script}\""))
            .spawn()
            .unwrap();
        common::eventually("it runs", || {
            w.owner("cd ~; overlayctl log --all").contains("disk")
        });
        add_as_owner(w);
        w.as_owner("overlayctl backup run")
            .exits(3)
            .says("VirtualBox VMs/disk: it is a virtual machine's disk");
        machine.kill().and_then(|()| machine.wait()).unwrap();
        w.as_owner("overlayctl backup run").exits(0).says("current");
    });
}

#[test]
fn a_home_comes_back_whole_onto_a_machine_whose_home_has_files() {
    run(|w| {
        let start = w.start_home(
            "cd ~; mkdir -p Documents .ssh .cache/x .local/state/overlayctl/old phone; echo thesis > Documents/t; echo mine > .bashrc
            echo laptop > .ssh/authorized_keys; chmod 400 .ssh/*; echo cached > .cache/x/f; chmod 300 .local/state/overlayctl",
            "",
        );
        w.owner("echo more >> ~/Documents/t; echo again > ~/.cache/x/f");
        w.sh("mount -t tmpfs -o mode=700 phone ~/phone");
        assert!(add_as_owner(w).contains("phone: another file system is mounted there"));
        w.as_owner("overlayctl backup run").exits(3).says("phone");
        w.sh("umount ~/phone");
        w.owner("overlayctl backup run");

        let new = "export HOME=~/../new; cd ~; HOME=$(pwd -P);";
        let ran = w.as_owner(&format!(
            "{new} mkdir .ssh; echo stock > .bashrc; echo cloud > .ssh/authorized_keys; echo other > other
            overlayctl recover ~/../target ~ --password-file ~/../password"
        ));
        assert!(
            ran.exits(0)
                .out
                .ends_with("To cover it again: overlayctl init --home\n")
        );
        assert_eq!(
            w.owner(&format!("{new} cat Documents/t .bashrc other .ssh/authorized_keys .rewindfs-replaced-*/.bashrc")),
            "thesis\nmore\nmine\nother\nlaptop\n\ncloud\nstock\n"
        );
        assert_same(
            &snapshot(&w.scratch.join("new").join(w.dir.file_name().unwrap())),
            &w.tree(),
            "the project",
        );
        assert!(
            w.owner(&format!("{new} overlayctl log --all"))
                .contains("M Documents/t")
        );
        w.owner(&format!("{new} overlayctl rewind {start} --all"));
        assert_eq!(
            w.owner(&format!("{new} cat Documents/t other")),
            "thesis\nother\n"
        );
    });
}

#[test]
fn a_terminal_asks_for_the_password_or_makes_one() {
    run(|w| {
        w.start("echo a > a", &[]);
        w.try_sh("overlayctl backup add ~/typed")
            .exits(2)
            .says("--password-file");
        let terminal = Terminal::open(w);
        terminal.start("overlayctl backup add ~/typed");
        for (question, answer) in [
            ("to have a new one made", "Secret Words"),
            ("The same again", "Secret Words"),
        ] {
            terminal.shows(question);
            terminal.press(&[answer, "Enter"]);
        }
        assert!(!terminal.shows("exit=0").contains("Secret"));
        terminal.start("overlayctl backup add ~/made");
        terminal.shows("to have a new one made");
        terminal.press(&["Enter"]);
        let screen = terminal.shows("exit=0");
        let made = screen
            .split_once("down now: ")
            .unwrap()
            .1
            .lines()
            .next()
            .unwrap();
        w.sh(&format!(
            "overlayctl backup run; overlayctl recover ~/made ~/one --password-file <(echo {made})"
        ));
        terminal.start("overlayctl recover ~/typed ~/two");
        terminal.shows("password:");
        terminal.press(&["Secret Words", "Enter"]);
        terminal.shows("exit=0");
        assert_eq!(w.sh("cat ~/one/a ~/two/a"), "a\na\n");
    });
}
