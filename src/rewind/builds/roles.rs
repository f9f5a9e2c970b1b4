//! Tells a build's inputs from its outputs, since a restored input must look new and an output must not.

use std::cell::RefCell;
use std::collections::HashMap;
use std::ffi::OsStr;
use std::rc::Rc;

use super::makefile::{Makefile, with_included};
use crate::history::{History, Ignores};
use crate::policy::is_regenerable_name;
use crate::store::Instant;
use crate::sys::RelPath;
use crate::tree::Node;

const MAKEFILES: [&str; 4] = ["GNUmakefile", "makefile", "Makefile", "build.ninja"];
/// Regenerable trees that builds read more than they write.
const PACKAGE_TREES: [&str; 3] = ["node_modules", ".venv", "venv"];
const COMPILED: &[&str] = &[
    "a",
    "beam",
    "class",
    "d",
    "dll",
    "dylib",
    "elc",
    "exe",
    "gch",
    "hi",
    "ko",
    "lo",
    "o",
    "obj",
    "pch",
    "pyc",
    "rlib",
    "rmeta",
    "so",
    "tsbuildinfo",
    "wasm",
];
const SETTINGS: &[&str] = &[
    "cfg",
    "conf",
    "env",
    "ini",
    "local",
    "mk",
    "properties",
    "toml",
    "yaml",
    "yml",
];
const SOURCES: &[&str] = &[
    "c", "cc", "cpp", "cs", "cxx", "go", "h", "hpp", "hs", "in", "java", "js", "jsx", "kt", "md",
    "proto", "py", "rb", "rs", "scss", "sh", "swift", "tex", "ts", "tsx", "vue", "zig",
];

/// Extensions of files that tools make from a file of the same stem, and the extensions that it may have.
const DERIVED: &[(&str, &[&str])] = &[
    ("", &["c", "cc", "cpp", "go", "rs"]),
    ("c", &["l", "pyx", "y"]),
    ("css", &["less", "sass", "scss"]),
    ("html", &["adoc", "md", "rst"]),
    ("js", &["coffee", "ts", "tsx"]),
    ("pdf", &["md", "tex"]),
];

#[derive(Debug, Clone, PartialEq, Eq)]
pub enum Role {
    Input,
    /// Git tracks it, and nothing else is known. Most such files are inputs, but outputs get committed too.
    Tracked,
    /// With `is_complete`, it is built from `sources` and nothing else.
    Output {
        sources: Vec<RelPath>,
        is_complete: bool,
    },
    Unknown,
}

pub struct Builds<'a> {
    history: &'a History,
    at: Instant,
    pub ignores: Ignores<'a>,
    regenerable: RefCell<HashMap<RelPath, bool>>,
    /// Each file asks after several names beside it.
    dirs: RefCell<HashMap<RelPath, Option<Node>>>,
    makefiles: RefCell<HashMap<RelPath, Option<Rc<Makefile>>>>,
}

fn has_extension(path: &RelPath, known: &[&str]) -> bool {
    let extension = path.as_path().extension().and_then(OsStr::to_str);
    extension.is_some_and(|extension| known.contains(&extension))
}

/// Whether its name alone shows that a tool made the file.
pub fn is_named_as_output(path: &RelPath) -> bool {
    has_extension(path, COMPILED) || path.names().any(is_regenerable_name)
}

pub fn is_in_package_tree(path: &RelPath) -> bool {
    path.names()
        .any(|name| PACKAGE_TREES.iter().any(|known| name == *known))
}

impl<'a> Builds<'a> {
    /// Paths are judged as of `at`.
    pub fn new(history: &'a History, at: Instant) -> Self {
        Self {
            history,
            at,
            ignores: Ignores::new(history, at),
            regenerable: RefCell::default(),
            dirs: RefCell::default(),
            makefiles: RefCell::default(),
        }
    }

    /// Whether `dir` is, or lies in, a regenerable tree.
    pub fn is_regenerable(&self, dir: &RelPath) -> bool {
        if let Some(&known) = self.regenerable.borrow().get(dir) {
            return known;
        }
        let is_top = |at| matches!(self.history.node(dir, at), Ok(Some(node)) if node.meta.is_dir() && self.history.is_regenerable(&node));
        let is_regenerable = !dir.is_root()
            && (self.is_regenerable(&dir.parent()) || is_top(self.at) || is_top(History::NOW));
        self.regenerable
            .borrow_mut()
            .insert(dir.clone(), is_regenerable);
        is_regenerable
    }

