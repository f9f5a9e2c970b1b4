//! Saves paths outside the mount. The command reads them with its own rights, and sends them to the store.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};

use super::Client;
use crate::error::{Context, Result, describe};
use crate::location::{SYSTEM_STATE, absolute, state_dir};
use crate::policy::units::show_size;
use crate::policy::{Action, Rules, Settings, has_cache_tag, is_regenerable_name};
use crate::protocol::{Reply, Request};
use crate::store::{Body, Extent, Outside, Saved, StepId};
use crate::sys::{self, Access, Cursor, Dir, Kind, Meta, RelPath, Tree, mount, xattr};

const USUAL_LIMIT: u64 = 100 << 20;
/// A file travels in one message.
const LONGEST_FILE: u64 = 100 << 20;
const BATCH_BYTES: u64 = 8 << 20;
/// What a path counts for against the limit, besides its bytes.
const PATH_BYTES: u64 = 4096;

/// Paths that were not saved in full, and why.
pub type LeftOut = Vec<(PathBuf, String)>;

struct Saver<'a> {
    session: &'a Client,
    call: Option<&'a str>,
    cursor: Cursor,
    /// Mounts, stores and the kernel's trees.
    excluded: Vec<RelPath>,
    never: Rules,
    limit: u64,
    spent: u64,
    batch: (Vec<Outside>, u64),
    /// Set if the workspace is not recording. Its paths are gathered here, for the store to read itself.
    at_risk: Option<Vec<RelPath>>,
    left_out: LeftOut,
}

/// The order in which things are saved, so that the limit is spent on what cannot be made again.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Worth {
    Source,
    Git,
    Regenerable,
}

/// Whether the changes of a tool call to the workspace itself will be captured.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Inside {
    Captured,
    AtRisk,
}

/// The name itself, and if it is a symlink, what it leads to.
fn resolved(path: &Path) -> Result<[PathBuf; 2]> {
    let name = path
        .parent()
        .zip(path.file_name())
        .map(|(parent, name)| Ok::<_, crate::error::Error>(absolute(parent)?.join(name)))
        .transpose()?;
    let dangling = name
        .as_ref()
        .filter(|name| !name.exists())
        .and_then(|name| Some(name.parent()?.join(name.read_link().ok()?)));
    let target = absolute(dangling.as_deref().unwrap_or(path))?;
    Ok([name.unwrap_or_else(|| target.clone()), target])
}

fn attributes_only(path: &RelPath, meta: Option<Meta>) -> Outside {
    Outside {
        step: StepId::default(),
        path: path.clone(),
        meta,
        xattrs: xattr::Xattrs::new(),
        link: None,
        saved: None,
        names: None,
    }
}

