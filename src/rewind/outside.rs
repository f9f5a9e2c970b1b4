//! Plans putting back paths outside the mount. History has only snapshots of those, each taken
//! just before a tool call, so a path goes back to the first snapshot that covers it.

use std::collections::{BTreeMap, HashMap};
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use super::apply::Applier;
use super::builds::is_named_as_output;
use super::plan::{Bytes, Mtime, Plan, PlanAction, Verb, Wanted};
use super::{Direct, RestoreOutcome, Times};
use crate::error::{Context, Result};
use crate::history::{Doubt, Extras, History, Live, OrDoubt, Recipe, Split};
use crate::store::{Body, Entry, Event, Outside};
use crate::sys::{Ino, RelPath, Timestamp, Tree};

/// Snapshots by path, relative to `/`, each with the time that it was taken.
#[derive(Debug, Default)]
pub struct Snapshots(BTreeMap<RelPath, (Outside, Timestamp)>);

/// A large file is saved in several records, so that no hook has to hold all of it.
fn append_part(file: &mut Outside, next: &Outside) {
    let version = |it: &Outside| it.meta.map(|meta| (meta.ino, meta.ctime));
    if version(file) == version(next)
        && let Some((whole, part)) = file.saved.as_mut().zip(next.saved.as_ref())
        && whole.range.end == part.range.start
        && let (Body::Packed(pieces), Body::Packed(more)) = (&mut whole.body, &part.body)
    {
        pieces.extend(more);
        whole.range.end = part.range.end;
    }
}

impl Snapshots {
    /// `entries` are in the order of history.
    pub fn new(entries: impl IntoIterator<Item = Entry>) -> Self {
        let mut first: BTreeMap<RelPath, (Outside, Timestamp)> = BTreeMap::new();
        for entry in entries {
            let Event::Outside(saved) = entry.event else {
                continue;
            };
            // An earlier snapshot of something above may already say that this was not there.
            let was_absent = |path: RelPath| {
                first
                    .get(&path.parent())
                    .is_some_and(|(above, _)| match &above.names {
                        Some(names) => names
                            .binary_search_by(|name| name[..].cmp(path.name().as_encoded_bytes()))
                            .is_err(),
                        // A directory without names had too many to list.
                        None => !above.meta.is_some_and(|meta| meta.is_dir()),
                    })
            };
            if !saved.path.ancestors().any(was_absent) {
                first
                    .entry(saved.path.clone())
                    .and_modify(|(known, _)| append_part(known, &saved))
                    .or_insert((*saved, entry.time));
            }
        }
        for (file, _) in first.values_mut() {
            // A hook that runs out of time leaves the first parts of a file, which are no version of it.
            let size = file.meta.map_or(0, |meta| meta.size);
            file.saved.take_if(|saved| saved.range.end < size);
        }
        Self(first)
    }

