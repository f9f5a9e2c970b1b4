//! Deletes the whole history of a workspace.

use std::path::Path;

use serde::Serialize;

use crate::api::report::{PathName, Report, UseError};
use crate::client::{Client, ClientError};
use crate::error::{Context, Error, Result};
use crate::host::preflight;
use crate::host::systemd::{ServiceUnit, services};
use crate::location::Location;
use crate::service::RequestError;
use crate::sys::{self, escape, quoted};

#[derive(Debug, Serialize)]
pub struct ForgetReport {
    pub workspace: PathName,
    pub store: PathName,
    pub store_bytes: u64,
}

impl Report for ForgetReport {}

/// A history that this process may delete.
pub struct PreparedForget {
    pub report: ForgetReport,
    location: Location,
}

/// `dir` is the workspace's own directory, so that no larger history goes by mistake.
pub fn prepare_forget(dir: &Path) -> Result<PreparedForget> {
    let known = Location::all().into_iter().filter(|it| it.root == dir);
    let location = known
        .max_by_key(|known| known.mount.is_none())
        .ok_or_else(|| UseError::NotAWorkspace { dir: dir.into() })?;
    let is_running = |service: &ServiceUnit| service.dir == dir && service.state != "inactive";
    if location.mount.is_some() || services().iter().any(is_running) {
        let (place, quoted) = (dir.into(), quoted(dir));
        return Err(UseError::StillMounted { place, quoted }.into());
    }
    // A store that is too damaged to open has to go all the same.
    let authorize = |location: Location| Client::open(location)?.authorize("delete a history");
    for asked in Location::mounted_at(Path::new("."))
        .into_iter()
        .chain([location.clone()])
    {
        if let Err(err) = authorize(asked)
            && (matches!(err, Error::Refused(_))
                || err.cause::<RequestError>().is_some()
                || matches!(err.cause(), Some(ClientError::OtherBuild { .. })))
        {
            return Err(err);
        }
    }
    let report = ForgetReport {
        workspace: dir.into(),
        store: (&location.layout.dir).into(),
        store_bytes: location.layout.disk_use(),
    };
    Ok(PreparedForget { report, location })
}

impl PreparedForget {
    pub fn commit(self) -> Result<ForgetReport> {
        let Location { root, layout, .. } = &self.location;
        let _lock = preflight::lock_store(layout)?;
        sys::remove_tree(&layout.dir)
            .context(format_args!("cannot delete {}", escape(&layout.dir)))?;
        _ = std::fs::remove_file(Location::pointer(root));
        _ = std::fs::remove_file(crate::location::state_dir().join(Location::name_of(root)));
        crate::location::state::unshelter_if_empty();
        Ok(self.report)
    }
}