impl Client {
    /// Saves `paths` for a tool call, or with `None` for the rewind in progress.
    pub fn save_outside(
        &self,
        call: Option<&str>,
        paths: &[PathBuf],
        inside: Inside,
        settings: &Settings,
    ) -> Result<LeftOut> {
        if paths.is_empty() {
            return Ok(Vec::new());
        }
        let mounts = mount::mounts()
            .unwrap_or_default()
            .into_iter()
            .flat_map(|mount| [mount.point, mount.store]);
        let fixed = [
            self.workspace.root.clone(),
            self.workspace.layout.dir.clone(),
            absolute(&state_dir())?,
            SYSTEM_STATE.into(),
            "/dev".into(),
            "/proc".into(),
            "/sys".into(),
        ];
        let is_at_risk = |path: &PathBuf| inside == Inside::AtRisk && *path == self.workspace.root;
        let excluded: Vec<RelPath> = mounts
            .chain(fixed)
            .filter(|path| !is_at_risk(path))
            .filter_map(|path| RelPath::from_root(&path))
            .collect();
        let mut tops = BTreeSet::new();
        for path in paths {
            // What is about to be created, with the directories that it needs, is saved as absent.
            let first_missing = |path: PathBuf| {
                path.ancestors()
                    .take_while(|above| above.symlink_metadata().is_err())
                    .last()
                    .map_or(path.clone(), Path::to_owned)
            };
            tops.extend(
                if call.is_some() {
                    resolved(path)?.to_vec()
                } else {
                    vec![path.clone()]
                }
                .into_iter()
                .filter_map(|path| RelPath::from_root(&first_missing(path))),
            );
        }
        tops.retain(|top| !top.is_root() && !excluded.iter().any(|excluded| top.within(excluded)));
        let never = settings
            .outside
            .never
            .iter()
            .filter(|_| call.is_some())
            .map(|pattern| (Action::Skip, &*pattern.0));
        let (cursor, limit) = (
            Tree::open("/".as_ref()).context("cannot open /")?.cursor(),
            settings.outside.limit.unwrap_or(USUAL_LIMIT),
        );
        // A rewind must be able to save at least what it replaces.
        let limit = if call.is_some() {
            limit
        } else {
            4 * limit.max(USUAL_LIMIT)
        };
        let mut saver = Saver {
            session: self,
            call,
            cursor,
            excluded,
            never: Rules::new(never).unwrap_or_default(),
            limit,
            spent: 0,
            batch: (Vec::new(), 0),
            at_risk: (inside == Inside::AtRisk).then(Vec::new),
            left_out: Vec::new(),
        };
        // Single files first, so that one large directory cannot crowd them out.
        let mut tops: Vec<&RelPath> = tops
            .iter()
            .filter(|top| {
                !top.ancestors().skip(1).any(|above| tops.contains(&above))
                    || !top.absolute().is_dir()
            })
            .collect();
        tops.sort_by_key(|top| top.absolute().is_dir());
        saver.save(&tops)?;
        saver.flush()?;
        if let Some((call, paths)) = call.zip(saver.at_risk.filter(|paths| !paths.is_empty()))
            && let Reply::Unsaved(unsaved) = self.call(Request::SaveAtRisk {
                call: call.into(),
                paths,
            })?
        {
            saver.left_out.extend(unsaved.iter().map(|path| {
                (
                    self.workspace.root.join(path.as_path()),
                    "it could not be read".into(),
                )
            }));
        }
        Ok(saver.left_out)
    }
}

