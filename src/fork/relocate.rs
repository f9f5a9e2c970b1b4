//! Makes what names the old directory name the new one: links, and the files that tools have generated.
//!
//! A script of a virtual environment would otherwise run the origin's Python, and `pip` install there.
//! Files that people write are left as they are.

use std::ffi::{OsStr, OsString};
use std::io::{self, Read, Write};
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{Path, PathBuf};

use memchr::memmem;

use super::listing::{Listing, Source};
use crate::error::{Context, Result};
use crate::location::absolute;
use crate::policy::git_files;
use crate::sys::{Access, Alter, Cursor, Kind, Meta, NewNode, RelPath, RootDir, SetTime};
use crate::tree::LONGEST_TEXT;

/// Linux reads no more of a `#!` line.
const LONGEST_SHEBANG: usize = 255;

/// A tree's move from one place to another.
pub struct Relocation {
    /// Its paths as programs have known them, the usual one first.
    pub from: Vec<PathBuf>,
    pub to: PathBuf,
}

/// Whether a directory is one that a tool has tied to its place, given what it holds.
pub(super) fn is_generated(dir: &RelPath, has: impl Fn(&RelPath) -> bool) -> bool {
    let has = |name| has(&dir.join(name));
    has("pyvenv.cfg") || has("conda-meta") || (has("CMakeCache.txt") && !has("CMakeLists.txt"))
}

/// Whether a tool may have written the directory's path into this file.
fn may_name_place(listing: &Listing, path: &RelPath) -> bool {
    let (name, dir) = (path.name().as_bytes(), path.parent());
    let in_dir = |names: &[&str]| names.iter().any(|it| dir.name() == *it);
    let has = |dir: &RelPath, name| listing.has(&dir.join(name));
    let is_environment = |dir: &RelPath| has(dir, "pyvenv.cfg") || has(dir, "conda-meta");
    match () {
        () if name == b"pyvenv.cfg" => true,
        // With its `core.worktree`, git would work on the origin's files.
        () if name == b"config" || name == b"config.worktree" => {
            has(&dir, "HEAD") && has(&dir, "objects")
        }
        // What one of Cargo's build scripts has printed.
        () if name == b"output" || name == b"root-output" => has(&dir, "root-output"),
        () if in_dir(&["bin"]) && is_environment(&dir.parent()) => true,
        () if in_dir(&["site-packages"]) => {
            name.starts_with(b"__editable__")
                || name.starts_with(b"_editable")
                || name.ends_with(b"_editable.py")
                || name.ends_with(b".pth")
                || name.ends_with(b".egg-link")
        }
        () if name == b"direct_url.json" => dir.parent().name() == "site-packages",
        () if in_dir(&[".bin"]) => dir.parent().name() == "node_modules",
        () => in_dir(&["node_modules"]) && name.starts_with(b"."),
    }
}

/// The quote that is open at the end of a line of shell or Python.
fn open_quote(line: &[u8]) -> Option<u8> {
    line.iter().fold(None, |open, &byte| match open {
        None if matches!(byte, b'"' | b'\'') => Some(byte),
        open => open.filter(|&quote| quote != byte),
    })
}

#[derive(Debug, Clone, Copy, PartialEq)]
enum Syntax {
    Shell,
    /// Python and JSON.
    Strings,
    GitConfig,
    Plain,
}

impl Syntax {
    fn of(name: &[u8], text: &[u8]) -> Self {
        let first_line = text.split(|&byte| byte == b'\n').next().unwrap_or_default();
        match () {
            () if name.ends_with(b".py") || name.ends_with(b".json") => Self::Strings,
            () if name.starts_with(b"config") && first_line == b"[core]" => Self::GitConfig,
            () if name.starts_with(b"activate") => Self::Shell,
            () if first_line.starts_with(b"#!") && first_line.ends_with(b"sh") => Self::Shell,
            () => Self::Plain,
        }
    }

