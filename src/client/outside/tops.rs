//! From the paths that a tool call names to the trees that must be saved.

use std::collections::{BTreeSet, HashMap};
use std::path::{Path, PathBuf};
use std::time::Instant;

use crate::error::Result;
use crate::location::absolute;
use crate::sys::RelPath;

/// More than fit in a hook's memory, with what it takes to save them.
const MOST_TOPS: usize = 60_000;

/// What is about to be created, with the directories that it needs, is saved as absent.
pub fn first_missing(path: &Path) -> Option<RelPath> {
    let missing = path
        .ancestors()
        .take_while(|above| above.symlink_metadata().is_err());
    RelPath::from_root(missing.last().unwrap_or(path))
}

/// The name itself, and if it is a symlink, what it leads to. `parents` remembers where directories really are.
fn resolved<'a>(
    path: &'a Path,
    parents: &mut HashMap<&'a Path, PathBuf>,
    may_be_link: &mut impl FnMut(&Path) -> bool,
) -> Result<Vec<PathBuf>> {
    let Some((parent, name)) = path.parent().zip(path.file_name()) else {
        return Ok(vec![absolute(path)?]);
    };
    if !parents.contains_key(parent) {
        parents.insert(parent, absolute(parent)?);
    }
    let name = parents[parent].join(name);
    let Some(Ok(link)) = may_be_link(&name).then(|| name.read_link()) else {
        return Ok(vec![name]);
    };
    let target = if name.exists() {
        absolute(&name)?
    } else {
        absolute(&parents[parent].join(link))?
    };
    Ok(vec![name, target])
}

/// The trees outside `excluded`, and the paths that there was no time or room to look at.
pub fn of_call<'a>(
    paths: &'a [PathBuf],
    excluded: &[RelPath],
    mut may_be_link: impl FnMut(&Path) -> bool,
    deadline: Instant,
) -> Result<(BTreeSet<RelPath>, Vec<&'a PathBuf>)> {
    let covered: Vec<PathBuf> = excluded.iter().map(RelPath::absolute).collect();
    // These matter only if they are symlinks.
    let (inside, outside): (Vec<&PathBuf>, Vec<&PathBuf>) = paths.iter().partition(|path| {
        covered.iter().any(|top| path.starts_with(top)) && !path.iter().any(|name| name == "..")
    });
    let mut waiting = outside.into_iter().chain(inside);
    let (mut tops, mut parents) = (BTreeSet::new(), HashMap::new());
    while tops.len() < MOST_TOPS
        && Instant::now() < deadline
        && let Some(path) = waiting.next()
    {
        let places = resolved(path, &mut parents, &mut may_be_link)?;
        let uncovered = places
            .iter()
            .filter(|place| !covered.iter().any(|top| place.starts_with(top)));
        tops.extend(uncovered.filter_map(|place| first_missing(place)));
    }
    Ok((tops, waiting.collect()))
}
