//! The daemon is root. Nothing that the owner writes may run, read or write as root.

use crate::common::{Ran, now, run};

#[test]
fn settings_are_read_with_the_owners_rights() {
    run(|w| {
        w.sh("cd ~/..; echo 'root secret' > secret; chmod 600 secret");
        w.furnish_home(
            "mkdir -p ~/.config/overlayctl; ln -s ~/../secret ~/.config/overlayctl/config.toml",
        );
        let ran = w.try_mount_home("");
        assert!(!ran.err.contains("root secret"), "{ran:?}");
        ran.exits(1).says("ermission denied");
        w.owner("cd ~/.config/overlayctl; rm config.toml; mkfifo config.toml");
        w.try_mount_home("").exits(1).says("config.toml");
    });
}

#[test]
fn the_owners_judge_does_not_run_as_root() {
    run(|w| {
        let mark = w.scratch.join("judged");
        w.configure(&format!("[judge]\ncommand = ['touch', {mark:?}]\n"));
        w.start_home("", "");
        w.env.push(("XDG_CONFIG_HOME".into(), "/none".into()));
        w.turn("one", "as root", &["unheard-of-tool /srv/x"]);
        assert!(!mark.exists());
    });
}

#[test]
fn another_user_can_neither_read_nor_change_the_history() {
    run(|w| {
        let start = w.start_home("chmod 755 ~", "");
        w.owner("rm .env");
        for words in [
            "log",
            "show start .env",
            &format!("rewind {start}"),
            "gc --before now",
            "purge .env",
            "checkpoint",
            "unmount",
            "reload",
        ] {
            let ran = Ran::from(
                w.shell_of(1, &format!("overlayctl {words}"))
                    .output()
                    .unwrap(),
            );
            assert!(
                ran.code != 0 && !ran.out.contains("TOKEN"),
                "{words}: {ran:?}"
            );
        }
        Ran::from(w.shell_of(1, "ls ~/../store").output().unwrap()).says("Permission denied");
        assert_eq!(w.owner("overlayctl show start .env"), "TOKEN=1\n");
    });
}

#[test]
fn a_restore_gives_the_owner_no_file_of_roots() {
    run(|w| {
        w.start_home("mkdir dir; echo mine > dir/file", "");
        w.sh(
            "cp /bin/sh shell; chmod 4755 shell; mkdir ~/../private; echo root > ~/../private/file",
        );
        let start = now();
        w.owner("rm -rf shell dir; ln -s ~/../private dir");
        w.as_owner(&format!("overlayctl rewind {start}"))
            .exits(3)
            .says("shell");
        assert_eq!(
            w.owner("find . -uid 0; cat dir/file ~/../private/file"),
            "mine\nroot\n"
        );
    });
}
