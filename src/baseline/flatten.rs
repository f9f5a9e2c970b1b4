//! Makes one body of a copy that has layers, so that history can have it.

use super::cut::{CopySource, bytes_in};
use super::reuse::uncovered_by_layers;
use crate::error::Result;
use crate::history::History;
use crate::store::baseline::Item;
use crate::store::{Body, Loss, Store, uncovered};
use crate::tree::{Doubt, OrDoubt, RecipeBuilder, Split};

/// The caller keeps collections off until the body is in history.
pub fn flatten(store: &Store, history: &History, item: &Item) -> Result<Body> {
    let (parts, size) = (store.with_baseline(|it| it.parts(item))?, item.meta.size);
    let mut pieces = match uncovered_by_layers(&parts, Vec::new(), size) {
        Body::Packed(pieces) => pieces,
        _ => Vec::new(),
    };
    let ranges = uncovered(&pieces, size);
    if bytes_in(&item.meta, &ranges) > store.spare().1 {
        return Ok(Body::Lost(Loss::NoRoom));
    }
    let cut = || -> OrDoubt<Body> {
        let mut draft = RecipeBuilder::new(size);
        (parts.iter().rev()).try_for_each(|part| draft.lay(part, false))?;
        if !draft.is_complete() {
            return Err(Doubt::Lost(Loss::Damaged).into());
        }
        let recipe = draft.finish(None);
        let mut source = CopySource::History(history.contents(&recipe));
        for range in ranges {
            pieces.extend(source.cut(store, range, size, |_| Ok(()))?);
        }
        pieces.sort_by_key(|piece| piece.offset);
        Ok(Body::Packed(pieces))
    };
    Ok(cut().split()?.unwrap_or(Body::Lost(Loss::Damaged)))
}