impl Saver<'_> {
    fn is_left_alone(&self, path: &RelPath, is_dir: bool) -> bool {
        let from_home = RelPath::from_root(&sys::home())
            .and_then(|home| path.rebased(&home, &RelPath::root()))
            .unwrap_or_else(|| path.clone());
        self.excluded.contains(path) || self.never.find(Action::Skip, &from_home, is_dir).is_some()
    }

    fn worth(&mut self, dir: &RelPath) -> Worth {
        match () {
            () if is_regenerable_name(dir.name())
                || self.cursor.dir(dir).is_ok_and(has_cache_tag) =>
            {
                Worth::Regenerable
            }
            () if dir.name() == ".git" => Worth::Git,
            () => Worth::Source,
        }
    }

    /// By worth, and then breadth first, so that within the limit, the home's own files come before its depths.
    fn save(&mut self, tops: &[&RelPath]) -> Result<()> {
        // Each path comes with the tree that is named if it is left out.
        let mut queues: [VecDeque<(RelPath, RelPath)>; 3] = Default::default();
        queues[0].extend(tops.iter().map(|&top| (top.clone(), top.clone())));
        let mut failures = BTreeMap::new();
        while let Some((rank, (path, top))) = queues
            .iter_mut()
            .enumerate()
            .find_map(|(rank, queue)| Some((rank, queue.pop_front()?)))
        {
            let meta = self.cursor.meta(&path);
            if matches!(meta, Ok(Some(meta)) if meta.is_dir())
                && let worth = self.worth(&path) as usize
                && worth > rank
            {
                queues[worth].push_back((path.clone(), path));
                continue;
            }
            if self.is_left_alone(&path, matches!(meta, Ok(Some(meta)) if meta.is_dir())) {
                continue;
            }
            let bytes = if let Ok(Some(meta)) = &meta {
                if meta.is_file() {
                    meta.size.min(meta.blocks * 512)
                } else {
                    0
                }
            } else {
                0
            };
            if bytes > LONGEST_FILE || self.spent + bytes + PATH_BYTES > self.limit {
                let limit = if bytes > LONGEST_FILE {
                    self.limit.min(LONGEST_FILE)
                } else {
                    self.limit
                };
                failures.insert(top, format!("it is over the limit of {}", show_size(limit)));
                if bytes > 0 {
                    self.note_unsaved(&path, meta.as_ref().ok().copied().flatten());
                }
                continue;
            }
            if let Some((at_risk, inside)) = self
                .at_risk
                .as_mut()
                .zip(self.session.workspace.relative(&path.absolute()))
            {
                let names = self.cursor.list(&path).unwrap_or_default();
                queues[rank].extend(names.iter().map(|name| (path.join(name), top.clone())));
                self.spent += bytes + PATH_BYTES;
                at_risk.push(inside);
                continue;
            }
            let seen = meta.as_ref().ok().copied().flatten();
            match meta.and_then(|meta| self.read(&path, meta)) {
                Ok(saved) => {
                    queues[rank].extend(saved.names.iter().flatten().map(|name| {
                        (
                            path.join(std::ffi::OsString::from_vec(name.clone())),
                            top.clone(),
                        )
                    }));
                    self.spent += bytes + PATH_BYTES;
                    if self.batch.1 + bytes > BATCH_BYTES {
                        self.flush()?;
                    }
                    self.batch.1 += bytes + 256;
                    self.batch.0.push(saved);
                }
                Err(err) => {
                    self.note_unsaved(&path, seen);
                    failures.insert(top, describe(&err));
                }
            }
        }
        self.left_out
            .extend(failures.into_iter().map(|(top, why)| (top.absolute(), why)));
        Ok(())
    }

    /// Records a file without its bytes, so that a restore can tell that it has been lost.
    fn note_unsaved(&mut self, path: &RelPath, meta: Option<Meta>) {
        let is_outside = self.session.workspace.relative(&path.absolute()).is_none();
        if self.call.is_some()
            && is_outside
            && meta.is_some_and(|meta| meta.is_file() && meta.size > 0)
        {
            self.batch.0.push(attributes_only(path, meta));
        }
    }

    fn read(&mut self, path: &RelPath, meta: Option<Meta>) -> std::io::Result<Outside> {
        let mut saved = attributes_only(path, meta);
        let Some(meta) = meta else { return Ok(saved) };
        let file = self.cursor.open(
            path,
            if meta.is_file() {
                Access::Read
            } else {
                Access::Path
            },
        )?;
        saved.xattrs = xattr::all(file.as_fd())?;
        match meta.kind() {
            Kind::Symlink => saved.link = Some(Dir::of(&file).read_link("")?.into_vec()),
            Kind::Dir => {
                saved.names = Some(
                    Dir::of(&file)
                        .list()?
                        .into_iter()
                        .map(OsStringExt::into_vec)
                        .collect(),
                )
            }
            Kind::File => {
                let read = |extent: std::ops::Range<u64>| {
                    let mut bytes = vec![0; (extent.end - extent.start) as usize];
                    sys::read_up_to(&file, &mut bytes, extent.start).map(|_| Extent {
                        offset: extent.start,
                        bytes,
                    })
                };
                let extents = sys::data_extents(&file, 0..meta.size)?
                    .into_iter()
                    .map(read)
                    .collect::<std::io::Result<_>>()?;
                saved.saved = Some(Saved {
                    range: 0..meta.size,
                    body: Body::Inline(extents),
                });
            }
            _ => {}
        }
        Ok(saved)
    }

    fn flush(&mut self) -> Result<()> {
        let (paths, _) = std::mem::take(&mut self.batch);
        if paths.is_empty() {
            Ok(())
        } else {
            self.session
                .call(Request::SaveOutside {
                    call: self.call.map(str::to_owned),
                    paths,
                    irreversible: Vec::new(),
                })
                .map(drop)
        }
    }
}
