//! The part of the set-up that needs root. It is `overlayctl service`, run through sudo.

use std::path::Path;
use std::process::{Command, Stdio};

use serde_json::Value;

use super::BackupJob;
use crate::api::UseError;
use crate::error::{Context, Result, describe};
use crate::host::program;
use crate::sys;

fn service(words: &[&str], dir: &Path) -> Result<Value> {
    let own = program("overlayctl");
    let sudo = (!sys::is_root()).then_some(Path::new("sudo"));
    let mut command = Command::new(sudo.unwrap_or(&own));
    command
        .args(sudo.map(|_| &own))
        .args(["--json", "service"])
        .args(words)
        .arg(dir)
        .stdin(Stdio::inherit());
    let by_hand = || {
        let (own, words, dir) = (sys::quoted(&own), words.join(" "), sys::quoted(dir));
        format!("as root, run: {own} service {words} {dir}")
    };
    let output =
        crate::progress::hidden(|| command.output()).map_err(|err| UseError::SudoFailed {
            cause: format!("cannot run sudo: {}", describe(&err)),
            hint: by_hand(),
        })?;
    let answer: Value = serde_json::from_slice(&output.stdout).unwrap_or_default();
    if output.status.success() {
        return Ok(answer);
    }
    let text = |field: &str| answer[field].as_str().map(str::to_owned);
    let cause = text("error")
        .unwrap_or_else(|| sys::escape(String::from_utf8_lossy(&output.stderr).trim()));
    let hint = text("hint").unwrap_or_else(by_hand);
    Err(UseError::SudoFailed { cause, hint }.into())
}

/// Returns why the home is covered only from the next boot on, if so.
pub fn enable_home(home: &Path) -> Result<Option<String>> {
    Ok(service(&["enable", "--home"], home)?["waits_for"]
        .as_str()
        .map(str::to_owned))
}

pub fn enable(dir: &Path) -> Result<()> {
    service(&["enable", "--system"], dir).map(drop)
}

pub fn backup_jobs(home: &Path) -> Result<Vec<BackupJob>> {
    serde_json::from_value(service(&["backup-jobs"], home)?)
        .context("cannot read the list of backup jobs")
}

/// Returns why the directory stays covered until the next boot, if so.
pub fn disable(dir: &Path) -> Result<Option<String>> {
    Ok((service(&["disable"], dir)?["still_mounted"] == true)
        .then(|| "programs are using the home".into()))
}
