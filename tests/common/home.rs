//! A home that belongs to an ordinary user, under a mount of root's.

use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::Value;

use super::{NOBODY, REPO, Ran, Workspace, now};

impl Workspace {
    /// Makes the workspace a repository, gives the home to its owner, and runs `setup` as the owner.
    pub fn furnish_home(&self, setup: &str) {
        self.sh(&format!(
            r#"{REPO} chown -R {NOBODY}:{NOBODY} ~; cd ~/..
            sed "s|^nobody:.*|nobody:*:{NOBODY}:{NOBODY}::$HOME:/bin/sh|" /etc/passwd > passwd
            mount --bind passwd /etc/passwd"#
        ));
        self.as_owner(setup).exits(0);
    }

    pub fn try_mount_home(&self, flags: &str) -> Ran {
        let script = format!("overlayctl mount --home ~ --store store {flags}");
        let mut shell = self.command("bash");
        shell
            .current_dir(&self.scratch)
            .args(["-c", &script])
            .output()
            .unwrap()
            .into()
    }

    /// Returns the instant after the mount.
    #[track_caller]
    pub fn start_home(&self, setup: &str, flags: &str) -> String {
        self.furnish_home(setup);
        self.try_mount_home(flags).exits(0);
        now()
    }

    /// A shell of some user, in the workspace if that is there.
    pub fn shell_of(&self, uid: u32, script: &str) -> Command {
        let mut command = self.command("bash");
        command
            .uid(uid)
            .gid(uid)
            .current_dir("/")
            .env("W", &self.dir);
        command.args([
            "-ec",
            &format!("cd \"$W\" 2>/dev/null || cd ~ || :\n{script}"),
        ]);
        command
    }

    pub fn as_owner(&self, script: &str) -> Ran {
        self.shell_of(NOBODY, script).output().unwrap().into()
    }

    #[track_caller]
    pub fn owner(&self, script: &str) -> String {
        self.as_owner(script).exits(0).out
    }

    #[track_caller]
    pub fn owner_json(&self, words: &str) -> Value {
        serde_json::from_str(&self.owner(&format!("overlayctl --json {words}"))).unwrap()
    }

    /// Plays one prompt of an agent of the owner's.
    #[track_caller]
    pub fn owner_turn(&self, prompt: &str, commands: &[&str]) -> String {
        let script = self.script(&super::agent::turn_script("one", prompt, commands));
        self.owner(&format!("bash {script}"));
        self.owner_json("log --prompts --all")[0]["id"]
            .as_str()
            .unwrap()
            .into()
    }
}
