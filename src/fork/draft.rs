//! The hidden directory in which a fork is made, and the one move that gives it its name.

use std::fs::File;
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::client::Client;
use crate::error::{Context, Result, causes};
use crate::policy::draft_name;
use crate::protocol::Request;
use crate::recorder::DraftAction;
use crate::sys::{self, Access, Dir, Escaped, NewNode, RelPath, RootDir, escape};

causes! {
    enum DraftError {
        InTheMaking { dir: Escaped } => "another command is making a fork at {dir}", "name another directory";
    }
}

pub struct Draft<'a> {
    /// Where the fork is to be.
    dir: PathBuf,
    /// If a mount holds that: its client, and the fork's path in it.
    inside: Option<(&'a Client, RelPath)>,
    /// The real directory that holds the draft, beneath any mount.
    parent: File,
    name: String,
}

impl<'a> Draft<'a> {
    /// It changes nothing. The directory above `dir` must exist.
    pub fn at(dir: &Path, inside: Option<(&'a Client, RelPath)>) -> Result<Self> {
        let parent = match &inside {
            Some((client, path)) => {
                client.call(Request::Ping)?;
                let tree = client.tree().ok_or(sys::errno(sys::ENOENT));
                tree.and_then(|tree| tree.cursor().open(&path.parent(), Access::Path))
            }
            None => RootDir::open(dir.parent().unwrap_or(dir))
                .and_then(|parent| parent.root().try_clone()),
        };
        Ok(Self {
            dir: dir.to_owned(),
            inside,
            parent: parent.context(format_args!("cannot make {}", escape(dir)))?,
            name: draft_name(dir.file_name().unwrap_or_default()),
        })
    }

    fn doing(&self) -> String {
        format!("cannot make {}", escape(&self.dir))
    }

    /// A path that leads to the draft for this process.
    fn path(&self) -> PathBuf {
        sys::fd_path(self.parent.as_fd()).join(&self.name)
    }

    pub fn exists(&self) -> bool {
        self.path().symlink_metadata().is_ok()
    }

    fn ask(&self, action: DraftAction, bare: impl FnOnce() -> io::Result<()>) -> Result<()> {
        match self.inside.clone() {
            Some((client, fork)) => client.call(Request::Draft { fork, action }).map(drop),
            None => bare().context(self.doing()),
        }
    }

    /// Opens and locks the draft, and empties it of what a killed fork has left.
    fn claim(&self) -> Result<RootDir> {
        let opened = Dir::of(&self.parent).open(&self.name, Access::Read);
        let dir = opened.context(self.doing())?;
        if dir.try_lock().is_err() {
            let dir = (&self.dir).into();
            return Err(DraftError::InTheMaking { dir }.into());
        }
        let clear = || {
            let path = sys::fd_path(dir.as_fd());
            Dir::of(&dir).list()?.iter().try_for_each(|name| {
                let removed = Dir::of(&dir).remove(name, false);
                removed.or_else(|_| sys::remove_tree(&path.join(name)))
            })
        };
        clear().context(self.doing())?;
        RootDir::new(dir.into()).context(self.doing())
    }

    /// The empty draft. It is this process's until the result is dropped.
    pub fn make(&self) -> Result<RootDir> {
        self.ask(DraftAction::Make, || {
            match Dir::of(&self.parent).make(self.name.as_ref(), NewNode::PRIVATE_DIR) {
                Err(err) if err.raw_os_error() == Some(sys::EEXIST) => Ok(()),
                made => made.map(drop),
            }
        })?;
        self.claim()
    }

    /// Gives the fork its name, in place of an empty directory if there is one.
    pub fn place(&self) -> Result<()> {
        let Some((client, path)) = &self.inside else {
            return std::fs::rename(self.path(), &self.dir).context(self.doing());
        };
        sys::found(std::fs::remove_dir(&self.dir)).context(self.doing())?;
        self.ask(DraftAction::Offer, || Ok(()))?;
        client.make_dir(path).context(self.doing())
    }

    /// Takes the draft away, unless it is in use.
    pub fn discard(&self) -> Result<()> {
        if !self.exists() {
            return Ok(());
        }
        _ = std::fs::set_permissions(self.path(), PermissionsExt::from_mode(0o700));
        let _own = self.claim()?;
        self.ask(DraftAction::Remove, || std::fs::remove_dir(self.path()))
    }
}
