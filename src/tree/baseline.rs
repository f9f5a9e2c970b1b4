//! The baseline: a store's copy of the files as they were at one instant.

use super::contents::Storage;
use super::doubt::{Doubt, OrDoubt};
use super::node::{Extras, Node};
use super::recipe::Recipe;
use super::{Names, Tree};
use crate::store::baseline::{Item, Table};
use crate::store::{Instant, Saved};
use crate::sys::RelPath;

pub struct BaselineTree<'a> {
    pub table: &'a Table,
    pub at: Instant,
    pub storage: &'a dyn Storage,
}

impl BaselineTree<'_> {
    fn item(&self, node: &Node) -> OrDoubt<Item> {
        Ok(self.table.get(&node.path)?.ok_or(Doubt::Changing)?.item)
    }
}

impl Tree for BaselineTree<'_> {
    fn node(&self, path: &RelPath) -> OrDoubt<Option<Node>> {
        match self.table.get(path)? {
            Some(row) if row.item.omitted().is_some() => {
                Err(Doubt::Failed("the baseline has no copy of it".into()).into())
            }
            row => Ok(row.map(|row| Node::new(path.clone(), self.at, row.item.meta))),
        }
    }

    fn names(&self, dir: &Node) -> OrDoubt<Names> {
        Ok(self.table.names(&dir.path)?.into_iter().collect())
    }

    fn extras(&self, node: &Node) -> OrDoubt<Extras> {
        let Item { xattrs, link, .. } = self.item(node)?;
        Ok(Extras { xattrs, link })
    }

    fn recipe(&self, file: &Node) -> OrDoubt<Recipe> {
        let whole = self.item(file)?.body().cloned().map(|body| Saved {
            range: 0..file.meta.size,
            body,
        });
        Ok(Recipe::of_saved(file.meta.size, whole.as_ref())?)
    }

    fn storage(&self) -> &dyn Storage {
        self.storage
    }
}
