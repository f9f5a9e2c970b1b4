//! The units under a real systemd, and the prompt hook in real shells.

mod backup;
mod order;

use std::fs;
use std::path::PathBuf;
use std::process::{Child, Stdio};

use crate::common::{self, Ran, Workspace, eventually, now, run, run_as_user};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

const SOURCE: &str = env!("CARGO_MANIFEST_DIR");

/// A running systemd. Scripts run in the workspace, which is also `$W`, and whose units are `$UNIT` and `$DRILL`.
struct Machine<'a> {
    w: &'a Workspace,
    cgroup: PathBuf,
    running: Option<(Child, i32)>,
}

fn child_of(parent: u32) -> Option<i32> {
    let is_child = |pid: &i32| {
        fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|it| it.contains(&format!("\nPPid:\t{parent}\n")))
            && fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "systemd\n")
    };
    fs::read_dir("/proc")
        .unwrap()
        .flatten()
        .filter_map(|it| it.file_name().to_str()?.parse().ok())
        .find(is_child)
}

impl<'a> Machine<'a> {
    fn new(w: &'a Workspace) -> Self {
        w.sh("chown -R 65534:65534 ~");
        let own =
            w.sh("echo $(findmnt -fnt cgroup2 -o TARGET)$(sed -n 's/^0:://p' /proc/self/cgroup)");
        let cgroup = PathBuf::from(own.trim()).join(w.scratch.file_name().unwrap());
        fs::create_dir(&cgroup).expect("systemd needs a writable cgroup2 hierarchy");
        let mut machine = Self {
            w,
            cgroup,
            running: None,
        };
        machine.boot();
        machine
    }

    fn boot(&mut self) {
        let mut command = self.w.command("bash");
        command
            .current_dir("/")
            .arg(format!("{SOURCE}/tests/service/boot.sh"))
            .arg(&self.w.scratch)
            .arg(&self.cgroup);
        let log = self.w.scratch.join("boot.log");
        let mut child = command
            .stdout(Stdio::null())
            .stderr(fs::File::create(&log).unwrap())
            .spawn()
            .unwrap();
        eventually("systemd runs", || {
            assert_eq!(
                child.try_wait().unwrap(),
                None,
                "no boot: {}",
                fs::read_to_string(&log).unwrap()
            );
            child_of(child.id()).is_some()
        });
        let init = child_of(child.id()).unwrap();
        self.running = Some((child, init));
        eventually("it has booted", || {
            self.try_as(0, "systemctl is-system-running").out == "running\n"
        });
    }

    fn cut_power(&mut self) {
        if let Some((mut child, init)) = self.running.take() {
            _ = (kill(Pid::from_raw(init), Signal::SIGKILL), child.wait());
        }
        _ = self
            .w
            .command("find")
            .arg(&self.cgroup)
            .args(["-mindepth", "1", "-type", "d", "-delete"])
            .status();
    }

    /// Puts the programs and units where the package does.
    fn install_package(&self) {
        self.w.sh(&format!(
            "cd ~/..; mv bin/* root/usr/bin; cp '{SOURCE}'/systemd/{{system/*,overlayd-drill*}} root/lib/systemd/system"
        ));
    }

    fn try_as(&self, uid: u32, script: &str) -> Ran {
        let (init, id) = (
            self.running.as_ref().unwrap().1.to_string(),
            uid.to_string(),
        );
        let names = r#"I=$(systemd-escape --path "$W"); UNIT=overlayd@$I.service DRILL=overlayd-drill@$I; cd "$W" || :"#;
        let mut command = self.w.command("nsenter");
        command.args([
            "-t",
            &init,
            "-m",
            "-p",
            "-n",
            "-S",
            &id,
            "-G",
            &id,
            "bash",
            "-ec",
            &format!("{names}\n{script}"),
        ]);
        if uid == 0 {
            command.env("HOME", "/root");
        }
        command
            .current_dir("/")
            .env("W", &self.w.dir)
            .env("XDG_RUNTIME_DIR", format!("/run/user/{uid}"));
        command.output().unwrap().into()
    }

