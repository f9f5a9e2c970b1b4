//! Has a worker of another build replaced by one of this build.
//!
//! Invariant: a worker is only ended if the program that its supervisor will start is of this build.
//! So two builds that take turns never restart each other's workers.

use std::fs::File;
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::Duration;

use super::connection::{ControlSocket, Response, has_ended};
use super::error::ClientError;
use crate::error::{Error, Result};
use crate::host::programs;
use crate::location::{Location, MountKind};
use crate::protocol::{Opening, Request, handshake, intent};
use crate::sys::signal::{self, Signal};
use crate::sys::{self, escape, process, quoted};

/// Returns once the worker has ended, or is of this build. Only a hook has a `patience`.
pub fn replace_worker(
    location: &Location,
    supervisor: u32,
    patience: Option<Duration>,
) -> Result<()> {
    let program = process::program(supervisor).ok_or_else(|| left_to_user(location))?;
    if !starts_this_build(&program, location) {
        return Err(installed_elsewhere(location, &program));
    }
    // A restore ends with the worker that it began with, and of two commands only the first finds work here.
    let _turn = intent::lock(&location.layout)?;
    let connect = || ControlSocket::open(&location.layout, patience);
    // Connections are accepted in order, so the worker that answers the second holds the first.
    let (Some(idle), Some(probe)) = (connect()?, connect()?) else {
        return Ok(());
    };
    match probe.ask(&Request::Ping) {
        Ok(Response::OtherBuild) => {}
        Err(Error::Io { source, .. }) if has_ended(&source) => return Ok(()),
        answered => return answered.map(drop),
    }
    crate::wait::during("the daemon to be replaced by this build", || {
        // The signal works for an agent's process too. Root's supervisor takes none from a user, and
        // its worker would log each hook's request as refused.
        let ended = match signal::send(supervisor, Signal::SIGHUP) {
            Ok(()) => idle.await_end(),
            Err(_) if patience.is_none() => idle.end(Opening::Restart),
            Err(_) => return Err(left_to_user(location)),
        };
        ended.map_err(|err| match err {
            Error::Refused(_) => left_to_user(location),
            err => err,
        })
    })
}

fn starts_this_build(program: &Path, location: &Location) -> bool {
    let serves_another = MountKind::of(&location.layout) != MountKind::Own
        && location.root.metadata().is_ok_and(|meta| meta.uid() != 0);
    programs::may_start_workers(program, location.place(), serves_another)
        && program.is_file()
        && is_of_this_build(program).unwrap_or(false)
}

/// The file is searched and not run, since it may be a user's while this process is root.
fn is_of_this_build(program: &Path) -> io::Result<bool> {
    let (file, name) = (File::open(program)?, handshake::build().as_bytes());
    let (mut block, mut offset) = (vec![0; 256 << 10], 0);
    loop {
        let len = sys::read_up_to(&file, &mut block, offset)?;
        let is_found = memchr::memmem::find(&block[..len], name).is_some();
        if is_found || len < block.len() {
            return Ok(is_found);
        }
        offset += (len - name.len()) as u64;
    }
}

fn installed_elsewhere(location: &Location, program: &Path) -> Error {
    let hint = match std::env::current_exe().ok().filter(|own| own.exists()) {
        None => "start this command again, since RewindFS was upgraded while it ran".into(),
        Some(own) if programs::is_roots_copy(program) => format!(
            "run `sudo {} service refresh`, which updates the copy of the programs that root runs",
            quoted(own)
        ),
        Some(_) => format!(
            "use the overlayctl beside {}, or run `overlayctl unmount {}` and mount again",
            escape(program),
            quoted(location.place())
        ),
    };
    ClientError::OtherBuild { hint }.into()
}

pub fn left_to_user(location: &Location) -> Error {
    let place = quoted(location.place());
    let hint = format!("run `overlayctl -C {place} reload --restart` in a terminal of your own");
    ClientError::OtherBuild { hint }.into()
}