    /// How `path` is written after `line`.
    fn spell(self, path: &[u8], line: &[u8]) -> Vec<u8> {
        let escaped = |special: &[u8]| {
            let one = |&byte: &u8| {
                special
                    .contains(&byte)
                    .then_some(b'\\')
                    .into_iter()
                    .chain([byte])
            };
            path.iter().flat_map(one).collect()
        };
        match (self, open_quote(line)) {
            (Self::Shell, None) => shlex::bytes::try_quote(path).unwrap_or_default().into(),
            (Self::Shell, Some(b'"')) => escaped(b"\"$`\\"),
            (Self::Shell, Some(_)) => {
                Vec::from_iter(path.split(|&byte| byte == b'\'')).join(&b"'\\''"[..])
            }
            (Self::Strings, Some(quote)) => escaped(&[quote, b'\\']),
            (Self::GitConfig, Some(b'"')) => escaped(b"\"\\"),
            (Self::GitConfig, _) => [vec![b'"'], escaped(b"\"\\"), vec![b'"']].concat(),
            _ => path.into(),
        }
    }
}

impl Relocation {
    pub(super) fn rebased(&self, path: &Path) -> Option<PathBuf> {
        let rest = (self.from.iter()).find_map(|old| path.strip_prefix(old).ok())?;
        Some(self.to.join(rest).components().collect())
    }

    /// The target that the symlink at `path` needs in the new place, if not the one that it has.
    pub fn link(&self, path: &RelPath, target: &[u8]) -> Option<Vec<u8>> {
        let written = Path::new(OsStr::from_bytes(target));
        let seen_from = |top: &Path| {
            let dir = top.join(path.parent().as_path());
            git_files::pointer(&dir, target)
        };
        let (old, new) = (seen_from(self.from.first()?), seen_from(&self.to));
        if written.is_relative() && self.rebased(&old).is_some_and(|it| it == new) {
            return None;
        }
        // Only the directory is resolved: a link to another link, such as a Python, stays one.
        let resolved = || Some(absolute(old.parent()?).ok()?.join(old.file_name()?));
        let inside = (self.rebased(&old))
            .or_else(|| self.rebased(&resolved()?))
            .or_else(|| self.rebased(&absolute(&old).ok()?));
        let is_lost = written.is_relative() && old != new && old.exists();
        let better = inside.or(is_lost.then_some(old))?;
        Some(better.into_os_string().into_vec())
    }

    fn replace(&self, text: &[u8], syntax: Syntax) -> Vec<u8> {
        let is_name = |byte: &u8| byte.is_ascii_alphanumeric() || b"_-.+@~".contains(byte);
        let olds = self.from.iter().map(|old| old.as_os_str().as_bytes());
        let found = olds.flat_map(|old| memmem::find_iter(text, old).map(|at| at..at + old.len()));
        let mut found = Vec::from_iter(found);
        found.sort_by_key(|range| (range.start, std::cmp::Reverse(range.end)));
        let (mut new, mut done) = (Vec::new(), 0);
        for range in found {
            let before = &text[..range.start];
            // A compiler's option, such as -I, may stand right before a path.
            let follows_name = before.last().is_some_and(is_name)
                && !matches!(before, [.., b'-', b'I' | b'L' | b'S' | b'B']);
            if range.start < done || follows_name || text.get(range.end).is_some_and(is_name) {
                continue;
            }
            let line = before.rsplit(|&byte| byte == b'\n').next();
            new.extend(&text[done..range.start]);
            new.extend(syntax.spell(self.to.as_os_str().as_bytes(), line.unwrap_or_default()));
            done = range.end;
        }
        [&new, &text[done..]].concat()
    }

    /// A generated file as it must be in the new place.
    fn text(&self, name: &[u8], text: &[u8]) -> Vec<u8> {
        let end = memchr::memchr(b'\n', text).unwrap_or(text.len());
        let ((first, rest), syntax) = (text.split_at(end), Syntax::of(name, text));
        let line = first.strip_prefix(b"#!").unwrap_or_default();
        let (program, options) = line.split_at(memmem::find(line, b" -").unwrap_or(line.len()));
        let Some(program) = self.rebased(Path::new(OsStr::from_bytes(program))) else {
            return self.replace(text, syntax);
        };
        let (program, rest) = (program.as_os_str().as_bytes(), self.replace(rest, syntax));
        if !program.iter().any(u8::is_ascii_whitespace) && program.len() + 2 < LONGEST_SHEBANG {
            return [b"#!", program, options, &rest].concat();
        }
        // The second line is a command to `sh`, and with the third, a string to Python.
        let word = shlex::bytes::try_quote(program).unwrap_or_default();
        let (start, end) = (b"#!/bin/sh\n'''exec' ", b" \"$0\" \"$@\"\n' '''");
        [start, &*word, options, end, &rest].concat()
    }