    #[track_caller]
    fn root(&self, script: &str) -> String {
        self.try_as(0, script).exits(0).out
    }

    #[track_caller]
    fn user(&self, script: &str) -> String {
        self.try_user(script).exits(0).out
    }

    fn try_user(&self, script: &str) -> Ran {
        self.try_as(common::NOBODY, script)
    }

    #[track_caller]
    fn json(&self, command: &str) -> Value {
        serde_json::from_str(&self.user(&format!("overlayctl --json {command}"))).unwrap()
    }

    fn mounts(&self) -> usize {
        self.root("cat /proc/mounts")
            .matches("fuse.rewindfs")
            .count()
    }

    /// Waits until a worker other than `old` serves.
    fn await_worker(&self, old: &Value) -> Value {
        eventually("a new worker serves", || {
            let status =
                serde_json::from_str::<Value>(&self.try_user("overlayctl --json status").out);
            status.is_ok_and(|status| status["mounted"] == true && status["daemon_pid"] != *old)
        });
        self.json("status")["daemon_pid"].clone()
    }
}

impl Drop for Machine<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() && self.running.is_some() {
            eprintln!("{}", self.try_as(0, "journalctl -n 40").out);
        }
        self.cut_power();
        _ = fs::remove_dir(&self.cgroup);
    }
}

