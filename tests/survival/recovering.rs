//! `recover` from a damaged repository, and after an interruption.

use super::backups::{add, recover, restic, write_password};
use crate::common::{Workspace, assert_same, run_as_user, snapshot};

/// Runs `change`, makes a snapshot with nothing mounted, and returns the new packs of file contents.
fn packs_of(w: &Workspace, change: &str) -> Vec<String> {
    let list = || w.sh("cd ~/..; find target/data -type f");
    let before = list();
    w.sh(&format!(
        "overlayctl mount; cd \"$PWD\"; {change}\noverlayctl unmount"
    ));
    let indexes = restic(w, "list index -q");
    let indexes = indexes
        .lines()
        .map(|id| restic(w, &format!("cat index {id}")));
    let indexes = indexes.map(|text| serde_json::from_str::<serde_json::Value>(&text).unwrap());
    let packs = indexes.flat_map(|index| index["packs"].as_array().unwrap().clone());
    let data = packs.filter(|pack| pack["blobs"][0]["type"] == "data");
    let ids = data.map(|pack| pack["id"].as_str().unwrap().to_owned());
    ids.filter(|id| !before.contains(id))
        .map(|id| format!("~/../target/data/{}/{id}", &id[..2]))
        .collect()
}

#[test]
fn a_damaged_pack_costs_only_its_files_and_an_earlier_version_stands_in() {
    run_as_user(|w| {
        w.start("echo thesis > thesis; echo first > 'notes: [a]*'", &[]);
        let target = add(w);
        w.unmount();
        let packs = packs_of(
            w,
            "head -c 300k /dev/urandom > photo; ln photo same; head -c 300k /dev/urandom > 'notes: [a]*'; echo fine > fine",
        );
        // Within each of the two large blobs, and so not in the small ones that follow them.
        for offset in [100_000, 450_000] {
            w.sh(&format!(
                "f={}; chmod u+w $f; echo XXXX | dd of=$f bs=1 seek={offset} conv=notrunc",
                packs[0]
            ));
        }
        let (dir, ran) = recover(w, &target, &[]);
        ran.exits(3)
            .says("photo: it is damaged")
            .says("same: it is damaged")
            .says("notes: [a]*: as of");
        w.dir = dir;
        assert_eq!(
            w.sh("ls -A; cat thesis fine notes*"),
            "fine\nnotes: [a]*\nthesis\nthesis\nfine\nfirst\n"
        );
        assert_eq!(w.ctl(&["show", "start", "thesis"]).out, "thesis\n");
    });
}

#[test]
fn without_its_latest_history_a_backup_still_gives_the_files_that_are_whole() {
    run_as_user(|w| {
        w.start("echo thesis > thesis; echo gone > gone", &[]);
        let target = add(w);
        w.unmount();
        let packs = packs_of(w, "cp thesis copy; echo new > new; rm gone");
        w.sh(&format!(
            "f={}; chmod u+w $f; head -c $(stat -c %s $f) /dev/zero | dd of=$f conv=notrunc",
            packs[0]
        ));
        let (dir, ran) = recover(w, &target, &[]);
        ran.exits(3)
            .says("new: it is damaged")
            .says("its history is damaged after");
        w.dir = dir;
        assert_eq!(w.sh("ls -A; cat copy"), "copy\nthesis\nthesis\n");
        w.ctl(&["verify"]);
    });
}

#[test]
fn a_recover_that_is_killed_at_any_run_of_restic_goes_on_where_it_stopped() {
    run_as_user(|w| {
        let (start, first) = w.start(
            "mkdir -p a/large b; truncate -s 65M a/large/f b/f; echo x | tee small a/x a/large/x; ln a/large/x b/x; chmod 555 a/large",
            &[],
        );
        let target = add(w);
        w.sh("echo y > small; overlayctl backup run");
        // It counts its restores, and ends the command after each of them.
        w.sh(r#"mkdir ~/bin; printf '#!/bin/sh\n%s "$@" || exit\n[ $1 != restore ] || { echo "$*" >> %s/runs; [ -e %s/spare ] || kill -9 $PPID; }\n' $(command -v restic) ~ ~ > ~/bin/restic; chmod +x ~/bin/restic"#);
        let command = format!(
            "PATH=~/bin:$PATH overlayctl recover {target} ~/new --password-file {}",
            write_password(w)
        );
        w.try_sh(&format!("{command}; exit")).exits(137);
        w.try_sh(&format!("{command} --at 1m"))
            .exits(1)
            .says("unfinished recovery");
        // From here on, it is killed in its second restore each time.
        w.sh(r#"sed -i "s,\[ -e .*spare \] ||,[ \$((\$(wc -l < $HOME/runs) % 2)) = 0 ] ||," ~/bin/restic"#);
        let mut tries = 1;
        while let ran = w.try_sh(&command)
            && ran.code != 0
        {
            tries += 1;
            assert!(tries < 6, "it makes no progress: {ran:?}");
        }
        assert_eq!((tries, w.sh("wc -l < ~/runs").trim()), (4, "8"));
        let last = w.tree();
        w.dir = w.home.join("new");
        assert_same(&snapshot(&w.dir), &last, "after the last try");
        w.mount(&[]);
        w.sh("chmod u+w a/large ~/my*/a/large");
        w.assert_rewinds(&start, &first);
    });
}

#[test]
fn a_pack_that_the_index_no_longer_has_costs_only_its_files() {
    run_as_user(|w| {
        w.start("mkdir a b; seq 9 | tee a/{1,2,3} b/{1,2,3}", &[]);
        let target = add(w);
        w.unmount();
        let packs = packs_of(w, "echo new > a/new");
        // The latest snapshot has its own history, but no new copy of that file.
        packs_of(w, "echo later > b/later");
        w.sh(&format!("rm -f {}", packs[0]));
        restic(w, "rebuild-index");
        let (dir, ran) = recover(w, &target, &[]);
        ran.exits(3).says("lacks 1 path").says("a/new");
        assert_eq!(
            w.sh(&format!("cd {dir:?}; echo */*; cat b/later")),
            "a/1 a/2 a/3 b/1 b/2 b/3 b/later\nlater\n"
        );
    });
}

#[test]
fn files_of_a_restic_that_was_ended_half_way_are_not_trusted() {
    run_as_user(|w| {
        w.start("echo thesis > thesis", &[]);
        let target = add(w);
        w.unmount();
        let command = format!(
            "overlayctl recover {target} ~/new --password-file {}",
            write_password(w)
        );
        for end in [
            "echo 'signal terminated received, cleaning up' >&2; exit 1",
            "echo 'panic: no' >&2; exit 2",
            "kill -9 $$",
        ] {
            let script = format!(
                "#!/bin/sh\n{} \"$@\" || exit\ncase $* in *include\\ /files*) printf '\\0\\0\\0\\0\\0\\0\\0' > \"$5/files/thesis\"; {end}; esac\n",
                w.sh("command -v restic").trim()
            );
            w.sh(&format!(
                "mkdir -p ~/bin; install {} ~/bin/restic",
                w.script(&script)
            ));
            w.try_sh(&format!("PATH=~/bin:$PATH {command}"))
                .exits(1)
                .says("run the same command again");
        }
        assert_eq!(
            w.sh(&format!("{command} >&2; cat ~/new/thesis")),
            "thesis\n"
        );
    });
}