    /// Whether rustc's list of what a crate depends on says that the old directory was compiled into it,
    /// as by `env!("CARGO_MANIFEST_DIR")`. `OUT_DIR` only serves to include generated code.
    fn is_compiled_in(&self, dependencies: &[u8]) -> bool {
        let lines = dependencies.split(|&byte| byte == b'\n');
        let mut variables = lines.filter_map(|line| line.strip_prefix(b"# env-dep:"));
        variables.any(|it| !it.starts_with(b"OUT_DIR=") && self.replace(it, Syntax::Plain) != it)
    }

    /// Cargo takes such a crate for fresh, and its tests would read and write the origin. Without its
    /// outputs, it alone is built again.
    fn drop_tied_crates(&self, listing: &Listing, cursor: &mut Cursor) -> io::Result<()> {
        for (path, item) in &listing.items {
            let unit = path.name().as_bytes().strip_suffix(b".d");
            let is_built = || {
                path.above()
                    .any(|dir| listing.has(&dir.join(".rustc_info.json")))
            };
            let Some(unit) = unit.filter(|_| item.meta.is_file() && is_built()) else {
                continue;
            };
            let (dir, mut text) = (cursor.dir(&path.parent())?, Vec::new());
            _ = (dir.open(path.name(), Access::Read)).and_then(|mut it| it.read_to_end(&mut text));
            if self.is_compiled_in(&text) {
                let is_output = |name: &&OsString| memmem::find(name.as_bytes(), unit).is_some();
                for name in dir.list()?.iter().filter(is_output) {
                    _ = dir.remove(name, false);
                }
            }
        }
        Ok(())
    }

    /// Returns the paths that it has changed in `tree`, which is a copy of `listing`.
    pub fn apply(&self, listing: &Listing, tree: &RootDir) -> Result<Vec<RelPath>> {
        let caches = listing
            .items
            .keys()
            .filter(|it| it.name() == "CMakeCache.txt");
        let builds = caches.map(RelPath::parent);
        let builds = Vec::from_iter(builds.filter(|dir| is_generated(dir, |it| listing.has(it))));
        let (mut cursor, mut changed) = (tree.cursor(), Vec::new());
        for (path, item) in &listing.items {
            let mut rewrite = || match (item.meta.kind(), &item.source) {
                (Kind::Symlink, Source::Recorded(parts)) => {
                    let target = self.link(path, parts.1.link.as_deref().unwrap_or_default());
                    let put = |target: Vec<u8>| replace(&mut cursor, path, &target);
                    target.map(put).transpose()
                }
                (Kind::File, _) if item.meta.size > LONGEST_TEXT => Ok(None),
                (Kind::File, _) if may_name_place(listing, path) || path.within_any(&builds) => {
                    let mut old = Vec::new();
                    cursor.open(path, Access::Read)?.read_to_end(&mut old)?;
                    let new = (!old.contains(&0)).then(|| self.text(path.name().as_bytes(), &old));
                    let put = |new: Vec<u8>| replace(&mut cursor, path, &new);
                    new.filter(|new| *new != old).map(put).transpose()
                }
                _ => Ok(None),
            };
            let rewritten = crate::sys::found(rewrite());
            let rewritten = rewritten.context(format_args!("cannot adapt {path} to the fork"))?;
            changed.extend(rewritten.flatten().map(|()| path.clone()));
        }
        let dropped = self.drop_tied_crates(listing, &mut cursor);
        dropped.context("cannot adapt a build to the fork")?;
        Ok(changed)
    }
}