    pub fn covers(&self, path: &RelPath) -> bool {
        path.ancestors().any(|above| self.0.contains_key(&above))
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// `history` must have `/` as its live tree. `spared` is never removed, nor anything that holds it.
    pub fn plan(&self, history: &History, spared: &[RelPath]) -> Result<Plan> {
        let mut planner = OutsidePlanner {
            history,
            spared,
            plan: Plan::new(Times::Preserve),
            made: Vec::new(),
            homes: BTreeMap::new(),
            settles: Vec::new(),
            names: HashMap::new(),
        };
        for path in self.0.keys() {
            if let Ok(Some(meta)) = history.live_meta(path).split()? {
                *planner.names.entry(meta.ino).or_default() += 1;
            }
        }
        for (path, (saved, taken)) in &self.0 {
            if let Err(doubt) = planner.path(path, saved).split()? {
                planner.plan.left.insert(path.clone(), doubt);
            }
            if saved.names.is_none() && saved.meta.is_some_and(|meta| meta.is_dir()) {
                let cause = "it had too many files to list, and only some were saved";
                planner
                    .plan
                    .left
                    .insert(path.clone(), Doubt::Failed(cause.into()));
            }
            // The size limit or a `never` pattern may have kept part of a directory from being saved.
            let children = saved
                .names
                .iter()
                .flatten()
                .map(|name| path.join(OsString::from_vec(name.clone())));
            for child in children.filter(|child| !self.0.contains_key(child)) {
                let cause = match planner.live(&child).split()? {
                    Ok(None) => "it is gone, and was not saved",
                    Ok(Some(now)) if !now.meta.is_dir() && now.meta.ctime > *taken => {
                        "it has changed, and was not saved"
                    }
                    _ => continue,
                };
                planner.plan.left.insert(child, Doubt::Failed(cause.into()));
            }
        }
        planner
            .plan
            .actions
            .extend(planner.settles.into_iter().rev());
        planner.plan.assign_fresh_times();
        Ok(planner.plan)
    }
}

struct OutsidePlanner<'a> {
    history: &'a History,
    spared: &'a [RelPath],
    plan: Plan,
    made: Vec<RelPath>,
    /// The first path of each inode with several names.
    homes: BTreeMap<(Ino, i128), RelPath>,
    /// Directories get their attributes last, innermost first.
    settles: Vec<PlanAction>,
    /// How many names of each live inode have a snapshot.
    names: HashMap<Ino, u32>,
}

