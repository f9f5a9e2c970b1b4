//! One file as it was.

use std::io::Write;
use std::path::Path;

use serde::Serialize;

use crate::api::report::{PathName, Report, Time, UseError};
use crate::api::workspace::{View, Workspace};
use crate::error::{Context, Result};
use crate::history::History;
use crate::sys::{Kind, RelPath, quoted};
use crate::tree::{Doubt, DoubtOrError, Node, OrDoubt, Split};

const WINDOW: u64 = 1 << 20;
/// A report holds the contents in memory, so it is for files up to this size.
const LONGEST_REPORTED: u64 = 64 << 20;

/// A version of a file or symlink. All of its bytes have been checked.
pub struct Version {
    /// An age reached further back than history, which starts at this time.
    pub cut_short_at: Option<Time>,
    pub(in crate::api) path: PathName,
    pub(in crate::api) history: History,
    pub(in crate::api) node: Node,
}

#[derive(Debug, Serialize)]
pub struct VersionReport {
    pub path: PathName,
    pub time: Time,
    /// In octal, with the type.
    pub mode: String,
    pub size: usize,
    /// One of these two has the contents.
    pub text: Option<String>,
    pub hex: Option<String>,
}

impl Report for VersionReport {}

impl Version {
    pub fn size(&self) -> u64 {
        self.node.meta.size
    }

    pub fn time(&self) -> Time {
        Time(self.node.at.time)
    }

    /// Up to `most` of the first bytes.
    pub fn head(&self, most: u64) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.copy(&mut bytes, most)
            .or_refuse(&self.node.path)
            .map(|()| bytes)
    }

    /// Writes the contents, or a symlink's target.
    pub fn write_to(&self, out: &mut dyn Write) -> Result<()> {
        self.copy(out, u64::MAX).or_refuse(&self.node.path)
    }

    fn copy(&self, out: &mut dyn Write, most: u64) -> OrDoubt<()> {
        let mut write = |bytes: &[u8]| {
            out.write_all(bytes)
                .and_then(|()| out.flush())
                .context("cannot write the output")
        };
        if !self.node.meta.is_file() {
            let target = self.history.extras_of(&self.node)?.link;
            return Ok(write(&target.unwrap_or_default())?);
        }
        let recipe = self.history.recipe(&self.node, None)?;
        let (mut contents, mut buffer) = (self.history.contents(&recipe), Vec::new());
        let size = recipe.size.min(most);
        for offset in (0..size).step_by(WINDOW as usize) {
            buffer.resize(WINDOW.min(size - offset) as usize, 0);
            contents.read(offset, &mut buffer)?;
            write(&buffer)?;
        }
        Ok(())
    }

    pub fn report(&self) -> Result<VersionReport> {
        let path = self.path.clone();
        if self.size() > LONGEST_REPORTED {
            return Err(UseError::TooLargeForJson { path }.into());
        }
        let bytes = self.head(u64::MAX)?;
        let text = std::str::from_utf8(&bytes).ok();
        let hex = || bytes.iter().map(|byte| format!("{byte:02x}")).collect();
        Ok(VersionReport {
            path,
            time: self.time(),
            mode: format!("{:06o}", self.node.meta.mode),
            size: bytes.len(),
            text: text.map(str::to_owned),
            hex: text.is_none().then(hex),
        })
    }
}

/// Nothing is given unless all of it can be.
fn check(history: &History, node: Node) -> OrDoubt<Node> {
    if node.meta.is_file() {
        let recipe = history.recipe(&node, None)?;
        history
            .contents(&recipe)
            .stream(0..recipe.size, |_, _| Ok(()))?;
    }
    Ok(node)
}

impl View<'_> {
    /// The next step for somebody who has asked for a path at an instant when it was not there.
    pub fn where_to_look(self, typed: &Path, path: &RelPath, when: &str) -> Result<String> {
        let (workspace, history) = (self.workspace, self.history);
        if let Some(id) = history.instants().work_named(when)? {
            let after = history.steps().bounds_of(id)?.1;
            if let Ok(Some(_)) = history.node(&workspace.name_at(history, path, after)?, after) {
                let noun = id.noun();
                return Ok(format!(
                    "{id} means just before that {noun}, which added the file; write {id}+ or \"after {id}\" for just after it"
                ));
            }
        }
        let specs = workspace.specs(history, &[typed.to_owned()])?;
        Ok(match self.unmatched(&specs)?.pop() {
            Some(unmatched) => unmatched.hint(),
            None => format!("`overlayctl log {}` shows its history", quoted(typed)),
        })
    }
}
pub fn show(workspace: &Workspace, when: &str, typed: &Path) -> Result<Version> {
    if let Some((home, typed)) = workspace.home_of_instant(when, typed)? {
        return show(&home, when, &typed);
    }
    let path = workspace.path(typed)?;
    let mut history = workspace.rechecked_snapshot(!workspace.location().root.exists())?;
    let resolved = workspace.resolve_for(&history, when, std::slice::from_ref(&path))?;
    let then = workspace.name_at(&history, &path, resolved.at)?;
    let time = Time(resolved.at.time);
    let mut tries = 0;
    let node = loop {
        let node = history.node(&then, resolved.at);
        match node.and_then(|node| node.map(|node| check(&history, node)).transpose()) {
            Err(DoubtOrError::Doubt(Doubt::Changing)) if tries < 5 => {
                (history, tries) = (workspace.snapshot()?, tries + 1)
            }
            found => break found.or_refuse(&path)?,
        }
    };
    let scope = workspace.scope(&history, &[], false)?;
    let (inside, path) = (&path, scope.name(&path));
    match node {
        None => {
            let hint = View::new(workspace, &history, &scope).where_to_look(typed, inside, when)?;
            Err(UseError::NotThereThen { path, time, hint }.into())
        }
        Some(node) if !matches!(node.meta.kind(), Kind::File | Kind::Symlink) => {
            Err(UseError::NotAFile { path, time }.into())
        }
        Some(node) => Ok(Version {
            cut_short_at: resolved.cut_short_at(),
            path,
            history,
            node,
        }),
    }
}
