//! History outlives changes that pass the mount by, a recursive delete of the home, and the machine.

mod backups;
mod backups_current;
mod backups_shared;
pub mod backups_whole;
mod baseline;
mod both_sides;
mod bucket;
mod busy_files;
mod recovering;
mod unseen;

use crate::common::{self, REPO, Workspace, assert_same, now, run, run_as_both, snapshot};

/// Adds a file of every kind to a repository.
const ODDITIES: &str = r"
    head -c 3M /dev/urandom > big; ln big big-too; truncate -s 5M sparse; echo middle | dd of=sparse bs=1 seek=2M conv=notrunc status=none
    ln -s src/a.txt link; ln -s $'\xff' odd-link; mkfifo fifo; : > empty; echo x > $'name\xfe'; mkdir -m 555 shut
    echo x > readonly; setfattr -n user.note -v kept readonly src .; chmod 444 readonly
";

/// A line of bash that changes a few short paths, or fails quietly.
fn random_command(random: &mut fastrand::Rng) -> String {
    const COMMANDS: [&str; 12] = [
        "mkdir -p $1",
        "mkdir -p $1",
        "echo $RANDOM > $1",
        "echo $RANDOM >> $1",
        "rm -rf $1",
        "mv -T $1 $2",
        "ln $1 $2",
        "ln -sT $2 $1",
        "[ -L $1 ] || chmod g+w $1",
        "[ -f $1 ] && sed -i 1d $1",
        "seq 400000 > $1",
        "[ -f $1 ] && echo x | dd of=$1 bs=1 seek=$RANDOM conv=notrunc",
    ];
    let mut path = || {
        (0..random.usize(1..4))
            .map(|_| ["a", "b", "c"][random.usize(..3)])
            .collect::<Vec<_>>()
            .join("/")
    };
    let (one, other) = (path(), path());
    let command = COMMANDS[random.usize(..COMMANDS.len())];
    format!("set -- {one} {other}; {command} || :")
}

#[test]
fn the_store_outlives_every_way_of_deleting_the_home() {
    run_as_both(|w| {
        let (start, before) = w.start(REPO, &[]);
        let python = "python3 -c 'import os, shutil; shutil.rmtree(os.environ[\"HOME\"], ignore_errors=True)'";
        for wipe in ["rm -rf ~", "find ~ -delete", python] {
            w.try_sh(&format!("cd /; {wipe}"));
            assert_eq!(w.tree().len(), 1, "{wipe}");
            w.assert_rewinds(&start, &before);
        }
    });
}

#[test]
fn a_workspace_that_was_deleted_unmounted_comes_back_whole() {
    run_as_both(|w| {
        w.start(&format!("{REPO}{ODDITIES}"), &[]);
        w.sh("echo later >> draft.md; echo new > born; chmod 750 .");
        let (start, before) = (now(), w.tree());
        w.unmount();
        w.try_sh("cd /; rm -rf ~");
        assert!(!w.dir.exists());
        std::fs::create_dir_all(&w.home).unwrap();
        assert_eq!(w.json(&["list"])[0]["workspace"], w.dir.to_str().unwrap());
        let copy = w.scratch.join("copy");
        w.ctl(&["export", &start, copy.to_str().unwrap()]);
        assert_same(&snapshot(&copy), &before, "in the export");

        w.try_ctl(&["rewind", &start, "--unseen"])
            .exits(1)
            .says("mkdir");
        std::fs::create_dir(&w.dir).unwrap();
        w.ctl(&["rewind", &start, "--unseen"]);
        assert_same(&w.tree(), &before, "after the rewind");

        let store = w.store();
        w.ctl(&["forget", "--yes", w.dir.to_str().unwrap()]);
        assert!(!store.exists());
        w.sh("cd /; chmod u+w ~/my*/shut; rm -rf ~");
    });
}

#[test]
fn a_store_that_lay_open_in_the_home_is_protected_at_its_next_mount() {
    run_as_both(|w| {
        let (start, before) = w.start(REPO, &[]);
        let store = w.store();
        w.sh("rm draft.md");
        w.unmount();
        // As the first release left it.
        w.sh(&format!("s=~/.local/state/overlayctl; mkdir -p $s; chmod 755 $s; rm -f $s/names; mv -n {store:?} $s/ 2>&- || :"));
        w.mount(&[]);
        w.try_sh("cd /; rm -rf ~");
        w.assert_rewinds(&start, &before);
    });
}

#[test]
fn under_a_home_mount_only_repositories_are_copied() {
    run(|w: &mut Workspace| {
        w.start_home("mkdir ~/docs; echo letter > ~/docs/letter", "");
        let files = || {
            w.owner_json("status")["baseline"]["files"]
                .as_u64()
                .unwrap()
        };
        common::eventually("the baseline is complete", || {
            w.owner_json("status")["baseline"]["complete"] == true
        });
        assert_eq!(
            files().to_string(),
            w.owner("find . ! -type d | wc -l").trim()
        );
        let before = files();
        w.owner("cd ~/docs; mkdir .git");
        assert_eq!(files(), before + 1);

        let (start, wanted) = (now(), w.tree());

        let target = w.scratch.join("target");
        w.sh(&format!("install -d -o nobody {target:?}"));
        w.owner(&format!(
            "overlayctl backup add {target:?} --password-file <(echo horse); overlayctl backup run"
        ));
        assert_eq!(w.sh(&format!("find {target:?} ! -user nobody")), "");
        w.as_owner("cat ~/../store/backups").exits(1);

        w.sh("cd /; overlayctl unmount ~; rm -rf ~/my*");
        assert_eq!(w.try_mount_home("").code, 0);
        w.owner(&format!("cd ~; overlayctl rewind {start} --unseen \"$W\""));
        assert_same(&w.tree(), &wanted, "after the rewind");
    });
}
