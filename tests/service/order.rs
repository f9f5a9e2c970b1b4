//! A home's place in the order of boot and shutdown, among services that run as its owner.

use super::{Machine, SOURCE};
use crate::common::{eventually, run};

/// Names the home `$H` and its unit `$UNIT`. `service NAME LINE...` enables a service of the owner's.
const NAMES: &str = r#"cd /; H=${W%/*}; UNIT=overlayd@$(systemd-escape --path "$H").service
service() {
    printf '%s\n' '[Install]' WantedBy=multi-user.target '[Service]' User=nobody "${@:2}" > "/etc/systemd/system/$1.service"
    systemctl -q enable "$1"
}
# The mount starts late, so that whatever does not wait for it comes first.
delay_mount() { printf '[Service]\nExecStartPre=/bin/sleep 1\n' > "/etc/systemd/system/$UNIT.d/late.conf"; }
"#;

/// `ProtectHome=` goes by the path, so these tests have a home in `/home`.
const IN_HOME: &str = r#"H=/home/ann UNIT=overlayd@home-ann.service; install -d -o nobody "$H""#;
const READER: &str = "service reader ProtectHome=read-only 'ExecStart=/bin/sleep infinity'";

impl Machine<'_> {
    #[track_caller]
    fn admin(&self, script: &str) -> String {
        self.root(&format!("{NAMES}{script}"))
    }

    fn assert_reader_cannot_write(&self) {
        let inside = r#"nsenter -m -t "$(systemctl show -P MainPID reader)" -S 65534 -G 65534"#;
        eventually("the service runs", || {
            self.admin(r#"cat "/proc/$(systemctl show -P MainPID reader)/comm" || :"#) == "sleep\n"
        });
        assert_eq!(
            self.admin(&format!(r#"{inside} stat -fc %T /home/ann"#)),
            "fuseblk\n"
        );
        self.try_as(0, &format!(r#"{NAMES} {inside} touch /home/ann/written"#))
            .says("Read-only file system");
    }

    fn reboot(&mut self) {
        self.root("cd /; systemctl start shutdown.target umount.target");
        self.cut_power();
        self.boot();
    }
}

#[test]
fn the_owners_services_start_after_the_mount_and_stop_before_it() {
    run(|w| {
        let mut m = Machine::new(w);
        m.admin(&format!(
            r#"{IN_HOME}; echo old > "$H/state"; chown nobody "$H/state"
            echo "exec 3>>state; trap 'sleep 1; echo saved >&3; exit' TERM; sleep infinity & wait" > "$H/saver"
            overlayctl service enable --home "$H"; delay_mount; {READER}
            service locker "ExecStart=/usr/bin/flock $H/lock sleep infinity"
            service saver "WorkingDirectory=$H" 'ExecStart=/bin/sh saver'"#
        ));
        m.reboot();
        eventually("the lock is held", || {
            m.try_user("cd /home/ann; test ! -e lock || flock -n lock true")
                .code
                == 1
        });
        assert_eq!(m.mounts(), 1);
        assert_eq!(
            m.json("-C /home/ann status")["bypassing"],
            serde_json::json!([])
        );
        m.assert_reader_cannot_write();

        m.reboot();
        assert_eq!(m.user("cat /home/ann/state"), "old\nsaved\n");
        assert_eq!(m.user("cd /home/ann; overlayctl show start state"), "old\n");
        assert!(
            m.user("cd /home/ann; overlayctl log --all")
                .contains("state")
        );
    });
}

#[test]
fn a_service_that_already_runs_keeps_its_read_only_home() {
    run(|w| {
        let m = Machine::new(w);
        m.admin(&format!("{IN_HOME}; {READER}; systemctl start reader"));
        m.admin("overlayctl service enable --home /home/ann");
        m.assert_reader_cannot_write();
        m.user("touch /home/ann/written");
    });
}

#[test]
fn a_home_on_a_network_disk_is_covered_before_what_waits_for_such_disks() {
    run(|w| {
        let mut m = Machine::new(w);
        m.admin(
            r#"cp -a "$H" "$H.nas"; disk=$(systemd-escape --path "$H").mount
            printf '%s\n' '[Mount]' "What=$H.nas" "Where=$H" Options=bind,_netdev > "/etc/systemd/system/$disk"
            systemctl start "$disk"; overlayctl service enable --home "$H"; delay_mount
            service user Type=oneshot "ExecStart=/bin/sh -c 'findmnt -no FSTYPE $H >/tmp/seen'" '[Unit]' After=remote-fs.target"#,
        );
        m.reboot();
        assert_eq!(m.root("tail -n1 /tmp/seen"), "fuse.rewindfs\n");
        assert!(!m.root("journalctl").contains("ordering cycle"));
    });
}

#[test]
fn an_upgrade_or_another_init_gives_an_earlier_releases_units_the_order() {
    run(|w| {
        w.sh(&format!("cp '{SOURCE}/scripts/debian/postinst' ~/.."));
        let m = Machine::new(w);
        m.install_package();
        m.user("cd /; overlayctl init --home --yes");
        let worker = m.json("status")["daemon_pid"].clone();
        let is_early = || {
            m.admin(r#"systemctl show -P Before "$UNIT""#)
                .contains("basic.target")
        };
        for upgrade in [
            r#"sh "$H/../postinst" configure"#,
            r#"setpriv --reuid 65534 --regid 65534 --clear-groups env HOME="$H" overlayctl init --home --yes"#,
        ] {
            m.admin(r#"rm "/etc/systemd/system/$UNIT.d/overlayctl-order.conf"; systemctl daemon-reload"#);
            assert!(!is_early());
            m.admin(upgrade);
            assert!(is_early());
            assert_eq!(m.json("status")["daemon_pid"], worker);
        }

        m.admin(r#"systemctl stop "$UNIT""#);
        m.try_user(r#"eval "$(overlayctl prompt-hook bash)"; __overlayctl_reenter"#)
            .says("your home is not covered");
        m.try_user("overlayctl doctor")
            .exits(1)
            .says("should be covered");
    });
}

#[test]
fn init_waits_for_a_backup_job_that_only_root_can_read() {
    run(|w| {
        let m = Machine::new(w);
        let job = |sources: &str| {
            m.admin(&format!(
                r#"umask 77; mkdir -p /var/spool/cron/crontabs; echo "@daily restic backup -x {sources}" > /var/spool/cron/crontabs/root"#
            ))
        };
        job("/");
        m.try_user("cd /; overlayctl init --home --yes")
            .exits(1)
            .says("restic in /var/spool/cron/crontabs/root")
            .says("--ignore-backup-jobs");
        assert_eq!(m.mounts(), 0);
        m.user("cd /; overlayctl init --home --yes --ignore-backup-jobs; overlayctl init --remove --yes");
        job("/ $H");
        m.user("cd /; overlayctl init --home --yes");
        assert_eq!(m.mounts(), 1);
    });
}
