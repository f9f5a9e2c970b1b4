//! A covered home is lost, and comes back on a new machine by the steps of `docs/backups.md`.

use super::Machine;
use crate::common::{REPO, now, run};

#[test]
fn a_home_is_backed_up_at_shutdown_and_recovered_on_a_new_machine() {
    run(|w| {
        w.sh(&format!(
            "{REPO} cd ~; mkdir Documents .ssh; echo thesis > Documents/t; echo key > .ssh/id; echo mine > .bashrc
            cd ..; echo horse > password; install -d -o nobody usb"
        ));
        let mut m = Machine::new(w);
        m.user("cd /; overlayctl init --home --yes");
        m.user("cd ~; overlayctl backup add ~/../usb/backup --password-file ~/../password; overlayctl backup run");
        let before = now();
        m.user("echo last words >> ~/Documents/t");
        // A bucket would be out of reach once this has stopped.
        m.root("cd /; systemctl stop 'overlayd-final@*'");
        assert_eq!(m.json("backup list")[0]["current"], true);
        m.user("echo saved on exit > ~/state");
        m.root("cd /; systemctl start shutdown.target");
        m.cut_power();

        w.sh("cd ~/..; rm -rf state/* root/etc/systemd/system/* root/usr/local/bin/overlay*; find ~ -mindepth 1 -delete
            echo stock | install -o nobody /dev/stdin ~/.bashrc");
        m.boot();
        assert_eq!(m.mounts(), 0);
        let said =
            m.user("cd /; overlayctl recover ~/../usb/backup ~ --password-file ~/../password");
        let cover = said.lines().last().unwrap().split_once(": ").unwrap().1;
        m.user(&format!("cd /; {cover} --yes"));
        assert_eq!(m.mounts(), 1);
        assert_eq!(
            m.user("cd ~; cat Documents/t state .ssh/id; head -1 .bashrc; cat \"$W\"/draft.md"),
            "thesis\nlast words\nsaved on exit\nkey\nmine\ndraft\n"
        );
        assert!(
            m.user("cd ~; overlayctl log --earlier --all")
                .contains("M Documents/t")
        );
        m.user(&format!("cd ~; overlayctl rewind --all {before}"));
        assert_eq!(
            m.user("cd ~; cat Documents/t; ls state 2>&- || :"),
            "thesis\n"
        );
        m.user("cd ~; overlayctl backup add ~/../usb/backup --password-file ~/../password; overlayctl backup run; overlayctl drill");
    });
}
