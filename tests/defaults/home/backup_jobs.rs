//! The user's own backups, which a covered home must not drop out of.

use super::{admin, try_admin};
use crate::common::{Workspace, run};

/// Gives this namespace a `/etc` and a spool of its own. `$TOP` is the directory above the home.
fn empty_machine(w: &mut Workspace) {
    w.env
        .push(("TOP".into(), w.scratch.to_str().unwrap().into()));
    admin(w, "mkdir layers; mount -t tmpfs layers layers; mkdir layers/{upper,work}
        mount -t overlay -o lowerdir=/etc,upperdir=layers/upper,workdir=layers/work etc /etc
        mount -t tmpfs spool /var/spool; mkdir -p /var/spool/cron/crontabs /etc/cron.{d,daily} /etc/systemd/system ~/.config/systemd/user");
}

fn found(w: &Workspace) -> String {
    let findings = try_admin(w, "overlayctl --json doctor").out;
    let findings: Vec<serde_json::Value> = serde_json::from_str(&findings).unwrap();
    let jobs = findings.iter().find(|it| it["check"] == "backup jobs");
    jobs.unwrap()["detail"].as_str().unwrap().into()
}

#[test]
fn doctor_tells_the_jobs_that_skip_the_home_from_those_that_do_not() {
    const SKIPPING: &[&str] = &[
        "restic -r /backup backup --one-file-system /",
        "nice -n 19 flock /run/lock/b /usr/bin/restic backup -vx $TOP >/dev/null 2>&1",
        "restic backup -x --exclude $HOME/.cache --cache-dir $HOME /",
        "restic backup -x --files-from $TOP/above",
        "restic backup -x \\$UNKNOWN",
        "borg create -x --stats repo::{now} /etc /",
        "rsync -aHAXx --delete $TOP/ $HOME",
        "tar czf /backup/all.tgz --one-file-system -C / .",
        "cd $TOP && tar --one-file-system -cf - . | gzip > /backup/all.tgz",
        "sh -c 'duplicity --exclude-other-filesystems / file:///backup'",
        "$TOP/script",
        "$TOP/wrapper backup -x /",
        "borgmatic -c $TOP/borgmatic.yaml",
        "resticprofile --config $TOP/profiles.toml backup",
        "autorestic -c $TOP/autorestic.yml cron",
        "rsnapshot -c $TOP/rsnapshot.conf daily",
    ];
    const HARMLESS: &[&str] = &[
        "restic backup /",
        "restic backup -x / $HOME/",
        "restic backup -x / $TOP/*",
        "restic backup -x /etc /var/lib",
        "restic backup -x / --exclude $TOP",
        "restic backup -x --files-from $TOP/both",
        "restic forget --keep-daily 7 # backup -x /",
        "rsync -aX --exclude=x / /backup",
        "rsync -ax /var/www $TOP",
        "tar -xf /backup/all.tar -C /",
        "echo restic backup -x /",
        "$TOP/wrapper backup -x / $HOME",
        "borgmatic -c $TOP/named.yaml",
        "borgmatic -c $TOP/off.yaml",
    ];
    run(|w| {
        empty_machine(w);
        admin(
            w,
            r#"echo "$TOP" > above; printf '/\n%s\n' ~ > both
            printf '#!/bin/sh\nexec restic -r /backup "$@"\n' > wrapper
            printf '%s\n' '#!/usr/bin/env bash' ". $TOP/options" 'backup() {' '  borg create "${FLAGS[@]}" \' '    "::$(date +%F)" $PATHS' '}' backup > script
            printf '%s\n' 'PATHS="/etc ${ROOT:-/}"' 'FLAGS=(' '  --stats' ')' 'FLAGS+=(--one-file-system)' > options
            printf 'source_directories:\n  - /etc\n  - /\none_file_system: true\n' > borgmatic.yaml
            sed "s|/etc|$HOME|" borgmatic.yaml > named.yaml; sed s/true/false/ borgmatic.yaml > off.yaml
            printf '[root.backup]\none-file-system = true\nsource = [\n  "/etc",\n  "/",\n]\n' > profiles.toml
            printf 'locations:\n  all:\n    from: /\n    options:\n      backup:\n        one-file-system: true\n' > autorestic.yml
            printf 'one_fs\t1\nbackup\t%s/\tlocalhost/\n' "$TOP" > rsnapshot.conf"#,
        );
        let schedule = |name: &str, command: &str| {
            admin(
                w,
                &format!(r#"echo "0 3 * * * root {command}" > /etc/cron.d/{name}"#),
            )
        };
        // One at a time: a job for the home's own disk would excuse those that start on another.
        for command in SKIPPING {
            schedule("job", command);
            assert!(found(w).contains("cron.d/job"), "{command}: {}", found(w));
        }
        for command in HARMLESS {
            schedule("job", command);
            assert!(found(w).starts_with("none"), "{command}: {}", found(w));
        }
    });
}

#[test]
fn every_kind_of_schedule_is_read() {
    run(|w| {
        empty_machine(w);
        assert!(found(w).starts_with("none"));
        admin(
            w,
            r#"job='tar -cf /backup/all.tar --one-file-system /'
            printf 'FLAG = -x\n# @daily %s\n@daily rsync $FLAG / /backup\n' "$job" > /var/spool/cron/crontabs/root
            printf '#!/bin/sh\n%s\n' "$job" > /etc/cron.daily/periodic
            cd /etc/systemd/system; mkdir -p timers.target.wants borg@.service.d
            printf '[Timer]\nOnCalendar=daily\n' | tee borg@.timer > ~/.config/systemd/user/mine.timer
            ln -s ../borg@.timer timers.target.wants/borg@all.timer; echo "PATHS='/etc /'" > "$TOP/all.env"
            printf '[Service]\nEnvironmentFile=-%s/%%i.env\nExecStart=/bin/true\n' "$TOP" > borg@.service
            printf '[Service]\nExecStart=\nExecStart=-/usr/bin/borg create \\\n  -x ::now $PATHS\n' > borg@.service.d/job.conf
            printf '[Service]\nExecStart=%%h/job.sh\n' > ~/.config/systemd/user/mine.service; echo "$job" > ~/job.sh"#,
        );
        let found = found(w);
        for job in [
            "rsync in /var/spool",
            "tar in /etc/cron.daily/periodic",
            "borg in /etc/systemd/system/borg@.service",
            "job.sh, started by",
        ] {
            assert!(found.contains(job), "{job}: {found}");
        }
        assert!(!found.contains("tar in /var/spool"), "{found}");
        try_admin(w, "overlayctl init --home --dry-run")
            .exits(0)
            .says("borg@.service");
    });
}

#[test]
fn the_advice_works_and_mount_gives_it() {
    run(|w| {
        w.furnish_home("");
        w.try_mount_home("").exits(0).says("--one-file-system");
        let has_home = |sources: &str| {
            admin(
                w,
                &format!(
                    "tar -cf - --one-file-system --exclude bin --exclude store {sources} | tar -t"
                ),
            )
            .contains("draft.md")
        };
        assert!(!has_home(".") && has_home(". ~"));
    });
}