#[test]
fn a_user_service_outlives_crashes_reloads_and_logins() {
    run(|w| {
        w.dir = w.home.join("my work-tree, 100% $HOME's é");
        fs::create_dir(&w.dir).unwrap();
        w.write("notes", "first\n");
        let m = Machine::new(w);
        m.try_user("overlayctl service enable")
            .exits(1)
            .says("needs a systemd user session");
        m.root("systemctl start login");
        m.user(r#"cd /; overlayctl service enable "$W""#);
        assert_eq!(m.user("findmnt -no FSTYPE -T ."), "fuse.rewindfs\n");
        let listed = &m.json("service list")[0];
        assert_eq!(
            (listed["workspace"].as_str(), listed["state"].as_str()),
            (w.dir.to_str(), Some("active"))
        );
        eventually("the journal has the workspace as a field", || {
            m.try_as(0, r#"journalctl -o cat "WORKSPACE=$W""#)
                .out
                .contains("mounted")
        });
        let before = now();

        // A shell inside notices neither a dead worker nor a reload.
        let worker = m.await_worker(&Value::Null);
        m.user(&format!("exec 3>notes; kill -9 {worker}; echo second >&3"));
        let worker = m.await_worker(&worker);
        m.user(r#"exec 3>>notes; systemctl --user reload "$UNIT"; echo third >&3"#);
        let worker = m.await_worker(&worker);
        assert_eq!(
            m.user(r#"systemctl --user show -P NRestarts "$UNIT"; cat notes"#),
            "0\nsecond\nthird\n"
        );

        m.user(r#"rm notes; systemctl --user kill -s KILL "$UNIT""#);
        m.await_worker(&worker);
        assert_eq!(m.mounts(), 1);
        assert_eq!(
            m.user(&format!("overlayctl rewind {before} >&2; cat notes")),
            "first\n"
        );

        m.root("cd /; systemctl stop login");
        assert_eq!(m.mounts(), 0);
        m.root("cd /; systemctl start login");
        m.await_worker(&Value::Null);
        m.user(r#"echo last > notes; systemctl --user is-active "$DRILL.timer"; systemctl --user start "$DRILL""#);
        assert_eq!(m.json("status")["last_drill"]["ok"], true);

        m.user(r#"cd /; overlayctl service disable "$W""#);
        m.root("cd /; systemctl restart login");
        assert_eq!(
            (m.mounts(), m.json("service list")),
            (0, Value::Array(Vec::new()))
        );
        assert_eq!(
            m.user("find ~/.config/systemd -type l; cat notes"),
            "last\n"
        );
        assert_eq!(
            m.user(&format!("overlayctl show {before} notes")),
            "first\n"
        );
    });
}

#[test]
fn enabling_again_applies_new_options_and_a_mistake_in_the_settings_does_not_end_the_cover() {
    run(|w| {
        w.configure("[rules]\nskip = ['*.log']\n");
        let m = Machine::new(w);
        m.root("systemctl start login");
        m.user(r#"cd /; overlayctl mount "$W""#);
        m.try_user(r#"cd /; overlayctl service enable "$W" --store /proc/none"#)
            .exits(1)
            .says("not being saved");
        assert_eq!(m.json("service list"), Value::Array(Vec::new()));
        m.user(r#"cd /; overlayctl mount "$W"; overlayctl service enable "$W" --quota 64M"#);
        assert_eq!(m.json("status")["quota_bytes"], 64 << 20);
        m.user(r#"cd /; overlayctl service enable "$W" --quota 32M"#);
        let status = m.json("status");
        assert_eq!(status["quota_bytes"], 32 << 20);
        m.user(r#"cd /; overlayctl service enable "$W" --quota 32M"#);
        assert_eq!(m.json("status")["daemon_pid"], status["daemon_pid"]);

        w.configure("\nqouta = '1G'\n");
        m.try_user(r#"cd /; overlayctl service enable "$W""#)
            .exits(1)
            .says("config.toml, line 2");
        m.root("cd /; systemctl restart login");
        m.await_worker(&Value::Null);
        m.try_user("overlayctl status")
            .exits(0)
            .says("config.toml, line 2");
        assert_eq!(m.json("rules list")[0]["pattern"], "*.log");
    });
}

#[test]
fn a_system_service_keeps_history_out_of_its_owners_reach_and_returns_at_boot() {
    run(|w| {
        w.sh("mkdir src; echo precious > src/main.c");
        let mut m = Machine::new(w);
        m.install_package();
        m.try_user("overlayctl service enable --system")
            .exits(1)
            .says("needs root");
        m.root(r#"cd /; overlayctl service enable --system "$W"; test ! -e /etc/systemd/system/overlayd@.service"#);
        assert!(
            m.root("overlayctl service list")
                .starts_with("system active")
        );
        let (before, store) = (
            now(),
            m.json("status")["store"].as_str().unwrap().to_owned(),
        );
        assert!(store.starts_with("/var/lib/overlayctl/"), "{store}");
        assert_eq!(m.user("touch new; stat -c %U new"), "nobody\n");

        m.try_user(&format!("rm -rf ~ {store}")).exits(1);
        assert_eq!(m.user("ls -A"), "");
        assert!(m.user("overlayctl log").contains("rm -rf"));
        let restore =
            format!("overlayctl rewind {before} >&2; cat src/main.c; stat -c %U src src/main.c");
        assert_eq!(m.user(&restore), "precious\nnobody\nnobody\n");
        m.try_as(1, &format!("ls {store}"))
            .says("Permission denied");
        m.root(r#"systemctl start "$DRILL""#);
        assert_eq!(m.json("status")["last_drill"]["ok"], true);

        m.user("rm -r src");
        m.cut_power();
        m.boot();
        assert_eq!(m.user(&restore), "precious\nnobody\nnobody\n");
        m.root(r#"cd /; overlayctl service disable "$W""#);
        assert_eq!(
            (m.mounts(), m.user("cat src/main.c")),
            (0, "precious\n".into())
        );
    });
}

#[test]
fn init_covers_a_home_before_logins_through_crashes_upgrades_and_boots() {
    run(|w| {
        w.sh("git init -q; echo precious > notes; mkdir ~/.ssh; echo key > ~/.ssh/id_test");
        let mut m = Machine::new(w);
        m.user(r#"cd /; overlayctl mount "$W"; echo second > "$W/notes""#);
        m.try_user("cd /; overlayctl init --home --yes")
            .exits(0)
            .says("A deleted file came back");
        m.user("cd /; overlayctl init --home --yes");
        assert_eq!(m.mounts(), 1);
        assert_eq!(
            m.user("overlayctl show --earlier start notes"),
            "precious\n"
        );
        m.try_user("overlayctl run -- rm ~/.ssh/id_test")
            .says("not permitted");
        let before = now();
        let unit = r#"cd /; I=$(systemd-escape --path "${W%/*}"); UNIT=overlayd@$I.service DRILL=overlayd-drill@$I;"#;

        let worker = m.await_worker(&Value::Null);
        m.root(&format!("exec 3>notes; kill -9 {worker}; echo third >&3"));
        let worker = m.await_worker(&worker);
        // The upgrade.
        m.root(&format!(r#"exec 3>>notes; {unit} cd "$(dirname "$(command -v overlayd)")"; cp overlayd new; mv new overlayd; systemctl reload "$UNIT"; echo fourth >&3"#));
        let worker = m.await_worker(&worker);
        m.root(&format!(
            r#"{unit} kill -9 "$(systemctl show -P MainPID "$UNIT")""#
        ));
        let worker = m.await_worker(&worker);
        m.root(&format!(
            r#"{unit} mkdir "/run/systemd/system/$UNIT.d"; printf '[Service]\nWatchdogSec=4\nTimeoutAbortSec=1\n' > "/run/systemd/system/$UNIT.d/soon.conf"
            systemctl daemon-reload; systemctl restart "$UNIT"; kill -STOP "$(systemctl show -P MainPID "$UNIT")""#
        ));
        eventually("the watchdog bites", || {
            m.root("cd /; journalctl").contains("Watchdog timeout")
        });
        m.await_worker(&worker);
        eventually("the drill runs", || {
            m.try_as(
                0,
                &format!(
                    r#"{unit} systemctl is-active "$DRILL.timer" "$UNIT"; systemctl start "$DRILL""#
                ),
            )
            .code
                == 0
        });
        assert_eq!(m.json("status")["last_drill"]["ok"], true);

        m.try_user("cd /; rm -rf ~");
        m.root("cd /; systemctl start shutdown.target");
        assert_eq!(m.mounts(), 0);
        m.cut_power();
        m.boot();
        assert_eq!(m.root("cat /run/home-at-login"), "fuse.rewindfs\n");
        m.user(&format!("cd ~; overlayctl rewind --all {before}"));
        assert_eq!(m.user("cat notes ~/.ssh/id_test"), "second\nkey\n");

        m.user("cd /; overlayctl init --remove --yes");
        assert_eq!(
            (
                m.mounts(),
                m.root("find /etc/systemd /usr/local/bin -name 'overlay*'")
            ),
            (0, String::new())
        );
    });
}

#[test]
fn the_prompt_hook_follows_a_mount_as_it_comes_and_goes() {
    for (shell, hook) in [
        ("bash --norc -i", r#"eval "$(overlayctl prompt-hook bash)""#),
        ("zsh -f -i", r#"eval "$(overlayctl prompt-hook zsh)""#),
        // Without a terminal, fish shows no prompt.
        ("fish --no-config", "overlayctl prompt-hook fish | source"),
    ] {
        run_as_user(move |w| {
            w.write("f", "old\n");
            let prompt = if shell.starts_with("fish") {
                "\nemit fish_prompt\n"
            } else {
                "\n"
            };
            let lines = [
                hook,
                hook,
                "overlayctl mount",
                "echo new > f",
                "overlayctl unmount",
                "cat f > ~/seen",
                "",
            ];
            fs::write(w.home.join("typed"), lines.join(prompt)).unwrap();
            let ran = w.try_sh(&format!("exec setsid -w {shell} < ~/typed"));
            assert_eq!(
                fs::read_to_string(w.home.join("seen")).unwrap(),
                "new\n",
                "{shell}: {ran:?}"
            );
            assert!(!w.is_mounted(), "{shell}: {ran:?}");
            assert_eq!(w.ctl(&["show", "start", "f"]).out, "old\n", "{shell}");
        });
    }
}