impl OutsidePlanner<'_> {
    fn live(&self, path: &RelPath) -> OrDoubt<Option<Live>> {
        let is_new = self.made.iter().any(|made| path.within(made));
        Ok(if is_new {
            None
        } else {
            self.history.live_meta(path)?
        }
        .map(|meta| Live {
            path: path.clone(),
            meta,
        }))
    }

    fn remove(&mut self, live: &Live) -> OrDoubt<()> {
        if self.spared.iter().any(|spared| spared.within(&live.path)) {
            return Err(
                Doubt::Failed(format!("/{} holds a workspace or its store", live.path)).into(),
            );
        }
        for name in if live.meta.is_dir() {
            self.history.live_names(&live.path)?
        } else {
            Vec::new()
        } {
            self.live(&live.path.join(name))?
                .map(|child| self.remove(&child))
                .transpose()?;
        }
        self.plan.summary.insert(live.path.clone(), Verb::Remove);
        self.plan.actions.push(PlanAction::Remove {
            path: live.path.clone(),
            is_dir: live.meta.is_dir(),
        });
        Ok(())
    }

    fn path(&mut self, path: &RelPath, saved: &Outside) -> OrDoubt<()> {
        let (history, have) = (self.history, self.live(path)?);
        let Some(meta) = saved.meta else {
            return have.map_or(Ok(()), |have| self.remove(&have));
        };
        if saved.lacks_bytes() {
            let is_intact =
                have.is_some_and(|have| (have.meta.ino, have.meta.ctime) == (meta.ino, meta.ctime));
            return if is_intact {
                Ok(())
            } else {
                Err(Doubt::Failed("it was not saved, being too large or unreadable".into()).into())
            };
        }
        let recipe = Recipe::of_saved(
            if meta.is_file() { meta.size } else { 0 },
            saved.saved.as_ref(),
        )?;
        let extras = Extras {
            xattrs: saved.xattrs.clone(),
            link: saved.link.clone(),
        };
        let mut wanted = Box::new(Wanted {
            meta,
            extras,
            mtime: if meta.is_dir() {
                Mtime::Leave
            } else if have.is_some() && !is_named_as_output(path) {
                // Something may have been built from the version that it replaces.
                Mtime::Fresh(meta.mtime)
            } else {
                Mtime::Exactly(meta.mtime)
            },
        });
        let now = have
            .as_ref()
            .map(|have| history.live_extras(have))
            .transpose()?;
        let first_name = meta
            .has_other_names()
            .then(|| {
                self.homes
                    .entry((meta.ino, meta.mtime))
                    .or_insert_with(|| path.clone())
                    .clone()
            })
            .filter(|first| first != path);
        let anew = |wanted, recipe, replace| match first_name {
            Some(to) => PlanAction::Link {
                path: path.clone(),
                to,
                replace,
            },
            None => PlanAction::Create {
                path: path.clone(),
                wanted,
                bytes: Bytes::Recipe(recipe),
                replace,
            },
        };

        let Some((have, now)) = have
            .clone()
            .zip(now)
            .filter(|(have, now)| have.meta.kind() == meta.kind() && now.link == saved.link)
        else {
            have.as_ref()
                .filter(|have| have.meta.is_dir())
                .map(|have| self.remove(have))
                .transpose()?;
            let replace = have.is_some_and(|have| !have.meta.is_dir());
            self.plan.summary.insert(
                path.clone(),
                if replace { Verb::Modify } else { Verb::Create },
            );
            if meta.is_dir() {
                self.made.push(path.clone());
                self.settles.push(PlanAction::Settle {
                    path: path.clone(),
                    wanted: wanted.clone(),
                    now: None,
                });
            }
            self.plan.actions.push(anew(wanted, recipe, replace));
            return Ok(());
        };
        if let Some(names) = &saved.names {
            let names: std::collections::HashSet<OsString> =
                names.iter().cloned().map(OsString::from_vec).collect();
            for extra in history
                .live_names(path)?
                .into_iter()
                .filter(|name| !names.contains(name))
                .map(|name| path.join(name))
            {
                // The directories on the way to a store are made by RewindFS itself.
                if !self.spared.iter().any(|spared| spared.within(&extra)) {
                    self.live(&extra)?
                        .map(|extra| self.remove(&extra))
                        .transpose()?;
                }
            }
        }
        let ranges = if meta.is_file() {
            history.contents(&recipe).differences(
                &mut history.contents(&Recipe::of_live(&have)),
                false,
                usize::MAX,
            )?
        } else {
            Vec::new()
        };
        let patches = meta.is_file() && (!ranges.is_empty() || meta.size != have.meta.size);
        let differs = patches
            || (meta.mode, meta.uid, meta.gid) != (have.meta.mode, have.meta.uid, have.meta.gid)
            || now.xattrs != saved.xattrs;
        // A change in place would also show under the names that have no snapshot.
        let names = self.names.get(&have.meta.ino).copied().unwrap_or(0);
        if differs && have.meta.has_other_names() && names < have.meta.nlink {
            self.plan.summary.insert(path.clone(), Verb::Modify);
            self.plan.actions.push(anew(wanted, recipe, true));
            return Ok(());
        }
        if patches {
            self.plan.summary.insert(path.clone(), Verb::Modify);
            self.plan.actions.push(PlanAction::Patch {
                path: path.clone(),
                wanted: wanted.clone(),
                bytes: Bytes::Recipe(recipe),
                ranges,
                size_now: have.meta.size,
            });
        } else {
            wanted.mtime = Mtime::Leave;
        }
        if differs {
            self.plan
                .summary
                .entry(path.clone())
                .or_insert(Verb::Attributes);
            self.settles.push(PlanAction::Settle {
                path: path.clone(),
                wanted,
                now: Some(Box::new((have.meta, now))),
            });
        }
        Ok(())
    }
}

/// Applies a plan from `Snapshots::plan`. The caller has saved what it replaces, and plans again to verify.
pub fn apply(history: &History, plan: Plan) -> Result<RestoreOutcome> {
    let mut writer = Direct::new(&Tree::open("/".as_ref()).context("cannot open /")?);
    let mut applier = Applier::new(&mut writer, None, &|_, _| ())?;
    applier.apply(history, &plan)?;
    // Lifted modes go back, unless the plan has set another.
    let mut plan = plan;
    plan.owned.extend(plan.actions.iter().filter_map(|action| {
        if let PlanAction::Settle { now: Some(now), .. } = action {
            Some(now.0.ino)
        } else {
            None
        }
    }));
    applier.finish(&plan)?;
    Ok(RestoreOutcome {
        left: applier.failures().chain(plan.left).collect(),
        changed: plan.summary,
        ..RestoreOutcome::default()
    })
}
