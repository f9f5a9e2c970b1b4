//! Whether a home that should be covered is.

use std::path::{Path, PathBuf};

use crate::error::{Result, causes};
use crate::host::{self, logins, preflight, systemd};
use crate::sys::{self, Escaped, mount, quoted};

causes! {
    enum CoverError {
        Uncovered { home: Escaped, why: String, cure: String } =>
            "{home} should be covered and is not, so changes to it are not being saved{why}", "{cure}";
    }
}

/// What a shell needs to tell that by itself, with no program to start.
pub struct CoverSigns {
    /// The home should be covered if one of these exists: its service is enabled, or its daemon has not ended in order.
    pub promises: [PathBuf; 2],
    /// It is covered if `/proc/self/mounts` has this text.
    pub mount_line: PathBuf,
}

pub fn own_home() -> PathBuf {
    sys::home().canonicalize().unwrap_or_else(|_| sys::home())
}

impl CoverSigns {
    pub fn of(home: &Path) -> Self {
        Self {
            promises: [systemd::boot_link(home), host::cover_mark(home)],
            mount_line: mount::listed(home).into(),
        }
    }

    pub fn is_promised(&self) -> bool {
        self.promises.iter().any(|sign| sign.exists())
    }
}

pub(in crate::api) fn check_covered(home: &Path) -> Result<()> {
    let signs = CoverSigns::of(home);
    let mounts = mount::mounts().unwrap_or_default();
    if !signs.is_promised() || mounts.iter().any(|mount| mount.point == home) {
        return Ok(());
    }
    let again = if signs.promises[0].exists() {
        "run `overlayctl init --home`; `journalctl -b -u 'overlayd@*'` has the daemon's messages"
            .into()
    } else {
        format!("run `sudo overlayctl mount --home {}`", quoted(home))
    };
    let obstacle = logins::check_selinux(home).and_then(|()| preflight::check_no_locks(home));
    let (why, cure) = match obstacle.map_err(|err| err.into_message()) {
        Ok(()) => (String::new(), again),
        Err(obstacle) => (
            format!(": {}", obstacle.cause),
            format!("{}. To mount, {again}", obstacle.hint),
        ),
    };
    let home = home.into();
    Err(CoverError::Uncovered { home, why, cure }.into())
}