/// Gives a file other bytes or a symlink another target. Its other names keep theirs, and its times stay.
pub(super) fn replace(cursor: &mut Cursor, path: &RelPath, bytes: &[u8]) -> io::Result<()> {
    let meta: Meta = cursor.meta(path)?.ok_or(io::ErrorKind::NotFound)?;
    let (dir, target) = (cursor.dir(&path.parent())?, OsStr::from_bytes(bytes));
    dir.remove(path.name(), false)?;
    let new = match meta.kind() {
        Kind::Symlink => NewNode::Symlink { target },
        _ => NewNode::File { perm: 0o600 },
    };
    if let Some(mut file) = dir.make(path.name(), new)? {
        file.write_all(bytes)?;
        Alter::Chmod { perm: meta.perm() }.apply(&file)?;
    }
    let made = dir.open(path.name(), Access::Path)?;
    let (uid, gid) = (Some(meta.uid), Some(meta.gid));
    _ = Alter::Chown { uid, gid }.apply(&made);
    let (atime, mtime) = (SetTime::At(meta.atime), SetTime::At(meta.mtime));
    Alter::Times { atime, mtime }.apply(&made).map(drop)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn to(dir: &str) -> Relocation {
        Relocation {
            from: vec!["/nowhere/app".into()],
            to: dir.into(),
        }
    }

    fn rewritten(dir: &str, name: &str, text: &str) -> String {
        String::from_utf8(to(dir).text(name.as_bytes(), text.as_bytes())).unwrap()
    }

    #[test]
    fn only_the_whole_path_is_replaced() {
        let text = "/nowhere/app/src\n/nowhere/app2\n/x/nowhere/app\n-I/nowhere/app\n/nowhere/app";
        let wanted = "/b/src\n/nowhere/app2\n/x/nowhere/app\n-I/b\n/b";
        assert_eq!(rewritten("/b", "a.pth", text), wanted);
    }

    #[test]
    fn an_awkward_name_is_quoted_for_the_place_where_it_stands() {
        let text = "A=/nowhere/app/v\nB=\"/nowhere/app/v\"\nC='/nowhere/app/v'\n";
        let wanted = "A=\"/it's \"'$x'/v\nB=\"/it's \\$x/v\"\nC='/it'\\''s $x/v'\n";
        assert_eq!(rewritten("/it's $x", "activate", text), wanted);
        let mapping = rewritten("/it's", "finder.py", "M = {'a': '/nowhere/app/a'}");
        assert_eq!(mapping, "M = {'a': '/it\\'s/a'}");
    }

    #[test]
    fn a_script_starts_through_sh_if_its_interpreter_has_a_space_in_its_path() {
        let script = "#!/nowhere/app/v/bin/python -E\nimport pip\n";
        let plain = "#!/b/v/bin/python -E\nimport pip\n";
        assert_eq!(rewritten("/b", "pip", script), plain);
        let spaced =
            "#!/bin/sh\n'''exec' '/b c/v/bin/python' -E \"$0\" \"$@\"\n' '''\nimport pip\n";
        assert_eq!(rewritten("/b c", "pip", script), spaced);
    }

    #[test]
    fn a_crate_is_built_again_only_if_it_has_the_old_directory_in_it() {
        let is_tied = |line: &str| {
            to("/b").is_compiled_in(format!("/nowhere/app/t.d: t.rs\n{line}\n").as_bytes())
        };
        assert!(is_tied("# env-dep:CARGO_MANIFEST_DIR=/nowhere/app"));
        assert!(!is_tied("# env-dep:OUT_DIR=/nowhere/app/target/out"));
        assert!(!is_tied("# env-dep:CARGO_PKG_NAME=app"));
    }

    #[test]
    fn a_link_changes_only_if_it_would_lead_back_or_nowhere() {
        let link = |target: &str| {
            let new = to("/else/where/b").link(&RelPath::root().join("d/link"), target.as_bytes());
            new.map(|new| String::from_utf8(new).unwrap())
        };
        assert_eq!(link("/nowhere/app/f").unwrap(), "/else/where/b/f");
        assert_eq!(link("../../app/f").unwrap(), "/else/where/b/f");
        assert_eq!(link("../../../proc").unwrap(), "/proc");
        for stays in ["f", "../f", "/proc", "/nowhere/app2", "../../dangling"] {
            assert_eq!(link(stays), None, "{stays}");
        }
    }
}
