//! Turns an edit into the system calls that a program would make for it.

use std::io;

use super::scenario::{Edit, Tag};
use super::snapshot::{Snapshot, ancestors, join, within};
use crate::sys::{Alter, BLOCK, NewNode};

/// How many lines a new text file has.
pub const LINES: usize = 12;
const LINKED_GIT: &str = "app/.git/worktrees/wt";

/// One system call on a path.
#[derive(Debug, Clone, Copy)]
pub enum Call<'a> {
    Make(NewNode<'a>),
    Alter(Alter<'a>),
    Remove { is_dir: bool },
    RenameTo(&'a str),
    LinkAs(&'a str),
}

/// A program at work. It makes only calls that the kernel would pass on, so each must succeed.
pub struct Program<'a> {
    /// The tree when it starts.
    pub tree: &'a Snapshot,
    /// The workspace's absolute path.
    pub root: &'a str,
    pub call: &'a mut dyn FnMut(&str, Call<'_>) -> io::Result<()>,
    pub made_dirs: Vec<String>,
}

fn text(tag: Tag) -> String {
    (0..LINES).map(|line| format!("{tag}.{line}\n")).collect()
}

fn with_line(text: &str, at: usize, new: &str) -> String {
    let mut lines: Vec<&str> = text.lines().collect();
    match lines.get_mut(at) {
        Some(line) => *line = new,
        None => lines.push(new),
    }
    lines.join("\n") + "\n"
}

impl Program<'_> {
    fn alter(&mut self, path: &str, change: Alter<'_>) -> io::Result<()> {
        (self.call)(path, Call::Alter(change))
    }

    fn write_at(&mut self, path: &str, offset: u64, data: &[u8]) -> io::Result<()> {
        self.alter(path, Alter::Write { offset, data })
    }

    /// Whether a new name can go here, once its directories are made.
    fn has_place(&self, path: &str) -> bool {
        ancestors(path).all(|dir| self.tree.is_dir(dir) || !self.tree.has(dir))
    }

    fn is_free(&self, path: &str) -> bool {
        !self.tree.has(path) && self.has_place(path)
    }

    fn make_parents(&mut self, path: &str) -> io::Result<()> {
        for dir in Vec::from_iter(ancestors(path)).into_iter().rev() {
            if !self.tree.has(dir) && !self.made_dirs.iter().any(|made| made == dir) {
                (self.call)(dir, Call::Make(NewNode::Dir { perm: 0o755 }))?;
                self.made_dirs.push(dir.into());
            }
        }
        Ok(())
    }

    fn make(&mut self, path: &str, new: NewNode<'_>) -> io::Result<()> {
        if !self.is_free(path) {
            return Ok(());
        }
        self.make_parents(path)?;
        (self.call)(path, Call::Make(new))
    }

    /// As `>` does.
    pub fn write(&mut self, path: &str, text: &str) -> io::Result<()> {
        if self.tree.is_file(path) {
            self.alter(path, Alter::Truncate { size: 0 })?;
        } else if self.is_free(path) {
            self.make(path, NewNode::File { perm: 0o644 })?;
        } else {
            return Ok(());
        }
        self.write_at(path, 0, text.as_bytes())
    }

    fn append(&mut self, path: &str, text: &str) -> io::Result<()> {
        match self.tree.at(path).filter(|old| old.is_file()) {
            Some(old) => self.write_at(path, old.bytes.len() as u64, text.as_bytes()),
            None => self.write(path, text),
        }
    }

    fn replace(&mut self, path: &str, text: &str) -> io::Result<()> {
        let draft = format!("{path}.new");
        if self.tree.is_dir(path) || !self.is_free(&draft) {
            return Ok(());
        }
        self.write(&draft, text)?;
        (self.call)(&draft, Call::RenameTo(path))
    }

    fn remove(&mut self, top: &str) -> io::Result<()> {
        let tree = self.tree;
        for path in tree.0.keys().rev().filter(|path| within(path, top)) {
            let is_dir = tree.is_dir(path);
            (self.call)(path, Call::Remove { is_dir })?;
        }
        Ok(())
    }

    fn rename(&mut self, from: &str, to: &str) -> io::Result<()> {
        let tree = self.tree;
        let replaces_file = tree.has(to) && !tree.is_dir(to) && !tree.is_dir(from);
        let is_possible =
            tree.has(from) && !within(to, from) && (self.is_free(to) || replaces_file);
        if !is_possible || tree.inode(from) == tree.inode(to) {
            return Ok(());
        }
        self.make_parents(to)?;
        (self.call)(from, Call::RenameTo(to))
    }

    fn commit(&mut self, checkout: &str, tag: Tag) -> io::Result<()> {
        let own = join(checkout, ".git");
        let (common, private, branch) = match self.tree.is_file(&own) {
            true => ("app/.git", LINKED_GIT, "wt"),
            false => (&*own, &*own, "main"),
        };
        if !self.tree.is_file(&join(private, "HEAD")) {
            return Ok(());
        }
        let (id, branch) = (format!("{tag:040}"), format!("refs/heads/{branch}"));
        let old = self
            .tree
            .lines(&join(common, &branch))
            .next()
            .unwrap_or("0");
        let entry = format!("{old:0>40} {id} A <a@example.com> 0 +0000\tcommit: {tag}\n");
        self.write(
            &format!("{common}/objects/{tag}"),
            &format!("commit {tag}\n"),
        )?;
        self.append(&format!("{private}/logs/HEAD"), &entry)?;
        self.replace(&join(common, &branch), &format!("{id}\n"))
    }

    fn add_worktree(&mut self, dir: &str) -> io::Result<()> {
        let (root, branch) = (self.root, "app/.git/refs/heads/wt");
        if !self.tree.is_file("app/.git/HEAD") || !self.is_free(LINKED_GIT) || !self.is_free(dir) {
            return Ok(());
        }
        self.write(branch, &format!("{:040}\n", 0))?;
        self.write(&join(LINKED_GIT, "gitdir"), &format!("{root}/{dir}/.git\n"))?;
        self.write(&join(LINKED_GIT, "commondir"), "../..\n")?;
        self.write(&join(LINKED_GIT, "HEAD"), "ref: refs/heads/wt\n")?;
        self.write(
            &join(dir, ".git"),
            &format!("gitdir: {root}/{LINKED_GIT}\n"),
        )
    }

    fn check_out(&mut self, from: &str, to: &str) -> io::Result<()> {
        match self.tree.text(from) {
            Some(text) => self.replace(to, text),
            None if self.tree.has(from) => Ok(()),
            None => self.remove(to),
        }
    }

    /// The tree in which every scenario starts.
    pub fn lay_out(&mut self) -> io::Result<()> {
        for repository in ["app", "lib"] {
            self.write(&join(repository, ".git/HEAD"), "ref: refs/heads/main\n")?;
        }
        self.write("app/.gitignore", ".env\n*.log\nnode_modules\n")?;
        let files = ["app/.env", "app/src/a", "app/src/b", "lib/a", "notes/a"];
        (1..)
            .zip(files)
            .try_for_each(|(tag, path)| self.write(path, &text(tag)))
    }

    pub fn edit(&mut self, edit: Edit) -> io::Result<()> {
        let tree = self.tree;
        let is_openable = |path| tree.is_file(path) || tree.is_dir(path);
        match edit {
            Edit::Write(path, tag) => self.write(path, &text(tag)),
            Edit::Line(path, at, tag) if tree.text(path).is_some() => {
                let old = tree.text(path).unwrap_or_default();
                self.write(path, &with_line(old, at, &format!("{tag}.line")))
            }
            Edit::Save(path, at, tag) if tree.text(path).is_some() => {
                let old = tree.text(path).unwrap_or_default();
                self.replace(path, &with_line(old, at, &format!("{tag}.saved")))
            }
            Edit::Ends(path, tag) if tree.text(path).is_some() => {
                let old = tree.text(path).unwrap_or_default();
                let new = with_line(old, LINES - 1, &format!("{tag}.last"));
                self.write(path, &with_line(&new, 0, &format!("{tag}.first")))
            }
            Edit::Append(path, tag) => self.append(path, &format!("{tag}.appended\n")),
            Edit::Patch(path, offset, tag) if tree.is_file(path) => {
                self.write_at(path, offset, format!("\0{tag}").repeat(20).as_bytes())
            }
            Edit::Truncate(path, size) if tree.is_file(path) => {
                // Half of a line would be a line that no edit wrote, and that two files could share.
                let kept = tree.text(path).and_then(|text| text.get(..size as usize));
                let size = kept.map_or(size, |kept| kept.rfind('\n').map_or(0, |at| at as u64 + 1));
                self.alter(path, Alter::Truncate { size })
            }
            Edit::Punch(path, block) if tree.is_file(path) => {
                self.alter(path, Alter::punch(block * BLOCK..(block + 1) * BLOCK))
            }
            Edit::Chmod(path, perm) if is_openable(path) => self.alter(path, Alter::Chmod { perm }),
            Edit::Xattr(path, tag) if is_openable(path) => {
                let (name, value) = ("user.tag".as_ref(), &tag.to_le_bytes());
                match self.alter(
                    path,
                    Alter::SetXattr {
                        name,
                        value,
                        flags: 0,
                    },
                ) {
                    // tmpfs has them from Linux 6.6 on.
                    Err(err) if err.kind() == io::ErrorKind::Unsupported => Ok(()),
                    set => set,
                }
            }
            Edit::Mkdir(path) => self.make(path, NewNode::Dir { perm: 0o755 }),
            Edit::Symlink(path, tag) => {
                let target = format!("/nowhere/{tag}");
                self.make(
                    path,
                    NewNode::Symlink {
                        target: target.as_ref(),
                    },
                )
            }
            Edit::Link(from, to) if tree.is_file(from) && self.is_free(to) => {
                self.make_parents(to)?;
                (self.call)(from, Call::LinkAs(to))
            }
            Edit::Move(from, to) => self.rename(from, to),
            Edit::Remove(path) => self.remove(path),
            Edit::Commit(checkout, tag) => self.commit(checkout, tag),
            Edit::CheckOut(from, to) => self.check_out(from, to),
            Edit::AddWorktree(dir) => self.add_worktree(dir),
            Edit::RemoveWorktree(dir) if tree.is_file(&join(dir, ".git")) => self
                .remove(dir)
                .and_then(|()| self.remove("app/.git/worktrees")),
            _ => Ok(()),
        }
    }
}
