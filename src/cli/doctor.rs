use std::os::unix::fs::MetadataExt;

use serde_json::{Value, json};

use super::mount::describe;
use super::output::{self, Colour, paint, quoted};
use super::{Context, Exit};
use crate::daemon::{Config, Session, Workspace, preflight, state_dir};
use crate::error::{Error, Result};
use crate::policy::units::show_size;
use crate::policy::{Settings, config_dir};
use crate::sys::{self, Dir, escape, mount};

/// One thing that was looked at.
struct Finding {
    check: String,
    /// What was found, or what is wrong and the fix.
    result: Result<String>,
    /// A failure limits one feature and leaves the rest working.
    is_optional: bool,
}

fn machine() -> Vec<Finding> {
    let finding = |check: &str, is_optional, result| Finding { check: check.into(), result, is_optional };
    let watcher = sys::watch::Watcher::new().map_err(|_| {
        Error::refused(
            "fanotify is not available, so the mount caches for one second only",
            "use Linux 5.13 or later; in a container, allow the call",
        )
    });
    vec![
        finding("/dev/fuse", false, preflight::check_device().map(|()| "can be opened".into())),
        finding("fusermount3", false, helper()),
        finding("AppArmor", true, apparmor()),
        finding("user_allow_other", true, preflight::check_allow_other().map(|()| "--allow-other is permitted".into())),
        finding("fanotify", true, watcher.map(|_| "changes from beneath a mount can be watched".into())),
        finding("priority", true, priority()),
        finding(
            "settings",
            false,
            Settings::read(&config_dir().join("config.toml"))
                .and_then(|text| Settings::parse(&text, &config_dir().join("config.toml")))
                .map(|_| "no mistakes".into()),
        ),
        finding("free space", false, free_space(&state_dir())),
    ]
}

fn helper() -> Result<String> {
    preflight::check_helper()?;
    if nix::unistd::geteuid().is_root() {
        return Ok("root does not need it".into());
    }
    let path = std::env::split_paths(&std::env::var_os("PATH").unwrap_or_default())
        .map(|dir| dir.join(mount::HELPER))
        .find(|path| path.exists())
        .unwrap_or_default();
    if !path.metadata().is_ok_and(|meta| meta.uid() == 0 && meta.mode() & libc::S_ISUID != 0) {
        return Err(Error::refused(
            format!("{} is not setuid root", escape(&path)),
            "reinstall it: sudo apt-get install --reinstall fuse3",
        ));
    }
    if nix::sys::prctl::get_no_new_privs() == Ok(true) {
        return Err(Error::refused(
            "this process runs with NoNewPrivileges, under which it cannot mount",
            "mount from outside the sandbox",
        ));
    }
    Ok(format!("{} is setuid root", escape(&path)))
}

fn priority() -> Result<String> {
    if sys::cores::can_leave_idle() {
        return Ok("a program can be served on its own core".into());
    }
    Err(Error::refused(
        "the daemon may not take back a priority that it gave up, so writes may be slower than they could be",
        "add the line `YOUR_NAME - nice 0` to /etc/security/limits.conf, and log in again",
    ))
}

fn apparmor() -> Result<String> {
    let enabled =
        std::fs::read_to_string("/sys/module/apparmor/parameters/enabled").is_ok_and(|text| text.trim() == "Y");
    if !enabled || !std::path::Path::new("/etc/apparmor.d/fusermount3").exists() {
        return Ok("does not restrict fusermount3".into());
    }
    let fix = "if a mount elsewhere is denied, add `mount fstype=fuse.rewindfs -> /DIR/,` and `umount /DIR/,` to /etc/apparmor.d/local/fusermount3, then run `sudo systemctl reload apparmor`";
    Err(Error::refused("a profile limits fusermount3 to some places, such as home directories", fix))
}

fn free_space(store: &std::path::Path) -> Result<String> {
    let Some(disk) = store.ancestors().find_map(|dir| Dir::open_path(dir).and_then(sys::space).ok()) else {
        return Ok("unknown".into());
    };
    let text = format!("{} free for {}", show_size(disk.free), escape(store));
    let is_enough = disk.free > 2 * Settings::default().limits(disk.total).floor;
    if is_enough {
        Ok(text)
    } else {
        Err(Error::refused(format!("only {text}"), "free some space, or run `overlayctl gc --before WHEN`"))
    }
}

fn workspace(workspace: Workspace) -> Result<String> {
    let place = quoted(workspace.place());
    if workspace.mount.as_ref().is_some_and(mount::Mount::is_dead) {
        return Err(Error::refused(
            "it is a dead mount",
            format!("run `overlayctl mount {place}`, then `cd \"$PWD\"` in each shell inside"),
        ));
    }
    Config::of(&workspace)?;
    free_space(&workspace.layout.dir)?;
    let info = Session::open(workspace)?.info()?;
    if !info.bystanders.is_empty() {
        let names: Vec<String> = info.bystanders.iter().map(describe).collect();
        return Err(Error::refused(
            format!("these bypass capture: {}", names.join("; ")),
            "restart them, or in a shell run: cd \"$PWD\"",
        ));
    }
    if info.store_bytes >= info.quota / 5 * 4 {
        return Err(Error::refused(
            format!("its store takes {} of {}", show_size(info.store_bytes), show_size(info.quota)),
            format!("`overlayctl -C {place} status` says how to make room"),
        ));
    }
    Ok(format!("mounted, with {} of history", show_size(info.store_bytes)))
}

pub fn run(context: &Context) -> Result<Exit> {
    let mounts = mount::mounts().unwrap_or_default().into_iter();
    // Another user's mount answers with EACCES.
    let own = mounts
        .filter(|mount| nix::sys::statfs::statfs(&mount.point).is_err() || std::fs::read_dir(&mount.point).is_ok())
        .filter(|mount| !std::fs::read_dir(&mount.store).is_err_and(|err| sys::is_denied(&err)));
    let mut findings = machine();
    findings.extend(own.map(|mount| Finding {
        check: escape(&mount.point),
        result: Workspace::find(&mount.point).and_then(workspace),
        is_optional: false,
    }));
    let healthy = findings.iter().all(|finding| finding.result.is_ok() || finding.is_optional);
    let mut document = Vec::new();
    for Finding { check, result, is_optional } in findings {
        let (status, colour, detail, fix) = match result.map_err(Error::into_refusal) {
            Ok(detail) => ("ok", Colour::Green, detail, None),
            Err(refusal) if is_optional => ("note", Colour::Yellow, refusal.cause, Some(refusal.hint)),
            Err(refusal) => ("problem", Colour::Red, refusal.cause, Some(refusal.hint)),
        };
        if !context.json {
            println!("{} {check}: {detail}", paint(colour, format_args!("{status:7}")));
            fix.iter().for_each(|fix| println!("        fix: {fix}"));
        }
        document.push(json!({ "check": check, "status": status, "detail": detail, "fix": fix }));
    }
    if context.json {
        output::json(&Value::from(document));
    }
    Ok(if healthy { Exit::Done } else { Exit::Code(1) })
}