    pub fn role(&self, path: &RelPath) -> Role {
        let output = Role::Output {
            sources: Vec::new(),
            is_complete: false,
        };
        if self.is_regenerable(&path.parent()) {
            let is_package = is_in_package_tree(path) && !has_extension(path, COMPILED);
            return if is_package { Role::Unknown } else { output };
        }
        let by_rule = self.role_by_rule(path);
        // Make has rules of its own only for C and for programs.
        let may_be_built_in = path.as_path().extension().is_none_or(|own| own == "c");
        if let Some(role) =
            (by_rule.clone()).filter(|role| *role != Role::Input || !may_be_built_in)
        {
            return role;
        }
        if let Some(role) = self.role_by_stem(path).or(by_rule) {
            return role;
        }
        let is_setting =
            path.name().as_encoded_bytes().starts_with(b".env") || has_extension(path, SETTINGS);
        match () {
            () if self.ignores.is_tracked(path) => Role::Tracked,
            () if has_extension(path, COMPILED) => output,
            () if is_setting && !self.ignores.covers(&path.parent(), true) => Role::Input,
            () if has_extension(path, SOURCES) && !self.ignores.covers(path, false) => Role::Input,
            () => Role::Unknown,
        }
    }

    fn exists(&self, path: &RelPath) -> bool {
        if self.history.is_live(path) {
            return true;
        }
        let mut dirs = self.dirs.borrow_mut();
        let dir = dirs.entry(path.parent()).or_insert_with_key(|dir| {
            let node = self.history.node(dir, self.at).ok().flatten();
            node.filter(|node| node.is_dir())
        });
        dir.as_ref()
            .is_some_and(|dir| matches!(self.history.child(dir, path.name()), Ok(Some(_))))
    }

    /// An output, if a source of the same stem lies beside it.
    fn role_by_stem(&self, path: &RelPath) -> Option<Role> {
        let own = path.as_path().extension().unwrap_or_default();
        let (_, extensions) = DERIVED.iter().find(|(made, _)| own == *made)?;
        let sources = extensions
            .iter()
            .map(|it| path.as_path().with_extension(it));
        let source = sources
            .filter_map(|source| RelPath::from_path(&source))
            .find(|source| self.exists(source))?;
        Some(Role::Output {
            sources: vec![source],
            // A program is also built from headers and libraries.
            is_complete: !own.is_empty(),
        })
    }

    /// What the Makefiles beside and above `path` say of it.
    pub fn role_by_rule(&self, path: &RelPath) -> Option<Role> {
        let mut is_read = false;
        for dir in path.parent().ancestors().chain([RelPath::root()]) {
            let Some(makefile) = self.makefile(&dir) else {
                continue;
            };
            let inside = path.rebased(&dir, &RelPath::root())?;
            let name = inside.as_path().to_str()?;
            let place = |name: &str| {
                let inside =
                    RelPath::from_path(name.as_ref()).filter(|_| !name.contains(['$', '*']));
                inside.map(|inside| dir.join(inside.as_path()))
            };
            let named = makefile.sources_of(name, |source| {
                place(source).is_some_and(|it| self.exists(&it))
            });
            if !named.is_empty() {
                let sources: Vec<RelPath> = named.iter().filter_map(|name| place(name)).collect();
                return Some(Role::Output {
                    is_complete: sources.len() == named.len() && !makefile.is_partial,
                    sources,
                });
            }
            is_read |= makefile.reads(name) || MAKEFILES.contains(&name);
        }
        // Make has rules of its own for objects.
        (is_read && !has_extension(path, COMPILED)).then_some(Role::Input)
    }

    fn makefile(&self, dir: &RelPath) -> Option<Rc<Makefile>> {
        let text_of = |name: &str| {
            let path = dir.join(RelPath::from_path(name.as_ref())?.as_path());
            let file = |at| self.history.file_at(&path, at).ok().flatten();
            let bytes = file(History::NOW).or_else(|| file(self.at))?;
            Some(String::from_utf8_lossy(&bytes).into_owned())
        };
        let read = || {
            let text = MAKEFILES.into_iter().find_map(text_of)?;
            Some(Rc::new(Makefile::parse(&with_included(&text, &text_of, 0))))
        };
        let mut known = self.makefiles.borrow_mut();
        known.entry(dir.clone()).or_insert_with(read).clone()
    }
}
