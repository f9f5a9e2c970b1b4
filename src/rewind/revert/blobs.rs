//! The files in a repository's objects, and new ones that a goal is to add to them.

use std::collections::BTreeMap;
use std::io::Write;

use flate2::Compression;
use flate2::write::ZlibEncoder;

use crate::history::History;
use crate::policy::git_index::Staging;
use crate::rewind::ask_git::ask_git;
use crate::rewind::goal::{Target, Want};
use crate::sys::RelPath;
use crate::tree::{LONGEST_TEXT, Node};

pub struct Blobs<'a> {
    history: &'a History,
    git: RelPath,
    /// By their object names. Git does not have them yet.
    new: BTreeMap<String, Vec<u8>>,
}

impl<'a> Blobs<'a> {
    pub fn new(history: &'a History, git: RelPath) -> Self {
        let new = BTreeMap::new();
        Self { history, git, new }
    }

    /// What an entry stages, if that is a text file.
    pub fn text(&self, entry: &Staging) -> Option<Vec<u8>> {
        let name = entry.is_file().then(|| entry.object_name())?;
        let stored = || ask_git(self.history, &self.git, &["cat-file", "blob", &name], "");
        let is_text = |it: &Vec<u8>| it.len() as u64 <= LONGEST_TEXT && !it.contains(&0);
        self.new.get(&name).cloned().or_else(stored).filter(is_text)
    }

    /// `entry` with other bytes.
    pub fn add(&mut self, entry: &Staging, text: Vec<u8>) -> Option<Staging> {
        let name = ask_git(self.history, &self.git, &["hash-object", "--stdin"], &text)?;
        let entry = entry.with_object(name.trim_ascii())?;
        self.new.insert(entry.object_name(), text);
        Some(entry)
    }

    /// The loose object of a new one. It gets its owner from `model`.
    pub fn target(&self, name: &str, model: &Node) -> Option<Target> {
        let (text, (fan, rest)) = (self.new.get(name)?, name.split_at_checked(2)?);
        let mut object = ZlibEncoder::new(Vec::new(), Compression::fast());
        write!(object, "blob {}\0", text.len()).ok()?;
        object.write_all(text).ok()?;
        let git = self.history.repositories().git_holding(&model.path)?;
        Some(Target {
            path: git.join("objects").join(fan).join(rest),
            want: Want::Edited {
                from: model.path.clone(),
                at: model.at,
                perm: model.meta.perm() & 0o444,
                bytes: object.finish().ok()?,
            },
            deep: false,
        })
    }
}
