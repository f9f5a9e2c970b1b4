//! The history that a project had in a store of its own, before a larger mount took it over.
//!
//! That store is only read. Its live tree is the project as it was when the later history begins.

use std::path::PathBuf;

use super::handle::{Successor, Workspace};
use crate::api::report::UseError;
use crate::client::Client;
use crate::error::Result;
use crate::history::History;
use crate::location::Location;
use crate::store::Layout;
use crate::sys::RelPath;

impl Workspace {
    /// The store that the directory, or one above it, had before. Also its present and its first name.
    pub(in crate::api) fn earlier_store(
        &self,
        history: &History,
    ) -> Result<Option<(Location, RelPath, RelPath)>> {
        let own = self.location();
        for now in self.here().ancestors().chain([RelPath::root()]) {
            let then = history
                .renames()
                .directory_origin(&now, history.base.start.seq)?;
            let root: PathBuf = own.root.join(then.as_path()).components().collect();
            let is_earlier = |store: &Layout| {
                store.exists()
                    && store
                        .dir
                        .canonicalize()
                        .is_ok_and(|dir| dir != own.layout.dir)
                    && store.last_served() < own.layout.last_served()
            };
            let stores = [Location::usual_store(&root), Location::system_store(&root)];
            if let Some(layout) = stores.into_iter().find(is_earlier) {
                let location = Location {
                    root,
                    layout,
                    mount: None,
                };
                return Ok(Some((location, now, then)));
            }
        }
        Ok(None)
    }

    /// The same directory in its earlier history.
    pub fn earlier(self) -> Result<Self> {
        let found = self.earlier_store(&self.snapshot()?)?;
        let (location, now, then) = found.ok_or_else(|| UseError::NoEarlierHistory {
            dir: (&self.dir).into(),
        })?;
        let inside = self.here().rebased(&now, &RelPath::root());
        let dir = location.root.join(inside.unwrap_or_default().as_path());
        let client = Client::open(location)?;
        Ok(Self {
            successor: Some(Box::new(Successor {
                workspace: self,
                now,
                then,
            })),
            ..Self::with(client, dir)
        })
    }

    /// The workspace that has the instant `when`: this one, or else its earlier history.
    pub fn at(self, when: &str) -> Result<Self> {
        let history = self.snapshot()?;
        if self.earlier_store(&history)?.is_none()
            || history.instants().resolve(when).is_ok()
            || crate::store::WorkId::parse(when).is_some()
        {
            return Ok(self);
        }
        let earlier = Self::open(&self.dir)?.earlier()?;
        let old = earlier.snapshot()?;
        let has_it =
            old.instants().resolve(when).is_ok() || old.instants().is_too_old(when, old.base.start);
        Ok(if has_it { earlier } else { self })
    }
}
