//! Which of the files that a merge brings are to be names of one file, as they are in the fork.

use std::collections::{BTreeMap, HashMap};

use super::draft::{DraftEntry, MergeDraft, Outcome};
use crate::error::Result;
use crate::sys::{Meta, RelPath};
use crate::tree::{NOW, Node, OrDoubt, Split, Tree};

/// For each place that is to be a hard link: the place of the file, and what that is like.
type HardLinks = BTreeMap<RelPath, (RelPath, Meta)>;

impl<'a> MergeDraft<'a> {
    /// The place and the live file, if what the fork has at `name` is here too and the merge leaves it so.
    fn kept_twin(&self, name: &RelPath, file: &Node) -> OrDoubt<Option<(RelPath, Meta)>> {
        let sides = self.sides;
        let name = name.rebased(&self.their_tops[1], &RelPath::root());
        let Some(before) = name
            .filter(|it| !it.in_git_dir())
            .and_then(|it| self.name_before(&it))
        else {
            return Ok(None);
        };
        let live = self.locate(&before)?;
        let stays = (self.entry_at(&live)).is_none_or(|it| matches!(it.outcome, Outcome::Same));
        let Some(ours) = sides
            .ours
            .node(&live, NOW)?
            .filter(|it| stays && it.is_file() && !sides.skips(&live, false))
        else {
            return Ok(None);
        };
        let (here, there) = (sides.ours.at(NOW), sides.theirs.at(file.at));
        let is_same = here.mismatch(&ours, (&there, file))?.is_none();
        Ok(is_same.then_some((self.place_of_live(&live, 0)?, ours.meta)))
    }

    /// `new` are the entries that get a new version, by their places. A file whose lines are merged is
    /// no longer the fork's, and stays apart. So does one at a skipped place, which is not written.
    pub fn hard_links<'e>(
        &self,
        new: impl Iterator<Item = (&'e RelPath, &'e DraftEntry<'a>)>,
    ) -> Result<HardLinks>
    where
        'a: 'e,
    {
        let mut files = HashMap::<_, (&Node, Vec<(RelPath, Option<Meta>)>)>::new();
        for (place, entry) in new {
            if let Outcome::File(file, perm, _) = &entry.outcome
                && let (node, None) = (&file.node, &file.edit)
                && node.at != NOW
                && node.is_file()
                && !self.sides.skips(place, false)
                && node.meta.has_other_names()
                && *perm == node.meta.perm()
            {
                let live = entry.live.as_ref().and_then(|live| self.live(live));
                let (_, places) = files.entry(node.meta.ino).or_insert((node, Vec::new()));
                places.push((place.clone(), live));
            }
        }
        let mut links = HardLinks::new();
        for (file, mut places) in files.into_values() {
            // A file that is here already keeps its inode.
            places.sort_by_key(|(_, live)| live.is_none());
            if places.len() < file.meta.nlink as usize {
                for name in self.sides.theirs.names_of(file)? {
                    if let Ok(Some((place, live))) = self.kept_twin(&name, file).split()? {
                        places.insert(0, (place, Some(live)));
                        break;
                    }
                }
            }
            let (first, inode) = places.remove(0);
            for (place, live) in places {
                if !live
                    .zip(inode)
                    .is_some_and(|(live, inode)| live.same_inode(&inode))
                {
                    links.insert(place, (first.clone(), file.meta));
                }
            }
        }
        Ok(links)
    }
}
