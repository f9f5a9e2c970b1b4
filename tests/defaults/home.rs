//! Covering a home breaks nothing that worked in it, and damaged settings never mean the defaults.

mod backup_jobs;
mod mounts;
mod settings;

use crate::common::{Ran, Workspace, eventually, now, run, run_as_both};

/// Runs a script as root, from outside the home.
#[track_caller]
fn admin(w: &Workspace, script: &str) -> String {
    try_admin(w, script).exits(0).out
}

fn try_admin(w: &Workspace, script: &str) -> Ran {
    let mut shell = w.command("bash");
    shell.current_dir(&w.scratch).args(["-ec", script]);
    shell.output().unwrap().into()
}

fn is_covered(w: &Workspace) -> bool {
    admin(w, "cat /proc/mounts").contains(&format!("{} fuse.rewindfs", w.home.display()))
}

#[test]
fn a_home_that_has_lost_its_cover_says_so_once_at_the_next_prompt() {
    for (shell, hook, prompt) in [
        (
            "bash --norc -i",
            r#"eval "$(overlayctl prompt-hook bash)""#,
            "\n",
        ),
        ("zsh -f -i", r#"eval "$(overlayctl prompt-hook zsh)""#, "\n"),
        // Without a terminal, fish shows no prompt.
        (
            "fish --no-config",
            "overlayctl prompt-hook fish | source",
            "\nemit fish_prompt\n",
        ),
    ] {
        run(move |w| {
            admin(w, "mount -t tmpfs run /run; mv home \"it's home\"");
            w.home = w.scratch.join("it's home");
            let (mount, unmount) = (
                r#"overlayctl mount --home "$HOME" --store store"#,
                r#"overlayctl unmount "$HOME""#,
            );
            let crash = r#"kill -9 $(ps -o ppid= -p $(overlayctl -C ~ --json status | grep -Po '"daemon_pid": *\K\d+')) $(overlayctl -C ~ --json status | grep -Po '"daemon_pid": *\K\d+')
                while mountpoint -q ~ || grep -q "home fuse.rewindfs" /proc/mounts; do sleep 0.1; done"#;
            std::fs::write(w.scratch.join("crash"), crash).unwrap();
            let lines = [
                hook,
                mount,
                unmount,
                mount,
                "ls /none-before",
                "bash crash",
                "true",
                "ls /none-after",
                mount,
                unmount,
                "",
            ];
            std::fs::write(w.scratch.join("typed"), lines.join(prompt)).unwrap();
            let said = try_admin(w, &format!("exec setsid -w {shell} < typed")).err;
            let events: Vec<&str> = (said.lines())
                .filter_map(|line| {
                    [
                        "'/none-before'",
                        "your home is not covered",
                        "'/none-after'",
                    ]
                    .into_iter()
                    .find(|event| line.contains(event))
                })
                .collect();
            assert_eq!(
                events,
                [
                    "'/none-before'",
                    "your home is not covered",
                    "'/none-after'"
                ],
                "{shell}: {said}"
            );
        });
    }
}

#[test]
fn selinux_never_gets_to_keep_sshd_from_the_keys() {
    run(|w| {
        w.furnish_home("mkdir ~/.ssh; echo key > ~/.ssh/authorized_keys");
        admin(
            w,
            "mount -t tmpfs mock /sys/fs; mkdir -p /sys/fs/selinux/booleans",
        );
        let set = |enforce, allowed| {
            admin(
                w,
                &format!(
                    "cd /sys/fs/selinux; printf {enforce} > enforce; printf '{allowed} 1' > booleans/use_fusefs_home_dirs"
                ),
            )
        };
        set(1, 0);
        w.try_mount_home("").exits(1).says("setsebool");
        w.as_owner("overlayctl init --home --yes")
            .exits(1)
            .says("setsebool");
        try_admin(w, "overlayctl mount --allow-other ~/.ssh")
            .exits(1)
            .says("setsebool");
        for (enforce, allowed) in [(0, 0), (1, 1)] {
            set(enforce, allowed);
            eventually("the last daemon has ended", || {
                w.try_mount_home("").code == 0
            });
            set(1, 0);
            eventually("the home is uncovered", || !is_covered(w));
        }
    });
}

/// The owner is in the group 4242 by the database, and in 4343 only by their login.
const GROUPS: &str =
    "(cat /etc/group; echo team:x:4242:nobody) > group; mount --bind group /etc/group";
const LOGIN: &str = "setpriv --reuid 65534 --regid 65534 --groups 4242,4343";

#[test]
fn settings_and_backups_have_the_owners_supplementary_groups() {
    run(|w| {
        admin(
            w,
            &format!(
                r#"{GROUPS}; install -d -m 770 -g 4242 team; install -d -m 770 -g 4343 team/backups
            printf '[rules]\nprotect = [".env"]\n' > team/config.toml; echo secret > password"#
            ),
        );
        w.start_home(
            "mkdir -p ~/.config/overlayctl; ln -s ~/../team/config.toml ~/.config/overlayctl",
            "",
        );
        w.as_owner("overlayctl run -- rm .env")
            .says("not permitted");
        admin(
            w,
            &format!(
                r#"{LOGIN} overlayctl -C ~ backup add "$PWD/team/backups/home" --password-file "$PWD/password"
            {LOGIN} overlayctl -C ~ reload --restart; echo new > ~/my*/draft.md; {LOGIN} overlayctl -C ~ backup run
            test -n "$(ls team/backups/home/snapshots)""#
            ),
        );
    });
}

#[test]
fn an_interrupted_restore_is_finished_with_the_owners_supplementary_groups() {
    run(|w| {
        admin(w, GROUPS);
        w.start_home("", "");
        w.sh(&format!(
            "install -d -m 770 -g 4242 team; install -d -m 770 -g 4343 team/login; cd team/login; {LOGIN} touch $(seq 300)"
        ));
        let start = now();
        // The command can be done before it is killed.
        eventually("a restore is interrupted", || {
            w.try_sh(&format!(
                "{LOGIN} find team/login -type f -delete; {LOGIN} overlayctl rewind {start} >/dev/null 2>&1 &
                while [ ! -e ~/../store/rewind ] && kill -0 $!; do :; done; kill -9 $!; wait $! || :
                test $(ls team/login | wc -l) -lt 300"
            ))
            .code
                == 0
        });
        eventually("it is finished", || {
            !w.scratch.join("store/rewind").exists()
        });
        assert_eq!(w.sh("ls team/login | wc -l"), "300\n");
    });
}

#[test]
fn files_that_are_open_but_deleted_outlive_an_upgrade() {
    run_as_both(|w| {
        let (start, before) = w.start(
            "seq 100000 > large; for n in $(seq 10 29); do echo $n > $n; done",
            &[],
        );
        let said = w.sh(
            r#"exec 3<>large; for n in $(seq 10 29); do eval "exec $n<$n"; done; rm *
            overlayctl reload --restart >&2; overlayctl reload --restart >&2
            echo x >&3; head -n2 <&3; cat <&10; cat <&29; stat -Lc %h /dev/fd/3"#,
        );
        assert_eq!(said, "2\n3\n10\n29\n0\n");
        eventually("the worker lets go of them", || {
            !w.sh(&format!("ls -l /proc/{}/fd", w.worker()))
                .contains("29 (deleted)")
        });
        w.assert_rewinds(&start, &before);
    });
}
