//! Which trees of history tools can make again.

use std::collections::HashMap;

use super::History;
use crate::policy::{CACHE_TAG, is_regenerable_name};
use crate::sys::RelPath;
use crate::tree::Node;

impl History {
    /// Whether a directory is the top of such a tree, by its name or its tag.
    pub fn is_regenerable(&self, dir: &Node) -> bool {
        let is_tagged = || {
            matches!(self.child(dir, CACHE_TAG.as_ref()), Ok(Some(_)))
                || self.is_live(&dir.path.join(CACHE_TAG))
        };
        !dir.path.is_root() && (is_regenerable_name(dir.path.name()) || is_tagged())
    }
}

/// Remembers the directories that it has looked at.
pub struct RegenerableTrees<'a> {
    history: &'a History,
    known: HashMap<RelPath, bool>,
}

impl<'a> RegenerableTrees<'a> {
    pub fn new(history: &'a History) -> Self {
        Self {
            history,
            known: HashMap::new(),
        }
    }

    /// The outermost such tree that a path lay in at an instant.
    pub fn holding(&mut self, path: &RelPath, at: crate::store::Instant) -> Option<RelPath> {
        let mut from_the_top = path.ancestors().collect::<Vec<_>>().into_iter().rev();
        from_the_top.find(|dir| {
            *self.known.entry(dir.clone()).or_insert_with(|| {
                is_regenerable_name(dir.name()) || matches!(self.history.node(dir, at), Ok(Some(dir)) if dir.meta.is_dir() && self.history.is_regenerable(&dir))
            })
        })
    }
}
